"""Text to shards: rows of token ids, [CLS] A [SEP] B [SEP], that pretrain_electra.py maps into memory.

    python prepare_data.py --input corpus/ --output shards --vocab_size 30522
    python prepare_data.py --input openwebtext.tar.xz --output shards --tokenizer google/electra-small-discriminator
    python prepare_data.py --input wiki.train.tokens --output stream --stream --vocab words
    python prepare_data.py --verify shards

Text files hold a sentence or paragraph a line, and a blank line between documents. JSON Lines, CSV, Parquet, Arrow and
WikiExtractor's files are read too, also in gzip, bzip2, xz, Zstandard or tar. All of it streams; no token is dropped.
"""

import argparse
import bz2
import codecs
import csv
import errno
import glob
import gzip
import hashlib
import html
import io
import itertools
import json
import lzma
import math
import os
import random
import re
import shutil
import string
import tarfile
import tempfile
import textwrap
import unicodedata
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import tokenizers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tqdm import tqdm

from model import (
    FORMAT_VERSION,
    MAX_LENGTH,
    MAX_VOCAB,
    SHARE,
    SHARE_BELOW_ONE,
    UNSPACED,
    WHOLE,
    SpecialIds,
    UserError,
    as_namespace,
    check_format,
    check_json_size,
    clean_exit,
    fingerprint,
    flag,
    load_tokenizer,
    lock_folder,
    number,
    parse_tokenizer,
    read_flags,
    read_json,
    recipe_of,
    say,
    special_ids,
    special_tokens,
    users_files,
    vocab_size,
    write_json,
    write_text,
)

_MAX_RECORD = 100_000_000  # characters in one JSON record
_MAX_TAR_HEADER = 2**20
_MAX_NESTING = 8  # archives and compressed files inside one another
_PIECE = 2**14  # longer lines are cut at a space, since the tokenizer needs about 120 bytes per character
_CHUNK = 2**19  # characters handed to the tokenizer's threads at a time
_SAMPLE = 2**25  # most characters that a vocabulary is trained on
_DOCUMENT_TOKENS = 2**18  # a longer document counts as several, so that holding one out stays a small share
_SHARD_TOKENS = 2**26


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is a flag. Those that aren't marked free decide the shards, and are kept in their manifest."""

    input: tuple[str, ...] = flag(
        (), "files, folders or globs, also joined by commas; - for a pipe", free=True, metavar="PATH", group="the text"
    )
    valid_input: tuple[str, ...] | None = flag(
        None, "held-out text, in place of --valid_fraction", free=True, metavar="PATH"
    )
    valid_fraction: float = flag(0.005, "share of documents to hold out", SHARE_BELOW_ONE)
    text_field: str | None = flag(None, "the field or column that holds a record's text (default: text)")
    encoding: str | None = flag(None, "for files that are neither UTF-8 nor marked by a byte-order mark")

    tokenizer: str | None = flag(
        None, "a tokenizer.json, vocab.txt, model folder or hub name", free=True, group="the vocabulary"
    )
    vocab_size: int | None = flag(
        None, "train WordPiece to this size (default: 30522)", number(int, f"[16, {MAX_VOCAB}]")
    )
    no_lower_case: bool = flag(False, "keep case, in a trained vocabulary or with a vocab.txt")
    vocab: Literal["words", "bytes"] | None = flag(None, "for --stream: all words as they are, by frequency, or bytes")

    output: Path = flag(None, "the folder for the shards", free=True, metavar="DIR", group="the shards")
    stream: bool = flag(False, "no rows: one run of tokens, with a token at each line's end, for a language model")
    max_seq_length: int = flag(128, "tokens per row", number(int, f"[5, {MAX_LENGTH}]"), also="--max_seq_len")
    short_seq_prob: float = flag(0.05, "share of rows that aim at a random shorter length", SHARE)
    whole_words: bool = flag(False, "also store where words start, which --whole_word_mask needs")
    seed: int = flag(0, "decides the held-out documents and the rows' cuts", WHOLE)
    num_process: int | None = flag(
        None, "cores to use (default: all)", number(int, "[1, 1024]"), free=True, metavar="COUNT"
    )
    overwrite: bool = flag(False, "replace other shards in the output folder", free=True)
    verify: Path | None = flag(None, "only check these shards against their manifest", free=True, metavar="DIR")

    def __post_init__(self) -> None:
        if bool(self.verify) == bool(self.input) or bool(self.input) != bool(self.output):
            raise UserError("give --input and --output, or --verify alone (--help lists the flags)")
        if self.vocab and (not self.stream or self.tokenizer or (self.vocab == "bytes" and self.vocab_size)):
            raise UserError(f"--vocab {self.vocab} makes a stream's vocabulary; give --stream, and no other vocabulary")
        idle = ["whole_words", "max_seq_length", "short_seq_prob"] * self.stream + ["encoding"] * (
            self.vocab == "bytes"
        )
        if given := [name for name in idle if getattr(self, name) != getattr(Settings, name)]:
            raise UserError(f"a stream of {self.vocab or 'tokens'} has no use for --{given[0]}; drop that")
        if "-" in self.input and not self.tokenizer and self.vocab != "bytes":
            raise UserError("a pipe can be read only once, and training a vocabulary takes a pass; give --tokenizer")
        if self.tokenizer and self.vocab_size:
            raise UserError("--tokenizer takes a vocabulary and --vocab_size trains one; give only one of them")
        try:
            "".encode(self.encoding or "utf-8").decode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is unknown; use a Python codec's name, such as cp1252"
            ) from None


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """For programs that change their settings as they go."""
    given = read_flags(Settings, __doc__, argv)
    given.setdefault("text_field", "text")
    return as_namespace(Settings(**given))


# ---- Files to lines --------------------------------------------------------------------------------------------------

