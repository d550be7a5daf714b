"""`deepspeed.checkpointing`: PyTorch's activation checkpointing, which dsx follows."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from dsx.errors import Error

__all__ = [
    "checkpoint",
    "configure",
    "is_configured",
    "non_reentrant_checkpoint",
    "reset",
]

_is_configured = False


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As in DeepSpeed, a sequence of one result gives that result."""
    results = torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=False, **kwargs
    )
    if not isinstance(results, tuple | list):
        return results
    return results[0] if len(results) == 1 else tuple(results)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any, *args: Any, **keywords: Any) -> None:
    """The other arguments say where saved activations lie, which dsx plans itself."""
    global _is_configured
    if mpu_ is not None:
        raise Error(
            "checkpointing.configure takes no `mpu_`, as dsx splits the model itself; "
            "pass None"
        )
    _is_configured = True


def is_configured() -> bool:
    return _is_configured


def reset() -> None:
    """There are no buffers to free between calls."""
