"""The tensor class that looks like floats, and is held in codes of fewer bits."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dsx.capture.session import break_running_call
from dsx.capture.signals import NeedsMemoryError
from dsx.errors import Error
from dsx.native import runtime
from dsx.state import pointwise
from dsx.state.boxes import Box, list_boxes
from dsx.state.sharded import (
    NeedsWholeError,
    ViewStep,
    WrapperTensor,
    follow_view,
    get_held,
)

aten = torch.ops.aten


class Codes(abc.ABC):
    """A tensor and its views share this."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        parts: dict[str, Tensor],
    ) -> None:
        self.name, self.shape, self.dtype = name, torch.Size(shape), dtype
        self.parts = parts

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device

    def make_blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @abc.abstractmethod
    def decode(self) -> Tensor:
        """The values, in a new tensor."""

    @abc.abstractmethod
    def encode(self, values: Tensor) -> None: ...

    def fill(self, source: Callable[[Sequence[Box]], None]) -> None:
        """With the values that `source` puts in boxes."""
        values = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        source(list_boxes(values, None))
        self.encode(values)

    @abc.abstractmethod
    def check_edit(self, op: Any) -> None:
        """Raises unless an op that changes the values in place may round them anew."""

    @abc.abstractmethod
    def convert(self, dtype: torch.dtype, device: torch.device) -> None: ...


class CodedTensor(WrapperTensor):
    """An op decodes it for the time of that op, so autograd saves only the codes."""

    codes: Codes
    # What makes it of the whole. The tensor that a module or an optimizer holds has
    # None, and what is detached from that has no steps.
    steps: tuple[ViewStep, ...] | None

    def __new__(
        cls,
        codes: Codes,
        steps: tuple[ViewStep, ...] | None = None,
        like: Tensor | None = None,
    ) -> "CodedTensor":
        like = codes.make_blank() if like is None else like
        self = cls._make_like(like, codes.device)
        self.codes, self.steps = codes, steps
        return self

    def pick(self, whole: Tensor) -> Tensor:
        for step in self.steps or ():
            whole = step(whole)
        return whole

    def read(self) -> Tensor:
        """The values, in a new tensor."""
        with torch.no_grad():
            return self.pick(self.codes.decode())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        # `plain.data = coded` would leave a tensor without memory.
        if op is aten._has_compatible_shallow_copy_type.default:
            return isinstance(first, cls)
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not isinstance(first, cls):
            return _run_on_values(op, args, kwargs)
        if op.is_view:
            return first._view(op, args[1:], kwargs)
        if op._opname.startswith("new_") or op._opname.endswith("_like"):
            blank = torch.empty((), dtype=first.dtype, device=first.device)
            return op(blank.expand(first.shape), *args[1:], **kwargs)
        if op is aten.copy_.default and not first.steps:
            if getattr(args[1], "codes", None) is not first.codes or args[1].steps:
                whole = torch.empty(first.shape, dtype=first.dtype, device=first.device)
                first.codes.encode(whole.copy_(args[1]))
            return first
        return _run_on_values(op, args, kwargs)

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        steps, blank = self.steps or (), self.pick(self.codes.make_blank())
        is_alias = op in (aten.detach.default, aten.alias.default)

        def wrap(step: ViewStep, like: Tensor) -> Tensor:
            return CodedTensor(self.codes, steps if is_alias else (*steps, step), like)

        with torch.inference_mode(self.is_inference()):
            return follow_view(op, blank, args, kwargs, wrap)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        codes = self.codes
        if isinstance(value, CodedTensor) and value.codes is codes and not value.steps:
            return
        if self.steps or value.shape != self.shape or not value.is_floating_point():
            raise Error(
                f"{codes.name} is quantized, and can take only floats of its shape"
            )
        if (value.dtype, value.device) != (self.dtype, self.device):
            self.convert(value.dtype, value.device)
        with torch.no_grad():
            self.copy_(value)

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        """In place, and with the same codes."""
        self.codes.convert(dtype, device)
        runtime.swap_tensors(self, CodedTensor(self.codes))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CodedTensor({self.codes.name}, shape={list(self.shape)}, {self.dtype})"

    # These reach for the elements without going through the dispatcher.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self.read().contiguous()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(values, False) if is_parameter else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write would be lost."""
        array = self.read().numpy(force=force)
        array.setflags(write=False)
        return array

    def _become_plain(self, action: str) -> Tensor:
        """An alias, such as a `state_dict` has, turns into a copy of its values."""
        if self.steps is None:
            break_running_call(f"{action} needs a tensor's memory", NeedsMemoryError)
            raise NeedsWholeError(
                f"{action} needs the memory of {self.codes.name}, which is quantized; "
                "use `tensor.clone()`, which has its values"
            )
        values = self.read()
        self.__class__, self.__dict__ = Tensor, {}  # type: ignore[assignment]
        runtime.swap_tensors(self, values)
        return self

    def data_ptr(self) -> int:
        return self._become_plain("data_ptr()").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._become_plain("untyped_storage()").untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._become_plain("DLPack").__dlpack__(*args, **kwargs)


def _run_on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = pointwise.list_targets(op, args, kwargs)
    targets = [x.codes for x in written if isinstance(x, CodedTensor)]
    for codes in targets:
        codes.check_edit(op)
    wholes: dict[Codes, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def decode(tensor: CodedTensor) -> Tensor:
        if tensor.codes not in wholes:
            wholes[tensor.codes] = tensor.codes.decode()
        shown = tensor.pick(wholes[tensor.codes])
        originals[id(shown)] = tensor
        return shown

    given, named = tree_map_only(CodedTensor, decode, (args, kwargs))
    result = op(*given, **named)
    for codes in dict.fromkeys(targets):
        codes.encode(wholes[codes])
    if not targets:
        return result
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def decode(tensor: Tensor) -> Tensor:
    """Any other tensor stays as it is."""
    return tensor.read() if isinstance(tensor, CodedTensor) else tensor


def list_memory(tensor: Tensor) -> list[Tensor]:
    """The tensors in which this rank holds its part of it."""
    held = get_held(tensor)
    parts = held.codes.parts.values() if isinstance(held, CodedTensor) else [held]
    return [get_held(part) for part in parts]
