"""The runtime that fits a PyTorch is found, and a missing one is named."""

import subprocess
import sys

import pytest

from dsx_build import releases
from dsx_build.releases import MODULE, Torch


@pytest.mark.parametrize(
    ("version", "abi"),
    [
        ("2.14.0", "2.14.0"),
        ("2.14.1.post100", "2.14.1.post100"),
        ("2.14.1+cu130", "2.14"),
        ("2.11.0+cpu", "2.11"),
        ("2.14.0a0+b4e4ee81d3.nv26.08", "2.14.0a0+b4e4ee81d3.nv26.08"),
        ("2.16.0.dev20261001+cu132", "2.16.0.dev20261001+cu132"),
        ("2.14.0+gitabc1234", "2.14.0+gitabc1234"),
    ],
)
def test_only_pytorchs_own_wheels_share_a_runtime(tmp_path, version, abi):
    torch = Torch(tmp_path, version)
    assert (torch.abi, torch.find_problem()) == (f"torch-{abi}", None)


def put(folder, name=MODULE, text=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def test_ones_own_build_comes_first_until_an_upgrade(tmp_path, monkeypatch):
    monkeypatch.setenv("DSX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(releases, "RUNTIMES", tmp_path / "runtimes")
    monkeypatch.setattr(releases, "SOURCES", tmp_path)
    put(tmp_path / "lib", "libtorch_python.so")
    source = put(tmp_path / "runtime", "Plan.cpp")
    torch = Torch(tmp_path, "2.14.0+cpu")
    assert releases.find_runtime(torch) is None
    installed = put(tmp_path / "runtimes/torch-2.14")
    assert releases.find_runtime(torch) == installed
    assert releases.find_runtime(Torch(tmp_path, "2.14.0a0+b4e4ee8")) is None
    own = put(tmp_path / "cache/runtimes" / releases.name_own_build(torch))
    assert releases.find_runtime(torch) == own
    assert releases.find_runtime(Torch(tmp_path, "2.14.1+cpu")) == installed
    source.write_text("// A later release.")
    assert releases.find_runtime(torch) == installed
    monkeypatch.setenv("HOME", str(tmp_path))
    own = put(tmp_path / ".cache/dsx/runtimes" / releases.name_own_build(torch))
    assert releases.find_runtime(torch) == own


@pytest.mark.parametrize("cache", ["~no-such-user/dsx", "/" + "long" * 100])
def test_a_cache_that_is_out_of_reach_hides_no_runtime(monkeypatch, cache):
    found = releases.find_runtime(releases.find_torch())
    monkeypatch.setenv("DSX_CACHE_DIR", cache)
    assert releases.find_runtime(releases.find_torch()) == found is not None


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("2.10.0", "dsx needs PyTorch 2.11 or later, and this is 2.10.0; upgrade it"),
        ("2.14.0a0+b4e4ee8", "dsx has no runtime for PyTorch 2.14.0a0+b4e4ee8 under"),
    ],
)
def test_the_command_says_why_it_cannot_start(version, message):
    source = (
        f"import torch; torch.__version__ = {version!r}; "
        "from dsx_build.command import main; main()"
    )
    command = [sys.executable, "-c", source, "doctor"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"dsx: {message}")


def test_building_is_skipped_where_there_is_a_runtime():
    command = [sys.executable, "-m", "dsx_build.build"]
    assert "dsx has a runtime for" in subprocess.check_output(command, text=True)
