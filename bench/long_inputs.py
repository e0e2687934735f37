"""Times a masked-LM training step of `tiny` on one long row: our BigBird, transformers', and our full attention.

    python bench/long_inputs.py

Each has a process of its own, with float32, dropout, 30,522 tokens and the optimiser's step. "transformers, tuned"
computes logits only at the masked positions, as ours does, and has our settings for the allocator and oneDNN.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = [str(ROOT), str(ROOT / "baselines")]
import contenders  # noqa: E402
import pretrain_bigbird  # noqa: E402

import model  # noqa: E402
import pretrain_electra  # noqa: E402


def _ours(length: int, folder: Path, sparse: bool) -> Callable[[], Any]:
    contenders.write_random_shards(folder, 8, length)
    flags = ["--data", str(folder), "--output_dir", str(folder / "run"), "--model_name", "tiny", "--objective", "mlm"]
    args = pretrain_electra.read_settings(flags)
    corpus, job = pretrain_electra.Corpus(args), model.Job(args)
    job.dtype = torch.float32
    config = replace(pretrain_bigbird.PRESETS["tiny"][0], max_position_embeddings=length)
    network = pretrain_bigbird.MaskedLm(config) if sparse else pretrain_electra.build_model(args, corpus)[0]
    optimizer = model.Optimizer(network.to(job.device), args)
    batch = pretrain_electra.training_batch(corpus, 0, 1, 1, job)
    return lambda: float(pretrain_electra.train_step(network, optimizer, batch, 1, 1e-4, job)[1])


def _theirs(length: int, tuned: bool) -> Callable[[], Any]:
    import transformers

    config = replace(pretrain_bigbird.PRESETS["tiny"][0], max_position_embeddings=length)
    network = transformers.BigBirdForMaskedLM(transformers.BigBirdConfig(**asdict(config))).to(contenders.DEVICE)
    optimizer = torch.optim.AdamW(network.train().parameters(), 1e-4, fused=True)
    ids = torch.randint(5, config.vocab_size, (1, length), device=contenders.DEVICE)
    chosen = torch.rand(ids.shape, device=ids.device) < 0.15
    if tuned:
        contenders._borrow_our_settings()

    def step() -> float:
        if tuned:
            loss = F.cross_entropy(network.cls(network.bert(ids)[0][chosen]), ids[chosen])
        else:
            loss = network(ids, labels=ids.where(chosen, -100)).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    return step


def _measure(name: str, length: int) -> tuple[float, float]:
    """A step's median seconds after the first, and the process's peak GB."""
    with tempfile.TemporaryDirectory() as folder:
        if name.startswith("transformers"):
            step = _theirs(length, tuned=name.endswith("tuned"))
        else:
            step = _ours(length, Path(folder), sparse=name == "ours")
        times: list[float] = []
        while len(times) < 2 or sum(times) < 8:
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    rows = [("ours", 4096), ("transformers", 4096), ("transformers, tuned", 4096), ("ours", 16384)]
    print("| Step | Tokens | Seconds | Peak GB |\n|---|---|---|---|")
    for name, length in [*rows, ("our full attention", 16384)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, memory = process.submit(_measure, name, length).result()
        print(f"| {name} | {length:,} | {seconds:.3f} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    main()
