"""Any op of Lua's as a differentiable PyTorch function."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from . import eager, interpreter, traced
from .interpreter import Device, Seed, Source
from .values import LuaValue, Sparse, tensors_in

Fake = Callable[..., Any]

_is_compiling = torch.compiler.is_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_count_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active


def cast(x: Any) -> Any:
    """A float tensor, dense or sparse, in the dtype that autocast gives a matrix product."""
    if not _is_autocasting():
        return x
    if isinstance(x, Sparse):
        return Sparse(cast(x.blocks), x.layout)
    if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _device(call: tuple[Any, ...]) -> torch.device:
    return ([t.device for t in tensors_in(call) if not t.is_cpu] + [torch.device("cpu")])[0]


def apply(call: tuple[Any, ...], is_random: bool, fake: Fake | None) -> Any:
    """Calls an op, which is the first item, with the others.

    One that draws gets its generator's state from PyTorch's, as an input. So it follows
    torch.manual_seed, and draws the same when it is recomputed.
    """
    seed: Seed = is_random and torch.randint(1 << 60, (2,), device=_device(call))
    if not _is_compiling() and not (_count_modes() and get_proxy_mode()):
        if _is_jit_tracing() or _is_transformed() or forward_ad._current_level >= 0:
            raise NotImplementedError("gk has no torch.func, forward-mode AD or torch.jit.trace")
        result = eager.apply(call, seed)
        if result is not NotImplemented:
            return result
    return traced.trace(call, _device(call), seed, None if fake is None else fake(*call[1:]))


class Op:
    """The op that `source` gives, which is run as by `gk_torch.lua`.

    A call passes its keyword arguments as the op's last, the table of options.

    random: it draws random numbers.
    autocast: under autocast, its positional float arguments are cast.
    fake: for torch.compile, a function of the op's arguments that gives empty results of the right
        shapes, dtypes and strides. Without one, the op is run once on zeros for each set of shapes.
    """

    def __init__(
        self,
        source: Source,
        *arguments: Any,
        device: Device = None,
        random: bool = False,
        autocast: bool = False,
        fake: Fake | None = None,
    ) -> None:
        self.op: LuaValue = interpreter.run_script(source, arguments, device, interpreter.AS_OP)
        self.random, self.autocast, self.fake = random, autocast, fake

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.autocast:
            arguments = tuple([cast(x) for x in arguments])
        call = (self.op, *arguments, options) if options else (self.op, *arguments)
        return apply(call, self.random, self.fake)
