"""Runs a whole model eagerly, on the weights that its graph has all-gathered."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from dsx.capture import Request, randomness
from dsx.capture.whole_graph import WholeGraph, holding
from dsx.execution import autograd_node
from dsx.execution.eager.callbacks import EagerRun, summarize_bits
from dsx.execution.eager.status_sync import settling_forwards
from dsx.execution.invocation import Invocation
from dsx.execution.outputs import gather_outputs


def _get_graph(invocation: Invocation) -> WholeGraph:
    graph = invocation.graph.captured
    assert isinstance(graph, WholeGraph)
    return graph


def gather_weights(invocation: Invocation) -> list[torch.Tensor]:
    weights = gather_outputs(autograd_node.call(invocation, []))
    _get_graph(invocation).slots.dress(weights)
    return weights


@contextlib.contextmanager
def _drawing_alike(invocation: Invocation, request: Request) -> Iterator[None]:
    """Each of the ranks that share a batch computes all of it."""
    context = invocation.context
    if context.ranks.batch_sharers == 1:
        yield
        return
    given = list(request.tensors.values())
    shapes, own = [x.shape for x in given], [invocation.draw_any_seed()]
    agreed = context.agreement.check("an eager forward", shapes, given, (), own)
    go_back = randomness.bookmark(invocation.device)
    randomness.seed_all(agreed.seeds[0], invocation.device)
    try:
        yield
    finally:
        go_back()


def _keep_edits(
    invocation: Invocation, weights: Sequence[torch.Tensor], before: torch.Tensor
) -> None:
    """All go on with rank 0's, as they do with buffers."""
    ranks, is_alone = invocation.context.ranks, invocation.is_alone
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
    invocation: Invocation, request: Request, on_failure: Callable[[], None]
) -> Iterator[dict[int, torch.Tensor]]:
    """For the block, the model has whole weights, which it gives by the ids of the
    parameters. If the block raises, all ranks do."""
    ranks, graph = invocation.context.ranks, _get_graph(invocation)
    weights, run = gather_weights(invocation), EagerRun(graph)
    before = summarize_bits(weights)
    try:
        with (
            settling_forwards(ranks, [run], (), (), invocation.is_alone),
            _drawing_alike(invocation, request),
        ):
            start = time.perf_counter()
            try:
                with holding(graph.slots, weights):
                    yield dict(
                        zip(map(id, graph.slots.parameters), weights, strict=True)
                    )
            except Exception as error:
                run.fail(error)
            finally:
                graph.note_time(time.perf_counter() - start)
    except Exception:
        # It may be a bad call that could not be traced, and the next one good.
        on_failure()
        raise
    _keep_edits(invocation, weights, before)
