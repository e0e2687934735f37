"""The masked LM that learns which tokens two segments share."""

import json
import math

import pytest
import samples
import torch
import transformers
from harness import assert_same_weights, batch_of, last_state, prepared, records, refuse, run

import model


def command(shards, output, steps=4, heads=4):
    flags = samples.pretraining(shards, output, steps, recipe="fast")[1:]
    return ["baselines/pretrain_matching", *flags, "--config_overrides", f"{samples.SHAPE},num_attention_heads={heads}"]


def test_it_adds_its_losses_to_the_plain_masked_lm(job_for, shards, tmp_path):
    flags = [*command(shards, tmp_path)[1:], "--objective", "mlm"]
    ours, corpus, job = prepared(job_for, shards, *flags, "--match_weight", 3)
    plain, _, _ = prepared(job_for, shards, *flags)
    batch = batch_of(ours, corpus, corpus.train, range(8), 8, job)
    ours.match_out.weight.data.zero_()  # so every call is one half
    added = ours(batch, ours.totals(batch))[0] - plain(batch, plain.totals(batch))[0]

    words = int((~torch.isin(batch.masked_ids, torch.tensor(corpus.special))).sum())
    (match, count), (near, _) = ours.metrics["match_loss"].tolist(), ours.metrics["near_loss"].tolist()
    assert count == words and match == pytest.approx(words * math.log(2), rel=1e-4) and 0 < near <= 1.001 * match
    assert added.item() == pytest.approx(3 * (match + near) / int(batch.real.sum()), rel=1e-4)


def test_a_run_resumes_on_two_ranks_and_exports(tmp_path, shards, pretrained):
    run(*command(shards, tmp_path / "calm"), ranks=2)
    for prelude in (samples.signal_at_step(2), ""):
        run(*command(shards, tmp_path / "run"), ranks=2, prelude=prelude)
    assert_same_weights(tmp_path / "run", tmp_path / "calm")
    assert records(tmp_path / "run", "valid")[0]["match_loss"] > 0
    model.save_model(tmp_path / "model", model.load_model(str(tmp_path / "run")))
    report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model", output_loading_info=True)[1]
    assert not any(report.values())

    assert "objective = mlm" in refuse(*samples.pretraining(shards, tmp_path / "run", 4))
    assert "objective = electra" in refuse(*command(shards, pretrained))
    assert "none to learn matching" in refuse(*command(shards, tmp_path / "x", heads=2))
    assert "drop --objective" in refuse(*command(shards, tmp_path / "x"), "--objective", "electra")


def test_the_matching_head_goes_on_under_init_or_is_named_as_new(tmp_path, shards):
    def going_on(start, *flags):
        words = ["--data", shards, "--init", tmp_path / start, "--output_dir", tmp_path / f"after-{start}"]
        return ["baselines/pretrain_matching", *words, "--dtype", "float32", *flags]

    run(*command(shards, tmp_path / "run"))
    trained = records(tmp_path / "run", "valid")[-1]["match_loss"]
    scores = json.loads(run(*going_on("run", "--do_eval")).splitlines()[-1])
    assert scores["match_loss"] == pytest.approx(trained, rel=1e-4)
    assert "new weights: none" in run(*going_on("run", "--num_train_steps", 1))  # whose one step has a rate of 0
    torch.testing.assert_close(*(last_state(tmp_path / name)["model"] for name in ("run", "after-run")))

    model.save_model(tmp_path / "export", model.load_model(str(tmp_path / "run")))
    assert "match_out.weight" in refuse(*going_on("export", "--do_eval"))
    assert "new weights: match_out.weight, match_out.bias" in run(*going_on("export", "--num_train_steps", 1))
