"""Turns a call of a PyTorch module into `model.mlir`. See docs/capture.md."""

from dsx.capture.ending import Call
from dsx.capture.graph import Fit, Graph
from dsx.capture.request import Request
from dsx.capture.session import EagerResult, Host
from dsx.capture.tracer import Tracer, capture

__all__ = [
    "Call",
    "EagerResult",
    "Fit",
    "Graph",
    "Host",
    "Request",
    "Tracer",
    "capture",
]
