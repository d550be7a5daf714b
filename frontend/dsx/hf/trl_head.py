"""TRL's fused head as plain ops, which dsx chunks and splits by vocabulary."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsx.capture.session import is_on_stand_ins

_IGNORED = -100


def score_tokens(
    logits: Tensor, targets: Tensor, outputs: tuple[str, ...]
) -> tuple[Tensor | None, ...]:
    """In the order of TRL's kernel. None stands for what is not among `outputs`."""
    found = {}
    log_probs = -functional.cross_entropy(logits, targets, reduction="none")
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    weights = shifted.exp()
    total = weights.sum(-1)
    if "entropy" in outputs:
        found["entropy"] = total.log() - (weights * shifted).sum(-1) / total
    if "log_sum_sq_probs" in outputs:
        squares = weights.square().sum(-1)
        found["log_sum_sq_probs"] = (squares.log() - 2 * total.log()).detach()
    if "mean_logits" in outputs:
        found["mean_logits"] = logits.detach().mean(-1)
    if "is_top1" in outputs:
        # The first of the greatest, as argmax has it.
        columns = torch.arange(logits.shape[-1], device=logits.device)
        first = torch.where(shifted == 0, columns, logits.shape[-1]).amin(-1)
        found["is_top1"] = first == targets
    names = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    return log_probs, *map(found.get, names), None


class _Head:
    """Takes the place of TRL's autograd function, which eager PyTorch still runs."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def apply(self, *arguments: Any) -> Any:
        hidden, weight, bias, targets, temperature, _, cap, scale, *rest = arguments
        outputs, support_ids, score_ids, vocabulary = rest
        if not is_on_stand_ins() or support_ids is not None or score_ids is not None:
            return self._kernel.apply(*arguments)
        logits = functional.linear(hidden, weight, bias)
        logits = (logits if vocabulary is None else logits[:, :vocabulary]).float()
        if scale != 1:
            logits = logits * scale
        if cap is not None:
            logits = (logits / cap).tanh() * cap
        if temperature != 1:
            logits = logits / temperature
        return score_tokens(logits, targets, outputs)


def install() -> None:
    """Does nothing unless the script has imported one of TRL's trainers."""
    utils: Any = sys.modules.get("trl.trainer.utils")
    if utils is not None and not isinstance(utils._ChunkedLogProbFunction, _Head):
        utils._ChunkedLogProbFunction = _Head(utils._ChunkedLogProbFunction)
