"""Says where a step's NaN began, or else which ranks are to be suspected."""

from collections.abc import Sequence

import torch

from dsx.anomalies.replay_file import ReplayFile
from dsx.anomalies.search import Finding, Search, list_arguments, list_ranks
from dsx.capture.locations import Location
from dsx.errors import AnomalyError, Error
from dsx.execution.context import Context
from dsx.execution.journal import Journal, add_up
from dsx.state.buckets import Member
from dsx.units import name_ranks


def _join_paths(*paths: str) -> str:
    return ".".join(filter(None, paths))


def _describe_cause(found: Finding) -> str:
    op = "the module's eager code" if found.op.startswith("eager") else f"`{found.op}`"
    called = f"`{found.called}`" if found.called else "the model"
    reads = f", and {op} is the first to use it" if found.index is not None else ""
    if found.source == "weight":
        name = _join_paths(found.called, found.name)
        return f"the weight `{name}` holds {found.kind}{reads}"
    if found.source == "input":
        return f"the input `{found.name}` of {called} holds {found.kind}{reads}"
    if found.source == "cotangent":
        return (
            f"{found.kind} came from the script's own code or another model, in the "
            f"gradient of output {found.name} of {called}{reads}"
        )
    if found.source == "receive":
        return f"a collective along {found.axis} made {found.kind} of finite values"
    if found.source in ("constant", "literal"):
        return f"{op} is given the constant {found.kind}"
    return f"{op} made {found.kind} of finite operands"


def _describe_place(found: Finding, ranks: Sequence[int], row_batch: int | None) -> str:
    module = _join_paths(found.called, found.module)
    phase = "backward" if found.is_backward else "forward"
    row = "" if found.row is None else f", row {found.row}"
    owner = "" if row_batch is None or not row else f" of rank {row_batch}"
    text = Location("", found.file, found.line).quote()[:-2] if found.line else ""
    return (
        f"in the {phase} of {f'`{module}`' if module else 'the model'}, on "
        f"{name_ranks(ranks)}, in micro-batch {found.micro_batch}{row}{owner}"
        + f"\n  {text}"
        * bool(text)
    )


