"""The dialect's functions, ops and values in memory, between lowering and text."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import sympy
import torch

from dsx.capture.locations import Location

# An int, or an expanded sympy expression in the size symbols.
Size = Any
Shape = tuple[Size, ...]


class Measured(sympy.Function):  # type: ignore[misc]
    """Of an index and a typical value: a size that the program finds as it runs."""

    is_integer = is_nonnegative = True
    # Or sympy would take it for a number if the typical value is one.
    is_number = False


def is_measured(size: Size) -> bool:
    return not isinstance(size, int) and size.has(Measured)


def has_symbols(argument: Any) -> bool:
    """Whether an op's argument is a size that varies, or a list with one."""
    if isinstance(argument, list | tuple):
        return any(map(has_symbols, argument))
    return isinstance(argument, sympy.Expr)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def canonical(size: Size) -> Size:
    """The form in which sizes that the dialect takes for equal compare equal."""
    return size if isinstance(size, int) else _expanded(size)


def product(sizes: Iterable[Size]) -> Size:
    result = 1
    for size in sizes:
        result = result * size
    return canonical(result)


class Type(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    # The mesh axes over which its first dimension is split.
    axes: tuple[str, ...] = ()


class Operand(NamedTuple):
    """Stands for an operand among the arguments of `dsx.aten`."""

    position: int


class SizeAttribute(NamedTuple):
    """A size that is written as `#dsx.size` even where it is a number."""

    size: Size


class DenseArray(NamedTuple):
    element: str
    items: tuple[int | float, ...]


class Split(NamedTuple):
    """See `#dsx.split`. A segment is a count of granules and their length."""

    axis: str
    ranks: int
    dim: int
    segments: tuple[tuple[int, int], ...]
    repeats: int


def integers(items: Iterable[int]) -> DenseArray:
    return DenseArray("i64", tuple(items))


class Builder(Protocol):
    def unary(self, name: str, x: Value) -> Value: ...
    def binary(self, name: str, lhs: Any, rhs: Any) -> Value: ...


class Value:
    """A tensor. Its operators add ops, and take numbers for constants."""

    __slots__ = ("axes", "builder", "dtype", "op", "shape")

    def __init__(self, builder: Builder, op: Op, type: Type) -> None:
        self.builder = builder
        self.op = op
        self.dtype, self.shape, self.axes = type

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape, self.axes)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __neg__(self) -> Value:
        return self.builder.unary("neg", self)

    def __add__(self, other: Any) -> Value:
        return self.builder.binary("add", self, other)

    def __radd__(self, other: Any) -> Value:
        return self.builder.binary("add", other, self)

    def __sub__(self, other: Any) -> Value:
        return self.builder.binary("sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.builder.binary("sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self.builder.binary("mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self.builder.binary("mul", other, self)

    def __truediv__(self, other: Any) -> Value:
        return self.builder.binary("div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.builder.binary("div", other, self)

    def __lt__(self, other: Any) -> Value:
        return self.builder.binary("lt", self, other)

    def __le__(self, other: Any) -> Value:
        return self.builder.binary("le", self, other)

    def __gt__(self, other: Any) -> Value:
        return self.builder.binary("lt", other, self)

    def __ge__(self, other: Any) -> Value:
        return self.builder.binary("le", other, self)


@dataclass(eq=False)
class Op:
    """An op of the dialect. The first result of a `call` stands for the call."""

    name: str
    operands: list[Value]
    attributes: dict[str, Any]
    location: Location | None
    target: str | None = None
    results: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class Function:
    name: str
    ops: list[Op]
    private: bool = False


class Parameter(NamedTuple):
    name: str
    type: Type
    frozen: bool
    unit: int | None = None
    codec: str | None = None


@dataclass
class Module:
    parameters: list[Parameter]
    functions: list[Function]
    mesh: Sequence[tuple[str, int]] = ()

    def get_step(self) -> Function:
        return next(each for each in self.functions if each.name == "step")


def needed(ops: list[Op], roots: Iterable[Op]) -> list[Op]:
    """The roots and the ops that they depend on, in their order."""
    live = set(roots)
    for op in reversed(ops):
        if op in live:
            live.update(operand.op for operand in op.operands)
    return [op for op in ops if op in live]
