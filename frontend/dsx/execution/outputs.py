"""Outputs that are computed, or gathered from the ranks' pieces, when they are read.

A model that returns its loss returns its logits too, and few loops look at them.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.capture.modes import without_listeners
from dsx.distributed.negotiation import UNAVAILABLE, Proposal, Service, Wish, services
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.state.sharded import WrapperTensor


class Contents:
    """Shared by an output and its detached aliases."""

    def __init__(self, compute: Callable[[], torch.Tensor]) -> None:
        self._whole: torch.Tensor | Callable[[], torch.Tensor] = compute
        self._is_inference = torch.is_inference_mode_enabled()

    def get_whole(self) -> torch.Tensor:
        if not isinstance(self._whole, torch.Tensor):
            with (
                without_listeners(),
                torch.inference_mode(self._is_inference),
                torch.no_grad(),
            ):
                self._whole = self._whole()
        return self._whole


class SplitContents(Contents):
    """All ranks have to compute it together, and give it one `key`."""

    def __init__(
        self, compute: Callable[[], torch.Tensor], ranks: Ranks, key: int
    ) -> None:
        super().__init__(compute)
        self._ranks, self._key = ranks, key
        _by_key[id(ranks), key] = self

    def get_whole(self) -> torch.Tensor:
        ranks, activity = self._ranks, "reads an output of which each rank has a piece"
        proposal = Proposal(Wish.GATHER, activity, self._key, self._key)
        if (
            not isinstance(self._whole, torch.Tensor)
            and ranks.negotiator.request(ranks, proposal, self, None) is UNAVAILABLE
        ):
            raise Error(
                "this output is split over the ranks, and another no longer has its "
                "piece; keep what the model returns in a variable on all ranks"
            )
        return super().get_whole()

    def _serve(self, own: None) -> None:
        super().get_whole()


_by_key = weakref.WeakValueDictionary[tuple[int, int], SplitContents]()
services[Wish.GATHER] = Service(
    lambda ranks, key: _by_key.get((id(ranks), key)), SplitContents._serve
)


class LazyOutput(WrapperTensor):
    """Any op on it gives ordinary tensors."""

    made = False
    """Whether the process has made any, so that others need not look for them."""

    contents: Contents

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        contents: Contents,
    ) -> "LazyOutput":
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device
        )
        self.contents = contents
        LazyOutput.made = True
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        if isinstance(first, cls) and op is torch.ops.aten.detach.default:
            with torch.inference_mode(first.is_inference()):
                return cls(first.shape, first.dtype, first.device, first.contents)
        if isinstance(first, cls) and torch.Tag.inplace_view in op.tags:
            raise Error(
                f"{op} cannot change the shape of an output that is computed or "
                "gathered when it is read; use the op that is not in place"
            )
        args, kwargs = tree_map_only(cls, get_plain, (args, kwargs or {}))
        result = op(*args, **kwargs)
        writes_first = op._opname.endswith("_") and result is args[0]
        return first if writes_first else result

    # These reach for the elements without going through the dispatcher.

    def _read(self) -> torch.Tensor:
        return get_plain(self).detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # A debugger may show it at any time, and on one rank.
        if isinstance(self.contents, SplitContents):
            return f"LazyOutput(shape={list(self.shape)}, {self.dtype})"
        return repr(self._read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._read().numpy(force=force)

    def data_ptr(self) -> int:
        return get_plain(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return get_plain(self).untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._read().__dlpack__(*args, **kwargs)


def get_plain(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of `tensor`, outside autograd."""
    return tensor.contents.get_whole() if isinstance(tensor, LazyOutput) else tensor


def gather_outputs(arguments: Any) -> Any:
    """With an ordinary view in place of each lazy output, for a model to take."""
    if not LazyOutput.made:
        return arguments

    def has_none(part: Any) -> bool:
        """Such a container stays the caller's own, which the model may change."""
        return not any(isinstance(leaf, LazyOutput) for leaf in tree_leaves(part))

    return tree_map_only(LazyOutput, lambda x: x.view_as(x), arguments, has_none)
