"""Rules for arithmetic, comparisons and choices, with type promotion made explicit."""

import functools
import math
from typing import Any

import sympy
import torch

from dsx.capture.ir import Type, Value
from dsx.capture.lowering.builder import Builder, compute_dtype, require, rule


def common_dtype(lhs: Any, rhs: Any) -> torch.dtype:
    def sample(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty((0,) * min(x.rank, 1), dtype=x.dtype, device="meta")
        if isinstance(x, sympy.Expr):
            return 1 if x.is_integer else 1.0
        return x

    return torch.result_type(sample(lhs), sample(rhs))


def _operands(b: Builder, out: Type, *operands: Any) -> list[Value]:
    """A lone op on 16-bit tensors needs no widening; a number would lose bits."""
    dtypes = {x.dtype if isinstance(x, Value) else None for x in operands}
    dtype = out.dtype if dtypes == {out.dtype} else compute_dtype(out.dtype)
    return [b.convert(x, dtype) for x in operands]


def wide(b: Builder, out: Type, *operands: Any) -> list[Value]:
    return [b.convert(x, compute_dtype(out.dtype)) for x in operands]


def _unary(name: str, b: Builder, out: Type, x: Value) -> Value:
    if name == "floor" and not out.dtype.is_floating_point:
        return x
    return b.unary(name, b.cast(x, out.dtype))


def _binary(name: str, b: Builder, out: Type, lhs: Any, rhs: Any) -> Value:
    if out.dtype == torch.bool:
        name = {"mul": "and", "min": "and", "max": "or"}.get(name, name)
    if name in ("mul", "div") and isinstance(rhs, (int, float)) and rhs == 1:
        return b.convert(lhs, out.dtype)
    return b.binary(name, *_operands(b, out, lhs, rhs))


def _sum(name: str, b: Builder, out: Type, lhs: Any, rhs: Any, alpha: Any) -> Value:
    if alpha == 1:
        return _binary("or" if out.dtype == torch.bool else name, b, out, lhs, rhs)
    require(out.dtype != torch.bool)
    lhs, rhs = wide(b, out, lhs, rhs)
    return b.binary(name, lhs, rhs * alpha)


def _compare(name: str, b: Builder, out: Type, lhs: Any, rhs: Any) -> Value:
    dtype = common_dtype(lhs, rhs)
    if not dtype.is_floating_point and dtype != torch.int32:
        dtype = torch.int64  # Orders booleans, and holds any number.
    lhs, rhs = b.convert(lhs, dtype), b.convert(rhs, dtype)
    if name in ("gt", "ge"):
        return b.binary("l" + name[1], rhs, lhs)
    return b.binary(name, lhs, rhs)


def _logical(name: str, b: Builder, out: Type, *operands: Value) -> Value:
    truths = [b.cast(x, torch.bool) for x in operands]
    return b.unary(name, *truths) if name == "not" else b.binary(name, *truths)


_FUNCTIONS = ("exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "erf", "sin", "cos")
for _name in ("neg", "abs", "floor", *_FUNCTIONS):
    rule(_name)(functools.partial(_unary, _name))
rule("bitwise_not")(functools.partial(_unary, "not"))
rule("mul")(functools.partial(_binary, "mul"))
rule("div.Tensor", "div.Scalar")(functools.partial(_binary, "div"))
rule("maximum", "clamp_min")(functools.partial(_binary, "max"))
rule("minimum", "clamp_max")(functools.partial(_binary, "min"))
for _name in ("and", "or"):
    rule(f"bitwise_{_name}")(functools.partial(_binary, _name))
for _name in ("add", "sub"):
    rule(_name)(functools.partial(_sum, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(_name)(functools.partial(_compare, _name))
for _name in ("and", "or", "not"):
    rule(f"logical_{_name}")(functools.partial(_logical, _name))


@rule("rsub")
def _rsub(b: Builder, out: Type, x: Any, other: Any, alpha: Any) -> Value:
    return _sum("sub", b, out, other, x, alpha)


@rule("reciprocal")
def _reciprocal(b: Builder, out: Type, x: Value) -> Value:
    return 1 / b.cast(x, out.dtype)


@rule("pow")
def _pow(b: Builder, out: Type, base: Any, exponent: Any) -> Value:
    x = b.convert(base, compute_dtype(out.dtype))
    if isinstance(exponent, (int, float)) and exponent in (1, 2, 3):
        return functools.reduce(Value.__mul__, [x] * int(exponent))
    require(out.dtype.is_floating_point)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return b.unary("sqrt" if exponent > 0 else "rsqrt", x)
    if isinstance(exponent, (int, float)) and exponent in (-1, -2):
        return 1 / (x if exponent == -1 else x * x)
    return b.binary("pow", x, b.convert(exponent, x.dtype))


@rule("addcmul")
def _addcmul(b: Builder, out: Type, x: Value, p: Value, q: Value, factor: Any) -> Value:
    x, p, q = wide(b, out, x, p, q)
    return x + (p if factor == 1 else p * factor) * q


@rule("clamp", "hardtanh")
def _clamp(b: Builder, out: Type, x: Value, low: Any, high: Any) -> Value:
    x = b.cast(x, out.dtype)
    for name, bound in (("max", low), ("min", high)):
        if bound is not None:
            x = b.binary(name, x, b.convert(bound, out.dtype))
    return x


@rule("where.self")
def _where(b: Builder, out: Type, condition: Value, lhs: Value, rhs: Value) -> Value:
    lhs, rhs = b.cast(lhs, out.dtype), b.cast(rhs, out.dtype)
    return b.select(b.cast(condition, torch.bool), lhs, rhs)


@rule("masked_fill")
def _masked_fill(b: Builder, out: Type, x: Value, mask: Value, fill: Any) -> Value:
    return b.select(mask, b.convert(fill, out.dtype), x)


@rule("sign", "sgn")
def _sign(b: Builder, out: Type, x: Value) -> Value:
    require(out.dtype != torch.bool)
    return b.cast(x > 0, out.dtype) - b.cast(x < 0, out.dtype)


@rule("isnan")
def _isnan(b: Builder, out: Type, x: Value) -> Value:
    return b.binary("ne", x, x)


@rule("isinf")
def _isinf(b: Builder, out: Type, x: Value) -> Value:
    require(x.dtype.is_floating_point)
    return b.binary("eq", b.unary("abs", x), math.inf)


@rule("_to_copy", "clone", "alias", "detach", "lift_fresh", "lift_fresh_copy")
def _same_values(b: Builder, out: Type, x: Value, *options: Any) -> Value:
    return x


@rule("copy", "fill")
def _overwrite(b: Builder, out: Type, old: Value, new: Any, *options: Any) -> Value:
    if not isinstance(new, Value):
        return b.constant(new, out.dtype, out.shape)
    return b.broadcast(b.cast(new, out.dtype), out.shape)
