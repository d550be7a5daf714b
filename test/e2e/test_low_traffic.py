"""LAMB, the compressing optimizers, decentralized averaging and hooks."""

import copy
import functools
import io
import itertools
import math

import pytest
import torch
import torch.distributed as dist

import dsx
import lossy
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    count_ranks,
    get_rank,
)
from launch import launch
from splitting import naming

SHAPES = [(16, 64), (0, 3), (333,), (5,)]
COMMON = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
SCHEDULES = {
    "OneBitAdam": {"freeze_step": 3},
    "QAdam": {"warmup_steps": 3},
    "OneBitLamb": {"freeze_step": 3},
    "ZeroOneAdam": {"var_freeze_step": 5, "var_update_scaler": 2}
    | {"local_step_scaler": 2, "local_step_clipper": 3},
    "Lamb": {},
}
STEPS, MAX_NORM = 12, 30


def draw(rank, step):
    """Two rows, and the last parameter, never get a gradient."""
    seeded = torch.Generator().manual_seed(100 * step + rank)
    drawn = [torch.randn(shape, generator=seeded) * (1 + rank) for shape in SHAPES]
    drawn[0][3:5] = drawn[3][:] = 0
    return drawn


def find_clip(gradients, rank):
    own = [sum(g) / len(g) if rank is None else g[rank] for g in gradients]
    return min(1, MAX_NORM / (torch.cat(own).norm() + 1e-6))


def start(name, options, **settings):
    model = lossy.Probe(*SHAPES)
    settings = COMMON | SCHEDULES[name] | settings
    optimizer = getattr(dsx.optim, name)(model.parameters(), **settings)
    return dsx.compile(model, **options), optimizer


def take_step(model, optimizer, step):
    model(draw(get_rank(), step))[0].backward()
    optimizer.step()
    optimizer.zero_grad()
    with dsx.gathered(model):
        return [weight.detach().flatten().clone() for weight in model.weights]


def follow_reference(name, options):
    ranks = count_ranks()
    model, optimizer = start(name, options, max_grad_norm=MAX_NORM)
    references = [
        getattr(lossy, name)(w.detach().flatten(), ranks, **COMMON, **SCHEDULES[name])
        for w in lossy.Probe(*SHAPES).weights
    ]
    for step in range(STEPS):
        found = take_step(model, optimizer, step)
        drawn = [[g.flatten() for g in draw(rank, step)] for rank in range(ranks)]
        gradients = list(zip(*drawn, strict=True))
        for weight, reference, own in zip(found, references, gradients, strict=True):
            reference.step(own, functools.partial(find_clip, gradients))
            with naming(f"step {step + 1}"):
                expected = reference.w[get_rank()]
                torch.testing.assert_close(weight, expected, rtol=1e-5, atol=1e-5)
    return torch.cat(found)


def resume_and_keep_idle_rows(name):
    """From each side of the warm-up, a new model goes on bit for bit."""
    model, optimizer = start(name, {}, weight_decay=0)
    idle, saved = model.weights[0][3:5].detach().clone(), {}
    for step in range(STEPS):
        if step in (2, 3, 8):
            saved[step] = io.BytesIO()
            torch.save([model.state_dict(), optimizer.state_dict()], saved[step])
        expected = take_step(model, optimizer, step)
    assert model.weights[0][3:5].equal(idle)
    for first, file in saved.items():
        model, optimizer = start(name, {}, weight_decay=0)
        file.seek(0)
        for either, state in zip((model, optimizer), torch.load(file), strict=True):
            either.load_state_dict(state)
        for step in range(first, STEPS):
            found = take_step(model, optimizer, step)
        assert torch.cat(found).equal(torch.cat(expected)), first


def run_optimizers(resumes):
    results = []
    for name, options in [*((name, {}) for name in SCHEDULES), ("Lamb", {"zero": 3})]:
        with naming((name, options)):
            results.append(follow_reference(name, options))
            if resumes and not options:
                resume_and_keep_idle_rows(name)
    return torch.cat(results)


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 3))]
)
def test_optimizers_follow_their_references(ranks):
    first, *others = launch(ranks, run_optimizers, ranks < 3)
    assert all(other.equal(first) for other in others)


