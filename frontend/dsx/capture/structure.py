"""Takes arguments and results apart into tensors and the rest, and back."""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsx.capture.signals import UntraceableError

_ATOMS = (type(None), bool, int, float, str)
_OPAQUE = (types.ModuleType, enum.Enum, BaseException, int, float)
_DEEPEST = 32


def _sequence(kind: Any, items: list[Any]) -> Any:
    if kind is torch.Size and not all(isinstance(item, int) for item in items):
        return tuple(items)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def map_leaves(
    function: Callable[[Any], Any], value: Any, outline: list[Any] | None = None
) -> Any:
    """Maps over the containers that PyTorch's functions take and return."""
    kind = type(value)
    if kind is slice:
        parts = (value.start, value.stop, value.step)
        return slice(*map_leaves(function, parts, outline))
    if kind is not dict and not isinstance(value, (tuple, list)):
        return function(value)
    if outline is not None:
        outline.append((kind, *value) if kind is dict else (kind, len(value)))
    old = list(value.values() if kind is dict else value)
    new = [map_leaves(function, item, outline) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)) and kind is not list:
        return value
    return dict(zip(value, new, strict=True)) if kind is dict else _sequence(kind, new)


def list_leaves(value: Any) -> list[Any]:
    if not isinstance(value, (tuple, list, dict, slice)):
        return [value]
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return leaves


def describe_leaves(value: Any) -> tuple[Any, ...]:
    """Hashable, and equal where PyTorch's functions could not tell values apart."""
    parts: list[Any] = []

    def note(leaf: Any) -> Any:
        # As text, 0.0 is not -0.0, and NaN equals itself.
        is_inexact = isinstance(leaf, (float, complex))
        parts.append((type(leaf), repr(leaf) if is_inexact else leaf))
        return leaf

    map_leaves(note, value, parts)
    return tuple(parts)


class Leaf(NamedTuple):
    """The place of a tensor or a size."""


class Constant:
    """A value that is compared, and kept by reference."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = fingerprint(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    __hash__ = None  # type: ignore[assignment]


class Container(NamedTuple):
    kind: type
    items: dict[Any, Any]
    attributes: dict[str, Any]
    order: tuple[Any, ...]


Outline = Leaf | Constant | Container


def fingerprint(value: Any, depth: int = 0) -> Any:
    """Equal for values that a trace cannot tell apart, as far as that is known."""
    if isinstance(value, (float, complex)):
        return repr(value)
    if isinstance(value, (*_ATOMS, bytes, range, torch.device)):
        return type(value), value
    if isinstance(value, (set, frozenset)):
        return frozenset(value)
    if depth < 4:
        if isinstance(value, tuple):
            return type(value), [fingerprint(item, depth + 1) for item in value]
        if isinstance(value, types.MethodType):
            return value.__func__, id(value.__self__)
        if isinstance(value, types.FunctionType):
            # A lambda in the training loop is a new object at each step.
            cells = tuple(_contents(cell) for cell in value.__closure__ or ())
            parts = (cells, value.__defaults__, *(value.__kwdefaults__ or {}).values())
            return value.__code__, fingerprint(parts, depth + 1)
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return value.dtype, value.shape, value.tobytes()
    return _Identity(value)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    __hash__ = None  # type: ignore[assignment]


def is_cache(value: Any) -> bool:
    """Whether it is one of transformers' key/value caches."""
    return any(
        kind.__name__ == "Cache" and kind.__module__.startswith("transformers.")
        for kind in type(value).__mro__
    )


def flatten(
    value: Any,
    name: str,
    leaves: list[tuple[str, Any]],
    kinds: tuple[type, ...] = (Tensor,),
    depth: int = 0,
) -> Outline:
    """Adds the leaves of a value, with their names, and returns the rest of it."""
    if isinstance(value, kinds):
        leaves.append((name, value))
        return Leaf()
    items: dict[Any, Any] = {}
    if isinstance(value, dict):
        items = dict(dict.items(value))
    elif isinstance(value, (tuple, list)):
        items = dict(enumerate(value))
    elif callable(value) or isinstance(value, _OPAQUE) or not list_fields(value):
        return Constant(value)
    if depth > _DEEPEST:
        raise UntraceableError(
            f"`{name[:40]}` contains itself; keep tensors in plain containers"
        )

    def parts(members: dict[Any, Any]) -> dict[Any, Outline]:
        prefix = f"{name}." if name else ""
        return {
            key: flatten(member, f"{prefix}{key}", leaves, kinds, depth + 1)
            for key, member in members.items()
        }

    return Container(type(value), parts(items), parts(list_fields(value)), tuple(items))


def list_fields(value: Any) -> dict[str, Any]:
    fields = dict(getattr(value, "__dict__", {}))
    for name in getattr(value, "__dataclass_fields__", ()):
        if name not in fields and hasattr(value, name):
            fields[name] = getattr(value, name)
    return fields


def unflatten(outline: Outline, leaves: Iterator[Any]) -> Any:
    if isinstance(outline, Leaf):
        return next(leaves)
    if isinstance(outline, Constant):
        return outline.value
    kind: Any = outline.kind
    items = {key: unflatten(item, leaves) for key, item in outline.items.items()}
    if issubclass(kind, (tuple, list)):
        value = _sequence(kind, list(items.values()))
    else:
        # Constructors may check or reorder, and the state is already known.
        value = kind.__new__(kind)
        base: Any = collections.OrderedDict
        for key, item in items.items():
            (base if issubclass(kind, base) else dict).__setitem__(value, key, item)
    for name, attribute in outline.attributes.items():
        object.__setattr__(value, name, unflatten(attribute, leaves))
    return value
