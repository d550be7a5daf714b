"""The training loops that people write, under ZeRO-3, without compiling anew."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_tensors_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    count_ranks,
    get_rank,
)
from launch import launch


def draw_batch(name, step, rank, *, labels=True):
    """Each rank has a row of one, at another step; rank 0 starts with it."""
    draw = random.Random(100 * step + rank)
    rows = 1 if step % 7 == 3 * rank else draw.randint(1, 5)
    batch = models.batch(name, rows, 3 + (5 * step + 7 * rank) % 23, 100 * step + rank)
    return batch if labels else {"input_ids": batch["input_ids"]}


def use_twenty_shapes(name, model, oracle):
    for step in range(20):
        backward_on_both(
            model, oracle, lambda m, r, step=step: m(**draw_batch(name, step, r)).loss
        )
        yield


def accumulate(name, model, oracle):
    for defer in (False, True):
        for step in range(3):
            with dsx.no_sync(model) if defer and step < 2 else contextlib.nullcontext():
                backward_on_both(
                    model, oracle, lambda m, r, s=step: m(**draw_batch(name, s, r)).loss
                )
        yield


def run_two_forwards(name, model, oracle):
    def compute_loss(either, rank):
        first, second = (either(**draw_batch(name, step, rank)) for step in (0, 1))
        return first.loss + 2 * second.loss

    backward_on_both(model, oracle, compute_loss)
    yield


def add_a_loss_from_the_logits(name, model, oracle):
    for weight in (0, 1):

        def compute_loss(either, rank, weight=weight):
            output = either(**draw_batch(name, weight, rank))
            penalty = output.logits.logsumexp(-1).square().mean()
            return penalty + output.loss if weight else penalty

        backward_on_both(model, oracle, compute_loss)
        yield


def compute_the_loss_outside(name, model, oracle):
    for step in range(4):

        def compute_loss(either, rank, step=step):
            batch = draw_batch(name, step, rank, labels=False)
            logits = either(**batch).logits[:, :-1]
            return functional.cross_entropy(logits.mT, batch["input_ids"][:, 1:])

        backward_on_both(model, oracle, compute_loss)
        yield


def run_loops(name, zero, loops):
    model, oracle = compile_beside_eager(models.build(name), zero=zero)
    for loop in loops:
        for _ in loop(name, model, oracle):
            assert_gradients_match(model, oracle)
            model.zero_grad()
            oracle.zero_grad()
    assert dsx.explain(model).compiles <= 2, dsx.explain(model)


LOOPS = [use_twenty_shapes, accumulate, run_two_forwards, add_a_loss_from_the_logits]


@pytest.mark.parametrize(
    ("name", "zero", "ranks"),
    [
        ("llama", 3, 2),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("gpt2", 3, 3),
                ("qwen3", 2, 2),
                ("bert", 1, 2),
                ("t5", 3, 2),
                ("vit", 3, 2),
                ("llama", 0, 2),
            ]
        ),
    ],
)
def test_shapes_and_loops_cost_at_most_two_compiles(name, zero, ranks):
    launch(ranks, run_loops, name, zero, LOOPS)


def test_a_model_called_without_labels():
    launch(2, run_loops, "gpt2", 3, [compute_the_loss_outside])


def weigh_micro_batches(zero):
    model, oracle = compile_beside_eager(models.build("llama"), zero=zero)
    batches = [
        [
            models.batch("llama", 2, 4 + 3 * i + r, 7 * r + i, padded=True)
            for i in range(3)
        ]
        for r in range(count_ranks())
    ]
    batches[0][1]["labels"].fill_(-100)
    loss = dsx.forward_backward(model, batches[get_rank()])

    everything = [batch for own in batches for batch in own]
    targets = sum(int((b["labels"][:, 1:] != -100).sum()) for b in everything)
    expected = sum(oracle(**b, num_items_in_batch=targets).loss for b in everything)
    expected.backward()
    torch.testing.assert_close(loss, expected)
    assert_gradients_match(model, oracle)


@pytest.mark.parametrize("zero", [1, 3])
def test_forward_backward_gives_the_gradient_of_one_large_batch(zero):
    launch(2, weigh_micro_batches, zero)


class _Feedback(torch.autograd.Function):
    """Sends the gradient back through other weights than the forward's."""

    @staticmethod
    def forward(ctx, x, weight, feedback):
        ctx.save_for_backward(x, feedback)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, feedback = ctx.saved_tensors
        return grad @ feedback.T, x.T @ grad, x.T @ grad


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen = nn.Linear(12, 12), nn.Linear(12, 12)
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(12)
        self.weight, self.feedback = map(nn.Parameter, torch.randn(2, 12, 12))
        self.tied = nn.Linear(12, 12)
        self.tied.weight = self.first.weight

    def forward(self, x):
        hidden = self.norm(self.frozen(self.first(x).tanh()))
        return self.tied(_Feedback.apply(hidden, self.weight, self.feedback))


