"""Python values as JSON, with their tensors set aside. Unlike a pickle, this can
name no code."""

import base64
import collections
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsx import limits
from dsx.errors import Error
from dsx.native.devices import CPU
from dsx.state.lazy import Contents, LazyTensor

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}


class StoredTensor(LazyTensor):
    """A tensor that is still in its checkpoint."""

    key: str

    def __new__(
        cls, key: str, contents: Contents, shape: torch.Size, dtype: torch.dtype
    ) -> "StoredTensor":
        self = super().__new__(cls, contents, shape, dtype, CPU)
        self.key = key
        return self


def encode(
    value: Any, name: str, keep: Callable[[str, torch.Tensor], str], depth: int = 0
) -> Any:
    """`keep` takes each tensor with its dotted name, and gives the key to it."""
    if depth > limits.VALUE_NESTING:
        raise Error(
            f"`{name:.40}...` nests deeper than a checkpoint's limit of "
            f"{limits.VALUE_NESTING} levels, or holds itself; flatten it"
        )

    def within(step: object, item: Any) -> Any:
        return encode(item, f"{name}.{step}" if name else str(step), keep, depth + 1)

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is list:
        return [within(*item) for item in enumerate(value)]
    if kind in _SEQUENCES.values():
        return {kind.__name__: [within(*item) for item in enumerate(value)]}
    if kind in _MAPPINGS.values():
        pairs = [[within("key", key), within(key, item)] for key, item in value.items()]
        return {kind.__name__: pairs}
    if isinstance(value, torch.Tensor):
        return {"tensor": keep(name, value)}
    if kind is torch.Size:
        return {"Size": list(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Path):
        return {"Path": str(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and (
        value.dtype.kind in "biufcSU"
    ):
        shape = list(value.shape) if kind is np.ndarray else None
        return {"numpy": [value.dtype.str, shape, within("", value.tobytes())]}
    raise Error(
        f"`{name}` is a {kind.__qualname__}, and a checkpoint holds no objects. Pass "
        "numbers, strings, bytes, paths, tensors and arrays, in plain lists, tuples, "
        "sets and dicts, such as an object's state_dict()"
    )


def decode(value: Any, find: Callable[[str], torch.Tensor]) -> Any:
    """`find` gives the tensor for a key."""
    if isinstance(value, list):
        return [decode(item, find) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, encoded),) = value.items()
    content = decode(encoded, find)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    if tag == "numpy":
        element, shape, data = content
        array = np.frombuffer(data, element).copy()
        return array[0] if shape is None else array.reshape(shape)
    makers: dict[str, Callable[[Any], Any]] = {
        "tensor": find,
        "float": float,
        "Size": torch.Size,
        "bytes": base64.b64decode,
        "Path": Path,
    }
    return makers[tag](content)


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of what `decode` gave, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in _MAPPINGS.values():
        return type(value)({k: map_tensors(v, change) for k, v in value.items()})
    if type(value) in (list, *_SEQUENCES.values()):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def read_tensors(value: Any) -> Any:
    return map_tensors(value, StoredTensor.read)
