"""A model and questions to answers and scores: SQuAD 1.1, SQuAD 2.0, or questions of your own.

    torchrun --nproc_per_node 2 finetune_squad.py --backbone_path run --data_dir squad --version 2.0 --output_dir qa
    python finetune_squad.py --param_checkpoint qa/model --question "Who wrote it?" --context "Ada wrote it."
    python finetune_squad.py --score qa/predictions.json --dev_file squad/dev-v2.0.json

The same command, run again, resumes.
"""

import argparse
import itertools
import json
import math
import re
import string
import sys
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn
from tqdm import tqdm

from model import (
    COUNT,
    LENGTH,
    UNSPACED,
    WHOLE,
    Config,
    Encoder,
    FinetuningSettings,
    Job,
    Optimizer,
    Run,
    SavedModel,
    Stopped,
    UserError,
    as_namespace,
    check_json_size,
    checkpoint_contents,
    clean_exit,
    each_seed,
    fingerprint,
    flag,
    layerwise_optimizer,
    learning_rate,
    linear,
    list_checkpoints,
    load_model,
    mean_over,
    memory_advice,
    newest_checkpoint,
    number,
    read_checkpoint,
    read_flags,
    read_json,
    read_text,
    recipe_of,
    report_medians,
    save_model,
    say,
    shuffled_batches,
    special_ids,
    warn_of_unknown,
    whole_characters,
    with_defaults,
    with_dropout,
    write_result,
)

_CPU_PREDICTION_TOKENS = 1024  # a pass; more than in training, since all windows are sorted and so padded less
_WINDOW_DEFAULTS = {"doc_stride": None, "max_query_length": 64, "max_answer_length": 30}  # a model keeps its own


@dataclass(frozen=True, kw_only=True)
class Settings(FinetuningSettings):
    """Each field is a flag. A resumed run must repeat all that aren't marked free."""

    qa_head: Literal["paper", "linear"] = flag(None, "default: the model's own, else the paper's", group="the model")
    untunable_depth: int = flag(0, "if above 0, freeze the embeddings and this many layers", number(int, "[-1, inf)"))

    train_file: Path = flag(
        None, "questions to train on: SQuAD, flat records or MRQA", free=True, group="the questions"
    )
    dev_file: Path = flag(None, "questions to score", free=True)
    data_dir: Path | None = flag(None, "a folder with train-vVERSION.json and dev-vVERSION.json", free=True)
    version: Literal["1.1", "2.0"] = flag(None, "2.0 may answer with nothing (default: by data and model)", free=True)
    predict_file: Path | None = flag(None, "questions to answer without scoring", free=True)
    question: str | None = flag(None, "one question to answer from --context", free=True, metavar="TEXT")
    context: str | None = flag(None, "its passage", free=True, metavar="TEXT")
    score: Path | None = flag(None, "only score these predictions against the dev file", free=True, metavar="FILE")
    overwrite_cache: bool = flag(False, "accepted for GluonNLP's commands; nothing is cached", free=True)

    max_seq_length: int = flag(
        None,
        "tokens per row (default: the model's trained length, or 512)",
        LENGTH,
        also="--max_seq_len",
        group="windows",
    )
    doc_stride: int | None = flag(None, "step between windows (default: 128, or half a window if that is less)", COUNT)
    max_query_length: int = flag(None, "tokens kept of a question, at most half a row (default: 64)", COUNT)

    max_answer_length: int = flag(None, "most tokens in an answer (default: 30)", COUNT, free=True, group="answers")
    start_top_n: int = flag(20, "starts tried per window", COUNT, free=True)
    end_top_n: int = flag(20, "ends tried per start", COUNT, free=True)
    n_best_size: int = flag(20, "answers per question in nbest_predictions.json", WHOLE, free=True)
    null_threshold: float | None = flag(
        None, "no answer above this (default: the model's, or 0)", number(float, "[-inf, inf]"), free=True
    )
    eval_batch_size: int = flag(32, "most windows per pass in prediction", COUNT, free=True)
    all_evaluate: bool = flag(False, "also score every kept checkpoint", free=True)

    eval_interval: int | None = flag(None, "steps between scorings of the dev set", COUNT, free=True, group="the run")
    keep_best: bool = flag(False, "export the best of those scorings, not the last step")
    output_dir: Path = flag(None, "the folder for the model, the answers and the scores")


# ---- The plan --------------------------------------------------------------------------------------------------------

