"""What a checkpoint holds, and what happens when it is damaged or does not fit."""

import collections
import copy
import io
import json
import math
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dsx
from dsx.checkpoint import values, writer
from dsx.native.program import Split
from dsx.state import boxes
from dsx.state.lazy import LazyTensor
from dsx.state.places import Piece, Place

FORMAT_1 = Path(__file__).parents[1] / "formats" / "checkpoint-1"
seeded = settings(derandomize=True, deadline=None, database=None)


class Counting(nn.Sequential):
    """With a tied weight, buffers of both kinds, and extra state."""

    def __init__(self, width=7):
        super().__init__(*(nn.Linear(width, width) for _ in range(2)))
        self[1].weight = self[0].weight
        self.register_buffer("seen", torch.randint(99, ()))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.note = random.random()

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def start(steps=1, width=7, kind=dsx.optim.AdamW):
    model = dsx.compile(Counting(width))
    optimizer = kind(model.parameters())
    for _ in range(steps):
        model(torch.randn(3, width)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def copy_state(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@seeded
@given(st.lists(st.integers(1, 5), max_size=4), st.integers(4, 200), st.data())
def test_boxes_hold_a_piece_at_its_place_in_the_whole(shape, most_bytes, data):
    whole = torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
    dims = data.draw(st.sets(st.sampled_from(range(len(shape))))) if shape else ()
    indices = [
        torch.tensor(sorted(data.draw(st.sets(st.integers(0, shape[dim] - 1))))).long()
        for dim in dims
    ]
    splits = [Split(axis=0, dim=d, repeats=1, counts=(), granules=()) for d in dims]
    part = Piece(whole.shape, splits, indices)
    bounds = st.integers(0, part.shape.numel())
    first, last = sorted([data.draw(bounds), data.draw(bounds)])
    place = Place("w", whole.shape, first, last, None, 0, (0, 0), part=part)
    held, seen = place.cut(whole).contiguous(), []
    for box in boxes.list_boxes(held, place):
        for corner, found in boxes.limit(box, most_bytes):
            assert_equal(found, whole[boxes.index(corner, found.shape)])
            assert 0 < found.nbytes <= most_bytes
            seen += found.flatten().tolist()
    assert sorted(seen) == sorted(held.tolist())


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
TREES = st.recursive(
    KEYS | st.floats() | st.frozensets(st.integers(0, 7)),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS | st.tuples(KEYS), inner)
    ),
    max_leaves=8,
)


@seeded
@given(TREES)
def test_values_come_back_through_strict_json(tree):
    text = json.dumps(values.encode(tree, "extra", None), allow_nan=False)
    assert repr(values.decode(json.loads(text), None)) == repr(tree)


def test_extra_comes_back_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MOST_BOX_BYTES", 16)
    tensors = {
        1: torch.randn(3, 5).bfloat16().T,
        "1": torch.rand(4) > 0.5,
        "empty": torch.empty(0, 3),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "expanded": torch.tensor(2**60).expand(2, 2),
    }
    others = [collections.Counter([3, 3]), Path("a/b"), torch.Size([2]), np.float32(2)]
    others += [np.arange(6).reshape(2, 3).T, np.str_("a"), {4}]
    model, _ = start(0)
    dsx.save(tmp_path, model, extra=(tensors, others))
    found = dsx.load(str(tmp_path), model)
    assert_equal(found[0], tensors)
    assert {type(tensor) for tensor in found[0].values()} == {torch.Tensor}
    assert repr(found[1]) == repr(others)


def test_state_loaded_before_the_first_call_is_read_when_needed(tmp_path):
    saved = start()
    dsx.save(tmp_path / "run", *saved)
    model, optimizer = start(0)
    dsx.load(tmp_path / "run", model, optimizer)
    shutil.rmtree(tmp_path / "run")
    state = optimizer.state[model[0].weight]
    assert isinstance(state["exp_avg"], LazyTensor)
    pickled = io.BytesIO()
    torch.save(state["exp_avg"], pickled)
    expected = saved[1].state[saved[0][0].weight]
    assert_equal(torch.load(io.BytesIO(pickled.getvalue())), expected["exp_avg"])
    for each in (state, expected):
        each["exp_avg"].mul_(2)
    model(torch.ones(2, 7))
    assert type(state["exp_avg_sq"]) is torch.Tensor
    assert_equal(copy_state(model, optimizer), copy_state(*saved))


def test_a_plain_model_and_pytorch_itself_can_read_it(tmp_path):
    import torch.distributed.checkpoint as dcp

    model, _ = start()
    scale = nn.Parameter(torch.rand(()))
    dsx.save(tmp_path, model, torch.optim.SGD([*model.parameters(), scale]), extra=5)
    plain, other = Counting(), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([other, *plain.parameters()])
    assert dsx.load(tmp_path, plain, optimizer) == 5
    assert_equal([plain.state_dict(), other], [model.state_dict(), scale])

    state = {"model": {"1.weight": torch.empty(7, 7)}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, storage_reader=dsx.checkpoint.make_storage_reader(tmp_path))
    assert_equal(state["model"]["1.weight"], model[1].weight)


