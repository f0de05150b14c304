"""Prints an SVG chart of gk's speed-up over the fastest peers, with a row for each family."""

import html
import math
import statistics
from collections.abc import Callable

from compare import Times, fastest_peer, read_arguments

NAMES = {
    "attention": "fused attention",
    "attention_decode": "attention, decoding",
    "attention_dynamic": "attention, fresh layouts",
    "attention_shapes": "attention, other shapes",
    "dense": "dense ops",
    "gather_lse": "gather and log-sum-exp",
    "gmm": "grouped GEMM",
    "gmm_f32": "grouped GEMM in f32",
    "gmm_fp8": "grouped GEMM in FP8",
    "group_gemm": "lists of GEMMs",
    "group_norm": "GroupNorm",
    "moe": "expert layer",
    "sparse_linear": "sparse linear layer",
    "sparse_matmul": "sparse with dense",
    "sparse_softmax": "sparse softmax",
    "sparse_sparse": "sparse with sparse",
    "sparse_split": "sparse split",
    "sparse_transpose": "sparse transpose",
}
TITLE = "Speed-up over the fastest peer: geometric mean, and the range of the cases"

# Middle tones on no background, which stand out as well from a dark page as from a light one.
INK, ACCENT = "#737b85", "#2f7de1"
WIDTH, LEFT, RIGHT, TOP, ROW = 640, 184, 560, 34, 24

Scale = Callable[[float], float]


def speed_ups(ours: Times, peers: dict[str, Times]) -> list[float]:
    rivals = ((fastest_peer(peers.get(case, {})), micros) for case, micros in ours.items())
    return [rival[0] / micros for rival, micros in rivals if rival]


def text(x: float, y: float, words: str, anchor: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}"{style}>{html.escape(words)}</text>'


def axis(low: float, high: float, place: Scale, bottom: int) -> list[str]:
    """A line at each power of two. That at 1x is the strong one."""
    parts = []
    for power in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1):
        x = place(2.0**power)
        style = 'stroke-width="1.5"' if power == 0 else 'stroke-opacity="0.25"'
        parts.append(f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="{INK}" {style}/>')
        parts.append(text(x, bottom + 16, f"{2.0**power:g}x", "middle"))
    return parts


def row(family: str, values: list[float], place: Scale, y: int) -> list[str]:
    mean = statistics.geometric_mean(values)
    span = f"M{place(min(values)):.1f} {y}H{place(max(values)):.1f}"
    return [
        text(LEFT - 8, y + 4, NAMES.get(family, family), "end"),
        f'<path d="{span}" stroke="{ACCENT}" stroke-width="6" stroke-opacity="0.45"/>',
        f'<circle cx="{place(mean):.1f}" cy="{y}" r="4.5" fill="{ACCENT}"/>',
        text(WIDTH - 16, y + 4, f"{mean:.2f}x", "end", f' font-weight="bold" fill="{ACCENT}"'),
    ]


def chart(families: dict[str, list[float]]) -> list[str]:
    """The scale is logarithmic, so that a loss is as long as the matching gain."""
    every = [1.0, *(value for values in families.values() for value in values)]
    low, high = min(every) / 1.1, max(every) * 1.1

    def place(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(value / low, high / low)

    bottom = TOP + ROW * len(families)
    size = f'width="{WIDTH}" height="{bottom + 26}" viewBox="0 0 {WIDTH} {bottom + 26}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>',
        f"<title>{TITLE}</title>",
        text(WIDTH / 2, 18, TITLE, "middle"),
        *axis(low, high, place, bottom),
    ]
    order = sorted(families, key=lambda family: -statistics.geometric_mean(families[family]))
    for index, family in enumerate(order):
        parts += row(family, families[family], place, TOP + ROW * index + ROW // 2)
    return [*parts, "</svg>"]


def main() -> None:
    families, peers = read_arguments(__doc__)
    compared = {name: found for name in families if (found := speed_ups(families[name], peers))}
    if not compared:
        raise SystemExit("no case is in both files")
    print(*chart(compared), sep="\n")


if __name__ == "__main__":
    main()
