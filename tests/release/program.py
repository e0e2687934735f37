"""A user's program, written against 30ab5c7's functions and classes. It runs in a copy of a recorded folder."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist

import finetune_squad as fs
import model
import prepare_data
import pretrain_electra as pe


class Penalised(pe.Electra):
    def forward(self, batch, totals):
        loss, sums, calls, corrupted = super().forward(batch, totals)
        return loss + self.generator.lm_bias.sum(), sums, calls, corrupted


def preparing():
    args = prepare_data.parse_args(["--input", "corpus.txt", "--output", "new"])
    args.max_seq_length = 16
    files = prepare_data.find_files(args.input, args.output)
    lines = prepare_data.sample_lines(prepare_data.read_lines(files, args, ""))
    args.output.mkdir()
    tokenizer = prepare_data.train_tokenizer(lines, 150, True)
    return prepare_data.write_shards(args.output, {"train": files, "valid": []}, tokenizer, args)["train"][0]["rows"]


def pretraining():
    flags = "--data shards --output_dir own --init_discriminator backbone --init_generator generator --model_name tiny"
    args = pe.parse_args(flags.split())
    args.num_train_steps, args.warmup_steps, args.adam_epsilon = 2, 0, 1e-3
    corpus, job = pe.Corpus(args), model.Job(args)
    plain, info = pe.build_model(args, corpus)
    electra = Penalised(plain.configs, args)
    electra.load_state_dict(plain.state_dict())
    optimizer, ddp = model.Optimizer(electra, args), job.distribute(electra, None)
    sums, norms = torch.zeros(8), []
    for step in range(2):
        job.seed_dropout(step)
        step_sums, norm = pe.train_step(ddp, optimizer, pe.training_batch(corpus, step, 4, 2, job), 2, 0.01, job)
        sums += step_sums
        norms.append(norm)
    found = [*map(float, norms), pe.summarise(sums, ddp.module)["loss"], pe.should_compile(job), *sums[:2].tolist()]
    del ddp
    run = model.Run(args.output_dir, {"script": "mine", "global_batch_size": 4}, args)
    configs = {part: asdict(config) for part, config in electra.configs.items()}
    pe.train(electra, corpus, job, run, {"configs": configs, "tokenizer": corpus.tokenizer.to_str(), "info": info})
    found += [run.saved_step, model.read_checkpoint(model.newest_checkpoint(run.folder))["step"]]
    return [*found, pe.evaluate(electra, corpus, job, 3)["gen_loss"]]


def finetuning():
    flags = "--train_file - --output_dir qa --lr 1e-3 --layerwise_decay 0.8 --qa_head linear --adam_epsilon 1e-3"
    args = fs.parse_args(flags.split())
    vars(args).update(max_seq_length=32, max_query_length=8, max_answer_length=5, num_train_steps=2)
    saved, job = model.load_model("backbone"), model.Job(args)
    questions, sep = fs.read_questions(Path("questions.json"), True), model.special_ids(saved.tokenizer).sep
    windows, _ = fs.make_windows(questions, saved.tokenizer, args)
    torch.manual_seed(0)
    reader = fs.Reader(model.with_dropout(saved.config, args), "linear")
    new = saved.load_into(reader)
    optimizer, ddp = fs.make_optimizer(reader, args, False), job.distribute(reader, None)
    found = [len(new), *map(float, fs.train_step(ddp, optimizer, windows[:4], 2, 1e-3, sep, job))]
    del ddp
    done = fs.train(reader, saved.tokenizer, windows, job, model.Run(args.output_dir, {"global_batch_size": 4}, args))
    predictions = fs.predict(reader, windows, sep, job)
    found += [done, predictions[0].no_answer, fs.score(questions, fs.answer_texts(questions, predictions))["total"]]
    return [*found, len(model.load_model("qa/model").weights)]


def own_task():
    parser = model.Parser("A task with its own loop.")
    parser.flag("--output_dir", Path, None, "the folder", required=True)
    parser.flag("--width", model.COUNT, 3, "of the head")
    model.add_training_flags(parser, weight_decay=0.1, save_interval=2)
    args = model.read_training_flags(parser, ["--output-dir", "task", "--adam_betas", "0.8", "0.9"])
    saved, job = model.load_model("backbone"), model.Job(args)
    torch.manual_seed(0)
    network = torch.nn.ModuleDict({"encoder": model.Encoder(saved.config), "head": model.linear(8, args.width)})
    saved.load_into(network)
    by_hand = Namespace(max_grad_norm=1.0, wd=args.wd, adam_betas=args.adam_betas, adam_epsilon=1e-3)
    optimizer, run = model.Optimizer(network, by_hand), model.Run(args.output_dir, {"width": args.width}, args)
    step, ids = run.resume(network, optimizer), torch.arange(5, 17).view(2, 6)
    with model.memory_advice("--batch_size", 2), job.catching_signals(), model.Progress(step, 2) as progress:
        while step < 2 and not job.should_stop():
            job.seed_dropout(step)
            with job.autocast():  # any mask, not only padding at the end
                loss = network.head(network.encoder(ids, ids * 0, ids % 3 > 0)).exp().sum()
            loss.backward()
            optimizer.step(model.learning_rate(step, 0.01, 0, 2))
            step = progress.advance()
            run.log(step, "train", {"loss": loss.item()}, progress.lap()[2])
    optimizer.check(step, 2)
    run.save(
        step, network, optimizer, configs={"task": asdict(saved.config)}, tokenizer=saved.tokenizer.to_str(), info={}
    )
    run.finish()
    states = network.encoder.layers[0].eval()(torch.eye(8)[None], torch.arange(8.0).view(1, 1, 1, 8))
    return [loss.item(), states[0, 0, 0].item(), job.global_batch(7), len(model.load_model("task").weights)]


if __name__ == "__main__":
    results = {"preparing": [preparing()]}
    for part in (pretraining, finetuning, own_task):
        results[part.__name__] = list(map(float, part()))
        dist.destroy_process_group()
    Path("program.json").write_text(json.dumps(results))
