"""Times the cases of scripts/bench/cpu_hamming.lua in FAISS's IndexBinaryFlat, by the same method.

OUT.json gets {case: {peer: microseconds}}, for scripts/compare.py. The peers are FAISS's two ways
to select: by a heap, which is its default, and by counting.
"""

import argparse
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np

Shape = tuple[int, int, tuple[int, ...]]  # queries, codes, and the values of k

KS = (1, 10, 100, 1000)
SHAPES: list[Shape] = [
    (1, 10**4, (*KS, 10**4)),
    (1, 10**6, (*KS, 10**6)),
    (1, 10**7, KS),
    (1000, 10**4, (*KS, 10**4)),
    (1000, 10**5, KS),
]
LARGEST: Shape = (1000, 10**7, (100,))
CLUSTERS = 100
SAMPLE_PAIRS, LONG_PAIRS = 10**6, 10**9

generator = np.random.default_rng(0)


def draw(count: int, bits: int, centres: Any = None) -> Any:
    """Rows of bytes. A clustered code is a centre, with each bit flipped one time in 16."""
    if centres is None:
        return generator.integers(256, size=(count, bits // 8), dtype=np.uint8)
    flips = np.bitwise_and.reduce([draw(count, bits) for _ in range(4)])
    return centres[generator.integers(CLUSTERS, size=count)] ^ flips


def least_micros(index: Any, queries: Any, k: int) -> float:
    pairs: int = len(queries) * index.ntotal
    steps, least = math.ceil(SAMPLE_PAIRS / pairs), math.inf
    for _ in range(3 if pairs < LONG_PAIRS else 1):
        start = time.process_time()
        for _ in range(steps):
            index.search(queries, k)
        least = min(least, time.process_time() - start)
    return round(least / steps * 1e6, 1)


def time_shape(kind: str, bits: int, shape: Shape) -> Iterator[tuple[str, dict[str, float]]]:
    query_count, count, ks = shape
    centres = draw(CLUSTERS, bits) if kind == "clustered" else None
    queries, index = draw(query_count, bits, centres), faiss.IndexBinaryFlat(bits)
    index.add(draw(count, bits, centres))
    for k in ks:
        times = {}
        for peer, use_heap in (("FAISS, heap", True), ("FAISS, counting", False)):
            index.use_heap = use_heap
            times[peer] = least_micros(index, queries, k)
        yield f"cpu_hamming/{kind}/{bits}b/{query_count}x{count}/k{k}", times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", metavar="OUT.json", type=Path)
    out = parser.parse_args().out
    print(f"FAISS {faiss.__version__}, {faiss.omp_get_max_threads()} threads")
    grid = itertools.product(("random", "clustered"), (16, 32, 64), SHAPES)
    cases = {}
    for kind, bits, shape in (*grid, ("random", 64, LARGEST)):
        for case, times in time_shape(kind, bits, shape):
            cases[case] = times
            print(f"{case:52}{min(times.values()):12.1f} us", flush=True)
    out.write_text(json.dumps(cases, indent=1) + "\n")


if __name__ == "__main__":
    main()
