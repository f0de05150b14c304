"""Records what PyTorch gives for gk's dense ops, as a Lua file that replay.lua checks:

    python3 tests/pytorch/record.py calls.lua && build/gk tests/pytorch/replay.lua calls.lua

Every op gets ordinary, empty and non-finite inputs in each of its dtypes. PyTorch computes floats
in float64. Where gk departs from it on purpose, as docs/pytorch.md lists, a comment says so.
"""

import itertools
import math
import sys
from pathlib import Path

import torch
from torch.nn import functional

INF = math.inf
FLOATS = ("f32", "f16", "bf16")
NUMBERS = (*FLOATS, "i64", "i32", "u8")
EVERY = (*NUMBERS, "bool")
DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "bool": torch.bool,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
SHAPES = ((3, 4, 5), (2, 1, 37), (0, 4, 5), (3, 0, 5), (3, 4, 0))
SPECIAL = torch.tensor([INF, -INF, math.nan, 0.0, -0.0, 0.5, -1.0, 2.5, 100.0, -100.0])

lines = []


def lua(value):
    if isinstance(value, torch.Tensor):
        values = lua(value.flatten().tolist())
        return f'T("{NAMES.get(value.dtype, "f64")}",{lua(list(value.shape))},{values})'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "{" + ",".join(map(lua, value)) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return "0/0" if math.isnan(value) else "1/0" if value > 0 else "-1/0"
    if value is None or isinstance(value, bool):
        return {None: "nil", True: "true", False: "false"}[value]
    return repr(value)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return (
        [t for item in value for t in tensors_in(item)] if isinstance(value, (list, tuple)) else []
    )


def widened(value):
    if isinstance(value, list):
        return [widened(item) for item in value]
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double().requires_grad_() if is_float else value


def record(name, arguments, reference, gradients=True):
    """`reference` takes gk's arguments. Gradients are those of the float tensors among them."""
    wide = widened(arguments)
    result = reference(*wide)
    outputs = tensors_in(result)
    call = {"name": name, "count": len(arguments), "arguments": arguments, "results": outputs}
    leaves = [t for t in tensors_in(wide) if t.requires_grad]
    differentiable = [t for t in outputs if t.requires_grad]
    if gradients and differentiable:
        dy = [torch.randint(-8, 9, t.shape).double() / 4 for t in differentiable]
        call |= {"dy": dy, "gradients": torch.autograd.grad(differentiable, leaves, dy)}
    lines.append(f"check(function(T) return {lua(call)} end)")


def sample(shape, dtype, special=False):
    if dtype not in FLOATS:
        low = 0 if dtype in ("u8", "bool") else -5
        return torch.randint(low, 2 if dtype == "bool" else 6, shape).to(DTYPES[dtype])
    x = 2 * torch.randn(shape)
    if special:
        x = torch.where(torch.rand(shape) < 0.3, SPECIAL[torch.randint(len(SPECIAL), shape)], x)
    return x.to(DTYPES[dtype])


def inputs(dtypes):
    for dtype, shape in itertools.product(dtypes, SHAPES):
        yield sample(shape, dtype), dtype
        if dtype in FLOATS and 0 not in shape:
            yield sample(shape, dtype, True), dtype


def dims(axes):
    if isinstance(axes, list):
        return [dims(axis) for axis in axes]
    return axes - 1 if axes is not None and axes > 0 else axes


def finite(*tensors):
    return all(t.isfinite().all() for t in tensors)


def shapes():
    for x, dtype in inputs(EVERY):
        for axis in (1, 2, 4, -1):
            record(
                "stack", [[x, sample(x.shape, dtype)], axis], lambda p, a: torch.stack(p, dims(a))
            )
            record("unsqueeze", [x, axis], lambda x, a: x.unsqueeze(dims(a)))
        for size, axis in ((2, 1), (3, -1), (9, 2), ([0, x.shape[2]], 3)):
            record("split", [x, size, axis], lambda x, s, a: x.split(s, dims(a)))
        record("squeeze", [x], torch.squeeze)
        for axes in ([2], [1, 3], [1, 2, 3]):
            record("squeeze", [x, axes], lambda x, a: x.squeeze(dims(a)))
            record("flip", [x, axes], lambda x, a: x.flip(dims(a)))
        for widths in ([1, 2], [0, 1, 2, 0, 1, 1]) + (([-1, 2, 1, -1],) if x.numel() else ()):
            record("pad", [x, widths, {"value": 1}], lambda x, w, o: functional.pad(x, w, **o))
        for diagonal in (0, 2, -1, 99):
            record("tril", [x, diagonal], torch.tril)
            record("triu", [x, diagonal], torch.triu)
        record("t", [x.flatten(0, 1)], torch.t)
        record("slice", [x, [[2], [], [2, -2, 2]]], lambda x, _: x[1:, :, 1:-1:2])
        record("slice", [x, [[-2, 9], [3, 2]]], lambda x, _: x[-2:9, 2:2])
        if len(x) > 0:
            record("slice", [x, [-1, [1, 1]]], lambda x, _: x[-1, :1])


