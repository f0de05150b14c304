"""Prints a Markdown table for each family: gk's times against those of the fastest peers."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

Times = dict[str, float]


def read_times(path: str, kind: type | tuple[type, ...], writer: str) -> dict[str, Any]:
    try:
        times = json.loads(Path(path).read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"compare: cannot read {path}: {error}") from None
    if not isinstance(times, dict) or not all(isinstance(time, kind) for time in times.values()):
        raise SystemExit(f"compare: {path} is not what {writer} writes")
    return times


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
        times = peers.get(case, {})
        if rivals := [(time, peer) for peer, time in times.items() if not peer.startswith("limit")]:
            time, peer = min(rivals)
            speed_ups.append(time / micros)
            cells = [peer, f"{time:.1f}", f"{time / micros:.2f}x"]
        lines.append(row(case.partition("/")[2], f"{micros:.1f}", *cells))
    if len(speed_ups) > 1:
        mean = statistics.geometric_mean(speed_ups)
        lines.append(row("**Geometric mean**", "", "", "", f"**{mean:.2f}x**"))
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", metavar="GK.json", help="from scripts/bench.lua --json")
    parser.add_argument("peers", metavar="PEERS.json", help="from scripts/peers.py, on that GPU")
    arguments = parser.parse_args()
    ours = read_times(arguments.ours, (int, float), "scripts/bench.lua")
    peers = read_times(arguments.peers, dict, "scripts/peers.py")
    families: dict[str, Times] = {}
    for case, micros in ours.items():
        families.setdefault(case.partition("/")[0], {})[case] = micros
    for family, times in families.items():
        print(f"### {family}", "", *table(times, peers), "", sep="\n")


if __name__ == "__main__":
    main()
