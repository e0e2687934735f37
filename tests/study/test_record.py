"""baselines/record.sh, shrunk."""

import csv
import gzip
import itertools
import lzma
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import samples
from harness import ROOT, environment, last_state, run, snapshot
from samples import write_pairs

SCRIPT = ROOT / "baselines/record.sh"


@pytest.mark.slow
def test_it_goes_from_text_to_its_table_and_resumes(tmp_path, pretrained, squad):
    (text := tmp_path / "my text").mkdir()
    for seed, name in enumerate(["enwiki.txt.gz", "enwiki-more.txt.xz", "novels.txt.xz"]):
        packer = gzip if name.endswith("gz") else lzma
        prose = [[line.capitalize()[:-1] + ".?"[len(line) % 2] for line in doc] for doc in samples.documents(200, seed)]
        (text / name).write_bytes(packer.compress(samples.as_text(prose).encode()))
    run("extract_backbone", pretrained, "--output", tmp_path / "peer")
    write_pairs(tmp_path / "my pairs")
    env = environment() | {"PERCENT": "1", "SHAPE": f"{samples.SHAPE},num_attention_heads=4", "PEER": "peer"}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def record(**more):
        words = [SCRIPT, text, "my pairs", squad, squad]
        return subprocess.run(words, cwd=tmp_path, env=env | more, capture_output=True, text=True)

    assert record(LONG_FLAGS="--max_minutes 1e-6").returncode and not (tmp_path / "record").exists()
    short = snapshot(tmp_path / "short")
    assert (done := record()).returncode == 0, done.stdout + done.stderr
    assert snapshot(tmp_path / "short") == short
    assert [last_state(tmp_path / name)["step"] for name in ("control", "short", "long", "whole")] == [1, 42, 5, 20]
    with open(tmp_path / "scores/table.csv") as file:
        cells = {(row["model"], row["task"]) for row in csv.DictReader(file) if row["mean"]}
    assert cells == set(itertools.product(("masked LM", "its start", "BERT-Tiny"), ("BLiMP", "SQuAD")))
    assert "--dtype" not in (tmp_path / "scores/table.md").read_text()  # many processors only emulate bfloat16
    assert ElementTree.parse(tmp_path / "scores/plot.svg")


def test_a_missing_input_is_named_before_any_work(tmp_path):
    done = subprocess.run([SCRIPT, "text", "b", "c", "d"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "text/enwiki.txt.gz does not exist" in done.stderr and not any(tmp_path.iterdir())
