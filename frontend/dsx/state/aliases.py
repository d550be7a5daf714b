"""The storage of a parameter that other tensors share: the script's views of it, or
another parameter.

Those would be left behind if the parameter moved into its bucket. So for as long as
they live, the storage stays the parameter's home, and the bucket has a copy.
"""

import weakref

import torch

from dsx.native.memory import count_users, find_storage


def find_span(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    first = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps)
    stop = first + length if tensor.numel() else first
    return range(first * tensor.itemsize, stop * tensor.itemsize)


def overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


class _Storage:
    def __init__(self) -> None:
        self.homes = weakref.WeakSet[Home]()
        # The tensors on it that are the homes' own, or their parameters.
        self.users = 0


_storages = weakref.WeakValueDictionary[int, _Storage]()


class Home:
    """One parameter's elements in such a storage.

    Attributes:
        ties: the homes that have some of the same elements.
    """

    def __init__(self, values: torch.Tensor, parameter: torch.Tensor, stays: bool):
        """`stays` is whether the parameter itself goes on referring to the storage."""
        self.values, self.parameter = values.data, parameter
        self._span, self._users = find_span(values), 1 + stays
        key = find_storage(values)
        self._storage = _storages.setdefault(key, _Storage())
        self.ties = weakref.WeakSet[Home]()
        for other in self._storage.homes:
            if overlap(self._span, other._span):
                self.ties.add(other)
                other.ties.add(self)
        self._storage.homes.add(self)
        self._storage.users += self._users

    def __del__(self) -> None:
        self._storage.users -= self._users

    def is_needed(self) -> bool:
        return bool(self.ties) or count_users(self.values) > self._storage.users

    def write(self, new: torch.Tensor, before: torch.Tensor | None) -> None:
        """`new` was made of the values `before`. What a tie has added since stays."""
        if before is not None:
            new = new.where(self.values == before, self.values + (new - before))
        self.values.copy_(new)
