"""Rules for the elements that a mask selects. Whole rows are taken as an embedding's
are, which needs no copy of what they are taken from, also if that is a slice."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsx.capture import ir
from dsx.capture.ir import Shape, Size, Type, Value
from dsx.capture.lowering.builder import Builder, require, rule
from dsx.capture.request import SELECTION


class Scattered(NamedTuple):
    """Notes a tensor of zeros to which `rows` have been added."""

    rows: Value
    # For each of its leading dimensions, an index for each row.
    columns: list[Value]
    # Which of those are in range.
    is_valid: Value


@rule("dsx.nonzero")
def _nonzero(b: Builder, out: Type, mask: Value) -> Value:
    counts = b.cast(b.cast(mask, torch.bool), torch.int64)
    return b.one("measure", [b.reshape(counts, (1, ir.product(mask.shape)))], out)


def _is_selection(index: Value | None) -> bool:
    if index is None or index.rank != 1 or index.dtype != torch.int64:
        return False
    name = index.op.attributes.get("name", "") if index.op.name == "input" else ""
    return name.startswith(SELECTION) or ir.is_measured(index.shape[0])


def takes_rows(x: Value, indices: Sequence[Value | None]) -> bool:
    return (
        x.dtype.is_floating_point
        and len(indices) < x.rank
        and all(map(_is_selection, indices))
        and len({index.shape for index in indices if index}) == 1
    )


def _normalize(
    b: Builder, indices: Sequence[Value], shape: Shape
) -> tuple[list[Value], Value]:
    pairs = list(zip(indices, shape, strict=False))
    columns = [b.select(x < 0, x + size, x) for x, size in pairs]
    tests = (
        b.binary("and", x >= 0, x < n) for x, n in zip(columns, shape, strict=False)
    )
    return columns, functools.reduce(functools.partial(b.binary, "and"), tests)


def _flatten(
    b: Builder, columns: list[Value], is_valid: Value, shape: Shape
) -> tuple[Value, Shape]:
    """The numbers of the rows, and the shape of their table. The program refuses -1."""
    flat = columns[0]
    for column, size in zip(columns[1:], shape[1:], strict=False):
        flat = flat * size + column
    count = len(columns)
    table = ir.product(shape[:count]), ir.product(shape[count:])
    return b.select(is_valid, flat, -1), table


def take_rows(b: Builder, out: Type, x: Value, indices: Sequence[Value]) -> Value:
    columns, is_valid = _normalize(b, indices, x.shape)
    while x.op.name == "slice" and (dim := x.op.attributes["dim"]) < len(columns):
        columns[dim] += x.op.attributes["start"].size
        (x,) = x.op.operands
    flat, table = _flatten(b, columns, is_valid, x.shape)
    type = Type(x.dtype, (*flat.shape, table[1]))
    return b.reshape(b.one("embedding", [b.reshape(x, table), flat], type), out.shape)


def _scatter(b: Builder, out: Type, note: Scattered) -> Value:
    flat, table = _flatten(b, note.columns, note.is_valid, out.shape)
    rows = b.reshape(note.rows, (*flat.shape, table[1]))
    result = b.one("embedding_grad", [rows, flat], Type(out.dtype, table))
    result = b.reshape(result, out.shape)
    b.notes[result] = note
    return result


@rule("index_put.default")
def _put_rows(
    b: Builder, out: Type, x: Value, indices: list[Value], rows: Value, adds: bool
) -> Value:
    """As the backward of `take_rows` does."""
    require(adds and takes_rows(x, indices) and rows.dtype == x.dtype)
    require(x.op.name == "constant" and x.op.attributes["value"] == 0)
    require(rows.shape == (*indices[0].shape, *x.shape[len(indices) :]))
    return _scatter(b, out, Scattered(rows, *_normalize(b, indices, x.shape)))


def pad_rows(b: Builder, out: Type, x: Value, dim: int, start: Size) -> Value | None:
    """`x` with zeros around it, if it is `Scattered` along that dimension."""
    note = b.notes.get(x)
    if not isinstance(note, Scattered) or dim >= len(note.columns):
        return None
    columns = [x + start if at == dim else x for at, x in enumerate(note.columns)]
    return _scatter(b, out, note._replace(columns=columns))
