"""Unmodified models train in a pipeline as in one eager process."""

import ctypes
import itertools

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import dsx
import models
from dsx.model.engine import get_engine
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
)
from launch import launch

NAMES = ("llama", "gpt2", "bert", "t5", "lora")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb", "zbv")
MAX_NORM = 0.05


def run_micro_batches(name, model, oracle, count, seed=0):
    """They differ in shape from each other and from rank to rank."""

    def list_batches(rank):
        return [
            models.batch(
                name,
                2 + (i + rank) % 2,
                5 + (i + seed) % 3,
                seed + 9 * rank + i,
                padded=True,
            )
            for i in range(count)
        ]

    forward_backward_on_both(
        model, oracle, list_batches, lambda batch: models.count_targets(name, batch)
    )


def list_pieces(model):
    return {name: p.piece for name, p in model.named_parameters() if p.piece.numel()}


def train(name, options):
    """Returns the pieces of the weights that this rank holds at the end."""
    model, oracle = compile_beside_eager(models.build(name), **options)
    settings = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.01}
    stock = torch.optim.SGD(model.parameters(), **settings)
    compiled = dsx.optim.SGD(model.parameters(), **settings, max_grad_norm=MAX_NORM)
    references = [torch.optim.SGD(oracle.parameters(), **settings) for _ in range(2)]
    # More micro-batches than stages, in no multiple of them; fewer; and a multiple.
    for step, count in enumerate((2 * options["pp"] + 1, 1, options["pp"])):
        run_micro_batches(name, model, oracle, count, step)
        assert_gradients_match(model, oracle)
        if step % 2:
            found = clip_grad_norm_(model.parameters(), MAX_NORM)
            stock.step()
        else:
            compiled.step()
            found = compiled.grad_norm
        expected = clip_grad_norm_(oracle.parameters(), MAX_NORM)
        assert float(found) == pytest.approx(float(expected), rel=1e-4)
        references[step % 2].step()
        assert_weights_match(model, oracle)
        for either in (model, oracle):
            either.zero_grad()
    assert dsx.explain(model).compiles == 1
    return list_pieces(model)


def train_and_compare(name, ranks, **options):
    held = launch(ranks, train, name, options)
    data_ranks = ranks // options["pp"]
    sizes = {n: p.numel() for n, p in models.build(name).named_parameters()}
    # Only a weight that several layers use is in more than one stage, and its copies
    # are equal to the last bit.
    for first, second in itertools.combinations(held[::data_ranks], 2):
        for shared in first.keys() & second.keys():
            assert any(part in shared for part in ("wte", "embed", "shared", "bias"))
            assert torch.equal(first[shared], second[shared])
    assert {name for pieces in held for name in pieces} == sizes.keys()
    for pieces in held:
        assert 0 < sum(map(torch.numel, pieces.values())) < sum(sizes.values())


def _matrix():
    """All of it, of which the quick run has each model, schedule and mesh once."""
    meshes = [(2, 2, 0), (4, 4, 0), (4, 2, 1), (4, 2, 2), (4, 2, 3)]
    quick = {
        ("llama", "zb", (4, 2, 3)),
        ("gpt2", "interleaved", (4, 2, 1)),
        ("bert", "gpipe", (4, 2, 2)),
        ("t5", "zbv", (4, 4, 0)),
        ("lora", "1f1b", (2, 2, 0)),
    }
    for case in itertools.product(NAMES, SCHEDULES, meshes):
        marks = () if case in quick else pytest.mark.full
        yield pytest.param(*case[:2], *case[2], marks=marks)


@pytest.mark.parametrize(("name", "schedule", "ranks", "pp", "zero"), list(_matrix()))
def test_matches_eager(name, schedule, ranks, pp, zero):
    train_and_compare(name, ranks, pp=pp, schedule=schedule, zero=zero)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "schedule"),
    [("gpt2", "1f1b"), pytest.param("t5", "zb", marks=pytest.mark.full)],
)
def test_zero3_with_four_stages_on_eight_ranks(name, schedule):
    train_and_compare(name, 8, pp=4, schedule=schedule, zero=3)


