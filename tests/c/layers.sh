#!/bin/sh
# Checks that the layers depend on each other in one direction only.
# usage, from the project's root: tests/c/layers.sh OBJECT...    (the object files of libgk)
set -eu

# Prints each #include in a folder that names a file under one of the forbidden folders.
# usage: forbid_includes FOLDER FORBIDDEN...
forbid_includes() {
  folder=$1
  shift
  grep -rHoE '^ *# *include *["<][^">]+' "$folder" | sed -E 's/:.*["<]/ /' |
    while read -r file header; do
      for base in "${file%/*}" core core/include; do
        [ -f "$base/$header" ] || continue
        path=$(realpath --relative-to=. "$base/$header")
        for forbidden in "$@"; do
          case $path in "$forbidden"/*) echo "$file includes $path" ;; esac
        done
      done
    done
}

# Both folders are on the core's include path, so one header would hide the other.
forbid_ambiguous_headers() {
  find core kernels -name '*.h' | cut -d/ -f2- | sort | uniq -d | sed 's/$/ is in core and kernels/'
}

# This also finds calls that go through a public header or a declaration of the runtime's own.
forbid_calls_from_runtime() {
  nm --print-file-name --extern-only "$@" | awk '
    { in_runtime = $0 ~ /\/runtime\/[^\/]*:/; symbol = $NF; is_use = $(NF - 1) == "U" }
    in_runtime && is_use { user[symbol] = $1; uses++ }
    !in_runtime && !is_use { is_above[symbol] = 1 }
    END {
      if (!uses) print "no object file of core/runtime was given"
      for (symbol in user) if (symbol in is_above) print user[symbol], "uses", symbol
    }'
}

problems=$(
  forbid_includes kernels core lua
  forbid_includes core/runtime core/layout core/dist core/ops core/io core/text
  forbid_includes core/layout core/ops
  forbid_includes core/dist core/ops
  forbid_ambiguous_headers
  forbid_calls_from_runtime "$@"
)
[ -z "$problems" ] || {
  echo "$problems"
  exit 1
}
