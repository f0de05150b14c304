"""Layers that take the place of those of the same names in other PyTorch code."""

import math
from typing import Any

import torch
from torch import Tensor

from .functions import GroupInfo, gmm, group_norm, require


class GroupedLinear(torch.nn.Module):
    """A Linear for each group, on the rows that `group` has sorted."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        n_groups: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.n_groups = in_features, out_features, n_groups
        weight = torch.empty(n_groups, out_features, in_features, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter("bias", None)
        if bias:
            self.bias = torch.nn.Parameter(weight.new_empty(n_groups, out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, info: GroupInfo) -> Tensor:
        require("info", info, GroupInfo)
        return gmm(x, self.weight, info.batch_sizes, trans_b=True, bias=self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, n_groups={self.n_groups}, bias={self.bias is not None}"


class GroupNorm(torch.nn.GroupNorm):
    """torch.nn.GroupNorm, followed by `act`: "silu", "swish", or "" for none."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str = "",
    ) -> None:
        if not isinstance(act, str) or act.lower() not in ("", "silu", "swish"):
            raise ValueError(f'act must be "silu", "swish" or "", got {act!r}')
        super().__init__(num_groups, num_channels, eps, affine, device=device, dtype=dtype)
        self.act = act.lower()

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps, self.act)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act!r}"
