"""BigBird's network (Zaheer et al., 2020), as transformers' BigBirdForMaskedLM computes it. It needs model.py."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model as m
from model import UserError

ACTIVATIONS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}  # as F.gelu's approximations
_GATHERED = 2**19  # the most numbers in attention's gathered keys, on a CPU


@dataclass(frozen=True)
class Config(m.Config):
    """The shape, under the names of transformers' BigBirdConfig."""

    block_size: int = 64
    num_random_blocks: int = 3
    attention_type: Literal["block_sparse", "original_full"] = "block_sparse"
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    use_bias: bool = True
    rescale_embeddings: bool = False
    model_type: Literal["big_bird"] = "big_bird"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("block_size", "num_random_blocks"):
            value = getattr(self, name)
            if not (isinstance(value, int) and 0 < value <= 4096):
                raise UserError(f"{name} is {value!r}; make it a whole number from 1 to 4,096")

    @property
    def first_blocks(self) -> int:
        """The number of blocks from which random keys come. A row that fits in them gets full attention."""
        return 2 * self.num_random_blocks + 5

    def is_sparse(self, length: int) -> bool:
        return self.attention_type == "block_sparse" and length > self.first_blocks * self.block_size


# ---- Block-sparse attention ------------------------------------------------------------------------------------------


def random_blocks(config: Config, layer: int) -> Tensor:
    """Draw [heads, blocks, random blocks] for the blocks from 1 on. As in transformers, every step has the same."""
    stream = np.random.RandomState(layer)
    first = config.first_blocks
    blocks = config.max_position_embeddings // config.block_size + 1
    chosen = np.zeros((config.num_attention_heads, blocks, config.num_random_blocks), np.int64)
    for block in range(1, blocks + 1):
        excluded = {0, first - 1, block - 1, block, block + 1}
        if block == 1:  # transformers also keeps the second and the last but one of the first blocks apart
            excluded.add(first - 2)
        elif block == first - 2:
            excluded.add(1)
        for head in chosen:
            candidates = [other for other in stream.permutation(first) if other not in excluded]
            head[block - 1] = candidates[: config.num_random_blocks]
    return torch.from_numpy(chosen)


def sparse_attention(qkv: Tensor, bias: Tensor, extra: Tensor, size: int) -> Tensor:
    """Attend in blocks of `size` tokens, from qkv [batch, length, 3 * hidden] and the keys' bias [batch, length].

    The first and last blocks see all keys. Any other sees those two, its neighbours, itself, and its `extra`
    [heads, inner blocks, random blocks], which count again if they repeat one.
    """
    heads, inner, _ = extra.shape
    q, k, v = m.split_heads(qkv, heads)  # each [batch, heads, length, head size]
    first, middle, last = q.split([size, inner * size, size], 2)
    ends = _attend(torch.cat([first, last], 2), k, v, bias[:, None, None])

    listed, key_bias = _listed_blocks(extra, bias.unflatten(1, (-1, size)))
    blocks = [x.reshape(-1, size, x.shape[-1]) for x in (middle, k, v)]
    middle = _Listed.apply(*blocks, listed, key_bias).view_as(middle)

    first = ends[:, :, :size]
    last = ends[:, :, size:]
    attended = torch.cat([first, middle, last], 2)
    return attended.transpose(1, 2).flatten(2)


