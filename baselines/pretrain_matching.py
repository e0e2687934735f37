"""A masked LM that also learns which tokens a row's two segments share: the rival that ELECTRA has to beat.

    python baselines/pretrain_matching.py --data shards --output_dir run --model_name tiny \\
        --config_overrides num_hidden_layers=4,num_attention_heads=4

This is pretrain_electra.py with --objective mlm and --match_weight 4. A run exports and fine-tunes as a plain masked
LM. Copied elsewhere, it needs model.py and pretrain_electra.py beside it.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import model as m
import pretrain_electra


@dataclass(frozen=True, kw_only=True)
class Settings(pretrain_electra.Settings):
    match_weight: float = m.flag(4.0, "weight of the losses for finding shared words")


@m.clean_exit()
def main(argv: list[str] | None = None) -> None:
    given = m.read_flags(Settings, __doc__, argv)
    if given.setdefault("objective", "mlm") != "mlm":
        raise m.UserError("this script trains a masked LM; drop --objective")
    given["given"] = ("objective", *given["given"])  # so that it holds when the run goes on from a model too
    pretrain_electra.pretrain(Settings(**pretrain_electra.with_preset(given)))


if __name__ == "__main__":
    main()
