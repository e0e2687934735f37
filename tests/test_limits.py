"""Past the documented limits, a refusal that needs little memory."""

import gzip
import json
import tarfile

import pytest
import samples
from harness import refuse

import model

# Leaves the process a gigabyte more than it has.
CAP = """import re, resource
now = int(re.search(r"VmSize:(.*)kB", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (1024 * now + 10**9,) * 2)"""


def refuse_cheaply(*command):
    message = refuse(*command, prelude=CAP, env={"RAYON_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"})
    assert "out of memory" not in message
    return message


def zeros_after(start, gigabytes, byte=b"\0"):
    return gzip.compress(start) + gzip.compress(byte * 2**24, 1) * 64 * gigabytes


def test_a_question_file_that_unpacks_to_gigabytes(tmp_path, squad):
    (tmp_path / "a.gz").write_bytes(zeros_after(b'"', 4, b"a"))
    assert "more than 1,073,741,824 bytes" in refuse_cheaply(
        "finetune_squad", "--score", tmp_path / "a.gz", "--dev_file", squad
    )


def test_a_list_of_millions_of_empty_records(tmp_path, shards, squad):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b"[" + b"{},\n" * 24_000_000 + b"{}]", 1))
    flags = ["--input", tmp_path / "a.json.gz", "--output", tmp_path / "out", "--tokenizer", shards]
    assert "over 10,000,000" in refuse_cheaply("prepare_data", *flags)
    assert "over 10,000,000" in refuse_cheaply("finetune_squad", "--score", squad, "--dev_file", tmp_path / "a.json.gz")


def test_a_huge_tar_header_and_a_huge_token_id(tmp_path, corpus, shards):
    header = tarfile.TarInfo("a")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    (tmp_path / "a.tgz").write_bytes(zeros_after(header.tobuf(tarfile.USTAR_FORMAT), 4))
    assert "a header of over" in refuse_cheaply(
        "prepare_data", "--input", tmp_path / "a.tgz", "--output", tmp_path / "out"
    )
    tokenizer = json.loads((shards / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["far"] = 4 * 10**9
    (tmp_path / "t.json").write_text(json.dumps(tokenizer))
    flags = ["--input", corpus, "--output", tmp_path / "out", "--tokenizer", tmp_path / "t.json"]
    assert "the id 4,000,000,000" in refuse_cheaply("prepare_data", *flags)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_size": 2**15}, "with shape (64, 32768)"),
        ({"vocab_size": 2**22, "embedding_size": 2048}, "400 tokens and the model 4,194,304"),
        ({"nanoelectra": [1]}, "format version None"),
        ({"nanoelectra": {"format_version": 1, "trained_length": "x"}}, "trained_length 'x'"),
    ],
)
def test_an_absurd_config(tmp_path, pretrained, squad, change, message):
    model.save_model(tmp_path, model.load_model(str(pretrained)))
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    assert message in refuse_cheaply(*samples.finetuning(tmp_path, squad, tmp_path / "qa"))


@pytest.mark.parametrize(
    "line",
    [
        "prepare_data --vocab_size 100000000000",
        "prepare_data --max_seq_length 10000000000",
        "prepare_data --num_process 100000",
        "pretrain_electra --timeout 1e30",
        "pretrain_electra --global_batch_size 10000000000",
        "pretrain_electra --generator_units_scale 1e308",
        "finetune_squad --epochs 1e308",
    ],
)
def test_an_absurd_flag(line):
    assert f"{line.split()[1]}" in (message := refuse_cheaply(*line.split())) and "number in" in message


@pytest.mark.parametrize("shape", ["hidden_size=1048576", "hidden_size=32768,num_hidden_layers=1000"])
def test_an_absurd_shape(tmp_path, shards, shape):
    message = refuse_cheaply(*samples.pretraining(shards, tmp_path / "run"), "--config_overrides", shape)
    assert "32,768" in message or "the limit is" in message


def test_an_open_quotation_mark_in_a_large_table(tmp_path, shards):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b'id,text\n1,"' + (b"2,some text " * 4 + b"\n") * 2_300_000, 1))
    flags = ["--input", tmp_path / "a.csv.gz", "--output", tmp_path / "out", "--tokenizer", shards]
    assert "line 2, has a stray quotation mark" in refuse_cheaply("prepare_data", *flags)


def test_a_batch_that_two_flags_multiply_past_the_limit(tmp_path, command):
    flags = ["--batch_size", 2**20, "--num_accumulated", 2**20]
    assert "is past 1,048,576" in refuse_cheaply(*command(tmp_path, batch=None), *flags)
