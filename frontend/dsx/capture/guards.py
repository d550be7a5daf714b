"""The modes and sizes at which a graph holds, and the sizes that follow from those."""

import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from dsx.capture import ir
from dsx.capture.modes import find_default_device
from dsx.capture.request import SELECTION
from dsx.capture.trace import Trace


class Guards:
    """`answers` and `output_shapes` index the sizes that `check` gives."""

    def __init__(self, trace: Trace, symbols: list[Any], module: ir.Module) -> None:
        sizes, call = trace.sizes, trace.call
        self._takes_gradients = torch.is_grad_enabled()
        self._default_device = find_default_device()
        self._names = call.name_arguments()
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
        self._conditions = sizes.conditions(_symbolic_sizes(module))
        self._variables = sizes.variables
        self._hints = list(map(sizes.get_hint, sizes.variables))
        self._holds = sizes.evaluator(self._conditions)
        self._symbols = [sizes.variables.index(symbol) for symbol in symbols]

        expressions: dict[Any, int] = {}

        def number(size: Any) -> int:
            # As it was then: a later guard may put a selection's size in its place.
            is_plain = isinstance(size, int | float)
            expression = sympy.Integer(int(size)) if is_plain else size.node._expr
            return expressions.setdefault(expression, len(expressions))

        self.answers = {at: [*map(number, each)] for at, each in trace.answers.items()}
        self.output_shapes = [[*map(number, each.shape)] for each in trace.outputs]
        self._sizes = sizes.evaluator(list(expressions))

    def check(
        self, arguments: Mapping[str, Tensor]
    ) -> tuple[list[int], list[Any]] | str:
        """The symbols and the sizes, or else why the graph is wrong for the call. What
        depends on selections that are yet to be made is not checked, and not right."""
        if (grad := torch.is_grad_enabled()) != self._takes_gradients:
            return f"gradient mode is {grad}, not {not grad}"
        if (device := find_default_device()) != self._default_device:
            return f"the default device is {device}, not {self._default_device}"
        values: dict[int, int] = {}
        labels: dict[int, str] = {}
        for name, dims in zip(self._names, self._dimensions, strict=True):
            if (tensor := arguments.get(name)) is None:
                if name.startswith(SELECTION):
                    continue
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
        variables = [values.get(index, hint) for index, hint in enumerate(self._hints)]
        try:
            holds = self._holds(*variables)
        except ZeroDivisionError:
            return "a size that the graph divides by is 0"
        if len(values) < len(variables):
            known = {self._variables[index] for index in values}
            pairs = zip(holds, self._conditions, strict=True)
            holds = [each or not known >= of.free_symbols for each, of in pairs]
        if all(holds):
            symbols = [variables[index] for index in self._symbols]
            return symbols, self._sizes(*variables)
        text = str(self._conditions[holds.index(False)])
        for index, label in labels.items():
            text = re.sub(rf"\b{self._variables[index]}\b", label, text)
        return f"the graph assumes {text}"


def _symbolic_sizes(module: ir.Module) -> list[ir.Size]:
    ops = (op for function in module.functions for op in function.ops)
    sizes = (size for op in ops for value in op.results for size in value.shape)
    symbolic = (size for size in dict.fromkeys(sizes) if not isinstance(size, int))
    return [size for size in symbolic if not ir.is_measured(size)]
