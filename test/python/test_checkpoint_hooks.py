"""A checkpoint has what hooks and overrides put into a `state_dict`."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.testing import assert_close

import dsx
from dsx.cli import main
from launch import launch


class Calibrated(nn.Linear):
    """Saves a number of its own, and extra state. Its bias has another key."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(8, 8)
        self.gain, self.note, self.total = float(seed), seed, None
        self.register_load_state_dict_post_hook(Calibrated.recount)

    def recount(self, _):
        self.total = float(self.weight.detach().sum())

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "gain"] = torch.tensor(self.gain)
        state[prefix + "shift"] = state.pop(prefix + "bias")

    def _load_from_state_dict(self, state, prefix, *others):
        self.gain = state.pop(prefix + "gain").item()
        state[prefix + "bias"] = state.pop(prefix + "shift")
        super()._load_from_state_dict(state, prefix, *others)


def transpose(module, state, prefix, *_):
    state[prefix + "weight"] = state[prefix + "weight"].T


def build(seed):
    model = nn.Sequential(Calibrated(seed), nn.Linear(8, 8))
    model[1].register_state_dict_post_hook(transpose)
    model[1].register_load_state_dict_pre_hook(transpose)
    return model


def assert_same(model, oracle):
    assert_close(model.state_dict(), oracle.state_dict())
    assert model[0].total == pytest.approx(oracle[0].total)


def load_eagerly():
    oracle = build(2)
    oracle.load_state_dict(build(1).state_dict())
    return oracle


def save_and_load(path):
    saved, x = dsx.compile(build(1), zero=3), torch.ones(2, 8)
    saved(x)
    dsx.save(path, saved)
    for is_sharded in (False, True):
        model = dsx.compile(build(2), zero=3)
        if is_sharded:
            model(x)
        dsx.load(path, model)
        assert_close(model(x), saved(x))
        with dsx.gathered(model):
            assert_same(model, load_eagerly())


def test_entries_from_hooks_are_saved_loaded_and_merged(tmp_path):
    launch(2, save_and_load, run := tmp_path / "run")
    with pytest.raises(dsx.Error, match="has extra state of `0`"):
        dsx.load(run, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    main(["merge", str(run), f"-o{tmp_path}"])
    expected = build(1).state_dict()
    del expected["0._extra_state"]
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), expected)


def test_a_model_without_the_hook_is_refused(tmp_path):
    layer = nn.Linear(2, 2)
    layer.register_state_dict_post_hook(lambda _, state, *__: state.update(epoch=3))
    dsx.save(tmp_path, dsx.compile(layer))
    dsx.load(tmp_path, layer)
    with pytest.raises(dsx.Error, match="has `epoch`, which the model lacks"):
        dsx.load(tmp_path, nn.Linear(2, 2))


def build_observed():
    def make_room(module, state, prefix, *_):
        module.seen = torch.empty_like(state[prefix + "seen"])

    model = nn.Sequential(PerChannelMinMaxObserver(ch_axis=1), nn.Linear(4, 4))
    model[1].register_buffer("seen", None)
    model[1].register_load_state_dict_pre_hook(make_room)
    return model


def test_a_hook_may_resize_or_make_a_buffer(tmp_path):
    saved = build_observed()
    saved[1].seen = saved(torch.randn(3, 4)).detach()
    dsx.save(tmp_path, dsx.compile(saved))
    for model in (build_observed(), dsx.compile(build_observed(), zero=3)):
        dsx.load(tmp_path, model)
        assert_close(model.state_dict(), saved.state_dict())

    dsx.save(tmp_path, dsx.compile(nn.BatchNorm1d(3, affine=False)))
    with pytest.raises(dsx.Error, match=r"`running_mean` is \[3\] in the checkpoint"):
        dsx.load(tmp_path, nn.BatchNorm1d(2, affine=False))


class Averaging(torch.optim.SGD):
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


def test_an_optimizers_own_entries_are_kept(tmp_path):
    model = dsx.compile(nn.Linear(2, 2))
    saved, loaded = Averaging(model.parameters()), Averaging(model.parameters())
    saved.count, saved.state["norm"] = 4, torch.ones(2)
    dsx.save(tmp_path, model, saved)
    dsx.load(tmp_path, model, loaded)
    assert loaded.state_dict()["count"] == 4
    assert_close(dict(loaded.state), dict(saved.state))


def test_a_checkpoint_of_format_3_still_loads():
    """Of `build(1)`, with weights that count up."""
    model, oracle = build(2), load_eagerly()
    dsx.load(Path(__file__).parents[1] / "formats" / "checkpoint-3", model)
    assert (model[0].gain, model[0].note) == (oracle[0].gain, oracle[0].note)
    for parameter in model.parameters():
        assert parameter.flatten().tolist() == list(range(parameter.numel()))
