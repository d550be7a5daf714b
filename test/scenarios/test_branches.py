"""Ranks that take different branches of a model still get one process's gradients."""

import pytest
import torch
from torch import nn

import dsx
from eager import assert_gradients_match, assert_weights_match, backward_on_both
from launch import launch
from ranked import WIDTH, check_layouts, draw, on_ranks, step_all

STAGES = [{"zero": 0}, {"zero": 3}]


class Experts(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, choices):
        result = torch.zeros_like(x)
        for number, expert in enumerate(self):
            if (rows := choices == number).any():
                result[rows] = expert(x[rows])
        return result


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.experts = Experts()

    def forward(self, x, choices):
        return self.last(self.experts(self.first(x), choices).tanh()).square().mean()


@on_ranks(2)
def test_an_idle_expert_gets_no_gradient_decay_or_momentum():
    """Expert 2 works in the second step alone, which gives it a momentum."""

    def check(model, oracle):
        settings = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1}
        optimizer = dsx.optim.SGD(model.parameters(), **settings)
        reference = torch.optim.SGD(oracle.parameters(), **settings)
        for step, chosen in enumerate([(0, 1), (2, 1), (0, 1)]):
            inputs = [(draw(step, r), torch.full((4,), chosen[r])) for r in range(2)]
            backward_on_both(model, oracle, lambda m, r, given=inputs: m(*given[r]))
            assert_gradients_match(model, oracle)
            assert (model.experts[2].weight.grad is None) == (2 not in chosen)
            step_all(optimizer, reference)
            assert_weights_match(model, oracle)

    check_layouts(Routing, STAGES, check)


class Seeing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.text, self.vision = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, text, image=None):
        hidden = self.text(text)
        if image is not None:
            hidden = hidden + self.vision(image)
        return self.head(hidden.tanh()).square().mean()


class Blank(nn.Linear):
    """Passes over an image of zeros."""

    def forward(self, image):
        return super().forward(image) if image.any() else image


@on_ranks(2)
def test_a_branch_on_the_values_of_an_image_that_one_rank_has():
    def build():
        model = Seeing()
        model.vision = Blank(WIDTH, WIDTH)
        return model

    def check(model, oracle):
        backward_on_both(model, oracle, lambda m, r: m(draw(r), draw(9) * (r == 0)))
        assert_gradients_match(model, oracle)

    check_layouts(build, STAGES, check)


def pass_an_image_on_one_rank(layouts):
    def call(model, rank):
        return model(draw(rank), None if rank else draw(9))

    for options in layouts:
        for later in (False, True):
            model = dsx.compile(Seeing(), timeout=60, **options)
            if later:
                model(draw(0), draw(9)).backward()
            with pytest.raises(dsx.Error, match=r"skips the branch with `vision\."):
                call(model, dsx.data_shard(model)[0]).backward()


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(2, STAGES), pytest.param(4, [{"pp": 2}, {"tp": 2}], marks=pytest.mark.full)],
    ids=["zero", "pp and tp"],
)
def test_an_image_on_one_rank_alone_is_an_error_that_names_the_branch(ranks, layouts):
    launch(ranks, pass_an_image_on_one_rank, layouts)
