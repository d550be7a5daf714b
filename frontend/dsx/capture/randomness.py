"""Reads and resets the random generators that a model's Python may draw from."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def read_python_states() -> tuple[Any, ...]:
    """Those of Python and NumPy, in a form that compares."""
    state: Any = np.random.get_state()
    return random.getstate(), (state[0], state[1].tobytes(), *state[2:])


def _list_torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch._C.default_generator]
    torch.cuda.init()
    return [
        torch._C.default_generator,
        torch.cuda.default_generators[device.index or 0],
    ]


def bookmark(device: torch.device) -> Callable[[], None]:
    """The result brings all generators back to where they are now."""
    python = random.getstate(), np.random.get_state()
    states = [(each, each.get_state()) for each in _list_torch_generators(device)]

    def go_back() -> None:
        random.setstate(python[0])
        np.random.set_state(python[1])
        for generator, state in states:
            generator.set_state(state)

    return go_back


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _list_torch_generators(device):
        generator.manual_seed(seed)
