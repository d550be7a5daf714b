"""What only some data ranks do must not change the order of their collectives."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dsx.nn import MoE
from dsx.state.ledger import Ledger
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from ranked import draw, on_ranks


class Swapping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.last = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, swaps):
        first, second = (self.b, self.a) if swaps else (self.a, self.b)
        return self.last(second(first(x).tanh()).tanh())


@pytest.mark.full
@on_ranks(4)
def test_the_first_stage_reduces_early_in_just_the_steps_where_all_orders_agree():
    finish_in, early = Ledger.finish_in, []

    def note(ledger, function):
        early[-1] |= any(kind == "FINISHING" for kind, _ in function.conditions)
        finish_in(ledger, function)

    Ledger.finish_in = note
    options = {"pp": 2, "cut_at": ["last"], "bucket_mb": 0.001}
    model, oracle = compile_beside_eager(Swapping(), **options)
    for step, differs in enumerate([False, True, False]):
        early.append(False)
        forward_backward_on_both(
            model,
            oracle,
            lambda rank, step=step, differs=differs: [
                ((draw(step, rank, n), differs and rank == 1), draw(n)) for n in (0, 1)
            ],
            lambda batch: 1,
            nn.functional.mse_loss,
        )
        assert_gradients_match(model, oracle)
    is_first_stage = get_rank() < 2
    assert early == [is_first_stage, False, is_first_stage]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = MoE(16, 16, 4)

    def forward(self, x, checkpoints):
        run = checkpoint if checkpoints else lambda f, x, **_: f(x)
        return run(self.layer, x, use_reentrant=False)[0].square().mean()


@pytest.mark.parametrize("options", [{}, {"recompute": "full"}], ids=str)
@on_ranks(2)
def test_only_one_rank_checkpoints_its_experts(options):
    model, oracle = compile_beside_eager(Experts(), ep=2, **options)
    backward_on_both(model, oracle, lambda m, rank: m(draw(rank), rank == 1))
    assert_gradients_match(model, oracle)
