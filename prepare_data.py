"""Text to shards: rows of token ids, [CLS] A [SEP] B [SEP], that pretrain_electra.py maps into memory.

    python prepare_data.py --input corpus/ --output shards --vocab_size 30522
    python prepare_data.py --input openwebtext.tar.xz --output shards --tokenizer google/electra-small-discriminator
    python prepare_data.py --input wiki.train.tokens --output stream --stream --vocab words
    python prepare_data.py --verify shards

Text files hold a sentence or paragraph a line, and a blank line between documents. JSON Lines, CSV, Parquet, Arrow and
WikiExtractor's files are read too, also in gzip, bzip2, xz, Zstandard or tar. All of it streams; no token is dropped.
"""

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
import textwrap
import unicodedata
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import tokenizers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tqdm import tqdm

import model as m
from model import UserError, flag, say

_MAX_RECORD = 100_000_000  # characters in one JSON record
_MAX_CELL = 2**24  # characters in one cell of a table
_MAX_TAR_HEADER = 2**20
_MAX_NESTING = 8  # archives and compressed files inside one another
_PIECE = 2**14  # longer lines are cut at a space, since the tokenizer needs about 120 bytes per character
_CHUNK = 2**19  # characters handed to the tokenizer's threads at a time
_SAMPLE = 2**25  # most characters that a vocabulary is trained on
_DOCUMENT = 2**20  # characters; a longer document counts as several, so that holding one out stays a small share
_SHARD_TOKENS = 2**26


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is a flag. Those that aren't marked free decide the shards, and are kept in their manifest."""

    input: tuple[str, ...] = flag((), "files, folders or globs; - for a pipe", free=True, group="the text")
    valid_input: tuple[str, ...] = flag((), "held-out text, in place of --valid_fraction", free=True, metavar="PATH")
    valid_fraction: float = flag(0.005, "share of documents to hold out", m.SHARE_BELOW_ONE)
    text_field: str | None = flag(None, "the field or column that holds a record's text (default: text)")
    encoding: str | None = flag(None, "of every input, so prepare mixed corpora apart (default: UTF-8, -16 or -32)")

    tokenizer: str | None = flag(None, "a tokenizer.json, vocab.txt, folder or hub name", free=True, group="the tokens")
    vocab_size: int | None = flag(None, "train WordPiece to this size (default: 30522)", m.number(int, "[16, 4194304]"))
    allow_unknown: bool = flag(False, "go on though the vocabulary lacks over a tenth of the text", free=True)
    no_lower_case: bool = flag(False, "keep case, in a trained vocabulary or with a vocab.txt")
    vocab: Literal["words", "bytes"] | None = flag(None, "for --stream: all words as they are, by frequency, or bytes")

    output: Path = flag(None, "the folder for the shards", free=True, metavar="DIR", group="the shards")
    stream: bool = flag(False, "no rows: one run of tokens, with a token at each line's end, for a language model")
    max_seq_length: int = flag(128, "tokens per row", m.number(int, "[5, 1048576]"), also="--max_seq_len")
    short_seq_prob: float = flag(0.05, "share of rows that aim at a random shorter length", m.SHARE)
    whole_words: bool = flag(False, "also store where words start, which --whole_word_mask needs")
    seed: int = flag(0, "decides the held-out documents and the rows' cuts", m.WHOLE)
    num_process: int | None = flag(None, "cores to use (default: all)", m.number(int, "[1, 1024]"), free=True)
    overwrite: bool = flag(False, "replace other shards in the output folder", free=True)
    verify: Path | None = flag(None, "only check these shards against their manifest", free=True, metavar="DIR")

    def __post_init__(self) -> None:
        if bool(self.verify) == bool(self.input) or bool(self.input) != bool(self.output):
            raise UserError("give --input and --output, or --verify alone (--help lists the flags)")
        if self.vocab and (not self.stream or self.tokenizer or (self.vocab == "bytes" and self.vocab_size)):
            raise UserError(f"--vocab {self.vocab} makes a stream's vocabulary; give --stream, and no other vocabulary")
        idle = ["whole_words", "max_seq_length", "short_seq_prob"] if self.stream else []
        idle += ["encoding"] if self.vocab == "bytes" else []
        if given := [name for name in idle if getattr(self, name) != getattr(Settings, name)]:
            raise UserError(f"a stream of {self.vocab or 'tokens'} has no use for --{given[0]}; drop that")
        if "-" in self.input and not self.tokenizer and self.vocab != "bytes":
            raise UserError("a pipe can be read only once, and training a vocabulary takes a pass; give --tokenizer")
        if self.tokenizer and self.vocab_size:
            raise UserError("--tokenizer takes a vocabulary and --vocab_size trains one; give only one of them")
        try:
            "".encode(self.encoding or "utf-8").decode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown; give a codec's name, such as cp1252") from None


# ---- Files to lines --------------------------------------------------------------------------------------------------

