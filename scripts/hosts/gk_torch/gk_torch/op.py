"""Any op of Lua's as a differentiable PyTorch function."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from . import eager, interpreter, traced
from .interpreter import Device, Seed, Source
from .values import LuaValue, Sparse, flatten

Fake = Callable[..., Any]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def cast(x: Any) -> Any:
    """A float tensor, dense or sparse, in the dtype that autocast gives a matrix product."""
    if isinstance(x, Sparse):
        return Sparse(cast(x.blocks), x.layout)
    if not isinstance(x, torch.Tensor):
        return x
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _device(tensors: list[torch.Tensor]) -> torch.device:
    return ([t.device for t in tensors if not t.is_cpu] + [torch.device("cpu")])[0]


def apply(call: tuple[Any, ...], is_random: bool, fake: Fake | None) -> Any:
    """Calls an op, which is the first item, with the others.

    One that draws gets its generator's state from PyTorch's, as an input. So it follows
    torch.manual_seed, and draws the same when it is recomputed.
    """
    tensors: list[torch.Tensor] = []
    template = flatten(call, tensors)
    seed: Seed = is_random and torch.randint(1 << 60, (2,), device=_device(tensors))
    is_traced, needs_grad = torch.compiler.is_compiling(), False
    if not is_traced:
        is_traced = torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None
        for t in tensors:
            is_traced = is_traced or type(t) not in _PLAIN or t.is_meta
            needs_grad = needs_grad or t.requires_grad
    if is_traced:
        return traced.trace(call, _device(tensors), seed, None if fake is None else fake(*call[1:]))
    if needs_grad and torch.is_grad_enabled():
        return eager.differentiable(call, template, tensors, seed)
    return interpreter.plain(call, seed)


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
