"""`dsx merge` writes what `from_pretrained` opens, a shard at a time."""

import resource

import pytest
import safetensors.torch
import torch
from torch import nn

import dsx
import models
from dsx.checkpoint import weights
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


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.config = inner, inner.config


def save_as_earlier_releases(path, model, **options):
    describe = weights.describe
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            weights,
            "describe",
            lambda *args: {k: v for k, v in describe(*args).items() if k != "package"},
        )
        dsx.save(path, model, **options)


@pytest.mark.parametrize("save", [dsx.save, save_as_earlier_releases])
def test_a_configuration_is_written_only_beside_the_names_it_implies(save, tmp_path):
    plain, run = models.build("llama"), tmp_path / "run"
    save(run, dsx.compile(models.build("llama")))
    main(["merge", str(run), f"-o{tmp_path}/plain"])

    changed, wrapper = models.build("llama"), Wrapper(models.build("llama"))
    changed.lm_head = nn.Sequential(changed.lm_head)
    wrapper.config.architectures = [type(plain).__name__]
    for model in (changed, wrapper):
        save(run, dsx.compile(model))
        with pytest.raises(SystemExit, match=r"save_pretrained.*--no-config"):
            main(["merge", str(run), f"-o{tmp_path}/out"])
    main(["merge", str(run), f"-o{tmp_path}/out", "--no-config"])
    (file,) = (tmp_path / "out").iterdir()
    torch.testing.assert_close(safetensors.torch.load_file(file), wrapper.state_dict())

    dsx.load(run, loaded := Wrapper(type(plain)(plain.config)))
    loaded.inner.save_pretrained(tmp_path / "inner")
    for folder in ("plain", "inner"):
        found = type(plain).from_pretrained(tmp_path / folder)
        torch.testing.assert_close(found.state_dict(), plain.state_dict())


@pytest.mark.full
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("save", [dsx.save, save_as_earlier_releases])
def test_adapters_are_refused_and_merge_through_peft(save, frozen, tmp_path):
    import peft

    def build():
        return peft.get_peft_model(models.build("llama"), peft.LoraConfig()).eval()

    model, batch = dsx.compile(build()), models.batch("llama", 2, 5)
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), 50).step()
    save(tmp_path / "run", model, frozen=frozen)
    with pytest.raises(SystemExit, match="merge_and_unload"):
        main(["merge", f"{tmp_path}/run", f"-o{tmp_path}/out"])
    dsx.load(tmp_path / "run", loaded := build())
    (merged := loaded.merge_and_unload()).save_pretrained(tmp_path / "out")
    found = type(merged).from_pretrained(tmp_path / "out")(**batch).logits
    torch.testing.assert_close(found, model(**batch).logits)
    assert not found.allclose(build()(**batch).logits, atol=1e-4)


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
