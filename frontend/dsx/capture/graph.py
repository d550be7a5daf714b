"""A captured graph: its text, the calls that it stands for, and the sizes it fits."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from dsx.capture import ir
from dsx.capture.breaks.reach import Reach
from dsx.capture.log import Kind, Step, Use
from dsx.capture.lowering import declare, lower
from dsx.capture.modes import find_default_device
from dsx.capture.printer import print_module
from dsx.capture.trace import Trace
from dsx.native import runtime


class Fit(NamedTuple):
    """A graph, at the sizes of one call."""

    graph: Graph
    symbols: list[int]
    # The value of each size that the Python may ask for.
    sizes: list[Any]

    def answer(self, position: int) -> list[Any]:
        """To the query of sizes at that position of the log."""
        return [self.sizes[index] for index in self.graph.answers[position]]

    def find_output_shape(self, index: int) -> tuple[int, ...]:
        return tuple(self.sizes[each] for each in self.graph.output_shapes[index])


class Graph:
    def __init__(self, trace: Trace, remarks: list[str]) -> None:
        sizes, call = trace.sizes, trace.call
        symbols = sizes.finish()
        self.module: ir.Module = lower(trace)
        self._head, self._body = print_module(self.module)
        self.differentiable = trace.differentiable
        self.output_devices = [output.device for output in trace.outputs]
        self._takes_gradients = torch.is_grad_enabled()
        self._default_device = find_default_device()
        self.remarks = remarks
        # By the index of their ops.
        self.sites = trace.sites
        self.has_breaks = bool(self.sites)

        self.call = call
        # With one more at the end, which equals no call's.
        self.identities = [*(step.identity for step in call.log.steps), object()]
        self.tensors, self.numbers = trace.tensors, trace.numbers
        self.assigned = trace.assigned

        self._names = [call.log.values[number].name or "" for number in call.arguments]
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

        expressions: dict[Any, int] = {}

        def number(size: Any) -> int:
            is_plain = isinstance(size, int | float)
            expression = sympy.Integer(int(size)) if is_plain else size.node.expr
            return expressions.setdefault(expression, len(expressions))

        self.answers = {at: [*map(number, each)] for at, each in trace.answers.items()}
        self.output_shapes = [[*map(number, each.shape)] for each in trace.outputs]
        self._sizes = sizes.evaluator(list(expressions))
        self.script = runtime.Script()
        for position, step in enumerate(call.log.steps):
            self._add_to_script(position, step)

    def _add_to_script(self, position: int, step: Step) -> None:
        script, key, result = self.script, step.identity, step.result
        has_many = step.list_results() and type(result) is not Use
        if not key or not isinstance(key, bytes) or has_many:
            script.add_constant(b"", None)
        elif step.kind is Kind.SIZE:
            indices = self.answers[position]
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
        self._head, self._body = print_module(self.module)

    def mlir(self, layout: str = "") -> str:
        """The module's text, with `layout` after the parameters."""
        if layout and not layout.endswith("\n"):
            layout += "\n"
        return self._head + layout + self._body

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach(self.module)

    def count_arguments(self) -> int:
        """How many of a call's inputs the caller passed. The model holds the rest."""
        return len(self._dimensions)

    def fit(self, arguments: Mapping[str, Tensor]) -> Fit | str:
        """Or else the reason why it is wrong for these tensors' sizes, or the mode."""
        if (grad := torch.is_grad_enabled()) != self._takes_gradients:
            return f"gradient mode is {grad}, not {not grad}"
        if (device := find_default_device()) != self._default_device:
            return f"the default device is {device}, not {self._default_device}"
        values: dict[int, int] = {}
        labels: dict[int, str] = {}
        for name, dims in zip(self._names, self._dimensions, strict=True):
            if (tensor := arguments.get(name)) is None:
                return f"the call has no tensor of its own for `{name}`"
            if tensor.dim() != len(dims):
                return f"`{name}` has {tensor.dim()} dimensions, not {len(dims)}"
            for dim, size in enumerate(tensor.shape):
                variable, expected = dims[dim]
                if variable >= 0:
                    expected = values.setdefault(variable, size)
                    labels.setdefault(variable, f"{name}.shape[{dim}]")
                if size != expected:
                    return f"dimension {dim} of `{name}` is {size}, not {expected}"
        variables = [values[index] for index in range(len(values))]
        try:
            holds = self._holds(*variables)
        except ZeroDivisionError:
            return "a size that the graph divides by is 0"
        if all(holds):
            symbols = [variables[index] for index in self._symbols]
            return Fit(self, symbols, self._sizes(*variables))
        text = str(self._conditions[holds.index(False)])
        for index, variable in enumerate(self._variables):
            text = re.sub(rf"\b{variable}\b", labels[index], text)
        return f"the graph assumes {text}"


def _symbolic_sizes(module: ir.Module) -> list[ir.Size]:
    ops = (op for function in module.functions for op in function.ops)
    sizes = (size for op in ops for value in op.results for size in value.shape)
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]
