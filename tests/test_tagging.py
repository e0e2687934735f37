"""baselines/finetune_tagging.py, against seqeval and transformers."""

import json
import os
import shutil

import finetune_tagging as tagging
import pytest
import samples
import seqeval.metrics
import torch
import transformers
from harness import ROOT, Launch, assert_same_weights, last_state, refuse, run
from hypothesis import given
from hypothesis import strategies as st

import model

SCRIPT = "baselines/finetune_tagging"
TAGS = st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("a", "b-c"))])


def load(path):
    return json.loads(path.read_text())


@pytest.fixture
def command(tmp_path, pretrained):
    (tmp_path / "train.txt").write_text(samples.tagged(64))
    files = ["--train_file", tmp_path / "train.txt", "--dev_file", tmp_path / "train.txt"]
    return [SCRIPT, "--backbone_path", pretrained, *files, "--output_dir", tmp_path / "out"]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1), min_size=1))
def test_scores_are_seqevals(sentences):
    guesses, golds = ([[pair[i] for pair in sentence] for sentence in sentences] for i in (0, 1))
    for name, x in tagging.score(guesses, golds).items():
        assert x == pytest.approx(100 * getattr(seqeval.metrics, f"{name}_score")(golds, guesses))


@given(st.lists(TAGS), st.sampled_from(list(tagging._SCHEMES)))
def test_recoding_keeps_the_spans(tags, scheme):
    assert tagging.spans(tagging.recode(tags, scheme)) == tagging.spans(tags)


@pytest.mark.parametrize(
    "tags", ["B-a I-a O B-a B-a", "I-a I-a O I-a B-a", "B-a E-a O S-a", "B-a L-a U-b", "NN NN VB", "B I O", "E S S"]
)
def test_tags_come_back_in_the_users_scheme(tags):
    sentence = tagging.Sentence([], tags.split(), 1)
    scheme = tagging._scheme_of([sentence])
    assert tagging.recode(tagging._trained_tags(sentence, scheme), scheme) == sentence.tags


@pytest.mark.parametrize(
    "name, sentences, words", [("conll2000/test.txt.gz", 2012, 47377), ("wnut17/wnut17train.conll.gz", 3394, 62730)]
)
def test_the_real_files_are_read_whole(data, name, sentences, words):
    found = tagging.read_sentences(data / "tagging" / name, True)
    assert (len(found), sum(len(x.tags) for x in found), tagging._scheme_of(found)) == (sentences, words, "BIO")


