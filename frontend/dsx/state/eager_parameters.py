"""A compiled model's parameters as eager PyTorch meets them: in a module that cannot be
traced, a method that the script calls, or a penalty on a weight.

What autograd gives one is averaged over the ranks and added to its bucket. What a
forward writes to one reaches all ranks. In both, ranks that have nothing take part too.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dsx.capture.modes import without_listeners
from dsx.distributed.hashing import digest
from dsx.distributed.negotiation import UNAVAILABLE, Proposal, Service, Wish, services
from dsx.distributed.ranks import WORLD, Ranks
from dsx.errors import Error
from dsx.state import owners
from dsx.state.buckets import find_member
from dsx.state.holdings import writing
from dsx.state.sharded import ShardedTensor, get_held, get_whole


class Average(torch.autograd.Function):
    """Over the ranks, for `create_graph=True` too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks, label: str) -> Any:
        ctx.place = ranks, label
        return ranks.average(get_whole(tensor), label)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return Average.apply(gradients[0], *ctx.place), None, None


def overwrite(tensor: Tensor, whole: Tensor) -> None:
    """Without waiting for peers, as `copy_` would if the tensor is sharded."""
    if not isinstance(tensor, ShardedTensor):
        tensor.copy_(whole)
        return
    with writing([tensor.holding.keeper]):
        tensor.piece.copy_(tensor.place.cut(whole))
    torch.autograd.graph.increment_version(tensor)


def _find_accumulator(parameter: Tensor) -> Node:
    """Also of one that is frozen for now, sharded, or yet to be read from a file."""
    trains = parameter.requires_grad
    try:
        with torch.inference_mode(False), torch.enable_grad():
            alias = torch.ops.aten.alias(parameter.requires_grad_())
        return alias.grad_fn.next_functions[0][0]
    finally:
        parameter.requires_grad_(trains)


_by_subject = weakref.WeakValueDictionary[tuple[int, int], "EagerParameter"]()
_by_id = weakref.WeakValueDictionary[int, "EagerParameter"]()


def find_eager(parameter: Tensor) -> "EagerParameter | None":
    return _by_id.get(id(parameter))


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with without_listeners(), torch.inference_mode(False), torch.no_grad():
        yield


