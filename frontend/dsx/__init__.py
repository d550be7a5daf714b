"""dsx: a compiler for distributed PyTorch training."""

import importlib
from typing import Any

from dsx import checkpoint, data, deepspeed, nn, optim
from dsx.accumulation import forward_backward
from dsx.checkpoint.loading import load
from dsx.checkpoint.saving import save
from dsx.comm_hook import GradientBucket
from dsx.compiling import compile, data_shard, no_sync
from dsx.deepspeed import initialize
from dsx.errors import Error
from dsx.exporting import export
from dsx.gathering import gathered
from dsx.measuring import metrics
from dsx.meta import recording
from dsx.offloading import offloaded
from dsx.report import explain

__all__ = [
    "Error",
    "GradientBucket",
    "checkpoint",
    "compile",
    "data",
    "data_shard",
    "explain",
    "export",
    "forward_backward",
    "gathered",
    "initialize",
    "load",
    "metrics",
    "nn",
    "no_sync",
    "offloaded",
    "optim",
    "save",
]

recording.watch()


def __getattr__(name: str) -> Any:
    # It needs transformers, which is optional and slow to import.
    if name == "hf":
        return importlib.import_module("dsx.hf")
    # For `import dsx as deepspeed`.
    if name in deepspeed.__all__ or name in deepspeed.ABSENT:
        return getattr(deepspeed, name)
    raise AttributeError(f"module 'dsx' has no attribute {name!r}")
