"""A model's buffers follow rank 0 before a forward, as they do under DDP.

Unlike there, a rank may evaluate while its peers do something else. So each training
forward also leaves the ranks a copy of rank 0's buffers, which an evaluation takes.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dsx.distributed.hashing import digest
from dsx.distributed.ranks import Ranks
from dsx.execution.context import Scope
from dsx.native.memory import get_version, view_bytes
from dsx.state.lazy import LazyTensor
from dsx.state.parameters import Parameters, list_modules

_PIPELINE = 0
_LABEL = "the model's buffers"
# Up to here, to hash buffers costs less than to send them.
_MOST_HASHED_BYTES = 16 << 10

Buffers = dict[str, Tensor]
"""By their places in the model."""


Holders = dict[int, nn.Module]
"""The modules that have buffers, by their places."""


def _list_holders(modules: list[nn.Module]) -> Holders:
    return {number: module for number, module in enumerate(modules) if module._buffers}


def _list_buffers(modules: Holders) -> Buffers:
    found: dict[int, tuple[str, Tensor]] = {}
    for number, module in modules.items():
        own = getattr(type(module), "buffers_of_the_rank", ())
        for key, buffer in module._buffers.items():
            if buffer is None or isinstance(buffer, LazyTensor) or key in own:
                continue
            if buffer.layout == torch.strided:
                found.setdefault(id(buffer), (f"{number}.{key}", buffer))
    return dict(found.values())


def _get_elements(buffer: Tensor) -> Tensor:
    """Each once, also if it is expanded. A write to the result changes no version,
    so that it does not spoil the backward of an earlier forward."""
    if buffer.is_contiguous():
        return buffer.data
    pairs = zip(buffer.shape, buffer.stride(), strict=True)
    shape = [size if stride else min(size, 1) for size, stride in pairs]
    return buffer.data.as_strided(shape, buffer.stride())


def _stamp(buffers: Buffers) -> list[tuple[int, int]]:
    return [(id(buffer), get_version(buffer)) for buffer in buffers.values()]


class _Pack:
    """Buffers of one type and device, which travel as one message."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self._elements = [_get_elements(buffer) for buffer in buffers.values()]

    def read(self) -> Tensor:
        return torch.cat([elements.reshape(-1) for elements in self._elements])

    def split(self, flat: Tensor) -> list[Tensor]:
        return list(torch._C._nn.unflatten_dense_tensors(flat, self._elements))

    def write(self, flat: Tensor) -> None:
        torch._foreach_copy_(self._elements, self.split(flat))


def _pack(buffers: Buffers) -> list[_Pack]:
    kinds: dict[tuple[torch.dtype, torch.device], Buffers] = {}
    for name, buffer in buffers.items():
        if buffer.numel() > 0:
            kinds.setdefault((buffer.dtype, buffer.device), {})[name] = buffer
    return [_Pack(kind) for kind in kinds.values()]


def _describe(name: str, buffer: Tensor) -> str:
    shape = buffer.shape if buffer.is_contiguous() else _get_elements(buffer).shape
    return f"{name} {buffer.dtype} {buffer.is_cpu} {tuple(shape)}"


def _hash_values(buffers: Buffers) -> int:
    """Or 0, if that would be slow or make the host wait."""
    if sum(each.nbytes for each in buffers.values()) > _MOST_HASHED_BYTES or not all(
        each.is_cpu for each in buffers.values()
    ):
        return 0
    hashed = hashlib.blake2b(digest_size=8)
    for pack in _pack(buffers):
        hashed.update(view_bytes(pack.read()).numpy().tobytes())
    return int.from_bytes(hashed.digest(), signed=True)


class _Copy(NamedTuple):
    """Of some buffers after a forward: this rank's values, and rank 0's."""

    pack: _Pack
    versions: list[int]
    own: Tensor
    first: Tensor


