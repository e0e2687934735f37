"""Rows, shards and the output folder of prepare_data.py."""

import hashlib
import re
import shutil

import numpy as np
import pytest
import samples
import transformers
from harness import records, refuse, run, snapshot, start
from hypothesis import given
from hypothesis import strategies as st
from samples import kill_at

import model
import prepare_data
from tests.release.record import HERE, PREPARE

SPECIAL = model.SpecialIds(pad=0, cls=2, sep=3, mask=4)


def build(docs, length, short_prob=0.05):
    """The rows of documents given as line lengths, whose tokens count up from 10."""
    builder, rows, token = prepare_data.RowBuilder(length, short_prob, SPECIAL, "seed"), [], 10
    for doc in docs:
        lines = []
        for size in doc:
            ids = list(range(token, token := token + size))
            lines.append(prepare_data._Line(ids, [i % 3 == 0 for i in ids]))
        rows.append(list(builder.add(lines)))
    return rows


@given(st.lists(st.lists(st.integers(1, 90), max_size=8), max_size=5), st.integers(5, 64), st.floats(0, 1))
def test_rows_give_back_exactly_the_tokens_in_order(docs, length, short_prob):
    token = 10
    for doc, rows in zip(docs, build(docs, length, short_prob), strict=True):
        assert [i for row in rows for i in row.ids if i >= 10] == list(range(token, token := token + sum(doc)))
        for ids, starts, *_ in rows:
            assert len(ids) <= length and re.fullmatch("2t+3(t+3)?", "".join(str(i) if i < 10 else "t" for i in ids))
            assert starts == [i < 10 or i % 3 == 0 for i in ids]


def test_rows_have_the_papers_shares():
    [rows] = build([[4] * 100_000], 128)
    full = [row.ids for row in rows if len(row.ids) >= 127]
    assert 1 - len(full) / len(rows) == pytest.approx(0.05, abs=0.015)
    assert np.mean([ids.count(3) == 1 for ids in full]) == pytest.approx(0.1, abs=0.02)
    assert np.median([ids.index(3) for ids in full]) == pytest.approx(63, abs=3)


def test_the_folder_and_the_report(tmp_path, corpus, shards):
    flags = ["--input", corpus, "--tokenizer", shards, "--valid_fraction", 0.2, "--max_seq_length", 16]
    few_rows = (
        "import prepare_data; prepare_data._SHARD_TOKENS = 800; prepare_data._CHUNK = 500; prepare_data.main(); exit()"
    )
    for threads in (1, 3):
        output = run(
            "prepare_data", *flags, "--output", tmp_path / str(threads), "--num_process", threads, prelude=few_rows
        )
    folder, tokenizer = tmp_path / "1", model.load_tokenizer(str(shards))
    assert {f.name: x for f, x in snapshot(folder).items()} == {f.name: x for f, x in snapshot(tmp_path / "3").items()}
    manifest = samples.manifest(folder)
    assert len(manifest["train"]) > 3 and samples.rows(folder).dtype == np.uint16
    for shard in manifest["train"] + manifest["valid"]:
        assert hashlib.sha256((folder / shard["file"]).read_bytes()).hexdigest() == shard["sha256"]
        assert np.load(folder / shard["file"], mmap_mode="r").shape == (shard["rows"], 16)

    left = {split: samples.tokens(folder, split) for split in ("train", "valid")}
    for split, ids in left.items():
        assert f"{len(ids):,} tokens, {len(samples.rows(folder, split)):,} rows" in output
    for doc in samples.documents():  # each document is whole in one split
        ids = tokenizer.encode(" ".join(doc), add_special_tokens=False).ids
        split = next(split for split in left if left[split][: len(ids)] == ids)
        del left[split][: len(ids)]
    assert left == {"train": [], "valid": []}
    padding = (np.concatenate([samples.rows(folder), samples.rows(folder, "valid")]) == 0).mean()
    assert f"padding: {padding:.1%}" in output and "sample row: [CLS] " in output


def test_valid_input_is_held_out_even_from_the_input_folder(tmp_path, shards):
    (tmp_path / "a.txt").write_text(samples.WORDS[0])
    (tmp_path / "b.txt").write_text(samples.WORDS[1])
    flags = [
        "--input",
        tmp_path,
        "--valid_input",
        tmp_path / "b.txt",
        "--output",
        tmp_path / "out",
        "--tokenizer",
        shards,
    ]
    run("prepare_data", *flags)
    tokenizer = model.load_tokenizer(str(shards))
    assert [tokenizer.decode(samples.tokens(tmp_path / "out", split)) for split in ("train", "valid")] == samples.WORDS[
        :2
    ]
    assert "already" in run("prepare_data", *flags)


