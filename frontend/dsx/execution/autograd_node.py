"""The node of autograd that stands for a call of a compiled graph."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dsx.capture import Call
from dsx.errors import Error
from dsx.execution.eager_backward import EagerBackward
from dsx.execution.invocation import Invocation, Tensors
from dsx.execution.outputs import get_plain
from dsx.native.memory import get_version
from dsx.native.program import Function

_FROM_FORWARD = ("INPUT", "OUTPUT", "ACTIVATIONS", "MESSAGE")


def call(invocation: Invocation, made: Call) -> list[torch.Tensor]:
    """The graph's outputs, on which `backward()` works where it should."""
    inputs = made.inputs
    if not (torch.is_grad_enabled() and any(invocation.graph.captured.differentiable)):
        return invocation.list_outputs(invocation.run_forward(inputs))
    invocation.note_weights()
    # A new one each time: autograd then orders the stream that calls backward()
    # after the one that is current now, on which the gradients are written.
    anchor = torch.empty(0, device=invocation.device, requires_grad=True)
    return list(CompiledCall.apply(EagerBackward(invocation, made), anchor, *inputs))


def is_compiled_call(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is CompiledCall


class CompiledCall(torch.autograd.Function):
    """Parameters stay out of autograd, which would cost more than a small step.
    The anchor stands for them all."""

    @staticmethod
    def forward(
        ctx: Any, fallback: EagerBackward, anchor: torch.Tensor, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        invocation = fallback.invocation
        tensors = invocation.run_forward(inputs)
        outputs = invocation.list_outputs(tensors)
        differentiable = invocation.graph.captured.differentiable
        ctx.mark_non_differentiable(
            *(out for out, can in zip(outputs, differentiable, strict=True) if not can)
        )
        ctx.set_materialize_grads(False)
        ctx.invocation, ctx.fallback = invocation, fallback
        # Set for the time of a backward that names parameters, or that has to stop at
        # outputs from which others were computed.
        ctx.request, ctx.taps = None, {}
        ctx.devices = [tensor.device for tensor in inputs]
        read = {
            ("ACTIVATIONS", number) for role, number in tensors if role == "ACTIVATIONS"
        }
        for likely in invocation.graph.program.backwards:
            read.update(likely.positions)
        kept = {
            k: t for k, t in tensors.items() if k[0] in _FROM_FORWARD and t is not None
        }
        ctx.saved_keys = [key for key in kept if key in read]
        ctx.save_for_backward(*(kept[key] for key in ctx.saved_keys))
        # A backward for other cotangents may read more. These stay out of autograd,
        # which would object to an edit of them even if nothing reads them.
        ctx.spares = {
            key: (tensor.detach(), get_version(tensor))
            for key, tensor in kept.items()
            if key not in read and not invocation.graph.expects_all_cotangents
        }
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        invocation: Invocation = ctx.invocation
        tensors: Tensors = dict(zip(ctx.saved_keys, ctx.saved_tensors, strict=True))
        arrived = {i: get_plain(c) for i, c in enumerate(cotangents) if c is not None}
        if not all(map(torch._C._has_storage, arrived.values())):
            raise Error(
                "a compiled backward takes one gradient at a time; drop vectorize=True "
                "or is_grads_batched=True"
            )
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        # autograd.grad() for an input asks for no parameter's gradient.
        anchor, _ = ctx.next_functions[0]
        wanted = ctx.request or torch._C._will_engine_execute_node(anchor)
        program, need = None, "create_graph=True" if torch.is_grad_enabled() else None
        if ctx.taps:
            need = "the gradient of an output from which another was computed"
        if arrived and need is None:
            program = invocation.find_variant(tuple(arrived))
            if program.backwards and not invocation.meet_for_backward(program):
                need = "a backward that differs from the other ranks'"
        if arrived and need is not None:
            gradients = ctx.fallback.run(need, arrived, wanted, ctx.taps)
        else:
            for function in program.backwards if program else ():
                tensors.update(_take_spares(ctx.spares, function))
            if invocation.eager is not None:
                invocation.eager.start_backward(arrived, keeps_graph)
            if program and program.backwards:
                invocation.run_backward(program, tensors, arrived, wanted)
            gradients = [
                tensors.get(("INPUT_GRAD", i)) for i in range(len(ctx.devices))
            ]
        if not keeps_graph:
            ctx.spares.clear()
            ctx.fallback.release()
        pairs = zip(gradients, ctx.devices, strict=True)
        return None, None, *(x if x is None else x.to(device) for x, device in pairs)


def _take_spares(
    spares: dict[tuple[str, int], tuple[torch.Tensor, int]], function: Function
) -> Tensors:
    taken: Tensors = {}
    for role, number, *_ in function.bindings:
        if (role, number) in spares:
            tensor, version = spares[role, number]
            if get_version(tensor) != version:
                raise Error(
                    f"the model's {role.lower()} {number} was changed in place, but "
                    "the backward needs it; change a clone() of it instead"
                )
            taken[role, number] = tensor
    return taken


def list_edges(roots: Iterable[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    """Those of autograd's graph that a backward from `roots` can reach."""
    edges, seen = list(roots), {None}
    while edges:
        node, _ = edge = edges.pop()
        yield edge
        if node not in seen:
            seen.add(node)
            edges += node.next_functions
