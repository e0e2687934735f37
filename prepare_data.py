"""Turns text into shards: rows of token ids, [CLS] A [SEP] B [SEP], that pretrain_electra.py maps into memory.

    python prepare_data.py --input corpus/ --output shards --vocab_size 30522
    python prepare_data.py --input openwebtext.tar.xz --output shards --tokenizer google/electra-small-discriminator
    python prepare_data.py --input reviews.csv --output shards --join_documents
    python prepare_data.py --input wiki.train.tokens --output stream --stream --vocab words
    python prepare_data.py --verify shards

Text files hold a sentence or paragraph a line, and a blank line between documents. JSON Lines, CSV, Parquet, Arrow and
WikiExtractor's files are read too, also in gzip, bzip2, xz, Zstandard or tar. All of it streams; no token is dropped.
"""

import bisect
import bz2
import codecs
import csv
import errno
import fnmatch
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
from contextlib import contextmanager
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
_MAX_CARD = 2**24  # bytes that are read of a data set's card
_MAX_NESTING = 8  # archives and compressed files inside one another
_PIECE = 2**14  # longer lines are cut at a space, since the tokenizer needs about 120 bytes per character
_CHUNK = 2**19  # characters handed to the tokenizer's threads at a time
_SAMPLE = 2**25  # most characters that a vocabulary is trained on
_DOCUMENT = 2**20  # characters; a longer document counts as several, so that holding one out stays a small share
_SHARD_TOKENS = 2**26


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is a flag. Those that aren't marked free decide the shards, and are kept in their manifest."""

    given: tuple[str, ...] = flag((), "not a flag, but the names of those on the command line", free=True)

    input: tuple[str, ...] = flag(
        (), "files, folders or globs; - for a pipe", free=True, action="extend", group="the text"
    )
    valid_input: tuple[str, ...] = flag(
        (), "held-out text, in place of --valid_fraction", free=True, action="extend", metavar="PATH"
    )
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
    join_documents: bool = flag(False, "fill a row with the next document, after a separator, in place of padding")
    split_sentences: bool = flag(False, "let a segment end with any sentence, and not only with a line")
    whole_words: bool = flag(False, "also store where words start, which --whole_word_mask needs")
    seed: int = flag(0, "decides the held-out documents and the rows' cuts", m.WHOLE)
    num_process: int | None = flag(None, "cores to use (default: all)", m.number(int, "[1, 1024]"), free=True)
    overwrite: bool = flag(False, "replace other shards in the output folder", free=True)
    verify: Path | None = flag(None, "only check these shards against their manifest", free=True, metavar="DIR")

    def __post_init__(self) -> None:
        verifies = self.verify and len(self.given) <= 1
        prepares = self.input and self.output and not self.verify
        if not (verifies or prepares):
            raise UserError("give --input and --output, or --verify alone (--help lists the flags)")
        has_other_vocabulary = self.tokenizer or (self.vocab == "bytes" and self.vocab_size)
        if self.vocab and (has_other_vocabulary or not self.stream):
            raise UserError(f"--vocab {self.vocab} makes a stream's vocabulary; give --stream, and no other vocabulary")
        if "-" in self.input and not self.tokenizer and self.vocab != "bytes":
            raise UserError("a pipe can be read only once, and training a vocabulary takes a pass; give --tokenizer")
        if self.tokenizer and self.vocab_size:
            raise UserError("--tokenizer takes a vocabulary and --vocab_size trains one; give only one of them")
        encoding = self.encoding or "utf-8"
        try:
            "".encode(encoding).decode(encoding)
        except LookupError:
            raise UserError(f"--encoding {encoding} is unknown; give a codec's name, such as cp1252") from None


# ---- Paths to files, each with its split -----------------------------------------------------------------------------
#
# A file's split is "train", "valid" or "test". It is "card" for a data set's README or licence, and "unlisted" for a
# file that the card leaves out. Only the first two are read, unless the user names the file.

_PIPE = Path("-")
_Files = dict[str, list[Path]]  # the files of "train" and of "valid"
_SKIPPED = {"test": "a test split", "card": "a card or a licence", "unlisted": "not among the files that a card lists"}
# The words for each split. Where a file belongs to several splits, the first one here counts.
_SPLIT_WORDS = {
    "test": "(dev)?test(ing|set|[ab])?|eval(uation)?",
    "valid": "val(id|idation)?|dev|holdout",
    "train": "train(ing)?",
}
_HAS_WORD = {split: re.compile(f"(?i)(?<![a-z])({words})(?![a-z])") for split, words in _SPLIT_WORDS.items()}
# A name that is more than a title with such a word in it: test/, test-00001, wiki.test.tokens, test_data.txt.
_AFTER_WORD = r"([-_ ]?(data|set|split))?([-_ ]?v?\d|\.|$)"
_IS_PLAINLY = {split: re.compile(rf"(?i)(^|\.)({words}){_AFTER_WORD}") for split, words in _SPLIT_WORDS.items()}
_RECORDS = re.compile(r"(?i)\.(jsonl?|ndjson|[ct]sv|parquet|arrow|feather)\b")
CARD = re.compile(r"(?i)(readme|licen[sc]e)(\..*)?|dataset_infos?\.json")


@m.users_files()
def find_files(paths: Sequence[str], output: Path) -> dict[Path, str]:
    """Expand folders, globs and comma lists, in an order that no locale changes, and give each file's split."""
    names = []
    for path in paths:
        names += [path] if os.path.exists(path) else path.split(",")
    found: dict[Path, tuple[Path, str]] = {}  # by real path, so that no file counts twice
    for name in filter(None, names):
        for file, split in _expand(name, output.resolve()).items():
            real_path = file.resolve()
            if real_path not in found or found[real_path][1] in _SKIPPED:
                found[real_path] = (file, split)
    return dict(found.values())


def _expand(name: str, output: Path) -> dict[Path, str]:
    """Give the files that one path or glob stands for, each with its split. A name that exists is no glob."""
    path = Path(name)
    if path == _PIPE or path.is_file():
        return {path: "train"}
    base, matches = (path, [path]) if path.exists() else _match_glob(name, output)
    walked = (file for match in matches for file in _walk(match, output))
    files = list(dict.fromkeys(walked))  # ** matches both a folder and its files
    splits = _splits_by_name(files, base)
    splits |= _splits_by_card(splits)

    # A path such as set/test or set/test-* names its files as much as a list of them would.
    below_base = os.path.relpath(os.path.expanduser(name), base)
    spelt = _split_in(f"{base.name}/{below_base}")
    if spelt and set(splits.values()) <= {spelt, "card"}:
        return splits | {file: "train" for file in files if splits[file] == spelt}
    return splits


def _match_glob(name: str, output: Path) -> tuple[Path, list[Path]]:
    """Give the folder in which a glob starts, and its matches outside the output folder."""
    pattern = os.path.expanduser(name)
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))
    kept = [match for match in matches if not match.resolve().is_relative_to(output)]
    if not kept:
        raise UserError(f"{name} does not exist and matches no file; check the path")
    literal = itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts)
    return Path(*literal), kept


def _walk(path: Path, output: Path) -> Iterator[Path]:
    """Give the files at or below a path, but for hidden ones and the output folder."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{path} is a pipe, a device or a broken link; to read a pipe, give --input - and --tokenizer")
    elif path.resolve() == output:
        raise UserError(f"{path} is both input and output; give --output a folder of its own")
    elif (path / "state.json").exists() and any(path.glob("*.arrow")):  # from the datasets library's save_to_disk
        for entry in m.read_json(path / "state.json").get("_data_files", []):
            yield path / entry["filename"]
    else:
        for child in sorted(path.iterdir()):
            if child.name.startswith("."):
                say(f"note: skipping the hidden {child}")
            elif child.resolve() != output and child.name != "dataset_dict.json":
                yield from _walk(child, output)


def _split_in(text: str) -> str | None:
    """Give the split that any word of the text stands for."""
    return next((split for split, word in _HAS_WORD.items() if word.search(text)), None)


def _plain_split(path: Path) -> str | None:
    """Give the split that a path names beyond doubt. Test_cricket.txt may be a document, and names none."""
    for part in path.parts:
        for split, name in _IS_PLAINLY.items():
            if name.search(part):
                return split
    return _split_in(path.name) if _RECORDS.search(path.name) else None


def _splits_by_name(files: list[Path], base: Path) -> dict[Path, str]:
    """Tell each file's split by its path below `base`."""
    splits = {file: "card" if CARD.fullmatch(file.name) else "train" for file in files}
    certain = {}
    doubtful = {}
    for file in _of_split(splits, "train"):
        path = file.relative_to(base)
        word = _split_in(str(path))
        if not word:
            continue
        plain = _plain_split(path)
        if plain:
            certain[file] = plain
        else:
            doubtful[file] = word

    has_training_split = "train" in (certain | doubtful).values()
    if not has_training_split and "test" not in certain.values():  # so this is no data set
        return splits
    splits |= certain
    if has_training_split:
        # To skip a document costs little, but one with "dev" in its title must not become all of the held-out text.
        is_mostly_named = len(certain) + len(doubtful) >= len(files) / 2
        splits |= {file: split for file, split in doubtful.items() if split == "test" or is_mostly_named}
    for file in files:
        if file.name.lower().startswith(("readme", "license", "licence")):  # such as LICENSE-MIT
            splits[file] = "card"
    return splits


