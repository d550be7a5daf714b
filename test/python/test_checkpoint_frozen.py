"""A checkpoint may leave out the parameters that do not train."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dsx
from dsx import cli
from launch import launch


def build(seed, inputs=64):
    torch.manual_seed(seed)
    base = nn.Linear(inputs, 256).requires_grad_(False)
    return nn.Sequential(base, nn.BatchNorm1d(256), nn.Linear(256, 2))


def test_frozen_parameters_are_neither_written_nor_loaded(tmp_path):
    saved, path = build(0), tmp_path / "run"
    saved(torch.randn(4, 64))
    dsx.save(path, dsx.compile(saved), frozen=False)
    assert sum(file.stat().st_size for file in path.iterdir()) < saved[0].weight.nbytes

    loaded = dsx.compile(build(1))
    dsx.load(path, loaded)
    torch.testing.assert_close(loaded[0].state_dict(), build(1)[0].state_dict())
    torch.testing.assert_close(loaded[1:].state_dict(), saved[1:].state_dict())

    with pytest.raises(dsx.Error, match=r"`0.weight` is \[256, 64\] in the checkpoint"):
        dsx.load(path, build(1, inputs=8))
    with pytest.raises(SystemExit, match=r"frozen=False, and lacks `0.bias`"):
        cli.main(["merge", str(path), "-o", str(tmp_path / "merged")])


def test_only_such_a_checkpoint_has_a_format_that_earlier_releases_refuse(tmp_path):
    model = dsx.compile(build(0))
    for frozen, version in ((False, 2), (True, 1)):
        dsx.save(tmp_path, model, frozen=frozen)
        manifest = json.loads((tmp_path / "checkpoint.json").read_text())
        assert manifest["format"] == version


def test_a_checkpoint_of_format_2_still_loads():
    """Of a frozen weight and a bias that counts up."""
    model = nn.Linear(2, 3)
    before = model.weight.clone()
    dsx.load(Path(__file__).parents[1] / "formats" / "checkpoint-2", model)
    assert model.weight.equal(before)
    assert model.bias.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("name", "codec"), [("1-int8", "int8"), ("4", "nf4")])
def test_a_checkpoint_with_quantized_weights_still_loads(name, codec, tmp_path):
    """Of a weight and a bias that count up."""
    folder = Path(__file__).parents[1] / "formats" / f"checkpoint-{name}"
    saved, same, plain = (nn.Linear(64, 2).requires_grad_(False) for _ in range(3))
    saved.weight.copy_(torch.arange(128).view(2, 64) - 64)
    saved.bias.copy_(torch.arange(2))
    for model in (saved, same):
        dsx.compile(model, frozen_weights=codec)
    cli.main(["merge", str(folder), "-o", str(tmp_path)])
    for model in (same, plain):
        dsx.load(folder, model)
    merged = load_file(tmp_path / "model.safetensors")
    for state in (same.state_dict(), plain.state_dict(), merged):
        assert state.keys() == {"weight", "bias"}
        assert all(state[key].equal(x) for key, x in saved.state_dict().items())


def build_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))


def freeze_after_training(path):
    x = torch.ones(2, 8)
    for zero in (0, 3):
        model = dsx.compile(build_layers(), zero=zero)
        model[:3].requires_grad_(False)
        model[1].weight.data.neg_()
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        # Of the shards, only the last rank's changes.
        model[2].weight.data.add_(torch.arange(64).view(8, 8) == 63)
        model.requires_grad_(False)
        expected = model(x)
        # They are kept by a run that has only loaded them, too.
        for _ in range(2):
            dsx.save(path, model, frozen=False)
            model = dsx.compile(build_layers().requires_grad_(False), zero=zero)
            dsx.load(path, model)
            assert model(x).equal(expected)
        with pytest.raises(SystemExit, match=r"lacks `0\.weight`; "):
            cli.main(["merge", str(path), "-o", str(path / "merged")])


def test_frozen_parameters_that_have_changed_are_kept(tmp_path):
    launch(2, freeze_after_training, tmp_path)
