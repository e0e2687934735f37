"""A model and questions to answers and scores: SQuAD 1.1, SQuAD 2.0, or questions of your own.

    torchrun --nproc_per_node 2 finetune_squad.py --backbone_path run --data_dir squad --version 2.0 --output_dir qa
    python finetune_squad.py --param_checkpoint qa/model --question "Who wrote it?" --context "Ada wrote it."
    python finetune_squad.py --score qa/predictions.json --dev_file squad/dev-v2.0.json

The same command, run again, resumes.
"""

import argparse
import gzip
import itertools
import json
import math
import re
import string
import sys
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn
from tqdm import tqdm

from model import (
    COUNT,
    POSITIVE,
    PRESETS,
    SHARE,
    UNSPACED,
    WHOLE,
    Config,
    Encoder,
    Job,
    Optimizer,
    Parser,
    Progress,
    Run,
    SavedModel,
    UserError,
    add_training_flags,
    clean_exit,
    fingerprint,
    learning_rate,
    linear,
    list_checkpoints,
    load_model,
    memory_advice,
    number,
    read_training_flags,
    save_model,
    say,
    special_ids,
    wait_for_ranks,
    with_dropout,
    write_json,
)

_CPU_TRAINING_TOKENS, _CPU_PREDICTION_TOKENS = 512, 1024  # a pass; prediction sorts all windows, so it pads less

# The flags that decide what a run computes. A resumed run must repeat them, and may change any other.
_RECIPE = """qa_head epochs num_train_steps warmup_ratio lr layerwise_decay untunable_depth wd adam_betas adam_epsilon
    max_grad_norm max_seq_length doc_stride max_query_length seed hidden_dropout_prob attention_dropout_prob
    backbone_path param_checkpoint""".split()  # noqa: SIM905
_WINDOW_DEFAULTS = {"doc_stride": None, "max_query_length": 64, "max_answer_length": 30}  # a model keeps its own


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    flag = parser.flag
    flag("--backbone_path", str, None, "a model folder, run, checkpoint or hub name to fine-tune")
    flag("--param_checkpoint", str, None, "a fine-tuned model, to use or to train further")
    flag("--model_name", list(PRESETS), None, "the preset of --lr and --layerwise_decay (default: the nearest)")
    flag("--output_dir", Path, None, "the folder for the model, the answers and the scores")
    flag("--train_file", Path, None, "questions to train on: SQuAD's JSON, flat records or MRQA")
    flag("--dev_file", Path, None, "questions to score")
    flag("--data_dir", Path, None, "a folder with train-vVERSION.json and dev-vVERSION.json")
    flag("--version", ["1.1", "2.0"], None, "2.0 may answer with nothing (default: as the data and the model say)")
    flag("--predict_file", Path, None, "questions to answer without scoring")
    flag("--question", str, None, "one question to answer from --context")
    flag("--context", str, None, "its passage")
    flag("--score", Path, None, "only score this predictions file against the dev file")
    flag("--qa_head", ["paper", "linear"], None, "default: the model's own, else the paper's")
    flag("--epochs", POSITIVE, 2.0, "passes over the windows, unless --num_train_steps is given")
    flag("--warmup_ratio", SHARE, 0.1, "share of the steps with a rising rate")
    flag("--layerwise_decay", number(float, "(0, 1]"), None, "factor on the rate per layer down; 1 for none")
    flag("--untunable_depth", number(int, "[-1, inf)"), 0, "if above 0, freeze the embeddings and this many layers")
    flag("--max_seq_length --max_seq_len", number(int, "[8, inf)"), None, "default: the model's trained length, or 512")
    flag("--doc_stride", COUNT, None, "step between windows (default: 128, or half a window if that is less)")
    flag("--max_query_length", COUNT, None, "tokens kept of a question, at most half a row (default: 64)")
    flag("--max_answer_length", COUNT, None, "most tokens in an answer (default: 30)")
    flag("--start_top_n", COUNT, 20, "starts tried per window")
    flag("--end_top_n", COUNT, 20, "ends tried per start")
    flag("--n_best_size", WHOLE, 20, "answers per question in nbest_predictions.json")
    flag("--null_threshold", number(float, "[-inf, inf]"), None, "no answer above this (default: the model's, or 0)")
    flag("--eval_batch_size", COUNT, 32, "most windows per pass in prediction")
    flag("--all_evaluate", bool, False, "also score every kept checkpoint")
    flag("--overwrite_cache", bool, False, "accepted for GluonNLP's commands; nothing is cached")
    add_training_flags(parser, weight_decay=0.0, save_interval=1000)
    args = read_training_flags(parser, argv)

    both = not (args.do_train or args.do_eval or args.score)
    if args.data_dir:
        args.dev_file = args.dev_file or args.data_dir / f"dev-v{args.version or '1.1'}.json"
        if args.do_train or (both and not args.param_checkpoint):
            args.train_file = args.train_file or args.data_dir / f"train-v{args.version or '1.1'}.json"
    args.do_train = bool(args.do_train or (both and args.train_file))
    args.do_eval = bool(args.do_eval or args.all_evaluate or (both and args.dev_file))
    if not (args.do_train or args.do_eval or args.score or args.predict_file or args.question is not None):
        parser.error("nothing to do: give --train_file, --dev_file, --data_dir, --predict_file or --question")
    if args.do_train and not args.train_file:
        parser.error("training needs --train_file or --data_dir")
    if (args.do_eval or args.score) and not args.dev_file:
        parser.error("scoring needs --dev_file or --data_dir")
    if (args.do_train or args.predict_file or args.all_evaluate) and not args.output_dir:
        parser.error("give --output_dir, for the results")
    if args.all_evaluate and not (args.do_train or list_checkpoints(args.output_dir)):
        parser.error(f"--all_evaluate finds no checkpoints in {args.output_dir}; give a fine-tuning run's folder")
    if (args.question is None) != (args.context is None):
        parser.error("--question and --context go together")
    if args.backbone_path and args.param_checkpoint:
        parser.error("give --backbone_path or --param_checkpoint, not both")
    if args.overwrite_cache:
        say("note: --overwrite_cache has no effect, since nothing is cached")
    return args