_Numbered = Iterator[tuple[int, str]]  # lines, each with its number
_Texts = Iterable[str | None]  # lines, with None wherever a document ends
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
_JSON = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(r'\s*(\[\s*$|\[?\s*\{\s*"[^"]*"\s*:)')
_HEADER = re.compile(r'(?i)"?[a-z_][\w.]*"?([,;\t]"?[a-z_][\w.]*"?)+\s*')  # names with no spaces between them
_OPENWEBTEXT = re.compile(r"\d+-[0-9a-f]{32}\.txt$")  # such a file has blank lines between its paragraphs
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|valid(ation)?|dev|test)(?![a-z])")
_ENTITY = re.compile("&(amp|lt|gt|quot);")
_UNDECODABLE = "\udcff"  # stands in for bad bytes, so that the error can name their line
codecs.register_error("nanoelectra", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]


class _Unended(str):
    """Text after which a stream adds no end of line: a piece of a long line, raw bytes, or a file's empty end."""


@m.users_files()
def find_files(paths: Sequence[str], output: Path) -> dict[Path, str]:
    """Expand folders, globs and comma lists, in an order that no locale changes. Gives each file's split."""
    files: dict[Path, tuple[Path, str]] = {}
    for name in (part for path in paths for part in ([path] if os.path.exists(path) else path.split(",")) if part):
        matches = [name]  # a name that exists is literal
        if name != "-" and not os.path.exists(name):
            matches = sorted(glob.glob(os.path.expanduser(name), recursive=True))
            matches = [match for match in matches if not Path(match).resolve().is_relative_to(output.resolve())]
        if not matches:
            raise UserError(f"{name} does not exist and matches no file; check the path")
        for match in map(Path, matches):
            for file, split in _splits(match, [_PIPE] if match == _PIPE else list(_walk(match, output.resolve()))):
                files.setdefault(file.resolve(), (file, split))
    return dict(files.values())


def _splits(folder: Path, files: list[Path]) -> list[tuple[Path, str]]:
    """In a dataset's folder every file but the card is named for its split. Its test files are for no training."""
    data = [file for file in files if not re.fullmatch(r"(?i)readme.*|licen[sc]e.*|dataset_infos?\.json", file.name)]
    names = [_SPLIT.search(str(file.relative_to(folder))) for file in data]
    splits = [name[1].lower() for name in names if name]
    if len(splits) < len(data) or "train" not in splits:
        return [(file, "train") for file in files]
    kept = {file: "train" if x == "train" else "valid" for file, x in zip(data, splits, strict=True) if x != "test"}
    say(f"{folder} is a dataset's folder: {len(files) - len(kept):,} files of its card and test split are skipped")
    return list(kept.items())


