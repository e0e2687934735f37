"""Transformer-XL (Dai et al., 2019): a language model that remembers earlier segments.

    python prepare_data.py --input wiki.train.tokens --valid_input wiki.valid.tokens --output stream --stream --vocab words
    torchrun --nproc_per_node 4 baselines/train_transformer_xl.py --data stream --output_dir run --model_name wt103-base
    python baselines/train_transformer_xl.py --data stream --output_dir run --do_eval --eval_mem_len 640 --same_length

The same command, run again, resumes, with every strip's memory.
"""  # noqa: E501

import functools
import itertools
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import model as m  # noqa: E402
from model import UserError, flag, say  # noqa: E402
from pretrain_electra import map_shard, read_manifest  # noqa: E402

_EVAL_STRIPS = 10  # the authors' number. It is fixed, so that a score doesn't depend on the ranks


@dataclass(frozen=True)
class Config(m.Config):
    head_size: int = 64
    cutoffs: tuple[int, ...] = ()  # the first id of each cluster of rarer tokens
    div_val: int = 1  # each cluster's table is this many times narrower than the one before
    attention_probs_dropout_prob: float = 0.0
    layer_norm_eps: float = 1e-5
    model_type: str = "transformer-xl"

    def __post_init__(self) -> None:
        shared = {name: getattr(self, name) for name in m.Config.__dataclass_fields__}
        m.Config(**shared | {"num_attention_heads": 1})  # its checks, though here heads need not divide the width
        if not all(isinstance(b, int) and a < b for a, b in itertools.pairwise((0, *self.cutoffs))):
            raise UserError(f"cutoffs is {self.cutoffs}; give rising whole numbers, as cutoffs=[2000,10000]")
        if not all(0 < n <= 1024 for n in (self.head_size, self.num_attention_heads)) or self.hidden_size % 2:
            raise UserError(
                "heads and head_size go from 1 to 1,024, and hidden_size is even; change --config_overrides"
            )
        if self.div_val < 1 or self.div_val ** len(self.cutoffs) > self.embedding_size:
            raise UserError(f"div_val {self.div_val} leaves a cluster's table without width; choose a smaller, from 1")

    @property
    def clusters(self) -> list[range]:
        edges = [0, *(cutoff for cutoff in self.cutoffs if cutoff < self.vocab_size), self.vocab_size]
        return list(itertools.starmap(range, itertools.pairwise(edges)))


class Preset(NamedTuple):
    config: Config
    length: int  # of a segment, and of the memory
    strips: int
    num_train_steps: int
    lr: float = 2.5e-4
    warmup_steps: int = 0


PRESETS = {
    "tiny": Preset(Config(2, 128, 2, 512, 128, cutoffs=(1000, 4000, 10_000, 20_000)), 64, 32, 3000, 2e-3, 300),
    "wt103-base": Preset(
        Config(16, 410, 10, 2100, 410, head_size=41, cutoffs=(20_000, 40_000, 200_000)), 150, 60, 200_000
    ),
    "enwik8-base": Preset(Config(12, 512, 8, 2048, 512), 512, 22, 400_000),
}
_LENGTH, _MEMORY = m.number(int, "[1, 65536]"), m.number(int, "[0, 65536]")


