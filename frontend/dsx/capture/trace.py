"""One attempt at tracing a call of the model together with its backward."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher

from dsx.capture import randomness
from dsx.capture.attention import whole_attention
from dsx.capture.backward import differentiate
from dsx.capture.breaks.policy import Breaks
from dsx.capture.breaks.tracing import EagerCalls
from dsx.capture.interception import Interceptor
from dsx.capture.request import Request, take_apart
from dsx.capture.signals import (
    HopelessError,
    Retreats,
    UnlocatedError,
    UntraceableError,
    attribute,
)
from dsx.capture.sizes import Plan, Sizes
from dsx.capture.standins import StandIns
from dsx.capture.structure import Constant, Outline, flatten, is_cache
from dsx.capture.transformers_experts import whole_experts
from dsx.capture.watching import MISSING, Place, Watch

NO_LOSS = (
    "found no scalar loss; pass labels so that the model returns one, "
    "or a `loss_fn` that does"
)


@dataclass
class Results:
    """What the call returns and assigns. A leaf is an output's index, or a size."""

    returned: Outline
    writes: list[tuple[Place, Outline]] = field(default_factory=list)
    leaves: list[Any] = field(default_factory=list)
    differentiable: list[bool] = field(default_factory=list)
    devices: list[torch.device] = field(default_factory=list)


@contextlib.contextmanager
def _disabled(backend: Any) -> Iterator[None]:
    enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = enabled


@contextlib.contextmanager
def _tracing_settings() -> Iterator[None]:
    collects, caches = gc.isenabled(), torch.is_autocast_cache_enabled()
    grad = torch.is_grad_enabled()
    # A block's outputs are the tensors still alive, which must not depend on when
    # the collector runs. Autocast's cache would carry tensors between functions.
    gc.disable()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            torch.autograd.set_multithreading_enabled(False),
            # Or the backward of a write through a view would use `as_strided`.
            torch.autograd.grad_mode._force_original_view_tracking(True),
            # Their fused layers keep workspaces whose sizes only they know.
            _disabled(torch.backends.mkldnn),
            _disabled(torch.backends.cudnn),
            enable_python_dispatcher(),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        if collects:
            gc.enable()


def find_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss")
    if hasattr(output, "loss"):
        return output.loss
    return output[0] if isinstance(output, (tuple, list)) and output else output


def is_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


