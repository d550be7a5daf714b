"""A captured graph: its text, the calls that it stands for, and the sizes it fits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from dsx.capture import ir
from dsx.capture.breaks.reach import Reach
from dsx.capture.collectives import list_collectives
from dsx.capture.guards import Guards
from dsx.capture.log import Kind, Step, Use
from dsx.capture.lowering import declare, lower
from dsx.capture.printer import print_module
from dsx.capture.signals import AT_ANY_SIZE, Unshareable, UntraceableError, quote
from dsx.capture.sizes import History, Plan
from dsx.capture.trace import Finished, Trace
from dsx.native import runtime


class Fit(NamedTuple):
    """A graph, at the sizes of one call."""

    graph: Graph
    symbols: list[int]
    # The value of each size that the Python may ask for.
    sizes: list[Any]

    def answer(self, position: int) -> list[Any]:
        """To the query of sizes at that position of the log."""
        return [self.sizes[index] for index in self.graph.guards.answers[position]]

    def find_output_shape(self, index: int) -> tuple[int, ...]:
        return tuple(
            self.sizes[each] for each in self.graph.guards.output_shapes[index]
        )


class Graph:
    def __init__(self, trace: Trace, remarks: list[str]) -> None:
        call, symbols = trace.call, trace.sizes.finish()
        self.module: ir.Module = lower(trace)
        self._text = print_module(self.module)
        self.differentiable = trace.differentiable
        self.output_devices = [output.device for output in trace.outputs]
        self.remarks = remarks
        # By the index of their ops.
        self.sites = trace.sites
        self.collectives = list_collectives(self.module)

        self.call = call
        # By their ids. A parametrization that lasts for one call changes them.
        self.parameter_names = trace.fakes.names
        # With one more at the end, which equals no call's.
        self.identities = [*(step.identity for step in call.log.steps), object()]
        self.inputs = trace.inputs
        self.guards = Guards(trace, symbols, self.module)
        self.script = runtime.Script()
        for position, step in enumerate(call.log.steps):
            self._add_to_script(position, step)

    @property
    def has_breaks(self) -> bool:
        return bool(self.sites)

    def _add_to_script(self, position: int, step: Step) -> None:
        script, key, result = self.script, step.identity, step.result
        has_many = step.list_results() and type(result) is not Use
        if not key or not isinstance(key, bytes) or has_many:
            script.add_constant(b"", None)
        elif step.kind is Kind.SIZE:
            indices = self.guards.answers[position]
            origins = (("size", position, index) for index in range(len(indices)))
            script.add_sizes(key, result, indices, () if step.is_plain else (*origins,))
        elif type(result) is not Use:
            script.add_constant(key, result)
        elif step.made:
            script.add_stand_in(key, step.factories[0])
        else:
            script.add_tensor(key, result.number)

    def list_weights(self) -> list[ir.Op]:
        """The ops that name a parameter."""
        ops = (op for function in self.module.functions for op in function.ops)
        return [op for op in ops if op.name in ("weight", "gradient")]

    def rename(
        self, parameters: Mapping[str, Tensor], names: Mapping[Any, str]
    ) -> None:
        """It then declares `parameters`, to whose names `names` maps its own."""
        self.module.parameters = declare(parameters.items())
        for op in self.list_weights():
            op.target = names[op.target]
        self._text = print_module(self.module)

    def mlir(self, layout: str = "") -> str:
        """The module's text, with `layout` after the parameters."""
        if layout and not layout.endswith("\n"):
            layout += "\n"
        return layout.join(self._text)

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach(self.module)

    @functools.cached_property
    def may_hold_terms(self) -> bool:
        """Whether a result may be a term of a loss, or a count that one divides by."""
        log, count = self.call.log, self.count_arguments()
        if self.call.replaced or any(index < count for index in self.inputs.assigned):
            return True
        return any(
            len(log.values[number].meta.shape) < 2
            or not log.values[number].meta.dtype.is_floating_point
            or log.find_sources([number], len(log.steps)) is not None
            for number in self.call.ending.live
        )

    def count_used(self) -> int:
        """Of the parameters."""
        return len({op.target for op in self.list_weights()})

    def count_arguments(self) -> int:
        """How many of a call's inputs the caller passed. The model holds the rest."""
        return len(self.call.arguments)

    def fit(self, arguments: Mapping[str, Tensor]) -> Fit | str:
        """Or else the reason why it is wrong for the call."""
        found = self.guards.check(arguments)
        return found if isinstance(found, str) else Fit(self, *found)


def _build(
    call: Finished,
    plan: Plan,
    static: Collection[str],
    remarks: list[str],
    settles: bool,
) -> Graph:
    inline: dict[type, str] = {}
    while True:
        trace = Trace(call, static)
        try:
            trace.run(plan, inline, settles)
            break
        except Unshareable as signal:
            inline[signal.kind] = signal.reason
    reasons = [
        f"{k.__name__} is traced once for each use: {v}" for k, v in inline.items()
    ]
    return Graph(trace, remarks + trace.list_remarks(plan) + reasons)


def _check(graph: Graph, arguments: Mapping[str, Tensor]) -> Fit | str:
    """A graph that was traced at other sizes must give the sizes that were seen."""
    fit, log = graph.fit(arguments), graph.call.log
    if isinstance(fit, str):
        return fit
    for position, sizes in log.sizes.items():
        if tuple(fit.answer(position)) != sizes:
            return f"{log.steps[position].location.quote()}a size would be another"
    for index, (number, _) in enumerate(graph.call.outputs):
        if fit.find_output_shape(index) != log.values[number].meta.shape:
            return "an output would have another shape"
    return fit


def build_graph(
    call: Finished,
    arguments: Mapping[str, Tensor],
    history: History,
    static: Collection[str],
) -> Fit:
    """Retreats from the most general graph of the log until one fits."""
    tensors = {name: arguments[name] for name in call.name_arguments()}
    *general, last = history.plans(tensors)
    remarks: list[str] = []
    # C++ has read the stand-ins' own sizes, which only a static graph keeps right.
    if any(
        step.is_dispatched and step.reads
        for step in call.log.steps
        if step.kind is Kind.OP
    ):
        general, remarks = (
            [],
            ["shapes are static: ops are called from C++, as by vmap"],
        )
    # `range` takes a size without telling, and such a size is often a count of chunks.
    for plan, settles in itertools.product(general, (False, True)):
        try:
            fit = _check(_build(call, plan, static, [], settles), arguments)
        except AT_ANY_SIZE:
            raise
        except Exception as error:
            remarks = [f"shapes are static: {quote(error)}{error}"]
            continue
        if not isinstance(fit, str):
            break
        remarks = [f"shapes are static, as with symbols {fit}"]
    else:
        fit = _check(_build(call, last, static, remarks, False), arguments)
        if isinstance(fit, str):
            raise UntraceableError(f"the graph does not fit its own call: {fit}")
    history.add(tensors)
    return fit