_PIPE = Path("-")
# Each packed form's signature, and the suffixes that promise it. Only the signature decides how a file is read.
_FORMS = {
    "gzip": (rb"\x1f\x8b", ".gz .tgz"),
    "bzip2": (rb"BZh\d(1AY|\x17rE)", ".bz2 .tbz2"),
    "xz": (rb"\xfd7zXZ", ".xz .txz"),
    "Zstandard": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", ".zst .zstd"),
    "tar": (rb"(?s).{257}ustar[\0 ]|\0{1024}", ".tar"),  # the second is an empty one
    "Parquet": (rb"PAR1\x15", ".parquet"),
    "Arrow": (rb"ARROW1\0|\xff{4}", ".arrow .feather"),
    "zip": (rb"PK\x03\x04", ".zip"),
    "PDF": (rb"%PDF-\d\.\d[\r\n]", ".pdf"),
}
_DECOMPRESS: dict[str, Callable[..., Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8-sig"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_JSON = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*$|\[?\s*\{\s*"[^"]*"\s*:)')
_ENTITY = re.compile("&(amp|lt|gt|quot);")
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNDECODABLE = "\udcff"  # stands in for bad bytes, so that the error can name their line
codecs.register_error("nanoelectra", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]


class _Unended(str):
    """Text after which a stream adds no end of line: a piece of a long line, raw bytes, or a file's empty end."""


@users_files()
def find_files(paths: Sequence[str], output: Path) -> list[Path]:
    """Expand folders, globs and comma lists, in an order that no locale changes. A name that exists is literal."""
    files: dict[Path, Path] = {}
    for name in (part for path in paths for part in ([path] if os.path.exists(path) else path.split(",")) if part):
        if name == "-":
            files[_PIPE] = _PIPE
            continue
        matches = [name]
        if not os.path.exists(name):
            matches = sorted(glob.glob(os.path.expanduser(name), recursive=True))
            matches = [match for match in matches if not Path(match).resolve().is_relative_to(output.resolve())]
        if not matches:
            raise UserError(f"{name} does not exist and matches no file; check the path")
        for file in (file for match in matches for file in _walk(Path(match), output.resolve())):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _walk(path: Path, output: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{path} is a pipe, a device or a broken link; to read a pipe, give --input - and --tokenizer")
    elif path.resolve() == output:
        raise UserError(f"{path} is both input and output; give --output a folder of its own")
    elif (path / "state.json").exists() and any(path.glob("*.arrow")):  # from the datasets library's save_to_disk
        yield from (path / entry["filename"] for entry in read_json(path / "state.json").get("_data_files", []))
    else:
        for child in sorted(path.iterdir()):
            if child.name.startswith("."):
                say(f"note: skipping the hidden {child}")
            elif child.resolve() != output and child.name != "dataset_dict.json":
                yield from _walk(child, output)


def read_lines(
    files: list[Path], args: Settings, title: str, counts: Counter[str] | None = None
) -> Iterator[str | None]:
    """Every line of text in the files, with None wherever a document ends. What is skipped goes into `counts`."""
    reader = _Reader(args, Counter() if counts is None else counts)
    sizes = [0 if file == _PIPE else file.stat().st_size for file in files]
    with tqdm(desc=title, total=sum(sizes), unit="B", unit_scale=True, disable=None) as bar:
        for file, end, size in zip(files, itertools.accumulate(sizes), sizes, strict=True):
            with users_files(), open(0 if file == _PIPE else file, "rb") as stream:
                for count, line in enumerate(reader.unpack(stream, str(file), file.name.lower(), 0)):
                    if count % 256 == 0 and size and not stream.closed:
                        bar.update(end - size + stream.tell() - bar.n)
                    yield line
            bar.update(end - bar.n)


class _Reader:
    """From a stream to lines. `name` is for messages, and `inner` is the file's name less the suffixes undone."""

    def __init__(self, args: Settings, counts: Counter[str]) -> None:
        self.args, self.counts = args, counts
        self.field, self.bytes = args.text_field or "text", getattr(args, "vocab", None) == "bytes"

    def unpack(self, source: Any, name: str, inner: str, depth: int) -> Iterator[str | None]:
        if depth > _MAX_NESTING:
            raise UserError(f"{name} is packed more than {_MAX_NESTING} levels deep; unpack it first")
        try:
            stream, (stem, suffix) = io.BufferedReader(source, 2**16), os.path.splitext(inner)
            form = next((form for form, (magic, _) in _FORMS.items() if re.match(magic, stream.peek())), None)
            promised = next((form for form, (_, suffixes) in _FORMS.items() if suffix in suffixes.split()), None)
            if form is None and promised:
                start = stream.peek()[:40]
                raise UserError(
                    f"{name} is not the {promised} file that its name says: it starts {start!r}; fetch it again"
                )
            if form in ("zip", "PDF"):
                raise UserError(f"{name} is a {form} file; unpack it, or convert it to text or JSON Lines")
            if form is None and self.is_raw(stream, suffix):
                raw = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="\n")
                yield from map(_Unended, iter(lambda: raw.readline(_PIECE), ""))
                yield _Unended()
            elif form is None:
                with _decoded(stream, name, self.args.encoding) as text:
                    yield from self.text(text, name, suffix)
            elif form == "tar":
                yield from self.tar(stream, name, depth + 1)
            elif form in ("Parquet", "Arrow"):
                yield from self.columns(stream, name, form, on_disk=depth == 0 and stream.seekable())
            else:
                plain = (
                    _DECOMPRESS[form](stream) if form in _DECOMPRESS else _pyarrow(name).input_stream(stream, "zstd")
                )
                inner = stem + ".tar" * suffix.startswith(".t") if promised else inner
                yield from self.unpack(plain, name, inner, depth + 1)
        except (EOFError, OSError, UnicodeError, RecursionError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
            raise UserError(f"{name} is cut short or damaged ({error}); fetch it again, or check --encoding") from None

    def is_raw(self, stream: Any, suffix: str) -> bool:
        """Bits per byte are of a plain file as it is: nothing is decoded or stripped."""
        if not self.bytes or self.args.text_field or suffix in (*_JSON, ".csv", ".tsv"):
            return False
        return not _JSON_START.match(stream.peek().decode("utf-8-sig", "ignore"))

    def tar(self, stream: IO[bytes], name: str, depth: int) -> Iterator[str | None]:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_BoundedHeader) as archive:
            archive.fileobj.seekable = lambda: False  # type: ignore[attr-defined]  # which its members ask, and it lacks
            self.counts["skipped empty archives"] += not archive.offset
            while archive.offset and (member := archive.next()):
                archive.members.clear()  # type: ignore[attr-defined]  # or the archive remembers millions of them
                path = Path(member.name)
                if member.isfile() and not any(part.startswith(".") and part != ".." for part in path.parts):
                    yield from self.unpack(
                        archive.extractfile(member), f"{name}:{member.name}", path.name.lower(), depth
                    )
                elif not member.isdir():
                    self.counts["skipped links and hidden files in archives"] += 1
            # tarfile takes a cut or damaged header for the end. A real end is blocks of zeros and nothing else.
            rest = archive.fileobj.read(2**20)
            if not rest or rest.strip(b"\0") or (len(rest) == 2**20 and not archive.offset):
                raise tarfile.ReadError("the archive has no proper end")

    def columns(self, stream: Any, name: str, form: str, on_disk: bool) -> Iterator[str | None]:
        """Parquet or Arrow, a batch of rows at a time."""
        arrow = _pyarrow(name)
        try:
            if stream.peek().startswith(b"\xff"):
                batches = arrow.ipc.open_stream(stream)
                names = batches.schema.names
            elif not on_disk:
                raise UserError(f"{name} is a {form} file, which is read from its end; unpack it and give its path")
            elif form == "Parquet":
                file = arrow.parquet.ParquetFile(name, buffer_size=2**20, pre_buffer=False)
                batches = file.iter_batches(256, columns=[self.field], use_threads=False)
                names = file.schema_arrow.names
            else:
                file = arrow.ipc.open_file(stream)
                batches, names = map(file.get_batch, range(file.num_record_batches)), file.schema.names
            if self.field not in names:
                raise UserError(f"{name} has no column {self.field!r} (it has {', '.join(names)}); set --text_field")
            for i, value in enumerate((x for batch in batches for x in batch.column(self.field)), 1):
                yield from self.record({self.field: value.as_py()}, f"{name}, row {i},")
        except arrow.ArrowException as error:
            raise OSError(error) from None

    def text(self, text: IO[str], name: str, suffix: str) -> Iterator[str | None]:
        lines = _numbered_lines(text, name)
        place, first = next(((place, line) for place, line in lines if line.strip()), (0, ""))
        lines = itertools.chain([(place, first)], lines)
        cells = [cell.strip('" \n') for cell in re.split("[,;\t]", first)]
        if not first:
            self.counts["skipped empty files"] += 1
        elif suffix in _JSON or _JSON_START.match(first):
            for where, record in _read_records(lines, name, whole=first.lstrip().startswith("[")):
                yield from self.record(record, where)
        elif suffix in (".csv", ".tsv") or (self.args.text_field in cells and len(cells) > 1):
            for where, cell in _read_column(_whole_lines(lines, name), name, self.field):
                yield from self.record(cell, where)
        else:
            self.counts["plain files"] += 1
            stream = getattr(self.args, "stream", False)  # in which each None is a blank line, and has its token
            yield from itertools.repeat(None, stream * (place - 1))
            yield from _plain_lines((line for _, line in lines), name, wiki=first.lstrip().startswith("<doc "))
            yield _Unended() if stream else None

    def record(self, record: Any, where: str) -> Iterator[str | None]:
        """A document, from a string or from an object that has one."""
        text = record.get(self.field, 0) if isinstance(record, dict) else record
        if text is not None and not isinstance(text, str):
            has = f"its fields are {', '.join(record)}" if isinstance(record, dict) else "it is not a JSON object"
            raise UserError(f"{where} has no string in the field {self.field!r} ({has}); mend it, or set --text_field")
        if not text or text.isspace():
            self.counts["skipped empty records"] += 1
            return
        text, broken = _SURROGATE.subn("\ufffd", text)
        if broken:
            say(f"note: {where} has {broken} halves of surrogate pairs, which are read as U+FFFD")
        if self.bytes:
            yield from (_Unended(text[i : i + _PIECE]) for i in range(0, len(text), _PIECE))
        else:
            stream = io.StringIO(text, newline=None)
            yield from filter(None, _pieces(iter(lambda: stream.readline(_PIECE), "")))
        yield None


class _BoundedHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type in b"xXgLK" and self.size > _MAX_TAR_HEADER:  # tarfile would read it whole
            raise tarfile.ReadError(f"it has a header of over {_MAX_TAR_HEADER:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _pyarrow(name: str) -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"reading {name} needs the optional extra 'arrow'; run: pip install pyarrow") from None
    return pyarrow


def _decoded(stream: Any, name: str, given: str | None) -> IO[str]:
    """A byte-order mark decides. Else a file is in the first of UTF-8 and --encoding that fits all of it.

    An encoding with characters of several bytes is tried first, since its text can pass for UTF-8.
    """
    head = stream.peek()[:1024]
    encoding = next((code for mark, code in _MARKS.items() if head.startswith(mark)), None)
    if given and not encoding:
        copy = tempfile.SpooledTemporaryFile(2**24)  # noqa: SIM115  # an archive's member can be read only once
        shutil.copyfileobj(stream, copy)
        order = (given, "utf-8") if len("中".encode(given, "ignore")) > 1 else ("utf-8", given)
        stream, encoding = copy, next((code for code in order if _fits(copy, code)), given)
        if encoding != "utf-8" and _fits(copy, "utf-8") and not _fits(copy, "ascii"):
            say(f"warning: {name} is read as {given}, but could also be UTF-8; if it is, prepare it without --encoding")
        stream.seek(0)
    if "\0" in head.decode(encoding or "utf-8", "ignore"):
        raise _not_text(name, 1, encoding or "utf-8")
    return io.TextIOWrapper(stream, encoding or "utf-8", errors="nanoelectra")


def _fits(file: Any, encoding: str) -> bool:
    file.seek(0)
    try:
        deque(codecs.iterdecode(iter(lambda: file.read(2**20), b""), encoding), 0)
    except UnicodeError:
        return False
    return True


def _not_text(name: str, line: int, encoding: str) -> UserError:
    return UserError(
        f"{name}, line {line}, is not {encoding} text. If it is a binary file, leave it out; "
        "else name its encoding, as in --encoding cp1252 or --encoding utf-16-le"
    )


def _plain_lines(parts: Iterable[str], name: str, wiki: bool) -> Iterator[str | None]:
    one_document = wiki or re.search(r"\d+-[0-9a-f]{32}\.txt$", name)  # OpenWebText has blank lines between paragraphs
    for line in _pieces(parts):
        if wiki and re.fullmatch(r"<doc .*>|</doc>", line):
            yield None
        elif line:
            yield _ENTITY.sub(lambda entity: html.unescape(entity[0]), line) if wiki else line
        elif not one_document:
            yield None


def _numbered_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. A long line comes in parts, of which only the last ends in a newline."""
    place = 1
    while line := text.readline(_PIECE):
        if _UNDECODABLE in line:
            raise _not_text(name, place, getattr(text, "encoding", ""))
        yield place, line.removeprefix("\ufeff")
        place += line.endswith("\n")


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Stripped lines from parts of lines. A long line is cut before a space, or else after a sentence's end."""
    rest, held, continued = "", "", False  # a piece is held until it is clear whether its line has more
    for part in itertools.chain(parts, [None]):
        text = rest + (part or "") if continued else (part or "").lstrip()
        if held and text.strip():
            yield _Unended(held)
            held = ""
        if part is None or part.endswith("\n") or len(part) < _PIECE - 1:
            if held or text.strip() or not (continued or part is None):
                yield held or text.rstrip()
            rest, held, continued = "", "", False
        else:
            cuts = (text.rfind(" "), text.rfind("\t"), *(text.rfind(mark) + 1 for mark in "。，、.,"))
            cut = next((cut for cut in cuts if cut > max(0, len(text) - _PIECE)), len(text))
            rest, held, continued = text[cut:], text[:cut] if text[:cut].strip() else held, True


def _whole_lines(parts: Iterator[tuple[int, str]], name: str, as_one: bool = False) -> Iterator[tuple[int, str]]:
    for place, group in itertools.groupby(parts, lambda part: 1 if as_one else part[0]):
        text = io.StringIO()
        for _, part in group:
            text.write(part)
            if text.tell() > _MAX_RECORD:
                raise UserError(
                    f"{name}, line {place}, starts a record of over {_MAX_RECORD:,} characters; split it up"
                )
        line = text.getvalue()
        text.close()
        yield place, line


def _read_records(parts: Iterator[tuple[int, str]], name: str, whole: bool) -> Iterator[tuple[str, Any]]:
    """A JSON record a line, or with `whole` the items of one JSON list."""
    for place, text in _whole_lines(parts, name, whole):
        where = f"{name}, line {place},"
        if text.isspace():
            continue
        check_json_size(text, where)
        try:
            record = json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where} is not one whole JSON record ({error}); mend or remove it") from None
        yield from ((f"{name}, record {i},", item) for i, item in enumerate(record, 1)) if whole else [(where, record)]


def _read_column(lines: Iterator[tuple[int, str]], name: str, field: str) -> Iterator[tuple[str, str]]:
    """Of CSV or TSV. The header is the first line in which a comma, tab or semicolon sets the field's name apart."""
    csv.field_size_limit(_MAX_RECORD)
    seen, field = [], field.casefold()
    for (_, line), delimiter in ((line, x) for line in itertools.islice(lines, 20) for x in ",\t;"):
        seen.append(header := [cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter), [])])
        if field in header:
            break
    else:
        names = max(seen[:3], key=len)
        has = textwrap.shorten(", ".join(names), 200)
        raise UserError(f"{name} has no column {field!r} (its first line has {has}); set --text_field")
    delimiter = "\t" if len(header) == 1 and ".tsv" in name.lower() else delimiter
    for place, cells in _table_rows(lines, delimiter, len(header), name):
        if any(map(str.strip, cells)) and (len(cells) <= header.index(field) or any(cells[len(header) :])):
            raise UserError(
                f"{name}, line {place}, has {len(cells)} cells where the header has {len(header)}; mend the row, and "
                "put quotation marks round a text that holds the separator"
            )
        yield f"{name}, line {place},", "".join(cells[header.index(field) :][:1])


