"""One call of a model, taken apart into its tensors and everything else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsx.capture.structure import Outline, flatten, unflatten

# The Hugging Face loss's denominator differs at every step.
_COUNT = "num_items_in_batch"


def take_apart(
    args: Sequence[Any], kwargs: Mapping[str, Any], target: Any
) -> tuple[list[Outline], list[tuple[str, Any]]]:
    leaves: list[tuple[str, Any]] = []
    parts = {"args": tuple(args), "": dict(kwargs), "target": target}
    return [flatten(part, name, leaves) for name, part in parts.items()], leaves


class Request:
    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_fn: Callable[[Any, Any], Tensor] | None,
        target: Any,
    ) -> None:
        if type(kwargs.get(_COUNT)) is int:
            devices = (
                v.device for v in (*args, *kwargs.values()) if torch.is_tensor(v)
            )
            count = torch.full((), kwargs[_COUNT], device=next(devices, None))
            kwargs = {**kwargs, _COUNT: count}
        self.loss_fn = loss_fn
        self.outlines, leaves = take_apart(args, kwargs, target)
        self.names = [name for name, _ in leaves]
        self.tensors: list[Tensor] = [tensor for _, tensor in leaves]

    def rebuild(self, tensors: Iterable[Tensor]) -> list[Any]:
        """Copies of the arguments, keywords and target that hold other tensors."""
        leaves = iter(tensors)
        return [unflatten(outline, leaves) for outline in self.outlines]
