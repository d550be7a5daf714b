"""`dsx.metrics` gives a rank's waits, and names one that is steadily the slowest."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812

import dsx
from dsx.distributed.stragglers import find_straggler
from eager import get_rank
from launch import launch

WORK = 0.1


def draw_times(seed, ranks, noise=0.03):
    generator = torch.Generator().manual_seed(seed)
    laps = 1 + torch.rand(12, generator=generator)
    return laps * (1 + noise * torch.randn(ranks, 12, generator=generator))


@pytest.mark.parametrize("ranks", [2, 3, 8, 1024])
def test_only_a_steadily_slow_rank_is_named(ranks):
    one_stage = torch.zeros(ranks)
    for seed in range(50):
        times, slow = draw_times(seed, ranks), seed % ranks
        # A checkpoint, a compile, and a lap that a GPU had not finished.
        times[0, 3:6] *= 9
        times[:, 7] = torch.nan if seed % 2 else times[:, 7]
        assert find_straggler(times, one_stage) is None
        times = draw_times(seed, ranks, noise=0.02)
        times[slow] *= 1.2
        found = find_straggler(times, one_stage)
        assert found == (slow, pytest.approx(1.2, abs=0.05))


def test_ranks_are_compared_within_their_stage():
    times, stages = draw_times(0, 4), torch.tensor([0, 0, 1, 1])
    times[2:] *= 1.5
    assert find_straggler(times, stages) is None
    times[1] *= 1.25
    assert find_straggler(times, stages).rank == 1
    assert find_straggler(times[1:3], stages[1:3]).rank == 1


def _train(options, has_barrier, phases):
    """The metrics after each phase of 20 steps, in which one rank or none is slow."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    model = dsx.compile(model, **options)
    optimizer, found = dsx.optim.SGD(model.parameters()), []
    for slow in phases:
        for _ in range(20):
            # It stands for work, and unlike work does not depend on the host's load.
            time.sleep(WORK * (1.2 if get_rank() == slow else 1))
            if has_barrier:
                dist.barrier()
            dsx.forward_backward(model, [(torch.ones(2, 4),) * 2], F.mse_loss)
            optimizer.step()
        found.append(dsx.metrics(model))
    return found


@pytest.mark.parametrize(
    ("ranks", "options", "has_barrier"),
    [
        (2, {"zero": 3}, False),
        pytest.param(3, {"transport": "gloo"}, True, marks=pytest.mark.full),
        pytest.param(4, {"pp": 2}, False, marks=pytest.mark.full),
    ],
)
def test_a_rank_slowed_by_a_fifth_is_named_in_twenty_steps(ranks, options, has_barrier):
    slow = ranks - 1
    results = launch(ranks, _train, options, has_barrier, [slow, None, 0])
    for phases in results:
        assert [each.get("slow_rank") for each in phases] == [slow, None, 0]
        assert 1.1 < phases[0]["slowdown"] < 1.3
        assert all(0 <= each["wait_time"] < each["step_time"] for each in phases)
