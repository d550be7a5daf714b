"""Tells `dsx.muon` where the pieces of a parameter's matrices lie."""

import math
from collections.abc import Sequence

import torch
from torch.optim._muon import _adjust_lr

from dsx.capture import ir
from dsx.errors import Error
from dsx.optim.segments import Segment
from dsx.state.buckets import Member, find_member


def _list_splits(member: Member) -> list[ir.Split]:
    ranks, splits = member.bucket.ranks, member.part.splits
    if len(member.shape) > 3 and any(split.dim for split in splits):
        raise Error(
            f"Muon takes `{member.name}` for a matrix with a row for each output "
            "channel, and its columns are split; put it in a group with use_muon=False"
        )
    return [
        ir.Split(
            ranks.axis_names[split.axis],
            ranks.locate(split.axis)[1],
            split.dim,
            tuple(zip(split.counts, split.granules, strict=True)),
            split.repeats,
        )
        for split in splits
    ]


def _locate(member: Member) -> dict[str, object]:
    layout, ranks = member.bucket.layout, member.bucket.ranks
    found: dict[str, object] = {
        "holders": ir.integers(layout.holders) if layout.holders else None,
        "splits": _list_splits(member) or None,
    }
    if layout.axis is not None:
        found["axis"] = ranks.axis_names[layout.axis]
        found["offset"] = member.whole.start
        found["slice"] = layout.elements // member.bucket.shard.slices
    return found


def describe_matrices(
    segment: Segment, mesh: Sequence[tuple[str, int]]
) -> dict[str, object]:
    """The attributes that follow from the segment's one parameter."""
    (parameter,) = segment.parameters
    shape, member = parameter.shape, find_member(parameter)
    if len(shape) > 3:
        shape = torch.Size([shape[0], math.prod(shape[1:])])
    factor = _adjust_lr(1.0, segment.cohort.rule.adjust_lr_fn, shape[-2:])
    found: dict[str, object] = {"shape": ir.integers(shape), "factor": float(factor)}
    if member is None:
        return found | {"local": True}
    ranks = member.bucket.ranks
    # A hook need not give all data ranks the same.
    may_differ = segment.has_local_gradients or ranks.hook is not None
    if may_differ and member.place:
        raise Error(
            f"dsx.optim.Muon cannot update `{member.name}`, which is split, under "
            "`averaging` or `comm_hook`; drop that option, or use torch.optim.Muon"
        )
    is_local = may_differ or ranks.axes != mesh
    return found | ({"local": True} if is_local else _locate(member))
