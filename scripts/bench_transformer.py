"""Times a training step of the transformer in gk, and then in PyTorch, on the same GPU.

Each figure is printed as soon as it is known. torch.compile comes last, since it is slow to start.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
import twin
from peer_cases.models import TRANSFORMER, transformer_peers
from peer_cases.timing import Bench

SCRIPTS = Path(__file__).resolve().parent


def time_gk(program: str, samples: int) -> float | None:
    """Microseconds, or None if gk fails, which does not stop the peers."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "gk.json")
        flags = ["--json", str(out), "--samples", str(samples)]
        try:
            subprocess.run([program, str(SCRIPTS / "bench.lua"), "transformer", *flags], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"gk failed: {error}", flush=True)
            return None
        times: dict[str, float] = json.loads(out.read_text())
    return times.get(TRANSFORMER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    built = str(SCRIPTS.parent / "build" / "gk")
    parser.add_argument("--gk", metavar="PROGRAM", default=built, help="default: build/gk")
    parser.add_argument("--samples", metavar="N", type=int, default=9, help="default: 9")
    arguments = parser.parse_args()
    if arguments.samples < 1:
        parser.error(f"--samples must be positive, got {arguments.samples}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")

    ours = time_gk(arguments.gk, arguments.samples)
    print(f"PyTorch {torch.__version__}", flush=True)
    bench, config = Bench({}, arguments.samples), twin.Config()
    torch.manual_seed(0)
    for peer in transformer_peers(bench):
        micros = bench.times[TRANSFORMER][peer]
        speed_up = f"; gk is {micros / ours:.2f}x as fast" if ours else ""
        rate = config.batch * config.length / micros * 1e6
        print(f"{peer}: {rate:.0f} tokens/s{speed_up}", flush=True)
    if not ours or not bench.times:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
