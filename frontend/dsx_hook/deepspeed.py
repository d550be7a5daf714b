"""Makes `deepspeed` and every module under it dsx's, whether or not it is installed."""

import importlib
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

VERSION = "0.20.4"
"""The release whose results dsx gives."""


class DeepSpeedFinder:
    """For `sys.meta_path`. Only loading a module imports dsx."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        loader: Any = self
        return ModuleSpec(name, loader, origin=__file__, is_package=True)

    def create_module(self, spec: ModuleSpec) -> None:
        """A plain one will do."""

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module("dsx.hooks.deepspeed").fill(module)
        if module.__name__ == "deepspeed":
            vars(module).update(__version__=VERSION, __file__=__file__)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Libraries ask for the metadata too. A list of all packages has none."""
        if (getattr(context, "name", None) or "").lower() != "deepspeed":
            return
        # It is slow to import, and the caller has done that.
        from importlib.metadata import Distribution

        class DeepSpeed(Distribution):
            def read_text(self, filename: str) -> str | None:
                text = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\n"
                return text if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise NotImplementedError("dsx's `deepspeed` has no files")

        yield DeepSpeed()
