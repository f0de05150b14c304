"""An op under eager autograd. It goes past PyTorch's dispatcher, which costs more than the op."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import _native, interpreter
from .values import TENSOR, unflatten


class GkOp(torch.autograd.Function):
    """All that the ctx needs is among the saved tensors, so PyTorch's checks and hooks see it."""

    forward = staticmethod(_native.forward)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        result, template, seed = ctx.request
        wanted = ctx.needs_input_grad[1:]
        token, *tensors = ctx.saved_tensors[: 1 + len(wanted)]
        return None, *interpreter.backward(template, tensors, seed, token, result, dy, wanted)


# Function.apply adds only support for torch.func, and takes 3 us for it.
_apply = super(torch.autograd.Function, GkOp).apply
_native.start_eager(
    interpreter.CALL, interpreter.FORWARD, TENSOR, unflatten, torch.is_grad_enabled, _apply
)
apply = _native.apply
