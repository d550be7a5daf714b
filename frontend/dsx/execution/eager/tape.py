"""What one call of an eager module keeps for its backward: all but its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from dsx.capture.breaks.site import Outcome, Site
from dsx.errors import Error
from dsx.native.memory import find_storage


class _Gate:
    """A gradient that came in another way would be lost with the stand-ins."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.is_open = True

    def __call__(self, gradient: Tensor) -> None:
        if not self.is_open:
            raise Error(
                f"a backward reached `{self._path}`, which runs eagerly, through a "
                "tensor that it left behind; have the module return that tensor"
            )


class _Saver:
    """Saves a view of a weight as its place in that weight."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._numbers = {find_storage(w): number for number, w in enumerate(weights)}

    def pack(self, tensor: Tensor) -> Any:
        number = self._numbers.get(find_storage(tensor))
        if number is None or tensor.dtype != self._weights[number].dtype:
            return tensor.detach(), tensor._version
        if tensor.is_conj() or tensor.is_neg():
            return tensor.detach(), tensor._version
        return number, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(self, packed: Any) -> Tensor:
        saved, detail = packed
        if isinstance(saved, int):
            return self._weights[saved].detach().as_strided(*detail)
        if saved._version != detail:
            raise RuntimeError("a tensor that the backward needs was changed in place")
        return saved


class Tape:
    """`inputs` are the operands of the op, and are valid only during the call."""

    def __init__(self, site: Site, inputs: Sequence[Tensor]) -> None:
        self._site = site
        parameters = site.slots.parameters
        self.weights: list[Tensor] = [
            torch.nn.Parameter(values.clone(), parameter.requires_grad)
            for values, parameter in zip(inputs, parameters, strict=False)
        ]
        site.slots.dress(self.weights)
        self._operands = [
            (x.clone() if x.is_inference() else x).requires_grad_(each.requires_grad)
            for x, each in zip(inputs[len(parameters) :], site.operands, strict=True)
        ]
        self._gate = _Gate(site.path)
        for leaf in (*self.weights, *self._operands):
            if leaf.requires_grad:
                leaf.register_hook(self._gate)
        self._edges: dict[int, tuple[GradientEdge, torch.device]] = {}

    def run_forward(self) -> Outcome:
        saver = _Saver(self.weights)
        with saved_tensors_hooks(saver.pack, saver.unpack):
            outcome = self._site.call(self.weights, self._operands)
        for number, tensor in enumerate(outcome.tensors):
            if tensor.requires_grad:
                with torch.enable_grad():
                    self._edges[number] = get_gradient_edge(tensor), tensor.device
        return outcome

    def put_aside(self) -> None:
        self._gate.is_open = False
        for weight in self.weights:
            weight.data = weight.new_empty(0)

    def run_backward(
        self, weights: Sequence[Tensor], cotangents: dict[int, Tensor], keeps: bool
    ) -> list[Tensor | None]:
        """The gradients of `Site.wanted`, from the cotangents of some outputs."""
        edges, gradients = [], []
        for number in sorted(cotangents.keys() & self._edges.keys()):
            edge, device = self._edges[number]
            edges.append(edge)
            gradients.append(cotangents[number].to(device, copy=True))
        for own, values in zip(self.weights, weights, strict=True):
            own.data = values.clone()
        self._gate.is_open = True
        leaves = [*self.weights, *self._operands]
        try:
            # A checkpoint inside the module runs its Python again.
            with self._site.slots.filled(self.weights):
                if edges:
                    torch.autograd.backward(edges, gradients, retain_graph=keeps)
            return [leaves[index].grad for index in self._site.wanted]
        finally:
            for leaf in leaves:
                leaf.grad = None
            self.put_aside()
