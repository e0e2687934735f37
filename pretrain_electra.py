"""Shards to checkpoints: ELECTRA pre-training, or plain masked-LM training.

    torchrun --nproc_per_node 8 pretrain_electra.py --data shards --output_dir run --model_name small
    python pretrain_electra.py --data shards --output_dir run --model_name tiny --recipe fast

The same command, run again, resumes. There is no loader state: seed and step decide a step's rows and noise.
"""

import argparse
import functools
import hashlib
import json
import math
import mmap
import os
import resource
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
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
    Encoder,
    Generator,
    Job,
    Optimizer,
    Preset,
    Run,
    SavedModel,
    SpecialIds,
    Stopped,
    TrainingSettings,
    UserError,
    as_namespace,
    check_format,
    checkpoint_contents,
    clean_exit,
    compare_heads,
    compare_masking,
    configs_in,
    fingerprint,
    flag,
    fused_loss_and_sample,
    fused_mask_tokens,
    learning_rate,
    list_checkpoints,
    load_model,
    loss_and_sample,
    mask_tokens,
    mean_over,
    memory_advice,
    newest_checkpoint,
    number,
    parse_tokenizer,
    read_checkpoint,
    read_flags,
    read_json,
    recipe_of,
    say,
    users_files,
    vocab_size,
    with_dropout,
    with_overrides,
)

_EVAL_TOKENS = 2**20  # an evaluation reads a fixed sample of at most this many held-out positions
_AUC_BINS = 4096
_SCALE = number(float, "(0, 100]")


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingSettings):
    """Each field is a flag. A resumed run must repeat all that aren't marked free."""

    data: tuple[str, ...] = flag(MISSING, "folders from prepare_data.py", free=True, metavar="SHARDS", group="the data")
    data_weights: tuple[float, ...] | None = flag(
        None, "each folder's share of the rows (default: by size)", NON_NEGATIVE
    )
    max_seq_length: int | None = flag(None, "only checked against the shards", COUNT, free=True, also="--max_seq_len")

    model_name: str = flag("small", "the preset of shape and schedule", list(PRESETS), group="the networks")
    recipe: Literal["paper", "fast"] = flag("paper", "fast learns far more from few tokens, and sets other defaults")
    config_overrides: str | None = flag(None, "changes to the shape, as hidden_size=512,num_hidden_layers=4")
    generator_units_scale: float = flag(None, "its width over the discriminator's (default: the preset's)", _SCALE)
    generator_layers_scale: float = flag(1.0, "its depth over the discriminator's", _SCALE)
    init_discriminator: str | None = flag(None, "start from this folder, run, checkpoint or hub name", metavar="MODEL")
    init_generator: str | None = flag(None, "the same, for the generator", metavar="MODEL")

    objective: Literal["electra", "mlm"] = flag("electra", "mlm trains one full-size generator", group="the loss")
    mask_prob: float = flag(None, "share of tokens chosen (default: the preset's)", number(float, "(0, 1)"))
    replace_prob: float = flag(0.85, "share of the chosen tokens that become [MASK]", SHARE)
    whole_word_mask: bool = flag(False, "choose whole words; needs shards made with --whole_words")
    gen_weight: float = flag(1.0, "weight of the generator's loss", NON_NEGATIVE)
    disc_weight: float = flag(50.0, "weight of the discriminator's loss", NON_NEGATIVE)
    temperature: float = flag(1.0, "of the generator's samples", POSITIVE)
    disallow_correct: bool = flag(False, "never sample the original token")

    optimizer: Literal["adamw", "muon"] = flag("adamw", "muon has a higher default --lr", group="the optimiser")
    warmup_steps: int = flag(None, "steps of rising rate (default: the preset's)", WHOLE)
    wd: float = 0.01

    eval_interval: int = flag(1000, "steps between held-out evaluations", COUNT, free=True, group="the run")
    no_cuda_graph: bool = flag(False, "launch each step from Python, not as a replay", free=True, group="devices")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective == "mlm" and self.init_discriminator and self.init_generator:
            raise UserError("--objective mlm trains one network; give only one of the two --init flags")


_AnySettings = TypeVar("_AnySettings", bound=Settings)


