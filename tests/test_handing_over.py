"""Going on from a run, and exports that are ready for a colleague and for transformers."""

import json
import os
import re

import pytest
import samples
import torch
import transformers
from harness import checkpoints, last_state, records, refuse, run
from test_transformers import their_folder  # noqa: F401

import model
import prepare_data


@pytest.fixture(scope="module")
def fast(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    run(*samples.pretraining(shards, folder, steps=40, recipe="fast"), "--save_interval", 20, "--mask_prob", 0.3)
    return folder


def going_on(shards, output, *flags, steps=20):
    return ["pretrain_electra", "--data", shards, "--output_dir", output, "--num_train_steps", steps, *flags]


@pytest.mark.parametrize("flag", ["--init", "--init_discriminator", "--init_generator"])
def test_naming_a_run_once_takes_both_networks_and_its_settings(tmp_path, shards, fast, flag):
    output = run(*going_on(shards, tmp_path, flag, checkpoints(fast)[0], "--wd", 0.2))
    [header] = [line for line in output.splitlines() if line.startswith("going on from")]
    then, now = last_state(fast), last_state(tmp_path)
    differing = {name for name in then["settings"] if then["settings"][name] != now["settings"][name]}
    assert differing == {"wd", "lr", "num_train_steps", "seed", "config_overrides"}
    assert differing == {*re.findall(r"(\w+) \S+ \(was", header)}
    assert now["settings"]["lr"] == 3e-3 and now["optimizer"].keys() == then["optimizer"].keys()
    name = "generator.encoder.embeddings.position.weight"
    assert torch.equal(now["model"][name], then["model"][name])
    assert records(tmp_path, "valid")[-1]["gen_loss"] == pytest.approx(records(fast, "valid")[-1]["gen_loss"], abs=0.15)


def test_flags_override_the_sources_recipe_and_longer_rows_get_its_positions(tmp_path, corpus, shards, fast):
    run(*going_on(shards, tmp_path / "paper", "--init", fast, "--recipe", "paper", steps=1))
    settings = last_state(tmp_path / "paper")["settings"]
    assert [settings[name] for name in ("optimizer", "model_name", "lr", "mask_prob")] == ["adamw", "tiny", 1e-4, 0.15]
    run("prepare_data", "--input", corpus, "--output", tmp_path / "long", "--tokenizer", shards, "--max_seq_len", 600)
    run(*going_on(tmp_path / "long", tmp_path / "run", "--init", fast, "--global_batch_size", 1, "--do_train", steps=1))
    table = last_state(tmp_path / "run")["model"]["generator.encoder.embeddings.position.weight"]
    torch.testing.assert_close(table[599] @ table[598], table[1] @ table[0], atol=1e-3, rtol=0)


def test_a_masked_lm_from_elsewhere_goes_on_as_one_at_a_gentle_rate(tmp_path, their_folder):  # noqa: F811
    their_folder("Bert")
    (tmp_path / "a.txt").write_text("some text")
    run("prepare_data", "--input", tmp_path / "a.txt", "--output", tmp_path / "shards", "--tokenizer", tmp_path)
    run(*going_on(tmp_path / "shards", tmp_path / "run", "--init", tmp_path, "--global_batch_size", 2, steps=1))
    settings = last_state(tmp_path / "run")["settings"]
    assert [settings[name] for name in ("objective", "model_name", "recipe", "lr")] == ["mlm", "tiny", "paper", 1e-4]


def test_the_first_step_moves_a_trained_weight_by_no_more_than_the_rate(tmp_path, shards, pretrained):
    run(*going_on(shards, tmp_path, "--init", pretrained, "--lr", 1e-3, "--warmup_steps", 0, "--wd", 0, steps=1))
    before, after = last_state(pretrained)["model"], last_state(tmp_path)["model"]
    assert max(float((after[name] - before[name]).abs().max()) for name in before) == pytest.approx(1e-3, rel=0.01)


def test_one_export_carries_both_networks(tmp_path, shards, fast, pretrained):
    run("extract_backbone", fast, "--output", tmp_path / "both")
    flags = ["--init", tmp_path / "both", "--dtype", "float32"]
    run(*going_on(shards, tmp_path / "run", *flags, steps=1))
    assert records(tmp_path / "run", "valid")[0] == pytest.approx(records(fast, "valid")[-1] | {"step": 0}, abs=1e-4)
    assert last_state(tmp_path / "run")["optimizer"].keys() == last_state(fast)["optimizer"].keys()
    run("extract_backbone", pretrained, "--output", tmp_path / "both", "--part", "discriminator", "--overwrite")
    assert model.load_model(str(tmp_path / "both")).pair is None


def test_each_cards_own_lines_run(tmp_path, pretrained, squad, monkeypatch, capsys):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{a},{y}\n" for a, _, y in samples.labelled(8)))
    (tmp_path / "a.txt").write_text(samples.tagged(8))
    run("extract_backbone", pretrained, "--output", tmp_path / "backbone")
    for script, file in (
        ("finetune_squad", squad),
        ("baselines/finetune_glue", "a.csv"),
        ("baselines/finetune_tagging", "a.txt"),
    ):
        flags = ["--train_file", file, "--dev_file", file, "--num_train_steps", 2, "--output_dir", script[-4:]]
        run(script, "--backbone_path", "backbone", *flags, cwd=tmp_path)
    cards = sorted(tmp_path.rglob("README.md"))
    assert len(cards) == 5
    for file in cards:
        card = file.read_text()
        assert all(
            x in card for x in ("Licence: FILL IN", "Language: FILL IN", "Corpus: FILL IN", " steps", "| Metric |")
        )
        assert "adam" not in card and not re.search(r"\b[0-9a-f]{8}\b", card) and len(card.splitlines()) < 70
        monkeypatch.chdir(file.parent)
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
        assert capsys.readouterr().out


def test_transformers_reads_literal_special_tokens_as_we_do_and_still_fills_a_mask(tmp_path, pretrained):
    run("extract_backbone", pretrained, "--output", tmp_path, "--part", "generator")
    text, theirs = "a [SEP] b [CLS] [PAD]", transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = model.load_tokenizer(str(tmp_path))
    assert theirs(text, "c")["input_ids"] == ours.encode(text, "c").ids and 4 not in ours.encode("[MASK]").ids
    assert len(transformers.pipeline("fill-mask", str(tmp_path))("a [MASK] b")) == 5


def test_wide_and_narrow_forms_have_the_tokens_of_the_ordinary_ones():
    tokenizer = prepare_data.train_tokenizer(["ABC ガギ"], 300, lower_case=True)
    assert tokenizer.encode("ＡＢＣ ｶﾞｷﾞ").ids == tokenizer.encode("ABC ガギ").ids


def test_a_vocabulary_that_is_cut_short_or_far_too_long_is_refused(tmp_path, corpus, pretrained):
    model.save_model(tmp_path, saved := model.load_model(str(pretrained)))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(map(saved.tokenizer.id_to_token, range(200))))
    with pytest.raises(model.UserError, match="200 tokens and the model 400"):
        model.load_model(str(tmp_path))
    (tmp_path / "vocab.txt").write_text("a\n" * (2**22 + 5))
    assert "over 4,194,304 lines" in refuse(
        "prepare_data", "--input", corpus, "--output", "o", "--tokenizer", "vocab.txt", cwd=tmp_path
    )


