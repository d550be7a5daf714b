"""`frozen_weights`. The oracle has the weights that the codes stand for."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import dsx
import models
from dsx import cli
from dsx.state import boxes, quantized
from dsx.state.codecs import CODECS
from eager import assert_gradients_match, backward_on_both, get_rank
from launch import launch

_FULL = pytest.mark.full
# Wide enough for tp to split whole blocks.
_SIZES = {"hidden_size": 128, "intermediate_size": 256}


def _quantize(weight, codec):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    quantized.quantize_frozen(layer, codec)
    return layer.weight


def _draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(1, 9), st.sampled_from([0, 1e-20, 1, 1e20]))
def test_int8_is_within_half_a_step_and_stays_there(seed, width, size):
    weight = size * _draw(seed, 3, width)
    coded = _quantize(weight, "int8")
    step = weight.abs().amax(1, keepdim=True) / 127
    assert ((coded - weight).abs() <= 0.5001 * step).all()
    again = _quantize(coded.clone(), "int8")
    assert again.codes.parts["codes"].equal(coded.codes.parts["codes"])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.integers(0, 2**31),
    st.sampled_from([(64, 1), (8, 24), (3, 64), (2, 96), (130, 160)]),
    st.sampled_from([0, 1e-20, 1, 1e20]),
)
def test_nf4_is_near_at_any_shape_and_size(seed, shape, size):
    weight = size * _draw(seed, *shape)
    error = (_quantize(weight, "nf4") - weight).view(-1, 64).abs().amax(1)
    assert (error <= 0.17 * weight.view(-1, 64).abs().amax(1)).all()


@_FULL
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_gives_torchaos_codes(dtype, monkeypatch):
    from torchao.quantization import to_nf4

    monkeypatch.setattr(quantized, "_CHUNK_ELEMENTS", 1)
    weight = (0.02 * _draw(0, 256, 384)).to(dtype)
    ours, theirs = _quantize(weight, "nf4"), to_nf4(weight, 64, 256)
    parts = ours.codes.parts
    runs, pairs = parts["codes"].view(-1, 16), theirs.quantized_data
    codes = torch.cat([runs >> 4, runs & 15], 1).flatten()
    assert codes.equal(torch.stack([pairs >> 4, pairs & 15], 1).flatten())
    assert parts["scales"].flatten().equal(theirs.quantized_scalers)
    tolerance = {"rtol": 0.02, "atol": 0} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(ours.clone(), theirs.get_original_weight(), **tolerance)


def _train(name, codec, options, folder):
    def build():
        if name == "lora":
            return models.build(name, **_SIZES)
        model = models.build(name, **{"gpt2": {"n_embd": 64}}.get(name, _SIZES))
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(parameter.dim() == 1 or "gate.w" in key)
        return model

    def compute_loss(model, rank):
        return model(**models.batch("llama", 2, 6 + rank, seed=rank)).loss

    model = dsx.compile(build(), frozen_weights=codec, **options)
    oracle = copy.deepcopy(model)
    plain = dsx.compile(build(), **options)
    compute_loss(plain, dsx.data_shard(plain)[0]).backward()
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)
    small, large = dsx.explain(model), dsx.explain(plain)
    assert small.weight_bytes < 0.45 * large.weight_bytes
    # No widened copy of a weight waits for the backward.
    assert small.activation_bytes <= 1.1 * large.activation_bytes

    dsx.save(folder, model)
    model.load_state_dict({k: 0 * x for k, x in oracle.state_dict().items()})
    assert not any(x.any() for x in model.state_dict().values())
    dsx.load(folder, model)
    with dsx.gathered(model):
        torch.testing.assert_close(model.state_dict(), oracle.state_dict())
    torch.testing.assert_close(dict(dsx.iter_weights(model)), oracle.state_dict())
    prompt = {"input_ids": torch.tensor([[3, 4]]), "max_new_tokens": 3}
    assert model.eval().generate(**prompt).equal(oracle.eval().generate(**prompt))
    for either in (model, oracle):
        either.train()
    model.load_state_dict(build().state_dict())
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)

    # Into another layout before its first call, and into floats.
    for other in (dsx.compile(build(), frozen_weights=codec, zero=1), build()):
        other.load_state_dict({k: 0 * x for k, x in oracle.state_dict().items()})
        dsx.load(folder, other)
        torch.testing.assert_close(compute_loss(other, 0), compute_loss(oracle, 0))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("lora", "nf4", {"zero": 3}),
        *(
            pytest.param("lora", codec, options, marks=_FULL)
            for codec in CODECS
            for options in ({}, {"zero": 2}, {"tp": 2}, {"pp": 2}, {"sp": 2})
        ),
        pytest.param("lora", "int8", {"zero": 3}, marks=_FULL),
        pytest.param("gpt2", "nf4", {"zero": 3}, marks=_FULL),
        pytest.param("mixtral", "nf4", {"ep": 2}, marks=_FULL),
        pytest.param("mixtral", "int8", {"zero": 3}, marks=_FULL),
    ],
    ids=str,
)
def test_training_beside_a_quantized_base(name, codec, options, tmp_path):
    launch(2, _train, name, codec, options, tmp_path / "checkpoint")


def _build_stack(width=256):
    torch.manual_seed(0)
    frozen = [nn.Linear(width, width, bias=False) for _ in range(4)]
    for layer in frozen:
        layer.requires_grad_(False)
    return nn.Sequential(nn.PReLU(), *frozen)


def _measure_nf4():
    model = dsx.compile(_build_stack(512), frozen_weights="nf4", zero=3)
    with torch.no_grad():
        model(x := torch.ones(2, 512))
        before = dsx.explain(model).bytes_sent
        model(x)
    report = dsx.explain(model)
    return report.weight_bytes, report.bytes_sent - before


def test_a_rank_holds_and_gathers_about_half_a_byte_a_weight():
    for held, sent in launch(2, _measure_nf4):
        assert 0.5 <= held / (4 * 512**2 / 2) <= 0.55
        assert 0 < sent / (4 * 512**2 / 2) <= 0.55


def _tune_with_peft(folder):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(models.build("llama", **_SIZES).bfloat16(), config)
    dsx.compile(model, frozen_weights="nf4", zero=3, precision="bf16")
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = dsx.optim.AdamW(trained, lr=1e-2)
    batch = models.batch("llama", 2, 8)
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "adapters", is_main_process=get_rank() == 0)
    with torch.no_grad():
        return model(**batch).logits.float()


@_FULL
def test_the_adapters_open_in_stock_peft(tmp_path):
    import peft

    logits, _ = launch(2, _tune_with_peft, tmp_path)
    base = models.build("llama", **_SIZES).bfloat16().requires_grad_(False)
    quantized.quantize_frozen(base, "nf4")
    model = peft.PeftModel.from_pretrained(
        copy.deepcopy(base).float(), tmp_path / "adapters"
    )
    expected = model(**models.batch("llama", 2, 8)).logits
    assert (logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("codec", CODECS)
def test_a_model_from_the_meta_device_is_read_in_pieces_and_merged(
    codec, tmp_path, monkeypatch
):
    source = _build_stack()
    save_file(source.state_dict(), file := tmp_path / "base.safetensors")
    quantized.quantize_frozen(source, codec)
    with torch.device("meta"):
        model = _build_stack()
    sizes, read = [], quantized._Quantizer._read
    monkeypatch.setattr(quantized, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(
        quantized._Quantizer,
        "_read",
        lambda *args: sizes.append(len(rows := read(*args))) or rows,
    )
    dsx.compile(model, frozen_weights=codec, weights=file)
    assert not sizes
    x = torch.randn(3, 256)
    torch.testing.assert_close(model(x), source(x))
    assert set(sizes) == {64}

    dsx.save(tmp_path / "checkpoint", model)
    stored = sum(each.stat().st_size for each in (tmp_path / "checkpoint").iterdir())
    assert stored < 0.3 * file.stat().st_size
    cli.main(["merge", str(tmp_path / "checkpoint"), "-o", str(tmp_path / "merged")])
    merged = load_file(tmp_path / "merged" / "model.safetensors")
    assert merged.keys() == source.state_dict().keys()
    assert all(merged[name].equal(x) for name, x in source.state_dict().items())


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([(2, 130, 64), (192, 5)]), st.sampled_from([*CODECS]))
def test_any_box_of_a_part_is_that_of_the_whole(data, shape, codec):
    weight = _draw(0, *shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized, "_CHUNK_ELEMENTS", 1)
        parts = quantized._Quantizer(
            CODECS[codec],
            lambda wanted: boxes.copy_from(weight, wanted),
            weight.shape,
            weight.dtype,
            weight.device,
        ).make_parts()
    for key, whole in _quantize(weight, codec).codes.parts.items():
        corner = tuple(data.draw(st.integers(0, n - 1)) for n in whole.shape)
        expected = whole[tuple(slice(first, None) for first in corner)]
        found = torch.empty_like(expected)
        parts[key].contents.source([boxes.Box(corner, found)])
        assert found.equal(expected)


class _Branching(nn.Module):
    """Its own forward runs eagerly, and reads a weight of one of its layers."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(_build_stack(64) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if x.abs().sum().item() > 0 else x
        return (10 * x @ self.blocks[0][1].weight[:8].T).square().sum()


