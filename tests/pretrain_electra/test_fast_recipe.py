"""pretrain_electra.py --recipe fast."""

import json
from types import SimpleNamespace

import pytest
import samples
import torch
import transformers
from harness import assert_same_weights, last_state, records, refuse, run

import model
import model as m
import pretrain_electra
import pretrain_electra as pe

SHAPES = {
    "tiny": ("tiny", "num_hidden_layers=2"),
    "small": ("small", "num_hidden_layers=3"),
    "base": ("base", "num_hidden_layers=2,intermediate_size=64"),
    "narrow heads": ("tiny", "num_attention_heads=4"),
}


def settings(*flags):
    return pe.read_settings(["--data", "d", "--output_dir", "o", "--recipe", "fast", *map(str, flags)])


def new_model(shape, length):
    args = settings("--model_name", SHAPES[shape][0], "--config_overrides", SHAPES[shape][1])
    tokenizer = SimpleNamespace(get_vocab=lambda: {"last": 999})
    special = m.SpecialIds(0, 1, 2, 3)
    corpus = SimpleNamespace(length=length, tokenizer=tokenizer, special=special, token_counts=torch.arange)
    return pe.build_model(args, corpus, {}).requires_grad_(False)


def attention_of(encoder, ids, segments):
    """Each layer's weights [heads, queries, keys] on one row."""
    x, found = encoder.project(encoder.embeddings(ids[None], segments[None])), []
    for layer in encoder.layers:
        q, k, _ = layer.qkv(x)[0].unflatten(-1, (3, encoder.config.num_attention_heads, -1)).permute(1, 2, 0, 3)
        found.append((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1))
        x = layer(x, torch.zeros(1, 1, 1, len(ids)))
    return found


def training(shards, output, **sizes):
    return samples.pretraining(shards, output, **sizes, recipe="fast")


