"""A study's models: those that were named, a run's milestones, and its start with no training.

It needs model.py, pretrain_electra.py and pretrain_ablations.py.
"""

import contextlib
import functools
import io
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pretrain_ablations

import model as m
import pretrain_electra
from model import UserError


@dataclass(frozen=True)
class Entry:
    """One set of weights, and one row of the table."""

    name: str  # of its model or run
    stage: str  # which of a run's weights these are
    source: str
    identity: str  # the same weights have the same, whatever they are called
    parameters: int
    tokens: int | None = None  # that it was pre-trained on, where that is known
    flops: float | None = None


def _entry(name: str, stage: str, source: str, flops_per_token: float | None = None) -> Entry:
    saved = m.load_model(source)
    identity = saved.fingerprint() + m.fingerprint([repr(saved.config).encode(), saved.tokenizer.to_str().encode()])
    tokens: Any = saved.info.get("tokens", 0 if flops_per_token else None)
    flops = None if flops_per_token is None else flops_per_token * tokens
    return Entry(name, stage, source, identity, sum(x.numel() for x in saved.weights.values()), tokens, flops)


def entries_of(word: str, milestones: bool, data: tuple[str, ...], scratch: Path) -> list[Entry]:
    """`word` is MODEL or NAME=MODEL. `data` are folders in which a run's shards may now be."""
    name, _, source = word.partition("=") if "=" in word and not Path(word).exists() else (word, "", word)
    path = Path(source)
    is_run = path.is_dir() and not (path / "config.json").exists() and not (path / "model").exists()
    state = m.newest_state(path) if is_run else m.read_checkpoint(path) if path.suffix == ".pt" else {}
    if state.get("settings", {}).get("script") != "pretrain_electra":
        return [_entry(name, "", source)]

    run = path if is_run else path.parent
    files = m.list_checkpoints(run) if milestones and is_run else [Path(m.load_model(source).source)]
    with contextlib.redirect_stdout(io.StringIO()):  # it would speak as if a run began
        start, flops_per_token = _start_of(run, state, data)
    control = scratch / f"start-{start.fingerprint()}{m.fingerprint([repr(start.config).encode()])}"
    m.save_model(control, start)
    stages = {"no training": control} | {f"step {m.step_of(file):,}": file for file in files}
    return [_entry(name, stage, str(file), flops_per_token) for stage, file in stages.items()]


def _start_of(run: Path, state: dict[str, Any], data: tuple[str, ...]) -> tuple[m.SavedModel, float]:
    """The run's main network as it was before its first step, and what a token of its training cost."""
    settings, notes = state["settings"], m.notes_of(run if (run / "settings.json").exists() else run.parent)
    script: Any = pretrain_ablations if "variant" in settings else pretrain_electra
    then = notes.get("settings", {})
    values = {name: x for name, x in then.items() if name.startswith("init")} | settings
    values = {f.name: values[f.name] for f in fields(script.Settings) if f.name in values}
    values |= {"output_dir": run, "do_train": True, "given": state.get("given", ())}
    for folders in [then.get("data", ()), data, *([folder] for folder in data)]:
        args = script.Settings(**m.with_tuples(values | {"data": folders}))
        with contextlib.suppress(UserError):
            if folders and (corpus := pretrain_electra.Corpus(args)).train.fingerprint == settings["data"]:
                break
    else:
        raise UserError(
            f"the control of {run} needs the shards that it was trained on; give them as --data, or go without a "
            "control by giving the run's export"
        )

    starts, began = pretrain_electra.load_starts(args), state.get("start", {})
    if began and began["fingerprint"] != m.start_of(args, {}, lambda: list(starts.values()))["fingerprint"]:
        raise UserError(f"{run} began from other weights than {' and '.join(began['names'])} now has; give its export")
    kind: Any = pretrain_electra.Electra
    if "variant" in settings:
        kind = functools.partial(pretrain_ablations.VARIANTS[args.variant], corpus=corpus)
    model = pretrain_electra.build_model(args, corpus, starts, kind)
    part, config = next(iter(m.configs_in(state, run).items()))
    info = {"trained_length": state["info"].get("trained_length", corpus.length), "settings": settings}
    weights = model.get_submodule(part).state_dict()
    start = m.SavedModel(config, weights, corpus.tokenizer, info, others=state.get("untouched", {}))
    return start, model.flops_per_token(corpus.length, args.mask_prob)
