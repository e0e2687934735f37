"""On a GPU: times each Triton kernel beside torch's ways of doing its work, and counts a step's launches.

    python bench/kernel_times.py [--rehearse]

Attention and the head run forward and backward, in bfloat16. Each time is that of a CUDA graph, so Python is left out.
With --rehearse it runs on the CPU, in Triton's interpreter and at a small size, which gives no useful times.
"""

import contextlib
import functools
import itertools
import math
import os
import re
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

REHEARSING = "--rehearse" in sys.argv
if REHEARSING:
    os.environ["TRITON_INTERPRET"] = "1"

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench_cudagraph

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import contenders

import model

DTYPE = torch.float32 if REHEARSING else torch.bfloat16


def _microseconds(work: Callable[[], Any]) -> float:
    return 1e6 * timeit.timeit(work, number=1) if REHEARSING else 1000 * do_bench_cudagraph(work)


def _compare(work: str, ways: dict[str, Callable[[], Any]], differentiate: Tensor | None = None) -> None:
    def turn(way: Callable[[], Any]) -> None:
        out = way()
        if differentiate is not None:
            out = out if torch.is_tensor(out) else out[0]
            torch.autograd.grad(out, differentiate, out.detach())

    times = {name: _microseconds(functools.partial(turn, way)) for name, way in ways.items()}
    for name, time in times.items():
        print(f"| {work} | {name} | {time:,.0f} | {time / times['ours']:.2f} |", flush=True)


def _attention(rows: int, length: int, heads: int) -> None:
    qkv = torch.randn(rows, length, 3 * heads * 64, dtype=DTYPE, requires_grad=True)
    bias = qkv.new_zeros(rows, 1, 1, length)

    def without_a_mask() -> Tensor:
        q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1).transpose(1, 2).flatten(2)

    ways = {
        "ours": lambda: model.fused_attention(qkv, bias, heads, 0.1),
        "torch": lambda: model.torch_attention(qkv, bias, heads, 0.1),
        "torch's flash, which takes no padding": without_a_mask,
    }
    _compare(f"attention, {rows} × {length}, {heads} heads", ways, qkv)


def _three_ways(name: str, *inputs: Any) -> dict[str, Callable[[], Any]]:
    plain = getattr(model, name)
    compiled = torch.compile(plain, disable=REHEARSING)
    forms = {"ours": getattr(model, f"fused_{name}"), "torch": plain, "torch, compiled": compiled}
    return {way: functools.partial(form, *inputs) for way, form in forms.items()}


def _launches() -> None:
    profile, steps = torch.profiler.profile(), itertools.count(1)

    def after_step() -> None:
        if (step := next(steps)) == 2:
            profile.start()
        elif step == 3:
            profile.stop()
            raise TimeoutError

    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(TimeoutError):
        size = ("tiny", 1, 16, "--kernels", "torch") if REHEARSING else ("small", 128, 128)
        contenders.our_pretraining(Path(scratch), *size, "--no_compile").loop(after_step)
    count = sum(bool(re.match("cu(da)?(Launch|GraphLaunch|Memcpy|Memset)", event.name)) for event in profile.events())
    print(f"\nUncompiled, a step of small is {count} launches from the host.")


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)
    print("| Work | Way | Microseconds | Ours is faster by |\n|---|---|---|---|")
    shapes = [(1, 32, 1)] if REHEARSING else [(128, 128, 4), (32, 512, 12), (1, 16384, 12)]
    rows = shapes[0][0]
    with torch.device(contenders.DEVICE), torch.cuda.stream(None if REHEARSING else torch.cuda.Stream()):
        for shape in shapes:
            _attention(*shape)
        logits = F.pad(torch.randn(rows, 19, 30522), (0, 70), value=-math.inf).to(DTYPE).requires_grad_()
        ids, noise = torch.randint(5, 30522, (rows, 128)), torch.rand(rows, 2, 128)
        _compare("the head", _three_ways("loss_and_sample", logits, ids[:, :19].clone(), torch.rand(rows, 19)), logits)
        _compare("masking", _three_ways("mask_tokens", ids, noise, model.SpecialIds(0, 2, 3, 4), 0.15, 0.85))
    _launches()


if __name__ == "__main__":
    main()
