"""One attempt at tracing the log of a call, together with its backward."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from dsx.capture.backward import differentiate
from dsx.capture.breaks.prober import Prober, Seen
from dsx.capture.breaks.site import Site, find_dtype
from dsx.capture.breaks.survey import Survey
from dsx.capture.log import Kind, Log, Meta, Source, Step, find_order, find_strides
from dsx.capture.modes import restoring_modes
from dsx.capture.numbers import find_number_dtype
from dsx.capture.recorder import Abilities, Recorder
from dsx.capture.replay import Replay
from dsx.capture.settings import recording
from dsx.capture.signals import Unshareable, UntraceableError
from dsx.capture.sizes import Plan, Sizes
from dsx.capture.terms import Terms
from dsx.capture.tracked import evaluate
from dsx.capture.watch import ReadState


class _Fakes:
    """The fake tensors of a trace, for those that were there before the call."""

    def __init__(self, model: nn.Module, sizes: Sizes, abilities: Abilities) -> None:
        fake_mode = FakeTensorMode(shape_env=sizes, allow_fallback_kernels=False)
        self.recorder = Recorder(fake_mode, self._refuse, abilities, sizes.measure)
        self.main = self.recorder.recording
        self.inputs: list[Tensor] = []
        self.weights: dict[str, Tensor] = {}
        self.names = {id(p): name for name, p in model.named_parameters()}

    def add_input(
        self, name: str | None, meta: Meta, shape: Any, shared: bool
    ) -> Tensor:
        """Its dimensions lie as the real ones do, on which a `view` may rely."""
        is_dense = all(
            size == 1 or own == dense
            for size, own, dense in zip(
                meta.shape, meta.strides, find_strides(meta.shape), strict=True
            )
        )
        strides = None if is_dense else find_strides(shape, find_order(meta.strides))
        args = [len(self.inputs), name, shared]
        self.inputs.append(self._make("dsx.input", args, meta, shape, strides))
        return self.inputs[-1]

    def get_weight(self, parameter: Tensor) -> Tensor:
        name = self.names[id(parameter)]
        if name not in self.weights:
            meta = Meta.of(parameter)
            self.weights[name] = self._make(
                "dsx.weight", [name], meta, meta.shape, None
            )
        return self.weights[name]

    def _make(
        self, op: str, args: list[Any], meta: Meta, shape: Any, strides: Any
    ) -> Tensor:
        fake = self.recorder.blank(shape, strides, meta.dtype, meta.device)
        with self.recorder.into(self.main):
            self.recorder.emit(op, args, [fake])
        return fake.requires_grad_(meta.requires_grad)

    def _refuse(self, tensor: Tensor) -> Tensor:
        if (block := self.recorder.recording.block) is not None:
            raise Unshareable(block, "a custom function uses a tensor from outside")
        raise UntraceableError(
            "a backward uses a tensor that its forward was not given"
        )


def find_device(model: nn.Module, arguments: list[Tensor]) -> torch.device:
    first = next(model.parameters(), arguments[0] if arguments else None)
    return torch.device("cpu") if first is None or first.is_meta else first.device


class _Eager(torch.autograd.Function):
    """Records the call of an eager module as `dsx.eager` and `dsx.eager_grad`."""

    # So its backward sees gradients without the loss scale.
    runs_users_code = True

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Recorder, Site, list[Seen]], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        recorder, site, results = call
        outputs = [
            recorder.blank(x.shape, find_strides(x.shape, x.order), x.dtype, x.device)
            for x in results
        ]
        recorder.emit("dsx.eager", [site, operands], outputs)
        pairs = zip(outputs, site.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, can in pairs if not can))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.operands = call, operands
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recorder, site, _ = ctx.call
        results = site.record_backward(
            recorder, ctx.operands, grads, ctx.needs_input_grad[1:]
        )
        return (None, *map(results.get, range(len(ctx.operands))))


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
    abilities: Abilities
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

    def name_arguments(self) -> list[str]:
        return [self.log.values[number].name or "" for number in self.arguments]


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
    """Sizes that `static` modules are given become static."""

    def __init__(self, call: Finished, static: Collection[str]) -> None:
        self.call = call
        self.sizes = Sizes()
        self.fakes = _Fakes(call.model, self.sizes, call.abilities)
        self.recorder = self.fakes.recorder
        self._static = static
        self.sites: list[Site] = []
        # Of the arguments.
        self.shapes: list[list[Any]] = []
        self.inputs = Inputs([], [], [])
        self.outputs: list[Tensor] = []
        self.differentiable: list[bool] = []
        self.answers: dict[int, tuple[Any, ...]] = {}

    def run(self, plan: Plan, inline: Collection[type], settles: bool) -> None:
        """`Replay` explains `inline` and `settles`."""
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
                inline,
                self._call_eagerly,
                settles,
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
        """Its results for fake tensors and symbolic numbers, at a site of its own."""
        site = step.function.copy()
        survey = Survey(site, Prober(site), self.sizes, leaves)
        site, results = survey.run(is_static=site.path in self._static)
        if site.outline != step.function.outline:
            raise ValueError(
                f"`{site.path}` returns Python values that depend on sizes"
            )
        operands = [
            x
            if isinstance(x, Tensor)
            else torch.full((), x, dtype=find_dtype(x), device=site.device)
            for x in (*map(self.fakes.get_weight, site.slots.parameters), *leaves)
        ]
        self.sites.append(site)
        with torch.enable_grad():
            return _Eager.apply((self.recorder, site, results), *operands)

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
        with self.recorder.differentiating(), torch._C._DisableAutocast():
            grads = differentiate(
                self.recorder,
                {i: t for i, t in enumerate(self.outputs) if wanted[i]},
                [fake for _, _, fake in leaves],
            )
        for (op, key, _), grad in zip(leaves, grads, strict=True):
            if grad is not None:
                self.recorder.emit(op, [grad, key])
        if writes != self._count_writes():
            raise UntraceableError(
                "the backward changes a buffer; keep hooks and custom backwards free "
                "of side effects"
            )
