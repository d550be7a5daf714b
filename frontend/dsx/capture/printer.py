"""Writes a module as the text of `model.mlir`."""

from __future__ import annotations

import functools
import math
import os
import re
import struct
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from dsx.capture import ir
from dsx.capture.locations import Location
from dsx.capture.signals import NeedsStaticError, UntraceableError

_ELEMENTS = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}
_SIZE_FUNCTIONS = {
    functions.FloorDiv: "floordiv",
    functions.CleanDiv: "floordiv",
    functions.Mod: "mod",
    functions.PythonMod: "mod",
    functions.Max: "max",
    functions.Min: "min",
    sympy.Mod: "mod",
    sympy.Max: "max",
    sympy.Min: "min",
    ir.Measured: "measured",
}


def _element(dtype: torch.dtype) -> str:
    if dtype not in _ELEMENTS:
        raise UntraceableError(f"{dtype} is not supported; use another dtype")
    return _ELEMENTS[dtype]


@functools.lru_cache(maxsize=4096)
def _size(size: ir.Size) -> str:
    if isinstance(size, int) or size.is_Integer:
        return str(size) if size >= 0 else f"0 - {-size}"
    if size.is_Symbol:
        return str(size)
    if size.is_Add or size.could_extract_minus_sign():
        terms = size.as_ordered_terms()
        added = [_size(t) for t in terms if not t.could_extract_minus_sign()]
        taken = [_size(-t) for t in terms if t.could_extract_minus_sign()]
        return " - ".join([" + ".join(added) or "0", *taken])
    if size.is_Mul:
        return "*".join(_factor(f) for f in size.as_ordered_factors())
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return "*".join([_factor(size.base)] * int(size.exp))
    if type(size) in _SIZE_FUNCTIONS:
        name = _SIZE_FUNCTIONS[type(size)]
        return functools.reduce(lambda a, b: f"{name}({a}, {b})", map(_size, size.args))
    raise NeedsStaticError(f"the dialect cannot express the size {size}")


def _factor(size: ir.Size) -> str:
    return f"({_size(size)})" if size.is_Add else _size(size)


def _type(type: ir.Type) -> str:
    splits = ", ".join(f"{axis}: split 0" for axis in type.axes)
    layout = f"{{{splits}}}" if splits else ""
    return f"{_element(type.dtype)}[{', '.join(map(_size, type.shape))}]{layout}"


def _string(text: str) -> str:
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in text.encode()
    )
    return f'"{"".join(plain)}"'


def symbol(name: str) -> str:
    bare = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$.]*", name)
    return f"@{name if bare else _string(name)}"


def _float(number: float) -> str:
    if not math.isfinite(number):
        return f"0x{struct.pack('>d', number).hex().upper()}"
    text = repr(float(number))
    return text if "." in text else text.replace("e", ".0e")


def _attribute(value: Any) -> str:
    match value:
        case None:
            return "unit"
        case bool():
            return "true" if value else "false"
        case int():
            return str(value)
        case float():
            return _float(value) + ("" if math.isfinite(value) else " : f64")
        case str():
            return _string(value)
        case torch.dtype():
            return _element(value)
        case ir.Operand(position):
            return f"#dsx.operand<{position}>"
        case ir.SizeAttribute(size):
            return f"#dsx.size<{_size(size)}>"
        case ir.Split(axis, ranks, dim, segments, repeats):
            row = ", ".join(f"{count} of {length}" for count, length in segments)
            times = f" times {repeats}" * (repeats != 1)
            return f"#dsx.split<{axis} = {ranks}, dim {dim}, [{row}]{times}>"
        case ir.DenseArray(element, items):
            text = ", ".join(_float(i) if element == "f64" else str(i) for i in items)
            return f"array<{element}: {text}>" if items else f"array<{element}>"
    return f"[{', '.join(map(_attribute, value))}]"


def _signature(op: ir.Op) -> str:
    operands = [_type(value.type) for value in op.operands]
    results = [_type(value.type) for value in op.results]
    if op.name == "call":
        results[0] = "call"
    elif op.name == "call_grad":
        operands[0] = "call"
    # The short form does not say whether there is a result, and `aten` may have none.
    fits = len(results) == 1 or (not results and op.name != "aten")
    if fits and len({*operands, *results}) == 1 and op.name != "call":
        return (operands + results)[0]
    return f"({', '.join(operands)}) -> {', '.join(results) or '()'}"


class _Printer:
    def __init__(self) -> None:
        self.aliases: dict[Location, str] = {}
        self.definitions: list[str] = []

    def location(self, location: Location) -> str:
        if location not in self.aliases:
            if location.backward:
                text = f'"grad"({self.location(location._replace(backward=False))})'
            else:
                text = f"{_string(os.path.basename(location.file))}:{location.line}:0"
                if location.checkpoint:
                    text = f"fused<{location.checkpoint}>[{text}]"
                text = f"{_string(location.path)}({text})" if location.path else text
            self.aliases[location] = f"#loc{len(self.aliases)}"
            self.definitions.append(f"{self.aliases[location]} = loc({text})")
        return self.aliases[location]

    def op(self, op: ir.Op, names: dict[ir.Value, str]) -> str:
        for result in op.results:
            names[result] = f"%{len(names)}"
        words = [f"dsx.{op.name}"]
        if op.results:
            words.insert(0, ", ".join(names[r] for r in op.results) + " =")
        if op.target is not None:
            words.append(symbol(op.target))
        if op.operands:
            words.append(", ".join(names[operand] for operand in op.operands))
        attributes = [
            name if value is True else f"{name} = {_attribute(value)}"
            for name, value in op.attributes.items()
        ]
        if attributes:
            words.append(f"{{{', '.join(attributes)}}}")
        words += [":", _signature(op)]
        if op.location is not None:
            words.append(f"loc({self.location(op.location)})")
        return " ".join(words)

    def function(self, function: ir.Function) -> list[str]:
        names: dict[ir.Value, str] = {}
        visibility = "private " if function.private else ""
        return [
            f"  dsx.func {visibility}{symbol(function.name)} {{",
            *(f"    {self.op(op, names)}" for op in function.ops),
            "  }",
        ]


def print_function(function: ir.Function) -> str:
    printer = _Printer()
    return "\n".join(printer.function(function) + printer.definitions)


def print_module(module: ir.Module) -> tuple[str, str]:
    """The text up to the last parameter, and the rest. Buckets go in between."""
    axes = ", ".join(f"{name} = {size}" for name, size in module.mesh)
    mesh = f", dsx.mesh = #dsx.mesh<{axes}>" if axes else ""
    head = [f"module attributes {{dsx.format = 1 : i64{mesh}}} {{"]
    for name, type, frozen, unit, codec in module.parameters:
        marks = ["frozen"] * frozen + [f"unit = {unit}"] * (unit is not None)
        marks += [f'codec = "{codec}"'] * (codec is not None)
        flag = f" {{{', '.join(marks)}}}" if marks else ""
        head.append(f"  dsx.parameter {symbol(name)}{flag} : {_type(type)}")
    printer = _Printer()
    body = [line for f in module.functions for line in printer.function(f)]
    return "\n".join([*head, ""]), "\n".join([*body, "}", *printer.definitions, ""])
