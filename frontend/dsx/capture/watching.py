"""Notes the Python state that a trace reads, and takes back what it writes.

State is reached from modules: their attributes, the containers and objects among
those, and the closures and globals of the user's hooks and `forward` methods.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsx.capture.locations import TORCH
from dsx.capture.patching import patched

MISSING: Any = object()
_LIBRARIES = (TORCH, *(sysconfig.get_paths()[key] for key in ("stdlib", "purelib")))
# An environment may also use the packages of the system, the user or another one.
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_UNWATCHED = {*sys.stdlib_module_names, "dsx"} - {"argparse", "collections", "types"}
_PLAIN = (type(None), int, float, str, Tensor, nn.Module, type, types.ModuleType)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = ("forward", "forward_pre", "backward", "backward_pre")
_HEAP_TYPE = 1 << 9


@dataclass(eq=False)
class Table:
    """A dict, or an object's `__dict__`, as it was before the trace.

    Its methods act on what `live` stores: those of a subclass may translate keys.
    """

    name: str
    live: dict[Any, Any]
    before: dict[Any, Any]
    whole: bool = False  # Any entry may have been read.
    read: dict[Any, None] = field(default_factory=dict)
    assigned: set[Any] = field(default_factory=set)

    def describe(self, key: Any) -> str:
        return f"`{self.name}.{key}`" if self.name else f"`{key}`"

    def get(self, key: Any) -> Any:
        return dict.get(self.live, key, MISSING)

    def list_keys(self) -> list[Any]:
        return list(dict.keys(self.live))

    def put(self, key: Any, value: Any) -> None:
        """`MISSING` removes the entry."""
        ordered = isinstance(self.live, collections.OrderedDict)
        base: Any = collections.OrderedDict if ordered else dict
        if value is not MISSING:
            base.__setitem__(self.live, key, value)
        elif self.get(key) is not MISSING:
            base.__delitem__(self.live, key)


class Place(NamedTuple):
    table: Table
    key: Any


class Series(NamedTuple):
    """A list, set, deque or closure cell, with its items before the trace."""

    name: str
    live: Any
    before: list[Any]

    def list_items(self) -> list[Any]:
        return items_of(self.live)

    def is_unchanged(self) -> bool:
        now = self.list_items()
        return len(now) == len(self.before) and all(
            a is b or (type(a) is type(b) in (int, float, str) and a == b)
            for a, b in zip(now, self.before, strict=True)
        )


def items_of(series: Any) -> list[Any]:
    if not isinstance(series, types.CellType):
        return list(series)
    try:
        return [series.cell_contents]
    except ValueError:
        return []


@functools.cache
def _global_names(code: types.CodeType) -> list[str]:
    names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    inner = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return names + [name for c in inner for name in _global_names(c)]


class Watch:
    def __init__(self, model: nn.Module) -> None:
        self.tables: dict[int, Table] = {}
        self.series: dict[int, Series] = {}
        self._objects: dict[int, Table | None] = {}
        self._seen: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._patches = contextlib.ExitStack()
        self._thread = threading.get_ident()
        self._model = model

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Watches, and leaves everything as it was found."""
        for name, module in self._model.named_modules():
            self._add_module(module, name)
        for kind in _GLOBAL_HOOKS:
            hooks = getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
            self.reach(hooks, f"global {kind} hooks")
        assign = nn.Module.__setattr__

        def note_assignment(module: nn.Module, name: str, value: Any) -> None:
            assign(module, name, value)
            table = self._objects.get(id(module))
            if table is not None and threading.get_ident() == self._thread:
                table.assigned.add(name)

        try:
            with self._patches, patched(nn.Module, "__setattr__", note_assignment):
                self._log_reads(nn.Module)
                yield
        finally:
            self._restore()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        thread, self._thread = self._thread, 0
        try:
            yield
        finally:
            self._thread = thread

    def table(self, live: dict[Any, Any], name: str) -> Table:
        if id(live) not in self.tables:
            self.tables[id(live)] = Table(name, live, dict(dict.items(live)))
        return self.tables[id(live)]

    def writes(self) -> dict[Place, Any]:
        """The entries that have been set, or removed (`MISSING`), so far."""
        found = {}
        for table in list(self.tables.values()):
            for key in table.before | dict.fromkeys(table.list_keys()):
                value = table.get(key)
                if value is not table.before.get(key, MISSING) or key in table.assigned:
                    found[Place(table, key)] = value
        return found

    def reach(self, value: Any, name: str) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict):
            self._read_whole(self.table(value, name))
            # A subclass may mirror its entries in attributes.
            if type(value) is not collections.OrderedDict:
                self.reach(getattr(value, "__dict__", None), name)
        elif isinstance(value, (tuple, list, set, collections.deque, types.CellType)):
            items = items_of(value)
            if not isinstance(value, tuple):
                self.series[id(value)] = Series(name, value, items)
            for item in items:
                self.reach(item, name)
        elif isinstance(value, types.FunctionType):
            self._reach_function(value)
        elif isinstance(value, types.MethodType):
            self.reach((value.__func__, value.__self__), name)
        elif isinstance(value, functools.partial):
            self.reach((value.func, value.args, value.keywords), name)
        elif type(value).__module__.partition(".")[0] not in _UNWATCHED:
            self._reach_object(value, name)

    def _reach_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        path = code.co_filename
        if path.startswith(_LIBRARIES) or _INSTALLED.search(path):
            return
        if (function.__module__ or "").partition(".")[0] == "dsx":
            return
        for name, cell in zip(
            code.co_freevars, function.__closure__ or (), strict=True
        ):
            self.reach(cell, name)
        for name in _global_names(code):
            if name in function.__globals__:
                self._read(self.table(function.__globals__, ""), name)

    def _reach_object(self, value: Any, name: str) -> None:
        kind = type(value)
        if not isinstance(getattr(value, "__dict__", None), dict):
            return
        table = self.table(vars(value), name)
        lookup: object = kind.__getattribute__
        plain = kind in self._classes or lookup is object.__getattribute__
        if plain and kind.__flags__ & _HEAP_TYPE:
            self._objects[id(value)] = table
            self._log_reads(kind)
        else:
            self._read_whole(table)

    def _add_module(self, module: nn.Module, name: str) -> None:
        state = object.__getattribute__(module, "__dict__")
        self._seen[id(module)] = module
        # One that is still being constructed belongs to this call alone.
        table = self.table(state, name) if "_modules" in state else None
        self._objects[id(module)] = table
        if table is not None:
            for key in _MEMBERS:
                self.table(state[key], name)
                self._read(table, key)

    def _read_whole(self, table: Table) -> None:
        table.whole = True
        for key in table.before:
            self._read(table, key)

    def _read(self, table: Table, key: Any) -> None:
        value = table.before.get(key, MISSING)
        if key not in table.read and table.get(key) is value:
            table.read[key] = None
            self.reach(value, f"{table.name}.{key}" if table.name else str(key))

    def _log_reads(self, kind: type) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        get: Any = kind.__getattribute__

        def read(owner: Any, name: str) -> Any:
            if threading.get_ident() != self._thread:
                return get(owner, name)
            if kind is nn.Module and id(owner) not in self._objects:
                self._add_module(owner, type(owner).__name__)
            table = self._objects.get(id(owner))
            if table is not None and name not in table.read:
                if name == "__dict__" and kind is not nn.Module:
                    self._read_whole(table)
                elif name not in table.assigned:
                    self._read(table, name)
                    self.reach(getattr(type(owner), name, None), name)
            return get(owner, name)

        self._patches.enter_context(patched(kind, "__getattribute__", read))

    def _restore(self) -> None:
        for table, key in self.writes():
            table.put(key, table.before.get(key, MISSING))
        for series in self.series.values():
            live = series.live
            if series.is_unchanged():
                continue
            if not isinstance(live, types.CellType):
                live.clear()
                (live.update if isinstance(live, set) else live.extend)(series.before)
            elif series.before:
                live.cell_contents = series.before[0]
            else:
                del live.cell_contents
