"""Hands an op to libtorch's dispatcher as `dsx.aten`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch._ops import OpOverload

from dsx.capture import ir
from dsx.capture.ir import Type, Value
from dsx.capture.lowering.builder import Builder
from dsx.capture.lowering.elementwise import common_dtype
from dsx.capture.signals import NeedsStaticError, UntraceableError

aten = torch.ops.aten
_ENUMERATORS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
# Values have no strides and no lazy conjugation.
_SUBSTITUTES = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}

# These are pointwise, but PyTorch does not tag them so.
_UNTAGGED = {
    aten._prelu_kernel,
    aten._prelu_kernel_backward,
    aten.complex,
    aten.elu_backward,
    aten.floor_divide,
    aten.hardshrink_backward,
    aten.hardsigmoid_backward,
    aten.hardswish,
    aten.hardswish_backward,
    aten.hardtanh_backward,
    aten.leaky_relu_backward,
    aten.polar,
    aten.softplus_backward,
    aten.softshrink_backward,
}


def _broadcasts(source: ir.Shape, target: ir.Shape) -> bool:
    pairs = zip(source[::-1], target[::-1], strict=False)
    return len(source) <= len(target) and all(a in (1, b) for a, b in pairs)


def _is_elementwise(
    op: OpOverload, operands: Sequence[Value], results: Sequence[Type]
) -> bool:
    return (
        (torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED)
        and len({type.shape for type in results}) == 1
        and all(_broadcasts(x.shape, results[0].shape) for x in operands)
    )


def call_aten(
    b: Builder,
    op: OpOverload,
    args: Sequence[Any],
    results: Sequence[Type | None],
    written: Collection[int] = (),
) -> list[Value]:
    """`results` covers the returns and then the written tensors; None is left out."""
    op = _SUBSTITUTES.get(op, op)
    operands: list[Value] = []
    writes: list[int] = []

    def encode(value: Any, position: int) -> Any:
        if isinstance(value, Value):
            if position in written:
                writes.append(len(operands))
            operands.append(value)
            return ir.Operand(len(operands) - 1)
        if isinstance(value, (list, tuple)):
            return [encode(item, position) for item in value]
        return _encode_constant(value, op)

    encoded = []
    for position, (value, argument) in enumerate(
        zip(args, op._schema.arguments, strict=True)
    ):
        is_number = isinstance(value, (int, float, sympy.Expr))
        if is_number and isinstance(argument.type, torch.TensorType):
            tensor = next((x for x in args if isinstance(x, Value)), value)
            dtype = common_dtype(tensor, value)
            # The op promotes it, and the dialect has no complex constants.
            value = b.constant(value, dtype.to_real() if dtype.is_complex else dtype)
        encoded.append(encode(value, position))
    picks = [index for index, type in enumerate(results) if type is not None]
    effects = torch.Tag.nondeterministic_seeded in op.tags or not picks
    types = [type for type in results if type is not None]
    attributes = {
        "op": op.name(),
        "args": encoded,
        "writes": ir.integers(writes) if writes else None,
        "picks": None if picks == list(range(len(picks))) else ir.integers(picks),
        "effects": effects,
        "elementwise": not (effects or writes) and _is_elementwise(op, operands, types),
    }
    return b.emit("aten", operands, types, attributes)


def _encode_constant(value: Any, op: OpOverload) -> Any:
    if isinstance(value, sympy.Expr):
        if not value.is_integer:
            raise NeedsStaticError(f"{op} takes a float that depends on a size")
        return ir.SizeAttribute(value)
    if isinstance(value, torch.device):
        return "device"
    if value is None or isinstance(value, (int, float, str, torch.dtype)):
        return value
    if isinstance(value, (torch.layout, torch.memory_format)) and value in _ENUMERATORS:
        return _ENUMERATORS[value]
    raise UntraceableError(
        f"{op} is given a {type(value).__name__}, which a graph cannot hold; "
        "pass tensors and real numbers only"
    )
