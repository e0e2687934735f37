"""Shards to checkpoints: ELECTRA pre-training, or plain masked-LM training.

    torchrun --nproc_per_node 8 pretrain_electra.py --data shards --output_dir run --model_name small
    python pretrain_electra.py --data shards --output_dir run --model_name tiny

The same command, run again, resumes. There is no loader state: seed and step decide a step's rows and noise.
"""

import argparse
import functools
import hashlib
import json
import math
import mmap
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    PRESETS,
    SHARE,
    WHOLE,
    Config,
    Discriminator,
    Generator,
    Job,
    Optimizer,
    Parser,
    Progress,
    Run,
    SavedModel,
    SpecialIds,
    UserError,
    add_training_flags,
    check_format,
    clean_exit,
    compare_heads,
    compare_masking,
    fingerprint,
    fused_loss_and_sample,
    fused_mask_tokens,
    learning_rate,
    list_checkpoints,
    load_model,
    loss_and_sample,
    mask_tokens,
    memory_advice,
    newest_checkpoint,
    number,
    parse_tokenizer,
    read_checkpoint,
    read_json,
    read_training_flags,
    say,
    vocab_size,
    with_dropout,
)

_EVAL_TOKENS = 2**20  # an evaluation reads a fixed sample of at most this many held-out positions
_AUC_BINS = 4096

# The flags that decide what a run computes. A resumed run must repeat them, and may change any other.
_RECIPE = """model_name objective optimizer num_train_steps warmup_steps lr wd adam_betas adam_epsilon max_grad_norm
    mask_prob replace_prob whole_word_mask gen_weight disc_weight temperature disallow_correct seed config_overrides
    generator_units_scale generator_layers_scale hidden_dropout_prob attention_dropout_prob init_discriminator
    init_generator""".split()  # noqa: SIM905


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    flag = parser.flag
    flag("--data", str, None, "one or more folders from prepare_data.py", nargs="+", required=True)
    flag("--output_dir", Path, None, "the run's folder", required=True)
    flag("--model_name", list(PRESETS), "small", "the preset: shape, rate, batch, warm-up, steps and mask rate")
    flag("--objective", ["electra", "mlm"], "electra", "mlm trains one full-size network with the generator's head")
    flag("--config_overrides", str, None, "changes to the preset's shape, as hidden_size=512,num_hidden_layers=4")
    flag("--generator_units_scale", POSITIVE, None, "the generator's width over the discriminator's")
    flag("--generator_layers_scale", POSITIVE, 1.0, "the generator's depth over the discriminator's")
    flag("--init_discriminator", str, None, "start from this model folder, run, checkpoint or hub name")
    flag("--init_generator", str, None, "the same, for the generator")
    flag("--max_seq_length --max_seq_len", COUNT, None, "only checked: the length is that of the shards")
    flag("--warmup_steps", WHOLE, None, "steps of rising rate (default: the preset's)")
    flag("--mask_prob", number(float, "(0, 1)"), None, "share of tokens chosen (default: the preset's)")
    flag("--replace_prob", SHARE, 0.85, "share of the chosen tokens that become [MASK]")
    flag("--whole_word_mask", bool, False, "choose whole words; needs shards made with --whole_words")
    flag("--gen_weight", NON_NEGATIVE, 1.0, "weight of the generator's loss")
    flag("--disc_weight", NON_NEGATIVE, 50.0, "weight of the discriminator's loss")
    flag("--temperature", POSITIVE, 1.0, "of the generator's samples")
    flag("--disallow_correct", bool, False, "never sample the original token")
    flag("--optimizer", ["adamw", "muon"], "adamw", "adamw is the paper's; muon has a higher default --lr")
    flag("--eval_interval", COUNT, 1000, "steps between held-out evaluations")
    flag("--no_cuda_graph", bool, False, "on a GPU, launch each step from Python in place of replaying it")
    add_training_flags(parser, weight_decay=0.01, save_interval=1000)
    args = read_training_flags(parser, argv)
    args.do_train, args.do_eval = args.do_train or not args.do_eval, args.do_eval or not args.do_train
    args.model_name = args.model_name.removeprefix("google_electra_")
    preset = PRESETS[args.model_name]
    args.lr = args.lr or (preset.muon_lr if args.optimizer == "muon" else preset.lr)
    for name in ("generator_units_scale", "warmup_steps", "num_train_steps", "mask_prob"):
        if getattr(args, name) is None:
            setattr(args, name, getattr(preset, name))
    if args.objective == "mlm" and args.init_discriminator and args.init_generator:
        parser.error("--objective mlm trains one network; give --init_generator or --init_discriminator, not both")
    return args


