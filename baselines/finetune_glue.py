"""Sentences or pairs to labels: the GLUE tasks, or a table of your own.

    python baselines/finetune_glue.py --backbone_path run --task rte --data_dir glue --output_dir rte --seeds 10
    python baselines/finetune_glue.py --backbone_path run --train_file a.csv --dev_file b.csv --text_columns review --label_column stars --output_dir out
    python baselines/finetune_glue.py --param_checkpoint out/model --predict_file new.csv --output_dir labelled

The same command, run again, resumes. Copied elsewhere, it needs only model.py beside it.
"""  # noqa: E501

import contextlib
import csv
import io
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import model as m  # noqa: E402
from model import UserError, flag, say  # noqa: E402


class Task(NamedTuple):
    folder: str
    texts: tuple[int, ...]  # columns, from 0
    label: int
    labels: tuple[str, ...] = ("0", "1")  # none for a regression
    metrics: tuple[str, ...] = ("accuracy",)


TASKS = {
    "cola": Task("CoLA", (3,), 1, metrics=("matthews", "accuracy")),
    "sst-2": Task("SST-2", (0,), 1),
    "mrpc": Task("MRPC", (3, 4), 0, metrics=("accuracy", "f1")),
    "sts-b": Task("STS-B", (7, 8), 9, (), ("pearson", "spearman")),
    "qqp": Task("QQP", (3, 4), 5, metrics=("accuracy", "f1")),
    "mnli": Task("MNLI", (8, 9), -1, ("contradiction", "entailment", "neutral")),
    "qnli": Task("QNLI", (1, 2), 3, ("entailment", "not_entailment")),
    "rte": Task("RTE", (1, 2), 3, ("entailment", "not_entailment")),
    "wnli": Task("WNLI", (1, 2), 3),
}


