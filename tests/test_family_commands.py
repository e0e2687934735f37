"""Other architectures through the real commands: continuing, every task, and ELECTRA's objective on ModernBERT."""

import json

import families
import numpy as np
import pytest
import safetensors.torch
import samples
import torch
import transformers
from harness import assert_same_weights, last_state, load, refuse, run
from samples import MODERN
from test_families import rows_of

import model

KINDS = ["roberta", "distilbert", "modernbert"]


@pytest.fixture(scope="module")
def start(tmp_path_factory, corpus):
    """A family's masked LM with a pooler, where it can have one, and shards made with its tokenizer."""
    root = tmp_path_factory.mktemp("families")

    def make(family):
        if not (root / family).exists():
            families.write(root / family, family, "PreTraining" if family == "bert" else "MaskedLM")
            if family == "roberta":
                file = root / family / "model.safetensors"
                pooler = {
                    "roberta.pooler.dense.weight": torch.randn(32, 32),
                    "roberta.pooler.dense.bias": torch.ones(32),
                }
                safetensors.torch.save_file(safetensors.torch.load_file(file) | pooler, file)
            flags = ["--tokenizer", root / family, "--max_seq_length", 32, "--valid_fraction", 0.1]
            run("prepare_data", "--input", corpus, "--output", root / f"{family}-shards", *flags)
        return root / family, root / f"{family}-shards"

    return make


def going_on(source, shards, output, *flags, script="pretrain_electra"):
    sizes = ["--global_batch_size", 4, "--dtype", "float32", "--log_interval", 1]
    return [script, "--init", source, "--data", shards, "--output_dir", output, *sizes, *flags]


def assert_untouched(source, export):
    before, after = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (source, export))
    for name in before:
        if "pooler" in name or "seq_relationship" in name:
            assert torch.equal(before[name], after[name])
        if name == "roberta.embeddings.position_embeddings.weight":
            assert torch.equal(before[name][:2], after[name][:2]) and not torch.equal(before[name], after[name])


@torch.no_grad()
def assert_same_logits(folder, family, kind=model.Discriminator):
    saved, task = model.load_model(str(folder)), "MaskedLM" if kind is model.Generator else "TokenClassification"
    theirs, tokenizer = families.load(folder, "PreTraining" if family == "electra" else task)
    assert saved.load_into(network := kind(saved.config).eval()) == [] and theirs.config.model_type == family
    rows, inputs = rows_of(saved.tokenizer, tokenizer)
    expected = theirs(**inputs).logits[rows[2]].reshape(int(rows[2].sum()), -1)
    actual = network.logits(network.encoder(*rows))[rows[2]].reshape(len(expected), -1)
    torch.testing.assert_close(actual[:, : expected.shape[1]], expected, atol=1e-4, rtol=0)


def test_rows_are_laid_out_as_robertas(start):
    source, shards = start("roberta")
    rows = np.concatenate([samples.rows(shards), samples.rows(shards, "valid")])
    seps = [np.flatnonzero(row == 2) for row in rows]
    assert {len(x) for x in seps} == {1, 3} and all(x[1] == x[0] + 1 < x[2] - 1 for x in seps if len(x) == 3)
    lines = [" ".join(document) for document in samples.documents()]  # with no word run into the next
    expected = transformers.AutoTokenizer.from_pretrained(source)(lines, add_special_tokens=False).input_ids
    assert sorted(rows[rows > 2].tolist()) == sorted(sum(expected, []))