def _break_the_graph():
    model = dsx.compile(_Branching(), frozen_weights="nf4", zero=3)
    oracle = copy.deepcopy(model)
    for _ in range(2):
        backward_on_both(model, oracle, lambda m, rank: m(_draw(rank, 3, 64)))
    assert_gradients_match(model, oracle)
    assert dsx.explain(model).compiled_share > 0


@_FULL
def test_a_forward_with_graph_breaks():
    launch(2, _break_the_graph)


def test_scripts_see_floats(tmp_path):
    model = dsx.compile(_build_stack(64), frozen_weights="nf4")
    expected = model(x := torch.ones(1, 64))
    weight = model[1].weight
    assert (weight.dtype, weight.shape) == (torch.float32, (64, 64))
    torch.save(model.state_dict(), file := io.BytesIO())
    save_file(model.state_dict(), tmp_path / "file")
    for state in (
        torch.load(io.BytesIO(file.getvalue())),
        load_file(tmp_path / "file"),
    ):
        (plain := _build_stack(64)).load_state_dict(state)
        torch.testing.assert_close(plain(x), expected)
    # As when an adapter is merged and unmerged.
    with dsx.gathered(model):
        model[1].weight.add_(0.01).sub_(0.01)
    assert model(x).equal(expected)
    with pytest.raises(dsx.Error, match=r"`1.weight` in place, which is quantized"):
        weight.data += 1
    weight.requires_grad_()
    with pytest.raises(dsx.Error, match="is quantized, and cannot be trained"):
        model(x)


def test_it_needs_a_frozen_layer():
    with pytest.raises(dsx.Error, match=r"finds no nn\.Linear with a frozen weight"):
        dsx.compile(nn.Linear(2, 2), frozen_weights="int8")
