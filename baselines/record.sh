#!/usr/bin/env bash
# An attempt at a record, from raw text to its scores beside its own untrained start and Google's BERT-Tiny.
# docs/record.md describes the network and its two stages.
#
# Usage: baselines/record.sh TEXT BLIMP SQUAD_TRAIN SQUAD_DEV
#
# TEXT is a folder with enwiki.txt.gz, enwiki-more.txt.xz and novels.txt.xz, and BLIMP one with BLiMP's files. Results
# go into the current folder, and the scores into scores/table.md and scores/plot.svg. Run it again and it resumes.
#
# To try a variant, take an empty folder and set some of these variables:
#   PERCENT (100) of the steps   SHAPE   LONG_FLAGS and SHORT_FLAGS, for the two stages   PROCESSES (2)   PEER
set -euo pipefail
[ $# = 4 ] || { echo "error: give TEXT BLIMP SQUAD_TRAIN SQUAD_DEV; the top of $0 says what they are" >&2; exit 1; }
root=$(cd "$(dirname "$0")/.." && pwd) text=$1 percent=${PERCENT:-100} processes=${PROCESSES:-2}
for input in "$text"/{enwiki.txt.gz,enwiki-more.txt.xz,novels.txt.xz} "${@:2}"; do
  [ -e "$input" ] || { echo "error: $input does not exist; the top of $0 says what to give" >&2; exit 1; }
done
[[ $percent =~ ^[1-9][0-9]*$ ]] || { echo "error: PERCENT is $percent; make it a whole number above 0" >&2; exit 1; }
read -ra long_flags <<<"${LONG_FLAGS:-}"
read -ra short_flags <<<"${SHORT_FLAGS:-}"

sentences() {  # FILE; with one on each line, nearly every row gets two segments
  LC_ALL=C sed -E 's/([a-z)][.?!]) ([A-Z])/\1\n\2/g' >"$1.partial"
}
prepare() {  # OUTPUT FLAGS...
  [ -f "$1/manifest.json" ] || python "$root/prepare_data.py" --short_seq_prob 0 --valid_fraction 0.01 --output "$@"
}
pretrain() {  # RUN FLAGS...; a run that was told to stop ends the script too
  local python=(torchrun --standalone --local_addr 127.0.0.1 --nproc_per_node "$processes")
  if [ "$processes" = 1 ]; then python=(python); fi
  "${python[@]}" "$root/baselines/pretrain_matching.py" --output_dir "$@"
  [ -f "$1/FINISHED" ]
}

if [ ! -f novels-by-sentence.txt ]; then
  { gzip -dc "$text/enwiki.txt.gz" && echo && xz -dc "$text/enwiki-more.txt.xz"; } | sentences wiki-by-sentence.txt
  xz -dc "$text/novels.txt.xz" | sentences novels-by-sentence.txt
  mv wiki-by-sentence.txt.partial wiki-by-sentence.txt
  mv novels-by-sentence.txt.partial novels-by-sentence.txt
fi
prepare long-rows --input wiki-by-sentence.txt novels-by-sentence.txt --max_seq_length 128 --vocab_size 8192
prepare short-wiki --input wiki-by-sentence.txt --max_seq_length 32 --tokenizer long-rows
prepare short-novels --input novels-by-sentence.txt --max_seq_length 32 --tokenizer long-rows

shape=num_hidden_layers=6,hidden_size=192,embedding_size=192,num_attention_heads=6,intermediate_size=768
long=(--data long-rows --model_name tiny --config_overrides "${SHAPE:-$shape}" --mask_prob 0.3 --global_batch_size 64)
long+=(--lr 4e-3 --warmup_steps 50 --lr_schedule wsd --num_train_steps $((30 * percent)) "${long_flags[@]}")
pretrain control "${long[@]}" --num_train_steps 1 --do_train  # the first step's rate is 0
pretrain long "${long[@]}"
pretrain short --init long --data short-wiki short-novels --data_weights 1 1 --global_batch_size 256 --match_weight 1 \
  --lr 3e-3 --lr_schedule linear --num_train_steps $((60 * percent)) "${short_flags[@]}"
python "$root/extract_backbone.py" short --output record
python "$root/extract_backbone.py" control --output start

python "$root/baselines/compare_models.py" --output_dir scores --seeds 1 --rates 1e-3 \
  --models record=record "its start=start" "BERT-Tiny=${PEER:-google/bert_uncased_L-2_H-128_A-2}" --tasks \
  "BLiMP: blimp --data_dir ${2@Q} --metric accuracy_on_the_rest" \
  "SQuAD: squad --train_file ${3@Q} --dev_file ${4@Q} --qa_head linear --epochs 1 --max_seq_length 384
     --layerwise_decay 0.8 --hidden_dropout_prob 0 --attention_dropout_prob 0 --dtype bfloat16"
