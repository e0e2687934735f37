"""No default lets a useless model pass for a finished one, and no healthy run is taken for one."""

import json
import shutil

import pytest
import samples
import torch
import transformers
from harness import checkpoints, last_state, load, records, refuse, run

import finetune_squad
import model
import prepare_data
import pretrain_electra


@pytest.mark.parametrize("flags", ["--objective mlm --lr 2", "--lr 1e4", "--lr 1e4 --num_train_steps 5 --do_train"])
def test_a_pretraining_run_that_diverges_is_not_finished(tmp_path, shards, flags):
    message = refuse(*samples.pretraining(shards, tmp_path, steps=60), "--log_interval", 100, *flags.split())
    assert "lower --lr" in message and not (tmp_path / "FINISHED").exists() and not checkpoints(tmp_path)


@pytest.mark.parametrize("script", ["finetune_squad", "baselines/finetune_glue", "baselines/finetune_tagging"])
def test_a_fine_tuning_that_diverges_is_not_finished(tmp_path, pretrained, squad, script):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{a},{y}\n" for a, _, y in samples.labelled(16)))
    (tmp_path / "a.txt").write_text(samples.tagged(16))
    file = {"squad": squad, "glue": tmp_path / "a.csv", "tagging": tmp_path / "a.txt"}[script.split("_")[1]]
    flags = ["--backbone_path", pretrained, "--train_file", file, "--output_dir", tmp_path / "out", "--lr", 30]
    assert (
        "has diverged" in refuse(script, *flags, "--num_train_steps", 30) and not (tmp_path / "out/FINISHED").exists()
    )


@pytest.mark.parametrize("seed, dtype", [(0, "float32"), (1, "float16"), (2, "bfloat16")])
@pytest.mark.parametrize("objective", ["electra", "mlm"])
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_a_healthy_run_is_never_stopped_or_called_collapsed(tmp_path, shards, recipe, objective, seed, dtype):
    flags = ["--objective", objective, "--seed", seed, "--dtype", dtype, "--save_interval", 10, "--do_train"]
    run(*samples.pretraining(shards, tmp_path, steps=45, batch=4, recipe=recipe), *flags)
    assert (tmp_path / "FINISHED").exists() and model.load_model(str(tmp_path)).info["steps"] == 45


@pytest.mark.parametrize("seed, dtype", [(0, "float32"), (1, "float16")])
def test_a_healthy_fine_tuning_is_never_stopped(tmp_path, pretrained, squad, seed, dtype):
    run(*samples.finetuning(pretrained, squad, tmp_path, steps=45, batch=4), "--seed", seed, "--dtype", dtype)
    assert (tmp_path / "FINISHED").exists()


def test_pruning_spares_the_last_healthy_checkpoint_and_extraction_asks(tmp_path, shards):
    spoil = """import model
def step(self, lr, real=model.Optimizer.step):
    self.parameters["generator.lm_bias"].data[300:] += 3 * (int(self.good_steps) == 3)
    return real(self, lr)
model.Optimizer.step = step"""
    command = [*samples.pretraining(shards, tmp_path / "run"), "--save_interval", 1, "--max_saved_ckpt", 2]
    run(*command, prelude=spoil + samples.signal_at_step(6))
    run(*command)
    healthy, _, newest = checkpoints(tmp_path / "run")
    message = refuse("extract_backbone", tmp_path / "run", "--output", tmp_path / "out")
    assert healthy.name == "checkpoint-0000003.pt" and f"healthy one, {healthy}," in message
    run("extract_backbone", newest, "--output", tmp_path / "out")


@pytest.mark.parametrize(
    "scorings, healthy, collapsed",
    [
        ([(6, 0.5), (5, 0.6), (5.05, 0.7)], 2, False),
        ([(6, 0.5), (5, 0.6), (5.08, 0.6), (5.16, 0.6), (5.6, 0.6)], 2, True),  # it overfits slowly
        ([(3, 0.9), (2.9, 0.5), (2.9, 0.5)], 0, True),  # only the discriminator collapses
        ([(8, 0.9), (6, 0.52)], 1, False),  # the generator has learnt which tokens are common
    ],
)
def test_which_checkpoint_is_healthy(scorings, healthy, collapsed):
    health = {}
    for step, (loss, auc) in enumerate(scorings):
        health = model._health(health, step, loss, auc)
    assert (health["healthy_step"], health["collapsed"]) == (healthy, collapsed)