class EagerParameter:
    """`on_gradient` hears of each gradient that is about to be added to it, and says
    whether that is to be held back, as under `dsx.no_sync`."""

    def __init__(
        self,
        ranks: Ranks,
        name: str,
        parameter: Tensor,
        on_gradient: Callable[["EagerParameter"], bool],
    ) -> None:
        self.ranks, self.name, self.parameter = ranks, name, parameter
        self._on_gradient = on_gradient
        # Whether a forward on this rank has changed it, and the peers have yet to hear.
        self.is_edited = False
        self._subject, self._sparse_dims = digest(name), 0
        _by_subject[id(ranks), self._subject] = _by_id[id(parameter)] = self

    def watch(self) -> Node:
        """PyTorch keeps a node, and so its hooks, only while something refers to it.
        The parameter gets another when it moves into its bucket."""
        node = _find_accumulator(self.parameter)
        if node.metadata.get(EagerParameter) is not self:  # type: ignore[attr-defined]
            node.metadata[EagerParameter] = self  # type: ignore[index]
            node.register_prehook(self._take_gradient)
        return node

    def _take_gradient(self, gradients: tuple[Tensor | None]) -> tuple[None]:
        if (gradient := gradients[0]) is not None:
            self.accumulate(gradient)
        return (None,)

    @property
    def _stays_local(self) -> bool:
        return self.ranks.count == 1 or (
            find_member(self.parameter) is not None
            and (
                self.ranks.averages_weights
                or bool(owners.wants_local(id(self.parameter)))
            )
        )

    def average(self, gradient: Tensor) -> Tensor:
        """As the compiled backward would leave it. All ranks call this."""
        if self._stays_local:
            return gradient
        label = f"the gradient of {self.name}"
        mean: Tensor = Average.apply(gradient.to_dense(), self.ranks, label)
        return mean.to_sparse(gradient.sparse_dim()) if gradient.is_sparse else mean

    def accumulate(self, gradient: Tensor) -> None:
        """Adds this rank's own to `.grad`."""
        parameter, member = self.parameter, find_member(self.parameter)
        is_deferred = self._on_gradient(self)
        if torch.is_grad_enabled():
            mean, before = self.average(gradient), parameter.grad
            parameter.grad = (
                mean.clone() if before is None else get_whole(before) + mean
            )
        elif is_deferred and member is not None and self.ranks.count > 1:
            member.gradient.defer(get_whole(gradient))
        else:
            self.reduce(get_whole(gradient))

    def reduce(self, gradient: Tensor | None) -> None:
        """Together with what has been held back."""
        if self._stays_local:
            self._add_mean(gradient)
        else:
            self._request(Wish.REDUCE, "has a gradient for", gradient)

    def _request(self, wish: Wish, activity: str, own: Any) -> None:
        proposal = Proposal(wish, f"{activity} `{self.name}`", 0, self._subject)
        if (
            self.ranks.negotiator.request(self.ranks, proposal, self, own)
            is UNAVAILABLE
        ):
            raise Error(
                f"another rank no longer has the model of `{self.name}`; keep it on all"
            )

    @_unobserved()
    def _add_mean(self, gradient: Tensor | None) -> None:
        parameter, member = self.parameter, find_member(self.parameter)
        # For a rank that only serves its peers.
        self._on_gradient(self)
        if gradient is None:
            own = torch.zeros(
                parameter.shape, dtype=parameter.dtype, device=parameter.device
            )
        else:
            self._sparse_dims = gradient.sparse_dim() if gradient.is_sparse else 0
            own = gradient.to_dense().clone(memory_format=torch.contiguous_format)
        if member and (held_back := member.gradient.take_deferred()) is not None:
            # Ranks that share a batch each have a part of that, and all of their own.
            own.add_(
                held_back, alpha=1 if self._stays_local else self.ranks.batch_sharers
            )
        mean = own if self._stays_local else self._all_reduce(own)
        before = parameter.grad
        if self._sparse_dims and (before is None or before.is_sparse):
            mean = mean.to_sparse(self._sparse_dims)
            parameter.grad = mean if before is None else before + mean
        else:
            self.add(member.cut(mean) if member else mean)

    def _all_reduce(self, own: Tensor) -> Tensor:
        """Not a reduce-scatter, since a bucket's shards do not divide each member."""
        ranks = self.ranks
        if ranks.hook is None or ranks.batch_sharers > 1:
            ranks.add_up(own.div_(ranks.count), f"the gradient of {self.name}")
        return own if ranks.hook is None else ranks.hook(own, self.name)

    def add(self, piece: Tensor) -> None:
        """Adds this rank's part of a reduced gradient to `.grad`."""
        parameter = self.parameter
        if (member := find_member(parameter)) is not None:
            member.gradient.add(piece)
        elif parameter.grad is None:
            parameter.grad = piece
        else:
            parameter.grad = parameter.grad.to_dense().add_(piece)

    def take_gradient(self) -> Tensor | None:
        """Leaves no reduced one. The result is for `add`."""
        if (member := find_member(self.parameter)) is not None:
            return member.gradient.take_reduced()
        gradient, self.parameter.grad = self.parameter.grad, None
        return gradient

    def note_edit(self) -> None:
        self.is_edited = True

    def publish(self) -> None:
        """Of the ranks that have edited it, the first one's values count."""
        parameter = self.parameter
        # The script has overwritten it since.
        if isinstance(parameter, ShardedTensor) and parameter.holding.edited is None:
            self.is_edited = False
        if self.is_edited:
            self._request(Wish.PUBLISH, "has changed, in a forward,", None)

    @_unobserved()
    def _take_first_edit(self, own: None) -> None:
        parameter, ranks = self.parameter, self.ranks
        flag = torch.tensor(self.is_edited, dtype=torch.uint8, device="cpu")
        source = int(ranks.gather(flag, f"who has changed {self.name}").argmax())
        whole = get_held(parameter).new_zeros(parameter.shape)
        if ranks.index == source:
            whole.copy_(get_whole(parameter))
        ranks.merge(whole, self.name, WORLD)
        # Through `.data`: a backward that has saved it is to see this rank's edit.
        member = find_member(parameter)
        with member.bucket.keeping_version() if member else contextlib.nullcontext():
            overwrite(parameter.data, whole)
        self.is_edited = False


def _find(ranks: Ranks, subject: int) -> EagerParameter | None:
    return _by_subject.get((id(ranks), subject))


services[Wish.REDUCE] = Service(_find, EagerParameter._add_mean)
services[Wish.PUBLISH] = Service(_find, EagerParameter._take_first_edit)
