"""Runs a step's calls again on all ranks, and follows a NaN back from rank to rank."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsx.anomalies.taint import KINDS, Origin, Sink, Tracker
from dsx.capture.randomness import bookmark
from dsx.distributed.ranks import Ranks
from dsx.execution.compiled_graph import Seat
from dsx.execution.context import Context
from dsx.execution.invocation import Invocation
from dsx.execution.journal import Entry, Journal

_LABEL = "the search for a NaN"
_NEVER = 2**62


@dataclasses.dataclass
class Finding:
    """An origin, as all ranks know it. `source` and `name` are those of its
    `dsx.inspect`. From `index` on, the fields are of the op that first computed with
    the value, if any did."""

    rank: int
    source: str
    name: str
    kind: str
    # For what was received: the axis and its ranks.
    axis: str
    peers: Sequence[int]
    row: int | None
    # The rank whose batch that is a row of.
    row_rank: int
    index: int | None = None
    op: str = ""
    module: str = ""
    file: str = ""
    line: int = 0
    is_backward: bool = False
    # The rank on which that op ran.
    user_rank: int = 0
    micro_batch: int = 0
    # The path of the module that was called, if not the model itself.
    called: str = ""


def list_arguments(entry: Entry) -> dict[str, torch.Tensor]:
    names = entry.record.graph.captured.call.name_arguments()
    return dict(zip(names, entry.record.inputs, strict=False))


def replay(entry: Entry, wanted: int | None = None) -> Tracker:
    """All ranks call this, unless the graph needs no peers."""
    record, cotangents = entry.record, entry.list_cotangents()
    rows = next((len(x) for x in list_arguments(entry).values() if x.dim()), 1)
    tracker = Tracker(rows, wanted)
    ranks = entry.invocation.context.ranks
    with ranks.compiling():
        again: Invocation = entry.invocation.repeat(record, tracker)
    program = again.find_variant(tuple(cotangents))
    inputs = [
        each.clone() if number in record.graph.written_inputs else each
        for number, each in enumerate(record.inputs)
    ]
    go_back = bookmark(ranks.device)
    try:
        tracker.use(again.graph.program.inspections)
        tensors = again.run_forward(inputs)
        tracker.use(program.inspections)
        if again.eager is not None:
            again.eager.start_backward(cotangents, False)
        again.run_backward(program, tensors, cotangents, wanted=False)
    finally:
        go_back()
    # A micro-batch without targets has a NaN for its loss, and no weight.
    counts = {str(n) for n, each in cotangents.items() if each.dim() or each != 0}
    tracker.sinks = [
        each
        for each in tracker.sinks
        if each.inspection.op != "output" or each.inspection.name in counts
    ]
    return tracker


class Search:
    """All ranks make one, and call the same methods. `in_loss` says that the loss is
    not finite.

    Attributes:
        is_whole: whether it has run all of the step, just as that was.
        greatest: for each parameter, a bound on its gradient's sum on this rank.
    """

    def __init__(self, context: Context, journal: Journal, in_loss: bool) -> None:
        self._ranks = ranks = context.ranks
        self._in_loss = in_loss
        own = sorted(journal.entries, key=lambda each: each.record.serial)
        is_alone = not (
            ranks.splits_compute
            or any(bucket.shard.axes for bucket in context.parameters.buckets)
            or any(each.record.graph.captured.collectives for each in own)
            or any(each.record.graph.captured.has_breaks for each in own)
        )
        signs = [each.invocation.sign(each.record.graph.program) for each in own]
        offers = ranks.exchange([is_alone, signs], _LABEL)
        lists = [each for _, each in offers]
        self._count = max(map(len, lists))
        if not all(alone for alone, _ in offers):
            turns = zip(*lists, strict=False)
            self._count = next(
                (n for n, turn in enumerate(turns) if len(set(turn)) > 1),
                min(map(len, lists)),
            )
        self._entries = own[: self._count]
        is_whole = (
            journal.is_whole
            and len(own) <= self._count
            and all(each.is_exact for each in own)
        )
        self.is_whole = bool(self._count and all(ranks.exchange(is_whole, _LABEL)))
        self.greatest = collections.Counter[str]()
        self._found: Entry | None = None

    def _elect(
        self, merit: int | None, describe: Callable[[], Finding]
    ) -> Finding | None:
        """That of the first rank with the least `merit`."""
        own = torch.tensor(_NEVER if merit is None else merit, device="cpu")
        least, rank = map(int, self._ranks.gather(own, _LABEL).min(0))
        if least == _NEVER:
            return None
        offer = dataclasses.asdict(describe()) if rank == self._ranks.index else None
        return Finding(**self._ranks.exchange(offer, _LABEL)[rank])

    def _describe(self, tracker: Tracker, origin: Origin) -> Finding:
        ranks, source = self._ranks, tracker.inspections[origin.source]
        peers: Sequence[int] = ()
        if source.axis:
            peers = list(ranks.list_members(ranks.axis_names.index(source.axis)))
        index = origin.source if origin.user is None else origin.user
        user = tracker.inspections[index]
        return Finding(
            rank=ranks.index,
            source=source.op,
            name=source.name,
            kind=KINDS[origin.kind],
            axis=source.axis,
            peers=peers,
            row=origin.row,
            row_rank=ranks.index,
            index=origin.user,
            op=user.op,
            module=user.module,
            file=user.file,
            line=user.line,
            is_backward=user.backward,
            user_rank=ranks.index,
        )

    def _follow(self, tracker: Tracker, sinks: Sequence[Sink]) -> Finding | None:
        """From the best of all ranks' `sinks`: one that shows a row, at the end of the
        shortest way."""

        def judge(origin: Origin) -> int:
            is_received = tracker.inspections[origin.source].op == "receive"
            return 2 * (origin.row is None) + is_received

        origin = min((each.origin for each in sinks), key=judge, default=None)
        found = None
        while True:
            earlier = self._elect(
                None if origin is None else judge(origin),
                lambda own=origin: self._describe(tracker, own),  # type: ignore[misc]
            )
            if earlier is None:
                return found
            found = _join(earlier, found)
            if found.source != "receive":
                return found
            is_peer = self._ranks.index in set(found.peers) - {found.rank}
            origin = tracker.sent.get((found.axis, found.name)) if is_peer else None

    def _trace(self, tracker: Tracker) -> Finding | None:
        """An output with dimensions may be -inf on purpose, so it comes last."""
        outputs = [each for each in tracker.sinks if each.inspection.op == "output"]
        gradients = [each for each in tracker.sinks if each.inspection.op != "output"]
        found = self._follow(tracker, [each for each in outputs if each.is_scalar])
        if found is None and self._in_loss:
            found = self._follow(
                tracker, [each for each in outputs if not each.is_mask]
            )
        found = found or self._follow(tracker, gradients)
        # Neither shows what it has kept of the forward.
        if found is None or found.source in ("cotangent", "eager_grad"):
            found = self._follow(tracker, outputs) or found
        return found

    def _list_findings(self) -> Iterator[tuple[Finding, Entry | None]]:
        calls = collections.Counter[int]()
        for number in range(self._count):
            entry = self._entries[number] if number < len(self._entries) else None
            tracker = replay(entry) if entry else Tracker(0)
            self.greatest.update(tracker.greatest)
            seat = entry.record.graph.seat if entry else Seat()
            if (found := self._trace(tracker)) is not None:
                # Other ranks may have made another call in this turn, or none.
                own = None
                if entry is not None and found.user_rank == self._ranks.index:
                    own = calls[seat.number], seat.path, *_locate(entry, tracker, found)
                told = self._ranks.exchange(own, _LABEL)[found.user_rank]
                found.micro_batch, found.called, found.module, found.file = told
                yield found, entry
            calls[seat.number] += 1

    def run(self) -> Finding | None:
        """What has come into a submodule, or into a backward, may have begun in another
        call. Of those the first in the step's order is the best that there is."""
        inputs, cotangents = [], []
        for found, entry in self._list_findings():
            if found.source == "cotangent":
                cotangents.append((found, entry))
            elif found.source == "input" and found.called:
                inputs.append((found, entry))
            else:
                self._found = entry
                return found
        first = [
            x for x in cotangents if x[0].micro_batch == cotangents[0][0].micro_batch
        ]
        best: Any = inputs[:1] or first[-1:] or [(None, None)]
        found, self._found = best[0]
        return found

    def capture(self, found: Finding) -> tuple[Entry, Tracker] | None:
        """Runs the call of `found` once more. Its op's rank gets the operands."""
        if self._found is None:
            return None
        is_own = found.user_rank == self._ranks.index
        tracker = replay(self._found, found.index if is_own else None)
        return (self._found, tracker) if is_own else None


