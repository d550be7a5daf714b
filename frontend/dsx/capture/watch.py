"""Notes the Python state that a model's code can reach, so as to take back its changes.

dsx needs that only around graph breaks, and where a call is rehearsed. State is reached
from modules: their attributes, the containers and objects among those, and the closures
and globals of the user's functions. Whatever is reached must be of a kind that is known
to be inert or that can be restored. Any other, such as a file, is opaque.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsx.capture import inertness, randomness
from dsx.capture.monkeypatch import assigned, patched

MISSING: Any = object()
_MEMBERS = ("_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = ("forward", "forward_pre", "backward", "backward_pre")


class Opaque(BaseException):
    """The code is about to do what cannot be taken back. Its handlers do not see
    this."""


@dataclass(eq=False)
class Table:
    """A dict, or an object's `__dict__`, as it was before the trace.

    Its methods act on what `live` stores: those of a subclass may translate keys.
    """

    name: str
    live: dict[Any, Any]
    before: dict[Any, Any]
    read: dict[Any, None] = field(default_factory=dict)
    assigned: set[Any] = field(default_factory=set)
    # The class whose dict it is, which caches its entries.
    owner: type | None = None

    def describe(self, key: Any) -> str:
        return f"`{self.name}.{key}`" if self.name else f"`{key}`"

    def get(self, key: Any) -> Any:
        return dict.get(self.live, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        """`MISSING` removes the entry."""
        if self.owner is not None:
            if value is not MISSING:
                type.__setattr__(self.owner, key, value)
            elif self.get(key) is not MISSING:
                type.__delattr__(self.owner, key)
            return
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

    def is_unchanged(self) -> bool:
        now = items_of(self.live)
        return len(now) == len(self.before) and all(map(_is_same, now, self.before))

    def restore(self) -> None:
        live = self.live
        if not isinstance(live, types.CellType):
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(self.before)
        elif self.before:
            live.cell_contents = self.before[0]
        else:
            del live.cell_contents


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) in (int, float, str) and a == b)


def items_of(series: Any) -> list[Any]:
    if not isinstance(series, types.CellType):
        return list(series)
    try:
        return [series.cell_contents]
    except ValueError:
        return []


class ReadState:
    """The places that a call's Python has read, other than those of tensors."""

    def __init__(
        self, places: list[Place] | None = None, series: list[Any] | None = None
    ) -> None:
        self._places = [(table.live, key) for table, key in places or ()]
        self._series = series or []

    def snapshot(self) -> Callable[[], bool]:
        """The result says whether any has changed since now."""
        values = [dict.get(live, key, MISSING) for live, key in self._places]
        series = [Series("", live, items_of(live)) for live in self._series]

        def has_changed() -> bool:
            now = (dict.get(live, key, MISSING) for live, key in self._places)
            is_same = all(map(_is_same, now, values))
            return not (is_same and all(each.is_unchanged() for each in series))

        return has_changed


