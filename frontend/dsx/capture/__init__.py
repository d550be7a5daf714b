"""Turns a call of a PyTorch module into `model.mlir`. See docs/capture.md."""

from dsx.capture.graph import Call, Graph
from dsx.capture.tracer import Tracer

__all__ = ["Call", "Graph", "Tracer"]
