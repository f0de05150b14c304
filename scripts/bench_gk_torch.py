"""Times gk_torch on a GPU: what a small call costs the host, and transformers' training steps.

Each model has random bf16 weights, and takes turns between its implementations of the experts.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gk_torch
import torch
import transformers

CONFIGS = json.loads((Path(__file__).resolve().parent / "bench" / "models.json").read_text())
# By name, the layers that are kept, so that the training state fits the card.
MODELS = {"granite-1b-a400m": 24, "qwen3-30b-a3b": 4, "gpt-oss-20b": 2}
IMPLEMENTATIONS = ["grouped_mm", "gk"]
BATCH, LENGTH = 4, 2048


def host_microseconds(call: Callable[[], object], with_autograd: bool) -> float:
    """Over 200 calls, too few to fill the GPU's queue. It includes dropping each result."""
    torch.cuda.synchronize()
    with torch.set_grad_enabled(with_autograd):
        start = time.perf_counter()
        for _ in range(200):
            call()
        return (time.perf_counter() - start) / 200 * 1e6


def time_calls() -> None:
    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    a, b, q, image = floats(64, 64), floats(4, 64, 64), floats(1, 2, 128, 64), floats(2, 32, 8, 8)
    sizes = torch.full((4,), 16, device="cuda")
    ends = sizes.cumsum(0, dtype=torch.int32)
    norm, relu = gk_torch.GroupNorm(4, 32, device="cuda"), gk_torch.Op("gk.relu")
    calls: dict[str, Callable[[], object]] = {
        'Op("gk.relu")': lambda: relu(a),
        "gmm": lambda: gk_torch.gmm(a, b, sizes),
        "attention": lambda: gk_torch.attention(q, q, q),
        "GroupNorm": lambda: norm(image),
        "torch relu": lambda: a.relu(),
        "torch grouped_mm": lambda: torch.nn.functional.grouped_mm(a, b, offs=ends),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in calls}
    for _ in range(51):
        for name, call in calls.items():
            runs[name].append([host_microseconds(call, mode) for mode in (False, True)])
    print(f"{'host us':20}{'no_grad':>10}{'autograd':>10}")
    for name, pairs in runs.items():
        plain, recorded = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name:20}{plain:10.1f}{recorded:10.1f}", flush=True)


def new_model(name: str) -> Any:
    fields = CONFIGS[name] | {"num_hidden_layers": MODELS[name]}
    config = transformers.AutoConfig.for_model(**fields)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def time_training(name: str, samples: int) -> None:
    """A rate of 0 keeps the routing the same for every step."""
    model = new_model(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    ids = torch.randint(1, model.config.vocab_size, (BATCH, LENGTH), device="cuda")

    def step() -> tuple[float, float, float]:
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30, loss.item()

    steps: dict[str, list[tuple[float, float, float]]] = {key: [] for key in IMPLEMENTATIONS}
    for _ in range(2 + samples):
        for implementation, measured in steps.items():
            model.set_experts_implementation(implementation)
            measured.append(step())
    for implementation, measured in steps.items():
        seconds, peak, loss = statistics.median_low(measured[2:])
        figures = f"{seconds * 1e3:7.1f} ms {peak:5.1f} GiB   loss {loss:.4f}"
        print(f"{name:18}{MODELS[name]:3} layers  {implementation:12}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["calls", *MODELS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; or all")
    parser.add_argument("--samples", metavar="N", type=int, default=9, help="default: 9")
    arguments = parser.parse_args()
    for part in set(arguments.parts) - set(parts):
        parser.error(f"PART must be one of {', '.join(parts)}, got {part}")
    if arguments.samples < 1:
        parser.error(f"--samples must be positive, got {arguments.samples}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")

    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}", flush=True)
    for part in arguments.parts or parts:
        if part == "calls":
            time_calls()
        else:
            time_training(part, arguments.samples)


if __name__ == "__main__":
    main()
