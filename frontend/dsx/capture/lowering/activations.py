"""Rules for activation functions, softmax and dropout, and for their backwards."""

import math
from typing import Any, NamedTuple

import torch

from dsx.capture.ir import Type, Value
from dsx.capture.lowering.builder import Builder, require, rule
from dsx.capture.lowering.elementwise import wide

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


class LogSoftmax(NamedTuple):
    """Noted on the logarithms of the softmax of `logits`."""

    logits: Value
    dim: int
    lse: Value | None = None  # Of the cross-entropy that has used them, if one has.


@rule("relu")
def _relu(b: Builder, out: Type, x: Value) -> Value:
    return b.binary("max", x, 0)


@rule("threshold_backward")
def _relu_grad(b: Builder, out: Type, grad: Value, x: Value, threshold: Any) -> Value:
    return b.select(x <= threshold, 0, grad)


@rule("hardtanh_backward")
def _hardtanh_grad(
    b: Builder, out: Type, grad: Value, x: Value, low: Any, high: Any
) -> Value:
    return b.select(b.binary("or", x <= low, x >= high), 0, grad)


@rule("leaky_relu")
def _leaky_relu(b: Builder, out: Type, x: Value, slope: Any) -> Value:
    x = b.widen(x)
    return b.select(x > 0, x, x * slope)


@rule("leaky_relu_backward")
def _leaky_relu_grad(
    b: Builder, out: Type, grad: Value, x: Value, slope: Any, is_result: bool
) -> Value:
    grad = b.widen(grad)
    return b.select(x > 0, grad, grad * slope)


@rule("sigmoid_backward")
def _sigmoid_grad(b: Builder, out: Type, grad: Value, y: Value) -> Value:
    grad, y = wide(b, out, grad, y)
    return grad * (1 - y) * y


@rule("tanh_backward")
def _tanh_grad(b: Builder, out: Type, grad: Value, y: Value) -> Value:
    grad, y = wide(b, out, grad, y)
    return grad * (1 - y * y)


@rule("silu")
def _silu(b: Builder, out: Type, x: Value) -> Value:
    x = b.widen(x)
    return x * b.unary("sigmoid", x)


@rule("silu_backward")
def _silu_grad(b: Builder, out: Type, grad: Value, x: Value) -> Value:
    grad, x = wide(b, out, grad, x)
    gate = b.unary("sigmoid", x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(b: Builder, x: Value, approximate: str) -> Value:
    """From -1 to 1."""
    if approximate == "tanh":
        return b.unary("tanh", _GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))
    return b.unary("erf", x * math.sqrt(0.5))


@rule("gelu")
def _gelu(b: Builder, out: Type, x: Value, approximate: str) -> Value:
    x = b.widen(x)
    return 0.5 * x * (1 + _gelu_gate(b, x, approximate))


@rule("gelu_backward")
def _gelu_grad(b: Builder, out: Type, grad: Value, x: Value, approximate: str) -> Value:
    grad, x = wide(b, out, grad, x)
    gate = _gelu_gate(b, x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        slope = b.unary("exp", x * x * -0.5)
    return grad * (0.5 * (1 + gate) + 0.5 * _GELU_SCALE * x * slope)


def _below_maximum(b: Builder, out: Type, x: Value, dim: int) -> Value:
    require(x.rank)
    (x,) = wide(b, out, x)
    return x - b.reduce("max", x, [dim % x.rank])


@rule("_softmax")
def _softmax(b: Builder, out: Type, x: Value, dim: int, to_float: bool) -> Value:
    weights = b.unary("exp", _below_maximum(b, out, x, dim))
    return weights / b.sum(weights, [dim % x.rank])


@rule("_softmax_backward_data")
def _softmax_grad(
    b: Builder, out: Type, grad: Value, y: Value, dim: int, dtype: torch.dtype
) -> Value:
    require(y.rank)
    grad, y = wide(b, out, grad, y)
    return y * (grad - b.sum(grad * y, [dim % y.rank]))


@rule("_log_softmax")
def _log_softmax(b: Builder, out: Type, x: Value, dim: int, to_float: bool) -> Value:
    shifted = _below_maximum(b, out, x, dim)
    total = b.sum(b.unary("exp", shifted), [dim % x.rank])
    result = b.cast(shifted - b.unary("log", total), out.dtype)
    b.notes[result] = LogSoftmax(x, dim % x.rank)
    return result


@rule("native_dropout")
def _dropout(
    b: Builder, out: Type, x: Value, p: float, train: bool | None
) -> list[Value]:
    if train is False or p == 0:
        return [x, b.constant(True, torch.bool, x.shape)]
    kept = b.random(x.shape) >= p
    return [_dropout_grad(b, out, x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept]


@rule("native_dropout_backward")
def _dropout_grad(b: Builder, out: Type, x: Value, kept: Value, scale: float) -> Value:
    return b.select(kept, b.widen(x) * scale, 0)