_SHAPE_THE_WINDOWS = {"qa_head", "max_seq_length", "doc_stride", "max_query_length"}  # in training and after it
_SHAPE_THE_ANSWERS = {"start_top_n", "end_top_n", "n_best_size", "null_threshold", "eval_batch_size"}
_PACE_THE_TRAINING = {"seed", "batch_size", "num_accumulated", "log_interval", "save_interval", "max_saved_ckpt"}
_PACE_THE_TRAINING |= {"tensorboard", "max_minutes", "compile", "eval_interval"}


def _planned(given: dict[str, Any]) -> Settings:
    """Settle whether to train and to evaluate, and on which files."""
    args = Settings(**given)
    both = not (args.do_train or args.do_eval or args.score)
    train_file, dev_file = args.train_file, args.dev_file
    if args.data_dir:
        dev_file = dev_file or args.data_dir / f"dev-v{args.version or '1.1'}.json"
        if args.do_train or (both and not args.param_checkpoint):
            train_file = train_file or args.data_dir / f"train-v{args.version or '1.1'}.json"
    do_train = bool(args.do_train or (both and train_file))
    do_eval = bool(args.do_eval or args.all_evaluate or (both and dev_file))

    if not (do_train or do_eval or args.score or args.predict_file or args.question is not None):
        raise UserError("nothing to do: give --train_file, --dev_file, --data_dir, --predict_file or --question")
    if do_train and not train_file:
        raise UserError("training needs --train_file or --data_dir")
    if (do_eval or args.score) and not dev_file:
        raise UserError("scoring needs --dev_file or --data_dir")
    if (do_train or args.predict_file or args.all_evaluate) and not args.output_dir:
        raise UserError("give --output_dir, for the results")
    if args.all_evaluate and not (do_train or list_checkpoints(args.output_dir)):
        raise UserError(f"--all_evaluate finds no checkpoints in {args.output_dir}; give a fine-tuning run's folder")
    if do_train and (args.eval_interval or args.keep_best) and not (do_eval and args.eval_interval):
        raise UserError("--keep_best needs --eval_interval, and that needs a dev file and no --do_train alone")
    if (args.question is None) != (args.context is None):
        raise UserError("--question and --context go together")
    return replace(args, do_train=do_train, do_eval=do_eval, train_file=train_file, dev_file=dev_file)


def _finished_recipe(args: Settings) -> dict[str, Any]:
    """The settings that made the output folder's model. A training command may be repeated with --do_eval alone."""
    if args.do_train or not args.output_dir or not (args.output_dir / "model" / "config.json").exists():
        return {}
    recipe = read_json(args.output_dir / "model" / "config.json").get("nanoelectra", {}).get("settings")
    if not recipe and (file := newest_checkpoint(args.output_dir)):
        recipe = read_checkpoint(file, verify=False)["settings"]
    return recipe or {"backbone_path": None}


def _model_source(args: Settings, finished: dict[str, Any]) -> str:
    if finished and not args.param_checkpoint:
        named, started_from = args.backbone_path, finished.get("backbone_path")
        if not named or (started_from and Path(named).resolve() == Path(started_from).resolve()):
            return str(args.output_dir / "model")
    return args.model_source(args.do_train)


def _refuse_ignored(given: dict[str, Any], args: Settings, finished: dict[str, Any]) -> None:
    """A flag that the plan can't honour is an error. One that couldn't have changed a result gets a note."""

    def refuse(names: set[str], reason: str) -> None:
        if names := names & given.keys():
            raise UserError(f"--{min(names)} would be ignored, since {reason}; drop it, or run two commands")

    if args.score:
        refuse(
            given.keys() - {"score", "dev_file", "data_dir", "version", "do_eval", "gpus"}, "--score only scores a file"
        )
    if args.data_dir and not {args.train_file, args.dev_file} - {given.get("train_file"), given.get("dev_file")}:
        refuse({"data_dir"}, "other flags name the files")
    if args.version == "1.1":
        refuse({"null_threshold"}, "--version 1.1 always answers")
    idle = {"overwrite_cache"} | ({"epochs"} if args.num_train_steps else set())
    if not args.do_train:
        recipe = recipe_of(args)
        training = recipe.keys() - _SHAPE_THE_WINDOWS - _PACE_THE_TRAINING - {"backbone_path", "param_checkpoint"}
        repeated = {name for name in finished if recipe.get(name) == finished[name]}
        ignored = (training - repeated) | {"seeds"} | (set() if finished else {"train_file"})
        refuse(ignored, "nothing is trained without --do_train and questions for it")
        idle |= set() if finished else _PACE_THE_TRAINING
    elif not args.do_eval:  # as in a command that is to be repeated with --do_eval
        answers = args.predict_file or args.question is not None
        idle |= {"dev_file"} | (set() if answers else _SHAPE_THE_ANSWERS)
    for name in sorted(idle & given.keys()):
        say(f"note: --{name} has no effect in this command")


