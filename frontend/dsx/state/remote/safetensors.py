"""A safetensors file at a URL. The library itself reads only what it can map."""

import functools
import json
import math
import operator
import struct
from collections.abc import Sequence

import safetensors
import safetensors.torch
import torch

from dsx import limits
from dsx.capture.log import find_strides
from dsx.errors import Error
from dsx.native.devices import CPU
from dsx.state import boxes
from dsx.state.lazy import Contents, LazyTensor
from dsx.state.remote.urls import Url

_BLOCK_BYTES = 16 << 20
# Of the header, which follows it.
_LENGTH = struct.Struct("<Q")


@functools.cache
def _find_dtype(name: str) -> torch.dtype:
    """Has the library read a file with an empty tensor, as its table is private."""
    entry = {"dtype": name, "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps({"": entry}).encode()
    return safetensors.torch.load(_LENGTH.pack(len(header)) + header)[""].dtype


def _read(file: Url, start: int, count: int) -> bytes:
    try:
        if len(data := file.read_range(start, count)) == count:
            return data
        problem = "is cut short"
    except FileNotFoundError:
        problem = "is missing"
    raise Error(
        f"weights: {file} {problem}. It must stay in place until the model's first call"
    )


def _fill(
    file: Url,
    start: int,
    shape: list[int],
    dtype: torch.dtype,
    own: Sequence[boxes.Box],
) -> None:
    strides = find_strides(shape)

    def find_byte(corner: Sequence[int]) -> int:
        return dtype.itemsize * sum(map(operator.mul, corner, strides))

    for box in own:
        for corner, target in boxes.limit(box, _BLOCK_BYTES):
            if target.numel():
                count = find_byte([n - 1 for n in target.shape]) + dtype.itemsize
                data = bytearray(_read(file, start + find_byte(corner), count))
                flat = torch.frombuffer(data, dtype=dtype)
                target.copy_(flat.as_strided(target.shape, strides))


def open_tensors(file: Url) -> dict[str, LazyTensor]:
    tensors = {}
    try:
        (length,) = _LENGTH.unpack(_read(file, 0, _LENGTH.size))
        if length > limits.LISTING_BYTES:
            raise ValueError(f"its header has {length} bytes")
        header = json.loads(_read(file, _LENGTH.size, length))
        header.pop("__metadata__", None)
        size = file.take_stamp()[0]
        for key, entry in header.items():
            shape, dtype = entry["shape"], _find_dtype(entry["dtype"])
            start, stop = (_LENGTH.size + length + at for at in entry["data_offsets"])
            fits = stop - start == math.prod(shape) * dtype.itemsize
            if not fits or min([*shape, *entry["data_offsets"]]) < 0 or stop > size:
                raise ValueError(f"`{key}` does not fit its bytes")
            fill = functools.partial(_fill, file, start, shape, dtype)
            tensors[key] = LazyTensor(Contents(fill), shape, dtype, CPU)
    except (
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise Error(
            f"weights: cannot read {file} as safetensors: {error}. Copy it again"
        ) from None
    return tensors
