"""Times the cases of scripts/bench.lua in PyTorch, on a CUDA GPU, by the same method.

Before each sample a 256 MiB buffer is read, which empties L2, and the GPU then idles while the
host queues the work, so that launch overhead is hidden. The median is reported. In
attention_dynamic, model and model_decode the GPU does not idle first, so the host's time counts.

OUT.json gets {case: {peer: microseconds}}, and keeps the times that are not measured again. A peer
whose name starts with "limit" is a yardstick that does not do the case's work. blksprs and apex's
GroupNorm are timed if they are installed. The families of models need transformers.
"""

import argparse
import ctypes
import importlib
import importlib.util
import itertools
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import twin
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import linear, scaled_dot_product_attention, silu, softplus

Work = Callable[[], object]

WARM_UPS, SLOW_SAMPLES = 3, 3
LEAD_CYCLES = 3_000_000  # about 1.7 ms, as in bench.lua
LONG_LEAD_CYCLES = 10_000_000  # for peers that launch many kernels


class Bench:
    """Times peers, and prints and collects the results."""

    def __init__(self, times: dict[str, dict[str, float]], samples: int) -> None:
        self.times = times
        self.samples = samples
        self.cache_filler = torch.ones(64 << 20, device="cuda")

    def sample(self, work: Work, lead: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.cache_filler.sum()
        if lead:
            torch.cuda._sleep(lead)
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def time(
        self, case: str, peer: str, work: Work, lead: int = LEAD_CYCLES, slow: bool = False
    ) -> bool:
        """Returns False if the peer cannot run the case, which does not stop the others."""
        samples = min(self.samples, SLOW_SAMPLES) if slow else self.samples
        try:
            for _ in range(1 if slow else WARM_UPS):
                work()
            micros = statistics.median(self.sample(work, lead) for _ in range(samples))
        except Exception as error:
            print(f"{case:44}{peer:22}failed: {error!r:.120}", flush=True)
            return False
        self.times.setdefault(case, {})[peer] = round(micros, 1)
        print(f"{case:44}{peer:22}{micros:10.1f} us", flush=True)
        return True

    def time_both(
        self,
        name: str,
        peer: str,
        forward: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        lead: int = LEAD_CYCLES,
    ) -> None:
        """Times name/fwd as in training, and name/bwd with a gradient for every input."""
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        if not self.time(f"{name}/fwd", peer, partial(forward, *leaves), lead):
            return
        y = forward(*leaves)
        backward = partial(torch.autograd.grad, y, leaves, torch.randn_like(y), retain_graph=True)
        self.time(f"{name}/bwd", peer, backward, lead)

    def time_copy(self, case: str, moved_bytes: int) -> None:
        """The limit of a case that memory bounds: a kernel that reads and writes as many bytes."""
        source = torch.randn(moved_bytes // 8, device="cuda")
        self.time(case, "limit: copy", partial(torch.neg, source, out=torch.empty_like(source)))


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


# ---- gmm ----


def uneven_sizes(rows: int, groups: int) -> list[int]:
    """Group g weighs 5 + (7 g + 3) mod 11, and the last takes the rest."""
    weights = [5 + (7 * g + 3) % 11 for g in range(groups)]
    sizes = [rows * weight // sum(weights) for weight in weights[:-1]]
    return [*sizes, rows - sum(sizes)]


def mm_loop(a: Sequence[Tensor], b: Sequence[Tensor], out: Sequence[Tensor]) -> None:
    for a_g, b_g, out_g in zip(a, b, out, strict=True):
        torch.mm(a_g, b_g, out=out_g)


def gmm_case(
    bench: Bench, name: str, groups: int, rows: int, k: int, n: int, forward_only: bool = False
) -> None:
    sizes = uneven_sizes(rows, groups)
    ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device="cuda")
    x, w, dy = randn(rows, k), randn(groups, n, k), randn(rows, n)
    y, dx, dw = torch.empty_like(dy), torch.empty_like(x), torch.empty_like(w)
    xs, dys = x.split(sizes), dy.split(sizes)

    def time_pass(step: str, a: Tensor, b: Tensor, *operands: Sequence[Tensor]) -> None:
        case = f"{name}/{step}"
        bench.time(case, "torch._grouped_mm", partial(torch._grouped_mm, a, b, offs=ends))
        bench.time(case, "cuBLAS loop", partial(mm_loop, *operands), LONG_LEAD_CYCLES)

    time_pass("fwd", x, w.mT, xs, w.mT.unbind(), y.split(sizes))
    if forward_only:
        bench.time_copy(f"{name}/fwd", 2 * w.numel())
        return
    time_pass("dgrad", dy, w, dys, w.unbind(), dx.split(sizes))
    time_pass("wgrad", dy.T, x, [part.T for part in dys], xs, dw.unbind())
    total = torch.zeros_like(w, dtype=torch.float32)
    bench.time(
        f"{name}/wgrad-add-f32",
        "torch._grouped_mm",
        lambda: total.add_(torch._grouped_mm(dy.T, x, offs=ends)),
    )
    dense = {"fwd": (x, w[0].T, y), "dgrad": (dy, w[0], dx), "wgrad": (dy.T, x, dw[0])}
    for step, (a, b, out) in dense.items():
        bench.time(f"{name}/{step}", "limit: dense cuBLAS", partial(torch.mm, a, b, out=out))


def gmm(bench: Bench) -> None:
    gmm_case(bench, "gmm/mixtral", groups=8, rows=16384, k=4096, n=14336)
    gmm_case(bench, "gmm/olmoe", groups=64, rows=65536, k=2048, n=2048)
    gmm_case(bench, "gmm/qwen3", groups=128, rows=65536, k=2048, n=1536)
    gmm_case(bench, "gmm/granite", groups=32, rows=32768, k=1024, n=1024)
    gmm_case(bench, "gmm/decode", groups=128, rows=512, k=2048, n=1536, forward_only=True)


def gmm_f32_case(bench: Bench, name: str, groups: int, rows: int, k: int, n: int) -> None:
    sizes, f32 = uneven_sizes(rows, groups), partial(randn, dtype=torch.float32)
    x, w, dy = f32(rows, k), f32(groups, n, k), f32(rows, n)
    xs, dys = x.split(sizes), dy.split(sizes)
    passes = {
        "fwd": (xs, w.mT.unbind(), torch.empty_like(dy).split(sizes)),
        "dgrad": (dys, w.unbind(), torch.empty_like(x).split(sizes)),
        "wgrad": ([part.T for part in dys], xs, torch.empty_like(w).unbind()),
    }
    before = torch.backends.cuda.matmul.allow_tf32
    for suffix, tf32 in (("", False), ("-tf32", True)):
        torch.backends.cuda.matmul.allow_tf32 = tf32
        for step, operands in passes.items():
            work = partial(mm_loop, *operands)
            bench.time(f"{name}{suffix}/{step}", "cuBLAS loop", work, LONG_LEAD_CYCLES, slow=True)
    torch.backends.cuda.matmul.allow_tf32 = before


def gmm_f32(bench: Bench) -> None:
    gmm_f32_case(bench, "gmm_f32/qwen3", groups=128, rows=65536, k=2048, n=1536)
    gmm_f32_case(bench, "gmm_f32/granite", groups=32, rows=32768, k=1024, n=1024)
    gmm_f32_case(bench, "gmm_f32/square", groups=8, rows=16384, k=4096, n=4096)


# ---- group_gemm ----


class CublasGrouped:
    """Every a b^T in f16, by one cublasGemmGroupedBatchedEx call. It cannot add a bias."""

    CUDA_R_16F, COMPUTE_32F, OP_N, OP_T = 2, 68, 0, 1

    def __init__(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> None:
        self.out = [a_g.new_empty(len(a_g), len(b_g)) for a_g, b_g in zip(a, b, strict=True)]
        addresses = [[tensor.data_ptr() for tensor in side] for side in (a, b, self.out)]
        self.addresses = torch.tensor(addresses, dtype=torch.int64, device="cuda")
        a_list, b_list, out_list = (ctypes.c_void_p(row.data_ptr()) for row in self.addresses)
        count = len(a)
        ints, floats = ctypes.c_int * count, ctypes.c_float * count
        m, n = ints(*map(len, a)), ints(*map(len, b))
        k = ints(*(a_g.shape[1] for a_g in a))
        # cuBLAS is column-major, so it is asked for out^T = b a^T. Each problem is a group of one.
        self.arguments = (
            *(ints(*[self.OP_T] * count), ints(*[self.OP_N] * count), n, m, k),
            *(floats(*[1] * count), b_list, self.CUDA_R_16F, k, a_list, self.CUDA_R_16F, k),
            *(floats(*[0] * count), out_list, self.CUDA_R_16F, n),
            *(count, ints(*[1] * count), self.COMPUTE_32F),
        )
        major = str(torch.version.cuda).partition(".")[0]
        self.library = ctypes.CDLL(f"libcublas.so.{major}")

    def __call__(self) -> None:
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        if status := self.library.cublasGemmGroupedBatchedEx(handle, *self.arguments):
            raise RuntimeError(f"cuBLAS status {status}")


def group_gemm_case(
    bench: Bench, case: str, problems: int, m: int, unit: int, odd: bool = False
) -> None:
    """With `odd`, every fourth K is one more."""
    f16 = partial(randn, dtype=torch.float16)
    ks = [unit * (1 + 5 * g % 7) + (odd and g % 4 == 3) for g in range(problems)]
    b = [f16(unit * (1 + 3 * g % 8), k) for g, k in enumerate(ks)]
    a, bias = [f16(m, b_g.shape[1]) for b_g in b], [f16(len(b_g)) for b_g in b]
    bench.time(case, "cuBLAS loop", lambda: list(map(linear, a, b, bias)), LONG_LEAD_CYCLES)
    grouped = CublasGrouped(a, b)
    if bench.time(case, "cuBLAS grouped", grouped):
        torch.testing.assert_close(grouped.out[-1], a[-1] @ b[-1].T, rtol=1e-2, atol=0.1)


def group_gemm(bench: Bench) -> None:
    group_gemm_case(bench, "group_gemm/small/fwd", problems=32, m=256, unit=64)
    group_gemm_case(bench, "group_gemm/large/fwd", problems=8, m=4096, unit=512)
    group_gemm_case(bench, "group_gemm/small-odd/fwd", problems=32, m=256, unit=64, odd=True)
    group_gemm_case(bench, "group_gemm/large-odd/fwd", problems=8, m=4096, unit=512, odd=True)


# ---- moe ----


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
    # A compiled backward pass that overwrites what was saved for it could run only once.
    torch._functorch.config.donated_buffer = False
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


# ---- The sparse families ----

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


# ---- gather_lse ----


def random_sets(labels: int, count: int) -> Tensor:
    """Masks of i64 [count, 2]. Each set has three draws, which may repeat."""
    draws = torch.randint(labels, (3, count, 1), device="cuda")
    masks = (draws // 64 == torch.arange(2, device="cuda")).long() << (draws % 64)
    return masks[0] | masks[1] | masks[2]


def gather_lse_case(
    bench: Bench,
    rows: int,
    count: int,
    bits: int,
    suffix: str = "",
    labels: int = 1024,
    sets: bool = False,
) -> None:
    x = torch.rand(rows, bits, 2, device="cuda", requires_grad=True)
    dy = torch.rand(rows, device="cuda")
    codes = torch.randint(1 << bits, (count,), device="cuda")
    code_labels = (
        random_sets(labels, count) if sets else torch.randint(labels, (count,), device="cuda")
    )
    x_labels = code_labels[:rows].clone()

    def loss(x: Tensor) -> Tensor:
        states = ((codes[:, None] >> torch.arange(bits, device="cuda")) & 1).float()
        scores = x[..., 0].sum(1, keepdim=True) + (x[..., 1] - x[..., 0]) @ states.T
        own = x_labels[:, None]
        same = (own & code_labels).any(2) if sets else own == code_labels
        negatives = scores.masked_fill(same, -torch.inf).logsumexp(1)
        positives = (-scores).masked_fill(~same, -torch.inf).logsumexp(1)
        return softplus(negatives + positives - same.sum(1).log())

    torch.compiler.reset()
    compiled = torch.compile(loss, dynamic=False)
    case = f"gather_lse/{rows}x{count}x{bits}{suffix}/fwd+bwd"
    bench.time(case, "torch.compile", lambda: torch.autograd.grad(compiled(x), x, dy))


def gather_lse(bench: Bench) -> None:
    for sizes in ((1000, 20000, 31), (2048, 2048, 12), (8192, 65536, 16), (8192, 262144, 31)):
        gather_lse_case(bench, *sizes)
        torch.cuda.empty_cache()
    gather_lse_case(bench, 8192, 65536, 16, "-labels10", labels=10)
    gather_lse_case(bench, 8192, 65536, 16, "-sets80", labels=80, sets=True)


# ---- attention ----


def attention_rules(blocks: int, block: int) -> dict[str, Callable[..., Tensor]]:
    """Each says whether a query sees a key, as FlexAttention asks it."""
    col = torch.arange(blocks, device="cuda")
    row = col[:, None]
    grid = ((row - col).abs() < 2) | (row * col == 0)
    for step in range(1, 4):
        grid |= (row * (10 * step + 7) + 5 * step) % blocks == col
    return {
        "causal": lambda _batch, _head, query, key: query >= key,
        "window1024": lambda _batch, _head, query, key: (query >= key) & (query - key < 1024),
        "bigbird": lambda _batch, _head, query, key: grid[query // block, key // block],
    }


SDPA_PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa(peer: str, causal: bool, *inputs: Tensor) -> Tensor:
    """The inputs are q, k, v and perhaps a dense bias."""
    q, k, v, *bias = inputs
    mask = bias[0] if bias else None
    with sdpa_kernel(SDPA_PEERS[peer]):
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def attention(bench: Bench) -> None:
    torch._functorch.config.donated_buffer = False  # as in moe
    length, block = 8192, 128
    for dim in (128, 64):
        inputs = [randn(2, 16, length, dim) for _ in "qkv"]
        bench.time_both(f"attention/causal-d{dim}", "cuDNN", partial(sdpa, "cuDNN", True), inputs)
        for pattern, rule in attention_rules(length // block, block).items():
            mask = create_block_mask(rule, None, None, length, length, "cuda", BLOCK_SIZE=block)
            torch.compiler.reset()
            flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)
            bench.time_both(f"attention/{pattern}-d{dim}", "flex_attention", flex, inputs)


def attention_with_options(bench: Bench, length: int) -> None:
    causal = attention_rules(length // 128, 128)["causal"]
    mask = create_block_mask(causal, None, None, length, length, "cuda")

    def capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, lambda s, *_: 50 * torch.tanh(s / 50), mask)

    def biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return flex_attention(q, k, v, lambda s, _batch, h, i, j: s + bias[h, i, j], mask)

    torch.compiler.reset()
    inputs = [randn(2, 16, length, 128) for _ in "qkv"]
    flex = torch.compile(capped, dynamic=False)
    bench.time_both("attention_shapes/softcap-d128", "flex_attention", flex, inputs)

    name = "attention_shapes/bias-d64"
    inputs = [*(randn(2, 16, length, 64) for _ in "qkv"), randn(16, length, length)]
    bench.time_both(name, "flex_attention", torch.compile(biased, dynamic=False), inputs)
    bench.time_both(name, "memory-efficient", partial(sdpa, "memory-efficient", True), inputs)


def attention_shapes(bench: Bench) -> None:
    torch._functorch.config.donated_buffer = False  # as in moe
    length = 4096
    for name, (heads, kv_heads, dim, value_dim) in {
        "causal-gqa-d128": (32, 4, 128, 128),
        "full-d64": (16, 16, 64, 64),
        "causal-d96": (16, 16, 96, 96),
        "causal-d192-v128": (16, 16, 192, 128),
        "causal-d256": (8, 8, 256, 256),
        "full-d40": (8, 8, 40, 40),
    }.items():
        sizes = (heads, dim), (kv_heads, dim), (kv_heads, value_dim)
        inputs = [randn(2, count, length, size) for count, size in sizes]
        for peer in ["cuDNN", "FlashAttention-2"] if dim == value_dim else ["cuDNN"]:
            forward = partial(sdpa, peer, name.startswith("causal"))
            bench.time_both(f"attention_shapes/{name}", peer, forward, inputs)
    attention_with_options(bench, length)


def attention_decode(bench: Bench) -> None:
    """The peers' keys lie in one piece, not in pages."""
    for batch, length in itertools.product((1, 8, 64), (4096, 32768)):
        case = f"attention_decode/{batch}x{length}/fwd"
        q, k, v = randn(batch, 32, 1, 128), *(randn(batch, 4, length, 128) for _ in "kv")
        for peer in ("cuDNN", "FlashAttention-2"):
            bench.time(case, peer, partial(sdpa, peer, False, q, k, v))


def top_blocks(scores: Tensor, count: int, block: int) -> BlockMask:
    """The `count` best blocks of each row, as full blocks: those need no mask_mod."""
    indices = torch.zeros_like(scores, dtype=torch.int32)  # its width gives the number of keys
    indices[..., :count] = scores.topk(count).indices
    none = indices.new_zeros(scores.shape[:-1])
    return BlockMask.from_kv_blocks(
        none, torch.zeros_like(indices), none + count, indices, BLOCK_SIZE=block
    )


def attention_dynamic_case(bench: Bench, block: int) -> None:
    heads, length, keys = 16, 32768, 2048
    inputs = [randn(1, heads, length, 128).requires_grad_() for _ in "qkv"]
    dy = torch.randn_like(inputs[0])
    scores = torch.rand(1, heads, length // block, length // block, device="cuda")
    choose = partial(top_blocks, scores, keys // block, block)
    torch.compiler.reset()
    # FlexAttention's tiles must divide the mask's blocks, and only autotuning offers some that do.
    mode = "max-autotune-no-cudagraphs" if block < 128 else None
    flex = torch.compile(flex_attention, dynamic=False, mode=mode)

    def both_passes(mask: BlockMask) -> None:
        torch.autograd.grad(flex(*inputs, block_mask=mask), inputs, dy)

    name = f"attention_dynamic/{length}-b{block}"
    bench.time(f"{name}/fresh", "flex_attention", lambda: both_passes(choose()), lead=0)
    bench.time(f"{name}/kept", "flex_attention", partial(both_passes, choose()), lead=0)


def attention_dynamic(bench: Bench) -> None:
    for block in (128, 64):
        attention_dynamic_case(bench, block)


# ---- transformer ----

TRANSFORMER = "transformer/window1024/step"


def transformer_peers(bench: Bench) -> Iterator[str]:
    """Yields the name of each peer once it has been timed."""
    trainer = twin.Trainer(twin.Config())
    print(f"transformer: {trainer.parameter_count()} parameters", flush=True)
    steps = {"torch eager": trainer.eager_step, "torch.compile": trainer.compiled_step}
    for peer, make_step in steps.items():
        if bench.time(TRANSFORMER, peer, make_step(), LONG_LEAD_CYCLES):
            yield peer
        torch.cuda.empty_cache()


def transformer(bench: Bench) -> None:
    list(transformer_peers(bench))


# ---- model ----

MODEL_LENGTH = 2048


def random_model(name: str) -> Any:
    transformers = importlib.import_module("transformers")
    fields = json.loads((Path(__file__).parent / "bench/models.json").read_text())[name]
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**fields)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def model_prefill(bench: Bench, name: str) -> None:
    decoder = random_model(name).eval()
    ids = torch.randint(decoder.config.vocab_size, (1, MODEL_LENGTH), device="cuda")
    with torch.no_grad():
        work = partial(decoder, ids, use_cache=False, logits_to_keep=1)
        bench.time(f"model/{name}-prefill", "transformers", work, lead=0)


def model_training(bench: Bench, name: str) -> None:
    """All in bf16. That is less work than gk's f32 gradients, masters and moments."""
    decoder = random_model(name)
    optimizer = torch.optim.AdamW(decoder.parameters(), lr=1e-7, fused=True)
    ids = torch.randint(decoder.config.vocab_size, (4, MODEL_LENGTH), device="cuda")

    def step() -> None:
        decoder(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    bench.time(f"model/{name}-train", "transformers", step, lead=0)


def model(bench: Bench) -> None:
    model_prefill(bench, "qwen3-30b-a3b")
    torch.cuda.empty_cache()
    model_training(bench, "granite-1b-a400m")


def decode_case(bench: Bench, case: str, decoder: Any, batch: int) -> None:
    """Each sample adds one greedy token to the cache. The model is not compiled."""
    ids = torch.randint(decoder.config.vocab_size, (batch, MODEL_LENGTH), device="cuda")
    cache = decoder(ids, use_cache=True, logits_to_keep=1).past_key_values
    latest = ids[:, -1:].clone()

    def step() -> None:
        latest.copy_(decoder(latest, past_key_values=cache).logits.argmax(-1))

    bench.time(case, "transformers, eager", step, lead=0)


def model_decode(bench: Bench) -> None:
    for name, batches in (("qwen3-30b-a3b", (1, 8)), ("granite-1b-a400m", (1,))):
        decoder = random_model(name).eval()
        # cuDNN would plan anew for each length, which slows every step.
        with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for batch in batches:
                decode_case(bench, f"model_decode/{name}-b{batch}", decoder, batch)
        del decoder
        torch.cuda.empty_cache()


# ---- group_norm ----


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
    torch._functorch.config.donated_buffer = False  # as for moe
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


# ---- dense ----


def dense(bench: Bench) -> None:
    torch._functorch.config.donated_buffer = False  # as for moe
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


FAMILIES = {
    f.__name__: f
    for f in (
        attention,
        attention_decode,
        attention_dynamic,
        attention_shapes,
        dense,
        gather_lse,
        gmm,
        gmm_f32,
        group_gemm,
        group_norm,
        model,
        model_decode,
        moe,
        moe_decode,
        sparse,
        sparse_linear,
        sparse_matmul,
        sparse_softmax,
        transformer,
    )
}


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = ", ".join(FAMILIES)
    parser.add_argument("out", metavar="OUT.json", type=Path)
    parser.add_argument("families", metavar="FAMILY", nargs="*", help=f"{known} (default: all)")
    parser.add_argument("--samples", metavar="N", type=int, default=21, help="default: 21")
    arguments = parser.parse_args()
    for family in arguments.families:
        if family not in FAMILIES:
            parser.error(f"unknown family {family!r}; there are {known}")
    if arguments.samples < 1:
        parser.error(f"--samples must be positive, got {arguments.samples}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    return arguments


def main() -> None:
    arguments = read_arguments()
    out = arguments.out
    bench = Bench(json.loads(out.read_text()) if out.exists() else {}, arguments.samples)

    def save() -> None:
        out.write_text(json.dumps(bench.times, indent=1) + "\n")

    save()  # so that a place that cannot be written is found before the work
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if not blksprs_ops():
        print("blksprs is not installed, so it is left out")
    if not importlib.util.find_spec("group_norm_cuda"):
        print("apex's GroupNorm is not installed, so it is left out")
    torch.manual_seed(0)
    for family in arguments.families or FAMILIES:
        FAMILIES[family](bench)
        save()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
