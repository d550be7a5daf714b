"""The devices that programs run on: the CPU, and NVIDIA's GPUs."""

import functools
import os
from typing import NamedTuple

import torch

from dsx.errors import Error
from dsx.native import runtime

CPU = torch.device("cpu")


class Libraries(NamedTuple):
    driver: str
    nccl: str


LIBRARIES = {"cuda": Libraries("libcuda.so.1", "libnccl.so.2")}
"""For each type of device that is a GPU. PyTorch has loaded both already."""


def is_supported(device: torch.device) -> bool:
    return device == CPU or (device.type in LIBRARIES and not torch.version.hip)


@functools.cache
def open_gpu(device: torch.device) -> "runtime.Gpu":
    if not is_supported(device):
        raise Error(f"dsx cannot run on {device}; use the CPU or an NVIDIA GPU")
    if not hasattr(runtime, "Gpu"):
        raise Error(
            f"the model is on {device}, but dsx was built without cuda.h and nccl.h. "
            "Run `dsx-build --force` with CUDA_HOME set to a toolkit that has both"
        )
    return runtime.Gpu(device, LIBRARIES[device.type].driver)


def find_own_gpu() -> torch.device:
    """By the launcher's `LOCAL_RANK`. Ranks share GPUs if there are too few."""
    if not torch.cuda.is_available():
        raise Error("PyTorch finds no GPU here; use the CPU")
    place = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", place % torch.cuda.device_count())


def find_target(device: torch.device) -> str:
    """What dsx-opt must compile for."""
    return "cpu" if device == CPU else f"cuda:{open_gpu(device).chip}"


def load(file: bytes, device: torch.device) -> runtime.Executable:
    return runtime.Executable(file) if device == CPU else open_gpu(device).load(file)


def count_arena_bytes(device: torch.device) -> int:
    return runtime.arena_bytes() if device == CPU else open_gpu(device).arena_bytes


def release_arena(device: torch.device) -> None:
    runtime.release_arena() if device == CPU else open_gpu(device).release_arena()
