"""A module's compiled graphs, the tracer that finds them, and why each was needed."""

import warnings
from collections.abc import Callable, Sequence

from dsx.capture import Graph, Tracer
from dsx.execution.compiled_graph import CompiledGraph
from dsx.execution.eager.callbacks import Misfit

MAX_GRAPHS = 64
_COMPILES_BEFORE_WARNING = 5


class GraphCache:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        # Those that were captured before the layout was fixed, and are not compiled.
        self._waiting: list[Graph] = []
        # The most recently used comes first.
        self.graphs: list[CompiledGraph] = []
        self.compiles = 0
        # Since a call last found its graph.
        self._in_a_row = 0
        self.recompile_reasons: list[str] = []
        # Why graphs were last withdrawn, until the next is compiled.
        self._withdrawal: str | None = None

    def list_captured(self) -> list[Graph]:
        return [*(graph.captured for graph in self.graphs), *self._waiting]

    def keep(self, captured: Graph) -> None:
        if captured not in self._waiting:
            self._waiting = [captured, *self._waiting[: MAX_GRAPHS - 1]]

    def use(self, captured: Graph) -> CompiledGraph | None:
        """None if it has yet to be compiled."""
        for graph in self.graphs:
            if graph.captured is captured:
                self.graphs.remove(graph)
                self.graphs.insert(0, graph)
                self._in_a_row = 0
                return graph
        return None

    def add(self, graph: CompiledGraph, reason: str | None) -> None:
        reason, self._withdrawal = self._withdrawal or reason, None
        if self.compiles > 0:
            way = "dsx.forward_backward" if graph.loss_only else "the model itself"
            self.recompile_reasons.append(reason or f"the first call of {way}")
            del self.recompile_reasons[:-MAX_GRAPHS]
        self._waiting = [each for each in self._waiting if each is not graph.captured]
        self.compiles += 1
        self.graphs.insert(0, graph)
        self._in_a_row += 1
        if self._in_a_row == _COMPILES_BEFORE_WARNING and reason:
            warnings.warn(
                f"dsx has compiled {self._in_a_row} calls in a row. The last reason: "
                f"{reason}. If sizes keep changing, pad them to a few multiples",
                stacklevel=2,
            )
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.pop()
            warnings.warn(
                f"dsx has compiled this model more than {MAX_GRAPHS} times and is "
                f"dropping old graphs. The last reason: {reason}. Pass values that "
                "change as tensors",
                stacklevel=2,
            )

    def withdraw(self, is_meant: Callable[[Graph], bool]) -> None:
        self.graphs = [each for each in self.graphs if not is_meant(each.captured)]
        self._waiting = [each for each in self._waiting if not is_meant(each)]

    def learn(self, misfits: Sequence[Misfit]) -> None:
        """Later captures give these modules static sizes, or else break around them."""
        by_path = {misfit.path: misfit for misfit in misfits}
        for path, why, may_be_sizes in by_path.values():
            self.tracer.learn(path, why, may_be_sizes)
            self._withdrawal = f"`{path}` {why}"
        self.withdraw(lambda graph: any(site.path in by_path for site in graph.sites))