def train_then_evaluate(zero):
    model, oracle = compile_beside_eager(Unusual(), zero=zero)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, oracle)]
    x = torch.randn(count_ranks(), 5, 12, generator=torch.Generator().manual_seed(1))
    for step in range(3):
        if step == 2:
            model.frozen.requires_grad_(True)
            oracle.frozen.requires_grad_(True)
        backward_on_both(model, oracle, lambda m, rank: m(x[rank]).square().mean())
        assert_gradients_match(model, oracle)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        assert_tensors_match(*({"output": m.eval()(x[0])} for m in (model, oracle)))
    assert model.norm.num_batches_tracked == 3


@pytest.mark.parametrize("zero", [2, 3])
def test_tied_frozen_buffers_and_a_custom_backward(zero):
    launch(2, train_then_evaluate, zero)


def use_dropout():
    """The gradient must be that of the very masks which the forward drew."""
    dropouts = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}
    model = dsx.compile(models.build("gpt2", **dropouts).double(), zero=3)
    tokens = models.batch("gpt2", 3, 9)["input_ids"]

    def compute_loss(seed):
        torch.manual_seed(seed)
        return model(input_ids=tokens).logits.square().mean()

    def add_over_ranks(value):
        value = value.detach().clone()
        torch.distributed.all_reduce(value)
        return value.item()

    loss = compute_loss(0)
    loss.backward()
    assert compute_loss(0) == loss != compute_loss(1)
    assert add_over_ranks(loss) != 2 * loss.item(), "the ranks drew the same masks"
    slope = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]) ** 2
    torch.optim.SGD(model.parameters(), lr=1e-7).step()
    fall = add_over_ranks(loss - compute_loss(0)) / count_ranks()
    assert fall / 1e-7 == pytest.approx(slope.item(), rel=1e-3)


def test_dropout_is_the_same_forward_and_backward():
    launch(2, use_dropout)


class _AuxiliaryLoss(torch.autograd.Function):
    """Gives `loss` a gradient of 1 whenever `x` gets any, as expert layers do."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


class Awkward(nn.Module):
    """`len` makes the rows static, and one row needs no sum for `position`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.position = nn.Parameter(torch.randn(1, 16, 16))
        self.a, self.b, self.gate = (nn.Parameter(torch.randn(16, 16)) for _ in "abc")
        for name in ("last", "total", "rows"):
            self.register_buffer(name, torch.ones(()))

    def forward(self, x):
        self.last.copy_(self.total)
        self.total.zero_()
        self.rows += x.shape[0]
        hidden = x.view(len(x), 16, 16) + self.position
        hidden = hidden + torch.tanh(x @ self.a) @ self.b
        balance = (x @ self.gate).square().mean()
        return _AuxiliaryLoss.apply(hidden, balance), hidden, balance


def train_with_other_graphs():
    model, oracle = compile_beside_eager(Awkward(), zero=3)
    x = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(1))
    for step, output in enumerate((0, 1, 0)):

        def compute_loss(either, rank, step=step, output=output):
            rows = 1 if rank == step % 2 else 3
            return either(x[:rows])[output].square().mean()

        backward_on_both(model, oracle, compute_loss)
        assert_gradients_match(model, oracle)
        assert_weights_match(model, oracle)
        assert (model.gate.grad is None) == (output == 1)
        model.zero_grad()
        oracle.zero_grad()


def test_ranks_with_different_graphs_buffers_and_an_auxiliary_loss():
    launch(2, train_with_other_graphs)
