"""Holds each batch against a model's `memory_budget`."""

from collections.abc import Callable

from dsx.program import Demand


class Budget:
    """`release` frees the frames and the arena, which otherwise only grow."""

    def __init__(self, limit: int, release: Callable[[], None]) -> None:
        self.limit = limit
        self._release = release
        self._saved = self._temporaries = 0

    def make_room(self, demand: Demand) -> None:
        """Batches that each fit may not fit in what all of them have left behind."""
        held = demand._replace(
            saved=max(self._saved, demand.saved),
            temporaries=max(self._temporaries, demand.temporaries),
        )
        if sum(held) > self.limit:
            self._release()
            held = demand
        self._saved, self._temporaries = held.saved, held.temporaries
