"""Runs one call of a compiled graph, and ties its backward into autograd."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from dsx import memory
from dsx.errors import Error
from dsx.program import Function
from dsx.state.loss_scale import downstream

if TYPE_CHECKING:
    from dsx.engine import CompiledGraph, Engine

Tensors = dict[tuple[str, int], torch.Tensor | None]
"""Tensors by the role and the number of their binding."""

_FROM_FORWARD = ("INPUT", "OUTPUT", "FRAME")


def _draw_seed(rank: int) -> int:
    """Follows torch.manual_seed, and differs from rank to rank."""
    drawn = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return (drawn + rank * 0x9E3779B97F4A7C15) % 2**64


class Invocation:
    """One call of a graph: its sizes, its seed, and the weights that it saw."""

    def __init__(
        self, engine: "Engine", graph: "CompiledGraph", symbols: Sequence[int]
    ) -> None:
        assert engine.parameters is not None
        self._engine = engine
        self._parameters = engine.parameters
        self._buckets = engine.parameters.buckets
        self.device = engine.ranks.device
        self._symbols = graph.last_symbols = tuple(symbols)
        self._seed = 0
        self._versions: list[int] = []
        self.graph = graph

    def adapt(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` as a program takes it."""
        plain = tensor.resolve_conj().resolve_neg()
        return memory.move(plain, self.device).contiguous()

    def _run(
        self,
        function: Function,
        tensors: Tensors,
        facts: dict[tuple[str, int], bool] | None = None,
    ) -> None:
        """Adds to `tensors` the results that `function` binds."""
        bound = []
        shapes = function.shapes(self._symbols)
        for (role, number, dtype, written), shape in zip(
            function.bindings, shapes, strict=True
        ):
            if role == "WEIGHTS":
                tensors[role, number] = self._buckets[number].weights
            elif role == "WEIGHT_COPY":
                tensors[role, number] = self._buckets[number].copy
            elif (role, number) not in tensors and (written or 0 in shape):
                tensors[role, number] = (
                    self._engine.frames.take(shape[0], self.device)
                    if role == "FRAME"
                    else memory.allocate(shape, dtype, self.device)
                )
            bound.append(tensors.get((role, number)))
        facts = facts or {}
        deferring = facts.get(("DEFERRING", 0), False)
        conditions = []
        for kind, number in function.conditions:
            if kind == "STALE":
                conditions.append(self._buckets[number].stale)
            elif kind in ("REDUCING", "DEFERRING"):
                conditions.append(deferring == (kind == "DEFERRING"))
            else:
                conditions.append(facts.get((kind, number), False))
        mesh = self._engine.ranks.mesh
        function.executable.run(
            function.name, self._symbols, bound, conditions, self._seed, mesh
        )
        for kind, number in function.conditions:
            if kind == "STALE":
                self._buckets[number].stale = False

    def count_targets(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        tensors: Tensors = {("INPUT", i): self.adapt(x) for i, x in enumerate(inputs)}
        self._run(self.graph.program.functions["targets"], tensors)
        count = tensors["OUTPUT", 0]
        assert count is not None
        return count

    def call(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The graph's outputs, on which `backward()` works where it should."""
        if not (torch.is_grad_enabled() and any(self.graph.captured.differentiable)):
            return self.list_outputs(self.run_forward(inputs))
        self._versions = [bucket.get_version() for bucket in self._buckets]
        # A new one each time: autograd then orders the stream that calls backward()
        # after the one that is current now, on which the gradients are written.
        anchor = torch.empty(0, device=self.device, requires_grad=True)
        return list(_CompiledCall.apply(self, anchor, *inputs))

    def list_outputs(self, tensors: Tensors) -> list[Any]:
        count = len(self.graph.captured.differentiable)
        return [tensors["OUTPUT", number] for number in range(count)]

    def run_forward(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        functions = self.graph.program.functions
        if any(function.random for function in functions.values()):
            self._seed = _draw_seed(self._engine.ranks.index)
        dense = [self.adapt(tensor) for tensor in inputs]
        tensors: Tensors = {("INPUT", i): tensor for i, tensor in enumerate(dense)}
        self._run(functions["forward"], tensors)
        for number in self.graph.written_inputs:
            if dense[number] is not inputs[number]:
                inputs[number].detach().copy_(dense[number])
            torch.autograd.graph.increment_version(inputs[number])
        return tensors

    def _check_weights(self, function: Function) -> None:
        for number in function.numbers("WEIGHTS") + function.numbers("WEIGHT_COPY"):
            bucket = self._buckets[number]
            if bucket.get_version() != self._versions[number]:
                raise Error(
                    f"`{bucket.members[0].name}` or a parameter beside it changed "
                    "between a forward and its backward. Call backward() before the "
                    "optimizer's step, or run the forward again"
                )

    def run_backward(
        self, function: Function, tensors: Tensors, accumulate: bool
    ) -> None:
        """Without `accumulate`, parameters' gradients are computed and dropped."""
        self._check_weights(function)
        if (scale := self._parameters.loss_scale) is not None:
            tensors["LOSS_SCALE", 0] = scale.start_backward()
        downstream.note_backward(scale, bool(function.numbers("INPUT_GRAD")))
        deferrable = function.numbers("DEFERRED")
        if not accumulate:
            tensors.update({("DEFERRED", number): None for number in deferrable})
            self._run(function, tensors)
            return

        deferring = self._engine.deferring
        facts = {("DEFERRING", 0): deferring}
        for number in deferrable:
            bucket = self._buckets[number]
            facts["HAS_DEFERRED", number] = bucket.prepare_deferred(deferring)
            tensors["DEFERRED", number] = bucket.deferred
        for number in function.numbers("GRADIENTS"):
            bucket = self._buckets[number]
            facts["HAS_GRADIENTS", number] = bucket.prepare_gradients()
            tensors["GRADIENTS", number] = bucket.get_gradients()
        self._run(function, tensors, facts)
        for number in function.numbers("GRADIENTS"):
            bucket = self._buckets[number]
            held_back = deferring and ("HAS_DEFERRED", number) in facts
            bucket.show_gradients(function.gradients, held_back)
            if not held_back and not self._parameters.keeps_deferred:
                bucket.deferred = None


class _CompiledCall(torch.autograd.Function):
    """Parameters stay out of autograd, which would cost more than a small step.
    The anchor stands for them all."""

    @staticmethod
    def forward(
        ctx: Any, invocation: Invocation, anchor: torch.Tensor, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        tensors = invocation.run_forward(inputs)
        outputs = invocation.list_outputs(tensors)
        differentiable = invocation.graph.captured.differentiable
        ctx.mark_non_differentiable(
            *(out for out, can in zip(outputs, differentiable, strict=True) if not can)
        )
        ctx.set_materialize_grads(False)
        ctx.invocation = invocation
        ctx.devices = [tensor.device for tensor in inputs]
        read = {("FRAME", number) for role, number in tensors if role == "FRAME"}
        if likely := invocation.graph.program.functions.get("backward"):
            read |= {(binding.role, binding.number) for binding in likely.bindings}
        kept = {
            k: t for k, t in tensors.items() if k[0] in _FROM_FORWARD and t is not None
        }
        ctx.saved_keys = [key for key in kept if key in read]
        ctx.save_for_backward(*(kept[key] for key in ctx.saved_keys))
        # A backward for other cotangents may read more. These stay out of autograd,
        # which would object to an edit of them even if nothing reads them.
        ctx.spares = {
            key: (tensor.detach(), _get_version(tensor))
            for key, tensor in kept.items()
            if key not in read and not invocation.graph.expects_all_cotangents
        }
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise Error(
                "a compiled backward cannot be differentiated again; drop "
                "create_graph=True, or do this on a model that is not compiled"
            )
        invocation: Invocation = ctx.invocation
        tensors: Tensors = dict(zip(ctx.saved_keys, ctx.saved_tensors, strict=True))
        arrived = {
            i: invocation.adapt(c) for i, c in enumerate(cotangents) if c is not None
        }
        function = invocation.graph.find_backward(tuple(arrived)) if arrived else None
        if function is not None:
            tensors.update({("COTANGENT", i): tensor for i, tensor in arrived.items()})
            tensors.update(_take_spares(ctx.spares, function))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.spares.clear()
        if function is not None:
            # autograd.grad() for an input asks for no parameter's gradient.
            anchor, _ = ctx.next_functions[0]
            accumulate = torch._C._will_engine_execute_node(anchor)
            invocation.run_backward(function, tensors, accumulate)
        gradients = (
            None
            if (grad := tensors.get(("INPUT_GRAD", i))) is None
            else grad.to(device)
            for i, device in enumerate(ctx.devices)
        )
        return None, None, *gradients


def _get_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _take_spares(
    spares: dict[tuple[str, int], tuple[torch.Tensor, int]], function: Function
) -> Tensors:
    taken: Tensors = {}
    for role, number, _, _ in function.bindings:
        if (role, number) in spares:
            tensor, version = spares[role, number]
            if _get_version(tensor) != version:
                raise Error(
                    f"the model's {role.lower()} {number} was changed in place, but "
                    "the backward needs it; change a clone() of it instead"
                )
            taken[role, number] = tensor
    return taken
