from collections.abc import Callable
from typing import Any

import torch

from .values import LuaValue

def start(
    source: bytes,
    exchange: object,
    tensor: type,
    value: type,
    layout: type,
    sparse: type,
    buffer: type,
    error: type,
    dtypes: dict[str, torch.dtype],
    allocator: Callable[[int], Callable[[int], torch.Tensor]],
    /,
) -> dict[str, LuaValue]:
    """Makes the interpreter, and gives the functions of `source`, which is calls.lua."""

def call(
    function: object,
    arguments: tuple[Any, ...],
    gpu: int,
    seed: torch.Tensor | bool | None,
    saves: bool,
    /,
) -> Any:
    """Calls one of those, by its capsule, and gives what it delivers.

    With a `gpu` of -1, the default device is that of the first argument on a GPU, or the CPU.
    `seed` is a state for that device's generator, or False if the function must not draw.
    With `saves` it gives the result, a token, and whether gk holds on to the result's memory.
    """
