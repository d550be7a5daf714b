"""Gives the modules under `deepspeed` the contents of those under `dsx.deepspeed`."""

import importlib
from types import ModuleType
from typing import Any

from dsx import deepspeed
from dsx.deepspeed import absent

# By its path under `deepspeed`, the module under `dsx.deepspeed` that stands for it.
_MODULES = {
    "": deepspeed,
    **{
        path: importlib.import_module(f"dsx.deepspeed.{own}")
        for own, paths in {
            "accelerator": ["accelerator", "accelerator.real_accelerator"],
            "checkpointing": [
                "checkpointing",
                "runtime.activation_checkpointing.checkpointing",
            ],
            "comm": ["comm", "comm.comm"],
            "engine": ["runtime.engine"],
            "moe.utils": ["moe.utils"],
            "ops.adam": ["ops.adam", "ops.adam.cpu_adam", "ops.adam.fused_adam"],
            "pipe": ["pipe", "runtime.pipe", "runtime.pipe.module"],
            "utils": [
                "checkpoint.utils",
                "compression.helper",
                "runtime.dataloader",
                "runtime.utils",
                "utils",
                "utils.logging",
                "utils.tensor_fragment",
            ],
            "zero": ["zero", "runtime.zero", "runtime.zero.partition_parameters"],
        }.items()
        for path in paths
    },
}


def _list_offered(own: ModuleType | None) -> list[str]:
    names = vars(own) if own else {}
    return list(
        names.get("__all__")
        or (
            name
            for name, value in names.items()
            if getattr(value, "__module__", None) == names["__name__"]
            and not name.startswith("_")
        )
    )


def _look_up(path: str, name: str) -> Any:
    full = f"{path}.{name}".lstrip(".")
    if any(f"{known}.".startswith(f"{full}.") for known in _MODULES):
        return importlib.import_module(f"deepspeed.{full}")
    own = _MODULES.get(path)
    offered = _list_offered(own)
    if name in offered or (own is deepspeed.comm and hasattr(own, name)):
        return getattr(own, name)
    if name == "__all__":
        return offered
    if full == "launcher.runner.DEEPSPEED_ENVIRONMENT_NAME":
        # `accelerate launch` names a file with it.
        return ".deepspeed_env"
    if name.startswith("__"):
        raise AttributeError(f"module 'deepspeed.{path}' has no attribute {name!r}")
    return absent.stand_for(full)


def fill(module: ModuleType) -> None:
    path = module.__name__.partition(".")[2]
    vars(module)["__getattr__"] = lambda name: _look_up(path, name)