@dataclass(frozen=True, kw_only=True)
class Settings(m.TrainingSettings):
    data: Path = flag(MISSING, "a folder from prepare_data.py --stream", free=True, metavar="SHARDS", group="the data")
    tgt_len: int = flag(None, "tokens in a segment (default: the preset's)", _LENGTH)
    mem_len: int = flag(None, "earlier states that each layer keeps (default: the preset's)", _MEMORY)
    model_name: str = flag("tiny", "the preset of shape and schedule", list(PRESETS), group="the network")
    config_overrides: str | None = flag(None, "changes to the shape, as num_hidden_layers=4,cutoffs=[500,5000]")

    warmup_steps: int = flag(None, "steps of rising rate (default: the preset's)", m.WHOLE, group="the optimiser")
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 0.25

    eval_interval: int = flag(1000, "steps between evaluations", m.COUNT, free=True, group="evaluation")
    eval_mem_len: int | None = flag(None, "its memory (default: --mem_len)", _MEMORY, free=True)
    same_length: bool = flag(False, "every token sees only that many, itself included", free=True)
    clamp_len: int = flag(
        0, "longer distances look like this one; 0 for no limit", m.number(int, "[-1, 1e9]"), free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernels == "triton":
            raise UserError("Transformer-XL has no Triton kernels; drop --kernels")
        if self.same_length and (self.mem_len if self.eval_mem_len is None else self.eval_mem_len) == 0:
            raise UserError("with --same_length and no memory a token would see nothing; raise --eval_mem_len")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Stream:
    """One split's tokens, mapped as they are needed."""

    def __init__(self, folder: Path, manifest: dict[str, Any], split: str, vocab: int) -> None:
        self._folder, self._shards, self._vocab = folder, manifest[split], vocab
        self._firsts = np.cumsum([0] + [shard["rows"] for shard in self._shards]).tolist()
        self._dtype, self._end_of_line = np.dtype(manifest["dtype"]), manifest["end_of_line"]
        self._map = functools.lru_cache(256)(lambda index: map_shard(folder, self._shards[index]))
        self.tokens: int = self._firsts[-1]
        self.fingerprint = m.fingerprint(shard["sha256"].encode() for shard in self._shards)
        for shard in self._shards:  # find a bad shard now, not days into the run
            map_shard(folder, shard)

    def read(self, start: int, count: int) -> np.ndarray:
        """An end of line stands before the first token, and -1 after the last."""
        ids = np.full(count, -1, np.int64)
        ids[: max(0, -start)] = self._end_of_line
        first_shard, last_shard = np.searchsorted(self._firsts, [max(0, start), start + count - 1], "right") - 1
        for index in range(first_shard, min(last_shard + 1, len(self._shards))):
            mapped, end = self._map(index), self._firsts[index + 1]
            if mapped.size() < len(mapped):  # cut while mapped: reading would be a SIGBUS, and mapping says why
                map_shard(self._folder, self._shards[index])
            low, high = max(start, self._firsts[index]), min(start + count, end)
            offset = len(mapped) - (end - low) * self._dtype.itemsize
            ids[low - start : high - start] = np.frombuffer(mapped, self._dtype, high - low, offset)
            if ids.max() >= self._vocab:
                file = self._folder / self._shards[index]["file"]
                raise UserError(f"{file} is damaged: it has an id past the vocabulary; copy it again")
        return ids


class Corpus:
    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder, None)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.vocab = m.vocab_size(self.tokenizer)
        self.train, self.valid = (Stream(folder, manifest, split, self.vocab) for split in ("train", "valid"))


# ---- The network -----------------------------------------------------------------------------------------------------


def _normal(*shape: int, deviation: float = 0.02) -> nn.Parameter:
    return nn.Parameter(deviation * torch.randn(shape))


