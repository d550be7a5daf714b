"""A graph is refused once anything that it assumed has changed, and only then."""

import dataclasses
import json
import types

import pytest
import torch
from torch import nn

from op_cases import Function
from oracle import Captured, Pair, capture

TEMPERATURE = 2.0


class Settings:
    def __init__(self):
        self.shift, self.unread = 1.0, 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.dropout = nn.Dropout(1.0)
        self.register_buffer("offset", torch.ones(4))
        self.scale, self.unread = 2.0, 0
        self.factors = [1.0, 2.0]
        self.settings = Settings()
        self.options = types.SimpleNamespace(table={"power": 2})

    def forward(self, x, negate=False):
        y = (self.dropout(x) + self.linear(x)) * self.scale + self.offset
        y = y ** self.options.table["power"] * sum(self.factors) / TEMPERATURE
        y = y + self.settings.shift + getattr(self, "extra", 0)
        return -y if negate else y


@pytest.fixture
def pair():
    pair = Pair(Model())
    pair.check(torch.randn(3, 4))
    return pair


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.eval(), "in `dropout`: `dropout` is given False, not True"),
        (lambda m: setattr(m, "scale", 3.0), "`mul` is given 3.0, not 2.0"),
        (lambda m: setattr(m, "extra", 1), "`add` is given 1, not 0"),
        (lambda m: setattr(m.settings, "shift", 0.0), "is given 0.0, not 1.0"),
        (lambda m: m.options.table.update(power=3), "is given 3, not 2"),
        (lambda m: m.factors.append(1.0), "is given 4.0, not 3.0"),
        (lambda m: setattr(m.linear, "bias", None), "None, not `linear.bias`"),
        (lambda m: m.linear.bias.requires_grad_(False), "requires_grad of `linear.b"),
        (lambda m: setattr(m, "offset", torch.ones(1)), "the shape of `offset`"),
        (lambda m: m.linear.register_forward_hook(lambda *a: -a[2]), "calls `neg`"),
        (lambda m: setattr(m.linear, "forward", torch.sin), "`sin`, not `linear`"),
    ],
)
def test_changes_to_the_model(pair, change, reason):
    for model in pair.models:
        change(model)
    pair.check(torch.randn(5, 4))
    (miss,) = pair.captured.misses
    assert reason in miss


def test_changes_to_the_call(pair, monkeypatch):
    def find_miss(*args, **kwargs):
        pair.check(*args, **kwargs)
        del pair.graphs[1:]
        return pair.captured.misses.pop()

    x = torch.ones(3, 4)
    assert "goes on to `neg`" in find_miss(x, negate=True)
    assert "requires_grad of `args.0`" in find_miss(x.clone().requires_grad_())
    assert "layout in memory of `args.0`" in find_miss(torch.ones(4, 3).t())
    assert "3 dimensions" in find_miss(x[None])
    assert "args.0.shape[0] >= 1" in find_miss(x[:0])
    with torch.no_grad():
        assert "gradient mode" in find_miss(x)
    pair.tolerance = 2e-2
    with torch.autocast("cpu"):
        assert "autocast" in find_miss(x)
    monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
    assert "test_guards.py" in find_miss(x)


def test_changes_that_do_not_matter(pair):
    for model in pair.models:
        model.unread = model.settings.unread = model.new = 1
        model.scale = float("2")
        model.offset = torch.zeros(4)
        model.linear.register_forward_hook(lambda *_: None)
    pair.check(torch.ones(9, 4), negate=0)
    assert len(pair.graphs) == 1


def test_hooks_that_ask_for_a_gradient_again_cost_no_graph(pair):
    for _ in range(3):
        for model in pair.models:
            model.linear.register_forward_hook(lambda *args: args[2].requires_grad_())
        pair.check(torch.ones(9, 4))
    assert len(pair.captured.misses) == 1


def test_an_argument_that_nothing_reads_costs_no_graph():
    pair = Pair(Function(lambda x, *others: x * 2))
    for step in range(1, 4):
        pair.check(torch.ones(3), step, torch.ones([2] * step))
    assert len(pair.graphs) == 1


def test_graphs_that_share_a_start_take_turns():
    pair = Pair(Function(lambda x, turn: [x.sin(), x.cos(), x.tanh()][turn] * (x + 1)))
    for step in range(9):
        pair.check(torch.randn(2 + step, requires_grad=True), step % 3)
    assert len(pair.graphs) == 3


def test_python_sees_what_eager_pytorch_shows():
    def forward(x):
        y = x.t() * 2
        shown = [type(y), y.shape, y.stride(), y.requires_grad, y.dtype, x.note]
        sizes = json.dumps({"rows": x.shape[0], "half": y.numel() / 2})
        return [
            *shown,
            sizes,
            f"{x.size(0):03}",
            isinstance(y.shape[0], int),
            {x.size(0): 1},
        ]

    model = Captured(Function(forward))
    for rows in (3, 5):
        x = torch.ones(rows, 2)
        x.note = rows
        assert model(x) == forward(x)
    assert len(model.graphs) == 1


