"""Finds the denominator of a mean cross-entropy, by which micro-batches are weighed."""

from __future__ import annotations

import torch

from dsx.capture import ir
from dsx.capture.ir import Value
from dsx.capture.lowering.builder import Builder


def _unscaled(loss: Value) -> Value | None:
    """The value of which `loss` is a cast or a constant multiple."""
    op = loss.op
    if op.name in ("cast", "reshape"):
        return op.operands[0]
    if op.name in ("mul", "div"):
        for index in (1, 0) if op.name == "mul" else (1,):
            factor = op.operands[index].op
            if factor.name == "constant" and isinstance(
                factor.attributes["value"], float
            ):
                return op.operands[1 - index]
    return None


def build_targets(step: list[ir.Op], means: dict[Value, Value]) -> ir.Function | None:
    """`@targets`, if output 0 is one of `means` and the inputs alone give its count."""
    loss: Value | None = next(op for op in step if op.name == "output").operands[0]
    while loss is not None and loss not in means:
        loss = _unscaled(loss)
    if loss is None:
        return None
    count = means[loss]
    while count.op.name == "cast" and count.op.operands[0].dtype == torch.float32:
        count = count.op.operands[0]  # A 16-bit count is rounded.
    ops = ir.needed(step, [count.op])
    if any(
        op.name in ("weight", "call", "eager", "random") or "effects" in op.attributes
        for op in ops
    ):
        return None
    b = Builder()
    b.emit(
        "output", [b.cast(count, torch.float32)], [], {"index": 0, "name": "targets"}
    )
    return ir.Function("targets", ops + b.ops)
