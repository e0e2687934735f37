"""The ELECTRA paper's ablations, Electric, and DeBERTaV3's embedding sharing. Only the model and its loss differ.

    torchrun --nproc_per_node 8 baselines/pretrain_ablations.py --variant electra-15 --data shards --output_dir run

It takes pretrain_electra.py's flags. gdes suits both recipes and architectures, and the others keep to the paper's. A
run exports and fine-tunes like any other. Copied elsewhere, it needs model.py and pretrain_electra.py beside it.
"""

import copy
import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import model as m
import pretrain_electra
from pretrain_electra import Batch, Corpus


class Variant(pretrain_electra.Electra):
    """ELECTRA's networks, which `change` then alters. The one to fine-tune is still called the discriminator."""

    defaults: dict[str, Any] = {}  # of flags, where they aren't ELECTRA's
    fixed: tuple[str, ...] = ()  # flags that the variant has no use for

    def __init__(self, configs: dict[str, m.Config], args: pretrain_electra.Settings, corpus: Corpus) -> None:
        generator = configs["discriminator"].generator(args.generator_units_scale, args.generator_layers_scale)
        super().__init__({"discriminator": configs["discriminator"], "generator": generator} | configs, args)
        self.special, self.mask_prob = corpus.special, args.mask_prob
        self.change(corpus)

    def change(self, corpus: Corpus) -> None:
        pass

    def head_flops(self) -> int:
        return 6 * self.config.embedding_size * self.config.vocab_size


def _chosen(batch: Batch) -> Tensor:
    """The positions [rows, length] that were chosen for masking."""
    return torch.zeros_like(batch.real).scatter(1, batch.positions, batch.used)


def _log_probs_of(tokens: Tensor, log_probs: Tensor) -> Tensor:
    return log_probs.gather(-1, tokens[..., None])[..., 0]


class Electra15(Variant):
    """The discriminator's loss covers only the chosen positions."""

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        calls = self.discriminator(corrupted, batch.segments, batch.real)
        return self.judge(calls, corrupted != batch.ids, _chosen(batch)) / totals[0], calls


class ReplaceMlm(Variant):
    """The main network reads the generator's samples, and predicts the original token at the chosen positions."""

    defaults = {"disc_weight": 1.0}  # the paper gives none, and both losses are cross-entropies over the vocabulary

    def change(self, corpus: Corpus) -> None:
        self.discriminator = m.Generator(self.config, self.generator.encoder.embeddings)

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.discriminator(corrupted, batch.segments, batch.real, batch.positions)
        losses = -_log_probs_of(batch.ids.gather(1, batch.positions), logits.float().log_softmax(-1))
        self.metrics["disc_loss"] = m.mean_over(losses, batch.used)
        return (losses * batch.used).sum() / totals[0], torch.zeros_like(corrupted)

    def flops_per_token(self, length: int, mask_prob: float) -> float:
        return super().flops_per_token(length, mask_prob) + mask_prob * self.head_flops()


class AllTokensMlm(ReplaceMlm):
    """It predicts the original at every position, and may copy its input with a probability of its choice."""

    def change(self, corpus: Corpus) -> None:
        super().change(corpus)
        self.copy = m.linear(self.config.hidden_size, 1)

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        x = self.discriminator.encoder(corrupted, batch.segments, batch.real)
        keep = self.copy(x)[..., 0].float()
        predicted = F.logsigmoid(-keep) + _log_probs_of(batch.ids, self.discriminator.logits(x).float().log_softmax(-1))
        losses = -torch.where(corrupted == batch.ids, predicted.logaddexp(F.logsigmoid(keep)), predicted)
        self.metrics["disc_loss"] = m.mean_over(losses, batch.real)
        return (losses * batch.real).sum() / totals[1], -keep

    def flops_per_token(self, length: int, mask_prob: float) -> float:
        return super().flops_per_token(length, mask_prob) + (1 - mask_prob) * self.head_flops()


