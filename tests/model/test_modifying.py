"""The edits of docs/modifying.md, applied to a copy and run by the page's own commands."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import samples
import torch
import transformers
from harness import ROOT, Launch, assert_same_weights, environment, last_state, records, refuse, run, start
from page_edits import SHORT, Copy

import model


@pytest.fixture
def edited(tmp_path, shards, squad):
    (tmp_path / "shards").symlink_to(shards)
    (tmp_path / "squad").mkdir()
    for split in ("train", "dev"):
        shutil.copy(squad, tmp_path / f"squad/{split}-v1.1.json")
    return lambda *edit: Copy(tmp_path, *edit)


@pytest.mark.parametrize("which", [0, 1], ids=["pre-LayerNorm", "rotary"])
def test_another_layer_is_never_taken_for_electra(tmp_path, edited, pretrained, squad, which):
    copy = edited("Another layer", which)
    copy.run(0, prelude=samples.signal_at_step(2))
    cause = "was trained with a changed Encoder, and this model.py computes the plain ELECTRA one"
    assert cause in copy.refuse(0, edited=False) and cause in copy.refuse(1, edited=False)
    assert "resuming from step 2" in copy.run(0)
    assert (
        "is a changed network" in copy.run(1) and "A changed ELECTRA" in (tmp_path / "backbone/README.md").read_text()
    )
    with pytest.raises(ValueError, match="nanoelectra-changed"):
        transformers.AutoModel.from_pretrained(tmp_path / "backbone")
    script, *flags = samples.finetuning(tmp_path / "backbone", squad, tmp_path / "qa", steps=1)
    assert cause in refuse(script, *flags)
    assert '"total": 24' in run(tmp_path / script, *flags)
    assert "with the plain ELECTRA Encoder" in refuse(
        tmp_path / "extract_backbone", pretrained, "--output", tmp_path / "x"
    )


def test_files_without_a_probe_load_into_a_changed_network_with_a_warning(tmp_path, edited, squad):
    edited("A new weight")
    script, *flags = samples.finetuning(ROOT / "tests/release/30ab5c7/backbone", squad, tmp_path / "qa", steps=1)
    output = run(tmp_path / script, *flags)
    assert "computes a changed Encoder" in output and "new weights: encoder.layers.0.gate.weight" in output


def test_a_new_weight_needs_no_second_edit(tmp_path, edited):
    copy, name = edited("A new weight"), "encoder.layers.1.gate.weight"
    copy.run(0, "--output_dir", "calm")
    copy.run(0, prelude=samples.signal_at_step(2))
    copy.run(0), copy.run(1)
    assert_same_weights(tmp_path / "run", tmp_path / "calm")
    trained = last_state(tmp_path / "run")["model"][f"discriminator.{name}"]
    assert "encoder.layers.0.gate.weight" in copy.refuse(2, edited=False)
    assert "unused weights: rtd_dense.bias" in copy.run(2, "--lr", 1e-9).replace("rtd_dense.weight, ", "")
    torch.testing.assert_close(model.read_safetensors(tmp_path / "qa/model/model.safetensors")[name], trained)


def test_a_new_loss_term_is_logged_as_it_is_optimised(tmp_path, edited):
    edited("A new loss term, and a metric").run(0, "--batch_size", 1, "--match_weight", 0, ranks=2)
    for line in records(tmp_path / "run") + records(tmp_path / "run", "valid"):
        assert line["squared_logit"] > 1e-3
        unedited = line["gen_loss"] + 20 * line["disc_loss"] + line["restore_loss"]
        assert line["loss"] == pytest.approx(unedited + 5 * line["squared_logit"])


def test_a_new_flag_guards_resume_and_new_fields_keep_their_types(tmp_path, edited):
    copy = edited("A new flag or Config field")
    copy.run(0, "--warmup_steps", 0, "--lr", 2e-4, prelude=samples.signal_at_step(2))
    same = ["--warmup_steps", 0, "--lr", 2e-4]
    assert "final_lr = 0.0001, and this command has 0.5" in copy.refuse(0, *same, "--final_lr", 0.5)
    copy.run(0, *same, "--save_interval", 3)
    assert records(tmp_path / "run")[-1]["lr"] == 1e-4
    assert "(it has scale_words, word_scale)" in refuse(
        "extract_backbone", tmp_path / "run", "--output", tmp_path / "x"
    )

    copy.run(0, "--output_dir", "off", "--config_overrides", "scale_words=False", prelude=samples.signal_at_step(2))
    assert last_state(tmp_path / "off")["configs"]["generator"]["scale_words"] is False
    assert "changed" not in run("extract_backbone", tmp_path / "off", "--output", tmp_path / "plain")
    unedited = [*copy.commands[0][:7], *SHORT, "--output_dir", "off"]
    assert "final_lr = 0.0001, which this script doesn't have" in refuse(*unedited, cwd=tmp_path)

    start(
        *copy.commands[0][:7], *SHORT, "--output_dir", "old", cwd=tmp_path, prelude=samples.signal_at_step(2)
    ).succeed()
    copy.commands[0][7:11] = []
    assert "final_lr = 0.0," in copy.refuse(0, "--output_dir", "old", "--final_lr", 0.5)
    assert "resuming from step 2" in copy.run(0, "--output_dir", "old")


def test_a_new_task_is_short_and_resumes_on_two_ranks(tmp_path, edited, pretrained):
    copy = edited("A new task")
    assert len((tmp_path / "classify.py").read_text().splitlines()) < 100
    (tmp_path / "backbone").symlink_to(pretrained)
    (tmp_path / "sentences.tsv").write_text(
        "".join(f"{i % 3}\t{word} {word}\n" for i, word in enumerate(samples.WORDS))
    )
    copy.run(0, "--output_dir", "calm", ranks=2)
    assert "stopped at step 2" in copy.run(0, ranks=2, prelude=samples.signal_at_step(2, rank=1))
    assert not (tmp_path / "classifier/FINISHED").exists() and "resuming from step 2" in copy.run(0, ranks=2)
    assert_same_weights(tmp_path / "classifier", tmp_path / "calm")
    saved = model.load_model(str(tmp_path / "classifier/model"))
    assert torch.equal(saved.others["head.weight"], last_state(tmp_path / "calm")["model"]["head.weight"])
    assert saved.info["labels"] == ["0", "1", "2"] and (tmp_path / "classifier/FINISHED").exists()


def test_an_oserror_in_ones_own_code_keeps_its_traceback(tmp_path, command):
    launch = start(*command(tmp_path), prelude=samples.at_step(2, "open('/no/such/notes.txt')")).wait()
    assert launch.codes == [1] and "Traceback" in launch.output and "in seed_dropout" in launch.output


@pytest.mark.parametrize(
    "old, new, kind",
    [
        ("self.down(F.gelu(self.up(x)))", "self.down(F.gelu(self.up(x), approximate='tanh'))", "Encoder"),
        ("in self.layers:", "in [*self.layers[:-2], self.layers[-1], self.layers[-2]]:", "Encoder"),
        ("position.weight[: ids.shape[1]]", "position.weight[torch.arange(ids.shape[1]) % 256]", "Encoder"),
        ("F.gelu(self.lm_dense(", "F.relu(self.lm_dense(", "Generator"),
        ("F.gelu(self.rtd_dense(", "F.relu(self.rtd_dense(", "Discriminator"),
        ("F.gelu(self.up(x))", "(y := self.up(x)) * (1 + (y / 2**0.5).erf()) / 2", None),  # only the rounding differs
    ],
)
def test_the_probe_sees_small_edits_and_no_rewording(tmp_path, old, new, kind):
    source = (ROOT / "model.py").read_text()
    assert old in source  # first in ELECTRA's own classes
    (tmp_path / "model.py").write_text(source.replace(old, new, 1))
    (tmp_path / "look.py").write_text(
        "import json, torch, model; torch.set_float32_matmul_precision('medium')\n"
        "print(json.dumps(list(model.probe(model.PRESETS['small'].config, {'lm_bias': 0, 'rtd_out.bias': 0}))))"
    )
    assert json.loads(Launch(tmp_path / "look.py", [], [{}]).succeed())[:1] == ([kind] if kind else [])


@pytest.mark.slow
def test_the_way_from_an_idea_to_a_table(tmp_path, edited):
    copy = edited("From an idea to a table")
    shutil.copytree(ROOT / "baselines", tmp_path / "baselines")
    samples.write_pairs(tmp_path / "blimp")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", copy.script], cwd=tmp_path, env=environment() | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    table = (tmp_path / "study/table.md").read_text()
    assert "| twice‡" in table.replace(" ‡", "‡") and "base‡" not in table.replace(" ‡", "‡") and "[n/a]" not in table
    with open(tmp_path / "study/table.csv") as file:
        rows = list(csv.DictReader(file))
    base, twice = (row for row in rows if row["task"] == "SQuAD" and row["tokens"] != "0")
    assert (base["model"], base["changed"], twice["changed"]) == ("base", "False", "True")
    assert base["runs"] == twice["runs"] == "2" and 1.8 < float(twice["flops"]) / float(base["flops"]) < 2
    assert float(twice["difference"]) == pytest.approx(float(twice["mean"]) - float(base["mean"]))
    assert float(twice["margin"]) >= 0
