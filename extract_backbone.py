"""A checkpoint to a model folder, which finetune_squad.py and transformers both load.

    python extract_backbone.py run --output backbone
    python extract_backbone.py run/checkpoint-0050000.pt --output generator --part generator

A network that was changed in model.py loads only with that model.py.
"""

from pathlib import Path

from model import Parser, UserError, clean_exit, list_checkpoints, load_model, save_model, say, users_files


@clean_exit()
@users_files()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("source", metavar="RUN|CHECKPOINT", help="of a run, the newest sound checkpoint is taken")
    parser.flag("--output", Path, None, "the model folder to write", required=True, metavar="DIR")
    parser.flag("--part", ["discriminator", "generator"], None, "the network (default: the discriminator, if any)")
    parser.flag("--overwrite", bool, False, "replace another model in the output folder")
    args = parser.read(argv)

    if not Path(args.source).exists():
        raise UserError(f"{args.source} does not exist; give pretrain_electra.py's --output_dir or a checkpoint in it")
    if (Path(args.source) / "config.json").exists() and not list_checkpoints(Path(args.source)):
        raise UserError(f"{args.source} is a model folder already; use it as it is, or give a run or a checkpoint")
    if list_checkpoints(args.output):
        raise UserError(f"{args.output} is a run; give --output a folder of its own, such as {args.output}/backbone")
    saved = load_model(args.source, args.part)

    if (args.output / "config.json").exists() and not args.overwrite:
        if load_model(str(args.output)).fingerprint() != saved.fingerprint():
            raise UserError(f"{args.output} holds another model; choose another --output, or pass --overwrite")
        return say(f"{args.output} holds this model already")
    unfinished = args.output / ".unfinished"  # tells what a killed extraction left from a user's own files
    in_the_way = [
        *args.output.glob("README.md"),
        *args.output.glob("tokenizer*.json"),
        *args.output.glob("*.safetensors"),
    ]
    if in_the_way and not (args.overwrite or unfinished.exists()):
        raise UserError(f"{in_the_way[0]} would be replaced; choose another --output, or pass --overwrite")

    args.output.mkdir(parents=True, exist_ok=True)
    unfinished.touch()
    save_model(args.output, saved)
    unfinished.unlink()
    parameters = sum(weight.numel() for weight in saved.weights.values())
    say(f"wrote {args.output} from {saved.source}: {parameters:,} parameters")


if __name__ == "__main__":
    main()
