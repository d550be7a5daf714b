"""`dsx.forward_backward`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dsx.model.accumulation import LossFunction, run_micro_batches
from dsx.model.engine import get_engine


def forward_backward(
    model: torch.nn.Module,
    micro_batches: Iterable[Any],
    loss_fn: LossFunction | None = None,
) -> Tensor:
    """Runs a whole step's forwards and backwards, and returns the loss over all ranks.

    Each micro-batch is a dict of the model's keywords, or with `loss_fn` a pair
    `(inputs, target)` whose loss is `loss_fn(output, target)`. The gradient is that of
    one large batch: each term of the loss is weighted by the count that it divides by,
    a sum is not weighted, and any other term is weighted by rows. Under
    `torch.no_grad()` this only evaluates. With `pp`, the micro-batches go through the
    stages by the schedule, and all ranks of a pipeline pass the same ones.
    """
    return run_micro_batches(
        get_engine(model, "forward_backward"), micro_batches, loss_fn
    )
