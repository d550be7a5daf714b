"""A restricted unpickler. Whatever a pickle names, it gets one of a few constructors
of plain values, or an inert stand-in. Nothing is imported."""

import argparse
import collections
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import numpy as np
import torch

_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "collections.defaultdict": lambda *factory: {},
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    # Protocol 2 writes bytes as calls of these two.
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
    "torch.Size": torch.Size,
}
_DTYPES = {
    f"torch.{name}": kind
    for name, kind in vars(torch).items()
    if isinstance(kind, torch.dtype)
}


class Inert:
    """Stands for an object, or for the result of a call. It only keeps what it is
    given."""

    name: ClassVar[str] = "an object"
    args: tuple[Any, ...]
    state: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.state = args, None
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> Self:
        return type(self)(*args)

    def _ignore(self, *items: Any) -> None:
        """It may stand for a container."""

    __setitem__ = append = extend = add = _ignore


class Unpickler(pickle.Unpickler):
    """`further` has more constructors, by the names that they answer to. `resolve`
    answers persistent ids."""

    def __init__(
        self,
        file: IO[bytes],
        further: Mapping[str, Callable[..., Any]] | None = None,
        resolve: Callable[[Any], Any] = Inert,
    ) -> None:
        super().__init__(file)
        self._constructors = _CONSTRUCTORS | dict(further or {})
        self._resolve = resolve

    def persistent_load(self, identity: Any) -> Any:
        return self._resolve(identity)

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full in _DTYPES:
            return _DTYPES[full]
        if construct := self._constructors.get(full):
            # A pickle can set attributes of what it is given, so it gets no class.
            return lambda *args: construct(*args)
        return type("Inert", (Inert,), {"name": full})


def _make_array(element: Any, data: Any) -> np.ndarray[Any, Any] | None:
    kind = np.dtype(element.args[0]).newbyteorder(element.state[1])
    return np.frombuffer(data, kind).copy() if kind.kind in "biufcSU" else None


def revive(stand_in: Inert) -> Any:
    """The value, if it is one of the kinds that scripts often save; else None."""
    module, _, name = stand_in.name.rpartition(".")
    if stand_in.name == "argparse.Namespace":
        flags = argparse.Namespace()
        vars(flags).update(stand_in.state or {})
        return flags
    if module.startswith("pathlib") and name.endswith("PosixPath"):
        return Path(*stand_in.args)
    if module.startswith("numpy.") and name == "scalar":
        array = _make_array(*stand_in.args)
        return None if array is None else array[0]
    if module.startswith("numpy.") and name == "_reconstruct":
        _, shape, element, is_fortran, data = stand_in.state
        array = _make_array(element, data)
        order: Any = "F" if is_fortran else "C"
        return None if array is None else array.reshape(shape, order=order)
    return None
