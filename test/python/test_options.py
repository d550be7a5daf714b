"""dsx.compile refuses bad options and bad models at once, and says why."""

import copy
import inspect
from typing import Any

import pytest
import torch

import dsx


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 4}, "zero=4 is not a ZeRO stage; use 0, 1, 2 or 3"),
        ({"zero": "3"}, "zero='3' must be a whole number"),
        ({"zero": True}, "zero=True must be a whole number"),
        ({"zeros": 3}, "no option `zeros`; did you mean `zero`"),
        ({"shard_size": 1}, "no effect with zero=0"),
        ({"zero": 3, "shard_size": 2}, "shard_size=2 does not divide the 1 data rank"),
        ({"pp": 0}, "pp=0 is not a number of pipeline ranks"),
        ({"pp": 2}, "pp=2 does not divide the 1 rank of this job"),
        ({"schedule": "zb1"}, 'schedule="zb1" is unknown; use gpipe, 1f1b'),
        ({"schedule": "zb"}, "schedule has no effect without a pipeline"),
        ({"cut_at": ["head"]}, "cut_at has no effect without a pipeline"),
        ({"cut_at": "head"}, "must be a list of module names"),
        ({"cut_at": [3]}, "must hold the names of modules, .* not int"),
        ({"precision": "fp8"}, 'precision="fp8" is unknown; use bf16 or fp16'),
        ({"precision": torch.bfloat16}, "must be bf16 or fp16"),
        ({"bucket_mb": 0}, "bucket_mb=0 is not a bucket size"),
        ({"bucket_mb": float("inf")}, "bucket_mb=inf is not a bucket size"),
        ({"zero": 3, "memory_budget": "lots"}, "is not a positive size"),
        ({"recompute": "some"}, "use auto, none or full"),
        ({"offload": ["weights"]}, "use any of optimizer, parameters"),
        ({"offload": 3}, "must be any of"),
        ({"offload_dir": "/nowhere"}, "no effect unless something is offloaded"),
        ({"offload": "optimizer", "offload_dir": ""}, "offload_dir is empty"),
        ({"transport": "pigeon"}, "'pigeon' is unknown"),
        ({"transport": "nccl"}, "joins GPUs, and the model is on the CPU"),
        ({"timeout": 0}, "must be a positive"),
        ({"fp8_comm": "yes"}, "fp8_comm='yes' must be True or False"),
        ({"compress_grads": "int2"}, '"int2" is unknown; use int8, int4 or loco'),
        ({"comm_hook": "mean"}, "must be a function of one bucket"),
        ({"comm_hook": print, "zero": 1}, "comm_hook needs whole weights"),
        ({"auto": "yes"}, "auto='yes' must be True or False"),
        ({"auto": True, "cluster": "h1000"}, "neither a file nor a preset"),
        ({"auto": True, "cluster": "8xh100"}, "has 8 ranks, and this job has 1"),
        ({"auto": True, "example": [], "tp": 0}, "tp=0 is not a number of ranks"),
        ({"auto": True, "example": [3]}, "must be the data of a whole step"),
        ({"config": 3}, "is a dict, a path or base64 text, not int"),
        ({"loss_scale": 8}, 'no effect without precision="fp16"'),
        ({"precision": "fp16", "loss_scale": 0}, "must be a positive number"),
        ({"precision": "fp16", "loss_scale": {"windw": 2}}, "no 'windw'; it takes"),
        ({"precision": "fp16", "loss_scale": {"window": 0.5}}, "be a whole number"),
    ],
)
def test_bad_option(options: dict[str, Any], message: str) -> None:
    model = torch.nn.Linear(2, 2)
    with pytest.raises(dsx.Error, match=message):
        dsx.compile(model, **options)
    assert "forward" not in vars(model)


def test_neutral_values_of_later_options_pass() -> None:
    model = dsx.compile(torch.nn.Linear(2, 2), pp=1, precision=None, recompute="auto")
    assert dsx.data_shard(model) == (0, 1)


def test_bad_model() -> None:
    with pytest.raises(dsx.Error, match="`weight` is not initialised"):
        dsx.compile(torch.nn.LazyLinear(2))
    with pytest.raises(dsx.Error, match="already compiled"):
        dsx.compile(dsx.compile(torch.nn.Linear(2, 2)))
    with pytest.raises(dsx.Error, match="needs a compiled model"):
        dsx.explain(torch.nn.Linear(2, 2))


def test_the_model_keeps_its_face() -> None:
    model = torch.nn.Linear(2, 2)
    signature = inspect.signature(model.forward)
    assert dsx.compile(model) is model
    assert inspect.signature(model.forward) == signature
    assert dsx.explain(model).compiles == 0


def test_a_copy_runs_its_own_weights() -> None:
    twin = copy.deepcopy(dsx.compile(torch.nn.Linear(2, 2, bias=False)))
    torch.nn.init.zeros_(twin.weight)
    assert not twin(torch.ones(2)).any()
