"""The Accelerator as the Trainer needs it for a compiled model.

Its processes are the data ranks. The ranks that share a batch, under pp, sp or tp,
load the same rows and count as one.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import accelerate
import torch
from torch.utils._pytree import tree_leaves

from dsx.model.engine import Engine


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    engine: Engine

    def attach(self, engine: Engine) -> None:
        """The Trainer may build its model anew for each trial."""
        self.engine = engine

    @property
    def num_processes(self) -> int:
        return self.engine.ranks.data_count

    @property
    def process_index(self) -> int:
        return self.engine.ranks.data_index

    @property
    def dispatch_batches(self) -> bool | None:
        """The dispatcher would cut a batch over all ranks."""
        return super().dispatch_batches if self._has_own_batch else False

    @property
    def optimizer_step_was_skipped(self) -> bool:
        parameters = self.engine.parameters
        scale = parameters.loss_scale if parameters else None
        return scale is not None and scale.get_state()["skips_in_a_row"] > 0

    @property
    def _has_own_batch(self) -> bool:
        return self.engine.ranks.batch_sharers == 1

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if model is self.engine.model:
            return model
        return super().prepare_model(model, *args, **kwargs)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The wrapper is for a loss scale and for moving state, which dsx does."""
        return optimizer

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        # A collator may draw random numbers, as that of masked language models does.
        seed = data_loader.worker_init_fn
        if isinstance(seed, functools.partial) and "rank" in seed.keywords:
            seed = functools.partial(seed, rank=self.process_index)
            data_loader.worker_init_fn = seed
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """Only if the program has room for whole gradients."""
        parameters = self.engine.parameters
        with self.engine.scope.deferring(
            bool(parameters and parameters.keeps_deferred)
        ):
            yield

    def gather(self, tensor: Any) -> Any:
        ranks = self.engine.ranks
        mesh = (ranks.pipeline_count, ranks.data_count, ranks.team_count)

        def drop_copies(rows: torch.Tensor) -> torch.Tensor:
            by_rank = rows.unflatten(0, (*mesh, len(rows) // ranks.count))
            return by_rank[0, :, 0].flatten(0, 1).clone()

        whole = super().gather(tensor)
        if self._has_own_batch:
            return whole
        return accelerate.utils.recursively_apply(drop_copies, whole)

    def gather_for_metrics(
        self, input_data: Any, use_gather_object: bool = False
    ) -> Any:
        ranks = self.engine.ranks
        tensors = all(map(torch.is_tensor, tree_leaves(input_data)))
        as_objects = use_gather_object or not tensors
        if as_objects and ranks.index != ranks.data_index * ranks.team_count:
            input_data = []
        return super().gather_for_metrics(input_data, as_objects)
