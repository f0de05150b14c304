"""An op under torch.compile and other tracers, as three of PyTorch's custom operators.

They serve every op. Their argument `call` is JSON, and says which op it is, where the tensors go
and what its results are. `geometry` has each result's sizes and then its strides.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import interpreter
from .interpreter import Seed
from .values import Error, LuaValue, Template, flatten, keys_in, unflatten

Tensors = list[torch.Tensor]
Form = tuple[tuple[str, int], ...]  # of each result: its dtype and its number of axes

_pinned: dict[str, LuaValue] = {}  # a graph may run at any time, so what it names must stay


def _dtype_name(t: torch.Tensor) -> str:
    return str(t.dtype)[len("torch.") :]


def _pin(template: Template) -> None:
    for key in keys_in(template):
        _pinned[key] = LuaValue.by_key[key]


@torch.compiler.assume_constant_result
def _describe(template: Template, is_seeded: bool, result: Template, form: Form) -> str:
    _pin(template)
    _pin(result)
    return json.dumps([template, is_seeded, result, form])


_parse = functools.lru_cache(maxsize=1024)(json.loads)

# ---- The operators ----


def _split_seed(call: str, inputs: Tensors) -> tuple[Tensors, Seed]:
    return (inputs[:-1], inputs[-1]) if _parse(call)[1] else (inputs, False)


def _promises(call: str, geometry: Sequence[int]) -> list[tuple[torch.dtype, Any, Any]]:
    promises, at = [], 0
    for dtype, rank in _parse(call)[3]:
        sizes, strides = geometry[at : at + rank], geometry[at + rank : at + 2 * rank]
        promises.append((getattr(torch, dtype), tuple(sizes), tuple(strides)))
        at += 2 * rank
    return promises


def _laid_out(t: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Compiled code relies on the strides that it was promised, and on an offset of 0."""
    if t.stride() == strides and t.storage_offset() == 0:
        return t
    return t.new_empty_strided(t.shape, strides).copy_(t)


def _is_alike(got: Template, promised: Template) -> bool:
    if not (isinstance(got, tuple) and isinstance(promised, list)):
        return bool(got == promised)
    if got[0] == promised[0] == "layout":
        return interpreter.are_equal(LuaValue(got[1]), LuaValue(promised[1]))
    return len(got) == len(promised) and all(map(_is_alike, got, promised))


def _as_promised(call: str, geometry: Sequence[int], result: Any) -> Tensors:
    results: Tensors = []
    if not _is_alike(flatten(result, results), _parse(call)[2]):
        raise Error("a traced op must always give the same numbers, strings and layouts")
    promises = _promises(call, geometry)
    got, promised = [(t.dtype, tuple(t.shape)) for t in results], [p[:2] for p in promises]
    if got != promised:
        raise Error(f"the op gave {got}, but was traced as giving {promised}")
    return [_laid_out(t, strides) for t, (_, _, strides) in zip(results, promises, strict=True)]


def _call(call: str, inputs: Tensors, geometry: Sequence[int], device: torch.device) -> Tensors:
    tensors, seed = _split_seed(call, inputs)
    result = interpreter.plain(_parse(call)[0], tensors, seed)
    return _as_promised(call, geometry, result)


def _forward(call: str, inputs: Tensors, geometry: Sequence[int], device: torch.device) -> Tensors:
    tensors, seed = _split_seed(call, inputs)
    result, token = interpreter.forward(_parse(call)[0], tensors, seed)
    return [*_as_promised(call, geometry, result), token]


def _backward(call: str, inputs: Tensors, outputs: Tensors, dy: Tensors, wanted: Any) -> Tensors:
    """`outputs` are passed so that compiled code leaves their memory alone until now."""
    template, _, result, _ = _parse(call)
    tensors, seed = _split_seed(call, inputs)
    wanted = wanted[: len(tensors)]
    grads = interpreter.backward(template, tensors, seed, outputs[-1], result, dy, wanted)
    return [
        torch.zeros_like(t)
        if grad is None
        else _laid_out(grad.to(t.dtype), torch.empty_like(t, device="meta").stride())
        for t, grad, is_wanted in zip(tensors, grads, wanted, strict=True)
        if is_wanted
    ]


def _fake_call(call: str, inputs: Tensors, geometry: Any, device: torch.device) -> Tensors:
    return [
        torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        for dtype, sizes, strides in _promises(call, geometry)
    ]


