"""Views of parameters, gradients and optimizer state behave as in eager PyTorch,
although all three lie in buckets."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dsx
from dsx.state.buckets import find_member
from eager import assert_weights_match, backward_on_both, get_rank
from ranked import WIDTH, build_mlp, draw, on_ranks, square_loss, step_all
from splitting import naming

LAYOUTS = [{"zero": 0}, {"zero": 1}, {"zero": 3}]
OTHER_LAYOUTS = [{"tp": 2}, {"pp": 2}]
KINDS = [torch.optim.SGD, dsx.optim.SGD]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "piece") else tensor


def start(options, kind, build=build_mlp):
    model, oracle = dsx.compile(build(), **options), build()
    pair = kind(model.parameters(), lr=0.5), torch.optim.SGD(oracle.parameters(), 0.5)
    return model, oracle, pair


def take_views(model):
    first, last = model[0].weight, model[2].weight
    return [model.state_dict()["0.weight"], last.data[1:3].T, first.detach().numpy()]


def check_early_views(options, kind):
    model, oracle, optimizers = start(options, kind)
    views, expected = take_views(model), take_views(oracle)
    for step in range(3):
        backward_on_both(model, oracle, square_loss(step))
        step_all(*optimizers)
        assert_close(views, expected)
        for each, held in ((model, views), (oracle, expected)):
            held[1].mul_(0.5)
            each[0].weight.data.add_(0.1)
        assert_close(views, expected)
    assert_weights_match(model, oracle)

    # One rank's views are enough, and the last to go frees the memory.
    for rank in (1, 0):
        if get_rank() == rank:
            del views[:], held
        backward_on_both(model, oracle, square_loss(9))
        step_all(*optimizers)
        assert_close(views, expected[: len(views)])
    assert not any(find_member(p).bucket.aliased for p in model.parameters())
    assert_weights_match(model, oracle)


def build_autoencoder():
    model = build_mlp(outputs=WIDTH)
    model[2].weight = nn.Parameter(model[0].weight.T)
    return model


def check_ties(options, kind):
    model, oracle, optimizers = start(options, kind, build_autoencoder)
    for step in range(3):
        backward_on_both(model, oracle, square_loss(step))
        step_all(*optimizers)
    assert_close(whole(model[0].weight), oracle[0].weight)
    assert_weights_match(model, oracle)


def check_kept_gradients(options, kind):
    model, oracle, optimizers = start(options, kind)
    ways = [lambda g: g, torch.Tensor.detach, lambda g: g.data]
    if options == {"zero": 0}:
        ways += [lambda g: g[1], torch.Tensor.numpy]
    kept, expected = [], []
    for step, keep in enumerate(ways):
        backward_on_both(model, oracle, square_loss(step))
        kept.append(keep(model[0].weight.grad))
        expected.append(keep(oracle[0].weight.grad))
        # Until zero_grad, it is the gradient, and accumulates.
        backward_on_both(model, oracle, square_loss(step + 10))
        step_all(*optimizers)
    backward_on_both(model, oracle, square_loss(20))
    assert_close(list(map(whole, kept)), expected)

    # A gradient that is put in its place does not overwrite it either.
    old = model[2].weight.grad
    model[2].weight.grad, oracle[2].weight.grad, wanted = (
        old * 2,
        oracle[2].weight.grad * 2,
        oracle[2].weight.grad,
    )
    step_all(*optimizers)
    assert_close(whole(old), wanted)
    assert_weights_match(model, oracle)


def check_all(layouts):
    for options, kind in itertools.product(layouts, KINDS):
        for check in (check_early_views, check_ties, check_kept_gradients):
            with naming((options, kind, check)):
                check(options, kind)


@on_ranks(2)
def test_views_ties_and_kept_gradients():
    check_all(LAYOUTS)


@pytest.mark.full
@on_ranks(2)
def test_views_ties_and_kept_gradients_when_split():
    check_all(OTHER_LAYOUTS)


def test_a_tie_survives_the_widening_of_a_model_in_16_bits():
    model = build_mlp().bfloat16()
    model[2].weight = nn.Parameter(model[0].weight.T)
    dsx.compile(model, precision="bf16")(draw(0)).sum().backward()
    step_all(torch.optim.SGD(model.parameters(), lr=0.5))
    assert model[2].weight.equal(model[0].weight.T)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_arrive_in_the_scripts_own_buffer(kind):
    model, oracle, optimizers = start({}, kind)
    flats = [torch.zeros(2, WIDTH, WIDTH) for _ in range(2)]
    for each, flat in zip((model, oracle), flats, strict=True):
        each[0].weight.grad, each[2].weight.grad = flat
    for step in range(2):
        backward_on_both(model, oracle, square_loss(step))
        assert_close(*flats)
        for flat, optimizer in zip(flats, optimizers, strict=True):
            flat.mul_(0.5)
            optimizer.step()
    assert_weights_match(model, oracle)


@pytest.mark.parametrize("kind", KINDS)
def test_the_usual_step_moves_no_gradient(kind):
    model, oracle, optimizers = start({}, kind)
    places = set()
    for step in range(3):
        backward_on_both(model, oracle, square_loss(step))
        places.add((id(model[0].weight.grad), model[0].weight.grad.data_ptr()))
        step_all(*optimizers)
    assert len(places) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_weights_that_are_swapped_out_by_data_come_back(kind):
    model, oracle, optimizers = start({}, kind)
    for step in range(3):
        backward_on_both(model, oracle, square_loss(step))
        step_all(*optimizers)
        outputs = []
        for each in (model, oracle):
            backup, others = [p.data for p in each.parameters()], build_mlp(1)
            for own, other in zip(each.parameters(), others.parameters(), strict=True):
                own.data = other.data
            outputs.append(each(draw(0)))
            for own, values in zip(each.parameters(), backup, strict=True):
                own.data = values
        assert_close(*outputs)
    assert_weights_match(model, oracle)


def test_an_early_state_dict_of_a_model_from_the_meta_device_follows_it():
    with torch.device("meta"):
        model = build_mlp()
    state = dsx.compile(model).state_dict()
    before = state["0.weight"].clone()
    model(draw(0)).sum().backward()
    step_all(dsx.optim.SGD(model.parameters(), lr=0.5))
    assert not state["0.weight"].equal(before)
    assert_close(state, model.state_dict())


def zero_all(state):
    for value in state.values():
        value.zero_()


def replace_data(state):
    state["exp_avg"].data = state["exp_avg"] * 3


@on_ranks(2)
def test_edits_of_adams_state_count():
    edits = [zero_all, lambda state: state["step"].data.add_(5), replace_data]
    for zero in (0, 3):
        model, oracle = dsx.compile(build_mlp(), zero=zero), build_mlp()
        optimizers = [
            kind(each.parameters(), lr=0.05, eps=1e-4)
            for kind, each in ((dsx.optim.AdamW, model), (torch.optim.AdamW, oracle))
        ]
        for step in range(5):
            backward_on_both(model, oracle, square_loss(step))
            step_all(*optimizers)
            assert_weights_match(model, oracle)
            for optimizer, each in zip(optimizers, (model, oracle), strict=True):
                edits[step % 3](optimizer.state[each[0].weight])
