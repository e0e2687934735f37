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
from contextlib import nullcontext, suppress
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

# ---- Settings --------------------------------------------------------------------------------------------------------

_SCALE = m.number(float, "(0, 100]")
_NO_OVERRIDE = ("vocab_size", "architecture")


@dataclass(frozen=True, kw_only=True)
class PretrainingSettings(m.TrainingSettings):
    """The flags of any network that `train` teaches masked rows. `as_begun` says which a resumed run must repeat."""

    data: tuple[str, ...] = flag(MISSING, "folders from prepare_data.py", free=True, metavar="SHARDS", group="the data")
    data_weights: tuple[float, ...] | None = flag(
        None, "each folder's share (default: by size)", m.NON_NEGATIVE, of_data=True
    )
    max_seq_length: int | None = flag(None, "only checked against the shards", m.COUNT, free=True, also="--max_seq_len")

    model_name: str = flag("small", "the preset of shape and schedule", list(PRESETS), group="the networks")
    config_overrides: str | None = flag(None, "changes to the shape, as hidden_size=512,num_hidden_layers=4")
    init: str | None = flag(None, "go on from this run, checkpoint, folder or hub name", start=True, metavar="MODEL")

    mask_prob: float = flag(
        None, "share of tokens chosen (default: the preset's)", m.number(float, "(0, 1)"), group="the loss"
    )
    replace_prob: float = flag(0.85, "share of the chosen tokens that become [MASK]", m.SHARE)
    whole_word_mask: bool = flag(False, "choose whole words; needs shards made with --whole_words")

    optimizer: Literal["adamw", "muon"] = flag("adamw", "muon has a higher default --lr", group="the optimiser")
    warmup_steps: int = flag(None, "steps of rising rate (default: the preset's, up to a tenth of the run)", m.WHOLE)
    lr_schedule: Literal["linear", "wsd"] = flag("linear", "wsd decays only in the last fifth, so that a run can grow")
    wd: float = 0.01

    eval_interval: int = flag(1000, "steps between held-out evaluations", m.COUNT, sticky=True, group="the run")
    no_cuda_graph: bool = flag(False, "launch each step from Python, not as a replay", free=True, group="devices")

    @property
    def can_grow(self) -> bool:
        return self.lr_schedule == "wsd"

    def advice_to_go_further(self) -> str:
        return f"give a new run --init {self.output_dir}; one with --lr_schedule wsd can grow"


