"""A model and questions to answers and scores: SQuAD 1.1, SQuAD 2.0, or questions of your own.

    torchrun --nproc_per_node 2 finetune_squad.py --backbone_path run --data_dir squad --version 2.0 --output_dir qa
    python finetune_squad.py --param_checkpoint qa/model --question "Who wrote it?" --context "Ada wrote it."
    python finetune_squad.py --score qa/predictions.json --dev_file squad/dev-v2.0.json

The same command, run again, resumes.
"""

# The file reads in the order of its data:
#
#     Settings
#     Questions
#     Windows
#     The head and its loss
#     The loop
#     Answers and scores
#
# baselines/ trains its classifiers and taggers by the same loop, and shares the next two sections. The last one
# puts all of it together.
#
#     Leaving out the padding
#     Any task: its plan, its seeds and its results
#     This task, and the command

import contextlib
import copy
import filecmp
import functools
import itertools
import json
import math
import operator
import re
import statistics
import string
import sys
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import model as m
from model import Job, Run, SavedModel, UserError, flag, say

# ---- Settings --------------------------------------------------------------------------------------------------------

_SEEDS = m.number(int, "[1, 1000]")
_DEPTH = m.number(int, "[-1, inf)")
_ANY_NUMBER = m.number(float, "[-inf, inf]")
_PAPERS_ANSWER = 30  # tokens at most
_PAPERS_STRIDE = 128
_PACKED_TOKENS = 2048  # in a pass of windows on a CPU: fewer multiply more slowly, and more overflow its caches
_WINDOW_DEFAULTS = {"doc_stride": None, "max_query_length": 64, "max_answer_length": _PAPERS_ANSWER}


@dataclass(frozen=True, kw_only=True)
class TaskSettings(m.FinetuningSettings):
    """These are the flags of every fine-tuning script."""

    eval_interval: int | None = flag(None, "steps between dev scorings", m.COUNT, free=True, group="the run")
    keep_best: bool = flag(False, "export the best of those scorings, not the last step")
    seeds: int | None = flag(None, "train this often, into seed-0 and so on", _SEEDS, free=True)
    only_model: bool = flag(False, "delete the checkpoints when a run is finished", free=True)


@dataclass(frozen=True, kw_only=True)
class Settings(TaskSettings):
    """Each field is a flag. A resumed run must repeat all that aren't marked free."""

    qa_head: Literal["paper", "linear"] = flag(None, "default: the model's own, else the paper's", group="the model")
    untunable_depth: int = flag(0, "above 0, freeze the embeddings and this many layers", _DEPTH)

    train_file: Path = flag(None, "questions to train on: SQuAD, records or MRQA", free=True, group="the questions")
    dev_file: Path = flag(None, "questions to score", free=True)
    data_dir: Path | None = flag(None, "holds SQuAD's JSON files, or the hub's Parquet files", free=True)
    version: Literal["1.1", "2.0"] = flag(None, "2.0 may answer with nothing (default: by data and model)", free=True)
    predict_file: Path | None = flag(None, "questions to answer without scoring", free=True)
    question: str | None = flag(None, "one question to answer from --context", free=True, metavar="TEXT")
    context: str | None = flag(None, "its passage", free=True, metavar="TEXT")
    score: Path | None = flag(None, "only score these predictions against the dev file", free=True, metavar="FILE")
    overwrite_cache: bool = flag(False, "accepted for GluonNLP's commands; nothing is cached", free=True)

    max_seq_length: int = flag(None, "tokens per row (default: as trained)", m.LENGTH, also="--max_seq_len")
    doc_stride: int | None = flag(None, "step between windows (default: 128, or less if answers need it)", m.COUNT)
    max_query_length: int = flag(None, "tokens kept of a question, at most half a row (default: 64)", m.COUNT)

    max_answer_length: int = flag(None, "in tokens (default: 30, or as training needs)", m.COUNT, free=True)
    start_top_n: int = flag(20, "starts tried per window", m.COUNT, free=True, group="answers")
    end_top_n: int = flag(20, "ends tried per start", m.COUNT, free=True)
    n_best_size: int = flag(20, "answers per question in nbest_predictions.json", m.WHOLE, free=True)
    null_threshold: float | None = flag(None, "no answer above this", _ANY_NUMBER, free=True)
    eval_batch_size: int = flag(32, "most windows per pass in prediction", m.COUNT, free=True)
    all_evaluate: bool = flag(False, "also score every kept checkpoint", free=True)
    output_dir: Path = flag(None, "the folder for the model, the answers and the scores")


def plan(args: Settings) -> Settings:
    """Settle what the flags alone decide: whether to train and to score, and on which files."""
    if args.data_dir and args.train_file and args.dev_file:
        raise UserError("--data_dir would be ignored, since other flags name the files; drop it")
    if args.data_dir and not args.dev_file:
        args = replace(args, dev_file=squad_file(args, "dev"))
    if args.score:
        _check_flags_of_score(args)
        return replace(args, do_eval=True)

    if args.version == "1.1" and args.null_threshold is not None:
        raise UserError("--null_threshold would be ignored, since --version 1.1 always answers; drop it")
    if (args.question is None) != (args.context is None):
        raise UserError("--question and --context go together")
    only_scores = args.do_eval or args.param_checkpoint
    if args.data_dir and not args.train_file and (args.do_train or not only_scores):
        args = replace(args, train_file=squad_file(args, "train"))
    args = planned(
        args,
        can_train=bool(args.train_file),
        can_score=bool(args.dev_file),
        can_predict=bool(args.predict_file) or args.question is not None,
    )

    if args.predict_file and not args.output_dir:
        raise UserError("give --output_dir, for the results")
    if "n_best_size" in args.given and not args.output_dir:
        raise UserError("--n_best_size would be ignored, since no file is written; drop it, or give --output_dir")
    if args.batch_size and not args.do_train and not _trained_with(args):
        raise UserError("--batch_size would be ignored, since nothing is trained; give --eval_batch_size")
    if args.all_evaluate:
        _check_flags_of_all_evaluate(args)
    return args


def _check_flags_of_score(args: Settings) -> None:
    others = set(args.given) - {"score", "dev_file", "data_dir", "version", "do_eval", "gpus"}
    if others:
        raise UserError(f"--{min(others)} would be ignored, since --score only scores a file; drop it")
    if not args.dev_file:
        raise UserError("scoring needs --dev_file or --data_dir")


def _check_flags_of_all_evaluate(args: Settings) -> None:
    if not args.output_dir:
        raise UserError("give --output_dir, for the results")
    if args.only_model:
        raise UserError("--all_evaluate scores the checkpoints, which --only_model deletes; give one of the two")
    for seed_args in _each_seed(args):
        folder = seed_args.output_dir
        if not args.do_train and not m.list_checkpoints(folder):
            raise UserError(f"--all_evaluate finds no checkpoints in {folder}; give a fine-tuning run's folder")


def squad_file(args: Settings, split: str) -> Path:
    """Find a split in --data_dir: the official file, or else the hub's, whose path has v2 in it for SQuAD 2.0."""
    folder = Path(args.data_dir or "")
    official = folder / f"{split}-v{args.version or '1.1'}.json"
    if official.exists():
        return official
    hub_split = "validation" if split == "dev" else split
    found = sorted(folder.glob(f"**/{hub_split}*.parquet"))
    if len(found) > 1:
        wants_v2 = args.version == "2.0"
        found = [file for file in found if ("v2" in str(file.relative_to(folder))) == wants_v2]
    return found[0] if len(found) == 1 else official


def settle(files: "Files", args: Settings, saved: SavedModel, resumed: bool) -> Settings:
    """Return the final settings. What no flag has said comes from the model and from the questions."""
    trained_length = saved.info.get("trained_length", min(512, saved.config.max_position_embeddings))
    defaults: dict[str, Any] = {name: saved.info.get(name, usual) for name, usual in _WINDOW_DEFAULTS.items()}
    defaults["max_seq_length"] = max(8, trained_length)
    usual_head = "linear" if saved.has("head.qa_outputs.") else "paper"
    defaults["qa_head"] = saved.info.get("qa_head") or usual_head

    model_abstains = "null_threshold" in saved.info and not args.do_train
    may_abstain = model_abstains or args.null_threshold is not None or _has_unanswerable(files.train + files.dev)
    defaults["version"] = "2.0" if may_abstain else "1.1"

    if args.do_train and not resumed:
        length = args.max_seq_length or defaults["max_seq_length"]
        defaults |= _room_for_long_answers(files.train, saved.tokenizer, length, args)
    args = with_paper_rates(m.with_defaults(args, defaults), saved.config)
    if args.max_seq_length > trained_length and not saved.config.modern:
        say(
            f"warning: {saved.source} was trained at length {trained_length}, so positions beyond that were never "
            "trained"
        )
    return args


