"""Folds index arithmetic, so that attention masks come out as comparisons of iotas.

Models derive masks from `arange` through differences, sums and lookups. All of that
stays an affine function of an element's position, which is tracked here.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dsx.capture import ir
from dsx.capture.ir import Shape, Size, Value
from dsx.capture.lowering.builder import (
    COMPARISONS,
    Builder,
    broadcast_shape,
    require,
    with_size,
)

_TRACKED = (torch.int64, torch.bool)


class Affine(NamedTuple):
    """An element is `offset` plus, for each dimension, its index times the step."""

    offset: Size
    steps: tuple[int, ...]

    @property
    def is_constant(self) -> bool:
        return not any(self.steps)

    def with_rank(self, rank: int) -> Affine:
        return Affine(self.offset, (0,) * (rank - len(self.steps)) + self.steps)

    def plus(self, other: Affine, factor: int = 1) -> Affine:
        rank = max(len(self.steps), len(other.steps))
        pairs = zip(
            self.with_rank(rank).steps, other.with_rank(rank).steps, strict=True
        )
        offset = ir.canonical(self.offset + factor * other.offset)
        return Affine(offset, tuple(a + factor * b for a, b in pairs))

    def is_at_least(self, bound: int) -> bool:
        rising = all(step >= 0 for step in self.steps)
        return rising and isinstance(self.offset, int) and self.offset >= bound


ZERO = Affine(0, ())


class FoldingBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.affine: dict[Value, Affine] = {}

    def make(
        self, form: Affine, shape: Shape, dtype: torch.dtype = torch.int64
    ) -> Value:
        steps = form.with_rank(len(shape)).steps
        steps = tuple(0 if n == 1 else s for n, s in zip(shape, steps, strict=True))
        form = Affine(ir.canonical(form.offset), steps)
        if form.is_constant:
            return self.constant(form.offset, dtype, shape)
        value = super().broadcast(self._compact(form, shape), shape)
        self.affine[value] = form
        return value

    def _compact(self, form: Affine, shape: Shape) -> Value:
        """The form's values, with size 1 wherever they repeat."""
        total = None
        for dim, step in enumerate(form.steps):
            if step:
                term = super().iota(dim, with_size((1,) * len(shape), dim, shape[dim]))
                term = term if step == 1 else super().binary("mul", term, step)
                total = term if total is None else super().binary("add", total, term)
        if total is None:
            return self.constant(form.offset, torch.int64)
        return total if form.offset == 0 else super().binary("add", total, form.offset)

    def constant(self, number: Any, dtype: torch.dtype, shape: Shape = ()) -> Value:
        value = super().constant(number, dtype, shape)
        if dtype in _TRACKED and value.op.name == "constant":
            number = value.op.attributes["value"]
            if isinstance(number, int) or dtype == torch.int64:
                offset = number if isinstance(number, int) else number.size
                self.affine[value] = Affine(offset, (0,) * len(shape))
        return value

    def iota(self, dim: int, shape: Shape) -> Value:
        return self.make(Affine(0, with_size((0,) * len(shape), dim, 1)), shape)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        form = self.affine.get(x)
        is_number = form and form.is_constant and isinstance(form.offset, int)
        if form and is_number and dtype != x.dtype and dtype in _TRACKED:
            return self.constant(form.offset, dtype, x.shape)
        return super().cast(x, dtype)

    def binary(self, name: str, lhs: Any, rhs: Any) -> Value:
        lhs, rhs = self.pair(lhs, rhs)
        shape = broadcast_shape(lhs.shape, rhs.shape)
        left, right = self.affine.get(lhs), self.affine.get(rhs)
        if lhs.dtype == torch.bool and name in ("and", "or"):
            for form, other in ((left, rhs), (right, lhs)):
                if form and form.offset == (name == "and"):
                    return self.broadcast(other, shape)
                if form:
                    return self.make(form, shape, torch.bool)
        if not left or not right or lhs.dtype != torch.int64:
            return super().binary(name, lhs, rhs)
        if name in ("add", "sub"):
            return self.make(left.plus(right, 1 if name == "add" else -1), shape)
        if name == "mul":
            for form, factor in ((left, right), (right, left)):
                if factor.is_constant and isinstance(factor.offset, int):
                    return self.make(ZERO.plus(form, factor.offset), shape)
        if name not in COMPARISONS:
            return super().binary(name, lhs, rhs)
        gap = right.plus(left, -1)
        if gap.is_constant and isinstance(gap.offset, int):
            return self.constant(
                getattr(operator, name)(0, gap.offset), torch.bool, shape
            )
        if name in ("lt", "le") and gap.is_at_least(name == "lt"):
            return self.constant(True, torch.bool, shape)
        lhs, rhs = self._compact(left, lhs.shape), self._compact(right, rhs.shape)
        return self.broadcast(super().binary(name, lhs, rhs), shape)

    def reshape(self, x: Value, shape: Shape) -> Value:
        form = self.affine.get(x)
        if form is None or x.shape == shape:
            return super().reshape(x, shape)
        require(ir.product(x.shape) == ir.product(shape))
        if form.is_constant:
            return self.constant(form.offset, x.dtype, shape)
        if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
            return super().reshape(x, shape)
        steps = iter(s for n, s in zip(x.shape, form.steps, strict=True) if n != 1)
        moved = tuple(0 if size == 1 else next(steps) for size in shape)
        return self.make(Affine(form.offset, moved), shape)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        require(broadcast_shape(x.shape, shape) == shape)
        if x in self.affine and x.shape != shape:
            return self.make(self.affine[x], shape, x.dtype)
        source = x.op.operands[0] if x.op.name == "broadcast" else x
        return super().broadcast(source, shape)

    def slice(self, x: Value, dim: int, start: Size, length: Size) -> Value:
        if (form := self.affine.get(x)) is None:
            return super().slice(x, dim, start, length)
        moved = Affine(form.offset + start * form.steps[dim], form.steps)
        return self.make(moved, with_size(x.shape, dim, length), x.dtype)

    def concat(self, pieces: Sequence[Value], dim: int) -> Value:
        joined = super().concat(pieces, dim)
        if not all(piece in self.affine for piece in pieces):
            return joined
        forms = [self.affine[piece] for piece in pieces]
        step = next((form.steps[dim] for form in forms if form.steps[dim]), 0)
        whole = Affine(forms[0].offset, with_size(forms[0].steps, dim, step))
        start = 0
        for piece, form in zip(pieces, forms, strict=True):
            steps = with_size(whole.steps, dim, 0 if piece.shape[dim] == 1 else step)
            if form != (ir.canonical(whole.offset + start * step), steps):
                return joined
            start += piece.shape[dim]
        return self.make(whole, joined.shape, joined.dtype)
