"""Flags, plans, and what a person reads: help, the table, settings.json and the model card."""

import ast
import dataclasses
import json
import re
from typing import Literal

import pytest
import samples
import torch
from harness import ROOT, records, refuse, run

import model
import pretrain_electra


@pytest.mark.parametrize("script", ["prepare_data", "pretrain_electra", "extract_backbone", "finetune_squad"])
def test_help_fits_the_terminal(script):
    text = run(script, "--help", env={"COLUMNS": "72"})
    assert max(map(len, text.splitlines())) <= 72 and " X" not in text and "SUPPRESS" not in text and "None" not in text


def test_settings_are_frozen_and_a_plain_field_is_a_flag():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(pretrain_electra.Settings):
        depth: int = 0
        sizes: tuple[float, ...] = (1.0,)
        tied: bool = True
        note: str | None = model.flag(None, "100% free", free=True)

    flags = ["--data", "a", "--output_dir", "b", "--depth", "-2", "--sizes", "2", "3", "--no-tied", "--note", "x"]
    args = Mine(**model.read_flags(Mine, None, flags))
    assert {"depth": -2, "sizes": [2, 3], "tied": False, "wd": 0.01}.items() <= model.recipe_of(args).items()
    assert args.note == "x" and "note" not in model.recipe_of(args)
    with pytest.raises(dataclasses.FrozenInstanceError):
        args.lr = 1


def test_config_fields_of_any_plain_type():
    @dataclasses.dataclass(frozen=True)
    class Mine(model.Config):
        shift: int = 1
        window: int | None = 5
        kind: Literal["a", "b"] = "a"
        name: str = ""
        local: tuple[int, ...] = ()
        on: bool = True

    config = pretrain_electra.with_overrides(
        Mine(1, 8, 1, 8, 8), "shift=-1,window=None,kind=b,local=(1,2),name=x y,on=false"
    )
    assert dataclasses.astuple(config)[-6:] == (-1, None, "b", "x y", (1, 2), False)
    for text in ("on=maybe", "kind=c", "local=(1,", "shift=0.5"):
        with pytest.raises(model.UserError, match="--config_overrides has"):
            pretrain_electra.with_overrides(config, text)


def test_the_model_refers_to_nothing_in_the_second_half():
    first, second = (
        ast.parse(half)
        for half in re.split("# ---- Faster forms of attention, in torch.*", (ROOT / "model.py").read_text())
    )
    below = {node.name for node in second.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = {node.id for node in ast.walk(first) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assert len(below) > 50 and not below & used


def test_the_screen_has_a_table_and_the_folder_the_rest(tmp_path, command):
    flags = [*command(tmp_path, steps=4), "--wd", 0.25]
    output = run(*flags, prelude=samples.signal_at_step(2)) + run(*flags)
    heading, *rows = [line for line in output.splitlines() if re.match(r" +(step split|\d+ train)", line)][:3]
    assert max(map(len, rows)) <= 100 and all(row.index("  left") == len(heading) for row in rows)
    log = records(tmp_path)
    assert float(rows[1][: heading.index(" loss") + 5].split()[-1]) == pytest.approx(log[1]["loss"], abs=1e-4)
    for name in ("tokens", "elapsed"):  # which both go on after a resume
        assert 0 < log[0][name] < log[1][name] < log[2][name] < log[3][name]
    saved = json.loads((tmp_path / "settings.json").read_text())
    assert saved["command"].endswith("--wd 0.25") and saved["versions"]["torch"] == torch.__version__
    assert saved["settings"]["lr"] == 1e-3 and saved["settings"]["save_interval"] == 1000
    assert saved["git_commit"] is None or re.fullmatch("[0-9a-f]{40}(-dirty)?", saved["git_commit"])


@pytest.mark.parametrize(
    "flags, ignored",
    [
        ("--do_train --train_file {squad} --backbone_path {run} --output_dir out --score p.json", "--backbone_path"),
        ("--score p.json --predict_file {squad} --output_dir out", "--output_dir"),
        ("--param_checkpoint {run} --do_eval --lr 0.1", "--lr"),
        ("--param_checkpoint {run} --do_eval --train_file {squad}", "--train_file"),
        ("--param_checkpoint {run} --version 1.1 --null_threshold 1", "--null_threshold"),
        ("--backbone_path {run} --train_file {squad} --data_dir squad --output_dir out", "--data_dir"),
    ],
)
def test_a_flag_that_would_be_ignored_is_an_error(tmp_path, pretrained, squad, flags, ignored):
    words = flags.format(run=pretrained, squad=squad).split()
    assert f"{ignored} would be ignored" in refuse("finetune_squad", "--dev_file", squad, *words, cwd=tmp_path)


def test_another_backbone_is_never_scored_as_the_folders_own_model(tmp_path, pretrained, squad):
    run(*samples.finetuning(pretrained, squad, tmp_path, steps=1))
    other = pretrained / "checkpoint-0000004.pt"
    flags = ["finetune_squad", "--dev_file", squad, "--output_dir", tmp_path]
    assert f"{other} has no trained" in refuse(*flags, "--backbone_path", other)
    assert "--lr would be ignored" in refuse(
        *samples.finetuning(pretrained, squad, tmp_path, 1), "--do_eval", "--lr", 1
    )
