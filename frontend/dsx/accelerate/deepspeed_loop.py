"""What a DeepSpeed configuration says of the loop of a script that uses Accelerate."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch.nn import Module, ModuleList
from torch.optim import Optimizer

from dsx.api.deepspeed_config.recipes import Recipe
from dsx.api.deepspeed_config.settings import interpret
from dsx.api.deepspeed_config.values import is_auto
from dsx.errors import Error

_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
# The script's dummies have the true ones.
_PLACEHOLDERS = {
    "optimizer.params.lr": 1e-3,
    "optimizer.params.weight_decay": 0,
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_max_lr": 1e-3,
    "scheduler.params.warmup_num_steps": 1,
    "scheduler.params.total_num_steps": 1,
}


class DeepSpeedLoop:
    def __init__(self, config: Mapping[str, Any], precision: str, steps: int) -> None:
        """`precision` and the `steps` of accumulation are the Accelerator's."""
        # The script's loaders decide these.
        self._config = {key: config[key] for key in config if key not in _SIZES}
        fillings = _PLACEHOLDERS | {
            "gradient_accumulation_steps": steps,
            "gradient_clipping": 1.0,
            "fp16.enabled": precision == "fp16",
            "bf16.enabled": precision == "bf16",
        }
        self._settings = interpret(self._config, fillings)
        self.options = self._settings.options
        self.steps = self._settings.accumulation or steps
        self.limit = 1.0 if self._settings.clipping is None else self._settings.clipping

    def _make(
        self, recipe: Recipe, first: Any, model: Any = None, **fillings: Any
    ) -> Any:
        written = self._config[recipe.block].get("params") or {}
        filled = {k: v for k, v in fillings.items() if is_auto(written.get(k))}
        return dataclasses.replace(recipe, keywords=recipe.keywords | filled).make(
            first, model
        )

    def _make_optimizer(self, dummy: Any, model: Module) -> Any:
        if (recipe := self._settings.optimizer) is None:
            raise Error(
                "the script has a DummyOptim, but DeepSpeed's configuration has no "
                "`optimizer`; add one, or pass a real optimizer"
            )
        return self._make(
            recipe, dummy.params, model, lr=dummy.lr, weight_decay=dummy.weight_decay
        )

    def _make_scheduler(self, dummy: Any, optimizer: Optimizer, shares: int) -> Any:
        if (recipe := self._settings.scheduler) is not None:
            return self._make(
                recipe,
                optimizer,
                warmup_max_lr=dummy.optimizer.lr,
                warmup_num_steps=max(dummy.warmup_num_steps, 1),
                total_num_steps=math.ceil((dummy.total_num_steps or 0) / shares)
                or None,
            )
        if dummy.lr_scheduler_callable is None:
            raise Error(
                "the script has a DummyScheduler, but DeepSpeed's configuration has no "
                "`scheduler`; add one, or pass a real scheduler"
            )
        return dummy.lr_scheduler_callable(optimizer)

    def replace_dummies(
        self, given: Sequence[Any], shares: int, prepared: Sequence[Module]
    ) -> list[Any]:
        """A dummy counts the steps of all `shares` of the data together."""
        models = ModuleList(x for x in (*prepared, *given) if isinstance(x, Module))
        made = {
            id(x): self._make_optimizer(x, models)
            for x in given
            if type(x) is DummyOptim
        }
        if self._settings.optimizer and any(isinstance(x, Optimizer) for x in given):
            warnings.warn(
                "the script's optimizer and scheduler take the place of those of "
                "DeepSpeed's configuration",
                stacklevel=3,
            )
        for each in given:
            if type(each) is DummyScheduler:
                optimizer = made.get(id(each.optimizer), each.optimizer)
                made[id(each)] = self._make_scheduler(each, optimizer, shares)
        return [made.get(id(each), each) for each in given]
