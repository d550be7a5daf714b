"""The graphs of the modules that an eager parent calls, side by side in one module.

It never runs. The passes lay the parameters out for it, and plan its memory.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from dsx.capture import ir
from dsx.capture.blocks import find_blocks
from dsx.capture.graph import Fit, Graph
from dsx.capture.lowering import declare
from dsx.capture.printer import print_module

# Ops that number the same things.
_PORTS = {
    **dict.fromkeys(("input", "assign", "input_grad"), "input"),
    **dict.fromkeys(("output", "cotangent"), "output"),
    **dict.fromkeys(("eager", "eager_grad"), "eager"),
}


class Part(NamedTuple):
    path: str
    fit: Fit


def _find_units(model: nn.Module, graphs: Sequence[Graph]) -> dict[int, int]:
    """By the parameter's id. Those that no graph has used go by block or by module."""
    blocks = find_blocks(model)
    groups = [
        *(
            graph.call.model.parameters()
            for graph in graphs
            if graph.call.model is not model
        ),
        *(each.parameters() for each in model.modules() if id(each) in blocks),
        *(each.parameters(recurse=False) for each in model.modules()),
    ]
    units: dict[int, int] = {}
    for number, group in enumerate(groups):
        for parameter in group:
            units.setdefault(id(parameter), number)
    return units


class JoinedGraph:
    """The parts share their size symbols, whose values are the largest part's."""

    has_breaks = True

    def __init__(self, model: nn.Module, parts: Sequence[Part]) -> None:
        parts = list({part.fit.graph: part for part in parts}.values())
        self.differentiable: list[bool] = []
        self._names = {id(p): name for name, p in model.named_parameters()}
        self._starts = dict.fromkeys(_PORTS.values(), 0)
        self._functions: list[ir.Function] = []
        self._weights: dict[str, ir.Value] = {}
        self._gradients: set[str] = set()
        halves = [self._add(path, fit.graph) for path, fit in parts]
        ops = [op for forward, _ in halves for op in forward]
        ops += [op for _, backward in reversed(halves) for op in backward]
        step = ir.Function("step", sorted(ops, key=lambda op: op.name != "input"))
        units = _find_units(model, [part.fit.graph for part in parts])
        parameters = [
            declared._replace(unit=units[id(parameter)])
            for name, parameter in model.named_parameters()
            for declared in declare([(name, parameter)])
        ]
        self.module = ir.Module(parameters, [*self._functions, step])
        self._text = print_module(self.module)
        fits = sorted((part.fit for part in parts), key=_weigh, reverse=True)
        columns = itertools.zip_longest(*(fit.symbols for fit in fits))
        self.symbols = [next(x for x in each if x is not None) for each in columns]

    def _add(self, path: str, graph: Graph) -> tuple[list[ir.Op], list[ir.Op]]:
        """Its forward and its backward."""
        targets = {
            name: self._names.get(key, name)
            for key, name in graph.parameter_names.items()
        }
        functions: dict[str, str] = {}
        for function in graph.module.functions[:-1]:
            name = functions[function.name] = f"{function.name}.{len(self._functions)}"
            self._functions.append(dataclasses.replace(function, name=name))
        ops, same = list[ir.Op](), dict[ir.Value, ir.Value]()
        for op in graph.module.get_step().ops:
            op = _move(op, path, self._starts)
            op.operands = [same.get(each, each) for each in op.operands]
            if op.target is not None:
                op.target = (functions if op.name == "call" else targets)[op.target]
                if not self._is_first(op, same):
                    continue
            ops.append(op)
        self._starts["input"] += len(graph.inputs.tensors) + len(graph.inputs.numbers)
        self._starts["output"] += len(graph.differentiable)
        self._starts["eager"] += len(graph.sites)
        self.differentiable += graph.differentiable
        cut = next((n for n, op in enumerate(ops) if op.name == "cotangent"), len(ops))
        return ops[:cut], ops[cut:]

    def _is_first(self, op: ir.Op, same: dict[ir.Value, ir.Value]) -> bool:
        """A parameter that several parts use is read once, and has one gradient."""
        assert op.target is not None
        if op.name == "weight":
            same[op.results[0]] = self._weights.setdefault(op.target, op.results[0])
            return same[op.results[0]] is op.results[0]
        is_first = op.name != "gradient" or op.target not in self._gradients
        self._gradients.update([op.target] * (op.name == "gradient"))
        return is_first

    def count_used(self) -> int:
        return len(self._weights)

    def mlir(self, layout: str = "") -> str:
        return layout.join(self._text)


def _weigh(fit: Fit) -> int:
    return sum(each.numel() for each in fit.graph.call.parameters.values())


def _move(op: ir.Op, path: str, starts: dict[str, int]) -> ir.Op:
    """A copy, as it is in the model that has its module at `path`."""
    attributes, location = dict(op.attributes), op.location
    if op.name in _PORTS:
        attributes["index"] += starts[_PORTS[op.name]]
    if op.name == "call":
        attributes["path"] = f"{path}.{attributes['path']}".strip(".")
    if location is not None:
        location = location._replace(path=f"{path}.{location.path}".strip("."))
    return dataclasses.replace(op, attributes=attributes, location=location)
