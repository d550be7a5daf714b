"""The table of lowering rules.

A rule takes the builder, the type of the op's first result and all the arguments
of the op's schema. It returns the results, which are then cast to their dtypes.
It serves the op's in-place form too. If it raises `NoRuleError`, or its results
have other shapes than the trace found, the op goes to `dsx.aten`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch._ops import OpOverload

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    """Registers for `name.overload`, or for all overloads of `name`.

    Our own PyTorch ops go by `dsx::name`, and the recorder's steps by `dsx.name`.
    """

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def find_rule(op: OpOverload) -> Rule | None:
    if op.namespace == "dsx":
        return RULES.get(op.name())
    if op.namespace != "aten" or any(a.is_out for a in op._schema.arguments):
        return None
    name, overload = op.__name__.split(".")
    names = [name] if name.endswith("__") else [name, name.removesuffix("_")]
    keys = [key for name in names for key in (f"{name}.{overload}", name)]
    return next((RULES[key] for key in keys if key in RULES), None)
