"""pretrain_electra.py --init, which goes on from a run or a model."""

import re

import pytest
import samples
import torch
from harness import checkpoints, last_state, records, refuse, run

import model


@pytest.fixture(scope="module")
def fast(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    run(*samples.pretraining(shards, folder, steps=40, recipe="fast"), "--save_interval", 20, "--mask_prob", 0.3)
    return folder


def going_on(shards, output, *flags, steps=20):
    return ["pretrain_electra", "--data", shards, "--output_dir", output, "--num_train_steps", steps, *flags]


@pytest.mark.parametrize("flag", ["--init", "--init_discriminator", "--init_generator"])
def test_naming_a_run_once_takes_both_networks_and_its_settings(tmp_path, shards, fast, flag):
    output = run(*going_on(shards, tmp_path, flag, checkpoints(fast)[0], "--wd", 0.2))
    [header] = [line for line in output.splitlines() if line.startswith("going on from")]
    then, now = last_state(fast), last_state(tmp_path)
    differing = {name for name in then["settings"] if then["settings"][name] != now["settings"][name]}
    assert differing == {"wd", "lr", "num_train_steps", "seed", "config_overrides"}
    assert differing == {*re.findall(r"(\w+) \S+ \(was", header)}
    assert now["settings"]["lr"] == 3e-3 and now["optimizer"].keys() == then["optimizer"].keys()
    name = "generator.encoder.embeddings.position.weight"
    assert torch.equal(now["model"][name], then["model"][name])
    assert records(tmp_path, "valid")[-1]["gen_loss"] == pytest.approx(records(fast, "valid")[-1]["gen_loss"], abs=0.15)


def test_flags_override_the_sources_recipe_and_longer_rows_get_its_positions(tmp_path, corpus, shards, fast):
    run(*going_on(shards, tmp_path / "paper", "--init", fast, "--recipe", "paper", steps=1))
    settings = last_state(tmp_path / "paper")["settings"]
    assert [settings[name] for name in ("optimizer", "model_name", "lr", "mask_prob")] == ["adamw", "tiny", 1e-4, 0.15]
    run("prepare_data", "--input", corpus, "--output", tmp_path / "long", "--tokenizer", shards, "--max_seq_len", 600)
    run(*going_on(tmp_path / "long", tmp_path / "run", "--init", fast, "--global_batch_size", 1, "--do_train", steps=1))
    table = last_state(tmp_path / "run")["model"]["generator.encoder.embeddings.position.weight"]
    torch.testing.assert_close(table[599] @ table[598], table[1] @ table[0], atol=1e-3, rtol=0)


def test_a_masked_lm_from_elsewhere_goes_on_as_one_at_a_gentle_rate(tmp_path, their_folder):
    their_folder("Bert")
    (tmp_path / "a.txt").write_text("some text")
    run("prepare_data", "--input", tmp_path / "a.txt", "--output", tmp_path / "shards", "--tokenizer", tmp_path)
    run(*going_on(tmp_path / "shards", tmp_path / "run", "--init", tmp_path, "--global_batch_size", 2, steps=1))
    settings = last_state(tmp_path / "run")["settings"]
    assert [settings[name] for name in ("objective", "model_name", "recipe", "lr")] == ["mlm", "tiny", "paper", 1e-4]


def test_the_first_step_moves_a_trained_weight_by_no_more_than_the_rate(tmp_path, shards, pretrained):
    run(*going_on(shards, tmp_path, "--init", pretrained, "--lr", 1e-3, "--warmup_steps", 0, "--wd", 0, steps=1))
    before, after = last_state(pretrained)["model"], last_state(tmp_path)["model"]
    assert max(float((after[name] - before[name]).abs().max()) for name in before) == pytest.approx(1e-3, rel=0.01)


def test_one_export_carries_both_networks(tmp_path, shards, fast, pretrained):
    run("extract_backbone", fast, "--output", tmp_path / "both")
    flags = ["--init", tmp_path / "both", "--dtype", "float32"]
    run(*going_on(shards, tmp_path / "run", *flags, steps=1))
    before, after = records(fast, "valid")[-1], records(tmp_path / "run", "valid")[0]
    for name in ("loss", "match_loss", "near_loss", "restore_loss"):  # no export holds the side losses' heads
        del before[name], after[name]
    assert after == pytest.approx(before | {"step": 0}, abs=1e-4)
    assert last_state(tmp_path / "run")["optimizer"].keys() == last_state(fast)["optimizer"].keys()
    run("extract_backbone", pretrained, "--output", tmp_path / "both", "--part", "discriminator", "--overwrite")
    assert model.load_model(str(tmp_path / "both")).pair is None


def test_flags_that_going_on_would_ignore_are_refused(tmp_path, shards, fast, pretrained):
    assert "drop --generator_units_scale" in refuse(
        *going_on(shards, tmp_path, "--init", fast), "--generator_units_scale", 1
    )
    assert "from another model" in refuse(*going_on(shards, pretrained, "--init", fast), "--do_eval")


def test_a_run_that_damages_its_starting_model_is_not_extracted_unasked(tmp_path, shards, fast):
    forget = "import model; model.Optimizer.zero_grad = lambda o: [p.data.zero_() for p in o.parameters.values()]"
    run(*going_on(shards, tmp_path / "run", "--init", fast, steps=1), prelude=forget)
    assert "the model that it began from" in refuse("extract_backbone", tmp_path / "run", "--output", tmp_path / "out")
