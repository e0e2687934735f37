"""What speed.py times: our real steps, and the same work on transformers. Each function returns its `Work`."""

import hashlib
import importlib
import itertools
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models

import finetune_squad
import model

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
VOCAB, CLS, SEP, MASK = 30522, 2, 3, 4
SHAPES = {name: preset.config for name, preset in model.PRESETS.items()}
SHAPES["modernbert"] = model.ModernConfig(22, 768, 12, 1152, 768, 50368, 8192)  # ModernBERT-base
SHAPES["tiny-modernbert"] = model.ModernConfig(2, 32, 2, 32, 32, 50368, 8192)
Loop = Callable[[Callable[[], Any]], Any]  # takes turns for ever, and calls its argument after each


class Work(NamedTuple):
    loop: Loop
    rows: int
    tokens: int
    flops: float  # of the model's own matrix products, without padding or unused logits


def repeating(turn: Callable[[], Any]) -> Loop:
    def loop(after_turn: Callable[[], Any]) -> None:
        while True:
            turn()
            after_turn()

    return loop


def steps_of(train: Callable[[], Any], run: Any = model.Run, steps: int = 1) -> Loop:
    """A trainer's own loop, in which a turn is that many steps. `run` is its class Run."""

    def loop(after_turn: Callable[[], Any]) -> None:
        record, count = run.record, itertools.count(1)

        def record_and_pause(*arguments: Any) -> None:
            record(*arguments)
            if next(count) % steps == 0:
                after_turn()

        with mock.patch.object(run, "record", record_and_pause):
            train()

    return loop


def _pretraining_work(loop: Loop, size: str, rows: int, length: int) -> Work:
    preset = model.PRESETS[size]
    disc, gen = preset.config, preset.config.generator(preset.generator_units_scale)
    heads = length * disc.hidden_size**2 + round(0.15 * length) * gen.embedding_size * (gen.hidden_size + VOCAB)
    return Work(loop, rows, rows * length, rows * (disc.flops(length) + gen.flops(length) + 6 * heads))


def _borrow_our_settings() -> None:
    """Those that our scripts make for their process on a CPU."""
    model.keep_freed_memory()
    model.multiply_with_onednn()


def _autocast(options: tuple[str, ...]) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=CUDA or "bfloat16" in options)


def matrix_products(_: Path, dtype: str, *options: str) -> Work:
    if "settings" in options:
        _borrow_our_settings()
    n = 8192 if CUDA else 1024
    x = torch.randn(n, n, device=DEVICE, dtype=getattr(torch, dtype))
    return Work(repeating(lambda: sum(len(x @ x) for _ in range(20))), 0, 0, 20 * 2 * n**3)


