"""Takes a wave of calls through a pipeline's stages before their turn, gives each real
call its result, and keeps their backwards for the end of the wave."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsx.capture.modes import without_listeners
from dsx.distributed.negotiation import Proposal, Wish
from dsx.execution.compiled_graph import CompiledGraph
from dsx.execution.invocation import Invocation
from dsx.execution.pipeline import MicroBatch, pass_gradients_on
from dsx.execution.prepared import Prepared
from dsx.model.engine import Engine

# The micro-batches of a wave, for each rank of the pipeline. The bubble is then under a
# third of the time, and the saved activations twice those of 1F1B's first stage.
_DEPTH = 2


@dataclasses.dataclass
class _Ahead:
    """A call whose forward has run."""

    batch: MicroBatch
    inputs: list[Tensor]
    outputs: list[Tensor]
    # Those of the real call, which take gradients.
    sources: Sequence[Tensor] = ()
    cotangents: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    def fits(self, prepared: Prepared) -> bool:
        own, other = self.batch.invocation, prepared.invocation
        return (own.graph, own.symbols) == (other.graph, other.symbols) and all(
            map(torch.equal, self.inputs, prepared.call.inputs)
        )


class _Postponed(torch.autograd.Function):
    """Keeps the cotangents of the outputs for the end of the wave."""

    @staticmethod
    def forward(ctx: Any, ahead: _Ahead, anchor: Tensor) -> tuple[Tensor, ...]:
        # The backward may read the program's own, and the parent edit these.
        outputs = [each.clone() for each in ahead.outputs]
        flags = ahead.batch.invocation.graph.captured.differentiable
        ctx.mark_non_differentiable(
            *(x for x, can in zip(outputs, flags, strict=True) if not can)
        )
        ctx.set_materialize_grads(False)
        ctx.cotangents = ahead.cotangents
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, None]:
        ctx.cotangents.update((n, x) for n, x in enumerate(cotangents) if x is not None)
        return None, None


def weigh(graph: CompiledGraph) -> int:
    """Its parameters, if it is worth a wave and can be run ahead of its turn."""
    captured = graph.captured
    has_effects = graph.written_inputs or captured.sites or captured.call.replaced
    ranks = {f.pipeline_rank for f in graph.program.forwards if f.bindings}
    if has_effects or len(ranks) < 2:
        return 0
    return sum(each.numel() for each in captured.call.parameters.values())


class Lookahead:
    """For one step of `count` micro-batches."""

    def __init__(self, engine: Engine, count: int) -> None:
        self._engine, self._ranks, self._count = engine, engine.ranks, count
        self.length = _DEPTH * engine.ranks.pipeline_count
        # By the number of the micro-batch.
        self._ahead: dict[int, _Ahead] = {}

    def clear(self) -> None:
        self._ahead.clear()

    def get_sources(self, number: int) -> Sequence[Tensor]:
        return self._ahead[number].sources if number in self._ahead else ()

    def start(
        self, first: int, calls: Sequence[tuple[Invocation, list[Tensor]]]
    ) -> bool:
        """Runs the forwards of the micro-batches from `first` on, if all ranks can."""
        signature = hash((first, *(x.sign(x.graph.program) for x, _ in calls)))
        proposal = Proposal(Wish.CALL, "starts a wave of micro-batches", signature)
        if self._ranks.propose(proposal) is None or not calls:
            return False
        assert self._engine.pipeline is not None
        invocations, inputs = zip(*calls, strict=True)
        with torch.no_grad(), without_listeners():
            batches = self._engine.pipeline.run_forwards(invocations, inputs)
            for place, batch in enumerate(batches):
                batch.invocation.gather_at_once()
                outputs = batch.invocation.list_outputs(batch.tensors)
                self._ahead[first + place] = _Ahead(batch, inputs[place], outputs)
        return True

    def serve(self, number: int | None, prepared: Prepared) -> Any:
        """The result of a call, which is that of its forward ahead if on all ranks the
        arguments are the same, bit for bit."""
        engine = self._engine
        ahead = self._ahead.get(-1 if number is None else number)
        own = torch.tensor(
            number if ahead and ahead.fits(prepared) else -1, device="cpu"
        )
        numbers = self._ranks.gather(own, "whether a rehearsal has held")
        if ahead is None or own < 0 or (numbers != own).any():
            return prepared.run_program()
        ahead.sources = prepared.call.inputs
        if not engine.parents.is_rehearsing:
            prepared.invocation.graph.note_run(is_compiled=True)
            engine.waves.pipelined += 1
        anchor = torch.empty(0, device=self._ranks.device, requires_grad=True)
        return prepared.finish(_Postponed.apply(ahead, anchor))

    def ends_wave(self, number: int) -> bool:
        return number + 1 == self._count or (number + 1) % self.length == 0

    def finish(self, number: int, defers: bool) -> None:
        """After the backward of a micro-batch's loss. With `defers`, gradients are held
        back until the last backward of the step."""
        engine, is_last = self._engine, number + 1 == self._count
        if not self.ends_wave(number):
            return
        wave = [self._ahead.pop(n) for n in sorted(self._ahead) if n <= number]
        own = [sorted(ahead.cotangents) for ahead in wave]
        everyones = self._ranks.exchange(own, "the cotangents of a wave")
        # Data ranks run one backward, so an output that any has used counts for all.
        arrived = [sorted(set().union(*each)) for each in zip(*everyones, strict=True)]
        cotangents = [
            {
                n: ahead.cotangents.get(
                    n, ahead.outputs[n].new_zeros(()).expand_as(ahead.outputs[n])
                )
                for n in numbers
            }
            for ahead, numbers in zip(wave, arrived, strict=True)
            if numbers
        ]
        wave = list(itertools.compress(wave, arrived))
        if not wave:
            return
        assert engine.pipeline is not None
        with engine.scope.deferring(defers and not is_last), torch.no_grad():
            engine.pipeline.run_backwards([ahead.batch for ahead in wave], cotangents)
        while wave:
            ahead = wave.pop(0)
            with engine.scope.deferring(defers and bool(wave or not is_last)):
                pass_gradients_on([ahead.batch], [ahead.sources])
