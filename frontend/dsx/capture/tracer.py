"""Runs a model's Python at each call, and finds or builds the graph for it."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from dsx.capture.breaks.policy import Break, Breaks
from dsx.capture.ending import Call
from dsx.capture.graph import Fit, Graph
from dsx.capture.inference import Inference
from dsx.capture.modes import find_listener
from dsx.capture.numbers import NumberHistory
from dsx.capture.observer import Observer
from dsx.capture.recorder import Abilities
from dsx.capture.request import Request
from dsx.capture.session import Attempt, EagerResult, Host, Memory, Session
from dsx.capture.sizes import History
from dsx.capture.trace import find_device
from dsx.capture.tracked import Owner
from dsx.errors import Error

# Of one kind of call. Further sizes that fit none of them run eagerly.
MOST_GRAPHS_FOR_SIZES = 16


def _describe_call(model: nn.Module, request: Request) -> Any:
    """Loosely, since any call can run eagerly. Others get their own capture."""
    given = (*enumerate(request.args), *request.kwargs.items())
    kinds = frozenset((key, torch.is_tensor(x), x is None) for key, x in given)
    return kinds, model.training, torch.is_grad_enabled(), request.loss_only


class Tracer:
    """Without `fullgraph`, a module that cannot be traced runs eagerly. `Breaks`
    explains `is_too_large`. If it `is_reproducible`, a call gets a graph like the one
    that it would get if it came first."""

    def __init__(
        self,
        model: nn.Module,
        fullgraph: bool = True,
        is_too_large: Callable[[nn.Module], bool] = lambda module: False,
        abilities: Abilities | None = None,
        is_reproducible: bool = False,
    ) -> None:
        self._is_too_large = is_too_large
        # The calls in which the model's own forward runs eagerly, and why.
        self._eager_calls: dict[Any, Break] = {}
        # How many calls of each kind have fitted no graph.
        self._misfits = collections.Counter[Any]()
        self._model = model
        self._fullgraph = fullgraph
        self._memory = Memory(
            Inference(abilities or Abilities()),
            History(forgets=is_reproducible),
            NumberHistory(is_reproducible),
        )
        self._outlines = weakref.WeakKeyDictionary[Graph, Hashable]()
        # By mode: one rank may evaluate alone, and learn what others do not.
        self._breaks: dict[tuple[bool, ...], Breaks] = {}

    def _get_breaks(self, loss_only: bool) -> Breaks:
        key = torch.is_grad_enabled(), self._model.training, loss_only
        return self._breaks.setdefault(key, Breaks(self._model, self._is_too_large))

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
    ) -> tuple[Any, Call] | EagerResult | Break:
        """The output, whose tensors are stand-ins until the call has been finished. Its
        graph is one of `graphs` if any is right. After a `Break`, nothing has happened,
        and the model's own forward has to run eagerly."""
        request.drop_selections()
        if (listener := find_listener()) is not None:
            why = f"it is called under {listener}, which has to see each op"
            if self._fullgraph:
                raise Error(f"cannot capture {type(self._model).__name__}: {why}")
            return Break(why, is_lasting=False)
        if self._eager_calls and (
            known := self._eager_calls.get(_describe_call(self._model, request))
        ):
            return known
        attempt = self._plan(request, graphs, host)
        if attempt.fits or self._fullgraph:
            return self._try(attempt)
        kind = _describe_call(self._model, request)
        if self._misfits[kind] >= MOST_GRAPHS_FOR_SIZES and attempt.reason:
            why = f"each new size would need a graph of its own, as {attempt.reason}"
            return Break(why, is_lasting=False)
        found = self._try(attempt)
        self._misfits[kind] += not isinstance(found, EagerResult | Break)
        return found

    def enclosing(
        self, request: Request, graphs: Iterable[Graph], host: Host
    ) -> contextlib.AbstractContextManager[list[Call]]:
        """See `Session.enclosing`. The code has no eager modules."""
        breaks = Breaks(self._model, self._is_too_large)
        attempt = self._plan(request, graphs, host)._replace(breaks=breaks)
        return Session(attempt, can_undo=False).enclosing()

    def is_eager(self, request: Request) -> bool:
        """Whether it is known that the model's own forward cannot be captured."""
        return _describe_call(self._model, request) in self._eager_calls

    def remember(self, request: Request, cause: Break) -> None:
        """Calls like this one, which has run eagerly and well, need no capture."""
        if cause.is_lasting:
            self._eager_calls[_describe_call(self._model, request)] = cause

    def _outline(self, request: Request) -> Hashable:
        shapes = self._memory.shapes
        return shapes.outline(request.tensors) if shapes.forgets else None

    def _plan(self, request: Request, graphs: Iterable[Graph], host: Host) -> Attempt:
        fits: list[Fit] = []
        reason = None
        outline = self._outline(request)
        for graph in graphs:
            if graph.call.loss_only != request.loss_only:
                continue
            if isinstance(fit := graph.fit(request.tensors), str):
                reason = reason or fit
            elif outline is not None and self._outlines.get(graph) != outline:
                reason = (
                    reason or "other sizes are 1, or equal, and may round otherwise"
                )
            else:
                fits.append(fit)
        return Attempt(
            self._model,
            find_device(self._model, list(request.tensors.values())),
            request,
            fits,
            self._memory,
            self._get_breaks(request.loss_only),
            self._fullgraph,
            host,
            reason,
        )

    def _try(self, attempt: Attempt) -> tuple[Any, Call] | EagerResult | Break:
        outline = self._outline(attempt.request)
        while (whole := attempt.breaks.take_whole()) is None:
            if (found := Session(attempt).run()) is not None:
                if outline is not None and not isinstance(found, EagerResult | Break):
                    self._outlines[found[1].fit.graph] = outline
                return found
            attempt.request.drop_selections()
        return whole

    def observe(self, request: Request, owner: Owner) -> Observer:
        return Observer(self._model, request, owner, self._memory.inference)

    def rehearse(self, request: Request) -> Fit | Break:
        """A graph for the call, which is then taken back."""
        try:
            found = self._try(self._plan(request, (), Host()))
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"cannot capture {type(self._model).__name__}: {type(error).__name__}: "
                f"{error}; check that this call works without dsx"
            ) from error
        if isinstance(found, Break):
            return found
        assert not isinstance(found, EagerResult)
        call = found[1]
        del found
        call.take_back()
        request.drop_selections()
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
    request = Request(
        forward, (), distinct, loss_only, is_weighted=False, reads_values=False
    )
    fit = Tracer(model).rehearse(request)
    assert isinstance(fit, Fit)
    return fit.graph
