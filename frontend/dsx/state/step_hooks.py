"""All that dsx does around any optimizer's step, in one order."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Turn(enum.IntEnum):
    REFUSE = enum.auto()
    LAY_OUT = enum.auto()
    PREPARE_STATE = enum.auto()
    # With a closure, it comes once that has computed the gradients.
    CHECK_FINITE = enum.auto()
    # With a closure, the ranks' gradients are compared after the step instead.
    COMPARE_GRADIENTS = enum.auto()
    # With a closure, these two come once that has computed the gradients.
    MEET = enum.auto()
    HIDE_OVERFLOW = enum.auto()
    WRITE_WEIGHTS = enum.auto()
    # The rest come after the step.
    NOTE_WRITES = enum.auto()
    SHOW_GRADIENTS = enum.auto()
    BALANCE = enum.auto()
    REPORT = enum.auto()


Hook = Callable[[Optimizer], None]
_hooks: dict[Turn, list[Hook]] = {turn: [] for turn in Turn}


def at(turn: Turn) -> Callable[[Hook], Hook]:
    """Registers the function that it decorates."""

    def register(hook: Hook) -> Hook:
        _hooks[turn].append(hook)
        return hook

    return register


def list_stepped(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _run(optimizer: Optimizer, *turns: Turn) -> None:
    for turn in turns:
        for hook in _hooks[turn]:
            hook(optimizer)


def _find_closure(args: Any, kwargs: Any) -> Any:
    """`args` starts with the optimizer."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def _before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    _run(optimizer, Turn.REFUSE, Turn.LAY_OUT, Turn.PREPARE_STATE)
    if (closure := _find_closure(args, kwargs)) is None:
        _run(optimizer, Turn.CHECK_FINITE, Turn.COMPARE_GRADIENTS, Turn.MEET)
        _run(optimizer, Turn.HIDE_OVERFLOW, Turn.WRITE_WEIGHTS)
        return None
    _run(optimizer, Turn.WRITE_WEIGHTS)

    def compute_and_check() -> Any:
        loss = closure()
        _run(optimizer, Turn.CHECK_FINITE, Turn.MEET, Turn.HIDE_OVERFLOW)
        return loss

    if len(args) > 1:
        return (args[0], compute_and_check, *args[2:]), kwargs
    return args, kwargs | {"closure": compute_and_check}


def _after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _find_closure(args, kwargs) is not None:
        _run(optimizer, Turn.COMPARE_GRADIENTS)
    _run(optimizer, Turn.NOTE_WRITES, Turn.SHOW_GRADIENTS, Turn.BALANCE, Turn.REPORT)


@functools.cache
def install() -> None:
    """For all optimizers of the process, from the first `dsx.compile` on."""
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)
