"""Which module, block and checkpointed region the model's Python is in."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from torch import nn

from dsx.capture.blocks import find_blocks
from dsx.capture.locations import Location, locate, walk_model
from dsx.capture.log import Block, Step
from dsx.capture.monkeypatch import assigned

_CALL = nn.Module._call_impl.__code__


class Scope(NamedTuple):
    """The call of a module."""

    path: str
    # How many checkpointed regions had begun before it.
    regions: int
    block: Block | None
    # For one that began before the recording, whose end nothing reports.
    frame: FrameType | None = None


def _list_calls(frames: Iterable[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if frame.f_code is _CALL]


def _list_running_calls() -> list[FrameType]:
    """The outermost comes first."""
    frames = list(walk_model(sys._getframe(1)))
    is_within_call = frames[-1].f_back is not None
    return _list_calls(reversed(frames)) if is_within_call else []


class Scopes:
    """It knows of modules only once a log is being recorded."""

    def __init__(self, model: nn.Module) -> None:
        self.stack: list[Scope] = []
        # How many regions have begun, and the number of that which it is in, or 0.
        self.regions = self.region = 0
        self.is_ready = False
        self._model = model
        self._paths: dict[int, str] = {}
        self._blocks: set[int] = set()

    def prepare(self, steps: Sequence[Step]) -> None:
        """`steps` are those so far, which an earlier call has located."""
        self.is_ready = True
        self._paths = {id(module): name for name, module in self._model.named_modules()}
        self._blocks = find_blocks(self._model)
        last = steps[-1].block if steps else None
        for frame in _list_running_calls():
            scope = self._begin(frame.f_locals["self"], len(steps))
            if scope.block and last and last.location.path == scope.path:
                begun = max(step.location.checkpoint for step in steps[last.start :])
                scope = scope._replace(block=last, regions=self.regions - begun)
            self.stack.append(scope._replace(frame=frame))

    def _begin(self, module: nn.Module, position: int) -> Scope:
        path, block = self._paths.get(id(module)) or self.get_path(), None
        if id(module) in self._blocks:
            location = locate(path)._replace(checkpoint=self.region)
            block = Block(type(module), position, location)
        return Scope(path, self.regions, block)

    def _drop_ended(self) -> None:
        while self.stack and (frame := self.stack[-1].frame) is not None:
            if frame in _list_running_calls():
                return
            self.stack.pop()

    @contextlib.contextmanager
    def calling(self, module: nn.Module, position: int) -> Iterator[None]:
        self._drop_ended()
        depth = len(self.stack)
        if self.is_ready:
            self.stack.append(self._begin(module, position))
        try:
            yield
        finally:
            if self.stack[depth:] and self.stack[depth].frame is None:
                del self.stack[depth:]

    def checkpointing(self) -> contextlib.AbstractContextManager[None]:
        """A region within another is part of that."""
        self.regions += not self.region
        return assigned(self, "region", self.region or self.regions)

    def get_path(self) -> str:
        """That of the innermost module of the model that is running."""
        self._drop_ended()
        return self.stack[-1].path if self.stack else ""

    def find_path(self, error: Exception) -> str:
        """That of the innermost module of the model that `error` has left."""
        paths = {id(module): name for name, module in self._model.named_modules()}
        frames = _list_calls(
            frame for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        found = (paths.get(id(frame.f_locals["self"])) for frame in reversed(frames))
        return next(filter(None, found), "")

    def locate(self) -> tuple[Location, Block | None]:
        """Regions count within their block, so that blocks stay equal."""
        location = locate(self.get_path())
        scope = next((each for each in self.stack if each.block is not None), None)
        region = max(self.region - scope.regions, 0) if scope else self.region
        return location._replace(checkpoint=region), scope.block if scope else None
