"""Runs dsx's hook for a library once the script has imported that."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By the module that it needs, each hook's module in dsx.hooks and its function.
_HOOKS = {
    "torch": ("pytorch", "take_over"),
    "accelerate": ("accelerate", "take_over"),
    "transformers.training_args": ("transformers", "take_over_arguments"),
    "transformers.trainer": ("transformers", "take_over_trainer"),
    "lightning": ("lightning", "take_over"),
}


class ImportHooks:
    """A finder for `sys.meta_path`. A hook imports both dsx and its library, so it
    waits until none of their modules is half imported."""

    def __init__(self) -> None:
        self._due: list[str] = []
        self._depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _HOOKS and name.partition(".")[0] != "dsx":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in others)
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
                if module.__name__ in _HOOKS:
                    self._due.append(module.__name__)
                while self._depth == 1 and self._due:
                    file, function = _HOOKS[self._due.pop(0)]
                    getattr(importlib.import_module(f"dsx.hooks.{file}"), function)()
            finally:
                self._depth -= 1

        loader.exec_module = exec_module
