"""The optimizers that DeepSpeed's scripts build in code."""

from dsx.deepspeed.ops import adam

__all__ = ["adam"]
