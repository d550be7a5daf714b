"""One attempt at tracing the log of a call, together with its backward."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsx.capture.backward import differentiate
from dsx.capture.breaks.site import Site
from dsx.capture.breaks.site_trace import trace_eager_call
from dsx.capture.fakes import Fakes
from dsx.capture.log import Kind, Log, Meta, Source, Step
from dsx.capture.modes import restoring_modes
from dsx.capture.numbers import find_number_dtype
from dsx.capture.replay import Replay
from dsx.capture.settings import recording
from dsx.capture.signals import UntraceableError, attribute
from dsx.capture.sizes import Plan, Sizes
from dsx.capture.terms import Terms
from dsx.capture.tracked import evaluate
from dsx.capture.watch import ReadState


class Ending(NamedTuple):
    """How the Python of a call left things. Tensors are given by their numbers."""

    loss: int | None
    # Those that something still refers to.
    live: tuple[int, ...]
    wants_cache: bool


@dataclass
class Finished:
    """A call whose Python has returned. Tensors are given by their numbers."""

    model: nn.Module
    device: torch.device
    log: Log
    # Those that the Python has left for others to read, with any names in its result.
    outputs: list[tuple[int, str]]
    # Only the first output is differentiated.
    loss_only: bool = False
    parameters: dict[int, Tensor] = field(default_factory=dict)
    # In the order of the call.
    arguments: list[int] = field(default_factory=list)
    # Those from before the call into which something with a gradient was written. The
    # graph works on a copy, and returns it after the other outputs.
    replaced: list[int] = field(default_factory=list)
    ending: Ending = Ending(None, (), False)  # noqa: RUF009
    # Of the live stand-ins that are no outputs: those that get no values, and the
    # positions of the steps that take views again, which then share their memory.
    uncomputed: list[int] = field(default_factory=list)
    views: list[int] = field(default_factory=list)
    terms: Terms | None = None
    # What the Python around eager modules has read, and they must not change.
    read_state: ReadState = field(default_factory=ReadState)


class _Tensors(dict[int, Tensor]):
    """A weight's op comes where it is first used, as its all-gather will."""

    def __init__(self, get_weight: Callable[[int], Tensor]) -> None:
        self._get_weight = get_weight

    def __missing__(self, number: int) -> Tensor:
        return self._get_weight(number)


class Inputs(NamedTuple):
    """A graph's are these tensors, and then the variable numbers of these steps."""

    tensors: list[int]
    numbers: list[tuple[int, int | str, torch.dtype]]
    # The indices of those that it writes to.
    assigned: list[int]