@dataclass(frozen=True, kw_only=True)
class Settings(m.FinetuningSettings):
    task: str | None = flag(None, "a GLUE task", list(TASKS), group="the data")
    data_dir: Path | None = flag(None, "holds GLUE's own folders, gzipped or not", free=True)
    train_file: Path | None = flag(None, "rows of your own to train on: CSV, TSV or JSON Lines", free=True)
    dev_file: Path | None = flag(None, "rows to score", free=True)
    predict_file: Path | None = flag(None, "rows to label", free=True)
    text_columns: tuple[str, ...] | None = flag(None, "one or two names (default: the model's)", metavar="NAME")
    label_column: str | None = flag(None, "its name (default: the model's)", metavar="NAME")
    regression: bool = flag(False, "the labels are numbers")
    max_seq_length: int = flag(None, "tokens per row (default: 128)", m.LENGTH, also="--max_seq_len")

    recipe: Literal["paper", "transformers"] = flag("paper", "whose head, loss and defaults", group="the optimiser")
    epochs: float = flag(None, "passes over the rows (default: the recipe's for the task)")
    warmup_ratio: float = flag(None, "share of the steps with a rising rate (default: 0.1 for paper, else 0)")
    adam_epsilon: float = flag(None, "added outside the root (default: 1e-6 for paper, else 1e-8)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.task) != bool(self.data_dir):
            raise UserError("--task and --data_dir go together")
        if self.task and (self.train_file or self.dev_file or self.label_column or self.regression):
            raise UserError("--task has its own files and labels; give it, or the flags for a table of your own")
        if len(self.text_columns or ()) > 2:
            raise UserError("--text_columns takes one name, or two for pairs")

    @property
    def trains(self) -> bool:
        """A fine-tuned model is only scored on a task, unless --do_train is given."""
        return self.do_train or not self.do_eval and bool(self.train_file or (self.task and not self.param_checkpoint))


def _with_recipe(args: Settings, saved: m.SavedModel) -> Settings:
    if args.recipe == "paper":
        defaults = {"epochs": 10 if args.task in ("rte", "sts-b") else 3, "warmup_ratio": 0.1, "adam_epsilon": 1e-6}
        defaults |= args.preset_rates(saved.config)
    else:
        defaults = {"epochs": 5 if args.task in ("mrpc", "wnli") else 3, "warmup_ratio": 0, "adam_epsilon": 1e-8}
        defaults |= {"lr": 2e-5, "layerwise_decay": 1}
    positions = saved.config.max_position_embeddings
    if (args.max_seq_length or 0) > positions:
        raise UserError(f"{saved.source} has {positions} positions; lower --max_seq_length to that")
    length = saved.info["trained_length"] if "head" in saved.info and not args.backbone_path else min(128, positions)
    return m.with_defaults(args, defaults | {"max_seq_length": length})


# ---- Tables ----------------------------------------------------------------------------------------------------------


class Example(NamedTuple):
    where: str
    texts: tuple[str, ...]
    label: Any = None  # as the file has it


def _glue_file(args: Settings, name: str) -> Path | None:
    folder = Path(args.data_dir or "", TASKS[args.task or ""].folder)
    return next((path for path in (folder / f"{name}.tsv", folder / f"{name}.tsv.gz") if path.exists()), None)


def read_glue(path: Path, task: str, labelled: bool = True) -> list[Example]:
    """GLUE's files are split at tabs alone: their quotation marks are text."""
    _, texts, label, *_ = TASKS[task]
    if not labelled and task in ("cola", "sst-2", "qqp"):  # whose test files are laid out otherwise
        texts = (1, 2)[: len(texts)]
    lines = [
        (i, line.rstrip("\r").split("\t")) for i, line in enumerate(m.read_text(path).split("\n"), 1) if line.strip()
    ]
    examples, broken = [], []
    for i, cells in lines[task != "cola" or not labelled :]:
        if len(cells) <= max(*texts, label if labelled else 0):
            broken.append(i)
        else:
            examples.append(
                Example(f"{path}, line {i},", tuple(cells[j] for j in texts), cells[label] if labelled else None)
            )
    if broken and not (task == "qqp" and labelled and len(broken) < len(lines) / 1000):
        raise UserError(f"{path}, line {broken[0]}, has too few columns for {task}; mend it, or fetch the file again")
    if broken:  # the official QQP files have a few questions with line breaks in them
        say(f"note: skipped {len(broken)} broken lines of {path}, as the paper's code does; the first is {broken[0]}")
    return examples


def read_table(path: Path, texts: Sequence[str], label: str | None) -> list[Example]:
    """JSON Lines, or CSV or TSV whose header has those names."""
    names, text = [*texts, *filter(None, [label])], m.read_text(path)
    records = _json_records if text.lstrip().startswith(("{", "[")) else _delimited_records
    examples = []
    for line, values in records(text, names, path):
        where = f"{path}, line {line},"
        words = tuple(m.whole_characters("" if x is None else str(x)) for x in values[: len(texts)])
        examples.append(Example(where, words, values[-1] if label else None))
        if label and (values[-1] is None or isinstance(values[-1], list | dict) or not str(values[-1]).strip()):
            raise UserError(f"{where} has no label in {label!r}; give it one, or remove the row")
    return examples


def _json_records(text: str, names: list[str], path: Path) -> Iterator[tuple[int, list[Any]]]:
    for i, line in enumerate(re.split("\r\n?|\n", text), 1):
        if line.strip():
            try:
                record = dict(json.loads(line, strict=False).items())
            except (ValueError, AttributeError, RecursionError):
                raise UserError(f"{path}, line {i}, is not one JSON object; write one on each line") from None
            if missing := [name for name in names if name not in record]:
                raise UserError(f"{path}, line {i}, has no field {missing[0]!r}; add it, or name one of {list(record)}")
            yield i, [record[name] for name in names]


def _delimited_records(text: str, names: list[str], path: Path) -> Iterator[tuple[int, list[Any]]]:
    """The header is the first line in which a tab, a comma or a semicolon sets all the names apart."""
    csv.field_size_limit(len(text) + 2**17)
    lines, wanted = list(io.StringIO(text, newline="")), [name.strip().casefold() for name in names]
    delimiters = ",\t;" if ".csv" in path.name.lower() else "\t,;"
    headers = [
        (
            i,
            delimiter,
            [cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))],
        )
        for i, line in enumerate(lines[:20])
        for delimiter in delimiters
    ]
    first, delimiter, header = max(headers, key=lambda h: len({*wanted} & {*h[2]}), default=(0, ",", []))
    for name, key in zip(names, wanted, strict=True):
        if header.count(key) != 1:
            header = header if {*wanted} & {*header} else max((h[2] for h in headers[:3]), key=len, default=[])
            raise UserError(f"{path}, line {first + 1}, needs one column {name!r}, and has {header}; check its name")
    if first:
        say(f"note: {path} has its header on line {first + 1}, and the lines above are skipped")
    while not header[-1]:
        header.pop()
    for line, cells in _cells(lines, first + 1, delimiter, path):
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise UserError(
                f"{path}, line {line}, has {len(cells)} cells where the header has {len(header)}; mend the row, and "
                "put quotation marks round a text that holds the separator"
            )
        yield line, [cells[header.index(key)].strip() for key in wanted]


