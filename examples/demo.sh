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
  --num_train_steps 250 --warmup_steps 125 --global_batch_size 16 --log_interval 50
show python extract_backbone.py "$out/run" --output "$out/backbone"
show "${launch[@]}" finetune_squad.py --backbone_path "$out/backbone" --output_dir "$out/qa" --gpus -1 \
  --train_file "$out/train.json" --dev_file "$out/dev.json" --epochs 2 --log_interval 50

printf '\nThis shows the chain, not the quality: a useful model needs gigabytes of text and days on a GPU.\n'
printf 'The answers are in %s/qa/predictions.json and the scores in %s/qa/results.json.\n' "$out" "$out"
