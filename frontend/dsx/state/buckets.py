"""The flat storage that parameters move into."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from dsx.distributed.negotiation import situation
from dsx.distributed.ranks import WORLD, Ranks
from dsx.errors import Error
from dsx.native import memory
from dsx.native.memory import find_storage
from dsx.native.program import BucketLayout
from dsx.native.store import Store
from dsx.state import origins, pointwise
from dsx.state.aliases import Home
from dsx.state.gradients import BucketGradients, MemberGradient
from dsx.state.holdings import Holding
from dsx.state.lazy import LazyTensor, replace_tensor
from dsx.state.loss_scale import LossScale
from dsx.state.places import Piece, Place
from dsx.state.sharded import PartialTensor, ShardedTensor, get_whole

_members: weakref.WeakValueDictionary[int, "Member"] = weakref.WeakValueDictionary()


def find_member(parameter: torch.Tensor) -> "Member | None":
    return _members.get(id(parameter))


def follow_views(parameters: Iterable[torch.Tensor]) -> None:
    """Before they are read: the script may have written through a view."""
    for member in filter(None, map(find_member, parameters)):
        if member in member.bucket.aliased:
            member.follow_views()


def agree_on_aliases(model: torch.nn.Module, ranks: Ranks) -> None:
    """After the layout. All ranks must help one that has a view of a sharded tensor."""
    follow_views(model.parameters())
    sharded = [m for m in map(find_member, model.parameters()) if m and m.place]
    own = [member.name for member in sharded if member.home]
    names = set().union(*ranks.exchange(own, "the parameters that have views"))
    for member in sharded:
        member.bucket.aliased.pop(member, None)
        if member.name in names:
            member.bucket.aliased[member] = None


def _find_address(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Of all its elements: a slice or a transpose may start where the whole does."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Member:
    """One parameter in its bucket."""

    def __init__(
        self, bucket: "Bucket", name: str, parameter: torch.Tensor, start: int
    ) -> None:
        self.bucket = bucket
        self.name = name
        self.parameter = parameter
        self.shape = parameter.shape
        self.part = Piece.find(
            self.shape, bucket.layout.splits.get(name, ()), bucket.ranks
        )
        # Where it lies in the whole bucket, and in this rank's slice.
        self.whole = slice(start, start + self.part.shape.numel())
        self.own = bucket.clip(self.whole)
        self.place = bucket.locate(name, self.part, self.whole)
        self._address: tuple[Any, ...] = ()
        self.home: Home | None = None
        self.gradient = MemberGradient(self)
        _members[id(parameter)] = self

    def show(self, flat: torch.Tensor, role: str) -> torch.Tensor:
        """This parameter's part of a tensor that lies as the rank's slice does."""
        piece = flat[self.own].detach()
        if self.place is None:
            # Through `.data`, so that it counts its versions apart from `flat`.
            return piece.view(self.shape).data
        return ShardedTensor(Holding.named(piece, self.place, role))

    def allocate_state(self, dtype: torch.dtype, role: str) -> torch.Tensor:
        """Zeros that are shaped and sharded as the parameter is."""
        piece = self.bucket.allocate_state(self.own.stop - self.own.start, dtype)
        if self.place is None:
            return piece.view(self.shape)
        return ShardedTensor(Holding.named(piece, self.place, role))

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """What this rank holds of a tensor of the parameter's shape."""
        return whole if self.place is None else self.place.cut(whole)

    def note_address(self) -> None:
        """After the parameter, or its bucket's memory, has moved."""
        if self.place is None:
            self._address = _find_address(self.parameter)
        self.gradient.note_address()

    def stay_at(self, values: torch.Tensor) -> None:
        """Makes `values`, which other tensors may share, the parameter's home."""
        self.home = Home(values, self.parameter, stays=self.place is None)
        self.bucket.aliased[self] = None

    def move_in(self) -> None:
        """Copies the parameter into the bucket and makes it refer to the copy, unless
        it is whole and has a home."""
        bucket, parameter = self.bucket, self.parameter
        if isinstance(parameter, LazyTensor):
            self._read_in(parameter)
            return
        if memory.count_users(parameter) > 1:
            self.stay_at(parameter)
        values = parameter.detach()
        if self.place is None:
            copy = self._show_weights().copy_(values)
            if self.home is None:
                parameter.data = copy
            self.note_address()
            return
        if bucket.layout.resident and bucket.shard.is_held:
            bucket.weights[self.whole].view(self.part.shape).copy_(
                self.part.cut(values)
            )
        else:
            bucket.own[self.own].copy_(self.place.cut(values))
        self._become(self._show_weights())

    def _show_weights(self) -> torch.Tensor:
        weights = self.show(self.bucket.own, "weights")
        if isinstance(weights, ShardedTensor):
            weights.holding.become_state(weights.holding, keeper=self)
        return weights

    def assign(self, values: torch.Tensor) -> None:
        """Whoever has kept the parameter's `.data` keeps the old values, and `values`
        goes on sharing the new ones."""
        parameter = self.parameter
        assert isinstance(parameter, ShardedTensor)
        old = parameter.holding
        given = values.holding if isinstance(values, PartialTensor) else None
        if given is not None and given is not old and given.is_state:
            raise Error(
                f"`{self.name}` cannot share the memory of `{given.place.name}`, as "
                "both are sharded; assign a clone(), or tie them before dsx.compile"
            )
        values = values.detach()
        if situation.is_in_forward:
            old.note_edit(get_whole(values).clone())
            return
        is_alike = isinstance(values, ShardedTensor) and values.place == self.place
        piece = given.piece if given and is_alike else self.cut(get_whole(values))
        with pointwise.changing([old]):
            new = given if given and is_alike else Holding(old.piece, old.place, 0)
            new.become_state(old, keeper=self)
            new.note_write(1)
            old.leave_bucket()
            new.piece.copy_(piece)
            parameter.hold(new)
            self.home = None
        if given is None:
            self.stay_at(values)

    def _read_in(self, lazy: LazyTensor) -> None:
        contents = lazy.contents
        lazy.read_into(self._show_weights())
        whole = contents.whole
        if whole is not None and whole.dtype == lazy.dtype:
            self.stay_at(whole)
        else:
            # For the lazy tensor's aliases.
            whole = contents.whole = self._show_weights()
        is_whole = self.place is None
        self._become(
            torch.nn.Parameter(whole, False) if is_whole else self._show_weights()
        )
        self.note_address()

    def _become(self, tensor: torch.Tensor) -> None:
        parameter = self.parameter
        gradient, parameter.grad = parameter.grad, None
        replace_tensor(parameter, tensor)
        parameter.grad = gradient
        self.gradient.claim()

    def check_storage(self) -> None:
        """Follows an assignment to `.data`, which leaves the bucket behind, and writes
        to the parameter's home."""
        if self.place is None and _find_address(self.parameter) != self._address:
            self._follow_assignment()
        elif self.bucket.aliased and self in self.bucket.aliased:
            self.follow_views()

    def _follow_assignment(self) -> None:
        parameter, bucket = self.parameter, self.bucket
        found = (parameter.shape, parameter.dtype, parameter.device)
        if found != (self.shape, bucket.own.dtype, bucket.own.device):
            raise Error(
                f"`{self.name}` became {parameter.dtype}{list(parameter.shape)} on "
                f"{parameter.device} after the model's first call; move, cast or "
                "resize the model before dsx.compile"
            )
        with torch.inference_mode(False), torch.no_grad():
            if parameter.data_ptr() == self._address[0]:
                parameter.data = parameter.data.clone()
            if self.home is None:
                bucket.spare_kept_weights()
            self.home = None
            bucket.aliased.pop(self, None)
            self.move_in()
        bucket.touch()

    def follow_views(self) -> None:
        """Copies from the home, and leaves that once no other tensor shares it."""
        bucket, parameter = self.bucket, self.parameter
        if self.place is None and _find_address(parameter) != self._address:
            self._follow_assignment()
            return
        # Also without a home: ranks must agree on what they all-gather.
        bucket.stale = bucket.is_uncast = True
        if self.home is None:
            return
        with torch.inference_mode(False), torch.no_grad():
            values = self.home.values
            own = self.place.cut(values) if self.place else values.reshape(-1)
            bucket.own[self.own] = own
            del values, own
            if self.home.is_needed():
                return
            self.home = None
            if self.place is None:
                parameter.data = self._show_weights()
                self.note_address()
                del bucket.aliased[self]

    def start_write(self) -> torch.Tensor | None:
        self.bucket.touch()
        if self in self.bucket.aliased:
            self.follow_views()
        return self.home.values.clone() if self.home and self.home.ties else None

    def finish_write(self, before: torch.Tensor | None) -> None:
        """Copies to the home, with the other ranks' pieces."""
        bucket = self.bucket
        if self not in bucket.aliased:
            return
        new = self._show_weights()
        if isinstance(new, ShardedTensor):
            label = f"a write to {self.name}, which has views"
            if not any(bucket.ranks.exchange(self.home is not None, label)):
                del bucket.aliased[self]
                return
            new = new.place.gather(new.piece)
        if self.home is not None:
            self.home.write(new, before)

    def follow_ties(self) -> None:
        if self.home is not None and self.home.ties:
            follow_views([home.parameter for home in (self.home, *self.home.ties)])


