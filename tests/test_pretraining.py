"""What pretrain_electra.py reads, computes and logs."""

import json
import math
import resource
import shutil

import numpy as np
import pytest
import samples
import torch
from harness import batch_of, checkpoints, last_state, records, refuse, run, snapshot
from hypothesis import given
from hypothesis import strategies as st

import model
import pretrain_electra


def prepared(job_for, shards, *flags):
    args = pretrain_electra.read_settings([str(word) for word in (*samples.pretraining(shards, "-")[1:], *flags)])
    corpus = pretrain_electra.Corpus(args)
    return pretrain_electra.build_model(args, corpus, {}), corpus, job_for(args)


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_each_epoch_is_a_permutation(size, key):
    order = pretrain_electra.permute(np.arange(size), size, np.full(size, key, np.uint64))
    assert sorted(order) == list(range(size))


def test_epochs_are_unrelated_and_well_mixed():
    one, two = (pretrain_electra.permute(np.arange(10**4), 10**4, np.full(10**4, key, np.uint64)) for key in (0, 1))
    for a, b in ((one, two), (one, np.arange(10**4)), (one[1:], one[:-1])):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.04


def test_batches_hold_every_row_once_an_epoch_with_fresh_masks(job_for, shards):
    electra, corpus, job = prepared(job_for, shards)
    stored, n = sorted(samples.rows(shards).tolist()), corpus.train.rows
    first, second = batch_of(electra, corpus, corpus.train, range(2 * n), 2 * n, job).split(n)
    assert sorted(first.ids.tolist()) == sorted(second.ids.tolist()) == stored
    assert not torch.equal(first.ids, second.ids) and sorted(first.masked_ids.tolist()) != sorted(
        second.masked_ids.tolist()
    )
    for ids, segments in zip(first.ids.tolist(), first.segments.tolist(), strict=True):
        assert segments == [int(i > ids.index(3) and token != 0) for i, token in enumerate(ids)]


def test_whole_word_batches_follow_the_shards_words(job_for, shards):
    electra, corpus, job = prepared(job_for, shards, "--whole_word_mask", "--replace_prob", 1)
    batch = batch_of(electra, corpus, corpus.train, range(100), 101, job)
    inner = torch.tensor([corpus.tokenizer.id_to_token(i).startswith("##") for i in range(400)])[batch.ids]
    inner &= batch.ids.roll(1, 1) > 4
    masked = batch.masked_ids == corpus.special.mask
    assert (masked & inner).any() and (masked == masked.roll(1, 1))[inner].all()


def test_rows_without_a_candidate_give_a_finite_loss(job_for, shards):
    electra, corpus, job = prepared(job_for, shards)
    batch = batch_of(electra, corpus, corpus.train, range(0), 2, job)
    loss = electra(batch, electra.totals(batch))[0]
    assert loss == 0 and not any(x.any() for x in torch.autograd.grad(loss, list(electra.parameters())))


def test_held_out_metrics_match_a_direct_count(job_for, shards, pretrained):
    electra, corpus, job = prepared(job_for, shards)
    electra.load_state_dict(last_state(pretrained)["model"])
    electra.discriminator.rtd_out.bias.data += 0.1
    metrics = pretrain_electra.evaluate(electra, corpus, job, 3)
    assert electra.training
    batch = batch_of(electra, corpus, corpus.valid, range(corpus.valid.rows), corpus.valid.rows, job)
    calls, corrupted = electra.eval()(batch, torch.ones(2))[1:]
    calls, replaced = calls[batch.real], (corrupted != batch.ids)[batch.real]
    rate = float(replaced.double().mean())
    assert metrics["disc_auc"] == pytest.approx(
        float((calls[replaced, None] > calls[~replaced]).double().mean()), abs=5e-3
    )
    assert metrics["disc_constant_loss"] == pytest.approx(-rate * math.log(rate) - (1 - rate) * math.log(1 - rate))
    assert metrics["disc_recall"] == pytest.approx(float((calls[replaced] > 0).double().mean()))
    assert metrics["disc_precision"] == pytest.approx(float(replaced[calls > 0].double().mean().nan_to_num()))


def test_the_run_folder(pretrained):
    log, [held_out] = records(pretrained), records(pretrained, "valid")
    both = {"step", "split", "loss", "gen_loss", "disc_loss", "disc_constant_loss", "gen_accuracy", "replaced_rate"}
    both |= {"disc_precision", "disc_recall"}
    assert held_out.keys() == both | {"disc_auc"} and log[0].keys() == both | {
        "lr",
        "grad_norm",
        "tokens_per_s",
        "tflops",
        "tokens",
        "elapsed",
    }
    assert [record["step"] for record in log] == list(range(1, 9)) and log[-1]["loss"] < log[0]["loss"]
    assert log[0]["loss"] == pytest.approx(math.log(400) + 50 * math.log(2), abs=3)
    assert [file.name for file in checkpoints(pretrained)] == ["checkpoint-0000004.pt", "checkpoint-0000008.pt"]
    assert (pretrained / "FINISHED").exists()


