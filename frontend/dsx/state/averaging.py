"""Decentralized training: ranks average their weights before each optimizer step."""

import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.optim.optimizer import Optimizer

from dsx.capture import ir
from dsx.capture.update_builder import UpdateBuilder, make_vector
from dsx.distributed.ranks import Ranks
from dsx.native import memory
from dsx.native.program import Program
from dsx.state import step_hooks
from dsx.state.buckets import Bucket, find_member
from dsx.state.holdings import writing
from dsx.state.step_hooks import Turn


def find_peer(place: int, count: int, step: int) -> int:
    """Each rank of the first half meets each of the second in turn."""
    half = count // 2
    return half + (place + step) % half if place < half else (place - step) % half


class Averager:
    """`compile` gives the program for a module that holds no model."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        ranks: Ranks,
        in_pairs: bool,
        compile: Callable[[str], Program],
    ) -> None:
        self.buckets = buckets
        self._ranks = ranks
        self._in_pairs = in_pairs
        self._compile = functools.cache(compile)
        self.steps = 0
        # A model with several optimizers averages once, before the first of them.
        self.is_due = False
        _averagers.add(self)

    def resume(self, steps: int) -> None:
        self.steps = steps

    def note_backward(self) -> None:
        self.is_due = True

    def _write(self, dtype: torch.dtype) -> str:
        b, peers = UpdateBuilder(), ir.Type(torch.int64, (self._ranks.data_count, 1))
        weights = b.input(make_vector(dtype, 0))
        operands = [weights, b.input(peers) if self._in_pairs else None]
        b.assign(weights, b.one("average", operands, weights.type, axis="dp"))
        return b.mlir(self._ranks.axes)

    def run(self) -> None:
        ranks = self._ranks
        places = []
        if self._in_pairs:
            peer = find_peer(ranks.data_index, ranks.data_count, self.steps)
            marks = [place == peer for place in range(ranks.data_count)]
            places.append(memory.upload(marks, ranks.device).long())
        for bucket in self.buckets:
            if not any(member.parameter.requires_grad for member in bucket.members):
                continue
            update = self._compile(self._write(bucket.own.dtype)).functions["update"]
            inputs = [bucket.own, *places]
            bound = [inputs[binding.number] for binding in update.bindings]
            with writing(list(bucket.aliased)):
                update.executable.run(
                    "update", [bucket.shard.length], bound, [], 0, ranks.mesh
                )
            bucket.touch()
        self.steps += 1
        self.is_due = False


_averagers = weakref.WeakSet[Averager]()


@step_hooks.at(Turn.WRITE_WEIGHTS)
def _average(optimizer: Optimizer) -> None:
    stepped = step_hooks.list_stepped(optimizer) if _averagers else ()
    for member in filter(None, map(find_member, stepped)):
        for averager in _averagers:
            if averager.is_due and member.bucket in averager.buckets:
                averager.run()
