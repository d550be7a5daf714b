"""dsx: a compiler for distributed PyTorch training."""

import importlib
from typing import Any

from dsx import checkpoint, data, deepspeed, nn, optim
from dsx.api.compile import compile, data_shard, no_sync
from dsx.api.explain import explain
from dsx.api.export import export
from dsx.api.forward_backward import forward_backward
from dsx.api.iter_weights import iter_weights
from dsx.api.metrics import metrics
from dsx.api.offloaded import offloaded
from dsx.capture.sharding_rules import register_sharding
from dsx.checkpoint.load import load
from dsx.checkpoint.save import save
from dsx.deepspeed import initialize
from dsx.errors import AnomalyError, Error
from dsx.execution.comm_hook import GradientBucket
from dsx.model.whole_parameters import gathered
from dsx.state.meta import recorder

__all__ = [
    "AnomalyError",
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
    "iter_weights",
    "load",
    "metrics",
    "nn",
    "no_sync",
    "offloaded",
    "optim",
    "register_sharding",
    "save",
]

recorder.watch()


def __getattr__(name: str) -> Any:
    # These are for libraries that are optional and slow to import.
    if name in ("hf", "lightning"):
        return importlib.import_module(f"dsx.{name}")
    # For `import dsx as deepspeed`.
    if name in deepspeed.__all__ or name in deepspeed.ABSENT:
        return getattr(deepspeed, name)
    raise AttributeError(f"module 'dsx' has no attribute {name!r}")
