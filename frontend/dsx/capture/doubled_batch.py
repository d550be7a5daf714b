"""The shapes and sizes that a log would have had with a batch twice as large."""

from __future__ import annotations

import ast
import collections
import enum
import functools
import linecache
import math
from collections.abc import Collection, Iterable
from typing import Any

from dsx.capture.inference import Inference
from dsx.capture.log import Kind, Log, Meta, Source, Step, Symbolic, Use
from dsx.capture.request import Request
from dsx.capture.structure import list_leaves
from dsx.capture.tracked import Expression, evaluate

READS = ("item", "__int__", "__float__", "tolist")
"""Python gets a number from these that may be a count; from the last, by adding up."""

_QUERIES = {"shape", "size", "numel", "nelement", "item", "tolist"}
_CONVERSIONS = ("len", "int", "float")


class Origin(enum.Enum):
    """Whether a plain number in a line of the model may have come from a size.

    `len(x)` and `1.0 / x.shape[0]` give numbers that do not remember their origin. A
    sum that is divided by one of those is a mean, and one that is divided by a constant
    is not.
    """

    CONSTANT = enum.auto()
    # It may be a parameter of the function, or the source is not to be had.
    UNKNOWN = enum.auto()
    SIZE = enum.auto()


def _asks_for_size(node: ast.AST, sized: set[str], lines: frozenset[int]) -> bool:
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and each.id in sized:
            return True
        is_query = (isinstance(each, ast.Attribute) and each.attr in _QUERIES) or (
            isinstance(each, ast.Call) and ast.unparse(each.func) in _CONVERSIONS
        )
        if is_query and not lines.isdisjoint(_list_lines(each)):
            return True
    return False


def _list_lines(node: ast.AST) -> range:
    return range(getattr(node, "lineno", 0), getattr(node, "end_lineno", -1) + 1)