def _room_for_long_answers(
    questions: list["Question"], tokenizer: Tokenizer, length: int, args: Settings
) -> dict[str, int]:
    """Give the limit and the stride that fit the answers, if over 3% are past the paper's limit. SQuAD's are not."""
    answers = [question.answers[0] for question in questions if question.answers]
    sizes = _token_counts(answers, tokenizer)
    if not answers or np.mean(sizes > _PAPERS_ANSWER) <= 0.03:
        return {}
    longest_answer = int(sizes.max())
    longest_question = int(_token_counts([question.text for question in questions], tokenizer).max())
    query = min(longest_question, args.max_query_length or 64, length // 2)
    room = length - m.layout_of(tokenizer).pair.size - query
    stride = min(_PAPERS_STRIDE, room // 2, room + 1 - longest_answer)
    return {"max_answer_length": longest_answer, "doc_stride": max(1, room // 8, stride)}


def _token_counts(texts: list[str], tokenizer: Tokenizer) -> np.ndarray:
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return np.array([len(encoding) for encoding in encodings])


# ---- Questions -------------------------------------------------------------------------------------------------------

_ALSO_BY_CHARACTERS = re.compile("[\u0f00-\u109f\u1780-\u17ff\u1100-\u11ff\uac00-\ud7af]")  # Tibetan to Khmer; Hangul
_PRINTED_LIST = re.compile(r"(?s)\s*(\[\s*(['\"{].*)?\]|\{\s*['\"].*\})\s*")  # as a round trip through CSV leaves one
_DEEPEST_NESTING = 5


@dataclass
class Question:
    id: str
    text: str
    context: str
    answers: list[str] | None  # None if unlabelled, empty if unanswerable
    start: int | None = None  # of the first answer in the context, as the file gives it


class Files(NamedTuple):
    """These are a command's questions. A list is empty if the command has no use for it."""

    train: list[Question]
    dev: list[Question]
    test: list[Question]  # of --predict_file
    asked: list[Question]  # the one of --question


def read_files(args: Settings) -> Files:
    """Read every file before any work, so that a fault in the dev file can't cost a training run."""
    files = Files(train=[], dev=[], test=[], asked=[])
    if args.train_file:
        files.train.extend(read_questions(args.train_file, labelled=True))
    if args.do_eval:
        files.dev.extend(read_questions(args.dev_file, labelled=True))
    if args.predict_file:
        for question in read_questions(args.predict_file, labelled=False):
            files.test.append(replace(question, answers=None))
    if args.question is not None and args.context is not None:
        text = m.whole_characters(args.question)
        context = m.whole_characters(args.context)
        files.asked.append(Question("0", text, context, answers=None))
    if not _has_begun(args):
        _check_version(files, args)
    return files


def _check_version(files: Files, args: Settings) -> None:
    """Refuse a --version that the questions contradict. The hub's files have the same names in both versions."""
    for name, questions in (("train_file", files.train), ("dev_file", files.dev)):
        path = getattr(args, name)
        chosen_by_version = args.version and questions and name not in args.given and path.suffix == ".parquet"
        version = "2.0" if _has_unanswerable(questions) else "1.1"
        if chosen_by_version and version != args.version:
            how_many = "some" if version == "2.0" else "none"
            raise UserError(
                f"{path} is not SQuAD {args.version}, since {how_many} of its questions lack an answer; give "
                f"--version {version}, or a --data_dir with the files of {args.version}"
            )
    if args.do_train and args.version == "2.0" and not _has_unanswerable(files.train + files.dev):
        raise UserError(
            f"--version 2.0 is for questions that may lack an answer, and all in {args.train_file} have one; drop it, "
            "or train on a file of SQuAD 2.0"
        )


def _has_unanswerable(questions: list[Question]) -> bool:
    return not all(question.answers for question in questions)


def read_questions(path: Path, labelled: bool) -> list[Question]:
    """Read SQuAD's nested JSON, MRQA, or flat records as a list, as JSON Lines or as Parquet."""
    questions: dict[str, Question] = {}
    for where, record, context in _flatten(_contents(path), str(path)):
        text = _field(record, "question", str, where)
        ids = [record[key] for key in ("qid", "id") if record.get(key) not in (None, "")]
        id_ = str(ids[0]) if ids else f"question-{len(questions)}"
        if id_ in questions:
            raise UserError(f"{where} repeats the id {id_!r}; give each question an id of its own")
        answers, start = _read_answers(record, where)
        if labelled and answers is None:
            raise UserError(f"{where} has no field 'answers'; give it one, [] for none, or use --predict_file")
        questions[id_] = Question(id_, text, context, answers, start)
    if not questions:
        raise UserError(f"{path} holds no questions; check the file")
    return list(questions.values())


def _contents(path: Path) -> Any:
    """Return a file's one value, or an iterator over its many."""
    values = m.parquet_records(path) if m.is_parquet(path) else m.json_values(m.read_text(path), path)
    first_two = list(itertools.islice(values, 2))
    if len(first_two) == 1:
        return first_two[0]
    return itertools.chain(first_two, values)


def _flatten(node: Any, where: str, depth: int = 0) -> Iterator[tuple[str, Any, str]]:
    """Yield each question's place, record and context, from any of the nestings that question files have."""
    keys = set(node) if isinstance(node, dict) else set()
    may_nest = depth < _DEEPEST_NESTING
    if may_nest and isinstance(node, list | Iterator):
        for i, child in enumerate(node, 1):
            yield from _flatten(child, f"{where}, record {i}", depth + 1)
    elif may_nest and keys & {"data", "paragraphs"}:
        key = "data" if "data" in keys else "paragraphs"
        for i, child in enumerate(_field(node, key, list, where), 1):
            yield from _flatten(child, f"{where}, {key} {i}", depth + 1)
    elif "qas" in keys:
        context = _field(node, "context", str, where)
        for i, record in enumerate(_field(node, "qas", list, where), 1):
            yield f"{where}, qas {i}", record, context
    elif keys != {"header"}:  # MRQA's first line
        yield where, node, _field(node, "context", str, where)


def _field(record: Any, name: str, kind: type, where: str) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise UserError(
            f"{where} needs the field {name!r}, a {'list' if kind is list else 'string'}. A file holds "
            "SQuAD's nested JSON, MRQA, or records with question, context and answers"
        )
    return m.whole_characters(value) if isinstance(value, str) else value


def _read_answers(record: dict[str, Any], where: str) -> tuple[list[str] | None, int | None]:
    """Return a record's answers and where the first one starts, as a `Question` has them."""
    if str(record.get("is_impossible")).lower() in ("true", "1"):
        return [], None
    if record.get("answers") is None:
        return None, None
    try:
        texts, starts = _texts_and_starts(record)
        texts = [str(text) if type(text) in (int, float) else text for text in texts]
        texts = [m.whole_characters(text) for text in texts if text != ""]
        has_start = starts and starts[0] not in (None, "")
        start = int(float(starts[0])) if has_start else None
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UserError(
            f'{where} has a field \'answers\' that can\'t be read; write it as [{{"text": "...", "answer_start": 0}}]'
        ) from None
    if not texts and record.get("is_impossible") is False:
        texts = [""]  # an empty answer, which is rejected later
    return texts, start


def _texts_and_starts(record: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    answers = record["answers"]
    if isinstance(answers, str) and _PRINTED_LIST.fullmatch(answers):
        raise ValueError("a list that has been turned into text")
    if isinstance(answers, dict):  # the datasets library's columns, or one answer
        return _as_list(answers["text"]), _as_list(answers.get("answer_start"))
    if record.get("detected_answers"):  # MRQA: the span to train on, then every accepted spelling
        detected = record["detected_answers"][0]
        spellings = dict.fromkeys([detected["text"], *answers])
        return list(spellings), [detected["char_spans"][0][0]]
    items = [answer if isinstance(answer, dict) else {"text": answer} for answer in _as_list(answers)]
    return [item["text"] for item in items], [item.get("answer_start") for item in items]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _first_answer(question: Question) -> tuple[str, int | None]:
    """Return the first answer without the spaces around it, and where the file says that this starts."""
    assert question.answers
    answer = question.answers[0].strip()
    if question.start is None:
        return answer, None
    return answer, question.start + question.answers[0].index(answer)


def _stands_at(context: str, answer: str, start: int) -> bool:
    there = context[start : start + len(answer)]
    return start >= 0 and there.lower() == answer.lower()


def _answer_span(context: str, answer: str, start: int | None) -> tuple[int, int] | None:
    """Find the answer at `start`, or else its nearest occurrence that cuts no word, in any spacing or Unicode form."""
    if start is not None and _stands_at(context, answer, start):
        return start, start + len(answer)
    forms = [answer, unicodedata.normalize("NFC", answer), unicodedata.normalize("NFD", answer)]
    spellings = [r"\s+".join(map(re.escape, form.split())) for form in dict.fromkeys(forms)]
    in_its_case = "|".join(spellings)
    for pattern in (in_its_case, f"(?i:{in_its_case})"):
        matches = re.finditer(f"(?=({pattern}))", context)  # the look-ahead lets them overlap
        spans = [match.span(1) for match in matches]
        spans = [span for span in spans if not any(_inside_a_word(context, edge) for edge in span)]
        if spans:
            return min(spans, key=lambda span: abs(span[0] - (start or 0)))
    return None


def _inside_a_word(text: str, place: int) -> bool:
    neighbours = text[max(0, place - 1) : place + 1]
    if len(neighbours) < 2 or _by_characters(neighbours):
        return False
    return all(unicodedata.category(c)[0] in "LMN" for c in neighbours)


def _by_characters(text: str) -> bool:
    """Tell whether the script has no spaces between words or, as Korean, none before their particles."""
    return bool(m.UNSPACED.search(text) or _ALSO_BY_CHARACTERS.search(text))


# ---- Windows ---------------------------------------------------------------------------------------------------------


class Window(NamedTuple):
    """A window is one row: for BERT's tokenizer, [CLS] question [SEP] part of the passage [SEP].

    The row's first position stands for "no answer here", whatever token the tokenizer puts there.
    """

    question: int  # its index
    prefix: np.ndarray  # the ids before the passage
    passage: np.ndarray  # the ids of this part of the passage
    suffix: np.ndarray  # the ids after it
    segments: np.ndarray  # of the whole row
    offsets: np.ndarray  # [passage, 2], each token's characters in the context
    owned: np.ndarray  # [passage], whether this window gives the token its most context
    start: int  # the answer's first position in the row, or 0 if the window doesn't hold all of it
    end: int

    @property
    def length(self) -> int:
        return len(self.segments)


def make_windows(
    questions: list[Question], tokenizer: Tokenizer, args: Settings, where: object = "the question"
) -> tuple[list[Window], dict[str, list[str]]]:
    """Return every question's windows, and the ids of the questions by what became of their first answer."""
    template = m.layout_of(tokenizer).pair
    suffix = np.array(template.after, np.int32)
    longest_query = _longest_query(template, args)
    tokens = _tokens_by_text(questions, tokenizer, where, args)

    @functools.cache  # rows of one shape share an array
    def segments_of(query: int, passage: int) -> np.ndarray:
        _, segments = template.fill([0] * query, [0] * passage)
        return np.array(segments, np.int8)

    windows = []
    fates: dict[str, list[str]] = {"good": [], "repaired": [], "rejected": []}
    for index, question in enumerate(questions):
        whole_query, _ = tokens[question.text]
        query = whole_query[:longest_query]
        prefix = np.array([*template.before, *query, *template.between], np.int32)
        if not len(prefix):  # the passage would begin at the position for "no answer"
            raise UserError(f"in {where}, the question {question.id!r} has no tokens; write it out, or remove it")

        ids, offsets = tokens[question.context]
        room = args.max_seq_length - len(prefix) - len(suffix)
        begins = _window_begins(len(ids), room, args.doc_stride)
        owners = _owners(len(ids), begins, room)
        fate, answer = _answer_tokens(question, offsets)
        is_in_a_window = False
        for begin in begins:
            part = slice(begin, begin + room)
            passage = ids[part]
            segments = segments_of(len(query), len(passage))
            owned = owners[part] == begin
            start = end = 0
            if answer and part.start <= answer[0] and answer[-1] < part.stop:
                start = len(prefix) + answer[0] - begin
                end = start + len(answer) - 1
                is_in_a_window = True
            windows.append(Window(index, prefix, passage, suffix, segments, offsets[part], owned, start, end))

        remarks = [fate]
        if len(query) < len(whole_query):
            remarks.append("to a cut question")
        if answer and not is_in_a_window:
            remarks.append("in no window")
        if len(answer) > args.max_answer_length:
            remarks.append("over --max_answer_length")
        for remark in remarks:
            fates.setdefault(remark, []).append(question.id)
    return windows, fates


def _longest_query(template: m.Template, args: Settings) -> int:
    """A question gets at most half a row, less any special tokens beyond BERT's three."""
    half = args.max_seq_length // 2 - max(0, template.size - 3)
    if half < 1:
        raise UserError(f"this tokenizer adds {template.size} tokens to every row; raise --max_seq_length")
    return min(args.max_query_length, half)


def _tokens_by_text(
    questions: list[Question], tokenizer: Tokenizer, where: object, args: Settings
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Give each text's ids and offsets. A passage is tokenized once, however many questions it has."""
    texts = dict.fromkeys(text for question in questions for text in (question.context, question.text))
    tokens = {}
    encodings = encode(texts, tokenizer, where, args)
    for text, encoding in zip(texts, encodings, strict=True):
        tokens[text] = np.array(encoding.ids, np.int32), _offsets(text, encoding)
    return tokens


def _offsets(text: str, encoding: Any) -> np.ndarray:
    """Give each token's characters. Marks that the normaliser merged or stripped go back to the token before them."""
    offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
    if text.isascii():
        return offsets
    next_starts = [*offsets[1:, 0], len(text)]
    for offset, next_start in zip(offsets, next_starts, strict=False):
        for c in text[offset[1] : next_start]:
            ends_syllable = "\u1160" <= c <= "\u11ff" or c in "\uff9e\uff9f"  # in Hangul, or half-width kana
            if unicodedata.category(c)[0] != "M" and not ends_syllable:
                break
            offset[1] += 1
    return offsets


def _window_begins(tokens: int, room: int, doc_stride: int | None) -> range:
    """Give the token of the passage at which each window begins. The last one reaches its end."""
    usual_stride = max(1, min(_PAPERS_STRIDE, room // 2))
    stride = min(doc_stride or usual_stride, room)
    return range(0, max(0, tokens - room) + stride, stride)


def _owners(tokens: int, begins: range, room: int) -> np.ndarray:
    """Give, for each token of a passage, where the window begins that gives it the most context, by BERT's measure."""
    owners = np.zeros(tokens, int)
    if len(begins) == 1:
        return owners
    best_margins = np.full(tokens, -1.0)
    for begin in begins:
        part = slice(begin, begin + room)
        places = np.arange(min(room, tokens - begin))
        margins = np.minimum(places, places[::-1]) + 0.01 * len(places)
        owners[part][margins > best_margins[part]] = begin
        best_margins[part] = np.maximum(best_margins[part], margins)
    return owners


def _answer_tokens(question: Question, offsets: np.ndarray) -> tuple[str, range]:
    """Return what became of the first answer, and the tokens that cover it."""
    if question.answers is None:
        return "unlabelled", range(0)
    if not question.answers:
        return "unanswerable", range(0)
    answer, given_start = _first_answer(question)
    span = _answer_span(question.context, answer, given_start) if answer else None
    if span is None:
        return "rejected", range(0)

    start, end = span
    token_starts, token_ends = offsets.T
    covering = np.flatnonzero((token_ends > start) & (token_starts < end))
    if not len(covering):
        return "rejected", range(0)
    tokens = range(covering[0], covering[-1] + 1)
    surplus_before = question.context[token_starts[tokens[0]] : start].strip()
    if surplus_before or token_ends[tokens[-1]] > end:
        return "inside a token", tokens
    if start == given_start and end - start == len(answer):
        return "good", tokens
    return "repaired", tokens


def _counted_windows(
    questions: list[Question], tokenizer: Tokenizer, args: Settings, path: Path
) -> tuple[list[Window], list[str]]:
    """Print what became of a file's answers. Return its windows, and the ids of the rejected questions."""
    windows, fates = make_windows(questions, tokenizer, args, path)
    counts = ", ".join(f"{len(ids):,} {fate}" for fate, ids in fates.items())
    say(f"{path}: {len(questions):,} questions in {len(windows):,} windows; answers: {counts}")
    return windows, fates["rejected"]


def _training_windows(questions: list[Question], tokenizer: Tokenizer, job: Job, resumed: bool) -> list[Window]:
    """Return the windows to train on. Questions whose answers are not in their passages are named and left out."""
    args = job.args
    windows, rejected = _counted_windows(questions, tokenizer, args, args.train_file)
    if not rejected:
        return windows
    named = _first_ten(rejected)
    if len(rejected) > 10:
        listing = args.output_dir / "rejected.json"
        write_result(listing, rejected, job)
        named += f" and {len(rejected) - 10:,} more, all listed in {listing}"
    if not resumed or len(rejected) == len(questions):
        _require_most_answers(questions, rejected, named, args.train_file)
    say(f"left out of training, as their answers are not in their passages: {named}")
    left_out = set(rejected)
    return [window for window in windows if questions[window.question].id not in left_out]


def _first_ten(ids: list[str]) -> str:
    return " ".join(textwrap.shorten(id_, 60) for id_ in ids[:10])


def _require_most_answers(questions: list[Question], rejected: list[str], named: str, path: Path) -> None:
    answerable = sum(bool(question.answers) for question in questions)
    if len(rejected) > answerable / 2:
        raise UserError(f"most answers in {path} are not in their passages ({named}); check 'answers' and 'context'")


class Batch(NamedTuple):
    ids: Tensor  # [rows, length]
    segments: Tensor  # [rows, length]
    real: Tensor  # [rows, length], false at padding
    allowed: Tensor  # [rows, length], where an answer may lie: the first position, the passage and what closes it
    starts: Tensor  # [rows], 0 for no answer
    ends: Tensor  # [rows]

    @property
    def penalty(self) -> Tensor:
        """Give what to add to the logits, so that an answer lies only where it is allowed."""
        return torch.where(self.allowed, 0.0, -1000.0)


def collate(windows: list[Window], job: Job) -> Batch:
    """Make a batch that is padded to the longest of these windows only."""
    shape = len(windows), max(window.length for window in windows)
    ids = np.zeros(shape, np.int64)
    segments = np.zeros(shape, np.int64)
    real = np.zeros(shape, bool)
    allowed = np.zeros(shape, bool)
    for row, window in enumerate(windows):
        parts = window.prefix, window.passage, window.suffix
        ids[row, : window.length] = np.concatenate(parts)
        segments[row, : window.length] = window.segments
        real[row, : window.length] = True
        allowed[row, len(window.prefix) : window.length] = True
    allowed[:, 0] = True
    starts = np.array([window.start for window in windows], np.int64)
    ends = np.array([window.end for window in windows], np.int64)
    arrays = ids, segments, real, allowed, starts, ends
    return Batch(*map(job.to_device, arrays))


# ---- The head and its loss -------------------------------------------------------------------------------------------


class PaperHead(nn.Module):
    """The end depends on the start, and a classifier says whether there is no answer."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        xavier = nn.init.xavier_uniform_
        self.start = m.linear(hidden, 1, xavier)
        self.end_hidden = m.linear(2 * hidden, 512, xavier)
        self.end_out = m.linear(512, 1, xavier)
        self.answerable_hidden = m.linear(2 * hidden, 512, xavier)
        self.answerable_out = m.linear(512, 1, xavier)

    def start_logits(self, x: Tensor) -> Tensor:
        return self.start(x)[..., 0]  # [rows, length]

    def end_logits(self, x: Tensor, starts: Tensor) -> Tensor:
        """Score every end for each of these starts. A map of two joined states is two maps, each computed once."""
        start_weight, end_weight = self.end_hidden.weight.chunk(2, 1)
        index = starts[..., None].expand(-1, -1, x.shape[-1])  # take_along_dim would compile anew for every shape
        of_starts = F.linear(x.gather(1, index), start_weight, self.end_hidden.bias)  # [rows, starts, 512]
        of_ends = F.linear(x, end_weight)  # [rows, length, 512]
        hidden = F.gelu(of_starts[:, :, None] + of_ends[:, None])
        return self.end_out(hidden)[..., 0]  # [rows, starts, length]

    def no_answer_logit(self, x: Tensor, start_logits: Tensor) -> Tensor:
        at_likely_start = (start_logits.softmax(-1)[..., None] * x).sum(1)
        joined = torch.cat([x[:, 0], at_likely_start], -1)
        hidden = F.gelu(self.answerable_hidden(joined))
        return self.answerable_out(hidden)[:, 0].float()  # [rows]


class LinearHead(nn.Module):
    """Start and end are independent, as in BERT and in transformers."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qa_outputs = m.linear(hidden, 2, nn.init.xavier_uniform_)

    def start_logits(self, x: Tensor) -> Tensor:
        return self.qa_outputs(x)[..., 0]

    def end_logits(self, x: Tensor, starts: Tensor) -> Tensor:
        logits = self.qa_outputs(x)[:, None, :, 1]
        return logits.expand(-1, starts.shape[1], -1)


class Beams(NamedTuple):
    starts: Tensor  # [rows, top starts]
    start_log_probs: Tensor
    ends: Tensor  # [rows, top starts, top ends]
    end_log_probs: Tensor
    no_answer: Tensor  # [rows]: the paper's logit of "no answer", or the linear head's logit of the first position
    normaliser: Tensor  # [rows], which turns the linear head's log-probability of a span into its logit


class Reader(m.Network):
    def __init__(self, config: m.Config, qa_head: str) -> None:
        super().__init__(config)
        self.head = PaperHead(config.hidden_size) if qa_head == "paper" else LinearHead(config.hidden_size)

    def encode(self, batch: Batch) -> Tensor:
        x = states(self.encoder, batch.ids, batch.segments, batch.real, long_rows=True)
        return self.transform(x)  # [rows, length, hidden]

    def forward(self, batch: Batch) -> Tensor:
        """Return each window's loss. The end is predicted from the true start."""
        x = self.encode(batch)
        start_logits = self.head.start_logits(x) + batch.penalty
        true_starts = batch.starts[:, None]
        end_logits = self.head.end_logits(x, true_starts)[:, 0] + batch.penalty
        start_losses = F.cross_entropy(start_logits, batch.starts, reduction="none")
        end_losses = F.cross_entropy(end_logits, batch.ends, reduction="none")
        losses = start_losses / 2 + end_losses / 2
        if isinstance(self.head, PaperHead):
            logit = self.head.no_answer_logit(x, start_logits)
            has_no_answer = (batch.starts == 0).float()
            losses = losses + 0.5 * F.binary_cross_entropy_with_logits(logit, has_no_answer, reduction="none")
        return losses

    def beams(self, batch: Batch, top_starts: int, top_ends: int) -> Beams:
        """Find each window's likeliest starts, and the likeliest ends for each of those."""
        x = self.encode(batch)
        length = x.shape[1]
        start_logits = self.head.start_logits(x) + batch.penalty
        start_log_probs, starts = start_logits.log_softmax(-1).topk(min(top_starts, length))
        end_logits = self.head.end_logits(x, starts) + batch.penalty[:, None]
        end_log_probs, ends = end_logits.log_softmax(-1).topk(min(top_ends, length))
        if isinstance(self.head, PaperHead):
            no_answer = self.head.no_answer_logit(x, start_logits)
        else:
            no_answer = start_logits[:, 0] + end_logits[:, 0, 0]
        normaliser = start_logits.logsumexp(1) + end_logits[:, 0].logsumexp(1)
        return Beams(starts, start_log_probs, ends, end_log_probs, no_answer, normaliser)


def _linear_stand_in(model: Reader, windows: Sequence[Window], job: Job) -> dict[str, Tensor]:
    """Fit a linear head to the finished encoder's states on some training windows, since transformers has no other."""
    hidden = model.encoder.config.hidden_size
    mean_length = np.mean([window.length for window in windows])
    count = int(min(len(windows), 2048, 2**27 / hidden / mean_length))  # all their states are held at once
    sample = next(m.shuffled_batches(windows, count, seed=0, first_step=0))
    passes = job.by_length(sample, job.args.eval_batch_size, cpu_tokens=4096)
    batches = [collate(rows, job) for rows in passes]
    with torch.no_grad(), job.autocast(), m.evaluating(model):
        inputs = [model.encode(batch).float() for batch in batches]
    weight = torch.zeros(2, hidden, device=job.device, requires_grad=True)
    solver = torch.optim.LBFGS([weight], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        total = 0.5 * weight.square().sum()
        for x, batch in zip(inputs, batches, strict=True):
            logits = F.linear(x, weight)  # [rows, length, 2]
            logits = logits.masked_fill(~batch.real[..., None], -math.inf)
            targets = torch.stack([batch.starts, batch.ends], 1)
            total = total + F.cross_entropy(logits, targets, reduction="sum")
        total.backward()
        return total.detach()

    solver.step(loss)
    head = LinearHead(hidden).state_dict(prefix="head.")
    return {name: weight.detach() if x.ndim == 2 else torch.zeros_like(x) for name, x in head.items()}


# ---- The loop --------------------------------------------------------------------------------------------------------
#
# It trains any `Task`, which is a model, its rows and their losses. For SQuAD those are a Reader and its windows.


def train_step(
    task: "Task", network: nn.Module, optimizer: m.Optimizer, batch: list[Any], lr: float, job: Job
) -> tuple[Tensor, Tensor]:
    """Update the weights by one global batch, which every rank is given whole and of which it computes a share.

    `network` is the task's model, in DDP if there are several ranks. Return the sum and the count of this rank's
    losses, for the log, and the gradient's norm.
    """
    most_rows = _rows_per_pass(task, len(batch), job)
    passes, factor = job.share(batch, most_rows, _tokens_per_pass(task))
    # DDP divides the sum of the ranks' gradients by their number. `factor` is that number, and only undoes this. But
    # it is 0 on a rank for which the batch has no row, and which takes part with a stand-in that counts for nothing.
    weight = factor if task.summed else factor / len(batch)
    sum_and_count = torch.zeros(2, device=job.device)
    for rows in passes:
        exchange: Any = contextlib.nullcontext()  # gradients add up in each rank, and only the last pass exchanges them
        if isinstance(network, DistributedDataParallel) and rows is not passes[-1]:
            exchange = network.no_sync()
        with exchange:
            with job.autocast():
                losses, counted = task.losses(network, rows)
            loss = losses.sum() * weight
            (loss * optimizer.loss_scale).backward()
        sum_and_count += m.mean_over(losses, counted) * factor  # in the log's mean, only a factor of 0 shows
    return sum_and_count, optimizer.step(lr)


def train(task: "Task", job: Job, run: Run, saved: SavedModel, flops: m.Flops) -> None:
    """Take the steps that the run has left, and export the model. `saved` is what the task was made from."""
    args = job.args
    model = task.model.train()
    size = run.settings["global_batch_size"]
    last = max(_total_steps(task, size, args), run.saved_step)
    warmup = int(args.warmup_ratio * last)
    optimizer = _optimizer_for(task, job)
    config = model.encoder.config
    say(f"{last:,} steps of {size} out of {len(task.rows):,} rows at rate {args.lr}; {job.describe()}")
    say(f"dropout: {config.hidden_dropout_prob} on hidden states, {config.attention_probs_dropout_prob} on attention")

    if run.state:
        run.require_same_weights(model)
        model.load_state_dict(run.state["model"])
        optimizer.load_state_dict(run.state)
    if args.compile:
        job.kernels.compile(model, dynamic=True)

    def state_dicts() -> dict[str, Any]:
        return {"model": model.state_dict()} | optimizer.state_dict()

    def rehearse(ddp: nn.Module) -> Tensor:
        losses, _ = task.losses(ddp, [task.rows[0]])
        return losses.sum()

    with m.memory_advice("--batch_size", _rows_per_pass(task, size, job)):
        network = model  # one process has nothing to exchange, and is spared DDP's copies
        if job.world > 1:
            network = DistributedDataParallel(model, gradient_as_bucket_view=True)
            job.fix_ddp_buckets(network, rehearse)
        batches = m.shuffled_batches(task.rows, size, args.seed, run.saved_step)
        contents = m.checkpoint_contents({"model": config}, saved.tokenizer, task.info, saved.untouched())
        run.begin(model, optimizer, last, contents, chance=task.chance)

        with job.catching_signals():
            for step in range(run.saved_step, last):
                run.between_steps(state_dicts)  # saves or stops, as is due
                _score_if_due(task, step, job, run, state_dicts)
                job.seed_dropout(step)
                batch = next(batches)
                lr = m.learning_rate(step, args.lr, warmup, last)
                loss, norm = train_step(task, network, optimizer, batch, lr, job)
                tokens = sum(row.length for row in batch)
                cost = sum(flops.of_row(row.length) for row in batch)
                run.record({"loss": loss}, lr, norm, tokens, cost)
            run.between_steps(state_dicts)

    if args.keep_best:
        _score_step(task, last, job, run)
        _export_best(task, run)
    else:
        run.export(weights=task.exported())


def _total_steps(task: "Task", size: int, args: Any) -> int:
    steps_per_epoch = len(task.rows) / size
    if task.whole_batches:
        steps_per_epoch = math.ceil(steps_per_epoch)
    return args.num_train_steps or math.ceil(args.epochs * steps_per_epoch)


def _optimizer_for(task: "Task", job: Job) -> m.Optimizer:
    return m.layerwise_optimizer(
        task.model,
        job.args,
        job.args.layerwise_decay,
        scale_loss=job.dtype == torch.float16,
        frozen_layers=getattr(job.args, "untunable_depth", 0),
        bias_correction=task.bias_correction,
    )


def _rows_per_pass(task: "Task", size: int, job: Job) -> int:
    length = job.args.max_seq_length if job.cuda else 1  # on a CPU, `_tokens_per_pass` goes by the rows' own lengths
    return job.micro_batch(size, task.model.encoder.config, length)


def _tokens_per_pass(task: "Task") -> int:
    """Limit a pass on a CPU. Large ones multiply faster, above all in narrow layers, but they have more padding."""
    encoder = task.model.encoder
    if is_packed(encoder):
        return task.pass_tokens
    return max(512, 2**25 // encoder.config.hidden_size**2)


def _score_if_due(task: "Task", step: int, job: Job, run: Run, state_dicts: Callable[[], dict[str, Any]]) -> None:
    interval = job.args.eval_interval
    if task.dev and interval and step > 0 and step % interval == 0:
        if step > run.saved_step:  # scoring can't be stopped halfway
            run.save(state_dicts())
        _score_step(task, step, job, run)


def _score_step(task: "Task", step: int, job: Job, run: Run) -> None:
    """Log the dev set's scores. The best model so far is kept on disk, where a resumed run finds it."""
    scores = _numbers(task.score(write=False))
    run.log(step, "valid", scores)
    if not job.args.keep_best:
        return
    reached = scores[task.metric]
    is_best = job.gather(reached > _score_to_beat(task, run))[0]  # all ranks go by the one that writes
    if is_best:
        run.export("best", task.exported(), best_step=step, best_score=reached, best_on=task.dev)


def _score_to_beat(task: "Task", run: Run) -> float:
    """Return the best model's score. If an earlier command had other dev rows or flags, that model is scored anew."""
    folder = run.folder / "best"
    if not (folder / "config.json").exists():
        return -math.inf
    info = m.read_json(folder / "config.json")["nanoelectra"]
    if info.get("best_on") == task.dev:
        return info["best_score"]
    in_training = copy.deepcopy(task.model.state_dict())
    task.restore(m.load_model(str(folder)))
    reached = task.score(write=False)[task.metric]
    run.export("best", task.exported(), best_step=info["best_step"], best_score=reached, best_on=task.dev)
    task.model.load_state_dict(in_training)
    return reached


def _export_best(task: "Task", run: Run) -> None:
    best = m.load_model(str(run.folder / "best"))
    step = best.info["best_step"]
    say(f"keeping the best scoring, that of step {step}")
    task.restore(best)
    run.export(weights=task.exported(), best_step=step)


# ---- Answers and scores ----------------------------------------------------------------------------------------------

_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answer(NamedTuple):
    score: float
    start: int  # characters in the context
    end: int


class Prediction(NamedTuple):
    answers: list[Answer]  # the best first
    no_answer: float


def decode(window: Window, beams: Beams, max_answer_length: int, keep: int) -> list[Answer]:
    """Return the best spans in one row's beams that lie in the passage, where this window has the most context."""
    ends = beams.ends.numpy() - len(window.prefix)  # [top starts, top ends], counted from the passage's first token
    starts = beams.starts.numpy() - len(window.prefix)
    starts = np.broadcast_to(starts[:, None], ends.shape)
    scores = (beams.start_log_probs[:, None] + beams.end_log_probs).numpy()

    valid = (starts >= 0) & (starts <= ends) & (ends < len(window.passage))
    valid &= ends - starts < max_answer_length
    # By BERT's rule a span belongs to the window that owns its start. That would lose long answers.
    anchors = starts if max_answer_length <= _PAPERS_ANSWER else (starts + ends) // 2
    valid[valid] = window.owned[anchors[valid]]

    best = np.argsort(-scores[valid], kind="stable")[:keep]
    first_characters = window.offsets[starts[valid][best], 0].tolist()
    last_characters = window.offsets[ends[valid][best], 1].tolist()
    return list(map(Answer, scores[valid][best].tolist(), first_characters, last_characters))


@torch.inference_mode()
def predict(model: Reader, windows: list[Window], job: Job) -> list[Prediction]:
    """Return one prediction for each question, on every rank. Each rank reads its own share of the questions."""
    keep = max(1, job.args.n_best_size)
    mine = [window for window in windows if window.question % job.world == job.rank]
    answers: dict[int, list[Answer]] = {window.question: [] for window in mine}
    lowest_null = dict.fromkeys(answers, math.inf)
    best_logit = dict.fromkeys(answers, -1000.0)
    for window, beams in _beams_of(model, mine, job):
        index = window.question
        found = decode(window, beams, job.args.max_answer_length, keep)
        answers[index] = sorted(answers[index] + found, reverse=True)[:keep]
        lowest_null[index] = min(lowest_null[index], float(beams.no_answer))
        if found:
            logit = found[0].score + float(beams.normaliser)
            best_logit[index] = max(best_logit[index], logit)

    predictions = {}
    for index, no_answer in lowest_null.items():
        if isinstance(model.head, LinearHead):  # BERT's rule sets the lowest null against the best valid span
            no_answer -= best_logit[index]
        predictions[index] = Prediction(answers[index], no_answer)
    for share in job.gather(predictions):
        predictions |= share
    return [predictions[index] for index in sorted(predictions)]


def _beams_of(model: Reader, windows: list[Window], job: Job) -> Iterator[tuple[Window, Beams]]:
    """Yield each window with its own row of beams, the longest first."""
    args = job.args
    cpu_tokens = _PACKED_TOKENS if is_packed(model.encoder) else 1024
    passes = job.by_length(windows, args.eval_batch_size, cpu_tokens)
    for rows in tqdm(passes, "predicting", disable=True if job.rank else None, leave=False):
        advice = m.memory_advice("--eval_batch_size", args.eval_batch_size)
        with job.autocast(), m.evaluating(model), advice:
            beams = model.beams(collate(rows, job), args.start_top_n, args.end_top_n)
        if not (beams.no_answer + beams.normaliser).isfinite().all():
            raise UserError("the model's scores are not finite; try --dtype float32, or fine-tune with a lower --lr")
        on_cpu = [field.cpu() for field in beams]
        yield from zip(rows, map(Beams, *on_cpu), strict=True)


def _describe(question: Question, answer: Answer) -> dict[str, Any]:
    covered = question.context[answer.start : answer.end]
    text = covered.strip()  # some tokenizers count the space before a word as part of it
    start = answer.end - len(covered.lstrip())
    return {"text": text, "start": start, "end": start + len(text), "score": answer.score}


def answer_texts(questions: list[Question], predicted: list[Prediction], threshold: float = math.inf) -> dict[str, str]:
    """Give each question's best answer by its id. That is empty where the no-answer score is above the threshold."""
    texts = {}
    for question, (answers, no_answer) in zip(questions, predicted, strict=True):
        has_answer = answers and no_answer <= threshold
        texts[question.id] = _describe(question, answers[0])["text"] if has_answer else ""
    return texts


def _words(text: str) -> list[str]:
    """Give SQuAD's normal form: lower case, no ASCII punctuation, no articles."""
    bare = text.lower().translate(_PUNCTUATION)
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()


def _characters(text: str) -> list[str]:
    return [c for c in text.lower() if unicodedata.category(c)[0] not in "PZC"]


def _f1(guess: list[str], gold: list[str]) -> float:
    if not guess and not gold:
        return 1.0
    shared = (Counter(guess) & Counter(gold)).total()
    return 2 * shared / (len(guess) + len(gold))


def question_scores(questions: list[Question], texts: dict[str, str]) -> dict[str, np.ndarray]:
    """Give each metric for each question, in percent, against its best gold answer. A missing answer scores 0."""
    metrics = {"exact": (_words, operator.eq), "f1": (_words, _f1)}
    unspaced = sum(_by_characters(question.answers[0]) for question in questions if question.answers)
    if 10 * unspaced > len(questions):
        metrics["char_f1"] = (_characters, _f1)
    is_version_2 = _has_unanswerable(questions)
    scores = {name: np.zeros(len(questions)) for name in metrics}
    for i, question in enumerate(questions):
        if question.id not in texts:
            continue
        golds = question.answers or []
        if is_version_2:  # whose script ignores answers such as "."
            golds = [gold for gold in golds if _words(gold)] or [""]
        for name, (units, metric) in metrics.items():
            guess = units(texts[question.id])
            if name == "f1" and not guess and not is_version_2:  # 1.1's script gives two empty answers no F1
                continue
            best = max(metric(guess, units(gold)) for gold in golds)
            scores[name][i] = 100 * best
    return scores


def score(questions: list[Question], texts: dict[str, str]) -> dict[str, float]:
    """Compute what the official scripts print."""
    scores = question_scores(questions, texts)
    answerable = np.array([bool(question.answers) for question in questions])
    groups = {"": np.ones_like(answerable)}
    if not answerable.all():
        groups |= {"HasAns_": answerable, "NoAns_": ~answerable}
    results: dict[str, float] = {}
    for prefix, members in groups.items():
        if members.any():
            for name, values in scores.items():
                results[prefix + name] = float(values[members].mean())
            results[prefix + "total"] = int(members.sum())
    return results


def best_thresholds(questions: list[Question], predictions: list[Prediction]) -> dict[str, float]:
    """Find, for each metric, the best score that any no-answer threshold reaches, and a threshold that does.

    That lies midway between two questions' scores: on one of them, the rounding of another batch could flip it.
    """
    levels, level_of = np.unique([prediction.no_answer for prediction in predictions], return_inverse=True)
    midpoints = (levels[:-1] + levels[1:]) / 2
    thresholds = [levels[0] - 1, *midpoints, levels[-1] + 1]
    if_silent = question_scores(questions, {question.id: "" for question in questions})
    if_answered = question_scores(questions, answer_texts(questions, predictions))
    results = {}
    for name in if_answered:
        gains = np.bincount(level_of, if_answered[name] - if_silent[name])  # of answering at each level
        totals = np.cumsum([if_silent[name].sum(), *gains])
        results[f"best_{name}"] = float(totals.max() / len(questions))
        results[f"best_{name}_thresh"] = float(thresholds[totals.argmax()])
    return results


def score_file(path: Path, questions: list[Question]) -> None:
    """Print the scores of a file of predictions."""
    texts = _contents(path)
    if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise UserError(f"{path} should hold one JSON object from question ids to answers, as predictions.json does")
    missing = sum(question.id not in texts for question in questions)
    if missing:
        say(f"warning: {missing:,} questions have no answer in {path}, and score 0", sys.stderr)
    say(json.dumps(score(questions, texts)))


# ---- Leaving out the padding -----------------------------------------------------------------------------------------
#
# On a CPU, a pass's rows lie end to end, as one long row. Only attention has to know where they part, so a layer is
# given a `_Blocks` in place of its bias, and hands that on to its `attend`. Rotary positions need no change, since
# only their differences count; the states then differ from a padded row's by rounding alone.


def states(
    encoder: Any, ids: Tensor, segments: Tensor, real: Tensor, first_only: bool = False, long_rows: bool = False
) -> Tensor:
    """Return what `encoder(ids, segments, real)` does at the real tokens, or with `first_only` at each row's first.

    After `skip_padding`, it does so with less work. `long_rows` says that a call for each row costs next to nothing.
    """
    if not is_packed(encoder):
        x = encoder(ids, segments, real)
        return x[:, :1] if first_only else x

    layers = list(encoder.layers)
    last_computes_one = first_only and not encoder.config.modern
    x = encoder.project(encoder.embeddings(ids, segments)).float()
    narrow = x.shape[-1] < 512  # in a wide layer, padding costs more
    if long_rows and narrow and torch.is_autocast_enabled("cpu"):
        blocks = _blocks_of_equal_rows(real, multiple=16)  # oneDNN builds bfloat16 kernels for every new length
    elif long_rows or not encoder.training:
        blocks = _blocks_of_equal_rows(real, multiple=1)
    else:
        blocks = _blocks_of_several_rows(real, 8 if narrow else 2)
    x = blocks.pack(x)
    for layer in layers[:-1] if last_computes_one else layers:
        x = layer(x, blocks)
    x = blocks.unpack(x)
    if last_computes_one:
        return one_state(layers[-1], x[:, :1], x, real)
    return encoder.final_norm(x[:, :1] if first_only else x)


def skip_padding(encoder: m.Encoder, job: Job) -> None:
    """Let `states` pack this encoder's rows, unless that changes them, as under an edit that mixes a row's tokens."""
    if job.cuda or job.args.compile:
        return
    if job.kernels.agrees("skipping the padding", lambda: _compare_packed(encoder)):
        accept_packed(encoder)


def _compare_packed(encoder: m.Encoder) -> None:
    """Raise an error unless `states` computes what the encoder's own `forward` does, in prediction and in training."""
    twin = m.with_fixed_weights(type(encoder), encoder.config)
    accept_packed(twin)
    ids, segments, real = m.some_rows(twin.config, 16, torch.device("cpu"))
    weights = [weight for weight in twin.parameters() if weight.requires_grad]
    plain = twin(ids, segments, real)
    m.require_same(states(twin, ids, segments, real)[real], plain[real], weights)
    if not twin.config.modern:
        m.require_same(states(twin, ids, segments, real, first_only=True), plain[:, :1], weights)

    # Rows without padding draw the same dropout either way. So this shows an edit that acts only in training, even
    # one that draws a number and then, this time, does nothing.
    outputs = []
    next_numbers = []
    for form in (twin.train(), functools.partial(states, twin, long_rows=True)):
        torch.manual_seed(0)
        with torch.no_grad():
            outputs.append(form(ids, segments, torch.ones_like(real)))
        next_numbers.append(torch.rand(1))
    if not torch.equal(*next_numbers) or not m.difference(*outputs) <= 1e-3:
        raise ArithmeticError("in training, its output or its random numbers differ")


def accept_packed(encoder: Any) -> None:
    """Wrap each layer's `attend`, once it is chosen, so that it takes a `_Blocks` or a `_OneQuery` as well."""
    for layer in encoder.layers:
        layer.attend = functools.partial(_attend_packed, layer.attend)


def is_packed(encoder: Any) -> bool:
    attend = getattr(encoder.layers[0], "attend", None)
    return getattr(attend, "func", None) is _attend_packed


def _attend_packed(usual: Callable[..., Tensor], qkv: Tensor, bias: Any, *others: Any, **named: Any) -> Tensor:
    if isinstance(bias, _OneQuery):
        return bias.attend(qkv, *others, **named)
    if not isinstance(bias, _Blocks):
        return usual(qkv, bias, *others, **named)
    outputs = []
    for block_qkv, block_bias in zip(bias.split(qkv), bias.biases, strict=True):
        outputs.append(usual(block_qkv, block_bias, *others, **named).flatten(0, 1))
    return torch.cat(outputs)[None]


class _Blocks:
    """A pass's rows in blocks of these many rows. A block is cut to its longest row, rounded up to a `multiple`."""

    def __init__(self, real: Tensor, sizes: int | list[int], multiple: int = 1) -> None:
        self.length = real.shape[1]
        real = F.pad(real, (0, -self.length % multiple))
        self.shape = real.shape
        self.biases = []  # each block's, as [rows, 1, 1, length]
        kept = []
        places = torch.arange(real.numel()).view_as(real)
        for block, block_places in zip(real.split(sizes), places.split(sizes), strict=True):
            length = max(1, int(block.sum(1).max()))
            length += -length % multiple
            self.biases.append(m.padding_bias(block[:, :length]))
            kept.append(block_places[:, :length].flatten())
        self.places = torch.cat(kept)  # of the tokens that stay, among all the padded rows' tokens

    def pack(self, x: Tensor) -> Tensor:
        """Turn [rows, length, width] into [1, tokens, width]. A block that has no rows of x is filled with zeros."""
        x = F.pad(x, (0, 0, 0, self.shape[1] - self.length))
        x = x.flatten(0, 1).index_select(0, self.places)
        filler = sum(bias.numel() for bias in self.biases) - len(x)
        return F.pad(x, (0, 0, 0, filler))[None]

    def split(self, x: Tensor) -> Iterator[Tensor]:
        """Yield each block's part of a packed tensor, as [rows, length, width]."""
        parts = x.squeeze(0).split([bias.numel() for bias in self.biases])
        for part, bias in zip(parts, self.biases, strict=True):
            yield part.unflatten(0, (len(bias), -1))

    def unpack(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(self.shape.numel(), x.shape[-1])
        padded.index_copy_(0, self.places, x[0, : len(self.places)])
        return padded.unflatten(0, self.shape)[:, : self.length]


def _blocks_of_equal_rows(real: Tensor, multiple: int) -> _Blocks:
    """Pad each row only up to a `multiple`: neighbours share a block if they are then equally long."""
    lengths = real.sum(1)
    lengths += -lengths % multiple
    _, sizes = lengths.unique_consecutive(return_counts=True)
    return _Blocks(real, sizes.tolist(), multiple)


def _blocks_of_several_rows(real: Tensor, rows: int) -> _Blocks:
    """Leave some padding, for fewer calls. A last block rounds the count up, since oneDNN builds a kernel a shape."""
    blocks = _Blocks(real, rows)
    filler = 32 - len(blocks.places) % 32
    blocks.biases.append(torch.zeros(1, 1, 1, filler))
    return blocks


def one_state(layer: Any, chosen: Tensor, x: Tensor, real: Tensor) -> Tensor:
    """Return a post-LayerNorm layer's output for only the `chosen` [rows, 1, hidden] of its inputs x.

    The layer must have been through `accept_packed`.
    """
    return layer(chosen, _OneQuery(layer.qkv, x, m.padding_bias(real)))


@dataclass
class _OneQuery:
    """With one query a row, no key or value has to be computed.

    It is cheaper to take the query back through the key matrix, and to mix the states before the value matrix. The
    keys' bias shifts all of a query's scores alike, so it drops out.
    """

    qkv: nn.Linear
    x: Tensor  # [rows, length, hidden], the states that the query looks at
    bias: Tensor

    def attend(self, qkv: Tensor, heads: int, p: float) -> Tensor:
        rows, _, hidden = self.x.shape
        query = qkv.view(rows, 3, heads, -1)[:, 0]  # [rows, heads, head size]
        _, key_weight, value_weight = self.qkv.weight.unflatten(0, (3, heads, -1))
        value_bias = self.qkv.bias.view(3, heads, -1)[2]
        scale = (hidden / query.shape[-1]) ** 0.5  # `_attend` would divide by the root of the whole width
        queries = torch.einsum("rhs,hsw->rhw", query, key_weight) * scale

        # The heads stand in for queries. A column of ones gives the sum of the weights that dropout has kept.
        states = self.x[:, None]  # as one head: [rows, 1, length, hidden]
        with_ones = F.pad(states, (0, 1), value=1.0)
        mixed = m._attend(queries[:, None], states, with_ones, self.bias, p)
        mixed = mixed[:, 0]  # [rows, heads, hidden + 1]
        shift = mixed[..., -1:] * value_bias
        values = torch.einsum("rhw,hsw->rhs", mixed[..., :-1], value_weight) + shift
        return values.flatten(1)[:, None]


# ---- Any task: its plan, its seeds and its results -------------------------------------------------------------------

# These flags may change from one of a run's commands to the next, but they do nothing where there is no run.
_FLAGS_OF_A_RUN = {"train_file", "seeds", "only_model", "num_accumulated", "max_minutes", "tensorboard"}
_FLAGS_OF_A_RUN |= {"log_interval", "eval_interval", "save_interval", "keep_interval", "max_saved_ckpt"}
_FURTHER_TEXTS = ("data_dir", "dev_file", "predict_file", "question", "context")


class Task:
    """A task is one seed's model and rows. A script subclasses it, and gives `finetune` a function that makes one."""

    model: Any  # with an `encoder`
    rows: Sequence[Any]  # to train on, each with a `length`
    data: str  # their fingerprint
    dev: str | None  # that of the rows to score, if there are any
    info: dict[str, Any]  # what the model folder says of the model
    metric: str  # the score that --keep_best goes by
    chance: float  # about the loss of a model that knows nothing
    packed = True  # whether its model, if it calls `states`, may leave out the padding
    pass_tokens = 4096  # the most in one pass on a CPU, if it does
    summed = False  # whether a batch's loss is the sum over its rows, as in Google's code, or their mean
    bias_correction = False
    whole_batches = True  # whether an epoch is rounded up to whole steps
    only_fit = False  # whether all the dev rows are training rows

    def losses(self, network: nn.Module, rows: list[Any]) -> tuple[Tensor, Tensor | None]:
        """Return the rows' losses, and if not all of them count in the log, which do."""
        raise NotImplementedError

    def score(self, write: bool) -> dict[str, Any]:
        """Score the dev rows. With `write`, their predictions go into the output folder."""
        raise NotImplementedError

    def predict(self) -> None:
        """Do whatever else the command asks of the finished model."""

    def exported(self) -> dict[str, Tensor]:
        """Return the weights for a model folder, as transformers needs them."""
        return self.model.state_dict()

    def restore(self, saved: SavedModel) -> None:
        """Take the weights of such a folder."""
        self.model.load_state_dict(saved.others | saved.weights, strict=False)

    def learnt(self, saved: SavedModel, scores: dict[str, Any]) -> dict[str, Any]:
        """Return what the model keeps of its first scoring, besides the scores."""
        return {}

    def not_trained_on(self, dev: list[Any], training: Iterable[Any], where: object) -> np.ndarray:
        """Tell which dev rows to score, given each row's texts. If all are training rows, their fit was asked for."""
        seen = set(map(gist, training))
        is_seen = np.array([gist(texts) in seen for texts in dev], bool)
        self.only_fit = bool(is_seen.all())
        if is_seen.any():
            fate = "the score shows only the fit" if self.only_fit else "they are left out of the score"
            say(f"{where}: {is_seen.sum():,} of {len(dev):,} rows are also training rows, so {fate}")
        return is_seen if self.only_fit else ~is_seen


def planned(args: Any, can_train: bool, can_score: bool, can_predict: bool) -> Any:
    """Settle `do_train` and `do_eval`, and refuse flags that would be ignored.

    With neither flag, a command does all that it has rows for.
    """
    does_all = not (args.do_train or args.do_eval)
    do_train = args.do_train or (does_all and can_train)
    do_eval = args.do_eval or (does_all and can_score) or getattr(args, "all_evaluate", False)
    if do_train and not can_train:
        raise UserError(f"training needs {_either(args, 'train_file', 'data_dir')}")
    if do_eval and not can_score:
        raise UserError(f"scoring needs {_either(args, 'dev_file', 'data_dir', 'valid_fraction')}")
    if not (do_train or do_eval or can_predict):
        inputs = _either(args, "train_file", "dev_file", "data_dir", "predict_file", "question")
        raise UserError(f"nothing to do: give {inputs}")

    args = replace(args, do_train=do_train, do_eval=do_eval)
    if do_train:
        _check_flags_with_training(args)
    else:
        _check_flags_without_training(args)
    return args


def _either(args: Any, *names: str) -> str:
    """List those of these flags that the script has."""
    return " or ".join(f"--{name}" for name in names if hasattr(args, name))


def _check_flags_with_training(args: Any) -> None:
    if not args.output_dir:
        raise UserError("give --output_dir, for the results")
    scores_on_the_way = args.do_eval and args.eval_interval
    if (args.eval_interval or args.keep_best) and not scores_on_the_way:
        raise UserError("--keep_best needs --eval_interval, and that needs a dev file and no --do_train alone")
    if "epochs" in args.given and "num_train_steps" in args.given and not _has_begun(args):
        raise UserError("--epochs would be ignored, since --num_train_steps sets the length; give one of the two")


def _check_flags_without_training(args: Any) -> None:
    """Refuse the flags of training, unless the command that trained in this folder is repeated with --do_eval."""
    then = _trained_with(args)
    now = m.plain_values(vars(args))
    recipe = {"untunable_depth", *m.recipe_of(TaskSettings(output_dir=args.output_dir))}
    ignored = {name for name in recipe & set(args.given) if now[name] != then.get(name)}
    if not then:
        ignored |= _FLAGS_OF_A_RUN & set(args.given)
        if args.compile:
            ignored.add("compile")
        if args.model_name and m.start_names(args):
            ignored.add("model_name")
    if ignored:
        raise UserError(f"--{min(ignored)} would be ignored, since nothing is trained; drop it, or pass --do_train")
    for seed_args in _each_seed(args):
        folder = seed_args.output_dir
        if args.seeds and not (folder / "model/config.json").exists():
            raise UserError(f"{folder} holds no model to score; repeat the command without --do_eval, to train it")


def _each_seed(args: Any) -> list[Any]:
    """Give each seed its own settings and its own folder. Without --seeds there is one, in --output_dir itself."""
    if not (args.seeds and args.output_dir):
        return [args]
    seeds = range(args.seed, args.seed + args.seeds)
    return [replace(args, seed=seed, output_dir=args.output_dir / f"seed-{seed}") for seed in seeds]


def _holds_a_run(seed_args: Any) -> bool:
    folder = seed_args.output_dir
    if not folder:
        return False
    return bool(m.list_checkpoints(folder)) or (folder / "FINISHED").exists()


def _has_begun(args: Any) -> bool:
    """Tell whether the command goes on with earlier work, which keeps the flags and files that it began with."""
    return any(map(_holds_a_run, _each_seed(args)))


def _trained_with(args: Any) -> dict[str, Any]:
    """Return the settings of the run in the first seed's folder, or nothing."""
    folder = _each_seed(args)[0].output_dir
    return m.notes_of(folder).get("settings", {}) if folder else {}


_Settle = Callable[[Any, SavedModel, bool], Any]
_MakeTask = Callable[[SavedModel, Job, bool], Task]


def finetune(args: Any, settle: _Settle, make_task: _MakeTask, script: str) -> None:
    """Train, score and predict, for each seed, as far as the `planned` settings ask.

    `settle(args, saved, resumed)` returns a seed's final settings, from which its job is made. Then
    `make_task(saved, job, resumed)` checks all files and builds the model. `saved` is the model to start from or to
    use, or if the seed is `resumed`, its newest checkpoint.
    """
    each = _each_seed(args)
    if args.seeds and args.do_train:
        _require_free_folders(args, each)
    load_start = functools.cache(lambda: _load_start(args, each))  # a resumed run may never need it
    job = None
    results = {}
    # Runs that exist come first, so that one with other settings is refused before any new seed has trained.
    for seed_args in sorted(each, key=_holds_a_run, reverse=True):
        if job and job.should_stop():
            say(f"stopped before seed {seed_args.seed}; run the same command to go on")
            raise m.Stopped
        job, results[seed_args.seed] = _one_seed(seed_args, settle, make_task, script, load_start)

    if job and args.seeds and all(results.values()):
        _summarise([results[seed] for seed in sorted(results)], args.output_dir, job)
    if args.do_train:
        others = ", and likewise for each seed" if len(each) > 1 else ""
        say(f"the model is in {each[0].output_dir / 'model'}{others}")


def _one_seed(
    args: Any, settle: _Settle, make_task: _MakeTask, script: str, load_start: Callable[[], SavedModel]
) -> tuple[Job, dict[str, Any]]:
    """Start or resume one seed's work, and take it to its end. Return its job, and its scores if it has any."""
    checkpoint = m.newest_state(args.output_dir) if args.do_train else {}
    resumed = bool(checkpoint)
    if resumed:
        args = _as_begun(args, checkpoint, script)
        saved = m.load_model(checkpoint["file"])
    else:
        saved = _own_model(args) or load_start()
    saved = replace(saved, info=dict(saved.info))  # the seeds share their start, and a task may add to its info
    args = settle(args, saved, resumed)

    job = Job(args, checkpoint)
    torch.manual_seed(args.seed)
    task = make_task(saved, job, resumed)
    flops = m.encoder_flops(task.model.encoder)  # while its layers still attend in the usual way
    if task.packed:
        skip_padding(task.model.encoder, job)

    if args.do_train:
        start = m.start_of(args, checkpoint, lambda: [load_start()])
        run = Run.open(job, script, task.data, global_batch=32, start=start)
        if run.finished:
            say(f"{run.folder} is finished, at step {run.saved_step}")
        else:
            task.info |= {"hub_model": m.hub_origin([saved]), "trained_length": args.max_seq_length}
            train(task, job, run, saved, flops)
        results = _score_and_finish(task, job, run)
    else:
        results = _only_score(task, job, saved)
    task.predict()
    return job, results


def _require_free_folders(args: Any, each: list[Any]) -> None:
    """Refuse, before the first seed trains, a folder in which a later one or the summary would replace other work."""
    if not any(args.output_dir.glob("seed-*/settings.json")) and not _has_begun(args):
        m.require_free(args.output_dir)
    for seed_args in each:
        if not _holds_a_run(seed_args):
            m.require_free(seed_args.output_dir)


def _as_begun(args: Any, checkpoint: dict[str, Any], script: str) -> Any:
    """Return a resumed run's settings. Its texts have passed the vocabulary's check, unless it is given new ones."""
    args = m.as_begun(args, checkpoint, script)
    now = m.plain_values(vars(args))
    then = m.notes_of(args.output_dir).get("settings", now)
    given = [name for name in _FURTHER_TEXTS if now.get(name)]
    has_new_texts = any(now[name] != then.get(name) for name in given)
    return args if has_new_texts else replace(args, allow_unknown=True)


def _own_model(args: Any) -> SavedModel | None:
    """Load the output folder's model, for a command that trains nothing and names no model but that run's start."""
    if args.do_train or not args.output_dir or not (args.output_dir / "model/config.json").exists():
        return None
    names = m.start_names(args)
    then = m.notes_of(args.output_dir).get("settings", {})
    began_from = then.get("backbone_path") or then.get("param_checkpoint")
    if names and not (began_from and _same_path(began_from, names[0])):
        return None
    return m.load_model(str(args.output_dir / "model"))


def _same_path(one: str | Path, other: str | Path) -> bool:
    return Path(one).resolve() == Path(other).resolve()


def _load_start(args: Any, each: list[Any]) -> SavedModel:
    """Load the model that the flags name. All seeds get the same weights, even from a run that goes on meanwhile."""
    names = m.start_names(args)
    if not names and (args.model_name or "").startswith("google_electra_"):
        size = args.model_name.removeprefix("google_electra_")
        names = [f"google/electra-{size}-discriminator"]
    if not names:
        raise UserError("give a model: --backbone_path to fine-tune one, or --param_checkpoint for a fine-tuned one")

    first = each[0].output_dir
    began = m.notes_of(first).get("start", {}) if args.seeds else {}
    marks = (seed_args.output_dir / "FINISHED" for seed_args in each)
    if "sources" not in began or all(mark.exists() for mark in marks):
        return m.load_model(names[0])
    source = began["sources"][0]  # of a run, the very checkpoint that the first seed read
    is_still_there = began["names"] == names and Path(source).exists()
    saved = m.load_model(source if is_still_there else names[0])
    if m.fingerprint([saved.fingerprint().encode()]) != began["fingerprint"]:
        raise UserError(f"{first} began from other weights ({source}); give those")
    return saved


def _score_and_finish(task: Task, job: Job, run: Run) -> dict[str, Any]:
    """Return the scores of the model that the run has exported, if there are dev rows, and mark the run as done."""
    exported = m.load_model(str(run.folder / "model"))
    task.restore(exported)
    task.info = exported.info

    results = {}
    if task.dev and run.finished:
        results = _earlier_results(task, exported, run.folder)
    if task.dev:
        results = results or _score(task, exported, job)
        say(json.dumps(_numbers(results)))
    if not run.finished:
        if results and not job.args.keep_best:  # which has logged the last step's own
            run.log(run.saved_step, "valid", _numbers(results))
        run.finish(keep_checkpoints=not job.args.only_model)
    return results


def _only_score(task: Task, job: Job, saved: SavedModel) -> dict[str, Any]:
    if job.args.output_dir:
        claim(job.args.output_dir, saved, job)
    if not task.dev:
        return {}
    results = _score(task, saved, job)
    say(json.dumps(_numbers(results)))
    return results


def _earlier_results(task: Task, saved: SavedModel, folder: Path) -> dict[str, Any]:
    """Return what results.json holds, if that is this model's score on these dev rows."""
    file = folder / "results.json"
    if saved.info.get("scored_on") != task.dev or not file.exists():
        return {}
    results = m.read_json(file)
    return results if _numbers(results) == saved.info["scores"] else {}


def _score(task: Task, saved: SavedModel, job: Job) -> dict[str, Any]:
    """Score the dev rows into results.json. The output folder's own model keeps the first scores that it gets."""
    folder = job.args.output_dir
    say(f"scoring {saved.source}")
    results = task.score(write=bool(folder))
    if not folder:
        return results
    is_own = _same_path(saved.source, folder / "model")
    if is_own and job.gather("scores" not in saved.info)[0]:
        saved.info |= {"scores": _numbers(results), "scored_on": task.dev, "only_fit": task.only_fit}
        saved.info |= task.learnt(saved, results)
        if job.rank == 0:
            m.save_model(folder / "model", saved)
    write_result(folder / "results.json", results, job)
    return results


def _numbers(results: dict[str, Any]) -> dict[str, float]:
    """Pick the scores out of the results, which also say how they came about."""
    names = [name for name in results if name not in ("lr", "seed")]
    return {name: results[name] for name in names if isinstance(results[name], int | float)}


def _summarise(runs: list[dict[str, Any]], folder: Path, job: Job) -> None:
    """Write the seeds' medians, means and deviations, and each one's own results."""
    medians = {}
    means = {}
    deviations = {}
    for name in _numbers(runs[0]):
        column = [run[name] for run in runs]
        medians[name] = statistics.median(column)
        means[name] = statistics.fmean(column)
        deviations[name] = float(np.std(column, ddof=1)) if len(runs) > 1 else 0.0
    say(f"medians of {len(runs)} runs:\n{json.dumps(medians)}")
    write_result(folder / "results.json", medians | {"mean": means, "std": deviations, "runs": runs}, job)


@m.users_files()
def claim(folder: Path, saved: SavedModel, job: Job) -> None:
    """Take a folder for this model's results. It describes one model: its run's, or else the first that was used."""
    mark = folder / ".model"
    owner = None
    if (folder / "model/config.json").exists():
        owner = m.load_model(str(folder / "model")).fingerprint()
    elif mark.exists():
        owner = mark.read_text()
    if owner == saved.fingerprint():
        return
    if owner or m.list_checkpoints(folder):
        raise UserError(f"{folder} holds the results of another model than {saved.source}; choose another --output_dir")
    m.require_free(folder, shadows=False)
    m.wait_for_ranks()  # all have looked at the folder before one writes to it
    if job.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        m.write_text(mark, saved.fingerprint())


@m.users_files()
def write_result(path: Path | None, value: Any, job: Job) -> None:
    """Write JSON, or an iterator's lines, on rank 0. Other contents that the file had move to a folder earlier-N."""
    if path is None or job.rank > 0:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f".{path.name}.new")
    if isinstance(value, Iterator):
        with m.atomic_write(new) as file:
            file.writelines(f"{line}\n".encode() for line in value)
    else:
        m.write_json(new, value)
    if path.exists() and not filecmp.cmp(path, new, shallow=False):
        earlier = path.rename(_folder_for_earlier(path.parent) / path.name)
        say(f"the earlier {path.name} is now {earlier}")
    new.replace(path)


@functools.cache  # all that one command replaces goes to one folder
def _folder_for_earlier(folder: Path) -> Path:
    candidates = (folder / f"earlier-{n}" for n in itertools.count(1))
    earlier = next(path for path in candidates if not path.exists())
    earlier.mkdir()
    return earlier


def with_paper_rates(args: Any, config: m.Config) -> Any:
    """Settle the rate and its decay by --model_name, or by the preset that is nearest in size."""
    if args.max_seq_length > config.max_position_embeddings:
        raise UserError(f"the model has {config.max_position_embeddings} positions; lower --max_seq_length to that")
    preset = m.PRESETS[args.model_name or m.nearest_preset(config)]
    return m.with_defaults(args, {"lr": preset.squad_lr, "layerwise_decay": preset.squad_layerwise_decay})


def fill(model: nn.Module, saved: SavedModel, job: Job, head: str = "head") -> Any:
    """Load the weights, and put the model on the job's device. Nothing is scored or predicted with new weights."""
    new = saved.load_into(model)
    if job.args.do_train:
        say(f"from {saved.source}; new weights: {', '.join(new) or 'none'}")
    elif new:
        raise UserError(f"{saved.source} has no trained {head} ({new[0]}); name a fine-tuned model, or train one")
    job.choose_kernels(model.to(job.device), job.args.max_seq_length)
    return model


def encode(texts: Iterable[str], tokenizer: Tokenizer, where: object, args: Any) -> Iterator[Any]:
    """Yield each text's encoding. At the end, it refuses a file that the vocabulary doesn't cover."""
    counts = Counter[str]()
    texts = iter(texts)
    while chunk := list(itertools.islice(texts, 1024)):
        encodings = tokenizer.encode_batch(chunk, add_special_tokens=False)
        counts += m.coverage(chunk, encodings, tokenizer)
        yield from encodings
    m.require_coverage(counts, where, args.allow_unknown)
    if counts["stripped"] > counts["characters"] / 100:
        say(f"{where}: the tokenizer strips a mark from {counts['stripped'] / counts['characters']:.1%} of characters")


def gist(texts: Iterable[str]) -> str:
    """Give what the copies of a row have in common, however they are spaced or capitalised."""
    words = " ".join(texts).casefold().split()
    return " ".join(words)


# ---- This task, and the command --------------------------------------------------------------------------------------

_DECODING_FLAGS = ("version", "null_threshold", "max_answer_length", "start_top_n", "end_top_n", "n_best_size")


class QuestionAnswering(Task):
    whole_batches = False
    pass_tokens = _PACKED_TOKENS

    def __init__(self, files: Files, saved: SavedModel, job: Job, resumed: bool) -> None:
        args = job.args
        self.files = files
        self.job = job
        self.info = dict(saved.info)
        self.chance = math.log(args.max_seq_length) + 1
        self.dev = None
        if files.dev:
            self._prepare_scoring(saved.tokenizer)
        self.test_windows, _ = make_windows(files.test, saved.tokenizer, args, args.predict_file)
        self.asked_windows, _ = make_windows(files.asked, saved.tokenizer, args)
        self.packed = bool(files.dev or files.test)  # one question has no padding to speak of
        if args.do_train:
            self._prepare_training(saved.tokenizer, resumed)
            self.packed = not resumed or saved.info.get("packed", False)  # a run that began padded keeps its masks
            self.info["packed"] = self.packed
        reader = Reader(m.with_dropout(saved.config, args), args.qa_head)
        self.model = fill(reader, saved, job, head=f"{args.qa_head} head")

    def _prepare_scoring(self, tokenizer: Tokenizer) -> None:
        args = self.job.args
        questions = self.files.dev
        decoding = [getattr(args, name) for name in _DECODING_FLAGS]
        self.dev = m.fingerprint([repr([questions, decoding]).encode()])
        self.dev_windows, _ = _counted_windows(questions, tokenizer, args, args.dev_file)
        is_official = "train_file" not in args.given and "dev_file" not in args.given  # whose dev set is scored whole
        training = [] if is_official else self.files.train
        dev_texts = [(question.text, question.context) for question in questions]
        training_texts = [(question.text, question.context) for question in training]
        self.scored = np.flatnonzero(self.not_trained_on(dev_texts, training_texts, args.dev_file))

    def _prepare_training(self, tokenizer: Tokenizer, resumed: bool) -> None:
        args = self.job.args
        self.rows = _training_windows(self.files.train, tokenizer, self.job, resumed)
        self.data = _fingerprint(self.rows)
        if resumed:
            checkpoint = m.newest_state(args.output_dir)
            if checkpoint["settings"]["data"] != self.data:
                self.data = _fingerprint(_first_releases_windows(self.files.train, checkpoint, tokenizer, args))
        self.info = {name: getattr(args, name) for name in ("qa_head", *_WINDOW_DEFAULTS)}
        if args.version == "2.0":
            self.info["null_threshold"] = 0.0

    def losses(self, network: nn.Module, rows: list[Window]) -> tuple[Tensor, None]:
        return network(collate(rows, self.job)), None

    def exported(self) -> dict[str, Tensor]:
        weights = self.model.state_dict()
        if isinstance(self.model.head, PaperHead):
            weights |= _linear_stand_in(self.model, self.rows, self.job)
        return weights

    def score(self, write: bool, model: Reader | None = None) -> dict[str, Any]:
        predictions = predict(model or self.model, self.dev_windows, self.job)
        threshold = self._threshold(scored=self.files.dev)
        if write:
            self._write(self.files.dev, predictions, threshold, prefix="")
        questions = [self.files.dev[i] for i in self.scored]
        predictions = [predictions[i] for i in self.scored]
        scores = score(questions, answer_texts(questions, predictions, threshold))
        self.metric = "char_f1" if "char_f1" in scores else "f1"
        if self.job.args.version == "2.0" and "NoAns_total" in scores:
            scores |= best_thresholds(questions, predictions)
            self.metric = f"best_{self.metric}"
            self.lowest_no_answer = min(prediction.no_answer for prediction in predictions)
        return scores

    def _threshold(self, scored: Sequence[Question] = ()) -> float:
        """Choose the no-answer threshold. No score rests on one that was tuned on its passages, or on unknown ones."""
        args = self.job.args
        if args.version == "1.1":
            return math.inf
        if args.null_threshold is not None:
            return args.null_threshold
        tuned_on = self.info.get("threshold_passages")
        if scored and (tuned_on is None or _passages(scored) & set(tuned_on.split())):
            return 0.0
        return self.info.get("null_threshold", 0.0)

    def _write(self, questions: list[Question], predictions: list[Prediction], threshold: float, prefix: str) -> None:
        args = self.job.args
        n_best = {}
        for question, prediction in zip(questions, predictions, strict=True):
            answers = prediction.answers[: args.n_best_size]
            n_best[question.id] = [_describe(question, answer) for answer in answers]
        file = args.output_dir / f"{prefix}predictions.json"
        write_result(file, answer_texts(questions, predictions, threshold), self.job)
        write_result(args.output_dir / f"{prefix}nbest_predictions.json", n_best, self.job)
        say(f"wrote {len(questions):,} answers to {file}")

    def learnt(self, saved: SavedModel, scores: dict[str, Any]) -> dict[str, Any]:
        info = {}
        threshold = scores.get(f"{self.metric}_thresh")
        if threshold is not None and threshold > self.lowest_no_answer:  # or the model would never answer
            info["null_threshold"] = threshold
            info["threshold_passages"] = " ".join(sorted(_passages(self.files.dev)))
            say(f"saving the no-answer threshold {threshold:.4f} with {saved.source}")
        if self.job.args.qa_head == "paper" and saved.has("head.qa_outputs."):
            info["linear_scores"] = self.score(write=False, model=self._other_reader(saved, "linear"))
        self.info |= info
        return info

    def _other_reader(self, saved: SavedModel, qa_head: str) -> Reader:
        """Build a reader of the same shape as the task's, with the same forms of attention."""
        reader = Reader(saved.config, qa_head)
        reader.load_state_dict(saved.weights | saved.others, strict=False)
        m.use_attention(reader, self.job.kernels.attention)
        if is_packed(self.model.encoder):
            accept_packed(reader.encoder)
        return reader.to(self.job.device)

    def predict(self) -> None:
        args = self.job.args
        if args.all_evaluate:
            self._score_checkpoints()
        if self.files.test:
            beside_dev_results = args.do_eval or (args.output_dir / "results.json").exists()
            predictions = predict(self.model, self.test_windows, self.job)
            prefix = "test_" if beside_dev_results else ""
            self._write(self.files.test, predictions, self._threshold(), prefix)
        if self.files.asked:
            predictions = predict(self.model, self.asked_windows, self.job)
            [answer] = answer_texts(self.files.asked, predictions, self._threshold()).values()
            say(answer or "(no answer)")

    def _score_checkpoints(self) -> None:
        args = self.job.args
        scores = {}
        for file in m.list_checkpoints(args.output_dir):
            try:
                reader = self._other_reader(m.load_model(str(file)), args.qa_head)
                scores[file.name] = self.score(write=False, model=reader)
                say(f"{file.name}: {json.dumps(scores[file.name])}")
            except UserError as error:
                say(f"warning: not scored, since {error}")
        best = max(scores, key=lambda name: scores[name][self.metric], default=None)
        say(f"best checkpoint: {best}")
        write_result(args.output_dir / "all_results.json", {"best": best, "checkpoints": scores}, self.job)


def _passages(questions: Iterable[Question]) -> set[str]:
    """Give a fingerprint of each passage, however it is spaced."""
    contexts = {" ".join(question.context.split()) for question in questions}
    return {m.fingerprint([context.encode()]) for context in contexts}


def _fingerprint(windows: Iterable[Window]) -> str:
    rows = (np.concatenate([window.prefix, window.passage, [window.start, window.end]]) for window in windows)
    return m.fingerprint(rows)


def _first_releases_windows(
    questions: list[Question], checkpoint: dict[str, Any], tokenizer: Tokenizer, args: Settings
) -> list[Window]:
    """Cut the windows by which a run of the first release is known. That found some answers and tokens otherwise."""
    as_saved = Tokenizer.from_str(checkpoint["tokenizer"])
    as_saved.encode_special_tokens = True
    as_saved.post_processor = tokenizer.post_processor
    kept = []
    for question in questions:
        if question.answers:
            answer, given_start = _first_answer(question)
            start = _first_releases_start(question.context, answer, given_start) if answer else None
            if start is None:
                continue
            question = replace(question, answers=[answer], start=start)
        kept.append(question)
    windows, fates = make_windows(kept, as_saved, args)
    return [window for window in windows if kept[window.question].id not in fates["rejected"]]


def _first_releases_start(context: str, answer: str, start: int | None) -> int | None:
    if start is not None and _stands_at(context, answer, start):
        return start
    exact = re.escape(answer)
    patterns = [exact, f"(?i:{exact})"]
    if start is None:
        patterns.insert(0, rf"\b{exact}\b")
    for pattern in patterns:
        places = [match.start() for match in re.finditer(f"(?={pattern})", context)]
        if places:
            return min(places, key=lambda place: abs(place - (start or 0)))
    return None


def checked(args: Settings, saved: SavedModel) -> Settings:
    """Return the settings of a new run from this model, and refuse what that run would. It starts no job."""
    args = plan(args)
    files = read_files(args)
    args = settle(files, args, saved, resumed=False)
    make_windows(files.dev, saved.tokenizer, args, args.dev_file)
    make_windows(files.test, saved.tokenizer, args, args.predict_file)
    _, fates = make_windows(files.train, saved.tokenizer, args, args.train_file)
    _require_most_answers(files.train, fates["rejected"], _first_ten(fates["rejected"]), args.train_file)
    return args


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = plan(Settings(**m.read_flags(Settings, __doc__, argv)))
    files = read_files(args)
    if args.score:
        score_file(args.score, files.dev)
    else:
        make_task = functools.partial(QuestionAnswering, files)
        finetune(args, functools.partial(settle, files), make_task, "finetune_squad")


if __name__ == "__main__":
    main()
