"""The widest break: the graph hands out the weights, and the model runs eagerly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from dsx.capture.breaks.policy import Break
from dsx.capture.breaks.site import Slots
from dsx.capture.graph import Graph
from dsx.capture.locations import Location
from dsx.capture.log import Log, Meta, Source, Step, Use, Value
from dsx.capture.modes import Modes
from dsx.capture.monkeypatch import patched
from dsx.capture.patches import CHECKPOINT
from dsx.capture.request import Request
from dsx.capture.trace import Finished, Trace, find_device


def _describe_call(model: nn.Module, request: Request) -> Any:
    """Loosely, since any call can run this way. Others get their own capture."""
    given = (*enumerate(request.args), *request.kwargs.items())
    kinds = {key: isinstance(value, Tensor) or value is None for key, value in given}
    with torch._C.DisableTorchFunction():
        parameters = [
            (p.dtype, p.device, p.requires_grad, p.shape) for p in model.parameters()
        ]
    return kinds, parameters, model.training, torch.is_grad_enabled(), request.loss_only


def _hand_out(
    model: nn.Module, weights: Sequence[Tensor], device: torch.device
) -> Finished:
    """An op for each weight, between which a pipeline can be cut."""
    log, modes, count = Log(), Modes.current(device.type), len(weights)
    for source in (Source.PARAMETER, Source.COMPUTED):
        log.values += [
            Value(Meta.of(w), source, len(log.values) + n)
            for n, w in enumerate(weights)
        ]
    for number in range(count):
        made, nowhere = count + number, Location("", "", 0)
        step = Step(
            torch.alias_copy,
            (Use(number),),
            {},
            modes,
            nowhere,
            result=Use(made),
            reads=(number,),
            made=(made,),
        )
        log.steps.append(step)
    outputs = [(count + number, str(number)) for number in range(count)]
    return Finished(model, device, log, outputs, parameters=dict(enumerate(weights)))


class WholeGraph(Graph):
    """Its outputs are `slots.parameters`."""

    def __init__(self, model: nn.Module, request: Request, cause: Break) -> None:
        self.slots = Slots(model)
        device = find_device(model, list(request.tensors.values()))
        trace = Trace(_hand_out(model, self.slots.parameters, device), ())
        trace.run([], (), settles=False)
        super().__init__(trace, [])
        self.cause = cause
        self.seconds: float | None = None
        self._description = _describe_call(model, request)

    @property
    def has_breaks(self) -> bool:
        return True

    def note_time(self, seconds: float) -> None:
        self.seconds = seconds

    def note_cause(self, cause: Break) -> None:
        """A later call has had to run this way."""
        if not self.cause.is_lasting:
            self.cause = cause

    def is_for(self, request: Request) -> bool:
        return _describe_call(self.call.model, request) == self._description


@contextlib.contextmanager
def holding(slots: Slots, weights: Sequence[Tensor]) -> Iterator[None]:
    """The model has `weights` now, and whenever a checkpoint recomputes."""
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
