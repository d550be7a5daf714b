"""What cannot be captured runs eagerly, and trains as one eager process does."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import breaking
import dsx
import models
from breaking import WIDTH, Branch, Item, Masked, Net, Odd, make_batch
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    get_rank,
    train_on_both,
)
from launch import launch

COMMON = "Remembers Masked Foreign Reentrant"
RARER = "Remembers Branch Item BackwardReads Draws InPlace Checkpointed Strided"


def _train(model, oracle, steps=2):
    """Each step and rank has its own length. Decay shows a gradient of zeros."""

    def compute_loss(model, rank, step):
        return model(**make_batch(2 * step + rank, 2, 4 + step + rank))

    train_on_both(model, oracle, compute_loss, steps, weight_decay=0.1)


def _accumulate(model, oracle):
    own, ranks = dsx.data_shard(model)
    batches = [
        [make_batch(3 * r + i, 2, 4 + i) for i in range(3)] for r in range(ranks)
    ]
    loss = dsx.forward_backward(model, batches[own])
    counts = [[(batch["labels"] >= 0).sum() for batch in each] for each in batches]
    pairs = list(zip(sum(batches, []), sum(counts, []), strict=True))  # noqa: RUF017
    expected = sum(oracle(**b) * n for b, n in pairs) / sum(n for _, n in pairs)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_gradients_match(model, oracle)
    model.zero_grad()
    oracle.zero_grad()


def _list_breaks(model):
    lines = map(str.split, dsx.explain(model).details)
    return [words[2].strip("`") for words in lines if words[:2] == ["graph", "break:"]]


def _compile(build, **options):
    torch.manual_seed(0)
    return compile_beside_eager(build(), **options)


def _check_kinds(names):
    kinds = [getattr(breaking, name) for name in names.split()]
    model, oracle = _compile(lambda: Net(*(k() for k in kinds), nn.Tanh()), zero=3)
    _train(model, oracle)
    # The first has side effects, which need no break.
    assert _list_breaks(model) == [f"layers.{i}.inner" for i in range(1, len(kinds))]
    assert dsx.explain(model).compiles == 1
    return model.layers[0].inner.lengths


@pytest.mark.parametrize("names", [COMMON, pytest.param(RARER, marks=pytest.mark.full)])
def test_each_kind_of_break_costs_one_module(names):
    # Neither a trace nor a probe has left anything behind.
    assert launch(2, _check_kinds, names) == [[4, 5], [5, 6]]


def _check_strategy(options):
    model, oracle = _compile(
        lambda: Net(Branch(), Masked(), Item(), Branch()), **options
    )
    _accumulate(model, oracle)
    _train(model, oracle)
    assert dsx.explain(model).graph_breaks == 4


STRATEGIES = [
    (2, {"pp": 2}),
    *(
        pytest.param(ranks, options, marks=pytest.mark.full)
        for ranks, options in [
            (1, {"recompute": "full"}),
            (2, {"zero": 0}),
            (2, {"zero": 1}),
            (2, {"zero": 2}),
            (2, {"zero": 3, "recompute": "full"}),
            (2, {"zero": 3, "memory_budget": "1GiB"}),
            (2, {"tp": 2}),
            (2, {"pp": 2, "schedule": "zbv"}),
            (2, {"pp": 2, "schedule": "interleaved"}),
            (4, {"pp": 2, "zero": 3, "schedule": "zb"}),
            (4, {"tp": 2, "zero": 2}),
        ]
    ),
]


@pytest.mark.parametrize(("ranks", "options"), STRATEGIES, ids=str)
def test_breaks_under_a_strategy(ranks, options):
    launch(ranks, _check_strategy, options)


class Selects(nn.Module):
    def forward(self, x):
        return x[x > 0][1:]


class Pools(Odd):
    def __init__(self):
        super().__init__()
        self.select = Selects()

    def forward(self, x):
        return self.a(x) * self.select(self.b(x)).mean()


class Surprises(nn.Module):
    """Its shape depends on values that no probe has."""

    def forward(self, x):
        return x[:, :2] if x.max() > 50 else x


class Surprised(Odd):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = Surprises(), nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, x):
        x = self.norm(self.a(x).mT).mT
        # Only batches of length 6 surprise it, so one rank at a time.
        return (
            x
            + self.inner(
                self.b(x) + 100 * (torch.ones_like(x).sum(1) == 6)[:, None]
            ).mean()
            / 100
        )


class Shrinks(Odd):
    def forward(self, x):
        return self.a(x)[:, 1::2] * x.detach().max().item()


class Shrunk(Odd):
    def __init__(self):
        super().__init__()
        self.inner = Shrinks()

    def forward(self, x):
        return x + self.inner(x).mean(1, keepdim=True)


class Leaves(Odd):
    """It leaves a loss in an attribute, and a tensor in its argument."""

    def forward(self, x, notes):
        self.penalty = self.b(x).square().mean()
        notes["sum"] = x.sum() * x.detach().min().item()
        return self.a(x)


class Collects(Odd):
    def __init__(self):
        super().__init__()
        self.inner = Leaves()

    def forward(self, x):
        notes = {}
        return self.inner(x, notes) + self.inner.penalty + notes["sum"] / 10


class Counts(Odd):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        self.scale = 1 + x.detach().abs().mean().item()
        return self.a(x)


class ReadsCount(Odd):
    def __init__(self):
        super().__init__()
        self.inner = Counts()

    def forward(self, x):
        return self.inner(x) * self.inner.scale


def _check_widening(options):
    inners = (Pools, Surprised, Shrunk, Collects, ReadsCount)
    model, oracle = _compile(lambda: Net(*(kind() for kind in inners)), **options)
    _train(model, oracle, steps=3)
    inner = ("", "", ".inner", ".inner", "")
    assert sorted(_list_breaks(model)) == [
        f"layers.{i}.inner{p}" for i, p in enumerate(inner)
    ]
    assert "`layers.0.inner.select` returns shapes that" in str(dsx.explain(model))


def test_a_break_widens_until_the_graph_around_it_fits():
    launch(2, _check_widening, {"zero": 3})


def _check_surprise_in_pipeline():
    inners = (nn.Tanh, Surprised, Branch)
    model, oracle = _compile(lambda: Net(*(kind() for kind in inners)), pp=2)
    _accumulate(model, oracle)
    assert_weights_match(model, oracle)
    assert sorted(_list_breaks(model)) == ["layers.1.inner", "layers.2.inner"]


@pytest.mark.full
def test_a_pipeline_repeats_the_step_that_a_module_spoilt():
    launch(2, _check_surprise_in_pipeline)


class Stops(Net):
    """Its own forward reads values."""

    def encode(self, tokens):
        x = self.embed(tokens)
        for number, layer in enumerate(self.layers[: 1 + int(tokens[0, 0]) % 2]):
            x = checkpoint(layer, x, use_reentrant=number == 0)
        return self.layers[3](x)


def _check_whole(options):
    inners = (nn.Tanh, nn.Tanh, nn.Tanh, breaking.Remembers)
    model, oracle = _compile(lambda: Stops(*(kind() for kind in inners)), **options)
    _train(model, oracle)
    model.eval()
    oracle.eval()
    _accumulate(model, oracle)
    report = str(dsx.explain(model))
    assert re.search(r"the model's own forward \(Stops\).*\n.*tokens.0, 0.", report)


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 3},
        *(pytest.param(o, marks=pytest.mark.full) for o in ({}, {"pp": 2}, {"tp": 2})),
    ],
    ids=str,
)
def test_a_model_that_breaks_in_its_own_forward(options):
    launch(2, _check_whole, options)


class Fails(Odd):
    def forward(self, x):
        if x.shape[1] == 9 and x.sum().item() != 0:
            return [][0]
        return self.a(x) * x.detach().max().item()


def _check_failure():
    model, oracle = _compile(lambda: Net(Fails()), zero=3)
    _train(model, oracle, steps=1)
    kind, text = (
        (dsx.Error, "rank 1 raised IndexError")
        if get_rank() == 0
        else (IndexError, "range")
    )
    with pytest.raises(kind, match=text):
        model(**make_batch(0, 2, 8 + get_rank()))
    _train(model, oracle, steps=1)


def test_an_error_in_an_eager_module_reaches_all_ranks_and_training_goes_on():
    launch(2, _check_failure)


def test_the_report_has_reason_line_and_cost():
    model, _ = _compile(lambda: Net(Branch()))
    model(**make_batch(0))
    report = str(dsx.explain(model))
    assert "graph break: `layers.0.inner` (Branch)" in report
    assert "breaking.py:" in report
    assert "if x[0, 0, 0] > 0 else self.b(x).tanh()`: Python reads" in report
    assert "576 B of weights (23%) are gathered as a unit; its last forward" in report


def test_fullgraph_makes_a_break_an_error():
    model = dsx.compile(Net(Branch()), fullgraph=True)
    with pytest.raises(dsx.Error, match=r"breaking.py:\d+: .*Python reads"):
        model(**make_batch(0))


def test_two_forwards_and_two_backwards_of_one():
    model, oracle = _compile(lambda: Net(Branch(), Item()))
    for each in (model, oracle):
        first, second = (each(**make_batch(seed)) for seed in (0, 1))
        first.backward(retain_graph=True)
        (first + 2 * second).backward()
    assert_gradients_match(model, oracle)
    with torch.inference_mode():
        torch.testing.assert_close(model(**make_batch(2)), oracle(**make_batch(2)))


class Clamps(Odd):
    def forward(self, x):
        self.a.weight.data.clamp_(-0.1, 0.1)
        return self.a(x) * x.detach().max().item()


def _check_edits():
    model, oracle = _compile(lambda: Net(Clamps()), zero=3)
    _train(model, oracle)
    assert "changes the parameter `layers.0.inner.a.weight` in place" in str(
        dsx.explain(model)
    )


def test_a_forward_that_changes_a_parameter():
    launch(2, _check_edits)


class Chatters(Odd):
    def forward(self, x):
        assert x.isfinite().all()
        assert not x.isnan().any(), f"NaN among {x}"
        if x.abs().max().item() > 1e3 or torch.equal(x, x + 1):
            raise ValueError("too large")
        if (x > 100).any():
            warnings.warn(f"large: {x.max().item():.1f}", stacklevel=1)
        print(f"mean {x.mean():.2f}, spread {x.std().item():.2f}")
        x = x + torch.distributions.Normal(x, 1.0).log_prob(x * 0.5)
        skips = torch.rand([]) < 0.0
        return x if skips else self.a(x)


def test_asserts_logging_and_certain_draws_do_not_break():
    torch.manual_seed(0)
    layers = nn.Sequential(Chatters(), Chatters())
    model, oracle = compile_beside_eager(layers, fullgraph=True)
    x = torch.randn(2, 3, WIDTH)
    with pytest.warns(UserWarning, match="this logging needs a tensor's values"):
        backward_on_both(model, oracle, lambda m, _: m(x).square().sum())
    assert_gradients_match(model, oracle)
    assert "this logging needs a tensor's values" in str(dsx.explain(model))
    with pytest.raises(dsx.Error, match=r"`assert x.isfinite\(\).all\(\)` has tripped"):
        model(x / 0)
    with pytest.raises(dsx.Error, match=r"py:\d+: `if x.abs.*` has tripped"):
        model(x * 1e4)


class Gate(nn.Module):
    """Wraps a module of a model from transformers."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden_states, **keywords):
        scale = 1.0 if hidden_states[0, 0, 0] > 0 else 0.5
        return self.inner(hidden_states * scale, **keywords)


