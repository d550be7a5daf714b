"""A captured graph and the programs that it has been compiled to."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dsx.capture import Graph
from dsx.capture.whole_graph import WholeGraph
from dsx.distributed.agreement import digest
from dsx.distributed.ranks import Ranks
from dsx.execution.output_flow import OutputFlow
from dsx.native.program import MemoryUsage, Program


class Batch(NamedTuple):
    """What memory is planned for, and the plan itself if it is to be followed."""

    sizes: tuple[int, ...]
    micro_batches: int = 1
    plan: tuple[int, ...] = ()


Compile = Callable[[Graph, Batch, Sequence[int], str, bool], Program]
"""Given the outputs that get cotangents, a name for dumps, and whether gradients stay
each rank's own."""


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
        self, compile: Compile, captured: Graph, loss_only: bool, batch: Batch
    ) -> None:
        self._compile = compile
        self.captured = captured
        self.loss_only = loss_only
        self.batch = batch
        self.last_symbols: tuple[int, ...] = ()
        expected = expect_cotangents(captured)
        self.expects_all_cotangents = len(expected) == sum(captured.differentiable)
        self.program = compile(captured, batch, expected, "graph", False)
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
        self.tighter: list[CompiledGraph] = []

    @functools.cached_property
    def digest(self) -> int:
        return digest(self.captured.mlir())

    @functools.cached_property
    def output_flow(self) -> OutputFlow:
        return OutputFlow(self.captured.module)

    def find_variant(
        self, cotangents: tuple[int, ...], local: bool, ranks: Ranks
    ) -> Program:
        if (cotangents, local) not in self.variants:
            batch = self.batch._replace(plan=self.program.memory_plan)
            with ranks.compiling():
                program = self._compile(
                    self.captured, batch, cotangents, "backward", local
                )
            self.variants[cotangents, local] = program
        return self.variants[cotangents, local]

    def count_replayed(self) -> int:
        own = sum(each.executable.count_replayed() for each in self.variants.values())
        return own + sum(graph.count_replayed() for graph in self.tighter)

    def count_memory(self, batch: Batch) -> MemoryUsage:
        """That of the rank of the pipeline that needs most."""
        usages = self.program.memory_usage(batch.sizes, batch.micro_batches > 1)
        return max(usages, key=sum)

    def add_tighter(self, graph: "CompiledGraph") -> None:
        self.tighter.append(graph)

    def note_call(self, symbols: tuple[int, ...]) -> None:
        self.last_symbols = symbols
