"""DeepSpeed's configuration files, and the names that its scripts use.

`import dsx as deepspeed` reaches these names too.
"""

from typing import NoReturn

from dsx.deepspeed import absent, checkpointing, comm, moe, ops, pipe, utils, zero
from dsx.deepspeed.accelerator import get_accelerator
from dsx.deepspeed.engine import DeepSpeedEngine
from dsx.deepspeed.initialization import initialize
from dsx.deepspeed.launch import add_config_arguments, init_distributed
from dsx.deepspeed.pipe import PipelineModule
from dsx.deepspeed.utils import log_dist, logger

__all__ = [
    "DeepSpeedEngine",
    "PipelineModule",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "logger",
    "moe",
    "ops",
    "pipe",
    "utils",
    "zero",
]

# What scripts also use.
ABSENT = ("init_inference", "tp_model_init")


def __getattr__(name: str) -> NoReturn:
    if name in ABSENT:
        absent.refuse(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
