"""`dsx doctor` passes a sound job, and names what is wrong with another."""

import contextlib
import io
import itertools
import os
import resource
from unittest import mock

import pytest
import torch

import dsx
from dsx.cli import diagnosis, doctor, main
from dsx.distributed import links
from dsx.distributed.links import Link
from dsx.native import compiler
from eager import get_rank
from launch import launch


def run_doctor(*flags):
    """Its status, and what it has printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main(["doctor", "--device=cpu", *flags])
        except SystemExit as ending:
            return ending.code, printed.getvalue()
    return 0, printed.getvalue()


def run_with_few_files_on_rank_1(transport):
    if get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    return run_doctor(f"--transport={transport}")


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_it_checks_each_link_and_trains(transport):
    (status, text), *others = launch(3, run_with_few_files_on_rank_1, transport)
    assert (status, others) == (0, [(0, "")] * 2)
    assert f"PyTorch {torch.__version__}" in text
    assert f"Transport            {transport}" in text
    assert "Links in hosts       3 checked" in text
    assert "gives eager PyTorch's weights" in text
    assert "`ulimit -n 4096` before the launcher (rank 1)" in text


def test_one_process_with_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DSX_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("DSX_OPTIONS", "--pp 4")
    with pytest.warns(UserWarning, match="cannot add to its compile cache"):
        status, text = run_doctor()
    assert status == 0
    assert "gives eager PyTorch's weights" in text
    assert "compiles anew in each run; set DSX_CACHE_DIR" in text


def run_without_compiler_on_rank_1():
    if get_rank() == 1:
        compiler.DSX_OPT = compiler.DSX_OPT.with_name("gone")
    return run_doctor()


def test_a_fault_of_one_rank_fails_all():
    (status, text), (other, _) = launch(2, run_without_compiler_on_rank_1)
    assert status == other == 1
    assert "gone: No such file or directory; reinstall dsx (rank 1)" in text


def test_a_wrong_step_is_a_fault():
    with mock.patch.object(doctor, "SGD", lambda all, rate: dsx.optim.SGD(all, 0.99)):
        status, text = run_doctor()
    assert status == 1
    assert "Mend: a step gives other weights" in text


def run_with_rank_2_sending_other_data():
    draw = torch.randint
    if get_rank() == 2:
        torch.randint = lambda *args, **keywords: draw(*args, **keywords) ^ 1
    return run_doctor()


def test_damaged_data_is_traced_to_its_links():
    (status, text), *_ = launch(3, run_with_rank_2_sending_other_data)
    host = os.uname().nodename
    assert (status, text.count("arrives damaged")) == (1, 2)
    assert f"rank 1 on {host} and rank 2 on {host} arrives damaged" in text


def test_a_link_is_slow_only_beside_those_of_its_kind():
    hosts, pairs = "aabb", itertools.combinations(range(4), 2)
    speeds = {(0, 1): 100e9, (2, 3): 90e9, (1, 3): 0.1e9}
    found = [Link(*pair, 1e-5, speeds.get(pair, 1e9), True) for pair in pairs]
    (warning,) = diagnosis.examine_links(found, hosts).warnings
    assert "rank 1 on a and rank 3 on b carries 0.1 GB/s, and its like 1;" in warning


@pytest.mark.parametrize("count", [*range(2, 12), links.MOST_PAIRED + 5])
def test_partners_meet_once_and_in_the_same_round(count):
    rounds = [links.list_partners(rank, count) for rank in range(count)]
    for rank, partners in enumerate(rounds):
        met = [(turn, peer) for turn, peer in enumerate(partners) if peer is not None]
        assert all(rounds[peer][turn] == rank for turn, peer in met)
        assert len({peer for _, peer in met} - {rank}) == len(met) > 0
        assert len(met) == count - 1 or count > links.MOST_PAIRED