FORMS = {
    "plain.txt": b'-DOCSTART- -X- O\n\nAda x B-P\n, x O\n\n\n" x O',
    "unicode.txt": 'Ada\tx\tB-P\r\n","\tx\tO\r\n\t\t\r\n""""\tx\tO\t\r\n'.encode("utf-16"),
    "quoted.tsv": b'"Ada"\t"B-P"\n","\t"O"\n""\t""\n""""\t"O"\n',
    "mac.txt": b'Ada  B-P \r, O\r \r" O\r',
    "excel.csv": 'Ada,B-P\r\n",",O\r\n,\r\n"""",O\r\n'.encode("utf-8-sig"),
    "german.csv": b'Ada;B-P\r\n,;O\r\n;\r\n"""";O\r\n',
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_spreadsheets_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert [x[:2] for x in tagging.read_sentences(tmp_path / name, True)] == [
        (["Ada", ","], ["B-P", "O"]),
        (['"'], ["O"]),
    ]


@pytest.mark.parametrize(
    "text, message",
    [
        ("a O\nb\nc O", "line 2, has a word with no tag"),
        ("a NN\nb NN O\nc NN O", "line 1, has a word with no tag"),
        ("a\nb", "line 1, has a word with no tag"),
        ("word tag\na B-x\nb I-x", "line 1, has the tag 'tag'"),
        ("a B_x\nb I_x", "line 1, has the tag 'B_x'; write a hyphen"),
        ("\n", "holds no words"),
    ],
)
def test_bad_lines_are_named_before_training(tmp_path, command, text, message):
    (tmp_path / "dev.txt").write_text(text)
    assert message in refuse(*command, "--dev_file", tmp_path / "dev.txt") and not (tmp_path / "out").exists()


@given(
    st.lists(st.sampled_from([*samples.WORDS[:5], "\u200b", ".-" * 20]), min_size=1, max_size=60), st.integers(8, 40)
)
def test_no_word_is_lost(shards, words, length):
    tokenizer, classes = model.load_tokenizer(str(shards)), list(range(len(words)))
    rows = tagging.make_rows([tagging.Sentence(words, [], 1)], [classes], tokenizer, length)
    assert [x for row in rows for x in row.targets if x >= 0] == classes
    assert all(len(row.ids) == len(row.targets) == row.length <= length for row in rows)


def test_it_learns_and_its_folder_tags_alike_in_transformers(tmp_path, command):
    (tmp_path / "dev.txt").write_text(samples.tagged(10, seed=1) + f"\n{samples.WORDS[0]} x B-new\n")
    flags = ["--dev_file", tmp_path / "dev.txt", "--epochs", 40, "--lr", 5e-3, "--layerwise_decay", 1]
    assert "count as missed: new (1)" in run(*command, *flags, *samples.NO_DROPOUT)
    dev, guesses = tagging.read_sentences(tmp_path / "dev.txt", True), load(tmp_path / "out/predictions.json")
    f1 = 100 * seqeval.metrics.f1_score([x.tags for x in dev], guesses)
    assert 100 > load(tmp_path / "out/results.json")["f1"] == pytest.approx(f1) and f1 > 80
    assert {tag[0] for tags in guesses for tag in tags} == set("BIO")

    folder = tmp_path / "out/model"
    theirs, report = transformers.AutoModelForTokenClassification.from_pretrained(folder, output_loading_info=True)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        dev[0].words, is_split_into_words=True, return_tensors="pt"
    )
    saved = model.load_model(str(folder))
    ours = tagging.Tagger(saved.config, 4)
    assert not any(report.values()) and saved.load_into(ours) == []
    assert list(theirs.config.id2label.values()) == ["B-creative-work", "E-creative-work", "O", "S-one"]
    for segments in (inputs.pop("token_type_ids"), torch.ones_like(inputs["input_ids"])):
        expected = theirs(**inputs, token_type_ids=segments).logits
        torch.testing.assert_close(
            ours(inputs["input_ids"], inputs["attention_mask"].bool()), expected, atol=1e-4, rtol=0
        )

    del theirs.config.nanoelectra  # as a tagger from elsewhere is, whose tags are given as they are
    theirs.save_pretrained(folder)
    (tmp_path / "new.txt").write_text("\n".join(dev[0].words))
    run(SCRIPT, "--param_checkpoint", folder, "--predict_file", tmp_path / "new.txt", "--output_dir", tmp_path / "new")
    [tags] = load(tmp_path / "new/predictions.json")
    assert tagging.recode(tags, "BIO") == guesses[0] and set(tags) <= theirs.config.label2id.keys()


def test_two_ranks_resume_to_the_same_bits_and_match_one_with_only_model_py(tmp_path, pretrained, command):
    flags = [*command, "--num_train_steps", 4, "--adam_epsilon", 1e-2, *samples.NO_DROPOUT, "--output_dir"]
    run(*flags, tmp_path / "two", ranks=2)
    run(*flags, tmp_path / "resumed", ranks=2, prelude=samples.signal_at_step(2))
    name = "encoder.embeddings.segment.weight"  # the paper's type 1 is the one that trains
    started = model.load_model(str(pretrained)).weights[name][1]
    torch.testing.assert_close(last_state(tmp_path / "resumed")["model"][name][0], started, atol=3e-3, rtol=0)
    run(*flags, tmp_path / "resumed", ranks=2)
    assert_same_weights(tmp_path / "resumed", tmp_path / "two")
    (tmp_path / "copy").mkdir()
    shutil.copy(ROOT / "model.py", tmp_path / "copy")
    Launch(shutil.copy(ROOT / f"{SCRIPT}.py", tmp_path / "copy"), [*flags[1:], tmp_path / "one"], [{}]).succeed()
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=1e-5)


def test_a_tagger_from_the_hub(tmp_path):
    if not os.environ.get("ELECTRA_TEST_HUB"):
        pytest.skip("downloads 430 MB; set ELECTRA_TEST_HUB=1")
    (tmp_path / "new.txt").write_text("John\nSmith\nlives\nin\nBerlin\n.\n")
    run(
        SCRIPT,
        "--param_checkpoint",
        "dslim/bert-base-NER",
        "--predict_file",
        tmp_path / "new.txt",
        "--output_dir",
        tmp_path,
    )
    assert load(tmp_path / "predictions.json") == [["B-PER", "I-PER", "O", "O", "B-LOC", "O"]]


def test_ddp_is_gone_before_a_stopped_job_ends_its_process_group(command):
    watch = """
import gc, torch
def destroy(real=torch.distributed.destroy_process_group):
    print("alive:", sum(type(x) is torch.nn.parallel.DistributedDataParallel for x in gc.get_objects()), flush=True)
    real()
torch.distributed.destroy_process_group = destroy
"""
    assert run(*command, ranks=2, prelude=watch + samples.signal_at_step(2)).count("alive: 0") == 2
