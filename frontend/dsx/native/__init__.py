"""Loads the build of the C++ runtime that fits the installed PyTorch."""

import contextlib
import ctypes
import importlib.util
import platform
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from dsx.errors import Error
from dsx_build import releases


def get_torch() -> releases.Torch:
    return releases.Torch(Path(torch.__file__).parent, str(torch.__version__))


def _load() -> ModuleType:
    installed = get_torch()
    if problem := installed.find_problem():
        raise Error(problem)
    both = f"PyTorch {installed.version} under Python {platform.python_version()}"
    if (file := releases.find_runtime(installed)) is None:
        raise Error(f"dsx has no runtime for {both}; run `dsx-build` once to build it")
    spec = importlib.util.spec_from_file_location("dsx._runtime", file)
    assert spec is not None
    assert spec.loader is not None
    # A wheel brings Protobuf, which a runtime in the cache would not find.
    for library in (releases.RUNTIMES.parent / "lib").glob("libprotobuf.so.*"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(library))
    try:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Error(
            f"dsx's runtime does not load with {both} ({error}); run `dsx-build "
            "--force` to build one for this very PyTorch"
        ) from error
    return module


if TYPE_CHECKING:
    from dsx import _runtime as runtime
else:
    runtime = _load()

__all__ = ["get_torch", "runtime"]