def test_schedules_that_nobody_means_are_refused(tmp_path, shards):
    command = ["pretrain_electra", "--data", shards, "--output_dir", tmp_path / "run"]
    assert "--num_train_steps" in refuse(*command, "--recipe", "fast", "--config_overrides", "num_hidden_layers=1")
    assert "--max_seq_length 512" in refuse(*command, "--model_name", "base") and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags, warmup_steps, recipe",
    [
        ("--num_train_steps 60", 6, "paper"),
        ("--num_train_steps 5", 1, "paper"),
        ("", 10_000, "paper"),
        ("--num_train_steps 60 --warmup_steps 0", 0, "paper"),
        ("--model_name tiny", 20, "fast"),
        ("--model_name tiny --recipe paper", 100, "paper"),
    ],
)
def test_the_default_warm_up_and_recipe(flags, warmup_steps, recipe):
    args = pretrain_electra.read_settings(f"--data - --output_dir - {flags}".split())
    assert (args.warmup_steps, args.recipe) == (warmup_steps, recipe)


FOREIGN = "สมชาย เขียน หนังสือ"


def test_text_that_the_vocabulary_lacks_is_refused_in_every_script(tmp_path, corpus, shards, pretrained):
    (tmp_path / "a.txt").write_text(f"{FOREIGN} ab\n" * 1000)
    (tmp_path / "more.txt").write_text(corpus.read_text() * 20)  # a whole file counts, whatever stands beside it
    (tmp_path / "a.csv").write_text(f"text,label\n{FOREIGN},a\nab,b\n")
    (tmp_path / "a.conll").write_text(
        "".join(f"{word} {tag}\n" for word, tag in zip(FOREIGN.split(), "aba", strict=True))
    )
    samples.write_squad(tmp_path / "a.json", [{"question": "a", "context": FOREIGN, "answers": [FOREIGN]}])
    finetuning = ["--backbone_path", pretrained, "--num_train_steps", 1, "--train_file"]
    for i, command in enumerate(
        [
            ["prepare_data", "--tokenizer", shards, "--input", "more.txt", "a.txt", "--output"],
            ["prepare_data", "--tokenizer", shards, "--input", "a.txt", "--stream", "--output"],
            ["finetune_squad", *finetuning, "a.json", "--output_dir"],
            ["baselines/finetune_glue", *finetuning, "a.csv", "--output_dir"],
            ["baselines/finetune_tagging", *finetuning, "a.conll", "--output_dir"],
        ]
    ):
        assert "--allow_unknown" in refuse(*command, i, cwd=tmp_path) and not (tmp_path / str(i)).exists()
        run(*command, i, "--allow_unknown", cwd=tmp_path)

    released = shutil.copytree(shards, tmp_path / "released")  # which only warned
    manifest = samples.manifest(released)
    manifest["counts"]["unknown"] = manifest["counts"]["characters"] // 2
    (released / "manifest.json").write_text(json.dumps(manifest))
    assert "--allow_unknown" in refuse(*samples.pretraining(released, tmp_path / "run"))


def test_stripped_marks_are_counted_and_shown(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*samples.SPECIALS, "ma"]))
    (tmp_path / "a.txt").write_text("má mà mã")
    output = run("prepare_data", "--input", "a.txt", "--output", "out", "--tokenizer", "vocab.txt", cwd=tmp_path)
    assert "a tone mark: 37.500% of characters" in output


def test_a_text_field_that_the_file_lacks_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("id|body\n1|one")
    assert "--text_field" in refuse(
        "prepare_data", "--input", "a.txt", "--output", "o", "--text_field", "body", cwd=tmp_path
    )


def test_long_answers_set_the_limit_and_the_stride(tmp_path, pretrained):
    words = ["a", "b", "c", "d", "e"] * 40
    passage = " ".join(words)
    spans = [{"text": " ".join(words[i : i + 45]), "answer_start": 2 * i} for i in range(0, 150, 7)]
    squad = samples.write_squad(
        tmp_path / "q.json", [{"question": "a", "context": passage, "answers": [x]} for x in spans]
    )
    output = run(*samples.finetuning(pretrained, squad, tmp_path / "qa", steps=1), "--max_seq_length", 64)
    info = load(tmp_path / "qa/model/config.json")["nanoelectra"]
    assert (
        "no window" not in output
        and "over --max" not in output
        and (info["max_answer_length"], info["doc_stride"]) == (45, 16)
    )


