"""One micro-batch of `dsx.forward_backward`, from its Python to its weighted loss."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from dsx.capture import EagerResult, Request
from dsx.capture.breaks.policy import Break
from dsx.capture.loss_weights import Counts, Totals, Weighting
from dsx.capture.signals import Stop
from dsx.capture.terms import Term
from dsx.capture.watch import Opaque
from dsx.errors import Error
from dsx.execution.autograd_node import list_edges
from dsx.execution.eager.status_sync import MisfitError
from dsx.execution.prepared import Prepared
from dsx.model.engine import Engine
from dsx.state.buckets import find_member


def _list_leaves(tensor: Tensor) -> Iterator[Tensor]:
    """Those to which its gradient flows."""
    if tensor.requires_grad and tensor.is_leaf:
        yield tensor
    nodes = (node for node, _ in list_edges([(tensor.grad_fn, 0)]))
    yield from (node.variable for node in nodes if hasattr(node, "variable"))


class MicroBatch:
    """Its forward has run if it `is_eager`, and otherwise only its Python has."""

    def __init__(self, started: Prepared | EagerResult, request: Request) -> None:
        self.request, self.rows = request, request.rows
        self.is_eager = isinstance(started, EagerResult)
        self.is_idle = self.writes = False
        # That of the loss that `run` gives, in which terms may have their own.
        self.weight = torch.ones(())
        self._prepared: Prepared | None = None
        self._loss: Tensor | None = None
        self._weighting: Weighting | None = None
        self._weights: Sequence[Tensor] = ()
        if isinstance(started, EagerResult):
            assert started.observer is not None
            self._loss, self._held = started.output, started.observer.held
            if request.is_weighted:
                terms = started.observer.find_terms(started.output)
                self._weighting = Weighting(terms, started.observer)
        else:
            self._prepared, call = started, started.call
            self._held = call.inputs[call.graph.count_arguments() :]
            assert call.weighted is not None
            _, self._weighting, self._weights = call.weighted
            self.writes = bool(started.invocation.graph.written_inputs)
            call.show_shapes()
        self.counts = self._weighting.counts if self._weighting else {}
        self.terms: list[Term] = self._weighting.terms.items if self._weighting else []

    def get_prepared(self) -> Prepared:
        assert self._prepared is not None
        return self._prepared

    def list_parameters(self) -> list[Tensor]:
        """Those that it trains, and no compiled model has."""
        leaves = (x for tensor in self._held for x in _list_leaves(tensor))
        return [x for x in leaves if isinstance(x, nn.Parameter) and not find_member(x)]

    def needs(self, earlier: "MicroBatch") -> bool:
        """Whether it reads a tensor that the other's forward has yet to compute."""
        pending = earlier._prepared.call.list_pending() if earlier._prepared else []
        return not self.is_idle and not set(map(id, pending)).isdisjoint(
            map(id, self._held)
        )

    def weigh(self, totals: Totals, share: float, factor: float | None) -> None:
        """`share` is of the rows."""
        weighting = self._weighting
        if self.is_idle or weighting is None:
            self.weight = totals.values.new_full((), 0 if self.is_idle else factor or 0)
            return
        weights = weighting.find_weights(totals, share)
        self.weight = weights[0] if weighting.is_plain else totals.values.new_ones(())
        if self.is_eager and not weighting.is_plain:
            assert self._loss is not None
            dtype = torch.promote_types(self._loss.dtype, torch.float32)
            self._loss = weighting.apply(
                [w.to(self._loss.device, dtype) for w in weights]
            )
        for room, weight in zip(self._weights, weights, strict=False):
            room.copy_(weight)

    def run_early(self) -> None:
        """Its forward, before its weights are known, if it leaves something behind."""
        prepared = self._prepared
        if (
            self.is_idle
            or prepared is None
            or self._loss is not None
            or not prepared.call.has_effects()
        ):
            return
        if self._weights:
            raise Error(
                "a micro-batch has to run eagerly, after others whose results it may "
                "need and whose terms cannot be weighted yet; put it first, or mend "
                "the graph break"
            )
        self._loss = prepared.run()

    def run(self) -> Tensor | None:
        """None if it is idle, and its peers have no use for it."""
        if self.is_idle:
            is_needed = self._prepared is not None and self._prepared.meet()
            return self.get_prepared().run_program() if is_needed else None
        loss = self.get_prepared().run() if self._loss is None else self._loss
        self._loss = self._weighting = None
        return loss

    def take_back(self, error: MisfitError) -> None:
        if self.is_idle:
            return
        if self._prepared is None or self._loss is not None:
            raise Error(
                f"{error}, after a later micro-batch had run. Call zero_grad() and "
                "repeat the step"
            )
        self._prepared.take_back(error)

    def abandon(self) -> None:
        if self._prepared is not None:
            self._prepared.call.abandon()


def make_idle(last: MicroBatch) -> MicroBatch:
    """One that has no effect, and keeps its peers company in the program of `last`."""
    idle = copy.copy(last)
    idle.is_idle, idle.counts, idle._loss = True, {}, None
    if last.writes:
        prepared = last.get_prepared()
        call = prepared.call.copy_without_effects()
        idle._prepared = dataclasses.replace(prepared, call=call)
    return idle


def rehearse_counts(
    engine: Engine,
    requests: Sequence[Request],
    run: Callable[[int], EagerResult] | None = None,
) -> list[Counts] | None:
    """The counts in the losses of micro-batches that are to run eagerly, from forwards
    that are then taken back. None if on some rank they could not be. `run` makes the
    forward of a micro-batch in another way, for which none may change a tensor in place
    that was there before."""
    root, counts = engine.entries.root, list[Counts]()
    cause = Break("its counts are needed early", is_lasting=False)
    try:
        with engine.parents.rehearsing(engine.model, list(requests)) as quarantine:
            for number, request in enumerate(requests):
                loss, observer = (
                    run(number) if run else engine.parents.run(root, request, cause)
                )
                assert observer is not None
                terms = observer.find_terms(loss) if request.is_weighted else None
                counts.append(Weighting(terms, observer).counts if terms else {})
        if run and quarantine.written:
            counts.clear()
    # The call itself will raise, on all ranks.
    except (Exception, Opaque, Stop):
        counts.clear()
    own = torch.tensor(len(counts) == len(requests), dtype=torch.uint8, device="cpu")
    return counts if engine.ranks.gather(own, "the rehearsal").all() else None
