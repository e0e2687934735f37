"""ELECTRA (Clark et al., 2020) in plain PyTorch, and what its scripts share.

Read the first five sections. They are the whole model, and they refer to nothing below them.

    Shapes and presets
    Dropout, attention, masking and sampling
    Networks
    Networks: what other architectures do otherwise
    The optimiser

You may skip the next two. A job uses a faster form only after it has given the same results as the plain one.

    Faster forms of attention, in torch
    Faster forms of attention, masking and the head, in Triton

The rest is in the order in which a run meets it. Look a section up when you need it.

    Messages and errors
    Settings and flags
    The job: processes and devices
    Files
    Tokenizers
    Model folders
    Checks of what the code computes
    Checkpoints
    The run: resuming, logging, saving and stopping
"""

import argparse
import contextlib
import ctypes
import errno
import fcntl
import functools
import gc
import glob
import gzip
import hashlib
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
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import IO, Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin, get_type_hints

import numpy as np
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from tqdm import tqdm


class UserError(Exception):
    """A fault that the user can mend. Scripts print it without a traceback, so it names the place and the remedy."""


# ---- Shapes and presets ----------------------------------------------------------------------------------------------

# These are far past any real use, and stop a slip of the finger.
LIMITS = {
    "num_hidden_layers": 2**10,
    "hidden_size": 2**15,
    "num_attention_heads": 2**10,
    "intermediate_size": 2**17,
    "embedding_size": 2**15,
    "vocab_size": 2**22,
    "max_position_embeddings": 2**20,
    "type_vocab_size": 2**10,
    "local_attention": 2**20,
    "global_attn_every_n_layers": 2**10,
    "weights": 2**34,
    "rows in a batch": 2**20,
    "values in JSON": 10**7,
}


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
    classifier_dropout: float | None = None
    architecture: str = "electra"  # or the model_type of another of FAMILIES
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (name, value) == ("type_vocab_size", 0) and self.architecture in ("distilbert", "modernbert"):
                continue
            if name in LIMITS and not (isinstance(value, int) and 0 < value <= LIMITS[name]):
                raise UserError(f"{name} is {value!r}; make it a whole number from 1 to {LIMITS[name]:,}")
            is_share = name.endswith(("dropout_prob", "_eps")) or (name.endswith("_dropout") and value is not None)
            if is_share and not (isinstance(value, int | float) and 0 <= value < 1):
                raise UserError(f"{name} is {value!r}; make it at least 0 and below 1")
        weights = self.flops(1) // 6 + (self.vocab_size + self.max_position_embeddings) * self.embedding_size
        if weights > LIMITS["weights"]:
            raise UserError(f"this shape has {weights:,} weights, and the limit is {LIMITS['weights']:,}; shrink it")
        if self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"hidden_size {self.hidden_size} can't be split over {self.num_attention_heads} attention "
                "heads; choose a width that can (any multiple of 64 suits a generator)"
            )

    @property
    def modern(self) -> bool:
        return self.architecture == "modernbert"

    @property
    def has_segments(self) -> bool:
        return self.type_vocab_size > 1 and self.architecture in ("electra", "bert")  # RoBERTa reads only its first

    def generator(self, units_scale: float, layers_scale: float = 1.0) -> "Config":
        """The generator that the paper pairs with this discriminator."""
        hidden = max(1, round(self.hidden_size * units_scale))
        layers = max(1, round(self.num_hidden_layers * layers_scale))
        inner = _gated_units(4 * hidden) if self.modern else 4 * hidden
        shape = replace(self, hidden_size=hidden, num_attention_heads=max(1, hidden // 64), intermediate_size=inner)
        return replace(shape, num_hidden_layers=layers)

    def flops(self, length: int) -> int:
        """Of an encoder's matrix products for one row, forward and backward: 6 for each weight or score, per token."""
        hidden = self.hidden_size
        layer = 4 * hidden**2 + 2 * hidden * self.intermediate_size + 2 * length * hidden
        projection = 0 if self.embedding_size == hidden else self.embedding_size * hidden
        return 6 * length * (self.num_hidden_layers * layer + projection)


@dataclass(frozen=True)
class ModernConfig(Config):
    """ModernBERT's shape (Warner et al., 2024). `hidden_dropout_prob` is its mlp_dropout."""

    type_vocab_size: int = 0
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    classifier_dropout: float | None = 0.0
    architecture: str = "modernbert"
    layer_norm_eps: float = 1e-5
    embedding_dropout: float = 0.0
    local_attention: int = 128  # a local layer sees half of this on each side
    global_attn_every_n_layers: int = 3
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classifier_pooling not in ("cls", "mean") or not min(self.global_rope_theta, self.local_rope_theta) > 0:
            raise UserError("a ModernBERT needs a classifier_pooling of cls or mean, and each rope_theta above 0")
        if self.hidden_size // self.num_attention_heads % 2 or self.local_attention < 2:
            raise UserError("a ModernBERT needs heads of an even size, and a local_attention of 2 or more; change that")

    @classmethod
    def like(cls, config: Config) -> "ModernConfig":
        """With about as many weights in each layer, and embeddings as wide as the layers."""
        layers, hidden, inner = config.num_hidden_layers, config.hidden_size, _gated_units(config.intermediate_size)
        return cls(layers, hidden, config.num_attention_heads, inner, hidden, classifier_pooling="mean")

    def flops(self, length: int) -> int:
        local = sum(i % self.global_attn_every_n_layers > 0 for i in range(self.num_hidden_layers))
        gates, unseen = self.num_hidden_layers * self.intermediate_size, max(0, length - self.local_attention - 1)
        return super().flops(length) + 6 * length * self.hidden_size * (gates - 2 * local * unseen)


def _gated_units(units: int) -> int:
    return 64 * max(1, round(units / 96))  # two thirds as many, since they take three matrices and not two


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


# ---- Dropout, attention, masking and sampling ------------------------------------------------------------------------
#
# These plain forms say what is computed, and are the ones to edit.

VOCAB_BLOCK = 128  # the head's vocabulary is padded to a multiple of this


class SpecialIds(NamedTuple):
    pad: int
    cls: int
    sep: int
    mask: int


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


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    """The one statement of attention. Each of q, k and v is [batch, heads, length, head size]."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT  # [batch, heads, queries, keys]
    return dropout(scores.add_(bias).softmax(-1), p) @ v


def attention(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """Self-attention with dropout p, from qkv [batch, length, 3 * hidden] to [batch, length, hidden]."""
    q, k, v = split_heads(qkv, heads)
    return _attend(q, k, v, _within(window, bias), p).transpose(1, 2).flatten(2)


def _within(window: int, bias: Tensor) -> Tensor:
    """With a window, the bias also hides the keys that are further than that from the query."""
    if not 0 < window < bias.shape[-1] - 1:
        return bias
    places = torch.arange(bias.shape[-1], device=bias.device)
    return bias.where((places[:, None] - places).abs() <= window, -10000.0)


def split_heads(qkv: Tensor, heads: int) -> Tensor:
    return qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # [3, batch, heads, length, head size]


def padding_bias(real: Tensor) -> Tensor:
    """What to add to the scores, as [batch, 1, 1, keys]. It is finite, so that a row of padding alone stays finite."""
    return torch.where(real, 0.0, -10000.0)[:, None, None]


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
    blocks = probs.unflatten(-1, (-1, VOCAB_BLOCK))
    masses = blocks.sum(-1)
    block, rest = _invert_cdf(masses, uniforms[..., None] * masses.sum(-1, keepdim=True))
    inside = blocks.gather(-2, block[..., None].expand(-1, -1, 1, VOCAB_BLOCK))[..., 0, :]
    samples = block * VOCAB_BLOCK + _invert_cdf(inside, rest)[0]
    return losses, samples[..., 0], correct


class _CrossEntropy(torch.autograd.Function):
    """Also gives the probabilities and whether the target is best. Autograd would take three exponentials, not one."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probs, gap = logits.softmax(-1), logits.amax(-1) - logits.gather(-1, targets)[..., 0]
        ctx.save_for_backward(probs, targets)
        ctx.mark_non_differentiable(probs)
        ctx.set_materialize_grads(False)
        # This is -log of the target's probability. That may round to 0, so it is reached from the best token's.
        return gap - probs.amax(-1).log(), probs, gap == 0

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
        self.segment = (_table if config.has_segments else _Alike)(config.type_vocab_size, config.embedding_size)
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
        self.attend = attention  # a job puts a faster form here, if that gives the same results

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        attention_p = self.config.attention_probs_dropout_prob * self.training
        p = self.config.hidden_dropout_prob * self.training
        attended = self.attend(self.qkv(x), bias, self.config.num_attention_heads, attention_p)
        x = self.attention_norm(x + dropout(self.attention_out(attended), p))
        return self.output_norm(x + dropout(self.down(F.gelu(self.up(x))), p))


class Encoder(nn.Module):
    """Token ids, segment ids and a mask of real tokens, each [batch, length], to states [batch, length, hidden]."""

    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        super().__init__()
        self.config = config
        self.embeddings = embeddings or (ModernEmbeddings if config.modern else Embeddings)(config)
        self.project: nn.Module = nn.Identity()
        if config.embedding_size != config.hidden_size:
            self.project = linear(config.embedding_size, config.hidden_size, nn.init.xavier_uniform_)
        layer = DistilLayer if config.architecture == "distilbert" else Layer
        depths = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(ModernLayer(config, i) if config.modern else layer(config) for i in depths)
        norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps, bias=False)
        self.final_norm = norm if config.modern else nn.Identity()

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        x = self.project(self.embeddings(ids, segments)).float()  # one dtype for every layer, so one compiled graph
        bias = padding_bias(real)
        for layer in self.layers:
            x = layer(x, bias)
        return self.final_norm(x)


class Network(nn.Module):
    """An encoder to put a head on. In a ModernBERT every task's head starts with the masked LM's `transform`."""

    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        super().__init__()
        self.encoder = Encoder(config, embeddings)
        if config.modern and config.embedding_size != config.hidden_size and not isinstance(self, Generator):
            raise UserError("a narrow ModernBERT generator can take no other head; give its discriminator")
        if config.modern:
            self.lm_dense = _bare_linear(config.hidden_size, config.embedding_size, config.num_hidden_layers)
            self.lm_norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps, bias=False)

    def transform(self, x: Tensor) -> Tensor:
        return self.lm_norm(F.gelu(self.lm_dense(x))) if hasattr(self, "lm_dense") else x


class Generator(Network):
    """Logits [batch, slots, padded vocab] at the masked positions. The padding is -inf and has no weights."""

    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        super().__init__(config, embeddings)
        if not config.modern:
            self.lm_dense = linear(config.hidden_size, config.embedding_size)
            self.lm_norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps)
        self.lm_bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor, positions: Tensor) -> Tensor:
        x = self.encoder(ids, segments, real)
        index = positions[..., None].expand(-1, -1, x.shape[-1])
        return self.logits(x.gather(1, index))  # the states there are [batch, slots, hidden]

    def logits(self, x: Tensor) -> Tensor:
        padding = -len(self.lm_bias) % VOCAB_BLOCK
        table = F.pad(self.encoder.embeddings.word.weight, (0, 0, 0, padding))
        bias = F.pad(self.lm_bias, (0, padding), value=-math.inf)
        return F.linear(self.transform(x), table, bias)


class Discriminator(Network):
    """A logit [batch, length] for "this token was replaced". In other architectures it is a tagger with one label."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rtd_dense = linear(config.hidden_size, config.hidden_size) if config.architecture == "electra" else None
        self.rtd_out = linear(config.hidden_size, 1, nn.init.xavier_uniform_)

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        return self.logits(self.encoder(ids, segments, real))

    def logits(self, x: Tensor) -> Tensor:
        return self.rtd_out(F.gelu(self.rtd_dense(x)) if self.rtd_dense else self.transform(x))[..., 0].float()


def mean_over(values: Tensor, where: Tensor | None = None) -> Tensor:
    """A metric: the sum of the values and their count. Unlike their mean, those add up over passes, steps and ranks."""
    where = torch.ones_like(values, dtype=torch.bool) if where is None else where
    return torch.stack([(values.detach().float() * where).sum(), where.sum().float()])


# ---- Networks: what other architectures do otherwise -----------------------------------------------------------------


class _Alike(nn.Module):
    """In place of the table of segments: RoBERTa uses one vector for all tokens, and DistilBERT has none."""

    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.weight: Any = nn.Parameter(torch.zeros(entries, width)) if entries else None

    def forward(self, segments: Tensor) -> Tensor | int:
        return 0 if self.weight is None else self.weight[0]


class DistilLayer(Layer):
    """It has no dropout after attention."""

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        heads, p = self.config.num_attention_heads, self.config.attention_probs_dropout_prob * self.training
        x = self.attention_norm(x + self.attention_out(self.attend(self.qkv(x), bias, heads, p)))
        p = self.config.hidden_dropout_prob * self.training
        return self.output_norm(x + dropout(self.down(F.gelu(self.up(x))), p))


def _bare_linear(inputs: int, outputs: int, layers: int = 0) -> nn.Linear:
    """One that adds to the states starts the smaller, the more `layers` there are."""
    layer = nn.Linear(inputs, outputs, bias=False)
    _truncated_normal(layer.weight).div_(math.sqrt(2 * layers or 1))
    return layer


class ModernEmbeddings(Embeddings):
    """Only words: ModernBERT has no segments, and its positions are in the layers."""

    def __init__(self, config: Any) -> None:
        nn.Module.__init__(self)
        self.dropout = config.embedding_dropout
        self.word = _table(config.vocab_size, config.embedding_size)
        self.norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps, bias=False)

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        return dropout(self.norm(self.word(ids)), self.dropout * self.training)


class ModernLayer(Layer):
    """Pre-LayerNorm, with rotary positions, gated units and no biases. Most layers see only a window of the row."""

    def __init__(self, config: Any, depth: int) -> None:
        nn.Module.__init__(self)
        self.config, hidden, eps = config, config.hidden_size, config.layer_norm_eps
        self.window = config.local_attention // 2 if depth % config.global_attn_every_n_layers else 0
        self.theta = config.local_rope_theta if self.window else config.global_rope_theta
        self.attention_norm: Any = nn.LayerNorm(hidden, eps, bias=False) if depth else nn.Identity()
        self.qkv = _bare_linear(hidden, 3 * hidden)
        self.attention_out = _bare_linear(hidden, hidden, config.num_hidden_layers)
        self.output_norm = nn.LayerNorm(hidden, eps, bias=False)
        self.up = _bare_linear(hidden, 2 * config.intermediate_size)
        self.down = _bare_linear(config.intermediate_size, hidden, config.num_hidden_layers)
        self.attend = attention

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        heads, p = self.config.num_attention_heads, self.config.attention_probs_dropout_prob * self.training
        x = x + dropout(self.attention_out(self.turn_and_attend(self.qkv(self.attention_norm(x)), bias, heads, p)), p)
        units, gates = self.up(self.output_norm(x)).chunk(2, -1)
        return x + self.down(dropout(F.gelu(units) * gates, self.config.hidden_dropout_prob * self.training))

    def turn_and_attend(self, qkv: Tensor, bias: Tensor, heads: int, p: float) -> Tensor:
        """A unit in the first half of a query or a key, and its twin in the second, turn as the position grows."""
        x = qkv.unflatten(-1, (3, heads, 2, -1))  # [batch, length, query or key or value, heads, halves, units]
        rates = 1 / self.theta ** (torch.arange(x.shape[-1], device=x.device) / x.shape[-1])
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None, None, None] * rates
        angles = torch.cat([angles, angles, 0 * angles], 1)  # turning the values by 0 costs less than parting them
        x = (x.flip(-2) * torch.cat([-angles, angles], -2).sin()).addcmul_(x, angles.cos())
        return self.attend(x.to(qkv.dtype).flatten(2), bias, heads, p, window=self.window)


# ---- The optimiser ---------------------------------------------------------------------------------------------------

_MUON_MOMENTUM = 0.95
_MUON_RMS = 0.2  # of an update before the rate: about Adam's, so that their rates are comparable
_MUON_ADAM_RATE = 1 / 3  # for the weights that stay with Adam; at Muon's full rate the generator learns more slowly
_LOSS_SCALE_GROWTH = 2000  # good steps in a row after which float16's loss scale doubles


def learning_rate(step: int, peak: float, warmup_steps: int, total_steps: int, schedule: str = "linear") -> float:
    """Steps count from 0, and warm-up and decay multiply. The paper's decays from the start, and "wsd" at the end."""
    stable = stable_steps(total_steps) if schedule == "wsd" else 0
    decay = 1 - max(0, step - stable) / max(1, total_steps - stable)
    return peak * decay * (min(1, step / warmup_steps) if warmup_steps else 1)


