"""Random masks, buffers and optimizers behave as in one eager process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dsx
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    get_rank,
)
from launch import launch
from ranked import (
    WIDTH,
    build_mlp,
    check_layouts,
    draw,
    on_ranks,
    square_loss,
    step_all,
)


class Dropping(nn.Module):
    """Under tp, the first dropout is of a split tensor, the second of a whole one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        hidden = functional.dropout(self.up(x).sigmoid(), 0.5)
        return hidden, functional.dropout(self.down(hidden), 0.5)


def draw_masks(options):
    model = dsx.compile(Dropping(), **options)
    torch.manual_seed(get_rank())
    masks = [[output != 0 for output in model(draw(0))] for _ in range(2)]
    return masks, hasattr(model.up.weight, "piece")


def test_dropout_masks_are_shared_by_replicas_and_repeated_nowhere():
    ((expected, _),) = launch(1, draw_masks, {})
    for masks, is_split in launch(2, draw_masks, {"tp": 2}):
        assert is_split
        torch.testing.assert_close(masks, expected)
        (hidden, output), (next_hidden, next_output) = masks
        assert not torch.equal(*hidden.chunk(2, dim=1))
        assert not hidden.equal(next_hidden)
        assert not output.equal(next_output)


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        def drop(x):
            return functional.dropout(x * self.scale, 0.5)

        return checkpoint(drop, x, use_reentrant=False)


@on_ranks(2)
def test_a_recomputed_dropout_draws_the_mask_of_its_forward():
    for recompute in ("auto", "full"):
        model = dsx.compile(Recomputed(), zero=3, recompute=recompute)
        x = torch.ones(8, WIDTH, requires_grad=True)
        y = model(x)
        y.sum().backward()
        assert set(y.unique().tolist()) == {0, 2}
        assert x.grad.equal(y)


@on_ranks(2)
def test_batch_norm_called_twice_and_recomputed_counts_two_batches():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))

    def compute_loss(model, rank):
        first, second = (model(draw(call, rank, rows=5)) for call in range(2))
        return (first * second).sin().mean()

    def check(model, oracle):
        backward_on_both(model, oracle, compute_loss)
        assert_gradients_match(model, oracle)
        assert model[1].num_batches_tracked == 2
        # The oracle has the statistics of rank 0's batches on both ranks.
        torch.testing.assert_close(model.eval()(draw(9)), oracle.eval()(draw(9)))

    check_layouts(build, [{"zero": 3, "recompute": "full"}], check)


def train_with_schedulers(model, oracle, list_groups, kind):
    """The learning rates of each step."""
    optimizers = kind(list_groups(model)), torch.optim.SGD(list_groups(oracle))
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in optimizers]
    rates = []
    for step in range(4):
        backward_on_both(model, oracle, square_loss(step))
        rates.append([group["lr"] for group in optimizers[0].param_groups])
        step_all(*optimizers)
        for scheduler in schedulers:
            scheduler.step()
    assert_weights_match(model, oracle)
    return rates


@on_ranks(2)
def test_an_empty_group_keeps_its_place_and_the_others_their_rates():
    def list_groups(model):
        parts = [[], model[0].parameters(), model[2].parameters()]
        rates = (0.8, 0.4, 0.2)
        return [{"params": p, "lr": lr} for p, lr in zip(parts, rates, strict=True)]

    def check(model, oracle):
        for kind in (torch.optim.SGD, dsx.optim.SGD):
            rates = train_with_schedulers(model, oracle, list_groups, kind)
            assert rates == [[0.8, 0.4, 0.2]] * 2 + [[0.4, 0.2, 0.1]] * 2

    check_layouts(build_mlp, [{"zero": 3}], check)


def follow_a_schedule():
    def list_groups(model):
        return [{"params": model.parameters(), "lr": 0.4}]

    model = dsx.compile(build_mlp(), zero=2)
    return train_with_schedulers(model, build_mlp(), list_groups, dsx.optim.SGD)


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 3))]
)
def test_a_scheduler_advances_once_a_step_on_any_number_of_ranks(ranks):
    assert launch(ranks, follow_a_schedule) == [[[0.4], [0.4], [0.2], [0.2]]] * ranks


@on_ranks(2)
def test_optimizers_of_matrices_get_whole_ones():
    def step_on_matrices(model, kind):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        assert [p.shape for p in matrices] == [(WIDTH, WIDTH)] * 2
        step_all(kind(matrices, lr=0.1))

    for kind in (torch.optim.Muon, torch.optim.Adafactor):
        for zero in (0, 3):
            model, oracle = dsx.compile(build_mlp(), zero=zero), build_mlp()
            backward_on_both(model, oracle, square_loss(0))
            # Muon iterates in bf16, which would magnify the gradients' rounding.
            assert_gradients_match(model, oracle)
            for own, plain in zip(model.parameters(), oracle.parameters(), strict=True):
                plain.grad.copy_(own.grad)
            step_on_matrices(model, kind)
            step_on_matrices(oracle, kind)
            assert_weights_match(model, oracle)
            torch.testing.assert_close(model(draw(1)), oracle(draw(1)))


@on_ranks(2)
def test_an_optimizer_may_come_before_the_compile_or_after_a_forward():
    for kind in (torch.optim.SGD, dsx.optim.SGD):
        for early in (True, False):
            model = build_mlp()
            oracle = copy.deepcopy(model)
            optimizer = kind(model.parameters(), lr=0.5) if early else None
            dsx.compile(model, zero=3)(draw(9))
            optimizer = optimizer or kind(model.parameters(), lr=0.5)
            for step in range(2):
                backward_on_both(model, oracle, square_loss(step))
                step_all(optimizer, torch.optim.SGD(oracle.parameters(), lr=0.5))
            assert_weights_match(model, oracle)


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        # bf16 has only 256 and 258.
        self.register_buffer("shift", torch.tensor(257.0))

    def forward(self, x):
        return super().forward(x), self.shift + 0


@on_ranks(2)
def test_bf16_does_not_round_a_buffer():
    model = dsx.compile(Shifted(), zero=3, precision="bf16")
    product, shift = model(draw(0))
    product.sum().backward()
    step_all(dsx.optim.SGD(model.parameters(), lr=0.1))
    assert product.equal(product.bfloat16().float())
    assert shift.item() == model.state_dict()["shift"].item() == 257


@on_ranks(2)
def test_weights_that_are_loaded_after_the_compile_survive_a_step_in_bf16():
    for zero in (2, 3):
        model, late = (
            dsx.compile(build_mlp(), zero=zero, precision="bf16"),
            build_mlp(1),
        )
        optimizer = dsx.optim.AdamW(model.parameters(), lr=0)
        for step in range(2):
            square_loss(step)(model, get_rank()).backward()
            step_all(optimizer)
            if step == 0:
                model.load_state_dict(late.state_dict())
        torch.testing.assert_close(model(draw(9)), late(draw(9)), rtol=0, atol=0.02)
        with dsx.gathered(model):
            torch.testing.assert_close(
                model.state_dict(), late.state_dict(), rtol=0, atol=0
            )