def _cells(lines: list[str], start: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """A TSV file may be quoted, as spreadsheets save it. If any line's quotation marks don't fit that, all are text."""
    tabs = {line.count("\t") for line in lines[start - 1 :] if line.strip()}
    inside = (
        r'[^"\r\n]' if len(tabs) == 1 and tabs != {0} else '[^"]'
    )  # if every line is a whole row, no cell spans two
    cell = rf'("({inside}|"")*+"|[^"\t\r\n]*+)'
    raw = delimiter == "\t" and not re.fullmatch(rf"(?:{cell}[\t\r\n])*+{cell}", "".join(lines[start:]))
    quoting: Any = csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL
    reader = csv.reader(lines[start:], delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) or lines[line - 1].strip() == '""':  # how a lone column holds an empty text
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}, has a stray quotation mark ({error}); double it, or remove it") from None


def _key(label: Any) -> str:
    """One spelling for what spreadsheets and JSON write in several ways: 1 and 1.0, true and TRUE."""
    text = str(label).strip()
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", text)


def _class_labels(examples: list[Example]) -> list[Any]:
    """Each once, as it first stands in the file. Numbers are in the order of their values."""
    labels = {_key(example.label): example.label for example in reversed(examples)}
    if len(labels) < 2 or len(labels) > max(100, len(examples) / 2):
        raise UserError(
            f"{examples[0].where} starts {len(examples):,} rows with {len(labels):,} different labels; "
            "check --label_column, or for numbers pass --regression"
        )
    counts = Counter(_key(example.label) for example in examples)  # which shows a misspelt one
    say(f"{len(labels)} labels: {', '.join(f'{key} ({n:,})' for key, n in counts.most_common(30))}")
    return [labels[key] for key in sorted(labels, key=lambda key: (len(key) * key.isdigit(), key))]


def _targets(examples: list[Example], labels: Sequence[Any]) -> np.ndarray:
    """Each example's class, or its number if there are no `labels`."""
    classes, targets = {_key(label): i for i, label in enumerate(labels)}, []
    for where, _, label in examples:
        target = classes.get(_key(label), math.nan)
        with contextlib.suppress(ValueError):
            target = target if labels else float(label)
        if not math.isfinite(target):
            wanted = f"among those of training, {list(labels)[:20]}" if labels else "a number such as 3.5"
            raise UserError(f"{where} has the label {label!r}, which is not {wanted}; mend or remove the row")
        targets.append(target)
    return np.array(targets)


# ---- Rows ------------------------------------------------------------------------------------------------------------


