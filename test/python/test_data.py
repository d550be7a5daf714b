"""dsx.data, with all ranks' samplers in one process."""

import itertools
import json
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

import dsx
from dsx.data import Loader, Sampler

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def make_all(size, ranks, rows, **keywords):
    with mock.patch("dsx.data.data_shard", lambda index: (index, ranks)):
        return [Sampler(range(size), index, rows, **keywords) for index in range(ranks)]


def take_steps(samplers, count=None):
    """For each step, each rank's batch."""
    return list(zip(*(itertools.islice(s, count) for s in samplers), strict=True))


def flatten(steps):
    return [index for step in steps for batch in step for index in batch]


@st.composite
def orders(draw):
    size = draw(st.integers(1, 90))
    keywords = {"shuffle": draw(st.booleans()), "seed": draw(st.integers(0, 9))}
    if draw(st.booleans()):
        lengths = st.lists(st.integers(1, 99), min_size=size, max_size=size)
        keywords |= {"lengths": draw(lengths), "window": draw(st.integers(1, 5))}
    return size, keywords


shapes = st.tuples(st.integers(1, 5), st.integers(1, 4))


@seeded
@given(orders(), shapes, st.booleans())
def test_an_epoch_has_each_sample_once(order, shape, drop_last):
    (size, keywords), (ranks, rows) = order, shape
    rest = size % (ranks * rows)
    drop_last &= rest < size
    samplers = make_all(size, ranks, rows, drop_last=drop_last, **keywords)
    steps = take_steps(samplers)
    assert len(steps) == len(samplers[0])
    assert all(1 <= len(batch) <= rows for step in steps for batch in step)
    assert all(len(batch) == rows for step in steps[:-1] for batch in step)
    seen = flatten(steps)
    assert len(set(seen)) == size - rest * drop_last
    repeats = ranks - rest if 0 < rest < ranks and not drop_last else 0
    assert len(seen) - len(set(seen)) == repeats
    if lengths := keywords.get("lengths"):
        for step in steps[: size // (ranks * rows)]:
            own = [lengths[index] for index in flatten([step])]
            sums = [sum(lengths[index] for index in batch) for batch in step]
            assert max(sums) - min(sums) <= max(own) - min(own)


@seeded
@given(orders(), shapes, st.integers(0, 2), st.integers(0, 30))
def test_a_resumed_run_goes_on_as_the_unbroken_one(order, shape, epoch, count):
    (size, keywords), (ranks, rows) = order, shape
    unbroken, stopped = (make_all(size, ranks, rows, **keywords) for _ in range(2))
    for sampler in unbroken + stopped:
        sampler.set_epoch(epoch)
    count = min(count, len(unbroken[0]))
    expected = take_steps(unbroken) + take_steps(unbroken)
    take_steps(stopped, count)
    state = json.loads(json.dumps(stopped[0].state_dict()))
    assert all(sampler.state_dict() == state for sampler in stopped)

    for layout in (ranks, rows), (rows, ranks):
        resumed = make_all(size, *layout, **keywords)
        for sampler in resumed:
            sampler.load_state_dict(state)
            sampler.set_epoch(epoch)
            take_steps([sampler], int(count < len(sampler)))  # A look changes nothing.
        found = take_steps(resumed) + take_steps(resumed)
        if layout == shape:
            assert found == expected[count:]
        samples = [[{*flatten([s])} for s in run] for run in (found, expected[count:])]
        assert samples[0] == samples[1]


@seeded
@given(orders(), st.lists(st.tuples(shapes, st.integers(0, 4)), max_size=4))
def test_runs_with_other_batches_share_out_one_epoch(order, runs):
    (size, keywords), state, seen = order, None, []
    for shape, count in [*runs, ((1, 3), None)]:
        samplers = make_all(size, *shape, **keywords)
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        if samplers[0].epoch == 0:
            seen += [
                i for step in take_steps(samplers, count) for i in {*flatten([step])}
            ]
        state = samplers[0].state_dict()
    assert sorted(seen) == list(range(size))


def test_without_lengths_the_order_is_pytorchs():
    for rank, sampler in enumerate(make_all(24, 3, 2, seed=5)):
        stock = DistributedSampler(range(24), 3, rank, seed=5)
        for epoch in range(3):
            stock.set_epoch(epoch)
            assert flatten([sampler]) == list(stock)


def test_lengths_spare_padding_and_waiting():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.empty(6400).log_normal_(5, 0.8, generator=generator).clamp(8, 2048)

    def measure_use(**keywords):
        steps = torch.tensor(take_steps(make_all(6400, 8, 4, **keywords)))
        longest = lengths[steps].flatten(1).amax(1)
        # The order of steps is random too, not from long to short.
        assert 0.3 < (longest.diff() > 0).float().mean() < 0.7
        return float(lengths.sum() / (longest.sum() * 32))

    assert measure_use() == pytest.approx(0.24, abs=0.01)
    assert measure_use(lengths=lengths) == pytest.approx(0.89, abs=0.01)
    assert measure_use(lengths=lengths, window=1) == pytest.approx(measure_use())


class Noisy:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


def test_workers_that_read_ahead_do_not_move_the_place():
    def load(sampler):
        return Loader(Noisy(), sampler, num_workers=1, multiprocessing_context="fork")

    first, second, twin = (make_all(20, 2, 2)[0] for _ in range(3))
    before = torch.get_rng_state()
    expected = list(load(twin))
    assert torch.get_rng_state().equal(before)
    torch.rand(1)
    found = list(itertools.islice(load(first), 2))
    # So ranks that share a batch draw the same noise.
    torch.testing.assert_close(found, expected[:2])
    second.load_state_dict(first.state_dict())
    found += load(second)
    assert torch.stack(found).floor().equal(torch.stack(expected).floor())
    assert second.epoch == 1

    stock = {"num_workers": 1, "multiprocessing_context": "fork"}
    next(iter(DataLoader(Noisy(), batch_sampler=first, **stock)))
    with pytest.raises(dsx.Error, match=r"reads ahead.*dsx\.data\.Loader"):
        first.state_dict()


@pytest.mark.parametrize(
    ("size", "keywords", "message"),
    [
        (8, {"rows": 0}, "batch_size=0 must be a whole number, 1 or more"),
        (8, {"rows": 2.0}, "batch_size=2.0 must be"),
        (8, {"seed": -1}, "seed=-1 must be"),
        (8, {"window": 2}, "no effect without `lengths`"),
        (8, {"lengths": [1, 2]}, "a list of 8 numbers"),
        (2, {"lengths": [[1], [2, 3]]}, "a list of 2 numbers"),
        (2, {"lengths": [1, float("nan")]}, "a list of 2 numbers"),
        (2, {"lengths": len}, "a list of 2 numbers"),
        (0, {}, "0 samples give no batch"),
        (3, {"drop_last": True}, "3 samples give no batch of 2 on each of 2"),
    ],
)
def test_bad_argument(size, keywords, message):
    with pytest.raises(dsx.Error, match=message):
        make_all(size, 2, **{"rows": 2} | keywords)


def test_misuse():
    with pytest.raises(dsx.Error, match="needs a compiled model"):
        Sampler(range(4), torch.nn.Linear(1, 1), 2)
    with pytest.raises(dsx.Error, match="a dataset with a length"):
        Sampler(iter(range(4)), None, 2)
    (sampler,) = make_all(8, 1, 2)
    with pytest.raises(dsx.Error, match="drop `batch_size`"):
        Loader(range(8), sampler, batch_size=2)
    with pytest.raises(dsx.Error, match="is not the state_dict"):
        sampler.load_state_dict({"epoch": 1})
    with pytest.raises(dsx.Error, match="saved with samples=9 and now has samples=8"):
        sampler.load_state_dict(make_all(9, 1, 2)[0].state_dict())


@seeded
@given(orders(), st.integers(4, 9), st.integers(1, 3), st.integers(0, 4))
def test_micro_batches_are_the_same_for_any_ranks(order, count, rows, stop):
    size, keywords = order

    def take(ranks, steps=None, state=None):
        """Each step's micro-batches, in the order of the ranks, and the place."""
        samplers = make_all(size, ranks, rows, micro_batches=count, **keywords)
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        loaders = [Loader(range(size), each, collate_fn=list) for each in samplers]
        assert {len(loader) for loader in loaders} == {-(-size // (count * rows))}
        runs = take_steps(loaders, steps)
        for step in runs:
            assert list(map(len, step)) == [each.per_step for each in samplers]
        return [[*itertools.chain(*step)] for step in runs], samplers[-1].state_dict()

    whole, _ = take(1)
    assert set(flatten(whole)) == set(range(size))
    assert all(len(step) == count and all(step) for step in whole)
    assert all(take(ranks)[0] == whole for ranks in (2, 3, 4))
    stop = min(stop, len(whole) - 1)
    first, state = take(4, stop)
    assert first + take(3, state=state)[0] == whole


def test_each_rank_needs_a_micro_batch():
    with pytest.raises(dsx.Error, match="leaves some of the 3 data ranks without one"):
        make_all(9, 3, 1, micro_batches=2)
