"""Attention under a boolean mask, in forms whose structure the compiler finds again."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

BreakHere = Callable[[str], None]


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    rows, groups, length, width = tensor.shape
    if groups == heads:
        return tensor
    repeated = tensor[:, :, None].expand(rows, groups, heads // groups, length, width)
    return repeated.reshape(rows, heads, length, width)


def compute_scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return query @ repeat_heads(key, query.shape[1]).transpose(2, 3) * scale


def weigh(
    scores: Tensor,
    value: Tensor,
    seen: Tensor | None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """A query that sees no key gives zeros."""
    keys = scores.shape[3]
    if seen is not None:
        zero = torch.zeros((), dtype=scores.dtype, device=scores.device)
        scores = scores + torch.where(seen, zero, torch.finfo(scores.dtype).min)
    if sinks is not None:
        column = sinks.to(scores.dtype).view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, column], 3)
    wide = torch.promote_types(scores.dtype, torch.float32)
    weights = scores.softmax(-1, dtype=wide)[..., :keys].to(value.dtype)
    if dropout:
        weights = functional.dropout(weights, dropout)
    output = weights @ repeat_heads(value, scores.shape[1])
    if seen is None or sinks is not None:
        return output
    return output * seen.to(output.dtype).amax(-1, keepdim=True)


def attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor | None,
    scale: float | None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if not softcap and sinks is None:
        return functional.scaled_dot_product_attention(
            query, key, value, seen, dropout, scale=scale, enable_gqa=True
        )
    scores = compute_scores(query, key, scale)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    return weigh(scores, value, seen, dropout, sinks)


def both(seen: Tensor | None, more: Tensor) -> Tensor:
    return more if seen is None else seen & more


def within(queries: Tensor, keys: Tensor, left: int, right: int) -> Tensor | None:
    """Of positions `[b, n]`. As in flash attention, a negative side is open."""
    queries, keys, seen = queries[:, None, :, None], keys[:, None, None, :], None
    # Not by operators, which the callers use with other numbers. All these calls count
    # as the model's one line, where a number that changes becomes an input.
    if left >= 0:
        seen = torch.sub(queries, left) <= keys
    return both(seen, keys <= torch.add(queries, right)) if right >= 0 else seen


def within_sequences(
    query: Tensor, key: Tensor, offsets: tuple[Tensor, Tensor], left: int, right: int
) -> Tensor:
    """For one row. A sequence's last query stands at its last key."""
    sequences, positions = [], []
    for tokens, starts in zip((query, key), offsets, strict=True):
        indices = torch.arange(tokens.shape[2], device=query.device)
        bounds = starts.to(query.device, torch.int64)
        own = torch.searchsorted(bounds[1:-1], indices, right=True)
        sequences.append(own)
        positions.append((indices - bounds[own + 1])[None])
    same = sequences[0][None, None, :, None] == sequences[1][None, None, None, :]
    return both(within(positions[0], positions[1], left, right), same)