def _walk(path: Path, output: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{path} is a pipe, a device or a broken link; to read a pipe, give --input - and --tokenizer")
    elif path.resolve() == output:
        raise UserError(f"{path} is both input and output; give --output a folder of its own")
    elif (path / "state.json").exists() and any(path.glob("*.arrow")):  # from the datasets library's save_to_disk
        yield from (path / entry["filename"] for entry in m.read_json(path / "state.json").get("_data_files", []))
    else:
        for child in sorted(path.iterdir()):
            if child.name.startswith("."):
                say(f"note: skipping the hidden {child}")
            elif child.resolve() != output and child.name != "dataset_dict.json":
                yield from _walk(child, output)


def read_lines(files: list[Path], args: Settings, title: str, counts: Counter[str]) -> Iterator[str | None]:
    """Every line of text in the files, with None wherever a document ends. What is skipped goes into `counts`."""
    reader = _Reader(args, counts)
    sizes = [0 if file == _PIPE else file.stat().st_size for file in files]
    with tqdm(desc=title, total=sum(sizes), unit="B", unit_scale=True, disable=None) as bar:
        for file, end, size in zip(files, itertools.accumulate(sizes), sizes, strict=True):
            with m.users_files(), open(0 if file == _PIPE else file, "rb") as stream:
                for count, line in enumerate(reader.unpack(stream, str(file), file.name.lower(), 0)):
                    if count % 256 == 0 and size and not stream.closed:
                        bar.update(end - size + stream.tell() - bar.n)
                    yield line
            bar.update(end - bar.n)


class _Reader:
    """From a stream to lines. `name` is for messages, and `inner` is the file's name less the suffixes undone."""

    def __init__(self, args: Settings, counts: Counter[str]) -> None:
        self.args, self.counts = args, counts
        self.field, self.bytes = args.text_field or "text", args.vocab == "bytes"

    def unpack(self, source: Any, name: str, inner: str, depth: int) -> Iterator[str | None]:
        if depth > _MAX_NESTING:
            raise UserError(f"{name} is packed more than {_MAX_NESTING} levels deep; unpack it first")
        try:
            stream, (stem, suffix) = io.BufferedReader(source, 2**16), os.path.splitext(inner)
            form = next((form for form, (magic, _) in _FORMS.items() if re.match(magic, stream.peek())), None)
            promised = next((form for form, (_, suffixes) in _FORMS.items() if suffix in suffixes.split()), None)
            if form is None and promised:
                start = repr(stream.peek()[:40])
                raise UserError(f"{name} is not the {promised} file that its name says: it starts {start}; replace it")
            if form in ("zip", "PDF"):
                raise UserError(f"{name} is a {form} file; unpack it, or convert it to text or JSON Lines")
            if form is None and self.is_raw(stream, suffix):
                raw = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="\n")
                yield from map(_Unended, iter(lambda: raw.readline(_PIECE), ""))
                yield _Unended()
            elif form is None:
                yield from self.text(numbered_lines(stream, name, self.args.encoding), name, suffix)
            elif form == "tar":
                yield from self.tar(stream, name, depth + 1)
            elif form in ("Parquet", "Arrow"):
                yield from self.columns(stream, name, form, on_disk=depth == 0 and stream.seekable())
            else:
                if promised:
                    inner = f"{stem}.tar" if suffix.startswith(".t") else stem
                with m.using_pyarrow(name) if form == "Zstandard" else nullcontext() as arrow:
                    plain = arrow.input_stream(stream, "zstd") if arrow else _DECOMPRESS[form](stream)
                    yield from self.unpack(plain, name, inner, depth + 1)
        except (EOFError, OSError, UnicodeError, RecursionError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
            raise UserError(f"{name} is cut short or damaged ({error}); fetch it again, or check --encoding") from None

    def is_raw(self, stream: Any, suffix: str) -> bool:
        """Bits per byte are of a plain file as it is: nothing is decoded or stripped."""
        if not self.bytes or self.args.text_field or suffix in (*_JSON, ".csv", ".tsv"):
            return False
        return not JSON_START.match(stream.peek().decode("utf-8-sig", "ignore"))

    def tar(self, stream: IO[bytes], name: str, depth: int) -> Iterator[str | None]:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_BoundedHeader) as archive:
            archive.fileobj.seekable = lambda: False  # type: ignore[attr-defined]  # which its members ask, and it lacks
            self.counts["skipped empty archives"] += not archive.offset
            while archive.offset and (member := archive.next()):
                archive.members.clear()  # type: ignore[attr-defined]  # or the archive remembers millions of them
                path = Path(member.name)
                if member.isfile() and not any(part.startswith(".") and part != ".." for part in path.parts):
                    file = archive.extractfile(member)
                    yield from self.unpack(file, f"{name}:{member.name}", path.name.lower(), depth)
                elif not member.isdir():
                    self.counts["skipped links and hidden files in archives"] += 1
            # tarfile takes a cut or damaged header for the end. A real end is blocks of zeros and nothing else.
            rest = archive.fileobj.read(2**20)
            if not rest or rest.strip(b"\0") or (len(rest) == 2**20 and not archive.offset):
                raise tarfile.ReadError("the archive has no proper end")

    def columns(self, stream: Any, name: str, form: str, on_disk: bool) -> Iterator[str | None]:
        """Parquet or Arrow, a batch of rows at a time."""
        with m.using_pyarrow(name) as arrow:
            if stream.peek().startswith(b"\xff"):
                batches = arrow.ipc.open_stream(stream)
            elif not on_disk:
                raise UserError(f"{name} is a {form} file, which is read from its end; unpack it and give its path")
            elif form == "Arrow":
                file = arrow.ipc.open_file(stream)
                batches = map(file.get_batch, range(file.num_record_batches))
            if form == "Parquet":
                records = m.parquet_records("/dev/stdin" if name == "-" else name, [self.field])
            else:
                parts = (batch[i : i + 256] for batch in batches for i in range(0, len(batch), 256))
                records = (record for part in parts for record in part.to_pylist())
            for i, record in enumerate(records, 1):
                yield from self.record(record, f"{name}, row {i},")

    def text(self, lines: _Numbered, name: str, suffix: str) -> Iterator[str | None]:
        head = list(itertools.islice(itertools.dropwhile(lambda line: not line[1].strip(), lines), 3))
        (place, first), lines = head[0] if head else (0, ""), itertools.chain(head, lines)
        if not first:
            self.counts["skipped empty files"] += 1
        elif suffix in _JSON or JSON_START.match(first):
            for where, record in json_records(lines, name, first):
                yield from self.record(record, f"{name}, {where},")
        elif suffix in (".csv", ".tsv") or self.args.text_field or self.has_header(head, name):
            for place, [cell] in read_table(whole_lines(lines, name), name, [self.field], "--text_field"):
                yield from self.record(cell, f"{name}, line {place},")
        else:
            stream = self.args.stream  # in which each None is a blank line, and has its token
            yield from itertools.repeat(None, stream * (place - 1))
            yield from _plain_lines((line for _, line in lines), name, wiki=first.lstrip().startswith("<doc "))
            yield _Unended() if stream else None

    def has_header(self, head: list[tuple[int, str]], name: str) -> bool:
        """A table may come without its suffix: through a pipe, or as a spreadsheet's "Unicode Text"."""
        rows = [[cell.strip('" \n').casefold() for cell in re.split("[,;\t]", line)] for _, line in head]
        named = any("text" in row and len(row) > 1 and max(map(len, row)) < 20 for row in rows) or rows[0] == ["text"]
        return bool(named or _HEADER.fullmatch(head[0][1])) and not _OPENWEBTEXT.search(name)

    def record(self, record: Any, where: str) -> Iterator[str | None]:
        """A document, from a string or from an object that has one."""
        text = record.get(self.field, 0) if isinstance(record, dict) else record
        if text is None or text != text or (isinstance(text, str) and not text.strip()):  # pandas writes NaN for null
            self.counts["skipped empty records"] += not self.args.stream
            yield from [None] * (self.args.stream and not self.bytes)  # a stream keeps its blank lines
            return
        if not isinstance(text, str):
            has = f"its fields are {', '.join(record)}" if isinstance(record, dict) else "it is not a JSON object"
            raise UserError(f"{where} has no string in the field {self.field!r} ({has}); mend it, or set --text_field")
        text = m.whole_characters(text)
        if self.bytes:
            yield from (_Unended(text[i : i + _PIECE]) for i in range(0, len(text), _PIECE))
        else:
            stream = io.StringIO(text, newline=None)
            yield from filter(None, _pieces(iter(lambda: stream.readline(_PIECE), "")))
        is_a_line = self.args.stream and not self.bytes and "\n" not in text.strip()  # as WikiText's records are
        yield _Unended() if is_a_line else None


