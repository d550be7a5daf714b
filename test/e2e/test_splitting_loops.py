"""What users do around a model under sp, tp and ep, and how it can go wrong."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    get_rank,
)
from launch import launch

SPLITS = [{"tp": 2}, {"sp": 2}, {"sp": 2, "sp_mode": "ring"}]


def check(model, oracle, compute_loss):
    for either in (model, oracle):
        either.zero_grad()
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)


def use_outputs(options):
    model, oracle = compile_beside_eager(models.build("llama"), **options)
    batch = models.batch("llama", 2, 9)
    tokens = batch["input_ids"]

    output = model(**batch)
    sent = dsx.explain(model).bytes_sent
    assert output.logits.shape == (2, 9, models.VOCABULARY)
    assert "LazyOutput" in repr(output.logits.detach())
    assert dsx.explain(model).bytes_sent == sent
    expected = oracle(**batch).logits.detach()
    file = io.BytesIO()
    torch.save(output.logits.detach(), file)
    assert dsx.explain(model).bytes_sent > sent
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), expected)
    torch.testing.assert_close(output.logits.detach().numpy(), expected.numpy())

    def use_both(either, _):
        output = either(**batch)
        return output.loss + output.logits.mul_(2)[:, 1:].square().mean()

    def compute_outside(either, _):
        logits = either(tokens).logits[:, :-1].transpose(1, 2)
        return functional.cross_entropy(logits, tokens[:, 1:])

    packed = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]] * 2)}
    check(model, oracle, use_both)
    check(model, oracle, compute_outside)
    check(model, oracle, lambda m, _: m(**batch, **packed, use_cache=False).loss)

    # Rank 0's edit, as whole tensors, reaches the pieces.
    other = copy.deepcopy(oracle)
    for parameter in other.parameters():
        parameter.data.mul_(1.5)
    model.load_state_dict(other.state_dict())
    assert_weights_match(model, other)
    with torch.inference_mode():
        torch.testing.assert_close(model(**batch).logits.clone(), other(**batch).logits)


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [SPLITS[0], pytest.param(SPLITS[1], marks=pytest.mark.full), SPLITS[2]]
)
def test_outputs_losses_outside_and_packed_sequences(options):
    launch(2, use_outputs, options)


class Ends(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

    def forward(self, x):
        x = self.layer(x).sin()
        return x.square().mean(), x[:, -1]


def read_unlike_outputs():
    model, oracle = compile_beside_eager(Ends(), tp=2)

    def compute_loss(either, rank):
        x = torch.randn(4, 1 + 2 * rank, 8, generator=torch.Generator().manual_seed(0))
        loss, last = either(x)
        return loss + last.sin().mean()

    check(model, oracle, compute_loss)


@pytest.mark.full
def test_an_output_that_only_some_data_ranks_have_in_pieces():
    """Sequences of one token are split by rows, and so then are their ends."""
    launch(4, read_unlike_outputs)


class Unusual(nn.Module):
    """Attention between ops without a rule, random ones and a buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.out = nn.Linear(8, 36), nn.Linear(12, 8)
        self.norm = nn.BatchNorm1d(8)
        self.up, self.down = nn.Linear(8, 10), nn.Linear(10, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2)).flip(1)
        x = self.norm(x.transpose(1, 2)).transpose(1, 2)
        x = self.down(functional.mish(self.up(x)))
        return x.square().mean() + 0.1 * self.up.weight.square().sum()


def train_unusual():
    for options in SPLITS:
        model, oracle = compile_beside_eager(Unusual(), **options)
        for length in (7, 4):
            x = torch.randn(2, length, 8, generator=torch.Generator().manual_seed(0))
            given = {
                id(either): x.clone().requires_grad_() for either in (model, oracle)
            }
            check(
                model, oracle, lambda either, _, given=given: either(given[id(either)])
            )
            torch.testing.assert_close(*(each.grad for each in given.values()))
        assert_weights_match(model, oracle)
        remarks = [
            line
            for line in str(dsx.explain(model)).splitlines()
            if "cannot be split" in line
        ]
        assert any(
            "aten::flip" in line
            and "test_splitting_loops.py:" in line
            and "f32[" in line
            for line in remarks
        ), remarks
        assert not any("mish" in line for line in remarks)


