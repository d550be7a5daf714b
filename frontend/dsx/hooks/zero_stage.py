"""Learns whether a script will train at ZeRO-3, before it has loaded its model."""

import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from dsx.api.deepspeed_config.reader import read
from dsx.errors import Error
from dsx.options.flags import add_launch_flags
from dsx.versions import require_version

# The stages of the script's settings so far. A wrong guess only has a model read later.
_asked = set[Any]()
# Settings under which transformers would build models in `zero.Init`, while they live.
_building = weakref.WeakValueDictionary[int, Any]()


def _find_stage(config: Any) -> Any:
    """Whoever uses the configuration reports what is wrong with it."""
    with contextlib.suppress(Error, AttributeError):
        return str(read(config).get("zero_optimization", {}).get("stage"))
    return None


def _read_fsdp(settings: Any = None) -> str:
    return str(_get_plugins().read_fsdp(settings).get("zero"))


def _get_plugins() -> Any:
    # Accelerate is optional.
    return importlib.import_module("dsx.accelerate.plugins")


def is_three() -> bool:
    if (stage := add_launch_flags({}).get("zero")) is not None:
        return bool(stage == 3)
    if "3" in _asked or "accelerate" not in sys.modules:
        return "3" in _asked
    launched = _get_plugins().read_deepspeed()
    return "3" in (_read_fsdp(), launched and _find_stage(launched))


def asks_for_init() -> bool:
    return bool(_building) and is_three()


def _after_init(kind: Any, note: Callable[[Any], None]) -> None:
    finish = kind.__post_init__

    @functools.wraps(finish)
    def post_init(settings: Any) -> None:
        finish(settings)
        note(settings)

    kind.__post_init__ = post_init


def _note_deepspeed(settings: Any, config: Any) -> None:
    _asked.add(stage := _find_stage(config))
    if stage == "3":
        _building[id(settings)] = settings


def watch_arguments() -> None:
    def note(args: Any) -> None:
        if args.deepspeed:
            _note_deepspeed(args, args.deepspeed)
        if args.fsdp_plugin_args is not None:
            _asked.add(_read_fsdp(args.fsdp_plugin_args))

    _after_init(sys.modules["transformers.training_args"].TrainingArguments, note)


def watch_plugins() -> None:
    library = sys.modules["accelerate"]
    _after_init(
        library.DeepSpeedPlugin,
        lambda plugin: _asked.add(_find_stage(plugin.deepspeed_config)),
    )
    _after_init(
        library.FullyShardedDataParallelPlugin,
        lambda plugin: _asked.add(_read_fsdp(vars(plugin))),
    )


class _Unpartitioned:
    """An HfDeepSpeedConfig as transformers sees it. At ZeRO-3 that library, peft and
    TRL work around parameters that look empty, and dsx's look whole."""

    def __init__(self, settings: Any) -> None:
        self._settings = weakref.proxy(settings)

    def is_zero3(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._settings, name)


def watch_configurations() -> None:
    require_version("transformers")
    library: Any = sys.modules["transformers.integrations.deepspeed"]
    initialize, publish = (
        library.HfDeepSpeedConfig.__init__,
        library.set_hf_deepspeed_config,
    )
    views = weakref.WeakKeyDictionary[Any, _Unpartitioned]()

    @functools.wraps(initialize)
    def init(settings: Any, *args: Any, **keywords: Any) -> None:
        initialize(settings, *args, **keywords)
        _note_deepspeed(settings, settings.config)

    library.HfDeepSpeedConfig.__init__ = init
    library.set_hf_deepspeed_config = lambda settings: publish(
        views.setdefault(settings, _Unpartitioned(settings))
    )