@pytest.fixture(scope="module")
def fast(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    run(*training(shards, folder))
    return folder


@pytest.mark.parametrize("shape, length", [(shape, 128) for shape in SHAPES] + [("tiny", 32), ("tiny", 2048)])
def test_every_layer_of_both_networks_starts_on_a_neighbour(shape, length):
    model, ids = new_model(shape, length), torch.randint(1000, (length,))
    for network in (model.generator, model.discriminator):
        for i, weights in enumerate(attention_of(network.encoder, ids, ids * 0)):
            assert weights[:2][-1].diagonal(1 if i % 2 else -1).mean() > 0.6


@pytest.mark.parametrize("shape", SHAPES)
def test_the_first_layer_marks_the_words_that_the_other_segment_has(shape):
    encoder, ids = new_model(shape, 128).discriminator.encoder, torch.randperm(1000)[:128]
    ids[60:70], segments = ids[:10], (torch.arange(128) >= 20).long()
    weights = attention_of(encoder, ids, segments)[0][0]
    assert weights[60:70, :10].diagonal().mean() > 0.25 and weights[70:, :20].sum(1).mean() < 0.1


def test_flags_override_its_defaults_and_the_papers_stay():
    assert (settings("--model_name", "tiny").lr, settings().optimizer) == (6e-3, "muon")
    assert [settings("--model_name", name).lr for name in ("small", "base", "large")] == [1.7e-3, 1e-3, 6e-4]
    changed = settings("--optimizer", "adamw", "--wd", 0, "--mask_prob", 0.1, "--hidden_dropout_prob", 0.2)
    assert (changed.lr, changed.wd, changed.mask_prob, changed.hidden_dropout_prob) == (5e-4, 0, 0.1, 0.2)
    assert settings("--config_overrides", "hidden_dropout_prob=0.3").hidden_dropout_prob == 0.3
    assert settings("--model_name", "tiny").num_train_steps * 32 * 128 <= 60e6


def test_two_ranks_resume_to_the_same_bits_and_learn_what_one_does(shards, fast, tmp_path):
    run(*training(shards, tmp_path / "whole"), "--batch_size", 3, ranks=2)
    command = [*training(shards, tmp_path / "stopped"), "--batch_size", 3]
    assert "stopped at step 3" in run(*command, ranks=2, prelude=samples.signal_at_step(3))
    assert "recipe = fast" in refuse(*samples.pretraining(shards, tmp_path / "stopped"))
    run(*command, ranks=2)
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")
    for one, two in zip(records(fast)[:3], records(tmp_path / "whole"), strict=False):
        assert two["loss"] == pytest.approx(one["loss"], rel=1e-3)
    scores = json.loads(run(*training(shards, fast), "--do_eval").splitlines()[-1])
    assert scores["disc_loss"] == pytest.approx(records(fast, "valid")[-1]["disc_loss"], rel=1e-4)


def test_larger_presets_get_faster_words_and_a_wide_shallow_generator():
    for shape, rate, generator in (("tiny", 6, (2, 64)), ("small", 18, (1, 128))):  # of 2 layers, and of 3
        network = new_model(shape, 128)
        config = network.configs["generator"]
        assert (config.num_hidden_layers, config.hidden_size) == generator
        assert list(network.rates.values()) == [rate]
    paper = pe.read_settings(["--data", "d", "--output_dir", "o"])
    assert (paper.generator_units_scale, paper.generator_layers_scale) == (0.25, 1)


def test_the_word_rate_scales_the_words_first_step(shards, tmp_path):
    def words_after(steps, rate):
        folder = tmp_path / f"{steps}-{rate}"
        run(*training(shards, folder, steps=steps), "--word_rate", rate, "--do_train")
        return last_state(folder)["model"]["generator.encoder.embeddings.word.weight"]

    start = words_after(1, 1)  # the first step's rate is 0
    torch.testing.assert_close(words_after(2, 3) - start, 3 * (words_after(2, 1) - start), atol=1e-6, rtol=1e-3)
    assert "--word_rate is for" in refuse(*samples.pretraining(shards, tmp_path / "paper"), "--word_rate", 3)


def test_the_rate_follows_the_shape_and_is_never_above_tinys():
    def rate(overrides):
        return settings("--model_name", "tiny", "--config_overrides", overrides).lr

    assert rate("num_hidden_layers=12,hidden_size=256") == settings("--model_name", "small").lr
    assert (rate("num_hidden_layers=8"), rate("hidden_size=32")) == (3e-3, 6e-3)


def test_it_is_fine_tuned_without_dropout_unless_it_went_on_from_another_recipe(
    shards, fast, pretrained, squad, tmp_path
):
    flags = ["--data", shards, "--init", pretrained, "--recipe", "fast", "--num_train_steps", 1]
    run("pretrain_electra", *flags, "--output_dir", tmp_path / "other")
    assert m.load_model(str(tmp_path / "other")).config.hidden_dropout_prob == 0.1
    run(*samples.finetuning(fast, squad, tmp_path / "qa", steps=1))
    config = m.load_model(str(tmp_path / "qa/model")).config
    assert config.hidden_dropout_prob == config.attention_probs_dropout_prob == 0


def test_the_export_is_a_plain_electra(fast, tmp_path):
    run("extract_backbone", fast, "--output", tmp_path)
    theirs, report = transformers.AutoModelForPreTraining.from_pretrained(tmp_path, output_loading_info=True)
    saved, ids = m.load_model(str(fast)), torch.randint(400, (2, 30))
    ours = m.Discriminator(saved.config).eval()
    saved.load_into(ours)
    torch.testing.assert_close(
        ours(ids, ids % 2, ids >= 0), theirs(ids, token_type_ids=ids % 2).logits, atol=1e-4, rtol=0
    )
    assert not any(report.values()) and theirs.config.hidden_dropout_prob == 0
    tables = theirs.electra.embeddings
    assert not tables.word_embeddings.weight[:, :5].any() and not tables.position_embeddings.weight[:, 4:].any()


def test_it_trains_a_masked_lm_in_bfloat16_and_a_model_to_go_on_from(shards, fast, tmp_path):
    run(*training(shards, tmp_path / "mlm"), "--objective", "mlm", "--dtype", "bfloat16")
    assert not any(name.startswith("discriminator") for name in last_state(tmp_path / "mlm")["model"])
    command = training(shards, tmp_path / "more", steps=1)
    del command[command.index("--config_overrides") : command.index("--num_train_steps")]
    run(*command, "--init_discriminator", fast, "--init_generator", fast)
    assert records(tmp_path / "more", "valid")[0]["gen_loss"] == pytest.approx(records(fast, "valid")[-1]["gen_loss"])
    assert "wider" in refuse(*training(shards, tmp_path / "thin"), "--config_overrides", "embedding_size=8")


@pytest.mark.parametrize("part", ["neighbours", "copies", "layout", "frequencies"])
def test_each_ablation_changes_the_run(shards, fast, part, tmp_path):
    run("bench/recipe_parts", part, *training(shards, tmp_path)[1:])
    ours, whole = last_state(tmp_path)["model"], last_state(fast)["model"]
    assert ours.keys() == whole.keys() and not all(torch.equal(ours[name], whole[name]) for name in whole)


@torch.no_grad()
def test_a_modernbert_starts_by_looking_at_its_neighbours(shards, monkeypatch):
    flags = ["--data", shards, "--output_dir", "-", "--model_name", "tiny", "--architecture", "modernbert"]
    args = pretrain_electra.read_settings(list(map(str, flags)))
    network, seen = pretrain_electra.build_model(args, pretrain_electra.Corpus(args), {}), []

    def attend(q, k, v, bias, p):
        seen.extend(((q @ k.mT + bias)[0, :, 1:-1].argmax(-1) - torch.arange(1, 31)).median(1).values.tolist())
        return v

    monkeypatch.setattr(model, "_attend", attend)
    ids = torch.randint(5, 400, (1, 32))
    for part in (network.discriminator, network.generator):
        part.encoder(ids, 0 * ids, ids > 0)
    assert seen == [1, -1, -1, 1, -1, 1]  # two heads in each layer, and in the generator one
