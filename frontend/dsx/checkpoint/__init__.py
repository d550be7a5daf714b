"""Checkpoints that are free of any layout. docs/checkpoints.md has the format."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.checkpoint.storage import StorageReader


def make_storage_reader(path: str | os.PathLike[str]) -> "StorageReader":
    """Lets `torch.distributed.checkpoint.load` read what `dsx.save` wrote to a folder
    or a URL."""
    from dsx.checkpoint.storage_reader import Storage  # Slow to import.

    return Storage(path)
