"""Unmodified models train as in one eager process, and hold only their share."""

import itertools

import pytest
import torch

import dsx
import models
from dsx.model.engine import get_engine
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    clipped_step_on_both,
    compile_beside_eager,
    count_ranks,
    get_rank,
)
from launch import launch

MAX_NORM = 0.5


def measure_storages(tensors):
    """The bytes of each distinct storage behind the tensors."""
    storages = (getattr(t, "piece", t).untyped_storage() for t in tensors)
    return list({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def count_held_bytes(tensors):
    return sum(measure_storages(tensors))


def assert_holds(tensors, model, shards):
    """A rank holds its share of the model, 1% left whole, and padding."""
    sizes = [parameter.nbytes for parameter in model.parameters()]
    held = measure_storages(tensors)
    # Each member of a bucket, and each rank's slice, is aligned to 64 bytes.
    padding = sum(-size % 64 for size in sizes) + 64 * (count_ranks() - 1) * len(held)
    most = sum(sizes) * (0.99 / shards + 0.01) + padding / shards
    assert sum(sizes) / shards <= sum(held) <= most


def train(name, options):
    model, oracle = compile_beside_eager(models.build(name), **options)
    steps = itertools.count()

    def run_backward():
        step = next(steps)

        def compute_loss(either, rank):
            shape = (2 + (rank + step) % 2, 5 + rank + step)
            batch = models.batch(name, *shape, seed=10 * step + rank, padded=True)
            return either(**batch).loss

        for either in (model, oracle):
            either.zero_grad()
        backward_on_both(model, oracle, compute_loss)
        assert_gradients_match(model, oracle)

    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    stock = torch.optim.SGD(model.parameters(), **settings)
    compiled = dsx.optim.SGD(model.parameters(), **settings, max_grad_norm=MAX_NORM)
    for optimizer in (stock, compiled):
        reference = torch.optim.SGD(oracle.parameters(), **settings)
        for _ in range(2):
            run_backward()
            clipped_step_on_both(model, oracle, optimizer, reference, MAX_NORM)

    zero = options["zero"]
    shards = options.get("shard_size", count_ranks()) if zero else 1
    parameters = list(model.parameters())
    assert_holds(parameters, oracle, shards if zero == 3 else 1)
    assert_holds([p.grad for p in parameters if p.grad is not None], oracle, shards)
    for optimizer in (stock, compiled):
        buffers = [state["momentum_buffer"] for state in optimizer.state.values()]
        assert count_held_bytes(buffers) <= count_held_bytes(p.grad for p in parameters)
    report = dsx.explain(model)
    assert report.graph_breaks == 0
    assert report.weight_bytes == count_held_bytes(parameters)
    assert (report.bytes_sent > 0) == (count_ranks() > 1)


def _matrix():
    """All of it, of which the quick run has each model, stage and world once."""
    quick = {
        ("gpt2", 3, 3),
        ("llama", 3, 2),
        ("qwen3", 2, 2),
        ("bert", 1, 2),
        ("t5", 3, 2),
        ("vit", 3, 1),
        ("resnet", 0, 2),
    }
    for case in itertools.product(models.MAIN, range(4), (1, 2, 3)):
        yield pytest.param(*case, marks=() if case in quick else pytest.mark.full)
    for name in models.OTHERS:
        yield pytest.param(name, 3, 2, marks=pytest.mark.full)


@pytest.mark.parametrize(("name", "zero", "ranks"), list(_matrix()))
def test_matches_eager(name, zero, ranks):
    launch(ranks, train, name, {"zero": zero})


@pytest.mark.parametrize(
    ("name", "zero"),
    [
        ("llama", 3),
        *(
            pytest.param(name, zero, marks=pytest.mark.full)
            for name, zero in zip(models.MAIN, (3, 1, 3, 2, 3, 3, 3), strict=True)
        ),
    ],
)
def test_shards_within_pairs_of_four_ranks(name, zero):
    launch(4, train, name, {"zero": zero, "shard_size": 2})


def test_matches_eager_over_gloo():
    launch(2, train, "gpt2", {"zero": 3, "transport": "gloo", "bucket_mb": 0.01})


def measure_a_step(choices):
    """For each set of options: bytes sent in a step, and held, over the model's."""
    results = []
    for options in choices:
        settings = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8}
        model, oracle = compile_beside_eager(
            models.build("llama", **settings), **options
        )
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, oracle)]
        for _ in range(2):
            before = dsx.explain(model).bytes_sent
            backward_on_both(
                model, oracle, lambda m, r: m(**models.batch("llama", 2, 4, r)).loss
            )
            sent = dsx.explain(model).bytes_sent - before
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_weights_match(model, oracle)
        report = dsx.explain(model)
        size = sum(parameter.nbytes for parameter in oracle.parameters())
        (graph,) = get_engine(model, "explain").entries.root.cache.graphs
        arena = max(
            function.executable.arena_bytes(name, graph.last_symbols)
            for name, function in graph.program.functions.items()
        )
        held = (sent, report.weight_bytes, arena, report.activation_bytes)
        results.append([count / size for count in held])
    return results


@pytest.mark.full
def test_zero3_frees_gathered_weights_unless_the_budget_has_room():
    budgets = [{}, {"memory_budget": "1GiB"}, {"memory_budget": "5.1MiB"}]
    choices = [{"zero": 3, **budget} for budget in budgets] + [{"zero": 2}]
    freed, kept, partly, stage2 = launch(2, measure_a_step, choices)[0]
    # Each gather and the reduce-scatter send half of the model on two ranks.
    assert freed[:2] == pytest.approx([1.5, 0.5], abs=0.03)
    assert kept[:2] == pytest.approx([1.0, 1.0], abs=0.03)
    assert stage2[:2] == pytest.approx(kept[:2])
    assert kept[0] + 0.05 < partly[0] < freed[0] - 0.05
    # Neither the arena nor what is saved for the backward hides a copy.
    assert freed[2] + freed[3] < 0.5


def refuse_a_small_budget():
    model = dsx.compile(models.build("llama"), zero=3, memory_budget="1KiB")
    with pytest.raises(dsx.Error, match="a rank needs at least"):
        model(**models.batch("llama", 2, 5, get_rank()))


def test_a_budget_that_cannot_be_met_is_refused():
    launch(2, refuse_a_small_budget)
