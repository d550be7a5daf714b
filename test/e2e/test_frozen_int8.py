"""`frozen_weights="int8"`. The oracle has the weights that int8 can hold."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import dsx
import models
from dsx.state.int8 import dequantize, quantize
from eager import assert_gradients_match, backward_on_both
from launch import launch


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(1, 9), st.sampled_from([0, 1e-20, 1, 1e20]))
def test_a_value_is_within_half_a_step_and_stays_there(seed, width, size):
    weight = size * torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    steps, scale = quantize(weight)
    assert ((dequantize(steps, scale) - weight).abs() <= 0.5001 * scale).all()
    assert quantize(dequantize(steps, scale))[0].equal(steps)


def _round(model):
    rounded = copy.deepcopy(model)
    for name, layer in rounded.named_modules():
        if (
            type(layer) is nn.Linear
            and not layer.weight.requires_grad
            and name != "lm_head"
        ):
            step = layer.weight.abs().amax(1, keepdim=True) / 127
            layer.weight.copy_((layer.weight / step).round() * step)
    return rounded


def _train(options, folder):
    def compute_loss(model, rank):
        return model(**models.batch("llama", 2, 6 + rank, seed=rank)).loss

    plain = models.build("lora")
    oracle = _round(plain)
    model = dsx.compile(copy.deepcopy(plain), frozen_weights="int8", **options)
    weights = copy.deepcopy(plain.state_dict())
    dsx.compile(plain, **options)
    compute_loss(plain, dsx.data_shard(plain)[0]).backward()
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)
    small, large = dsx.explain(model), dsx.explain(plain)
    assert small.weight_bytes < 0.6 * large.weight_bytes
    # No widened copy of a weight waits for the backward.
    assert small.activation_bytes <= 1.1 * large.activation_bytes

    dsx.save(folder, model)
    model.load_state_dict({name: value * 0 for name, value in weights.items()})
    dsx.load(folder, model)
    with dsx.gathered(model):
        torch.testing.assert_close(model.state_dict(), oracle.state_dict())
    model.load_state_dict(weights)
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 3},
        *(pytest.param(o, marks=pytest.mark.full) for o in ({}, {"tp": 2}, {"pp": 2})),
    ],
    ids=str,
)
def test_lora_on_a_base_in_int8(options, tmp_path):
    launch(2, _train, options, tmp_path / "checkpoint")


def test_a_model_from_the_meta_device(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))

    source = build()
    save_file(source.state_dict(), file := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = build()
    dsx.compile(model, frozen_weights="int8", weights=file)
    x = torch.randn(3, 4)
    torch.testing.assert_close(model(x), _round(source)(x))
    assert model[0].weight.dtype == torch.int8


def test_it_needs_a_frozen_layer():
    with pytest.raises(dsx.Error, match=r"finds no nn\.Linear with a frozen weight"):
        dsx.compile(nn.Linear(2, 2), frozen_weights="int8")