def _linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Vocabulary(nn.Module):
    """The adaptive input and softmax, on the same tables.

    A cluster that a batch lacks is computed on no rows, so every weight gets a gradient on every rank, as DDP needs.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.clusters, self.hidden = config.clusters, config.hidden_size
        widths = [config.embedding_size // config.div_val**i for i in range(len(self.clusters))]
        self.tables = nn.ParameterList(
            _normal(len(ids), width) for ids, width in zip(self.clusters, widths, strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(len(ids)) for ids in self.clusters)
        projected = widths if config.div_val > 1 else widths[:1] if widths[0] != self.hidden else []
        self.projections = nn.ParameterList(_normal(self.hidden, width, deviation=0.01) for width in projected)
        self.head_projection = _normal(self.hidden, widths[0], deviation=0.01) if projected else None
        if len(widths) > 1:  # the head's last columns, which stand for the rarer clusters, backwards
            self.cluster_weight = _normal(len(widths) - 1, widths[0])
            self.cluster_bias = nn.Parameter(torch.zeros(len(widths) - 1))

    def _members(self, ids: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """For each cluster: the places of its tokens, their ids within it, and its projection."""
        for i, cluster in enumerate(self.clusters):
            places = ((ids >= cluster.start) & (ids < cluster.stop)).nonzero()[:, 0]
            projection = self.projections[min(i, len(self.projections) - 1)] if self.projections else None
            yield places, ids[places] - cluster.start, projection

    def embed(self, ids: Tensor) -> Tensor:
        """[tokens] to [tokens, hidden]."""
        x = self.tables[0].new_zeros(len(ids), self.hidden)
        for table, (places, within, projection) in zip(self.tables, self._members(ids), strict=True):
            rows = F.embedding(within, table)
            x = x.index_copy(0, places, rows if projection is None else F.linear(rows, projection).float())
        return x * self.hidden**0.5

    def losses(self, x: Tensor, targets: Tensor) -> Tensor:
        """Each target's negative log-probability: its column's in the head, plus its own within a rarer cluster."""
        table, bias, columns, losses = self.tables[0], self.biases[0], targets.clone(), x.new_zeros(len(x))
        if len(self.clusters) > 1:
            table, bias = torch.cat([table, self.cluster_weight]), torch.cat([bias, self.cluster_bias])
        for i, (places, within, projection) in itertools.islice(enumerate(self._members(targets)), 1, None):
            columns[places] = len(table) - i
            rarer = _cross_entropy(x.index_select(0, places), projection, self.tables[i], self.biases[i], within)
            losses = losses.index_add(0, places, rarer)
        return losses + _cross_entropy(x, self.head_projection, table, bias, columns)


def _cross_entropy(x: Tensor, projection: Tensor | None, table: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(x if projection is None else x @ projection, table, bias)
    return F.cross_entropy(logits.float(), targets, ignore_index=-1, reduction="none")


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, hidden, inner = config, config.hidden_size, config.num_attention_heads * config.head_size
        self.query, self.key_value = _linear(hidden, inner), _linear(hidden, 2 * inner)
        self.distance, self.attention_out = _linear(hidden, inner), _linear(inner, hidden)
        self.up = _linear(hidden, config.intermediate_size, bias=True)
        self.down = _linear(config.intermediate_size, hidden, bias=True)
        self.attention_norm, self.output_norm = (nn.LayerNorm(hidden, config.layer_norm_eps) for _ in range(2))
        for norm in (self.attention_norm, self.output_norm):
            nn.init.normal_(norm.weight, 1.0, 0.02)

    def forward(self, x: Tensor, context: Tensor, sinusoids: Tensor, u: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        """`context` [batch, keys, hidden] is the memory and then x. `sinusoids` are of distances keys, ..., 1, 0."""
        config, length = self.config, x.shape[1]
        p, scale = config.hidden_dropout_prob * self.training, config.head_size**-0.5

        def heads(y: Tensor) -> Tensor:
            return y.unflatten(-1, (-1, config.head_size)).transpose(-2, -3)

        q, (keys, values) = heads(self.query(x)), heads(self.key_value(context)).chunk(2, 1)
        by_content = ((q + u[:, None]) * scale) @ keys.mT  # [batch, heads, length, keys]
        by_distance = ((q + v[:, None]) * scale) @ heads(self.distance(sinusoids)).mT  # one column more
        # Read with rows one shorter, each query's scores slide along by one, and so every key meets its own distance.
        by_distance = by_distance.flatten(2)[..., length:].unflatten(-1, (length, -1))
        weights = (by_content + by_distance).add_(bias).softmax(-1)
        attended = m.dropout(weights, config.attention_probs_dropout_prob * self.training) @ values
        x = self.attention_norm(x + m.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), p))
        return self.output_norm(x + m.dropout(self.down(m.dropout(self.up(x).relu(), p)), p))


class TransformerXL(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.vocabulary = config, Vocabulary(config)
        self.u, self.v = (_normal(config.num_attention_heads, config.head_size) for _ in range(2))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def no_memory(self, strips: int) -> Tensor:
        return self.u.new_zeros(strips, len(self.layers), 0, self.config.hidden_size)

    def forward(
        self, tokens: Tensor, memory: Tensor, mem_len: int, same_length: bool = False, clamp_len: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The loss of each of `tokens` [batch, 1 + length] but the first, or 0 at -1; and the next `memory`.

        That is [batch, layers, states, hidden], and holds each layer's latest inputs.
        """
        (batch, length), p = tokens[:, 1:].shape, self.config.hidden_dropout_prob * self.training
        keys = memory.shape[2] + length
        places = torch.arange(keys + 1, device=tokens.device)
        apart = places[keys - length : keys, None] - places[:keys]  # [queries, keys]
        bias = torch.where((apart < 0) | (same_length & (apart >= mem_len)), -math.inf, 0.0)
        rates = 1e4 ** -(torch.arange(0, self.config.hidden_size, 2, device=tokens.device) / self.config.hidden_size)
        angles = places.flip(0).clamp(max=clamp_len if clamp_len > 0 else keys)[:, None] * rates
        sinusoids = m.dropout(torch.cat([angles.sin(), angles.cos()], 1), p)

        x, kept = m.dropout(self.vocabulary.embed(tokens[:, :-1].flatten()).unflatten(0, (batch, length)), p), []
        for layer, earlier in zip(self.layers, memory.unbind(1), strict=True):
            context = torch.cat([earlier, x], 1)
            kept.append(context[:, max(0, keys - mem_len) :].detach())
            x = layer(x, context, sinusoids, self.u, self.v, bias)
        losses = self.vocabulary.losses(m.dropout(x, p).flatten(0, 1), tokens[:, 1:].flatten())
        return losses.unflatten(0, (batch, length)), torch.stack(kept, 1)


