"""Checks and times the GPU path in stages, and writes one Markdown report. It needs no network.

    python bench/gpu.py                          every stage, the most telling first
    python bench/gpu.py step kernels             only these
    python bench/gpu.py train --text corpus.txt --train_file train.json --dev_file dev.json --minutes 3

A stage is ended after 8 minutes, and `train` after any --minutes beyond 3 too. One that fails doesn't stop the later
ones. Each adds its commands and their output to the report. With --rehearse, the stages run on the CPU at a small size,
which checks this script but gives no useful times.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from contenders import write_random_shards

_STAGE_SECONDS = 480


class Stage:
    """Runs commands within the stage's time, and keeps what they print."""

    def __init__(self, scratch: Path, args: argparse.Namespace) -> None:
        self.scratch, self.args = scratch, args
        self.began, self.lines = time.monotonic(), list[str]()
        self.deadline = self.began + _STAGE_SECONDS

    def python(self, *words: object) -> str:
        command = [sys.executable, *map(str, words)]
        self.lines.append(f"$ python {shlex.join(command[1:])}")
        print(self.lines[-1], flush=True)
        environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if self.args.rehearse else {"ELECTRA_TEST_GPU": "1"})
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
            try:
                process.wait(self.deadline - time.monotonic())
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                log.seek(0)
                output = log.read()
                self.lines += output.splitlines()[-80:]
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command[1])
        return output

    def dry_run(self, preset: str, rows: int, length: int, *others: str) -> float:
        """Seconds a step under the default settings, which on a GPU are the kernels, compiling and the graph."""
        if self.args.rehearse:
            preset, rows = "tiny", 2
        write_random_shards(self.scratch / "shards", 4096, length)
        flags = [
            "--model_name",
            preset,
            "--global_batch_size",
            rows,
            "--num_train_steps",
            10_000,
            "--do_train",
            *others,
        ]
        return self.seconds_a_step(*flags, "--data", self.scratch / "shards", "--output_dir", self.scratch / "run")

    def seconds_a_step(self, *flags: object) -> float:
        output = self.python("pretrain_electra.py", *flags, "--dry_run")
        return float(re.findall(r"(\S+) seconds a step", output)[0])

    def pytest(self, *files: str) -> None:
        chosen = ["-k", "kernels_train or attention_dropout"] if self.args.rehearse else ["-n", "4", "-m", "gpu"]
        self.python("-m", "pytest", "-q", *chosen, *(f"tests/test_{name}.py" for name in files))

    def speed(self, *jobs: str) -> None:
        smaller = ["--turns", 1, "--rehearse"] if self.args.rehearse else ["--turns", 3]
        self.python("bench/speed.py", *jobs, *smaller)


def step(stage: Stage) -> None:
    """The default step of small, with the checks that every job makes at its start."""
    milliseconds = 1000 * stage.dry_run("small", 128, 128)
    stage.lines.append(f"{milliseconds:.1f} ms a step; the target for 128 x 128 on an H100 is 10.")


def kernels(stage: Stage) -> None:
    """Each kernel against float64, and NCCL with a resume."""
    stage.pytest("triton", "devices")


