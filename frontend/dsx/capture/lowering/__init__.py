"""Lowers a finished trace from ATen ops to the dialect."""

from collections.abc import Iterable
from typing import Any

import sympy
from torch import Tensor

from dsx.capture import ir

# Importing these registers their rules.
from dsx.capture.lowering import creation, network, reductions  # noqa: F401
from dsx.capture.lowering.functions import Blocks, Lowering, live_ops
from dsx.capture.signals import NEEDS_LENGTH, UntraceableError, attribute
from dsx.capture.trace import Trace
from dsx.errors import Error


def declare(parameters: Iterable[tuple[str, Tensor]]) -> list[ir.Parameter]:
    """A quantized one has `codes`, and comes with its parts, each once."""
    declared = {}
    for name, tensor in parameters:
        type = ir.Type(tensor.dtype, tuple(tensor.shape))
        declared[name] = ir.Parameter(name, type, not tensor.requires_grad)
        codes: Any = getattr(tensor, "codes", None)
        if not hasattr(codes, "codec"):
            continue
        if tensor.requires_grad:
            raise Error(
                f"`{name}` is quantized, and cannot be trained; unfreeze it before "
                "dsx.compile, or drop frozen_weights"
            )
        declared[name] = declared[name]._replace(codec=codes.codec.name)
        parts = ((f"{name}.{key}", part) for key, part in codes.parts.items())
        declared |= {each.name: each for each in declare(parts)}
    return list(declared.values())


def _is_plain(value: ir.Value, known: set[ir.Size]) -> bool:
    """Whether its size is a multiple of no more than one of the `known` sizes."""
    count = ir.product(value.shape)
    if not ir.is_measured(count):
        return True
    marks = {size: sympy.Dummy() for size in known}
    rest = count.xreplace(marks)
    found = rest.free_symbols & set(marks.values())
    return len(found) == 1 and not rest.has(ir.Measured) and rest.subs(*found, 0) == 0


def _check_measured(ops: list[ir.Op]) -> None:
    """A selection may be empty, and only the program knows."""
    known = {op.results[0].shape[0] for op in ops if op.name == "measure"}
    for op in ops:
        is_plain = all(_is_plain(value, known) for value in op.results)
        if op.name == "reduce" and op.attributes["kind"] in ("max", "min"):
            reduced = (op.operands[0].shape[d] for d in op.attributes["dims"].items)
            is_plain &= not any(map(ir.is_measured, reduced))
        if not is_plain:
            error = UntraceableError(NEEDS_LENGTH)
            attribute(error, op.location.path if op.location else "", op.location)
            raise error


def lower(trace: Trace) -> ir.Module:
    parameters = declare(trace.call.model.named_parameters())
    blocks = Blocks(trace.sizes)
    ops = live_ops(Lowering(blocks).run(trace.fakes.main.nodes))
    if trace.fakes.main.selections:
        _check_measured(ops)
    functions = [*blocks.functions.values(), ir.Function("step", ops)]
    return ir.Module(parameters, functions)
