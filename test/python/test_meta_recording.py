"""A model from the meta device starts with what its constructor would have given it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.init import orthogonal_

import dsx
import models
from dsx.state.meta import history
from eager import get_rank
from launch import launch, launch_script


@pytest.fixture(autouse=True, params=["whole", "tiled"])
def _in_tiles_too(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(history, "_FEWEST_TILED", 1)


def read_state(model):
    """Before the first call, an op on a parameter gives it its values."""
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.detach().clone() for name, tensor in named}


def start_on_meta(build):
    with torch.device("meta"):
        model = build()
    return read_state(dsx.compile(model))


class Handmade(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        first, second, third, fourth = self.layers
        self.apply(self._init_weights)
        nn.init.eye_(first.weight)
        first.bias.data[1:3] = 2
        second.weight.data.mul_(3).add_(first.weight.data)
        second.bias.data = torch.linspace(0, 1, 4)
        third.weight = nn.Parameter(torch.arange(16.0).view(4, 4).T.cos())
        with torch.no_grad():
            third.bias.copy_(torch.tensor([1.0, 2, 3, 4]))
            fourth.weight.div_(fourth.weight.norm(dim=1, keepdim=True))
            fourth.bias.copy_(torch.ones(4, device="cpu"))
        self.register_buffer("mask", torch.ones(3, 3).tril().bool())
        self.register_buffer("places", torch.arange(5).flip(0), persistent=False)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.fill_(0.5)
            nn.init.zeros_(module.bias)


def test_what_a_constructor_sets_is_kept():
    torch.testing.assert_close(start_on_meta(Handmade), read_state(Handmade()))


def test_a_generator_of_the_scripts_own_gives_its_own_values():
    def build():
        model, generator = nn.Linear(4, 4), torch.Generator().manual_seed(1)
        nn.init.trunc_normal_(model.weight, generator=generator)
        nn.init.uniform_(model.bias, generator=generator)
        model.register_buffer("fixed", torch.randn(20, generator=generator), False)
        return model

    torch.testing.assert_close(start_on_meta(build), read_state(build()))


def test_later_edits_and_casts_are_kept():
    def edit(model):
        model.layers[0].weight.data.mul_(0.1)
        nn.init.constant_(model.layers[1].bias, 7)
        first, _, third, fourth = model.layers
        first.bias.data = first.bias.data * 0.01 + 1
        third.weight.data = third.weight.data * first.weight.data
        fourth.bias = nn.Parameter(fourth.bias / 2 - third.bias)
        # As peft adds an adapter.
        adapter = nn.Linear(4, 4, bias=False)
        nn.init.zeros_(adapter.weight)
        model.adapter = adapter.to(first.weight.device)
        return model.double()

    with torch.device("meta"):
        model = Handmade()
    found = read_state(dsx.compile(edit(model)))
    torch.testing.assert_close(found, read_state(edit(Handmade())))

    layer = nn.Linear(4, 4, device="meta")
    nn.init.eye_(layer.weight)
    assert read_state(dsx.compile(layer))["weight"].equal(torch.eye(4))


def test_a_module_that_is_moved_to_the_meta_device_keeps_its_values():
    found = read_state(dsx.compile(Handmade().to("meta")))
    torch.testing.assert_close(found, read_state(Handmade()))
    scalar = torch.ones((), dtype=torch.bfloat16, device="meta")
    assert (scalar * 0.5).dtype == torch.bfloat16


def move_own_draws():
    torch.manual_seed(get_rank())
    return read_state(dsx.compile(nn.Linear(4, 4).to("meta")))


def test_values_from_another_device_follow_rank_0():
    torch.manual_seed(0)
    expected = read_state(nn.Linear(4, 4))
    torch.testing.assert_close(launch(2, move_own_draws), [expected] * 2)


def test_random_initialisers_keep_their_distribution_and_copies_their_values():
    def build():
        layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
        orthogonal_(layers[0].weight)
        nn.init.trunc_normal_(layers[1].weight, mean=5, std=0.1, a=4.9, b=9)
        layers[2].weight.data.normal_(0, 3)
        return nn.Sequential(layers, copy.deepcopy(layers))

    state = start_on_meta(build)
    square = state["0.0.weight"] @ state["0.0.weight"].T
    torch.testing.assert_close(square, torch.eye(64))
    assert 4.9 <= state["0.1.weight"].min() < 5
    assert state["0.2.weight"].std() == pytest.approx(3, rel=0.1)
    assert not state["0.0.bias"].equal(state["0.1.bias"])
    for name, tensor in state.items():
        assert tensor.equal(state["0" + name[1:]])


def test_an_edit_of_a_transformers_model_comes_after_its_initialiser():
    plain = models.build("llama")

    def build():
        model = type(plain)(plain.config)
        model.lm_head.weight.data.mul_(100)
        nn.init.zeros_(model.model.norm.weight)
        return model

    state, expected = start_on_meta(build), build()
    assert not state["model.norm.weight"].any()
    spread = expected.lm_head.weight.std().item()
    assert state["lm_head.weight"].std() == pytest.approx(spread, rel=0.2)


def test_a_reset_parameters_that_no_constructor_calls_still_runs():
    class Deferring(nn.Sequential):
        def reset_parameters(self):
            nn.init.ones_(self[0].weight)

    assert start_on_meta(lambda: Deferring(nn.Linear(2, 2)))["0.weight"].eq(1).all()


def test_an_init_weights_that_no_constructor_calls_sets_only_what_is_blank():
    class Optional(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.gain = nn.Parameter(torch.empty(2))

        def _init_weights(self, module):
            for parameter in module.parameters():
                nn.init.constant_(parameter, 5)

    state = start_on_meta(Optional)
    assert state["weight"].abs().max() < 1
    assert state["gain"].eq(5).all()


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: setattr(m.weight, "data", m.weight.data.sign()),
        lambda m: setattr(m.weight, "data", torch.zeros_like(m.weight)),
        lambda m: setattr(m.weight, "data", torch.zeros(2, 2, device=m.weight.device)),
        lambda m: m._apply(lambda t: torch.ones(t.shape).to(t.device)).double(),
    ],
)
def test_a_tensor_of_unknown_origin_is_not_taken_for_a_blank_one(edit):
    def build():
        layer = nn.Linear(2, 2)
        nn.init.ones_(layer.weight)
        return layer

    with torch.device("meta"):
        outside, inside = build(), build()
        edit(inside)
    edit(outside), edit(expected := build())
    with pytest.raises(dsx.Error, match="did not record"):
        read_state(dsx.compile(outside))
    assert read_state(dsx.compile(inside))["weight"].equal(expected.weight)


@pytest.mark.full
def test_peft_and_accelerate_start_as_they_do_on_the_cpu():
    import accelerate
    import peft

    plain = models.build("llama")
    with torch.device("meta"):
        base = type(plain)(plain.config)
    state = read_state(dsx.compile(peft.get_peft_model(base, peft.LoraConfig())))
    assert any("lora_B" in name for name in state)
    assert all(t.any() != ("lora_B" in name) for name, t in state.items())

    with accelerate.init_empty_weights():
        model, assigned = type(plain)(plain.config), nn.Linear(2, 2)
        assigned.weight = nn.Parameter(torch.zeros(2, 2))
    state = read_state(dsx.compile(model))
    for name, expected in read_state(type(plain)(plain.config)).items():
        assert state[name].norm() == pytest.approx(expected.norm().item(), rel=0.3)
    with pytest.raises(dsx.Error, match="did not record"):
        read_state(dsx.compile(assigned))


def test_what_was_not_recorded_is_refused():
    def replace(layer):
        layer.weight = nn.Parameter(torch.ones(2, 2, device="meta"))
        return layer

    with pytest.raises(dsx.Error, match=r"`weight` .* did not record.*within `with t"):
        read_state(dsx.compile(replace(nn.Linear(2, 2, device="meta"))))
    assert start_on_meta(lambda: replace(nn.Linear(2, 2)))["weight"].eq(1).all()

    def tie(view):
        pair = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        pair[1].weight = view(pair[0].weight)
        return pair

    with pytest.raises(dsx.Error, match=r"share a storage.*one Parameter"):
        start_on_meta(lambda: tie(lambda weight: nn.Parameter(weight.T)))
    assert "1.weight" not in start_on_meta(lambda: tie(lambda weight: weight))

    plain = models.build("llama")
    with pytest.raises(dsx.Error, match="holds that whole model"):
        start_on_meta(lambda: type(plain)(plain.config).lm_head)
    assert start_on_meta(lambda: nn.Sequential(type(plain)(plain.config)))


BUILT_BEFORE_THE_IMPORT = """
import sys, torch, safetensors.torch
edited, saved = (torch.nn.Linear(2, 2, bias=False, device="meta") for _ in range(2))
edited.weight.data.fill_(1)
import dsx
safetensors.torch.save_file({{"weight": torch.eye(2)}}, {path!r})
print(dsx.compile(saved, weights={path!r}).weight.sum().item())
with torch.device("meta"):
    later = torch.nn.Linear(2, 2)
    later.weight.data.fill_(1)
print(dsx.compile(later).weight.sum().item())
dsx.compile(edited.double()).weight.sum()
"""


def test_a_model_from_before_the_import_needs_files(tmp_path):
    path = str(tmp_path / "model.safetensors")
    (result,) = launch_script(1, BUILT_BEFORE_THE_IMPORT.format(path=path))
    assert result.stdout == "2.0\n4.0\n"
    assert "dsx did not record; import dsx first" in result.stderr
