"""dsx: a compiler for distributed PyTorch training."""

from dsx import checkpoint, nn, optim
from dsx.accumulation import forward_backward
from dsx.checkpoint.loading import load
from dsx.checkpoint.saving import save
from dsx.comm_hook import GradientBucket
from dsx.compiling import compile, data_shard, no_sync
from dsx.errors import Error
from dsx.exporting import export
from dsx.gathering import gathered
from dsx.offloading import offloaded
from dsx.report import explain

__all__ = [
    "Error",
    "GradientBucket",
    "checkpoint",
    "compile",
    "data_shard",
    "explain",
    "export",
    "forward_backward",
    "gathered",
    "load",
    "nn",
    "no_sync",
    "offloaded",
    "optim",
    "save",
]
