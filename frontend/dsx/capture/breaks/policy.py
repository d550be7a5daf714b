"""Chooses the smallest modules to run eagerly, from the failures of traces."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

# After this many layers have broken alike, the rest are taken to. Each costs a trace.
_MOST_ALIKE = 4


class Break(NamedTuple):
    """`reason` starts with the source line. `widening` says why a smaller module
    would not do."""

    reason: str
    widening: str = ""
    # Whether later calls are to have it too.
    is_lasting: bool = True
    # Whether the code hands tensors to other code than PyTorch's.
    needs_memory: bool = False


def _ascend(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


class Breaks:
    """The eager modules of a model in one mode, by their paths. A module for which
    `is_too_large` holds is none, since its weights would be gathered all at once."""

    def __init__(
        self, model: nn.Module, is_too_large: Callable[[nn.Module], bool]
    ) -> None:
        self._is_too_large = is_too_large
        self.eager: dict[str, Break] = {}
        # Why the model's own forward is to run eagerly in the next call.
        self.whole: Break | None = None
        # Their results' sizes are not the function of their arguments' that they
        # seemed.
        self.static: set[str] = set()
        # They cannot be ops of their own, and why.
        self._unfit: dict[str, str] = {}
        self._model = model
        self._modules: dict[str, nn.Module] = {}

    def list_modules(self) -> dict[int, str]:
        """The paths of the eager modules, by their ids."""
        found = dict(self._model.named_modules()) if self.eager else {}
        return {id(found[path]): path for path in self.eager if path in found}

    def take_whole(self) -> Break | None:
        whole, self.whole = self.whole, None
        return whole

    def add(self, path: str, cause: Break) -> Break:
        """The trace failed in the module at `path`."""
        return self._enclose(path, cause)

    def widen(self, path: str, why: str) -> Break:
        """The eager module at `path` cannot be an op of its own."""
        self._unfit[path] = why
        return self._enclose(path, self.eager.pop(path))

    def _enclose(self, path: str, found: Break) -> Break:
        self._modules = dict(self._model.named_modules())
        for outer in _ascend(path):
            if outer in self._unfit:
                widening = f"`{outer}` {self._unfit[outer]}"
                found = found._replace(widening=widening)
            elif outer not in self.eager and self._is_callable(outer):
                if self._is_too_large(self._modules[outer]):
                    widening = (
                        f"`{outer}` has layers that can be compiled by themselves"
                    )
                    found = found._replace(widening=widening)
                    break
                self.eager[outer] = found
                self._add_alike(outer)
                return found
        self.whole = found
        return found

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
