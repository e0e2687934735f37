"""baselines/pretrain_bigbird.py, against transformers and through its command line."""

import copy
import json
import shutil
from dataclasses import replace

import pretrain_bigbird as bigbird
import pytest
import samples
import torch
import transformers
from harness import assert_same_weights, last_state, load, records, refuse, run, start
from nanoelectra.networks import bigbird_folders
from one_row import one_row_corpus
from samples import signal_in
from torch.utils._python_dispatch import TorchDispatchMode

import pretrain_electra

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SIZES |= {"vocab_size": 400, "initializer_range": 0.3, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
PATTERN = ["--block_size", 3, "--num_random_blocks", 2]  # sparse from 28 tokens, and the shards' 32 need filler


def saved_by_transformers(folder, shards, network):
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    shutil.copy(shards / "tokenizer.json", folder)
    as_it_is = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "token_type_ids"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(as_it_is))
    return network


def loaded(folder):
    saved = bigbird_folders.load(str(folder))
    network = bigbird.BigBird(saved.config)
    assert not saved.load_into(network)
    return network


def ragged(length):
    real = torch.arange(length) < torch.tensor([[length], [length - 5], [9]])
    return torch.randint(5, 400, real.shape) * real, torch.randint(2, real.shape), real


def logits_of(network, ids, segments, real):
    return network(input_ids=ids, token_type_ids=segments, attention_mask=real.long()).logits


def training(shards, output, *flags):
    shape = [] if "--init" in flags else ["--config_overrides", "hidden_size=16,intermediate_size=32"]
    common = ["--data", shards, "--output_dir", output, "--model_name", "tiny", "--num_train_steps", 6]
    common += ["--global_batch_size", 4, "--warmup_steps", 2, "--log_interval", 1, "--dtype", "float32"]
    return ["baselines/pretrain_bigbird", *common, *shape, *PATTERN, *flags]


@pytest.mark.parametrize(
    "length, train, options",
    [(length, train, {}) for length in (36, 37, 40, 90) for train in (False, True)]
    + [(61, True, {"num_random_blocks": 3, "hidden_act": "gelu", "use_bias": False, "rescale_embeddings": True})]
    + [(61, False, {"attention_type": "original_full"})],
)
def test_logits_and_gradients_are_those_of_transformers(tmp_path, shards, length, train, options, monkeypatch):
    monkeypatch.setattr("nanoelectra.networks.bigbird._GATHERED", 1200)  # several parts
    config = transformers.BigBirdConfig(**SIZES | {"block_size": 4, "num_random_blocks": 2} | options)
    theirs = saved_by_transformers(tmp_path, shards, transformers.BigBirdForMaskedLM(config)).train(train)
    ours, rows = loaded(tmp_path).train(train), ragged(length)
    expected, found = logits_of(theirs, *rows), ours(*rows)
    assert (theirs.bert.attention_type == "block_sparse") == ours.encoder.config.is_sparse(length)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    (expected.square().mean() + found.square().mean()).backward()
    tables = ours.encoder.embeddings.position, theirs.bert.embeddings.position_embeddings
    torch.testing.assert_close(*(table.weight.grad for table in tables), rtol=1e-3, atol=1e-5)


def test_the_head_in_parts_is_a_cross_entropy(monkeypatch):
    monkeypatch.setattr(bigbird, "_HEAD_LOGITS", 200)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((11, 8), (50, 8), (50,))]
    targets, used, logits = torch.randint(50, (11,)), torch.arange(11) % 3 > 0, torch.nn.functional.linear(*inputs)
    found, guesses = bigbird._Head.apply(*inputs, targets, used)
    expected = torch.nn.functional.cross_entropy(logits[used], targets[used], reduction="sum")
    torch.testing.assert_close((found, guesses), (expected, logits.argmax(1)))
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * x, inputs) for x in (found, expected)))


def test_the_largest_tensor_grows_as_the_length_does():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    encoder, sizes = bigbird.BigBird(bigbird.Config(1, 8, 2, 8, 8, 400, 2048, block_size=4)).encoder, []
    for length in (512, 2048):
        with Largest() as largest:
            encoder(*ragged(length)).sum().backward()
        sizes.append(largest.size)
    assert sizes[1] < 4.1 * sizes[0] and sizes[1] < 2048**2 / 4


def test_two_killed_ranks_resume_to_the_same_bits_and_transformers_loads_the_model(tmp_path, shards):
    run(*training(shards, tmp_path / "whole", "--whole_word_mask"), ranks=2)
    command = training(shards, tmp_path / "run", "--whole_word_mask", "--save_interval", 2)
    launch = start(*command, ranks=2, prelude=samples.signal_at_step(4, "SIGKILL", rank=1))
    launch.until(lambda: launch.codes[1] is not None)
    launch.kill()
    assert "resuming from step 2" in run(*command, ranks=2)
    assert_same_weights(tmp_path / "whole", tmp_path / "run")
    scores = json.loads(run(*command[:5], "--do_eval").splitlines()[-1])
    assert scores["gen_loss"] == pytest.approx(records(tmp_path / "whole", "valid")[-1]["gen_loss"], abs=1e-4)

    shutil.rmtree(tmp_path / "run/model")  # as after a kill between the last step and the export
    run(*command)
    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "run/model", output_loading_info=True)
    state, rows = last_state(tmp_path / "run"), ragged(32)
    ours = bigbird.MaskedLm(bigbird.Config(**state["configs"]["generator"]), None).eval()
    ours.load_state_dict(state["model"])
    torch.testing.assert_close(ours.generator(*rows), logits_of(theirs, *rows), rtol=0, atol=1e-4)
    assert not any(report.values()) and theirs.bert.attention_type == "block_sparse"
    assert "pretrain_bigbird.py" in refuse("extract_backbone", tmp_path / "run", "--output", tmp_path / "wrong")