# ---- Questions -------------------------------------------------------------------------------------------------------


@dataclass
class Question:
    id: str
    text: str
    context: str
    answers: list[str] | None  # None if unlabelled, empty if unanswerable
    start: int | None = None  # of the first answer in the context, as the file gives it


def _read_json_values(path: Path) -> list[Any]:
    """The one value in a JSON file, or the many in JSON Lines; gzip and any Unicode encoding are recognised."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data))
        decoder, content, values, end = json.JSONDecoder(strict=False), re.compile(r"[^\s\ufeff]"), [], 0
        while match := content.search(text, end):
            value, end = decoder.raw_decode(text, match.start())
            values.append(value)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError, EOFError, OSError, zlib.error) as error:
        raise UserError(f"{path} is not whole JSON or JSON Lines ({error}); mend it, or fetch it again") from None
    return values


def _field(record: Any, name: str, kind: type, where: str) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(name), kind):
        raise UserError(
            f"{where} needs the field {name!r}, a {'list' if kind is list else 'string'}. A file holds "
            "SQuAD's nested JSON, MRQA, or records with question, context and answers"
        )
    return _whole_characters(record[name]) if kind is str else record[name]


def _whole_characters(text: str) -> str:
    """Half a surrogate pair can be neither tokenized nor written. Its stand-in keeps every offset."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _flatten(node: Any, where: str, depth: int = 0) -> Iterator[tuple[str, Any, str]]:
    """Each question's place, record and context, from any of the nestings that question files have."""
    inner = [key for key in ("data", "paragraphs") if key in node] if isinstance(node, dict) else []
    if depth < 5 and (isinstance(node, list) or inner):
        for i, child in enumerate(_field(node, inner[0], list, where) if inner else node, 1):
            yield from _flatten(child, f"{where}, {inner[0] if inner else 'record'} {i}", depth + 1)
    elif isinstance(node, dict) and "qas" in node:
        context = _field(node, "context", str, where)
        yield from ((f"{where}, qas {i}", qa, context) for i, qa in enumerate(_field(node, "qas", list, where), 1))
    elif not (isinstance(node, dict) and node.keys() == {"header"}):
        yield where, node, _field(node, "context", str, where)


def _parse_answers(record: dict[str, Any], where: str) -> tuple[list[str] | None, int | None]:
    if str(record.get("is_impossible")).lower() in ("true", "1"):
        return [], None
    answers = record.get("answers")
    if answers is None:
        return None, None
    texts: list[Any]
    try:
        if isinstance(answers, dict):  # the datasets library's columns, or one answer
            texts, starts = (x if isinstance(x, list) else [x] for x in (answers["text"], answers.get("answer_start")))
        elif record.get("detected_answers"):  # MRQA: the span to train on, then every accepted spelling
            detected = record["detected_answers"][0]
            texts, starts = list(dict.fromkeys([detected["text"], *answers])), [detected["char_spans"][0][0]]
        else:
            items = [
                {"text": a} if isinstance(a, str) else a for a in ([answers] if isinstance(answers, str) else answers)
            ]
            texts, starts = [item["text"] for item in items], [item.get("answer_start") for item in items]
        start = int(float(starts[0])) if starts and starts[0] not in (None, "") else None
        texts = [_whole_characters(text) for text in texts if text != ""]
        if not texts and record.get("is_impossible") is False:
            texts = [""]  # an empty answer, which is rejected later
        return texts, start
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UserError(
            f'{where} has a field \'answers\' that can\'t be read; write it as [{{"text": "...", "answer_start": 0}}]'
        ) from None


def read_questions(path: Path, labelled: bool) -> list[Question]:
    values = _read_json_values(path)
    questions: dict[str, Question] = {}
    for where, record, context in _flatten(values[0] if len(values) == 1 else values, str(path)):
        text = _field(record, "question", str, where)
        ids = [record[key] for key in ("qid", "id") if record.get(key) not in (None, "")]
        id_ = str(ids[0]) if ids else f"question-{len(questions)}"
        if id_ in questions:
            raise UserError(f"{where} repeats the id {id_!r}; give each question an id of its own")
        questions[id_] = Question(id_, text, context, *_parse_answers(record, where))
        if labelled and questions[id_].answers is None:
            raise UserError(
                f"{where} has no field 'answers', so it is unlabelled. Give it one ([] if it has no "
                "answer), or use the file with --predict_file"
            )
    if not questions:
        raise UserError(f"{path} holds no questions; check the file")
    return list(questions.values())