HUB = """import huggingface_hub, huggingface_hub.errors, os
def download(name, file):
    print("fetching", name, file, flush=True)
    if not os.path.exists(path := os.path.join({!r}, file)):
        raise huggingface_hub.errors.EntryNotFoundError(file)
    return path
huggingface_hub.hf_hub_download, huggingface_hub.snapshot_download = download, None
"""


@pytest.mark.parametrize("name", ["lab/net", "bert-base-cased"])
def test_a_hub_model_comes_by_its_files_names_and_its_config_first(tmp_path, their_folder, squad, name):  # noqa: F811
    their_folder("Bert")
    hub, command = (
        HUB.format(str(tmp_path)),
        [*samples.finetuning(name, squad, tmp_path / "qa", steps=1), "--allow_unknown"],
    )
    run(*command, prelude=hub)
    assert f"base_model: {name}\n" in (tmp_path / "qa/model/README.md").read_text()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "gpt2"}))
    guard = hub.replace("    if not", "    assert 'config' in file\n    if not")
    assert "model_type 'gpt2'" in refuse(*command, "--output_dir", tmp_path / "other", prelude=guard)


def test_bert_tiny_comes_by_name_into_an_empty_cache(tmp_path, squad):
    if not os.environ.get("ELECTRA_TEST_HUB"):
        pytest.skip("downloads 18 MB; set ELECTRA_TEST_HUB=1")
    command = samples.finetuning("google/bert_uncased_L-2_H-128_A-2", squad, tmp_path / "qa", steps=1)
    assert '"total": 24' in run(*command, env={"HF_HUB_CACHE": str(tmp_path / "cache")})


def test_a_completed_card_outlives_a_later_scoring(tmp_path, pretrained, squad):
    run(*samples.finetuning(pretrained, squad, tmp_path, steps=1), "--do_train")
    (tmp_path / "model/README.md").write_text("Mine.")
    run("finetune_squad", "--param_checkpoint", tmp_path / "model", "--dev_file", squad, "--output_dir", tmp_path)
    assert (tmp_path / "model/README.md").read_text() == "Mine."


def test_a_repeated_command_scores_under_its_own_flags_and_the_card_owns_up_to_a_fit(tmp_path, pretrained, squad):
    command = samples.finetuning(pretrained, squad, tmp_path, steps=1)
    run(*command)
    assert "Scores on its own training data" in (tmp_path / "model/README.md").read_text()
    run(*command, "--null_threshold", -1e6)
    assert set(model.read_json(tmp_path / "predictions.json").values()) == {""}
    assert "--only_model deletes" in refuse(*command, "--only_model", "--all_evaluate")


def test_flags_that_going_on_would_ignore_are_refused(tmp_path, shards, fast, pretrained):
    assert "drop --generator_units_scale" in refuse(
        *going_on(shards, tmp_path, "--init", fast), "--generator_units_scale", 1
    )
    assert "from another model" in refuse(*going_on(shards, pretrained, "--init", fast), "--do_eval")


def test_a_run_that_damages_its_starting_model_is_not_extracted_unasked(tmp_path, shards, fast):
    forget = "import model; model.Optimizer.zero_grad = lambda o: [p.data.zero_() for p in o.parameters.values()]"
    run(*going_on(shards, tmp_path / "run", "--init", fast, steps=1), prelude=forget)
    assert "the model that it began from" in refuse("extract_backbone", tmp_path / "run", "--output", tmp_path / "out")
