"""Takes over PyTorch's flex attention and variable-length attention."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsx.capture.masks.formulas import (
    BreakHere,
    attend_masked,
    compute_scores,
    repeat_heads,
    weigh,
    within_sequences,
)
from dsx.capture.monkeypatch import patched
from dsx.capture.numbers import find_stem
from dsx.compat import name_varlen_arguments


class _UnsupportedError(Exception):
    pass


@functools.cache
def _is_pointwise(stem: str) -> bool:
    op = getattr(torch.ops.aten, stem, None)
    if not isinstance(op, torch._ops.OpOverloadPacket):
        return False
    tags = {tag for name in op.overloads() for tag in getattr(op, name).tags}
    return torch.Tag.pointwise in tags and torch.Tag.reduction not in tags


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
            is_fine = stem in self._OTHERS or _is_pointwise(stem)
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


def patch_block_masks(flex: Any) -> Iterator[Any]:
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


def patch_flex(flex: Any, break_here: BreakHere) -> Iterator[Any]:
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
                return attend_masked(query, key, value, seen, scale), None, None
            scores = compute_scores(query, key, scale)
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
            return weigh(scores, value, seen), None, None
        scores = scores if seen is None else scores.masked_fill(~seen, -math.inf)
        is_blind = scores.amax(-1, keepdim=True) == -math.inf
        weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
        return weights.to(value) @ repeat_heads(value, shape[1]), None, None

    yield patched(flex, "flex_attention_hop", attend)
    yield patched(flex, "_validate_device", lambda *operands: None)
    yield patched(flex, "_apply_kernel_options", note_options)
    yield patched(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    yield patched(flex, "setup_compilation_env", contextlib.nullcontext)


def patch_varlen(break_here: BreakHere) -> Any:
    op = torch.ops.torch_attn._varlen_attn

    def attend(*args: Any) -> Any:
        query, key, value, query_offsets, key_offsets = args[:5]
        named = name_varlen_arguments(args)
        scale, window = named["scale"], named["window_size"]
        cache = named["seqused_k"], named["block_table"]
        if any(each is not None for each in cache) or named["return_lse"]:
            break_here("dsx captures varlen_attn only without a cache or return_aux")
            return op.default(*args)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        seen = within_sequences(query, key, (query_offsets, key_offsets), *window)
        return (
            attend_masked(query, key, value, seen, scale)[0].transpose(0, 1),
            None,
            None,
        )

    return patched(op, "_op", attend)
