# shellcheck shell=bash
# shellcheck disable=SC2154 # run, lib.sh and jobs.sh set the variables
# Times a peer's kernels in the harness, in the first way of sharing the GPU in which they end.
# A shape is PATTERN:TOKENS:HIDDEN.

# harness/sharing.cuh explains them.
sharings=(even roomy roomy_no_pdl roomy_half)
# For each peer. A hang costs seconds, and ending it by force can upset the GPU.
most_failures=5

# shapes_of PATTERN BYTES
shapes_of() {
  local elements=$(($2 / 2)) hidden=4096
  if [[ $1 == kAllReduce ]]; then
    while ((elements % hidden)); do hidden=$((hidden - 8)); done
    echo "$1:$((elements / hidden)):$hidden"
    return
  fi
  for hidden in "${hidden_sizes[@]}"; do
    echo "$1:$((elements < hidden ? 1 : elements / hidden)):$hidden"
  done
}

# needs_room PEER PATTERN BYTES: whether that is known to hang when the ranks share evenly.
needs_room() {
  # Its clusters of 8 blocks may each take 8 pairs of SMs.
  [[ $2 != kMoEFinalize* ]] || return 0
  case $1 in
  sglang) (($3 > 2 << 20 && ranks >= 4)) ;;
  flashinfer) (($3 > 2 << 20 && ranks >= 8)) ;;
  esac
}

# harness_job PEER LEVEL SHAPE...: runs them with `sharings[LEVEL]`. It sets `finished` to how many
# it got through, and `hung`.
harness_job() {
  local name=$1-$((++started))-${sharings[$2]}
  shares=$(($2 ? 2 : 1)) job "$name" \
    "$prepared/harness" bench "$1" "${sharings[$2]}" "$jobs/$1.jsonl" "${@:3}"
  finished=$(grep -c ^Finished "$jobs/$name.log" || true)
  hung=false
  # A job that got some shapes done before its limit was only slow.
  if grep -q 'the kernels hung' "$jobs/$name.log" || [[ $finished:$code == 0:124 ]]; then
    hung=true
  fi
  if $hung || ((finished == 0)); then failures=$((failures + 1)); fi
}

# give_up PEER SHAPE...
give_up() {
  local shape
  for shape in "${@:2}"; do echo "$1 ${shape//:/ }" >>"$jobs/unfinished.txt"; done
}

# fall_back PEER SHAPE: for a shape that hung with room. These ways slow a peer down, so no other
# shape is run in them.
fall_back() {
  local level=2
  while ((level < ${#sharings[@]} && failures < most_failures)); do
    harness_job "$1" "$level" "$2"
    ((finished == 0)) || return 0
    if $hung; then level=$((level + 1)); fi
  done
  give_up "$1" "$2"
}

# measure_shapes PEER LEVEL SHAPE...: after a failure, a new job goes on from the same shape.
measure_shapes() {
  local peer=$1 level=$2 left=("${@:3}")
  while ((${#left[@]} && failures < most_failures)); do
    harness_job "$peer" "$level" "${left[@]}"
    left=("${left[@]:finished}")
    if ! $hung || ((${#left[@]} == 0)); then continue; fi
    if ((level > 0)); then
      fall_back "$peer" "${left[0]}"
      left=("${left[@]:1}")
    fi
    level=1
  done
  give_up "$peer" "${left[@]}"
}

# measure_kernels PEER PATTERN...: small sizes come first, so that a hang loses the least.
measure_kernels() {
  local peer=$1 bytes pattern shape even=() roomy=() started=0 failures=0 finished hung
  for bytes in "${sizes[@]}"; do
    for pattern in "${@:2}"; do
      for shape in $(shapes_of "$pattern" "$bytes"); do
        [[ " ${even[*]} ${roomy[*]} " != *" $shape "* ]] || continue
        if needs_room "$peer" "$pattern" "$bytes"; then roomy+=("$shape"); else even+=("$shape"); fi
      done
    done
  done
  measure_shapes "$peer" 0 "${even[@]}"
  measure_shapes "$peer" 1 "${roomy[@]}"
}
