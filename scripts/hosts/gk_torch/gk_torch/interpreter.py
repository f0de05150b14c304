"""The one Lua interpreter of the process, and the passes of an op on real tensors."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from . import _native
from .values import TENSOR, Error, Layout, LuaValue, Sparse, Template, unflatten

Source = str | os.PathLike[str]
Device: TypeAlias = torch.device | str | int | None

FOLDER = Path(__file__).parent
DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "bool": torch.bool,
}


def _empty_on_gpu(gpu: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=torch.device("cuda", gpu))


if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"gk_torch needs PyTorch 2.10 or later, and this is {torch.__version__}")

_functions = _native.start(
    (FOLDER / "calls.lua").read_bytes(),
    torch.Tensor.__dlpack_c_exchange_api__,
    *(torch.Tensor, torch.nn.Parameter, LuaValue, Layout, Sparse, Error),
    DTYPES,
    # torch.compile's own code allocates with these two, which go past the dispatcher.
    torch._C._dynamo.guards._empty_strided_cpu,
    torch._C._dynamo.guards._empty_strided_cuda,
    torch._C._cuda_getDevice if torch.version.cuda else None,
    _empty_on_gpu,
)
CALL, FORWARD, _BACKWARD = (_functions[name].capsule for name in ("call", "forward", "backward"))
_EVALUATE, AS_OP = _functions["evaluate"].capsule, _functions["as_op"]

# ---- Scripts ----


def run_script(
    source: Source, arguments: Sequence[Any], device: Device, finish: LuaValue | None = None
) -> Any:
    """As `lua`. The result goes through the Lua function `finish`, if there is one."""
    if isinstance(source, os.PathLike):
        name, text = f"@{Path(source).absolute()}", Path(source).read_bytes()
    elif isinstance(source, str):
        name, text = "=lua", source.encode()
    else:
        raise TypeError(f"source must be a string of Lua or a Path, got {source!r:.80}")
    place = torch.device("cpu" if device is None else device)
    if place.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device, got {place}")
    gpu = -1
    if place.type == "cuda":
        current = torch.cuda.current_device()  # which also starts PyTorch's allocator
        gpu = current if place.index is None else place.index
    return _native.call(_EVALUATE, (finish, name, text, *arguments), gpu, None)


def lua(source: Source, *arguments: Any, device: Device = None) -> Any:
    """Runs an expression, a chunk or the file at a Path, and gives its first result.

    The arguments are its `...`. Its tensors are made on `device`, or else on that of the first
    argument that is on a GPU, or else on the CPU. Nothing is differentiated.
    """
    return run_script(source, arguments, device)


def layout(source: Source, *arguments: Any, device: Device = None) -> Layout:
    """The layout that a line of Lua gives, as in layout("gk.layout.causal{rows = ...}", 512)."""
    made = lua(source, *arguments, device=device)
    if not isinstance(made, Layout):
        raise TypeError(f"the source must give a layout, got {made!r:.80}")
    return made


def synchronize() -> None:
    """Waits for gk's work, and raises an Error if a kernel has met a wrong value."""
    lua("gk.sync()")


_EQUAL = lua("function(a, b) return a == b end")


def are_equal(a: LuaValue, b: LuaValue) -> bool:
    return bool(_native.call(CALL, (_EQUAL, a, b), -1, None))


_native.call(_functions["start"].capsule, (lua(FOLDER / "pairing.lua"),), -1, None)

# A child gets the interpreter as it is between two calls.
os.register_at_fork(
    before=_native.lock, after_in_parent=_native.unlock, after_in_child=_native.unlock_child
)

# ---- Passes. The template is that of the op and its arguments. ----

Seed: TypeAlias = torch.Tensor | bool


def plain(template: Template, tensors: Sequence[torch.Tensor], seed: Seed) -> Any:
    return _native.call(CALL, tuple(unflatten(template, iter(tensors))), -1, seed)


def forward(
    template: Template, tensors: Sequence[torch.Tensor], seed: Seed
) -> tuple[Any, torch.Tensor]:
    """The result, and a token that owns the ctx."""
    return _native.saving(tuple(unflatten(template, iter(tensors))), tuple(tensors), seed)


def backward(
    template: Template,
    tensors: Sequence[torch.Tensor],
    seed: Seed,
    token: torch.Tensor,
    result: Template,
    dy: Sequence[torch.Tensor | None],
    wanted: Sequence[bool],
) -> list[torch.Tensor | None]:
    """A gradient or None for each tensor.

    A ctx points at its arguments' memory. Where that has moved, as under FSDP or offloading, or the
    token is only a copy, the forward pass is repeated.
    """
    gpu = next((t.device.index for t in tensors if t.is_cuda), -1)
    nested = dy[0] if result == TENSOR else unflatten(result, iter(dy))
    request = (_native.addresses(tuple(tensors)), nested, wanted)
    grads = _native.call(_BACKWARD, (token.data_ptr(), *request), gpu, None)
    if grads is None:
        token = forward(template, tensors, seed)[1]
        grads = _native.call(_BACKWARD, (token.data_ptr(), *request), gpu, None)
    return [None if grad is False else grad for grad in grads]