def making():
    for x, _ in inputs(EVERY):
        record("zeros_like", [x], torch.zeros_like)
        record("ones_like", [x], torch.ones_like)
        record("full_like", [x, 1], torch.full_like)
    for size in ([0], [3], [2, 5], [5, 2], [3, 0]):
        record("eye", size, torch.eye)
    for numbers in ([0, 1, 11], [3, -7, 4], [2, 5, 1], [2, 5, 2], [0, 1, 0], [-1e30, 1e30, 7]):
        record("linspace", numbers, torch.linspace)
    for numbers in ([2, 9], [2, 9, 3], [9, 2, -2], [4, 4], [0, 1, 0.1], [1.5, 4], [1, 0, -0.25]):
        record("arange", numbers, torch.arange)
    for shape in SHAPES:
        record("one_hot", [torch.randint(6, shape), 7], functional.one_hot)
    record("one_hot", [torch.randint(6, (9,))], functional.one_hot)


def gelu_tanh(x, options):
    # gk takes the limits at an infinity, where PyTorch's formula gives NaN.
    return torch.where(
        x.isinf(), x.relu(), functional.gelu(x.nan_to_num(math.nan, 0, 0), **options)
    )


def arithmetic():
    for x, dtype in inputs(NUMBERS):
        for name in ("floor", "ceil", "round", "sign", "log1p", "isnan", "isinf", "isfinite"):
            record(name, [x], getattr(torch, name))
        for bounds in ([1, 3], [1, None], [None, 2], [3, 1], [0.5, 2.5]):
            record("clamp", [x, *bounds], torch.clamp)
        low, high = sample(x.shape[1:], dtype, True), sample((1,), dtype)
        for bounds in ([low, high], [low, None], [None, low]):
            record("clamp", [x, *bounds], torch.clamp)
        if dtype in FLOATS:
            record("softplus", [x], functional.softplus)
            record("gelu", [x, {"approximate": "tanh"}], gelu_tanh)
            record("dropout", [x, 0], functional.dropout)
            record("dropout", [x, 1], functional.dropout)


def reduction(function):
    return lambda x, axes, options: function(x, dim=dims(axes), **options)


def along_axes():
    for x, dtype in inputs(EVERY):
        record("nonzero", [x], torch.nonzero)
        for axis in (1, 2, -1):
            record("cumsum", [x, axis], lambda x, a: x.cumsum(dims(a)))
            for options in ({"descending": False}, {"descending": True}):
                arguments = [x, axis, options]
                record("sort", arguments, lambda x, a, o: x.sort(stable=True, dim=dims(a), **o))
        for axes, keepdim in (([1, 2, 3], False), (2, True), ([1, 3], False), ([-1, 2], True)):
            arguments = [x, axes, {"keepdim": keepdim}]
            record("sum", arguments, reduction(torch.sum))
            # PyTorch keeps u8 here, for the sake of its own old programs.
            record("any", arguments, reduction(lambda x, **o: x.bool().any(**o)))
            record("all", arguments, reduction(lambda x, **o: x.bool().all(**o)))
            if x.numel() > 0:  # PyTorch shares the gradient among ties
                record("max", arguments, reduction(torch.amax), dtype == "f32" and finite(x))
                record("min", arguments, reduction(torch.amin), dtype == "f32" and finite(x))
            if dtype in FLOATS:
                moments(x, axes, keepdim)