@pytest.mark.parametrize("family", ["bert", *KINDS])
def test_a_masked_lm_goes_on_as_what_it_is(tmp_path, start, family):
    source, shards = start(family)
    command = going_on(source, shards, tmp_path / "run", "--batch_size", 16, "--num_accumulated", 2)
    command = command[:7] + command[9:]  # without --global_batch_size
    run(*command, prelude=samples.signal_at_step(2))
    run(*command)
    settings = last_state(tmp_path / "run")["settings"]
    assert settings["objective"] == "mlm" and settings["mask_prob"] == (0.3 if family == "modernbert" else 0.15)
    assert settings["num_train_steps"] == -(-3 * len(samples.rows(shards)) // 32) > 10  # the least that it takes
    run("extract_backbone", tmp_path / "run", "--output", tmp_path / "out")
    assert_same_logits(tmp_path / "out", family, model.Generator)
    assert_untouched(source, tmp_path / "out")


@pytest.mark.parametrize("family, layers", [("roberta", [1]), ("distilbert", [1]), ("modernbert", [0, 1])])
def test_a_masked_lm_gives_its_own_generator(tmp_path, start, family, layers):
    source, shards = start(family)
    flags = ["--objective", "electra", "--num_train_steps", 2, "--lr", 1e-3]
    output = run(*going_on(source, shards, tmp_path / "run", *flags), ranks=2)
    assert f"generator: from the head and the layers {layers} of" in output and "will train, but not" not in output
    own, cut = model.load_model(str(source)).weights, model.load_model(str(tmp_path / "run"), "generator").weights
    for i, layer in enumerate(layers):
        assert model.difference(cut[f"encoder.layers.{i}.up.weight"], own[f"encoder.layers.{layer}.up.weight"]) < 0.05
    run("extract_backbone", tmp_path / "run", "--output", tmp_path / "out")
    assert_same_logits(tmp_path / "out", family)
    assert_same_logits(tmp_path / "out/generator", family, model.Generator)
    assert_untouched(source, tmp_path / "out")
    assert "new weights: none" in run(*going_on(tmp_path / "out", shards, tmp_path / "next", "--num_train_steps", 1))


def test_starts_that_make_no_sense_are_refused(tmp_path, start):
    source, shards = start("roberta")
    command = going_on(source, shards, tmp_path / "run")
    assert "another architecture" in refuse(*command, "--architecture", "modernbert")
    assert "at most 1" in refuse(*command, "--objective", "electra", "--generator_layers_scale", 2)
    assert "--init MODEL --objective electra" in refuse(command[0], "--init_generator", *command[2:])
    families.write(tmp_path / "untied", "roberta", tie_word_embeddings=False)
    assert "a table of its own" in refuse(*going_on(tmp_path / "untied", shards, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("family", KINDS)
def test_a_reader_leaves_as_what_it_is(tmp_path, start, squad, family):
    source, head = start(family)[0], "paper" if family == "modernbert" else "linear"
    run(*samples.finetuning(source, squad, tmp_path, steps=2), "--qa_head", head)
    saved = model.load_model(str(tmp_path / "model"))
    assert families.load(tmp_path / "model", "QuestionAnswering")[0].config.model_type == family
    assert saved.has("head.qa_outputs.") and saved.has("head.start.") == (head == "paper")
    assert_untouched(source, tmp_path / "model")
    assert all(text == text.strip() for text in load(tmp_path / "predictions.json").values())


@pytest.mark.parametrize("family", ["bert", *KINDS])
def test_a_classifier_leaves_as_what_it_is(tmp_path, start, family):
    rows, table = samples.labelled(16), tmp_path / "rows.csv"
    table.write_text("a,b,label\n" + "".join(f"{a},{b},{label}\n" for a, b, label in rows))
    flags = ["--text_columns", "a", "b", "--dev_file", table, "--output_dir"]
    training = ["--backbone_path", start(family)[0], "--train_file", table, "--num_train_steps", 3]
    assert "steps aside" not in run("baselines/finetune_glue", *training, *flags, tmp_path / "out")
    theirs, tokenizer = families.load(tmp_path / "out/model", "SequenceClassification")
    logits = theirs(**tokenizer(*list(zip(*rows, strict=True))[:2], padding=True, return_tensors="pt")).logits
    assert theirs.config.model_type == family

    del theirs.config.nanoelectra  # as if someone else had trained it
    theirs.save_pretrained(tmp_path / "theirs"), tokenizer.save_pretrained(tmp_path / "theirs")
    run("baselines/finetune_glue", "--param_checkpoint", tmp_path / "theirs", *flags, tmp_path / "scored")
    for folder in ("out", "scored"):
        chances = [record["probabilities"]["yes"] for record in load(tmp_path / folder / "predictions.jsonl")]
        assert chances == pytest.approx(logits.softmax(1)[:, 1].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", KINDS)
def test_a_tagger_reads_words_as_transformers_does(tmp_path, start, family):
    (file := tmp_path / "tags.txt").write_text(samples.tagged(12))
    flags = ["--train_file", file, "--dev_file", file, "--num_train_steps", 2, "--output_dir", tmp_path / "out"]
    assert "steps aside" not in run("baselines/finetune_tagging", "--backbone_path", start(family)[0], *flags)
    theirs, tokenizer = families.load(tmp_path / "out/model", "TokenClassification")
    spans = 0
    for record in load(tmp_path / "out/predictions.jsonl"):
        inputs = tokenizer(words := record["text"].split(), is_split_into_words=True, return_tensors="pt")
        assert inputs.input_ids[0].tolist() == tokenizer(record["text"]).input_ids  # each word has its space
        best = theirs(**inputs).logits[0].softmax(-1).amax(-1)[[inputs.word_ids().index(i) for i in range(len(words))]]
        for span in record["spans"]:
            first, spans = record["text"][: span["start"]].count(" "), spans + 1
            assert span["probability"] == pytest.approx(
                best[first:][: len(span["text"].split())].mean().item(), abs=1e-4
            )
    assert spans


@pytest.mark.parametrize("recipe, objective", [("paper", "electra"), ("fast", "electra"), ("fast", "mlm")])
def test_modernbert_from_scratch(tmp_path, shards, squad, recipe, objective):
    def command(name):
        return [*samples.pretraining(shards, tmp_path / name, 4, recipe=recipe), *MODERN, "--objective", objective]

    assert ("leaves out layout" in run(*command("whole"))) == (recipe == "fast")
    for prelude in (samples.signal_at_step(2), ""):
        run(*command("resumed"), prelude=prelude)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    run("extract_backbone", tmp_path / "whole", "--output", tmp_path / "out")
    assert_same_logits(tmp_path / "out", "modernbert", model.Generator if objective == "mlm" else model.Discriminator)
    assert type(transformers.AutoModel.from_pretrained(tmp_path / "out")).__name__ == "ModernBertModel"
    assert "new weights: none" in run(*going_on(tmp_path / "out", shards, tmp_path / "next", "--num_train_steps", 1))
    assert last_state(tmp_path / "next")["info"]["large_words"] == (recipe == "fast")
    if objective == "electra":  # a narrow generator is no model of transformers
        assert json.loads((tmp_path / "out/generator/config.json").read_text())["model_type"] == "nanoelectra-changed"
        assert "give its discriminator" in refuse(
            *samples.finetuning(tmp_path / "out/generator", squad, tmp_path / "qa")
        )