# ---- Data ------------------------------------------------------------------------------------------------------------


def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a permutation of range(size), a different one for each key, sends each index. Nothing is stored.

    A Feistel network permutes a square of at least `size` cells; what lands outside the range goes through again.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    result, todo = indices.astype(np.uint64), np.arange(len(indices))
    while len(todo):
        (left, right), key = np.divmod(result[todo], side), keys[todo]
        for _ in range(6):
            key = key * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
            mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
            left, right = right, (left + (mixed >> np.uint64(32))) % side
        result[todo] = left * side + right
        todo = todo[result[todo] >= size]
    return result.astype(np.int64)


def _most_open_files() -> int:
    """Raise this process's limit as far as is allowed and useful, since mapping a shard is slow beside a read."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # negative if unlimited
    most = hard if 0 <= hard < 2**16 else 2**16
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return most


class Shards:
    """The rows of one split, over all folders, mapped into memory as they are needed."""

    def __init__(self, manifests: dict[Path, dict[str, Any]], split: str, words: bool = False) -> None:
        self._shards = [(folder, shard) for folder, manifest in manifests.items() for shard in manifest[split]]
        self._firsts = np.cumsum([0] + [shard["rows"] for _, shard in self._shards])
        self._map = functools.lru_cache(_most_open_files() // 4)(self._open)  # each map holds its file open
        manifest = next(iter(manifests.values()))
        self.rows, self.length, self._dtype = int(self._firsts[-1]), manifest["length"], np.dtype(manifest["dtype"])
        self.has_words = all("words" in shard for _, shard in self._shards)
        self.fingerprint = fingerprint(shard["sha256"].encode() for _, shard in self._shards)
        for index in range(len(self._shards)):  # find a bad shard now, not days into the run
            self._open(index, False)
            if words and self.has_words:
                self._open(index, True)

    def _open(self, index: int, words: bool) -> mmap.mmap:
        folder, shard = self._shards[index]
        entry = shard["words"] if words else shard
        with open(folder / entry["file"], "rb") as file:
            if file.seek(0, 2) == entry["bytes"]:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                mapped.madvise(mmap.MADV_RANDOM)  # or each row would pull its neighbours from the disk too
                if fingerprint([mapped[:4096], mapped[-4096:]]) == entry["ends"]:
                    return mapped
        raise UserError(
            f"{folder / entry['file']} is cut short, or is not the shard that manifest.json lists; "
            "copy it again, or rerun prepare_data.py with --overwrite"
        )

    def shuffled(self, places: range, seed: int) -> np.ndarray:
        """The rows at these places in the endless stream of shuffled epochs."""
        epochs, indices = np.divmod(np.arange(places.start, places.stop), self.rows)
        return permute(indices, self.rows, epochs.astype(np.uint64) + np.uint64(seed << 32))

    def read(self, rows: np.ndarray, words: bool = False) -> np.ndarray:
        """Token ids [rows, length], or with `words` whether each token starts a word."""
        width = -(-self.length // 8) if words else self.length * self._dtype.itemsize
        shards = np.searchsorted(self._firsts, rows, "right") - 1
        offsets = (rows - self._firsts[shards + 1]) * width  # from the file's end, so its header needs no parsing
        parts = []
        for shard, offset in zip(shards.tolist(), offsets.tolist(), strict=True):
            mapped = self._map(shard, words)
            if mapped.size() < len(mapped):  # cut while mapped: reading would be a SIGBUS, and opening says why
                self._open(shard, words)
            parts.append(mapped[offset : offset + width or None])
        if words:
            packed = np.frombuffer(b"".join(parts), np.uint8).reshape(-1, width)
            return np.unpackbits(packed, axis=1, count=self.length).astype(bool)
        return np.frombuffer(b"".join(parts), self._dtype).reshape(-1, self.length).astype(np.int64)


class Corpus:
    """The folders that --data names, checked against their manifests and each other."""

    def __init__(self, args: argparse.Namespace) -> None:
        names = [name for path in args.data for name in ([path] if Path(path).exists() else path.split(","))]
        manifests = {Path(name): _read_manifest(Path(name), args.max_seq_length or 128) for name in names}
        folder, first = next(iter(manifests.items()))
        length, wanted = first["length"], args.max_seq_length
        for other, manifest in manifests.items():
            if hashlib.sha256((other / "tokenizer.json").read_bytes()).hexdigest() != manifest["tokenizer_sha256"]:
                raise UserError(
                    f"{other / 'tokenizer.json'} is not the tokenizer that made these shards; put that one "
                    "back, or rerun prepare_data.py with --overwrite"
                )
            if any(manifest[key] != first[key] for key in ("tokenizer_sha256", "length")):
                raise UserError(
                    f"{other} and {folder} differ in tokenizer or row length; make the first again with: "
                    f"prepare_data.py --tokenizer {folder} --max_seq_length {length} ..."
                )
        if wanted not in (None, length):
            raise UserError(
                f"the rows in {folder} have length {length}; drop --max_seq_length, or run: "
                f"prepare_data.py --input TEXT --output NEW --max_seq_length {wanted}"
            )
        self.tokenizer = parse_tokenizer((folder / "tokenizer.json").read_bytes(), folder)
        self.special, self.length = SpecialIds(**first["special_ids"]), length
        self.train, self.valid = (Shards(manifests, split, args.whole_word_mask) for split in ("train", "valid"))
        if args.whole_word_mask and not self.train.has_words:
            raise UserError(
                "--whole_word_mask needs to know where words start, and these shards don't say; "
                "make them again with: prepare_data.py --whole_words ..."
            )


def _read_manifest(folder: Path, length: int) -> dict[str, Any]:
    if not (folder / "manifest.json").exists():
        problem = "is not a finished folder of shards" if folder.exists() else "does not exist"
        raise UserError(
            f"--data {folder} {problem}. Make shards from raw text (GluonNLP's .npz files can't be used) "
            f"with: prepare_data.py --input TEXT --output SHARDS --max_seq_length {length}"
        )
    manifest = read_json(folder / "manifest.json")
    check_format(manifest, folder / "manifest.json")
    if missing := {"length", "dtype", "special_ids", "tokenizer_sha256", "train", "valid"} - manifest.keys():
        raise UserError(f"{folder / 'manifest.json'} lacks {min(missing)}; rerun prepare_data.py with --overwrite")
    return manifest


class Batch(NamedTuple):
    ids: Tensor  # [rows, length]
    segments: Tensor  # [rows, length]
    real: Tensor  # [rows, length], false at padding
    masked_ids: Tensor  # [rows, length], the generator's input
    positions: Tensor  # [rows, slots]
    used: Tensor  # [rows, slots]
    uniforms: Tensor  # [rows, slots], which pick the samples

    def split(self, rows: int) -> Iterator["Batch"]:
        return map(Batch._make, zip(*(field.split(rows) for field in self), strict=True))


def _read_rows(corpus: Corpus, shards: Shards, places: range, size: int, job: Job, seed: int) -> list[Tensor]:
    """The host's part of a batch: ids, noise and, for whole words, where those start."""
    rows = shards.shuffled(places, seed)
    # Each place owns a stretch of one random stream, so its noise doesn't depend on which rank or pass it falls to.
    stream = np.random.PCG64(seed)
    stream.advance(places.start * 3 * corpus.length)
    bits = stream.random_raw((size, 3, corpus.length)) >> 40  # 24 of them, which float32 holds exactly
    noise = bits.astype(np.float32) / 2**24  # [rows, (position, hiding, sample), length]
    filler = ((0, size - len(rows)), (0, 0))
    arrays = [np.pad(shards.read(rows), filler, constant_values=corpus.special.pad), noise]
    if job.args.whole_word_mask:
        arrays.append(np.pad(shards.read(rows, words=True), filler, constant_values=True))
    return [job.to_device(array) for array in arrays]


