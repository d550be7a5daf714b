"""A DeepSpeed file beside the Trainer's arguments, which fill its "auto" values."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from dsx import optim
from dsx.accelerate.plugins import read_deepspeed
from dsx.api.deepspeed_config.reader import Source, describe, read
from dsx.api.deepspeed_config.settings import interpret, merge_options
from dsx.api.deepspeed_config.values import is_auto
from dsx.capture.inertness import plain_state
from dsx.errors import Error
from dsx.model.engine import Engine

_MICRO, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
_UNNEEDED = {"steps_per_print": "the Trainer logs at its `logging_steps`"}
_FUSING_THE_CLIP = (optim.Adam, optim.AdamW, optim.SGD)


def _count_steps(args: Any, total: int) -> dict[str, int]:
    warmup = max(args.get_warmup_steps(total), 1)
    return {"total_num_steps": total, "warmup_num_steps": warmup}


def _list_fillings(args: Any) -> dict[str, Any]:
    # The number of steps is known only in `make_scheduler`.
    steps = {f"scheduler.params.{k}": n for k, n in _count_steps(args, 1).items()}
    return steps | {
        "train_batch_size": None,
        "train_micro_batch_size_per_gpu": getattr(args, _MICRO),
        _ACCUMULATION: getattr(args, _ACCUMULATION),
        "gradient_clipping": args.max_grad_norm,
        "fp16.enabled": args.mixed_precision == "fp16",
        "bf16.enabled": args.mixed_precision == "bf16",
        "optimizer.params.lr": args.learning_rate,
        "optimizer.params.betas": [args.adam_beta1, args.adam_beta2],
        "optimizer.params.eps": args.adam_epsilon,
        "optimizer.params.weight_decay": args.weight_decay,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": args.learning_rate,
    }


def _is_set(args: Any, name: str) -> bool:
    return bool(getattr(args, name) != getattr(transformers.TrainingArguments, name))


@plain_state
class DeepSpeedFile:
    """What it spells out replaces an argument that is left at its default."""

    def __init__(self, source: Source, args: Any) -> None:
        self._name, self._args = describe(source), args
        self._written = read(source)
        self._settings = interpret(source, _list_fillings(args), _UNNEEDED)
        self.monitors = self._settings.monitors

    @classmethod
    def find(cls, args: Any, config: Source | None) -> "DeepSpeedFile | None":
        if args.deepspeed and config is not None:
            raise Error(
                "the Trainer has a DeepSpeed file both in its arguments and in "
                "dsx={'config': ...}; keep one"
            )
        source = args.deepspeed or config or read_deepspeed()
        return None if source is None else cls(source, args)

    def add_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The file's keywords for `dsx.compile`, with the script's."""
        precision = self._args.mixed_precision
        says = "enabled" in (self._written.get(precision) or {})
        if says and self._settings.options.get("precision") != precision:
            raise self._disagree(precision, False)
        return merge_options(self._settings, options)

    def _disagree(self, name: str, value: Any) -> Error:
        return Error(
            f"the Trainer has {name}={getattr(self._args, name)!r}, but {self._name} "
            f'asks for {value!r}; write "auto" in the file, or leave the argument out'
        )

    def _list_values(self, data_ranks: int) -> dict[str, Any]:
        """By the name of the argument. None where the file has nothing."""
        settings, args = self._settings, self._args
        micro, steps = settings.micro_batch, settings.accumulation
        # A size that nothing sets follows from the whole batch's.
        if settings.batch is None or _is_set(args, _MICRO):
            micro = micro or getattr(args, _MICRO)
        if settings.batch is None or _is_set(args, _ACCUMULATION):
            steps = steps or getattr(args, _ACCUMULATION)
        both = dataclasses.replace(settings, micro_batch=micro, accumulation=steps)
        sizes = both.settle_batch(data_ranks)
        return {
            _MICRO: sizes.micro_batch,
            _ACCUMULATION: sizes.accumulation,
            "max_grad_norm": settings.clipping,
            "dataloader_drop_last": settings.drop_last,
        }

    def settle_arguments(self, engine: Engine) -> None:
        """Changes the arguments to what the file has for the loop."""
        changed = []
        for name, value in self._list_values(engine.ranks.data_count).items():
            if value not in (None, getattr(self._args, name)):
                if _is_set(self._args, name):
                    raise self._disagree(name, value)
                setattr(self._args, name, value)
                changed.append(f"{name}={value!r}")
        if changed:
            self._warn(f"{self._name} gives the Trainer {', '.join(changed)}")

    def _warn(self, text: str) -> None:
        if self._args.process_index == 0:
            warnings.warn(text, stacklevel=4)

    def _is_auto(self, block: str, key: str) -> bool:
        params = (self._written.get(block) or {}).get("params") or {}
        return is_auto(params.get(key))

    def _report_unused(self, block: str, used: Mapping[str, bool]) -> None:
        names = [n for n, fills in used.items() if _is_set(self._args, n) and not fills]
        if names:
            self._warn(
                f"the {block} of {self._name} does not follow the Trainer's "
                f"{', '.join(names)}. Remove the block to use the Trainer's own"
            )

    def report_replaced(self, block: str) -> None:
        """For an optimizer or a scheduler that the script has passed."""
        if getattr(self._settings, block) is not None:
            self._warn(f"the script's {block} takes the place of that of {self._name}")

    def make_optimizer(
        self, model: torch.nn.Module, limit: float
    ) -> torch.optim.Optimizer | None:
        """As in DeepSpeed, it has one group, so biases and norms decay too."""
        if (recipe := self._settings.optimizer) is None:
            return None
        fills = {
            key: self._is_auto("optimizer", key) or recipe.keywords.get(key) == value
            for dotted, value in _list_fillings(self._args).items()
            if (key := dotted.removeprefix("optimizer.params.")) != dotted
        }
        used = dict.fromkeys(("adam_beta1", "adam_beta2"), fills["betas"])
        used["learning_rate"] = fills["lr"] or self._is_auto(
            "scheduler", "warmup_max_lr"
        )
        used |= {"adam_epsilon": fills["eps"], "weight_decay": fills["weight_decay"]}
        self._report_unused("optimizer", used | {"optim": False, "optim_args": False})
        if recipe.kind in _FUSING_THE_CLIP:
            keywords = recipe.keywords | {"max_grad_norm": limit}
            recipe = dataclasses.replace(recipe, keywords=keywords)
        return recipe.make([p for p in model.parameters() if p.requires_grad], model)

    def make_scheduler(self, optimizer: torch.optim.Optimizer, total: int) -> Any:
        if (recipe := self._settings.scheduler) is None:
            return None
        steps = _count_steps(self._args, total)
        filled = {k: n for k, n in steps.items() if self._is_auto("scheduler", k)}
        keywords = recipe.keywords | filled
        warms = keywords.get("warmup_num_steps") == steps["warmup_num_steps"]
        rate = self._args.learning_rate
        used = {"warmup_steps": warms, "lr_scheduler_type": False}
        used["learning_rate"] = keywords.get("warmup_max_lr", rate) == rate
        self._report_unused("scheduler", used)
        return dataclasses.replace(recipe, keywords=keywords).make(optimizer)
