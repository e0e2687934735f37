#!/usr/bin/env bash
# The whole chain on two ranks, on the English text that ships inside Python. Run it again and it resumes.
# Usage: examples/demo.sh [FOLDER]
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-demo}
launch=(torchrun --standalone --local_addr 127.0.0.1 --nproc_per_node 2)
export OMP_NUM_THREADS=1
show() { printf '\n$ %s\n' "$*"; "$@"; }

[ -f "$out/dev.json" ] || python examples/demo_data.py "$out"
show python prepare_data.py --input "$out/corpus.txt" --output "$out/shards" --vocab_size 2000 --max_seq_length 64 \
  --valid_fraction 0.05
show "${launch[@]}" pretrain_electra.py --data "$out/shards" --output_dir "$out/run" --model_name tiny --gpus -1 \
  --num_train_steps 500 --log_interval 100 --eval_interval 250
show python extract_backbone.py "$out/run" --output "$out/backbone"
show python examples/catch_replaced.py "$out/shards" "$out/backbone"
show "${launch[@]}" finetune_squad.py --backbone_path "$out/backbone" --output_dir "$out/qa" --gpus -1 \
  --train_file "$out/train.json" --dev_file "$out/dev.json" --epochs 2 --qa_head linear

python - "$out" <<'END'
import json, sys, textwrap
questions = json.load(open(f"{sys.argv[1]}/dev.json"))
answers = json.load(open(f"{sys.argv[1]}/qa/predictions.json", encoding="utf-8"))
print("\nThe first held-out questions. They are made up, and far easier than SQuAD's: guessing by their kind scores 50.")
for asked in questions[:4]:
    print(f"\n{textwrap.fill(asked['context'], 100)}\n  {asked['question']}")
    print(f"  The model: {answers[asked['id']]}    Expected: {asked['answers'][0]['text']}")
END
printf '\nAll answers are in %s/qa/predictions.json. docs/results.md has a run on real text and questions.\n' "$out"
