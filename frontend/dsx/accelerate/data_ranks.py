"""Makes Accelerate's gathers go over the data ranks. Those that share a batch, under
pp, sp or tp, have the same rows and count as one."""

import functools
from typing import Any

import accelerate
import torch
from accelerate.utils import operations

from dsx.options import Options

_gather = operations._gpu_gather
_gather_object = operations._gpu_gather_object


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


def gather_over_data_ranks(options: Options) -> None:
    """Libraries import `gather` and `gather_object` by name, and both call these."""
    shares = options.pp * options.sp * options.tp > 1
    operations._gpu_gather, operations._gpu_gather_object = (
        (
            functools.partial(_gather_rows, options),
            functools.partial(_gather_items, options),
        )
        if shares
        else (_gather, _gather_object)
    )
