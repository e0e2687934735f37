"""A study's models: those that were named, a run's milestones, and its start."""

import contextlib
import enum
import hashlib
import io
from collections import defaultdict
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import score_blimp

import model as m
from model import UserError
from nanoelectra.study import controls
from nanoelectra.study.copies import Copies, digest

# What a model says of its past. No task reads it, so equal weights share their scores, however they came about.
_HISTORY = {"steps", "tokens", "flops_per_token", "earlier_tokens", "earlier_flops", "continued", "hub_model", "scores"}
_SETTINGS_FOR_TASKS = ("variant", "recipe")
_PUBLISHED_FIELDS = {*m.LIMITS, "architecture", "layer_norm_eps", "global_rope_theta", "local_rope_theta"}
_PUBLISHED_FIELDS |= {"hidden_dropout_prob", "attention_probs_dropout_prob", "embedding_dropout"}
_PUBLISHED_FIELDS |= {"classifier_dropout", "classifier_pooling"}


class Phase(enum.IntEnum):
    START = enum.auto()
    FULL_RATE = enum.auto()  # a `wsd` run before its decay
    UNFINISHED = enum.auto()
    END = enum.auto()


class Stage(NamedTuple):
    """Which of a run's weights these are. Stages sort in the order of training."""

    step: int
    phase: Phase
    label: str


class Amount(NamedTuple):
    """The tokens or FLOPs of pre-training, with those of any model that the run went on from."""

    known: float | None = None
    is_whole: bool = False  # if not, an unknown amount came before


@dataclass(frozen=True)
class Entry:
    """One set of weights to score."""

    name: str  # of its method
    stage: Stage
    source: str  # where it came from
    copy: Path  # what the jobs read; its name follows from the weights, the tokenizer and what a task reads of `info`
    config: m.Config
    weights: frozenset[str]  # their names
    parameters: int
    reading: str  # equal for models that a task gives the same rows and defaults
    method: dict[str, Any]  # its shape and its settings of pre-training, where those are known
    tokens: Amount
    flops: Amount
    why_no_blimp: str | None  # such as that it has lost its head of pre-training
    is_changed: bool  # whether this code computes another network for it than the published one
    is_ours: bool
    given: str = ""  # the model or run, as --models has it

    @property
    def own_fields(self) -> dict[str, Any]:
        """The fields of its Config that no published architecture has, where they differ from their defaults."""
        return {key: value for key, value in _stated_fields(self.config).items() if key not in _PUBLISHED_FIELDS}


class Found(NamedTuple):
    entries: list[Entry]
    note: str | None = None  # why a run has no control


def name_and_source(word: str) -> tuple[str, str]:
    """Read one word of --models, which is MODEL or NAME=MODEL."""
    name = source = word
    if "=" in word and not Path(word).exists():
        name, _, source = word.partition("=")
    if not (name.strip() and source):
        raise UserError(f"--models has {word!r}; write MODEL or NAME=MODEL")
    return name, source


def entries_of(word: str, milestones: bool, shards: tuple[str, ...], copies: Copies) -> Found:
    """Copy the models of one word of --models. `shards` are folders in which a run's data may now be."""
    name, source = name_and_source(word)
    entries, note = _find(name, source, milestones, shards, copies)
    return Found([replace(entry, given=source) for entry in entries], note)


def _find(name: str, source: str, milestones: bool, shards: tuple[str, ...], copies: Copies) -> Found:
    path = Path(source)
    is_run = path.is_dir() and not (path / "config.json").exists()
    state = {}
    if is_run:
        state = m.newest_state(path)
    elif path.suffix == ".pt":
        state = m.read_checkpoint(path)
    if not _is_pretraining(state):
        return Found([_entry(name, m.load_model(source), copies)])

    sources = [source]
    if milestones and is_run:
        sources = [str(file) for file in _kept_checkpoints(path)]
    folder = path if is_run else path.parent
    run = folder.resolve().parent if folder.resolve().match("length-[0-9]*") else folder
    return _of_run(name, run, state, sources, shards, copies)


def _is_pretraining(record: dict[str, Any]) -> bool:
    return record.get("settings", {}).get("script") == "pretrain_electra"


def _kept_checkpoints(run: Path) -> list[Path]:
    """List a run's checkpoints, with those that it left behind each time that it grew."""
    folders = [run, *sorted(run.glob("length-[0-9]*"))]
    return [file for folder in folders for file in m.list_checkpoints(folder)]


def _of_run(
    name: str, run: Path, state: dict[str, Any], sources: list[str], shards: tuple[str, ...], copies: Copies
) -> Found:
    entries = []
    counted = {}
    if "flops_per_token" not in state["info"]:
        with quietly():
            counted["flops_per_token"] = controls.count_flops_per_token(run, state, shards)
    for source in sources:
        saved = m.load_model(source)
        saved.info = counted | saved.info
        entries.append(_entry(name, saved, copies))
    try:
        with quietly():
            weights = controls.start_of(run, state, shards)
    except UserError as reason:
        return Found(entries, f"{name} has no control from {run.resolve().name}: {reason}.")
    untrained = saved.info | {"steps": 0, "tokens": 0}
    start = replace(saved, weights=weights, info=untrained)
    return Found([_entry(name, start, copies), *entries])


def quietly() -> contextlib.AbstractContextManager[Any]:
    """Keep off the screen what the scripts' own functions say, since they speak as if a run began."""
    return contextlib.redirect_stdout(io.StringIO())


# ---- One model -------------------------------------------------------------------------------------------------------


