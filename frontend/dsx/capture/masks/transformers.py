"""Takes over transformers' flash and flex attention, at their registries."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsx.capture.masks.formulas import attend_masked, both, within, within_sequences
from dsx.capture.monkeypatch import patched


def _flash_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """transformers' interface. Its mask is `[b, k]`, and padding gives zeros."""
    left, right = (
        sliding_window
        if isinstance(sliding_window, tuple)
        else ((sliding_window or 0) - 1,) * 2
    )
    causal = module.is_causal if is_causal is None else is_causal
    right = 0 if causal else right
    rows, _, length, _ = query.shape
    offsets, ids = (more.get("cu_seq_lens_q"), more.get("cu_seq_lens_k")), None
    places = torch.arange(key.shape[2], device=query.device)[None]
    real = None
    if attention_mask is not None:
        real = attention_mask.bool()
        key, value = (each[:, :, : real.shape[1]] for each in (key, value))
        # A window counts the tokens that are not padding.
        is_windowed = left >= 0 or right > 0
        places = real.cumsum(1) if is_windowed else places[:, : real.shape[1]]
    elif offsets[0] is not None and offsets[1] is not None:
        query, key, value = (
            each.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)
            for each in (query, key, value)
        )
        seen = within_sequences(query, key, (offsets[0], offsets[1]), left, right)
        output = attend_masked(
            query, key, value, seen, scaling, dropout, softcap, s_aux
        )
        return output[0].transpose(0, 1).unflatten(0, (rows, length)), None
    else:
        ids = more.get("position_ids")
    is_square = length == key.shape[2]
    own = places if is_square else torch.arange(length, device=query.device)[None]
    if not is_square:
        own = own - (length - 1) + places[:, -1:]
    allowed = within(own, places, left, right)
    if real is not None:
        allowed = both(allowed, real[:, None, None, :])
    if ids is not None and ids.dim() == 2 and is_square and rows == 1:
        documents = (ids == ids.amin()).cumsum(1)
        same = documents[:, None, :, None] == documents[:, None, None, :]
        allowed = both(allowed, same)
    output = attend_masked(query, key, value, allowed, scaling, dropout, softcap, s_aux)
    output = output.transpose(1, 2)
    if real is not None and (is_square or (causal and length > 1)):
        output = output * (real if is_square else real[:, -length:])[:, :, None, None]
    return output.contiguous(), None


def patch_transformers(
    modeling: Any, masking: Any, is_active: Callable[[], bool], reads_values: bool
) -> Iterator[Any]:
    """A call may turn eager between a mask and its use, so each mask suits the
    library's own function too."""

    def flash_mask(kv_length: int, attention_mask: Any = None, **_: Any) -> Any:
        """A mask of ones is none, so that packed documents are told apart. The
        length of a selection, unlike a tensor's truth, is no graph break."""
        if attention_mask is None:
            return None
        mask = attention_mask[:, -kv_length:]
        if mask.is_meta or not reads_values or mask.shape[1] != kv_length:
            return mask
        return None if mask.nonzero().shape[0] == mask.numel() else mask

    def flex_mask(dtype: torch.dtype = torch.float32, **kwargs: Any) -> Tensor:
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        seen = masking.sdpa_mask(**kwargs | skips)
        zero = torch.zeros((), dtype=dtype, device=seen.device)
        return torch.where(seen, zero, -math.inf)

    def flex_attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **more: Any
    ) -> Any:
        if not torch.is_tensor(mask) or more.get("position_bias") is not None:
            return functions["flex_attention"](module, query, key, value, mask, **more)
        scale, cap, sinks = (more.get(n) for n in ("scaling", "softcap", "s_aux"))
        mask = mask[..., : key.shape[2]]
        if not cap and sinks is None:
            output = attend_masked(query, key, value, mask, scale)
        else:
            output = attend_masked(query, key, value, mask == 0, scale, 0.0, cap, sinks)
        return output.transpose(1, 2).contiguous(), None

    def if_active(own: Any, theirs: Callable[..., Any]) -> Any:
        return lambda *args, **kwargs: (own if is_active() else theirs)(*args, **kwargs)

    functions = dict(modeling.ALL_ATTENTION_FUNCTIONS)
    for registry, replacements in (
        (
            modeling.ALL_ATTENTION_FUNCTIONS,
            {
                "flash_attention_forward": _flash_attention,
                "flex_attention_forward": flex_attention,
            },
        ),
        (
            masking.ALL_MASK_ATTENTION_FUNCTIONS,
            {"flash_attention_mask": flash_mask, "flex_attention_mask": flex_mask},
        ),
    ):
        own = {
            name: if_active(replacements[theirs.__name__], theirs)
            for name, theirs in registry.items()
            if getattr(theirs, "__name__", "") in replacements
            and theirs.__module__.startswith("transformers.")
        }
        yield patched(registry, "_local_mapping", registry._local_mapping | own)
