"""One model called in many ways, and several models in one loss."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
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


@pytest.mark.full
@on_ranks(2)
def test_new_lengths_rates_and_token_counts_cost_at_most_two_compiles():
    def compute_loss(step, model, rank):
        batch = models.batch("llama", 2, 3 + step, 2 * step + rank)
        # The Trainer passes a tensor, and scripts often an integer.
        count = 5 + step if step % 2 else torch.tensor(5 + step)
        return model(**batch, num_items_in_batch=count).loss

    def check(model, oracle):
        optimizers = (
            dsx.optim.SGD(model.parameters()),
            torch.optim.SGD(oracle.parameters()),
        )
        for step in range(20):
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            backward_on_both(model, oracle, functools.partial(compute_loss, step))
            step_all(*optimizers)
        assert_weights_match(model, oracle)
        compiles = dsx.explain(model).compiles
        assert compiles <= 2
        # Without dropout, its Python makes the same calls in either mode.
        compute_loss(0, model.eval(), 0)
        assert dsx.explain(model).compiles == compiles

    check_layouts(functools.partial(models.build, "llama"), [{}], check)


def contrast(first, second):
    return functional.cross_entropy(first @ second.T, torch.arange(len(first)))


@on_ranks(2)
def test_parameters_that_are_used_again_are_reduced_once():
    def call_twice(model, rank):
        return contrast(model(draw(0, rank)), model(draw(1, rank)))

    def check(model, oracle):
        backward_on_both(model, oracle, call_twice)
        assert_gradients_match(model, oracle)

        # The same gradient, by a pass without one and then a backward for each chunk.
        model.zero_grad()
        inputs = [draw(side, dsx.data_shard(model)[0]) for side in range(2)]
        with torch.no_grad():
            cached = [model(x).requires_grad_() for x in inputs]
        contrast(*cached).backward()
        for x, output in zip(inputs, cached, strict=True):
            for rows, gradient in zip(x.chunk(2), output.grad.chunk(2), strict=True):
                model(rows).backward(gradient)
        assert_gradients_match(model, oracle)

    check_layouts(build_mlp, [{"zero": 1}, {"zero": 3}], check)


@on_ranks(2)
def test_a_backward_passes_through_a_second_model():
    def train(generator, critic, ranks):
        optimizers = [torch.optim.SGD(m.parameters(), 0.5) for m in (critic, generator)]
        for step in range(4):
            optimizer = optimizers[step % 2]
            optimizer.zero_grad()
            for rank in ranks:
                fake = generator(draw(step, rank))
                if step % 2:
                    loss = functional.softplus(-critic(fake)).mean()
                else:
                    margin = critic(fake.detach()) - critic(draw(step, rank, 1))
                    loss = functional.softplus(margin).mean()
                (loss / len(ranks)).backward()
            optimizer.step()

    oracles = build_mlp(0), build_mlp(1, outputs=1)
    train(*oracles, ranks=range(2))
    compiled = [dsx.compile(m, zero=3) for m in (build_mlp(0), build_mlp(1, outputs=1))]
    train(*compiled, ranks=dsx.data_shard(compiled[0])[:1])
    for model, oracle in zip(compiled, oracles, strict=True):
        assert_weights_match(model, oracle)


def swap(model):
    model[0], model[2] = model[2], model[0]


def wrap(model):
    model[2] = nn.Sequential(nn.Tanh(), model[2])


def attach_unused(model):
    model[1].spare = nn.Linear(2, 2).requires_grad_(False)


def build_layers():
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


@on_ranks(2)
def test_layers_keep_their_weights_when_they_move(tmp_path):
    edits = [swap, attach_unused, wrap, lambda m: m.pop(1), lambda m: m.pop(0)]
    for options in ({"zero": 3}, {"pp": 2}):
        model, oracle = compile_beside_eager(build_layers(), **options)
        for edit in (len, *edits):
            for either in (model, oracle):
                torch.manual_seed(1)
                edit(either), either.zero_grad()
            backward_on_both(model, oracle, square_loss(0))
            assert_gradients_match(model, oracle)
        dsx.save(tmp_path, model)
        loaded = copy.deepcopy(oracle).to_empty(device="cpu")
        dsx.load(tmp_path, dsx.compile(loaded))
        torch.testing.assert_close(loaded.state_dict(), oracle.state_dict())


@on_ranks(2)
def test_a_layer_that_is_replaced_late_is_refused_and_can_be_copied_in():
    model, oracle = compile_beside_eager(build_layers(), zero=3)
    model(draw(0))
    old = model[4]
    model[4] = oracle[4] = nn.Linear(WIDTH, WIDTH)
    with pytest.raises(dsx.Error, match=r"`4.weight` was added or replaced.*copy val"):
        model(draw(0))
    old.load_state_dict(model[4].state_dict())
    model[4] = old
    backward_on_both(model, oracle, square_loss(0))
    assert_gradients_match(model, oracle)
