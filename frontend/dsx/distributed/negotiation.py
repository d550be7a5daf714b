"""What ranks do when they are not about to do the same.

Before a rank needs its peers, it proposes what for. Nearly always all propose the same,
and go on together. If not, all see the same proposals and choose one: they serve it if
it is a read or a reduction, and else let its ranks do without them. The other ranks
wait, which they can in any of dsx's handshakes. See docs/ranks-that-differ.md.
"""

import collections
import dataclasses
import enum
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dsx.distributed.stragglers import Pace
from dsx.errors import Error
from dsx.native import runtime

Poll = Callable[[int], Sequence[int]]

UNAVAILABLE: Any = object()
"""The result of a request for which some rank lacks its part."""


class Wish(enum.IntEnum):
    # That of a rank in a handshake that is no proposal.
    NONE = 0
    # To combine the ranks' results for their pieces of some tensors.
    COMBINE = enum.auto()
    READ = enum.auto()
    REDUCE = enum.auto()
    # To run a module's program, or its backward.
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    # To do what comes before the model's Python.
    CALL = enum.auto()
    # To give all ranks what a forward has made of a parameter.
    PUBLISH = enum.auto()
    END_BACKWARD = enum.auto()
    # To all-gather an output of which each rank has a piece.
    GATHER = enum.auto()


class Flag(enum.IntFlag):
    TAKES_GRADIENTS = enum.auto()
    HAS_HOOKS = enum.auto()
    EVALUATES = enum.auto()


class Proposal(NamedTuple):
    """Ranks agree if they have the same `activity` and `signature`.

    For a module, `subject` is its number and `detail` that of its last descendant. For
    a backward, `detail` grows from one forward to the next.
    """

    wish: Wish
    activity: str
    signature: int = 0
    subject: int = 0
    detail: int = 0
    evaluates: bool = False


class Service(NamedTuple):
    """All ranks `find` their part for a model's `Ranks` and a subject. If none finds
    None, all `serve`, given that part and what the rank has brought, if anything."""

    find: Callable[[Any, int], Any]
    serve: Callable[[Any, Any], Any]


services: dict[Wish, Service] = {}


@dataclasses.dataclass
class Situation:
    """What the process is in the middle of."""

    # Between the start and the end of a `backward()`, or of `dsx.forward_backward`.
    takes_gradients: bool = False
    # Whether a parameter has hooks, here or as far as is known on any rank.
    has_hooks: bool = False
    any_hooks: bool = False
    # A model's code that runs eagerly, and an optimizer's step.
    is_in_forward: bool = False
    is_stepping: bool = False
    # Code that not all ranks need run, or as often: a capture, or a program's callback.
    is_apart: bool = False


situation = Situation()


def is_in_autograd() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Offer(NamedTuple):
    """One rank's handshake."""

    model: int
    signature: int
    wish: int
    subject: int
    detail: int
    flags: int

    @property
    def topic(self) -> tuple[int, int, int, int]:
        return self.flags & Flag.EVALUATES, self.wish, self.model, self.subject


@dataclasses.dataclass
class _Divergence:
    """The modules in which ranks have needed different programs, and those inside them
    that a peer has called by itself."""

    modules: set[int] = dataclasses.field(default_factory=set)
    inner: set[int] = dataclasses.field(default_factory=set)


