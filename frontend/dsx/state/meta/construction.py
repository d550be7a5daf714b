"""Builds modules whose tensors are deferred, as `deepspeed.zero.Init` asks."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from dsx.state.meta import recorder
from dsx.state.meta.deferred import DeferredTensor
from dsx.state.meta.recipes import make_constant

# Each factory, as what it writes into zeros.
_FACTORIES: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    torch.empty: lambda zeros: zeros,
    torch.zeros: lambda zeros: zeros,
    torch.ones: lambda zeros: zeros.fill_(1),
    torch.rand: lambda zeros: zeros.uniform_(),
    torch.randn: lambda zeros: zeros.normal_(),
}
_KEYWORDS = {"size", "dtype", "device", "requires_grad"}
_FEWEST_DEFERRED = 4096


def _is_within_constructor() -> bool:
    """Of a module. The block may hold other code too, such as dsx's own."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            if isinstance(frame.f_locals.get(code.co_varnames[0]), torch.nn.Module):
                return True
        elif frame.f_globals.get("__name__", "").startswith("dsx.model."):
            return False
        frame = frame.f_back
    return False


class _Deferring(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_factory = func in _FACTORIES and kwargs.keys() <= _KEYWORDS
        if not (is_factory and _is_within_constructor()):
            return func(*args, **kwargs)
        like = func(*args, **kwargs | {"device": "meta"})
        device = torch.empty(0, device=kwargs.get("device")).device
        is_small = like.numel() < _FEWEST_DEFERRED
        if is_small or device.type == "meta" or not like.is_floating_point():
            return func(*args, **kwargs)
        zeros = make_constant(0, like.dtype, may_draw=True)
        made = _FACTORIES[func](DeferredTensor.follow(zeros, like.shape, device))
        return made.requires_grad_(like.requires_grad)


def is_deferring() -> bool:
    modes = _get_current_function_mode_stack()
    return any(isinstance(mode, _Deferring) for mode in modes)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    recorder.watch_skipped_initializers()
    with _Deferring():
        yield
