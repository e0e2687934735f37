"""prepare_data.py --join_documents."""

import itertools
import math
import re

import numpy as np
import pytest
import samples
from harness import records, refuse, run
from hypothesis import given
from hypothesis import strategies as st

import model
import prepare_data

SPECIAL = model.SpecialIds(pad=0, cls=2, sep=3, mask=4)


@given(
    st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=4), max_size=20),
    st.integers(5, 64),
    st.sampled_from([0, 0.3]),
    st.sampled_from([1, 2]),
)
def test_joined_rows_keep_every_token_and_part_the_documents(sizes, length, short_prob, between):
    builder = prepare_data.RowBuilder(length, short_prob, SPECIAL, "seed", between, join=True)
    tokens = itertools.count(10)
    rows = []
    last_tokens = set()
    for document in sizes:
        lines = [list(itertools.islice(tokens, size)) for size in document]
        rows += builder.add([prepare_data._Line(ids, [i % 3 == 0 for i in ids]) for ids in lines])
        last_tokens.add(lines[-1][-1])
    rows += builder.flush()

    assert [i for row in rows for i in row.ids if i >= 10] == list(range(10, next(tokens)))
    for ids, starts, *_ in rows:
        shape = "".join(str(i) if i < 10 else "t" for i in ids)
        assert len(ids) <= length and re.fullmatch(f"2t+({'3' * between}t+)*3", shape)
        assert all(after == SPECIAL.sep for token, after in itertools.pairwise(ids) if token in last_tokens)
        assert starts == [i < 10 or i % 3 == 0 for i in ids]
    if not short_prob:
        assert all(len(row.ids) >= length - between for row in rows[:-1])


def test_short_documents_fill_their_rows_and_stay_on_their_side(tmp_path, shards):
    (tmp_path / "in.txt").write_text(samples.as_text([lines[:2] for lines in samples.documents(200)]))
    flags = ["prepare_data", "--input", tmp_path / "in.txt", "--tokenizer", shards, "--valid_fraction", 0.2]
    flags += ["--whole_words", "--output"]
    assert "pass --join_documents" in run(*flags, tmp_path / "apart")
    output = run(*flags, tmp_path / "joined", "--join_documents")
    assert "warning" not in output
    for split in ("train", "valid"):
        assert samples.tokens(tmp_path / "joined", split) == samples.tokens(tmp_path / "apart", split)
    rows = np.concatenate([samples.rows(tmp_path / "joined", split) for split in ("train", "valid")])
    padding = (rows == 0).mean()
    assert padding < 0.1 and f"padding: {padding:.1%}" in output

    assert "already" in run(*flags, tmp_path / "joined", "--join_documents")
    assert "--overwrite" in refuse(*flags, tmp_path / "joined")
    assert "--overwrite" in refuse(*flags, tmp_path / "apart", "--join_documents")
    run(*samples.pretraining(tmp_path / "joined", tmp_path / "run", steps=3), "--whole_word_mask")
    assert [math.isfinite(record["loss"]) for record in records(tmp_path / "run")] == [True] * 3


@pytest.mark.parametrize("tokens, is_advised", [(70, True), (120, False)])
def test_the_advice_goes_by_the_share_of_padding(tmp_path, shards, tokens, is_advised):
    (tmp_path / "in.txt").write_text(("a\n" * tokens + "\n") * 10)
    flags = ["--input", tmp_path / "in.txt", "--output", tmp_path / "out", "--tokenizer", shards, "--short_seq_prob", 0]
    assert ("--join_documents" in run("prepare_data", *flags)) == is_advised
