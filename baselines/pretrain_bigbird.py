"""BigBird (Zaheer et al., 2020): masked-LM training on long rows, with block-sparse attention.

    python prepare_data.py --input corpus/ --output shards --max_seq_length 16384
    torchrun --nproc_per_node 8 baselines/pretrain_bigbird.py --data shards --output_dir run --model_name base

It computes what transformers' BigBirdForMaskedLM does, which loads OUTPUT_DIR/model. The same command, run again,
resumes. Rows, masks, the loop and the evaluation are those of pretrain_electra.py.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import model as m  # noqa: E402
import pretrain_electra  # noqa: E402
from model import UserError, flag, say  # noqa: E402
from pretrain_electra import Batch, Corpus  # noqa: E402

_SCRIPT = "pretrain_bigbird"
_ACTIVATIONS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}  # as F.gelu's approximations
_HEAD_LOGITS = 2**22  # the most that the head holds at once, on a CPU
_GATHERED = 2**19  # and the most numbers in attention's gathered keys


@dataclass(frozen=True)
class Config(m.Config):
    """Under the names of transformers' BigBirdConfig."""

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
            if not (isinstance(value := getattr(self, name), int) and 0 < value <= 4096):
                raise UserError(f"{name} is {value!r}; make it a whole number from 1 to 4,096")

    @property
    def first_blocks(self) -> int:
        """Random keys come from these alone, and a row that fits in them gets full attention."""
        return 2 * self.num_random_blocks + 5

    def is_sparse(self, length: int) -> bool:
        return self.attention_type == "block_sparse" and length > self.first_blocks * self.block_size

    def flops(self, length: int) -> int:
        sparse = length > 1 and self.is_sparse(length)
        keys = (self.num_random_blocks + 7) * self.block_size if sparse else length  # 2 of them for the global queries
        return super().flops(keys) // keys * length


# For each: the shape, tokens per step, and the defaults of flags. They are our own choices.
PRESETS: dict[str, tuple[Config, int, dict[str, Any]]] = {
    "tiny": (Config(2, 128, 2, 512, 128), 2**14, {"lr": 1e-3, "warmup_steps": 100, "num_train_steps": 2_000}),
    "base": (Config(12, 768, 12, 3072, 768), 2**20, {"lr": 1e-4, "warmup_steps": 10_000, "num_train_steps": 100_000}),
}


@dataclass(frozen=True, kw_only=True)
class Settings(pretrain_electra.Settings):
    model_name: str = flag("base", "the preset of shape and schedule", list(PRESETS), group="the network")
    init: str | None = flag(None, "start from this BigBird, BERT or ELECTRA model", metavar="MODEL")
    block_size: int | None = flag(None, "tokens in a block (default: a BigBird's own, else 64)", m.COUNT)
    num_random_blocks: int | None = flag(None, "seen by each block (default: likewise, else 3)", m.COUNT)
    mask_prob: float = 0.15
    optimizer: Literal["adamw", "muon"] = flag("adamw", "muon doubles the default --lr")

    # What only ELECTRA varies is no flag here.
    recipe: ClassVar[Any] = "paper"  # type: ignore[misc]
    objective: ClassVar[Any] = "mlm"  # type: ignore[misc]
    init_discriminator: ClassVar[Any] = None  # type: ignore[misc]
    init_generator: ClassVar[Any] = None  # type: ignore[misc]
    generator_units_scale: ClassVar[Any] = None  # type: ignore[misc]
    generator_layers_scale: ClassVar[Any] = None  # type: ignore[misc]
    gen_weight: ClassVar[Any] = 1.0  # type: ignore[misc]
    disc_weight: ClassVar[Any] = 0.0  # type: ignore[misc]
    temperature: ClassVar[Any] = 1.0  # type: ignore[misc]
    disallow_correct: ClassVar[Any] = False  # type: ignore[misc]


# ---- Block-sparse attention ------------------------------------------------------------------------------------------


