"""What the `optimizer` and `scheduler` blocks share: a type and its `params`."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any

from dsx.api.deepspeed_config.checks import Checked, find_nearest
from dsx.api.deepspeed_config.keys import Block
from dsx.api.deepspeed_config.values import ANY, BETAS, FLAG, NUMBER, Kind
from dsx.errors import Error


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A class, and all of its arguments but the first."""

    block: str
    kind: Callable[..., Any]
    keywords: dict[str, Any]
    # Its second argument is the model.
    needs_model: bool = False

    def make(self, first: Any, model: Any = None) -> Any:
        try:
            return self.kind(first, *[model] * self.needs_model, **self.keywords)
        except (ValueError, TypeError, Error) as error:
            raise Error(
                f"cannot make the {self.block} from `{self.block}.params`, which is "
                f"{self.keywords}: {error}"
            ) from error


def find_type(checked: Checked, block: str, names: Collection[str]) -> str | None:
    """The one of `names` that the block has, in any case. None without a block."""
    if not checked.values.get(block):
        return None
    if (given := checked.values.get(f"{block}.type")) is None:
        raise Error(f"`{block}` has no `type`; write one of {', '.join(names)}")
    if name := find_nearest(given, names, cutoff=1):
        return name
    near = find_nearest(given, names)
    hint = f"Did you mean {near}? " if near else ""
    raise Error(
        f"`{block}.type` is {given!r}, which dsx does not have. {hint}Write one of "
        f"{', '.join(names)}, or pass your own {block} in code"
    )


def _list_arguments(kind: Callable[..., Any]) -> list[inspect.Parameter]:
    arguments = list(inspect.signature(kind).parameters.values())[1:]
    return [a for a in arguments if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]


def _parse_loose_number(value: Any) -> float:
    number = NUMBER.parse(value)
    return int(number) if number.is_integer() else number


def _guess_kind(argument: inspect.Parameter) -> Kind:
    if argument.name == "betas":
        return BETAS
    if isinstance(argument.default, bool):
        return FLAG
    if isinstance(argument.default, float):
        return NUMBER
    if argument.annotation in (int, "int") and argument.default != -1:
        return Kind(NUMBER.description, _parse_loose_number)
    if type(argument.default) is int and argument.default >= 0:
        return Kind(NUMBER.description, _parse_loose_number)
    return ANY


def describe_arguments(kind: Callable[..., Any]) -> Block:
    """The table of keys for a class whose signature says what it takes."""
    return {argument.name: _guess_kind(argument) for argument in _list_arguments(kind)}


def take_params(
    checked: Checked, block: str, kind: Callable[..., Any], table: Block
) -> dict[str, Any]:
    key = f"{block}.params"
    keywords = checked.add(checked.values.get(key, {}), table, key)
    for argument in _list_arguments(kind):
        if argument.default is argument.empty and argument.name not in keywords:
            raise Error(f"{kind.__name__} needs `{key}.{argument.name}`; add it")
    return keywords