class BufferSync:
    """Calls of the model are to be made within `around_forward`. `follows` is the
    option `broadcast_buffers`."""

    def __init__(
        self, model: nn.Module, ranks: Ranks, scope: Scope, follows: bool
    ) -> None:
        self._model, self._ranks, self._scope = model, ranks, scope
        self._follows = follows
        self._parameters: Parameters | None = None
        # As DDP's `require_forward_param_sync`: not after no_grad or no_sync.
        self._is_due = True
        self._copies: list[_Copy] = []
        self._is_training = self._trains_in_eval_mode = False

    def note_layout(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def note_backward(self) -> None:
        self._trains_in_eval_mode = not self._is_training

    @contextlib.contextmanager
    def around_forward(
        self, meet: Callable[[], bool], with_peers: bool
    ) -> Iterator[None]:
        """The block runs the model's Python and its program, for one call or for all
        micro-batches of a step. `with_peers` says that all ranks must make it, and
        `meet` finds out whether they do."""
        ranks, follows = self._ranks, self._follows
        everything = list_modules(self._model) if ranks.count > 1 else []
        if not (modules := _list_holders(everything)):
            yield
            return
        self._is_training = any(module.training for module in everything)
        trains = torch.is_grad_enabled() and not self._scope.is_gathered
        needs_peers = self._needs_peers(trains)
        together = with_peers or (needs_peers and meet())
        shares_stages = together and ranks.pipeline_count > 1
        with torch.inference_mode():
            if follows and together:
                self._follow_first_rank(modules)
            elif follows:
                self._take_copies(modules)
            elif self._parameters is None and together and ranks.batch_sharers > 1:
                self._follow_first_sharer(modules)
            present = _list_buffers(modules) if shares_stages else {}
            before = {name: buffer.clone() for name, buffer in present.items()}
        # In eval mode a script may just have left out no_grad, or may be training.
        is_unclear = trains and not (together or needs_peers)
        held = _list_buffers(modules) if is_unclear else {}
        stamps = _stamp(held)
        yield
        modules = _list_holders(list_modules(self._model))
        if is_unclear and _stamp(_list_buffers(modules)) != stamps:
            together = self._trains_in_eval_mode = True
        with torch.inference_mode():
            if shares_stages:
                self._share_among_stages(modules, before)
            if follows and together and trains and ranks.data_count > 1:
                self._make_copies(modules)
        if trains:
            self._is_due = not self._scope.is_deferring

    def _needs_peers(self, trains: bool) -> bool:
        if self._scope.is_gathered:
            return False
        if self._parameters is None or self._ranks.batch_sharers > 1:
            return True
        if trains and (self._is_training or self._trains_in_eval_mode):
            return True
        return any(bucket.needs_peers for bucket in self._parameters.buckets)

    def _agree(self, buffers: Buffers, is_wanted: bool = True) -> list[_Pack]:
        """Those that all ranks have in one shape, if any rank wants them and they may
        differ. A cache that grows with a rank's own sequences cannot follow another."""
        outline = [_describe(*entry) for entry in buffers.items()]
        own = [digest(outline), _hash_values(buffers), is_wanted]
        rows = self._ranks.gather(torch.tensor(own, device="cpu"), _LABEL).tolist()
        digests, hashes, wishes = zip(*rows, strict=True)
        if not any(wishes) or (hashes[0] and len(set(hashes)) == 1):
            return []
        if len(set(digests)) > 1:
            common = set(outline).intersection(*self._ranks.exchange(outline, _LABEL))
            entries = zip(buffers.items(), outline, strict=True)
            buffers = dict(entry for entry, line in entries if line in common)
        return _pack(buffers)

    def _follow_first_rank(self, modules: Holders) -> None:
        # A rank that has evaluated alone may be the only one for which it is not due.
        for pack in self._agree(_list_buffers(modules), self._is_due):
            flat = pack.read()
            self._ranks.broadcast(flat, _LABEL, blocking=False)
            if self._ranks.index > 0:
                pack.write(flat)
        self._is_due, self._copies = False, []

    def _follow_first_sharer(self, modules: Holders) -> None:
        """The ranks that share a batch are one model, whatever the option says."""
        ranks = self._ranks
        for pack in self._agree(_list_buffers(modules)):
            rows = ranks.gather(pack.read(), _LABEL)
            pack.write(rows[ranks.data_index * ranks.team_count])

    def _make_copies(self, modules: Holders) -> None:
        self._copies = []
        for pack in self._agree(_list_buffers(modules), not self._scope.is_deferring):
            own = pack.read()
            first = own.clone()
            self._ranks.broadcast(first, _LABEL, blocking=False)
            versions = list(map(get_version, pack.buffers.values()))
            self._copies.append(_Copy(pack, versions, own, first))

    def _take_copies(self, modules: Holders) -> None:
        """A buffer that the script has changed since then stays as it is, until a
        forward that all ranks make."""
        copies, self._copies = self._copies, []
        present = _list_buffers(modules) if copies else {}
        is_edited = False
        for pack, versions, own, first in copies:
            columns = pack.buffers.items(), versions, pack.split(own), pack.split(first)
            for (name, buffer), version, was, wanted in zip(*columns, strict=True):
                now = _get_elements(buffer)
                if (
                    present.get(name) is not buffer
                    or get_version(buffer) != version
                    or (now.shape, now.dtype, now.device)
                    != (was.shape, was.dtype, was.device)
                ):
                    is_edited = True
                    continue
                # An edit through `.data` shows only in the values.
                now.copy_(torch.where(_are_equal(now, was), wanted, now))
        self._is_due = is_edited if copies else self._is_due

    def _share_among_stages(self, modules: Holders, before: Buffers) -> None:
        """An eager module has changed its buffers on the ranks of one stage only."""
        for pack in self._agree(_list_buffers(modules)):
            flat = pack.read()
            changes = [
                ~_are_equal(buffer, before[name]).to(flat.device)
                if name in before
                else flat.new_ones((), dtype=torch.bool)
                for name, buffer in pack.buffers.items()
            ]
            rows = self._ranks.gather(flat, _LABEL, _PIPELINE)
            changed = self._ranks.gather(torch.stack(changes), _LABEL, _PIPELINE)
            for row, flags in zip(rows, changed, strict=True):
                parts = zip(pack.split(flat), pack.split(row), flags, strict=True)
                for own, other, flag in parts:
                    own.copy_(torch.where(flag, other, own))
            pack.write(flat)


def _are_equal(one: Tensor, other: Tensor) -> Tensor:
    """In their bits. The host does not wait for the answer."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return one.new_zeros((), dtype=torch.bool)
    return (view_bytes(one.contiguous()) == view_bytes(other.contiguous())).all()
