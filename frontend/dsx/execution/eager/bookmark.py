"""The state that a forward with eager modules may change, as it was before."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture import randomness


class Bookmark:
    """Of `modules`, by their paths, it keeps buffers, attributes and the lengths of
    lists. `tensors` are others that the forward changes in place."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        tensors: Iterable[Tensor],
        device: torch.device,
    ) -> None:
        self._reset_generators = randomness.bookmark(device)
        self._buffers = {
            name: (buffer, buffer.detach().clone())
            for path, module in modules.items()
            for name, buffer in module.named_buffers(path)
            if buffer.layout == torch.strided
        }
        self._others = [(tensor, tensor.detach().clone()) for tensor in tensors]
        members = [each for module in modules.values() for each in module.modules()]
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, dict(table))
            for each in members
            for table in (vars(each), each._buffers)
        ]
        self._lists = [
            (value, len(value))
            for _, table in self._tables
            for value in table.values()
            if type(value) is list
        ]

    def go_back(self) -> None:
        self._reset_generators()
        for tensor, values in (*self._buffers.values(), *self._others):
            if tensor.shape == values.shape and not tensor.equal(values):
                tensor.detach().copy_(values)
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
        for items, length in self._lists:
            del items[length:]
