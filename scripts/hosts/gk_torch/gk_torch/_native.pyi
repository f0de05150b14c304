from collections.abc import Callable
from typing import Any

from torch import Tensor

from .values import LuaValue

def start(
    source: bytes, exchange: object, /, *classes_and_allocators: object
) -> dict[str, LuaValue]:
    """Makes the interpreter, and gives the functions of `source`, which is calls.lua."""

def call(
    function: object, arguments: tuple[Any, ...], gpu: int, seed: Tensor | bool | None, /
) -> Any:
    """Calls one of those, by its capsule, and gives what it delivers.

    With a `gpu` of -1, the default device is that of the first argument on a GPU, or the CPU.
    `seed` is a state for that device's generator, or False if the function must not draw.
    """

def start_eager(
    call: object,
    forward: object,
    tensor_template: object,
    unflatten: Callable[..., Any],
    is_grad_enabled: Callable[[], bool],
    is_plain_class: Callable[[Any], bool],
    apply: Callable[..., Any],
    /,
) -> None:
    """Prepares the functions below."""

def apply(call: tuple[Any, ...], seed: Tensor | bool, /) -> Any:
    """Calls an op, under autograd if need be. Fake tensors and the like give NotImplemented."""

def forward(ctx: Any, request: list[Any], /, *tensors: Tensor) -> Any:
    """Of the autograd function. `ctx.request` gets the result's template, the call's, the seed."""

def saving(
    call: tuple[Any, ...], tensors: tuple[Tensor, ...], seed: Tensor | bool, /
) -> tuple[Any, Tensor]:
    """A forward pass outside autograd: the result, and a token that owns the ctx."""

def addresses(tensors: tuple[Tensor, ...], /) -> int:
    """A hash of where they lie, as a forward pass notes it."""

def lock() -> None: ...
def unlock() -> None: ...
def unlock_child() -> None: ...
