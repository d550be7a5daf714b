"""A captured graph: its text, its guards, and how a call binds to it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsx.capture import ir
from dsx.capture.breaks.reach import Reach
from dsx.capture.guards import (
    StateGuards,
    current_modes,
    describe_tensor,
    tensor_difference,
)
from dsx.capture.lowering import lower
from dsx.capture.printing import print_module
from dsx.capture.request import Request
from dsx.capture.signals import UntraceableError
from dsx.capture.structure import difference, fingerprint, unflatten
from dsx.capture.trace import Trace
from dsx.errors import Error


@dataclass
class Call:
    """The tensors and symbols with which to run a graph."""

    inputs: list[Tensor]
    symbols: list[int]
    _graph: Graph
    _variables: list[int]

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Makes the model's result, and repeats its assignments to attributes."""
        return self._graph._finish(outputs, self._variables)


class Graph:
    def __init__(self, trace: Trace, remarks: list[str]) -> None:
        sizes, request, results = trace.sizes, trace.request, trace.results
        symbols = sizes.finish()
        self.module: ir.Module = lower(trace)
        self._head, self._body = print_module(self.module)
        self.differentiable = results.differentiable
        self.output_devices = results.devices
        self.has_targets = self.module.functions[-1].name == "targets"
        self.remarks = remarks
        # By the index of their ops.
        self.sites = trace.eager_calls.sites
        self.has_breaks = bool(self.sites)
        # Set once one of those has turned out not to fit.
        self.is_withdrawn = False

        self._device = trace.stand_ins.device.type
        self._modes = current_modes(self._device)
        self._outlines = request.outlines
        self._loss_fn = fingerprint(request.loss_fn)
        inputs = trace.stand_ins.inputs
        self._names = [f"`{input.name or 'a held tensor'}`" for input in inputs]
        self._described = [describe_tensor(input.real) for input in inputs]
        self._assigned = trace.assigned
        held = [input.real for input in inputs[len(request.tensors) :]]
        self._counters = trace.counters
        self._state = StateGuards(
            trace.watch,
            dict(trace.model.named_parameters()),
            {id(tensor) for tensor in held},
            trace.counters,
        )
        self._held = [self._state.sources.get(id(t), t) for t in held]

        # For each dimension of each argument: its variable's index, or its size.
        self._dimensions = [
            [
                (-1, size)
                if isinstance(size, int)
                else (sizes.variables.index(size.node._expr), 0)
                for size in shape
            ]
            for shape in trace.shapes
        ]
        self._conditions = sizes.conditions(_symbolic_sizes(self.module))
        self._variables = sizes.variables
        self._holds = sizes.evaluator(self._conditions)
        self._symbols = [sizes.variables.index(symbol) for symbol in symbols]

        self._returned, self._writes = results.returned, results.writes
        self._leaves = [leaf if type(leaf) is int else None for leaf in results.leaves]
        self._numbers = sizes.evaluator(
            [leaf.node.expr for leaf in results.leaves if type(leaf) is not int]
        )

    def mlir(self, layout: str = "") -> str:
        """The module's text, with `layout` after the parameters."""
        if layout and not layout.endswith("\n"):
            layout += "\n"
        return self._head + layout + self._body

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach(self.module)

    def find_changed_state(self) -> str | None:
        """What the graph has read and is no longer so, as after an eager module."""
        return self._state.find_changed_value()

    def count_arguments(self) -> int:
        """How many of a call's inputs the caller passed. The model holds the rest."""
        return len(self._dimensions)

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        target: Any = None,
    ) -> Call | str:
        """The call, or the reason why this graph does not fit it."""
        try:
            request = Request(args, kwargs, loss_fn, target)
        except UntraceableError as error:
            raise Error(str(error)) from error
        return self.bind_request(request)

    def bind_request(self, request: Request) -> Call | str:
        for mode, value in current_modes(self._device).items():
            if value != self._modes[mode]:
                return f"{mode} is {value}, not {self._modes[mode]}"
        parts = zip(
            ("args", "", "target"), self._outlines, request.outlines, strict=True
        )
        for name, old, new in parts:
            if old != new:
                return difference(old, new, name)
        if fingerprint(request.loss_fn) != self._loss_fn:
            return "`loss_fn` is another function"
        if reason := self._state.miss():
            return reason
        inputs = request.tensors + [
            held if isinstance(held, Tensor) else held.table.get(held.key)
            for held in self._held
        ]
        for index, tensor in enumerate(inputs):
            fields = 3 if index < len(request.tensors) else 4
            was, now = self._described[index][:fields], describe_tensor(tensor)[:fields]
            if was != now:
                return tensor_difference(self._names[index], was, now)
        variables = self._read_variables(request.tensors)
        if isinstance(variables, str):
            return variables
        self._check_overlap(inputs)
        return Call(inputs, [variables[i] for i in self._symbols], self, variables)

    def _read_variables(self, tensors: list[Tensor]) -> list[int] | str:
        values: dict[int, int] = {}
        labels: dict[int, tuple[str, int]] = {}
        for name, tensor, dims in zip(
            self._names, tensors, self._dimensions, strict=False
        ):
            if tensor.dim() != len(dims):
                return f"{name} has {tensor.dim()} dimensions, not {len(dims)}"
            for dim, size in enumerate(tensor.shape):
                variable, expected = dims[dim]
                if variable >= 0:
                    expected = values.setdefault(variable, size)
                    labels.setdefault(variable, (name, dim))
                if size != expected:
                    return f"dimension {dim} of {name} is {size}, not {expected}"
        variables = [values[index] for index in range(len(values))]
        names = [f"{name.strip('`')}.shape[{dim}]" for name, dim in labels.values()]
        for table, key in self._counters:
            if type(table.get(key)) is not int:
                return f"{table.describe(key)} is no longer an integer"
            variables.append(table.get(key))
            names.append(table.describe(key).strip("`"))
        try:
            holds = self._holds(*variables)
        except ZeroDivisionError:
            return "a size that the graph divides by is 0"
        if all(holds):
            return variables
        condition = self._conditions[holds.index(False)]
        text = str(condition)
        for variable, name in zip(self._variables, names, strict=True):
            text = re.sub(rf"\b{variable}\b", name, text)
        return f"the graph assumes {text}"

    def _check_overlap(self, inputs: list[Tensor]) -> None:
        if not self._assigned or inputs[0].is_meta:
            return
        memory = [tensor.untyped_storage().data_ptr() for tensor in inputs]
        for index in self._assigned:
            if memory[index] and memory.count(memory[index]) > 1:
                raise Error(
                    f"the forward changes {self._names[index]} in place, and another "
                    "input shares its memory; pass a clone"
                )

    def _finish(self, outputs: Sequence[Tensor], variables: list[int]) -> Any:
        numbers = iter(self._numbers(*variables))
        leaves = (next(numbers) if i is None else outputs[i] for i in self._leaves)
        result = unflatten(self._returned, leaves)
        for (table, key), outline in self._writes:
            table.put(key, unflatten(outline, leaves))
        return result


def _symbolic_sizes(module: ir.Module) -> list[ir.Size]:
    ops = (op for function in module.functions for op in function.ops)
    sizes = (size for op in ops for value in op.results for size in value.shape)
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]
