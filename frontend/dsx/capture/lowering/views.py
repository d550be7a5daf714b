"""Rules for the ops that rearrange elements, and for writes through views."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from dsx.capture import ir
from dsx.capture.ir import Shape, Size, Type, Value
from dsx.capture.lowering.builder import Builder, require, rule, with_size
from dsx.capture.lowering.folding import ZERO, Affine, FoldingBuilder
from dsx.capture.lowering.selections import pad_rows, take_rows, takes_rows

_RESHAPES = ("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")


@rule(*_RESHAPES)
def _reshape(b: Builder, out: Type, x: Value, *rest: Any) -> Value:
    return b.reshape(x, out.shape)


@rule("expand")
def _expand(b: Builder, out: Type, x: Value, *rest: Any) -> Value:
    return b.broadcast(x, out.shape)


@rule("permute")
def _permute(b: Builder, out: Type, x: Value, order: list[int]) -> Value:
    return b.transpose(x, [dim % x.rank for dim in order])


@rule("transpose", "t")
def _transpose(b: Builder, out: Type, x: Value, i: int = 0, j: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[i], order[j] = order[j], order[i]
    return b.transpose(x, order)


def _in_steps(shape: Shape, dim: int, start: Size, step: Size) -> Shape:
    """`shape` with `dim` cut into runs of `step`, so that a slice takes a column."""
    require(all(isinstance(n, int) for n in (shape[dim], start, step)))
    require(shape[dim] % step == 0)
    return (*shape[:dim], shape[dim] // step, step, *shape[dim + 1 :])


@rule("slice.Tensor")
def _slice(
    b: Builder, out: Type, x: Value, dim: int, start: Size, end: Size, step: Size
) -> Value:
    dim %= x.rank
    if step == 1:
        return b.slice(x, dim, start, out.shape[dim])
    runs = b.reshape(x, _in_steps(x.shape, dim, start, step))
    runs = b.slice(runs, dim, start // step, out.shape[dim])
    return b.reshape(b.slice(runs, dim + 1, start % step, 1), out.shape)


@rule("select.int")
def _select(b: Builder, out: Type, x: Value, dim: int, index: Size) -> Value:
    return b.reshape(b.slice(x, dim % x.rank, index, 1), out.shape)


@rule("split_with_sizes", "unsafe_split_with_sizes")
def _split(
    b: Builder, out: Type, x: Value, lengths: Sequence[Size], dim: int
) -> list[Value]:
    starts = itertools.accumulate([0, *lengths])
    pieces = zip(starts, lengths, strict=False)
    return [b.slice(x, dim % x.rank, start, length) for start, length in pieces]


@rule("unbind")
def _unbind(b: Builder, out: Type, x: Value, dim: int) -> list[Value]:
    require(isinstance(x.shape[dim], int))
    return [_select(b, out, x, dim, index) for index in range(x.shape[dim])]


@rule("cat")
def _cat(b: Builder, out: Type, pieces: list[Value], dim: int) -> Value:
    # An empty vector joins with anything, as a key/value cache's first entry does.
    pieces = [b.cast(x, out.dtype) for x in pieces if x.shape != (0,)]
    require(pieces)
    return b.concat(pieces, dim % len(out.shape))


@rule("stack")
def _stack(b: Builder, out: Type, pieces: list[Value], dim: int) -> Value:
    shape = with_size(out.shape, dim % len(out.shape), 1)
    return _cat(b, out, [b.reshape(piece, shape) for piece in pieces], dim)


@rule("repeat")
def _repeat(b: Builder, out: Type, x: Value, counts: list[Size]) -> Value:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    pairs = list(zip(counts, shape, strict=True))
    spaced = tuple(n for count, size in pairs for n in (1, size)[count == 1 :])
    full = tuple(n for count, size in pairs for n in (count, size)[count == 1 :])
    return b.reshape(b.broadcast(b.reshape(x, spaced), full), out.shape)


def _pad(b: Builder, x: Value, dim: int, before: Size, after: Size, fill: Any) -> Value:
    first, last = (
        b.constant(fill, x.dtype, with_size(x.shape, dim, length))
        for length in (before, after)
    )
    return b.concat([first, x, last], dim)


@rule("slice_backward")
def _slice_grad(
    b: Builder, out: Type, grad: Value, shape: Shape, dim: int, start: Size, *rest: Size
) -> Value:
    dim, step, length = dim % grad.rank, rest[1], grad.shape[dim]
    if step == 1:
        return pad_rows(b, out, grad, dim, start) or _pad(
            b, grad, dim, start, out.shape[dim] - start - length, 0
        )
    runs = _in_steps(out.shape, dim, start, step)
    run, column = divmod(start, step)
    grad = b.reshape(grad, with_size(with_size(runs, dim, length), dim + 1, 1))
    grad = _pad(b, grad, dim + 1, column, step - column - 1, 0)
    return b.reshape(_pad(b, grad, dim, run, runs[dim] - run - length, 0), out.shape)


@rule("select_backward")
def _select_grad(
    b: Builder, out: Type, grad: Value, shape: Shape, dim: int, index: Size
) -> Value:
    require(isinstance(index, int))
    dim %= len(out.shape)
    start = index + out.shape[dim] if index < 0 else index
    row = b.reshape(grad, with_size(out.shape, dim, 1))
    return _pad(b, row, dim, start, out.shape[dim] - start - 1, 0)


@rule("constant_pad_nd")
def _constant_pad(
    b: Builder, out: Type, x: Value, pads: list[Size], fill: Any
) -> Value:
    require(all(isinstance(pad, int) for pad in pads))
    for index, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim = x.rank - 1 - index
        length = x.shape[dim] + min(before, 0) + min(after, 0)
        x = b.slice(x, dim, max(-before, 0), length)
        x = _pad(b, x, dim, max(before, 0), max(after, 0), fill)
    return x


@rule("index.Tensor")
def _index(
    b: FoldingBuilder, out: Type, x: Value, indices: list[Value | None]
) -> Value:
    """Looks up positions that are themselves ranges, as masks are built."""
    if takes_rows(x, indices):
        return take_rows(b, out, x, [each for each in indices if each])
    require(len(indices) == x.rank)
    require(all(i is not None and i.dtype == torch.int64 for i in indices))
    require(all(index in b.affine for index in indices))
    forms = [b.affine[i].with_rank(len(out.shape)) for i in indices if i is not None]
    require(all(form.is_at_least(0) for form in forms))
    if table := b.affine.get(x):
        result = Affine(table.offset, ())
        for step, form in zip(table.steps, forms, strict=True):
            result = result.plus(form, step)
        return b.make(result, out.shape, x.dtype)
    shape: Shape = (1,) * len(out.shape)
    previous = -1
    for dim, form in enumerate(forms):
        length = 1
        if not form.is_constant:
            require(sum(form.steps) == 1 and form.steps.index(1) > previous)
            previous = form.steps.index(1)
            length = out.shape[previous]
            shape = with_size(shape, previous, length)
        room = ir.canonical(x.shape[dim] - form.offset - length)
        require(isinstance(room, int) and room >= 0)
        x = b.slice(x, dim, form.offset, length)
    return b.broadcast(b.reshape(x, shape), out.shape)


@rule("cumsum")
def _cumsum(b: FoldingBuilder, out: Type, x: Value, dim: int, dtype: Any) -> Value:
    form = b.affine.get(x)
    require(form and form.is_constant and out.dtype == torch.int64 and x.rank)
    step = b.affine[x].offset
    require(isinstance(step, int))
    counts = Affine(1, with_size((0,) * x.rank, dim % x.rank, 1))
    return b.make(ZERO.plus(counts, step), out.shape)


def scatter(b: Builder, base: Value, view: Value, new: Value) -> Value:
    """`base` with `new` in the place of `view`, which structured ops made from it."""
    if view is base:
        return new
    op = view.op
    require(op.name in ("reshape", "transpose", "slice"))
    parent = op.operands[0]
    if op.name == "reshape":
        new = b.reshape(new, parent.shape)
    elif op.name == "transpose":
        order = op.attributes["permutation"].items
        new = b.transpose(new, [order.index(dim) for dim in range(new.rank)])
    else:
        dim, start = op.attributes["dim"], op.attributes["start"].size
        end = start + new.shape[dim]
        before = b.slice(parent, dim, 0, start)
        after = b.slice(parent, dim, end, parent.shape[dim] - end)
        new = b.concat([before, new, after], dim)
    return scatter(b, base, parent, new)
