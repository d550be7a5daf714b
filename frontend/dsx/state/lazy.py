"""The tensor class whose values are still in a file, or yet to be drawn or widened.

Before a model's first call no rank knows its pieces, and the whole may not fit.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from dsx.errors import Error
from dsx.native import runtime
from dsx.state import boxes
from dsx.state.coded import CodedTensor
from dsx.state.fingerprints import take_fingerprint
from dsx.state.holdings import writing
from dsx.state.sharded import ShardedTensor, WrapperTensor

aten = torch.ops.aten

Source = Callable[[Sequence[boxes.Box]], None]
"""Fills some boxes of one tensor, with the same values on every call and rank."""


@dataclasses.dataclass
class Contents:
    """A tensor and its aliases share this."""

    source: Source
    whole: torch.Tensor | None = None
    # Of `whole` as the source gave it, if it did.
    fingerprint: int | None = None
    # What the source widens, if the script has made this as a plain tensor of 16 bits.
    # What it detaches is then plain too, and it may still be moved, cast or resized.
    narrow: torch.Tensor | None = None
    # Whether the script takes it for a plain tensor, which it may move, cast or resize.
    was_plain: bool = False


class SourcedTensor(WrapperTensor):
    """One whose values come from a `Source`."""

    contents: Contents

    def __new__(
        cls,
        contents: Contents,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device
        )
        self.contents = contents
        return self


class LazyTensor(SourcedTensor):
    """Any op on it makes the whole, and from then on it stands for that."""

    are_made_up = False
    """For a rehearsal: ops get any values, which are not kept."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        # `plain.data = lazy` would leave a tensor without memory.
        if (
            op is aten._has_compatible_shallow_copy_type.default
            and type(first) is not cls
        ):
            return False
        if isinstance(first, LazyTensor):
            stays_lazy = op is aten.detach.default and first.contents.narrow is None
            if stays_lazy or op is aten.alias.default:
                with torch.inference_mode(first.is_inference()):
                    return first.with_contents(first.contents)
            is_unread = first.contents.whole is None and not cls.are_made_up
            if op is aten.copy_.default and is_unread:
                if getattr(args[1], "contents", None) is not first.contents:
                    first.contents.whole = first.make_empty().copy_(args[1])
                return first
        arguments = (args, kwargs or {})
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.get_whole, arguments)
        return op(*args, **kwargs)

    def with_contents(self, contents: Contents) -> "LazyTensor":
        return LazyTensor(contents, self.shape, self.dtype, self.device)

    def make_empty(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def read(self) -> torch.Tensor:
        """The values, in a new tensor."""
        whole = self.make_empty()
        self.read_into(whole)
        return whole

    def get_whole(self) -> torch.Tensor:
        if self.contents.whole is None and LazyTensor.are_made_up:
            blank = self.make_empty()
            return (
                blank.normal_(std=0.02) if blank.is_floating_point() else blank.zero_()
            )
        if self.contents.whole is None:
            self.contents.whole = self.read()
            self.contents.fingerprint = take_fingerprint(self.contents.whole)
            if self.contents.narrow is not None:
                self.contents.narrow.data = self.contents.narrow.new_empty(0)
        return self.contents.whole

    def read_into(self, target: torch.Tensor) -> None:
        """Of a sharded `target` only the piece is read, and of a lazy one nothing."""
        source, whole = self.contents.source, self.contents.whole
        if whole is not None:
            source = functools.partial(boxes.copy_from, whole)
        if isinstance(target, LazyTensor) and target.contents.whole is None:
            target.contents.source = source
        elif isinstance(target, CodedTensor) and not target.steps:
            target.codes.fill(source)
        elif isinstance(target, ShardedTensor):
            with writing([target.holding.keeper]):
                target.holding.note_write(0)
                if own := boxes.list_boxes(target.piece, target.place):
                    source(own)
        else:
            plain = target.get_whole() if isinstance(target, LazyTensor) else target
            source(boxes.list_boxes(plain.detach(), None))
        torch.autograd.graph.increment_version(target)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if getattr(value, "contents", None) is self.contents:
            return
        # Its aliases keep the old values.
        value = value.get_whole() if isinstance(value, LazyTensor) else value
        if self.contents.narrow is not None or self.contents.was_plain:
            gradient, self.grad = self.grad, None
            is_parameter = isinstance(self, torch.nn.Parameter)
            plain = value.detach()
            replace_tensor(self, torch.nn.Parameter(plain) if is_parameter else plain)
            self.grad = gradient
            return
        if (value.shape, value.dtype, value.device) != (
            self.shape,
            self.dtype,
            self.device,
        ):
            raise Error(
                "a model from the meta device cannot be moved, cast or resized after "
                "dsx.compile; cast it before, and leave the moving to dsx"
            )
        self.contents = Contents(self.contents.source, value.detach())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={list(self.shape)}, {self.dtype})"

    # These reach for the elements without going through the dispatcher.
    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self.read(), self.requires_grad)
        return self.read()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.get_whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.get_whole().numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_whole().__dlpack__(*args, **kwargs)

    def data_ptr(self) -> int:
        return self.get_whole().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.get_whole().untyped_storage()


def swap_tensors(one: torch.Tensor, other: torch.Tensor) -> None:
    """As PyTorch's, but also for tensors that autograd or a weak reference holds."""
    one.__class__, other.__class__ = type(other), type(one)
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    runtime.swap_tensors(one, other)


def replace_tensor(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Makes `tensor` be `new`, keeping its identity and its attributes."""
    new.requires_grad_(tensor.requires_grad)
    attributes = {
        **tensor.__dict__,
        "_is_param": isinstance(tensor, torch.nn.Parameter),
    }
    # Python and the node that accumulates its gradient refer to the old tensor, and
    # must not keep its elements alive. A further user is a backward that has saved it.
    is_saved, kept = tensor._use_count() > 2, {}
    if isinstance(tensor, SourcedTensor) and "contents" in attributes:
        contents = attributes.pop("contents")
        kept = {"contents": contents} if is_saved else {}
    elif not is_saved:
        tensor.data = tensor.new_empty(0)
    tensor.__dict__, new.__dict__ = kept, attributes | new.__dict__
    swap_tensors(tensor, new)
