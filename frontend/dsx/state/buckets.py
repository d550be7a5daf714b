"""The flat storage that parameters move into, and the gradients beside it."""

import functools
import weakref

import torch

from dsx import memory
from dsx.errors import Error
from dsx.program import BucketLayout
from dsx.ranks import WORLD, Ranks
from dsx.state.deferred import DeferredGradient, refuse_deferred
from dsx.state.lazy import LazyTensor, replace_tensor
from dsx.state.loss_scale import LossScale
from dsx.state.pieces import Piece
from dsx.state.sharded import Place, ShardedTensor
from dsx.state.store import Store, release_pages

_members: weakref.WeakValueDictionary[int, "Member"] = weakref.WeakValueDictionary()


def find_member(parameter: torch.Tensor) -> "Member | None":
    return _members.get(id(parameter))


class Member:
    """One parameter in its bucket."""

    def __init__(
        self, bucket: "Bucket", name: str, parameter: torch.Tensor, start: int
    ) -> None:
        self.bucket = bucket
        self.name = name
        self.parameter = parameter
        self.shape = parameter.shape
        self._part = Piece.find(
            self.shape, bucket.layout.splits.get(name, ()), bucket.ranks
        )
        # Where it lies in the whole bucket, and in this rank's slice.
        self.whole = slice(start, start + self._part.shape.numel())
        self.own = bucket.clip(self.whole)
        self.place = bucket.locate(name, self._part, self.whole)
        self._address = 0
        self._gradient: torch.Tensor | None = None
        self._gradient_address = 0
        # Whether reduced gradients lie beneath the deferred ones.
        self._reduced_before = False
        _members[id(parameter)] = self

    def show(self, flat: torch.Tensor) -> torch.Tensor:
        """This parameter's part of a tensor that lies as the rank's slice does."""
        piece = flat[self.own].detach()
        if self.place is None:
            # Through `.data`, so that it counts its versions apart from `flat`.
            return piece.view(self.shape).data
        return ShardedTensor(piece, self.place)

    def allocate_state(self, dtype: torch.dtype) -> torch.Tensor:
        """Zeros that are shaped and sharded as the parameter is."""
        piece = self.bucket.allocate_state(self.own.stop - self.own.start, dtype)
        return (
            ShardedTensor(piece, self.place) if self.place else piece.view(self.shape)
        )

    def note_address(self) -> None:
        """After the parameter, or its bucket's memory, has moved."""
        if self.place is None:
            self._address = self.bucket.own[self.own].data_ptr()

    def move_in(self) -> None:
        """Copies the parameter into the bucket and makes it refer to the copy."""
        bucket, parameter = self.bucket, self.parameter
        gradient, values = parameter.grad, parameter.detach()
        if self.place is None:
            if isinstance(values, LazyTensor):
                values.read_into(whole := self.show(bucket.own))
                replace_tensor(parameter, torch.nn.Parameter(whole, False))
                parameter.grad = gradient
            else:
                parameter.data = self.show(bucket.own).copy_(values)
            self.note_address()
            return
        piece = bucket.own[self.own]
        if isinstance(values, LazyTensor):
            values.read_into(ShardedTensor(piece, self.place, bucket.touch))
        elif bucket.layout.resident and bucket.is_held:
            bucket.weights[self.whole].view(self._part.shape).copy_(
                self._part.cut(values)
            )
        else:
            piece.copy_(self.place.cut(values))
        parameter.grad = None
        replace_tensor(parameter, ShardedTensor(piece, self.place, bucket.touch))
        if gradient is not None:
            parameter.grad = gradient
            self.claim_gradient()

    def check_storage(self) -> None:
        """Follows an assignment to `.data`, which leaves the bucket behind."""
        parameter = self.parameter
        if self.place is not None or parameter.data_ptr() == self._address:
            return
        found = (parameter.shape, parameter.dtype, parameter.device)
        if found != (self.shape, self.bucket.own.dtype, self.bucket.own.device):
            raise Error(
                f"`{self.name}` became {parameter.dtype}{list(parameter.shape)} on "
                f"{parameter.device} after the model's first call; move, cast or "
                "resize the model before dsx.compile"
            )
        self.move_in()
        self.bucket.touch()

    def _get_gradient(self) -> torch.Tensor:
        """The tensor for `.grad`. Making it anew at each step would be slow."""
        gradient = self._gradient
        if gradient is None or (
            self.place is None and gradient.data_ptr() != self._gradient_address
        ):
            gradient = self._gradient = self.show(self.bucket.get_gradients())
            self._gradient_address = 0 if self.place else gradient.data_ptr()
        return gradient

    def claim_gradient(self) -> bool:
        """Whether there is a gradient. If so, it is now in the bucket."""
        found = self.parameter.grad
        if found is None:
            return False
        own = self._get_gradient()
        if found is not own:
            if isinstance(found, DeferredGradient):
                refuse_deferred(self.name)
            with torch.no_grad():
                own.copy_(found.to_dense() if found.is_sparse else found)
            self.parameter.grad = own
        return True

    @functools.cached_property
    def _marker(self) -> DeferredGradient:
        return DeferredGradient(self.parameter, self.name, self._zero_gradient)

    def _zero_gradient(self) -> None:
        self.parameter.grad = self._get_gradient().zero_()

    def is_deferred(self) -> bool:
        return type(self.parameter.grad) is DeferredGradient

    def has_reduced(self) -> bool:
        return self._reduced_before if self.is_deferred() else self.claim_gradient()

    def show_deferred(self) -> None:
        self._reduced_before = self.has_reduced()
        self.parameter.grad = self._marker

    def show_reduced(self) -> None:
        self.parameter.grad = self._get_gradient()


