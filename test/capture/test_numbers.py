"""A Python number that changes from call to call becomes an input of the graph."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import dsx
from op_cases import Function
from oracle import Captured, Pair


def _in_place(x, t):
    y = x * 1
    y *= t
    y[0].add_(t)
    return y


_USES = {
    "arithmetic": lambda x, t: (
        (t - x / t) * t + t / (2 + x * x) + t**x + (x * x) ** (1 + t)
    ),
    "in place": _in_place,
    "alpha": lambda x, t: torch.add(x, x.sin(), alpha=t) + torch.rsub(x, 1, alpha=t),
    "choices": lambda x, t: torch.where(x > t, x.clamp(-t, t), t).masked_fill(
        x < -t, t
    ),
    "fills": lambda x, t: (
        x * torch.tensor(t) + torch.full_like(x, t) + x.new_full((4,), t)
    ),
    "activations": lambda x, t: F.leaky_relu(x, t).lerp(x.cos(), t),
    "integers": lambda x, t: (
        x * (torch.arange(4) + round(10 * t)) * (torch.arange(4) * t)
    ),
    "a scalar": lambda x, t: (x.sum() * t, x.bfloat16().sum() * t, x.double() * t),
    "attention": lambda x, t: F.scaled_dot_product_attention(*[x[None]] * 3, scale=t),
}


@pytest.mark.parametrize("name", _USES)
def test_a_schedule_costs_one_more_graph(name, verify):
    pair = Pair(Function(_USES[name]), 1e-2 if name == "a scalar" else 1e-4)
    for step in range(1, 6):
        pair.check(torch.randn(2 + step, 4, requires_grad=True), 0.9 / step)
    assert len(pair.graphs) == 2
    verify(pair.graphs[1])


def test_a_schedule_may_end_in_an_int():
    pair = Pair(Function(lambda x, step: x * min(1, step / 3)))
    for step in range(6):
        pair.check(torch.randn(3, requires_grad=True), step)
    assert len(pair.graphs) == 2


def test_layers_with_a_schedule_still_share_a_function():
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.rate

    pair = Pair(nn.Sequential(*(Layer(4, 4) for _ in range(3))))
    for step in range(1, 4):
        for model in pair.models:
            for depth, layer in enumerate(model, 1):
                layer.rate = depth / step
        pair.check(torch.randn(3, 4, requires_grad=True))
    assert [len(graph.module.functions) for graph in pair.graphs] == [4, 2]


def test_random_ops_follow_their_schedules():
    def forward(x, t):
        return F.dropout(x, t), F.gumbel_softmax(x.view(-1, 2), tau=t * t)

    model = Captured(Function(forward))
    torch.manual_seed(0)
    for rate in (0.1, 0.3, 0.8):
        dropped, soft = model(torch.ones(20_000), rate)
        assert dropped.unique().tolist() == [0, pytest.approx(1 / (1 - rate))]
        assert (dropped == 0).float().mean().item() == pytest.approx(rate, abs=0.02)
        expected = forward(torch.ones(20_000), rate)[1]
        assert abs(soft.amax(1).mean() - expected.amax(1).mean()) < 0.01
    assert len(model.graphs) == 2


def test_listed_data_is_an_input_from_the_start():
    pair = Pair(Function(lambda x, t: x * torch.tensor([t, 2 * t])))
    for step in range(3):
        pair.check(torch.randn(2, requires_grad=True), float(step))
    assert len(pair.graphs) == 1


def test_any_other_number_that_keeps_changing_is_a_graph_break():
    model = Captured(Function(lambda x, t: F.softplus(x, beta=t)))
    for beta in (1.0, 2.0, 1.0, 2.0):
        model(torch.ones(3), beta)
    with pytest.raises(dsx.Error, match="a setting of `softplus` keeps changing"):
        model(torch.ones(3), 3.0)
