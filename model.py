"""ELECTRA (Clark et al., 2020) in plain PyTorch, and what its scripts share.

The first half is the model: shapes, kernels, networks and the optimiser. It refers to nothing in the second half, which
is files and processes: tokenizers, model folders, checkpoints, flags, the job and the run.
"""

import argparse
import ast
import contextlib
import copy
import ctypes
import errno
import fcntl
import filecmp
import functools
import gc
import glob
import gzip
import importlib.util
import itertools
import json
import math
import os
import pickle
import re
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import (
    IO,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NoReturn,
    Protocol,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from tqdm import tqdm

try:
    if not (torch.version.cuda or "TRITON_INTERPRET" in os.environ):
        raise ImportError  # a job that can't use the kernels is spared the wait
    import triton.language as tl
    from triton import jit as _kernel
except ImportError:  # the kernels are then plain functions that nothing calls
    tl, _kernel = SimpleNamespace(tensor=None, constexpr=None), lambda function: function

FORMAT_VERSION = 1  # of shards, checkpoints and model folders


class UserError(Exception):
    """A fault that the user can mend. Scripts print it without a traceback, so it names the place and the remedy."""


def say(message: str, file: IO[str] | None = None) -> None:
    """Print once for the whole job, clear of any progress bar. A lost terminal must not end a run."""
    if os.environ.get("RANK", "0") == "0":
        with contextlib.suppress(OSError):
            tqdm.write(_printable(message), file)
            sys.stdout.flush()


def _printable(text: str) -> str:
    """Users' ids, names and passages may hold characters that a terminal would obey."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda c: ascii(c[0])[1:-1], text)


# ==== THE MODEL =======================================================================================================

# ---- Shapes and presets ----------------------------------------------------------------------------------------------


MAX_VOCAB, MAX_LENGTH = 2**22, 2**20  # these and the next are far past any real model, and stop a slip of the finger
_LARGEST = {"num_hidden_layers": 2**10, "hidden_size": 2**15, "num_attention_heads": 2**10, "embedding_size": 2**15}
_LARGEST |= {"intermediate_size": 2**17, "vocab_size": MAX_VOCAB, "max_position_embeddings": MAX_LENGTH}
_LARGEST |= {"type_vocab_size": 2**10}
_MOST_WEIGHTS = 2**34


@dataclass(frozen=True)
class Config:
    """The shape of one network, under the names that transformers' config.json uses."""

    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    embedding_size: int
    vocab_size: int = 30522
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        for name, most in _LARGEST.items():
            if not (isinstance(value := getattr(self, name), int) and 0 < value <= most):
                raise UserError(f"{name} is {value!r}; make it a whole number from 1 to {most:,}")
        weights = self.flops(1) // 6 + (self.vocab_size + self.max_position_embeddings) * self.embedding_size
        if weights > _MOST_WEIGHTS:
            raise UserError(f"this shape has {weights:,} weights, and the limit is {_MOST_WEIGHTS:,}; choose a smaller")
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps"):
            if not (isinstance(value := getattr(self, name), int | float) and 0 <= value < 1):
                raise UserError(f"{name} is {value!r}; make it at least 0 and below 1")
        if self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"hidden_size {self.hidden_size} can't be split over {self.num_attention_heads} attention "
                "heads; choose a width that can (any multiple of 64 suits a generator)"
            )

    def generator(self, units_scale: float, layers_scale: float = 1.0) -> "Config":
        """The generator that the paper pairs with this discriminator."""
        hidden = max(1, round(self.hidden_size * units_scale))
        layers = max(1, round(self.num_hidden_layers * layers_scale))
        heads = max(1, hidden // 64)
        return replace(
            self, num_hidden_layers=layers, hidden_size=hidden, num_attention_heads=heads, intermediate_size=4 * hidden
        )

    def flops(self, length: int) -> int:
        """Of an encoder's matrix products for one row, forward and backward: 6 for each weight or score, per token."""
        hidden = self.hidden_size
        layer = 4 * hidden**2 + 2 * hidden * self.intermediate_size + 2 * length * hidden
        projection = 0 if self.embedding_size == hidden else self.embedding_size * hidden
        return 6 * length * (self.num_hidden_layers * layer + projection)


class Preset(NamedTuple):
    config: Config
    generator_units_scale: float
    global_batch_size: int
    lr: float
    warmup_steps: int
    num_train_steps: int
    mask_prob: float
    squad_lr: float
    squad_layerwise_decay: float
    muon_lr: float


# Config(layers, hidden, heads, intermediate, embedding), then the other fields in the order above.
PRESETS = {
    "tiny": Preset(Config(2, 128, 2, 512, 128), 1 / 2, 32, 1e-3, 100, 2_000, 0.15, 1e-3, 0.8, 6e-3),
    "small": Preset(Config(12, 256, 4, 1024, 128), 1 / 4, 128, 5e-4, 10_000, 1_000_000, 0.15, 3e-4, 0.8, 1e-3),
    "base": Preset(Config(12, 768, 12, 3072, 768), 1 / 3, 256, 2e-4, 10_000, 766_000, 0.15, 1e-4, 0.8, 4e-4),
    "large": Preset(Config(24, 1024, 16, 4096, 1024), 1 / 4, 2048, 2e-4, 10_000, 400_000, 0.25, 5e-5, 0.9, 4e-4),
}
PRESETS |= {f"google_electra_{size}": PRESETS[size] for size in ("small", "base", "large")}


class SpecialIds(NamedTuple):
    pad: int
    cls: int
    sep: int
    mask: int


# ---- Dropout, attention, masking and sampling ------------------------------------------------------------------------
#
# These plain forms are the specification, and the ones to edit. The next section fuses three of them for GPUs. A job
# compares both forms as it starts, and keeps to the plain ones if they differ.

_ATTENTION_SCORES = 2**24  # the most scores that the CPU path holds at once for a row
_GPU_SCORES = 2**32 - 1  # in one call: past this, torch 2.13 drops other weights backward than it did forward
_VOCAB_BLOCK = 128  # the head's vocabulary is padded to a multiple of this


def dropout(x: Tensor, p: float) -> Tensor:
    """Dropout that draws, on a CPU, one random word per row and per column in place of one per element.

    Multiplying by an odd number permutes the odd 32-bit words, so each row and each column of the products is an
    independent uniform sample. Stock dropout draws every element from one serial generator.
    """
    if p == 0 or x.is_cuda:
        return F.dropout(x, p)
    rows = torch.randint(-(2**31), 2**31, (*x.shape[:-1], 1), dtype=torch.int32) | 1
    columns = torch.randint(-(2**31), 2**31, x.shape[-1:], dtype=torch.int32) | 1
    keep = (rows * columns).ge_(round(p * 2**32) - 2**31)
    return x * keep.to(x.dtype).div_(1 - p)


def attention(qkv: Tensor, bias: Tensor | list[Tensor] | Callable[..., Tensor], heads: int, p: float) -> Tensor:
    """Self-attention with dropout p, from qkv [batch, length, 3 * hidden] and bias [batch, 1, 1, length]."""
    if callable(bias):  # the caller attends in a way of its own
        return bias(qkv, heads, p)
    if isinstance(bias, list):  # a packed Encoder lays blocks of rows end to end, and gives each block's bias
        blocks = zip(qkv[0].split([b.numel() for b in bias]), bias, strict=True)
        return torch.cat([attention(x.unflatten(0, (len(b), -1)), b, heads, p).flatten(0, 1) for x, b in blocks])[None]
    if bias.dtype == torch.int32:  # a fused Encoder gives the rows' lengths in its place
        return fused_attention(qkv, bias, heads, p)
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # each [batch, heads, length, head size]
    block = max(1, _ATTENTION_SCORES // (heads * q.shape[2]))
    if qkv.is_cuda:
        out = _attend_on_gpu(q, k, v, bias, p)
    elif p == 0 and not (q.requires_grad and q.dtype == torch.bfloat16 and q.shape[2] <= 512):
        # The CPU's fused kernel has no dropout, and in bfloat16 its backward pass is four times slower than _attend's.
        out = F.scaled_dot_product_attention(q, k, v, bias)
    elif q.shape[2] <= block:
        out = _attend(q, k, v, bias, p)
    else:
        out = _AttendInBlocks.apply(q, k, v, bias, p, block)
    return out.transpose(1, 2).flatten(2)


def _padding_bias(real: Tensor) -> Tensor:
    return torch.where(real, 0.0, -10000.0)[:, None, None]  # finite, so that a row of padding alone stays finite


def _attend_on_gpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    """torch's memory-efficient kernel, kept to the inputs that it takes and gets right."""
    rows, heads, length, size = q.shape
    if size % 8:  # or torch would store all the scores
        q, k, v = (F.pad(x, (0, -size % 8)) for x in (q, k, v))
    if rows * heads * length**2 <= _GPU_SCORES:
        return F.scaled_dot_product_attention(q, k, v, bias, p, scale=size**-0.5)[..., :size]
    block = _GPU_SCORES // (rows * heads * length)
    blocks = zip(q.split(block, 2), bias.expand(-1, -1, length, -1).split(block, 2), strict=True)
    parts = [F.scaled_dot_product_attention(queries, k, v, part, p, scale=size**-0.5) for queries, part in blocks]
    return torch.cat(parts, 2)[..., :size]


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return dropout(scores.add_(bias).softmax(-1), p) @ v


class _AttendInBlocks(torch.autograd.Function):
    """One block of queries at a time, computed again in the backward pass, so that memory is linear in length.

    Nothing that a block allocates may outlive it. What torch's own checkpointing keeps is small, but it lands among
    the freed scores, and the heap then grows as if they were never freed.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, block: int) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.p, ctx.block = p, block
        ctx.random_state = torch.get_rng_state()
        out = torch.empty_like(q)
        for queries, part in zip(q.split(block, 2), out.split(block, 2), strict=True):
            part.copy_(_attend(queries, k, v, bias, p))
        return out

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = (x.detach().requires_grad_() for x in ctx.saved_tensors[:3])
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(ctx.random_state)  # the forward pass's dropout masks
            for queries, part in zip(q.split(ctx.block, 2), gradient.split(ctx.block, 2), strict=True):
                _attend(queries, k, v, ctx.saved_tensors[3], ctx.p).backward(part)
        return q.grad, k.grad, v.grad, None, None, None


def mask_tokens(
    ids: Tensor, noise: Tensor, special: SpecialIds, mask_prob: float, replace_prob: float, starts: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose positions without replacement, from uniforms `noise` [batch, 2, length]; whole words given their `starts`.

    Returns the generator's input, and for each slot [batch, slots] its position and whether it is used.
    """
    length = ids.shape[1]
    slots = _slots(length, mask_prob)
    real = ids != special.pad
    candidates = real & (ids != special.cls) & (ids != special.sep) & (ids != special.mask)
    count = (real.sum(1, keepdim=True) * mask_prob).round().long()
    count = count.clamp(1, slots).minimum(candidates.sum(1, keepdim=True))
    if starts is not None:
        starts = starts | ~candidates | ~candidates.roll(1, 1)
        first = (torch.arange(length, device=ids.device) * starts).cummax(1).values  # where each token's word starts
        noise = noise.gather(2, first[:, None].expand_as(noise))
        candidates = _choose_words(noise[:, 0], first, starts, candidates, count)
        count = candidates.sum(1, keepdim=True)
    positions = noise[:, 0].masked_fill(~candidates, math.inf).argsort(dim=1, stable=True)[:, :slots]
    used = torch.arange(slots, device=ids.device) < count
    hidden = used & (noise[:, 1].gather(1, positions) < replace_prob)
    shown = ids.gather(1, positions).masked_fill(hidden, special.mask)
    return ids.scatter(1, positions, shown), positions, used


def _slots(length: int, mask_prob: float) -> int:
    return min(length, max(1, int((mask_prob + 0.005) * length)))


def _choose_words(noise: Tensor, first: Tensor, starts: Tensor, candidates: Tensor, count: Tensor) -> Tensor:
    """Take words in the order of their noise while they fit into `count` tokens, and pass over those that don't."""
    sizes = torch.zeros_like(first).scatter_add(1, first, candidates.long()).gather(1, first)
    order = noise.argsort(dim=1, stable=True)  # a word's tokens share its noise, so they stay together
    sizes, starts, candidates = (x.gather(1, order) for x in (sizes, starts, candidates))
    chosen = torch.zeros_like(candidates)
    for _ in range(4):  # a fixed number of rounds, each of which fills the room that a too-long word left
        room = count - chosen.sum(1, keepdim=True)
        fits = candidates & ~chosen & (sizes <= room)
        chosen = chosen | (fits & ((sizes * (fits & starts)).cumsum(1) <= room))
    return chosen.scatter(1, order, chosen)


def loss_and_sample(
    logits: Tensor, targets: Tensor, uniforms: Tensor, temperature: float = 1.0, disallow_correct: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """From one softmax of [batch, slots, padded vocab]: each slot's loss and sample, and if its target is best."""
    losses, probs, correct = _CrossEntropy.apply(logits.float(), targets[..., None])
    if disallow_correct or temperature != 1:
        scores = logits.detach().float() / temperature
        probs = (scores.scatter(-1, targets[..., None], -math.inf) if disallow_correct else scores).softmax(-1)
    # Inverse CDF in two levels, block then token, which spares a running sum over the whole vocabulary.
    blocks = probs.unflatten(-1, (-1, _VOCAB_BLOCK))
    masses = blocks.sum(-1)
    block, rest = _invert_cdf(masses, uniforms[..., None] * masses.sum(-1, keepdim=True))
    inside = blocks.gather(-2, block[..., None].expand(-1, -1, 1, _VOCAB_BLOCK))[..., 0, :]
    samples = block * _VOCAB_BLOCK + _invert_cdf(inside, rest)[0]
    return losses, samples[..., 0], correct


class _CrossEntropy(torch.autograd.Function):
    """Also gives the probabilities and whether the target is best. Autograd would take three exponentials, not one."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probs, gap = logits.softmax(-1), logits.amax(-1) - logits.gather(-1, targets)[..., 0]
        ctx.save_for_backward(probs, targets)
        ctx.mark_non_differentiable(probs)
        ctx.set_materialize_grads(False)
        return gap - probs.amax(-1).log(), probs, gap == 0  # the target's own probability may round to 0

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, *_: Any) -> tuple[Tensor, None]:
        probs, targets = ctx.saved_tensors
        return (probs * d_losses[..., None]).scatter_add_(-1, targets, -d_losses[..., None]), None


def _invert_cdf(masses: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """The entry whose interval holds `point`, and how far into it that lies. Rounding can't select an empty entry."""
    before = F.pad(masses.cumsum(-1), (1, -1))
    reached = (masses > 0) & (before <= point)
    index = (torch.arange(masses.shape[-1], device=masses.device) * reached).amax(-1, keepdim=True)
    return index, point - before.gather(-1, index)


# ---- The same, fused in Triton ---------------------------------------------------------------------------------------
#
# A kernel takes its inputs, its outputs, its whole numbers and its fractions, in that order. Names in capitals are
# fixed when it is compiled.


@torch.library.custom_op("nanoelectra::launch", mutates_args=["outputs"])
def _launch(
    kernel: str, grid: list[int], inputs: list[Tensor], outputs: list[Tensor], whole: list[int], fractions: list[float]
) -> None:
    """As an operator, a launch is opaque to torch.compile, which then needs no break in its graph."""
    globals()[kernel][tuple(grid)](
        *(x.contiguous() for x in inputs), *outputs, *whole, *fractions, enable_fp_fusion=True
    )


def fused_attention(qkv: Tensor, lengths: Tensor, heads: int, p: float) -> Tensor:
    """`attention` over the first `lengths` [batch] tokens of each row. The output at padding is 0."""
    seed = torch.randint(2**62, (1,), device=qkv.device) if p else lengths.new_empty(1, dtype=torch.int64)
    return _FusedAttention.apply(qkv, lengths, seed, heads, float(p))


class _FusedAttention(torch.autograd.Function):
    """FlashAttention's method (Dao et al., 2022): scores exist a tile at a time, and are computed again backward."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, lengths: Tensor, seed: Tensor, heads: int, p: float) -> Tensor:
        rows, length, packed = qkv.shape
        out = qkv.new_empty(rows, length, packed // 3)
        log_sums = qkv.new_empty(rows, heads, length, dtype=torch.float32)
        ctx.heads, ctx.p = heads, p
        _launch_attention("_attention_forward", [qkv, lengths, seed], [out, log_sums], heads, p)
        ctx.save_for_backward(qkv, lengths, seed, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, lengths, seed, out, log_sums = ctx.saved_tensors
        d_qkv, means = qkv.new_empty(qkv.shape), torch.empty_like(log_sums)
        inputs = [qkv, lengths, seed, d_out, log_sums]
        _launch_attention("_attention_queries_backward", [*inputs, out], [d_qkv, means], ctx.heads, ctx.p)
        _launch_attention("_attention_keys_backward", [*inputs, means], [d_qkv], ctx.heads, ctx.p)
        return d_qkv, None, None, None, None


def _launch_attention(kernel: str, inputs: list[Tensor], outputs: list[Tensor], heads: int, p: float) -> None:
    """One program for each block of tokens, head and row."""
    rows, length, packed = inputs[0].shape
    block = 32 if inputs[0].dtype == torch.float32 else 64  # so that tiles fit a GPU's shared memory
    grid = [(length + block - 1) // block, heads, rows]
    _launch(kernel, grid, inputs, outputs, [length, heads, packed // (3 * heads), block], [p])


@_kernel
def _attention_forward(
    qkv: tl.tensor, lengths: tl.tensor, seed: tl.tensor, out: tl.tensor, log_sums: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    """A block of queries reads the keys block by block, and rescales its sums whenever its top score rises."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    queries, real, reach, start, stream = _my_block(lengths, length, HEADS, BLOCK)
    qkv += 3 * start * HIDDEN + tl.program_id(1) * SIZE
    out += start * HIDDEN + tl.program_id(1) * SIZE
    q = _read(qkv, queries, real, 3 * HIDDEN, SIZE)
    top = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for first in range(0, reach, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        k = _read(qkv + HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        v = _read(qkv + 2 * HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        scores = _scores(q, k, keys[None, :] < real, SIZE)  # [queries, keys]
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        weights = _drop(weights, seed, stream, queries[:, None], keys[None, :], P)
        mixed = mixed * shrink[:, None] + _product(weights, v)
        top = new_top
    total = tl.maximum(total, 1.0)  # it is less only in a block of padding
    _write(out, queries, length, HIDDEN, SIZE, tl.where(queries[:, None] < real, mixed / total[:, None], 0.0))
    tl.store(log_sums + stream * length + queries, top + tl.log2(total), queries < length)


@_kernel
def _attention_queries_backward(
    qkv: tl.tensor, lengths: tl.tensor, seed: tl.tensor, d_out: tl.tensor, log_sums: tl.tensor, out: tl.tensor,
    d_qkv: tl.tensor, means: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a block of queries, and for each the mean of its weights' gradients, which softmax subtracts."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    queries, real, reach, start, stream = _my_block(lengths, length, HEADS, BLOCK)
    packed = 3 * start * HIDDEN + tl.program_id(1) * SIZE
    plain = start * HIDDEN + tl.program_id(1) * SIZE
    q = _read(qkv + packed, queries, real, 3 * HIDDEN, SIZE)
    d_mixed = _read(d_out + plain, queries, real, HIDDEN, SIZE)
    mean = tl.sum(d_mixed.to(tl.float32) * _read(out + plain, queries, real, HIDDEN, SIZE), 1)
    log_sum = tl.load(log_sums + stream * length + queries, queries < real, 0.0)
    d_q = tl.zeros(q.shape, tl.float32)
    for first in range(0, reach, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        k = _read(qkv + packed + HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        v = _read(qkv + packed + 2 * HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        weights = tl.exp2(_scores(q, k, keys[None, :] < real, SIZE) - log_sum[:, None])  # [queries, keys]
        d_weights = _drop(_product(d_mixed, tl.trans(v)), seed, stream, queries[:, None], keys[None, :], P)
        d_q += _product(weights * (d_weights - mean[:, None]), k)
    _write(d_qkv + packed, queries, length, 3 * HIDDEN, SIZE, d_q * SIZE**-0.5)
    tl.store(means + stream * length + queries, mean, queries < length)


@_kernel
def _attention_keys_backward(
    qkv: tl.tensor, lengths: tl.tensor, seed: tl.tensor, d_out: tl.tensor, log_sums: tl.tensor, means: tl.tensor,
    d_qkv: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of a block of keys and values. No two programs write to one place, so every run is the same."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    keys, real, reach, start, stream = _my_block(lengths, length, HEADS, BLOCK)
    packed = 3 * start * HIDDEN + tl.program_id(1) * SIZE
    plain = start * HIDDEN + tl.program_id(1) * SIZE
    k = _read(qkv + packed + HIDDEN, keys, real, 3 * HIDDEN, SIZE)
    v = _read(qkv + packed + 2 * HIDDEN, keys, real, 3 * HIDDEN, SIZE)
    d_k = tl.zeros(k.shape, tl.float32)
    d_v = tl.zeros(v.shape, tl.float32)
    for first in range(0, reach, BLOCK):
        queries = first + tl.arange(0, BLOCK)
        q = _read(qkv + packed, queries, real, 3 * HIDDEN, SIZE)
        d_mixed = _read(d_out + plain, queries, real, HIDDEN, SIZE)
        log_sum = tl.load(log_sums + stream * length + queries, queries < real, 0.0)
        mean = tl.load(means + stream * length + queries, queries < real, 0.0)
        weights = tl.exp2(_scores(k, q, keys[:, None] < real, SIZE) - log_sum[None, :])  # [keys, queries]
        kept = _drop(weights, seed, stream, queries[None, :], keys[:, None], P)
        d_v += _product(kept, d_mixed)
        d_k += _product(kept * _product(v, tl.trans(d_mixed)) - weights * mean[None, :], q)
    _write(d_qkv + packed + HIDDEN, keys, length, 3 * HIDDEN, SIZE, d_k * SIZE**-0.5)
    _write(d_qkv + packed + 2 * HIDDEN, keys, length, 3 * HIDDEN, SIZE, d_v)


@_kernel
def _my_block(lengths: tl.tensor, length: int, HEADS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tokens, its row's real length, how far it must read, where the row starts, and its head's number.

    A block that holds only padding reads nothing.
    """
    first, row = tl.program_id(0) * BLOCK, tl.program_id(2).to(tl.int64)
    real = tl.load(lengths + row)
    reach = tl.where(first < real, real, 0)
    return first + tl.arange(0, BLOCK), real, reach, row * length, row * HEADS + tl.program_id(1)


@_kernel
def _read(head: tl.tensor, tokens: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """A head's vectors [tokens, units], with zeros from token `end` on, and up to a width that tiles can have."""
    WIDTH: tl.constexpr = max(16, 1 << (SIZE - 1).bit_length())
    units = tl.arange(0, WIDTH)[None, :]
    return tl.load(head + tokens[:, None] * STRIDE + units, (tokens[:, None] < end) & (units < SIZE), 0.0)


@_kernel
def _write(
    head: tl.tensor, tokens: tl.tensor, end: int, STRIDE: tl.constexpr, SIZE: tl.constexpr, x: tl.tensor
) -> None:
    units = tl.arange(0, x.shape[1])[None, :]
    tl.store(head + tokens[:, None] * STRIDE + units, x, (tokens[:, None] < end) & (units < SIZE))


@_kernel
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")  # by default, float32 would keep only 10 bits


@_kernel
def _scores(a: tl.tensor, b: tl.tensor, visible: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """In base 2, whose power is one instruction."""
    return tl.where(visible, _product(a, tl.trans(b)) * (SIZE**-0.5 * 1.4426950408889634), float("-inf"))


@_kernel
def _drop(
    x: tl.tensor, seed: tl.tensor, stream: tl.tensor, queries: tl.tensor, keys: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """`dropout`'s products of random words. Each follows from seed, head and position, so no mask is stored."""
    if P > 0:
        for_queries, for_keys, _, _ = tl.randint4x(tl.load(seed), stream.to(tl.int32))
        products = _odd_word(for_queries, queries) * _odd_word(for_keys, keys)
        x = tl.where(products >= (P * 2**32 + tl.zeros([], tl.float32)).to(tl.uint32), x * (1 / (1 - P)), 0.0)
    return x


@_kernel
def _odd_word(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """With MurmurHash3's mixing constants. Philox for every position would cost more than the softmax."""
    word = key.to(tl.uint32) ^ (counter.to(tl.uint32) * 0x9E3779B9)
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return (word ^ (word >> 16)) | 1


def fused_mask_tokens(
    ids: Tensor, noise: Tensor, special: SpecialIds, mask_prob: float, replace_prob: float, starts: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`mask_tokens` in one launch. Whole words stay with torch."""
    if starts is not None:
        return mask_tokens(ids, noise, special, mask_prob, replace_prob, starts)
    (rows, length), block = ids.shape, 64
    slots = _slots(length, mask_prob)
    masked, positions = ids.new_empty(rows, length), ids.new_empty(rows, slots)
    used = ids.new_empty(rows, slots, dtype=torch.bool)
    whole = [length, noise.shape[1], slots, *special, block]
    grid = [rows, (length + block - 1) // block]
    _launch("_mask", grid, [ids, noise], [masked, positions, used], whole, [mask_prob, replace_prob])
    return masked, positions, used


@_kernel
def _mask(
    ids: tl.tensor, noise: tl.tensor, masked: tl.tensor, positions: tl.tensor, used: tl.tensor,
    LENGTH: tl.constexpr, CHANNELS: tl.constexpr, SLOTS: tl.constexpr,
    PAD: tl.constexpr, CLS: tl.constexpr, SEP: tl.constexpr, MASK: tl.constexpr, BLOCK: tl.constexpr,
    mask_prob: float, replace_prob: float,
) -> None:  # fmt: skip
    """No sorting: a token's slot is the number of tokens that come before it in the order of their noise."""
    row = tl.program_id(0).to(tl.int64)
    ids += row * LENGTH
    noise += row * CHANNELS * LENGTH
    mine = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    my_ids, my_noise = _candidates(ids, noise, mine, LENGTH, PAD, CLS, SEP, MASK)
    slot = tl.zeros([BLOCK], tl.int32)
    real = tl.zeros([], tl.int32)
    candidates = tl.zeros([], tl.int32)
    for first in range(0, LENGTH, BLOCK):
        others = first + tl.arange(0, BLOCK)
        their_ids, their_noise = _candidates(ids, noise, others, LENGTH, PAD, CLS, SEP, MASK)
        tied = (their_noise[None, :] == my_noise[:, None]) & (others[None, :] < mine[:, None])
        slot += tl.sum(((their_noise[None, :] < my_noise[:, None]) | tied).to(tl.int32), 1)
        real += tl.sum((their_ids != PAD).to(tl.int32))
        candidates += tl.sum((their_noise < float("inf")).to(tl.int32))

    share = real.to(tl.float32) * mask_prob
    count = share.to(tl.int32)
    count += (share > count + 0.5) | ((share == count + 0.5) & (count % 2 == 1))  # a half goes to the even number
    count = tl.minimum(tl.minimum(tl.maximum(count, 1), SLOTS), candidates)
    hidden = (slot < count) & (tl.load(noise + LENGTH + mine, mine < LENGTH, 1.0) < replace_prob)
    tl.store(masked + row * LENGTH + mine, tl.where(hidden, MASK, my_ids), mine < LENGTH)
    tl.store(positions + row * SLOTS + slot, mine, (mine < LENGTH) & (slot < SLOTS))
    tl.store(used + row * SLOTS + slot, slot < count, (mine < LENGTH) & (slot < SLOTS))


@_kernel
def _candidates(
    ids: tl.tensor, noise: tl.tensor, places: tl.tensor,
    LENGTH: tl.constexpr, PAD: tl.constexpr, CLS: tl.constexpr, SEP: tl.constexpr, MASK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The tokens at these places, and their noise, which is infinite where they can't be chosen."""
    tokens = tl.load(ids + places, places < LENGTH, PAD)
    ordinary = (tokens != PAD) & (tokens != CLS) & (tokens != SEP) & (tokens != MASK)
    return tokens, tl.load(noise + places, ordinary, float("inf"))


def fused_loss_and_sample(
    logits: Tensor, targets: Tensor, uniforms: Tensor, temperature: float = 1.0, disallow_correct: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`loss_and_sample` in one launch. Backward, the gradient is written straight in the logits' type."""
    return _FusedHead.apply(logits, targets, uniforms, float(temperature), disallow_correct)


_HEAD_BLOCK = 2048


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, uniforms: Tensor, temperature: float, disallow_correct: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        kinds = (torch.float32, torch.int64, torch.bool, torch.float32)
        losses, samples, correct, log_sums = outputs = [logits.new_empty(targets.shape, dtype=kind) for kind in kinds]
        whole = [logits.shape[-1], _HEAD_BLOCK, int(disallow_correct)]
        _launch("_head_forward", [targets.numel()], [logits, targets, uniforms], outputs, whole, [temperature])
        ctx.save_for_backward(logits, targets, log_sums)
        return losses, samples, correct

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, log_sums = ctx.saved_tensors
        d_logits, vocab = logits.new_empty(logits.shape), logits.shape[-1]
        grid = [targets.numel(), (vocab + _HEAD_BLOCK - 1) // _HEAD_BLOCK]
        _launch("_head_backward", grid, [logits, targets, log_sums, d_losses], [d_logits], [vocab, _HEAD_BLOCK], [])
        return d_logits, None, None, None, None


@_kernel
def _head_forward(
    logits: tl.tensor, targets: tl.tensor, uniforms: tl.tensor,
    losses: tl.tensor, samples: tl.tensor, correct: tl.tensor, log_sums: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, DISALLOW_CORRECT: tl.constexpr, TEMPERATURE: tl.constexpr,
) -> None:  # fmt: skip
    """One program a slot. It reads the logits once for the loss, and again, from the cache, for the sample."""
    slot = tl.program_id(0).to(tl.int64)
    logits += slot * VOCAB
    target = tl.load(targets + slot)
    of_target = tl.load(logits + target).to(tl.float32)
    top, total = _top_and_total(logits, -1, 1.0, VOCAB, BLOCK)
    tl.store(losses + slot, top - of_target + tl.log(total))
    tl.store(correct + slot, of_target == top)
    tl.store(log_sums + slot, top + tl.log(total))

    banned = target if DISALLOW_CORRECT else -1
    if DISALLOW_CORRECT or TEMPERATURE != 1:
        top, total = _top_and_total(logits, banned, TEMPERATURE, VOCAB, BLOCK)
    point = tl.load(uniforms + slot) * total
    chosen, rest, before = 0, 0.0, 0.0  # the block whose interval holds the point, and how far into it that lies
    for first in range(0, VOCAB, BLOCK):
        mass = tl.sum(tl.exp(_tempered(logits, first, banned, TEMPERATURE, VOCAB, BLOCK) - top))
        reached = (mass > 0) & (before <= point)
        chosen = tl.where(reached, first, chosen)
        rest = tl.where(reached, point - before, rest)
        before += mass
    masses = tl.exp(_tempered(logits, chosen, banned, TEMPERATURE, VOCAB, BLOCK) - top)
    within = (masses > 0) & (tl.cumsum(masses, 0) - masses <= rest)
    tl.store(samples + slot, chosen + tl.max(tl.where(within, tl.arange(0, BLOCK), 0)))


@_kernel
def _head_backward(
    logits: tl.tensor, targets: tl.tensor, log_sums: tl.tensor, d_losses: tl.tensor, d_logits: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + slot * VOCAB + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
    errors = tl.exp(scores - tl.load(log_sums + slot)) - (tokens == tl.load(targets + slot)).to(tl.float32)
    tl.store(d_logits + slot * VOCAB + tokens, errors * tl.load(d_losses + slot), tokens < VOCAB)


@_kernel
def _top_and_total(
    logits: tl.tensor, banned: tl.tensor, TEMPERATURE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest score, and the sum of exp(score - that)."""
    top, total = -1e30, 0.0
    for first in range(0, VOCAB, BLOCK):
        scores = _tempered(logits, first, banned, TEMPERATURE, VOCAB, BLOCK)
        new_top = tl.maximum(top, tl.max(scores))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top))
        top = new_top
    return top, total


@_kernel
def _tempered(
    logits: tl.tensor, first: int, banned: tl.tensor,
    TEMPERATURE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tokens = first + tl.arange(0, BLOCK)
    scores = tl.load(logits + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
    return tl.where(tokens == banned, float("-inf"), scores * (1 / TEMPERATURE))


# ---- Networks --------------------------------------------------------------------------------------------------------


def _truncated_normal(weight: Tensor) -> Tensor:
    edge = math.erf(2 / math.sqrt(2))  # cut at two deviations, by inverse CDF
    return weight.detach().uniform_(-edge, edge).erfinv_().mul_(0.02 * math.sqrt(2))


def linear(inputs: int, outputs: int, init: Callable[[Tensor], Tensor] = _truncated_normal) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    init(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _table(entries: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(_truncated_normal(torch.empty(entries, width)), freeze=False)


class Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dropout = config.hidden_dropout_prob
        self.word = _table(config.vocab_size, config.embedding_size)
        self.position = _table(config.max_position_embeddings, config.embedding_size)
        self.segment = _table(config.type_vocab_size, config.embedding_size)
        self.norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps)

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        x = self.word(ids) + self.segment(segments) + self.position.weight[: ids.shape[1]]
        return dropout(self.norm(x), self.dropout * self.training)


class Layer(nn.Module):
    """A post-LayerNorm transformer layer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.qkv = linear(config.hidden_size, 3 * config.hidden_size)
        self.attention_out = linear(config.hidden_size, config.hidden_size)
        self.attention_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.up = linear(config.hidden_size, config.intermediate_size)
        self.down = linear(config.intermediate_size, config.hidden_size)
        self.output_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        attention_p = self.config.attention_probs_dropout_prob * self.training
        p = self.config.hidden_dropout_prob * self.training
        attended = attention(self.qkv(x), bias, self.config.num_attention_heads, attention_p)
        x = self.attention_norm(x + dropout(self.attention_out(attended), p))
        return self.output_norm(x + dropout(self.down(F.gelu(self.up(x))), p))


class Encoder(nn.Module):
    """Token ids, segment ids and a mask of real tokens, each [batch, length], to states [batch, length, hidden]."""

    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        super().__init__()
        self.config = config
        self.fused = False  # whether attention runs in Triton, which needs all padding at the rows' ends
        self.packed = False  # whether the layers skip most of the padding, which needs the same
        self.embeddings = embeddings or Embeddings(config)
        self.project: nn.Module = nn.Identity()
        if config.embedding_size != config.hidden_size:
            self.project = linear(config.embedding_size, config.hidden_size, nn.init.xavier_uniform_)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor, depth: int | None = None) -> Tensor:
        x = self.project(self.embeddings(ids, segments)).float()  # one dtype for every layer, so one compiled graph
        bias: Any = real.sum(1, dtype=torch.int32) if self.fused else _padding_bias(real)
        if self.packed:
            places, bias = _pack(real)
            x = F.pad(x.flatten(0, 1).index_select(0, places), (0, 0, 0, bias[-1].numel()))[None]
        for layer in list(self.layers)[:depth]:
            x = layer(x, bias)
        if self.packed:
            x = x.new_zeros(real.numel(), x.shape[-1]).index_copy_(0, places, x[0, : len(places)])
            return x.unflatten(0, real.shape)
        return x


def _pack(real: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The flat places that are left when each block of 8 rows is cut to its longest, and the blocks' biases.

    A last block of filler rounds the count up, since oneDNN builds a kernel for every new shape.
    """
    places = torch.arange(real.numel()).view_as(real)
    lengths = [max(1, int(block.sum(1).max())) for block in real.split(8)]
    kept = torch.cat([block[:, :n].flatten() for block, n in zip(places.split(8), lengths, strict=True)])
    biases = [_padding_bias(block[:, :n]) for block, n in zip(real.split(8), lengths, strict=True)]
    return kept, [*biases, torch.zeros(1, 1, 1, 32 - len(kept) % 32)]


class Generator(nn.Module):
    """Logits [batch, slots, padded vocab] at the masked positions. The padding is -inf and has no weights."""

    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        super().__init__()
        self.encoder = Encoder(config, embeddings)
        self.lm_dense = linear(config.hidden_size, config.embedding_size)
        self.lm_norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps)
        self.lm_bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor, positions: Tensor) -> Tensor:
        x = self.encoder(ids, segments, real)
        return self.logits(x.gather(1, positions[..., None].expand(-1, -1, x.shape[-1])))  # of [batch, slots, hidden]

    def logits(self, x: Tensor) -> Tensor:
        padding = -len(self.lm_bias) % _VOCAB_BLOCK
        table = F.pad(self.encoder.embeddings.word.weight, (0, 0, 0, padding))
        bias = F.pad(self.lm_bias, (0, padding), value=-math.inf)
        return F.linear(self.lm_norm(F.gelu(self.lm_dense(x))), table, bias)


class Discriminator(nn.Module):
    """A logit [batch, length] for "this token was replaced"."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.rtd_dense = linear(config.hidden_size, config.hidden_size)
        self.rtd_out = linear(config.hidden_size, 1, nn.init.xavier_uniform_)

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        return self.logits(self.encoder(ids, segments, real))

    def logits(self, x: Tensor) -> Tensor:
        return self.rtd_out(F.gelu(self.rtd_dense(x)))[..., 0].float()


def mean_over(values: Tensor, where: Tensor | None = None) -> Tensor:
    """A metric: the sum of the values and their count. Unlike their mean, those add up over passes, steps and ranks."""
    where = torch.ones_like(values, dtype=torch.bool) if where is None else where
    return torch.stack([(values.detach().float() * where).sum(), where.sum().float()])


# ---- The optimiser ---------------------------------------------------------------------------------------------------


_MUON_MOMENTUM = 0.95
_MUON_RMS = 0.2  # of an update before the rate: about Adam's, so that their rates are comparable
_MUON_ADAM_RATE = 1 / 3  # for the weights that stay with Adam; at Muon's full rate the generator learns more slowly
_LOSS_SCALE_GROWTH = 2000  # good steps in a row after which float16's loss scale doubles


def learning_rate(step: int, peak: float, warmup_steps: int, total_steps: int) -> float:
    """The paper's schedule, with steps counted from 0. Warm-up and decay multiply."""
    return peak * (1 - step / total_steps) * (min(1, step / warmup_steps) if warmup_steps else 1)


def _is_hidden_matrix(name: str, p: Tensor) -> bool:
    """Muon's share: every linear map between hidden states. Tables and heads with one output stay with Adam."""
    return p.ndim == 2 and len(p) > 1 and "embeddings" not in name


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each of x's matrices toward 1, by Muon's iteration (Jordan et al., 2024)."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8:  # elsewhere bfloat16 is the slower type
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


@dataclass(frozen=True, kw_only=True)
class AdamSettings:
    wd: float = 0.0
    adam_betas: tuple[float, ...] = (0.9, 0.999)
    adam_epsilon: float = 1e-6
    max_grad_norm: float = 1.0


class Optimizer:
    """The paper's Adam: one global clip, no bias correction, decoupled decay on all but biases and LayerNorm.

    With `muon`, the hidden matrices take orthogonalised momentum steps, and Adam moves the rest at a lower rate.
    A step with a non-finite gradient changes no weight. A step never waits for the device, and changes its state only
    in place, so that a CUDA graph can replay it.
    """

    def __init__(
        self,
        model: nn.Module,
        args: AdamSettings,
        scale_loss: bool = False,
        multipliers: dict[str, float] | None = None,  # of the rate, by parameter name
        muon: bool = False,
        bias_correction: bool = False,  # as in torch's and transformers' AdamW
    ) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.max_grad_norm = args.max_grad_norm or math.inf
        self.scale_loss = scale_loss
        groups: dict[tuple[float, float], list[Tensor]] = {}
        self._state: dict[str, dict[str, Tensor]] = {}
        self._matrices: dict[tuple[torch.Size, int, float], list[str]] = {}  # Muon's, in sets that step together
        self._wd = args.wd
        device = next(model.parameters()).device
        for name, p in self.parameters.items():
            multiplier = (multipliers or {}).get(name, 1.0)
            if muon and _is_hidden_matrix(name, p):
                blocks = 3 if name.endswith("qkv.weight") else 1  # as one matrix, V's gradient would drown Q's and K's
                self._matrices.setdefault((p.shape, blocks, multiplier), []).append(name)
                self._state[name] = {"momentum": torch.zeros_like(p)}
            else:
                multiplier *= _MUON_ADAM_RATE if muon else 1
                groups.setdefault((args.wd if p.ndim > 1 else 0.0, multiplier), []).append(p)
                steps = torch.tensor(0.0 if bias_correction else 1e9, device=device)  # so late that it corrects nothing
                self._state[name] = {"step": steps, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        self.adam = torch.optim.AdamW(
            [{"params": params, "weight_decay": wd, "multiplier": m} for (wd, m), params in groups.items()],
            betas=(args.adam_betas[0], args.adam_betas[1]),
            eps=args.adam_epsilon,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.adam.state.update({self.parameters[name]: state for name, state in self._state.items() if "step" in state})
        self.loss_scale = torch.tensor(1024.0 if scale_loss else 1.0, device=device)  # multiply the loss by this
        self.good_steps = torch.tensor(0, device=device)  # in a row
        self.bad_steps = torch.tensor(0, device=device)  # in a row
        self._skipped = torch.tensor(0, device=device)  # since the last check

    def step(self, lr: float | Tensor) -> Tensor:
        """Update the weights, clear the gradients and return their norm before clipping."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / self.loss_scale
        good = norm.isfinite()
        for group in self.adam.param_groups:
            group["lr"] = lr * group["multiplier"]
        # The fused kernel divides by grad_scale, which here unscales and clips at once, and skips on found_inf.
        clip = (norm / self.max_grad_norm).clamp(min=1)
        vars(self.adam).update(grad_scale=self.loss_scale * clip, found_inf=(~good).float())
        self.adam.step()
        for (_, blocks, multiplier), names in self._matrices.items():
            self._muon_step(names, blocks, lr * multiplier, self.loss_scale * clip, good)
        self.zero_grad()
        self.good_steps.add_(1).mul_(good)
        self.bad_steps.add_(1).mul_(~good)
        self._skipped += ~good
        if self.scale_loss:
            self.loss_scale *= torch.where(good, 1.0 + (self.good_steps % _LOSS_SCALE_GROWTH == 0), 0.5)
        return norm

    def zero_grad(self) -> None:
        for p in self.parameters.values():
            p.grad = None

    @torch.no_grad()
    def _muon_step(self, names: list[str], blocks: int, lr: float | Tensor, grad_scale: Tensor, good: Tensor) -> None:
        weights: list[Any] = [self.parameters[name] for name in names]
        momenta = [self._state[name]["momentum"] for name in names]
        gradient = torch.stack([p.grad for p in weights]) / grad_scale
        old = torch.stack(momenta)
        momentum = old.lerp(gradient, 1 - _MUON_MOMENTUM).where(good, old)
        direction = gradient.lerp(momentum, _MUON_MOMENTUM).unflatten(1, (blocks, -1)).flatten(0, 1)
        update = orthogonalise(direction) * (_MUON_RMS * math.sqrt(max(direction.shape[1:])))
        update = (update.reshape_as(old) + self._wd * torch.stack(weights)).where(good, 0)
        torch._foreach_copy_(momenta, momentum.unbind())
        torch._foreach_sub_(weights, (lr * update).unbind())

    def _tensors(self) -> dict[str, list[Tensor]]:
        """All that a step changes."""
        return {
            "weights": [p.detach() for p in self.parameters.values()],
            "moments": [moment for state in self._state.values() for moment in state.values()],
            "loss scale": [self.loss_scale],
            "counts": [self.good_steps, self.bad_steps, self._skipped],
        }

    def check(self, step: int, last_step: int) -> None:
        """Stop a run whose gradients stay non-finite. This waits for the device, so call it only to log or save."""
        if (bad := int(self.bad_steps)) >= min(20, last_step):
            raise UserError(
                f"the gradient was not finite on any step from step {step - bad + 1} to {step}. Those "
                "steps changed nothing; try --dtype float32, or a new run with a lower --lr"
            )
        if skipped := int(self._skipped):
            say(f"warning: skipped {skipped} of the steps up to {step}, whose gradient was not finite")
            self._skipped.zero_()

    def state_dict(self) -> dict[str, Any]:
        scaler = {"good_steps": self.good_steps, "bad_steps": self.bad_steps}
        if self.scale_loss:
            scaler["loss_scale"] = self.loss_scale
        return {"optimizer": self._state, "scaler": scaler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, moments in self._state.items():
            for key, moment in moments.items():
                moment.copy_(state["optimizer"][name][key])
        self.good_steps.copy_(state["scaler"]["good_steps"])
        self.bad_steps.copy_(state["scaler"]["bad_steps"])
        if self.scale_loss and "loss_scale" in state["scaler"]:
            self.loss_scale.copy_(state["scaler"]["loss_scale"])


def layerwise_optimizer(
    model: nn.Module,
    args: AdamSettings,
    decay: float,
    scale_loss: bool = False,
    frozen_layers: int = 0,
    bias_correction: bool = False,
) -> Optimizer:
    """For a model with an `encoder`: the rate falls from the head down, and the lowest layers may be frozen."""
    encoder: Any = model.encoder
    multipliers = {}
    for name, parameter in encoder.named_parameters("encoder"):
        depth = int(name.split(".")[2]) + 1 if name.startswith("encoder.layers.") else 0
        parameter.requires_grad_(frozen_layers <= 0 or depth > frozen_layers)
        # The top layer gets the decay squared. That is a slip in the paper's code, but its scores come from it.
        multipliers[name] = decay ** (len(encoder.layers) + 2 - depth)
    return Optimizer(model, args, scale_loss, multipliers, bias_correction=bias_correction)


# ==== FILES AND PROCESSES =============================================================================================

# ---- Checks of what the code computes --------------------------------------------------------------------------------


def _with_fixed_weights(kind: Callable[[Config], nn.Module], config: Config) -> Any:
    """A network whose weights follow from their names, and are large enough for every part to show in its output."""
    config = replace(
        config, vocab_size=min(config.vocab_size, 1024), intermediate_size=min(config.intermediate_size, 256)
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = kind(config).eval()
    for name, weight in network.named_parameters():
        bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(weight.numel()) >> 40
        values = torch.from_numpy(bits.astype(np.float32) / 2**23 - 1).view_as(weight)  # uniform within ±1
        if weight.ndim < 2:
            weight.data = values / 4 + name.endswith("norm.weight")
        else:  # a layer adds only a little to its input, or the deep layers would find all tokens alike
            gain = 0.5 if name.endswith(("attention_out.weight", "down.weight")) else 2.5
            weight.data = values * gain / math.sqrt(weight.shape[-1])
    return network


def _require_same(what: str, fused: Tensor, plain: Tensor, inputs: list[Tensor], dtype: torch.dtype) -> None:
    """Raise unless the two agree, and their gradients too, as closely as `dtype` allows."""
    direction, results = torch.randn_like(plain, dtype=torch.float32), []
    for out in (fused, plain):
        gradients = torch.autograd.grad((out * direction).sum(), inputs, materialize_grads=True)
        results.append((out.detach().float(), torch.cat([gradient.flatten().float() for gradient in gradients])))
    for part, actual, expected in zip(("output", "gradient"), *results, strict=True):
        error = float((actual - expected).norm() / expected.norm())
        if not error <= max(2e-3, 3 * torch.finfo(dtype).eps):
            raise ArithmeticError(f"the fused {what}'s {part} is {error:.1%} off the torch form's")


def _compare_attention(config: Config, length: int, device: torch.device, dtype: torch.dtype) -> None:
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    lengths = torch.tensor([length, length // 3 + 1, 0], dtype=torch.int32, device=device)
    real = torch.arange(length, device=device) < lengths[:, None]
    qkv = torch.randn(3, length, 3 * heads * size, device=device, dtype=dtype, requires_grad=True)
    plain = attention(qkv.float(), _padding_bias(real), heads, 0.0)
    _require_same("attention", fused_attention(qkv, lengths, heads, 0.0), plain * real[..., None], [qkv], dtype)

    if config.attention_probs_dropout_prob:
        _compare_dropout(heads, size, config.attention_probs_dropout_prob, device, dtype)


def _compare_dropout(heads: int, size: int, p: float, device: torch.device, dtype: torch.dtype) -> None:
    """Dropout is compiled into kernels of its own, so they too are tried on several blocks and with padding."""
    length = 144 if device.type == "cuda" else 48  # the interpreter is slow, and its blocks are smaller
    lengths = torch.tensor([length, length - 13], dtype=torch.int32, device=device)
    real, seed = torch.arange(length, device=device) < lengths[:, None], torch.randint(2**62, (1,), device=device)
    qkv = torch.randn(2, length, 3, heads, size, device=device, dtype=dtype, requires_grad=True)

    def fused(qkv: Tensor) -> Tensor:
        return (
            _FusedAttention.apply(qkv.flatten(2), lengths, seed, heads, p).unflatten(2, (heads, size)).transpose(1, 2)
        )

    # Through values that are one-hot, the output shows which weights the seed drops.
    one_hot, blank, kept = torch.eye(length, device=device), torch.zeros_like(qkv), []
    for values in F.pad(one_hot, (0, -length % size)).split(size, 1):
        blank[:, :, 2] = values[:, None]
        kept.append(fused(blank) != 0)
    mask = torch.cat(kept, -1)[..., :length]  # [rows, heads, queries, keys]
    if abs((dropped := 1 - float(mask[0].float().mean())) - p) > 3 / length:
        raise ArithmeticError(f"the fused attention drops {dropped:.1%} of its weights, not {p:.1%}")
    q, k, v = qkv.float().permute(2, 0, 3, 1, 4)
    weights = _attend(q, k, one_hot, _padding_bias(real), 0.0) * mask / (1 - p)
    _require_same("attention dropout", fused(qkv), weights @ v, [qkv], dtype)


def _compare_encoders(config: Config, length: int, device: torch.device, mode: str = "fused") -> None:
    """Finds an edit to the bias, or one that 16 bits would hide."""
    encoder = _with_fixed_weights(Encoder, config).to(device)
    ids = torch.randint(encoder.config.vocab_size, (2, min(length, 512)), device=device)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[1, 9:] = False
    plain = encoder(ids, ids % config.type_vocab_size, real) * real[..., None]
    setattr(encoder, mode, True)
    fused = encoder(ids, ids % config.type_vocab_size, real) * real[..., None]
    _require_same("encoder", fused, plain, [p for p in encoder.parameters() if p.requires_grad], torch.float32)


def compare_masking(ids: Tensor, special: SpecialIds, mask_prob: float, replace_prob: float) -> None:
    """Raise unless both forms mask these rows alike."""
    inputs = (ids, torch.rand(len(ids), 2, ids.shape[1], device=ids.device), special, mask_prob, replace_prob)
    if not all(map(torch.equal, fused_mask_tokens(*inputs), mask_tokens(*inputs))):
        raise ArithmeticError("the fused masking chooses other tokens than the torch form")


def compare_heads(
    vocab: int, temperature: float, disallow_correct: bool, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise unless both forms give the same losses, gradients and samples."""
    logits = 3 * temperature * torch.randn(2, 16, vocab, device=device)
    logits = F.pad(logits, (0, -vocab % _VOCAB_BLOCK), value=-math.inf).to(dtype).requires_grad_()
    targets = torch.stack([logits[0].argmax(-1), torch.randint(vocab, (16,), device=device)])
    inputs = (logits, targets, torch.rand(2, 16, device=device), temperature, disallow_correct)
    (fused, *fused_choices), (plain, *plain_choices) = fused_loss_and_sample(*inputs), loss_and_sample(*inputs)
    _require_same("head", fused, plain, [logits], dtype)
    if (torch.stack(fused_choices) != torch.stack(plain_choices)).sum() > 3:  # rounding may tip a sample or two
        raise ArithmeticError("the fused head picks other tokens than the torch form")


def _as_electra(network: Any, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
    """What the published ELECTRA computes from this network's weights. It is the yardstick for edits: leave it be."""
    weights = {name.removeprefix("encoder."): weight for name, weight in network.state_dict().items()}
    config = getattr(network, "encoder", network).config

    def dense(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias"))

    def norm(x: Tensor, name: str) -> Tensor:
        scale, shift = weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")
        return F.layer_norm(x, x.shape[-1:], scale, shift, config.layer_norm_eps)

    words, places, kinds = (weights.pop(f"embeddings.{name}.weight") for name in ("word", "position", "segment"))
    x = norm(words[ids] + places[: ids.shape[1]] + kinds[segments], "embeddings.norm")
    x = x if config.embedding_size == config.hidden_size else dense(x, "project")
    for layer in (f"layers.{i}" for i in range(config.num_hidden_layers)):
        parts = dense(x, f"{layer}.qkv").chunk(3, -1)
        q, k, v = (part.unflatten(-1, (config.num_attention_heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, real[:, None, None]).transpose(1, 2).flatten(2)
        x = norm(x + dense(mixed, f"{layer}.attention_out"), f"{layer}.attention_norm")
        x = norm(x + dense(nn.GELU()(dense(x, f"{layer}.up")), f"{layer}.down"), f"{layer}.output_norm")
    if isinstance(network, Generator):
        x = norm(nn.GELU()(dense(x, "lm_dense")), "lm_norm") @ words.T + weights.pop("lm_bias")
    if isinstance(network, Discriminator):
        x = dense(nn.GELU()(dense(x, "rtd_dense")), "rtd_out")[..., 0]
    if weights:
        raise KeyError(min(weights))
    return x


@torch.no_grad()
def _departure(kind: type[nn.Module], config: Config) -> list[float]:
    """Some of the network's outputs on fixed weights and rows, or none if it computes just what ELECTRA does."""
    network = _with_fixed_weights(kind, config)
    vocab, ours, theirs = getattr(network, "encoder", network).config.vocab_size, [], []
    for length, real_tokens in ((16, 11), (512, 500)) if kind is Encoder else ((16, 11),):
        places = torch.arange(min(length, config.max_position_embeddings))[None]
        real = places < real_tokens
        inputs = (places * 37 % vocab, (places > 5) * (config.type_vocab_size - 1), real)
        out = network(*inputs, places)[..., :vocab] if kind is Generator else network(*inputs)
        ours.append(out[real].flatten())
        with contextlib.suppress(KeyError, RuntimeError):  # a weight was added, removed or reshaped
            theirs.append(_as_electra(network, *inputs)[real].flatten())
    if len(theirs) == len(ours) and all(map(_close, ours, theirs)):
        return []
    return [round(x, 6) for out in ours for x in out[torch.linspace(0, len(out) - 1, 8).long()].tolist()]


def _close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= 5e-5 * other.norm())


_DEPARTURES: dict[str, list[float]] = {}


def _probe(config: Config, weights: Iterable[str]) -> dict[str, list[float]]:
    """How this code's networks of that shape depart from ELECTRA: the encoder, and any head among these weights.

    It doesn't depend on trained values, so it sees an edit before the first step, and survives training elsewhere.
    """
    heads = {"lm_bias": Generator, "rtd_out.bias": Discriminator}
    found = {}
    for kind in [Encoder, *(heads[name] for name in weights if name in heads)]:
        if (key := f"{kind} {config}") not in _DEPARTURES:
            with torch.autocast("cpu", enabled=False), torch.device("cpu"):
                precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
                torch.backends.mkldnn.matmul.fp32_precision = "ieee"  # type: ignore[attr-defined]
                _DEPARTURES[key] = _departure(kind, config)
                torch.backends.mkldnn.matmul.fp32_precision = precision  # type: ignore[attr-defined]
        found[kind.__name__] = _DEPARTURES[key]
    return {name: outputs for name, outputs in found.items() if outputs}


def _require_same_network(
    recorded: dict[str, list[float]], values: dict[str, Any], weights: Iterable[str], source: object
) -> None:
    """Refuse a network that behaved otherwise in the code that saved it. `values` are its Config's, as saved."""
    config = _config_from(values, source)
    now = _probe(config, weights)
    for kind in dict.fromkeys([*recorded, *now]):
        if _close(torch.tensor(now.get(kind, [])), torch.tensor(recorded.get(kind, []))):
            continue
        then = "a changed" if kind in recorded else "the plain ELECTRA"
        here = "the plain ELECTRA" if kind not in now else "another" if kind in recorded else "a changed"
        unknown = [name for name in values if name not in asdict(config) and name not in _FOLDER_KEYS]
        new = [name for name in weights if name.startswith("encoder.") and name not in _transformers_names(config)]
        details = f" (it has {', '.join([*unknown, *new[:1]])})" if kind in recorded and (unknown or new) else ""
        raise UserError(
            f"{source} was trained with {then} {kind}{details}, and this model.py computes {here} one. Use the "
            "model.py that trained it. To load its weights anyway, delete 'probe' from its export's config.json"
        )


# ---- Files -----------------------------------------------------------------------------------------------------------


_CHECK_THE_PATH = "check the path, rights and free space"


@contextlib.contextmanager
def users_files() -> Iterator[None]:
    """An OSError in this block is about the user's files, so clean_exit prints it without a traceback."""
    try:
        yield
    except OSError as error:
        error.add_note(_CHECK_THE_PATH)
        raise


_MAX_JSON_VALUES = 10**7  # each takes up to 80 bytes once it is parsed


def check_json_size(text: str, where: object, start: int = 0, end: int | None = None) -> None:
    """Every value of a list or an object comes after a comma or an opening bracket, so those bound their number."""
    if len(text) > _MAX_JSON_VALUES and sum(text.count(mark, start, end) for mark in ",[{") > _MAX_JSON_VALUES:
        raise UserError(f"{where} has over {_MAX_JSON_VALUES:,} commas and brackets in one JSON value; use JSON Lines")


def read_json(path: Path) -> dict[str, Any]:
    check_json_size(text := read_text(path, 2**27), path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it from its source") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object; restore it from its source")
    return value


@users_files()
def read_text(path: Path, most_bytes: int = 2**30) -> str:
    """A whole file, gzipped or not, in UTF-8 or in the Unicode form that its byte-order mark names."""
    with open(path, "rb") as raw:
        file: Any = gzip.open(raw) if raw.peek().startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        try:
            if raw.seekable():  # measured before any of it is held
                file.seek(most_bytes)
                if file.read(1):
                    raise UserError(f"{path} holds more than {most_bytes:,} bytes; split it, or give another file")
                file.seek(0)
            data = file.read()
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UserError(f"{path}, line {line}, is not UTF-8 text; save the file as UTF-8") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is cut short or damaged ({error}); fetch it again") from None


def whole_characters(text: str) -> str:
    """Half a surrogate pair can be neither tokenized nor written. Its stand-in keeps every offset."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def check_format(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this code reads version "
            f"{FORMAT_VERSION}; use the nanoELECTRA release that wrote it, or a later one"
        )


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write, sync, rename: whenever the process dies, `path` holds its old contents or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
        raise UserError(
            f"could not write {path} ({error.__context__ or error}). Earlier files are intact: make room "
            "or allow writing there, and run the command again"
        ) from None
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some network file systems can't sync a folder
        os.fsync(folder)
    os.close(folder)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    """JSON has no NaN or infinity, so those become null."""
    value = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


@users_files()
def lock_folder(folder: Path) -> IO[str]:
    """Make `folder` and hold it for this job until the returned file is closed or the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = open(folder / ".lock", "a")  # noqa: SIM115
    for _ in range(30):  # the workers of a job that was just killed need a moment to go
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)
            continue
        except OSError:
            say(f"warning: the file system of {folder} has no locks, so take care to run one job there at a time")
        return lock
    raise UserError(f"another job is using {folder}; wait for it, or choose another output folder")


def fingerprint(parts: Iterable[Any]) -> str:
    """A short checksum of byte strings or arrays, to tell whether two inputs are the same."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return f"{checksum:08x}"


_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I64": torch.int64, "I32": torch.int32}
_DTYPES |= {"I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format is the header's size in 8 bytes, a JSON header, and the tensors' bytes end to end."""
    size, tensors = path.stat().st_size, {}
    try:
        with open(path, "rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            if header_size > min(size - 8, 10**8):
                raise ValueError("its header is longer than the file")
            header = json.loads(file.read(header_size))
            header.pop("__metadata__", None)
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                dtype, shape, (begin, end) = _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
                in_place = 8 + header_size + begin == file.tell() and 8 + header_size + end <= size
                if not in_place or min(shape, default=0) < 0 or end - begin != math.prod(shape) * dtype.itemsize:
                    raise ValueError(f"the header's sizes for {name} don't match the file")
                tensors[name] = torch.empty(shape, dtype=dtype)
                file.readinto(tensors[name].view(-1).view(torch.uint8).numpy().data)
            if file.tell() != size:
                raise ValueError("it holds bytes that its header doesn't list")
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{path} is not a sound safetensors file ({error}); fetch or export it again") from None
    return tensors


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write tensors as float32."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        begin, end = end, end + 4 * tensor.numel()
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(tensor.detach().float().cpu().numpy().tobytes())


def _load_tensors(path: Path) -> dict[str, Any]:
    """torch.load that runs no code from the file."""
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, TypeError):
        raise UserError(
            f"{path} is damaged or holds more than tensors and plain values, so it is not loaded; "
            "use a checkpoint of this project, or model.safetensors"
        ) from None


def _locate(source: str, patterns: list[str]) -> Path:
    """A local path as it is, or the files of the hub model of that name."""
    if Path(source).exists():
        return Path(source)
    missing = f"{source} does not exist; give a path, or a hub name such as google/electra-small-discriminator"
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or Path(source).parent.exists():
        raise UserError(missing)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(source, allow_patterns=patterns))
        if "model.safetensors" in patterns and not (folder / "model.safetensors").exists():
            snapshot_download(source, allow_patterns=["pytorch_model.bin"])
        for names in (["config.json"], ["model.safetensors", "pytorch_model.bin"], _TOKENIZER_FILES[:2]):
            if names[0] in patterns and not any((folder / name).exists() for name in names):
                raise FileNotFoundError(f"no {' or '.join(names)} came")  # offline, the client gives whatever is cached
    except Exception as error:  # the hub's client, and the HTTP library under it, raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{source} is not a local path, and fetching it from the hub failed ({reason}); "
            "check the name, or download the model and give its folder"
        ) from None
    return folder


# ---- Tokenizers ------------------------------------------------------------------------------------------------------

UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]")  # Thai, Lao, kana, Han
_TOKENIZER_FILES = [
    "tokenizer.json",
    "vocab.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
]
_SPECIAL_TOKENS = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}


def special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """The token that the tokenizer has for each of the roles pad, cls, sep, mask and unk."""
    known = ((role, name) for role, names in _SPECIAL_TOKENS.items() for name in reversed(names))
    return {role: name for role, name in known if tokenizer.token_to_id(name) is not None}


def special_ids(tokenizer: Tokenizer) -> SpecialIds:
    tokens = special_tokens(tokenizer)
    return SpecialIds(*(tokenizer.token_to_id(tokens[role]) for role in SpecialIds._fields))


def vocab_size(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def _repeatable(text: str) -> str:
    """A tokenizer.json without dropout, in which only the roles' tokens are special, so that a [URL] is matched."""
    check_json_size(text, "it")
    parts = json.loads(text)
    vocab, added = parts["model"].get("vocab", {}), parts.get("added_tokens") or []
    highest = max([*(vocab.values() if isinstance(vocab, dict) else [len(vocab)]), *(x["id"] for x in added)])
    if highest >= MAX_VOCAB:
        raise ValueError(f"it has the id {highest:,}, and ids must be below {MAX_VOCAB:,}")
    if parts["model"].get("dropout"):
        parts["model"]["dropout"] = None
    roles = {name for names in _SPECIAL_TOKENS.values() for name in names}
    for token in added:
        token["special"] = token["special"] and token["content"] in roles
    return json.dumps(parts)


def parse_tokenizer(text: str | bytes, source: object, for_rows: bool = True) -> Tokenizer:
    """The contents of a tokenizer.json, set to keep every token and to read a literal "[SEP]" as ordinary text."""
    try:
        tokenizer = Tokenizer.from_str(_repeatable(text if isinstance(text, str) else text.decode("utf-8-sig")))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{source} is not a tokenizer ({error}); give a tokenizer.json or a vocab.txt") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    if not for_rows:  # which alone need tokens for the roles
        return tokenizer
    tokens = special_tokens(tokenizer)
    for role in SpecialIds._fields:
        if role not in tokens:
            names = " or ".join(_SPECIAL_TOKENS[role])
            raise UserError(f"the tokenizer in {source} has no {role} token; add {names} to it, or use another")
    tokenizer.add_special_tokens(list(tokens.values()))
    cls, sep = ((tokens[role], tokenizer.token_to_id(tokens[role])) for role in ("cls", "sep"))
    tokenizer.post_processor = processors.BertProcessing(sep, cls)  # for other tools: the scripts build rows themselves
    # A Unigram or word-level model can still match "</s>" by itself, unless the literal is cut in two.
    probe = tokenizer.encode(" ".join(tokens.values()), add_special_tokens=False).ids
    if set(probe) & set(special_ids(tokenizer)):
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens.values())
        steps = [tokenizer.pre_tokenizer, pre_tokenizers.Split(Regex(pattern), "isolated")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    return tokenizer


@users_files()
def load_tokenizer(source: str, keep_case: bool = False, for_rows: bool = True) -> Tokenizer:
    """From a tokenizer.json, a vocab.txt, a folder with either, or a hub name. `keep_case` is for a vocab.txt."""
    path = _locate(source, _TOKENIZER_FILES)
    if path.is_dir():
        files = [path / name for name in _TOKENIZER_FILES[:2] if (path / name).exists()]
        if not files:
            raise UserError(f"{source} holds neither tokenizer.json nor vocab.txt; copy the model's tokenizer there")
        path = files[0]
    settings = _json_beside(path, "tokenizer_config.json")
    is_json = path.suffix.lower() == ".json"
    text = read_text(path, 2**27) if is_json else _word_pieces(path, settings, keep_case)
    tokenizer = parse_tokenizer(text, path, for_rows)
    ours = "nanoelectra" in _json_beside(path, "config.json") and "added_tokens_decoder" not in settings
    if (path.name == "tokenizer.json" and not ours) or not is_json:  # our exports have all of it in that one file
        _follow_settings(tokenizer, path, settings, keep_case and not is_json)
        _add_listed_tokens(tokenizer, path, settings)
    return tokenizer


def _json_beside(path: Path, name: str) -> dict[str, Any]:
    return read_json(path.with_name(name)) if path.with_name(name).exists() else {}


def _word_pieces(path: Path, settings: dict[str, Any], keep_case: bool) -> str:
    """A vocab.txt as a tokenizer.json. An id is a line's number."""
    text = read_text(path, 2**27)
    entries = [line.rstrip(" \t\r") for line in text.rstrip(" \t\r\n").split("\n" if "\n" in text else "\r", MAX_VOCAB)]
    last = {entry: index for index, entry in enumerate(entries)}  # as in BERT, the last of repeated entries is used
    vocab = {entry if last[entry] == i else f"[repeated {i}]": i for i, entry in enumerate(entries)}
    unknown = next((name for name in _SPECIAL_TOKENS["unk"] if name in vocab), None)
    if unknown is None:
        raise UserError(f"{path} has no [UNK] line; give a WordPiece vocab.txt with one token a line")

    # Where no tokenizer_config.json says how to normalise, the bulk of the entries shows what was kept.
    words = [entry for entry in entries if not entry.startswith(("[", "<"))]
    capitals = [word for word in words if word != word.lower()]
    cased = len(capitals) > sum(word.lower() != word.upper() for word in words) / 20
    accented = sum(not unicodedata.is_normalized("NFD", word) for word in words) > len(words) / 1000
    lower = bool(settings.get("do_lower_case", not cased)) and not keep_case
    if lower and capitals:
        say(f"note: text is lower-cased for {path}, so {len(capitals):,} entries such as {capitals[0]} never match")
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    unstated = {} if "do_lower_case" in settings else {"strip_accents": lower and not accented}
    tokenizer.normalizer = _bert_normalizer(unstated | settings | {"do_lower_case": lower})
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer.to_str()


def _bert_normalizer(settings: dict[str, Any]) -> Any:
    """The one that transformers builds from a tokenizer_config.json."""
    accents = settings.get("strip_accents")
    return normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=accents if accents is None else bool(accents),
        lowercase=bool(settings.get("do_lower_case", True)),
    )


def _follow_settings(tokenizer: Tokenizer, path: Path, settings: dict[str, Any], keep_case: bool) -> None:
    """Normalise as transformers does where the folder says how, and say so where the ids may still differ."""
    config = _json_beside(path, "config.json")
    kind = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or config.get("model_type") or "")
    if re.fullmatch("(?i)(distil|mobile|conv)?(bert|electra)(tokenizer(fast)?)?", kind):
        ours, theirs, text = tokenizer.normalizer or normalizers.Strip(), _bert_normalizer(settings), "Köln 図書館"
        if keep_case or ours.normalize_str(text) == theirs.normalize_str(text):
            return
        if "do_lower_case" in settings:
            tokenizer.normalizer = theirs
            say(f"note: {path} and its tokenizer_config.json normalise differently; as in transformers, that wins")
        else:
            say(
                f"warning: by {path}, {text!r} becomes {ours.normalize_str(text)!r}, and in transformers "
                f"{theirs.normalize_str(text)!r}; to settle it, set do_lower_case in tokenizer_config.json"
            )
    elif kind and kind != _CHANGED and (path.suffix != ".json" or "word_tokenizer_type" in settings or "Japan" in kind):
        say(
            f"warning: {path.parent} names {kind}, whose own way of splitting words is not applied here, so the ids "
            "may differ from the model's; give a tokenizer.json that does all of its work"
        )


def _add_listed_tokens(tokenizer: Tokenizer, path: Path, settings: dict[str, Any]) -> None:
    """transformers keeps added tokens in up to three further files."""
    lists = settings | _json_beside(path, "special_tokens_map.json")
    try:
        listed: dict[int, Any] = {
            int(i): {"content": token} for token, i in _json_beside(path, "added_tokens.json").items()
        }
        listed |= {int(i): dict(entry) for i, entry in settings.get("added_tokens_decoder", {}).items()}
        for entry in [*(lists.get("additional_special_tokens") or []), *(lists.get("extra_special_tokens") or [])]:
            token = entry["content"] if isinstance(entry, dict) else entry
            if (i := tokenizer.token_to_id(token)) is not None or token in (x["content"] for x in listed.values()):
                i = next((j for j, x in listed.items() if x["content"] == token), i)
                listed[i] = listed.get(i, {"content": token}) | {"normalized": False}
        for i, entry in sorted(listed.items()):
            if i not in tokenizer.get_added_tokens_decoder():
                options = {key: entry[key] for key in ("single_word", "lstrip", "rstrip", "normalized") if key in entry}
                tokenizer.add_tokens([tokenizers.AddedToken(entry["content"], **options)])
            if tokenizer.token_to_id(entry["content"]) != i:
                raise ValueError(f"{entry['content']!r} can't have the id {i}")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"the added tokens beside {path} don't fit it ({error}); fetch the folder again") from None


def warn_of_unknown(rows: Iterable[Any], tokenizer: Tokenizer, path: object) -> None:
    """A model can't read a script that its vocabulary lacks."""
    unknown = tokenizer.token_to_id(special_tokens(tokenizer).get("unk", "[UNK]"))
    ids = np.concatenate(list(itertools.islice(rows, 10**5)))
    if (share := np.mean(ids == unknown)) > 0.02:
        say(f"warning: {share:.0%} of the tokens of {path} are [UNK]; use a model whose vocabulary covers its language")


# ---- Model folders ---------------------------------------------------------------------------------------------------

_LAYER_NAMES = {
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "attention_out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "output_norm": ["output.LayerNorm"],
}
_OTHER_NAMES = {
    "encoder.embeddings.word": "electra.embeddings.word_embeddings",
    "encoder.embeddings.position": "electra.embeddings.position_embeddings",
    "encoder.embeddings.segment": "electra.embeddings.token_type_embeddings",
    "encoder.embeddings.norm": "electra.embeddings.LayerNorm",
    "encoder.project": "electra.embeddings_project",
    "lm_dense": "generator_predictions.dense",
    "lm_norm": "generator_predictions.LayerNorm",
    "rtd_dense": "discriminator_predictions.dense",
    "rtd_out": "discriminator_predictions.dense_prediction",
    "head.qa_outputs": "qa_outputs",
    **{f"head.{x}": f"head/{x}" for x in ("start", "end_hidden", "end_out", "answerable_hidden", "answerable_out")},
}
_OLD_SPELLINGS = {
    r"^(bert\.)?(?=embeddings|encoder)": "electra.",
    r"^cls\.predictions\.transform": "generator_predictions",
    r"^cls\.predictions\.bias": "generator_lm_head.bias",
    r"^bert\.pooler": "pooler",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
_ARCHITECTURES = {
    "rtd_out.bias": "ElectraForPreTraining",
    "lm_bias": "ElectraForMaskedLM",
    "head.qa_outputs.bias": "ElectraForQuestionAnswering",
}


def _transformers_names(config: Config) -> dict[str, list[str]]:
    """For each of our weights, the weights of transformers that are stacked in it."""
    modules = {ours: [theirs] for ours, theirs in _OTHER_NAMES.items()}
    for i in range(config.num_hidden_layers):
        for ours, theirs in _LAYER_NAMES.items():
            modules[f"encoder.layers.{i}.{ours}"] = [f"electra.encoder.layer.{i}.{name}" for name in theirs]
    names = {f"{m}.{kind}": [f"{name}.{kind}" for name in modules[m]] for m in modules for kind in ("weight", "bias")}
    return names | {"lm_bias": ["generator_lm_head.bias"]}


def _respelt(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for old, new in _OLD_SPELLINGS.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def from_transformers(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """An ELECTRA or BERT state dict under our names, in float32. Poolers and other tasks' heads are left out."""
    tensors = _respelt(tensors)
    names = {ours: theirs for ours, theirs in _transformers_names(config).items() if set(theirs) <= tensors.keys()}
    return {ours: torch.cat([tensors[name].float() for name in theirs]) for ours, theirs in names.items()}


def to_transformers(weights: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Weights that transformers doesn't know, such as a new head's, keep their names."""
    known = _transformers_names(config)
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        tensors |= zip(known[name], weight.chunk(len(known[name])), strict=True) if name in known else {name: weight}
    return tensors


@dataclass
class SavedModel:
    """One network as it is kept on disk. `info` holds how it was trained and, once fine-tuned, how it answers."""

    config: Config
    weights: dict[str, Tensor]
    tokenizer: Tokenizer
    info: dict[str, Any]
    source: str = ""
    others: dict[str, Tensor] = field(default_factory=dict)  # a folder's further weights, under its own names
    described: dict[str, Any] = field(default_factory=dict)  # all of a folder's config.json

    def fingerprint(self) -> str:
        weights = self.weights | self.others
        return fingerprint(weights[name].contiguous().numpy() for name in sorted(weights))

    def load_into(self, network: nn.Module) -> list[str]:
        """Fill the network, and return the names of the weights that stay new, which ELECTRA's encoder's may not."""
        needed, held = network.state_dict(), self.weights | self.others
        theirs = {name: names[0] for name, names in _transformers_names(self.config).items()}
        for name, weight in needed.items():
            if name in held or (name.startswith("encoder.") and name in theirs):
                _require_shape(held, name, theirs.get(name, name), weight.shape, self.source)
        network.load_state_dict({name: held[name] for name in needed if name in held}, strict=False)
        if unused := [name for name in held if name not in needed]:
            say(f"unused weights: {', '.join(unused)}")
        return [name for name in needed if name not in held]


def without_weights(saved: SavedModel, prefixes: tuple[str, ...]) -> SavedModel:
    """The model without another task's head."""
    weights = {name: x for name, x in saved.weights.items() if not name.startswith(prefixes)}
    others = {name: x for name, x in saved.others.items() if not name.startswith(prefixes)}
    if dropped := [name for name in saved.weights | saved.others if name.startswith(prefixes)]:
        say(f"unused weights: {', '.join(dropped)}")
    return replace(saved, weights=weights, others=others)


def _config_from(values: dict[str, Any], source: object) -> Config:
    """Fields that this code lacks are left out. The probe tells whether they mattered."""
    given = {
        f.name: tuple(x) if isinstance(x := values[f.name], list) else x for f in fields(Config) if f.name in values
    }
    try:
        return Config(**given)  # type: ignore[arg-type]
    except (TypeError, UserError) as error:
        raise UserError(f"{source} doesn't describe an ELECTRA or BERT model: {error}") from None


def _weights_of(part: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """One network's share of a checkpoint's weights."""
    prefix = f"{part}." if part in ("generator", "discriminator") else ""
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def configs_in(checkpoint: dict[str, Any], source: object) -> dict[str, Config]:
    """The shapes of a checkpoint's networks, once it is clear that this code computes what they did."""
    if any("model_type" in values for values in checkpoint["configs"].values()):  # a script's own network says so
        script = checkpoint["settings"]["script"]
        raise UserError(f"{source} holds a network of {script}.py, not an ELECTRA; give a model folder instead")
    for part, probe in checkpoint.get("probes", {}).items():
        _require_same_network(probe, checkpoint["configs"][part], _weights_of(part, checkpoint["model"]), source)
    return {part: _config_from(values, source) for part, values in checkpoint["configs"].items()}


@users_files()
def load_model(source: str, part: str | None = None, also: dict[str, tuple[str, ...]] | None = None) -> SavedModel:
    """From a model folder, a hub name, a run (its newest sound checkpoint) or a checkpoint.

    `part` names the network to take from a checkpoint; by default the discriminator, or the only one there is. `also`
    has further values of a config.json, such as its model_type, that the caller's own network computes.
    """
    path = _locate(source, ["config.json", "model.safetensors", *_TOKENIZER_FILES])
    if path.name in ("model.safetensors", "pytorch_model.bin", "config.json"):
        saved = _read_model_folder(path.parent, source, also or {})
    elif not (path / "config.json").exists():
        saved = _read_network(path, part)
    elif checkpoints := list_checkpoints(path):
        raise UserError(f"{path} holds both a model and a run; give {path / 'config.json'} or {checkpoints[-1]}")
    else:
        saved = _read_model_folder(path, source, also or {})
    for name, weight in (saved.weights | saved.others).items():
        if not weight.isfinite().all():
            name = _transformers_names(saved.config).get(name, [name])[0] if saved.described else name
            raise UserError(f"{source} has values that are not finite in {name}; fetch or export it again")
    return saved


def _read_network(path: Path, part: str | None) -> SavedModel:
    file = newest_checkpoint(path) if path.is_dir() else path
    if file is None:
        raise UserError(f"{path} holds no config.json and no checkpoint; give a model folder or a run")
    state = read_checkpoint(file, verify=file == path)
    part = part or next(iter(state["configs"]))
    if part not in state["configs"]:
        raise UserError(f"{file} holds no {part}; it has: {', '.join(state['configs'])}")
    config, tokenizer = configs_in(state, file)[part], parse_tokenizer(state["tokenizer"], file)
    scores = [line for line in _read_log(file.parent) if (line["step"], line["split"]) == (state["step"], "valid")]
    info = state["info"] | ({"scores": scores[-1]} if scores else {})
    return SavedModel(config, _weights_of(part, state["model"]), tokenizer, info, str(file))


_CHANGED = "nanoelectra-changed"  # the model_type of a network that transformers would compute wrongly
_FOLDER_KEYS = ("model_type", "architectures", "hidden_act", "pad_token_id", "nanoelectra")
_SUPPORTED = {
    "model_type": ("bert", "electra", _CHANGED),
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
}


def _unwrapped(tensors: dict[str, Tensor], source: str) -> dict[str, Tensor]:
    """Without the prefix that DDP, torch.compile or another wrapper put before every name."""
    tables = (re.fullmatch(r"(.*?)(bert\.|electra\.)?embeddings\.word_embeddings\.weight", name) for name in tensors)
    prefixes = sorted({match[1] for match in tables if match}) or [""]
    if prefixes[0] and len(prefixes) > 1:
        raise UserError(f"{source} holds several networks, under {' and '.join(prefixes)}; save one of them alone")
    return {name.removeprefix(prefixes[0]): tensor for name, tensor in tensors.items()}


def _check_shapes(tensors: dict[str, Tensor], config: Config, source: str) -> None:
    """Before any network is built, which a wrong config.json could make enormous."""
    layers, hidden, width = config.num_hidden_layers, config.hidden_size, config.embedding_size
    if any(f"encoder.layer.{layers}." in name for name in tensors):
        raise UserError(f"{source} holds more layers than its config.json says; check that the two belong together")
    shapes = {
        "embeddings.word_embeddings": (config.vocab_size, width),
        "embeddings.position_embeddings": (config.max_position_embeddings, width),
        f"encoder.layer.{layers - 1}.intermediate.dense": (config.intermediate_size, hidden),
    }
    for name, shape in shapes.items():
        _require_shape(tensors, f"electra.{name}.weight", f"electra.{name}.weight", shape, source)


def _require_shape(held: dict[str, Tensor], name: str, shown: str, shape: Sequence[int], source: str) -> None:
    found = tuple(held[name].shape) if name in held else "none"
    if found != tuple(shape):
        raise UserError(
            f"{source} should hold {shown} with shape {tuple(shape)}, and has {found}; "
            "check that its config.json belongs to its weights"
        )


def _read_model_folder(folder: Path, source: str, also: dict[str, tuple[str, ...]]) -> SavedModel:
    settings = read_json(folder / "config.json")
    changed = settings.get("model_type") == _CHANGED
    for key, values in _SUPPORTED.items():
        if not changed and settings.get(key, values[0]) not in (*values, *also.get(key, ())):
            raise UserError(
                f"{source} has {key} {settings[key]!r}, which this code does not compute; "
                f"use an ELECTRA or BERT model with {key} {' or '.join(map(str, values[:2]))}"
            )
    info = settings.get("nanoelectra", {"format_version": FORMAT_VERSION})
    check_format(info, folder / "config.json")
    for key in ("trained_length", "doc_stride", "max_query_length", "max_answer_length", "null_threshold"):
        if not isinstance(info.get(key) or 0, int | float if key == "null_threshold" else int):
            raise UserError(f"{folder / 'config.json'} has {key} {info[key]!r}; make it a number")
    settings.setdefault("embedding_size", settings.get("hidden_size"))
    config = _config_from(settings, folder / "config.json")
    if (folder / "model.safetensors").exists():
        tensors = read_safetensors(folder / "model.safetensors")
    elif (folder / "pytorch_model.bin").exists():
        tensors = _load_tensors(folder / "pytorch_model.bin")
    else:
        raise UserError(f"{source} holds neither model.safetensors nor pytorch_model.bin; copy the weights there")

    weights, others = tensors, {}
    if not changed:
        tensors = _respelt(_unwrapped(tensors, source))
        weights = from_transformers(tensors, config)
        taken = {*to_transformers(weights, config), "electra.embeddings.position_ids"}
        others = {name: tensor.float() for name, tensor in tensors.items() if name not in taken}
    tokenizer = load_tokenizer(str(folder))
    if vocab_size(tokenizer) > config.vocab_size:
        raise UserError(
            f"the tokenizer in {source} has {vocab_size(tokenizer)} tokens and the model only "
            f"{config.vocab_size}; put the tokenizer that it was trained with there"
        )
    if not changed:
        _check_shapes(tensors, config, source)
    if "probe" in info:
        _require_same_network(info.pop("probe"), settings, weights, source)
    elif not changed and _probe(config, []):
        say(f"warning: {source} is a plain ELECTRA or BERT, and this model.py computes a changed Encoder")
    return SavedModel(config, weights, tokenizer, info, source, others, settings)


@users_files()
def save_model(folder: Path, saved: SavedModel) -> None:
    """Write a folder that transformers' Auto classes load, or that they refuse if they would compute something else.

    `info["transformers"]` holds any further entries for it.
    """
    config, tokenizer, weights = saved.config, saved.tokenizer, saved.weights | saved.others
    settings = {"hidden_act": "gelu", **asdict(config), "pad_token_id": special_ids(tokenizer).pad}
    if probe := _probe(config, weights):
        settings["model_type"] = _CHANGED
        title, usage = "A changed ELECTRA", "It loads only with the model.py that trained it, not in transformers."
        say(f"note: this model.py's {next(iter(probe))} is not ELECTRA's, so {folder} is a changed network. {usage}")
    else:
        title = next((name for key, name in _ARCHITECTURES.items() if key in weights), "ElectraModel")
        settings |= {"model_type": "electra", "architectures": [title]} | saved.info.get("transformers", {})
        title, weights = settings["architectures"][0], to_transformers(weights, config)
        usage = f"Load it with transformers' `{title}`."
        if settings["model_type"] == "bert":
            weights = {re.sub(r"^electra\.|^(?=pooler)", "bert.", name): x for name, x in weights.items()}
    with _replacing_files(folder) as staging:
        write_safetensors(staging / "model.safetensors", weights)
        write_text(staging / "tokenizer.json", tokenizer.to_str())
        tokenizer_settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # any other class would rebuild the normaliser
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
            "model_max_length": config.max_position_embeddings,
        }
        tokenizer_settings |= {f"{role}_token": token for role, token in special_tokens(tokenizer).items()}
        write_json(staging / "tokenizer_config.json", tokenizer_settings)
        header = "" if probe else "---\nlibrary_name: transformers\ntags: [electra]\n---\n"
        write_text(staging / "README.md", f"{header}# {title}\n\nTrained with nanoELECTRA. {usage}\n{_card(saved)}")
        settings["nanoelectra"] = saved.info | {"format_version": FORMAT_VERSION, "probe": probe}
        write_json(staging / "config.json", settings)


@contextlib.contextmanager
def _replacing_files(folder: Path) -> Iterator[Path]:
    """An old model stays whole until all of the new is written. config.json arrives last, and marks it as whole."""
    staging, weights = folder / ".partial", "model.safetensors"
    staging.mkdir(parents=True, exist_ok=True)
    try:
        yield staging
        if not ((folder / weights).exists() and filecmp.cmp(folder / weights, staging / weights, shallow=False)):
            for name in ("config.json", "added_tokens.json", "special_tokens_map.json"):  # of the model that goes
                (folder / name).unlink(missing_ok=True)
        for file in sorted(staging.glob("[!.]*"), key=lambda file: file.name == "config.json"):
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(staging)


def _card(saved: SavedModel) -> str:
    sections = {"model": {name: x for name, x in saved.info.items() if not isinstance(x, dict)}}
    sections |= {name: x for name, x in saved.info.items() if isinstance(x, dict) and name != "transformers"}
    sections["shape"] = asdict(saved.config)
    text = ""
    for title, facts in sections.items():
        text += f"\n## {title.capitalize()}\n\n"
        text += "".join(
            f"- {name}: {round(x, 12) if isinstance(x, float) else x}\n" for name, x in facts.items() if x is not None
        )
    return text


# ---- Checkpoints -----------------------------------------------------------------------------------------------------


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.partition("-")[2])


@users_files()
def list_checkpoints(folder: Path) -> list[Path]:
    """In the order of their steps."""
    return sorted((file for file in folder.glob("*") if re.fullmatch(r"checkpoint-\d+\.pt", file.name)), key=_step_of)


def _is_sound(path: Path) -> bool:
    """Check the zip's CRCs, which torch.load doesn't, and the headers that only torch.load reads."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load leaves a member's tensor unread if a flipped attribute bit marks it as a folder.
            if archive.testzip() or any(member.external_attr for member in archive.infolist()):
                return False
        with contextlib.suppress(pickle.UnpicklingError):  # foreign objects are no damage; reading refuses them
            torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # damaged headers raise many kinds
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # a failing disk or a missing permission says nothing about the file
        return False
    return True


@users_files()
def newest_checkpoint(folder: Path) -> Path | None:
    """The newest checkpoint that is sound, or None if the folder has no checkpoints."""
    files = list_checkpoints(folder)
    for file in reversed(files):
        if _is_sound(file):
            return file
        say(f"warning: {file} is damaged, so it is passed over")
    if files:  # which may as well be the file system's fault, so starting afresh is for the user to decide
        raise UserError(f"no checkpoint in {folder} can be read; restore one, or move them away to start from step 0")
    return None


@users_files()
def read_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    if verify and not _is_sound(path):
        raise UserError(f"{path} is damaged or not a checkpoint; give its run's folder to use the newest sound one")
    state = _load_tensors(path)
    if not {"step", "model", "configs", "tokenizer", "settings", "info"} <= state.keys():
        raise UserError(f"{path} is not a nanoELECTRA checkpoint; give a run, one of its checkpoints or a model folder")
    check_format(state, path)
    return state


def checkpoint_contents(configs: dict[str, Any], tokenizer: Tokenizer, info: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint needs besides the state of training: each network's config, and what goes into its export."""
    configs = {part: asdict(config) for part, config in configs.items()}
    return {"configs": configs, "tokenizer": tokenizer.to_str(), "info": info}


def _read_log(folder: Path) -> list[dict[str, Any]]:
    log, records = folder / "metrics.jsonl", []
    for line in log.read_text(errors="replace").splitlines() if log.exists() else []:
        with contextlib.suppress(ValueError, TypeError):  # a line that a crash cut short
            if "step" in (record := json.loads(line)) and "split" in record:
                records.append(record)
    return records


# ---- Settings and flags ----------------------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """Hyphens stand for underscores, abbreviations are refused, and help shows the defaults and fits the terminal."""

    def __init__(self, description: str | None) -> None:
        width = min(100, shutil.get_terminal_size().columns - 2)
        wrap = functools.partial(textwrap.fill, width=width, break_on_hyphens=False)
        paragraphs = []
        for text in (description or "").strip().split("\n\n"):
            commands = [wrap(line, subsequent_indent=" " * 8) for line in text.split("\n")]
            paragraphs.append("\n".join(commands) if text.startswith(" ") else wrap(text))
        formatter: Any = functools.partial(argparse.RawDescriptionHelpFormatter, width=width, max_help_position=34)
        super().__init__(description="\n\n".join(paragraphs), allow_abbrev=False, formatter_class=formatter)
        self._groups: dict[str, Any] = {"": self}

    def flag(self, names: str, kind: Any, default: Any, text: str, **options: Any) -> None:
        """`kind` is bool for a switch, a list of choices, or a function that reads the value."""
        if kind is bool:
            options.setdefault("action", "store_true")
        else:
            options |= {"choices": kind} if isinstance(kind, list) else {"type": kind}
            options.setdefault("metavar", re.split("[-_]", names.split()[0])[-1].upper())
            text += f"; one of {', '.join(map(str, kind))}" if isinstance(kind, list) else ""
            shown = options.pop("shown", default)
            text += " (required)" if options.get("required") else ""
            text += "" if shown is None or shown is argparse.SUPPRESS else f" (default: {shown})"
        if (title := options.pop("group", "")) not in self._groups:
            self._groups[title] = self.add_argument_group(title)
        self._groups[title].add_argument(*names.split(), default=default, help=text, **options)

    def read(self, argv: list[str] | None) -> argparse.Namespace:
        words = sys.argv[1:] if argv is None else argv
        return self.parse_args([re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), w) for w in words])

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


def number(kind: type, interval: str) -> Callable[[str], Any]:
    """A flag's type: an int or a float in an interval such as "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))

    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            x = kind(text)
            if low < x < high or (x == low and interval[0] == "[") or (x == high and interval[-1] == "]"):
                return x
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number in {interval}")

    return read


COUNT, WHOLE = number(int, "[1, 1e12]"), number(int, "[0, inf)")
ROWS, LENGTH = number(int, "[1, 1048576]"), number(int, f"[8, {MAX_LENGTH}]")
POSITIVE, NON_NEGATIVE = number(float, "(0, inf)"), number(float, "[0, inf)")
SHARE, SHARE_BELOW_ONE = number(float, "[0, 1]"), number(float, "[0, 1)")


def flag(default: Any, text: str, kind: Any = None, **options: Any) -> Any:
    """A field of a settings class, with its help. Any field is a flag, and a resumed run must repeat it unless `free`.

    The default MISSING makes it required. `kind` reads the value where the field's type allows too much. Other options
    are `also` (another name), `group` (a heading in --help, for the following fields too) and `metavar`.
    """
    return field(default=default, metadata={"text": text, **options} | ({"kind": kind} if kind else {}))


def _options(settings: type, name: str) -> dict[str, Any]:
    """A field that a subclass gives another default keeps the rest of its flag."""
    versions = (getattr(kind, "__dataclass_fields__", {}).get(name) for kind in reversed(settings.__mro__))
    return {key: value for version in versions if version for key, value in version.metadata.items()}


def _without_none(annotation: Any) -> Any:
    is_union = get_origin(annotation) in (Union, UnionType)
    return next(kind for kind in get_args(annotation) if kind is not NoneType) if is_union else annotation


def _add_flags(parser: Parser, settings: Any, names: Iterable[str]) -> None:
    """Only the flags that are given get a value."""
    annotations, group = get_type_hints(settings), ""
    for name in names:
        options, default = _options(settings, name), settings.__dataclass_fields__[name].default
        text = options.pop("text", name.replace("_", " ")).replace("%", "%%")
        spellings = f"--{name} {options.pop('also', '')}"
        group = options.setdefault("group", group)
        options.pop("free", None)
        kind = _without_none(annotations[name])
        if get_origin(kind) in (tuple, list):
            kind, options["nargs"] = get_args(kind)[0], "+"
        kind = options.pop("kind", list(get_args(kind)) if get_origin(kind) is Literal else kind)
        if default not in (None, MISSING) and kind is not bool:
            options["shown"] = " ".join(map(str, default)) if isinstance(default, tuple) else default
        parser.flag(spellings, kind, argparse.SUPPRESS, text, required=default is MISSING, **options)
        if kind is bool and default is not False:
            parser.flag(
                f"--no_{name}", bool, argparse.SUPPRESS, "the opposite", action="store_false", dest=name, group=group
            )


def read_flags(settings: type, description: str | None, argv: list[str] | None = None) -> dict[str, Any]:
    """The flags that were given, by the names of the settings class's fields. Make it with `Settings(**flags)`."""
    parser, shared = Parser(description), TrainingSettings.__dataclass_fields__
    parser.usage = "%(prog)s [flags]"
    _add_flags(parser, settings, sorted((f.name for f in fields(settings)), key=lambda name: name in shared))
    return {name: _flat(x) if isinstance(x, list) else x for name, x in vars(parser.read(argv)).items()}


def _flat(values: list[Any]) -> tuple[Any, ...]:
    return tuple(x for value in values for x in (value if isinstance(value, list) else [value]))


def _betas(text: str) -> list[float]:
    return [SHARE_BELOW_ONE(beta) for beta in text.strip("()[], ").replace(",", " ").split()]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(AdamSettings):
    """What every trainer has. A default of None is settled once, before training, from the preset or the model."""

    wd: float = flag(0.0, "decoupled weight decay", NON_NEGATIVE, group="the optimiser")
    adam_betas: tuple[float, ...] = flag((0.9, 0.999), "two decay rates", _betas)
    adam_epsilon: float = flag(1e-6, "added outside the root", POSITIVE)
    max_grad_norm: float = flag(1.0, "clip the whole gradient to this norm; 0 for no clip", NON_NEGATIVE)
    lr: float = flag(None, "peak learning rate (default: the preset's)", POSITIVE)
    num_train_steps: int = flag(None, "updates in all (default: the preset's)", COUNT)
    global_batch_size: int | None = flag(None, "rows per update, over all processes (default: the preset's)", ROWS)
    hidden_dropout_prob: float | None = flag(None, "on states (default: a saved model's, else 0.1)", SHARE_BELOW_ONE)
    attention_dropout_prob: float | None = flag(None, "on attention (default: likewise)", SHARE_BELOW_ONE)
    seed: int = flag(0, "decides weights, data order, masks and dropout", number(int, "[0, 4294967296)"))

    output_dir: Path = flag(MISSING, "the run's folder", free=True, group="the run")
    do_train: bool = flag(False, "train; with neither this nor --do_eval, both are done where there is data", free=True)
    do_eval: bool = flag(False, "evaluate", free=True)
    log_interval: int = flag(100, "steps between log lines", COUNT, free=True)
    tensorboard: bool = flag(False, "also write the metrics to OUTPUT_DIR/tensorboard", free=True)
    save_interval: int = flag(1000, "steps between checkpoints", COUNT, free=True)
    max_saved_ckpt: int = flag(5, "checkpoints to keep", COUNT, free=True, metavar="COUNT")
    max_minutes: float | None = flag(None, "save and stop after this long", POSITIVE, free=True)

    batch_size: int | None = flag(
        None, "most rows per process and pass (default: by memory)", ROWS, free=True, group="devices"
    )
    num_accumulated: int | None = flag(
        None, "passes per update; with --batch_size, sets the global batch", ROWS, free=True, metavar="PASSES"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag("auto", "of the matrix products", free=True)
    kernels: Literal["auto", "triton", "torch"] = flag("auto", "auto: on a GPU, Triton's if they match", free=True)
    compile: bool | None = flag(None, "use torch.compile (default: only in pre-training on a GPU)", free=True)
    gpus: str | None = flag(None, "the device of each local rank, as 0,1; -1 for the CPU", free=True)
    timeout: float = flag(
        1800, "seconds to wait for another rank", number(float, "(0, 1e7]"), free=True, metavar="SECONDS"
    )
    comm_backend: str | None = flag(None, "accepted for GluonNLP's commands, without effect", free=True)

    def __post_init__(self) -> None:
        if len(self.adam_betas) != 2:
            raise UserError("--adam_betas takes two numbers, as 0.9,0.999")
        if self.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UserError("--tensorboard needs a package that is not installed; run: pip install tensorboard")
        if self.gpus and not re.fullmatch(r"-1|\d+(,\d+)*", self.gpus):
            raise UserError(f"--gpus {self.gpus} is not a list of device numbers, as 0,1")


_RESULTS = re.compile(
    r"((test_)?(nbest_)?predictions(_mismatched)?|(all_)?results|settings|rejected)\.json"
    r"|metrics\.jsonl|submission(_mismatched)?\.tsv"
)
_AnySettings = TypeVar("_AnySettings", bound=TrainingSettings)


@dataclass(frozen=True, kw_only=True)
class FinetuningSettings(TrainingSettings):
    backbone_path: str | None = flag(
        None, "a model folder, run, checkpoint or hub name to fine-tune", metavar="MODEL", group="the model"
    )
    param_checkpoint: str | None = flag(None, "a fine-tuned model, to use or to train further", metavar="MODEL")
    model_name: str | None = flag(None, "the preset of the rates (default: the nearest)", list(PRESETS), free=True)
    epochs: float = flag(
        2.0, "passes over the rows, unless --num_train_steps is given", number(float, "(0, 1e6]"), group="the optimiser"
    )
    warmup_ratio: float = flag(0.1, "share of the steps with a rising rate", SHARE)
    layerwise_decay: float = flag(
        None, "factor on the rate per layer down; 1 for none (default: the preset's)", number(float, "(0, 1]")
    )
    num_train_steps: int = flag(None, "updates in all (default: by --epochs)")
    global_batch_size: int | None = flag(None, "rows per update, over all processes (default: 32)")
    seeds: int | None = flag(
        None, "train this many times, into OUTPUT_DIR/seed-0 and so on", number(int, "[1, 1000]"), free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone_path and self.param_checkpoint:
            raise UserError("give --backbone_path or --param_checkpoint, not both")
        files = {name: path.resolve() for name, path in vars(self).items() if name.endswith("_file") and path}
        for name, path in files.items():
            if self.output_dir and path.parent == self.output_dir.resolve() and _RESULTS.fullmatch(path.name):
                raise UserError(f"the results would replace --{name} {path}; choose another --output_dir")

    def model_source(self, training: bool) -> str:
        """Where the model comes from. A run that resumes needs only its checkpoint."""
        if training and list_checkpoints(self.output_dir):
            return str(self.output_dir)
        if source := self.param_checkpoint or self.backbone_path:
            return _export_of(Path(source)) if Path(source, "model", "config.json").exists() else source
        if self.model_name and self.model_name.startswith("google_electra_"):
            return f"google/electra-{self.model_name.removeprefix('google_electra_')}-discriminator"
        raise UserError("give a model: --backbone_path to fine-tune one, or --param_checkpoint for a fine-tuned one")

    def preset_rates(self, config: Config) -> dict[str, float]:
        """The paper's, for --model_name or for the preset that is nearest in size."""

        def distance(name: str) -> float:
            sizes = [shape.num_hidden_layers * shape.hidden_size**2 for shape in (PRESETS[name].config, config)]
            return max(sizes) / min(sizes)

        preset = PRESETS[self.model_name or min(PRESETS, key=distance)]
        return {"lr": preset.squad_lr, "layerwise_decay": preset.squad_layerwise_decay}


def _export_of(run: Path) -> str:
    """A run stands for its folder `model`, which may hold more, such as a tuned threshold. But that may be stale."""
    if (run / "config.json").exists():
        raise UserError(f"{run} could mean two models; give {run / 'config.json'} or {run / 'model'}")
    if list_checkpoints(run):
        exported, newest = load_model(str(run / "model")), load_model(str(run))
        same_run = all(exported.info.get(key, 0) == newest.info.get(key) for key in ("settings", "steps", "tokens"))
        same_run &= exported.info.get("settings", {}).get("script") != "pretrain_electra"  # which has two networks
        if not same_run and exported.fingerprint() != newest.fingerprint():
            raise UserError(f"{run} could mean two models; give {exported.source} or {newest.source}")
    return str(run / "model")


def with_defaults(args: _AnySettings, defaults: dict[str, Any]) -> _AnySettings:
    """Settle the settings that are still None."""
    return replace(args, **{name: x for name, x in defaults.items() if getattr(args, name) is None})


def plain_values(value: Any) -> Any:
    """As JSON has them, which is also what a checkpoint may hold."""
    return json.loads(json.dumps(value, default=str))


def recipe_of(settings: Any) -> dict[str, Any]:
    """The settings that decide what a run computes: all that are not marked free."""
    names = [f.name for f in fields(settings) if not _options(type(settings), f.name).get("free")]
    return plain_values({name: getattr(settings, name) for name in names})


def with_overrides(config: Config, text: str | None) -> Config:
    """The config with the changes of --config_overrides."""
    kinds = {name: kind for name, kind in get_type_hints(type(config)).items() if name != "vocab_size"}
    changes = {}
    for item in re.split(r",(?![^([]*[)\]])", text) if text else []:  # at the commas outside brackets
        name, _, value = map(str.strip, item.partition("="))
        try:
            changes[name] = _read_value(value, kinds[name])
        except (KeyError, ValueError, SyntaxError, TypeError):
            raise UserError(f"--config_overrides has {item!r}; write NAME=VALUE, with: {', '.join(kinds)}") from None
    return replace(config, **changes)


def _read_value(text: str, annotation: Any) -> Any:
    kind = _without_none(annotation)
    if kind is not annotation and text.lower() == "none":
        return None
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if get_origin(kind) is Literal:
        return {str(choice): choice for choice in get_args(kind)}[text]
    return kind(text) if kind in (int, float, str) else kind(ast.literal_eval(text))


def with_dropout(config: Config, args: TrainingSettings) -> Config:
    """The config with the dropout flags that were given."""
    given: dict[str, Any] = {
        "hidden_dropout_prob": args.hidden_dropout_prob,
        "attention_probs_dropout_prob": args.attention_dropout_prob,
    }
    return replace(config, **{name: p for name, p in given.items() if p is not None})


# ---- The job: processes and devices ----------------------------------------------------------------------------------


class _Row(Protocol):
    @property
    def length(self) -> int: ...


_Part = TypeVar("_Part")
_AnyRow = TypeVar("_AnyRow", bound=_Row)
_Settings = TypeVar("_Settings", bound=TrainingSettings, covariant=True)
_Step = Callable[..., dict[str, Tensor]]
# NVIDIA's figures for dense 16-bit products. The first name that is part of the card's counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100-": 312,
    "A100 ": 312,
}


def wait_for_ranks() -> None:
    """A barrier that needs no GPU."""
    dist.all_reduce(torch.zeros(1))


class Job(Generic[_Settings]):
    """This process's place among the ranks, under torchrun or alone. Making one joins the process group."""

    def __init__(self, args: _Settings) -> None:
        self.args = args
        self._started = time.monotonic()
        self._signalled = False
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.device = _choose_device(args.gpus, local_world)
        cuda = self.device.type == "cuda"
        if args.comm_backend:
            say(f"note: --comm_backend {args.comm_backend} has no effect; this job uses {'NCCL' if cuda else 'gloo'}")
        if cuda:
            torch.cuda.set_device(self.device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # reported to round dropout, and to give NaN with a mask
        else:
            _keep_freed_memory()
            _multiply_with_onednn()
        timeout = timedelta(seconds=args.timeout)
        store = _rendezvous(timeout, one_node=local_world == self.world)
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world, timeout=timeout)
        automatic, self._memory = "float32", 0
        if cuda:  # all ranks go by the least of their GPUs, or they would scale losses and count passes differently
            card = torch.cuda.get_device_properties(self.device)
            least = torch.tensor([card.major, card.total_memory])
            dist.all_reduce(least, dist.ReduceOp.MIN)
            automatic, self._memory = "bfloat16" if least[0] >= 8 else "float16", int(least[1])
        self.dtype = getattr(torch, automatic if args.dtype == "auto" else args.dtype)
        self.has_graphs = cuda
        self._triton_is_broken = False
        self.fused = False  # until choose_kernels has compared them
        self._verdicts: dict[str, str | None] = {}  # why the kernels can't serve a set of configs

    def choose_dtype(self, checkpoint: dict[str, Any], cpu_bfloat16: bool = False) -> None:
        """Under --dtype auto, a resumed run keeps its type, and a new one may take a processor's bfloat16."""
        if self.args.dtype != "auto" or self._interpreting() or self.dtype == torch.float16:
            return
        if checkpoint.get("device") == self.device.type:
            self.dtype = getattr(torch, checkpoint["dtype"])
        elif cpu_bfloat16 and not checkpoint and self.device.type == "cpu":
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
            self.dtype = torch.bfloat16 if all(self.gather(native)) else torch.float32

    def with_settings(self, args: _AnySettings) -> "Job[_AnySettings]":
        """The same processes and clock, for another run."""
        job: Any = copy.copy(self)
        job.args = args
        return job

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.world
        dist.all_gather_object(values, value)
        return values

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def means(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        """Of every rank's `mean_over` pairs. A share of nothing is 0, and a loss of nothing is NaN."""
        sums, counts = self.add_up(torch.stack(list(metrics.values())).double()).T
        means = zip(metrics, (sums / counts).tolist(), counts.tolist(), strict=True)
        return {name: mean if count or "loss" in name else 0.0 for name, mean, count in means}

    def _first_failure(self, attempt: Callable[[], Any]) -> str | None:
        """Try something on every rank, and tell all of them why it failed, if it did on any."""
        try:
            attempt()
            reason = None
        except Exception as error:  # compilers and drivers raise many kinds
            cause = error.__context__ or error  # a capture that breaks off fails again as it ends
            reason = textwrap.shorten(f"{type(cause).__name__}: {cause}".removeprefix("ArithmeticError: "), 300)
        return next(filter(None, self.gather(reason)), None)

    def _interpreting(self) -> bool:
        return os.environ.get("TRITON_INTERPRET") == "1" and self.args.kernels != "torch"

    def choose_kernels(self, model: nn.Module, length: int, *comparisons: Callable[[], None]) -> None:
        """Fuse the model's encoders, and set `fused`, if on every rank the kernels agree with their torch forms.

        `comparisons` are those of the other kernels that the job would use.
        """
        wanted, cuda = self.args.kernels, self.device.type == "cuda"
        if wanted == "torch" or (wanted == "auto" and not cuda and not self._interpreting()):
            return
        encoders = [module for module in model.modules() if isinstance(module, Encoder)]
        configs = [encoder.config for encoder in encoders]

        def compare() -> None:
            if not cuda and not (self._interpreting() and self.dtype == torch.float32):
                raise ArithmeticError("on a CPU the kernels run only under TRITON_INTERPRET=1, with --dtype float32")
            if tl.tensor is None:
                raise ImportError("Triton is missing (pip install triton)")
            if cuda and wanted == "auto" and torch.cuda.get_device_capability()[0] < 8:
                raise ArithmeticError("Triton is slow on GPUs before Ampere")
            with torch.random.fork_rng(devices=[self.device] * cuda):
                self.seed_dropout(0)
                for config in configs:
                    _compare_attention(config, length, self.device, self.dtype)
                    _compare_encoders(config, length, self.device)
                for comparison in comparisons:
                    comparison()

        if comparisons or str(configs) not in self._verdicts:
            self._verdicts[str(configs)] = reason = self._first_failure(compare)
            if reason and wanted == "triton":
                raise UserError(f"--kernels triton can't be used: {reason}; pass --kernels torch to go without")
            if reason:
                self._triton_is_broken = cuda and bool(self._first_failure(self._build_a_kernel))
                say(f"warning: all ranks use torch's kernels, not the fused ones: {reason}")
        self.fused = not self._verdicts[str(configs)]
        for encoder in encoders:
            encoder.fused = self.fused

    def _pack(self, encoder: Encoder) -> None:
        """On a CPU, let the encoder skip padding, unless an edit to it then gives other results."""
        if self.device.type == "cpu" and not self.fused and not self.args.compile:
            length = min(16, encoder.config.max_position_embeddings)
            with torch.random.fork_rng(devices=[]):
                reason = self._first_failure(lambda: _compare_encoders(encoder.config, length, self.device, "packed"))
            encoder.packed = not reason

    def _build_a_kernel(self) -> None:
        ids = torch.zeros(1, 16, dtype=torch.long, device=self.device)
        fused_mask_tokens(ids, torch.zeros(1, 2, 16, device=self.device), SpecialIds(0, 1, 2, 3), 0.15, 0.85)

    def describe(self) -> str:
        kernels = "triton" if self.fused else "torch"
        return f"{self.world} x {self.device.type}, {self.dtype}, {kernels} kernels"

    def speed(self, flops: float, seconds: float) -> dict[str, float]:
        """Model TFLOP/s per device, and their share of the card's peak where that is known."""
        tflops = flops / seconds / self.world / 1e12
        card = torch.cuda.get_device_name() if self.device.type == "cuda" and self.dtype != torch.float32 else ""
        peak = next((peak for name, peak in _PEAK_TFLOPS.items() if name in card), None)
        return {"tflops": tflops} | ({"mfu": tflops / peak} if peak else {})

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Within this block a signal asks for a stop. Outside it there is nothing to save, and a signal just kills."""
        kinds = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
        kinds_in_use = [kind for kind in kinds if kind != signal.SIGHUP or signal.getsignal(kind) != signal.SIG_IGN]
        before = {kind: signal.signal(kind, lambda *_: setattr(self, "_signalled", True)) for kind in kinds_in_use}
        try:
            yield
        finally:
            for kind, handler in before.items():  # torchrun may repeat a signal, which must not cut a clean exit short
                signal.signal(kind, signal.SIG_IGN if self._signalled else handler)

    def should_stop(self) -> bool:
        """Whether any rank has had a signal or run out of time. All ranks get the same answer, without the GPU."""
        out_of_time = time.monotonic() - self._started > 60 * (self.args.max_minutes or math.inf)
        votes = torch.tensor(int(self._signalled or out_of_time))
        dist.all_reduce(votes)
        return bool(votes)

    def global_batch(self, default: int) -> int:
        args = self.args
        derived = args.batch_size and args.num_accumulated and args.batch_size * args.num_accumulated * self.world
        return args.global_batch_size or derived or default

    def micro_batch(self, global_batch: int, config: Config, length: int) -> int:
        """Rows per forward pass: this rank's share in equal parts of at most --batch_size, or of what should fit."""
        share, tokens = math.ceil(global_batch / self.world), 2048
        if self.device.type == "cuda":  # about 60 bytes per token, layer and unit are live, and the rest is headroom
            tokens = self._memory // (160 * config.num_hidden_layers * config.hidden_size + 4 * config.vocab_size)
        if self.args.num_accumulated and not self.args.batch_size:
            return math.ceil(share / self.args.num_accumulated)
        passes = math.ceil(share / (self.args.batch_size or max(1, tokens // length)))
        return math.ceil(share / passes)

    def to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def seed_dropout(self, step: int) -> None:
        seed = int(np.random.SeedSequence([self.args.seed, step, self.rank]).generate_state(1, np.uint64)[0])
        (torch.cuda if self.device.type == "cuda" else torch.default_generator).manual_seed(seed)

    def compile(self, model: nn.Module, dynamic: bool = False, parts: Iterable[nn.Module] = ()) -> None:
        """Compile in place, which keeps the state dict's keys: the `parts`, else all on a GPU and layers on a CPU."""
        cuda = self.device.type == "cuda"
        compiler = os.environ.get("CC", "gcc") if cuda else os.environ.get("CXX", "g++")
        if cuda and self._triton_is_broken:
            return say("note: torch.compile needs Triton too, so the model runs eagerly")
        if not shutil.which(compiler):
            return say(
                f"note: found no {'C' if cuda else 'C++'} compiler, so the model runs eagerly; install {compiler}"
            )
        say("compiling: the first step takes minutes, less once it is cached (--no_compile skips this)")
        torch._functorch.config.backward_pass_autocast = "off"  # as in eager mode, backward runs outside autocast
        # Cutting the graph lets the exchange overlap the backward pass, but symbolic shapes can fail at the cuts.
        torch._dynamo.config.optimize_ddp = cuda and self.world > 1 and not dynamic
        for module in parts or ([model] if cuda else [m for m in model.modules() if isinstance(m, Layer)]):
            module.compile(dynamic=dynamic, options={"fallback_random": not cuda})  # on a CPU, eager's dropout masks

    def distribute(
        self, model: nn.Module, rehearse: Callable[[nn.Module], Tensor]
    ) -> nn.parallel.DistributedDataParallel:
        """Wrap the model in DDP. `rehearse` returns the loss of any batch."""
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        if self.world > 2 and self.device.type == "cpu":
            # DDP lays out its buckets anew after one backward pass, and with three or more ranks the layout decides
            # the order of additions. Getting that over with gives a resumed step the bits of an undisturbed one.
            with self.autocast():
                loss = rehearse(ddp)
            loss.backward()
            model.zero_grad()
        return ddp

    def parallel(self, model: nn.Module, rehearse: Callable[[nn.Module], Tensor]) -> nn.Module:
        """The module to call in training. One process has nothing to exchange, and is spared DDP's copies."""
        return self.distribute(model, rehearse) if self.world > 1 else model

    def by_length(self, rows: Iterable[_AnyRow], most: int, cpu_tokens: int) -> list[list[_AnyRow]]:
        """Passes of at most `most` rows of like length. On a CPU, small passes cost less than large ones' padding."""
        tokens = cpu_tokens if self.device.type == "cpu" else math.inf
        passes: list[list[_AnyRow]] = []
        for row in sorted(rows, key=lambda row: -row.length):
            if not passes or len(passes[-1]) == most or (len(passes[-1]) + 1) * passes[-1][0].length > tokens:
                passes.append([])
            passes[-1].append(row)
        return passes

    def share(self, batch: Sequence[_AnyRow], most: int, cpu_tokens: int = 512) -> tuple[list[list[_AnyRow]], int]:
        """This rank's passes over a global batch, and the factor that makes DDP's mean of their losses a sum.

        A rank without a row must still take part, so it gets one that counts for nothing.
        """
        mine = sorted(batch, key=lambda row: row.length)[self.rank :: self.world]  # like work for every rank
        return self.by_length(mine or batch[:1], most, cpu_tokens), self.world if mine else 0

    def passes(self, network: nn.Module, parts: Iterable[_Part]) -> Iterator[_Part]:
        """The parts of a step's batch. The ranks exchange gradients only during the last one's backward pass."""
        *earlier, last = parts
        with getattr(network, "no_sync", contextlib.nullcontext)():
            yield from earlier
        yield last

    @contextlib.contextmanager
    def replaying(
        self, make_step: Callable[[], _Step], optimizer: Optimizer, inputs: list[Tensor], other_inputs: list[Tensor]
    ) -> Iterator[tuple[_Step, bool]]:
        """Give a training step as one CUDA graph if a replay does what an eager step does, and whether it did.

        A step takes tensors of fixed shapes. It is captured on `inputs` and tried on `other_inputs`, which leaves no
        trace in the weights. What a replay returns is overwritten by the next.
        """
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one can't be captured, and DDP keeps to its first
        graph = _StepGraph(make_step(), optimizer, inputs, self)
        eager = graph.warm_up(other_inputs)
        random = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state = random.clone_state()
        reason = self._first_failure(graph.capture)
        graph.undo()
        reason = reason or self._first_failure(lambda: graph.compare(other_inputs, eager))
        eager.clear()
        if reason:
            say(f"warning: all ranks run each step eagerly, not as a CUDA graph: {reason}")
            random.graphsafe_set_state(random_state)  # a capture that broke off leaves this, the gradients and DDP
            optimizer.zero_grad()  # in the middle of a step
            graph.close()
        graph.start.clear()
        with contextlib.closing(graph):  # NCCL can't shut down while a graph holds its kernels
            yield (make_step(), False) if reason else (graph.replay, True)


class _StepGraph:
    def __init__(self, step: _Step, optimizer: Optimizer, inputs: list[Tensor], job: Job[Any]) -> None:
        self.step, self.optimizer, self.inputs, self.job = step, optimizer, inputs, job
        self.graph = torch.cuda.CUDAGraph()
        self.pulse = torch.zeros(1, device=job.device)
        self.outputs: dict[str, Tensor] = {}
        self.state = optimizer._tensors()
        self.start = {name: [x.to("cpu", copy=True) for x in tensors] for name, tensors in self.state.items()}

    def undo(self) -> None:
        for name, tensors in self.state.items():
            for x, before in zip(tensors, self.start[name], strict=True):
                x.copy_(before)

    def effects(self, step: _Step, inputs: list[Tensor]) -> dict[str, Tensor]:
        """What one step returns and changes. It is then undone."""
        self.job.seed_dropout(0)
        self.optimizer.loss_scale.fill_(1)  # a step that overflowed would be skipped, and show nothing
        found = {name: x.to("cpu", copy=True) for name, x in step(*inputs).items()}
        for name, tensors in self.state.items():
            pairs = zip(tensors, self.start[name], strict=True)  # by its size: Muon's direction magnifies any rounding
            found[f"change in the {name}"] = torch.stack([(x.cpu() - before).double().norm() for x, before in pairs])
        self.undo()
        return found

    def warm_up(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        """Step until all is compiled and allocated and DDP has ended its timings. Returns an eager step's effects."""
        for _ in range(11 if self.job.world > 1 else 2):
            self.step(*self.inputs)
        self.undo()
        return self.effects(self.step, inputs)

    def capture(self) -> None:
        # "thread_local", since NCCL's watchdog goes on asking about earlier work.
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            self.outputs = self.step(*self.inputs)

    def replay(self, *inputs: Tensor) -> dict[str, Tensor]:
        for place, x in zip(self.inputs, inputs, strict=True):
            place.copy_(x)
        self.graph.replay()
        if self.job.world > 1:  # NCCL's watchdog sees nothing in a graph. It times this out if the replay hangs
            self.job.add_up(self.pulse)
        return dict(self.outputs)

    def compare(self, inputs: list[Tensor], eager: dict[str, Tensor]) -> None:
        replayed = self.effects(self.replay, inputs)
        for name in eager:
            actual, expected = (x[name].float().nan_to_num(0, 0, 0) for x in (replayed, eager))  # float16 may overflow
            if (actual - expected).norm() > 0.02 * expected.norm():  # sums by atomics vary from run to run
                raise ArithmeticError(f"a replay's {name} differs from an eager step's")

    def close(self) -> None:
        vars(self).pop("step", None)
        self.outputs = {}
        self.graph.reset()
        gc.collect()  # DDP takes its hooks off the weights only as it goes


def _keep_freed_memory() -> None:
    """Or glibc hands it back, and every step faults it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


@functools.cache
def _multiply_with_onednn() -> torch.library.Library | None:
    """On AMD's processors, torch's float32 products leave AVX-512 unused. Those of its oneDNN are twice as fast."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.cpu.get_capabilities().get("sse4a"):
        return None
    product = torch.ops.mkldnn._linear_pointwise

    def pays(a: Tensor, b: Tensor) -> bool:
        large = a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == 2 and a.numel() * b.shape[1] >= 2**22
        return large and (b.is_contiguous() or b.T.is_contiguous())  # other layouts take a reference kernel

    def mm(a: Tensor, b: Tensor) -> Tensor:
        if not pays(a, b):
            return torch.mm(a, b, out=a.new_empty(0))
        if a.is_contiguous() or len(a) <= b.shape[1]:  # oneDNN copies a transposed left side, so the smaller goes there
            return product(a, b.T, None, "none", [], "")
        return product(b.T, a, None, "none", [], "").T.contiguous()

    def addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
        if factors or not pays(a, b) or bias.shape != b.shape[1:] or not bias.is_contiguous():
            return torch.addmm(bias, a, b, **factors, out=a.new_empty(0))
        return product(a, b.T, bias, "none", [], "")

    library = torch.library.Library("aten", "IMPL")  # in force for as long as the cache holds it
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", mm, "CPU")
        library.impl("addmm", addmm, "CPU")
    return library


def _has_nvidia_card() -> bool:
    vendors = (Path(file).read_text() for file in glob.glob("/sys/bus/pci/devices/*/vendor"))  # seen without a driver
    return bool(glob.glob("/dev/nvidia[0-9]*")) or "0x10de\n" in vendors


def _choose_device(gpus: str | None, local_world: int) -> torch.device:
    if gpus == "-1" or not torch.cuda.is_available():
        if gpus != "-1" and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_nvidia_card():
            cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
            say(
                f"WARNING: THIS JOB RUNS ON THE CPU, though the machine has an NVIDIA GPU: torch {torch.__version__} "
                f"{cause}. Install a build that suits the driver (see nvidia-smi), or pass --gpus -1"
            )
        elif gpus and gpus != "-1":
            say(f"note: no GPU is available, so --gpus {gpus} has no effect and the job runs on the CPU")
        return torch.device("cpu")
    devices = [int(gpu) for gpu in gpus.split(",")] if gpus else list(range(local_world))
    if len(set(devices)) != local_world:
        raise UserError(
            f"--gpus {gpus} needs one process per GPU, and there are {local_world}; launch with: "
            f"torchrun --nproc_per_node {len(set(devices))} {shlex.join(sys.argv)}"
        )
    if max(devices) >= (count := torch.cuda.device_count()):
        raise UserError(f"GPU {max(devices)} is needed and there are {count}; lower --nproc_per_node or change --gpus")
    return torch.device("cuda", devices[int(os.environ.get("LOCAL_RANK", 0))])


def _rendezvous(timeout: timedelta, one_node: bool) -> dist.Store:
    if one_node and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # needs no host name that resolves
    if "RANK" not in os.environ:
        return dist.HashStore()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_die_with_launcher, args=[os.getppid()], daemon=True).start()
    launchers_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if launchers_store:  # fail now, not at the timeout, if the launcher died while this process was starting
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            socket.create_connection(address, timeout.total_seconds()).close()
        except OSError as error:
            raise UserError(f"torchrun does not answer at {address} ({error}); launch the job again") from None
    store = next(dist.rendezvous("env://", timeout=timeout))[0]
    if launchers_store and one_node:  # that store outlives a restart, with the dead workers' addresses in it
        return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    if launchers_store and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        say("warning: restarts across nodes need --rdzv-backend c10d and TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")
    return store


def _die_with_launcher(launcher: int) -> None:
    """Workers outlive a torchrun that is killed, and would keep their GPUs and the run's lock."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


# ---- The run: resuming, logging, saving and stopping -----------------------------------------------------------------


_AnyFinetuning = TypeVar("_AnyFinetuning", bound=FinetuningSettings)


class Stopped(SystemExit):
    """A signal or --max_minutes ended the run, and all is saved. It ends the script as a success."""


def shuffled_batches(rows: Sequence[_Part], size: int, seed: int, first_step: int) -> Iterator[list[_Part]]:
    """The global batches from a step on, out of the endless stream of shuffled epochs."""
    epoch, skip = divmod(first_step * size, len(rows))
    orders = (np.random.default_rng([seed, e]).permutation(len(rows)) for e in itertools.count(epoch))
    stream = itertools.islice(itertools.chain.from_iterable(orders), skip, None)
    while True:
        yield [rows[i] for i in itertools.islice(stream, size)]


class Progress(contextlib.AbstractContextManager["Progress"]):
    """A bar on a terminal, and the times that log lines need."""

    def __init__(self, step: int, last: int) -> None:
        self._step, self._last = step, last
        self._start = self._lap = (step, time.monotonic())
        self._bar = tqdm(total=last, initial=step, unit="step", disable=True if dist.get_rank() else None)

    def advance(self) -> int:
        self._bar.update()
        self._step += 1
        return self._step

    def lap(self) -> tuple[int, float, str]:
        """The steps and seconds since the last call, and the time left."""
        (step, then), now = self._lap, time.monotonic()
        self._lap = (self._step, now)
        left = (now - self._start[1]) / (self._step - self._start[0]) * (self._last - self._step)
        return self._step - step, now - then, f"  left {tqdm.format_interval(left)}"

    def __exit__(self, *error: object) -> None:
        self._bar.close()


_HEADINGS = {"tokens_per_s": "tokens/s", "gen_accuracy": "accuracy", "disc_constant_loss": "constant"}


class Run:
    """A training run's folder, and its protocol. Every rank calls the methods, and rank 0 does the writing.

        run = Run.open(job, "my_task", data=fingerprint(...), global_batch=32)
        for step in run.steps(job, model, optimizer, last, contents):
            ...  # one update
            run.record(metrics, lr, norm, tokens)
        run.export()
        run.finish()

    Making one takes the lock, and finds the checkpoint to go on from, whose `settings` must be the ones given.
    """

    @users_files()
    def __init__(self, folder: Path, settings: dict[str, Any], args: TrainingSettings) -> None:
        settings = {key: os.path.normpath(x) if isinstance(x, str) else x for key, x in settings.items()}  # "a/" is "a"
        self.folder, self.settings, self._args = folder, settings, args
        self._writer = dist.get_rank() == 0
        self._columns: list[str] = []
        found: list[Any] = [None, None]
        if self._writer:
            self._lock = lock_folder(folder)
            mark = folder / "FINISHED"
            found = [newest_checkpoint(folder), mark.read_text().strip() if mark.exists() else None]
        dist.broadcast_object_list(found, device=torch.device("cpu"))
        file, finished_at = found
        if finished_at and not file:
            raise UserError(f"{folder} holds a finished run without its checkpoints; choose another --output_dir")
        self.state = read_checkpoint(file, verify=False) if file else {}  # until resume() has used it
        self.saved_step: int = self.state.get("step", 0)
        self.finished = finished_at == str(self.saved_step)
        if self.state:
            self.settings = settings | self.state["settings"]
            if not args.global_batch_size:  # the saved one wins over one that follows from the number of processes
                settings.pop("global_batch_size", None)
            self._require(settings, self.settings)

    def _require(self, given: dict[str, Any], saved: dict[str, Any]) -> None:
        differing = [key for key in given if saved[key] != given[key]]
        if differing := ["script"] if "script" in differing else differing:
            then = ", ".join(f"{key} = {saved[key]}" for key in differing)
            now = ", ".join(str(given[key]) for key in differing)
            raise UserError(
                f"{self.folder} holds a run with {then}, and this command has {now}."
                " Repeat the command that started it, or choose another --output_dir"
            )

    @classmethod
    def open(cls, job: Job[Any], script: str, data: str, global_batch: int, cpu_bfloat16: bool = False) -> "Run":
        """The run in --output_dir, new or to resume. `data` is a fingerprint, and `global_batch` the default."""
        recipe, folder = recipe_of(job.args), job.args.output_dir
        if (folder / "config.json").exists() and not list_checkpoints(folder):
            raise UserError(f"{folder} is a model folder, which a run in it would shadow; choose another --output_dir")
        facts = {"script": script, "data": data}
        run = cls(folder, facts | recipe | {"global_batch_size": job.global_batch(global_batch)}, job.args)
        if run.state:
            saved = run.state["settings"]
            defaults = plain_values({f.name: f.default for f in fields(job.args)})
            run._require({key: recipe[key] for key in recipe if key not in saved}, defaults)  # flags newer than the run
            if unknown := saved.keys() - defaults.keys() - facts.keys():
                raise UserError(
                    f"{run.folder} holds a run with {min(unknown)} = {saved[min(unknown)]}, which this script doesn't "
                    "have. Go on with the code that started it, or choose another --output_dir"
                )
            if run.state.get("probes"):
                configs_in(run.state, run.folder)
        elif held := [path for path in (folder / "model", folder / "best") if (path / "config.json").exists()]:
            raise UserError(f"{held[0]} holds a model from another run; choose another --output_dir")
        job.choose_dtype(run.state, cpu_bfloat16)
        return run

    def steps(
        self,
        job: Job[Any],
        model: nn.Module,
        optimizer: Optimizer,
        last: int,
        contents: dict[str, Any],
        columns: Sequence[str] = ("loss", "lr", "grad_norm"),
        carried: Callable[[], dict[str, Any]] = dict,
    ) -> Iterator[int]:
        """The steps that are left, counted from 0, each with its dropout seeded. Between them it saves, and may stop.

        `contents` come from checkpoint_contents, and `columns` name up to six metrics for the screen. Every rank calls
        `carried` at a save, for any further state of the loop; read that back from `run.state` before the loop.
        """
        self._carried = carried
        self._job, self._model, self._optimizer, self._last = job, model, optimizer, last
        dtype = str(job.dtype).removeprefix("torch.")
        self._contents: dict[str, Any] = contents | {"device": job.device.type, "dtype": dtype}
        self._columns, self._lines = [*columns[:6], "tokens_per_s"], 0
        self._began = time.monotonic() - self.state.get("elapsed", 0.0)
        self._tokens = self._logged_tokens = self.state.get("tokens", 0)
        self._sums: Any = 0
        self._flops: Any = 0
        self._step = self.resume(model, optimizer)
        self._write_settings()
        with job.catching_signals(), Progress(self._step, last) as self._progress:
            while True:
                if job.should_stop():
                    self.stop()
                if self._step % self._args.save_interval == 0 or self._step == last:
                    self.checkpoint()
                if (step := self._step) == last:
                    return
                job.seed_dropout(step)
                yield step
                if self._step == step:
                    raise RuntimeError("each step of the loop must end with run.record(...)")

    def record(
        self, metrics: dict[str, Tensor], lr: float, norm: Tensor, tokens: Tensor | int, flops: Tensor | float = 0
    ) -> dict[str, float] | None:
        """End a step, with this rank's `mean_over` pairs and all ranks' tokens and FLOPs. Returns the line, if logged.

        Only then does it wait for the device.
        """
        self._sums = self._sums + torch.stack(list(metrics.values())).double().where(norm.isfinite(), 0)
        self._tokens = self._tokens + tokens
        self._flops = self._flops + flops
        self._step = self._progress.advance()
        if self._step % self._args.log_interval and self._step not in (1, self._last):
            return None
        wait_for_ranks()  # which times out, where a replay that waits for a lost rank would not
        self._optimizer.check(self._step, self._last)
        line = self._job.means(dict(zip(metrics, self._sums, strict=True))) | {"lr": lr, "grad_norm": float(norm)}
        _, seconds, left = self._progress.lap()
        seen = int(self._tokens)
        line["tokens_per_s"] = (seen - self._logged_tokens) / seconds
        line |= self._job.speed(float(self._flops), seconds) if self._flops else {}
        line |= {"tokens": seen, "elapsed": round(time.monotonic() - self._began, 3)}
        self.log(self._step, "train", line, left)
        self._sums, self._flops, self._logged_tokens = 0, 0, seen
        return line

    def stop(self) -> NoReturn:
        """Save and end the script. All ranks must call it, as they do when job.should_stop() says so."""
        self.checkpoint()
        say(f"stopped at step {self._step} of {self._last}; run the same command to go on")
        raise Stopped

    def _info(self) -> dict[str, Any]:
        return {"settings": self.settings} | self._contents["info"] | {"steps": self._step, "tokens": int(self._tokens)}

    def checkpoint(self) -> None:
        """Save this step now, unless it is saved. All ranks must call it."""
        if self._step == self.saved_step:
            return
        self._optimizer.check(self._step, self._last)
        contents: dict[str, Any] = self._contents | {"info": self._info(), "tokens": int(self._tokens)}
        contents |= self._carried() | {"elapsed": time.monotonic() - self._began}
        if self._writer and any(isinstance(module, Encoder) for module in self._model.modules()):
            weights = self._model.state_dict()
            contents["probes"] = {
                part: _probe(_config_from(values, part), _weights_of(part, weights))
                for part, values in contents["configs"].items()
            }
        self.save(self._step, self._model, self._optimizer, **contents)

    def export(self, name: str = "model", **info: Any) -> None:
        """Write a model of one network, as it now stands, to a folder in the run's. `info` goes into its card."""
        if self._writer:
            self._export(name, info)
        wait_for_ranks()  # they may read it next

    def _export(self, name: str, info: dict[str, Any]) -> None:
        [values] = self._contents["configs"].values()
        config, tokenizer = _config_from(values, self.folder), parse_tokenizer(self._contents["tokenizer"], self.folder)
        saved = SavedModel(config, self._model.state_dict(), tokenizer, self._info() | info)
        save_model(self.folder / name, saved)

    def _write_settings(self) -> None:
        if not self._writer:
            return
        commit = None
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.check_output(
                command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True
            ).strip()
        settings = vars(self._args) | {"global_batch_size": self.settings.get("global_batch_size")}
        versions = {"python": sys.version.split()[0]} | {x.__name__: x.__version__ for x in (torch, np, tokenizers)}
        facts = {
            "command": shlex.join(sys.argv),
            "job": self._job.describe(),
            "versions": versions,
            "git_commit": commit,
        }
        write_json(self.folder / "settings.json", plain_values(facts | {"settings": settings}))

    @users_files()
    def resume(self, model: nn.Module, optimizer: Optimizer) -> int:
        """Restore the checkpoint, if any, forget the log lines that will be written again, and return the step."""
        if state := self.state:
            if differing := state["model"].keys() ^ model.state_dict().keys():
                raise UserError(
                    f"of the run in {self.folder} and this code, only one has the weight {min(differing)}; "
                    "go on with the code that started it, or choose another --output_dir"
                )
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state)
            self.state = {}
            say(f"resuming from step {self.saved_step}")
        if self._writer:
            (self.folder / "FINISHED").unlink(missing_ok=True)
            for file in list_checkpoints(self.folder):
                if _step_of(file) > self.saved_step:
                    say(f"set aside as {file.rename(f'{file}.{time.time_ns()}.damaged')}")
            for partial in self.folder.glob(".*.partial"):
                partial.unlink()
            kept = [x for x in _read_log(self.folder) if x["step"] + (x["split"] == "valid") <= self.saved_step]
            write_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
            if self._args.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self._board = SummaryWriter(self.folder / "tensorboard", purge_step=self.saved_step + 1)
        return self.saved_step

    @users_files()
    def log(self, step: int, split: str, metrics: dict[str, float], remark: str = "") -> None:
        if not self._writer:
            return
        record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with open(self.folder / "metrics.jsonl", "a") as file:
            file.write(json.dumps({"step": step, "split": split, **record}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        if self._args.tensorboard:
            for name, value in metrics.items():
                self._board.add_scalar(f"{split}/{name}", value, step)
            self._board.flush()
        if not metrics.keys() & self._columns:
            pairs = "  ".join(f"{name}={x:.5g}" for name, x in metrics.items())
            return say(
                textwrap.fill(f"step {step} {split}  {pairs}{remark}", 100, subsequent_indent="  ").replace("=", " ")
            )
        if self._lines % 25 == 0:
            say("    step split" + "".join(f"{_HEADINGS.get(name, name)[:9]:>10}" for name in self._columns))
        cells = "".join(f"{_cell(metrics[name]) if name in metrics else '':>10}" for name in self._columns)
        say(f"{step:8} {split:5}{cells}{remark}".rstrip())
        self._lines += 1

    @users_files()
    def save(self, step: int, model: nn.Module, optimizer: Optimizer, **contents: Any) -> None:
        """Write a checkpoint, and only then prune. `contents` are its configs, tokenizer and info."""
        if not torch.stack([p.isfinite().all() for p in model.parameters()]).all():
            raise UserError(f"the weights are not finite at step {step}, so they are not saved; lower --lr")
        if self._writer:
            state = {"format_version": FORMAT_VERSION, "step": step, "settings": self.settings, **contents}
            with atomic_write(self.folder / f"checkpoint-{step:07d}.pt") as file:
                torch.save(state | {"model": dict(model.state_dict())} | optimizer.state_dict(), file)
            for old in list_checkpoints(self.folder)[: -self._args.max_saved_ckpt]:
                old.unlink()
        wait_for_ranks()  # a rank that left early could get the writer killed
        self.saved_step = step

    def finish(self, scores: dict[str, float] | None = None) -> None:
        """Mark the run as done. Any `scores` go into the log and the exported model's card."""
        if scores and self._writer:
            self.log(self.saved_step, "valid", scores)
            self._export("model", {"scores": scores})
        if self._writer:
            write_text(self.folder / "FINISHED", f"{self.saved_step}\n")


def fit(
    model: Any,
    rows: Sequence[_AnyRow],
    loss_of: Callable[[nn.Module, list[_AnyRow]], tuple[Tensor, Tensor | None]],
    contents: dict[str, Any],
    job: Job[Any],
    run: Run,
    as_in_paper: bool = True,
) -> None:
    """Fine-tune a model that has an `encoder`. `loss_of` gives some rows' losses, and where those count in the log.

    The paper's code clips the batch's summed loss, and its Adam has no bias correction. Otherwise it is transformers'.
    """
    args, size, config = job.args, run.settings["global_batch_size"], model.encoder.config
    last = args.num_train_steps or math.ceil(math.ceil(len(rows) / size) * args.epochs)
    scaled = job.dtype == torch.float16
    optimizer = layerwise_optimizer(model, args, args.layerwise_decay, scaled, bias_correction=not as_in_paper)
    say(f"{last:,} steps of {size} out of {len(rows):,} rows at rate {args.lr}; {job.describe()}")
    job._pack(model.encoder)
    micro = job.micro_batch(size, config, 1 if model.encoder.packed else args.max_seq_length)  # tokens limit those
    if args.compile:
        job.compile(model, dynamic=True)
    network = job.parallel(model, lambda ddp: loss_of(ddp, [rows[0]])[0].sum())
    batches = shuffled_batches(rows, size, args.seed, run.saved_step)
    with memory_advice("--batch_size", micro):
        for step in run.steps(job, model, optimizer, last, contents):
            batch, total = next(batches), torch.zeros(2, device=job.device)
            groups, factor = job.share(batch, micro, 4096 if model.encoder.packed else 512)
            for group in job.passes(network, groups):
                with job.autocast():
                    losses, counted = loss_of(network, group)
                (losses.sum() * factor * optimizer.loss_scale / (1 if as_in_paper else size)).backward()
                total += mean_over(losses, counted) * factor
            lr = learning_rate(step, args.lr, int(args.warmup_ratio * last), last)
            norm, lengths = optimizer.step(lr), [row.length for row in batch]
            run.record({"loss": total}, lr, norm, sum(lengths), sum(map(config.flops, lengths)))
    model.encoder.packed = False


def each_seed(args: _AnyFinetuning) -> list[_AnyFinetuning]:
    """The settings of each run that --seeds asks for, or else these."""
    if not args.seeds:
        return [args]
    if list_checkpoints(args.output_dir):
        raise UserError(f"{args.output_dir} holds a single run; give --seeds another --output_dir")
    if dist.get_rank() == 0:  # or an earlier command's medians would pass for this one's
        (args.output_dir / "results.json").unlink(missing_ok=True)
    seeds = range(args.seed, args.seed + args.seeds)
    return [replace(args, seed=seed, output_dir=args.output_dir / f"seed-{seed}") for seed in seeds]


def conclude(run: Run | None, scores: dict[str, float], args: TrainingSettings) -> dict[str, float]:
    """Finish a run that has just trained, and show and write any scores."""
    if run and not run.finished:
        run.finish(scores)
    if scores:
        say(json.dumps(scores))
        write_result(args.output_dir / "results.json", scores)
    return scores


def report_medians(args: FinetuningSettings, runs: list[dict[str, float]]) -> None:
    """Under --seeds, the scores as the paper reports them."""
    if args.seeds and all(runs):
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        say(f"medians of {len(runs)} runs:\n{json.dumps(medians)}")
        write_result(args.output_dir / "results.json", medians | {"runs": runs})


@users_files()
def write_result(path: Path, value: object) -> None:
    """JSON that every rank knows and one writes."""
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, value)


def _cell(x: float) -> str:
    return f"{x:.4f}" if 0.01 <= abs(x) < 1000 else f"{x:.0f}" if 1000 <= abs(x) < 1e9 else f"{x:.2e}"


# ---- Errors ----------------------------------------------------------------------------------------------------------


@contextlib.contextmanager
def memory_advice(flag: str, rows: int) -> Iterator[None]:
    """Turn running out of memory into a message that names the value to try."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            remedy = f"{flag} {rows // 2}" if rows > 1 else "shorter rows or a smaller model"
            raise UserError(
                f"out of memory with {rows} rows a pass; try {remedy}. A run that has a checkpoint, or "
                "was given --global_batch_size, keeps its global batch"
            ) from None
        raise


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """Decorates a script's main: what the user can mend ends in one message, and only a bug in a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # any text prints in any locale
    try:
        if not tokenizers.__version__.startswith("0."):  # 1.0 has no trainers, and encodes through another class
            raise UserError(f"tokenizers {tokenizers.__version__} is not supported; run: pip install 'tokenizers<1'")
        yield
    except Stopped as stop:
        traceback.clear_frames(stop.__traceback__)  # they hold the DDP module
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError, RuntimeError, MemoryError) as error:
        message = str(error)
        lost_rank = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in message.lower())
        if lost_rank:
            message = (
                f"another rank failed, or was silent past --timeout ({message}). Run the command again to resume; "
                "if the ranks never connected, check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME with NCCL_DEBUG=INFO"
            )
        elif isinstance(error, OSError) and _CHECK_THE_PATH in getattr(error, "__notes__", []):
            message = f"{error.filename or 'a file'}: {error.strerror or error}; {_CHECK_THE_PATH}"
        elif isinstance(error, torch.OutOfMemoryError):
            message = f"the model does not fit the GPU; free the GPU, or choose a smaller model ({message})"
        elif isinstance(error, MemoryError) or "can't allocate memory" in message:
            message = "out of memory; use a smaller model, shorter rows or smaller files"
        elif type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            message = f"torch.compile failed; pass --no_compile to run without it ({message})"
        elif not isinstance(error, UserError):
            raise
        if lost_rank or os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # let the first rank or the cause speak: torchrun then ends this process before it repeats
        sys.exit(_printable(f"error: {message}"))
    if dist.is_initialized():
        gc.collect()  # DDP must go first: as the group's last owner, it could wait for gloo's threads with the GIL held
        dist.destroy_process_group()


# ---- For programs that keep their settings in a namespace ------------------------------------------------------------


def as_namespace(settings: Any) -> argparse.Namespace:
    """A copy that can be changed. Whatever takes settings as `args` takes this too."""
    return argparse.Namespace(**{name: list(x) if isinstance(x, tuple) else x for name, x in vars(settings).items()})


def add_training_flags(parser: Parser, weight_decay: float, save_interval: int) -> None:
    defaults = {f.name: f.default for f in fields(TrainingSettings) if f.name != "output_dir"}
    _add_flags(parser, TrainingSettings, [name for name in defaults if name != "kernels"])
    parser.set_defaults(**defaults | {"wd": weight_decay, "save_interval": save_interval})


def read_training_flags(parser: Parser, argv: list[str] | None) -> argparse.Namespace:
    args: Any = parser.read(argv)
    args.adam_betas = list(_flat(args.adam_betas))
    TrainingSettings.__post_init__(args)
    return args
