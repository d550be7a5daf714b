"""Where in the model and its source a traced op came from."""

from __future__ import annotations

import os
import sys
import traceback
from types import FrameType
from typing import NamedTuple

import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
CAPTURE = os.path.dirname(__file__) + os.sep
_TRACE = CAPTURE + "trace.py"
_LAYERS = os.path.join(TORCH, "nn", "modules") + os.sep


class Location(NamedTuple):
    path: str
    file: str
    line: int
    backward: bool = False
    # The number of the checkpointed region that it lies in, if any.
    checkpoint: int = 0


def locate(path: str) -> Location:
    """The nearest line outside PyTorch, or in its layers if the model has none."""
    frame: FrameType | None = sys._getframe(1)
    layer = None
    while frame is not None:
        file = frame.f_code.co_filename
        if file == _TRACE:
            break
        if not file.startswith((TORCH, CAPTURE)):
            return Location(path, os.path.basename(file), frame.f_lineno)
        if layer is None and file.startswith(_LAYERS):
            layer = Location(path, os.path.basename(file), frame.f_lineno)
        frame = frame.f_back
    return layer or Location(path, "", 0)


def blame(error: BaseException) -> str:
    """The innermost line of the model in a traceback, with its text."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((TORCH, CAPTURE, "<")):
            return f"{frame.filename}:{frame.lineno}: `{frame.line}`: "
    return ""
