"""A compiled model's `state_dict`, for libraries that read the memory of tensors."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from dsx.distributed.negotiation import Proposal, Wish
from dsx.model.engine import Engine
from dsx.state.coded import CodedTensor
from dsx.state.sharded import ShardedTensor, get_whole
from dsx_hook.imports import ImportHooks

_ACCELERATES_SAVE = "accelerate.utils.other"


def _separate(
    state: Mapping[str, Any], replace: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, Any]:
    """Replaces the tensors that lie in buckets, once for all that are tied."""
    made: dict[Any, torch.Tensor] = {}

    def bring(value: Any) -> Any:
        if isinstance(value, ShardedTensor):
            if value.holding not in made:
                made[value.holding] = replace(value)
            return made[value.holding]
        if isinstance(value, CodedTensor):
            return replace(value)
        if type(value) not in (torch.Tensor, nn.Parameter) or value.is_sparse:
            return get_whole(value)
        if value.untyped_storage().nbytes() <= value.nbytes or value.is_meta:
            return value
        # Parameters that a rank has whole lie side by side in their bucket.
        key = value.data_ptr(), value.shape, value.stride(), value.dtype
        if key not in made:
            made[key] = replace(value)
        return made[key]

    return {name: bring(value) for name, value in state.items()}


def bring_to_host(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor whole, and with a storage to itself and its ties. Only those that
    have to be copied for that move to the host."""

    def fetch(value: torch.Tensor) -> torch.Tensor:
        if isinstance(value, ShardedTensor):
            return value.full_tensor().cpu()
        return value.detach().to("cpu", copy=True)

    return _separate(state, fetch)


def show_ties(state: Mapping[str, Any]) -> dict[str, Any]:
    """Stand-ins that share a storage where the tensors are tied, with no all-gather."""
    return _separate(state, lambda _: torch.empty(1, device="cpu"))


def is_saving_alone(engine: Engine) -> bool:
    """Whether the peers have gone on, as they do past `if rank == 0:`. They then wait,
    and answer this rank's reads."""
    proposal = Proposal(Wish.CALL, "saves the model", evaluates=True)
    return engine.ranks.propose(proposal) is None


def _clean_on_host() -> None:
    library: Any = sys.modules[_ACCELERATES_SAVE]
    clean = library.clean_state_dict_for_safetensors
    library.clean_state_dict_for_safetensors = lambda state: clean(bring_to_host(state))


@functools.cache
def guard_accelerates_save() -> None:
    """It would take the parameters of one bucket for ties, and keep just the first."""
    if _ACCELERATES_SAVE in sys.modules:
        _clean_on_host()
    else:
        sys.meta_path.insert(0, ImportHooks({_ACCELERATES_SAVE: [_clean_on_host]}))