def skip_an_overflow_on_one_rank(kind, **options):
    model = torch.nn.Linear(32, 32)
    dsx.compile(model, precision="fp16", **options)
    optimizer = kind(model.parameters())
    for step in range(4):
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        size = math.inf if (step, get_rank()) == (2, 1) else 1
        (model(torch.randn(4, 32)).mean() * size).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 2:
            after = [model.state_dict(), optimizer.state_dict()]
            # Weights are averaged whether or not the step is taken.
            first = "averaging" in options
            torch.testing.assert_close(after[first:], before[first:], rtol=0, atol=0)
    assert dsx.explain(model).skipped_steps == 1
    assert model.weight.isfinite().all()
    assert not model.weight.equal(before[0]["weight"])


def refuse_what_makes_no_sense():
    def run(model):
        model(draw(get_rank(), 0))[0].backward()

    with pytest.raises(dsx.Error, match=r"optimizer needs whole weights .* zero=0"):
        run((pair := start("OneBitAdam", {"zero": 1}))[0])
    with pytest.raises(dsx.Error, match="and a compressing optimizer each replace"):
        run((pair := start("QAdam", {"averaging": "decentralized"}))[0])
    model = dsx.compile(lossy.Probe(*SHAPES))
    pair = model, dsx.optim.OneBitAdam(model.weights[:2].parameters())
    with pytest.raises(dsx.Error, match="all of the model's trainable parameters"):
        run(model)
    pair = start("OneBitAdam", {}, freeze_step=1)
    take_step(*pair, 0)
    run(pair[0])
    with pytest.raises(dsx.Error, match="SGD would let the ranks drift apart"):
        torch.optim.SGD(pair[0].parameters()).step()
    with pytest.raises(dsx.Error, match="comm_hook returned torch"):
        run(dsx.compile(lossy.Probe(*SHAPES), comm_hook=lambda b: b.gradients[:1]))


def change_things_after_the_warm_up():
    model, optimizer = start("OneBitAdam", {}, freeze_step=1)
    optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    take_step(model, optimizer, 0)
    (model(draw(0, 1))[0] * 0 + model.weights[3].sum() * get_rank()).backward()
    assert model.weights[3].grad.eq(get_rank()).all()
    optimizer.state.clear()
    with pytest.raises(dsx.Error, match="so it would never train"):
        optimizer.step()
    with pytest.raises(dsx.Error, match="freeze_step=1 and another 5"):
        optimizer.add_param_group({"params": [torch.ones(1)], "freeze_step": 5})

    model, optimizer = start("ZeroOneAdam", {}, var_freeze_step=1)
    for step in range(2):
        take_step(model, optimizer, step)
    model.load_state_dict(lossy.Probe(*SHAPES).state_dict())
    with pytest.raises(dsx.Error, match="weights were changed from outside"):
        take_step(model, optimizer, 2)


def run_faults():
    skip_an_overflow_on_one_rank(functools.partial(dsx.optim.OneBitAdam, freeze_step=1))
    skip_an_overflow_on_one_rank(dsx.optim.AdamW, averaging="decentralized")
    change_things_after_the_warm_up()
    refuse_what_makes_no_sense()


def test_overflows_and_bad_combinations():
    launch(2, run_faults)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("OneBitAdam", {"freeze_step": 0}, "freeze_step=0 must be a whole number"),
        ("ZeroOneAdam", {"local_step_clipper": 1.5}, "local_step_clipper=1.5"),
        ("QAdam", {"betas": (0.9, 1)}, "betas="),
        ("Lamb", {"lr": -1}, "lr=-1 must be a number, and not negative"),
        ("OneBitLamb", {"factor_min": 5}, "factor_min=5 is above factor_max"),
    ],
)
def test_bad_settings(name, settings, message):
    with pytest.raises(dsx.Error, match=message):
        getattr(dsx.optim, name)(lossy.Probe((2,)).parameters(), **settings)


