"""Rules for sums, means and extremes, and for the normalisations built on them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dsx.capture import ir
from dsx.capture.ir import Shape, Type, Value
from dsx.capture.lowering.builder import Builder, compute_dtype, require, rule
from dsx.capture.lowering.elementwise import wide


def _dims(x: Value, dims: Any) -> list[int]:
    """No dimensions means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % x.rank for dim in dims] if dims and x.rank else list(range(x.rank))


@rule("sum.dim_IntList")
def _sum(b: Builder, out: Type, x: Value, dims: Any, *options: Any) -> Value:
    require(out.dtype != torch.bool)
    x = b.widen(b.cast(x, out.dtype))
    return b.reshape(b.sum(x, _dims(x, dims)), out.shape)


@rule("mean.dim")
def _mean(b: Builder, out: Type, x: Value, dims: Any, *options: Any) -> Value:
    (x,) = wide(b, out, x)
    return b.reshape(b.mean(x, _dims(x, dims)), out.shape)


rule("sum.default")(lambda b, out, x, dtype: _sum(b, out, x, None))
rule("mean.default")(lambda b, out, x, dtype: _mean(b, out, x, None))


def _extreme(kind: str, b: Builder, out: Type, x: Value, *rest: Any) -> Value:
    x = b.cast(x, torch.int32) if x.dtype == torch.bool else x
    return b.reshape(b.reduce(kind, x, _dims(x, rest and rest[0])), out.shape)


def _truth(kind: str, b: Builder, out: Type, x: Value, *rest: Any) -> Value:
    require(0 not in x.shape and not (rest and rest[0] == []))
    return _extreme(kind, b, out, b.cast(x, torch.bool), *rest)


rule("amax", "max.default")(functools.partial(_extreme, "max"))
rule("amin", "min.default")(functools.partial(_extreme, "min"))
rule("any")(functools.partial(_truth, "max"))
rule("all")(functools.partial(_truth, "min"))


@rule("var_mean.correction")
def _var_mean(
    b: Builder, out: Type, x: Value, dims: Any, correction: Any, keep: bool
) -> list[Value]:
    x, dims = b.widen(x), _dims(x, dims)
    mean = b.mean(x, dims)
    centred = x - mean
    count = b.constant(ir.product(x.shape[dim] for dim in dims), x.dtype)
    freedom = b.binary("max", count - (1 if correction is None else correction), 0)
    variance = b.sum(centred * centred, dims) / freedom
    return [b.reshape(variance, out.shape), b.reshape(mean, out.shape)]


@rule("var.correction")
def _var(b: Builder, out: Type, *args: Any) -> Value:
    return _var_mean(b, out, *args)[0]


@rule("std.correction")
def _std(b: Builder, out: Type, *args: Any) -> Value:
    return b.unary("sqrt", _var(b, out, *args))


def _row_dims(x: Value, shape: Shape) -> range:
    return range(x.rank - len(shape), x.rank)


def _scaled(b: Builder, x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * b.cast(weight, x.dtype)


def _column_sum(b: Builder, x: Value, shape: Shape) -> Value:
    rows = x.rank - len(shape)
    return b.reshape(b.sum(x, range(rows)), x.shape[rows:])


@rule("native_layer_norm")
def _layer_norm(
    b: Builder, out: Type, x: Value, shape: Shape, weight: Any, bias: Any, eps: float
) -> list[Value]:
    x, dims = b.widen(x), _row_dims(x, shape)
    mean = b.mean(x, dims)
    centred = x - mean
    scale = b.unary("rsqrt", b.mean(centred * centred, dims) + eps)
    y = _scaled(b, centred * scale, weight)
    return [y if bias is None else y + b.cast(bias, y.dtype), mean, scale]


@rule("native_layer_norm_backward")
def _layer_norm_grad(
    b: Builder,
    out: Type,
    grad: Value,
    x: Value,
    shape: Shape,
    mean: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value]:
    dims = _row_dims(x, shape)
    grad, x, mean, scale = wide(b, x.type, grad, x, mean, scale)
    normal = (x - mean) * scale
    # Columns come first, so that the row part can fuse with what follows it.
    columns = [_column_sum(b, grad * normal, shape), _column_sum(b, grad, shape)]
    grad = _scaled(b, grad, weight)
    rows = grad - b.mean(grad, dims) - normal * b.mean(grad * normal, dims)
    return [rows * scale, *columns]


@rule("_fused_rms_norm")
def _rms_norm(
    b: Builder, out: Type, x: Value, shape: Shape, weight: Any, eps: float | None
) -> list[Value]:
    eps = torch.finfo(compute_dtype(x.dtype)).eps if eps is None else eps
    x = b.widen(x)
    scale = b.unary("rsqrt", b.mean(x * x, _row_dims(x, shape)) + eps)
    return [_scaled(b, x * scale, weight), scale]


@rule("_fused_rms_norm_backward")
def _rms_norm_grad(
    b: Builder,
    out: Type,
    grad: Value,
    x: Value,
    shape: Shape,
    scale: Value,
    weight: Value | None,
    wanted: Sequence[bool],
) -> list[Value]:
    grad, x, scale = wide(b, x.type, grad, x, scale)
    normal = x * scale
    columns = _column_sum(b, grad * normal, shape)
    grad = _scaled(b, grad, weight)
    rows = grad - normal * b.mean(grad * normal, _row_dims(x, shape))
    return [rows * scale, columns]
