"""Both directions with transformers and safetensors, which serve as independent references."""

import json
import os
from argparse import Namespace
from dataclasses import asdict

import pytest
import safetensors.torch
import samples
import torch
import transformers
from harness import checkpoints, refuse, run

import finetune_squad
import model
import pretrain_electra

PAIRS = (["Who is Müller?", "ab"], [f"{samples.WORDS[7]} is バス, Müller, and more words.", "cd"])


def same_encoding(tokenizer, folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(*PAIRS, padding=True, return_tensors="pt")
    questions = [finetune_squad.Question("", *pair, None) for pair in zip(*PAIRS, strict=True)]
    args = Namespace(max_seq_length=128, doc_stride=None, max_query_length=64, max_answer_length=30, allow_unknown=True)
    windows, _ = finetune_squad.make_windows(questions, tokenizer, args)
    cpu = type("Cpu", (), {"to_device": staticmethod(torch.from_numpy)})
    batch = finetune_squad.collate(windows, model.special_ids(tokenizer).sep, cpu)
    assert torch.equal(batch.real.long(), theirs["attention_mask"]) and not batch.real.all()
    assert torch.equal(batch.ids[batch.real], theirs["input_ids"][batch.real])
    assert torch.equal(batch.segments, theirs["token_type_ids"])
    return batch, theirs


@pytest.mark.parametrize("embedding_size", [16, 32])
@pytest.mark.parametrize("kind", ["PreTraining", "MaskedLM", "QuestionAnswering"])
@torch.no_grad()
def test_our_folders_load_there(tmp_path, shards, kind, embedding_size):
    config = model.Config(2, 32, 2, 64, embedding_size, vocab_size=400)
    network = {"PreTraining": model.Discriminator, "MaskedLM": model.Generator}.get(kind)
    network = (network(config) if network else finetune_squad.Reader(config, "linear")).eval()
    for parameter in network.parameters():
        parameter.normal_(std=0.3)
    tokenizer = model.load_tokenizer(str(shards))
    model.save_model(tmp_path, model.SavedModel(config, network.state_dict(), tokenizer, {}))
    theirs, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and type(theirs).__name__ == theirs.config.architectures[0]
    batch, inputs = same_encoding(tokenizer, tmp_path)
    expected = theirs(**inputs)
    if kind == "QuestionAnswering":
        actual = network.head.qa_outputs(network.encoder(*batch[:3]))
        expected = torch.stack([expected.start_logits, expected.end_logits], -1)
    elif kind == "MaskedLM":
        actual, expected = (
            network(*batch[:3], torch.arange(batch.ids.shape[1]).repeat(2, 1))[..., :400],
            expected.logits,
        )
    else:
        actual, expected = network(*batch[:3]), expected.logits
    torch.testing.assert_close(actual[batch.real], expected[batch.real], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("part, kind", [("discriminator", "PreTraining"), ("generator", "MaskedLM")])
def test_extracted_networks_load_there(tmp_path, pretrained, part, kind):
    run("extract_backbone", checkpoints(pretrained)[0], "--output", tmp_path, "--part", part)
    theirs, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(tmp_path, output_loading_info=True)
    state = torch.load(checkpoints(pretrained)[0], weights_only=True)["model"]
    assert not any(report.values())
    assert torch.equal(
        theirs.electra.encoder.layer[1].output.dense.weight, state[f"{part}.encoder.layers.1.down.weight"]
    )


@torch.no_grad()
def assert_same_states(source, theirs, folder):
    saved = model.load_model(str(source))
    reader = finetune_squad.Reader(saved.config, "linear").eval()
    assert saved.load_into(reader) == ["head.qa_outputs.weight", "head.qa_outputs.bias"]
    batch, inputs = same_encoding(saved.tokenizer, folder)
    actual, expected = reader.encoder(*batch[:3])[batch.real], theirs.eval()(**inputs).last_hidden_state[batch.real]
    print(f"{source}: largest difference {(actual - expected).abs().max():.1e}")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.fixture
def their_folder(tmp_path):
    def write(family, dtype=torch.float32):
        shape = dict(vocab_size=80, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
        config = getattr(transformers, f"{family}Config")(**shape, initializer_range=0.3)
        network = getattr(transformers, f"{family}ForPreTraining")(config).to(dtype)
        network.save_pretrained(tmp_path)
        letters = "abcdefghijklmnopqrstuvwxyz"
        (tmp_path / "vocab.txt").write_text("\n".join([*samples.SPECIALS, *letters, *(f"##{c}" for c in letters)]))
        return network.float()

    return write


@pytest.mark.parametrize(
    "family, dtype", [("Electra", torch.float32), ("Electra", torch.bfloat16), ("Bert", torch.float16)]
)
def test_their_folders_load_here(tmp_path, their_folder, family, dtype):
    assert_same_states(tmp_path, their_folder(family, dtype).base_model, tmp_path)


def test_an_old_bert_folder_loads_here(tmp_path, their_folder):
    theirs = their_folder("Bert")
    (tmp_path / "model.safetensors").unlink()
    state = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in theirs.state_dict().items()
    }
    state["bert.embeddings.position_ids"] = torch.arange(512)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_same_states(tmp_path, theirs.base_model, tmp_path)
    saved = model.load_model(str(tmp_path))
    assert saved.load_into(model.Generator(saved.config)) == []  # BERT's masked-LM head is the generator's


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"])
def test_released_models_by_name(name):
    if not os.environ.get("ELECTRA_TEST_HUB"):
        pytest.skip("downloads 530 MB; set ELECTRA_TEST_HUB=1")
    assert_same_states(name, transformers.AutoModel.from_pretrained(name), name)


@pytest.mark.parametrize("lost", ["model.safetensors", "config.json", "vocab.txt"])
def test_an_offline_node_with_part_of_a_model_cached(tmp_path, their_folder, squad, lost):
    their_folder("Bert")
    cached = tmp_path / "hub" / "models--lab--net"
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(snapshot.name)
    for name in {"model.safetensors", "config.json", "vocab.txt"} - {lost}:
        (tmp_path / name).rename(snapshot / name)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    error = refuse(*samples.finetuning("lab/net", squad, tmp_path / "out"), env=offline)
    assert lost in error and "download the model" in error


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "deberta-v2"}, "electra, bert, roberta, xlm-roberta, camembert, distilbert, modernbert"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"num_hidden_layers": 3}, "should hold electra.encoder.layer.2."),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"intermediate_size": 64}, "intermediate.dense.weight with shape (64, 32)"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"vocab_size": 20}, "the tokenizer in"),
        ({"nanoelectra": {"format_version": 2}}, "format version 2"),
    ],
)
def test_other_folders_are_refused(tmp_path, their_folder, squad, change, message):
    their_folder("Electra")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    assert message in refuse(*samples.finetuning(tmp_path, squad, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("size, count", [("small", 13_549_057), ("base", 109_483_009), ("large", 335_142_913)])
def test_presets_have_transformers_parameter_counts(size, count):
    config = model.PRESETS[size].config
    with torch.device("meta"):
        ours, theirs = (
            model.Discriminator(config),
            transformers.ElectraForPreTraining(transformers.ElectraConfig(**asdict(config))),
        )
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters() == count


def test_the_generators_of_the_presets():
    shapes = [asdict(p.config.generator(p.generator_units_scale)) for p in list(model.PRESETS.values())[:4]]
    assert [list(shape.values())[:4] for shape in shapes] == [
        [2, 64, 1, 256],
        [12, 64, 1, 256],
        [12, 256, 4, 1024],
        [24, 256, 4, 1024],
    ]
    assert (
        pretrain_electra.read_settings(
            ["--data", "-", "--output_dir", "-", "--model-name=google_electra_large"]
        ).mask_prob
        == 0.25
    )


def test_safetensors_agrees_with_the_library(tmp_path):
    tensors = {"matrix": torch.randn(3, 5).T, "scalar": torch.tensor(2.0), "empty": torch.zeros(0, 4)}
    model.write_safetensors(tmp_path / "ours", tensors)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ours"), tensors, atol=0, rtol=0)
    tensors |= {
        str(d): torch.randn(7).to(d) for d in (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool)
    }
    safetensors.torch.save_file({name: x.contiguous() for name, x in tensors.items()}, tmp_path / "theirs")
    torch.testing.assert_close(model.read_safetensors(tmp_path / "theirs"), tensors, atol=0, rtol=0)