def _resolved(args: Settings, saved: SavedModel, labelled: list["Question"]) -> Settings:
    """Settle the flags that depend on the model or the data."""
    config = saved.config
    trained = saved.info.get("trained_length", min(512, config.max_position_embeddings))
    may_abstain = args.null_threshold is not None or ("null_threshold" in saved.info and not args.do_train)
    unanswerable = not all(question.answers for question in labelled)
    defaults: dict[str, Any] = {name: saved.info.get(name, default) for name, default in _WINDOW_DEFAULTS.items()}
    defaults |= args.preset_rates(config) | {"max_seq_length": max(8, trained)}
    defaults["qa_head"] = "linear" if "head.qa_outputs.bias" in saved.weights else "paper"
    defaults["version"] = "2.0" if may_abstain or unanswerable else "1.1"
    args = with_defaults(args, defaults)

    if args.max_seq_length > config.max_position_embeddings:
        raise UserError(
            f"{saved.source} has {config.max_position_embeddings} positions; lower --max_seq_length to that"
        )
    if config.type_vocab_size < 2:
        raise UserError(f"{saved.source} has one token type, and a question with its passage needs two; use another")
    if args.max_seq_length > trained:
        say(f"warning: {saved.source} was trained at length {trained}, so positions beyond that were never trained")
    if args.version == "1.1" and unanswerable:
        say("warning: some questions have no answer, and with --version 1.1 the model always gives one")
    return args


# ---- Questions -------------------------------------------------------------------------------------------------------


@dataclass
class Question:
    id: str
    text: str
    context: str
    answers: list[str] | None  # None if unlabelled, empty if unanswerable
    start: int | None = None  # of the first answer in the context, as the file gives it


def _json_values(path: Path) -> Iterator[Any]:
    """The one value in a JSON file, or the many in JSON Lines."""
    text, decoder, content = read_text(path), json.JSONDecoder(strict=False), re.compile(r"[^\s\ufeff]")
    end = checked = 0
    while match := content.search(text, end):
        if match.start() >= checked:  # up to the next line that starts a record
            checked = text.find("\n{", match.start()) % (len(text) + 1)
            if text[max(0, checked - 99) : checked].rstrip()[-1:] not in ("}", "]"):  # the value goes on past it
                checked = len(text)
            check_json_size(text, path, match.start(), checked)
        try:
            value, end = decoder.raw_decode(text, match.start())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not whole JSON or JSON Lines ({error}); mend it, or fetch it again") from None
        yield value


def _field(record: Any, name: str, kind: type, where: str) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(name), kind):
        raise UserError(
            f"{where} needs the field {name!r}, a {'list' if kind is list else 'string'}. A file holds "
            "SQuAD's nested JSON, MRQA, or records with question, context and answers"
        )
    return whole_characters(record[name]) if kind is str else record[name]


def _flatten(node: Any, where: str, depth: int = 0) -> Iterator[tuple[str, Any, str]]:
    """Each question's place, record and context, from any of the nestings that question files have."""
    inner = [key for key in ("data", "paragraphs") if key in node] if isinstance(node, dict) else []
    if depth < 5 and (isinstance(node, list | Iterator) or inner):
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
            listed = answers if isinstance(answers, list) else [answers]
            items = [answer if isinstance(answer, dict) else {"text": answer} for answer in listed]
            texts, starts = [item["text"] for item in items], [item.get("answer_start") for item in items]
        start = int(float(starts[0])) if starts and starts[0] not in (None, "") else None
        texts = [whole_characters(str(text) if type(text) in (int, float) else text) for text in texts if text != ""]
        if not texts and record.get("is_impossible") is False:
            texts = [""]  # an empty answer, which is rejected later
        return texts, start
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UserError(
            f'{where} has a field \'answers\' that can\'t be read; write it as [{{"text": "...", "answer_start": 0}}]'
        ) from None


