"""The peers of the block-sparse ops: dense cuBLAS, BSR in PyTorch, and blksprs."""

import importlib
import importlib.util
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from peer_cases.timing import Bench, randn

SIZE = 8192


def blksprs_ops() -> Any:
    """blksprs.ops, with its argument checks off since they wait for the GPU; or None."""
    if not importlib.util.find_spec("blksprs"):
        return None
    blksprs = importlib.import_module("blksprs")
    blksprs.utils.disable_validation()
    return blksprs.ops


def random_layout(batch: int, block: int, percent: int) -> Tensor:
    side = SIZE // block
    count = batch * side * side
    return (torch.randperm(count, device="cuda") < count * percent // 100).view(batch, side, side)


def attention_scores() -> tuple[Tensor, Tensor]:
    """The packed blocks and the layout of 16 matrices, with a quarter of their blocks of 64."""
    layout = random_layout(16, 64, 25)
    return randn(int(layout.sum()), 64, 64), layout


def sparse(bench: Bench) -> None:
    transpose, split = "sparse_transpose/b64-25pct/fwd", "sparse_split/b64-25pct/fwd"
    blocks, layout = attention_scores()
    bench.time_copy(transpose, 4 * blocks.numel())
    bench.time_copy(split, 4 * blocks.numel())
    if ops := blksprs_ops():  # each {} is where blksprs keeps a layout's tables between calls
        bench.time(transpose, "blksprs", partial(ops.transpose, blocks, layout, 64, {}))
        bench.time(split, "blksprs", partial(ops.split, blocks, layout, 4, 2, 64, {}))


def sparse_softmax(bench: Bench) -> None:
    name = "sparse_softmax/b64-25pct"
    blocks, layout = attention_scores()
    bench.time_copy(f"{name}/fwd", 4 * blocks.numel())
    bench.time_copy(f"{name}/bwd", 6 * blocks.numel())
    if ops := blksprs_ops():
        softmax = partial(ops.softmax, layout_cache={})
        bench.time_both(name, "blksprs", lambda s: softmax(s, layout, 64), [blocks])


def sparse_matmul_case(bench: Bench, block: int, percent: int) -> None:
    from torch.sparse._triton_ops import bsr_dense_mm

    size = f"b{block}-{percent}pct"
    dsd, sdd = f"sparse_matmul/dsd-{size}", f"sparse_matmul/sdd-{size}"
    a, b, layout = randn(SIZE, SIZE), randn(SIZE, SIZE), random_layout(1, block, percent)
    masked = a * layout[0].repeat_interleave(block, 0).repeat_interleave(block, 1)
    bench.time_both(dsd, "dense cuBLAS", torch.mm, [masked, b])
    bench.time_both(sdd, "dense cuBLAS", torch.mm, [a, b])
    bsr = masked.to_sparse_bsr((block, block))
    bench.time(f"{dsd}/fwd", "torch BSR", partial(bsr_dense_mm, bsr, b))
    if not (ops := blksprs_ops()):
        return

    def time_blksprs(name: str, operands: list[Tensor], *layouts: Tensor) -> None:
        of_x, of_y, of_result = layouts
        matmul = partial(ops.matmul, layout_cache={})
        bench.time_both(
            name, "blksprs", lambda x, y: matmul(x, of_x, y, of_y, of_result, block), operands
        )

    full = torch.ones_like(layout)
    s = ops.to_sparse(a[None], layout, block)
    all_a, all_b = ops.to_sparse(a[None], full, block), ops.to_sparse(b[None], full, block)
    time_blksprs(dsd, [s, all_b], layout, full, full)
    time_blksprs(sdd, [all_a, all_b], full, full, layout)
    time_blksprs(f"sparse_sparse/{size}", [s, s], layout, layout, layout)


def sparse_matmul(bench: Bench) -> None:
    for block, percent in ((128, 10), (64, 10), (64, 25), (32, 10)):
        sparse_matmul_case(bench, block, percent)


def sparse_linear_case(bench: Bench, rows: int, block: int, percent: int) -> None:
    from torch.sparse._triton_ops import bsr_dense_mm

    name, inputs, outputs = f"sparse_linear/{rows}-b{block}-{percent}pct", 4096, 14336
    count = outputs * inputs // block**2
    grid = (torch.randperm(count, device="cuda") < count * percent // 100).view(-1, inputs // block)
    x = randn(rows, inputs)
    weight = randn(outputs, inputs) * grid.repeat_interleave(block, 0).repeat_interleave(block, 1)
    if rows < 16:  # decoding, with too few rows for the BSR kernel
        bench.time(f"{name}/fwd", "dense cuBLAS", partial(linear, x, weight))
        return
    bench.time_both(name, "dense cuBLAS", linear, [x, weight])
    bsr = weight.to_sparse_bsr((block, block))
    bench.time(f"{name}/fwd", "torch BSR", partial(bsr_dense_mm, bsr, x.T))


def sparse_linear(bench: Bench) -> None:
    for case in ((4096, 128, 50), (4096, 64, 50), (4096, 32, 25), (4096, 16, 10), (8, 64, 25)):
        sparse_linear_case(bench, *case)
