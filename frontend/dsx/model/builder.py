"""Compiles a model's graphs to programs, all under one layout of its parameters."""

import math
from collections.abc import Sequence
from typing import Any

from dsx.capture import Graph
from dsx.capture.whole_graph import WholeGraph
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.compiled_graph import Batch, CompiledGraph
from dsx.native.compiler import Compiler
from dsx.native.cuda_graphs import replay_as_graphs
from dsx.native.program import Program
from dsx.options import Options


class Builder:
    def __init__(self, options: Options, ranks: Ranks) -> None:
        self.options, self._ranks = options, ranks
        self._compiler = Compiler(options.dump_dir if ranks.index == 0 else None)
        # For messages: the options as a line, if `auto` chose them.
        self._chosen = ""
        self._size_hints: Sequence[int] = ()
        self._layout = ""
        ranks.divide(options)

    def adopt(self, options: Options, chosen: str) -> None:
        """Those that `auto` has chosen, before the layout is fixed."""
        self.options, self._chosen = options, chosen
        self._ranks.divide(options)

    def amend(self, **changes: Any) -> None:
        """For options that leave the mesh as it is, before the layout is fixed."""
        self.options = self.options.replace(**changes)

    def check_local_gradients(self) -> None:
        try:
            self.options.replace(local_gradients=True).check()
        except Error as error:
            chosen = f". auto=True chose {self._chosen}" if self._chosen else ""
            raise Error(f"{error}{chosen}") from None

    def describe_batch(self, symbols: Sequence[int], micro_batches: int) -> Batch:
        # Outside a pipeline, all that counts is whether gradients accumulate.
        count = micro_batches if self.options.pp > 1 else min(micro_batches, 2)
        return Batch(tuple(symbols), count)

    def _compile(
        self,
        captured: Graph,
        batch: Batch,
        cotangents: Sequence[int],
        why: str,
        local: bool,
    ) -> Program:
        ranks = self._ranks
        options = self.options.replace(
            local_gradients=local,
            size_hints=self._size_hints,
            cotangents={"indices": cotangents} if cotangents else None,
            batch_sizes=batch.sizes,
            microbatches=batch.micro_batches,
            memory_plan=batch.plan,
        ).to_json()
        text = captured.mlir(self._layout)
        program = self._compiler.compile(text, options, ranks.device, why)
        program.executable.set_rank(ranks.index)
        if self.options.cuda_graphs:
            replay_as_graphs(program, ranks.device)
        return program

    def compile_update(self, text: str) -> Program:
        options = self.options.for_update().to_json()
        with self._ranks.compiling():
            return self._compiler.compile(text, options, self._ranks.device, "update")

    def build_for(
        self, captured: Graph, loss_only: bool, batch: Batch
    ) -> CompiledGraph:
        return CompiledGraph(self._compile, captured, loss_only, batch)

    def build(
        self, captured: Graph, loss_only: bool, symbols: Sequence[int], count: int
    ) -> CompiledGraph:
        """For a step of `count` micro-batches."""
        is_shared = self.options.to_native().shares_memory_plan()
        sizes = self._size_hints if is_shared else symbols
        try:
            return self.build_for(
                captured, loss_only, self.describe_batch(sizes, count)
            )
        except Error as error:
            if not isinstance(captured, WholeGraph):
                raise
            raise Error(
                f"the whole model has to run eagerly ({captured.cause.reason}), and "
                f"then: {error}"
            ) from None

    def build_first(
        self, captured: Graph, loss_only: bool, symbols: Sequence[int], count: int
    ) -> CompiledGraph:
        """Fixes the layout. Ranks with different first batches may have chosen
        different ones, and then agree."""
        ranks, own = self._ranks, list(symbols)
        self._size_hints = tuple(own)
        with ranks.compiling():
            graph = self.build(captured, loss_only, own, count)
        program = graph.program
        # The least state leaves room for all, and the largest batch needs most.
        merit = [0, 0]
        if program.memory_plan:
            merit = [graph.count_memory(graph.batch).state, -math.prod(own)]
        offers = ranks.exchange(
            [merit, program.layout, own], "the layout of parameters"
        )
        _, self._layout, hints = min(offers)
        # Sizes decide what ranks send, so all must judge by the same.
        self._size_hints = (
            hints if self.options.to_native().shares_size_hints() else own
        )
        if self._layout != program.layout or self._size_hints != own:
            with ranks.compiling():
                graph = self.build(captured, loss_only, own, count)
        # Or a rank that has failed just now would be awaited until the timeout.
        ranks.exchange(None, "the agreed layout")
        ranks.arrange(graph.program.mesh, graph.program.is_replicated)
        return graph
