"""Where in the model and its source a traced op came from."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
CAPTURE = os.path.dirname(__file__) + os.sep
# They wrap some of PyTorch's functions.
WRAPPERS = tuple(
    os.path.join(os.path.dirname(CAPTURE[:-1]), name)
    for name in (
        "model/autograd_requests.py",
        "state/meta/recorder.py",
        "distributed/waiting.py",
    )
)
# Where the model's Python is called.
_ENTRY = CAPTURE + "request.py"
_LAYERS = os.path.join(TORCH, "nn", "modules") + os.sep


class Location(NamedTuple):
    path: str
    file: str
    line: int
    backward: bool = False
    # The number of the checkpointed region that it lies in, if any.
    checkpoint: int = 0

    def quote(self) -> str:
        """The start of a message about this line."""
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}: `{text}`: " if self.file else ""


def walk_model(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, as far as they are the model's Python."""
    while frame is not None and frame.f_code.co_filename != _ENTRY:
        yield frame
        frame = frame.f_back


def locate(path: str) -> Location:
    """The nearest line outside PyTorch, or in its layers if the model has none."""
    layer = None
    for frame in walk_model(sys._getframe(1)):
        file = frame.f_code.co_filename
        if not file.startswith((TORCH, CAPTURE, *WRAPPERS, contextlib.__file__)):
            return Location(path, file, frame.f_lineno)
        if layer is None and file.startswith(_LAYERS):
            layer = Location(path, file, frame.f_lineno)
    return layer or Location(path, "", 0)