def test_evaluation_alone_repeats_the_figures_on_any_ranks(shards, pretrained):
    before = snapshot(pretrained)
    output = run(
        "pretrain_electra", "--data", shards, "--output_dir", pretrained, "--do_eval", "--batch_size", 3, ranks=2
    )
    assert json.loads(output.splitlines()[-1]) == pytest.approx(records(pretrained, "valid")[0], abs=1e-4)
    assert snapshot(pretrained) == before


def test_several_folders_of_shards(tmp_path, corpus, shards):
    for length in (32, 16):
        run(
            "prepare_data",
            "--input",
            corpus,
            "--output",
            tmp_path / str(length),
            "--tokenizer",
            shards,
            "--max_seq_len",
            length,
        )
    args = pretrain_electra.read_settings(["--data", str(shards), str(tmp_path / "32"), "--output_dir", "-"])
    train = pretrain_electra.Corpus(args).train
    assert np.array_equal(
        train.read(np.arange(train.rows)), np.concatenate([samples.rows(shards), samples.rows(tmp_path / "32")])
    )
    assert "row length" in refuse(*samples.pretraining(f"{shards},{tmp_path / '16'}", tmp_path / "run"))


def test_masked_lm_logs_the_generator_only_and_fine_tunes(tmp_path, shards, squad):
    flags = ["--objective", "mlm", "--whole_word_mask", "--lr", 0.01]
    output = run(*samples.pretraining(shards, tmp_path / "run"), *flags, ranks=2)
    log = records(tmp_path / "run")
    assert log[-1]["loss"] == pytest.approx(log[-1]["gen_loss"]) and log[-1]["loss"] < log[0]["loss"]
    run("extract_backbone", tmp_path / "run", "--output", tmp_path / "mlm")
    written = output + (tmp_path / "run/metrics.jsonl").read_text() + (tmp_path / "mlm/README.md").read_text()
    assert "disc" not in written and "replaced" not in written
    config = json.loads((tmp_path / "mlm/config.json").read_text())
    assert config["architectures"] == ["ElectraForMaskedLM"] and config["hidden_size"] == 32
    assert "no discriminator" in refuse(
        "extract_backbone", tmp_path / "run", "--output", tmp_path / "d", "--part", "discriminator"
    )
    assert '"total": 24' in run(*samples.finetuning(tmp_path / "run", squad, tmp_path / "qa", steps=1))


def test_positions_grow_to_fit_long_rows(tmp_path, corpus, shards, pretrained):
    run(
        "prepare_data", "--input", corpus, "--output", tmp_path / "long", "--tokenizer", shards, "--max_seq_length", 600
    )
    flags = [
        "--data",
        tmp_path / "long",
        "--output_dir",
        tmp_path / "run",
        "--num_train_steps",
        1,
        "--global_batch_size",
        1,
    ]
    assert "positions 512 to 599 are new" in run("pretrain_electra", *flags, "--init_discriminator", pretrained)
    name = "discriminator.encoder.embeddings.position.weight"
    grown = last_state(tmp_path / "run")["model"][name]
    assert len(grown) == 600 and torch.equal(grown[:512], last_state(pretrained)["model"][name])


def test_a_warm_start_begins_at_step_0_and_then_resumes(tmp_path, corpus, shards, pretrained):
    for part in ("discriminator", "generator"):
        run("extract_backbone", pretrained, "--output", tmp_path / part, "--part", part)
    flags = [
        "--output_dir",
        tmp_path / "run",
        "--init_discriminator",
        tmp_path / "discriminator",
        "--model_name",
        "base",
    ]
    flags += ["--init_generator", tmp_path / "generator", "--num_train_steps", 3, "--global_batch_size", 4]
    output = run("pretrain_electra", "--data", shards, *flags, prelude=samples.signal_at_step(1))
    assert "new weights: none" in output
    state, start = last_state(tmp_path / "run"), last_state(pretrained)
    assert state["step"] == 1 and state["configs"] == start["configs"]
    torch.testing.assert_close(state["model"], start["model"], atol=0, rtol=0)  # the first step's rate is 0
    moments = state["optimizer"]["generator.lm_bias"]  # after one step from zero, m = 0.1 g and v = 0.001 g^2
    torch.testing.assert_close(moments["exp_avg"] ** 2 / 10, moments["exp_avg_sq"], rtol=1e-3, atol=0)
    run("prepare_data", "--input", corpus, "--output", tmp_path / "other", "--vocab_size", 399)
    assert "another vocabulary" in refuse(
        "pretrain_electra", "--data", tmp_path / "other", *flags, "--output_dir", tmp_path / "new"
    )
    shutil.rmtree(tmp_path / "discriminator")  # the checkpoint needs no other file
    assert "resuming from step 1" in run("pretrain_electra", "--data", shards, *flags)


