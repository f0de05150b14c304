#!/usr/bin/env bash
# Installs what is missing, and fuzzes the parsers under ASan and UBSan: those in C with libFuzzer,
# and the readers in Lua and the example service with lua/run.lua.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/lib/common.sh"

TARGETS=(npy npz safetensors index sparse csv json tokenizer)
LUA_TARGETS=(config weights state chat lines checkpoint table hash_index flags service)
usage="usage: tests/fuzz/run.sh SECONDS [TARGET...]

Builds into build-fuzz/, and fuzzes each named target for that long, or all:
  ${TARGETS[*]}
  ${LUA_TARGETS[*]}
The inputs that those of the first line find stay in build-fuzz/corpus/, where the next run goes on
from them."
folder=$root/build-fuzz

[[ $* != -h && $* != --help ]] || { echo "$usage" && exit; }
[[ ${1-} =~ ^[1-9][0-9]*$ ]] || die "SECONDS must be a whole number from 1, got \"${1-}\""$'\n'"$usage"
seconds=$1
shift
for target in "$@"; do
  [[ " ${TARGETS[*]} ${LUA_TARGETS[*]} " == *" $target "* ]] ||
    die "there is no target $target"$'\n'"$usage"
done
(($# > 0)) || set -- "${TARGETS[@]}" "${LUA_TARGETS[@]}"

have_libfuzzer() { compgen -G "$(clang -print-resource-dir)/lib/*/libclang_rt.fuzzer*"; }

need_build_tools
need_cmocka
need clang clang have clang
need "libFuzzer and the sanitizers for clang" libclang-rt-dev have_libfuzzer
install_missing

CC=clang configure "$folder" -DGK_CUDA=OFF -DGK_TESTS=ON -DCMAKE_BUILD_TYPE=Debug \
  -DCMAKE_C_FLAGS_DEBUG=-O1 -DGK_SANITIZE=fuzzer-no-link,address,undefined
cmake --build "$folder" --parallel "$(job_count)" --target fuzzers host_service >&2 ||
  die "the build failed"

# Each input is saved too, and on a disk the flush would take most of the time.
[[ -n ${TMPDIR-} || ! -w /dev/shm ]] || export TMPDIR=/dev/shm
export GK_MEMORY_CHECK=exact OMP_NUM_THREADS=1 UBSAN_OPTIONS=print_stacktrace=1
for target in "$@"; do
  say "== $target"
  if [[ ! -f $root/tests/fuzz/${target}_fuzzer.c ]]; then
    first=$((RANDOM << 30))
    last=$((first + (1 << 30)))
    env -C "$root" "$folder/gk" tests/fuzz/lua/run.lua "$target" "$first" "$last" "$seconds"
    continue
  fi
  corpus=$folder/corpus/$target
  mkdir -p "$corpus"
  "$folder/gk" "$root/tests/fuzz/seeds.lua" "$target" "$corpus"
  "$folder/tests/${target}_fuzzer" "$corpus" -dict="$root/tests/fuzz/words.dict" -max_len=8192 \
    -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=128 -print_final_stats=1 \
    -artifact_prefix="$folder/$target-"
done
