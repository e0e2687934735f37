"""Compiles every Triton kernel ahead of time, as a step of `small` launches it, and prints what each needs.

    python bench/kernel_resources.py [bfloat16] [float16] [float32]

It needs Triton, and no GPU or driver.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"  # model.py then imports Triton beside any build of torch
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import model


def _launches(dtype: torch.dtype, window: int) -> dict[str, list[Any]]:
    """Each kernel's arguments, as the real wrappers pass them."""
    found = {}

    def note(kernel: str, _: list[int], *groups: list[Any]) -> None:
        found[kernel] = [argument for group in groups for argument in group]

    ids, noise = torch.zeros(2, 128, dtype=torch.long), torch.zeros(2, 3, 128)
    qkv, logits = (torch.zeros(2, 128, width, dtype=dtype, requires_grad=True) for width in (768, 30592))
    with mock.patch.object(model, "_launch", note):
        model.fused_mask_tokens(ids, noise, model.SpecialIds(0, 101, 102, 103), 0.15, 0.85)
        model.fused_attention(qkv, model.padding_bias(ids == 0), 4, 0.1, window).sum().backward()
        model.fused_loss_and_sample(logits, ids, noise[:, 2], 0.9, True)[0].sum().backward()
    return found


def _resources(name: str, arguments: list[Any], architecture: int) -> list[int]:
    """Registers a thread, bytes spilt, and bytes of shared memory."""
    kernel = getattr(model, name)
    given = list(zip(kernel.params, arguments, strict=True))
    signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(x) for p, x in given}
    constants = {p.name: x for p, x in given if p.is_constexpr}
    aligned = {(p.num,): [["tt.divisibility", 16]] for p, x in given if torch.is_tensor(x) or p.name == "length"}
    source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(source, target, {"enable_fp_fusion": True})
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return [*map(int, re.findall(r"(?:REG|STACK):(\d+)", usage)), compiled.metadata.shared]


if __name__ == "__main__":
    print("| Kernel | Type | Target | Registers | Spilt bytes | Shared bytes |\n" + "|---" * 6 + "|")
    for kind in sys.argv[1:] or ["bfloat16", "float16"]:
        launches = _launches(getattr(torch, kind), 0)
        launches |= {
            f"{name}, window 64": x for name, x in _launches(getattr(torch, kind), 64).items() if "att" in name
        }
        for name, arguments in launches.items():
            for architecture in (80, 90):
                cells = [name, kind, f"sm_{architecture}", *_resources(name.partition(",")[0], arguments, architecture)]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
