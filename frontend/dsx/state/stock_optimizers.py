"""What PyTorch's own optimizers need around their step to work on buckets."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
)

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native.store import is_offloaded, release_pages
from dsx.state import copies, step_hooks
from dsx.state.buckets import Member, find_member
from dsx.state.coded import CodedTensor
from dsx.state.holdings import Holding
from dsx.state.loss_scale import downstream
from dsx.state.sharded import ShardedTensor, get_held
from dsx.state.step_hooks import Turn

# For each optimizer that is skipping a step, the parameters and their gradients.
_hidden: weakref.WeakKeyDictionary[Optimizer, list[tuple[torch.Tensor, torch.Tensor]]]
_hidden = weakref.WeakKeyDictionary()


def _is_stock(optimizer: Optimizer) -> bool:
    return not getattr(optimizer, "_steps_on_buckets", False)


def _decode_state(state: dict[str, Any]) -> None:
    """It may have come from an optimizer with 8 bits. Op by op, those would stick."""
    for key, value in state.items():
        if isinstance(get_held(value), CodedTensor):
            state[key] = value.clone()


@step_hooks.at(Turn.PREPARE_STATE)
def _shard_state(optimizer: Optimizer) -> None:
    """State is whole if it was loaded, or made before the model's first call."""
    if not _is_stock(optimizer):
        return
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, torch.Tensor):
            _decode_state(state)
        if not isinstance(parameter, ShardedTensor):
            continue
        place = parameter.place
        for key, value in state.items():
            if (
                type(value) is torch.Tensor
                and value.shape == place.shape
                and key != "step"
            ):
                piece = place.cut(value).clone()
                state[key] = ShardedTensor(Holding.named(piece, place, str(key)))


def _offload_state(state: dict[str, Any], member: Member) -> None:
    for key, value in state.items():
        if key == "step" or not torch.is_tensor(value) or value.shape != member.shape:
            continue
        piece = get_held(value)
        if piece.numel() == 0 or is_offloaded(piece):
            continue
        moved = member.bucket.allocate_state(piece.numel(), piece.dtype)
        moved = moved.view(piece.shape).copy_(piece)
        # Ranks with empty pieces leave theirs, so the history must stay.
        if isinstance(value, ShardedTensor):
            value.holding.rebind(moved)
        else:
            state[key] = moved
    release_pages()


@step_hooks.at(Turn.NOTE_WRITES)
def _note_step(optimizer: Optimizer) -> None:
    """Fused steps, and writes through `.data`, leave version counters alone."""
    for parameter in step_hooks.list_stepped(optimizer) if _is_stock(optimizer) else ():
        member = find_member(parameter)
        if member and member.place is None and parameter.grad is not None:
            member.bucket.touch()
        if member and member.bucket.offloads_state:
            _offload_state(optimizer.state.get(parameter, {}), member)


@step_hooks.at(Turn.HIDE_OVERFLOW)
def _hide_overflow(optimizer: Optimizer) -> None:
    """An optimizer leaves alone the parameters that have no gradient, so after an
    overflow in fp16 these are hidden from it. The host here waits for a GPU."""
    # A step that raised has left some.
    _hidden.pop(optimizer, None)
    if not _is_stock(optimizer):
        return
    parameters = step_hooks.list_stepped(optimizer)
    buckets = [member.bucket for p in parameters if (member := find_member(p))]
    scales = downstream.find_scales(bucket.gradients.loss_scale for bucket in buckets)
    if not scales:
        return
    pairs = [(p, p.grad) for p in parameters if p.grad is not None]
    if not pairs:
        return
    pieces = (get_held(gradient) for _, gradient in pairs)
    sums = torch.stack([piece.detach().sum().abs().double() for piece in pieces]).sum()
    if buckets:
        sums = buckets[0].ranks.gather(sums, "the overflow check")
    good = sums.isfinite().all()
    downstream.note_step(scales, good)
    if not good:
        _hidden[optimizer] = pairs
        for parameter, _ in pairs:
            parameter.grad = None


@step_hooks.at(Turn.SHOW_GRADIENTS)
def _show_gradients(optimizer: Optimizer) -> None:
    for parameter, gradient in _hidden.pop(optimizer, []):
        parameter.grad = gradient


def _find_sharding_ranks(optimizer: Optimizer) -> Ranks | None:
    stepped = step_hooks.list_stepped(optimizer)
    return next((p.place.ranks for p in stepped if isinstance(p, ShardedTensor)), None)


@step_hooks.at(Turn.MEET)
def _wait_for_readers(optimizer: Optimizer) -> None:
    if (ranks := _find_sharding_ranks(optimizer)) is None:
        return
    for parameter in step_hooks.list_stepped(optimizer):
        if not isinstance(parameter, ShardedTensor) or parameter.holding.keeper:
            continue
        if type(parameter.grad) is torch.Tensor:
            raise Error(
                f"`{parameter.place.name}` is a copy of a sharded parameter, and dsx "
                "does not average its gradient. To train a copy, make it inside "
                "`with dsx.gathered(model):`, and compile it"
            )
    copies.shard_averages()
    assert ranks.mesh is not None
    ranks.negotiator.start_step(ranks.mesh)


@step_hooks.at(Turn.NOTE_WRITES)
def _end_step(optimizer: Optimizer) -> None:
    if (ranks := _find_sharding_ranks(optimizer)) is not None:
        ranks.negotiator.end_step()
        ranks.keep_state(optimizer, optimizer.state)
