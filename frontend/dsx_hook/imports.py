"""Runs a hook for a library once the script has imported that."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHooks:
    """A finder for the front of `sys.meta_path`. A hook imports both dsx and its
    library, so it waits until none of their modules is half imported."""

    def __init__(self, hooks: Mapping[str, Sequence[Callable[[], None]]]) -> None:
        """`hooks` go by the module that they need."""
        self._hooks = hooks
        self._due: list[Callable[[], None]] = []
        self._depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks and name.partition(".")[0] != "dsx":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self._depth += 1
            try:
                execute(module)
                self._due += self._hooks.get(module.__name__, [])
                while self._depth == 1 and self._due:
                    self._due.pop(0)()
            finally:
                self._depth -= 1

        loader.exec_module = exec_module