class Trace:
    """Blocks of the classes `inline` get no function. Sizes that `static` modules are
    given become static, and with `settles` so do quotients that the Python asks for."""

    def __init__(
        self,
        call: Finished,
        inline: Collection[type],
        static: Collection[str],
        settles: bool = False,
    ) -> None:
        self.call = call
        self.sizes = Sizes()
        self.fakes = Fakes(call.model, self.sizes)
        self.recorder = self.fakes.recorder
        self._inline = inline
        self._static = static
        self._settles = settles
        self.sites: list[Site] = []
        # Of the arguments.
        self.shapes: list[list[Any]] = []
        self.inputs = Inputs([], [], [])
        self.outputs: list[Tensor] = []
        self.differentiable: list[bool] = []
        self.answers: dict[int, tuple[Any, ...]] = {}

    def run(self, plan: Plan) -> None:
        call = self.call
        self.shapes = [[self.sizes.dimension(d) for d in shape] for shape in plan]
        with recording(self.recorder), self.sizes.seeing_padding():
            tensors, numbers = self._add_tensors(), self._add_numbers()
            kept = [*call.outputs, *((number, "") for number in call.replaced)]
            replay = Replay(
                call.log,
                self.recorder,
                call.device.type,
                tensors,
                numbers,
                [number for number, _ in kept],
                self._inline,
                self._call_eagerly,
                self._settles,
            )
            with restoring_modes(call.device.type):
                replay.run()
            self.answers = replay.sizes
            for index, (number, name) in enumerate(kept):
                self.recorder.emit("dsx.output", [tensors[number], index, name])
                self.outputs.append(tensors[number])
            self._record_assignments()
            self._record_backward()

    def _add_tensors(self) -> dict[int, Tensor]:
        call, log = self.call, self.call.log
        shapes = dict(zip(call.arguments, self.shapes, strict=True))
        steps = (step for step in log.steps if step.kind is not Kind.CONSTANT)
        read = {number for step in steps for number in step.reads}
        read.update(number for number, _ in call.outputs)
        held = [n for n in sorted(read) if log.values[n].source is Source.HELD]
        self.inputs.tensors.extend(call.arguments + held)
        tensors = _Tensors(lambda n: self.fakes.get_weight(call.parameters[n]))
        for number in self.inputs.tensors:
            value, shared = log.values[number], number not in shapes
            meta = value.first_meta
            shape = meta.shape if shared else shapes[number]
            tensors[number] = self.fakes.add_input(value.name, meta, shape, shared)
        for number in call.replaced:
            with torch.enable_grad():
                tensors[number] = tensors[number].clone()
        return tensors

    def _add_numbers(self) -> dict[int, list[Tensor]]:
        log, numbers = self.call.log, dict[int, list[Tensor]]()
        for position, step in enumerate(log.steps):
            for slot in step.slots if step.is_variable else ():
                given = step.get(slot)
                value = evaluate(getattr(given, "expression", given), log.read_size)
                dtype = find_number_dtype(log, step, value)
                meta = Meta((), (), dtype, self.call.device, False)
                self.inputs.numbers.append((position, slot, dtype))
                fake = self.fakes.add_input(None, meta, (), shared=True)
                numbers.setdefault(position, []).append(fake)
        return numbers

    def _call_eagerly(self, step: Step, leaves: Any) -> tuple[Tensor, ...]:
        is_static = step.function.path in self._static
        site, outputs = trace_eager_call(
            step.function, leaves, self.fakes, self.sizes, is_static
        )
        self.sites.append(site)
        return outputs

    def list_remarks(self, plan: Plan) -> list[str]:
        names = [self.call.log.values[number].name for number in self.call.arguments]
        return [
            f"dimension {dim} of `{name}` is static, because an op needs its value"
            for name, planned, shape in zip(names, plan, self.shapes, strict=True)
            for dim, dimension in enumerate(planned)
            if not isinstance(dimension, int)
            and dimension.has_varied
            and shape[dim].node.expr.is_number
        ]

    def _count_writes(self) -> list[int]:
        held = (*self.fakes.inputs, *self.fakes.weights.values())
        return [self.recorder.slot(fake).storage.writes for fake in held]

    def _record_assignments(self) -> None:
        for index, fake in enumerate(self.fakes.inputs):
            if (storage := self.recorder.slot(fake).storage).writes:
                self.recorder.emit("dsx.assign", [storage.value, index])
                self.inputs.assigned.append(index)

    def _record_backward(self) -> None:
        wanted = [torch.is_grad_enabled() and t.requires_grad for t in self.outputs]
        if self.call.loss_only:
            wanted[1:] = [False] * len(wanted[1:])
        self.differentiable = wanted
        leaves: list[tuple[str, Any, Tensor]] = [
            *(
                ("dsx.gradient", name, fake)
                for name, fake in self.fakes.weights.items()
            ),
            *(("dsx.input_grad", i, fake) for i, fake in enumerate(self.fakes.inputs)),
        ]
        leaves = [leaf for leaf in leaves if leaf[2].requires_grad]
        writes = self._count_writes()
        self.recorder.in_backward = True
        try:
            with torch._C._DisableAutocast():
                grads = differentiate(
                    self.recorder,
                    {i: t for i, t in enumerate(self.outputs) if wanted[i]},
                    [fake for _, _, fake in leaves],
                )
        except Exception as error:
            location = self.recorder.backward_location
            attribute(error, location.path, location)
            raise
        for (op, key, _), grad in zip(leaves, grads, strict=True):
            if grad is not None:
                self.recorder.emit(op, [grad, key])
        if writes != self._count_writes():
            raise UntraceableError(
                "the backward changes a buffer; keep hooks and custom backwards free "
                "of side effects"
            )
