"""Sizes as the model's Python sees them: ints that remember how they were computed.

So a call of PyTorch that is given one can be recorded for every size. Nothing rests on
this being complete. A size that loses its origin is recorded by its value, and a call
with another value is then captured again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

Expression = Any
"""A number, or a tuple of a name and its operands. The leaves are `("size", position,
index)`, an answer to the query at that position of the log, and `("value", position)`,
a number that was read from a tensor there."""

_BINARY = ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_BINARY, "neg")},
    "ceil": math.ceil,
    "floor": math.floor,
}
_DEEPEST = 24


class Owner:
    """That of the sizes of one call. In any other call they are plain numbers."""

    def __init__(self) -> None:
        # Hears of each size that is turned into a plain number, while the call lasts.
        self.freeze: Callable[[Any], None] | None = None

    def listen(self, freeze: Callable[[Any], None] | None) -> None:
        self.freeze = freeze


class Tracked:
    origin: tuple[Owner, Expression]
    depth = 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = untrack(self)
        return type(plain), (plain,)

    def _convert(self, kind: type) -> Any:
        if (freeze := self.origin[0].freeze) is not None:
            freeze(self)
        return kind(untrack(self))

    def __int__(self) -> Any:
        return self._convert(int)

    def __float__(self) -> Any:
        return self._convert(float)


class Size(Tracked, int):
    pass


class Ratio(Tracked, float):
    pass


def untrack(value: Any) -> Any:
    if isinstance(value, Size):
        return int.__int__(value)
    return float.__float__(value) if isinstance(value, Ratio) else value


def track(value: int | float, owner: Owner, expression: Expression) -> Any:
    tracked = Size(value) if isinstance(value, int) else Ratio(value)
    tracked.origin = owner, expression
    return tracked


def find_expression(value: Any, owner: Owner) -> Expression | None:
    is_own = isinstance(value, Tracked) and value.origin[0] is owner
    return value.origin[1] if is_own else None


def evaluate(expression: Expression, read: Callable[[Expression], Any]) -> Any:
    """`read` gives the value of a leaf, which may be symbolic."""
    if not isinstance(expression, tuple):
        return expression
    if expression[0] not in _FUNCTIONS:
        return read(expression)
    operands = (evaluate(operand, read) for operand in expression[1:])
    return _FUNCTIONS[expression[0]](*operands)


def _compute(name: str, *operands: Any) -> Any:
    plain, parts, owner, depth = [], [name], None, 0
    for operand in operands:
        if not isinstance(operand, (int, float)):
            return NotImplemented
        plain.append(part := untrack(operand))
        if isinstance(operand, Tracked):
            own, expression = operand.origin
            if own.freeze is not None and owner in (None, own):
                owner, part, depth = own, expression, max(depth, operand.depth + 1)
        parts.append(part)
    result = _FUNCTIONS[name](*plain)
    if owner is None or depth > _DEEPEST or isinstance(result, complex):
        return result
    tracked = track(result, owner, tuple(parts))
    tracked.depth = depth
    return tracked


def _define(name: str) -> None:
    if name in _BINARY:
        setattr(Tracked, f"__{name}__", lambda a, b: _compute(name, a, b))
        setattr(Tracked, f"__r{name}__", lambda b, a: _compute(name, a, b))
    else:
        setattr(Tracked, f"__{name}__", lambda a: _compute(name, a))


for _name in _FUNCTIONS:
    _define(_name)
