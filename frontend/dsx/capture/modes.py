"""The modes of PyTorch in which a call was made."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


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


@contextlib.contextmanager
def restoring_modes(device: str) -> Iterator[None]:
    modes = Modes.current(device)
    try:
        yield
    finally:
        modes.apply(device)
