"""A model and questions to answers and scores: SQuAD 1.1, SQuAD 2.0, or questions of your own.

    torchrun --nproc_per_node 2 finetune_squad.py --backbone_path run --data_dir squad --version 2.0 --output_dir qa
    python finetune_squad.py --param_checkpoint qa/model --question "Who wrote it?" --context "Ada wrote it."
    python finetune_squad.py --score qa/predictions.json --dev_file squad/dev-v2.0.json

The same command, run again, resumes. Its first section fine-tunes for any task, and baselines/ uses it too.
"""

import filecmp
import functools
import itertools
import json
import math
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
from tqdm import tqdm

import model as m
from model import Job, Run, SavedModel, UserError, flag, say

# ---- Fine-tuning, for any task ---------------------------------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class TaskSettings(m.FinetuningSettings):
    eval_interval: int | None = flag(None, "steps between dev scorings", m.COUNT, free=True, group="the run")
    keep_best: bool = flag(False, "export the best of those scorings, not the last step")
    seeds: int | None = flag(None, "train this often, into seed-0 and so on", m.number(int, "[1, 1000]"), free=True)
    only_model: bool = flag(False, "delete the checkpoints when a run is finished", free=True)


class Task:
    """One seed's model and rows. A subclass is made from the saved model and the job, and settles `job.args`."""

    model: Any  # with an `encoder`
    rows: Sequence[Any]  # to train on, each with a `length`
    data: str  # their fingerprint
    dev: str | None  # that of the rows to score, if there are any
    info: dict[str, Any]  # what the model folder says of the model
    metric: str  # the score that --keep_best goes by
    chance: float  # about the loss of a model that knows nothing
    pass_tokens = 0  # the most in one pass on a CPU, if not the usual
    summed = False  # whether a batch's loss is the sum over its rows, as in Google's code, or their mean
    bias_correction = False
    whole_batches = True  # whether an epoch is rounded up to whole steps
    only_fit = False  # whether all the dev rows are training rows

    def not_trained_on(self, dev: list[Any], training: Iterable[Any], where: object) -> np.ndarray:
        """Which dev rows to score, given each row's texts. If all are training rows, their fit was asked for."""
        seen = set(map(gist, training))
        new = np.array([gist(texts) not in seen for texts in dev], bool)
        self.only_fit = not new.any()
        if not new.all():
            fate = "the score shows only the fit" if self.only_fit else "they are left out of the score"
            say(f"{where}: {(~new).sum():,} of {len(new):,} rows are also training rows, so {fate}")
        return ~new if self.only_fit else new

    def losses(self, network: nn.Module, rows: list[Any]) -> tuple[Tensor, Tensor | None]:
        """The rows' losses, and if not all of them count in the log, which do."""
        raise NotImplementedError

    def score(self, write: bool) -> dict[str, Any]:
        """Of the dev rows. With `write`, their predictions go into the output folder."""
        raise NotImplementedError

    def predict(self) -> None:
        """Whatever else the command asks of the finished model."""

    def exported(self) -> dict[str, Tensor]:
        """The weights for a model folder, as transformers needs them."""
        return self.model.state_dict()

    def restore(self, saved: SavedModel) -> None:
        """Take the weights of such a folder."""
        self.model.load_state_dict(saved.others | saved.weights, strict=False)

    def learnt(self, saved: SavedModel, scores: dict[str, Any]) -> dict[str, Any]:
        """What the model keeps of its first scoring, besides the scores."""
        return {}


