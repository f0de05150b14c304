"""gk's dense ops, with PyTorch's signatures. Keyword arguments are the options of gk's manual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .op import Op, apply, cast
from .values import Layout


def require(name: str, value: Any, kind: type) -> None:
    """For an argument that Python uses before gk has checked it."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


# ---- Grouped GEMM ----


def _gmm_fake(a: Tensor, b: Tensor, sizes: Any, options: dict[str, Any] | None = None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[-2 if options and "trans_b" in options else -1]))


_gmm = Op("gk.gmm")


def gmm(
    a: Tensor, b: Tensor, batch_sizes: Tensor | Sequence[int], trans_b: bool = False, **options: Any
) -> Tensor:
    """Multiplies each group's rows of a [rows, K] by its matrix in b [G, K, N], or [G, N, K]."""
    if not isinstance(batch_sizes, Tensor):
        batch_sizes = torch.tensor(batch_sizes, device="cpu")
    if trans_b:
        options["trans_b"] = True
    call = (_gmm.op, cast(a), cast(b), batch_sizes)
    return apply((*call, options) if options else call, False, _gmm_fake)


def _group_gemm_fake(problems: Any, options: dict[str, Any] | None = None) -> Any:
    a = problems[0][0]
    if options and options.get("concat"):
        return a.new_empty((a.shape[0], sum([problem[1].shape[0] for problem in problems])))
    return [a.new_empty((problem[0].shape[0], problem[1].shape[0])) for problem in problems]


_group_gemm = Op("gk.group_gemm", fake=_group_gemm_fake)


def group_gemm(problems: Sequence[Sequence[Tensor | None]], **options: Any) -> Any:
    """A list with a b^T + bias for each (a, b) or (a, b, bias), or one tensor with `concat`."""
    return _group_gemm([[*[cast(t) for t in p[:2]], *p[2:]] for p in problems], **options)


# ---- Sorting rows into groups ----


class GroupInfo(NamedTuple):
    shape: torch.Size  # of the ids
    ids_sorted: Tensor
    ids_indices: Tensor  # each sorted row's position among the ids
    batch_sizes: Tensor
    inverse: Tensor  # each id's position among the sorted rows


def _sort_fake(ids: Tensor, n_groups: int) -> list[Tensor]:
    sizes = (ids.numel(), n_groups, ids.numel())
    return [ids.new_empty(ids.numel()), *[ids.new_empty(n, dtype=torch.int64) for n in sizes]]


_sort = Op(
    """function(ids, n_groups)
      local groups, rows = gk.groups(ids, n_groups), ids:numel()
      local inverse = gk.ungroup(gk.arange(rows), groups):reshape({ rows })
      return { groups.ids:to(ids:dtype()), groups.order:to("i64"), groups.sizes:to("i64"), inverse }
    end""",
    fake=_sort_fake,
)

_take_rows = Op(
    "function(x, index) return gk.index_select(x, 1, index) end",
    fake=lambda x, index: x.new_empty((index.shape[0], *x.shape[1:])),
)


class PermuteRows(torch.autograd.Function):
    """Unlike an Op, it does not save x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(index, inverse)
        return _take_rows(x, index)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _take_rows(dy, ctx.saved_tensors[1]), None, None


def group(x: Tensor, ids: Tensor, n_groups: int) -> tuple[Tensor, GroupInfo]:
    """Sorts the rows of x [..., K] by their ids [...], and keeps equal ones in order."""
    require("x", x, Tensor)
    require("ids", ids, Tensor)
    if x.shape[: ids.dim()] != ids.shape:
        raise ValueError(
            f"x has shape {list(x.shape)}, which does not start with that of ids, {list(ids.shape)}"
        )
    info = GroupInfo(ids.shape, *_sort(ids, n_groups))
    rows = x.reshape((ids.numel(), *x.shape[ids.dim() :]))
    return PermuteRows.apply(rows, info.ids_indices, info.inverse), info


def ungroup(x: Tensor, info: GroupInfo) -> Tensor:
    """Undoes `group`: [rows, N] to [..., N]."""
    require("x", x, Tensor)
    require("info", info, GroupInfo)
    if x.shape[:1] != info.inverse.shape:
        raise ValueError(f"x has shape {list(x.shape)}, but info has {len(info.inverse)} rows")
    rows: Tensor = PermuteRows.apply(x, info.inverse, info.ids_indices)
    return rows.view((*info.shape, *x.shape[1:]))


# ---- Expert layers ----


def _like_first(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


_experts, _moe = Op("gk.experts", fake=_like_first), Op("gk.moe", fake=_like_first)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, **options: Any
) -> Tensor:
    """SwiGLU experts up [E, 2H, D] and down [E, D, H], routed by ids and weights [..., k]."""
    return _experts(cast(x), ids, weights, cast(up), cast(down), **options)


def moe(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top_k: int, **options: Any) -> Tensor:
    """The same with a router [E, D] in front, which autocast leaves as it is."""
    return _moe(cast(x), router, cast(up), cast(down), top_k=top_k, **options)


# ---- Attention ----


def _attention_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    batch, heads, rows, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_empty((batch, rows, heads, v.shape[3])).transpose(1, 2)
    return q.new_empty((batch, heads, rows, v.shape[3]))


_attention = Op("gk.attention", fake=_attention_fake)


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, **options: Any
) -> Tensor:
    """softmax(scale q k^T) v over the layout's elements, for [batch, heads, tokens, features]."""
    return _attention(cast(q), cast(k), cast(v), layout, **options)


# ---- GroupNorm and the hashing loss ----

_group_norm = Op("gk.group_norm", fake=_like_first)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    act: str = "",
) -> Tensor:
    """For x [N, C, ...]. The result is channels-last if x is, and has its dtype."""
    require("x", x, Tensor)
    if x.dim() > 2 and not x.is_contiguous():
        pixels = x.movedim(1, -1)
        if pixels.is_contiguous():
            return _group_norm(pixels, num_groups, weight, bias, eps=eps, act=act).movedim(-1, 1)
    return _group_norm(x, num_groups, weight, bias, eps=eps, act=act, format="nchw")


_gather_lse = Op(
    "gk.gather_lse", fake=lambda x, *rest: x.new_empty(x.shape[0], dtype=torch.float32)
)


def gather_lse(x: Tensor, y: Tensor, a: Tensor, b: Tensor, scale: float, **options: Any) -> Tensor:
    """The hashing loss of each row of x [X, K, 2], with codes y [Y] and labels a [X] and b [Y]."""
    return _gather_lse(x, y, a, b, scale=scale, **options)