def test_a_size_from_an_earlier_call_is_a_plain_number():
    class Remembers(nn.Module):
        last = 1

        def forward(self, x):
            last, self.last = self.last, x.shape[0]
            return x.new_ones(last) * x.shape[0]

    pair = Pair(Remembers())
    for rows in (3, 4, 4, 6, 3):
        pair.check(torch.ones(rows))


def test_ops_that_cpp_calls():
    def forward(x):
        return torch.vmap(lambda row: row.sin() @ row)(x * 2)

    pair = Pair(Function(forward))
    for rows in (3, 3, 4):
        pair.check(torch.randn(rows, 2, requires_grad=True))
    assert len(pair.graphs) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x,
        lambda x: x * 2 if x.shape[0] > 1 else x,
        lambda x: x * min(x.shape[0], 2),
        lambda x: x.squeeze(0),
        lambda x: x.squeeze(),
        torch.squeeze_copy,
        lambda x: x[:2],
        lambda x: x[-2:],
        lambda x: x[1:].sum(),
        lambda x: x * len(x),
        lambda x: x.split(2),
        lambda x: x.chunk(2),
        lambda x: x.view(-1, 2).sum(0),
    ],
)
@pytest.mark.parametrize("order", [(5, 1, 2), (1, 2, 5)])
def test_code_that_depends_on_the_number_of_rows(function, order):
    pair = Pair(Function(function))
    for rows in order:
        pair.check(torch.randn(rows, 4, requires_grad=True))


def test_sizes_that_were_equal_by_chance_part():
    pair = Pair(Function(lambda x, y: x @ y.T))
    for rows in [(3, 3), (3, 5), (6, 2), (4, 4)]:
        pair.check(torch.randn(rows[0], 4), torch.randn(rows[1], 4))
    assert len(pair.graphs) == 2


def test_a_row_that_broadcasts():
    pair = Pair(Function(torch.add))
    for rows in [(1, 1), (3, 1), (1, 3), (5, 5)]:
        pair.check(*(torch.randn(n, 4, requires_grad=True) for n in rows))


def test_image_sizes_are_static_until_they_vary():
    pair = Pair(nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.AdaptiveAvgPool2d(1)))
    for side in (8, 11, 14):
        pair.check(torch.randn(2, 3, side, side))
    assert "f32[s0, 3, 8, 8]" in pair.graphs[0].mlir()
    assert len(pair.graphs) == 2


def test_a_length_that_only_enters_arithmetic_is_not_static():
    pair = Pair(Function(lambda x: x.sum() / len(x)))
    for rows in range(2, 7):
        pair.check(torch.randn(rows, requires_grad=True))
    assert len(pair.graphs) == 2


def test_static_sizes_are_reported():
    model = Captured(Function(lambda x: x.view(len(x), -1)))
    model(torch.ones(3))
    model(torch.ones(4))
    assert "dimension 0 of `args.0` is static" in model.graphs[1].remarks[0]
    model = Captured(Function(lambda x: x.new_ones(2 ** x.shape[0])))
    assert model(torch.ones(3)).shape == (8,)
    assert "shapes are static" in model.graphs[0].remarks[0]


def test_containers_and_sizes_come_back():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Result:
        parts: dict
        shape: torch.Size

    model = Captured(Function(lambda b: Result({"y": [b["x"] * 2, "z"]}, b["x"].shape)))
    model({"x": torch.ones(2, 3)})
    result = model({"x": torch.ones(4, 5)})
    assert isinstance(result, Result)
    assert result.shape == torch.Size([4, 5])
    assert result.parts["y"][0].sum() == 40
    assert result.parts["y"][1] == "z"
    assert len(model.graphs) == 1


def test_parameters_whose_data_cannot_be_read():
    class Sealed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise AssertionError(f"{func} touched a parameter")

    model = nn.Linear(4, 2, bias=False)
    sealed = torch.Tensor._make_wrapper_subclass(Sealed, (2, 4), requires_grad=True)
    sealed._is_param = True
    model.weight = sealed
    graph = capture(model, torch.ones(3, 4))
    assert graph.fit({"args.0": torch.ones(5, 4)}).symbols == [5]
    assert "dsx.gradient @weight" in graph.mlir()


def test_a_length_that_is_padded_to_chunks_stays_a_symbol():
    class Chunked(nn.Linear):
        def forward(self, x):
            padding = (4 - x.shape[0] % 4) % 4
            chunks = nn.functional.pad(x, (0, 0, 0, padding)).reshape(-1, 4, 3)
            sums = [super().forward(chunks[0]).cumsum(0)]
            sums += [chunks[i] + sums[0] for i in range(1, chunks.shape[0])]
            return torch.cat(sums)[: x.shape[0]]

    pair = Pair(Chunked(3, 3))
    for length, graphs in ((6, 1), (7, 1), (5, 1), (8, 2), (10, 3), (11, 3)):
        pair.check(torch.randn(length, 3, requires_grad=True))
        assert len(pair.graphs) == graphs
