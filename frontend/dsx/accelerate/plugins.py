"""A script's settings for FSDP or DeepSpeed, as dsx's."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env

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

_launched_with = set[str]()


def take_from_environment() -> None:
    """What `accelerate launch` asks for, so that Accelerate does not start it."""
    for name in ("DEEPSPEED", "FSDP"):
        if parse_flag_from_env(f"ACCELERATE_USE_{name}"):
            _launched_with.add(name)
            del os.environ[f"ACCELERATE_USE_{name}"]


def read_fsdp(settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Keywords for `dsx.compile`, from the fields of a plugin or else the launcher."""
    if settings is None:
        if "FSDP" not in _launched_with:
            return {}
        is_old = os.environ.get("FSDP_VERSION", "1") == "1"
        settings = {
            "sharding_strategy": is_old and os.environ.get("FSDP_SHARDING_STRATEGY"),
            "reshard_after_forward": os.environ.get("FSDP_RESHARD_AFTER_FORWARD"),
            "cpu_offload": parse_flag_from_env("FSDP_OFFLOAD_PARAMS"),
            "activation_checkpointing": parse_flag_from_env(
                "FSDP_ACTIVATION_CHECKPOINTING"
            ),
        }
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


def read_deepspeed(plugin: Any = None) -> dict[str, Any] | None:
    """The configuration of a plugin, or else of the launcher. It may hold "auto"."""
    if isinstance(plugin, dict):
        # The others are for models that are not trained.
        plugin = next(iter(plugin.values()))
    if plugin is None and "DEEPSPEED" not in _launched_with:
        return None
    config = dict((plugin or DeepSpeedPlugin()).deepspeed_config)
    del config["steps_per_print"]
    return config
