"""A compiled model's `generate`, which runs eagerly on whole weights.

It reaches past `forward` into submodules, grows a cache, and stops at another length
on each rank. So the weights are gathered once, and no rank waits between tokens.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from dsx.model.engine import Engine
from dsx.model.whole_parameters import made_whole


class GatheringGenerate:
    """Takes the place of a model's `generate`, with its signature."""

    def __init__(self, engine: Engine, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._engine = engine
        self._original = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._engine.scope.is_gathered:
            return self._original(*args, **kwargs)
        with made_whole(self._engine):
            return self._original(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the model is not compiled, and does not gather this one."""
        return self._original.__reduce__()


def attach(engine: Engine) -> None:
    model: Any = engine.model
    # A wrapper may lend it from the model inside, and a submodule may have the name.
    if inspect.ismethod(original := getattr(model, "generate", None)):
        model.generate = GatheringGenerate(engine, original)