class Row(NamedTuple):
    """[CLS] A [SEP], or [CLS] A [SEP] B [SEP]."""

    ids: list[int]
    first: int  # tokens of the first segment
    length: int
    place: int  # in the file
    target: float


def make_rows(examples: list[Example], targets: Any, tokenizer: Tokenizer, length: int) -> list[Row]:
    special, rows, cut = m.special_ids(tokenizer), [], 0
    for place, (example, target) in enumerate(zip(examples, targets, strict=True)):
        a, b = (tokenizer.encode(text, add_special_tokens=False).ids for text in (*example.texts, "")[:2])
        room = length - (3 if b else 2)
        cut += len(a) + len(b) > room
        while len(a) + len(b) > room:
            (a if len(a) > len(b) else b).pop()
        ids = [special.cls, *a, special.sep, *b, *[special.sep] * bool(b)]
        rows.append(Row(ids, len(a) + 2, len(ids), place, float(target)))
    m.warn_of_unknown((row.ids for row in rows), tokenizer, examples[0].where.rpartition(", line")[0])
    if empty := sum(row.first == 2 for row in rows):
        say(f"note: {empty:,} of {len(rows):,} rows have no first text")
    if cut:
        say(f"note: {cut:,} of {len(rows):,} rows are cut to --max_seq_length {length}")
    return rows


def collate(rows: list[Row], job: m.Job[Settings]) -> list[Tensor]:
    """Ids, segments and the mask of real tokens, padded to the longest of these rows only; and the targets."""
    lengths, firsts = np.array([(row.length, row.first) for row in rows]).T[..., None]
    places = np.arange(lengths.max())
    real = places < lengths
    ids = np.zeros(real.shape, np.int64)
    ids[real] = [token for row in rows for token in row.ids]
    arrays = ids, (real & (places >= firsts)).astype(np.int64), real, np.array([row.target for row in rows], np.float32)
    return [job.to_device(array) for array in arrays]


# ---- The model and its scores ----------------------------------------------------------------------------------------


class Classifier(nn.Module):
    """Logits [rows, outputs] from the state at [CLS], by the paper's head or by transformers' for BERT or ELECTRA."""

    def __init__(self, config: m.Config, head: str, outputs: int, p: float) -> None:
        super().__init__()
        self.encoder, self.kind, self.p = m.Encoder(config), head, p
        self.plain = False  # whether training has found the encoder to be unedited
        hidden = config.hidden_size
        if head == "paper":
            self.head = m.linear(hidden, outputs, nn.init.xavier_uniform_)
        elif head == "bert":
            self.pooler = nn.ModuleDict({"dense": m.linear(hidden, hidden)})
            self.classifier: Any = m.linear(hidden, outputs)
        else:
            self.classifier = nn.ModuleDict({"dense": m.linear(hidden, hidden), "out_proj": m.linear(hidden, outputs)})

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        encode = partial(_first_state, self.encoder) if self.plain and self.encoder.packed else self.encoder
        x, p = encode(ids, segments, real)[:, 0], self.p * self.training
        if self.kind == "paper":
            return self.head(m.dropout(x, p)).float()
        if self.kind == "bert":
            return self.classifier(m.dropout(self.pooler["dense"](x).tanh(), p)).float()
        x = F.gelu(self.classifier["dense"](m.dropout(x, p)))
        return self.classifier["out_proj"](m.dropout(x, p)).float()


