"""`deepspeed.comm`, which is `torch.distributed` and two more names."""

from typing import Any

import torch.distributed

from dsx.deepspeed.accelerator import get_local_rank
from dsx.deepspeed.launch import init_distributed

__all__ = ["get_local_rank", "init_distributed"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.distributed, name)
