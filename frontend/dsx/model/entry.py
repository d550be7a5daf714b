"""The ways into a compiled model: its `forward`, whatever takes that one's place later,
its `generate`, and no copy of the model."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from dsx.capture.session import break_running_call
from dsx.model.engine import Engine
from dsx.model.whole_parameters import made_whole

_CALL = "_compiled_call_impl"


class CompiledForward:
    """Takes the place of a model's `forward`, with its signature."""

    def __init__(self, engine: Engine) -> None:
        functools.update_wrapper(self, engine.model.forward, updated=())
        self._engine = engine
        self.own: Callable[..., Any] | None = vars(engine.model).get("forward")

    @property
    def original(self) -> Callable[..., Any]:
        """A library may also patch the model's class."""
        model = self._engine.model
        return self.own or types.MethodType(type(model).forward, model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        # A later `forward` passes its call on, or the model calls itself.
        if engine.scope.is_running:
            return self.original(*args, **kwargs)
        break_running_call("the forward calls another compiled model")
        with engine.buffers.around_forward():
            if engine.scope.is_gathered:
                args, kwargs = engine.precision.widen_inputs((args, kwargs))
                return self.original(*args, **kwargs)
            return engine.run(engine.make_request(self.original, args, kwargs))

    def __reduce__(self) -> Any:
        """A copy of the model is not compiled, and does not run this one."""
        return self.original.__reduce__()


def find_forward(engine: Engine) -> CompiledForward:
    """Takes over a `forward` that has been put in the place of ours."""
    model = engine.model
    if type(model.forward) is not CompiledForward:
        model.forward = CompiledForward(engine)
    return model.forward


def _get_state(model: nn.Module) -> Any:
    """Without what would make a shallow copy run the original."""
    state = type(model).__getstate__(model)
    if not isinstance(state, dict):
        return state
    state = {k: v for k, v in state.items() if k not in (_CALL, "__getstate__")}
    for name in ("forward", "generate"):
        if type(state.get(name)).__module__.startswith("dsx."):
            own = vars(ours := state.pop(name)).get("own", ours.__wrapped__)
            is_method = getattr(own, "__func__", None) is getattr(
                type(model), name, None
            )
            state.update({} if own is None or is_method else {name: own})
    return state


def install(engine: Engine) -> None:
    def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if model is engine.model:
            find_forward(engine)
        return model._call_impl(*args, **kwargs)

    find_forward(engine)
    for name, function in ((_CALL, call), ("__getstate__", _get_state)):
        vars(engine.model)[name] = types.MethodType(function, engine.model)


def uninstall(engine: Engine) -> None:
    """Leaves a model that has not been called as it was before dsx.compile."""
    engine.forget()
    state, own = vars(engine.model), find_forward(engine).own
    del state["forward"], state[_CALL], state["__getstate__"]
    if own is not None:
        engine.model.forward = own


class GatheringGenerate:
    """Takes the place of a model's `generate`, with its signature, and runs it eagerly.

    It reaches past `forward` into submodules, grows a cache, and stops at another
    length on each rank. So the weights are gathered once, and no rank waits between
    tokens.
    """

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


def wrap_generate(engine: Engine) -> None:
    model: Any = engine.model
    # A wrapper may lend it from the model inside, and a submodule may have the name.
    if inspect.ismethod(original := getattr(model, "generate", None)):
        model.generate = GatheringGenerate(engine, original)
