"""Which elements of a sharded tensor a rank has."""

import dataclasses
from collections.abc import Sequence

import torch

from dsx.distributed.ranks import Ranks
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

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        """The whole tensor. All ranks call this, each with its piece."""
        whole = piece.new_zeros(self.part.shape if self.part else self.shape)
        if self.counts:
            whole.view(-1)[self.start : self.stop] = piece
        if self.part:
            whole = self.part.pad(whole)
        self.ranks.merge(whole, self.name, self.axis)
        return whole