def _splits_by_card(guessed: dict[Path, str]) -> dict[Path, str]:
    """Give the splits of the files that lie in a folder whose card lists its data, as a card on the hub does."""
    files = {os.path.abspath(file): file for file, split in guessed.items() if split != "card"}
    folders = {Path(folder) for folder in set(map(os.path.dirname, files))}
    folders.update(*(folder.parents for folder in list(folders)))
    splits: dict[Path, str] = {}
    for folder in sorted(folders):  # an inner card comes later, and has the last word
        patterns = _read_card(folder / "README.md")
        if not patterns:
            continue
        prefix = os.path.join(folder, "")
        inside = {path.removeprefix(prefix): file for path, file in files.items() if path.startswith(prefix)}
        listed: dict[Path, str] = {}
        for wanted in (*_SPLIT_WORDS, None):
            for path in _matching(inside, patterns.get(wanted, [])):
                listed.setdefault(inside[path], wanted or guessed[inside[path]])
        if listed:  # or else the files have been moved, and the card says nothing of them
            splits |= dict.fromkeys(inside.values(), "unlisted") | listed
    return splits


def _matching(paths: Iterable[str], patterns: list[str]) -> Iterator[str]:
    """Give the paths that match a card's globs, in which only ** reaches into further folders."""
    for pattern in patterns:
        for path in fnmatch.filter(paths, pattern.replace("**/", "*")):
            if "**" in pattern or path.count("/") == pattern.count("/"):
                yield path


def _read_card(card: Path) -> dict[str | None, list[str]]:
    """Give the globs that a card lists for each split. Those that it gives no split come under None."""
    if not card.is_file() or not os.access(card, os.R_OK):
        return {}
    with open(card, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_CARD)
    if not _lists_files(text):
        return {}
    patterns: dict[str | None, list[str]] = {}
    try:
        from huggingface_hub import RepoCard  # which comes with tokenizers

        for config in RepoCard(text).data.get("configs") or []:
            for entry in _as_list(config.get("data_files", "**")):
                split = None
                if isinstance(entry, dict):
                    split = _split_in(str(entry["split"])) or "train"
                    entry = entry["path"]
                paths = [os.path.join(config.get("data_dir", ""), path) for path in _as_list(entry)]
                patterns.setdefault(split, []).extend(map(os.path.normpath, paths))
    except Exception as error:  # the YAML parser raises kinds of its own
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise UserError(f"can't read the splits that {card} lists ({reason}); mend it, or name the files") from None
    return patterns


def _lists_files(card: str) -> bool:
    """Tell whether a card starts with a block of YAML that has the key data_files."""
    text = card.lstrip()
    return text.startswith("---") and "data_files" in text.partition("\n---")[0]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _input_files(found: dict[Path, str], args: Settings) -> _Files:
    """Choose the files to train on and those to hold out. One that both flags name is held out."""
    valid = _held_out_files(args) if args.valid_input else _of_split(found, "valid")
    held_out = {file.resolve() for file in valid}
    others = {file: split for file, split in found.items() if file.resolve() not in held_out}
    for split, reason in _SKIPPED.items():
        skipped = _of_split(others, split)
        if skipped:
            more = f" and {len(skipped) - 1:,} more" if skipped[1:] else ""
            say(f"note: skipping {skipped[0]}{more}, as {reason}; --input takes such a file if you name it")
    train = _of_split(others, "train")
    if not train:
        raise UserError(
            f"--input {' '.join(args.input)} holds no text files besides held-out and skipped ones; "
            "check the path, or name the files to train on"
        )
    return {"train": train, "valid": valid}


def _held_out_files(args: Settings) -> list[Path]:
    """Give the files of --valid_input. Of a whole data set, that is its validation split."""
    files: dict[Path, Path] = {}  # by real path
    for path in args.valid_input:
        found = find_files([path], args.output)
        is_data_set = {"train", "valid"} <= set(found.values())
        wanted = ["valid"] if is_data_set else _SPLIT_WORDS
        for file in _of_split(found, *wanted):
            files.setdefault(file.resolve(), file)
    if not files:
        raise UserError(f"--valid_input {' '.join(args.valid_input)} holds no text files; check the path")
    return list(files.values())


def _of_split(found: dict[Path, str], *splits: str) -> list[Path]:
    return [file for file, split in found.items() if split in splits]


def _refuse_unquoted_glob(args: Settings, files: _Files) -> None:
    """Refuse a test split or a card that only the shell may have named, as it does for set/* or set/*.csv."""
    words = list(args.input)
    is_in_order = words in (sorted(words), sorted(words, key=str.casefold))
    if len(words) < 2 or not is_in_order:
        return
    folder = os.path.dirname(os.path.commonprefix(words))
    depth = len(Path(words[0]).parts) - len(Path(folder).parts)
    pattern = os.path.join(glob.escape(folder), *["*"] * depth)
    suffixes = {Path(word).suffix for word in words}
    if len(suffixes) == 1:
        pattern += suffixes.pop()
    if set(glob.glob(pattern)) != set(words):
        return
    splits = find_files([pattern], args.output)
    for file in files["train"]:
        if splits.get(file) in ("test", "card"):
            raise UserError(
                f"--input is all of {pattern}, and so has {file}, {_SKIPPED[splits[file]]}. To leave such files out, "
                f"put the glob in quotes, as '{pattern}'; to train on them, join the names with commas"
            )


# ---- Files to lines --------------------------------------------------------------------------------------------------

