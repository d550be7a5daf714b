"""Traces the expert layers of transformers as the ops of `experts.py`."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from torch import Tensor

from dsx.capture.experts import Linear, run_experts
from dsx.capture.monkeypatch import patched


def _forward(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The names of the arguments are those of the registry's own functions."""
    # Older releases lack these two attributes.
    has_gate = getattr(layer, "has_gate", True)
    has_norm = getattr(layer, "has_post_expert_norm", False)
    experts = layer.down_proj.shape[0]

    def network(rows: Tensor, linear: Linear) -> Tensor:
        def project(rows: Tensor, name: str) -> Tensor:
            weights = getattr(layer, name)
            bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
            return linear(rows, weights if layer.is_transposed else weights.mT, bias)

        if has_gate:
            rows = layer._apply_gate(project(rows, "gate_up_proj"))
        else:
            rows = layer.act_fn(project(rows, "up_proj"))
        return project(rows, "down_proj")

    results = run_experts(hidden_states, top_k_index, experts, network)
    if has_norm:
        # It may look weights up by expert, so it runs where the tokens came from.
        choices = top_k_index.reshape(-1)
        normal = layer._apply_post_expert_norm(
            results.flatten(0, 1), choices.clamp(max=experts - 1)
        )
        results = normal.masked_fill(choices[:, None] == experts, 0).view_as(results)
    return (results * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def whole_experts() -> contextlib.AbstractContextManager[None]:
    """Has the registry of expert functions answer every name with ours."""
    module = sys.modules.get("transformers.integrations.moe")
    registry = getattr(module, "ALL_EXPERTS_FUNCTIONS", None)
    if registry is None:
        return contextlib.nullcontext()
    return patched(registry, "get_interface", lambda name, default: _forward)
