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


def _count(y):
    return (y >= 0).sum()


def _in_a_vector(m, z, y):
    loss = torch.zeros(3)
    for scale in range(3):
        loss[0] += _each(z * scale, y).sum() / _count(y).clamp(min=1)
        loss[1] += (z * scale).sin().sum()
    loss[0] *= 2
    return loss.sum()


def _in_chunks(m, z, y):
    """Micro-batches differ in their number of chunks."""
    loss, total = z.new_zeros(1), torch.zeros(())
    for a, b in zip(z.flatten(0, 1).split(8), y.flatten().split(8), strict=True):
        loss += a.square().sum() / (y != 1).sum()
        total += F.cross_entropy(a, b, reduction="sum")
    return loss[0] + total / (y != 2).sum()


def _row_by_row(m, z, y):
    means = [
        (a * (b != 1)[:, None]).sum() / (b != 7).sum()
        for a, b in zip(z, y, strict=True)
    ]
    shares = (z[i].square().mean() / len(z) for i in range(len(z)))
    sums = (F.cross_entropy(z[i], y[i], reduction="sum") for i in range(len(z)))
    return torch.stack(means).mean() + sum(shares) + sum(sums)


def _by_constants(m, z, y):
    rows, total, heads = z.shape[0], 72, [z.sin().mean(), z.cos().mean()]
    first = z.view(rows, -1).square().sum() / float(total)
    return first + sum(heads) / len(heads)


def _by_a_mask_with_mean_1(m, z, y):
    mask = (y != 1).float()
    return (z[..., 0] * (mask / mask.mean())).mean()


IDIOMS = {
    "a vector": _in_a_vector,
    "chunks": _in_chunks,
    "rows": _row_by_row,
    "constants": _by_constants,
    "a normalised mask": _by_a_mask_with_mean_1,
    "guarded counts": lambda m, z, y: (
        _each(z, y).sum() / torch.where(_count(y) > 0, _count(y), 1)
        + _each(2 * z, y).sum() / torch.max(_count(y), torch.tensor(1))
    ),
    "guarded terms": lambda m, z, y: (
        _entropy(z, y).nan_to_num()
        + torch.where(_count(y) > 0, _each(2 * z, y).sum() / _count(y), 0.0)
    ),
    "a vector of factors": lambda m, z, y: (
        torch.stack([_entropy(z, y), z.sum()]) * m.layers[0].bias[:2]
    ).sum(),
    "a mean times the rows": lambda m, z, y: z.square().mean() * len(z),
    "a size as ignore_index": lambda m, z, y: _entropy(
        z, y.where(y >= 0, z.size(1)), ignore_index=z.size(1)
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
    "reads",
    [pytest.param(False, marks=pytest.mark.full), True],
    ids=["compiled", "eager"],
)
@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_is_that_of_one_large_batch(name, reads):
    _check(*compile_beside_eager(Tagger(IDIOMS[name], reads)), 0, 2, 3, 9)


def _by_a_tensor_of_lengths(m, z, y):
    count = sum(len(row[row >= 0]) for row in y)
    count = torch.as_tensor([count], dtype=torch.float)
    return _each(z, y).sum() / count.clamp(min=1).item()


def _with_an_optional_term(m, z, y):
    loss, mask = 0, y < 0
    if mask.any():
        loss = (z[..., 0] * mask).sum() / mask.sum()
    return loss + _entropy(z, y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, z, y: _each(z, y)[y.flatten() >= 0].mean(),
        lambda m, z, y: _each(z, y).sum() / (y >= 0).sum().item(),
        lambda m, z, y: _each(z, y).sum() / int((y >= 0).sum()),
        lambda m, z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
        lambda m, z, y: _each(z, y).sum() / sum((y >= 0).sum(1).tolist()),
        _by_a_tensor_of_lengths,
        _with_an_optional_term,
    ],
)
def test_counts_that_python_reads(loss):
    _check(*compile_beside_eager(Tagger(loss)), 0, 4, 6, 9)