def train(task: Task, job: Job, run: Run, saved: SavedModel) -> None:
    args, model, size = job.args, task.model, run.settings["global_batch_size"]
    config, epoch = model.encoder.config, len(task.rows) / size
    last = args.num_train_steps or math.ceil(args.epochs * (math.ceil(epoch) if task.whole_batches else epoch))
    last, micro = max(last, run.saved_step), job.micro_batch(size, config, args.max_seq_length if job.cuda else 1)
    frozen, scaled = getattr(args, "untunable_depth", 0), job.dtype == torch.float16
    optimizer = m.layerwise_optimizer(model, args, args.layerwise_decay, scaled, frozen, task.bias_correction)
    contents = m.checkpoint_contents({"model": config}, saved.tokenizer, task.info, saved.untouched())
    say(f"{last:,} steps of {size} out of {len(task.rows):,} rows at rate {args.lr}; {job.describe()}")
    say(f"dropout: {config.hidden_dropout_prob} on hidden states, {config.attention_probs_dropout_prob} on attention")
    if args.compile:
        job.compile(model, dynamic=True)

    with m.memory_advice("--batch_size", micro):
        ddp = job.parallel(model.train(), lambda ddp: task.losses(ddp, [task.rows[0]])[0].sum())
        batches = m.shuffled_batches(task.rows, size, args.seed, run.saved_step)
        for step in run.steps(job, model, optimizer, last, contents, chance=task.chance):
            if task.dev and args.eval_interval and step > 0 and step % args.eval_interval == 0:
                if step > run.saved_step:  # scoring can't be stopped halfway
                    run.save({"model": model.state_dict()} | optimizer.state_dict())
                _score_step(task, step, job, run)
                job.seed_dropout(step)
            batch, total = next(batches), torch.zeros(2, device=job.device)
            groups, factor = job.share(batch, micro, task.pass_tokens or max(512, 2**25 // config.hidden_size**2))
            for group in job.passes(ddp, groups):  # the ranks exchange gradients only in the last of these
                with job.autocast():
                    losses, counted = task.losses(ddp, group)
                (losses.sum() * (factor / (1 if task.summed else size)) * optimizer.loss_scale).backward()
                total += m.mean_over(losses, counted) * factor
            lr = m.learning_rate(step, args.lr, int(args.warmup_ratio * last), last)
            lengths = [row.length for row in batch]
            run.record({"loss": total}, lr, optimizer.step(lr), sum(lengths), sum(map(config.flops, lengths)))

    info = {}
    if args.keep_best:
        _score_step(task, last, job, run)
        best = m.load_model(str(run.folder / "best"))
        say(f"keeping the best scoring, that of step {best.info['best_step']}")
        task.restore(best)
        info = {"best_step": best.info["best_step"]}
    run.export(weights=task.exported(), **info)


def _score_step(task: Task, step: int, job: Job, run: Run) -> None:
    """Log the dev set's scores. The best model so far is kept on disk, where a resumed run finds it."""
    scores, best = _numbers(task.score(write=False)), run.folder / "best" / "config.json"
    run.log(step, "valid", scores)
    if job.args.keep_best:
        to_beat = m.read_json(best)["nanoelectra"]["best_score"] if best.exists() else -math.inf
        if job.gather(scores[task.metric] > to_beat)[0]:
            run.export("best", task.exported(), best_step=step, best_score=scores[task.metric])


def _numbers(results: dict[str, Any]) -> dict[str, float]:
    return {name: x for name, x in results.items() if isinstance(x, int | float) and name not in ("lr", "seed")}


def finetune(args: Any, make_task: Callable[[SavedModel, Job], Task], script: str) -> None:
    """Train, score and predict, for each seed, as far as `args.do_train` and `args.do_eval` ask."""
    _check_plan(args)
    seeds = range(args.seed, args.seed + (args.seeds or 0))
    each = [replace(args, seed=seed, output_dir=args.output_dir / f"seed-{seed}") for seed in seeds] or [args]
    job, start, results = Job(args), functools.cache(lambda: _load_start(args, each)), list[Any]()
    for job.args in each:
        if results and job.should_stop():
            say(f"stopped before seed {job.args.seed}; run the same command to go on")
            raise m.Stopped
        results.append(_one_seed(make_task, script, job, start))
    if args.seeds and all(results):
        columns = {name: [run[name] for run in results] for name in _numbers(results[0])}
        medians = {name: statistics.median(column) for name, column in columns.items()}
        summary = {"mean": {name: statistics.fmean(column) for name, column in columns.items()}}
        summary["std"] = {name: float(np.std(column, ddof=len(column) > 1)) for name, column in columns.items()}
        say(f"medians of {len(results)} runs:\n{json.dumps(medians)}")
        write_result(args.output_dir / "results.json", medians | summary | {"runs": results}, job)
    if args.do_train:
        say(f"the model is in {each[0].output_dir / 'model'}{', and likewise for each seed' * (len(each) > 1)}")


def _check_plan(args: Any) -> None:
    """Refuse flags that would be ignored, and an output folder that is someone else's."""
    folder = args.output_dir
    if args.do_train and (args.eval_interval or args.keep_best) and not (args.do_eval and args.eval_interval):
        raise UserError("--keep_best needs --eval_interval, and that needs a dev file and no --do_train alone")
    if args.do_train and args.seeds and not any(folder.glob("seed-*/settings.json")):
        m.require_free(folder)
    if not args.do_train:  # but a training command may be repeated with --do_eval alone
        own, now = m.notes_of(folder).get("settings", {}) if folder else {}, m.plain_values(vars(args))
        training = m.recipe_of(TaskSettings(output_dir=folder)).keys() - {"seed"} | {"seeds", "untunable_depth"}
        ignored = [name for name in args.given if name in training and now[name] != own.get(name)]
        if ignored := ignored + ["train_file"] * ("train_file" in args.given and not own):
            raise UserError(f"--{ignored[0]} would be ignored, since nothing is trained; drop it, or pass --do_train")


def _load_start(args: Any, each: list[Any]) -> SavedModel:
    """The model to start from or to use. All seeds get the same weights, even from a run that goes on meanwhile."""
    names, began = m.start_names(args), m.notes_of(each[0].output_dir).get("start", {}) if args.output_dir else {}
    if not args.do_train and args.output_dir and (args.output_dir / "model/config.json").exists():
        then = m.notes_of(args.output_dir).get("settings", {})
        own = then.get("backbone_path") or then.get("param_checkpoint")
        if not names or (own and Path(own).resolve() == Path(names[0]).resolve()):
            return m.load_model(str(args.output_dir / "model"))
    if not names and args.model_name and args.model_name.startswith("google_electra_"):
        names = [f"google/electra-{args.model_name.removeprefix('google_electra_')}-discriminator"]
    if not names:
        raise UserError("give a model: --backbone_path to fine-tune one, or --param_checkpoint for a fine-tuned one")
    under_way = args.seeds and "sources" in began and not all((one.output_dir / "FINISHED").exists() for one in each)
    same_file = under_way and began["names"] == names and Path(began["sources"][0]).exists()
    saved = m.load_model(began["sources"][0] if same_file else names[0])
    if under_way and m.fingerprint([saved.fingerprint().encode()]) != began["fingerprint"]:
        raise UserError(f"{each[0].output_dir} began from other weights ({began['sources'][0]}); give those")
    return saved


def _one_seed(
    make_task: Callable[[SavedModel, Job], Task], script: str, job: Job, start: Callable[[], SavedModel]
) -> dict[str, Any]:
    """Returns the scores, if there are dev rows."""
    folder, run = job.args.output_dir, None
    state = m.newest_state(folder) if job.args.do_train else {}
    if state:  # the run needs nothing else, and its text has passed the checks
        job.args = replace(m.as_begun(job.args, state, script), allow_unknown=True)
    saved = m.load_model(state["file"]) if state else start()
    torch.manual_seed(job.args.seed)
    task = make_task(replace(saved, info=saved.info | {"resumed": bool(state)}), job)
    if job.args.do_train:
        run = Run.open(job, script, task.data, global_batch=32, start=m.start_of(job.args, state, lambda: [start()]))
        if run.finished:
            say(f"{folder} is finished, at step {run.saved_step}")
        else:
            task.info |= {"hub_model": m.hub_origin([saved]), "trained_length": job.args.max_seq_length}
            train(task, job, run, saved)
        saved = m.load_model(str(folder / "model"))
        task.restore(saved)
        task.info = saved.info
    elif folder:
        claim(folder, saved, job)

    results, kept = {}, folder and folder / "results.json"
    if task.dev and run and run.finished and saved.info.get("scored_on") == task.dev and kept.exists():
        results = m.read_json(kept)
    if task.dev and not (results and _numbers(results) == saved.info["scores"]):
        say(f"scoring {saved.source}")
        results = task.score(write=bool(folder))
        is_own = folder and Path(saved.source).resolve() == (folder / "model").resolve()
        if is_own and job.gather("scores" not in saved.info)[0]:
            saved.info |= {"scores": _numbers(results), "scored_on": task.dev, "only_fit": task.only_fit}
            saved.info |= task.learnt(saved, results)
            if job.rank == 0:
                m.save_model(folder / "model", saved)
        write_result(kept, results, job)
    if results:
        say(json.dumps(_numbers(results)))
    if run and not run.finished:
        if results and not job.args.keep_best:  # which has logged the last step's own
            run.log(run.saved_step, "valid", _numbers(results))
        run.finish(keep_checkpoints=not job.args.only_model)
    task.predict()
    return results


@m.users_files()
def claim(folder: Path, saved: SavedModel, job: Job) -> None:
    """A folder's results describe one model: its run's, or else the first that was used there."""
    mark, holds_run = folder / ".model", (folder / "model/config.json").exists()
    owner = m.load_model(str(folder / "model")).fingerprint() if holds_run else mark.exists() and mark.read_text()
    if (owner and owner != saved.fingerprint()) or (not owner and m.list_checkpoints(folder)):
        raise UserError(f"{folder} holds the results of another model than {saved.source}; choose another --output_dir")
    if not owner:
        m.require_free(folder, shadows=False)
        m.wait_for_ranks()
    if not owner and job.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        m.write_text(mark, saved.fingerprint())


@m.users_files()
def write_result(path: Path | None, value: Any, job: Job) -> None:
    """Rank 0 writes JSON, or an iterator's lines. Other contents that the file had move to a folder earlier-N."""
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
        say(f"the earlier {path.name} is now {path.rename(_folder_for_earlier(path.parent) / path.name)}")
    new.replace(path)


@functools.cache
def _folder_for_earlier(folder: Path) -> Path:
    earlier = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
    earlier.mkdir()
    return earlier


def with_paper_rates(args: Any, config: m.Config) -> Any:
    """Those of --model_name, or of the preset that is nearest in size."""
    preset = m.PRESETS[args.model_name or m.nearest_preset(config)]
    if args.max_seq_length > config.max_position_embeddings:
        raise UserError(f"the model has {config.max_position_embeddings} positions; lower --max_seq_length to that")
    return m.with_defaults(args, {"lr": preset.squad_lr, "layerwise_decay": preset.squad_layerwise_decay})


def fill(model: nn.Module, saved: SavedModel, job: Job, head: str = "head") -> Any:
    """Load the weights, and put the model on the job's device. Nothing is scored or predicted with new weights."""
    new = saved.load_into(model)
    if new and not job.args.do_train:
        raise UserError(f"{saved.source} has no trained {head} ({new[0]}); name a fine-tuned model, or train one")
    if job.args.do_train:
        say(f"from {saved.source}; new weights: {', '.join(new) or 'none'}")
    job.choose_kernels(model.to(job.device), job.args.max_seq_length)
    return model


def encode(texts: Iterable[str], tokenizer: Tokenizer, where: object, args: Any) -> Iterator[Any]:
    """Each text's encoding. At the end, a file that the vocabulary doesn't cover is refused."""
    counts, texts = Counter[str](), iter(texts)
    while chunk := list(itertools.islice(texts, 1024)):
        encodings = tokenizer.encode_batch(chunk, add_special_tokens=False)
        counts += m.coverage(chunk, encodings, tokenizer)
        yield from encodings
    m.require_coverage(counts, where, args.allow_unknown)
    if counts["stripped"] > counts["characters"] / 100:
        say(f"{where}: the tokenizer strips a mark from {counts['stripped'] / counts['characters']:.1%} of characters")


def gist(texts: Iterable[str]) -> str:
    """What the copies of a row have in common, however they are spaced or capitalised."""
    return " ".join(" ".join(texts).casefold().split())


# ---- Settings --------------------------------------------------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class Settings(TaskSettings):
    """Each field is a flag. A resumed run must repeat all that aren't marked free."""

    qa_head: Literal["paper", "linear"] = flag(None, "default: the model's own, else the paper's", group="the model")
    untunable_depth: int = flag(0, "above 0, freeze the embeddings and this many layers", m.number(int, "[-1, inf)"))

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
    null_threshold: float | None = flag(None, "no answer above this", m.number(float, "[-inf, inf]"), free=True)
    eval_batch_size: int = flag(32, "most windows per pass in prediction", m.COUNT, free=True)
    all_evaluate: bool = flag(False, "also score every kept checkpoint", free=True)
    output_dir: Path = flag(None, "the folder for the model, the answers and the scores")


def squad_file(args: Settings, split: str) -> Path:
    """The official file, or else the hub's, whose folder has v2 in its name for SQuAD 2.0."""
    official = Path(args.data_dir or "", f"{split}-v{args.version or '1.1'}.json")
    found = sorted(official.parent.glob(f"**/{'validation' if split == 'dev' else split}*.parquet"))
    if len(found) > 1:
        found = [file for file in found if ("v2" in str(file.relative_to(official.parent))) == (args.version == "2.0")]
    return found[0] if len(found) == 1 and not official.exists() else official


def _planned(args: Settings) -> Settings:
    """Settle whether to train and to evaluate, and on which files."""
    both = not (args.do_train or args.do_eval or args.score)
    train_file, dev_file = args.train_file, args.dev_file
    if args.data_dir:
        if train_file and dev_file:
            raise UserError("--data_dir would be ignored, since other flags name the files; drop it")
        dev_file = dev_file or squad_file(args, "dev")
        if args.do_train or (both and not args.param_checkpoint):
            train_file = train_file or squad_file(args, "train")
    do_train = bool(args.do_train or (both and train_file))
    do_eval = bool(args.do_eval or args.all_evaluate or (both and dev_file))

    if args.score and (others := {*args.given} - {"score", "dev_file", "data_dir", "version", "do_eval", "gpus"}):
        raise UserError(f"--{min(others)} would be ignored, since --score only scores a file; drop it")
    if args.version == "1.1" and args.null_threshold is not None:
        raise UserError("--null_threshold would be ignored, since --version 1.1 always answers; drop it")
    if not (do_train or do_eval or args.score or args.predict_file or args.question is not None):
        raise UserError("nothing to do: give --train_file, --dev_file, --data_dir, --predict_file or --question")
    if do_train and not train_file:
        raise UserError("training needs --train_file or --data_dir")
    if (do_eval or args.score) and not dev_file:
        raise UserError("scoring needs --dev_file or --data_dir")
    if (do_train or args.predict_file or args.all_evaluate) and not args.output_dir:
        raise UserError("give --output_dir, for the results")
    if args.all_evaluate and not (do_train or m.list_checkpoints(args.output_dir)):
        raise UserError(f"--all_evaluate finds no checkpoints in {args.output_dir}; give a fine-tuning run's folder")
    if args.all_evaluate and args.only_model:
        raise UserError("--all_evaluate scores the checkpoints, which --only_model deletes; give one of the two")
    if (args.question is None) != (args.context is None):
        raise UserError("--question and --context go together")
    return replace(args, do_train=do_train, do_eval=do_eval, train_file=train_file, dev_file=dev_file)


# ---- Questions -------------------------------------------------------------------------------------------------------

_ALSO_BY_CHARACTERS = re.compile("[\u0f00-\u109f\u1780-\u17ff\u1100-\u11ff\uac00-\ud7af]")  # Tibetan to Khmer; Hangul


@dataclass
class Question:
    id: str
    text: str
    context: str
    answers: list[str] | None  # None if unlabelled, empty if unanswerable
    start: int | None = None  # of the first answer in the context, as the file gives it


def _json_values(path: Path) -> Iterator[Any]:
    """The one value in a JSON file, or the many in JSON Lines."""
    text, decoder, content = m.read_text(path), json.JSONDecoder(strict=False), re.compile(r"[^\s\ufeff]")
    end = checked = 0
    while match := content.search(text, end):
        if match.start() >= checked:  # up to the next line that starts a record
            checked = text.find("\n{", match.start()) % (len(text) + 1)
            if text[max(0, checked - 99) : checked].rstrip()[-1:] not in ("}", "]"):  # the value goes on past it
                checked = len(text)
            m.check_json_size(text, path, match.start(), checked)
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
    return m.whole_characters(record[name]) if kind is str else record[name]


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
        if isinstance(answers, str) and re.fullmatch(r"(?s)\s*(\[\s*(['\"{].*)?\]|\{\s*['\"].*\})\s*", answers):
            raise ValueError  # a list that a round trip through CSV has turned into text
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
        texts = [m.whole_characters(str(text) if type(text) in (int, float) else text) for text in texts if text != ""]
        if not texts and record.get("is_impossible") is False:
            texts = [""]  # an empty answer, which is rejected later
        return texts, start
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UserError(
            f'{where} has a field \'answers\' that can\'t be read; write it as [{{"text": "...", "answer_start": 0}}]'
        ) from None


def read_questions(path: Path, labelled: bool) -> list[Question]:
    values = m.parquet_records(path) if m.is_parquet(path) else _json_values(path)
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
            raise UserError(f"{where} has no field 'answers'; give it one, [] for none, or use --predict_file")
    if not questions:
        raise UserError(f"{path} holds no questions; check the file")
    return list(questions.values())


def _by_characters(text: str) -> bool:
    """Whether the script has no spaces between words or, as Korean, none before their particles."""
    return bool(m.UNSPACED.search(text) or _ALSO_BY_CHARACTERS.search(text))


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


def make_windows(
    questions: list[Question], tokenizer: Tokenizer, args: Settings, where: object = "the question"
) -> tuple[list[Window], dict[str, list[str]]]:
    """Every question's windows, and the ids of the questions by what became of their first answer."""
    cls, separator, windows = m.special_ids(tokenizer).cls, m.separator(tokenizer), []
    texts = list(dict.fromkeys(text for question in questions for text in (question.context, question.text)))
    encodings = zip(texts, encode(texts, tokenizer, where, args), strict=True)
    tokens = {text: (np.array(encoding.ids, np.int32), _offsets(text, encoding)) for text, encoding in encodings}
    fates: dict[str, list[str]] = {"good": [], "repaired": [], "rejected": []}
    for index, question in enumerate(questions):
        (whole_query, _), (ids, offsets) = tokens[question.text], tokens[question.context]
        query = whole_query[: min(args.max_query_length, args.max_seq_length // 2 + 1 - len(separator))]
        prefix = np.array([cls, *query, *separator], np.int32)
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
        troubles = {
            "to a cut question": len(query) < len(whole_query),
            "in no window": span and not holders,
            "over --max_answer_length": len(span) > args.max_answer_length,
        }
        for name in [fate, *filter(troubles.get, troubles)]:
            fates.setdefault(name, []).append(question.id)
    return windows, fates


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
                ends_syllable = "\u1160" <= c <= "\u11ff" or c in "\uff9e\uff9f"  # in Hangul, or half-width kana
                if unicodedata.category(c)[0] != "M" and not ends_syllable:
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


def _windows_of(path: Path, questions: list[Question], tokenizer: Tokenizer, job: Job, training: bool) -> list[Window]:
    args = job.args
    windows, fates = make_windows(questions, tokenizer, args, path)
    counts = ", ".join(f"{len(ids):,} {fate}" for fate, ids in fates.items())
    say(f"{path}: {len(questions):,} questions in {len(windows):,} windows; answers: {counts}")
    if not (training and (rejected := fates["rejected"])):
        return windows
    named = " ".join(textwrap.shorten(id_, 60) for id_ in rejected[:10])
    if len(rejected) > 10:
        write_result(args.output_dir / "rejected.json", rejected, job)
        named += f" and {len(rejected) - 10:,} more, all listed in {args.output_dir / 'rejected.json'}"
    allowed = len(questions) - 1 if m.list_checkpoints(args.output_dir) else sum(bool(q.answers) for q in questions) / 2
    if len(rejected) > allowed:  # a run that is under way goes on
        raise UserError(f"most answers in {path} are not in their passages ({named}); check 'answers' and 'context'")
    say(f"left out of training, as their answers are not in their passages: {named}")
    left_out = set(rejected)
    return [window for window in windows if questions[window.question].id not in left_out]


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


# ---- The model and its loss ------------------------------------------------------------------------------------------


class PaperHead(nn.Module):
    """The end depends on the start, and a classifier says whether there is no answer."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        xavier = nn.init.xavier_uniform_
        self.start = m.linear(hidden, 1, xavier)
        self.end_hidden, self.end_out = m.linear(2 * hidden, 512, xavier), m.linear(512, 1, xavier)
        self.answerable_hidden, self.answerable_out = m.linear(2 * hidden, 512, xavier), m.linear(512, 1, xavier)

    def start_logits(self, x: Tensor) -> Tensor:
        return self.start(x)[..., 0]

    def end_logits(self, x: Tensor, starts: Tensor) -> Tensor:
        """[rows, starts, length]. A linear map of two joined states is a sum of two maps, each computed once."""
        of_start, of_token = self.end_hidden.weight.chunk(2, 1)
        index = starts[..., None].expand(-1, -1, x.shape[-1])  # take_along_dim would compile anew for every shape
        at_starts = F.linear(x.gather(1, index), of_start, self.end_hidden.bias)
        return self.end_out(F.gelu(at_starts[:, :, None] + F.linear(x, of_token)[:, None]))[..., 0]

    def no_answer_logit(self, x: Tensor, start_logits: Tensor) -> Tensor:
        mean = (start_logits.softmax(-1)[..., None] * x).sum(1)
        return self.answerable_out(F.gelu(self.answerable_hidden(torch.cat([x[:, 0], mean], -1))))[:, 0].float()


class LinearHead(nn.Module):
    """BERT's and transformers' head: start and end are independent."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qa_outputs = m.linear(hidden, 2, nn.init.xavier_uniform_)

    def start_logits(self, x: Tensor) -> Tensor:
        return self.qa_outputs(x)[..., 0]

    def end_logits(self, x: Tensor, starts: Tensor) -> Tensor:
        return self.qa_outputs(x)[:, None, :, 1].expand(-1, starts.shape[1], -1)


class Beams(NamedTuple):
    starts: Tensor  # [rows, top starts]
    start_log_probs: Tensor
    ends: Tensor  # [rows, top starts, top ends]
    end_log_probs: Tensor
    no_answer: Tensor  # [rows]: the paper's logit of "no answer", or the linear head's logit of [CLS]
    normaliser: Tensor  # [rows], which turns the linear head's log-probability of a span into its logit


class Reader(m.Network):
    def __init__(self, config: m.Config, qa_head: str) -> None:
        super().__init__(config)
        self.head = PaperHead(config.hidden_size) if qa_head == "paper" else LinearHead(config.hidden_size)

    def _encode(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The states, the start logits, and the penalty that keeps answers to [CLS] and the passage."""
        x = self.transform(self.encoder(batch.ids, batch.segments, batch.real))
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
        start = start_logits.log_softmax(-1).topk(min(top_starts, x.shape[1]))
        end_logits = self.head.end_logits(x, start.indices) + penalty[:, None]
        end = end_logits.log_softmax(-1).topk(min(top_ends, x.shape[1]))
        if isinstance(self.head, PaperHead):
            no_answer = self.head.no_answer_logit(x, start_logits)
        else:
            no_answer = start_logits[:, 0] + end_logits[:, 0, 0]
        normaliser = start_logits.logsumexp(1) + end_logits[:, 0].logsumexp(1)
        return Beams(start.indices, start.values, end.indices, end.values, no_answer, normaliser)


def _linear_stand_in(model: Reader, windows: Sequence[Window], sep: int, job: Job) -> dict[str, Tensor]:
    """transformers has only the linear head. Fit one to the finished encoder's states on some training windows."""
    hidden, tokens = model.encoder.config.hidden_size, np.mean([window.length for window in windows])
    sample = next(m.shuffled_batches(windows, int(min(len(windows), 2048, 2**27 / hidden / tokens)), 0, 0))
    batches = [collate(group, sep, job) for group in job.by_length(sample, job.args.eval_batch_size, 4096)]
    with torch.no_grad(), job.autocast(), m.evaluating(model):
        states = [model.transform(model.encoder(*batch[:3])).float() for batch in batches]
    weight = torch.zeros(2, hidden, device=job.device, requires_grad=True)
    solver = torch.optim.LBFGS([weight], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        total = 0.5 * weight.square().sum()
        for x, batch in zip(states, batches, strict=True):
            logits = F.linear(x, weight).masked_fill(~batch.real[..., None], -math.inf)  # [rows, length, 2]
            total = total + F.cross_entropy(logits, torch.stack([batch.starts, batch.ends], 1), reduction="sum")
        total.backward()
        return total.detach()

    solver.step(loss)
    layout = LinearHead(hidden).state_dict(prefix="head.")
    return {name: weight.detach() if x.ndim == 2 else 0 * x for name, x in layout.items()}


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
    """The best spans in one row's beams that lie in the passage, where this window has the most context."""
    starts, ends = beams.starts.numpy()[:, None] - len(window.prefix), beams.ends.numpy() - len(window.prefix)
    starts = np.broadcast_to(starts, ends.shape)
    valid = (starts >= 0) & (starts <= ends) & (ends < len(window.passage)) & (ends - starts < max_answer_length)
    anchors = starts if max_answer_length <= 30 else (starts + ends) // 2  # BERT's rule would lose long answers
    valid[valid] = window.owned[anchors[valid]]
    scores = (beams.start_log_probs[:, None] + beams.end_log_probs).numpy()[valid]
    best = np.argsort(-scores, kind="stable")[:keep]
    spans = window.offsets[starts[valid][best], 0].tolist(), window.offsets[ends[valid][best], 1].tolist()
    return list(map(Answer, scores[best].tolist(), *spans))


@torch.inference_mode()
def predict(model: Reader, windows: list[Window], sep: int, job: Job) -> list[Prediction]:
    """One prediction per question, on every rank. Each rank reads its own share of the questions."""
    args, keep = job.args, max(1, job.args.n_best_size)
    mine = [window for window in windows if window.question % job.world == job.rank]
    answers: dict[int, list[Answer]] = {window.question: [] for window in mine}
    lowest_null, best_logit = dict.fromkeys(answers, math.inf), dict.fromkeys(answers, -1000.0)
    passes = job.by_length(mine, args.eval_batch_size, 1024)
    for group in tqdm(passes, "predicting", disable=True if job.rank else None, leave=False):
        with job.autocast(), m.evaluating(model), m.memory_advice("--eval_batch_size", args.eval_batch_size):
            beams = model.beams(collate(group, sep, job), args.start_top_n, args.end_top_n)
        if not (beams.no_answer + beams.normaliser).isfinite().all():
            raise UserError("the model's scores are not finite; try --dtype float32, or fine-tune with a lower --lr")
        for window, row in zip(group, map(Beams, *(x.cpu() for x in beams)), strict=True):
            index, new = window.question, decode(window, row, args.max_answer_length, keep)
            answers[index] = sorted(answers[index] + new, reverse=True)[:keep]
            lowest_null[index] = min(lowest_null[index], float(row.no_answer))
            if new:
                best_logit[index] = max(best_logit[index], new[0].score + float(row.normaliser))
    by_bert = isinstance(model.head, LinearHead)  # whose rule sets the lowest null against the best valid span
    shares = job.gather({i: Prediction(answers[i], lowest_null[i] - by_bert * best_logit[i]) for i in answers})
    return [shares[index % job.world][index] for index in range(windows[-1].question + 1)]


def _describe(question: Question, answer: Answer) -> dict[str, Any]:
    text = question.context[answer.start : answer.end]  # some tokenizers count the space before a word as part of it
    start = answer.start + len(text) - len(text.lstrip())
    return {"text": text.strip(), "start": start, "end": start + len(text.strip()), "score": answer.score}


def answer_texts(questions: list[Question], predicted: list[Prediction], threshold: float = math.inf) -> dict[str, str]:
    return {
        question.id: _describe(question, answers[0])["text"] if answers and no_answer <= threshold else ""
        for question, (answers, no_answer) in zip(questions, predicted, strict=True)
    }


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


# ---- The task and the command ----------------------------------------------------------------------------------------

_DECODING_FLAGS = ("version", "null_threshold", "max_answer_length", "start_top_n", "end_top_n", "n_best_size")
_WINDOW_DEFAULTS = {"doc_stride": None, "max_query_length": 64, "max_answer_length": 30}  # a model keeps its own


class QuestionAnswering(Task):
    whole_batches = False

    def __init__(self, files: dict[str, list[Question]], saved: SavedModel, job: Job) -> None:
        training, self.questions, self.test = files["train"], files["dev"], files["test"]
        job.args = args = _with_defaults(job.args, saved, training, self.questions)
        self.job, self.tokenizer, self.sep = job, saved.tokenizer, m.special_ids(saved.tokenizer).sep
        self.info, self.chance = dict(saved.info), math.log(args.max_seq_length) + 1
        decoding = [getattr(args, name) for name in _DECODING_FLAGS]
        self.dev = m.fingerprint([repr([self.questions, decoding]).encode()]) if self.questions else None
        if self.questions:
            self.windows = _windows_of(args.dev_file, self.questions, saved.tokenizer, job, training=False)
            is_official = not {"train_file", "dev_file"} & {*args.given}
            keys = [[(q.text, q.context) for q in part] for part in (self.questions, [] if is_official else training)]
            self.scored = np.flatnonzero(self.not_trained_on(keys[0], keys[1], args.dev_file))
        self.test_windows = make_windows(self.test, saved.tokenizer, args, args.predict_file)[0]
        if args.do_train:
            self.rows = _windows_of(args.train_file, training, saved.tokenizer, job, training=True)
            self.data = _fingerprint(self.rows, training, saved, args)
            self.info = {name: getattr(args, name) for name in ("qa_head", *_WINDOW_DEFAULTS)}
            self.info |= {"null_threshold": 0.0} if args.version == "2.0" else {}
        self.model = fill(Reader(m.with_dropout(saved.config, args), args.qa_head), saved, job, f"{args.qa_head} head")

    def losses(self, network: nn.Module, rows: list[Window]) -> tuple[Tensor, None]:
        return network(collate(rows, self.sep, self.job)), None

    def exported(self) -> dict[str, Tensor]:
        weights = self.model.state_dict()
        if isinstance(self.model.head, PaperHead):
            weights |= _linear_stand_in(self.model, self.rows, self.sep, self.job)
        return weights

    def _threshold(self, scored: Sequence[Question] = ()) -> float:
        """No score rests on a threshold that was tuned on its own passages, or on ones that weren't recorded."""
        args, tuned_on = self.job.args, self.info.get("threshold_passages")
        if args.version == "1.1" or args.null_threshold is not None:
            return math.inf if args.version == "1.1" else args.null_threshold
        flatters = scored and (tuned_on is None or _passages(scored) & set(tuned_on.split()))
        return 0.0 if flatters else self.info.get("null_threshold", 0.0)

    def _write(self, questions: list[Question], predictions: list[Prediction], threshold: float, prefix: str) -> None:
        args, texts = self.job.args, answer_texts(questions, predictions, threshold)
        pairs = zip(questions, predictions, strict=True)
        best = {q.id: [_describe(q, answer) for answer in p.answers[: args.n_best_size]] for q, p in pairs}
        write_result(args.output_dir / f"{prefix}predictions.json", texts, self.job)
        write_result(args.output_dir / f"{prefix}nbest_predictions.json", best, self.job)
        say(f"wrote {len(texts):,} answers to {args.output_dir / f'{prefix}predictions.json'}")

    def score(self, write: bool, model: Reader | None = None) -> dict[str, Any]:
        predictions = predict(model or self.model, self.windows, self.sep, self.job)
        threshold = self._threshold(self.questions)
        if write:
            self._write(self.questions, predictions, threshold, "")
        questions, predictions = [self.questions[i] for i in self.scored], [predictions[i] for i in self.scored]
        scores = score(questions, answer_texts(questions, predictions, threshold))
        self.metric = "char_f1" if "char_f1" in scores else "f1"
        if self.job.args.version == "2.0" and "NoAns_total" in scores:
            scores |= best_thresholds(questions, predictions)
            self.metric, self.lowest = f"best_{self.metric}", min(p.no_answer for p in predictions)
        return scores

    def _reader(self, saved: SavedModel, qa_head: str) -> Reader:
        reader = Reader(saved.config, qa_head)
        reader.load_state_dict(saved.weights | saved.others, strict=False)
        m.use_attention(reader, self.job.attention)
        return reader.to(self.job.device)

    def learnt(self, saved: SavedModel, scores: dict[str, Any]) -> dict[str, Any]:
        info, threshold = {}, scores.get(f"{self.metric}_thresh")
        if threshold is not None and threshold > self.lowest:  # or the model would never answer
            info = {"null_threshold": threshold, "threshold_passages": " ".join(sorted(_passages(self.questions)))}
            say(f"saving the no-answer threshold {threshold:.4f} with {saved.source}")
        if self.job.args.qa_head == "paper" and saved.has("head.qa_outputs."):
            info["linear_scores"] = self.score(False, self._reader(saved, "linear"))
        self.info |= info
        return info

    def predict(self) -> None:
        args = self.job.args
        if args.all_evaluate:
            self._score_checkpoints()
        if self.test:
            prefix = "test_" if args.do_eval or (args.output_dir / "results.json").exists() else ""
            predictions = predict(self.model, self.test_windows, self.sep, self.job)
            self._write(self.test, predictions, self._threshold(), prefix)
        if args.question is not None:
            one = [Question("0", m.whole_characters(args.question), m.whole_characters(args.context), None)]
            predictions = predict(self.model, make_windows(one, self.tokenizer, args)[0], self.sep, self.job)
            say(answer_texts(one, predictions, self._threshold())["0"] or "(no answer)")

    def _score_checkpoints(self) -> None:
        args, each = self.job.args, {}
        for file in m.list_checkpoints(args.output_dir):
            try:
                each[file.name] = self.score(False, self._reader(m.load_model(str(file)), args.qa_head))
                say(f"{file.name}: {json.dumps(each[file.name])}")
            except UserError as error:
                say(f"warning: not scored, since {error}")
        best = max(each, key=lambda name: each[name][self.metric], default=None)
        say(f"best checkpoint: {best}")
        write_result(args.output_dir / "all_results.json", {"best": best, "checkpoints": each}, self.job)


def _passages(questions: Iterable[Question]) -> set[str]:
    return {m.fingerprint([" ".join(context.split()).encode()]) for context in {q.context for q in questions}}


def _with_defaults(args: Settings, saved: SavedModel, training: list[Question], dev: list[Question]) -> Settings:
    """Settle the flags that depend on the model or the data."""
    trained = saved.info.get("trained_length", min(512, saved.config.max_position_embeddings))
    may_abstain = args.null_threshold is not None or ("null_threshold" in saved.info and not args.do_train)
    defaults: dict[str, Any] = {name: saved.info.get(name, default) for name, default in _WINDOW_DEFAULTS.items()}
    defaults["max_seq_length"] = max(8, trained)
    defaults["qa_head"] = saved.info.get("qa_head") or ("linear" if saved.has("head.qa_outputs.") else "paper")
    defaults["version"] = "2.0" if may_abstain or not all(q.answers for q in training + dev) else "1.1"
    answers = [question.answers[0] for question in training if question.answers]
    if answers and args.do_train and not saved.info["resumed"]:
        lengths = [len(x) for x in saved.tokenizer.encode_batch_fast(answers, add_special_tokens=False)]
        if np.mean(np.array(lengths) > 30) > 0.03:  # SQuAD has far fewer such answers, and keeps the paper's settings
            queries = saved.tokenizer.encode_batch_fast([q.text for q in training], add_special_tokens=False)
            length = args.max_seq_length or defaults["max_seq_length"]
            room = length - 2 - len(m.separator(saved.tokenizer))
            room -= min(max(map(len, queries)), args.max_query_length or 64, length // 2)
            defaults["max_answer_length"] = max(lengths)
            defaults["doc_stride"] = max(1, room // 8, min(128, room // 2, room + 1 - max(lengths)))
    args = with_paper_rates(m.with_defaults(args, defaults), saved.config)
    if args.max_seq_length > trained and not saved.config.modern:
        say(f"warning: {saved.source} was trained at length {trained}, so positions beyond that were never trained")
    return args


def _fingerprint(windows: Sequence[Window], questions: list[Question], saved: SavedModel, args: Settings) -> str:
    """The first release found some answers and tokens otherwise. Its runs are known by the windows that it cut."""
    state = m.newest_state(args.output_dir) if saved.info["resumed"] else {}

    def of(windows: Iterable[Window]) -> str:
        return m.fingerprint(np.concatenate([w.prefix, w.passage, [w.start, w.end]]) for w in windows)

    if not state or state["settings"]["data"] == of(windows):
        return of(windows)
    tokenizer = Tokenizer.from_str(state["tokenizer"])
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
    return of(window for window in windows if kept[window.question].id not in fates["rejected"])


def _former_start(context: str, answer: str, start: int | None) -> int | None:
    if start is not None and start >= 0 and context[start : start + len(answer)].lower() == answer.lower():
        return start
    exact = re.escape(answer)
    for pattern in [*[rf"\b{exact}\b"] * (start is None), exact, f"(?i:{exact})"]:
        if places := [match.start() for match in re.finditer(f"(?={pattern})", context)]:
            return min(places, key=lambda place: abs(place - (start or 0)))
    return None


def _score_file(path: Path, questions: list[Question]) -> None:
    texts, *more = list(itertools.islice(_json_values(path), 2)) or [None]
    if more or not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise UserError(f"{path} should hold one JSON object from question ids to answers, as predictions.json does")
    if missing := sum(question.id not in texts for question in questions):
        say(f"warning: {missing:,} questions have no answer in {path}, and score 0", sys.stderr)
    say(json.dumps(score(questions, texts)))


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = _planned(Settings(**m.read_flags(Settings, __doc__, argv)))
    if args.score:
        return _score_file(args.score, read_questions(args.dev_file, labelled=True))

    # Every file is read and checked before any work, so that a fault in the dev file can't cost a training run.
    training = read_questions(args.train_file, labelled=True) if args.train_file else []
    dev = read_questions(args.dev_file, labelled=True) if args.do_eval else []
    test = read_questions(args.predict_file, labelled=False) if args.predict_file else []
    files = {"train": training, "dev": dev, "test": [replace(question, answers=None) for question in test]}
    finetune(args, functools.partial(QuestionAnswering, files), "finetune_squad")


if __name__ == "__main__":
    main()