def _entry(name: str, saved: m.SavedModel, copies: Copies) -> Entry:
    info = saved.info
    settings = info.get("settings", {})
    tokens, flops = _cost(info)
    tokenizer = digest(saved.tokenizer.to_str())
    shape = (saved.config.architecture, saved.config.max_position_embeddings)
    return Entry(
        name=name,
        stage=_stage(info),
        source=saved.source,
        copy=_copy(saved, copies),
        config=saved.config,
        weights=frozenset(saved.others | saved.weights),
        parameters=sum(weight.numel() for weight in saved.weights.values()),
        reading=digest(tokenizer, shape, info.get("trained_length"), saved.has("head.")),
        method=asdict(saved.config) | settings,
        tokens=tokens,
        flops=flops,
        why_no_blimp=_why_no_blimp(saved),
        is_changed=bool(m.probe(saved.config, saved.weights)),
        is_ours=bool(settings),
    )


def _why_no_blimp(saved: m.SavedModel) -> str | None:
    try:
        score_blimp.choose_rule(saved, part=None)
    except UserError as error:
        return str(error)
    return None


def _copy(saved: m.SavedModel, copies: Copies) -> Path:
    """Export the model without its history, and name the copy by what a job will load from it."""
    info = {key: value for key, value in saved.info.items() if key not in _HISTORY}
    settings = saved.info.get("settings", {})
    info["settings"] = {key: settings[key] for key in _SETTINGS_FOR_TASKS if key in settings}
    draft = copies.new()
    with quietly():
        m.save_model(draft, replace(saved, info=info))
        loaded = m.load_model(str(draft))
    hashes = {}
    for key, weight in (loaded.others | loaded.weights).items():
        values = weight.contiguous().numpy()
        hashes[key] = hashlib.sha256(values.data).hexdigest()
    name = digest(hashes, _stated_fields(loaded.config), loaded.tokenizer.to_str(), loaded.info)
    return copies.keep(draft, name, saved.source)


def _stated_fields(config: m.Config) -> dict[str, Any]:
    """Leave out the fields that have their defaults, so that a new field doesn't make every model a new one."""
    defaults = {field.name: field.default for field in fields(config)}
    return {key: value for key, value in asdict(config).items() if value != defaults[key]}


def _stage(info: dict[str, Any]) -> Stage:
    if not _is_pretraining(info):
        return Stage(0, Phase.END, "")
    step = info["steps"]
    settings = info["settings"]
    last = settings["num_train_steps"]
    can_grow = settings.get("lr_schedule") == "wsd"
    if step == 0:
        return Stage(0, Phase.START, "its start" if info.get("continued") else "no training")
    if step == last:
        return Stage(step, Phase.END, f"step {step:,}, decayed" if can_grow else f"step {step:,}")
    if can_grow and step <= m.stable_steps(last):
        rate = "full rate" if step >= settings["warmup_steps"] else "warming up"
        return Stage(step, Phase.FULL_RATE, f"step {step:,}, {rate}")
    return Stage(step, Phase.UNFINISHED, f"step {step:,} of {last:,}")


def _cost(info: dict[str, Any]) -> tuple[Amount, Amount]:
    """Return the model's tokens and FLOPs."""
    if not _is_pretraining(info):
        return Amount(), Amount()
    earlier_if_unstated = None if info.get("continued", True) else 0
    tokens = _total(info["tokens"], info.get("earlier_tokens", earlier_if_unstated))
    if info.get("flops_per_token") is None:
        return tokens, Amount()
    own_flops = info["tokens"] * info["flops_per_token"]
    return tokens, _total(own_flops, info.get("earlier_flops", earlier_if_unstated))


def _total(own: float, earlier: float | None) -> Amount:
    if earlier is None:
        return Amount(own or None, is_whole=False)
    return Amount(earlier + own, is_whole=True)


# ---- Seeds of one method ---------------------------------------------------------------------------------------------


def into_rows(entries: list[Entry]) -> list[list[Entry]]:
    """Group the entries by name and stage. Each group is a row of the table, and holds one entry for each run."""
    methods: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        methods[entry.name].append(entry)
    rows = []
    for own in methods.values():
        stages: dict[Stage, dict[Path, Entry]] = defaultdict(dict)
        for entry in own:
            _require_same_method(own[-1], entry)
            twin = stages[entry.stage].setdefault(entry.copy, entry)
            if twin is not entry and entry.stage.phase != Phase.START:  # runs may well go on from one model
                raise UserError(
                    f"{twin.source} and {entry.source} have the same weights, so they are not two seeds of "
                    f"{entry.name}; drop one, or pre-train it with another --seed"
                )
        rows += [list(stages[stage].values()) for stage in sorted(stages)]
    return rows


# The settings that not every run records, each with the value that the others had.
_IF_ABSENT = {"variant": None, "match_weight": 0.0, "restore_weight": 0.0, "word_rate": 6.0}


def _require_same_method(one: Entry, other: Entry) -> None:
    """Refuse runs under one name that differ in more than their seed, their shards or their length."""
    free = {"seed", "data", "init", "init_discriminator", "init_generator", "num_train_steps"}
    if one.method.get("num_train_steps") != other.method.get("num_train_steps"):  # they get rows of their own
        free.add("warmup_steps")
    keys = (one.method.keys() & other.method.keys()) - free
    if one.is_ours and other.is_ours:
        keys |= _IF_ABSENT.keys()
    for key in sorted(keys):
        value = m.plain_values(one.method.get(key, _IF_ABSENT.get(key)))
        other_value = m.plain_values(other.method.get(key, _IF_ABSENT.get(key)))
        if value != other_value:
            raise UserError(
                f"models under one name are seeds of one method, but {one.source} has {key} {value} and "
                f"{other.source} has {other_value}; call one of them otherwise than {one.name}"
            )
