"""gk inside PyTorch: its kernels, and any op or layer written in Lua, under PyTorch's autograd."""

from . import for_transformers, sparse
from .functions import (
    GroupInfo,
    attention,
    experts,
    gather_lse,
    gmm,
    group,
    group_gemm,
    group_norm,
    moe,
    ungroup,
)
from .interpreter import layout, lua, synchronize
from .layers import GroupedLinear, GroupNorm
from .module import Module
from .op import Op
from .values import Error, Layout, LuaValue, Sparse

__all__ = [
    "Error",
    "GroupInfo",
    "GroupNorm",
    "GroupedLinear",
    "Layout",
    "LuaValue",
    "Module",
    "Op",
    "Sparse",
    "attention",
    "experts",
    "gather_lse",
    "gmm",
    "group",
    "group_gemm",
    "group_norm",
    "layout",
    "lua",
    "moe",
    "sparse",
    "synchronize",
    "ungroup",
]

for_transformers.register()
