"""Cuts an optimizer's parameters into as few flat segments as will do."""

import dataclasses
import math
from collections.abc import Hashable, Iterable

import torch

from dsx.state.buckets import Bucket, Member

UNSHAPED_STATE = ("server_error", "trust", "factor")
"""The keys of the state tensors that are not shaped as their parameter is."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """What the compiled step must know of a parameter group."""

    op: str
    attributes: tuple[tuple[str, Hashable], ...]
    # The keys of the state tensors, in the order of the op's operands.
    state: tuple[str, ...]
    settings: int
    maximize: bool = False
    # Each parameter is a segment of its own.
    alone: bool = False
    # The state is in 8 bits.
    coded: bool = False
    # Muon's argument.
    adjust_lr_fn: str | None = None

    @property
    def needs_matrices(self) -> bool:
        return self.op == "muon"

    @property
    def has_fixed_size(self) -> bool:
        return self.compresses or self.needs_matrices

    @property
    def compresses(self) -> bool:
        return self.op == "frozen_step"


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Parameters that share their settings: one group, and as many steps taken."""

    group: int
    age: int
    rule: Rule


@dataclasses.dataclass
class Segment:
    """Neighbours in a bucket, or one parameter that is in none."""

    cohort: Cohort
    parameters: list[torch.Tensor]
    bucket: Bucket | None = None
    # The part of the rank's slice that it covers, with the padding after it.
    own: slice = dataclasses.field(default_factory=lambda: slice(None))

    @property
    def axes(self) -> list[str]:
        """The names of the mesh axes that it is split over."""
        if self.bucket is None:
            return []
        return [self.bucket.ranks.axis_names[axis] for axis in self.bucket.shard.axes]

    @property
    def is_tied(self) -> bool:
        """Whether several ranks of a pipeline have a copy."""
        return self.bucket is not None and len(self.bucket.layout.holders) > 1

    @property
    def size(self) -> int:
        if self.bucket is None:
            return self.parameters[0].numel()
        return int(self.own.stop - self.own.start)

    @property
    def narrowed(self) -> torch.Tensor | None:
        """Its weights in 16 bits, if the rank keeps those."""
        whole = self.bucket.narrowed if self.bucket else None
        return None if whole is None else whole[self.own]

    @property
    def data_ranks(self) -> int:
        return self.bucket.ranks.data_count if self.bucket else 1

    @property
    def has_local_gradients(self) -> bool:
        if self.bucket is None or self.data_ranks == 1:
            return False
        return self.cohort.rule.compresses or self.bucket.ranks.averages_weights

    @property
    def block_width(self) -> int:
        """Of its compressed messages: up to 256, so that each rank has as many blocks
        and little is padding. A block's codes fill whole words."""
        unit = 4 if ("rule", "qadam") in self.cohort.rule.attributes else 32
        share = max(1, math.ceil(self.size / self.data_ranks))
        return math.ceil(share / math.ceil(share / 256) / unit) * unit

    def is_offloaded(self, key: str) -> bool:
        """Whether its "weight", its "grad" or one of its states is."""
        if self.bucket is None or key in UNSHAPED_STATE:
            return False
        return (
            "WEIGHTS" if key == "weight" else "GRADIENTS"
        ) in self.bucket.layout.offloaded

    def count_state(self, key: str) -> int | None:
        """The length of a state that is not shaped as the weights are."""
        if key == "server_error":
            width = self.block_width
            return math.ceil(self.size / (width * self.data_ranks)) * width
        return 1 if key in UNSHAPED_STATE else None


def _cut_bucket(bucket: Bucket, cohorts: dict[Member, Cohort]) -> list[Segment]:
    ends = [member.whole.start for member in bucket.members[1:]]
    ends.append(bucket.layout.elements)
    segments: list[Segment] = []
    before, start = None, 0
    for member, end in zip(bucket.members, ends, strict=True):
        cohort = cohorts.get(member)
        if cohort is not None and cohort.rule.alone:
            segments.append(Segment(cohort, [member.parameter], bucket, member.own))
        elif cohort is not None:
            if cohort != before:
                segments.append(Segment(cohort, [], bucket))
                start = member.whole.start
            segments[-1].parameters.append(member.parameter)
            segments[-1].own = bucket.clip(slice(start, end))
        before = cohort
    return segments


def cut_segments(
    entries: Iterable[tuple[torch.Tensor, Member | None, Cohort]],
) -> list[Segment]:
    """All ranks get the same segments, though a rank's part of one may be empty."""
    segments = []
    buckets: dict[Bucket, dict[Member, Cohort]] = {}
    for parameter, member, cohort in entries:
        if member is None:
            segments.append(Segment(cohort, [parameter]))
        else:
            buckets.setdefault(member.bucket, {})[member] = cohort
    for bucket, cohorts in buckets.items():
        segments += _cut_bucket(bucket, cohorts)
    return segments
