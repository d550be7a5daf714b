"""`torch.compile(model, backend="dsx")`."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsx
import models
from dsx.model.engine import list_engines
from eager import assert_tensors_match, list_gradients


def _compare(model, compute_loss, sizes, **settings):
    """The reports of the graphs that it made."""
    torch.compiler.reset()
    oracle, before = copy.deepcopy(model), list_engines()
    compiled = torch.compile(model, backend="dsx", **settings)
    for size in sizes:
        losses = [compute_loss(each, size) for each in (compiled, oracle)]
        torch.testing.assert_close(*losses)
        sum(losses).backward()
        assert_tensors_match(list_gradients(model), list_gradients(oracle))
    return [dsx.explain(each.model) for each in list_engines() if each not in before]


class _Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class _Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6, affine=False)
        self.second = nn.Linear(6, 2)

    def forward(self, x):
        x = checkpoint(lambda x: self.first(x).sin(), x, use_reentrant=False)
        x = _Halves.apply(self.norm(x))
        if x.sum() > -1e3:
            x = x.view(x.shape[0], 3, 2).flip(1).flatten(1)
        return self.second(x).square().mean()


def test_graphs_of_dynamo_compile_once_for_all_lengths():
    def compute_loss(model, rows):
        return model(torch.randn(rows, 4, generator=torch.Generator().manual_seed(0)))

    torch.manual_seed(0)
    model = _Net()
    reports = _compare(model, compute_loss, (3, 5, 9), dynamic=True)
    assert [(each.compiles, each.graph_breaks) for each in reports] == [(1, 0)] * 2
    assert reports[0].recomputed_flops > 0
    assert model.norm.num_batches_tracked == 3


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_a_model_of_transformers(name):
    def compute_loss(model, length):
        return model(**models.batch(name, 2, length)).loss

    reports = _compare(models.build(name), compute_loss, (6, 9, 5))
    assert {each.graph_breaks for each in reports} == {0}


def test_options_that_need_ranks_are_refused():
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"cannot take `zero`.*use dsx\.compile"):
        torch.compile(nn.Linear(2, 2), backend="dsx", options={"zero": 3})(
            torch.ones(2)
        )


def test_torch_compile_around_a_compiled_model_leaves_it_to_dsx():
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    oracle, graphs = copy.deepcopy(model), []
    outer = torch.compile(
        dsx.compile(model, zero=3),
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for rows in (3, 3, 5):
        x = torch.randn(rows, 8)
        (outer(x).square().sum() + oracle(x).square().sum()).backward()
    assert_tensors_match(list_gradients(model), list_gradients(oracle))
    assert not graphs