def _check_llama(options, checkpoints):
    def build():
        model = models.build("llama")
        first, second = model.model.layers
        first.self_attn, second.mlp = Gate(first.self_attn), Gate(second.mlp)
        if checkpoints:
            models.enable_checkpointing(model)
        return model

    model, oracle = _compile(build, **options)
    for length in (6, 9):
        backward_on_both(
            model,
            oracle,
            lambda m, rank, n=length: m(**models.batch("llama", 2, n, seed=rank)).loss,
        )
    assert_gradients_match(model, oracle)
    assert _list_breaks(model) == ["model.layers.0.self_attn", "model.layers.1.mlp"]
    assert dsx.explain(model).compiles == 1


@pytest.mark.full
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("options", [{"zero": 3}, {"sp": 2}, {"tp": 2}], ids=str)
def test_an_eager_attention_layer_fills_the_cache(options, checkpoints):
    launch(2, _check_llama, options, checkpoints)


class Clips(Item):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return y


def _check_precision(precision):
    inners = (breaking.Foreign, Clips)
    model, oracle = _compile(
        lambda: Net(*(kind() for kind in inners)), zero=3, precision=precision
    )
    for each in (model, oracle):
        each(**make_batch(0)).backward()
    with dsx.gathered(model, grads=True):
        for own, wanted in zip(model.parameters(), oracle.parameters(), strict=True):
            if wanted.grad is None:
                assert own.grad is None
            else:
                assert (own.grad - wanted.grad).norm() <= 0.1 * wanted.grad.norm()


