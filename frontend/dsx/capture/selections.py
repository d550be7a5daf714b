"""Captures `x[mask]`, `nonzero` and their like, if no parameter has a part in the mask.

Such a mask can be computed at once, from the call's arguments. Its indices become
further arguments of the graph, whose length is a symbol. The Python sees true sizes.
"""

from typing import Any

import torch
from torch import Tensor

from dsx.capture.calls import Calls
from dsx.capture.evaluation import compute
from dsx.capture.inference import outside_modes
from dsx.capture.request import Request

NOT_SELECTED: Any = object()

_LISTING = ("nonzero", "argwhere", "where")
_INDEXING = ("__getitem__", "__setitem__")
NAMES = (*_LISTING, *_INDEXING, "masked_select")


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool and value.dim() > 0


def _count_dims(item: Any) -> int:
    """Those that an item of an index, other than an ellipsis, stands for."""
    if item is None or isinstance(item, bool):
        return 0
    return item.dim() if _is_mask(item) else 1


class Selections:
    """Those of one call."""

    def __init__(self, calls: Calls, request: Request) -> None:
        self._calls, self._request = calls, request

    def call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of one of the functions in `NAMES`, or else `NOT_SELECTED`."""
        if "out" in kwargs or not args:
            return NOT_SELECTED
        if name in _INDEXING:
            return self._index(function, args)
        if name == "masked_select":
            mask = args[1] if args[1:] else kwargs["mask"]
            if not _is_mask(mask):
                return NOT_SELECTED
            values, _ = self._calls.call(torch.broadcast_tensors, (args[0], mask), {})
            pair = values, self._calls.call(Tensor.expand_as, (mask, values), {})
            if (result := self._index(Tensor.__getitem__, pair)) is NOT_SELECTED:
                return self._calls.call(Tensor.__getitem__, pair, {})
            return result
        if len(args) > 1 or (name == "where" and kwargs):
            return NOT_SELECTED
        if (found := self._evaluate(args[0])) is None:
            return NOT_SELECTED
        with outside_modes(self._calls.device):
            result = function(found[0], **kwargs)
        if isinstance(result, Tensor):
            return self._admit(result, found[1], grows=True)
        return tuple(self._admit(each, found[1], grows=True) for each in result)

    def _find_sources(self, mask: Tensor) -> list[Tensor] | None:
        """The real tensors that give it its values, if that is all it takes."""
        calls = self._calls
        if (number := calls.follower.find(mask)) < 0:
            sources = [mask]
        elif (found := calls.log.find_sources([number], calls.position)) is not None:
            sources = [calls.values[each] for each in found]
        else:
            return None
        return sources if all(map(self.can_read, sources)) else None

    def can_read(self, tensor: Tensor) -> bool:
        """Whether one from before the call has, now, the values that the graph sees."""
        request = self._request
        if tensor.is_meta or type(tensor) is not Tensor or not request.reads_values:
            return False
        # The program of an earlier micro-batch may have yet to change any other.
        return not request.loss_only or self._calls.is_argument(tensor)

    def _evaluate(self, mask: Tensor) -> tuple[Tensor, bool] | None:
        """Its values, and whether they come from the arguments."""
        calls = self._calls
        if (sources := self._find_sources(mask)) is None:
            return None
        if (number := calls.follower.find(mask)) >= 0:
            mask = compute(calls, [number], calls.position)[number]
        return mask, any(map(calls.is_argument, sources))

    def _admit(self, indices: Tensor, varies: bool, grows: bool) -> Tensor:
        # In memory of its own, since the Python may go on to change it.
        with outside_modes(self._calls.device):
            indices = indices.clone(memory_format=torch.contiguous_format)
        if varies:
            name = self._request.add_selection(indices, grows)
            self._calls.add_argument(name, self._request.tensors)
        return indices

    def _index(self, function: Any, args: Any) -> Any:
        tensor, index, *values = args
        items = index if type(index) is tuple else (index,)
        if not any(map(_is_mask, items)):
            return NOT_SELECTED
        # That is a `masked_fill`, whose sizes depend on nothing.
        if values and (not isinstance(values[0], Tensor) or values[0].dim() == 0):
            return NOT_SELECTED
        masks = {at: self._evaluate(x) for at, x in enumerate(items) if _is_mask(x)}
        if not all(masks.values()):
            return NOT_SELECTED
        shape = self._calls.call(Tensor.size, (tensor,), {})
        rest = len(shape) - sum(_count_dims(x) for x in items if x is not ...)
        dim, replaced = 0, []
        for at, item in enumerate(items):
            if (found := masks.get(at)) is None:
                replaced.append(item)
            else:
                mask, varies = found
                if tuple(mask.shape) != tuple(shape[dim : dim + mask.dim()]):
                    return NOT_SELECTED
                with outside_modes(self._calls.device):
                    columns = mask.nonzero(as_tuple=True)
                replaced += [self._admit(x, varies, grows=dim == 0) for x in columns]
            dim += rest if item is ... else _count_dims(item)
        return self._calls.call(function, (tensor, tuple(replaced), *values), {})
