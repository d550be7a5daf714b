"""A whole copy that takes a parameter's place inside `dsx.gathered`. Its gradients go
to the parameter, and it knows whether the script has edited it."""

import weakref

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.state import owners
from dsx.state.buckets import find_member
from dsx.state.eager_parameters import Average, overwrite
from dsx.state.fingerprints import take_fingerprint
from dsx.state.gradients import DeferredGradient
from dsx.state.lazy import LazyTensor
from dsx.state.sharded import ShardedTensor

# By the id of the tensor, for a block within a block.
_open = weakref.WeakValueDictionary[int, "StandIn"]()
# By the tensor, which the script may have kept.
_closed = WeakIdKeyDictionary()


def find_stand_in(tensor: torch.Tensor) -> "StandIn | None":
    return _open.get(id(tensor)) or _closed.get(tensor)


def check_no_hooks(name: str, parameter: torch.Tensor) -> None:
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        raise Error(
            f"`{name}` has a gradient hook, which dsx.gathered would pass over, as it "
            "works on a copy. Register hooks, and run the model, outside that block"
        )


def copy_whole(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.full_tensor()
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor.detach().clone()


def set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Takes over a tensor that is equal on all ranks."""
    current = parameter.grad
    if gradient is None or current is None or isinstance(current, DeferredGradient):
        parameter.grad = gradient
    else:
        overwrite(current, gradient)
    if member := find_member(parameter):
        member.gradient.claim()


def _count_writes(parameter: torch.Tensor) -> int:
    """The version misses those through `.data`."""
    if isinstance(parameter, ShardedTensor):
        return parameter._version + parameter.holding.writes
    return parameter._version


def _get_kind(tensor: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


class StandIn:
    """All ranks make it, since that all-gathers. `alone` is whether only one of them
    will use it."""

    def __init__(
        self, name: str, parameter: torch.Tensor, ranks: Ranks, alone: bool = False
    ) -> None:
        self.name, self.parameter = name, parameter
        self._ranks, self._alone = ranks, alone
        self._outer = _open.get(id(parameter))
        # They stay here if the script casts or moves `tensor`.
        self._values = copy_whole(parameter)
        is_inexact = self._values.is_floating_point() or self._values.is_complex()
        self.tensor = torch.nn.Parameter(self._values, is_inexact)
        # The hook lives as long as the node, which an autograd graph keeps too.
        self._node = None
        if is_inexact:
            with torch.enable_grad():
                self._node = torch.autograd.graph.get_gradient_edge(self.tensor).node
            self._node.register_prehook(self._take_gradient)
            self._node.metadata[StandIn] = self.name, parameter  # type: ignore[index]
        self.tensor.requires_grad_(parameter.requires_grad)
        self._fingerprint = self._version = 0
        # Of the gradient that `tensor` was given, if it was given one.
        self._gradient_fingerprint: int | None = None
        _open[id(self.tensor)] = self

    def close(self) -> None:
        """Lets go of the copy. A later backward still reaches the parameter."""
        _closed[self.tensor] = self
        del _open[id(self.tensor)], self.tensor, self._values, self._node

    def note_values(self) -> None:
        """Edits count from now on."""
        self._fingerprint = take_fingerprint(self._values)
        self._version = _count_writes(self.parameter)

    def refresh(self, whole: torch.Tensor) -> None:
        """After an optimizer's step on the parameter."""
        self._values.copy_(whole)
        self.tensor.copy_(self._values)
        self.note_values()
        self._note_gradient()

    def is_edited(self) -> bool:
        """A cast or a move alone, as before a save, is no edit."""
        tensor, values = self.tensor.detach(), self._values
        found = take_fingerprint(tensor)
        if _get_kind(tensor) == _get_kind(values):
            return found != self._fingerprint
        is_cast = found == take_fingerprint(values.to(tensor))
        return not is_cast or take_fingerprint(values) != self._fingerprint

    def check_current(self) -> None:
        if _count_writes(self.parameter) != self._version:
            raise Error(
                f"`{self.name}` was changed inside dsx.gathered through a reference "
                "from outside the block, and the module has a copy of it there; reach "
                "it through its module, as in `layer.weight`"
            )

    def show_gradient(self, whole: bool) -> None:
        """Even one that is not `whole` is there, for `zero_grad` to clear."""
        gradient = self.parameter.grad
        if gradient is not None:
            is_plain = not isinstance(gradient, ShardedTensor | DeferredGradient)
            gradient = copy_whole(gradient) if whole or is_plain else gradient.detach()
        self.tensor.grad = gradient
        self._note_gradient()

    def _note_gradient(self) -> None:
        gradient = self.tensor.grad
        is_plain = type(gradient) is torch.Tensor
        self._gradient_fingerprint = (
            None if gradient is None else take_fingerprint(gradient) if is_plain else 0
        )

    def is_gradient_edited(self) -> bool:
        """One that is not whole is the parameter's own, and needs no copying back."""
        gradient = self.tensor.grad
        if gradient is None:
            return self._gradient_fingerprint is not None
        return (
            type(gradient) is torch.Tensor
            and _get_kind(gradient) == _get_kind(self.parameter)
            and take_fingerprint(gradient) != self._gradient_fingerprint
        )

    def average(self, gradient: torch.Tensor) -> torch.Tensor:
        """A new tensor, as the compiled backward would leave it."""
        ranks = self._ranks
        self._check_not_alone()
        if self._outer is not None:
            return self._outer.average(gradient)
        if ranks.averages_weights or owners.wants_local(id(self.parameter)):
            return gradient.to_dense().clone()
        label = f"the gradient of {self.name}"
        mean: torch.Tensor = Average.apply(gradient.to_dense(), ranks, label)
        return mean

    def _check_not_alone(self) -> None:
        if self._alone and self._ranks.count > 1:
            raise Error(
                f"a backward has reached `{self.name}` as dsx.gathered gave it to rank "
                "0 alone, and all ranks must add to a gradient; drop rank0_only=True"
            )

    def _take_gradient(self, gradients: tuple[torch.Tensor | None]) -> tuple[None]:
        (gradient,) = gradients
        if gradient is None:
            return (None,)
        self._check_not_alone()
        check_no_hooks(self.name, self.parameter)
        is_open = hasattr(self, "tensor")
        # The other kind has run by now, on the rank's own gradient, as under DDP.
        if is_open and self.tensor._post_accumulate_grad_hooks:
            check_no_hooks(self.name, self.tensor)
        with torch.no_grad():
            if is_open and self.is_gradient_edited():
                set_gradient(self.parameter, self.tensor.grad)
            if self._outer is not None:
                self._outer._take_gradient(gradients)
            else:
                self._accumulate(self.average(gradient))
            if is_open:
                self.show_gradient(whole=True)
        return (None,)

    def _accumulate(self, gradient: torch.Tensor) -> None:
        parameter = self.parameter
        if parameter.grad is None:
            set_gradient(parameter, gradient)
        elif member := find_member(parameter):
            member.gradient.add(member.cut(gradient))
        else:
            parameter.grad.add_(gradient)
