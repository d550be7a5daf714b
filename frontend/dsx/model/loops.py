"""Captures an eager parent's loop over a `ModuleList` as one graph.

The passes then see all of its layers: they prefetch from one to the next, overlap their
reductions, and cut them into stages. A loop cannot be taken back and run again. So it
is captured only if a rehearsal has shown that it can be, or if it calls nothing but
layers that have each been captured.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import operator
import sys
from collections.abc import Generator, Iterator
from types import CodeType, FrameType

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from dsx.capture import Request
from dsx.capture.breaks.policy import Break
from dsx.capture.modes import without_own_modes
from dsx.capture.monkeypatch import assigned
from dsx.capture.observer import Observer
from dsx.capture.reads import list_statements
from dsx.capture.signals import Stop
from dsx.distributed.negotiation import situation
from dsx.errors import Error
from dsx.execution.context import eager_forward
from dsx.execution.prepared import Prepared
from dsx.model.calls import ModuleCall
from dsx.model.children import find_owner, stays_eager
from dsx.model.engine import Engine
from dsx.model.entries import Entry

Place = tuple[CodeType, int]
# Other code would run in the midst of such a function's loop.
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE


def _list_variables(frame: FrameType) -> dict[str, Tensor]:
    """They stand for a call's arguments, whose sizes may vary."""
    return {
        name + keystr(path): leaf
        for name, value in frame.f_locals.items()
        for path, leaf in tree_flatten_with_path(value)[0]
        if type(leaf) is Tensor
    }


@functools.lru_cache(maxsize=256)
def _only_calls_layers(code: CodeType, line: int) -> bool:
    """Whether the line starts a `for` that only calls its items, to the last."""
    statements = list_statements("".join(linecache.getlines(code.co_filename)))
    loop = next((x for x in statements if x.lineno == line), None)
    if not isinstance(loop, ast.For):
        return False
    makers = {ast.unparse(x.func) for x in ast.walk(loop.iter) if type(x) is ast.Call}
    items = {x.id for x in ast.walk(loop.target) if isinstance(x, ast.Name)}
    return makers <= {"enumerate"} and not any(
        isinstance(node, ast.Break | ast.Return | ast.With | ast.Try)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) not in items)
        for statement in loop.body
        for node in ast.walk(statement)
    )


def _is_whole(entry: Entry) -> bool:
    graphs = entry.cache.graphs
    has_breaks = entry.eager or any(graph.captured.has_breaks for graph in graphs)
    return bool(graphs) and not has_breaks


class _Loop(ModuleCall):
    def __init__(self, engine: Engine, entry: Entry, frame: FrameType) -> None:
        request = Request(lambda: None, (), _list_variables(frame))
        super().__init__(engine, entry, request, lays_out=False)
        self._place: Place = frame.f_code, frame.f_lineno

    def is_wanted(self) -> bool:
        given = list(self._request.tensors.values())
        # A layer that is called by itself has its arguments widened.
        is_wide = all(
            map(operator.is_, given, self._engine.precision.widen_inputs(given))
        )
        return is_wide and self._find_refusal() is None

    @contextlib.contextmanager
    def _turn_eager(self, was_apart: bool, cause: Break, _: Observer) -> Iterator[None]:
        """For the rest of the loop."""
        self._entry.refuse(cause.reason, only_weighted=self._is_weighted)
        if self._engine.parents.is_rehearsing:
            raise Stop
        with (
            assigned(situation, "is_apart", was_apart),
            assigned(self._engine.scope, "is_running", False),
            eager_forward(),
        ):
            yield

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[None]:
        engine, entry = self._engine, self._entry
        host = self._make_host(functools.partial(self._turn_eager, situation.is_apart))
        # An error in the loop leaves it early, and is then the parent's to share.
        host = host._replace(deferring=contextlib.nullcontext)
        with without_own_modes():
            with engine.running():
                try:
                    with entry.cache.tracer.enclosing(
                        self._request, self._list_graphs(), host
                    ) as calls:
                        yield
                except Error as error:
                    entry.refuse(str(error))
                    raise Stop if engine.parents.is_rehearsing else error from None
                if not calls:
                    return
                invocation = self._invoke(call := calls.pop())
            entry.loops.add(self._place)
            if invocation is None:
                return self._stand_in(call)
            prepared, made = Prepared(invocation, call, None), call.list_pending()
            if self._can_run(prepared):
                self._run_program(prepared)
            else:
                self._note_stand_in()
                prepared.run_eagerly()
            self._show_results(made)


def _iterate(
    engine: Engine, loop: _Loop, layers: Iterator[nn.Module]
) -> Generator[nn.Module, None, None]:
    """Python closes it as the loop is left early, and then drops what it raises."""
    is_left = False
    # As for the second list of a `zip`.
    if engine.scope.is_running:
        return (yield from layers)
    try:
        with loop.enclosing():
            try:
                yield from layers
            except GeneratorExit:
                is_left = True
    except BaseException as error:
        if not is_left:
            raise
        engine.parents.fail_later(error)


def _is_safe(
    engine: Engine, entry: Entry, layers: list[nn.Module], place: Place
) -> bool:
    if engine.context is None:
        return engine.parents.is_rehearsing
    if place in entry.loops:
        return bool(engine.parents.stack) or _only_calls_layers(*place)
    if not _only_calls_layers(*place):
        return False
    entries = [engine.entries.get(x) for x in layers if id(x) in engine.entries.seats]
    is_weighing = engine.parents.is_weighing
    return all(_is_whole(x) and not x.find_refusal(is_weighing) for x in entries)


def _find_layers(layers: Iterator[nn.Module], frame: FrameType) -> Iterator[nn.Module]:
    members = list(layers)
    engine = find_owner(members[0]) if members[1:] else None
    entry = engine.entries.find_list(members[0]) if engine else None
    if (
        engine is not None
        and entry is not None
        and not frame.f_code.co_flags & _RESUMES
        and _is_safe(engine, entry, members, (frame.f_code, frame.f_lineno))
        and not stays_eager(engine, members[0])
        and (loop := _Loop(engine, entry, frame)).is_wanted()
    ):
        return engine.parents.note_loop(_iterate(engine, loop, iter(members)))
    return iter(members)


@functools.cache
def watch() -> None:
    """Once, for the process."""
    plain = nn.ModuleList.__iter__

    @functools.wraps(plain)
    def iterate(layers: nn.ModuleList) -> Iterator[nn.Module]:
        if torch.compiler.is_compiling():
            return plain(layers)
        return _find_layers(plain(layers), sys._getframe(1))

    nn.ModuleList.__iter__ = iterate  # type: ignore[method-assign]
