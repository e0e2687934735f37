"""DeBERTaV3's embedding sharing."""

import functools

import pretrain_ablations
import pytest
import samples
import torch
from harness import assert_same_weights, batch_of, last_state, run
from in_transformers import assert_same_logits
from samples import MODERN, going_on

import model
import pretrain_electra

SCRIPT, GDES = "baselines/pretrain_ablations", ["--variant", "gdes"]


@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize("flags", [[], MODERN])
def test_it_starts_as_electra_and_each_loss_moves_its_own_tables(job_for, shards, tmp_path, flags, recipe):
    words = [*samples.pretraining(shards, tmp_path, recipe=recipe)[1:], *flags, *GDES, *samples.NO_DROPOUT]
    args = pretrain_ablations.read_settings(list(map(str, words)))
    corpus, job = pretrain_electra.Corpus(args), job_for(args)
    gdes = pretrain_electra.build_model(args, corpus, {}, functools.partial(pretrain_ablations.Gdes, corpus=corpus))
    plain, batch = (
        pretrain_electra.build_model(args, corpus, {}),
        batch_of(gdes, corpus, corpus.train, range(4), 4, job),
    )
    torch.testing.assert_close(*(network(batch, network.totals(batch)) for network in (gdes, plain)))

    for network in (gdes, plain):
        network.discriminate(batch, batch.masked_ids, network.totals(batch))[0].backward()
    assert all(weight.grad is None for weight in gdes.generator.parameters())
    torch.testing.assert_close(gdes.deltas["word"].weight.grad, plain.generator.encoder.embeddings.word.weight.grad)
    gdes.zero_grad()
    gdes.generate(batch, gdes.totals(batch))[0].backward()
    assert all(weight.grad is None for weight in gdes.deltas.parameters())


@pytest.mark.parametrize("flags, recipe", [([], "paper"), ([], "fast"), (MODERN, "fast")])
def test_it_resumes_and_exports_the_sums(tmp_path, shards, flags, recipe):
    def command(name):
        return [SCRIPT, *samples.pretraining(shards, tmp_path / name, 4, recipe=recipe)[1:], *flags, *GDES]

    assert "will train, but not" not in run(*command("whole"), ranks=2)
    for prelude in (samples.signal_at_step(2), ""):
        run(*command("resumed"), ranks=2, prelude=prelude)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    run("extract_backbone", tmp_path / "whole", "--output", tmp_path / "out")
    state, saved = last_state(tmp_path / "whole")["model"], model.load_model(str(tmp_path / "out"))
    table, delta = state["generator.encoder.embeddings.word.weight"], state["deltas.word.weight"]
    assert delta.any() and torch.equal(saved.weights["encoder.embeddings.word.weight"], table + delta)
    assert_same_logits(tmp_path / "out", "modernbert" if flags else "electra")

    output = run(*going_on(tmp_path / "out", shards, tmp_path / "next", *GDES, "--num_train_steps", 1, script=SCRIPT))
    side_heads = [name for name in state if name.startswith(("match_out.", "restore_"))]  # which no export holds
    assert f"new weights: {side_heads[0] if side_heads else 'none'}" in output
    after = last_state(tmp_path / "next")["model"]  # its one step had a rate of 0
    for name in side_heads:
        del after[name], state[name]
    torch.testing.assert_close(after, state)


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_it_goes_on_from_a_masked_lm(tmp_path, family_files, family):
    run(*going_on(*family_files(family), tmp_path / "run", *GDES, "--num_train_steps", 2, script=SCRIPT))
    run("extract_backbone", tmp_path / "run", "--output", tmp_path / "out")
    assert_same_logits(tmp_path / "out", family)
