"""What `prepare` returns for an optimizer and for a scheduler."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler


class Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """dsx has the loss scale. Like DeepSpeed, this clips to `limit` as it steps."""

    def __init__(
        self, optimizer: Any, was_skipped: Callable[[], bool], limit: float
    ) -> None:
        super().__init__(optimizer, device_placement=False)
        self._was_skipped, self._limit = was_skipped, limit

    def step(self, closure: Any = None) -> None:
        if self._limit and self.gradient_state.sync_gradients:
            held = [p for group in self.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(held, self._limit)
        super().step(closure)

    @property
    def step_was_skipped(self) -> bool:
        return self._was_skipped()


class Scheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Steps `repeats` times, where Accelerate's would for each process."""

    def __init__(
        self, scheduler: Any, optimizers: Any, with_optimizer: bool, repeats: int
    ) -> None:
        super().__init__(scheduler, optimizers, with_optimizer, split_batches=True)
        self._repeats = repeats

    def step(self, *args: Any, **kwargs: Any) -> None:
        repeats = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self._repeats if repeats else 1):
            last = getattr(self.scheduler, "total_steps", None)
            if not (repeats and last and self.scheduler._step_count > last):
                super().step(*args, **kwargs)
