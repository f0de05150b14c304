#!/usr/bin/env bash
# Runs programs written for the release on today's build. They come from git's history, at the
# commit that the file `commit` names.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/lib/common.sh"
# shellcheck source=tests/support/checks.sh
source "$root/tests/support/checks.sh"

usage="usage: tests/release/run.sh BUILD_FOLDER [hosts | scripts | names]..., after a build"
SKIPPED=77 # the status that CTest reports as a skip

[[ $# -ge 1 && -x $1/gk ]] || die "$usage"
built=$(readlink -f "$1")
shift
(($# > 0)) || set -- hosts scripts names
for part in "$@"; do [[ $part =~ ^(hosts|scripts|names)$ ]] || die "$usage"; done

commit=$(<"$root/tests/release/commit")
if ! git -C "$root" cat-file -e "$commit^{commit}"; then
  echo "skipped: this tree has no git history with the release, $commit"
  exit "$SKIPPED"
fi
release=$scratch/release
mkdir "$release"
git -C "$root" archive "$commit" | tar -x -C "$release"

# ---- Hosts: compiled against the release's headers, and run on today's libraries ----

# The release's C tests that include no private header and link only its libraries.
PUBLIC_TESTS=(attention dist embedding files interop layout products runtime sparse threads training)

# setting NAME: its value in the build's CMake cache
setting() { sed -n "s/^$1:[A-Z]*=//p" "$built/CMakeCache.txt"; }

# host_runs FILE. The libraries are named with their major version, as an old binary asks for them.
# In a sanitized build the host is sanitized too, which catches a read past the end of an old struct.
host_runs() {
  local flags sanitizers
  read -ra flags < <(pkg-config --cflags --libs cmocka "$(setting GK_LUA_MODULE_NAME)")
  sanitizers=$(setting GK_SANITIZE)
  "$(setting CMAKE_C_COMPILER)" -std=c11 -D_GNU_SOURCE ${sanitizers:+"-fsanitize=$sanitizers"} \
    -I"$release"/{core,kernels,lua}/include -idirafter "$(setting DLPACK_INCLUDE_DIR)" \
    "$release/$1" -o host -L"$built" -Wl,-rpath,"$built" -l:libgk.so.0 -l:libgk_lua.so.0 \
    "${flags[@]}" -pthread -lm
  timeout 120 ./host
}

# The release's tests expect some things to be refused that now work: a table as a result or as a
# host function's argument, exports by DLPack of a read-only tensor, and a change of stream.
drop_lifted_refusals() {
  sed -i -e '/"list", NULL, 0, &result/,+1d' -e '/"negate({})"/d' "$release/tests/c/embedding_test.c"
  sed -i -e '/FAILS(gk_tensor_to_dlpack/d' -e '/already works on another stream/d' \
    "$release/tests/c/interop_test.c"
}

check_hosts() {
  drop_lifted_refusals
  for name in c_only own_state interpreter; do check host_runs "scripts/hosts/$name.c"; done
  for name in "${PUBLIC_TESTS[@]}"; do check host_runs "tests/c/${name}_test.c"; done
}

# ---- Scripts. Each function takes the folder that holds them. ----

gk() { "$built/gk" --device cpu "$@"; }

# says PATTERN COMMAND...: the command succeeds, and a line of its output matches.
says() {
  "${@:2}" | tee output
  grep -Eq -- "$1" output || die "no line matches \"$1\""
}

trains_and_resumes() {
  local train=(gk "$1/train_lm.lua" "$release/README.md")
  says '^step +2/2 +loss [0-9]' "${train[@]}" --steps 2
  says '^step +4/4 +loss [0-9]' "${train[@]}" --steps 4 --resume
  grep -E 'held-out loss +[0-9]' output
}

learns_hash_codes() {
  says 'learned +(0\.9|1\.0)' gk "$1/learn_hash.lua" --steps 150 --bits 24
  says '^i64.4000$' gk -e 'local t = gk.load("learn_hash.npy") print(t:dtype(), #t)'
}

times_patterns() {
  says '^causal +50\.8% +[0-9]' gk "$1/patterns.lua" --length 64 --heads 1 --head-size 16
}

# Four blocks whose squares are as 1, 4, 4 and 16: the largest alone leaves an error of 3/5.
prunes() {
  gk -e 'local levels = gk.tensor({ 1, -2, 2, 4 }):reshape({ 2, 1, 2, 1 })
    gk.save("w.safetensors", { w = levels:expand({ 2, 16, 2, 16 }):reshape({ 32, 32 }) })'
  says ' 60\.0+%' gk "$1/prune.lua" w.safetensors --block 16 --densities 0.25 --rows 8
}

# The case is the smallest. The script still loads every family.
benchmarks() {
  local case=group_norm/2x16x16x1280/fwd
  gk "$1/bench.lua" --match "$case" --samples 1 --json times.json
  says "\"$case\": [0-9]" cat times.json
}

# A user's copy of a script has either the release's helper files beside it, or today's.
check_scripts() {
  cp -r "$root/scripts" "$scratch/copies"
  cp "$release"/scripts/{train_lm,learn_hash,patterns,prune,bench}.lua "$scratch/copies"
  for folder in "$release/scripts" "$scratch/copies"; do
    for test in trains_and_resumes learns_hash_codes times_patterns prunes benchmarks; do
      check "$test" "$folder"
    done
  done
}

# ---- Names ----

keeps_the_names_of() {
  (cd "$root" && gk tests/interface/list.lua "$1") >today
  ! grep -vxFf today "$release/tests/interface/$1.txt" || die "the names above have vanished"
}

check_names() {
  for list in libgk libgk_lua lua; do check keeps_the_names_of "$list"; done
}

for part in "$@"; do "check_$part"; done
report
