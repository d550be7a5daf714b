"""Keeps the made-up lengths of `measured` selections from a model's Python, and from
the weights of a loss's terms."""

from collections.abc import Callable, Iterable

from dsx.capture.inference import Inferred
from dsx.capture.log import Kind, Log, Meta, Source, Step
from dsx.capture.signals import NEEDS_LENGTH, UnfitError, UntraceableError, attribute

_TERM = "this may give a term of the loss, or its count, for dsx.forward_backward"


def is_measured(log: Log, numbers: Iterable[int]) -> bool:
    return any(log.values[number].longer for number in numbers)


def list_unmeasured(log: Log, numbers: Iterable[int]) -> tuple[int, ...]:
    """Those tensors, but for a selection what it was made from."""
    found = set(numbers)
    for step in reversed(log.steps):
        if measured := {n for n in step.made if n in found and log.values[n].longer}:
            found = found - measured | set(step.reads)
    return tuple(sorted(n for n in found if log.values[n].source is Source.COMPUTED))


def infer_longer(
    log: Log, step: Step, first: Inferred, infer: Callable[[list[Meta]], Inferred]
) -> list[Meta | None]:
    """For each tensor of a step, what it is with longer selections, if that differs.
    Nothing else may."""
    if not (first.selects or is_measured(log, step.reads)):
        return [None] * len(first.metas)
    values = [log.values[number] for number in step.reads]
    # A write through a view may have made one take a gradient.
    second = infer(
        [
            each.meta._replace(shape=each.longer.shape, strides=each.longer.strides)
            if each.longer
            else each.meta
            for each in values
        ]
    )
    if first._replace(metas=[]) != second._replace(metas=[]):
        raise UntraceableError(NEEDS_LENGTH)
    pairs = zip(first.metas, second.metas, strict=True)
    return [other if other.shape != own.shape else None for own, other in pairs]


def check_eager_module(log: Log, step: Step) -> None:
    if step.kind is Kind.EAGER and is_measured(log, step.reads):
        raise UnfitError(step.function.path, "is given shapes that depend on values")


def check_terms(step: Step, inferred: Inferred, longer: list[Meta | None]) -> None:
    """A selection may be put back, and a batch gathered, but neither may be reduced."""
    count = len(step.reads)
    results = [*inferred.writes, *range(count, len(longer))]
    shapes = [inferred.metas[at].shape for at in results if not longer[at]]
    given = [inferred.metas[at].shape for at in range(count) if not longer[at]]
    if any(longer[:count]) and any(not x or x not in given for x in shapes):
        raise UntraceableError(f"{_TERM} to weigh by the length of a selection")
    if inferred.communicates and any(len(shape) < 2 for shape in shapes):
        raise UntraceableError(f"{_TERM} to weigh after ranks have communicated")


def check_kept(log: Log, numbers: Iterable[int]) -> None:
    for value in (log.values[number] for number in numbers):
        if value.longer:
            error = UntraceableError(
                "the length of this result depends on values, and it outlives the "
                "call; keep the shape and mask with `torch.where`"
            )
            location = log.steps[value.maker].location
            attribute(error, location.path, location)
            raise error
