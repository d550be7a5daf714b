"""The gradients beside a bucket, and the `.grad` that shows each member's part."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from dsx.errors import Error
from dsx.native import memory
from dsx.native.store import release_pages
from dsx.state.loss_scale import LossScale, mark_overflow
from dsx.state.sharded import (
    ShardedTensor,
    WrapperTensor,
    allow_foreach,
    get_held,
    get_whole,
)

aten = torch.ops.aten


def _refuse_deferred(name: str) -> NoReturn:
    raise Error(
        f"the gradient of `{name}` was held back by dsx.no_sync and has not been "
        "reduced. Run the last backward outside no_sync before you read gradients "
        "or step, or call zero_grad() to discard them"
    )


class DeferredGradient(WrapperTensor):
    """What stands in `.grad` while a gradient is held back by `dsx.no_sync`.

    It makes a read raise, where the gradient would otherwise look complete, and it
    shows whether `zero_grad` has been called since.
    """

    owner: str
    on_zero: Callable[[], None]

    def __new__(
        cls, like: torch.Tensor, owner: str, on_zero: Callable[[], None]
    ) -> DeferredGradient:
        self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        self.owner, self.on_zero = owner, on_zero
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredGradient({self.owner}, shape={list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        first = next(t for t in tree_leaves([args, kwargs]) if isinstance(t, cls))
        if op is aten.detach.default:
            return cls(first, first.owner, first.on_zero)
        if op is not aten.zero_.default:
            _refuse_deferred(first.owner)
        first.on_zero()
        return first


# So that a list with one of these gets the error above, not one about foreach.
allow_foreach(DeferredGradient)


class MemberGradient:
    """That of a `Member` of a bucket."""

    def __init__(self, member: Any) -> None:
        self.member, self._parameter = member, member.parameter
        self._all: BucketGradients = member.bucket.gradients
        self._shown: Any = None
        self._address = 0
        # Whether the script may have got hold of that since its last release.
        self._is_out = False
        # What the script has made `.grad` and still holds, which gets a copy.
        self._assigned: torch.Tensor | None = None
        # Whether reduced gradients lie beneath the deferred ones.
        self._reduced_before = False
        self._all.members.append(self)

    def note_address(self) -> None:
        if self._shown is not None:
            self._address = get_held(self._shown).data_ptr()

    @property
    def has_shown(self) -> bool:
        return self._shown is not None

    def count_writes(self) -> int:
        """It changes if the script writes to `.grad`, and not if a program does."""
        shown = self._shown, vars(self).get("_marker")
        return sum(memory.get_version(each) for each in shown if each is not None)

    def _is_in_bucket(self) -> bool:
        if (gradient := self._shown) is None:
            return False
        held = gradient if self.member.place is None else gradient.piece
        return bool(held.data_ptr() == self._address)

    def _drop(self) -> None:
        self._all.users -= self._shown is not None
        self._shown = None

    def _get(self) -> torch.Tensor:
        """The tensor for `.grad`. Making it anew at each step would be slow."""
        if self._shown is None:
            self._shown = self.member.show(self._all.get(), "gradient")
            if self.member.place is not None:
                self._shown.holding.become_state(self._shown.holding)
            self.note_address()
            self._all.users += 1
        self._is_out = True
        return self._shown

    def release(self) -> bool:
        """The last `.grad` gets memory of its own if the script has kept it. Returns
        whether the script may have views of it."""
        if not self._is_out:
            return False
        self._is_out = False
        if not self._is_in_bucket():
            self._drop()
        # Beside the attribute, `getrefcount` counts its own argument.
        elif (
            sys.getrefcount(self._shown) > 2
            or self._shown._use_count() > 1
            or (self.member.place and sys.getrefcount(self._shown.holding) > 2)
        ):
            if self.member.place is None:
                self._shown.data = self._shown.clone()
            else:
                self._shown.holding.leave_bucket()
            self._drop()
        return True

    def move(self, old: torch.Tensor) -> None:
        """From the bucket's `old` gradients to its new ones."""
        if not (self._is_out and self._is_in_bucket()):
            self._is_out = False
            self._drop()
        new = self._all.get()
        new[self.member.own] = old[self.member.own]
        if self._shown is not None:
            get_held(self._shown).data = get_held(self.member.show(new, "moved"))
            self.note_address()

    def claim(self) -> bool:
        """Whether there is a gradient. If so, it is now in the bucket."""
        found, self._assigned = self._parameter.grad, None
        if found is None:
            return False
        if found is self._shown and self._is_in_bucket():
            return True
        if isinstance(found, DeferredGradient):
            _refuse_deferred(self.member.name)
        self._all.spare_kept([self])
        with torch.no_grad():
            self._parameter.grad = self._get()
            get_held(self._shown).copy_(self._cut(found))
        is_alike = type(found) is type(self._shown) and not found.is_sparse
        is_alike = is_alike and getattr(found, "place", None) == self.member.place
        if is_alike and (
            sys.getrefcount(found) > 2 or memory.count_users(get_held(found)) > 1
        ):
            self._parameter.grad = self._assigned = found
        return True

    def _cut(self, gradient: torch.Tensor) -> torch.Tensor:
        if isinstance(gradient, ShardedTensor) and gradient.place == self.member.place:
            return gradient.piece
        piece: torch.Tensor = self.member.cut(get_whole(gradient).to_dense())
        return piece

    def add(self, piece: torch.Tensor) -> None:
        """Adds this rank's part of a reduced gradient."""
        if self.has_reduced():
            get_held(self._get()).add_(piece)
        else:
            self._all.spare_kept([self])
            get_held(self._get()).copy_(piece)
        if self.is_deferred():
            self._reduced_before = True
        else:
            self.show_reduced()

    def take_reduced(self) -> torch.Tensor | None:
        """Leaves none. The result is for `add`."""
        if not self.has_reduced():
            return None
        piece = get_held(self._get()).clone()
        if self.is_deferred():
            self._reduced_before = False
        else:
            self._parameter.grad = None
        return piece

    def defer(self, gradient: torch.Tensor) -> None:
        """Adds this rank's own, as a backward under `dsx.no_sync` does."""
        if not self.is_deferred():
            if not self._all.prepare_deferred(deferring=True):
                assert self._all.deferred is not None
                self._all.deferred.zero_()
            self.show_deferred()
        assert self._all.deferred is not None
        self._all.deferred[self.member.whole].add_(gradient.to_dense().reshape(-1))

    def take_deferred(self) -> torch.Tensor | None:
        """This rank's term of what has been held back, in the parameter's shape."""
        if not self.is_deferred():
            return None
        self._parameter.grad = self._get() if self._reduced_before else None
        if (flat := self._all.deferred) is None:
            return None
        part = self.member.part
        term: torch.Tensor = part.pad(flat[self.member.whole].view(part.shape))
        return term

    @functools.cached_property
    def _marker(self) -> DeferredGradient:
        return DeferredGradient(self._parameter, self.member.name, self._zero)

    def _zero(self) -> None:
        get_held(self._get()).zero_()
        self.show_reduced()

    def is_deferred(self) -> bool:
        return type(self._parameter.grad) is DeferredGradient

    def has_reduced(self) -> bool:
        return self._reduced_before if self.is_deferred() else self.claim()

    def show_deferred(self) -> None:
        self._reduced_before = self.has_reduced()
        self._parameter.grad = self._marker

    def show_reduced(self) -> None:
        # No program has prepared the bucket of another stage.
        if self._parameter.grad is None and not self.member.bucket.shard.is_held:
            self.release()
        gradient = self._get()
        if self._assigned is not None:
            get_held(self._assigned).detach().copy_(get_held(gradient))
            gradient = self._assigned
        self._parameter.grad = gradient


