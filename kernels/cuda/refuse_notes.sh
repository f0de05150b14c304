#!/bin/sh
# refuse_notes.sh COMMAND...: runs a CUDA compiler, and fails if ptxas gives one of its C75xx notes.
# They say that it serialised wgmma, added waits to it or ignored setmaxnreg. That can halve a
# kernel's speed, yet they are "info" lines, which no flag turns into errors.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"(C75"[0-9][0-9]")"*)
    echo "error: the notes from ptxas above are errors, since GK_WERROR is on" >&2
    exit 1
    ;;
esac
exit "$status"
