"""Words to tags: chunks, named entities or parts of speech, from CoNLL's columns.

    python baselines/finetune_tagging.py --backbone_path run --train_file train.txt --dev_file test.txt --output_dir out
    python baselines/finetune_tagging.py --param_checkpoint dslim/bert-base-NER --predict_file new.txt --output_dir ner

A file has a word a line, its tag in the last column, and a blank line between sentences. The same command, run again,
resumes. Copied elsewhere, it needs only model.py beside it.
"""

import csv
import itertools
import re
import sys
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import model as m  # noqa: E402
from model import UserError, flag, say  # noqa: E402


@dataclass(frozen=True, kw_only=True)
class Settings(m.FinetuningSettings):
    train_file: Path | None = flag(None, "tagged sentences to train on", free=True, group="the data")
    dev_file: Path | None = flag(None, "tagged sentences to score", free=True)
    predict_file: Path | None = flag(None, "sentences to tag; only their first column is read", free=True)
    max_seq_length: int = flag(None, "tokens per row (default: 256)", m.LENGTH, also="--max_seq_len")
    epochs: float = 3.0


# ---- Sentences -------------------------------------------------------------------------------------------------------

_PREFIXED = re.compile(r"[OBI]|[BIESLUM]-.+")  # a bare E or S is more likely a plain tag


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]  # empty if it has none
    line: int  # of its first word


