"""A whole step of a pipeline, and the plain loop as a step of one micro-batch."""

import collections
import copy
import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from dsx.capture import ir
from dsx.capture.printer import print_module
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.compiled_graph import CompiledGraph
from dsx.execution.context import Context
from dsx.execution.eager.status_sync import settle_backwards
from dsx.execution.invocation import (
    Invocation,
    Tensors,
    agree_on_forwards,
    list_eager_runs,
    mark_overflows,
    start_eager_runs,
)
from dsx.execution.prepared import Prepared
from dsx.native.compiler import compile_module
from dsx.native.program import Function, Program
from dsx.state.ledger import Ledger


class MicroBatch(NamedTuple):
    invocation: Invocation
    program: Program
    tensors: Tensors

    def bind_messages(self, name: str) -> list[torch.Tensor | None]:
        function = self.program.functions[name]
        return [self.bind(function, "MESSAGE", number) for number in function.sends]

    def get_cotangent(self) -> torch.Tensor:
        """That of the loss."""
        cotangent = self.tensors["COTANGENT", 0]
        assert cotangent is not None
        return cotangent

    def bind(self, function: Function, role: str, number: int) -> torch.Tensor:
        if (tensor := self.tensors.get((role, number))) is None:
            tensor = self.invocation.allocate(function, role, number)
            self.tensors[role, number] = tensor
        return tensor


@functools.lru_cache(maxsize=64)
def _compile_schedules(declaration: str, ranks: int, count: int) -> Program:
    head, tail = print_module(ir.Module([], []))
    options = json.dumps({"pp": ranks, "microbatches": count})
    return compile_module(head + declaration + tail, options)


class Pipeline:
    """One rank's part in a model's pipeline."""

    def __init__(self, program: Program, ranks: Ranks) -> None:
        self._declaration = program.pipeline
        self._ranks = ranks
        self.last_schedules = program.schedules

    def _find_schedules(self, count: int) -> Program:
        with self._ranks.sharing_errors():
            return _compile_schedules(
                self._declaration, self._ranks.pipeline_count, count
            )

    def _run_schedule(
        self,
        part: str,
        batches: Sequence[MicroBatch],
        ledger: Ledger | None = None,
        are_alike: bool = False,
    ) -> None:
        """After just the forwards, saved activations and messages stay. If the programs
        of all ranks' batches `are_alike`, the last batch may start the reductions."""
        ranks, schedules = self._ranks, self._find_schedules(len(batches))
        self.last_schedules = schedules.schedules

        def call(number: int, name: str) -> None:
            invocation, program, tensors = batches[number]
            if ledger is not None and are_alike and number == len(batches) - 1:
                ledger.finish_in(program.functions[name])
            invocation.run(program.functions[name], tensors, ledger)

        def release(number: int, role: str, index: int) -> None:
            if part != "forwards":
                del batches[number].tensors[role, index]

        assert ranks.mesh is not None
        with ranks.aborting_on_error():
            schedules.executable.run_schedule(
                ranks.pipeline_index,
                part,
                [batch.program.executable for batch in batches],
                ranks.mesh,
                call,
                lambda number, name: batches[number].bind_messages(name),
                release,
            )

    def _spread(self, batches: Sequence[MicroBatch], of_backwards: bool) -> None:
        """Gives all ranks what the forwards, or the backwards, have written."""
        roles = ("INPUT_GRAD",) if of_backwards else ("OUTPUT", "INPUT")
        # By their ids: micro-batches share the model's buffers.
        results = collections.defaultdict[int, dict[int, torch.Tensor]](dict)
        for batch in batches:
            program = batch.program
            for function in program.backwards if of_backwards else program.forwards:
                for role, number, _, written, _ in function.bindings:
                    if role in roles and written:
                        tensor = batch.bind(function, role, number)
                        results[function.pipeline_rank or 0][id(tensor)] = tensor
        with self._ranks.aborting_on_error():
            for source in sorted(results):
                tensors = list(results[source].values())
                self._ranks.spread(tensors, source, "the results of a stage")

    def _finish_backwards(
        self, batches: Sequence[MicroBatch], ledger: Ledger | None
    ) -> None:
        first = batches[0]
        runs = list_eager_runs([batch.invocation for batch in batches])
        settle_backwards(self._ranks, runs, ledger)
        if ledger is not None:
            if not ledger.deferring:
                first.invocation.run_reductions(first.program, ledger)
            ledger.close()
        self._spread(batches, of_backwards=True)

    def run_forward(self, batch: MicroBatch) -> None:
        self._run_schedule("forwards", [batch])
        self._spread([batch], of_backwards=False)

    def run_backward(self, batch: MicroBatch, ledger: Ledger | None) -> None:
        self._run_schedule("backwards", [batch], ledger)
        self._finish_backwards([batch], ledger)

    def run_forwards(
        self,
        invocations: Sequence[Invocation],
        inputs: Sequence[Sequence[torch.Tensor]],
    ) -> list[MicroBatch]:
        """Of graphs without effects. All ranks get the outputs."""
        batches = [
            MicroBatch(
                each,
                each.graph.program,
                {("INPUT", number): each.adapt(x) for number, x in enumerate(given)},
            )
            for each, given in zip(invocations, inputs, strict=True)
        ]
        for batch in batches:
            batch.invocation.start_record(batch.tensors)
        agree_on_forwards("the forwards of micro-batches", invocations, inputs)
        self._run_schedule("forwards", batches)
        self._spread(batches, of_backwards=False)
        return batches

    def run_backwards(
        self,
        batches: Sequence[MicroBatch],
        cotangents: Sequence[Mapping[int, torch.Tensor]],
    ) -> None:
        """After `run_forwards`. All ranks get the gradients of the inputs."""
        batches = [
            batch._replace(program=batch.invocation.find_variant(tuple(given)))
            for batch, given in zip(batches, cotangents, strict=True)
        ]
        for (invocation, program, tensors), given in zip(
            batches, cotangents, strict=True
        ):
            invocation.start_backward(program, tensors)
            invocation.bind_cotangents(tensors, given)
        programs = list(dict.fromkeys(batch.program for batch in batches))
        ledger = batches[0].invocation.open_ledger(programs)
        for batch, given in zip(batches, cotangents, strict=True):
            batch.invocation.record_backward(given)
        self._run_schedule("backwards", batches, ledger)
        self._finish_backwards(batches, ledger)
        for batch in batches:
            mark_overflows(batch.tensors)

    def run_step(
        self, calls: Sequence[Prepared], cotangents: Sequence[torch.Tensor]
    ) -> torch.Tensor | None:
        """The loss of each call. With gradients on, the backward of each loss runs
        from its cotangent. None if other pipelines have programs that do not go with
        these, and then nothing has run."""
        own = [call.invocation for call in calls]
        signature = hash(frozenset(each.sign(each.graph.program) for each in own))
        if not own[0].propose(signature, "pipelines"):
            return None
        trains = torch.is_grad_enabled()
        adapted: dict[int, torch.Tensor] = {}
        with self._ranks.sharing_errors():
            batches = [
                _start_batch(call, cotangent if trains else None, adapted)
                for call, cotangent in zip(calls, cotangents, strict=True)
            ]
        # Now, since too many micro-batches are refused.
        self._find_schedules(len(calls))
        programs = list(dict.fromkeys(batch.program for batch in batches))
        inputs = [call.call.inputs for call in calls]
        invocations = [batch.invocation for batch in batches]
        with torch.no_grad():
            with start_eager_runs(invocations, inputs):
                orders = {
                    each.program.get_signature(each.invocation.symbols, finishes=True)
                    for each in batches
                }
                agreed = agree_on_forwards(
                    "dsx.forward_backward", invocations, inputs, orders
                )
                ledger = invocations[0].open_ledger(programs) if trains else None
                has_peers = self._ranks.count > self._ranks.pipeline_count
                are_alike = has_peers and agreed.has_one_order
                self._run_schedule("all", batches, ledger, are_alike)
                self._spread(batches, of_backwards=False)
            for batch, given in zip(batches, inputs, strict=True):
                batch.invocation.write_back(given, batch.tensors)
            if trains:
                for batch in batches:
                    batch.invocation.record_backward({0: batch.get_cotangent()})
                self._finish_backwards(batches, ledger)
        pass_gradients_on(batches, inputs)
        losses = [
            call.finish(batch.invocation.list_outputs(batch.tensors))
            for call, batch in zip(calls, batches, strict=True)
        ]
        return torch.stack(losses)


