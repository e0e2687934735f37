"""Leaving the padding out of the layers' products changes no result, and bypasses no edit."""

import pytest
import samples
import torch
from harness import last_state, records, run
from hypothesis import given
from hypothesis import strategies as st

import finetune_squad as fs
import model

CONFIGS = {
    "electra": model.Config(2, 16, 2, 16, 8, 50, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
    "modernbert": model.ModernConfig(2, 16, 2, 16, 16, 50, local_attention=8),
}


def packed(config):
    encoder = model.with_fixed_weights(model.Encoder, config)
    fs.accept_packed(encoder)
    return encoder


def rows_of(lengths):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(50, real.shape)
    return ids, ids % 2, real


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=20), st.sampled_from(list(CONFIGS)), st.booleans(), st.booleans()
)
def test_states_and_gradients_are_the_plain_encoders(lengths, family, training, long_rows):
    encoder = packed(CONFIGS[family]).train(training)
    ids, segments, real = rows_of(lengths)
    plain, weights = encoder(ids, segments, real), list(encoder.parameters())
    model.require_same(fs.states(encoder, ids, segments, real, long_rows=long_rows)[real], plain[real], weights)
    model.require_same(fs.states(encoder, ids, segments, real, first_only=True), plain[:, :1], weights)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20), st.sampled_from(list(CONFIGS)))
def test_rounding_the_lengths_up_changes_no_state_or_gradient(lengths, family):
    encoder = packed(CONFIGS[family])
    ids, segments, real = rows_of(lengths)
    x = encoder.project(encoder.embeddings(ids, segments))
    blocks = fs._blocks_of_equal_rows(real, multiple=16)
    x = blocks.pack(x)
    for layer in encoder.layers:
        x = layer(x, blocks)
    rounded = encoder.final_norm(blocks.unpack(x))
    model.require_same(rounded[real], encoder(ids, segments, real)[real], list(encoder.parameters()))


@pytest.mark.parametrize("hidden, shapes", [(16, [(2, 48), (2, 16)]), (512, [(1, 40), (1, 33), (1, 16), (1, 3)])])
def test_in_bfloat16_a_narrow_layer_attends_over_few_lengths(hidden, shapes):
    encoder, seen = packed(model.Config(1, hidden, 8, 16, 8, 50)), []
    encoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[1].biases))
    with torch.autocast("cpu", torch.bfloat16):
        x = fs.states(encoder, *rows_of([40, 33, 16, 3]), long_rows=True)
    assert x.shape == (4, 40, hidden)
    assert [(len(bias), bias.shape[-1]) for bias in seen] == shapes


def test_rotary_angles_stay_exact_enough_at_the_end_of_the_largest_pass():
    encoder = packed(model.ModernConfig(3, 64, 1, 16, 64, 50))
    ids, segments, real = rows_of([128] * 31 + [127])
    with torch.no_grad():
        last, alone = fs.states(encoder, ids, segments, real)[-1], encoder(ids[-1:], segments[-1:], real[-1:])[0]
    assert model.difference(last[:127], alone[:127]) < 2e-4


@pytest.mark.parametrize(
    "hidden, training, long_rows, tokens",
    [(16, True, False, 224), (512, True, False, 128), (16, True, True, 99), (16, False, False, 99)],
)
def test_how_many_tokens_the_layers_multiply(hidden, training, long_rows, tokens):
    encoder, seen = packed(model.Config(1, hidden, 8, 16, 8, 50)).train(training), []
    encoder.layers[0].up.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2].numel()))
    fs.states(encoder, *rows_of([40, 39, 9, 8, 3]), long_rows=long_rows)
    assert seen == [tokens]


def test_the_first_state_drops_attention_as_the_whole_encoder_does(monkeypatch):
    monkeypatch.setattr(model, "dropout", lambda x, p: x * (1 + 5 * p * (torch.arange(x.shape[-1]) % 2)))
    encoder, rows = packed(model.Config(1, 16, 2, 16, 8, 50)), rows_of([9, 9, 9])
    undropped, whole = encoder.eval()(*rows)[:, :1], encoder.train()(*rows)[:, :1]
    torch.testing.assert_close(fs.states(encoder, *rows, first_only=True), whole, atol=1e-4, rtol=1e-4)
    assert (whole - undropped).abs().max() > 0.01


def rarely_skipped(forward, encoder, *rows):
    return forward(encoder, *rows) * (not encoder.training or bool(torch.rand(()) > 1e-6))


EDITS = {
    "mixing neighbours": (model.Layer, lambda forward, layer, x, bias: forward(layer, x + x.roll(1, 1), bias)),
    "changing the bias": (model.Layer, lambda forward, layer, x, bias: forward(layer, x, 2 * bias)),
    "a step after the layers": (model.Encoder, lambda forward, encoder, *rows: forward(encoder, *rows).tanh()),
    "only in training": (model.Encoder, lambda forward, encoder, *rows: forward(encoder, *rows) + encoder.training),
    "rarely in training": (model.Encoder, rarely_skipped),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_packing_would_change_runs_padded(job_for, monkeypatch, capsys, edit):
    kind, edited = EDITS[edit]
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *arguments: edited(forward, *arguments))
    encoder, rows = model.Encoder(model.Config(2, 16, 2, 16, 16, 50)).eval(), rows_of([9, 5])
    fs.skip_padding(encoder, job_for(fs.Settings()))
    assert not fs.is_packed(encoder) and "skipping the padding steps aside" in capsys.readouterr().out
    assert torch.equal(fs.states(encoder, *rows), encoder(*rows))


@pytest.mark.parametrize("family", ["electra", "roberta", "distilbert", "modernbert"])
def test_every_family_is_packed_with_its_dropout(job_for, family):
    config = model.Config(2, 16, 2, 16, 16, 50, architecture=family)
    if family == "modernbert":
        config = model.ModernConfig(2, 16, 2, 16, 16, 50, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    encoder = model.Encoder(config)
    fs.skip_padding(encoder, job_for(fs.Settings()))
    assert fs.is_packed(encoder)


def test_a_run_is_packed_and_learns_and_counts_what_a_padded_one_does(tmp_path, pretrained, squad):
    show = "import model; f = model.Layer.forward\n"
    show += "model.Layer.forward = lambda *a: (print('bias:', type(a[2]).__name__), f(*a))[1]\n"
    show += "model.speed = lambda flops, *_: {'flops': flops}\n"
    refused = "model.Kernels.agrees = lambda _, form, *a, **k: 'padding' not in form\n"
    for name, prelude in (("packed", show), ("padded", show + refused)):
        command = samples.finetuning(pretrained, squad, tmp_path / name, steps=2)
        output = run(*command, *samples.NO_DROPOUT, "--adam_epsilon", 1e-3, "--do_train", prelude=prelude)
        in_last_step = output.partition("1 train")[2].partition("2 train")[0]
        assert ("bias: _Blocks" in in_last_step) == (name == "packed") and "bias:" in in_last_step
    for one, other in zip(records(tmp_path / "packed"), records(tmp_path / "padded"), strict=True):
        assert one["flops"] == other["flops"] and one["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-4)
    torch.testing.assert_close(*(last_state(tmp_path / name)["model"] for name in ("packed", "padded")))
