"""gk's block-sparse ops. Keyword arguments are the options of gk's manual."""

from typing import Any

from torch import Tensor

from .op import Op
from .values import Layout, Sparse

_from_dense, _to_dense = Op("gk.sparse.from_dense"), Op("gk.sparse.to_dense")
_matmul, _softmax = Op("gk.sparse.matmul", autocast=True), Op("gk.sparse.softmax")


def from_dense(x: Tensor, layout: Layout) -> Sparse:
    """The elements of x [..., rows, cols] that the layout has."""
    packed: Sparse = _from_dense(x, layout)
    return packed


def to_dense(s: Sparse, fill: float = 0) -> Tensor:
    """[batch, rows, cols], with `fill` for the absent elements."""
    return _to_dense(s, fill=fill)


def matmul(
    a: Tensor | Sparse, b: Tensor | Sparse, layout: Layout | None = None, **options: Any
) -> Any:
    """The batched product. It is sparse if a layout is given or both factors are, else dense."""
    return _matmul(a, b, layout=layout, **options)


def softmax(s: Sparse, scale: float = 1) -> Sparse:
    """The softmax of scale * s over the present elements of each row."""
    weights: Sparse = _softmax(s, scale=scale)
    return weights
