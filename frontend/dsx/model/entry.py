"""The ways into a compiled model: its `forward`, whatever takes that one's place later,
its `generate` and `save_pretrained`, and no copy of the model."""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo

from dsx.capture.session import break_running_call
from dsx.model.calls import ModuleCall
from dsx.model.engine import Engine, get_engine
from dsx.model.state_dicts import bring_to_host, guard_accelerates_save
from dsx.model.whole_parameters import gathered_on_host, list_saved, made_whole
from dsx.state import copies
from dsx.state.coded import CodedTensor
from dsx.state.sharded import ShardedTensor

_CALL = "_compiled_call_impl"
_OWN_METHODS = (_CALL, "__getstate__", "__deepcopy__")
_GATHERING = ("generate", "save_pretrained")


@_disable_dynamo  # Unlike `torch.compiler.disable`, it imports Dynamo late.
def _call_without_dynamo(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`torch.compile` around a compiled model would trace dsx's own Python."""
    return function(*args, **kwargs)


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
        if torch.compiler.is_dynamo_compiling():
            return _call_without_dynamo(self, args, kwargs)
        engine = self._engine
        # A later `forward` passes its call on, or the model calls itself.
        if engine.scope.is_running or engine.entries.root in engine.parents.stack:
            return self.original(*args, **kwargs)
        break_running_call("the forward calls another compiled model")
        with engine.calling() as can_compile:
            if engine.scope.is_gathered or not can_compile:
                args, kwargs = engine.precision.widen_inputs((args, kwargs))
                with engine.scope.running() if not can_compile else nullcontext():
                    return self.original(*args, **kwargs)
            request = engine.make_request(self.original, args, kwargs)
            return ModuleCall(engine, engine.entries.root, request, True).run()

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
    state = {k: v for k, v in state.items() if k not in _OWN_METHODS}
    for name in ("forward", *_GATHERING):
        if type(state.get(name)).__module__.startswith("dsx."):
            own = vars(ours := state.pop(name)).get("own", ours.__wrapped__)
            is_method = getattr(own, "__func__", None) is getattr(
                type(model), name, None
            )
            state.update({} if own is None or is_method else {name: own})
    return state


def _copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    ours = vars(model).pop("__deepcopy__")
    try:
        made = copy.deepcopy(model, memo)
    finally:
        vars(model)["__deepcopy__"] = ours
    if not get_engine(model, "compile").scope.is_gathered:
        copies.note_copy(made)
    return made


def install(engine: Engine) -> None:
    def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if model is engine.model:
            find_forward(engine)
        return model._call_impl(*args, **kwargs)

    find_forward(engine)
    methods: list[Callable[..., Any]] = [call, _get_state, _copy]
    for name, function in zip(_OWN_METHODS, methods, strict=True):
        vars(engine.model)[name] = types.MethodType(function, engine.model)


def uninstall(engine: Engine) -> None:
    """Leaves a model that has not been called as it was before dsx.compile."""
    engine.forget()
    engine.entries.seats.clear()
    state, own = vars(engine.model), find_forward(engine).own
    for name in ("forward", *_OWN_METHODS):
        del state[name]
    if own is not None:
        engine.model.forward = own


class Gathering:
    """Takes the place of a method of the model, with its signature, and runs it on a
    plain model with whole weights. A rank may call it alone."""

    def __init__(self, engine: Engine, name: str, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._engine, self._name, self._original = engine, name, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        if engine.scope.is_gathered:
            return self._original(*args, **kwargs)
        # It reaches past `forward` into submodules, grows a cache, and stops at another
        # length on each rank. So no rank is to wait for another between tokens.
        if self._name == "generate":
            with made_whole(engine):
                return self._original(*args, **kwargs)
        # safetensors reads the tensors' memory, and transformers compares addresses.
        if (given := kwargs.get("state_dict")) is not None:
            kwargs["state_dict"] = bring_to_host(given)
        saved = list_saved(engine.model) if given is None else ()
        wanted = (
            each for each in saved if isinstance(each, ShardedTensor | CodedTensor)
        )
        with gathered_on_host(engine, wanted, engine.ranks.index):
            return self._original(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the model is not compiled, and does not gather this one."""
        return self._original.__reduce__()


def wrap_methods(engine: Engine) -> None:
    guard_accelerates_save()
    for name in _GATHERING:
        # A wrapper may lend it from the model inside, or a submodule have the name.
        if inspect.ismethod(original := getattr(engine.model, name, None)):
            setattr(engine.model, name, Gathering(engine, name, original))
