"""Hears of what a model's Python does without calling one of PyTorch's functions."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch.autograd.function import BackwardCFunction
from torch.nn.modules._functions import BackwardHookFunction

from dsx import compat
from dsx.capture.calls import Calls
from dsx.capture.experts import whole_experts
from dsx.capture.masks import list_attention_patches
from dsx.capture.modes import DispatchMode
from dsx.capture.monkeypatch import patched
from dsx.capture.scans.patches import list_scan_patches

_APPLY = vars(torch.autograd.Function)["apply"]


def get_apply(function: Any) -> Any:
    """That of a custom function, as PyTorch has it."""
    return _APPLY.__get__(None, function)


class Listener(Protocol):
    calls: Calls
    # Set while dsx's own code runs, and once the call has turned eager.
    is_busy: bool

    def check_generators(self) -> None: ...
    def call_eager_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any: ...
    def apply(self, function: Any, args: Any, kwargs: Any, is_alias: bool) -> Any: ...
    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any: ...
    def break_here(self, why: str) -> None: ...
    def check(self, condition: Tensor) -> None: ...
    def takes_tensor_for_bool(self) -> bool: ...


class Tripwire(DispatchMode):
    """For the ops that C++ calls, as under `vmap` or TorchScript."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._listener.dispatch(func, args, kwargs or {})


class WatchedGenerator:
    """Takes the place of a default generator. A graph draws when it runs, so it cannot
    follow a forward that reads or sets the generator's state."""

    def __init__(self, generator: torch.Generator, on_use: Any) -> None:
        self.generator = generator
        self._on_use = on_use

    def __getattr__(self, name: str) -> Any:
        self._on_use()
        return getattr(self.generator, name)


def _find_activity(listener: Listener) -> Callable[[], bool]:
    """The result says whether it is the model's Python that is running."""
    thread = threading.get_ident()
    return lambda: not listener.is_busy and threading.get_ident() == thread


def patch_modules(
    listener: Listener, eager: Container[int]
) -> contextlib.AbstractContextManager[None]:
    """`eager` has the ids of the eager modules."""
    call, calls = nn.Module.__call__, listener.calls
    scopes, is_active = calls.scopes, _find_activity(listener)

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_active():
            listener.check_generators()
        if not is_active():
            return call(module, *args, **kwargs)
        if id(module) in eager:
            return listener.call_eager_module(module, args, kwargs)
        with scopes.calling(module, calls.position):
            result = call(module, *args, **kwargs)
            listener.check_generators()
            return result

    return patched(nn.Module, "__call__", call_module)


def _patch_functions(listener: Listener, is_active: Any) -> Iterator[Any]:
    checkpointing = listener.calls.checkpointing
    generate = getattr(torch.utils.checkpoint, compat.CHECKPOINT)

    def mark_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
        if not is_active():
            return (yield from generate(*args, **kwargs))
        # The mode of selective checkpointing only chooses what to save.
        context = compat.find_context_fn(args, kwargs)()[0]
        is_selective = type(context).__module__ == torch.utils.checkpoint.__name__
        with checkpointing(), contextlib.nullcontext() if is_selective else context:
            yield

    def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is BackwardHookFunction and is_active():
            listener.break_here("the module has a backward hook")
        if not is_active():
            return get_apply(cls)(*args, **kwargs)
        if cls is torch.utils.checkpoint.CheckpointFunction:
            with checkpointing():
                return args[0](*args[2:])
        return listener.apply(cls, args, kwargs, False)

    def notice_alias(node: Any) -> None:
        """`f = Function.apply` goes past our patch, but makes a node before it looks
        for the forward."""
        if not is_active():
            return
        cls, grad, undo = (
            node._forward_cls,
            torch.is_grad_enabled(),
            contextlib.ExitStack(),
        )

        def forward(*args: Any, **kwargs: Any) -> Any:
            undo.close()
            given = args[1:] if args and args[0] is node else args
            with (
                torch.set_grad_enabled(grad),
                torch.autograd.forward_ad._set_fwd_grad_enabled(True),
            ):
                return listener.apply(cls, given, kwargs, True)

        undo.enter_context(patched(cls, "forward", staticmethod(forward)))

    yield patched(torch.utils.checkpoint, compat.CHECKPOINT, mark_checkpoint)
    yield patched(torch.autograd.Function, "apply", classmethod(apply_function))
    yield patched(BackwardCFunction, "__init__", notice_alias)


def _patch_generators(listener: Listener, is_active: Any) -> Iterator[Any]:
    def on_use() -> None:
        if is_active():
            listener.break_here(
                "the forward reads or sets the state of PyTorch's generator, and a "
                "graph draws only when it runs; do that outside the forward"
            )

    watched = WatchedGenerator(torch.default_generator, on_use)
    yield patched(torch, "default_generator", watched)
    yield patched(torch.random, "default_generator", watched)
    if generators := torch.cuda.default_generators:
        yield patched(
            torch.cuda,
            "default_generators",
            tuple(WatchedGenerator(g, on_use) for g in generators),
        )


def _patch_threads(listener: Listener, is_active: Any) -> Iterator[Any]:
    def breaking(start: Any) -> Any:
        def start_eagerly(*args: Any, **kwargs: Any) -> Any:
            if is_active():
                listener.break_here("the forward hands work to another thread")
            return start(*args, **kwargs)

        return start_eagerly

    for owner, name in ((threading.Thread, "start"), (ThreadPoolExecutor, "submit")):
        yield patched(owner, name, breaking(getattr(owner, name)))


def _patch_checks(listener: Listener, is_active: Any) -> Iterator[Any]:
    check_all, check = torch._check_tensor_all_with, torch._check_with

    def check_all_later(kind: Any, cond: Any, message: Any = None) -> None:
        if is_active() and torch.is_tensor(cond) and cond.dtype == torch.bool:
            return listener.check(cond)
        return check_all(kind, cond, message)

    def check_later(kind: Any, cond: Any, message: Any) -> None:
        if is_active() and listener.takes_tensor_for_bool() and torch.is_tensor(cond):
            return listener.check(cond)
        return check(kind, cond, message)

    yield patched(torch, "_check_tensor_all_with", check_all_later)
    yield patched(torch, "_check_with", check_later)


def install_patches(
    listener: Listener, stack: contextlib.ExitStack, reads_values: bool
) -> None:
    """`reads_values` is the request's."""
    is_active = _find_activity(listener)
    patches = [
        *_patch_functions(listener, is_active),
        *_patch_generators(listener, is_active),
        *_patch_threads(listener, is_active),
        *_patch_checks(listener, is_active),
        *list_attention_patches(is_active, listener.break_here, reads_values),
        *list_scan_patches(is_active),
        whole_experts(),
        *(
            patched(torch.distributed, name, function)
            for name, function in compat.OVERRIDABLE_COLLECTIVES.items()
        ),
        # What is under `torch.compile`, as flex attention is, runs as it is written.
        patched(eval_frame, "_stance", eval_frame.DynamoStance("force_eager")),
    ]
    # transformers asks this before it takes a shortcut that reads a tensor's values.
    if (utilities := sys.modules.get("transformers.utils.import_utils")) is not None:
        is_fake = utilities.is_fake_tensor
        patches.append(
            patched(
                utilities,
                "is_fake_tensor",
                lambda x: (is_active() and isinstance(x, Tensor)) or is_fake(x),
            )
        )
    for patch in patches:
        stack.enter_context(patch)
