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
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not isinstance(times, dict) or not all(isinstance(time, kind) for time in times.values()):
        raise SystemExit(f"{path} is not what {writer} writes")
    return times


def read_arguments(description: str | None) -> tuple[dict[str, Times], dict[str, Times]]:
    """From the files on the command line: gk's times by family, and the peers' times by case."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("ours", metavar="GK.json", help="from scripts/bench.lua --json")
    parser.add_argument("peers", metavar="PEERS.json", help="from scripts/peers.py, on that GPU")
    arguments = parser.parse_args()
    families: dict[str, Times] = {}
    for case, micros in read_times(arguments.ours, (int, float), "scripts/bench.lua").items():
        families.setdefault(case.partition("/")[0], {})[case] = micros
    return families, read_times(arguments.peers, dict, "scripts/peers.py")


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
    families, peers = read_arguments(__doc__)
    for family, times in families.items():
        print(f"### {family}", "", *table(times, peers), "", sep="\n")


if __name__ == "__main__":
    main()
