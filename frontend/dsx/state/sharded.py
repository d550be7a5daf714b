"""The tensor class that has a parameter's full shape but holds one rank's piece.

An op on it gives the whole tensor's result or raises; it never answers for the
piece. `dispatch` has the ops.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native.program import Split


def _list_indices(split: Split, ranks: Ranks) -> torch.Tensor:
    """Those of the split dimension that this rank has; see #dsx.split."""
    place, count = ranks.locate(split.axis)
    lengths = [n * each for n, each in zip(split.counts, split.granules, strict=True)]
    rows = torch.arange(split.repeats * sum(lengths), device="cpu")
    segments = rows.view(split.repeats, -1).split(lengths, dim=1)
    own = []
    for segment, n, each in zip(segments, split.counts, split.granules, strict=True):
        share = -(-n // count) * each
        own.append(segment[:, place * share : (place + 1) * share])
    return torch.cat(own, dim=1).flatten()


@dataclasses.dataclass(frozen=True)
class Piece:
    """What a rank computes with under tp or ep. Without splits, the whole tensor."""

    whole: torch.Size
    splits: Sequence[Split] = ()
    indices: Sequence[torch.Tensor] = dataclasses.field(default=(), compare=False)

    @classmethod
    def find(cls, whole: torch.Size, splits: Sequence[Split], ranks: Ranks) -> "Piece":
        return cls(whole, splits, [_list_indices(split, ranks) for split in splits])

    @property
    def shape(self) -> torch.Size:
        shape = list(self.whole)
        for split, indices in zip(self.splits, self.indices, strict=True):
            shape[split.dim] = len(indices)
        return torch.Size(shape)

    def cut(self, tensor: torch.Tensor) -> torch.Tensor:
        """The piece of a tensor that broadcasts to the whole."""
        tensor = tensor.expand(self.whole)
        for split, indices in zip(self.splits, self.indices, strict=True):
            tensor = tensor.index_select(split.dim, indices.to(tensor.device))
        return tensor

    def pad(self, tensor: torch.Tensor) -> torch.Tensor:
        """The whole, with this piece and zeros for the others."""
        for split, indices in zip(self.splits, self.indices, strict=True):
            shape = list(tensor.shape)
            shape[split.dim] = self.whole[split.dim]
            zeros = tensor.new_zeros(shape)
            tensor = zeros.index_copy_(split.dim, indices.to(tensor.device), tensor)
        return tensor


@dataclasses.dataclass(frozen=True)
class Place:
    """Which elements this rank has: a stretch of the flattened tensor, or of its own
    `part` of that. There may be none."""

    name: str = dataclasses.field(compare=False)
    shape: torch.Size
    start: int
    stop: int
    # The ranks along this axis have the other pieces.
    ranks: Ranks = dataclasses.field(compare=False)
    axis: int
    # With the length of a rank's slice, this fixes every other rank's piece too.
    alignment: tuple[int, int]
    # The places in a pipeline that have pieces, of which several may have the same.
    holders: tuple[int, ...] = ()
    # Whether this is the copy of the piece that counts towards the whole.
    counts: bool = dataclasses.field(default=True, compare=False)
    part: Piece | None = None

    def is_shared_with(self, rank: int) -> bool:
        """Whether that rank has a piece of the same copy of the tensor."""
        return rank in self.ranks.list_members(self.axis)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """The piece of a tensor that broadcasts to the shape."""
        own = self.part.cut(whole) if self.part else whole.expand(self.shape)
        return own.reshape(-1)[self.start : self.stop]


class Keeper(Protocol):
    """What must hear of writes to a parameter's elements in its bucket."""

    def start_write(self) -> torch.Tensor | None:
        """The result is for `finish_write`."""

    def finish_write(self, before: torch.Tensor | None) -> None: ...

    def follow_ties(self) -> None: ...


@contextlib.contextmanager
def writing(keepers: Iterable[Keeper | None]) -> Iterator[None]:
    """All ranks give the keepers of sharded parameters in the same order."""
    started = {keeper: keeper.start_write() for keeper in keepers if keeper}
    yield
    for keeper, before in started.items():
        keeper.finish_write(before)
    for keeper in started:
        keeper.follow_ties()


class NeedsWholeError(Error):
    """Inside `dsx.gathered`, the same would work."""


def refuse(action: str, place: Place) -> NoReturn:
    raise NeedsWholeError(
        f"{action} needs all of `{place.name}`, which is sharded over the ranks. "
        "Have every rank enter `with dsx.gathered(model):` and do it there"
    )


Dispatch = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
_dispatch: Dispatch


def register_dispatch(dispatch: Dispatch) -> Dispatch:
    """For the function that runs ops on sharded tensors."""
    global _dispatch
    _dispatch = dispatch
    return dispatch


class WrapperTensor(torch.Tensor):
    """One without memory: `__new__` makes it, and `__torch_dispatch__` has its ops."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        pass


class ShardedTensor(WrapperTensor):
    """A sharded parameter, its gradient, or anything computed from them pointwise."""

    piece: torch.Tensor
    place: Place
    # If the piece is a bucket's weights.
    keeper: Keeper | None

    def __new__(
        cls,
        piece: torch.Tensor,
        place: Place,
        keeper: Keeper | None = None,
    ) -> "ShardedTensor":
        self = torch.Tensor._make_wrapper_subclass(
            cls, place.shape, dtype=piece.dtype, device=piece.device
        )
        self.piece, self.place, self.keeper = piece, place, keeper
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        return _dispatch(op, args, kwargs or {})

    @property
    def counted_piece(self) -> torch.Tensor:
        """Those of all ranks along the axis hold each element once."""
        return self.piece if self.place.counts else self.piece[:0]

    def full_tensor(self) -> torch.Tensor:
        """A copy of the whole tensor. All ranks must call this."""
        place = self.place
        whole = self.piece.new_zeros(place.part.shape if place.part else place.shape)
        if place.counts:
            whole.view(-1)[place.start : place.stop] = self.piece
        if place.part:
            whole = place.part.pad(whole)
        place.ranks.merge(whole, place.name, place.axis)
        return whole

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # Module.to() assigns the tensor to itself if it has nothing to convert.
        if getattr(value, "piece", None) is self.piece:
            return
        if (
            self.keeper
            or not isinstance(value, ShardedTensor)
            or value.place != self.place
        ):
            raise NeedsWholeError(
                f"the storage of `{self.place.name}` cannot be replaced once it is "
                "sharded. Move or cast the model before dsx.compile; to set values, "
                "use copy_() or `with dsx.gathered(model):`"
            )
        vars(torch._C.TensorBase)["data"].__set__(self, value)
        self.piece = value.piece

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        place = self.place
        return (
            f"ShardedTensor({place.name}, shape={list(place.shape)}, {self.dtype}, "
            f"elements {place.start} to {place.stop} on this rank)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        copy = ShardedTensor(self.piece.clone(), self.place)
        copy.__dict__["_is_param"] = isinstance(self, torch.nn.Parameter)
        return copy.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    # These reach for the elements without going through the dispatcher.
    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("saving", self.place)

    def tolist(self) -> NoReturn:
        refuse("tolist()", self.place)

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse("numpy()", self.place)

    def data_ptr(self) -> NoReturn:
        refuse("data_ptr()", self.place)

    def untyped_storage(self) -> NoReturn:
        refuse("untyped_storage()", self.place)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("DLPack", self.place)


def get_held(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that this rank has."""
    return tensor.piece if isinstance(tensor, ShardedTensor) else tensor


def allow_foreach(kind: Any) -> None:
    """Lets optimizers and clipping pass tensors of a subclass in whole lists."""
    optimizer._foreach_supported_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)


# Otherwise clipping would issue one collective for each tensor, not for the list.
allow_foreach(ShardedTensor)
