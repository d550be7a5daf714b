"""`dsx merge` writes what `from_pretrained` opens, a shard at a time."""

import resource

import pytest
import torch
from torch import nn

import dsx
import models
from dsx.cli import main
from launch import launch


def save_sharded(path, name):
    model = dsx.compile(models.build(name), zero=3)
    model(**models.batch(name, 2, 5))
    dsx.save(path, model)


@pytest.mark.parametrize(
    "name",
    ["gpt2"]
    + [pytest.param(n, marks=pytest.mark.full) for n in ("t5", "resnet", "mixtral")],
)
def test_from_pretrained_opens_the_result(name, tmp_path):
    launch(2, save_sharded, tmp_path / "run", name)
    expected = models.build(name)
    if name == "resnet":
        expected(**models.batch(name, 2, 5))
    for size, several in (("5GB", False), ("2 kB", True)):
        output = tmp_path / size
        main(["merge", f"{tmp_path}/run", f"-o{output}", f"--max-shard-size={size}"])
        assert (len(list(output.glob("*.safetensors"))) > 1) == several
        found, report = type(expected).from_pretrained(output, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(found.state_dict(), expected.state_dict())
    with pytest.raises(SystemExit, match="already has model"):
        main(["merge", f"{tmp_path}/run", f"-o{output}"])


def test_a_corrupt_checkpoint_leaves_no_weights(tmp_path):
    dsx.save(tmp_path / "run", dsx.compile(nn.Linear(4, 4)))
    with next(tmp_path.glob("run/*.dsxdata")).open("r+b") as file:
        file.write(b"spoilt")
    with pytest.raises(SystemExit, match="corrupt"):
        main(["merge", f"{tmp_path}/run", f"-o{tmp_path}/out"])
    assert not list((tmp_path / "out").iterdir())


def measure_merge(folder):
    main(["merge", f"{folder}/small", f"-o{folder}/small-out"])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    main(["merge", f"{folder}/large", f"-o{folder}/out", "--max-shard-size=64MiB"])
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@pytest.mark.full
def test_memory_is_little_more_than_a_shard(tmp_path):
    dsx.save(tmp_path / "small", dsx.compile(nn.Linear(4, 4)))
    layers = [nn.Linear(2048, 2048, bias=False) for _ in range(24)]
    dsx.save(tmp_path / "large", dsx.compile(nn.Sequential(*layers)))
    (mebibytes,) = launch(1, measure_merge, tmp_path)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 6
    assert mebibytes < 64 * 1.5
