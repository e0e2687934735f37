"""The ways to look at a run: TensorBoard, the sample, the plot, and one yardstick for several discriminators."""

import json
import re
import runpy

import pytest
import samples
import torch
from harness import ROOT, batch_of, checkpoints, last_state, records, refuse, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_pretraining import prepared

import pretrain_electra


def test_tensorboard_holds_each_step_once_after_a_crash(tmp_path, command):
    flags = [*command(tmp_path), "--tensorboard", "--save_interval", 2]
    run(*flags, prelude=samples.signal_at_step(5), ranks=2)
    checkpoints(tmp_path)[-1].unlink()
    run(*flags, ranks=2)
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in logged] == list(range(1, 9))
    assert [event.value for event in logged] == pytest.approx([record["loss"] for record in records(tmp_path)])


def test_tensorboard_is_asked_for_before_any_work(tmp_path, command):
    missing = "import sys; sys.modules['tensorboard'] = None"
    assert "pip install tensorboard" in refuse(*command(tmp_path / "run"), "--tensorboard", prelude=missing)
    assert not (tmp_path / "run").exists()


def test_the_sample_marks_replacements_and_calls(job_for, shards, pretrained, capsys):
    electra, corpus, job = prepared(job_for, shards)
    electra.load_state_dict(last_state(pretrained)["model"])
    batch = batch_of(electra, corpus, corpus.valid, range(3), 3, job)
    electra.discriminator.rtd_out.bias.data -= electra.eval()(batch, torch.ones(2))[1][0, 1:6].mean()
    calls, corrupted = electra(batch, torch.ones(2))[1:]
    pretrain_electra.evaluate(electra, corpus, job, 3)
    line = capsys.readouterr().out
    words, text = line.partition("): ")[2].split(), batch.ids[0] > 4
    assert [word.endswith("*") for word in words] == (calls[0, text] > 0).tolist() and "*" in "".join(words)
    for ids, kept in ((batch.ids, r"\1"), (corrupted, r"\2")):
        tokens = [re.sub(r"\[(.+)>(.+)\]", kept, word.rstrip("*")) for word in words]
        assert tokens == [corpus.tokenizer.id_to_token(i) for i in ids[0, text].tolist()]
    assert not torch.equal(batch.ids[0], corrupted[0])


def test_the_plot_draws_the_logged_figures_and_the_constant_guess(tmp_path, pretrained):
    (tmp_path / "cut.jsonl").write_text((pretrained / "metrics.jsonl").read_text()[:-20])
    run("examples/plot_runs", pretrained, tmp_path / "cut.jsonl", "--output", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    script = runpy.run_path(str(ROOT / "examples/plot_runs.py"))
    held_out, training, constant = script["draw"]({"run": script["read_records"](pretrained)}).axes[1].lines
    [last] = records(pretrained, "valid")
    assert list(held_out.get_ydata()) == [last["disc_loss"]]
    assert list(training.get_ydata()) == [record["disc_loss"] for record in records(pretrained)[1:]]
    assert list(constant.get_ydata()) == [last["disc_constant_loss"]] and constant.get_linestyle() == "--"
    assert "does not exist" in refuse("examples/plot_runs", tmp_path / "nothing")


def test_joined_logs_are_drawn_as_one_run(tmp_path, pretrained):
    (tmp_path / "joined.jsonl").write_text((pretrained / "metrics.jsonl").read_text() * 3)
    script = runpy.run_path(str(ROOT / "examples/plot_runs.py"))
    held_out, training = script["draw"]({"run": script["read_records"](tmp_path / "joined.jsonl")}).axes[0].lines
    assert list(held_out.get_xdata()) == [8, 16, 24] and list(training.get_xdata()) == list(range(2, 25))


def test_discriminators_are_compared_on_the_same_corrupted_rows(shards, pretrained):
    early = checkpoints(pretrained)[0]
    output = run("examples/compare_discriminators", "--data", shards, "--generator", pretrained, pretrained, early)
    own, other = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    for name in ("disc_loss", "disc_auc"):
        assert own[name] == pytest.approx(records(pretrained, "valid")[0][name], abs=1e-4) != other[name]
    assert own["disc_constant_loss"] == other["disc_constant_loss"]


def test_a_random_word_counts_as_caught_only_where_it_is_the_most_suspect(shards, pretrained):
    output = run("examples/catch_replaced", shards, pretrained)
    caught, missed = re.split(r"missed in", output[output.index("caught in") :])
    (hits, rows), (misses, _) = (map(int, re.search(r"(\d+) of (\d+)", x).groups()) for x in (caught, missed))
    assert hits + misses == rows > 3
    assert len(re.findall(r">\w+\]\*", caught)) == min(3, hits)
    assert len(re.findall(r">\w+\](?!\*)", missed)) == min(3, misses)