def _table_rows(
    lines: Iterator[tuple[int, str]], delimiter: str, width: int, name: str
) -> Iterator[tuple[int, list[str]]]:
    """TSV is often written without quoting, so there a row that can't be read with it is just split at its tabs."""
    ahead: deque[tuple[int, str]] = deque()  # read for a row that turned out to be shorter

    def row_lines() -> Iterator[str]:
        for i in itertools.count():
            if i == len(ahead):
                ahead.extend(itertools.islice(lines, 1))
            if i == len(ahead):
                return
            yield ahead[i][1]

    while next(row_lines(), None) is not None:
        (place, line), reader = ahead[0], csv.reader(row_lines(), delimiter=delimiter, strict=True)
        try:
            cells, taken = next(reader), reader.line_num
        except csv.Error as error:
            if delimiter != "\t":
                raise UserError(f"{name}, line {place}, has a stray quotation mark ({error}); double it") from None
            cells, taken = [], 1
        whole_rows = taken > 1 and all(text.count("\t") == width - 1 > 0 for _, text in itertools.islice(ahead, taken))
        if delimiter == "\t" and (len(cells) != width or whole_rows):
            cells, taken = line.rstrip("\n").split("\t"), 1
        for _ in range(taken):
            ahead.popleft()
        yield place, cells


