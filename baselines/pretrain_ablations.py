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
from model import UserError
from pretrain_electra import Batch, Corpus

_GENERATOR_FLAGS = ("generator_units_scale", "generator_layers_scale", "init_generator")


class Variant(pretrain_electra.Electra):
    """ELECTRA's networks, which `change` then alters. The one to fine-tune is still called the discriminator."""

    defaults: dict[str, Any] = {}  # of flags, where they aren't ELECTRA's
    unused: tuple[str, ...] = ()  # flags that the variant has no use for
    defined_on = {"recipe": "paper", "architecture": "electra"}  # flags that may have no other value

    def __init__(self, configs: dict[str, m.Config], args: pretrain_electra.Settings, corpus: Corpus) -> None:
        discriminator = configs["discriminator"]
        generator = configs.get("generator")
        if generator is None:  # a checkpoint lists only a generator that can be exported
            generator = discriminator.generator(args.generator_units_scale, args.generator_layers_scale)
        super().__init__({"discriminator": discriminator, "generator": generator}, args)
        self.change(corpus)

    def change(self, corpus: Corpus) -> None:
        """Alter the networks. A variant that differs only in its loss leaves them be."""


def _chosen(batch: Batch) -> Tensor:
    """Return whether each position [rows, length] was chosen for masking."""
    return torch.zeros_like(batch.real).scatter(1, batch.positions, batch.used)


