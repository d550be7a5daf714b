"""A block's traced function, and the one autograd node that stands for a call of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsx.capture.backward import differentiate
from dsx.capture.recorder import Node, Recorder, Recording, Ref
from dsx.capture.signals import Unshareable


@dataclass(eq=False)
class Backward:
    """The backward of a block for one set of cotangents."""

    nodes: list[Node]
    inputs: list[int]  # Those that get a gradient.


@dataclass(eq=False)
class Instance:
    """One call of a block. It has a backward once a gradient has reached it."""

    template: Template
    path: str
    backward: Backward | None = None


class Template:
    """The forward of a block. Its backward is traced when cotangents arrive."""

    def __init__(self, kind: type, recorder: Recorder) -> None:
        self.kind = kind
        self.recorder = recorder
        self.recording = Recording(kind)
        self.forward = self.recording.nodes
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        # The inputs that it writes to. Their new values follow the outputs.
        self.written: list[int] = []
        self._aliasing: list[int] = []
        self._aliased: list[int] = []
        self._backwards: dict[tuple[int, ...], Backward] = {}

    def add_input(self, like: Tensor) -> Tensor:
        tensor = self.recorder.blank_like(like).requires_grad_(like.requires_grad)
        with self.recorder.into(self.recording):
            self.recorder.emit("dsx.input", [len(self.inputs), None, False], [tensor])
        self.inputs.append(tensor)
        return tensor

    def finish(self, outputs: list[Tensor]) -> None:
        self.outputs = outputs
        with self.recorder.into(self.recording):
            slots = [self.recorder.slot(tensor) for tensor in self.inputs]
            if any(slot.views for slot in slots):
                raise Unshareable(self.kind, "it reshapes an input in place")
            self.written = [i for i, slot in enumerate(slots) if slot.storage.writes]
            if any(self.inputs[i].requires_grad for i in self.written):
                raise Unshareable(self.kind, "it changes an input in place")
            read = [slot.storage for slot in slots]
            made = [self.recorder.slot(tensor).storage for tensor in outputs]
            self._aliased = [i for i, storage in enumerate(read) if storage in made]
            self._aliasing = [
                i for i, storage in enumerate(made) if (read + made).count(storage) > 1
            ]
            for index, tensor in enumerate(outputs + self._written(self.inputs)):
                self.recorder.emit("dsx.output", [tensor, index, None])

    def call(self, path: str, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        storages = [self.recorder.slot(tensor).storage for tensor in inputs]
        if any(storages.count(storages[i]) > 1 for i in self.written):
            raise Unshareable(self.kind, "it changes one of two views of a tensor")
        # The block may have turned gradients on by itself.
        with torch.enable_grad():
            outputs: tuple[Tensor, ...] = _Call.apply(Instance(self, path), *inputs)
        for index in self._aliased:
            storages[index].aliased_by = self.kind
        for index in self._aliasing:
            self.recorder.slot(outputs[index]).storage.aliased_by = self.kind
        return outputs

    def record_call(self, instance: Instance, inputs: list[Tensor]) -> list[Tensor]:
        outputs = [self.recorder.blank_like(tensor) for tensor in self.outputs]
        node = self.recorder.emit("dsx.call", [instance, inputs], outputs)
        for tensor in self._written(inputs):
            node.results.append(value := Ref(tensor))
            self.recorder.write(tensor, value)
        return outputs

    def backward(self, outputs: tuple[int, ...]) -> Backward:
        if outputs not in self._backwards:
            try:
                self._backwards[outputs] = self._trace_backward(outputs)
            except Exception as error:
                raise Unshareable(self.kind, str(error)) from error
        return self._backwards[outputs]

    def _written(self, inputs: list[Tensor]) -> list[Tensor]:
        return [inputs[index] for index in self.written]

    def _trace_backward(self, outputs: tuple[int, ...]) -> Backward:
        # Views that an earlier backward brought up to date are not in this one.
        storages = [self.recording.slots[id(t)].storage for t in self.inputs]
        writes = [storage.writes for storage in storages]
        for slot in self.recording.slots.values():
            if slot.storage.writes:
                slot.writes = -1
        backward = Backward([], [])
        self.recording.nodes = backward.nodes
        wanted = [i for i, tensor in enumerate(self.inputs) if tensor.requires_grad]
        with self.recorder.into(self.recording):
            grads = differentiate(
                self.recorder,
                {index: self.outputs[index] for index in outputs},
                [self.inputs[index] for index in wanted],
            )
            for index, grad in zip(wanted, grads, strict=True):
                if grad is not None:
                    self.recorder.emit("dsx.input_grad", [grad, index])
                    backward.inputs.append(index)
        if writes != [storage.writes for storage in storages]:
            raise Unshareable(self.kind, "its backward changes an input")
        return backward


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, instance: Instance, *inputs: Tensor) -> tuple[Tensor, ...]:
        template = instance.template
        outputs = template.record_call(instance, list(inputs))
        pairs = zip(outputs, template.outputs, strict=True)
        ctx.mark_non_differentiable(*(new for new, t in pairs if not t.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.instance = instance
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        instance: Instance = ctx.instance
        template, recorder = instance.template, instance.template.recorder
        arrived = {i: grad for i, grad in enumerate(grads) if grad is not None}
        backward = template.backward(tuple(arrived))
        results = {i: recorder.dense_like(template.inputs[i]) for i in backward.inputs}
        if results:
            instance.backward = backward
            args = [instance, list(arrived), list(arrived.values())]
            recorder.emit("dsx.call_grad", args, list(results.values()))
        return (None, *map(results.get, range(len(template.inputs))))
