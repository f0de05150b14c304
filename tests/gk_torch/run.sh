#!/usr/bin/env bash
# Installs gk_torch as its users do, and runs its tests outside the checkout.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/lib/common.sh"
# shellcheck source=tests/support/checks.sh
source "$root/tests/support/checks.sh"

[[ $# == 1 ]] || die "usage: tests/gk_torch/run.sh PYTHON, which has PyTorch, transformers and pytest"
python=$(command -v "$1") || die "there is no program $1"
python=$(realpath -s "$python")
package=scripts/hosts/gk_torch

need_build_tools
need git git have git
need "a C++ compiler, for torch.compile" g++ have "${CXX:-c++}"
install_missing
CMAKE_BUILD_PARALLEL_LEVEL=$(job_count)
export CMAKE_BUILD_PARALLEL_LEVEL PYTHONDONTWRITEBYTECODE=1

# The GPU's kernels take minutes to compile, so they are left out where nothing could run them.
options=(-Ccmake.define.GK_CUDA=OFF)
! "$python" -c 'import torch; exit(not torch.cuda.is_available())' || options=()

# installs_and_trains NAME PIP_ARGUMENT...: in a new environment, which sees the given Python's PyTorch.
installs_and_trains() {
  "$python" -m venv --system-site-packages "$scratch/$1"
  "$scratch/$1/bin/python" -m pip install "${@:2}"
  "$scratch/$1/bin/python" - <"$root/tests/gk_torch/train.py"
}

from_a_wheel() {
  "$python" -m pip wheel --no-deps "${options[@]}" "$root/$package"
  installs_and_trains wheel gk_torch-*-abi3-*.whl
}

# The repository has the files as they are now, committed or not.
from_a_git_url() {
  mkdir repository
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -c -C "$root" --null --ignore-failed-read -T - | tar -x -C repository
  git -C repository init -q
  git -C repository add -A
  git -C repository -c user.name=test -c user.email=test@example.com commit -qm "The tree"
  installs_and_trains git -Ccmake.define.GK_CUDA=OFF -Ccmake.build-type=Debug \
    "git+file://$PWD/repository#subdirectory=$package"
}

check from_a_wheel
check from_a_git_url
report
cd "$scratch"
# The given Python runs them: in a virtual environment, conda's PyTorch cannot find its own headers.
PYTHONPATH=$(wheel/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))') \
  "$python" -m pytest -q --tb=short --show-capture=no --disable-warnings -p no:cacheprovider "$root/tests/gk_torch"
