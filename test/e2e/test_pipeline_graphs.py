"""Networks wired at random train in a pipeline as in one eager process."""

import random

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
)
from launch import launch

WIDTH = 8
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb", "zbv")
# How a layer's result is combined with any earlier value.
JOINS = {
    "alone": lambda y, earlier, layer: y.tanh(),
    "sum": lambda y, earlier, layer: y + earlier,
    "gate": lambda y, earlier, layer: y * earlier.sigmoid(),
    "detached": lambda y, earlier, layer: y.detach() + earlier,
    "masked": lambda y, earlier, layer: torch.where(earlier > 0, y, -y / 2),
    "halves": lambda y, earlier, layer: torch.cat([y[:, 3:], earlier[:, :3]], 1),
    "mean": lambda y, earlier, layer: y - earlier.mean(0),
    "transposed": lambda y, earlier, layer: y + earlier @ layer.weight,
    "weight": lambda y, earlier, layer: y + layer.weight.square().sum(0),
}


class Tangle(nn.Module):
    """Its layers skip over each other, and may be frozen, used again or not at all."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        draw = random.Random(seed)
        self.layers = nn.ModuleList(
            nn.Linear(WIDTH, WIDTH, bias=draw.random() < 0.5) for _ in range(9)
        )
        for layer in self.layers[:-1]:
            layer.requires_grad_(draw.random() < 0.7)
        self.wiring = [
            (
                number if draw.random() < 0.75 else draw.randrange(8),
                draw.choice(list(JOINS)),
                draw.randint(0, number),
                draw.randrange(8),
            )
            for number in range(8)
        ]

    def forward(self, x):
        values = [x]
        for layer, join, earlier, other in self.wiring:
            y = self.layers[layer](values[-1])
            values.append(JOINS[join](y, values[earlier], self.layers[other]))
        return self.layers[-1](values[-1])


def train_tangle(seed, options):
    model, oracle = compile_beside_eager(Tangle(seed), **options)

    def list_batches(rank):
        generator = torch.Generator().manual_seed(rank)
        return [
            (
                torch.randn(rows, WIDTH, generator=generator),
                torch.randint(WIDTH, (rows,), generator=generator),
            )
            for rows in (2 + rank, 4, 3, 2, 5)[: 1 + seed % 5]
        ]

    forward_backward_on_both(
        model, oracle, list_batches, lambda pair: len(pair[0]), cross_entropy
    )
    assert_gradients_match(model, oracle)
    # The plain loop is a second graph, which has to follow the first one's stages.
    backward_on_both(model, oracle, lambda m, r: m(list_batches(r)[0][0]).sin().sum())
    assert_gradients_match(model, oracle)


def train_tangles(seeds):
    for seed in seeds:
        draw = random.Random(-seed)
        options = {"pp": 2, "schedule": draw.choice(SCHEDULES)}
        options["zero"] = draw.randrange(4)
        if options["schedule"] not in ("interleaved", "zbv") and seed % 2:
            options |= {"pp": 4, "zero": 0}
        try:
            train_tangle(seed, options)
        except Exception as error:
            error.add_note(f"With seed {seed} and {options}")
            raise


@pytest.mark.full
@pytest.mark.parametrize(
    "seeds",
    [
        range(5),
        *(pytest.param(range(n, n + 15), marks=pytest.mark.full) for n in (5, 20, 35)),
    ],
)
def test_any_wiring_matches_eager(seeds):
    launch(4, train_tangles, seeds)