def write_random_shards(folder: Path, rows: int, length: int, shards: int = 1, vocab: int = VOCAB) -> None:
    """Full rows of random tokens. All shards are links to one file, so that a huge corpus fits the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, vocab))]
    text = Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)})).to_str()
    (folder / "tokenizer.json").write_text(text)
    ids = np.random.default_rng(0).integers(5, vocab, (rows, length), np.uint16)
    ids[:, 0], ids[:, [length // 2, -1]] = CLS, SEP
    paths = [folder / f"train-{index:05d}.npy" for index in range(shards)]
    np.save(paths[0], ids)
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    raw = paths[0].read_bytes()
    facts = {"bytes": len(raw), "ends": model.ends_of(str(paths[0])), "sha256": model.sha256(paths[0])}
    entries = [{"file": path.name, "rows": rows} | facts for path in paths]
    manifest = {"format_version": 1, "length": length, "dtype": "uint16", "train": entries, "valid": []}
    manifest["special_ids"] = {"pad": 0, "cls": CLS, "sep": SEP, "mask": MASK}
    manifest["tokenizer_sha256"] = hashlib.sha256(text.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))


def endless_run(scratch: Path, size: str, rows: int, length: int) -> list[str]:
    """The flags of a pre-training run on random rows that neither ends nor saves."""
    write_random_shards(scratch / "shards", 1024, length)
    flags = (
        f"--model_name {size} --global_batch_size {rows} --num_train_steps 1000000 --save_interval 1000000 --do_train"
    )
    return [*flags.split(), "--data", str(scratch / "shards"), "--output_dir", str(scratch / "run")]


def our_pretraining(scratch: Path, size: str, rows: int, length: int, *flags: str, checkout: str = "") -> Work:
    """pretrain_electra.py itself, from this checkout or another: reading, masking, the stop vote and the update."""
    words = [*endless_run(scratch, size, rows, length), "--recipe", "paper", *flags]
    if checkout:
        sys.path.insert(0, checkout)
        del sys.modules["model"]
    script = importlib.import_module("pretrain_electra")
    return _pretraining_work(steps_of(lambda: script.main(words), script.Run), size, rows, length)


def another_checkout(scratch: Path, checkout: str, *arguments: Any) -> Work:
    return our_pretraining(scratch, *arguments, checkout=checkout)


def their_pretraining(_: Path, size: str, rows: int, length: int, *options: str) -> Work:
    """Plain: the two models as they come. "tuned": logits at the masked positions only. Batches cost them nothing."""
    import transformers

    if "settings" in options:
        _borrow_our_settings()
    preset = model.PRESETS[size]
    config = preset.config.generator(preset.generator_units_scale)
    generator = transformers.ElectraForMaskedLM(transformers.ElectraConfig(**asdict(config)))
    discriminator = transformers.ElectraForPreTraining(transformers.ElectraConfig(**asdict(preset.config)))
    generator.electra.embeddings = discriminator.electra.embeddings
    generator.generator_lm_head.weight = discriminator.electra.embeddings.word_embeddings.weight
    both = torch.nn.ModuleList([generator, discriminator]).to(DEVICE).train()
    optimizer = torch.optim.AdamW(both.parameters(), 1e-5, fused=True)
    if "compiled" in options:  # in the same pieces as ours
        layers = [*generator.electra.encoder.layer, *discriminator.electra.encoder.layer]
        for module in [generator.electra, discriminator] if CUDA else layers:
            module.compile(dynamic=False)
    ids = torch.randint(5, VOCAB, (rows, length), device=DEVICE)
    inputs = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}

    def turn() -> None:
        positions = torch.rand(rows, length, device=DEVICE).topk(round(0.15 * length)).indices
        masked, targets = ids.scatter(1, positions, MASK), ids.gather(1, positions)
        with _autocast(options):
            if "tuned" in options:
                states = generator.electra(masked, **inputs).last_hidden_state.take_along_dim(positions[..., None], 1)
                logits = generator.generator_lm_head(generator.generator_predictions(states))
                loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
            else:
                out = generator(masked, **inputs, labels=torch.full_like(ids, -100).scatter(1, positions, targets))
                loss, logits = out.loss, out.logits.detach()[torch.arange(rows, device=DEVICE)[:, None], positions]
            samples = torch.multinomial(logits.detach().float().softmax(-1).flatten(0, 1), 1).view(rows, -1)
            corrupted = ids.scatter(1, positions, samples)
            loss = loss + 50 * discriminator(corrupted, **inputs, labels=(corrupted != ids).long()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(both.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return _pretraining_work(repeating(turn), size, rows, length)


def _squad_batches(rows: int, grouped: bool) -> list[list[int]]:
    """Two batches of lengths spread as SQuAD's are, with mean 161: at random, or grouped so that nothing is padded."""
    spread = statistics.NormalDist(5.025, 0.34)
    lengths = [min(384, round(np.exp(spread.inv_cdf((i + 0.5) / (2 * rows))))) for i in range(2 * rows)]
    if grouped:
        return [[round(statistics.mean(half))] * rows for half in (lengths[:rows], lengths[rows:])]
    return [lengths[::2], lengths[1::2]]


def _squad_work(loop: Loop, size: str, batches: list[list[int]], training: bool) -> Work:
    lengths = [n for batch in batches for n in batch]
    flops = sum(map(SHAPES[size].flops, lengths))
    return Work(loop, len(lengths), sum(lengths), flops if training else flops / 3)


