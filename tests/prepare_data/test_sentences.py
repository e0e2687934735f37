"""prepare_data.py --split_sentences."""

from collections import Counter

import numpy as np
import pytest
import samples
from harness import refuse, run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import prepare_data


@pytest.fixture(scope="module")
def bytes_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize(
    "marked",
    [
        "It rained.| We stayed in!| Why?| In 1990.| 12 came.",
        'She said "go."| (He went.)| "Where?" she asked.',
        "Dr. J. Watson of the U.S. Army paid 3.50, e.g. for tea.",
        "all in lower case .| so is this .",
        "雨が降った。|「行こう！」|彼は言った。",
        "Шёл дождь.| Мы остались дома.",
        "बारिश हुई।| हम घर पर रहे।",
        "No end",
        ".| .| .",
    ],
)
def test_a_line_is_cut_where_its_sentences_end(bytes_tokenizer, marked):
    expected = marked.split("|")
    lines = prepare_data.tokenize(["".join(expected)], bytes_tokenizer, False, Counter(), split_sentences=True)
    sentences = prepare_data._sentences(list(lines))
    assert [bytes_tokenizer.decode(sentence.ids) for sentence in sentences] == expected


def test_paragraphs_give_the_rows_of_a_sentence_on_each_line(tmp_path, shards):
    documents = [[line.capitalize() for line in lines] for lines in samples.documents(100)]
    (tmp_path / "lines.txt").write_text(samples.as_text(documents))
    (tmp_path / "paragraphs.txt").write_text(samples.as_text([[" ".join(lines)] for lines in documents]))

    def command(text, output):
        flags = ["--tokenizer", shards, "--valid_fraction", 0.2, "--max_seq_length", 48, "--whole_words"]
        return ["prepare_data", "--input", tmp_path / text, "--output", tmp_path / output, *flags]

    run(*command("lines.txt", "lines"))
    assert "pass --split_sentences" in run(*command("paragraphs.txt", "plain"))
    assert "second segment" not in run(*command("paragraphs.txt", "split"), "--split_sentences")
    for split in ("train", "valid"):
        assert np.array_equal(samples.rows(tmp_path / "split", split), samples.rows(tmp_path / "lines", split))
        assert samples.tokens(tmp_path / "split", split) == samples.tokens(tmp_path / "plain", split)
    words = [np.load(tmp_path / name / "train-00000.words.npy") for name in ("split", "lines")]
    assert np.array_equal(*words)

    assert "already" in run(*command("paragraphs.txt", "split"), "--split_sentences")
    assert "--overwrite" in refuse(*command("paragraphs.txt", "split"))
    assert "--overwrite" in refuse(*command("paragraphs.txt", "plain"), "--split_sentences")


def test_a_stream_has_no_use_for_it(tmp_path):
    (tmp_path / "in.txt").write_text("A b. C d.\n")
    flags = ["--input", tmp_path / "in.txt", "--output", tmp_path / "out", "--stream", "--vocab", "bytes"]
    assert "a stream has no rows" in refuse("prepare_data", *flags, "--split_sentences")
