# shellcheck shell=bash
# shellcheck disable=SC2034 # the scripts that source this use its variables
# What run and agree share: the pinned peers, the harness's build, and their common flags.

# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../lib.sh"

here=$root/scripts/peers
deps=$root/.deps/peers
flashinfer_version=0.7.8.post1
sglang_version=1.0.1
nccl_version=2.32.7
pytorch_version=2.16.0
# SGLang pins its apache-tvm-ffi.
harness_wheels=(
  "flashinfer-python==$flashinfer_version" "sglang==$sglang_version" apache-tvm-ffi==0.1.11
  nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88
  nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
)
python_deps=$root/.deps/python
array_wheels=(numpy==2.4.6 safetensors==0.8.0 ml_dtypes==0.7.0)

# compile NAME FLAG...: makes NAME.o, unless it is newer than all that it is made from.
compile() {
  local source=$here/harness/$1.cu object=$deps/objects/$1.o
  local inputs=("$source" "$here"/harness/{sharing,job,call,peer}.cuh "$here/lib.sh")
  [[ $1 != main ]] || inputs+=("$here"/harness/*.cuh)
  [[ ! -f $object || -n $(find "${inputs[@]}" -newer "$object") ]] || return 0
  say "Compiling $1.cu"
  "${nvcc[@]}" -O3 -DNDEBUG -DOMPI_SKIP_MPICXX --expt-relaxed-constexpr --compress-mode=size \
    "${@:2}" -c "$source" -o "$object"
}

# build_harness: builds it for Hopper, each peer with the flags of its own JIT compiler, and sets
# `prepared` to its folder. It needs no GPU, and the result needs only a driver and MPI.
build_harness() {
  ensure_commands c++:g++ mpicc:libopenmpi-dev
  ensure_wheels "$deps" "${harness_wheels[@]}"
  prepared=$deps/prepared
  mkdir -p "$prepared" "$deps/objects"
  local cuda=$deps/nvidia/cu13 flashinfer=$deps/flashinfer/data sglang=$deps/sglang/kernels/jit part
  local nvcc=("$cuda/bin/nvcc" -ccbin mpicxx -gencode 'arch=compute_90a,code=sm_90a')
  compile main -std=c++17
  compile sglang -std=c++20 -DSGL_CUDA_ARCH=900 -DPEER_VERSION="\"$sglang_version\"" \
    -I "$sglang/include" -I "$sglang/csrc" -I "$deps/tvm_ffi/include"
  for part in flashinfer flashinfer_moe; do
    compile "$part" -std=c++17 -use_fast_math --disable-warnings \
      -DPEER_VERSION="\"$flashinfer_version\"" \
      -I "$flashinfer/include" -I "$flashinfer/spdlog/include"
  done
  "${nvcc[@]}" -cudart static -L "$cuda/lib" \
    -Xlinker --strip-all,--as-needed,--wrap=cudaDeviceGetAttribute \
    "$deps"/objects/{main,sglang,flashinfer,flashinfer_moe}.o -o "$prepared/harness"
}

prepared='' stress='' out='' limit=20

# common_flag FLAG VALUE: takes one of the flags that both commands have.
common_flag() {
  case $1 in
  -np) ranks=$2 ;;
  --prepared) prepared=$2 ;;
  --stress) stress=$2 ;;
  --out) out=$2 ;;
  --limit) limit=$2 ;;
  *) usage_error "unknown flag $1; see --help" ;;
  esac
}

# Prints the comment at the top of the running script.
print_help() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# get_ready: checks the common flags, builds what they do not name, and picks one GPU.
get_ready() {
  [[ $ranks =~ ^[248]$ ]] || usage_error "-np must be 2, 4 or 8, not '$ranks'"
  [[ $limit =~ ^[1-9][0-9]*$ ]] || usage_error "--limit needs a number of seconds, not '$limit'"
  [[ -z $prepared || -x $prepared/harness ]] || usage_error "$prepared holds no harness"
  [[ -z $stress || -f $stress && -x $stress ]] || usage_error "$stress is not a program"
  (($(gpu_count) > 0)) || die "no NVIDIA GPU was found"
  [[ -n $prepared ]] || build_harness
  if [[ -z $stress ]]; then
    ensure_build_tools
    ensure_wheels "$SYMHEAP_WHEELS" "${runtime_wheels[@]}"
    build_stress
  fi
  stress=$(realpath "$stress") prepared=$(realpath "$prepared")
  export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
  CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*}
  local_mpirun
  limit_launch
}

# limit_launch: sets the array `launch` to a command that starts the ranks, for `limit` seconds.
limit_launch() {
  # Only mpirun is signalled, and only once, so that it ends its ranks before it goes.
  launch=(timeout --foreground -k 10 "$limit" "${mpirun[@]}" -np "$ranks")
}
