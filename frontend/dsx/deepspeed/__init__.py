"""DeepSpeed's configuration files, and the names that its scripts use.

`import dsx as deepspeed` reaches these names too.
"""

from typing import NoReturn

from dsx.deepspeed import comm, ops, pipe, zero
from dsx.deepspeed.accelerator import get_accelerator
from dsx.deepspeed.engine import DeepSpeedEngine
from dsx.deepspeed.initialization import initialize
from dsx.deepspeed.launch import add_config_arguments, init_distributed
from dsx.deepspeed.pipe import PipelineModule
from dsx.errors import Error

__all__ = [
    "DeepSpeedEngine",
    "PipelineModule",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "pipe",
    "zero",
]

# What scripts also use, and what takes its place.
ABSENT = {
    "checkpointing": "use torch.utils.checkpoint, which dsx follows",
    "init_inference": "call dsx.compile(model, tp=n), and the model under no_grad",
    "moe": "use dsx.nn.MoE, with `expert_parallel.autoep_size`",
    "tp_model_init": "set `tensor_parallel.autotp_size` in the configuration",
    "utils": "read and write whole parameters and gradients inside dsx.gathered",
}


def __getattr__(name: str) -> NoReturn:
    if name in ABSENT:
        raise Error(f"dsx has no `deepspeed.{name}`; {ABSENT[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