class Report:
    """All ranks make one, which searches the step. `has_others` says that this rank has
    a spoilt gradient besides the model's."""

    def __init__(
        self,
        context: Context,
        journal: Journal,
        in_loss: bool,
        spoilt: Sequence[Member],
        has_others: bool,
    ) -> None:
        self._context, self._ranks, self._journal = context, context.ranks, journal
        summary = "the loss is" if in_loss else "the gradients are"
        self._opening = f"{summary} not finite, so the weights were left as they are."
        self._spoilt, self._has_others = spoilt, has_others
        self._search = Search(context, journal, in_loss)
        self._found: Finding | None = None
        self._obstacle: str | None = None
        try:
            self._found = self._search.run()
        except (Error, torch.OutOfMemoryError) as error:
            self._obstacle = str(error)

    @property
    def vagueness(self) -> int:
        """What has come into one model may have begun in another."""
        if self._found is None:
            return 3
        return {"input": 1, "cotangent": 2}.get(self._found.source, 0)

    def make_error(self) -> AnomalyError:
        if self._obstacle is not None:
            return AnomalyError(
                f"{self._opening} The step could not be replayed: {self._obstacle}"
            )
        search, found = self._search, self._found
        return self._blame(search, found) if found else self._suspect(search)

    def _find_holders(self, found: Finding) -> list[int]:
        """Those whose part of the weight it is. Others have only gathered it."""
        name = _join_paths(found.called, found.name)
        members = (m for b in self._context.parameters.buckets for m in b.members)
        own = (m.bucket.own[m.own] for m in members if m.name == name)
        return list_ranks(self._ranks, any(not x.isfinite().all() for x in own))

    def _blame(self, search: Search, found: Finding) -> AnomalyError:
        ranks = self._ranks
        holders = self._find_holders(found) if found.source == "weight" else []
        culprits = holders or [found.rank]
        batches = ranks.exchange(ranks.data_index, "the batches")
        is_foreign = batches[found.row_rank] != batches[culprits[0]]
        place = _describe_place(found, culprits, found.row_rank if is_foreign else None)
        message = f"{self._opening}\nIt began where {_describe_cause(found)}: {place}"
        path, advice = ranks.exchange(self._save(search, found, message), "the file")[
            found.user_rank
        ]
        return AnomalyError(
            f"{message}\n{advice}",
            ranks=culprits,
            op=found.op,
            is_backward=found.is_backward,
            module=_join_paths(found.called, found.module),
            file=found.file,
            line=found.line,
            micro_batch=found.micro_batch,
            row=found.row,
            path=path,
        )

    def _save(
        self, search: Search, found: Finding, message: str
    ) -> tuple[str | None, str]:
        """The file's path, and what to say of it."""
        if (captured := search.capture(found)) is None:
            return None, ""
        (entry, tracker), rank = captured, self._ranks.index
        given = tracker.operands or []
        inspection = None if found.index is None else tracker.inspections[found.index]
        count = len(inspection.sources) if inspection else 0
        file = ReplayFile(
            message,
            rank,
            self._ranks.device.type,
            {name: each.cpu() for name, each in list_arguments(entry).items()},
            inspection.text if inspection else "",
            given[:count],
            list(map(int, given[count:])),
            entry.record.seed,
        )
        try:
            path = file.write()
        except (OSError, RuntimeError) as error:
            return None, f"Rank {rank} could not write a file of it: {error}"
        if not file.module:
            return path, f"Rank {rank} has written the batch and the operands to {path}"
        return (
            path,
            f"To repeat it in one process, on rank {rank}'s host: dsx replay {path}",
        )

    def _has_begun_here(self) -> bool:
        """Whether the first of what the step showed to be spoilt was the rank's own."""
        entries = sorted(self._journal.entries, key=lambda each: each.record.serial)
        for entry in entries:
            has_weight = any(each.any() for each in entry.list_cotangents().values())
            for values, is_own in entry.record.sightings:
                if (has_weight or values.dim()) and not values.isfinite().all():
                    return is_own
        # A pipeline's own terms, which no reduction has touched.
        return any(
            not add_up(terms).isfinite()
            for bucket in self._context.parameters.buckets
            if bucket.layout.accumulated and self._context.sums is None
            for terms in [bucket.gradients.deferred]
            if terms is not None
        )

    def _find_overflow(self, search: Search) -> str | None:
        """A gradient whose finite terms may have added up to too much."""
        bounds = self._ranks.exchange(
            {
                member.name: search.greatest[member.name] * self._ranks.count
                > torch.finfo(member.parameter.dtype).max
                for member in self._spoilt
            },
            "the greatest gradients",
        )
        return next((name for each in bounds for name in each if each[name]), None)

    def _suspect(self, search: Search) -> AnomalyError:
        ranks = self._ranks
        if name := self._find_overflow(search):
            return AnomalyError(
                f"{self._opening} Each term of the gradient of `{name}` is finite, but "
                "so large that their sum can overflow."
            )
        suspects = list_ranks(ranks, self._has_begun_here())
        holders = list_ranks(ranks, bool(self._spoilt) or self._has_others)
        losses = self._journal.losses
        with_loss = list_ranks(ranks, not all(each.isfinite() for each in losses))
        if not search.is_whole:
            seen = f" It was first seen on {name_ranks(suspects)}." * bool(suspects)
            return AnomalyError(
                f"{self._opening} What dsx could replay of the step came out clean. So "
                "it began in code that runs eagerly, in what has changed since or "
                f"could not be kept, or else in the hardware.{seen}",
                ranks=suspects,
            )
        clean = f"{self._opening} A replay of the step came out clean, so"
        if suspects:
            others = ", or that of its peers along ep" * ("ep" in ranks.axis_names)
            return AnomalyError(
                f"{clean} the hardware of {name_ranks(suspects)} is suspect{others}.",
                ranks=suspects,
            )
        suspects = with_loss or holders
        return AnomalyError(
            f"{clean} the script has spoilt the {'loss' if with_loss else 'gradients'} "
            f"outside the model, or else the hardware of {name_ranks(suspects)} is "
            "suspect.",
            ranks=suspects,
        )
