"""Describes a custom function or a tensor's hook by all that its Python can read.

These run once, in the trace, and not at each call. That is right only if they have no
effects, and whatever they read is a part of the call's key. Any other runs eagerly.
"""

import builtins
import dis
import enum
import functools
import itertools
import types
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from dsx.capture.signals import UntraceableError

_TRUSTED = {
    "builtins",
    "dsx",
    "einops",
    "functools",
    "math",
    "operator",
    "torch",
    "typing",
    "_operator",
}
_EFFECTS = {
    *("print", "open", "input", "next", "setattr", "delattr"),
    *("eval", "exec", "globals", "breakpoint", "save", "load"),
}
_ATOMS = (
    *(type(None), int, float, complex, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "IMPORT_NAME")
_MISSING = object()


@functools.lru_cache(maxsize=1024)
def _list_chains(code: types.CodeType) -> list[tuple[str, tuple[str, ...]]]:
    """Each load of a variable with the attributes that are then taken, and each store
    that may outlive the call."""
    steps = [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]
    chains: list[tuple[str, tuple[str, ...]]] = []
    for position, step in enumerate(steps):
        if step.opname in _STORES or step.opname.startswith(_LOADS):
            rest = itertools.takewhile(
                lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"),
                steps[position + 1 :],
            )
            # Newer releases of Python load two variables at once.
            *others, last = step.argval if type(step.argval) is tuple else [step.argval]
            chains += [(step.opname, (name,)) for name in others]
            chains.append((step.opname, (last, *(s.argval for s in rest))))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            chains += _list_chains(inner)
    return list(dict.fromkeys(chains))


def _is_trusted(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    home = value.__name__ if is_module else getattr(value, "__module__", None)
    is_code = is_module or isinstance(
        value, type | types.BuiltinFunctionType | types.FunctionType
    )
    return is_code and str(home).partition(".")[0] in _TRUSTED


def _refuse(owner: Any, what: str) -> UntraceableError:
    name = getattr(owner, "__qualname__", type(owner).__name__)
    return UntraceableError(
        f"`{name}` uses `{what}`, and a graph would not run its Python at each call; "
        "let it compute from its arguments alone"
    )


def _describe_function(function: Any, bound: Any, seen: set[Any]) -> Any:
    code = function.__code__
    if code in seen:
        return code
    seen.add(code)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    defaults = (
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    )
    found = [code, _describe(defaults, function, "a default argument", seen)]
    for opname, (name, *attributes) in _list_chains(code):
        if opname in _STORES:
            if opname != "STORE_DEREF" or name in cells:
                raise _refuse(function, name)
            continue
        if opname == "LOAD_GLOBAL":
            value = function.__globals__.get(name, vars(builtins).get(name))
        elif opname == "LOAD_DEREF" and name in cells:
            value = cells[name].cell_contents
        elif bound is not _MISSING and name == code.co_varnames[0]:
            value = bound
        else:
            continue
        for attribute in attributes:
            if not isinstance(value, _ATOMS):
                value = getattr(value, attribute, None)
        # pytest adds such names, to explain an assert.
        if not name.startswith("@"):
            what = ".".join([name, *attributes])
            found.append(_describe(value, function, what, seen))
    return tuple(found)


def _describe(value: Any, owner: Any, what: str, seen: set[Any]) -> Any:
    if isinstance(value, _ATOMS):
        return repr(value)
    if isinstance(value, tuple):
        return tuple(_describe(item, owner, what, seen) for item in value)
    if isinstance(value, functools.partial):
        parts = (value.func, value.args, tuple(value.keywords.items()))
        return _describe(parts, owner, what, seen)
    home = getattr(value, "__self__", None)
    if isinstance(home, type) and issubclass(home, torch.autograd.Function):
        methods = home.forward, home.setup_context, home.backward
        return _describe(methods, home, what, seen)
    if isinstance(
        value, torch._ops.OpOverload | torch._ops.OpOverloadPacket | CustomOpDef
    ):
        return value
    if _is_trusted(value) and getattr(value, "__name__", "") not in _EFFECTS:
        # A decorator, such as `once_differentiable`.
        inner = getattr(value, "__dict__", {}).get("__wrapped__")
        if inner is not None:
            return _describe(inner, owner, what, seen)
        return (
            _describe_closure(value) if getattr(value, "__closure__", None) else value
        )
    if isinstance(value, types.FunctionType):
        return _describe_function(value, _MISSING, seen)
    if isinstance(value, types.MethodType) and isinstance(
        value.__func__, types.FunctionType
    ):
        return _describe_function(value.__func__, home, seen)
    raise _refuse(owner, what)


def _describe_closure(function: types.FunctionType) -> Any:
    """A trusted function may be made anew at each call, around the same objects."""
    contents = (cell.cell_contents for cell in function.__closure__ or ())
    plain = (*_ATOMS, list, set, dict)
    return function.__code__, *(
        repr(x) if isinstance(x, plain) else x for x in contents
    )


def describe_callable(value: Any) -> Any:
    """Equal for those that compute the same. Raises if that cannot be known."""
    return _describe(value, value, "its own state", set())
