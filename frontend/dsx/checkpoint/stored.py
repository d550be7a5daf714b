"""A tensor that is still in its checkpoint."""

import torch

from dsx.native.devices import CPU
from dsx.state.lazy import Contents, LazyTensor


class StoredTensor(LazyTensor):
    key: str

    def __new__(
        cls, key: str, contents: Contents, shape: torch.Size, dtype: torch.dtype
    ) -> "StoredTensor":
        self = super().__new__(cls, contents, shape, dtype, CPU)
        self.key = key
        return self
