"""Runs a model through its captured graphs, and compares that with eager PyTorch."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture import Call, Graph, Host, Request, Tracer
from dsx.capture.structure import flatten, is_cache
from interpreter import Frame


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frame: Frame, graph: Graph, *tensors: Tensor) -> Any:
        outputs = [output.clone() for output in frame.forward()]
        flags = zip(outputs, graph.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, flag in flags if not flag))
        ctx.frame = frame
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        frame = ctx.frame
        gradients = frame.backward(dict(enumerate(grads)))
        keys = [*range(len(frame.inputs)), *frame.weights]
        return None, None, *map(gradients.get, keys)


def run(model: nn.Module, call: Call) -> list[Tensor]:
    """The graph's outputs, of which only a loss is of use."""
    weights, graph = dict(model.named_parameters()), call.graph
    frame = Frame(graph.module, "step", call.inputs, tuple(call.symbols), weights)
    outputs = _Step.apply(frame, graph, *call.inputs, *weights.values())
    with torch.no_grad():
        for index, value in frame.assigned.items():
            call.inputs[index].copy_(value)
    call.finish(outputs)
    return outputs


def _never(cause: Any) -> None:
    raise AssertionError(f"no graph break is allowed: {cause}")


class Captured:
    """Calls a model as `dsx.compile` would, with the interpreter for a runtime."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.tracer = Tracer(model)
        self.graphs: list[Graph] = []
        # Why each graph after the first was needed.
        self.misses: list[str] = []

    def prepare(self, request: Request) -> tuple[Any, Call]:
        output, call = self.tracer.call(request, self.graphs[::-1], Host(eager=_never))
        if call.graph not in self.graphs:
            self.misses += [call.reason] * bool(self.graphs)
            self.graphs.append(call.graph)
        return output, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output, call = self.prepare(Request(self.model.forward, args, kwargs))
        run(self.model, call)
        return output


def capture(model: nn.Module, *args: Any, **kwargs: Any) -> Graph:
    """The graph of a call, which is not run."""
    return Tracer(model).rehearse(Request(model.forward, args, kwargs)).graph


class Pair:
    """A captured model beside an eager copy."""

    def __init__(self, model: nn.Module, tolerance: float = 1e-4) -> None:
        self.eager = copy.deepcopy(model)
        self.captured = Captured(model)
        self.graphs = self.captured.graphs
        self.models = (self.eager, model)
        self.tolerance = tolerance

    def check(self, *args: Any, **kwargs: Any) -> None:
        """Compares the results, all gradients, the buffers and the arguments."""
        expected = _observe(self.eager, self.eager, args, kwargs)
        actual = _observe(self.captured, self.captured.model, args, kwargs)
        assert list(actual) == list(expected)
        grads = [t.norm() for name, t in expected.items() if name.endswith(".grad")]
        floor = max([1.0, *grads]) / 100
        for name, want in expected.items():
            got = actual[name]
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            got, want = (t.to(torch.complex128).nan_to_num() for t in (got, want))
            error = torch.where(got == want, 0, got - want).norm()
            assert error <= self.tolerance * (want.norm() + floor), name


def _observe(call: Any, model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    args, kwargs = copy.deepcopy((args, kwargs))
    model.zero_grad()
    leaves: list[tuple[str, Tensor]] = []
    result = call(*args, **kwargs)
    if isinstance(result, dict) and not Request(call, args, kwargs).wants_cache:
        result = {key: value for key, value in result.items() if not is_cache(value)}
    flatten(result, "result", leaves)
    outputs = [t for _, t in leaves if t.requires_grad]
    if outputs and torch.is_grad_enabled():
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(t.shape, generator=generator).to(t) for t in outputs]
        torch.autograd.backward(outputs, cotangents)
    inputs: list[tuple[str, Tensor]] = []
    flatten((args, kwargs), "input", inputs)
    inputs += [*model.named_buffers(), *model.named_parameters()]
    grads = [
        (f"{n}.grad", t.grad) for n, t in inputs if t.is_leaf and t.grad is not None
    ]
    return {name: tensor.detach() for name, tensor in leaves + inputs + grads}


def ops(graph: Graph) -> list[str]:
    """The names of all the graph's ops, with ATen's in the place of `aten`."""
    found = (op for function in graph.module.functions for op in function.ops)
    return [op.attributes.get("op", op.name) for op in found]