def test_a_stuck_discriminator_gets_a_calm_warning(tmp_path, shards):
    output = run(*samples.pretraining(shards, tmp_path, steps=60), "--disc_weight", 0, "--log_interval", 10)
    [warning] = [line for line in output.splitlines() if line.startswith("warning")]
    assert all(words in warning for words in ("step 50", "normal", "lower --lr", "--generator_units_scale"))


@pytest.mark.parametrize("step, warned", [(100, False), (200, True)])
def test_a_mean_over_the_untrained_first_steps_is_not_judged(capsys, step, warned):
    args = pretrain_electra.read_settings(["--data", "-", "--output_dir", "-", "--warmup_steps", "20"])
    pretrain_electra._warn_if_stuck({"disc_loss": 0.38, "disc_constant_loss": 0.34}, step, args)
    assert ("constant guess" in capsys.readouterr().out) == warned


def test_a_discriminator_that_learns_gets_none(capsys):
    pretrain_electra._warn_if_stuck(
        {"disc_loss": 0.35, "disc_constant_loss": 0.4},
        200,
        pretrain_electra.read_settings(["--data", "-", "--output_dir", "-", "--warmup_steps", "100"]),
    )
    assert not capsys.readouterr().out


def test_3000_shards_under_a_limit_of_1024_files(tmp_path, shards):
    folder, manifest = shutil.copytree(shards, tmp_path / "many"), samples.manifest(shards)
    manifest["train"] = [manifest["train"][0] | {"file": f"train-{i:05d}.npy"} for i in range(3000)]
    for shard in manifest["train"][1:]:
        (folder / shard["file"]).hardlink_to(folder / "train-00000.npy")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    run(*samples.pretraining(folder, tmp_path / "run", batch=256), prelude=limit)
    assert len(records(tmp_path / "run")) == 8


def test_a_low_soft_limit_does_not_make_shards_open_again(shards):
    manifest, limits = samples.manifest(shards), resource.getrlimit(resource.RLIMIT_NOFILE)
    manifest["train"] *= 100
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        train = pretrain_electra.Shards({shards: manifest}, "train", 400)
        pretrain_electra._mapper.cache_clear()
        train.read(np.tile(np.arange(100) * manifest["train"][0]["rows"], 3))
        assert pretrain_electra._mapper().cache_info().maxsize > 256
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("harm", ["truncated", "swapped", "missing"])
def test_a_bad_shard_is_named(tmp_path, shards, harm):
    shard = shutil.copytree(shards, tmp_path / "shards") / "train-00000.npy"
    if harm == "swapped":
        np.save(shard, np.load(shard)[::-1])
    else:
        shard.write_bytes(shard.read_bytes()[:-64]) if harm == "truncated" else shard.unlink()
    assert "train-00000.npy" in refuse(*samples.pretraining(shard.parent, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_cut_word_starts_are_named_before_training(tmp_path, shards):
    words = shutil.copytree(shards, tmp_path / "shards") / "valid-00000.words.npy"
    words.write_bytes(words.read_bytes()[:-8])
    assert words.name in refuse(*samples.pretraining(words.parent, tmp_path / "run"), "--whole_word_mask")
    assert not (tmp_path / "run").exists()


def test_a_shard_cut_while_it_is_mapped_is_named(tmp_path, shards):
    folder = shutil.copytree(shards, tmp_path / "shards")
    train = pretrain_electra.Shards({folder: samples.manifest(folder)}, "train", 400)
    train.read(np.arange(3))
    (folder / "train-00000.npy").write_bytes(b"")
    with pytest.raises(model.UserError, match="train-00000.npy is damaged, cut short"):
        train.read(np.arange(3))


@pytest.mark.parametrize(
    "flags, rows",
    [
        ("--batch_size 96", 64),
        ("--batch_size 50", 43),
        ("--batch_size 500", 128),
        ("--num_accumulated 4", 32),
        ("--num_accumulated 4 --batch_size 16", 16),
    ],
)
def test_passes_are_equal_so_that_few_rows_are_filler(job_for, flags, rows):
    job = job_for(pretrain_electra.read_settings(f"--data - --output_dir - {flags}".split()))
    assert job.micro_batch(128, model.PRESETS["small"].config, 128) == rows


@pytest.mark.parametrize("objective", ["electra", "mlm"])
def test_a_finished_runs_advice_can_be_followed(tmp_path, shards, objective):
    command = [*samples.pretraining(shards, tmp_path / "one", steps=1), "--objective", objective]
    run(*command)
    advised = run(*command).split()[-2:]
    flags = ["--data", shards, "--output_dir", tmp_path / "two", "--model_name", "tiny", "--num_train_steps", 1]
    assert f"generator: from {tmp_path / 'one'}" in run("pretrain_electra", *flags, *advised)
