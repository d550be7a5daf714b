"""The fake tensors that stand for arguments, parameters and other real tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from dsx.capture.blocks import Handle
from dsx.capture.recorder import Recorder
from dsx.capture.signals import NESTED_BACKWARD, Unshareable, UntraceableError
from dsx.capture.sizes import Sizes


def _device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def find_device(model: nn.Module, arguments: list[Tensor]) -> torch.device:
    first = next(iter([*model.parameters(), *arguments]), None)
    return torch.device("cpu") if first is None else _device(first)


class Input(NamedTuple):
    name: str | None
    real: Tensor
    fake: Tensor


class StandIns:
    """Makes them at first use. The arguments come first among the `inputs`."""

    def __init__(self, model: nn.Module, arguments: list[Tensor], sizes: Sizes) -> None:
        fake_mode = FakeTensorMode(shape_env=sizes, allow_fallback_kernels=False)
        self.recorder = Recorder(fake_mode, self._adopt)
        self.main = self.recorder.recording
        self.inputs: list[Input] = []
        self.weights: dict[str, Tensor] = {}
        self._parameters = {id(p): name for name, p in model.named_parameters()}
        self._buffers = {id(b): name for name, b in model.named_buffers()}
        self._fakes: dict[int, Tensor] = {}
        self._reals: dict[int, Tensor] = {}
        self.device = find_device(model, arguments)

    def argument(self, name: str, real: Tensor, shape: list[Any]) -> Tensor:
        return self._input(name, real, shape, shared=False)

    def is_held(self, fake: Any) -> bool:
        """Whether it stands for a tensor that outlives the call."""
        return id(fake) in self._reals

    def real(self, value: Any) -> Any:
        return self._reals.get(id(value), value)

    def resolve(self, value: Any) -> Any:
        """The fake tensor for a tensor that the model's Python holds."""
        if not isinstance(value, Tensor) or isinstance(value, FakeTensor):
            return value
        if isinstance(value, Handle):
            if value.value is None:
                raise Unshareable(value.block.kind, "it hides a tensor in an object")
            return value.value
        if id(value) not in self._fakes:
            fake = self._fakes[id(value)] = self._lift(value)
            self._reals[id(fake)] = value
        return self._fakes[id(value)]

    def _lift(self, real: Tensor) -> Tensor:
        name = self._parameters.get(id(real))
        if name is None:
            return self._input(self._buffers.get(id(real)), real, real.shape, True)
        fake = self.weights[name] = self._make("dsx.weight", [name], real, real.shape)
        # Models mark their parameters with attributes, and ask if they are ones.
        flags = {
            k: v for k, v in vars(real).items() if isinstance(v, (int, float, str))
        }
        vars(fake).update({**flags, **vars(fake), "_is_param": True})
        return fake

    def _input(
        self, name: str | None, real: Tensor, shape: Any, shared: bool
    ) -> Tensor:
        fake = self._make("dsx.input", [len(self.inputs), name, shared], real, shape)
        self.inputs.append(Input(name, real, fake))
        return fake

    def _make(self, op: str, args: list[Any], real: Tensor, shape: Any) -> Tensor:
        if real.layout != torch.strided or real.is_nested:
            raise UntraceableError("sparse and nested tensors are not supported")
        fake = self.recorder.blank(shape, None, real.dtype, _device(real))
        with self.recorder.into(self.main):
            self.recorder.emit(op, args, [fake])
        return fake.requires_grad_(real.requires_grad)

    def _adopt(self, tensor: Tensor) -> Tensor:
        """For a tensor that reached an op without passing through Python."""
        if isinstance(tensor, Handle):
            raise Unshareable(tensor.block.kind, "it passes a tensor straight to C++")
        if (block := self.recorder.recording.block) is not None:
            raise Unshareable(block, "a custom function uses a tensor from outside")
        if isinstance(tensor, FakeTensor):
            raise UntraceableError(
                "a tensor from an earlier trace is in use; keep the tensors that the "
                "forward computes in attributes of the model or in its result"
            )
        # Autograd has linked the op to the real tensor.
        if (
            self.recorder.in_backward
            and torch.is_grad_enabled()
            and tensor.requires_grad
        ):
            raise UntraceableError(NESTED_BACKWARD)
        with torch._C.DisableTorchFunction():
            fake: Tensor = self.resolve(tensor)
        return fake