def read_questions(path: Path, labelled: bool) -> list[Question]:
    values = _json_values(path)
    first = list(itertools.islice(values, 2))
    questions: dict[str, Question] = {}
    for where, record, context in _flatten(first[0] if len(first) == 1 else itertools.chain(first, values), str(path)):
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


_ALSO_BY_CHARACTERS = re.compile("[\u0f00-\u109f\u1780-\u17ff\u1100-\u11ff\uac00-\ud7af]")  # Tibetan to Khmer; Hangul


def _by_characters(text: str) -> bool:
    """Whether the script has no spaces between words or, as Korean, none before their particles."""
    return bool(UNSPACED.search(text) or _ALSO_BY_CHARACTERS.search(text))


def _inside_a_word(text: str, place: int) -> bool:
    pair = text[max(0, place - 1) : place + 1]
    return len(pair) == 2 and all(unicodedata.category(c)[0] in "LMN" for c in pair) and not _by_characters(pair)


def _answer_span(context: str, answer: str, start: int | None) -> tuple[int, int] | None:
    """The answer at `start`, or else its nearest occurrence that cuts no word, however it is spaced or composed."""
    if start is not None and start >= 0 and context[start : start + len(answer)].lower() == answer.lower():
        return start, start + len(answer)
    forms = dict.fromkeys([answer, unicodedata.normalize("NFC", answer), unicodedata.normalize("NFD", answer)])
    spelt = "|".join(r"\s+".join(map(re.escape, form.split())) for form in forms)
    for pattern in (spelt, f"(?i:{spelt})"):
        found = (match.span(1) for match in re.finditer(f"(?=({pattern}))", context))
        if spans := [span for span in found if not any(_inside_a_word(context, edge) for edge in span)]:
            return min(spans, key=lambda span: abs(span[0] - (start or 0)))
    return None


def find_answer(context: str, answer: str, start: int | None) -> int | None:
    """Where the answer starts. None if the passage doesn't hold it."""
    span = _answer_span(context, answer, start)
    return span[0] if span else None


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
_FATES = (
    *_VERDICTS,
    "inside a token",
    "unanswerable",
    "unlabelled",
    "in no window",
    "over --max_answer_length",
    "to a cut question",
)


def make_windows(
    questions: list[Question], tokenizer: Tokenizer, args: Settings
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
    span = _answer_span(question.context, answer, given) if answer else None
    covering: Any = np.flatnonzero((offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1])) if span else []
    if span is None or not len(covering):
        return "rejected", range(0)
    tokens = range(covering[0], covering[-1] + 1)
    if offsets[tokens[-1], 1] > span[1] or question.context[offsets[tokens[0], 0] : span[0]].strip():
        return "inside a token", tokens
    return "good" if (span[0], span[1] - len(answer)) == (given, given) else "repaired", tokens


def _checked_windows(
    path: Path, questions: list[Question], tokenizer: Tokenizer, args: Settings, training: bool = False
) -> list[Window]:
    windows, fates = make_windows(questions, tokenizer, args)
    counts = ", ".join(f"{len(ids):,} {fate}" for fate, ids in fates.items() if ids or fate in _VERDICTS)
    say(f"{path}: {len(questions):,} questions in {len(windows):,} windows; answers: {counts}")
    warn_of_unknown((window.passage for window in windows), tokenizer, path)
    if not (training and (rejected := fates["rejected"])):
        return windows
    named = " ".join(textwrap.shorten(id_, 60) for id_ in rejected[:10])
    if len(rejected) > 10:
        write_result(args.output_dir / "rejected.json", rejected)
        named += f" and {len(rejected) - 10:,} more, all listed in {args.output_dir / 'rejected.json'}"
    allowed = len(questions) - 1 if list_checkpoints(args.output_dir) else sum(bool(q.answers) for q in questions) / 2
    if len(rejected) > allowed:  # a run that is under way goes on
        raise UserError(f"most answers in {path} are not in their passages ({named}); check 'answers' and 'context'")
    say(f"warning: left out of training, as their answers are not in their passages: {named}")
    left_out = set(rejected)
    return [window for window in windows if questions[window.question].id not in left_out]


class Batch(NamedTuple):
    ids: Tensor  # [rows, length]
    segments: Tensor  # [rows, length], 1 in the passage and its [SEP]
    real: Tensor  # [rows, length], false at padding
    starts: Tensor  # [rows], 0 for no answer
    ends: Tensor  # [rows]