_Numbered = Iterator[tuple[int, str]]  # lines, each with its number
_Texts = Iterable[str | None]  # lines, with None wherever a document ends
# The suffixes that promise each packed form. Only a file's first bytes decide how it is read.
_SUFFIXES = {
    "gzip": ".gz .tgz",
    "bzip2": ".bz2 .tbz2",
    "xz": ".xz .txz",
    "Zstandard": ".zst .zstd",
    "tar": ".tar",
    "Parquet": ".parquet",
    "Arrow": ".arrow .feather",
    "zip": ".zip",
    "PDF": ".pdf",
}
_PROMISED = {suffix: form for form in _SUFFIXES for suffix in _SUFFIXES[form].split()}
_DECOMPRESS: dict[str, Callable[..., Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_DAMAGE = (EOFError, OSError, UnicodeError, RecursionError, zlib.error, lzma.LZMAError, tarfile.TarError)
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_LONE_BRACKET = r"\[\s*$"  # the first line of an indented list
_FIRST_KEY = r'\[?\s*\{\s*"[^"]*"\s*:'  # of a record, which may open a list
JSON_START = re.compile(rf"\s*({_LONE_BRACKET}|{_FIRST_KEY})")
_HEADER = re.compile(r'(?i)"?[a-z_][\w.]*"?([,;\t]"?[a-z_][\w.]*"?)+\s*')  # names with no spaces between them
_OPENWEBTEXT = re.compile(r"\d+-[0-9a-f]{32}\.txt$")  # such a file has blank lines between its paragraphs
_ENTITY = re.compile("&(amp|lt|gt|quot);")
_UNDECODABLE = "\udcff"  # stands in for bad bytes, so that the error can name their line
codecs.register_error("nanoelectra", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]


class _Unended(str):
    """A stream adds no end of line after this text: a piece of a long line, raw bytes, or a file's empty end."""


def read_lines(
    files: list[Path], args: Settings, title: str, counts: Counter[str], held_out: bool = False
) -> Iterator[str | None]:
    """Give every line of text in the files, and None wherever a document ends. What is skipped goes into `counts`."""
    sizes = [0 if file == _PIPE else file.stat().st_size for file in files]
    done = 0
    with tqdm(desc=title, total=sum(sizes), unit="B", unit_scale=True, disable=None) as bar:
        for file, size in zip(files, sizes, strict=True):
            unwanted = set() if held_out else _unwanted_splits(file)
            reader = _Reader(args, counts, unwanted)
            with m.users_files(), open(0 if file == _PIPE else file, "rb") as stream:
                lines = reader.unpack(stream, str(file), file.name.lower(), depth=0)
                for count, line in enumerate(lines):
                    if count % 256 == 0 and size and not stream.closed:
                        bar.update(done + stream.tell() - bar.n)
                    yield line
            done += size
            bar.update(done - bar.n)


def _unwanted_splits(archive: Path) -> set[str]:
    """Give the splits that are not for training, but for one that is all of an archive such as test.tar.gz."""
    unwanted = {"valid", "test"}
    if _HAS_WORD["train"].search(archive.name):
        return unwanted
    return unwanted - {_split_in(archive.name)}


def file_lines(path: Path) -> _Numbered:
    """Give the whole lines of one text file or pipe, compressed or not, with their numbers."""
    name = str(path)
    with m.users_files(), open(path, "rb") as raw, _reporting_damage(name):
        form = m.packed_form(raw.peek())
        if form == "zip" or raw.peek().startswith(b"\xd0\xcf\x11\xe0"):
            raise UserError(f"{name} is a workbook or a zip file; save the table as CSV, or unpack it")
        if form and form not in _DECOMPRESS:
            raise UserError(f"{name} is a {form} file; unpack it, or save it as text")
        stream = _DECOMPRESS[form](raw) if form else raw
        yield from whole_lines(numbered_lines(stream, name), name)


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    """Turn an error of decompressing or decoding into a message about the file."""
    try:
        yield
    except _DAMAGE as error:
        raise UserError(f"{name} is cut short or damaged ({error}); fetch it again, or check its encoding") from None


class _Reader:
    """Turns a stream into lines. Its methods take the file's `name` for their messages."""

    def __init__(self, args: Settings, counts: Counter[str], unwanted: set[str]) -> None:
        self.args = args
        self.counts = counts
        self.unwanted = unwanted  # the splits to skip in an archive
        self.field = args.text_field or "text"
        self.wants_bytes = args.vocab == "bytes"

    def unpack(self, source: Any, name: str, inner: str, depth: int) -> Iterator[str | None]:
        """Read a file of any form. `inner` is its name less the suffixes of the compression that is undone."""
        if depth > _MAX_NESTING:
            raise UserError(f"{name} is packed more than {_MAX_NESTING} levels deep; unpack it first")
        suffix = os.path.splitext(inner)[1]
        with _reporting_damage(name):
            stream = io.BufferedReader(source, 2**16)
            form = _readable_form(stream.peek(), name, suffix)
            if form is None and self.is_raw(stream, suffix):
                yield from _raw_pieces(stream)
            elif form is None:
                lines = numbered_lines(stream, name, self.args.encoding)
                yield from self.text(lines, name, suffix)
            elif form == "tar":
                yield from self.tar(stream, name, depth + 1)
            elif form in ("Parquet", "Arrow"):
                on_disk = depth == 0 and stream.seekable()
                yield from self.columns(stream, name, form, on_disk)
            else:
                with _decompressed(stream, name, form) as plain:
                    yield from self.unpack(plain, name, _name_inside(inner), depth + 1)

    def is_raw(self, stream: Any, suffix: str) -> bool:
        """Tell whether to take a file's bytes as they are. Bits per byte are of a plain file with nothing stripped."""
        if not self.wants_bytes or self.args.text_field or suffix in _JSON + _TABLES:
            return False
        start = stream.peek().decode("utf-8-sig", "ignore")
        return not JSON_START.match(start)

    def tar(self, stream: IO[bytes], name: str, depth: int) -> Iterator[str | None]:
        """Read an archive's files, but for a data set's card and held-out splits."""
        named = []  # the members with a split's word in their path
        for path, file in _tar_members(stream, self.counts):
            split = None
            if _split_in(str(path)):
                named.append(path)
                split = _plain_split(path)
            if CARD.fullmatch(path.name):
                card = file.read(_MAX_CARD).decode("utf-8-sig", "replace")
                if self.unwanted and _lists_files(card):
                    raise UserError(f"{name} has a card that lists its splits; unpack it, and give the folder")
                self.counts["skipped cards and licences in archives"] += 1
            elif split in self.unwanted:
                self.counts["skipped files of test and validation splits in archives"] += 1
            else:
                yield from self.unpack(file, f"{name}:{path}", path.name.lower(), depth)

        # An archive is read in one pass, so only now is it clear what a name such as imdb_test.txt meant.
        for path, split in _splits_by_name(named, Path()).items():
            if split == "test" and split in self.unwanted and not _plain_split(path):
                raise UserError(f"{name} has a test split, {path}; unpack it, and give the folder")

    def columns(self, stream: Any, name: str, form: str, on_disk: bool) -> Iterator[str | None]:
        """Read Parquet or Arrow, a batch of rows at a time."""
        with m.using_pyarrow(name) as arrow:
            if stream.peek().startswith(b"\xff"):
                records = _arrow_records(arrow.ipc.open_stream(stream))
            elif not on_disk:
                raise UserError(f"{name} is a {form} file, which is read from its end; unpack it and give its path")
            elif form == "Arrow":
                file = arrow.ipc.open_file(stream)
                records = _arrow_records(map(file.get_batch, range(file.num_record_batches)))
            else:
                records = m.parquet_records("/dev/stdin" if name == "-" else name, [self.field])
            for row, record in enumerate(records, 1):
                yield from self.record(record, f"{name}, row {row},")

    def text(self, lines: _Numbered, name: str, suffix: str) -> Iterator[str | None]:
        """Read a text file as JSON, as a table or as plain text, whichever its suffix and first lines show."""
        lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
        head = list(itertools.islice(lines, 3))
        if not head:
            self.counts["skipped empty files"] += 1
            return
        lines = itertools.chain(head, lines)
        first_place, first = head[0]
        if suffix in _JSON or JSON_START.match(first):
            for where, record in json_records(lines, name, first):
                yield from self.record(record, f"{name}, {where},")
        elif suffix in _TABLES or self.args.text_field or _has_header(head, name):
            rows = read_table(whole_lines(lines, name), name, [self.field], "--text_field")
            for place, [cell] in rows:
                yield from self.record(cell, f"{name}, line {place},")
        else:
            if self.args.stream:  # in which each None is a blank line, and has its token
                yield from itertools.repeat(None, first_place - 1)
            is_wiki = first.lstrip().startswith("<doc ")
            yield from _plain_lines((line for _, line in lines), name, is_wiki)
            yield _Unended() if self.args.stream else None

    def record(self, record: Any, where: str) -> Iterator[str | None]:
        """Read one document, from a string or from an object that has one."""
        text = _text_of(record, self.field, where)
        counts_lines = self.args.stream and not self.wants_bytes
        if not text or text.isspace():
            self.counts["skipped empty records"] += int(not self.args.stream)
            if counts_lines:  # a stream keeps its blank lines
                yield None
            return
        if self.wants_bytes:
            for start in range(0, len(text), _PIECE):
                yield _Unended(text[start : start + _PIECE])
        else:
            file = io.StringIO(text, newline=None)
            yield from filter(None, _pieces(_line_parts(file)))
        is_a_line = counts_lines and "\n" not in text.strip()  # as WikiText's records are
        yield _Unended() if is_a_line else None


def _readable_form(start: bytes, name: str, suffix: str) -> str | None:
    """Give the packed form of a file with these first bytes, or None for text."""
    form = m.packed_form(start)
    if form is None and suffix in _PROMISED:
        raise UserError(
            f"{name} is not the {_PROMISED[suffix]} file that its name says: it starts {start[:40]!r}; replace it"
        )
    if form in ("zip", "PDF"):
        raise UserError(f"{name} is a {form} file; unpack it, or convert it to text or JSON Lines")
    return form


@contextmanager
def _decompressed(stream: Any, name: str, form: str) -> Iterator[Any]:
    if form == "Zstandard":
        with m.using_pyarrow(name) as arrow:
            yield arrow.input_stream(stream, "zstd")
    else:
        yield _DECOMPRESS[form](stream)


def _name_inside(name: str) -> str:
    """Give the name of what a compressed file holds: a.txt for a.txt.gz, and a.tar for a.tgz."""
    stem, suffix = os.path.splitext(name)
    if suffix not in _PROMISED:
        return name
    return f"{stem}.tar" if suffix.startswith(".t") else stem


class _BoundedHeader(tarfile.TarInfo):
    """Refuses an enormous header, which tarfile would read whole."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type in b"xXgLK" and self.size > _MAX_TAR_HEADER:
            raise tarfile.ReadError(f"it has a header of over {_MAX_TAR_HEADER:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar_members(stream: IO[bytes], counts: Counter[str]) -> Iterator[tuple[Path, Any]]:
    """Give the path and the stream of each file in an archive that is not hidden."""
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_BoundedHeader) as archive:
        archive.fileobj.seekable = lambda: False  # type: ignore[attr-defined]  # which its members ask, and it lacks
        is_empty = archive.offset == 0
        counts["skipped empty archives"] += int(is_empty)
        while not is_empty:
            member = archive.next()
            if member is None:
                break
            archive.members.clear()  # type: ignore[attr-defined]  # or the archive remembers millions of them
            path = Path(member.name.lstrip("/"))
            is_hidden = any(part.startswith(".") and part != ".." for part in path.parts)
            if member.isfile() and not is_hidden:
                yield path, archive.extractfile(member)
            elif not member.isdir():
                counts["skipped links and hidden files in archives"] += 1

        # tarfile takes a cut or damaged header for the end. A real end is blocks of zeros and nothing else.
        rest = archive.fileobj.read(2**20)
        is_all_zeros = is_empty and len(rest) == 2**20  # as a file is whose download never began
        if not rest or rest.strip(b"\0") or is_all_zeros:
            raise tarfile.ReadError("the archive has no proper end")


def _arrow_records(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), 256):
            yield from batch[start : start + 256].to_pylist()


def _text_of(record: Any, field: str, where: str) -> str:
    """Give a record's text, which is empty for a null."""
    text = record.get(field, 0) if isinstance(record, dict) else record
    if text is None or text != text:  # pandas writes NaN for null
        return ""
    if not isinstance(text, str):
        has = f"its fields are {', '.join(record)}" if isinstance(record, dict) else "it is not a JSON object"
        raise UserError(f"{where} has no string in the field {field!r} ({has}); mend it, or set --text_field")
    return m.whole_characters(text)


def _has_header(head: list[tuple[int, str]], name: str) -> bool:
    """Tell a table by its first lines. It may lack its suffix: in a pipe, or as a spreadsheet's "Unicode Text"."""
    if _OPENWEBTEXT.search(name):
        return False
    for i, (_, line) in enumerate(head):
        cells = [cell.strip('" \n').casefold() for cell in re.split("[,;\t]", line)]
        are_names = len(cells) > 1 and max(map(len, cells)) < 20
        if are_names and "text" in cells:
            return True
        if i == 0 and (cells == ["text"] or _HEADER.fullmatch(line)):
            return True
    return False


def _raw_pieces(stream: Any) -> Iterator[str]:
    """Give a file's bytes as text that encodes back to the same bytes."""
    file = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="\n")
    yield from map(_Unended, _line_parts(file))
    yield _Unended()


def _line_parts(file: IO[str]) -> Iterator[str]:
    """Give a file's lines. A long line comes in parts, of which only the last ends in a newline."""
    return iter(lambda: file.readline(_PIECE), "")


def numbered_lines(stream: Any, name: str, encoding: str | None = None) -> _Numbered:
    """Decode a stream into lines with their numbers. A long line comes in parts."""
    encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
    place = 1
    with io.TextIOWrapper(stream, encoding, errors="nanoelectra") as file:
        while line := file.readline(_PIECE):
            if _UNDECODABLE in line or (place == 1 and "\0" in line):
                raise UserError(
                    f"{name}, line {place}, is not {encoding} text. If it is a binary file, leave it out; else save it "
                    "as UTF-8, or give prepare_data.py its encoding, as in --encoding cp1252"
                )
            yield place, line.removeprefix("\ufeff")
            if line.endswith("\n"):
                place += 1


def _plain_lines(parts: Iterable[str], name: str, is_wiki: bool) -> Iterator[str | None]:
    """Give the lines of plain text, in which a blank line ends a document, or of WikiExtractor's <doc> elements."""
    blanks_end_documents = not (is_wiki or _OPENWEBTEXT.search(name))
    for line in _pieces(parts):
        if not line:
            if blanks_end_documents:
                yield None
        elif not is_wiki:
            yield line
        elif re.fullmatch(r"<doc .*>|</doc>", line):
            yield None
        else:
            yield _ENTITY.sub(lambda entity: html.unescape(entity[0]), line)


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Turn parts of lines into stripped lines. A long line comes in pieces that are cut between words."""
    held = ""  # a piece waits until it is clear whether its line has more
    rest = ""  # what followed that piece's cut
    is_continued = False
    for part in parts:
        text = rest + part if is_continued else part.lstrip()
        if held and text.strip():
            yield _Unended(held)
            held = ""
        if part.endswith("\n") or len(part) < _PIECE - 1:
            if held or not is_continued or text.strip():
                yield held or text.rstrip()
            held = rest = ""
            is_continued = False
        else:
            cut = _place_to_cut(text)
            if text[:cut].strip():
                held = text[:cut]
            rest = text[cut:]
            is_continued = True
    if held:
        yield _Unended(held) if rest.strip() else held
    if rest.strip():
        yield rest.rstrip()


def _place_to_cut(text: str) -> int:
    """Find a place near the end: before a space, or else after a full stop or a comma."""
    places = [text.rfind(space) for space in " \t"]
    places += [text.rfind(mark) + 1 for mark in "。，、.,"]
    earliest = max(0, len(text) - _PIECE)
    return next((place for place in places if place > earliest), len(text))


def whole_lines(parts: _Numbered, name: str) -> _Numbered:
    """Join the parts that have the same line number."""
    for place, group in itertools.groupby(parts, lambda part: part[0]):
        with io.StringIO() as text:
            for _, part in group:
                text.write(part)
                if text.tell() > _MAX_RECORD:
                    raise UserError(f"{name}, line {place}, has a record of over {_MAX_RECORD:,} characters; split it")
            line = text.getvalue()
        yield place, line


def json_records(parts: _Numbered, name: str, first_line: str) -> Iterator[tuple[str, Any]]:
    """Give the record on each line, or the items of one list. Each comes with its place, as "line 3" or "record 3"."""
    if first_line.strip() == "{":
        raise UserError(f"{name} is one indented JSON object; write a list of records, or one record on each line")
    is_list = first_line.lstrip().startswith("[")
    if is_list:  # which is parsed whole
        parts = ((1, part) for _, part in parts)
    for place, text in whole_lines(parts, name):
        values = m.json_values(text, f"{name}, line {place},")
        if not is_list:
            for value in values:
                yield f"line {place}", value
            continue
        items, *others = values
        if others:
            raise UserError(f"{name} goes on after its JSON list; write one list, or one object on each line")
        for number, record in enumerate(items, 1):
            yield f"record {number}", record


class Header(NamedTuple):
    at: int  # how many lines come before it
    delimiter: str
    names: list[str]  # stripped, in lower case


def find_header(head: list[tuple[int, str]], wanted: Iterable[str]) -> Header:
    """Find the first of these lines in which a comma, a tab or a semicolon sets the most wanted names apart."""
    keys = {name.strip().casefold() for name in wanted}
    candidates = []
    for at, (_, line) in enumerate(head):
        for delimiter in ",\t;":
            candidates.append(Header(at, delimiter, split_line(line.casefold(), delimiter)))
    matching = [header for header in candidates if keys.intersection(header.names)]
    if matching:
        return max(matching, key=lambda header: len(keys.intersection(header.names)))
    first_line = candidates[:3] or [Header(0, ",", [])]
    return max(first_line, key=lambda header: len(header.names))


def read_table(lines: _Numbered, name: str, wanted: Sequence[str], flags: str) -> Iterator[tuple[int, list[str]]]:
    """Give each row's line and wanted cells, from CSV or TSV. `flags` are those with which a user names the columns."""
    head = list(itertools.islice(lines, 20))
    header = find_header(head, wanted)
    columns = []
    for column in wanted:
        key = column.strip().casefold()
        if header.names.count(key) != 1:
            has = textwrap.shorten(", ".join(header.names), 200)
            raise UserError(f"{name} has no single column {column!r} (its header has {has}); set {flags}")
        columns.append(header.names.index(key))

    width = len(header.names)
    named = max(i for i, key in enumerate(header.names, 1) if key)  # a spreadsheet may add empty columns
    body = itertools.chain(head[header.at + 1 :], lines)
    for place, cells in table_rows(body, header.delimiter, width, name):
        is_ragged = len(cells) < named or any(cells[named:])
        if is_ragged and any(cells):
            raise UserError(
                f"{name}, line {place}, has {len(cells)} cells where the header has {named}; mend the row, and put "
                "quotation marks round a text that holds the separator"
            )
        if len(cells) > 1 or width == 1:  # a blank line is a row only in a table of one column
            yield place, [cells[i] if i < len(cells) else "" for i in columns]


def split_line(line: str, delimiter: str) -> list[str]:
    """Cut one line of a table into stripped cells."""
    csv.field_size_limit(_MAX_CELL)
    reader = csv.reader([line[:_MAX_CELL]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def table_rows(lines: _Numbered, delimiter: str, width: int, name: str) -> Iterator[tuple[int, list[str]]]:
    """Give each row's line and cells.

    TSV and a lone column are often written raw, without quoting. A row that can't be read with quoting shows that.
    """
    ahead: deque[tuple[int, str]] = deque()  # lines that are read, and that no row has taken yet
    may_be_raw = delimiter == "\t" or width == 1
    is_raw = False

    def row_lines() -> Iterator[str]:
        yield from [line for _, line in ahead]
        for place, line in lines:
            ahead.append((place, line))
            yield line

    while ahead or next(row_lines(), None) is not None:
        place, line = ahead[0]
        cells: list[str] = []
        taken = 1
        if not is_raw:
            reader = csv.reader(row_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
                taken = reader.line_num
            except csv.Error as error:
                if not may_be_raw:
                    raise UserError(f"{name}, line {place}, has a stray quotation mark ({error}); double it") from None
            if may_be_raw and '"' in line:
                tabs = {text.count("\t") for _, text in itertools.islice(ahead, taken)}
                swallowed_rows = taken > 1 and width > 1 and tabs == {width - 1}
                is_raw = swallowed_rows or len(cells) != width
        if is_raw or (width == 1 and len(cells) > 1):
            cells = line.split("\t") if width > 1 else [line]
            taken = 1
        for _ in range(taken):
            ahead.popleft()
        yield place, [cell.strip() for cell in cells]


# ---- The vocabulary --------------------------------------------------------------------------------------------------


def sample_lines(lines: _Texts) -> list[str]:
    """Keep the distinct lines with the lowest hashes: a bounded sample of all files, blind to order and repeats."""
    sample: dict[str, int] = {}
    size = 0
    limit = 2**32
    for line in filter(None, lines):
        key = zlib.crc32(line.encode())
        if key >= limit or line in sample:
            continue
        sample[line] = key
        size += len(line) + 32  # short lines cost memory too
        while size > _SAMPLE:
            limit = limit * 3 // 4
            sample = {line: key for line, key in sample.items() if key < limit}
            size = sum(len(line) + 32 for line in sample)
    return sorted(sample)


def train_tokenizer(sample: list[str], size: int, lower_case: bool) -> Tokenizer:
    """Train WordPiece as in BERT, but accents and other marks stay, and an unseen character costs only itself."""
    normalizer = _normalizer(sample, lower_case)
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    entries = _choose_alphabet(sample, normalizer, room=size - len(specials))
    alphabet = [entry for entry in entries if len(entry) == 1]
    # WordPiece gives up on a whole word if it is over 100 characters long or holds an unknown one, so cut there.
    known = "".join(f"\\x{{{ord(character):x}}}" for character in alphabet)
    cut = pre_tokenizers.Split(Regex(f"[^{known}]|\\G[{known}]{{100}}"), "isolated")

    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), cut])
    tokenizer.decoder = decoders.WordPiece()
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=specials + entries,  # fixing the alphabet's ids first makes the trainer break ties alike
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    trained = json.loads(tokenizer.to_str())
    trained["added_tokens"] = []  # the alphabet is not special
    return m.parse_tokenizer(json.dumps(trained), "the trained vocabulary")


def _normalizer(sample: list[str], lower_case: bool) -> normalizers.Normalizer:
    steps = [
        normalizers.NFKC(),  # so that full-width and half-width forms are their ordinary letters
        normalizers.BertNormalizer(strip_accents=False, lowercase=lower_case),
    ]
    if lower_case and any("İ" in line or "\u0307" in line for line in sample):
        steps.append(normalizers.Replace("i\u0307", "i"))  # İ is lowered to an i with a second dot
    return normalizers.Sequence(steps)


def _count_characters(sample: list[str], normalizer: normalizers.Normalizer) -> Counter[str]:
    """Count the characters of the normalised text. The normaliser is slow, so it sees each character only once."""
    by_point = np.zeros(0x110000, np.int64)
    for start in range(0, len(sample), 1024):
        text = " ".join(sample[start : start + 1024])
        encoded = unicodedata.normalize("NFKC", text).encode("utf-32-le")
        by_point += np.bincount(np.frombuffer(encoded, np.uint32), minlength=len(by_point))
    counts: Counter[str] = Counter()
    for point in np.flatnonzero(by_point):
        normalised = normalizer.normalize_str(chr(point))
        for character in "".join(normalised.split()):
            counts[character] += int(by_point[point])
    return counts


def _choose_alphabet(sample: list[str], normalizer: normalizers.Normalizer, room: int) -> list[str]:
    """Choose the commonest characters, each with its ## form if it can stand inside a word.

    They cover 99.99% of the text where there is room, and rarer ones may fill a sixteenth of the vocabulary.
    """
    counts = _count_characters(sample, normalizer)
    if not counts:
        raise UserError("the input holds no text; check --input")
    for character in normalizer.normalize_str(string.digits + string.ascii_letters + string.punctuation):
        counts.setdefault(character, 0)  # later text, such as questions, will have these

    entries: list[str] = []
    uncovered = counts.total()
    negligible = uncovered / 10_000
    splitter = pre_tokenizers.BertPreTokenizer()
    for character in sorted(counts, key=lambda character: (-counts[character], character)):
        forms = [character]
        words = splitter.pre_tokenize_str(normalizer.normalize_str("a" + character))
        if len(words) == 1:
            forms.append("##" + character)
        is_wanted = uncovered > negligible or character.isascii() or len(entries) < room / 16
        if is_wanted and len(entries) + len(forms) <= room:
            entries += forms
        uncovered -= counts[character]
    return sorted(entries, key=lambda entry: (len(entry), entry))


def _word_vocabulary(lines: _Texts, size: int) -> Tokenizer:
    """Make a vocabulary of what stands between spaces, the commonest first, as WikiText's perplexities count it."""
    counts = Counter({"<eos>": 0, "<unk>": 0})
    for line in lines:
        if line:
            counts.update(line.split())
        if not isinstance(line, _Unended):
            counts["<eos>"] += 1
    words = [word for word, _ in counts.most_common() if word not in ("<eos>", "<unk>")]
    for word in words[size - 2 :]:
        counts["<unk>"] += counts.pop(word)
    ids = {word: i for i, (word, _) in enumerate(counts.most_common())}
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _byte_vocabulary() -> Tokenizer:
    """Make a vocabulary in which an id is a byte's value."""
    ids = {f"<0x{i:02X}>": i for i in range(256)}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return tokenizer


def _is_bytes(tokenizer: Tokenizer) -> bool:
    return tokenizer.token_to_id("<0xFF>") == 255 and tokenizer.get_vocab_size() == 256


def _new_tokenizer(files: list[Path], args: Settings) -> Tokenizer:
    """Make the vocabulary that the flags ask for, from the training files."""
    if args.vocab == "bytes":
        return _byte_vocabulary()
    if args.vocab == "words":
        lines = read_lines(files, args, "counting", Counter())
        return _word_vocabulary(lines, args.vocab_size or m.LIMITS["vocab_size"])
    sample = sample_lines(read_lines(files, args, "sampling", Counter()))
    say(f"training the vocabulary on {sum(map(len, sample)):,} characters")
    return train_tokenizer(sample, args.vocab_size or 30522, lower_case=not args.no_lower_case)


def _given_tokenizer(source: str, args: Settings) -> Tokenizer:
    """Load the tokenizer of --tokenizer, and refuse it if it doesn't suit the job."""
    tokenizer = m.load_tokenizer(source, keep_case=args.no_lower_case, for_rows=not args.stream)
    if not args.stream:
        m.special_ids(tokenizer)  # which refuses a template that rows of pre-training can't follow
    drops_characters = not _ids(tokenizer, "\U0002a6d6")
    if drops_characters and not args.allow_unknown:
        raise UserError(f"{source} drops characters that it lacks; give it an [UNK], or pass --allow_unknown")
    return tokenizer


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


# ---- Lines to tokens, and tokens to documents ------------------------------------------------------------------------

_HANGUL = re.compile("[\uac00-\ud7af]")
_SENTENCE_END = re.compile(
    r"""
    [.?!।؟] (?<! \b[A-Z]\. ) (?<! \b[A-Z][a-z]\. ) ["'”’»)]* (?= \s )  # but not after an initial, or as in "Dr."
    | [。？！] [」』”）]*                                               # these need no space after them
    """,
    re.VERBOSE,
)
_Chunk = list[str | None]


class _Line(NamedTuple):
    ids: list[int]
    starts: list[bool]  # whether each token starts a word; empty without --whole_words
    text: str = ""
    cuts: Sequence[int] = ()  # the tokens that start a further sentence; empty without --split_sentences


def tokenize(
    lines: _Texts, tokenizer: Tokenizer, whole_words: bool, counts: Counter[str], split_sentences: bool = False
) -> Iterator[_Line | None]:
    """Give each line's tokens, and count what the vocabulary loses."""
    if _keeps_spaces(tokenizer):
        lines = _spaced(lines)
    needs_offsets = whole_words or split_sentences
    encode = tokenizer.encode_batch if needs_offsets else tokenizer.encode_batch_fast
    unknown = m.unknown_id(tokenizer)
    for chunk, encodings in _encode_ahead(lines, encode):
        with_unknown = []
        for text in chunk:
            if text is None:
                yield None
                continue
            encoding = next(encodings)
            ids = encoding.ids
            if unknown in ids:
                with_unknown.append(text)
            if ids:
                starts = _word_starts(text, encoding, counts) if whole_words else []
                cuts = _sentence_starts(text, encoding) if split_sentences else []
                yield _Line(ids, starts, text, cuts)
        texts = list(filter(None, chunk))
        counts["HTML entities"] += len(_ENTITY.findall(" ".join(texts)))
        with_offsets = tokenizer.encode_batch(with_unknown, add_special_tokens=False)
        counts.update(m.coverage(texts, with_offsets, tokenizer))
    _check_segmented(counts)


def _encode_ahead(lines: _Texts, encode: Callable[..., list[Any]]) -> Iterator[tuple[_Chunk, Iterator[Any]]]:
    """Give chunks of lines with their encodings. The tokenizer's threads work on the next two in the meantime."""
    pending: deque[tuple[_Chunk, Future[list[Any]]]] = deque()

    def oldest() -> tuple[_Chunk, Iterator[Any]]:
        chunk, future = pending.popleft()
        return chunk, iter(future.result())

    with ThreadPoolExecutor(2) as pool:
        for chunk in _chunks(lines):
            texts = list(filter(None, chunk))
            pending.append((chunk, pool.submit(encode, texts, add_special_tokens=False)))
            if len(pending) > 2:
                yield oldest()
        while pending:
            yield oldest()


def _chunks(lines: _Texts) -> Iterator[_Chunk]:
    """Gather lines into lists of about _CHUNK characters."""
    chunk = []
    size = 0
    for line in lines:
        chunk.append(line)
        size += len(line or "") + 32
        if size >= _CHUNK:
            yield chunk
            chunk = []
            size = 0
    yield chunk


def _keeps_spaces(tokenizer: Tokenizer) -> bool:
    """Tell, by trying it, whether the tokenizer makes the space before a word part of its tokens."""
    both = tokenizer.encode("a b", add_special_tokens=False)
    if "Ġ" in "".join(both.tokens):  # byte-level BPE's form of a space
        return True
    spaced = _ids(tokenizer, " b")
    return spaced != _ids(tokenizer, "b") and both.ids == _ids(tokenizer, "a") + spaced


def _spaced(lines: _Texts) -> Iterator[str | None]:
    """Put a space before each line of a document but the first, or its first word would run into the line before."""
    before = None
    for line in lines:
        follows_a_line = before and not isinstance(before, _Unended)
        yield f" {line}" if line and follows_a_line else line
        before = line


def _sentence_starts(text: str, encoding: Any) -> list[int]:
    """Give the tokens that start the line's second and later sentences. A wrong guess only moves a segment's end."""
    has_capitals = not text.islower()
    places = []
    for end in _SENTENCE_END.finditer(text):
        following = text[end.end() : end.end() + 2].strip()
        if not (has_capitals and following[:1].islower()):  # as after "e.g."
            places.append(end.end())
    begins = [begin for begin, _ in encoding.offsets]
    tokens = {bisect.bisect_left(begins, place) for place in places}
    return sorted(tokens - {0, len(begins)})


def _word_starts(text: str, encoding: Any, counts: Counter[str]) -> list[bool]:
    """Mark the tokens that start a word: after a space, and wherever the tokenizer starts one.

    In Chinese, Japanese and Korean only spaces count, since tokenizers cut those into characters.
    """
    begins = [begin for begin, _ in encoding.offsets]
    spaces = [space.start() for space in re.finditer(r"\s+", text)]
    spaces_before = np.searchsorted(spaces, begins, "right")  # a space goes with the word after it
    starts = np.diff(spaces_before, prepend=-1) != 0
    unspaced = len(m.UNSPACED.findall(text))
    if unspaced:
        counts["unspaced characters"] += unspaced
        counts["unspaced words"] += sum(1 for word in text.split() if m.UNSPACED.search(word))
        if counts["unspaced characters"] > 10**6:
            _check_segmented(counts)  # don't read a large corpus to its end only to refuse it
    elif not _HANGUL.search(text):
        cuts = np.diff(encoding.word_ids, prepend=-1) != 0
        if not text.isascii():
            for token in np.flatnonzero(cuts & ~starts):
                cuts[token] = not _is_at_a_mark(text, begins[token])
        starts |= cuts
    return starts.tolist()


def _is_at_a_mark(text: str, place: int) -> bool:
    """Tell whether a cut at this place would part a mark from its word. Byte-level BPE takes marks for punctuation."""
    if not 0 < place < len(text):
        return False
    after = text[place]
    return _is_mark(after) or (after.isalpha() and _is_mark(text[place - 1]))


def _is_mark(character: str) -> bool:
    """Tell whether this is an accent, a vowel sign, or one of the joiners that stand inside Persian and Indic words."""
    return unicodedata.category(character).startswith("M") or character in "\u200c\u200d"


def _check_segmented(counts: Counter[str]) -> None:
    """Refuse a text of which over a hundredth has no spaces between its words."""
    unspaced = counts["unspaced characters"]
    has_long_words = unspaced > 6 * counts["unspaced words"]
    if has_long_words and unspaced > counts["characters"] / 100:
        raise UserError(
            "--whole_words needs to know where words start, and this text has no spaces between them; "
            "segment it first (MeCab for Japanese, jieba for Chinese), or drop the flag"
        )


def _stream_lines(lines: _Texts, tokenizer: Tokenizer) -> Iterator[_Line | None]:
    """Give each line's tokens and the end-of-line token. A blank line has that too, and is part of what it ends."""
    end_of_line = _end_of_line(tokenizer)
    has_begun = has_ended = False
    for chunk in _chunks(lines):
        texts = ["" if text is None else text for text in chunk]
        if _is_bytes(tokenizer):
            encoded = [list(text.encode(errors="surrogateescape")) for text in texts]
        else:
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            encoded = [encoding.ids for encoding in encodings]
        for text, ids in zip(texts, encoded, strict=True):
            if text.strip():
                if has_ended:
                    yield None
                has_begun = True
                has_ended = False
            else:
                has_ended = has_begun
            if not isinstance(text, _Unended):
                ids.append(end_of_line)
            if ids:
                yield _Line(ids, [], text)


def _end_of_line(tokenizer: Tokenizer) -> int:
    """Give the id that ends a stream's lines. A vocabulary that has none gains it."""
    if _is_bytes(tokenizer):
        return ord("\n")
    tokenizer.encode_special_tokens = True
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer.token_to_id("<eos>")


def _documents(
    files: _Files, split: str, tokenizer: Tokenizer, args: Settings, counts: Counter[str]
) -> Iterator[list[_Line]]:
    """Give the documents in one split's files, and refuse a file that the vocabulary doesn't cover."""
    for group in _small_files_together(files[split]):
        found = Counter[str]()
        texts = read_lines(group, args, split, found, held_out=split == "valid")
        if args.stream:
            lines = _stream_lines(texts, tokenizer)
        else:
            lines = tokenize(texts, tokenizer, args.whole_words, found, args.split_sentences)
        yield from _cut_into_documents(lines)
        where = f"{group[0]} and others" if group[1:] else group[0]
        m.require_coverage(found, where, args.allow_unknown)
        counts.update(found)


def _small_files_together(files: list[Path]) -> Iterator[list[Path]]:
    """Give each large file alone, and each run of small ones together, since what one of those loses says little."""

    def is_large(file: Path) -> bool:
        return file == _PIPE or file.stat().st_size > 2**15

    for are_large, run in itertools.groupby(files, is_large):
        if are_large:
            yield from ([file] for file in run)
        else:
            yield list(run)


def _cut_into_documents(lines: Iterable[_Line | None]) -> Iterator[list[_Line]]:
    """Gather lines into documents. A very long one counts as several."""
    document = []
    size = 0
    for line in lines:
        if line:
            document.append(line)
            size += len(line.text) + 1
        if document and (not line or _ends_long_document(line.text, size)):
            yield document
            document = []
            size = 0
    if document:
        yield document


def _ends_long_document(line: str, size: int) -> bool:
    """Tell whether to cut after this line. Its hash decides, so that text added in front moves few of the cuts."""
    if size <= _DOCUMENT / 8:
        return False
    lot = zlib.crc32(ascii(line).encode()) % _DOCUMENT
    return lot < 2 * len(line) or size > 2 * _DOCUMENT


def _lot_of(document: list[_Line], seed: int) -> float:
    """Give a number from 0 to 1 that the document's text decides, wherever it stands and however it is spaced."""
    letters = "".join(word for line in document for word in line.text.split())
    encoded = f"{seed} {letters}".encode(errors="surrogateescape")
    digest = hashlib.blake2b(encoded, digest_size=8).digest()
    return int.from_bytes(digest) / 2**64


# ---- Documents to rows, rows to shards -------------------------------------------------------------------------------

_Layout = dict[str, Any]  # the entries of the manifest that say how to read the shards


def _sentences(document: list[_Line]) -> Iterator[_Line]:
    """Give the document's lines, each in as many parts as it has known sentences."""
    for line in document:
        for start, stop in itertools.pairwise([0, *line.cuts, len(line.ids)]):
            yield _Line(line.ids[start:stop], line.starts[start:stop])


class RowBuilder:
    """Makes rows from lines in the paper's way, except that what overflows a row opens the next one.

    With `join`, a row goes on into the next documents: [CLS] A [SEP] B [SEP] C [SEP]. A separator follows each
    document. Pre-training puts all that follows the first separator into the second segment.
    """

    def __init__(
        self, length: int, short_prob: float, special: m.SpecialIds, seed: str, between: int = 1, join: bool = False
    ) -> None:
        self._length = length
        self._short_prob = short_prob
        self._special = special
        self._between = between  # how many [SEP] part two texts
        self._join = join
        self._random = random.Random(seed)
        self._target = length
        self._lines: deque[_Line | None] = deque()  # with None where a joined document ends
        self._waiting = 0  # tokens in those lines

    def add(self, document: list[_Line]) -> Iterator[_Line]:
        """Give the rows, unpadded, that this document completes."""
        if self._lines:
            self._lines.append(None)
        for line in _sentences(document):
            self._lines.append(line)
            self._waiting += len(line.ids)
            while self._waiting >= self._target:
                yield self._build()
        if not self._join:
            yield from self.flush()

    def flush(self) -> Iterator[_Line]:
        """Give the rows for all the text that still waits."""
        while self._waiting:
            yield self._build()

    def _build(self) -> _Line:
        """Make one row from the waiting lines, and draw the length that the next one aims at."""
        row = _Line([self._special.cls], [True])
        self._take_first_segment(row)
        self._close(row)
        while self._lines and len(row.ids) < self._length - self._between:
            if self._between == 2:
                self._close(row)
            while self._may_take(row):
                self._take(row)
            self._close(row)
        is_short = self._random.random() < self._short_prob
        self._target = self._random.randint(5, self._length) if is_short else self._length
        return row

    def _take_first_segment(self, row: _Line) -> None:
        """Take lines up to about half of the target. A tenth of the rows aim at one segment."""
        is_single = self._random.random() < 0.1
        half = math.inf if is_single else (self._target - 3) // 2
        self._take(row)
        while self._may_take(row):
            size = len(row.ids) - 1
            would_reach_half = size + len(self._lines[0].ids) >= half  # type: ignore[union-attr]
            if size >= half or (would_reach_half and self._random.random() >= 0.5):
                break
            self._take(row)

    def _may_take(self, row: _Line) -> bool:
        """Tell whether the document has another line, and the row has room for some of it."""
        return bool(self._lines and self._lines[0]) and len(row.ids) < self._length - 1

    def _take(self, row: _Line) -> None:
        """Move as much of the next line into the row as leaves room for a [SEP]."""
        ids, starts, *_ = self._lines.popleft()  # type: ignore[misc]
        room = self._length - 1 - len(row.ids)
        row.ids.extend(ids[:room])
        row.starts.extend(starts[:room])
        self._waiting -= min(room, len(ids))
        if len(ids) > room:
            self._lines.appendleft(_Line(ids[room:], starts[room:]))

    def _close(self, row: _Line) -> None:
        """Add a [SEP], which also stands for the document's end if that comes here."""
        row.ids.append(self._special.sep)
        row.starts.append(True)
        if self._lines and self._lines[0] is None:
            self._lines.popleft()


class _ShardWriter:
    """Streams rows into .npy files, so that memory doesn't depend on a shard's size. A stream has rows of 1."""

    def __init__(self, stem: Path, layout: _Layout, whole_words: bool) -> None:
        self.shards: list[dict[str, Any]] = []
        self._stem = stem
        self._length = layout["length"]
        self._pad = layout["special_ids"].get("pad", 0)
        self._dtype = np.dtype(layout["dtype"]).newbyteorder("<")
        self._kinds = {".npy": (self._dtype.str, self._length)}  # the type and the width of each file's array
        if whole_words:
            self._kinds[".words.npy"] = ("|u1", math.ceil(self._length / 8))
        self._files: dict[str, IO[bytes]] = {}
        self._rows = 0

    def add(self, row: _Line) -> None:
        """Write a row with its padding, or a stream's line."""
        if not self._files:
            self._open()
        padding = self._length - len(row.ids)
        ids = np.array(row.ids + [self._pad] * padding, self._dtype)
        self._files[".npy"].write(ids.tobytes())
        if ".words.npy" in self._files:
            starts = np.packbits(row.starts + [True] * padding)
            self._files[".words.npy"].write(starts.tobytes())
        self._rows += len(ids) // self._length
        if self._rows * self._length >= _SHARD_TOKENS:
            self.close()

    def close(self) -> None:
        """Finish the open shard, and add its entry to `shards`."""
        if not self._files:
            return
        self._write_headers()
        entry = {"rows": self._rows} | _seal(self._files[".npy"])
        if ".words.npy" in self._files:
            entry["words"] = _seal(self._files[".words.npy"])
        self.shards.append(entry)
        self._files = {}
        self._rows = 0

    def _open(self) -> None:
        for kind in self._kinds:
            self._files[kind] = open(f"{self._stem}-{len(self.shards):05d}{kind}", "w+b")  # noqa: SIM115
        self._write_headers()

    def _write_headers(self) -> None:
        for kind, (dtype, width) in self._kinds.items():  # numpy pads a header so that the row count can grow in place
            shape = (self._rows, width) if self._length > 1 else (self._rows,)
            header = {"descr": dtype, "fortran_order": False, "shape": shape}
            self._files[kind].seek(0)
            np.lib.format.write_array_header_1_0(self._files[kind], header)


def _seal(file: Any) -> dict[str, Any]:
    """Sync and close a shard's file. Training checks its size and its two ends at once, and its hash as it goes."""
    with file:
        size = file.seek(0, os.SEEK_END)
        os.fsync(file.fileno())
    return {
        "file": Path(file.name).name,
        "bytes": size,
        "ends": m.ends_of(file.name),
        "sha256": m.sha256(file.name),
    }


class _SplitWriter:
    """Writes one split's documents and counts them. Each split has its own, so no row holds text of both."""

    def __init__(self, stem: Path, layout: _Layout, tokenizer: Tokenizer, args: Settings, counts: Counter[str]) -> None:
        self._split = stem.name
        self._counts = counts
        self._layout = layout
        self._unknown: Any = m.unknown_id(tokenizer)
        self._writer = _ShardWriter(stem, layout, args.whole_words)
        self._builder = None
        if not args.stream:
            self._builder = RowBuilder(
                args.max_seq_length,
                args.short_seq_prob,
                m.special_ids(tokenizer),
                seed=f"{args.seed} {self._split}",
                between=len(m.separator(tokenizer)),
                join=args.join_documents,
            )

    def add(self, document: list[_Line]) -> None:
        self._counts[f"{self._split} documents"] += 1
        self._counts[f"{self._split} tokens"] += sum(len(line.ids) for line in document)
        if self._builder:
            self._write_rows(self._builder.add(document))
            return
        for line in document:
            self._writer.add(line)
            self._counts[f"{self._split} unknown tokens"] += line.ids.count(self._unknown)

    def close(self) -> list[dict[str, Any]]:
        """Write what still waits, and give the shards' entries for the manifest."""
        if self._builder:
            self._write_rows(self._builder.flush())
        self._writer.close()
        return self._writer.shards

    def _write_rows(self, rows: Iterable[_Line]) -> None:
        length = self._layout["length"]
        for row in rows:
            self._writer.add(row)
            size = len(row.ids)
            first_separator = row.ids.index(self._layout["special_ids"]["sep"])
            self._counts["padding"] += length - size
            self._counts["mostly empty rows"] += int(size < length / 2)
            self._counts["rows of two segments"] += int(first_separator < size - 1)


def _layout(tokenizer: Tokenizer, args: Settings) -> _Layout:
    layout: _Layout
    if args.stream:
        layout = {"length": 1, "special_ids": {}, "end_of_line": _end_of_line(tokenizer)}
    else:
        layout = {"length": args.max_seq_length, "special_ids": m.special_ids(tokenizer)._asdict()}
    layout["dtype"] = "uint16" if m.vocab_size(tokenizer) <= 2**16 else "uint32"
    return layout


class _Written(NamedTuple):
    shards: dict[str, list[dict[str, Any]]]  # of each split
    counts: Counter[str]
    lowest_lot: float


def write_shards(folder: Path, files: _Files, tokenizer: Tokenizer, args: Settings) -> dict[str, Any]:
    """Write the tokenizer and both splits into `folder`, and return the manifest."""
    layout = _layout(tokenizer, args)
    share = 0 if files["valid"] else args.valid_fraction
    written = _write_splits(folder, files, layout, tokenizer, args, share)
    # By chance, a small corpus may have all its documents on one side. From 20 on, it then holds out the lowest.
    while share and _is_lopsided(written.counts) and _PIPE not in files["train"]:
        share = written.lowest_lot if written.counts["train documents"] else 0
        _remove_shards(folder, keep_tokenizer=False)
        written = _write_splits(folder, files, layout, tokenizer, args, share)
    _require_text(written.counts, files, tokenizer, args)

    m.write_text(folder / "tokenizer.json", tokenizer.to_str())
    return {
        "format_version": m.FORMAT_VERSION,
        **layout,
        "allow_unknown": args.allow_unknown,
        "tokenizer_sha256": m.sha256(folder / "tokenizer.json"),
        "counts": dict(sorted(written.counts.items())),
        **written.shards,
    }


def _write_splits(
    folder: Path, files: _Files, layout: _Layout, tokenizer: Tokenizer, args: Settings, share: float
) -> _Written:
    """Send each document to its split. One whose lot is within `share` is held out, so copies fall on one side."""
    counts = Counter[str]()
    writers = {split: _SplitWriter(folder / split, layout, tokenizer, args, counts) for split in files}
    held_out = set()
    for document in _documents(files, "valid", tokenizer, args, counts):
        writers["valid"].add(document)
        if not args.stream:  # a stream keeps every line, as its published scores do
            held_out.add(_lot_of(document, args.seed))

    lowest_lot = 1.0
    for document in _documents(files, "train", tokenizer, args, counts):
        lot = _lot_of(document, args.seed)
        lowest_lot = min(lowest_lot, lot)
        if lot in held_out:
            counts["skipped copies of held-out documents"] += 1
        elif lot <= share:
            writers["valid"].add(document)
        else:
            writers["train"].add(document)
    shards = {split: writer.close() for split, writer in writers.items()}
    return _Written(shards, counts, lowest_lot)


def _is_lopsided(counts: Counter[str]) -> bool:
    """Tell whether all documents were held out, or none of 20 or more."""
    trained = counts["train documents"]
    return trained == 0 or (trained >= 20 and counts["valid documents"] == 0)


def _require_text(counts: Counter[str], files: _Files, tokenizer: Tokenizer, args: Settings) -> None:
    """Refuse a split whose files gave no tokens, and a stream with too many unknown ones."""
    for split, flag_name in (("train", "--input"), ("valid", "--valid_input")):
        if not files[split]:
            continue
        tokens = counts[f"{split} tokens"]
        if not tokens:
            remedy = f"check {flag_name}"
            if counts["skipped files of test and validation splits in archives"]:
                remedy = "to train on a test or validation split, unpack its archive and name the files"
            raise UserError(f"the input holds no text of its own; {remedy}")
        if args.stream and not isinstance(tokenizer.model, models.WordLevel):  # which leaves rare words out by design
            lost = {"unknown": counts[f"{split} unknown tokens"], "characters": tokens}
            m.require_coverage(lost, files[split][0], args.allow_unknown)


# ---- The report ------------------------------------------------------------------------------------------------------


def _report(manifest: dict[str, Any], tokenizer: Tokenizer, args: Settings) -> None:
    """Print what was made and skipped, and what would make it train badly."""
    counts = Counter(manifest["counts"])
    rows = {split: sum(shard["rows"] for shard in manifest[split]) for split in ("train", "valid")}
    for name, count in counts.items():
        if count and name.startswith("skipped"):
            say(f"note: {name}: {count:,}")
    if not rows["valid"]:
        say("note: nothing is held out; for evaluation give --valid_input, or files with 20 or more documents")
    if args.stream:
        for split, tokens in rows.items():
            unknown = counts[f"{split} unknown tokens"] / max(1, tokens)
            say(f"{split}: {tokens:,} tokens, of which {unknown:.2%} are unknown")
        say(f"vocabulary: {m.vocab_size(tokenizer):,}")
        return

    for split, n in rows.items():
        say(f"{split}: {counts[f'{split} documents']:,} documents, {counts[f'{split} tokens']:,} tokens, {n:,} rows")
    all_rows = sum(rows.values())
    padding = counts["padding"] / (all_rows * args.max_seq_length)
    say(f"padding: {padding:.1%} of all positions")
    _report_vocabulary(counts, tokenizer)
    first_shard = np.load(args.output / manifest["train"][0]["file"], mmap_mode="r")
    sample = [i for i in first_shard[0, :128].tolist() if i != manifest["special_ids"]["pad"]]
    say("sample row: " + " ".join(map(tokenizer.id_to_token, sample)))
    _warn(counts, all_rows, padding, args)


def _report_vocabulary(counts: Counter[str], tokenizer: Tokenizer) -> None:
    characters = counts["characters"]
    tokens = counts["train tokens"] + counts["valid tokens"]
    say(f"vocabulary: {m.vocab_size(tokenizer):,} tokens, {characters / tokens:.2f} characters per token")
    say(f"lost to [UNK]: {counts['unknown'] / characters:.3%} of characters")
    if counts["stripped"]:
        say(f"stripped of an accent or a tone mark: {counts['stripped'] / characters:.3%} of characters")


def _warn(counts: Counter[str], rows: int, padding: float, args: Settings) -> None:
    """Point out a layout of the text that would train badly."""
    wastes_much = padding > 1 / 4 or counts["mostly empty rows"] > rows / 4
    if wastes_much and not args.join_documents:
        say(
            f"warning: {padding:.0%} of the training would go to padding, since a row holds one document; pass "
            "--join_documents to fill the rows. If blank lines stand round headings, remove them: each ends a document"
        )
    if counts["rows of two segments"] < rows / 10:
        remedy = "put each sentence on a line of its own" if args.split_sentences else "pass --split_sentences"
        say(
            f"warning: only {counts['rows of two segments'] / rows:.0%} of the rows have a second segment, which "
            f"SQuAD and sentence pairs rely on; {remedy}"
        )
    if counts["HTML entities"] > counts["characters"] / 10**5:
        say(f"warning: the text has {counts['HTML entities']:,} HTML entities, such as &amp;; use html.unescape on it")


# ---- The output folder -----------------------------------------------------------------------------------------------


@m.users_files()
def _verify(folder: Path) -> None:
    """Check every file of the shards against its hash in their manifest."""
    manifest = m.read_json(folder / "manifest.json")
    m.check_format(manifest, folder / "manifest.json")
    hashes = {"tokenizer.json": manifest.get("tokenizer_sha256")}
    hashes |= {entry["file"]: entry["sha256"] for entry in _entries(manifest)}
    damaged = []
    for name in tqdm(hashes, disable=None):
        file = folder / name
        if not file.exists() or m.sha256(file) != hashes[name]:
            damaged.append(name)
    if damaged:
        named = textwrap.shorten(", ".join(damaged), 500)
        raise UserError(f"{len(damaged):,} files in {folder} are missing or damaged: {named}; copy them again")
    say(f"all {len(hashes):,} files in {folder} match their manifest")


def _entries(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Give the manifest's entry for each .npy file."""
    shards = manifest.get("train", []) + manifest.get("valid", [])
    return shards + [shard["words"] for shard in shards if "words" in shard]


def _shard_files(folder: Path) -> list[Path]:
    """List the files in a folder that this script writes, the manifest first."""
    ours = r"manifest\.json|tokenizer\.json|(train|valid)-\d+(\.words)?\.npy"
    return sorted(file for file in folder.glob("*") if re.fullmatch(ours, file.name))


def _recipe(args: Settings) -> dict[str, Any]:
    """Give the flags that decide the shards, as their manifest keeps them."""
    recipe = m.recipe_of(args)
    recipe["text_field"] = args.text_field or "text"
    for name in ("join_documents", "split_sentences"):
        if not recipe[name]:  # so that the same shards have the same manifest in every release
            del recipe[name]
    return recipe


def _content(file: Path) -> Any:
    """Identify a file by its hash. A pipe is always new."""
    return os.urandom(8) if file == _PIPE else m.sha256(file)


def _stamp(file: Path) -> tuple[Any, ...]:
    """Identify a file as the manifests of the first releases do."""
    if file == _PIPE:
        return ()
    status = file.stat()
    stamp = (file.name, status.st_size, status.st_mtime_ns)
    return (*stamp, "table") if re.search(r"(?i)\.[ct]sv\b", file.name) else stamp


@m.users_files()
def _fingerprint(files: _Files, vocabulary: bytes, identify: Callable[[Path], Any] = _content) -> str:
    """Give a checksum of all the input, by which a repeated command tells that its work is done."""
    identities = [list(map(identify, group)) for group in files.values()]
    return m.fingerprint([ascii(identities).encode(), vocabulary])


def _is_finished(args: Settings, found: dict[Path, str], files: _Files, vocabulary: bytes) -> bool:
    """Tell whether the output folder's shards were made from this input with these flags, and are all there."""
    if not (args.output / "manifest.json").exists():
        return False
    manifest = m.read_json(args.output / "manifest.json")
    sizes = {file.name: file.stat().st_size for file in _shard_files(args.output)}
    is_whole = all(sizes.get(entry["file"]) == entry["bytes"] for entry in _entries(manifest))
    made_with = {"stream": False, "vocab": None} | manifest.get("settings", {})
    made_from = made_with.pop("input", None)
    if not is_whole or "tokenizer.json" not in sizes or made_with != _recipe(args):
        return False

    inputs = [files]
    if "card" in found.values():  # a release took a plain folder's README for text, which did those shards no harm
        inputs.append(files | {"train": _of_split(found, "train", "card")})
    ways = itertools.product(inputs, (_stamp, _content))
    return any(_fingerprint(read, vocabulary, identify) == made_from for read, identify in ways)


def _remove_shards(folder: Path, keep_tokenizer: bool) -> None:
    for file in _shard_files(folder):
        if not (keep_tokenizer and file.name == "tokenizer.json"):
            file.unlink()


@contextmanager
def _staging(output: Path, overwrite: bool) -> Iterator[Path]:
    """Give a folder to write in, whose files move into `output` once they are complete. A failure leaves none."""
    staging = output / ".partial"
    is_new = not output.exists()
    with m.lock_folder(output):
        was_killed_moving = (staging / "manifest.json").exists() and not (output / "manifest.json").exists()
        if was_killed_moving:
            _remove_shards(output, keep_tokenizer=overwrite)
        if _shard_files(output) and not overwrite:
            raise UserError(f"{output} holds other or damaged shards, or a tokenizer; pass --overwrite to replace them")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        except BaseException as error:
            shutil.rmtree(output if is_new else staging, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise UserError(f"could not write to {output} ({error}); make room, and run it again") from None
            raise
        _move_in(staging, output)


@m.users_files()
def _move_in(staging: Path, output: Path) -> None:
    """Replace the old shards with the new. The manifest goes first and arrives last."""
    _remove_shards(output, keep_tokenizer=True)  # it may be the one that --tokenizer names
    for file in reversed(_shard_files(staging)):
        file.replace(output / file.name)
    staging.rmdir()


# ---- The command -----------------------------------------------------------------------------------------------------


@m.users_files()
def _refuse_idle_flags(args: Settings, files: _Files, tokenizer: Tokenizer | None) -> None:
    """Refuse a flag that would have no effect on this job."""
    reasons = {}
    if args.stream:
        for name in ("max_seq_length", "short_seq_prob", "join_documents", "split_sentences", "whole_words"):
            reasons[name] = "a stream has no rows"
    if args.valid_input:
        reasons["valid_fraction"] = "--valid_input names the held-out text"
    elif files["valid"]:
        reasons["valid_fraction"] = f"the data set's own validation split, {files['valid'][0]}, is held out"
    if args.vocab == "bytes":
        reasons["encoding"] = "a stream of bytes is not decoded"
    elif all(map(_is_columnar, files["train"] + files["valid"])):
        reasons["encoding"] = "Parquet and Arrow are always in UTF-8"
    if tokenizer and tokenizer.normalizer and "a" in tokenizer.normalizer.normalize_str("A"):
        reasons["no_lower_case"] = f"{args.tokenizer} lower-cases all text"
    for name in args.given:
        if name in reasons:
            raise UserError(f"--{name} would have no effect, since {reasons[name]}; drop it")


def _is_columnar(file: Path) -> bool:
    if file == _PIPE:
        return False
    with open(file, "rb") as stream:
        return m.packed_form(stream.peek()) in ("Parquet", "Arrow")


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = Settings(**m.read_flags(Settings, __doc__, argv))
    if args.verify:
        _verify(args.verify)
        return
    if args.num_process:
        os.environ["RAYON_NUM_THREADS"] = str(args.num_process)

    found = find_files(args.input, args.output)
    files = _input_files(found, args)
    tokenizer = _given_tokenizer(args.tokenizer, args) if args.tokenizer else None
    if tokenizer and _is_bytes(tokenizer):
        args = replace(args, tokenizer=None, vocab="bytes")
    vocabulary = tokenizer.to_str().encode() if tokenizer else b""
    if not args.overwrite and _is_finished(args, found, files, vocabulary):
        say(f"{args.output} holds these shards already; pass --overwrite to make them again")
        return
    _refuse_unquoted_glob(args, files)
    _refuse_idle_flags(args, files, tokenizer)

    with _staging(args.output, args.overwrite) as folder:
        settings = _recipe(args) | {"input": _fingerprint(files, vocabulary)}
        tokenizer = tokenizer or _new_tokenizer(files["train"], args)
        manifest = write_shards(folder, files, tokenizer, args)
        manifest["settings"] = settings
        m.write_json(folder / "manifest.json", manifest)
    _report(manifest, tokenizer, args)


if __name__ == "__main__":
    main()
