"""Each kernel against a naive version, forward and backward."""

import functools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import model
import pretrain_electra

SPECIAL = model.SpecialIds(pad=2, cls=0, sep=1, mask=3)
faster = functools.partial(model.faster_attention, ("torch", "blocks"))


def naive_attention(qkv, real, heads, keep=None, window=0):
    places, outputs = torch.arange(qkv.shape[1], device=qkv.device), []
    hidden = ~real[:, None] | (((places[:, None] - places).abs() > (window or math.inf)) & real[..., None])
    for head, (q, k, v) in enumerate(zip(*(x.chunk(heads, -1) for x in qkv.double().chunk(3, -1)), strict=True)):
        probs = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf).softmax(-1)
        outputs.append((probs if keep is None else probs * keep[:, head]) @ v)
    return torch.cat(outputs, -1)


def assert_same_with_gradients(actual, expected, inputs, atol=1e-5):
    torch.testing.assert_close(actual.double(), expected, atol=atol, rtol=atol)
    direction = torch.randn_like(expected)
    gradients = (torch.autograd.grad((out * direction).sum(), inputs) for out in (actual, expected))
    torch.testing.assert_close(*gradients, atol=atol, rtol=atol)


@given(st.integers(1, 150), st.integers(1, 40), st.floats(0.1, 1))
def test_every_form_keeps_to_the_window(length, window, share):
    qkv = torch.randn(2, length, 3 * 8, requires_grad=True)
    real = torch.arange(length) < torch.tensor([[length], [math.ceil(share * length)]])
    for form in (model.attention, model.attention_in_windows, model.torch_attention, model.attention_in_blocks):
        actual = form(qkv, model.padding_bias(real), 2, 0.0, window)
        assert_same_with_gradients(actual[real], naive_attention(qkv, real, 2, window=window)[real], qkv)


def test_a_local_layer_is_linear_in_the_length():
    def cost(length):
        qkv, saved = torch.randn(1, length, 3 * 16, requires_grad=True), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
        with hooks, FlopCounterMode(display=False) as counter:
            model.faster_attention(("torch", "windows"), qkv, torch.zeros(1, 1, 1, length), 2, 0.1, 64).sum().backward()
        return counter.get_total_flops(), sum(saved)

    assert cost(4096) == pytest.approx([8 * x for x in cost(512)], rel=0.02) and all(cost(512))


@pytest.mark.parametrize("p, block", [(0, 20), (0.3, 20), (0.3, 6)], ids=["fused", "dropout", "blocks"])
def test_attention(monkeypatch, p, block):
    monkeypatch.setattr(model, "_ATTENTION_SCORES", 2 * 20 * block)
    qkv = torch.randn(3, 20, 3 * 16, requires_grad=True)
    real = torch.arange(20) < torch.tensor([[20], [11], [1]])
    torch.manual_seed(1)
    keep = torch.cat([model.dropout(ones, p) for ones in torch.ones(3, 2, 20, 20).split(block, 2)], 2)
    torch.manual_seed(1)
    actual = faster(qkv, model.padding_bias(real), 2, p)
    assert_same_with_gradients(actual, naive_attention(qkv, real, 2, keep), qkv)


@pytest.mark.parametrize("size", [8, 26])
def test_torchs_gpu_attention_gets_only_what_it_fuses_and_gets_right(monkeypatch, size):
    calls, real_attention = [], F.scaled_dot_product_attention
    monkeypatch.setattr(model, "_GPU_SCORES", 3 * 2 * 20 * 7)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: calls.append(a[0].shape) or real_attention(*a, **k)
    )
    qkv, real = torch.randn(3, 20, 3 * 2 * size, requires_grad=True), torch.arange(20) < torch.tensor([[20], [11], [1]])
    actual = model.torch_attention(qkv, model.padding_bias(real), 2, 0.0)
    assert_same_with_gradients(actual, naive_attention(qkv, real, 2), qkv)
    assert [shape[2:] for shape in calls] == [(queries, {8: 8, 26: 32}[size]) for queries in (7, 7, 6)]


@pytest.mark.parametrize(
    "rows, inputs, outputs", [(300, 64, 256), (300, 256, 64), (5, 3, 1), (2**16, 64, 1), (0, 8, 8)]
)
def test_a_jobs_matrix_products_are_right(job_for, rows, inputs, outputs):
    job_for(pretrain_electra.read_settings(["--data", "-", "--output_dir", "-"]))  # which may hand them to oneDNN
    x, layer = torch.randn(rows, 2 * inputs, requires_grad=True), torch.nn.Linear(inputs, outputs)
    for part in (x[:, :inputs].clone(), x[:, ::2]):
        expected = part.double() @ layer.weight.double().T + layer.bias
        assert_same_with_gradients(layer(part), expected, [part, *layer.parameters()], atol=2e-3)