class Untied(Variant):
    """The generator has tables of its own, at its own width."""

    defaults = {"generator_units_scale": 1.0}  # the paper compares tying at equal sizes

    def change(self, corpus: Corpus) -> None:
        config = self.configs["generator"]
        self.configs["generator"] = replace(config, embedding_size=config.hidden_size)
        self.generator = m.Generator(self.configs["generator"])


class AllTied(Variant):
    """One encoder serves both heads."""

    fixed = ("generator_units_scale", "generator_layers_scale", "init_generator")

    def change(self, corpus: Corpus) -> None:
        self.configs["generator"] = self.config
        self.generator = m.Generator(self.config)
        self.generator.encoder = self.discriminator.encoder


class Frequencies(nn.Module):
    """The same logits at every position: those of the tokens' counts in up to 2²⁴ positions of the training rows."""

    def __init__(self, corpus: Corpus, vocab: int) -> None:
        super().__init__()
        logits = corpus.token_counts(vocab).clamp(min=1e-3).log()  # an unseen token's loss stays finite
        self.logits = nn.Buffer(F.pad(logits, (0, -vocab % 128), value=-math.inf))

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor, positions: Tensor) -> Tensor:
        return self.logits.expand(*positions.shape, -1)


class UnigramGenerator(Variant):
    """Replacements are drawn by their frequency in the training text."""

    fixed = AllTied.fixed

    def change(self, corpus: Corpus) -> None:
        del self.configs["generator"]
        self.generator = Frequencies(corpus, self.config.vocab_size)


class TwoTowers(m.Generator):
    """Logits [rows, length, vocab] for each token from all the others, out of one encoder for each side."""

    def __init__(self, config: m.Config, embeddings: m.Embeddings) -> None:
        super().__init__(config, embeddings)
        self.rightward = m.Encoder(config, embeddings)
        self.lm_dense = m.linear(2 * config.hidden_size, config.embedding_size)

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor, positions: Tensor | None = None) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        leftward, states = places[None] <= places[:, None], []  # [queries, keys]
        for tower, visible, shift in ((self.encoder, leftward, 1), (self.rightward, leftward.T, -1)):
            x = tower.project(tower.embeddings(ids, segments)).float()
            bias = torch.where(visible & real[:, None, None], 0.0, -10000.0)
            for layer in tower.layers:
                x = layer(x, bias)
            states.append(x.roll(shift, 1))  # so that neither has seen the token itself
        return self.logits(torch.cat(states, -1))


