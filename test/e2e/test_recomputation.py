"""A memory budget is kept, and recomputation and chunks change nothing."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import dsx
import models
from budgets import (
    agree_on_most,
    count_held_bytes,
    find_least_budget,
    measure_allocations,
)
from dsx.native import runtime
from eager import (
    assert_gradients_match,
    assert_tensors_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from launch import launch

full = pytest.mark.full


def check_tightest_plans(name, options):
    """The least budget also cuts these small batches into chunks."""

    def list_batches(rank):
        return [models.batch(name, 3, 37 - n, 2 * rank + n, padded=n) for n in (0, 1)]

    def run(model):
        dsx.forward_backward(model, list_batches(dsx.data_shard(model)[0]))

    # Auxiliary losses and batch statistics are each micro-batch's own.
    weighs_targets = name not in ("mixtral", "resnet")
    least = find_least_budget(models.build(name), run, **options)
    # The padded micro-batch has another graph, which may need a little more.
    for choice in ({"memory_budget": least * 5 // 4}, {"recompute": "full"}):
        model, oracle = compile_beside_eager(models.build(name), **options, **choice)
        if weighs_targets:
            forward_backward_on_both(
                model, oracle, list_batches, lambda b: models.count_targets(name, b)
            )
        else:
            backward_on_both(model, oracle, lambda m, r: m(**list_batches(r)[0]).loss)
        assert_gradients_match(model, oracle)
    assert name == "resnet" or dsx.explain(model).recomputed_flops > 0


def _matrix():
    yield "llama", 2, {"zero": 3}
    for name in (*models.MAIN, *models.OTHERS, *models.MOE, "lora"):
        yield pytest.param(name, 2, {"zero": 3, "bucket_mb": 0.002}, marks=full)
    splits = [{"tp": 2}, {"sp": 2}, {"sp": 2, "sp_mode": "ring"}, {"pp": 2}]
    for options in (*splits, {"pp": 2, "schedule": "zb"}, {"zero": 1}):
        yield pytest.param("llama", 2, options, marks=full)
    yield pytest.param("gpt2", 4, {"pp": 2, "zero": 3}, marks=full)
    yield pytest.param("qwen3", 4, {"tp": 2, "zero": 3}, marks=full)
    yield pytest.param("mixtral", 2, {"ep": 2}, marks=full)
    yield pytest.param("mixtral", 4, {"ep": 2, "zero": 3}, marks=full)


@pytest.mark.parametrize(("name", "ranks", "options"), list(_matrix()), ids=str)
def test_the_tightest_plans_match_eager(name, ranks, options):
    launch(ranks, check_tightest_plans, name, options)


def _copy_gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters()}


_DROPOUT = {
    "llama": {"attention_dropout": 0.2},
    "gpt2": {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2},
    "t5": {"dropout_rate": 0.2, "d_ff": 4096},
}


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(n, marks=full) for n in ("gpt2", "t5"))]
)
def test_dropout_draws_the_same_masks(name, tmp_path):
    plain = models.build(name, **_DROPOUT[name])

    def run(model):
        torch.manual_seed(0)
        dsx.forward_backward(
            model, [models.batch(name, 2, 128 if name == "gpt2" else 300)]
        )
        return model

    expected = _copy_gradients(run(dsx.compile(copy.deepcopy(plain))))
    least = find_least_budget(plain, run)
    model = run(dsx.compile(plain, memory_budget=least, dump_dir=tmp_path))
    assert_tensors_match(_copy_gradients(model), expected)
    (before,), (after,) = (tmp_path.glob(f"*-{n}.mlir") for n in ("zero", "memory"))
    losses = [file.read_text().count("dsx.cross_entropy ") for file in (before, after)]
    assert losses[1] > losses[0]
    # Only T5 drops elements of the wide values.
    assert ("dsx.hash" in after.read_text()) == (name == "t5")


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    torch.manual_seed(0)
    dsx.forward_backward(model, [batch])
    optimizer.step()


def measure_budgets(settings, length, shares):
    """Each budget with its peak, FLOPs and gradients. The first is no budget."""
    results = []
    batch = models.batch("llama", 2, length, get_rank())
    for share in (None, *shares):
        budget = share and int(share * results[0][1])
        plain = models.build("llama", **settings)
        model = dsx.compile(plain, zero=3, memory_budget=budget)
        optimizer = dsx.optim.AdamW(model.parameters(), lr=0.0)
        runtime.release_arena()
        take_step(model, optimizer, batch)
        passing = measure_allocations(take_step, model, optimizer, batch)
        peak = agree_on_most(count_held_bytes(model, optimizer) + passing)
        with dsx.gathered(model, grads=True):
            gradients = _copy_gradients(model)
        results.append((budget, peak, dsx.explain(model).recomputed_flops, gradients))
    return results


@pytest.mark.parametrize(
    ("width", "layers", "length"),
    [(128, 4, 1024), pytest.param(256, 8, 2048, marks=full)],
)
def test_budgets_are_kept(width, layers, length):
    settings = {"hidden_size": width, "intermediate_size": width * 11 // 4}
    settings |= {"num_hidden_layers": layers, "vocab_size": 4096}
    settings["attention_dropout"] = 0.1 * (layers == 8)
    for free, *limited in launch(2, measure_budgets, settings, length, (0.45, 0.6, 2)):
        for budget, peak, _, gradients in limited:
            assert peak <= budget
            assert_tensors_match(gradients, free[3])
        tight, middle, ample = (flops for _, _, flops, _ in limited)
        assert tight > middle > ample == 0


def outgrow_the_plan():
    """Only rank 1 gets the long batch, and so plans anew alone."""
    plain = models.build("llama")

    def run(model, lengths):
        return model(**models.batch("llama", 4, lengths[get_rank()])).loss

    options = {"zero": 3, "bucket_mb": 0.002}
    least = find_least_budget(plain, lambda m: run(m, (120, 120)), **options)
    model, oracle = compile_beside_eager(plain, memory_budget=least + 30_000, **options)
    flops = []
    for lengths in [(9, 12), (9, 120), (10, 11)]:
        backward_on_both(
            model,
            oracle,
            lambda m, r: m(**models.batch("llama", 4, lengths[r])).loss,  # noqa: B023
        )
        flops.append(dsx.explain(model).recomputed_flops)
    assert_gradients_match(model, oracle)
    with pytest.raises(dsx.Error, match="batch of sizes"):
        run(model, (9, 1000)).backward()
    return flops


@full
def test_a_rank_plans_anew_for_a_longer_batch():
    first, second = launch(2, outgrow_the_plan)
    assert first == [0, 0, 0]
    assert second[0] == second[2] == 0 < second[1]


def plan_apart():
    """No bucket is resident, so the ranks' different plans must gather in step."""
    plain = models.build("llama")

    def compute_loss(model, rank):
        return model(**models.batch("llama", 4, (5, 120)[rank])).loss

    options = {"zero": 3, "bucket_mb": 0.002}
    least = find_least_budget(
        plain, lambda m: m(**models.batch("llama", 4, 120)), **options
    )
    model, oracle = compile_beside_eager(plain, memory_budget=least + 10_000, **options)
    # An evaluation does not spend the room that training will need.
    with torch.no_grad():
        model(**models.batch("llama", 2, 5))
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)
    return dsx.explain(model).recomputed_flops