def stable_steps(total_steps: int) -> int:
    return max(1, total_steps * 4 // 5)


def _hidden_matrices(model: nn.Module) -> dict[Tensor, int]:
    """Muon's share is every linear map between hidden states. Gives the number of matrices that each one stacks."""
    stacked = {x.weight: 1 for x in model.modules() if isinstance(x, nn.Linear) and x.out_features > 1}
    for module in model.modules():
        if isinstance(module, Embeddings):
            stacked = {weight: count for weight, count in stacked.items() if weight not in set(module.parameters())}
        if isinstance(module, Layer) and isinstance(getattr(module, "qkv", None), nn.Linear):
            stacked[module.qkv.weight] = 3  # as one matrix, the values' gradient would drown the queries' and keys'
    return stacked


def orthogonalise(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Push the singular values of each of x's matrices toward 1, by Muon's iteration (Jordan et al., 2024)."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT, dtype).mT
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimizer:
    """The paper's Adam: one global clip, no bias correction, decoupled decay on all but biases and LayerNorm.

    `args` has the flags wd, adam_betas, adam_epsilon and max_grad_norm. With `muon`, the hidden matrices take
    orthogonalised momentum steps, and Adam moves the rest at a lower rate. A step with a non-finite gradient changes no
    weight. A step never waits for the device, and changes its state only in place, so that a CUDA graph can replay it.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Any,
        scale_loss: bool = False,  # as float16 needs
        multipliers: dict[Tensor, float] | None = None,  # of the rate, for each parameter
        muon: bool = False,
        bias_correction: bool = False,  # as in torch's and transformers' AdamW
        bfloat16: bool = False,  # for Muon's products, which at a small batch cost as much as the networks'
    ) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.max_grad_norm = args.max_grad_norm or math.inf
        self.scale_loss = scale_loss
        self._wd, self._dtype = args.wd, torch.bfloat16 if bfloat16 else torch.float32
        self._state: dict[str, dict[str, Tensor]] = {}
        self._matrices: dict[tuple[torch.Size, int, float], list[str]] = {}  # Muon's, in sets that step together
        groups: dict[tuple[float, float], list[Tensor]] = {}
        stacked = _hidden_matrices(model) if muon else {}
        device = next(model.parameters()).device
        for name, p in self.parameters.items():
            multiplier = (multipliers or {}).get(p, 1.0)
            if p in stacked:
                self._matrices.setdefault((p.shape, stacked[p], multiplier), []).append(name)
                self._state[name] = {"momentum": torch.zeros_like(p)}
            else:
                multiplier *= _MUON_ADAM_RATE if muon else 1
                groups.setdefault((args.wd if p.ndim > 1 else 0.0, multiplier), []).append(p)
                steps = torch.tensor(0.0 if bias_correction else 1e9, device=device)  # so late that it corrects nothing
                self._state[name] = {"step": steps, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        self.adam: Any = torch.optim.AdamW(
            [{"params": params, "weight_decay": wd, "multiplier": m} for (wd, m), params in groups.items()],
            betas=(args.adam_betas[0], args.adam_betas[1]),
            eps=args.adam_epsilon,
            fused=True,
        )
        self.adam.state.update({self.parameters[name]: state for name, state in self._state.items() if "step" in state})
        self.loss_scale = torch.tensor(1024.0 if scale_loss else 1.0, device=device)  # multiply the loss by this
        self.good_steps = torch.tensor(0, device=device)  # in a row
        self.bad_steps = torch.tensor(0, device=device)  # in a row
        self.skipped = torch.tensor(0, device=device)  # since the last line of the log

    def step(self, lr: float | Tensor) -> Tensor:
        """Update the weights, clear the gradients and return their norm before clipping."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / self.loss_scale
        good = norm.isfinite()
        for group in self.adam.param_groups:
            group["lr"] = lr * group["multiplier"]
            group["capturable"] = norm.is_cuda and torch.cuda.is_current_stream_capturing()
        # The fused kernel divides by grad_scale, which here unscales and clips at once, and skips on found_inf.
        clip = (norm / self.max_grad_norm).clamp(min=1)
        self.adam.grad_scale = self.loss_scale * clip
        self.adam.found_inf = (~good).float()
        self.adam.step()
        for (_, blocks, multiplier), names in self._matrices.items():
            self._muon_step(names, blocks, lr * multiplier, self.loss_scale * clip, good)
        self.zero_grad()
        self.good_steps.add_(1).mul_(good)
        self.bad_steps.add_(1).mul_(~good)
        self.skipped += ~good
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
        gradient = torch.stack([p.grad for p in weights]).div_(grad_scale)
        old = torch.stack(momenta)
        momentum = old.lerp(gradient, 1 - _MUON_MOMENTUM).where(good, old)
        direction = gradient.lerp_(momentum, _MUON_MOMENTUM)
        direction = direction.unflatten(1, (blocks, -1)).flatten(0, 1)  # [matrices, outputs, inputs]
        update = orthogonalise(direction, self._dtype) * (_MUON_RMS * math.sqrt(max(direction.shape[1:])))
        update = torch.stack(weights).mul_(self._wd).add_(update.reshape_as(old)).where(good, 0)
        torch._foreach_copy_(momenta, momentum.unbind())
        torch._foreach_sub_(weights, update.mul_(lr).unbind())

    def tensors(self) -> dict[str, list[Tensor]]:
        """All that a step changes."""
        return {
            "weights": [p.detach() for p in self.parameters.values()],
            "moments": [moment for state in self._state.values() for moment in state.values()],
            "loss scale": [self.loss_scale],
            "counts": [self.good_steps, self.bad_steps, self.skipped],
        }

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
    model: Any, args: Any, decay: float, scale_loss: bool = False, frozen_layers: int = 0, bias_correction: bool = False
) -> Optimizer:
    """For a model with an `encoder`: the rate falls from the head down, and the lowest layers may be frozen."""
    layers = model.encoder.layers
    depths = dict.fromkeys(model.encoder.parameters(), 0)
    for depth, layer in enumerate([*layers, model.encoder.final_norm], 1):
        depths |= dict.fromkeys(layer.parameters(), min(depth, len(layers)))
    for parameter, depth in depths.items():
        if frozen_layers > 0 and depth <= frozen_layers:
            parameter.requires_grad_(False)
    # The top layer gets the decay squared. That is a slip in the paper's code, but its scores come from it.
    multipliers = {parameter: decay ** (len(layers) + 2 - depth) for parameter, depth in depths.items()}
    return Optimizer(model, args, scale_loss, multipliers, bias_correction=bias_correction)


# ---- Faster forms of attention, in torch -----------------------------------------------------------------------------

_Form = Callable[..., Tensor]  # with the arguments of `attention`
_ATTENTION_SCORES = 2**24  # the most scores that a row may hold at once
_GPU_SCORES = 2**32 - 1  # in one call: past this, torch 2.13 drops other weights backward than it did forward


def faster_attention(forms: Sequence[str], qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """`attention` by the fastest of the forms that Job.choose_kernels has found to agree with it."""
    length = qkv.shape[1]
    if "Triton" in forms and bias.shape[1:3] == (1, 1):
        return fused_attention(qkv, bias, heads, p, window)
    if "windows" in forms and 0 < 4 * window < length and bias.shape[2] == 1:
        return attention_in_windows(qkv, bias, heads, p, window)
    # The CPU's kernel has no dropout, and in bfloat16 its backward pass is four times slower than the plain form's.
    slow = p > 0 or (qkv.requires_grad and qkv.dtype == torch.bfloat16 and length <= 512)
    if "torch" in forms and (qkv.is_cuda or not slow):
        return torch_attention(qkv, bias, heads, p, window)
    if "blocks" in forms and heads * length**2 > _ATTENTION_SCORES:
        return attention_in_blocks(qkv, bias, heads, p, window)
    return attention(qkv, bias.to(qkv.dtype), heads, p, window)  # adding two types would copy the scores twice


def attention_in_windows(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int) -> Tensor:
    """Each block of queries meets only the keys within its reach, so time and memory are linear in the length."""
    length, block = qkv.shape[1], 32
    margins, span = (window, window + -length % block), block + 2 * window
    q, k, v = split_heads(F.pad(qkv, (0, 0, *margins)), heads)
    q = q[:, :, window:-window].unflatten(2, (-1, block))  # [batch, heads, blocks, block, head size]
    k, v = (x.unfold(2, span, block).mT for x in (k, v))  # [batch, heads, blocks, span, head size]
    bias = F.pad(bias, margins, value=-10000.0).unfold(3, span, block).transpose(2, 3)
    near = torch.ones(block, span, dtype=torch.bool, device=q.device).triu().tril(2 * window)
    return _attend(q, k, v, bias.where(near, -10000.0), p).flatten(2, 3)[:, :, :length].transpose(1, 2).flatten(2)


def torch_attention(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """torch's memory-efficient kernel, kept to the inputs that it takes and gets right."""
    q, k, v = split_heads(qkv, heads)
    (rows, _, length, size), bias = q.shape, _within(window, bias)
    if size % 8:  # or a GPU would store all the scores
        q, k, v = (F.pad(x, (0, -size % 8)) for x in (q, k, v))
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=p, scale=size**-0.5)
    if rows * heads * length**2 <= _GPU_SCORES:
        out = attend(q, k, v, bias)
    else:
        blocks = _query_blocks(q, bias, _GPU_SCORES // (rows * heads * length))
        out = torch.cat([attend(queries, k, v, part) for queries, part in blocks], 2)
    return out[..., :size].transpose(1, 2).flatten(2)


def attention_in_blocks(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """`_attend` on one block of queries at a time, and again in the backward pass, so that memory stays linear."""
    length, bias = qkv.shape[1], _within(window, bias)
    block = min(_ATTENTION_SCORES // (heads * length), length // 2)
    return _AttendInBlocks.apply(*split_heads(qkv, heads), bias, p, max(1, block)).transpose(1, 2).flatten(2)


def _query_blocks(q: Tensor, bias: Tensor, block: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(q.split(block, 2), bias.expand(-1, -1, q.shape[2], -1).split(block, 2), strict=True)


class _AttendInBlocks(torch.autograd.Function):
    """Nothing that a block allocates may outlive it.

    What torch's own checkpointing keeps is small, but it lands among the freed scores, and the heap then grows as if
    they were never freed.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, block: int) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.p, ctx.block = p, block
        ctx.random_state = torch.get_rng_state()
        out = torch.empty_like(q)
        for (queries, part), place in zip(_query_blocks(q, bias, block), out.split(block, 2), strict=True):
            place.copy_(_attend(queries, k, v, part, p))
        return out

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = (x.detach().requires_grad_() for x in ctx.saved_tensors[:3])
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(ctx.random_state)  # so that dropout draws the forward pass's masks
            blocks = _query_blocks(q, ctx.saved_tensors[3].detach(), ctx.block)
            for (queries, part), d_out in zip(blocks, gradient.split(ctx.block, 2), strict=True):
                _attend(queries, k, v, part, ctx.p).backward(d_out)
        return q.grad, k.grad, v.grad, None, None, None


# ---- Faster forms of attention, masking and the head, in Triton ------------------------------------------------------
#
# A kernel takes its inputs, its outputs, its whole numbers and its fractions, in that order. Names in capitals are
# fixed when it is compiled.

_HEAD_BLOCK = 2048  # logits that a program reads at a time
try:
    if not (torch.version.cuda or "TRITON_INTERPRET" in os.environ):
        raise ImportError  # a job that can't use the kernels is spared the wait
    import triton.language as tl
    from triton import jit as _kernel
except ImportError:  # the kernels are then plain functions that nothing calls
    tl, _kernel = SimpleNamespace(tensor=None, constexpr=None), lambda function: function


@torch.library.custom_op("nanoelectra::launch", mutates_args=["outputs"])
def _launch(
    kernel: str, grid: list[int], inputs: list[Tensor], outputs: list[Tensor], whole: list[int], fractions: list[float]
) -> None:
    """As an operator, a launch is opaque to torch.compile, which then needs no break in its graph."""
    inputs = [x.contiguous() for x in inputs]
    globals()[kernel][tuple(grid)](*inputs, *outputs, *whole, *fractions, enable_fp_fusion=True)


def fused_attention(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """`attention` for rows whose padding is all at their ends. The output there is 0."""
    lengths = (bias[:, 0, 0] == 0).sum(1, dtype=torch.int32)
    seed = torch.randint(2**62, (1,), device=qkv.device) if p else lengths.new_empty(1, dtype=torch.int64)
    return _FusedAttention.apply(qkv, lengths, seed, heads, float(p), window)


class _FusedAttention(torch.autograd.Function):
    """FlashAttention's method (Dao et al., 2022): scores exist a tile at a time, and are computed again backward."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, lengths: Tensor, seed: Tensor, heads: int, p: float, window: int) -> Tensor:
        rows, length, packed = qkv.shape
        out = qkv.new_empty(rows, length, packed // 3)
        log_sums = qkv.new_empty(rows, heads, length, dtype=torch.float32)
        ctx.settings = heads, p, window
        _launch_tiles("_attention_forward", [qkv, lengths, seed], [out, log_sums], *ctx.settings)
        ctx.save_for_backward(qkv, lengths, seed, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, lengths, seed, out, log_sums = ctx.saved_tensors
        d_qkv, means = qkv.new_empty(qkv.shape), torch.empty_like(log_sums)
        inputs = [qkv, lengths, seed, d_out, log_sums]
        _launch_tiles("_attention_queries_backward", [*inputs, out], [d_qkv, means], *ctx.settings)
        _launch_tiles("_attention_keys_backward", [*inputs, means], [d_qkv], *ctx.settings)
        return d_qkv, None, None, None, None, None


def _launch_tiles(name: str, inputs: list[Tensor], outputs: list[Tensor], heads: int, p: float, window: int) -> None:
    """One program for each block of tokens, head and row."""
    rows, length, packed = inputs[0].shape
    block = 32 if inputs[0].dtype == torch.float32 else 64  # so that tiles fit a GPU's shared memory
    grid = [(length + block - 1) // block, heads, rows]
    _launch(name, grid, inputs, outputs, [length, heads, packed // (3 * heads), block, window], [p])


@_kernel
def _attention_forward(
    qkv: tl.tensor, lengths: tl.tensor, seed: tl.tensor, out: tl.tensor, log_sums: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    """A block of queries reads the keys block by block, and rescales its sums whenever its top score rises."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    queries, real, begin, end, packed, plain, stream = _my_block(lengths, length, HEADS, SIZE, BLOCK, WINDOW)
    qkv, out = qkv + packed, out + plain
    q = _read(qkv, queries, real, 3 * HIDDEN, SIZE)
    top = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for first in range(begin, end, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        k = _read(qkv + HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        v = _read(qkv + 2 * HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        scores = _scores(q, k, queries[:, None], keys[None, :], real, SIZE, WINDOW)  # [queries, keys]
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
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a block of queries, and for each the mean of its weights' gradients, which softmax subtracts."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    queries, real, begin, end, packed, plain, stream = _my_block(lengths, length, HEADS, SIZE, BLOCK, WINDOW)
    q = _read(qkv + packed, queries, real, 3 * HIDDEN, SIZE)
    d_mixed = _read(d_out + plain, queries, real, HIDDEN, SIZE)
    mean = tl.sum(d_mixed.to(tl.float32) * _read(out + plain, queries, real, HIDDEN, SIZE), 1)
    log_sum = tl.load(log_sums + stream * length + queries, queries < real, 0.0)
    d_q = tl.zeros(q.shape, tl.float32)
    for first in range(begin, end, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        k = _read(qkv + packed + HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        v = _read(qkv + packed + 2 * HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        weights = tl.exp2(_scores(q, k, queries[:, None], keys[None, :], real, SIZE, WINDOW) - log_sum[:, None])
        d_weights = _drop(_product(d_mixed, tl.trans(v)), seed, stream, queries[:, None], keys[None, :], P)
        d_q += _product(weights * (d_weights - mean[:, None]), k)
    _write(d_qkv + packed, queries, length, 3 * HIDDEN, SIZE, d_q * SIZE**-0.5)
    tl.store(means + stream * length + queries, mean, queries < length)


@_kernel
def _attention_keys_backward(
    qkv: tl.tensor, lengths: tl.tensor, seed: tl.tensor, d_out: tl.tensor, log_sums: tl.tensor, means: tl.tensor,
    d_qkv: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of a block of keys and values. No two programs write to one place, so every run is the same."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    keys, real, begin, end, packed, plain, stream = _my_block(lengths, length, HEADS, SIZE, BLOCK, WINDOW)
    k = _read(qkv + packed + HIDDEN, keys, real, 3 * HIDDEN, SIZE)
    v = _read(qkv + packed + 2 * HIDDEN, keys, real, 3 * HIDDEN, SIZE)
    d_k = tl.zeros(k.shape, tl.float32)
    d_v = tl.zeros(v.shape, tl.float32)
    for first in range(begin, end, BLOCK):
        queries = first + tl.arange(0, BLOCK)
        q = _read(qkv + packed, queries, real, 3 * HIDDEN, SIZE)
        d_mixed = _read(d_out + plain, queries, real, HIDDEN, SIZE)
        log_sum = tl.load(log_sums + stream * length + queries, queries < real, 0.0)
        mean = tl.load(means + stream * length + queries, queries < real, 0.0)
        weights = tl.exp2(_scores(k, q, queries[None, :], keys[:, None], real, SIZE, WINDOW) - log_sum[None, :])
        kept = _drop(weights, seed, stream, queries[None, :], keys[:, None], P)  # [keys, queries]
        d_v += _product(kept, d_mixed)
        d_k += _product(kept * _product(v, tl.trans(d_mixed)) - weights * mean[None, :], q)
    _write(d_qkv + packed + HIDDEN, keys, length, 3 * HIDDEN, SIZE, d_k * SIZE**-0.5)
    _write(d_qkv + packed + 2 * HIDDEN, keys, length, 3 * HIDDEN, SIZE, d_v)


@_kernel
def _my_block(
    lengths: tl.tensor, length: int, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's tokens, its row's real length, the stretch to read, where its head starts in qkv and in the
    output, and its head's number. It reads no block outside its window, and nothing if it holds only padding."""
    first, head, row = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2).to(tl.int64)
    real, reach = tl.load(lengths + row), WINDOW if WINDOW else length
    begin = tl.maximum(first - reach, 0) // BLOCK * BLOCK
    end = tl.where(first < real, tl.minimum(real, first + BLOCK + reach), 0)
    packed, plain = (3 * row * length * HEADS + head) * SIZE, (row * length * HEADS + head) * SIZE
    return first + tl.arange(0, BLOCK), real, begin, end, packed, plain, row * HEADS + head


@_kernel
def _read(at: tl.tensor, tokens: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """A head's vectors [tokens, units], with zeros from token `end` on, and up to a width that tiles can have."""
    WIDTH: tl.constexpr = max(16, 1 << (SIZE - 1).bit_length())
    units = tl.arange(0, WIDTH)[None, :]
    return tl.load(at + tokens[:, None] * STRIDE + units, (tokens[:, None] < end) & (units < SIZE), 0.0)


@_kernel
def _write(at: tl.tensor, tokens: tl.tensor, end: int, STRIDE: tl.constexpr, SIZE: tl.constexpr, x: tl.tensor) -> None:
    units = tl.arange(0, x.shape[1])[None, :]
    tl.store(at + tokens[:, None] * STRIDE + units, x, (tokens[:, None] < end) & (units < SIZE))


@_kernel
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")  # by default, float32 would keep only 10 bits


@_kernel
def _scores(
    a: tl.tensor, b: tl.tensor, queries: tl.tensor, keys: tl.tensor, real: tl.tensor,
    SIZE: tl.constexpr, WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In base 2, whose power is one instruction."""
    visible = (keys < real) & (tl.abs(queries - keys) <= WINDOW) if WINDOW else keys < real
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


# ---- Messages and errors ---------------------------------------------------------------------------------------------


class Stopped(SystemExit):
    """A signal or --max_minutes ended the run, and all is saved. It ends the script as a success."""


def say(message: str, file: IO[str] | None = None) -> None:
    """Print once for the whole job, clear of any progress bar. A lost terminal must not end a run."""
    if os.environ.get("RANK", "0") == "0":
        with contextlib.suppress(OSError):
            tqdm.write("\n".join(map(printable, message.split("\n"))), file)
            sys.stdout.flush()


def printable(text: object) -> str:
    """One line. Users' ids, names and passages may hold characters that a terminal would obey."""
    unsafe = "[\0-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], str(text))


@contextlib.contextmanager
def users_files() -> Iterator[None]:
    """An OSError in this block is about the user's files, so it needs no traceback."""
    try:
        yield
    except OSError as error:
        remedy = "raise the limit with ulimit -n" if error.errno == errno.EMFILE else "check the path, rights and space"
        raise UserError(f"{error.filename or 'a file'}: {error.strerror or error}; {remedy}") from error


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def memory_advice(flag: str, rows: int) -> Iterator[None]:
    """Turn running out of memory into a message that names the value to try."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        remedy = f"{flag} {rows // 2}" if rows > 1 else "shorter rows or a smaller model"
        raise UserError(
            f"out of memory with {rows} rows a pass; try {remedy}. A run that has a checkpoint, or "
            "was given --global_batch_size, keeps its global batch"
        ) from None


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
    except (UserError, RuntimeError, MemoryError) as error:
        message = str(error)
        lost_rank = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in message.lower())
        if lost_rank:
            message = (
                f"another rank failed, or was silent past --timeout ({message}). Run the command again to resume; "
                "if the ranks never connected, check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME with NCCL_DEBUG=INFO"
            )
        elif _is_out_of_memory(error):
            message = "out of memory; free the device, or use a smaller model, shorter rows or smaller files"
        elif type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            message = f"torch.compile failed; pass --no_compile to run without it ({message})"
        elif not isinstance(error, UserError):
            raise
        if lost_rank or os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # let the first rank or the cause speak: torchrun then ends this process before it repeats
        sys.exit(printable(f"error: {message}"))
    if dist.is_initialized():
        gc.collect()  # DDP must go first: as the group's last owner, it could wait for gloo's threads with the GIL held
        dist.destroy_process_group()


# ---- Settings and flags ----------------------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """Hyphens stand for underscores, abbreviations are refused, and help shows the defaults and fits the terminal."""

    def __init__(self, description: str | None, usage: str | None = None) -> None:
        width = min(100, shutil.get_terminal_size().columns - 2)
        wrap = functools.partial(textwrap.fill, width=width, break_on_hyphens=False)
        paragraphs = []
        for text in (description or "").strip().split("\n\n"):
            commands = [wrap(line, subsequent_indent=" " * 8) for line in text.split("\n")]
            paragraphs.append("\n".join(commands) if text.startswith(" ") else wrap(text))
        formatter: Any = functools.partial(argparse.RawDescriptionHelpFormatter, width=width, max_help_position=34)
        super().__init__(None, usage, "\n\n".join(paragraphs), allow_abbrev=False, formatter_class=formatter)
        self._group = functools.cache(self.add_argument_group)

    def flag(self, names: str, kind: Any, default: Any, text: str, group: str = "flags", **options: Any) -> None:
        """`kind` is bool for a switch, a list of choices, or a function that reads the value."""
        if kind is bool:
            options.setdefault("action", "store_true")
        else:
            options.setdefault("metavar", re.split("[-_]", names.split()[0])[-1].upper())
            options["choices" if isinstance(kind, list) else "type"] = kind
            text += f"; one of {', '.join(map(str, kind))}" if isinstance(kind, list) else ""
            text += " (required)" if options.get("required") else ""
            text += "" if default is None else f" (default: {default})"
        self._group(group).add_argument(*names.split(), default=default, help=text.replace("%", "%%"), **options)

    def read(self, argv: list[str] | None) -> argparse.Namespace:
        return self.parse_args(with_underscores(sys.argv[1:] if argv is None else argv))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


def with_underscores(words: list[str]) -> list[str]:
    return [re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word) for word in words]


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
ROWS, LENGTH = number(int, f"[1, {LIMITS['rows in a batch']}]"), number(int, "[8, 1048576]")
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
    options: dict[str, Any] = {}
    for base in reversed(settings.__mro__):
        if name in getattr(base, "__dataclass_fields__", {}):
            options |= base.__dataclass_fields__[name].metadata  # type: ignore[attr-defined]
    return options


def without_none(annotation: Any) -> Any:
    is_union = get_origin(annotation) in (Union, UnionType)
    return next(kind for kind in get_args(annotation) if kind is not NoneType) if is_union else annotation


def read_flags(settings: type, description: str | None, argv: list[str] | None = None) -> dict[str, Any]:
    """The flags that were given, by the names of the settings class's fields. Make it with `Settings(**flags)`."""
    parser, annotations, group = Parser(description, "%(prog)s [flags]"), get_type_hints(settings), "flags"
    flags = [f for f in fields(settings) if f.name != "given"]
    for f in sorted(flags, key=lambda f: f.name in TrainingSettings.__dataclass_fields__):  # a script's own come first
        options, kind = _options(settings, f.name), without_none(annotations[f.name])
        names, text = f"--{f.name} {options.pop('also', '')}", options.pop("text", f.name.replace("_", " "))
        group = options.setdefault("group", group)
        options.pop("free", None)
        if get_origin(kind) in (tuple, list):
            kind, options["nargs"] = get_args(kind)[0], "+"
        kind = options.pop("kind", list(get_args(kind)) if get_origin(kind) is Literal else kind)
        if f.default not in (None, MISSING, ()) and kind is not bool:
            text += f" (default: {' '.join(map(str, f.default)) if isinstance(f.default, tuple) else f.default})"
        parser.flag(names, kind, None, text, required=f.default is MISSING, **options)
        if kind is bool and f.default is not False:
            parser.flag(f"--no_{f.name}", bool, None, "the opposite", group, action="store_false", dest=f.name)
    values = {name: x for name, x in vars(parser.read(argv)).items() if x is not None}
    if "adam_betas" in values:  # which may come in one word or in two
        values["adam_betas"] = sum(values["adam_betas"], [])
    return with_tuples(values) | ({"given": tuple(values)} if "given" in annotations else {})


def _betas(text: str) -> list[float]:
    return [SHARE_BELOW_ONE(beta) for beta in text.strip("()[], ").replace(",", " ").split()]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """What every trainer has. A default of None is settled once, before training, from the preset or the model."""

    given: tuple[str, ...] = flag((), "not a flag, but the names of those on the command line", free=True)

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
    keep_interval: int | None = flag(None, "also keep a checkpoint of every Nth step", COUNT, free=True, metavar="N")
    max_minutes: float | None = flag(None, "save and stop after this long", POSITIVE, free=True)
    allow_unknown: bool = flag(False, "go on though the vocabulary lacks over a tenth of the text", free=True)

    batch_size: int | None = flag(None, "most rows per process and pass", ROWS, free=True, group="devices")
    num_accumulated: int | None = flag(None, "passes per update; times --batch_size, the batch", ROWS, free=True)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag("auto", "of the matrix products", free=True)
    kernels: Literal["auto", "triton", "torch"] = flag("auto", "auto: on a GPU, Triton's if they match", free=True)
    compile: bool | None = flag(None, "use torch.compile (default: only in pre-training on a GPU)", free=True)
    gpus: str | None = flag(None, "the device of each local rank, as 0,1; -1 for the CPU", free=True)
    timeout: float = flag(1800, "seconds to wait for another rank", number(float, "(0, 1e7]"), free=True)
    comm_backend: str | None = flag(None, "accepted for GluonNLP's commands, without effect", free=True)

    def __post_init__(self) -> None:
        if len(self.adam_betas) != 2:
            raise UserError("--adam_betas takes two numbers, as 0.9,0.999")
        if self.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UserError("--tensorboard needs a package that is not installed; run: pip install tensorboard")
        if self.tensorboard and printable(self.output_dir) != str(self.output_dir):
            raise UserError(f"--tensorboard can't write under the name {self.output_dir}; choose a plain --output_dir")
        if self.gpus and not re.fullmatch(r"-1|\d+(,\d+)*", self.gpus):
            raise UserError(f"--gpus {self.gpus} is not a list of device numbers, as 0,1")


@dataclass(frozen=True, kw_only=True)
class FinetuningSettings(TrainingSettings):
    backbone_path: str | None = flag(None, "a model folder, run, checkpoint or hub name", free=True, group="the model")
    param_checkpoint: str | None = flag(None, "a fine-tuned one, to use or to train further", free=True)
    model_name: str | None = flag(None, "the preset of the rates (default: the nearest)", list(PRESETS), free=True)
    epochs: float = flag(2.0, "passes over the rows", number(float, "(0, 1e6]"), group="the optimiser")
    warmup_ratio: float = flag(0.1, "share of the steps with a rising rate", SHARE)
    layerwise_decay: float = flag(None, "rate factor per layer down (default: the preset's)", number(float, "(0, 1]"))
    num_train_steps: int = flag(None, "updates in all (default: by --epochs)")
    global_batch_size: int | None = flag(None, "rows per update, over all processes (default: 32)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone_path and self.param_checkpoint:
            raise UserError("give --backbone_path or --param_checkpoint, not both")
        for name, path in vars(self).items():
            is_output = name.endswith("_file") and path and self.output_dir and OUTPUTS.fullmatch(path.name)
            if is_output and path.resolve().parent == self.output_dir.resolve():
                raise UserError(f"the results would replace --{name} {path}; choose another --output_dir")


def nearest_preset(config: Config) -> str:
    """By the size of the layers."""
    sizes = {name: preset.config.num_hidden_layers * preset.config.hidden_size**2 for name, preset in PRESETS.items()}
    return min(sizes, key=lambda name: abs(math.log(sizes[name] / (config.num_hidden_layers * config.hidden_size**2))))


def with_defaults(args: Any, defaults: dict[str, Any]) -> Any:
    """Settle the settings that are still None."""
    return replace(args, **{name: x for name, x in defaults.items() if getattr(args, name) is None})


def plain_values(value: Any) -> Any:
    """As JSON has them, which is also what a checkpoint may hold."""
    return json.loads(json.dumps(value, default=str))


def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """From JSON, which has only lists."""
    return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}


def recipe_of(settings: Any) -> dict[str, Any]:
    """The settings that decide what a run computes: all that are not marked free."""
    names = [f.name for f in fields(settings) if not _options(type(settings), f.name).get("free")]
    return plain_values({name: getattr(settings, name) for name in names})


def with_dropout(config: Config, args: TrainingSettings) -> Config:
    """The config with the dropout flags that were given."""
    given: Any = dict(hidden_dropout_prob=args.hidden_dropout_prob)
    given["attention_probs_dropout_prob"] = args.attention_dropout_prob
    return replace(config, **{name: p for name, p in given.items() if p is not None})


# ---- The job: processes and devices ----------------------------------------------------------------------------------

# NVIDIA's figures for dense 16-bit products. The first pattern that the card's name has counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H[12]00 NVL": 835, "H[12]00": 989, r"A100\b": 312}


def wait_for_ranks() -> None:
    """A barrier that needs no GPU."""
    dist.all_reduce(torch.zeros(1))


class Job:
    """This process's place among the ranks, under torchrun or alone. Making one joins the process group."""

    has_graphs = False

    def __init__(self, args: Any) -> None:
        self.args = args
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.device = _choose_device(args.gpus, local_world)
        self.cuda = self.device.type == "cuda"
        self.attention: _Form = attention  # until choose_kernels has found a faster form
        self._fused: dict[str, bool] = {}  # whether each Triton kernel that was tried is in use
        self._started = time.monotonic()
        self._signalled = False
        if self.cuda:
            self.has_graphs = True
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream())  # a CUDA graph can't capture the default one
            torch.backends.cuda.enable_cudnn_sdp(False)  # it is reported to round dropout, and to give NaN with a mask
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # or a rank whose capture fails may leave others waiting
        else:
            keep_freed_memory()
            multiply_with_onednn()
        timeout = timedelta(seconds=args.timeout)
        store = _rendezvous(timeout, one_node=local_world == self.world)
        backend = "cpu:gloo,cuda:nccl" if self.cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world, timeout=timeout)
        automatic, self._memory = "float32", 0
        if self.cuda:  # all ranks go by the least of their GPUs, or they would count passes differently
            card = torch.cuda.get_device_properties(self.device)
            automatic = "bfloat16" if min(self.gather(card.major)) >= 8 else "float16"
            self._memory = min(self.gather(card.total_memory))
        self.dtype = getattr(torch, automatic if args.dtype == "auto" else args.dtype)

    def choose_dtype(self, checkpoint: dict[str, Any], cpu_bfloat16: bool = False) -> None:
        """Under --dtype auto, a resumed run keeps its type, and a new one may take a processor's bfloat16."""
        if self.args.dtype != "auto" or self._interpreting() or self.dtype == torch.float16:
            return
        if checkpoint.get("device") == self.device.type:
            self.dtype = getattr(torch, checkpoint["dtype"])
        elif cpu_bfloat16 and not checkpoint and not self.cuda:
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
            self.dtype = torch.bfloat16 if all(self.gather(native)) else torch.float32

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
        totals = self.add_up(torch.stack(list(metrics.values())).double())
        means = {}
        for name, (total, count) in zip(metrics, totals.tolist(), strict=True):
            means[name] = total / count if count else math.nan if "loss" in name else 0.0
        return means

    def first_failure(self, attempt: Callable[[], Any]) -> str | None:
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

    @functools.cached_property
    def _why_no_triton(self) -> str | None:
        def attempt() -> None:
            if not self.cuda and not (self._interpreting() and self.dtype == torch.float32):
                raise ArithmeticError("on a CPU the kernels run only under TRITON_INTERPRET=1, with --dtype float32")
            if tl.tensor is None:
                raise ImportError("Triton is missing (pip install triton)")
            if self.cuda:  # this builds Triton's launcher, which needs a C compiler and Python's headers
                importlib.import_module("triton").runtime.driver.active.get_current_target()

        return self.first_failure(attempt)

    def agrees(self, form: str, comparison: Callable[[], None], required: bool = False) -> bool:
        """Whether a faster form passes its comparison with the plain one, on every rank. If not, one line says why."""
        with torch.random.fork_rng(devices=[self.device] * self.cuda), _exact_products(), torch.enable_grad():
            torch.manual_seed(0)
            reason = self.first_failure(comparison)
        if reason and required:
            raise UserError(f"{form} can't be used: {reason}; drop --kernels triton to go without")
        if reason:
            say(f"note: {form} steps aside for the plain form: {reason}")
        return not reason

    def may_fuse(self, name: str, comparison: Callable[[], None]) -> bool:
        """Whether to use the Triton kernel of this name. Under --kernels auto that takes a GPU from Ampere on."""
        required = self.args.kernels == "triton"
        suitable = min(self.gather(torch.cuda.get_device_capability()[0])) >= 8 if self.cuda else self._interpreting()
        if not required and (self.args.kernels == "torch" or not suitable):
            return False
        if self._why_no_triton and required:
            raise UserError(f"--kernels triton can't be used: {self._why_no_triton}; drop it to go without")
        if self._why_no_triton and not self._fused:
            say(f"note: no Triton kernel is used: {self._why_no_triton}")
        self._fused[name] = not self._why_no_triton and self.agrees(f"Triton's {name}", comparison, required)
        return self._fused[name]

    def choose_kernels(self, model: nn.Module, length: int) -> None:
        """Give the model's layers each faster form of attention that agrees with `attention` on rows of this length."""
        encoders = [module for module in model.modules() if isinstance(module, Encoder)]
        calls = [call for encoder in encoders for call in _attention_calls(encoder, length)]
        local = [call for call in calls if call[-1].get("window")]

        def comparison(form: _Form, calls: list[tuple[Any, ...]] = calls) -> Callable[[], None]:
            return lambda: _compare_attention(form, calls, length, self.device, self.dtype)

        is_long = any(encoder.config.num_attention_heads * length**2 > _ATTENTION_SCORES for encoder in encoders)
        verdicts = {
            "Triton": self.may_fuse("attention", comparison(fused_attention)),
            "torch": self.agrees("torch's attention kernel", comparison(torch_attention)),
            "windows": bool(local) and self.agrees("attention in windows", comparison(attention_in_windows, local)),
            "blocks": is_long and not self.cuda and self.agrees("attention in blocks", comparison(attention_in_blocks)),
        }
        self.attention = functools.partial(faster_attention, tuple(filter(verdicts.get, verdicts)))
        use_attention(model, self.attention)

    def describe(self) -> str:
        fused = ", ".join(filter(self._fused.get, self._fused))
        kernels = f"triton kernels ({fused})" if fused else "torch kernels"
        replaced = not self.cuda and self.dtype == torch.float32 and multiply_with_onednn()
        return f"{self.world} x {self.device.type}, {self.dtype}, {kernels}{', products by oneDNN' if replaced else ''}"

    def speed(self, flops: float, seconds: float) -> dict[str, float]:
        """Model TFLOP/s per device, and their share of the card's peak where that is known."""
        tflops = flops / seconds / self.world / 1e12
        card = torch.cuda.get_device_name() if self.cuda and self.dtype != torch.float32 else ""
        peak = next((peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, card)), None)
        return {"tflops": tflops} | ({"mfu": tflops / peak} if peak else {})

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Within this block a signal asks for a stop. Outside it there is nothing to save, and a signal just kills."""
        kinds = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            kinds.append(signal.SIGHUP)
        before = {kind: signal.signal(kind, lambda *_: setattr(self, "_signalled", True)) for kind in kinds}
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
        rows = args.global_batch_size or derived or default
        if rows > LIMITS["rows in a batch"]:
            raise UserError(f"a batch of {rows:,} rows is past {LIMITS['rows in a batch']:,}; lower --num_accumulated")
        return rows

    def micro_batch(self, global_batch: int, config: Config, length: int) -> int:
        """Rows per forward pass: this rank's share in equal parts of at most --batch_size, or of what should fit."""
        share, tokens = math.ceil(global_batch / self.world), 2048
        if self.cuda:  # about 60 bytes per token, layer and unit are live, and the rest is headroom
            tokens = self._memory // (160 * config.num_hidden_layers * config.hidden_size + 4 * config.vocab_size)
        if self.args.num_accumulated and not self.args.batch_size:
            return math.ceil(share / self.args.num_accumulated)
        passes = math.ceil(share / (self.args.batch_size or max(1, tokens // length)))
        return math.ceil(share / passes)

    def to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.cuda else tensor

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def seed_dropout(self, step: int) -> None:
        seed = int(np.random.SeedSequence([self.args.seed, step, self.rank]).generate_state(1, np.uint64)[0])
        (torch.cuda if self.cuda else torch.default_generator).manual_seed(seed)

    def compile(self, model: nn.Module, dynamic: bool = False, parts: Iterable[nn.Module] = ()) -> None:
        """Compile in place, which keeps the state dict's keys: the `parts`, else all on a GPU and layers on a CPU."""
        compiler = os.environ.get("CC", "gcc") if self.cuda else os.environ.get("CXX", "g++")
        if not shutil.which(compiler):
            language = "C" if self.cuda else "C++"
            return say(f"note: found no {language} compiler, so the model runs eagerly; install {compiler}")
        if self.cuda and self._why_no_triton:
            return say("note: torch.compile needs Triton too, so the model runs eagerly")
        say("compiling: the first step takes minutes, less once it is cached (--no_compile skips this)")
        torch._functorch.config.backward_pass_autocast = "off"  # as in eager mode, backward runs outside autocast
        # Cutting the graph lets the exchange overlap the backward pass, but symbolic shapes can fail at the cuts.
        torch._dynamo.config.optimize_ddp = self.cuda and self.world > 1 and not dynamic
        layers = [module for module in model.modules() if isinstance(module, Layer)]
        for module in parts or ([model] if self.cuda else layers):
            module.compile(dynamic=dynamic, options={"fallback_random": not self.cuda})  # a CPU keeps eager's masks

    def settle(self, ddp: nn.Module, rehearse: Callable[[nn.Module], Tensor]) -> None:
        """DDP lays out its buckets anew after one backward pass. `rehearse` returns the loss of any batch.

        With three or more ranks the layout decides the order of additions, so getting that over with gives a resumed
        step the bits of an undisturbed one.
        """
        if self.world > 2 and not self.cuda:
            with self.autocast():
                loss = rehearse(ddp)
            loss.backward()
            ddp.zero_grad()

    def parallel(self, model: nn.Module, rehearse: Callable[[nn.Module], Tensor]) -> nn.Module:
        """The module to call in training. One process has nothing to exchange, and is spared DDP's copies."""
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if self.world > 1 else model
        self.settle(ddp, rehearse)
        return ddp

    def by_length(self, rows: Iterable[Any], most: int, cpu_tokens: int) -> list[list[Any]]:
        """Passes of at most `most` rows of like length. On a CPU, small passes cost less than large ones' padding."""
        tokens = math.inf if self.cuda else cpu_tokens
        passes: list[list[Any]] = []
        for row in sorted(rows, key=lambda row: -row.length):
            if not passes or len(passes[-1]) == most or (len(passes[-1]) + 1) * passes[-1][0].length > tokens:
                passes.append([])
            passes[-1].append(row)
        return passes

    def share(self, batch: Sequence[Any], most: int, cpu_tokens: int = 512) -> tuple[list[list[Any]], int]:
        """This rank's passes over a global batch, and the factor that makes DDP's mean of their losses a sum.

        A rank without a row must still take part, so it gets one that counts for nothing.
        """
        mine = sorted(batch, key=lambda row: row.length)[self.rank :: self.world]  # like work for every rank
        return self.by_length(mine or batch[:1], most, cpu_tokens), self.world if mine else 0

    def passes(self, network: nn.Module, parts: Iterable[Any]) -> Iterator[Any]:
        """The parts of a step's batch. The ranks exchange gradients only during the last one's backward pass."""
        *earlier, last = parts
        with getattr(network, "no_sync", contextlib.nullcontext)():
            yield from earlier
        yield last


def keep_freed_memory() -> None:
    """Or glibc hands it back, and every step faults it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


@functools.cache
def multiply_with_onednn() -> torch.library.Library | None:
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
    if gpus == "-1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if gpus or (os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_nvidia_card()):
            cause = f"finds no GPU with CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
            raise UserError(
                f"{f'--gpus {gpus} asks for' if gpus else 'this machine has'} an NVIDIA GPU, but torch "
                f"{torch.__version__} {cause}. Install a build that suits the driver (see nvidia-smi), or pass "
                "--gpus -1 to run on the CPU"
            )
        return torch.device("cpu")
    devices = [int(gpu) for gpu in gpus.split(",")] if gpus else list(range(local_world))
    if len(set(devices)) != local_world:
        raise UserError(
            f"--gpus {gpus} needs one process per GPU, and there are {local_world}; launch with: "
            f"torchrun --nproc_per_node {len(set(devices))} {shlex.join(sys.argv)}"
        )
    if max(devices) >= (count := torch.cuda.device_count()):
        raise UserError(f"GPU {max(devices)} is needed and there are {count}; lower --nproc_per_node or change --gpus")
    device = torch.device("cuda", devices[int(os.environ.get("LOCAL_RANK", 0))])
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"torch can't use {device} ({reason}); install a build for it, or pass --gpus -1") from None
    return device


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
        raise UserError("restarts across nodes need --rdzv_backend c10d and TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")
    return store


def _die_with_launcher(launcher: int) -> None:
    """Workers outlive a torchrun that is killed, and would keep their GPUs and the run's lock."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


# ---- Files -----------------------------------------------------------------------------------------------------------

FORMAT_VERSION = 1  # of shards, checkpoints and model folders
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I64": torch.int64, "I32": torch.int32}
_DTYPES |= {"I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool}
_DOWNLOAD_IT = "check the name and the network, or download the model and give its folder"


def check_json_size(text: str, where: object, start: int = 0, end: int | None = None) -> None:
    """Every value of a list or an object comes after a comma or an opening bracket, so those bound their number."""
    most = LIMITS["values in JSON"]
    if len(text) > most and sum(text.count(mark, start, end) for mark in ",[{") > most:
        raise UserError(f"{where} has over {most:,} commas and brackets in one JSON value; use JSON Lines")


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
        if raw.peek().startswith(b"PK\x03\x04"):
            raise UserError(f"{path} is a zip file or a workbook; unpack it, or save it as text")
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


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with users_files(), open(path, "rb") as file:
        return file.read(5) == b"PAR1\x15"


@contextlib.contextmanager
def using_pyarrow(name: object) -> Iterator[Any]:
    """The library, for reading the file of this name."""
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"reading {name} needs the optional extra 'arrow'; run: pip install pyarrow") from None
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name} is cut short or damaged ({error}); fetch it again") from None


def parquet_records(path: Path | str, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    with using_pyarrow(path) as arrow:
        file = arrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        names = file.schema_arrow.names
        if missing := [name for name in columns or () if name not in names]:
            raise UserError(f"{path} has no column {missing[0]!r} (it has {', '.join(names)}); set --text_field")
        for batch in file.iter_batches(256, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def whole_characters(text: str) -> str:
    """Half a surrogate pair can be neither tokenized nor written. Its stand-in keeps every offset."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def check_format(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, not {FORMAT_VERSION}; use the release that wrote it")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write, sync, rename: whenever the process dies, `path` holds its old contents or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            try:
                yield file
            except RuntimeError:  # torch.save hides why a write failed, so let the system say it again
                file.write(bytes(2**20))
                raise
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(
            f"could not write {path} ({error.strerror or error}). Earlier files are intact: make room "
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


def sha256(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def ends_of(path: str) -> str:
    """A checksum of a file's first and last 4,096 bytes."""
    with open(path, "rb") as file:
        return fingerprint(os.pread(file.fileno(), 4096, max(0, at)) for at in (0, file.seek(0, os.SEEK_END) - 4096))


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


def is_hub_name(source: str) -> bool:
    """As owner/name, or one of the early names without an owner. A path that exists comes first."""
    if Path(source).exists() or ("/" in source and Path(source).parent.exists()):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*|(distil|xlm-)?(bert|roberta|camembert)-[\w.-]+", source))


def _find(source: str, *names: str) -> Path | None:
    """The first of these files that a folder or a hub model has. Each is asked for by name, which any mirror serves."""
    if not is_hub_name(source):
        if not Path(source).exists():
            raise UserError(f"{source} does not exist; give a path, or a hub name such as bert-base-uncased")
        return next((Path(source, name) for name in names if Path(source, name).exists()), None)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        for name in names:
            with contextlib.suppress(EntryNotFoundError):
                return Path(hf_hub_download(source, name))
    except Exception as error:  # the hub's client, and the HTTP library under it, raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{source} is no local path, and fetching it failed ({reason}); {_DOWNLOAD_IT}") from None
    return None


def _require(source: str, *names: str) -> Path:
    if path := _find(source, *names):
        return path
    if is_hub_name(source):
        raise UserError(f"{source} is no local path, and the hub gave no {' or '.join(names)} for it; {_DOWNLOAD_IT}")
    raise UserError(f"{source} holds no {' or '.join(names)}; copy the model's own there")


def _optional_json(source: str, name: str) -> dict[str, Any]:
    return read_json(path) if (path := _find(source, name)) else {}


# ---- Tokenizers ------------------------------------------------------------------------------------------------------

UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]")  # Thai, Lao, kana, Han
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


def separator(tokenizer: Tokenizer) -> list[int]:
    """What stands between the two texts of a pair: [SEP], or in RoBERTa's layout two of them."""
    sep = special_ids(tokenizer).sep
    return [sep] * (2 if tokenizer.encode("", "").ids.count(sep) == 3 else 1)


def vocab_size(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def _repeatable(text: str) -> str:
    """A tokenizer.json without dropout, in which just the roles' tokens are special, so that a [URL] is matched."""
    check_json_size(text, "it")
    parts = json.loads(text)
    vocab, added = parts["model"].get("vocab", {}), parts.get("added_tokens") or []
    ids = list(vocab.values()) if isinstance(vocab, dict) else [len(vocab)]
    if (highest := max(ids + [token["id"] for token in added])) >= LIMITS["vocab_size"]:
        raise ValueError(f"it has the id {highest:,}, and ids must be below {LIMITS['vocab_size']:,}")
    if parts["model"].get("dropout"):
        parts["model"]["dropout"] = None
    for token in added:
        token["special"] = any(token["content"] in names for names in _SPECIAL_TOKENS.values())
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
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}  # a mask may take a space along
    tokenizer.add_special_tokens([token for token in tokens.values() if token not in added])
    cls, sep = ((tokens[role], tokenizer.token_to_id(tokens[role])) for role in ("cls", "sep"))
    layout = processors.RobertaProcessing if len(separator(tokenizer)) == 2 else processors.BertProcessing
    tokenizer.post_processor = layout(sep, cls)  # for other tools: the scripts build rows themselves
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
    is_file = Path(source).is_file()
    path = Path(source) if is_file else _require(source, "tokenizer.json", "vocab.txt")
    folder, is_json = str(path.parent) if is_file else source, path.suffix.lower() == ".json"
    if is_json and path.name != "tokenizer.json":  # which has nothing to do with the files beside it
        return parse_tokenizer(read_text(path, 2**27), path, for_rows)
    settings = _optional_json(folder, "tokenizer_config.json")
    text = read_text(path, 2**27) if is_json else _word_pieces(path, settings, keep_case)
    tokenizer = parse_tokenizer(text, path, for_rows)
    if reason := _what_it_misses(tokenizer, folder, settings, is_json, keep_case):
        raise UserError(
            f"{path} does not give the ids of that model's own tokenizer, since {reason}. Load the folder with "
            "transformers' AutoTokenizer and call save_pretrained, or give a tokenizer.json that does all of the work"
        )
    return tokenizer


def _word_pieces(path: Path, settings: dict[str, Any], keep_case: bool) -> str:
    """A vocab.txt as a tokenizer.json. An id is a line's number."""
    text = read_text(path, 2**27).rstrip(" \t\r\n")
    end_of_line = "\n" if "\n" in text else "\r"
    if text.count(end_of_line) >= LIMITS["vocab_size"]:
        raise UserError(f"{path} has over {LIMITS['vocab_size']:,} lines; give a smaller vocabulary")
    entries = [line.rstrip(" \t\r") for line in text.split(end_of_line)]
    last = {entry: index for index, entry in enumerate(entries)}  # as in BERT, the last of repeated entries is used
    vocab = {entry if last[entry] == i else f"[repeated {i}]": i for i, entry in enumerate(entries)}
    unknown = next((name for name in _SPECIAL_TOKENS["unk"] if name in vocab), None)
    if unknown is None:
        raise UserError(f"{path} has no [UNK] line; give a WordPiece vocab.txt with one token a line")

    # Where no tokenizer_config.json says how to normalise, the bulk of the entries shows what was kept.
    words = [entry for entry in entries if not entry.startswith(("[", "<"))]
    cased = sum(word != word.lower() for word in words) > sum(word.lower() != word.upper() for word in words) / 20
    accented = sum(not unicodedata.is_normalized("NFD", word) for word in words) > len(words) / 1000
    lower = bool(settings.get("do_lower_case", not cased)) and not keep_case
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


def _what_it_misses(tokenizer: Tokenizer, folder: str, settings: dict[str, Any], is_json: bool, keep_case: bool) -> str:
    """transformers also follows a folder's other files. Says how those differ from the tokenizer, if they do."""
    config = _optional_json(folder, "config.json")
    if is_json and "nanoelectra" in config:  # our exports have all of it in that one file
        return ""
    kind = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or config.get("model_type") or "")
    if re.fullmatch("(?i)(distil|mobile|conv)?(bert|electra)(tokenizer(fast)?)?", kind):
        ours, text = tokenizer.normalizer or normalizers.Strip(), "Köln 図書館"
        here, there = ours.normalize_str(text), _bert_normalizer(settings).normalize_str(text)
        if here != there and ("do_lower_case" in settings if is_json else not keep_case):
            return f"it turns {text!r} into {here!r}, and do_lower_case in tokenizer_config.json makes that {there!r}"
    elif "word_tokenizer_type" in settings or "Japan" in kind or (kind and not is_json):
        return f"{kind} has a way of its own to split words"
    listed = {token: str(i) for token, i in _optional_json(folder, "added_tokens.json").items()}
    listed |= {entry.get("content"): i for i, entry in settings.get("added_tokens_decoder", {}).items()}
    missing = [token for token, i in listed.items() if str(tokenizer.token_to_id(str(token))) != i]
    return f"it lacks the added token {missing[0]!r}" if missing else ""


def coverage(texts: list[str], encodings: Iterable[Any], tokenizer: Tokenizer) -> Counter[str]:
    """Counts the texts' characters, those that become [UNK], and those that lose an accent or a tone mark."""
    counts, unknown = Counter(characters=sum(map(len, texts))), unknown_id(tokenizer)
    for encoding in encodings:
        spans = zip(encoding.ids, encoding.offsets, strict=True) if unknown in encoding.ids else ()
        counts["unknown"] += sum(end - begin for token, (begin, end) in spans if token == unknown)
    if tokenizer.normalizer and tokenizer.normalizer.normalize_str("é") == "e":
        others = Counter(re.sub("[\0-\x7f]+", "", "".join(texts)))
        marked = [c for c in others if unicodedata.category(unicodedata.normalize("NFD", c)[-1]) == "Mn"]
        counts["stripped"] = sum(others[c] for c in marked)
    return counts


def require_coverage(counts: dict[str, int], where: object, allowed: bool) -> None:
    """A model can't read a script that its vocabulary lacks, but it would still train and give scores."""
    if (lost := counts.get("unknown", 0) / max(1, counts.get("characters", 0))) > 0.1 and not allowed:
        raise UserError(
            f"{lost:.0%} of the characters of {where} are lost to [UNK]; use a vocabulary that covers its language, "
            "or pass --allow_unknown"
        )


def unknown_id(tokenizer: Tokenizer) -> int | None:
    return tokenizer.token_to_id(special_tokens(tokenizer).get("unk", "[UNK]"))


# ---- Model folders ---------------------------------------------------------------------------------------------------

# Each of our modules, and those of transformers that are stacked in it. A layer's come last.
_ELECTRA = {
    "encoder.embeddings.word": "embeddings.word_embeddings",
    "encoder.embeddings.position": "embeddings.position_embeddings",
    "encoder.embeddings.segment": "embeddings.token_type_embeddings",
    "encoder.embeddings.norm": "embeddings.LayerNorm",
    "encoder.project": "embeddings_project",
    "lm_dense": "generator_predictions.dense",
    "lm_norm": "generator_predictions.LayerNorm",
    "lm_bias": "generator_lm_head",
    "rtd_dense": "discriminator_predictions.dense",
    "rtd_out": "discriminator_predictions.dense_prediction",
    "head.qa_outputs": "qa_outputs",
    **{f"head.{x}": f"head/{x}" for x in ("start", "end_hidden", "end_out", "answerable_hidden", "answerable_out")},
    "#": "encoder.layer",
    "#qkv": "attention.self.query attention.self.key attention.self.value",
    "#attention_out": "attention.output.dense",
    "#attention_norm": "attention.output.LayerNorm",
    "#up": "intermediate.dense",
    "#down": "output.dense",
    "#output_norm": "output.LayerNorm",
}
_BERT = _ELECTRA | {"lm_dense": "cls.predictions.transform.dense", "lm_norm": "cls.predictions.transform.LayerNorm"}
_BERT |= {"lm_bias": "cls.predictions", "rtd_out": "classifier"}
_ROBERTA = _BERT | {"lm_dense": "lm_head.dense", "lm_norm": "lm_head.layer_norm", "lm_bias": "lm_head"}
_DISTIL = _BERT | {"lm_dense": "vocab_transform", "lm_norm": "vocab_layer_norm", "lm_bias": "vocab_projector"}
_DISTIL |= {"#": "transformer.layer", "#qkv": "attention.q_lin attention.k_lin attention.v_lin"}
_DISTIL |= {"#attention_out": "attention.out_lin", "#attention_norm": "sa_layer_norm"}
_DISTIL |= {"#up": "ffn.lin1", "#down": "ffn.lin2", "#output_norm": "output_layer_norm"}
_MODERN = _BERT | {"encoder.embeddings.word": "embeddings.tok_embeddings", "encoder.embeddings.norm": "embeddings.norm"}
_MODERN |= {"encoder.final_norm": "final_norm", "head.qa_outputs": "classifier"}
_MODERN |= {"lm_dense": "head.dense", "lm_norm": "head.norm", "lm_bias": "decoder"}
_MODERN |= {"#": "layers", "#qkv": "attn.Wqkv", "#attention_out": "attn.Wo", "#attention_norm": "attn_norm"}
_MODERN |= {"#up": "mlp.Wi", "#down": "mlp.Wo", "#output_norm": "mlp_norm"}

# The fields of Config that a config.json calls otherwise.
_MODERN_KEYS = {"attention_probs_dropout_prob": "attention_dropout", "hidden_dropout_prob": "mlp_dropout"}
_DISTIL_KEYS = _MODERN_KEYS | {"hidden_dropout_prob": "dropout", "classifier_dropout": "seq_classif_dropout"}
_DISTIL_KEYS |= {"num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
_DISTIL_KEYS |= {"hidden_size": "dim", "intermediate_size": "hidden_dim"}


class Family(NamedTuple):
    title: str  # how the names of its classes in transformers begin
    prefix: str  # of its encoder's weights
    modules: dict[str, str]
    keys: dict[str, str] = {}


FAMILIES = {
    "electra": Family("Electra", "electra.", _ELECTRA),
    "bert": Family("Bert", "bert.", _BERT),
    "roberta": Family("Roberta", "roberta.", _ROBERTA),
    "xlm-roberta": Family("XLMRoberta", "roberta.", _ROBERTA),
    "camembert": Family("Camembert", "roberta.", _ROBERTA),
    "distilbert": Family("DistilBert", "distilbert.", _DISTIL, _DISTIL_KEYS),
    "modernbert": Family("ModernBert", "model.", _MODERN, _MODERN_KEYS | {"layer_norm_eps": "norm_eps"}),
}
_CHANGED = "nanoelectra-changed"  # the model_type of a network that transformers would compute wrongly
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": tuple(FAMILIES),
    "position_embedding_type": ("absolute", "sans_pos"),  # the second stands in some ModernBERTs, without effect
    "decoder_bias": (True,),
    **dict.fromkeys(["hidden_act", "activation", "hidden_activation", "classifier_activation"], ("gelu",)),
    **dict.fromkeys(["is_decoder", "norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], (False,)),
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_POSITIONS = "encoder.embeddings.position.weight"
_TAGS_REPLACED = {"id2label": {"0": "replaced"}, "label2id": {"replaced": 0}}


def _transformers_names(config: Config) -> dict[str, list[str]]:
    """For each of our weights, the weights of transformers that are stacked in it."""
    _, prefix, table, _ = FAMILIES[config.architecture]
    modules = {ours: [prefix * ours.startswith("encoder.") + x] for ours, x in table.items() if "#" not in ours}
    for i, ours in itertools.product(range(config.num_hidden_layers), filter(re.compile("#.").match, table)):
        modules[f"encoder.layers.{i}.{ours[1:]}"] = [f"{prefix}{table['#']}.{i}.{x}" for x in table[ours].split()]
    names = {f"{m}.{kind}": [f"{name}.{kind}" for name in modules[m]] for m in modules for kind in ("weight", "bias")}
    return {name.replace("lm_bias.bias", "lm_bias"): x for name, x in names.items() if name != "lm_bias.weight"}


def from_transformers(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """A state dict of transformers under our names, in float32. Poolers and other tasks' heads are left out."""
    names = {ours: theirs for ours, theirs in _transformers_names(config).items() if set(theirs) <= tensors.keys()}
    return {ours: torch.cat([tensors[name].float() for name in theirs]) for ours, theirs in names.items()}


def to_transformers(weights: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Weights that transformers doesn't know, such as a new head's, keep their names."""
    known, tensors = _transformers_names(config), dict[str, Tensor]()
    for name, weight in weights.items():
        names = known.get(name, [FAMILIES[config.architecture].prefix * name.startswith("pooler.") + name])
        tensors |= zip(names, weight.chunk(len(names)) if name in known else [weight], strict=True)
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
    pair: str | None = None  # the checkpoint or folder, if it holds both a discriminator and its generator

    def fingerprint(self) -> str:
        weights = self.others | self.weights
        return fingerprint(weights[name].contiguous().numpy() for name in sorted(weights))

    def untouched(self) -> dict[str, Tensor]:
        """The weights that no script here uses, and that go on into an export as they are."""
        return {name: x for name, x in self.others.items() if name.startswith(("pooler.", "cls.seq_", "spare_"))}

    def has(self, *modules: str) -> bool:
        """Whether any weight belongs to one of these modules."""
        return any(name.startswith(modules) for name in self.weights | self.others)

    def load_into(self, network: nn.Module) -> list[str]:
        """Fill an Encoder, or a network with one as `encoder`. Returns the names of the weights that stay new."""
        if isinstance(network, Encoder):
            network = nn.ModuleDict({"encoder": network})
        if not hasattr(network, "encoder"):
            raise UserError(f"{type(network).__name__} can't take {self.source}; name its Encoder `encoder`")
        needed, held = network.state_dict(), self.others | self.weights
        theirs = {name: names[0] for name, names in _transformers_names(self.config).items()}
        for name, weight in needed.items():
            if name in held or (name.startswith("encoder.") and name in theirs):  # the usual ones may not stay new
                _require_shape(held, name, theirs.get(name, name), weight.shape, self.source)
        network.load_state_dict({name: held[name] for name in needed if name in held}, strict=False)
        if unused := [name for name in held if name not in needed and name != "spare_positions"]:
            say(f"unused weights: {', '.join(unused)}")
        return [name for name in needed if name not in held]


def hub_origin(models: Iterable[SavedModel]) -> str | None:
    """The hub model that these are, or descend from. It is the only origin that an export may name."""
    return next((saved.source if is_hub_name(saved.source) else saved.info.get("hub_model") for saved in models), None)


def _require_shape(held: dict[str, Tensor], name: str, shown: str, shape: Sequence[int], source: str) -> None:
    found = tuple(held[name].shape) if name in held else "none"
    if found != tuple(shape):
        raise UserError(f"{source} should hold {shown} with shape {tuple(shape)}, not {found}; check its config.json")


@users_files()
def load_model(source: str, part: str | None = None, also: dict[str, tuple[str, ...]] | None = None) -> SavedModel:
    """From a model folder, a hub name, a run (its newest sound checkpoint, or its `model`) or a checkpoint.

    `part` names the network to take where there are two; by default the discriminator. `also` has further values of a
    config.json, such as its model_type, that the caller's own network computes.
    """
    path = Path(source)
    if path.name in ("model.safetensors", "pytorch_model.bin", "config.json") and path.is_file():
        saved = _read_model_folder(str(path.parent), part, also or {})
    elif (path / "config.json").exists() and (checkpoints := list_checkpoints(path)):
        raise UserError(f"{path} holds both a model and a run; give {path / 'config.json'} or {checkpoints[-1]}")
    elif (path / "config.json").exists() or not path.exists():
        saved = _read_model_folder(source, part, also or {})
    elif (path / "model/config.json").exists() and not part:
        saved = _export_of(path, also or {})
    else:
        saved = _read_network(path, part)
    for name, weight in (saved.weights | saved.others).items():
        if not weight.isfinite().all():
            name = _transformers_names(saved.config).get(name, [name])[0] if saved.described else name
            raise UserError(f"{source} has values that are not finite in {name}; fetch or export it again")
    return saved


def _export_of(run: Path, also: dict[str, tuple[str, ...]]) -> SavedModel:
    """A run stands for its folder `model`, which may hold more, such as a tuned threshold. But that may be stale."""
    exported, state = _read_model_folder(str(run / "model"), None, also), newest_state(run)
    if not state:
        return exported
    ended_with_it = len(state["configs"]) == 1 and exported.info.get("steps") == state["step"]
    ended_with_it = ended_with_it and exported.info.get("tokens") == state.get("tokens")
    if not ended_with_it and exported.fingerprint() != (newest := _read_network(run, None)).fingerprint():
        raise UserError(f"{run} could mean two models; give {exported.source} or {newest.source}")
    return exported


def _read_model_folder(source: str, part: str | None, also: dict[str, tuple[str, ...]]) -> SavedModel:
    """The config is checked first, so that a hub model that can't be used is refused before its weights come."""
    pair = source if _find(source, "generator/config.json") else None
    inner = "generator/" if pair and part == "generator" else ""
    config_file = _require(source, f"{inner}config.json")
    settings = read_json(config_file)
    changed = settings.get("model_type") == _CHANGED
    for key, known in _SUPPORTED.items():
        if not changed and settings.get(key, known[0]) not in (*known, *also.get(key, ())):
            raise UserError(
                f"{source} has {key} {settings[key]!r}, which this code does not compute; "
                f"use a model with {key} {', '.join(map(str, known if key == 'model_type' else known[:1]))}"
            )
    info = settings.get("nanoelectra", {"format_version": FORMAT_VERSION})
    check_format(info, config_file)
    for key in ("trained_length", "doc_stride", "max_query_length", "max_answer_length", "null_threshold"):
        if not isinstance(info.get(key) or 0, int | float if key == "null_threshold" else int):
            raise UserError(f"{config_file} has {key} {info[key]!r}; make it a number")
    values = settings if changed else settings | _in_our_terms(settings, config_file)
    config = _config_from(values, config_file)

    tokenizer = load_tokenizer(source)
    tokens = vocab_size(tokenizer)
    padded = max(tokens + -tokens % VOCAB_BLOCK, tokens / 0.9)  # many models have a few rows to spare
    if not tokens <= config.vocab_size <= padded:
        raise UserError(
            f"the tokenizer in {source} has {tokens:,} tokens and the model {config.vocab_size:,}; "
            "put the tokenizer that it was trained with there"
        )

    file = _require(source, f"{inner}model.safetensors", f"{inner}pytorch_model.bin")
    weights = read_safetensors(file) if file.suffix == ".safetensors" else _load_tensors(file)
    weights, others = (weights, {}) if changed else _ours_and_others(weights, config, settings, source)
    if "probe" in info:
        _require_same_network(info.pop("probe"), values, weights, source)
    elif not changed and probe(config, {}, trained=False):
        say(f"note: {source} is a plain {config.architecture}, and this model.py computes a changed Encoder")
    source = f"{source}/generator" if inner else source
    return SavedModel(config, weights, tokenizer, info, source, others, settings, pair)


def _in_our_terms(settings: dict[str, Any], source: Path) -> dict[str, Any]:
    """The fields of Config that a config.json of transformers states otherwise."""
    kind = settings.get("model_type", "bert")
    kind = kind if kind in FAMILIES else "bert"  # one that the caller computes has BERT's names
    values = {"type_vocab_size": 0, "classifier_dropout": 0.2, "layer_norm_eps": 1e-12} if kind == "distilbert" else {}
    try:
        if kind == "modernbert":  # transformers 5 lists each layer's reach, and the rotary settings of each reach
            values = {"type_vocab_size": 0, "layer_norm_eps": 1e-5}
            for reach, name in (("full", "global"), ("sliding", "local")):
                rope = (settings.get("rope_parameters") or {}).get(f"{reach}_attention") or {}
                theta = rope.get("rope_theta", settings.get(f"{name}_rope_theta"))
                values |= {f"{name}_rope_theta": float(theta)} if theta else {}
                if rope.get("rope_type", "default") != "default" or settings.get("rope_scaling"):
                    raise ValueError("its rotary positions are scaled")
            if is_global := [reach == "full_attention" for reach in settings.get("layer_types") or []]:
                values["global_attn_every_n_layers"] = every = [*is_global, True].index(True, 1)
                if is_global != [i % every == 0 for i in range(len(is_global))]:
                    raise ValueError("its global layers are not evenly spaced from the first")
        if FAMILIES[kind].modules is _ROBERTA:  # whose positions start after the padding id
            values["max_position_embeddings"] = settings["max_position_embeddings"] - settings["pad_token_id"] - 1
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{source} doesn't describe a model that this code computes ({error}); use another") from None
    values |= {ours: settings[theirs] for ours, theirs in FAMILIES[kind].keys.items() if theirs in settings}
    width = settings.get("embedding_size") if kind == "electra" else None
    return values | {"architecture": kind, "embedding_size": width or (settings | values).get("hidden_size")}


def _config_from(values: dict[str, Any], source: object) -> Config:
    """Fields that this code lacks are left out. The probe tells whether they mattered."""
    kind = ModernConfig if values.get("architecture") == "modernbert" else Config
    try:
        return kind(**with_tuples({f.name: values[f.name] for f in fields(kind) if f.name in values}))
    except (TypeError, UserError) as error:
        raise UserError(f"{source} doesn't describe a model that this code computes: {error}") from None


def _ours_and_others(
    tensors: dict[str, Tensor], config: Config, settings: dict[str, Any], source: str
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A file's weights that our networks have, under our names, and the rest under their own."""
    prefix, names = FAMILIES[config.architecture].prefix, _transformers_names(config)
    words = rf"(.*?)({prefix})?{names['encoder.embeddings.word.weight'][0].removeprefix(prefix)}"
    wrappers = sorted({match[1] for name in tensors if (match := re.fullmatch(words, name))}) or [""]
    if wrappers[0] and len(wrappers) > 1:
        raise UserError(f"{source} holds several networks, under {' and '.join(wrappers)}; save one of them alone")
    spellings = {f"^{re.escape(wrappers[0])}": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    spellings |= {r"^(?=embeddings|encoder|transformer|layers|final_norm)": prefix, f"^{prefix}pooler": "pooler"}
    if "model.embeddings.tok_embeddings.weight" not in tensors:  # a tied table is saved under one of its two names
        spellings["^decoder.weight"] = "model.embeddings.tok_embeddings.weight"
    for old, new in spellings.items():
        tensors = {re.sub(old, new, name): x for name, x in tensors.items() if not name.endswith("position_ids")}

    # The shapes are checked before any network is built, which a wrong config.json could make enormous.
    last, width = config.num_hidden_layers - 1, config.embedding_size
    if names[f"encoder.layers.{last}.up.weight"][0].replace(f".{last}.", f".{last + 1}.") in tensors:
        raise UserError(f"{source} holds more layers than its config.json says; check that the two belong together")
    shapes = {"encoder.embeddings.word.weight": (config.vocab_size, width)}
    shapes |= {} if config.modern else {_POSITIONS: (settings.get("max_position_embeddings", 512), width)}
    shapes[f"encoder.layers.{last}.up.weight"] = ((1 + config.modern) * config.intermediate_size, config.hidden_size)
    for name, shape in shapes.items():
        _require_shape(tensors, names[name][0], names[name][0], shape, source)

    # There `classifier` may be any task's head, and a masked LM may have a table of its own for its outputs.
    absent = {"rtd_out": config.architecture != "electra" and settings.get("id2label") != _TAGS_REPLACED["id2label"]}
    absent["head.qa_outputs"] = config.modern and "QuestionAnswering" not in str(settings.get("architectures"))
    absent["lm_bias"] = settings.get("tie_word_embeddings") is False
    weights = from_transformers(tensors, config)
    weights = {name: x for name, x in weights.items() if not name.startswith(tuple(filter(absent.get, absent)))}
    taken = to_transformers(weights, config)
    others = {name: tensor.float() for name, tensor in tensors.items() if name not in taken}
    if (spare := len(weights.get(_POSITIONS, ())) - config.max_position_embeddings) > 0:
        others["spare_positions"], weights[_POSITIONS] = weights[_POSITIONS][:spare], weights[_POSITIONS][spare:]
    return weights, others


def _for_transformers(saved: SavedModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config.json and its weights."""
    stated, special = saved.info.get("transformers", {}), special_ids(saved.tokenizer)
    config = replace(saved.config, architecture="bert") if stated.get("model_type") == "bert" else saved.config
    family, weights = FAMILIES[config.architecture], saved.others | saved.weights
    settings = {family.keys.get(name, name): x for name, x in asdict(config).items()}
    heads = {"rtd_dense": "ForPreTraining", "rtd_": "ForTokenClassification", "lm_bias": "ForMaskedLM"}
    kind = next((x for head, x in (heads | {"head.qa_": "ForQuestionAnswering"}).items() if saved.has(head)), "Model")
    settings |= {"model_type": settings.pop("architecture"), "architectures": [family.title + kind]}
    settings |= _TAGS_REPLACED if kind == "ForTokenClassification" else {}
    settings |= {"pad_token_id": special.pad, "bos_token_id": special.cls, "eos_token_id": special.sep}
    settings |= {"cls_token_id": special.cls, "sep_token_id": special.sep}
    if family.modules is _ROBERTA:
        spare = weights.pop("spare_positions", torch.zeros(1, config.hidden_size))
        weights[_POSITIONS] = torch.cat([spare[torch.arange(special.pad + 1) % len(spare)], weights[_POSITIONS]])
        settings["max_position_embeddings"] = len(weights[_POSITIONS])
    return settings | stated, to_transformers(weights, config)


@users_files()
def save_model(folder: Path, saved: SavedModel) -> None:
    """Write a folder that transformers' Auto classes load, or that they refuse if they would compute something else.

    `info["transformers"]` holds any further entries for its config.json.
    """
    config, info, weights = saved.config, _without_local_names(saved.info), saved.others | saved.weights
    settings = asdict(config) | {"model_type": _CHANGED}
    if departures := probe(config, weights):
        say(f"note: this model.py's {next(iter(departures))} is not ELECTRA's, so {folder} is a changed network")
    elif config.architecture == "electra" or config.embedding_size == config.hidden_size:  # no other has a projection
        settings, weights = _for_transformers(saved)
    with _replacing_files(folder) as staging:
        write_safetensors(staging / "model.safetensors", weights)
        _write_tokenizer(staging, saved.tokenizer, config, info)
        mask = special_tokens(saved.tokenizer)["mask"]
        if not (_same_weights(folder, staging) and _card_is_edited(folder, mask)):
            write_text(staging / "README.md", _card(settings, info, mask))
        settings["nanoelectra"] = info | {"format_version": FORMAT_VERSION, "probe": departures}
        write_json(staging / "config.json", settings)


def _same_weights(folder: Path, staging: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, UserError):
        old, new = (read_safetensors(path / "model.safetensors") for path in (folder, staging))
        return old.keys() == new.keys() and all(torch.equal(old[name], new[name]) for name in new)
    return False


def _card_is_edited(folder: Path, mask: str) -> bool:
    card, config = folder / "README.md", _optional_json(str(folder), "config.json")
    ours = _card(config, config["nanoelectra"], mask) if "nanoelectra" in config else None
    return card.exists() and card.read_bytes() != str(ours).encode()


def _without_local_names(info: dict[str, Any]) -> dict[str, Any]:
    """People publish model folders, and the names of their files are not for that."""
    private = {*_START_FLAGS, "base_model", "file", "start"}
    kept = {name: x for name, x in info.items() if name not in private and "/" not in name}
    return kept | {name: _without_local_names(kept[name]) for name in ("settings", "scores") if name in kept}


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, config: Config, info: dict[str, Any]) -> None:
    """As here, a literal "[SEP]" is text in transformers. Only the mask token is matched there, for fill-mask."""
    tokenizer, tokens = Tokenizer.from_str(tokenizer.to_str()), special_tokens(tokenizer)
    if config.has_segments and len(separator(tokenizer)) == 2:  # RoBERTa's layout would put all tokens into the first
        cls, sep = tokens["cls"], tokens["sep"]
        templates = f"{cls} $A {sep}", f"{cls} $A {sep} {sep} $B:1 {sep}:1"
        ids = [(token, tokenizer.token_to_id(token)) for token in (cls, sep)]
        tokenizer.post_processor = processors.TemplateProcessing(*templates, ids)
    parts = json.loads(tokenizer.to_str())
    for token in parts["added_tokens"]:
        token["special"] = token["special"] and token["content"] != tokens["mask"]
    write_text(folder / "tokenizer.json", json.dumps(parts, ensure_ascii=False))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other class would rebuild the normaliser
        "model_input_names": ["input_ids", *["token_type_ids"] * config.has_segments, "attention_mask"],
        "model_max_length": ("labels" in info and info.get("trained_length")) or config.max_position_embeddings,
    }
    usual = (parts["pre_tokenizer"], parts["normalizer"], tokens["cls"]) == (_BYTE_LEVEL, None, "<s>")
    if config.architecture == "roberta" and usual and "labels" not in info:  # only its own class heeds add_prefix_space
        settings["tokenizer_class"] = "RobertaTokenizer"
    else:  # without the empty list, transformers would make the mask token special again
        settings |= {"split_special_tokens": True, "added_tokens_decoder": {}}
    write_json(folder / "tokenizer_config.json", settings | {f"{role}_token": x for role, x in tokens.items()})


@contextlib.contextmanager
def _replacing_files(folder: Path) -> Iterator[Path]:
    """An old model stays whole until all of the new is written. config.json arrives last, and marks it as whole."""
    (staging := folder / ".partial").mkdir(parents=True, exist_ok=True)
    try:
        yield staging
        if not _same_weights(folder, staging):
            for name in ("config.json", "added_tokens.json", "special_tokens_map.json"):  # of the model that goes
                (folder / name).unlink(missing_ok=True)
        for file in sorted(staging.glob("[!.]*"), key=lambda file: file.name == "config.json"):
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(staging)


# By the end of its class's name in transformers: what a model is, and the Python that uses it.
_USES = {
    "ForPreTraining": (
        "An ELECTRA discriminator. It tells which tokens of a text were replaced, and is meant to be fine-tuned.",
        "inputs = AutoTokenizer.from_pretrained(name)('The chef ate the meal.', return_tensors='pt')\n"
        "print(AutoModelForPreTraining.from_pretrained(name)(**inputs).logits.sigmoid())  # each token's chance",
    ),
    "ForMaskedLM": ("A masked language model.", "print(pipeline('fill-mask', name)('The chef {mask} the meal.'))"),
    "ForQuestionAnswering": (
        "A reader. It answers a question with a stretch of a passage.",
        "tokenizer = AutoTokenizer.from_pretrained(name)\n"
        "inputs = tokenizer('Who wrote it?', 'Ada wrote it.', return_tensors='pt')\n"
        "out = AutoModelForQuestionAnswering.from_pretrained(name)(**inputs)\n"
        "print(tokenizer.decode(inputs.input_ids[0, out.start_logits.argmax() : out.end_logits.argmax() + 1]))",
    ),
    "ForSequenceClassification": (
        "A classifier of texts.",
        "print(pipeline('text-classification', name)('A text.', truncation=True))",
    ),
    "ForTokenClassification": (
        "A tagger. It labels the words of a sentence.",
        "print(pipeline('token-classification', name, aggregation_strategy='first')('Anna Berg left Rome.'))",
    ),
    "": (
        "A network with a text encoder, which gives a vector for each token.",
        "inputs = AutoTokenizer.from_pretrained(name)('The chef ate the meal.', return_tensors='pt')\n"
        "print(AutoModel.from_pretrained(name)(**inputs).last_hidden_state.shape)",
    ),
}


def _card(config: dict[str, Any], info: dict[str, Any], mask: str) -> str:
    """A README.md for the hub. Its places in capitals are for the publisher to fill in."""
    title, run = config.get("architectures", ["A changed ELECTRA"])[0], info.get("settings", {})
    what, code = next(use for ending, use in _USES.items() if title.endswith(ending))
    if config.get("id2label") == _TAGS_REPLACED["id2label"]:
        what, code = (text.replace("PreTraining", "TokenClassification") for text in _USES["ForPreTraining"])
    layers, units = config.get("n_layers") or config["num_hidden_layers"], config.get("dim") or config["hidden_size"]
    header = ["---", "# license: FILL IN", "# language: FILL IN", "tags: [nanoelectra]"]
    header += ["library_name: transformers"] * ("architectures" in config)
    header += [f"base_model: {info['hub_model']}"] if info.get("hub_model") else []
    lines = [*header, "---", f"# {title}", "", what]
    lines += [f"It has {layers} layers of {units} units.", "", "## Use", ""]
    if "architectures" in config:
        imports = ", ".join(sorted(set(re.findall(r"Auto\w+|pipeline", code))))
        lines += ["```python", f"from transformers import {imports}", ""]
        lines += ["name = '.'  # this folder, or the model's name on the hub", code.format(mask=mask), "```"]
    else:
        lines += ["It loads only with the model.py that trained it, and not in transformers. FILL IN where that is."]
    lines += ["", "## Training", ""]
    if run and "tokens" in info:
        start = f", starting from {info['hub_model']}," if info.get("hub_model") else ""
        start = start or (", starting from a trained model," if info.get("continued") else "")
        best = f" These are the weights of step {x:,}, which scored best." if (x := info.get("best_step")) else ""
        recipe = f" under the {run['recipe']} recipe" if run.get("recipe") else ""
        lines += [
            f"nanoELECTRA's {run['script']}.py trained it{start} for {info['steps']:,} steps{recipe}, with batches of "
            f"{run['global_batch_size']:,} rows and a peak learning rate of {run['lr']:g}. "
            f"That is {info['tokens']:,} tokens.{best}",
            "",
        ]
    lines += ["- Corpus: FILL IN the name of the data, and who made it", "- Language: FILL IN", "- Licence: FILL IN"]
    rows = "its own training data" if info.get("only_fit") else "held-out data"
    headings = {"scores": f"Scores on {rows}", "linear_scores": "Scores of the head in transformers"}
    for key, heading in headings.items():
        scores = {name: x for name, x in info.get(key, {}).items() if isinstance(x, float)}
        lines += ["", f"## {heading}", "", "| Metric | Value |", "|---|---|"] if scores else []
        lines += [f"| {name} | {x:.4g} |" for name, x in scores.items()]
    return "\n".join(lines) + "\n"


# ---- Checks of what the code computes --------------------------------------------------------------------------------
#
# The first ones hold each faster form to its plain form, so that none bypasses an edit. The probe tells whether
# model.py's networks are still the published ones. The last tells whether an export would compute what was trained.

_ROUNDING = 5e-5  # the most by which two float32 forms of one network differ


@contextlib.contextmanager
def _exact_products() -> Iterator[None]:
    """A program may have allowed float32 products to round, which would hide a small edit or look like one."""
    backends: list[Any] = [torch.backends.mkldnn.matmul, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    with torch.compiler.set_stance("force_eager"):
        yield model.eval()  # type: ignore[misc]
    model.train(was_training)


def difference(actual: Tensor, expected: Tensor) -> float:
    """The size of the difference, as a share of what was expected."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = (x.detach().float().nan_to_num(math.nan, neginf=0) for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def require_same(
    actual: Tensor, plain: Tensor, inputs: list[Tensor], dtype: torch.dtype = torch.float32, whose: str = "its"
) -> None:
    """Raise unless the two agree, and their gradients too, as closely as `dtype` allows."""
    direction = torch.randn_like(plain, dtype=torch.float32)

    def gradient(out: Tensor) -> Tensor:
        parts = torch.autograd.grad((out * direction).sum(), inputs, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten().float() for part in parts])

    tolerance = max(1e-3, 5 * torch.finfo(dtype).eps)
    if not (off := difference(actual, plain)) <= tolerance:
        raise ArithmeticError(f"{whose} output differs by {off:.1%}")
    if not (off := difference(gradient(actual), gradient(plain))) <= tolerance:
        raise ArithmeticError(f"{whose} gradient differs by {off:.1%}")


def use_attention(model: nn.Module, form: _Form) -> None:
    """Give it to every layer, but for one that was given an attention of its own."""
    for layer in model.modules():
        if isinstance(layer, Layer) and getattr(layer.attend, "func", layer.attend) in (attention, faster_attention):
            layer.attend = form


def some_rows(config: Config, length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, segments and the mask of real tokens, for a full row and a padded one."""
    length = min(length, config.max_position_embeddings)
    places = torch.arange(length, device=device).expand(2, -1)
    real = places < torch.tensor([[length], [length - length // 3]], device=device)
    return places * 37 % config.vocab_size, (places > 5) * max(0, config.type_vocab_size - 1), real


def _attention_calls(encoder: Encoder, length: int) -> list[tuple[Any, ...]]:
    """The different arguments with which the encoder's layers attend, in training, to rows of up to 144 tokens."""
    calls = {}

    def spy(qkv: Tensor, bias: Tensor, *others: Any, **named: Any) -> Tensor:
        calls[id(bias), str(others), str(named)] = (qkv.shape, bias, others, named)
        return attention(qkv, bias, *others, **named)

    device, was_training = next(encoder.parameters()).device, encoder.training
    layers: list[Any] = [layer for layer in encoder.modules() if isinstance(layer, Layer)]
    use_attention(encoder, spy)
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda")), torch.enable_grad():
        encoder.train()(*some_rows(encoder.config, min(length, 144), device))
    encoder.train(was_training)
    for layer in layers:
        layer.attend = attention if layer.attend is spy else layer.attend
    return list(calls.values())


def _compare_attention(form: _Form, calls: list[Any], length: int, device: torch.device, dtype: torch.dtype) -> None:
    """In float32, where a small edit shows, and in the job's type. One head is also tried on up to 4,096 tokens."""
    for shape, bias, (heads, p, *others), named in calls:
        bias = bias.detach().to(device).requires_grad_(bias.requires_grad)
        real = (bias.amax((1, 2)) > -1000)[..., None]  # a faster form may give anything at padding
        for kind in dict.fromkeys([torch.float32, dtype]):
            spread = 2 if kind == torch.float32 else 1  # large scores show an edit such as a cap on them
            qkv = (spread * torch.randn(shape, device=device)).to(kind).requires_grad_()
            plain = attention(qkv.float(), bias, heads, 0.0, *others, **named)
            with torch.autocast(device.type, kind, enabled=kind != torch.float32):
                actual = form(qkv, bias, heads, 0.0, *others, **named)
            require_same(actual * real, plain * real, [qkv, bias] if bias.requires_grad else [qkv], kind)
        if p and form not in (attention_in_blocks, attention_in_windows):  # which drop by `_attend` itself
            _compare_dropout(attention, qkv.float(), bias.detach(), heads, p, **named)
            _compare_dropout(form, qkv, bias.detach(), heads, p, **named)
    if calls and length > 144:
        qkv = torch.randn(1, min(length, 4096), shape[-1] // heads, device=device, requires_grad=True)
        bias = torch.zeros(1, 1, 1, qkv.shape[1], device=device)
        require_same(form(qkv, bias, 1, 0.0, **named), attention(qkv, bias, 1, 0.0, **named), [qkv])


def _compare_dropout(form: _Form, qkv: Tensor, bias: Tensor, heads: int, p: float, **named: Any) -> None:
    """Each form draws its own masks. So each, and `attention` itself, must give the plain weights under its mask."""
    q, k, v = split_heads(qkv, heads)
    length, size = v.shape[2:]

    def seeded(attend: _Form, q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
        torch.manual_seed(0)
        packed = torch.stack([q, k, v]).permute(1, 3, 0, 2, 4).flatten(2)
        with torch.autocast(q.device.type, q.dtype, enabled=q.dtype != torch.float32):
            return attend(packed, bias, heads, p, **named).unflatten(2, (heads, size)).transpose(1, 2)

    def weights(attend: _Form, q: Tensor, k: Tensor, p: float) -> Tensor:
        """[rows, heads, queries, keys], which the output shows where the values are one-hot."""
        one_hot = F.pad(torch.eye(length).to(q), (0, -length % size))
        return torch.cat([seeded(attend, q, k, part.expand_as(q), p) for part in one_hot.split(size, 1)], -1)

    real = (bias.amax((1, 2)) > -1000)[:, None, :, None]
    with torch.no_grad():
        kept = weights(form, 0 * q, 0 * k, p) != 0
        visible = (weights(attention, 0 * q.float(), 0 * k.float(), 0.0) > 1e-4) & real
    if abs((dropped := 1 - float(kept[visible].float().mean())) - p) > max(3 / length, 3 / visible.sum() ** 0.5):
        raise ArithmeticError(f"dropout takes {dropped:.1%} of the weights, not {p:.1%}")
    expected = (weights(attention, q.float(), k.float(), 0.0) * kept / (1 - p))[..., :length] @ v.float()
    require_same(seeded(form, q, k, v, p) * real, expected * real, [qkv], qkv.dtype, "with dropout, its")


def with_fixed_weights(kind: Callable[[Config], nn.Module], config: Config) -> Any:
    """A network whose weights follow from their names, and are large enough for every part to show in its output."""
    config = replace(config, vocab_size=min(config.vocab_size, 1024))
    config = replace(config, intermediate_size=min(config.intermediate_size, 256))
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


def _as_published(network: Any, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
    """What the published architecture computes from this network's weights. It is the yardstick: leave it be."""
    weights = {name.removeprefix("encoder."): weight for name, weight in network.state_dict().items()}
    config, gelu, places = getattr(network, "encoder", network).config, nn.GELU(), torch.arange(ids.shape[1])

    def dense(x: Tensor, name: str) -> Tensor:
        is_bare = config.modern and name not in ("project", "rtd_out")
        return F.linear(x, weights.pop(f"{name}.weight"), None if is_bare else weights.pop(f"{name}.bias"))

    def norm(x: Tensor, name: str) -> Tensor:
        scale, shift = weights.pop(f"{name}.weight"), None if config.modern else weights.pop(f"{name}.bias")
        return F.layer_norm(x, x.shape[-1:], scale, shift, config.layer_norm_eps)

    def attend(x: Tensor, layer: str, visible: Tensor, theta: float = 0.0) -> Tensor:
        q, k, v = dense(x, f"{layer}.qkv").unflatten(-1, (3, config.num_attention_heads, -1)).permute(2, 0, 3, 1, 4)
        if theta:
            angles = places[:, None] * (1 / theta ** (torch.arange(0, q.shape[-1], 2) / q.shape[-1]))
            turned = (torch.complex(*y.chunk(2, -1)) * torch.polar(torch.tensor(1.0), angles) for y in (q, k))
            q, k = (torch.cat([y.real, y.imag], -1) for y in turned)
        mixed = F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)
        return dense(mixed, f"{layer}.attention_out")

    words, keys = weights.pop("embeddings.word.weight"), real[:, None, None]
    x = words[ids] if config.modern else words[ids] + weights.pop("embeddings.position.weight")[places]
    if config.type_vocab_size:
        x = x + weights.pop("embeddings.segment.weight")[segments * config.has_segments]
    x = norm(x, "embeddings.norm")
    x = x if config.embedding_size == config.hidden_size else dense(x, "project")
    for i, layer in enumerate(f"layers.{i}" for i in range(config.num_hidden_layers)):
        if config.modern:
            near = keys & ((places[:, None] - places).abs() <= config.local_attention // 2)
            is_local = i % config.global_attn_every_n_layers
            reach = (near, config.local_rope_theta) if is_local else (keys, config.global_rope_theta)
            x = x + attend(norm(x, f"{layer}.attention_norm") if i else x, layer, *reach)
            units, gates = dense(norm(x, f"{layer}.output_norm"), f"{layer}.up").chunk(2, -1)
            x = x + dense(gelu(units) * gates, f"{layer}.down")
        else:
            x = norm(x + attend(x, layer, keys), f"{layer}.attention_norm")
            x = norm(x + dense(gelu(dense(x, f"{layer}.up")), f"{layer}.down"), f"{layer}.output_norm")
    x = norm(x, "final_norm") if config.modern else x
    if isinstance(network, Generator) or (config.modern and isinstance(network, Discriminator)):
        x = norm(gelu(dense(x, "lm_dense")), "lm_norm")
    if isinstance(network, Generator):
        x = x @ words.T + weights.pop("lm_bias")
    if isinstance(network, Discriminator):
        x = dense(gelu(dense(x, "rtd_dense")) if config.architecture == "electra" else x, "rtd_out")[..., 0]
    if weights:
        raise KeyError(min(weights))
    return x


@functools.cache
@torch.no_grad()
def _departure(kind: type[nn.Module], config: Config) -> list[float]:
    """Some of the network's outputs on fixed weights and rows, or none if it computes just what ELECTRA does."""
    network = with_fixed_weights(kind, config)
    vocab, ours, theirs = getattr(network, "encoder", network).config.vocab_size, [], []
    for length, real_tokens in ((16, 11), (512, 500)) if kind is Encoder else ((16, 11),):
        places = torch.arange(min(length, config.max_position_embeddings))[None]
        real = places < real_tokens
        inputs = (places * 37 % vocab, (places > 5) * max(0, config.type_vocab_size - 1), real)
        out = network(*inputs, places)[..., :vocab] if kind is Generator else network(*inputs)
        ours.append(out[real].flatten())
        with contextlib.suppress(KeyError, RuntimeError):  # a weight was added, removed or reshaped
            theirs.append(_as_published(network, *inputs)[real].flatten())
    if len(theirs) == len(ours) and all(off <= _ROUNDING for off in map(difference, ours, theirs)):
        return []
    return [round(x, 6) for out in ours for x in out[torch.linspace(0, len(out) - 1, 8).long()].tolist()]


def _heads_among(weights: Iterable[str], config: Config) -> list[Any]:
    """Of model.py's two networks, those whose head has any of these weights."""
    heads = {"lm_bias" if config.modern else "lm_": Generator, "rtd_": Discriminator}
    return [kind for module, kind in heads.items() if any(name.startswith(module) for name in weights)]


@torch.no_grad()
def _trained_departure(config: Config, weights: dict[str, Tensor]) -> list[float]:
    """How far the encoder with these weights is from ELECTRA, if it is. A clamp, say, may act only on trained ones."""
    with torch.random.fork_rng(devices=[]):
        encoder = Encoder(config).eval()
    for name, weight in encoder.state_dict(prefix="encoder.").items():
        if name in weights and weights[name].shape == weight.shape:
            weight.copy_(weights[name])
    ids, segments, real = some_rows(config, 64, torch.device("cpu"))
    off = difference(encoder(ids, segments, real)[real], _as_published(encoder, ids, segments, real)[real])
    return [off] if off > 1e-3 else []


def probe(config: Config, weights: dict[str, Tensor], trained: bool = True) -> dict[str, list[float]]:
    """How this code's networks of that shape depart from ELECTRA: the encoder, and any head among these weights.

    Fixed weights show an edit before the first step. Where they show none, the `trained` values are tried too.
    """
    with torch.autocast("cpu", enabled=False), torch.device("cpu"), _exact_products():
        found = {kind.__name__: _departure(kind, config) for kind in [Encoder, *_heads_among(weights, config)]}
        if trained and not any(found.values()):
            found["trained Encoder"] = _trained_departure(config, weights)
    return {name: outputs for name, outputs in found.items() if outputs}


def _require_same_network(
    recorded: dict[str, list[float]], values: dict[str, Any], weights: dict[str, Tensor], source: object
) -> None:
    """Refuse a network that behaved otherwise in the code that saved it. `values` are its Config's, as saved."""
    config = _config_from(values, source)
    now = probe(config, weights, trained="trained Encoder" in recorded)
    for kind in dict.fromkeys([*recorded, *now]):
        tolerance = 0.05 if kind == "trained Encoder" else _ROUNDING
        if difference(torch.tensor(now.get(kind, [])), torch.tensor(recorded.get(kind, []))) <= tolerance:
            continue
        then = "a changed" if kind in recorded else "the plain ELECTRA"
        here = "the plain ELECTRA" if kind not in now else "another" if kind in recorded else "a changed"
        usual = {*asdict(config), "model_type", "architectures", "hidden_act", "pad_token_id", "nanoelectra"}
        unknown = [name for name in values if name not in usual]
        new = [name for name in weights if name.startswith("encoder.") and name not in _transformers_names(config)]
        details = f" (it has {', '.join([*unknown, *new[:1]])})" if kind in recorded and (unknown or new) else ""
        raise UserError(
            f"{source} was trained with {then} {kind}{details}, and this model.py computes {here} one. Use the "
            "model.py that trained it. To load its weights anyway, export it there and delete 'probe' from config.json"
        )


@torch.no_grad()
def _export_fault(
    model: nn.Module, part: str, config: Config, job: Job, rehearse: Callable[[nn.Module], Tensor] | None
) -> str | None:
    """Why a part's weights, in the network that model.py builds, would not compute what the trainer's network does.

    That one is watched while `rehearse` runs the whole model as training does, or else it is called on some rows.
    """
    trained: Any = getattr(model, part) if part in PARTS else model
    if not isinstance(getattr(trained, "encoder", None), nn.Module):
        return "it has no `encoder`"
    weights = _weights_of(part, model.state_dict())
    kinds = _heads_among(weights, config)
    with torch.random.fork_rng(devices=[]):
        rebuilt = kinds[0](config) if kinds else nn.ModuleDict({"encoder": Encoder(config)})
    needed = rebuilt.state_dict()
    for name in sorted(needed.keys() | {name for name in weights if name.startswith("encoder.")}):
        if name not in needed or name not in weights or needed[name].shape != weights[name].shape:
            return f"the two differ in the weight {name}"
    rebuilt.load_state_dict(weights, strict=False)
    use_attention(rebuilt.to(job.device).eval(), job.attention)

    gaps = {}

    def compare(module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any], out: Tensor) -> None:
        twin: Any = rebuilt.encoder if module is trained.encoder else rebuilt
        rows = [*inputs, *named.values()][: 4 if isinstance(twin, Generator) else 3]  # all that its export is given
        gaps[type(twin).__name__] = difference(twin(*rows), out)

    watched = [trained.encoder, trained] if kinds else [trained.encoder]
    hooks = [module.register_forward_hook(compare, with_kwargs=True) for module in watched]
    with evaluating(model):
        if rehearse:
            rehearse(model)
        else:
            trained.encoder(*some_rows(config, 32, job.device))
    for hook in hooks:
        hook.remove()
    if "Encoder" not in gaps:
        return "training does not call its encoder"
    return next((f"the {name}'s output differs by {off:.2%}" for name, off in gaps.items() if off > _ROUNDING), None)


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

_STUB = ".finished.pt"  # the last checkpoint without its tensors, in a run that has kept only its model
PARTS = ("discriminator", "generator")  # the networks of a model that has two
_FAULT = (
    "the {part} that the trainer built is not the one that model.py builds from its weights ({fault}). Make that "
    "edit in model.py's own classes, where every script sees it, and train again"
)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.partition("-")[2])


@users_files()
def list_checkpoints(folder: Path) -> list[Path]:
    """In the order of their steps."""
    return sorted((file for file in folder.glob("*") if re.fullmatch(r"checkpoint-\d+\.pt", file.name)), key=step_of)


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
def newest_state(folder: Path) -> dict[str, Any]:
    """What the newest sound checkpoint holds and its `file`, or nothing. Its tensors are read only if they are used."""
    files = list_checkpoints(folder)
    if file := next(filter(_is_sound, reversed(files)), None):
        return read_checkpoint(file, verify=False) | {"file": str(file), "damaged": files[files.index(file) + 1 :]}
    if files:  # which may as well be the file system's fault, so starting afresh is for the user to decide
        raise UserError(f"no checkpoint in {folder} can be read; restore one, or move them away to start from step 0")
    return read_checkpoint(folder / _STUB) | {"file": str(folder / "model")} if (folder / _STUB).exists() else {}


@users_files()
def read_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    if verify and not _is_sound(path):
        raise UserError(f"{path} is damaged or not a checkpoint; give its run's folder to use the newest sound one")
    state = _load_tensors(path)
    if not {"step", "model", "configs", "tokenizer", "settings", "info"} <= state.keys():
        raise UserError(f"{path} is not a nanoELECTRA checkpoint; give a run, one of its checkpoints or a model folder")
    check_format(state, path)
    return state


def checkpoint_contents(
    configs: dict[str, Any], tokenizer: Tokenizer, info: dict[str, Any], untouched: dict[str, Tensor] | None = None
) -> dict[str, Any]:
    """What a checkpoint needs besides the state of training: each network's config, and what goes into its export."""
    configs = {part: asdict(config) for part, config in configs.items()}
    return {"configs": configs, "tokenizer": tokenizer.to_str(), "info": info, "untouched": untouched or {}}


def _weights_of(part: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """One network's share of a checkpoint's weights."""
    prefix = f"{part}." if part in PARTS else ""
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def configs_in(checkpoint: dict[str, Any], source: object) -> dict[str, Config]:
    """The shapes of a checkpoint's networks, once it is clear that this code computes what they did."""
    if any("model_type" in values for values in checkpoint["configs"].values()):  # a script's own network says so
        script = checkpoint["settings"]["script"]
        raise UserError(f"{source} holds a network of {script}.py, not an ELECTRA; give a model folder instead")
    for part, recorded in checkpoint.get("probes", {}).items():
        _require_same_network(recorded, checkpoint["configs"][part], _weights_of(part, checkpoint["model"]), source)
    return {part: _config_from(values, source) for part, values in checkpoint["configs"].items()}


def _read_network(path: Path, part: str | None) -> SavedModel:
    state = newest_state(path) if path.is_dir() else read_checkpoint(path)
    if not state:
        raise UserError(f"{path} holds no config.json and no checkpoint; give a model folder or a run")
    file = Path(state.get("file", path))
    for damaged in state.get("damaged", ()):
        say(f"warning: {damaged} is damaged, so it is passed over")
    part = part or next(iter(state["configs"]))
    if part not in state["configs"]:
        raise UserError(f"{file} holds no {part}; it has: {', '.join(state['configs'])}")
    if fault := state.get("export_faults", {}).get(part):
        raise UserError(f"{file} can't be exported or fine-tuned: {_FAULT.format(part=part, fault=fault)}")
    if file != path and state.get("health", {}).get("collapsed"):
        step = state["health"]["healthy_step"]
        healthy = path / f"checkpoint-{step:07d}.pt" if step else "which is the model that it began from"
        raise UserError(
            f"the newest checkpoint of {path} has collapsed or overfitted, by its held-out rows. Give the last healthy "
            f"one, {healthy}, or to take the newest all the same, {file}"
        )
    config, tokenizer = configs_in(state, file)[part], parse_tokenizer(state["tokenizer"], file)
    scores = [line for line in read_log(file.parent) if (line["step"], line["split"]) == (state["step"], "valid")]
    info = state["info"] | ({"scores": scores[-1]} if scores else {})
    pair = str(file) if len(state["configs"]) == 2 else None
    untouched = state.get("untouched", {}) if part == next(iter(state["configs"])) else {}
    return SavedModel(config, _weights_of(part, state["model"]), tokenizer, info, str(file), untouched, pair=pair)


def read_log(folder: Path) -> list[dict[str, Any]]:
    log, records = folder / "metrics.jsonl", []
    for line in log.read_text(errors="replace").splitlines() if log.exists() else []:
        with contextlib.suppress(ValueError, TypeError):  # a line that a crash cut short
            if "step" in (record := json.loads(line)) and "split" in record:
                records.append(record)
    return records


# ---- The run: resuming, logging, saving and stopping -----------------------------------------------------------------

_START_FLAGS = ("backbone_path", "param_checkpoint", "init", "init_discriminator", "init_generator")
_PACE_FLAGS = ("max_saved_ckpt", "keep_interval", "save_interval", "log_interval", "eval_interval")  # kept on resuming
_HEADINGS = {"tokens_per_s": "tokens/s", "gen_accuracy": "accuracy", "disc_constant_loss": "constant"}
OUTPUTS = re.compile(
    r"((test_)?(nbest_)?predictions(_mismatched)?\.jsonl?|(all_)?results\.json|submission(_mismatched)?\.tsv)"
    r"|settings\.json|metrics\.jsonl|model|best|seed-\d+"
)


def shuffled_batches(rows: Sequence[Any], size: int, seed: int, first_step: int) -> Iterator[list[Any]]:
    """The global batches from a step on, out of the endless stream of shuffled epochs."""
    epoch, skip = divmod(first_step * size, len(rows))
    orders = (np.random.default_rng([seed, e]).permutation(len(rows)) for e in itertools.count(epoch))
    stream = itertools.islice(itertools.chain.from_iterable(orders), skip, None)
    while True:
        yield [rows[i] for i in itertools.islice(stream, size)]


def notes_of(folder: Path) -> dict[str, Any]:
    """A run's settings.json, unless that is someone else's file."""
    with contextlib.suppress(UserError):
        notes = read_json(folder / "settings.json")
        return notes if {"command", "versions", "settings"} <= notes.keys() else {}
    return {}


def as_begun(args: Any, state: dict[str, Any], script: str) -> Any:
    """Under a checkpoint, what neither its command nor this one states is as it was, whatever the default is now."""
    if not state:
        return args
    saved = state["settings"]
    if saved["script"] != script:
        raise UserError(f"{args.output_dir} holds a run of {saved['script']}.py; choose another --output_dir")
    if unknown := sorted(saved.keys() - vars(args).keys() - {"script", "data"}):
        raise UserError(
            f"{args.output_dir} holds a run with {unknown[0]} = {saved[unknown[0]]}, which this script doesn't have; "
            "use the code that started it, or choose another --output_dir"
        )
    stated = {*args.given, *state.get("given", ()), "global_batch_size"}
    if args.do_eval and not args.do_train:  # it is scored as it was trained, on any data
        stated = {"data_weights"}
    saved = {"recipe": "paper"} | saved  # the first release had no other
    names = recipe_of(args).keys() & saved.keys() - stated
    return replace(args, **with_tuples({name: saved[name] for name in names}))


def start_names(args: Any) -> list[str]:
    return [os.path.normpath(x) for name in _START_FLAGS if (x := getattr(args, name, None))]


def start_of(args: Any, state: dict[str, Any], load: Callable[[], Sequence[SavedModel]]) -> dict[str, Any]:
    """The names, files and fingerprint of the models that a run starts from. `load` gives those that `args` names.

    A run under way needs only its checkpoint, so they are read again only if it is finished or the names differ.
    """
    names = start_names(args)
    if state and "start" not in state:  # an earlier release knew them by their names alone
        before = [x for name in _START_FLAGS if (x := state["settings"].get(name))]
        moved = len(names) == len(before) and not any(map(os.path.exists, before))
        return {"names": names, "fingerprint": None if names == before or moved else "another"}
    may_be_stale = (args.output_dir / "FINISHED").exists() and any(map(os.path.exists, names))
    if state and names == state["start"].get("names", []) and not (may_be_stale and state["start"]["fingerprint"]):
        return state["start"]
    models = load()
    content = fingerprint(saved.fingerprint().encode() for saved in models) if models else None
    return {"names": names, "sources": [saved.source for saved in models], "fingerprint": content}


class Run:
    """A training run's folder. Every rank calls the methods, and rank 0 does the writing.

        run = Run.open(job, "my_task", data=fingerprint(...), global_batch=32)
        for step in run.steps(job, model, optimizer, last, contents):
            ...  # one update
            run.record(metrics, lr, norm, tokens)
        run.export()
        run.finish()

    pretrain_electra.py spells out what `steps` does, with `begin`, `save` and `stop`.
    """

    def __init__(self, job: Job, settings: dict[str, Any], start: dict[str, Any]) -> None:
        self.folder, self.settings = job.args.output_dir, settings
        self._job, self._args, self._start = job, job.args, start
        self._columns: list[str] = []
        if job.rank == 0:
            self._lock = lock_folder(self.folder)
        wait_for_ranks()
        self.state = newest_state(self.folder)  # until `begin`
        if len(set(job.gather(self.state.get("step")))) > 1:
            raise UserError(f"the ranks see different checkpoints in {self.folder}; put it on storage that they share")
        self.saved_step: int = self.state.get("step", 0)
        mark = self.folder / "FINISHED"
        finished_at = job.gather(mark.read_text().strip() if mark.exists() else None)[0]
        if finished_at and not self.state:
            raise UserError(f"{self.folder} holds a finished run without its checkpoints; choose another --output_dir")
        self.finished = finished_at == str(self.saved_step)

    @classmethod
    @users_files()
    def open(
        cls,
        job: Job,
        script: str,
        data: str,  # a fingerprint
        global_batch: int,  # the default
        cpu_bfloat16: bool = False,
        start: dict[str, Any] | None = None,  # from start_of
    ) -> "Run":
        """The run in --output_dir, new or to resume. It takes the folder's lock."""
        args, folder = job.args, job.args.output_dir
        settings = {"script": script, "data": data} | recipe_of(args)
        settings["global_batch_size"] = job.global_batch(global_batch)
        if not list_checkpoints(folder) and not (folder / _STUB).exists():
            require_free(folder)
        wait_for_ranks()  # all have looked at the folder before one writes to it
        run = cls(job, settings, start or {})
        if run.state:
            run._take_over()
            paces = notes_of(folder).get("settings", {})
            kept = {name: paces[name] for name in _PACE_FLAGS if name in paces and name not in args.given}
            run._args = job.args = replace(args, **{name: x for name, x in kept.items() if hasattr(args, name)})
        job.choose_dtype(run.state, cpu_bfloat16)
        return run

    def _take_over(self) -> None:
        """Go on under the checkpoint's settings, once it is clear that this command and this code mean the same run."""
        saved, now = self.state["settings"], self.settings
        defaults = plain_values({f.name: f.default for f in fields(self._args)})  # of flags newer than the run
        then = defaults | saved
        if not self._args.global_batch_size:  # the saved one wins over one that follows from the number of processes
            now["global_batch_size"] = saved["global_batch_size"]
        length = then["num_train_steps"] or math.inf
        longer = "num_train_steps" in self._args.given and now["num_train_steps"] > length
        grows = longer and then.get("lr_schedule") == "wsd"
        names = [name for name in now if name not in ("data", "num_train_steps" * grows) and then[name] != now[name]]
        differences = [f"{name} = {then[name]}, and this command has {now[name]}" for name in names]
        if saved["data"] != now["data"]:
            differences.append(f"data = {saved['data']}, and this command has other training data")
        began = self.state.get("start", {})
        if began.get("fingerprint") != self._start.get("fingerprint"):
            sources = " and ".join(dict.fromkeys(began.get("sources", []))) or "see its command"
            differences.append(f"other starting weights ({sources})")
        if differences:
            shown = "; and ".join(differences[:1] if saved["script"] != now["script"] else differences)
            command = self.state.get("command") or notes_of(self.folder).get("command")
            remedy = f"repeat its command: {command}" if command else "repeat the command that started it"
            remedy = "give it the inputs that it began with" if command == shlex.join(sys.argv) else remedy
            if longer and then.get("lr_schedule") == "linear":
                remedy += f". To go further, give a new run --init {self.folder}; one with --lr_schedule wsd can grow"
            raise UserError(f"{self.folder} holds a run with {shown}. Choose another --output_dir, or {remedy}")
        if self.state.get("probes"):
            configs_in(self.state, self.folder)
        self.settings, self._start = now | saved, began or self._start
        if grows:
            self.settings["num_train_steps"], self.finished = now["num_train_steps"], False
            self._leave_the_decay(then["num_train_steps"])

    def _leave_the_decay(self, length: int) -> None:
        """Go back to where the decay of the shorter run began. What came after moves to a folder of its own."""
        files = list_checkpoints(self.folder)
        later = [file for file in files if step_of(file) > stable_steps(length)]
        if not any(map(_is_sound, reversed(files[: len(files) - len(later)]))):
            raise UserError(f"{self.folder} has no checkpoint from before its decay; restore one, or go on with --init")
        wait_for_ranks()
        if later and self._job.rank == 0:
            (shorter := self.folder / f"length-{length}").mkdir(exist_ok=True)
            write_text(shorter / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in read_log(self.folder)))
            (self.folder / "FINISHED").unlink(missing_ok=True)
            for path in [*self.folder.glob("model"), *later]:  # the newest last, so that a kill changes nothing
                path.rename(shorter / path.name)
            say(f"what the shorter run did after step {stable_steps(length)} is now in {shorter}")
        wait_for_ranks()
        self.state = newest_state(self.folder) | {"command": shlex.join(sys.argv), "given": list(self._args.given)}
        self.saved_step = self.state["step"]

    def _is_kept(self, step: int) -> bool:
        """A milestone, or the step from which a longer run would go on."""
        starts_decay = self.settings.get("lr_schedule") == "wsd" and step == stable_steps(self._last)
        return starts_decay or step % (self._args.keep_interval or math.inf) == 0

    def is_due(self, step: int) -> bool:
        """Whether this step gets a checkpoint."""
        return step % self._args.save_interval == 0 or step == self._last or self._is_kept(step)

    def require_same_weights(self, model: nn.Module) -> None:
        if differing := self.state["model"].keys() ^ model.state_dict().keys():
            raise UserError(
                f"of the run in {self.folder} and this code, only one has the weight {min(differing)}; "
                "go on with the code that started it, or choose another --output_dir"
            )

    @users_files()
    def begin(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        last: int,
        contents: dict[str, Any],  # from checkpoint_contents
        columns: Sequence[str] = ("loss", "lr", "grad_norm"),  # up to six metrics for the screen
        chance: float = 10.0,  # about the loss of a model that knows nothing
        rehearse: Callable[[nn.Module], Tensor] | None = None,  # runs the model as training does, on any batch
    ) -> None:
        """Start the log and the clock, once any checkpoint is loaded. Lines that will be written again are dropped."""
        self._model, self._optimizer, self._last, self._rehearse = model, optimizer, last, rehearse
        device = {"device": self._job.device.type, "dtype": str(self._job.dtype).removeprefix("torch.")}
        first = {"command": shlex.join(sys.argv), "given": list(self._args.given)}
        first = {name: self.state.get(name, x) for name, x in first.items()}  # as the run began
        self._contents: dict[str, Any] = contents | device | first | {"start": self._start}
        self._columns, self._lines = [*columns[:6], "tokens_per_s"], 0
        self._step, self._tokens = self.saved_step, self.state.get("tokens", 0)
        self._began = time.monotonic() - self.state.get("elapsed", 0.0)
        self._first = self._latest = (self._step, self._tokens, time.monotonic())  # now, and at the last line
        self._health, self._kept = self.state.get("health", {}), self.state.get("kept", [])
        self._sums: Any = 0
        self._flops: Any = 0
        lines = [x for x in read_log(self.folder) if x["step"] + (x["split"] == "valid") <= self.saved_step]
        first_losses = [line.get("loss") or 0 for line in lines if (line["step"], line["split"]) == (1, "train")]
        self._chance, self._recent = self._job.gather(max([chance, *first_losses]))[0], list[float]()
        self._bar = tqdm(total=last, initial=self._step, unit="step", disable=True if self._job.rank else None)
        if self.state:
            say(f"resuming from step {self.saved_step}")
        self.state = {}
        if self._job.rank > 0:
            return
        self._write_notes()
        (self.folder / "FINISHED").unlink(missing_ok=True)
        for file in list_checkpoints(self.folder):
            if step_of(file) > self.saved_step:
                say(f"warning: {file} is damaged, and set aside as {file.rename(f'{file}.{time.time_ns()}.damaged')}")
        for partial in self.folder.glob(".*.partial"):
            partial.unlink()
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
        if self._args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.folder / "tensorboard", purge_step=self.saved_step + 1)
        for part, fault in self._checks()["export_faults"].items():
            say(f"warning: this run will train, but not export: {_FAULT.format(part=part, fault=fault)}")

    def _write_notes(self) -> None:
        commit, describe = None, ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with contextlib.suppress(OSError):
            commit = subprocess.run(describe, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
        versions = {library.__name__: library.__version__ for library in (torch, np, tokenizers)}
        notes = {
            "command": shlex.join(sys.argv),
            "job": self._job.describe(),
            "versions": versions | {"python": sys.version.split()[0]},
            "git_commit": commit or None,
            "start": self._start,
            "settings": vars(self._args) | {"global_batch_size": self.settings["global_batch_size"]},
        }
        write_json(self.folder / "settings.json", plain_values(notes))

    def _checks(self) -> dict[str, dict[str, Any]]:
        """For each network, its probe and any fault. No other script can see an edit to the trainer."""
        checks: dict[str, dict[str, Any]] = {"probes": {}, "export_faults": {}}
        for part, values in self._contents["configs"].items():
            if "model_type" not in values:  # which marks a script's own network
                config = _config_from(values, part)
                checks["probes"][part] = probe(config, _weights_of(part, self._model.state_dict()))
                if fault := _export_fault(self._model, part, config, self._job, self._rehearse):
                    checks["export_faults"][part] = fault
        return checks

    def steps(
        self,
        job: Job,
        model: nn.Module,
        optimizer: Optimizer,
        last: int,
        contents: dict[str, Any],
        columns: Sequence[str] = ("loss", "lr", "grad_norm"),
        carried: Callable[[], dict[str, Any]] = dict,
        chance: float = 10.0,
        held_out: Callable[[], dict[str, float]] = dict,
    ) -> Iterator[int]:
        """The steps that are left, counted from 0, each with its dropout seeded. Between them it saves, and may stop.

        Every rank calls `carried` at a save, for any further state of the loop. Read that back from `run.state` first.
        """
        if self.state:
            self.require_same_weights(model)
            model.load_state_dict(self.state["model"])
            optimizer.load_state_dict(self.state)
        self.begin(model, optimizer, last, contents, columns, chance)
        with job.catching_signals():
            for step in range(self.saved_step, last + 1):
                if self._step != step:
                    raise RuntimeError("each step of the loop must end with run.record(...)")
                stop = job.should_stop()
                if step > self.saved_step and (stop or self.is_due(step)):
                    self.save({"model": model.state_dict()} | optimizer.state_dict() | carried(), held_out())
                if stop:
                    self.stop()
                if step < last:
                    job.seed_dropout(step)
                    yield step

    def record(
        self, metrics: dict[str, Tensor], lr: float, norm: Tensor, tokens: Tensor | int, flops: Tensor | float = 0
    ) -> dict[str, float] | None:
        """End a step, with this rank's `mean_over` pairs and all ranks' tokens and FLOPs. Returns the line, if logged.

        Only then does it wait for the device.
        """
        pairs = torch.stack(list(metrics.values())).double()
        self._sums = self._sums + pairs.where(norm.isfinite(), 0)  # a skipped step counts for nothing
        self._tokens = self._tokens + tokens
        self._flops = self._flops + flops
        self._step += 1
        self._bar.update()
        if self._step % self._args.log_interval and self._step not in (1, self._last):
            return None
        wait_for_ranks()  # which times out, where a replay that waits for a lost rank would not
        line = self._job.means(dict(zip(metrics, self._sums, strict=True))) | {"lr": lr, "grad_norm": float(norm)}
        (step, seen, then), now = self._latest, time.monotonic()
        self._latest = (self._step, int(self._tokens), now)
        line["tokens_per_s"] = (int(self._tokens) - seen) / (now - then)
        line |= self._job.speed(float(self._flops), now - then) if self._flops else {}
        line |= {"tokens": int(self._tokens), "elapsed": round(now - self._began, 3)}
        self._sums, self._flops = 0, 0
        left = (now - self._first[2]) / (self._step - self._first[0]) * (self._last - self._step)
        self._check_gradients()
        self.log(self._step, "train", line, f"  left {tqdm.format_interval(left)}")

        # One batch's loss may be anything, so the run is judged by the mean of its last 20 steps.
        loss = line.get("loss", math.nan)
        self._chance = max(self._chance, loss) if self._step == 1 else self._chance
        if not math.isnan(loss):  # as it is where every step was skipped
            self._recent = (self._recent + [loss] * min(20, self._step - step))[-20:]
        if len(self._recent) == 20 or (self._recent and self._step == self._last):
            self._check_loss(sum(self._recent) / len(self._recent))
        if self._step == self._last and not math.isfinite(own := self._job.means(metrics).get("loss", 0)):
            self._check_loss(own)
        return line

    def _check_loss(self, loss: float) -> None:
        if not loss <= 3 * self._chance:
            raise UserError(
                f"the run has diverged: at step {self._step} its loss is {loss:.4g}, where an untrained model has "
                f"about {self._chance:.3g}. Start a new run with a lower --lr, or a longer warm-up"
            )

    def _check_gradients(self) -> None:
        """Stop a run whose gradients stay non-finite. This waits for the device."""
        step = self._step
        if (bad := int(self._optimizer.bad_steps)) >= min(20, self._last):
            raise UserError(
                f"the gradient was not finite on any step from step {step - bad + 1} to {step}. Those "
                "steps changed nothing; try --dtype float32, or a new run with a lower --lr"
            )
        if skipped := int(self._optimizer.skipped):
            say(f"warning: skipped {skipped} of the steps up to {step}, whose gradient was not finite")
            self._optimizer.skipped.zero_()

    def _require_own_folder(self) -> None:
        lock = self.folder / ".lock"
        if not lock.exists() or not os.path.samestat(lock.stat(), os.fstat(self._lock.fileno())):
            raise UserError(f"{self.folder} was deleted or replaced while this job ran, so it stops; run it again")

    @users_files()
    def log(self, step: int, split: str, metrics: dict[str, float], remark: str = "") -> None:
        if self._job.rank > 0:
            return
        self._require_own_folder()
        record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with open(self.folder / "metrics.jsonl", "a") as file:
            file.write(json.dumps({"step": step, "split": split, **record}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        if self._args.tensorboard:
            for name, value in metrics.items():
                self._board.add_scalar(printable(f"{split}/{name}"), value, step)
            self._board.flush()
        if not metrics.keys() & self._columns:
            pairs = "  ".join(f"{name}={x:.5g}" for name, x in metrics.items())
            lines = textwrap.fill(f"step {step} {split}  {pairs}{remark}", 100, subsequent_indent="  ")
            return say(lines.replace("=", " "))  # no line breaks between a name and its value
        if self._lines % 25 == 0:
            say("    step split" + "".join(f"{_HEADINGS.get(name, name)[:9]:>10}" for name in self._columns))
        cells = "".join(f"{_cell(metrics[name]) if name in metrics else '':>10}" for name in self._columns)
        say(f"{step:8} {split:5}{cells}{remark}".rstrip())
        self._lines += 1

    def judge(self, held_out: dict[str, float]) -> None:
        """Hold this step against the best so far."""
        self._health = _health(self._health, self._step, **held_out)

    @users_files()
    def save(self, state: dict[str, Any], held_out: dict[str, float] | None = None) -> None:
        """Write a checkpoint of this step, and only then prune. All ranks must call it.

        `state` has the state dicts. `held_out` has a quick `loss` on fixed rows, and a discriminator's `auc`.
        """
        self._check_gradients()
        if not torch.stack([p.isfinite().all() for p in self._model.parameters()]).all():
            raise UserError(f"the weights are not finite at step {self._step}, so they are not saved; lower --lr")
        if held_out:
            self._check_loss(held_out["loss"])
            self.judge(held_out)
        if self._job.rank == 0:
            self._require_own_folder()
            state["kept"] = self._kept = self._kept + [self._step] * self._is_kept(self._step)  # whatever flags follow
            state |= self._contents | self._checks() | {"model": dict(state["model"]), "info": self._info()}
            state |= {"format_version": FORMAT_VERSION, "step": self._step, "settings": self.settings}
            state |= {"health": self._health, "tokens": int(self._tokens), "elapsed": time.monotonic() - self._began}
            with atomic_write(self.folder / f"checkpoint-{self._step:07d}.pt") as file:
                torch.save(state, file)
            for old in list_checkpoints(self.folder)[: -self._args.max_saved_ckpt]:
                if step_of(old) not in [*self._kept, self._health.get("healthy_step")]:
                    old.unlink()
        wait_for_ranks()  # a rank that left early could get the writer killed
        self.saved_step = self._step

    def stop(self) -> NoReturn:
        """End the script, once this step is saved."""
        self._bar.close()
        say(f"stopped at step {self._step} of {self._last}; run the same command to go on")
        raise Stopped

    def _info(self) -> dict[str, Any]:
        return self._contents["info"] | {"settings": self.settings, "steps": self._step, "tokens": int(self._tokens)}

    def export(self, name: str = "model", weights: dict[str, Tensor] | None = None, **info: Any) -> None:
        """Write a model of one network to a folder in the run's: as it now stands, or with these `weights`."""
        if self._job.rank == 0:
            self._require_own_folder()
            [(part, values)] = self._contents["configs"].items()
            if fault := self._checks()["export_faults"].get(part):
                raise UserError(f"{self.folder} is saved, but not exported: {_FAULT.format(part=part, fault=fault)}")
            tokenizer = parse_tokenizer(self._contents["tokenizer"], self.folder)
            weights = weights or _weights_of(part, self._model.state_dict())
            saved = SavedModel(_config_from(values, part), weights, tokenizer, self._info() | info)
            save_model(self.folder / name, replace(saved, others=self._contents["untouched"]))
        wait_for_ranks()  # they may read it next

    def finish(self, keep_checkpoints: bool = True) -> None:
        """Mark the run as done. Call it last, when all else is written."""
        self._bar.close()
        if self._job.rank > 0:
            return
        self._require_own_folder()
        if not keep_checkpoints:
            stub: dict[str, Any] = newest_state(self.folder)
            stub |= {"model": {}, "optimizer": {}, "probes": {}, "untouched": {}}
            with atomic_write(self.folder / _STUB) as file:
                torch.save(stub, file)
        write_text(self.folder / "FINISHED", f"{self.saved_step}\n")
        for checkpoint in [] if keep_checkpoints else list_checkpoints(self.folder):
            checkpoint.unlink()


def require_free(folder: Path, shadows: bool = True) -> None:
    """New work takes no folder in which it would replace or shadow anything. A run that never saved may be replaced."""
    if shadows and (folder / "config.json").exists():
        raise UserError(f"{folder} is a model folder, which a run in it would shadow; choose another --output_dir")
    ours = ("settings.json", "metrics.jsonl") if notes_of(folder) else ()
    for path in sorted(folder.glob("*")):
        if OUTPUTS.fullmatch(path.name) and path.name not in ours:
            what = "holds a model from another run" if (path / "config.json").exists() else "is from other work"
            raise UserError(f"{path} {what}; move it away, or choose another --output_dir")


def _health(before: dict[str, Any], step: int, loss: float, auc: float = 0.5) -> dict[str, Any]:
    """Which checkpoint was the last as good as any, and whether this one is far worse. `before` is the last verdict.

    An AUC also falls while the generator is learning fast, and that is healthy.
    """
    best = min(loss, before.get("best_loss", loss))
    blind = before.get("healthy_auc", 0.5) > 0.8 and auc < 0.55 and loss > before["healthy_loss"] - 0.3
    if loss <= best + 0.1 and not blind:
        before = {"healthy_step": step, "healthy_loss": loss, "healthy_auc": auc}
    return before | {"best_loss": best, "collapsed": blind or loss > best + 0.5}


def _cell(x: float) -> str:
    return f"{x:.4f}" if 0.01 <= abs(x) < 1000 else f"{x:.0f}" if 1000 <= abs(x) < 1e9 else f"{x:.2e}"
