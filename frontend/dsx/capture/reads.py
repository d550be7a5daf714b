"""Answers the reads of a tensor's values that need no graph break.

Those are reads of what literals alone give, and those that only assert something. The
statement is recognised in the Python frame that makes the read.
"""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsx.capture.calls import Calls
from dsx.capture.evaluation import compute
from dsx.capture.inertness import is_installed
from dsx.capture.locations import CAPTURE, TORCH, WRAPPERS, walk_model
from dsx.capture.log import Source, Use
from dsx.capture.request import Request
from dsx.capture.selections import Selections
from dsx.capture.structure import list_leaves, map_leaves

_WRAPPERS = (CAPTURE, *WRAPPERS, TORCH + "overrides.py", TORCH + "_tensor.py")
_LAYERS = os.path.join(TORCH, "nn", "modules")
_LEVELS = {"debug", "info", "warn", "warning", "error", "critical", "log"}
_TESTS: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda x: x.reshape(()) != 0,
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else a.new_zeros(()) > 0,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
_SHOWN = {"item", "tolist", "__float__", "__format__", "__repr__"}
READS = {
    *_TESTS,
    *_SHOWN,
    "__int__",
    "__index__",
    "__complex__",
    "is_nonzero",
    "__contains__",
}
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


def _is_plain_check(statement: ast.stmt | None) -> bool:
    """Whether it is a `torch._check` whose condition holds for tensors as it does for
    numbers, and whose other arguments read nothing unless it fails."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or not call.args:
        return False
    if not re.fullmatch(r"torch\._check(_value|_index|_type)?", ast.unparse(call.func)):
        return False
    condition, *others = *call.args, *(each.value for each in call.keywords)
    for node in ast.walk(condition):
        is_call = isinstance(node, ast.Call) and not isinstance(
            node.func, ast.Attribute
        )
        is_chain = isinstance(node, ast.Compare) and len(node.ops) > 1
        if is_call or is_chain or isinstance(node, ast.BoolOp | ast.Not | ast.IfExp):
            return False
    return all(isinstance(each, ast.Lambda | ast.Constant) for each in others)


@functools.lru_cache(maxsize=16)
def list_statements(source: str) -> list[ast.stmt]:
    """The outer ones come first."""
    try:
        return [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.stmt)]
    except SyntaxError:
        return []


def _list_around(frame: FrameType) -> list[ast.stmt]:
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return [
        each
        for each in list_statements(source)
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


@functools.lru_cache(maxsize=1024)
def _catches(code: CodeType, line: int) -> bool:
    source = "".join(linecache.getlines(code.co_filename))
    return any(
        each.lineno <= line <= (each.end_lineno or 0)
        and (
            getattr(each, "handlers", None)
            or any("suppress" in ast.unparse(x) for x in getattr(each, "items", ()))
        )
        for each in list_statements(source)
    )


def _may_be_caught(frame: FrameType) -> bool:
    """By the function that raises, or by the user's code in the model around it."""
    return any(
        (own is frame or not is_installed(own.f_code.co_filename))
        and _catches(own.f_code, own.f_lineno)
        for own in walk_model(frame)
    )


def _find_demand(frame: FrameType, branch: dict[bool, int] | None) -> bool | None:
    """The outcome without which the code raises."""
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


def _find_reader() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and _passes_on(frame):
        frame = frame.f_back
    return frame


def is_result_dropped() -> bool:
    """Whether the model's call of PyTorch is a statement of its own."""
    frame = _find_reader()
    names = (
        step.opname for _, step in _read_code(frame.f_code).list_from(frame.f_lasti)
    )
    next(names)
    return next(name for name in names if name != "CALL") == "POP_TOP"


@functools.cache
def _compares_with_int(code: CodeType) -> bool:
    pairs = itertools.pairwise(_read_code(code).steps)
    return "type" in code.co_names and any(
        a.argval == "int" and b.opname in ("IS_OP", "COMPARE_OP") for a, b in pairs
    )


def asks_for_exact_int() -> bool:
    """Whether the function that has asked for a size has `type(...) is int`."""
    return _compares_with_int(_find_reader().f_code)


class _Reading(NamedTuple):
    """What a line of the model does with a value."""

    place: str
    text: str
    # The outcome without which it raises.
    demand: bool | None
    only_logs: bool
    # The outcome with which it logs nothing.
    quiet: bool
    is_check: bool
    # Whether one of PyTorch's layers reads, to choose among two ways to one result.
    is_hint: bool


_readings: dict[tuple[CodeType, int, bool], _Reading] = {}


def _understand(frame: FrameType, is_test: bool) -> _Reading:
    key, file = (frame.f_code, frame.f_lasti, is_test), frame.f_code.co_filename
    if key not in _readings:
        statement, branch = _find_statement(frame), _find_branch(frame, is_test)
        only_logs = _only_logs(statement)
        _readings[key] = _Reading(
            f"{os.path.basename(file)}:{frame.f_lineno}",
            linecache.getline(file, frame.f_lineno).strip(),
            None if only_logs else _find_demand(frame, branch),
            only_logs,
            only_logs and _skip_logging(frame, statement, branch),
            _is_plain_check(statement),
            is_test and file.startswith(_LAYERS),
        )
    return _readings[key]


