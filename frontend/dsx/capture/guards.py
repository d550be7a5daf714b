"""Checks, at every call, that the model is still as its trace found it."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture.structure import fingerprint
from dsx.capture.watching import MISSING, Place, Watch

describe_tensor = operator.attrgetter("dtype", "device", "requires_grad", "shape")


def tensor_difference(name: str, old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    fields = zip(("dtype", "device", "requires_grad", "shape"), old, new, strict=False)
    field, before, after = next(entry for entry in fields if entry[1] != entry[2])
    return f"the {field} of {name} is {after}, not {before}"


def current_modes(device: str) -> dict[str, Any]:
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return {
        "gradient mode": torch.is_grad_enabled(),
        "autocast": autocast,
        "the default dtype": torch.get_default_dtype(),
    }


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _show(value: Any) -> str:
    if value is MISSING:
        return "missing"
    plain = value is None or isinstance(value, (int, float, str))
    return repr(value) if plain else f"a {type(value).__name__}"


class StateGuards:
    """Guards on what a `Watch` saw, laid out for loops that run in C.

    A tensor that is held in one place only, as a buffer is, may be replaced by
    another: `sources` says where to find the current one.
    """

    def __init__(
        self,
        watch: Watch,
        parameters: dict[str, Tensor],
        used: Collection[int],
        counters: list[Place],
    ) -> None:
        tables = list(watch.tables.values())
        places = [Place(t, key) for t in tables for key in t.read if key in t.before]
        held = [table.before[key] for table, key in places]
        held += [item for series in watch.series.values() for item in series.before]
        holders = collections.Counter(id(value) for value in held)
        self.sources: dict[int, Place] = {}
        self._tensors: list[Place] = []
        self._places: list[Place] = []
        for place in places:
            value = place.table.before[place.key]
            if _is_data(value) and (holders[id(value)] == 1 or id(value) not in used):
                self._tensors.append(place)
                self.sources[id(value)] = place
            elif place not in counters:
                self._places.append(place)
        self._dicts = [table.live for table, _ in self._places]
        self._keys = [key for _, key in self._places]
        self._values = [table.before[key] for table, key in self._places]
        self._tables = tables
        self._sized = [table.live for table in tables]
        self._lengths = [len(table.before) for table in tables]
        self._series = list(watch.series.values())
        self._names = list(parameters)
        self._parameters = list(parameters.values())
        with torch._C.DisableTorchFunction():
            self._described = list(map(describe_tensor, self._parameters))
        # The copies would keep alive the tensors that the model has let go of.
        for table in tables:
            table.before = dict.fromkeys(table.before)

    def find_changed_value(self) -> str | None:
        values = list(map(dict.get, self._dicts, self._keys, itertools.repeat(MISSING)))
        if not all(map(operator.is_, values, self._values)):
            for place, old, new in zip(self._places, self._values, values, strict=True):
                if old is not new and fingerprint(old) != fingerprint(new):
                    name = place.table.describe(place.key)
                    return f"{name} changed from {_show(old)} to {_show(new)}"
            self._values = values
        for series in self._series:
            if not series.is_unchanged():
                return f"`{series.name}` changed"
        return None

    def miss(self) -> str | None:
        """What has changed, if anything has."""
        if changed := self.find_changed_value():
            return changed
        lengths = list(map(dict.__len__, self._sized))
        if lengths != self._lengths:
            for table in self._tables:
                for key in table.list_keys() if table.whole else table.read:
                    if table.get(key) is not MISSING and key not in table.before:
                        return f"{table.describe(key)} is new"
            self._lengths = lengths
        for table, key in self._tensors:
            if not _is_data(table.get(key)):
                return f"{table.describe(key)} is no longer a tensor"
        with torch._C.DisableTorchFunction():
            described = list(map(describe_tensor, self._parameters))
        if described != self._described:
            for name, old, new in zip(
                self._names, self._described, described, strict=True
            ):
                if old != new:
                    return tensor_difference(f"`{name}`", old, new)
        return None
