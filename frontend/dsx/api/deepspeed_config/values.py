"""The kinds of value in a configuration, as people write them."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from typing import Any

from dsx.errors import Error


@dataclasses.dataclass(frozen=True)
class Kind:
    description: str
    # Raises ValueError or TypeError for a value of another kind.
    parse: Callable[[Any], Any]

    def convert(self, key: str, value: Any) -> Any:
        try:
            return self.parse(value)
        except (ValueError, TypeError, OverflowError):
            raise Error(f"`{key}` is {value!r}; write {self.description}") from None


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _parse_flag(value: Any) -> bool:
    return bool(("false", "true", "0", "1").index(str(value).strip().lower()) % 2)


def _parse_number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError
    if not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _parse_text(value: Any) -> str:
    # Hjson reads a bare 2024 as a number.
    return str(value) if type(value) is int else os.fsdecode(value)


def number(description: str, least: float, most: float = math.inf) -> Kind:
    def parse(value: Any) -> float:
        if not least <= (found := _parse_number(value)) <= most:
            raise ValueError
        return found

    return Kind(description, parse)


def whole(least: int, most: float = math.inf) -> Kind:
    span = f"{least} or more" if most == math.inf else f"{least} to {most}"
    real = number(f"a whole number, {span}", least, most)

    def parse(value: Any) -> int:
        if not (found := real.parse(value)).is_integer():
            raise ValueError
        return int(found)

    return Kind(real.description, parse)


def choice(*names: str, **aliases: str) -> Kind:
    known = {name: name for name in names} | aliases

    def parse(value: Any) -> str:
        if (name := str(value).lower().removeprefix("torch.")) not in known:
            raise ValueError
        return known[name]

    return Kind(" or ".join(f'"{name}"' for name in names), parse)


def _parse_list(value: Any) -> list[float]:
    if not isinstance(value, list | tuple):
        raise TypeError
    return [NUMBER.parse(item) for item in value]


def _parse_betas(value: Any) -> tuple[float, float]:
    first, second = _parse_list(value)
    if max(first, second) >= 1:
        raise ValueError
    return first, second


def _parse_rates(value: Any) -> float | list[float]:
    listed = isinstance(value, list | tuple)
    return _parse_list(value) if listed else NUMBER.parse(value)


FLAG = Kind("true or false", _parse_flag)
TEXT = Kind("a string", _parse_text)
NUMBER = number("a number that is not negative", 0)
COUNT = whole(1)
BETAS = Kind("a list of two numbers from 0 to under 1", _parse_betas)
RATES = Kind("a number, or a list of one for each parameter group", _parse_rates)
ANY = Kind("any value", lambda value: value)