def random_blocks(config: Config, layer: int) -> Tensor:
    """[heads, blocks, random blocks] for the blocks from 1 on. As in transformers, they are the same at every step."""
    first, stream = config.first_blocks, np.random.RandomState(layer)
    chosen = np.zeros(
        (config.num_attention_heads, config.max_position_embeddings // config.block_size + 1, config.num_random_blocks),
        np.int64,
    )
    for i in range(1, chosen.shape[1] + 1):
        seen = {0, first - 1, i - 1, i, i + 1, {1: first - 2, first - 2: 1}.get(i)}
        for head in chosen:
            head[i - 1] = [block for block in stream.permutation(first) if block not in seen][: len(head[0])]
    return torch.from_numpy(chosen)


def sparse_attention(qkv: Tensor, bias: Tensor, extra: Tensor, size: int) -> Tensor:
    """From qkv [batch, length, 3 * hidden] and the keys' bias [batch, length], in blocks of `size` tokens.

    The first and last blocks see all keys. Any other sees those two, its neighbours, itself, and its `extra`
    [heads, inner blocks, random blocks], which count again if they repeat one.
    """
    heads, inner, _ = extra.shape
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # each [batch, heads, length, head size]
    first, middle, last = q.split([size, inner * size, size], 2)
    ends = _attend(torch.cat([first, last], 2), k, v, bias[:, None, None])

    own = torch.arange(1, inner + 1, device=qkv.device)
    fixed = torch.stack([0 * own, 0 * own + inner + 1, own, own - 1, own + 1], 1)
    listed = torch.cat([fixed.expand(heads, -1, -1), extra], 2)  # [heads, inner blocks, listed blocks]
    twice = torch.stack([own == 1, own == inner], 1)  # a neighbour that is an end block counts once
    key_bias = bias.unflatten(1, (-1, size))[:, listed] - 10000.0 * F.pad(twice, (3, extra.shape[2]))[..., None]
    starts = (inner + 2) * torch.arange(len(q) * heads, device=qkv.device).view(-1, heads, 1, 1)
    blocks = (x.reshape(-1, size, x.shape[-1]) for x in (middle, k, v))
    middle = _Listed.apply(*blocks, (starts + listed).flatten(0, 2), key_bias.flatten(0, 2)).view_as(middle)
    return torch.cat([ends[:, :, :size], middle, ends[:, :, size:]], 2).transpose(1, 2).flatten(2)


class _Listed(torch.autograd.Function):
    """Each block of q attends to the blocks of k and v in its row of `listed`; all are [blocks, size, head size].

    Gathered, those take eight times the memory. So they exist a part at a time, and are gathered again backward.
    """

    @staticmethod
    def parts(q: Tensor, k: Tensor, v: Tensor, listed: Tensor, bias: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        count = max(1, _GATHERED * (256 if q.is_cuda else 1) // (listed.shape[1] * q[0].numel()))
        for part in (slice(first, first + count) for first in range(0, len(q), count)):
            queries, where = q[part, None], listed[part].flatten()
            keys, values = (x.index_select(0, where).view(len(queries), 1, -1, q.shape[-1]) for x in (k, v))
            yield part, [queries, keys, values, bias[part].reshape(len(queries), 1, 1, -1)]

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.cat([_attend(*gathered)[:, 0] for _, gathered in _Listed.parts(*inputs)])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, listed, bias = (x.detach() for x in ctx.saved_tensors)
        d_q, d_k, d_v = (torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
        for part, gathered in _Listed.parts(q, k, v, listed, bias):
            leaves = [x.requires_grad_() for x in gathered[:3]]
            with torch.enable_grad():
                d_queries, *others = torch.autograd.grad(_attend(*gathered)[:, 0], leaves, d_out[part])
            d_q[part] = d_queries[:, 0]
            for total, more in zip((d_k, d_v), others, strict=True):
                total.index_add_(0, listed[part].flatten(), more.reshape(-1, *k.shape[1:]).to(total.dtype))
        return d_q, d_k, d_v, None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """torch's fused kernel, which stores no scores. On a CPU its backward pass is slow in 16 bits."""
    dtype = q.dtype if q.is_cuda or q.dtype.itemsize > 2 else torch.float32
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), bias.to(dtype)).to(q.dtype)


# ---- The network -----------------------------------------------------------------------------------------------------


class Layer(m.Layer):
    config: Config

    def __init__(self, config: Config, index: int) -> None:
        super().__init__(config)
        self.random_blocks = nn.Buffer(random_blocks(config, index), persistent=False)
        if not config.use_bias:
            self.qkv.register_parameter("bias", None)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:  # type: ignore[override]
        config, bias = self.config, torch.where(real, 0.0, -10000.0)
        if config.is_sparse(x.shape[1]):
            extra = self.random_blocks[:, : x.shape[1] // config.block_size - 2] * self.training  # else all block 0
            attended = sparse_attention(self.qkv(x), bias, extra, config.block_size) * real[..., None]
        else:
            attention_p = config.attention_probs_dropout_prob * self.training
            attended = m.attention(self.qkv(x), bias[:, None, None], config.num_attention_heads, attention_p)
        p = config.hidden_dropout_prob * self.training
        x = self.attention_norm(x + m.dropout(self.attention_out(attended), p))
        inner = F.gelu(self.up(x), approximate=_ACTIVATIONS[config.hidden_act])
        return self.output_norm(x + m.dropout(self.down(inner), p))


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.embeddings = config, m.Embeddings(config)
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        config, tables, length = self.config, self.embeddings, ids.shape[1]
        x = tables.word(ids) * (config.hidden_size**0.5 if config.rescale_embeddings else 1)
        x = x + tables.segment(segments) + tables.position.weight[:length]
        x = tables.norm(m.dropout(x, config.hidden_dropout_prob * self.training))  # in the other order than BERT's
        if config.is_sparse(length):
            filler = -length % config.block_size
            x, real = F.pad(x, (0, 0, 0, filler)), F.pad(real, (0, filler))
        for layer in self.layers:
            x = layer(x, real)
        return x[:, :length]


class BigBird(nn.Module):
    """Logits [batch, length, vocab]. Training takes only the masked positions' `features`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.lm_dense = m.linear(config.hidden_size, config.hidden_size)
        self.lm_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.lm_bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.pooler = m.linear(config.hidden_size, config.hidden_size).requires_grad_(False)  # only handed on

    def features(self, x: Tensor) -> Tensor:
        return self.lm_norm(F.gelu(self.lm_dense(x), approximate=_ACTIVATIONS[self.encoder.config.hidden_act]))

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor) -> Tensor:
        features = self.features(self.encoder(ids, segments, real))
        return F.linear(features, self.encoder.embeddings.word.weight, self.lm_bias)


class _Head(torch.autograd.Function):
    """The used slots' summed loss, and each slot's best guess.

    A long row's logits outweigh all else, so they exist a part at a time, and each part gives its gradients at once.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, bias: Tensor, targets: Tensor, used: Tensor) -> tuple[Tensor, ...]:
        rows = max(1, _HEAD_LOGITS * (64 if x.is_cuda else 1) // len(table))
        d_table, d_bias = (torch.zeros_like(y, dtype=torch.float32) for y in (table, bias))
        losses, guesses, d_x = [], [], []
        for part, wanted, counted in zip(*(y.split(rows) for y in (x, targets[:, None], used[:, None])), strict=True):
            logits = F.linear(part, table, bias).float()
            probs, (best, guess) = logits.softmax(1), logits.max(1, keepdim=True)
            losses.append((best - logits.gather(1, wanted) - probs.gather(1, guess).log()) * counted)
            guesses.append(guess[:, 0])
            if ctx.needs_input_grad[0]:
                errors = probs.mul_(counted).scatter_add_(1, wanted, -counted.float())
                d_bias += errors.sum(0)
                errors = errors.to(x.dtype)
                d_x.append(errors @ table)
                d_table += errors.T @ part
        ctx.save_for_backward(d_table, d_bias, *d_x)
        return torch.cat(losses).sum(), torch.cat(guesses)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_table, d_bias, *d_x = ctx.saved_tensors
        return torch.cat(d_x).float() * d_loss, d_table * d_loss, d_bias * d_loss, None, None


class MaskedLm(pretrain_electra.Electra):
    """What pretrain_electra.py's loop trains: a generator alone."""

    def __init__(self, config: Config) -> None:
        nn.Module.__init__(self)
        self.configs, self.config, self.gen_weight = {"generator": config}, config, 1.0
        self.generator, self.discriminator = BigBird(config), None

    def generate(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor]:
        network, targets = self.generator, batch.ids.gather(1, batch.positions)
        x = network.encoder(batch.masked_ids, batch.segments, batch.real).take_along_dim(batch.positions[..., None], 1)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        inputs = network.features(x).flatten(0, 1), network.encoder.embeddings.word.weight, network.lm_bias
        loss, guesses = _Head.apply(*(y.to(dtype) for y in inputs), targets.flatten(), batch.used.flatten())
        guesses = guesses.view_as(targets)
        self.metrics["gen_loss"] = torch.stack([loss.detach(), batch.used.sum().float()])
        self.metrics["gen_accuracy"] = m.mean_over(guesses == targets, batch.used)
        shown = batch.ids.scatter(1, batch.positions, guesses.where(batch.used, targets))
        return loss / totals[0], shown


# ---- Model folders ---------------------------------------------------------------------------------------------------


def load(source: str) -> m.SavedModel:
    """A BigBird, BERT or ELECTRA model, with the Config under which a BigBird computes the same where it is dense."""
    source = str(Path(source, "model")) if Path(source, "model", "config.json").exists() else source
    saved = m.load_model(source, also={"model_type": ("big_bird",), "hidden_act": tuple(_ACTIVATIONS)})
    if saved.config.embedding_size != saved.config.hidden_size:
        raise UserError(
            f"{source} projects narrow embeddings up to its hidden size, and BigBird has no place for that; "
            "give a model whose embedding_size is its hidden_size, such as a base one"
        )
    if saved.described.get("model_type") == "nanoelectra-changed":
        raise UserError(f"{source} is a changed network, which this script doesn't compute; give a plain one")
    own: dict[str, Any] = {"hidden_act": saved.described.get("hidden_act", "gelu")}
    if saved.described.get("model_type") == "big_bird":
        names = Config.__dataclass_fields__.keys() - m.Config.__dataclass_fields__.keys()
        own = {name: saved.described[name] for name in names if name in saved.described}
    others = {name.replace("pooler.dense", "pooler"): x for name, x in saved.others.items()}
    return replace(saved, config=Config(**asdict(saved.config), **own), others=others)


def save(folder: Path, state: dict[str, Any], source: Path) -> None:
    """A checkpoint's network, as transformers saves a BigBirdForMaskedLM."""
    values, tokenizer = state["configs"]["generator"], m.parse_tokenizer(state["tokenizer"], source)
    config = m.Config(**{name: values[name] for name in m.Config.__dataclass_fields__})
    weights = m.to_transformers({name.removeprefix("generator."): x for name, x in state["model"].items()}, config)
    spellings = {"electra.": "bert.", "pooler.": "bert.pooler.", "generator_lm_head.": "cls.predictions."}
    for ours, theirs in (spellings | {"generator_predictions.": "cls.predictions.transform."}).items():
        weights = {name.replace(ours, theirs): x for name, x in weights.items()}
    special = m.special_ids(tokenizer)
    entries = values | {"architectures": ["BigBirdForMaskedLM"], "sep_token_id": special.sep}
    entries |= {"bos_token_id": special.cls, "eos_token_id": special.sep}
    m.save_model(folder, m.SavedModel(config, {}, tokenizer, state["info"] | {"transformers": entries}, others=weights))


def build(args: Settings, corpus: Corpus) -> tuple[MaskedLm, int]:
    """New weights, or those of --init, whose trained positions repeat as in Longformer; and the longest rows known."""
    saved = load(args.init) if args.init else None
    if saved and args.config_overrides:
        raise UserError(f"the shape comes from {saved.source}; drop --config_overrides")
    if saved and saved.tokenizer.get_vocab() != corpus.tokenizer.get_vocab():
        raise UserError(
            f"{saved.source} has another vocabulary; make the shards with: prepare_data.py --tokenizer {args.init}"
        )
    if "embedding_size" in (args.config_overrides or ""):
        raise UserError("BigBird's embeddings are as wide as its hidden_size; drop embedding_size")
    preset = replace(PRESETS[args.model_name][0], vocab_size=m.vocab_size(corpus.tokenizer))
    config: Any = m.with_dropout(saved.config if saved else m.with_overrides(preset, args.config_overrides), args)
    config = replace(config, **{name: x for name in ("block_size", "num_random_blocks") if (x := getattr(args, name))})
    positions = max(config.max_position_embeddings, math.ceil(corpus.length / config.block_size) * config.block_size)
    config = replace(config, max_position_embeddings=positions, embedding_size=config.hidden_size)
    if config.type_vocab_size < 2:
        raise UserError("rows have two segments; use a model with a type_vocab_size of 2 or more")
    if not config.is_sparse(corpus.length):
        least = config.first_blocks * config.block_size + 1
        say(f"note: attention is full; it is sparse under attention_type block_sparse, on rows of {least:,} or more")
    torch.manual_seed(args.seed)
    model, trained = MaskedLm(config), 0
    if saved:
        name = "encoder.embeddings.position.weight"
        table = saved.weights[name]
        if (trained := min(len(table), saved.info.get("trained_length", len(table)))) < corpus.length:
            say(f"positions {trained:,} to {positions - 1:,} start as copies of the first {trained:,}")
            table = table[:trained]
        saved = replace(saved, weights=saved.weights | {name: table[torch.arange(positions) % len(table)]})
        say(f"from {saved.source}; new weights: {', '.join(saved.load_into(model.generator)) or 'none'}")
    return model, max(trained, corpus.length)


# ---- The command -----------------------------------------------------------------------------------------------------


def _restored(state: dict[str, Any], corpus: Corpus, source: Path) -> MaskedLm:
    if state["settings"]["script"] != _SCRIPT:
        raise UserError(f"{source} is another script's run; use it with the script that trained it")
    model = MaskedLm(Config(**state["configs"]["generator"]))
    other_words = m.parse_tokenizer(state["tokenizer"], source).get_vocab() != corpus.tokenizer.get_vocab()
    if other_words or corpus.length > model.config.max_position_embeddings:
        raise UserError(f"{source} has another vocabulary than --data, or fewer positions; give shards like its own")
    model.load_state_dict(state["model"])
    return model


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    given = m.read_flags(Settings, __doc__, argv)
    _, tokens, defaults = PRESETS[given.get("model_name", Settings.model_name)]
    defaults = defaults | {"lr": defaults["lr"] * (2 if given.get("optimizer") == "muon" else 1)}
    defaults |= {"do_train": "do_eval" not in given, "do_eval": "do_train" not in given}
    args = Settings(**defaults | given)
    folder, state = args.output_dir, {}
    if not args.do_train and (file := m.newest_checkpoint(folder)):
        state = m.read_checkpoint(file, verify=False)
        args = pretrain_electra.with_recipe_of(state, args) if state["settings"]["script"] == _SCRIPT else args
    corpus, job = Corpus(args), m.Job(args)
    pretrain_electra.check_held_out(corpus, args)
    rows = max(job.world, tokens // corpus.length)
    if not args.do_train:
        if not state and not args.init:
            raise UserError(f"{folder} holds no checkpoint to evaluate; train first, or name a model with --init")
        model = _restored(state, corpus, folder) if state else build(args, corpus)[0]
        return pretrain_electra.print_evaluation(model, corpus, job, state, rows)

    new, length = (None, 0) if m.list_checkpoints(folder) else build(args, corpus)  # first, so a mistake leaves nothing
    run = m.Run.open(job, _SCRIPT, corpus.train.fingerprint, rows, cpu_bfloat16=True)
    if not run.finished:
        model = new or _restored(run.state, corpus, folder)
        info = {"trained_length": length, "base_model": args.init, "data": {"training rows": corpus.train.rows}}
        contents = m.checkpoint_contents(model.configs, corpus.tokenizer, run.state.get("info", info))
        if not (args.batch_size or args.num_accumulated):  # half the usual rows, for the head and the gathered keys
            most = job.micro_batch(run.settings["global_batch_size"], model.config, 2 * corpus.length)
            job = job.with_settings(replace(args, batch_size=most))
        pretrain_electra.train(model.to(job.device), corpus, job, run, contents)
    if job.rank == 0 and run.saved_step:  # finished or stopped
        save(folder / "model", m.read_checkpoint(folder / f"checkpoint-{run.saved_step:07d}.pt"), folder)
        say(f"the model of step {run.saved_step} is in {folder / 'model'}")


if __name__ == "__main__":
    main()
