"""The part of DeepSpeed's engine that only answers questions."""

from typing import Any

import torch
from torch.optim import Optimizer

from dsx.api.deepspeed_config.settings import BatchSizes, Settings
from dsx.api.metrics import metrics
from dsx.deepspeed.accelerator import get_local_rank
from dsx.model.engine import get_engine


class Getters(torch.nn.Module):
    """What it does not have itself is the model's."""

    module: torch.nn.Module
    optimizer: Optimizer | None

    def __init__(
        self, model: torch.nn.Module, settings: Settings, sizes: BatchSizes
    ) -> None:
        super().__init__()
        self.module, self.training = model, model.training
        self._compiled = get_engine(model, "initialize")
        self._settings, self._sizes = settings, sizes
        ranks = self._compiled.ranks
        self.device, self.local_rank = ranks.device, get_local_rank()
        self.global_rank, self.world_size = ranks.index, ranks.count
        self.dp_world_size = ranks.data_count

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and hasattr(self.module, name):
                return getattr(self.module, name)
            raise

    def train_batch_size(self) -> int:
        return self._sizes.batch

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._sizes.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._sizes.accumulation

    def steps_per_print(self) -> int | None:
        return self._settings.steps_per_print

    def zero_optimization_stage(self) -> int:
        return self._compiled.options.zero

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def fp16_enabled(self) -> bool:
        return self._compiled.options.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._compiled.options.precision == "bf16"

    def get_lr(self) -> list[float]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group["lr"] for group in groups]

    def get_global_grad_norm(self) -> float | None:
        """Of the last step, before clipping."""
        return metrics(self.module).get("grad_norm")
