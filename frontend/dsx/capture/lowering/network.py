"""Rules for matmuls, embeddings, attention, experts and cross-entropy."""

import functools
from typing import Any, NamedTuple

import torch
from torch.utils._sympy.functions import FloorDiv

from dsx.capture import ir
from dsx.capture.ir import Size, Type, Value
from dsx.capture.lowering.activations import LogSoftmax
from dsx.capture.lowering.builder import Builder, broadcast_shape, require, rule
from dsx.capture.lowering.elementwise import wide

_NONE, _MEAN = 0, 1


@rule("mm.default", "bmm.default")
def _matmul(
    b: Builder, out: Type, lhs: Value, rhs: Value, addend: Value | None = None
) -> Value:
    require(lhs.dtype == rhs.dtype == out.dtype and out.dtype.is_floating_point)
    require(lhs.shape[-1] == rhs.shape[-2] and lhs.shape[:-2] == rhs.shape[:-2])
    shape = (*lhs.shape[:-1], rhs.shape[-1])
    require(addend is None or broadcast_shape(addend.shape, shape) == shape)
    return b.one("matmul", [lhs, rhs, addend], Type(out.dtype, shape))


@rule("addmm.default", "baddbmm.default")
def _addmm(
    b: Builder, out: Type, addend: Value, lhs: Value, rhs: Value, beta: Any, alpha: Any
) -> Value:
    if alpha == 1 and beta == 1:
        return _matmul(b, out, lhs, rhs, addend)
    product = b.widen(_matmul(b, out, lhs, rhs)) * alpha
    return product if beta == 0 else product + b.widen(addend) * beta


@rule("embedding")
def _embedding(
    b: Builder, out: Type, table: Value, indices: Value, *rest: Any
) -> Value:
    type = Type(table.dtype, (*indices.shape, table.shape[1]))
    return b.one("embedding", [table, b.cast(indices, torch.int64)], type)


@rule("embedding_dense_backward")
def _embedding_grad(
    b: Builder,
    out: Type,
    grad: Value,
    indices: Value,
    rows: Size,
    padding: int,
    by_frequency: bool,
) -> Value:
    require(not by_frequency and grad.shape[:-1] == indices.shape)
    operands = [grad, b.cast(indices, torch.int64)]
    return b.one(
        "embedding_grad", operands, out, padding=padding if padding >= 0 else None
    )


@rule("dsx.attention")
def _attention(b: Builder, out: Type, *args: Any) -> list[Value]:
    *operands, scale, causal, dropout = args
    query, key, value, mask = operands
    require(query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3])
    scores = (*query.shape[:3], key.shape[2])
    require(mask is None or broadcast_shape(mask.shape, scores) == scores)
    attributes = {"scale": scale, "causal": causal}
    if dropout:
        attributes |= {"dropout": dropout, "stream": b.new_stream()}
    lse = Type(torch.promote_types(out.dtype, torch.float32), out.shape[:3])
    return b.emit("attention", operands, [out, lse], attributes)


@rule("dsx.attention_grad")
def _attention_grad(
    b: Builder, out: Type, grad: Value, lse: Value, count: int
) -> list[Value]:
    forward = lse.op
    types = [operand.type for operand in forward.operands[:count]]
    operands = [grad, *forward.results, *forward.operands]
    return b.emit("attention_grad", operands, types, forward.attributes)


@rule("dsx::route")
def _route(b: Builder, out: Type, choices: Value, experts: int) -> list[Value]:
    return b.emit("route", [choices], [out, Type(torch.int64, (experts,))])


def _on_routed_rows(name: str, b: Builder, out: Type, *operands: Value) -> Value:
    return b.one(name, operands, out)


for _name in ("dispatch", "combine", "grouped_matmul", "grouped_matmul_grad"):
    rule(f"dsx::{_name}")(functools.partial(_on_routed_rows, _name))


@rule("dsx::scan")
def _scan(b: Builder, out: Type, *args: Any) -> list[Value]:
    *operands, chunk = args
    last, (rows, length) = operands[4].type, out.shape[:2]
    chunks = ir.canonical(FloorDiv(length + chunk - 1, chunk))
    states = last._replace(shape=(rows, chunks, *last.shape[1:]))
    return b.emit("scan", operands, [out, last, states], {"chunk": chunk})


@rule("dsx::scan_grad")
def _scan_grad(b: Builder, out: Type, *args: Any) -> list[Value]:
    *operands, chunk = args
    alike = (*operands[2:6], operands[1], operands[7])
    types = [each.type for each in alike if each is not None]
    return b.emit("scan_grad", operands, types, {"chunk": chunk})


@rule("dsx::causal_conv")
def _causal_conv(b: Builder, out: Type, *operands: Value | None) -> Value:
    return b.one("causal_conv", operands, out)


@rule("dsx::causal_conv_grad")
def _causal_conv_grad(b: Builder, out: Type, *operands: Any) -> list[Value]:
    return b.emit("causal_conv_grad", operands, [out, operands[2].type])


@rule("dsx.reached")
def _reached(b: Builder, out: Type, value: Value, cotangents: list[Value]) -> Value:
    return b.emit("reached", [value, *cotangents], [value.type])[0]


