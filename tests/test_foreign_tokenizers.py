"""For a folder that transformers loads, our ids are AutoTokenizer's, or the folder is refused."""

import json

import pytest
import samples
import transformers
from test_tokenizers import brought
from tokenizers import AddedToken

import model
import prepare_data

LETTERS = "abcdefghijklmnopqrstuvwxyz"
ENTRIES = [*samples.SPECIALS, "[", "]", "図", "書", "館", *LETTERS, *(f"##{c}" for c in LETTERS), *samples.WORDS]
CASED = [*ENTRIES, "Anna", "Köln", *(word.title() for word in samples.WORDS)]
TEXT = "Anna aus Köln: Metformin [URL] 図書館"


def ids(folder, text=TEXT):
    return model.load_tokenizer(str(folder)).encode(text, add_special_tokens=False).ids


def their_ids(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXT, add_special_tokens=False)["input_ids"]


def write(folder, entries=ENTRIES, **files):
    (folder / "vocab.txt").write_text("\n".join(entries) + "\n")
    for name, content in ({"config": {"model_type": "bert"}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))


N = len(ENTRIES)
URL = {"content": "[URL]", "special": True, "normalized": False}


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"metformin": N}},
        {"added_tokens": {"[URL]": N}, "special_tokens_map": {"additional_special_tokens": ["[URL]"]}},
        {"tokenizer_config": {"added_tokens_decoder": {str(N): URL}}},
    ],
)
def test_added_tokens_beside_a_vocab_txt_are_refused_with_a_remedy_that_works(tmp_path, files):
    write(tmp_path, **files)
    with pytest.raises(model.UserError, match="lacks the added token.*save_pretrained"):
        ids(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert ids(tmp_path) == their_ids(tmp_path) and N in ids(tmp_path)


def test_a_special_token_without_a_role_is_one_token(tmp_path):
    write(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens([AddedToken("[URL]", special=True, normalized=False)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert ids(tmp_path) == their_ids(tmp_path) and N in ids(tmp_path) and 3 not in ids(tmp_path, "[SEP]")


def test_tokenizer_config_json_decides_the_case(tmp_path):
    write(tmp_path, CASED)
    transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, CASED, tokenizer_config={"do_lower_case": False})
    with pytest.raises(model.UserError, match="do_lower_case"):
        ids(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert ids(tmp_path) == their_ids(tmp_path) and CASED.index("Köln") in ids(tmp_path)


@pytest.mark.parametrize(
    "entries, settings, words",
    [
        (
            ENTRIES,
            {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"},
            "BertJapaneseTokenizer",
        ),
        (CASED, {}, "makes that 'koln"),
    ],
)
def test_where_the_ids_differ_the_folder_is_refused(tmp_path, entries, settings, words):
    write(tmp_path, entries, tokenizer_config=settings)
    with pytest.raises(model.UserError, match=words):
        ids(tmp_path)


@pytest.mark.parametrize("entry", ["MRI", "café"])
def test_one_entry_does_not_decide_case_or_accents(tmp_path, entry):
    write(tmp_path, [*ENTRIES, *(f"w{i}" for i in range(2000)), entry])
    assert ids(tmp_path) == their_ids(tmp_path)


@pytest.mark.parametrize("between, last", [("\r", "\r"), (" \n", "\t"), ("\r\n", "\r\n\r\n")])
def test_a_vocab_txt_as_editors_save_it(tmp_path, between, last):
    (tmp_path / "vocab.txt").write_bytes((between.join(ENTRIES[:62]) + last).encode())
    assert model.load_tokenizer(str(tmp_path)).get_vocab() == {entry: i for i, entry in enumerate(ENTRIES[:62])}


def test_bpe_dropout_is_off(tmp_path):
    tokenizer, text = brought("bpe", samples.SPECIALS), " ".join(samples.WORDS)
    expected = tokenizer.encode(text).ids
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert ids(tmp_path, text) == expected


def test_a_trained_vocabulary_lowers_the_turkish_capital_i():
    tokenizer = prepare_data.train_tokenizer(["İlk ilk İstanbul"], 300, lower_case=True)
    assert tokenizer.encode("İlk I\u0307lk ilk", add_special_tokens=False).tokens == ["ilk"] * 3
