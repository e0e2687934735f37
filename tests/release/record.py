"""Records a release: its interface, small files that it writes, and what it computes from them.

    python tests/release/record.py CHECKOUT_OF_THE_RELEASE tests/release/COMMIT

A recorded folder never changes. tests/test_release.py holds today's code against each.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
SCRIPTS = ["prepare_data", "pretrain_electra", "extract_backbone", "finetune_squad"]
_SHAPE = "num_hidden_layers=1,hidden_size=8,embedding_size=4,intermediate_size=16,max_position_embeddings=32"
_STEPS = "--num_train_steps 4 --global_batch_size 4 --log_interval 1 --save_interval 2 --adam_epsilon 1e-3"
_PRETRAIN = f"pretrain_electra --data shards --model_name tiny --config_overrides {_SHAPE} --warmup_steps 1 {_STEPS}"
_FINETUNE = f"finetune_squad --backbone_path backbone --train_file questions.json --dev_file questions.json {_STEPS}"
RUNS = {  # each is kept as it stood after two of its four steps
    "adam": f"{_PRETRAIN} --output_dir adam",
    "muon": f"{_PRETRAIN} --output_dir muon --optimizer muon",
    "squad": f"{_FINETUNE} --output_dir squad --qa_head linear",
}
PREPARE = "prepare_data --input corpus.txt --vocab_size 160 --max_seq_length 32 --valid_fraction 0.2 --whole_words"
ANSWER = "finetune_squad --param_checkpoint reader --dev_file questions.json --output_dir answers"


def parameters(function):
    """Each parameter's name, kind and default, as text."""

    def default(p):
        return None if p.default is p.empty else getattr(p.default, "__name__", repr(p.default))

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def _names(module):
    """The public names that the module itself defines, with the parameters of those that can be called."""
    found, source = {}, "\n" + inspect.getsource(module)
    imported = {} if module.__name__ == "model" else vars(sys.modules["model"])
    for name, value in vars(module).items():
        if name.startswith("_") or name in imported or inspect.ismodule(value):
            continue
        if f"\ndef {name}(" in source or (name.isupper() and name != "IO"):
            found[name] = parameters(value) if f"\ndef {name}(" in source else None
        elif inspect.isclass(value) and value.__module__ == module.__name__:
            found[name] = None if issubclass(value, Exception) else parameters(value)
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for key, member in vars(value).items():
                if not key.startswith("_") and key not in fields:
                    found[f"{name}.{key}"] = parameters(member) if inspect.isfunction(member) else None
    return found


def flags(script):
    """Each flag's number of values and its choices, from the parser that the script's main builds."""
    found = {}

    def look(parser, *_, **__):
        for action in parser._actions:
            for name in action.option_strings or ["positional"]:
                found[name] = {"nargs": action.nargs, "choices": action.choices, "required": action.required}
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", look), contextlib.suppress(SystemExit):
        importlib.import_module(script).main([])
    return found


def _record(release, out):
    sys.path[:0] = [str(release), str(HERE.parent)]
    import samples
    import torch

    def run(command, folder=out):
        script, *words = command.split()
        subprocess.run([sys.executable, release / f"{script}.py", *words], cwd=folder, check=True)

    out.mkdir(parents=True)
    (out / "corpus.txt").write_text(samples.as_text(samples.documents(24)))
    samples.write_squad(out / "questions.json", samples.questions(12, unanswerable=True))
    run(f"{PREPARE} --output shards")
    expected = {}
    for name, command in RUNS.items():
        run(command)
        log = (out / name / "metrics.jsonl").read_text().splitlines(keepends=True)
        weights = torch.load(out / name / "checkpoint-0000004.pt")["model"]
        expected[name] = {
            "log": list(map(json.loads, log)),
            "weights": {key: [round(x, 7) for x in w.flatten()[:4].tolist()] for key, w in weights.items()},
        }
        for path in (out / name).iterdir():
            if path.name != "checkpoint-0000002.pt":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        (out / name / "metrics.jsonl").write_text("".join(log[:2]))
        if name == "adam":
            run("extract_backbone adam --output backbone")
            run("extract_backbone adam --output generator --part generator")
    run(f"{_FINETUNE} --output_dir paper")
    (out / "paper/model").rename(out / "reader")
    shutil.rmtree(out / "paper")
    (out / "shards/.lock").unlink()

    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(out, scratch, dirs_exist_ok=True)
        run(ANSWER, scratch)
        answers = json.loads(Path(scratch, "answers/nbest_predictions.json").read_text())
        expected["answers"] = {id_: best[0]["score"] for id_, best in answers.items()}
        env = os.environ | {"PYTHONPATH": str(release)}
        subprocess.run([sys.executable, HERE / "program.py"], cwd=scratch, env=env, check=True)
        expected["program"] = json.loads(Path(scratch, "program.json").read_text())
    (out / "expected.json").write_text(json.dumps(expected) + "\n")
    names = {name: _names(importlib.import_module(name)) for name in ["model", *SCRIPTS]}
    (out / "interface.json").write_text(json.dumps({"names": names, "flags": {s: flags(s) for s in SCRIPTS}}) + "\n")


if __name__ == "__main__":
    _record(*(Path(word).resolve() for word in sys.argv[1:]))
