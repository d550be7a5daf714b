"""Puts other tensors in the places of a module's parameters, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, nn


class Slots:
    """The distinct parameters of `module`, and each place of it that holds one."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = list(module.parameters())
        numbers = {id(p): number for number, p in enumerate(self.parameters)}
        self._places = [
            (owner._parameters, key, numbers[id(parameter)])
            for owner in module.modules()
            for key, parameter in owner._parameters.items()
            if parameter is not None
        ]

    def dress(self, weights: Sequence[Tensor]) -> None:
        """Models mark their parameters with attributes, and ask if they are ones."""
        for weight, parameter in zip(weights, self.parameters, strict=True):
            for key, value in vars(parameter).items():
                if isinstance(value, (int, float, str)):
                    vars(weight)[key] = value
            vars(weight)["_is_param"] = True

    @contextlib.contextmanager
    def filled(self, weights: Sequence[Tensor]) -> Iterator[None]:
        before = [table[key] for table, key, _ in self._places]
        for table, key, number in self._places:
            table[key] = weights[number]  # type: ignore[assignment]
        try:
            yield
        finally:
            for (table, key, _), parameter in zip(self._places, before, strict=True):
                table[key] = parameter
