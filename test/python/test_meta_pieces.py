"""Off the meta device, a rank draws and reads little more than its own pieces."""

import copy
import random
import types

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dsx
from dsx.state import boxes
from dsx.state.lazy import Contents, LazyTensor
from dsx.state.meta import files
from dsx.state.meta.initializers import Initializers
from launch import launch

SHAPE = (72, 80)


def _set_data(w, other):
    w.data = other * 2


def _write_through_alias(w, other):
    w.data = alias = torch.zeros(SHAPE)
    alias.fill_(3)


def _lend_data(w, other):
    borrower = torch.empty(SHAPE)
    borrower.data = w.data
    borrower.add_(1)


def _write_one_by_one(w, other):
    for index in range(1200):
        w[index % 72, index % 80] = index / 1000


def _iterate(w, other):
    x = w.abs() + 1
    for _ in range(40):
        x = 0.5 * (x + 2 / x)
    w.copy_(x)


# These read values or move memory, which a construction on the meta device cannot.
DEFERRED_EDITS = [
    _set_data,
    _write_through_alias,
    _lend_data,
    lambda w, other: w.add_(torch.equal(w, w.clone())),
    lambda w, other: w.add_(1).detach().numpy().__iadd__(1),
]
FIXED_EDITS = [
    lambda w, other: w.mul_(3).add_(other),
    lambda w, other: w.copy_(other.sin() + w),
    lambda w, other: w[5].zero_(),
    lambda w, other: w[3:40, 7:50].fill_(2).exp_(),
    lambda w, other: w[:, 9].sub_(1),
    lambda w, other: w[::2].neg_(),
    lambda w, other: w.t().mul_(torch.arange(72.0)),
    lambda w, other: w.add_(torch.arange(80.0)),
    lambda w, other: w.view(-1)[100:200].zero_(),
    lambda w, other: w.div_(w.abs().max() + 1),
    lambda w, other: w.copy_(other.flip(0)),
    lambda w, other: w.copy_(other.bfloat16()),
    lambda w, other: w.masked_fill_(other > 1, -1),
    lambda w, other: w[:8].copy_(other[8:16]),
    lambda w, other: other.add_(w).cos_(),
]
DRAWS = [
    lambda w, other: w.normal_(),
    lambda w, other: w[10:30].uniform_(),
    lambda w, other: nn.init.trunc_normal_(w, a=-1, b=1),
    lambda w, other: w.add_(torch.randn(SHAPE)),
    lambda w, other: other.uniform_(),
]


class Edited(nn.Module):
    """Its edits run in the constructor, or else are left to the framework."""

    def __init__(self, edits, is_deferred=False):
        super().__init__()
        self.edits = edits
        self.weight = nn.Parameter(torch.empty(SHAPE))
        if not is_deferred:
            self.reset_parameters()
            self.copy = nn.Parameter(self.weight.detach().t().clone())

    @torch.no_grad()
    def reset_parameters(self):
        other = torch.ones(SHAPE) * torch.linspace(0, 2, 80)
        self.weight.fill_(0.5)
        for edit in self.edits:
            edit(self.weight, other)


def start(*args):
    with torch.device("meta"):
        model = Edited(*args)
    return dsx.compile(model)


def assert_boxes_match(lazy, whole, chance):
    for _ in range(3):
        corner = [chance.randrange(n) for n in whole.shape]
        sizes = [
            chance.randint(1, n - at) for at, n in zip(corner, whole.shape, strict=True)
        ]
        box = boxes.Box(tuple(corner), torch.empty(sizes))
        lazy.contents.source([box])
        assert box.values.equal(whole[boxes.index(corner, sizes)])


@pytest.mark.parametrize("is_deferred", [False, True])
def test_drawn_edits_give_the_constructors_values(is_deferred):
    for seed in range(30):
        chance = random.Random(seed)
        edits = chance.choices(FIXED_EDITS + DEFERRED_EDITS * is_deferred, k=4)
        lazy = start(edits, is_deferred).weight
        torch.testing.assert_close(lazy.read(), Edited(edits).weight, msg=str(seed))
        assert_boxes_match(lazy, lazy.read(), chance)


