#!/usr/bin/env bash
# new_dtype.sh CC: a dtype that is added only in part must not compile, so that it cannot run as
# another. The test edits a copy of the headers.
set -euo pipefail
cc=$1
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$(dirname "$0")"/../../kernels/{common,include} "$copy"
cd "$copy"

compile() {
  echo '#include "common/numeric.h"' | LC_ALL=C "$cc" -std=c11 -I. -Iinclude -fsyntax-only \
    -Werror=switch -Werror=implicit-function-declaration -x c - 2>&1
}

# must_fail NAME: the compiler must refuse the headers, and say NAME.
must_fail() {
  local errors
  errors=$(compile) || [[ $errors != *"$1"* ]] || return 0
  echo "no error names $1: $errors"
  exit 1
}

compile
sed -i 's/^} gk_dtype/GK_E6M9 &/' include/gk/types.h
must_fail GK_E6M9
cp common/dtype.h dtype.h
sed -i 's/^  X(GK_F64, /  X(GK_E6M9, e6m9, uint16_t, -1024, 1024) &/' common/dtype.h # for storage only
must_fail load_real
cp dtype.h common/dtype.h
sed -i 's/^  X(GK_F16, /  X(GK_E6M9, e6m9, uint16_t, -1024, 1024) &/' common/dtype.h
must_fail e6m9_to_float
