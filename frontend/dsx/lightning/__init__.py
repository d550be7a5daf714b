"""Lightning's Trainer and Fabric on compiled models."""

from dsx.lightning.connectors import Strategy

__all__ = ["Strategy"]
