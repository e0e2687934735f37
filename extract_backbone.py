"""A checkpoint to a model folder, which finetune_squad.py and transformers both load.

    python extract_backbone.py run --output backbone
    python extract_backbone.py run/checkpoint-0050000.pt --output generator --part generator

The folder holds the discriminator, and in generator/ its generator, so that pretrain_electra.py --init can go on from
it. A network that was changed in model.py loads only with that model.py.
"""

from pathlib import Path

import model as m
from model import UserError, say


@m.clean_exit()
@m.users_files()
def main(argv: list[str] | None = None) -> None:
    parser = m.Parser(__doc__)
    parser.add_argument("source", type=Path, metavar="RUN|CHECKPOINT", help="of a run, its newest sound checkpoint")
    parser.flag("--output", Path, None, "the model folder to write", required=True, metavar="DIR")
    parser.flag("--part", ["discriminator", "generator"], None, "write only this network")
    parser.flag("--overwrite", bool, False, "replace another model in the output folder")
    args = parser.read(argv)
    source, output = args.source, args.output

    if not source.exists():
        raise UserError(f"{source} does not exist; give pretrain_electra.py's --output_dir or a checkpoint in it")
    if (source / "config.json").exists() and not m.list_checkpoints(source):
        raise UserError(f"{source} is a model folder already; use it as it is, or give a run or a checkpoint")
    if m.list_checkpoints(output):
        raise UserError(f"{output} is a run; give --output a folder of its own, such as {output}/backbone")
    state = m.newest_state(source) if source.is_dir() else m.read_checkpoint(source)
    saved = m.load_model(str(source), args.part or next((x for x in m.PARTS if x in state.get("configs", ())), None))
    generator = m.load_model(saved.pair, "generator") if saved.pair and not args.part else None

    if (output / "config.json").exists() and not args.overwrite:
        held = m.load_model(str(output))
        if held.fingerprint() != saved.fingerprint():
            raise UserError(f"{output} holds another model; choose another --output, or pass --overwrite")
        if held.pair or not generator:
            return say(f"{output} holds this model already")
    elif not args.overwrite and not (output / ".unfinished").exists():  # which marks what a killed extraction left
        for pattern in ("README.md", "tokenizer*.json", "*.safetensors", "generator"):
            for path in output.glob(pattern):
                raise UserError(f"{path} would be replaced; choose another --output, or pass --overwrite")

    output.mkdir(parents=True, exist_ok=True)
    (output / ".unfinished").touch()
    for name in ("config.json", "model.safetensors"):  # or another model's generator would pass for this one's
        (output / "generator" / name).unlink(missing_ok=True)
    m.save_model(output, saved)
    if generator:
        m.save_model(output / "generator", generator)
    (output / ".unfinished").unlink()
    parameters = sum(weight.numel() for weight in saved.weights.values())
    say(f"wrote {output} from {saved.source}: {parameters:,} parameters{', and its generator' if generator else ''}")
    written = [part for part in state.get("configs", ()) if args.part in (None, part)]
    if {*written} <= {*m.PARTS} and (rest := [name for name in state["model"] if name.split(".")[0] not in written]):
        modules = dict.fromkeys(name.split(".")[0] for name in rest)
        say(f"the checkpoint also has these, which are not exported: {', '.join(modules)}")


if __name__ == "__main__":
    main()
