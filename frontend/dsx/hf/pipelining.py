"""Runs the micro-batches of one of the Trainer's steps through a pipeline together."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dsx import memory
from dsx.accumulation import forward_backward
from dsx.engine import Engine


def _scale_loss(output: Any, factor: torch.Tensor) -> torch.Tensor:
    return (output["loss"] if isinstance(output, Mapping) else output[0]) * factor


def _count_rows(batch: Mapping[str, Any]) -> int:
    leaves = torch.utils._pytree.tree_leaves(batch)
    return next((len(x) for x in leaves if torch.is_tensor(x) and x.dim() > 0), 1)


def run_step(
    engine: Engine, batches: Sequence[dict[str, Any]], scale: float
) -> torch.Tensor:
    """The backward of `scale` times each batch's loss. Returns the sum of those,
    averaged over the data ranks."""
    ranks = engine.ranks
    rows = [_count_rows(batch) for batch in batches]
    own = torch.tensor(sum(rows), device="cpu")
    mean = int(ranks.gather(own, "the number of rows").sum()) / ranks.count
    # forward_backward weighs such losses by their rows, and the Trainer does not.
    factors = memory.upload([scale * mean / count for count in rows], ranks.device)
    pairs = zip(batches, factors.float().unbind(), strict=True)
    return forward_backward(engine.model, pairs, _scale_loss)
