"""The modes of PyTorch in which a call was made."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)


class Modes(NamedTuple):
    grad: bool
    autocast: bool
    dtype: torch.dtype

    @staticmethod
    def current(device: str) -> Modes:
        return Modes(
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device),
            torch.get_autocast_dtype(device),
        )

    def apply(self, device: str) -> None:
        torch._C._set_grad_enabled(self.grad)
        torch.set_autocast_enabled(device, self.autocast)
        torch.set_autocast_dtype(device, self.dtype)

    @contextlib.contextmanager
    def applied(self, device: str) -> Iterator[None]:
        """Without autocast's cache, which would keep casts of gathered weights."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self.grad),
            torch.autocast(device, self.dtype, self.autocast, cache_enabled=False),
        ):
            yield


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That would import it."""
        return False


def find_default_device() -> torch.device | None:
    """That of `with torch.device(...)`, or of `torch.set_default_device`."""
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if type(mode) is DeviceContext), None)


def find_listener() -> str | None:
    """Names what the caller has set up to see or change each op, if anything."""
    if torch._C._are_functorch_transforms_active():
        return "a transform of torch.func"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    for mode in (
        *_get_current_function_mode_stack(),
        *_get_current_dispatch_mode_stack(),
    ):
        kind = type(mode)
        if kind is not DeviceContext and not kind.__module__.startswith("dsx."):
            return f"the mode {kind.__qualname__}"
    return None


@contextlib.contextmanager
def without_listeners() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        temporarily_clear_interpreter_stack(),
    ):
        yield


def _is_own(modes: list[Any]) -> bool:
    return bool(modes) and type(modes[-1]).__module__.startswith("dsx.")


@contextlib.contextmanager
def without_own_modes(dispatch: bool = False) -> Iterator[None]:
    """Those under which an eager parent runs: function modes, or dispatch modes."""
    home: Any = torch.utils._python_dispatch if dispatch else torch.overrides
    find = (
        _get_current_dispatch_mode_stack
        if dispatch
        else _get_current_function_mode_stack
    )
    with contextlib.ExitStack() as stack:
        while _is_own(find()):
            stack.enter_context(home._pop_mode_temporarily())
        yield


@contextlib.contextmanager
def restoring_modes(device: str) -> Iterator[None]:
    modes = Modes.current(device)
    try:
        yield
    finally:
        modes.apply(device)