@pytest.mark.full
def test_shards_within_pairs_of_each_stage():
    train_and_compare("gpt2", 8, pp=2, zero=3, shard_size=2)


def test_matches_eager_over_gloo():
    train_and_compare("gpt2", 3, pp=3, schedule="zb", transport="gloo")


def loop_plainly(name, options):
    model, oracle = compile_beside_eager(models.build(name), **options)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, oracle)]
    for step in range(2):

        def compute_loss(either, rank, step=step):
            batch = models.batch(name, 2 + rank, 5 + step, seed=step + 2 * rank)
            output = either(**batch)
            # The second step's loss is computed outside the model.
            return output.logits.square().mean() if step else output.loss

        backward_on_both(model, oracle, compute_loss)
        assert_gradients_match(model, oracle)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_weights_match(model, oracle)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("resnet", "1f1b"),
        ("gpt2", "zbv"),
        *(
            pytest.param(name, schedule, marks=pytest.mark.full)
            for name, schedule in zip(
                models.MAIN + models.OTHERS, itertools.cycle(SCHEDULES), strict=False
            )
        ),
    ],
)
def test_the_plain_loop_is_correct(name, schedule):
    launch(4, loop_plainly, name, {"pp": 2, "zero": 3, "schedule": schedule})


def measure_steps(choices):
    """For each set of options and count: bytes sent in a step, over the weights'."""
    results = []
    for options in choices:
        settings = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8}
        model, oracle = compile_beside_eager(
            models.build("llama", **settings), pp=2, **options
        )
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, oracle)]
        for _ in range(2):
            before = dsx.explain(model).bytes_sent
            run_micro_batches("llama", model, oracle, 4)
            sent = dsx.explain(model).bytes_sent - before
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_weights_match(model, oracle)
        buckets = get_engine(model, "explain").parameters.buckets
        results.append(
            sent / sum(4 * b.layout.elements for b in buckets if b.shard.is_held)
        )
    return results


@pytest.mark.full
def test_the_budget_decides_how_often_zero_communicates():
    budgets = [{}, {"memory_budget": "1GiB"}, {"memory_budget": "3.0MiB"}]
    choices = [{"zero": 3, **budget} for budget in budgets]
    default, ample, tight = launch(4, measure_steps, choices)[0]
    # On two data ranks, each gather and each reduction sends half of the stage.
    assert default == pytest.approx((4 + 4 + 1) / 2, abs=0.15)
    assert ample == pytest.approx((1 + 1) / 2, abs=0.1)
    assert default + 0.3 < tight < (4 + 4 + 4) / 2 + 0.1


M_MMAP_THRESHOLD = -3


def measure_growth(schedule):
    """How much higher the resident memory peaks with 16 micro-batches than with 4, in
    what the rank saves of one."""
    # Or holes in the heap would add up to half of that, by the order of the frees.
    assert ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)
    settings = {"hidden_size": 128, "intermediate_size": 256}
    model = dsx.compile(models.build("llama", **settings), pp=2, schedule=schedule)
    batch = models.batch("llama", 16, 128)
    peaks = []
    for count in (1, 4, 4, 16):
        dsx.forward_backward(model, [batch] * count)
        with open("/proc/self/status") as status:
            (line,) = (line for line in status if line.startswith("VmHWM"))
        peaks.append(int(line.split()[1]) * 1024)
        if count == 1:
            frame = dsx.explain(model).activation_bytes
    return (peaks[-1] - peaks[-2]) / frame


@pytest.mark.full
def test_peak_memory_under_1f1b_does_not_grow_with_the_micro_batches():
    assert max(launch(2, measure_growth, "1f1b")) < 0.5
    assert min(launch(2, measure_growth, "gpipe")) > 11