def _mask_rows(special: SpecialIds, job: Job, ids: Tensor, noise: Tensor, starts: Tensor | None = None) -> Batch:
    """The device's part."""
    mask = fused_mask_tokens if job.fused else mask_tokens
    masked_ids, positions, used = mask(ids, noise[:, :2], special, job.args.mask_prob, job.args.replace_prob, starts)
    real, is_sep = ids != special.pad, (ids == special.sep).long()
    segments = ((is_sep.cumsum(1) > is_sep) & real).long()  # 1 after the first [SEP]
    return Batch(ids, segments, real, masked_ids, positions, used, noise[:, 2, : used.shape[1]].contiguous())


def load_batch(corpus: Corpus, shards: Shards, places: range, size: int, job: Job, seed: int) -> Batch:
    """The rows at these places in the shuffled stream, masked, and filled up to `size` with rows of padding."""
    return _mask_rows(corpus.special, job, *_read_rows(corpus, shards, places, size, job, seed))


# ---- The model and its loss ------------------------------------------------------------------------------------------

_SUMS = ("slots", "gen_loss", "gen_correct", "tokens", "disc_loss", "replaced", "called", "called_right")


class Electra(nn.Module):
    """Both networks on shared embeddings, or for masked-LM training the generator alone."""

    def __init__(self, configs: dict[str, Config], args: argparse.Namespace) -> None:
        super().__init__()
        self.configs, self.config = configs, configs.get("discriminator", configs["generator"])
        self.gen_weight, self.disc_weight = args.gen_weight, args.disc_weight
        self.temperature, self.disallow_correct = args.temperature, args.disallow_correct
        self.discriminator = Discriminator(configs["discriminator"]) if "discriminator" in configs else None
        shared = self.discriminator.encoder.embeddings if self.discriminator else None
        self.generator = Generator(configs["generator"], shared)

    def forward(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """This batch's part of the loss, given the `totals` of used slots and real tokens that the loss averages over.

        Also, for the metrics: the _SUMS, and the discriminator's logits and input [rows, length].
        """
        ids, segments, real, masked_ids, positions, used, uniforms = batch
        targets = ids.gather(1, positions)
        logits = self.generator(masked_ids, segments, real, positions)  # [rows, slots, vocab]
        head = fused_loss_and_sample if self.generator.encoder.fused else loss_and_sample
        losses, samples, correct = head(logits, targets, uniforms, self.temperature, self.disallow_correct)
        gen_loss = (losses * used).sum()

        corrupted = ids.scatter(1, positions, samples.where(used, targets))
        replaced = corrupted != ids
        if self.discriminator is not None:
            calls = self.discriminator(corrupted, segments, real)  # [rows, length]
            disc_loss = (F.binary_cross_entropy_with_logits(calls, replaced.float(), reduction="none") * real).sum()
        else:
            calls, disc_loss = torch.zeros_like(ids), torch.zeros_like(gen_loss)

        loss = self.gen_weight * gen_loss / (totals[0] + 1e-6) + self.disc_weight * disc_loss / (totals[1] + 1e-6)
        called = (calls > 0) & real
        sums = (used, gen_loss, correct & used, real, disc_loss, replaced, called, called & replaced)
        return loss, torch.stack([x.detach().sum().float() for x in sums]), calls.detach(), corrupted


def build_model(args: argparse.Namespace, corpus: Corpus) -> tuple[Electra, dict[str, int]]:
    """Networks of the preset's shape, or the ones that the --init flags name; and the longest rows they will know."""
    starts = _load_starts(args, corpus)
    torch.manual_seed(args.seed)
    model = Electra(_configs(args, corpus, starts), args)
    if starts:
        _fill_from(starts, model)
    lengths = [corpus.length, *(saved.info.get("trained_length", 512) for saved in starts.values())]
    return model, {"trained_length": max(lengths)}


def _configs(args: argparse.Namespace, corpus: Corpus, starts: dict[str, SavedModel]) -> dict[str, Config]:
    """The shape of each network, the one that will be fine-tuned first."""
    main_part = "generator" if args.objective == "mlm" else "discriminator"
    if main_part in starts and args.config_overrides:
        raise UserError(f"the shape comes from {starts[main_part].source}; drop --config_overrides")
    config = replace(PRESETS[args.model_name].config, vocab_size=vocab_size(corpus.tokenizer))
    config = starts[main_part].config if main_part in starts else _override(config, args.config_overrides)
    configs = {main_part: config}
    if "generator" in starts:
        configs["generator"] = starts["generator"].config
    elif args.objective == "electra":
        configs["generator"] = config.generator(args.generator_units_scale, args.generator_layers_scale)

    # The tables are shared, so a saved network dictates their shape to a new one. Positions grow to fit the rows.
    donors = [saved.config for saved in starts.values()] or [config]
    shared = {name: getattr(donors[0], name) for name in ("vocab_size", "embedding_size", "type_vocab_size")}
    if any(getattr(donor, name) != value for donor in donors for name, value in shared.items()):
        raise UserError(
            "--init_generator and --init_discriminator can't share embeddings, as their tables differ in "
            "size; give a pair that was trained together, or only one of them"
        )
    shared["max_position_embeddings"] = max(corpus.length, *(donor.max_position_embeddings for donor in donors))
    return {part: with_dropout(replace(config, **shared), args) for part, config in configs.items()}


def _fill_from(starts: dict[str, SavedModel], model: Electra) -> None:
    for part in reversed(model.configs):  # the discriminator comes last, so its embeddings win
        if part not in starts:
            say(f"{part}: new weights, apart from the shared embeddings")
            continue
        saved, network, name = starts[part], model.get_submodule(part), "encoder.embeddings.position.weight"
        table = network.get_parameter(name).detach()
        known = saved.weights.get(name, table)
        if len(known) < len(table):
            say(f"{part}: positions {len(known)} to {len(table) - 1} are new")
            saved = replace(saved, weights=saved.weights | {name: torch.cat([known, table[len(known) :]])})
        say(f"{part}: from {saved.source}; new weights: {', '.join(saved.load_into(network)) or 'none'}")


def _override(config: Config, text: str | None) -> Config:
    kinds: dict[str, Any] = {field.name: field.type for field in fields(Config) if field.name != "vocab_size"}
    changes = {}
    for item in text.split(",") if text else []:
        name, _, value = map(str.strip, item.partition("="))
        try:
            changes[name] = kinds[name](value)
        except (KeyError, ValueError):
            raise UserError(f"--config_overrides has {item!r}; write NAME=NUMBER, with: {', '.join(kinds)}") from None
    if changes.get("type_vocab_size", 2) < 2:
        raise UserError("rows have two segments; leave type_vocab_size at 2 or more in --config_overrides")
    return replace(config, **changes)


def _load_starts(args: argparse.Namespace, corpus: Corpus) -> dict[str, SavedModel]:
    sources = {"discriminator": args.init_discriminator, "generator": args.init_generator}
    starts = {part: load_model(source, part) for part, source in sources.items() if source}
    for saved in starts.values():
        if saved.tokenizer.get_vocab() != corpus.tokenizer.get_vocab():
            raise UserError(
                f"{saved.source} has another vocabulary than the shards; make them with its tokenizer.json, "
                "through prepare_data.py --tokenizer"
            )
    return {"generator": starts.popitem()[1]} if starts and args.objective == "mlm" else starts


def _model_for(checkpoint: dict[str, Any], args: argparse.Namespace) -> Electra:
    return Electra({part: Config(**config) for part, config in checkpoint["configs"].items()}, args)


# ---- Metrics ---------------------------------------------------------------------------------------------------------


def summarise(sums: Tensor, model: Electra) -> dict[str, float]:
    """Add up every rank's _SUMS, in place, and return their metrics. What is undefined is NaN."""
    dist.all_reduce(sums)
    slots, gen_loss, gen_correct, tokens, disc_loss, replaced, called, called_right = sums.cpu()
    metrics = {
        "loss": model.gen_weight * gen_loss / slots,
        "gen_loss": gen_loss / slots,
        "gen_accuracy": gen_correct / slots,
    }
    if model.discriminator:
        rate = replaced / tokens
        metrics["loss"] += model.disc_weight * disc_loss / tokens
        metrics["disc_loss"] = disc_loss / tokens
        metrics["disc_constant_loss"] = torch.special.entr(rate) + torch.special.entr(1 - rate)
        metrics["replaced_rate"] = rate
        metrics["disc_precision"] = called_right / called.clamp(min=1)
        metrics["disc_recall"] = called_right / replaced.clamp(min=1)
    return {name: float(value) for name, value in metrics.items()}


def _show_sample(ids: Tensor, corrupted: Tensor, calls: Tensor, corpus: Corpus) -> None:
    words = []
    for original, shown, call in zip(ids.tolist(), corrupted.tolist(), calls.tolist(), strict=True):
        if original not in corpus.special:
            old, new = map(corpus.tokenizer.id_to_token, (original, shown))
            words.append(f"{old if shown == original else f'[{old}>{new}]'}{'*' * (call > 0)}")
    say(f"sample ([original>replacement], * if called replaced): {' '.join(words[:48])}")


def _histogram(calls: Tensor, replaced: Tensor, real: Tensor) -> Tensor:
    """Counts [2, bins] of the logits of kept and of replaced tokens. Unlike an AUC, they add up over ranks."""
    bins = ((calls / 4).sigmoid() * _AUC_BINS).long().clamp(0, _AUC_BINS - 1)  # the 4 keeps confident calls apart
    counts = torch.zeros(2 * _AUC_BINS, dtype=torch.float64, device=calls.device)
    return counts.index_add_(0, (bins + _AUC_BINS * replaced).flatten(), real.flatten().double()).view(2, -1)


@torch.no_grad()
def evaluate(model: Electra, corpus: Corpus, job: Job, micro: int) -> dict[str, float] | None:
    """Held-out metrics, on the same rows and masks every time and for every seed. None if told to stop on the way."""
    rows = min(corpus.valid.rows, max(1, _EVAL_TOKENS // corpus.length))
    sums = torch.zeros(len(_SUMS), dtype=torch.float64, device=job.device)
    histogram = torch.zeros(2, _AUC_BINS, dtype=torch.float64, device=job.device)
    for first in range(0, rows, micro * job.world):
        if job.should_stop():
            return None
        batch = load_batch(corpus, corpus.valid, range(rows)[first + job.rank * micro :][:micro], micro, job, seed=0)
        with job.autocast(), torch.compiler.set_stance("force_eager"):  # too brief to repay a compile of its own
            _, batch_sums, calls, corrupted = model.eval()(batch, torch.ones(2, device=job.device))
        sums += batch_sums
        histogram += _histogram(calls, corrupted != batch.ids, batch.real)
        if first == 0:
            _show_sample(batch.ids[0], corrupted[0], calls[0], corpus)
    model.train()
    metrics = summarise(sums, model)
    if model.discriminator:
        dist.all_reduce(histogram)
        kept, replaced = histogram
        metrics["disc_auc"] = float((replaced * (kept.cumsum(0) - kept / 2)).sum() / (kept.sum() * replaced.sum()))
    return metrics


# ---- Training --------------------------------------------------------------------------------------------------------


def train_step(
    ddp: nn.Module, optimizer: Optimizer, batch: Batch, micro: int, lr: float | Tensor, job: Job
) -> tuple[Tensor, Tensor]:
    """One update from this rank's share of the global batch. Returns its _SUMS and the gradient's norm."""
    totals = torch.stack([batch.used.sum(), batch.real.sum()]).float()
    dist.all_reduce(totals)  # both losses average over the global batch, however it is divided
    totals /= job.world  # since DDP averages the ranks' gradients
    sums = torch.zeros(len(_SUMS), device=job.device)
    for part in job.passes(ddp, batch.split(micro)):
        with job.autocast():
            loss, part_sums, _, _ = ddp(part, totals)
        (loss * optimizer.loss_scale).backward()
        sums += part_sums
    norm = optimizer.step(lr)
    return sums.where(norm.isfinite(), 0), norm


def _step_inputs(corpus: Corpus, step: int, lr: float, global_batch: int, micro: int, job: Job) -> list[Tensor]:
    """The rate, and this rank's share of a step's rows, filled up to whole passes so that shapes never change."""
    share = math.ceil(global_batch / job.world)
    places = range(step * global_batch, (step + 1) * global_batch)[job.rank * share :][:share]
    rows = _read_rows(corpus, corpus.train, places, share + -share % micro, job, job.args.seed)
    return [torch.full((), lr, dtype=torch.float64, device=job.device).float(), *rows]


def training_batch(corpus: Corpus, step: int, global_batch: int, micro: int, job: Job) -> Batch:
    return _mask_rows(corpus.special, job, *_step_inputs(corpus, step, 0.0, global_batch, micro, job)[1:])


@contextmanager
def _tuned_step(
    model: Electra, optimizer: Optimizer, corpus: Corpus, global_batch: int, micro: int, job: Job
) -> Iterator[Callable[..., dict[str, Tensor]]]:
    """The whole step, as a function of _step_inputs: fused, compiled and replayed as far as the job allows."""
    args = job.args
    sample = load_batch(corpus, corpus.train, range(micro), micro, job, args.seed)
    job.choose_kernels(
        model,
        corpus.length,
        lambda: compare_masking(sample.ids[:8], corpus.special, args.mask_prob, args.replace_prob),
        lambda: compare_heads(model.config.vocab_size, args.temperature, args.disallow_correct, job.device, job.dtype),
    )
    if should_compile(job):
        job.compile(model)

    def make_step() -> Callable[..., dict[str, Tensor]]:
        network = job.parallel(model, lambda ddp: ddp(sample, torch.ones(2, device=job.device))[0])

        def step(lr: Tensor, *rows: Tensor) -> dict[str, Tensor]:
            sums, norm = train_step(network, optimizer, _mask_rows(corpus.special, job, *rows), micro, lr, job)
            return {"sums": sums, "grad_norm": norm}

        return step

    examples = [_step_inputs(corpus, step, args.lr / 2**step, global_batch, micro, job) for step in (0, 1)]
    graph = job.has_graphs and not args.no_cuda_graph
    with (
        job.replaying(make_step, optimizer, *examples) if graph else nullcontext((make_step(), False)) as (step, graph)
    ):
        say(f"{job.describe()}, {'one CUDA graph a step' if graph else 'no CUDA graph'}, {micro} rows a pass")
        yield step


def _flops_per_token(model: Electra, length: int, mask_prob: float) -> float:
    generator = model.configs["generator"]
    heads = mask_prob * generator.embedding_size * (generator.hidden_size + generator.vocab_size)
    heads += model.config.hidden_size**2 if model.discriminator else 0
    return sum(config.flops(length) for config in model.configs.values()) / length + 6 * heads


def train(model: Electra, corpus: Corpus, job: Job, run: Run, contents: dict[str, Any]) -> None:
    args, global_batch, last = job.args, run.settings["global_batch_size"], job.args.num_train_steps
    micro = job.micro_batch(global_batch, model.config, corpus.length)
    parameters, epochs = sum(p.numel() for p in model.parameters()), last * global_batch / corpus.train.rows
    say(f"{parameters:,} parameters; {last:,} steps of {global_batch} x {corpus.length} tokens, {epochs:.3g} epochs")
    if args.warmup_steps >= last:
        say(f"note: the run ends within its {args.warmup_steps:,} steps of warm-up; consider a lower --warmup_steps")
    optimizer = Optimizer(model, args, scale_loss=job.dtype == torch.float16, muon=args.optimizer == "muon")
    step = run.resume(model, optimizer)

    with (
        memory_advice("--batch_size", micro),
        _tuned_step(model, optimizer, corpus, global_batch, micro, job) as take_step,
        job.catching_signals(),
        Progress(step, last) as progress,
    ):
        sums = torch.zeros(len(_SUMS), dtype=torch.float64, device=job.device)
        while True:
            stop = job.should_stop()
            if step > run.saved_step and (stop or step % args.save_interval == 0 or step == last):
                optimizer.check(step, last)
                run.save(step, model, optimizer, **contents)
            if args.do_eval and not stop and step > 0 and (step % args.eval_interval == 0 or step == last):
                if not (held_out := evaluate(model, corpus, job, micro)):
                    continue  # told to stop on the way
                run.log(step, "valid", held_out)
            if stop or step == last:
                break

            lr = learning_rate(step, args.lr, args.warmup_steps, last)
            job.seed_dropout(step)
            step_sums, norm = take_step(*_step_inputs(corpus, step, lr, global_batch, micro, job)).values()
            sums, step = sums + step_sums, progress.advance()

            if step % args.log_interval == 0 or step in (1, last):
                optimizer.check(step, last)
                metrics = summarise(sums, model) | {"lr": lr, "grad_norm": float(norm)}  # sums now hold all ranks'
                steps, seconds, left = progress.lap()
                tokens = float(sums[_SUMS.index("tokens")])
                speed = job.speed(tokens * _flops_per_token(model, corpus.length, args.mask_prob), seconds)
                run.log(step, "train", metrics | {"tokens_per_s": tokens / seconds} | speed, left)
                _warn_if_stuck(metrics, step - steps, step, args.warmup_steps)
                sums.zero_()
    if stop:
        return say(f"stopped at step {step} of {last}; run the same command to go on")
    run.finish()
    say(f"finished: {run.folder}")


def should_compile(job: Job) -> bool:
    """On a CPU, compiling saves memory but no time."""
    return job.device.type == "cuda" if job.args.compile is None else job.args.compile


def _warn_if_stuck(metrics: dict[str, float], before: int, step: int, warmup_steps: int) -> None:
    """Look at the first log line past twice the warm-up, and again whenever the steps have doubled."""
    start = 2 * max(warmup_steps, 25)
    due = (before // start).bit_length() < (step // start).bit_length()
    if due and "disc_loss" in metrics and metrics["disc_loss"] > 0.99 * metrics["disc_constant_loss"]:
        say(
            f"warning: at step {step} the discriminator is within 1% of a constant guess. That is normal for the "
            "first few thousand steps; if it lasts, start again on shorter rows, or with a lower --lr or "
            "--generator_units_scale"
        )


def _evaluate_run(args: argparse.Namespace, corpus: Corpus, job: Job) -> None:
    """--do_eval alone: the newest checkpoint under its own settings. It only reads, so the run may be going on."""
    if not (file := newest_checkpoint(args.output_dir)):
        raise UserError(f"{args.output_dir} holds no checkpoint to evaluate; train first, with --do_train")
    state = read_checkpoint(file, verify=False)
    if state["settings"]["script"] != "pretrain_electra":
        raise UserError(f"{args.output_dir} is not a pre-training run; evaluate it with finetune_squad.py")
    if parse_tokenizer(state["tokenizer"], file).get_vocab() != corpus.tokenizer.get_vocab():
        raise UserError(f"{file} has another vocabulary than the shards; give the --data that it was trained on")
    vars(args).update({name: state["settings"][name] for name in _RECIPE if name in state["settings"]})
    corpus = Corpus(args)  # checked again, against those settings
    model = _model_for(state, args)
    if corpus.length > model.config.max_position_embeddings:
        raise UserError(f"{file} has {model.config.max_position_embeddings} positions; give --data with shorter rows")
    model.load_state_dict(state["model"])
    job.choose_dtype(state)
    micro = job.micro_batch(state["settings"]["global_batch_size"], model.config, corpus.length)
    with memory_advice("--batch_size", micro):
        metrics = evaluate(model.to(job.device), corpus, job, micro)
    say(json.dumps({"step": state["step"], "split": "valid", **metrics}) if metrics else "stopped by --max_minutes")


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    corpus = Corpus(args)
    if args.do_eval and not corpus.valid.rows:
        remedy = "prepare_data.py takes --valid_input, and holds text out by itself from 20 documents on"
        if not args.do_train:
            raise UserError(f"the shards have no held-out rows to evaluate; {remedy}")
        say(f"note: the shards have no held-out rows, so there is no evaluation; {remedy}")
        args.do_eval = False
    job = Job(args)
    if not args.do_train:
        return _evaluate_run(args, corpus, job)

    # A resumed run needs only its checkpoint. A new one is built before its folder, so that a mistake leaves nothing.
    model, info = (None, {}) if list_checkpoints(args.output_dir) else build_model(args, corpus)
    settings: dict[str, Any] = {"script": "pretrain_electra", "data": corpus.train.fingerprint}
    settings |= {name: getattr(args, name) for name in _RECIPE}
    settings["global_batch_size"] = job.global_batch(PRESETS[args.model_name].global_batch_size)
    run = Run(args.output_dir, settings, args)
    if run.finished:
        flags = "--init_generator" if args.objective == "mlm" else "--init_discriminator and --init_generator"
        return say(
            f"{run.folder} is finished, at step {run.saved_step}. To train further, start a new run with {flags}"
        )
    job.choose_dtype(run.state, cpu_bfloat16=True)
    if model is None:
        model, info = _model_for(run.state, args), run.state["info"]
    configs = {part: asdict(config) for part, config in model.configs.items()}
    contents = {"configs": configs, "tokenizer": corpus.tokenizer.to_str(), "info": info}
    contents |= {"device": job.device.type, "dtype": str(job.dtype).removeprefix("torch.")}
    train(model.to(job.device), corpus, job, run, contents)


if __name__ == "__main__":
    main()
