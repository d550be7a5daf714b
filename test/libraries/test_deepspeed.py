"""`import deepspeed` under `dsx run`."""

import importlib.metadata
import os
import subprocess
import sys
import typing

import pytest
import torch

import dsx
from dsx_hook.deepspeed import DeepSpeedFinder
from eager import compile_beside_eager, get_rank, train_on_both
from launch import launch
from running import assert_runs_and_resumes

LOOK_UP = """
import importlib.metadata, importlib.util, sys
spec = importlib.util.find_spec("deepspeed")
is_ours = spec is not None and "dsx" in spec.origin.split("/")[-2]
version = is_ours and importlib.metadata.version("deepspeed")
print(is_ours, version, "dsx" in sys.modules)
"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"DSX_OPTIONS": ""}, "True 0.20.4 False"), ({}, "False False False")],
)
def test_it_is_found_only_with_the_options_and_without_dsx(variables, expected):
    found = subprocess.run(
        [sys.executable, "-c", LOOK_UP],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    assert found.stdout.strip() == expected


def check_absent_names():
    import deepspeed.ops.sparse_attention.anything
    from deepspeed import DeepSpeedTransformerLayer, init_inference
    from deepspeed.moe.layer import MoE
    from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum

    class Layer(DeepSpeedTransformerLayer):
        limit: typing.Optional[MoE] | MoE | None = None  # noqa: UP045

    assert not isinstance(torch.nn.ReLU(), MoE)
    for use, message in [
        (lambda: MoE(8), "`deepspeed.moe.layer.MoE`; use dsx.nn.MoE"),
        (lambda: init_inference(None), "call dsx.compile"),
        (Layer, "use nn.TransformerEncoderLayer"),
        (lambda: deepspeed.utils.groups.get_world_size(), "dsx.data_shard"),
        (lambda: OffloadDeviceEnum.cpu == "cpu", "OffloadDeviceEnum.cpu`; leave"),
        (lambda: bool(deepspeed.HAS_TRITON), "HAS_TRITON"),
        (lambda: deepspeed.comm.log_summary(), "comm.log_summary"),
        (lambda: setattr(deepspeed.runtime.config, "ADAM", 1), "runtime.config"),
    ]:
        with pytest.raises(dsx.Error, match=message):
            use()


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        from deepspeed.runtime.activation_checkpointing import checkpointing

        return self[1](checkpointing.checkpoint(lambda x: (self[0](x).tanh(),), x))


def check_names():
    # It may be installed, and the forked process may have imported it.
    for name in [n for n in sys.modules if n.partition(".")[0] == "deepspeed"]:
        del sys.modules[name]
    sys.meta_path.insert(0, DeepSpeedFinder())
    check_absent_names()
    import deepspeed
    from deepspeed import utils
    from deepspeed.compression.helper import recursive_getattr, recursive_setattr
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
    from deepspeed.ops.adam import FusedAdam
    from deepspeed.runtime.engine import DeepSpeedEngine

    assert deepspeed.__version__ == importlib.metadata.version("deepspeed")
    assert deepspeed.initialize is dsx.initialize
    assert DeepSpeedEngine is dsx.deepspeed.DeepSpeedEngine
    assert FusedAdam is dsx.deepspeed.ops.adam.FusedAdam
    assert deepspeed.runtime.zero.partition_parameters.Init is deepspeed.zero.Init
    assert deepspeed.comm.all_reduce is torch.distributed.all_reduce
    batches = utils.RepeatingLoader([1, 2])
    assert [next(batches) for _ in range(5)] == [1, 2, 1, 2, 1]

    torch.manual_seed(0)
    model = Checkpointed(torch.nn.Linear(8, 8), torch.nn.Sequential(torch.nn.ReLU()))
    recursive_setattr(model, "1.0", last := torch.nn.Linear(8, 8))
    assert recursive_getattr(model, "1.0") is model[1][0] is last
    assert utils.set_z3_leaf_modules(model, ["Linear"]) == [model[0], last]
    group = {"params": model.parameters(), "name": "all"}
    (group,) = split_params_into_different_moe_groups_for_optimizer(group)
    assert (len(group["params"]), group["name"]) == (4, "all")

    model, oracle = compile_beside_eager(model, zero=3)
    x = torch.randn(2, 3, 8)
    train_on_both(model, oracle, lambda m, rank, _: m(x[rank]).square().sum(), steps=1)
    weight, expected = last.weight, oracle[1][0].weight
    assert utils.safe_get_full_grad(weight) is None
    model(x[get_rank()]).sum().backward()
    (oracle(x).sum() / 2).backward()
    torch.testing.assert_close(utils.safe_get_full_grad(weight), expected.grad)
    utils.safe_set_full_fp32_param(weight, 2 * expected.detach())
    torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), 2 * expected)


def test_names_work_or_raise_once_they_are_used():
    launch(2, check_names)


@pytest.mark.full
def test_a_script_gives_the_losses_of_deepspeed_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    # For its ninja.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    assert_runs_and_resumes("with_deepspeed.py", tmp_path, flags="")
