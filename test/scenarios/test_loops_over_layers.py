"""An eager parent's loop over its layers is one graph, and keeps a pipeline full."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dsx
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
    train_on_both,
)
from ranked import WIDTH, build_mlp, check_layouts, on_ranks
from splitting import naming

CLASSES = 12


def add_each(model, x, first):
    for layer in model.layers:
        x = x + layer(x)
    return x


def weigh_each(model, x, first):
    scales = {"first": (first.sigmoid(),)}
    for number, (layer, gate) in enumerate(zip(model.layers, model.gates, strict=True)):
        x = model.norm(x + gate * layer(x) * scales["first"][0] / (number + 1))
    return x


def zip_lists(model, x, first):
    for layer, other in zip(model.layers[:2], model.layers[2:], strict=True):
        x = x + other(layer(x))
    return x


def leave_early(model, x, first):
    for number, layer in enumerate(model.layers):
        x = x + layer(x)
        if number == 3 - model.calls % 2:
            break
    return x


def take_some(model, x, first):
    assert all(layer.training for layer in list(model.layers))
    for _, layer in zip(range(3), model.layers[1:], strict=False):
        x = x + checkpoint(layer, x, use_reentrant=False)
    return x


def read_later(model, x, first):
    for layer in model.layers:
        x = x + layer(x) * (x.abs().max().item() if model.calls > 2 else 1)
    return x


class Reading(nn.Module):
    """It reads values before its layers, and after them."""

    def __init__(self, loop=add_each, after=lambda model, x, first: x):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.layers = nn.ModuleList(build_mlp(seed) for seed in range(4))
        self.gates, self.norm = nn.Parameter(torch.rand(4)), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("center", torch.ones(()))
        self.loop, self.after, self.calls, self.log = loop, after, 0, []

    def forward(self, tokens):
        self.calls += 1
        self.first = self.embedding(tokens)
        self.scale = 1 / self.first.abs().max().item()
        x = self.after(
            self, self.loop(self, self.first * self.scale, self.first), self.first
        )
        self.log.append(round(x.sum().item(), 2))
        # What it has left in an attribute must be this call's.
        return self.head(x * self.scale)


def draw(*seeds):
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    tokens = torch.randint(CLASSES, (3, 4 + sum(seeds) % 3), generator=generator)
    return tokens, tokens.flip(1).masked_fill(tokens < 3, -100)


def classify(scores, labels):
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


def train(model, oracle, steps=4):
    def compute_loss(model, rank, step):
        model.calls = step
        tokens, labels = draw(step, rank)
        return classify(model(tokens), labels)

    train_on_both(model, oracle, compute_loss, steps)


@pytest.mark.parametrize(
    "loop", [add_each, weigh_each, zip_lists, leave_early, take_some]
)
def test_a_loop_is_one_graph(loop):
    model, oracle = compile_beside_eager(Reading(loop))
    train(model, oracle)
    report = dsx.explain(model)
    assert "Graph of `layers`" in str(report)
    assert "Graph of `layers." not in str(report)
    # Besides, the embedding and the head.
    assert report.compiles == 3 + (loop is leave_early)
    assert model.log == pytest.approx(oracle.log, abs=0.011)


@pytest.mark.full
@on_ranks(2)
def test_loops_under_each_strategy():
    layouts = [{"zero": 3}, {"tp": 2}, {"pp": 2}]
    for loop in (weigh_each, leave_early, read_later):
        check_layouts(lambda loop=loop: Reading(loop), layouts, train)


def test_the_layers_of_a_loop_that_breaks_later_run_by_themselves():
    model, oracle = compile_beside_eager(Reading(read_later))
    train(model, oracle, steps=5)
    report = str(dsx.explain(model))
    assert "the layers of `layers` run by themselves" in report
    assert "Graph of `layers.0`" in report


@on_ranks(2)
def test_a_plain_loop_in_a_method_is_captured_once_its_layers_have_been():
    def compute_loss(model, rank, step):
        x = add_each(model, model.embedding(draw(step, rank)[0]), None)
        return x.square().mean()

    model, oracle = compile_beside_eager(Reading(), zero=3)
    train_on_both(model, oracle, compute_loss, steps=4)
    assert "Graph of `layers`" in str(dsx.explain(model))


def test_an_error_in_a_loop_is_the_models_own():
    def loop(model, x, first):
        for layer in model.layers:
            x = layer(x)
            if model.calls < 0:
                raise KeyError("mine")
        return x

    model, oracle = compile_beside_eager(Reading(loop))
    train(model, oracle, steps=1)
    model.calls = -9
    with pytest.raises(KeyError, match="mine"):
        model(draw(0)[0])
    train(model, oracle, steps=1)


def step_pipelined(model, oracle, step, count):
    for each in (model, oracle):
        each.zero_grad()
    forward_backward_on_both(
        model,
        oracle,
        lambda rank: [draw(step, rank, number) for number in range(count)],
        lambda batch: int((batch[1] >= 0).sum()),
        classify,
    )
    if torch.is_grad_enabled():
        assert_gradients_match(model, oracle)


class Penalizing(Reading):
    """From its third step on, its layers add terms to its loss."""

    def forward(self, tokens, labels):
        x = self.embedding(tokens) * (tokens.sum().item() > 0)
        penalty = torch.zeros(())
        for layer in self.layers:
            x = x + layer(x)
            if self.calls == 2:
                penalty += x.square().sum() / x.shape[0] / 100
            if self.calls == 3 and x.sum() != 0:
                penalty += x.abs().sum() / 1000
        return classify(self.head(x), labels) + penalty


@pytest.mark.parametrize("surprise", [2, 3])
def test_terms_that_a_loop_adds_later_are_weighted(surprise):
    model, oracle = compile_beside_eager(Penalizing())
    tokens, labels = (torch.cat(x) for x in zip(draw(0), draw(3), strict=True))
    for model.calls in (0, 1, surprise, surprise):
        oracle.calls = model.calls
        parts = zip(tokens.split([1, 5]), labels.split([1, 5]), strict=True)
        dsx.forward_backward(model, [{"tokens": t, "labels": y} for t, y in parts])
        oracle(tokens, labels).backward()
        assert_gradients_match(model, oracle)


def test_a_rehearsal_leaves_a_saved_buffer_usable():
    def average(model, x, first):
        model.center.lerp_(x.detach().abs().mean(), 0.5)
        return add_each(model, x / model.center, first)

    step_pipelined(*compile_beside_eager(Reading(average)), step=0, count=3)


def assert_overlapped(model, some, count):
    line = f"{some} of the last {count} micro-batches have overlapped"
    assert line in (report := str(dsx.explain(model))), report


def clip_output(module, args, output):
    output.register_hook(lambda gradient: gradient.clamp(-1e-9, 1e-9))


def edit_and_skip(model, x, first):
    return x.mul_(2) + first


@on_ranks(2)
def test_micro_batches_overlap_between_an_eager_prologue_and_epilogue():
    cases = [
        ({}, Reading()),
        ({"schedule": "zb"}, Reading(weigh_each, edit_and_skip)),
        ({"schedule": "interleaved"}, Reading(take_some)),
    ]
    for options, plain in cases:
        with naming(options):
            model, oracle = compile_beside_eager(plain, pp=2, **options)
            for step, count in enumerate((2, 4, 7)):
                step_pipelined(model, oracle, step, count)
                assert_overlapped(model, count * (step > 0), count)
            with torch.no_grad():
                for step in range(2):
                    step_pipelined(model, oracle, step, 5)
            assert_overlapped(model, 5, 5)
            assert model.calls == oracle.calls
            assert model.log == pytest.approx(oracle.log, abs=0.011)


@pytest.mark.full
@on_ranks(4)
def test_waves_beside_other_strategies():
    def check(model, oracle):
        for step in range(2):
            step_pipelined(model, oracle, step, 5)
        assert_overlapped(model, 5, 5)

    check_layouts(Reading, [{"pp": 2, "zero": 3}, {"pp": 2, "tp": 2}], check)


@pytest.mark.full
@on_ranks(2)
def test_a_rehearsal_that_does_not_hold_is_dropped():
    rank = get_rank()

    def depend_on_the_last(model, x, first):
        return add_each(model, x + sum(model.log[-1:]) / 100, first)

    def clip(model, x, first):
        first.register_hook(lambda gradient: gradient.clamp(-1e-9, 1e-9))
        return x + first

    def write(model, x, first):
        if rank == 0:
            next(model.counter)
        return x

    def average(model, x, first):
        model.center.data.lerp_(x.detach().abs().mean(), 0.5)
        return add_each(model, x / model.center, first)

    def shrink(model, x, first):
        # So that `.data` finds the address of a temporary free.
        temporaries = [x.detach() + number for number in range(64)]
        del temporaries
        model.gates.data.mul_(0.9)
        return add_each(model, x * model.gates.sum(), first)

    clipped = Reading(after=edit_and_skip)
    clipped.embedding.register_forward_hook(clip_output)
    for plain, overlapped in (
        (Reading(depend_on_the_last), 2),
        (Reading(after=clip), 0),
        (Reading(after=write), 0),
        (Reading(average, edit_and_skip), 0),
        (clipped, 0),
        (Reading(shrink), 0),
    ):
        with naming(overlapped):
            model, oracle = compile_beside_eager(plain, pp=2)
            model.counter, oracle.counter = itertools.count(), itertools.count()
            for step in range(2):
                step_pipelined(model, oracle, step, 6)
            assert_overlapped(model, overlapped, 6)
            assert next(model.counter) == next(oracle.counter)


@on_ranks(2)
def test_dropout_before_the_layers_is_drawn_alike_in_a_rehearsal():
    def drop(model, x, first):
        return add_each(model, functional.dropout(x, 0.5), first)

    model = dsx.compile(Reading(drop), pp=2)
    torch.manual_seed(get_rank())
    for _ in range(2):
        dsx.forward_backward(model, [draw(0)] * 6, classify)
    assert_overlapped(model, 6, 6)
    assert len(set(model.log)) > 6


def test_a_memory_budget_holds_for_a_loop():
    def count_saved(**options):
        plain = Reading()
        plain.layers.extend(build_mlp(seed) for seed in range(12))
        model, oracle = compile_beside_eager(plain, **options)
        tokens = torch.arange(8192).view(8, -1) % CLASSES
        backward_on_both(model, oracle, lambda each, _: each(tokens).square().mean())
        assert_gradients_match(model, oracle)
        return dsx.explain(model).activation_bytes

    assert count_saved(memory_budget="14MiB") < 8 << 20 < 14 << 20 < count_saved()
