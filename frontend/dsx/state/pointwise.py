"""Runs an op that works element by element on the ranks' pieces, with no peer."""

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dsx.distributed.negotiation import situation
from dsx.state.fingerprints import take_fingerprint
from dsx.state.holdings import Holding, Recipe, Source, writing
from dsx.state.places import Place
from dsx.state.sharded import ShardedTensor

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
# It also writes to a flag, which is the same for all of its list.
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default

Operands = Mapping[int | str, Any]
"""The arguments by their positions, and the keywords."""


@functools.cache
def is_elementwise(name: str) -> bool:
    name = name.removesuffix("_")
    if name.startswith("_foreach_"):
        return is_elementwise(name.removeprefix("_foreach_"))
    if name in _UNTAGGED or name in _FUSED_STEPS:
        return True
    # max(x) is a reduction although max(x, y) is pointwise.
    if name in ("max", "min") or not hasattr(aten, name):
        return False
    packet = getattr(aten, name)
    tags = {tag for kind in packet.overloads() for tag in getattr(packet, kind).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


@functools.cache
def list_written(op: Any) -> frozenset[int | str]:
    """The positions and the names of the arguments that `op` writes to."""
    return frozenset(
        key
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for key in (position, argument.name)
    )


def list_targets(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What a call of `op` writes to, with lists flattened."""
    written = list_written(op)
    return tree_leaves([x for key, x in join(args, kwargs).items() if key in written])


@functools.cache
def _number(value: Any) -> int:
    """The same in every process, as the hash of a string is not."""
    return zlib.crc32(str(value).encode())


def _describe(value: Any, reads_values: bool) -> int:
    if isinstance(value, ShardedTensor):
        return value.holding.history
    if isinstance(value, Tensor):
        is_read = reads_values and (value.is_cpu or value.dim() > 0)
        return take_fingerprint(value) if is_read else 0
    if isinstance(value, int | float):
        return hash(value) if value == value else 0
    if isinstance(value, list | complex):
        return zlib.crc32(str(value).encode())
    return _number(value.type if isinstance(value, torch.device) else value)


def describe_step(op: Any, operands: Operands, target: Holding | None) -> int:
    """For the history of its result. An ordinary tensor may differ from rank to rank,
    and then so do their results. Only a model's own state is taken to be written with
    the same values on all."""
    reads = not (situation.is_stepping or (target is not None and target.is_state))
    return hash((_number(op), *[_describe(x, reads) for x in operands.values()]))


@contextlib.contextmanager
def changing(holdings: Sequence[Holding]) -> Iterator[None]:
    """For an op that the script or its optimizer makes on all ranks."""
    state = next((each for each in holdings if each.is_state), None)
    if state and not situation.is_stepping:
        ranks = state.place.ranks
        assert ranks.mesh is not None
        ranks.negotiator.start_write(ranks.mesh)
    with writing(each.keeper for each in holdings):
        yield


def _fits(operands: Operands, written: frozenset[int | str], place: Place) -> bool:
    for key, value in operands.items():
        if isinstance(value, ShardedTensor):
            if value.place is not place and value.place != place:
                return False
            if value.holding.edited is not None and key not in written:
                return False
        elif not isinstance(value, Tensor):
            continue
        elif key in written:
            return False
        elif value.dim() == 0:
            # Reading it for the history would make the host wait.
            if not (written or value.is_cpu or situation.is_stepping):
                return False
        elif (
            not written
            or value.is_sparse
            or torch._C._infer_size(value.shape, place.shape) != place.shape
        ):
            return False
    return True


def _cut(value: Any, place: Place) -> Any:
    if isinstance(value, ShardedTensor):
        return value.piece
    return place.cut(value) if isinstance(value, Tensor) and value.dim() else value


def _find_place(operands: Operands) -> Place | None:
    sharded = (x for x in operands.values() if isinstance(x, ShardedTensor))
    return next((x.place for x in sharded), None)


def join(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def _split(operands: Operands) -> tuple[list[Any], dict[str, Any]]:
    args = [x for key, x in operands.items() if isinstance(key, int)]
    return args, {key: x for key, x in operands.items() if isinstance(key, str)}


def _note_writes(op: Any, operands: Operands, targets: Sequence[Holding]) -> None:
    steps = describe_step(op, operands, targets[0])
    for position, target in enumerate(targets):
        target.note_write(steps + position)


def _wrap(op: Any, operands: Operands, place: Place, piece: Tensor) -> ShardedTensor:
    def freeze(value: Any) -> Any:
        if isinstance(value, ShardedTensor):
            return Source(value.holding)
        return value.detach().clone() if isinstance(value, Tensor) else value

    recipe = None
    if not (situation.is_stepping or op._opname.startswith("_foreach")):
        frozen = {key: freeze(value) for key, value in operands.items()}
        recipe = Recipe.write(op, *_split(frozen), place.ranks.negotiator.epoch)
    steps = describe_step(op, operands, None)
    return ShardedTensor(Holding.derived(piece, place, steps, recipe))


def _list_targets(operands: Operands, written: frozenset[int | str]) -> list[Holding]:
    return [
        value.holding
        for key, value in operands.items()
        if key in written and isinstance(value, ShardedTensor)
    ]


def run_on_piece(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NotImplemented if its operands do not lie alike."""
    operands = join(args, kwargs)
    place, written = _find_place(operands), list_written(op)
    assert place is not None
    if len(op._schema.returns) != 1 or not _fits(operands, written, place):
        return NotImplemented
    if not isinstance(op._schema.returns[0].type, torch.TensorType):
        return NotImplemented
    pieces, named = _split({key: _cut(x, place) for key, x in operands.items()})
    if not written:
        return _wrap(op, operands, place, op(*pieces, **named))
    targets = _list_targets(operands, written)
    with changing(targets):
        op(*pieces, **named)
        _note_writes(op, operands, targets)
    return args[0] if 0 in written else kwargs["out"]


def list_rows(op: Any, args: Sequence[Any]) -> list[dict[int | str, Any]]:
    """For an op on lists: each item of the first, with those that go with it."""
    lists: dict[int | str, list[Any]] = {
        position: items
        for position, items in enumerate(args)
        if isinstance(items, list)
        and items
        and op._schema.arguments[position].name != "state_steps"
    }
    return [
        dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)
    ]


def run_on_pieces(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The same for an op on lists, whose items may be sharded in any ways or not."""
    written, rows = list_written(op), list_rows(op, args)
    places = list(map(_find_place, rows))
    given = join(args, kwargs)
    common = {k: x for k, x in given.items() if not isinstance(x, list)}
    pairs = list(zip(rows, places, strict=True))
    if _find_place(common) or not all(
        place is None or _fits(row, written, place) for row, place in pairs
    ):
        return NotImplemented
    pieces = list(args)
    for key in rows[0]:
        assert isinstance(key, int)
        pieces[key] = [
            row[key] if at is None else _cut(row[key], at) for row, at in pairs
        ]
    targets = [_list_targets(row, written) for row in rows]
    with changing([each for row in targets for each in row]):
        results = op(*pieces, **kwargs)
        for row, own in zip(rows, targets, strict=True):
            if own:
                _note_writes(op, row | common, own)
    if op is UNSCALE:
        ranks = next(filter(None, places)).ranks
        args[1].copy_(ranks.gather(args[1], "GradScaler's overflow check").amax(0))
    if results is None:
        return None
    return [
        result if place is None else _wrap(op, row | common, place, result)
        for result, (row, place) in zip(results, pairs, strict=True)
    ]
