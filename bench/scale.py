"""Time and memory of the data path, at sizes that the tests leave out. Linux only.

python bench/scale.py prepare TEXT.gz TOKENIZER    prepare_data.py beside bare encode_batch_fast; 10 times the text
python bench/scale.py read                         reading a batch
python bench/scale.py shards                       training on 30 billion tokens in 3,000 linked shards
python bench/scale.py long                         masked-LM training on rows of 16,384 tokens
"""

import gzip
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from contenders import write_random_shards

import model
import pretrain_electra


def _measure(script: str, *flags: object, ranks: int = 1) -> tuple[float, float, str]:
    """Seconds, the peak GB of its largest process, and its output."""
    launcher = f"-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node {ranks}".split()
    command = [sys.executable, *(launcher if ranks > 1 else []), str(ROOT / script), *map(str, flags)]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output, (_, status, usage) = process.stdout.read() if process.stdout else "", os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9, output


def _bare_seconds(text: Path, tokenizer_source: str) -> float:
    """In a child, since a process inherits its parent's peak memory."""
    code = f"""import time, model
tokenizer, lines = model.load_tokenizer({tokenizer_source!r}), [x for x in open({str(text)!r}).read().split("\\n") if x]
began = time.perf_counter()
for first in range(0, len(lines), 4096):
    tokenizer.encode_batch_fast(lines[first : first + 4096], add_special_tokens=False)
print(time.perf_counter() - began)"""
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))


def prepare(scratch: Path, text: str, tokenizer: str) -> None:
    with gzip.open(text, "rb") as packed, open(scratch / "1x", "wb") as once, open(scratch / "line", "wb") as line:
        while block := packed.read(2**20):
            once.write(block)
            line.write(block.replace(b"\n", b" "))
    (scratch / "10x").mkdir()
    for i in range(10):
        (scratch / "10x" / str(i)).write_bytes(Path(text).read_bytes())
    bare = [_bare_seconds(scratch / "1x", tokenizer)]
    for name, source, size in (
        ("as given", text, 1),
        ("one line", scratch / "line", 1),
        ("ten times", scratch / "10x", 10),
    ):
        seconds, peak, _ = _measure(
            "prepare_data.py", "--input", source, "--output", scratch / name, "--tokenizer", tokenizer
        )
        bare.append(_bare_seconds(scratch / "1x", tokenizer))
        alone = size * statistics.mean(bare[-2:])
        print(
            f"{name}: {seconds:.1f} s, {peak:.2f} GB; bare {alone:.1f} s, so {alone / seconds:.0%} of its speed",
            flush=True,
        )


def _watch_training(shards: Path, run: Path, steps: int) -> tuple[float, list[int]]:
    """Seconds from the end of the imports to the first log line, and anonymous MB at each line."""
    code = "import torch._dynamo, pretrain_electra; print(flush=True); pretrain_electra.main()"
    flags = "--model_name tiny --recipe paper "
    flags += "--config_overrides hidden_size=8,embedding_size=8,intermediate_size=8,num_hidden_layers=1"
    flags += f" --global_batch_size 4 --num_train_steps {steps} --log_interval 1 --no_compile --gpus -1 --do_train"
    command = [sys.executable, "-c", code, *flags.split(), "--data", str(shards), "--output_dir", str(run)]
    first, memory = 0.0, []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for number, line in enumerate(process.stdout or []):
            if number == 0:
                began = time.perf_counter()
            elif " train " in line:
                first = first or time.perf_counter() - began
                status = Path(f"/proc/{process.pid}/status").read_text()
                memory += [int(kb) // 1024 for kb in re.findall(r"RssAnon:\s*(\d+)", status)]
    if process.returncode:
        sys.exit(f"{command} failed")
    return first, memory


def shards(scratch: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for name, rows, count in (("small", 1024, 1), ("30 billion tokens", 78_125, 3000)):
        folder, run = scratch / name, scratch / f"{name} run"
        write_random_shards(folder, rows, 128, count, vocab=256)
        start, memory = _watch_training(folder, run, 5000)
        model.list_checkpoints(run)[-1].unlink()
        resume, _ = _watch_training(folder, run, 5000)
        at = {step: memory[step - 1] for step in (100, 1000, 2000, 3000, 4000, 4990)}
        print(f"{name}: start {start:.1f} s, resume {resume:.1f} s; anonymous MB by step: {at}", flush=True)


def read(scratch: Path) -> None:
    for count, limit in ((1, None), (3000, None), (3000, 1024)):
        if limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        folder, limit = scratch / f"read {count} {limit}", resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        write_random_shards(folder, 1024, 128, count)
        train = pretrain_electra.Shards({folder: model.read_json(folder / "manifest.json")}, "train", 2**16)
        times = []
        for step in [*range(200)] * 2:  # the second time round, the pages are cached
            began = time.perf_counter()
            train.read(train.shuffled(range(128 * step, 128 * step + 128), seed=0))
            times.append(time.perf_counter() - began)
        print(f"128 rows from {count} shards, {limit} files allowed: {1000 * statistics.median(times[200:]):.2f} ms")
        pretrain_electra._mapper.cache_clear()  # closes its files


def long(scratch: Path) -> None:
    for name, words in (("shorter than a row", 100), ("a full row", 16_382)):
        (scratch / "text").write_text("word " * words)
        _measure("prepare_data.py", "--input", scratch / "text", "--output", scratch / name, "--max_seq_length", 16_384)
        flags = ["--objective", "mlm", "--model_name", "tiny", "--global_batch_size", "2", "--num_train_steps", "2"]
        flags += ["--log_interval", "1", "--data", str(scratch / name), "--output_dir", str(scratch / f"{name} run")]
        seconds, peak, output = _measure("pretrain_electra.py", *flags, ranks=2)
        print(f"{output}{name}: {seconds:.0f} s, {peak:.2f} GB a rank", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] not in (["prepare"], ["read"], ["shards"], ["long"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        globals()[sys.argv[1]](Path(folder), *sys.argv[2:])
