#!/usr/bin/env bash
# Runs one row of the published tables, from raw data to a Markdown table of our scores beside theirs.
# docs/baselines.md has each row's source and cost, where the data comes from, and which rows we have run.
#
# Usage: baselines/published.sh ROW [1.1|2.0]      Results go into the current folder. Run it again and it resumes.
#
#   GLUE     bert-base-cased  owt-small  glue-small  glue-base  glue-large
#   GLUE     electra  bert  electra-15  replace-mlm  all-tokens-mlm  untied  embeddings-tied  all-tied
#   GLUE     unigram-generator  electric
#   SQuAD    google-small  google-base  google-large  small  base  large  scratch-small  scratch-base
#   LM       wikitext-103  enwik8
#
# A SQuAD row needs the version. These variables say where things are, and can shrink a row:
#   GLUE (glue)  SQUAD (squad)  CONLL2000 (conll2000)  CORPUS (openwebtext.tar.xz, or the hub's folder
#   openwebtext)  TOKENIZER (bert-base-uncased)  MODEL  WIKITEXT (wikitext-103)  ENWIK8 (enwik8)  TASKS  SEEDS
#   PROCESSES (one per GPU)  PRETRAIN_FLAGS  FINETUNE_FLAGS
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd) row=${1:?give a row; the top of $0 lists them} version=${2:-}
read -ra pretrain_flags <<<"${PRETRAIN_FLAGS:-}"
read -ra finetune_flags <<<"${FINETUNE_FLAGS:-}"
processes=${PROCESSES:-$(nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo 1)}
lines=()  # of the table, each as: name, results files, metric, published score
inputs=() tasks=() checking=  # the row is gone through twice, first only to collect its inputs

launch() {  # OUTPUT FINISHED SCRIPT FLAGS...; a run that was told to stop ends the row too
  local python=(torchrun --standalone --local_addr 127.0.0.1 --nproc_per_node "$processes")
  if [ -n "$checking" ]; then return; elif [ "$processes" = 1 ]; then python=(python); fi
  "${python[@]}" "$root/$3" --output_dir "$1" "${@:4}"
  [ -f "$1/$2" ]
}

finetune() {  # OUTPUT SEEDS SCRIPT FLAGS...
  local last=FINISHED seeds=${SEEDS:-$2} flags=(--only_model)
  if [ -n "$seeds" ]; then last=seed-$((seeds - 1))/FINISHED flags+=(--seeds "$seeds"); fi
  launch "$1" "$last" "${@:3}" "${flags[@]}" "${finetune_flags[@]}"
}

prepare() {  # OUTPUT FLAGS...; shards that exist need no corpus
  [ -n "$checking" ] || [ -f "$1/manifest.json" ] || python "$root/prepare_data.py" --output "$@"
}

pretrain() {  # RUN LENGTH SCRIPT FLAGS...; ELECTRA's vocabulary is bert-base-uncased's
  local corpus=openwebtext.tar.xz
  if [ -d openwebtext ] && [ ! -f $corpus ]; then corpus=openwebtext; fi
  prepare "shards-$2" --input "${CORPUS:-$corpus}" --max_seq_length "$2" --tokenizer "${TOKENIZER:-bert-base-uncased}"
  launch "$1" FINISHED "$3" --data "shards-$2" "${@:4}" "${pretrain_flags[@]}"
}

