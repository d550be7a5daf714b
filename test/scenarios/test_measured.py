"""A selection by a mask of the activations stays in the graph."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout
from torch.utils.checkpoint import checkpoint

import dsx
import models
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
)
from ranked import WIDTH, Picky, build_mlp, check_layouts, on_ranks


def put_back(model, z, y, bar):
    result = z.clone()
    result[z[..., 0] > bar] = model.head(z[z[..., 0] > bar])
    return result.square().mean()


def add_rows(model, z, y, bar):
    rows = z.flatten(0, 1)
    (chosen,) = torch.where(rows[:, 0] > bar)
    return rows.index_add(0, chosen, model.head(rows[chosen])).square().mean()


def classify(model, z, y, bar):
    mask = z[..., 0] > bar
    return cross_entropy(model.head(z[mask]), y[mask], reduction="sum")


def count(model, z, y, bar):
    places = (z > bar).nonzero()
    return z.square().mean() * (places[:, 2].sum() + torch.ones_like(places).sum())


LOSSES = {
    "cross entropy": classify,
    "an assignment": put_back,
    "where": add_rows,
    "nonzero": count,
    "a mean": lambda m, z, y, bar: m.head(z[z[..., 0] > bar]).mean().nan_to_num(),
    "columns": lambda m, z, y, bar: z[:, :, z[0, 0] > bar].square().sum(),
    "masked_select": lambda m, z, y, bar: z.masked_select(z[..., :1] > bar).exp().sum(),
    "masked_scatter": lambda m, z, y, bar: (
        z.masked_scatter(z[..., :1] > bar, m.head(z[z[..., 0] > bar])).square().mean()
    ),
    "two masks": lambda m, z, y, bar: (
        (x := z[z[..., 0] > bar])[x[:, 1] > 0].square().sum() + z[z < 0].sum()
    ),
    "a checkpoint": lambda m, z, y, bar: checkpoint(
        lambda z: m.head(z[z[..., 0] > bar]).square().sum(), z, use_reentrant=False
    ),
}

# Each needs the length of a selection.
BREAKS = {
    "its size": lambda m, z, y, bar: (x := z[z > 0]).sum() / x.shape[0],
    "a branch": lambda m, z, y, bar: z.sum() if len(z[z > bar]) > 3 else z.mean(),
    "a slice": lambda m, z, y, bar: z[z > bar][:2].sum(),
    "a tail": lambda m, z, y, bar: z[z > bar][1:].sum(),
    "its first": lambda m, z, y, bar: z[z > 0][0],
    "its largest": lambda m, z, y, bar: z[z > 0].max(),
    "a squeeze": lambda m, z, y, bar: (
        z[z[..., 0] > bar].squeeze().sum(0).square().sum()
    ),
    "a view": lambda m, z, y, bar: (
        z[z == z.amax(-1, keepdim=True)].view(y.shape) * y
    ).sum(),
    "as many": lambda m, z, y, bar: (z[z > bar] * z[-z < -bar].flip(0)).sum(),
    "two at once": lambda m, z, y, bar: z[z[..., 0] > bar][:, z[0, 0] > 0].sum(),
    "a kept one": lambda m, z, y, bar: setattr(m, "kept", z[z > bar]) or z.sum(),
}


class Selecting(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layers, self.head, self.loss = build_mlp(), build_mlp(1), loss

    def forward(self, x, y, bar):
        return self.loss(self, self.layers(x), y, bar)


def draw(seed):
    """Its bar lets some, none, or all elements pass."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(3, 5 + seed % 3, WIDTH, generator=generator)
    y = torch.randint(WIDTH, x.shape[:2], generator=generator)
    return {
        "x": x,
        "y": y,
        "bar": torch.tensor((0.1, math.inf, -math.inf, 0.0)[seed % 4]),
    }


def train(model, oracle, steps=5):
    for step in range(steps):
        backward_on_both(model, oracle, lambda m, r, s=step: m(**draw(s + r)))
        assert_gradients_match(model, oracle)


@pytest.mark.parametrize("name", LOSSES)
def test_a_selection_is_captured(name):
    model, oracle = compile_beside_eager(Selecting(LOSSES[name]), fullgraph=True)
    train(model, oracle)
    assert dsx.explain(model).compiles == 1


@pytest.mark.parametrize("name", BREAKS)
def test_code_that_needs_the_length_runs_eagerly(name):
    model, oracle = compile_beside_eager(Selecting(BREAKS[name]))
    train(model, oracle, steps=4)
    assert dsx.explain(model).graph_breaks == 1
    if name == "a kept one":
        torch.testing.assert_close(model.kept, oracle.kept)


def test_dropout_of_a_selection_has_one_mask_for_both_directions():
    model = dsx.compile(
        Selecting(lambda m, z, y, bar: dropout(y[z[..., 0] > bar], 0.5).sum()),
        fullgraph=True,
    )
    batch = draw(0)
    batch["y"] = ones = torch.ones(3, 5, requires_grad=True)
    (total := model(**batch)).backward()
    assert 0 < total == ones.grad.sum()


class Routed(nn.Module):
    """A layer that takes only some of its tokens."""

    def __init__(self, seed):
        super().__init__()
        self.mlp = build_mlp(seed)

    def forward(self, x):
        result, mask = x.clone(), x[..., 1] > 0
        result[mask] += self.mlp(x[mask])
        return result


def build_routed(loss=classify):
    model = Selecting(loss)
    model.layers = nn.Sequential(*map(Routed, range(3)))
    return model


@pytest.mark.full
@on_ranks(2)
def test_ranks_select_different_numbers_under_each_strategy():
    def check(model, oracle):
        train(model, oracle, steps=4)
        assert (dsx.explain(model).graph_breaks > 0) == ("pp" in options)

    layouts = [{"zero": 3}, {"tp": 2}, {"zero": 3, "recompute": "full"}, {"pp": 2}]
    for options in layouts:
        check_layouts(build_routed, [options], check)


@pytest.mark.full
@on_ranks(2)
def test_a_selection_beside_split_sequences_and_experts():
    def check(model, oracle):
        backward_on_both(
            model, oracle, lambda m, r: m(models.batch("mixtral", 2, 8, r)["input_ids"])
        )
        assert_gradients_match(model, oracle)
        assert dsx.explain(model).graph_breaks == 0

    def build():
        return Picky(lambda x: x[x[..., 0] > 0])

    check_layouts(build, [{"sp": 2}, {"tp": 2}, {"ep": 2, "zero": 3}], check)


def test_micro_batches_are_weighted_by_the_lengths_of_their_selections():
    def list_batches(rank):
        return [(draw(4 * n)["x"], None) for n in range(3)]

    model, oracle = compile_beside_eager(build_routed().layers)
    for _ in range(2):
        forward_backward_on_both(
            model,
            oracle,
            list_batches,
            lambda batch: int((oracle(batch[0]) > 0).sum()),
            lambda z, _: z[z > 0].square().mean(),
        )
        assert_gradients_match(model, oracle)
    model, oracle = compile_beside_eager(build_routed().layers, fullgraph=True)
    forward_backward_on_both(
        model, oracle, list_batches, lambda b: b[0].numel(), lambda z, _: z.mean()
    )
    assert_gradients_match(model, oracle)
