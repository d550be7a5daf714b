"""What a configuration means to dsx."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer

from dsx.api.deepspeed_config.checks import Checked
from dsx.api.deepspeed_config.keys import KEYS
from dsx.api.deepspeed_config.monitors import Monitors
from dsx.api.deepspeed_config.optimizers import choose_optimizer
from dsx.api.deepspeed_config.reader import Source, describe, naming, read
from dsx.api.deepspeed_config.recipes import Recipe
from dsx.api.deepspeed_config.schedules import choose_scheduler
from dsx.api.deepspeed_config.strategy import choose_options
from dsx.api.deepspeed_config.values import NUMBER
from dsx.errors import Error

_BATCH, _MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"

# The keys that only a loop can honour, and the value that asks for nothing.
_OF_THE_LOOP = {
    "optimizer": None,
    "scheduler": None,
    "gradient_clipping": 0,
    "gradient_accumulation_steps": 1,
}
_UNNEEDED = dict.fromkeys(
    (_BATCH, _MICRO, "steps_per_print", "dataloader_drop_last"),
    "with dsx.compile, the script has its own loader and loop",
)


class BatchSizes(NamedTuple):
    batch: int
    micro_batch: int
    accumulation: int


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the file does not give is None."""

    options: dict[str, Any]
    """Keywords for `dsx.compile`."""
    batch: int | None
    micro_batch: int | None
    accumulation: int | None
    clipping: float | None
    """The limit of the gradients' norm, or 0 for none."""
    optimizer: Recipe | None
    scheduler: Recipe | None
    monitors: Monitors
    steps_per_print: int | None
    drop_last: bool | None
    data_ranks: int | None

    def make_scheduler(self, optimizer: Optimizer) -> Any:
        """The file's scheduler, or None."""
        return None if self.scheduler is None else self.scheduler.make(optimizer)

    def check_data_ranks(self, ranks: int) -> None:
        if self.data_ranks not in (None, ranks):
            raise Error(
                f"`data_parallel_size` is {self.data_ranks}, but this job has {ranks} "
                "data ranks; remove it, or launch another number of ranks"
            )

    def settle_batch(self, ranks: int) -> BatchSizes:
        """All three sizes for so many data ranks, from those that are given."""
        self.check_data_ranks(ranks)
        batch, micro, steps = self.batch, self.micro_batch, self.accumulation
        if batch is None and micro is None:
            raise Error(f"the configuration needs `{_BATCH}` or `{_MICRO}`; add one")
        steps = steps or (max(batch // (micro * ranks), 1) if batch and micro else 1)
        micro = micro or max((batch or 0) // (steps * ranks), 1)
        if batch not in (None, micro * steps * ranks):
            raise Error(
                f"`{_BATCH}` is {batch}, which is not `{_MICRO}` x `{_ACCUMULATION}` x "
                f"data ranks = {self.micro_batch or 'a whole number'} x "
                f"{self.accumulation or 'a whole number'} x {ranks}; change one of "
                f"them, or leave `{_BATCH}` out"
            )
        return BatchSizes(micro * steps * ranks, micro, steps)


def _settle(checked: Checked) -> Settings:
    values = checked.values
    return Settings(
        options=choose_options(checked),
        batch=values.get(_BATCH),
        micro_batch=values.get(_MICRO),
        accumulation=values.get(_ACCUMULATION),
        clipping=values.get("gradient_clipping"),
        optimizer=choose_optimizer(checked),
        scheduler=choose_scheduler(checked),
        monitors=Monitors(checked),
        steps_per_print=values.get("steps_per_print"),
        drop_last=values.get("dataloader_drop_last"),
        data_ranks=values.get("data_parallel_size"),
    )


def interpret(
    source: Source,
    auto: Mapping[str, Any] | None = None,
    unneeded: Mapping[str, str] | None = None,
) -> Settings:
    """Raises for a key that dsx cannot honour, and warns once of all it does not need.

    Args:
        auto: by dotted key, such as "optimizer.params.lr", the values that fill "auto".
        unneeded: top-level keys that the caller will not use, each with the reason.
    """
    config, checked = read(source), Checked(auto)
    with naming(source):
        for key, reason in (unneeded or {}).items():
            if config.pop(key, None) is not None:
                checked.leave_out(key, reason)
        checked.add(config, KEYS)
        settings = _settle(checked)
    checked.warn(describe(source))
    return settings


def merge_options(settings: Settings, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The file's keywords for `dsx.compile` together with the script's."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if "example" in given:
        raise Error(
            "`example` lets dsx choose the number of data ranks, on which the "
            "configuration's batch sizes depend; drop one of them"
        )
    for name, value in settings.options.items():
        if given.get(name, value) != value:
            raise Error(
                f"{name}={given[name]!r} is passed, but the configuration asks for "
                f"{name}={value!r}; keep one"
            )
    return dict(keywords) | settings.options


def _read_number(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return NUMBER.parse(value)
    return value


def _refuse(source: Source, keys: list[str]) -> Error:
    return Error(
        f"{describe(source)} has {', '.join(f'`{key}`' for key in keys)}, which "
        "dsx.compile cannot honour, as it leaves the loop to the script. Use "
        "dsx.initialize(model=model, config=...), or remove those keys"
    )


def interpret_for_compile(source: Source) -> Settings:
    """For `dsx.compile`, which leaves the loop to the script."""
    config = read(source)
    asking = [
        key
        for key, neutral in _OF_THE_LOOP.items()
        if _read_number(config.get(key)) not in (None, neutral, {})
    ]
    if asking:
        raise _refuse(source, asking)
    settings = interpret(source, unneeded=_UNNEEDED)
    if settings.monitors:
        raise _refuse(source, list(settings.monitors.blocks))
    return settings


def check_no_accumulation(source: Source, data_ranks: int) -> None:
    """The two batch sizes together may ask for it too."""
    config = read(source)
    batch, micro = (_read_number(config.get(key)) for key in (_BATCH, _MICRO))
    if type(batch) is type(micro) is float and batch > micro * data_ranks:
        raise _refuse(source, [_BATCH, _MICRO])