class _BoundedHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type in b"xXgLK" and self.size > _MAX_TAR_HEADER:  # tarfile would read it whole
            raise tarfile.ReadError(f"it has a header of over {_MAX_TAR_HEADER:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _plain_lines(parts: Iterable[str], name: str, wiki: bool) -> Iterator[str | None]:
    one_document = wiki or _OPENWEBTEXT.search(name)
    for line in _pieces(parts):
        if wiki and re.fullmatch(r"<doc .*>|</doc>", line):
            yield None
        elif line:
            yield _ENTITY.sub(lambda entity: html.unescape(entity[0]), line) if wiki else line
        elif not one_document:
            yield None


def numbered_lines(stream: Any, name: str, encoding: str | None = None) -> _Numbered:
    """Lines with their numbers. A long line comes in parts, of which only the last ends in a newline."""
    encoding, place = encoding or json.detect_encoding(stream.peek(4)[:4]), 1
    with io.TextIOWrapper(stream, encoding, errors="nanoelectra") as text:
        while line := text.readline(_PIECE):
            if _UNDECODABLE in line or (place == 1 and "\0" in line):
                raise UserError(
                    f"{name}, line {place}, is not {encoding} text. If it is a binary file, leave it out; else save it "
                    "as UTF-8, or give prepare_data.py its encoding, as in --encoding cp1252"
                )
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


def whole_lines(parts: _Numbered, name: str, as_one: bool = False) -> _Numbered:
    for place, group in itertools.groupby(parts, lambda part: 1 if as_one else part[0]):
        with io.StringIO() as text:
            for _, part in group:
                text.write(part)
                if text.tell() > _MAX_RECORD:
                    raise UserError(f"{name}, line {place}, has a record of over {_MAX_RECORD:,} characters; split it")
            line = text.getvalue()
        yield place, line


def json_records(parts: _Numbered, name: str, first_line: str) -> Iterator[tuple[str, Any]]:
    """A JSON record a line, or the items of one JSON list. Each comes with its place, as "line 3" or "record 3"."""
    if first_line.strip() == "{":
        raise UserError(f"{name} is one indented JSON object; write a list of records, or one record on each line")
    is_list = first_line.lstrip().startswith("[")
    for place, text in whole_lines(parts, name, is_list):
        if text.isspace():
            continue
        m.check_json_size(text, f"{name}, line {place},")
        try:
            value = json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name}, line {place}, is not one whole JSON record ({error}); mend it") from None
        yield from ((f"record {i}", x) for i, x in enumerate(value, 1)) if is_list else [(f"line {place}", value)]


