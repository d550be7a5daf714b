"""A backward that the compiled one cannot serve. The call's ops run again in eager
PyTorch, from its inputs, and autograd goes through those."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dsx.capture import Call
from dsx.capture.evaluation import run_again
from dsx.errors import Error
from dsx.execution.invocation import Invocation
from dsx.native.memory import get_version
from dsx.state.eager_parameters import find_eager
from dsx.state.ledger import GradientRequest

Taps = Mapping[int, Callable[[Tensor], Tensor | None]]
"""Hooks for outputs, by their numbers."""


class EagerBackward:
    """It is made before the forward runs."""

    def __init__(self, invocation: Invocation, call: Call) -> None:
        self.invocation = invocation
        self._transcript = call.calls.transcribe()
        self._inputs: list[tuple[Tensor, int]] = []
        self._obstacle: str | None = None
        written = invocation.graph.written_inputs
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            self._obstacle = "it ran under a checkpoint, or other saved tensor hooks"
        elif written and not any(x.requires_grad for x in call.inputs):
            # Copies of a model's statistics would cost every step for a rare need.
            self._obstacle = "it changed a buffer"
        else:
            kept = (x.clone() if n in written else x for n, x in enumerate(call.inputs))
            self._inputs = [(x, get_version(x)) for x in kept]

    def release(self) -> None:
        self._inputs, self._obstacle = [], "its backward has run, without retain_graph"

    def find_obstacle(self) -> str | None:
        """Why the ops would not give again what they gave."""
        graph = self.invocation.graph.captured
        if graph.sites:
            return f"`{graph.sites[0].path}` runs eagerly in it, and would run twice"
        if graph.collectives:
            return "it communicated with other ranks"
        if any(step.is_random for step in graph.call.log.steps):
            return "it drew random numbers, as dropout does"
        if any(get_version(x) != version for x, version in self._inputs):
            return "one of its inputs has changed since"
        return self._obstacle

    def run(
        self,
        need: str,
        cotangents: Mapping[int, Tensor],
        wanted: bool | GradientRequest,
        taps: Taps,
    ) -> list[Tensor | None]:
        """The gradients of the inputs. `need` says what it is for."""
        invocation, ranks = self.invocation, self.invocation.context.ranks
        graph, creates = invocation.graph.captured, torch.is_grad_enabled()
        with ranks.sharing_errors():
            if (obstacle := self.find_obstacle()) is not None:
                raise Error(
                    f"for {need}, dsx has to run {invocation.graph.seat.describe()} "
                    f"again in eager PyTorch, but {obstacle}. Make that call inside "
                    "`with dsx.gathered(model):`, on all ranks, where it runs eagerly"
                )
            invocation.check_weights(invocation.graph.program.forwards)
        request = wanted if isinstance(wanted, GradientRequest) else None
        accumulates = request.accumulates if request else bool(wanted)
        trained = {
            number: parameter
            for number, parameter in graph.call.parameters.items()
            if parameter.requires_grad
            and (request.wants(parameter) if request else wanted)
        }
        # Each gradient is then reduced, and freed, as soon as it is complete.
        is_streamed = accumulates and not creates
        with torch.enable_grad(), invocation.context.scope.running_eagerly():
            # Aliases, so that autograd stops at them and leaves the rest to its caller.
            inputs = [
                x.view_as(x) if creates else x.detach().requires_grad_(x.requires_grad)
                for x, _ in self._inputs
            ]
            own = {n: p if is_streamed else p.view_as(p) for n, p in trained.items()}
            given = graph.call.parameters | own
            for index, number in enumerate(graph.inputs.tensors):
                is_changed = (
                    index in graph.inputs.assigned or number in graph.call.replaced
                )
                given[number] = inputs[index].clone() if is_changed else inputs[index]
            numbers = [
                *(number for number, _ in graph.call.outputs),
                *graph.call.replaced,
            ]
            outputs = run_again(self._transcript, given, numbers)
        for number, tap in taps.items():
            outputs[number].register_hook(tap)
        roots = [outputs[number] for number in cotangents]
        seeds = [x.to(outputs[number]) for number, x in cotangents.items()]
        sources = [x for x in inputs if x.requires_grad]
        targets = [*sources, *own.values(), *(outputs[number] for number in taps)]
        if not targets:
            return [None] * len(inputs)
        if is_streamed:
            torch.autograd.backward(roots, seeds, inputs=targets)
            return [x.grad for x in inputs]
        found = iter(
            torch.autograd.grad(
                roots, targets, seeds, creates, creates, allow_unused=True
            )
        )
        gradients = [next(found) if x.requires_grad else None for x in inputs]
        for parameter, gradient in zip(trained.values(), found, strict=False):
            if gradient is None:
                continue
            if accumulates and (eager := find_eager(parameter)):
                eager.accumulate(gradient)
            elif request:
                request.add_unreduced(parameter, gradient)
        return gradients