def test_one_sentence_trains_on_two_ranks(tmp_path):
    (tmp_path / "in.txt").write_text("Just one sentence.")
    run("prepare_data", "--input", tmp_path / "in.txt", "--output", tmp_path / "shards", "--num_process", 8)
    assert samples.rows(tmp_path / "shards").shape == (1, 128)
    assert "no held-out rows" in run(*samples.pretraining(tmp_path / "shards", tmp_path / "run"), ranks=2)
    log = records(tmp_path / "run")
    assert len(log) == 8 and log[-1]["loss"] < log[0]["loss"]


@pytest.mark.parametrize("text", ["", " \n\n", "\x01\x02\n"])
@pytest.mark.parametrize("trained", [True, False])
def test_an_input_without_text_is_refused(tmp_path, shards, text, trained):
    (tmp_path / "in.txt").write_text(text)
    flags = [
        "--input",
        tmp_path / "in.txt",
        "--output",
        tmp_path / "out",
        *([] if trained else ["--tokenizer", shards]),
    ]
    assert "no text" in refuse("prepare_data", *flags) and not (tmp_path / "out").exists()


def test_a_repeated_job_damages_nothing(tmp_path, corpus, shards):
    flags = ["--input", corpus, "--output", tmp_path, "--tokenizer", shards]
    (tmp_path / "notes.md").write_text("mine")
    run("prepare_data", *flags, "--whole_words")
    before = snapshot(tmp_path)
    assert "already" in run("prepare_data", *flags, "--whole_words")
    assert "--overwrite" in refuse("prepare_data", *flags)
    assert snapshot(tmp_path) == before
    run("prepare_data", *flags, "--overwrite")
    assert not list(tmp_path.glob("*.words.npy")) and (tmp_path / "notes.md").read_text() == "mine"


def test_a_glob_that_reaches_the_output_can_be_repeated(tmp_path, corpus, shards):
    shutil.copy(corpus, tmp_path)
    flags = ["prepare_data", "--input", tmp_path / "**", "--output", tmp_path / "shards", "--tokenizer", shards]
    run(*flags)
    assert "already" in run(*flags)
    (tmp_path / "shards/train-00000.npy").write_bytes(b"")
    assert "damaged" in refuse(*flags)


def test_text_without_document_ends_gets_a_small_held_out_part(tmp_path, corpus, shards):
    (tmp_path / "in.txt").write_text(corpus.read_text().replace("\n\n", "\n"))
    short = "import prepare_data; prepare_data._DOCUMENT = 200; prepare_data.main(); exit()"
    run(
        "prepare_data",
        "--input",
        tmp_path / "in.txt",
        "--output",
        tmp_path / "out",
        "--tokenizer",
        shards,
        prelude=short,
    )
    assert 5 <= len(samples.tokens(tmp_path / "out", "valid")) < len(samples.tokens(tmp_path / "out")) / 10


@pytest.mark.parametrize("function, call", [("os.fsync", 1), ("pathlib.Path.replace", 3), ("pathlib.Path.replace", 5)])
def test_a_killed_job_leaves_nothing_that_looks_valid(tmp_path, corpus, shards, function, call):
    flags = ["--input", corpus, "--output", tmp_path, "--tokenizer", shards]
    assert start("prepare_data", *flags, prelude=kill_at(function, call)).wait().codes == [-9]
    assert not (tmp_path / "manifest.json").exists()
    assert start("prepare_data", *flags, prelude=kill_at("os.fsync", 1)).wait().codes == [-9]
    run("prepare_data", *flags)
    assert len(samples.tokens(tmp_path)) == samples.manifest(tmp_path)["counts"]["train tokens"]


def test_a_killed_overwrite_leaves_the_old_shards(tmp_path, corpus, shards):
    shutil.copytree(shards, tmp_path / "out")
    before = snapshot(tmp_path)
    flags = ["--input", corpus, "--output", tmp_path / "out", "--overwrite"]
    assert start("prepare_data", *flags, prelude=kill_at("os.fsync", 2)).wait().codes == [-9]
    assert before.items() <= snapshot(tmp_path).items()


