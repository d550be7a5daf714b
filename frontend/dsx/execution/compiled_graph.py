"""A captured graph and the programs that it has been compiled to."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dsx.capture import Graph, ir
from dsx.capture.joined_graph import JoinedGraph
from dsx.distributed.hashing import digest
from dsx.distributed.ranks import Ranks
from dsx.execution.deferral import Deferral
from dsx.native.program import MemoryUsage, Program

# Lowering merges chains of these, so another output may skip the last link.
_MERGED = ("reshape", "transpose")


def _spread(ops: Sequence[ir.Op], values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and all that is computed from them."""
    reached = set(values)
    for op in ops:
        if not reached.isdisjoint(op.operands):
            reached.update(op.results)
    return reached


class OutputFlow:
    """Which of a graph's outputs were computed from which, as far as gradients go."""

    def __init__(self, module: ir.Module) -> None:
        self._ops = module.get_step().ops
        self._outputs: dict[int, ir.Value] = {}
        self._cotangents: dict[int, list[ir.Value]] = {}
        # For messages.
        self.names: dict[int, str] = {}
        for op in self._ops:
            if op.name == "cotangent":
                self._cotangents[op.attributes["index"]] = op.results
            elif op.name == "output":
                number = op.attributes["index"]
                self._outputs[number] = op.operands[0]
                self.names[number] = f"`{op.attributes.get('name') or number}`"
        self._answers: dict[tuple[int, int], bool] = {}

    def passes_through(self, later: int, earlier: int) -> bool:
        """Whether the gradient of one output may add to that of another."""
        if (later, earlier) not in self._answers:
            answer = later != earlier and self._trace(later, earlier)
            self._answers[later, earlier] = answer
        return self._answers[later, earlier]

    def _trace(self, later: int, earlier: int) -> bool:
        source = self._outputs[earlier]
        while source.op.name in _MERGED:
            source = source.op.operands[0]
        if self._outputs[later] not in _spread(self._ops, [source]):
            return False
        # The forward does not show a `detach()`, but then the backwards never meet.
        one, other = (
            _spread(self._ops, self._cotangents.get(number, ()))
            for number in (later, earlier)
        )
        return not one.isdisjoint(other)


class Batch(NamedTuple):
    """What memory is planned for, and the plan itself if it is to be followed."""

    sizes: tuple[int, ...]
    micro_batches: int = 1
    plan: tuple[int, ...] = ()
    defers_logits: bool = False
    is_inspected: bool = False


Compile = Callable[[Batch, Sequence[int], str, bool], Program]
"""Given the outputs that get cotangents, a name for dumps, and whether gradients stay
each rank's own."""


def expect_cotangents(captured: Graph | JoinedGraph) -> tuple[int, ...]:
    """Where a model returns a loss, that is nearly always all that is used."""
    possible = [i for i, can in enumerate(captured.differentiable) if can]
    outputs = (op for op in captured.module.get_step().ops if op.name == "output")
    ranks = {op.attributes["index"]: op.operands[0].rank for op in outputs}
    scalars = [i for i in possible if ranks[i] == 0]
    is_loss = scalars and isinstance(captured, Graph)
    return tuple(scalars if is_loss else possible)


class Seat(NamedTuple):
    """A module's place in the model. Its descendants have the numbers up to `last`."""

    path: str = ""
    number: int = 0
    last: int = 2**62

    def describe(self) -> str:
        return f"`{self.path}`" if self.path else "the model"


class CompiledGraph:
    """It has a program for each set of cotangents that has arrived, and for gradients
    that stay local. All follow one memory plan, which is made for `batch`."""

    def __init__(
        self,
        compile: Compile,
        captured: Graph,
        seat: Seat,
        batch: Batch,
        deferral: Deferral | None = None,
    ) -> None:
        self._compile = compile
        self.captured, self.seat = captured, seat
        self.batch, self.deferral = batch, deferral
        # The same graph, with its logits deferred if they are not, and the reverse.
        self.twin: CompiledGraph | None = None
        self.last_symbols: tuple[int, ...] = ()
        # How often its program has run, and how often eager PyTorch in its place.
        self.runs = collections.Counter[bool]()
        expected = expect_cotangents(captured)
        self.expects_all_cotangents = len(expected) == sum(captured.differentiable)
        self.program = compile(batch, expected, "graph", False)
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

    @property
    def loss_only(self) -> bool:
        return self.captured.call.loss_only

    @functools.cached_property
    def digest(self) -> int:
        return digest(self.captured.mlir())

    @functools.cached_property
    def output_flow(self) -> OutputFlow:
        return OutputFlow(self.captured.module)

    @functools.cached_property
    def inspected(self) -> "CompiledGraph":
        """The same graph, whose programs show each value and drop the gradients."""
        batch = self.batch._replace(plan=self.program.memory_plan, is_inspected=True)
        return CompiledGraph(self._compile, self.captured, self.seat, batch)

    @functools.cached_property
    def uses_generators(self) -> bool:
        """Whether it may draw from PyTorch's, beside what its seed decides."""
        ops = (op for each in self.captured.module.functions for op in each.ops)
        return self.captured.has_breaks or any("effects" in op.attributes for op in ops)

    def find_variant(
        self, cotangents: tuple[int, ...], local: bool, ranks: Ranks
    ) -> Program:
        if (cotangents, local) not in self.variants:
            batch = self.batch._replace(plan=self.program.memory_plan)
            with ranks.compiling():
                program = self._compile(batch, cotangents, "backward", local)
            self.variants[cotangents, local] = program
        return self.variants[cotangents, local]

    def list_forms(self) -> Iterator["CompiledGraph"]:
        """This, and the same graph under other memory plans or with other logits."""
        yield self
        for other in filter(None, (*self.tighter, self.twin)):
            yield from other.list_forms()

    def count_replayed(self) -> int:
        return sum(each.executable.count_replayed() for each in self.variants.values())

    def count_memory(self, batch: Batch) -> MemoryUsage:
        """That of the rank of the pipeline that needs most."""
        usages = self.program.memory_usage(batch.sizes, batch.micro_batches > 1)
        return max(usages, key=sum)

    def add_tighter(self, graph: "CompiledGraph") -> None:
        self.tighter.append(graph)

    def set_twin(self, graph: "CompiledGraph") -> None:
        self.twin = graph

    def note_call(self, symbols: tuple[int, ...]) -> None:
        self.last_symbols = symbols
        if self.deferral is not None:
            self.deferral.note_call()

    def note_run(self, is_compiled: bool) -> None:
        self.runs[is_compiled] += 1
