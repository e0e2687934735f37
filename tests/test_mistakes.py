"""A mistake, or a file from a stranger, gets one clear message and changes nothing."""

import json
import pathlib
import random
import shutil

import pytest
import samples
import torch
from harness import ROOT, checkpoints, refuse, run, snapshot

import model

PRETRAIN = "pretrain_electra --data {shards} --output_dir out --model_name tiny"
FINETUNE = "finetune_squad --backbone_path {run} --train_file {squad} --output_dir out"
MISTAKES = {
    "prepare_data --input absent.txt --output out": "absent.txt does not exist",
    "prepare_data --input {corpus} --output out --tokenizer absent.json": "absent.json does not exist",
    "prepare_data --input {corpus} --output out --tokenizer {squad}": "is not a tokenizer",
    "prepare_data --input {corpus} --output out --tokenizer {corpus}": "no [UNK] line",
    "prepare_data --input {corpus} --output out --tokenizer {shards} --vocab_size 99": "only one",
    "prepare_data --input {corpus} --output out --valid_fraction 1": "--valid_fraction: '1' is not a number in [0, 1)",
    "prepare_data --input {corpus} --output out --encoding klingon": "--encoding klingon is unknown",
    "prepare_data --input {corpus} --output out --vocab_s 99": "unrecognized arguments: --vocab_s",
    "prepare_data --input {corpus} --output {corpus}": "corpus.txt",
    "prepare_data --input {corpus} --output {shards}": "--overwrite",
    f"{PRETRAIN} --data absent": "absent does not exist",
    f"{PRETRAIN} --data {{corpus}}": "prepare_data.py --input TEXT",
    f"{PRETRAIN} --max_seq_len 64": "--max_seq_length 64",
    f"{PRETRAIN} --model_name huge": "invalid choice",
    f"{PRETRAIN} --lr nan": "--lr: 'nan' is not a number",
    f"{PRETRAIN} --batch-size 0": "--batch_size: '0' is not a whole number",
    f"{PRETRAIN} --adam_betas 0.9": "two numbers",
    f"{PRETRAIN} --gpus all": "--gpus all",
    f"{PRETRAIN} --config_overrides width=3": "'width=3'",
    f"{PRETRAIN} --config_overrides hidden_size=33": "can't be split over 2",
    f"{PRETRAIN} --do_eval": "no checkpoint",
    "extract_backbone absent --output out": "absent does not exist",
    "extract_backbone {shards} --output out": "no checkpoint",
    "extract_backbone {run} --output {run}": "a folder of its own",
    f"{FINETUNE} --all_evaluate": "--dev_file",
    "extract_backbone {corpus} --output out": "not a checkpoint",
    "extract_backbone {run} --output {shards}": "tokenizer.json would be replaced",
    f"{FINETUNE} --train_file absent.json": "absent.json: No such file",
    f"{FINETUNE} --backbone_path absent": "absent does not exist",
    f"{FINETUNE} --max_seq_length 600": "512 positions",
    f"{FINETUNE} --do_eval": "--dev_file",
    "finetune_squad --train_file {squad} --output_dir out": "--backbone_path",
    "finetune_squad --param_checkpoint {run} --question a --context b": "no trained paper head",
    "finetune_squad --score {squad} --dev_file {squad}": "from question ids to answers",
    "finetune_squad": "nothing to do",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake(tmp_path, corpus, shards, pretrained, squad, line):
    before = snapshot(corpus.parent)
    words = line.format(corpus=corpus, shards=shards, run=pretrained, squad=squad).split()
    assert MISTAKES[line] in refuse(*words, cwd=tmp_path)
    assert snapshot(corpus.parent) == before and not list(tmp_path.iterdir())


def test_a_mismatched_tokenizer(tmp_path, shards):
    folder = shutil.copytree(shards, tmp_path / "shards")
    (folder / "tokenizer.json").write_text((shards / "tokenizer.json").read_text().replace('"##a"', '"##ä"'))
    assert "not the tokenizer that made these shards" in refuse(*samples.pretraining(folder, tmp_path / "run"))


def test_extraction_replaces_another_model_only_when_told(tmp_path, pretrained):
    run("extract_backbone", pretrained, "--output", tmp_path)
    before, older = snapshot(tmp_path), checkpoints(pretrained)[0]
    assert "already" in run("extract_backbone", pretrained, "--output", tmp_path)
    assert "--overwrite" in refuse("extract_backbone", older, "--output", tmp_path) and snapshot(tmp_path) == before
    run("extract_backbone", older, "--output", tmp_path, "--overwrite")
    assert model.load_model(str(tmp_path)).fingerprint() == model.load_model(str(older)).fingerprint()


def test_more_gpus_than_processes_prints_the_torchrun_line(tmp_path, shards):
    two_gpus = "import torch; torch.cuda.is_available = lambda: True; torch.cuda.device_count = lambda: 2"
    message = refuse(*samples.pretraining(shards, tmp_path), "--gpus", "0,1", prelude=two_gpus)
    assert f"torchrun --nproc_per_node 2 {ROOT / 'pretrain_electra.py'} --data" in message


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_loading_never_runs_code(tmp_path, shards, pretrained, squad):
    run("extract_backbone", pretrained, "--output", tmp_path / "folder")
    (tmp_path / "folder/model.safetensors").unlink()
    for name in ("folder/pytorch_model.bin", "checkpoint-0000001.pt"):
        torch.save({"model": Touch(tmp_path / "ran")}, tmp_path / name)
    for command in (
        samples.finetuning(tmp_path / "folder", squad, tmp_path / "qa"),
        samples.pretraining(shards, tmp_path),
    ):
        assert "more than tensors" in refuse(*command)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [2**40], "data_offsets": [0, 2**42]},
        {"shape": [2**40]},
        {"shape": [-2, -2]},
        {"shape": [4.0]},
        {"data_offsets": [4, 20]},
        {"data_offsets": [-8, 8]},
        {"shape": [2], "data_offsets": [0, 8]},
        {"dtype": "F1"},
        {"header_size": 2**60},
    ],
)
def test_a_safetensors_header_that_lies_is_refused(tmp_path, entry):
    header = json.dumps({"w": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]} | entry}).encode()
    (tmp_path / "w").write_bytes(entry.get("header_size", len(header)).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(model.UserError, match="not a sound safetensors file"):
        model.read_safetensors(tmp_path / "w")


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    file, rng = tmp_path / "checkpoint-1.pt", random.Random(0)
    state = dict.fromkeys(["step", "configs", "tokenizer", "settings", "info", "format_version"], 1)
    with open(file, "wb") as stream:
        torch.save(state | {"model": torch.arange(9.0)}, stream)
    sound = file.read_bytes()
    for place in range(len(sound)):
        file.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << rng.randrange(8)]) + sound[place + 1 :])
        if model._is_sound(file):  # then the bit was in padding
            assert torch.equal(model.read_checkpoint(file, verify=False)["model"], torch.arange(9.0)), place
