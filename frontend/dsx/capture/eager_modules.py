"""Stands for the eager modules of a call while the Python around them runs.

They run later, when the graph calls them. So it checks that this makes no difference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture.breaks.policy import Breaks
from dsx.capture.breaks.prober import Prober, Seen
from dsx.capture.breaks.quarantine import Quarantine
from dsx.capture.breaks.site import (
    Operand,
    Site,
    Slots,
    apply_edits,
    carries_gradient,
    list_containers,
)
from dsx.capture.breaks.survey import Survey
from dsx.capture.calls import Calls
from dsx.capture.inference import Inferred
from dsx.capture.log import Kind, Meta, Source, Step, Use, find_order, find_strides
from dsx.capture.modes import Modes
from dsx.capture.signals import UnfitError
from dsx.capture.sizes import Sizes
from dsx.capture.structure import flatten, unflatten
from dsx.capture.tracked import Expression, Tracked
from dsx.capture.watch import MISSING, Place, Watch
from dsx.native.memory import find_storage


class EagerModules:
    """`paths` has those of the eager modules by their ids. With `loss_only`, the
    terms of the loss are to be weighted."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        breaks: Breaks,
        paths: dict[int, str],
        loss_only: bool,
        watch: Watch | None,
    ) -> None:
        self._model, self._device, self._breaks = model, device, breaks
        self._loss_only, self._watch = loss_only, watch
        self.paths = paths
        self.has_calls = False
        self._probed: list[tuple[Site, Quarantine]] = []
        self._places: list[Place] = []
        self._assigned: list[tuple[Place, Any]] = []

    def call(self, calls: Calls, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """What `module` returns, with stand-ins for its tensors."""
        path = self.paths[id(module)]
        named: list[tuple[str, Any]] = []
        outline = flatten((args, kwargs), "", named, (Tensor, Tracked))
        distinct = {id(leaf): leaf for _, leaf in named}
        leaves = [list(distinct).index(id(leaf)) for _, leaf in named]
        modes, operands = Modes.current(self._device.type), list(distinct.values())
        site = Site(
            module,
            path,
            self._breaks.eager[path],
            Slots(module),
            self._device,
            modes,
            outline,
            leaves,
        )
        weights = [(id(p), p.dtype, p.requires_grad) for p in site.slots.parameters]
        extra = (outline, leaves, weights)
        outputs = calls.call(
            site, operands, {}, token=module, kind=Kind.EAGER, extra=extra
        )
        self.has_calls, site = True, calls.log.steps[calls.position - 1].function
        result, edits, written, assigned, _ = unflatten(site.outline, iter(outputs))
        apply_edits(list(list_containers(outline, (args, kwargs))), edits)
        for index, value in written.items():
            calls.call(Tensor.copy_, (operands[index], value), {})
        for (table, key), value in zip(site.places, assigned, strict=True):
            assert self._watch is not None
            self._watch.table(table.live, table.name).put(key, value)
        self._places += site.places
        return result

    def find_assigned(self) -> None:
        """The modules will overwrite these attributes with tensors of their own."""
        self._assigned = [(place, place.table.get(place.key)) for place in self._places]

    def restore(self) -> None:
        for (table, key), value in self._assigned:
            table.put(key, value)

    def survey(
        self, step: Step, metas: list[Meta], size: Callable[[Expression], Any]
    ) -> Inferred:
        """The results of a module's step at the present sizes, from probes."""
        by_number = dict(zip(step.reads, metas, strict=True))
        given = [
            by_number[x.number] if type(x) is Use else x
            for x in step.fill(Use, size)[0]
        ]
        operands = [
            Operand(x.device, x.requires_grad, find_order(x.strides))
            if isinstance(x, Meta)
            else Operand(self._device, False, (), is_number=True)
            for x in given
        ]
        earlier = step.function.outline if step.result is not None else None
        site = step.function = step.function.copy(operands=operands)
        prober = Prober(site, self._loss_only)
        site, results = Survey(site, prober, Sizes(), given).run(is_static=True)
        step.function = site
        if earlier is not None and earlier != site.outline:
            raise UnfitError(site.path, "returns Python values that depend on sizes")
        self._check_call(site, prober.quarantine, results)
        self._probed.append((site, prober.quarantine))
        # Another branch may reach the parameters.
        trains = site.modes.grad and any(p.requires_grad for p in site.slots.parameters)
        differentiable = [
            seen.requires_grad or (trains and seen.dtype.is_floating_point)
            for seen in results
        ]
        step.function = site.copy(differentiable=differentiable)
        made = [
            Meta(
                seen.shape,
                find_strides(seen.shape, seen.order),
                seen.dtype,
                seen.device,
                takes,
            )
            for seen, takes in zip(results, differentiable, strict=True)
        ]
        everything = range(len(metas) + len(made))
        return Inferred(
            tuple(map(Use, everything[len(metas) :])),
            metas + made,
            list(everything),
            [],
            False,
        )

    def _check_call(self, site: Site, seen: Quarantine, results: list[Seen]) -> None:
        def refuse(why: str) -> None:
            raise UnfitError(site.path, why)

        for name, parameter in self._model.named_parameters():
            if find_storage(parameter) in seen.touched:
                refuse(f"uses `{name}` from outside")
        if seen.changed_context:
            refuse("changes what a context variable holds")
        for series, items in seen.series:
            known = set(map(id, series.before))
            if any(id(x) not in known and carries_gradient(x) for x in items):
                refuse(f"leaves a tensor that takes a gradient in `{series.name}`")
        if any(result.needs_weight for result in results):
            refuse("computes a term of the loss, which dsx.forward_backward must weigh")

    def check_writes(self, calls: Calls) -> None:
        """A module's results are copies, so what they alias must not change."""
        log = calls.log
        if not self.has_calls or calls.fit is not None or not log.steps[-1].writes:
            return
        written = {log.values[number].root for number in log.steps[-1].writes}
        for step in (step for step in log.steps if step.kind is Kind.EAGER):
            for output, operand in unflatten(step.function.outline, iter(step.made))[
                -1
            ]:
                aliased = (step.made[output], step.args[operand].number)
                if not written.isdisjoint(
                    log.values[number].root for number in aliased
                ):
                    raise UnfitError(
                        step.function.path,
                        "returns a view of a tensor that is then changed",
                    )

    def check_state(self, calls: Calls) -> None:
        """At the end of a call that was recorded."""
        if not self._probed:
            return
        assert self._watch is not None
        values, changed = calls.log.values, calls.log.find_written()
        outside = [
            n
            for n, value in enumerate(values)
            if value.source in (Source.ARGUMENT, Source.HELD)
        ]
        inputs = {find_storage(calls.values[number]) for number in outside}
        written = {
            find_storage(calls.values[number])
            for number in outside
            if number in changed
        }
        assigned = {(id(table.live), key) for table, key in self._watch.list_writes()}
        placed = {(id(table.live), key) for table, key in self._places}
        for site, seen in self._probed:
            if seen.written & inputs or seen.touched & written:
                raise UnfitError(site.path, "shares a tensor that changes in place")
            for owner, key in seen.reads & assigned - placed:
                name = self._watch.tables[owner].describe(key)
                raise UnfitError(site.path, f"reads {name}, which the forward assigns")
            for name, shared in seen.list_changed():
                if self._watch.has_reached(shared):
                    raise UnfitError(
                        site.path, f"changes `{name}`, which is used outside it"
                    )
            for series in self._watch.series.values():
                if id(series.live) in seen.reached and not series.is_unchanged():
                    raise UnfitError(
                        site.path, f"reads `{series.name}`, which the forward changes"
                    )
            for owner, key in seen.writes.keys() - placed:
                table = self._watch.tables.get(owner)
                if table is None or key not in table.read:
                    continue
                old = table.before.get(key, MISSING)
                if not isinstance(old, Tensor) or find_storage(old) in inputs:
                    why = f"changes {table.describe(key)}, which is read outside it"
                    raise UnfitError(site.path, why)
