"""Keeps `.grad` and the buckets in step while backwards write gradients."""

from collections.abc import Sequence

import torch

from dsx.native.program import Function
from dsx.state.parameters import Parameters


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
            held_back = self.facts["HAS_DEFERRED", number] = self._holds_back(number)
            if not held_back:
                self.facts["HAS_GRADIENTS", number] = True

    def leave_out(self, unreached: set[str]) -> None:
        self.names -= unreached

    def close(self) -> None:
        for number in self._written:
            bucket, held_back = self._buckets[number], self._holds_back(number)
            bucket.gradients.show(self.names, held_back)
            keeps = self._parameters.keeps_deferred or bucket.layout.accumulated
            if not (held_back or keeps):
                bucket.gradients.release_deferred()
