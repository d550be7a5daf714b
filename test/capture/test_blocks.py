"""Blocks share a function exactly when they compute the same."""

import pytest
import torch
from torch import nn

from oracle import Pair


class Layer(nn.Module):
    def __init__(self, index, body):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.index, self.body = index, body
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.body(self, x)


def stack(body, count=4):
    return nn.Sequential(*(Layer(index, body) for index in range(count)))


def check(model, functions, remark=None):
    pair = Pair(model)
    for rows in (3, 5):
        pair.check(torch.randn(rows, 4, requires_grad=True))
    (graph,) = pair.graphs
    assert len(graph.module.functions) - 1 == functions
    assert [remark in text for text in graph.remarks] == ([True] if remark else [])
    return graph


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.factor = factor
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return ctx.factor * grad @ weight.T, (x.T @ grad).clamp(-1, 1), None


reverse = Reverse.apply


def test_equal_layers_share_one_function(verify):
    verify(check(stack(lambda self, x: self.linear(x).tanh()), 1))


def test_layers_scaled_by_their_index_do_not():
    check(stack(lambda self, x: self.linear(x) * (2 + self.index % 2)), 2)


def test_a_layer_that_stops_early_has_its_own():
    def body(self, x):
        y = self.linear(x)
        return y if self.index == 2 else y.sin()

    check(stack(body), 2)


def test_frozen_and_tied_weights(verify):
    model = stack(lambda self, x: self.linear(x))
    model[1].linear.weight.requires_grad_(False)
    model[3].linear.weight = model[0].linear.weight
    graph = check(model, 2)
    assert 'dsx.parameter @"1.linear.weight" {frozen} : f32[4, 4]' in graph.mlir()
    verify(graph)


def test_gradient_mode_tells_layers_apart():
    def body(self, x):
        with torch.set_grad_enabled(self.index != 1):
            y = self.linear(x)
        return x + y

    check(stack(body), 2)


def test_buffers_written_in_a_block(verify):
    def body(self, x):
        self.total[1:] += x.detach().mean(0)[1:]
        return self.linear(x) + self.total

    verify(check(stack(body), 1))


def test_tensors_that_leave_a_block_by_a_side_door():
    def body(self, x):
        self.penalty = self.linear(x).square().mean()
        return self.linear(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = stack(body)

        def forward(self, x):
            return self.layers(x), sum(layer.penalty for layer in self.layers)

    check(Model(), 1)


def test_custom_functions_are_told_apart_by_their_arguments():
    def body(self, x):
        return Reverse.apply(x, self.linear.weight, -1.0 if self.index else 3.0)

    check(stack(body), 2)


def test_a_custom_function_called_through_an_alias():
    check(stack(lambda self, x: reverse(x.sin(), self.linear.weight, -2)), 1)


def test_a_hook_on_a_tensor():
    def body(self, x):
        y = self.linear(x)
        y.register_hook(lambda grad: grad * 3)
        return y

    check(stack(body), 0, "register_hook")


@pytest.mark.parametrize(
    ("body", "remark"),
    [
        (lambda self, x: self.linear(x.mul_(2) if self.index else x), "in-place"),
        (lambda self, x: x[:, :] if self.index else self.linear(x), "a view"),
    ],
)
def test_changes_through_aliases_are_traced_in_line(body, remark):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = stack(body, 2)

        def forward(self, x):
            first = self.layers[0](x)
            second = self.layers[1](first)
            return second.add_(1), first

    check(Model(), 0, remark)


def test_module_hooks_are_part_of_a_block():
    model = stack(lambda self, x: self.linear(x))
    model[2].register_forward_hook(lambda module, args, output: output * 2)
    check(model, 2)