class Trace:
    """`counters` are the integer attributes to trace as symbols."""

    def __init__(
        self,
        model: nn.Module,
        request: Request,
        loss_only: bool,
        retreats: Retreats,
        breaks: Breaks,
        counters: list[Place],
    ) -> None:
        self.model = model
        self.request = request
        self.loss_only = loss_only
        self.sizes = Sizes()
        self.watch = Watch(model)
        self.stand_ins = StandIns(model, request.tensors, self.sizes)
        self.recorder = self.stand_ins.recorder
        self.eager_calls = EagerCalls(
            model, breaks, self.stand_ins, self.sizes, self.watch, loss_only
        )
        self.interceptor = Interceptor(
            model, self.stand_ins, retreats, breaks, self.eager_calls.call, self._check
        )
        self._random_states = randomness.read_python_states()
        self.counters = counters
        self.results = Results(Constant(None))
        self.shapes: list[list[Any]] = []
        self.assigned: list[int] = []
        self.counted: list[Place] = []  # Integers that the forward read and changed.

    def run(self, forward: Callable[..., Any], plan: Plan) -> None:
        self.shapes = [[self.sizes.dimension(d) for d in shape] for shape in plan]
        with (
            contextlib.ExitStack() as stack,
            _tracing_settings(),
            self.watch.installed(),
            whole_attention(self.recorder),
            whole_experts(),
            self.sizes.seeing_padding(),
            self.recorder.fake_mode,
            self.recorder,
        ):
            stack.callback(randomness.set_python_states, self._random_states)
            self._install_counters()
            outputs = self._record_outputs(self._call(forward))
            self._record_assignments()
            self._record_backward(outputs)
            self._check()
            with torch._C.DisableTorchFunction():
                self.eager_calls.check_state(self.assigned)

    def _check(self) -> None:
        if randomness.read_python_states() != self._random_states:
            raise UnlocatedError(
                "the forward draws from Python's or NumPy's generator, and a graph "
                "would repeat that draw for ever; draw with torch, or outside the "
                "forward"
            )
        for series in self.watch.series.values():
            if not series.is_unchanged():
                raise UnlocatedError(
                    f"the forward or a hook changes `{series.name}`, which a graph "
                    "cannot repeat; assign to an attribute or a dict entry instead"
                )

    def remarks(self, plan: Plan) -> list[str]:
        return [*self.interceptor.remarks] + [
            f"dimension {dim} of `{name}` is static, because an op needs its value"
            for name, planned, shape in zip(
                self.request.names, plan, self.shapes, strict=True
            )
            for dim, dimension in enumerate(planned)
            if not isinstance(dimension, int)
            and dimension.has_varied
            and shape[dim].node.expr.is_number
        ]

    def _install_counters(self) -> None:
        tables = [self.watch.table(t.live, t.name) for t, _ in self.counters]
        keys = [key for _, key in self.counters]
        self.counters = list(map(Place, tables, keys))
        for table, key in self.counters:
            table.put(key, self.sizes.integer(table.before[key]))

    def _call(self, forward: Callable[..., Any]) -> Any:
        request = self.request
        fakes = list(
            map(self.stand_ins.argument, request.names, request.tensors, self.shapes)
        )
        args, kwargs, target = request.rebuild(fakes)
        self.watch.reach(forward, "forward")
        self.watch.reach(request.loss_fn, "loss_fn")
        with self.interceptor.installed():
            output = forward(*args, **kwargs)
            if request.loss_fn is not None:
                output = request.loss_fn(output, target)
            elif self.loss_only:
                output = find_loss(output)
        outlines, leaves = take_apart(args, kwargs, target)
        if outlines != request.outlines or any(
            leaf is not fake for (_, leaf), fake in zip(leaves, fakes, strict=True)
        ):
            raise UntraceableError(
                "the forward changes a container among its arguments; let it change "
                "a copy, and generate with a key/value cache inside `dsx.gathered`"
            )
        output = self.stand_ins.resolve(output)
        if self.loss_only and not is_loss(output):
            raise HopelessError(NO_LOSS)
        return output

    def _record_outputs(self, output: Any) -> list[Tensor]:
        leaves: list[tuple[str, Any]] = []
        drop = is_cache if torch.is_grad_enabled() else None
        name = "loss" if self.loss_only else ""
        results = self.results = Results(flatten(output, name, leaves, drop))
        for place, value in self.watch.writes().items():
            table, key = place
            before = table.before.get(key, MISSING)
            value = self.stand_ins.real(value) if isinstance(value, Tensor) else value
            if value is before and (value is MISSING or isinstance(value, Tensor)):
                continue
            count = len(leaves)
            outline = flatten(value, table.describe(key).strip("`"), leaves)
            if len(leaves) == count and not isinstance(value, (list, dict)):
                outline = Constant(value)
            results.writes.append((place, outline))
            if key in table.read and type(before) is type(value) is int:
                self.counted += [place] if before != value else []
        outputs: dict[int, tuple[int, Tensor]] = {}
        for name, leaf in leaves:
            leaf = self.stand_ins.resolve(leaf)
            if isinstance(leaf, Tensor):
                if id(leaf) not in outputs:
                    self.recorder.emit("dsx.output", [leaf, len(outputs), name])
                    outputs[id(leaf)] = len(outputs), leaf
                    results.devices.append(leaf.device)
                leaf = outputs[id(leaf)][0]
            results.leaves.append(leaf)
        return [tensor for _, tensor in outputs.values()]

    def _writes_to_inputs(self) -> list[int]:
        for name, fake in self.stand_ins.weights.items():
            if self.recorder.slot(fake).storage.writes:
                raise UntraceableError(
                    f"the forward changes the parameter `{name}` in place; "
                    "do that between steps, or make it a buffer"
                )
        slots = [self.recorder.slot(input.fake) for input in self.stand_ins.inputs]
        return [slot.storage.writes for slot in slots]

    def _record_assignments(self) -> None:
        for index, writes in enumerate(self._writes_to_inputs()):
            if writes:
                value = self.recorder.slot(self.stand_ins.inputs[index].fake).storage
                self.recorder.emit("dsx.assign", [value.value, index])
                self.assigned.append(index)

    def _record_backward(self, outputs: list[Tensor]) -> None:
        wanted = [torch.is_grad_enabled() and t.requires_grad for t in outputs]
        if self.loss_only:
            wanted[1:] = [False] * len(wanted[1:])
        self.results.differentiable = wanted
        stand_ins = self.stand_ins
        leaves: list[tuple[str, Any, Tensor]] = [
            *(("dsx.gradient", name, fake) for name, fake in stand_ins.weights.items()),
            *(("dsx.input_grad", i, x.fake) for i, x in enumerate(stand_ins.inputs)),
        ]
        leaves = [leaf for leaf in leaves if leaf[2].requires_grad]
        written, assigned = sum(self._writes_to_inputs()), self.watch.writes()
        self.recorder.in_backward = True
        try:
            with torch._C._DisableAutocast():
                grads = differentiate(
                    self.recorder,
                    {index: t for index, t in enumerate(outputs) if wanted[index]},
                    [fake for _, _, fake in leaves],
                )
        except Exception as error:
            attribute(error, self.recorder.backward_path)
            raise
        for (op, key, _), grad in zip(leaves, grads, strict=True):
            if grad is not None:
                self.recorder.emit(op, [grad, key])
        changed = [
            table.describe(key)
            for (table, key), value in self.watch.writes().items()
            if assigned.get(Place(table, key), MISSING) is not value
        ]
        if changed or written != sum(self._writes_to_inputs()):
            raise UntraceableError(
                f"the backward changes {changed[0] if changed else 'a buffer'}; "
                "keep hooks and custom backwards free of side effects"
            )
