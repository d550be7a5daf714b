"""Divides gradients by the number of accumulation steps exactly once, whether a script
calls `engine.backward(loss)` or `loss.backward()`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dsx.capture.structure import flatten, unflatten

# For all engines, since one's backward may cross another's model. Autograd has threads
# of its own, which must see it too.
_is_loss_divided = False


@contextlib.contextmanager
def divided_already() -> Iterator[None]:
    global _is_loss_divided
    before, _is_loss_divided = _is_loss_divided, True
    try:
        yield
    finally:
        _is_loss_divided = before


class _Divide(torch.autograd.Function):
    """A hook would not do: past a graph break, one output may follow from another."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, steps: int) -> torch.Tensor:
        ctx.steps = steps
        # Not a view, so that a script may change it in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient if _is_loss_divided else gradient / ctx.steps, None


def divide_gradients(outputs: Any, steps: int) -> Any:
    """The same outputs, whose gradients are divided on their way into the model."""
    named: list[tuple[str, Any]] = []
    outline = flatten(outputs, "the output", named)
    aliases = {
        id(leaf): _Divide.apply(leaf, steps)
        for _, leaf in named
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None
    }
    return unflatten(outline, (aliases.get(id(leaf), leaf) for _, leaf in named))