def test_any_damage_is_named_and_changes_nothing(tmp_path):
    dsx.save(tmp_path, *start(), extra=torch.ones(3))
    target = start()
    before = copy_state(*target), torch.get_rng_state()
    chance = random.Random(0)
    for file in list(tmp_path.iterdir()):
        data = file.read_bytes()
        damaged = [data[: len(data) // 2], b"", data + b"x", None]
        for at in [*chance.sample(range(len(data)), 40), 0, 200]:
            at %= len(data)
            damaged.append(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        for content in damaged:
            file.unlink() if content is None else file.write_bytes(content)
            with pytest.raises(dsx.Error, match="corrupt"):
                dsx.load(tmp_path, *target)
        file.write_bytes(data)
    assert_equal((copy_state(*target), torch.get_rng_state()), before)
    assert_equal(dsx.load(tmp_path, *target), torch.ones(3))


def test_what_does_not_fit_is_refused(tmp_path):
    path = tmp_path / "run"
    dsx.save(path, *start())
    model, optimizer = start()
    before = copy_state(model, optimizer)
    (tmp_path / "file").touch()
    dsx.save(tmp_path / "bare", model)
    split = [{"params": [p]} for p in model.parameters()]
    for arguments, message in [
        ((tmp_path / "none", model), "no checkpoint at .* does not exist"),
        ((tmp_path / "file", model), "is a file"),
        ((tmp_path, model), "no dsx.save into it has finished"),
        ((model, model), "takes the path of a folder first"),
        ((path, Counting(8)), r"`0.weight` is \[7, 7\] in the checkpoint and \[8, 8\]"),
        ((path, nn.Linear(7, 7)), "lacks the model's `bias`, `weight`, and has `0"),
        ((tmp_path / "bare", model, optimizer), "saved without an optimizer"),
        ((path, model, torch.optim.SGD(model.parameters())), "is AdamW, not SGD"),
        ((path, model, torch.optim.AdamW(split)), "1 parameter groups, not 3"),
        ((path, model, torch.optim.AdamW(model[0].parameters())), "in `1.bias`"),
    ]:
        with pytest.raises(dsx.Error, match=message):
            dsx.load(*arguments)
    for arguments, message in [
        ((tmp_path / "file", model), "is a file"),
        ((tmp_path / "file" / "run", model), "cannot save to .*Not a directory"),
        ((path, Counting()), "needs a compiled model"),
        ((path, model, {"step": 1}), "the optimizer is a dict"),
        ((path, model, None, {"log": [print]}), "`extra.log.0` is a builtin_func"),
        ((path, model, None, torch.eye(2).to_sparse()), "only plain, dense tensors"),
    ]:
        with pytest.raises(dsx.Error, match=message):
            dsx.save(*arguments)
    with dsx.gathered(model), pytest.raises(dsx.Error, match="call it outside"):
        dsx.save(path, model)
    assert_equal(copy_state(model, optimizer), before)

    manifest = json.loads((path / "checkpoint.json").read_text())
    manifest["files"][0]["name"] = "../file"
    (path / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(dsx.Error, match="does not list the ranks' files"):
        dsx.load(path, model)
    (path / "checkpoint.json").write_text('{"format": 99}')
    with pytest.raises(dsx.Error, match=r"has format 99.*upgrade dsx"):
        dsx.load(path, model)


def test_a_full_disk_harms_nothing(tmp_path):
    path, run = tmp_path / "run", start()
    dsx.save(path, *run, extra="first")
    (path / "tokenizer.json").touch()
    files = set(tmp_path.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # pytest's own capture writes to files too, so the limit is a generous one.
    large = torch.zeros(1 << 20)
    resource.setrlimit(resource.RLIMIT_FSIZE, (large.nbytes // 2, limits[1]))
    try:
        for target in (path, tmp_path / "new"):
            with pytest.raises(dsx.Error, match="The disk is full"):
                dsx.save(target, *run, extra=large)
        with pytest.warns(UserWarning, match="has failed"):
            heard = dsx.save(path, *run, extra=large, wait=False).exception()
        assert "The disk is full" in str(heard)
        assert dsx.load(path, *run) == "first"
        with pytest.warns(UserWarning, match="has failed"):  # noqa: PT031
            dsx.save(path, *run, extra=large, wait=False)
            with pytest.raises(dsx.Error, match=r"earlier dsx\.save.*disk is full"):
                dsx.load(path, *run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.rglob("*")) == files
    dsx.save(path, *run, extra="second")
    assert dsx.load(path, *run) == "second"
    assert len(list(path.iterdir())) == 3
    assert (path / "tokenizer.json").exists()


def test_a_checkpoint_of_format_1_still_loads():
    """Two ranks saved it at ZeRO-3 after a step. `extra` has whole copies."""
    model, optimizer = start(0)
    with pytest.warns(UserWarning, match="all get rank 0's"):
        extra = dsx.load(FORMAT_1, model, optimizer)
    model(torch.ones(2, 7))
    assert_equal(copy_state(model, optimizer), extra["state"])
    assert_equal(model[0].bias, torch.arange(7.0))
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    assert extra["values"] == [0, math.inf, b"a", {1}, Path("p"), np.int8(3), None]
