"""Counts the FLOPs of the matmuls, convolutions and attention that run eagerly."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MATMULS = ("matmul", "__matmul__", "mm", "bmm", "mv", "linear")
_ADDING = ("addmm", "baddbmm", "addmv")


def _measure_einsum(equation: Any, *operands: Any) -> int:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    given, _, kept = str(equation).replace(" ", "").partition("->")
    sizes = {
        letter: size
        for letters, tensor in zip(given.split(","), tensors, strict=False)
        for letter, size in zip(letters[::-1], tensor.shape[::-1], strict=False)
        if letter.isalpha() and letter not in kept
    }
    return math.prod(sizes.values())


# The length of the sum that gives each element of a result.
_DEPTHS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(_MATMULS, lambda x, *_: x.shape[-1]),
    **dict.fromkeys(_ADDING, lambda _, x, *__: x.shape[-1]),
    **{f"conv{n}d": lambda _, weight, *__: weight.shape[1:].numel() for n in (1, 2, 3)},
    "scaled_dot_product_attention": lambda _, key, *__: 2 * key.shape[-2],
    "einsum": _measure_einsum,
}


class FlopCounter(TorchFunctionMode):
    """PyTorch's own is a dispatch mode, under which ops decompose in other ways than
    they do when a checkpoint recomputes them. It counts while `is_active()`."""

    def __init__(self, is_active: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self.flops, self._is_active = 0, is_active

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        depth = _DEPTHS.get(getattr(func, "__name__", ""))
        if depth and len(args) > 1 and type(result) is Tensor and self._is_active():
            with torch._C.DisableTorchFunction():
                self.flops += 2 * result.numel() * depth(*args)
        return result