def test_attention_with_dropout_keeps_memory_linear_in_length(monkeypatch):
    monkeypatch.setattr(model, "_ATTENTION_SCORES", 2**14)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        faster(torch.randn(1, 512, 48, requires_grad=True), torch.zeros(1, 1, 1, 512), 2, 0.1)
    assert 0 < sum(saved) <= 512 * 48 + 512  # its two inputs, and no score


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_heap_does_not_grow_with_the_blocks_of_attention():
    code = """import re, torch, model, pretrain_electra
model.Job(pretrain_electra.read_settings("--data - --output_dir - --gpus -1".split()))  # which tunes the allocator
model._ATTENTION_SCORES = 2**20
for length in (2048, 8192):
    qkv = torch.randn(1, length, 24, requires_grad=True)
    model.attention_in_blocks(qkv, torch.zeros(1, 1, 1, length), 1, 0.1).sum().backward()
    print(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split())
    assert 1024 * (after - before) < 4 * 8192**2 / 3  # a third of what the scores would take


def test_attention_in_blocks_under_autocast_and_compile(monkeypatch):
    monkeypatch.setattr(model, "_ATTENTION_SCORES", 2 * 20 * 6)
    qkv, bias, results = torch.randn(3, 20, 3 * 16, requires_grad=True), torch.zeros(3, 1, 1, 20), []
    for attention, low in ((faster, False), (torch.compile(faster, backend="eager"), True)):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=low):
            results.append(attention(qkv.bfloat16() if low else qkv, bias, 2, 0.3))
    assert_same_with_gradients(results[1], results[0].double(), qkv, atol=0.1)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5])
def test_dropout_rate_scale_and_gradient(p):
    x = torch.randn(1000, 1000, requires_grad=True)
    out = model.dropout(x, p)
    kept = out != 0
    assert abs(1 - kept.double().mean() - p) < 4 * math.sqrt(p * (1 - p) / x.numel())
    assert_same_with_gradients(out, x.double() * kept / (1 - p), x)


def test_dropout_masks_are_independent():
    one, other = ((model.dropout(torch.ones(1024, 1024), 0.1) == 0).double().sub(0.1).div(0.3) for _ in range(2))
    rectangles = one * one.roll(1, 0) * one.roll(1, 1) * one.roll((1, 1), (0, 1))  # where a product would show
    for product in (one * other, one * one.roll(1, 0), one * one.roll(1, 1), rectangles):
        assert abs(product.mean()) < 4 / 1024
    for mask in (one, one.T):
        assert mask.sum(1).std() == pytest.approx(32, rel=0.1)  # a row's count is binomial
        correlations = (mask @ mask.T / 1024).fill_diagonal_(0)
        assert correlations.std() == pytest.approx(1 / 32, rel=0.05) and correlations.abs().max() < 0.25


def row_of(tokens, length=128):
    ids = [SPECIAL.cls, *range(10, 8 + tokens), SPECIAL.sep]
    return torch.tensor(ids + [SPECIAL.pad] * (length - tokens))


@pytest.mark.parametrize("tokens, expected", [(13, 2), (126, 19), (3, 1), (2, 0)])
def test_masks_are_uniform_without_repeats_or_specials(tokens, expected):
    ids = row_of(tokens).repeat(1000, 1)
    masked, positions, used = model.mask_tokens(ids, torch.rand(1000, 2, 128), SPECIAL, 0.15, 0.85)
    chosen = torch.zeros_like(ids).scatter_add(1, positions, used.long())
    assert used.shape[1] == 19 and chosen.max() <= 1 and (chosen.sum(1) == expected).all()
    assert not chosen[ids < 10].any() and torch.equal(masked[chosen == 0], ids[chosen == 0])
    if expected:
        rate = expected / (tokens - 2)
        assert (chosen[:, 1 : tokens - 1].double().mean(0) - rate).abs().max() <= 4.5 * math.sqrt(
            rate * (1 - rate) / 1000
        )
        assert ((masked == ids) | (masked == SPECIAL.mask)).all()
        assert (masked != ids).sum() / chosen.sum() == pytest.approx(0.85, abs=0.04)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=60), st.sampled_from([0.15, 0.25, 0.9]), st.integers(0, 99))
def test_masking_matches_a_loop(ids, p, seed):
    noise = torch.rand(1, 2, len(ids), generator=torch.Generator().manual_seed(seed))
    masked, positions, used = model.mask_tokens(torch.tensor([ids]), noise, SPECIAL, p, 0.85)
    real = np.float32(sum(token != SPECIAL.pad for token in ids))
    count = max(1, min(int((p + 0.005) * len(ids)), round(float(real * np.float32(p)))))
    chosen = sorted((i for i, token in enumerate(ids) if token not in SPECIAL), key=lambda i: noise[0, 0, i])[:count]
    assert positions[used].tolist() == chosen
    assert masked[0].tolist() == [
        SPECIAL.mask if i in chosen and noise[0, 1, i] < 0.85 else t for i, t in enumerate(ids)
    ]


@given(st.lists(st.sampled_from([1, 1, 1, 2, 2, 3, 5]), min_size=40, max_size=60), st.integers(0, 99))
def test_whole_word_masks_split_no_word_and_keep_the_rate(sizes, seed):
    word = torch.tensor([0, *(i for i, size in enumerate(sizes, 1) for _ in range(size)), len(sizes) + 1])
    ids, starts = row_of(len(word), len(word)).repeat(100, 1), (word.diff(prepend=word[:1] - 1) != 0).repeat(100, 1)
    noise = torch.rand(100, 2, len(word), generator=torch.Generator().manual_seed(seed))
    masked, positions, used = model.mask_tokens(ids, noise, SPECIAL, 0.15, 0.85, starts)
    chosen = torch.zeros_like(starts).scatter(1, positions, used)
    for marks in (chosen, masked != ids):
        assert (marks == marks.roll(1, 1))[~starts].all()
    budget = model.mask_tokens(ids, noise, SPECIAL, 0.15, 0.85)[2].sum(1)
    assert not chosen[ids < 10].any() and (used.sum(1) <= budget).all()
    assert used.sum() >= (0.99 if sizes.count(1) >= 10 else 0.85) * budget.sum()


@pytest.mark.parametrize("temperature, disallow", [(1, False), (0.5, False), (1, True), (3, True)])
def test_generator_head(temperature, disallow):
    generator = model.Generator(model.Config(1, 16, 1, 32, 8, vocab_size=300)).eval()
    for parameter in generator.parameters():
        parameter.data.normal_(std=0.5)
    ids, positions, uniforms = torch.randint(300, (8, 40)), torch.rand(8, 40).argsort()[:, :25], torch.rand(8, 25)
    inputs = (ids, ids * 0, ids >= 0)
    targets = ids.gather(1, positions)
    losses, samples, correct = model.loss_and_sample(
        generator(*inputs, positions), targets, uniforms, temperature, disallow
    )

    states = generator.lm_norm(F.gelu(generator.lm_dense(generator.encoder(*inputs))))
    logits = states.double() @ generator.encoder.embeddings.word.weight.double().T + generator.lm_bias
    logits = logits[torch.arange(8)[:, None], positions]
    expected = F.cross_entropy(logits.mT, targets, reduction="none")
    assert_same_with_gradients(losses, expected, list(generator.parameters()), atol=2e-4)
    assert torch.equal(correct, logits.argmax(-1) == targets)
    scores = (logits / temperature).masked_fill(F.one_hot(targets, 300).bool() & disallow, -math.inf)
    assert torch.equal(samples, (scores.softmax(-1).cumsum(-1) <= uniforms[..., None]).sum(-1))


@pytest.mark.parametrize("uniform, expected", [(0.0, 130), (1 - 2**-24, 140)])
def test_the_sampler_never_picks_an_impossible_token(uniform, expected):
    logits = torch.full((50, 4, 384), -math.inf)
    logits[..., 130:141] = torch.randn(50, 4, 11)
    samples = model.loss_and_sample(logits, torch.full((50, 4), 135), torch.full((50, 4), uniform))[1]
    assert (samples == expected).all()
    assert not model.loss_and_sample(logits * math.nan, samples, torch.rand(50, 4))[1].any()


def test_initialisation():
    discriminator = model.Discriminator(model.PRESETS["small"].config)
    for name, weight in discriminator.state_dict().items():
        if "project.weight" in name or "rtd_out.weight" in name:
            assert 0.9 < weight.abs().max() / math.sqrt(6 / sum(weight.shape)) <= 1
        elif weight.ndim == 2:
            assert weight.abs().max() <= 0.04 + 1e-7 and weight.std() == pytest.approx(0.02 * 0.8796, rel=0.1)
        else:
            assert (weight == float(name.endswith("norm.weight"))).all()


def test_float16_loss_scale_halves_grows_and_is_saved():
    args, layer = pretrain_electra.read_settings(["--data", "-", "--output_dir", "-"]), torch.nn.Linear(2, 2)
    optimizer, before = model.Optimizer(layer, args, scale_loss=True), layer.weight.detach().clone()
    (layer.weight.sum() * math.inf).backward()
    optimizer.step(0.1)
    assert optimizer.loss_scale == 512 and torch.equal(layer.weight, before)
    optimizer.good_steps += 1999
    (layer.weight.sum() * optimizer.loss_scale).backward()
    assert optimizer.step(0.1) == 2 and optimizer.loss_scale == 1024
    optimizer.loss_scale /= 8
    resumed = model.Optimizer(layer, args, scale_loss=True)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.loss_scale == 128 and resumed.good_steps == 2000


def test_a_target_whose_probability_rounds_to_0_keeps_its_loss_and_gradient():
    logits = F.pad(torch.tensor([[[0.0, 200.0]]]), (0, 126), value=-torch.inf).requires_grad_()
    losses, samples, correct = model.loss_and_sample(logits, torch.tensor([[0]]), torch.tensor([[0.5]]))
    losses.sum().backward()
    assert (losses.item(), samples.item(), correct.item(), logits.grad[0, 0, :3].tolist()) == (
        200,
        1,
        False,
        [-1, 1, 0],
    )
