"""Times our steps beside the same work on transformers, and prints a table for each job.

    python bench/speed.py [small] [tiny] [base] [squad-train] [squad-predict] [small-bfloat16] [tiny-bfloat16]
    python bench/speed.py [modernbert-train] [modernbert-predict] [modernbert-long]

Each contender has a process of its own. They take turns, so that a machine whose speed drifts treats them alike,
and each figure is the median turn. A first turn, which compiles, is not counted. Linux only.
"""

import argparse
import ctypes
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
import contenders
from contenders import CUDA


def _pretraining(*shape: Any, dtype: str, thorough: bool) -> dict[str, tuple[Any, ...]]:
    peers: dict[str, tuple[str, ...]] = {"plain": (), "tuned": ("tuned",)}
    ours: dict[str, tuple[str, ...]] = {"ours": ()}
    if CUDA:  # each of our parts switched off in turn
        switches = ["--kernels torch", "--no_cuda_graph", "--no_compile"] if thorough else ["--kernels torch"]
        ours |= {f"ours, {flags}": tuple(flags.split()) for flags in switches}
        peers["tuned, compiled"] = ("tuned", "compiled")
    elif thorough:
        peers["tuned, with our settings"] = ("tuned", "settings")
        peers["tuned and compiled, with our settings"] = ("tuned", "settings", "compiled")
    if not CUDA and dtype == "bfloat16":
        ours["ours, float32"] = ("--dtype", "float32")
    job = {name: ("our_pretraining", *shape, "--dtype", dtype, *flags) for name, flags in ours.items()}
    return job | {name: ("their_pretraining", *shape, dtype, *options) for name, options in peers.items()}


def _squad(*shape: Any) -> dict[str, tuple[Any, ...]]:
    peers: dict[str, tuple[str, ...]] = {"padded to 384": (), "grouped by length": ("grouped",)}
    if not CUDA:
        peers = {} if shape[0] == "modernbert" else peers  # only the fastest, since each takes minutes
        peers["grouped, with our settings"] = ("grouped", "settings")
    return {"ours": ("our_squad", *shape)} | {
        name: ("their_squad", *shape, *options) for name, options in peers.items()
    }


_DTYPE = "bfloat16" if CUDA else "float32"
JOBS = {
    "small": _pretraining("small", 128 if CUDA else 16, 128, dtype=_DTYPE, thorough=True),
    "tiny": _pretraining("tiny", 32, 128, dtype=_DTYPE, thorough=True),
    "base": _pretraining("base", 32 if CUDA else 2, 512, dtype=_DTYPE, thorough=False),
    "squad-train": _squad("small", 32 if CUDA else 16, "train"),
    "squad-predict": _squad("small", 32, "predict"),
    "modernbert-train": _squad("modernbert", 32 if CUDA else 4, "train"),
    "modernbert-predict": _squad("modernbert", 32, "predict"),
    "modernbert-long": {"ours": ("our_long_row", "modernbert", 8192), "theirs": ("their_long_row", "modernbert", 8192)},
}
if not CUDA and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
    JOBS["small-bfloat16"] = _pretraining("small", 16, 128, dtype="bfloat16", thorough=True)
    JOBS["tiny-bfloat16"] = _pretraining("tiny", 32, 128, dtype="bfloat16", thorough=True)


def _timing(pipe: Connection, work: contenders.Work) -> Iterator[None]:
    """Resumed after each turn. Whenever asked, it times some turns, and answers with the peak memory too."""
    while repeats := pipe.recv():
        yield  # a first turn takes back the memory that the last gave up
        if CUDA:
            torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            yield
        if CUDA:
            torch.cuda.synchronize()
        seconds = (time.perf_counter() - began) / repeats
        peak = torch.cuda.max_memory_allocated() if CUDA else 1024 * resource.getrusage(0).ru_maxrss
        torch.cuda.empty_cache() if CUDA else ctypes.CDLL(None).malloc_trim(0)  # or all together would not fit
        pipe.send((seconds, peak, work[1:]))
    sys.exit()


