"""Keeps `.grad` and the buckets in step while backwards write gradients."""

import dataclasses
from collections.abc import Sequence

import torch

from dsx.distributed.ranks import Ranks
from dsx.native import memory
from dsx.native.program import Function, Program
from dsx.state.buckets import Member, find_member
from dsx.state.parameters import Parameters
from dsx.state.sharded import get_held


class Ledger:
    """For one run of `backwards`, any number of times each, and then `reductions`.

    In a pipeline these are the functions of all ranks, so that all set the same
    `.grad`s, if only to empty pieces.

    Attributes:
        tensors: what the functions bind, by role and bucket.
        facts: the functions' conditions, by kind and bucket.
    """

    def __init__(
        self,
        parameters: Parameters,
        backwards: Sequence[Function],
        reductions: Sequence[Function],
        deferring: bool,
    ) -> None:
        self._parameters = parameters
        self._buckets = parameters.buckets
        self.deferring = deferring
        self.names = frozenset[str]().union(*(f.gradients for f in backwards))
        self.tensors: dict[tuple[str, int], torch.Tensor | None] = {}
        self.facts = {("DEFERRING", 0): deferring}
        self._deferrable = {n for f in backwards for n in f.numbers("DEFERRED")}
        for number in (n for f in reductions for n in f.numbers("DEFERRED")):
            self.tensors["DEFERRED", number] = self.tensors["GRADIENTS", number] = None
            if any(
                member.gradient.is_deferred()
                for member in self._buckets[number].members
            ):
                self._deferrable.add(number)
        self._written = self._deferrable.union(
            *(function.numbers("GRADIENTS") for function in backwards)
        )
        for number in self._written:
            if self._buckets[number].shard.is_held:
                self._prepare(number)

    def _prepare(self, number: int) -> None:
        bucket = self._buckets[number]
        accumulated = bucket.layout.accumulated
        if number in self._deferrable:
            has_deferred = bucket.gradients.prepare_deferred(
                self.deferring or accumulated
            )
            if (
                accumulated
                and not has_deferred
                and bucket.gradients.deferred is not None
            ):
                bucket.gradients.deferred.zero_()
            self.facts["HAS_DEFERRED", number] = has_deferred or accumulated
            self.tensors["DEFERRED", number] = bucket.gradients.deferred
        has_gradients = self.facts["HAS_GRADIENTS", number] = bucket.gradients.prepare()
        self.tensors["GRADIENTS", number] = bucket.gradients.get()
        if accumulated and not has_gradients and number not in self._deferrable:
            bucket.gradients.clear()

    def _holds_back(self, number: int) -> bool:
        return self.deferring and number in self._deferrable

    def note(self, function: Function) -> None:
        """Brings the facts up to date for the function after this one."""
        for number in function.numbers("GRADIENTS"):
            early = "FINISHING", number
            if early in function.conditions and not self.facts.get(early):
                continue
            held_back = self.facts["HAS_DEFERRED", number] = self._holds_back(number)
            if not held_back:
                self.facts["HAS_GRADIENTS", number] = True

    def finish_in(self, function: Function) -> None:
        """Before the last call of `function`, which then reduces what it completes."""
        if not self.deferring:
            early = (each for each in function.conditions if each[0] == "FINISHING")
            self.facts.update(dict.fromkeys(early, True))

    def leave_out(self, unreached: set[str]) -> None:
        self.names -= unreached

    def close(self) -> None:
        for number in self._written:
            bucket, held_back = self._buckets[number], self._holds_back(number)
            bucket.gradients.show(self.names, held_back)
            keeps = self._parameters.keeps_deferred or bucket.layout.accumulated
            if not (held_back or keeps):
                bucket.gradients.release_deferred()


@dataclasses.dataclass
class GradientRequest:
    """The parameters among the `inputs` of a `backward()` or an `autograd.grad()`."""

    members: set[Member]
    # Into `.grad`. Otherwise into `gradients`, which are whole.
    accumulates: bool
    gradients: dict[Member, torch.Tensor] = dataclasses.field(default_factory=dict)
    # Those that have come from eager PyTorch and are yet to be averaged, by the id of
    # the parameter.
    unreduced: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)

    def wants(self, parameter: torch.Tensor) -> bool:
        return find_member(parameter) in self.members

    def add_unreduced(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        before = self.unreduced.get(id(parameter))
        self.unreduced[id(parameter)] = (
            gradient if before is None else before + gradient
        )

    def list_names(self, ranks: Ranks) -> set[str]:
        return {each.name for each in self.members if each.bucket.ranks is ranks}

    def add(self, member: Member, gradient: torch.Tensor) -> None:
        if member not in self.members:
            return
        if not self.accumulates:
            piece, place = get_held(gradient), member.place
            whole = piece.clone() if place is None else place.gather(piece)
            before = self.gradients.get(member)
            self.gradients[member] = whole if before is None else whole.add_(before)
        else:
            member.gradient.add(get_held(gradient))


class ScratchLedger(Ledger):
    """For a backward whose gradients go to memory of their own, and leave `.grad`
    alone. At its close, `request` is shown each that the backward has reached."""

    def __init__(
        self, parameters: Parameters, program: Program, request: GradientRequest
    ) -> None:
        self._request = request
        super().__init__(parameters, program.backwards, program.reductions, False)

    def _prepare(self, number: int) -> None:
        bucket = self._buckets[number]
        if number in self._deferrable:
            layout, deferred = bucket.layout, None
            if layout.accumulated:
                device = bucket.ranks.device
                deferred = memory.allocate(
                    [layout.elements], layout.dtype, device
                ).zero_()
            self.facts["HAS_DEFERRED", number] = layout.accumulated
            self.tensors["DEFERRED", number] = deferred
        self.facts["HAS_GRADIENTS", number] = False
        self.tensors["GRADIENTS", number] = bucket.allocate_state()

    def close(self) -> None:
        for number in sorted(self._written):
            bucket = self._buckets[number]
            # Ranks of other stages have empty pieces.
            flat = (
                self.tensors["GRADIENTS", number]
                if bucket.shard.is_held
                else bucket.own
            )
            assert flat is not None
            for member in bucket.members:
                if member.name in self.names:
                    self._request.add(member, member.show(flat, "asked for"))
