"""The widest break: the graph hands out the weights, and the model runs eagerly."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from dsx.capture.breaks.policy import Break
from dsx.capture.breaks.probing import run_aside
from dsx.capture.breaks.quarantine import Quarantine
from dsx.capture.breaks.slots import Slots
from dsx.capture.graph import Call, Graph
from dsx.capture.guards import describe_tensor
from dsx.capture.interception import CHECKPOINT
from dsx.capture.locations import blame
from dsx.capture.modes import Modes
from dsx.capture.patching import patched
from dsx.capture.request import Request
from dsx.capture.trace import Trace

# What errors say that come from tracing and not from a fault in the model.
_OF_TRACING = re.compile(r"fake|meta|symbolic|sym[_a-z]|subclass|data.?p(oin)?t", re.I)


def _describe_call(model: nn.Module, request: Request) -> Any:
    """Loosely, since any call can run this way. Others get their own capture."""
    args, keywords, _ = request.outlines
    kinds = [{k: type(v) for k, v in each.items.items()} for each in (args, keywords)]  # type: ignore[union-attr]
    with torch._C.DisableTorchFunction():
        parameters = list(map(describe_tensor, model.parameters()))
    return kinds, parameters, model.training, torch.is_grad_enabled()


class WholeGraph(Graph):
    """`trace` is that of a forward that returns `slots.parameters`."""

    def __init__(
        self, trace: Trace, request: Request, slots: Slots, cause: Break
    ) -> None:
        super().__init__(trace, [])
        self.has_breaks = True
        self.cause = cause
        self.slots = slots
        self.seconds: float | None = None
        # Until a call shows otherwise.
        self.has_targets = True
        self._model = trace.model
        self._call = _describe_call(trace.model, request)

    def bind_request(self, request: Request) -> Call | str:
        if _describe_call(self._model, request) != self._call:
            return "the call or the mode is not that for which the model runs eagerly"
        return Call([], [], self, [])


@contextlib.contextmanager
def holding(slots: Slots, weights: Sequence[Tensor]) -> Iterator[None]:
    """The model has `weights` now, and whenever a checkpoint computes again."""
    checkpoint = torch.utils.checkpoint
    generate = getattr(checkpoint, CHECKPOINT)

    def generate_again(function: Any, *args: Any, **kwargs: Any) -> Any:
        def again(*args: Any, **kwargs: Any) -> Any:
            with holding(slots, weights):
                return function(*args, **kwargs)

        return generate(again, *args, **kwargs)

    def apply(function: Any, preserves: bool, *args: Any) -> Any:
        """The reentrant form would run the graph's backward once for each region."""
        return checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserves
        )

    with (
        slots.filled(weights),
        patched(checkpoint, CHECKPOINT, generate_again),
        patched(checkpoint.CheckpointFunction, "apply", staticmethod(apply)),
    ):
        yield


def fails_without_dsx(
    error: Exception,
    model: nn.Module,
    device: torch.device,
    call: Callable[[], Any],
) -> bool:
    """Whether `call` fails in the same line on real tensors, with dummy weights."""
    if _OF_TRACING.search(str(error)):
        return False
    slots, modes = Slots(model), Modes.current(device.type)
    make = functools.partial(torch.full, (), 0.01, device=device)

    def rehearse() -> bool:
        weights = [make(dtype=p.dtype).expand(p.shape) for p in slots.parameters]
        slots.dress(weights)
        try:
            with (
                modes.applied(device.type),
                slots.filled(weights),
                Quarantine(model, device).entered(),
            ):
                call()
        except Exception as again:
            return blame(again) == blame(error)
        return False

    return run_aside(device, rehearse)
