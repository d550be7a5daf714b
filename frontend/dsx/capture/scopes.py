"""Which module, block and checkpointed region the model's Python is in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from dsx.capture.blocks import find_blocks
from dsx.capture.locations import Location, locate
from dsx.capture.log import Block, Step


@dataclass(slots=True)
class Scope:
    """The call of a module. `regions` had begun before it."""

    module: nn.Module
    start: int
    regions: int
    block: Block | None = None


class Scopes:
    def __init__(self, model: nn.Module) -> None:
        self.stack: list[Scope] = []
        # How many regions have begun, and the number of that which it is in, or 0.
        self.regions = self.region = 0
        # Names are looked up only for a log that is being recorded.
        self.is_ready = False
        self._model = model
        self._paths: dict[int, str] = {}
        self._blocks: set[int] = set()

    def prepare(self, steps: Sequence[Step]) -> None:
        """`steps` are those so far, which an earlier call has located."""
        self.is_ready = True
        self._paths = {id(module): name for name, module in self._model.named_modules()}
        self._blocks = find_blocks(self._model)
        for scope in self.stack:
            known = steps[scope.start].block if scope.start < len(steps) else None
            if (
                known is not None
                and known.start == scope.start
                and id(scope.module) in self._blocks
            ):
                scope.block = known
            else:
                self.note_block(scope)

    def note_block(self, scope: Scope) -> None:
        if id(scope.module) in self._blocks:
            region = self.region if self.region <= scope.regions else 0
            location = locate(self._paths[id(scope.module)])._replace(checkpoint=region)
            scope.block = Block(type(scope.module), scope.start, location)

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        """A region within another is part of that."""
        outer = self.region
        if not outer:
            self.region = self.regions = self.regions + 1
        try:
            yield
        finally:
            self.region = outer

    def get_path(self, module: nn.Module | None = None) -> str:
        """By default, that of the innermost module of the model that is running."""
        running = (
            [module] if module is not None else [s.module for s in reversed(self.stack)]
        )
        return next((self._paths[id(m)] for m in running if id(m) in self._paths), "")

    def locate(self) -> tuple[Location, Block | None]:
        """Regions count within their block, so that blocks stay equal."""
        scope = next((each for each in self.stack if each.block is not None), None)
        region = max(self.region - scope.regions, 0) if scope else self.region
        return locate(self.get_path())._replace(
            checkpoint=region
        ), scope.block if scope else None
