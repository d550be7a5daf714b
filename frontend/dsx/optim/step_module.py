"""An optimizer's step as a module for dsx-opt, and the tensors that it is run on."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor

from dsx.capture.ir import SizeAttribute, Type, Value
from dsx.capture.update_builder import UpdateBuilder
from dsx.errors import Error
from dsx.optim.matrices import describe_matrices
from dsx.optim.moments import BLOCK
from dsx.optim.segments import Cohort, Segment

_SCALAR = Type(torch.float32, ())


class Span(NamedTuple):
    """Some elements of a flat tensor, in a shape."""

    start: int
    shape: tuple[int, ...]

    def cut(self, tensor: Tensor) -> Tensor:
        flat = tensor.view(-1).narrow(0, self.start, math.prod(self.shape))
        return flat.view(self.shape)


class Moving(NamedTuple):
    """A segment's weights or gradients, which may be elsewhere at each step."""

    segment: int
    is_gradient: bool
    span: Span | None = None


class _Operands(NamedTuple):
    """Those of one op."""

    weight: Value
    grad: Value
    state: list[Value]
    # The weights in 16 bits, if the rank keeps those.
    narrowed: Value | None


class StepModule:
    """With a `limit` on the norm of the gradients, its one output is that norm. A step
    that `skips` needs a limit, and changes nothing if the norm is not finite.

    `get_state` gives a segment's flat state: for each key its values, or in 8 bits its
    codes and then its exponents.

    Attributes:
        inputs: by their index.
        symbols: the value of each size symbol.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        settings: Mapping[Cohort, Tensor],
        limit: Tensor | None,
        skips: bool,
        mesh: Sequence[tuple[str, int]],
        get_state: Callable[[Segment], list[Tensor]],
    ) -> None:
        b = self._builder = UpdateBuilder()
        self.inputs: list[Tensor | Moving] = []
        self.symbols: list[int] = []
        self._mesh = mesh
        self._settings = {
            cohort: self._bind(each, Type(each.dtype, tuple(each.shape)))
            for cohort, each in settings.items()
        }
        bound = None if limit is None else self._bind(limit, _SCALAR)
        declared = [
            self._declare(number, segment, get_state(segment))
            for number, segment in enumerate(segments)
        ]
        self._scale, self._finite = b.one("constant", [], _SCALAR, value=1.0), None
        if bound is not None:
            norm = self._find_norm(segments, [grad for grad, _ in declared])
            self._scale = b.one("clip_scale", [norm, bound], _SCALAR)
            if skips and any(segment.has_local_gradients for segment in segments):
                # The norm is the rank's own, and an overflow on one concerns all.
                mean = b.one("average", [norm], _SCALAR, axis="dp")
                norm = norm + b.one("sub", [mean, mean], _SCALAR)
            b.output(norm)
            self._finite = norm <= torch.finfo(torch.float32).max if skips else None
        for segment, (_, ops) in zip(segments, declared, strict=True):
            update = self._update_codes if segment.cohort.rule.coded else self._update
            for operands in ops:
                self._store(operands, update(segment, operands))
        self.text = b.mlir(mesh)

    def _bind(
        self, tensor: Tensor | Moving, type: Type, offloaded: bool = False
    ) -> Value:
        self.inputs.append(tensor)
        return self._builder.input(type, shared=True, offloaded=offloaded)

    def _name(self, size: int) -> sympy.Symbol:
        self.symbols.append(size)
        return sympy.Symbol(f"s{len(self.symbols) - 1}")

    def _bind_operands(
        self, number: int, segment: Segment, type: Type, span: Span | None = None
    ) -> _Operands:
        """All but the state."""
        weight, grad = (
            self._bind(
                Moving(number, key == "grad", span), type, segment.is_offloaded(key)
            )
            for key in ("weight", "grad")
        )
        if (narrow := segment.narrowed) is None:
            return _Operands(weight, grad, [], None)
        narrow = span.cut(narrow) if span else narrow
        narrowed = self._bind(narrow, type._replace(dtype=narrow.dtype))
        return _Operands(weight, grad, [], narrowed)

    def _declare(
        self, number: int, segment: Segment, state: list[Tensor]
    ) -> tuple[Value, list[_Operands]]:
        """Its flat gradients, and the operands of its ops."""
        rule, dtype = segment.cohort.rule, segment.parameters[0].dtype
        if not dtype.is_floating_point or dtype.itemsize < 2:
            raise Error(
                f"dsx.optim cannot update parameters of {dtype}; use torch.optim"
            )
        size = segment.size if rule.has_fixed_size else self._name(segment.size)
        flat = Type(dtype, (size,), tuple(segment.axes))
        if rule.coded:
            grad = self._bind(Moving(number, True), flat, segment.is_offloaded("grad"))
            return grad, self._declare_blocks(number, segment, flat, state)
        operands = self._bind_operands(number, segment, flat)
        for key, tensor in zip(rule.state, state, strict=True):
            length = segment.count_state(key)
            own = flat if length is None else flat._replace(shape=(length,))
            operands.state.append(self._bind(tensor, own, segment.is_offloaded(key)))
        return operands.grad, [operands]

    def _declare_blocks(
        self, number: int, segment: Segment, flat: Type, state: list[Tensor]
    ) -> list[_Operands]:
        """The whole blocks are the rows of one op, and a shorter last one has another.
        A parameter that every rank has whole needs only those that are not empty."""
        rows, rest = divmod(segment.size, BLOCK)
        offloaded, ops = segment.is_offloaded("grad"), []
        for first, count, width in ((0, rows, BLOCK), (rows, min(rest, 1), rest)):
            if count == 0 and not segment.axes:
                continue
            sizes = self._name(count), BLOCK if width == BLOCK else self._name(width)
            span = Span(first * BLOCK, (count, width))
            blocks = flat._replace(shape=sizes)
            column = Type(torch.float32, (sizes[0], 1), flat.axes)
            operands = self._bind_operands(number, segment, blocks, span)
            for codes, exponents in zip(state[::2], state[1::2], strict=True):
                coded = blocks._replace(dtype=codes.dtype)
                own = Span(first, (count, 1)).cut(exponents)
                operands.state.append(self._bind(span.cut(codes), coded, offloaded))
                operands.state.append(self._bind(own, column, offloaded))
            ops.append(operands)
        return ops

    def _find_norm(self, segments: Sequence[Segment], grads: list[Value]) -> Value:
        """Of a tied segment's copies, only the first holder's counts."""
        for number, segment in enumerate(segments):
            if segment.bucket and segment.is_tied:
                grad = grads[number]
                length = self._name(segment.size * segment.bucket.is_first_holder())
                grads[number] = self._builder.one(
                    "slice",
                    [grad],
                    grad.type._replace(shape=(length,)),
                    dim=0,
                    start=SizeAttribute(0),
                )
        return self._builder.one("grad_norm", grads, _SCALAR)

    def _update(
        self, segment: Segment, operands: _Operands, settings: Value | None = None
    ) -> list[Value]:
        """The new weights and state."""
        rule, (weight, grad, state, _) = segment.cohort.rule, operands
        attributes: dict[str, object] = dict(rule.attributes)
        if rule.compresses:
            attributes["width"] = segment.block_width
            attributes["axis"] = "dp" if segment.data_ranks > 1 else None
        elif rule.needs_matrices:
            attributes |= describe_matrices(segment, self._mesh)
        settings = settings or self._settings[segment.cohort]
        scale = -self._scale if rule.maximize else self._scale
        types = [old.type for old in (weight, *state)]
        given = [settings, scale, weight, grad, *state]
        return self._builder.emit(rule.op, given, types, attributes)

    def _update_codes(self, segment: Segment, operands: _Operands) -> list[Value]:
        """The last setting is the number of the step, which the rounding follows."""
        b, both = self._builder, self._settings[segment.cohort]
        count = both.shape[0] - 1
        settings, step = (
            b.one("slice", [both], Type(both.dtype, (n,)), dim=0, start=start)
            for start, n in ((SizeAttribute(0), count), (SizeAttribute(count), 1))
        )
        old = operands.weight.type
        wide = old._replace(dtype=torch.promote_types(old.dtype, torch.float32))
        pairs = list(zip(operands.state[::2], operands.state[1::2], strict=True))
        weight, grad = (self._cast(each, wide) for each in operands[:2])
        moments = [b.one("decode_state", pair, wide) for pair in pairs]
        weight, *moments = self._update(
            segment, _Operands(weight, grad, moments, None), settings
        )
        results = [self._cast(weight, old)]
        for moment, pair in zip(moments, pairs, strict=True):
            results += b.emit("encode_state", [moment, step], [x.type for x in pair])
        return results

    def _cast(self, value: Value, type: Type) -> Value:
        return value if value.type == type else self._builder.one("cast", [value], type)

    def _store(self, operands: _Operands, results: list[Value]) -> None:
        b, finite = self._builder, self._finite
        stores = dict(zip([operands.weight, *operands.state], results, strict=True))
        for old, new in stores.items() if finite else ():
            stores[old] = b.one("select", [finite, new, old], old.type)
        if narrowed := operands.narrowed:
            stores[narrowed] = self._cast(stores[operands.weight], narrowed.type)
        for old, new in stores.items():
            b.assign(old, new)
