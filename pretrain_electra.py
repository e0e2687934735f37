"""Shards to checkpoints: ELECTRA pre-training, or plain masked-LM training.

    torchrun --nproc_per_node 8 pretrain_electra.py --data shards --output_dir run --model_name small
    python pretrain_electra.py --data shards --output_dir run --model_name tiny
    python pretrain_electra.py --data more_shards --output_dir next --init run

The same command, run again, resumes. There is no loader state: seed and step decide a step's rows and noise. The loss
is in `Electra`, and the loop in `train`.
"""

import ast
import functools
import json
import math
import mmap
import os
import re
import resource
import shlex
import shutil
import tempfile
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import model as m
from model import PRESETS, Config, Job, Run, SavedModel, UserError, flag, mean_over, say

_SCALE = m.number(float, "(0, 100]")
_NO_OVERRIDE = ("vocab_size", "architecture")


@dataclass(frozen=True, kw_only=True)
class Settings(m.TrainingSettings):
    """Each field is a flag. A resumed run must repeat all that aren't marked free."""

    data: tuple[str, ...] = flag(MISSING, "folders from prepare_data.py", free=True, metavar="SHARDS", group="the data")
    data_weights: tuple[float, ...] | None = flag(None, "each folder's share (default: by size)", m.NON_NEGATIVE)
    max_seq_length: int | None = flag(None, "only checked against the shards", m.COUNT, free=True, also="--max_seq_len")

    model_name: str = flag("small", "the preset of shape and schedule", list(PRESETS), group="the networks")
    architecture: Literal["electra", "modernbert"] = flag("electra", "of new networks; a saved one keeps its own")
    recipe: Literal["paper", "fast"] = flag("paper", "fast learns far more from few tokens; it is tiny's default")
    config_overrides: str | None = flag(None, "changes to the shape, as hidden_size=512,num_hidden_layers=4")
    generator_units_scale: float = flag(None, "its width over the discriminator's (default: the preset's)", _SCALE)
    generator_layers_scale: float = flag(1.0, "its depth over the other's; 0.5 if cut from a masked LM", _SCALE)
    init: str | None = flag(None, "go on from this run, checkpoint, folder or hub name", free=True, metavar="MODEL")
    init_discriminator: str | None = flag(None, "the same, for the discriminator", free=True, metavar="MODEL")
    init_generator: str | None = flag(None, "the same, for the generator", free=True, metavar="MODEL")

    objective: Literal["electra", "mlm"] = flag("electra", "mlm trains one full-size generator", group="the loss")
    mask_prob: float = flag(None, "share of tokens chosen (default: the preset's)", m.number(float, "(0, 1)"))
    replace_prob: float = flag(0.85, "share of the chosen tokens that become [MASK]", m.SHARE)
    whole_word_mask: bool = flag(False, "choose whole words; needs shards made with --whole_words")
    gen_weight: float = flag(1.0, "weight of the generator's loss", m.NON_NEGATIVE)
    disc_weight: float = flag(50.0, "weight of the discriminator's loss", m.NON_NEGATIVE)
    temperature: float = flag(1.0, "of the generator's samples", m.POSITIVE)
    disallow_correct: bool = flag(False, "never sample the original token")

    optimizer: Literal["adamw", "muon"] = flag("adamw", "muon has a higher default --lr", group="the optimiser")
    warmup_steps: int = flag(None, "steps of rising rate (default: the preset's, up to a tenth of the run)", m.WHOLE)
    lr_schedule: Literal["linear", "wsd"] = flag("linear", "wsd decays only in the last fifth, so that a run can grow")
    wd: float = 0.01

    eval_interval: int = flag(1000, "steps between held-out evaluations", m.COUNT, free=True, group="the run")
    dry_run: bool = flag(False, "take a few steps, say what the run will cost, and leave no file", free=True)
    no_cuda_graph: bool = flag(False, "launch each step from Python, not as a replay", free=True, group="devices")

    def __post_init__(self) -> None:
        super().__post_init__()
        separate = [name for name in (self.init_discriminator, self.init_generator) if name]
        if (self.init and separate) or (self.objective == "mlm" and len(separate) == 2):
            raise UserError("--init names every network, and --objective mlm trains one; give only one --init flag")