class Watch:
    """`code` is what may run besides the model's modules, and on which `arguments`. One
    that `is_strict` raises `Opaque`, and any other only notes the first such thing."""

    def __init__(
        self,
        model: nn.Module,
        code: Any = (),
        arguments: Any = (),
        device: torch.device | None = None,
        is_strict: bool = False,
    ) -> None:
        self.tables: dict[int, Table] = {}
        self.series: dict[int, Series] = {}
        self.opaque: str | None = None
        self._objects: dict[int, Table | None] = {}
        self._seen: dict[int, Any] = {}
        self._states: list[tuple[str, Any, inertness.Snapshot]] = []
        self._classes: set[type] = set()
        self._patches = contextlib.ExitStack()
        self._thread = threading.get_ident()
        # Until it is installed.
        self._roots: Any = model, code, arguments, device or torch.device("cpu")
        self._is_strict = is_strict
        self._given: set[int] = set()
        self._undoing: list[Callable[[], Any]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        assign = nn.Module.__setattr__
        (model, code, arguments, device), self._roots = self._roots, None

        def note_assignment(module: nn.Module, name: str, value: Any) -> None:
            assign(module, name, value)
            table = self._objects.get(id(module))
            if table is not None and threading.get_ident() == self._thread:
                table.assigned.add(name)

        go_back = randomness.bookmark(device)
        try:
            with self._patches, patched(nn.Module, "__setattr__", note_assignment):
                self.reach(arguments, "an argument")
                self._given = {*self.tables, *self.series}
                for name, module in model.named_modules():
                    self._add_module(module, name)
                for kind in _GLOBAL_HOOKS:
                    hooks = getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
                    self.reach(hooks, f"global {kind} hooks")
                self.reach(code, "the forward")
                self._log_reads(nn.Module)
                yield
        finally:
            self._undoing = [go_back, *self._list_undoing()]

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return assigned(self, "_thread", 0)

    def table(self, live: dict[Any, Any], name: str) -> Table:
        if id(live) not in self.tables:
            self.tables[id(live)] = Table(name, live, dict(dict.items(live)))
        return self.tables[id(live)]

    def list_writes(self) -> dict[Place, Any]:
        """The entries that have been set, or removed (`MISSING`), so far."""
        found = {}
        for table in list(self.tables.values()):
            for key in table.before | dict.fromkeys(dict.keys(table.live)):
                value = table.get(key)
                is_ours = table.owner is not None and str(key).startswith("__")
                if (
                    value is not table.before.get(key, MISSING) or key in table.assigned
                ) and not is_ours:
                    found[Place(table, key)] = value
        return found

    def list_reads(self) -> ReadState:
        places = [
            Place(table, key)
            for owner, table in self.tables.items()
            for key in table.read
            if owner not in self._given
            and not isinstance(table.before.get(key), Tensor)
        ]
        series = [s.live for key, s in self.series.items() if key not in self._given]
        return ReadState(places, series)

    def list_changed_states(self) -> list[tuple[str, Any]]:
        return [
            (name, live) for name, live, state in self._states if state.has_changed()
        ]

    def has_reached(self, value: Any) -> bool:
        return id(value) in self._seen

    def _note_opaque(self, name: str, value: Any) -> None:
        kind = type(value).__name__
        why = f"uses `{name}`, a {kind} whose changes dsx cannot take back"
        if self._is_strict:
            raise Opaque(why)
        self.opaque = self.opaque or f"the model {why}"

    def reach(
        self, value: Any, name: str, attributes: tuple[str, ...] | None = None
    ) -> None:
        """Of a class or a Python module, only the `attributes` if they are known."""
        if inertness.is_inert(value):
            return
        if isinstance(value, type | types.ModuleType):
            return self._reach_namespace(value, name, attributes)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict):
            self._read_whole(self.table(value, name))
            # A subclass may mirror its entries in attributes.
            if type(value) is not collections.OrderedDict:
                self.reach(getattr(value, "__dict__", None), name)
        elif isinstance(
            value, (tuple, frozenset, list, set, collections.deque, types.CellType)
        ):
            items = items_of(value)
            if not isinstance(value, tuple | frozenset):
                self.series[id(value)] = Series(name, value, items)
            for item in items:
                self.reach(item, name, attributes)
        elif isinstance(value, types.FunctionType):
            self._reach_function(value)
        elif (parts := inertness.list_parts(value)) is not None:
            self.reach(parts, name)
        elif (state := inertness.take_snapshot(value)) is not None:
            self._states.append((name, value, state))
        elif inertness.has_plain_state(value):
            self._reach_object(value, name)
        else:
            self._note_opaque(name, value)

    def _reach_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if inertness.is_installed(code.co_filename):
            # A library is trusted, but its decorator may hold the user's function.
            for name, cell in cells.items():
                for item in items_of(cell):
                    if isinstance(item, types.FunctionType):
                        self.reach(item, name)
            return
        names = inertness.list_names(code)
        for name in names.effects:
            self._note_opaque(name, function)
        for name, cell in cells.items():
            self.reach(cell, name, names.attributes)
        self.reach(
            (function.__defaults__, function.__kwdefaults__, vars(function)),
            function.__name__,
        )
        table = self.table(function.__globals__, "")
        for name in names.globals:
            self._read(table, name, names.attributes)
            if isinstance(
                value := table.get(name), type | types.ModuleType | types.FunctionType
            ):
                if inertness.may_have_effects(value):
                    self._note_opaque(name, value)
                self.reach(value, name, names.attributes)

    def _reach_namespace(
        self, owner: Any, name: str, attributes: tuple[str, ...] | None
    ) -> None:
        for each, live in inertness.list_namespaces(owner):
            table = self.table(live, name)
            table.owner = each if isinstance(each, type) else None
            used = (
                (*attributes, "__init__", "__call__", "forward", "backward")
                if attributes is not None
                else [key for key in table.before if not key.startswith("__")]
            )
            for key in used:
                if key in table.before:
                    self._read(table, key, attributes)

    def _reach_object(self, value: Any, name: str) -> None:
        kind = type(value)
        table = self.table(vars(value), name)
        self._reach_namespace(kind, kind.__name__, ())
        lookup: object = kind.__getattribute__
        plain = kind in self._classes or lookup is object.__getattribute__
        if plain and kind.__flags__ & inertness.HEAP_TYPE:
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
            for each, live in inertness.list_namespaces(type(module)):
                self.table(live, each.__name__).owner = each
            for key in _MEMBERS:
                self.table(state[key], name)
                self._read(table, key)

    def _read_whole(self, table: Table) -> None:
        for key in table.before:
            self._read(table, key)

    def _read(
        self, table: Table, key: Any, attributes: tuple[str, ...] | None = None
    ) -> None:
        value = table.before.get(key, MISSING)
        if key not in table.read and table.get(key) is value:
            table.read[key] = None
            self.reach(
                value, f"{table.name}.{key}" if table.name else str(key), attributes
            )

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
                    if not name.startswith("__"):
                        self.reach(getattr(type(owner), name, None), name)
            return get(owner, name)

        self._patches.enter_context(patched(kind, "__getattribute__", read))

    def _list_undoing(self) -> list[Callable[[], Any]]:
        steps: list[Callable[[], Any]] = [
            functools.partial(table.put, key, table.before.get(key, MISSING))
            for table, key in self.list_writes()
        ]
        steps += [
            each.restore for each in self.series.values() if not each.is_unchanged()
        ]
        return steps + [
            state.restore for *_, state in self._states if state.has_changed()
        ]

    def undo(self) -> None:
        """Takes back the changes that were made while it was installed."""
        while self._undoing:
            self._undoing.pop()()
