"""Records the call of an eager module as `dsx.eager` and `dsx.eager_grad`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsx.capture.breaks.prober import Prober, Seen
from dsx.capture.breaks.site import Site, find_dtype
from dsx.capture.breaks.survey import Survey
from dsx.capture.fakes import Fakes
from dsx.capture.log import find_strides
from dsx.capture.recorder import Recorder
from dsx.capture.sizes import Sizes


def _make_blank(recorder: Recorder, seen: Seen) -> Tensor:
    strides = find_strides(seen.shape, seen.order)
    return recorder.blank(seen.shape, strides, seen.dtype, seen.device)


class _Eager(torch.autograd.Function):
    # So its backward sees gradients without the loss scale.
    runs_users_code = True

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Recorder, Site, list[Seen]], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        recorder, site, results = call
        outputs = [_make_blank(recorder, seen) for seen in results]
        recorder.emit("dsx.eager", [site, operands], outputs)
        pairs = zip(outputs, site.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, can in pairs if not can))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.operands = call, operands
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recorder, site, _ = ctx.call
        site.arriving = [i for i, grad in enumerate(grads) if grad is not None]
        site.wanted = [i for i, wants in enumerate(ctx.needs_input_grad[1:]) if wants]
        results = {}
        if site.arriving:
            for index in site.wanted:
                like = ctx.operands[index]
                results[index] = recorder.blank(
                    like.shape, None, like.dtype, like.device
                )
            weights = ctx.operands[: len(site.slots.parameters)]
            cotangents = [grads[index] for index in site.arriving]
            args = [site, weights, cotangents]
            recorder.emit("dsx.eager_grad", args, list(results.values()))
        return (None, *map(results.get, range(len(ctx.operands))))


def trace_eager_call(
    logged: Site, arguments: Any, fakes: Fakes, sizes: Sizes, is_static: bool
) -> tuple[Site, tuple[Tensor, ...]]:
    """The site of this trace, and its results for fake tensors and symbolic numbers."""
    site = logged.copy()
    results = Survey(site, Prober(site), sizes, arguments).run(is_static)
    if site.outline != logged.outline:
        raise ValueError(f"`{site.path}` returns Python values that depend on sizes")
    operands = [
        x
        if isinstance(x, Tensor)
        else torch.full((), x, dtype=find_dtype(x), device=site.device)
        for x in (*map(fakes.get_weight, site.slots.parameters), *arguments)
    ]
    with torch.enable_grad():
        return site, _Eager.apply((fakes.recorder, site, results), *operands)
