# shellcheck shell=bash
# What the scripts share: paths, installing what is missing, and launching ranks.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# The oldest NVSHMEM that symheap supports, and the newest that it knows.
oldest_nvshmem=nvidia-nvshmem-cu13==3.4.5
newest_nvshmem=nvidia-nvshmem-cu13==3.9.1
cu13_wheels=(
  "$oldest_nvshmem" nvidia-cuda-nvrtc==13.0.88 nvidia-nvjitlink==13.0.88
  nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 nvidia-cuda-cccl==13.0.85
)
cu12_wheels=(
  "${oldest_nvshmem/cu13/cu12}" nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-nvjitlink-cu12==12.9.86
  nvidia-cuda-runtime-cu12==12.9.79 nvidia-cuda-cccl-cu12==12.9.27
)
# The oldest CUDA that symheap supports.
oldest_cuda_wheels=(
  nvidia-cuda-nvrtc-cu12==12.4.127 nvidia-nvjitlink-cu12==12.4.127
  nvidia-cuda-runtime-cu12==12.4.127 nvidia-cuda-cccl-cu12==12.4.127.post1
)
# clang-format is pinned because its releases format differently.
test_wheels=(nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86 clang-format==19.1.7)
# PyTorch for the CPU, from conda-forge: PyPI's brings gigabytes of CUDA with it.
pytorch_packages=(python=3.11 'pytorch=2.13.0=cpu_generic_*')

# The wheels that this machine's driver can run. NVSHMEM's two builds cannot share a folder.
if [[ $(nvidia-smi 2>/dev/null) == *'CUDA Version: 12.'* ]]; then
  runtime_wheels=("${cu12_wheels[@]}")
  export SYMHEAP_WHEELS=${SYMHEAP_WHEELS:-$root/.deps/cu12}
else
  runtime_wheels=("${cu13_wheels[@]}")
  export SYMHEAP_WHEELS=${SYMHEAP_WHEELS:-$root/.deps/wheels}
fi

say() { printf '%s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null; }

die() {
  say "error: $*"
  exit 6
}

usage_error() {
  say "error: $*"
  exit 2
}

check_rank_count() {
  [[ $1 =~ ^[1-9][0-9]{0,3}$ ]] || usage_error "-np needs a number of ranks from 1 to 9999, not '$1'"
}

# apt_install PACKAGE...: installs them, or prints the command where this user may not.
apt_install() {
  (($#)) || return 0
  have apt-get || die "install your system's equivalents of these Debian packages: $*"
  local as_root=()
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || die "run: sudo apt-get update && sudo apt-get install -y $*"
    as_root=(sudo -n)
  fi
  say "Installing $*"
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

# missing_packages COMMAND:PACKAGE...: prints the packages whose commands are missing.
missing_packages() {
  local pair
  for pair in "$@"; do
    have "${pair%%:*}" || echo "${pair#*:}"
  done
}

# ensure_commands COMMAND:PACKAGE...: installs those packages.
ensure_commands() {
  local missing
  mapfile -t missing < <(missing_packages "$@")
  apt_install "${missing[@]}"
}

ensure_cargo() {
  have cargo || PATH=$PATH:$HOME/.cargo/bin
  have cargo || die "Rust 1.89 or later is needed; https://rustup.rs installs it"
}

# ensure_build_tools [COMMAND:PACKAGE...]: also installs these, in the same run of apt.
# shellcheck disable=SC2120 # they are optional
ensure_build_tools() {
  local missing
  ensure_cargo
  mapfile -t missing < <(missing_packages c++:g++ mpirun:openmpi-bin mpicc:libopenmpi-dev "$@")
  # The mpi crate runs bindgen, which needs libclang and its headers.
  [[ -n ${LIBCLANG_PATH:-} ]] || compgen -G '/usr/lib/llvm-*/lib/libclang.so' >/dev/null ||
    compgen -G '/usr/lib64/libclang.so*' >/dev/null || missing+=(libclang-dev)
  apt_install "${missing[@]}"
}

# ensure_wheels FOLDER NAME==VERSION...: unpacks the wheels that FOLDER lacks.
ensure_wheels() {
  local folder=$1 wheel name missing=() unpacked
  shift
  for wheel in "$@"; do
    name=${wheel%%==*}
    [[ -d $folder/${name//-/_}-${wheel#*==}.dist-info ]] || missing+=("$wheel")
  done
  ((${#missing[@]})) || return 0
  python3 -m pip --version &>/dev/null || apt_install python3-pip
  say "Installing ${missing[*]}"
  mkdir -p "$folder"
  # The wheels share folders, which pip would replace instead of merging.
  unpacked=$(mktemp -d "$folder.XXXXXX")
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --no-compile \
    --target "$unpacked" "${missing[@]}" >&2
  cp -alf "$unpacked/." "$folder"
  rm -r "$unpacked"
}

# ensure_pytorch FOLDER: makes FOLDER/bin/python one that has PyTorch. It needs micromamba.
ensure_pytorch() {
  [[ $(cat "$1/pins" 2>/dev/null) != "${pytorch_packages[*]}" ]] || return 0
  say "Installing ${pytorch_packages[*]}"
  local create=(micromamba create --quiet --yes --override-channels --channel conda-forge
    --prefix "$1" "${pytorch_packages[@]}")
  # It is a large download, and what has arrived is kept for the second try.
  "${create[@]}" >&2 || { rm -rf "$1" && "${create[@]}" >&2; }
  echo "${pytorch_packages[*]}" >"$1/pins"
}

# build_stress: builds the program, and sets `stress` to its path.
build_stress() {
  local target=${CARGO_TARGET_DIR:-$root/target} quiet=(--quiet)
  stress=$target/release/stress
  [[ -x $stress && ! -t 2 ]] || quiet=()
  cargo build "${quiet[@]}" --locked --release --manifest-path "$root/Cargo.toml" \
    --target-dir "$target" --bin stress
}

gpu_count() {
  if have nvidia-smi; then nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true; else echo 0; fi
}

# local_mpirun: sets the array `mpirun` to a launcher for ranks on this host, also as root and on
# too few cores. Ranks stay unbound, because NVSHMEM and the simulator run threads of their own.
local_mpirun() {
  mpirun=(mpirun)
  mpirun --version 2>&1 | grep -q 'Open MPI\|OpenRTE' || return 0
  mpirun+=(--oversubscribe --bind-to none --mca pml ob1 --mca btl 'self,vader')
  mpirun+=(--mca oob_tcp_if_include lo --mca btl_vader_single_copy_mechanism none)
  # stress explains its own exit code; mpirun's paragraphs would bury that.
  mpirun+=(--quiet)
  ((EUID != 0)) || mpirun+=(--allow-run-as-root)
}

export oldest_nvshmem newest_nvshmem oldest_cuda_wheels runtime_wheels test_wheels
