#!/usr/bin/env bash
# Uses gk as another project would, from outside the checkout: installed and then moved, from the
# tarball, and through FetchContent with no nvcc.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/lib/common.sh"
# shellcheck source=tests/support/checks.sh
source "$root/tests/support/checks.sh"

[[ $# == 1 && -x $1/gk ]] || die "usage: tests/package/run.sh BUILD_FOLDER, after a build"
built=$(readlink -f "$1")
version=$("$built/gk" -e 'print(gk.info().version)')
answer="$version 14" # what every host prints
MOST_BYTES=25000000

hosts=$scratch/hosts
cp -r "$root/tests/package" "$hosts"
unset DESTDIR CMAKE_BUILD_TYPE

# ---- Assertions ----

# prints TEXT COMMAND...
prints() {
  local output
  output=$("${@:2}")
  [[ $output == "$1" ]] || die "$2 printed \"$output\", not \"$1\""
}

# refuses MESSAGE COMMAND...: spaces and line breaks count as one space, since CMake wraps its text.
refuses() {
  local output
  ! output=$("${@:2}" 2>&1) || die "${*:2} succeeded"
  [[ $(tr -s ' \n' ' ' <<<"$output") == *"$1"* ]] || die "no \"$1\" in: $output"
}

# ---- An installed tree. Each function takes its prefix. ----

is_small_and_complete() {
  local bytes
  bytes=$(du -sb "$1" | cut -f1)
  ((bytes < MOST_BYTES)) || die "the tree has $bytes bytes"
  diff -r --exclude=parts "$root/lua/meta" "$1/share/gk/meta"
  diff -r "$root/lua/gk" "$1/share/gk/meta/parts"
  diff -r "$root/docs" "$1/share/doc/gk/docs"
  cmp "$root/scripts/train_lm.lua" "$1/share/doc/gk/docs/../scripts/train_lm.lua"
  for library in libgk libgk_lua; do
    prints "$1/lib/$library.so.$version" readlink -f "$1/lib/$library.so"
    prints "$library.so.${version%%.*}" dynamic SONAME "$1/lib/$library.so"
  done
}

# dynamic TAG FILE: the values of a tag in the file's dynamic section
dynamic() { objdump -p "$2" | awk -v tag="$1" '$1 ~ tag { print $2 }'; }

has_only_relative_paths() {
  for binary in bin/gk lib/libgk_lua.so lib/lua/5.4/gk.so; do
    dynamic 'R(UN)?PATH' "$1/$binary" | grep -Ex '[$]ORIGIN[^:]*'
  done
  prints "" dynamic 'R(UN)?PATH' "$1/lib/libgk.so"
  ! grep -rF -e "$root/" -e "$scratch/" "$1/lib/cmake" "$1/lib/pkgconfig" || die "absolute paths"
}

declared() {
  sed -n -e 's/^GK_API [^(]*[ *]\([a-z_0-9]*\)(.*/\1/p' \
    -e 's/^GK_WITH_OPTIONS(\([a-z_0-9]*\),.*/\1\n\1_sized/p' "$@" | sort
}
exported() { nm -D --defined-only --format=just-symbols "$1" | sort; }

exports_what_the_headers_declare() {
  diff <(declared "$1"/include/gk/*.h) <(exported "$1/lib/libgk.so")
  diff <(declared "$1/include/gk_lua.h") <(exported "$1/lib/libgk_lua.so")
  # The module leaves out the ready-made interpreter.
  diff <(declared "$1/include/gk_lua.h" | grep -E '^(gk_lua_|luaopen_)') \
    <(exported "$1/lib/lua/5.4/gk.so")
}

trains() {
  local train=("$1/bin/gk" "$1/share/gk/scripts/train_lm.lua" --steps 3)
  cp "$root/README.md" text
  "${train[@]}" text | grep -i 'held-out'
  test -s train_lm.safetensors
  refuses "name a text file" "${train[@]}"
  for script in generate evaluate finetune learn_hash search_hash; do
    "$1/bin/gk" "$1/share/gk/scripts/$script.lua" --help | grep '^usage'
  done
}

# module_loads FILE: it must take Lua from the interpreter, and not bring a second one.
module_loads() {
  LUA_CPATH="$(dirname "$1")/?.so" prints "$answer" lua5.4 "$hosts/host.lua"
  ! dynamic NEEDED "$1" | grep lua || die "the module links Lua"
}

# compile_with PACKAGE COMPILER ARGUMENT...
compile_with() {
  local flags
  read -ra flags < <(pkg-config --cflags --libs "$1 = $version")
  "${@:2}" -Wall -Wextra -pedantic -Werror "${flags[@]}" \
    -Wl,-rpath,"$(pkg-config --variable=libdir "$1")"
}

serves_pkg_config() {
  export PKG_CONFIG_PATH=$1/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
  compile_with gk "${CC:-cc}" -std=c11 "$hosts/host.c" -o c_host
  compile_with gk-lua "${CXX:-c++}" -std=c++11 "$hosts/host.cpp" -o cxx_host
  prints "$answer" ./c_host
  ! ldd c_host | grep -E 'lib(gk_)?lua' || die "the C host loads Lua"
  prints "$answer" ./cxx_host "$hosts/host.lua"
  test -f "$(pkg-config --variable=moduledir gk-lua)/gk.so"
  test -f "$(pkg-config --variable=scriptsdir gk-lua)/train_lm.lua"
}

# configure_hosts [CMAKE_OPTION...], into the current folder
configure_hosts() { cmake -S "$hosts" -B . "$@"; }

every_target_works() {
  local paths
  cmake --build . --parallel "$(job_count)"
  mapfile -t paths <paths
  prints "$answer" ./c_host
  prints "$answer" ./cxx_host "$hosts/host.lua"
  prints "$answer" "${paths[0]}" "$hosts/host.lua"
  module_loads "${paths[1]}"
}

serves_find_package() {
  configure_hosts -DCMAKE_PREFIX_PATH="$1" -DVERSION="$version" -DCOMPONENTS=lua
  grep -Fx "gk_DIR:PATH=$1/lib/cmake/gk" CMakeCache.txt
  every_target_works
}

serves_find_package_without_lua() {
  export PKG_CONFIG_LIBDIR=$PWD PKG_CONFIG_PATH=
  configure_hosts -DCMAKE_PREFIX_PATH="$1"
  cmake --build .
  prints "$answer" ./c_host
  refuses "gk::lua needs pkg-config and its package" configure_hosts -DCOMPONENTS=lua
  refuses 'gk has no component "python"' configure_hosts -DCOMPONENTS=python
  refuses "compatible with requested version" configure_hosts -DCOMPONENTS= -DVERSION=99
}

check_tree() {
  for test in is_small_and_complete has_only_relative_paths exports_what_the_headers_declare \
    trains serves_pkg_config serves_find_package; do
    check "$test" "$1"
  done
}

# ---- The ways to a tree ----

# installs_and_moves BUILD_FOLDER PREFIX
installs_and_moves() {
  cmake --install "$1" --prefix "$PWD/first"
  mv first "$2"
}

packs_and_unpacks() {
  cpack --config "$built/CPackConfig.cmake" -B .
  tar -xzf gk-"$version"-linux-*.tar.gz
  mv gk-"$version"-linux-*/ "$1"
}

# The repository holds the files as they are now, committed or not.
make_repository() {
  mkdir "$1"
  cp -r "$root"/{CMakeLists.txt,README.md,core,docs,kernels,lua,scripts} "$1"
  export GIT_CONFIG_GLOBAL=/dev/null
  git -C "$1" init --quiet
  git -C "$1" add .
  git -C "$1" -c user.name=test -c user.email= commit --quiet --message "The tree under test"
  git -C "$1" tag tested
}

# The one build of this test. Its paths are the same in every run, as ccache sees them.
builds_by_fetch_content_without_nvcc() {
  make_repository "$scratch/repository"
  mkdir "$1" && cd "$1"
  export CCACHE_BASEDIR=$scratch
  CUDACXX=$scratch/no-nvcc configure_hosts -DREPOSITORY="file://$scratch/repository" |
    grep "building for the CPU only"
  grep -q -e '-O3 .*/kernels/cpu/' compile_commands.json || die "the kernels are not optimised"
  every_target_works
  prints 0 _deps/gk-build/gk -e 'print(gk.info().gpus)'
}

installs_with_its_host_only_if_asked() {
  cmake --install "$1" --prefix "$PWD/unasked"
  test ! -e unasked
  cmake -DGK_INSTALL=ON -DCMAKE_INSTALL_LIBDIR=lib "$1"
  cmake --build "$1" --parallel "$(job_count)"
  installs_and_moves "$1" "$2"
}

check installs_and_moves "$built" "$scratch/installed"
check_tree "$scratch/installed"
check serves_find_package_without_lua "$scratch/installed"

check packs_and_unpacks "$scratch/unpacked"
check_tree "$scratch/unpacked"

check builds_by_fetch_content_without_nvcc "$scratch/project"
check installs_with_its_host_only_if_asked "$scratch/project" "$scratch/fetched"
rm -rf "$scratch/project"
check_tree "$scratch/fetched"

report
