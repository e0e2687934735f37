"""The networks' first values, sizes and configs."""

import ast
import dataclasses
import math
import re
from dataclasses import asdict, replace
from typing import Literal

import families
import pytest
import torch
import transformers
from harness import ROOT

import model
import pretrain_electra


def test_initialisation():
    discriminator = model.Discriminator(model.PRESETS["small"].config)
    for name, weight in discriminator.state_dict().items():
        if "project.weight" in name or "rtd_out.weight" in name:
            assert 0.9 < weight.abs().max() / math.sqrt(6 / sum(weight.shape)) <= 1
        elif weight.ndim == 2:
            assert weight.abs().max() <= 0.04 + 1e-7 and weight.std() == pytest.approx(0.02 * 0.8796, rel=0.1)
        else:
            assert (weight == float(name.endswith("norm.weight"))).all()


@pytest.mark.parametrize("size, count", [("small", 13_549_057), ("base", 109_483_009), ("large", 335_142_913)])
def test_presets_have_transformers_parameter_counts(size, count):
    config = model.PRESETS[size].config
    with torch.device("meta"):
        ours, theirs = (
            model.Discriminator(config),
            transformers.ElectraForPreTraining(transformers.ElectraConfig(**asdict(config))),
        )
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters() == count


def test_the_generators_of_the_presets():
    shapes = [asdict(p.config.generator(p.generator_units_scale)) for p in list(model.PRESETS.values())[:4]]
    assert [list(shape.values())[:4] for shape in shapes] == [
        [2, 64, 1, 256],
        [12, 64, 1, 256],
        [12, 256, 4, 1024],
        [24, 256, 4, 1024],
    ]
    assert (
        pretrain_electra.read_settings(
            ["--data", "-", "--output_dir", "-", "--model-name=google_electra_large"]
        ).mask_prob
        == 0.25
    )


def test_a_new_modernbert_starts_as_transformers_does():
    config = replace(model.ModernConfig.like(model.PRESETS["small"].config), num_hidden_layers=2, vocab_size=500)
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
    shape = {name: getattr(config, name) for name in [*families._SHAPE, "vocab_size"]}
    theirs = transformers.ModernBertForTokenClassification(transformers.ModernBertConfig(**shape, **ids)).state_dict()
    for name, weight in model.to_transformers(model.Network(config).state_dict(), config).items():
        assert weight.square().mean().item() == pytest.approx(theirs[name].square().mean().item(), rel=0.1), name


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


@pytest.mark.parametrize("modern", [False, True])
def test_a_heads_norm_sums_its_gradient_over_many_rows_under_bfloat16(modern):
    config = model.Config(1, 16, 1, 32, 16, vocab_size=50)
    generator = model.Generator(model.ModernConfig.like(config) if modern else config)
    states = torch.randn(16).expand(4096, 16)  # a sum in bfloat16 would stop growing after some 256 equal terms
    with torch.autocast("cpu", torch.bfloat16):
        vectors = generator.transform(states)
    vectors.sum().backward()
    torch.testing.assert_close(generator.lm_norm.weight.grad, 4096 * vectors[0].detach().float(), rtol=0.02, atol=1)