def moments(x, axes, keepdim):
    record("mean", [x, axes, {"keepdim": keepdim}], reduction(torch.mean))
    for name, correction in (("var", 1), ("var", 0), ("std", 1), ("std", 0)):
        options = {"keepdim": keepdim, "correction": correction}
        is_defined = finite(x) and x.numel() > correction * x.sum(dims(axes)).numel()
        record(name, [x, axes, options], reduction(getattr(torch, name)), is_defined)
    for p in (2, 1, 0, 3, 0.5, *((INF, -INF, -1) if x.numel() else ())):
        record(
            "norm",
            [x, p, axes, {"keepdim": keepdim}],
            lambda x, p, a, o: torch.linalg.vector_norm(x, p, dims(a), **o),
            p != 0 and finite(x),
        )


def placing():
    for (x, dtype), axis in itertools.product(inputs(EVERY), (1, 2, 3)):
        size, shape = x.shape[axis - 1], list(x.shape)
        distinct = torch.rand(shape).argsort(axis - 1).narrow(axis - 1, 0, (size + 1) // 2)
        shape[axis - 1] = 2 * size
        repeats, source = torch.randint(max(size, 1), shape), sample(shape, dtype, True)

        def scatter(x, axis, index, source):
            corner = tuple(map(slice, index.shape))
            return x.scatter(axis - 1, index, source[corner] if torch.is_tensor(source) else source)

        record("scatter", [x, axis, distinct, source], scatter)
        record("scatter", [x, axis, repeats, 1], scatter)
        record("scatter", [x, axis, repeats, source], scatter, False)
        record("scatter_add", [x, axis, repeats, source], lambda x, a, *r: x.scatter_add(a - 1, *r))
        arguments = [x, axis, torch.randint(max(size, 1), (2 * size,)), source]
        record("index_add", arguments, lambda x, a, *r: x.index_add(a - 1, *r))
        record("index_copy_", arguments, lambda x, a, *r: x.index_copy(a - 1, *r), False)


def binary_cross_entropy(x, target, options):
    wide = {key: item.double() if torch.is_tensor(item) else item for key, item in options.items()}
    return functional.binary_cross_entropy_with_logits(x, target, **wide)


def losses():
    for (x, dtype), how in itertools.product(inputs(FLOATS), ("mean", "sum", "none")):
        options = {"reduction": how}
        record(
            "mse_loss",
            [x, sample(x.shape, dtype), options],
            lambda x, t, o: functional.mse_loss(x, t, **o),
        )
        # gk takes the limit at -inf, where PyTorch's formula gives NaN.
        logits, target = (
            x.nan_to_num(math.nan, INF, -30),
            (0.1 + 0.8 * torch.rand(x.shape)).to(x.dtype),
        )
        weights = {
            "weight": 0.5 + torch.rand(x.shape[1:]),
            "pos_weight": 0.5 + torch.rand(x.shape[2:]),
        }
        for extra in ({}, weights):
            arguments = [logits, target, options | extra]
            record("binary_cross_entropy_with_logits", arguments, binary_cross_entropy)
        rows = x.flatten(0, 1)
        if rows.shape[1] > 0 and (len(rows) > 0 or how != "mean"):
            labels = torch.randint(rows.shape[1], rows.shape[:1])
            if finite(x):
                labels[1::3] = -100
            # A row's sum of exponentials takes the limit at +inf.
            rows = rows.nan_to_num(math.nan, 30, -INF)
            arguments = [rows, labels, options | {"label_smoothing": 0.125, "ignore_index": -100}]
            record("cross_entropy", arguments, lambda x, t, o: functional.cross_entropy(x, t, **o))


def sizes():
    """No axes at all, and an axis long enough to take several tiles or passes."""
    for dtype in ("f32", "bf16", "i32"):
        scalar, x = sample((), dtype), sample((2, 4500), dtype)
        for name in ("floor", "sign", "isnan", "squeeze", "t", "nonzero", "any", "sum"):
            record(name, [scalar], getattr(torch, name))
        record("stack", [[scalar, sample((), dtype)]], torch.stack)
        record("sort", [x], lambda x: x.sort(stable=True))
        record("cumsum", [x, 2], lambda x, _: x.cumsum(1))
        if dtype in FLOATS:
            record("std", [x, 2], lambda x, _: x.std(1))
            record("norm", [x], torch.linalg.vector_norm)


if __name__ == "__main__":
    torch.manual_seed(0)
    for family in (shapes, making, arithmetic, along_axes, placing, losses, sizes):
        family()
    Path(sys.argv[1]).write_text("local check = ...\n" + "\n".join(lines) + "\n")