def _log_probs(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(-1)


def _pick(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Return each token's entry in the `log_probs` [..., vocab] of its place."""
    return log_probs.gather(-1, tokens[..., None])[..., 0]


# ---- Other losses ----------------------------------------------------------------------------------------------------


class Electra15(Variant):
    """The discriminator's loss covers only the chosen positions."""

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        calls = self.discriminator(corrupted, batch.segments, batch.real)
        loss = self.judge(calls, corrupted != batch.ids, _chosen(batch))
        return loss / totals[0], calls


class ReplaceMlm(Variant):
    """The main network reads the generator's samples, and predicts the original token at the chosen positions."""

    defaults = {"disc_weight": 1.0}  # the paper gives none, and both losses are cross-entropies over the vocabulary

    def change(self, corpus: Corpus) -> None:
        self.discriminator = m.Generator(self.config, self.generator.encoder.embeddings)

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.discriminator(corrupted, batch.segments, batch.real, batch.positions)
        targets = batch.ids.gather(1, batch.positions)
        losses = -_pick(_log_probs(logits), targets)
        self.metrics["disc_loss"] = m.mean_over(losses, batch.used)
        no_calls = torch.zeros_like(corrupted)
        return (losses * batch.used).sum() / totals[0], no_calls


class AllTokensMlm(ReplaceMlm):
    """It predicts the original at every position, and may copy its input with a probability of its choice."""

    def change(self, corpus: Corpus) -> None:
        super().change(corpus)
        self.copy = m.linear(self.config.hidden_size, 1)

    def discriminate(self, batch: Batch, corrupted: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        x = self.discriminator.encoder(corrupted, batch.segments, batch.real)
        keep = self.copy(x)[..., 0].float()  # the logit of copying
        # These are logarithms of the chances of getting the original: by predicting it, and by copying it.
        not_copying = F.logsigmoid(-keep)
        predicted = not_copying + _pick(_log_probs(self.discriminator.logits(x)), batch.ids)
        either = predicted.logaddexp(F.logsigmoid(keep))
        losses = -torch.where(corrupted == batch.ids, either, predicted)
        self.metrics["disc_loss"] = m.mean_over(losses, batch.real)
        return (losses * batch.real).sum() / totals[1], -keep


# ---- Other generators ------------------------------------------------------------------------------------------------


class Untied(Variant):
    """The generator has tables of its own, at its own width."""

    defaults = {"generator_units_scale": 1.0}  # the paper compares tying at equal sizes

    def change(self, corpus: Corpus) -> None:
        config = self.configs["generator"]
        self.configs["generator"] = replace(config, embedding_size=config.hidden_size)
        self.generator = m.Generator(self.configs["generator"])


class AllTied(Variant):
    """One encoder serves both heads."""

    unused = _GENERATOR_FLAGS

    def change(self, corpus: Corpus) -> None:
        self.configs["generator"] = self.config
        self.generator = m.Generator(self.config)
        self.generator.encoder = self.discriminator.encoder


class Frequencies(nn.Module):
    """The same logits at every position: those of the tokens' counts in up to 2²⁴ positions of the training rows."""

    def __init__(self, corpus: Corpus, vocab: int) -> None:
        super().__init__()
        counts = corpus.token_counts(vocab).clamp(min=1e-3)  # an unseen token's loss stays finite
        padding = -vocab % m.VOCAB_BLOCK
        self.logits = nn.Buffer(F.pad(counts.log(), (0, padding), value=-math.inf))

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor, positions: Tensor) -> Tensor:
        return self.logits.expand(*positions.shape, -1)


class UnigramGenerator(Variant):
    """Replacements are drawn by their frequency in the training text."""

    unused = (*_GENERATOR_FLAGS, "restore_weight")
    rebuilt = ("generator.",)  # from each run's own text

    def change(self, corpus: Corpus) -> None:
        del self.configs["generator"]
        self.generator = Frequencies(corpus, self.config.vocab_size)


# ---- Electric --------------------------------------------------------------------------------------------------------


class TwoTowers(m.Generator):
    """Gives logits [rows, length, vocab] for each token from all the others, out of one encoder for each side."""

    def __init__(self, config: m.Config, embeddings: m.Embeddings) -> None:
        super().__init__(config, embeddings)
        self.rightward = m.Encoder(config, embeddings)
        self.lm_dense = m.linear(2 * config.hidden_size, config.embedding_size)

    def forward(self, ids: Tensor, segments: Tensor, real: Tensor, positions: Tensor | None = None) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        leftward = places[None] <= places[:, None]  # [queries, keys]
        keys = real[:, None, None]
        # A token gets its neighbours' states, so that neither tower has seen the token itself.
        left = _one_sided(self.encoder, ids, segments, leftward & keys).roll(1, 1)
        right = _one_sided(self.rightward, ids, segments, leftward.T & keys).roll(-1, 1)
        return self.logits(torch.cat([left, right], -1))


def _one_sided(tower: m.Encoder, ids: Tensor, segments: Tensor, visible: Tensor) -> Tensor:
    """Return the tower's states when each query sees only the `visible` keys."""
    x = tower.project(tower.embeddings(ids, segments)).float()
    bias = torch.where(visible, 0.0, -10000.0)
    for layer in tower.layers:
        x = layer(x, bias)
    return x


class Electric(Variant):
    """An energy-based cloze model, trained by noise-contrastive estimation against the two towers."""

    defaults = {"generator_units_scale": 0.25}
    unused = ("init_generator", "replace_prob", "restore_weight")

    def change(self, corpus: Corpus) -> None:
        self.special = corpus.special
        config = self.configs.pop("generator")
        self.generator = TwoTowers(config, self.discriminator.encoder.embeddings)

    def _candidates(self, ids: Tensor) -> Tensor:
        """Return whether each token is an ordinary one, which the towers must predict."""
        differs = [ids != special for special in self.special]
        return functools.reduce(torch.logical_and, differs)

    def totals(self, batch: Batch) -> Tensor:
        candidates = self._candidates(batch.ids).sum()
        return torch.cat([super().totals(batch), candidates[None]])

    def forward(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        args = self.args
        _, real_tokens, all_candidates = totals + 1e-6

        # The towers read the rows as they are, unmasked.
        log_q = _log_probs(self.generator(batch.ids, batch.segments, batch.real))
        losses = -_pick(log_q, batch.ids)
        candidates = self._candidates(batch.ids)
        self.metrics = {"gen_loss": m.mean_over(losses, candidates)}

        # Their samples are the noise.
        log_q = log_q.detach()
        targets = batch.ids.gather(1, batch.positions)
        at_chosen = log_q.take_along_dim(batch.positions[..., None], 1)
        _, samples, _ = m.loss_and_sample(at_chosen, targets, batch.uniforms, args.temperature, args.disallow_correct)
        corrupted = batch.ids.scatter(1, batch.positions, samples.where(batch.used, targets))

        # The odds that a token is noise follow from its energy, its chance as noise, and the share of noise.
        energy = self.discriminator(corrupted, batch.segments, batch.real)
        prior_odds = args.mask_prob / (1 - args.mask_prob)
        calls = energy + _pick(log_q, corrupted) + math.log(prior_odds)

        gen_loss = args.gen_weight * (losses * candidates).sum() / all_candidates
        disc_loss = args.disc_weight * self.judge(calls, _chosen(batch), batch.real) / real_tokens
        return gen_loss + disc_loss, calls.detach(), corrupted


# ---- DeBERTaV3's sharing ---------------------------------------------------------------------------------------------


class Corrected(nn.Module):
    """The generator's table, through which no gradient passes, plus a correction. It is saved as their sum."""

    def __init__(self, table: nn.Module, delta: nn.Module) -> None:
        super().__init__()
        self.parts: tuple[Any, Any] = (table, delta)  # in a tuple they stay their owners' weights
        self.table_is_loaded = False
        table.register_load_state_dict_post_hook(lambda *_: setattr(self, "table_is_loaded", True))

    @property
    def weight(self) -> Tensor:
        table, delta = self.parts
        return table.weight.detach() + delta.weight

    def forward(self, ids: Tensor) -> Tensor:
        table, delta = self.parts
        return table(ids).detach() + delta(ids)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yield the correction, so that the fast recipe treats it as it treats the table."""
        _, delta = self.parts
        return delta.parameters()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.detach()

    @torch.no_grad()
    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:  # type: ignore[override]
        """Set the correction so that the sum is the saved one. A checkpoint then loads both parts, bit for bit."""
        table, delta = self.parts
        saved = weights[f"{prefix}weight"]
        if not self.table_is_loaded:  # the generator is new, and takes the table too
            table.weight.copy_(saved)
        delta.weight.copy_(saved - table.weight)


class Gdes(Variant):
    """Gradient-disentangled embedding sharing (He, Gao and Chen, 2021): the two losses don't pull one table apart."""

    defined_on = {}
    rebuilt = ("deltas.",)  # from the two networks' tables

    def change(self, corpus: Corpus) -> None:
        tables = self.generator.encoder.embeddings
        own = copy.deepcopy(tables)  # with a LayerNorm of its own
        self.discriminator.encoder.embeddings = own
        self.deltas = nn.ModuleDict()
        for name, table in tables.named_children():
            if name == "norm" or table.weight is None:
                continue
            delta = getattr(own, name)
            nn.init.zeros_(delta.weight)
            self.deltas[name] = delta
            setattr(own, name, Corrected(table, delta))


# ---- The command -----------------------------------------------------------------------------------------------------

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

    @property
    def shares_embeddings(self) -> bool:
        return VARIANTS[self.variant] is not Untied


def read_settings(argv: list[str] | None = None) -> Settings:
    given = m.read_flags(Settings, __doc__, argv)
    variant = VARIANTS[given["variant"]]
    ignored = [name for name in variant.unused if name in given]
    if given.get("objective") == "mlm":
        ignored.append("objective")
    if ignored:
        raise UserError(f"--variant {given['variant']} has no use for --{ignored[0]}; drop it")
    for name, usual in variant.defined_on.items():
        if given.get(name, usual) != usual:
            raise UserError(f"this variant is defined on the paper's {name}; drop --{name} {given[name]}")

    # The variant's own values count as given, so that they hold when it goes on from a model too.
    own = {"objective": "electra"} | variant.defaults | variant.defined_on
    values = own | given
    values["given"] = (*own, *given["given"])
    return Settings(**pretrain_electra.with_preset(values))


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = read_settings(argv)
    state = m.newest_state(args.output_dir)
    held = state["settings"].get("variant") if state else args.variant
    if held != args.variant:
        raise UserError(f"{args.output_dir} holds a run with variant = {held}; repeat that, or choose another folder")
    kind = functools.partial(VARIANTS[args.variant], corpus=Corpus(args))
    pretrain_electra.pretrain(args, kind)


if __name__ == "__main__":
    main()
