"""What `prepare` returns for an optimizer and for a scheduler."""

import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler


class Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """dsx has the loss scale."""

    def __init__(self, optimizer: Any, was_skipped: Callable[[], bool]) -> None:
        super().__init__(optimizer, device_placement=False)
        self._was_skipped = was_skipped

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


class EngineOptimizer(Optimizer):
    """Under DeepSpeed's configuration, `accelerator.backward` steps and zeroes."""

    def step(self, closure: Any = None) -> None:
        pass

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        pass

    def update(self, limit: float) -> torch.Tensor:
        """Returns the gradients' norm before clipping."""
        held = [p for group in self.param_groups for p in group["params"]]
        norm = torch.nn.utils.clip_grad_norm_(held, limit or math.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


class EngineScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """So it does step the scheduler that a dummy stood for."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass
