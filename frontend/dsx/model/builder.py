"""Compiles a model's graphs to programs, all under one layout of its parameters."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dsx.capture import Graph
from dsx.capture.joined_graph import JoinedGraph
from dsx.capture.printer import symbol
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.compiled_graph import Batch, CompiledGraph, Seat, expect_cotangents
from dsx.execution.deferral import Deferral
from dsx.native.compiler import Compiler
from dsx.native.cuda_graphs import replay_as_graphs
from dsx.native.program import Placement, Program
from dsx.options import Options
from dsx.state.buckets import Bucket, Member
from dsx.state.quantized import name_stored

# More than the numbers of what one program carries from call to call.
_CARRIED = 1 << 20
_LAYOUT = "the layout of parameters"


class Builder:
    def __init__(self, options: Options, ranks: Ranks) -> None:
        self.options, self._ranks = options, ranks
        self._compiler = Compiler(options.dump_dir if ranks.index == 0 else None)
        # For messages: the options as a line, if `auto` chose them.
        self._chosen = ""
        self._size_hints: Sequence[int] = ()
        self._layout = ""
        # The program that has fixed that, and those that blocks of one class share.
        self._first: Program | None = None
        self._shared: dict[tuple[str, str], Program] = {}
        # Those of the modules that run by themselves.
        self.child_compiles = 0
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
        text: str,
        hints: Sequence[int],
        batch: Batch,
        cotangents: Sequence[int],
        why: str,
        local: bool,
        is_shared: bool = False,
    ) -> Program:
        ranks = self._ranks
        options = self.options.replace(
            local_gradients=local,
            size_hints=hints,
            cotangents={"indices": cotangents} if cotangents else None,
            batch_sizes=batch.sizes,
            microbatches=batch.micro_batches,
            memory_plan=batch.plan,
            defer_logits=batch.defers_logits,
            inspect=batch.is_inspected,
        ).to_json()
        if is_shared and (text, options) in self._shared:
            return self._shared[text, options]
        program = self._compiler.compile(text, options, ranks.device, why)
        program.executable.set_rank(ranks.index)
        if self.options.cuda_graphs and not batch.is_inspected:
            replay_as_graphs(program, ranks.device)
        if is_shared:
            self._shared[text, options] = program
            self.child_compiles += why == "graph"
        return program

    def compile_update(self, text: str, by_rank: bool = False) -> Program:
        """`by_rank` is for a module of which each rank does another part."""
        rank = self._ranks.index if by_rank else 0
        options = self.options.for_update().replace(rank=rank).to_json()
        with self._ranks.compiling():
            return self._compiler.compile(text, options, self._ranks.device, "update")

    def build_for(
        self, captured: Graph, batch: Batch, deferral: Deferral | None
    ) -> CompiledGraph:
        def compile(*how: Any) -> Program:
            # A further backward is compiled later, under the layout that is fixed then.
            return self._compile(captured.mlir(self._layout), self._size_hints, *how)

        return CompiledGraph(compile, captured, Seat(), batch, deferral)

    def choose_logits(
        self, graph: CompiledGraph, symbols: Sequence[int]
    ) -> CompiledGraph:
        """`graph` or its twin. Logits that have been deferred once stay so, unless the
        script keeps reading them and there is no budget that they might outgrow."""
        if (deferral := graph.deferral) is None:
            return graph
        defers = graph.batch.defers_logits or bool(graph.twin) or deferral.pays(symbols)
        defers &= not deferral.is_in_vain or self.options.memory_budget is not None
        if defers != graph.batch.defers_logits and graph.twin is None:
            batch = self._choose_batch(symbols, 1)._replace(defers_logits=defers)
            with self._ranks.compiling():
                graph.set_twin(self.build_for(graph.captured, batch, deferral))
        return graph if defers == graph.batch.defers_logits else graph.twin or graph

    def _choose_batch(self, symbols: Sequence[int], count: int) -> Batch:
        is_shared = self.options.to_native().shares_memory_plan()
        return self.describe_batch(self._size_hints if is_shared else symbols, count)

    def build(
        self, captured: Graph, symbols: Sequence[int], count: int
    ) -> CompiledGraph:
        """For a step of `count` micro-batches."""
        batch, deferral = self._choose_batch(symbols, count), None
        # Neither leaves the output layer and the loss to one rank, and chunks of the
        # logits would round otherwise.
        if self.options.pp == self.options.tp == 1 and not self.options.reproducible:
            deferral = Deferral(captured.module)
            batch = batch._replace(defers_logits=deferral.pays(symbols))
        return self.build_for(captured, batch, deferral)

    def build_child(
        self,
        captured: Graph,
        symbols: Sequence[int],
        seat: Seat,
        members: Mapping[str, Member],
        buckets: Sequence[Bucket],
    ) -> CompiledGraph:
        """For a module that runs by itself, under the first program's memory plan.

        It is shown only the buckets that it uses, under its own names for `members`.
        So blocks that are alike give one text, and share a program.
        """
        assert self._first is not None
        targets = {op.target for op in captured.list_weights()}
        read = {n: p for n, p in captured.call.model.named_parameters() if n in targets}
        used = {members[name].bucket for name, _ in name_stored(read.items())}
        # The groups of stages that share a bucket are part of the mesh.
        numbers = [
            number
            for number, bucket in enumerate(buckets)
            if bucket in used or len(bucket.layout.holders) > 1
        ]
        known = {each: name for name, each in members.items()}
        names: dict[str, Member] = {}
        layout = self._first.pipeline
        for index, bucket in enumerate(buckets[number] for number in numbers):
            own = [known.get(m, f"~{index}.{n}") for n, m in enumerate(bucket.members)]
            names |= dict(zip(own, bucket.members, strict=True))
            layout += _declare(bucket.layout.declaration, index, own)
        parameters = {name: member.parameter for name, member in names.items()}
        captured.rename(parameters | read, {name: name for name in read})
        placement = Placement(
            numbers, {n: m.name for n, m in names.items()}, seat.number * _CARRIED
        )
        # Ranks may first meet it at different sizes, and must arrive at one program.
        sizes = () if self.options.to_native().shares_size_hints() else tuple(symbols)
        text = captured.mlir(layout)

        shared = functools.partial(self._compile, text, sizes, is_shared=True)

        batch = Batch(sizes, 1, self._first.memory_plan)
        return CompiledGraph(
            lambda *how: shared(*how).place(placement), captured, seat, batch
        )

    def _compile_first(
        self, captured: Graph | JoinedGraph, symbols: Sequence[int], count: int
    ) -> tuple[Program, CompiledGraph | None]:
        if isinstance(captured, Graph):
            graph = self.build(captured, symbols, count)
            return graph.program, graph
        text, batch = captured.mlir(self._layout), self._choose_batch(symbols, count)
        cotangents = expect_cotangents(captured)
        try:
            program = self._compile(
                text, self._size_hints, batch, cotangents, "graph", False
            )
        except Error as error:
            raise Error(
                "the model's own forward runs eagerly, and for the modules that it "
                f"was seen to call: {error}"
            ) from None
        return program, None

    def build_first(
        self, captured: Graph | JoinedGraph, symbols: Sequence[int], count: int
    ) -> tuple[Program, CompiledGraph | None]:
        """Fixes the layout. Ranks with different first batches may have chosen
        different ones, and then agree. A joined graph has only a program."""
        ranks, own = self._ranks, list(symbols)
        self._size_hints = tuple(own)
        with ranks.compiling():
            program, graph = self._compile_first(captured, own, count)
        # The least state leaves room for all, and the largest batch needs most.
        merit = [0, 0]
        if program.memory_plan:
            batch = self._choose_batch(own, count)
            usages = program.memory_usage(batch.sizes, batch.micro_batches > 1)
            merit = [max(usages, key=sum).state, -math.prod(own)]
        # Apart, since few ranks differ in the long text, and many in their sizes.
        offers = zip(
            ranks.exchange([merit[0], -captured.count_used(), merit[1]], _LAYOUT),
            ranks.exchange(program.layout, _LAYOUT),
            ranks.exchange(own, _LAYOUT),
            strict=True,
        )
        _, self._layout, hints = min(offers)
        # Sizes decide what ranks send, so all must judge by the same.
        self._size_hints = (
            hints if self.options.to_native().shares_size_hints() else own
        )
        if self._layout != program.layout or self._size_hints != own:
            with ranks.compiling():
                program, graph = self._compile_first(captured, own, count)
        # Or a rank that has failed just now would be awaited until the timeout.
        ranks.exchange(None, "the agreed layout")
        ranks.arrange(program.mesh, program.is_replicated)
        self._first = program
        return program, graph


def _declare(declaration: str, number: int, members: Sequence[str]) -> str:
    return re.sub(
        r"@(?:bucket|member(\d+))",
        lambda found: symbol(members[int(found[1])] if found[1] else f"bucket{number}"),
        declaration,
    )
