"""Gradient accumulation: several micro-batches with the gradient of one batch.

The Python of all micro-batches runs first, in turn, since a term's weight may depend on
counts in later ones. Their programs follow.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dsx.capture import Request
from dsx.capture.loss_weights import Counts, Totals
from dsx.capture.monkeypatch import assigned
from dsx.capture.terms import SAMPLES_OR_VIEWS
from dsx.distributed.hashing import digest
from dsx.errors import Error
from dsx.execution.eager.status_sync import MisfitError
from dsx.execution.invocation import is_evaluating
from dsx.execution.prepared import Prepared
from dsx.model.calls import ModuleCall
from dsx.model.engine import Engine
from dsx.model.entry import find_forward
from dsx.model.loss_parameters import averaging, share_parameters
from dsx.model.micro_batches import MicroBatch, make_idle, rehearse_counts
from dsx.model.reproducibility import Reproduction, refuse
from dsx.model.waves import Waves
from dsx.state.backward_pass import backward_pass

LossFunction = Callable[[Any, Any], Tensor]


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


def _read_items(
    micro_batches: Iterable[Any], loss_fn: LossFunction | None
) -> list[Any]:
    if isinstance(micro_batches, Mapping):
        raise Error("dsx.forward_backward takes a list of batches; pass [batch]")
    items = (_read_item(item, loss_fn) for item in micro_batches)
    if type(micro_batches) in (list, tuple):
        return list(items)
    # What yields them may fill the same tensors again.
    copy = functools.partial(tree_map_only, Tensor, Tensor.clone)
    return [
        (copy(a), copy(k), loss and {**loss, "target": copy(loss["target"])})
        for a, k, loss in items
    ]


def _list_keys(groups: Iterable[Iterable[str]]) -> list[str]:
    return sorted({key for group in groups for key in group})


def _find_rows_per_item(requests: list[Request]) -> int:
    """A digest of that ratio, or -1 if it varies. While it is the same, it makes no
    difference to the shares whether a list holds the samples."""
    ratios = {
        request.rows / len(lists[0]) if (lists := request.list_items()) else 0
        for request in requests
    }
    return abs(digest(ratios.pop())) if len(ratios) == 1 else -1


class _Step:
    """With a `factor`, that is the weight of each micro-batch's whole loss."""

    def __init__(
        self, engine: Engine, requests: list[Request], factor: float | None
    ) -> None:
        self._engine, self._ranks = engine, engine.ranks
        self._requests, self._factor = requests, factor
        self._started: list[MicroBatch] = []
        self._totals = Totals([], torch.zeros(0))
        self._rows = 1.0
        # A rank that runs out keeps its peers company, at no weight.
        self._count = len(requests)
        self._is_uneven = False
        self.waves = Waves(engine, requests)
        self._reproduction = engine.reproduction

    def _start_next(self) -> None:
        engine, started = self._engine, self._started
        if len(started) >= len(self._requests):
            started.append(make_idle(started[len(self._requests) - 1]))
            return
        request = self._requests[len(started)]
        call = ModuleCall(engine, engine.entries.root, request, True, self._catch_up)
        if self._reproduction is not None:
            self._start_reproducibly(self._reproduction, call, request)
            return
        result = self.waves.run(len(started)) if self.waves.is_on else call.prepare()
        started.append(MicroBatch(result, request))

    def _start_reproducibly(
        self, reproduction: Reproduction, call: ModuleCall, request: Request
    ) -> None:
        seed = reproduction.seed_micro_batch(len(self._started))
        result = call.prepare()
        self._started.append(MicroBatch(result, request))
        if isinstance(result, Prepared):
            result.invocation.given_seed = seed
        if not torch.is_grad_enabled():
            return
        with self._ranks.sharing_errors():
            if not isinstance(result, Prepared):
                record = self._engine.entries.root.eager
                why = f", as {record.cause.reason}" if record else ""
                raise refuse(
                    f"the model's own forward runs eagerly{why}. Autograd then adds "
                    "up its gradients",
                    "move that code into a submodule",
                )
            reproduction.check(result)

    def _has_eager(self) -> bool:
        return any(batch.is_eager for batch in self._started)

    def _start_until_eager(self, count: int) -> None:
        """None of those that have started so far is eager."""
        started = self._started
        while len(started) < count and not (started and started[-1].is_eager):
            self._start_next()

    def _catch_up(self) -> None:
        """A micro-batch that turns eager needs what the earlier ones leave behind."""
        for batch in self._started:
            batch.run_early()

    def start(self) -> list[Tensor]:
        """The result has the parameters that the loss has besides the model's."""
        self._start_until_eager(len(self._requests))
        started, ranks = self._started, self._ranks
        others = list({id(p): p for b in started for p in b.list_parameters()}.values())
        own = [
            len(self._requests),
            sum(request.rows for request in self._requests),
            self._reproduction is None and any(batch.writes for batch in started),
            digest(_list_keys(batch.counts for batch in started)),
            self._has_eager(),
            len(others),
            any(t.is_by_rows for batch in started for t in batch.terms),
            _find_rows_per_item(self._requests),
        ]
        facts = ranks.gather(torch.tensor(own, device="cpu"), "the micro-batch counts")
        counts, rows, writes, digests, eager, sizes, by_rows, ratios = facts.T.tolist()
        if min(counts) == 0 or (any(writes) and min(counts) != max(counts)):
            raise Error(
                f"the ranks have {counts} micro-batches. Each needs at least one, and "
                "a model that updates buffers needs the same number on all"
            )
        if min(sizes) != max(sizes):
            raise Error(
                f"the ranks' losses use {sizes} parameters that are not the model's; "
                "use the same on all, or make them a part of the model"
            )
        if any(by_rows) and (min(ratios) < 0 or min(ratios) != max(ratios)):
            raise Error(
                "a term of the loss is weighted by rows, but the first tensor is in a "
                f"list, {SAMPLES_OR_VIEWS}"
            )
        # All ranks that share a batch have counted it.
        self._count, self._rows = max(counts), sum(rows) / ranks.batch_sharers
        self._is_uneven, is_alike = min(counts) < self._count, len(set(digests)) == 1
        if any(eager) and not all(eager):
            evaluates = is_evaluating(self._engine.model)
            ranks.negotiator.note_divergence(ranks.model, 0, evaluates)
        self._totals = self._count_all(any(eager), is_alike)
        return others

    def _list_later_counts(self) -> list[Counts]:
        """Those of the micro-batches after one that has run eagerly."""
        rest = self._requests[len(self._started) :]
        if self.waves.counts is not None:
            return self.waves.counts[len(self._started) :]
        if torch.is_grad_enabled():
            rehearsed = rehearse_counts(self._engine, rest)
            if rehearsed is not None:
                return rehearsed
        # Or else all forwards come first, which takes the memory of one large batch.
        while len(self._started) < self._count:
            self._start_next()
        return []

    def _count_all(self, is_eager: bool, is_alike: bool) -> Totals:
        """`is_alike` says that the ranks have the same keys so far. The totals stay on
        the device, where the targets are counted."""
        ranks, label = self._ranks, "the counts in the loss"
        has_more = is_eager and self._count > 1 and self._factor is None
        later = self._list_later_counts() if has_more else []
        counts = [*(batch.counts for batch in self._started), *later]
        keys = _list_keys(counts)
        if has_more or not is_alike:
            keys = _list_keys(ranks.exchange(keys, label))
        shape = len(counts), len(keys)
        own = torch.zeros(shape, dtype=torch.float64, device=ranks.device)
        if not keys:
            return Totals(keys, own.sum(0))
        for row, each in zip(own, counts, strict=True):
            for key, count in each.items():
                row[keys.index(key)] += count
        return Totals(keys, self._add_up(own, label))

    def _add_up(self, own: Tensor, label: str) -> Tensor:
        """Over all ranks, given a row for each of this rank's micro-batches."""
        if self._reproduction is not None:
            return self._reproduction.add_up(own, label)
        ranks = self._ranks
        return ranks.gather(own.sum(0), label).sum(0) / ranks.batch_sharers

    @property
    def _seed_factor(self) -> int:
        """The weights already average over the data ranks. So do the programs, unless
        they are reproducible."""
        return self._ranks.data_count if self._reproduction is None else 1

    def _get(self, number: int) -> MicroBatch:
        while len(self._started) <= number:
            self._start_next()
        batch = self._started[number]
        if self._is_uneven and not batch.is_eager:
            batch.get_prepared().invocation.gather_at_once()
        batch.weigh(self._totals, batch.rows / (self._rows or 1), self._factor)
        return batch

    def _take_back(self, first: int, error: MisfitError) -> None:
        self._engine.entries.root.cache.learn(error.misfits)
        if (context := self._engine.context) and (sums := context.sums):
            if sums.is_open and (sums.has_served or first > 0):
                raise refuse(
                    f"{error}. That needs another graph than earlier micro-batches "
                    "had, and which those are varies",
                    "give that module results of the same kind in each call",
                )
            sums.clear()
        while len(self._started) > first:
            self._started.pop().take_back(error)

    def _run_pipelined(self) -> tuple[Tensor, Tensor] | None:
        """The losses and their weights. None if the micro-batches have to go through
        the stages one at a time."""
        engine = self._engine
        while engine.pipeline is not None and not self._has_eager():
            self._start_until_eager(self._count)
            batches = [self._get(number) for number in range(len(self._started))]
            waits = any(
                later.needs(b)
                for n, b in enumerate(batches)
                for later in batches[n + 1 :]
            )
            if waits or self._has_eager():
                return None
            weights = torch.stack([batch.weight for batch in batches])
            cotangents = (weights * self._seed_factor).unbind()
            try:
                losses = engine.pipeline.run_step(
                    [b.get_prepared() for b in batches], cotangents
                )
            except MisfitError as error:
                self._take_back(0, error)
                earlier = any(p.grad is not None for p in engine.model.parameters())
                if earlier and torch.is_grad_enabled():
                    raise Error(
                        f"{error}, which has spoilt the gradients of this step and "
                        "those that it added to. Call zero_grad() and repeat the "
                        "step, which dsx will compile with a wider graph break"
                    ) from None
                continue
            return None if losses is None else (losses, weights)
        return None

    def _run_in_turn(self) -> tuple[Tensor, Tensor]:
        """With gradients on, each backward runs before the next forward."""
        engine, number = self._engine, 0
        losses, weights = torch.empty(0), self._totals.values.new_zeros(self._count)
        while number < self._count:
            batch = self._get(number)
            try:
                loss = batch.run()
            except MisfitError as error:
                self._take_back(number, error)
                continue
            if loss is None:
                number += 1
                continue
            losses = losses if number else loss.new_zeros(self._count)
            losses[number], weights[number] = loss.detach(), batch.weight
            number += 1
            keeps = engine.can_defer
            if torch.is_grad_enabled():
                seed = (batch.weight * self._seed_factor).to(loss)
                shares = bool(self.waves.list_shared(number - 1, loss))
                with engine.scope.deferring(keeps and number < self._count):
                    loss.backward(seed, retain_graph=shares)
            del loss
            self.waves.finish(number - 1, keeps)
        return losses, weights

    def run(self) -> Tensor:
        """The loss over all ranks."""
        engine, trains = self._engine, torch.is_grad_enabled()
        with backward_pass() if trains else contextlib.nullcontext():
            engine.trained.note_backward()
            with self._summing() if trains else contextlib.nullcontext():
                losses, weights = self._run_pipelined() or self._run_in_turn()
        engine.end_step(self._started[0].terms)
        # The mean over no targets is NaN.
        terms = (losses.to(weights) * weights).masked_fill(weights == 0, 0)
        loss = self._add_up(terms, "the loss")
        loss = loss.to(torch.promote_types(losses.dtype, torch.float32))
        if trains and engine.context and engine.context.journal:
            engine.context.journal.note_loss(loss)
        return loss

    @contextlib.contextmanager
    def _summing(self) -> Iterator[None]:
        """Around the backwards. A reproducible step has its gradients only at its end,
        and holds none back."""
        context = self._engine.context
        if self._reproduction is None or context is None or context.sums is None:
            yield
            return
        with (
            context.sums.opened(self._reproduction.micro_batches),
            assigned(context.scope, "is_deferring", False),
        ):
            yield
            with torch.no_grad():
                self._started[0].get_prepared().invocation.round_sums()

    def abandon(self) -> None:
        for batch in self._started:
            batch.abandon()


def run_micro_batches(
    engine: Engine,
    micro_batches: Iterable[Any],
    loss_fn: LossFunction | None,
    factor: float | None = None,
) -> Tensor:
    """With a `factor`, that is the weight of each micro-batch's whole loss."""
    with engine.ranks.sharing_errors():
        if engine.scope.is_gathered:
            raise Error("dsx.forward_backward cannot run inside dsx.gathered")
        items = _read_items(micro_batches, loss_fn)
    if isinstance(loss_fn, torch.nn.Module):
        share_parameters(engine.ranks, list(loss_fn.parameters()))
    with engine.calling(with_peers=True), contextlib.ExitStack() as stack:
        forward = find_forward(engine).original
        requests = [
            engine.make_request(forward, a, k, True, is_weighted=factor is None, **loss)
            for a, k, loss in items
        ]
        engine.begin_step(requests)
        if engine.reproduction is not None:
            stack.enter_context(engine.reproduction.stepping(len(requests)))
        step = _Step(engine, requests, factor)
        try:
            with step.waves.running(), averaging(engine.ranks, step.start()):
                return step.run()
        except BaseException:
            step.abandon()
            raise
