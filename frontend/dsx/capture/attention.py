"""Keeps scaled dot-product attention one op, whatever kernel PyTorch would pick."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dsx.capture.recorder import Recorder


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, settings: Any, *operands: Any) -> Tensor:
        query, _, value, _ = operands
        rows, heads, length = query.shape[:3]
        width = value.shape[3]
        # As in PyTorch's kernels the output lies as the query does, which a
        # model's `view` may rely on.
        strides = None
        if not query.is_contiguous():
            strides = (length * heads * width, width, heads * width, 1)
        shape = (rows, heads, length, width)
        output = recorder.blank(shape, strides, query.dtype, query.device)
        wide = torch.promote_types(query.dtype, torch.float32)
        lse = recorder.blank(shape[:3], None, wide, query.device)
        recorder.emit("dsx.attention", [*operands, *settings], [output, lse])
        ctx.recorder = recorder
        ctx.save_for_backward(lse, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        lse, *operands = ctx.saved_tensors
        wanted = operands if ctx.needs_input_grad[5] else operands[:3]
        results = [ctx.recorder.dense_like(t) for t in wanted]
        ctx.recorder.emit("dsx.attention_grad", [grads[0], lse, len(wanted)], results)
        return (None, None, *results, None)[:6]


def _with_four_dims(tensor: Tensor, batch: tuple[Any, ...]) -> Tensor:
    if len(batch) > 1:
        tensor = tensor.expand(*batch, *(1, 1, 1, *tensor.shape)[-3:])
        return tensor.flatten(0, -4)
    return tensor[(None,) * (4 - tensor.dim())] if tensor.dim() < 4 else tensor


def _attend(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError("attention needs a query, key and value of one dtype")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError("the sizes of attention's query, key and value do not match")
    operands = [query, key, value]
    rank = max(t.dim() for t in operands)
    batch = tuple(torch.broadcast_shapes(*(t.shape[:-3] for t in operands)))
    query, key, value = (_with_four_dims(t, batch) for t in operands)
    rows = math.prod(batch)
    groups = torch.broadcast_shapes(key.shape[1:2], value.shape[1:2])[0]
    heads = query.shape[1]
    if not enable_gqa or heads % groups != 0:
        heads = torch.broadcast_shapes((heads,), (groups,))[0]
    query = query.expand(rows, heads, -1, -1)
    key, value = (t.expand(rows, groups, -1, -1) for t in (key, value))
    if attn_mask is not None:
        attn_mask = _with_four_dims(attn_mask, batch)
        scores = (*query.shape[:3], key.shape[2])
        if torch.broadcast_shapes(attn_mask.shape, scores) != scores:
            raise ValueError("the mask does not broadcast to attention's scores")
        if attn_mask.dtype != torch.bool:
            attn_mask = attn_mask.to(query.dtype)
    scale = int(query.shape[3]) ** -0.5 if scale is None else float(scale)
    settings = (scale, is_causal, float(dropout_p))
    output: Tensor = _Attention.apply(recorder, settings, query, key, value, attn_mask)
    if rank > 4:
        return output.unflatten(0, batch)
    return output[(0,) * (4 - rank)] if rank < 4 else output


@contextlib.contextmanager
def whole_attention(recorder: Recorder) -> Iterator[None]:
    """Takes the op over in the Python dispatcher.

    There it has passed autocast, and calls from inside `torch.nn.functional`
    arrive too, which a torch function mode does not see.
    """
    op = torch.ops.aten.scaled_dot_product_attention.default
    kernels = dict(op.py_kernels)
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    op.py_kernels[key] = functools.partial(_attend, recorder)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()
