"""Holds each batch against a model's `memory_budget`."""

from collections.abc import Callable

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.compiled_graph import Batch, CompiledGraph
from dsx.model.builder import Builder
from dsx.native.program import MemoryUsage


class Budget:
    """`release` frees saved activations and the arena, which otherwise only grow."""

    def __init__(
        self, limit: int, builder: Builder, ranks: Ranks, release: Callable[[], None]
    ) -> None:
        self.limit = limit
        self._builder, self._ranks, self._release = builder, ranks, release
        self._saved = self._temporaries = 0

    def fit(self, graph: CompiledGraph, batch: Batch) -> CompiledGraph:
        """The graph under the first of its memory plans that `batch` fits."""
        for each in (graph, *graph.tighter):
            covers = batch.micro_batches <= each.batch.micro_batches
            if covers and sum(each.count_memory(batch)) <= self.limit:
                break
        else:
            each = self._plan_anew(graph, batch)
            graph.add_tighter(each)
        self._make_room(each.count_memory(batch))
        return each

    def _plan_anew(self, graph: CompiledGraph, batch: Batch) -> CompiledGraph:
        advice = "dsx laid out the state for the first batch, so start with the largest"
        with self._ranks.compiling():
            if (
                self._builder.options.to_native().shares_memory_plan()
                and batch.sizes != graph.batch.sizes
            ):
                raise Error(
                    f"a batch of sizes {list(batch.sizes)} outgrows memory_budget, and "
                    f"with ep at zero=3 no rank can plan anew alone; {advice}"
                )
            try:
                return self._builder.build_for(
                    graph.captured,
                    batch._replace(defers_logits=graph.batch.defers_logits),
                    graph.deferral,
                )
            except Error as error:
                raise Error(
                    f"for a batch of sizes {list(batch.sizes)}: {error}. {advice}"
                ) from None

    def _make_room(self, usage: MemoryUsage) -> None:
        """Batches that each fit may not fit in what all of them have left behind."""
        held = usage._replace(
            saved=max(self._saved, usage.saved),
            temporaries=max(self._temporaries, usage.temporaries),
        )
        if sum(held) > self.limit:
            self._release()
            held = usage
        self._saved, self._temporaries = held.saved, held.temporaries