@pytest.mark.full
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_breaks_in_mixed_precision(precision):
    launch(2, _check_precision, precision)


class Head(nn.Linear):
    def forward(self, x, labels):
        chosen = (labels >= 0) & bool(x.isfinite().all())
        return nn.functional.cross_entropy(super().forward(x[chosen]), labels[chosen])


class Sparing(Net):
    def __init__(self):
        super().__init__(nn.Tanh())
        self.head = Head(WIDTH, 11)

    def forward(self, tokens, labels):
        return self.head(self.encode(tokens), labels)


def _check_eager_loss():
    model, oracle = _compile(Sparing, zero=2)
    _train(model, oracle, steps=1)
    assert _list_breaks(model) == ["head"]
    _accumulate(model, oracle)


def test_micro_batches_are_weighed_by_targets_when_the_loss_is_eager():
    launch(2, _check_eager_loss)


def test_a_fault_of_the_call_is_no_break():
    model, oracle = _compile(lambda: Net(nn.Tanh()))
    batch = make_batch(0)
    with pytest.raises(ValueError, match="to match target batch_size"):
        model(batch["tokens"], batch["labels"][:1])
    torch.testing.assert_close(model(**batch), oracle(**batch))
    assert dsx.explain(model).graph_breaks == 0


class Watches(nn.Module):
    def forward(self, x):
        self.largest = x.max().item()


class Recovers(Odd):
    def __init__(self):
        super().__init__()
        self.watch = Watches()

    def forward(self, x):
        self.watch(x)
        return self.a(x)


class Catches(Odd):
    def forward(self, x):
        try:
            assert x.min() > 0
        except AssertionError:
            return self.a(x)
        return self.b(x)


def test_hooks_handlers_and_modules_that_return_nothing():
    model, oracle = _compile(lambda: Net(Recovers(), Catches()))
    seen = []
    model.head.register_forward_hook(lambda _, x, y: seen.append(y.sum().item()))
    _train(model, oracle)
    assert _list_breaks(model) == ["layers.0.inner.watch", "layers.1.inner", "head"]
    assert len(seen) == 2
    found, expected = (each.layers[0].inner.watch.largest for each in (model, oracle))
    assert found == pytest.approx(expected, rel=1e-4)