def read_table(lines: _Numbered, name: str, wanted: Sequence[str], flags: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and wanted cells, from CSV or TSV. `flags` are those with which a user names the columns.

    The header is the first of 20 lines in which a comma, a tab or a semicolon sets the most wanted names apart.
    """
    head, keys = list(itertools.islice(lines, 20)), [key.strip().casefold() for key in wanted]
    candidates = [(i, x, split_line(line.casefold(), x)) for i, (_, line) in enumerate(head) for x in ",\t;"]
    at, delimiter, header = max(candidates, key=lambda found: len({*keys} & {*found[2]}), default=(0, ",", []))
    if missing := [key for key, folded in zip(wanted, keys, strict=True) if header.count(folded) != 1]:
        header = header if {*keys} & {*header} else max((found[2] for found in candidates[:3]), key=len, default=[])
        has = textwrap.shorten(", ".join(header), 200)
        raise UserError(f"{name} has no single column {missing[0]!r} (its header has {has}); set {flags}")
    columns, width = [header.index(key) for key in keys], len(header)
    named = max(i for i, key in enumerate(header, 1) if key)  # a spreadsheet may add empty columns
    for place, cells in table_rows(itertools.chain(head[at + 1 :], lines), delimiter, width, name):
        if any(cells) and (len(cells) < named or any(cells[named:])):
            raise UserError(
                f"{name}, line {place}, has {len(cells)} cells where the header has {named}; mend the row, and put "
                "quotation marks round a text that holds the separator"
            )
        if len(cells) > 1 or width == 1:  # a blank line is a row only in a table of one column
            yield place, [cells[i] if i < len(cells) else "" for i in columns]


def split_line(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(_MAX_CELL)
    return [cell.strip() for cell in next(csv.reader([line[:_MAX_CELL]], delimiter=delimiter, skipinitialspace=True))]


def table_rows(lines: _Numbered, delimiter: str, width: int, name: str) -> Iterator[tuple[int, list[str]]]:
    """TSV and a lone column are often written without quoting. A row that can't be read with it shows that."""
    ahead: deque[tuple[int, str]] = deque()  # read for a row that turned out to be shorter
    may_be_raw, is_raw = delimiter == "\t" or width == 1, False

    def row_lines() -> Iterator[str]:
        yield from [line for _, line in ahead]
        for place, line in lines:
            ahead.append((place, line))
            yield line

    while ahead or next(row_lines(), None) is not None:
        (place, line), cells, taken = ahead[0], [], 1
        if not is_raw:
            reader = csv.reader(row_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                cells, taken = next(reader), reader.line_num
            except csv.Error as error:
                if not may_be_raw:
                    raise UserError(f"{name}, line {place}, has a stray quotation mark ({error}); double it") from None
            spans_rows = taken > 1 and all(x.count("\t") == width - 1 > 0 for _, x in itertools.islice(ahead, taken))
            is_raw = may_be_raw and '"' in line and (len(cells) != width or spans_rows)
        if is_raw or (width == 1 and len(cells) > 1):
            cells, taken = line.split("\t") if width > 1 else [line], 1
        for _ in range(taken):
            ahead.popleft()
        yield place, [cell.strip() for cell in cells]


# ---- The vocabulary --------------------------------------------------------------------------------------------------


def sample_lines(lines: _Texts) -> list[str]:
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
    steps = [normalizers.NFKC(), bert]  # so that full-width and half-width forms are their ordinary letters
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
    return m.parse_tokenizer(json.dumps(trained), "the trained vocabulary")


def _choose_alphabet(sample: list[str], normalizer: normalizers.Normalizer, room: int) -> list[str]:
    """The commonest characters, each with its ## form if it can stand inside a word.

    They cover 99.99% of the text where there is room, and rarer ones may fill a sixteenth of the vocabulary.
    """
    raw = np.zeros(0x110000, np.int64)
    for start in range(0, len(sample), 1024):
        text = unicodedata.normalize("NFKC", " ".join(sample[start : start + 1024]))
        raw += np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32), minlength=len(raw))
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


def _word_vocabulary(lines: _Texts, size: int) -> Tokenizer:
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


# ---- Lines to tokens -------------------------------------------------------------------------------------------------

_HANGUL = re.compile("[\uac00-\ud7af]")


class _Line(NamedTuple):
    ids: list[int]
    starts: list[bool]  # whether each token starts a word; empty without --whole_words
    text: str = ""


def tokenize(lines: _Texts, tokenizer: Tokenizer, whole_words: bool, counts: Counter[str]) -> Iterator[_Line | None]:
    """Tokenize in order. The tokenizer's own threads work on the next chunks while the caller builds rows."""
    encode = tokenizer.encode_batch if whole_words else tokenizer.encode_batch_fast
    unknown = m.unknown_id(tokenizer)

    def finish(chunk: list[str | None], future: Future[list[Any]]) -> Iterator[_Line | None]:
        encodings, with_unknown = iter(future.result()), []
        for text in chunk:
            if text is None:
                yield None
            elif ids := (encoding := next(encodings)).ids:
                with_unknown += [text] if unknown in ids else []
                yield _Line(ids, _word_starts(text, encoding, counts) if whole_words else [], text)
        texts = list(filter(None, chunk))
        counts["HTML entities"] += len(_ENTITY.findall(" ".join(texts)))
        counts.update(m.coverage(texts, tokenizer.encode_batch(with_unknown, add_special_tokens=False), tokenizer))

    with ThreadPoolExecutor(2) as pool:
        pending: deque[tuple[list[str | None], Future[list[Any]]]] = deque()
        for chunk in _chunks(_spaced(lines) if "ByteLevel" in str(tokenizer.pre_tokenizer) else lines):
            pending.append((chunk, pool.submit(encode, list(filter(None, chunk)), add_special_tokens=False)))
            if len(pending) > 2:
                yield from finish(*pending.popleft())
        while pending:
            yield from finish(*pending.popleft())
    _check_segmented(counts)


def _spaced(lines: _Texts) -> Iterator[str | None]:
    """In byte-level BPE a space is part of the next word. Without one, a line would run into the one before."""
    for before, line in itertools.pairwise(itertools.chain([None], lines)):
        yield f" {line}" if line and before and not isinstance(before, _Unended) else line


def _stream_lines(lines: _Texts, tokenizer: Tokenizer) -> Iterator[_Line | None]:
    """Each line with the end-of-line token. Blank lines have that too, and belong to the document that they end."""
    end, begun, ended = _end_of_line(tokenizer), False, False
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
            if ids := ids if isinstance(text, _Unended) else [*ids, end]:
                yield _Line(ids, [], text)


