"""Runs a whole model eagerly, on the weights that its graph has gathered."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from dsx.capture import Request, randomness
from dsx.capture.breaks.quarantine import Quarantine
from dsx.capture.breaks.whole import WholeGraph, holding
from dsx.capture.watching import Opaque
from dsx.capture.weighting import Weighting
from dsx.eager.running import EagerRun, summarize_bits
from dsx.eager.settling import settling_forwards
from dsx.execution import Invocation
from dsx.outputs import gather_outputs

if TYPE_CHECKING:
    from dsx.engine import Engine


def _get_graph(invocation: Invocation) -> WholeGraph:
    graph = invocation.graph.captured
    assert isinstance(graph, WholeGraph)
    return graph


def _gather_weights(invocation: Invocation) -> list[torch.Tensor]:
    weights = gather_outputs(invocation.call([]))
    _get_graph(invocation).slots.dress(weights)
    return weights


@contextlib.contextmanager
def _drawing_alike(invocation: Invocation, request: Request) -> Iterator[None]:
    """Each of the ranks that share a batch computes all of it."""
    engine = invocation.engine
    if engine.ranks.batch_sharers == 1:
        yield
        return
    given = list(request.tensors.values())
    shapes, own = [x.shape for x in given], [invocation.draw_any_seed()]
    agreed = engine.agreement.check("an eager forward", shapes, given, (), own)
    go_back = randomness.bookmark(engine.ranks.device)
    randomness.seed_all(agreed.seeds[0], engine.ranks.device)
    try:
        yield
    finally:
        go_back()


def _keep_edits(
    invocation: Invocation, weights: Sequence[torch.Tensor], before: torch.Tensor
) -> None:
    """All go on with rank 0's, as they do with buffers."""
    ranks, is_alone = invocation.engine.ranks, invocation.is_alone
    edited = summarize_bits(weights) != before
    if not is_alone:
        edited = ranks.gather(edited.byte(), "which parameters have changed")[0]
    for number in edited.nonzero().flatten().tolist():
        values = weights[number].detach().clone()
        if not is_alone:
            ranks.broadcast(values, "a parameter that the forward has changed")
        with torch.no_grad():
            _get_graph(invocation).slots.parameters[number].copy_(values)


@contextlib.contextmanager
def holding_weights(
    invocation: Invocation, request: Request
) -> Iterator[dict[int, torch.Tensor]]:
    """For the block, the model has whole weights, which it gives by the ids of the
    parameters. If the block raises, all ranks do."""
    engine, graph = invocation.engine, _get_graph(invocation)
    weights, run = _gather_weights(invocation), EagerRun(graph)
    before = summarize_bits(weights)
    try:
        with (
            settling_forwards(engine, [run], (), (), invocation.is_alone),
            _drawing_alike(invocation, request),
        ):
            start = time.perf_counter()
            try:
                with holding(graph.slots, weights):
                    yield dict(
                        zip(map(id, graph.slots.parameters), weights, strict=True)
                    )
            except Exception as error:
                run.failure = error
            finally:
                graph.seconds = time.perf_counter() - start
    except Exception:
        # It may be a bad call that could not be traced, and the next one good.
        engine.withdraw(lambda each: each is graph)
        raise
    _keep_edits(invocation, weights, before)


def rehearse_counts(engine: "Engine", requests: Sequence[Request]) -> list[Any] | None:
    """The counts in the losses of micro-batches that are to run eagerly, from forwards
    that are then taken back. None if on some rank they could not be."""
    assert engine.last_graph is not None
    invocation, counts = engine.invoke(engine.last_graph, [], engine.last_rows), []
    with torch.no_grad():
        weights = _gather_weights(invocation)
        code, given = ([request.parts[i] for request in requests] for i in (0, 1))
        try:
            with (
                holding(_get_graph(invocation).slots, weights),
                Quarantine(engine.model, engine.ranks.device).entered(code, given),
                engine.running(),
            ):
                for request in requests:
                    loss, observer = engine.tracer.run_eagerly(request)
                    counts.append(Weighting(observer.find_terms(loss), observer).counts)
        # The call itself will raise, on all ranks.
        except (Exception, Opaque):
            counts.clear()
    is_done = torch.tensor(
        len(counts) == len(requests), dtype=torch.uint8, device="cpu"
    )
    return counts if engine.ranks.gather(is_done, "the rehearsal").all() else None
