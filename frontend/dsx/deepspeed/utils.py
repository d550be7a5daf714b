"""The helpers of `deepspeed.utils`, `runtime.utils` and `compression.helper`."""

import functools
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dsx.api.metrics import measure_memory
from dsx.deepspeed.accelerator import get_accelerator
from dsx.state.stand_ins import copy_whole

__all__ = [
    "RepeatingLoader",
    "clone_tensors_for_torch_save",
    "log_dist",
    "logger",
    "recursive_getattr",
    "recursive_setattr",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_set_full_fp32_param",
    "see_memory_usage",
    "set_z3_leaf_modules",
]

logger = logging.getLogger("dsx.deepspeed")
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.setLevel(logging.INFO)
logger.propagate = False


def log_dist(
    message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO
) -> None:
    """On the `ranks`, where -1 stands for all."""
    rank = int(os.environ.get("RANK", 0))
    if {rank, -1}.intersection(ranks or ()):
        logger.log(level, "[Rank %d] %s", rank, message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        device = torch.device(get_accelerator().current_device_name())
        used, most = (f"{size / 2**30:.2f} GiB" for size in measure_memory(device))
        log_dist(f"{message}: {used} in use on {device}, at most {most}", [0])


class RepeatingLoader:
    """Starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    return functools.reduce(getattr, module_name.split("."), model)


def recursive_setattr(model: nn.Module, module_name: str, module: Any) -> None:
    *steps, last = module_name.split(".")
    setattr(functools.reduce(getattr, steps, model), last, module)


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return copy_whole(param).float()


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    return None if param.grad is None else copy_whole(param.grad).float()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """All ranks call this, with the same `value`."""
    param.data.copy_(value)


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    return tree_map_only(Tensor, lambda each: copy_whole(each).to(device), item)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], **others: Any
) -> list[nn.Module]:
    """Returns the modules of those classes. They need no mark, since dsx's ranks may
    take different paths within any module."""
    return [
        module
        for module in model.modules()
        for kinds in [type(module).__mro__]
        if {*kinds, *(kind.__name__ for kind in kinds)}.intersection(
            leaf_module_classes
        )
    ]
