"""Decides whether a model's logits are computed with its loss, or only when read."""

import functools
from collections.abc import Callable, Sequence

import sympy

from dsx.capture import ir

_FEWEST_LOGITS = 1 << 22
# A script that has read them in so many calls in a row will go on to.
_READS = 3


def _find_output_layer(module: ir.Module) -> ir.Op | None:
    """The matmul that gives logits to a cross-entropy and to an output."""
    ops = module.get_step().ops
    loss = next((op for op in ops if op.name == "cross_entropy"), None)
    if loss is None:
        return None
    size = ir.product(loss.operands[0].shape)

    def is_wide(value: ir.Value) -> bool:
        return bool(ir.product(value.shape) == size)

    if not any(op.name == "output" and is_wide(op.operands[0]) for op in ops):
        return None
    value: ir.Value | None = loss.operands[0]
    while value is not None and value.op.name != "matmul":
        value = next(filter(is_wide, value.op.operands), None)
    return None if value is None or ir.is_measured(size) else value.op


class Deferral:
    """Deferred logits keep a copy of the output layer's weights instead, so that they
    are right whenever they are read, and on one rank alone."""

    def __init__(self, module: ir.Module) -> None:
        self._layer = _find_output_layer(module)
        self._streak, self._is_read = 0, False

    @functools.cached_property
    def _sides(self) -> Callable[[Sequence[int]], Sequence[int]]:
        assert self._layer is not None
        lhs, rhs = self._layer.operands[:2]
        sides = [sympy.sympify(size) for size in (*lhs.shape[-2:], rhs.shape[-1])]

        @functools.lru_cache(maxsize=64)
        def evaluate(symbols: Sequence[int]) -> Sequence[int]:
            values = {
                each: symbols[int(each.name[1:])]
                for side in sides
                for each in side.free_symbols
            }
            return [int(side.xreplace(values)) for side in sides]

        return evaluate

    def pays(self, symbols: Sequence[int]) -> bool:
        """Whether the logits are large, and larger than those weights."""
        if self._layer is None:
            return False
        rows, width, classes = self._sides(tuple(symbols))
        return rows > width and rows * classes >= _FEWEST_LOGITS

    @property
    def is_in_vain(self) -> bool:
        return self._streak >= _READS

    def note_call(self) -> None:
        if not self.is_in_vain:
            self._streak = self._streak + 1 if self._is_read else 0
        self._is_read = False

    def note_read(self) -> None:
        self._is_read = True
