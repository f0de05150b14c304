"""gk as an experts implementation of transformers: `experts_implementation="gk"`."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .functions import experts, gmm, group, ungroup

NAME = "gk"


def _is_swiglu(layer: Any) -> bool:
    """Whether the layer is what gk.experts computes in its GEMMs."""
    return bool(
        layer.has_gate
        and not layer.is_transposed
        and not getattr(layer, "has_post_expert_norm", False)
        and type(layer)._apply_gate.__name__ == "_default_apply_gate"
        and type(layer.act_fn).__name__ in ("SiLU", "SiLUActivation")
    )


def _in_steps(layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Any other layer: gk runs its two GEMMs, and the layer's own code what lies between."""
    rows, info = group(x.unsqueeze(-2).expand(*ids.shape, -1), ids, layer.down_proj.shape[0])

    def project(rows: Tensor, name: str) -> Tensor:
        bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
        return gmm(rows, getattr(layer, name), info.batch_sizes, not layer.is_transposed, bias=bias)

    if layer.has_gate:
        rows = layer._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = layer.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(layer, "has_post_expert_norm", False):
        rows = layer._apply_post_expert_norm(rows, info.ids_sorted)
    return (ungroup(rows, info) * weights.unsqueeze(-1)).sum(-2)


def experts_forward(
    layer: torch.nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """With experts on several ranks, an id past the last stands for another rank's expert."""
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    is_fused = _is_swiglu(layer)
    if getattr(layer, "_is_expert_parallel", True):
        is_remote = ids >= layer.down_proj.shape[0]
        ids = ids.masked_fill(is_remote, -1 if is_fused else 0)
        weights = weights if is_fused else weights.masked_fill(is_remote, 0)
    if not is_fused:
        return _in_steps(layer, x, ids, weights).to(x.dtype)
    biases = {}
    if layer.has_bias:
        biases = {"up_bias": layer.gate_up_proj_bias, "down_bias": layer.down_proj_bias}
    return experts(x, ids, weights, layer.gate_up_proj, layer.down_proj, **biases).to(x.dtype)


def register() -> None:
    """Does nothing unless transformers 5 or later is installed."""
    with contextlib.suppress(ImportError):
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(NAME, experts_forward)
