"""Chooses the smallest modules to run eagerly, from the failures of traces."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

# After this many layers have broken alike, the rest are taken to. Each costs a trace.
_MOST_ALIKE = 4


class Break(NamedTuple):
    """`reason` starts with the source line. `widening` says why a smaller module
    would not do."""

    reason: str
    widening: str = ""


@dataclass
class Lessons:
    """What running earlier graphs has shown of modules, by their paths."""

    # Its results' sizes are not the function of its arguments' that they seemed.
    static: set[str] = field(default_factory=set)
    # It cannot be an op of its own, and why.
    unfit: dict[str, str] = field(default_factory=dict)


def _ascend(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


class Breaks:
    """The eager modules of one capture. The model itself has the path ""."""

    def __init__(self, model: nn.Module, lessons: Lessons) -> None:
        self.eager: dict[str, Break] = {}
        self.static = lessons.static
        # Whether to look after each module for what is otherwise seen at the end.
        self.careful = False
        self._unfit = dict(lessons.unfit)
        self._modules = dict(model.named_modules())

    def lies_within(self, path: str) -> bool:
        """Whether that module is eager or holds one that is."""
        return any(path in _ascend(eager) for eager in self.eager)

    def add(self, path: str, reason: str) -> None:
        """The trace failed in the module at `path`."""
        self._enclose(path, Break(reason))

    def widen(self, path: str, why: str) -> None:
        """The eager module at `path` cannot be an op of its own."""
        self._unfit[path] = why
        self._enclose(path, self.eager.pop(path))

    def _enclose(self, path: str, found: Break) -> None:
        for outer in _ascend(path):
            if outer in self._unfit:
                widening = f"`{outer}` {self._unfit[outer]}"
                found = found._replace(widening=widening)
            elif outer not in self.eager and self._is_callable(outer):
                self.eager[outer] = found
                self._add_alike(outer)
                return
        self.eager[""] = found

    def _is_callable(self, path: str) -> bool:
        module = self._modules.get(path)
        return module is not None and type(module).forward is not nn.Module.forward

    def _add_alike(self, path: str) -> None:
        def describe(name: str) -> tuple[type, str]:
            return type(self._modules[name]), re.sub(r"\d+", "", name)

        found, own = self.eager[path], describe(path)
        alike = [name for name in self._modules if describe(name) == own]
        if sum(name in self.eager for name in alike) < _MOST_ALIKE:
            return
        for name in alike:
            if name not in self._unfit:
                self.eager.setdefault(name, found)
