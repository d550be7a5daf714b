"""A run that is saved and loaded goes on as an unbroken one does."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

import dsx
import models
from eager import assert_tensors_match, get_rank
from launch import launch

ROWS, BEFORE, AFTER = 6, 3, 3
SMALL_BUCKETS = {"bucket_mb": 0.004}


def make_adam(model, kind=dsx.optim.AdamW, **settings):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": []}, {"params": matrices}, {"params": others, "lr": 0.02}]
    # A large eps keeps Adam from magnifying the rounding of tiny gradients.
    return kind(groups, lr=0.01, eps=1e-4, **settings)


def train(name, model, optimizer, scheduler, steps, place=None):
    index, count = place or dsx.data_shard(model)
    losses = []
    for step in steps:
        whole = models.batch(name, ROWS, 7 + step % 2, step)
        batch = {key: rows[index::count].contiguous() for key, rows in whole.items()}
        if place:
            loss = model(**batch).loss
            loss.backward()
        else:
            loss = dsx.forward_backward(model, [batch])
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


def copy_weights(model):
    with dsx.gathered(model):
        return copy.deepcopy(dict(model.state_dict()))


def start(name, options, make_optimizer=make_adam, scramble=False, **settings):
    model = models.build(name, **settings)
    if scramble:
        for tensor in model.state_dict().values():
            tensor.add_(1)
    if options is not None:
        dsx.compile(model, **SMALL_BUCKETS, **options)
    optimizer = make_optimizer(model)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def save_after_training(path, name, options, settings):
    model, optimizer, scheduler = run = start(name, options, **settings)
    train(name, *run, range(BEFORE))
    dsx.save(path, model, optimizer, scheduler.state_dict())


def resume(path, name, layouts, settings):
    results = []
    for number, options in enumerate(layouts):
        kind = torch.optim.AdamW if number % 2 else dsx.optim.AdamW
        make = functools.partial(make_adam, kind=kind)
        model, optimizer, scheduler = run = start(name, options, make, True, **settings)
        # Every other one has fixed its layout, and has a state to lose.
        if number % 2 == len(layouts) % 2:
            train(name, *run, [99])
        scheduler.load_state_dict(dsx.load(path, model, optimizer))
        losses = train(name, *run, range(BEFORE, BEFORE + AFTER))
        results.append((losses, copy_weights(model)))
    return results


def check_continuations(path, name, source, targets, **settings):
    """`source` is a number of ranks and options; `targets` has options by number."""
    make = functools.partial(make_adam, kind=torch.optim.AdamW)
    oracle, *rest = start(name, None, make, **settings)
    expected = train(name, oracle, *rest, range(BEFORE + AFTER), place=(0, 1))
    launch(source[0], save_after_training, path, name, source[1], settings)
    for ranks, layouts in targets.items():
        for losses, weights in launch(ranks, resume, path, name, layouts, settings)[-1]:
            assert losses == pytest.approx(expected[BEFORE:], rel=1e-5)
            assert_tensors_match(weights, oracle.state_dict())


def test_zero_3_continues_under_other_layouts(tmp_path):
    targets = {1: [{}], 2: [{"pp": 2}, {"tp": 2}], 3: [{"zero": 3}]}
    check_continuations(tmp_path, "gpt2", (2, {"zero": 3}), targets)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("gpt2", 2, {"pp": 2}),
        ("gpt2", 3, {"tp": 3}),
        ("gpt2", 4, {"pp": 2, "tp": 2}),
        ("phi3", 4, {"zero": 3, "tp": 2}),
        ("llama", 4, {"zero": 2, "shard_size": 2}),
        ("llama", 4, {"zero": 3, "sp": 2}),
        ("llama", 4, {"zero": 1, "pp": 2}),
        ("bert", 4, {"tp": 2}),
        ("deepseek_v3", 2, {"ep": 2}),
        ("lora", 2, {"zero": 3}),
    ],
)
def test_any_layout_continues_under_any_other(tmp_path, name, ranks, options):
    split = {"ep": 2, "zero": 3} if name in models.MOE else {"tp": 2}
    targets = {2: [{"zero": 1}, split]}
    check_continuations(tmp_path, name, (ranks, options), targets)


def draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


def repeat_bit_for_bit(folder, cases):
    for number, (name, options, make, settings) in enumerate(cases):
        path, case = folder / str(number), f"{name}, {options}, {make}"
        model, optimizer, scheduler = run = start(name, options, make, **settings)
        torch.manual_seed(get_rank())
        train(name, *run, range(BEFORE + 2))
        extra = {"scheduler": scheduler.state_dict(), "rank": get_rank()}
        saving = dsx.save(path, model, optimizer, extra, wait=False)
        later = range(BEFORE + 2, BEFORE + 2 + AFTER)
        expected = train(name, *run, later), draw(), copy_weights(model)
        scale = dsx.explain(model).loss_scale
        saving.result()

        model, optimizer, scheduler = run = start(name, options, make, True, **settings)
        # What is saved before the first call is what was loaded.
        dsx.save(path, model, optimizer, dsx.load(path, model, optimizer))
        extra = dsx.load(path, model, optimizer)
        assert extra["rank"] == get_rank()
        scheduler.load_state_dict(extra["scheduler"])
        assert (train(name, *run, later), draw()) == expected[:2], case
        torch.testing.assert_close(
            copy_weights(model), expected[2], rtol=0, atol=0, msg=case
        )
        assert dsx.explain(model).loss_scale == scale


def using(kind, **settings):
    return functools.partial(make_adam, kind=kind, **settings)


def make_sgd(model):
    return dsx.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def make_adagrad(model):
    return torch.optim.Adagrad(model.parameters())


DROPOUT = {"resid_pdrop": 0.2, "n_layer": 1}
CLIPPED = using(dsx.optim.AdamW, max_grad_norm=0.5)


def test_the_same_layout_continues_bit_for_bit(tmp_path):
    options = {"zero": 3, "precision": "fp16", "compress_grads": "loco"}
    launch(2, repeat_bit_for_bit, tmp_path, [("gpt2", options, CLIPPED, DROPOUT)])


@pytest.mark.full
def test_every_kind_of_state_continues_bit_for_bit(tmp_path):
    one_bit = using(dsx.optim.OneBitAdam, freeze_step=2)
    lamb = using(dsx.optim.OneBitLamb, freeze_step=2)
    zero_one = using(dsx.optim.ZeroOneAdam, var_freeze_step=2, local_step_scaler=1)
    cases = [
        ("gpt2", {"zero": 3}, CLIPPED, DROPOUT),
        ("gpt2", {"zero": 1, "precision": "bf16"}, make_adagrad, DROPOUT),
        ("resnet", {"zero": 2}, make_sgd, {}),
        ("gpt2", {}, one_bit, DROPOUT),
        ("gpt2", {}, zero_one, DROPOUT),
        ("gpt2", {}, using(dsx.optim.QAdam, warmup_steps=2), DROPOUT),
    ]
    launch(2, repeat_bit_for_bit, tmp_path, cases)
    cases = [
        ("gpt2", {"averaging": "shift_one"}, make_sgd, DROPOUT),
        ("gpt2", {"averaging": "decentralized", "tp": 2}, make_adam, DROPOUT),
        ("gpt2", {"pp": 2}, lamb, {}),
        ("gpt2", {"tp": 2}, zero_one, DROPOUT),
    ]
    launch(4, repeat_bit_for_bit, tmp_path, cases, timeout=600)


def overflow_then_resume(path):
    def build():
        model = dsx.compile(nn.Linear(4, 4), precision="fp16")
        return model, dsx.optim.SGD(model.parameters(), lr=0.1)

    model, optimizer = build()
    (model(torch.ones(2, 4)).sum() * 1e6).backward()
    optimizer.step()
    dsx.save(path, model, optimizer)
    other, _ = pair = build()
    dsx.load(path, *pair)
    other(torch.ones(2, 4))
    return [(r.loss_scale, r.skipped_steps) for r in map(dsx.explain, (model, other))]


def test_the_loss_scale_is_kept(tmp_path):
    assert launch(1, overflow_then_resume, tmp_path) == [[(512, 1), (512, 1)]]


def save_generators(path):
    torch.manual_seed(1)
    np.random.seed(get_rank())
    dsx.save(path, dsx.compile(nn.Linear(2, 2)), extra=get_rank())
    return draw()


def load_generators(path):
    torch.manual_seed(2)
    np.random.seed(10 + get_rank())
    model = dsx.compile(nn.Linear(2, 2))
    if get_rank() == 0:
        with pytest.warns(UserWarning, match="all get rank 0's"):
            return dsx.load(path, model), *draw()
    return dsx.load(path, model), *draw()


def test_more_ranks_keep_generators_alike_or_apart(tmp_path):
    saved = launch(2, save_generators, tmp_path)
    extras, alike, apart, _ = zip(*launch(3, load_generators, tmp_path), strict=True)
    assert extras == (0, 0, 0)
    assert alike == (saved[0][0],) * 3
    assert apart[:2] == (saved[0][1], saved[1][1])
    assert len(set(apart)) == 3
