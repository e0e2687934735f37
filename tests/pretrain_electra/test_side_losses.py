"""The losses for matching and for restoring, which --recipe fast adds to ELECTRA's."""

import json
import math

import pytest
import samples
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same_weights, batch_of, column, last_state, prepared, records, refuse, run
from hypothesis import given
from hypothesis import strategies as st

import pretrain_electra

NONE = ["--match_weight", 0, "--restore_weight", 0]


def training(shards, output):
    return samples.pretraining(shards, output, steps=4, recipe="fast")


def going_on(shards, start, output):
    return ["pretrain_electra", "--data", shards, "--init", start, "--output_dir", output, "--dtype", "float32"]


def side_weights(folder):
    settings = last_state(folder)["settings"]
    return settings["match_weight"], settings["restore_weight"]


@pytest.fixture(scope="module")
def fast(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("side")
    run(*training(shards, folder / "run"))
    run("extract_backbone", folder / "run", "--output", folder / "export")
    return folder


def plain_targets(ids, sides, is_rare):
    others = [{x for x, side in zip(ids, sides, strict=True) if side != own} for own in (0, 1)]
    found = [x in others[side] for x, side in zip(ids, sides, strict=True)]
    targets = []
    for i, side in enumerate(sides):
        near = [j for j in range(len(ids)) if sides[j] == side and abs(i - j) <= 8]
        count = sum(found[j] and bool(is_rare[ids[j]]) for j in near)
        targets.append([float(found[i]), math.tanh(count / 3)])
    return targets


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(0, 40), st.integers(0, 40))
def test_the_targets_are_those_of_a_plain_loop(ids, cut, end):
    sides = [int(cut <= i < end) for i in range(len(ids))]
    is_rare = torch.arange(10) > 2
    actual = pretrain_electra.match_targets(torch.tensor([ids]), torch.tensor([sides]), is_rare)
    torch.testing.assert_close(actual, torch.tensor([plain_targets(ids, sides, is_rare)]))


def test_they_add_to_electras_loss_what_transformers_states_give(job_for, shards, fast):
    weights = last_state(fast / "run")["model"]
    ours, corpus, job = prepared(job_for, shards, "--recipe", "fast", "--match_weight", 3, "--restore_weight", 2)
    plain, _, _ = prepared(job_for, shards, "--recipe", "fast", *NONE)
    ours.load_state_dict(weights)
    plain.load_state_dict(weights, strict=False)
    batch = batch_of(ours, corpus, corpus.train, range(7), 8, job)
    loss, _, corrupted = ours(batch, ours.totals(batch))
    added = loss - plain(batch, plain.totals(batch))[0]

    theirs = transformers.AutoModel.from_pretrained(fast / "export")
    x = theirs(corrupted, batch.real, batch.segments).last_hidden_state
    rows = zip(corrupted.tolist(), batch.segments.tolist(), strict=True)
    wanted = torch.tensor([plain_targets(ids, sides, weights["is_rare"]) for ids, sides in rows])
    called = F.linear(x, weights["match_out.weight"], weights["match_out.bias"]).sigmoid()
    gaps = F.binary_cross_entropy(called, wanted, reduction="none")
    gaps -= F.binary_cross_entropy(wanted, wanted, reduction="none")
    is_word = ~torch.isin(corrupted, torch.tensor(corpus.special))
    matching = gaps[is_word].sum() / batch.real.sum()

    chosen = torch.zeros_like(batch.real).scatter(1, batch.positions, batch.used)
    vectors = F.gelu(F.linear(x[chosen], weights["restore_dense.weight"], weights["restore_dense.bias"]))
    vectors = F.layer_norm(vectors, vectors.shape[1:], weights["restore_norm.weight"], weights["restore_norm.bias"])
    logits = F.linear(vectors, theirs.embeddings.word_embeddings.weight, weights["generator.lm_bias"])
    restoring = F.cross_entropy(logits, batch.ids[chosen])
    assert added.item() == pytest.approx((3 * matching + 2 * restoring).item(), rel=1e-3)


