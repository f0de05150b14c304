"""Checks that transformers loads the models that gk has quantised, and gets the same logits:

    python3 tests/transformers/quantized.py build/gk

On a CPU transformers widens them as it loads, for which it needs the package accelerate.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from compare import TINY_TOLERANCE, load
from safetensors.torch import load_file


@torch.no_grad()
def agrees(folder: Path) -> bool:
    want = load_file(folder / "want")
    logits = load(folder).float()(want["ids"], use_cache=False).logits
    error = (logits - want["logits"]).abs().max().item()
    print(f"{folder.name}: in transformers, the logits are off by {error:.2g}")
    return bool(error < TINY_TOLERANCE)


def main(scratch: Path) -> bool:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    subprocess.run([sys.argv[1], Path(__file__).with_name("quantize.lua"), scratch], check=True)
    results = [agrees(want.parent) for want in sorted(scratch.glob("*/want"))]
    return bool(results) and all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