glue() {  # MODEL "PUBLISHED SCORES, in the order of the metrics" SEEDS FLAGS...
  local published=() task metric
  read -ra published <<<"$2"
  for task in "${metrics[@]}"; do
    metric=${task#*:} task=${task%:*}
    if [[ " ${TASKS:-$task} " == *" $task "* ]]; then
      if [[ " ${lines[*]} " != *" $task "* ]]; then
        finetune "$row-$task" "$3" baselines/finetune_glue.py --backbone_path "$1" --task "$task" \
          --data_dir "${GLUE:-glue}" "${@:4}"
        tasks+=("$task")
      fi
      lines+=("$task" "$row-$task/results.json" "$metric" "${published[0]:-}")
    fi
    published=("${published[@]:1}")
  done
}

# The figures of Google's README come from its code, which differs from the paper in weight decay and in small's rate.
as_google() { google=(--model_name "$1" --wd 0.01) && if [ "$1" = small ]; then google+=(--lr 1e-4); fi; }

released() {  # SIZE "GLUE SCORES" MEAN CHUNKING
  local model=${MODEL:-google/electra-$1-discriminator} files=("${CONLL2000:-conll2000}"/{train,test}.txt*)
  as_google "$1"
  glue "$model" "$2" 10 "${google[@]}"
  inputs+=(--tagged "${files[0]}" "${files[-1]}")
  finetune "$row-chunking" 10 baselines/finetune_tagging.py --backbone_path "$model" "${google[@]}" --bioes \
    --train_file "${files[0]}" --dev_file "${files[-1]}"
  lines+=(mean "" "" "$3" chunking "$row-chunking/results.json" f1 "$4")
}

ablation() {  # "GLUE SCORES" MEAN SCRIPT FLAGS...; all at the base size
  pretrain "run-$row" 512 "$3" --model_name base "${@:4}"
  glue "run-$row" "$1" 10
  lines+=(mean "" "" "$2")
}
variant() { ablation "$1" "$2" baselines/pretrain_ablations.py --variant "$row" "${@:3}"; }

squad() {  # "EM/F1 of 1.1" "EM/F1 of 2.0" KEY_PREFIX_FOR_2.0 FLAGS...
  local published=$1 prefix=
  if [ "$version" = 2.0 ]; then published=$2 prefix=$3; fi
  inputs+=(--squad "${SQUAD:-squad}" --version "$version")
  finetune "qa-$row-$version" "" finetune_squad.py --data_dir "${SQUAD:-squad}" --version "$version" "${@:4}"
  lines+=("SQuAD $version" "qa-$row-$version/results.json" "${prefix}exact" "${published%/*}")
  lines+=("SQuAD $version" "qa-$row-$version/results.json" "${prefix}f1" "${published#*/}")
}
weights() { start=(--model_name "$1" --backbone_path "${MODEL:-google/electra-$1-discriminator}"); }
google() {  # Google's rates, weight decay and threshold
  weights "${row#google-}"
  if [ "$version" = 2.0 ]; then start+=(--null_threshold -2.75); fi
  squad "$1/" "$2/" "" "${start[@]}" --wd 0.01 "${@:3}"
}
gluonnlp() { weights "$row"; squad "$1" "$2" best_ "${start[@]}" --start_top_n 5 --end_top_n 5; }

language_model() {  # ARRAY_OF_THREE_FILES VOCAB PRESET METRIC PUBLISHED FLAGS_OF_THE_TEST...
  local -n texts=$1
  local script=baselines/train_transformer_xl.py seed run files=()
  prepare "stream-$row" --stream --input "${texts[0]}" --valid_input "${texts[1]}" --vocab "$2"
  prepare "test-$row" --stream --input "${texts[1]}" --valid_input "${texts[2]}" --tokenizer "stream-$row"
  for ((seed = 0; seed < ${SEEDS:-1}; seed++)); do
    run=run-$row files+=("test-$row/results.json")
    if ((seed)); then run+=-seed-$seed files[-1]=test-$row/results-$seed.json; fi
    launch "$run" FINISHED $script --data "stream-$row" --model_name "$3" --eval_interval 4000 --seed "$seed" \
      "${pretrain_flags[@]}"
    [ -n "$checking" ] || launch "$run" FINISHED $script --data "test-$row" "${pretrain_flags[@]}" --do_eval \
      --same_length "${@:6}" | grep '^{"step"' >"${files[-1]}"
  done
  lines+=(test "${files[*]}" "$4" "$5")
}

case $row in google-* | small | base | large | scratch-*) : "${version:?give 1.1 or 2.0}" ;; esac
the_row() {
  lines=() metrics=(cola:matthews sst-2:accuracy mrpc:accuracy sts-b:spearman qqp:accuracy mnli:accuracy)
  metrics+=(qnli:accuracy rte:accuracy)
  case $row in
    bert-base-cased)
      metrics+=(sts-b:pearson mrpc:f1 qqp:f1 mnli:accuracy_mismatched wnli:accuracy)
      glue "${MODEL:-google-bert/bert-base-cased}" \
        "56.53 92.32 84.07 88.48 90.71 83.91 90.66 65.70 88.64 88.85 87.49 84.10 56.34" 1 --recipe transformers ;;
    owt-small)
      pretrain run-small 128 pretrain_electra.py --model_name small
      as_google small
      glue run-small "56.8 88.3 87.4 86.8 88.3 78.9 87.9 68.5" 10 "${google[@]}"
      lines+=(mean "" "" 80.4) ;;
    glue-small) released small "57.0 91.2 88.0 87.5 89.0 81.3 88.4 66.7" 81.1 96.5 ;;
    glue-base) released base "67.7 95.1 89.5 91.2 91.5 88.8 93.2 82.7" 87.5 97.1 ;;
    glue-large) released large "69.1 96.9 90.8 92.6 92.4 90.9 95.0 88.0" 89.5 97.2 ;;
    electra) ablation "65.8 92.4 87.9 89.1 90.9 86.2 92.4 76.3" 85.1 pretrain_electra.py ;;
    bert) ablation "58.4 92.8 86.0 87.8 90.8 84.5 88.6 68.5" 82.2 pretrain_electra.py --objective mlm --num_train_steps 1000000 ;;
    electra-15 | replace-mlm) variant "" 82.4 ;;
    all-tokens-mlm) variant "" 84.3 ;;
    untied) variant "" 83.6 --num_train_steps 500000 ;;
    embeddings-tied) ablation "" 84.3 pretrain_electra.py --generator_units_scale 1 --num_train_steps 500000 ;;
    all-tied) variant "" 84.4 --num_train_steps 500000 ;;
    unigram-generator) variant "" "" --num_train_steps 500000 ;;
    electric) variant "61.8 91.9 88.0 89.4 90.6 85.7 92.1 73.4" 84.1 --lr 5e-4 --num_train_steps 700000 ;;
    google-small) google 75.8 70.1 --lr 1e-4 ;;
    google-base) google 86.8 80.5 --lr 1e-4 ;;
    google-large) google 89.7 88.1 ;;
    small) gluonnlp 79.16/85.76 71.36/73.96 ;;
    base) gluonnlp 86.99/92.64 83.80/86.49 ;;
    large) gluonnlp 89.52/94.79 88.18/90.61 ;;
    scratch-small)
      pretrain run-small 128 pretrain_electra.py --model_name small
      squad 69.40/76.98 67.63/69.89 best_ --backbone_path run-small --max_grad_norm 0.1 --start_top_n 5 --end_top_n 5 ;;
    scratch-base)
      pretrain run-base 512 pretrain_electra.py --model_name base
      squad 85.04/90.96 80.52/83.43 "" --backbone_path run-base ;;
    wikitext-103)
      splits=()
      for split in train valid test; do
        copies=("${WIKITEXT:-wikitext-103}"/wiki.$split.tokens*) && splits+=("${copies[0]}")
      done
      language_model splits words wt103-base perplexity 24.03 --tgt_len 64 --eval_mem_len 640 --clamp_len 400 ;;
    enwik8)  # its first nine tenths train, and the last two twentieths are held out
      text=${ENWIK8:-enwik8} splits=(enwik8.{train,valid,test})
      if [ ! -f enwik8.test ]; then
        part=$(($(wc -c <"$text") / 20))
        head -c $((18 * part)) "$text" >enwik8.train
        head -c $((19 * part)) "$text" | tail -c $part >enwik8.valid
        tail -c $part "$text" >enwik8.partial && mv enwik8.partial enwik8.test
      fi
      language_model splits bytes enwik8-base bits_per_token 1.06 --tgt_len 80 --eval_mem_len 2100 --clamp_len 820 ;;
    *) echo "error: unknown row $row; the top of $0 lists them" >&2; exit 1 ;;
  esac
}
checking=1 && the_row
python "$root/baselines/published_inputs.py" --glue "${GLUE:-glue}" --tasks "${tasks[@]}" "${inputs[@]}"
checking= && the_row

python - "$row" "${lines[@]}" <<'END' | tee "$row${version:+-$version}.md"
import json, statistics, sys
print(f"| {sys.argv[1]} | Metric | Ours | Published |\n|---|---|---|---|")
scores = []
for name, file, metric, published in zip(*[iter(sys.argv[2:])] * 4):
    if file:
        runs = [json.load(open(name)) for name in file.split()]
        scores.append(statistics.median(run.get(metric, run.get(metric.removeprefix("best_"))) for run in runs))
        print(f"| {name} | {metric} | {scores[-1]:.2f} | {published} |")
    elif len(scores) == 8:  # the published mean is over all the tasks
        print(f"| {name} | | {sum(scores) / 8:.2f} | {published} |")
END
