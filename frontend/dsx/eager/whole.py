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
from dsx.capture.signals import CHANGES_PARAMETER
from dsx.capture.trace import NO_LOSS, find_loss, is_loss
from dsx.eager.running import EagerRun
from dsx.eager.settling import settling_forwards
from dsx.errors import Error
from dsx.outputs import gather_outputs
from dsx.prepared import Prepared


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
        versions = [weight._version for weight in weights if not weight.is_inference()]
        with holding(self._graph.slots, weights):
            output = self.forward(*self.args, **self.kwargs)
            if self.loss:
                output = self.loss["loss_fn"](output, self.loss["target"])
        names = (name for name, _ in self.invocation.engine.model.named_parameters())
        for name, weight, version in zip(names, weights, versions, strict=False):
            if weight._version != version:
                raise Error(CHANGES_PARAMETER.format(name))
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
        (seed,) = engine.agreement.check("an eager forward", shapes, given, (), own)
        go_back = randomness.bookmark(engine.ranks.device)
        randomness.seed_all(seed, engine.ranks.device)
        try:
            yield
        finally:
            go_back()

    def run(self) -> Any:
        engine, graph = self.invocation.engine, self._graph
        weights, run = self._gather_weights(), EagerRun(graph)
        try:
            with (
                settling_forwards(engine, [run], (), (), self.invocation.is_alone),
                self._drawing_alike(),
            ):
                start = time.perf_counter()
                try:
                    return self._compute(weights)
                except Exception as error:
                    run.failure = error
                finally:
                    graph.seconds = time.perf_counter() - start
        except Exception:
            # It may be a bad call that could not be traced, and the next one good.
            engine.withdraw(lambda each: each is graph)
            raise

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
