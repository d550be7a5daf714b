"""dsx: a compiler for distributed PyTorch training."""

from dsx.errors import Error

__all__ = ["Error"]
