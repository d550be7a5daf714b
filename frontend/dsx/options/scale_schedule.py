"""The option `loss_scale`: how the scale of fp16's gradients moves."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dsx.errors import Error

FIRST_SCALE = 2.0**10
LARGEST_SCALE = 2.0**24
# Until the first overflow the scale climbs quickly, up to a usual size. Starting
# there would often cost the first few steps.
QUICK_UNTIL = 2.0**16
QUICK_WINDOW = 8
WINDOW = 1000
MOST_SKIPS_IN_A_ROW = 30


class Schedule(NamedTuple):
    """How the scale moves. The defaults are dsx's own."""

    initial: float = FIRST_SCALE
    # The good steps that double it.
    window: int = WINDOW
    # Overflows halve it from this one on, counted since it last doubled.
    hysteresis: int = 1
    # They are counted since the last good step instead.
    consecutive: bool = False
    minimum: float = 0.0
    maximum: float = LARGEST_SCALE
    quick_until: float = QUICK_UNTIL

    @property
    def most_skips(self) -> int:
        """In a row. A high start needs some to come down."""
        descent = math.ceil(math.log2(max(self.initial / FIRST_SCALE, 1)))
        return MOST_SKIPS_IN_A_ROW + descent + self.hysteresis - 1


_SETTABLE: dict[str, tuple[Callable[[Any], bool], str]] = {
    "initial": (lambda x: 0 < x <= 2.0**64, "a positive number, at most 2**64"),
    "window": (lambda x: x >= 1 and x % 1 == 0, "a whole number, 1 or more"),
    "hysteresis": (lambda x: x >= 1 and x % 1 == 0, "a whole number, 1 or more"),
    "consecutive": (lambda x: isinstance(x, bool), "True or False"),
    "minimum": (lambda x: 0 <= x <= 2.0**64, "a number from 0 to 2**64"),
}


def parse_schedule(given: float | Mapping[str, Any]) -> Schedule:
    """The keyword `loss_scale`: a fixed scale, or some fields of a `Schedule`."""
    fields = given if isinstance(given, Mapping) else {"initial": given}
    for name, value in fields.items():
        if name not in _SETTABLE:
            raise Error(f"loss_scale has no {name!r}; it takes {', '.join(_SETTABLE)}")
        fits, description = _SETTABLE[name]
        if not (isinstance(value, numbers.Real) and fits(value)):
            raise Error(f"loss_scale has {name}={value!r}, which must be {description}")
    if not isinstance(given, Mapping):
        return Schedule(given, minimum=given, maximum=given, quick_until=0)
    schedule = Schedule(**given, quick_until=0)
    most = max(schedule.initial, schedule.minimum, LARGEST_SCALE)
    return schedule._replace(maximum=most)
