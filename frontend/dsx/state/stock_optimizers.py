"""What PyTorch's own optimizers need around their step to work on buckets."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dsx.state.buckets import Bucket, find_member
from dsx.state.sharded import ShardedTensor

# For each optimizer that is skipping a step, the parameters and their gradients.
_hidden: weakref.WeakKeyDictionary[Optimizer, list[tuple[torch.Tensor, torch.Tensor]]]
_hidden = weakref.WeakKeyDictionary()


def _is_stock(optimizer: Optimizer) -> bool:
    return not getattr(optimizer, "_steps_on_buckets", False)


def _shard_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """State is whole if it was loaded, or made before the model's first call."""
    if not _is_stock(optimizer):
        return
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, ShardedTensor):
            continue
        place = parameter.place
        for key, value in state.items():
            if (
                type(value) is torch.Tensor
                and value.shape == place.shape
                and key != "step"
            ):
                state[key] = ShardedTensor(place.cut(value).clone(), place)


def _list_scaled(optimizer: Optimizer) -> list[Bucket]:
    """The buckets of its parameters whose gradients may overflow."""
    members = (find_member(p) for g in optimizer.param_groups for p in g["params"])
    return [member.bucket for member in members if member and member.bucket.loss_scale]


def _hide_overflow(optimizer: Optimizer, buckets: list[Bucket]) -> None:
    """An optimizer leaves alone the parameters that have no gradient."""
    pairs = [
        (parameter, parameter.grad)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    ]
    if not pairs:
        return
    pieces = (g.piece if isinstance(g, ShardedTensor) else g for _, g in pairs)
    own = torch.stack([piece.detach().sum().double() for piece in pieces]).sum()
    overflowed = not buckets[0].ranks.gather(own, "the overflow check").isfinite().all()
    for scale in {bucket.loss_scale for bucket in buckets if bucket.loss_scale}:
        scale.note_step(overflowed)
    if overflowed:
        _hidden[optimizer] = pairs
        for parameter, _ in pairs:
            parameter.grad = None


def _skip_overflow(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """`args` starts with the optimizer. A closure computes the gradients later."""
    if not _is_stock(optimizer) or not (buckets := _list_scaled(optimizer)):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _hide_overflow(optimizer, buckets)
        return None

    def compute_and_check() -> Any:
        loss = closure()
        _hide_overflow(optimizer, buckets)
        return loss

    if len(args) > 1:
        return (args[0], compute_and_check, *args[2:]), kwargs
    return args, kwargs | {"closure": compute_and_check}


def _note_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Fused steps, and writes through `.data`, leave version counters alone."""
    if not _is_stock(optimizer):
        return
    for parameter, gradient in _hidden.pop(optimizer, []):
        parameter.grad = gradient
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            member = find_member(parameter)
            if member and member.place is None and parameter.grad is not None:
                member.bucket.touch()


@functools.cache
def watch() -> None:
    """Installs the hooks, once, for all optimizers of the process."""
    register_optimizer_step_pre_hook(_shard_state)
    register_optimizer_step_pre_hook(_skip_overflow)
    register_optimizer_step_post_hook(_note_step)