class Negotiator:
    """That of all models of a job.

    Attributes:
        epoch: counts the backwards and optimizer steps, alike on all ranks.
        writes: counts the script's writes to sharded tensors since the last step.
    """

    def __init__(self) -> None:
        self.epoch, self.pace = 0, Pace()
        # By the model and whether it evaluates.
        self._divergences = collections.defaultdict[tuple[int, bool], _Divergence](
            _Divergence
        )
        self._models = weakref.WeakValueDictionary[int, Any]()
        self._lock, self._process = threading.RLock(), os.getpid()
        self._forwards = 0
        # Pairs of topics, of which the first has to be granted first. And for each
        # topic since the last backward, those that it was preferred to.
        self._precedence: set[tuple[Any, Any]] = set()
        self._overtaken: dict[Any, set[Any]] = {}
        # What this rank has brought to a request, and then the result.
        self._parcel: Any = None
        # Since the ranks last met: whether they have agreed to write to their pieces.
        self._may_write = False
        self.writes = 0

    def attach(self, mesh: runtime.Mesh, rank: int) -> None:
        mesh.set_mediator(lambda all, poll: self._mediate(all, rank, poll))
        mesh.set_clock(self.pace.clock)

    def add_model(self, number: int, ranks: Any) -> None:
        self._models[number] = ranks

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def propose(self, mesh: runtime.Mesh, proposal: Proposal) -> list[int] | None:
        """Each rank's `detail` if all agree, or just one if they share it. None if this
        rank is to go on alone."""
        if self.is_forked:
            raise Error(
                "a forked process, such as a DataLoader's worker, cannot reach the "
                "other ranks; give it a copy.deepcopy made inside dsx.gathered"
            )
        flags = (
            Flag.TAKES_GRADIENTS.value * situation.takes_gradients
            | Flag.HAS_HOOKS.value * situation.has_hooks
            | Flag.EVALUATES.value * proposal.evaluates
        )
        terms = proposal.wish, proposal.subject, proposal.detail, flags
        with self._lock:
            found = mesh.propose(proposal.activity, proposal.signature % 2**64, terms)
        if found is None:
            return None
        situation.any_hooks |= any(each[3] & Flag.HAS_HOOKS.value for each in found)
        if proposal.wish in (Wish.CALL, Wish.FORWARD):
            self._forwards += 1
            self.note_meeting()
        return [each[2] for each in found]

    def count_forwards(self) -> int:
        return self._forwards

    def request(self, ranks: Any, proposal: Proposal, part: Any, own: Any) -> Any:
        """The result of the wish's service, to which this rank brings `own`."""
        with self._lock:
            self._parcel = own
            try:
                if ranks.mesh is None or self.propose(ranks.mesh, proposal):
                    return services[proposal.wish].serve(part, own)
                return self._parcel
            finally:
                self._parcel = None

    def note_meeting(self) -> None:
        """All ranks are here, so one may go on to read alone."""
        self._may_write = situation.is_stepping = False
        for ranks in self._models.values():
            ranks.kept_states.clear()

    def note_divergence(self, model: int, module: int, evaluates: bool) -> None:
        self._divergences[model, evaluates].modules.add(module)

    def is_divergent(self, model: int, module: int, last: int, evaluates: bool) -> bool:
        """For a module and its last descendant. One that a peer has not run as a whole
        is not worth a compile."""
        known = self._divergences[model, evaluates]
        return module in known.modules or any(module < x <= last for x in known.inner)

    def start_epoch(self) -> None:
        self.epoch += 1
        self._may_write = False
        self._overtaken.clear()

    def start_write(self, mesh: runtime.Mesh) -> None:
        """Before the script changes weights or gradients, which a peer may be still
        reading."""
        self.writes += 1
        if not (self._may_write or situation.takes_gradients):
            with self._lock:
                mesh.agree("writes to a sharded parameter or gradient", 0)
            self._may_write = True

    def start_step(self, mesh: runtime.Mesh) -> None:
        """The same for an optimizer. A write that only some ranks have made has changed
        only some pieces."""
        writes, self.writes = self.writes, 0
        mesh.agree(f"steps an optimizer, after {writes} writes to sharded tensors", 0)
        situation.is_stepping = True

    def end_step(self) -> None:
        situation.is_stepping = False
        self.start_epoch()

    def _mediate(
        self, handshakes: Sequence[runtime.Handshake], rank: int, poll: Poll
    ) -> runtime.Ruling:
        offers = [_Offer(each.model, each.hash, *each.terms) for each in handshakes]
        situation.any_hooks |= any(each.flags & Flag.HAS_HOOKS for each in offers)
        if (chosen := self._choose(offers)) is None:
            return runtime.Ruling.REFUSED
        is_own = offers[rank].topic == chosen.topic
        if chosen.wish == Wish.BACKWARD:
            is_own &= offers[rank].detail == chosen.detail
        if (service := services.get(Wish(chosen.wish))) is not None:
            ranks = self._models.get(chosen.model)
            part = None if ranks is None else service.find(ranks, chosen.subject)
            result = UNAVAILABLE
            if all(poll(part is not None)):
                result = service.serve(part, self._parcel if is_own else None)
            self._parcel = result if is_own else self._parcel
        return runtime.Ruling.GRANTED if is_own else runtime.Ruling.WAITS

    def _choose(self, offers: list[_Offer]) -> _Offer | None:
        """That of the ranks which the others may meet again if they wait."""

        def select(*wishes: Wish) -> list[_Offer]:
            return [each for each in offers if each.wish in wishes]

        can_reduce = all(each.flags & Flag.TAKES_GRADIENTS for each in offers)
        reads = Wish.COMBINE, Wish.READ, Wish.GATHER
        if found := select(*reads, *[Wish.REDUCE] * can_reduce):
            counts = collections.Counter(each.topic for each in found)
            return min(found, key=lambda each: counts[each.topic])
        if found := select(Wish.FORWARD, Wish.CALL):
            return self._choose_forward(found)
        # In a backward, the peers may yet need the parameter as it was.
        for each in select(Wish.PUBLISH):
            if not each.flags & Flag.TAKES_GRADIENTS:
                return each
        if found := select(Wish.BACKWARD):
            return max(found, key=lambda each: each.detail) if can_reduce else found[0]
        are_done = len(select(Wish.PUBLISH, Wish.END_BACKWARD)) == len(offers)
        return next(iter(select(Wish.PUBLISH)), None) if are_done else None

    def _choose_forward(self, offers: list[_Offer]) -> _Offer:
        """Evaluations come first, and modules in the order they were defined, unless
        that has once let a rank pass a module which its peers were yet to reach."""
        topics = {each.topic for each in offers}
        for topic in topics:
            passed = self._overtaken.pop(topic, ())
            self._precedence.update((other, topic) for other in passed)
        first = {
            topic
            for topic in topics
            if not any((other, topic) in self._precedence for other in topics)
        }
        chosen = min(
            (each for each in offers if each.topic in (first or topics)),
            key=lambda each: (-each.topic[0], *each.topic[1:]),
        )
        self._overtaken[chosen.topic] = topics - {chosen.topic}
        evaluates = bool(chosen.topic[0])
        for each in offers if chosen.wish == Wish.FORWARD else ():
            if (
                each.topic[:3] == chosen.topic[:3]
                and chosen.subject <= each.subject <= chosen.detail
                and (each.subject, each.signature) != (chosen.subject, chosen.signature)
            ):
                self.note_divergence(chosen.model, chosen.subject, evaluates)
                self._divergences[chosen.model, evaluates].inner.add(each.subject)
        return chosen
