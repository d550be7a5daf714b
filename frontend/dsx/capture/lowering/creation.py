"""Rules for the ops that make tensors: constants, ranges, triangles and noise."""

import functools
from typing import Any

import torch

from dsx.capture import ir
from dsx.capture.ir import Type, Value
from dsx.capture.lowering.builder import Builder, require, rule, with_size


def _forms(name: str) -> list[str]:
    return [name, f"new_{name}", f"{name}_like"]


@rule(*_forms("zeros"), *_forms("empty"), "zero", "empty_strided", "new_empty_strided")
def _zeros(b: Builder, out: Type, *args: Any) -> Value:
    return b.constant(0, out.dtype, out.shape)


@rule(*_forms("ones"))
def _ones(b: Builder, out: Type, *args: Any) -> Value:
    return b.constant(1, out.dtype, out.shape)


def _filled(position: int, b: Builder, out: Type, *args: Any) -> Value:
    return b.constant(args[position], out.dtype, out.shape)


rule("scalar_tensor")(functools.partial(_filled, 0))
rule("full", "full_like")(functools.partial(_filled, 1))
rule("new_full")(functools.partial(_filled, 2))


@rule("dsx.literal")
def _literal(b: Builder, out: Type, items: list[Any]) -> Value:
    if out.dtype.is_complex:
        parts = [part for item in items for part in (item.real, item.imag)]
        pairs = _literal(b, Type(out.dtype.to_real(), (*out.shape, 2)), parts)
        args = [ir.Operand(0)]
        return b.one("aten", [pairs], out, op="aten::view_as_complex", args=args)
    if len(items) <= 1:
        return b.constant(items[0] if items else 0, out.dtype, out.shape)
    if out.dtype.is_floating_point:
        return b.one("literal", [], out, data=ir.DenseArray("f64", tuple(items)))
    return b.one("literal", [], out, data=ir.integers(map(int, items)))


@rule("arange.start_step")
def _arange(
    b: Builder, out: Type, start: Any, end: Any, step: Any, *rest: Any
) -> Value:
    positions = b.iota(0, out.shape)
    if not all(isinstance(x, int) or getattr(x, "is_Symbol", 0) for x in (start, step)):
        exact = not out.dtype.is_floating_point
        positions = b.cast(positions, torch.int64 if exact else torch.float64)
    return positions * step + start


@rule("arange.start")
def _arange_from(b: Builder, out: Type, start: Any, end: Any, *rest: Any) -> Value:
    return _arange(b, out, start, end, 1)


@rule("arange.default")
def _arange_to(b: Builder, out: Type, *rest: Any) -> Value:
    return b.iota(0, out.shape)


def _triangle(lower: bool, b: Builder, out: Type, x: Value, diagonal: Any) -> Value:
    row, column = (
        b.iota(dim, with_size((1,) * x.rank, dim, x.shape[dim]))
        for dim in (x.rank - 2, x.rank - 1)
    )
    kept = column <= row + diagonal if lower else column >= row + diagonal
    return b.binary("and", x, kept) if x.dtype == torch.bool else b.select(kept, x, 0)


rule("tril")(functools.partial(_triangle, True))
rule("triu")(functools.partial(_triangle, False))


@rule("rand.default", "rand_like.default")
def _rand(b: Builder, out: Type, *args: Any) -> Value:
    require(out.dtype == torch.float32)  # Rounding could give 1.
    return b.random(out.shape)


@rule("uniform")
def _uniform(
    b: Builder, out: Type, like: Value, low: float, high: float, generator: Any
) -> Value:
    require(generator is None and out.dtype == torch.float32)
    return b.random(out.shape) * (high - low) + low


@rule("bernoulli.p", "bernoulli.float", "bernoulli.Tensor")
def _bernoulli(b: Builder, out: Type, like: Value, p: Any, generator: Any) -> Value:
    require(generator is None)
    return b.random(out.shape) < b.convert(p, torch.float32)


@rule("bernoulli.default")
def _bernoulli_of(b: Builder, out: Type, p: Value, generator: Any) -> Value:
    return _bernoulli(b, out, p, p, generator)