def find_answer(context: str, answer: str, start: int | None) -> int | None:
    """Where the answer is: at `start`, or else at its nearest occurrence. None if the passage doesn't hold it."""
    if start is not None and start >= 0 and context[start : start + len(answer)].lower() == answer.lower():
        return start
    exact = re.escape(answer)
    whole_words = [rf"\b{exact}\b"] if start is None else []
    for pattern in [*whole_words, exact, f"(?i:{exact})"]:
        if places := [match.start() for match in re.finditer(f"(?={pattern})", context)]:
            return min(places, key=lambda place: abs(place - (start or 0)))
    return None


# ---- Windows ---------------------------------------------------------------------------------------------------------


class Window(NamedTuple):
    """One row, [CLS] question [SEP] part of the passage [SEP]."""

    question: int  # its index
    prefix: np.ndarray  # the ids of [CLS] question [SEP]
    passage: np.ndarray  # the ids of this part of the passage
    offsets: np.ndarray  # [tokens, 2], their characters in the context
    owned: np.ndarray  # [tokens], whether this window gives the token its most context
    start: int  # the answer's first position in the row, or 0 if the window doesn't hold all of it
    end: int

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.passage) + 1


_VERDICTS = ("good", "repaired", "rejected")  # always reported; the other fates only where they occur
_FATES = (*_VERDICTS, "unanswerable", "unlabelled", "in no window", "over --max_answer_length", "to a cut question")