def our_squad(scratch: Path, size: str, rows: int, task: str) -> Work:
    """With the linear head, as the peer has. Training takes random batches; prediction sorts, and also decodes."""
    endless: dict[str, Any] = {"num_train_steps": 10**6, "save_interval": 10**6, "lr": 1e-5, "layerwise_decay": 1}
    args = finetune_squad.Settings(output_dir=scratch, max_seq_length=384, max_answer_length=30, **endless)
    job, batches = model.Job(args), _squad_batches(rows, grouped=task == "predict")
    reader = finetune_squad.Reader(SHAPES[size], "linear").to(job.device)
    job.choose_kernels(reader, 384)
    rng, windows = np.random.default_rng(0), []
    for index, n in enumerate(n for batch in batches for n in batch):
        ids, offsets = rng.integers(5, VOCAB, n - 1), np.arange(2 * (n - 15)).reshape(-1, 2)
        windows.append(finetune_squad.Window(index, ids[:14], ids[14:], offsets, np.ones(n - 15, bool), 20, 22))
    if task == "predict":
        return _squad_work(repeating(lambda: finetune_squad.predict(reader, windows, SEP, job)), size, batches, False)
    work: Any = object.__new__(finetune_squad.QuestionAnswering)  # with these windows in place of a file's
    vars(work).update(model=reader, rows=windows, sep=SEP, job=job, info={}, dev=None, chance=99)
    run = model.Run.open(job, "bench", "", rows)
    saved = model.SavedModel(reader.encoder.config, {}, Tokenizer(models.WordPiece()), {})
    return _squad_work(steps_of(lambda: finetune_squad.train(work, job, run, saved), steps=2), size, batches, True)


def _their_config(size: str) -> Any:
    import transformers

    keys = model.FAMILIES[SHAPES[size].architecture].keys
    values = {keys.get(name, name): x for name, x in asdict(SHAPES[size]).items()}
    return transformers.AutoConfig.for_model(values.pop("architecture"), **values)


def their_squad(_: Path, size: str, rows: int, task: str, *options: str) -> Work:
    import transformers

    if "settings" in options:
        _borrow_our_settings()
    reader = transformers.AutoModelForQuestionAnswering.from_config(_their_config(size))
    reader.to(DEVICE).train(task == "train")
    optimizer = torch.optim.AdamW(reader.parameters(), 1e-5, fused=True)
    batches = _squad_batches(rows, "grouped" in options)
    labels = {name: torch.full([rows], 20, device=DEVICE) for name in ("start_positions", "end_positions")}

    def turn() -> None:
        for lengths in batches:
            real = torch.arange(max(lengths) if "grouped" in options else 384) < torch.tensor(lengths)[:, None]
            ids, mask = torch.randint(5, VOCAB, real.shape).to(DEVICE), real.long().to(DEVICE)
            with _autocast(options), torch.inference_mode(task == "predict"):
                segments = {"token_type_ids": mask} if SHAPES[size].type_vocab_size else {}
                out = reader(ids, attention_mask=mask, **segments, **(labels if task == "train" else {}))
            if task == "predict":
                out.start_logits.cpu(), out.end_logits.cpu()
                continue
            out.loss.backward()
            torch.nn.utils.clip_grad_norm_(reader.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return _squad_work(repeating(turn), size, batches, task == "train")


def _encoding(encode: Callable[[torch.Tensor], Any], size: str, length: int) -> Work:
    ids = torch.randint(5, VOCAB, (1, length), device=DEVICE)

    def turn() -> None:
        with _autocast(()), torch.inference_mode():
            encode(ids)

    return Work(repeating(turn), 1, length, SHAPES[size].flops(length) / 3)


def our_long_row(scratch: Path, size: str, length: int) -> Work:
    """The states of one row."""
    job = model.Job(model.TrainingSettings(output_dir=scratch))
    encoder = model.Encoder(SHAPES[size]).to(job.device).eval()
    job.choose_kernels(encoder, length)
    return _encoding(lambda ids: encoder(ids, ids, ids >= 0), size, length)


def their_long_row(_: Path, size: str, length: int) -> Work:
    import transformers

    _borrow_our_settings()
    return _encoding(transformers.AutoModel.from_config(_their_config(size)).to(DEVICE).eval(), size, length)
