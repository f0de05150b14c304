"""An op under eager autograd. It goes past PyTorch's dispatcher, which costs more than the op."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import _native, interpreter
from .values import TENSOR, unflatten


def _backward(ctx: Any, *dy: torch.Tensor) -> Any:
    result, template, seed = ctx.request
    wanted = ctx.needs_input_grad[1:]
    token, *tensors = ctx.saved_tensors[: 1 + len(wanted)]
    return None, *interpreter.backward(template, tensors, seed, token, result, dy, wanted)


class GkOp(torch.autograd.Function):
    """All that the ctx needs is among the saved tensors, so PyTorch's checks and hooks see it."""

    forward = staticmethod(_native.forward)

    @staticmethod
    def backward(ctx: Any, *dy: torch.Tensor) -> Any:
        """A second derivative must be an error, even where dy is a constant."""
        if not torch.is_grad_enabled():
            return _backward(ctx, *dy)
        variables = [t.detach().requires_grad_(t.is_floating_point()) for t in dy]
        return once_differentiable(_backward)(ctx, *variables)


def _is_plain_class(kind: Any) -> bool:
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


# Function.apply adds only support for torch.func, and would be much of a small call's time.
_native.start_eager(
    *(interpreter.CALL, interpreter.FORWARD, TENSOR, unflatten),
    *(torch.is_grad_enabled, _is_plain_class, super(torch.autograd.Function, GkOp).apply),
)
apply = _native.apply
