"""However a script reaches the parameters, its ranks train one model or raise."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsx
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    get_rank,
)
from ranked import WIDTH, build_mlp, draw, on_ranks, square_loss, step_all


def through(part, step):
    return lambda model, rank: part(model)(draw(step, rank)).square().mean()


@on_ranks(2)
def test_training_through_a_submodule_averages_from_the_start():
    for zero, kind in [(0, dsx.optim.SGD), (3, torch.optim.SGD)]:
        model, oracle = build_mlp(), build_mlp()
        model[2].requires_grad_(False), oracle[2].requires_grad_(False)
        dsx.compile(model, zero=zero)
        optimizers = (
            kind(model.parameters(), 0.5),
            torch.optim.SGD(oracle.parameters(), 0.5),
        )
        backward_on_both(model, oracle, through(lambda m: m[0], 0))
        step_all(*optimizers)
        # The first call takes these gradients into the buckets.
        backward_on_both(model, oracle, through(lambda m: m[:2], 1))
        backward_on_both(model, oracle, square_loss(2))
        step_all(*optimizers)
        if zero == 0:
            model[2].requires_grad_(), oracle[2].requires_grad_()
            backward_on_both(model, oracle, through(lambda m: m[2], 3))
            step_all(*optimizers)
        assert_weights_match(model, oracle)


@on_ranks(2)
def test_a_sparse_gradient_from_outside_is_averaged_and_stays_sparse():
    torch.manual_seed(0)
    oracle = nn.Sequential(nn.Embedding(6, 3, sparse=True))
    model = dsx.compile(copy.deepcopy(oracle))
    model[0](torch.tensor([get_rank(), 4])).sum().backward()
    (oracle(torch.tensor([0, 4, 1, 4])).sum() / 2).backward()
    assert model[0].weight.grad.is_sparse
    torch.testing.assert_close(*(m[0].weight.grad.to_dense() for m in (model, oracle)))
    torch.optim.SparseAdam(model.parameters()).step()


class Penalized(nn.Sequential):
    def forward(self, x):
        decay = sum(p.square().sum() for p in self.parameters())
        return super().forward(x).square().mean() + self[0](x).abs().mean() + decay


@on_ranks(2)
def test_a_gradient_for_a_parameter_that_has_since_been_sharded_is_not_lost():
    def compute_loss(model, rank):
        return model[0](draw(rank)).abs().mean() + model(draw(rank)).square().mean()

    model, oracle = compile_beside_eager(build_mlp(), zero=3)
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)
    x = draw(get_rank())
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = build_mlp()
        dsx.compile(model, zero=3)
        loss = sum(p.square().sum() for p in model.parameters()) + model(x).sum()
        with pytest.raises(dsx.Error, match="compute that part of the loss"):
            torch.autograd.grad(loss, list(model.parameters()))
        with dsx.gathered(model):
            oracle = copy.deepcopy(model)
        loss.backward()
        decay = sum(p.square().sum() for p in oracle.parameters())
        (decay + (oracle(draw(0)) + oracle(draw(1))).sum() / 2).backward()
        assert_gradients_match(model, oracle)

    # A frozen weight still serves the backward that has saved it.
    found = []
    for model in compile_beside_eager(build_mlp(), zero=3):
        scale = torch.ones(WIDTH, requires_grad=True)
        model[0].requires_grad_(False)
        ((model[0].weight * scale).sum() + model(x).sum()).backward()
        found.append(scale.grad)
    torch.testing.assert_close(*found)

    model, oracle = (
        dsx.compile(Penalized(*build_mlp()), zero=3),
        Penalized(*build_mlp()),
    )
    backward_on_both(model, oracle, lambda m, rank: m(draw(rank)))
    assert_gradients_match(model, oracle)


def assign(model, own):
    model[2].weight.grad = own


def add_in_place(model, own):
    model[2].weight.grad += own


@on_ranks(2)
def test_a_step_with_gradients_that_differ_raises_until_they_are_reduced():
    for zero, edit in [(0, assign), (0, add_in_place), (3, assign)]:
        model, oracle = dsx.compile(build_mlp(), zero=zero), build_mlp()
        own = draw(get_rank(), rows=WIDTH)
        for kind in (torch.optim.SGD, dsx.optim.SGD):
            optimizer = kind(model.parameters(), 0.5)
            square_loss(0)(model, get_rank()).backward()
            edit(model, own.clone())
            with pytest.raises(dsx.Error, match=r"different gradients of `2\.weight`,"):
                optimizer.step()
            optimizer.zero_grad()
        backward_on_both(model, oracle, square_loss(0))
        dist.all_reduce(own)
        edit(model, own.clone()), edit(oracle, own)
        step_all(optimizer, torch.optim.SGD(oracle.parameters(), 0.5))
        assert_weights_match(model, oracle)


@on_ranks(2)
def test_a_parameter_that_dsx_has_not_seen_cannot_be_stepped_apart():
    def add_head(model):
        torch.manual_seed(1)
        model[2].head = nn.Linear(WIDTH, 1)
        return model

    for is_called in (False, True):
        model = dsx.compile(build_mlp())
        if is_called:
            model(draw(0))
        head = add_head(model)[2].head

        def closure(head=head):
            head(draw(get_rank())).square().mean().backward()

        optimizer = torch.optim.SGD(head.parameters(), 0.5)
        with pytest.raises(dsx.Error, match=r"`2\.head\.weight`.*before dsx\.compile"):
            optimizer.step(closure) if is_called else (closure(), optimizer.step())

    model, oracle = dsx.compile(add_head(build_mlp())), add_head(build_mlp())
    backward_on_both(model, oracle, through(lambda m: m[2].head, 0))
    step_all(*(torch.optim.SGD(m.parameters(), 0.5) for m in (model, oracle)))
    assert_weights_match(model, oracle)
