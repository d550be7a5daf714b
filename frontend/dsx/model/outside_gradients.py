"""Averages the gradients that autograd itself gives a compiled model's parameters:
through a submodule or a method that the script calls, or a penalty on a weight."""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.model.engine import Engine
from dsx.state import owners
from dsx.state.buckets import find_member

# PyTorch keeps a node, and so its hooks, only while something else refers to it.
_watched: weakref.WeakKeyDictionary[Engine, list[Node]] = weakref.WeakKeyDictionary()


def average(ranks: Ranks, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
    """`gradient` as the compiled backward would leave it."""
    if find_member(parameter) is not None and (
        ranks.averages_weights or owners.wants_local(id(parameter))
    ):
        return gradient
    label = f"the gradient of {name} from outside the model's forward"
    mean = ranks.average(gradient.to_dense(), label)
    return mean.to_sparse(gradient.sparse_dim()) if gradient.is_sparse else mean


def _find_accumulator(parameter: Tensor) -> Node:
    """Also of one that is frozen for now, sharded, or yet to be read from a file."""
    trains = parameter.requires_grad
    try:
        with torch.inference_mode(False), torch.enable_grad():
            alias = torch.ops.aten.alias(parameter.requires_grad_())
        return alias.grad_fn.next_functions[0][0]
    finally:
        parameter.requires_grad_(trains)


class _Hook:
    def __init__(self, ranks: Ranks, name: str, parameter: Tensor) -> None:
        self._ranks, self._name = ranks, name
        self.parameter = parameter
        self._contents = parameter._cdata

    def check_in_place(self) -> None:
        if self.parameter._cdata != self._contents:
            raise Error(
                f"`{self._name}` was used outside the model's forward, and then moved "
                "into its bucket by the model's first call, so this gradient would be "
                "lost. Compute that part of the loss in the model's forward"
            )

    def __call__(self, gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
        (gradient,), name = gradients, self._name
        if gradient is None:
            return gradients
        self.check_in_place()
        if self._ranks.count == 1:
            return gradients
        return (average(self._ranks, name, self.parameter, gradient),)


def check_reached(node: Any, wanted: Collection[int]) -> None:
    """For a leaf's node, which does not run when only the gradients of the `wanted`
    parameters are asked for and it has ceased to be one's."""
    hook = node.metadata.get(_Hook)
    if hook is not None and id(hook.parameter) in wanted:
        hook.check_in_place()


def _watch(engine: Engine) -> None:
    known, nodes = set(_watched.get(engine, ())), []
    for name, parameter in engine.model.named_parameters():
        can_train = parameter.is_floating_point() or parameter.is_complex()
        if can_train and parameter.is_leaf and not parameter.is_inference():
            nodes.append(_find_accumulator(parameter))
            if nodes[-1] not in known:
                hook = _Hook(engine.ranks, name, parameter)
                nodes[-1].metadata[_Hook] = hook  # type: ignore[index]
                nodes[-1].register_prehook(hook)
    _watched[engine] = nodes


def attach(engine: Engine) -> None:
    """From now on, since a script need never call the model's forward."""
    _watch(engine)
    engine.startup.after_layout(lambda: _watch(engine))
