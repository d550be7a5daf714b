"""Ranks that take different branches of a model still get one process's gradients."""

import random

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


def show_images(pattern, step):
    """`pattern` says for each step and data rank whether it has an image."""
    return lambda model, rank: model(
        draw(step, rank), draw(9, rank) if pattern[step][rank] else None
    )


def pass_images_on_some_ranks(layouts):
    def check(model, oracle):
        optimizers = [torch.optim.SGD(m.parameters(), 0.3) for m in (model, oracle)]
        for step in range(len(pattern)):
            backward_on_both(model, oracle, show_images(pattern, step))
            assert_gradients_match(model, oracle)
            step_all(*optimizers)
        assert_weights_match(model, oracle)
        report = dsx.explain(model)
        assert "ranks have called different modules" in str(report)
        assert 0.4 < report.compiled_share < 1

    for first in ((1, 0), (1, 1), (0, 0)):
        pattern = [first, (0, 1), (0, 0), (1, 1), (1, 0), (0, 1)]
        check_layouts(Seeing, layouts, check)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, STAGES),
        pytest.param(4, [{"pp": 2}, {"tp": 2, "zero": 1}], marks=pytest.mark.full),
    ],
    ids=["zero", "pp and tp"],
)
def test_images_on_some_ranks_and_steps(ranks, layouts):
    launch(ranks, pass_images_on_some_ranks, layouts)


@on_ranks(2)
def test_a_module_that_only_held_back_backwards_have_reached():
    def check(model, oracle):
        for pattern in ([(1, 1), (0, 0)], [(1, 0), (0, 0)], [(0, 1), (1, 0)]):
            with dsx.no_sync(model):
                backward_on_both(model, oracle, show_images(pattern, 0))
            backward_on_both(model, oracle, show_images(pattern, 1))
            assert_gradients_match(model, oracle)

    check_layouts(Seeing, [{}, {"zero": 1}, {"zero": 3}], check)


class TwoHeads(Seeing):
    def forward(self, text):
        hidden = self.text(text)
        return self.head(hidden), self.vision(hidden)


@on_ranks(2)
def test_ranks_whose_losses_use_different_outputs():
    def check(model, oracle):
        backward_on_both(model, oracle, lambda m, r: m(draw(r))[r].square().mean())
        assert_gradients_match(model, oracle)

    check_layouts(TwoHeads, STAGES, check)


class Dropping(nn.ModuleList):
    """The layers are defined in the opposite order to that in which they run."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, seed):
        random.seed(seed)
        x = self[0](x)
        for layer in list(self)[:0:-1]:
            x = layer(x).tanh() if random.random() < 0.6 else x
        return x.square().mean()


@on_ranks(3)
def test_ranks_that_skip_layers_at_random():
    def check(model, oracle):
        for step in range(12):
            backward_on_both(model, oracle, lambda m, r, s=step: m(draw(r), 3 * s + r))
            assert_gradients_match(model, oracle)
            model.zero_grad()
            oracle.zero_grad()

    check_layouts(Dropping, STAGES, check)


@on_ranks(2)
def test_a_backward_that_one_rank_makes_alone_is_refused():
    for options in STAGES:
        model = dsx.compile(Seeing(), **options)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(draw(0)).backward()
        with pytest.raises(dsx.Error, match="out of step"):  # noqa: PT012
            if dsx.data_shard(model)[0] == 0:
                model(draw(1)).backward()
            optimizer.step()
