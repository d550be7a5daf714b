"""A captured graph and the programs that it has been compiled to."""

import functools
from typing import TYPE_CHECKING

from dsx.agreement import digest
from dsx.capture import Graph
from dsx.capture.breaks.whole import WholeGraph
from dsx.errors import Error
from dsx.options import Batch
from dsx.output_flow import OutputFlow
from dsx.program import Demand, Program

if TYPE_CHECKING:
    from dsx.engine import Engine


def _find_scalar_outputs(captured: Graph) -> set[int]:
    (step,) = (f for f in captured.module.functions if f.name == "step")
    outputs = (op for op in step.ops if op.name == "output")
    return {op.attributes["index"] for op in outputs if op.operands[0].rank == 0}


def expect_cotangents(captured: Graph) -> tuple[int, ...]:
    """Where a model returns a loss, that is nearly always all that is used."""
    possible = [i for i, can in enumerate(captured.differentiable) if can]
    scalars = [i for i in possible if i in _find_scalar_outputs(captured)]
    is_whole = isinstance(captured, WholeGraph)
    return tuple(scalars if scalars and not is_whole else possible)


class CompiledGraph:
    """It has a program for each set of cotangents that has arrived, and for gradients
    that stay local. All follow one memory plan, which is made for `batch`."""

    def __init__(
        self, engine: "Engine", captured: Graph, loss_only: bool, batch: Batch
    ) -> None:
        self._engine = engine
        self.captured = captured
        self.loss_only = loss_only
        self.batch = batch
        self.last_symbols: tuple[int, ...] = ()
        expected = expect_cotangents(captured)
        self.expects_all_cotangents = len(expected) == sum(captured.differentiable)
        self.program = engine.compile(captured, batch, expected, "graph")
        self.variants = {(expected, False): self.program}
        self.written_inputs = [
            binding.number
            for function in self.program.forwards
            for binding in function.bindings
            if binding.role == "INPUT" and binding.written
        ]
        # For each output of which a rank has a piece, what makes it whole.
        self.gatherers = {
            number: function
            for number in range(len(captured.differentiable))
            if (function := self.program.functions.get(f"output{number}_whole"))
        }
        # The same graph, planned for the batches that have outgrown the budget.
        self._tighter: list[CompiledGraph] = []

    @functools.cached_property
    def digest(self) -> int:
        return digest(self.captured.mlir())

    @functools.cached_property
    def output_flow(self) -> OutputFlow:
        return OutputFlow(self.captured.module)

    def find_variant(self, cotangents: tuple[int, ...]) -> Program:
        engine = self._engine
        local = engine.keeps_gradients_local()
        if (cotangents, local) not in self.variants:
            batch = self.batch._replace(plan=self.program.memory_plan)
            with engine.ranks.compiling():
                program = engine.compile(
                    self.captured, batch, cotangents, "backward", local
                )
            self.variants[cotangents, local] = program
        return self.variants[cotangents, local]

    def count_replayed(self) -> int:
        own = sum(each.executable.count_replayed() for each in self.variants.values())
        return own + sum(graph.count_replayed() for graph in self._tighter)

    def count_demand(self, batch: Batch) -> Demand:
        """That of the rank of the pipeline that needs most."""
        demands = self.program.demands(batch.sizes, batch.micro_batches > 1)
        return max(demands, key=sum)

    def fit(self, batch: Batch, limit: int) -> "CompiledGraph":
        """This graph under the first of its plans that keeps `batch` within `limit`."""
        for graph in (self, *self._tighter):
            covers = batch.micro_batches <= graph.batch.micro_batches
            if covers and sum(graph.count_demand(batch)) <= limit:
                return graph
        engine = self._engine
        advice = "dsx laid out the state for the first batch, so start with the largest"
        with engine.ranks.compiling():
            if engine.options.plans_together and batch.sizes != self.batch.sizes:
                raise Error(
                    f"a batch of sizes {list(batch.sizes)} outgrows memory_budget, and "
                    f"with ep at zero=3 no rank can plan anew alone; {advice}"
                )
            try:
                graph = CompiledGraph(engine, self.captured, self.loss_only, batch)
            except Error as error:
                raise Error(
                    f"for a batch of sizes {list(batch.sizes)}: {error}. {advice}"
                ) from None
        self._tighter.append(graph)
        return graph
