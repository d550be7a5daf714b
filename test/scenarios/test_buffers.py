"""Buffers follow rank 0 when DDP's do, and are each rank's own in between."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dsx
from eager import assert_gradients_match, get_rank
from ranked import WIDTH, draw, on_ranks
from splitting import naming


class Tracker(nn.Module):
    """Writes one buffer in place and reassigns another. Both sway its result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("positives", torch.zeros(WIDTH, dtype=torch.int64))
        self.register_buffer("peak", torch.zeros(WIDTH))
        self.register_buffer("offset", torch.rand(1).expand(WIDTH), persistent=False)

    def forward(self, x):
        y = x * (1 + self.peak) + 0.01 * self.positives + self.offset
        if self.training:
            self.positives += (x > 0).sum(0)
            self.peak = torch.maximum(self.peak, x.detach().amax(0))
        return y


class EagerTracker(Tracker):
    def forward(self, x):
        self.positives[int(x[0].argmax())] += 1
        return x + 0.1 * self.positives


def build(tracker=Tracker):
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], tracker(), layers[2])


def assert_same_buffers(model, oracle):
    assert_close(dict(model.named_buffers()), dict(oracle.named_buffers()))


def run_beside_ddp(model, **options):
    follows = options.get("broadcast_buffers", True)
    dsx.compile(nn.Identity())
    oracle = copy.deepcopy(model)
    ddp = DistributedDataParallel(oracle, broadcast_buffers=follows)
    dsx.compile(model, **options)

    def call(step, defers=False):
        x, outputs = draw(step, get_rank()), []
        for net, holding in ((model, dsx.no_sync(model)), (ddp, ddp.no_sync())):
            with holding if defers else contextlib.nullcontext():
                outputs.append(net(x))
                if torch.is_grad_enabled():
                    outputs[-1].square().mean().backward()
        assert_close(*outputs)
        assert_same_buffers(model, oracle)

    for step in range(4):
        call(step, defers=step == 1)
    for either in (model, oracle):
        either[3].positives.data += 5 * (get_rank() == 0)
    call(4)
    assert_gradients_match(model, oracle)
    for is_training, zeroes in [(False, False), (False, True), (True, False)]:
        call(5)
        for either in (model, oracle):
            either.train(is_training)
            if zeroes:
                either[3].positives.data.zero_()
        with torch.no_grad():
            call(6)
            call(7)
        model.train(), oracle.train()
    call(8)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(2)
def test_buffers_are_those_of_ddp_after_each_call():
    for options in ({}, {"zero": 3}, {"broadcast_buffers": False}):
        with naming(options):
            model = build()
            # DDP cannot write to one that is expanded.
            model[3].offset = torch.full([WIDTH], float(get_rank()))
            run_beside_ddp(model, **options)


@on_ranks(2)
def test_any_rank_evaluates_alone_and_saves_with_the_buffers_of_rank_0(tmp_path):
    model, first = dsx.compile(build(), timeout=20), build()
    for alone in (0, 1):
        model.train()(draw(alone, get_rank())).sum().backward()
        first.train()(draw(alone, 0))
        dsx.save(tmp_path, model)
        if get_rank() == alone:
            with torch.set_grad_enabled(alone == 0):
                assert_close(model.eval()(draw(9)), first.eval()(draw(9)))
        dist.barrier()
    model.train()(draw(2, get_rank()))
    first.train()(draw(2, 0))
    dsx.save(tmp_path, model)
    dsx.load(tmp_path, model)
    assert_same_buffers(model, first)


@on_ranks(2)
def test_modules_that_come_and_go_unannounced():
    """Neither `insert` nor `del` runs PyTorch's hooks of registration."""
    added, model = Tracker(), dsx.compile(build(), timeout=20)
    model(draw(0, get_rank())).sum().backward()
    added.peak.fill_(get_rank())
    model.insert(1, added.eval())
    model(draw(1, get_rank())).sum().backward()
    assert not added.peak.any()
    del model[4]
    if get_rank() == 1:
        model.eval()(draw(2))
    dist.barrier()


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("last", torch.zeros(1, WIDTH))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.last = x * 2
        self.total += x.sum()
        return super().forward(x).square().mean()


@on_ranks(2)
def test_a_buffer_whose_shape_differs_stays_and_the_others_follow():
    model = dsx.compile(Caching())
    batches = [draw(rank, rows=2 + rank) for rank in range(2)]
    own = batches[get_rank()]
    model(own).backward()
    dsx.forward_backward(model, [{"x": own}] * 2)
    assert_close(model.last, own * 2)
    assert_close(model.total, batches[0].sum() + 2 * own.sum())


def check_ranks_that_share_a_batch(tracker, options):
    model, oracle = build(tracker), build(tracker)
    dsx.compile(nn.Identity())
    model[3].peak += get_rank()
    dsx.compile(model, **options)
    for step in range(3):
        for either in (model, oracle):
            either(draw(step)).square().mean().backward()
        assert_same_buffers(model, oracle)
    assert_gradients_match(model, oracle)


@on_ranks(2)
def test_an_eager_module_of_a_later_stage_changes_the_buffers_of_all():
    options = {"pp": 2, "cut_at": ["2"], "broadcast_buffers": False}
    check_ranks_that_share_a_batch(EagerTracker, options)


@pytest.mark.full
@on_ranks(2)
def test_ranks_that_share_a_batch_share_their_buffers():
    for options in ({"pp": 2, "cut_at": ["2"]}, {"tp": 2}):
        for tracker in (Tracker, EagerTracker):
            with naming(options):
                check_ranks_that_share_a_batch(tracker, options)
