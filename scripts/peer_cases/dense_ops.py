"""The peers of GroupNorm and of the dense ops."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from peer_cases.timing import Bench, randn


def norm_and_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return silu(torch.group_norm(x, 32, weight, bias))


def time_apex(bench: Bench, name: str, passes: int, inputs: Sequence[Tensor]) -> None:
    apex = importlib.import_module("group_norm_cuda")
    x, weight, bias = inputs
    arguments = (x, 32, weight, bias, 1e-5, passes, True)
    peer, forward = f"apex {passes}-pass", partial(apex.forward, *arguments)
    if bench.time(f"{name}/fwd", peer, forward):
        backward = partial(apex.backward, torch.randn_like(x), forward()[1], *arguments)
        bench.time(f"{name}/bwd", peer, backward)


def time_torch_norm(bench: Bench, name: str, inputs: Sequence[Tensor]) -> None:
    x = inputs[0]
    bench.time_copy(f"{name}/fwd", 2 * x.nbytes)
    bench.time_copy(f"{name}/bwd", 3 * x.nbytes)
    bench.time_both(name, "torch eager", norm_and_silu, inputs)
    torch.compiler.reset()
    bench.time_both(name, "torch.compile", torch.compile(norm_and_silu, dynamic=False), inputs)


def group_norm_case(bench: Bench, samples: int, side: int, channels: int) -> None:
    name = f"group_norm/{samples}x{side}x{side}x{channels}"
    x = randn(samples, side, side, channels).permute(0, 3, 1, 2)
    inputs = [x, randn(channels), randn(channels)]
    time_torch_norm(bench, name, inputs)
    if importlib.util.find_spec("group_norm_cuda"):
        time_apex(bench, name, 2, inputs)
        if side <= 128:  # on a larger image its one pass ends the process
            time_apex(bench, name, 1, inputs)


def group_norm(bench: Bench) -> None:
    for samples, side, channels in (
        (2, 64, 320),
        (2, 16, 1280),
        (16, 64, 320),
        (32, 32, 640),
        (32, 16, 2560),
        (4, 128, 512),
        (1, 1024, 128),
    ):
        group_norm_case(bench, samples, side, channels)
    f32 = partial(randn, dtype=torch.float32)
    time_torch_norm(bench, "group_norm/65536x512-f32", [f32(65536, 512), f32(512), f32(512)])


def dense(bench: Bench) -> None:
    width, vocabulary = 2048, 151936

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, (width,), weight, 1e-5)

    labels = torch.randint(vocabulary, (8192,), device="cuda")

    def loss(logits: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits.float(), labels)

    cases: list[tuple[str, Callable[..., Tensor], list[Tensor]]] = [
        ("dense/rms_norm", norm, [randn(32768, width), randn(width)]),
        ("dense/cross_entropy", loss, [randn(8192, vocabulary)]),
    ]
    for name, forward, inputs in cases:
        bench.time_both(name, "torch", forward, inputs)
        bench.time_both(name, "torch.compile", torch.compile(forward, dynamic=False), inputs)

    row = randn(1, vocabulary, dtype=torch.float32)
    bench.time("dense/top50/fwd", "torch", partial(torch.topk, row, 50))
    bench.time("dense/argmax/fwd", "torch", partial(torch.argmax, row, 1))
    bench.time("dense/gemv/fwd", "torch", partial(linear, randn(1, width), randn(5120, width)))