def _serve(pipe: Connection, function: str, *arguments: Any) -> None:
    sys.stdout = sys.stderr
    with tempfile.TemporaryDirectory() as scratch:
        work = getattr(contenders, function)(Path(scratch), *arguments)
        timing = _timing(pipe, work)
        next(timing)
        work.loop(lambda: next(timing))


def measure(job: dict[str, tuple[Any, ...]], turns: int) -> dict[str, list[Any]]:
    """Each contender's turns. One that dies is named and left out, and the others go on."""
    context, pipes = multiprocessing.get_context("spawn"), dict[str, Any]()
    results: dict[str, list[Any]] = {name: [] for name in job}
    processes = []

    def hear(name: str, ask: int = 0) -> None:
        try:
            if ask:
                pipes[name].send(ask)
            results[name].append(pipes[name].recv())
        except (EOFError, OSError):
            print(f"{name} failed, and is left out.", flush=True)
            del results[name]

    try:
        for name, arguments in job.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(theirs, *arguments)))
            processes[-1].start()
            theirs.close()
            pipes[name].send(1)
            if not CUDA:
                pipes[name].poll(None)  # on a GPU's host, all compile at once
        for name in job:
            hear(name)
        for name in [*results] * turns:
            if name in results:
                hear(name, ask=10 if CUDA else 1)
        for name in results:
            pipes[name].send(0)
        for process in processes:
            process.join(30)
    finally:
        for process in processes:
            process.kill()
    return {name: found[1:] for name, found in results.items()}


def compare(job: dict[str, tuple[Any, ...]], turns: int) -> None:
    dtype = "bfloat16" if "bfloat16" in job["ours"] else _DTYPE
    products: dict[str, tuple[str, ...]] = {"matmul": ("matrix_products", dtype)}
    if dtype == "float32":
        products["our matmul"] = ("matrix_products", dtype, "settings")
    results = measure(job | products, turns)
    if not {"ours", "matmul"} <= results.keys():
        sys.exit("error: there is nothing to compare with")

    times = {name: [result[0] for result in results[name]] for name in results}
    seconds = {name: statistics.median(times[name]) for name in times}
    rate = results["matmul"][0][2][2] / seconds["matmul"]
    print(f"torch's matrix products run at {rate / 1e9:,.0f} GFLOP/s.")
    if "our matmul" in seconds:
        print(f"With our settings, at {rate * seconds['matmul'] / seconds['our matmul'] / 1e9:,.0f}.")
    print()
    print("| | Seconds (range) | Rows/s | Tokens/s | Ours is faster by | Peak GB | Share of torch's rate |")
    print("|---" * 7 + "|")
    for name in filter(results.get, job):
        _, peak, (rows, tokens, flops) = results[name][-1]
        speed, ours = tokens / seconds[name], results["ours"][-1][2][1] / seconds["ours"]
        cells = [name, f"{seconds[name]:.3g} ({min(times[name]):.3g} to {max(times[name]):.3g})"]
        cells += [f"{rows / seconds[name]:,.1f}", f"{speed:,.0f}", f"{ours / speed:.2f}", f"{peak / 1e9:.2f}"]
        print("|", " | ".join(cells), f"| {flops / seconds[name] / rate:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--against", metavar="CHECKOUT", help="also time the pre-training step of this other copy")
    parser.add_argument("--rehearse", action="store_true", help="only try the jobs: tiny, 2 rows, and no compiling")
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}; choose from {', '.join(JOBS)}")
    print(f"torch {torch.__version__},", torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} threads")
    for name in args.jobs:
        job = dict(JOBS[name])
        if args.rehearse:
            tiny = "tiny-modernbert" if name.startswith("modernbert") else "tiny"
            job = {who: (work[0], tiny, 2, *work[3:]) for who, work in job.items() if "compiled" not in work}
        function, *arguments = job["ours"]
        if args.against and function == "our_pretraining":
            job["that copy"] = ("another_checkout", args.against, *arguments)
        print(f"\n## {name}: {tuple(arguments)}", flush=True)
        compare(job, args.turns)


if __name__ == "__main__":
    main()