def collate(windows: list[Window], sep: int, job: Job[Settings]) -> Batch:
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
        return self._search(batch, top_starts, top_ends)[0]

    def _search(self, batch: Batch, top_starts: int, top_ends: int) -> tuple[Beams, Tensor, Tensor]:
        """Also, for the linear head, each row's logit of "no answer", and what turns a span's score into its logit."""
        x, start_logits, penalty = self._encode(batch)
        start_log_probs = start_logits.log_softmax(-1)
        start = start_log_probs.topk(min(top_starts, x.shape[1]))
        end_logits = self.head.end_logits(x, start.indices) + penalty[:, None]
        end_log_probs = end_logits.log_softmax(-1)
        end = end_log_probs.topk(min(top_ends, x.shape[1]))
        if isinstance(self.head, PaperHead):
            no_answer = self.head.no_answer_logit(x, start_logits)
        else:  # from this row's logits alone; `predict` knows which spans are valid
            no_answer = start_log_probs[:, 0] - start_log_probs[:, 1:].amax(1)
            no_answer += end_log_probs[:, 0, 0] - end_log_probs[:, 0, 1:].amax(1)
        beams = Beams(start.indices, start.values, end.indices, end.values, no_answer)
        return (
            beams,
            start_logits[:, 0] + end_logits[:, 0, 0],
            start_logits.logsumexp(1) + end_logits[:, 0].logsumexp(1),
        )


def make_optimizer(model: Reader, args: Settings, scale_loss: bool) -> Optimizer:
    return layerwise_optimizer(model, args, args.layerwise_decay, scale_loss, args.untunable_depth)


def _build_reader(saved: SavedModel, job: Job[Settings], training: bool = False) -> Reader:
    args = job.args
    torch.manual_seed(args.seed)
    model = Reader(with_dropout(saved.config, args), args.qa_head)
    new = saved.load_into(model)
    if new and not training:
        raise UserError(
            f"{saved.source} has no trained {args.qa_head} head; name a fine-tuned model, or give --train_file"
        )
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
def predict(model: Reader, windows: list[Window], sep: int, job: Job[Settings]) -> list[Prediction]:
    """One prediction per question, on every rank. Each rank reads its own share of the questions."""
    args, keep = job.args, max(1, job.args.n_best_size)
    found: dict[int, Prediction] = {}
    logits: dict[int, tuple[float, float]] = {}
    mine = [window for window in windows if window.question % job.world == job.rank]
    model.eval()
    passes = job.by_length(mine, args.eval_batch_size, _CPU_PREDICTION_TOKENS)
    for group in tqdm(passes, "predicting", disable=True if job.rank else None, leave=False):
        with job.autocast(), memory_advice("--eval_batch_size", args.eval_batch_size):
            inputs = (collate(group, sep, job), args.start_top_n, args.end_top_n)
            if isinstance(model.head, LinearHead):
                beams, nulls, shifts = model._search(*inputs)
            else:
                beams = model.beams(*inputs)
                nulls = shifts = beams.no_answer
        if not (beams.no_answer + shifts).isfinite().all():
            raise UserError("the model's scores are not finite; try --dtype float32, or fine-tune with a lower --lr")
        rows = map(Beams, *(x.cpu() for x in beams))
        for window, row, null, shift in zip(group, rows, nulls.tolist(), shifts.tolist(), strict=True):
            answers, no_answer = found.get(index := window.question, ([], math.inf))
            new = decode(window, row, args.max_answer_length, keep)
            no_answer = min(no_answer, float(row.no_answer))
            if isinstance(model.head, LinearHead):  # BERT's rule: the lowest null against the best valid span
                lowest, best = logits.get(index, (math.inf, -1000.0))
                lowest, best = logits[index] = min(lowest, null), max(best, new[0].score + shift if new else best)
                no_answer = lowest - best
            found[index] = Prediction(sorted(answers + new, reverse=True)[:keep], no_answer)
    shares = job.gather(found)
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
    if 10 * sum(_by_characters(q.answers[0]) for q in questions if q.answers) > len(questions):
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
    ddp: nn.Module,
    optimizer: Optimizer,
    windows: list[Window],
    micro: int,
    lr: float,
    sep: int,
    job: Job[Settings],
    cpu_tokens: int = 512,
) -> tuple[Tensor, Tensor]:
    """One update from a global batch. Returns this rank's part of the mean loss, and the gradient's norm."""
    groups, factor = job.share(windows, micro, cpu_tokens)
    total = torch.zeros((), device=job.device)
    for group in job.passes(ddp, groups):
        with job.autocast():
            loss = ddp(collate(group, sep, job)).sum() * (factor / len(windows))
        (loss * optimizer.loss_scale).backward()
        total += loss.detach()
    return total / job.world, optimizer.step(lr)


