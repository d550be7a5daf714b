"""Builds the graph of a log, retreating from the most general until one fits."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping

from torch import Tensor

from dsx.capture.graph import Fit, Graph
from dsx.capture.log import Kind
from dsx.capture.signals import AT_ANY_SIZE, Unshareable, UntraceableError, quote
from dsx.capture.sizes import History, Plan
from dsx.capture.trace import Finished, Trace


def _build(
    call: Finished,
    plan: Plan,
    static: Collection[str],
    remarks: list[str],
    settles: bool,
) -> Graph:
    inline: dict[type, str] = {}
    while True:
        trace = Trace(call, inline, static, settles)
        try:
            trace.run(plan)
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
    names = (call.log.values[number].name or "" for number in call.arguments)
    tensors = {name: arguments[name] for name in names}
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
