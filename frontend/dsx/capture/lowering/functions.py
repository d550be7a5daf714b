"""Lowers the recorded nodes of the step and of its blocks to functions."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch._ops import OpOverload

from dsx.capture import ir
from dsx.capture.breaks.site import Site
from dsx.capture.ir import Type, Value
from dsx.capture.lowering.builder import (
    RULES,
    Builder,
    NoRuleError,
    Rule,
    find_rule,
    require,
)
from dsx.capture.lowering.elementwise import common_dtype
from dsx.capture.lowering.folding import FoldingBuilder
from dsx.capture.lowering.views import scatter
from dsx.capture.printer import print_function
from dsx.capture.recorder import Node, Ref, map_nested
from dsx.capture.sharding_rules import find_factors
from dsx.capture.signals import NeedsStaticError, UntraceableError, attribute, find_path
from dsx.capture.sizes import Sizes
from dsx.capture.templates import Instance

aten = torch.ops.aten
_ROOTS = {
    *("input", "output", "assign", "call", "eager"),
    *("cotangent", "gradient", "input_grad"),
}
_COPIES = (aten.alias.default, aten.detach.default, aten.clone.default)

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


class Blocks:
    """The functions of the blocks that have been called so far."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        # By their text: templates may differ only in sizes that turned out equal.
        self.functions: dict[str, ir.Function] = {}
        self._names: dict[Any, str] = {}
        self._uses = collections.Counter({"step": 1, "targets": 1, "update": 1})

    def name(self, instance: Instance) -> str:
        template, backward = key = instance.template, instance.backward
        if key not in self._names:
            nodes = template.forward + (backward.nodes if backward else [])
            try:
                ops = live_ops(Lowering(self).run(nodes))
            except UntraceableError as error:
                whole = UntraceableError(str(error))
                attribute(whole, f"{instance.path}.{find_path(error)}".rstrip("."))
                raise whole from error
            new = ir.Function(template.kind.__name__, ops, private=True)
            function = self.functions.setdefault(print_function(new), new)
            if function is new:
                self._uses[new.name] += 1
                if self._uses[new.name] > 1:
                    new.name += f".{self._uses[new.name]}"
            self._names[key] = function.name
        return self._names[key]


def live_ops(ops: list[ir.Op]) -> list[ir.Op]:
    """Drops what nothing needs, and puts the inputs first."""
    roots = [op for op in ops if op.name in _ROOTS or "effects" in op.attributes]
    return sorted(ir.needed(ops, roots), key=lambda op: op.name != "input")


