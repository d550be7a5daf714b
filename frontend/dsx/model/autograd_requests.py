"""What a script asks of autograd besides a plain `backward()`.

A compiled call is one node with no edges to parameters, and none between its outputs.
So `inputs=`, `autograd.grad`, hooks and `retain_grad` are seen to here, in wrappers of
PyTorch's own entry points.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from dsx.errors import Error
from dsx.execution.autograd_node import is_compiled_call, list_edges
from dsx.model import outside_gradients
from dsx.state.buckets import Member, find_member
from dsx.state.ledger import GradientRequest
from dsx.state.stand_ins import StandIn, find_stand_in

Target = Tensor | GradientEdge

# By a compiled call's node: outputs, each with whether it is still observed.
_observed: weakref.WeakKeyDictionary[Any, list[tuple[int, Callable[[], bool]]]]
_observed = weakref.WeakKeyDictionary()


def _find_edge(target: Target) -> tuple[Any, int]:
    if isinstance(target, GradientEdge):
        return target.node, target.output_nr
    with torch._C.DisableTorchFunction():
        return target.grad_fn, target.output_nr


def _check_leaf(node: Any, wanted: Collection[int]) -> None:
    """Raises if autograd would not see that the node's gradient belongs to one of the
    `wanted` parameters."""
    outside_gradients.check_reached(node, wanted)
    name, parameter = node.metadata.get(StandIn, ("", None))
    if id(parameter) in wanted:
        raise Error(
            f"`inputs` has `{name}` from outside dsx.gathered, but the loss used the "
            "copy inside the block; take `inputs` from the module inside the block"
        )


def _find_calls(
    roots: Iterable[Target], wanted: Collection[int]
) -> dict[Any, set[int]]:
    """The compiled calls that a backward can reach, and by which of their outputs."""
    calls: dict[Any, set[int]] = {}
    for node, number in list_edges(map(_find_edge, roots)):
        if is_compiled_call(node):
            calls.setdefault(node, set()).add(number)
        if wanted and hasattr(node, "variable"):
            _check_leaf(node, wanted)
    return calls


def _check_outputs(calls: dict[Any, set[int]], inputs: Sequence[Target]) -> None:
    """Raises if the gradient of an output is wanted, and has a part inside the call."""
    wanted = [(*_find_edge(target), "`inputs`") for target in inputs]
    for node in calls:
        live = (number for number, is_live in _observed.get(node, ()) if is_live())
        wanted += [(node, number, "a hook or retain_grad()") for number in live]
    for node, number, asker in wanted:
        if node not in calls:
            continue
        flow = node.invocation.graph.output_flow
        for other in sorted(calls[node]):
            if flow.passes_through(other, number):
                raise Error(
                    f"{asker} asks for the gradient of the model's output "
                    f"{flow.names[number]}, but {flow.names[other]} was computed from "
                    "that inside the model, where the compiled backward does not stop. "
                    "Compute it outside, from the returned tensor; for a loss, that "
                    "usually means not passing labels"
                )


def _find_parameter(target: Target) -> Tensor | None:
    if isinstance(target, GradientEdge):
        target = getattr(target.node, "variable", None)  # type: ignore[assignment]
    return target if isinstance(target, torch.nn.Parameter) else None


def _average_copies(parameters: Sequence[Tensor | None], found: Any) -> Any:
    """The gradients `found`, with those of the copies in `dsx.gathered` averaged."""
    stand_ins = (None if each is None else find_stand_in(each) for each in parameters)
    return tuple(
        stand_in.average(gradient) if stand_in and gradient is not None else gradient
        for stand_in, gradient in zip(stand_ins, found, strict=False)
    )


def _combine(member: Member, outside: Tensor | None, request: GradientRequest) -> Any:
    """What `autograd.grad` returns for a parameter."""
    inside = request.gradients.get(member)
    if outside is not None and member.bucket.ranks.count > 1:
        ranks = member.bucket.ranks
        outside = outside_gradients.average(
            ranks, member.name, member.parameter, outside
        )
    if inside is None or outside is None:
        return outside if inside is None else inside
    return inside + outside


def _run_backward(
    run: Callable[..., Any],
    roots: Sequence[Target],
    cotangents: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Target],
    allow_unreachable: bool,
    accumulate_grad: bool,
    **others: Any,
) -> Any:
    start = functools.partial(
        run, roots, cotangents, keep_graph, create_graph, **others
    )
    parameters = list(map(_find_parameter, inputs))
    members = [None if each is None else find_member(each) for each in parameters]
    wanted = {id(each) for each in parameters if each is not None}
    has_outputs = any(is_compiled_call(_find_edge(each)[0]) for each in inputs)
    calls = _find_calls(roots, wanted) if _observed or has_outputs or wanted else {}
    _check_outputs(calls, inputs)
    request = GradientRequest(set(filter(None, members)), accumulate_grad)
    nodes = [
        node for node in calls if request.list_names(node.invocation.context.ranks)
    ]
    if not nodes:
        found = start(inputs, allow_unreachable, accumulate_grad=accumulate_grad)
        return found if accumulate_grad else _average_copies(parameters, found)

    # The anchors make autograd run these calls, though it sees no way to `inputs`.
    anchors = tuple(node.next_functions[0][0].variable for node in nodes)
    try:
        for node in nodes:
            node.request = request
        found = start((*inputs, *anchors), True, accumulate_grad=accumulate_grad)
    finally:
        for node in nodes:
            node.request = None
    if accumulate_grad:
        return found
    results = tuple(
        gradient if member is None else _combine(member, gradient, request)
        for member, gradient in zip(
            members, _average_copies(parameters, found), strict=True
        )
    )
    for index, result in enumerate(results):
        if result is None and not allow_unreachable:
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been "
                "used in the graph. Set allow_unused=True if this is the desired "
                "behavior."
            )
    return results


@functools.cache
def watch() -> None:
    """Installs the wrappers, once, for the process."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward
    autograd._engine_run_backward = functools.partial(_run_backward, run)
    plain_retain_grad, plain_register_hook = Tensor.retain_grad, Tensor.register_hook

    @functools.wraps(plain_retain_grad)
    def retain_grad(self: Tensor) -> None:
        plain_retain_grad(self)
        node, number = _find_edge(self)
        if is_compiled_call(node):
            _observed.setdefault(node, []).append((number, lambda: True))

    @functools.wraps(plain_register_hook)
    def register_hook(self: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        node, number = _find_edge(self)
        if not is_compiled_call(node):
            return plain_register_hook(self, hook)

        # Autograd calls the hooks of all of a node's outputs, reached or not.
        def run_if_reached(gradient: Tensor | None) -> Any:
            return None if gradient is None else hook(gradient)

        handle = plain_register_hook(self, run_if_reached)
        _observed.setdefault(node, []).append(
            (number, lambda: handle.id in (handle.hooks_dict_ref() or ()))
        )
        return handle

    Tensor.retain_grad = retain_grad  # type: ignore[assignment,method-assign]
    Tensor.register_hook = register_hook  # type: ignore[method-assign]
