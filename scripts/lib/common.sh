# What quickstart, check and lint share: installing what is missing, and building. Source it.
# shellcheck shell=bash

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.." && pwd)

say() { printf '%s\n' "$*" >&2; }

die() {
  say "$(basename "$0"): $*"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# ---- System packages ----

missing_packages=()
missing_things=()

# need THING DEBIAN_PACKAGE TEST...: notes the package as missing unless the test succeeds.
need() {
  "${@:3}" >/dev/null 2>&1 && return
  missing_things+=("$1")
  missing_packages+=("$2")
}

have_lua_headers() {
  local name
  for name in lua5.4 lua-5.4 lua54; do pkg-config --exists "$name >= 5.4.4" && return; done
}

have_openblas() {
  local path
  path=$("${CC:-cc}" -print-file-name=libopenblas.so.0)
  [[ $path == /* ]] || PATH=$PATH:/sbin ldconfig -p | grep -F libopenblas.so.0
}

need_build_tools() {
  need "a C compiler" build-essential have "${CC:-cc}"
  have ninja || need make make have make
  need "CMake 3.22 or later" cmake have cmake
  need pkg-config pkg-config have pkg-config
  need "Lua 5.4.4 or a later 5.4, with its headers" liblua5.4-dev have_lua_headers
  need "Jansson with its headers" libjansson-dev pkg-config --exists jansson
  need "json-c 0.14 or later, with its headers" libjson-c-dev pkg-config --exists "json-c >= 0.14"
  need "minizip with its headers" libminizip-dev pkg-config --exists minizip
  need "zlib with its headers" zlib1g-dev pkg-config --exists zlib
  need "libpng 1.6.22 or later, with its headers" libpng-dev pkg-config --exists "libpng >= 1.6.22"
  need "libcsv with its header" libcsv-dev "${CC:-cc}" -E -include csv.h -x c /dev/null
  need "PCRE2 with its headers" libpcre2-dev pkg-config --exists libpcre2-8
  need "utf8proc with its header" libutf8proc-dev pkg-config --exists libutf8proc
  need "libedit with its headers" libedit-dev pkg-config --exists libedit
  need "the DLPack header" libdlpack-dev "${CC:-cc}" -E -include dlpack/dlpack.h -x c /dev/null
  need OpenBLAS libopenblas0 have_openblas
  [[ -z $(find_nvcc) ]] || need "a C++ compiler, for nvcc" g++ have c++
}

need_cmocka() { need "cmocka with its headers" libcmocka-dev pkg-config --exists cmocka; }

# gk opens MPI at run time, so only the tests need it, and they need no headers.
need_mpi() { need "an MPI with its mpirun" openmpi-bin have "${GK_MPIRUN:-mpirun}"; }

install_missing() {
  ((${#missing_packages[@]} > 0)) || return 0
  if ! have apt-get; then
    say "Install these with your system's package manager, then run this again:"
    printf '  %s\n' "${missing_things[@]}" >&2
    exit 1
  fi
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  local by_hand="as root, run: apt-get install ${missing_packages[*]}"
  if ((EUID != 0)); then
    have sudo || die "packages are missing, and there is no sudo; $by_hand"
    apt=(sudo "${apt[@]}")
  fi
  say "Installing ${missing_packages[*]}"
  "${apt[@]}" update >&2 || say "Some package lists are out of date; trying anyway."
  "${apt[@]}" install -y --no-install-recommends "${missing_packages[@]}" >/dev/null ||
    die "the installation failed; $by_hand"
  missing_packages=()
  missing_things=()
}

# ---- Tools that Debian lacks ----

# install_tool PROGRAM CONDA_PACKAGE: installs it under .tools unless it is on the PATH. Each has
# its own environment, since their dependencies can conflict.
install_tool() {
  local prefix=$root/.tools/$1
  PATH=$PATH:$prefix/bin
  have "$1" && return
  if ! have micromamba; then
    say "$1 is missing. Put it on the PATH, or install micromamba, which fetches it for you."
    return 1
  fi
  say "Installing $2 into .tools"
  local output
  output=$(micromamba create -y -p "$prefix" --override-channels -c conda-forge "$2" 2>&1) && return
  say "$output"
  return 1
}

# ---- Building ----

find_nvcc() {
  command -v "${CUDACXX:-nvcc}" || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" || true
}

# job_count [ROOT]: CMAKE_BUILD_PARALLEL_LEVEL, or the cores that gk itself would use, which heeds a
# container's CPU quota. ROOT is for tests, as in capacity.h.
# shellcheck disable=SC2120
job_count() {
  [[ -z ${CMAKE_BUILD_PARALLEL_LEVEL-} ]] || { echo "$CMAKE_BUILD_PARALLEL_LEVEL" && return; }
  local counter main='int main(int n, char **words) { printf("%d\n", host_cores(words[1])); }'
  counter=$(mktemp)
  { "${CC:-cc}" -D_GNU_SOURCE -I"$root/kernels" -include cpu/capacity.c -x c - -o "$counter" \
    <<<"$main" && "$counter" "${1-}"; } 2>/dev/null || nproc
  rm -f "$counter"
}

cuda_version() { sed -n "s/^set(cuda_$1 \([0-9.]*\)).*/\1/p" "$root/kernels/cuda/version.cmake"; }

# Prints ON or OFF, and says why if a GPU would go unused.
cuda_setting() {
  local version advice
  advice="To use a GPU, install the CUDA Toolkit $(cuda_version minimum) or later."
  if [[ -z $1 ]]; then
    ! have nvidia-smi || say "There is no nvcc. $advice"
    echo OFF
    return
  fi
  version=$("$1" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p')
  if printf '%s\n' "$(cuda_version oldest)" "$version" | sort -CV; then
    echo ON
  else
    say "$1 is CUDA $version. $advice"
    echo OFF
  fi
}

# configure FOLDER [CMAKE_OPTION...]
configure() {
  local folder=$1 nvcc options=()
  nvcc=$(find_nvcc)
  [[ -e $folder/CMakeCache.txt ]] || ! have ninja || options+=(-G Ninja)
  options+=("-DGK_CUDA=$(cuda_setting "$nvcc")")
  CUDACXX=$nvcc cmake -S "$root" -B "$folder" --log-level=WARNING "${options[@]}" "${@:2}" \
    >/dev/null || die "configuring $folder failed"
}

# build FOLDER [CMAKE_OPTION...]. Its progress goes to standard error.
build() {
  configure "$@"
  cmake --build "$1" --parallel "$(job_count)" >&2 || die "the build failed"
}
