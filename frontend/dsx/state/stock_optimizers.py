"""What PyTorch's own optimizers need around their step to work on buckets."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dsx.native.store import is_offloaded, release_pages
from dsx.state.buckets import Member, find_member
from dsx.state.sharded import ShardedTensor


def is_stock(optimizer: Optimizer) -> bool:
    return not getattr(optimizer, "_steps_on_buckets", False)


def _shard_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """State is whole if it was loaded, or made before the model's first call."""
    if not is_stock(optimizer):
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


def _offload_state(state: dict[str, Any], member: Member) -> None:
    for key, value in state.items():
        if key == "step" or not torch.is_tensor(value) or value.shape != member.shape:
            continue
        piece = value.piece if isinstance(value, ShardedTensor) else value
        if piece.numel() > 0 and not is_offloaded(piece):
            state[key] = member.allocate_state(value.dtype).copy_(value)
    release_pages()


def _note_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Fused steps, and writes through `.data`, leave version counters alone."""
    if not is_stock(optimizer):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            member = find_member(parameter)
            if member and member.place is None and parameter.grad is not None:
                member.bucket.touch()
            if member and member.bucket.offloads_state:
                _offload_state(optimizer.state.get(parameter, {}), member)


@functools.cache
def watch() -> None:
    """Installs the hooks, once, for all optimizers of the process."""
    register_optimizer_step_pre_hook(_shard_state)
    register_optimizer_step_post_hook(_note_step)
