"""Makes inputs of the Python numbers that change from call to call, as a schedule does.

That is possible where a number only enters arithmetic. Anywhere else, it is a part of
the graph.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsx.capture.log import Kind, Log, Step, Symbolic
from dsx.capture.signals import UntraceableError, attribute

Slot = int | str

_ARITHMETIC = (
    *("add", "sub", "rsub", "mul", "div", "true_divide", "truediv", "pow"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
)
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
_FILLS: dict[str, tuple[Slot, ...]] = {
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor"), (0, "data")),
    **dict.fromkeys(("full", "full_like"), (1, "fill_value")),
    "new_tensor": (1, "data"),
    "new_full": (2, "fill_value"),
}
_SLOTS: dict[str, tuple[Slot, ...]] = {
    **dict.fromkeys(_ARITHMETIC, (0, 1, "other", "exponent", "alpha")),
    **dict.fromkeys(_CLAMPS, (1, 2, "min", "max")),
    **_FILLS,
    "masked_fill": (2, "value"),
    "fill": (1, "value"),
    "where": (1, 2, "input", "other"),
    "lerp": (2, "weight"),
    "dropout": ("p",),
    "leaky_relu": ("negative_slope",),
    "gumbel_softmax": ("tau",),
    "scaled_dot_product_attention": ("scale",),
}
# A float that is a part of the graph may take this many values.
_MOST_VALUES = 2


def find_stem(name: str) -> str:
    """`add` for `add_`, `__radd__` and `__iadd__` too."""
    stem = name.strip("_")
    return stem[1:] if name.startswith(("__r", "__i")) and stem[1:] in _SLOTS else stem


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _list_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Slot, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def mask_numbers(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Slot, ...], tuple[Any, ...], dict[str, Any]]:
    """The places of a call's numbers that could be inputs, and its arguments with
    their types in those places."""
    stem, given = find_stem(name), _list_arguments(args, kwargs)
    slots = tuple(s for s in _SLOTS.get(stem, ()) if _is_number(given.get(s)))
    # Dropout returns its argument itself unless it has something to do.
    drops = kwargs.get("training") and 0 < kwargs.get("p", 0) < 1
    if kwargs.get("inplace") or (stem == "dropout" and not drops):
        slots = ()
    types = [x.dtype for x in given.values() if isinstance(x, Tensor)]
    in_floats = any(t.is_floating_point for t in types)
    for slot in slots:
        given[slot] = float if in_floats or isinstance(given[slot], float) else int
    masked = tuple(given[position] for position in range(len(args)))
    return slots, masked, {key: given[key] for key in kwargs}


def find_number_dtype(log: Log, step: Step, number: int | float) -> torch.dtype:
    """That in which the step computes with one of its numbers."""
    types = [log.values[n].meta.dtype for n in (*step.reads, *step.made)]
    if torch.float64 in types or torch.complex128 in types:
        return torch.float64
    in_floats = isinstance(number, float) or any(t.is_floating_point for t in types)
    return torch.float32 if in_floats else torch.int64


def call_with_inputs(
    step: Step, args: Sequence[Any], kwargs: dict[str, Any], inputs: Sequence[Tensor]
) -> Any:
    """Makes the step's call with scalar tensors in the places of its numbers."""
    stem, given = find_stem(step.name), _list_arguments(args, kwargs)
    tensors = (x for x in given.values() if isinstance(x, Tensor))
    device = next(tensors, inputs[0]).device
    scalars = {s: x.to(device) for s, x in zip(step.slots, inputs, strict=True)}
    number = next(iter(scalars.values()))
    first: Any = given.get(0)

    def call(
        arguments: dict[Slot, Any], function: Callable[..., Any] | None = None
    ) -> Any:
        named = {key: x for key, x in arguments.items() if isinstance(key, str)}
        listed = (x for key, x in arguments.items() if isinstance(key, int))
        return (function or step.function)(*listed, **named)

    if stem in _FILLS:
        like = call(given)
        return number.to(like).expand(like.shape).clone()
    if stem == "dropout":
        kept = torch.rand_like(first, dtype=torch.float32) >= number
        return (first * kept / (1 - number)).to(first.dtype)
    if stem == "leaky_relu":
        return torch.where(first > 0, first, (first * number).to(first.dtype))
    if stem == "gumbel_softmax":
        noise = -torch.empty_like(first).exponential_().log()
        soft = functional.softmax((first + noise) / number, kwargs["dim"])
        best = soft.max(kwargs["dim"], keepdim=True)[1]
        hard = torch.zeros_like(soft).scatter_(kwargs["dim"], best, 1.0)
        return hard - soft.detach() + soft if kwargs["hard"] else soft
    if stem == "scaled_dot_product_attention":
        query = 0 if args else "query"
        return call(given | {query: given[query] * number, "scale": 1.0})
    # A tensor of no dimensions has a say in the result's type, and a number less.
    dtype = None if step.writes else call(given).dtype
    given |= scalars
    if (alpha := given.pop("alpha", None)) is not None:
        scaled = 0 if stem == "rsub" else 1 if 1 in given else "other"
        given[scaled] = given[scaled] * alpha
    is_reflected = step.name == "__rpow__"
    result = torch.pow(given[1], given[0]) if is_reflected else call(given)
    return result if dtype is None else result.to(dtype)


def is_on_scalars(log: Log, step: Step) -> bool:
    """Whether it is arithmetic on tensors without dimensions, as on a loss's terms."""
    shapes = (log.values[number].meta.shape for number in step.reads)
    return find_stem(step.name) in _ARITHMETIC and not any(map(len, shapes))


class NumberHistory:
    """The numbers that each line of a model has passed, in the calls that were
    recorded. If it `is_reproducible`, those on scalars are inputs from the start, since
    a constant may round otherwise."""

    def __init__(self, is_reproducible: bool = False) -> None:
        self._is_reproducible = is_reproducible
        self._seen = collections.defaultdict[Any, set[Any]](set)

    def mark_variables(self, log: Log, fitted: bool) -> None:
        """With `fitted`, an earlier graph was right for this call's sizes."""
        visits = collections.Counter[Any]()
        for step in log.steps:
            if step.kind is not Kind.OP:
                continue
            line = (step.function, step.modes, *step.location[:3])
            visits[line] += 1
            given = _list_arguments(step.args, step.kwargs) | {"": step.extra}
            for slot, value in given.items():
                if value is None or not (
                    slot == "" or _is_number(value) or type(value) is Symbolic
                ):
                    continue
                seen = self._seen[line, visits[line], slot]
                # A query's position differs between branches.
                seen.add(
                    "size"
                    if type(value) is Symbolic and slot not in step.slots
                    else repr(value)
                )
                if slot in step.slots:
                    step.is_variable |= len(seen) > 1 or (
                        self._is_reproducible and is_on_scalars(log, step)
                    )
                elif fitted and len(seen) > _MOST_VALUES and type(value) is not int:
                    error = UntraceableError(
                        f"{step.location.quote()}a setting of `{step.name}` keeps "
                        "changing, and each value would need a graph of its own"
                    )
                    attribute(error, step.location.path)
                    raise error
