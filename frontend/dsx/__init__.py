"""dsx: a compiler for distributed PyTorch training."""

from dsx import nn, optim
from dsx.accumulation import forward_backward
from dsx.comm_hook import GradientBucket
from dsx.compiling import compile, data_shard, no_sync
from dsx.errors import Error
from dsx.exporting import export
from dsx.gathering import gathered
from dsx.report import explain

__all__ = [
    "Error",
    "GradientBucket",
    "compile",
    "data_shard",
    "explain",
    "export",
    "forward_backward",
    "gathered",
    "nn",
    "no_sync",
    "optim",
]
