"""An op under eager autograd. It goes past PyTorch's dispatcher, which costs more than the op."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import interpreter
from .interpreter import Seed
from .values import TENSOR, Template, flatten, unflatten


class GkOp(torch.autograd.Function):
    """All that the ctx needs is among the saved tensors, so PyTorch's checks and hooks see it."""

    @staticmethod
    def forward(ctx: Any, request: list[Any], *tensors: torch.Tensor) -> Any:
        call, ctx.template, ctx.seed = request
        result, token, is_held = interpreter.forward(call, tensors, ctx.seed)
        results: list[torch.Tensor] = []
        request[0] = ctx.result = flatten(result, results)
        ctx.save_for_backward(token, *tensors, *(results if is_held else ()))
        return result if ctx.result is TENSOR else tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        token, *tensors = ctx.saved_tensors[: 1 + len(wanted)]
        grads = interpreter.backward(ctx.template, tensors, ctx.seed, token, ctx.result, dy, wanted)
        return None, *grads


def differentiable(
    call: tuple[Any, ...], template: Template, tensors: list[torch.Tensor], seed: Seed
) -> Any:
    request = [call, template, seed]  # forward answers in it, with the result's template
    results = GkOp.apply(request, *tensors)
    return results if request[0] is TENSOR else unflatten(request[0], iter(results))
