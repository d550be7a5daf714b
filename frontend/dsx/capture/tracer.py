"""Captures a call, retreating from the most general graph until one fits."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dsx.capture.graph import Graph
from dsx.capture.locations import blame
from dsx.capture.request import Request
from dsx.capture.signals import Retreats, UnseenFunction, Unshareable, UntraceableError
from dsx.capture.sizes import History, Plan
from dsx.capture.trace import Trace
from dsx.capture.watching import Place
from dsx.errors import Error

_READS_DATA = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
_HOPELESS = (UntraceableError, fake_tensor.DynamicOutputShapeException, *_READS_DATA)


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
    return (
        f"{type(error).__name__}: {error}; check that this call works without dsx, "
        "and that the forward computes with PyTorch's ops alone"
    )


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
    """Captures calls of `forward`, which is `model`'s own."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        self._model = model
        self._forward = forward
        self._history = History()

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
                return self._capture(Request(args, kwargs, loss_fn, target), loss_only)
        except Error:
            raise
        except Exception as error:
            name = type(self._model).__name__
            message = f"cannot capture {name}: {blame(error)}{_explain(error)}"
            raise Error(message) from error

    def _capture(self, request: Request, loss_only: bool) -> Graph:
        named = zip(request.names, request.tensors, strict=True)
        tensors = {f"{i} {name}": tensor for i, (name, tensor) in enumerate(named)}
        *general, last = self._history.plans(tensors)
        remarks: list[str] = []
        for plan in general:
            try:
                graph = self._build(request, loss_only, plan, [])
            except _HOPELESS:
                raise
            except Exception as error:
                remarks = [f"shapes are static: {blame(error)}{error}"]
                continue
            if not isinstance(graph.bind_request(request), str):
                break
        else:
            graph = self._build(request, loss_only, last, remarks)
            if isinstance(reason := graph.bind_request(request), str):
                raise UntraceableError(
                    f"the graph does not fit the call it was traced from ({reason}); "
                    "keep the forward from changing the model"
                )
        self._history.add(tensors)
        return graph

    def _build(
        self, request: Request, loss_only: bool, plan: Plan, remarks: list[str]
    ) -> Graph:
        retreats = Retreats()
        trace = self._trace(request, loss_only, plan, retreats, [])
        remarks = remarks + trace.remarks(plan)
        remarks += [
            f"{kind.__name__} is traced once for each use: {reason}"
            for kind, reason in retreats.inline.items()
        ]
        if trace.counted:
            # Or each step would see a new value, and be captured again.
            try:
                counting = self._trace(
                    request, loss_only, plan, retreats, trace.counted
                )
                return Graph(counting, remarks)
            except Exception as error:
                remarks.append(f"each value of a counter is captured anew: {error}")
        return Graph(trace, remarks)

    def _trace(
        self,
        request: Request,
        loss_only: bool,
        plan: Plan,
        retreats: Retreats,
        counters: list[Place],
    ) -> Trace:
        while True:
            trace = Trace(self._model, request, loss_only, retreats, counters)
            try:
                trace.run(self._forward, plan)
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
