"""Goes through a rank's schedule: calls functions, and moves what they send."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import torch

from dsx.distributed.ranks import Ranks
from dsx.execution.invocation import Invocation, Tensors
from dsx.native.program import Function, Program, Step
from dsx.state.ledger import Ledger

# A first stage that only evaluates never waits for a message, and would otherwise
# hold those of all its micro-batches.
_MOST_SENDS = 2


@dataclasses.dataclass
class MicroBatch:
    invocation: Invocation
    program: Program
    tensors: Tensors


class _Post:
    """Messages under way. Their tensors must live until they have been awaited."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sends: collections.deque[tuple[int, Tensors]] = collections.deque()
        self._receives: dict[tuple[str, int], tuple[int, Tensors]] = {}

    def _start(self, step: Step, message: Tensors) -> tuple[int, Tensors]:
        label = f"the message from {step.function} on micro-batch {step.micro_batch}"
        tensors = [tensor for tensor in message.values() if tensor is not None]
        sends = step.kind == "SEND"
        return self._ranks.start_messages(sends, [step.peer], tensors, label), message

    def send(self, step: Step, message: Tensors) -> None:
        self._sends.append(self._start(step, message))
        if len(self._sends) > _MOST_SENDS:
            self._finish_send()

    def receive(self, step: Step, message: Tensors) -> None:
        self._receives[step.function, step.micro_batch] = self._start(step, message)

    def wait(self, step: Step) -> Tensors:
        ticket, message = self._receives[step.function, step.micro_batch]
        self._ranks.wait(ticket)
        del self._receives[step.function, step.micro_batch]
        return message

    def _finish_send(self) -> None:
        self._ranks.wait(self._sends[0][0])
        self._sends.popleft()

    def drain(self) -> None:
        while self._sends:
            self._finish_send()


def _list_passing(step: Step, function: Function) -> list[tuple[str, int]]:
    """The frames and messages that a step touches."""
    if step.kind != "CALL":
        return [("MESSAGE", number) for number in function.sends]
    return [(role, n) for role in ("FRAME", "MESSAGE") for n in function.numbers(role)]


def walk(
    ranks: Ranks,
    steps: Sequence[Step],
    batches: Sequence[MicroBatch],
    ledger: Ledger | None = None,
    frees: bool = True,
) -> None:
    """With `frees`, frames and messages leave `tensors` after their last use."""
    work = [
        (step, function)
        for step in steps
        if (function := batches[step.micro_batch].program.functions.get(step.function))
        and (step.kind == "CALL" or function.sends)
    ]
    last_uses = {
        (step.micro_batch, key): position
        for position, (step, function) in enumerate(work)
        for key in _list_passing(step, function)
    }
    post = _Post(ranks)
    with ranks.aborting_on_error():
        for position, (step, function) in enumerate(work):
            batch, keys = batches[step.micro_batch], _list_passing(step, function)
            if step.kind == "CALL":
                batch.invocation.run(function, batch.tensors, ledger)
            elif step.kind == "SEND":
                post.send(step, {key: batch.tensors[key] for key in keys})
            elif step.kind == "RECEIVE":
                allocate = batch.invocation.allocate
                post.receive(step, {key: allocate(function, *key) for key in keys})
            else:
                batch.tensors.update(post.wait(step))
            for key in keys:
                if frees and last_uses[step.micro_batch, key] == position:
                    del batch.tensors[key]
        post.drain()


def spread(
    ranks: Ranks,
    batches: Sequence[MicroBatch],
    list_functions: Callable[[Program], Sequence[Function]],
    roles: Sequence[str],
) -> None:
    """Gives all ranks of the pipeline what these functions wrote in `roles`."""
    # By their ids: micro-batches share the model's buffers.
    results: list[dict[int, torch.Tensor]] = [{} for _ in range(ranks.pipeline_count)]
    for batch in batches:
        for function in list_functions(batch.program):
            for role, number, _, written, _ in function.bindings:
                if role not in roles or not written:
                    continue
                if (tensor := batch.tensors.get((role, number))) is None:
                    tensor = batch.invocation.allocate(function, role, number)
                    batch.tensors[role, number] = tensor
                results[function.pipeline_rank or 0][id(tensor)] = tensor
    with ranks.aborting_on_error():
        for source, tensors in enumerate(results):
            if tensors:
                ranks.spread([*tensors.values()], source, "the results of a stage")