# ---- The vocabulary --------------------------------------------------------------------------------------------------


def sample_lines(lines: Iterable[str | None]) -> list[str]:
    """The distinct lines with the lowest hashes: bounded, from all files alike, and blind to order and repeats."""
    sample: dict[str, int] = {}
    size, limit = 0, 2**32
    for line in lines:
        if line and (key := zlib.crc32(line.encode())) < limit and line not in sample:
            sample[line] = key
            size += len(line) + 32  # short lines cost memory too
            while size > _SAMPLE:
                limit = limit * 3 // 4
                sample = {line: key for line, key in sample.items() if key < limit}
                size = sum(len(line) + 32 for line in sample)
    return sorted(sample)


def train_tokenizer(sample: list[str], size: int, lower_case: bool) -> Tokenizer:
    """WordPiece as in BERT, except that accents and other marks stay, and an unseen character costs only itself."""
    bert = normalizers.BertNormalizer(strip_accents=False, lowercase=lower_case)
    steps = [normalizers.NFC(), bert]
    if lower_case and any("İ" in line or "\u0307" in line for line in sample):
        steps.append(normalizers.Replace("i\u0307", "i"))  # İ is lowered to an i with a second dot
    normalizer = normalizers.Sequence(steps)
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    entries = _choose_alphabet(sample, normalizer, size - len(specials))
    alphabet = [entry for entry in entries if len(entry) == 1]
    # WordPiece gives up on a whole word if it is over 100 characters long or holds an unknown one, so cut there.
    known = "".join(f"\\x{{{ord(character):x}}}" for character in alphabet)
    cut = pre_tokenizers.Split(Regex(f"[^{known}]|\\G[{known}]{{100}}"), "isolated")
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), cut])
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=specials + entries,  # fixing the alphabet's ids first makes the trainer break ties alike
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    trained = json.loads(tokenizer.to_str()) | {"added_tokens": []}  # the alphabet is not special
    return parse_tokenizer(json.dumps(trained), "the trained vocabulary")


