"""Runs any op on sharded tensors: on the pieces if it can, or else on the wholes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.distributed.negotiation import is_in_autograd, situation
from dsx.state import copies, pointwise, reductions
from dsx.state.holdings import Holding, writing
from dsx.state.sharded import (
    PartialTensor,
    ShardedTensor,
    ShardedView,
    ViewStep,
    follow_view,
    refuse,
    register_dispatch,
)

aten = torch.ops.aten

_ALIASES = {aten.detach.default, aten.alias.default}
_RESHAPES = {aten.view.default, aten.expand.default}


def _is_in_model() -> bool:
    """There, any tensor may come from the rank's own batch."""
    return not situation.is_stepping and (situation.is_in_forward or is_in_autograd())


def _view(op: Any, first: PartialTensor, args: Any, kwargs: Any) -> Any:
    steps = first.steps if isinstance(first, ShardedView) else ()
    dtype = first.holding.piece.dtype
    blank = first.pick(torch.empty(first.place.shape, dtype=dtype, device="meta"))

    def wrap(step: ViewStep, like: Tensor) -> ShardedView:
        return ShardedView(first.holding, (*steps, step), like)

    # A view of an ordinary tensor is ordinary, even in inference mode.
    with torch.inference_mode(first.is_inference()):
        return follow_view(op, blank, args, kwargs, wrap)


def _store(op: Any, holding: Holding, whole: Tensor, steps: int) -> None:
    """Gives a tensor the values that an op has left in a copy of all of it."""
    if situation.is_in_forward and holding.keeper is not None:
        holding.note_edit(whole)
        return
    # Ranks that hold the same piece must draw the same.
    if torch.Tag.nondeterministic_seeded in op.tags:
        holding.place.ranks.broadcast(whole, holding.place.name)
    is_scripted = not _is_in_model()
    with pointwise.changing([holding]) if is_scripted else writing([holding.keeper]):
        holding.piece.copy_(holding.place.cut(whole))
        holding.note_write(steps)


def _run_on_wholes(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    written = pointwise.list_targets(op, args, kwargs)
    targets = [x for x in written if isinstance(x, PartialTensor)]
    if targets and torch.Tag.inplace_view in op.tags:
        refuse(str(op), targets[0].place)
    wholes = {each: each.read() for each in dict.fromkeys(x.holding for x in targets)}
    originals: dict[int, Tensor] = {}

    def gather(tensor: PartialTensor) -> Tensor:
        holding = tensor.holding
        if holding not in wholes:
            wholes[holding] = holding.borrow() if _is_in_model() else holding.read()
        shown = tensor.pick(wholes[holding])
        originals[id(shown)] = tensor
        return shown

    if not _is_in_model():
        copies.note_operands(tree_leaves(args))
    given, named = tree_map_only(PartialTensor, gather, (args, kwargs))
    result = op(*given, **named)
    for holding in dict.fromkeys(x.holding for x in targets):
        leaves = pointwise.join(tree_leaves((given, named)), {})
        _store(
            op, holding, wholes[holding], pointwise.describe_step(op, leaves, holding)
        )
    if not targets:
        return result
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def _run_row_by_row(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An op on lists, so that few tensors are whole at a time."""
    results: list[Tensor] = []
    for row in pointwise.list_rows(op, args):
        own = [[row[at]] if at in row else x for at, x in enumerate(args)]
        results += _run_on_wholes(op, own, kwargs) or []
    return results if op._schema.returns else None


def _run_locally(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Without gathering anything, or else NotImplemented."""
    flat = (x for each in args for x in (each if type(each) is list else (each,)))
    if any(type(x) is ShardedView for x in (*flat, *kwargs.values())):
        return NotImplemented
    if op is aten.new_empty_strided.default and list(args[1]) == [*args[0].shape]:
        return torch.empty_like(args[0], dtype=kwargs.get("dtype"))
    if op is aten.equal.default:
        return args[0].shape == args[1].shape and bool(args[0].eq(args[1]).all())
    if op is pointwise.UNSCALE or (
        op.namespace == "aten" and pointwise.is_elementwise(op._opname)
    ):
        is_list = isinstance(args[0], list)
        run = pointwise.run_on_pieces if is_list else pointwise.run_on_piece
        return run(op, args, kwargs)
    return reductions.reduce(op, args, kwargs)


@register_dispatch
def dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if isinstance(first, ShardedTensor) and (
        op in _ALIASES or (op in _RESHAPES and args[1] == [*first.shape])
    ):
        with torch.inference_mode(first.is_inference()):
            return ShardedTensor(first.holding)
    # torch.nn.utils.parametrize sets a parameter to itself.
    if op is aten.set_.source_Tensor and args[1] is first:
        return first
    if not _is_in_model():
        result = _run_locally(op, args, kwargs)
        if result is not NotImplemented:
            return result
    # Inference mode skips autograd, which is where composite ops come apart.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    name = op._opname
    if isinstance(first, PartialTensor):
        if op.is_view:
            return _view(op, first, args[1:], kwargs)
        if name.startswith("new_") or name.endswith("_like"):
            blank = first.holding.piece.new_empty((), dtype=first.dtype)
            return op(blank.expand(first.shape), *args[1:], **kwargs)
    has_scalars = any(isinstance(x, Tensor) and x.dim() for x in args)
    if name.startswith("_foreach_") and not has_scalars:
        return _run_row_by_row(op, args, kwargs)
    return _run_on_wholes(op, args, kwargs)
