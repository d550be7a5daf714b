"""What a forward changes is changed once by each call, and not by a rehearsal."""

import collections
import functools
import random

import pytest
import torch
from torch import nn

import dsx
from op_cases import Function
from oracle import Captured, Pair, capture


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("seen", torch.tensor(0))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.seen += x.shape[0]
        y = self.norm(self.norm(self.linear(x)) * x)
        self.average = 0.9 * self.average + 0.1 * x.mean(0)
        self.penalty = y.square().mean()
        return y * self.calls + (self.average if self.calls < 4 else 0)


def test_a_rehearsal_leaves_no_mark():
    model = Stateful()
    attributes, average = dict(vars(model)), model.average
    state, call = torch.get_rng_state(), nn.Module.__call__
    capture(model, torch.ones(3, 4))
    assert vars(model) == attributes
    assert model.average is average
    assert model.seen == model.norm.num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert nn.Module.__call__ is call
    assert "__getattribute__" not in vars(nn.Module)


@pytest.mark.parametrize("base", [dict, collections.OrderedDict])
def test_a_dict_with_methods_of_its_own(base):
    class Registry(base):
        def __setitem__(self, key, value):
            super().__setitem__(f"<{key}>", value)
            self.last = key

        def get(self, key):
            return super().get(f"<{key}>")

    def forward(x):
        registry["total"] = x.sum()
        return x * registry.get("scale")

    registry, function = Registry(), Function(forward)
    registry["scale"] = 2.0
    capture(function, torch.ones(3))
    assert (list(registry), registry.last) == (["<scale>"], "scale")
    model = Captured(function)
    for scale in (2.0, 3.0):
        registry["scale"] = scale
        assert model(torch.full([3], scale)).tolist() == [scale * scale] * 3
        assert (registry.get("total"), registry.last) == (3 * scale, "total")


def test_buffers_attributes_and_counters(verify):
    pair = Pair(Stateful(), 1e-3)
    for rows in (4, 5, 6, 7, 8):
        pair.check(torch.randn(rows, 4))
        eager, model = pair.models
        assert model.calls == eager.calls
        torch.testing.assert_close(model.penalty, eager.penalty)
    assert model.penalty.requires_grad
    # One in which `calls` is 1, and one for each side of `calls < 4`.
    assert len(pair.graphs) == 3
    verify(pair.graphs[0])
    for model in pair.models:
        model.eval()
    pair.check(torch.randn(1, 4))
    verify(pair.graphs[-1])


def test_an_argument_changed_in_place():
    pair = Pair(Function(lambda x, y: x[:, 0].add_(1) + y[:, 0]))
    x = torch.ones(3, 4)
    pair.check(x, x.clone())
    with pytest.raises(dsx.Error, match="shares its memory"):
        pair.captured(x, x[:])
    pair.check(x, x)


def test_a_hook_that_fills_a_dict():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), {}
    model[0].register_forward_hook(lambda m, args, y: seen.update(y=y.detach()))
    captured = Captured(model)
    for rows in (2, 3, 4):
        result = captured(torch.randn(rows, 4))
        torch.testing.assert_close(seen["y"].tanh(), result)
    assert len(captured.graphs) == 1


def test_a_hook_that_fills_a_list():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    model[0].register_forward_hook(lambda m, args, y: seen.append(y))
    captured = Captured(model)
    results = [captured(torch.randn(rows, 4)) for rows in (2, 3)]
    torch.testing.assert_close([y.tanh() for y in seen], results)
    assert len(captured.graphs) == 1


def test_views_that_are_kept_share_their_memory():
    def forward(x):
        y = x * 2
        return y, y[1:], x.t()

    captured = Captured(Function(forward))
    for rows in (3, 4):
        x = torch.zeros(rows, 2)
        y, rest, turned = captured(x)
        rest += 1
        turned += 5
        assert y[:, 0].tolist() == [0] + [1] * (rows - 1)
        assert (x == 5).all()


def test_what_is_written_into_an_argument_keeps_its_gradient():
    class Scales(nn.Linear):
        def forward(self, x):
            x.mul_(self.bias).relu_()

    pair = Pair(Scales(4, 4))
    start = torch.randn(3, 4, requires_grad=True)
    found = []
    for call, model in zip((pair.eager, pair.captured), pair.models, strict=True):
        call(x := start * 2)
        found.append(torch.autograd.grad(x.square().sum(), (start, model.bias)))
    torch.testing.assert_close(*found)


def test_a_failed_call_leaves_usable_what_needs_no_weights():
    @functools.cache
    def get_steps(count):
        return torch.arange(count) * 2

    class Fails(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x) + get_steps(4)
            raise KeyError("on purpose")

    model = Fails(4, 4)
    with pytest.raises(KeyError, match="on purpose"):
        Captured(model)(torch.ones(2, 4))
    assert get_steps(4).tolist() == [0, 2, 4, 6]
    with pytest.raises(dsx.Error, match="left behind by a call"):
        model.last + 1


class Misbehaving(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def _note_gradient(self, x):
    y = x * self.weight
    y.register_hook(lambda grad: setattr(self, "gradient", grad))
    return y


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, r"effects.py:\d+: `.*`: Python reads"),
        (lambda m, x: x * x.max().item(), r"effects.py:\d+: .*torch.where"),
        (lambda m, x: x[x * m.weight[0] > 0], r"effects.py:\d+: .*depends on a tensor"),
        (lambda m, x: x.numpy(), r"effects.py:\d+: .*numpy"),
        (lambda m, x: torch.manual_seed(0), "the state of PyTorch's generator"),
        (lambda m, x: x.as_strided((2, 2), (1, 1)), "lies in memory"),
        (lambda m, x: x * random.random(), "Python's or NumPy's generator"),
        (
            lambda m, x: m.weight.data.clamp_(0, 1) * x,
            "changes the parameter `0.weight`",
        ),
        (lambda m, x: setattr(m.weight, "data", x[0]), "sets a field"),
        (lambda m, x: torch.randn(2, generator=torch.default_generator), "Generator"),
        (_note_gradient, "uses `setattr`, and a graph would not run"),
    ],
)
def test_what_cannot_be_traced(body, message):
    model = nn.Sequential(Misbehaving(body))
    with pytest.raises(dsx.Error, match=message):
        Captured(model)(torch.ones(2, 4))


def test_a_container_among_the_arguments_is_changed():
    model = Captured(Function(lambda batch: batch.update(y=batch.pop("x") * 2)))
    for rows in (2, 3):
        model(batch := {"x": torch.ones(rows)})
        assert {key: value.tolist() for key, value in batch.items()} == {
            "y": [2] * rows
        }
    assert len(model.graphs) == 1
