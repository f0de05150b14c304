"""Prints an SVG chart of gk's speed-up over the fastest peers, with a row for each kind of op."""

import html
import math
import statistics
from collections.abc import Callable

from compare import Times, fastest_peer, read_arguments

TITLE = "Speed-up over the fastest peer: geometric mean, and the range of the cases"
FOOTNOTE = "* against a stored time in at least one case; the other peers ran beside gk"

# Whole models are no ops, and the peers of the last two lack blksprs, their closest rival.
LEFT_OUT = {
    "model",
    "model_decode",
    "transformer",
    "sparse-dense, backward",
    "sparse-sparse, backward",
}

# Middle tones on no background, which stand out as well from a dark page as from a light one.
INK, ACCENT = "#737b85", "#2f7de1"
WIDTH, LEFT, RIGHT, TOP, ROW = 680, 214, 600, 34, 22

Scale = Callable[[float], float]


def speed_ups(ours: Times, peers: dict[str, Times]) -> list[float]:
    rivals = ((fastest_peer(peers.get(case, {})), micros) for case, micros in ours.items())
    return [rival[0] / micros for rival, micros in rivals if rival]


def mark(ours: Times, peers: dict[str, Times]) -> str:
    rivals = (fastest_peer(peers.get(case, {})) for case in ours)
    return "*" if any(rival and rival[1].endswith("(stored)") for rival in rivals) else ""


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


def row(kind: str, values: list[float], place: Scale, y: int) -> list[str]:
    mean = statistics.geometric_mean(values)
    span = f"M{place(min(values)):.1f} {y}H{place(max(values)):.1f}"
    return [
        text(LEFT - 8, y + 4, kind, "end"),
        f'<path d="{span}" stroke="{ACCENT}" stroke-width="6" stroke-opacity="0.45"/>',
        f'<circle cx="{place(mean):.1f}" cy="{y}" r="4.5" fill="{ACCENT}"/>',
        text(WIDTH - 16, y + 4, f"{mean:.2f}x", "end", f' font-weight="bold" fill="{ACCENT}"'),
    ]


def chart(kinds: dict[str, list[float]]) -> list[str]:
    """The scale is logarithmic, so that a loss is as long as the matching gain."""
    every = [1.0, *(value for values in kinds.values() for value in values)]
    low, high = min(every) / 1.1, max(every) * 1.1

    def place(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(value / low, high / low)

    bottom = TOP + ROW * len(kinds)
    size = f'width="{WIDTH}" height="{bottom + 48}" viewBox="0 0 {WIDTH} {bottom + 48}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>',
        f"<title>{TITLE}</title>",
        text(WIDTH / 2, 18, TITLE, "middle"),
        *axis(low, high, place, bottom),
    ]
    if any(kind.endswith("*") for kind in kinds):
        parts.append(text(WIDTH / 2, bottom + 40, FOOTNOTE, "middle"))
    order = sorted(kinds, key=lambda kind: -statistics.geometric_mean(kinds[kind]))
    for index, kind in enumerate(order):
        parts += row(kind, kinds[kind], place, TOP + ROW * index + ROW // 2)
    return [*parts, "</svg>"]


def main() -> None:
    kinds, peers = read_arguments(__doc__)
    compared = {
        kind + mark(times, peers): found
        for kind, times in kinds.items()
        if kind not in LEFT_OUT and (found := speed_ups(times, peers))
    }
    if not compared:
        raise SystemExit("no case is in both files")
    print(*chart(compared), sep="\n")


if __name__ == "__main__":
    main()
