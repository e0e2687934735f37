#!/usr/bin/env bash
# The masked LM that our ELECTRA's record is held against, from raw text to its scores beside its own untrained start
# and Google's BERT-Tiny.
# docs/record.md describes the network and its three stages.
#
# Usage: baselines/record.sh TEXT BLIMP SQUAD_TRAIN SQUAD_DEV
#
# TEXT is a folder with enwiki.txt.gz, enwiki-more.txt.xz and novels.txt.xz, and BLIMP one with BLiMP's files. Results
# go into the current folder, and the scores into scores/table.md and, with matplotlib, scores/plot.svg. Run it again and
# it resumes.
#
# To try a variant, take an empty folder and set some of these variables:
#   PERCENT (100) of the steps   SHAPE   SHORT_FLAGS, LONG_FLAGS and WHOLE_FLAGS, for the stages   PROCESSES (2)   PEER
set -euo pipefail

refuse() {
  echo "error: $1" >&2
  exit 1
}

[ $# = 4 ] || refuse "give TEXT BLIMP SQUAD_TRAIN SQUAD_DEV; the top of $0 says what they are"
root=$(cd "$(dirname "$0")/.." && pwd)
text=$1
percent=${PERCENT:-100}
processes=${PROCESSES:-2}
for input in "$text"/{enwiki.txt.gz,enwiki-more.txt.xz,novels.txt.xz} "${@:2}"; do
  [ -e "$input" ] || refuse "$input does not exist; the top of $0 says what to give"
done
[[ $percent =~ ^[1-9][0-9]*$ ]] || refuse "PERCENT is $percent; make it a whole number above 0"
read -ra short_flags <<<"${SHORT_FLAGS:-}"
read -ra long_flags <<<"${LONG_FLAGS:-}"
read -ra whole_flags <<<"${WHOLE_FLAGS:-}"

by_sentence() {  # Puts each sentence on a line, so that nearly every row gets two segments.
  LC_ALL=C sed -E 's/([a-z)][.?!]"?) ("?[A-Z])/\1\n\2/g'
}
apart() {  # ENDINGS. Makes each short sentence, without quotation marks, a document and so a row.
  LC_ALL=C sed -E "s/\"//g; s/(^| )'/\1/g; s/([,.?!])'/\1/g" | by_sentence |
    LC_ALL=C sed -En "/(Mrs?|Dr|St)\.$/d; s/^[A-Z].{10,110}[$1]$/&\n/p"
}
prepare() {  # OUTPUT FLAGS...
  [ -f "$1/manifest.json" ] || python "$root/prepare_data.py" --short_seq_prob 0 --valid_fraction 0.01 --output "$@"
}
pretrain() {  # RUN FLAGS... A run that was told to stop ends the script too.
  local python=(torchrun --standalone --local_addr 127.0.0.1 --nproc_per_node "$processes")
  if [ "$processes" = 1 ]; then python=(python); fi
  "${python[@]}" "$root/baselines/pretrain_matching.py" --output_dir "$@"
  [ -f "$1/FINISHED" ]
}

if [ ! -f whole-questions/manifest.json ]; then
  { gzip -dc "$text/enwiki.txt.gz" && echo && xz -dc "$text/enwiki-more.txt.xz"; } | by_sentence >wiki-by-sentence.txt
  xz -dc "$text/novels.txt.xz" | by_sentence >novels-by-sentence.txt
  apart '.?!' <wiki-by-sentence.txt >wiki-apart.txt
  apart '.?!' <novels-by-sentence.txt >novels-apart.txt
  apart '?' <novels-by-sentence.txt >questions-apart.txt
fi
prepare long-rows --input wiki-by-sentence.txt novels-by-sentence.txt --max_seq_length 128 --vocab_size 8192
for name in wiki novels; do
  prepare short-$name --input $name-by-sentence.txt --max_seq_length 32 --tokenizer long-rows
done
for name in wiki novels questions; do  # these warn of padding and of rows with one segment, which are both meant
  prepare whole-$name --input $name-apart.txt --max_seq_length 32 --tokenizer long-rows
done

shape=num_hidden_layers=6,hidden_size=192,embedding_size=192,num_attention_heads=6,intermediate_size=768
short=(--data short-wiki short-novels --data_weights 1 1 --model_name tiny --config_overrides "${SHAPE:-$shape}")
short+=(--mask_prob 0.3 --replace_prob 1 --match_weight 1 --global_batch_size 512 --lr 3e-3 --warmup_steps 100)
short+=(--lr_schedule wsd --num_train_steps $((42 * percent)) "${short_flags[@]}")
pretrain control "${short[@]}" --num_train_steps 1 --do_train  # the first step's rate is 0
pretrain short "${short[@]}"
pretrain long --init short --data long-rows --global_batch_size 128 --lr 1.5e-3 --lr_schedule linear \
  --num_train_steps $((5 * percent)) "${long_flags[@]}"
pretrain whole --init long --data whole-novels whole-wiki whole-questions short-wiki --data_weights 2 1 1 1 \
  --global_batch_size 512 --lr 1e-3 --num_train_steps $((20 * percent)) "${whole_flags[@]}"
python "$root/extract_backbone.py" control --output start
python "$root/extract_backbone.py" whole --output record

python "$root/baselines/compare_models.py" --output_dir scores --seeds 1 --rates 1e-3 \
  --models "masked LM=record" "its start=start" "BERT-Tiny=${PEER:-google/bert_uncased_L-2_H-128_A-2}" --tasks \
  "BLiMP: blimp --data_dir ${2@Q} --metric accuracy_on_the_rest" \
  "SQuAD: squad --train_file ${3@Q} --dev_file ${4@Q} --qa_head linear --epochs 1 --max_seq_length 384
     --layerwise_decay 0.8 --hidden_dropout_prob 0 --attention_dropout_prob 0"