def with_preset(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and the preset's values for the others."""
    name = given.get("model_name", "small").removeprefix("google_electra_")
    preset = PRESETS[name]
    defaults = {
        key: getattr(preset, key) for key in ("generator_units_scale", "warmup_steps", "num_train_steps", "mask_prob")
    }
    defaults["lr"] = preset.muon_lr if given.get("optimizer") == "muon" else preset.lr
    if given.get("recipe") == "fast":
        defaults |= _fast_defaults(preset, given)
    defaults |= {"do_train": "do_eval" not in given, "do_eval": "do_train" not in given}
    return defaults | given | {"model_name": name}


def read_settings(argv: list[str] | None = None) -> Settings:
    return Settings(**with_preset(read_flags(Settings, __doc__, argv)))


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


def _in_epochs(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    epochs, indices = np.divmod(places, max(1, size))
    return permute(indices, max(1, size), epochs.astype(np.uint64) + np.uint64(seed << 32))


def _most_open_files() -> int:
    """Raise this process's limit as far as is allowed and useful, since mapping a shard is slow beside a read."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # negative if unlimited
    most = hard if 0 <= hard < 2**16 else 2**16
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return most


@users_files()
def map_shard(folder: Path, entry: dict[str, Any]) -> mmap.mmap:
    """A file that a manifest lists, if it has the size and the two ends listed there."""
    with open(folder / entry["file"], "rb") as file:
        if file.seek(0, 2) == entry["bytes"]:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if (
                fingerprint([os.pread(file.fileno(), 4096, max(0, x)) for x in (0, len(mapped) - 4096)])
                == entry["ends"]
            ):
                return mapped
    raise UserError(
        f"{folder / entry['file']} is cut short, or is not the shard that manifest.json lists; "
        "copy it again, or rerun prepare_data.py with --overwrite"
    )


class Shards:
    """The rows of one split, over all folders, mapped into memory as they are needed."""

    def __init__(
        self,
        manifests: dict[Path, dict[str, Any]],
        split: str,
        words: bool = False,
        vocab: int = 2**32,
        weights: Sequence[float] | None = None,
    ) -> None:
        self._shards = [(folder, shard) for folder, manifest in manifests.items() for shard in manifest[split]]
        self._firsts = np.cumsum([0] + [shard["rows"] for _, shard in self._shards])
        self._map = functools.lru_cache(_most_open_files() // 4)(self._open)  # each map holds its file open
        self.rows = int(self._firsts[-1])
        manifest = next(iter(manifests.values()))
        self.length, self._dtype = manifest["length"], np.dtype(manifest["dtype"])
        self._special, self._vocab = SpecialIds(**manifest["special_ids"]), vocab
        self.sizes = [sum(shard["rows"] for shard in manifest[split]) for manifest in manifests.values()]
        self._weights = weights and [round(weight / sum(weights) * 2**20) for weight in weights]
        self.has_words = all("words" in shard for _, shard in self._shards)
        self.fingerprint = fingerprint(shard["sha256"].encode() for _, shard in self._shards)
        for index in range(len(self._shards)):  # find a bad shard now, not days into the run
            self._open(index, False)
            if words and self.has_words:
                self._open(index, True)

    def _open(self, index: int, words: bool) -> mmap.mmap:
        folder, shard = self._shards[index]
        mapped = map_shard(folder, shard["words"] if words else shard)
        mapped.madvise(mmap.MADV_RANDOM)  # or each row would pull its neighbours from the disk too
        return mapped

    def shuffled(self, places: range, seed: int) -> np.ndarray:
        """The rows at these places in the endless stream of shuffled epochs. With weights, each folder has its own."""
        left = np.arange(places.start, places.stop)
        if not self._weights:
            return _in_epochs(left, self.rows, seed)
        rows, todo = np.empty_like(left), np.arange(len(left))
        for i, weight in enumerate(self._weights):
            if weight:  # the folder takes evenly spaced places, and the later ones share the rest
                total = sum(self._weights[i:])
                taken = left * weight // total  # before this place
                mine = (left + 1) * weight // total > taken
                rows[todo[mine]] = sum(self.sizes[:i]) + _in_epochs(taken[mine], self.sizes[i], seed)
                left, todo = (left - taken)[~mine], todo[~mine]
        return rows

    def read(self, rows: np.ndarray, words: bool = False) -> np.ndarray:
        """Token ids [rows, length], or with `words` whether each token starts a word."""
        width = -(-self.length // 8) if words else self.length * self._dtype.itemsize
        shards = np.searchsorted(self._firsts, rows, "right") - 1
        # Slices of the bytes are a third faster than rows of a numpy map.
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
        ids = np.frombuffer(b"".join(parts), self._dtype).reshape(-1, self.length).astype(np.int64)
        if (damaged := ~self._is_well_formed(ids)).any():
            folder, shard = self._shards[shards[damaged][0]]
            raise UserError(
                f"{folder / shard['file']} is damaged: it has a row that prepare_data.py can't have written. Copy it "
                f"again, and check the others with: prepare_data.py --verify {shlex.quote(str(folder))}"
            )
        return ids

    def _is_well_formed(self, ids: np.ndarray) -> np.ndarray:
        """Whether each row is [CLS], known tokens up to a [SEP], and then only padding."""
        lengths = (ids != self._special.pad).sum(1, keepdims=True)
        padded = ((ids == self._special.pad) == (np.arange(self.length) >= lengths)).all(1)
        closed = np.take_along_axis(ids, lengths - 1, 1)[:, 0] == self._special.sep
        return (ids[:, 0] == self._special.cls) & closed & padded & (ids < self._vocab).all(1)


class Corpus:
    """The folders that --data names, checked against their manifests and each other."""

    @users_files()
    def __init__(self, args: Settings) -> None:
        names = [name for path in args.data for name in ([path] if Path(path).exists() else path.split(","))]
        manifests = {Path(name): read_manifest(Path(name), args.max_seq_length or 128) for name in names}
        weights = getattr(args, "data_weights", None)  # a program's own namespace may lack it
        if weights and (len(weights) != len(names) or not 0 < sum(weights) < math.inf or len(manifests) < len(names)):
            raise UserError(f"--data_weights needs a weight for each of {len(manifests)} different folders, not all 0")
        self.repeated = len({Path(name).resolve() for name in names}) < len(names)
        folder, first = next(iter(manifests.items()))
        length, wanted = first["length"], args.max_seq_length
        for other, manifest in manifests.items():
            if any(manifest[key] != first[key] for key in ("tokenizer_sha256", "length")):
                raise UserError(
                    f"{other} and {folder} differ in tokenizer or row length; make the first again with: "
                    f"prepare_data.py --tokenizer {shlex.quote(str(folder))} --max_seq_length {length} ..."
                )
        if wanted not in (None, length):
            raise UserError(
                f"the rows in {folder} have length {length}; drop --max_seq_length, or run: "
                f"prepare_data.py --input TEXT --output NEW --max_seq_length {wanted}"
            )
        self.tokenizer = parse_tokenizer((folder / "tokenizer.json").read_bytes(), folder)
        self.special, self.length = SpecialIds(**first["special_ids"]), length
        options = args.whole_word_mask, vocab_size(self.tokenizer)
        self.train, self.valid = Shards(manifests, "train", *options, weights), Shards(manifests, "valid", *options)
        several = manifests if len(manifests) > 1 else {}
        self.valid_parts = {str(path): Shards({path: x}, "valid", *options) for path, x in several.items()}
        if args.whole_word_mask and not self.train.has_words:
            raise UserError(
                "--whole_word_mask needs to know where words start, and these shards don't say; "
                "make them again with: prepare_data.py --whole_words ..."
            )

    def token_counts(self, vocab: int) -> Tensor:
        """In up to 2²⁴ positions of the training rows. Special tokens count as unseen."""
        rows = self.train.shuffled(range(min(self.train.rows, 2**24 // self.length)), seed=0)
        counts = np.bincount(self.train.read(rows).ravel(), minlength=vocab)
        counts[list(self.special)] = 0
        return torch.from_numpy(counts)


@users_files()
def read_manifest(folder: Path, length: int | None) -> dict[str, Any]:
    """Of a folder of rows, for which `length` goes into the advice; or with None, of a stream."""
    command = f"prepare_data.py --input TEXT --output SHARDS {f'--max_seq_length {length}' if length else '--stream'}"
    if not (folder / "manifest.json").exists():
        problem = "is not a finished folder of shards" if folder.exists() else "does not exist"
        raise UserError(
            f"--data {folder} {problem}. Make shards from raw text (GluonNLP's .npz files can't be used) "
            f"with: {command}"
        )
    manifest = read_json(folder / "manifest.json")
    check_format(manifest, folder / "manifest.json")
    if missing := {"length", "dtype", "special_ids", "tokenizer_sha256", "train", "valid"} - manifest.keys():
        raise UserError(f"{folder / 'manifest.json'} lacks {min(missing)}; rerun prepare_data.py with --overwrite")
    if ("end_of_line" in manifest) == bool(length):
        held, wanted = ("a stream", "rows") if length else ("rows", "a stream")
        raise UserError(f"--data {folder} holds {held}, and this script reads {wanted}; run: {command}")
    if hashlib.sha256((folder / "tokenizer.json").read_bytes()).hexdigest() != manifest["tokenizer_sha256"]:
        raise UserError(
            f"{folder / 'tokenizer.json'} is not the tokenizer that made these shards; put that one "
            "back, or rerun prepare_data.py with --overwrite"
        )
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


def _read_rows(corpus: Corpus, shards: Shards, places: range, size: int, job: Job[Settings], seed: int) -> list[Tensor]:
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


def _mask_rows(
    special: SpecialIds, job: Job[Settings], ids: Tensor, noise: Tensor, starts: Tensor | None = None
) -> Batch:
    """The device's part."""
    mask = fused_mask_tokens if job.fused else mask_tokens
    masked_ids, positions, used = mask(ids, noise[:, :2], special, job.args.mask_prob, job.args.replace_prob, starts)
    real, is_sep = ids != special.pad, (ids == special.sep).long()
    segments = ((is_sep.cumsum(1) > is_sep) & real).long()  # 1 after the first [SEP]
    return Batch(ids, segments, real, masked_ids, positions, used, noise[:, 2, : used.shape[1]].contiguous())


def load_batch(corpus: Corpus, shards: Shards, places: range, size: int, job: Job[Settings], seed: int) -> Batch:
    """The rows at these places in the shuffled stream, masked, and filled up to `size` with rows of padding."""
    return _mask_rows(corpus.special, job, *_read_rows(corpus, shards, places, size, job, seed))


# ---- The model and its loss ------------------------------------------------------------------------------------------


class Electra(nn.Module):
    """Both networks on shared embeddings, or for masked-LM training the generator alone."""

    def __init__(self, configs: dict[str, Config], args: Settings) -> None:
        super().__init__()
        self.configs = configs
        self.config = configs.get("discriminator", configs["generator"])
        self.gen_weight, self.disc_weight = args.gen_weight, args.disc_weight
        self.temperature, self.disallow_correct = args.temperature, args.disallow_correct
        self.discriminator: Any = Discriminator(configs["discriminator"]) if "discriminator" in configs else None
        shared = self.discriminator.encoder.embeddings if self.discriminator else None
        self.generator: Any = Generator(configs["generator"], shared)
        self.metrics: dict[str, Tensor] = {}  # of the last pass; whatever is put here is logged
        if _has_head_start(args):
            _hold_layout(self)

    def forward(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """This batch's part of the loss, given the `totals` of used slots and real tokens that the loss averages over.

        Also the metrics as `summarise` takes them, and the discriminator's logits and input [rows, length].
        """
        totals = totals + 1e-6
        self.metrics = {}
        gen_loss, corrupted = self.generate(batch, totals)
        loss, calls = self.gen_weight * gen_loss, torch.zeros_like(corrupted)
        if self.discriminator is not None:
            disc_loss, calls = self.discriminate(batch, corrupted, totals)
            loss = loss + self.disc_weight * disc_loss
        return loss, _flat_sums(self.metrics, batch), calls.detach(), corrupted

    def totals(self, batch: Batch) -> Tensor:
        return torch.stack([batch.used.sum(), batch.real.sum()]).float()

    def generate(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor]:
        """The generator's loss, and the rows with its samples in the masked places."""
        targets = batch.ids.gather(1, batch.positions)
        logits = self.generator(batch.masked_ids, batch.segments, batch.real, batch.positions)  # [rows, slots, vocab]
        head = fused_loss_and_sample if (self.discriminator or self.generator).encoder.fused else loss_and_sample
        losses, samples, correct = head(logits, targets, batch.uniforms, self.temperature, self.disallow_correct)
        self.metrics["gen_loss"] = mean_over(losses, batch.used)
        self.metrics["gen_accuracy"] = mean_over(correct, batch.used)
        corrupted = batch.ids.scatter(1, batch.positions, samples.where(batch.used, targets))
        return (losses * batch.used).sum() / totals[0], corrupted

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        """The discriminator's loss and logits."""
        calls = self.discriminator(corrupted, batch.segments, batch.real)  # [rows, length]
        return self.judge(calls, corrupted != batch.ids, batch.real) / totals[1], calls

    def judge(self, calls: Tensor, replaced: Tensor, counted: Tensor) -> Tensor:
        """The summed loss of the calls at the positions that count."""
        losses = F.binary_cross_entropy_with_logits(calls, replaced.float(), reduction="none")
        self.metrics["disc_loss"] = mean_over(losses, counted)
        self.metrics["replaced_rate"] = mean_over(replaced, counted)
        self.metrics["disc_precision"] = mean_over(replaced, (calls > 0) & counted)
        self.metrics["disc_recall"] = mean_over(calls > 0, replaced & counted)
        return (losses * counted).sum()

    def flops_per_token(self, length: int, mask_prob: float) -> float:
        flops = sum(config.flops(length) for config in self.configs.values()) / length
        if generator := self.configs.get("generator"):
            flops += 6 * mask_prob * generator.embedding_size * (generator.hidden_size + generator.vocab_size)
        return flops + (6 * self.config.hidden_size**2 if self.discriminator else 0)


_Kind = Callable[[dict[str, Config], Any], Electra]  # Electra, or a subclass of it


def build_model(args: Settings, corpus: Corpus, kind: _Kind = Electra) -> tuple[Electra, dict[str, int]]:
    """Networks of the preset's shape, or the ones that the --init flags name; and the longest rows they will know."""
    starts = _load_starts(args, corpus)
    torch.manual_seed(args.seed)
    model = kind(_configs(args, corpus, starts), args)
    if _has_head_start(args):
        _give_head_start(model, corpus)
    if starts:
        _fill_from({part: _with_new_tokens(saved, corpus, part) for part, saved in starts.items()}, model)
    lengths = [corpus.length, *(saved.info.get("trained_length", 512) for saved in starts.values())]
    return model, {"trained_length": max(lengths)}


def _configs(args: Settings, corpus: Corpus, starts: dict[str, SavedModel]) -> dict[str, Config]:
    """The shape of each network, the one that will be fine-tuned first."""
    main_part = "generator" if args.objective == "mlm" else "discriminator"
    if main_part in starts and args.config_overrides:
        raise UserError(f"the shape comes from {starts[main_part].source}; drop --config_overrides")
    config = replace(PRESETS[args.model_name].config, vocab_size=vocab_size(corpus.tokenizer))
    config = starts[main_part].config if main_part in starts else with_overrides(config, args.config_overrides)
    if config.type_vocab_size < 2:
        raise UserError("rows have two segments; use a model with a type_vocab_size of 2 or more")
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
    shared["vocab_size"] = max(shared["vocab_size"], vocab_size(corpus.tokenizer))
    shared["max_position_embeddings"] = max(corpus.length, *(donor.max_position_embeddings for donor in donors))
    return {part: with_dropout(replace(config, **shared), args) for part, config in configs.items()}


def _with_new_tokens(saved: SavedModel, corpus: Corpus, part: str) -> SavedModel:
    """A token that the shards' tokenizer adds starts from the mean of the pieces that spelt it before."""
    known = saved.tokenizer.get_vocab()
    new = {i: token for token, i in corpus.tokenizer.get_vocab().items() if token not in known}
    if not new:
        return saved
    say(f"{part}: {len(new):,} new tokens start from the mean of their old pieces")
    texts = [corpus.tokenizer.decode([i]).removeprefix("##") for i in new]
    pieces = [x.ids or slice(None) for x in saved.tokenizer.encode_batch(texts, add_special_tokens=False)]
    grown = {}
    for name in saved.weights.keys() & {"encoder.embeddings.word.weight", "lm_bias"}:
        old = saved.weights[name]
        grown[name] = torch.cat([old, old.new_zeros(max(0, max(new) + 1 - len(old)), *old.shape[1:])])
        grown[name][list(new)] = torch.stack([old[ids].mean(0) for ids in pieces])
    return replace(saved, weights=saved.weights | grown)


def _fill_from(starts: dict[str, SavedModel], model: Electra) -> None:
    for part in reversed(model.configs):  # the discriminator comes last, so its embeddings win
        if part not in starts:
            say(f"{part}: new weights, apart from the shared embeddings")
            continue
        saved, network = starts[part], model.get_submodule(part)
        name = "encoder.embeddings.position.weight"
        table = network.get_parameter(name).detach()
        known = saved.weights.get(name, table)
        if len(known) < len(table):
            say(f"{part}: positions {len(known)} to {len(table) - 1} are new")
            saved = replace(saved, weights=saved.weights | {name: torch.cat([known, table[len(known) :]])})
        say(f"{part}: from {saved.source}; new weights: {', '.join(saved.load_into(network)) or 'none'}")
    if len(starts) == 2:
        name = "encoder.embeddings.word.weight"
        if not torch.equal(starts["generator"].weights[name], model.generator.get_parameter(name)):
            say(
                "warning: the generator's embeddings are replaced by the discriminator's, which differ, so it must "
                "learn to read them; give a pair that was trained together"
            )


def _load_starts(args: Settings, corpus: Corpus) -> dict[str, SavedModel]:
    sources = {"discriminator": args.init_discriminator, "generator": args.init_generator}
    starts = {part: load_model(source, part) for part, source in sources.items() if source}
    for saved in starts.values():
        if not saved.tokenizer.get_vocab().items() <= corpus.tokenizer.get_vocab().items():
            raise UserError(
                f"{saved.source} has another vocabulary than the shards; make them with its tokenizer.json, to "
                "which you may add tokens, through prepare_data.py --tokenizer"
            )
    return {"generator": starts.popitem()[1]} if starts and args.objective == "mlm" else starts


# ---- The fast recipe -------------------------------------------------------------------------------------------------
#
# Other defaults and a head start. The networks and losses stay plain; docs/learning.md shows what each part gives.

_WORD_RATE = 6.0  # times that of Adam's other weights, since word vectors start ten times larger


def _fast_defaults(preset: Preset, given: dict[str, Any]) -> dict[str, Any]:
    config = replace(preset.config, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    config, optimizer = with_overrides(config, given.get("config_overrides")), given.get("optimizer", "muon")
    defaults = {"optimizer": optimizer, "adam_betas": (0.9, 0.98), "wd": 0.1, "disc_weight": 20.0}
    defaults["hidden_dropout_prob"] = config.hidden_dropout_prob
    defaults["attention_dropout_prob"] = config.attention_probs_dropout_prob
    defaults |= {"mask_prob": max(0.2, preset.mask_prob), "warmup_steps": preset.warmup_steps // 5}
    defaults["num_train_steps"] = 8000 if preset is PRESETS["tiny"] else preset.num_train_steps // 10
    if optimizer == "muon":  # an update's effect on the output grows as the root of width and of depth
        defaults["lr"] = round(6e-3 * math.sqrt(256 / (preset.config.hidden_size * preset.config.num_hidden_layers)), 4)
    return defaults


def _is_fast(args: Settings) -> bool:
    return getattr(args, "recipe", None) == "fast"  # a program's own namespace may lack it


def _has_head_start(args: Settings) -> bool:
    return _is_fast(args) and not (args.init_discriminator or args.init_generator)


def _position_units(model: Electra) -> int:
    """How many of the first units hold the position. The next holds the segment, and the rest the word."""
    rooms = [32, model.config.embedding_size // 4]
    rooms += [config.hidden_size // max(2, config.num_attention_heads) for config in model.configs.values()]
    if (units := min(rooms) // 2 * 2) < 4:
        raise UserError("--recipe fast needs embeddings of 16 units, networks of 8 and heads of 4; choose wider ones")
    return units


def _hold_layout(model: Electra) -> None:
    """Positions and segments never change, and words stay out of their units."""
    tables, kept = model.generator.encoder.embeddings, _position_units(model) + 1
    tables.position.requires_grad_(False)
    tables.segment.requires_grad_(False)
    tables.word.weight.register_hook(lambda gradient: F.pad(gradient[:, kept:], (kept, 0)))


@torch.no_grad()
def _give_head_start(model: Electra, corpus: Corpus) -> None:
    """Initial values that do what a new network would spend thousands of steps finding."""
    generator, units = model.generator, _position_units(model)
    tables, width = generator.encoder.embeddings, model.config.embedding_size
    frequencies = 0.9 * math.pi * max(200, corpus.length / 2) ** -torch.linspace(0, 1, units // 2)
    angles = torch.arange(len(tables.position.weight))[:, None] * frequencies
    tables.position.weight.zero_()[:, :units] = 0.36 * torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    tables.segment.weight.zero_()[:2, units] = torch.tensor([-0.3, 0.3])
    tables.word.weight.mul_(10)[:, : units + 1] = 0
    generator.lm_norm.weight.fill_(3.4 / math.sqrt(width))  # or such words would drown the bias
    counts = corpus.token_counts(len(generator.lm_bias)) + 1
    generator.lm_bias.copy_((counts / counts.sum()).log())
    _aim_at_neighbours(generator.encoder, frequencies)
    if model.discriminator is not None:
        _aim_at_neighbours(model.discriminator.encoder, frequencies)
        _aim_at_copies(model.discriminator.encoder, frequencies)


def _heads(encoder: Encoder, layer: int) -> Tensor:
    """A view of the layer's weights: [query, key or value; head; its units; hidden]."""
    config = encoder.config
    return encoder.get_parameter(f"layers.{layer}.qkv.weight").view(
        3, config.num_attention_heads, -1, config.hidden_size
    )


def _aim_at_neighbours(encoder: Encoder, frequencies: Tensor) -> None:
    """Two heads of each layer look one token left and right: the query reads the position, turned by one step."""
    units = 2 * len(frequencies)
    if isinstance(encoder.project, nn.Linear):
        carried = min(encoder.project.weight.shape)
        encoder.project.weight[:, : units + 1] = 0
        encoder.project.weight[:carried] = torch.eye(carried, encoder.config.embedding_size)
    for layer in range(len(encoder.layers)):
        queries, keys, _ = _heads(encoder, layer)[:, :2]
        gain = 1.7 * (queries.shape[1] / 64) ** 0.25 * (32 / units) ** 0.5
        for head in range(len(queries)):
            turn = frequencies * (-1) ** (layer + len(queries) - head)
            pairs = torch.stack([turn.cos(), -turn.sin(), turn.sin(), turn.cos()], 1).view(-1, 2, 2)
            queries[head, :units] = gain * F.pad(torch.block_diag(*pairs), (0, queries.shape[2] - units))
            keys[head, :units] = gain * torch.eye(units, keys.shape[2])


def _aim_at_copies(encoder: Encoder, frequencies: Tensor) -> None:
    """One head marks the words that the other segment has too. One of the next layer looks widely round each token."""
    units, config, head = 2 * len(frequencies), encoder.config, _heads(encoder, 0)[:, 0]
    size, words = head.shape[1], min(config.embedding_size, config.hidden_size) - units - 1
    head[:2] = 0
    head[:2, :, units + 1 :] = (
        torch.eye(size, config.hidden_size - units - 1) * (13.5 * size**0.5 / min(size, words)) ** 0.5
    )
    head[2, 0, units] = 1  # it takes its copies' mean segment from its own, which leaves 0 if they agree
    encoder.get_parameter("layers.0.attention_out.weight")[units, 0] = -1
    if len(encoder.layers) > 1:
        _heads(encoder, 1)[:2, 0, :units] *= (frequencies < 0.2).repeat_interleave(2)[:, None]


# ---- Metrics ---------------------------------------------------------------------------------------------------------


def _add(sums: dict[str, Tensor], metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: sums[name] + pair if sums else pair.double() for name, pair in metrics.items()}


def _with_constant_guess(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the loss of always guessing the share of replaced tokens, which is the line for a discriminator to beat."""
    if "replaced_rate" not in metrics:
        return metrics
    replaced, tokens = metrics["replaced_rate"]
    rate = replaced / tokens.clamp(min=1)
    entropy = -rate.xlogy(rate) - (1 - rate).xlogy(1 - rate)
    return metrics | {"disc_constant_loss": torch.stack([entropy * tokens, tokens])}


def _show_sample(ids: Tensor, corrupted: Tensor, calls: Tensor, corpus: Corpus) -> None:
    words = []
    for original, shown, call in zip(ids.tolist(), corrupted.tolist(), calls.tolist(), strict=True):
        if original not in corpus.special:
            old, new = map(corpus.tokenizer.id_to_token, (original, shown))
            words.append(f"{old if shown == original else f'[{old}>{new}]'}{'*' * (call > 0)}")
    legend = "[original>replacement], * if called replaced" if calls.any() else "[original>guess]"
    say(
        textwrap.fill(f"sample ({legend}): {' '.join(words[:48])}", 100, subsequent_indent="  ", break_on_hyphens=False)
    )


def _histogram(calls: Tensor, replaced: Tensor, real: Tensor) -> Tensor:
    """Counts [2, bins] of the logits of kept and of replaced tokens. Unlike an AUC, they add up over ranks."""
    bins = ((calls / 4).sigmoid() * _AUC_BINS).long().clamp(0, _AUC_BINS - 1)  # the 4 keeps confident calls apart
    counts = torch.zeros(2 * _AUC_BINS, dtype=torch.float64, device=calls.device)
    return counts.index_add_(0, (bins + _AUC_BINS * replaced).flatten(), real.flatten().double()).view(2, -1)


def evaluate(model: Electra, corpus: Corpus, job: Job[Settings], micro: int) -> dict[str, float] | None:
    """Held-out metrics, on the same rows and masks every time and for every seed. None if told to stop on the way."""
    metrics = _evaluate_on(corpus.valid, model, corpus, job, micro)
    for folder, shards in corpus.valid_parts.items():
        if metrics and shards.rows:
            if not (own := _evaluate_on(shards, model, corpus, job, micro)):
                return None
            losses = {name: own[name] for name in ("loss", "gen_loss", "disc_loss") if name in own}
            say(f"held out in {folder}: " + "  ".join(f"{name} {x:.4f}" for name, x in losses.items()))
            metrics |= {f"{name}/{folder}": x for name, x in losses.items()}
    return metrics


@torch.no_grad()
def _evaluate_on(
    shards: Shards, model: Electra, corpus: Corpus, job: Job[Settings], micro: int
) -> dict[str, float] | None:
    rows = range(min(shards.rows, max(1, _EVAL_TOKENS // corpus.length)))
    firsts = range(0, max(1, len(rows)), micro * job.world)
    batches = [load_batch(corpus, shards, rows[i + job.rank * micro :][:micro], micro, job, 0) for i in firsts]
    totals = job.add_up(torch.stack([model.totals(batch) for batch in batches]).sum(0)) / (len(batches) * job.world)
    sums: dict[str, Tensor] = {}
    histogram = torch.zeros(2, _AUC_BINS, dtype=torch.float64, device=job.device)
    for batch in batches:
        if job.should_stop():
            return None
        with job.autocast(), torch.compiler.set_stance("force_eager"):  # too brief to repay a compile of its own
            loss, _, calls, corrupted = model.eval()(batch, totals)
        sums = _add(sums, {"loss": mean_over(loss)} | model.metrics)
        histogram += _histogram(calls, corrupted != batch.ids, batch.real)
        if batch is batches[0] and shards is corpus.valid:
            _show_sample(batch.ids[0], corrupted[0], calls[0], corpus)
    model.train()
    metrics = job.means(_with_constant_guess({name: job.add_up(pair) for name, pair in sums.items()}))
    if "replaced_rate" in metrics:
        kept, replaced = job.add_up(histogram)
        metrics["disc_auc"] = float((replaced * (kept.cumsum(0) - kept / 2)).sum() / (kept.sum() * replaced.sum()))
    return metrics


def _warn_if_stuck(metrics: dict[str, float], before: int, step: int, warmup_steps: int) -> None:
    """Look at the first log line past twice the warm-up, and again whenever the steps have doubled."""
    start = 2 * max(warmup_steps, 25)
    due = (before // start).bit_length() < (step // start).bit_length()
    if due and "disc_constant_loss" in metrics and metrics["disc_loss"] > 0.99 * metrics["disc_constant_loss"]:
        say(
            f"warning: at step {step} the discriminator is within 1% of a constant guess. That is normal for the "
            "first few thousand steps of the paper's recipe; if it lasts, start again with --recipe fast, or with a "
            "lower --lr or --generator_units_scale"
        )


# ---- Training --------------------------------------------------------------------------------------------------------


def _update(
    network: Any, optimizer: Optimizer, batch: Batch, micro: int, lr: float | Tensor, job: Job[Settings]
) -> dict[str, Tensor]:
    """One step on this rank's share of the global batch. Returns its metrics, the gradient's norm and the tokens."""
    model = getattr(network, "module", network)  # inside DDP, if there are several ranks
    totals = job.add_up(model.totals(batch))  # the losses average over the global batch, however it is divided
    sums: dict[str, Tensor] = {}
    step_loss = torch.zeros((), device=job.device)
    for part in job.passes(network, batch.split(micro)):
        with job.autocast():
            loss = network(part, totals / job.world)[0]  # since DDP averages the ranks' gradients
        (loss * optimizer.loss_scale).backward()
        step_loss += loss.detach()
        sums = _add(sums, model.metrics)
    norm = optimizer.step(lr)
    return {"loss": mean_over(step_loss), **_with_constant_guess(sums), "grad_norm": norm, "tokens": totals[1].double()}


def _step_inputs(
    corpus: Corpus, step: int, lr: float, global_batch: int, micro: int, job: Job[Settings]
) -> list[Tensor]:
    """The rate, and this rank's share of a step's rows, filled up to whole passes so that shapes never change."""
    share = math.ceil(global_batch / job.world)
    places = range(step * global_batch, (step + 1) * global_batch)[job.rank * share :][:share]
    rows = _read_rows(corpus, corpus.train, places, share + -share % micro, job, job.args.seed)
    return [torch.full((), lr, dtype=torch.float64, device=job.device).float(), *rows]


def _choose_kernels(model: Electra, corpus: Corpus, job: Job[Settings]) -> None:
    args, ids = job.args, job.to_device(corpus.train.read(corpus.train.shuffled(range(8), 0)))
    job.choose_kernels(
        model,
        corpus.length,
        lambda: compare_masking(ids, corpus.special, args.mask_prob, args.replace_prob),
        lambda: compare_heads(model.config.vocab_size, args.temperature, args.disallow_correct, job.device, job.dtype),
    )


@contextmanager
def _tuned_step(
    model: Electra, optimizer: Optimizer, corpus: Corpus, global_batch: int, micro: int, job: Job[Settings]
) -> Iterator[Callable[..., dict[str, Tensor]]]:
    """Masking and _update as one function of _step_inputs: fused, compiled and replayed as far as the job allows."""
    args = job.args
    sample = load_batch(corpus, corpus.train, range(micro), micro, job, args.seed)
    _choose_kernels(model, corpus, job)
    if should_compile(job):
        job.compile(model)

    def make_step() -> Callable[..., dict[str, Tensor]]:
        network = job.parallel(model, lambda ddp: ddp(sample, model.totals(sample))[0])
        return lambda lr, *rows: _update(network, optimizer, _mask_rows(corpus.special, job, *rows), micro, lr, job)

    examples = [_step_inputs(corpus, step, args.lr / 2**step, global_batch, micro, job) for step in (0, 1)]
    wanted = job.has_graphs and not args.no_cuda_graph
    with (
        job.replaying(make_step, optimizer, *examples) if wanted else nullcontext((make_step(), False)) as (step, graph)
    ):
        say(f"{job.describe()}, {'one CUDA graph a step' if graph else 'no CUDA graph'}, {micro} rows a pass")
        yield step


def should_compile(job: Job[Settings]) -> bool:
    """On a CPU, compiling saves memory but no time."""
    return job.device.type == "cuda" if job.args.compile is None else job.args.compile


def train(model: Electra, corpus: Corpus, job: Job[Settings], run: Run, contents: dict[str, Any]) -> None:
    args = job.args
    global_batch, last = run.settings["global_batch_size"], args.num_train_steps
    micro = job.micro_batch(global_batch, model.config, corpus.length)
    rates = {name: _WORD_RATE for name, _ in model.named_parameters() if "word" in name and _has_head_start(args)}
    optimizer = Optimizer(model, args, job.dtype == torch.float16, rates, muon=args.optimizer == "muon")
    flops = model.flops_per_token(corpus.length, args.mask_prob)
    columns = ["loss", "gen_loss", "gen_accuracy", "lr", "grad_norm"]
    if model.discriminator:
        columns[2:4] = ["disc_loss", "disc_constant_loss", "disc_auc"]
    _announce(model, corpus, global_batch, args)
    evaluating = args.do_eval and corpus.valid.rows
    continued = (args.init_discriminator or args.init_generator) and not run.saved_step
    with memory_advice("--batch_size", micro):
        before = evaluate(model, corpus, job, micro) if evaluating and continued else None

    def validate(step: int) -> None:
        if step == 0 and before:
            run.log(0, "valid", before)
        elif step > 0 and evaluating:
            run.log(step, "valid", evaluate(model, corpus, job, micro) or run.stop())

    with (
        memory_advice("--batch_size", micro),
        _tuned_step(model, optimizer, corpus, global_batch, micro, job) as take_step,
        job.catching_signals(),
        suppress(Stopped),
    ):
        for step in run.steps(job, model, optimizer, last, contents, columns):
            if step % args.eval_interval == 0:
                validate(step)
            lr = learning_rate(step, args.lr, args.warmup_steps, last)
            metrics = take_step(*_step_inputs(corpus, step, lr, global_batch, micro, job))
            norm, tokens = metrics.pop("grad_norm"), metrics.pop("tokens")
            if line := run.record(metrics, lr, norm, tokens, tokens * flops):
                patience = max(args.warmup_steps, 150 * _is_fast(args))
                _warn_if_stuck(line, step - step % args.log_interval, step + 1, patience)
        validate(last)
        run.finish()
        say(f"finished: {run.folder}")


def _announce(model: Electra, corpus: Corpus, global_batch: int, args: Settings) -> None:
    last, parameters = args.num_train_steps, sum(p.numel() for p in model.parameters())
    epochs = last * global_batch / corpus.train.rows
    say(f"{parameters:,} parameters; {last:,} steps of {global_batch} x {corpus.length} tokens, {epochs:.3g} epochs")
    weights = args.data_weights or corpus.train.sizes
    for folder, rows, weight in zip(corpus.valid_parts, corpus.train.sizes, weights, strict=False):
        share = weight / sum(weights)
        say(f"{folder}: {rows:,} rows, {share:.1%} of those drawn, {share * last * global_batch / rows:.3g} epochs")
    if corpus.repeated:
        say("warning: --data names a folder twice; to draw more of its rows, name it once and give --data_weights")
    if args.warmup_steps >= last:
        say(f"note: the run ends within its {args.warmup_steps:,} steps of warm-up; consider a lower --warmup_steps")


# ---- The command -----------------------------------------------------------------------------------------------------


def with_recipe_of(state: dict[str, Any], args: _AnySettings) -> _AnySettings:
    """The settings under which a checkpoint was trained, for scoring it on any --data."""
    saved = {"recipe": "paper"} | state["settings"]
    return replace(args, **{name: saved[name] for name in recipe_of(args).keys() & saved.keys() - {"data_weights"}})


def _saved_model(file: Path, state: dict[str, Any], args: Settings, kind: _Kind) -> tuple[Settings, Corpus, Electra]:
    """A checkpoint's model, under its own settings."""
    saved = {name: x for name, x in state["settings"].items() if name not in ("script", "data", "data_weights")}
    if state["settings"]["script"] != "pretrain_electra" or not saved.keys() <= vars(args).keys():
        raise UserError(f"{args.output_dir} is another script's run; evaluate it with the script that trained it")
    for name in (
        vars(args).keys() - Settings.__dataclass_fields__.keys()
    ):  # another script's flags may choose its `kind`
        if name in recipe_of(args) and saved.get(name) != recipe_of(args)[name]:
            raise UserError(f"{args.output_dir} holds a run with {name} = {saved.get(name)}; repeat that")
    args = with_recipe_of(state, args)
    corpus, model = Corpus(args), kind(configs_in(state, file), args)
    if parse_tokenizer(state["tokenizer"], file).get_vocab() != corpus.tokenizer.get_vocab():
        raise UserError(f"{file} has another vocabulary than the shards; give the --data that it was trained on")
    if corpus.length > model.config.max_position_embeddings:
        raise UserError(f"{file} has {model.config.max_position_embeddings} positions; give --data with shorter rows")
    model.load_state_dict(state["model"])
    return args, corpus, model


def _evaluate_run(args: Settings, corpus: Corpus, kind: _Kind) -> None:
    """--do_eval alone: the newest checkpoint, or else the model to start from. It only reads, so a run may go on."""
    state: dict[str, Any] = {}
    if file := newest_checkpoint(args.output_dir):
        state = read_checkpoint(file, verify=False)
        args, corpus, model = _saved_model(file, state, args, kind)
    elif args.init_discriminator or args.init_generator:
        model = build_model(args, corpus, kind)[0]
    else:
        raise UserError(
            f"{args.output_dir} holds no checkpoint to evaluate; train first, or name a model with --init_*"
        )
    print_evaluation(model, corpus, Job(args), state, PRESETS[args.model_name].global_batch_size)


def print_evaluation(model: Electra, corpus: Corpus, job: Job[Settings], state: dict[str, Any], rows: int) -> None:
    """`state` is the model's checkpoint, if it has one, and `rows` the default global batch."""
    job.choose_dtype(state, cpu_bfloat16=True)
    _choose_kernels(model, corpus, job)
    micro = job.micro_batch(job.global_batch(rows), model.config, corpus.length)
    with memory_advice("--batch_size", micro):
        metrics = evaluate(model.to(job.device), corpus, job, micro)
    record = {name: x if math.isfinite(x) else None for name, x in (metrics or {}).items()}
    say(
        json.dumps({"step": state.get("step", 0), "split": "valid", **record})
        if metrics
        else "stopped by --max_minutes"
    )


def check_held_out(corpus: Corpus, args: Settings) -> None:
    if args.do_eval and not corpus.valid.rows:
        remedy = "prepare_data.py takes --valid_input, and holds text out by itself from 20 documents on"
        if not args.do_train:
            raise UserError(f"the shards have no held-out rows to evaluate; {remedy}")
        say(f"note: the shards have no held-out rows, so there is no evaluation; {remedy}")


def pretrain(args: Settings, kind: _Kind = Electra) -> None:
    """Start, resume or evaluate the run that the settings describe."""
    corpus = Corpus(args)
    check_held_out(corpus, args)
    if not args.do_train:
        return _evaluate_run(args, corpus, kind)

    # A resumed run needs only its checkpoint. A new one is built before its folder, so that a mistake leaves nothing.
    job = Job(args)
    model, info = (None, {}) if list_checkpoints(args.output_dir) else build_model(args, corpus, kind)
    global_batch = PRESETS[args.model_name].global_batch_size
    run = Run.open(job, "pretrain_electra", corpus.train.fingerprint, global_batch, cpu_bfloat16=True)
    if run.finished:
        flags = "--init_generator" if args.objective == "mlm" else "--init_discriminator and --init_generator"
        return say(
            f"{run.folder} is finished, at step {run.saved_step}. To train further, start a new run with {flags}"
        )
    if model is None:
        configs = {part: with_dropout(config, args) for part, config in configs_in(run.state, run.folder).items()}
        model, info = kind(configs, args), run.state["info"]
    card = {
        "base_model": args.init_discriminator or args.init_generator,
        "data": {"training rows": corpus.train.rows, "held-out rows": corpus.valid.rows, "row length": corpus.length},
        "settings": {name: x for name, x in run.settings.items() if model.discriminator or "disc" not in name},
    }
    configs = model.configs
    if _is_fast(args):  # it trains without dropout, but whoever fine-tunes its export should get the usual
        usual: dict[str, Any] = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
        configs = {part: replace(config, **usual) for part, config in configs.items()}
    train(model.to(job.device), corpus, job, run, checkpoint_contents(configs, corpus.tokenizer, info | card))


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    pretrain(read_settings(argv))


# ---- For programs with a loop of their own ---------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    return as_namespace(read_settings(argv))


def training_batch(corpus: Corpus, step: int, global_batch: int, micro: int, job: Job[Settings]) -> Batch:
    return _mask_rows(corpus.special, job, *_step_inputs(corpus, step, 0.0, global_batch, micro, job)[1:])


def train_step(
    ddp: nn.Module, optimizer: Optimizer, batch: Batch, micro: int, lr: float, job: Job[Settings]
) -> tuple[Tensor, Tensor]:
    """One update. Returns sums for `summarise`, which may be added up over steps, and the gradient's norm."""
    found = _update(ddp, optimizer, batch, micro, lr, job)
    return _flat_sums(found, batch).where(found["grad_norm"].isfinite(), 0), found["grad_norm"]


def _flat_sums(metrics: dict[str, Tensor], batch: Batch) -> Tensor:
    slots, tokens = totals = torch.stack([batch.used.sum(), batch.real.sum()]).float()
    names = ("gen_loss", "gen_accuracy", "disc_loss", "replaced_rate", "disc_precision")
    gen, correct, disc, replaced, calls = (metrics.get(name, 0 * totals).float() for name in names)
    return torch.stack([slots, gen[0], correct[0], tokens, disc[0], replaced[0], calls[1], calls[0]])


def summarise(sums: Tensor, model: Electra) -> dict[str, float]:
    """Add up every rank's sums, in place, and return the paper's metrics. What is undefined is NaN."""
    torch.distributed.all_reduce(sums)
    slots, gen_loss, correct, tokens, disc_loss, replaced, called, called_right = sums.cpu()
    paper_loss = model.gen_weight * gen_loss / slots + model.disc_weight * disc_loss / tokens
    metrics = {"loss": paper_loss, "gen_loss": gen_loss / slots, "gen_accuracy": correct / slots}
    if model.discriminator:
        rate = replaced / tokens
        metrics |= {"disc_loss": disc_loss / tokens, "replaced_rate": rate}
        metrics["disc_constant_loss"] = torch.special.entr(rate) + torch.special.entr(1 - rate)
        metrics["disc_precision"] = called_right / called.clamp(min=1)
        metrics["disc_recall"] = called_right / replaced.clamp(min=1)
    return {name: float(value) for name, value in metrics.items()}


if __name__ == "__main__":
    main()
