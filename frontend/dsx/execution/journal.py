"""What `detect_anomaly` keeps of a step, so that it can be run again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsx.capture.randomness import bookmark
from dsx.distributed.ranks import Ranks
from dsx.execution.compiled_graph import CompiledGraph
from dsx.native.memory import get_version
from dsx.native.program import Function
from dsx.state.parameters import Parameters

# For cotangents and the inputs of submodules, beyond those of the last backward.
MOST_BYTES = 256 << 20

_serials = itertools.count()


def add_up(tensor: Tensor) -> Tensor:
    """A scalar that is finite only if all the elements are."""
    is_narrow = tensor.dtype.itemsize < 4
    return tensor.detach().sum(dtype=torch.float32 if is_narrow else None)


class Sighting(NamedTuple):
    """Some of what a rank has computed, or else received, in the step itself."""

    values: Tensor
    is_own: bool


class Record:
    """One call of a graph, from its forward on."""

    def __init__(
        self, graph: CompiledGraph, tensors: Mapping[tuple[str, int], Tensor | None]
    ) -> None:
        self.graph, self.serial, self.seed = graph, next(_serials), 0
        # The script may fill the same tensors with its next batch.
        arguments = 0 if graph.seat.number else graph.captured.count_arguments()
        self.inputs: list[Tensor] = []
        # Each input that is not copied, with its version.
        self._shared: list[tuple[Tensor, int]] = []
        # Each buffer that the forward updates, with its value before.
        self.updated: list[tuple[Tensor, Tensor]] = []
        for (role, number), tensor in tensors.items():
            if role != "INPUT" or tensor is None:
                continue
            is_copied = number < arguments or number in graph.written_inputs
            self.inputs.append(
                tensor.detach().clone() if is_copied else tensor.detach()
            )
            if not is_copied:
                self._shared.append((self.inputs[-1], get_version(tensor)))
            elif number >= graph.captured.count_arguments():
                self.updated.append((tensor.detach(), self.inputs[-1]))
        self.sightings: list[Sighting] = []
        self._bookmarks: dict[str, Callable[[], None]] = {}

    def is_repeatable(self) -> bool:
        """An eager module or parent may read anything."""
        return not (self.graph.seat.number or self.graph.captured.sites) and all(
            get_version(tensor) == version for tensor, version in self._shared
        )

    def note_start(self, function: Function, seed: int, device: torch.device) -> None:
        self.seed = seed
        if self.graph.uses_generators:
            self._bookmarks[function.name] = bookmark(device)

    def restore_generators(self, function: Function) -> None:
        if function.name in self._bookmarks:
            self._bookmarks[function.name]()

    def note_end(
        self, function: Function, tensors: Mapping[tuple[str, int], Tensor | None]
    ) -> None:
        found = []
        for role, number, dtype, written, _ in function.bindings:
            tensor = tensors.get((role, number))
            if tensor is None or not dtype.is_floating_point:
                continue
            if role == "MESSAGE":
                found.append(Sighting(add_up(tensor), written))
            elif role == "SAMPLES" or (
                role == "OUTPUT" and written and not tensor.dim()
            ):
                found.append(Sighting(tensor.detach(), True))
        self.sightings += sorted(found, key=lambda each: each.is_own)


class Entry:
    """A record whose backward has run. `invocation` is an `Invocation`."""

    def __init__(
        self,
        invocation: Any,
        record: Record,
        cotangents: Mapping[int, Tensor],
        number: int,
    ) -> None:
        self.invocation, self.record, self.number = invocation, record, number
        self._cotangents = {n: each.detach() for n, each in cotangents.items()}
        # The cotangents that have been given up, but for their greatest magnitude.
        self._shapes: dict[int, torch.Size] = {}

    @property
    def is_exact(self) -> bool:
        return not self._shapes and self.record.is_repeatable()

    def count_bytes(self) -> int:
        inputs = self.record.inputs if self.record.graph.seat.number else []
        return sum(each.nbytes for each in (*inputs, *self._cotangents.values()))

    def shrink(self) -> None:
        for number, each in self._cotangents.items():
            if each.numel() > 1:
                self._shapes[number] = each.shape
                self._cotangents[number] = torch.linalg.vector_norm(each, torch.inf)

    def list_cotangents(self) -> dict[int, Tensor]:
        return {
            number: each.expand(self._shapes[number]).to(each.dtype)
            if number in self._shapes
            else each
            for number, each in self._cotangents.items()
        }


class _Edit(NamedTuple):
    """The script has written to the gradients, after so many entries and losses."""

    entries: int
    losses: int
    # For each parameter, whether this rank's part has more than zeros.
    are_left: list[Tensor]


class Journal:
    """The backwards that have added to a model's gradients since it was last checked.

    Attributes:
        is_due: whether there have been any, compiled or not.
        is_whole: whether none has had to make room, or has been taken back.
    """

    def __init__(self, parameters: Parameters, ranks: Ranks) -> None:
        self._ranks = ranks
        self._members = [m for bucket in parameters.buckets for m in bucket.members]
        self._writes = self._added = 0
        self.clear()

    def clear(self) -> None:
        self.entries: list[Entry] = []
        self.losses: list[Tensor] = []
        self._edits: list[_Edit] = []
        self.is_due, self.is_whole = False, True
        # How many of the entries have been shrunk, and the bytes of all.
        self._shrunk = self._bytes = 0

    def take_back(self) -> None:
        """After an anomaly, which may have spoilt a batch norm's statistics. The
        gradients are still to be checked, unless the script drops them."""
        records = sorted((e.record for e in self.entries), key=lambda x: -x.serial)
        for buffer, before in (pair for each in records for pair in each.updated):
            if not buffer.isfinite().all():
                buffer.copy_(before)
        self.clear()
        self.is_due, self.is_whole = True, False

    def _count_writes(self) -> int:
        return sum(member.gradient.count_writes() for member in self._members)

    def _note_edit(self) -> None:
        held = [
            m.bucket.gradients.get()[m.own].any()
            for m in self._members
            if m.bucket.shard.is_held and m.parameter.grad is not None
        ]
        self._edits.append(_Edit(self._added, len(self.losses), held))

    def forget_zeroed(self) -> bool:
        """Whether there were backwards before a `zero_grad(set_to_none=False)`. All
        ranks call this, since one's part may be zero by itself."""
        own = [not any(edit.are_left) for edit in self._edits]
        turns = zip(*self._ranks.exchange(own, "the zeroed gradients"), strict=False)
        edits = [e for e, turn in zip(self._edits, turns, strict=False) if all(turn)]
        for edit in edits[-1:]:
            self.entries = [e for e in self.entries if e.number >= edit.entries]
            del self.losses[: edit.losses]
        self._edits.clear()
        return bool(edits)

    def start_backward(self, roots: Sequence[Any]) -> None:
        members = self._members
        # The script has dropped the gradients.
        if self.is_due and all(m.parameter.grad is None for m in members):
            self.clear()
        elif (
            self.is_due
            and self._count_writes() != self._writes
            and not any(m.gradient.is_deferred() for m in members)
        ):
            self._note_edit()
        self.is_due = True
        for root in roots:
            if isinstance(root, Tensor) and root.dim() == 0:
                self.note_loss(root)

    def note_loss(self, loss: Tensor) -> None:
        self.losses.append(loss.detach().clone())

    def add(
        self, invocation: Any, record: Record, cotangents: Mapping[int, Tensor]
    ) -> None:
        entries = self.entries
        while self._bytes > MOST_BYTES and self._shrunk < len(entries):
            oldest = entries[self._shrunk]
            self._bytes -= oldest.count_bytes()
            if oldest.record.graph.seat.number:
                del entries[self._shrunk]
                self.is_whole = False
            else:
                oldest.shrink()
                self._shrunk += 1
        entries.append(Entry(invocation, record, cotangents, self._added))
        self._added += 1
        self._bytes += entries[-1].count_bytes()
        self._writes = self._count_writes()
