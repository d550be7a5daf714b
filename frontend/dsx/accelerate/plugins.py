"""A script's settings for FSDP or DeepSpeed, as dsx's."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env

from dsx.api.fsdp_settings import translate_fsdp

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
    return translate_fsdp(settings)


def find_deepspeed(plugin: Any = None) -> Any:
    """The script's plugin, or else that of the launcher, or None."""
    if isinstance(plugin, dict):
        # The others are for models that are not trained.
        return next(iter(plugin.values()))
    return plugin or (DeepSpeedPlugin() if "DEEPSPEED" in _launched_with else None)


def read_deepspeed(plugin: Any = None) -> dict[str, Any] | None:
    """A copy of that one's configuration, which may hold "auto"."""
    if (plugin := find_deepspeed(plugin)) is None:
        return None
    config = copy.deepcopy(plugin.deepspeed_config)
    config.pop("steps_per_print", None)
    return config
