"""No command loses a user's work, or takes another model than the one that was meant."""

import json
import math
import shutil

import numpy as np
import pytest
import samples
import torch
from harness import checkpoints, refuse, run, snapshot, start
from test_shards import kill_at

import model

FULL = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(1, (5000, 5000))"


@pytest.fixture
def folder(tmp_path, pretrained):
    model.save_model(tmp_path / "m", model.load_model(str(checkpoints(pretrained)[0])))
    return tmp_path / "m"


def rewrite(folder, change):
    model.write_safetensors(folder / "model.safetensors", change(model.read_safetensors(folder / "model.safetensors")))


def test_a_run_may_not_shadow_a_model_folder(command, folder):
    before = snapshot(folder)
    assert "is a model folder" in refuse(*command(folder)) and snapshot(folder) == before


@pytest.mark.parametrize("inside", [".", "model"])
def test_a_run_with_a_stale_export_inside_is_ambiguous(tmp_path, pretrained, squad, folder, inside):
    both = shutil.copytree(pretrained, tmp_path / "run")
    shutil.copytree(folder, both / inside, dirs_exist_ok=True)
    message = refuse(*samples.finetuning(both, squad, tmp_path / "qa"))
    one, other = message.partition("; give ")[2].split(" or ")
    assert other.endswith("checkpoint-0000008.pt")
    assert model.load_model(one).fingerprint() == model.load_model(str(folder)).fingerprint()


def test_a_run_does_not_stand_for_its_exported_generator(tmp_path, pretrained, squad):
    own = shutil.copytree(pretrained, tmp_path / "run")
    run("extract_backbone", own, "--part", "generator", "--output", own / "model")
    assert "could mean two models" in refuse(*samples.finetuning(own, squad, tmp_path / "qa"))


def test_another_models_added_tokens_do_not_spoil_an_export(folder):
    (folder / "added_tokens.json").write_text('{"metformin": 30522}')
    assert model.vocab_size(model.load_model(str(folder)).tokenizer) == 400


def test_a_full_disk_leaves_the_old_model_and_names_the_path(tmp_path, corpus, shards, pretrained, folder):
    before = model.load_model(str(folder)).fingerprint()
    assert "could not write" in refuse("extract_backbone", pretrained, "--output", folder, "--overwrite", prelude=FULL)
    assert model.load_model(str(folder)).fingerprint() == before
    flags = ["--input", corpus, "--tokenizer", shards, "--output", tmp_path / "out"]
    assert str(tmp_path / "out") in refuse("prepare_data", *flags, prelude=FULL)


@pytest.mark.parametrize("function, call", [("os.unlink", 4), ("os.replace", 3), ("os.replace", 4)])
def test_shards_that_replace_their_own_tokenizer_survive_a_kill(tmp_path, corpus, shards, function, call):
    own = shutil.copytree(shards, tmp_path / "o")
    flags = [
        "prepare_data",
        "--input",
        corpus,
        "--tokenizer",
        own,
        "--output",
        own,
        "--overwrite",
        "--valid_fraction",
        0.3,
    ]
    assert start(*flags, prelude=kill_at(function, call)).wait().codes == [-9] and not (own / "manifest.json").exists()
    run(*flags)
    assert samples.manifest(own)["tokenizer_sha256"] == samples.manifest(shards)["tokenizer_sha256"]


@pytest.mark.parametrize("script", ["finetune_squad", "baselines/finetune_glue", "baselines/finetune_tagging"])
def test_results_never_replace_an_input(tmp_path, pretrained, script):
    flags = ["--param_checkpoint", pretrained, "--predict_file", tmp_path / "predictions.json", "--output_dir", "."]
    assert "would replace --predict_file" in refuse(script, *flags, cwd=tmp_path)


@pytest.mark.parametrize("harm", ["zeroed", "half zeroed", "a high bit", "a low bit"])
def test_a_shard_that_is_damaged_inside_is_named(tmp_path, shards, harm):
    own = shutil.copytree(shards, tmp_path / "shards")
    assert "match their manifest" in run("prepare_data", "--verify", own)
    ids = np.load(own / "train-00000.npy", "r+")
    row = ids[len(ids) // 2]
    if harm.endswith("bit"):
        row[1] ^= 0x4000 if harm == "a high bit" else 1
    else:
        row[2 * (harm != "zeroed") :] = 0
    ids.flush()
    assert "train-00000.npy is damaged" in refuse(*samples.pretraining(own, tmp_path / "run", 1))
    assert "damaged: train-00000.npy;" in refuse("prepare_data", "--verify", own)


def test_a_weight_that_is_not_finite_is_named_and_json_stays_valid(tmp_path, squad, folder):
    name = "electra.encoder.layer.1.output.dense.bias"
    rewrite(folder, lambda weights: weights | {name: weights[name].index_fill(0, torch.tensor(3), math.nan)})
    assert f"not finite in {name}" in refuse(*samples.finetuning(folder, squad, tmp_path / "qa"))
    model.write_json(tmp_path / "a.json", {"a": [math.inf, math.nan, 1.5]})
    assert json.loads((tmp_path / "a.json").read_text()) == {"a": [None, None, 1.5]}


def test_one_cut_checkpoint_does_not_cost_the_others_scores(tmp_path, pretrained, squad):
    command = samples.finetuning(pretrained, squad, tmp_path, steps=3)
    run(*command, "--save_interval", 1, "--do_train")
    checkpoints(tmp_path)[0].write_bytes(b"PK")
    assert "not scored, since" in run(*command, "--do_eval", "--all_evaluate")
    assert len(json.loads((tmp_path / "all_results.json").read_text())["checkpoints"]) == 2


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.model."])
def test_a_wrappers_prefix_is_taken_off(folder, prefix):
    before = model.load_model(str(folder)).fingerprint()
    rewrite(folder, lambda weights: {prefix + name: x for name, x in weights.items()})
    assert model.load_model(str(folder)).fingerprint() == before
    rewrite(folder, lambda weights: {part + name: x for name, x in weights.items() for part in ("a.", "b.")})
    with pytest.raises(model.UserError, match=f"under a.{prefix} and b.{prefix}"):
        model.load_model(str(folder))


def test_users_text_never_reaches_the_terminal_as_commands(tmp_path, corpus, shards, pretrained):
    questions = samples.questions(4)
    questions[0] |= {"id": "a\x1b[2J\a", "answers": [{"text": "absent"}]}
    squad = samples.write_squad(tmp_path / "q\x1b.json", questions)
    output = run(*samples.finetuning(pretrained, squad, tmp_path / "qa", steps=1))
    (tmp_path / "a.jsonl").write_text(json.dumps({"b\x1b\x9b": 1}))
    output += refuse("prepare_data", "--input", tmp_path / "a.jsonl", "--output", tmp_path / "out")
    assert r"a\x1b[2J\x07" in output and r"b\x1b\x9b" in output and not set(output) & set("\x1b\a\x9b")
    run("prepare_data", "--input", corpus, "--output", tmp_path / "my shards", "--tokenizer", shards)
    flags = [*samples.pretraining(shards, tmp_path / "run"), "--data", tmp_path / "my shards", shards]
    assert f"--tokenizer '{tmp_path / 'my shards'}' " in refuse(*flags)
