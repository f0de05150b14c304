#!/usr/bin/env bash
# Runs tour.lua under compute-sanitizer, on the Hopper and the portable kernels.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/lib/common.sh"

usage="usage: tests/sanitizer/run.sh [FAMILY...]

Runs these families of the cases in tests/cases, or all, under compute-sanitizer's memcheck,
initcheck and racecheck. It needs a GPU, and a built gk: GK_PROGRAM, else build/gk."
[[ $* != -h && $* != --help ]] || { echo "$usage" && exit; }

program=${GK_PROGRAM:-$root/build/gk}
have "$program" || die "there is no program $program; scripts/check builds it"
"$program" --device cuda -e '' || die "it needs a GPU"
have compute-sanitizer || die "compute-sanitizer, of the CUDA Toolkit, is not on the PATH"

export GK_MEMORY_CHECK=exact
failures=()
for path in auto portable; do
  for tool in memcheck initcheck racecheck; do
    # Initcheck does not see what TMA stores.
    setting=$path
    [[ $path/$tool != auto/initcheck ]] || setting=no_tma_stores
    run="$tool with GK_CUDA_PATH=$setting"
    say "== $run"
    GK_CUDA_PATH=$setting compute-sanitizer --tool "$tool" --error-exitcode 1 \
      "$program" --device cuda "$root/tests/sanitizer/tour.lua" "$@" ||
      failures+=("$run")
  done
done
((${#failures[@]} == 0)) || die "these failed:$(printf '\n  %s' "${failures[@]}")"
