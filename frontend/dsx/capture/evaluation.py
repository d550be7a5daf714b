"""Runs a log's steps on real tensors, and turns stand-ins into their results."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsx.capture.calls import Calls, Transcript
from dsx.capture.inference import outside_modes
from dsx.capture.log import Kind, Source, Step, name_function
from dsx.capture.modes import restoring_modes
from dsx.errors import Error
from dsx.native import runtime

_NEEDS_NO_SHAPE = ("type_as", "to", "new_")


def become(stand_in: Tensor, real: Tensor) -> None:
    """`real` is of no use afterwards."""
    if type(real) is not Tensor:
        vars(stand_in).update(vars(real))
        stand_in.__class__, real.__class__ = type(real), Tensor
    runtime.swap_tensors(stand_in, real)


class Unavailable(Tensor):
    """A stand-in whose values were never computed."""

    why: type[Error]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Libraries ask these of every tensor in an output.
        if name_function(func) in ("dtype", "device", "requires_grad", "grad_fn"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise next(x for x in leaves if type(x) is cls).why()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.why()}>"


def abandon(stand_ins: Iterable[Tensor], why: type[Error]) -> None:
    for stand_in in stand_ins:
        stand_in.__class__ = Unavailable
        vars(stand_in)["why"] = why


def run_step(
    calls: Calls | Transcript, step: Step, tensor: Callable[[int], Tensor]
) -> dict[int, Tensor]:
    """The tensors that it makes, to which nothing else refers."""
    args, kwargs = step.fill(tensor, calls.read_size)
    step.modes.apply(calls.device)
    result = step.function(*args, **kwargs)
    # Python of the user's may have kept its results.
    is_foreign = step.extra is not None
    given = set(map(id, map(tensor, step.reads)))
    return {
        number: torch.ops.aten.alias(made) if is_foreign or id(made) in given else made
        for number, made in (step.pair(result) if step.list_results() else ())
        if number in step.made or made is not tensor(number)
    }


def compute(calls: Calls, numbers: Collection[int], end: int) -> dict[int, Tensor]:
    """What those tensors were before the step at `end`, with no effect on any other.
    No parameter may have a part in them."""
    log = calls.log
    positions, needed = log.find_slice(numbers, end)
    steps = [calls.get_step(position) for position in positions]
    written = {log.values[number].root for step in steps for number in step.writes}
    shapes = {
        number: tuple(calls.call(Tensor.size, (calls.values[number],), {}))
        for step in steps
        for number in step.reads
        if number not in needed and not step.name.startswith(_NEEDS_NO_SHAPE)
    }
    with outside_modes(calls.device):
        real = {
            number: calls.values[number].clone()
            if number in written
            else calls.values[number]
            for number in needed
            if log.values[number].source is not Source.COMPUTED
        }

        def get(number: int) -> Tensor:
            if number in real:
                return real[number]
            meta = log.values[number].meta
            blank = torch.empty((), dtype=meta.dtype, device=meta.device)
            return blank.expand(shapes.get(number, ()))

        for step in steps:
            real.update(run_step(calls, step, get))
    return {number: real[number] for number in numbers}


def settle(calls: Calls, why: type[Error]) -> None:
    """After a call that will not run. What its Python has kept, as in a cache, gets
    its values if they need no parameter."""
    live, end = calls.follower.list_live(), calls.position
    # The traceback holds on to many, and looking at each takes a pass over the log.
    tainted: set[int] = set()
    for step in calls.log.steps[:end]:
        sources = (calls.log.values[number] for number in step.list_data())
        if (
            step.is_random
            or step.kind is Kind.EAGER
            or any(
                value.source is Source.PARAMETER or value.root in tainted
                for value in sources
            )
        ):
            tainted.update(calls.log.values[n].root for n in (*step.made, *step.writes))
    known = [number for number in live if calls.log.values[number].root not in tainted]
    try:
        real = compute(calls, known, end)
    except Exception:  # The model may be on the meta device, or at fault in these too.
        real = {}
    for number, tensor in real.items():
        become(calls.values[number], tensor)
    abandon((calls.values[number] for number in live if number not in real), why)


def materialize(calls: Calls, kept: Collection[int]) -> dict[int, Tensor]:
    """Runs the whole log. The result has the tensors that are `kept`, and all that
    something still refers to."""
    steps = [calls.get_step(position) for position in range(calls.position)]
    steps = [step for step in steps if step.kind in (Kind.OP, Kind.EAGER)]
    live = {*calls.follower.list_live(), *kept}
    real = {
        number: tensor
        for number, tensor in enumerate(calls.values)
        if calls.log.values[number].source is not Source.COMPUTED
    }
    live.update(real)
    last_steps = {
        number: step for step in steps for number in (*step.reads, *step.made)
    }
    for step in steps:
        for number, tensor in run_step(calls, step, real.__getitem__).items():
            real[number] = tensor
            if number in live and number in step.made:
                become(calls.values[number], tensor)
                real[number] = calls.values[number]
        for number in (*step.reads, *step.made):
            if last_steps[number] is step and number not in live:
                del real[number]
    return real


def run_again(
    transcript: Transcript, given: dict[int, Tensor], wanted: Sequence[int]
) -> list[Tensor]:
    """The `wanted` tensors of a call that is over, from those that it was `given`."""
    real, steps = dict(given), transcript.list_ops()
    last_steps = {number: step for step in steps for number in step.reads}
    with restoring_modes(transcript.device):
        for step in steps:
            real.update(run_step(transcript, step, real.__getitem__))
            for number in step.reads:
                if last_steps[number] is step and number not in wanted:
                    del real[number]
    return [real[number] for number in wanted]
