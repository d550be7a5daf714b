"""The most that the files which Python reads may hold. docs/limits.md lists these."""

import os
from pathlib import Path

from dsx.errors import Error

CONFIGURATION_BYTES = 1 << 20
CONFIGURATION_NESTING = 32
# A checkpoint's manifest and the index of safetensors files.
LISTING_BYTES = 1 << 28
# One rank's index in a checkpoint, which holds all that is not a tensor.
INDEX_BYTES = 1 << 30
VALUE_NESTING = 100

_BLOCK = 1 << 20


def read_file(path: Path, most: int, remedy: str) -> bytes:
    """Refuses a larger file unread, and a pipe or a device once it passes `most`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > most:
            raise Error(f"{path} has {size} bytes, and the limit is {most}; {remedy}")
        data = bytearray()
        while block := file.read(_BLOCK):
            data += block
            if len(data) > most:
                raise Error(f"{path} has more than the limit of {most} bytes; {remedy}")
    return bytes(data)
