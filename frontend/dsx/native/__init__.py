"""Loads the C++ runtime, which works only with the PyTorch it was built against."""

import torch

from dsx.errors import Error

_REMEDY = "reinstall dsx with `pip install --no-build-isolation --no-cache-dir`"

try:
    from dsx import _runtime as runtime
except ImportError as error:
    raise Error(
        f"dsx's runtime does not load with PyTorch {torch.__version__} ({error}); "
        f"it is not built, or was built for another PyTorch: {_REMEDY}"
    ) from error

if torch.__version__.split(".")[:2] != runtime.torch_version.split("."):
    raise Error(
        f"dsx was built for PyTorch {runtime.torch_version} but this is "
        f"{torch.__version__}; install that version, or {_REMEDY}"
    )

__all__ = ["runtime"]
