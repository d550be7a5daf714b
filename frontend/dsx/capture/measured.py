"""Traces `x[mask]`, `nonzero` and their like, for a mask that only the graph computes.

The number of chosen elements is a measured size, which the program finds as it runs.
The model's Python must not learn it. For other masks, see `selections`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from dsx.capture.signals import NEEDS_LENGTH, Unshareable, UntraceableError

aten = torch.ops.aten
_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
OPS = {aten.nonzero.default, aten.index.Tensor, *_PUTS}
NOT_MEASURED: Any = object()
# How far back two masks are compared, as those of `y[k == 1] = f(x[k == 1])`.
_DEPTH = 4


class Recorder(Protocol):
    recording: Any
    measure: Callable[[Any], Any]

    def read(self, tensor: Tensor) -> Any: ...
    def blank(self, shape: Any, strides: Any, dtype: Any, device: Any) -> Tensor: ...
    def emit(self, op: str, args: Any, outputs: Any) -> Any: ...
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any, kwargs: Any
    ) -> Any: ...


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _identify(value: Any, makers: dict[int, Any], depth: int) -> Hashable:
    """Equal for values that are computed alike."""
    if isinstance(value, list):
        return tuple(_identify(each, makers, depth) for each in value)
    node = makers.get(id(value))
    if node is None:
        return value if hasattr(value, "shape") else repr(value)
    is_own = isinstance(node.op, str) or node.updates or len(node.results) > 1
    if is_own or not depth or torch.Tag.nondeterministic_seeded in node.op.tags:
        return value
    return node.op, _identify(node.args, makers, depth - 1)


class _Rewriter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.__torch_dispatch__(op, (), args, kwargs)

    def _name(self, mask: Tensor) -> Hashable:
        value, nodes = self._recorder.read(mask), self._recorder.recording.nodes
        makers = {id(ref): node for node in nodes for ref in node.results if ref}
        return _identify(value, makers, _DEPTH)

    def is_known(self, mask: Tensor) -> bool:
        known = self._recorder.recording.selections
        return bool(known) and self._name(mask) in known

    def find_positions(self, mask: Tensor) -> Tensor:
        """Those of its true elements, as if it were flat. A backward takes those of its
        forward, since rounding could sway a mask that is computed again."""
        recorder, name = self._recorder, self._name(mask)
        recording = recorder.recording
        if name not in recording.selections:
            if recording.block is not None:
                raise Unshareable(recording.block, "it selects by a mask")
            if mask.dim() == 0 or torch._C._current_autograd_node() is not None:
                raise UntraceableError(NEEDS_LENGTH)
            shape = (recorder.measure(mask.numel()),)
            positions = recorder.blank(shape, None, torch.int64, mask.device)
            recorder.emit("dsx.nonzero", [mask], [positions])
            recording.selections[name] = positions
        return recording.selections[name]

    def find_columns(self, mask: Tensor) -> list[Tensor]:
        rest, columns = self.find_positions(mask), []
        for size in reversed(mask.shape[1:]):
            columns.append(self.call(aten.remainder.Scalar, rest, size))
            rest = self.call(aten.div.Scalar_mode, rest, size, rounding_mode="floor")
        return [rest, *reversed(columns)]

    def replace_masks(self, tensor: Tensor, indices: list[Any]) -> list[Any]:
        replaced: list[Any] = []
        for index in indices:
            if not _is_mask(index):
                replaced.append(index)
                continue
            if index.shape != tensor.shape[len(replaced) :][: index.dim()]:
                raise UntraceableError("a mask has another shape than what it indexes")
            replaced += self.find_columns(index)
        return replaced


def rewrite(recorder: Recorder, op: Any, args: list[Any]) -> Any:
    """Records one of `OPS` with indices in the place of its masks, if it has any."""
    own, (tensor, *rest) = _Rewriter(recorder), args
    if op is aten.nonzero.default:
        return own.call(aten.stack.default, own.find_columns(tensor), 1)
    masks = list(filter(_is_mask, rest[0]))
    # Writing through a mask needs no length by itself.
    if not masks or (op in _PUTS and not all(map(own.is_known, masks))):
        return NOT_MEASURED
    return own.call(op, tensor, own.replace_masks(tensor, rest[0]), *rest[1:])
