# shellcheck shell=bash
# shellcheck disable=SC2154 # run and lib.sh set the variables
# Starts the jobs of a run, and keeps the folder that results.py reads.

commas() { tr ' ' , <<<"$*"; }

# open_jobs FOLDER: clears it of an earlier run, and sets `jobs` to it.
open_jobs() {
  local gpu
  mkdir -p "$1"
  jobs=$(realpath "$1")
  rm -f "$jobs"/*.{json,jsonl,log,failed,store}
  gpu=$(nvidia-smi --id="$CUDA_VISIBLE_DEVICES" --query-gpu=name --format=csv,noheader)
  echo "$ranks ranks shared one $gpu" >"$jobs/hardware.txt"
  echo "${sizes[*]}" >"$jobs/sizes.txt"
  : >"$jobs/expected.txt"
  : >"$jobs/unfinished.txt"
}

# expect METHOD BUFFERS [PATTERN HIDDEN]: the summary will point out each size that this line lacks.
expect() { echo "$1 $2 ${3:-all_reduce} ${4:-0}" >>"$jobs/expected.txt"; }

# job NAME COMMAND...: runs the ranks under an MPS daemon of their own, and records a failure. Each
# has `shares` times its share of the MPS percentage. It sets `code` to the job's exit code.
job() {
  local name=$1 log=$jobs/$1.log start=$SECONDS why
  local percent=$((${shares:-1} * (100 / ranks)))
  shift
  limit_launch
  code=0
  "$root/scripts/shared-gpu" -np "$ranks" env "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=$percent" \
    "${launch[@]}" "$@" </dev/null &>"$log" || code=$?
  case $code in
  0) why= ;;
  124 | 137) why="it was killed, or did not end within $limit s" ;;
  *) why="exit code $code: $(grep -im 1 error "$log" || tail -n 1 "$log")" ;;
  esac
  [[ -z $why ]] || echo "$why" >"$jobs/$name.failed"
  say "$name: ${why:-done} ($((SECONDS - start)) s)"
}

# stress_job NAME COMMAND FLAG...
stress_job() { job "$1" "$stress" "${@:2}" --backend cuda --json "$jobs/$1.json"; }

# bench_job NAME BUFFERS FLAG...
bench_job() { stress_job "$1" bench --buffers "$2" --sizes "$(commas "${sizes[@]}")" "${@:3}"; }
