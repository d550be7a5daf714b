"""Reduces all of a sharded tensor without gathering it, if all ranks take part."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsx.distributed.ranks import Ranks
from dsx.state.sharded import ShardedTensor, are_together, get_whole

aten = torch.ops.aten


def _gather(tensor: ShardedTensor, part: torch.Tensor, what: str) -> torch.Tensor:
    place = tensor.place
    return place.ranks.gather(part, f"the {what} of {place.name}", place.axis)


def _keep(result: torch.Tensor, tensor: torch.Tensor, keepdim: bool) -> torch.Tensor:
    return result.reshape([1] * tensor.dim()) if keepdim else result


def _widen(dtype: torch.dtype) -> torch.dtype | None:
    """For the parts of a result in 16 bits, which is to be rounded only once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else None


def _norm_piece(piece: torch.Tensor, order: float, dtype: Any) -> torch.Tensor:
    if piece.numel() == 0:
        piece = piece.new_full([1], math.inf if order < 0 else 0)
    dtype = _widen(dtype or piece.dtype) or dtype
    norm: torch.Tensor = torch.linalg.vector_norm(piece, order, dtype=dtype)
    return norm


def _norms(
    tensors: Sequence[torch.Tensor], order: float = 2, dtype: Any = None
) -> list[torch.Tensor]:
    """One collective serves all the tensors that the same ranks share."""
    norms = []
    groups: dict[tuple[Ranks, int], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedTensor):
            groups.setdefault((tensor.place.ranks, tensor.place.axis), []).append(index)
            norms.append(_norm_piece(tensor.counted_piece, order, dtype))
        else:
            norms.append(torch.linalg.vector_norm(tensor, order, dtype=dtype))
    for (ranks, axis), indices in groups.items():
        own = torch.stack([norms[index] for index in indices]).double()
        parts = ranks.gather(own, f"the norms of {len(indices)} tensors", axis)
        # The "norm" of order 0 is a count.
        totals = torch.linalg.vector_norm(parts, order or 1, dim=0)
        for index, total in zip(indices, totals, strict=True):
            norms[index] = total.to(
                (dtype or tensors[index].dtype).to_real(), copy=True
            )
    return norms


def _norm(
    tensor: ShardedTensor,
    order: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> torch.Tensor:
    return _keep(_norms([tensor], order, dtype)[0], tensor, keepdim)


def _sum(
    tensor: ShardedTensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
    is_mean: bool = False,
) -> torch.Tensor:
    own = dtype or tensor.dtype
    parts = _gather(tensor, tensor.counted_piece.sum(dtype=_widen(own) or dtype), "sum")
    total = parts.sum(dtype=parts.dtype)
    total = total / tensor.numel() if is_mean else total
    return _keep(total.to(own) if _widen(own) else total, tensor, keepdim)


_mean = functools.partial(_sum, is_mean=True)


def _select(reduce: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., Any]:
    """The rule for max, min, any or all, in which an empty piece has no say."""

    def rule(
        tensor: ShardedTensor, dim: Sequence[int] | None = None, keepdim: bool = False
    ) -> torch.Tensor:
        piece = tensor.counted_piece
        part = reduce(piece if piece.numel() else piece.new_zeros(1))
        present = part.new_tensor(piece.numel() > 0)
        parts = _gather(tensor, torch.stack([part, present]), reduce.__name__)
        return _keep(reduce(parts[parts[:, 1] != 0, 0]), tensor, keepdim)

    return rule


# Each rank reduces its piece, then all combine the parts in the same order and so get
# the same bits.
_RULES: dict[Any, Callable[..., Any]] = {
    aten._foreach_norm.Scalar: _norms,
    aten.linalg_vector_norm.default: _norm,
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.max.default: _select(torch.max),
    aten.amax.default: _select(torch.max),
    aten.min.default: _select(torch.min),
    aten.amin.default: _select(torch.min),
    aten.any.default: _select(torch.any),
    aten.all.default: _select(torch.all),
}


def reduce(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Or else NotImplemented."""
    if op not in _RULES:
        return NotImplemented
    tensors = args[0] if isinstance(args[0], list) else args[:1]
    dims = [x for x in (*args[1:], kwargs.get("dim")) if isinstance(x, list) and x]
    if dims and len(dims[0]) < tensors[0].dim():
        return NotImplemented
    holdings = [x.holding for x in tensors if isinstance(x, ShardedTensor)]
    # A sum of the pieces' sums would depend on the pieces.
    if any(each.place.ranks.is_reproducible for each in holdings):
        if not isinstance(args[0], list):
            return NotImplemented
        return [op([get_whole(x)], *args[1:], **kwargs)[0] for x in tensors]
    activity = f"takes {op}{list(args[1:])} of `{holdings[0].place.name}`"
    if any(each.edited is not None for each in holdings):
        return NotImplemented
    is_joint = are_together(activity, holdings)
    return _RULES[op](*args, **kwargs) if is_joint else NotImplemented
