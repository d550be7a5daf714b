"""`dsx.iter_weights`. The oracle is the eager model, after peft's own merge."""

import copy
import re
import weakref

import peft
import pytest
import torch
from torch import nn

import dsx
import models
from dsx.state.places import Place
from eager import get_rank
from launch import launch

ATTENTION = ["q_proj", "v_proj"]


def adapt(model, config):
    """With adapters that are not zero."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def lora(targets=ATTENTION, **settings):
    return peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, **settings)


def assert_yields(model, oracle):
    found, expected = list(dsx.iter_weights(model)), oracle.state_dict()
    assert sorted(name for name, _ in found) == sorted(expected)
    for name, tensor in found:
        assert (type(tensor), tensor.requires_grad) == (torch.Tensor, False)
        torch.testing.assert_close(tensor, expected[name], msg=name)
        # The caller's own, as the next pass shows.
        tensor.zero_()


def merge(model):
    model = copy.deepcopy(model)
    return model.merge_and_unload() if isinstance(model, peft.PeftModel) else model


def check_layouts(cases, folder):
    for name, config, options in cases:
        model = models.build(name)
        model = adapt(model, config) if config else model
        oracle = copy.deepcopy(model)
        if "frozen_weights" in options:
            for layer in oracle.modules():
                if type(layer) is nn.Linear and not layer.weight.requires_grad:
                    step = layer.weight.abs().amax(1, keepdim=True) / 127
                    layer.weight.copy_((layer.weight / step).round() * step)
        if "offload" in options:
            options |= {"offload_dir": str(folder)}
        dsx.compile(model, **options)
        assert_yields(model, merge(oracle))
        batch = models.batch(name, 2, 6)
        dsx.forward_backward(model, [batch])
        oracle(**batch).loss.backward()
        for each in (model, oracle):
            torch.optim.SGD(each.parameters(), 0.1).step()
        for _ in range(2):
            assert_yields(model, merge(oracle))


def test_zero_3_with_lora_on_a_base_in_int8(tmp_path):
    cases = [("llama", lora(), {"zero": 3, "frozen_weights": "int8"})]
    launch(2, check_layouts, cases, tmp_path)


@pytest.mark.full
def test_layouts(tmp_path):
    cases = [
        ("gpt2", None, {"zero": 1}),
        ("gpt2", lora(["c_attn"], fan_in_fan_out=True), {"pp": 2}),
        ("llama", lora(modules_to_save=["lm_head"]), {"tp": 2}),
        ("llama", lora(use_dora=True), {"zero": 3}),
        ("llama", lora(), {"zero": 3, "offload": ("optimizer", "parameters")}),
        ("mixtral", None, {"ep": 2}),
    ]
    launch(2, check_layouts, cases, tmp_path)


def check_memory_and_buffers():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8) for _ in range(6)]
    config = lora([str(n) for n in range(3)])
    model = dsx.compile(
        adapt(nn.Sequential(*layers, nn.BatchNorm1d(8)), config), zero=3
    )
    model(torch.randn(4, 8) + get_rank()).sum().backward()
    gathered, gather = [], Place.gather

    def watch(*args):
        whole = gather(*args)
        gathered.append(weakref.ref(whole.untyped_storage()))
        return whole

    Place.gather = watch
    most, last = 0, None
    for name, tensor in dsx.iter_weights(model):
        most = max(most, sum(storage() is not None for storage in gathered))
        last = tensor if name == "6.running_mean" else last
    assert len(gathered) >= 20
    # A layer's weight and bias, and the tensor before them.
    assert 0 < most <= 3
    return last, model.base_model.model[6].running_mean


def test_it_holds_one_layer_and_gives_the_buffers_of_rank_0():
    (first, own), (second, other) = launch(2, check_memory_and_buffers)
    assert first.equal(own)
    assert second.equal(own)
    assert not other.equal(own)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.MultiheadAttention(8, 2)


ADAPTERS = {
    "embedding": ("llama", lora(["embed_tokens", "lm_head"], use_rslora=True)),
    "bias": ("bert", lora(["query"], lora_bias=True)),
    "convolution": ("resnet", lora(["convolution"])),
    "tokens": (
        "gpt2",
        lora(["c_fc"], trainable_token_indices=[3, 5], fan_in_fan_out=True),
    ),
    "experts": ("mixtral", lora([], target_parameters=["gate_up_proj", "down_proj"])),
    "attention": (None, lora(["mix"])),
    "ia3": ("llama", peft.IA3Config(target_modules=ATTENTION, feedforward_modules=[])),
}


@pytest.mark.parametrize(("name", "config"), ADAPTERS.values(), ids=ADAPTERS)
def test_kinds_of_adapters(name, config):
    def build():
        torch.manual_seed(0)
        return adapt(models.build(name) if name else Attention(), config)

    model = dsx.compile(build())
    for _ in range(2):
        assert_yields(model, build().merge_and_unload())


def test_only_active_adapters_are_merged_and_only_once():
    model = adapt(models.build("llama"), lora(modules_to_save=["lm_head"]))
    model.add_adapter("other", lora(["k_proj"], init_lora_weights=False))
    oracle = copy.deepcopy(model)
    dsx.compile(model)
    assert_yields(model, merge(oracle))
    with model.disable_adapter():
        assert_yields(model, models.build("llama"))
    for each in (model, oracle):
        each.set_adapter("other")
    expected = merge(oracle)
    assert_yields(model, expected)
    model.merge_adapter()
    assert_yields(model, expected)


REFUSED = {
    "a PromptTuningConfig changes no weights": (
        {},
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ),
    "`model.embed_tokens.weight` and `lm_head.weight` are tied": (
        {"tie_word_embeddings": True},
        lora(["lm_head"]),
    ),
    "the adapter of `model.layers.0.self_attn.q_proj`: aLoRA": (
        {},
        lora(task_type="CAUSAL_LM", alora_invocation_tokens=[3]),
    ),
}


@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings")
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_merged_raises_before_the_first_tensor(message, tmp_path):
    settings, config = REFUSED[message]
    model = dsx.compile(adapt(models.build("llama", **settings), config))
    with pytest.raises(dsx.Error, match=f"{re.escape(message)}.* save_pretrained"):
        dsx.iter_weights(model)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_it_needs_a_compiled_model():
    with pytest.raises(dsx.Error, match=r"dsx\.iter_weights needs a compiled model"):
        dsx.iter_weights(nn.Linear(2, 2))