def _fake_forward(call: str, inputs: Tensors, geometry: Any, device: torch.device) -> Tensors:
    token = torch.empty(1, dtype=torch.uint8, device="cpu")
    return [*_fake_call(call, inputs, geometry, device), token]


def _fake_backward(call: str, inputs: Tensors, outputs: Any, dy: Any, wanted: Any) -> Tensors:
    return [torch.empty_like(t) for t, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.call, ctx.wanted = inputs[0], [t.requires_grad for t in inputs[1]]
    ctx.save_for_backward(*inputs[1], *output)
    ctx.no_geometry = None if inputs[2] else []  # PyTorch takes an empty list for one of tensors


def _differentiate(ctx: Any, dy: Tensors) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), len(ctx.wanted)
    grads = iter(torch.ops.gk.backward(ctx.call, saved[:count], saved[count:], dy[:-1], ctx.wanted))
    return (
        None,
        [next(grads) if is_wanted else None for is_wanted in ctx.wanted],
        ctx.no_geometry,
        None,
    )


def _define(name: str, schema: str, real: Any, fake: Any, *tags: torch.Tag) -> None:
    torch.library.define(f"gk::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    torch.library.impl(f"gk::{name}", "default", real)
    torch.library.register_fake(f"gk::{name}", fake)


# A ctx holds memory that torch.compile's own CUDA graphs cannot account for.
_UNSAFE = torch.Tag.cudagraph_unsafe
_CALL = "(str call, Tensor[] inputs, SymInt[] geometry, Device device) -> Tensor[]"
_BACKWARD = "(str call, Tensor[] inputs, Tensor[] outputs, Tensor[] dy, bool[] wanted) -> Tensor[]"
_define("call", _CALL, _call, _fake_call)
_define("forward", _CALL, _forward, _fake_forward, _UNSAFE)
_define("backward", _BACKWARD, _backward, _fake_backward, _UNSAFE)
torch.library.register_autograd("gk::forward", _differentiate, setup_context=_save)

# ---- Tracing a call ----


def _outline(result: Any, like: Callable[[torch.Tensor], torch.Tensor]) -> tuple[Any, ...]:
    results: Tensors = []
    template = flatten(result, results)
    form = tuple([(_dtype_name(t), t.dim()) for t in results])
    return template, form, tuple([n for t in results for n in (*t.shape, *like(t).stride())])


@functools.lru_cache(maxsize=1024)
def _run_on_zeros(call: str) -> tuple[Any, ...]:
    template, is_seeded, specs = json.loads(call)
    with _disable_current_modes():
        inputs = [
            torch.empty_strided(sizes, strides, dtype=getattr(torch, dtype), device=device).zero_()
            for dtype, sizes, strides, device in specs
        ]
        try:
            result = interpreter.plain(template, inputs, inputs[-1] if is_seeded else False)
            interpreter.synchronize()
        except Error as error:
            advice = "To trace the op, it was run on zeros. If it cannot take them, give it `fake`"
            raise Error(f"{error}\n{advice}") from None
        outline = _outline(result, torch.empty_like)
    _pin(outline[0])
    return outline


@torch.compiler.assume_constant_result
def _probe(template: Template, is_seeded: bool, specs: Template) -> tuple[Any, ...]:
    return _run_on_zeros(json.dumps([template, is_seeded, specs]))


def _spec(t: torch.Tensor) -> tuple[Any, ...]:
    """Its sizes become constants of the graph."""
    sizes, strides = flatten(list(t.shape), []), flatten(list(t.stride()), [])
    return _dtype_name(t), sizes[1:], strides[1:], str(t.device) if not t.is_meta else "cpu"


def trace(call: tuple[Any, ...], device: torch.device, seed: Seed, expected: Any) -> Any:
    """`expected` has the results' shapes, dtypes and strides. With None, the op is run for them."""
    inputs: Tensors = []
    template = flatten(call, inputs)
    is_seeded = isinstance(seed, torch.Tensor)
    if is_seeded:
        inputs.append(seed)
    if expected is None:
        result, form, geometry = _probe(template, is_seeded, tuple([_spec(t) for t in inputs]))
    else:
        result, form, geometry = _outline(expected, lambda t: t)
    needs_grad = torch.is_grad_enabled() and any([t.requires_grad for t in inputs])
    operator = torch.ops.gk.forward if needs_grad else torch.ops.gk.call
    outputs = operator(_describe(template, is_seeded, result, form), inputs, list(geometry), device)
    return unflatten(result, iter(outputs))
