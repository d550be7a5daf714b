"""The fake tensors of a trace, for the tensors that were there before the call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from dsx.capture.log import Meta, find_strides
from dsx.capture.recorder import Recorder
from dsx.capture.signals import Unshareable, UntraceableError
from dsx.capture.sizes import Sizes


def find_order(strides: Any) -> tuple[int, ...]:
    """The dimensions from the outermost in memory. An expanded tensor is made dense."""
    dims = range(len(strides))
    return tuple(dims if 0 in strides else sorted(dims, key=lambda d: -strides[d]))


class Fakes:
    def __init__(self, model: nn.Module, sizes: Sizes) -> None:
        fake_mode = FakeTensorMode(shape_env=sizes, allow_fallback_kernels=False)
        self.recorder = Recorder(fake_mode, self._refuse)
        self.main = self.recorder.recording
        self.inputs: list[Tensor] = []
        self.weights: dict[str, Tensor] = {}
        self._names = {id(p): name for name, p in model.named_parameters()}

    def add_input(
        self, name: str | None, meta: Meta, shape: Any, shared: bool
    ) -> Tensor:
        """Its dimensions lie as the real ones do, on which a `view` may rely."""
        is_dense = all(
            size == 1 or own == dense
            for size, own, dense in zip(
                meta.shape, meta.strides, find_strides(meta.shape), strict=True
            )
        )
        strides = None if is_dense else find_strides(shape, find_order(meta.strides))
        args = [len(self.inputs), name, shared]
        self.inputs.append(self._make("dsx.input", args, meta, shape, strides))
        return self.inputs[-1]

    def get_weight(self, parameter: Tensor) -> Tensor:
        name = self._names[id(parameter)]
        if name not in self.weights:
            meta = Meta.of(parameter)
            self.weights[name] = self._make(
                "dsx.weight", [name], meta, meta.shape, None
            )
        return self.weights[name]

    def _make(
        self, op: str, args: list[Any], meta: Meta, shape: Any, strides: Any
    ) -> Tensor:
        fake = self.recorder.blank(shape, strides, meta.dtype, meta.device)
        with self.recorder.into(self.main):
            self.recorder.emit(op, args, [fake])
        return fake.requires_grad_(meta.requires_grad)

    def _refuse(self, tensor: Tensor) -> Tensor:
        if (block := self.recorder.recording.block) is not None:
            raise Unshareable(block, "a custom function uses a tensor from outside")
        raise UntraceableError(
            "a backward uses a tensor that its forward was not given"
        )


def find_device(model: nn.Module, arguments: list[Tensor]) -> torch.device:
    first = next(model.parameters(), arguments[0] if arguments else None)
    return torch.device("cpu") if first is None or first.is_meta else first.device
