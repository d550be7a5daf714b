"""Runs a model's Python at each call, and finds or builds the graph for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dsx.capture.breaks.policy import Break, Breaks
from dsx.capture.ending import Call
from dsx.capture.graph import Fit, Graph
from dsx.capture.modes import find_listener, without_listeners
from dsx.capture.observer import Observer
from dsx.capture.request import Request
from dsx.capture.session import Attempt, EagerResult, Host, Memory, Session
from dsx.capture.trace import find_device
from dsx.capture.tracked import Owner
from dsx.capture.whole_graph import WholeGraph
from dsx.errors import Error


class Tracer:
    """Without `fullgraph`, a module that cannot be traced runs eagerly."""

    def __init__(self, model: nn.Module, fullgraph: bool = True) -> None:
        self._model = model
        self._fullgraph = fullgraph
        self._memory = Memory()
        # By mode: one rank may evaluate alone, and learn what others do not.
        self._breaks: dict[tuple[bool, ...], Breaks] = {}

    def _get_breaks(self, loss_only: bool) -> Breaks:
        key = torch.is_grad_enabled(), self._model.training, loss_only
        return self._breaks.setdefault(key, Breaks(self._model))

    def learn(self, path: str, why: str, may_be_sizes: bool) -> None:
        """Later calls give that eager module static sizes, or else break around it."""
        for (grad, *_), breaks in self._breaks.items():
            if grad != torch.is_grad_enabled() or path not in breaks.eager:
                continue
            if may_be_sizes and path not in breaks.static:
                breaks.static.add(path)
            else:
                breaks.widen(path, why)

    def call(
        self, request: Request, graphs: Iterable[Graph], host: Host
    ) -> tuple[Any, Call] | EagerResult:
        """The output, whose tensors are stand-ins until the call has been finished. Its
        graph is one of `graphs` if any is right."""
        if (listener := find_listener()) is not None:
            why = f"it is called under {listener}, which has to see each op"
            if self._fullgraph:
                raise Error(f"cannot capture {type(self._model).__name__}: {why}")
            return self._run_whole(request, Break(why, is_lasting=False), host)
        fits: list[Fit] = []
        reason, whole = None, None
        for graph in graphs:
            if isinstance(graph, WholeGraph):
                if whole is None and graph.cause.is_lasting and graph.is_for(request):
                    whole = graph.cause
            elif graph.call.loss_only == request.loss_only:
                if isinstance(fit := graph.fit(request.tensors), str):
                    reason = reason or fit
                else:
                    fits.append(fit)
        # One that runs the whole model eagerly would fit calls that others do.
        found = whole if whole and not fits else self._try(request, fits, host, reason)
        if isinstance(found, Break):
            return self._run_whole(request, found, host)
        return found

    def _run_whole(self, request: Request, cause: Break, host: Host) -> EagerResult:
        assert host.eager is not None
        with contextlib.ExitStack() as unheard:
            unheard.enter_context(without_listeners())
            with host.eager(cause):
                unheard.close()
                try:
                    return self.run_eagerly(request)
                finally:
                    unheard.enter_context(without_listeners())

    def _try(
        self, request: Request, fits: Sequence[Fit], host: Host, reason: str | None
    ) -> tuple[Any, Call] | EagerResult | Break:
        breaks = self._get_breaks(request.loss_only)
        device = find_device(self._model, list(request.tensors.values()))
        attempt = Attempt(
            self._model,
            device,
            request,
            fits,
            self._memory,
            breaks,
            self._fullgraph,
            host,
            reason,
        )
        while (whole := breaks.take_whole()) is None:
            if (found := Session(attempt).run()) is not None:
                return found
        return whole

    def run_eagerly(self, request: Request) -> EagerResult:
        """With whatever weights the model has."""
        owner = Owner()
        observer = Observer(self._model, request, owner, self._memory.inference)
        if not request.loss_only:
            return EagerResult(request.run(), observer)
        owner.listen(observer.note_length)
        try:
            with observer:
                return EagerResult(request.run(), observer)
        finally:
            owner.listen(None)

    def rehearse(self, request: Request) -> Fit:
        """A graph for the call, which is then taken back."""
        try:
            found = self._try(request, (), Host(), None)
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"cannot capture {type(self._model).__name__}: {type(error).__name__}: "
                f"{error}; check that this call works without dsx"
            ) from error
        if isinstance(found, Break):
            return Fit(WholeGraph(self._model, request, found), [], [])
        assert not isinstance(found, EagerResult)
        call = found[1]
        del found
        call.take_back()
        return call.fit


def capture(
    model: nn.Module, batch: Mapping[str, Any], loss_only: bool = False
) -> Graph:
    """The graph of `model(**batch)`, with an input for each tensor. Nothing is
    computed."""
    # On a compiled model `forward` runs the program, and wraps the model's own.
    forward = getattr(model.forward, "original", model.forward)
    distinct = {
        k: v.detach().requires_grad_(v.requires_grad) if torch.is_tensor(v) else v
        for k, v in batch.items()
    }
    request = Request(forward, (), distinct, loss_only, is_weighted=False)
    return Tracer(model).rehearse(request).graph