def _columns(line: str, delimiter: str | None) -> list[str]:
    if delimiter:
        cells = next(csv.reader([line], delimiter=delimiter), [])
    elif "\t" in line:  # a spreadsheet quotes every cell, or those that hold a quotation mark or a comma
        cells = line.split("\t")
        quoted = r'"([^"]|"")*"' if line.rstrip().endswith('"') else r'"(?=.*[,"].*"$)([^"]|"")+"'
        cells = [x[1:-1].replace('""', '"') if re.fullmatch(quoted, x) else x for x in cells]
    else:
        cells = re.findall("[^ ]+", line)
    cells = [cell.strip(" ") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def read_sentences(path: Path, tagged: bool) -> list[Sentence]:
    """Columns are set apart by tabs or spaces, or in a .csv file by commas or semicolons."""
    text = m.read_text(path)
    delimiter = max(",;\t", key=text.count) if ".csv" in path.name.lower() else None
    lines = [(i, _columns(line, delimiter)) for i, line in enumerate(re.split("\r\n?|\n", text), 1)]
    lines = [(i, [] if cells[:1] == ["-DOCSTART-"] else cells) for i, cells in lines]
    filled = [(i, cells) for i, cells in lines if cells]
    if not filled:
        raise UserError(f"{path} holds no words; check the file")
    usual = Counter(len(cells) for _, cells in filled).most_common(1)[0][0]
    prefixed = tagged and sum(bool(_PREFIXED.fullmatch(cells[-1])) and cells[-1] != "O" for _, cells in filled)
    prefixed = prefixed > sum(not _PREFIXED.fullmatch(cells[-1]) for _, cells in filled)
    for i, cells in filled:
        if len(cells) != max(usual, 1 + tagged) or not cells[0]:
            fault = "a word with no tag" if tagged and len(cells) < max(usual, 2) else "other columns than most lines"
            raise UserError(f"{path}, line {i}, has {fault}; write one word a line{', with its tag last' * tagged}")
        if tagged and re.match("[BI]_", cells[-1]):
            raise UserError(f"{path}, line {i}, has the tag {cells[-1]!r}; write a hyphen after each prefix, as in B-X")
        if prefixed and not _PREFIXED.fullmatch(cells[-1]):
            raise UserError(f"{path}, line {i}, has the tag {cells[-1]!r} among tags like B-X; mend or remove the line")
    if not tagged and usual > 1:
        say(f"note: only the first of the {usual} columns of {path} is read; running text needs a line for each word")
    groups = (list(group) for has_word, group in itertools.groupby(lines, lambda line: bool(line[1])) if has_word)
    return [Sentence([x[0] for _, x in group], [x[-1] for _, x in group if tagged], group[0][0]) for group in groups]


# ---- Tags and spans --------------------------------------------------------------------------------------------------

_SCHEMES = {"BIO": "BIIB", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES", "IOE": "IIEE", "IOB1": "IIII"}
Span = tuple[int, int, str]  # its first word, the word after its last, and its type


def spans(tags: list[str]) -> list[Span]:
    """By conlleval's rules, which take any sequence of tags. A tag X without a prefix counts as I-X."""
    found: list[Span] = []
    before = "O"
    for i, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if _PREFIXED.fullmatch(tag) else ("I", tag)
        if prefix in "IMEL" and before in "BIM" and kind == found[-1][2]:
            found[-1] = (found[-1][0], i + 1, kind)
        elif prefix != "O":
            found.append((i, i + 1, kind))
        before = prefix
    return found


def recode(tags: list[str], scheme: str | None) -> list[str]:
    """The same spans in another scheme, whose prefixes are those of a span's first, inner, last and only word."""
    if scheme is None:
        return tags
    first, inner, last, only = list(_SCHEMES[scheme])
    recoded = ["O"] * len(tags)
    for start, end, kind in spans(tags):
        prefixes = [only] if end - start == 1 else [first, *inner * (end - start - 2), last]
        if scheme == "IOB1" and start and recoded[start - 1] != "O" and recoded[start - 1][2:] == kind:
            prefixes[0] = "B"
        recoded[start:end] = [f"{prefix}-{kind}" if kind else prefix for prefix in prefixes]
    return recoded


def _scheme_of(sentences: list[Sentence]) -> str | None:
    """The one in which most sentences are written. None for tags without prefixes, such as parts of speech."""
    if not all(_PREFIXED.fullmatch(tag) for sentence in sentences for tag in sentence.tags):
        return None
    return max(_SCHEMES, key=lambda scheme: sum(recode(x.tags, scheme) == x.tags for x in sentences))


def score(guesses: list[list[str]], golds: list[list[str]]) -> dict[str, float]:
    """In percent, over spans whose start, end and type all match; `accuracy` is over words."""
    guessed, true = ({(i, *span) for i, tags in enumerate(x) for span in spans(tags)} for x in (guesses, golds))
    right, words = len(guessed & true), zip(itertools.chain(*guesses), itertools.chain(*golds), strict=True)
    return {
        "f1": 200 * right / max(1, len(guessed) + len(true)),
        "precision": 100 * right / max(1, len(guessed)),
        "recall": 100 * right / max(1, len(true)),
        "accuracy": 100 * float(np.mean([guess == gold for guess, gold in words])),
    }


# ---- Rows ------------------------------------------------------------------------------------------------------------


class Row(NamedTuple):
    """[CLS] pieces [SEP], for a sentence or a part of one."""

    ids: list[int]
    targets: list[int]  # a word's class at its first piece, and -1 elsewhere
    length: int
    place: int  # among all rows


def make_rows(sentences: list[Sentence], classes: list[list[int]], tokenizer: Tokenizer, length: int) -> list[Row]:
    """Each word is tokenized alone. A sentence that doesn't fit goes on in the next row."""
    special, unknown = m.special_ids(tokenizer), tokenizer.token_to_id(m.special_tokens(tokenizer).get("unk", "[MASK]"))
    words = list({word for sentence in sentences for word in sentence.words})
    encodings = tokenizer.encode_batch_fast(words, add_special_tokens=False)
    pieces = {word: x.ids[: length - 2] or [unknown or special.mask] for word, x in zip(words, encodings, strict=True)}
    parts: list[tuple[list[int], list[int]]] = []
    for sentence, targets in zip(sentences, classes, strict=True):
        for i, (word, target) in enumerate(zip(sentence.words, targets, strict=True)):
            if i == 0 or len(parts[-1][0]) + len(pieces[word]) > length - 2:
                parts.append(([], []))
            parts[-1][0].extend(pieces[word])
            parts[-1][1].extend([target] + [-1] * (len(pieces[word]) - 1))
    return [Row([special.cls, *ids, special.sep], [-1, *x, -1], len(ids) + 2, i) for i, (ids, x) in enumerate(parts)]


def collate(rows: list[Row], job: m.Job[Settings]) -> list[Tensor]:
    """Ids, the mask of real tokens and the targets, padded to the longest of these rows only."""
    real = np.arange(max(row.length for row in rows)) < np.array([[row.length] for row in rows])
    ids, targets = np.zeros(real.shape, np.int64), np.full(real.shape, -1, np.int64)
    ids[real] = [token for row in rows for token in row.ids]
    targets[real] = [target for row in rows for target in row.targets]
    return [job.to_device(array) for array in (ids, real, targets)]


# ---- The model -------------------------------------------------------------------------------------------------------


class Tagger(nn.Module):
    def __init__(self, config: m.Config, labels: int) -> None:
        super().__init__()
        self.encoder = m.Encoder(config)
        self.classifier = m.linear(config.hidden_size, labels, nn.init.xavier_uniform_)

    def forward(self, ids: Tensor, real: Tensor) -> Tensor:
        return self.classifier(self.encoder(ids, torch.zeros_like(ids), real)).float()  # [rows, length, labels]

    def use_only_type(self, segment: int) -> None:
        """The paper gives every token type 1, and transformers' tokenizers type 0. With equal vectors, both agree."""
        table = self.encoder.embeddings.segment.weight.detach()
        table.copy_(table[min(segment, len(table) - 1)].clone())


@torch.inference_mode()
def predict(
    model: Tagger, sentences: list[Sentence], tokenizer: Tokenizer, info: dict[str, Any], job: m.Job[Settings]
) -> list[list[str]]:
    """Each sentence's tags, on every rank."""
    rows, found = make_rows(sentences, [[0] * len(x.words) for x in sentences], tokenizer, job.args.max_seq_length), {}
    for group in job.by_length(rows[job.rank :: job.world], job.args.batch_size or 256, 1024):
        ids, real, targets = collate(group, job)
        with job.autocast():
            guesses = model.eval()(ids, real).argmax(-1).cpu()
        for row, guess, is_word in zip(group, guesses, targets.cpu() >= 0, strict=True):
            found[row.place] = guess[is_word].tolist()
    found = {place: guess for share in job.gather(found) for place, guess in share.items()}
    tags = (info["labels"][i] for row in rows for i in found[row.place])
    return [recode(list(itertools.islice(tags, len(x.words))), info["scheme"]) for x in sentences]


def train(
    model: Tagger, rows: list[Row], tokenizer: Tokenizer, info: dict[str, Any], job: m.Job[Settings], run: m.Run
) -> None:
    def loss_of(network: nn.Module, group: list[Row]) -> tuple[Tensor, Tensor]:
        ids, real, targets = collate(group, job)
        losses = F.cross_entropy(network(ids, real).flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="none")
        return losses, targets.flatten() >= 0

    m.fit(model, rows, loss_of, m.checkpoint_contents({"tagger": model.encoder.config}, tokenizer, info), job, run)
    model.use_only_type(0)
    run.export()


# ---- The command -----------------------------------------------------------------------------------------------------


def _own_labels(saved: m.SavedModel) -> dict[str, Any]:
    """Those of a fine-tuned tagger, ours or transformers'."""
    if "scheme" in saved.info:
        return {"labels": saved.info["labels"], "scheme": saved.info["scheme"]}
    if "TokenClassification" not in str(saved.described.get("architectures")) or "classifier.bias" not in saved.others:
        raise UserError(f"{saved.source} is no fine-tuned tagger; give it as --backbone_path, with --train_file")
    names = saved.described.get("id2label", {})
    return {
        "labels": [names.get(str(i), f"LABEL_{i}") for i in range(len(saved.others["classifier.bias"]))],
        "scheme": None,
    }


def _trained_tags(sentence: Sentence, scheme: str | None) -> list[str]:
    typeless = any(tag in ("B", "I") for tag in sentence.tags)
    return sentence.tags if typeless else recode(sentence.tags, scheme and "BIOES")


def _classes(sentences: list[Sentence], info: dict[str, Any], path: Path | None) -> list[list[int]]:
    index, classes = {label: i for i, label in enumerate(info["labels"])}, []
    for sentence in sentences:
        classes.append([index.get(tag, -1) for tag in _trained_tags(sentence, info["scheme"])])
        if -1 in classes[-1]:
            i = classes[-1].index(-1)
            raise UserError(
                f"{path}, line {sentence.line + i}, has the tag {sentence.tags[i]!r}, which the model lacks; "
                "give the model as --backbone_path, for a new head"
            )
    return classes


def _note_unseen(dev: list[Sentence], labels: list[str]) -> None:
    known = {kind for label in labels for *_, kind in spans([label])}
    if unseen := Counter(kind for x in dev for *_, kind in spans(x.tags) if kind not in known):
        counts = ", ".join(f"{kind} ({count:,})" for kind, count in unseen.most_common(10))
        say(f"note: the dev file has spans of types that training lacks, which count as missed: {counts}")


def finetune(
    training: list[Sentence], dev: list[Sentence], new: list[Sentence], job: m.Job[Settings]
) -> dict[str, float]:
    """One seed's work. Returns its scores, if there is a dev file."""
    resumed = bool(m.list_checkpoints(job.args.output_dir)) and bool(training or not job.args.param_checkpoint)
    saved = m.load_model(job.args.model_source(resumed))
    positions = saved.config.max_position_embeddings
    args = m.with_defaults(job.args, job.args.preset_rates(saved.config) | {"max_seq_length": min(256, positions)})
    if args.max_seq_length > positions:
        raise UserError(f"{saved.source} has {positions} positions; lower --max_seq_length to that")
    job, run, new_head = job.with_settings(args), None, training and not (resumed or args.param_checkpoint)
    if new_head:
        saved, scheme = m.without_weights(saved, ("classifier.",)), _scheme_of(training)
        info: dict[str, Any] = {
            "labels": sorted({tag for x in training for tag in _trained_tags(x, scheme)}),
            "scheme": scheme,
        }
    else:
        info = _own_labels(saved)
    labels = info["labels"]
    say(f"{len(labels):,} tags: {textwrap.shorten(' '.join(labels), 80)}")  # which shows a wrong column
    _note_unseen(dev, labels)
    torch.manual_seed(args.seed)
    model = Tagger(m.with_dropout(saved.config, args), len(labels))
    say(f"from {saved.source}; new weights: {', '.join(saved.load_into(model)) or 'none'}")
    if new_head:
        model.use_only_type(1)
    job.choose_kernels(model.to(job.device), args.max_seq_length)

    if training:
        rows = make_rows(training, _classes(training, info, args.train_file), saved.tokenizer, args.max_seq_length)
        m.warn_of_unknown((row.ids for row in rows), saved.tokenizer, args.train_file)
        run = m.Run.open(job, "finetune_tagging", m.fingerprint(repr(row).encode() for row in rows), global_batch=32)
        if run.finished:
            say(f"{run.folder} is finished, at step {run.saved_step}")
        else:
            names = {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}
            info |= {"transformers": names | {"architectures": ["ElectraForTokenClassification"]}}
            info |= {"base_model": args.backbone_path or args.param_checkpoint, "trained_length": args.max_seq_length}
            train(model, rows, saved.tokenizer, info | {"data": {"training sentences": len(training)}}, job, run)

    results = {}
    if dev:
        guesses = predict(model, dev, saved.tokenizer, info, job)
        m.write_result(args.output_dir / "predictions.json", guesses)
        results = score(guesses, [sentence.tags for sentence in dev])
    if new:
        path = (
            args.output_dir / f"{'test_' if dev or (args.output_dir / 'results.json').exists() else ''}predictions.json"
        )
        m.write_result(path, predict(model, new, saved.tokenizer, info, job))
        say(f"wrote the tags of {len(new):,} sentences to {path}")
    return m.conclude(run, results, args)


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = Settings(**m.read_flags(Settings, __doc__, argv))
    training = read_sentences(args.train_file, True) if args.train_file and (args.do_train or not args.do_eval) else []
    dev = read_sentences(args.dev_file, True) if args.dev_file and (args.do_eval or not args.do_train) else []
    new = read_sentences(args.predict_file, False) if args.predict_file else []
    if not training and (args.do_train or args.seeds or not (dev or new)):
        raise UserError("there are no sentences for that; give --train_file, --dev_file or --predict_file")
    job = m.Job(args)
    m.report_medians(args, [finetune(training, dev, new, job.with_settings(one)) for one in m.each_seed(args)])


if __name__ == "__main__":
    main()