def _listed_blocks(extra: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """List the blocks of keys that each inner block sees, and gather their `bias` [batch, blocks, size].

    Blocks are numbered through all rows and heads. Both results start [batch * heads * inner blocks, listed blocks].
    """
    heads, inner, extras = extra.shape
    batch, blocks, _ = bias.shape
    own = torch.arange(1, inner + 1, device=extra.device)
    first = torch.zeros_like(own)
    last = first + blocks - 1
    fixed = torch.stack([first, last, own, own - 1, own + 1], 1)
    listed = torch.cat([fixed.expand(heads, -1, -1), extra], 2)  # [heads, inner blocks, listed blocks]

    is_end = torch.stack([own == 1, own == inner], 1)  # a neighbour that is an end block counts once
    repeated = F.pad(is_end, (3, extras))
    key_bias = bias[:, listed] - 10000.0 * repeated[..., None]

    starts = blocks * torch.arange(batch * heads, device=extra.device)
    listed = starts.view(batch, heads, 1, 1) + listed
    return listed.flatten(0, 2), key_bias.flatten(0, 2)


class _Part(NamedTuple):
    """Some blocks of queries with their gathered keys, as a batch of rows with one head."""

    blocks: slice
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor


def _parts(q: Tensor, k: Tensor, v: Tensor, listed: Tensor, bias: Tensor) -> Iterator[_Part]:
    most = 256 * _GATHERED if q.is_cuda else _GATHERED
    per_block = listed.shape[1] * q[0].numel()
    count = max(1, most // per_block)
    for first in range(0, len(q), count):
        blocks = slice(first, first + count)
        queries = q[blocks, None]
        where = listed[blocks].flatten()
        shape = (len(queries), 1, -1, q.shape[-1])
        keys = k.index_select(0, where).view(shape)
        values = v.index_select(0, where).view(shape)
        key_bias = bias[blocks].reshape(len(queries), 1, 1, -1)
        yield _Part(blocks, queries, keys, values, key_bias)


class _Listed(torch.autograd.Function):
    """Each block of q attends to the blocks of k and v in its row of `listed`; all are [blocks, size, head size].

    Gathered, those take eight times the memory. So they exist a part at a time, and are gathered again backward.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        attended = [_attend(part.q, part.k, part.v, part.bias) for part in _parts(*inputs)]
        return torch.cat([x[:, 0] for x in attended])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, listed, bias = (x.detach() for x in ctx.saved_tensors)
        dtype = torch.promote_types(q.dtype, torch.float32)  # many blocks add to one key's gradient
        d_q, d_k, d_v = (torch.zeros_like(x, dtype=dtype) for x in (q, k, v))
        for part in _parts(q, k, v, listed, bias):
            attend = functools.partial(_attend, bias=part.bias)
            backward = torch.func.vjp(attend, part.q, part.k, part.v)[1]
            d_queries, d_keys, d_values = backward(d_out[part.blocks][:, None])
            d_q[part.blocks] = d_queries[:, 0]
            where = listed[part.blocks].flatten()
            shape = (-1, *k.shape[1:])
            d_k.index_add_(0, where, d_keys.reshape(shape).to(dtype))
            d_v.index_add_(0, where, d_values.reshape(shape).to(dtype))
        return d_q, d_k, d_v, None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attend by torch's fused kernel, which stores no scores."""
    dtype = q.dtype
    if not q.is_cuda:  # there its backward pass is slow in 16 bits
        dtype = torch.promote_types(dtype, torch.float32)
    inputs: list[Any] = [x.to(dtype) for x in (q, k, v, bias)]
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(*inputs).to(q.dtype)


# ---- The network -----------------------------------------------------------------------------------------------------


class Embeddings(m.Embeddings):
    """BERT's tables, with dropout before the LayerNorm and not after it."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.scale = config.hidden_size**0.5 if config.rescale_embeddings else 1

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        p = self.dropout if self.training else 0.0
        x = self.word(ids) * self.scale
        x = x + self.segment(segments) + self.position.weight[: ids.shape[1]]
        return self.norm(m.dropout(x, p))


class Layer(m.Layer):
    """BERT's layer, whose attention is sparse on long rows."""

    config: Config

    def __init__(self, config: Config, depth: int) -> None:
        super().__init__(config)
        self.random_blocks = nn.Buffer(random_blocks(config, depth), persistent=False)
        if not config.use_bias:
            self.qkv.register_parameter("bias", None)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        config = self.config
        if config.is_sparse(x.shape[1]):
            attended = self._attend_sparsely(self.qkv(x), bias[:, 0, 0])
        else:
            attention_p = config.attention_probs_dropout_prob if self.training else 0.0
            attended = self.attend(self.qkv(x), bias, config.num_attention_heads, attention_p)
        p = config.hidden_dropout_prob if self.training else 0.0
        x = self.attention_norm(x + m.dropout(self.attention_out(attended), p))
        units = F.gelu(self.up(x), approximate=ACTIVATIONS[config.hidden_act])
        return self.output_norm(x + m.dropout(self.down(units), p))

    def _attend_sparsely(self, qkv: Tensor, bias: Tensor) -> Tensor:
        size = self.config.block_size
        inner_blocks = qkv.shape[1] // size - 2
        extra = self.random_blocks[:, :inner_blocks]
        if not self.training:  # as in transformers
            extra = torch.zeros_like(extra)
        real = bias == 0
        return sparse_attention(qkv, bias, extra, size) * real[..., None]


class Encoder(m.Encoder):
    """It fills a long row up to whole blocks."""

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config, Embeddings(config))

    def new_layer(self, depth: int) -> Layer:
        return Layer(self.config, depth)

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        length = ids.shape[1]
        x = self.embeddings(ids, segments)
        if self.config.is_sparse(length):
            filler = -length % self.config.block_size
            x = F.pad(x, (0, 0, 0, filler))
            real = F.pad(real, (0, filler))
        bias = m.padding_bias(real)
        for layer in self.layers:
            x = layer(x, bias)
        return x[:, :length]


class BigBird(nn.Module):
    """Give logits [batch, length, vocab]. Training takes only the masked positions' `features`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.encoder = Encoder(config)
        self.lm_dense = m.linear(hidden, hidden)
        self.lm_norm = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.lm_bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.pooler = m.linear(hidden, hidden).requires_grad_(False)  # only handed on

    def features(self, x: Tensor) -> Tensor:
        approximation = ACTIVATIONS[self.encoder.config.hidden_act]
        x = F.gelu(self.lm_dense(x), approximate=approximation)
        return self.lm_norm(x.float())

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        features = self.features(self.encoder(ids, segments, real))
        return F.linear(features, self.encoder.embeddings.word.weight, self.lm_bias)
