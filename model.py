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

The rest is what the scripts share. Look a section up when you need it.

    Commands    Messages and errors; Settings and flags
    Devices     The job; Choosing kernels; Counting FLOPs
    Files       Files; A model's files, in a folder or on the hub
    Text        Rows; Tokenizers
    Models      The families of models; Reading a model; Writing a model; The probe
    Runs        Checkpoints; The log; Resuming; The run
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
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import IO, Any, Literal, NamedTuple, NoReturn, TypedDict, Union, get_args, get_origin, get_type_hints

import numpy as np
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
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
            lacks_the_table = name == "type_vocab_size" and self.architecture in ("distilbert", "modernbert")
            if value != 0 or not lacks_the_table:
                _check_field(name, value)
        weights = self.layer_weights + (self.vocab_size + self.max_position_embeddings) * self.embedding_size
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
        return self.type_vocab_size > 1

    @property
    def layer_weights(self) -> int:
        """About how many weights its layers have. This serves only to refuse a shape before it is built."""
        return self.num_hidden_layers * self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)

    def generator(self, units_scale: float, layers_scale: float = 1.0) -> "Config":
        """Return the shape of the generator that the paper pairs with this discriminator."""
        hidden = max(1, round(self.hidden_size * units_scale))
        return replace(
            self,
            num_hidden_layers=max(1, round(self.num_hidden_layers * layers_scale)),
            hidden_size=hidden,
            num_attention_heads=max(1, hidden // 64),
            intermediate_size=_gated_units(4 * hidden) if self.modern else 4 * hidden,
        )


def _check_field(name: str, value: Any) -> None:
    """Refuse a size past its limit, and a share that isn't one."""
    if name in LIMITS and not (isinstance(value, int) and 0 < value <= LIMITS[name]):
        raise UserError(f"{name} is {value!r}; make it a whole number from 1 to {LIMITS[name]:,}")
    is_own_dropout = name.endswith("_dropout") and value is not None
    is_share = is_own_dropout or name.endswith(("dropout_prob", "_eps"))
    if is_share and not (isinstance(value, int | float) and 0 <= value < 1):
        raise UserError(f"{name} is {value!r}; make it at least 0 and below 1")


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
        least_theta = min(self.global_rope_theta, self.local_rope_theta)
        if self.classifier_pooling not in ("cls", "mean") or not least_theta > 0:
            raise UserError("a ModernBERT needs a classifier_pooling of cls or mean, and each rope_theta above 0")
        if self.hidden_size // self.num_attention_heads % 2 or self.local_attention < 2:
            raise UserError("a ModernBERT needs heads of an even size, and a local_attention of 2 or more; change that")

    @classmethod
    def like(cls, config: Config) -> "ModernConfig":
        """Return a ModernBERT with about as many weights in each layer, and embeddings as wide as the layers."""
        return cls(
            num_hidden_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            num_attention_heads=config.num_attention_heads,
            intermediate_size=_gated_units(config.intermediate_size),
            embedding_size=config.hidden_size,
            classifier_pooling="mean",
        )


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
    rows = _odd_words(*x.shape[:-1], 1)
    columns = _odd_words(x.shape[-1])
    least = round(p * 2**32) - 2**31  # a share p of all words lies below this one
    keep = (rows * columns).ge_(least)
    return x * keep.to(x.dtype).div_(1 - p)


def _odd_words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) | 1


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    """The one statement of attention. Each of q, k and v is [batch, heads, length, head size]."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT  # [batch, heads, queries, keys]
    return dropout(scores.add_(bias).softmax(-1), p) @ v


def attention(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """Self-attention with dropout p, from qkv [batch, length, 3 * hidden] to [batch, length, hidden]."""
    q, k, v = (x.contiguous() for x in split_heads(qkv, heads))  # the products' own copies would be slower
    return _join_heads(_attend(q, k, v, _within(window, bias), p))


def _within(window: int, bias: Tensor) -> Tensor:
    """Return the bias that also hides the keys which are further than `window` from the query. 0 hides none."""
    if not 0 < window < bias.shape[-1] - 1:
        return bias
    places = torch.arange(bias.shape[-1], device=bias.device)
    distances = (places[:, None] - places).abs()
    return bias.where(distances <= window, -10000.0)


def split_heads(qkv: Tensor, heads: int) -> list[Tensor]:
    """Return views of the queries, the keys and the values, each [batch, heads, length, head size]."""
    parts = qkv.unflatten(-1, (3, heads, -1)).unbind(2)  # first, so that their gradients join in one copy
    return [x.transpose(1, 2) for x in parts]


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # [batch, length, hidden]


def padding_bias(real: Tensor) -> Tensor:
    """Return what to add to the scores, [batch, 1, 1, keys]. It is finite, so a row of padding alone stays finite."""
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
        starts = starts | ~candidates | ~candidates.roll(1, 1)  # no word reaches across a special token
        places = torch.arange(length, device=ids.device)
        first = (places * starts).cummax(1).values  # where each token's word starts
        noise = noise.gather(2, first[:, None].expand_as(noise))
        candidates = _choose_words(noise[:, 0], first, starts, candidates, count)
        count = candidates.sum(1, keepdim=True)
    order = noise[:, 0].masked_fill(~candidates, math.inf)  # the candidates come first, in a random order
    positions = order.argsort(dim=1, stable=True)[:, :slots]
    used = torch.arange(slots, device=ids.device) < count
    hidden = used & (noise[:, 1].gather(1, positions) < replace_prob)
    shown = ids.gather(1, positions).masked_fill(hidden, special.mask)
    return ids.scatter(1, positions, shown), positions, used


def _slots(length: int, mask_prob: float) -> int:
    """Return the most positions that a row may have chosen, as the paper's code counts them."""
    return min(length, max(1, int((mask_prob + 0.005) * length)))


def _choose_words(noise: Tensor, first: Tensor, starts: Tensor, candidates: Tensor, count: Tensor) -> Tensor:
    """Take words in the order of their noise while they fit into `count` tokens, and pass over those that don't."""
    sizes_at_starts = torch.zeros_like(first).scatter_add(1, first, candidates.long())
    sizes = sizes_at_starts.gather(1, first)  # of each token's word
    order = noise.argsort(dim=1, stable=True)  # a word's tokens share its noise, so they stay together
    sizes, starts, candidates = (x.gather(1, order) for x in (sizes, starts, candidates))
    chosen = torch.zeros_like(candidates)
    for _ in range(4):  # a fixed number of rounds, each of which fills the room that a too-long word left
        room = count - chosen.sum(1, keepdim=True)
        fits = candidates & ~chosen & (sizes <= room)
        needed = (sizes * (fits & starts)).cumsum(1)  # for all the words that fit, up to this one
        chosen = chosen | (fits & (needed <= room))
    return chosen.scatter(1, order, chosen)


def loss_and_sample(
    logits: Tensor, targets: Tensor, uniforms: Tensor, temperature: float = 1.0, disallow_correct: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each slot's loss, its sample and whether its target is best, from logits [batch, slots, padded vocab]."""
    losses, probs, correct = _CrossEntropy.apply(logits.float(), targets[..., None])
    if disallow_correct or temperature != 1:
        scores = logits.detach().float() / temperature
        if disallow_correct:
            scores = scores.scatter(-1, targets[..., None], -math.inf)
        probs = scores.softmax(-1)

    # Inverse CDF in two levels, block then token, which spares a running sum over the whole vocabulary.
    blocks = probs.unflatten(-1, (-1, VOCAB_BLOCK))
    masses = blocks.sum(-1)
    point = uniforms[..., None] * masses.sum(-1, keepdim=True)
    block, rest = _invert_cdf(masses, point)
    index = block[..., None].expand(-1, -1, 1, VOCAB_BLOCK)
    token, _ = _invert_cdf(blocks.gather(-2, index).squeeze(-2), rest)
    samples = block * VOCAB_BLOCK + token
    return losses, samples[..., 0], correct


class _CrossEntropy(torch.autograd.Function):
    """Gives the loss, the probabilities and whether the target is best. Autograd would take three exponentials."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probs = logits.softmax(-1)
        gap = logits.amax(-1) - logits.gather(-1, targets)[..., 0]
        ctx.save_for_backward(probs, targets)
        ctx.mark_non_differentiable(probs)
        ctx.set_materialize_grads(False)
        # This is -log of the target's probability. That may round to 0, so it is reached from the best token's.
        return gap - probs.amax(-1).log(), probs, gap == 0

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, *_: Any) -> tuple[Tensor, None]:
        probs, targets = ctx.saved_tensors
        d_losses = d_losses[..., None]
        return (probs * d_losses).scatter_add_(-1, targets, -d_losses), None


def _invert_cdf(masses: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry whose interval holds `point`, and how far into it that lies."""
    before = F.pad(masses.cumsum(-1), (1, -1))
    reached = (masses > 0) & (before <= point)  # so that rounding can't select an empty entry
    entries = torch.arange(masses.shape[-1], device=masses.device)
    index = (entries * reached).amax(-1, keepdim=True)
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
        make_segments = _table if config.has_segments else _Alike
        self.segment = make_segments(config.type_vocab_size, config.embedding_size)
        self.norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps)

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        x = self.word(ids) + self.segment(segments) + self.position.weight[: ids.shape[1]]
        return dropout(self.norm(x), self.dropout * self.training)


class AttentionLayer(nn.Module):
    """A layer that attends through `self.attend`. A job puts a faster form there, if that gives the same results."""

    qkv: nn.Linear

    def __init__(self) -> None:
        super().__init__()
        self.attend = attention


class Layer(AttentionLayer):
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
        attended = self.attend(self.qkv(x), bias, self.config.num_attention_heads, attention_p)
        out_p = 0.0 if self.config.architecture == "distilbert" else p  # DistilBERT differs only in that
        x = self.attention_norm(x + dropout(self.attention_out(attended), out_p))
        return self.output_norm(x + dropout(self.down(F.gelu(self.up(x))), p))


class Encoder(nn.Module):
    """Token ids, segment ids and a mask of real tokens, each [batch, length], to states [batch, length, hidden]."""

    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        super().__init__()
        self.config = config
        self.embeddings: Any = embeddings or (ModernEmbeddings(config) if config.modern else Embeddings(config))
        self.project: nn.Module = nn.Identity()
        if config.embedding_size != config.hidden_size:
            self.project = linear(config.embedding_size, config.hidden_size, nn.init.xavier_uniform_)
        self.layers = nn.ModuleList(self.new_layer(depth) for depth in range(config.num_hidden_layers))
        self.final_norm: nn.Module = nn.Identity()
        if config.modern:
            self.final_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps, bias=False)

    def new_layer(self, depth: int) -> nn.Module:
        return ModernLayer(self.config, depth) if self.config.modern else Layer(self.config)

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
        if not hasattr(self, "lm_dense"):
            return x
        x = F.gelu(self.lm_dense(x))
        return self.lm_norm(x.float())  # in bfloat16, a CPU would sum the norm's gradients too coarsely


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
        return self.score_words(self.transform(x))

    def score_words(self, vectors: Tensor) -> Tensor:
        """Return the logits for vectors as wide as the word table, which is tied to the embeddings."""
        padding = -len(self.lm_bias) % VOCAB_BLOCK
        table = F.pad(self.encoder.embeddings.word.weight, (0, 0, 0, padding))
        bias = F.pad(self.lm_bias, (0, padding), value=-math.inf)
        return F.linear(vectors, table, bias)


class Discriminator(Network):
    """A logit [batch, length] for "this token was replaced". In other architectures it is a tagger with one label."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rtd_dense = linear(config.hidden_size, config.hidden_size) if config.architecture == "electra" else None
        self.rtd_out = linear(config.hidden_size, 1, nn.init.xavier_uniform_)

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        return self.logits(self.encoder(ids, segments, real))

    def logits(self, x: Tensor) -> Tensor:
        x = F.gelu(self.rtd_dense(x)) if self.rtd_dense else self.transform(x)
        return self.rtd_out(x)[..., 0].float()


def mean_over(values: Tensor, where: Tensor | None = None) -> Tensor:
    """Return a metric as the values' sum and count. Unlike their mean, those add up over passes, steps and ranks."""
    if where is None:
        where = torch.ones_like(values, dtype=torch.bool)
    total = (values.detach().float() * where).sum()
    return torch.stack([total, where.sum().float()])


# ---- Networks: what other architectures do otherwise -----------------------------------------------------------------


class _Alike(nn.Module):
    """In place of the table of segments: RoBERTa uses one vector for all tokens, and DistilBERT has none."""

    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.weight: Any = nn.Parameter(torch.zeros(entries, width)) if entries else None

    def forward(self, segments: Tensor) -> Tensor | int:
        return 0 if self.weight is None else self.weight[0]


def _bare_linear(inputs: int, outputs: int, layers: int = 0) -> nn.Linear:
    """Make a linear map without a bias. One that adds to the states starts the smaller, the more `layers` there are."""
    layer = nn.Linear(inputs, outputs, bias=False)
    _truncated_normal(layer.weight).div_(math.sqrt(2 * layers or 1))
    return layer


class ModernEmbeddings(nn.Module):
    """Only words: ModernBERT has no segments, and its positions are in the layers."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dropout = config.embedding_dropout
        self.word = _table(config.vocab_size, config.embedding_size)
        self.norm = nn.LayerNorm(config.embedding_size, config.layer_norm_eps, bias=False)

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        return dropout(self.norm(self.word(ids)), self.dropout * self.training)


class ModernLayer(AttentionLayer):
    """Pre-LayerNorm, with rotary positions, gated units and no biases. Most layers see only a window of the row."""

    def __init__(self, config: Any, depth: int) -> None:
        super().__init__()
        self.config = config
        hidden = config.hidden_size
        eps = config.layer_norm_eps
        self.window = config.local_attention // 2 if depth % config.global_attn_every_n_layers else 0
        self.theta = config.local_rope_theta if self.window else config.global_rope_theta
        self.attention_norm: Any = nn.LayerNorm(hidden, eps, bias=False) if depth else nn.Identity()
        self.qkv = _bare_linear(hidden, 3 * hidden)
        self.attention_out = _bare_linear(hidden, hidden, config.num_hidden_layers)
        self.output_norm = nn.LayerNorm(hidden, eps, bias=False)
        self.up = _bare_linear(hidden, 2 * config.intermediate_size)
        self.down = _bare_linear(config.intermediate_size, hidden, config.num_hidden_layers)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        attention_p = self.config.attention_probs_dropout_prob * self.training
        p = self.config.hidden_dropout_prob * self.training
        qkv = self.qkv(self.attention_norm(x))
        attended = self.turn_and_attend(qkv, bias, self.config.num_attention_heads, attention_p)
        x = x + dropout(self.attention_out(attended), attention_p)
        units, gates = self.up(self.output_norm(x)).chunk(2, -1)
        return x + self.down(dropout(F.gelu(units) * gates, p))

    def turn_and_attend(self, qkv: Tensor, bias: Tensor, heads: int, p: float) -> Tensor:
        """Attend with rotary positions: each unit of a query or a key turns with its twin in the other half."""
        x = qkv.unflatten(-1, (3, heads, 2, -1))  # [batch, length, query or key or value, heads, halves, units]
        length, units = x.shape[1], x.shape[-1]
        rates = 1 / self.theta ** (torch.arange(units, device=x.device) / units)
        angles = torch.arange(length, device=x.device).view(-1, 1, 1, 1, 1) * rates
        angles = torch.cat([angles, angles, 0 * angles], 1)  # turning the values by 0 costs less than parting them
        sines = torch.cat([-angles, angles], -2).sin()
        x = (x.flip(-2) * sines).addcmul_(x, angles.cos())
        return self.attend(x.to(qkv.dtype).flatten(2), bias, heads, p, window=self.window)


# ---- The optimiser ---------------------------------------------------------------------------------------------------

_MUON_MOMENTUM = 0.95
_MUON_RMS = 0.2  # of an update before the rate: about Adam's, so that their rates are comparable
_MUON_ADAM_RATE = 1 / 3  # for the weights that stay with Adam; at Muon's full rate the generator learns more slowly
_LOSS_SCALE_GROWTH = 2000  # good steps in a row after which float16's loss scale doubles


def learning_rate(step: int, peak: float, warmup_steps: int, total_steps: int, schedule: str = "linear") -> float:
    """Return the rate of a step, counted from 0. The paper's schedule decays from the start, and "wsd" at the end."""
    stable = stable_steps(total_steps) if schedule == "wsd" else 0
    decay = 1 - max(0, step - stable) / max(1, total_steps - stable)
    warmup = min(1, step / warmup_steps) if warmup_steps else 1
    return peak * decay * warmup


