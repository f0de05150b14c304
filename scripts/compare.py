"""Prints a Markdown table for each kind of work: gk's times against those of the fastest peers."""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any

Times = dict[str, float]

# A case is of the first kind whose pattern its name starts with, or else of its family's own. Cases
# that set a peer another task have a kind to themselves, so that they cannot flatter a mean.
KINDS = {
    "attention/": "fused attention",
    "attention_decode/": "attention, decoding",
    "attention_dynamic/.*kept": "attention, kept layouts",
    "attention_dynamic/": "attention, fresh layouts",
    "attention_shapes/": "attention, other shapes",
    "dense/": "dense ops",
    "gather_lse/.*-(labels|sets)": "hashing loss, few labels",
    "gather_lse/": "hashing loss",
    "gmm/.*add-f32": "grouped GEMM, adding to f32",
    "gmm/": "grouped GEMM",
    "gmm_f32/.*tf32": "grouped GEMM in TF32",
    "gmm_f32/": "grouped GEMM in f32",
    "gmm_fp8/": "grouped GEMM in FP8",
    "group_gemm/.*odd": "lists of unaligned GEMMs",
    "group_gemm/": "lists of GEMMs",
    "group_norm/.*f32": "GroupNorm of vectors",
    "group_norm/": "GroupNorm",
    "moe/(mixtral|gpt-oss)": "expert layer, wide experts",
    "moe/": "expert layer",
    "moe_decode/": "expert layer, decoding",
    "sparse_linear/.*bwd": "pruned layer, backward",
    "sparse_linear/": "pruned layer",
    "sparse_matmul/.*bwd": "sparse-dense, backward",
    "sparse_matmul/": "sparse-dense matmul",
    "sparse_softmax/": "sparse softmax",
    "sparse_sparse/.*bwd": "sparse-sparse, backward",
    "sparse_sparse/": "sparse-sparse matmul",
    "sparse_split/": "sparse split",
    "sparse_transpose/": "sparse transpose",
}


def kind_of(case: str) -> str:
    kinds = (kind for pattern, kind in KINDS.items() if re.match(pattern, case))
    return next(kinds, case.partition("/")[0])


def read_times(path: str, kind: type | tuple[type, ...], writer: str) -> dict[str, Any]:
    try:
        times = json.loads(Path(path).read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not isinstance(times, dict) or not all(isinstance(time, kind) for time in times.values()):
        raise SystemExit(f"{path} is not what {writer} writes")
    return times


def read_arguments(description: str | None) -> tuple[dict[str, Times], dict[str, Times]]:
    """From the files on the command line: gk's times by kind, and the peers' times by case."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("ours", metavar="GK.json", help="from scripts/bench.lua --json")
    parser.add_argument("peers", metavar="PEERS.json", help="from scripts/peers.py, on that GPU")
    arguments = parser.parse_args()
    kinds: dict[str, Times] = {}
    for case, micros in read_times(arguments.ours, (int, float), "scripts/bench.lua").items():
        kinds.setdefault(kind_of(case), {})[case] = micros
    return kinds, read_times(arguments.peers, dict, "scripts/peers.py")


def fastest_peer(times: Times) -> tuple[float, str] | None:
    """A limit, such as a plain copy of as many bytes, is no peer."""
    rivals = [(time, peer) for peer, time in times.items() if not peer.startswith("limit")]
    return min(rivals, default=None)


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table(ours: Times, peers: dict[str, Times]) -> list[str]:
    """A case that no peer ran keeps its row, but does not count towards the mean."""
    lines = [
        row("Case", "gk (µs)", "Fastest peer", "Peer (µs)", "Speed-up"),
        row("---", "---:", "---", "---:", "---:"),
    ]
    speed_ups = []
    for case, micros in ours.items():
        cells = ["none", "", ""]
        if rival := fastest_peer(peers.get(case, {})):
            time, peer = rival
            speed_ups.append(time / micros)
            cells = [peer, f"{time:.1f}", f"{time / micros:.2f}x"]
        lines.append(row(case.partition("/")[2], f"{micros:.1f}", *cells))
    if len(speed_ups) > 1:
        mean = statistics.geometric_mean(speed_ups)
        lines.append(row("**Geometric mean**", "", "", "", f"**{mean:.2f}x**"))
    return lines


def main() -> None:
    kinds, peers = read_arguments(__doc__)
    for kind, times in kinds.items():
        print(f"### {kind}", "", *table(times, peers), "", sep="\n")


if __name__ == "__main__":
    main()
