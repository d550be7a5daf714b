"""Says why a call is not the one that a log has in its place."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from dsx.capture.log import Log, Source, Step, Symbolic, Use, Value
from dsx.capture.structure import list_leaves

_FIELDS = {
    "dtype": 2,
    "device": 3,
    "requires_grad": 4,
    "shape": 0,
    "layout in memory": 1,
}


def _show(leaf: Any, value: Callable[[int], Value]) -> str:
    if type(leaf) is Use:
        name = value(leaf.number).name
        return f"`{name}`" if name else "a tensor"
    return "a size" if type(leaf) is Symbolic else repr(leaf)[:60]


def _compare_tensors(old: Value, new: Value) -> str | None:
    if old.source is Source.COMPUTED:
        return None
    name = f"`{new.name}`" if new.name else "a tensor that the model holds"
    if (old.source, old.name) != (new.source, new.name):
        return f"it is given {name} in the place of another tensor"
    for field, index in _FIELDS.items():
        before, now = old.first_meta[index], new.first_meta[index]
        if before != now and not (field == "shape" and old.source is Source.ARGUMENT):
            return f"the {field} of {name} is {now}, not {before}"
    return None


def _compare(log: Log, old: Step, new: Step, value: Callable[[int], Value]) -> str:
    if old.name != new.name:
        return f"it calls `{new.name}`, not `{old.name}`"
    for mode, before, now in zip(
        ("gradient mode", "autocast", "autocast"), old.modes, new.modes, strict=True
    ):
        if before != now:
            return f"{mode} is {now}, not {before}"
    leaves = (list_leaves((step.args, step.kwargs)) for step in (old, new))
    for before, now in zip(*leaves, strict=False):
        if before != now and repr(before) != repr(now):
            was = _show(before, log.values.__getitem__)
            shown = _show(now, value)
            was = "another" if was == shown else was
            return f"`{new.name}` is given {shown}, not {was}"
        if type(now) is Use and (
            found := _compare_tensors(log.values[now.number], value(now.number))
        ):
            return found
    return f"`{new.name}` is called with other tensors or settings"


def describe_mismatch(
    log: Log, position: int, step: Step, value: Callable[[int], Value]
) -> str:
    """`value` describes the tensors of the new call."""
    path, file, line, *_ = step.location
    place = f"{os.path.basename(file)}:{line}" + (f" in `{path}`" if path else "")
    if position == len(log.steps):
        return f"{place}: the forward goes on to `{step.name}`"
    return f"{place}: {_compare(log, log.steps[position], step, value)}"
