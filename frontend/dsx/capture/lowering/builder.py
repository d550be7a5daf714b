"""What lowering rules are written with: their table, and the builder that makes the
dialect's ops and infers their types."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch._ops import OpOverload

from dsx.capture import ir
from dsx.capture.ir import Shape, Size, Type, Value
from dsx.capture.locations import Location
from dsx.capture.monkeypatch import assigned
from dsx.capture.signals import NeedsStaticError

COMPARISONS = ("eq", "ne", "lt", "le")

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)
RULES: dict[str, Rule] = {}


class NoRuleError(Exception):
    """The structured ops cannot express this use of an op."""


def require(condition: Any) -> None:
    if not condition:
        raise NoRuleError


def broadcast_shape(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*(s[::-1] for s in shapes), fillvalue=1):
        distinct = {size for size in sizes if size != 1}
        require(len(distinct) <= 1)
        result.append(distinct.pop() if distinct else 1)
    return tuple(result[::-1])


def with_size(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], ir.canonical(size), *shape[dim + 1 :])


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """16-bit arithmetic is done in 32 bits, as in PyTorch's kernels."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class Builder:
    def __init__(self) -> None:
        self.ops: list[ir.Op] = []
        self._location: Location | None = None
        # What a rule knows about a value, for the rules of the ops that use it.
        self.notes: dict[Value, Any] = {}
        self._streams = itertools.count()

    def at(self, location: Location | None) -> contextlib.AbstractContextManager[None]:
        return assigned(self, "_location", location)

    def emit(
        self,
        name: str,
        operands: Sequence[Value | None],
        types: Iterable[Type],
        attributes: dict[str, Any] | None = None,
        target: str | None = None,
    ) -> list[Value]:
        given = {
            key: value
            for key, value in (attributes or {}).items()
            if value is not None and value is not False
        }
        present = [operand for operand in operands if operand is not None]
        op = ir.Op(name, present, given, self._location, target)
        op.results = [Value(self, op, type) for type in types]
        self.ops.append(op)
        return op.results

    def one(
        self, name: str, operands: Sequence[Value | None], type: Type, **attributes: Any
    ) -> Value:
        return self.emit(name, operands, [type], attributes)[0]

    def new_stream(self) -> int:
        return next(self._streams)

    def constant(self, number: Any, dtype: torch.dtype, shape: Shape = ()) -> Value:
        require(not isinstance(number, complex))
        if isinstance(number, sympy.Expr):
            if not number.is_integer:
                return self.broadcast(self.cast(self._real(number), dtype), shape)
            number = ir.SizeAttribute(number)
        elif dtype.is_floating_point:
            number = float(number)
        else:
            number = int(bool(number) if dtype == torch.bool else number)
        return self.one("constant", [], Type(dtype, shape), value=number)

    def _real(self, number: sympy.Expr) -> Value:
        """A Python float that was computed from sizes."""
        if number.is_number or number.is_integer:
            return self.constant(
                float(number) if number.is_number else number, torch.float64
            )
        name = type(number).__name__.removeprefix("OpaqueUnaryFn_")
        result, *others = map(self._real, number.args)
        binary = {"Add": "add", "Mul": "mul", "Pow": "pow", "FloatPow": "pow"}
        binary |= {"IntTrueDiv": "div", "FloatTrueDiv": "div"}
        if name in binary:
            for other in others:
                result = self.binary(binary[name], result, other)
        elif name in ("sqrt", "exp", "log"):
            result = self.unary(name, result)
        elif name != "ToFloat":
            raise NeedsStaticError(f"the dialect cannot express {number}")
        return result

    def iota(self, dim: int, shape: Shape) -> Value:
        return self.one("iota", [], Type(torch.int64, shape), dim=dim)

    def random(self, shape: Shape) -> Value:
        return self.one(
            "random", [], Type(torch.float32, shape), stream=self.new_stream()
        )

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.one("cast", [x], Type(dtype, x.shape))

    def widen(self, x: Value) -> Value:
        return self.cast(x, compute_dtype(x.dtype))

    def convert(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or a number, as a tensor of `dtype`."""
        return self.cast(x, dtype) if isinstance(x, Value) else self.constant(x, dtype)

    def unary(self, name: str, x: Value) -> Value:
        return self.one(name, [x], x.type)

    def pair(self, lhs: Any, rhs: Any) -> tuple[Value, Value]:
        dtype = (lhs if isinstance(lhs, Value) else rhs).dtype
        require(all(x.dtype == dtype for x in (lhs, rhs) if isinstance(x, Value)))
        return self.convert(lhs, dtype), self.convert(rhs, dtype)

    def binary(self, name: str, lhs: Any, rhs: Any) -> Value:
        lhs, rhs = self.pair(lhs, rhs)
        dtype = torch.bool if name in COMPARISONS else lhs.dtype
        shape = broadcast_shape(lhs.shape, rhs.shape)
        return self.one(name, [lhs, rhs], Type(dtype, shape))

    def select(self, condition: Value, on_true: Any, on_false: Any) -> Value:
        operands = [condition, *self.pair(on_true, on_false)]
        shape = broadcast_shape(*(operand.shape for operand in operands))
        return self.one("select", operands, Type(operands[1].dtype, shape))

    def reshape(self, x: Value, shape: Shape) -> Value:
        require(ir.product(x.shape) == ir.product(shape))
        if x.op.name == "reshape":
            x = x.op.operands[0]
        return x if x.shape == shape else self.one("reshape", [x], Type(x.dtype, shape))

    def broadcast(self, x: Value, shape: Shape) -> Value:
        require(broadcast_shape(x.shape, shape) == shape)
        if x.shape == shape:
            return x
        return self.one("broadcast", [x], Type(x.dtype, shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if x.op.name == "transpose":
            inner = x.op.attributes["permutation"].items
            x, order = x.op.operands[0], [inner[dim] for dim in order]
        if list(order) == sorted(order):
            return x
        type = Type(x.dtype, tuple(x.shape[dim] for dim in order))
        return self.one("transpose", [x], type, permutation=ir.integers(order))

    def slice(self, x: Value, dim: int, start: Size, length: Size) -> Value:
        type = Type(x.dtype, with_size(x.shape, dim, length))
        start = ir.canonical(start)
        if type == x.type and start == 0:
            return x
        return self.one("slice", [x], type, dim=dim, start=ir.SizeAttribute(start))

    def concat(self, pieces: Sequence[Value], dim: int) -> Value:
        pieces = [piece for piece in pieces if piece.shape[dim] != 0] or pieces[:1]
        shape = with_size(pieces[0].shape, dim, sum(p.shape[dim] for p in pieces))
        require(all(with_size(p.shape, dim, shape[dim]) == shape for p in pieces))
        if len(pieces) == 1:
            return pieces[0]
        return self.one("concat", pieces, Type(pieces[0].dtype, shape), dim=dim)

    def reduce(self, kind: str, x: Value, dims: Iterable[int]) -> Value:
        dims = sorted(dim for dim in dims if x.shape[dim] != 1)
        if not dims:
            return x
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
        type = Type(x.dtype, shape)
        return self.one("reduce", [x], type, kind=kind, dims=ir.integers(dims))

    def sum(self, x: Value, dims: Iterable[int]) -> Value:
        return self.reduce("sum", x, dims)

    def mean(self, x: Value, dims: Sequence[int]) -> Value:
        return self.sum(x, dims) / ir.product(x.shape[dim] for dim in dims)


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    """Registers for `name.overload`, or for all overloads of `name`.

    Our own PyTorch ops go by `dsx::name`, and the recorder's steps by `dsx.name`.

    A rule takes the builder, the type of the op's first result and all the arguments
    of the op's schema. It returns the results, which are then cast to their dtypes.
    It serves the op's in-place form too. If it raises `NoRuleError`, or its results
    have other shapes than the trace found, the op goes to `dsx.aten`.
    """

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def find_rule(op: OpOverload) -> Rule | None:
    if op.namespace == "dsx":
        return RULES.get(op.name())
    if op.namespace != "aten" or any(a.is_out for a in op._schema.arguments):
        return None
    name, overload = op.__name__.split(".")
    names = [name] if name.endswith("__") else [name, name.removesuffix("_")]
    keys = [key for name in names for key in (f"{name}.{overload}", name)]
    return next((RULES[key] for key in keys if key in RULES), None)
