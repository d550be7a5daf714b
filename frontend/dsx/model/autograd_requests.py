"""What a script asks of autograd besides a plain `backward()`.

A compiled call is one node with no edges to parameters, and none between its outputs.
So `inputs=`, `autograd.grad`, hooks and `retain_grad` are seen to here, in wrappers of
PyTorch's own entry points.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from dsx.capture.monkeypatch import assigned
from dsx.errors import Error
from dsx.execution.autograd_node import is_compiled_call, list_edges
from dsx.state.backward_pass import apply_hooks, backward_pass, postpone_hooks
from dsx.state.buckets import find_member
from dsx.state.eager_parameters import EagerParameter, find_eager
from dsx.state.holdings import release_borrowed
from dsx.state.ledger import GradientRequest
from dsx.state.sharded import get_whole
from dsx.state.stand_ins import StandIn, find_stand_in

Target = Tensor | GradientEdge


@dataclasses.dataclass
class _Observer:
    """Of the gradient of a compiled call's output: a hook, or else `retain_grad`."""

    number: int
    hook: Callable[[Tensor], Any] | None
    # Gives the output, or for a hook whether that is still registered.
    find: Callable[[], Any]
    # Whether a tap has taken it over, for this backward.
    is_tapped: bool = False


# By the call's node.
_observers: weakref.WeakKeyDictionary[Any, list[_Observer]]
_observers = weakref.WeakKeyDictionary()


class _Tap:
    """Serves those who ask for the gradient of an output that has a part inside the
    call. It is a hook on that output when the call runs again in eager PyTorch."""

    def __init__(self, observers: Sequence[_Observer], retained: list[Tensor]) -> None:
        self.gradient: Tensor | None = None
        self._hooks = [each.hook for each in observers if each.hook]
        retained = [*retained, *(each.find() for each in observers if not each.hook)]
        self._retained = [
            (x, x.grad.clone() if x.retains_grad and x.grad is not None else None)
            for x in retained
        ]

    def __call__(self, gradient: Tensor) -> Tensor:
        for hook in self._hooks:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        for output, before in self._retained:
            output.grad = gradient.clone() if before is None else before + gradient
        self.gradient = gradient
        return gradient


def _find_edge(target: Target) -> tuple[Any, int]:
    if isinstance(target, GradientEdge):
        return target.node, target.output_nr
    with torch._C.DisableTorchFunction():
        return target.grad_fn, target.output_nr


def _check_leaf(node: Any, wanted: Collection[int]) -> None:
    """Raises if autograd would not see that the node's gradient belongs to one of the
    `wanted` parameters."""
    eager = node.metadata.get(EagerParameter)
    if eager and id(eager.parameter) in wanted and node.variable is not eager.parameter:
        raise Error(
            f"`inputs` has `{eager.name}`, which the loss used before the model's "
            "first call moved it into its bucket; compute that part of the loss again"
        )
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


@contextlib.contextmanager
def _tapping(
    calls: dict[Any, set[int]], inputs: Sequence[Target], accumulates: bool
) -> Iterator[None]:
    """For the outputs whose gradient is wanted, and has a part inside their call."""
    tapped: list[_Observer] = []
    try:
        for node, reached in calls.items():
            flow = node.invocation.graph.output_flow
            observers = [o for o in _observers.get(node, ()) if o.find() is not None]
            asked = [(_find_edge(x)[1], x) for x in inputs if _find_edge(x)[0] is node]
            for number in {*(o.number for o in observers), *(n for n, _ in asked)}:
                if any(flow.passes_through(other, number) for other in reached):
                    own = [each for each in observers if each.number == number]
                    named = [
                        x for n, x in asked if n == number and isinstance(x, Tensor)
                    ]
                    node.taps[number] = _Tap(own, named if accumulates else [])
                    tapped += own
        for each in tapped:
            each.is_tapped = True
        yield
    finally:
        for each in tapped:
            each.is_tapped = False
        for node in calls:
            node.taps = {}


def _find_parameter(target: Target) -> Tensor | None:
    if isinstance(target, GradientEdge):
        target = getattr(target.node, "variable", None)  # type: ignore[assignment]
    return target if isinstance(target, torch.nn.Parameter) else None


def _complete(target: Target, found: Tensor | None, request: GradientRequest) -> Any:
    """What `autograd.grad` returns, given what autograd itself has found."""
    node, number = _find_edge(target)
    if is_compiled_call(node) and number in node.taps:
        return node.taps[number].gradient
    if (parameter := _find_parameter(target)) is None:
        return found
    if stand_in := find_stand_in(parameter):
        return found if found is None else stand_in.average(found)
    if (eager := find_eager(parameter)) is None:
        return found
    own = [x for x in (found, request.unreduced.get(id(parameter))) if x is not None]
    parts = [eager.average(get_whole(functools.reduce(torch.add, own)))] if own else []
    if (member := find_member(parameter)) in request.gradients:
        parts.append(request.gradients[member])
    return apply_hooks(parameter, functools.reduce(torch.add, parts)) if parts else None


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
    parameters = [p for p in map(_find_parameter, inputs) if p is not None]
    has_outputs = any(is_compiled_call(_find_edge(each)[0]) for each in inputs)
    wanted = set(map(id, parameters))
    calls = _find_calls(roots, wanted) if _observers or has_outputs or wanted else {}
    members = set(filter(None, map(find_member, parameters)))
    request = GradientRequest(members, accumulate_grad)
    with contextlib.ExitStack() as stack:
        if accumulate_grad:
            stack.enter_context(backward_pass(roots))
        elif parameters:
            postpone_hooks()
        stack.callback(release_borrowed)
        stack.enter_context(_tapping(calls, inputs, accumulate_grad))
        nodes = [
            node
            for node in (calls if inputs else ())
            if node.taps or request.list_names(node.invocation.context.ranks)
        ]
        # The anchors make autograd run these calls, though it sees no way to `inputs`.
        anchors = tuple(node.next_functions[0][0].variable for node in nodes)
        for node in nodes:
            stack.enter_context(assigned(node, "request", request))
        lenient = allow_unreachable or bool(nodes)
        found = start((*inputs, *anchors), lenient, accumulate_grad=accumulate_grad)
        if accumulate_grad or not (nodes or parameters):
            return found
        with torch.set_grad_enabled(create_graph):
            results = tuple(
                _complete(target, gradient, request)
                for target, gradient in zip(inputs, found, strict=False)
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
            observer = _Observer(number, None, weakref.ref(self))
            _observers.setdefault(node, []).append(observer)

    @functools.wraps(plain_register_hook)
    def register_hook(self: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        node, number = _find_edge(self)
        if not is_compiled_call(node):
            return plain_register_hook(self, hook)

        # Autograd calls the hooks of all of a node's outputs, reached or not.
        def run_if_reached(gradient: Tensor | None) -> Any:
            return None if gradient is None or observer.is_tapped else hook(gradient)

        handle = plain_register_hook(self, run_if_reached)
        observer = _Observer(
            number, hook, lambda: (handle.hooks_dict_ref() or {}).get(handle.id)
        )
        _observers.setdefault(node, []).append(observer)
        return handle

    Tensor.retain_grad = retain_grad  # type: ignore[assignment,method-assign]
    Tensor.register_hook = register_hook  # type: ignore[method-assign]
