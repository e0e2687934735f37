"""The FLOPs, the speed and the MFU that a run logs."""

import re
from dataclasses import replace

import pytest
import samples
import torch
from harness import batch_of, last_state, prepared, run
from torch.utils.flop_counter import FlopCounterMode

import model
import pretrain_electra


def by_formula(config, length):
    """6 for each weight or score, per token, as the literature counts an encoder."""
    hidden, total = config.hidden_size, 0
    for depth in range(config.num_hidden_layers):
        is_local = config.modern and depth % config.global_attn_every_n_layers
        keys = min(length, config.local_attention + 1) if is_local else length
        total += 4 * hidden**2 + (3 if config.modern else 2) * hidden * config.intermediate_size + 2 * keys * hidden
    return 6 * length * (total + (config.embedding_size != hidden) * config.embedding_size * hidden)


@pytest.mark.parametrize("flags", [[], ["--objective", "mlm"]])
def test_the_count_is_torchs_own_of_a_forward_and_a_backward_pass(job_for, shards, flags):
    electra, corpus, job = prepared(job_for, shards, *flags)
    with FlopCounterMode(display=False) as counter:
        electra(batch_of(electra, corpus, corpus.train, range(4), 4, job), torch.ones(2))[0].backward()
    assert 4 * 32 * pretrain_electra.flops_per_token(electra, corpus) == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize(
    "config",
    [
        replace(model.PRESETS["small"].config, num_hidden_layers=2, vocab_size=99),
        model.Config(2, 32, 2, 64, 32, 99, type_vocab_size=1, architecture="roberta"),
        model.ModernConfig(4, 32, 2, 48, 32, 99),
    ],
)
def test_one_short_row_gives_an_encoders_cost_at_every_length(config):
    encoder = model.Encoder(config)
    state = torch.get_rng_state()
    flops = model.encoder_flops(encoder)
    assert [flops.of_row(n) for n in (7, 128, 4096)] == pytest.approx([by_formula(config, n) for n in (7, 128, 4096)])
    assert torch.equal(state, torch.get_rng_state()) and encoder.layers[0].attend is model.attention


def test_a_long_row_is_counted_without_all_of_its_scores():
    encoder = model.Encoder(model.Config(1, 8, 1, 8, 8, 99, max_position_embeddings=50_000))
    ids = torch.zeros(1, 50_000, dtype=torch.long)
    flops = model.count_flops(encoder, lambda: encoder(ids, ids, ids == 0), 50_000)
    assert flops.of_row(50_000) == pytest.approx(by_formula(encoder.config, 50_000))


def test_smalls_count_is_within_two_percent_of_the_usual_formula():
    config = model.PRESETS["small"].config
    configs = {"discriminator": config, "generator": config.generator(1 / 4)}
    args = pretrain_electra.read_settings(["--data", "-", "--output_dir", "-"])
    electra = pretrain_electra.Electra(configs, args)
    row = electra.mask(model.SpecialIds(0, 1, 2, 3), torch.full((1, 128), 9), torch.rand(1, 3, 128))
    counted = model.count_flops(electra, lambda: electra(row, electra.totals(row)), 128).of_row(128)
    heads = 6 * 128 * (0.15 * 128 * (64 + 30522) + 256**2)
    assert counted == pytest.approx(sum(by_formula(x, 128) for x in configs.values()) + heads, rel=0.02)


TWICE = "import model; once = model.Layer.forward; model.Layer.forward = lambda s, x, b: once(s, once(s, x, b), b)"


def test_an_edit_shows_in_the_checkpoint_the_log_and_the_dry_run(tmp_path, shards, pretrained):
    plain = last_state(pretrained)
    configs = model.configs_in(plain, pretrained).values()
    layers = sum(by_formula(replace(config, embedding_size=config.hidden_size), 32) for config in configs) / 32
    expected = plain["info"]["flops_per_token"] + layers

    run(*samples.pretraining(shards, tmp_path / "run", steps=1), prelude=TWICE)
    assert last_state(tmp_path / "run")["info"]["flops_per_token"] == pytest.approx(expected)
    line = model.read_log(tmp_path / "run")[0]
    assert 1e12 * line["tflops"] / line["tokens_per_s"] == pytest.approx(expected)
    output = run(*samples.pretraining(shards, tmp_path / "dry", steps=100), "--dry_run", prelude=TWICE)
    tokens, flops = re.search(r"the run: ([\d,]+) tokens, .* (\S+) FLOPs", output).groups()
    assert float(flops) / int(tokens.replace(",", "")) == pytest.approx(expected, rel=0.01)


def test_mfu_is_given_only_for_a_known_card(job_for, shards, monkeypatch):
    job = prepared(job_for, shards, "--dtype", "bfloat16")[2]
    job.cuda = True
    for card, known in (("NVIDIA H100 80GB HBM3", {"mfu": 0.5}), ("NVIDIA RTX A1000", {})):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda card=card: card)
        assert model.speed(989e12, 2, job) == {"tflops": 494.5} | known


DAY = 86400
EVALUATIONS_TAKE_A_DAY = f"""
import time, model
clock, log, days = time.monotonic, model.Run.log, []
time.monotonic = lambda: clock() + {DAY} * len(days)

def log_a_day_later(run, step, split, *rest):
    if split == "valid":
        days.append(step)
    log(run, step, split, *rest)

model.Run.log = log_a_day_later
"""


def test_an_evaluation_before_the_first_step_counts_as_elapsed_but_not_against_the_speed(tmp_path, shards, pretrained):
    flags = ["--data", shards, "--init", pretrained, "--output_dir", tmp_path / "run", "--num_train_steps", 2]
    output = run("pretrain_electra", *flags, "--dtype", "float32", prelude=EVALUATIONS_TAKE_A_DAY)
    evaluation, first_step = model.read_log(tmp_path / "run")[:2]
    assert (evaluation["step"], evaluation["split"]) == (0, "valid")
    assert first_step["elapsed"] >= DAY
    assert first_step["tokens"] / first_step["tokens_per_s"] < DAY
    assert re.search(r"left (\S+)", output)[1].count(":") == 1  # minutes and seconds, with no hours