@full
def test_ranks_with_different_plans_agree_on_collectives():
    short, long = launch(2, plan_apart)
    assert short == 0 < long


class _Stack(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        parts = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh()) for _ in range(9)]
        self.layers = nn.Sequential(*itertools.starmap(nn.Sequential, parts))

    def forward(self, x):
        if self.how == "sequential":
            x = checkpoint_sequential(self.layers, 3, x, use_reentrant=False)
        elif self.how == "inline":
            for start in (0, 3, 6):
                x = checkpoint(self.layers[start : start + 3], x, use_reentrant=False)
        else:
            x = self.layers(x)
        return x.square().mean()


def _run_stack(how, **options):
    torch.manual_seed(0)
    oracle = _Stack(None)
    model = copy.deepcopy(oracle)
    model.how, x = how, torch.randn(64, 32)
    backward_on_both(dsx.compile(model, **options), oracle, lambda m, _: m(x))
    assert_gradients_match(model, oracle)
    assert all(layer[1].num_batches_tracked == 1 for layer in model.layers)
    return dsx.explain(model)


def test_checkpointed_regions_keep_only_their_inputs():
    plain, inline = _run_stack(None), _run_stack("inline")
    assert inline.recomputed_flops == 9 * 2 * 64 * 32 * 32
    assert inline.activation_bytes < plain.activation_bytes / 2
    # PyTorch leaves the last segment out.
    assert _run_stack("sequential").recomputed_flops == 6 * 2 * 64 * 32 * 32
    assert (
        _run_stack("inline", recompute="none").activation_bytes
        == plain.activation_bytes
    )
    assert (
        _run_stack(None, recompute="full").activation_bytes
        < 0.6 * plain.activation_bytes
    )


def checkpoint_layers(name, reentrant):
    frames = []
    for enabled in (False, True):
        model, oracle = compile_beside_eager(models.build(name), zero=3)
        if enabled:
            models.enable_checkpointing(model, {"use_reentrant": reentrant})
        backward_on_both(
            model, oracle, lambda m, r: m(**models.batch(name, 4, 30 + r)).loss
        )
        assert_gradients_match(model, oracle)
        frames.append(dsx.explain(model).activation_bytes)
    return frames


@full
@pytest.mark.parametrize(
    ("name", "reentrant"),
    [("llama", False), ("gpt2", True), ("bert", True)],
)
def test_a_models_own_checkpointing_is_honoured(name, reentrant):
    for plain, checkpointed in launch(2, checkpoint_layers, name, reentrant):
        assert checkpointed < 0.6 * plain


@full
def test_a_backward_for_other_outputs_follows_the_forwards_plan():
    def compute_loss(model, _):
        output = model(**models.batch("llama", 4, 60))
        return output.loss + output.logits.square().mean()

    plain = models.build("llama")
    least = find_least_budget(plain, lambda m: compute_loss(m, 0))
    model, oracle = compile_beside_eager(plain, memory_budget=least)
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)
    assert dsx.explain(model).variants == 1
