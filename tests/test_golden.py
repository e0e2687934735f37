"""The code that trains, against numbers from Google's TensorFlow code."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import records, train_here

import finetune_squad
import model
import pretrain_electra

GOLDEN = Path(__file__).parent / "golden"


def load(name):
    arrays = {key: torch.from_numpy(value) for key, value in np.load(GOLDEN / f"{name}.npz").items()}
    arrays = {key: value if value.is_floating_point() else value.long() for key, value in arrays.items()}
    return arrays, json.loads((GOLDEN / f"{name}.json").read_text())


def config_of(settings):
    return model.Config(
        **{field.name: settings[field.name] for field in fields(model.Config) if field.name in settings}
    )


def weights(arrays, prefix, config):
    return model.from_transformers(
        {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}, config
    )


def close(actual, stored):
    torch.testing.assert_close(actual, stored, atol=5e-5, rtol=1e-5)


def use_kernels(network, fused):
    if fused:
        pytest.importorskip("triton")
        model.use_attention(network, model.fused_attention)


@pytest.mark.parametrize("micro, fused", [(4, False), (1, False), (4, True)])
def test_five_pretraining_steps(job_for, monkeypatch, tmp_path, shards, micro, fused):
    gold, settings = load("pretrain")
    args = pretrain_electra.read_settings(["--data", str(shards), "--output_dir", "-", "--dtype", "float32"])
    configs = {part: config_of(settings[part]) for part in ("discriminator", "generator")}
    assert configs["discriminator"].generator(0.25) == configs["generator"]
    electra = pretrain_electra.Electra(configs, args)
    for part, config in configs.items():
        electra.get_submodule(part).load_state_dict(weights(gold, f"{part}/", config))

    use_kernels(electra, fused)
    head = electra.loss_and_sample = model.fused_loss_and_sample if fused else model.loss_and_sample

    # The reference fixes its samples. Ours come from the real sampler, given the middle of each one's interval.
    probs = gold["gen_logits"].softmax(-1)
    uniforms = (probs.cumsum(-1) - probs / 2).gather(-1, gold["sampled_ids"][..., None])[..., 0]
    ids, real, used = gold["input_ids"], gold["attention_mask"].bool(), gold["masked_weights"].bool()
    batch = pretrain_electra.Batch(
        ids, gold["token_type_ids"], real, gold["masked_input_ids"], gold["masked_positions"], used, uniforms
    )
    logits = electra.generator(batch.masked_ids, batch.segments, real, batch.positions)
    close(logits[..., :64], gold["gen_logits"])
    loss, calls, corrupted = electra(batch, torch.stack([used.sum(), real.sum()]))
    compared = real | (not fused)  # the kernels do no work on padding
    close(calls[compared], gold["disc_logits"][compared])
    close(loss, gold["total_loss"])
    assert torch.equal((corrupted != batch.ids).long(), gold["disc_labels"])
    job = job_for(args)
    metrics = job.means(electra.metrics)
    close(torch.tensor(metrics["gen_loss"]), gold["mlm_loss"])
    close(torch.tensor(metrics["disc_loss"]), gold["disc_loss"])

    def fixed_samples(logits, targets, samples, *options):
        losses, _, correct = head(logits, targets, torch.zeros_like(uniforms[: len(logits)]), *options)
        return losses, samples, correct

    # The trainer's own loop, on the reference's one batch. The samples' intervals move with the weights.
    batch = batch._replace(uniforms=gold["sampled_ids"])
    electra.loss_and_sample, electra.mask = fixed_samples, lambda *_: batch
    monkeypatch.setattr(pretrain_electra, "_choose_kernels", lambda *_: None)
    monkeypatch.setattr(pretrain_electra, "_spot_check", lambda *_: None)
    monkeypatch.setattr(job, "should_stop", iter([False] * 5 + [True]).__next__)
    schedule = {"lr": 0.01, "warmup_steps": 2, "batch_size": micro, "global_batch_size": 4}
    with pytest.raises(model.Stopped):
        train_here(electra, pretrain_electra.Corpus(args), job, tmp_path, 10, **schedule)
    for step, line in zip(range(5), records(tmp_path), strict=True):
        assert line["lr"] == pytest.approx(float(gold["step_lr"][step]), rel=1e-6, abs=0)
        close(torch.tensor(line["grad_norm"]), gold["step_grad_norm"][step])
        close(torch.tensor(line["loss"]), gold["step_total_loss"][step])
    close(torch.tensor(records(tmp_path)[0]["grad_norm"]), gold["grad_norm"])
    for part, config in configs.items():
        after = weights(gold, f"after/{part}/", config)
        torch.testing.assert_close(dict(electra.get_submodule(part).state_dict()), after, atol=5e-5, rtol=0)


@pytest.fixture
def reader():
    gold, settings = load("squad")
    config = config_of(settings["discriminator"])
    reader = finetune_squad.Reader(config, "paper")
    reader.load_state_dict(weights(gold, "discriminator/", config) | model.from_transformers(gold, config))
    return reader, gold, settings


@pytest.mark.parametrize("fused", [False, True])
def test_squad_logits_loss_and_beams(reader, fused):
    reader, gold, _ = reader
    use_kernels(reader, fused)
    names = ("input_ids", "token_type_ids", "attention_mask", "start_positions", "end_positions")
    batch = finetune_squad.Batch(*(gold[name] for name in names))._replace(real=gold["attention_mask"].bool())
    x, start_logits, penalty = reader._encode(batch)
    compared = batch.real | (not fused)
    close(start_logits[compared], gold["start_logits"][compared])
    close((reader.head.end_logits(x, batch.starts[:, None])[:, 0] + penalty)[compared], gold["end_logits"][compared])
    close(reader(batch), gold["per_example_loss"])
    close(reader(batch).sum(), gold["total_loss"])
    names = ("start_top_index", "start_top_log_probs", "end_top_index", "end_top_log_probs", "answerable_logit")
    for actual, name in zip(reader.beams(batch, 5, 5)[:5], names, strict=True):
        close(actual, gold[name])


def test_squad_rate_multipliers(reader):
    reader, _, settings = reader
    optimizer = model.layerwise_optimizer(reader, finetune_squad.Settings(), 0.8)
    of_parameter = {id(p): group["multiplier"] for group in optimizer.adam.param_groups for p in group["params"]}
    filled = {name: torch.full((3,), of_parameter[id(p)], dtype=float) for name, p in reader.named_parameters()}
    actual = {name: float(x[0]) for name, x in model.to_transformers(filled, reader.encoder.config).items()}
    stored = {name.removeprefix("discriminator/"): x for name, x in settings["lr_multipliers"].items()}
    assert actual == pytest.approx(stored, rel=1e-6, abs=0)
