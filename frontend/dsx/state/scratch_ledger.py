"""A backward whose gradients go to memory of their own, and leave `.grad` alone."""

from collections.abc import Callable

import torch

from dsx.native import memory
from dsx.native.program import Program
from dsx.state.buckets import Member
from dsx.state.ledger import Ledger
from dsx.state.parameters import Parameters


class ScratchLedger(Ledger):
    """At its close, `receive` is shown each gradient that the backward has reached."""

    def __init__(
        self,
        parameters: Parameters,
        program: Program,
        receive: Callable[[Member, torch.Tensor], None],
    ) -> None:
        self._receive = receive
        super().__init__(parameters, program.backwards, program.reductions, False)

    def _make_zeros(self, number: int, count: int) -> torch.Tensor:
        bucket = self._buckets[number]
        dtype, device = bucket.layout.dtype, bucket.ranks.device
        return memory.allocate([count], dtype, device).zero_()

    def _prepare(self, number: int) -> None:
        bucket = self._buckets[number]
        if number in self._deferrable:
            accumulated = self.facts["HAS_DEFERRED", number] = bucket.layout.accumulated
            self.tensors["DEFERRED", number] = (
                self._make_zeros(number, bucket.layout.elements)
                if accumulated
                else None
            )
        self.facts["HAS_GRADIENTS", number] = False
        self.tensors["GRADIENTS", number] = bucket.allocate_state()

    def close(self) -> None:
        for number in sorted(self._written):
            bucket = self._buckets[number]
            # Ranks of other stages have empty pieces.
            flat = (
                self.tensors["GRADIENTS", number]
                if bucket.shard.is_held
                else bucket.own
            )
            assert flat is not None
            for member in bucket.members:
                if member.name in self.names:
                    self._receive(member, member.show(flat))