# ---- Training and evaluation -----------------------------------------------------------------------------------------


def _my_strips(strips: int, job: m.Job[Settings]) -> range:
    return range(strips * job.rank // job.world, strips * (job.rank + 1) // job.world)


@torch.no_grad()
def evaluate(model: TransformerXL, stream: Stream, job: m.Job[Settings]) -> dict[str, float] | None:
    """Over every token of the stream, the first too. None if told to stop on the way."""
    args, size = job.args, math.ceil(stream.tokens / _EVAL_STRIPS)
    mine, mem_len = _my_strips(_EVAL_STRIPS, job), args.mem_len if args.eval_mem_len is None else args.eval_mem_len
    passes = [mine[i:][: args.batch_size] for i in range(0, len(mine), args.batch_size or _EVAL_STRIPS)]
    memories = [model.no_memory(len(strips)) for strips in passes]
    sums = torch.zeros(2, dtype=torch.float64, device=job.device)
    for first in range(0, size, args.tgt_len):
        if job.should_stop():
            return None
        for i, strips in enumerate(passes):
            count = 1 + min(args.tgt_len, size - first)
            tokens = job.to_device(np.stack([stream.read(strip * size + first - 1, count) for strip in strips]))
            with job.autocast(), m.memory_advice("--batch_size", len(strips)):
                losses, memories[i] = model.eval()(tokens, memories[i], mem_len, args.same_length, args.clamp_len)
            sums += m.mean_over(losses, tokens[:, 1:] >= 0)
    model.train()
    total, tokens = job.add_up(sums)
    loss = total / tokens
    scores = {"loss": loss, "perplexity": loss.exp(), "bits_per_token": loss / math.log(2)}
    return {name: float(x) for name, x in scores.items()} | {"tokens": int(tokens)}


def _rate(step: int, args: Settings) -> float:
    if step < args.warmup_steps:
        return args.lr * (step + 1) / args.warmup_steps
    return args.lr * (1 + math.cos(math.pi * step / args.num_train_steps)) / 2


def train(model: TransformerXL, corpus: Corpus, job: m.Job[Settings], run: m.Run) -> None:
    """The stream is cut into as many strips as the batch has rows. A step reads the next segment of each."""
    args, strips, last = job.args, run.settings["global_batch_size"], job.args.num_train_steps
    size, mine = corpus.train.tokens // strips, _my_strips(strips, job)
    segments = range(0, size - 1, args.tgt_len)
    micro = job.micro_batch(strips, model.config, args.tgt_len)
    optimizer = m.Optimizer(model, args, scale_loss=job.dtype == torch.float16, bias_correction=True)
    parameters, epochs = sum(p.numel() for p in model.parameters()), last / len(segments)
    say(f"{parameters:,} parameters; {last:,} steps of {strips} x {args.tgt_len} tokens, {epochs:.3g} epochs")
    say(f"{job.describe()}, {micro} strips a pass")
    if args.compile:
        job.compile(model, dynamic=True, parts=model.layers)
    rehearsal = torch.zeros(1, 2, dtype=torch.long, device=job.device), model.no_memory(1), 0
    network = job.parallel(model, lambda ddp: ddp(*rehearsal)[0].sum())
    memory = run.state.get("memory", model.no_memory(strips))[mine.start : mine.stop].to(job.device, copy=True)

    def all_memory() -> dict[str, Tensor]:
        """In the strips' order, so that any number of ranks can go on."""
        return {"memory": torch.cat(job.gather(memory.cpu()))}

    def validate(step: int) -> None:
        if step and corpus.valid.tokens and (args.do_eval or not args.do_train):
            run.log(step, "valid", evaluate(model, corpus.valid, job) or run.stop())

    contents = m.checkpoint_contents({"language_model": model.config}, corpus.tokenizer, {})
    columns = ["loss", "perplexity", "lr", "grad_norm"]
    with m.memory_advice("--batch_size", micro), job.catching_signals():
        for step in run.steps(job, model, optimizer, last, contents, columns, all_memory):
            if step % args.eval_interval == 0:
                validate(step)
            first = segments[step % len(segments)]
            length = min(args.tgt_len, size - 1 - first)
            tokens = job.to_device(np.stack([corpus.train.read(strip * size + first, 1 + length) for strip in mine]))
            memory = memory if first else model.no_memory(len(mine))
            total, kept = torch.zeros(2, device=job.device), []
            for part, earlier in job.passes(network, zip(tokens.split(micro), memory.split(micro), strict=True)):
                with job.autocast():
                    losses, latest = network(part, earlier, args.mem_len)
                (losses.sum() * (job.world / (strips * length)) * optimizer.loss_scale).backward()
                total += m.mean_over(losses)
                kept.append(latest)
            memory = torch.cat(kept).nan_to_num_(0, 0, 0)  # an overflow in float16 must not outlive its skipped step
            lr = _rate(step, args)
            run.record({"loss": total}, lr, optimizer.step(lr), strips * length)
        validate(last)
        run.finish()
    say(f"finished: {run.folder}")


# ---- The command -----------------------------------------------------------------------------------------------------


def _evaluate_run(corpus: Corpus, job: m.Job[Settings]) -> None:
    """Score the newest checkpoint. This only reads, so a run may go on beside it."""
    if not (file := m.newest_checkpoint(job.args.output_dir)):
        raise UserError(f"{job.args.output_dir} holds no checkpoint to evaluate; train first")
    state = m.read_checkpoint(file, verify=False)
    if state["settings"]["script"] != "train_transformer_xl":
        raise UserError(f"{file} is another script's; evaluate it with the script that trained it")
    if Tokenizer.from_str(state["tokenizer"]).get_vocab() != corpus.tokenizer.get_vocab():
        raise UserError(f"{file} has another vocabulary; make --data with: prepare_data.py --stream --tokenizer SHARDS")
    if not corpus.valid.tokens:
        raise UserError(f"{job.args.data} has no held-out text to evaluate; prepare_data.py takes --valid_input")
    job = job.with_settings(
        m.with_defaults(job.args, {name: state["settings"][name] for name in ("tgt_len", "mem_len")})
    )
    job.choose_dtype(state)
    model = TransformerXL(Config(**state["configs"]["language_model"]))
    model.load_state_dict(state["model"])
    scores = evaluate(model.to(job.device), corpus.valid, job)
    say(json.dumps({"step": state["step"], "split": "valid", **scores}) if scores else "stopped by --max_minutes")


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = Settings(**m.read_flags(Settings, __doc__, argv))
    corpus, preset, job = Corpus(args.data), PRESETS[args.model_name], m.Job(args)
    if args.do_eval and not args.do_train:
        return _evaluate_run(corpus, job)
    defaults = {name: getattr(preset, name) for name in ("num_train_steps", "lr", "warmup_steps")}
    job = job.with_settings(
        args := m.with_defaults(args, defaults | {"tgt_len": preset.length, "mem_len": preset.length})
    )
    config: Any = m.with_overrides(replace(preset.config, vocab_size=corpus.vocab), args.config_overrides)
    torch.manual_seed(args.seed)
    model = TransformerXL(m.with_dropout(config, args))  # type: ignore[arg-type]
    if not m.list_checkpoints(args.output_dir):  # before the folder is made
        _check_strips(job.global_batch(preset.strips), corpus, job)
    run = m.Run.open(job, "train_transformer_xl", corpus.train.fingerprint, preset.strips, cpu_bfloat16=True)
    _check_strips(run.settings["global_batch_size"], corpus, job)
    if not corpus.valid.tokens:
        say("note: the stream has no held-out text, so there is no evaluation; prepare_data.py takes --valid_input")
    if not run.finished:
        return train(model.to(job.device), corpus, job, run)
    say(f"{run.folder} is finished, at step {run.saved_step}")
    if corpus.valid.tokens and (args.do_eval or not args.do_train):
        _evaluate_run(corpus, job)


def _check_strips(strips: int, corpus: Corpus, job: m.Job[Settings]) -> None:
    if corpus.train.tokens < 2 * strips:
        raise UserError(
            f"{job.args.data} has {corpus.train.tokens:,} training tokens, and {strips} strips need two each; "
            "give more text, or a smaller --global_batch_size"
        )
    if strips < job.world:
        raise UserError(f"{strips} strips can't be shared by {job.world} processes; launch at most {strips}")


if __name__ == "__main__":
    main()
