"""Tells whether a plain number in a line of the model may have come from a size.

`len(x)` and `1.0 / x.shape[0]` give numbers that do not remember their origin. A sum
that is divided by one of those is a mean, and one that is divided by a constant is not.
"""

from __future__ import annotations

import ast
import enum
import functools
import linecache
from collections.abc import Iterable

_QUERIES = {"shape", "size", "numel", "nelement", "item", "tolist"}
_CONVERSIONS = ("len", "int", "float")


class Origin(enum.Enum):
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
def find_origin(file: str, line: int, number: float, lines: frozenset[int]) -> Origin:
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
