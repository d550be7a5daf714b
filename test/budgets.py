"""Finds the least memory budget, and measures what a step really holds."""

import copy
import itertools
import re
from pathlib import Path

import pytest
import torch

import dsx
from dsx.native import runtime
from dsx.state.sharded import ShardedTensor

_NEEDED = r"needs at least ([\d.]+ \w+):"


def find_least_budget(model, run, **options):
    """In bytes, as the refusal of a smaller one gives it to the neediest rank."""
    with pytest.raises(dsx.Error, match=_NEEDED) as refusal:
        run(dsx.compile(copy.deepcopy(model), memory_budget=1, **options))
    return agree_on_most(runtime.parse_bytes(re.search(_NEEDED, str(refusal.value))[1]))


def agree_on_most(count):
    most = torch.tensor(count)
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
    return int(most)


def count_held_bytes(model, optimizer):
    """The tensors that dsx and the optimizer keep on the device."""
    report = dsx.explain(model)
    state = [t for each in optimizer.state.values() for t in each.values()]
    pieces = [t.piece if isinstance(t, ShardedTensor) else t for t in state]
    kinds = ("weight", "gradient", "deferred", "activation", "arena")
    return sum(getattr(report, f"{k}_bytes") for k in kinds) + sum(
        piece.nbytes for piece in pieces
    )


def read_status(field):
    """In bytes: "VmRSS" is the resident memory, and "VmHWM" its peak."""
    text = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", text)[1]) * 1024


def measure_allocations(function, *args):
    """The most bytes of new tensors that PyTorch's allocator has out during a call."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function(*args)
    events = profile.profiler.kineto_results.events()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"
    )
    return max(itertools.accumulate(size for _, size in changes))
