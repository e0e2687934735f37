"""pretrain_electra.py --dry_run."""

import re

import pytest
import samples
from harness import last_state, records, refuse, run, snapshot


def test_a_dry_run_plans_makes_the_runs_checks_and_leaves_no_file(tmp_path, shards):
    command = [*samples.pretraining(shards, tmp_path / "a/run", steps=5000), "--dry_run"]
    output = run(*command, ranks=2)
    assert not list(tmp_path.iterdir()) and "to go on" not in output
    assert all(
        x in output
        for x in (" tokens, ", " epochs, ", " FLOPs", "seconds a step", "hours", "peak memory", "5 checkpoints")
    )
    run(*command[:-1], prelude=samples.signal_at_step(2))
    assert "lr = " in refuse(*command, "--lr", 1) and "resuming from step 2" in run(*command)
    assert last_state(tmp_path / "a/run")["step"] == 2 and len(records(tmp_path / "a/run")) == 2
    (tmp_path / "results.json").write_text("{}")
    assert "results.json" in refuse(*command, "--output_dir", tmp_path)


@pytest.mark.parametrize(
    ("budget", "advice"),
    [(3e13, "--model_name tiny --recipe fast"), (1.5e15, "6 layers of 192 units"), (1e17, "--model_name small")],
)
def test_a_dry_run_names_the_size_for_its_budget(tmp_path, shards, flops_a_step, budget, advice):
    output = run(*samples.pretraining(shards, tmp_path / "run", steps=round(budget / flops_a_step)), "--dry_run")
    [line] = re.findall(r"^size: .*", output, re.MULTILINE)
    assert advice in line


@pytest.fixture(scope="module")
def flops_a_step(tmp_path_factory, shards):
    output = run(*samples.pretraining(shards, tmp_path_factory.mktemp("cost") / "run", steps=100), "--dry_run")
    return float(re.search(r"epochs, (\S+) FLOPs", output)[1]) / 100


def test_a_dry_run_names_no_size_for_a_model_that_has_one(tmp_path, shards, pretrained):
    flags = ["--data", shards, "--output_dir", tmp_path / "run", "--init", pretrained, "--num_train_steps", 100]
    output = run("pretrain_electra", *flags, "--global_batch_size", 8, "--dry_run")
    assert "seconds a step" in output and "\nsize: " not in output


def test_a_dry_run_of_a_finished_run_says_that(shards, pretrained):
    before = snapshot(pretrained)
    output = run(*samples.pretraining(shards, pretrained), "--dry_run")
    assert f"{pretrained} is finished, at step 8" in output and "seconds a step" not in output
    assert snapshot(pretrained) == before