def test_an_argument_that_has_other_rows_than_the_first():
    model, oracle = compile_beside_eager(
        Tagger(lambda m, z, y, boxes: (m.layers(boxes)).sum() / boxes.shape[0])
    )
    batches = [
        x | {"boxes": torch.randn(n, 6)}
        for x, n in zip(_cut(_draw(), 0, 2, 4), (9, 3), strict=True)
    ]
    dsx.forward_backward(model, batches)
    oracle(**{k: torch.cat([x[k] for x in batches]) for k in batches[0]}).backward()
    assert_gradients_match(model, oracle)


def test_a_divisor_that_may_be_the_batch_is_refused():
    for loss, cause in [
        (lambda m, z, y, items: z.sum() / z.shape[1], "the size of dimension 1"),
        (lambda m, z, y, items: z.sum() / len(items), "the length of a list"),
    ]:
        with pytest.raises(dsx.Error, match=f"divides a sum by {cause}.*as a number"):
            _check(*compile_beside_eager(Tagger(loss)), 0, 2, 9, items=[0, 0, 0])
    model = Tagger(lambda m, z, y, notes: z.sum() / len(notes["names"]))
    with pytest.raises(dsx.Error, match="divides a sum by the length of a list"):
        _check(*compile_beside_eager(model), 0, 2, 9, notes={"names": [0, 0, 0]})
    model = Tagger(lambda m, z, y, length: z.sum() / length + z.square().mean())
    _check(*compile_beside_eager(model), 0, 2, 9, length=4)


class Listed(Tagger):
    def forward(self, items):
        return self.loss([self.layers(x) for x in items])


def test_a_list_that_may_hold_samples_or_views():
    x = _draw()["x"]
    samples, views = list(x), (x, x.flip(1))

    def check(loss, whole, parts):
        model, oracle = compile_beside_eager(Listed(loss))
        dsx.forward_backward(model, [{"items": part} for part in parts])
        oracle(whole).backward()
        assert_gradients_match(model, oracle)

    def each(zs):
        return sum(z.square().mean() for z in zs)

    def largest(zs):
        return torch.stack([z.max() for z in zs]).sum() / len(zs) / 2

    check(lambda zs: torch.cat(zs).square().mean(), samples, [samples[:2], samples[2:]])
    for loss in (each, largest):
        with pytest.raises(dsx.Error, match="list holds samples or views"):
            check(loss, samples, [samples[:2], samples[2:]])

    # The two remedies.
    check(each, views, [tuple(v[:2] for v in views), tuple(v[2:] for v in views)])
    model, oracle = compile_beside_eager(Listed(each))
    for part in (samples[:2], samples[2:]):
        model(part).backward()
    oracle(samples).backward()
    assert_gradients_match(model, oracle)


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
    check_layouts(lambda: Tagger(_with_an_optional_term), [{"zero": 3}], check)
    check_layouts(lambda: Tagger(_carries), [{"pp": 2}], _check_turns)


@on_ranks(2)
def test_a_rank_that_is_compiled_beside_an_eager_peer():
    def check(model, oracle):
        index = dsx.data_shard(model)[0]
        model.reads = index == 1
        for _ in range(2):
            model.zero_grad()
            oracle.zero_grad()
            _check(model, oracle, *[(0, 2, 5, 6), (6, 9)][index])

    check_layouts(lambda: Tagger(_in_place), [{}, {"zero": 3}], check)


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


@on_ranks(2)
def test_a_parameter_that_the_loss_reaches_through_another_tensor():
    model, oracle = compile_beside_eager(nn.Linear(6, CLASSES))
    oracle.load_state_dict(model.state_dict())
    own, plain = (nn.Parameter(torch.ones(())) for _ in range(2))
    scale, whole = own.exp(), _draw()
    (batch,) = _cut(whole, *[(0, 6), (6, 9)][dsx.data_shard(model)[0]])
    dsx.forward_backward(
        model, [(batch["x"], batch["y"])], lambda z, y: _entropy(z * scale, y)
    )
    _entropy(oracle(whole["x"]) * plain.exp(), whole["y"]).backward()
    torch.testing.assert_close(own.grad, plain.grad)