def _is_bytes(tokenizer: Tokenizer) -> bool:
    return tokenizer.token_to_id("<0xFF>") == 255 and tokenizer.get_vocab_size() == 256


def _end_of_line(tokenizer: Tokenizer) -> int:
    """A vocabulary that has none gains it."""
    if _is_bytes(tokenizer):
        return ord("\n")
    tokenizer.encode_special_tokens = True
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer.token_to_id("<eos>")


def _chunks(lines: _Texts) -> Iterator[list[str | None]]:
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
    if unspaced := len(m.UNSPACED.findall(text)):
        counts["unspaced characters"] += unspaced
        counts["unspaced words"] += sum(1 for word in text.split() if m.UNSPACED.search(word))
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

    def __init__(self, length: int, short_prob: float, special: m.SpecialIds, seed: str, between: int = 1) -> None:
        self._length, self._short_prob, self._special = length, short_prob, special
        self._between = between  # how many [SEP] part the two segments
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
        if self._lines and len(row.ids) < self._length - self._between:
            if self._between == 2:
                self._close(row)
            while self._lines and len(row.ids) < self._length - 1:
                self._take(row)
            self._close(row)
        return row

    def _take(self, row: _Line) -> None:
        """Move as much of the next line into the row as leaves room for a [SEP]."""
        ids, starts, _ = self._lines.popleft()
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
    """Sync and close a shard's file. Training checks its size and its two ends at once, and its hash as it goes."""
    with file:
        size = file.seek(0, os.SEEK_END)
        os.fsync(file.fileno())
    return {"file": Path(file.name).name, "bytes": size, "ends": m.ends_of(file.name), "sha256": m.sha256(file.name)}


def _documents(
    files: list[Path], title: str, tokenizer: Tokenizer, args: Settings, counts: Counter[str]
) -> Iterator[tuple[list[_Line], float]]:
    """Each document's lines, and a number from 0 to 1 that its text decides, wherever it stands and however spaced."""
    for is_large, run in itertools.groupby(files, lambda file: file == _PIPE or file.stat().st_size > 2**15):
        for group in [[file] for file in run] if is_large else [list(run)]:  # a small file's losses say little
            found = Counter[str]()
            texts = read_lines(group, args, title, found)
            lines = tokenize(texts, tokenizer, args.whole_words, found)
            lines = _stream_lines(texts, tokenizer) if args.stream else lines
            for document in _cut_into_documents(lines):
                text = "".join(word for line in document for word in line.text.split())
                digest = hashlib.blake2b(f"{args.seed} {text}".encode(errors="surrogateescape"), digest_size=8).digest()
                yield document, int.from_bytes(digest) / 2**64
            m.require_coverage(found, group[0] if len(group) == 1 else f"{group[0]} and others", args.allow_unknown)
            counts.update(found)


def _cut_into_documents(lines: Iterable[_Line | None]) -> Iterator[list[_Line]]:
    """A long one ends after a line that is picked by its hash, so that text added in front moves few of the cuts."""
    document, size = [], 0
    for line in itertools.chain(lines, [None]):
        if line:
            document.append(line)
            size += len(line.text) + 1
        chance = zlib.crc32(ascii(line.text).encode()) % _DOCUMENT if line and size > _DOCUMENT / 8 else math.inf
        if document and (not line or chance < 2 * len(line.text) or size > 2 * _DOCUMENT):
            yield document
            document, size = [], 0


