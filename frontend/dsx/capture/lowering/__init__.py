"""Lowers a finished trace from ATen ops to the dialect."""

from collections.abc import Iterable

from torch import Tensor

from dsx.capture import ir

# Importing these registers their rules.
from dsx.capture.lowering import creation, network, reductions  # noqa: F401
from dsx.capture.lowering.functions import Blocks, Lowering, live_ops
from dsx.capture.trace import Trace


def declare(parameters: Iterable[tuple[str, Tensor]]) -> list[ir.Parameter]:
    return [
        ir.Parameter(name, ir.Type(p.dtype, tuple(p.shape)), not p.requires_grad)
        for name, p in parameters
    ]


def lower(trace: Trace) -> ir.Module:
    parameters = declare(trace.call.model.named_parameters())
    blocks = Blocks(trace.sizes)
    ops = Lowering(blocks).run(trace.fakes.main.nodes)
    functions = [*blocks.functions.values(), ir.Function("step", live_ops(ops))]
    return ir.Module(parameters, functions)