class _LossGrad(NamedTuple):
    """Noted on the gradient of log-probabilities that only a likelihood uses."""

    of: Value
    rows: Value
    targets: Value
    ignore: int


def _as_rows(b: Builder, x: Value) -> Value:
    """`[n, classes, ...]` as `[rows, classes]`."""
    x = b.transpose(x, [0, *range(2, x.rank), 1])
    return b.reshape(x, (ir.product(x.shape[:-1]), x.shape[-1]))


def _from_rows(b: Builder, x: Value, like: Value) -> Value:
    x = b.reshape(x, (like.shape[0], *like.shape[2:], like.shape[1]))
    return b.transpose(x, [0, like.rank - 1, *range(1, like.rank - 1)])


def _cross_entropy(
    b: Builder, logits: Value, targets: Value, ignore: int
) -> list[Value]:
    rows = b.widen(_as_rows(b, logits))
    require(rows.shape[:1] == targets.shape)
    types = [Type(rows.dtype, targets.shape)] * 2
    return b.emit("cross_entropy", [rows, targets], types, {"ignore": ignore})


def _flat_targets(b: Builder, targets: Value) -> Value:
    return b.reshape(b.cast(targets, torch.int64), (ir.product(targets.shape),))


def _row_weights(b: Builder, targets: Value, weight: Value, ignore: int) -> Value:
    counted = b.binary("ne", targets, ignore)
    table = b.reshape(b.widen(weight), (*weight.shape, 1))
    type = Type(table.dtype, (*targets.shape, 1))
    weights = b.one("embedding", [table, b.select(counted, targets, 0)], type)
    return b.select(counted, b.reshape(weights, targets.shape), 0)


def _is_target(b: Builder, targets: Value, classes: Size, ignore: int) -> Value:
    column = b.reshape(targets, (*targets.shape, 1))
    hits = b.binary("eq", column, b.iota(1, (1, classes)))
    return b.binary("and", hits, b.binary("ne", column, ignore))


def _before_reshape(x: Value) -> Value:
    """PyTorch gives the maps `[n, classes, ...]` of a loss exactly four dimensions."""
    if x.op.name == "reshape" and x.op.operands[0].shape[:2] == x.shape[:2]:
        return x.op.operands[0]
    return x


@rule("nll_loss_forward", "nll_loss2d_forward")
def _likelihood(
    b: Builder, out: Type, x: Value, targets: Value, weight: Any, kind: int, ignore: int
) -> list[Value]:
    x = _before_reshape(x)
    source = b.notes.get(x)
    # `dsx.aten` reports a target that is out of range.
    require(isinstance(source, LogSoftmax) and source.dim == 1)
    assert source is not None
    targets = _flat_targets(b, targets)
    losses, lse = _cross_entropy(b, source.logits, targets, ignore)
    b.notes[x] = source._replace(lse=lse)
    if weight is None:
        weights = b.cast(b.binary("ne", targets, ignore), losses.dtype)
    else:
        weights = _row_weights(b, targets, weight, ignore)
        losses = losses * weights
    if kind == _NONE:
        return [b.reshape(losses, out.shape), b.constant(0, out.dtype)]
    total, count = (b.reshape(b.sum(v, [0]), ()) for v in (losses, weights))
    return [total / count if kind == _MEAN else total, count]


@rule("nll_loss_backward", "nll_loss2d_backward")
def _likelihood_grad(
    b: Builder,
    out: Type,
    grad: Value,
    x: Value,
    targets: Value,
    weight: Value | None,
    kind: int,
    ignore: int,
    count: Value,
) -> Value:
    require(x.rank >= 2)
    targets = _flat_targets(b, targets)
    rows = b.widen(grad)
    if kind == _NONE:
        rows = b.reshape(rows, targets.shape)
    elif kind == _MEAN:
        rows = rows / b.widen(count)
    if weight is not None:
        rows = rows * _row_weights(b, targets, weight, ignore)
    rows = b.broadcast(rows, targets.shape)
    column = b.reshape(-rows, (*targets.shape, 1))
    dense = b.select(_is_target(b, targets, x.shape[1], ignore), column, 0)
    result = b.cast(_from_rows(b, dense, x), out.dtype)
    b.notes[result] = _LossGrad(_before_reshape(x), rows, targets, ignore)
    return result


@rule("_log_softmax_backward_data")
def _log_softmax_grad(
    b: Builder, out: Type, grad: Value, y: Value, dim: int, dtype: torch.dtype
) -> Value:
    loss, source = b.notes.get(_before_reshape(grad)), b.notes.get(y)
    if isinstance(loss, _LossGrad) and loss.of is y and source and source.lse:
        logits = source.lse.op.operands[0]
        operands = [loss.rows, source.lse, logits, loss.targets]
        rows = b.one("cross_entropy_grad", operands, logits.type, ignore=loss.ignore)
        return _from_rows(b, rows, y)
    require(y.rank)
    grad, y = wide(b, out, grad, y)
    return grad - b.unary("exp", y) * b.sum(grad, [dim % y.rank])