def write_shards(
    folder: Path, files: dict[str, list[Path]], tokenizer: Tokenizer, args: Settings, fraction: float | None = None
) -> dict[str, Any]:
    """Write the tokenizer and both splits into `folder`, and return the manifest. Copies all fall on one side."""
    if args.stream:
        layout: dict[str, Any] = {"length": 1, "special_ids": {}, "end_of_line": _end_of_line(tokenizer)}
    else:
        special, between, length = m.special_ids(tokenizer), len(m.separator(tokenizer)), args.max_seq_length
        layout = {"length": length, "special_ids": special._asdict()}
        builders = {x: RowBuilder(length, args.short_seq_prob, special, f"{args.seed} {x}", between) for x in files}
    length, pad, unknown = layout["length"], layout["special_ids"].get("pad", 0), m.unknown_id(tokenizer)
    dtype = np.dtype("<u2" if m.vocab_size(tokenizer) <= 2**16 else "<u4")
    writers = {split: _ShardWriter(folder / split, length, dtype.str, pad, args.whole_words) for split in files}
    counts, held_out, lowest = Counter[str](), set(), 1.0
    share = 0 if files["valid"] else args.valid_fraction if fraction is None else fraction
    for source in ("valid", "train"):
        for document, place in _documents(files[source], source, tokenizer, args, counts):
            if source == "valid" and not args.stream:  # a stream keeps every line, as its published scores do
                held_out.add(place)
            elif place in held_out:
                counts["skipped copies of held-out documents"] += 1
                continue
            split, lowest = "valid" if place <= share else source, min(lowest, place)
            counts[f"{split} documents"] += 1
            counts[f"{split} tokens"] += sum(len(line.ids) for line in document)
            for line in document if args.stream else ():
                writers[split].add(line)
                counts[f"{split} unknown tokens"] += line.ids.count(unknown)  # type: ignore[arg-type]
            for row in () if args.stream else (row for line in [*document, None] for row in builders[split].add(line)):
                writers[split].add(row)
                counts["padding"] += length - len(row.ids)
                counts["mostly empty rows"] += 2 * len(row.ids) < length
                counts["rows of two segments"] += row.ids.index(special.sep) < len(row.ids) - 1
    for writer in writers.values():
        writer.close()

    # By chance, a small corpus may have all its documents on one side. From 20 on, it then holds out the lowest.
    lopsided = not counts["train documents"] or (not counts["valid documents"] and counts["train documents"] >= 20)
    if share and lopsided and _PIPE not in files["train"]:
        _remove_shards(folder, keep_tokenizer=False)
        return write_shards(folder, files, tokenizer, args, lowest if counts["train documents"] else 0)
    for split in filter(files.get, files):
        if not counts[f"{split} tokens"]:
            raise UserError(f"the input holds no text of its own; check --{'valid_' * (split == 'valid')}input")
        if args.stream and not isinstance(tokenizer.model, models.WordLevel):  # which leaves rare words out by design
            lost = {"unknown": counts[f"{split} unknown tokens"], "characters": counts[f"{split} tokens"]}
            m.require_coverage(lost, files[split][0], args.allow_unknown)
    m.write_text(folder / "tokenizer.json", tokenizer.to_str())
    manifest = {"format_version": m.FORMAT_VERSION, **layout, "dtype": dtype.name, "allow_unknown": args.allow_unknown}
    manifest |= {"tokenizer_sha256": m.sha256(folder / "tokenizer.json"), "counts": dict(sorted(counts.items()))}
    return manifest | {split: writer.shards for split, writer in writers.items()}


