"""Captures a call, retreating from the most general graph until one fits."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dsx.capture.breaks.policy import Breaks, Lessons
from dsx.capture.breaks.slots import Slots
from dsx.capture.breaks.whole import WholeGraph, fails_without_dsx
from dsx.capture.graph import Graph
from dsx.capture.locations import blame
from dsx.capture.request import Request
from dsx.capture.signals import (
    HopelessError,
    Retreats,
    UnfitError,
    UnlocatedError,
    UnseenFunction,
    Unshareable,
    UntraceableError,
    find_path,
)
from dsx.capture.sizes import History, Plan
from dsx.capture.standins import find_device
from dsx.capture.trace import Trace
from dsx.capture.watching import Place
from dsx.errors import Error

_READS_DATA = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
_AT_ANY_SIZE = (UntraceableError, fake_tensor.DynamicOutputShapeException, *_READS_DATA)
_KNOWN = (*_AT_ANY_SIZE, fake_tensor.UnsupportedOperatorException)
_ADVICE = (
    "check that this call works without dsx, "
    "and that the forward computes with PyTorch's ops alone"
)


def _explain(error: Exception) -> str:
    if isinstance(error, UntraceableError):
        return str(error)
    if isinstance(error, _READS_DATA):
        return (
            "Python reads a tensor's values, which a graph does not know; "
            "use `torch.where` in place of a branch, or move this out of the forward"
        )
    if isinstance(error, fake_tensor.DynamicOutputShapeException):
        return (
            f"the shape of the result of {error.func} depends on a tensor's values; "
            "keep the shape and mask with `torch.where`"
        )
    if isinstance(error, fake_tensor.UnsupportedOperatorException):
        return (
            f"{error.func} cannot run without data; "
            "give it a shape rule with `torch.library.register_fake`"
        )
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _quiet_fake_tensors() -> Iterator[None]:
    """They log every failure, and we either recover from it or report it."""
    logger = logging.getLogger(fake_tensor.__name__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


class Tracer:
    """Captures calls of `forward`, which is `model`'s own. Without `fullgraph`, a
    module that cannot be traced runs eagerly."""

    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], fullgraph: bool = True
    ) -> None:
        self._model = model
        self.forward = forward
        self._fullgraph = fullgraph
        self._history = History()
        # By gradient mode: one rank may evaluate alone, and learn what others do not.
        self._lessons = {False: Lessons(), True: Lessons()}

    @property
    def lessons(self) -> Lessons:
        return self._lessons[torch.is_grad_enabled()]

    def capture(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        loss_only: bool = False,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        target: Any = None,
    ) -> Graph:
        """A graph that fits this call. With `loss_only` it returns just the loss."""
        try:
            with _quiet_fake_tensors():
                request = Request(args, kwargs, loss_fn, target)
                return self._capture_with_breaks(request, loss_only)
        except Error:
            raise
        except Exception as error:
            name = type(self._model).__name__
            advice = "" if isinstance(error, _KNOWN) else f"; {_ADVICE}"
            message = f"cannot capture {name}: {blame(error)}{_explain(error)}{advice}"
            raise Error(message) from error

    def _capture_with_breaks(self, request: Request, loss_only: bool) -> Graph:
        breaks = Breaks(self._model, self.lessons)
        while "" not in breaks.eager:
            try:
                return self._capture(request, loss_only, breaks)
            except (Error, HopelessError):
                raise
            except UnfitError as error:
                breaks.widen(error.path, error.why)
            except Exception as error:
                if self._fullgraph or self._is_own_fault(error, request):
                    raise
                if isinstance(error, UnlocatedError) and not breaks.careful:
                    breaks.careful = True
                else:
                    breaks.add(find_path(error), blame(error) + _explain(error))
        slots, nothing = Slots(self._model), Request((), {}, None, None)
        trace = Trace(self._model, nothing, False, Retreats(), breaks, [])
        # An op for each weight, between which a pipeline can be cut.
        trace.run(lambda: tuple(map(torch.alias_copy, slots.parameters)), [])
        return WholeGraph(trace, request, slots, breaks.eager[""])

    def _is_own_fault(self, error: Exception, request: Request) -> bool:
        def call() -> None:
            args, kwargs, target = request.rebuild(
                t.detach().clone() for t in request.tensors
            )
            output = self.forward(*args, **kwargs)
            if request.loss_fn is not None:
                request.loss_fn(output, target)

        device = find_device(self._model, request.tensors)
        return not isinstance(error, _KNOWN) and fails_without_dsx(
            error, self._model, device, call
        )

    def _capture(self, request: Request, loss_only: bool, breaks: Breaks) -> Graph:
        named = zip(request.names, request.tensors, strict=True)
        tensors = {f"{i} {name}": tensor for i, (name, tensor) in enumerate(named)}
        *general, last = self._history.plans(tensors)
        remarks: list[str] = []
        for plan in general:
            try:
                graph = self._build(request, loss_only, breaks, plan, [])
            except _AT_ANY_SIZE:
                raise
            except Exception as error:
                remarks = [f"shapes are static: {blame(error)}{error}"]
                continue
            if not isinstance(miss := graph.bind_request(request), str):
                break
            remarks = [f"shapes are static, as with symbols {miss}"]
        else:
            graph = self._build(request, loss_only, breaks, last, remarks)
            if isinstance(reason := graph.bind_request(request), str):
                raise UntraceableError(
                    f"the graph does not fit the call it was traced from ({reason}); "
                    "keep the forward from changing the model"
                )
        self._history.add(tensors)
        return graph

    def _build(
        self,
        request: Request,
        loss_only: bool,
        breaks: Breaks,
        plan: Plan,
        remarks: list[str],
    ) -> Graph:
        retreats = Retreats()
        trace = self._trace(request, loss_only, breaks, plan, retreats, [])
        remarks = remarks + trace.remarks(plan)
        remarks += [
            f"{kind.__name__} is traced once for each use: {reason}"
            for kind, reason in retreats.inline.items()
        ]
        if trace.counted:
            # Or each step would see a new value, and be captured again.
            try:
                counting = self._trace(
                    request, loss_only, breaks, plan, retreats, trace.counted
                )
                return Graph(counting, remarks)
            except Exception as error:
                remarks.append(f"each value of a counter is captured anew: {error}")
        return Graph(trace, remarks)

    def _trace(
        self,
        request: Request,
        loss_only: bool,
        breaks: Breaks,
        plan: Plan,
        retreats: Retreats,
        counters: list[Place],
    ) -> Trace:
        while True:
            trace = Trace(self._model, request, loss_only, retreats, breaks, counters)
            try:
                trace.run(self.forward, plan)
            except UnseenFunction:
                retreats.swap_parameters = True
            except Unshareable as signal:
                if signal.kind in retreats.inline:
                    raise UntraceableError(
                        "a tensor from an earlier trace is in use; keep the tensors "
                        "that the forward computes in attributes or in its result"
                    ) from signal
                retreats.inline[signal.kind] = signal.reason
            else:
                return trace
