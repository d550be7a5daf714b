"""Traces each distinct block once.

Inside a block the model's Python gets cheap handles in place of tensors. Its calls
of PyTorch are looked up in a trie of the calls that earlier blocks made. While they
match, nothing runs. At the first that does not, the calls so far are replayed on
fake tensors into a new template, so the block's Python never runs twice.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsx.capture.locations import Location
from dsx.capture.modes import Modes
from dsx.capture.recorder import Recorder
from dsx.capture.signals import Unshareable
from dsx.capture.structure import map_leaves
from dsx.capture.templates import Template

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_IMMUTABLE = (
    type(None),
    type(...),
    int,
    str,
    type,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
# These reach a tensor's autograd state, which a block's copy of it does not share.
_AUTOGRAD_CALLS = {
    "__set__",
    "register_hook",
    "requires_grad_",
    "retain_grad",
    "detach_",
}


def find_blocks(module: nn.Module) -> set[int]:
    """The ids of the outermost modules that are listed in a container."""
    found = set()
    is_container = isinstance(module, (nn.ModuleList, nn.Sequential))
    for child in module.children():
        is_callable = not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        if is_container and is_callable and (child._modules or child._parameters):
            found.add(id(child))
        else:
            found |= find_blocks(child)
    return found


class Handle(Tensor):
    """A tensor of a block. Once the block has returned, `value` is the real one."""

    block: Block
    number: int
    value: Tensor | None = None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, *args: Any, **kwargs: Any
    ) -> Any:
        raise RuntimeError("this tensor was left behind by dsx's trace of the model")


@dataclass(frozen=True)
class _Number:
    """Stands for a tensor by the order in which the block met it."""

    number: int


class _Invocation(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    modes: Modes
    location: Location


@dataclass(eq=False)
class Step:
    """A node of the trie: the result of a call, and what followed it."""

    result: Any = None
    next: dict[Hashable, Step] = field(default_factory=dict)
    templates: dict[tuple[int, ...], Template] = field(default_factory=dict)


def _size_key(size: Any) -> Hashable:
    return size.node.expr if isinstance(size, _SYMBOLIC) else size


def _metadata(tensor: Tensor) -> Hashable:
    sizes = tuple(map(_size_key, (*tensor.shape, *tensor.stride())))
    return sizes, tensor.dtype, tensor.device, tensor.requires_grad


class Block:
    """One call of a block, from its start to its return."""

    def __init__(
        self,
        kind: type,
        trie: Step,
        recorder: Recorder,
        resolve: Callable[[Tensor], Tensor],
        device: str,
    ) -> None:
        self.kind = kind
        self._step = trie
        self._recorder = recorder
        self._resolve = resolve
        self._device = device
        # By number: a weak reference to a handle, or a tensor from outside.
        self._known: list[weakref.ref[Handle] | Tensor] = []
        self._inputs: dict[int, int] = {}
        self._log: list[_Invocation | Tensor] = []
        self._template: Template | None = None
        self._values: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def call(self, function: Any, args: Any, kwargs: Any, location: Location) -> Any:
        name = getattr(function, "__name__", "")
        if name in _AUTOGRAD_CALLS:
            raise Unshareable(self.kind, f"it uses {name} on a tensor")
        modes = Modes.current(self._device)
        key: list[Any] = [function, modes, location.checkpoint, len(args), *kwargs]
        args, kwargs = map_leaves(lambda v: self._argument(v, key), (args, kwargs), key)
        invocation = _Invocation(function, args, kwargs, modes, location)
        self._log.append(invocation)
        step = self._step.next.get(tuple(key))
        if step is None or self._template is not None:
            try:
                result = self._catch_up()
            except Exception as error:
                raise Unshareable(self.kind, str(error)) from error
            step = self._step.next.setdefault(tuple(key), Step(result))
        self._step = step
        made: list[Handle] = []
        return map_leaves(lambda value: self._result(value, made), step.result)

    def finish(self, path: str, location: Location) -> None:
        """Records the call. Its outputs are the handles that are still in use."""
        alive = [k() for k in self._known if isinstance(k, weakref.ref)]
        handles = [handle for handle in alive if handle is not None]
        numbers = tuple(handle.number for handle in handles)
        template = self._step.templates.get(numbers)
        if template is None:
            self._catch_up()
            template = self._template
            assert template is not None
            template.finish([self._values[number] for number in numbers])
            self._step.templates[numbers] = template
        self._recorder.move_to(location)
        inputs = [known for known in self._known if isinstance(known, Tensor)]
        for handle, value in zip(handles, template.call(path, inputs), strict=True):
            handle.value = value

    def _argument(self, value: Any, key: list[Any]) -> Any:
        if isinstance(value, Handle) and value.block is self:
            value = _Number(value.number)
        elif isinstance(value, Tensor):
            value = self._resolve(value)
            if id(value) not in self._inputs:
                self._inputs[id(value)] = len(self._known)
                self._known.append(value)
                self._log.append(value)
                key.append(_metadata(value))
            value = _Number(self._inputs[id(value)])
        elif isinstance(value, (float, complex)):
            key.append(repr(value))  # Tells 0.0 from -0.0, and NaN equals itself.
            return value
        elif not isinstance(value, _IMMUTABLE + _SYMBOLIC):
            raise Unshareable(self.kind, f"it passes on a {type(value).__name__}")
        key.append((type(value), _size_key(value)))
        return value

    def _result(self, value: Any, made: list[Handle]) -> Any:
        if not isinstance(value, _Number):
            return value
        if value.number < len(self._known):
            known = self._known[value.number]
            if isinstance(known, Tensor):
                return known
            if (handle := known()) is None:
                raise Unshareable(self.kind, "it reaches for a tensor that it dropped")
            return handle
        made.append(Tensor._make_wrapper_subclass(Handle, ()))
        made[-1].block, made[-1].number = self, value.number
        self._known.append(weakref.ref(made[-1]))
        return made[-1]

    def _catch_up(self) -> Any:
        """Runs the logged calls into the template, and gives the last one's result."""
        if self._template is None:
            self._template = Template(self.kind, self._recorder)
        modes = Modes.current(self._device)
        result = None
        try:
            with self._recorder.into(self._template.recording):
                for entry in self._log:
                    if isinstance(entry, Tensor):
                        self._number(self._template.add_input(entry))
                    else:
                        result = self._run(entry)
        finally:
            modes.apply(self._device)
        self._log.clear()
        return result

    def _run(self, call: _Invocation) -> Any:
        args, kwargs = map_leaves(
            lambda v: self._values[v.number] if isinstance(v, _Number) else v,
            (call.args, call.kwargs),
        )
        call.modes.apply(self._device)
        self._recorder.move_to(call.location)
        return map_leaves(self._number, call.function(*args, **kwargs))

    def _number(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._values)
                self._values.append(value)
            return _Number(self._numbers[id(value)])
        plain = (float, complex, type(NotImplemented))
        if not isinstance(value, _IMMUTABLE + _SYMBOLIC + plain):
            raise Unshareable(self.kind, f"it asks for a {type(value).__name__}")
        return value
