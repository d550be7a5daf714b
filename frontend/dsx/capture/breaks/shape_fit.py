"""Writes the sizes that probes saw as expressions in the sizes of the arguments."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy

Values = Mapping[sympy.Symbol, int]


def evaluate(size: Any, values: Values) -> Any:
    """A symbolic number, or a plain one, at these values of the symbols."""
    if isinstance(size, (int, float)):
        return size
    return size.node.pytype(size.node.expr.xreplace(values))


def _list_bases(sizes: Sequence[Any]) -> Iterator[Any]:
    for count in (1, 2, 3):
        for factors in itertools.combinations_with_replacement(sizes, count):
            base = factors[0]
            for factor in factors[1:]:
                base = base * factor
            yield base
    yield from (a + b for a, b in itertools.combinations(sizes, 2))


def _list_forms(base: Any, at: int, wanted: int) -> Iterator[Any]:
    """Functions of `base` that may give `wanted` where it is `at`."""
    if at > 0 and wanted > 0 and wanted % at == 0:
        yield base * (wanted // at)
    yield base + (wanted - at)
    if 0 < wanted < at:
        for divisor in sorted({at // wanted, -(-at // wanted)} - {1}):
            yield base // divisor
            yield (base + (divisor - 1)) // divisor


def fit(sizes: Sequence[Any], points: Sequence[tuple[Values, int]]) -> Any:
    """An expression in `sizes` that has the size of each point there, or None."""
    first, wanted = points[0]
    if all(size == wanted for _, size in points):
        return wanted
    for base in _list_bases(sizes):
        for form in _list_forms(base, evaluate(base, first), wanted):
            if all(evaluate(form, values) == size for values, size in points):
                return form
    return None
