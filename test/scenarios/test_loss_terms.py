"""`dsx.forward_backward` gives the gradient of one large batch, whatever the loss."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import dsx
import models
from eager import assert_gradients_match, assert_tensors_match, compile_beside_eager
from ranked import check_layouts, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:dsx runs all of")
CLASSES = 5


class Tagger(nn.Module):
    def __init__(self, loss, reads=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, CLASSES))
        self.loss, self.reads = loss, reads

    def forward(self, x, y, **others):
        z = self.layers(x)
        if self.reads:
            self.largest = z.max().item()
        return self.loss(self, z, y, **others)


def _draw(rows=9):
    """The first two rows have no targets, and the next few."""
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(CLASSES, (rows, 4), generator=generator)
    y[:2], y[2:5, 1:] = -100, -100
    return {"x": torch.randn(rows, 4, 6, generator=generator), "y": y}


def _cut(batch, *bounds):
    return [
        {k: v[a:b] for k, v in batch.items()} for a, b in itertools.pairwise(bounds)
    ]


def _entropy(z, y, **keywords):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **keywords)


def _each(z, y):
    return _entropy(z, y, reduction="none")


def _in_place(m, z, y):
    loss = _entropy(z, y)
    loss += 0.1 * z.square().sum()
    loss *= 2
    loss -= z.sin().mean() + 1
    return loss


def _by_a_float(m, z, y):
    scale = 1.0 / z.shape[0]
    return _each(z, y).sum() * scale


def _by_len(m, z, y):
    tokens = len(z) * 4
    return _each(z, y).sum() / tokens + z.sum() / 2 + 0.01 * z.cos().sum()


LOSSES = {
    "weighted classes": lambda m, z, y: _entropy(z, y, weight=torch.arange(1.0, 6)),
    "a sum": lambda m, z, y: _entropy(z, y, reduction="sum"),
    "a count by hand": lambda m, z, y: _each(z, y).sum() / (y >= 0).sum(),
    "a clamped count": lambda m, z, y: (
        _each(z, y).sum() / (y >= 0).type_as(z).sum().clamp(min=1)
    ),
    "a sum of means": lambda m, z, y: z.square().mean((1, 2)).sum(0) + z.sum(0).mean(),
    "by a size": lambda m, z, y: z.square().sum() / y.numel() + z.sum() / z.shape[-1],
    "by a reciprocal": lambda m, z, y: z.sum() * (1 / (y != 1).sum()),
    "by a mean": lambda m, z, y: (
        (z[..., 0] * (y != 1)).mean() / (y != 1).float().mean()
    ),
    "a squared norm": lambda m, z, y: z.norm() ** 2,
    "by a float": _by_a_float,
    "by len": _by_len,
    "in place": _in_place,
    "stacked": lambda m, z, y: torch.stack([_entropy(z, y), z.sum(), z.mean()]).sum(),
    "a penalty": lambda m, z, y: z.square().sum() + m.layers[0].weight.square().sum(),
    "a learned factor": lambda m, z, y: (
        (_entropy(z, y) + z.sum()) * m.layers[0].bias[0]
    ),
}


def _check(model, oracle, *bounds, **shared):
    whole = _draw()
    loss = dsx.forward_backward(model, [x | shared for x in _cut(whole, *bounds)])
    expected = oracle(**whole, **shared)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_gradients_match(model, oracle)


@pytest.mark.parametrize("reads", [False, True], ids=["compiled", "eager"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_that_of_one_large_batch(name, reads):
    model, oracle = compile_beside_eager(Tagger(LOSSES[name], reads))
    _check(model, oracle, 0, 2, 5, 9)
    assert dsx.explain(model).graph_breaks == reads


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, z, y: _each(z, y)[y.flatten() >= 0].mean(),
        lambda m, z, y: _each(z, y).sum() / (y >= 0).sum().item(),
        lambda m, z, y: _each(z, y).sum() / int((y >= 0).sum()),
        lambda m, z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    ],
)
def test_counts_that_python_reads(loss):
    _check(*compile_beside_eager(Tagger(loss)), 0, 4, 6, 9)


def test_eager_micro_batches_whose_effects_cannot_be_rehearsed(tmp_path):
    with (tmp_path / "log").open("w+") as file:
        model = Tagger(
            lambda m, z, y: _entropy(z, y) + 0 * file.write(f"{len(z)}"), True
        )
        _check(*compile_beside_eager(model), 0, 2, 5, 9)
        file.seek(0)
        assert file.read() == "2349"


def test_a_number_that_the_caller_passes_is_no_count():
    model = Tagger(lambda m, z, y, total: _each(z, y).sum() / total + 0 * len(z))
    _check(*compile_beside_eager(model), 0, 3, 6, 9, total=12)


def test_num_items_in_batch():
    model, oracle = compile_beside_eager(models.build("gpt2"))
    whole = models.batch("gpt2", 4, 6, padded=True)
    dsx.forward_backward(
        model, [x | {"num_items_in_batch": 9} for x in _cut(whole, 0, 1, 4)]
    )
    oracle(**whole, num_items_in_batch=9).loss.backward()
    assert_gradients_match(model, oracle)


def test_the_report_says_what_each_term_got():
    model = Tagger(lambda m, z, y: _entropy(z, y) + z.sum() + z.max() + z.mean())
    dsx.forward_backward(dsx.compile(model), _cut(_draw(), 0, 5, 9))
    lines = [
        line for line in dsx.explain(model).details if "term of the loss at" in line
    ]
    assert [line.rpartition(": ")[2] for line in lines] == [
        "weighted by its targets",
        "a sum, not weighted",
        "weighted by rows",
        "weighted by the elements of its mean",
    ]


def _carries(m, z, y):
    m.calls += 1
    state = (z.mean(0) + m.state).tanh()
    m.state = state.detach()
    return state.square().mean() * m.calls


def _check_turns(model, oracle):
    for each in (model, oracle):
        each.calls, each.state = 0, torch.zeros(4, CLASSES)
    room = {key: torch.empty_like(value[:3]) for key, value in _draw().items()}

    def list_batches():
        for batch in _cut(_draw(), 0, 3, 6, 9):
            yield {key: room[key].copy_(value) for key, value in batch.items()}

    dsx.forward_backward(model, list_batches())
    for batch in _cut(_draw(), 0, 3, 6, 9):
        (oracle(**batch) / 3).backward()
    assert_gradients_match(model, oracle)
    torch.testing.assert_close((model.calls, model.state), (3, oracle.state))


@pytest.mark.parametrize("reads", [False, True], ids=["compiled", "eager"])
def test_micro_batches_see_the_state_in_turn(reads):
    _check_turns(*compile_beside_eager(Tagger(_carries, reads)))


def test_no_loss():
    with pytest.raises(dsx.Error, match="no scalar loss"):
        dsx.forward_backward(
            dsx.compile(nn.Linear(4, 4)), [{"input": torch.ones(2, 4)}]
        )


@on_ranks(2)
def test_terms_over_ranks_and_stages():
    def check(model, oracle):
        index, count = dsx.data_shard(model)
        _check(model, oracle, *[(0, 2, 5, 9), (0, 2, 5, 6), (6, 9)][index + count - 1])

    warnings.simplefilter("ignore")
    check_layouts(lambda: Tagger(_in_place), [{"zero": 3}, {"pp": 2}], check)
    check_layouts(lambda: Tagger(_in_place, reads=True), [{"zero": 3}], check)
    check_layouts(lambda: Tagger(_carries), [{"pp": 2}], _check_turns)


class Head(nn.Linear):
    def forward(self, z, y):
        return _entropy(super().forward(z), y)


@on_ranks(2)
def test_the_parameters_of_a_loss_function_are_trained_alike():
    model, oracle = compile_beside_eager(nn.Linear(6, 6), zero=3)
    oracle.load_state_dict(model.state_dict())
    index, whole = dsx.data_shard(model)[0], _draw()
    torch.manual_seed(0)
    plain = Head(6, CLASSES)
    head = Head(6, CLASSES) if index else copy.deepcopy(plain)
    own = [(x["x"], x["y"]) for x in _cut(whole, *[(0, 3, 6), (6, 9)][index])]
    for _ in range(2):
        dsx.forward_backward(model, own, head)
        plain(oracle(whole["x"]), whole["y"]).backward()
    assert_gradients_match(model, oracle)
    assert_tensors_match(
        *({n: p.grad for n, p in m.named_parameters()} for m in (head, plain))
    )
