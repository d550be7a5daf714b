"""Puts flash, flex and variable-length attention in terms of masks, whose structure
the compiler then finds again. So they are captured, and run on any device."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dsx.capture.monkeypatch import patched
from dsx.capture.numbers import find_stem

BreakHere = Callable[[str], None]


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    rows, groups, length, width = tensor.shape
    if groups == heads:
        return tensor
    repeated = tensor[:, :, None].expand(rows, groups, heads // groups, length, width)
    return repeated.reshape(rows, heads, length, width)


def _score(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return query @ _repeat_heads(key, query.shape[1]).transpose(2, 3) * scale


def _weigh(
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
    output = weights @ _repeat_heads(value, scores.shape[1])
    if seen is None or sinks is not None:
        return output
    return output * seen.to(output.dtype).amax(-1, keepdim=True)


def _attend(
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
    scores = _score(query, key, scale)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    return _weigh(scores, value, seen, dropout, sinks)


def _both(seen: Tensor | None, more: Tensor) -> Tensor:
    return more if seen is None else seen & more


def _within(queries: Tensor, keys: Tensor, left: int, right: int) -> Tensor | None:
    """Of positions `[b, n]`. As in flash attention, a negative side is open."""
    queries, keys, seen = queries[:, None, :, None], keys[:, None, None, :], None
    # Not by operators, which the callers use with other numbers. All these calls count
    # as the model's one line, where a number that changes becomes an input.
    if left >= 0:
        seen = torch.sub(queries, left) <= keys
    return _both(seen, keys <= torch.add(queries, right)) if right >= 0 else seen


def _within_sequences(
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
    return _both(_within(positions[0], positions[1], left, right), same)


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
        seen = _within_sequences(query, key, (offsets[0], offsets[1]), left, right)
        output = _attend(query, key, value, seen, scaling, dropout, softcap, s_aux)
        return output[0].transpose(0, 1).unflatten(0, (rows, length)), None
    else:
        ids = more.get("position_ids")
    is_square = length == key.shape[2]
    own = places if is_square else torch.arange(length, device=query.device)[None]
    if not is_square:
        own = own - (length - 1) + places[:, -1:]
    allowed = _within(own, places, left, right)
    if real is not None:
        allowed = _both(allowed, real[:, None, None, :])
    if ids is not None and ids.dim() == 2 and is_square and rows == 1:
        documents = (ids == ids.amin()).cumsum(1)
        same = documents[:, None, :, None] == documents[:, None, None, :]
        allowed = _both(allowed, same)
    output = _attend(query, key, value, allowed, scaling, dropout, softcap, s_aux)
    output = output.transpose(1, 2)
    if real is not None and (is_square or (causal and length > 1)):
        output = output * (real if is_square else real[:, -length:])[:, :, None, None]
    return output.contiguous(), None


class _UnsupportedError(Exception):
    pass


class _Pointwise(TorchFunctionMode):
    """Flex attention's functions are written for single scores and indices. On whole
    tensors they mean the same only as long as they keep to these calls."""

    _OTHERS = frozenset(
        {"get", "to", "float", "long", "int", "bool", "dim", "and", "or", "xor"}
        | {"invert", "truediv", "floordiv", "mod", "tensor", "full_like", "ones_like"}
    )

    def __init__(self) -> None:
        super().__init__()
        self.stems: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.stems.add(stem := find_stem(func.__name__))
        if stem == "getitem":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            is_fine = len(indices) == args[0].dim() and all(
                isinstance(each, Tensor | int) for each in indices
            )
        elif stem in ("new_ones", "new_zeros"):
            is_fine = args[1] == ()
        else:
            op = getattr(torch.ops.aten, stem, None)
            is_fine = stem in self._OTHERS or (
                isinstance(op, torch._ops.OpOverloadPacket)
                and all(
                    torch.Tag.reduction not in getattr(op, name).tags
                    for name in op.overloads()
                )
                and any(
                    torch.Tag.pointwise in getattr(op, name).tags
                    for name in op.overloads()
                )
            )
        if not is_fine:
            raise _UnsupportedError(f"`{func.__name__}`")
        return func(*args, **(kwargs or {}))


def _apply(
    function: Callable[..., Tensor], shape: Sequence[int], device: Any, *scores: Tensor
) -> tuple[Tensor, set[str]]:
    """A `mask_mod`, or with the scores a `score_mod`, for all indices. And the names
    of what it has called."""
    indices = [
        torch.arange(size, device=device).view(
            [-1 if each == dim else 1 for each in range(4)]
        )
        for dim, size in enumerate(shape)
    ]
    mode = _Pointwise()
    with mode:
        return function(*scores, *indices), mode.stems


def _patch_block_masks(flex: Any) -> Iterator[Any]:
    """Below `create_block_mask`. One block for all is a true mask, if a slow one."""
    create_mask = flex.create_mask

    def create(function: Any, *sizes: Any, **named: Any) -> Any:
        if sys._getframe(1).f_code is flex.create_block_mask.__code__:
            return sizes[-1]
        return create_mask(function, *sizes, **named)

    def cover(devices: Any, mask_mod: Any, lengths: Any, *_: Any) -> Any:
        count = torch.ones((1, 1, 1), dtype=torch.int32, device=devices[0])
        blocks = count, torch.zeros_like(count)[None], None, None
        size = flex._LARGE_SPARSE_BLOCK_SIZE
        return flex.BlockMask(lengths, *blocks, *blocks, (size, size), mask_mod)

    def allow_all(query: Tensor, key: Tensor) -> Any:
        return cover([query.device], flex.noop_mask, (query.shape[2], key.shape[2]))

    yield patched(flex, "_create_empty_block_mask", allow_all)
    yield patched(flex, "create_mask", create)
    yield patched(flex, "_convert_mask_to_block_mask", lambda x, **_: (x, None))
    yield patched(flex, "_create_sparse_block_from_block_mask", cover)


def _patch_flex(flex: Any, break_here: BreakHere) -> Iterator[Any]:
    """Below `flex_attention`, which scripts import by name."""
    originals = {
        name: getattr(flex, name)
        for name in ("flex_attention_hop", "_apply_kernel_options")
    }
    settings: list[Any] = []

    def note_options(*args: Any) -> dict[str, Any]:
        settings[:] = args
        return {"BACKEND": ""}

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        block_mask: tuple[Any, ...],
        scale: float,
        options: Any,
    ) -> Any:
        try:
            if any(each for each in (settings[3], *settings[5:])):
                raise _UnsupportedError("`return_aux`")
            # Its blocks may say more than its function does.
            if block_mask[-2] != flex._LARGE_SPARSE_BLOCK_SIZE:
                raise _UnsupportedError("a block mask that was made outside the call")
            seen, shape = None, (*query.shape[:3], key.shape[2])
            if block_mask[-1] is not flex.noop_mask:
                seen, _ = _apply(block_mask[-1], shape, query.device)
            if score_mod is flex._identity:
                return _attend(query, key, value, seen, scale), None, None
            scores = _score(query, key, scale)
            scores, stems = _apply(score_mod, shape, query.device, scores)
        except _UnsupportedError as error:
            break_here(f"dsx cannot capture flex attention with {error}")
            run = torch.compile(lambda *args: originals["flex_attention_hop"](*args))
            options = originals["_apply_kernel_options"](*settings)
            return run(query, key, value, score_mod, block_mask, scale, options)
        finally:
            settings.clear()
        # Any other may hide all of a query's keys.
        if stems <= {"mul", "div", "truediv", "tanh"}:
            return _weigh(scores, value, seen), None, None
        scores = scores if seen is None else scores.masked_fill(~seen, -math.inf)
        is_blind = scores.amax(-1, keepdim=True) == -math.inf
        weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
        return weights.to(value) @ _repeat_heads(value, shape[1]), None, None

    yield patched(flex, "flex_attention_hop", attend)
    yield patched(flex, "_validate_device", lambda *operands: None)
    yield patched(flex, "_apply_kernel_options", note_options)
    yield patched(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    yield patched(flex, "setup_compilation_env", contextlib.nullcontext)


def _patch_varlen(break_here: BreakHere) -> Any:
    op = torch.ops.torch_attn._varlen_attn

    def attend(*args: Any) -> Any:
        query, key, value, query_offsets, key_offsets = args[:5]
        scale, window = args[8:10]
        # The rest are for a paged cache, and the last asks for the log-sum-exp.
        if any(each is not None for each in args[11:13]) or args[15:] != (False,):
            break_here("dsx captures varlen_attn only without a cache or return_aux")
            return op.default(*args)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        seen = _within_sequences(query, key, (query_offsets, key_offsets), *window)
        return _attend(query, key, value, seen, scale)[0].transpose(0, 1), None, None

    return patched(op, "_op", attend)


def _patch_transformers(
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
            output = _attend(query, key, value, mask, scale)
        else:
            output = _attend(query, key, value, mask == 0, scale, 0.0, cap, sinks)
        return output.transpose(1, 2).contiguous(), None

    def if_active(own: Callable[..., Any], theirs: Callable[..., Any]) -> Any:
        return lambda *args, **kwargs: (own if is_active() else theirs)(*args, **kwargs)

    functions = dict(modeling.ALL_ATTENTION_FUNCTIONS)
    replacements: Mapping[str, Any]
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


def list_attention_patches(
    is_active: Callable[[], bool], break_here: BreakHere, reads_values: bool
) -> Iterator[Any]:
    """For the libraries that have been imported."""
    if flex := sys.modules.get("torch.nn.attention.flex_attention"):
        yield from _patch_block_masks(flex)
        yield from _patch_flex(flex, break_here)
    if "torch.nn.attention.varlen" in sys.modules:
        yield _patch_varlen(break_here)
    modeling = sys.modules.get("transformers.modeling_utils")
    masking = sys.modules.get("transformers.masking_utils")
    if modeling and masking:
        yield from _patch_transformers(modeling, masking, is_active, reads_values)
