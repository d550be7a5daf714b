"""`dsx.register_sharding`: along which dimensions a custom op may be split."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from dsx.capture import ir
from dsx.errors import Error

# In `factors` of `dsx.aten`, for a tensor that lacks the dimension.
_WHOLE, _PENDING_SUM = -1, -2
_TERM = re.compile(r"[A-Za-z_]*(\.\.\.)?[A-Za-z_]*")


class _Rule(NamedTuple):
    text: str
    # By the position of the tensor among the op's arguments.
    operands: dict[int, str]
    results: list[str]


_rules: dict[str, _Rule] = {}


def _find_overload(op: Any) -> OpOverload:
    if isinstance(op, str):
        namespace, _, name = op.partition("::")
        op = getattr(getattr(torch.ops, namespace), name, op)
    op = getattr(op, "_opoverload", getattr(op, "default", op))
    if not isinstance(op, OpOverload) or op.namespace in ("aten", "dsx"):
        raise Error(
            f"dsx.register_sharding takes a custom op, and got {op!r}; make one with "
            "torch.library.custom_op or torch.library.triton_op"
        )
    return op


def register_sharding(op: Any, rule: str) -> None:
    """Lets `tp` and `sp` split a custom op, which would otherwise get whole tensors.

    `rule` is as an einsum's, with a term for each tensor that the op takes and returns:
    `"...h, h -> ...h"`. The op may be split along any letter, and along the dimensions
    that `...` stands for. An operand that lacks the letter stays whole, and a result
    that lacks it is summed over the ranks. `_` is a dimension that is never split.

    Call this before the model's first call. A backward's op needs a rule of its own.
    """
    overload = _find_overload(op)
    schema, name = overload._schema, overload.name()
    kinds = [str(each.type) for each in (*schema.arguments, *schema.returns)]
    if schema.is_mutable or any("List[" in k and "Tensor" in k for k in kinds):
        raise Error(f"{name} changes its arguments or has lists of tensors; wrap it")
    positions = [n for n, a in enumerate(schema.arguments) if "Tensor" in str(a.type)]
    sides = [side.split(",") for side in re.sub(r"\s", "", str(rule)).split("->")]
    if list(map(len, sides)) != [len(positions), len(schema.returns)]:
        raise Error(
            f"{name} takes {len(positions)} tensors and returns {len(schema.returns)}, "
            f"so its rule needs as many terms before and after `->`, unlike {rule!r}"
        )
    for term in (*sides[0], *sides[1]):
        letters = [each for each in term if each.isalpha()]
        if not _TERM.fullmatch(term) or len(set(letters)) < len(letters):
            raise Error(
                f"{term!r} in the rule of {name} must consist of different letters, "
                "`_` and at most one `...`"
            )
    _rules[name] = _Rule(rule, dict(zip(positions, sides[0], strict=True)), sides[1])


def _label(term: str, shape: ir.Shape) -> list[str] | None:
    """A name for each dimension. Those of `...` count from the last, as they do when
    tensors broadcast."""
    before, dots, after = term.partition("...")
    rest = len(shape) - len(before) - len(after)
    if rest < 0 or (rest and not dots):
        return None
    return [*before, *map(str, range(-rest, 0)), *after]


def find_factors(
    op: OpOverload, args: Sequence[Any], results: Sequence[ir.Type | None]
) -> list[ir.DenseArray] | None:
    """Those of `dsx.aten`. A size among the arguments would not follow the split."""
    rule = _rules.get(op.name())
    if rule is None or any(ir.has_symbols(each) for each in args):
        return None
    operands = [(term, args[position]) for position, term in rule.operands.items()]
    ports: list[dict[str, tuple[int, ir.Size]]] = []
    for term, tensor in (*operands, *zip(rule.results, results, strict=True)):
        if tensor is None:
            continue
        shape = getattr(tensor, "shape", ())
        if (labels := _label(term, shape)) is None:
            raise Error(
                f"{term!r} in the rule {rule.text!r} of {op.name()} does not fit a "
                f"tensor of {len(shape)} dimensions"
            )
        ports.append({label: (dim, shape[dim]) for dim, label in enumerate(labels)})
    count, factors = sum(tensor is not None for _, tensor in operands), []
    for label in sorted({label for port in ports[:count] for label in port} - {"_"}):
        lengths = {port[label][1] for port in ports if label in port} - {1}
        dims = [
            port[label][0] if port.get(label, (0, 1))[1] != 1 else None
            for port in ports
        ]
        if len(lengths) > 1:
            raise Error(
                f"the rule {rule.text!r} of {op.name()} gives one name to dimensions "
                f"of {' and '.join(sorted(map(str, lengths)))}"
            )
        if any(dim is not None for dim in dims[:count]):
            lacking = [_WHOLE] * count + [_PENDING_SUM] * (len(ports) - count)
            pairs = zip(dims, lacking, strict=True)
            factors.append(ir.integers(x if d is None else d for d, x in pairs))
    return factors or None