class Lowering:
    def __init__(self, blocks: Blocks) -> None:
        self.values: dict[Ref, Value] = {}
        self._b = FoldingBuilder()
        self._blocks = blocks
        self._final = blocks.sizes.final
        self._calls: dict[Instance, Value] = {}
        self._tickets: dict[Site, Value] = {}
        # By index, and weights by name.
        self._inputs: dict[int | str, Type] = {}

    def run(self, nodes: list[Node]) -> list[ir.Op]:
        for node in nodes:
            updates = [ref for refs in node.updates.values() for ref in refs]
            refs = [ref for ref in (*node.results, *updates) if ref is not None]
            args = map_nested(self._argument, node.args)
            try:
                with self._b.at(node.location):
                    if isinstance(node.op, str):
                        values = self._step(node.op, args, [*map(self._type, refs)])
                    else:
                        values = self._aten(node, node.op, args)
            except NoRuleError as error:
                message = f"the shapes of {node.op} agree only for some sizes"
                raise NeedsStaticError(_at(node) + message) from error
            except UntraceableError as error:
                located = UntraceableError(_at(node) + str(error))
                own = node.location.path if node.location else ""
                attribute(located, find_path(error) or own)
                raise located from error
            self.values.update(zip(refs, values, strict=True))
        return self._b.ops

    def _argument(self, value: Any) -> Any:
        return self.values[value] if isinstance(value, Ref) else self._final(value)

    def _type(self, ref: Ref) -> Type:
        return Type(ref.dtype, tuple(map(self._final, ref.shape)))

    def _apply(
        self, rule: Rule, args: Sequence[Any], types: Sequence[Type | None]
    ) -> list[Value]:
        results = rule(self._b, next(t for t in types if t is not None), *args)
        results = [results] if isinstance(results, Value) else results
        require(len(results) == len(types))
        pairs = [(v, t) for v, t in zip(results, types, strict=True) if t is not None]
        require(all(value.shape == type.shape for value, type in pairs))
        return [self._b.cast(value, type.dtype) for value, type in pairs]

    def _aten(self, node: Node, op: OpOverload, args: list[Any]) -> list[Value]:
        returns = [None if ref is None else self._type(ref) for ref in node.results]
        updates = [self._type(r) for refs in node.updates.values() for r in refs]
        if op in _COPIES:
            return [args[0]]
        in_place = list(node.updates) == [0] and len(updates) == 1 and not any(returns)
        types: Sequence[Type | None] = updates if in_place else returns
        dtypes = [x.dtype for x in (*args, *types) if isinstance(x, (Value, Type))]
        rule = find_rule(op)
        if rule and any(types) and (in_place or not updates):
            try:
                require(not any(dtype.is_complex for dtype in dtypes))
                return self._apply(rule, args, types)
            except NoRuleError:
                pass
        for position, refs in node.updates.items():
            type = self._type(refs[0])
            if isinstance(args[position], Value) and args[position].type != type:
                # An `out` argument that the op has resized.
                args[position] = self._b.constant(0, type.dtype, type.shape)
        return _call_aten(self._b, op, args, returns + updates, node.updates)

    def _step(self, op: str, args: list[Any], types: list[Type]) -> list[Value]:
        emit, name = self._b.emit, op.removeprefix("dsx.")
        match name, args:
            case "input", [index, label, shared]:
                attributes = {"index": index, "name": label, "shared": shared}
                self._inputs[index] = types[0]
                return emit(name, [], types, attributes)
            case "weight", [target]:
                self._inputs[target] = types[0]
                return emit(name, [], types, target=target)
            case "cotangent", [index]:
                return emit(name, [], types, {"index": index})
            case "output", [value, index, label]:
                return emit(name, [value], [], {"index": index, "name": label or None})
            case "assign" | "input_grad", [value, index]:
                # A guard may be all that makes them equal, as for 2 * (s0 // 2).
                require(value.shape == self._inputs[index].shape)
                return emit(name, [value], [], {"index": index})
            case "gradient", [value, target]:
                require(value.shape == self._inputs[target].shape)
                return emit(name, [value], [], target=target)
            case "call", [instance, inputs]:
                target, token = self._blocks.name(instance), Type(torch.bool, ())
                path = {"path": instance.path}
                call, *outputs = emit(name, inputs, [token, *types], path, target)
                self._calls[instance] = call
                return outputs
            case "call_grad", [instance, outputs, cotangents]:
                attributes = {
                    "outputs": ir.integers(outputs),
                    "inputs": ir.integers(instance.backward.inputs),
                }
                return emit(
                    name, [self._calls[instance], *cotangents], types, attributes
                )
            case "eager", [site, operands]:
                weights = len(site.slots.parameters)
                attributes = {"index": len(self._tickets), "weights": weights}
                token = Type(torch.bool, ())
                self._tickets[site], *outputs = emit(
                    name, operands, [token, *types], attributes
                )
                return outputs
            case "eager_grad", [site, weights, cotangents]:
                ticket = self._tickets[site]
                operands = [ticket, *weights, *cotangents]
                return emit(name, operands, types, ticket.op.attributes)
            case "scatter", [base, new, view, result]:
                return [self._scatter(base, new, view, result)]
        return self._apply(RULES[op], args, types)

    def _view(self, view: Node, base: Value, result: int) -> Value:
        assert isinstance(view.op, OpOverload)
        args = [base, *map_nested(self._argument, view.args[1:])]
        return self._aten(view, view.op, args)[result]

    def _scatter(self, base: Value, new: Value, view: Node, result: int) -> Value:
        b = self._b
        if base.dtype != new.dtype:
            raise UntraceableError(
                "a tensor is changed through a view of another dtype; change a clone"
            )
        # The view is taken of a value without a past, so that nothing folds.
        blank = b.one("placeholder", [], base.type)
        start = len(b.ops)
        try:
            seen = self._view(view, blank, result)
            for op in b.ops[start:]:
                op.operands = [base if x is blank else x for x in op.operands]
            return new if seen is blank else scatter(b, base, seen, new)
        except NoRuleError:
            pass
        # Any other view: take it of the elements' positions, and write to those.
        flat = Type(base.dtype, (ir.product(base.shape),))
        positions = b.reshape(b.iota(0, flat.shape), base.shape)
        of_positions = Node(view.op, view.args, [], view.location)
        for ref in view.results:
            assert ref is not None
            of_positions.results.append(integer := Ref(ref))
            integer.dtype = torch.int64
        indices = self._view(of_positions, positions, result)
        args = [b.reshape(base, flat.shape), [indices], new, False]
        (updated,) = _call_aten(b, aten.index_put.default, args, [flat])
        return b.reshape(updated, base.shape)


def _at(node: Node) -> str:
    return node.location.quote() if node.location else ""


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


def _call_aten(
    b: Builder,
    op: OpOverload,
    args: Sequence[Any],
    results: Sequence[Type | None],
    written: Collection[int] = (),
) -> list[Value]:
    """Hands an op to libtorch's dispatcher as `dsx.aten`. `results` covers the returns
    and then the written tensors; None is left out."""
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
        "factors": None if effects else find_factors(op, args, results),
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
