"""Records the call of an eager module as `dsx.eager` and `dsx.eager_grad`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture.breaks.edits import apply_edits, list_containers
from dsx.capture.breaks.policy import Breaks
from dsx.capture.breaks.probing import Prober, Seen
from dsx.capture.breaks.quarantine import Quarantine, find_memory
from dsx.capture.breaks.site import Operand, Site, find_order
from dsx.capture.breaks.slots import Slots
from dsx.capture.breaks.survey import Survey, carries_gradient, find_dtype
from dsx.capture.modes import Modes
from dsx.capture.recorder import Recorder
from dsx.capture.signals import UnfitError
from dsx.capture.sizes import Sizes
from dsx.capture.standins import StandIns
from dsx.capture.structure import flatten, unflatten
from dsx.capture.watching import MISSING, Watch


def _make_blank(recorder: Recorder, seen: Seen) -> Tensor:
    strides, step = [1] * len(seen.shape), 1
    for dim in reversed(seen.order):
        strides[dim], step = step, step * seen.shape[dim]
    return recorder.blank(seen.shape, strides, seen.dtype, seen.device)


class _Eager(torch.autograd.Function):
    # So its backward sees gradients without the loss scale.
    runs_users_code = True

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Recorder, Site, list[Seen]], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        recorder, site, results = call
        outputs = [_make_blank(recorder, seen) for seen in results]
        recorder.emit("dsx.eager", [site, operands], outputs)
        pairs = zip(outputs, site.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, can in pairs if not can))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.operands = call, operands
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recorder, site, _ = ctx.call
        site.arriving = [i for i, grad in enumerate(grads) if grad is not None]
        site.wanted = [i for i, wants in enumerate(ctx.needs_input_grad[1:]) if wants]
        results = {}
        if site.arriving:
            for index in site.wanted:
                like = ctx.operands[index]
                results[index] = recorder.blank(
                    like.shape, None, like.dtype, like.device
                )
            weights = ctx.operands[: len(site.slots.parameters)]
            cotangents = [grads[index] for index in site.arriving]
            args = [site, weights, cotangents]
            recorder.emit("dsx.eager_grad", args, list(results.values()))
        return (None, *map(results.get, range(len(ctx.operands))))


def _describe(value: Any, device: torch.device) -> Operand:
    if not isinstance(value, Tensor):
        return Operand(device, False, (), is_number=True)
    strides = [s if isinstance(s, int) else s.node.hint for s in value.stride()]
    return Operand(value.device, value.requires_grad, find_order(strides))


class EagerCalls:
    """Those of one trace. With `loss_only`, micro-batches are weighed by targets."""

    def __init__(
        self,
        model: nn.Module,
        breaks: Breaks,
        stand_ins: StandIns,
        sizes: Sizes,
        watch: Watch,
        loss_only: bool,
    ) -> None:
        self.sites: list[Site] = []
        self._quarantines: list[Quarantine] = []
        self._breaks = breaks
        self._stand_ins = stand_ins
        self._sizes = sizes
        self._watch = watch
        self._loss_only = loss_only
        self._parameters = dict(model.named_parameters())

    def call(self, module: nn.Module, path: str, given: tuple[Any, Any]) -> Any:
        """What `module` returns for `given`, its arguments and keywords."""
        stand_ins = self._stand_ins
        with self._watch.paused():
            site, arguments = self._make_site(module, path, given)
            prober = Prober(site)
            survey = Survey(site, prober, self._sizes, arguments)
            results = survey.run(path in self._breaks.static)
            self._check_call(site, prober.quarantine, results)
        self.sites.append(site)
        self._quarantines.append(prober.quarantine)
        # Another branch may reach the parameters.
        trains = site.modes.grad and any(p.requires_grad for p in site.slots.parameters)
        site.differentiable = [
            seen.requires_grad or (trains and seen.dtype.is_floating_point)
            for seen in results
        ]
        operands = [
            x
            if isinstance(x, Tensor)
            else torch.full((), x, dtype=find_dtype(x), device=site.device)
            for x in (*map(stand_ins.resolve, site.slots.parameters), *arguments)
        ]
        with torch.enable_grad():
            outputs = _Eager.apply((stand_ins.recorder, site, results), *operands)
        result, edits, written, assigned = unflatten(site.outline, iter(outputs))
        apply_edits(list(list_containers(site.arguments, given)), edits)
        for index, value in written.items():
            arguments[index].copy_(value)
        for (table, key), value in zip(site.places, assigned, strict=True):
            self._watch.table(table.live, table.name).put(key, value)
        return result

    def _make_site(
        self, module: nn.Module, path: str, given: tuple[Any, Any]
    ) -> tuple[Site, list[Any]]:
        leaves: list[tuple[str, Any]] = []
        outline = flatten(given, "", leaves)
        values = [self._stand_ins.resolve(leaf) for _, leaf in leaves]
        distinct = {id(value): value for value in values}
        device = self._stand_ins.device
        site = Site(
            module,
            path,
            self._breaks.eager[path],
            Slots(module),
            device,
            Modes.current(device.type),
            outline,
            [list(distinct).index(id(value)) for value in values],
            [_describe(value, device) for value in distinct.values()],
        )
        return site, list(distinct.values())

    def _check_call(self, site: Site, seen: Quarantine, results: list[Seen]) -> None:
        def refuse(why: str) -> None:
            raise UnfitError(site.path, why)

        for name, parameter in self._parameters.items():
            if find_memory(parameter) in seen.touched:
                refuse(f"uses `{name}` from outside")
        if seen.changed_context:
            refuse("changes what a context variable holds")
        for series, items in seen.series:
            known = set(map(id, series.before))
            if any(id(x) not in known and carries_gradient(x) for x in items):
                refuse(f"leaves a tensor that takes a gradient in `{series.name}`")
        # The graph makes its assignments only when it has run.
        for table, key in self._watch.writes():
            if (id(table.live), key) in seen.reads:
                refuse(f"reads {table.describe(key)}, which the forward assigns")
        if self._loss_only and any(result.is_mean for result in results):
            refuse("computes the loss, whose targets dsx.forward_backward must count")

    def check_state(self, assigned: list[int]) -> None:
        """At the end of the trace, which has written to these of its inputs."""
        inputs = [find_memory(each.real) for each in self._stand_ins.inputs]
        written = {inputs[index] for index in assigned}
        for site, seen in zip(self.sites, self._quarantines, strict=True):
            if seen.written.intersection(inputs) or seen.touched & written:
                raise UnfitError(site.path, "shares a tensor that changes in place")
            for series, _ in seen.series:
                if id(series.live) in self._watch.series:
                    why = f"changes `{series.name}`, which is used outside it"
                    raise UnfitError(site.path, why)
            outputs = {(id(table.live), key) for table, key in site.places}
            for owner, key in seen.writes.keys() - outputs:
                table = self._watch.tables.get(owner)
                if table is None or key not in table.read:
                    continue
                old = table.before.get(key, MISSING)
                if not isinstance(old, Tensor) or find_memory(old) in inputs:
                    why = f"changes {table.describe(key)}, which is read outside it"
                    raise UnfitError(site.path, why)
