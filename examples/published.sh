#!/usr/bin/env bash
# The commands for the published SQuAD results. We have run none of these rows: they need GPUs, the full training
# sets, and either the released weights or days of pre-training. The scores are the publishers' own, EM / F1 on dev.
#
# Usage: examples/published.sh ROW 1.1|2.0      with train-vVERSION.json and dev-vVERSION.json in ./squad
#
#   ROW             weights, system                      SQuAD 1.1       SQuAD 2.0
#   google-small    released small, Google               75.8 (EM)       70.1 (EM)
#   google-base     released base, Google                86.8 (EM)       80.5 (EM); others measured 82.6 to 83.9
#   google-large    released large, Google               89.7 (EM)       88.1 (EM)
#   small           released small, GluonNLP             79.16 / 85.76   71.36 / 73.96
#   base            released base, GluonNLP              86.99 / 92.64   83.80 / 86.49
#   large           released large, GluonNLP             89.52 / 94.79   88.18 / 90.61
#   scratch-small   small on OpenWebText, GluonNLP       69.40 / 76.98   67.63 / 69.89
#   scratch-base    base from scratch, NVIDIA            85.04 / 90.96   80.52 / 83.43
#
# GluonNLP's 2.0 scores use the dev-optimal threshold, so compare them with best_exact and best_f1.
# The google-* rows use Google's rates, weight decay and threshold; docs/recipe.md lists what still differs.
# scratch-base is the paper's recipe. NVIDIA's own schedule and corpus differ, so its score is only a guide.
set -euo pipefail
row=${1:?give a row} version=${2:?give 1.1 or 2.0}
launch=(torchrun --standalone --nproc_per_node gpu)
finetune() { "${launch[@]}" finetune_squad.py --data_dir squad --version "$version" --output_dir "qa-$row-$version" "$@"; }
pretrain() {  # SIZE LENGTH
  python prepare_data.py --input "${CORPUS:-openwebtext.tar.xz}" --output "shards-$2" --max_seq_length "$2" \
    --tokenizer google/electra-small-discriminator
  "${launch[@]}" pretrain_electra.py --data "shards-$2" --output_dir "run-$1" --model_name "$1"
  [ -f "run-$1/FINISHED" ]
}

case $row in
  google-small | google-base) finetune --model_name "google_electra_${row#google-}" --lr 1e-4 --wd 0.01 --null_threshold -2.75 ;;
  google-large) finetune --model_name google_electra_large --wd 0.01 --null_threshold -2.75 ;;
  small | base | large) finetune --model_name "google_electra_$row" --start_top_n 5 --end_top_n 5 ;;
  scratch-small) pretrain small 128; finetune --backbone_path run-small --max_grad_norm 0.1 --start_top_n 5 --end_top_n 5 ;;
  scratch-base) pretrain base 512; finetune --backbone_path run-base ;;
  *) echo "unknown row $row; the top of $0 lists them" >&2; exit 1 ;;
esac