def stable_steps(total_steps: int) -> int:
    """Return the step at which the "wsd" schedule begins to decay."""
    return max(1, total_steps * 4 // 5)


def _hidden_matrices(model: nn.Module) -> dict[Tensor, int]:
    """Return Muon's weights, which are the linear maps between hidden states, each with how many matrices it stacks."""
    stacked: dict[Tensor, int] = {}
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.out_features > 1:
            stacked[module.weight] = 1
    for module in model.modules():
        if isinstance(module, Embeddings | ModernEmbeddings):
            for weight in module.parameters():
                stacked.pop(weight, None)
        if isinstance(module, AttentionLayer) and isinstance(getattr(module, "qkv", None), nn.Linear):
            stacked[module.qkv.weight] = 3  # as one matrix, the values' gradient would drown the queries' and keys'
    return stacked


def orthogonalise(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Push the singular values of each of x's matrices toward 1, by Muon's iteration (Jordan et al., 2024)."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT, dtype).mT
    norms = x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = (x / norms).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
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
        self._wd = args.wd
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32
        self._state: dict[str, dict[str, Tensor]] = {}
        self._matrices: dict[tuple[torch.Size, int, float], list[str]] = {}  # Muon's, in sets that step together
        adams_groups: dict[tuple[float, float], list[Tensor]] = {}  # by weight decay and multiplier
        adams_state: dict[Tensor, dict[str, Tensor]] = {}
        stacked = _hidden_matrices(model) if muon else {}
        device = next(model.parameters()).device
        first_step = 0.0 if bias_correction else 1e9  # which is so late that Adam corrects nothing
        for name, p in self.parameters.items():
            multiplier = (multipliers or {}).get(p, 1.0)
            if p in stacked:
                kind = p.shape, stacked[p], multiplier
                self._matrices.setdefault(kind, []).append(name)
                self._state[name] = {"momentum": torch.zeros_like(p)}
                continue
            if muon:
                multiplier *= _MUON_ADAM_RATE
            wd = args.wd if p.ndim > 1 else 0.0
            adams_groups.setdefault((wd, multiplier), []).append(p)
            self._state[name] = adams_state[p] = {
                "step": torch.tensor(first_step, device=device),
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }
        groups = []
        for (wd, multiplier), params in adams_groups.items():
            groups.append({"params": params, "weight_decay": wd, "multiplier": multiplier})
        self.adam: Any = torch.optim.AdamW(groups, betas=tuple(args.adam_betas), eps=args.adam_epsilon, fused=True)
        self.adam.state.update(adams_state)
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
            growth = torch.where(self.good_steps % _LOSS_SCALE_GROWTH == 0, 2.0, 1.0)
            self.loss_scale *= torch.where(good, growth, 0.5)
        return norm

    def zero_grad(self) -> None:
        for p in self.parameters.values():
            p.grad = None

    @torch.no_grad()
    def _muon_step(self, names: list[str], blocks: int, lr: float | Tensor, grad_scale: Tensor, good: Tensor) -> None:
        """Update weights of one shape, each a stack of `blocks` matrices. Unless the step is `good`, nothing moves."""
        weights: list[Any] = [self.parameters[name] for name in names]
        momenta = [self._state[name]["momentum"] for name in names]
        gradient = torch.stack([p.grad for p in weights]).div_(grad_scale)
        old = torch.stack(momenta)
        momentum = old.lerp(gradient, 1 - _MUON_MOMENTUM).where(good, old)
        direction = gradient.lerp_(momentum, _MUON_MOMENTUM)
        direction = direction.unflatten(1, (blocks, -1)).flatten(0, 1)  # [matrices, outputs, inputs]
        size = _MUON_RMS * math.sqrt(max(direction.shape[1:]))
        update = orthogonalise(direction, self._dtype) * size
        decay = torch.stack(weights).mul_(self._wd)
        update = decay.add_(update.reshape_as(old)).where(good, 0)
        torch._foreach_copy_(momenta, momentum.unbind())
        torch._foreach_sub_(weights, update.mul_(lr).unbind())

    def tensors(self) -> dict[str, list[Tensor]]:
        """Return all that a step changes. A trial step is undone through these, so any new state must be here."""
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
    """Make the optimiser of a model with an `encoder`. Its rate falls from the head down, and low layers may freeze."""
    layers = model.encoder.layers
    depths = dict.fromkeys(model.encoder.parameters(), 0)
    for depth, layer in enumerate([*layers, model.encoder.final_norm], 1):
        depths |= dict.fromkeys(layer.parameters(), min(depth, len(layers)))
    for parameter, depth in depths.items():
        if frozen_layers > 0 and depth <= frozen_layers:
            parameter.requires_grad_(False)
    # The top layer gets the decay squared. That is a slip in the paper's code, but its scores come from it.
    multipliers = {parameter: decay ** (len(layers) + 2 - depth) for parameter, depth in depths.items()}
    return Optimizer(model, args, scale_loss=scale_loss, multipliers=multipliers, bias_correction=bias_correction)


# ---- Faster forms of attention, in torch -----------------------------------------------------------------------------

_Form = Callable[..., Tensor]  # with the arguments of `attention`
_ATTENTION_SCORES = 2**24  # the most scores that a row may hold at once
_GPU_SCORES = 2**32 - 1  # in one call: past this, torch 2.13 drops other weights backward than it did forward


def faster_attention(forms: Sequence[str], qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """Compute `attention` by the fastest of the forms that Kernels.choose_attention has found to agree with it."""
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
    """Let each block of queries meet only the keys within its reach, so that time and memory are linear."""
    length = qkv.shape[1]
    block = 32
    span = block + 2 * window  # the keys that a block of queries reaches
    margins = (window, window + -length % block)
    q, k, v = split_heads(F.pad(qkv, (0, 0, *margins)), heads)
    q = q[:, :, window:-window].unflatten(2, (-1, block))  # [batch, heads, blocks, block, head size]
    k, v = (x.unfold(2, span, block).mT for x in (k, v))  # [batch, heads, blocks, span, head size]
    bias = F.pad(bias, margins, value=-10000.0)
    bias = bias.unfold(3, span, block).transpose(2, 3)
    near = torch.ones(block, span, dtype=torch.bool, device=q.device)
    near = near.triu().tril(2 * window)
    out = _attend(q, k, v, bias.where(near, -10000.0), p)
    return _join_heads(out.flatten(2, 3)[:, :, :length])


def torch_attention(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """Attend by torch's memory-efficient kernel, which gets only inputs that it takes and computes rightly."""
    q, k, v = split_heads(qkv, heads)
    rows, _, length, size = q.shape
    bias = _within(window, bias)
    if size % 8:  # or a GPU would store all the scores
        q, k, v = (F.pad(x, (0, -size % 8)) for x in (q, k, v))
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=p, scale=size**-0.5)
    if rows * heads * length**2 <= _GPU_SCORES:
        out = attend(q, k, v, bias)
    else:
        blocks = _query_blocks(q, bias, _GPU_SCORES // (rows * heads * length))
        out = torch.cat([attend(queries, k, v, part) for queries, part in blocks], 2)
    return _join_heads(out[..., :size])


def attention_in_blocks(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """Run `_attend` on one block of queries at a time, and again in the backward pass, so that memory stays linear."""
    length = qkv.shape[1]
    block = max(1, min(_ATTENTION_SCORES // (heads * length), length // 2))
    q, k, v = split_heads(qkv, heads)
    return _join_heads(_AttendInBlocks.apply(q, k, v, _within(window, bias), p, block))


def _query_blocks(q: Tensor, bias: Tensor, block: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut the queries into blocks, each with its part of the bias."""
    bias = bias.expand(-1, -1, q.shape[2], -1)
    return zip(q.split(block, 2), bias.split(block, 2), strict=True)


class _AttendInBlocks(torch.autograd.Function):
    """Attends block by block, such that nothing which a block allocates outlives it.

    What torch's own checkpointing keeps is small, but it lands among the freed scores, and the heap then grows as if
    they were never freed.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, block: int) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.p = p
        ctx.block = block
        ctx.random_state = torch.get_rng_state()
        out = torch.empty_like(q)
        blocks = _query_blocks(q, bias, block)
        for (queries, part), place in zip(blocks, out.split(block, 2), strict=True):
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
    tl = SimpleNamespace(tensor=None, constexpr=None)

    def _kernel(function: Any) -> Any:
        return function


@torch.library.custom_op("nanoelectra::launch", mutates_args=["outputs"])
def _launch(
    kernel: str, grid: list[int], inputs: list[Tensor], outputs: list[Tensor], whole: list[int], fractions: list[float]
) -> None:
    """Launch a kernel by its name. As an operator this is opaque to torch.compile, and needs no break in a graph."""
    inputs = [x.contiguous() for x in inputs]
    globals()[kernel][tuple(grid)](*inputs, *outputs, *whole, *fractions, enable_fp_fusion=True)


def fused_attention(qkv: Tensor, bias: Tensor, heads: int, p: float, window: int = 0) -> Tensor:
    """Compute `attention` for rows whose padding is all at their ends. The output there is 0."""
    lengths = (bias[:, 0, 0] == 0).sum(1, dtype=torch.int32)
    seed = lengths.new_empty(1, dtype=torch.int64)
    if p:
        seed = torch.randint(2**62, (1,), device=qkv.device)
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
        d_qkv = qkv.new_empty(qkv.shape)
        means = torch.empty_like(log_sums)
        inputs = [qkv, lengths, seed, d_out, log_sums]
        _launch_tiles("_attention_queries_backward", [*inputs, out], [d_qkv, means], *ctx.settings)
        _launch_tiles("_attention_keys_backward", [*inputs, means], [d_qkv], *ctx.settings)
        return d_qkv, None, None, None, None, None


def _launch_tiles(name: str, inputs: list[Tensor], outputs: list[Tensor], heads: int, p: float, window: int) -> None:
    """Launch one program for each block of tokens, head and row."""
    rows, length, packed = inputs[0].shape
    block = 32 if inputs[0].dtype == torch.float32 else 64  # so that tiles fit a GPU's shared memory
    grid = [(length + block - 1) // block, heads, rows]
    size = packed // (3 * heads)
    _launch(name, grid, inputs, outputs, [length, heads, size, block, window], [p])


@_kernel
def _attention_forward(
    qkv: tl.tensor, lengths: tl.tensor, seed: tl.tensor, out: tl.tensor, log_sums: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    """A block of queries reads the keys block by block, and rescales its sums whenever its top score rises."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    queries, real, begin, end, packed, plain, stream = _my_block(lengths, length, HEADS, SIZE, BLOCK, WINDOW)
    qkv += packed
    out += plain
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
    mixed = tl.where(queries[:, None] < real, mixed / total[:, None], 0.0)
    _write(out, queries, length, HIDDEN, SIZE, mixed)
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
    mixed = _read(out + plain, queries, real, HIDDEN, SIZE)
    mean = tl.sum(d_mixed.to(tl.float32) * mixed, 1)
    log_sum = tl.load(log_sums + stream * length + queries, queries < real, 0.0)
    d_q = tl.zeros(q.shape, tl.float32)
    for first in range(begin, end, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        k = _read(qkv + packed + HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        v = _read(qkv + packed + 2 * HIDDEN, keys, real, 3 * HIDDEN, SIZE)
        scores = _scores(q, k, queries[:, None], keys[None, :], real, SIZE, WINDOW)
        weights = tl.exp2(scores - log_sum[:, None])
        d_kept = _product(d_mixed, tl.trans(v))
        d_weights = _drop(d_kept, seed, stream, queries[:, None], keys[None, :], P)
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
        scores = _scores(k, q, queries[None, :], keys[:, None], real, SIZE, WINDOW)
        weights = tl.exp2(scores - log_sum[None, :])
        kept = _drop(weights, seed, stream, queries[None, :], keys[:, None], P)  # [keys, queries]
        d_v += _product(kept, d_mixed)
        d_scores = kept * _product(v, tl.trans(d_mixed)) - weights * mean[None, :]
        d_k += _product(d_scores, q)
    _write(d_qkv + packed + HIDDEN, keys, length, 3 * HIDDEN, SIZE, d_k * SIZE**-0.5)
    _write(d_qkv + packed + 2 * HIDDEN, keys, length, 3 * HIDDEN, SIZE, d_v)


@_kernel
def _my_block(
    lengths: tl.tensor, length: int, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's tokens, its row's real length, the stretch to read, where its head starts in qkv and in
    the output, and its head's number. It reads no block outside its window, and nothing if it holds only padding."""
    first = tl.program_id(0) * BLOCK
    head = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64)
    real = tl.load(lengths + row)
    reach = WINDOW if WINDOW else length
    begin = tl.maximum(first - reach, 0) // BLOCK * BLOCK
    end = tl.where(first < real, tl.minimum(real, first + BLOCK + reach), 0)
    packed = (3 * row * length * HEADS + head) * SIZE
    plain = (row * length * HEADS + head) * SIZE
    return first + tl.arange(0, BLOCK), real, begin, end, packed, plain, row * HEADS + head


@_kernel
def _read(at: tl.tensor, tokens: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Read a head's vectors [tokens, units], with zeros from token `end` on, and up to a width that tiles can have."""
    WIDTH: tl.constexpr = max(16, 1 << (SIZE - 1).bit_length())
    units = tl.arange(0, WIDTH)[None, :]
    inside = (tokens[:, None] < end) & (units < SIZE)
    return tl.load(at + tokens[:, None] * STRIDE + units, inside, 0.0)


@_kernel
def _write(at: tl.tensor, tokens: tl.tensor, end: int, STRIDE: tl.constexpr, SIZE: tl.constexpr, x: tl.tensor) -> None:
    units = tl.arange(0, x.shape[1])[None, :]
    inside = (tokens[:, None] < end) & (units < SIZE)
    tl.store(at + tokens[:, None] * STRIDE + units, x, inside)


@_kernel
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")  # by default, float32 would keep only 10 bits


@_kernel
def _scores(
    a: tl.tensor, b: tl.tensor, queries: tl.tensor, keys: tl.tensor, real: tl.tensor,
    SIZE: tl.constexpr, WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the scores in base 2, whose power is one instruction."""
    visible = (keys < real) & (tl.abs(queries - keys) <= WINDOW) if WINDOW else keys < real
    scores = _product(a, tl.trans(b)) * (SIZE**-0.5 * 1.4426950408889634)  # which is log2(e)
    return tl.where(visible, scores, float("-inf"))


@_kernel
def _drop(
    x: tl.tensor, seed: tl.tensor, stream: tl.tensor, queries: tl.tensor, keys: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """Drop by `dropout`'s products of random words. Each follows from seed, head and position, so none is stored."""
    if P > 0:
        for_queries, for_keys, _, _ = tl.randint4x(tl.load(seed), stream.to(tl.int32))
        products = _odd_word(for_queries, queries) * _odd_word(for_keys, keys)
        least = (P * 2**32 + tl.zeros([], tl.float32)).to(tl.uint32)
        x = tl.where(products >= least, x * (1 / (1 - P)), 0.0)
    return x


@_kernel
def _odd_word(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Hash a counter with MurmurHash3's constants. Philox for every position would cost more than the softmax."""
    word = key.to(tl.uint32) ^ (counter.to(tl.uint32) * 0x9E3779B9)
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return (word ^ (word >> 16)) | 1


def fused_mask_tokens(
    ids: Tensor, noise: Tensor, special: SpecialIds, mask_prob: float, replace_prob: float, starts: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `mask_tokens` in one launch. Whole words stay with torch."""
    if starts is not None:
        return mask_tokens(ids, noise, special, mask_prob, replace_prob, starts)
    rows, length = ids.shape
    block = 64
    slots = _slots(length, mask_prob)
    masked = ids.new_empty(rows, length)
    positions = ids.new_empty(rows, slots)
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
    """Mask without sorting: a token's slot is the number of tokens that come before it in the order of their noise."""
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
        earlier = (their_noise[None, :] < my_noise[:, None]) | tied
        slot += tl.sum(earlier.to(tl.int32), 1)
        real += tl.sum((their_ids != PAD).to(tl.int32))
        candidates += tl.sum((their_noise < float("inf")).to(tl.int32))

    share = real.to(tl.float32) * mask_prob
    count = share.to(tl.int32)
    is_odd_half = (share == count + 0.5) & (count % 2 == 1)  # a half goes to the even number
    count += (share > count + 0.5) | is_odd_half
    count = tl.minimum(tl.minimum(tl.maximum(count, 1), SLOTS), candidates)
    inside = mine < LENGTH
    hiding_noise = tl.load(noise + LENGTH + mine, inside, 1.0)
    hidden = (slot < count) & (hiding_noise < replace_prob)
    tl.store(masked + row * LENGTH + mine, tl.where(hidden, MASK, my_ids), inside)
    has_slot = inside & (slot < SLOTS)
    tl.store(positions + row * SLOTS + slot, mine, has_slot)
    tl.store(used + row * SLOTS + slot, slot < count, has_slot)


@_kernel
def _candidates(
    ids: tl.tensor, noise: tl.tensor, places: tl.tensor,
    LENGTH: tl.constexpr, PAD: tl.constexpr, CLS: tl.constexpr, SEP: tl.constexpr, MASK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the tokens at these places, and their noise, which is infinite where they can't be chosen."""
    tokens = tl.load(ids + places, places < LENGTH, PAD)
    ordinary = (tokens != PAD) & (tokens != CLS) & (tokens != SEP) & (tokens != MASK)
    return tokens, tl.load(noise + places, ordinary, float("inf"))


def fused_loss_and_sample(
    logits: Tensor, targets: Tensor, uniforms: Tensor, temperature: float = 1.0, disallow_correct: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `loss_and_sample` in one launch. Backward, the gradient is written straight in the logits' type."""
    return _FusedHead.apply(logits, targets, uniforms, float(temperature), disallow_correct)


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, uniforms: Tensor, temperature: float, disallow_correct: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        kinds = (torch.float32, torch.int64, torch.bool, torch.float32)
        outputs = [logits.new_empty(targets.shape, dtype=kind) for kind in kinds]
        losses, samples, correct, log_sums = outputs
        whole = [logits.shape[-1], _HEAD_BLOCK, int(disallow_correct)]
        _launch("_head_forward", [targets.numel()], [logits, targets, uniforms], outputs, whole, [temperature])
        ctx.save_for_backward(logits, targets, log_sums)
        return losses, samples, correct

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, log_sums = ctx.saved_tensors
        d_logits = logits.new_empty(logits.shape)
        vocab = logits.shape[-1]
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
    probs = tl.exp(scores - tl.load(log_sums + slot))
    errors = probs - (tokens == tl.load(targets + slot)).to(tl.float32)
    tl.store(d_logits + slot * VOCAB + tokens, errors * tl.load(d_losses + slot), tokens < VOCAB)


@_kernel
def _top_and_total(
    logits: tl.tensor, banned: tl.tensor, TEMPERATURE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest score, and the sum of exp(score - that)."""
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
    """Ends the script as a success: a signal or --max_minutes stopped the run, or there was nothing left to do."""

    def __init__(self, last_words: str = "") -> None:
        super().__init__()
        self.last_words = last_words  # said only if the script does end, which a dry run doesn't


def say(message: str, file: IO[str] | None = None) -> None:
    """Print once for the whole job, clear of any progress bar."""
    if os.environ.get("RANK", "0") != "0":
        return
    lines = [printable(line) for line in message.split("\n")]
    with contextlib.suppress(OSError):  # a lost terminal must not end a run
        tqdm.write("\n".join(lines), file)
        sys.stdout.flush()


def printable(text: object) -> str:
    """Return the text as one line, with escapes for the characters that a terminal would obey."""
    unsafe = "[\0-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], str(text))


@contextlib.contextmanager
def users_files() -> Iterator[None]:
    """Turn an OSError in this block into a message about the user's files."""
    try:
        yield
    except OSError as error:
        remedy = "check the path, rights and space"
        if error.errno == errno.EMFILE:
            remedy = "raise the limit with ulimit -n"
        raise UserError(f"{error.filename or 'a file'}: {error.strerror or error}; {remedy}") from error


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _is_lost_rank(error: BaseException) -> bool:
    mentions_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return mentions_gloo or isinstance(error, dist.DistError)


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


def _advice_for(error: BaseException) -> str | None:
    """Return the message for an error that the user can mend, or None for a bug."""
    if _is_lost_rank(error):
        return (
            f"another rank failed, or was silent past --timeout ({error}). Run the command again to resume; "
            "if the ranks never connected, check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME with NCCL_DEBUG=INFO"
        )
    if _is_out_of_memory(error):
        return "out of memory; free the device, or use a smaller model, shorter rows or smaller files"
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return f"torch.compile failed; pass --no_compile to run without it ({error})"
    return str(error) if isinstance(error, UserError) else None


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """Decorate a script's main, so that what the user can mend ends in one message, and only a bug in a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # any text prints in any locale
    try:
        if not tokenizers.__version__.startswith("0."):  # 1.0 has no trainers, and encodes through another class
            raise UserError(f"tokenizers {tokenizers.__version__} is not supported; run: pip install 'tokenizers<1'")
        yield
    except Stopped as stop:
        if stop.last_words:
            say(stop.last_words)
        traceback.clear_frames(stop.__traceback__)  # they hold the DDP module
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, RuntimeError, MemoryError) as error:
        message = _advice_for(error)
        if message is None:
            raise
        if _is_lost_rank(error) or os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # let the first rank or the cause speak: torchrun then ends this process before it repeats
        sys.exit(printable(f"error: {message}"))
    if dist.is_initialized():
        gc.collect()  # DDP must go first: as the group's last owner, it could wait for gloo's threads with the GIL held
        dist.destroy_process_group()


# ---- Settings and flags ----------------------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """An argument parser in which hyphens stand for underscores, and whose help shows the defaults."""

    def __init__(self, description: str | None, usage: str | None = None) -> None:
        width = min(100, shutil.get_terminal_size().columns - 2)
        paragraphs = (description or "").strip().split("\n\n")
        description = "\n\n".join(_wrapped(text, width) for text in paragraphs)
        formatter: Any = functools.partial(argparse.RawDescriptionHelpFormatter, width=width, max_help_position=34)
        super().__init__(usage=usage, description=description, allow_abbrev=False, formatter_class=formatter)
        self._group = functools.cache(self.add_argument_group)

    def flag(self, names: str, kind: Any, default: Any, text: str, group: str = "flags", **options: Any) -> None:
        """Add a flag. `kind` is bool for a switch, a list of choices, or a function that reads the value."""
        if kind is bool:
            options.setdefault("action", "store_true")
        else:
            last_word = re.split("[-_]", names.split()[0])[-1]
            options.setdefault("metavar", last_word.upper())
            if isinstance(kind, list):
                options["choices"] = kind
                text += f"; one of {', '.join(map(str, kind))}"
            else:
                options["type"] = kind
            if options.get("required"):
                text += " (required)"
            if default is not None:
                text += f" (default: {default})"
        text = text.replace("%", "%%")
        self._group(group).add_argument(*names.split(), default=default, help=text, **options)

    def read(self, argv: list[str] | None) -> argparse.Namespace:
        words = sys.argv[1:] if argv is None else argv
        return self.parse_args(with_underscores(words))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


def _wrapped(paragraph: str, width: int) -> str:
    """Wrap a paragraph of --help. An indented one holds commands, which keep a line each."""
    wrap = functools.partial(textwrap.fill, width=width, break_on_hyphens=False)
    if not paragraph.startswith(" "):
        return wrap(paragraph)
    return "\n".join(wrap(line, subsequent_indent=" " * 8) for line in paragraph.split("\n"))


def with_underscores(words: list[str]) -> list[str]:
    """Spell each flag among the words with underscores."""
    flag_name = re.compile(r"(?<=^--)[\w-]+")
    return [flag_name.sub(lambda name: name[0].replace("-", "_"), word) for word in words]


def number(kind: type, interval: str) -> Callable[[str], Any]:
    """Return a flag's type, which reads an int or a float in an interval such as "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))

    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            x = kind(text)
            above = x >= low if interval.startswith("[") else x > low
            below = x <= high if interval.endswith("]") else x < high
            if above and below:
                return x
        wanted = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {wanted} in {interval}")

    return read


COUNT = number(int, "[1, 1e12]")
WHOLE = number(int, "[0, inf)")
ROWS = number(int, f"[1, {LIMITS['rows in a batch']}]")
LENGTH = number(int, "[8, 1048576]")
POSITIVE = number(float, "(0, inf)")
NON_NEGATIVE = number(float, "[0, inf)")
SHARE = number(float, "[0, 1]")
SHARE_BELOW_ONE = number(float, "[0, 1)")

# The marks that `flag` takes. Each tells the code that resumes a run how to treat the flag.
_MARKS = {
    "free": "a resumed run may change it or leave it out",
    "sticky": "a resumed run may change it, and keeps the last value if it leaves it out",
    "start": "it names a model to start from; a resumed run must name one with the same weights",
    "of_data": "it belongs to the data, so a model that goes to other data doesn't take it along",
}


def flag(default: Any, text: str, kind: Any = None, **options: Any) -> Any:
    """Return a field of a settings class, with its help. Any field is a flag, with or without this call.

    The default MISSING makes it required. `kind` reads the value where the field's type allows too much. The options
    are _MARKS, `also` (another name), `group` (a heading in --help, for the following fields too) and argparse's.
    """
    if options.get("sticky") or options.get("start"):
        options["free"] = True
    if kind:
        options["kind"] = kind
    return field(default=default, metadata={"text": text, **options})


def _options(settings: type, name: str) -> dict[str, Any]:
    """Return what `flag` was told of a field. A subclass that gives it another default keeps the rest."""
    options: dict[str, Any] = {}
    for base in reversed(settings.__mro__):
        declared = getattr(base, "__dataclass_fields__", {})
        if name in declared:
            options |= declared[name].metadata
    return options


def marked(settings: Any, mark: str) -> list[str]:
    """Return the names of the fields that have one of _MARKS."""
    return [f.name for f in fields(settings) if _options(type(settings), f.name).get(mark)]


def without_none(annotation: Any) -> Any:
    """Return X for the annotation `X | None`, and any other as it is."""
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    return next(kind for kind in get_args(annotation) if kind is not NoneType)


def read_flags(settings: type, description: str | None, argv: list[str] | None = None) -> dict[str, Any]:
    """Return the flags that were given, by the names of the class's fields. Then call `Settings(**flags)`."""
    parser = Parser(description, "%(prog)s [flags]")
    annotations = get_type_hints(settings)
    flags = [f for f in fields(settings) if f.name != "given"]
    flags.sort(key=lambda f: f.name in TrainingSettings.__dataclass_fields__)  # a script's own come first
    group = "flags"
    for f in flags:
        options = _options(settings, f.name)
        group = options.setdefault("group", group)
        _add_flag(parser, f, without_none(annotations[f.name]), options)

    values = {}
    for name, value in vars(parser.read(argv)).items():
        if isinstance(value, list) and isinstance(value[0], list):  # each word may hold several values
            value = sum(value, [])
        if value is not None:
            values[name] = value
    if "given" in annotations:
        values["given"] = list(values)
    return with_tuples(values)


def _add_flag(parser: Parser, f: Field, kind: Any, options: dict[str, Any]) -> None:
    """Add a field's flag to the parser. There it has no default, so that `read_flags` can tell whether it was given."""
    options = {name: x for name, x in options.items() if name not in _MARKS}
    names = f"--{f.name} {options.pop('also', '')}"
    text = options.pop("text", f.name.replace("_", " "))
    if get_origin(kind) in (tuple, list):
        kind = get_args(kind)[0]
        options["nargs"] = "+"
    if get_origin(kind) is Literal:
        kind = list(get_args(kind))
    kind = options.pop("kind", kind)
    if f.default not in (None, MISSING, ()) and kind is not bool:
        shown = f.default if isinstance(f.default, tuple) else [f.default]
        text += f" (default: {' '.join(map(str, shown))})"
    parser.flag(names, kind, None, text, required=f.default is MISSING, **options)
    if kind is bool and f.default is not False:
        parser.flag(f"--no_{f.name}", bool, None, "the opposite", options["group"], action="store_false", dest=f.name)


def _betas(text: str) -> list[float]:
    words = text.strip("()[], ").replace(",", " ").split()
    return [SHARE_BELOW_ONE(word) for word in words]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The flags that every trainer has. A default of None is settled before the job is made."""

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
    log_interval: int = flag(100, "steps between log lines", COUNT, sticky=True)
    tensorboard: bool = flag(False, "also write the metrics to OUTPUT_DIR/tensorboard", free=True)
    save_interval: int = flag(1000, "steps between checkpoints", COUNT, sticky=True)
    max_saved_ckpt: int = flag(5, "checkpoints to keep", COUNT, sticky=True, metavar="COUNT")
    keep_interval: int | None = flag(None, "also keep a checkpoint of every Nth step", COUNT, sticky=True, metavar="N")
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

    @property
    def can_grow(self) -> bool:
        """Whether the rate decays only after `stable_steps`, so that a longer run can go on from there."""
        return False

    def advice_to_go_further(self) -> str:
        """Return what to tell a user who asks a run that can't grow for more steps."""
        return ""


@dataclass(frozen=True, kw_only=True)
class FinetuningSettings(TrainingSettings):
    """The flags that every script has which fine-tunes a saved model."""

    backbone_path: str | None = flag(None, "a model folder, run, checkpoint or hub name", start=True, group="the model")
    param_checkpoint: str | None = flag(None, "a fine-tuned one, to use or to train further", start=True)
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
            named_like_a_result = isinstance(path, Path) and OUTPUTS.fullmatch(path.name)
            if named_like_a_result and self.output_dir and path.resolve().parent == self.output_dir.resolve():
                raise UserError(f"the results would replace --{name} {path}; choose another --output_dir")


def nearest_preset(config: Config) -> str:
    """Return the name of the preset whose layers are nearest in size."""

    def log_size(shape: Config) -> float:
        return math.log(shape.num_hidden_layers * shape.hidden_size**2)

    return min(PRESETS, key=lambda name: abs(log_size(PRESETS[name].config) - log_size(config)))


def with_defaults(args: Any, defaults: dict[str, Any]) -> Any:
    """Return the settings, with these values for those that are still None."""
    unset = {name: x for name, x in defaults.items() if getattr(args, name) is None}
    return replace(args, **unset)


def plain_values(value: Any) -> Any:
    """Return the value as JSON has it, which is also what a checkpoint may hold."""
    return json.loads(json.dumps(value, default=str))


def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """Turn the lists among these values into the tuples that settings hold."""
    return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}


def recipe_of(settings: Any) -> dict[str, Any]:
    """Return the settings that decide what a run computes: all that are not marked free."""
    free = marked(settings, "free")
    names = [f.name for f in fields(settings) if f.name not in free]
    return plain_values({name: getattr(settings, name) for name in names})


def with_dropout(config: Config, args: TrainingSettings) -> Config:
    """Return the config with the dropout flags that were given."""
    if args.hidden_dropout_prob is not None:
        config = replace(config, hidden_dropout_prob=args.hidden_dropout_prob)
    if args.attention_dropout_prob is not None:
        config = replace(config, attention_probs_dropout_prob=args.attention_dropout_prob)
    return config


def global_batch(args: TrainingSettings, default: int) -> int:
    """Return the rows in one update, over all processes."""
    rows = default
    if args.global_batch_size:
        rows = args.global_batch_size
    elif args.batch_size and args.num_accumulated:
        rows = args.batch_size * args.num_accumulated * world_size()
    if rows > LIMITS["rows in a batch"]:
        raise UserError(f"a batch of {rows:,} rows is past {LIMITS['rows in a batch']:,}; lower --num_accumulated")
    return rows


# ---- The job: ranks, devices and signals -----------------------------------------------------------------------------


def world_size() -> int:
    """Return the number of processes that torchrun started, or 1 without it."""
    return int(os.environ.get("WORLD_SIZE", 1))


def wait_for_ranks() -> None:
    """Wait until every rank has come here. It needs no GPU."""
    dist.all_reduce(torch.zeros(1))


class Job:
    """This process's place among the ranks, under torchrun or alone. The first one joins the process group.

    `args` are the final settings. Under --dtype auto, a resumed run keeps the type of its `checkpoint`, and a new one
    takes a processor's own bfloat16 if `cpu_bfloat16` allows it.
    """

    has_graphs = False
    _started = 0.0  # these two belong to the process, which makes a job for each seed
    _signalled = False

    def __init__(self, args: Any, checkpoint: dict[str, Any] | None = None, cpu_bfloat16: bool = False) -> None:
        self.args = args
        self.rank = int(os.environ.get("RANK", 0))
        self.world = world_size()
        self.device = _choose_device(args.gpus)
        self.cuda = self.device.type == "cuda"
        if not dist.is_initialized():
            Job._started = time.monotonic()
            Job._signalled = False
            _set_up(self.device)
            _join_ranks(self.device, timedelta(seconds=args.timeout))

        self.capability = 0
        self._memory = 0
        if self.cuda:  # all ranks go by the least of their GPUs, or they would count passes differently
            card = torch.cuda.get_device_properties(self.device)
            self.capability = min(self.gather(card.major))
            self._memory = min(self.gather(card.total_memory))
            self.has_graphs = True
        self.dtype = getattr(torch, self._dtype_name(checkpoint or {}, cpu_bfloat16))
        self.kernels = Kernels(self)

    def _dtype_name(self, checkpoint: dict[str, Any], cpu_bfloat16: bool) -> str:
        if self.args.dtype != "auto":
            return self.args.dtype
        if self.cuda and self.capability < 8:  # such a card has no bfloat16
            was_float32 = checkpoint.get("device") == "cuda" and checkpoint["dtype"] == "float32"
            return "float32" if was_float32 else "float16"
        usual = "bfloat16" if self.cuda else "float32"
        if _interprets_triton(self.args):
            return usual
        if checkpoint.get("device") == self.device.type:
            return checkpoint["dtype"]
        if cpu_bfloat16 and not checkpoint and not self.cuda:
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
            if all(self.gather(native)):
                return "bfloat16"
        return usual

    def describe(self) -> str:
        """Say where and how the job computes, for the head of the log."""
        text = f"{self.world} x {self.device.type}, {self.dtype}, {self.kernels.describe()}"
        if not self.cuda and self.dtype == torch.float32 and multiply_with_onednn():
            text += ", products by oneDNN"
        return text

    # The ranks

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, on every rank."""
        values = [value] * self.world
        dist.all_gather_object(values, value)
        return values

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over the ranks, in place."""
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def means(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        """Return the means of all ranks' `mean_over` pairs. A share of nothing is 0, and a loss of nothing is NaN."""
        pairs = torch.stack(list(metrics.values())).double()
        means = {}
        for name, (total, count) in zip(metrics, self.add_up(pairs).tolist(), strict=True):
            if count:
                means[name] = total / count
            else:
                means[name] = math.nan if "loss" in name else 0.0
        return means

    def first_failure(self, attempt: Callable[[], Any]) -> str | None:
        """Try something on every rank, and tell all of them why it failed, if it did on any."""
        try:
            attempt()
            reason = None
        except Exception as error:  # compilers and drivers raise many kinds
            cause = error.__context__ or error  # a capture that breaks off fails again as it ends
            reason = f"{type(cause).__name__}: {cause}".removeprefix("ArithmeticError: ")
            reason = textwrap.shorten(reason, 300)
        return next(filter(None, self.gather(reason)), None)

    def fix_ddp_buckets(self, ddp: nn.Module, rehearse: Callable[[nn.Module], Tensor]) -> None:
        """On three or more CPU ranks, take one backward pass and drop its gradients. `rehearse` returns any loss.

        DDP lays out its buckets anew after its first pass, and with that many ranks the layout decides the order of
        additions. Getting it over with gives a resumed step the bits of an undisturbed one, which only CPUs promise.
        """
        if self.world > 2 and not self.cuda:
            with self.autocast():
                loss = rehearse(ddp)
            loss.backward()
            ddp.zero_grad()

    def parallel(self, model: nn.Module, rehearse: Callable[[nn.Module], Tensor]) -> nn.Module:
        """Return the model in DDP, or alone for one process. This and `passes` keep a script of your own short."""
        if self.world == 1:
            return model
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        self.fix_ddp_buckets(ddp, rehearse)
        return ddp

    # This rank's share of a batch

    def micro_batch(self, global_batch: int, config: Config, length: int) -> int:
        """Return the rows of one pass: this rank's share in equal parts of at most --batch_size, or of what fits."""
        share = math.ceil(global_batch / self.world)
        if self.args.batch_size:
            passes = math.ceil(share / self.args.batch_size)
        elif self.args.num_accumulated:
            passes = self.args.num_accumulated
        else:
            tokens = 2048
            if self.cuda:  # about 60 bytes per token, layer and unit are live, and the rest is headroom
                tokens = self._memory // (160 * config.num_hidden_layers * config.hidden_size + 4 * config.vocab_size)
            passes = math.ceil(share / max(1, tokens // length))
        return math.ceil(share / passes)

    def by_length(self, rows: Iterable[Any], most: int, cpu_tokens: int) -> list[list[Any]]:
        """Cut rows into passes of like length, with at most `most` rows each.

        On a CPU a pass also has at most `cpu_tokens`, since small passes cost less there than large ones' padding.
        """
        tokens = math.inf if self.cuda else cpu_tokens
        passes: list[list[Any]] = []
        room = 0
        for row in sorted(rows, key=lambda row: -row.length):
            if room == 0:  # this row is the longest of a new pass
                passes.append([])
                fitting = tokens / max(1, row.length)
                room = max(1, int(min(most, fitting)))
            passes[-1].append(row)
            room -= 1
        return passes

    def share(self, batch: Sequence[Any], most: int, cpu_tokens: int = 512) -> tuple[list[list[Any]], int]:
        """Return this rank's passes over a global batch, and the factor for their losses.

        The factor is the number of ranks, which turns DDP's mean of the gradients into their sum. A rank without a row
        must still take part, so it gets another's row, and the factor 0.
        """
        in_order = sorted(batch, key=lambda row: row.length)
        mine = in_order[self.rank :: self.world]  # like work for every rank
        if not mine:
            return [[batch[0]]], 0
        return self.by_length(mine, most, cpu_tokens), self.world

    def passes(self, network: nn.Module, parts: Iterable[Any]) -> Iterator[Any]:
        """Yield the parts of a step's batch. The ranks exchange gradients only during the last one's backward pass."""
        *earlier, last = parts
        with getattr(network, "no_sync", contextlib.nullcontext)():
            yield from earlier
        yield last

    # The device

    def to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.cuda else tensor

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def seed_dropout(self, step: int) -> None:
        """Seed the device's generator by seed, step and rank, so that a checkpoint needs no random state."""
        entropy = np.random.SeedSequence([self.args.seed, step, self.rank])
        _seed(self.device, int(entropy.generate_state(1, np.uint64)[0]))

    def choose_kernels(self, model: nn.Module, length: int) -> None:
        """Give the model's layers the fastest attention that agrees with the plain one on rows of this length."""
        use_attention(model, self.kernels.choose_attention(model, length))

    # Signals

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Within this block a signal asks for a stop. Outside it there is nothing to save, and a signal just kills."""

        def note_signal(*_: Any) -> None:
            Job._signalled = True

        kinds = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            kinds.append(signal.SIGHUP)
        before = {kind: signal.signal(kind, note_signal) for kind in kinds}
        try:
            yield
        except Stopped:
            if Job._signalled:  # torchrun may repeat the signal, which must not cut a clean exit short
                before = dict.fromkeys(kinds, signal.SIG_IGN)
            raise
        finally:
            for kind, handler in before.items():
                signal.signal(kind, handler)

    def should_stop(self) -> bool:
        """Vote on whether any rank has had a signal or run out of time. All ranks must call it; it needs no GPU."""
        minutes = (time.monotonic() - Job._started) / 60
        out_of_time = minutes > (self.args.max_minutes or math.inf)
        votes = torch.tensor(int(Job._signalled or out_of_time))
        dist.all_reduce(votes)
        return bool(votes)


def _seed(device: torch.device, seed: int) -> None:
    """Seed this device's generator alone, which is far quicker than torch.manual_seed."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def _local_world() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _has_nvidia_card() -> bool:
    """Whether the machine has one, with or without its driver."""
    vendors = [Path(file).read_text() for file in glob.glob("/sys/bus/pci/devices/*/vendor")]
    return bool(glob.glob("/dev/nvidia[0-9]*")) or "0x10de\n" in vendors


def _choose_device(gpus: str | None) -> torch.device:
    """Return this process's device. A GPU that torch can't use is an error, and no reason to train on the CPU."""
    if gpus == "-1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cards_are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not gpus and (cards_are_hidden or not _has_nvidia_card()):
            return torch.device("cpu")
        subject = f"--gpus {gpus} asks for" if gpus else "this machine has"
        cause = f"finds no GPU with CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise UserError(
            f"{subject} an NVIDIA GPU, but torch {torch.__version__} {cause}. Install a build that suits the driver "
            "(see nvidia-smi), or pass --gpus -1 to run on the CPU"
        )

    devices = list(range(_local_world()))
    if gpus:
        devices = [int(gpu) for gpu in gpus.split(",")]
    if len(set(devices)) != _local_world():
        raise UserError(
            f"--gpus {gpus} needs one process per GPU, and there are {_local_world()}; launch with: "
            f"torchrun --nproc_per_node {len(set(devices))} {shlex.join(sys.argv)}"
        )
    count = torch.cuda.device_count()
    if max(devices) >= count:
        raise UserError(f"GPU {max(devices)} is needed and there are {count}; lower --nproc_per_node or change --gpus")
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", devices[local_rank])
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"torch can't use {device} ({reason}); install a build for it, or pass --gpus -1") from None
    return device


def _set_up(device: torch.device) -> None:
    """Make the process-wide choices for this kind of device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # a CUDA graph can't capture the default one
        torch.backends.cuda.enable_cudnn_sdp(False)  # it is reported to round dropout, and to give NaN with a mask
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # or a rank whose capture fails may leave others waiting
    else:
        keep_freed_memory()
        multiply_with_onednn()


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory. Otherwise it hands that back, and every step faults it in again."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


@functools.cache
def multiply_with_onednn() -> torch.library.Library | None:
    """Send large float32 products to oneDNN on AMD's processors, where torch's own leave AVX-512 unused."""
    is_amd = torch.cpu.get_capabilities().get("sse4a")
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not is_amd:
        return None
    product = torch.ops.mkldnn._linear_pointwise

    def pays(a: Tensor, b: Tensor) -> bool:
        if not (a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == 2):
            return False
        is_large = a.numel() * b.shape[1] >= 2**22
        return is_large and (b.is_contiguous() or b.T.is_contiguous())  # other layouts take a reference kernel

    def mm(a: Tensor, b: Tensor) -> Tensor:
        if not pays(a, b):
            return torch.mm(a, b, out=a.new_empty(0))
        if a.is_contiguous() or len(a) <= b.shape[1]:  # oneDNN copies a transposed left side, so the smaller goes there
            return product(a, b.T, None, "none", [], "")
        return product(b.T, a, None, "none", [], "").T.contiguous()

    def addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
        is_plain_bias = bias.shape == b.shape[1:] and bias.is_contiguous()
        if factors or not is_plain_bias or not pays(a, b):
            return torch.addmm(bias, a, b, **factors, out=a.new_empty(0))
        return product(a, b.T, bias, "none", [], "")

    library = torch.library.Library("aten", "IMPL")  # in force for as long as the cache holds it
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", mm, "CPU")
        library.impl("addmm", addmm, "CPU")
    return library


def _join_ranks(device: torch.device, timeout: timedelta) -> None:
    """Join the process group. Tensors on the CPU always go through gloo, so that votes never wait for a GPU."""
    store = _rendezvous(timeout, one_node=_local_world() == world_size())
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    rank = int(os.environ.get("RANK", 0))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size(), timeout=timeout)


def _rendezvous(timeout: timedelta, one_node: bool) -> dist.Store:
    """Return the store through which the ranks find each other."""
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
    """End this worker once torchrun is gone. It would otherwise keep its GPU and the run's lock."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


# ---- Choosing kernels ------------------------------------------------------------------------------------------------
#
# A faster form is used only after it has given the results of the plain one, so that none bypasses an edit.


def _interprets_triton(args: Any) -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and args.kernels != "torch"


class Kernels:
    """Decides which faster forms a job may use. All ranks come to the same decisions."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._fused: dict[str, bool] = {}  # whether each Triton kernel that was tried is in use
        self.attention: _Form = attention  # until choose_attention has found a faster form

    def describe(self) -> str:
        in_use = [name for name, used in self._fused.items() if used]
        return f"triton kernels ({', '.join(in_use)})" if in_use else "torch kernels"

    @functools.cached_property
    def _why_no_triton(self) -> str | None:
        job = self._job

        def attempt() -> None:
            interpreted = _interprets_triton(job.args) and job.dtype == torch.float32
            if not job.cuda and not interpreted:
                raise ArithmeticError("on a CPU the kernels run only under TRITON_INTERPRET=1, with --dtype float32")
            if tl.tensor is None:
                raise ImportError("Triton is missing (pip install triton)")
            if job.cuda:  # this builds Triton's launcher, which needs a C compiler and Python's headers
                importlib.import_module("triton").runtime.driver.active.get_current_target()

        return job.first_failure(attempt)

    def agrees(self, form: str, comparison: Callable[[], None], required: bool = False) -> bool:
        """Whether a faster form passes its comparison with the plain one, on every rank. If not, one line says why."""
        with _same_random_state(self._job.device), _exact_products(), torch.enable_grad():
            _seed(self._job.device, 0)
            reason = self._job.first_failure(comparison)
        if reason and required:
            raise UserError(f"{form} can't be used: {reason}; drop --kernels triton to go without")
        if reason:
            say(f"note: {form} steps aside for the plain form: {reason}")
        return not reason

    def may_fuse(self, name: str, comparison: Callable[[], None]) -> bool:
        """Whether to use the Triton kernel of this name. Under --kernels auto that takes a GPU from Ampere on."""
        job = self._job
        required = job.args.kernels == "triton"
        suitable = job.capability >= 8 if job.cuda else _interprets_triton(job.args)
        if job.args.kernels == "torch" or not (required or suitable):
            return False
        if self._why_no_triton and required:
            raise UserError(f"--kernels triton can't be used: {self._why_no_triton}; drop it to go without")
        if self._why_no_triton and not self._fused:  # which says it once
            say(f"note: no Triton kernel is used: {self._why_no_triton}")
        self._fused[name] = not self._why_no_triton and self.agrees(f"Triton's {name}", comparison, required)
        return self._fused[name]

    def choose_attention(self, model: nn.Module, length: int) -> _Form:
        """Return an attention that picks among the faster forms which agree with `attention` in this model."""
        job = self._job
        encoders = [module for module in model.modules() if isinstance(module, Encoder)]
        calls = [call for encoder in encoders for call in _attention_calls(encoder, length)]
        local_calls = [call for call in calls if call.named.get("window")]
        heads = max((encoder.config.num_attention_heads for encoder in encoders), default=0)
        needs_blocks = heads * length**2 > _ATTENTION_SCORES and not job.cuda

        def comparison(form: _Form, calls: list[_AttentionCall]) -> Callable[[], None]:
            return lambda: _compare_attention(form, calls, length, job.device, job.dtype)

        forms = []
        if self.may_fuse("attention", comparison(fused_attention, calls)):
            forms.append("Triton")
        if self.agrees("torch's attention kernel", comparison(torch_attention, calls)):
            forms.append("torch")
        if local_calls and self.agrees("attention in windows", comparison(attention_in_windows, local_calls)):
            forms.append("windows")
        if needs_blocks and self.agrees("attention in blocks", comparison(attention_in_blocks, calls)):
            forms.append("blocks")
        self.attention = functools.partial(faster_attention, tuple(forms))
        return self.attention

    def compile(self, model: nn.Module, dynamic: bool = False, parts: Iterable[nn.Module] = ()) -> None:
        """Compile the model piece by piece, or only these `parts` of it, unless a compiler is missing."""
        cuda = self._job.cuda
        compiler = os.environ.get("CC", "gcc") if cuda else os.environ.get("CXX", "g++")
        if not shutil.which(compiler):
            language = "C" if cuda else "C++"
            return say(f"note: found no {language} compiler, so the model runs eagerly; install {compiler}")
        if cuda and self._why_no_triton:
            return say("note: torch.compile needs Triton too, so the model runs eagerly")
        say("compiling: the first step is slow, less so once it is cached (--no_compile skips this)")
        options = {"fallback_random": not cuda}  # a CPU keeps eager's masks
        compile_in_pieces(model, parts, dynamic=dynamic, options=options)


def compile_in_pieces(model: nn.Module, parts: Iterable[nn.Module] = (), **settings: Any) -> None:
    """Compile each layer, the embeddings and the heads in place, with these `settings` of torch.compile.

    Layers of one shape share one graph, so a deep network is traced as quickly as a shallow one. Each layer's
    gradients also arrive as soon as they are known, so DDP overlaps their exchange without cutting any graph.
    """
    torch._functorch.config.backward_pass_autocast = "off"  # as in eager mode, backward runs outside autocast
    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.recompile_limit = 32  # a pair of ModernBERTs alone has six kinds of layer
    for module in parts or model.modules():
        if parts or isinstance(module, AttentionLayer | Embeddings | ModernEmbeddings):
            module.compile(**settings)
        elif isinstance(module, Generator | Discriminator):
            module.logits = torch.compile(module.logits, **settings)  # type: ignore[method-assign]


def use_attention(model: nn.Module, form: _Form) -> None:
    """Give this form of attention to every layer, except one that was given an attention of its own."""
    for layer in _layers_of(model):
        function = getattr(layer.attend, "func", layer.attend)
        if function in (attention, faster_attention):
            layer.attend = form


def _layers_of(model: nn.Module) -> list[AttentionLayer]:
    return [module for module in model.modules() if isinstance(module, AttentionLayer)]


@contextlib.contextmanager
def _watching_attention(model: nn.Module, spy: _Form) -> Iterator[None]:
    """Within this block the model is in training mode, and its layers attend through `spy`. No random state moves."""
    before = {layer: layer.attend for layer in _layers_of(model)}
    was_training = model.training
    use_attention(model.train(), spy)
    with _same_random_state(next(model.parameters()).device):
        yield
    model.train(was_training)
    for layer, form in before.items():
        layer.attend = form


def _same_random_state(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextlib.contextmanager
def _exact_products() -> Iterator[None]:
    """Forbid float32 products to round. A program may have allowed it, which would hide an edit or look like one."""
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
    """Within this block the model has no dropout, and runs uncompiled."""
    was_training = model.training
    model.eval()
    with torch.compiler.set_stance("force_eager"):
        yield
    model.train(was_training)


def difference(actual: Tensor, expected: Tensor) -> float:
    """Return the size of the difference, as a share of what was expected."""
    if actual.shape != expected.shape:
        return math.inf
    actual = actual.detach().float().nan_to_num(math.nan, neginf=0)
    expected = expected.detach().float().nan_to_num(math.nan, neginf=0)
    scale = expected.norm().clamp(min=1e-30)
    return float((actual - expected).norm() / scale)


def require_same(
    actual: Tensor, plain: Tensor, inputs: list[Tensor], dtype: torch.dtype = torch.float32, whose: str = "its"
) -> None:
    """Raise unless the two agree, and their gradients too, as closely as `dtype` allows."""
    direction = torch.randn_like(plain, dtype=torch.float32)

    def gradient(out: Tensor) -> Tensor:
        loss = (out * direction).sum()
        parts = torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten().float() for part in parts])

    tolerance = max(1e-3, 5 * torch.finfo(dtype).eps)
    off = difference(actual, plain)
    if not off <= tolerance:  # which NaN isn't
        raise ArithmeticError(f"{whose} output differs by {off:.1%}")
    off = difference(gradient(actual), gradient(plain))
    if not off <= tolerance:
        raise ArithmeticError(f"{whose} gradient differs by {off:.1%}")


def some_rows(config: Config, length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Make up ids, segments and the mask of real tokens, for a full row and a padded one."""
    length = min(length, config.max_position_embeddings)
    places = torch.arange(length, device=device).expand(2, -1)
    lengths = torch.tensor([[length], [length - length // 3]], device=device)
    ids = places * 37 % config.vocab_size
    segments = (places > 5) * max(0, config.type_vocab_size - 1)
    return ids, segments, places < lengths


class _AttentionCall(NamedTuple):
    """The arguments with which a layer called its attention."""

    shape: torch.Size  # of qkv
    bias: Tensor
    others: tuple[Any, ...]  # heads, p, and whatever an edit has added
    named: dict[str, Any]


def _attention_calls(encoder: Encoder, length: int) -> list[_AttentionCall]:
    """Return the different ways in which the encoder's layers attend, in training, to rows of up to 144 tokens."""
    calls = {}

    def spy(qkv: Tensor, bias: Tensor, *others: Any, **named: Any) -> Tensor:
        key = id(bias), str(others), str(named)
        calls[key] = _AttentionCall(qkv.shape, bias, others, named)
        return attention(qkv, bias, *others, **named)

    device = next(encoder.parameters()).device
    with _watching_attention(encoder, spy), torch.enable_grad():
        encoder(*some_rows(encoder.config, min(length, 144), device))
    return list(calls.values())


def _compare_attention(
    form: _Form, calls: list[_AttentionCall], length: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise unless the form gives `attention`'s results: in float32, where a small edit shows, and in `dtype`."""
    for shape, bias, (heads, p, *others), named in calls:
        bias = bias.detach().to(device).requires_grad_(bias.requires_grad)
        real = (bias.amax((1, 2)) > -1000)[..., None]  # a faster form may give anything at padding
        for kind in dict.fromkeys([torch.float32, dtype]):
            spread = 2 if kind == torch.float32 else 1  # large scores show an edit such as a cap on them
            qkv = spread * torch.randn(shape, device=device)
            qkv = qkv.to(kind).requires_grad_()
            plain = attention(qkv.float(), bias, heads, 0.0, *others, **named)
            with torch.autocast(device.type, kind, enabled=kind != torch.float32):
                actual = form(qkv, bias, heads, 0.0, *others, **named)
            inputs = [qkv, bias] if bias.requires_grad else [qkv]
            require_same(actual * real, plain * real, inputs, kind)
        if p and form not in (attention_in_blocks, attention_in_windows):  # which drop by `_attend` itself
            _compare_dropout(attention, qkv.float(), bias.detach(), heads, p, **named)
            _compare_dropout(form, qkv, bias.detach(), heads, p, **named)

    if calls and length > 144:  # one head is also tried on a long row
        length = min(length, 4096)
        qkv = torch.randn(1, length, shape[-1] // heads, device=device, requires_grad=True)
        bias = torch.zeros(1, 1, 1, length, device=device)
        plain = attention(qkv, bias, 1, 0.0, **named)
        require_same(form(qkv, bias, 1, 0.0, **named), plain, [qkv])


def _compare_dropout(form: _Form, qkv: Tensor, bias: Tensor, heads: int, p: float, **named: Any) -> None:
    """Raise unless the form gives the plain attention weights under the dropout mask that it draws itself."""
    q, k, v = split_heads(qkv, heads)
    length, size = v.shape[2:]

    def seeded(attend: _Form, q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
        _seed(q.device, 0)
        packed = torch.stack([q, k, v]).permute(1, 3, 0, 2, 4).flatten(2)
        with torch.autocast(q.device.type, q.dtype, enabled=q.dtype != torch.float32):
            out = attend(packed, bias, heads, p, **named)
        return out.unflatten(2, (heads, size)).transpose(1, 2)

    def weights(attend: _Form, q: Tensor, k: Tensor, p: float) -> Tensor:
        """Return the weights [rows, heads, queries, keys], which the output shows where the values are one-hot."""
        one_hot = F.pad(torch.eye(length).to(q), (0, -length % size))
        parts = [part.expand_as(q) for part in one_hot.split(size, 1)]
        return torch.cat([seeded(attend, q, k, part, p) for part in parts], -1)

    real = (bias.amax((1, 2)) > -1000)[:, None, :, None]
    with torch.no_grad():
        zeros = 0 * q  # which give every visible key the same weight
        kept = weights(form, zeros, zeros, p) != 0
        visible = weights(attention, zeros.float(), zeros.float(), 0.0) > 1e-4
        visible &= real
    dropped = 1 - float(kept[visible].float().mean())
    by_chance = max(3 / length, 3 / visible.sum().float().sqrt().item())
    if abs(dropped - p) > by_chance:
        raise ArithmeticError(f"dropout takes {dropped:.1%} of the weights, not {p:.1%}")
    plain = weights(attention, q.float(), k.float(), 0.0) * kept / (1 - p)
    expected = plain[..., :length] @ v.float()
    actual = seeded(form, q, k, v, p)
    require_same(actual * real, expected * real, [qkv], qkv.dtype, "with dropout, its")


# ---- Counting FLOPs --------------------------------------------------------------------------------------------------


class Flops(NamedTuple):
    """What a network's matrix products cost, forward and backward."""

    per_token: float  # outside attention
    per_score: dict[int, float]  # of one query with one key, over all layers with that window; 0 stands for no window

    def of_row(self, length: int) -> float:
        total = self.per_token * length
        for window, cost in self.per_score.items():
            keys = min(length, 2 * window + 1) if window else length
            total += cost * length * keys
        return total


class _ProductCounter(TorchDispatchMode):
    """Adds up the FLOPs of the products that run within its block, by the formulas of torch's FlopCounterMode."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        aten = torch.ops.aten
        on_a_gpu = flop_registry[aten._scaled_dot_product_flash_attention]
        self._formulas = flop_registry | {aten._scaled_dot_product_flash_attention_for_cpu: on_a_gpu}
        self.total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = operator(*args, **kwargs or {})
        formula = self._formulas.get(operator.overloadpacket)
        if formula:
            self.total += formula(*args, **kwargs or {}, out_val=out)
        return out


@torch.no_grad()
def count_flops(model: nn.Module, forward: Callable[[], Any], length: int) -> Flops:
    """Count the products of `forward`, which runs the model on one row of this length. Backward costs twice that."""
    counter = _ProductCounter()
    per_score: defaultdict[int, float] = defaultdict(float)

    def spy(qkv: Tensor, bias: Tensor, *others: Any, **named: Any) -> Tensor:
        tokens = min(qkv.shape[1], 1024)  # the cost of a score shows in the start of a long row
        before = counter.total
        out = attention(qkv[:, :tokens], bias[..., :tokens, :tokens], *others, **named)
        cost = 3 * (counter.total - before)
        per_score[named.get("window", 0)] += cost / tokens**2
        counter.total = before
        return F.pad(out, (0, 0, 0, qkv.shape[1] - tokens))

    with _watching_attention(model, spy), torch.compiler.set_stance("force_eager"), counter:
        forward()
    return Flops(3 * counter.total / length, dict(per_score))


def encoder_flops(encoder: Encoder) -> Flops:
    """Count an encoder's products on a short row."""
    device = next(encoder.parameters()).device
    ids, segments, real = (x[:1] for x in some_rows(encoder.config, 32, device))
    return count_flops(encoder, lambda: encoder(ids, segments, real), ids.shape[1])


# ---- Files -----------------------------------------------------------------------------------------------------------

FORMAT_VERSION = 1  # of shards, checkpoints and model folders
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh\d(1AY|\x17rE)",
    "xz": rb"\xfd7zXZ",
    "Zstandard": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "tar": rb"(?s).{257}ustar[\0 ]|\0{1024}",  # the second is an empty one
    "Parquet": rb"PAR1\x15",
    "Arrow": rb"ARROW1\0|\xff{4}",
    "zip": rb"PK\x03\x04",
    "PDF": rb"%PDF-\d\.\d[\r\n]",
}
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def packed_form(first_bytes: bytes) -> str | None:
    """Return the name of the binary form that a file has by its first bytes, or None for text."""
    for form, signature in _SIGNATURES.items():
        if re.match(signature, first_bytes):
            return form
    return None


@users_files()
def read_text(path: Path, most_bytes: int = 2**30) -> str:
    """Read a whole file, gzipped or not, in UTF-8 or in the Unicode form that its byte-order mark names."""
    with open(path, "rb") as raw:
        form = packed_form(raw.peek())
        if form == "zip":
            raise UserError(f"{path} is a zip file or a workbook; unpack it, or save it as text")
        file: Any = gzip.open(raw) if form == "gzip" else raw  # noqa: SIM115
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


def check_json_size(text: str, where: object, start: int = 0, end: int | None = None) -> None:
    """Refuse JSON with too many values. Each comes after a comma or an opening bracket, so those bound their number."""
    most = LIMITS["values in JSON"]
    if len(text) <= most:
        return
    if sum(text.count(mark, start, end) for mark in ",[{") > most:
        raise UserError(f"{where} has over {most:,} commas and brackets in one JSON value; use JSON Lines")


def json_values(text: str, where: object) -> Iterator[Any]:
    """Yield the one value of a JSON text, or the many of JSON Lines."""
    decoder = json.JSONDecoder(strict=False)
    content = re.compile(r"[^\s\ufeff]")
    end = 0
    checked = 0  # up to here, the size is known to be within the limit
    while match := content.search(text, end):
        start = match.start()
        if start >= checked:
            checked = _end_of_record(text, start)
            check_json_size(text, where, start, checked)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where} is not whole JSON or JSON Lines ({error}); mend it, or fetch it again") from None
        yield value


def _end_of_record(text: str, start: int) -> int:
    """Return where the next line begins a record of JSON Lines, or else the text's end."""
    found = text.find("\n{", start)
    if found == -1:
        return len(text)
    before = text[max(0, found - 99) : found].rstrip()
    return found if before.endswith(("}", "]")) else len(text)


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, such as a config."""
    text = read_text(path, 2**27)
    check_json_size(text, path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it from its source") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object; restore it from its source")
    return value


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with users_files(), open(path, "rb") as file:
        return packed_form(file.read(8)) == "Parquet"


@contextlib.contextmanager
def using_pyarrow(name: object) -> Iterator[Any]:
    """Give the block pyarrow, and turn its errors into messages about the file of this name."""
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
    """Yield the rows of a Parquet file, of which only a few are in memory at a time."""
    with using_pyarrow(path) as arrow:
        file = arrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        names = file.schema_arrow.names
        for name in columns or ():
            if name not in names:
                raise UserError(f"{path} has no column {name!r} (it has {', '.join(names)}); set --text_field")
        for batch in file.iter_batches(256, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def whole_characters(text: str) -> str:
    """Replace each half of a surrogate pair, which can be neither tokenized nor written. No offset moves."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def check_format(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, not {FORMAT_VERSION}; use the release that wrote it")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write, sync and rename. Whenever the process dies, `path` holds its old contents or all of the new."""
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
    """Write a value as JSON, with null for NaN and infinity, which JSON lacks."""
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
    """Return a short checksum of byte strings or arrays, to tell whether two inputs are the same."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return f"{checksum:08x}"


def weights_fingerprint(weights: dict[str, Tensor]) -> str:
    """Return the fingerprint of a state dict's values."""
    tensors = (weights[name].detach().cpu() for name in sorted(weights))
    return fingerprint(x.contiguous().numpy() for x in tensors)


def sha256(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def ends_of(path: str) -> str:
    """Return a checksum of a file's first and last 4,096 bytes."""
    with open(path, "rb") as file:
        first = file.read(4096)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 4096))
        return fingerprint([first, file.read()])


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file: the header's size in 8 bytes, a JSON header, and the tensors' bytes end to end."""
    size = path.stat().st_size
    tensors = {}
    try:
        with open(path, "rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            if header_size > min(size - 8, 10**8):
                raise ValueError("its header is longer than the file")
            header = json.loads(file.read(header_size))
            header.pop("__metadata__", None)
            for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
                dtype = _DTYPES[header[name]["dtype"]]
                shape = header[name]["shape"]
                begin, end = (8 + header_size + offset for offset in header[name]["data_offsets"])
                is_in_place = begin == file.tell() and end <= size
                needed = math.prod(shape) * dtype.itemsize
                fills_its_place = min(shape, default=0) >= 0 and end - begin == needed
                if not (is_in_place and fills_its_place):
                    raise ValueError(f"the header's sizes for {name} don't match the file")
                tensors[name] = torch.empty(shape, dtype=dtype)
                its_bytes = tensors[name].view(-1).view(torch.uint8)
                file.readinto(its_bytes.numpy().data)
            if file.tell() != size:
                raise ValueError("it holds bytes that its header doesn't list")
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{path} is not a sound safetensors file ({error}); fetch or export it again") from None
    return tensors


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write tensors as float32."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    begin = 0
    for name, tensor in tensors.items():
        end = begin + 4 * tensor.numel()
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [begin, end]}
        begin = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            values = tensor.detach().float().cpu()
            file.write(values.numpy().tobytes())


def _load_tensors(path: Path) -> dict[str, Any]:
    """Read a file of torch.save, without running any code from it."""
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, TypeError):
        raise UserError(
            f"{path} is damaged or holds more than tensors and plain values, so it is not loaded; "
            "use a checkpoint of this project, or model.safetensors"
        ) from None


# ---- A model's files, in a folder or on the hub ----------------------------------------------------------------------

_DOWNLOAD_IT = "download the model and give its folder"
# What to do about each of the hub's answers.
_HUB_REMEDIES = {
    401: "check the name; if the model is private or gated, get access on its page and set HF_TOKEN",
    403: "this account or network may not read it; get access on its page, and check HF_TOKEN and any proxy",
    404: "check the name",
    429: "it has had too many requests from here; wait, or set HF_TOKEN",
}


def is_hub_name(source: str) -> bool:
    """Whether this is a name on the hub: owner/name, or an early one without an owner. A path comes first."""
    path = Path(source)
    if path.exists() or ("/" in source and path.parent.exists()):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*|(distil|xlm-)?(bert|roberta|camembert)-[\w.-]+", source))


class _HubModel:
    """Fetches one commit of a model on the hub. Each file is asked for by name, which any mirror serves.

    If the hub doesn't answer for a model that is in the cache, that copy is read as a folder. So callers ask for the
    vocabulary and the weights last: a copy that has those has had an answer about every other file.
    """

    def __init__(self, name: str) -> None:
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            import huggingface_hub.errors
        except ImportError:
            raise UserError(f"{name} is no local path; to fetch it, run: pip install huggingface_hub") from None
        self._hub = huggingface_hub
        self._name = name
        self._commit: str | None = None  # that of the first file that we get
        self._copy: Path | None = None
        self.failure: str | None = None  # why the copy is used

        for file in ("config.json", "tokenizer.json", "vocab.txt"):
            cached = self._hub.try_to_load_from_cache(name, file)
            if isinstance(cached, str):
                self.failure = self._try_briefly(file)
                self._copy = Path(cached).parent if self.failure else None
                break

    def _try_briefly(self, file: str) -> str | None:
        """Return why the hub doesn't give this file, if it doesn't."""
        try:
            self._hub.get_hf_file_metadata(self._hub.hf_hub_url(self._name, file), timeout=10)
        except Exception as error:  # the hub's client, and the HTTP library under it, raise many kinds
            return self._explain(error, file)
        return None

    def find(self, file: str) -> Path | None:
        """Return a local path of this file, or None if the model has no such file."""
        if self._copy:
            return self._find_in_copy(self._copy, file)
        if self._commit:
            cached = self._hub.try_to_load_from_cache(self._name, file, revision=self._commit)
            if cached is not None:  # anything but a path means that the hub has said 404 before
                return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(self._hub.hf_hub_download(self._name, file, revision=self._commit))
        except Exception as error:
            says_absent = isinstance(error, self._hub.errors.EntryNotFoundError)
            if says_absent and _http_status(error) == 404:
                return None
            raise UserError(self._explain(error, file)) from None
        self._commit = path.parents[file.count("/")].name
        return path

    def _find_in_copy(self, copy: Path, file: str) -> Path | None:
        """Look a file up in the cache. Another tool may have fetched only some, and a vocab.txt is not whole alone."""
        if (copy / file).exists():
            return copy / file
        is_needed = file == "tokenizer_config.json" and (copy / "vocab.txt").exists()
        was_never_asked_for = self._hub.try_to_load_from_cache(self._name, file) is None
        if is_needed and was_never_asked_for:
            raise UserError(f"{self.failure}. The cached copy has no {file}")
        return None

    def _explain(self, error: Exception, file: str) -> str:
        status = _http_status(error)
        if self._hub.constants.HF_HUB_OFFLINE:
            problem = f"HF_HUB_OFFLINE is set, so its {file} can't be asked for; unset that, or {_DOWNLOAD_IT}"
        elif status:
            remedy = _HUB_REMEDIES.get(status, "that is a fault of the hub; try again later")
            problem = f"the hub answered {status} for its {file}: {remedy}"
        else:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            problem = f"the hub can't be reached ({reason}); check the network, or {_DOWNLOAD_IT}"
        return f"{self._name} is no local path, and {problem}"


def _http_status(error: BaseException | None) -> int | None:
    """Return the status of the HTTP answer behind an error, if there was an answer."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return _http_status(error.__cause__) if response is None else response.status_code


_hub_model = functools.cache(_HubModel)  # so that all that a process reads of a model comes from one commit


def _find(source: str, *names: str) -> Path | None:
    """Return the first of these files that a folder or a hub model has."""
    is_remote = is_hub_name(source)
    if not is_remote and not Path(source).exists():
        raise UserError(f"{source} does not exist; give a path, or a hub name such as bert-base-uncased")
    for name in names:
        path = _hub_model(source).find(name) if is_remote else Path(source, name)
        if path and path.exists():
            return path
    return None


def _require(source: str, *names: str, remedy: str = "copy the model's own there") -> Path:
    """Return the first of these files that a folder or a hub model has, or else refuse it."""
    path = _find(source, *names)
    if path:
        return path
    wanted = " or ".join(name for name in names if not name.endswith(".index.json"))
    if not is_hub_name(source):
        raise UserError(f"{source} holds no {wanted}; {remedy}")
    failure = _hub_model(source).failure
    if failure:
        raise UserError(f"{failure}. The cached copy has no {wanted}")
    raise UserError(f"{source} is no local path, and on the hub it has no {wanted}; download it, and {remedy}")


def _optional_json(source: str, name: str) -> dict[str, Any]:
    path = _find(source, name)
    return read_json(path) if path else {}


# ---- Rows: a tokenizer's template says how they are laid out ---------------------------------------------------------


class Template(NamedTuple):
    """The ids that a tokenizer puts round one text, or round two. Any of the three lists may be empty."""

    before: list[int]
    between: list[int]
    after: list[int]
    segments: list[int]  # one for each id before, one for text A, one for each id between, one for B, and so on

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def fill(self, a: Sequence[int], b: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the ids and the segments of the row that holds these texts."""
        at_a = len(self.before)
        at_b = at_a + 1 + len(self.between)
        segments = list(self.segments)
        segments[at_b : at_b + 1] = [segments[at_b]] * len(b)
        segments[at_a : at_a + 1] = [segments[at_a]] * len(a)
        return [*self.before, *a, *self.between, *b, *self.after], segments


class Layout(NamedTuple):
    """A tokenizer's two templates."""

    single: Template
    pair: Template

    def row(self, a: Sequence[int], b: Sequence[int] | None = None) -> tuple[list[int], list[int]]:
        """Return the ids and the segments of a row with one text's ids, or with those of two."""
        if b is None:
            return self.single.fill(a, [])
        return self.pair.fill(a, b)

    @property
    def has_segments(self) -> bool:
        return any(self.single.segments + self.pair.segments)

    def without_segments(self) -> "Layout":
        return Layout(*(template._replace(segments=[0] * len(template.segments)) for template in self))

    @property
    def suits_pretraining(self) -> bool:
        """Whether it is `cls A sep` and `cls A sep B sep`, with one separator or two between the texts."""
        before, _, after, _ = self.single
        separators = len(self.pair.between)
        if len(before) != 1 or len(after) != 1 or separators not in (1, 2):
            return False
        return self.without_segments() == _usual_layout(before[0], after[0], separators, two_segments=False)


def _usual_layout(cls: int, sep: int, separators: int, two_segments: bool) -> Layout:
    """Return BERT's layout, which has one separator and two segments, or RoBERTa's, which has two and one."""
    single = Template([cls], [], [sep], [0, 0, 0, 0])
    second = int(two_segments)
    segments = [0] * (2 + separators) + [second, second]
    return Layout(single, Template([cls], [sep] * separators, [sep], segments))


def _processor_of(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Return the tokenizer's post-processor as tokenizer.json has it."""
    processor = tokenizer.post_processor
    return None if processor is None else json.loads(processor.__getstate__())


def layout_of(tokenizer: Tokenizer) -> Layout:
    """Return how the tokenizer lays out a row."""
    return _layout_by(_processor_of(tokenizer))


def _layout_by(processor: dict[str, Any] | None) -> Layout:
    """Run a post-processor on two texts of one token each, and read the templates off its rows."""
    model = {"type": "WordLevel", "vocab": {"A": 0, "B": 1}, "unk_token": "A"}
    stand_in = Tokenizer.from_str(json.dumps({"model": model, "post_processor": processor}))
    templates = []
    for texts in (["A"], ["A", "B"]):
        row = stand_in.encode(*texts)
        places = [i for i, is_added in enumerate(row.special_tokens_mask) if not is_added]
        if [row.tokens[i] for i in places] != texts:
            raise ValueError("its template doesn't hold each text once and in order")
        first, last = places[0], places[-1]
        segments = list(row.type_ids)
        if len(texts) == 1:
            segments.insert(first + 1, 0)  # for the text that isn't there
        between = row.ids[first + 1 : last]
        templates.append(Template(row.ids[:first], between, row.ids[last + 1 :], segments))
    return Layout(*templates)


def _processor_for(layout: Layout, roles: dict[str, str], vocab: dict[str, int]) -> dict[str, Any]:
    """Return the post-processor with this layout. Unless all is as usual, it also records the roles' tokens."""
    tokens = {i: token for token, i in vocab.items()}
    is_spelt_as_usual = roles == _roles_in(layout, {}, vocab.get, tokens.get)
    if layout.suits_pretraining and is_spelt_as_usual:
        cls, sep = layout.single.before[0], layout.single.after[0]
        ends = {"sep": [tokens[sep], sep], "cls": [tokens[cls], cls]}
        if layout == _usual_layout(cls, sep, separators=1, two_segments=True):
            return {"type": "BertProcessing", **ends}
        if layout == _usual_layout(cls, sep, separators=2, two_segments=False):
            return {"type": "RobertaProcessing", **ends, "trim_offsets": True, "add_prefix_space": True}

    entries = {}
    for role in _USUAL_SPELLINGS:  # a template may list tokens that it doesn't use, so they travel with any copy
        named = [roles[role]] if role in roles else []
        entries[f"{role}_token"] = {"id": f"{role}_token", "ids": [vocab[x] for x in named], "tokens": named}
    processor: dict[str, Any] = {"type": "TemplateProcessing", "special_tokens": entries}
    for name, template in layout._asdict().items():
        processor[name] = []
        pieces = [*template.before, "A", *template.between, "B", *template.after]
        for piece, segment in zip(pieces, template.segments, strict=True):
            if isinstance(piece, int):
                entries[tokens[piece]] = {"id": tokens[piece], "ids": [piece], "tokens": [tokens[piece]]}
                processor[name].append({"SpecialToken": {"id": tokens[piece], "type_id": segment}})
            elif piece == "A" or name == "pair":
                processor[name].append({"Sequence": {"id": piece, "type_id": segment}})
    if len(layout.pair.between) == 2:  # whatever its segments, RoBERTa's layout leaves spaces out of a token's offsets
        return {"type": "Sequence", "processors": [_BYTE_LEVEL | {"add_prefix_space": True}, processor]}
    return processor


def with_segments(tokenizer: Tokenizer, two: bool) -> Tokenizer:
    """Return the tokenizer with a pair's second text in segment 1, or with all tokens in segment 0."""
    layout = layout_of(tokenizer)
    if layout.has_segments == two:
        return tokenizer
    if two:
        cls, sep = layout.single.before[0], layout.single.after[0]
        layout = _usual_layout(cls, sep, len(layout.pair.between), two_segments=True)
    else:
        layout = layout.without_segments()
    parts = json.loads(tokenizer.to_str())
    parts["post_processor"] = _processor_for(layout, special_tokens(tokenizer), tokenizer.get_vocab())
    return _tokenizer_from(parts)


# A template has no place for padding, masks or unknown text. If no file names those tokens either, these are tried.
_USUAL_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}


def _roles_in(layout: Layout, named: dict[str, Any], id_of: Callable, token_of: Callable) -> dict[str, str]:
    """Return each role's token: by the template, else as `named` by tokenizer_config.json, else by usual spelling."""
    roles = {}
    if layout.single.before:
        roles["cls"] = token_of(layout.single.before[0])
    if layout.single.after:
        roles["sep"] = token_of(layout.single.after[-1])
    bracket = roles.get("cls", "[")[:1]
    for role, spellings in _USUAL_SPELLINGS.items():
        token = _content_of(named.get(f"{role}_token"))
        like_cls = sorted(spellings, key=lambda spelling: not spelling.startswith(bracket))
        for candidate in [token, *like_cls]:
            if isinstance(candidate, str) and id_of(candidate) is not None:
                roles.setdefault(role, candidate)
    return roles


def _content_of(token: Any) -> Any:
    """Return the text of a token, which a config may give as an object with further settings."""
    return token.get("content") if isinstance(token, dict) else token


def _recorded_roles(processor: dict[str, Any] | None) -> dict[str, str] | None:
    """Return the roles that `_processor_for` has recorded, or None if this post-processor has no such record."""
    for step in (processor or {}).get("processors", [processor or {}]):
        entries = step.get("special_tokens", {})
        if "mask_token" in entries:
            return {role: token for role in _USUAL_SPELLINGS for token in entries[f"{role}_token"]["tokens"]}
    return None


def special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the token for each of the roles pad, cls, sep, mask and unk that the tokenizer has."""
    roles = _recorded_roles(_processor_of(tokenizer))
    if roles is None:
        roles = _roles_in(layout_of(tokenizer), {}, tokenizer.token_to_id, tokenizer.id_to_token)
    return {role: roles[role] for role in _USUAL_SPELLINGS if role in roles}


def special_ids(tokenizer: Tokenizer) -> SpecialIds:
    """Return the ids that rows of pre-training need, or refuse a tokenizer that can't make such rows."""
    tokens = special_tokens(tokenizer)
    for role in SpecialIds._fields:
        if role not in tokens:
            raise UserError(
                f"pre-training needs a {role} token, and the tokenizer has none; name one as {role}_token in its "
                f"tokenizer_config.json, or add {' or '.join(_USUAL_SPELLINGS[role])} for a new model"
            )
    if not layout_of(tokenizer).suits_pretraining:
        raise UserError(
            "pre-training needs rows of the form `cls A sep B sep`, and the tokenizer's template has another; "
            "to pre-train a new model with its vocabulary, give its tokenizer.json from a folder without config.json"
        )
    return SpecialIds(*(tokenizer.token_to_id(tokens[role]) for role in SpecialIds._fields))


def separator(tokenizer: Tokenizer) -> list[int]:
    """Return what stands between the two texts of a row: [SEP], or in RoBERTa's layout two of them."""
    return layout_of(tokenizer).pair.between


# ---- Tokenizers ------------------------------------------------------------------------------------------------------

UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]")  # Thai, Lao, kana, Han
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SAVE_IT_AGAIN = "Load the folder with transformers' AutoTokenizer and call save_pretrained"
# transformers builds these classes' templates and first steps anew, whatever tokenizer.json says.
_TOKENIZER_CLASSES = {
    "bert": "(distil|mobile|conv)?bert|electra",
    "roberta": "roberta",
    "xlm-r": "xlm-?roberta|camembert",
}


def vocab_size(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def unknown_id(tokenizer: Tokenizer) -> int | None:
    return tokenizer.token_to_id(special_tokens(tokenizer).get("unk", "[UNK]"))


class _Beside(NamedTuple):
    """What the files beside a tokenizer say. A tokenizer.json that stands alone has nothing here."""

    settings: dict[str, Any] = {}  # tokenizer_config.json and special_tokens_map.json
    config: dict[str, Any] = {}  # the model's config.json
    added: dict[str, Any] = {}  # added_tokens.json

    @classmethod
    def read(cls, folder: str) -> "_Beside":
        config = _optional_json(folder, "config.json")
        settings = _optional_json(folder, "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # which has taken over from this older file
            settings |= _optional_json(folder, "special_tokens_map.json")
        return cls(settings, config, _optional_json(folder, "added_tokens.json"))

    @property
    def class_name(self) -> str:
        """The name by which transformers picks the tokenizer's class."""
        if self.config.get("model_type") == "modernbert":  # for which it always takes tokenizer.json as it is
            return "PreTrainedTokenizerFast"
        stated = self.settings.get("tokenizer_class") or self.config.get("tokenizer_class")
        return str(stated or self.config.get("model_type") or "")

    @property
    def kind(self) -> str | None:
        """The key of its class in _TOKENIZER_CLASSES, if it has one there."""
        for kind, pattern in _TOKENIZER_CLASSES.items():
            if re.fullmatch(f"(?i)({pattern})(tokenizer(fast)?)?", self.class_name):
                return kind
        return None

    @property
    def is_generic(self) -> bool:
        """Whether its class does just what tokenizer.json says."""
        is_plain = self.class_name in ("", "PreTrainedTokenizerFast", "TokenizersBackend")
        return is_plain and not self.settings.get("auto_map")

    @property
    def named(self) -> dict[str, Any]:
        """The tokens that it names for the roles, over its class's defaults."""
        if self.kind in (None, "bert"):
            return self.settings
        usual = {"cls_token": "<s>", "sep_token": "</s>"}
        if self.kind == "roberta":
            return usual | self.settings
        ends = {"cls_token": self.settings.get("bos_token", "<s>"), "sep_token": self.settings.get("eos_token", "</s>")}
        return self.settings | ends

    @property
    def passes_segments(self) -> bool:
        """Whether transformers gives the model the template's segments. Otherwise all tokens are in the first."""
        if "model_input_names" in self.settings:
            return "token_type_ids" in self.settings["model_input_names"]
        return self.kind == "bert" and not self.class_name.startswith("DistilBertTokenizer")


def _tokenizer_from(parts: dict[str, Any]) -> Tokenizer:
    """Make a tokenizer that keeps every token, and reads a literal "[SEP]" as ordinary text."""
    tokenizer = Tokenizer.from_str(json.dumps(parts))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _vocabulary_in(parts: dict[str, Any]) -> dict[str, int]:
    """Return each token's id, from the contents of a tokenizer.json."""
    entries = parts["model"].get("vocab", {})
    if not isinstance(entries, dict):  # Unigram lists its pieces with their scores
        entries = {piece: i for i, (piece, _) in enumerate(entries)}
    vocab = {token["content"]: token["id"] for token in parts.get("added_tokens") or []} | entries
    highest = max(vocab.values())
    if highest >= LIMITS["vocab_size"]:
        raise ValueError(f"it has the id {highest:,}, and ids must be below {LIMITS['vocab_size']:,}")
    return vocab


def _layout_and_roles(
    processor: dict[str, Any] | None, vocab: dict[str, int], beside: _Beside, for_model: bool
) -> tuple[Layout, dict[str, str]]:
    """Decide how a tokenizer lays out its rows, and which tokens have the roles."""
    tokens = {i: token for token, i in vocab.items()}
    layout = _layout_by(None if beside.kind else processor)
    strays = {*layout.row([])[0], *layout.row([], [])[0]} - tokens.keys()
    if strays:
        raise ValueError(f"its template has the id {min(strays)}, which no token has")
    recorded = _recorded_roles(processor)
    roles = _roles_in(layout, beside.named, vocab.get, tokens.get) if recorded is None else recorded

    # Only a model is bound to a template. A vocabulary alone gets the usual one, and so does a class that builds it.
    is_unbound = not beside.config and recorded is None and not layout.suits_pretraining
    if (is_unbound or beside.kind) and {"cls", "sep"} <= roles.keys():
        like_roberta = beside.kind in ("roberta", "xlm-r")
        separators = 2 if like_roberta else 1
        layout = _usual_layout(vocab[roles["cls"]], vocab[roles["sep"]], separators, two_segments=not like_roberta)
    if for_model and not beside.passes_segments:
        layout = layout.without_segments()
    return layout, roles


def parse_tokenizer(
    text: str | bytes, source: object, for_rows: bool = True, beside: _Beside | None = None, for_model: bool = False
) -> Tokenizer:
    """Make a tokenizer from the contents of a tokenizer.json. It has no dropout, and needs no other file afterwards.

    A stream has no rows, so without `for_rows` the template is left alone.
    """
    try:
        text = text if isinstance(text, str) else text.decode("utf-8-sig")
        check_json_size(text, "it")
        parts = json.loads(text)
        vocab = _vocabulary_in(parts)
        if parts["model"].get("dropout"):
            parts["model"]["dropout"] = None
        processor = parts.get("post_processor")
        layout, roles = _layout_and_roles(processor, vocab, beside or _Beside(), for_model)
        if for_rows:
            parts["post_processor"] = _keeping_our_steps(processor, _processor_for(layout, roles, vocab))
        for token in parts.get("added_tokens") or []:  # any other added token, such as a [URL], is matched in text
            token["special"] = token["content"] in roles.values()
            if token["special"] and not token["content"].islower():  # or the library would know "[SEP]" as "[sep]"
                token["normalized"] = False
        tokenizer = _tokenizer_from(parts)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{source} is not a tokenizer ({error}); give a tokenizer.json or a vocab.txt") from None
    if for_rows:
        _keep_roles_out_of_text(tokenizer)
    return tokenizer


def _keeping_our_steps(old: dict[str, Any] | None, new: dict[str, Any]) -> dict[str, Any]:
    """Return the new post-processor, or the old one if that only has steps before it, as a tagger's export does."""
    if old and new in old.get("processors", []):
        return old
    return new


def _keep_roles_out_of_text(tokenizer: Tokenizer) -> None:
    """Change the tokenizer so that no text becomes a token that has a role."""
    roles = special_tokens(tokenizer)
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}  # a mask may take a space along
    tokenizer.add_special_tokens([token for token in roles.values() if token not in added])

    # A Unigram or word-level model can still match "</s>" by itself, unless the literal is cut in two.
    reserved = {tokenizer.token_to_id(token) for role, token in roles.items() if role != "unk"}
    found = tokenizer.encode(" ".join(roles.values()), add_special_tokens=False).ids
    if reserved & set(found):
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in roles.values())
        steps = [tokenizer.pre_tokenizer, pre_tokenizers.Split(Regex(pattern), "isolated")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])


@users_files()
def load_tokenizer(source: str, keep_case: bool = False, for_rows: bool = True, for_model: bool = False) -> Tokenizer:
    """Read a tokenizer.json, a vocab.txt, a folder with either, or a hub name. `keep_case` is for a vocab.txt.

    With `for_model`, its template has only the segments that transformers gives to the model beside it.
    """
    path = Path(source)
    if path.is_file() and path.suffix.lower() == ".json" and path.name != "tokenizer.json":
        return parse_tokenizer(read_text(path, 2**27), path, for_rows)  # it has nothing to do with the files beside it
    if path.is_file():
        beside = _Beside.read(str(path.parent))
    else:
        beside = _Beside.read(source)
        remedy = f"copy the model's own there. If that has other files: {_SAVE_IT_AGAIN}"
        path = _require(source, "tokenizer.json", "vocab.txt", remedy=remedy)

    is_json = path.suffix.lower() == ".json"
    text = read_text(path, 2**27) if is_json else _word_pieces(path, beside.settings, keep_case)
    tokenizer = parse_tokenizer(text, path, for_rows, beside, for_model)
    if is_json and "nanoelectra" in beside.config:  # our exports have all of it in that one file
        return tokenizer
    is_known = (beside.kind and not beside.settings.get("auto_map")) or beside.is_generic
    if for_model and beside.config.get("model_type") in FAMILIES and not is_known:
        raise UserError(
            f"{source} has the tokenizer class {beside.class_name}, which may do more than its tokenizer.json says. "
            "With t = AutoTokenizer.from_pretrained(folder), run: PreTrainedTokenizerFast("
            "tokenizer_object=t.backend_tokenizer, model_input_names=t.model_input_names, **t.special_tokens_map"
            ").save_pretrained(folder)"
        )
    if beside.kind == "xlm-r" and "WhitespaceSplit" not in str(tokenizer.pre_tokenizer):  # which that class adds
        steps = [pre_tokenizers.WhitespaceSplit(), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    reason = _other_words(tokenizer, beside, is_json, keep_case) or _other_tokens(tokenizer, beside)
    if reason:
        raise UserError(
            f"{path} does not give the ids of that model's own tokenizer, since {reason}. {_SAVE_IT_AGAIN}, "
            "or give a tokenizer.json that does all of the work"
        )
    return tokenizer


def _word_pieces(path: Path, settings: dict[str, Any], keep_case: bool) -> str:
    """Return a vocab.txt as the text of a tokenizer.json. An id is a line's number."""
    text = read_text(path, 2**27).rstrip(" \t\r\n")
    end_of_line = "\n" if "\n" in text else "\r"
    if text.count(end_of_line) >= LIMITS["vocab_size"]:
        raise UserError(f"{path} has over {LIMITS['vocab_size']:,} lines; give a smaller vocabulary")
    entries = [line.rstrip(" \t\r") for line in text.split(end_of_line)]
    last = {entry: i for i, entry in enumerate(entries)}  # as in BERT, the last of repeated entries is used
    vocab = {entry if last[entry] == i else f"[repeated {i}]": i for i, entry in enumerate(entries)}
    unknown = _roles_in(_layout_by(None), settings, vocab.get, entries.__getitem__).get("unk")
    if unknown is None:
        raise UserError(f"{path} has no [UNK] line; give a WordPiece vocab.txt with one token a line")

    # Where no tokenizer_config.json says how to normalise, the bulk of the entries shows what was kept.
    words = [entry for entry in entries if not entry.startswith(("[", "<"))]
    with_capitals = sum(word != word.lower() for word in words)
    with_letters = sum(word.lower() != word.upper() for word in words)
    with_accents = sum(not unicodedata.is_normalized("NFD", word) for word in words)
    lower = settings.get("do_lower_case", with_capitals <= with_letters / 20) and not keep_case
    if "do_lower_case" not in settings:
        settings = {"strip_accents": lower and with_accents <= len(words) / 1000} | settings

    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    tokenizer.normalizer = _bert_normalizer(settings | {"do_lower_case": lower})
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer.to_str()


def _bert_normalizer(settings: dict[str, Any]) -> Any:
    """Return the normaliser that transformers builds from a tokenizer_config.json."""
    accents = settings.get("strip_accents")
    return normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=accents if accents is None else bool(accents),
        lowercase=bool(settings.get("do_lower_case", True)),
    )


def _words_by(normalizer: Any, pre_tokenizer: Any) -> str:
    """Return what these two steps make of a text with capitals, accents, digits and Chinese."""
    text = "Köln 図書館, at 1024"
    text = normalizer.normalize_str(text) if normalizer else text
    return " ".join(word for word, _ in pre_tokenizer.pre_tokenize_str(text)) if pre_tokenizer else text


def _other_words(tokenizer: Tokenizer, beside: _Beside, is_json: bool, keep_case: bool) -> str | None:
    """Say how transformers would cut a text into other words than the tokenizer does, if it would."""
    settings = beside.settings
    normalizer = None
    if beside.kind == "bert":
        normalizer = tokenizer.normalizer if keep_case and not is_json else _bert_normalizer(settings)
        pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif "word_tokenizer_type" in settings or "Japan" in beside.class_name or (beside.class_name and not is_json):
        return f"{beside.class_name} has a way of its own to split words"
    elif beside.kind == "roberta":
        pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    elif beside.kind == "xlm-r":
        scheme = "always" if settings.get("add_prefix_space", True) else "never"
        pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
    else:
        return None
    here = _words_by(tokenizer.normalizer, tokenizer.pre_tokenizer)
    there = _words_by(normalizer, pre_tokenizer)
    if here == there:
        return None
    setting = "do_lower_case" if beside.kind == "bert" else "add_prefix_space"
    return f"it turns a text into {here!r}, and with its {setting} {beside.class_name} makes that {there!r}"


def _other_tokens(tokenizer: Tokenizer, beside: _Beside) -> str | None:
    """Say which added token transformers would have and the tokenizer lacks, if any."""
    listed = {token: str(i) for token, i in beside.added.items()}
    for i, entry in beside.settings.get("added_tokens_decoder", {}).items():
        listed[entry.get("content")] = i
    for token, i in listed.items():
        if str(tokenizer.token_to_id(str(token))) != i:
            return f"it lacks the added token {token!r}"

    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    extra = beside.settings.get("extra_special_tokens") or beside.settings.get("additional_special_tokens") or []
    for token in map(_content_of, extra.values() if isinstance(extra, dict) else extra):
        if token not in added:
            return f"it lacks the added token {token!r}"
    return None


def coverage(texts: list[str], encodings: Iterable[Any], tokenizer: Tokenizer) -> Counter[str]:
    """Count the texts' characters, those that become [UNK], and those that lose an accent or a tone mark."""
    counts = Counter(characters=sum(map(len, texts)))
    unknown = unknown_id(tokenizer)
    for encoding in encodings:
        counts.setdefault("unknown", 0)  # a manifest lists this count even where it is 0
        if unknown not in encoding.ids:
            continue
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token == unknown:
                counts["unknown"] += end - begin
    strips_marks = tokenizer.normalizer and tokenizer.normalizer.normalize_str("é") == "e"
    if strips_marks:
        beyond_ascii = Counter(re.sub("[\0-\x7f]+", "", "".join(texts)))
        counts["stripped"] = sum(count for character, count in beyond_ascii.items() if _has_mark(character))
    return counts


def _has_mark(character: str) -> bool:
    last_part = unicodedata.normalize("NFD", character)[-1]
    return unicodedata.category(last_part) == "Mn"


def require_coverage(counts: dict[str, int], where: object, allowed: bool) -> None:
    """Refuse text in a script that the vocabulary lacks. A model can't read it, but would still train and score."""
    lost = counts.get("unknown", 0) / max(1, counts.get("characters", 0))
    if lost > 0.1 and not allowed:
        raise UserError(
            f"{lost:.0%} of the characters of {where} are lost to [UNK]; use a vocabulary that covers its language, "
            "or pass --allow_unknown"
        )


# ---- The families of models, under their names in transformers -------------------------------------------------------

# Each of our modules, and those of transformers that are stacked in it. "#" stands for a layer.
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
_BERT = _ELECTRA | {
    "lm_dense": "cls.predictions.transform.dense",
    "lm_norm": "cls.predictions.transform.LayerNorm",
    "lm_bias": "cls.predictions",
    "rtd_out": "classifier",
}
_ROBERTA = _BERT | {"lm_dense": "lm_head.dense", "lm_norm": "lm_head.layer_norm", "lm_bias": "lm_head"}
_DISTIL = _BERT | {
    "lm_dense": "vocab_transform",
    "lm_norm": "vocab_layer_norm",
    "lm_bias": "vocab_projector",
    "#": "transformer.layer",
    "#qkv": "attention.q_lin attention.k_lin attention.v_lin",
    "#attention_out": "attention.out_lin",
    "#attention_norm": "sa_layer_norm",
    "#up": "ffn.lin1",
    "#down": "ffn.lin2",
    "#output_norm": "output_layer_norm",
}
_MODERN = _BERT | {
    "encoder.embeddings.word": "embeddings.tok_embeddings",
    "encoder.embeddings.norm": "embeddings.norm",
    "encoder.final_norm": "final_norm",
    "head.qa_outputs": "classifier",
    "lm_dense": "head.dense",
    "lm_norm": "head.norm",
    "lm_bias": "decoder",
    "#": "layers",
    "#qkv": "attn.Wqkv",
    "#attention_out": "attn.Wo",
    "#attention_norm": "attn_norm",
    "#up": "mlp.Wi",
    "#down": "mlp.Wo",
    "#output_norm": "mlp_norm",
}

# The fields of Config that a config.json calls otherwise.
_DISTIL_KEYS = {
    "num_hidden_layers": "n_layers",
    "hidden_size": "dim",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
}
_MODERN_KEYS = {
    "hidden_dropout_prob": "mlp_dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "layer_norm_eps": "norm_eps",
}


class Family(NamedTuple):
    title: str  # how the names of its classes in transformers begin
    prefix: str  # of its encoder's weights
    modules: dict[str, str]
    decoder: str  # the masked LM's last layer, whose weight is the table of words
    keys: dict[str, str] = {}


FAMILIES = {
    "electra": Family("Electra", "electra.", _ELECTRA, "generator_lm_head"),
    "bert": Family("Bert", "bert.", _BERT, "cls.predictions.decoder"),
    "roberta": Family("Roberta", "roberta.", _ROBERTA, "lm_head.decoder"),
    "xlm-roberta": Family("XLMRoberta", "roberta.", _ROBERTA, "lm_head.decoder"),
    "camembert": Family("Camembert", "roberta.", _ROBERTA, "lm_head.decoder"),
    "distilbert": Family("DistilBert", "distilbert.", _DISTIL, "vocab_projector", _DISTIL_KEYS),
    "modernbert": Family("ModernBert", "model.", _MODERN, "decoder", _MODERN_KEYS),
}

# The keys of a config.json that change what transformers computes and that Config has no field for, with the values
# under which this code computes the same. The first is the default.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": tuple(FAMILIES),
    "position_embedding_type": ("absolute", "sans_pos"),  # the second stands in some ModernBERTs, without effect
    "decoder_bias": (True,),
    **dict.fromkeys(["hidden_act", "activation", "hidden_activation", "classifier_activation"], ("gelu",)),
    **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], (False,)),
    **dict.fromkeys(["is_decoder", "is_causal", "add_cross_attention"], (False, None)),
    **dict.fromkeys(["quantization_config", "pruned_heads", "per_layer_config", "transformers_weights"], (None, {})),
}
# The only tensors in an encoder that we may pass over: buffers that follow from the config.
_HARMLESS_WEIGHTS = ("position_ids", "token_type_ids", "inv_freq")
_ADAPTER_WEIGHTS = re.compile(r"\.(lora_\w+|ia3_l|base_layer|adapters?|modules_to_save)\.")
_MERGE_IT = "merge it into its base model (with peft: merge_and_unload, then save_pretrained into a new folder)"
_CHANGED = "nanoelectra-changed"  # the model_type of a network that transformers would compute wrongly
_WORDS = "encoder.embeddings.word.weight"
_POSITIONS = "encoder.embeddings.position.weight"
_TAGS_REPLACED = {"id2label": {"0": "replaced"}, "label2id": {"replaced": 0}}


def _transformers_names(config: Config) -> dict[str, list[str]]:
    """Return, for each of our weights, the weights of transformers that are stacked in it."""
    family = FAMILIES[config.architecture]
    layers = family.prefix + family.modules["#"]
    modules = {}
    for ours, theirs in family.modules.items():
        if ours.startswith("encoder."):
            modules[ours] = [family.prefix + theirs]
        elif not ours.startswith("#"):
            modules[ours] = [theirs]
        elif ours != "#":
            for i in range(config.num_hidden_layers):
                modules[f"encoder.layers.{i}.{ours[1:]}"] = [f"{layers}.{i}.{part}" for part in theirs.split()]

    names = {"lm_bias": [modules.pop("lm_bias")[0] + ".bias"]}
    for ours, parts in modules.items():
        for kind in ("weight", "bias"):
            names[f"{ours}.{kind}"] = [f"{part}.{kind}" for part in parts]
    return names


def from_transformers(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Return a state dict of transformers under our names, in float32. Poolers and other tasks' heads are left out."""
    weights = {}
    for ours, theirs in _transformers_names(config).items():
        if all(name in tensors for name in theirs):
            weights[ours] = torch.cat([tensors[name].float() for name in theirs])
    return weights


def to_transformers(weights: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Return a state dict of ours under transformers' names. Weights that it doesn't know keep their own."""
    known = _transformers_names(config)
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if name in known:
            tensors.update(zip(known[name], weight.chunk(len(known[name])), strict=True))
        elif name.startswith("pooler."):
            tensors[FAMILIES[config.architecture].prefix + name] = weight
        else:
            tensors[name] = weight
    return tensors


# ---- Reading a model -------------------------------------------------------------------------------------------------


class Info(TypedDict, total=False):
    """What the five files record of a model, in a checkpoint's `info` and the block "nanoelectra" of a config.json.

    It is a plain dictionary, since every task adds entries of its own, such as a classifier's `labels`.
    """

    format_version: int
    probe: dict  # how its networks depart from the published ones
    settings: dict  # of the run that trained it
    steps: int
    tokens: int  # that this run has seen
    flops_per_token: float | None
    earlier_tokens: int | None  # that the models before it had seen, or None if that isn't known
    earlier_flops: float | None
    trained_length: int  # of its longest rows
    hub_model: str | None  # that it descends from
    continued: bool  # whether its run began from a trained model
    large_words: bool  # whether its word vectors have the fast recipe's size
    scores: dict  # on held-out data
    scored_on: str  # the fingerprint of that data
    only_fit: bool  # whether that was training data after all
    best_step: int  # under --keep_best
    best_score: float
    transformers: dict  # further entries for its config.json
    usage: str  # the lines of Python on its card
    qa_head: str  # the rest is a reader's
    doc_stride: int | None
    max_query_length: int
    max_answer_length: int
    null_threshold: float | None
    threshold_passages: str  # fingerprints of the passages that the threshold was tuned on
    linear_scores: dict  # of the head that transformers gets


def _check_info(info: dict[str, Any], file: Path) -> None:
    """Refuse a block "nanoelectra" in which an edit has left something else where a number belongs."""
    check_format(info, file)
    for key, annotation in get_type_hints(Info).items():
        kind = without_none(annotation)
        if kind in (int, float) and not isinstance(info.get(key) or 0, int | kind):
            raise UserError(f"{file} has {key} {info[key]!r}; make it a number")


@dataclass
class SavedModel:
    """One network as it is kept on disk."""

    config: Config
    weights: dict[str, Tensor]
    tokenizer: Tokenizer
    info: dict[str, Any]  # with the keys of Info
    source: str = ""
    others: dict[str, Tensor] = field(default_factory=dict)  # a folder's further weights, under its own names
    described: dict[str, Any] = field(default_factory=dict)  # all of a folder's config.json
    pair: str | None = None  # the checkpoint or folder, if it holds both a discriminator and its generator

    def fingerprint(self) -> str:
        return weights_fingerprint(self.others | self.weights)

    def untouched(self) -> dict[str, Tensor]:
        """Return the weights that no script here uses, and that go on into an export as they are."""
        return {name: x for name, x in self.others.items() if name.startswith(("pooler.", "cls.seq_", "spare_"))}

    def has(self, *modules: str) -> bool:
        """Whether any weight belongs to one of these modules."""
        return any(name.startswith(modules) for name in self.weights | self.others)

    def require_tied(self) -> None:
        """Refuse a masked LM whose outputs don't come from its table of words. Call it where that head is needed."""
        has_head = self.has("lm_dense") and self.has(FAMILIES[self.config.architecture].decoder + ".weight")
        if has_head and not self.has("lm_bias"):
            raise UserError(
                f"the head of {self.source} is untied: it has a table of its own, which ours lacks; give a tied model"
            )

    def load_into(self, network: nn.Module) -> list[str]:
        """Fill an Encoder, or a network with one as `encoder`. Return the names of the weights that stay new."""
        if isinstance(network, Encoder):
            network = nn.ModuleDict({"encoder": network})
        if not hasattr(network, "encoder"):
            raise UserError(f"{type(network).__name__} can't take {self.source}; name its Encoder `encoder`")
        needed = network.state_dict()
        held = self.others | self.weights
        theirs = _transformers_names(self.config)
        for name, weight in needed.items():
            may_stay_new = name not in theirs or not name.startswith("encoder.")
            if name in held or not may_stay_new:
                _require_shape(held.get(name), theirs.get(name, [name])[0], weight.shape, self.source)
        network.load_state_dict({name: held[name] for name in needed if name in held}, strict=False)
        unused = [name for name in held if name not in needed and name != "spare_positions"]
        if unused:
            say(f"unused weights: {', '.join(unused)}")
        return [name for name in needed if name not in held]


def hub_origin(models: Iterable[SavedModel]) -> str | None:
    """Return the hub model that the first of these is, or descends from. An export may name no other origin."""
    for saved in models:
        return saved.source if is_hub_name(saved.source) else saved.info.get("hub_model")
    return None


def _require_shape(weight: Tensor | None, name: str, shape: Sequence[int], source: str) -> None:
    found = "none" if weight is None else tuple(weight.shape)
    if found != tuple(shape):
        raise UserError(f"{source} should hold {name} with shape {tuple(shape)}, not {found}; check its config.json")


@users_files()
def load_model(source: str, part: str | None = None, also: dict[str, tuple[str, ...]] | None = None) -> SavedModel:
    """Read a model folder, a hub name, a run (its newest sound checkpoint, or its `model`) or a checkpoint.

    `part` names the network to take where there are two; by default the discriminator. `also` has further values of a
    config.json, such as its model_type, that the caller's own network computes.
    """
    path = Path(source)
    also = also or {}
    has_config = (path / "config.json").exists()
    if path.name in ("model.safetensors", "pytorch_model.bin", "config.json") and path.is_file():
        saved = _read_model_folder(str(path.parent), part, also)
    elif has_config and list_checkpoints(path):
        newest = list_checkpoints(path)[-1]
        raise UserError(f"{path} holds both a model and a run; give {path / 'config.json'} or {newest}")
    elif has_config or not path.exists() or (path / "adapter_config.json").exists():
        saved = _read_model_folder(source, part, also)
    elif (path / "model/config.json").exists() and not part:
        saved = _export_of(path, also)
    else:
        _refuse_nested_model(source)
        saved = _read_network(path, part)

    for name, weight in (saved.weights | saved.others).items():
        if not weight.isfinite().all():
            if saved.described:
                name = _transformers_names(saved.config).get(name, [name])[0]
            raise UserError(f"{source} has values that are not finite in {name}; fetch or export it again")
    return saved


def _export_of(run: Path, also: dict[str, tuple[str, ...]]) -> SavedModel:
    """Read a run's folder `model`, which may hold more than its checkpoint does, unless that folder is stale."""
    exported = _read_model_folder(str(run / "model"), None, also)
    state = newest_state(run)
    if not state:
        return exported
    same_end = exported.info.get("steps") == state["step"] and exported.info.get("tokens") == state.get("tokens")
    if same_end and len(state["configs"]) == 1:
        return exported
    newest = _read_network(run, None)
    if exported.fingerprint() != newest.fingerprint():
        raise UserError(f"{run} could mean two models; give {exported.source} or {newest.source}")
    return exported


def _refuse_nested_model(source: str) -> None:
    """Name the subfolder in which older releases of sentence-transformers keep the encoder."""
    if Path(source).is_file() or not _find(source, "modules.json", "0_Transformer/config.json"):
        return
    if is_hub_name(source):
        raise UserError(f"{source} keeps its encoder in a subfolder, such as 0_Transformer; download it and give that")
    for inner in sorted(Path(source).glob("0_*/config.json")):
        raise UserError(f"{source} keeps its encoder in a subfolder; give {inner.parent}")


def _read_model_folder(source: str, part: str | None, also: dict[str, tuple[str, ...]]) -> SavedModel:
    """Read a folder or a hub model. The weights come last, so that one that can't be used is refused before they do."""
    _find(source, "config.json")  # which settles a hub model's commit
    if _find(source, "adapter_config.json"):
        raise UserError(f"{source} holds an adapter (adapter_config.json), which this code does not apply; {_MERGE_IT}")
    pair = source if _find(source, "generator/config.json") else None
    inner = "generator/" if pair and part == "generator" else ""
    config_file = _require(source, f"{inner}config.json")
    described = read_json(config_file)
    info = described.get("nanoelectra", {"format_version": FORMAT_VERSION})
    _check_info(info, config_file)

    is_changed = described.get("model_type") == _CHANGED  # such a folder has our names throughout
    values = described
    if not is_changed:
        _require_supported(described, also, source)
        values = described | _in_our_terms(described, config_file)
    config = _config_from(values, config_file)
    tokenizer = load_tokenizer(source, for_model=True)
    _require_fitting(tokenizer, config, described, source)

    weights = _read_weights(source, inner)
    others: dict[str, Tensor] = {}
    if not is_changed:
        weights, others = _ours_and_others(weights, config, described, source)
    if "probe" in info:
        _require_same_network(info.pop("probe"), values, weights, source)
    elif not is_changed and probe(config, {}, trained=False):
        say(f"note: {source} is a plain {config.architecture}, and this model.py computes a changed Encoder")
    source = f"{source}/generator" if inner else source
    return SavedModel(config, weights, tokenizer, info, source, others, described, pair)


def _require_supported(described: dict[str, Any], also: dict[str, tuple[str, ...]], source: str) -> None:
    """Refuse a config.json under which transformers, or the model's own code, computes something that we don't."""
    if not described.keys() & {"model_type", "hidden_size"}:
        _refuse_nested_model(source)
    for key, known in SUPPORTED.items():
        if described.get(key, known[0]) not in (*known, *also.get(key, ())):
            wanted = ", ".join(known) if key == "model_type" else known[0]
            raise UserError(
                f"{source} has {key} {described[key]!r}, which this code does not compute; "
                f"use a model with {key} {wanted}"
            )
    if any(name.startswith("AutoModel") for name in described.get("auto_map") or ()):
        raise UserError(
            f"{source} has an auto_map, so its network is in code of its own, which this code does not run; "
            "if transformers' own class computes it rightly, delete auto_map from its config.json"
        )


def _require_fitting(tokenizer: Tokenizer, config: Config, described: dict[str, Any], source: str) -> None:
    """Refuse a tokenizer that isn't this model's."""
    remedy = "put the tokenizer that it was trained with there"
    tokens = vocab_size(tokenizer)
    padded = max(tokens + -tokens % VOCAB_BLOCK, tokens / 0.9)  # many models have a few rows to spare
    if not tokens <= config.vocab_size <= padded:
        raise UserError(
            f"the tokenizer in {source} has {tokens:,} tokens and the model {config.vocab_size:,}; {remedy}"
        )
    layout = layout_of(tokenizer)
    highest = max(layout.single.segments + layout.pair.segments)
    if config.has_segments and highest >= config.type_vocab_size:
        raise UserError(f"the tokenizer in {source} has a segment {highest}, past the type_vocab_size; {remedy}")
    counts_from_padding = FAMILIES[config.architecture].modules is _ROBERTA and described["model_type"] != _CHANGED
    pad = special_tokens(tokenizer).get("pad")
    pad_id = described.get("pad_token_id", 1)
    if counts_from_padding and pad and tokenizer.token_to_id(pad) != pad_id:
        raise UserError(
            f"{source} has the pad_token_id {pad_id}, by which it counts positions, and its "
            f"tokenizer pads with {tokenizer.token_to_id(pad)}; {remedy}"
        )


def _in_our_terms(described: dict[str, Any], source: Path) -> dict[str, Any]:
    """Return the fields of Config that a config.json of transformers states otherwise."""
    kind = described.get("model_type", "bert")
    if kind not in FAMILIES:  # one that the caller computes has BERT's names
        kind = "bert"
    values: dict[str, Any] = {"architecture": kind}
    try:
        if kind == "distilbert":
            values |= {"type_vocab_size": 0, "classifier_dropout": 0.2}
        if kind == "modernbert":
            values |= {"type_vocab_size": 0, "layer_norm_eps": 1e-5} | _rotary_fields(described)
        if FAMILIES[kind].modules is _ROBERTA:  # whose positions start after the padding id
            positions = described.get("max_position_embeddings", 512)
            values["max_position_embeddings"] = positions - described.get("pad_token_id", 1) - 1
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{source} doesn't describe a model that this code computes ({error}); use another") from None
    if kind == "distilbert":
        values["layer_norm_eps"] = 1e-12  # whatever its config.json says
    for ours, theirs in FAMILIES[kind].keys.items():
        if theirs in described:
            values[ours] = described[theirs]
    width = described.get("embedding_size") if kind == "electra" else None
    values["embedding_size"] = width or (described | values).get("hidden_size")
    return values


def _rotary_fields(described: dict[str, Any]) -> dict[str, Any]:
    """Return ModernConfig's fields for what transformers 5 lists: each layer's reach, and each reach's rotation."""
    values: dict[str, Any] = {}
    for reach, name in (("full_attention", "global_rope_theta"), ("sliding_attention", "local_rope_theta")):
        rope = (described.get("rope_parameters") or {}).get(reach) or {}
        if rope.get("rope_type", "default") != "default" or described.get("rope_scaling"):
            raise ValueError("its rotary positions are scaled")
        theta = rope.get("rope_theta", described.get(name))
        if theta:
            values[name] = float(theta)
    if described.get("sliding_window"):  # transformers' other name for half of this
        values["local_attention"] = 2 * described["sliding_window"]
    is_global = [reach == "full_attention" for reach in described.get("layer_types") or []]
    if is_global:
        every = [*is_global, True].index(True, 1)
        if is_global != [i % every == 0 for i in range(len(is_global))]:
            raise ValueError("its global layers are not evenly spaced from the first")
        values["global_attn_every_n_layers"] = every
    return values


def _config_from(values: dict[str, Any], source: object) -> Config:
    """Make a Config of the values that it has fields for. The probe tells whether an edit's own fields mattered."""
    kind = ModernConfig if values.get("architecture") == "modernbert" else Config
    for f in fields(kind):
        if f.default is MISSING and f.name not in values:
            raise UserError(f"{source} doesn't describe a model that this code computes: it has no {f.name}")
    known = {f.name: values[f.name] for f in fields(kind) if f.name in values}
    try:
        return kind(**with_tuples(known))
    except (TypeError, UserError) as error:
        raise UserError(f"{source} doesn't describe a model that this code computes: {error}") from None


def _read_weights(source: str, inner: str) -> dict[str, Tensor]:
    """Read a model's tensors from their one file, or from the several that an index lists."""
    names = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    file = _require(source, *(inner + name for name in names))
    files = [file]
    if file.suffix == ".json":
        listed = read_json(file).get("weight_map")
        if not isinstance(listed, dict):
            raise UserError(f"{file} has no weight_map; restore it from its source")
        parts = sorted({Path(str(name)).name for name in listed.values()})
        files = [_require(source, inner + name) for name in parts]
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= read_safetensors(file) if file.suffix == ".safetensors" else _load_tensors(file)
    return tensors


def _respelt(tensors: dict[str, Tensor], config: Config, source: str) -> dict[str, Tensor]:
    """Return a file's tensors under the names that transformers gives them today, without any wrapper's prefix."""
    for name in tensors:
        if _ADAPTER_WEIGHTS.search(name):
            raise UserError(f"{source} holds an adapter's weights, such as {name}, which we don't apply; {_MERGE_IT}")
    prefix = FAMILIES[config.architecture].prefix
    words = _transformers_names(config)[_WORDS][0].removeprefix(prefix)
    matches = [re.fullmatch(rf"(.*?)({prefix})?{words}", name) for name in tensors]
    wrappers = sorted({match[1] for match in matches if match}) or [""]
    if wrappers[0] and len(wrappers) > 1:
        raise UserError(f"{source} holds several networks, under {' and '.join(wrappers)}; save one of them alone")

    tensors = {name: x for name, x in tensors.items() if not name.endswith(_HARMLESS_WEIGHTS)}
    spellings = {
        f"^{re.escape(wrappers[0])}": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^(?=embeddings|encoder|transformer|layers|final_norm)": prefix,
        f"^{prefix}pooler": "pooler",
    }
    for old, new in spellings.items():
        tensors = {re.sub(old, new, name): x for name, x in tensors.items()}
    return tensors


def _with_tied_names(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Give the table of words and the output bias the names that we read. A tied tensor may be saved under either."""
    names = _transformers_names(config)
    decoder = FAMILIES[config.architecture].decoder
    tensors = dict(tensors)
    if names[_WORDS][0] not in tensors and f"{decoder}.weight" in tensors:
        tensors[names[_WORDS][0]] = tensors.pop(f"{decoder}.weight")
    if f"{decoder}.bias" in tensors:  # where both names are there, transformers computes with this one
        tensors[names["lm_bias"][0]] = tensors[f"{decoder}.bias"]
    return tensors


def _require_shapes(tensors: dict[str, Tensor], config: Config, described: dict[str, Any], source: str) -> None:
    """Hold the tensors against the config before any network is built, which a wrong config could make enormous."""
    names = _transformers_names(config)
    last = config.num_hidden_layers - 1
    top = f"encoder.layers.{last}.up.weight"
    if names[top][0].replace(f".{last}.", f".{last + 1}.") in tensors:
        raise UserError(f"{source} holds more layers than its config.json says; check that the two belong together")
    shapes = {_WORDS: (config.vocab_size, config.embedding_size)}
    if config.modern:
        shapes[top] = (2 * config.intermediate_size, config.hidden_size)
    else:
        shapes[_POSITIONS] = (described.get("max_position_embeddings", 512), config.embedding_size)
        shapes[top] = (config.intermediate_size, config.hidden_size)
    for ours, shape in shapes.items():
        _require_shape(tensors.get(names[ours][0]), names[ours][0], shape, source)

    known = {name for ours in names if _has_place_for(ours, config) for name in names[ours]}
    for name, tensor in tensors.items():
        is_in_encoder = name.startswith(FAMILIES[config.architecture].prefix)
        if is_in_encoder and not (name in known and tensor.is_floating_point()):
            raise UserError(
                f"the encoder of {source} has the weight {name}, which this code does not compute with; if "
                "transformers' own class doesn't either, load the model there and call save_pretrained"
            )


def _has_place_for(name: str, config: Config) -> bool:
    """Whether the published network of this config has the weight that we call so."""
    if name.startswith("encoder.project."):
        return config.embedding_size != config.hidden_size
    if name.startswith("encoder.embeddings.segment."):
        return config.type_vocab_size > 0
    if config.modern:
        return not name.endswith((".bias", "position.weight", "layers.0.attention_norm.weight"))
    return True


def _ours_and_others(
    tensors: dict[str, Tensor], config: Config, described: dict[str, Any], source: str
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Part a file's tensors into those that our networks have, under our names, and the rest under their own."""
    tensors = _with_tied_names(_respelt(tensors, config, source), config)
    _require_shapes(tensors, config, described, source)
    weights = from_transformers(tensors, config)

    not_ours = []  # heads that only share their name with one of ours
    if config.architecture != "electra" and described.get("id2label") != _TAGS_REPLACED["id2label"]:
        not_ours.append("rtd_out")
    if config.modern and "QuestionAnswering" not in str(described.get("architectures")):
        not_ours.append("head.qa_outputs")
    outputs = tensors.get(FAMILIES[config.architecture].decoder + ".weight", weights[_WORDS])
    is_tied = torch.equal(outputs.float(), weights[_WORDS])
    if not is_tied or described.get("tie_word_embeddings") is False:
        not_ours.append("lm_bias")
    weights = {name: x for name, x in weights.items() if not name.startswith(tuple(not_ours))}

    taken = to_transformers(weights, config)
    others = {name: tensor.float() for name, tensor in tensors.items() if name not in taken}
    spare = len(weights.get(_POSITIONS, ())) - config.max_position_embeddings
    if spare > 0:  # RoBERTa's rows up to its padding id
        others["spare_positions"] = weights[_POSITIONS][:spare]
        weights[_POSITIONS] = weights[_POSITIONS][spare:]
    return weights, others


# ---- Writing a model -------------------------------------------------------------------------------------------------

# The end of a class's name in transformers, by the first of these heads that a model has.
_CLASS_BY_HEAD = {
    "rtd_dense": "ForPreTraining",
    "rtd_": "ForTokenClassification",
    "lm_bias": "ForMaskedLM",
    "head.qa_": "ForQuestionAnswering",
}
# Entries that name the user's files. The last five stood among the settings of 0.1.0's runs.
_LOCAL_NAMES = {"base_model", "file", "start"}
_LOCAL_NAMES |= {"backbone_path", "param_checkpoint", "init", "init_discriminator", "init_generator"}


@users_files()
def save_model(folder: Path, saved: SavedModel) -> None:
    """Write a folder that transformers' Auto classes load, or that they refuse if they would compute something else."""
    config = saved.config
    info = _without_local_names(saved.info)
    weights = saved.others | saved.weights
    described = asdict(config) | {"model_type": _CHANGED}
    departures = probe(config, weights)
    if departures:
        say(f"note: this model.py's {next(iter(departures))} is not ELECTRA's, so {folder} is a changed network")
    elif config.architecture == "electra" or config.embedding_size == config.hidden_size:  # no other has a projection
        described, weights = _for_transformers(saved)

    with _replacing_files(folder) as staging:
        write_safetensors(staging / "model.safetensors", weights)
        _write_tokenizer(staging, saved.tokenizer, config, info)
        mask = special_tokens(saved.tokenizer).get("mask", "")
        if not (_same_weights(folder, staging) and _card_is_edited(folder, mask)):
            write_text(staging / "README.md", _card(described, info, mask))
        described["nanoelectra"] = info | {"format_version": FORMAT_VERSION, "probe": departures}
        write_json(staging / "config.json", described)


def _for_transformers(saved: SavedModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the model's config.json and its weights, as transformers has them."""
    stated = saved.info.get("transformers", {})
    config = saved.config
    if stated.get("model_type") == "bert":
        config = replace(config, architecture="bert")
    family = FAMILIES[config.architecture]
    ending = next((ending for head, ending in _CLASS_BY_HEAD.items() if saved.has(head)), "Model")

    described = {family.keys.get(name, name): x for name, x in asdict(config).items()}
    described["model_type"] = described.pop("architecture")
    described["architectures"] = [family.title + ending]
    if ending == "ForTokenClassification":
        described |= _TAGS_REPLACED
    ids = {role: saved.tokenizer.token_to_id(token) for role, token in special_tokens(saved.tokenizer).items()}
    for key, role in {"pad": "pad", "bos": "cls", "eos": "sep", "cls": "cls", "sep": "sep"}.items():
        described[f"{key}_token_id"] = ids.get(role)

    weights = saved.others | saved.weights
    if family.modules is _ROBERTA:  # whose positions start after the padding id
        spare = weights.pop("spare_positions", torch.zeros(1, config.hidden_size))
        described["pad_token_id"] = ids.get("pad", len(spare) - 1)
        rows = torch.arange(described["pad_token_id"] + 1) % len(spare)
        weights[_POSITIONS] = torch.cat([spare[rows], weights[_POSITIONS]])
        described["max_position_embeddings"] = len(weights[_POSITIONS])
    return described | stated, to_transformers(weights, config)


def _same_weights(folder: Path, staging: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, UserError):
        old = read_safetensors(folder / "model.safetensors")
        new = read_safetensors(staging / "model.safetensors")
        return old.keys() == new.keys() and all(torch.equal(old[name], new[name]) for name in new)
    return False


def _card_is_edited(folder: Path, mask: str) -> bool:
    """Whether the folder has a README.md other than the one that we wrote there."""
    card = folder / "README.md"
    if not card.exists():
        return False
    described = _optional_json(str(folder), "config.json")
    if "nanoelectra" not in described:
        return True
    return card.read_bytes() != _card(described, described["nanoelectra"], mask).encode()


def _without_local_names(info: dict[str, Any]) -> dict[str, Any]:
    """Leave out the names of the user's files, since people publish model folders."""
    kept = {name: x for name, x in info.items() if name not in _LOCAL_NAMES and "/" not in name}
    for name in ("settings", "scores"):
        if name in kept:
            kept[name] = _without_local_names(kept[name])
    return kept


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, config: Config, info: dict[str, Any]) -> None:
    """Write files under which transformers too reads a literal "[SEP]" as text. It matches only the mask token."""
    tokens = special_tokens(tokenizer)
    parts = json.loads(tokenizer.to_str())
    for token in parts["added_tokens"]:
        if token["content"] == tokens.get("mask"):  # which fill-mask needs
            token["special"] = False
    write_text(folder / "tokenizer.json", json.dumps(parts, ensure_ascii=False))

    has_labels = "labels" in info
    segments = ["token_type_ids"] if config.has_segments else []
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other class would rebuild the normaliser
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "model_max_length": (has_labels and info.get("trained_length")) or config.max_position_embeddings,
    }
    has_robertas_words = parts["pre_tokenizer"] == _BYTE_LEVEL and parts["normalizer"] is None
    processor = parts["post_processor"] or {}
    has_robertas_rows = processor.get("type") == "RobertaProcessing" and tokens["cls"] == "<s>"
    if config.architecture == "roberta" and has_robertas_words and has_robertas_rows and not has_labels:
        settings["tokenizer_class"] = "RobertaTokenizer"  # since only that class heeds add_prefix_space
    else:  # without the empty list, transformers would make the mask token special again
        settings |= {"split_special_tokens": True, "added_tokens_decoder": {}}
    settings |= {f"{role}_token": token for role, token in tokens.items()}
    write_json(folder / "tokenizer_config.json", settings)


@contextlib.contextmanager
def _replacing_files(folder: Path) -> Iterator[Path]:
    """Give the block a scratch folder, then move its files in. config.json arrives last, and marks a whole model."""
    staging = folder / ".partial"
    staging.mkdir(parents=True, exist_ok=True)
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


def _card(described: dict[str, Any], info: dict[str, Any], mask: str) -> str:
    """Return a README.md for the hub. Its places in capitals are for the publisher to fill in."""
    loads_in_transformers = "architectures" in described
    title = described["architectures"][0] if loads_in_transformers else "A changed ELECTRA"
    what, code = next(use for ending, use in _USES.items() if title.endswith(ending))
    if described.get("id2label") == _TAGS_REPLACED["id2label"]:
        what, code = _USES["ForPreTraining"]
        code = code.replace("PreTraining", "TokenClassification")
    code = info.get("usage") or code.format(mask=mask)
    layers = described.get("n_layers") or described["num_hidden_layers"]
    units = described.get("dim") or described["hidden_size"]

    lines = ["---", "# license: FILL IN", "# language: FILL IN", "tags: [nanoelectra]"]
    if loads_in_transformers:
        lines.append("library_name: transformers")
    if info.get("hub_model"):
        lines.append(f"base_model: {info['hub_model']}")
    lines += ["---", f"# {title}", "", what, f"It has {layers} layers of {units} units.", "", "## Use", ""]
    if loads_in_transformers:
        imports = sorted(set(re.findall(r"Auto\w+|pipeline(?=\()", code)))
        lines += ["```python", f"from transformers import {', '.join(imports)}", ""]
        lines += ["name = '.'  # this folder, or the model's name on the hub", code, "```"]
    else:
        lines.append("It loads only with the model.py that trained it, and not in transformers. FILL IN where that is.")

    lines += ["", "## Training", ""]
    if info.get("settings") and "tokens" in info:
        lines += [_how_it_was_trained(info), ""]
    lines += ["- Corpus: FILL IN the name of the data, and who made it", "- Language: FILL IN", "- Licence: FILL IN"]
    rows = "its own training data" if info.get("only_fit") else "held-out data"
    lines += _table_of_scores(f"Scores on {rows}", info.get("scores", {}))
    lines += _table_of_scores("Scores of the head in transformers", info.get("linear_scores", {}))
    return "\n".join(lines) + "\n"


def _how_it_was_trained(info: dict[str, Any]) -> str:
    run = info["settings"]
    text = f"nanoELECTRA's {run['script']}.py trained it"
    if info.get("hub_model") or info.get("continued"):
        text += f", starting from {info.get('hub_model') or 'a trained model'},"
    text += f" for {info['steps']:,} steps"
    if run.get("recipe"):
        text += f" under the {run['recipe']} recipe"
    text += f", with batches of {run['global_batch_size']:,} rows and a peak learning rate of {run['lr']:g}."
    text += f" That is {info['tokens']:,} tokens."
    if info.get("best_step"):
        text += f" These are the weights of step {info['best_step']:,}, which scored best."
    return text


def _table_of_scores(heading: str, scores: dict[str, Any]) -> list[str]:
    rows = [f"| {name} | {x:.4g} |" for name, x in scores.items() if isinstance(x, float)]
    return ["", f"## {heading}", "", "| Metric | Value |", "|---|---|", *rows] if rows else []


# ---- The probe: whether the networks are still the published ones ----------------------------------------------------

_ROUNDING = 5e-5  # the most by which two float32 forms of one network differ


def with_fixed_weights(kind: Callable[[Config], nn.Module], config: Config) -> Any:
    """Make a small network whose weights follow from their names, and are large enough for every part to show."""
    config = replace(config, vocab_size=min(config.vocab_size, 1024))
    config = replace(config, intermediate_size=min(config.intermediate_size, 256))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = kind(config).eval()
    for name, weight in network.named_parameters():
        stream = np.random.PCG64(zlib.crc32(name.encode()))
        bits = stream.random_raw(weight.numel()) >> 40
        values = torch.from_numpy(bits.astype(np.float32)).view_as(weight)
        values = values / 2**23 - 1  # uniform within ±1
        if weight.ndim < 2:
            centre = 1 if name.endswith("norm.weight") else 0
            weight.data = centre + values / 4
        else:  # a layer adds only a little to its input, or the deep layers would find all tokens alike
            gain = 0.5 if name.endswith(("attention_out.weight", "down.weight")) else 2.5
            weight.data = values * gain / math.sqrt(weight.shape[-1])
    return network


class _Published:
    """Computes the published architectures from a network's weights. It is the yardstick for edits: leave it be."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.config = getattr(network, "encoder", network).config
        self.unused = {name.removeprefix("encoder."): x for name, x in network.state_dict().items()}
        self.gelu = nn.GELU()

    def dense(self, x: Tensor, name: str) -> Tensor:
        has_bias = not self.config.modern or name in ("project", "rtd_out")
        bias = self.unused.pop(f"{name}.bias") if has_bias else None
        return F.linear(x, self.unused.pop(f"{name}.weight"), bias)

    def norm(self, x: Tensor, name: str) -> Tensor:
        scale = self.unused.pop(f"{name}.weight")
        shift = None if self.config.modern else self.unused.pop(f"{name}.bias")
        return F.layer_norm(x, x.shape[-1:], scale, shift, self.config.layer_norm_eps)

    def turn(self, x: Tensor, theta: float) -> Tensor:
        length, size = x.shape[-2:]
        rates = 1 / theta ** (torch.arange(0, size, 2) / size)
        angles = torch.arange(length)[:, None] * rates
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.tensor(1.0), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def attend(self, x: Tensor, layer: str, visible: Tensor, theta: float = 0.0) -> Tensor:
        qkv = self.dense(x, f"{layer}.qkv").unflatten(-1, (3, self.config.num_attention_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        if theta:
            q, k = self.turn(q, theta), self.turn(k, theta)
        mixed = F.scaled_dot_product_attention(q, k, v, visible)
        return self.dense(mixed.transpose(1, 2).flatten(2), f"{layer}.attention_out")

    def layer(self, x: Tensor, depth: int, visible: Tensor) -> Tensor:
        layer = f"layers.{depth}"
        x = self.norm(x + self.attend(x, layer, visible), f"{layer}.attention_norm")
        units = self.gelu(self.dense(x, f"{layer}.up"))
        return self.norm(x + self.dense(units, f"{layer}.down"), f"{layer}.output_norm")

    def modern_layer(self, x: Tensor, depth: int, visible: Tensor) -> Tensor:
        layer = f"layers.{depth}"
        theta = self.config.global_rope_theta
        if depth % self.config.global_attn_every_n_layers:
            theta = self.config.local_rope_theta
            places = torch.arange(x.shape[1])
            distances = (places[:, None] - places).abs()
            visible = visible & (distances <= self.config.local_attention // 2)
        normed = self.norm(x, f"{layer}.attention_norm") if depth else x
        x = x + self.attend(normed, layer, visible, theta)
        normed = self.norm(x, f"{layer}.output_norm")
        units, gates = self.dense(normed, f"{layer}.up").chunk(2, -1)
        return x + self.dense(self.gelu(units) * gates, f"{layer}.down")

    def head(self, x: Tensor, words: Tensor) -> Tensor:
        is_generator = isinstance(self.network, Generator)
        if is_generator or self.config.modern:
            x = self.norm(self.gelu(self.dense(x, "lm_dense")), "lm_norm")
        if is_generator:
            return x @ words.T + self.unused.pop("lm_bias")
        if self.config.architecture == "electra":
            x = self.gelu(self.dense(x, "rtd_dense"))
        return self.dense(x, "rtd_out")[..., 0]

    def __call__(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        """Return the network's output. A weight that is missing or left over is a KeyError."""
        config = self.config
        words = self.unused.pop("embeddings.word.weight")
        x = words[ids]
        if not config.modern:
            x = x + self.unused.pop("embeddings.position.weight")[: ids.shape[1]]
        if config.type_vocab_size:
            table = self.unused.pop("embeddings.segment.weight")
            x = x + (table[segments] if config.has_segments else table[0])
        x = self.norm(x, "embeddings.norm")
        if config.embedding_size != config.hidden_size:
            x = self.dense(x, "project")
        layer = self.modern_layer if config.modern else self.layer
        for depth in range(config.num_hidden_layers):
            x = layer(x, depth, real[:, None, None])
        if config.modern:
            x = self.norm(x, "final_norm")
        if isinstance(self.network, Generator | Discriminator):
            x = self.head(x, words)
        if self.unused:
            raise KeyError(min(self.unused))
        return x


@functools.cache
@torch.no_grad()
def _departure(kind: type[nn.Module], config: Config) -> list[float]:
    """Return some of the network's outputs on fixed weights and rows, or none if it computes the published ones."""
    network = with_fixed_weights(kind, config)
    vocab = getattr(network, "encoder", network).config.vocab_size
    lengths = {16: 11, 512: 500} if kind is Encoder else {16: 11}  # each with its number of real tokens
    samples = []
    departs = False
    for length, real_tokens in lengths.items():
        places = torch.arange(min(length, config.max_position_embeddings))[None]
        real = places < real_tokens
        segments = (places > 5) * max(0, config.type_vocab_size - 1)
        inputs = (places * 37 % vocab, segments, real)
        if kind is Generator:  # noqa: SIM108
            out = network(*inputs, places)[..., :vocab]
        else:
            out = network(*inputs)
        ours = out[real].flatten()
        picked = torch.linspace(0, len(ours) - 1, 8).long()
        samples += [round(x, 6) for x in ours[picked].tolist()]
        try:
            published = _Published(network)(*inputs)[real].flatten()
            departs |= not difference(ours, published) <= _ROUNDING
        except (KeyError, RuntimeError):  # a weight was added, removed or reshaped
            departs = True
    return samples if departs else []


def _heads_among(weights: Iterable[str], config: Config) -> list[Any]:
    """Return those of Generator and Discriminator whose head has any of these weights."""
    heads = {"lm_bias" if config.modern else "lm_": Generator, "rtd_": Discriminator}
    return [kind for module, kind in heads.items() if any(name.startswith(module) for name in weights)]


@torch.no_grad()
def _trained_departure(config: Config, weights: dict[str, Tensor]) -> list[float]:
    """Return how far the encoder departs with these weights, if it does. A clamp, say, may act only on trained ones."""
    with torch.random.fork_rng(devices=[]):
        encoder = Encoder(config).eval()
    for name, weight in encoder.state_dict(prefix="encoder.").items():
        if name in weights and weights[name].shape == weight.shape:
            weight.copy_(weights[name])
    ids, segments, real = some_rows(config, 64, torch.device("cpu"))
    ours = encoder(ids, segments, real)
    published = _Published(encoder)(ids, segments, real)
    off = difference(ours[real], published[real])
    return [off] if off > 1e-3 else []


def probe(config: Config, weights: dict[str, Tensor], trained: bool = True) -> dict[str, list[float]]:
    """Return how this code's encoder of that shape, and any head among these weights, depart from the published ones.

    Fixed weights show an edit before the first step. Where they show none, the `trained` values are tried too.
    """
    with torch.autocast("cpu", enabled=False), torch.device("cpu"), _exact_products():
        kinds = [Encoder, *_heads_among(weights, config)]
        found = {kind.__name__: _departure(kind, config) for kind in kinds}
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
        outputs_now = torch.tensor(now.get(kind, []))
        outputs_then = torch.tensor(recorded.get(kind, []))
        if difference(outputs_now, outputs_then) <= tolerance:
            continue
        if kind not in recorded:
            then, here = f"the plain ELECTRA {kind}", "a changed"
        else:
            then = f"a changed {kind}{_signs_of_an_edit(config, values, weights)}"
            here = "another" if kind in now else "the plain ELECTRA"
        raise UserError(
            f"{source} was trained with {then}, and this model.py computes {here} one. Use the model.py that "
            "trained it. To load its weights anyway, export it there and delete 'probe' from config.json"
        )


def _signs_of_an_edit(config: Config, values: dict[str, Any], weights: dict[str, Tensor]) -> str:
    """Name a saved network's fields and its first weight that this code lacks, as a clue to which code trained it."""
    usual = {*asdict(config), "model_type", "architectures", "hidden_act", "pad_token_id", "nanoelectra"}
    known = _transformers_names(config)
    new_fields = [name for name in values if name not in usual]
    new_weights = [name for name in weights if name.startswith("encoder.") and name not in known]
    signs = new_fields + new_weights[:1]
    return f" (it has {', '.join(signs)})" if signs else ""


@torch.no_grad()
def _export_fault(
    model: nn.Module, part: str, config: Config, job: Job, rehearse: Callable[[nn.Module], Tensor] | None
) -> str | None:
    """Say why a part's weights, in the network that model.py builds, would not compute what the trainer's does.

    That one is watched while `rehearse` runs the whole model as training does, or else it is called on some rows.
    """
    trained: Any = getattr(model, part) if part in PARTS else model
    if not isinstance(getattr(trained, "encoder", None), nn.Module):
        return "it has no `encoder`"
    weights = weights_of(part, model.state_dict())
    kinds = _heads_among(weights, config)
    with torch.random.fork_rng(devices=[]):
        rebuilt = kinds[0](config) if kinds else nn.ModuleDict({"encoder": Encoder(config)})
    needed = rebuilt.state_dict()
    in_encoder = {name for name in weights if name.startswith("encoder.")}
    for name in sorted(needed.keys() | in_encoder):
        if name not in needed or name not in weights or needed[name].shape != weights[name].shape:
            return f"the two differ in the weight {name}"
    rebuilt.load_state_dict(weights, strict=False)
    use_attention(rebuilt.to(job.device).eval(), job.kernels.attention)

    gaps = {}

    def compare(module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any], out: Tensor) -> None:
        twin: Any = rebuilt.encoder if module is trained.encoder else rebuilt
        count = 4 if isinstance(twin, Generator) else 3  # of the arguments that its export is given
        rows = [*inputs, *named.values()][:count]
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
    for name, off in gaps.items():
        if off > _ROUNDING:
            return f"the {name}'s output differs by {off:.2%}"
    return None


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

_STUB = ".finished.pt"  # the last checkpoint without its tensors, in a run that has kept only its model
PARTS = ("discriminator", "generator")  # the networks of a model that has two
_FAULT = (
    "the {part} that the trainer built is not the one that model.py builds from its weights ({fault}). Make that "
    "edit in model.py's own classes, where every script sees it, and train again"
)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.partition("-")[2])


def _checkpoint_name(step: int) -> str:
    return f"checkpoint-{step:07d}.pt"


@users_files()
def list_checkpoints(folder: Path) -> list[Path]:
    """Return the folder's checkpoints, in the order of their steps."""
    files = [file for file in folder.glob("*") if re.fullmatch(r"checkpoint-\d+\.pt", file.name)]
    return sorted(files, key=step_of)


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
        is_system_error = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_system_error or isinstance(error, MemoryError):
            raise  # a failing disk or a missing permission says nothing about the file
        return False
    return True


@users_files()
def newest_state(folder: Path) -> dict[str, Any]:
    """Return what the newest sound checkpoint holds, or nothing if the folder has no run.

    It also has that `file`, and any newer ones that are `damaged`. Tensors are read only when they are used.
    """
    files = list_checkpoints(folder)
    for i, file in reversed(list(enumerate(files))):
        if _is_sound(file):
            return read_checkpoint(file, verify=False) | {"file": str(file), "damaged": files[i + 1 :]}
    if files:  # which may as well be the file system's fault, so starting afresh is for the user to decide
        raise UserError(f"no checkpoint in {folder} can be read; restore one, or move them away to start from step 0")
    if (folder / _STUB).exists():
        return read_checkpoint(folder / _STUB) | {"file": str(folder / "model")}
    return {}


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
    """Return what a checkpoint holds besides the state of training: each network's config, and what an export needs."""
    return {
        "configs": {part: asdict(config) for part, config in configs.items()},
        "tokenizer": tokenizer.to_str(),
        "own_template": True,
        "info": info,
        "untouched": untouched or {},
    }


def weights_of(part: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return one network's share of a checkpoint's weights."""
    if part not in PARTS:
        return dict(weights)
    prefix = f"{part}."
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def configs_in(checkpoint: dict[str, Any], source: object) -> dict[str, Config]:
    """Return the shapes of a checkpoint's networks, once it is clear that this code computes what they did."""
    configs = checkpoint["configs"]
    if any("model_type" in values for values in configs.values()):  # a script's own network says so
        script = checkpoint["settings"]["script"]
        raise UserError(f"{source} holds a network of {script}.py, not an ELECTRA; give a model folder instead")
    for part, recorded in checkpoint.get("probes", {}).items():
        _require_same_network(recorded, configs[part], weights_of(part, checkpoint["model"]), source)
    return {part: _config_from(values, source) for part, values in configs.items()}


def tokenizer_in(checkpoint: dict[str, Any], source: object) -> Tokenizer:
    """Return a checkpoint's tokenizer, whose template has the segments that the network was trained with."""
    tokenizer = parse_tokenizer(checkpoint["tokenizer"], source)
    if checkpoint.get("own_template"):
        return tokenizer
    config = next(iter(checkpoint["configs"].values()))  # up to 0.3.0, the architecture decided the segments
    return with_segments(tokenizer, two=config.get("architecture", "electra") in ("electra", "bert"))


def _read_network(path: Path, part: str | None) -> SavedModel:
    """Read one network of a checkpoint, or of a run's newest."""
    state = newest_state(path) if path.is_dir() else read_checkpoint(path)
    if not state:
        raise UserError(f"{path} holds no config.json and no checkpoint; give a model folder or a run")
    file = Path(state.get("file", path))
    for damaged in state.get("damaged", ()):
        say(f"warning: {damaged} is damaged, so it is passed over")

    parts = list(state["configs"])
    part = part or parts[0]
    if part not in parts:
        raise UserError(f"{file} holds no {part}; it has: {', '.join(parts)}")
    fault = state.get("export_faults", {}).get(part)
    if fault:
        raise UserError(f"{file} can't be exported or fine-tuned: {_FAULT.format(part=part, fault=fault)}")
    if path.is_dir():
        _require_healthy(path, state)

    info = dict(state["info"])
    for line in read_log(file.parent):
        if line["step"] == state["step"] and line["split"] == "valid":
            info["scores"] = line
    return SavedModel(
        config=configs_in(state, file)[part],
        weights=weights_of(part, state["model"]),
        tokenizer=tokenizer_in(state, file),
        info=info,
        source=str(file),
        others=state.get("untouched", {}) if part == parts[0] else {},
        pair=str(file) if len(parts) == 2 else None,
    )


def _require_healthy(run: Path, state: dict[str, Any]) -> None:
    """Refuse a run whose newest checkpoint is far worse than an earlier one."""
    health = state.get("health", {})
    if not health.get("collapsed"):
        return
    healthy: object = "which is the model that it began from"
    if health["healthy_step"]:
        name = _checkpoint_name(health["healthy_step"])
        is_shorter_end = run.resolve().name.startswith("length-") and not (run / name).exists()
        healthy = os.path.normpath(run / ".." / name) if is_shorter_end else run / name
    raise UserError(
        f"the newest checkpoint of {run} has collapsed or overfitted, by its held-out rows. Give the last healthy "
        f"one, {healthy}, or to take the newest all the same, {state['file']}"
    )


def _health(before: dict[str, Any], step: int, loss: float, auc: float = 0.5) -> dict[str, Any]:
    """Return which step was the last as good as any, and whether this one is far worse, given the verdict `before`."""
    best = min(loss, before.get("best_loss", loss))
    was_sharp = before.get("healthy_auc", 0.5) > 0.8
    # An AUC also falls while the generator is learning fast, and that is healthy.
    went_blind = was_sharp and auc < 0.55 and loss > before["healthy_loss"] - 0.3
    if loss <= best + 0.1 and not went_blind:
        before = {"healthy_step": step, "healthy_loss": loss, "healthy_auc": auc}
    return before | {"best_loss": best, "collapsed": went_blind or loss > best + 0.5}


class Checkpoints:
    """Writes one model's checkpoints and exports into a run's folder, and prunes the old ones. Only rank 0 writes."""

    def __init__(
        self,
        run: "Run",
        model: nn.Module,
        last: int,
        contents: dict[str, Any],
        rehearse: Callable[[nn.Module], Tensor] | None,
    ) -> None:
        self._run = run
        self._model = model
        self._last = last
        self._rehearse = rehearse
        self._health = run.state.get("health", {})
        self._kept = list(run.state.get("kept", []))  # a step stays kept, whatever flags a later command has
        self._contents: dict[str, Any] = contents | {
            "format_version": FORMAT_VERSION,
            "settings": run.settings,
            "device": run.job.device.type,
            "dtype": str(run.job.dtype).removeprefix("torch."),
            "command": run.state.get("command", shlex.join(sys.argv)),
            "given": run.state.get("given", list(run.args.given)),
            "sticky": {name: getattr(run.args, name) for name in marked(run.args, "sticky")},
            "start": run.start,
        }

    def _is_kept(self, step: int) -> bool:
        """Whether this step is a milestone, or the one from which a longer run would go on."""
        args = self._run.args
        if args.can_grow and step == stable_steps(self._last):
            return True
        return bool(args.keep_interval) and step % args.keep_interval == 0

    def is_due(self, step: int) -> bool:
        return step % self._run.args.save_interval == 0 or step == self._last or self._is_kept(step)

    def judge(self, step: int, held_out: dict[str, float]) -> None:
        """Hold this step against the best so far."""
        self._health = _health(self._health, step, **held_out)

    def checks(self) -> dict[str, dict[str, Any]]:
        """Return each network's probe, and why it can't be exported. No other script can see an edit to the trainer."""
        probes = {}
        faults = {}
        for part, values in self._contents["configs"].items():
            if "model_type" in values:  # which marks a script's own network
                continue
            config = _config_from(values, part)
            probes[part] = probe(config, weights_of(part, self._model.state_dict()))
            fault = _export_fault(self._model, part, config, self._run.job, self._rehearse)
            if fault:
                faults[part] = fault
        return {"probes": probes, "export_faults": faults}

    def _info(self, log: "Log") -> dict[str, Any]:
        return self._contents["info"] | {"settings": self._run.settings, "steps": log.step, "tokens": int(log.tokens)}

    def save(self, state_dicts: dict[str, Any], log: "Log") -> None:
        """Write the checkpoint of the step that the log has reached, and only then prune."""
        if self._is_kept(log.step):
            self._kept.append(log.step)
        state = state_dicts | self._contents | self.checks()
        state |= {
            "model": dict(state_dicts["model"]),
            "info": self._info(log),
            "step": log.step,
            "tokens": int(log.tokens),
            "elapsed": log.elapsed(),
            "health": self._health,
            "kept": self._kept,
        }
        folder = self._run.folder
        with atomic_write(folder / _checkpoint_name(log.step)) as file:
            torch.save(state, file)

        spared = [*self._kept, self._health.get("healthy_step")]
        for old in list_checkpoints(folder)[: -self._run.args.max_saved_ckpt]:
            if step_of(old) not in spared:
                old.unlink()

    def export(self, name: str, weights: dict[str, Tensor] | None, info: dict[str, Any], log: "Log") -> None:
        """Write a model of one network to a folder in the run's."""
        folder = self._run.folder
        [(part, values)] = self._contents["configs"].items()
        fault = self.checks()["export_faults"].get(part)
        if fault:
            raise UserError(f"{folder} is saved, but not exported: {_FAULT.format(part=part, fault=fault)}")
        saved = SavedModel(
            config=_config_from(values, part),
            weights=weights or weights_of(part, self._model.state_dict()),
            tokenizer=tokenizer_in(self._contents, folder),
            info=self._info(log) | info,
            others=self._contents["untouched"],
        )
        save_model(folder / name, saved)


# ---- The log ---------------------------------------------------------------------------------------------------------

_HEADINGS = {"tokens_per_s": "tokens/s", "gen_accuracy": "accuracy", "disc_constant_loss": "constant"}
# NVIDIA's figures for dense 16-bit products. The first pattern that the card's name has counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H[12]00 NVL": 835, "H[12]00": 989, r"A100\b": 312}


def read_log(folder: Path) -> list[dict[str, Any]]:
    """Return the records of a run's metrics.jsonl."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    records = []
    for line in path.read_text(errors="replace").splitlines():
        with contextlib.suppress(ValueError, TypeError):  # a line that a crash cut short
            record = json.loads(line)
            if "step" in record and "split" in record:
                records.append(record)
    return records


def _write_log(folder: Path, records: list[dict[str, Any]]) -> None:
    lines = [json.dumps(record) + "\n" for record in records]
    write_text(folder / "metrics.jsonl", "".join(lines))


def _stays_on_resuming(record: dict[str, Any], saved_step: int) -> bool:
    """Whether a record stays in the log when a run resumes at this step. The others are of work that is done again."""
    if record["split"] == "valid":
        return record["step"] < saved_step  # a step is evaluated after it is saved
    return record["step"] <= saved_step


def speed(flops: float, seconds: float, job: Job) -> dict[str, float]:
    """Return the model's TFLOP/s per device, and their share of the card's peak where that is known."""
    tflops = flops / seconds / job.world / 1e12
    if job.cuda and job.dtype != torch.float32:
        for pattern, peak in _PEAK_TFLOPS.items():
            if re.search(pattern, torch.cuda.get_device_name()):
                return {"tflops": tflops, "mfu": tflops / peak}
    return {"tflops": tflops}


def _cell(x: float) -> str:
    """Format a number for a column of the screen."""
    if 0.01 <= abs(x) < 1000:
        return f"{x:.4f}"
    if 1000 <= abs(x) < 1e9:
        return f"{x:.0f}"
    return f"{x:.2e}"


class _Moment(NamedTuple):
    step: int
    tokens: int
    time: float


class Log:
    """Counts a run's steps, tokens and time, and writes its metrics to metrics.jsonl, the screen and TensorBoard."""

    def __init__(self, run: "Run", last: int, columns: Sequence[str]) -> None:
        self._job = run.job
        self._folder = run.folder
        self._interval = run.args.log_interval
        self._columns = [*columns[:6], "tokens_per_s"]
        self._lines_shown = 0
        self.last = last
        self.step: int = run.saved_step
        self.tokens: Any = run.state.get("tokens", 0)  # this and the sums are tensors, so no step waits for the device
        self._sums: Any = 0  # since the last line, or since the run was resumed
        self._flops: Any = 0
        self._began = time.monotonic() - run.state.get("elapsed", 0.0)
        self._resumed = _Moment(self.step, self.tokens, time.monotonic())
        self.last_line = self._resumed
        self.bar = tqdm(total=last, initial=self.step, unit="step", disable=True if run.job.rank else None)
        self.earlier = [record for record in read_log(run.folder) if _stays_on_resuming(record, self.step)]

        self._board = None
        if run.job.rank == 0 and run.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(run.folder / "tensorboard", purge_step=self.step + 1)

    def elapsed(self) -> float:
        """Return the seconds that the run has taken, across resumes."""
        return time.monotonic() - self._began

    def add_step(self, metrics: dict[str, Tensor], norm: Tensor, tokens: Tensor | int, flops: Tensor | float) -> None:
        pairs = torch.stack(list(metrics.values())).double()
        self._sums = self._sums + pairs.where(norm.isfinite(), 0)  # a skipped step counts for nothing
        self.tokens = self.tokens + tokens
        self._flops = self._flops + flops
        self.step += 1
        self.bar.update()

    def line_is_due(self) -> bool:
        return self.step % self._interval == 0 or self.step in (1, self.last)

    def next_line(self, names: Iterable[str], lr: float, norm: Tensor) -> dict[str, float]:
        """Return the means over all ranks since the last line, and the speed. This waits for the device."""
        wait_for_ranks()  # which times out, where a replay that waits for a lost rank would not
        line = self._job.means(dict(zip(names, self._sums, strict=True)))
        line |= {"lr": lr, "grad_norm": float(norm)}
        now = _Moment(self.step, int(self.tokens), time.monotonic())
        seconds = now.time - self.last_line.time
        line["tokens_per_s"] = (now.tokens - self.last_line.tokens) / seconds
        if self._flops:
            line |= speed(float(self._flops), seconds, self._job)
        line |= {"tokens": now.tokens, "elapsed": round(self.elapsed(), 3)}
        self.last_line = now
        self._sums = self._flops = 0
        return line

    def time_left(self) -> str:
        seconds_a_step = (self.last_line.time - self._resumed.time) / (self.step - self._resumed.step)
        return tqdm.format_interval(seconds_a_step * (self.last - self.step))

    def write(self, step: int, split: str, metrics: dict[str, float], remark: str) -> None:
        if self.step == self._resumed.step:  # an evaluation before the job's first step must not lower its speed
            self._resumed = self._resumed._replace(time=time.monotonic())
            self.last_line = self._resumed
        record = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
        with open(self._folder / "metrics.jsonl", "a") as file:
            file.write(json.dumps({"step": step, "split": split, **record}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        if self._board:
            for name, x in metrics.items():
                self._board.add_scalar(printable(f"{split}/{name}"), x, step)
            self._board.flush()
        self._show(step, split, metrics, remark)

    def _show(self, step: int, split: str, metrics: dict[str, float], remark: str) -> None:
        """Print a row of the table, or else the metrics by name if the table has no column for any."""
        if not metrics.keys() & self._columns:
            pairs = "  ".join(f"{name}={x:.5g}" for name, x in metrics.items())
            lines = textwrap.fill(f"step {step} {split}  {pairs}{remark}", 100, subsequent_indent="  ")
            return say(lines.replace("=", " "))  # no line breaks between a name and its value
        if self._lines_shown % 25 == 0:
            headings = [_HEADINGS.get(name, name)[:9] for name in self._columns]
            say("    step split" + "".join(f"{heading:>10}" for heading in headings))
        cells = [_cell(metrics[name]) if name in metrics else "" for name in self._columns]
        row = "".join(f"{cell:>10}" for cell in cells)
        say(f"{step:8} {split:5}{row}{remark}".rstrip())
        self._lines_shown += 1


class DivergenceWatch:
    """Ends a run whose loss has grown far past an untrained model's, or whose gradients stay non-finite."""

    def __init__(self, optimizer: Optimizer, log: Log, chance: float) -> None:
        self._optimizer = optimizer
        self._log = log
        self._recent: list[float] = []  # the losses of the last 20 steps
        self._chance = chance  # the loss of an untrained model, or of this run's first step if that was higher
        for record in log.earlier:
            if record["step"] == 1 and record["split"] == "train":
                self._chance = max(chance, record.get("loss") or 0)

    def check_recent_losses(self, loss: float, steps: int) -> None:
        """Add the mean loss of some steps. One batch's may be anything, so the last 20 steps are judged together."""
        if self._log.step == 1:
            self._chance = max(self._chance, loss)
        if not math.isnan(loss):  # as it is where every step was skipped
            self._recent += [loss] * min(20, steps)
            del self._recent[:-20]
        is_last = self._log.step == self._log.last
        if len(self._recent) == 20 or (self._recent and is_last):
            self.check_loss(sum(self._recent) / len(self._recent))

    def check_loss(self, loss: float) -> None:
        if not loss <= 3 * self._chance:
            raise UserError(
                f"the run has diverged: at step {self._log.step} its loss is {loss:.4g}, where an untrained model has "
                f"about {self._chance:.3g}. Start a new run with a lower --lr, or a longer warm-up"
            )

    def check_gradients(self) -> None:
        """Report skipped steps, and end the run after 20 in a row. This waits for the device."""
        step = self._log.step
        bad = int(self._optimizer.bad_steps)
        if bad >= min(20, self._log.last):
            raise UserError(
                f"the gradient was not finite on any step from step {step - bad + 1} to {step}. Those "
                "steps changed nothing; try --dtype float32, or a new run with a lower --lr"
            )
        skipped = int(self._optimizer.skipped)
        if skipped:
            say(f"warning: skipped {skipped} of the steps up to {step}, whose gradient was not finite")
            self._optimizer.skipped.zero_()

    def check_weights(self) -> None:
        finite = [p.isfinite().all() for p in self._optimizer.parameters.values()]
        if not torch.stack(finite).all():
            raise UserError(f"the weights are not finite at step {self._log.step}, so they are not saved; lower --lr")


# ---- Resuming: whether a command means the run that its folder holds -------------------------------------------------

OUTPUTS = re.compile(
    r"((test_)?(nbest_)?predictions(_mismatched)?\.jsonl?|(all_)?results\.json|submission(_mismatched)?\.tsv)"
    r"|settings\.json|metrics\.jsonl|model|best|seed-\d+"
)


def notes_of(folder: Path) -> dict[str, Any]:
    """Return a run's settings.json, or nothing if the folder has none, or someone else's file of that name."""
    with contextlib.suppress(UserError):
        notes = read_json(folder / "settings.json")
        if {"command", "versions", "settings"} <= notes.keys():
            return notes
    return {}


def require_free(folder: Path, shadows: bool = True) -> None:
    """Refuse a folder in which new work would replace or shadow anything. A run that never saved may be replaced."""
    if shadows and (folder / "config.json").exists():
        raise UserError(f"{folder} is a model folder, which a run in it would shadow; choose another --output_dir")
    ours = ("settings.json", "metrics.jsonl") if notes_of(folder) else ()
    for path in sorted(folder.glob("*")):
        if OUTPUTS.fullmatch(path.name) and path.name not in ours:
            what = "holds a model from another run" if (path / "config.json").exists() else "is from other work"
            raise UserError(f"{path} {what}; move it away, or choose another --output_dir")


def as_begun(args: Any, state: dict[str, Any], script: str) -> Any:
    """Return the settings with which to go on from a checkpoint, if `state` is one.

    A flag that was never typed keeps the run's value, whatever its default is today. One that is typed now, or was
    typed when the run began, stays as this command has it, and `Run.open` refuses it if that differs from the run's.
    """
    if not state:
        return args
    saved = state["settings"]
    if saved["script"] != script:
        raise UserError(f"{args.output_dir} holds a run of {saved['script']}.py; choose another --output_dir")
    unknown = sorted(saved.keys() - vars(args).keys() - {"script", "data"})
    if unknown:
        raise UserError(
            f"{args.output_dir} holds a run with {unknown[0]} = {saved[unknown[0]]}, which this script doesn't have; "
            "use the code that started it, or choose another --output_dir"
        )

    stated = {*args.given, *state.get("given", ())}
    if args.do_eval and not args.do_train:  # it is scored as it was trained, on any data
        stated = set(marked(args, "of_data"))
        _refuse_changes(args, saved, allowed=stated | {"global_batch_size"})
    stated.add("global_batch_size")  # Run.open settles that, since it may follow from the number of processes
    known_defaults = {name: x for name, x in _defaults_of(args).items() if x is not None}
    then = known_defaults | saved  # a flag that is newer than the run counts as having had its default
    kept = {name: then[name] for name in recipe_of(args) if name in then and name not in stated}
    return _with_sticky_flags(replace(args, **with_tuples(kept)), state)


def _refuse_changes(args: Any, saved: dict[str, Any], allowed: set[str]) -> None:
    """Refuse a flag that scoring a run would ignore, since it takes the run's own value."""
    for name, x in recipe_of(args).items():
        if name in args.given and name not in allowed and saved.get(name, x) != x:
            raise UserError(
                f"--{name} would be ignored, since {args.output_dir} is scored as it was trained, with {saved[name]}; "
                "drop it, or give that run to --init, with another --output_dir"
            )


def _defaults_of(args: Any) -> dict[str, Any]:
    return plain_values({f.name: None if f.default is MISSING else f.default for f in fields(args)})


def _with_sticky_flags(args: Any, state: dict[str, Any]) -> Any:
    """Return the settings with the run's latest values of the sticky flags that this command leaves out."""
    latest = state.get("sticky", {}) | notes_of(args.output_dir).get("settings", {})  # the second may be newer
    names = [name for name in marked(args, "sticky") if name in latest and name not in args.given]
    return replace(args, **{name: latest[name] for name in names})


def start_names(args: Any) -> list[str]:
    """Return the models that the command names to start from."""
    values = [getattr(args, name) for name in marked(args, "start")]
    return [os.path.normpath(value) for value in values if value]


def start_of(args: Any, state: dict[str, Any], load: Callable[[], Sequence[SavedModel]]) -> dict[str, Any]:
    """Return the names, files and fingerprint of the models that a run starts from. `load` reads those of `args`.

    A run under way needs only its checkpoint. So they are read again only if the names differ, or if the run is
    finished and would pass for the result of models that have since been replaced.
    """
    names = start_names(args)
    flags = [name for name in marked(args, "start") if getattr(args, name)]
    if state and "start" not in state:  # 0.1.0 knew them by their names alone
        before = [state["settings"].get(name) for name in marked(args, "start")]
        before = list(filter(None, before))
        moved = len(names) == len(before) and not any(map(os.path.exists, before))
        return {"names": names, "fingerprint": None if names == before or moved else "another"}

    began = state.get("start", {})
    if state and names == began.get("names", []):
        is_finished = (args.output_dir / "FINISHED").exists()
        may_be_stale = is_finished and any(map(os.path.exists, names)) and began.get("fingerprint")
        if not may_be_stale or _was_outgrown(began):
            return began

    models = load()
    return {
        "names": names,
        "flags": flags,
        "sources": [saved.source for saved in models],
        "cwd": os.getcwd(),
        "fingerprint": _joint_fingerprint(models),
        "first": models[0].fingerprint() if models else None,
    }


def _joint_fingerprint(models: Sequence[SavedModel]) -> str | None:
    if not models:
        return None
    return fingerprint(saved.fingerprint().encode() for saved in models)


def _present_place(source: Path) -> Path | None:
    """Return where a model is now. When a run grows, the checkpoints of its decay move into length-N/."""
    if not re.fullmatch(r"checkpoint-\d+\.pt", source.name):
        return source if source.exists() else None
    moved = sorted(source.parent.glob(f"length-*/{glob.escape(source.name)}"))
    ends = [path for path in moved if path.parent.name == f"length-{step_of(path)}"]  # a run stands for its end
    return next((path for path in [*ends, source, *moved] if path.exists()), None)


def _was_outgrown(start: dict[str, Any]) -> bool:
    """Whether the run that was this one's start has grown since, and still holds the very weights that it gave."""
    sources = [Path(source) for source in dict.fromkeys(start.get("sources", []))]
    if len(sources) != 1 or not any(sources[0].parent.glob("length-*")):
        return False
    place = _present_place(sources[0])
    if place is None or place.is_dir():
        return False
    networks = [load_model(str(place), part) for part in read_checkpoint(place)["configs"]]
    gave_all = _joint_fingerprint(networks) == start["fingerprint"]
    return gave_all or any(saved.fingerprint() == start.get("first") for saved in networks)


def start_flags(state: dict[str, Any], run: Path) -> dict[str, str]:
    """Return the flags that name a run's starting models, with paths that lead to those today, from any folder."""
    start = state.get("start", {})
    if not start.get("names"):
        return {}
    if "flags" not in start:
        raise UserError(f"{run} doesn't record how it began, since an earlier release wrote it")
    sources = start["sources"] if len(start["flags"]) > 1 else start["sources"][:1]
    flags = {}
    for name, given, source in zip(start["flags"], start["names"], sources, strict=True):
        if not source.endswith(".pt"):  # a folder or a hub name, whose source may be a part of it
            source = given
        bases = [Path(start["cwd"]), run.resolve().parent, Path()]  # the last two, if the runs have been moved
        places = [_present_place(base / source) for base in bases]
        place = next(filter(None, places), None)
        is_on_the_hub = is_hub_name(source) and source == state["info"].get("hub_model")
        if place is None and not is_on_the_hub:
            raise UserError(f"{run} began from {source}, which is no longer there; put it back")
        flags[name] = str(place.resolve()) if place else source
    return flags


def _differences(now: dict[str, Any], then: dict[str, Any], ignored: set[str]) -> list[str]:
    """Describe each setting that this command has otherwise than the run."""
    differences = []
    for name in now:
        if name not in ignored and name != "data" and then[name] != now[name]:
            differences.append(f"{name} = {then[name]}, and this command has {now[name]}")
    if then["script"] != now["script"]:
        return differences[:1]  # which names the script
    if then["data"] != now["data"]:
        differences.append(f"data = {then['data']}, and this command has other training data")
    return differences


def _require_same_run(args: Any, settings: dict[str, Any], start: dict[str, Any], state: dict[str, Any]) -> None:
    """Refuse to resume unless this command and this code mean the checkpoint's run, at its length or another."""
    folder = args.output_dir
    then = _defaults_of(args) | state["settings"]
    ignored = set()
    if not args.global_batch_size:  # the saved one wins over one that follows from the number of processes
        ignored.add("global_batch_size")
    is_longer = _asks_for_more(args, state)
    if args.can_grow and (is_longer or _shorter_end(args)):
        ignored.add("num_train_steps")

    differences = _differences(settings, then, ignored)
    began = state.get("start", {})
    has_other_start = began.get("fingerprint") != start.get("fingerprint")
    if has_other_start and then["script"] == settings["script"]:
        sources = " and ".join(dict.fromkeys(began.get("sources", [])))
        differences.append(f"other starting weights ({sources or 'see its command'})")
    if differences:
        command = state.get("command") or notes_of(folder).get("command")
        if command == shlex.join(sys.argv):
            remedy = "give it the inputs that it began with"
        elif command:
            remedy = f"repeat its command: {command}"
        else:
            remedy = "repeat the command that started it"
        if is_longer and not args.can_grow and args.advice_to_go_further():
            remedy += f". To go further, {args.advice_to_go_further()}"
        shown = "; and ".join(differences)
        raise UserError(f"{folder} holds a run with {shown}. Choose another --output_dir, or {remedy}")
    if state.get("probes"):
        configs_in(state, folder)  # which refuses networks that this code computes otherwise


def _asks_for_more(args: Any, state: dict[str, Any]) -> bool:
    """Whether the command gives more steps than the checkpoint's run has."""
    length = state["settings"].get("num_train_steps") or math.inf
    return "num_train_steps" in args.given and args.num_train_steps > length


def _shorter_end(args: Any) -> Path | None:
    """Return the folder in which a run that has grown keeps its end at this command's length."""
    folder = args.output_dir / f"length-{args.num_train_steps}"
    if args.can_grow and (folder / _checkpoint_name(args.num_train_steps)).exists():
        return folder
    return None


def _leave_the_decay(folder: Path, length: int, job: Job) -> dict[str, Any]:
    """Return the checkpoint at which a run of this length began its decay. What came after moves into length-N/."""
    files = list_checkpoints(folder)
    earlier = [file for file in files if step_of(file) <= stable_steps(length)]
    later = files[len(earlier) :]
    if not any(map(_is_sound, reversed(earlier))):
        raise UserError(f"{folder} has no checkpoint from before its decay; restore one, or go on with --init")
    wait_for_ranks()
    if later and job.rank == 0:
        shorter = folder / f"length-{length}"
        shorter.mkdir(exist_ok=True)
        _write_log(shorter, read_log(folder))
        (folder / "FINISHED").unlink(missing_ok=True)
        for path in [*folder.glob("model"), *later]:  # the newest last, so that a kill changes nothing
            path.rename(shorter / path.name)
        say(f"what the shorter run did after step {stable_steps(length)} is now in {shorter}")
    wait_for_ranks()
    return newest_state(folder)


# ---- The run ---------------------------------------------------------------------------------------------------------


def shuffled_batches(rows: Sequence[Any], size: int, seed: int, first_step: int) -> Iterator[list[Any]]:
    """Yield the global batches from a step on, out of the endless stream of shuffled epochs."""
    first_epoch, skip = divmod(first_step * size, len(rows))
    epochs = itertools.count(first_epoch)
    orders = (np.random.default_rng([seed, epoch]).permutation(len(rows)) for epoch in epochs)
    stream = itertools.islice(itertools.chain.from_iterable(orders), skip, None)
    while True:
        yield [rows[i] for i in itertools.islice(stream, size)]


def _git_commit() -> str | None:
    """Return the commit of this code, with "-dirty" if it has been edited since."""
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError):
        result = subprocess.run(describe, cwd=Path(__file__).parent, capture_output=True, text=True)
        return result.stdout.strip() or None
    return None


class Run:
    """A training run's folder, which one job holds at a time. Every rank calls the methods, and rank 0 writes.

        run = Run.open(job, "my_task", data=fingerprint(...), global_batch=32)
        for step in run.steps(job, model, optimizer, last, contents):
            ...  # one update
            run.record(metrics, lr, norm, tokens)
        run.export()
        run.finish()

    pretrain_electra.py and finetune_squad.py spell out what `steps` does, with `begin` and `between_steps`.
    """

    _log: Log  # these three need the model, so `begin` makes them
    _checkpoints: Checkpoints
    _watch: DivergenceWatch

    def __init__(
        self, job: Job, settings: dict[str, Any], start: dict[str, Any], state: dict[str, Any], lock: IO[str] | None
    ) -> None:
        self.job = job
        self.args = _with_sticky_flags(job.args, state) if state else job.args  # for a script that skips as_begun
        self.folder: Path = job.args.output_dir
        self.settings = settings  # the flags that aren't free, with the global batch as a number
        self.start = start  # the models that it began from
        self.state = state  # the checkpoint to go on from, or nothing
        self.saved_step: int = state.get("step", 0)
        self._lock = lock

        mark = self.folder / "FINISHED"
        finished_at = mark.read_text().strip() if mark.exists() else None
        finished_at = job.gather(finished_at)[0]  # all ranks go by the first
        if finished_at and not state:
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
        start: dict[str, Any] | None = None,  # from start_of
    ) -> "Run":
        """Lock --output_dir, and return its run: a new one, or the one there if this command means that."""
        args = job.args
        folder = args.output_dir
        start = start or {}
        settings = _run_settings(args, script, data, global_batch)
        if not list_checkpoints(folder) and not (folder / _STUB).exists():
            require_free(folder)
        wait_for_ranks()  # all have looked at the folder before one writes to it
        lock = lock_folder(folder) if job.rank == 0 else None
        wait_for_ranks()

        state = newest_state(folder)  # the script may have looked before, but only under the lock is it final
        if len(set(job.gather(state.get("step")))) > 1:
            raise UserError(f"the ranks see different checkpoints in {folder}; put it on storage that they share")
        if not state:
            return cls(job, settings, start, state, lock)

        _require_same_run(args, settings, start, state)
        settings |= state["settings"]  # they differ only in a length that may grow, or a batch that wasn't typed
        length = settings["num_train_steps"]
        if _shorter_end(args) and args.num_train_steps < length:
            say(
                f"{folder} is finished at this length, in {_shorter_end(args)}, and has since grown to {length:,} steps"
            )
            raise Stopped
        if args.can_grow and _asks_for_more(args, state):
            state = _leave_the_decay(folder, length, job)
            state |= {"command": shlex.join(sys.argv), "given": list(args.given)}
            settings["num_train_steps"] = args.num_train_steps
        return cls(job, settings, state.get("start") or start, state, lock)

    def require_same_weights(self, model: nn.Module) -> None:
        """Refuse a model whose weights have other names than the checkpoint's."""
        differing = self.state["model"].keys() ^ model.state_dict().keys()
        if differing:
            raise UserError(
                f"of the run in {self.folder} and this code, only one has the weight {min(differing)}; "
                "go on with the code that started it, or choose another --output_dir"
            )

    @users_files()
    def begin(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        last: int,  # the number of steps in all
        contents: dict[str, Any],  # from checkpoint_contents
        columns: Sequence[str] = ("loss", "lr", "grad_norm"),  # up to six metrics for the screen
        chance: float = 10.0,  # about the loss of a model that knows nothing
        rehearse: Callable[[nn.Module], Tensor] | None = None,  # runs the model as training does, on any batch
    ) -> None:
        """Start the log and the clock, and clear the folder of all that came after the checkpoint that is loaded."""
        kinds = dict.fromkeys(type(layer).__name__ for layer in _layers_of(model))
        if kinds:
            say(f"layers: {', '.join(kinds)}")
        if self.state:
            say(f"resuming from step {self.saved_step}")
        self._log = Log(self, last, columns)
        self._checkpoints = Checkpoints(self, model, last, contents, rehearse)
        self._watch = DivergenceWatch(optimizer, self._log, chance)
        wait_for_ranks()  # all have read the log before one cuts it
        if self.job.rank == 0:
            self._tidy_up()
            self._write_notes()
            for part, fault in self._checkpoints.checks()["export_faults"].items():
                say(f"warning: this run will train, but not export: {_FAULT.format(part=part, fault=fault)}")

    def _tidy_up(self) -> None:
        """Clear away what an earlier job left after the checkpoint that this one resumes from."""
        _write_log(self.folder, self._log.earlier)
        (self.folder / "FINISHED").unlink(missing_ok=True)
        for file in list_checkpoints(self.folder):
            if step_of(file) > self.saved_step:
                aside = file.rename(f"{file}.{time.time_ns()}.damaged")
                say(f"warning: {file} is damaged, and set aside as {aside}")
        for partial in self.folder.glob(".*.partial"):
            partial.unlink()

    def _write_notes(self) -> None:
        """Write settings.json, with the latest command and all of its settings."""
        versions = {library.__name__: library.__version__ for library in (torch, np, tokenizers)}
        notes = {
            "command": shlex.join(sys.argv),
            "cwd": os.getcwd(),
            "job": self.job.describe(),
            "versions": versions | {"python": sys.version.split()[0]},
            "git_commit": _git_commit(),
            "start": self.start,
            "settings": vars(self.args) | {"global_batch_size": self.settings["global_batch_size"]},
        }
        write_json(self.folder / "settings.json", plain_values(notes))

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
        held_out: Callable[[], dict[str, float]] | None = None,
    ) -> Iterator[int]:
        """Resume, and yield the steps that are left, counted from 0, each with its dropout seeded.

        Every rank calls `carried` at a save, for any further state of the loop. Read that back from `run.state`.
        """

        def state_dicts() -> dict[str, Any]:
            return {"model": model.state_dict()} | optimizer.state_dict() | carried()

        if self.state:
            self.require_same_weights(model)
            model.load_state_dict(self.state["model"])
            optimizer.load_state_dict(self.state)
        self.begin(model, optimizer, last, contents, columns, chance)
        with job.catching_signals():
            for step in range(self.saved_step, last):
                self.between_steps(state_dicts, held_out)
                job.seed_dropout(step)
                yield step
                if self._log.step != step + 1:
                    raise RuntimeError("each step of the loop must end with run.record(...)")
            self.between_steps(state_dicts, held_out)

    def between_steps(
        self, state_dicts: Callable[[], dict[str, Any]], held_out: Callable[[], dict[str, float]] | None = None
    ) -> None:
        """Save if a checkpoint is due. After a signal or --max_minutes, save in any case, and end the script."""
        must_stop = self.job.should_stop()
        step = self._log.step
        if step > self.saved_step and (must_stop or self.is_due(step)):
            self.save(state_dicts(), held_out() if held_out else None)
        if must_stop:
            self.stop()

    def record(
        self, metrics: dict[str, Tensor], lr: float, norm: Tensor, tokens: Tensor | int, flops: Tensor | float = 0
    ) -> dict[str, float] | None:
        """End a step, with this rank's `mean_over` pairs and all ranks' tokens and FLOPs.

        If a line of the log is due, this waits for the device, and returns that line.
        """
        log = self._log
        log.add_step(metrics, norm, tokens, flops)
        if not log.line_is_due():
            return None
        steps = log.step - log.last_line.step
        line = log.next_line(metrics, lr, norm)
        self._watch.check_gradients()
        self.log(log.step, "train", line, f"  left {log.time_left()}")
        self._watch.check_recent_losses(line.get("loss", math.nan), steps)
        if log.step == log.last:  # a skipped step is in no mean, and no later step would show it
            final_loss = self.job.means(metrics).get("loss", 0)
            if not math.isfinite(final_loss):
                self._watch.check_loss(final_loss)
        return line

    @users_files()
    def log(self, step: int, split: str, metrics: dict[str, float], remark: str = "") -> None:
        """Write one line of the log."""
        if self._may_write():
            self._log.write(step, split, metrics, remark)

    def _may_write(self) -> bool:
        """Whether this is rank 0, which writes. There it raises if the folder is no longer the one that it locked."""
        if self._lock is None:  # as on every other rank
            return False
        path = self.folder / ".lock"
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(self._lock.fileno())):
            raise UserError(f"{self.folder} was deleted or replaced while this job ran, so it stops; run it again")
        return True

    def is_due(self, step: int) -> bool:
        """Whether this step gets a checkpoint."""
        return self._checkpoints.is_due(step)

    def judge(self, held_out: dict[str, float]) -> None:
        """Hold this step's quick scores against the best so far, without saving it."""
        self._checkpoints.judge(self._log.step, held_out)

    @users_files()
    def save(self, state_dicts: dict[str, Any], held_out: dict[str, float] | None = None) -> None:
        """Write a checkpoint of this step. `held_out` has a quick `loss` on fixed rows, and a discriminator's `auc`."""
        self._watch.check_gradients()
        self._watch.check_weights()
        if held_out:
            self._watch.check_loss(held_out["loss"])
            self.judge(held_out)
        if self._may_write():
            self._checkpoints.save(state_dicts, self._log)
        wait_for_ranks()  # a rank that left early could get the writer killed
        self.saved_step = self._log.step

    def stop(self) -> NoReturn:
        """End the script, once this step is saved."""
        self._log.bar.close()
        raise Stopped(f"stopped at step {self._log.step} of {self._log.last}; run the same command to go on")

    def export(self, name: str = "model", weights: dict[str, Tensor] | None = None, **info: Any) -> None:
        """Write a model of one network to a folder in the run's: as it now stands, or with these `weights`."""
        if self._may_write():
            self._checkpoints.export(name, weights, info, self._log)
        wait_for_ranks()  # they may read it next

    def finish(self, keep_checkpoints: bool = True) -> None:
        """Mark the run as done. Call it last, when all else is written."""
        self._log.bar.close()
        if not self._may_write():
            return
        if not keep_checkpoints:
            stub: dict[str, Any] = newest_state(self.folder)
            stub |= {"model": {}, "optimizer": {}, "probes": {}, "untouched": {}}
            with atomic_write(self.folder / _STUB) as file:
                torch.save(stub, file)
        write_text(self.folder / "FINISHED", f"{self.saved_step}\n")
        if not keep_checkpoints:
            for checkpoint in list_checkpoints(self.folder):
                checkpoint.unlink()


def _run_settings(args: Any, script: str, data: str, default_batch: int) -> dict[str, Any]:
    """Return all that a resumed run must repeat."""
    settings = {"script": script, "data": data} | recipe_of(args)
    settings["global_batch_size"] = global_batch(args, default_batch)
    return settings
