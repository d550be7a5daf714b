"""The compile cache is bounded, and needs neither writes nor a live lock's holder."""

import fcntl
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import dsx
from dsx.native import cache, compiler
from launch import launch


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DSX_CACHE_DIR", str(tmp_path))
    return tmp_path


def fetch(letter, build=lambda: bytes(1000)):
    return cache.fetch(letter * 32, build, bytes, fresh=False)


def use_without_writing():
    def run():
        model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
        expected = model(x)
        torch.testing.assert_close(dsx.compile(model)(x), expected)

    with tempfile.TemporaryDirectory() as name:
        os.environ["DSX_CACHE_DIR"] = name
        run()
        for path in [Path(name), *Path(name).rglob("*")]:
            path.chmod(0o555)
        (entry,) = Path(name, "programs").iterdir()
        # Root could write there all the same.
        user = os.geteuid()
        os.seteuid(user or 65534)
        try:
            assert cache.fetch(entry.stem, pytest.fail, len, False) > 0
            with pytest.warns(UserWarning, match="cannot add to its compile cache"):
                assert fetch("a") == bytes(1000)
        finally:
            os.seteuid(user)
        compiler._build = pytest.fail
        run()


def test_a_cache_that_is_read_only_serves_what_it_has():
    launch(1, use_without_writing)


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("DSX_CACHE_SIZE", "3500")
    kernel, notes = folder / "kernels/host/kernel_0f", folder / "programs/notes.dsx"
    for path in (kernel, notes):
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(1000))
        os.utime(path, (0, 0))
    for age, letter in enumerate("abc", 1):
        fetch(letter)
        os.utime(folder / f"programs/{letter * 32}.dsx", (age, age))
    fetch("a", pytest.fail)
    fetch("d")
    assert sorted(path.name[0] for path in notes.parent.iterdir()) == [*"acdn"]
    assert not kernel.exists()
    monkeypatch.setenv("DSX_CACHE_SIZE", "plenty")
    with pytest.raises(dsx.Error, match="DSX_CACHE_SIZE=plenty must be a size"):
        fetch("a")


def test_a_live_compile_is_awaited_and_a_stopped_one_is_not(folder, monkeypatch):
    monkeypatch.setattr(cache, "_BEAT", 0.02)
    monkeypatch.setattr(cache, "_SILENCE", 0.5)
    began = threading.Event()

    def build_slowly():
        began.set()
        threading.Event().wait(1)
        return b"first"

    with ThreadPoolExecutor() as pool:
        pool.submit(fetch, "a", build_slowly)
        began.wait()
        assert fetch("a") == b"first"
    with (folder / f"programs/{'b' * 32}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert fetch("b") == bytes(1000)
