"""A configuration for `dsx.compile`, which leaves the loop to the script."""

import contextlib
from typing import Any

from dsx.api.deepspeed_config.reader import Source, describe, read
from dsx.api.deepspeed_config.settings import Settings, interpret
from dsx.api.deepspeed_config.values import NUMBER
from dsx.errors import Error

# The keys that only a loop can honour, and the value that asks for nothing.
_OF_THE_LOOP = {
    "optimizer": None,
    "scheduler": None,
    "gradient_clipping": 0,
    "gradient_accumulation_steps": 1,
}
_BATCH, _MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
_UNNEEDED = dict.fromkeys(
    (_BATCH, _MICRO, "steps_per_print", "dataloader_drop_last"),
    "with dsx.compile, the script has its own loader and loop",
)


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
