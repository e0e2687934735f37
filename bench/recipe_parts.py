"""pretrain_electra.py with one part of --recipe fast left out, for the table in docs/results.md.

    python bench/recipe_parts.py PART --data shards --output_dir run --model_name tiny --recipe fast

The parts that flags can change have no entry here.
"""

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import pretrain_electra

PARTS: dict[str, tuple[str, Any]] = {  # what is replaced, and by what
    "neighbours": ("_aim_at_neighbours", lambda *_: None),
    "copies": ("_aim_at_copies", lambda *_: None),
    "layout": ("_hold_layout", lambda _: None),
    "frequencies": ("Corpus.token_counts", lambda _, vocab: torch.zeros(vocab)),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PARTS:
        sys.exit(f"error: name a part first: {', '.join(PARTS)}")
    name, replacement = PARTS[sys.argv[1]]
    with mock.patch(f"pretrain_electra.{name}", replacement):
        pretrain_electra.main(sys.argv[2:])
