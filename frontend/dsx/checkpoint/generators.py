"""The states of the process's random number generators."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from dsx.checkpoint import values
from dsx.distributed.hashing import digest
from dsx.native.devices import CPU


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


def _list_generators(device: torch.device) -> dict[str, _Generator]:
    generators = {
        "torch": _Generator(torch.get_rng_state, torch.set_rng_state),
        "numpy": _Generator(lambda: np.random.get_state(False), np.random.set_state),
        "python": _Generator(random.getstate, random.setstate),
    }
    module = getattr(torch, device.type, None)
    if device != CPU and hasattr(module, "get_rng_state"):
        generators[device.type] = _Generator(
            lambda: module.get_rng_state(device),  # type: ignore[union-attr]
            lambda state: module.set_rng_state(state, device),  # type: ignore[union-attr]
        )
    return generators


def describe(device: torch.device) -> dict[str, Any]:
    return {name: each.get() for name, each in _list_generators(device).items()}


def summarize(device: torch.device) -> dict[str, int]:
    """Equal on two ranks for the generators that are in the same state."""
    return {
        name: digest(values.encode(state, name, lambda _, t: str(t.tolist())))
        for name, state in describe(device).items()
    }


def restore(device: torch.device, states: dict[str, Any]) -> None:
    for name, generator in _list_generators(device).items():
        if name in states:
            generator.set(values.read_tensors(states[name]))
