"""The peers of the expert layer, written with PyTorch's grouped GEMM."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from peer_cases.timing import LONG_LEAD_CYCLES, Bench, randn


def moe_layer(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top_k: int = 8) -> Tensor:
    (tokens, width), experts = x.shape, len(router)
    logits, ids = (x @ router.T).float().topk(top_k)
    weights = logits.softmax(-1).to(x.dtype)
    sorted_ids, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, torch.arange(experts, device="cuda"), right=True)
    ends = ends.int()
    gate, value = torch._grouped_mm(x[order // top_k], up.mT, offs=ends).chunk(2, -1)
    rows = torch._grouped_mm(silu(gate) * value, down.mT, offs=ends)
    places = torch.arange(tokens * top_k, device="cuda")
    inverse = torch.empty_like(order).scatter_(0, order, places)
    return (rows[inverse].view(tokens, top_k, width) * weights[..., None]).sum(1)


def moe_weights(width: int, hidden: int, experts: int) -> list[Tensor]:
    shapes = [(experts, width), (experts, 2 * hidden, width), (experts, width, hidden)]
    return [randn(*shape) * shape[-1] ** -0.5 for shape in shapes]


def moe_case(
    bench: Bench, name: str, tokens: int, width: int, hidden: int, experts: int, top_k: int = 8
) -> None:
    inputs = [randn(tokens, width), *moe_weights(width, hidden, experts)]
    bench.time_both(name, "torch eager", partial(moe_layer, top_k=top_k), inputs, LONG_LEAD_CYCLES)
    torch.compiler.reset()
    compiled = partial(torch.compile(moe_layer, dynamic=False), top_k=top_k)
    bench.time_both(name, "torch.compile", compiled, inputs, LONG_LEAD_CYCLES)


def moe(bench: Bench) -> None:
    moe_case(bench, "moe/qwen3", tokens=8192, width=2048, hidden=768, experts=128)
    moe_case(bench, "moe/olmoe", tokens=8192, width=2048, hidden=1024, experts=64)
    moe_case(bench, "moe/granite", tokens=4096, width=1024, hidden=512, experts=32)
    moe_case(bench, "moe/mixtral", tokens=8192, width=4096, hidden=14336, experts=8, top_k=2)
    moe_case(bench, "moe/gpt-oss", tokens=8192, width=2880, hidden=2880, experts=32, top_k=4)


def moe_decode(bench: Bench) -> None:
    weights = moe_weights(width=2048, hidden=768, experts=128)
    for tokens in (1, 8, 64, 512):
        x, graph = randn(tokens, 2048), torch.cuda.CUDAGraph()
        moe_layer(x, *weights)
        with torch.cuda.graph(graph):
            moe_layer(x, *weights)
        bench.time(f"moe_decode/qwen3-{tokens}/fwd", "torch graph", graph.replay)
