"""A graph is refused once anything that it assumed has changed, and only then."""

import dataclasses
import types

import pytest
import torch
from torch import nn

from dsx.capture import Call, Tracer
from op_cases import Function
from oracle import Captured, Pair

TEMPERATURE = 2.0


class Settings:
    def __init__(self):
        self.shift, self.unread = 1.0, 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.dropout = nn.Dropout(0.5)
        self.register_buffer("offset", torch.ones(4))
        self.scale, self.unread = 2.0, 0
        self.factors = [1.0, 2.0]
        self.settings = Settings()
        self.options = types.SimpleNamespace(table={"power": 2})

    def forward(self, x, negate=False):
        y = self.dropout(self.linear(x)) * self.scale + self.offset
        y = y ** self.options.table["power"] * sum(self.factors) / TEMPERATURE
        y = y + self.settings.shift + getattr(self, "extra", 0)
        return -y if negate else y


@pytest.fixture
def captured():
    model = Model()
    return model, Tracer(model, model.forward).capture((torch.ones(3, 4),), {})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.eval(), "`dropout.training` changed from True to False"),
        (lambda m: setattr(m, "scale", 3.0), "`scale` changed from 2.0 to 3.0"),
        (lambda m: setattr(m, "extra", 1), "`extra` is new"),
        (lambda m: setattr(m.settings, "shift", 0.0), "`settings.shift` changed"),
        (lambda m: m.options.table.update(power=3), "`options.table.power` changed"),
        (lambda m: m.factors.append(1.0), "`factors` changed"),
        (lambda m: setattr(m, "linear", nn.Linear(4, 4)), "`linear` changed"),
        (lambda m: setattr(m.linear, "bias", None), "`linear.bias` changed"),
        (lambda m: m.linear.bias.requires_grad_(False), "requires_grad of `linear.b"),
        (lambda m: m.double(), "the dtype of `linear.weight`"),
        (lambda m: setattr(m, "offset", torch.ones(1)), "the shape of `offset`"),
        (lambda m: m.linear.register_forward_hook(print), "linear._forward_hooks"),
        (lambda m: setattr(m.linear, "forward", print), "`linear.forward` is new"),
    ],
)
def test_changes_to_the_model(captured, change, reason):
    model, graph = captured
    change(model)
    assert reason in graph.bind((torch.ones(3, 4),), {})


def test_changes_to_the_call(captured, monkeypatch):
    graph, x = captured[1], torch.ones(3, 4)
    assert "negate" in graph.bind((x,), {"negate": True})
    assert "dtype of `args.0`" in graph.bind((x.double(),), {})
    assert "requires_grad" in graph.bind((x.clone().requires_grad_(),), {})
    assert "3 dimensions" in graph.bind((x[None],), {})
    assert "args.0.shape[1]" in graph.bind((x[:, :2],), {})
    assert "args.0.shape[0] >= 1" in graph.bind((x[:0],), {})
    with torch.no_grad():
        assert "gradient mode" in graph.bind((x,), {})
    with torch.autocast("cpu"):
        assert "autocast" in graph.bind((x,), {})
    monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
    assert "`TEMPERATURE` changed" in graph.bind((x,), {})


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_library_from_another_environment_is_not_watched(folder):
    library = {"calls": 0}
    source = "def double(x):\n    return x * 2 if calls >= 0 else x"
    exec(compile(source, f"/other/{folder}/library.py", "exec"), library)
    double, x = library["double"], torch.ones(2)
    graph = Tracer(nn.Module(), lambda x: double(x)).capture((x,), {})
    library["calls"] += 1
    assert isinstance(graph.bind((x,), {}), Call)


def test_changes_that_do_not_matter(captured):
    model, graph = captured
    model.unread = model.settings.unread = model.new = 1
    model.scale = float("2")
    model.offset = torch.zeros(4)
    model.linear.register_forward_hook(print).remove()
    call = graph.bind((torch.ones(9, 4),), {})
    assert call.symbols == [9]
    assert call.inputs[1] is model.offset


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


def test_static_sizes_are_reported():
    model = Captured(Function(lambda x: x * len(x)))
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
    graph = Tracer(model, model.forward).capture((torch.ones(3, 4),), {})
    assert isinstance(graph.bind((torch.ones(5, 4),), {}), Call)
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
