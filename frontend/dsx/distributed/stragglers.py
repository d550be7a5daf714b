"""Finds a rank that is steadily slower than its peers.

A lap runs from the end of one backward to that of the next, where all ranks meet. All
take equally long for it, but the slow rank waits for less of that time.
"""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from dsx.native import runtime

# Ranks exchange so many laps at a time, but not the last, which a GPU may still be in.
_BATCH, _LAG = 4, 2
# A straggler was slower by the factor in so many of the last laps.
_WINDOW, _MAJORITY, _FACTOR = 12, 10, 1.1


class Straggler(NamedTuple):
    rank: int
    # Its time at work over its peers'.
    slowdown: float


def find_straggler(busy: torch.Tensor, stages: torch.Tensor) -> Straggler | None:
    """`busy` is [ranks, laps], with NaN where a time is not known. Ranks are compared
    with those of their stage, if they are not alone in it."""
    if len(stages.unique()) == len(stages):
        stages = torch.zeros_like(stages)
    ratios = torch.empty_like(busy)
    for stage in stages.unique():
        own = stages == stage
        # Of two middle values this is the lesser.
        ratios[own] = busy[own] / busy[own].nanmedian(0).values
    is_steady = (ratios > _FACTOR).sum(1) >= _MAJORITY
    slowdown, rank = ratios.nanmedian(1).values.where(is_steady, 0).max(0)
    return Straggler(int(rank), float(slowdown)) if slowdown else None


class Pace:
    """That of a process, whose `clock` times its waits for all models."""

    def __init__(self) -> None:
        self.clock, self._device = runtime.WaitClock(), torch.device("cpu")
        self._laps = 0
        self._marks = collections.deque[runtime.Mark](maxlen=_BATCH + _LAG + 1)
        self._batches = collections.deque[torch.Tensor](maxlen=_WINDOW // _BATCH)

    def follow(self, device: torch.device) -> None:
        if device.type != "cpu" and device != self._device:
            self._device = device
            self.clock.follow(device)

    def read_wait(self, start: runtime.Mark, end: runtime.Mark) -> float:
        """The seconds of waiting between two marks. The host waits for a GPU."""
        before, after = (self.clock.read(each, True) or (0, 0) for each in (start, end))
        return after[1] - before[1]

    def _read_busy(self, mark: runtime.Mark) -> float:
        elapsed, waited = self.clock.read(mark, False) or (math.nan, 0)
        return elapsed - waited

    def end_lap(
        self, stage: int, gather: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """All ranks call this, each with its place in the pipeline."""
        self._marks.append(self.clock.mark())
        self._laps += 1
        if self._laps % _BATCH == 0 and len(self._marks) == self._marks.maxlen:
            times = [*map(self._read_busy, self._marks)][:-_LAG]
            own = torch.tensor([stage, *times], dtype=torch.float64, device="cpu")
            self._batches.append(gather(own))

    def find_straggler(self) -> Straggler | None:
        if not self._batches:
            return None
        busy = torch.cat([each[:, 1:].diff() for each in self._batches], 1)
        return find_straggler(busy, self._batches[-1][:, 0])
