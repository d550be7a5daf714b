"""The ops of a mixture of experts, as PyTorch ops that a trace records whole.

Each lowers to the dialect's op of the same name. Outside a trace they run as plain
PyTorch. The expert layers of transformers are traced as these too.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsx.capture.monkeypatch import patched
from dsx.compat import has_post_expert_norm

# Takes sorted rows, weights [experts, inputs, outputs] and a bias [experts, outputs].
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@torch.library.custom_op("dsx::route", mutates_args=())
def route(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts rows by expert, and each expert's count of rows.

    A row whose choice is `experts` is dropped: it sorts last and is not counted.
    """
    return choices.argsort(stable=True), choices.bincount(minlength=experts)[:experts]


@torch.library.custom_op("dsx::dispatch", mutates_args=())
def dispatch(rows: Tensor, order: Tensor) -> Tensor:
    return rows.index_select(0, order)


@torch.library.custom_op("dsx::combine", mutates_args=())
def combine(rows: Tensor, order: Tensor) -> Tensor:
    return rows.new_empty(rows.shape).index_copy_(0, order, rows)


def _groups(counts: Tensor) -> list[slice]:
    bounds = itertools.accumulate(counts.tolist(), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


@torch.library.custom_op("dsx::grouped_matmul", mutates_args=())
def grouped_matmul(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Each expert's rows times its weights. Dropped rows give zeros."""
    result = rows.new_zeros(rows.shape[0], weights.shape[2])
    for group, weight in zip(_groups(counts), weights, strict=True):
        torch.mm(rows[group], weight, out=result[group])
    return result


@torch.library.custom_op("dsx::grouped_matmul_grad", mutates_args=())
def grouped_matmul_grad(rows: Tensor, grads: Tensor, counts: Tensor) -> Tensor:
    result = rows.new_empty(counts.shape[0], rows.shape[1], grads.shape[1])
    for group, matrix in zip(_groups(counts), result, strict=True):
        torch.mm(rows[group].T, grads[group], out=matrix)
    return result


@route.register_fake
def _route_shapes(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    return choices.new_empty(choices.shape), choices.new_empty(experts)


def _permuted_shape(rows: Tensor, order: Tensor) -> Tensor:
    return rows.new_empty(rows.shape)


@grouped_matmul.register_fake
def _matmul_shape(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    if rows.dtype != weights.dtype or rows.shape[1] != weights.shape[1]:
        raise ValueError(
            f"the experts take {weights.shape[1]} features of {weights.dtype}, "
            f"but are given {rows.shape[1]} of {rows.dtype}"
        )
    return rows.new_empty(rows.shape[0], weights.shape[2])


@grouped_matmul_grad.register_fake
def _weights_shape(rows: Tensor, grads: Tensor, counts: Tensor) -> Tensor:
    return rows.new_empty(counts.shape[0], rows.shape[1], grads.shape[1])


def _save_order(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_matmul(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, counts = ctx.saved_tensors
    of_rows = of_weights = None
    if ctx.needs_input_grad[0]:
        of_rows = grouped_matmul(grads, weights.mT, counts)
    if ctx.needs_input_grad[1] and weights.is_contiguous():
        of_weights = grouped_matmul_grad(rows, grads, counts)
    elif ctx.needs_input_grad[1]:
        # This transpose and the parameter's cancel, which saves a copy.
        of_weights = grouped_matmul_grad(grads, rows, counts).mT
    return of_rows, of_weights, None


dispatch.register_fake(_permuted_shape)
combine.register_fake(_permuted_shape)
dispatch.register_autograd(
    lambda ctx, grads: (combine(grads, *ctx.saved_tensors), None),
    setup_context=_save_order,
)
combine.register_autograd(
    lambda ctx, grads: (dispatch(grads, *ctx.saved_tensors), None),
    setup_context=_save_order,
)
grouped_matmul.register_autograd(_differentiate_matmul, setup_context=_save_inputs)


def _autocast(tensor: Tensor) -> Tensor:
    """What autocast makes of an operand of `linear`."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def run_experts(
    tokens: Tensor,
    choices: Tensor,
    experts: int,
    network: Callable[[Tensor, Linear], Tensor],
) -> Tensor:
    """Sends `tokens` [t, h] to their `choices` [t, k], and gives [t, k, outputs].

    `network` must treat each row by itself, and use the experts' weights only through
    the function that it is given, since the rows may be on another rank by then.
    """
    count, top_k = choices.shape
    order, counts = route(choices.reshape(-1).long(), experts)

    def linear(rows: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        result = grouped_matmul(_autocast(rows), _autocast(weights), counts)
        if bias is None:
            return result
        ones = result.new_ones(result.shape[0], 1)
        return result + grouped_matmul(ones, _autocast(bias).unsqueeze(1), counts)

    copies = tokens.unsqueeze(1).expand(-1, top_k, -1).flatten(0, 1)
    rows = combine(network(dispatch(copies, order), linear), order)
    return rows.view(count, top_k, rows.shape[1])


def _transformers_forward(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The names of the arguments are those of the registry's own functions."""
    experts = layer.down_proj.shape[0]

    def network(rows: Tensor, linear: Linear) -> Tensor:
        def project(rows: Tensor, name: str) -> Tensor:
            weights = getattr(layer, name)
            bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
            return linear(rows, weights if layer.is_transposed else weights.mT, bias)

        if layer.has_gate:
            rows = layer._apply_gate(project(rows, "gate_up_proj"))
        else:
            rows = layer.act_fn(project(rows, "up_proj"))
        return project(rows, "down_proj")

    results = run_experts(hidden_states, top_k_index, experts, network)
    if has_post_expert_norm(layer):
        # It may look weights up by expert, so it runs where the tokens came from.
        choices = top_k_index.reshape(-1)
        normal = layer._apply_post_expert_norm(
            results.flatten(0, 1), choices.clamp(max=experts - 1)
        )
        results = normal.masked_fill(choices[:, None] == experts, 0).view_as(results)
    return (results * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def is_transformers_experts(module: torch.nn.Module) -> bool:
    """Whether it calls the registry's functions, which read these attributes."""
    return {"is_transposed", "has_bias"} <= vars(module).keys()


def whole_experts() -> contextlib.AbstractContextManager[None]:
    """Has transformers' registry of expert functions answer every name with ours."""
    module = sys.modules.get("transformers.integrations.moe")
    registry = getattr(module, "ALL_EXPERTS_FUNCTIONS", None)
    if registry is None:
        return contextlib.nullcontext()
    return patched(
        registry, "get_interface", lambda name, default: _transformers_forward
    )