def _report(folder: Path, manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
    counts = Counter(manifest["counts"])
    rows = {split: sum(shard["rows"] for shard in manifest[split]) for split in ("train", "valid")}
    for name in filter(counts.get, counts):
        if name.startswith("skipped"):
            say(f"note: {name}: {counts[name]:,}")
    if not rows["valid"]:
        say("note: nothing is held out; for evaluation give --valid_input, or files with 20 or more documents")
    if "end_of_line" in manifest:
        for split, n in rows.items():
            say(f"{split}: {n:,} tokens, of which {counts[f'{split} unknown tokens'] / max(1, n):.2%} are unknown")
        return say(f"vocabulary: {m.vocab_size(tokenizer):,}")

    for split, n in rows.items():
        say(f"{split}: {counts[f'{split} documents']:,} documents, {counts[f'{split} tokens']:,} tokens, {n:,} rows")
    characters, total = counts["characters"], sum(rows.values())
    say(f"padding: {counts['padding'] / (total * manifest['length']):.1%} of all positions")
    per_token = characters / (counts["train tokens"] + counts["valid tokens"])
    say(f"vocabulary: {m.vocab_size(tokenizer):,} tokens, {per_token:.2f} characters per token")
    say(f"lost to [UNK]: {counts['unknown'] / characters:.3%} of characters")
    if counts["stripped"]:
        say(f"stripped of an accent or a tone mark: {counts['stripped'] / characters:.3%} of characters")
    row = np.load(folder / manifest["train"][0]["file"], mmap_mode="r")[0, :128]
    say("sample row: " + " ".join(tokenizer.id_to_token(int(i)) for i in row if i != manifest["special_ids"]["pad"]))
    if counts["mostly empty rows"] > total / 4:
        say(
            f"warning: {counts['mostly empty rows'] / total:.0%} of the rows are mostly padding, since a row holds one "
            "document; put blank lines only between whole documents, not round headings, or lower --max_seq_length"
        )
    if counts["rows of two segments"] < total / 10:
        say(
            f"warning: only {counts['rows of two segments'] / total:.0%} of the rows have a second segment, which "
            "SQuAD and sentence pairs rely on; it starts at a line break, so put each sentence on a line of its own"
        )
    if counts["HTML entities"] > characters / 10**5:
        say(f"warning: the text has {counts['HTML entities']:,} HTML entities, such as &amp;; use html.unescape on it")


# ---- The command -----------------------------------------------------------------------------------------------------


@m.users_files()
def _verify(folder: Path) -> None:
    manifest = m.read_json(folder / "manifest.json")
    m.check_format(manifest, folder / "manifest.json")
    hashes = {"tokenizer.json": manifest.get("tokenizer_sha256")} | {x["file"]: x["sha256"] for x in _entries(manifest)}
    names = tqdm(hashes, disable=None)
    if damaged := [name for name in names if not (folder / name).exists() or m.sha256(folder / name) != hashes[name]]:
        named = textwrap.shorten(", ".join(damaged), 500)
        raise UserError(f"{len(damaged):,} files in {folder} are missing or damaged: {named}; copy them again")
    say(f"all {len(hashes):,} files in {folder} match their manifest")


def _entries(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    shards = [*manifest.get("train", []), *manifest.get("valid", [])]
    return shards + [shard["words"] for shard in shards if "words" in shard]


def _shard_files(folder: Path) -> list[Path]:
    """The files that this script writes, the manifest first."""
    ours = r"manifest\.json|tokenizer\.json|(train|valid)-\d+(\.words)?\.npy"
    return sorted(file for file in folder.glob("*") if re.fullmatch(ours, file.name))


def _holds(folder: Path, settings: dict[str, Any], files: dict[str, list[Path]], vocabulary: bytes) -> bool:
    """Whether the folder's shards were made with these settings, and are all there."""
    manifest, sizes = m.read_json(folder / "manifest.json"), {f.name: f.stat().st_size for f in _shard_files(folder)}
    made_with = {"stream": False, "vocab": None} | manifest.get("settings", {})

    def stamp(file: Path) -> tuple[Any, ...]:
        table = ["table"] if re.search(r"(?i)\.[ct]sv\b", file.name) else []
        return (file.name, file.stat().st_size, file.stat().st_mtime_ns, *table) if file != _PIPE else ()

    stamps = [list(map(stamp, group)) for group in files.values()]  # by which earlier releases knew their input
    if made_with.get("input") == m.fingerprint([ascii(stamps).encode(), vocabulary]):
        made_with["input"] = settings["input"]
    whole = "tokenizer.json" in sizes and all(sizes.get(x["file"]) == x["bytes"] for x in _entries(manifest))
    return whole and made_with == settings


def _input_files(args: Settings) -> dict[str, list[Path]]:
    """The files of each split. One that both flags name is held out."""
    found, named = find_files(args.input, args.output), find_files(args.valid_input, args.output)
    valid = list(named) or [file for file, split in found.items() if split == "valid"]
    held_out = {file.resolve() for file in valid}
    train = [file for file, split in found.items() if split == "train" and file.resolve() not in held_out]
    if not train:
        raise UserError(f"--input {' '.join(args.input)} holds no text files besides held-out ones; check the path")
    if args.valid_input and not valid:
        raise UserError(f"--valid_input {' '.join(args.valid_input)} holds no text files; check the path")
    return {"train": train, "valid": valid}


@m.users_files()
def _settings(args: Settings, files: dict[str, list[Path]], vocabulary: bytes) -> dict[str, Any]:
    """All that decides the shards, so that a repeated command can tell that its work is done. A pipe is always new."""
    contents = [[os.urandom(8) if file == _PIPE else m.sha256(file) for file in group] for group in files.values()]
    content = m.fingerprint([ascii(contents).encode(), vocabulary])
    return m.recipe_of(args) | {"text_field": args.text_field or "text", "input": content}


def _new_tokenizer(files: list[Path], args: Settings) -> Tokenizer:
    if args.vocab == "words":
        lines = read_lines(files, args, "counting", Counter())
        return _word_vocabulary(lines, args.vocab_size or m.LIMITS["vocab_size"])
    if args.vocab == "bytes":
        return _byte_vocabulary()
    sample = sample_lines(read_lines(files, args, "sampling", Counter()))
    say(f"training the vocabulary on {sum(map(len, sample)):,} characters")
    return train_tokenizer(sample, args.vocab_size or 30522, not args.no_lower_case)


def _remove_shards(folder: Path, keep_tokenizer: bool) -> None:
    for file in _shard_files(folder):
        if not (keep_tokenizer and file.name == "tokenizer.json"):
            file.unlink()


@m.users_files()
def _move_in(staging: Path, output: Path) -> None:
    """Old shards go only once the new are complete. The manifest goes first and arrives last."""
    _remove_shards(output, keep_tokenizer=True)  # it may be the one that --tokenizer names
    for file in reversed(_shard_files(staging)):
        file.replace(output / file.name)
    staging.rmdir()


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = Settings(**m.read_flags(Settings, __doc__, argv))
    if args.verify:
        return _verify(args.verify)
    if args.num_process:
        os.environ["RAYON_NUM_THREADS"] = str(args.num_process)
    files = _input_files(args)
    tokenizer = m.load_tokenizer(args.tokenizer, args.no_lower_case, not args.stream) if args.tokenizer else None
    if tokenizer and _is_bytes(tokenizer):
        args = replace(args, tokenizer=None, vocab="bytes")
    if tokenizer and not tokenizer.encode("\U0002a6d6", add_special_tokens=False).ids and not args.allow_unknown:
        raise UserError(f"{args.tokenizer} drops characters that it lacks; give it an [UNK], or pass --allow_unknown")
    vocabulary = tokenizer.to_str().encode() if tokenizer else b""
    settings = _settings(args, files, vocabulary)
    output, staging, is_new = args.output, args.output / ".partial", not args.output.exists()
    with m.lock_folder(output):
        whole = (output / "manifest.json").exists()
        if whole and not args.overwrite and _holds(output, settings, files, vocabulary):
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
            m.write_json(staging / "manifest.json", manifest)
        except BaseException as error:
            shutil.rmtree(output if is_new else staging, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise UserError(f"could not write to {output} ({error}); make room, and run it again") from None
            raise
        _move_in(staging, output)
    _report(output, manifest, tokenizer)


if __name__ == "__main__":
    main()
