"""Checkpoints cross to other numbers of ranks, and cost no rank a whole model."""

import copy
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import dsx
import models
from dsx.checkpoint.writer import Contribution
from eager import assert_tensors_match, assert_weights_match, get_rank
from launch import launch
from ranked import WIDTH, build_mlp, draw, on_ranks, step_all


def start(kind, **options):
    """The last bias has 7 elements."""
    model = build_mlp(outputs=7)
    if options:
        dsx.compile(model, **options)
    optimizer = kind(model.parameters(), lr=0.05, eps=1e-4)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def train(model, optimizer, scheduler, steps, index=0, count=1):
    for step in steps:
        model(draw(step, rows=6)[index::count]).square().mean().backward()
        step_all(optimizer)
        scheduler.step()


def save_after_three_steps(path):
    model, optimizer, scheduler = run = start(dsx.optim.AdamW, zero=3)
    train(*run, range(3), *dsx.data_shard(model))
    dsx.save(path, model, optimizer, scheduler.state_dict())


def list_moments(model, optimizer):
    return {
        f"{name}.{key}": moment.full_tensor() if hasattr(moment, "piece") else moment
        for name, parameter in model.named_parameters()
        for key, moment in optimizer.state[parameter].items()
    }


def resume_for_two_steps(path):
    model, optimizer, scheduler = run = start(dsx.optim.AdamW, zero=3)
    scheduler.load_state_dict(dsx.load(path, model, optimizer))
    train(*run, range(3, 5), *dsx.data_shard(model))
    oracle, reference, _ = unbroken = start(torch.optim.AdamW)
    train(*unbroken, range(5))
    assert_weights_match(model, oracle)
    found, expected = list_moments(model, optimizer), list_moments(oracle, reference)
    assert found.keys() == expected.keys()
    for name in expected:
        assert_tensors_match({name: found[name]}, {name: expected[name]})
    assert optimizer.param_groups[0]["lr"] == reference.param_groups[0]["lr"] == 0.0125


@pytest.mark.full
def test_two_ranks_save_and_one_or_three_resume(tmp_path):
    launch(2, save_after_three_steps, tmp_path)
    for ranks in (1, 3):
        launch(ranks, resume_for_two_steps, tmp_path)


def die_in_the_second_save(path):
    save_after_three_steps(path)
    write = Contribution.write

    def write_half(self, file, permissions):
        os.truncate(file, write(self, file, permissions).size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    if get_rank() == 1:
        Contribution.write = write_half
    model, optimizer, scheduler = run = start(dsx.optim.AdamW, zero=3)
    train(*run, [9])
    with pytest.raises(dsx.Error, match="rank 1 has exited"):
        dsx.save(path, model, optimizer, scheduler.state_dict())


@pytest.mark.full
def test_a_rank_that_dies_in_the_second_save_leaves_the_first(tmp_path):
    assert launch(2, die_in_the_second_save, tmp_path, may_die=[1]) == [None, None]
    assert len(list(tmp_path.glob("*.dsxdata"))) == 4
    launch(2, resume_for_two_steps, tmp_path)


class Rotating(nn.Linear):
    """Only its constructor computes the frequencies."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("inv_freq", 0.5 ** torch.arange(WIDTH), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.inv_freq


@pytest.mark.full
@on_ranks(2)
def test_the_meta_device_gives_rotary_frequencies(tmp_path):
    oracle, batch = models.build("llama"), models.batch("llama", 2, 6)
    oracle.save_pretrained(folder := tmp_path / str(get_rank()), is_main_process=True)
    with torch.device("meta"):
        model, custom = type(oracle)(oracle.config), Rotating()
    dsx.compile(model, zero=3, weights=folder)
    torch.testing.assert_close(model(**batch).logits, oracle(**batch).logits)
    assert model.model.rotary_emb.inv_freq.equal(oracle.model.rotary_emb.inv_freq)
    dsx.compile(custom, zero=3)(draw(0))
    assert custom.inv_freq.equal(Rotating().inv_freq)


LAYERS, FEATURES = 12, 2048
TENSOR_MIB = 4 * FEATURES**2 / 2**20


def read_mib(key):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{key}:\s+(\d+) kB", status)[1]) / 1024


def measure_growth(action):
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = read_mib("VmRSS")
    action()
    return read_mib("VmHWM") - before


def measure_save_and_load(folder):
    def build(features):
        with torch.device("meta"):
            layers = [nn.Linear(features, features, bias=False) for _ in range(LAYERS)]
        return dsx.compile(nn.Sequential(*layers), zero=3, bucket_mb=TENSOR_MIB)

    @torch.no_grad()
    def measure(features):
        path, x = folder / str(features), torch.ones(2, features)
        saved, loaded = build(features), build(features)
        expected = saved(x)
        saving = measure_growth(lambda: dsx.save(path, saved))
        loading = measure_growth(lambda: (dsx.load(path, loaded), loaded(x)))
        assert loaded(x).equal(expected)
        return saving, loading

    # The first pays for the imports.
    measure(16)
    return measure(FEATURES)


@pytest.mark.full
def test_saving_and_loading_200_mb_make_no_whole_copy(tmp_path):
    shard = LAYERS * TENSOR_MIB / 2
    for saving, loading in launch(2, measure_save_and_load, tmp_path):
        assert saving < shard / 2
        # The first call fills the shard, and gathers one tensor beside it.
        assert loading < 1.25 * (shard + TENSOR_MIB)


@on_ranks(2)
def test_accelerates_save_gets_every_parameter_whole():
    from accelerate.utils import other

    oracle = torch.nn.Sequential(*(build_mlp(seed) for seed in range(6)))
    model = dsx.compile(copy.deepcopy(oracle), zero=3)
    model(draw(0)).sum().backward()
    kept = other.clean_state_dict_for_safetensors(model.state_dict())
    assert {type(each) for each in kept.values()} == {torch.Tensor}
    torch.testing.assert_close(kept, dict(oracle.state_dict()))
