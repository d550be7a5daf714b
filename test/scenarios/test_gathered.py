"""What a script does inside `dsx.gathered` counts, as it does to an eager model."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import dsx
from dsx.model.engine import find_engine
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    get_rank,
)
from ranked import (
    WIDTH,
    build_mlp,
    check_layouts,
    draw,
    on_ranks,
    square_loss,
    step_all,
)

LAYOUTS = [{"zero": 0}, {"zero": 3}]


def inside(model, **options):
    if find_engine(model):
        return dsx.gathered(model, **options)
    return contextlib.nullcontext()


def check_edits(model, oracle):
    edits = [
        lambda m: m.load_state_dict(build_mlp(1).state_dict()),
        lambda m: m[0].weight.data[3].neg_(),
        lambda m: m.load_state_dict(build_mlp(2).state_dict()),
        lambda m: setattr(m[2], "weight", nn.Parameter(draw(5, rows=16))),
        lambda m: m[0].bias.requires_grad_(False),
        lambda m: m[2].bias.grad.mul_(3),
        lambda m: m.zero_grad(),
    ]
    for step, edit in enumerate(edits):
        if step == 3:
            oracle[2].weight.data.copy_(draw(5, rows=16))
        else:
            edit(oracle)
        with dsx.gathered(model):
            edit(model)
        backward_on_both(model, oracle, square_loss(step))
        assert_gradients_match(model, oracle)
        assert model[0].bias.requires_grad == (step < 4)

    for options in ({}, {"rank0_only": True}):
        with dsx.gathered(model, **options), torch.no_grad():
            if get_rank() == (0 if options else 1):
                model[0].weight.mul_(2)
        oracle[0].weight.data.mul_(2)
    with contextlib.suppress(KeyError), dsx.gathered(model):
        model[2].weight.data.neg_()
        raise KeyError
    oracle[2].weight.data.neg_()
    with dsx.gathered(model):
        model.bfloat16()
    assert_weights_match(model, oracle)
    assert_gradients_match(model, oracle)


def check_gradients(model, oracle):
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (model, oracle)]

    def compute_loss(each, rank):
        loss = each(draw(0, rank)).square().mean()
        with inside(each), inside(each):
            return loss + each[:2](draw(1, rank)).sum()

    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)
    step_all(*optimizers)
    with dsx.gathered(model):
        for step in range(2):
            backward_on_both(model, oracle, square_loss(step))
            for each in (model, oracle):
                nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            step_all(*optimizers)
    assert_weights_match(model, oracle)
    assert model[0].weight.grad is None


def check_autograd_grad(model, oracle):
    def penalize(each, ranks):
        loss = sum(square_loss(0)(each, rank) for rank in ranks) / len(ranks)
        found = torch.autograd.grad(loss, list(each.parameters()), create_graph=True)
        sum(gradient.square().sum() for gradient in found).backward()
        return found

    model(draw(0))
    outer = list(model.parameters())
    with dsx.gathered(model):
        found = penalize(model, [get_rank()])
        with pytest.raises(dsx.Error, match="from the module inside the block"):
            model(draw(0)).sum().backward(inputs=outer)
    torch.testing.assert_close(found, penalize(oracle, [0, 1]))
    assert_gradients_match(model, oracle)


def build_normed():
    model = build_mlp().append(nn.BatchNorm1d(WIDTH))
    model.register_buffer("table", draw(7), persistent=False)
    return model


def check_buffers(model, oracle):
    def assert_same():
        torch.testing.assert_close(
            dict(model.named_buffers()), dict(oracle.named_buffers())
        )

    # What a forward counts stays the rank's own, also if only one runs it.
    model(draw(get_rank())), oracle(draw(get_rank()))
    for cast in (nn.Module.bfloat16, nn.Module.cpu):
        with dsx.gathered(model):
            if get_rank() == 0 and cast is nn.Module.cpu:
                model[3](draw(2)), oracle[3](draw(2))
            cast(model)
        assert_same()

    oracle = build_normed()
    oracle(draw(3))
    for options, is_cast in [({}, False), ({"rank0_only": True}, True)]:
        oracle[3].running_mean.add_(1)
        with dsx.gathered(model, **options):
            if get_rank() == 0:
                (model.double() if is_cast else model).load_state_dict(
                    oracle.state_dict()
                )
                model[3].eval()(draw(0).to(model.table))
        assert_same()
    with dsx.gathered(model):
        if get_rank() == 1:
            model.table.data.neg_()
    oracle.table.neg_()
    assert_same()


def check_new_module(model, oracle):
    """Before the first call, with a weight of the module that it replaces."""
    for each in (model, oracle):
        with inside(each):
            new = build_mlp(3)[2]
            new.weight, each[2] = each[2].weight, new
    backward_on_both(model, oracle, square_loss(0))
    step_all(*(torch.optim.SGD(each.parameters(), 0.5) for each in (model, oracle)))
    assert_weights_match(model, oracle)


@on_ranks(2)
def test_edits_and_gradients_are_kept():
    check_layouts(build_mlp, LAYOUTS, check_autograd_grad)
    check_layouts(build_mlp, LAYOUTS, check_new_module)
    check_layouts(build_normed, [{"zero": 3}], check_buffers)
    check_layouts(build_mlp, LAYOUTS, check_edits)
    check_layouts(build_mlp, LAYOUTS, check_gradients)


@pytest.mark.full
@on_ranks(2)
def test_gradients_are_kept_when_split():
    check_layouts(build_mlp, [{"zero": 1}, {"tp": 2}, {"pp": 2}], check_gradients)


@on_ranks(2)
def test_what_cannot_be_kept_is_refused():
    model = dsx.compile(build_mlp(), zero=3)
    model(draw(0))
    held = model[0].weight
    with pytest.raises(dsx.Error, match=r"resized.*deepcopy"), dsx.gathered(model):
        model[0].bias = nn.Parameter(torch.zeros(3))
    with dsx.gathered(model):
        copy.deepcopy(model)[0].bias = nn.Parameter(torch.zeros(3))
        optimizer = torch.optim.SGD(model.parameters())
        held.data.zero_()
        with pytest.raises(dsx.Error, match="reach it through its module"):
            model(draw(0))
    with pytest.raises(dsx.Error, match="make it outside"):
        optimizer.step()
    with dsx.gathered(model, rank0_only=True):
        if get_rank() == 0:
            with pytest.raises(dsx.Error, match="drop rank0_only"):
                model(draw(0)).sum().backward()
    with pytest.raises(dsx.Error, match="has a gradient hook"), dsx.gathered(model):
        get_rank() == 1 and model[0].weight.register_hook(torch.zeros_like)
    with dsx.gathered(model):
        with (
            model[2].bias.register_post_accumulate_grad_hook(print),
            pytest.raises(dsx.Error, match="has a gradient hook"),
        ):
            model[2].bias.sum().backward()
        model[2] = build_mlp(1)[2]
    with pytest.raises(dsx.Error, match=r"`2\.weight` was added or replaced"):
        model(draw(0))
