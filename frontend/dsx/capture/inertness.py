"""What is known of the things that a model's code may reach: which cannot change, which
can be put back as they were, and which may act on the world outside."""

import contextvars
import copy
import dis
import enum
import fractions
import functools
import gc
import logging
import numbers
import pickle
import random
import re
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn
from torch._library.custom_ops import CustomOpDef

from dsx.capture.locations import TORCH

_LIBRARIES = (
    TORCH,
    "<frozen",
    *(sysconfig.get_paths()[key] for key in ("stdlib", "purelib")),
)
# An environment may also use the packages of the system, the user or another one.
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_DSX = str(sys.modules["dsx"].__path__[0])
# Packages that compute, and keep to themselves. The generators of `random` and NumPy
# are put back, and logging is silenced.
_COMPUTING = {
    *("abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum"),
    *("fractions", "functools", "inspect", "itertools", "logging", "math", "numbers"),
    *("operator", "random", "re", "time", "types", "typing", "warnings", "_operator"),
    *("diffusers", "dsx", "einops", "flash_attn", "numpy", "peft", "scipy", "timm"),
    *("torch", "torchaudio", "torchvision", "transformers", "triton"),
}
HEAP_TYPE = 1 << 9
Kind = TypeVar("Kind", bound=type)
_plain_kinds = set[type]()
_EFFECTS = {"open", "exec", "save", "savez", "savetxt", "tofile", "save_image"}
_INERT = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum),
    *(
        fractions.Fraction,
        re.Pattern,
        logging.Logger,
        contextvars.ContextVar,
        np.generic,
    ),
    *(
        np.dtype,
        np.ufunc,
        types.CodeType,
        types.GetSetDescriptorType,
        types.GenericAlias,
    ),
    *(
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
        types.MemberDescriptorType,
    ),
    *(torch.Tensor, nn.Module, torch.dtype, torch.device, torch.layout, torch.finfo),
    *(torch.memory_format, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
    *(torch.jit.ScriptFunction, CustomOpDef, torch.autocast),
)


class Snapshot(NamedTuple):
    has_changed: Callable[[], bool]
    restore: Callable[[], Any]


class Names(NamedTuple):
    """Those in a function's code."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    # Of what reads or writes files, and of modules that it imports.
    effects: tuple[str, ...]


def is_installed(path: str) -> bool:
    return path.startswith((*_LIBRARIES, _DSX)) or bool(_INSTALLED.search(path))


def _find_package(value: Any) -> str:
    name = (
        value.__name__
        if isinstance(value, types.ModuleType)
        else getattr(value, "__module__", "")
    )
    return str(name).partition(".")[0]


@functools.cache
def _is_library(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names or (
        path is not None and is_installed(path)
    )


def is_inert(value: Any) -> bool:
    """Modules and tensors are watched in other ways."""
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | types.NoneType)
    kind = type(value)
    return isinstance(value, _INERT) or kind is object or kind.__module__ == "typing"


def may_have_effects(value: Any) -> bool:
    """For a module, a class or a function that the user's code names."""
    package = _find_package(value)
    return _is_library(package) and package not in _COMPUTING


def plain_state(kind: Kind) -> Kind:
    """Marks a class of dsx's as one with no native state."""
    _plain_kinds.add(kind)
    return kind


def has_plain_state(value: Any) -> bool:
    """Whether its attributes are all that it has."""
    kind = type(value)
    is_open = all(
        base.__flags__ & HEAP_TYPE and "__slots__" not in vars(base)
        for base in kind.__mro__
        if base.__module__ not in ("builtins", "abc", "typing")
    )
    package = _find_package(kind)
    is_known = (
        package in ("argparse", "types")
        or kind in _plain_kinds
        or package not in {*sys.stdlib_module_names, "dsx"}
    )
    return isinstance(value, types.SimpleNamespace) or (
        is_open and is_known and isinstance(getattr(value, "__dict__", None), dict)
    )


def list_parts(value: Any) -> tuple[Any, ...] | None:
    """What a callable that only passes a call on holds."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return (value.__self__,)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    return (value.fget, value.fset) if isinstance(value, property) else None


def take_snapshot(value: Any) -> Snapshot | None:
    """Of an array or a generator."""
    if isinstance(value, np.ndarray):
        saved = value.copy()
        return Snapshot(
            lambda: value.tobytes() != saved.tobytes(), lambda: np.copyto(value, saved)
        )
    if isinstance(value, torch.Generator):
        state = value.get_state()
        return Snapshot(
            lambda: not value.get_state().equal(state), lambda: value.set_state(state)
        )
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        read, write = lambda: bits.state, lambda state: setattr(bits, "state", state)
    elif isinstance(value, np.random.RandomState):
        read, write = value.get_state, value.set_state
    elif type(value) is random.Random:
        read, write = value.getstate, value.setstate
    else:
        return None
    before: Any = copy.deepcopy(read())
    return Snapshot(
        lambda: pickle.dumps(read()) != pickle.dumps(before), lambda: write(before)
    )


def list_namespaces(owner: Any) -> list[tuple[Any, dict[str, Any]]]:
    """The user's own among a Python module, or a class and its bases, with their
    dicts."""
    if isinstance(owner, types.ModuleType):
        return [] if _is_library(_find_package(owner)) else [(owner, vars(owner))]
    own = (
        base
        for base in owner.__mro__
        if not _is_library(_find_package(base)) and _find_package(base) != "dsx"
    )
    # A class shows only a read-only view of its dict.
    return [(base, gc.get_referents(vars(base))[0]) for base in own]


@functools.cache
def list_names(code: types.CodeType) -> Names:
    found: dict[str, list[str]] = {"GLOBAL": [], "ATTR": [], "METHOD": [], "NAME": []}
    for step in dis.get_instructions(code):
        kind = step.opname.rpartition("_")[2]
        # pytest adds names with this mark, to explain an assert.
        if (
            kind in found
            and isinstance(step.argval, str)
            and not step.argval.startswith("@")
        ):
            found[kind].append(step.argval)
    attributes = [
        *found["ATTR"],
        *found["METHOD"],
        *(c for c in code.co_consts if isinstance(c, str)),
    ]
    effects = [
        name
        for name in (*found["GLOBAL"], *found["ATTR"], *found["METHOD"])
        if name in _EFFECTS
    ]
    effects += [
        name for name in found["NAME"] if name.partition(".")[0] not in _COMPUTING
    ]
    names = Names(tuple(found["GLOBAL"]), tuple(attributes), tuple(effects))
    for inner in (c for c in code.co_consts if isinstance(c, types.CodeType)):
        names = Names(*(a + b for a, b in zip(names, list_names(inner), strict=True)))
    return names