def train(stage: Stage) -> None:
    """The fast recipe on small for --minutes, without compiling, and then one epoch on the questions."""
    args, folder = stage.args, stage.scratch
    stage.deadline += 60 * max(0, args.minutes - 3)
    if not args.text:
        stage.lines.append("No --text was given, so this is the demo's text, and its score says little.")
        stage.python("examples/demo_data.py", folder)
    text = args.text or [folder / "corpus.txt"]
    files = ["--train_file", args.train_file or folder / "train.json"]
    files += ["--dev_file", args.dev_file or folder / "dev.json"]
    stage.python("prepare_data.py", "--input", *text, "--output", folder / "shards", "--vocab_size", 8192)
    flags = ["--data", folder / "shards", "--output_dir", folder / "run", "--model_name", "small", "--recipe", "fast"]
    flags += ["--no_compile", "--global_batch_size", 1 if args.rehearse else 128]
    seconds = stage.seconds_a_step(*flags, "--num_train_steps", 1000)
    steps = 2 if args.rehearse else max(10, int(60 * args.minutes / seconds))
    pace = ["--log_interval", max(1, steps // 20), "--eval_interval", max(1, steps // 5), "--save_interval", steps]
    stage.python("pretrain_electra.py", *flags, "--num_train_steps", steps, *pace)
    stage.python("extract_backbone.py", folder / "run", "--output", folder / "backbone")
    length = ["--num_train_steps", 1, "--global_batch_size", 1] if args.rehearse else ["--epochs", 1]
    flags = ["--backbone_path", folder / "backbone", "--output_dir", folder / "qa", "--qa_head", "linear"]
    stage.python("finetune_squad.py", *flags, *files, *length)


def base(stage: Stage) -> None:
    """The default step of base, on rows of 512."""
    rows = 2 if stage.args.rehearse else 256
    speed = rows / stage.dry_run("base", rows, 512)
    stage.lines.append(f"{speed:,.0f} rows a second; the target on an H100 is 1,200.")


def peers(stage: Stage) -> None:
    """The step of small beside transformers, with each of our parts switched off in turn."""
    stage.speed("small")


def replay(stage: Stage) -> None:
    """The tuned step against the plain one, and the faults that must make a part step aside."""
    stage.pytest("fused_step")


def squad(stage: Stage) -> None:
    """SQuAD training and prediction beside transformers."""
    stage.speed("squad-train", "squad-predict")


def modern(stage: Stage) -> None:
    """ModernBERT: the default step at the size of small, and then its base model beside transformers."""
    milliseconds = 1000 * stage.dry_run("small", 32, 512, "--architecture", "modernbert")
    stage.lines.append(f"{milliseconds:.1f} ms a step.")
    stage.speed("modernbert-train", "modernbert-predict", "modernbert-long")


def times(stage: Stage) -> None:
    """Each kernel's time beside torch's, and a step's launches."""
    stage.python("bench/kernel_times.py", *["--rehearse"] * stage.args.rehearse)


STAGES = {run.__name__: run for run in (step, kernels, train, base, peers, replay, squad, modern, times)}


def _report(name: str, args: argparse.Namespace) -> bool:
    """Run a stage and add it to the report. Returns whether it passed."""
    with tempfile.TemporaryDirectory() as scratch:
        stage, verdict = Stage(Path(scratch), args), "passed"
        try:
            STAGES[name](stage)
        except subprocess.SubprocessError as error:
            verdict = "ran out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed"
    device = "a rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    heading = f"## {name}: {verdict} in {time.monotonic() - stage.began:.0f} s"
    lines = [heading, "", f"{STAGES[name].__doc__} On {device}, with torch {torch.__version__}.", ""]
    lines += [f"    {line}".replace(scratch, "SCRATCH").replace(str(ROOT), ".") for line in stage.lines]
    with open(args.report, "a") as report:
        report.write("\n".join(lines) + "\n\n")
    print(heading, flush=True)
    return verdict == "passed"


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).resolve()

    listing = "\n".join(f"{name:8} {run.__doc__}" for name, run in STAGES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", default=list(STAGES))
    parser.add_argument("--report", type=path, default="gpu-report.md", help="the file to add to")
    parser.add_argument("--text", type=path, nargs="+", help="what the stage `train` pre-trains on")
    parser.add_argument("--train_file", type=path, help="the questions that it then trains on")
    parser.add_argument("--dev_file", type=path, help="the questions that it scores")
    parser.add_argument("--minutes", type=float, default=3, help="how long it pre-trains")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at a small size")
    args = parser.parse_args()
    if unknown := set(args.stages) - STAGES.keys():
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(STAGES)}")
    if len({bool(x) for x in (args.text, args.train_file, args.dev_file)}) > 1:
        parser.error("--text, --train_file and --dev_file go together")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; pass --rehearse to try the stages on the CPU")
    failed = [name for name in args.stages if not _report(name, args)]
    print(f"The report is in {args.report}.")
    sys.exit(f"error: these stages did not pass: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
