"""Lightning: each Trainer and Fabric gets dsx's strategy."""

from dsx.lightning.connectors import hook_connectors as take_over

__all__ = ["take_over"]
