"""The settings that other libraries keep for FSDP, as dsx's options."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from dsx.errors import Error

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# By FSDP's name or number, or its `reshard_after_forward`: the stage of ZeRO, and
# whether each host has its own copy.
_STRATEGIES = {
    name: meaning
    for names, meaning in [
        (("FULL_SHARD", "1", "TRUE", "NONE"), (3, False)),
        (("SHARD_GRAD_OP", "2", "FALSE"), (2, False)),
        (("NO_SHARD", "3"), (0, False)),
        (("HYBRID_SHARD", "4"), (3, True)),
        (("_HYBRID_SHARD_ZERO2", "HYBRID_SHARD_ZERO2", "5"), (2, True)),
    ]
    for name in names
}


def translate_fsdp(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for `dsx.compile`, from fields that are named as FSDP's arguments."""
    strategy = settings.get("sharding_strategy") or settings.get(
        "reshard_after_forward"
    )
    name = str(getattr(strategy, "name", strategy)).upper()
    if name not in _STRATEGIES:
        raise Error(f"FSDP has no strategy {strategy!r}; use FULL_SHARD")
    zero, is_hybrid = _STRATEGIES[name]
    options: dict[str, Any] = {"zero": zero}
    if is_hybrid:
        options["shard_size"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    offload = settings.get("cpu_offload")
    if zero and getattr(offload, "offload_params", offload):
        options["offload"] = ["optimizer", *["parameters"] * (zero == 3)]
    if settings.get("activation_checkpointing"):
        options["recompute"] = "full"
    policy = settings.get("mixed_precision_policy")
    if precision := _PRECISIONS.get(getattr(policy, "param_dtype", torch.float32)):
        options["precision"] = precision
    return options