def make_windows(
    questions: list[Question], tokenizer: Tokenizer, args: argparse.Namespace
) -> tuple[list[Window], dict[str, list[str]]]:
    """Every question's windows, and the ids of the questions by what became of their first answer."""
    special = special_ids(tokenizer)
    tokens = _tokenize([text for question in questions for text in (question.context, question.text)], tokenizer)
    windows, fates = [], {fate: list[str]() for fate in _FATES}
    for index, question in enumerate(questions):
        (whole_query, _), (ids, offsets) = tokens[question.text], tokens[question.context]
        query = whole_query[: min(args.max_query_length, args.max_seq_length // 2)]
        prefix = np.array([special.cls, *query, special.sep], np.int32)
        room = args.max_seq_length - len(prefix) - 1
        stride = min(args.doc_stride, room) if args.doc_stride else max(1, min(128, room // 2))
        begins = range(0, max(0, len(ids) - room) + stride, stride)
        owners = _owners(len(ids), begins, room)
        fate, span = _answer_tokens(question, offsets)
        holders = [begin for begin in begins if span and begin <= span[0] and span[-1] < begin + room]
        for begin in begins:
            part, shift = slice(begin, begin + room), len(prefix) - begin
            start, end = (span[0] + shift, span[-1] + shift) if begin in holders else (0, 0)
            windows.append(Window(index, prefix, ids[part], offsets[part], owners[part] == begin, start, end))
        fates[fate].append(question.id)
        if len(query) < len(whole_query):
            fates["to a cut question"].append(question.id)
        if span and not holders:
            fates["in no window"].append(question.id)
        if len(span) > args.max_answer_length:
            fates["over --max_answer_length"].append(question.id)
    return windows, fates


def _tokenize(texts: list[str], tokenizer: Tokenizer) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The ids and offsets of each distinct text."""
    texts, tokens = list(dict.fromkeys(texts)), {}
    for first in range(0, len(texts), 1024):
        chunk = texts[first : first + 1024]
        for text, encoding in zip(chunk, tokenizer.encode_batch(chunk, add_special_tokens=False), strict=True):
            tokens[text] = np.array(encoding.ids, np.int32), _offsets(text, encoding)
    return tokens


def _owners(tokens: int, begins: range, room: int) -> np.ndarray:
    """For each token of a passage, where the window begins that gives it the most context, by BERT's measure."""
    best, owners = np.full(tokens, -1.0), np.zeros(tokens, int)
    if len(begins) > 1:
        for begin in begins:
            place = np.arange(min(room, tokens - begin))
            margin = np.minimum(place, place[::-1]) + 0.01 * len(place)
            better = begin + np.flatnonzero(margin > best[begin : begin + room])
            best[better], owners[better] = margin[better - begin], begin
    return owners


def _offsets(text: str, encoding: Any) -> np.ndarray:
    """Each token's characters. Marks that the normaliser merged or stripped go back to the token before them."""
    offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
    if not text.isascii():
        for offset, following in zip(offsets, [*offsets[1:, 0], len(text)], strict=False):
            for c in text[offset[1] : following]:
                if unicodedata.category(c)[0] != "M" and not "\u1160" <= c <= "\u11ff":  # the rest of a Hangul syllable
                    break
                offset[1] += 1
    return offsets


def _answer_tokens(question: Question, offsets: np.ndarray) -> tuple[str, range]:
    """What became of the first answer, and the tokens that cover it."""
    if not question.answers:
        return "unlabelled" if question.answers is None else "unanswerable", range(0)
    answer = question.answers[0].strip()
    given = None if question.start is None else question.start + question.answers[0].index(answer)
    start = find_answer(question.context, answer, given) if answer else None
    if start is None:
        return "rejected", range(0)
    covering = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(answer)))
    if not len(covering):
        return "rejected", range(0)
    return "good" if start == given else "repaired", range(covering[0], covering[-1] + 1)


def _checked_windows(
    path: Path, questions: list[Question], tokenizer: Tokenizer, args: argparse.Namespace, training: bool = False
) -> list[Window]:
    windows, fates = make_windows(questions, tokenizer, args)
    counts = ", ".join(f"{len(ids):,} {fate}" for fate, ids in fates.items() if ids or fate in _VERDICTS)
    say(f"{path}: {len(questions):,} questions in {len(windows):,} windows; answers: {counts}")
    if training and (rejected := set(fates["rejected"])):
        say(f"warning: left out of training, as their answers are not in their passages: {' '.join(fates['rejected'])}")
        windows = [window for window in windows if questions[window.question].id not in rejected]
    if not windows:
        raise UserError(f"{path} has no answer that occurs in its passage; check the fields 'answers' and 'context'")
    return windows


class Batch(NamedTuple):
    ids: Tensor  # [rows, length]
    segments: Tensor  # [rows, length], 1 in the passage and its [SEP]
    real: Tensor  # [rows, length], false at padding
    starts: Tensor  # [rows], 0 for no answer
    ends: Tensor  # [rows]


def collate(windows: list[Window], sep: int, job: Job) -> Batch:
    """Pad to the longest of these windows only."""
    lengths = np.array([window.length for window in windows])
    ids = np.full((len(windows), lengths.max()), sep, np.int64)  # attention never reaches the spare ones
    for row, window in zip(ids, windows, strict=True):
        row[: window.length - 1] = np.concatenate([window.prefix, window.passage])
    place = np.arange(ids.shape[1])
    real = place < lengths[:, None]
    segments = real & (place >= np.array([[len(window.prefix)] for window in windows]))
    starts, ends = np.array([[window.start for window in windows], [window.end for window in windows]], np.int64)
    return Batch(*map(job.to_device, (ids, segments.astype(np.int64), real, starts, ends)))


def group_by_length(windows: list[Window], rows: int, cpu_tokens: int, job: Job) -> list[list[Window]]:
    """Passes of at most `rows` windows of like length. On a CPU, small passes cost less than large ones' padding."""
    tokens = cpu_tokens if job.device.type == "cpu" else math.inf
    passes: list[list[Window]] = []
    for window in sorted(windows, key=lambda window: -window.length):
        if not passes or len(passes[-1]) == rows or (len(passes[-1]) + 1) * passes[-1][0].length > tokens:
            passes.append([])
        passes[-1].append(window)
    return passes


# ---- The model and its loss ------------------------------------------------------------------------------------------


class PaperHead(nn.Module):
    """The end depends on the start, and a classifier says whether there is no answer."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        xavier = nn.init.xavier_uniform_
        self.start = linear(hidden, 1, xavier)
        self.end_hidden, self.end_out = linear(2 * hidden, 512, xavier), linear(512, 1, xavier)
        self.answerable_hidden, self.answerable_out = linear(2 * hidden, 512, xavier), linear(512, 1, xavier)

    def start_logits(self, x: Tensor) -> Tensor:
        return self.start(x)[..., 0]

    def end_logits(self, x: Tensor, starts: Tensor) -> Tensor:
        """[rows, starts, length]. A linear map of two joined states is a sum of two maps, each computed once."""
        of_start, of_token = self.end_hidden.weight.chunk(2, 1)
        at_starts = F.linear(x.take_along_dim(starts[..., None], 1), of_start, self.end_hidden.bias)
        return self.end_out(F.gelu(at_starts[:, :, None] + F.linear(x, of_token)[:, None]))[..., 0]

    def no_answer_logit(self, x: Tensor, start_logits: Tensor) -> Tensor:
        mean = (start_logits.softmax(-1)[..., None] * x).sum(1)
        return self.answerable_out(F.gelu(self.answerable_hidden(torch.cat([x[:, 0], mean], -1))))[:, 0].float()


class LinearHead(nn.Module):
    """BERT's and transformers' head: start and end are independent."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qa_outputs = linear(hidden, 2, nn.init.xavier_uniform_)

    def start_logits(self, x: Tensor) -> Tensor:
        return self.qa_outputs(x)[..., 0]

    def end_logits(self, x: Tensor, starts: Tensor) -> Tensor:
        return self.qa_outputs(x)[:, None, :, 1].expand(-1, starts.shape[1], -1)


class Beams(NamedTuple):
    starts: Tensor  # [rows, top starts]
    start_log_probs: Tensor
    ends: Tensor  # [rows, top starts, top ends]
    end_log_probs: Tensor
    no_answer: Tensor  # [rows], high if the window seems to hold no answer


class Reader(nn.Module):
    def __init__(self, config: Config, qa_head: str) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.head = PaperHead(config.hidden_size) if qa_head == "paper" else LinearHead(config.hidden_size)

    def _encode(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The states, the start logits, and the penalty that keeps answers to [CLS] and the passage."""
        x = self.encoder(batch.ids, batch.segments, batch.real)
        penalty = F.pad(1000.0 * (batch.segments[:, 1:] - 1), (1, 0))
        return x, self.head.start_logits(x) + penalty, penalty

    def forward(self, batch: Batch) -> Tensor:
        """Each window's loss."""
        x, start_logits, penalty = self._encode(batch)
        end_logits = self.head.end_logits(x, batch.starts[:, None])[:, 0] + penalty
        losses = F.cross_entropy(start_logits, batch.starts, reduction="none") / 2
        losses = losses + F.cross_entropy(end_logits, batch.ends, reduction="none") / 2
        if isinstance(self.head, PaperHead):
            logit, label = self.head.no_answer_logit(x, start_logits), (batch.starts == 0).float()
            losses = losses + 0.5 * F.binary_cross_entropy_with_logits(logit, label, reduction="none")
        return losses

    def beams(self, batch: Batch, top_starts: int, top_ends: int) -> Beams:
        x, start_logits, penalty = self._encode(batch)
        start_log_probs = start_logits.log_softmax(-1)
        start = start_log_probs.topk(min(top_starts, x.shape[1]))
        end_log_probs = (self.head.end_logits(x, start.indices) + penalty[:, None]).log_softmax(-1)
        end = end_log_probs.topk(min(top_ends, x.shape[1]))
        if isinstance(self.head, PaperHead):
            no_answer = self.head.no_answer_logit(x, start_logits)
        else:  # much as in BERT: how much better [CLS] scores than the passage does
            no_answer = start_log_probs[:, 0] - start_log_probs[:, 1:].amax(1)
            no_answer += end_log_probs[:, 0, 0] - end_log_probs[:, 0, 1:].amax(1)
        return Beams(start.indices, start.values, end.indices, end.values, no_answer)


def make_optimizer(model: Reader, args: argparse.Namespace, scale_loss: bool) -> Optimizer:
    """Freezes the lowest layers, and lowers the rate from the head down."""
    layers, multipliers = model.encoder.config.num_hidden_layers, {}
    for name, parameter in model.encoder.named_parameters("encoder"):
        depth = int(name.split(".")[2]) + 1 if name.startswith("encoder.layers.") else 0
        parameter.requires_grad_(args.untunable_depth <= 0 or depth > args.untunable_depth)
        # The top layer gets the decay squared. That is a slip in the paper's code, but its scores come from it.
        multipliers[name] = args.layerwise_decay ** (layers + 2 - depth)
    return Optimizer(model, args, scale_loss, multipliers)


def _build_reader(saved: SavedModel, args: argparse.Namespace, job: Job, training: bool = False) -> Reader:
    torch.manual_seed(args.seed)
    model = Reader(with_dropout(saved.config, args), args.qa_head)
    new = saved.load_into(model)
    if new and not training:
        raise UserError(f"{saved.source} has no trained {args.qa_head} head; fine-tune it first, with --train_file")
    if training:
        say(f"from {saved.source}; new weights: {', '.join(new) or 'none'}")
    job.choose_kernels(model, args.max_seq_length)
    return model.to(job.device)


# ---- Answers and scores ----------------------------------------------------------------------------------------------


class Answer(NamedTuple):
    score: float
    start: int  # characters in the context
    end: int


class Prediction(NamedTuple):
    answers: list[Answer]  # the best first
    no_answer: float


def decode(window: Window, beams: Beams, max_answer_length: int, keep: int) -> list[Answer]:
    """The best spans in one row's beams that lie in the passage and start where this window has the most context."""
    starts, ends = beams.starts.numpy()[:, None] - len(window.prefix), beams.ends.numpy() - len(window.prefix)
    starts = np.broadcast_to(starts, ends.shape)
    valid = (starts >= 0) & (starts <= ends) & (ends < len(window.passage)) & (ends - starts < max_answer_length)
    valid[valid] = window.owned[starts[valid]]
    scores = (beams.start_log_probs[:, None] + beams.end_log_probs).numpy()[valid]
    best = np.argsort(-scores, kind="stable")[:keep]
    spans = window.offsets[starts[valid][best], 0].tolist(), window.offsets[ends[valid][best], 1].tolist()
    return list(map(Answer, scores[best].tolist(), *spans))


@torch.inference_mode()
def predict(model: Reader, windows: list[Window], sep: int, job: Job) -> list[Prediction]:
    """One prediction per question, on every rank. Each rank reads its own share of the questions."""
    args, keep = job.args, max(1, job.args.n_best_size)
    found: dict[int, Prediction] = {}
    mine = [window for window in windows if window.question % job.world == job.rank]
    model.eval()
    passes = group_by_length(mine, args.eval_batch_size, _CPU_PREDICTION_TOKENS, job)
    for group in tqdm(passes, "predicting", disable=True if job.rank else None, leave=False):
        with job.autocast(), memory_advice("--eval_batch_size", args.eval_batch_size):
            beams = [x.cpu() for x in model.beams(collate(group, sep, job), args.start_top_n, args.end_top_n)]
        for window, row in zip(group, map(Beams, *beams), strict=True):
            answers, no_answer = found.get(window.question, ([], math.inf))
            answers = sorted(answers + decode(window, row, args.max_answer_length, keep), reverse=True)[:keep]
            found[window.question] = Prediction(answers, min(no_answer, float(row.no_answer)))
    shares: list[Any] = [found] * job.world
    dist.all_gather_object(shares, found)
    return [shares[index % job.world][index] for index in range(windows[-1].question + 1)]


def _describe(question: Question, answer: Answer) -> dict[str, Any]:
    text = question.context[answer.start : answer.end]  # some tokenizers count the space before a word as part of it
    start = answer.start + len(text) - len(text.lstrip())
    return {"text": text.strip(), "start": start, "end": start + len(text.strip()), "score": answer.score}


def answer_texts(
    questions: list[Question], predictions: list[Prediction], threshold: float = math.inf
) -> dict[str, str]:
    return {
        question.id: _describe(question, answers[0])["text"] if answers and no_answer <= threshold else ""
        for question, (answers, no_answer) in zip(questions, predictions, strict=True)
    }


_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(text: str) -> list[str]:
    """SQuAD's normal form: lower case, no ASCII punctuation, no articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _characters(text: str) -> list[str]:
    return [c for c in text.lower() if unicodedata.category(c)[0] not in "PZC"]


def _f1(guess: list[str], gold: list[str]) -> float:
    shared = (Counter(guess) & Counter(gold)).total()
    return 2 * shared / (len(guess) + len(gold)) if guess or gold else 1.0


def question_scores(questions: list[Question], texts: dict[str, str]) -> dict[str, np.ndarray]:
    """Each metric for each question, in percent, against its best-matching gold answer. A missing answer scores 0."""
    metrics = {"exact": (_words, lambda guess, gold: guess == gold), "f1": (_words, _f1)}
    if 10 * sum(bool(UNSPACED.search(q.answers[0])) for q in questions if q.answers) > len(questions):
        metrics["char_f1"] = (_characters, _f1)
    version_2 = not all(question.answers for question in questions)  # whose script ignores answers such as "."
    scores = {name: np.zeros(len(questions)) for name in metrics}
    for i, question in enumerate(questions):
        if question.id not in texts:
            continue
        golds = [gold for gold in question.answers or [] if _words(gold) or not version_2] or [""]
        for name, (units, metric) in metrics.items():
            guess = units(texts[question.id])
            if guess or version_2 or name != "f1":  # 1.1's script gives two empty answers no F1
                scores[name][i] = 100 * max(metric(guess, units(gold)) for gold in golds)
    return scores


def score(questions: list[Question], texts: dict[str, str]) -> dict[str, float]:
    """What the official scripts print."""
    scores = question_scores(questions, texts)
    answerable = np.array([bool(question.answers) for question in questions])
    groups = {"": np.ones_like(answerable)}
    if not answerable.all():
        groups |= {"HasAns_": answerable, "NoAns_": ~answerable}
    results: dict[str, float] = {}
    for prefix, members in groups.items():
        if members.any():
            results |= {prefix + name: float(values[members].mean()) for name, values in scores.items()}
            results[prefix + "total"] = int(members.sum())
    return results


def best_thresholds(questions: list[Question], predictions: list[Prediction]) -> dict[str, float]:
    """For each metric, the best score that any no-answer threshold reaches, and a threshold that does.

    That lies midway between two questions' scores: on one of them, the rounding of another batch could flip it.
    """
    levels, ranks = np.unique([prediction.no_answer for prediction in predictions], return_inverse=True)
    thresholds = [levels[0] - 1, *(levels[:-1] + levels[1:]) / 2, levels[-1] + 1]
    silent = question_scores(questions, {question.id: "" for question in questions})
    results = {}
    for name, answered in question_scores(questions, answer_texts(questions, predictions)).items():
        totals = np.cumsum([silent[name].sum(), *np.bincount(ranks, answered - silent[name])])
        results[f"best_{name}"] = float(totals.max() / len(questions))
        results[f"best_{name}_thresh"] = float(thresholds[totals.argmax()])
    return results


# ---- Training --------------------------------------------------------------------------------------------------------


def train_step(
    ddp: nn.Module, optimizer: Optimizer, windows: list[Window], micro: int, lr: float, sep: int, job: Job
) -> tuple[Tensor, Tensor]:
    """One update from a global batch. Returns this rank's part of the mean loss, and the gradient's norm."""
    mine = sorted(windows, key=lambda window: window.length)[job.rank :: job.world]  # like work for every rank
    weight = bool(mine) / len(windows)  # a rank without a window still takes part, with one that counts for nothing
    passes = group_by_length(mine or windows[:1], micro, _CPU_TRAINING_TOKENS, job)
    total = torch.zeros((), device=job.device)
    for group in job.passes(ddp, passes):
        with job.autocast():
            loss = ddp(collate(group, sep, job)).sum() * weight
        (loss * job.world * optimizer.loss_scale).backward()  # DDP divides by the number of ranks
        total += loss.detach()
    return total, optimizer.step(lr)


def _shuffled(windows: list[Window], seed: int, skip: int) -> Iterator[Window]:
    """The endless stream of shuffled epochs, from place `skip` on."""
    for epoch in itertools.count(skip // len(windows)):
        order = np.random.default_rng([seed, epoch]).permutation(len(windows))
        yield from (windows[i] for i in order[max(0, skip - epoch * len(windows)) :])


def train(model: Reader, tokenizer: Tokenizer, windows: list[Window], job: Job, run: Run) -> bool:
    """Fine-tune and write the model folder. False if told to stop first."""
    args, global_batch, sep = job.args, run.settings["global_batch_size"], special_ids(tokenizer).sep
    optimizer = make_optimizer(model, args, scale_loss=job.dtype == torch.float16)
    last = args.num_train_steps or math.ceil(args.epochs * len(windows) / global_batch)
    config = model.encoder.config
    micro = job.micro_batch(global_batch, config, args.max_seq_length)
    say(f"{last:,} steps of {global_batch} windows at rate {args.lr}; {job.describe()}")
    say(f"dropout: {config.hidden_dropout_prob} on hidden states, {config.attention_probs_dropout_prob} on attention")
    step = run.resume(model, optimizer)
    stream = _shuffled(windows, args.seed, step * global_batch)
    info = {"trained_length": args.max_seq_length, "qa_head": args.qa_head}
    info |= {name: getattr(args, name) for name in _WINDOW_DEFAULTS}
    if args.version == "2.0":
        info["null_threshold"] = 0.0
    contents = {"configs": {"reader": asdict(config)}, "tokenizer": tokenizer.to_str(), "info": info}
    if args.compile:
        job.compile(model, dynamic=True)

    with memory_advice("--batch_size", micro), job.catching_signals(), Progress(step, last) as progress:
        ddp = job.parallel(model, lambda ddp: ddp(collate(windows[:1], sep, job)).sum())
        losses, tokens, flops = torch.zeros((), device=job.device), 0, 0
        while True:
            stop = job.should_stop()
            if step > run.saved_step and (stop or step % args.save_interval == 0 or step == last):
                optimizer.check(step, last)
                run.save(step, model, optimizer, **contents)
            if stop or step == last:
                break

            lr = learning_rate(step, args.lr, int(args.warmup_ratio * last), last)
            job.seed_dropout(step)
            batch = list(itertools.islice(stream, global_batch))
            loss, norm = train_step(ddp, optimizer, batch, micro, lr, sep, job)
            losses, tokens, step = losses + loss, tokens + sum(window.length for window in batch), progress.advance()
            flops += sum(config.flops(window.length) for window in batch)

            if step % args.log_interval == 0 or step in (1, last):
                optimizer.check(step, last)
                dist.all_reduce(losses)
                steps, seconds, left = progress.lap()
                metrics = {"loss": float(losses) / steps, "lr": lr, "grad_norm": float(norm)}
                run.log(step, "train", metrics | {"tokens_per_s": tokens / seconds} | job.speed(flops, seconds), left)
                losses, tokens, flops = torch.zeros_like(losses), 0, 0
    if job.should_stop():
        say(f"stopped at step {step} of {last}; run the same command to go on")
        return False
    if job.rank == 0:
        save_model(run.folder / "model", SavedModel(config, model.state_dict(), tokenizer, info))
    wait_for_ranks()  # they read that folder next
    return True


# ---- The command -----------------------------------------------------------------------------------------------------


def _load_start(args: argparse.Namespace) -> SavedModel:
    """The model to train or to answer with."""
    if args.do_train and list_checkpoints(args.output_dir):
        return load_model(str(args.output_dir))  # a run that resumes
    if not args.do_train and not args.param_checkpoint and args.output_dir and (args.output_dir / "model").exists():
        # A training command repeated with --do_eval alone still names its backbone, which can't answer.
        named = _load_named(args.backbone_path) if args.backbone_path else None
        if named and any(name.startswith("head.") for name in named.weights):
            return named
        return load_model(str(args.output_dir / "model"))
    if source := args.param_checkpoint or args.backbone_path:
        return _load_named(source)
    if (args.model_name or "").startswith("google_electra_"):
        return load_model(f"google/electra-{args.model_name.removeprefix('google_electra_')}-discriminator")
    raise UserError("give a model: --backbone_path to fine-tune one, or --param_checkpoint for a fine-tuned one")


def _load_named(source: str) -> SavedModel:
    """A fine-tuning run stands for its model folder, which has the tuned no-answer threshold."""
    return load_model(str(Path(source, "model")) if Path(source, "model", "config.json").exists() else source)


def _fill_defaults(args: argparse.Namespace, saved: SavedModel, labelled: list[Question]) -> None:
    """Settle the flags that depend on the model or the data."""

    def size(config: Config) -> float:
        return math.log(config.num_hidden_layers * config.hidden_size**2)

    config = saved.config
    preset = PRESETS[args.model_name or min(PRESETS, key=lambda name: abs(size(PRESETS[name].config) - size(config)))]
    args.lr, args.layerwise_decay = args.lr or preset.squad_lr, args.layerwise_decay or preset.squad_layerwise_decay
    args.qa_head = args.qa_head or ("linear" if "head.qa_outputs.bias" in saved.weights else "paper")
    for name, default in _WINDOW_DEFAULTS.items():
        setattr(args, name, getattr(args, name) or saved.info.get(name, default))
    trained = saved.info.get("trained_length", min(512, config.max_position_embeddings))
    args.max_seq_length = args.max_seq_length or max(8, trained)
    if args.max_seq_length > config.max_position_embeddings:
        raise UserError(
            f"{saved.source} has {config.max_position_embeddings} positions; lower --max_seq_length to that"
        )
    if args.max_seq_length > trained:
        say(f"warning: {saved.source} was trained at length {trained}, so positions beyond that were never trained")
    if config.type_vocab_size < 2:
        raise UserError(f"{saved.source} has one token type, and a question with its passage needs two; use another")
    may_abstain = args.null_threshold is not None or ("null_threshold" in saved.info and not args.do_train)
    unanswerable = not all(question.answers for question in labelled)
    args.version = args.version or ("2.0" if may_abstain or unanswerable else "1.1")
    if args.version == "1.1" and unanswerable:
        say("warning: some questions have no answer, and with --version 1.1 the model always gives one")


def _threshold(saved: SavedModel, args: argparse.Namespace) -> float:
    if args.version == "1.1":
        return math.inf
    return saved.info.get("null_threshold", 0.0) if args.null_threshold is None else args.null_threshold


def _answer_file(
    saved: SavedModel, questions: list[Question], windows: list[Window], job: Job, prefix: str | None
) -> dict[str, float]:
    """Answer the questions, write the answers under `prefix` unless it is None, and score them if they are labelled."""
    args = job.args
    predictions = predict(_build_reader(saved, args, job), windows, special_ids(saved.tokenizer).sep, job)
    texts = answer_texts(questions, predictions, _threshold(saved, args))
    if prefix is not None and args.output_dir and job.rank == 0:
        args.output_dir.mkdir(parents=True, exist_ok=True)
        write_json(args.output_dir / f"{prefix}predictions.json", texts)
        best = (
            [_describe(q, a) for a in p.answers[: args.n_best_size]]
            for q, p in zip(questions, predictions, strict=True)
        )
        write_json(args.output_dir / f"{prefix}nbest_predictions.json", dict(zip(texts, best, strict=True)))
        say(f"wrote {len(texts):,} answers to {args.output_dir / f'{prefix}predictions.json'}")
    if any(question.answers is None for question in questions):
        return {}
    searchable = args.version == "2.0" and not all(question.answers for question in questions)
    return score(questions, texts) | (best_thresholds(questions, predictions) if searchable else {})


def _evaluate(saved: SavedModel, questions: list[Question], windows: list[Window], job: Job) -> dict[str, float]:
    """Score the dev set. The output folder's own model keeps the best threshold of its first scoring."""
    args = job.args
    results = _answer_file(saved, questions, windows, job, "")
    say(json.dumps(results))
    if not args.output_dir:
        return results
    metric = ("best_" if "best_f1" in results else "") + ("char_f1" if "char_f1" in results else "f1")
    if args.all_evaluate:
        _evaluate_checkpoints(questions, windows, metric, job)
    own, untuned = args.output_dir / "model", saved.info.get("null_threshold", 0.0) == 0.0
    if "best_f1" in results and untuned and Path(saved.source).resolve() == own.resolve():
        saved.info["null_threshold"] = results[f"{metric}_thresh"]
        say(f"saving the no-answer threshold {saved.info['null_threshold']:.4f} with {own}")
        if job.rank == 0:
            save_model(own, saved)
    if job.rank == 0:
        write_json(args.output_dir / "results.json", results)
    return results


def _evaluate_checkpoints(questions: list[Question], windows: list[Window], metric: str, job: Job) -> None:
    each = {}
    for file in list_checkpoints(job.args.output_dir):
        each[file.name] = _answer_file(load_model(str(file)), questions, windows, job, None)
        say(f"{file.name}: {json.dumps(each[file.name])}")
    best = max(each, key=lambda name: each[name][metric])
    say(f"best checkpoint: {best}")
    if job.rank == 0:
        write_json(job.args.output_dir / "all_results.json", {"best": best, "checkpoints": each})


def _answer_one(saved: SavedModel, text: str, context: str, job: Job) -> str:
    one = [Question("0", _whole_characters(text), _whole_characters(context), None)]
    windows, sep = make_windows(one, saved.tokenizer, job.args)[0], special_ids(saved.tokenizer).sep
    predictions = predict(_build_reader(saved, job.args, job), windows, sep, job)
    return answer_texts(one, predictions, _threshold(saved, job.args))["0"]


def _open_run(windows: list[Window], job: Job) -> Run:
    args = job.args
    rows = (np.concatenate([w.prefix, w.passage, [w.start, w.end]]) for w in windows)
    settings: dict[str, Any] = {"script": "finetune_squad"} | {name: getattr(args, name) for name in _RECIPE}
    settings |= {"data": fingerprint(rows), "global_batch_size": job.global_batch(32)}
    run = Run(args.output_dir, settings, args)
    if not run.saved_step and (run.folder / "model" / "config.json").exists():
        raise UserError(f"{run.folder / 'model'} holds a model from another run; choose another --output_dir")
    return run


def _score_file(path: Path, questions: list[Question]) -> None:
    texts, *more = _read_json_values(path) or [None]
    if more or not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise UserError(f"{path} should hold one JSON object from question ids to answers, as predictions.json does")
    if missing := sum(question.id not in texts for question in questions):
        tqdm.write(f"warning: {missing:,} questions have no answer in {path}, and score 0", file=sys.stderr)
    say(json.dumps(score(questions, texts)))


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.score:
        return _score_file(args.score, read_questions(args.dev_file, labelled=True))
    # Every file is read and checked before any work, so that a fault in the dev file can't cost a training run.
    training = read_questions(args.train_file, labelled=True) if args.do_train else []
    dev = read_questions(args.dev_file, labelled=True) if args.do_eval else []
    test = [replace(q, answers=None) for q in read_questions(args.predict_file, False)] if args.predict_file else []
    saved = _load_start(args)
    _fill_defaults(args, saved, training + dev)
    windows = _checked_windows(args.train_file, training, saved.tokenizer, args, training=True) if training else []
    dev_windows = _checked_windows(args.dev_file, dev, saved.tokenizer, args) if dev else []
    job, run = Job(args), None

    if training:
        model = _build_reader(saved, args, job, training=True)
        run = _open_run(windows, job)
        if run.finished:
            say(f"{run.folder} is finished, at step {run.saved_step}; to score it again pass --do_eval alone")
            run = None  # nothing more goes into its log
            if (args.output_dir / "results.json").exists():
                dev = []
        elif not train(model, saved.tokenizer, windows, job, run):
            return
        del model
        saved = load_model(str(args.output_dir / "model"))
    if dev:
        say(f"scoring {saved.source} as SQuAD {args.version}")
        results = _evaluate(saved, dev, dev_windows, job)
        if run:
            run.log(run.saved_step, "valid", results)
    if run:
        run.finish()
    if test:
        prefix = "test_" if args.do_eval or (args.output_dir / "results.json").exists() else ""
        _answer_file(saved, test, make_windows(test, saved.tokenizer, args)[0], job, prefix)
    if args.question is not None:
        say(_answer_one(saved, args.question, args.context, job) or "(no answer)")


if __name__ == "__main__":
    main()
