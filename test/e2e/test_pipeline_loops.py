"""What scripts do around a pipeline, and what they do wrong."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_tensors_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from launch import launch


def build_stack(layers=4, between=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(
        *(m for _ in range(layers) for m in (nn.Linear(8, 8), between()))
    )


def draw(rows, seed):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))


def run_pairs(model, oracle, count=3, seed=0):
    def list_batches(rank):
        seeds = range(seed + 10 * rank, seed + 10 * rank + count)
        return [(draw(2 + s % 3, s), draw(2 + s % 3, -s)) for s in seeds]

    forward_backward_on_both(model, oracle, list_batches, lambda b: len(b[0]), mse_loss)


def evaluate_and_change_counts():
    model, oracle = compile_beside_eager(build_stack(), pp=2, schedule="zbv", zero=3)
    run_pairs(model, oracle, 3)
    kernels = Path(os.environ["DSX_CACHE_DIR"], "kernels")
    before = set(kernels.iterdir())
    for count in (1, 7):
        run_pairs(model, oracle, count)
    assert (dsx.explain(model).compiles, set(kernels.iterdir())) == (1, before)
    with torch.no_grad():
        for count in (5, 1):
            run_pairs(model, oracle, count)
        torch.testing.assert_close(model(draw(3, 0)), oracle(draw(3, 0)))
    assert_gradients_match(model, oracle)
    assert dsx.data_shard(model) == (get_rank() % 2, 2)
    assert "stage 1 from 2 and stage 2 from 4" in repr(dsx.explain(model))


def test_evaluation_and_new_counts_compile_no_kernel_and_keep_the_gradients():
    launch(4, evaluate_and_change_counts)


def hold_gradients_back(options):
    model, oracle = compile_beside_eager(models.build("gpt2"), pp=2, **options)

    def run(seed):
        backward_on_both(
            model, oracle, lambda m, r: m(**models.batch("gpt2", 2, 5, seed + r)).loss
        )

    with dsx.no_sync(model):
        run(0)
        with pytest.raises(dsx.Error, match="held back"):
            model.lm_head.weight.grad.norm()
        run(2)
    run(4)
    assert_gradients_match(model, oracle)
    for either in (model, oracle):
        either.transformer.wpe.weight.grad = None
    run(6)
    assert_gradients_match(model, oracle)


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (4, {"zero": 2})])
def test_no_sync_and_accumulation(ranks, options):
    launch(ranks, hold_gradients_back, options)


def leave_some_batches_without_targets():
    model, oracle = compile_beside_eager(models.build("llama"), pp=2, zero=1)

    def list_batches(rank):
        rows = (1, 3, 1)[: 3 - rank]
        batches = [models.batch("llama", n, 6, 5 * rank + n) for n in rows]
        batches[1]["labels"][: 3 - rank] = -100
        return batches

    forward_backward_on_both(
        model, oracle, list_batches, lambda b: models.count_targets("llama", b)
    )
    assert_gradients_match(model, oracle)


def test_data_ranks_may_differ_in_their_micro_batches():
    launch(4, leave_some_batches_without_targets)


def pass_gradients_to_inputs():
    model, oracle = compile_beside_eager(build_stack(), pp=2, schedule="zb")
    found, expected = (draw(4, 0).requires_grad_() for _ in range(2))
    dsx.forward_backward(
        model, [(x, draw(2, 1)) for x in (found * 2).chunk(2)], mse_loss
    )
    mse_loss(oracle(expected * 2), draw(2, 1).repeat(2, 1)).backward()
    torch.testing.assert_close(found.grad, expected.grad)
    alone = [
        torch.autograd.grad(m(x).sum(), x)
        for m, x in ((model, found), (oracle, expected))
    ]
    torch.testing.assert_close(*alone)
    assert_gradients_match(model, oracle)


def test_inputs_get_their_gradients_on_all_ranks():
    launch(2, pass_gradients_to_inputs)


def update_statistics():
    stack = build_stack(between=lambda: nn.BatchNorm1d(8))
    model, oracle = compile_beside_eager(stack, pp=2, schedule="interleaved")
    run_pairs(model, oracle, 5)
    assert_weights_match(model, oracle)
    assert int(model[7].num_batches_tracked) == 5


def test_buffers_see_the_micro_batches_in_turn():
    launch(2, update_statistics)


def drop_out(options):
    model = models.build("gpt2", resid_pdrop=0.3, attn_pdrop=0.3, embd_pdrop=0.3)
    dsx.compile(model, **options)
    torch.manual_seed(get_rank())
    batches = [models.batch("gpt2", 2, 6, seed) for seed in range(3)]
    dsx.forward_backward(model, batches)
    with dsx.gathered(model, grads=True):
        return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.full
def test_dropout_draws_what_it_does_unsplit():
    (expected,) = launch(1, drop_out, {})
    assert_tensors_match(launch(3, drop_out, {"pp": 3, "schedule": "zbv"})[2], expected)


def train_in_16_bits(options):
    model = dsx.compile(models.build("gpt2"), **options)
    optimizer = dsx.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
    losses = []
    for _ in range(4):
        batches = [models.batch("gpt2", 2, 6, seed) for seed in range(3)]
        losses.append(float(dsx.forward_backward(model, batches)))
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.full
@pytest.mark.parametrize(("precision", "zero"), [("bf16", 3), ("fp16", 1)])
def test_mixed_precision(precision, zero):
    (expected,) = launch(1, train_in_16_bits, {})
    options = {"pp": 2, "schedule": "zb", "zero": zero, "precision": precision}
    assert launch(4, train_in_16_bits, options)[0] == pytest.approx(expected, rel=0.01)


class Branching(nn.Module):
    """Shares a layer, skips over others, and has a layer that few calls use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rare = nn.Linear(8, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x, rare=False):
        first = y = self.layers[0](x).tanh()
        for layer in (*self.layers[1:], self.layers[1]):
            y = layer(y).tanh()
        y = y * first
        return first, (self.rare(y) if rare else y)


