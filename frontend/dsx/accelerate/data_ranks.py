"""Makes Accelerate split, gather and seed by data rank. Those that share a batch,
under pp, sp or tp, have the same rows and count as one."""

import functools
from types import SimpleNamespace
from typing import Any

import accelerate
import torch
from accelerate.utils import operations, random

from dsx.distributed.ranks import find_data_index
from dsx.options import Options

_gather = operations._gpu_gather
_gather_object = operations._gpu_gather_object
_split = accelerate.PartialState.split_between_processes
_State = random.AcceleratorState


def _gather_rows(options: Options, tensors: Any) -> Any:
    mesh = options.pp, options.dp, options.sp * options.tp

    def drop_copies(rows: torch.Tensor) -> torch.Tensor:
        each = len(rows) // torch.distributed.get_world_size()
        return rows.unflatten(0, (*mesh, each))[0, :, 0].flatten(0, 1).clone()

    return accelerate.utils.recursively_apply(drop_copies, _gather(tensors))


def _gather_items(options: Options, items: Any) -> Any:
    team = options.sp * options.tp
    is_first = torch.distributed.get_rank() in range(0, options.dp * team, team)
    return _gather_object(items if is_first else [])


def _split_items(state: Any, options: Options, *args: Any, **keywords: Any) -> Any:
    index = find_data_index(options, state.process_index)
    among = SimpleNamespace(
        num_processes=options.dp, process_index=index, device=state.device
    )
    return _split(among, *args, **keywords)


class _StateForSeeds:
    """`set_seed(device_specific=True)` adds its `process_index`."""

    def __init__(self, options: Options) -> None:
        self.process_index = find_data_index(options, _State().process_index)

    def __getattr__(self, name: str) -> Any:
        return getattr(_State(), name)


def use_data_ranks(options: Options) -> None:
    """Libraries import `gather`, `gather_object` and `set_seed` by name, so this
    replaces what those call."""
    gather, gather_object, split, state = _gather, _gather_object, _split, _State
    if options.pp * options.sp * options.tp > 1:
        gather = functools.partial(_gather_rows, options)
        gather_object = functools.partial(_gather_items, options)
        split = functools.partialmethod(_split_items, options)
        state = functools.partial(_StateForSeeds, options)
    operations._gpu_gather, operations._gpu_gather_object = gather, gather_object
    accelerate.PartialState.split_between_processes = split
    random.AcceleratorState = state