def test_ops_without_a_rule_run_whole_and_are_named():
    launch(2, train_unusual)


class Remembering(nn.Module):
    """Causal attention over the sequence, and then over it and earlier states."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.project = nn.Linear(4, 4)

    def forward(self, x, earlier):
        x = self.project(x)
        x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        keys = torch.cat([self.project(earlier), x], 2)
        x = functional.scaled_dot_product_attention(x, keys, keys, is_causal=True)
        return x.square().mean()


def leave_the_ring():
    model, oracle = compile_beside_eager(Remembering(), sp=2, sp_mode="ring")
    inputs = torch.randn(2, 3, 7, 4), torch.randn(2, 3, 5, 4)
    check(model, oracle, lambda either, _: either(*inputs))
    assert "runs as in Ulysses" in str(dsx.explain(model))


def test_causal_attention_with_more_keys_than_queries_leaves_the_ring():
    launch(2, leave_the_ring)


def run_in_halves():
    settings = {"hidden_size": 128, "intermediate_size": 256}
    model, oracle = compile_beside_eager(
        models.build("llama", **settings), tp=2, transport="gloo"
    )
    for rows in (4, 3, 1):
        batch = models.batch("llama", rows, 200, padded=True)
        check(model, oracle, lambda either, _, batch=batch: either(**batch).loss)
    assert "two halves" in str(dsx.explain(model))


def test_halves_of_a_batch_match_eager():
    launch(2, run_in_halves)


class Routed(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(6, 8)
        self.experts = dsx.nn.MoE(8, 10, 5, **settings)

    def forward(self, x):
        y, balance = self.experts(self.first(x))
        return y.square().sum() + balance


def route_unevenly():
    def compute_loss(either, rank):
        x = torch.randn(5 + 3 * rank, 6, generator=torch.Generator().manual_seed(rank))
        return either(x)

    for settings in ({"top_k": 3, "shared_experts": 1}, {"capacity_factor": 0.6}):
        check(*compile_beside_eager(Routed(**settings), ep=3), compute_loss)

    # All tokens go to expert 2, so the first rank and the last get none.
    lopsided = Routed(top_k=1)
    with torch.no_grad():
        lopsided.first.bias.fill_(3)
        lopsided.experts.router[2] = 1
    model, oracle = compile_beside_eager(lopsided, ep=3, zero=3)
    check(model, oracle, compute_loss)
    used = oracle.experts.up_proj.grad.flatten(1).any(1)
    assert used.tolist() == [False, False, True, False, False]


def test_experts_with_any_top_k_a_capacity_or_no_tokens():
    launch(3, route_unevenly)


def go_wrong():
    for options, layer in [
        ({"sp": 2}, nn.Linear(4, 4)),
        ({"ep": 2}, nn.Linear(4, 4)),
        ({"tp": 2}, nn.LayerNorm(4)),
    ]:
        model = dsx.compile(layer, **options)
        with pytest.raises(
            dsx.Error, match=f"{next(iter(options))}=2 finds nothing to split"
        ):
            model(torch.ones(3, 4))
    with pytest.raises(dsx.Error, match="sp=2 x tp=2 does not divide the 2 ranks"):
        dsx.compile(nn.Linear(4, 4), sp=2, tp=2)
    with pytest.raises(dsx.Error, match="ep=2 does not divide the 1 data rank"):
        dsx.compile(nn.Linear(4, 4), ep=2, tp=2)

    model = dsx.compile(models.build("llama"), tp=2)
    assert dsx.data_shard(model) == (0, 1)
    with pytest.raises(dsx.Error, match="different batches in a forward"):
        model(**models.batch("llama", 2, 5, seed=get_rank()))
    batch = models.batch("llama", 2, 5)
    batch["input_ids"][0, 0] = models.VOCABULARY
    with pytest.raises(dsx.Error, match="index 61 is out of range"):
        model(**batch)


def test_mistakes_raise_on_all_ranks():
    launch(2, go_wrong)
