"""Evens out the load of experts by a bias on their scores, after each step."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from dsx.state import step_hooks
from dsx.state.buckets import find_member
from dsx.state.step_hooks import Turn

_layers = weakref.WeakSet[nn.Module]()


def watch(layer: nn.Module) -> None:
    """`layer.balancer` is to follow the steps of the layer's optimizers."""
    _layers.add(layer)
    step_hooks.install()


class Balancer(nn.Module):
    """One layer's bias, and the tokens that each expert has had on this rank."""

    bias: Tensor
    load: Tensor
    buffers_of_the_rank = ("load",)
    """These do not follow rank 0."""

    def __init__(self, experts: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("bias", torch.empty(experts, dtype=torch.float32))
        load = torch.empty(experts, dtype=torch.int64)
        self.register_buffer("load", load, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.bias.zero_()
        self.load.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The bias stays in fp32, as 16 bits would round its steps away."""
        before = self.bias
        super()._apply(fn, recurse)
        if self.bias.dtype != before.dtype:
            self.bias = before.to(self.bias.device)
        # No `state_dict` brings it values.
        if before.is_meta and not self.load.is_meta:
            self.load.zero_()
        return self

    def count(self, chosen: Tensor) -> None:
        """`chosen` is [tokens, experts]. What a backward recomputes is not counted."""
        if self.training and torch._C._current_graph_task_id() == -1:
            self.load += chosen.sum(0)

    def step(self, load: Tensor) -> None:
        change = self.rate * (load.sum() - load * len(load)).sign().to(self.bias)
        self.bias += change - change.mean()
        self.load.zero_()


def _add_up(loads: Tensor, parameter: Any) -> None:
    """Ranks that share a batch each count all of it, which changes no sign."""
    if (member := find_member(parameter)) is not None:
        member.bucket.ranks.add_up(loads, "the load of the experts")
    elif dist.is_initialized():
        dist.all_reduce(loads)


@step_hooks.at(Turn.BALANCE)
def _balance(optimizer: Optimizer) -> None:
    if not _layers:
        return
    owners = {id(p): layer for layer in _layers for p in layer.parameters(False)}
    stepped = [p for p in step_hooks.list_stepped(optimizer) if id(p) in owners]
    # In the optimizer's order, which is the same on all ranks.
    balancers: list[Any] = list(dict.fromkeys(owners[id(p)].balancer for p in stepped))
    if not balancers:
        return
    with torch.no_grad():
        loads = torch.cat([balancer.load for balancer in balancers])
        _add_up(loads, stepped[0])
        sizes = [len(balancer.load) for balancer in balancers]
        for balancer, load in zip(balancers, loads.split(sizes), strict=True):
            balancer.step(load)
