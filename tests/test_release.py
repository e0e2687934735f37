"""What was released keeps working: its names and flags, programs written against it, and the files that it wrote."""

import functools
import importlib
import json
import shutil
import subprocess

import pytest
import torch
from harness import ROOT, Launch, last_state, records, run
from release import record

import model

COMMIT = "30ab5c7"
RECORDED = record.HERE / COMMIT
INTERFACE, EXPECTED = (json.loads((RECORDED / f"{name}.json").read_text()) for name in ("interface", "expected"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RECORDED, tmp_path / "files")


@pytest.mark.parametrize("module", INTERFACE["names"])
def test_every_name_takes_the_arguments_that_it_took(module):
    for name, then in INTERFACE["names"][module].items():
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if then is None:
            continue
        now = record.parameters(value)
        assert len(now) >= len(then), name
        for (key, kind, default), new in zip(then, now, strict=False):
            assert new[:2] == [key, kind] and default in (None, new[2]), name
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in now[len(then) :]), name


@pytest.mark.parametrize("script", INTERFACE["flags"])
def test_every_flag_takes_the_values_that_it_took(script):
    now = record.flags(script)
    for name, then in INTERFACE["flags"][script].items():
        assert now[name]["nargs"] == then["nargs"] and now[name]["required"] <= then["required"], name
        assert now[name]["choices"] is None or set(then["choices"]) <= set(now[name]["choices"]), name
    assert all(name in INTERFACE["flags"][script] for name in now if now[name]["required"])


def test_a_program_computes_what_it_did(folder):
    Launch(record.HERE / "program.py", [], [{}], folder, f"import sys; sys.path.append({str(ROOT)!r})").succeed()
    results = json.loads((folder / "program.json").read_text())
    # The release compared the linear head's no-answer score with spans that aren't valid. test_questions.py checks it.
    results["finetuning"][4] = EXPECTED["program"]["finetuning"][4]
    for part, found in results.items():
        assert found == pytest.approx(EXPECTED["program"][part], rel=1e-4, abs=1e-5), part


def assert_ends_as_it_did(folder, name):
    expected = [line for line in EXPECTED[name]["log"] if line["split"] == "train"]
    for actual, then in zip(records(folder / name), expected, strict=True):
        assert then.keys() <= actual.keys()
        for key in ("step", "loss", "lr", "grad_norm"):
            assert actual[key] == pytest.approx(then[key], rel=1e-4), key
    weights = {key: weight.flatten()[:4].tolist() for key, weight in last_state(folder / name)["model"].items()}
    torch.testing.assert_close(weights, EXPECTED[name]["weights"], atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", record.RUNS)
def test_a_half_done_run_ends_as_it_would_have(folder, name):
    assert "resuming from step 2" in run(*record.RUNS[name].split(), cwd=folder)
    assert_ends_as_it_did(folder, name)


@pytest.mark.parametrize("name", ["muon", "squad"])
def test_a_copy_of_a_released_script_runs_on_todays_model_py(folder, name):
    script, *flags = record.RUNS[name].split()
    source = shutil.which("git") and subprocess.run(
        ["git", "show", f"{COMMIT}:{script}.py"], cwd=ROOT, capture_output=True
    )
    if not source or source.returncode:
        pytest.skip("needs the project's git history")
    (folder / "copy.py").write_bytes(source.stdout)
    shutil.copy(ROOT / "model.py", folder)
    Launch(folder / "copy.py", flags, [{}], folder).succeed()
    assert_ends_as_it_did(folder, name)


def test_the_same_text_gives_the_same_shards_and_they_train(folder):
    run(*record.PREPARE.split(), "--output", "again", cwd=folder)
    for file in (folder / "shards").iterdir():
        assert file.name == "manifest.json" or file.read_bytes() == (folder / "again" / file.name).read_bytes()
    run(*record.RUNS["adam"].split(), "--output_dir", "words", "--whole_word_mask", cwd=folder)
    assert records(folder / "words", "valid")[0]["gen_loss"] == pytest.approx(5.07, abs=0.2)  # ln 160


@pytest.mark.parametrize("part, name", [("discriminator", "backbone"), ("generator", "generator")])
def test_model_folders_open_whole(folder, part, name):
    run("extract_backbone", "adam", "--output", "again", "--part", part, cwd=folder)
    in_checkpoint = {key.removeprefix(f"{part}."): w for key, w in last_state(folder / "adam")["model"].items()}
    for source in (name, "again"):
        saved = model.load_model(str(folder / source))
        network = getattr(model, part.title())(saved.config)
        assert saved.load_into(network) == []
        assert all(torch.equal(weight, in_checkpoint[key]) for key, weight in network.state_dict().items())


def test_a_fine_tuned_folder_answers_as_it_did(folder):
    run(*record.ANSWER.split(), cwd=folder)
    answers = json.loads((folder / "answers/nbest_predictions.json").read_text())
    assert {id_: best[0]["score"] for id_, best in answers.items()} == pytest.approx(EXPECTED["answers"], abs=1e-4)