@pytest.mark.parametrize("kind", ["Bert", "Electra", "BigBird"])
def test_a_model_to_start_from_keeps_its_outputs_and_repeats_its_positions(tmp_path, shards, kind):
    config = getattr(transformers, f"{kind}Config")(**SIZES, max_position_embeddings=20, embedding_size=16)
    theirs = saved_by_transformers(tmp_path / "start", shards, getattr(transformers, f"{kind}ForMaskedLM")(config))
    run(*training(shards, tmp_path / "run", "--init", tmp_path / "start", "--num_train_steps", 1))  # at a rate of 0
    ours, rows = loaded(tmp_path / "run/model").eval(), ragged(20)
    torch.testing.assert_close(ours(*rows), logits_of(theirs.eval(), *rows), rtol=0, atol=1e-4)
    table = ours.encoder.embeddings.position.weight
    assert len(table) == 33 and torch.equal(table[20:], table[:13])


def test_a_stopped_run_has_a_model_and_a_later_stage_remembers_its_longest_rows(tmp_path, shards):
    run(*training(shards, tmp_path / "first"), prelude=samples.signal_at_step(2))
    config = json.loads((file := tmp_path / "first/model/config.json").read_text())
    assert (config["nanoelectra"]["steps"], config["nanoelectra"]["trained_length"]) == (2, 32)
    config["nanoelectra"]["trained_length"] = 400
    file.write_text(json.dumps(config))
    run(*training(shards, tmp_path / "second", "--init", tmp_path / "first"))
    assert last_state(tmp_path / "second")["info"]["trained_length"] == 400


@pytest.mark.parametrize("flags", [["--dtype", "float16"], ["--dtype", "bfloat16"], ["--block_size", 64]])
def test_16_bits_and_rows_too_short_for_the_pattern_train(tmp_path, shards, flags):
    output = run(*training(shards, tmp_path, "--lr", 1e-2, *flags))
    assert ("attention is full" in output) == ("--block_size" in flags) and "skipped" not in output
    assert records(tmp_path, "valid")[-1]["gen_loss"] < records(tmp_path)[0]["gen_loss"]


def test_mistakes_get_one_error_and_leave_nothing(tmp_path, shards, pretrained):
    out = tmp_path / "out"
    assert "embedding_size" in refuse(*training(shards, out, "--init", pretrained))
    assert "--num_random_blocks" in refuse(*training(shards, out, "--num_random_blocks", 0))
    assert "unrecognized" in refuse(*training(shards, out, "--disc_weight", 1))
    assert not out.exists()


def test_the_sparse_attention_compiles_as_one_graph():
    torch.compiler.reset()
    config = bigbird.Config(1, 16, 2, 32, 16, 400, block_size=3, num_random_blocks=2)
    eager, (ids, segments, real) = bigbird.BigBird(config).eval(), ragged(40)
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="aot_eager", fullgraph=True)
    for network in (eager, compiled):
        network(ids, segments, real).square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in network.encoder.parameters()] for network in (eager, compiled)))


def test_finished_comes_after_bigbirds_export(tmp_path, shards):
    flags = ["--data", shards, "--output_dir", tmp_path, "--model_name", "tiny", "--num_train_steps", 1]
    command = ["baselines/pretrain_bigbird", *flags, "--global_batch_size", 2, "--do_train"]
    assert start(*command, prelude=signal_in("model.save_model")).wait().codes == [-15]
    assert not (tmp_path / "FINISHED").exists()
    run(*command)
    assert load(tmp_path / "model/config.json")["nanoelectra"]["steps"] == 1 and (tmp_path / "FINISHED").exists()


# Six FLOPs for each weight or score that a token meets in tiny. A long row's query sees 10 blocks on average.
@pytest.mark.parametrize("length, flops", [(512, 7_463_040), (1024, 7_856_256), (4096, 7_856_256)])
def test_the_counted_flops_are_those_of_the_shape(length, flops):
    config = replace(bigbird.PRESETS["tiny"].config, max_position_embeddings=length)
    network = bigbird.MaskedLm(config, bigbird.read_settings(["--data", "-", "--output_dir", "-"]))
    assert pretrain_electra.flops_per_token(network, one_row_corpus(length)) == pytest.approx(flops, rel=0.02)


def test_a_pass_has_half_the_usual_rows_and_the_settings_stay_as_given(tmp_path, shards):
    output = run(*training(shards, tmp_path, "--global_batch_size", 64, "--num_train_steps", 1, "--do_train"))
    assert "32 rows a pass" in output  # of 32 tokens, where a CPU usually takes 2,048
    assert load(tmp_path / "settings.json")["settings"]["batch_size"] is None


def test_the_heads_norm_computes_in_float32_under_bfloat16():
    network = bigbird.BigBird(bigbird.Config(1, 8, 2, 8, 8, 400))
    with torch.autocast("cpu", torch.bfloat16):
        assert network.features(torch.randn(3, 8)).dtype == torch.float32
