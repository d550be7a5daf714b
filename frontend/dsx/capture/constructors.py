"""Modules that a forward builds, as to swap one for another with the same weights.

A parameter cannot be made of a stand-in, so a constructor's own tensors are real.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from dsx.capture.locations import walk_model
from dsx.capture.signals import UntraceableError
from dsx.capture.structure import list_leaves
from dsx.capture.tracked import Tracked
from dsx.native.memory import find_storage


def _is_in_constructor() -> bool:
    return any(
        frame.f_code.co_name == "__init__"
        and isinstance(frame.f_locals.get("self"), nn.Module)
        for frame in walk_model(sys._getframe(1))
    )


class Constructors:
    def __init__(self) -> None:
        # The storages that they have made, by their addresses.
        self._made: dict[int, Any] = {}

    def _is_made(self, leaf: Any) -> bool:
        return (
            bool(self._made)
            and type(leaf) in (Tensor, nn.Parameter)
            and find_storage(leaf) in self._made
        )

    def owns(self, leaves: list[Any]) -> bool:
        """Whether a call with these arguments is a constructor's own affair."""
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor | Tracked)]
        made: list[Any] = list(filter(self._is_made, given))
        if len(made) == len(given) and _is_in_constructor():
            return True
        if any(isinstance(x, nn.Parameter) or x.requires_grad for x in made):
            raise UntraceableError(
                "the forward builds a module and uses its weights; build it beforehand"
            )
        # The graph reads these later, so it has to hear of any change to them.
        for tensor in made:
            self._made.pop(find_storage(tensor), None)
        return False

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        for leaf in list_leaves(result):
            if isinstance(leaf, Tensor) and not leaf.is_sparse:
                self._made[find_storage(leaf)] = leaf.untyped_storage()
        return result