def with_preset(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and the preset's values for the others."""
    name = given.get("model_name", "small").removeprefix("google_electra_")
    preset = PRESETS[name]
    keys = ("generator_units_scale", "warmup_steps", "num_train_steps", "mask_prob")
    defaults = {key: getattr(preset, key) for key in keys}
    defaults["lr"] = preset.muon_lr if given.get("optimizer") == "muon" else preset.lr
    if given.get("recipe", "fast" if name == "tiny" else "paper") == "fast":
        defaults |= _fast_defaults(preset, given)
    return with_schedule(defaults, given) | {"model_name": name}


def with_schedule(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A short run gets a short warm-up, but at least one step of it, whose rate is 0."""
    tenth = (defaults | given)["num_train_steps"] // 10
    plan = {"do_train": "do_eval" not in given, "do_eval": "do_train" not in given}
    return defaults | {"warmup_steps": max(1, min(defaults["warmup_steps"], tenth))} | plan | given


def read_settings(argv: list[str] | None = None) -> Settings:
    return Settings(**with_preset(m.read_flags(Settings, __doc__, argv)))


def with_overrides(config: Config, text: str | None) -> Config:
    """The config with the changes of --config_overrides."""
    kinds = {name: kind for name, kind in get_type_hints(type(config)).items() if name not in _NO_OVERRIDE}
    changes = {}
    for item in re.split(r",(?![^([]*[)\]])", text) if text else []:  # at the commas outside brackets
        name, _, value = map(str.strip, item.partition("="))
        try:
            changes[name] = _read_value(value, kinds[name])
        except (KeyError, ValueError, SyntaxError, TypeError):
            raise UserError(f"--config_overrides has {item!r}; write NAME=VALUE, with: {', '.join(kinds)}") from None
    return replace(config, **changes)


def _new_shape(config: Config, architecture: str | None, overrides: str | None) -> Config:
    if architecture != "modernbert":
        return with_overrides(config, overrides)
    if re.search("embedding_size|type_vocab_size", overrides or ""):
        raise UserError("a ModernBERT has only word embeddings, as wide as its layers; drop that from the overrides")
    config = with_overrides(m.ModernConfig.like(config), overrides)
    return replace(config, embedding_size=config.hidden_size)


def _read_value(text: str, annotation: Any) -> Any:
    kind = m.without_none(annotation)
    if kind is not annotation and text.lower() == "none":
        return None
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if get_origin(kind) is Literal:
        return {str(choice): choice for choice in get_args(kind)}[text]
    return kind(text) if kind in (int, float, str) else kind(ast.literal_eval(text))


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


class ShardFile:
    """A file that a manifest lists. Its size and two ends are checked at once, and all of it if it ever changes."""

    @m.users_files()
    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self.path, self._entry = str(folder / entry["file"]), entry
        self._stamp = self._current_stamp()
        if self._stamp[0] != entry["bytes"] or m.ends_of(self.path) != entry["ends"]:
            self.verify()

    def _current_stamp(self) -> tuple[int, int, int]:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns, status.st_ino

    def verify(self) -> None:
        if m.sha256(self.path) != self._entry["sha256"]:
            self._stamp = (0, 0, 0)  # so that the next read fails too
            raise UserError(
                f"{self.path} is damaged, cut short or not the shard that manifest.json lists. Copy it again, and "
                f"check the others with: prepare_data.py --verify {shlex.quote(os.path.dirname(self.path))}"
            )

    def mapped(self) -> mmap.mmap:
        if (stamp := self._current_stamp()) != self._stamp:
            self.verify()
            self._stamp = stamp
        return _mapper()(self.path, stamp)


@functools.cache
def _mapper() -> Callable[[str, object], mmap.mmap]:
    """Mapping is slow beside a read, but each map holds its file open. So a quarter of the limit on those are kept."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # negative if unlimited
    most = hard if 0 <= hard < 2**16 else 2**16
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))

    @functools.lru_cache(most // 4)
    def map_file(path: str, stamp: object) -> mmap.mmap:
        with open(path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # or each row would pull its neighbours from the disk too
        return mapped

    return map_file


def verify_meanwhile(files: list[ShardFile]) -> Callable[[], None]:
    """Hash the files beside the run, each on one rank of a node. Returns a function that waits for the verdict."""
    mine = files[int(os.environ.get("LOCAL_RANK", 0)) :: int(os.environ.get("LOCAL_WORLD_SIZE", 1))]

    def verify() -> None:
        for file in mine:
            with suppress(UserError, OSError):
                file.verify()

    @m.users_files()
    def verdict(seconds: float | None = None) -> None:
        thread.join(seconds)
        for file in mine:
            file.mapped()

    thread = threading.Thread(target=verify, daemon=True)
    thread.start()
    verdict(0.5)  # which is enough for a small corpus
    return verdict


class Shards:
    """The rows of one split, over all folders, mapped into memory as they are needed."""

    def __init__(
        self, manifests: dict[Path, dict[str, Any]], split: str, vocab: int, weights: Sequence[float] | None = None
    ) -> None:
        shards = [(folder, shard) for folder, manifest in manifests.items() for shard in manifest[split]]
        self.files = [ShardFile(folder, shard) for folder, shard in shards]
        self.word_files = [ShardFile(folder, shard["words"]) for folder, shard in shards if "words" in shard]
        self.fingerprint = m.fingerprint(shard["sha256"].encode() for _, shard in shards)
        self.sizes = [sum(shard["rows"] for shard in manifest[split]) for manifest in manifests.values()]
        self.rows = sum(self.sizes)
        manifest = next(iter(manifests.values()))
        self.length, self._dtype, self._vocab = manifest["length"], np.dtype(manifest["dtype"]), vocab
        self._ends = np.cumsum([shard["rows"] for _, shard in shards], dtype=np.int64)
        self._weights = weights and [round(weight / sum(weights) * 2**20) for weight in weights]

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

    @m.users_files()
    def read(self, rows: np.ndarray, words: bool = False) -> np.ndarray:
        """Token ids [rows, length], or with `words` whether each token starts a word."""
        width = -(-self.length // 8) if words else self.length * self._dtype.itemsize
        shards = np.searchsorted(self._ends, rows, "right")
        offsets = (rows - self._ends[shards]) * width  # from the file's end, so its header needs no parsing
        files = [(self.word_files if words else self.files)[shard] for shard in shards.tolist()]
        # Slices of the bytes are a third faster than rows of a numpy map.
        places = zip(files, offsets.tolist(), strict=True)
        data = b"".join(file.mapped()[at : at + width or None] for file, at in places)
        if words:
            packed = np.frombuffer(data, np.uint8).reshape(-1, width)
            return np.unpackbits(packed, axis=1, count=self.length).astype(bool)
        ids = np.frombuffer(data, self._dtype).reshape(-1, self.length).astype(np.int64)
        for row in np.flatnonzero((ids >= self._vocab).any(1)):  # damage that the hashing has not come to yet
            files[row].verify()
        return ids


class Corpus:
    """The folders that --data names, checked against their manifests and each other."""

    @m.users_files()
    def __init__(self, args: Settings) -> None:
        names = [name for path in args.data for name in ([path] if Path(path).exists() else path.split(","))]
        if len({Path(name).resolve() for name in names}) < len(names):
            raise UserError("--data names a folder twice; to draw more of its rows, give --data_weights")
        manifests = {Path(name): read_manifest(Path(name), args.max_seq_length or 128) for name in names}
        weights = args.data_weights
        if weights and (len(weights) != len(names) or not 0 < sum(weights) < math.inf):
            raise UserError(f"--data_weights needs a weight for each of {len(names)} folders, not all 0")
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
        self.tokenizer = m.parse_tokenizer((folder / "tokenizer.json").read_bytes(), folder)
        self.special, self.length, self.manifests = m.SpecialIds(**first["special_ids"]), length, manifests
        vocab = m.vocab_size(self.tokenizer)
        self.train, self.valid = Shards(manifests, "train", vocab, weights), Shards(manifests, "valid", vocab)
        several = manifests if len(manifests) > 1 else {}
        self.valid_parts = {m.printable(path): Shards({path: x}, "valid", vocab) for path, x in several.items()}
        if args.whole_word_mask and len(self.train.word_files) < len(self.train.files):
            raise UserError("--whole_word_mask needs shards that say where words start: prepare_data.py --whole_words")
        self.verified = verify_meanwhile([f for x in (self.train, self.valid) for f in x.files + x.word_files])

    def token_counts(self, vocab: int) -> Tensor:
        """In up to 2²⁴ positions of the training rows. Special tokens count as unseen."""
        rows = self.train.shuffled(range(min(self.train.rows, 2**24 // self.length)), seed=0)
        counts = np.bincount(self.train.read(rows).ravel(), minlength=vocab)
        counts[list(self.special)] = 0
        return torch.from_numpy(counts)


@m.users_files()
def read_manifest(folder: Path, length: int | None) -> dict[str, Any]:
    """Of a folder of rows, for which `length` goes into the advice; or with None, of a stream."""
    command = f"prepare_data.py --input TEXT --output SHARDS {f'--max_seq_length {length}' if length else '--stream'}"
    if not (folder / "manifest.json").exists():
        problem = "is not a finished folder of shards" if folder.exists() else "does not exist"
        raise UserError(f"--data {folder} {problem}; make shards from raw text with: {command}")
    manifest = m.read_json(folder / "manifest.json")
    m.check_format(manifest, folder / "manifest.json")
    if missing := {"length", "dtype", "special_ids", "tokenizer_sha256", "train", "valid"} - manifest.keys():
        raise UserError(f"{folder / 'manifest.json'} lacks {min(missing)}; rerun prepare_data.py with --overwrite")
    if ("end_of_line" in manifest) == bool(length):
        held, wanted = ("a stream", "rows") if length else ("rows", "a stream")
        raise UserError(f"--data {folder} holds {held}, and this script reads {wanted}; run: {command}")
    if m.sha256(folder / "tokenizer.json") != manifest["tokenizer_sha256"]:
        raise UserError(f"{folder / 'tokenizer.json'} is not the tokenizer that made these shards; put that one back")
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


def read_rows(corpus: Corpus, shards: Shards, places: range, size: int, job: Job, seed: int) -> list[Tensor]:
    """The host's part of a batch, filled up to `size` rows: ids, noise and, for whole words, where those start."""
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


def step_inputs(corpus: Corpus, step: int, lr: float, global_batch: int, micro: int, job: Job) -> list[Tensor]:
    """The rate, and this rank's share of a step's rows, filled up to whole passes so that shapes never change."""
    share = math.ceil(global_batch / job.world)
    places = range(step * global_batch, (step + 1) * global_batch)[job.rank * share :][:share]
    rows = read_rows(corpus, corpus.train, places, micro * math.ceil(share / micro), job, job.args.seed)
    rate = torch.full((), lr, dtype=torch.float64, device=job.device)  # in float32, too large a rate would raise
    return [rate.float(), *rows]


# ---- The model and its loss ------------------------------------------------------------------------------------------

_Kind = Callable[[dict[str, Config], Any], "Electra"]  # Electra, or a subclass of it


class Electra(nn.Module):
    """Both networks on shared embeddings, or for masked-LM training the generator alone."""

    def __init__(self, configs: dict[str, Config], args: Settings) -> None:
        super().__init__()
        self.configs, self.args = configs, args
        self.config = configs.get("discriminator", configs["generator"])
        self.discriminator: Any = m.Discriminator(configs["discriminator"]) if "discriminator" in configs else None
        shared = self.discriminator.encoder.embeddings if self.discriminator else None
        self.generator: Any = m.Generator(configs["generator"], shared)
        self.metrics: dict[str, Tensor] = {}  # of the last pass; whatever is put here is logged
        self.rates: dict[Tensor, float] = {}  # factors on the learning rate of single weights
        self.mask_tokens, self.loss_and_sample = m.mask_tokens, m.loss_and_sample  # or faster forms that agree

    def mask(self, special: m.SpecialIds, ids: Tensor, noise: Tensor, starts: Tensor | None = None) -> Batch:
        """The device's part of a batch."""
        shares = self.args.mask_prob, self.args.replace_prob
        masked_ids, positions, used = self.mask_tokens(ids, noise[:, :2], special, *shares, starts)
        real, is_sep = ids != special.pad, (ids == special.sep).long()
        segments = ((is_sep.cumsum(1) > is_sep) & real).long()  # 1 after the first [SEP]
        return Batch(ids, segments, real, masked_ids, positions, used, noise[:, 2, : used.shape[1]].contiguous())

    def forward(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """This batch's part of the loss, given the `totals` of used slots and real tokens that the loss averages over.

        Also the discriminator's logits and input, each [rows, length].
        """
        totals = totals + 1e-6
        self.metrics = {}
        gen_loss, corrupted = self.generate(batch, totals)
        loss, calls = self.args.gen_weight * gen_loss, torch.zeros_like(corrupted)
        if self.discriminator is not None:
            disc_loss, calls = self.discriminate(batch, corrupted, totals)
            loss = loss + self.args.disc_weight * disc_loss
        return loss, calls.detach(), corrupted

    def totals(self, batch: Batch) -> Tensor:
        return torch.stack([batch.used.sum(), batch.real.sum()]).float()

    def generate(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor]:
        """The generator's loss, and the rows with its samples in the masked places."""
        targets = batch.ids.gather(1, batch.positions)
        logits = self.generator(batch.masked_ids, batch.segments, batch.real, batch.positions)  # [rows, slots, vocab]
        sampling = self.args.temperature, self.args.disallow_correct
        losses, samples, correct = self.loss_and_sample(logits, targets, batch.uniforms, *sampling)
        self.metrics["gen_loss"] = mean_over(losses, batch.used)
        self.metrics["gen_accuracy"] = mean_over(correct, batch.used)
        corrupted = batch.ids.scatter(1, batch.positions, samples.where(batch.used, targets))
        return (losses * batch.used).sum() / totals[0], corrupted

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        """The discriminator's loss, and its `calls`: for each token, the logit that it was replaced."""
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


def build_model(args: Settings, corpus: Corpus, starts: dict[str, SavedModel], kind: _Kind = Electra) -> Electra:
    """New networks of the preset's shape, or those of the `starts`."""
    torch.manual_seed(args.seed)
    model = kind(_configs(args, corpus, starts), args)
    if starts:
        _fill_from(starts, model, corpus)
    elif args.recipe == "fast":
        _give_head_start(model, corpus)
    if args.recipe == "fast" and (not starts or _has_layout(model, starts)):
        _hold_layout(model)
    return model


def _configs(args: Settings, corpus: Corpus, starts: dict[str, SavedModel]) -> dict[str, Config]:
    """The shape of each network, the one that will be fine-tuned first."""
    main_part = "generator" if args.objective == "mlm" else "discriminator"
    if main_part in starts and args.config_overrides:
        raise UserError(f"the shape comes from {starts[main_part].source}; drop --config_overrides")
    if main_part in starts:
        config = starts[main_part].config
    else:
        config = _new_shape(PRESETS[args.model_name].config, args.architecture, args.config_overrides)
        config = replace(config, vocab_size=m.vocab_size(corpus.tokenizer))
        if not all(saved.config.has_segments for saved in starts.values()):
            raise UserError("a new discriminator can't share those embeddings; give --init MODEL --objective electra")
        if config.type_vocab_size < 2 and not config.modern:
            raise UserError("rows have two segments; choose a type_vocab_size of 2 or more")
    configs = {main_part: config}
    if "generator" in starts:
        configs["generator"] = starts["generator"].config
        scales = {"generator_units_scale", "generator_layers_scale"} & {*args.given}
        if scales and "layers" not in starts["generator"].info:
            raise UserError(f"the generator's shape comes from {starts['generator'].source}; drop --{min(scales)}")
    elif args.objective == "electra":
        configs["generator"] = config.generator(args.generator_units_scale, args.generator_layers_scale)

    # The tables are shared, so a saved network dictates their shape to a new one. Positions grow to fit the rows.
    donors = [saved.config for saved in starts.values()] or [config]
    shared = {name: getattr(donors[0], name) for name in ("vocab_size", "embedding_size", "type_vocab_size")}
    if any(getattr(x, name) != getattr(donors[0], name) for x in donors for name in [*shared, "modern"]):
        raise UserError(
            "--init_generator and --init_discriminator can't share embeddings, as their tables differ in "
            "size; give a pair that was trained together, or only one of them"
        )
    shared["vocab_size"] = max(shared["vocab_size"], m.vocab_size(corpus.tokenizer))
    shared["max_position_embeddings"] = max(corpus.length, *(donor.max_position_embeddings for donor in donors))
    return {part: m.with_dropout(replace(config, **shared), args) for part, config in configs.items()}


# ---- Going on from a saved model -------------------------------------------------------------------------------------

_AS_PUBLISHED: dict[str, Any] = dict.fromkeys(["roberta", "xlm-roberta", "camembert"], {"adam_betas": (0.9, 0.98)})
_AS_PUBLISHED["modernbert"] = {"adam_betas": (0.9, 0.98), "mask_prob": 0.3}


def load_starts(args: Settings) -> dict[str, SavedModel]:
    """The networks that the --init flags name. A run, or an export of both networks, gives both."""
    named = {"discriminator": args.init_discriminator, "generator": args.init_generator}
    starts = {part: m.load_model(source, part) for part, source in named.items() if source}
    if args.init:
        saved = m.load_model(args.init)
        starts = {"generator" if saved.has("lm_bias") and "objective" not in args.given else "discriminator": saved}
    if len(starts) == 1:
        [saved] = starts.values()
        if saved.has("lm_") and saved.described.get("tie_word_embeddings") is False:
            raise UserError(f"the head of {saved.source} has a table of its own, which ours lacks; give a tied model")
        if args.objective == "mlm":
            return {"generator": saved}
        if saved.pair:
            return {part: m.load_model(saved.pair, part) for part in named}
        if "discriminator" in starts and saved.has("lm_bias") and "generator_units_scale" not in args.given:
            scale = args.generator_layers_scale if "generator_layers_scale" in args.given else 0.5
            starts["generator"] = _with_fewer_layers(saved, scale)
    return starts


def _with_fewer_layers(saved: SavedModel, scale: float) -> SavedModel:
    """A generator that can guess from the first step. A post-LayerNorm head reads only the last layer well."""
    depth = saved.config.num_hidden_layers
    if (count := max(1, round(depth * scale))) > depth:
        raise UserError(f"the generator is cut from {saved.source}; give a --generator_layers_scale of at most 1")
    layers = [*range(count - 1), count - 1 if saved.config.modern else depth - 1]
    weights = {name: x for name, x in saved.weights.items() if not name.startswith("encoder.layers.")}
    for i, layer in enumerate(layers):
        old = f"encoder.layers.{layer}."
        weights |= {n.replace(old, f"encoder.layers.{i}."): x for n, x in saved.weights.items() if n.startswith(old)}
    config, info = replace(saved.config, num_hidden_layers=count), saved.info | {"layers": layers}
    return replace(saved, config=config, weights=weights, info=info, others={})


def _going_on(args: Settings, starts: dict[str, SavedModel], corpus: Corpus, job: Job) -> Settings:
    """Defaults that suit the saved model: its own run's settings if it has them, and a rate that doesn't undo it."""
    saved, given = next(iter(starts.values())), {name: getattr(args, name) for name in args.given}
    then = saved.info.get("settings", {})
    then = {name: then[name] for name in m.recipe_of(args) if name in then and "mask_prob" in then}  # of pre-training
    kept = {"recipe": then.get("recipe", "paper")}
    kept["model_name"] = then.get("model_name") or m.nearest_preset(saved.config)
    same_kind = then and all(given.get(x, then.get(x)) == then.get(x) for x in ("model_name", "recipe", "optimizer"))
    if same_kind:
        anew = {"lr", "warmup_steps", "num_train_steps", "objective", "config_overrides"}
        anew |= {"data_weights", "whole_word_mask"}  # these belong to the data
        anew |= {"global_batch_size"} if args.batch_size and args.num_accumulated else set()
        kept |= m.with_tuples({name: x for name, x in then.items() if name not in anew})
    if args.init and "discriminator" not in starts:
        kept["objective"] = "mlm"
    kept["architecture"] = "modernbert" if saved.config.modern else "electra"
    if given.get("architecture", kept["architecture"]) != kept["architecture"]:
        raise UserError(f"{saved.source} has another architecture than --architecture or --variant means; drop one")
    if not then and saved.config.architecture != "electra":  # someone else's masked LM goes on as its makers trained it
        kept |= _AS_PUBLISHED.get(saved.config.architecture, {})
        rows = job.global_batch(PRESETS[given.get("model_name", kept["model_name"])].global_batch_size)
        kept["num_train_steps"] = max(10, math.ceil(3 * corpus.train.rows / rows))
    kept["seed"] = (then.get("seed", -1) + 1) % 2**32  # or it would read the same rows under the same masks again
    values = with_preset(kept | given)
    if "lr" not in given:  # where its own schedule stood, but at least a tenth of the peak
        schedule = [then[name] for name in ("warmup_steps", "num_train_steps", "lr_schedule") if name in then]
        left = m.learning_rate(saved.info["steps"], 1, *schedule) if same_kind else 0
        values["lr"] = float(f"{(then if same_kind else values)['lr'] * max(0.1, left):.3g}")
    args = type(args)(**values, given=args.given)
    changes = [f"{name} {x} (was {then[name]})" for name, x in m.recipe_of(args).items() if x != then.get(name, x)]
    say(f"going on from {saved.source} as {args.model_name}, with {', '.join(changes) or f'lr {args.lr}'}")
    return args


def _with_new_tokens(saved: SavedModel, corpus: Corpus, part: str) -> SavedModel:
    """A token that the shards' tokenizer adds starts from the mean of the pieces that spelt it before."""
    known = saved.tokenizer.get_vocab()
    same_rows = m.separator(saved.tokenizer) == m.separator(corpus.tokenizer)
    if not (known.items() <= corpus.tokenizer.get_vocab().items() and same_rows):
        raise UserError(
            f"{saved.source} has another vocabulary or layout than the shards; make them with its tokenizer.json, to "
            "which you may add tokens, through prepare_data.py --tokenizer"
        )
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


def _fill_from(starts: dict[str, SavedModel], model: Electra, corpus: Corpus) -> None:
    """Say what stays new. Without training to follow, nothing may: the scores would be of no trained model."""
    new, sizes = [], {part: config.flops(1) for part, config in model.configs.items()}
    starts = {part: x for part, x in starts.items() if x.config.flops(1) == sizes.get(part)}  # a variant may differ
    for part in reversed(model.configs):  # the discriminator comes last, so its embeddings win
        if part not in starts:
            new.append(f"{part}: new weights, apart from the shared embeddings")
            continue
        saved, network = _with_new_tokens(starts[part], corpus, part), model.get_submodule(part)
        name = "encoder.embeddings.position.weight"
        if name in saved.weights and len(known := saved.weights[name]) < len(table := network.state_dict()[name]):
            new.append(f"{part}: positions {len(known)} to {len(table) - 1} are new")
            saved = replace(saved, weights=saved.weights | {name: _with_more_positions(known, table)})
        if names := saved.load_into(network):
            new.append(f"{part}: new weights: {', '.join(names)}")
        cut = f"the head and the layers {saved.info['layers']} of " if "layers" in saved.info else ""
        say(f"{part}: from {cut}{saved.source}")
    if len(starts) == 2:
        own = starts["generator"].weights["encoder.embeddings.word.weight"]
        if not torch.equal(own, model.generator.encoder.embeddings.word.weight[: len(own)]):
            new.append("generator: its embeddings are replaced by the discriminator's, which differ")
    if new and not model.args.do_train:
        raise UserError(f"--do_eval would score weights that were never trained ({new[0]}); give a whole run to --init")
    say("\n".join(new) or "new weights: none")


# ---- The fast recipe -------------------------------------------------------------------------------------------------
#
# Other defaults and a head start. The networks and losses stay plain; docs/learning.md shows what each part gives.

_WORD_RATE = 6.0  # times that of Adam's other weights, since word vectors start ten times larger


def _fast_defaults(preset: m.Preset, given: dict[str, Any]) -> dict[str, Any]:
    config = replace(preset.config, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    config = _new_shape(config, given.get("architecture"), given.get("config_overrides"))
    optimizer = given.get("optimizer", "muon")
    defaults = {"recipe": "fast", "optimizer": optimizer, "adam_betas": (0.9, 0.98), "wd": 0.1, "disc_weight": 20.0}
    defaults["hidden_dropout_prob"] = config.hidden_dropout_prob
    defaults["attention_dropout_prob"] = config.attention_probs_dropout_prob
    defaults |= {"mask_prob": max(0.2, preset.mask_prob), "warmup_steps": preset.warmup_steps // 5}
    defaults["num_train_steps"] = 8000 if preset is PRESETS["tiny"] else preset.num_train_steps // 10
    if optimizer == "muon":  # an update's effect on the output grows as the root of width and of depth
        defaults["lr"] = round(6e-3 * math.sqrt(256 / (preset.config.hidden_size * preset.config.num_hidden_layers)), 4)
    return defaults


def _position_units(model: Electra) -> int:
    """How many of the first units hold the position. The next holds the segment, and the rest the word."""
    rooms = [32, model.config.embedding_size // 4]
    rooms += [config.hidden_size // max(2, config.num_attention_heads) for config in model.configs.values()]
    if (units := min(rooms) // 2 * 2) < 4:
        raise UserError("--recipe fast needs embeddings of 16 units, networks of 8 and heads of 4; choose wider ones")
    return units


def _tables(model: Electra, name: str) -> list[Tensor]:
    """Every table of words, positions or segments, whether the networks share them or not."""
    embeddings = [module for module in model.modules() if isinstance(module, m.Embeddings) and hasattr(module, name)]
    return list(dict.fromkeys(table for module in embeddings for table in getattr(module, name).parameters()))


def _has_layout(model: Electra, starts: dict[str, SavedModel]) -> bool:
    """Whether the weights come from a run that held it."""
    if model.config.modern:
        return all(saved.info.get("large_words") for saved in starts.values())
    return not any(table[:, : _position_units(model) + 1].any() for table in _tables(model, "word"))


def _hold_layout(model: Electra) -> None:
    """Positions and segments never change, and words stay out of their units."""
    kept = 0 if model.config.modern else _position_units(model) + 1
    for table in _tables(model, "position") + _tables(model, "segment"):
        table.requires_grad_(False)
    for table in _tables(model, "word"):
        table.register_hook(lambda gradient: F.pad(gradient[:, kept:], (kept, 0)))
        model.rates[table] = _WORD_RATE


def _sinusoids(frequencies: Tensor, like: Tensor) -> Tensor:
    angles = torch.arange(len(like))[:, None] * frequencies
    waves = 0.36 * torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    return F.pad(waves, (0, like.shape[1] - waves.shape[1]))


def _with_more_positions(known: Tensor, table: Tensor) -> Tensor:
    """The recipe's sinusoids go on. After any other positions come the table's initial values."""
    if not known[:, -1].any():
        cosines, sines = known[1, : int(known.any(0).sum())].view(-1, 2).T
        table = _sinusoids(sines.atan2(cosines), table)
    return torch.cat([known, table[len(known) :]])


@torch.no_grad()
def _give_head_start(model: Electra, corpus: Corpus) -> None:
    """Initial values that do what a new network would spend thousands of steps finding."""
    generator = model.generator
    for table in _tables(model, "word"):
        table.mul_(10)
    generator.lm_norm.weight.fill_(3.4 / math.sqrt(model.config.embedding_size))  # or such words would drown the bias
    counts = corpus.token_counts(len(generator.lm_bias)) + 1
    generator.lm_bias.copy_((counts / counts.sum()).log())
    if model.config.modern:
        for table in filter(torch.any, _tables(model, "word")):
            table[:, 0] = 0.6
        for network in filter(None, (generator, model.discriminator)):
            _turn_to_neighbours(network.encoder)
        return say("ModernBERT has no table of positions or segments, so the fast recipe leaves out layout and copies")
    units = _position_units(model)
    frequencies = 0.9 * math.pi * max(200, corpus.length / 2) ** -torch.linspace(0, 1, units // 2)
    for table in filter(torch.any, _tables(model, "position")):  # one that starts at 0 is a correction to another
        table.copy_(_sinusoids(frequencies, table))
    for table in filter(torch.any, _tables(model, "segment")):
        table.zero_()[:2, units] = torch.tensor([-0.3, 0.3])
    for table in _tables(model, "word"):
        table[:, : units + 1] = 0
    _aim_at_neighbours(generator.encoder, frequencies)
    if model.discriminator is not None:
        _aim_at_neighbours(model.discriminator.encoder, frequencies)
        _aim_at_copies(model.discriminator.encoder, frequencies)


def _heads(encoder: Any, layer: int) -> Tensor:
    """A view of the layer's weights: [query, key or value; head; its units; hidden]."""
    return encoder.layers[layer].qkv.weight.view(3, encoder.config.num_attention_heads, -1, encoder.config.hidden_size)


def _aim_at_neighbours(encoder: m.Encoder, frequencies: Tensor) -> None:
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


def _turn_to_neighbours(encoder: Any) -> None:
    """Under rotary positions, query and key read a unit that all words share, and the query is a step ahead."""
    if isinstance(encoder.project, nn.Linear):
        encoder.project.weight.copy_(torch.eye(*encoder.project.weight.shape))
    for depth, layer in enumerate(encoder.layers):
        queries, keys, _ = _heads(encoder, depth)[:, :2].unflatten(2, (2, -1))  # [head, half, its units, hidden]
        rates = layer.theta ** -(torch.arange(keys.shape[2]) / keys.shape[2])
        gain = 1.8 * (rates > 0.05) * (32 / len(rates)) ** 0.25  # the slow units stay free for the words
        for head in range(len(queries)):
            turn = rates * (-1) ** (depth + len(queries) - head)
            queries[head, :, :, 0] = gain * torch.stack([turn.cos(), turn.sin()])
            keys[head, 0, :, 0] = gain


def _aim_at_copies(encoder: Any, frequencies: Tensor) -> None:
    """One head marks the words that the other segment has too. One of the next layer looks widely round each token."""
    units, config, head = 2 * len(frequencies), encoder.config, _heads(encoder, 0)[:, 0]
    size, words = head.shape[1], min(config.embedding_size, config.hidden_size) - units - 1
    gain = (13.5 * size**0.5 / min(size, words)) ** 0.5
    head[:2] = 0  # query and key both read the word, so a token attends to its own copies
    head[:2, :, units + 1 :] = gain * torch.eye(size, config.hidden_size - units - 1)
    # The head averages their segments, and that is subtracted from the token's own. Copies on its own side leave 0.
    head[2, 0, units] = 1
    encoder.layers[0].attention_out.weight[units, 0] = -1
    if len(encoder.layers) > 1:
        _heads(encoder, 1)[:2, 0, :units] *= (frequencies < 0.2).repeat_interleave(2)[:, None]


# ---- Evaluation ------------------------------------------------------------------------------------------------------

_EVAL_TOKENS = 2**20  # an evaluation reads a fixed sample of at most this many held-out positions
_AUC_BINS = 4096


def _add(sums: dict[str, Tensor], metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: sums.get(name, 0) + pair.double() for name, pair in metrics.items()}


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
    text = f"sample ({legend}): {' '.join(words[:48])}"
    say(textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False))


def _histogram(calls: Tensor, replaced: Tensor, real: Tensor) -> Tensor:
    """Counts [2, bins] of the logits of kept and of replaced tokens. Unlike an AUC, they add up over ranks."""
    bins = ((calls / 4).sigmoid() * _AUC_BINS).long().clamp(0, _AUC_BINS - 1)  # the 4 keeps confident calls apart
    counts = torch.zeros(2 * _AUC_BINS, dtype=torch.float64, device=calls.device)
    return counts.index_add_(0, (bins + _AUC_BINS * replaced).flatten(), real.flatten().double()).view(2, -1)


def evaluate(model: Electra, corpus: Corpus, job: Job, micro: int) -> dict[str, float] | None:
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


def _spot_check(model: Electra, corpus: Corpus, job: Job, micro: int) -> dict[str, float]:
    """A few held-out rows, or else training rows, tell which checkpoint is healthy."""
    rows = min(micro, math.ceil(2**12 / corpus.length / job.world))
    metrics = _evaluate_on(corpus.valid if corpus.valid.rows else corpus.train, model, corpus, job, rows, 2**12) or {}
    return {"loss": metrics["gen_loss"], "auc": metrics.get("disc_auc", 0.5)}


@torch.no_grad()
def _evaluate_on(
    shards: Shards, model: Electra, corpus: Corpus, job: Job, micro: int, tokens: int = _EVAL_TOKENS
) -> dict[str, float] | None:
    rows, batches = range(min(shards.rows, max(1, tokens // corpus.length))), []
    for first in range(0, max(1, len(rows)), micro * job.world):
        mine = rows[first + job.rank * micro :][:micro]
        batches.append(model.mask(corpus.special, *read_rows(corpus, shards, mine, micro, job, seed=0)))
    totals = job.add_up(torch.stack([model.totals(batch) for batch in batches]).sum(0)) / (len(batches) * job.world)
    sums: dict[str, Tensor] = {}
    histogram = torch.zeros(2, _AUC_BINS, dtype=torch.float64, device=job.device)
    for batch in batches:
        if tokens == _EVAL_TOKENS and job.should_stop():
            return None
        with job.autocast(), m.evaluating(model):
            loss, calls, corrupted = model(batch, totals)
        sums = _add(sums, {"loss": mean_over(loss)} | model.metrics)
        histogram += _histogram(calls, corrupted != batch.ids, batch.real)
        if batch is batches[0] and shards is corpus.valid and tokens == _EVAL_TOKENS:
            _show_sample(batch.ids[0], corrupted[0], calls[0], corpus)
    metrics = job.means(_with_constant_guess({name: job.add_up(pair) for name, pair in sums.items()}))
    if "replaced_rate" in metrics:
        kept, replaced = job.add_up(histogram)
        metrics["disc_auc"] = float((replaced * (kept.cumsum(0) - kept / 2)).sum() / (kept.sum() * replaced.sum()))
    return metrics


def _warn_if_stuck(metrics: dict[str, float], step: int, args: Settings) -> None:
    """Look at the first log line whose mean leaves out the warm-up, and again whenever the steps have doubled."""
    start = 2 * max(args.warmup_steps, args.log_interval, 150 if args.recipe == "fast" else 25)
    due = (max(0, step - args.log_interval) // start).bit_length() < (step // start).bit_length()
    if due and "disc_constant_loss" in metrics and metrics["disc_loss"] > 0.99 * metrics["disc_constant_loss"]:
        say(
            f"warning: at step {step} the discriminator is within 1% of a constant guess. That is normal for the "
            "first few thousand steps of the paper's recipe; if it lasts, start again with --recipe fast, or with a "
            "lower --lr or --generator_units_scale"
        )


# ---- Faster forms of the step ----------------------------------------------------------------------------------------

_Update = Callable[..., dict[str, Tensor]]  # from step_inputs to metrics


def _choose_kernels(model: Electra, corpus: Corpus, job: Job) -> None:
    """Each kernel is compared with its plain form, and steps aside alone if it differs."""
    args, device, vocab = job.args, job.device, model.config.vocab_size

    def compare_masking() -> None:
        ids, noise = read_rows(corpus, corpus.train, range(8), 8, job, seed=0)[:2]
        inputs = (ids, noise[:, :2], corpus.special, args.mask_prob, args.replace_prob)
        if not all(map(torch.equal, m.fused_mask_tokens(*inputs), model.mask_tokens(*inputs))):
            raise ArithmeticError("it chooses other tokens")

    def compare_heads() -> None:
        logits = 3 * args.temperature * torch.randn(2, 16, vocab, device=device)
        logits = F.pad(logits, (0, -vocab % m.VOCAB_BLOCK), value=-math.inf).to(job.dtype).requires_grad_()
        targets = torch.stack([logits[0].argmax(-1), torch.randint(vocab, (16,), device=device)])
        inputs = (logits, targets, torch.rand(2, 16, device=device), args.temperature, args.disallow_correct)
        fused, plain = m.fused_loss_and_sample(*inputs), model.loss_and_sample(*inputs)
        m.require_same(fused[0], plain[0], [logits], job.dtype)
        if (torch.stack(fused[1:]) != torch.stack(plain[1:])).sum() > 3:  # rounding may tip a sample or two
            raise ArithmeticError("it picks other tokens")

    job.choose_kernels(model, corpus.length)
    if job.may_fuse("masking", compare_masking):
        model.mask_tokens = m.fused_mask_tokens
    if job.may_fuse("head", compare_heads):
        model.loss_and_sample = m.fused_loss_and_sample


def _effects(update: _Update, inputs: list[Tensor], optimizer: m.Optimizer, job: Job) -> dict[str, Tensor]:
    """What one step returns, and by how much it changes each tensor. It is then undone."""
    state = optimizer.tensors()
    before = {name: [x.to("cpu", copy=True) for x in tensors] for name, tensors in state.items()}
    job.seed_dropout(0)
    optimizer.loss_scale.fill_(1)  # a step that overflowed would be skipped, and show nothing
    found = {name: x.to("cpu", copy=True) for name, x in update(*inputs).items() if name in ("loss", "grad_norm")}
    for name, tensors in state.items():
        pairs = list(zip(tensors, before[name], strict=True))
        found[f"change in the {name}"] = torch.stack([(x.cpu() - old).double().norm() for x, old in pairs])
        for x, old in pairs:
            x.copy_(old)
    return found


def _require_like(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    for name in expected:
        if m.difference(actual[name].nan_to_num(0, 0, 0), expected[name].nan_to_num(0, 0, 0)) > tolerance:
            raise ArithmeticError(f"its {name} differs")


def _tuned(update: _Update, model: Electra, optimizer: m.Optimizer, examples: list[list[Tensor]], job: Job) -> _Update:
    """The same step, compiled and replayed as one CUDA graph, where each of those does what the step did before."""
    inputs, other_inputs = examples
    if job.cuda if job.args.compile is None else job.args.compile:  # on a CPU, compiling saves memory but little time
        eager = _effects(update, inputs, optimizer, job)
        job.compile(model)
        compiled = _effects(update, inputs, optimizer, job)
        other_masks = job.cuda and (model.config.hidden_dropout_prob or model.config.attention_probs_dropout_prob)
        if not job.agrees("the compiled step", lambda: _require_like(compiled, eager, 0.3 if other_masks else 0.05)):
            torch.compiler.set_stance("force_eager")
    if job.args.no_cuda_graph or not job.has_graphs:
        return update

    for _ in range(12 if job.world > 1 else 3):  # until all is allocated, and DDP has ended its timings
        launched = _effects(update, other_inputs, optimizer, job)
    graph, outputs, pulse = torch.cuda.CUDAGraph(), {}, torch.zeros(1, device=job.device)

    def capture(*inputs: Tensor) -> dict[str, Tensor]:
        # "thread_local", since NCCL's watchdog goes on asking about earlier work.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            outputs.update(update(*inputs))
        return {}

    def replay(*new_inputs: Tensor) -> dict[str, Tensor]:
        for place, x in zip(inputs, new_inputs, strict=True):
            place.copy_(x)
        graph.replay()
        job.add_up(pulse)  # NCCL's watchdog sees nothing in a graph. It times this out if the replay hangs
        return dict(outputs)

    if reason := job.first_failure(lambda: _effects(capture, inputs, optimizer, job)):  # which keeps its memory
        raise UserError(f"the step can't be captured as a CUDA graph ({reason}); pass --no_cuda_graph")
    replayed = _effects(replay, other_inputs, optimizer, job)
    if not job.agrees("the CUDA graph", lambda: _require_like(replayed, launched, 0.02)):  # atomic additions vary
        return update
    say("one CUDA graph a step")
    return replay


# ---- Training --------------------------------------------------------------------------------------------------------


def train(model: Electra, corpus: Corpus, job: Job, run: Run, contents: dict[str, Any]) -> None:
    args, size, last = job.args, run.settings["global_batch_size"], job.args.num_train_steps
    micro = job.micro_batch(size, model.config, corpus.length)  # rows in one forward pass
    muon, float16 = args.optimizer == "muon", job.dtype == torch.float16
    is_trained = bool(m.start_names(args))  # uncorrected, Adam's first steps are so large that they would undo it
    optimizer = m.Optimizer(model, args, float16, model.rates, muon, is_trained, bfloat16=job.dtype == torch.bfloat16)
    if run.state:
        model.load_state_dict(run.state["model"])
        optimizer.load_state_dict(run.state)
    ddp: Any = DistributedDataParallel(model, gradient_as_bucket_view=True) if job.world > 1 else model

    def update(lr: Tensor, *rows: Tensor) -> dict[str, Tensor]:
        batch = model.mask(corpus.special, *rows)
        totals = job.add_up(model.totals(batch))  # the losses average over the global batch, however it is divided
        parts, sums = list(batch.split(micro)), dict[str, Tensor]()
        for part in parts:
            with ddp.no_sync() if job.world > 1 and part is not parts[-1] else nullcontext():
                with job.autocast():
                    loss = ddp(part, totals / job.world)[0]  # DDP averages the ranks' gradients
                (loss * optimizer.loss_scale).backward()
            sums = _add(sums, {"loss": mean_over(loss * len(parts))} | model.metrics)  # the parts add up to the loss
        return _with_constant_guess(sums) | {"grad_norm": optimizer.step(lr), "tokens": totals[1].double()}

    def save(step: int) -> None:
        if step > run.saved_step:
            state = {"model": model.state_dict()} | optimizer.state_dict()
            run.save(state, held_out=_spot_check(model, corpus, job, micro))

    with m.memory_advice("--batch_size", micro):
        take_step = _get_ready(update, ddp, optimizer, corpus, micro, job, run, contents)
        flops = model.flops_per_token(corpus.length, args.mask_prob)
        with job.catching_signals():
            for step in range(run.saved_step, last + 1):  # the last round only saves and evaluates
                stop = job.should_stop()
                if step == last:
                    corpus.verified()
                if run.is_due(step):
                    save(step)
                if not stop:
                    stop = _evaluate_if_due(model, corpus, step, micro, job, run)
                if stop:
                    save(step)
                    run.stop()
                if step < last:
                    job.seed_dropout(step)
                    lr = m.learning_rate(step, args.lr, args.warmup_steps, last, args.lr_schedule)
                    metrics = take_step(*step_inputs(corpus, step, lr, size, micro, job))
                    norm, tokens = metrics.pop("grad_norm"), metrics.pop("tokens")
                    if line := run.record(metrics, lr, norm, tokens, tokens * flops):
                        _warn_if_stuck(line, step + 1, args)


def _get_ready(
    update: _Update, ddp: Any, optimizer: m.Optimizer, corpus: Corpus, micro: int, job: Job, run: Run, contents: Any
) -> _Update:
    """Choose the kernels, start the log, and return the fastest form of `update`. No weight changes."""
    args, model, size = job.args, getattr(ddp, "module", ddp), run.settings["global_batch_size"]
    _choose_kernels(model, corpus, job)
    row = model.mask(corpus.special, *read_rows(corpus, corpus.train, range(1), 1, job, seed=0))

    def rehearse(network: nn.Module) -> Tensor:
        return network(row, model.totals(row))[0]

    job.settle(ddp, rehearse)
    say(f"{job.describe()}, {micro} rows a pass")
    examples = [step_inputs(corpus, step, args.lr / 2**step, size, micro, job) for step in (0, 1)]
    update = _tuned(update, model, optimizer, examples, job)
    judged = ["disc_loss", "disc_constant_loss", "disc_auc"] if model.discriminator else ["gen_accuracy", "lr"]
    chance = max(1, args.gen_weight) * math.log(model.config.vocab_size)
    chance += args.disc_weight * math.log(2) if model.discriminator else 0
    columns = ["loss", "gen_loss", *judged, "grad_norm"]
    run.begin(model, optimizer, args.num_train_steps, contents, columns, chance, rehearse)
    if m.start_names(args) and not run.saved_step:  # so that a run which damages its starting model shows as collapsed
        run.judge(_spot_check(model, corpus, job, micro))
    return update


def _evaluate_if_due(model: Electra, corpus: Corpus, step: int, micro: int, job: Job, run: Run) -> bool:
    """Log the held-out metrics, which a saved model also gets at step 0. Returns whether a stop came meanwhile."""
    args = job.args
    due = step == args.num_train_steps or (step % args.eval_interval == 0 and (step > 0 or m.start_names(args)))
    if not (due and args.do_eval and corpus.valid.rows):
        return False
    if metrics := evaluate(model, corpus, job, micro):
        run.log(step, "valid", metrics)
    return not metrics


# ---- The command -----------------------------------------------------------------------------------------------------


def check_plan(model: Electra, corpus: Corpus, rows: int, args: Settings) -> None:
    """Say what a new run will do, and refuse what nobody means. `rows` is its global batch."""
    steps, weights = args.num_train_steps, args.data_weights or corpus.train.sizes
    parameters, drawn = sum(p.numel() for p in model.parameters()), steps * rows
    epochs = drawn / corpus.train.rows
    say(f"{parameters:,} parameters; {steps:,} steps of {rows} x {corpus.length} tokens, {epochs:.3g} epochs")
    for (folder, manifest), held, weight in zip(corpus.manifests.items(), corpus.train.sizes, weights, strict=True):
        share, counts = weight / sum(weights), manifest.get("counts", {})
        if len(weights) > 1:
            say(f"{m.printable(folder)}: {held:,} rows, {share:.1%} of those drawn, {share * drawn / held:.3g} epochs")
        if share * drawn > 1000 * held and "num_train_steps" not in args.given:
            raise UserError(
                f"{steps:,} steps would go through {folder} {share * drawn / held:,.0f} times, and only learn it by "
                f"heart; give more text, or --num_train_steps ({math.ceil(40 * held / share / rows):,} are 40 epochs)"
            )
        allowed = args.allow_unknown or manifest.get("allow_unknown", False)
        m.require_coverage(counts, folder, allowed)


def print_evaluation(model: Electra, corpus: Corpus, job: Job, state: dict[str, Any], rows: int) -> None:
    """--do_eval alone only reads, so a run may go on. `state` is any checkpoint, and `rows` the default batch."""
    if not corpus.valid.rows:
        raise UserError("the shards have no held-out rows to evaluate; prepare_data.py takes --valid_input")
    if state:
        if m.parse_tokenizer(state["tokenizer"], job.args.output_dir).get_vocab() != corpus.tokenizer.get_vocab():
            raise UserError(f"{job.args.output_dir} has another vocabulary than the shards; give --data like its own")
        if corpus.length > (positions := model.config.max_position_embeddings):
            raise UserError(f"{job.args.output_dir} has {positions} positions; give --data with shorter rows")
        model.load_state_dict(state["model"])
    job.choose_dtype(state, cpu_bfloat16=True)
    _choose_kernels(model.to(job.device), corpus, job)
    micro = job.micro_batch(job.global_batch(rows), model.config, corpus.length)
    with m.memory_advice("--batch_size", micro):
        metrics = evaluate(model, corpus, job, micro)
    record = {name: x if math.isfinite(x) else None for name, x in (metrics or {}).items()}
    line = {"step": state.get("step", 0), "split": "valid", **record}
    say(json.dumps(line) if record else "stopped by --max_minutes")


def pretrain(args: Settings, kind: _Kind = Electra) -> None:
    """Start, resume or evaluate the run that the settings describe."""
    state = m.newest_state(args.output_dir)  # a resumed run needs only that
    names = m.start_names(args)
    if not (args.do_train or state or names):
        raise UserError(f"{args.output_dir} holds no checkpoint to evaluate; train first, or name a model with --init")
    if names and not args.do_train and state.get("start", {}).get("names", names) != names:
        raise UserError(f"{args.output_dir} holds a run from another model; to score this one, give another folder")
    starts = {} if state else load_starts(args)
    args = m.as_begun(args, state, "pretrain_electra")
    corpus, job = Corpus(args), Job(args)
    args = job.args = _going_on(args, starts, corpus, job) if starts else args
    rows = PRESETS[args.model_name].global_batch_size
    if state:
        configs = m.configs_in(state, args.output_dir)
        model = kind({part: m.with_dropout(config, args) for part, config in configs.items()}, args)
    else:  # before its folder is made, so that a mistake leaves nothing
        model = build_model(args, corpus, starts, kind)
    if not args.do_train:
        return print_evaluation(model, corpus, job, state, rows)
    if not state:
        sized = {"num_train_steps", "global_batch_size", "num_accumulated"} & {*args.given} or names
        if args.model_name in ("base", "large") and corpus.length < 512 and not sized:
            raise UserError(
                f"{args.model_name} is meant for rows of 512 tokens, and sees too few on rows of {corpus.length}; "
                "make the shards with --max_seq_length 512, or give --global_batch_size or --num_train_steps"
            )
        check_plan(model, corpus, job.global_batch(rows), args)
    if args.do_eval and not corpus.valid.rows:
        say("note: the shards have no held-out rows, so there is no evaluation; prepare_data.py takes --valid_input")

    start = m.start_of(args, state, lambda: list((starts or load_starts(args)).values()))
    with _dry_run(model, corpus, job) if args.dry_run else nullcontext():
        run = Run.open(job, "pretrain_electra", corpus.train.fingerprint, rows, cpu_bfloat16=True, start=start)
        if run.finished:
            further = "a larger --num_train_steps" if args.lr_schedule == "wsd" else f"--init {run.folder}"
            return say(f"{run.folder} is finished, at step {run.saved_step}. To train further: {further}")
        if state:
            run.require_same_weights(model)
            had_frozen_weights = len(state["optimizer"]) < len(list(model.parameters()))
            if args.recipe == "fast" and (had_frozen_weights or state["info"].get("large_words")):
                _hold_layout(model)
        train(model.to(job.device), corpus, job, run, _contents(model, corpus, starts, state))
        run.finish()
        say(f"finished: {run.folder}")


def _contents(model: Electra, corpus: Corpus, starts: dict[str, SavedModel], state: dict[str, Any]) -> dict[str, Any]:
    """What the checkpoints say of the model."""
    lengths = [corpus.length, *(saved.info.get("trained_length", 512) for saved in starts.values())]
    info = {"trained_length": max(lengths), "hub_model": m.hub_origin(starts.values()), "continued": bool(starts)}
    configs, info["large_words"] = model.configs, bool(model.rates)
    untouched = next((starts[part].untouched() for part in list(configs)[:1] if part in starts), state.get("untouched"))
    if model.args.recipe == "fast" and not model.config.modern:  # whoever fine-tunes it should get the usual dropout
        usual: dict[str, Any] = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
        configs = {part: replace(config, **usual) for part, config in configs.items()}
    return m.checkpoint_contents(configs, corpus.tokenizer, state.get("info", info), untouched)


@contextmanager
def _dry_run(model: Electra, corpus: Corpus, job: Job) -> Iterator[None]:
    """Send the run to a scratch folder beside its own, stop it soon, and report from its log and its checkpoint."""
    args, checkpoints = job.args, m.list_checkpoints(job.args.output_dir)
    if not checkpoints:
        m.require_free(args.output_dir)
    parent = next(folder for folder in (args.output_dir, *args.output_dir.resolve().parents) if folder.exists())
    with m.users_files(), tempfile.TemporaryDirectory(prefix=".dry-run-", dir=parent) as scratch:
        folder = Path(job.gather(scratch)[0])
        for file in checkpoints:
            Path(scratch, file.name).symlink_to(file.resolve())
        interval = 10 if job.cuda else 1
        job.args = replace(args, output_dir=folder, log_interval=interval, do_eval=False, tensorboard=False)
        votes, should_stop = iter(range(6 * interval)), job.should_stop
        job.should_stop = lambda: should_stop() or next(votes, None) is None  # type: ignore[method-assign]
        with suppress(m.Stopped):
            yield
        lines, state = m.read_log(folder)[-4:], m.newest_state(folder)
        size = m.list_checkpoints(folder)[-1].stat().st_size
        m.wait_for_ranks()
    steps, rows = args.num_train_steps, state["settings"]["global_batch_size"]
    tokens = state["tokens"] / state["step"]  # in a step, without padding
    seconds = tokens / float(np.median([line["tokens_per_s"] for line in lines] or [math.nan]))
    evaluations = math.ceil(steps / args.eval_interval) if args.do_eval else 0
    evaluated = evaluations * min(corpus.valid.rows, _EVAL_TOKENS / corpus.length)
    hours = seconds * (steps + evaluated / rows / 3) / 3600  # a forward pass is a third of a step
    peak = torch.cuda.max_memory_reserved() if job.cuda else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    kept = min(args.max_saved_ckpt + 1, math.ceil(steps / args.save_interval))  # one is written before another goes
    kept += steps // (args.keep_interval or steps + 1) + (args.lr_schedule == "wsd")
    free = shutil.disk_usage(parent).free
    flops = steps * tokens * model.flops_per_token(corpus.length, args.mask_prob)
    say(f"the run: {steps * tokens:,.0f} tokens, {steps * rows / corpus.train.rows:.3g} epochs, {flops:.2e} FLOPs")
    say(f"time: {seconds:.3g} seconds a step, {hours:.3g} hours in all\npeak memory: {peak / 1e9:.2f} GB a process")
    say(f"disk: {kept * size / 1e9:.3g} GB for {kept} checkpoints; {free / 1e9:,.0f} GB are free")


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    pretrain(read_settings(argv))


if __name__ == "__main__":
    main()