class Shard(NamedTuple):
    """What a rank has of a bucket."""

    # The mesh axes along which ranks hold different parts of it.
    axes: list[int]
    # In a pipeline, the ranks of other stages have nothing of it.
    is_held: bool
    # The rank's slice, in elements, and how many slices there are.
    start: int
    length: int
    slices: int

    @staticmethod
    def find(layout: BucketLayout, ranks: Ranks) -> "Shard":
        index, count = (0, 1) if layout.axis is None else ranks.locate(layout.axis)
        is_held = not layout.holders or ranks.pipeline_index in layout.holders
        axes = [0] if layout.holders else []
        axes += [] if layout.axis is None else [layout.axis]
        axes += [split.axis for split in next(iter(layout.splits.values()), ())]
        length = layout.elements // count if is_held else 0
        return Shard(axes, is_held, index * length, length, count)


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
        self.gradients = BucketGradients(self, loss_scale)
        self.shard = Shard.find(layout, ranks)
        self._make_weights()
        # The members that have a home on this rank, or if they are sharded on any.
        self.aliased: dict[Member, None] = {}
        # The all-gathered weights in 16 bits, if they are kept.
        self.copy: torch.Tensor | None = None
        if layout.copy_dtype is not None and self.shard.is_held:
            self.copy = self._make_zeros(
                "WEIGHT_COPY", layout.elements, layout.copy_dtype
            )
        self.narrowed = self._make_narrowed()
        self.is_uncast = True
        # Now, so that a disk that is too small shows before any training.
        if self.offloads_state and layout.trained:
            self.gradients.get()
        self.stale = self.copy is not None
        self._writes = 0
        self.members = [
            Member(self, name, parameters[name], start)
            for name, start in sorted(layout.starts.items(), key=lambda item: item[1])
        ]
        for member in self.members:
            with origins.following(member.parameter):
                member.move_in()

    @property
    def offloads_state(self) -> bool:
        """The optimizer's state lies where the gradients do."""
        return "GRADIENTS" in self.layout.offloaded

    @property
    def needs_peers(self) -> bool:
        """Whether a forward has to all-gather it."""
        is_kept = self.layout.resident or self.copy is not None
        return bool(self.shard.axes) and (self.stale or not is_kept)

    def _make_weights(self) -> None:
        layout = self.layout
        held = (
            layout.elements
            if layout.resident and self.shard.is_held
            else self.shard.length
        )
        self.weights = self._make_zeros("WEIGHTS", held)
        first = self.shard.start if layout.resident else 0
        self.own = self.weights[first : first + self.shard.length]
        self._weight_users = memory.count_users(self.weights)

    def _make_narrowed(self) -> torch.Tensor | None:
        """The rank's slice in 16 bits, if it is kept."""
        dtype, shard = self.layout.narrowed_dtype, self.shard
        if dtype is None:
            return None
        if self.copy is not None:
            return self.copy[shard.start : shard.start + shard.length]
        return self._make_zeros("NARROWED", shard.length, dtype)

    def spare_kept_weights(self) -> None:
        """Before new values replace a whole parameter's. If the script has kept a view
        of the weights, their memory becomes the members' home, and the bucket moves."""
        old, key = self.weights, find_storage(self.weights)
        inside = [m for m in self.members if find_storage(m.parameter) == key]
        if memory.count_users(old) > self._weight_users + len(inside):
            self._make_weights()
            self.weights.copy_(old)
            for member in inside:
                member.stay_at(member.parameter)

    def clip(self, whole: slice) -> slice:
        """The part of this rank's slice that a range of the bucket covers."""
        start, stop = (
            min(max(bound - self.shard.start, 0), self.shard.length)
            for bound in (whole.start, whole.stop)
        )
        return slice(start, stop)

    def locate(self, name: str, part: Piece, whole: slice) -> Place | None:
        """Where the rank's piece of a member lies in it; None if it has it all."""
        if not self.shard.axes:
            return None
        layout, ranks, own = self.layout, self.ranks, self.clip(whole)
        first = min(max(self.shard.start - whole.start, 0), part.shape.numel())
        last = first + own.stop - own.start
        alignment = (whole.start, layout.elements // self.shard.slices)
        if self.shard.axes == [layout.axis] and not layout.holders:
            return Place(
                name, part.whole, first, last, ranks, self.shard.axes[0], alignment
            )
        # Data ranks may differ in weights and gradients, so each shows its own.
        apart = [] if ranks.replica == WORLD else [ranks.axis_names.index("dp")]
        counts = self.is_first_holder() and ranks.is_first(self.shard.axes + apart)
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

    def note_refresh(self) -> None:
        """The all-gathered weights are up to date."""
        self.stale = False

    def touch(self, narrowed_too: bool = False) -> None:
        """Notes that the weights were written."""
        self.stale = True
        self.is_uncast |= not narrowed_too
        self._writes += 1

    @contextlib.contextmanager
    def keeping_version(self) -> Iterator[None]:
        """For a write that backwards are to see, as one through `.data`."""
        writes = self._writes
        yield
        self.stale, self.is_uncast, self._writes = True, True, writes

    def get_version(self) -> int:
        """Changes when the weights do."""
        if self.shard.axes:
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
            "GRADIENTS", self.shard.length if count is None else count, dtype
        )
