"""Presents a model to the precision pass as that expects it: in fp32."""

import contextlib
import itertools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if narrow else tensor


class Precision:
    """With a precision, 16-bit parameters become their own fp32 masters here."""

    def __init__(self, model: torch.nn.Module, precision: str | None) -> None:
        self._mixed = precision is not None
        self._widened = self._mixed and any(
            parameter.is_floating_point() and parameter.element_size() == 2
            for parameter in model.parameters()
        )
        if self._widened:
            for tensor in itertools.chain(model.parameters(), model.buffers()):
                gradient, tensor.grad = tensor.grad, None
                tensor.data = _widen(tensor.data)
                tensor.grad = None if gradient is None else _widen(gradient)

    def widen_inputs(self, inputs: Any) -> Any:
        """Those of a 16-bit model follow its parameters."""
        return tree_map_only(torch.Tensor, _widen, inputs) if self._widened else inputs

    def without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The caller's autocast would hide products from the pass, and so leave
        their gradients unscaled."""
        if self._mixed:
            return torch.autocast("cpu", enabled=False)
        return contextlib.nullcontext()
