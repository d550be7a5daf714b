"""Runs the micro-batches of one of the Trainer's steps through a pipeline together."""

from collections.abc import Sequence
from typing import Any

import torch

from dsx.model.accumulation import run_micro_batches
from dsx.model.engine import Engine


def run_step(
    engine: Engine, batches: Sequence[dict[str, Any]], scale: float
) -> torch.Tensor:
    """The backward of `scale` times each batch's loss. Returns the sum of those,
    averaged over the data ranks."""
    return run_micro_batches(engine, batches, None, scale / engine.ranks.data_count)
