"""`get_accelerator()`, through which DeepSpeed's scripts name their device."""

import os
from typing import Any

import torch

from dsx.api.metrics import measure_memory


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


class _Cuda:
    """What it does not have itself is `torch.cuda`'s."""

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def communication_backend_name(self) -> str:
        return "nccl"

    def is_fp16_supported(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


class _Cpu:
    """What it does not have itself is `torch.cpu`'s."""

    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    current_device_name = device_name

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_fp16_supported(self) -> bool:
        return True

    is_bf16_supported = is_fp16_supported

    def empty_cache(self) -> None:
        """The CPU has none."""

    def memory_allocated(self, device_index: int | None = None) -> int:
        return measure_memory(torch.device("cpu"))[0]

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return measure_memory(torch.device("cpu"))[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)


def get_accelerator() -> _Cuda | _Cpu:
    """The GPUs if there are any, unless DS_ACCELERATOR is "cpu"."""
    wanted = os.environ.get("DS_ACCELERATOR") != "cpu"
    return _Cuda() if wanted and torch.cuda.is_available() else _Cpu()
