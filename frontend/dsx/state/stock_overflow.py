"""Makes PyTorch's own optimizers skip a step whose gradients overflowed in fp16.

An optimizer leaves alone the parameters that have no gradient, so these are hidden
from it for the step. That is for the host to decide, which here waits for a GPU.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dsx.state.buckets import find_member
from dsx.state.loss_scale import downstream
from dsx.state.sharded import ShardedTensor
from dsx.state.stock_optimizers import is_stock

# For each optimizer that is skipping a step, the parameters and their gradients.
_hidden: weakref.WeakKeyDictionary[Optimizer, list[tuple[torch.Tensor, torch.Tensor]]]
_hidden = weakref.WeakKeyDictionary()


def _hide_overflow(optimizer: Optimizer) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    buckets = [member.bucket for p in parameters if (member := find_member(p))]
    scales = downstream.find_scales(bucket.loss_scale for bucket in buckets)
    if not scales:
        return
    pairs = [(p, p.grad) for p in parameters if p.grad is not None]
    if not pairs:
        return
    pieces = (g.piece if isinstance(g, ShardedTensor) else g for _, g in pairs)
    sums = torch.stack([piece.detach().sum().abs().double() for piece in pieces]).sum()
    if buckets:
        sums = buckets[0].ranks.gather(sums, "the overflow check")
    good = sums.isfinite().all()
    downstream.note_step(scales, good)
    if not good:
        _hidden[optimizer] = pairs
        for parameter, _ in pairs:
            parameter.grad = None


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """`args` starts with the optimizer. A closure computes the gradients later."""
    if not is_stock(optimizer):
        return None
    # A step that raised has left some.
    _hidden.pop(optimizer, None)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _hide_overflow(optimizer)
        return None

    def compute_and_check() -> Any:
        loss = closure()
        _hide_overflow(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], compute_and_check, *args[2:]), kwargs
    return args, kwargs | {"closure": compute_and_check}


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for parameter, gradient in _hidden.pop(optimizer, []):
        parameter.grad = gradient


@functools.cache
def watch() -> None:
    """Installs the hooks, once, for all optimizers of the process."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
