"""What a DeepSpeed script calls before `initialize`: its flags, and joining the job."""

import argparse
import datetime
import os

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from dsx.deepspeed.accelerator import get_accelerator
from dsx.distributed.connections import start_distributed
from dsx.distributed.launchers import is_launched
from dsx.errors import Error
from dsx.options import Options


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, and returns the parser."""
    group = parser.add_argument_group("DeepSpeed's flags")
    group.add_argument(
        "--deepspeed",
        "--deepscale",
        action="store_true",
        help="for the script itself to read",
    )
    group.add_argument(
        "--deepspeed_config",
        "--deepscale_config",
        metavar="FILE",
        help="the configuration that dsx.initialize reads",
    )
    return parser


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts `torch.distributed` for the script's own collectives, if it is not yet.
    Without a launcher, that is a group of one."""
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise Error(
            "dist_init_required=False, but torch.distributed has not been started; "
            "leave it out"
        )
    if dist_backend not in (None, "gloo", "nccl"):
        raise Error(
            f"dist_backend={dist_backend!r} is not 'gloo' or 'nccl'; leave it out"
        )
    on_cuda = get_accelerator().device_name() == "cuda"
    backend = "cpu:gloo,cuda:nccl" if on_cuda and dist_backend != "gloo" else "gloo"
    timeout = timeout or datetime.timedelta(seconds=Options().timeout)
    if init_method or world_size != -1:
        dist.init_process_group(backend, init_method, timeout, world_size, rank)
    elif is_launched():
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        start_distributed(timeout.total_seconds(), "nccl" in backend)
    else:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
