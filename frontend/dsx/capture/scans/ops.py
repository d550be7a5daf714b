"""`dsx.scan` and `dsx.causal_conv`, as PyTorch ops with the same operands.

Their bodies serve a call that has turned eager.
"""

from typing import Any

import torch
from torch import Tensor

from dsx.native import runtime


def _list_given(*operands: Tensor | None) -> list[Tensor]:
    return [each.contiguous() for each in operands if each is not None]


@torch.library.custom_op("dsx::scan", mutates_args=())
def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    initial: Tensor,
    beta: Tensor | None,
    chunk: int,
) -> list[Tensor]:
    return runtime.scan(_list_given(query, key, value, decay, initial, beta), chunk)


@torch.library.custom_op("dsx::scan_grad", mutates_args=())
def scan_grad(
    grad: Tensor,
    last_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    states: Tensor,
    beta: Tensor | None,
    chunk: int,
) -> list[Tensor]:
    operands = _list_given(grad, last_grad, query, key, value, decay, states, beta)
    return runtime.scan_grad(operands, chunk)


def _make_alike(*tensors: Tensor | None) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors if each is not None]


@scan.register_fake
def _scan_shapes(*operands: Any) -> list[Tensor]:
    _, _, value, _, initial, _, chunk = operands
    rows, length = value.shape[:2]
    shape = (rows, (length + chunk - 1) // chunk, *initial.shape[1:])
    return [*_make_alike(value, initial), initial.new_empty(shape)]


@scan_grad.register_fake
def _scan_grad_shapes(*operands: Any) -> list[Tensor]:
    _, last_grad, query, key, value, decay, _, beta, _ = operands
    return _make_alike(query, key, value, decay, last_grad, beta)


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *operands, _, beta, ctx.chunk = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*operands, output[2], beta)


def _differentiate_scan(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    found = scan_grad(*grads[:2], *ctx.saved_tensors, ctx.chunk)
    return (*found, None, None)[:7]


scan.register_autograd(_differentiate_scan, setup_context=_save_scan)


def _shift(tokens: Tensor, by: int) -> Tensor:
    """To later places, or if negative to earlier ones. Zeros come in."""
    padded = torch.nn.functional.pad(tokens, (0, 0, max(by, 0), max(-by, 0)))
    return padded.narrow(1, max(-by, 0), tokens.shape[1])


def _keep_seen(tokens: Tensor, segments: Tensor | None, distance: int) -> Tensor:
    """Zeros for those that do not see the token `distance` before them."""
    if segments is None:
        return tokens
    return tokens.where(segments == _shift(segments, distance), 0)


@torch.library.custom_op("dsx::causal_conv", mutates_args=())
def causal_conv(input: Tensor, weight: Tensor, segments: Tensor | None) -> Tensor:
    result = input.new_zeros(input.shape)
    for distance, column in enumerate(weight.flip(1).T):
        result += _keep_seen(_shift(input, distance), segments, distance) * column
    return result


@torch.library.custom_op("dsx::causal_conv_grad", mutates_args=())
def causal_conv_grad(
    grad: Tensor, input: Tensor, weight: Tensor, segments: Tensor | None
) -> list[Tensor]:
    of_input, columns = input.new_zeros(input.shape), []
    for distance, column in enumerate(weight.flip(1).T):
        seen = _keep_seen(grad, segments, distance)
        of_input += _shift(seen * column, -distance)
        columns.append((seen * _shift(input, distance)).sum((0, 1)))
    return [of_input, torch.stack(columns[::-1], 1)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


causal_conv.register_fake(lambda input, *_: input.new_empty(input.shape))
causal_conv_grad.register_fake(lambda _, input, weight, __: _make_alike(input, weight))
causal_conv.register_autograd(
    lambda ctx, grad: (*causal_conv_grad(grad, *ctx.saved_tensors), None),
    setup_context=_save_inputs,
)