def _choose_alphabet(sample: list[str], normalizer: normalizers.Normalizer, room: int) -> list[str]:
    """The commonest characters, each with its ## form if it can stand inside a word.

    They cover 99.99% of the text where there is room, and rarer ones may fill a sixteenth of the vocabulary.
    """
    raw = np.zeros(0x110000, np.int64)
    for start in range(0, len(sample), 1024):
        text = unicodedata.normalize("NFC", " ".join(sample[start : start + 1024]))
        raw += np.bincount(_code_points(text), minlength=len(raw))
    counts: Counter[str] = Counter()
    for point in np.flatnonzero(raw):
        for character in "".join(normalizer.normalize_str(chr(point)).split()):
            counts[character] += int(raw[point])
    if not counts:
        raise UserError("the input holds no text; check --input")
    for character in normalizer.normalize_str(string.digits + string.ascii_letters + string.punctuation):
        counts[character] += 0  # later text, such as questions, will have these
    entries: list[str] = []
    left, rare = counts.total(), counts.total() / 10_000
    for character in sorted(counts, key=lambda character: (-counts[character], character)):
        words = pre_tokenizers.BertPreTokenizer().pre_tokenize_str(normalizer.normalize_str("a" + character))
        forms = [character, "##" + character] if len(words) == 1 else [character]
        wanted = left > rare or character.isascii() or len(entries) < room / 16
        if wanted and len(entries) + len(forms) <= room:
            entries += forms
        left -= counts[character]
    return sorted(entries, key=lambda entry: (len(entry), entry))


