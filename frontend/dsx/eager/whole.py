"""Runs a whole model eagerly, on the weights that its graph has gathered."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsx.capture import randomness
from dsx.capture.breaks.means import Means
from dsx.capture.breaks.quarantine import Quarantine
from dsx.capture.breaks.whole import WholeGraph, holding
from dsx.capture.trace import NO_LOSS, find_loss, is_loss
from dsx.eager.running import EagerRun
from dsx.eager.settling import settling_forwards
from dsx.errors import Error
from dsx.outputs import gather_outputs
from dsx.prepared import Prepared


def _summarize(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """A sum of each one's bits, since versions miss an edit through `.data`."""
    kinds = {1: torch.int8, 2: torch.int16}
    bits = (
        w.detach().reshape(-1).view(kinds.get(w.itemsize, torch.int32)) for w in weights
    )
    sums = [each.sum(dtype=each.dtype).long() for each in bits]
    return torch.stack(sums) if sums else torch.zeros(0)


@dataclasses.dataclass
class PreparedWhole(Prepared):
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The `loss_fn` and its `target`, if there is one.
    loss: dict[str, Any]

    @property
    def _graph(self) -> WholeGraph:
        graph = self.invocation.graph.captured
        assert isinstance(graph, WholeGraph)
        return graph

    def _gather_weights(self) -> list[torch.Tensor]:
        weights = gather_outputs(self.invocation.call([]))
        self._graph.slots.dress(weights)
        return weights

    def _compute(self, weights: Sequence[torch.Tensor]) -> Any:
        with holding(self._graph.slots, weights):
            output = self.forward(*self.args, **self.kwargs)
            if self.loss:
                output = self.loss["loss_fn"](output, self.loss["target"])
        if self.invocation.graph.loss_only:
            output = output if self.loss else find_loss(output)
            if not is_loss(output):
                raise Error(NO_LOSS)
        return output

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        """Each of the ranks that share a batch computes all of it."""
        engine = self.invocation.engine
        if engine.ranks.batch_sharers == 1:
            yield
            return
        given = [x for x in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(x)]
        shapes, own = [x.shape for x in given], [self.invocation.draw_any_seed()]
        agreed = engine.agreement.check("an eager forward", shapes, given, (), own)
        go_back = randomness.bookmark(engine.ranks.device)
        randomness.seed_all(agreed.seeds[0], engine.ranks.device)
        try:
            yield
        finally:
            go_back()

    def run(self) -> Any:
        engine, graph = self.invocation.engine, self._graph
        weights, run = self._gather_weights(), EagerRun(graph)
        before, result = _summarize(weights), None
        try:
            with (
                settling_forwards(engine, [run], (), (), self.invocation.is_alone),
                self._drawing_alike(),
            ):
                start = time.perf_counter()
                try:
                    result = self._compute(weights)
                except Exception as error:
                    run.failure = error
                finally:
                    graph.seconds = time.perf_counter() - start
        except Exception:
            # It may be a bad call that could not be traced, and the next one good.
            engine.withdraw(lambda each: each is graph)
            raise
        self._keep_edits(weights, before)
        return result

    def _keep_edits(
        self, weights: Sequence[torch.Tensor], before: torch.Tensor
    ) -> None:
        """All go on with rank 0's, as they do with buffers."""
        ranks, is_alone = self.invocation.engine.ranks, self.invocation.is_alone
        edited = _summarize(weights) != before
        if not is_alone:
            edited = ranks.gather(edited.byte(), "which parameters have changed")[0]
        for number in edited.nonzero().flatten().tolist():
            values = weights[number].detach().clone()
            if not is_alone:
                ranks.broadcast(values, "a parameter that the forward has changed")
            with torch.no_grad():
                self._graph.slots.parameters[number].copy_(values)

    def count_targets(self) -> torch.Tensor:
        """By a rehearsal, since the count must be known before the first backward."""
        engine, count = self.invocation.engine, None
        with torch.no_grad():
            weights = self._gather_weights()
        # The call itself will raise, on all ranks.
        with contextlib.suppress(Exception):
            with (
                Quarantine(engine.model, engine.ranks.device).entered(),
                Means() as means,
            ):
                count = means.get_count(self._compute(weights))
            self._graph.has_targets = count is not None
        if count is None:
            return torch.full((), math.nan, device=engine.ranks.device)
        return count.detach().to(engine.ranks.device)
