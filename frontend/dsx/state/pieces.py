"""The piece of a parameter that a rank computes with under tp or ep."""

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
    """Without splits it is the whole tensor."""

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