class Electric(Variant):
    """An energy-based cloze model, trained by noise-contrastive estimation against the two towers."""

    defaults = {"generator_units_scale": 0.25}
    fixed = ("init_generator", "replace_prob")

    def change(self, corpus: Corpus) -> None:
        self.generator = TwoTowers(self.configs.pop("generator"), self.discriminator.encoder.embeddings)

    def _candidates(self, ids: Tensor) -> Tensor:
        return functools.reduce(torch.logical_and, (ids != special for special in self.special))

    def totals(self, batch: Batch) -> Tensor:
        return torch.cat([super().totals(batch), self._candidates(batch.ids).sum()[None]])

    def forward(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ids, segments, real, _, positions, used, uniforms = batch
        log_q = self.generator(ids, segments, real).float().log_softmax(-1)  # of the rows as they are, unmasked
        losses, candidates = -_log_probs_of(ids, log_q), self._candidates(ids)
        self.metrics = {"gen_loss": m.mean_over(losses, candidates)}

        log_q, targets = log_q.detach(), ids.gather(1, positions)
        at_chosen = log_q.take_along_dim(positions[..., None], 1)
        samples = m.loss_and_sample(at_chosen, targets, uniforms, self.args.temperature, self.args.disallow_correct)[1]
        corrupted = ids.scatter(1, positions, samples.where(used, targets))
        energy = self.discriminator(corrupted, segments, real)
        calls = energy + _log_probs_of(corrupted, log_q) + math.log(self.mask_prob / (1 - self.mask_prob))

        loss = self.args.gen_weight * (losses * candidates).sum() / (totals[2] + 1e-6)
        loss = loss + self.args.disc_weight * self.judge(calls, _chosen(batch), real) / (totals[1] + 1e-6)
        return loss, calls.detach(), corrupted

    def flops_per_token(self, length: int, mask_prob: float) -> float:
        towers = 2 * self.generator.encoder.config.flops(length) / length
        return super().flops_per_token(length, mask_prob) + towers + self.head_flops()


class Corrected(nn.Module):
    """The generator's table, through which no gradient passes, plus a correction. It is saved as their sum."""

    def __init__(self, table: nn.Module, delta: nn.Module) -> None:
        super().__init__()
        self.parts: tuple[Any, Any] = (table, delta)  # in a tuple they stay their owners' weights
        self.table_is_loaded = False
        table.register_load_state_dict_post_hook(lambda *_: setattr(self, "table_is_loaded", True))

    @property
    def weight(self) -> Tensor:
        return self.parts[0].weight.detach() + self.parts[1].weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.parts[0](ids).detach() + self.parts[1](ids)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """The fast recipe treats the correction as it treats the table."""
        return self.parts[1].parameters()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.detach()

    @torch.no_grad()
    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:  # type: ignore[override]
        """A new generator takes the table too. From a checkpoint, both parts are loaded after this, bit for bit."""
        table, delta = (part.weight for part in self.parts)
        if not self.table_is_loaded:
            table.copy_(weights[f"{prefix}weight"])
        delta.copy_(weights[f"{prefix}weight"] - table)


class Gdes(Variant):
    """Gradient-disentangled embedding sharing (He, Gao and Chen, 2021): the two losses don't pull one table apart."""

    def change(self, corpus: Corpus) -> None:
        tables = self.generator.encoder.embeddings
        self.discriminator.encoder.embeddings = own = copy.deepcopy(tables)  # with a LayerNorm of its own
        self.deltas = nn.ModuleDict()
        for name, table in tables.named_children():
            if name != "norm" and table.weight is not None:
                self.deltas[name] = getattr(own, name)
                nn.init.zeros_(getattr(own, name).weight)
                setattr(own, name, Corrected(table, self.deltas[name]))


VARIANTS: dict[str, type[Variant]] = {
    "electra-15": Electra15,
    "replace-mlm": ReplaceMlm,
    "all-tokens-mlm": AllTokensMlm,
    "untied": Untied,
    "all-tied": AllTied,
    "unigram-generator": UnigramGenerator,
    "electric": Electric,
    "gdes": Gdes,
}


@dataclass(frozen=True, kw_only=True)
class Settings(pretrain_electra.Settings):
    variant: str = m.flag(MISSING, "what to change", list(VARIANTS), group="the loss")


def read_settings(argv: list[str] | None = None) -> Settings:
    given = m.read_flags(Settings, __doc__, argv)
    variant = VARIANTS[given["variant"]]
    if ignored := [name for name in variant.fixed if name in given] + ["objective"] * (given.get("objective") == "mlm"):
        raise m.UserError(f"--variant {given['variant']} has no use for --{ignored[0]}; drop it")
    own = {"objective": "electra"} | variant.defaults  # these hold when it goes on from a model too
    for name, usual in () if variant is Gdes else (("recipe", "paper"), ("architecture", "electra")):
        own[name] = usual
        if given.get(name, usual) != usual:
            raise m.UserError(f"this variant is defined on the paper's {name}; drop --{name} {given[name]}")
    return Settings(**pretrain_electra.with_preset(own | given | {"given": (*own, *given["given"])}))


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = read_settings(argv)
    held = m.newest_state(args.output_dir).get("settings", {"variant": args.variant}).get("variant")
    if held != args.variant:
        raise m.UserError(f"{args.output_dir} holds a run with variant = {held}; repeat that, or choose another folder")
    pretrain_electra.pretrain(args, functools.partial(VARIANTS[args.variant], corpus=Corpus(args)))


if __name__ == "__main__":
    main()