def test_pieces_and_copies_of_random_tensors_have_the_values_of_the_whole():
    for seed in range(30):
        chance = random.Random(seed)
        model = start(chance.choices(FIXED_EDITS + DRAWS * 3, k=4))
        whole = model.weight.read()
        assert_boxes_match(model.weight, whole, chance)
        assert model.copy.read().equal(whole.t()), seed


@pytest.mark.parametrize("edit", [_write_one_by_one, _iterate, *DEFERRED_EDITS])
def test_initialisers_that_no_formula_holds(edit):
    torch.testing.assert_close(start([edit], True).weight.read(), Edited([edit]).weight)


def test_a_copy_keeps_the_values_of_an_original_that_needs_memory():
    class Reading(nn.Sequential):
        def reset_parameters(self):
            if not self[0].weight.is_meta:
                self[0].weight.tolist()

    with torch.device("meta"):
        layer = nn.Linear(*SHAPE)
        model = Reading(layer, copy.deepcopy(layer))
    dsx.compile(model)
    assert model[0].weight.read().equal(model[1].weight.read())


def test_tiles_are_drawn_independently():
    weight = start([DRAWS[0]]).weight.read()
    assert weight.unique().numel() > 0.99 * weight.numel()
    assert abs(weight.mean()) < 0.05
    assert abs(weight.std() - 1) < 0.05


def build_experts():
    config = transformers.MixtralConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=8,
        num_local_experts=8,
        pad_token_id=3,
    )
    return transformers.MixtralForCausalLM(config)


class Draws(TorchDispatchMode):
    """Counts the random numbers that are drawn into memory."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if (
            torch.Tag.nondeterministic_seeded in op.tags
            and type(result) is torch.Tensor
        ):
            self.count += result.numel() * result.is_cpu
        return result


def measure_start(folder, layouts):
    """For each way to start, what the rank has drawn or read over what it holds."""
    draws, shares, states = Draws(), [], []
    read, fill = files._fill, Initializers.fill

    def count_read(file, key, own):
        draws.count += sum(box.values.numel() for box in own)
        read(file, key, own)

    def count_drawn(*args):
        with draws:
            fill(*args)

    files._fill, Initializers.fill = count_read, count_drawn
    for weights in (None, folder):
        for options in layouts:
            torch.manual_seed(0)
            with torch.device("meta"):
                model = build_experts()
            draws.count = 0
            dsx.compile(model, weights=weights, **options)
            with torch.no_grad():
                model(input_ids=torch.ones(1, 8, dtype=torch.int64), use_cache=False)
            shares.append(draws.count / (dsx.explain(model).weight_bytes / 4))
            with dsx.gathered(model):
                states.append(torch.cat([p.flatten() for p in model.parameters()]))
    stored = transformers.MixtralForCausalLM.from_pretrained(folder)
    assert all(state.equal(states[0]) for state in states[: len(layouts)])
    expected = torch.cat([p.flatten() for p in stored.parameters()])
    assert all(state.equal(expected) for state in states[len(layouts) :])
    return shares


@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=pytest.mark.full)])
def test_no_rank_draws_or_reads_much_more_than_its_share(tmp_path, ranks):
    build_experts().save_pretrained(tmp_path)
    assert any(".experts.7." in key for key in files.open_tensors(tmp_path))
    layouts = [{"zero": 3}, {"zero": 3, "ep": ranks}, {"tp": ranks}]
    for shares in launch(ranks, measure_start, tmp_path, layouts[:ranks]):
        assert all(0.8 < share <= 1.2 for share in shares), shares


def test_a_conversion_that_computes_is_made_whole_and_then_cut():
    class Doubling:
        def add_tensor(self, name, key, pattern, tensor):
            self.tensor = tensor

        def convert(self, name, model, config):
            return {name: 2 * self.tensor}

    stored, found = torch.arange(12.0).view(3, 4), torch.empty(2, 2)
    contents = Contents(lambda own: boxes.copy_from(stored, own))
    conversion = files._Conversion(Doubling(), "w", types.SimpleNamespace(config=None))
    lazy = LazyTensor(contents, stored.shape, stored.dtype, stored.device)
    conversion.inputs.append(("w", "w", lazy))
    conversion.list_results()["w"].contents.source([boxes.Box((1, 2), found)])
    assert found.equal(2 * stored[1:, 2:])