def branch(schedule):
    model, oracle = compile_beside_eager(Branching(), pp=3, schedule=schedule)
    for rare, outputs in ((False, [1]), (False, [0]), (True, [0, 1])):
        for either in (model, oracle):
            either.zero_grad()
            results = either(draw(3, 0), rare)
            sum(results[number].square().sum() for number in outputs).backward()
        assert_gradients_match(model, oracle)
    assert "a weight is sent" in repr(dsx.explain(model))


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_outputs_of_any_stage_and_weights_that_later_calls_use(schedule):
    launch(3, branch, schedule)


def list_held(model):
    return [name for name, p in model.named_parameters() if p.piece.numel()]


def cut_by_name():
    model, oracle = compile_beside_eager(build_stack(), pp=2, cut_at=["6"])
    run_pairs(model, oracle)
    assert_gradients_match(model, oracle)
    return list_held(model)


def test_stages_start_at_the_named_modules():
    assert launch(2, cut_by_name)[1] == ["6.weight", "6.bias"]


def count_own_layers():
    settings = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 256}
    model = dsx.compile(models.build("llama", vocab_size=4096, **settings), pp=2)
    dsx.forward_backward(model, [models.batch("llama", 2, 32)])
    return sum("down_proj" in name for name in list_held(model))


def test_a_heavy_output_layer_gets_fewer_blocks():
    first, last = launch(2, count_own_layers)
    assert (first + last, last) in ((8, 2), (8, 3))


def refuse_cuts():
    for layers, options, message in (
        (1, {}, "2 stages, but this model can be cut into at most 1"),
        (3, {"schedule": "zbv"}, "4 stages, but this model can be cut into at most 3"),
        (4, {"cut_at": ["2", "4"]}, "must name 1 modules, not 2"),
        (4, {"cut_at": ["layers.2"]}, "`layers.2`, which is not a module"),
        (4, {"cut_at": ["0"]}, "leave the stage before it empty"),
    ):
        model = dsx.compile(build_stack(layers), pp=2, **options)
        with pytest.raises(dsx.Error, match=message):
            model(draw(2, 0))


def test_stages_that_cannot_be_cut_are_refused():
    launch(2, refuse_cuts)


def pass_different_batches():
    model, oracle = compile_beside_eager(build_stack(), pp=2)
    odd = get_rank() == 3
    pair = (draw(2, 0), draw(2, 1))
    for batches, what in (
        ([(draw(2 + odd, 0), draw(2 + odd, 1))], "shapes"),
        ([pair, (draw(2, 0), draw(2, 1 + odd))], "values"),
        ([pair] * (2 + odd), "shapes"),
    ):
        with pytest.raises(dsx.Error, match=f"ranks 1 and 3 are .* their {what}"):
            dsx.forward_backward(model, batches, mse_loss)
    with pytest.raises(dsx.Error, match="different batches in a forward"):
        model(draw(2, get_rank()))
    with pytest.raises(dsx.Error, match="different batches in a backward"):
        mse_loss(model(draw(2, 0)), draw(2, get_rank())).backward()
    run_pairs(model, oracle)
    assert_gradients_match(model, oracle)


def test_ranks_of_one_pipeline_must_have_the_same_batches():
    launch(4, pass_different_batches)


def fail_in_one_stage(dies):
    model = dsx.compile(build_stack(), pp=4, timeout=60)
    batches = [(draw(2, 0), torch.tensor([0, 1]))] * 8
    dsx.forward_backward(model, batches, cross_entropy)
    if dies and get_rank() == 1:
        os._exit(1)
    # Only the last stage looks at the labels.
    batches[5] = (draw(2, 0), torch.tensor([0, 99]))
    with contextlib.suppress(dsx.Error):
        dsx.forward_backward(model, batches, cross_entropy)
        pytest.fail("the step went through")
    return True


@pytest.mark.parametrize("dies", [False, True])
def test_a_stage_that_fails_ends_the_step_on_all(dies):
    results = launch(4, fail_in_one_stage, dies, timeout=40, may_die=[1])
    assert results == [True, None if dies else True, True, True]
