"""Folds away reads of a tensor's values that only assert something, or log it.

The statement is recognised in the Python frame that makes the read.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import math
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from dsx.capture.locations import CAPTURE, TORCH

_WRAPPERS = (CAPTURE, TORCH + "overrides.py", TORCH + "_tensor.py")
_LEVELS = {"debug", "info", "warn", "warning", "error", "critical", "log"}
_TESTS: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda x: x.reshape(()) != 0,
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else a.new_zeros(()) > 0,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
READS = {*_TESTS, "item", "tolist", "__float__", "__format__", "__repr__"}
UNFOLDED: Any = object()


class _Unknown(float):
    def __repr__(self) -> str:
        return "<unknown while dsx traces>"

    def __format__(self, specification: str) -> str:
        return repr(self)


def _is_logging(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call):
        return False
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if not owner:
        return name == "print"
    is_logger = owner == "warnings" or "logg" in owner.lower() or owner.endswith("log")
    return is_logger and name.removesuffix("_once") in _LEVELS


@functools.lru_cache(maxsize=16)
def _list_statements(source: str) -> list[ast.stmt]:
    """The outer ones come first."""
    try:
        return [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.stmt)]
    except SyntaxError:
        return []


def _list_around(frame: FrameType) -> list[ast.stmt]:
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return [
        each
        for each in _list_statements(source)
        if each.lineno <= frame.f_lineno <= (each.end_lineno or 0)
    ]


def _find_statement(frame: FrameType) -> ast.stmt | None:
    around = _list_around(frame)
    # On a line with several statements, it cannot be told which one runs.
    if not around or sum(each.lineno == frame.f_lineno for each in around) > 1:
        return None
    return around[-1]


def _only_logs(statement: ast.stmt | None) -> bool:
    if isinstance(statement, ast.If):
        return not statement.orelse and all(map(_is_logging, statement.body))
    return statement is not None and _is_logging(statement)


class _Code:
    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self.positions = {step.offset: i for i, step in enumerate(self.steps)}

    def list_from(self, offset: int) -> Iterator[tuple[int, dis.Instruction]]:
        """From the instruction that is running, whose caches `offset` may lie in."""
        start = max(i for each, i in self.positions.items() if each <= offset)
        return enumerate(self.steps[start:], start)

    def always_raises(self, start: int) -> bool:
        pending, seen = [start], set()
        while pending:
            if (position := pending.pop()) in seen:
                continue
            seen.add(position)
            step = self.steps[position]
            if step.opname.startswith(("RETURN", "YIELD", "RERAISE", "FOR_ITER")):
                return False
            if step.opcode in dis.hasjrel:
                if step.argval <= step.offset:
                    return False
                pending.append(self.positions[step.argval])
            if step.opname not in ("RAISE_VARARGS", "JUMP_FORWARD"):
                pending.append(position + 1)
        return True


_read_code = functools.lru_cache(maxsize=64)(_Code)


def _find_branch(frame: FrameType, is_truth: bool) -> dict[bool, int] | None:
    """Where the code goes for each outcome of the condition that the read is part of.
    With `is_truth` the read is that whole condition."""
    code, negated = _read_code(frame.f_code), False
    for count, (position, step) in enumerate(code.list_from(frame.f_lasti)):
        name = step.opname
        if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
            taken = name.endswith("TRUE") != negated
            return {taken: code.positions[step.argval], not taken: position + 1}
        negated ^= name == "UNARY_NOT"
        # pytest rewrites an assert to keep its parts in such variables.
        is_kept = "_FAST" in name and "@py_" in str(step.argval)
        is_first = count == 0 or (count == 1 and name == "CALL")
        if is_first or is_kept or name in ("UNARY_NOT", "TO_BOOL", "EXTENDED_ARG"):
            continue
        ends = name.startswith(("STORE", "POP_TOP", "RETURN", "YIELD"))
        if is_truth or ends or step.opcode in dis.hasjrel:
            break
    return None


def _find_demand(frame: FrameType, branch: dict[bool, int] | None) -> bool | None:
    """The outcome without which the code raises, and does not catch that itself."""
    if any(getattr(each, "handlers", None) for each in _list_around(frame)):
        return None
    raises = _read_code(frame.f_code).always_raises
    safe = [outcome for outcome, start in (branch or {}).items() if not raises(start)]
    return safe[0] if len(safe) == 1 else None


def _skip_logging(frame: FrameType, statement: Any, branch: Any) -> bool:
    """The outcome that keeps out of the body of an `if`."""
    if branch is None or not isinstance(statement, ast.If):
        return False
    place = _read_code(frame.f_code).steps[branch[False]].positions
    line = (place and place.lineno) or 0
    return statement.body[0].lineno <= line <= (statement.end_lineno or 0)


def _passes_on(frame: FrameType) -> bool:
    """Whether it is ours or PyTorch's, and only hands the answer to its caller."""
    file = frame.f_code.co_filename
    if file.startswith(_WRAPPERS) or not file.startswith(TORCH):
        return file.startswith(_WRAPPERS)
    _, *rest = (
        step.opname for _, step in _read_code(frame.f_code).list_from(frame.f_lasti)
    )
    return rest[:1] == ["RETURN_VALUE"] or rest[:2] == ["CALL", "RETURN_VALUE"]


def fold_read(name: str, args: Any, kwargs: Any, remarks: dict[str, None]) -> Any:
    """What to answer to the read `name` of `args[0]`, or else `UNFOLDED`."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _passes_on(frame):
        frame = frame.f_back
    place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    statement, branch = _find_statement(frame), _find_branch(frame, name in _TESTS)
    if _only_logs(statement):
        remarks[f"{place}: this logging needs a tensor's values, and is left out"] = (
            None
        )
        if name in _TESTS:
            return _skip_logging(frame, statement, branch)
        if name in ("__format__", "__repr__"):
            return repr(_Unknown())
        return math.nan if name == "__float__" else _Unknown("nan")
    demand = _find_demand(frame, branch)
    if demand is None or name not in (*_TESTS, "item"):
        return UNFOLDED
    if name == "item":
        # The condition is then computed on the tensor, and read in its turn.
        return args[0].detach().reshape(())
    holds = _TESTS[name](*args, **kwargs)
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    torch._assert_async(holds if demand else ~holds, f"{place}: `{line}` has tripped")
    return demand