def _word_vocabulary(lines: Iterable[str | None], size: int) -> Tokenizer:
    """What stands between spaces, the commonest first, as WikiText's perplexities count it."""
    counts = Counter({"<eos>": 0, "<unk>": 0})
    for line in lines:
        counts.update((line or "").split())
        counts["<eos>"] += not isinstance(line, _Unended)
    for word in [word for word, _ in counts.most_common() if word not in ("<eos>", "<unk>")][size - 2 :]:
        counts["<unk>"] += counts.pop(word)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, (word, _) in enumerate(counts.most_common())}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _byte_vocabulary() -> Tokenizer:
    """An id is a byte's value."""
    tokenizer = Tokenizer(models.BPE({f"<0x{i:02X}>": i for i in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return tokenizer


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


# ---- Lines to tokens -------------------------------------------------------------------------------------------------

_HANGUL = re.compile("[\uac00-\ud7af]")


class _Line(NamedTuple):
    ids: list[int]
    starts: list[bool]  # whether each token starts a word; empty without --whole_words


def tokenize(
    lines: Iterable[str | None], tokenizer: Tokenizer, whole_words: bool, counts: Counter[str]
) -> Iterator[_Line | None]:
    """Tokenize in order. The tokenizer's own threads work on the next chunks while the caller builds rows."""
    encode = tokenizer.encode_batch if whole_words else tokenizer.encode_batch_fast
    unknown = tokenizer.token_to_id(special_tokens(tokenizer).get("unk", "[UNK]"))

    def finish(chunk: list[str | None], future: Future[list[Any]]) -> Iterator[_Line | None]:
        encodings, with_unknown = iter(future.result()), []
        for text in chunk:
            if text is None:
                yield None
                continue
            encoding = next(encodings)
            ids, starts = encoding.ids, _word_starts(text, encoding, counts) if whole_words else []
            counts["characters"] += len(text)
            if "&" in text:
                counts["HTML entities"] += len(_ENTITY.findall(text))
            if unknown in ids:
                with_unknown.append(text)
            if ids:
                yield _Line(ids, starts)
        for encoding in tokenizer.encode_batch(with_unknown, add_special_tokens=False):  # this time with offsets
            spans = (encoding.token_to_chars(int(i)) for i in np.flatnonzero(np.array(encoding.ids) == unknown))
            counts["unknown"] += sum(end - begin for begin, end in spans)

    with ThreadPoolExecutor(2) as pool:
        pending: deque[tuple[list[str | None], Future[list[Any]]]] = deque()
        for chunk in _chunks(lines):
            pending.append((chunk, pool.submit(encode, list(filter(None, chunk)), add_special_tokens=False)))
            if len(pending) > 2:
                yield from finish(*pending.popleft())
        while pending:
            yield from finish(*pending.popleft())
    _check_segmented(counts)


def _stream_lines(lines: Iterable[str | None], tokenizer: Tokenizer, counts: Counter[str]) -> Iterator[_Line | None]:
    """Each line with the end-of-line token. Blank lines have that too, and belong to the document that they end."""
    end, unknown = _end_of_line(tokenizer), tokenizer.token_to_id(special_tokens(tokenizer).get("unk", "[UNK]"))
    begun = ended = False
    for chunk in _chunks(lines):
        texts = ["" if text is None else text for text in chunk]
        if _is_bytes(tokenizer):
            encoded = [list(text.encode(errors="surrogateescape")) for text in texts]
        else:
            encoded = [x.ids for x in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        for text, ids in zip(texts, encoded, strict=True):
            blank = not text.strip()
            if ended and not blank:
                yield None
            begun, ended = begun or not blank, begun and blank
            counts["unknown tokens"] += ids.count(unknown)
            if ids := ids if isinstance(text, _Unended) else [*ids, end]:
                yield _Line(ids, [])


def _is_bytes(tokenizer: Tokenizer) -> bool:
    return tokenizer.token_to_id("<0xFF>") == 255 and tokenizer.get_vocab_size() == 256


def _end_of_line(tokenizer: Tokenizer) -> int:
    """A vocabulary that has none gains it."""
    if _is_bytes(tokenizer):
        return ord("\n")
    tokenizer.encode_special_tokens = True
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer.token_to_id("<eos>")


def _chunks(lines: Iterable[str | None]) -> Iterator[list[str | None]]:
    chunk, size = [], 0
    for line in lines:
        chunk.append(line)
        size += len(line or "") + 32
        if size >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _word_starts(text: str, encoding: Any, counts: Counter[str]) -> list[bool]:
    """A word starts after a space and, outside Chinese, Japanese and Korean, wherever the tokenizer starts one."""
    if not len(encoding):
        return []
    spaces = [space.start() for space in re.finditer(r"\s+", text)]  # a space goes with the word after it
    starts = np.diff(np.searchsorted(spaces, [begin for begin, _ in encoding.offsets], "right"), prepend=-1) != 0
    if unspaced := len(UNSPACED.findall(text)):
        counts["unspaced characters"] += unspaced
        counts["unspaced words"] += sum(1 for word in text.split() if UNSPACED.search(word))
        if counts["unspaced characters"] > 10**6:
            _check_segmented(counts)  # don't read a large corpus to its end only to refuse it
    elif not _HANGUL.search(text):
        starts |= np.diff(encoding.word_ids, prepend=-1) != 0
    return starts.tolist()


def _check_segmented(counts: Counter[str]) -> None:
    if counts["unspaced characters"] > max(6 * counts["unspaced words"], counts["characters"] / 100):
        raise UserError(
            "--whole_words needs to know where words start, and this text has no spaces between them; "
            "segment it first (MeCab for Japanese, jieba for Chinese), or drop the flag"
        )


# ---- Tokens to rows, rows to shards ----------------------------------------------------------------------------------


class RowBuilder:
    """The paper's way from lines to rows, except that what overflows a row opens the next one."""

    def __init__(self, length: int, short_prob: float, special: SpecialIds, seed: str) -> None:
        self._length, self._short_prob, self._special = length, short_prob, special
        self._random = random.Random(seed)
        self._target = length
        self._lines: deque[_Line] = deque()
        self._waiting = 0  # tokens in those lines

    def add(self, line: _Line | None) -> Iterator[_Line]:
        """The rows, unpadded, that this line completes. None ends the document."""
        if line:
            self._lines.append(line)
            self._waiting += len(line.ids)
        while self._waiting >= (self._target if line else 1):
            yield self._build()
            short = self._random.random() < self._short_prob
            self._target = self._random.randint(5, self._length) if short else self._length

    def _build(self) -> _Line:
        row = _Line([self._special.cls], [True])
        half = math.inf if self._random.random() < 0.1 else (self._target - 3) // 2  # a tenth aim at one segment
        self._take(row)
        while self._lines and len(row.ids) < self._length - 1:
            size = len(row.ids) - 1
            if not (size + len(self._lines[0].ids) < half or (size < half and self._random.random() < 0.5)):
                break
            self._take(row)
        self._close(row)
        if self._lines and len(row.ids) < self._length - 1:
            while self._lines and len(row.ids) < self._length - 1:
                self._take(row)
            self._close(row)
        return row

    def _take(self, row: _Line) -> None:
        """Move as much of the next line into the row as leaves room for a [SEP]."""
        ids, starts = self._lines.popleft()
        room = self._length - 1 - len(row.ids)
        row.ids.extend(ids[:room])
        row.starts.extend(starts[:room])
        self._waiting -= min(room, len(ids))
        if len(ids) > room:
            self._lines.appendleft(_Line(ids[room:], starts[room:]))

    def _close(self, row: _Line) -> None:
        row.ids.append(self._special.sep)
        row.starts.append(True)


class _ShardWriter:
    """Streams rows into .npy files, so that memory doesn't depend on a shard's size. A stream has rows of 1."""

    def __init__(self, stem: Path, length: int, dtype: str, pad: int, whole_words: bool) -> None:
        self.shards: list[dict[str, Any]] = []
        self._stem, self._length, self._pad = stem, length, pad
        self._kinds = {".npy": (dtype, length)} | ({".words.npy": ("|u1", -(-length // 8))} if whole_words else {})
        self._files: dict[str, IO[bytes]] = {}
        self._rows = 0

    def add(self, row: _Line) -> None:
        if not self._files:
            self._files = {kind: open(f"{self._stem}-{len(self.shards):05d}{kind}", "w+b") for kind in self._kinds}  # noqa: SIM115
            self._write_headers()
        padding = self._length - len(row.ids)
        self._files[".npy"].write(np.array(row.ids + [self._pad] * padding, self._kinds[".npy"][0]).tobytes())
        if ".words.npy" in self._files:
            self._files[".words.npy"].write(np.packbits(row.starts + [True] * padding).tobytes())
        self._rows += max(1, len(row.ids) // self._length)
        if self._rows * self._length >= _SHARD_TOKENS:
            self.close()

    def _write_headers(self) -> None:
        for kind, (dtype, width) in self._kinds.items():  # numpy pads a header so that the row count can grow in place
            self._files[kind].seek(0)
            header = {"descr": dtype, "fortran_order": False, "shape": (self._rows, width)[: 1 + (self._length > 1)]}
            np.lib.format.write_array_header_1_0(self._files[kind], header)

    def close(self) -> None:
        if self._files:
            self._write_headers()
            ids, *words = [_seal(file) for file in self._files.values()]
            self.shards.append({"rows": self._rows, **ids} | ({"words": words[0]} if words else {}))
            self._files, self._rows = {}, 0


def _seal(file: Any) -> dict[str, Any]:
    """Sync and close a shard's file. Training checks its size and its two ends; the full hash is for copies."""
    with file:
        size = file.seek(0, os.SEEK_END)
        os.fsync(file.fileno())
        ends = fingerprint(os.pread(file.fileno(), 4096, offset) for offset in (0, max(0, size - 4096)))
    return {"file": Path(file.name).name, "bytes": size, "ends": ends, "sha256": _sha256(file.name)}


def _bounded(lines: Iterable[_Line | None]) -> Iterator[_Line | None]:
    size = 0
    for line in lines:
        yield line
        size = size + len(line.ids) if line else 0
        if size >= _DOCUMENT_TOKENS:
            yield None
            size = 0


def write_shards(folder: Path, files: dict[str, list[Path]], tokenizer: Tokenizer, args: Settings) -> dict[str, Any]:
    """Write the tokenizer and both splits into `folder`, and return the manifest."""
    stream = getattr(args, "stream", False)  # a program's own namespace may lack it
    if stream:
        layout = {"length": 1, "special_ids": {}, "end_of_line": _end_of_line(tokenizer)}
    else:
        special = special_ids(tokenizer)
        layout = {"length": args.max_seq_length, "special_ids": special._asdict()}
        builders = {x: RowBuilder(args.max_seq_length, args.short_seq_prob, special, f"{args.seed} {x}") for x in files}
    length, pad = 1 if stream else args.max_seq_length, 0 if stream else special.pad
    dtype = np.dtype("<u2" if vocab_size(tokenizer) <= 2**16 else "<u4")
    writers = {split: _ShardWriter(folder / split, length, dtype.str, pad, args.whole_words) for split in files}
    counts: Counter[str] = Counter()
    chance, fraction = random.Random(args.seed), 0 if files["valid"] else args.valid_fraction
    for source in filter(files.get, files):
        split = None  # of the document being read
        texts = read_lines(files[source], args, source, counts)
        lines = (
            _stream_lines(texts, tokenizer, counts) if stream else tokenize(texts, tokenizer, args.whole_words, counts)
        )
        for line in _bounded(lines):
            if line and not split:
                # The first document always trains, and any corpus of 20 documents gets a held-out one.
                overdue = fraction and counts["train documents"] == 19 and not counts["valid documents"]
                split = "valid" if overdue or (counts["train documents"] and chance.random() < fraction) else source
                counts[f"{split} documents"] += 1
            if split:
                counts[f"{split} tokens"] += len(line.ids) if line else 0
                if stream and line:
                    writers[split].add(line)
                for row in [] if stream else builders[split].add(line):
                    writers[split].add(row)
                    counts["padding"] += length - len(row.ids)
                    counts["mostly empty rows"] += 2 * len(row.ids) < length
                    counts["rows of two segments"] += row.ids.index(special.sep) < len(row.ids) - 1
            split = split if line else None
        if not counts[f"{source} tokens"]:
            raise UserError(f"the input holds no text; check {'--input' if source == 'train' else '--valid_input'}")
    for writer in writers.values():
        writer.close()
    text = tokenizer.to_str()
    write_text(folder / "tokenizer.json", text)
    return {
        "format_version": FORMAT_VERSION,
        **layout,
        "dtype": dtype.name,
        "tokenizer_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "counts": dict(sorted(counts.items())),
        **{split: writer.shards for split, writer in writers.items()},
    }


def _report(folder: Path, manifest: dict[str, Any], tokenizer: Tokenizer, args: Settings) -> None:
    counts = Counter(manifest["counts"])
    rows = {split: sum(shard["rows"] for shard in manifest[split]) for split in ("train", "valid")}
    if "end_of_line" in manifest:
        say(f"train: {rows['train']:,} tokens\nvalid: {rows['valid']:,} tokens")
        say(f"vocabulary: {vocab_size(tokenizer):,}; {counts['unknown tokens'] / sum(rows.values()):.2%} are unknown")
    else:
        _report_rows(folder, manifest, rows, tokenizer)
    for name in filter(counts.get, counts):
        if name.startswith("skipped"):
            say(f"note: {name}: {counts[name]:,}")
    if args.text_field and counts["plain files"]:
        say(
            f"warning: {counts['plain files']:,} files were read whole, as plain text, without --text_field; "
            "a table needs a header with that name"
        )
    if not rows["valid"]:
        say("note: nothing is held out; for evaluation give --valid_input, or text with 20 or more documents")


def _report_rows(folder: Path, manifest: dict[str, Any], rows: dict[str, int], tokenizer: Tokenizer) -> None:
    counts = Counter(manifest["counts"])
    for split, n in rows.items():
        say(f"{split}: {counts[f'{split} documents']:,} documents, {counts[f'{split} tokens']:,} tokens, {n:,} rows")
    lost = counts["unknown"] / counts["characters"]
    say(f"padding: {counts['padding'] / (sum(rows.values()) * manifest['length']):.1%} of all positions")
    per_token = counts["characters"] / (counts["train tokens"] + counts["valid tokens"])
    say(f"vocabulary: {vocab_size(tokenizer):,} tokens, {per_token:.2f} characters per token")
    say(f"lost to [UNK]: {lost:.3%} of characters")
    row = np.load(folder / manifest["train"][0]["file"], mmap_mode="r")[0, :128]
    say("sample row: " + " ".join(tokenizer.id_to_token(int(i)) for i in row if i != manifest["special_ids"]["pad"]))
    if lost > 0.005:
        say("warning: the vocabulary does not cover this text; train one on it, with a large enough --vocab_size")
    if not tokenizer.encode("\U0002a6d6", add_special_tokens=False).ids:
        say("warning: this tokenizer drops the characters that it lacks, uncounted; give its model an unknown token")
    _warn_of_layout(counts, sum(rows.values()))


def _warn_of_layout(counts: Counter[str], rows: int) -> None:
    if counts["mostly empty rows"] > rows / 4:
        say(
            f"warning: {counts['mostly empty rows'] / rows:.0%} of the rows are mostly padding, since a row holds one "
            "document; put blank lines only between whole documents, not round headings, or lower --max_seq_length"
        )
    if counts["rows of two segments"] < rows / 10:
        say(
            f"warning: only {counts['rows of two segments'] / rows:.0%} of the rows have a second segment, which SQuAD "
            "and sentence pairs rely on; it starts at a line break, so put each sentence on a line of its own"
        )
    if counts["HTML entities"] > counts["characters"] / 10**5:
        say(f"warning: the text has {counts['HTML entities']:,} HTML entities, such as &amp;; use html.unescape on it")


@users_files()
def _verify(folder: Path) -> None:
    manifest = read_json(folder / "manifest.json")
    check_format(manifest, folder / "manifest.json")
    hashes = {"tokenizer.json": manifest.get("tokenizer_sha256")} | {x["file"]: x["sha256"] for x in _entries(manifest)}
    damaged = [
        name
        for name in tqdm(hashes, disable=None)
        if not (folder / name).exists() or _sha256(folder / name) != hashes[name]
    ]
    if damaged:
        named = textwrap.shorten(", ".join(damaged), 500)
        raise UserError(
            f"{len(damaged):,} files in {folder} are missing or damaged: {named}; copy or prepare them again"
        )
    say(f"all {len(hashes):,} files in {folder} match their manifest")


def _sha256(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _entries(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    shards = [*manifest.get("train", []), *manifest.get("valid", [])]
    return shards + [shard["words"] for shard in shards if "words" in shard]


def _shard_files(folder: Path) -> list[Path]:
    """The files that this script writes, the manifest first."""
    ours = r"manifest\.json|tokenizer\.json|(train|valid)-\d+(\.words)?\.npy"
    return sorted(file for file in folder.glob("*") if re.fullmatch(ours, file.name))


def _holds(folder: Path, settings: dict[str, Any]) -> bool:
    """Whether the folder's shards were made with these settings, and are all there."""
    manifest, sizes = read_json(folder / "manifest.json"), {f.name: f.stat().st_size for f in _shard_files(folder)}
    if manifest.get("settings") != settings or "tokenizer.json" not in sizes:
        return False
    return all(sizes.get(entry["file"]) == entry["bytes"] for entry in _entries(manifest))


def _input_files(args: Settings) -> dict[str, list[Path]]:
    """The files of each split. One that both flags name is held out."""
    train, valid = find_files(args.input, args.output), find_files(args.valid_input or [], args.output)
    held_out = {file.resolve() for file in valid}
    train = [file for file in train if file.resolve() not in held_out]
    if not train:
        raise UserError(f"--input {' '.join(args.input)} holds no text files besides held-out ones; check the path")
    if args.valid_input and not valid:
        raise UserError(f"--valid_input {' '.join(args.valid_input)} holds no text files; check the path")
    return {"train": train, "valid": valid}


def _settings(args: Settings, files: dict[str, list[Path]], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """All that decides the shards, so that a repeated command can tell that its work is done."""
    settings = recipe_of(args) | {"text_field": args.text_field or "text"}
    if not args.stream:  # as in the manifests of releases without streams
        del settings["stream"], settings["vocab"]

    def stamp(file: Path) -> tuple[Any, ...]:
        if file == _PIPE:  # whose text may be new each time
            return (os.urandom(8),)
        table = re.search(r"(?i)\.[ct]sv\b", file.name)  # the first release read those as plain text
        return file.name, file.stat().st_size, file.stat().st_mtime_ns, *(["table"] if table else [])

    stamps = [list(map(stamp, group)) for group in files.values()]
    settings["input"] = fingerprint([ascii(stamps).encode(), tokenizer.to_str().encode() if tokenizer else b""])
    return settings


def _new_tokenizer(files: list[Path], args: Settings) -> Tokenizer:
    if args.vocab == "words":
        return _word_vocabulary(read_lines(files, args, "counting"), args.vocab_size or MAX_VOCAB)
    if args.vocab == "bytes":
        return _byte_vocabulary()
    sample = sample_lines(read_lines(files, args, "sampling"))
    say(f"training the vocabulary on {sum(map(len, sample)):,} characters")
    return train_tokenizer(sample, args.vocab_size or 30522, not args.no_lower_case)


def _remove_shards(folder: Path, keep_tokenizer: bool) -> None:
    for file in _shard_files(folder):
        if not (keep_tokenizer and file.name == "tokenizer.json"):
            file.unlink()


@users_files()
def _move_in(staging: Path, output: Path) -> None:
    """Old shards go only once the new are complete. The manifest goes first and arrives last."""
    _remove_shards(output, keep_tokenizer=True)  # it may be the one that --tokenizer names
    for file in reversed(_shard_files(staging)):
        file.replace(output / file.name)
    staging.rmdir()


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = Settings(**read_flags(Settings, __doc__, argv))
    if args.verify:
        return _verify(args.verify)
    if args.num_process:
        os.environ["RAYON_NUM_THREADS"] = str(args.num_process)
    files = _input_files(args)
    tokenizer = load_tokenizer(args.tokenizer, args.no_lower_case, not args.stream) if args.tokenizer else None
    if tokenizer and _is_bytes(tokenizer):
        args = replace(args, tokenizer=None, vocab="bytes")
    settings = _settings(args, files, tokenizer)
    output, staging, is_new = args.output, args.output / ".partial", not args.output.exists()
    with lock_folder(output):
        whole = (output / "manifest.json").exists()
        if whole and not args.overwrite and _holds(output, settings):
            return say(f"{output} holds these shards already; pass --overwrite to make them again")
        if not whole and (staging / "manifest.json").exists():  # a job was killed while it moved its files in
            _remove_shards(output, keep_tokenizer=args.overwrite)
        if _shard_files(output) and not args.overwrite:
            raise UserError(f"{output} holds other or damaged shards, or a tokenizer; pass --overwrite to replace them")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            tokenizer = tokenizer or _new_tokenizer(files["train"], args)
            manifest = write_shards(staging, files, tokenizer, args) | {"settings": settings}
            write_json(staging / "manifest.json", manifest)
        except BaseException as error:
            shutil.rmtree(output if is_new else staging, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise UserError(
                    f"could not write to {output} ({error}); make room, and run the command again"
                ) from None
            raise
        _move_in(staging, output)
    _report(output, manifest, tokenizer, args)


if __name__ == "__main__":
    main()
