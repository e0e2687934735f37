"""Builds a pre-training run's start again, and proves by its fingerprint that it is the run's own."""

import functools
from dataclasses import fields
from pathlib import Path
from typing import Any

import pretrain_ablations

import model as m
import pretrain_electra
from model import UserError
from pretrain_electra import Corpus, Electra


def start_of(run: Path, state: dict[str, Any], shards: tuple[str, ...]) -> dict[str, Any]:
    """Return the weights that the run's main network had before its first step, or raise UserError with the reason.

    `state` is one of the run's checkpoints, and `shards` are folders in which its data may now be.
    """
    fingerprints = state.get("start", {}).get("weights")
    if not fingerprints:
        raise UserError("the release that began it kept no fingerprint of its start")
    part = next(iter(state["configs"]))
    model, _ = _as_it_began(run, state, shards)
    weights = m.weights_of(part, model.state_dict())
    if m.weights_fingerprint(weights) == fingerprints[part]:
        return weights
    if state["info"].get("continued"):
        raise UserError("the model that it went on from, or the code that loads it, has changed since")
    raise UserError("this code gives it other initial weights than it had; study it with the code that began it")


def count_flops_per_token(run: Path, state: dict[str, Any], shards: tuple[str, ...]) -> float | None:
    """Count them for a run whose checkpoints don't have them. Return None if its networks can't be built."""
    try:
        model, corpus = _as_it_began(run, state, shards)
    except UserError:
        return None
    return pretrain_electra.flops_per_token(model, corpus)


def _as_it_began(run: Path, state: dict[str, Any], shards: tuple[str, ...]) -> tuple[Electra, Corpus]:
    settings = state["settings"]
    script: Any = pretrain_electra
    kind: Any = Electra
    if "variant" in settings:
        script = pretrain_ablations
        kind = pretrain_ablations.VARIANTS.get(settings["variant"])
    if kind is None:
        raise UserError(f"this code has no --variant {settings['variant']}")

    known = {field.name for field in fields(script.Settings)}
    values = {name: value for name, value in settings.items() if name in known}
    values |= m.start_flags(state, run)
    values |= {"output_dir": run, "do_train": True, "given": state.get("given", ())}
    args, corpus = _with_its_shards(script.Settings, values, run, shards)
    if kind is not Electra:
        kind = functools.partial(kind, corpus=corpus)
    starts = pretrain_electra.load_starts(args)
    return pretrain_electra.build_model(args, corpus, starts, kind), corpus


def _with_its_shards(settings: type, values: dict[str, Any], run: Path, shards: tuple[str, ...]) -> tuple[Any, Corpus]:
    """Find the shards that have the run's fingerprint: where they were, or among those of --data."""
    notes = m.notes_of(run)
    named = notes.get("settings", {}).get("data", ())
    from_its_folder = [str(Path(notes.get("cwd", ""), name)) for name in named]
    candidates = [from_its_folder, named, shards, *([folder] for folder in shards)]
    for folders in filter(None, candidates):
        args = settings(**m.with_tuples(values | {"data": folders}))
        try:
            corpus = Corpus(args)
        except UserError:
            continue
        if corpus.train.fingerprint == values["data"]:
            return args, corpus
    raise UserError("the shards that it was trained on are not where they were; give them as --data")