def _list_names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _pair(target: ast.expr, value: ast.expr) -> Iterable[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return zip(target.elts, value.elts, strict=False)
    return [(target, value)]


def _list_factors(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div):
        return [node.right] if isinstance(node.op, ast.Div) else [node.left, node.right]
    if isinstance(node, ast.AugAssign):
        return [node.value]
    name = (
        ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    )
    if name.endswith("tensor"):
        return [x for data in node.args[:1] for x in getattr(data, "elts", [data])]  # type: ignore[attr-defined]
    return node.args[-1:] if name.startswith(("div", "mul", "true_div")) else []  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []


@functools.lru_cache(maxsize=256)
def _find_origin(file: str, line: int, number: float, lines: frozenset[int]) -> Origin:
    """That of a factor or a divisor in that line, or of a tensor's data. `lines` are
    those that have asked a tensor for a size that grows with the batch."""
    nodes = _parse("".join(linecache.getlines(file)))
    around = [node for node in nodes if line in _list_lines(node)]
    if not around:
        return Origin.UNKNOWN
    factors = [factor for node in around for factor in _list_factors(node)]
    if any(isinstance(each, ast.Constant) and each.value == number for each in factors):
        return Origin.CONSTANT
    functions = [
        node for node in around if isinstance(node, ast.FunctionDef | ast.Lambda)
    ]
    sized: set[str] = set()
    statements = (each for node in functions[-1:] for each in ast.walk(node))
    assignments = [
        each for each in statements if isinstance(each, ast.Assign | ast.AugAssign)
    ]
    for each in sorted(assignments, key=lambda each: each.lineno):
        targets = each.targets if isinstance(each, ast.Assign) else [each.target]
        for target, value in (pair for x in targets for pair in _pair(x, each.value)):
            if _is_arithmetic(value) and _asks_for_size(value, sized, lines):
                sized |= _list_names(target)
    numbers = [each for each in factors if _is_arithmetic(each)]
    if any(_asks_for_size(each, sized, lines) for each in numbers):
        return Origin.SIZE
    parameters = {
        arg.arg
        for node in functions[-1:]
        for arg in ast.walk(node.args)
        if isinstance(arg, ast.arg)
    }
    is_passed = any(
        isinstance(each, ast.Name) and each.id in parameters for each in numbers
    )
    return Origin.UNKNOWN if is_passed else Origin.CONSTANT


def _is_arithmetic(node: ast.AST) -> bool:
    """Whether it could be a number, and is not just some function of one."""
    if isinstance(node, ast.BinOp):
        return _is_arithmetic(node.left) and _is_arithmetic(node.right)
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        return name in {*_QUERIES, *_CONVERSIONS, "max", "min", "prod", "sum"} and (
            name != "sum" or isinstance(node.func, ast.Name)
        )
    return True


def _double(meta: Meta, axis: int = 0) -> Meta:
    return meta.with_shape(
        tuple(2 * size if dim == axis else size for dim, size in enumerate(meta.shape))
    )


class Doubling:
    """The arguments `grown` are doubled along `axis`. Without `inference`, it takes
    whatever has rows to keep them."""

    def __init__(
        self,
        log: Log,
        request: Request,
        device: str,
        inference: Inference | None,
        grown: Collection[int],
        axis: int = 0,
    ) -> None:
        self._log, self._device, self._inference = log, device, inference
        self._passed, self._rows = request.list_numbers(), request.rows
        # The steps that do not take the doubled shapes.
        self.failures = 0
        self._metas = {
            number: _double(value.first_meta, axis)
            if number in grown
            else value.first_meta
            for number, value in enumerate(log.values)
            if value.source is not Source.COMPUTED
        }
        self._sizes: dict[int, tuple[Any, ...]] = {}
        # By file and line, the sizes that were asked for and grow.
        self._lengths = collections.defaultdict[tuple[str, int], list[float]](list)
        # And those that a loop asked of each row, of which only the sum grows.
        self._row_lengths = collections.defaultdict[tuple[str, int], list[float]](list)
        # The other sizes that became plain.
        self._constants: set[float] = set()

    def grows(self, number: int) -> bool:
        own = self._log.values[number].first_meta.shape
        return math.prod(self._metas[number].shape) > math.prod(own)

    def has_more_rows(self, number: int) -> bool:
        own = self._log.values[number].first_meta.shape
        return self._metas[number].shape[:1] > own[:1]

    def assume(self, number: int, grows: bool) -> None:
        own = self._log.values[number].first_meta
        self._metas[number] = _double(own) if grows else own

    def _read_size(self, leaf: Expression) -> Any:
        return self._sizes[leaf[1]][leaf[2] if leaf[0] == "size" else 0]

    def _infer(self, step: Step) -> Any:
        """The leaves of the step's result, with a `Meta` for each tensor."""
        if self._inference is None or step.kind is Kind.EAGER or step.function is None:
            return None
        metas = [self._metas[number] for number in step.reads]
        try:
            inferred = self._inference.infer(step, metas, self._read_size, self._device)
        except Exception:  # It has a size that did not double, or reads values.
            self.failures += 1
            return None
        leaves = list_leaves(inferred.result)
        return [inferred.metas[x.number] if type(x) is Use else x for x in leaves]

    def visit_op(self, step: Step, any_grows: bool) -> None:
        outline = list_leaves(step.result)
        found = self._infer(step) if step.made else None
        if found and len(found) == len(outline):
            pairs = zip(outline, found, strict=True)
            self._metas.update(
                {
                    own.number: meta
                    for own, meta in pairs
                    if type(own) is Use and own.number in step.made
                }
            )
        else:
            for number in step.made:
                self.assume(number, any_grows)

    def visit_query(
        self, position: int, step: Step, reads_count: bool, is_of_row: bool
    ) -> None:
        own = self._log.sizes[position]
        found: Any = own
        if not step.reads:
            if not self.find_power(step.args[0]):
                self._constants.add(self.evaluate(step.args[0]))
        elif step.name in READS:
            found = (own[0] * (2 if reads_count else 1),)
        elif (found := self._infer(step)) is None:
            has_rows = step.name != "size" or step.args[1:] in ((), (0,))
            grows = has_rows and self.grows(step.reads[0])
            found = [
                2 * size if grows and not dim else size for dim, size in enumerate(own)
            ]
        self._sizes[position] = tuple(found)
        line = step.location.file, step.location.line
        if grown := [a for a, b in zip(own, found, strict=False) if a != b and a]:
            self._lengths[line] += grown
        elif is_of_row:
            self._row_lengths[line] += own[:1]

    def _list_row_totals(self) -> set[float]:
        return {sum(x) for x in self._row_lengths.values() if len(x) == self._rows}

    def evaluate(self, leaf: Any) -> Any:
        """In the batch as it is."""
        return evaluate(getattr(leaf, "expression", leaf), self._log.read_size)

    def find_power(self, leaf: Any) -> int:
        """The sign of the degree of a number that remembers its origin."""
        if type(leaf) is not Symbolic:
            return 0
        own = abs(self.evaluate(leaf))
        if leaf.expression[0] == "add" and own in self._list_row_totals():
            return 1
        doubled = abs(evaluate(leaf.expression, self._read_size))
        return (doubled > own) - (doubled < own)

    def is_length(
        self, number: float, power: int, step: Step, or_multiple: bool
    ) -> bool:
        """Whether a plain number in the step is a growing size, to that power. Only its
        value and its line can tell."""
        if not number or number in self._passed:
            return False
        # A line may add up the lengths of a list's items.
        sizes = {x for each in self._lengths.values() for x in (*each, sum(each))}
        ratios = [
            number**power / size for size in sizes | self._list_row_totals() if size
        ]
        is_multiple = any(math.isclose(ratio, round(ratio) or 1) for ratio in ratios)
        is_equal = any(math.isclose(ratio, 1) for ratio in ratios)
        if not (is_equal or (is_multiple and or_multiple)):
            return False
        file = step.location.file
        lines = frozenset(
            line for each, line in (*self._lengths, *self._row_lengths) if each == file
        )
        origin = _find_origin(file, step.location.line, number, lines)
        if origin is Origin.SIZE:
            return is_equal or number not in self._constants
        return origin is Origin.UNKNOWN and is_equal and or_multiple
