"""Runs dsx's hook for a library once the script has imported that."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dsx_hook.deepspeed import DeepSpeedFinder

# By the module that they need, each hook's module in dsx.hooks and its function.
_HOOKS = {
    "torch": ["pytorch.take_over"],
    "accelerate": ["accelerate.take_over", "zero_stage.watch_plugins"],
    "transformers.integrations.deepspeed": ["zero_stage.watch_configurations"],
    "transformers.modeling_utils": ["pretrained.take_over_loading"],
    "transformers.training_args": [
        "transformers.take_over_arguments",
        "zero_stage.watch_arguments",
    ],
    "transformers.trainer": ["transformers.take_over_trainer"],
    "safetensors.torch": ["safetensors.take_over"],
    "lightning": ["lightning.take_over"],
    "lightning_fabric": ["lightning.take_over"],
    "pytorch_lightning": ["lightning.take_over"],
}


class ImportHooks(DeepSpeedFinder):
    """A finder for `sys.meta_path`. A hook imports both dsx and its library, so it
    waits until none of their modules is half imported."""

    def __init__(self) -> None:
        self._due: list[str] = []
        self._depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _HOOKS and name.partition(".")[0] != "dsx":
            return super().find_spec(name, path, target)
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
                self._due += _HOOKS.get(module.__name__, [])
                while self._depth == 1 and self._due:
                    file, function = self._due.pop(0).split(".")
                    getattr(importlib.import_module(f"dsx.hooks.{file}"), function)()
            finally:
                self._depth -= 1

        loader.exec_module = exec_module
