"""Finds the blocks of a model, and tells which calls of them compute the same."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture.log import Kind, Step, Symbolic, Use
from dsx.capture.signals import Unshareable
from dsx.capture.structure import describe_leaves, map_leaves
from dsx.capture.tracked import Expression, evaluate

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# These reach a tensor's autograd state, which a block's copy of it does not share.
_AUTOGRAD_CALLS = {"requires_grad=", "register_hook", "requires_grad_", "detach_"}


def find_blocks(module: nn.Module) -> set[int]:
    """The ids of the outermost modules that are listed in a container."""
    found = set()
    is_container = isinstance(module, (nn.ModuleList, nn.Sequential))
    for child in module.children():
        is_callable = not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        if is_container and is_callable and (child._modules or child._parameters):
            found.add(id(child))
        else:
            found |= find_blocks(child)
    return found


def _describe_size(size: Any) -> Hashable:
    return size.node.expr if isinstance(size, _SYMBOLIC) else size


def describe_input(tensor: Tensor) -> Hashable:
    sizes = tuple(map(_describe_size, (*tensor.shape, *tensor.stride())))
    return sizes, tensor.dtype, tensor.device, tensor.requires_grad


def describe_steps(
    kind: type,
    steps: Sequence[Step],
    start: int,
    local: dict[int, int],
    size: Callable[[Expression], Any],
) -> Hashable:
    """Equal for calls of blocks that compute the same from equal inputs. The steps
    are those from `start` on, and `local` numbers their tensors."""

    def describe_expression(expression: Expression) -> Hashable:
        if not isinstance(expression, tuple):
            return repr(expression)
        if expression[0] != "size":
            return expression[0], *map(describe_expression, expression[1:])
        if expression[1] >= start:
            return expression[1] - start, expression[2]
        return "outside", _describe_size(evaluate(expression, size))

    def convert(leaf: Any) -> Any:
        if type(leaf) is Symbolic:
            return Symbolic(describe_expression(leaf.expression))
        return Use(local[leaf.number]) if type(leaf) is Use else leaf

    def describe(step: Step) -> Hashable:
        if step.kind is Kind.EAGER:
            raise Unshareable(kind, f"it calls `{step.function.path}`, which is eager")
        if step.name in _AUTOGRAD_CALLS:
            raise Unshareable(kind, f"it uses {step.name} on a tensor")
        if step.kind is Kind.CONSTANT:
            return None
        args, kwargs = list(step.args), dict(step.kwargs)
        for slot in step.slots if step.is_variable else ():
            (args if isinstance(slot, int) else kwargs)[slot] = Use  # type: ignore[index]
        leaves = describe_leaves(map_leaves(convert, (args, kwargs, step.result)))
        return step.function, step.modes, step.location.checkpoint, step.extra, leaves

    return tuple(map(describe, steps))