def train(
    model: Reader,
    tokenizer: Tokenizer,
    windows: list[Window],
    job: Job[Settings],
    run: Run,
    dev: tuple[list[Question], list[Window]] | None = None,
) -> bool:
    """Fine-tune and write the model folder. False if told to stop first."""
    args, config = job.args, model.encoder.config
    global_batch = run.settings["global_batch_size"]
    sep = special_ids(tokenizer).sep
    last = max(run.saved_step, args.num_train_steps or math.ceil(args.epochs * len(windows) / global_batch))
    micro = job.micro_batch(global_batch, config, args.max_seq_length)
    cpu_tokens = max(512, 2**25 // config.hidden_size**2)  # for a narrow model, a pass costs more than its padding
    optimizer = make_optimizer(model, args, scale_loss=job.dtype == torch.float16)
    contents = checkpoint_contents({"reader": config}, tokenizer, _info(windows, args))
    say(f"{last:,} steps of {global_batch} windows at rate {args.lr}; {job.describe()}")
    say(f"dropout: {config.hidden_dropout_prob} on hidden states, {config.attention_probs_dropout_prob} on attention")
    if args.compile:
        job.compile(model, dynamic=True)

    with memory_advice("--batch_size", micro), suppress(Stopped):
        network = job.parallel(model, lambda ddp: ddp(collate(windows[:1], sep, job)).sum())
        batches = shuffled_batches(windows, global_batch, args.seed, run.saved_step)
        for step in run.steps(job, model, optimizer, last, contents):
            if dev and args.eval_interval and step > 0 and step % args.eval_interval == 0:
                _score_step(model, *dev, sep, step, job, run)
            lr = learning_rate(step, args.lr, int(args.warmup_ratio * last), last)
            batch = next(batches)
            loss, norm = train_step(network, optimizer, batch, micro, lr, sep, job, cpu_tokens)
            lengths = [window.length for window in batch]
            run.record({"loss": mean_over(loss * job.world)}, lr, norm, sum(lengths), sum(map(config.flops, lengths)))
        run.export()
        if dev and args.keep_best:
            _score_step(model, *dev, sep, last, job, run)
            best = load_model(str(run.folder / "best"))
            say(f"keeping the best scoring, that of step {best.info['best_step']}")
            model.load_state_dict(best.weights)
            run.export(best_step=best.info["best_step"])
        return True
    return False


def _score_step(
    model: Reader, questions: list[Question], windows: list[Window], sep: int, step: int, job: Job[Settings], run: Run
) -> None:
    """Log the dev set's scores. The best model so far is kept on disk, where a resumed run finds it."""
    run.checkpoint()  # scoring can't be stopped halfway
    scores = _scores(questions, predict(model, windows, sep, job), _threshold({}, job.args), job.args)
    model.train()
    run.log(step, "valid", scores)
    if job.args.keep_best:
        best, reached = run.folder / "best" / "config.json", scores[_main_metric(scores)]
        record = read_json(best)["nanoelectra"] if best.exists() else {}
        beaten = record.get("settings") != run.settings or reached > record["best_score"]
        if job.gather(beaten)[0]:
            run.export("best", best_step=step, best_score=reached)


def _info(windows: list[Window], args: Settings) -> dict[str, Any]:
    """What the model folder says of the model."""
    info = {"base_model": args.backbone_path or args.param_checkpoint or args.model_name, "qa_head": args.qa_head}
    sizes = {"training questions": len({window.question for window in windows}), "training windows": len(windows)}
    answering = {name: getattr(args, name) for name in _WINDOW_DEFAULTS} | {"trained_length": args.max_seq_length}
    return info | answering | {"data": sizes} | ({"null_threshold": 0.0} if args.version == "2.0" else {})


# ---- The command -----------------------------------------------------------------------------------------------------


def _threshold(info: dict[str, Any], args: Settings) -> float:
    if args.version == "1.1":
        return math.inf
    return info.get("null_threshold", 0.0) if args.null_threshold is None else args.null_threshold


def _answer_file(
    saved: SavedModel, questions: list[Question], windows: list[Window], job: Job[Settings], prefix: str | None
) -> dict[str, float]:
    """Answer the questions, write the answers under `prefix` unless it is None, and score them if they are labelled."""
    args = job.args
    predictions = predict(_build_reader(saved, job), windows, special_ids(saved.tokenizer).sep, job)
    texts = answer_texts(questions, predictions, _threshold(saved.info, args))
    if prefix is not None and args.output_dir:
        write_result(args.output_dir / f"{prefix}predictions.json", texts)
        best = (
            [_describe(q, a) for a in p.answers[: args.n_best_size]]
            for q, p in zip(questions, predictions, strict=True)
        )
        write_result(args.output_dir / f"{prefix}nbest_predictions.json", dict(zip(texts, best, strict=True)))
        say(f"wrote {len(texts):,} answers to {args.output_dir / f'{prefix}predictions.json'}")
    labelled = all(question.answers is not None for question in questions)
    return _scores(questions, predictions, _threshold(saved.info, args), args) if labelled else {}


def _scores(
    questions: list[Question], predictions: list[Prediction], threshold: float, args: Settings
) -> dict[str, float]:
    searchable = args.version == "2.0" and not all(question.answers for question in questions)
    scores = score(questions, answer_texts(questions, predictions, threshold))
    return scores | (best_thresholds(questions, predictions) if searchable else {})


def _main_metric(scores: dict[str, float]) -> str:
    return ("best_" if "best_f1" in scores else "") + ("char_f1" if "char_f1" in scores else "f1")


def _evaluate(
    saved: SavedModel, questions: list[Question], windows: list[Window], job: Job[Settings]
) -> dict[str, float]:
    """Score the dev set. The output folder's own model keeps the scores and best threshold of its first scoring."""
    args = job.args
    results = _answer_file(saved, questions, windows, job, "")
    say(json.dumps(results))
    if not args.output_dir:
        return results
    metric = _main_metric(results)
    if args.all_evaluate:
        _evaluate_checkpoints(questions, windows, metric, job)
    own = args.output_dir / "model"
    if Path(saved.source).resolve() == own.resolve():
        before = dict(saved.info)
        if "settings" in saved.info:  # a card of ours
            saved.info.setdefault("scores", {"file": args.dev_file.name} | results)
        if "best_f1" in results and not saved.info.get("null_threshold"):
            saved.info["null_threshold"] = results[f"{metric}_thresh"]
            say(f"saving the no-answer threshold {saved.info['null_threshold']:.4f} with {own}")
        if saved.info != before and job.rank == 0:
            save_model(own, saved)
    write_result(args.output_dir / "results.json", results)
    return results


def _evaluate_checkpoints(questions: list[Question], windows: list[Window], metric: str, job: Job[Settings]) -> None:
    each = {}
    for file in list_checkpoints(job.args.output_dir):
        try:
            saved = load_model(str(file))
        except UserError as error:
            say(f"warning: not scored, since {error}")
            continue
        each[file.name] = _answer_file(saved, questions, windows, job, None)
        say(f"{file.name}: {json.dumps(each[file.name])}")
    best = max(each, key=lambda name: each[name][metric], default=None)
    say(f"best checkpoint: {best}")
    write_result(job.args.output_dir / "all_results.json", {"best": best, "checkpoints": each})


def _answer_one(saved: SavedModel, text: str, context: str, job: Job[Settings]) -> str:
    one = [Question("0", whole_characters(text), whole_characters(context), None)]
    windows, sep = make_windows(one, saved.tokenizer, job.args)[0], special_ids(saved.tokenizer).sep
    predictions = predict(_build_reader(saved, job), windows, sep, job)
    return answer_texts(one, predictions, _threshold(saved.info, job.args))["0"]


def _score_file(path: Path, questions: list[Question]) -> None:
    texts, *more = list(itertools.islice(_json_values(path), 2)) or [None]
    if more or not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise UserError(f"{path} should hold one JSON object from question ids to answers, as predictions.json does")
    if missing := sum(question.id not in texts for question in questions):
        say(f"warning: {missing:,} questions have no answer in {path}, and score 0", sys.stderr)
    say(json.dumps(score(questions, texts)))


def _fingerprint(windows: Iterable[Window]) -> str:
    return fingerprint(np.concatenate([w.prefix, w.passage, [w.start, w.end]]) for w in windows)


def _former_data(saved: SavedModel, questions: list[Question], args: Settings) -> str | None:
    """If the first release began this run, the fingerprint of the windows that it cut from these questions."""
    if not list_checkpoints(args.output_dir) or "settings" in saved.info:
        return None
    tokenizer = Tokenizer.from_str(read_checkpoint(Path(saved.source), verify=False)["tokenizer"])
    tokenizer.encode_special_tokens = True
    kept = []
    for question in questions:
        if question.answers:
            answer = question.answers[0].strip()
            given = None if question.start is None else question.start + question.answers[0].index(answer)
            if not answer or (start := _former_start(question.context, answer, given)) is None:
                continue
            question = replace(question, answers=[answer], start=start)
        kept.append(question)
    windows, fates = make_windows(kept, tokenizer, args)
    return _fingerprint(window for window in windows if kept[window.question].id not in fates["rejected"])


def _former_start(context: str, answer: str, start: int | None) -> int | None:
    if start is not None and start >= 0 and context[start : start + len(answer)].lower() == answer.lower():
        return start
    exact = re.escape(answer)
    for pattern in [*[rf"\b{exact}\b"] * (start is None), exact, f"(?i:{exact})"]:
        if places := [match.start() for match in re.finditer(f"(?={pattern})", context)]:
            return min(places, key=lambda place: abs(place - (start or 0)))
    return None


def _train_or_resume(
    saved: SavedModel, questions: list[Question], dev: tuple[list[Question], list[Window]], job: Job[Settings]
) -> Run:
    windows = _checked_windows(job.args.train_file, questions, saved.tokenizer, job.args, training=True)
    model = _build_reader(saved, job, training=True)
    data = _fingerprint(windows)
    run = Run.open(job, "finetune_squad", _former_data(saved, questions, job.args) or data, global_batch=32)
    if run.settings["data"] != data and not run.finished:
        say("note: this release finds some answers and tokens differently; the run goes on with the new windows")
        run.settings["data"] = data
    if run.finished:
        advice = "; to score it again pass --do_eval alone"
        say(f"{run.folder} is finished, at step {run.saved_step}{'' if job.args.seeds else advice}")
    elif not train(model, saved.tokenizer, windows, job, run, dev):
        raise Stopped
    return run


def _carry_out(
    saved: SavedModel, training: list[Question], dev: list[Question], test: list[Question], job: Job[Settings]
) -> dict[str, float]:
    """Train, evaluate, predict and answer, as far as the plan has those. Returns any scores."""
    args, results = job.args, {}
    dev_windows = _checked_windows(args.dev_file, dev, saved.tokenizer, args) if dev else []
    run = _train_or_resume(saved, training, (dev, dev_windows), job) if training else None
    if run:
        saved = load_model(str(run.folder / "model"))
    if dev and run and run.finished and not args.seeds and (run.folder / "results.json").exists():
        results = read_json(run.folder / "results.json")
    elif dev:
        say(f"scoring {saved.source} as SQuAD {args.version}")
        results = _evaluate(saved, dev, dev_windows, job)
    if run and not run.finished:
        if results and not args.keep_best:  # which has logged the last step's own
            run.log(run.saved_step, "valid", results)
        run.finish()
    if test:
        prefix = "test_" if args.do_eval or (args.output_dir / "results.json").exists() else ""
        _answer_file(saved, test, make_windows(test, saved.tokenizer, args)[0], job, prefix)
    if args.question is not None:
        say(_answer_one(saved, args.question, args.context or "", job) or "(no answer)")
    return results


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    given = read_flags(Settings, __doc__, argv)
    args = _planned(given)
    finished = _finished_recipe(args)
    _refuse_ignored(given, args, finished)
    if args.score:
        return _score_file(args.score, read_questions(args.dev_file, labelled=True))

    # Every file is read and checked before any work, so that a fault in the dev file can't cost a training run.
    training = read_questions(args.train_file, labelled=True) if args.do_train else []
    dev = read_questions(args.dev_file, labelled=True) if args.do_eval else []
    test = [replace(q, answers=None) for q in read_questions(args.predict_file, False)] if args.predict_file else []
    job, scores = Job(args), []
    for one in each_seed(args):
        saved = load_model(_model_source(one, finished))
        scores.append(_carry_out(saved, training, dev, test, job.with_settings(_resolved(one, saved, training + dev))))
    report_medians(args, scores)


# ---- For programs with a loop of their own ---------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    return as_namespace(_planned(read_flags(Settings, __doc__, argv)))


def group_by_length(windows: list[Window], rows: int, cpu_tokens: int, job: Job[Settings]) -> list[list[Window]]:
    return job.by_length(windows, rows, cpu_tokens)


if __name__ == "__main__":
    main()