@dataclass(frozen=True, kw_only=True)
class Settings(PretrainingSettings):
    """This script's flags: those above, and ELECTRA's own."""

    architecture: Literal["electra", "modernbert"] = flag(
        "electra", "of new networks; a saved one keeps its own", group="the networks"
    )
    recipe: Literal["paper", "fast"] = flag("paper", "fast learns far more from few tokens; it is tiny's default")
    word_rate: float = flag(6.0, "fast's factor on the word vectors' rate; 18 above tiny", m.POSITIVE)
    generator_units_scale: float = flag(None, "its width over the discriminator's (default: the preset's)", _SCALE)
    generator_layers_scale: float = flag(1.0, "its depth over the other's; 0.5 if cut from a masked LM", _SCALE)
    init_discriminator: str | None = flag(None, "like --init, for the discriminator", start=True, metavar="MODEL")
    init_generator: str | None = flag(None, "like --init, for the generator", start=True, metavar="MODEL")

    objective: Literal["electra", "mlm"] = flag("electra", "mlm trains one full-size generator", group="the loss")
    gen_weight: float = flag(1.0, "weight of the generator's loss", m.NON_NEGATIVE)
    disc_weight: float = flag(50.0, "weight of the discriminator's loss", m.NON_NEGATIVE)
    temperature: float = flag(1.0, "of the generator's samples", m.POSITIVE)
    disallow_correct: bool = flag(False, "never sample the original token")
    match_weight: float = flag(0.0, "weight of the losses for finding shared words; 4 under fast", m.NON_NEGATIVE)
    restore_weight: float = flag(0.0, "weight of the loss for naming the originals; 1 under fast", m.NON_NEGATIVE)

    dry_run: bool = flag(
        False, "take a few steps, say what the run will cost, and leave no file", free=True, group="the run"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        separate = [name for name in (self.init_discriminator, self.init_generator) if name]
        if (self.init and separate) or (self.objective == "mlm" and len(separate) == 2):
            raise UserError("--init names every network, and --objective mlm trains one; give only one --init flag")
        if self.objective == "mlm" and self.restore_weight and "restore_weight" in self.given:
            raise UserError("a masked LM names the original tokens anyway; drop --restore_weight")

    @property
    def shares_embeddings(self) -> bool:
        """Whether both networks read the same tables, as they do unless a variant says otherwise."""
        return True


def read_settings(argv: list[str] | None = None) -> Settings:
    return Settings(**with_preset(m.read_flags(Settings, __doc__, argv)))


def with_preset(given: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were given, with the preset's values for the others."""
    name = given.get("model_name", "small").removeprefix("google_electra_")
    preset = PRESETS[name]
    defaults = {
        "generator_units_scale": preset.generator_units_scale,
        "warmup_steps": preset.warmup_steps,
        "num_train_steps": preset.num_train_steps,
        "mask_prob": preset.mask_prob,
        "lr": preset.muon_lr if given.get("optimizer") == "muon" else preset.lr,
    }
    usual_recipe = "fast" if name == "tiny" else "paper"
    if given.get("recipe", usual_recipe) == "fast":
        defaults |= _fast_defaults(preset, given)
    return with_schedule(defaults, given) | {"model_name": name}


def with_schedule(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the given flags over the defaults. A short run gets a short warm-up, of at least one step at rate 0."""
    steps = given.get("num_train_steps", defaults["num_train_steps"])
    derived = {
        "warmup_steps": max(1, min(defaults["warmup_steps"], steps // 10)),
        "do_train": "do_eval" not in given,
        "do_eval": "do_train" not in given,
    }
    return defaults | derived | given


def with_overrides(config: Config, text: str | None) -> Config:
    """Return the config with the changes of --config_overrides."""
    if not text:
        return config
    kinds = {name: kind for name, kind in get_type_hints(type(config)).items() if name not in _NO_OVERRIDE}
    changes = {}
    for item in re.split(r",(?![^([]*[)\]])", text):  # at the commas outside brackets
        name, _, value = map(str.strip, item.partition("="))
        try:
            changes[name] = _read_value(value, kinds[name])
        except (KeyError, ValueError, SyntaxError, TypeError):
            raise UserError(f"--config_overrides has {item!r}; write NAME=VALUE, with: {', '.join(kinds)}") from None
    return replace(config, **changes)


def _read_value(text: str, annotation: Any) -> Any:
    """Read the value of a Config field with this type."""
    kind = m.without_none(annotation)
    if kind is not annotation and text.lower() == "none":
        return None
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if get_origin(kind) is Literal:
        return {str(choice): choice for choice in get_args(kind)}[text]
    if kind in (int, float, str):
        return kind(text)
    return kind(ast.literal_eval(text))


# ---- Data ------------------------------------------------------------------------------------------------------------


def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Return where a permutation of range(size), a different one for each key, sends each index. Nothing is stored.

    A Feistel network permutes a square of at least `size` cells; what lands outside the range goes through again.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    result = indices.astype(np.uint64)
    todo = np.arange(len(indices))
    while len(todo):
        left, right = np.divmod(result[todo], side)
        key = keys[todo]
        for _ in range(6):
            key = key * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
            mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
            left, right = right, (left + (mixed >> np.uint64(32))) % side
        result[todo] = left * side + right
        todo = todo[result[todo] >= size]
    return result.astype(np.int64)


def _in_epochs(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return the rows at these places, where each epoch goes through `size` rows in an order of its own."""
    size = max(1, size)
    epochs, indices = np.divmod(places, size)
    keys = epochs.astype(np.uint64) + np.uint64(seed << 32)
    return permute(indices, size, keys)


class ShardFile:
    """A file that a manifest lists. Its size and two ends are checked at once, and all of it if it ever changes."""

    @m.users_files()
    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self.path = str(folder / entry["file"])
        self._entry = entry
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
        stamp = self._current_stamp()
        if stamp != self._stamp:
            self.verify()
            self._stamp = stamp
        return _mapper()(self.path, stamp)


@functools.cache
def _mapper() -> Callable[[str, object], mmap.mmap]:
    """Return a function that maps a file into memory, and keeps the latest maps, since mapping is slow.

    Each map holds its file open, so this raises the limit on open files and takes a quarter of it.
    """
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
    """Hash the files beside the run, each on one rank of a node. Return a function that waits for the verdict."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    mine = files[local_rank::local_world]

    def verify() -> None:
        for file in mine:
            with suppress(UserError, OSError):  # the file's next use raises it again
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
        self.files: list[ShardFile] = []
        self.word_files: list[ShardFile] = []
        self.sizes: list[int] = []  # the rows in each folder
        entries = []
        for folder, manifest in manifests.items():
            entries += manifest[split]
            self.sizes.append(sum(entry["rows"] for entry in manifest[split]))
            for entry in manifest[split]:
                self.files.append(ShardFile(folder, entry))
                if "words" in entry:
                    self.word_files.append(ShardFile(folder, entry["words"]))
        self.rows = sum(self.sizes)
        self.fingerprint = m.fingerprint(entry["sha256"].encode() for entry in entries)
        self.length = manifest["length"]
        self._dtype = np.dtype(manifest["dtype"])
        self._vocab = vocab
        self._ends = np.cumsum([entry["rows"] for entry in entries], dtype=np.int64)
        shares = [weight / sum(weights) for weight in weights] if weights else []
        self._weights = [round(share * 2**20) for share in shares]  # whole numbers, which every machine rounds alike

    def shuffled(self, places: range, seed: int) -> np.ndarray:
        """Return the rows at these places in the endless stream of shuffled epochs.

        With weights, each folder has a stream of its own. It takes evenly spaced places, and the later folders share
        those that are left.
        """
        left = np.arange(places.start, places.stop)
        if not self._weights:
            return _in_epochs(left, self.rows, seed)
        rows = np.empty_like(left)
        todo = np.arange(len(left))
        for i, weight in enumerate(self._weights):
            if not weight:
                continue
            total = sum(self._weights[i:])
            taken = left * weight // total  # by this folder, before each place
            mine = (left + 1) * weight // total > taken
            first_row = sum(self.sizes[:i])
            rows[todo[mine]] = first_row + _in_epochs(taken[mine], self.sizes[i], seed)
            left = (left - taken)[~mine]
            todo = todo[~mine]
        return rows

    @m.users_files()
    def read(self, rows: np.ndarray, words: bool = False) -> np.ndarray:
        """Return token ids [rows, length], or with `words` whether each token starts a word."""
        files = self.word_files if words else self.files
        width = math.ceil(self.length / 8) if words else self.length * self._dtype.itemsize  # in bytes
        shards = np.searchsorted(self._ends, rows, "right").tolist()
        offsets = (rows - self._ends[shards]) * width  # from the file's end, so its header needs no parsing
        # Slices of the bytes are a third faster than rows of a numpy map.
        places = zip(shards, offsets.tolist(), strict=True)
        data = b"".join(files[shard].mapped()[at : at + width or None] for shard, at in places)
        if words:
            packed = np.frombuffer(data, np.uint8).reshape(-1, width)
            return np.unpackbits(packed, axis=1, count=self.length).astype(bool)
        ids = np.frombuffer(data, self._dtype).reshape(-1, self.length).astype(np.int64)
        for row in np.flatnonzero((ids >= self._vocab).any(1)):  # damage that the hashing has not come to yet
            files[shards[row]].verify()
        return ids


class Corpus:
    """The folders that --data names, checked against their manifests and each other."""

    @m.users_files()
    def __init__(self, args: PretrainingSettings) -> None:
        self.manifests = _read_manifests(args)
        folder, manifest = next(iter(self.manifests.items()))
        self.tokenizer = m.parse_tokenizer((folder / "tokenizer.json").read_bytes(), folder)
        self.special = m.SpecialIds(**manifest["special_ids"])
        self.length = manifest["length"]

        vocab = m.vocab_size(self.tokenizer)
        self.train = Shards(self.manifests, "train", vocab, args.data_weights)
        self.valid = Shards(self.manifests, "valid", vocab)
        self.valid_parts = {}  # each folder's own held-out rows, if there are several
        if len(self.manifests) > 1:
            for folder, manifest in self.manifests.items():
                self.valid_parts[m.printable(folder)] = Shards({folder: manifest}, "valid", vocab)
        if args.whole_word_mask and len(self.train.word_files) < len(self.train.files):
            raise UserError("--whole_word_mask needs shards that say where words start: prepare_data.py --whole_words")
        files = self.train.files + self.train.word_files + self.valid.files + self.valid.word_files
        self.verified = verify_meanwhile(files)

    def token_counts(self, vocab: int) -> Tensor:
        """Count each token in up to 2²⁴ positions of the training rows. Special tokens count as unseen."""
        places = range(min(self.train.rows, 2**24 // self.length))
        ids = self.train.read(self.train.shuffled(places, seed=0))
        counts = np.bincount(ids.ravel(), minlength=vocab)
        counts[list(self.special)] = 0
        return torch.from_numpy(counts)


def _read_manifests(args: PretrainingSettings) -> dict[Path, dict[str, Any]]:
    """Return the manifest of each folder of --data, once it is clear that they go together."""
    folders: list[Path] = []
    for word in args.data:
        names = [word] if Path(word).exists() else word.split(",")
        folders += map(Path, names)
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UserError("--data names a folder twice; to draw more of its rows, give --data_weights")
    manifests = {folder: read_manifest(folder, args.max_seq_length or 128) for folder in folders}
    weights = args.data_weights
    if weights and (len(weights) != len(folders) or not 0 < sum(weights) < math.inf):
        raise UserError(f"--data_weights needs a weight for each of {len(folders)} folders, not all 0")

    first = folders[0]
    length = manifests[first]["length"]
    for folder, manifest in manifests.items():
        if manifest["length"] != length or manifest["tokenizer_sha256"] != manifests[first]["tokenizer_sha256"]:
            raise UserError(
                f"{folder} and {first} differ in tokenizer or row length; make the first again with: "
                f"prepare_data.py --tokenizer {shlex.quote(str(first))} --max_seq_length {length} ..."
            )
    if args.max_seq_length not in (None, length):
        raise UserError(
            f"the rows in {first} have length {length}; drop --max_seq_length, or run: "
            f"prepare_data.py --input TEXT --output NEW --max_seq_length {args.max_seq_length}"
        )
    return manifests


@m.users_files()
def read_manifest(folder: Path, length: int | None) -> dict[str, Any]:
    """Read the manifest of a folder of rows, or of a stream if `length` is None. The length goes only into advice."""
    form = f"--max_seq_length {length}" if length else "--stream"
    command = f"prepare_data.py --input TEXT --output SHARDS {form}"
    path = folder / "manifest.json"
    if not path.exists():
        problem = "is not a finished folder of shards" if folder.exists() else "does not exist"
        raise UserError(f"--data {folder} {problem}; make shards from raw text with: {command}")
    manifest = m.read_json(path)
    m.check_format(manifest, path)
    missing = {"length", "dtype", "special_ids", "tokenizer_sha256", "train", "valid"} - manifest.keys()
    if missing:
        raise UserError(f"{path} lacks {min(missing)}; rerun prepare_data.py with --overwrite")
    held = "a stream" if "end_of_line" in manifest else "rows"
    wanted = "rows" if length else "a stream"
    if held != wanted:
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
        fields = [field.split(rows) for field in self]
        return map(Batch._make, zip(*fields, strict=True))


def read_rows(corpus: Corpus, shards: Shards, places: range, size: int, job: Job, seed: int) -> list[Tensor]:
    """Return the host's part of a batch, filled up to `size` rows: ids, noise and, if asked for, where words start."""
    rows = shards.shuffled(places, seed)
    filler = ((0, size - len(rows)), (0, 0))
    ids = np.pad(shards.read(rows), filler, constant_values=corpus.special.pad)

    # Each place owns a stretch of one random stream, so its noise doesn't depend on which rank or pass it falls to.
    stream = np.random.PCG64(seed)
    stream.advance(places.start * 3 * corpus.length)
    bits = stream.random_raw((size, 3, corpus.length)) >> 40  # 24 of them, which float32 holds exactly
    noise = bits.astype(np.float32) / np.float32(2**24)  # [rows, (position, hiding, sample), length]

    arrays = [ids, noise]
    if job.args.whole_word_mask:
        arrays.append(np.pad(shards.read(rows, words=True), filler, constant_values=True))
    return [job.to_device(array) for array in arrays]


def step_inputs(corpus: Corpus, step: int, lr: float, global_batch: int, micro: int, job: Job) -> list[Tensor]:
    """Return the rate, and this rank's share of a step's rows, filled up to whole passes so that no shape changes."""
    share = math.ceil(global_batch / job.world)
    places = range(step * global_batch, (step + 1) * global_batch)
    mine = places[job.rank * share :][:share]
    size = micro * math.ceil(share / micro)
    rows = read_rows(corpus, corpus.train, mine, size, job, job.args.seed)
    rate = torch.full((), lr, dtype=torch.float64, device=job.device)  # in float32, too large a rate would raise
    return [rate.float(), *rows]


# ---- The model and its loss ------------------------------------------------------------------------------------------


class Pretraining(nn.Module):
    """What `train` and `evaluate` need of a model. A subclass adds its networks, and a `forward` like Electra's."""

    # How the names of any state begin that the model makes again by itself. All other state goes on under --init.
    rebuilt: tuple[str, ...] = ()
    memory_per_token = 1  # over that of an ordinary encoder
    two_segments = True  # unless a saved model knows only one

    def __init__(self, configs: dict[str, Config], args: Any) -> None:
        super().__init__()
        self.args = args
        self.configs = configs
        self.config = configs.get("discriminator") or configs["generator"]
        self.discriminator: Any = None
        self.metrics: dict[str, Tensor] = {}  # of the last pass; whatever is put here is logged
        self.rates: dict[Tensor, float] = {}  # factors on the learning rate of single weights
        self.mask_tokens = m.mask_tokens  # a job puts faster forms of these two here, if they give the same results
        self.loss_and_sample = m.loss_and_sample

    def mask(self, special: m.SpecialIds, ids: Tensor, noise: Tensor, starts: Tensor | None = None) -> Batch:
        """Make a batch of the rows that `read_rows` gives, on the device."""
        masked_ids, positions, used = self.mask_tokens(
            ids, noise[:, :2], special, self.args.mask_prob, self.args.replace_prob, starts
        )
        real = ids != special.pad
        is_sep = (ids == special.sep).long()
        after_first_sep = is_sep.cumsum(1) > is_sep
        segments = (after_first_sep & real).long() if self.two_segments else torch.zeros_like(ids)
        uniforms = noise[:, 2, : used.shape[1]].contiguous()
        return Batch(ids, segments, real, masked_ids, positions, used, uniforms)

    def totals(self, batch: Batch) -> Tensor:
        """Count what the losses average over: the used slots, and the real tokens."""
        return torch.stack([batch.used.sum(), batch.real.sum()]).float()

    def untrained_loss(self) -> float:
        """Return about the loss of a model that knows nothing."""
        return math.log(self.config.vocab_size)


class Electra(Pretraining):
    """Both networks on shared embeddings, or a masked LM alone. The fast recipe also has `_add_side_losses`."""

    def __init__(self, configs: dict[str, Config], args: Settings) -> None:
        super().__init__(configs, args)
        shared = None
        if "discriminator" in configs:
            self.discriminator = m.Discriminator(configs["discriminator"])
            shared = self.discriminator.encoder.embeddings
        self.generator: Any = m.Generator(configs["generator"], shared)

    def forward(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return this batch's part of the loss, given the whole step's `totals`.

        Also return the discriminator's logits and its input, each [rows, length].
        """
        totals = totals + 1e-6
        self.metrics = {}
        gen_loss, corrupted = self.generate(batch, totals)
        loss = self.args.gen_weight * gen_loss
        calls = torch.zeros_like(corrupted)
        if self.discriminator is not None:
            disc_loss, calls = self.discriminate(batch, corrupted, totals)
            loss = loss + self.args.disc_weight * disc_loss
        return loss, calls.detach(), corrupted

    def generate(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the generator's loss, and the rows with its samples in the masked places."""
        targets = batch.ids.gather(1, batch.positions)
        logits = self.generator(batch.masked_ids, batch.segments, batch.real, batch.positions)  # [rows, slots, vocab]
        losses, samples, correct = self.loss_and_sample(
            logits, targets, batch.uniforms, self.args.temperature, self.args.disallow_correct
        )
        self.metrics["gen_loss"] = mean_over(losses, batch.used)
        self.metrics["gen_accuracy"] = mean_over(correct, batch.used)
        corrupted = batch.ids.scatter(1, batch.positions, samples.where(batch.used, targets))
        return (losses * batch.used).sum() / totals[0], corrupted

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the discriminator's loss, and its `calls`: for each token, the logit that it was replaced."""
        calls = self.discriminator(corrupted, batch.segments, batch.real)  # [rows, length]
        return self.judge(calls, corrupted != batch.ids, batch.real) / totals[1], calls

    def judge(self, calls: Tensor, replaced: Tensor, counted: Tensor) -> Tensor:
        """Return the summed loss of the calls at the positions that count."""
        losses = F.binary_cross_entropy_with_logits(calls, replaced.float(), reduction="none")
        self.metrics["disc_loss"] = mean_over(losses, counted)
        self.metrics["replaced_rate"] = mean_over(replaced, counted)
        self.metrics["disc_precision"] = mean_over(replaced, (calls > 0) & counted)
        self.metrics["disc_recall"] = mean_over(calls > 0, replaced & counted)
        return (losses * counted).sum()

    def untrained_loss(self) -> float:
        loss = max(1, self.args.gen_weight) * super().untrained_loss()
        if self.discriminator is not None:
            loss += self.args.disc_weight * math.log(2)
        return loss


_Kind = Callable[[dict[str, Config], Any], Electra]  # Electra, or a subclass of it


# ---- Training --------------------------------------------------------------------------------------------------------

_Update = Callable[..., dict[str, Tensor]]  # from step_inputs to metrics


def train(model: Pretraining, corpus: Corpus, job: Job, run: Run, contents: dict[str, Any]) -> None:
    """Take the run's remaining steps. `contents` is what its checkpoints hold besides the state of training."""
    args = job.args
    last = args.num_train_steps
    size = run.settings["global_batch_size"]
    micro = job.micro_batch(size, model.config, model.memory_per_token * corpus.length)  # rows in one forward pass
    optimizer = _optimizer_for(model, job)
    if run.state:
        _restore(model, run.state)
        optimizer.load_state_dict(run.state)
    ddp: Any = DistributedDataParallel(model, gradient_as_bucket_view=True) if job.world > 1 else model

    def update(lr: Tensor, *rows: Tensor) -> dict[str, Tensor]:
        """Take one step on this rank's rows. Nothing here waits for the device, so a GPU can replay it as a graph."""
        batch = model.mask(corpus.special, *rows)
        totals = job.add_up(model.totals(batch))  # the losses average over the global batch, however it is divided
        parts = list(batch.split(micro))
        sums: dict[str, Tensor] = {}
        for part in parts:
            defers_exchange = job.world > 1 and part is not parts[-1]
            with ddp.no_sync() if defers_exchange else nullcontext():
                with job.autocast():
                    loss, _, _ = ddp(part, totals / job.world)  # DDP averages the ranks' gradients
                (loss * optimizer.loss_scale).backward()
            whole_loss = mean_over(loss * len(parts))  # the parts add up to the loss, and the log takes their mean
            sums = _add(sums, {"loss": whole_loss} | model.metrics)
        norm = optimizer.step(lr)
        return _with_constant_guess(sums) | {"grad_norm": norm, "tokens": totals[1].double()}

    def state_dicts() -> dict[str, Any]:
        return {"model": model.state_dict()} | optimizer.state_dict()

    def between_steps(step: int) -> None:
        """Save, stop or evaluate, as is due."""
        spot_check = functools.partial(_spot_check, model, corpus, job, micro)
        run.between_steps(state_dicts, spot_check)
        if _evaluation_is_due(step, corpus, args):
            metrics = evaluate(model, corpus, job, micro)
            if metrics is None:  # a signal has cut it short, so this call saves and stops
                return run.between_steps(state_dicts, spot_check)
            run.log(step, "valid", metrics)

    with m.memory_advice("--batch_size", micro):
        take_step = _fastest_form(update, ddp, optimizer, corpus, micro, job, size)  # `update` itself on a CPU
        flops = _begin(run, model, optimizer, corpus, micro, contents)
        with job.catching_signals():
            for step in range(run.saved_step, last):
                between_steps(step)
                job.seed_dropout(step)
                lr = m.learning_rate(step, args.lr, args.warmup_steps, last, args.lr_schedule)
                metrics = take_step(*step_inputs(corpus, step, lr, size, micro, job))
                norm = metrics.pop("grad_norm")
                tokens = metrics.pop("tokens")
                line = run.record(metrics, lr, norm, tokens, tokens * flops)
                if line:
                    _warn_if_stuck(line, step + 1, args)
            corpus.verified()
            between_steps(last)


def _optimizer_for(model: Pretraining, job: Job) -> m.Optimizer:
    return m.Optimizer(
        model,
        job.args,
        scale_loss=job.dtype == torch.float16,
        multipliers=model.rates,
        muon=job.args.optimizer == "muon",
        bias_correction=bool(m.start_names(job.args)),  # without it, Adam's first steps would undo a trained model
        bfloat16=job.dtype == torch.bfloat16,
    )


def _restore(model: Pretraining, state: dict[str, Any]) -> None:
    """Give the model a checkpoint's weights, and the segments that those were trained with."""
    model.load_state_dict(state["model"])
    model.two_segments = m.layout_of(m.tokenizer_in(state, state["file"])).has_segments


def flops_per_token(model: Pretraining, corpus: Corpus) -> float:
    """Count what the model's products cost in training, by running it on one row."""
    device = next(model.parameters()).device
    ids = torch.from_numpy(corpus.train.read(np.zeros(1, np.int64))).to(device)
    noise = torch.full((1, 3, corpus.length), 0.5, device=device)
    row = model.mask(corpus.special, ids, noise)
    flops = m.count_flops(model, lambda: model(row, model.totals(row)), corpus.length)
    return flops.of_row(corpus.length) / corpus.length


def _rehearsal(model: Pretraining, corpus: Corpus, job: Job) -> Callable[[nn.Module], Tensor]:
    """Return a function that runs the model, or its DDP wrapper, on one row as training does, and gives the loss."""
    row = model.mask(corpus.special, *read_rows(corpus, corpus.train, range(1), 1, job, seed=0))
    return lambda network: network(row, model.totals(row))[0]


def _begin(
    run: Run, model: Pretraining, optimizer: m.Optimizer, corpus: Corpus, micro: int, contents: dict[str, Any]
) -> float:
    """Start the run's log and its checkpoints, and return the FLOPs of a token."""
    job = run.job
    flops = flops_per_token(model, corpus)
    tokenizer = m.with_segments(corpus.tokenizer, two=model.two_segments and model.config.has_segments)
    info = contents["info"] | {"flops_per_token": flops}
    contents = contents | {"tokenizer": tokenizer.to_str(), "info": info}
    if model.discriminator is None:
        columns = ["loss", "gen_loss", "gen_accuracy", "lr", "grad_norm"]
    else:
        columns = ["loss", "gen_loss", "disc_loss", "disc_constant_loss", "disc_auc", "grad_norm"]
    rehearse = _rehearsal(model, corpus, job)
    run.begin(model, optimizer, job.args.num_train_steps, contents, columns, model.untrained_loss(), rehearse)
    if m.start_names(job.args) and not run.state:  # so that a run which damages its starting model shows as collapsed
        run.judge(_spot_check(model, corpus, job, micro))
    return flops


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


def _warn_if_stuck(metrics: dict[str, float], step: int, args: Settings) -> None:
    """Warn if the discriminator has learnt nothing: after the warm-up, and again whenever the steps have doubled."""
    if "disc_constant_loss" not in metrics:
        return
    patience = 150 if args.recipe == "fast" else 25
    first = 2 * max(args.warmup_steps, args.log_interval, patience)
    doublings_now = (step // first).bit_length()
    doublings_before = (max(0, step - args.log_interval) // first).bit_length()
    if doublings_now > doublings_before and metrics["disc_loss"] > 0.99 * metrics["disc_constant_loss"]:
        say(
            f"warning: at step {step} the discriminator is within 1% of a constant guess. That is normal for the "
            "first few thousand steps of the paper's recipe; if it lasts, start again with --recipe fast, or with a "
            "lower --lr or --generator_units_scale"
        )


# ---- Evaluation ------------------------------------------------------------------------------------------------------

_EVAL_TOKENS = 2**20  # an evaluation reads a fixed sample of at most this many held-out positions
_SPOT_TOKENS = 2**12  # and the quick check at each checkpoint this many
_AUC_BINS = 4096


def _evaluation_is_due(step: int, corpus: Corpus, args: PretrainingSettings) -> bool:
    if not (args.do_eval and corpus.valid.rows):
        return False
    if step == 0:  # a new network has nothing to show yet
        return bool(m.start_names(args))
    return step % args.eval_interval == 0 or step == args.num_train_steps


def evaluate(model: Pretraining, corpus: Corpus, job: Job, micro: int) -> dict[str, float] | None:
    """Return the held-out metrics, on the same rows and masks for every step and seed, or None if told to stop."""
    metrics = _evaluate_on(corpus.valid, model, corpus, job, micro)
    if metrics is None:
        return None
    for folder, shards in corpus.valid_parts.items():
        if not shards.rows:
            continue
        own = _evaluate_on(shards, model, corpus, job, micro)
        if own is None:
            return None
        losses = {name: own[name] for name in ("loss", "gen_loss", "disc_loss") if name in own}
        say(f"held out in {folder}: " + "  ".join(f"{name} {x:.4f}" for name, x in losses.items()))
        metrics |= {f"{name}/{folder}": x for name, x in losses.items()}
    return metrics


def _spot_check(model: Pretraining, corpus: Corpus, job: Job, micro: int) -> dict[str, float]:
    """Return the generator's loss and the AUC on a few held-out rows, which tell whether a checkpoint is healthy."""
    shards = corpus.valid if corpus.valid.rows else corpus.train
    rows = min(micro, math.ceil(_SPOT_TOKENS / corpus.length / job.world))
    metrics = _evaluate_on(shards, model, corpus, job, rows, quick=True) or {}
    return {"loss": metrics["gen_loss"], "auc": metrics.get("disc_auc", 0.5)}


@torch.no_grad()
def _evaluate_on(
    shards: Shards, model: Pretraining, corpus: Corpus, job: Job, micro: int, quick: bool = False
) -> dict[str, float] | None:
    """Score a fixed sample of these rows. A full evaluation returns None if a signal comes on the way."""
    tokens = _SPOT_TOKENS if quick else _EVAL_TOKENS
    places = range(min(shards.rows, max(1, tokens // corpus.length)))
    batches = []
    for first in range(0, max(1, len(places)), micro * job.world):
        mine = places[first + job.rank * micro :][:micro]
        rows = read_rows(corpus, shards, mine, micro, job, seed=0)
        batches.append(model.mask(corpus.special, *rows))
    totals = torch.stack([model.totals(batch) for batch in batches]).sum(0)
    totals = job.add_up(totals) / (len(batches) * job.world)  # of an average batch

    sums: dict[str, Tensor] = {}
    histogram = torch.zeros(2, _AUC_BINS, dtype=torch.float64, device=job.device)
    for batch in batches:
        if not quick and job.should_stop():
            return None
        with job.autocast(), m.evaluating(model):
            loss, calls, corrupted = model(batch, totals)
        sums = _add(sums, {"loss": mean_over(loss)} | model.metrics)
        histogram += _histogram(calls, corrupted != batch.ids, batch.real)
        if batch is batches[0] and shards is corpus.valid and not quick:
            _show_sample(batch.ids[0], corrupted[0], calls[0], corpus)

    sums = {name: job.add_up(pair) for name, pair in sums.items()}
    metrics = job.means(_with_constant_guess(sums))
    if "replaced_rate" in metrics:
        metrics["disc_auc"] = _auc(job.add_up(histogram))
    return metrics


def _histogram(calls: Tensor, replaced: Tensor, real: Tensor) -> Tensor:
    """Count the logits of kept and of replaced tokens into [2, bins]. Unlike an AUC, the counts add up over ranks."""
    shares = (calls / 4).sigmoid()  # the 4 keeps confident calls apart
    bins = (shares * _AUC_BINS).long().clamp(0, _AUC_BINS - 1)
    cells = bins + _AUC_BINS * replaced
    counts = torch.zeros(2 * _AUC_BINS, dtype=torch.float64, device=calls.device)
    return counts.index_add_(0, cells.flatten(), real.flatten().double()).view(2, -1)


def _auc(histogram: Tensor) -> float:
    """Return the chance that a replaced token has a higher logit than a kept one. A tie counts half."""
    kept, replaced = histogram
    kept_below = kept.cumsum(0) - kept / 2
    pairs = kept.sum() * replaced.sum()
    return float((replaced * kept_below).sum() / pairs)


def _show_sample(ids: Tensor, corrupted: Tensor, calls: Tensor, corpus: Corpus) -> None:
    """Print the start of one row, with its replaced tokens and the discriminator's calls."""
    words = []
    for original, shown, call in zip(ids.tolist(), corrupted.tolist(), calls.tolist(), strict=True):
        if original in corpus.special:
            continue
        word = corpus.tokenizer.id_to_token(original)
        if shown != original:
            word = f"[{word}>{corpus.tokenizer.id_to_token(shown)}]"
        words.append(f"{word}*" if call > 0 else word)
    legend = "[original>replacement], * if called replaced" if calls.any() else "[original>guess]"
    text = f"sample ({legend}): {' '.join(words[:48])}"
    say(textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False))


# ---- Faster forms of the step ----------------------------------------------------------------------------------------
#
# Each is used only after it has done what the plain step does. To see that, trial steps are taken and then undone.


def _fastest_form(
    update: _Update, ddp: Any, optimizer: m.Optimizer, corpus: Corpus, micro: int, job: Job, size: int
) -> _Update:
    """Choose the kernels, compile the model where that pays, and on a GPU return the step as one CUDA graph."""
    args = job.args
    model = getattr(ddp, "module", ddp)
    _choose_kernels(model, corpus, job)
    job.fix_ddp_buckets(ddp, _rehearsal(model, corpus, job))
    say(f"{job.describe()}, {micro} rows a pass")

    inputs = step_inputs(corpus, 0, args.lr, size, micro, job)
    should_compile = job.cuda if args.compile is None else args.compile  # a CPU gains memory by it, but little time
    if should_compile:
        _compile(update, inputs, model, optimizer, job)
    if args.no_cuda_graph or not job.has_graphs:
        return update
    other_inputs = step_inputs(corpus, 1, args.lr / 2, size, micro, job)
    return _as_cuda_graph(update, inputs, other_inputs, optimizer, job)


def _choose_kernels(model: Pretraining, corpus: Corpus, job: Job) -> None:
    """Compare each kernel with its plain form. One that differs steps aside alone."""
    args = job.args

    def compare_masking() -> None:
        ids, noise, *_ = read_rows(corpus, corpus.train, range(8), 8, job, seed=0)
        inputs = (ids, noise[:, :2], corpus.special, args.mask_prob, args.replace_prob)
        if not all(map(torch.equal, m.fused_mask_tokens(*inputs), model.mask_tokens(*inputs))):
            raise ArithmeticError("it chooses other tokens")

    def compare_heads() -> None:
        vocab = model.config.vocab_size
        logits = 3 * args.temperature * torch.randn(2, 16, vocab, device=job.device)
        logits = F.pad(logits, (0, -vocab % m.VOCAB_BLOCK), value=-math.inf)
        logits = logits.to(job.dtype).requires_grad_()
        best = logits[0].argmax(-1)
        targets = torch.stack([best, torch.randint_like(best, vocab)])
        uniforms = torch.rand(2, 16, device=job.device)
        inputs = (logits, targets, uniforms, args.temperature, args.disallow_correct)
        fused_losses, *fused_picks = m.fused_loss_and_sample(*inputs)
        plain_losses, *plain_picks = model.loss_and_sample(*inputs)
        m.require_same(fused_losses, plain_losses, [logits], job.dtype)
        if (torch.stack(fused_picks) != torch.stack(plain_picks)).sum() > 3:  # rounding may tip a sample or two
            raise ArithmeticError("it picks other tokens")

    job.choose_kernels(model, corpus.length)
    if job.kernels.may_fuse("masking", compare_masking):
        model.mask_tokens = m.fused_mask_tokens
    if isinstance(model, Electra) and job.kernels.may_fuse("head", compare_heads):
        model.loss_and_sample = m.fused_loss_and_sample


def _effects(update: _Update, inputs: list[Tensor], optimizer: m.Optimizer, job: Job) -> dict[str, Tensor]:
    """Take one step and undo it. Return its loss, its gradient's norm, and how far it moved each tensor."""
    state = optimizer.tensors()
    before = {name: [x.to("cpu", copy=True) for x in state[name]] for name in state}
    job.seed_dropout(0)
    optimizer.loss_scale.fill_(1)  # a step that overflowed would be skipped, and show nothing
    metrics = update(*inputs)
    effects = {name: x.to("cpu", copy=True) for name, x in metrics.items() if name in ("loss", "grad_norm")}
    for name in state:
        changes = []
        for x, old in zip(state[name], before[name], strict=True):
            changes.append((x.cpu() - old).double().norm())
            x.copy_(old)
        effects[f"change in the {name}"] = torch.stack(changes)
    return effects


def _require_like(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    for name in expected:
        one, other = (effects[name].nan_to_num(0, 0, 0) for effects in (actual, expected))
        if m.difference(one, other) > tolerance:
            raise ArithmeticError(f"its {name} differs")


def _compile(update: _Update, inputs: list[Tensor], model: Pretraining, optimizer: m.Optimizer, job: Job) -> None:
    """Compile the model, and go back to eager mode unless a step then does what it did before."""
    eager = _effects(update, inputs, optimizer, job)
    job.kernels.compile(model)
    compiled = _effects(update, inputs, optimizer, job)
    has_dropout = model.config.hidden_dropout_prob or model.config.attention_probs_dropout_prob
    tolerance = 0.3 if job.cuda and has_dropout else 0.05  # compiled for a GPU, dropout draws other masks
    if not job.kernels.agrees("the compiled step", lambda: _require_like(compiled, eager, tolerance)):
        torch.compiler.set_stance("force_eager")


def _as_cuda_graph(
    update: _Update, inputs: list[Tensor], other_inputs: list[Tensor], optimizer: m.Optimizer, job: Job
) -> _Update:
    """Capture the step on `inputs`. Return its replay if that does on `other_inputs` what the step does."""
    for _ in range(12 if job.world > 1 else 3):  # until all is allocated, and DDP has ended its timings
        launched = _effects(update, other_inputs, optimizer, job)
    graph = torch.cuda.CUDAGraph()
    outputs = {}
    pulse = torch.zeros(1, device=job.device)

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

    reason = job.first_failure(lambda: _effects(capture, inputs, optimizer, job))
    if reason:  # a failed capture keeps its memory, so the plain step can't just take over
        raise UserError(f"the step can't be captured as a CUDA graph ({reason}); pass --no_cuda_graph")
    replayed = _effects(replay, other_inputs, optimizer, job)
    if not job.kernels.agrees("the CUDA graph", lambda: _require_like(replayed, launched, 0.02)):  # atomic sums vary
        return update
    say("one CUDA graph a step")
    return replay


# ---- A run's first weights -------------------------------------------------------------------------------------------


def build_model(args: Settings, corpus: Corpus, starts: dict[str, SavedModel], kind: _Kind = Electra) -> Electra:
    """Make new networks of the preset's shape, or those of the `starts`."""
    torch.manual_seed(args.seed)
    model = kind(_configs(args, corpus, starts), args)
    _add_side_losses(model, corpus, matches=args.match_weight > 0)
    if starts:
        _fill_from(starts, model, corpus)
    elif args.recipe == "fast":
        _give_head_start(model, corpus)
    if args.recipe == "fast" and (not starts or _has_layout(model, starts)):
        _hold_layout(model)
    elif "word_rate" in args.given:
        raise UserError("--word_rate is for the large word vectors that --recipe fast starts; drop it")
    return model


def _configs(args: Settings, corpus: Corpus, starts: dict[str, SavedModel]) -> dict[str, Config]:
    """Return the shape of each network. The main one, which will be fine-tuned, comes first."""
    main_part = "generator" if args.objective == "mlm" else "discriminator"
    if main_part not in starts:
        main = _new_config(args, corpus, starts)
    elif args.config_overrides:
        raise UserError(f"the shape comes from {starts[main_part].source}; drop --config_overrides")
    else:
        main = starts[main_part].config
    configs = {main_part: main}
    if "generator" in starts:
        _require_its_scales(starts["generator"], main, args)
        configs["generator"] = starts["generator"].config
    elif args.objective == "electra":
        configs["generator"] = main.generator(args.generator_units_scale, args.generator_layers_scale)

    donors = [saved.config for saved in starts.values()] if args.shares_embeddings else []
    tables = _table_shapes(donors or [main], corpus)
    return {part: m.with_dropout(replace(config, **tables), args) for part, config in configs.items()}


def _require_its_scales(saved: SavedModel, main: Config, args: Settings) -> None:
    """Refuse a flag that asks for another shape than this saved generator has."""
    asked = main.generator(args.generator_units_scale, args.generator_layers_scale)
    for name, size in (("generator_layers_scale", "num_hidden_layers"), ("generator_units_scale", "hidden_size")):
        if name in args.given and getattr(asked, size) != getattr(saved.config, size):
            raise UserError(f"the generator's shape comes from {saved.source}; drop --{name}")


def _new_config(args: Settings, corpus: Corpus, starts: dict[str, SavedModel]) -> Config:
    """Return the shape of a new main network."""
    config = _new_shape(PRESETS[args.model_name].config, args.architecture, args.config_overrides)
    for saved in starts.values():
        if not (saved.config.has_segments and saved.config.architecture in ("electra", "bert")):
            raise UserError("a new discriminator can't share those embeddings; give --init MODEL --objective electra")
    if not (config.has_segments or config.modern):
        raise UserError("rows have two segments; choose a type_vocab_size of 2 or more")
    return replace(config, vocab_size=m.vocab_size(corpus.tokenizer))


def _new_shape(config: Config, architecture: str | None, overrides: str | None) -> Config:
    """Return a preset's shape in this architecture, with the changes of --config_overrides."""
    if architecture != "modernbert":
        return with_overrides(config, overrides)
    if re.search("embedding_size|type_vocab_size", overrides or ""):
        raise UserError("a ModernBERT has only word embeddings, as wide as its layers; drop that from the overrides")
    config = with_overrides(m.ModernConfig.like(config), overrides)
    return replace(config, embedding_size=config.hidden_size)


def _table_shapes(donors: list[Config], corpus: Corpus) -> dict[str, Any]:
    """Return the sizes of the tables that both networks share. They are the donors', grown to fit the corpus."""
    first = donors[0]
    for name in ("vocab_size", "embedding_size", "type_vocab_size", "modern"):
        if getattr(donors[-1], name) != getattr(first, name):
            raise UserError(
                "--init_generator and --init_discriminator can't share embeddings, as their tables differ in "
                "size; give a pair that was trained together, or only one of them"
            )
    return {
        "embedding_size": first.embedding_size,
        "type_vocab_size": first.type_vocab_size,
        "vocab_size": max(first.vocab_size, m.vocab_size(corpus.tokenizer)),
        "max_position_embeddings": max(corpus.length, *(donor.max_position_embeddings for donor in donors)),
    }


# ---- The fast recipe -------------------------------------------------------------------------------------------------
#
# Other defaults, a head start and side losses. The networks stay plain; docs/learning.md says what each part does.

_OUTPUT_NORM = 3.4  # of the vectors that score its large word vectors; longer ones would drown the bias


def _fast_defaults(preset: m.Preset, given: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that the fast recipe has otherwise than the paper's."""
    config = replace(preset.config, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    config = _new_shape(config, given.get("architecture"), given.get("config_overrides"))
    defaults = {
        "recipe": "fast",
        "optimizer": given.get("optimizer", "muon"),
        "adam_betas": (0.9, 0.98),
        "wd": 0.1,
        "disc_weight": 20.0,
        "hidden_dropout_prob": config.hidden_dropout_prob,
        "attention_dropout_prob": config.attention_probs_dropout_prob,
        "mask_prob": max(0.2, preset.mask_prob),
        "warmup_steps": preset.warmup_steps // 5,
        "num_train_steps": 8000,
    }
    if preset is not PRESETS["tiny"]:  # at their lower rates, the words and a deep, narrow generator would lag behind
        defaults |= {"word_rate": 18.0, "generator_units_scale": 0.5, "generator_layers_scale": 0.25}
        defaults["num_train_steps"] = preset.num_train_steps // 10
    if given.get("objective") != "mlm" and not config.modern:
        defaults |= {"match_weight": 4.0, "restore_weight": 1.0}
    if defaults["optimizer"] == "muon":  # an update's effect on the output grows as the root of width and of depth
        size = max(1, config.hidden_size * config.num_hidden_layers / 256)  # over that of `tiny`
        defaults["lr"] = round(6e-3 / math.sqrt(size), 4)
    return defaults


def _position_units(model: Electra) -> int:
    """Return how many of an embedding's first units hold the position. The next holds the segment."""
    rooms = [32, model.config.embedding_size // 4]
    for config in model.configs.values():
        rooms.append(config.hidden_size // max(2, config.num_attention_heads))
    units = min(rooms) // 2 * 2
    if units < 4:
        raise UserError("--recipe fast needs embeddings of 16 units, networks of 8 and heads of 4; choose wider ones")
    return units


def _tables(model: Electra, name: str) -> list[Tensor]:
    """Return every table of words, positions or segments, whether the networks share them or not."""
    tables: list[Tensor] = []
    for module in model.modules():
        if isinstance(module, m.Embeddings | m.ModernEmbeddings) and hasattr(module, name):
            tables += getattr(module, name).parameters()
    return list(dict.fromkeys(tables))


def _has_layout(model: Electra, starts: dict[str, SavedModel]) -> bool:
    """Whether the weights come from a run that kept positions, segments and words in units of their own."""
    if model.config.modern:
        return all(saved.info.get("large_words") for saved in starts.values())
    kept = _position_units(model) + 1
    return not any(table[:, :kept].any() for table in _tables(model, "word"))


def _hold_layout(model: Electra) -> None:
    """Freeze the positions and segments, keep words out of their units, and let words learn faster."""
    kept = 0 if model.config.modern else _position_units(model) + 1
    for table in _tables(model, "position") + _tables(model, "segment"):
        table.requires_grad_(False)
    for table in _tables(model, "word"):
        table.register_hook(lambda gradient: F.pad(gradient[:, kept:], (kept, 0)))
        model.rates[table] = model.args.word_rate


def _sinusoids(frequencies: Tensor, like: Tensor) -> Tensor:
    """Return a table of positions with the shape of `like`, whose first units are a cosine and a sine in turn."""
    angles = torch.arange(len(like))[:, None] * frequencies
    waves = 0.36 * torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    return F.pad(waves, (0, like.shape[1] - waves.shape[1]))


@torch.no_grad()
def _give_head_start(model: Electra, corpus: Corpus) -> None:
    """Set initial values that do what a new network would spend thousands of steps finding."""
    generator = model.generator
    for table in _tables(model, "word"):
        table.mul_(10)
    generator.lm_norm.weight.fill_(_OUTPUT_NORM / math.sqrt(model.config.embedding_size))
    counts = corpus.token_counts(len(generator.lm_bias)) + 1
    generator.lm_bias.copy_((counts / counts.sum()).log())

    encoders = [network.encoder for network in (generator, model.discriminator) if network]
    if model.config.modern:
        for table in filter(torch.any, _tables(model, "word")):  # one that starts at 0 is a correction to another
            table[:, 0] = 0.6
        for encoder in encoders:
            _turn_to_neighbours(encoder)
        return say("ModernBERT has no table of positions or segments, so the fast recipe leaves out layout and copies")

    frequencies = _lay_out_embeddings(model, corpus.length)
    for encoder in encoders:
        _aim_at_neighbours(encoder, frequencies)
    if model.discriminator is not None:
        _aim_at_copies(model.discriminator.encoder, frequencies)


def _lay_out_embeddings(model: Electra, length: int) -> Tensor:
    """Give positions, segments and words units of their own, and return the positions' frequencies."""
    units = _position_units(model)
    slowest = max(200, length / 2)
    frequencies = 0.9 * math.pi * slowest ** -torch.linspace(0, 1, units // 2)
    for table in filter(torch.any, _tables(model, "position")):  # one that starts at 0 is a correction to another
        table.copy_(_sinusoids(frequencies, table))
    for table in filter(torch.any, _tables(model, "segment")):
        table.zero_()
        table[:2, units] = torch.tensor([-0.3, 0.3])
    for table in _tables(model, "word"):
        table[:, : units + 1] = 0
    return frequencies


def _heads(encoder: Any, layer: int) -> Tensor:
    """Return a view of the layer's weights as [query, key or value; head; its units; hidden]."""
    weight = encoder.layers[layer].qkv.weight
    return weight.view(3, encoder.config.num_attention_heads, -1, encoder.config.hidden_size)


def _aim_at_neighbours(encoder: m.Encoder, frequencies: Tensor) -> None:
    """Make two heads of each layer look one token left and right: the query reads the position, turned by one step."""
    units = 2 * len(frequencies)
    if isinstance(encoder.project, nn.Linear):
        carried = min(encoder.project.weight.shape)
        encoder.project.weight[:, : units + 1] = 0
        encoder.project.weight[:carried] = torch.eye(carried, encoder.config.embedding_size)
    for layer in range(len(encoder.layers)):
        queries, keys, _ = _heads(encoder, layer)[:, :2]
        heads, size, hidden = queries.shape
        gain = 1.7 * (size / 64) ** 0.25 * (32 / units) ** 0.5
        for head in range(heads):
            turn = frequencies * (-1) ** (layer + heads - head)
            cos, sin = turn.cos(), turn.sin()
            rotations = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)
            queries[head, :units] = gain * F.pad(torch.block_diag(*rotations), (0, hidden - units))
            keys[head, :units] = gain * torch.eye(units, hidden)


def _turn_to_neighbours(encoder: Any) -> None:
    """Do the same under rotary positions: query and key read a unit that all words share, the query a step ahead."""
    if isinstance(encoder.project, nn.Linear):
        encoder.project.weight.copy_(torch.eye(*encoder.project.weight.shape))
    for depth, layer in enumerate(encoder.layers):
        queries, keys, _ = _heads(encoder, depth)[:, :2].unflatten(2, (2, -1))
        heads, _, units, _ = queries.shape  # [head, half, its units, hidden]
        rates = layer.theta ** -(torch.arange(units) / units)
        is_fast = rates > 0.05  # the slow units stay free for the words
        gain = 1.8 * is_fast * (32 / units) ** 0.25
        for head in range(heads):
            turn = rates * (-1) ** (depth + heads - head)
            queries[head, :, :, 0] = gain * torch.stack([turn.cos(), turn.sin()])
            keys[head, 0, :, 0] = gain


def _aim_at_copies(encoder: Any, frequencies: Tensor) -> None:
    """Make one head mark the words that the other segment has too, and one of the next layer look widely round."""
    config = encoder.config
    units = 2 * len(frequencies)
    query, key, value = _heads(encoder, 0)[:, 0]
    size = len(query)
    word_units = min(config.embedding_size, config.hidden_size) - units - 1
    gain = (13.5 * size**0.5 / min(size, word_units)) ** 0.5
    for weight in (query, key):  # both read the word, so a token attends to its own copies
        weight.zero_()
        weight[:, units + 1 :] = gain * torch.eye(size, config.hidden_size - units - 1)
    # The head averages their segments, and that is subtracted from the token's own. Copies on its own side leave 0.
    value[0, units] = 1
    encoder.layers[0].attention_out.weight[units, 0] = -1
    if len(encoder.layers) > 1:
        is_slow = (frequencies < 0.2).repeat_interleave(2)
        _heads(encoder, 1)[:2, 0, :units] *= is_slow[:, None]


# ---- The fast recipe's side losses -----------------------------------------------------------------------------------
#
# Calling a token replaced or not takes one bit. These losses ask more of the last layer, through heads of their own.

_RARE = 1e-3  # a token's share of the text, below which a match says something
_NEAR = 8  # tokens on each side


def _add_side_losses(model: Any, corpus: Corpus, matches: bool) -> None:
    """Give the model the heads of its side losses, and add those losses to whatever its `forward` returns."""
    restores = model.args.restore_weight and model.discriminator is not None
    if not (matches or restores):
        return
    if matches:
        _add_matching_head(model, corpus)
    if restores:
        _add_restoring_head(model)
    states: list[Tensor] = []  # the main network's, from its last pass

    def keep_states(_: nn.Module, inputs: Any, x: Tensor) -> None:
        states[:] = [x]

    def add_losses(_: nn.Module, inputs: tuple[Batch, Tensor], outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        batch, totals = inputs
        loss, calls, corrupted = outputs
        totals = totals + 1e-6
        x = states.pop()
        if matches:
            seen = batch.masked_ids if model.discriminator is None else corrupted
            summed = _matching_loss(model, x, seen, batch.segments, corpus.special)
            loss = loss + model.args.match_weight * summed / totals[1]
        if restores:
            loss = loss + model.args.restore_weight * _restoring_loss(model, x, batch) / totals[0]
        return loss, calls, corrupted

    (model.discriminator or model.generator).encoder.register_forward_hook(keep_states)
    model.register_forward_hook(add_losses)


def _add_matching_head(model: Any, corpus: Corpus) -> None:
    has_no_free_head = model.args.recipe == "fast" and model.config.num_attention_heads <= 2
    if model.discriminator is None and has_no_free_head:
        raise UserError(
            "the fast recipe aims two heads at a token's neighbours, which leaves a masked LM none to learn matching; "
            "start a network with more, as by --config_overrides num_attention_heads=4"
        )
    model.match_out = m.linear(model.config.hidden_size, 2)
    counts = corpus.token_counts(model.config.vocab_size)
    is_rare = counts < _RARE * counts.sum()
    is_rare[list(corpus.special)] = False
    model.is_rare = nn.Buffer(is_rare)
    model.rebuilt += ("is_rare",)


def match_targets(ids: Tensor, segments: Tensor, is_rare: Tensor) -> Tensor:
    """Return [rows, length, 2]: if the other segment has a token too, and from 0 to 1 how many rare ones near it."""
    vocab = len(is_rare)
    present = is_rare.new_zeros(len(ids), 2 * vocab)  # each token in the first segment, then each in the second
    present = present.scatter(1, ids + vocab * segments, True)
    found = present.gather(1, ids + vocab * (1 - segments))

    def around(x: Tensor) -> Tensor:
        return F.pad(x, (_NEAR, _NEAR)).unfold(1, 2 * _NEAR + 1, 1)  # [rows, length, places near it]

    on_its_side = around(segments) == segments[..., None]
    counts = (around(found & is_rare[ids]) & on_its_side).sum(2)
    return torch.stack([found.float(), (counts / 3).tanh()], 2)


def _matching_loss(model: Any, x: Tensor, ids: Tensor, segments: Tensor, special: m.SpecialIds) -> Tensor:
    """Return the summed loss on `match_targets`. They come from the row as it was seen, and give no original away."""
    wanted = match_targets(ids, segments, model.is_rare)
    losses = F.binary_cross_entropy_with_logits(model.match_out(x).float(), wanted, reduction="none")
    losses = losses + wanted.xlogy(wanted) + (1 - wanted).xlogy(1 - wanted)  # so that a perfect call costs 0
    is_word = functools.reduce(torch.logical_and, [ids != token for token in special])
    model.metrics["match_loss"] = mean_over(losses[..., 0], is_word)
    model.metrics["near_loss"] = mean_over(losses[..., 1], is_word)
    return (losses.sum(2) * is_word).sum()


def _add_restoring_head(model: Any) -> None:
    width = model.configs["generator"].embedding_size
    model.restore_dense = m.linear(model.config.hidden_size, width)
    model.restore_norm = nn.LayerNorm(width)
    nn.init.constant_(model.restore_norm.weight, _OUTPUT_NORM / math.sqrt(width))


def _restoring_loss(model: Any, x: Tensor, batch: Batch) -> Tensor:
    """Return the discriminator's summed loss at naming the original token in each chosen position."""
    x = x.take_along_dim(batch.positions[..., None], 1)
    x = F.gelu(model.restore_dense(x))
    vectors = model.restore_norm(x.float())
    targets = batch.ids.gather(1, batch.positions)
    losses, _, _ = model.loss_and_sample(model.generator.score_words(vectors), targets, batch.uniforms)
    model.metrics["restore_loss"] = mean_over(losses, batch.used)
    return (losses * batch.used).sum()


# ---- --init: from a saved model -------------------------------------------------------------------------------------

# The settings with which other people's masked LMs were trained, where they differ from ours.
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "roberta": {"adam_betas": (0.9, 0.98)},
    "xlm-roberta": {"adam_betas": (0.9, 0.98)},
    "camembert": {"adam_betas": (0.9, 0.98)},
    "modernbert": {"adam_betas": (0.9, 0.98), "mask_prob": 0.3},
}
# The settings that a new run doesn't take from the run that it goes on from.
_CHOSEN_ANEW = {"lr", "warmup_steps", "num_train_steps", "objective", "config_overrides", "whole_word_mask"}
_WORDS = "encoder.embeddings.word.weight"
_POSITIONS = "encoder.embeddings.position.weight"


def load_starts(args: Settings) -> dict[str, SavedModel]:
    """Read the networks that the --init flags name. A run, or an export of both networks, gives both."""
    named = {"discriminator": args.init_discriminator, "generator": args.init_generator}
    starts = {part: m.load_model(source, part) for part, source in named.items() if source}
    if args.init:
        saved = m.load_model(args.init)
        stays_a_masked_lm = saved.has("lm_bias") and "objective" not in args.given
        starts = {"generator" if stays_a_masked_lm else "discriminator": saved}
    for saved in starts.values():
        saved.require_tied()
    if len(starts) != 1:
        return starts

    [saved] = starts.values()
    if args.objective == "mlm":
        return {"generator": saved}
    if saved.pair:
        return {part: m.load_model(saved.pair, part) for part in m.PARTS}
    if "discriminator" in starts and saved.has("lm_bias") and "generator_units_scale" not in args.given:
        scale = args.generator_layers_scale if "generator_layers_scale" in args.given else 0.5
        starts["generator"] = _with_fewer_layers(saved, scale)
    return starts


def _with_fewer_layers(saved: SavedModel, scale: float) -> SavedModel:
    """Cut a generator out of a masked LM, so that it can guess from the first step."""
    depth = saved.config.num_hidden_layers
    count = max(1, round(depth * scale))
    if count > depth:
        raise UserError(f"the generator is cut from {saved.source}; give a --generator_layers_scale of at most 1")
    layers = list(range(count))
    if not saved.config.modern:  # a post-LayerNorm head reads only the last layer well
        layers[-1] = depth - 1

    weights = {name: x for name, x in saved.weights.items() if not name.startswith("encoder.layers.")}
    for i, layer in enumerate(layers):
        old = f"encoder.layers.{layer}."
        for name, x in saved.weights.items():
            if name.startswith(old):
                weights[name.replace(old, f"encoder.layers.{i}.")] = x
    config = replace(saved.config, num_hidden_layers=count)
    return replace(saved, config=config, weights=weights, info=saved.info | {"layers": layers}, others={})


def _settings_for_init(args: Settings, starts: dict[str, SavedModel], corpus: Corpus) -> Settings:
    """Return the settings with defaults that suit the saved model: its own run's, at a rate that doesn't undo it."""
    saved = next(iter(starts.values()))
    given = {name: getattr(args, name) for name in args.given}
    then = saved.info.get("settings", {})
    was_pretraining = "mask_prob" in then
    then = {name: then[name] for name in m.recipe_of(args) if was_pretraining and name in then}

    defaults = {
        "recipe": then.get("recipe", "paper"),
        "model_name": then.get("model_name") or m.nearest_preset(saved.config),
    }
    changes_kind = any(given[x] != then.get(x) for x in given.keys() & {"model_name", "recipe", "optimizer"})
    takes_its_settings = bool(then) and not changes_kind
    if takes_its_settings:
        anew = _CHOSEN_ANEW.union(m.marked(args, "of_data"))
        if args.batch_size and args.num_accumulated:
            anew.add("global_batch_size")
        defaults |= m.with_tuples({name: x for name, x in then.items() if name not in anew})
    if not then and saved.config.architecture != "electra":  # someone else's masked LM goes on for three epochs
        defaults |= _AS_PUBLISHED.get(saved.config.architecture, {})
        preset = PRESETS[given.get("model_name", defaults["model_name"])]
        rows = m.global_batch(args, preset.global_batch_size)
        defaults["num_train_steps"] = max(10, math.ceil(3 * corpus.train.rows / rows))
    if args.init and "discriminator" not in starts:
        defaults["objective"] = "mlm"
    defaults.setdefault("word_rate", Settings.word_rate)  # which every run had before the flag existed
    same_objective = (defaults | given).get("objective", "electra") == then.get("objective")
    has_heads = args.do_train or Path(saved.source).is_file()  # an export has none to score the side losses with
    for name in ("match_weight", "restore_weight"):  # they go on only where that run had them
        if name not in defaults or not (same_objective and has_heads):
            defaults[name] = getattr(type(args), name)
    defaults["seed"] = (then.get("seed", -1) + 1) % 2**32  # or it would read the same rows under the same masks again
    defaults["architecture"] = "modernbert" if saved.config.modern else "electra"
    if given.get("architecture", defaults["architecture"]) != defaults["architecture"]:
        raise UserError(f"{saved.source} has another architecture than --architecture or --variant means; drop one")

    values = with_preset(defaults | given)
    if "lr" not in given:
        lr = _rate_reached(then, saved.info["steps"]) if takes_its_settings else values["lr"] * 0.1
        values["lr"] = float(f"{lr:.3g}")
    args = type(args)(**values, given=args.given)
    now = m.recipe_of(args)
    changes = [f"{name} {now[name]} (was {then[name]})" for name in then if now[name] != then[name]]
    say(f"going on from {saved.source} as {args.model_name}, with {', '.join(changes) or f'lr {args.lr}'}")
    return args


def _rate_reached(then: dict[str, Any], step: int) -> float:
    """Return the rate at which a run with these settings stood at this step, but at least a tenth of its peak."""
    schedule = then.get("lr_schedule", "linear")
    share = m.learning_rate(step, 1, then["warmup_steps"], then["num_train_steps"], schedule)
    return then["lr"] * max(0.1, share)


def _fill_from(starts: dict[str, SavedModel], model: Electra, corpus: Corpus) -> None:
    """Load the saved networks and what their trainer added to them, and say what stays new."""
    first = next(iter(starts.values()))
    model.two_segments = m.layout_of(first.tokenizer).has_segments
    sizes = {part: _size_of(config) for part, config in model.configs.items()}
    fitting = {part: x for part, x in starts.items() if _size_of(x.config) == sizes.get(part)}  # a variant may differ

    new = []
    for part in reversed(model.configs):  # the discriminator comes last, so its embeddings win
        if part in fitting:
            new += [f"{part}: {what}" for what in _fill_network(model, part, fitting[part], corpus)]
        else:
            new.append(f"{part}: new weights, apart from the shared embeddings")
    if len(fitting) == 2:
        own = fitting["generator"].weights[_WORDS]
        shared = model.generator.encoder.embeddings.word.weight
        if not torch.equal(own, shared[: len(own)]):
            new.append("generator: its embeddings are replaced by the discriminator's, which differ")
    names = _fill_additions(model, first)
    if names:
        new.append(f"new weights: {', '.join(names)}")

    if new and not model.args.do_train:
        raise UserError(f"--do_eval would score weights that were never trained ({new[0]}); give a whole run to --init")
    say("\n".join(new) or "new weights: none")


def _size_of(config: Config) -> tuple[int, ...]:
    return config.num_hidden_layers, config.hidden_size, config.intermediate_size, config.embedding_size


def _fill_network(model: Electra, part: str, saved: SavedModel, corpus: Corpus) -> list[str]:
    """Load one network, with room for the corpus's tokens and rows. Return a description of what stays new."""
    network = model.get_submodule(part)
    saved = _with_new_tokens(saved, corpus, part)
    new = []
    if _POSITIONS in saved.weights:
        known = saved.weights[_POSITIONS]
        table = network.state_dict()[_POSITIONS]
        if len(known) < len(table):
            new.append(f"positions {len(known)} to {len(table) - 1} are new")
            saved = replace(saved, weights=saved.weights | {_POSITIONS: _with_more_positions(known, table)})
    names = saved.load_into(network)
    if names:
        new.append(f"new weights: {', '.join(names)}")
    cut = f"the head and the layers {saved.info['layers']} of " if "layers" in saved.info else ""
    say(f"{part}: from {cut}{saved.source}")
    return new


@torch.no_grad()
def _fill_additions(model: Electra, saved: SavedModel) -> list[str]:
    """Load the state that a trainer keeps beside its networks, such as a further head. Return what stays new.

    Only a checkpoint has that state, and an export doesn't.
    """
    state = model.state_dict()
    networks = tuple(f"{part}." for part in model.configs)
    in_networks = {state[name].data_ptr() for name in state if name.startswith(networks)}
    additions = {}
    for name, x in state.items():
        if x.data_ptr() not in in_networks and not name.startswith(model.rebuilt):
            additions[name] = x
    held = {}
    if additions and Path(saved.source).is_file():
        held = m.read_checkpoint(Path(saved.source), verify=False)["model"]
    new = []
    for name, x in additions.items():
        if name in held and held[name].shape == x.shape:
            x.copy_(held[name])
        else:
            new.append(name)
    return new


def _with_new_tokens(saved: SavedModel, corpus: Corpus, part: str) -> SavedModel:
    """Give each token that the shards' tokenizer adds the mean of the pieces that spelt it before."""
    known = saved.tokenizer.get_vocab()
    vocab = corpus.tokenizer.get_vocab()
    same_ends = m.special_ids(saved.tokenizer) == corpus.special
    same_rows = same_ends and m.separator(saved.tokenizer) == m.separator(corpus.tokenizer)
    if not (same_rows and known.items() <= vocab.items()):
        raise UserError(
            f"{saved.source} has another vocabulary or layout than the shards; make them with its tokenizer.json, to "
            "which you may add tokens, through prepare_data.py --tokenizer"
        )
    new_ids = [i for token, i in vocab.items() if token not in known]
    if not new_ids:
        return saved
    say(f"{part}: {len(new_ids):,} new tokens start from the mean of their old pieces")
    texts = [corpus.tokenizer.decode([i]).removeprefix("##") for i in new_ids]
    encodings = saved.tokenizer.encode_batch(texts, add_special_tokens=False)
    pieces = [encoding.ids or slice(None) for encoding in encodings]  # without any, it starts from the mean of all

    grown = {}
    for name in saved.weights.keys() & {_WORDS, "lm_bias"}:
        old = saved.weights[name]
        more_rows = max(0, max(new_ids) + 1 - len(old))
        grown[name] = torch.cat([old, old.new_zeros(more_rows, *old.shape[1:])])
        grown[name][new_ids] = torch.stack([old[ids].mean(0) for ids in pieces])
    return replace(saved, weights=saved.weights | grown)


def _with_more_positions(known: Tensor, table: Tensor) -> Tensor:
    """Lengthen a table of positions: the fast recipe's by its sinusoids, and any other by a new `table`'s rows."""
    is_sinusoids = not known[:, -1].any()
    if is_sinusoids:
        units = int(known.any(0).sum())
        cosines, sines = known[1, :units].view(-1, 2).T
        table = _sinusoids(sines.atan2(cosines), table)
    return torch.cat([known, table[len(known) :]])


# ---- The command -----------------------------------------------------------------------------------------------------


class Plan(NamedTuple):
    """What a command comes to. Nothing changes `args` afterwards; the rows of a step are in `run.settings`."""

    args: Settings
    corpus: Corpus
    state: dict[str, Any]  # the checkpoint to resume from, or nothing
    starts: dict[str, SavedModel]  # the networks that a new run goes on from


def make_plan(flags: Settings) -> Plan:
    """Settle the settings from the flags, and from the run in --output_dir or else the model to start from."""
    folder = flags.output_dir
    state = m.newest_state(folder)
    names = m.start_names(flags)
    if not (flags.do_train or state or names):
        raise UserError(f"{folder} holds no checkpoint to evaluate; train first, or name a model with --init")
    began_from = state.get("start", {}).get("names", names)
    if names and not flags.do_train and began_from != names:
        raise UserError(f"{folder} holds a run from another model; to score this one, give another folder")

    if state:  # a resumed run needs only its checkpoint
        args = m.as_begun(flags, state, "pretrain_electra")
        return Plan(args, Corpus(args), state, {})
    starts = load_starts(flags)
    corpus = Corpus(flags)
    args = _settings_for_init(flags, starts, corpus) if starts else flags
    return Plan(args, corpus, {}, starts)


def pretrain(flags: Settings, kind: _Kind = Electra) -> None:
    """Start, resume or evaluate the run that the flags describe."""
    plan = make_plan(flags)
    args, corpus, state, starts = plan
    job = Job(args, state, cpu_bfloat16=True)
    if state:
        configs = m.configs_in(state, args.output_dir)
        configs = {part: m.with_dropout(configs[part], args) for part in configs}
        model = kind(configs, args)
        _add_side_losses(model, corpus, matches="is_rare" in state["model"])
    else:  # before its folder is made, so that a mistake leaves nothing
        model = build_model(args, corpus, starts, kind)

    rows = PRESETS[args.model_name].global_batch_size
    if not args.do_train:
        return print_evaluation(model, corpus, job, state, rows)
    if not state:
        _check_row_length(args, corpus)
        check_plan(model, corpus, m.global_batch(args, rows), args)
    if args.do_eval and not corpus.valid.rows:
        say("note: the shards have no held-out rows, so there is no evaluation; prepare_data.py takes --valid_input")
    if args.dry_run:
        _dry_run(plan, model, job)
    else:
        _run_to_the_end(plan, model, job)


def _run_to_the_end(plan: Plan, model: Electra, job: Job) -> None:
    """Open the run in the job's folder, and train it unless it is finished."""
    args, corpus, state, starts = plan
    start = m.start_of(args, state, lambda: list((starts or load_starts(args)).values()))
    if not state:  # by this, a study knows the run's own start when it builds that again
        weights = model.state_dict()
        start["weights"] = {part: m.weights_fingerprint(m.weights_of(part, weights)) for part in model.configs}
    rows = PRESETS[args.model_name].global_batch_size
    run = Run.open(job, "pretrain_electra", corpus.train.fingerprint, rows, start=start)
    if run.finished:
        further = "a larger --num_train_steps" if args.can_grow else f"--init {args.output_dir}"
        return say(f"{args.output_dir} is finished, at step {run.saved_step}. To train further: {further}")

    if state:
        run.require_same_weights(model)
        had_frozen_weights = len(state["optimizer"]) < len(list(model.parameters()))
        if args.recipe == "fast" and (had_frozen_weights or state["info"].get("large_words")):
            _hold_layout(model)
    train(model.to(job.device), corpus, job, run, _contents(plan, model))
    run.finish()
    if not args.dry_run:
        say(f"finished: {run.folder}")


def _contents(plan: Plan, model: Electra) -> dict[str, Any]:
    """Return what the run's checkpoints say of its model."""
    configs = model.configs
    # A model with the fast recipe's layout fine-tunes best without dropout. Any other gets the usual one back.
    if plan.args.recipe == "fast" and not (model.rates or model.config.modern):
        usual: dict[str, Any] = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
        configs = {part: replace(config, **usual) for part, config in configs.items()}
    tokenizer = plan.corpus.tokenizer
    if plan.state:
        return m.checkpoint_contents(configs, tokenizer, plan.state["info"], plan.state.get("untouched"))

    starts = list(plan.starts.values())
    lengths = [saved.info.get("trained_length", 512) for saved in starts]
    info = {
        "trained_length": max([plan.corpus.length, *lengths]),
        "hub_model": m.hub_origin(starts),
        "continued": bool(starts),
        "large_words": bool(model.rates),
    }
    main = plan.starts.get(next(iter(configs)))
    untouched = main.untouched() if main else None
    return m.checkpoint_contents(configs, tokenizer, info | _earlier_training(starts), untouched)


def _earlier_training(starts: list[SavedModel]) -> dict[str, Any]:
    """Return the tokens and FLOPs that lie behind a run's start, down the whole chain, or None for what isn't known."""
    if not starts:
        return {"earlier_tokens": 0, "earlier_flops": 0.0}
    info = starts[0].info
    is_ours = info.get("settings", {}).get("script") == "pretrain_electra"
    is_one_run = info.get("settings") == starts[-1].info.get("settings")
    nothing = None if info.get("continued") else 0  # for a model that has no such record
    tokens = info.get("earlier_tokens", nothing)
    flops = info.get("earlier_flops", nothing)
    if not (is_ours and is_one_run) or tokens is None or "tokens" not in info:
        return {"earlier_tokens": None, "earlier_flops": None}
    if flops is None or "flops_per_token" not in info:
        return {"earlier_tokens": tokens + info["tokens"], "earlier_flops": None}
    flops += info["tokens"] * info["flops_per_token"]
    return {"earlier_tokens": tokens + info["tokens"], "earlier_flops": flops}


def _check_row_length(args: Settings, corpus: Corpus) -> None:
    """Refuse a preset whose schedule is for long rows on short ones, unless the user has chosen the run's size."""
    is_sized = {"num_train_steps", "global_batch_size", "num_accumulated"}.intersection(args.given)
    is_too_short = args.model_name in ("base", "large") and corpus.length < 512
    if is_too_short and not is_sized and not m.start_names(args):
        raise UserError(
            f"{args.model_name} is meant for rows of 512 tokens, and sees too few on rows of {corpus.length}; "
            "make the shards with --max_seq_length 512, or give --global_batch_size or --num_train_steps"
        )


def check_plan(model: Pretraining, corpus: Corpus, rows: int, args: PretrainingSettings) -> None:
    """Say what a new run will do, and refuse what nobody means. `rows` is its global batch."""
    steps = args.num_train_steps
    parameters = sum(p.numel() for p in model.parameters())
    epochs = steps * rows / corpus.train.rows
    say(f"{parameters:,} parameters; {steps:,} steps of {rows} x {corpus.length} tokens, {epochs:.3g} epochs")

    weights = args.data_weights or corpus.train.sizes
    for folder, held, weight in zip(corpus.manifests, corpus.train.sizes, weights, strict=True):
        share = weight / sum(weights)
        epochs = share * steps * rows / held
        if len(weights) > 1:
            say(f"{m.printable(folder)}: {held:,} rows, {share:.1%} of those drawn, {epochs:.3g} epochs")
        if epochs > 1000 and "num_train_steps" not in args.given:
            raise UserError(
                f"{steps:,} steps would go through {folder} {epochs:,.0f} times, and only learn it by heart; "
                f"give more text, or --num_train_steps ({math.ceil(40 * held / share / rows):,} are 40 epochs)"
            )
        manifest = corpus.manifests[folder]
        allowed = args.allow_unknown or manifest.get("allow_unknown", False)
        m.require_coverage(manifest.get("counts", {}), folder, allowed)


def print_evaluation(model: Pretraining, corpus: Corpus, job: Job, state: dict[str, Any], rows: int) -> None:
    """Print the held-out metrics of the checkpoint `state`, or else of the model as it is. `rows` is the usual batch.

    This only reads, so the run may go on beside it.
    """
    folder = job.args.output_dir
    if not corpus.valid.rows:
        raise UserError("the shards have no held-out rows to evaluate; prepare_data.py takes --valid_input")
    if state:
        if m.tokenizer_in(state, folder).get_vocab() != corpus.tokenizer.get_vocab():
            raise UserError(f"{folder} has another vocabulary than the shards; give --data like its own")
        positions = model.config.max_position_embeddings
        if corpus.length > positions:
            raise UserError(f"{folder} has {positions} positions; give --data with shorter rows")
        _restore(model, state)
    _choose_kernels(model.to(job.device), corpus, job)
    size = m.global_batch(job.args, rows)
    micro = job.micro_batch(size, model.config, model.memory_per_token * corpus.length)
    with m.memory_advice("--batch_size", micro):
        metrics = evaluate(model, corpus, job, micro)
    if metrics is None:
        return say("stopped by --max_minutes")
    record = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
    say(json.dumps({"step": state.get("step", 0), "split": "valid", **record}))


# ---- --dry_run -------------------------------------------------------------------------------------------------------


class _BriefJob(Job):
    """A job that asks for a stop after six lines of the log."""

    def __init__(self, args: Settings, checkpoint: dict[str, Any]) -> None:
        super().__init__(args, checkpoint, cpu_bfloat16=True)
        self._steps_left = 6 * args.log_interval

    def should_stop(self) -> bool:
        self._steps_left -= 1
        return super().should_stop() or self._steps_left < 0


def _dry_run(plan: Plan, model: Electra, job: Job) -> None:
    """Take a few steps in a scratch folder beside the run's own, and report from their log and their checkpoint."""
    folder = plan.args.output_dir
    checkpoints = m.list_checkpoints(folder)
    if not checkpoints:
        m.require_free(folder)
    parent = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    with m.users_files(), tempfile.TemporaryDirectory(prefix=".dry-run-", dir=parent) as own_scratch:
        for file in [*checkpoints, *folder.glob("FINISHED")]:
            Path(own_scratch, file.name).symlink_to(file.resolve())
        scratch = Path(job.gather(own_scratch)[0])
        brief = replace(
            plan.args,
            output_dir=scratch,
            log_interval=10 if job.cuda else 1,
            do_eval=False,
            tensorboard=False,
        )
        with suppress(m.Stopped):
            _run_to_the_end(plan, model, _BriefJob(brief, plan.state))
        m.wait_for_ranks()
        lines = m.read_log(scratch)[-4:]
        if lines:  # a finished run has none
            state = m.newest_state(scratch)
            _report_costs(plan, state, lines, job)
            _report_disk(plan.args, Path(state["file"]).stat().st_size, parent)
        m.wait_for_ranks()


def _report_costs(plan: Plan, state: dict[str, Any], lines: list[dict[str, Any]], job: Job) -> None:
    """Say what the whole run will take in tokens, FLOPs, time and memory."""
    args, corpus = plan.args, plan.corpus
    steps = args.num_train_steps
    rows = state["settings"]["global_batch_size"]
    tokens = state["tokens"] / state["step"]  # in a step, without padding
    epochs = steps * rows / corpus.train.rows
    flops = steps * tokens * state["info"]["flops_per_token"]
    say(f"the run: {steps * tokens:,.0f} tokens, {epochs:.3g} epochs, {flops:.2e} FLOPs")
    if not (plan.state or plan.starts):  # otherwise the size is settled
        say(f"size: {_size_for(flops)}")

    seconds = tokens / float(np.median([line["tokens_per_s"] for line in lines]))
    evaluations = math.ceil(steps / args.eval_interval) if args.do_eval else 0
    evaluated_rows = evaluations * min(corpus.valid.rows, _EVAL_TOKENS / corpus.length)
    hours = seconds * (steps + evaluated_rows / rows / 3) / 3600  # a forward pass is a third of a step
    say(f"time: {seconds:.3g} seconds a step, {hours:.3g} hours in all")

    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if job.cuda:
        peak = torch.cuda.max_memory_reserved()
    say(f"peak memory: {peak / 1e9:.2f} GB a process")


def _size_for(flops: float) -> str:
    """Return the advice of docs/learning.md on what to train from scratch with these FLOPs."""
    if flops < 1e14:
        return "under 1e14 FLOPs, take --model_name tiny --recipe fast"
    if flops <= 2e15:
        return "from 1e14 to 2e15 FLOPs, take --recipe fast with 6 layers of 192 units; docs/learning.md has the flags"
    return "over 2e15 FLOPs, take --model_name small or a larger preset; we have not compared sizes there"


def _report_disk(args: Settings, checkpoint_bytes: int, folder: Path) -> None:
    """Say how much room the run's checkpoints will take."""
    saves = math.ceil(args.num_train_steps / args.save_interval)
    kept = min(args.max_saved_ckpt + 1, saves)  # one is written before another goes
    if args.keep_interval:
        kept += args.num_train_steps // args.keep_interval
    if args.can_grow:
        kept += 1  # the one from which a longer run goes on
    free = shutil.disk_usage(folder).free
    say(f"disk: {kept * checkpoint_bytes / 1e9:.3g} GB for {kept} checkpoints; {free / 1e9:,.0f} GB are free")


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    pretrain(read_settings(argv))


if __name__ == "__main__":
    main()
