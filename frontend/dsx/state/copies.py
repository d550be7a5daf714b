"""Shards a deep copy that was made before the model's first call, once it turns out to
be an average of the weights. Updating it then needs no gather.

Until it meets a sharded tensor in an op it stays whole, as it may be another model.
"""

import itertools
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dsx.distributed.hashing import digest
from dsx.distributed.negotiation import Proposal, Wish
from dsx.native.memory import count_users, find_storage
from dsx.state.fingerprints import take_fingerprint
from dsx.state.holdings import Holding
from dsx.state.lazy import replace_tensor
from dsx.state.places import Place
from dsx.state.sharded import ShardedTensor

# By `find_storage`.
_copies = weakref.WeakValueDictionary[int, Tensor]()
_numbers = itertools.count()


class _Average(NamedTuple):
    tensor: weakref.ref[Tensor]
    place: Place


_averages: dict[int, _Average] = {}


def note_copy(copy: nn.Module) -> None:
    for parameter in copy.parameters():
        if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
            _copies[find_storage(parameter)] = parameter


def note_operands(operands: Iterable[object]) -> None:
    """Those of an op that has to gather a sharded tensor."""
    if not _copies:
        return
    tensors = [each for each in operands if isinstance(each, Tensor)]
    places = [each.place for each in tensors if isinstance(each, ShardedTensor)]
    for key in map(find_storage, tensors) if places else ():
        if (copy := _copies.get(key)) is not None and copy.shape == places[0].shape:
            _averages[key] = _Average(weakref.ref(_copies.pop(key)), places[0])


def shard_averages() -> None:
    """If all ranks have the same, and nothing else refers to their memory."""
    found = [(each.tensor(), each.place) for each in _averages.values()]
    _averages.clear()
    free = [
        (tensor, place)
        for tensor, place in found
        if tensor is not None and tensor.grad is None and count_users(tensor) == 1
    ]
    if not free:
        return
    contents = digest([(place.name, take_fingerprint(x)) for x, place in free])
    proposal = Proposal(
        Wish.COMBINE, "shards an average of weights", contents, contents
    )
    if free[0][1].ranks.propose(proposal) is None:
        return
    for tensor, place in free:
        piece = place.cut(tensor.detach()).clone()
        holding = Holding.named(piece, place, f"average {next(_numbers)}")
        replace_tensor(tensor, ShardedTensor(holding))