def _locate(entry: Entry, tracker: Tracker, found: Finding) -> tuple[str, str]:
    """The paths of the op's module and its file. A program has only the file's name,
    and of an eager module the one that calls it."""
    graph, module = entry.record.graph.captured, found.module
    if found.op in ("eager", "eager_grad") and found.index is not None:
        module = graph.sites[int(tracker.inspections[found.index].name)].path
    places = (step.location for step in graph.call.log.steps)
    paths = (each.file for each in places if each.line == found.line)
    named = (each for each in paths if os.path.basename(each) == found.file)
    return module, next(named, found.file)


def _join(earlier: Finding, later: Finding | None) -> Finding:
    """What the sender does not know, the receiver may."""
    if later is None:
        return earlier
    if earlier.row is None:
        earlier.row, earlier.row_rank = later.row, later.row_rank
    if earlier.index is None and later.index is not None:
        names = ("index", "op", "module", "file", "line", "is_backward", "user_rank")
        return dataclasses.replace(earlier, **{n: getattr(later, n) for n in names})
    return earlier


def list_ranks(ranks: Ranks, is_own: bool) -> list[int]:
    """Those for which it is so."""
    own = torch.tensor(is_own, dtype=torch.uint8, device="cpu")
    found: list[int] = ranks.gather(own, _LABEL).nonzero().flatten().tolist()
    return found
