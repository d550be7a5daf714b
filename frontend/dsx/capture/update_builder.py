"""Builds the small modules that work on state and hold no model."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from dsx.capture import ir
from dsx.capture.lowering.builder import Builder
from dsx.capture.printer import print_module


def make_vector(dtype: torch.dtype, symbol: int) -> ir.Type:
    """Its length is that size symbol."""
    return ir.Type(dtype, (sympy.Symbol(f"s{symbol}"),))


class UpdateBuilder(Builder):
    """The module's one function is `@update`."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[ir.Value, int] = {}

    def input(self, type: ir.Type, **attributes: Any) -> ir.Value:
        value = self.one("input", [], type, index=len(self._inputs), **attributes)
        self._inputs[value] = len(self._inputs)
        return value

    def assign(self, input: ir.Value, value: ir.Value) -> None:
        self.emit("assign", [value], [], {"index": self._inputs[input]})

    def output(self, *values: ir.Value) -> None:
        for index, value in enumerate(values):
            self.emit("output", [value], [], {"index": index})

    def mlir(self, mesh: Sequence[tuple[str, int]] = ()) -> str:
        module = ir.Module([], [ir.Function("update", self.ops)], mesh)
        return "".join(print_module(module))