@pytest.mark.parametrize(
    "text, words",
    [
        ("unbelievable, she said", ["unbelievable", ",", "she", "said"]),
        ("東京 都 に 3月 から 住む 。", ["東京", "都", "に", "3月", "から", "住む", "。"]),
        ("미국 39대 대통령(大統領)", ["미국", "39대", "대통령(大統領)"]),
    ],
)
def test_word_starts(tmp_path, text, words):
    (tmp_path / "in.txt").write_text(text)
    run(
        "prepare_data",
        "--input",
        tmp_path / "in.txt",
        "--output",
        tmp_path / "out",
        "--whole_words",
        "--vocab_size",
        32,
    )
    tokenizer, ids = model.load_tokenizer(str(tmp_path / "out")), samples.tokens(tmp_path / "out")
    starts = np.unpackbits(np.load(tmp_path / "out/train-00000.words.npy"))[1:]
    spelled = "".join(
        " " * start + tokenizer.id_to_token(i).removeprefix("##") for i, start in zip(ids, starts, strict=False)
    )
    assert spelled.split() == words and len(ids) > len(words)


def test_unknown_word_starts_are_refused(tmp_path):
    (tmp_path / "in.txt").write_text("私はその人を常に先生と呼んでいた。")
    flags = ["--input", tmp_path / "in.txt", "--output", tmp_path / "shards"]
    assert "segment it first" in refuse("prepare_data", *flags, "--whole_words")
    run("prepare_data", *flags)
    assert "--whole_words" in refuse(*samples.pretraining(tmp_path / "shards", tmp_path / "run"), "--whole_word_mask")


@pytest.mark.parametrize("function, call", [("os.unlink", 4), ("os.replace", 3), ("os.replace", 4)])
def test_shards_that_replace_their_own_tokenizer_survive_a_kill(tmp_path, corpus, shards, function, call):
    own = shutil.copytree(shards, tmp_path / "o")
    flags = [
        "prepare_data",
        "--input",
        corpus,
        "--tokenizer",
        own,
        "--output",
        own,
        "--overwrite",
        "--valid_fraction",
        0.3,
    ]
    assert start(*flags, prelude=kill_at(function, call)).wait().codes == [-9] and not (own / "manifest.json").exists()
    run(*flags)
    assert samples.manifest(own)["tokenizer_sha256"] == samples.manifest(shards)["tokenizer_sha256"]


def test_rows_are_laid_out_as_robertas(family_files):
    source, shards = family_files("roberta")
    rows = np.concatenate([samples.rows(shards), samples.rows(shards, "valid")])
    seps = [np.flatnonzero(row == 2) for row in rows]
    assert {len(x) for x in seps} == {1, 3} and all(x[1] == x[0] + 1 < x[2] - 1 for x in seps if len(x) == 3)
    lines = [" ".join(document) for document in samples.documents()]  # with no word run into the next
    expected = transformers.AutoTokenizer.from_pretrained(source)(lines, add_special_tokens=False).input_ids
    assert sorted(rows[rows > 2].tolist()) == sorted(sum(expected, []))


def test_shards_that_took_a_readme_for_text_stay_finished(tmp_path, corpus, shards):
    (tmp_path / "in").mkdir()
    shutil.copy(corpus, tmp_path / "in")
    (tmp_path / "in/README.md").write_text("ab ba")
    flags = ["--output", tmp_path / "out", "--tokenizer", shards]
    run("prepare_data", "--input", f"{tmp_path}/in/README.md,{tmp_path}/in/{corpus.name}", *flags)
    assert "already" in run("prepare_data", "--input", tmp_path / "in", *flags)
    (tmp_path / "in/README.md").rename(tmp_path / "in/a_test.csv")
    assert "--overwrite" in refuse("prepare_data", "--input", tmp_path / "in", *flags)


@pytest.mark.parametrize("name", PREPARE["2b85bea"])
def test_a_releases_command_finds_its_shards_finished_and_makes_the_same(tmp_path, name):
    folder = shutil.copytree(HERE / "2b85bea", tmp_path / "files")
    command = PREPARE["2b85bea"][name].split()
    assert "already" in run(*command, "--output", name, cwd=folder)
    run(*command, "--output", "again", cwd=folder)
    assert samples.manifest(folder / "again") == samples.manifest(folder / name)