def _start_batch(
    call: Prepared, cotangent: torch.Tensor | None, adapted: dict[int, torch.Tensor]
) -> MicroBatch:
    """Micro-batches share `adapted`, and so see each other's writes to buffers."""
    invocation = copy.copy(call.invocation)
    graph = invocation.graph
    graph.note_run(is_compiled=True)
    tensors: Tensors = {}
    for number, tensor in enumerate(call.call.inputs):
        if id(tensor) not in adapted:
            adapted[id(tensor)] = invocation.adapt(tensor.detach())
        tensors["INPUT", number] = adapted[id(tensor)]
    # Now, since small tensors made between large temporaries would fragment the heap.
    for function in graph.program.forwards:
        for number in function.numbers("OUTPUT"):
            tensors["OUTPUT", number] = invocation.allocate(function, "OUTPUT", number)
    if cotangent is None:
        return MicroBatch(invocation, graph.program, tensors)
    if not graph.captured.differentiable[0]:
        raise Error(
            "the loss depends on nothing that requires a gradient; to evaluate, call "
            "dsx.forward_backward under torch.no_grad()"
        )
    program = invocation.find_variant((0,))
    invocation.start_record(tensors)
    loss = tensors["OUTPUT", 0]
    assert loss is not None
    tensors["COTANGENT", 0] = torch.empty_like(loss).copy_(cotangent)
    invocation.start_backward(program, tensors)
    return MicroBatch(invocation, program, tensors)


def pass_gradients_on(
    batches: Sequence[MicroBatch], inputs: Sequence[Sequence[torch.Tensor]]
) -> None:
    """To whatever computed the inputs."""
    pairs = [
        (tensor, gradient.to(tensor.device))
        for batch, given in zip(batches, inputs, strict=True)
        for number, tensor in enumerate(given)
        if (gradient := batch.tensors.get(("INPUT_GRAD", number))) is not None
    ]
    if pairs:
        tensors, gradients = zip(*pairs, strict=True)
        torch.autograd.backward(tensors, gradients)


class PipelinedInvocation(Invocation):
    """A call in the plain loop. All ranks get the outputs and the inputs' gradients."""

    def __init__(
        self,
        context: Context,
        graph: CompiledGraph,
        symbols: Sequence[int],
        pipeline: Pipeline,
    ) -> None:
        super().__init__(context, graph, symbols)
        self._pipeline = pipeline

    def _run_forwards(self, tensors: Tensors) -> None:
        batch = MicroBatch(self, self.graph.program, tensors)
        self._pipeline.run_forward(batch)

    def _run_backwards(
        self, program: Program, tensors: Tensors, ledger: Ledger | None
    ) -> None:
        self._pipeline.run_backward(MicroBatch(self, program, tensors), ledger)
