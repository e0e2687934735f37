"""A folder has one owner, a thing is known by its content, and a run's settings travel with it."""

import os
import shutil

import pytest
import samples
from harness import checkpoints, last_state, load, records, refuse, run, snapshot, start

import model


@pytest.mark.parametrize("name", ["results.json", "metrics.jsonl", "settings.json", "model/notes.txt"])
def test_a_users_own_files_are_never_replaced(tmp_path, command, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = snapshot(tmp_path)
    assert name.split("/")[0] in refuse(*command(tmp_path)) and snapshot(tmp_path) == before


def test_a_run_that_died_before_its_first_save_starts_again(tmp_path, command):
    assert start(*command(tmp_path), prelude=samples.signal_at_step(3, "SIGKILL")).wait().codes == [-9]
    run(*command(tmp_path))
    assert len(records(tmp_path)) == 8


def test_a_resumed_run_keeps_its_pace(tmp_path, command):
    run(*command(tmp_path), "--max_saved_ckpt", 100, "--save_interval", 1, prelude=samples.signal_at_step(3))
    run(*command(tmp_path), prelude=samples.signal_at_step(7))
    assert len(checkpoints(tmp_path)) == 7
    run(*command(tmp_path), "--max_saved_ckpt", 2)
    assert len(checkpoints(tmp_path)) == 2


def test_a_refused_resume_gives_the_saved_command_and_only_what_differs(tmp_path, shards):
    command = samples.pretraining(shards, tmp_path, recipe="fast")
    run(*command, prelude=samples.signal_at_step(2))
    message = refuse(*samples.pretraining(shards, tmp_path, recipe="paper"))
    assert message.count(" = ") == 1 and "recipe = fast, and this command has paper" in message
    assert message.endswith(" ".join(map(str, command[1:])))


@pytest.fixture(scope="module")
def reader(pretrained, squad, tmp_path_factory):
    run(*samples.finetuning(pretrained, squad, folder := tmp_path_factory.mktemp("reader"), steps=1))
    return folder


def test_a_second_file_of_questions_costs_no_answers(tmp_path, reader):
    for count in (3, 5, 5):
        questions = samples.write_squad(tmp_path / "q.json", samples.questions(count))
        run(
            "finetune_squad",
            "--param_checkpoint",
            reader,
            "--predict_file",
            questions,
            "--output_dir",
            tmp_path / "out",
        )
    found = {str(file.relative_to(tmp_path)): len(load(file)) for file in tmp_path.glob("out/**/predictions.json")}
    assert found == {"out/predictions.json": 5, "out/earlier-1/predictions.json": 3}


def test_a_folders_results_describe_one_model(tmp_path, pretrained, squad, reader):
    run(*samples.finetuning(pretrained, squad, tmp_path / "other", steps=2))
    scoring = ["finetune_squad", "--dev_file", squad, "--param_checkpoint"]
    run(*scoring, tmp_path / "other", "--output_dir", tmp_path / "scored")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/results.json").write_text("{}")
    before = snapshot(tmp_path)
    for folder in ("other", "scored", "mine"):
        assert "another --output_dir" in refuse(*scoring, reader, "--output_dir", tmp_path / folder)
    assert snapshot(tmp_path) == before


def test_a_job_whose_folder_was_replaced_stops(tmp_path, command):
    wait = f"[__import__('time').sleep(0.05) for _ in iter(lambda: os.path.exists({str(tmp_path / 'go')!r}), True)]"
    first = start(*command(tmp_path / "run"), "--save_interval", 1, prelude=samples.at_step(3, wait))
    first.until(lambda: (tmp_path / "run/checkpoint-0000002.pt").exists())
    shutil.rmtree(tmp_path / "run")
    run(*command(tmp_path / "run", steps=2))
    before = snapshot(tmp_path / "run")
    (tmp_path / "go").touch()
    assert first.wait().codes == [1] and "deleted or replaced" in first.output and snapshot(tmp_path / "run") == before


def test_all_seeds_start_from_the_same_weights_while_their_run_goes_on(tmp_path, pretrained, squad):
    (live := tmp_path / "live").mkdir()
    older, newer = checkpoints(pretrained)
    shutil.copy(older, live)
    command = [*samples.finetuning(live, squad, tmp_path / "qa", steps=2), "--seeds", 3]
    moves_on = samples.at_step(1, f"__import__('shutil').copy({str(newer)!r}, {str(live)!r})")
    run(
        *command,
        prelude=moves_on
        + samples.at_step(1, "job.args.seed and os.kill(os.getpid(), signal.SIGTERM)").replace("real", "inner"),
    )
    run(*command)
    assert {last_state(tmp_path / f"qa/seed-{seed}")["start"]["sources"][0] for seed in range(3)} == {
        str(live / older.name)
    }
    before = snapshot(tmp_path / "qa")
    assert f"other starting weights ({live / older.name})" in refuse(*command) and snapshot(tmp_path / "qa") == before


def test_a_moved_backbone_and_a_copied_corpus_are_the_same_ones(tmp_path, corpus, shards, pretrained, squad):
    run("extract_backbone", pretrained, "--output", tmp_path / "here")
    run(*samples.finetuning(tmp_path / "here", squad, tmp_path / "qa"), prelude=samples.signal_at_step(2))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert "resuming from step 2" in run(*samples.finetuning(moved, squad, tmp_path / "qa"))

    command = ["prepare_data", "--tokenizer", shards, "--output", tmp_path / "shards", "--input"]
    run(*command, corpus)
    os.utime(copy := shutil.copy(corpus, tmp_path / "renamed.txt"), (0, 0))
    assert "already" in run(*command, copy)
    copy.write_text(corpus.read_text().replace("a", "b", 1))
    assert "--overwrite" in refuse(*command, copy)


def signal_in(function):
    return f"""import os, signal, model
{function} = lambda *args, real={function}: [os.kill(os.getpid(), signal.SIGTERM), real(*args)][1]"""


def test_finished_comes_after_bigbirds_export(tmp_path, shards):
    flags = ["--data", shards, "--output_dir", tmp_path, "--model_name", "tiny", "--num_train_steps", 1]
    command = ["baselines/pretrain_bigbird", *flags, "--global_batch_size", 2, "--do_train"]
    assert start(*command, prelude=signal_in("model.save_model")).wait().codes == [-15]
    assert not (tmp_path / "FINISHED").exists()
    run(*command)
    assert load(tmp_path / "model/config.json")["nanoelectra"]["steps"] == 1 and (tmp_path / "FINISHED").exists()


def test_a_signal_during_a_seeds_last_save_stops_the_job(tmp_path, pretrained, squad):
    command = [*samples.finetuning(pretrained, squad, tmp_path, steps=1), "--seeds", 2]
    assert "stopped" in run(*command, prelude=signal_in("model.Run.save"))
    assert not (tmp_path / "seed-1").exists() and not (tmp_path / "results.json").exists()


def test_a_finished_folder_of_seeds_refuses_other_work_and_stays_as_it_is(tmp_path, pretrained, squad):
    command = samples.finetuning(pretrained, squad, tmp_path, steps=1)
    run(*command, "--seeds", 2)
    before = snapshot(tmp_path)
    for flags in (["--seeds", 2, "--lr", 0.5], []):
        assert "another --output_dir" in refuse(*command, *flags) and snapshot(tmp_path) == before


def test_a_full_disk_at_a_checkpoint_is_named(tmp_path, command):
    for size in (64, 20_000):
        full = f"import resource; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(1, ({size}, -1))"
        prelude = f"import signal, model, torch\nreal = torch.save\ndef save(*args):\n    {full}\n"
        prelude += "    real(*args)\ntorch.save = save\n"
        prelude += "model.sys.exit = lambda text, real=model.sys.exit: [__import__('resource').setrlimit(1, (-1, -1)), real(text)]"  # noqa: E501
        assert "File too large" in refuse(*command(tmp_path / str(size), steps=1), prelude=prelude)


def test_hundreds_of_mixed_folders_need_few_open_files(tmp_path, shards):
    folders = [shutil.copytree(shards, tmp_path / str(i), copy_function=os.link) for i in range(120)]
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))"
    run(*samples.pretraining(shards, tmp_path / "run", steps=1, batch=64), "--data", *folders, prelude=limit)
    assert len(records(tmp_path / "run", "valid")[0]) > 3 * 120


def test_a_folders_name_stays_text_in_the_log(tmp_path, shards):
    odd = shutil.copytree(shards, tmp_path / os.fsdecode(b"a\n\x1b\xff"))
    output = run(*samples.pretraining(shards, tmp_path / "run", steps=1), "--data", shards, odd, "--tensorboard")
    assert r"a\n\x1b\udcff: " in output and "\x1b" not in output
    assert "--tensorboard" in refuse(*samples.pretraining(shards, odd / "run"), "--tensorboard")
    assert model.printable("a\nb") == r"a\nb"
