"""Finds the denominator of a mean cross-entropy while a model runs eagerly."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss)
# With numbers for their other arguments, these leave a scalar a mean.
_SCALINGS = {
    *("mul", "mul_", "div", "div_", "true_divide", "to", "float", "double", "type"),
    *("clone", "contiguous", "mean", "sum", "reshape", "view", "squeeze"),
    *("__mul__", "__rmul__", "__imul__", "__truediv__", "__itruediv__"),
}


def _count_targets(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    target, weight = given["target"], given["weight"]
    is_legacy = given["size_average"] is not None or given["reduce"] is not None
    if given["reduction"] != "mean" or is_legacy or target.is_floating_point():
        return None
    counted = target != given["ignore_index"]
    return (counted if weight is None else weight[target * counted] * counted).sum()


class Means(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # The tensor keeps its id in use.
        self._counts: dict[int, tuple[Tensor, Tensor]] = {}

    def get_count(self, loss: Any) -> Tensor | None:
        """The number of targets, if `loss` is a constant multiple of their mean."""
        return self._counts[id(loss)][1] if id(loss) in self._counts else None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        count, name = None, getattr(func, "__name__", "")
        if func in _LOSSES:
            count = _count_targets(func, args, kwargs)
        elif name in _SCALINGS and sum(map(torch.is_tensor, args)) == 1:
            count = self.get_count(args[0])
        elif name.startswith("__i") or (name.endswith("_") and name[-2] != "_"):
            self._counts.pop(id(result), None)
        if count is not None:
            self._counts[id(result)] = result, count
        return result