def compute_loss(step, model, rank):
    return model(**models.batch("gpt2", 2, 5 + rank, seed=10 * step + rank)).loss


def average_weights(averaging, kind, options):
    """Each data rank is an eager model of its own."""
    model = dsx.compile(models.build("gpt2"), averaging=averaging, **options)
    own, count = dsx.data_shard(model)
    optimizer, half = kind(model.parameters(), lr=0.3), count // 2
    replicas = [models.build("gpt2") for _ in range(count)]
    for step in range(3):
        for part in (step, step + 5):
            compute_loss(part, model, own).backward()
            for rank, replica in enumerate(replicas):
                compute_loss(part, replica, rank).backward()
        assert_gradients_match(model, replicas[own])
        optimizer.step()
        optimizer.zero_grad()
        groups = [replicas]
        if averaging == "shift_one":
            pairs = [(r, half + (r + step) % half) for r in range(half)]
            groups = [[replicas[rank] for rank in pair] for pair in pairs]
        for group in groups:
            for copies in zip(*(each.parameters() for each in group), strict=True):
                mean = sum(copies).detach() / len(copies)
                for weight in copies:
                    weight.data, weight.grad = mean - 0.3 * weight.grad, None
        assert_weights_match(model, replicas[own])


def average_by_hook(options):
    ways, seen = itertools.cycle(range(4)), []

    def hook(bucket):
        seen.append(bucket.names)
        way, term = next(ways), bucket.gradients
        term /= dist.get_world_size(bucket.group)
        term = term.clone() if way % 2 else term
        work = dist.all_reduce(term, group=bucket.group, async_op=way > 1)
        return work.get_future() if way == 3 else [None, term, work][way]

    model, oracle = compile_beside_eager(
        models.build("gpt2"), comm_hook=hook, **options
    )
    with dsx.no_sync(model):
        backward_on_both(model, oracle, functools.partial(compute_loss, 0))
    assert not seen
    for step in (1, 2):
        backward_on_both(model, oracle, functools.partial(compute_loss, step))
        assert_gradients_match(model, oracle)
    if not options:
        names = sorted(name for name, _ in model.named_parameters())
        assert sorted(itertools.chain(*seen)) == sorted(names * 2)


def warm_up_and_go_on(name, options):
    """Under other strategies, the replicas stay equal and the loss falls."""
    model = dsx.compile(models.build("gpt2"), **options)
    settings = SCHEDULES[name] | {"lr": 3e-3, "betas": (0.8, 0.9), "eps": 1e-5}
    optimizer = getattr(dsx.optim, name)(
        model.parameters(), **settings, max_grad_norm=1
    )
    batch = models.batch("gpt2", 2, 9, seed=dsx.data_shard(model)[0])
    losses = []
    for _ in range(STEPS):
        losses.append(float(dsx.forward_backward(model, [batch, batch])))
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[5] < losses[0]
    with dsx.gathered(model):
        flat = torch.cat([p.detach().flatten() for p in model.parameters()])
    others = [torch.empty_like(flat) for _ in range(count_ranks())]
    dist.all_gather(others, flat)
    assert all(other.equal(flat) for other in others)


def run_each(cases):
    for function, *arguments in cases:
        with naming((function.__name__, arguments)):
            function(*arguments)


def test_averaging_and_hooks():
    cases = [
        (average_weights, "shift_one", dsx.optim.SGD, {}),
        (average_weights, "decentralized", torch.optim.SGD, {}),
        (average_by_hook, {}),
    ]
    launch(4, run_each, cases)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"pp": 2}, {"tp": 2}, {"sp": 2}], ids=str)
def test_with_other_strategies(options):
    cases = [
        (average_weights, "shift_one", torch.optim.SGD, options),
        (average_weights, "decentralized", dsx.optim.SGD, options),
        (average_by_hook, options),
        *((warm_up_and_go_on, name, options) for name in SCHEDULES),
    ]
    launch(4, run_each, cases)