def test_they_reach_every_layer_of_the_discriminator_and_none_of_the_generator(job_for, shards):
    for only in ("--match_weight", "--restore_weight"):
        flags = ["--recipe", "fast", "--gen_weight", 0, "--disc_weight", 0, *NONE, only, 1]
        network, corpus, job = prepared(job_for, shards, *flags)
        batch = batch_of(network, corpus, corpus.train, range(8), 8, job)
        network(batch, network.totals(batch))[0].backward()
        assert all(layer.up.weight.grad.any() for layer in network.discriminator.encoder.layers)
        assert not any(layer.up.weight.grad.any() for layer in network.generator.encoder.layers)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--recipe fast", (4, 1)),
        ("--model_name tiny --restore_weight 0", (4, 0)),
        ("--model_name small", (0, 0)),
        ("--model_name tiny --recipe paper", (0, 0)),
        ("--model_name tiny --objective mlm", (0, 0)),
        ("--model_name tiny --architecture modernbert", (0, 0)),
    ],
)
def test_only_the_fast_recipes_electra_has_them_by_default(flags, expected):
    args = pretrain_electra.read_settings(["--data", "d", "--output_dir", "o", *flags.split()])
    assert (args.match_weight, args.restore_weight) == expected


def test_passes_add_up_to_the_same_loss(shards, fast, tmp_path):
    run(*training(shards, tmp_path), "--batch_size", 3)
    for name in ("loss", "match_loss", "near_loss", "restore_loss"):
        assert column(tmp_path, name)[:2] == pytest.approx(column(fast / "run", name)[:2], rel=1e-4)


def test_their_heads_go_on_from_a_run_and_are_new_after_an_export(shards, fast, tmp_path):
    one_step = ["--num_train_steps", 1]  # whose rate is 0
    assert "new weights: none" in run(*going_on(shards, fast / "run", tmp_path / "a"), *one_step)
    torch.testing.assert_close(last_state(tmp_path / "a")["model"], last_state(fast / "run")["model"])
    assert "new weights: match_out.weight" in run(*going_on(shards, fast / "export", tmp_path / "b"), *one_step)
    assert side_weights(tmp_path / "a") == side_weights(tmp_path / "b") == (4, 1)


def test_an_export_is_scored_without_them(shards, fast, tmp_path):
    trained = records(fast / "run", "valid")[-1]
    of_run = json.loads(run(*going_on(shards, fast / "run", tmp_path), "--do_eval").splitlines()[-1])
    of_export = json.loads(run(*going_on(shards, fast / "export", tmp_path), "--do_eval").splitlines()[-1])
    assert of_run["restore_loss"] == pytest.approx(trained["restore_loss"], rel=1e-4)
    assert of_export["disc_loss"] == pytest.approx(trained["disc_loss"], rel=1e-4)
    assert "restore_loss" not in of_export


def test_a_run_that_goes_on_gains_none_unasked(shards, fast, pretrained, tmp_path):
    run(*going_on(shards, pretrained, tmp_path / "fast"), "--num_train_steps", 1, "--recipe", "fast")
    run(*going_on(shards, fast / "run", tmp_path / "mlm"), "--num_train_steps", 1, "--objective", "mlm")
    assert side_weights(tmp_path / "fast") == side_weights(tmp_path / "mlm") == (0, 0)


def test_a_resumed_run_keeps_them_and_refuses_other_weights(shards, fast, tmp_path):
    run(*training(shards, tmp_path), prelude=samples.signal_at_step(2))
    assert "restore_weight = 1.0" in refuse(*training(shards, tmp_path), "--restore_weight", 0)
    run(*training(shards, tmp_path))
    assert_same_weights(tmp_path, fast / "run")


def test_a_masked_lm_has_no_use_for_restoring(shards, tmp_path):
    assert "drop --restore_weight" in refuse(*training(shards, tmp_path), "--objective", "mlm", "--restore_weight", 1)


def test_every_norm_computes_in_float32_under_bfloat16(job_for, shards):
    network, corpus, job = prepared(job_for, shards, "--recipe", "fast")
    seen = {}
    for module in network.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.register_forward_hook(lambda norm, inputs, _: seen.update({norm: inputs[0].dtype}))
    batch = batch_of(network, corpus, corpus.train, range(8), 8, job)
    with torch.autocast("cpu", torch.bfloat16):
        network(batch, network.totals(batch))
    assert network.restore_norm in seen and set(seen.values()) == {torch.float32}