def _first_state(encoder: m.Encoder, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
    """The encoder's output at [CLS] alone, [rows, 1, hidden], for which the last layer does next to no work.

    With one query a row, it is cheaper to take the query back through the key matrix, and to mix the states before the
    value matrix, than to compute any key or value.
    """
    last: Any = encoder.layers[-1]
    x = encoder(ids, segments, real, depth=-1)

    def attend(qkv: Tensor, heads: int, p: float) -> Tensor:
        q = qkv.view(len(x), 3, heads, -1)[:, 0]
        _, keys, values = last.qkv.weight.unflatten(0, (3, heads, -1))
        scores = torch.einsum("rhs,hsw->rhw", q * q.shape[-1] ** -0.5, keys) @ x.mT  # the keys' bias shifts all alike
        probs = m.dropout((scores + torch.where(real, 0.0, -10000.0)[:, None]).softmax(-1), p)
        mixed = torch.einsum("rhw,hsw->rhs", probs @ x, values)
        return (mixed + probs.sum(-1, keepdim=True) * last.qkv.bias.view(3, heads, -1)[2]).flatten(1)[:, None]

    return last(x[:, :1], attend)


def losses(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
    if logits.shape[1] == 1:
        return (logits[:, 0] - targets / scale).square()
    return F.cross_entropy(logits, targets.long(), reduction="none")


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Of two vectors, or of two one-hot matrices, for which it is Matthews'. 0 if either is constant."""
    x, y = x - x.mean(0), y - y.mean(0)
    spread = math.sqrt((x * x).sum() * (y * y).sum())
    return float((x * y).sum() / spread) if spread > 1e-12 else 0.0


def _ranks(x: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(x, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[which]  # ties share their mean rank


def score(guesses: np.ndarray, targets: np.ndarray, classes: int) -> dict[str, float]:
    """In percent. `f1` is that of the second of two classes, or else the mean over the classes that occur."""
    if not classes:
        scores = {"pearson": _correlation(guesses, targets), "spearman": _correlation(_ranks(guesses), _ranks(targets))}
    else:
        guessed, true = (x[:, None] == np.arange(classes) for x in (guesses, targets))
        occurrences = guessed.sum(0) + true.sum(0)
        f1 = 2 * (guessed & true).sum(0) / occurrences.clip(min=1)
        scores = {"accuracy": (guesses == targets).mean(), "f1": f1[1] if classes == 2 else f1[occurrences > 0].mean()}
        scores["matthews"] = _correlation(guessed, true)
    return {name: 100 * float(x) for name, x in scores.items()}


@torch.inference_mode()
def predict(model: Classifier, rows: list[Row], scale: float, job: m.Job[Settings]) -> np.ndarray:
    """Each row's class or number, on every rank."""
    found: dict[int, float] = {}
    for group in job.by_length(rows[job.rank :: job.world], job.args.batch_size or 256, 1024):
        with job.autocast():
            logits = model.eval()(*collate(group, job)[:3])
        guesses = logits[:, 0] * scale if logits.shape[1] == 1 else logits.argmax(1)
        found.update(zip((row.place for row in group), guesses.tolist(), strict=True))
    found = {place: guess for share in job.gather(found) for place, guess in share.items()}
    return np.array([found[row.place] for row in rows])


# ---- Training --------------------------------------------------------------------------------------------------------


def train(
    model: Classifier, rows: list[Row], tokenizer: Tokenizer, info: dict[str, Any], job: m.Job[Settings], run: m.Run
) -> None:
    def loss_of(network: nn.Module, group: list[Row]) -> tuple[Tensor, Tensor | None]:
        *inputs, targets = collate(group, job)
        return losses(network(*inputs), targets, info["scale"]), None

    contents = m.checkpoint_contents({"classifier": model.encoder.config}, tokenizer, info)
    model.plain = not m._probe(model.encoder.config, [])
    m.fit(model, rows, loss_of, contents, job, run, as_in_paper=job.args.recipe == "paper")
    run.export()


# ---- The command -----------------------------------------------------------------------------------------------------

_LAST_LAYERS = {"head.weight": "paper", "classifier.weight": "bert", "classifier.out_proj.weight": "electra"}


def _own_head(saved: m.SavedModel) -> dict[str, Any]:
    """What a fine-tuned model, ours or transformers', says of its head."""
    if "head" in saved.info:
        return {name: saved.info[name] for name in ("head", "labels", "scale", "text_columns", "label_column")}
    name = next((name for name in _LAST_LAYERS if name in saved.others), None)
    if not name or "SequenceClassification" not in str(saved.described.get("architectures")):
        raise UserError(
            f"{saved.source} is no fine-tuned classifier; give it as --backbone_path, with rows to train on"
        )
    names, outputs = saved.described.get("id2label", {}), len(saved.others[name])
    labels = [names.get(str(i), f"LABEL_{i}").removeprefix("LABEL_") for i in range(outputs)] if outputs > 1 else []
    return {"head": _LAST_LAYERS[name], "labels": labels, "scale": 1}


def _new_head(saved: m.SavedModel, training: list[Example], args: Settings) -> dict[str, Any]:
    labels = TASKS[args.task].labels if args.task else [] if args.regression else _class_labels(training)
    bert = saved.described.get("model_type") == "bert"
    head = "paper" if args.recipe == "paper" else "bert" if bert else "electra"
    return {"head": head, "labels": list(labels), "scale": 5 if (args.task, head) == ("sts-b", "paper") else 1}


def _for_transformers(head: str, labels: list[Any]) -> dict[str, Any]:
    names = [str(label) for label in labels] or ["score"]
    entries: dict[str, Any] = {"id2label": dict(enumerate(names)), "label2id": {x: i for i, x in enumerate(names)}}
    entries |= {"model_type": head, "architectures": [f"{head.title()}ForSequenceClassification"]}
    entries["problem_type"] = "single_label_classification" if labels else "regression"
    return {} if head == "paper" else entries  # transformers has no class for the paper's head


def _read(args: Settings, texts: Any, label: str | None) -> dict[str, list[Example]]:
    """The examples of each file that the command uses, by the file's part: train, dev, test and new."""
    train, evaluate = args.trains, args.do_eval or not args.do_train
    found = {}
    if args.task:
        suffixes = {"": "_matched", "_mismatched": "_mismatched"} if args.task == "mnli" else {"": ""}
        files = {part + key: part + end for part in ("dev", "test") for key, end in suffixes.items() if evaluate}
        for part, name in (({"train": "train"} if train else {}) | files).items():
            if path := _glue_file(args, name):
                found[part] = read_glue(path, args.task, labelled=not part.startswith("test"))
            elif part in ("train", "dev"):
                raise UserError(f"{args.data_dir} holds no {TASKS[args.task].folder}/{name}.tsv; check --data_dir")
    tables = {"train": args.train_file if train else None, "dev": args.dev_file if evaluate else None}
    for part, path in (tables | {"new": args.predict_file}).items():
        if path and not (texts and (label or part == "new")):
            raise UserError(f"name the columns of {path}, with --text_columns{' and --label_column' * (part != 'new')}")
        if path:
            found[part] = read_table(path, texts, None if part == "new" else label)
    if empty := [part for part in found if not found[part]]:
        raise UserError(f"the file of {empty[0]} rows holds none; check it")
    if not found or ("train" not in found and (args.do_train or args.seeds)):
        raise UserError(
            "there are no rows for that; give --task and --data_dir, --train_file, --dev_file or --predict_file"
        )
    return found


def _build(saved: m.SavedModel, info: dict[str, Any], new_head: bool, job: m.Job[Settings]) -> Classifier:
    args, config = job.args, m.with_dropout(saved.config, job.args)
    p = 0.1 if info["head"] == "paper" and args.hidden_dropout_prob is None else config.hidden_dropout_prob
    torch.manual_seed(args.seed)
    model = Classifier(config, info["head"], len(info["labels"]) or 1, p)
    if new_head:  # a backbone may itself be a classifier, of other labels
        saved = m.without_weights(saved, ("head.", "classifier."))
    say(f"from {saved.source}; new weights: {', '.join(saved.load_into(model)) or 'none'}")
    job.choose_kernels(model, args.max_seq_length)
    return model.to(job.device)


def _write_outputs(guesses: dict[str, np.ndarray], labels: list[Any], args: Settings) -> None:
    for part, found in guesses.items():
        named = [labels[i] for i in found] if labels else found.tolist()
        if not part.startswith("test"):
            beside_dev = part == "new" and ("dev" in guesses or (args.output_dir / "results.json").exists())
            path = args.output_dir / f"{'test_' * beside_dev}predictions{part[3:]}.json"
            m.write_result(path, named)
            say(f"wrote {len(named):,} labels to {path}")
        elif torch.distributed.get_rank() == 0:
            cells = named if labels else [f"{x:.3f}" for x in found.clip(0, 5)]
            table = "".join(f"{i}\t{cell}\n" for i, cell in enumerate(cells))
            m.write_text(args.output_dir / f"submission{part[4:]}.tsv", f"index\tprediction\n{table}")


def finetune(job: m.Job[Settings]) -> dict[str, float]:
    """One seed's work. Returns its scores, if there is a dev file."""
    resumed = bool(m.list_checkpoints(job.args.output_dir)) and (job.args.trains or not job.args.param_checkpoint)
    saved = m.load_model(job.args.model_source(resumed))
    job = job.with_settings(args := _with_recipe(job.args, saved))
    info = _own_head(saved) if resumed or args.param_checkpoint else {}
    columns = {name: getattr(args, name) or info.get(name) for name in ("text_columns", "label_column")}
    examples = _read(args, *columns.values())
    new_head = not info and "train" in examples
    info = (_new_head(saved, examples["train"], args) if new_head else _own_head(saved)) | columns
    numbers = not TASKS[args.task].labels if args.task else args.regression or not info["labels"]
    if numbers == bool(info["labels"]):
        raise UserError(
            f"{saved.source} gives {'classes' if numbers else 'numbers'}; give it as --backbone_path instead"
        )
    if saved.config.type_vocab_size < 2 and any(len(found[0].texts) > 1 for found in examples.values()):
        raise UserError(f"{saved.source} has one token type, and pairs need two; use another model")
    if "train" in examples and args.recipe == "paper" and args.task in ("mrpc", "sts-b"):
        examples["train"] += [example._replace(texts=example.texts[::-1]) for example in examples["train"]]
    labels, labelled = info["labels"], [part for part in examples if part.startswith(("train", "dev"))]
    targets = {part: _targets(examples[part], labels) for part in labelled}
    rows = {
        part: make_rows(found, targets.get(part, [0] * len(found)), saved.tokenizer, args.max_seq_length)
        for part, found in examples.items()
    }
    model, run = _build(saved, info, new_head, job), None

    if training := rows.pop("train", None):
        run = m.Run.open(job, "finetune_glue", m.fingerprint(repr(row).encode() for row in training), global_batch=32)
        if run.finished:
            say(f"{run.folder} is finished, at step {run.saved_step}")
        else:
            info |= {"base_model": args.backbone_path or args.param_checkpoint, "trained_length": args.max_seq_length}
            info |= {"data": {"training rows": len(training)}, "transformers": _for_transformers(info["head"], labels)}
            train(model, training, saved.tokenizer, m.plain_values(info), job, run)

    guesses = {part: predict(model, found, info["scale"], job) for part, found in rows.items()}
    results: dict[str, float] = {}
    for part in targets.keys() - {"train"}:
        scores = score(guesses[part], targets[part], len(labels))
        results |= {name + part[3:]: scores[name] for name in (TASKS[args.task].metrics if args.task else scores)}
    _write_outputs(guesses, labels, args)
    return m.conclude(run, dict(sorted(results.items())), args)


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = Settings(**(given := m.read_flags(Settings, __doc__, argv)))
    if args.param_checkpoint and not args.trains and (ignored := given.keys() & {"lr", "epochs", "num_train_steps"}):
        raise UserError(f"--{min(ignored)} would be ignored; to train a fine-tuned model further, pass --do_train")
    job = m.Job(args)
    m.report_medians(args, [finetune(job.with_settings(one)) for one in m.each_seed(args)])


if __name__ == "__main__":
    main()
