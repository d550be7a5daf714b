"""Decentralized training: ranks average their weights before each optimizer step."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from dsx.distributed.ranks import Ranks
from dsx.native import memory
from dsx.native.program import Program
from dsx.native.update_modules import format_element, write_module
from dsx.state.buckets import Bucket, find_member
from dsx.state.sharded import writing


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
        _watch().add(self)

    def resume(self, steps: int) -> None:
        self.steps = steps

    def note_backward(self) -> None:
        self.is_due = True

    def _write(self, dtype: torch.dtype) -> str:
        weights = f"{format_element(dtype)}[s0]"
        lines = [f"%weights = dsx.input {{index = 0}} : {weights}"]
        operands, types = "%weights", weights
        if self._in_pairs:
            peer = f"i64[{self._ranks.data_count}, 1]"
            lines.append(f"%peer = dsx.input {{index = 1}} : {peer}")
            operands, types = "%weights, %peer", f"{weights}, {peer}"
        lines += [
            f'%mean = dsx.average {operands} {{axis = "dp"}} : ({types}) -> {weights}',
            f"dsx.assign %mean {{index = 0}} : {weights}",
        ]
        return write_module(lines, self._ranks.axes)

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
                    "update", [bucket.length], bound, [], 0, ranks.mesh
                )
            bucket.touch()
        self.steps += 1
        self.is_due = False


def _average(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for member in filter(None, map(find_member, group["params"])):
            for averager in _watch():
                if averager.is_due and member.bucket in averager.buckets:
                    averager.run()


@functools.cache
def _watch() -> weakref.WeakSet[Averager]:
    """Installs the hook, once, for all optimizers of the process."""
    register_optimizer_step_pre_hook(_average)
    return weakref.WeakSet()
