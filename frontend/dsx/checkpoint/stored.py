"""A tensor that is still in its checkpoint."""

import functools
from typing import TYPE_CHECKING

from dsx.devices import CPU
from dsx.state.lazy import Contents, LazyTensor

if TYPE_CHECKING:
    from dsx.checkpoint.reading import Reader


class StoredTensor(LazyTensor):
    key: str

    def __new__(cls, reader: "Reader", key: str) -> "StoredTensor":
        contents = Contents(functools.partial(reader.fill, key))
        self = super().__new__(cls, contents, *reader.describe(key), CPU)
        self.key = key
        return self
