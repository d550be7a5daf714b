"""Runs ops on sharded tensors: those that work element by element need no peer."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsx.distributed.ranks import Ranks
from dsx.state.sharded import (
    Keeper,
    Place,
    ShardedTensor,
    refuse,
    register_dispatch,
    writing,
)

aten = torch.ops.aten

# Elementwise, although PyTorch does not tag them so.
_UNTAGGED = {
    "_to_copy",
    "clone",
    "copy",
    "empty_like",
    "fill",
    "full_like",
    "masked_fill",
    "ones_like",
    "zero",
    "zeros_like",
}
_FUSED_STEPS = {"_fused_adagrad", "_fused_adam", "_fused_adamw", "_fused_sgd"}
_ALIASES = {aten.detach.default, aten.alias.default}
_RESHAPES = {aten.view.default, aten.expand.default}


def _gather(tensor: ShardedTensor, part: torch.Tensor, what: str) -> torch.Tensor:
    place = tensor.place
    return place.ranks.gather(part, f"the {what} of {place.name}", place.axis)


def _check_whole(tensor: ShardedTensor, dim: Sequence[int] | None) -> None:
    if dim and len(dim) < tensor.dim():
        refuse("a reduction along some dimensions", tensor.place)


def _keep(result: torch.Tensor, tensor: torch.Tensor, keepdim: bool) -> torch.Tensor:
    return result.reshape([1] * tensor.dim()) if keepdim else result


def _norm_piece(piece: torch.Tensor, order: float, dtype: Any) -> torch.Tensor:
    if piece.numel() == 0:
        piece = piece.new_full([1], math.inf if order < 0 else 0)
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
            norms[index].copy_(total)
    return norms


def _norm(
    tensor: ShardedTensor,
    order: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> torch.Tensor:
    _check_whole(tensor, dim)
    return _keep(_norms([tensor], order, dtype)[0], tensor, keepdim)


def _sum(
    tensor: ShardedTensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> torch.Tensor:
    _check_whole(tensor, dim)
    parts = _gather(tensor, tensor.counted_piece.sum(dtype=dtype), "sum")
    return _keep(parts.sum(dtype=parts.dtype), tensor, keepdim)


def _mean(tensor: ShardedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _sum(tensor, *args, **kwargs) / tensor.numel()


def _select(reduce: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., Any]:
    """The rule for max, min, any or all, in which an empty piece has no say."""

    def rule(
        tensor: ShardedTensor, dim: Sequence[int] | None = None, keepdim: bool = False
    ) -> torch.Tensor:
        _check_whole(tensor, dim)
        piece = tensor.counted_piece
        part = reduce(piece if piece.numel() else piece.new_zeros(1))
        present = part.new_tensor(piece.numel() > 0)
        parts = _gather(tensor, torch.stack([part, present]), reduce.__name__)
        return _keep(reduce(parts[parts[:, 1] != 0, 0]), tensor, keepdim)

    return rule


def _equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and bool(left.eq(right).all())


# Each rank reduces its piece, then all combine the parts in the same order and so get
# the same bits.
_REDUCTIONS: dict[Any, Callable[..., Any]] = {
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
    aten.equal.default: _equal,
    aten._local_scalar_dense.default: lambda tensor: tensor.full_tensor().item(),
}


@functools.cache
def _is_elementwise(name: str) -> bool:
    name = name.removesuffix("_")
    if name.startswith("_foreach_"):
        return _is_elementwise(name.removeprefix("_foreach_"))
    if name in _UNTAGGED or name in _FUSED_STEPS:
        return True
    # max(x) is a reduction although max(x, y) is pointwise.
    if name in ("max", "min") or not hasattr(aten, name):
        return False
    packet = getattr(aten, name)
    tags = {tag for kind in packet.overloads() for tag in getattr(packet, kind).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


@functools.cache
def _list_written(op: Any) -> frozenset[int | str]:
    """The positions and the names of the arguments that `op` writes to."""
    return frozenset(
        key
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for key in (position, argument.name)
    )


def _find_place(values: Sequence[Any]) -> Place | None:
    return next((v.place for v in values if isinstance(v, ShardedTensor)), None)


def _list_keepers(values: Iterable[Any]) -> list[Keeper | None]:
    return [value.keeper for value in values if isinstance(value, ShardedTensor)]


def _to_piece(op: Any, value: Any, place: Place | None, written: bool) -> Any:
    if place is None or not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, ShardedTensor):
        if value.place is not place and value.place != place:
            refuse(f"{op} with `{value.place.name}`", place)
        return value.piece
    if written:
        refuse(f"{op} into an ordinary tensor", place)
    if value.dim() == 0:
        return value
    if torch._C._infer_size(value.shape, place.shape) != place.shape:
        refuse(f"{op} with a tensor of shape {list(value.shape)}", place)
    return place.cut(value)


def _run_on_piece(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    place = _find_place([*args, *kwargs.values()])
    assert place is not None
    written = _list_written(op)
    pieces = [_to_piece(op, v, place, i in written) for i, v in enumerate(args)]
    named = {k: _to_piece(op, v, place, k in written) for k, v in kwargs.items()}
    targets = (v for k, v in (*enumerate(args), *kwargs.items()) if k in written)
    with writing(_list_keepers(targets)):
        result = op(*pieces, **named)
    if written:
        return args[0] if 0 in written else kwargs["out"]
    if not isinstance(result, torch.Tensor):
        refuse(str(op), place)
    return ShardedTensor(result, place)


def _run_on_pieces(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For an op on lists, whose items may be sharded in different ways or not."""
    written = _list_written(op)
    lists = {
        position: items
        for position, items in enumerate(args)
        if isinstance(items, list)
        and items
        and op._schema.arguments[position].name != "state_steps"
    }
    places = [_find_place(items) for items in zip(*lists.values(), strict=True)]
    pieces = list(args)
    for position, items in lists.items():
        pieces[position] = [
            _to_piece(op, item, place, position in written)
            for item, place in zip(items, places, strict=True)
        ]
    if stray := _find_place([*pieces, *kwargs.values()]):
        refuse(str(op), stray)
    targets = (item for k, items in lists.items() if k in written for item in items)
    with writing(_list_keepers(targets)):
        results = op(*pieces, **kwargs)
    if results is None:
        return None
    return [
        result if place is None else ShardedTensor(result, place)
        for result, place in zip(results, places, strict=True)
    ]


@register_dispatch
def dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if isinstance(first, ShardedTensor):
        same_shape = (
            len(args) > 1 and type(args[1]) is list and args[1] == [*first.shape]
        )
        if op in _ALIASES or (op in _RESHAPES and same_shape):
            # A view of an ordinary tensor is ordinary, even in inference mode.
            with torch.inference_mode(first.is_inference()):
                return ShardedTensor(first.piece, first.place, first.keeper)
        if op is aten.new_empty_strided.default and same_shape:
            piece = torch.empty_like(first.piece, dtype=kwargs.get("dtype"))
            return ShardedTensor(piece, first.place)
    if op in _REDUCTIONS:
        return _REDUCTIONS[op](*args, **kwargs)
    if op.namespace == "aten" and _is_elementwise(op._opname):
        run = _run_on_pieces if isinstance(first, list) else _run_on_piece
        return run(op, args, kwargs)
    # Inference mode skips autograd, which is where composite ops come apart.
    result = op.decompose(*args, **kwargs)
    if result is NotImplemented:
        place = _find_place(tree_leaves([args, kwargs]))
        assert place is not None
        refuse(str(op), place)
    return result
