"""`dsx run` itself, and DSX_OPTIONS under other launchers."""

import argparse
import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsx
from dsx import cli, versions
from dsx.cli import deepspeed_launcher
from dsx.hooks.pytorch import DistributedDataParallel
from dsx.model.engine import get_engine
from dsx.options import flags
from running import HERE, start


def run_python(source, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "RANK"} | variables
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_rank_that_compiles_nothing_fails_but_no_other_process_does():
    child = "import subprocess, sys; print(subprocess.call([sys.executable, '-c', '']))"
    result = run_python(child, DSX_OPTIONS="--zero 3", RANK="0")
    assert (result.returncode, result.stdout) == (1, "0\n")
    assert "dsx has run no model" in result.stderr
    assert run_python("", DSX_OPTIONS="--zero 3").returncode == 0
    raising = run_python("1 / 0", DSX_OPTIONS="", RANK="0")
    assert raising.stderr.strip().endswith("division by zero")


def test_without_the_variable_nothing_is_hooked():
    assert (
        run_python("import sys; print('dsx_hook' in sys.modules)").stdout == "False\n"
    )


def test_a_script_gets_its_local_rank():
    source = (
        "import argparse; parser = argparse.ArgumentParser(); "
        "parser.add_argument('--local_rank', type=int, required=True); "
        "print(parser.parse_args().local_rank + 1)"
    )
    assert run_python(source, DSX_OPTIONS="", LOCAL_RANK="3").stdout == "4\n"


def test_flags_beat_the_options_of_a_script_that_calls_dsx(monkeypatch):
    monkeypatch.setenv("DSX_OPTIONS", "--recompute full --precision fp32")
    model = dsx.compile(torch.nn.Linear(2, 2), recompute="none", precision="bf16")
    options = get_engine(model, "").options
    assert (options.recompute, options.precision) == ("full", None)


def test_what_ddp_has_and_dsx_lacks_is_named():
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    with pytest.raises(dsx.Error, match="no `join`; give all ranks the same number"):
        model.join()
    with pytest.raises(dsx.Error, match="communication hooks do not apply"):
        model.register_comm_hook(None, print)


def test_accelerate_saves_all_of_a_bucket_though_it_is_imported_late(tmp_path):
    source = f"""
import sys, safetensors.torch, torch, dsx
model = dsx.compile(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))))
model(torch.ones(2, 4)).sum().backward()
flat = torch.arange(8.0)
state = model.state_dict() | {{"left": flat[:4], "right": flat[4:]}}
assert "accelerate" not in sys.modules
from accelerate.utils import save
save(state, {str(tmp_path / "file")!r}, safe_serialization=True)
found = safetensors.torch.load_file({str(tmp_path / "file")!r})
torch.testing.assert_close(found, dict(state))
"""
    result = run_python(source)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--zeor 3", "unrecognized arguments: --zeor"),
        ("--zero three", "invalid int value: 'three'"),
        ("--offload-dir 'a", "no closing quotation"),
    ],
)
def test_bad_flags_are_named(text, message):
    with pytest.raises(dsx.Error, match=f"DSX_OPTIONS: .*{message}"):
        flags.read_flags(text)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text().filter(lambda text: text != "--"), st.booleans(), st.integers())
def test_flags_reach_the_ranks_as_they_were_given(text, truth, number):
    values = {"dump_dir": text, "broadcast_buffers": truth, "tp": number}
    values["cut_at"] = ["a b", "c"]
    assert flags.read_flags(flags.print_flags(values | {"pp": None})) == values


def translate(*words):
    parser = argparse.ArgumentParser()
    cli.run.declare(parser.add_subparsers())
    arguments = parser.parse_args(["run", *map(str, words), "train.py", "--zero"])
    deepspeed_launcher.translate(arguments)
    assert arguments.training_script_args == ["--zero"]
    names = "nnodes", "nproc_per_node", "node_rank", "master_addr"
    return tuple(getattr(arguments, name) for name in names)


def test_the_flags_of_deepspeeds_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert translate("--num_gpus", 4, "--num_nodes", 2)[:2] == ("2", "4")
    assert translate("--include", "localhost:2,5") == ("1", "2", 0, "127.0.0.1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,5"
    file = tmp_path / "hostfile"
    own = os.uname().nodename
    file.write_bytes(
        f"\ufeff# Two\r\nfirst slots=8\r\n\r\n{own}\tslots = 4\r\n".encode()
    )
    assert translate("--hostfile", file) == ("2", "4", 1, "first")
    file.write_text("first slots=8\nsecond 8\n")
    with pytest.raises(dsx.Error, match="hostfile:2 is 'second 8'"):
        translate("--hostfile", file)


@pytest.mark.parametrize("tested", ["1.0", "2.999"])
def test_an_unknown_release_is_refused(tested, monkeypatch):
    monkeypatch.setitem(versions.OLDEST, "torch", "2.0")
    versions.require_version("torch")
    versions.OLDEST["torch"] = tested
    with pytest.raises(dsx.Error, match=f"take over torch 2.*'torch>={tested},<"):
        versions.require_version("torch")


@pytest.mark.full
def test_the_variable_under_torchrun_with_what_accelerate_launch_sets(tmp_path):
    script = HERE / "scripts/with_accelerate.py"
    variables = {"DSX_OPTIONS": "", "ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    words = HERE / "probe.py", script, tmp_path
    result = start(["torch.distributed.run"], 2, *words, **variables)
    assert result.returncode == 0, result.stderr
    (model,) = json.loads((tmp_path / "models.json").read_text())
    assert model["held"] < 0.75
