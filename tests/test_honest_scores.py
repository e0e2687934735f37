"""No default gives a score that flatters, trains on held-out text, or puts a private name into an export."""

import gzip
import json
import re
import shutil

import pytest
import samples
from harness import ROOT, last_state, load, records, refuse, run, snapshot

import model


def prepare(tmp_path, shards, name, *inputs, flags=("--valid_fraction", 0.2)):
    output = run("prepare_data", "--input", *inputs, "--output", tmp_path / name, "--tokenizer", shards, *flags)
    sides = [samples.tokens(tmp_path / name, split) for split in ("train", "valid")]
    tokenizer = model.load_tokenizer(str(shards))
    return *(set(tokenizer.decode(ids).replace(" .", ".").split(". ")) for ids in sides), output


def long_sentences(found):
    return {sentence.rstrip(".") for sentence in found if len(sentence.split()) > 6}


@pytest.mark.parametrize("fraction", [0.2, 1e-6])
def test_a_documents_text_decides_its_side(tmp_path, corpus, shards, fraction):
    (tmp_path / "copy.gz").write_bytes(gzip.compress(corpus.read_bytes().replace(b"\n", b" \r\n")))
    (tmp_path / "front.txt").write_text(samples.as_text(samples.documents(50, seed=1)))
    flags = ["--valid_fraction", fraction]
    trained, held_out, _ = prepare(tmp_path, shards, "alone", corpus, flags=flags)
    with_copies = prepare(tmp_path, shards, "copies", corpus, tmp_path / "copy.gz", flags=flags)
    assert long_sentences(with_copies[1]) == long_sentences(held_out) != set()
    assert not long_sentences(with_copies[0]) & long_sentences(held_out)
    grown = prepare(tmp_path, shards, "grown", tmp_path / "front.txt", corpus, flags=flags)
    assert grown[1] and not long_sentences(grown[1]) & long_sentences(trained)


def test_copies_of_named_held_out_text_are_not_trained_on(tmp_path, corpus, shards):
    (tmp_path / "valid.txt").write_text(samples.as_text(samples.documents()[:5]))
    trained, held_out, output = prepare(
        tmp_path, shards, "out", corpus, flags=["--valid_input", tmp_path / "valid.txt"]
    )
    assert "copies of held-out documents: 5" in output and not long_sentences(trained) & long_sentences(held_out)


