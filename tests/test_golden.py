"""The code that trains, against numbers from Google's TensorFlow code."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

import finetune_squad
import model
import pretrain_electra

GOLDEN = Path(__file__).parent / "golden"


def load(name):
    arrays = {key: torch.from_numpy(value) for key, value in np.load(GOLDEN / f"{name}.npz").items()}
    arrays = {key: value if value.is_floating_point() else value.long() for key, value in arrays.items()}
    return arrays, json.loads((GOLDEN / f"{name}.json").read_text())


def config_of(settings):
    return model.Config(**{field.name: settings[field.name] for field in fields(model.Config)})


def weights(arrays, prefix, config):
    return model.from_transformers(
        {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}, config
    )


def close(actual, stored):
    torch.testing.assert_close(actual, stored, atol=5e-5, rtol=1e-5)


def use_kernels(network, fused):
    if fused:
        pytest.importorskip("triton")
    for module in network.modules():
        if isinstance(module, model.Encoder):
            module.fused = fused


@pytest.mark.parametrize("micro, fused", [(4, False), (1, False), (4, True)])
def test_five_pretraining_steps(job_for, monkeypatch, micro, fused):
    gold, settings = load("pretrain")
    args = pretrain_electra.parse_args(["--data", "-", "--output_dir", "-"])
    configs = {part: config_of(settings[part]) for part in ("discriminator", "generator")}
    assert configs["discriminator"].generator(0.25) == configs["generator"]
    electra = pretrain_electra.Electra(configs, args)
    for part, config in configs.items():
        electra.get_submodule(part).load_state_dict(weights(gold, f"{part}/", config))

    use_kernels(electra, fused)

    # The reference fixes its samples. Ours come from the real sampler, given the middle of each one's interval.
    probs = gold["gen_logits"].softmax(-1)
    uniforms = (probs.cumsum(-1) - probs / 2).gather(-1, gold["sampled_ids"][..., None])[..., 0]
    ids, real, used = gold["input_ids"], gold["attention_mask"].bool(), gold["masked_weights"].bool()
    batch = pretrain_electra.Batch(
        ids, gold["token_type_ids"], real, gold["masked_input_ids"], gold["masked_positions"], used, uniforms
    )
    logits = electra.generator(batch.masked_ids, batch.segments, real, batch.positions)
    close(logits[..., :64], gold["gen_logits"])
    loss, sums, calls, corrupted = electra(batch, torch.stack([used.sum(), real.sum()]))
    compared = real | (not fused)  # the kernels do no work on padding
    close(calls[compared], gold["disc_logits"][compared])
    close(loss, gold["total_loss"])
    assert torch.equal((corrupted != batch.ids).long(), gold["disc_labels"])
    job = job_for(args)
    metrics = pretrain_electra.summarise(sums, electra)
    close(torch.tensor(metrics["gen_loss"]), gold["mlm_loss"])
    close(torch.tensor(metrics["disc_loss"]), gold["disc_loss"])

    head = "fused_loss_and_sample" if fused else "loss_and_sample"

    def fixed_samples(logits, targets, samples, *options):
        losses, _, correct = getattr(model, head)(logits, targets, torch.zeros_like(uniforms[: len(logits)]), *options)
        return losses, samples, correct

    monkeypatch.setattr(pretrain_electra, head, fixed_samples)  # the intervals move with the weights
    batch = batch._replace(uniforms=gold["sampled_ids"])
    ddp, optimizer = job.distribute(electra, None), model.Optimizer(electra, args)
    for step in range(5):
        lr = model.learning_rate(step, 0.01, 2, 10)
        assert lr == pytest.approx(float(gold["step_lr"][step]), rel=1e-6, abs=0)
        sums, norm = pretrain_electra.train_step(ddp, optimizer, batch, micro, lr, job)
        close(norm, gold["step_grad_norm"][step])
        close(torch.tensor(pretrain_electra.summarise(sums, electra)["loss"]), gold["step_total_loss"][step])
        if step == 0:
            close(norm, gold["grad_norm"])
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
    for actual, name in zip(reader.beams(batch, 5, 5), names, strict=True):
        close(actual, gold[name])


def test_squad_rate_multipliers(reader):
    reader, _, settings = reader
    args = finetune_squad.parse_args(["--train_file", "-", "--output_dir", "-", "--layerwise_decay", "0.8"])
    optimizer = finetune_squad.make_optimizer(reader, args, scale_loss=False)
    of_parameter = {id(p): group["multiplier"] for group in optimizer.adam.param_groups for p in group["params"]}
    filled = {name: torch.full((3,), of_parameter[id(p)], dtype=float) for name, p in reader.named_parameters()}
    actual = {name: float(x[0]) for name, x in model.to_transformers(filled, reader.encoder.config).items()}
    stored = {name.removeprefix("discriminator/"): x for name, x in settings["lr_multipliers"].items()}
    assert actual == pytest.approx(stored, rel=1e-6, abs=0)