class Reader:
    """For one call. With `leaves_out_logging`, that is no reason for a break."""

    def __init__(
        self, calls: Calls, request: Request, leaves_out_logging: bool
    ) -> None:
        self._calls = calls
        self.selections = Selections(calls, request)
        # Whether a `torch._check` is about to be given a tensor in the place of a bool.
        self._has_pending_check = False
        self._leaves_out_logging = leaves_out_logging
        # The real tensors that the call has made from Python's data, by their ids.
        self._literals: dict[int, Tensor] = {}
        self.remarks: list[str] = []

    def note_literal(self, tensor: Tensor) -> None:
        self._literals[id(tensor)] = tensor

    def take_pending_check(self) -> bool:
        had, self._has_pending_check = self._has_pending_check, False
        return had

    def fold(
        self, function: Any, name: str, args: Any, kwargs: Any, working: Any
    ) -> Any:
        """The answer to a read, or else `UNFOLDED`. Its own calls of PyTorch become
        steps, but for those in the context that `working` gives."""
        reading = _understand(frame := _find_reader(), name in _TESTS)
        if (reading.demand is not None or reading.is_check) and _may_be_caught(frame):
            reading = reading._replace(demand=None, is_check=False)
        del frame
        with working():
            is_harmless = reading.is_hint or name in ("__format__", "__repr__")
            answer = self._read(function, args, kwargs, reading.only_logs, is_harmless)
            if answer is UNFOLDED and name in ("__bool__", "item"):
                answer = self._fold_draw(args[0])
        if answer is not UNFOLDED:
            return answer
        if (reading.demand is not None or reading.is_check) and name == "item":
            self._has_pending_check = reading.is_check
            # The condition is then computed on the tensor, and read in its turn.
            return args[0].detach().reshape(())
        if reading.demand is not None and name in _TESTS:
            holds = _TESTS[name](*args, **kwargs)
            message = f"{reading.place}: `{reading.text}` has tripped"
            torch._assert_async(holds if reading.demand else ~holds, message)
            return reading.demand
        if reading.only_logs and self._leaves_out_logging:
            return self._leave_out(name, reading)
        return UNFOLDED

    def _read(
        self, function: Any, args: Any, kwargs: Any, only_logs: bool, is_harmless: bool
    ) -> Any:
        """Each value might need a graph of its own, unless it is a literal's, or no
        more than logging depends on it, or it `is_harmless`."""
        calls, log = self._calls, self._calls.log
        tensors = [x for x in list_leaves((args, kwargs)) if isinstance(x, Tensor)]
        numbers = [n for n in map(calls.follower.find, tensors) if n >= 0]
        sources = log.find_sources(numbers, calls.position)
        if sources is None:
            return UNFOLDED
        real = [x for x in tensors if calls.follower.find(x) < 0]
        real += [calls.values[number] for number in sources]
        for tensor in real:
            is_shown = only_logs and calls.is_argument(tensor) and not tensor.is_meta
            is_shown |= is_harmless and self.selections.can_read(tensor)
            if not is_shown and id(tensor) not in self._literals:
                return UNFOLDED
        known = compute(calls, numbers, calls.position)
        args, kwargs = map_leaves(
            lambda x: known.get(calls.follower.find(x), x), (args, kwargs)
        )
        return function(*args, **kwargs)

    def _fold_draw(self, tensor: Tensor) -> Any:
        """The value of `rand() < p` and its like, if `p` leaves nothing to chance."""
        calls, values = self._calls, self._calls.log.values
        if not calls.is_stand_in(tensor):
            return UNFOLDED
        test = calls.get_step(values[calls.follower.find(tensor)].maker)
        name = test.name.strip("_")
        if name not in ("lt", "le", "gt", "ge") or len(test.args) != 2:
            return UNFOLDED
        draw, bound = test.args
        if type(draw) is not Use or values[draw.number].source is not Source.COMPUTED:
            return UNFOLDED
        is_draw = calls.get_step(values[draw.number].maker).name == "rand"
        if not is_draw or type(bound) not in (int, float) or 0 < bound < 1:
            return UNFOLDED
        steps = calls.log.steps[values[draw.number].maker : calls.position]
        if any(
            values[n].root in (draw.number, *test.made)
            for step in steps
            for n in step.writes
        ):
            return UNFOLDED
        return (bound >= 1) == (name in ("lt", "le"))

    def _leave_out(self, name: str, reading: _Reading) -> Any:
        if name not in _TESTS and name not in _SHOWN:
            return UNFOLDED
        remark = (
            f"{reading.place}: this logging needs a tensor's values, and is left out"
        )
        if remark not in self.remarks:
            self.remarks.append(remark)
            warnings.warn(f"dsx, with no graph break allowed: {remark}", stacklevel=1)
        if name in _TESTS:
            return reading.quiet
        if name in ("__format__", "__repr__"):
            return repr(_Unknown())
        return math.nan if name == "__float__" else _Unknown("nan")