@pytest.mark.parametrize("name", ["data/{}-00000-of-00001.parquet", "{}/0000.parquet"])
def test_a_hub_datasets_folder_keeps_its_splits(tmp_path, shards, name):
    for split, word in zip(("train", "validation", "test"), samples.WORDS, strict=False):
        (path := tmp_path / "set" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(samples.parquet([{"text": word}]))
    (tmp_path / "set/README.md").write_text("card")
    assert prepare(tmp_path, shards, "out", tmp_path / "set")[:2] == ({samples.WORDS[0]}, {samples.WORDS[1]})


def test_unknown_tokens_are_counted_apart_for_held_out_text(tmp_path):
    (tmp_path / "a").write_text("the cat sat on the mat\n" * 400)
    (tmp_path / "b").write_text("a dog ran by the mat\n" * 3)
    flags = ["--input", "a", "--valid_input", "b", "--output", "out", "--stream", "--vocab", "words"]
    assert "valid: 21 tokens, of which 57.14% are unknown" in run("prepare_data", *flags, cwd=tmp_path)


def test_dev_questions_that_were_trained_on_are_left_out_of_the_score(tmp_path, pretrained, squad):
    new = [record | {"id": f"new{i}"} for i, record in enumerate(samples.questions(6, seed=1))]
    dev = samples.write_squad(tmp_path / "dev.json", samples.questions(10) + new)
    command = [*samples.finetuning(pretrained, squad, tmp_path / "qa", steps=1), "--dev_file", dev]
    for flags in ([], ["--do_eval"]):
        assert "10 of 16 rows are also training rows" in run(*command, *flags)
        assert load(tmp_path / "qa/results.json")["total"] == 6 and len(load(tmp_path / "qa/predictions.json")) == 16


def test_a_threshold_that_never_answers_is_not_saved(tmp_path, pretrained):
    questions = samples.questions(12, unanswerable=True)
    for record in questions[1::3] + questions[2::3]:  # no span is right, so silence is best
        record["answers"] = [{"text": "absent"}]
    train = samples.write_squad(tmp_path / "train.json", samples.questions(12, seed=1, unanswerable=True))
    command = samples.finetuning(pretrained, train, tmp_path / "qa", steps=1)
    run(*command, "--dev_file", samples.write_squad(tmp_path / "dev.json", questions))
    assert load(tmp_path / "qa/model/config.json")["nanoelectra"]["null_threshold"] == 0


def test_a_tuned_threshold_serves_other_questions_and_survives_extraction(tmp_path, pretrained):
    squad = samples.write_squad(tmp_path / "a.json", samples.questions(12, unanswerable=True))
    run(*samples.finetuning(pretrained, squad, tmp_path / "qa", steps=1))
    config = load(tmp_path / "qa/model/config.json")
    passages = " ".join(model.fingerprint([record["context"].encode()]) for record in samples.questions(12, 0, True))
    config["nanoelectra"] |= {"null_threshold": -1e9, "threshold_passages": passages}
    (tmp_path / "qa/model/config.json").write_text(json.dumps(config))
    run("extract_backbone", tmp_path / "qa", "--output", tmp_path / "reader")
    scoring = ["finetune_squad", "--param_checkpoint", tmp_path / "reader", "--dev_file"]
    other = samples.write_squad(tmp_path / "b.json", samples.questions(12, seed=1, unanswerable=True))
    assert json.loads(run(*scoring, other).splitlines()[-1])["NoAns_f1"] == 100
    assert json.loads(run(*scoring, squad).splitlines()[-1])["f1"] == load(tmp_path / "qa/results.json")["f1"]


def test_a_discriminator_is_scored_against_its_own_generator_or_not_at_all(tmp_path, shards, pretrained):
    command = [
        "pretrain_electra",
        "--data",
        shards,
        "--output_dir",
        tmp_path / "none",
        "--do_eval",
        "--dtype",
        "float32",
    ]
    scores = json.loads(run(*command, "--init_discriminator", pretrained).splitlines()[-1])
    assert scores == pytest.approx(records(pretrained, "valid")[0] | {"step": 0}, abs=1e-4)
    run("extract_backbone", pretrained, "--output", tmp_path / "alone", "--part", "discriminator")
    for flags in ([], ["--objective", "mlm"]):
        assert "never trained" in refuse(*command, "--init_discriminator", tmp_path / "alone", *flags)


@pytest.mark.parametrize("answers", ["['Ada']", "[]", "{'text': ['Ada'], 'answer_start': [0]}", '[{"text": "Ada"}]'])
def test_answers_that_a_round_trip_has_turned_into_text_are_refused(tmp_path, answers):
    (tmp_path / "q.jsonl").write_text(json.dumps({"id": "1", "question": "?", "context": "Ada", "answers": answers}))
    (tmp_path / "p.json").write_text('{"1": "Ada"}')
    assert "'answers'" in refuse("finetune_squad", "--score", "p.json", "--dev_file", "q.jsonl", cwd=tmp_path)


def test_an_export_names_no_local_path_or_file(tmp_path, corpus, shards, pretrained, squad):
    secret = tmp_path / "secret-project"
    start, mixed = shutil.copytree(pretrained, secret / "bt"), shutil.copytree(shards, secret / "secret-shards")
    flags = ["--data", shards, mixed, "--output_dir", secret / "run", "--init", start, "--num_train_steps", 1]
    run("pretrain_electra", *flags)
    run("extract_backbone", secret / "run", "--output", tmp_path / "out/backbone")
    questions = shutil.copy(squad, secret / "secret-questions.json")
    run(*samples.finetuning("secret-project/run", questions, tmp_path / "qa", steps=1), cwd=tmp_path)
    shutil.copytree(tmp_path / "qa/model", tmp_path / "out/reader")

    old = shutil.copytree(ROOT / "tests" / "release/c5600e6/squad", tmp_path / "old")
    assert last_state(old)["info"]["base_model"] == "backbone"
    run("extract_backbone", old, "--output", tmp_path / "out/released")
    for file, content in snapshot(tmp_path / "out").items():
        assert not re.search(rb"secret|backbone|pytest-", content), file
