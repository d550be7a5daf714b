"""`dsx.forward_backward`: several micro-batches with the gradient of one batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsx import memory
from dsx.compiled_graph import count_rows
from dsx.eager.settling import MisfitError
from dsx.eager.whole import PreparedWhole
from dsx.engine import Engine, get_engine
from dsx.errors import Error
from dsx.prepared import Prepared

LossFunction = Callable[[Any, Any], torch.Tensor]


def _read_item(
    item: Any, loss_fn: LossFunction | None
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """A micro-batch as the model's arguments and keywords, and the loss's."""
    if loss_fn is None:
        if not isinstance(item, Mapping):
            raise Error(
                "each micro-batch must be a dict of the model's keywords, not "
                f"{type(item).__name__}; for (inputs, target) pairs, pass loss_fn"
            )
        return (), dict(item), {}
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise Error("with loss_fn, each micro-batch must be a pair (inputs, target)")
    inputs, target = item
    loss = {"loss_fn": loss_fn, "target": target}
    if isinstance(inputs, Mapping):
        return (), dict(inputs), loss
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}, loss


def count_elements(batch: Any) -> int:
    return sum(x.numel() for x in tree_leaves(batch) if isinstance(x, torch.Tensor))


def _prepare(engine: Engine, items: Sequence[Any]) -> list[Prepared]:
    order = list(range(len(items)))
    # `auto` plans for the first that it sees.
    if engine.choose_options is not None:
        order.sort(key=lambda index: -count_elements(items[index]))
    calls = {}
    for index in order:
        args, kwargs, loss = items[index]
        calls[index] = engine.prepare(args, kwargs, loss_only=True, **loss)
    return [calls[index] for index in range(len(items))]


def _count_targets(
    engine: Engine, calls: list[Prepared], idle: int
) -> tuple[torch.Tensor, Any] | None:
    """Those of each call and of all ranks, if the loss is a mean over them."""
    counts = torch.stack([call.count_targets().double() for call in calls])
    is_eager = isinstance(calls[-1], PreparedWhole)
    # Counting then gathers the weights, which takes all ranks.
    for _ in range(idle if is_eager else 0):
        calls[-1].count_targets()
    total = engine.ranks.gather(counts.sum(), "the number of targets").sum()
    return None if is_eager and total.isnan() else (counts, total)


def _plan_steps(
    engine: Engine, calls: list[Prepared], rows: list[int]
) -> tuple[list[Prepared], torch.Tensor]:
    """The calls to make, and each one's share of the weight over all ranks. The
    shares stay on the device, where the targets are counted."""
    graphs = [call.invocation.graph for call in calls]
    has_targets = all(graph.captured.has_targets for graph in graphs)
    writes = any(graph.written_inputs for graph in graphs)
    own = [len(calls), has_targets, sum(rows), writes]
    facts = engine.ranks.gather(
        torch.tensor(own, dtype=torch.float64, device="cpu"), "the micro-batch counts"
    )
    counts = [int(count) for count in facts[:, 0]]
    _, with_targets, all_rows, any_writes = facts.sum(0).tolist()
    if min(counts) == 0 or (any_writes and min(counts) != max(counts)):
        raise Error(
            f"the ranks have {counts} micro-batches. Each needs at least one, and a "
            "model that updates buffers needs the same number on all"
        )
    # A rank that runs out keeps its peers company, at no weight.
    idle = max(counts) - len(calls)
    found = _count_targets(engine, calls, idle) if with_targets == len(counts) else None
    weights, total = found or (memory.upload(rows, engine.ranks.device), all_rows)
    # All ranks that share a batch have counted it.
    total = total / engine.ranks.batch_sharers
    shares = torch.nn.functional.pad((weights / total).nan_to_num(0), (0, idle))
    return calls + calls[-1:] * idle, shares


def _run_in_turn(
    engine: Engine, calls: Sequence[Prepared], cotangents: Sequence[torch.Tensor]
) -> torch.Tensor:
    """The loss of each call. With gradients on, its backward runs before the next."""
    assert engine.parameters is not None
    outside = engine.deferring
    losses = torch.empty(0)
    try:
        for number, (call, cotangent) in enumerate(zip(calls, cotangents, strict=True)):
            loss = call.run()
            if number == 0:
                losses = loss.new_empty(len(calls))
            losses[number] = loss.detach()
            if torch.is_grad_enabled():
                more = engine.parameters.keeps_deferred and number + 1 < len(calls)
                engine.deferring = outside or more
                loss.backward(cotangent.to(loss))
    finally:
        engine.deferring = outside
    return losses


def _run(
    engine: Engine, calls: Sequence[Prepared], cotangents: Sequence[torch.Tensor]
) -> torch.Tensor:
    if engine.pipeline is None or any(type(c) is PreparedWhole for c in calls):
        return _run_in_turn(engine, calls, cotangents)
    try:
        return engine.pipeline.run_step(calls, cotangents)
    except MisfitError as error:
        engine.learn(error.misfits)
        earlier = any(p.grad is not None for p in engine.model.parameters())
        if earlier and torch.is_grad_enabled():
            raise Error(
                f"{error}, which has spoilt the gradients of this step and those that "
                "it added to. Call zero_grad() and repeat the step, which dsx will "
                "compile with a wider graph break"
            ) from None
    again = {id(call): call.again() for call in calls}
    return _run(engine, [again[id(call)] for call in calls], cotangents)


def forward_backward(
    model: torch.nn.Module,
    micro_batches: Iterable[Any],
    loss_fn: LossFunction | None = None,
) -> torch.Tensor:
    """Runs a whole step's forwards and backwards, and returns the loss over all ranks.

    Each micro-batch is a dict of the model's keywords, or with `loss_fn` a pair
    `(inputs, target)` whose loss is `loss_fn(output, target)`. It counts by its share
    of all targets where the loss is a mean cross-entropy, otherwise by its share of
    rows. Under `torch.no_grad()` this only evaluates. With `pp`, the micro-batches go
    through the stages by the schedule, and all ranks of a pipeline pass the same ones.
    """
    engine = get_engine(model, "forward_backward")
    with engine.ranks.sharing_errors():
        if engine.gathered:
            raise Error("dsx.forward_backward cannot run inside dsx.gathered")
        if isinstance(micro_batches, Mapping):
            raise Error("dsx.forward_backward takes a list of batches; pass [batch]")
        items = [_read_item(item, loss_fn) for item in micro_batches]
    engine.micro_batches = len(items)
    ranks = engine.ranks
    with engine.buffers.around_forward(with_peers=True):
        calls = _prepare(engine, items)
        rows = [count_rows(tree_leaves(item)) for item in items]
        calls, shares = _plan_steps(engine, calls, rows)
        # The program averages over the data ranks, and the shares already do.
        cotangents = (shares * ranks.data_count).unbind()
        losses = _run(engine, calls, cotangents)
    terms = losses.to(shares) * shares
    # The mean over no targets is NaN.
    summed = terms.masked_fill(shares == 0, 0).sum() / ranks.batch_sharers
    whole = ranks.gather(summed, "the loss").sum()
    return whole.to(torch.promote_types(losses.dtype, torch.float32))