class Bucket:
    """Takes `parameters` over: from now on their elements are here."""

    made = 0
    """How many buckets the process has made, for caches of `find_member`."""

    def __init__(
        self,
        layout: BucketLayout,
        parameters: dict[str, torch.Tensor],
        ranks: Ranks,
        store: Store,
        loss_scale: LossScale | None = None,
    ) -> None:
        Bucket.made += 1
        self.layout = layout
        self.ranks = ranks
        self._store = store
        # The optimizer's state lies where the gradients do.
        self.offloads_state = "GRADIENTS" in layout.offloaded
        self.loss_scale = loss_scale
        index, count = (0, 1) if layout.axis is None else ranks.locate(layout.axis)
        # In a pipeline, the ranks of other stages have nothing of it.
        self.is_held = not layout.holders or ranks.pipeline_index in layout.holders
        # The mesh axes along which ranks hold different parts of it.
        self.axes = [0] if layout.holders else []
        self.axes += [] if layout.axis is None else [layout.axis]
        self.axes += [split.axis for split in next(iter(layout.splits.values()), ())]
        self.is_sharded = bool(self.axes)
        self._slices = count
        # This rank's slice, in elements.
        self.length = layout.elements // count if self.is_held else 0
        self.start = index * self.length
        held = layout.elements if layout.resident and self.is_held else self.length
        self.weights = self._make_zeros("WEIGHTS", held)
        first = self.start if layout.resident else 0
        self.own = self.weights[first : first + self.length]
        self.gradients: torch.Tensor | None = None
        self.deferred: torch.Tensor | None = None
        # The gathered weights in 16 bits, if they are kept.
        self.copy: torch.Tensor | None = None
        if layout.copy_dtype is not None and self.is_held:
            self.copy = self._make_zeros(
                "WEIGHT_COPY", layout.elements, layout.copy_dtype
            )
        # Now, so that a disk that is too small shows before any training.
        if self.offloads_state and layout.trained:
            self.get_gradients()
        self.stale = self.copy is not None
        # Whether the last backward left an optimizer this rank's own gradients.
        self.is_local = False
        self._writes = 0
        self.members = [
            Member(self, name, parameters[name], start)
            for name, start in sorted(layout.starts.items(), key=lambda item: item[1])
        ]
        for member in self.members:
            member.move_in()

    def clip(self, whole: slice) -> slice:
        """The part of this rank's slice that a range of the bucket covers."""
        start, stop = (
            min(max(bound - self.start, 0), self.length)
            for bound in (whole.start, whole.stop)
        )
        return slice(start, stop)

    def locate(self, name: str, part: Piece, whole: slice) -> Place | None:
        """Where the rank's piece of a member lies in it; None if it has it all."""
        if not self.is_sharded:
            return None
        layout, ranks, own = self.layout, self.ranks, self.clip(whole)
        first = min(max(self.start - whole.start, 0), part.shape.numel())
        last = first + own.stop - own.start
        alignment = (whole.start, layout.elements // self._slices)
        if self.axes == [layout.axis] and not layout.holders:
            return Place(name, part.whole, first, last, ranks, self.axes[0], alignment)
        # Data ranks may differ in weights and gradients, so each shows its own.
        apart = [] if ranks.replica == WORLD else [ranks.axis_names.index("dp")]
        counts = self.is_first_holder() and ranks.is_first(self.axes + apart)
        return Place(
            name,
            part.whole,
            first,
            last,
            ranks,
            ranks.replica,
            alignment,
            layout.holders,
            counts,
            part,
        )

    def is_first_holder(self) -> bool:
        return self.layout.holders[:1] in ((), (self.ranks.pipeline_index,))

    def touch(self) -> None:
        """Notes that the weights were written."""
        self.stale = True
        self._writes += 1

    def get_version(self) -> int:
        """Changes when the weights do."""
        if self.is_sharded:
            return self._writes
        return self._writes + sum(m.parameter._version for m in self.members)

    def _make_zeros(
        self, role: str, count: int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        dtype = dtype or self.layout.dtype
        if role in self.layout.offloaded:
            return self._store.allocate(count, dtype)
        return memory.allocate([count], dtype, self.ranks.device).zero_()

    def allocate_state(
        self, count: int | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Zeros that lie where the gradients do; by default for the rank's slice."""
        return self._make_zeros(
            "GRADIENTS", self.length if count is None else count, dtype
        )

    def get_gradients(self) -> torch.Tensor:
        if self.gradients is None:
            self.gradients = self.allocate_state()
        return self.gradients

    def clear_gradients(self, part: slice = slice(None)) -> None:
        self.get_gradients()[part].zero_()
        if self.offloads_state:
            release_pages()

    def prepare_gradients(self) -> bool:
        """Whether a backward must add to the gradients, which then match `.grad`."""
        absent = [member for member in self.members if not member.has_reduced()]
        if len(absent) == len(self.members):
            return False
        for member in absent:
            self.clear_gradients(member.own)
        return True

    def prepare_deferred(self, deferring: bool) -> bool:
        """The same for deferred gradients, which `zero_grad` may have discarded."""
        if self.deferred is None:
            if deferring:
                self.deferred = memory.allocate(
                    [self.layout.elements], self.layout.dtype, self.ranks.device
                )
            return False
        absent = [member for member in self.members if not member.is_deferred()]
        if len(absent) == len(self.members):
            return False
        for member in absent:
            self.deferred[member.whole].zero_()
        return True

    def show_gradients(self, names: frozenset[str], deferring: bool) -> None:
        """Sets `.grad` after a backward that reached the parameters in `names`."""
        for member in self.members:
            if deferring:
                if member.name in names:
                    member.show_deferred()
            elif member.name in names or member.is_deferred():
                member.show_reduced()
