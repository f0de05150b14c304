"""The peers of grouped GEMM and of lists of GEMMs."""

import ctypes
import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from peer_cases.timing import LONG_LEAD_CYCLES, Bench, randn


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