class BucketGradients:
    """Those of a `Bucket`."""

    def __init__(self, bucket: Any, loss_scale: LossScale | None) -> None:
        self._bucket, self.loss_scale = bucket, loss_scale
        self.members: list[MemberGradient] = []
        self.reduced: torch.Tensor | None = None
        # The tensors on their storage that are dsx's own.
        self.users = 0
        self.deferred: torch.Tensor | None = None
        # Whether the last backward left an optimizer this rank's own gradients.
        self.are_local = False

    def note_backward(self, is_local: bool) -> None:
        self.are_local = is_local

    def release_deferred(self) -> None:
        self.deferred = None

    def get(self) -> torch.Tensor:
        if self.reduced is None:
            self.reduced = self._bucket.allocate_state()
            self.users += memory.count_users(self.reduced)
        return self.reduced

    def spare_kept(self, members: Sequence[MemberGradient]) -> None:
        """Before new gradients replace the ones that `.grad` was. If the script has
        kept a view or a NumPy array of those, it gets the memory, and the bucket moves.
        """
        released = [each.release() for each in members]
        old = self.reduced
        if old is None or not any(released):
            return
        if memory.count_users(old) > self.users:
            self.reduced = None
            self.users = sum(m.has_shown for m in self.members)
            for each in self.members:
                each.move(old)

    def clear(self, part: slice = slice(None)) -> None:
        self.get()[part].zero_()
        if self._bucket.offloads_state:
            release_pages()

    def prepare(self) -> bool:
        """Whether a backward must add to the gradients, which then match `.grad`."""
        absent = [each for each in self.members if not each.has_reduced()]
        self.spare_kept(absent)
        if len(absent) == len(self.members):
            return False
        for each in absent:
            self.clear(each.member.own)
        return True

    def prepare_deferred(self, deferring: bool) -> bool:
        """The same for deferred gradients, which `zero_grad` may have discarded."""
        if self.deferred is None:
            if deferring:
                self.deferred = memory.allocate(
                    [self._bucket.layout.elements],
                    self._bucket.layout.dtype,
                    self._bucket.ranks.device,
                )
            return False
        absent = [each for each in self.members if not each.is_deferred()]
        if len(absent) == len(self.members):
            return False
        for each in absent:
            self.deferred[each.member.whole].zero_()
        return True

    def show(self, names: frozenset[str], deferring: bool) -> None:
        """Sets `.grad` after a backward that reached the parameters in `names`."""
        if self.loss_scale is not None and self.reduced is not None and not deferring:
            mark_overflow(self.reduced)
            release_pages()
        for each in self.members:
            if deferring:
                if each.member.name in names:
                    each.show_deferred()
            elif each.member.name in names or each.is_deferred():
                each.show_reduced()
