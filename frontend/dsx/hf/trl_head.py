"""TRL's fused head as plain ops, which dsx chunks and splits by vocabulary."""

import functools
import sys
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsx.capture.monkeypatch import patched
from dsx.capture.session import is_on_stand_ins
from dsx.versions import require_version

_IGNORED = -100
# What the kernel gives besides `log_probs`, in its order.
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def score_tokens(
    logits: Tensor, targets: Tensor, wanted: tuple[str, ...]
) -> list[Tensor | None]:
    """Each row's `log_probs`, then its statistics, with None for those not `wanted`.

    Rows are only ever summed, so that tp need not gather them. The sums are zero
    without a target, which lets the compiler leave such tokens out."""
    losses = functional.cross_entropy(logits, targets, reduction="none")
    labelled, words = (targets != _IGNORED)[:, None], logits.shape[1]
    columns = torch.arange(words, device=logits.device)

    def add_up(terms: Tensor) -> Tensor:
        return torch.where(labelled, terms, 0).sum(1)

    own = add_up(torch.where(columns == targets[:, None], logits, 0))[:, None]
    log_probs = torch.where(labelled, logits - (own + losses[:, None]), 0)
    found = {}
    if "entropy" in wanted:
        found["entropy"] = -add_up(log_probs.exp() * log_probs)
    with torch.no_grad():
        if "log_sum_sq_probs" in wanted:
            found["log_sum_sq_probs"] = add_up((2 * log_probs).exp()).log()
        if "mean_logits" in wanted:
            found["mean_logits"] = add_up(logits) / words
        if "is_top1" in wanted:
            # Of equals, the first wins.
            wins = (logits > own) | ((logits == own) & (columns < targets[:, None]))
            found["is_top1"] = add_up(wins.to(logits.dtype)) == 0
    return [-losses, *map(found.get, _STATISTICS)]


def _apply(targets: Tensor, hidden: Tensor, *arguments: Any) -> Any:
    """In the place of TRL's kernel, whose own targets no longer tell the padding."""
    weight, bias, _, temperature, _, cap, scale, wanted, _, _, words = arguments
    logits = functional.linear(hidden, weight, bias)
    logits = (logits if words is None else logits[:, :words]).float()
    if scale != 1:
        logits = logits * scale
    if cap is not None:
        logits = (logits / cap).tanh() * cap
    if temperature != 1:
        logits = logits / temperature
    return *score_tokens(logits, targets.flatten(), wanted), None


def _wrap_forward(model: Any, utils: Any) -> None:
    fused = model.forward.__func__

    @functools.wraps(fused)
    def forward(module: Any, *args: Any, **keywords: Any) -> Any:
        has_ids = any(keywords.get(k) is not None for k in ("support_ids", "score_ids"))
        if has_ids or not (keywords.get("fused_lm_head") and is_on_stand_ins()):
            return fused(module, *args, **keywords)
        # The labels are shifted, and not the hidden states, so that padding can go.
        shifts = keywords.get("shift_labels") is None
        if shifts:
            padded = functional.pad(keywords["labels"], (0, 1), value=_IGNORED)
            keywords["shift_labels"] = padded[:, 1:]
        kernel = types.SimpleNamespace(
            apply=functools.partial(_apply, keywords["shift_labels"])
        )
        with (
            patched(utils, "_ChunkedLogProbFunction", kernel),
            patched(utils, "_use_triton", lambda device: False),
        ):
            output = fused(module, *args, **keywords)
        for name in ("log_probs", "label_mask", *_STATISTICS) if shifts else ():
            if name in output:
                output[name] = output[name][:, :-1]
        return output

    model.forward = types.MethodType(forward, model)


def install() -> None:
    """Does nothing unless the script has imported one of TRL's trainers."""
    utils: Any = sys.modules.get("trl.trainer.utils")
    if utils is None:
        return
    require_version("trl")
    original = utils.add_fused_lm_head

    def add_head(model: Any, *args: Any, **keywords: Any) -> None:
        original(model, *args, **keywords)
        _wrap_forward(model, utils)

    for name, module in list(sys.modules.items()):
        imports = name.startswith("trl.") and module is not utils
        if imports and vars(module).get("add_fused_lm_head") is original:
            vars(module)["add_fused_lm_head"] = add_head