@pytest.mark.parametrize(
    "name, keeps_the_papers", [("squad/train-v1.1-first44.json", True), ("multilingual/cmrc2018_trial.json.gz", False)]
)
def test_squad_keeps_the_papers_limit_and_chinese_answers_fit(tmp_path, data, name, keeps_the_papers):
    questions = finetune_squad.read_questions(data / name, True)
    tokenizer = prepare_data.train_tokenizer(sorted({question.context for question in questions}), 8192, True)
    saved = model.SavedModel(model.PRESETS["tiny"].config, {}, tokenizer, {"resumed": False})
    args = finetune_squad._with_defaults(finetune_squad.Settings(do_train=True), saved, questions, [])
    assert ((args.max_answer_length, args.doc_stride) == (30, None)) == keeps_the_papers
    fates = finetune_squad.make_windows(questions, tokenizer, args)[1]
    assert keeps_the_papers or not {"in no window", "over --max_answer_length"} & fates.keys()


def test_the_default_reader_answers_in_transformers(tmp_path, pretrained):
    train = samples.write_squad(tmp_path / "train.json", samples.questions(200))
    flags = ["--lr", 2e-3, "--layerwise_decay", 1, *samples.NO_DROPOUT]
    run(*samples.finetuning(pretrained, train, tmp_path / "qa", steps=150, batch=16), *flags)
    folder = tmp_path / "qa/model"
    theirs, report = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    tokenizer, right = transformers.AutoTokenizer.from_pretrained(folder), 0
    for record in samples.questions(30, seed=1):
        inputs = tokenizer(record["question"], record["context"], return_tensors="pt")
        out = theirs(**inputs)
        span = inputs["input_ids"][0, out.start_logits.argmax() : out.end_logits.argmax() + 1]
        right += tokenizer.decode(span) == record["answers"][0]["text"]
    assert right > 15 and not report["missing_keys"] and theirs.config.nanoelectra["qa_head"] == "paper"
    assert (folder / "README.md").read_text().count("| f1 |") == 2


def test_a_saved_model_loads_into_a_bare_encoder_or_raises(pretrained):
    saved = model.load_model(str(pretrained))
    encoder = model.Encoder(saved.config)
    assert saved.load_into(encoder) == []
    assert all(torch.equal(x, saved.weights[f"encoder.{name}"]) for name, x in encoder.state_dict().items())
    with pytest.raises(model.UserError, match="`encoder`"):
        saved.load_into(torch.nn.ModuleDict({"backbone": encoder}))


@pytest.mark.parametrize("harmless", [False, True])
def test_shards_that_change_under_a_run_stop_it_unless_their_content_is_the_same(tmp_path, shards, harmless):
    file = shutil.copytree(shards, tmp_path / "shards") / "train-00000.npy"
    copy = f"import numpy as np; np.save({str(file)!r}, np.load({str(file)!r})[:: 1 if {harmless} else -1])"
    command, prelude = samples.pretraining(file.parent, tmp_path / "run"), samples.at_step(3, copy)
    if harmless:
        run(*command, prelude=prelude)
    else:
        assert str(file) in refuse(*command, prelude=prelude) and len(records(tmp_path / "run")) == 2


def test_damage_that_the_start_does_not_wait_for_still_stops_the_run(tmp_path, shards):
    file = shutil.copytree(shards, tmp_path / "shards") / "train-00000.npy"
    manifest = samples.manifest(file.parent)
    manifest["train"][0]["sha256"] = "another"  # as with ids that were altered between its two ends
    (file.parent / "manifest.json").write_text(json.dumps(manifest))
    slow = "import time, model; model.sha256 = lambda path, real=model.sha256: [time.sleep(2 * ('npy' in str(path))), real(path)][1]"  # noqa: E501
    assert str(file) in refuse(*samples.pretraining(file.parent, tmp_path / "run", steps=2), prelude=slow)
    assert records(tmp_path / "run") and not (tmp_path / "run/FINISHED").exists()


def test_a_dry_run_plans_makes_the_runs_checks_and_leaves_no_file(tmp_path, shards):
    command = [*samples.pretraining(shards, tmp_path / "a/run", steps=5000), "--dry_run"]
    output = run(*command, ranks=2)
    assert not list(tmp_path.iterdir())
    assert all(
        x in output
        for x in (" tokens, ", " epochs, ", " FLOPs", "seconds a step", "hours", "peak memory", "5 checkpoints")
    )
    run(*command[:-1], prelude=samples.signal_at_step(2))
    assert "lr = " in refuse(*command, "--lr", 1) and "resuming from step 2" in run(*command)
    assert last_state(tmp_path / "a/run")["step"] == 2 and len(records(tmp_path / "a/run")) == 2
    (tmp_path / "results.json").write_text("{}")
    assert "results.json" in refuse(*command, "--output_dir", tmp_path)
