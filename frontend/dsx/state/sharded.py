"""The tensor classes that have a parameter's full shape but hold one rank's piece.

An op on one gives the whole tensor's result; it never answers for the piece. `dispatch`
has the ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils

from dsx.capture.session import break_running_call
from dsx.capture.signals import NeedsMemoryError
from dsx.distributed.negotiation import Proposal, Wish
from dsx.errors import Error
from dsx.state.holdings import Holding
from dsx.state.places import Place


class NeedsWholeError(Error):
    """Inside `dsx.gathered`, the same would work."""


def refuse(action: str, place: Place) -> NoReturn:
    break_running_call(f"{action} needs a tensor's memory", NeedsMemoryError)
    raise NeedsWholeError(
        f"{action} needs the memory of all of `{place.name}`, which is sharded over "
        "the ranks. To read it, use `tensor.full_tensor()`; to change it, have every "
        "rank enter `with dsx.gathered(model):` and do it there"
    )


Dispatch = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
_dispatch: Dispatch


def register_dispatch(dispatch: Dispatch) -> Dispatch:
    """For the function that runs ops on sharded tensors."""
    global _dispatch
    _dispatch = dispatch
    return dispatch


def are_together(activity: str, holdings: Sequence[Holding]) -> bool:
    """Whether all ranks are doing that with their pieces of these tensors."""
    history = hash(tuple(each.history for each in holdings))
    proposal = Proposal(Wish.COMBINE, activity, history, history)
    return holdings[0].place.ranks.propose(proposal) is not None


class WrapperTensor(Tensor):
    """One without memory: `__new__` makes it, and `__torch_dispatch__` has its ops."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def _make_like(cls, like: Tensor, device: torch.device) -> Self:
        """With the shape, strides, offset and dtype of `like`, which may be a view."""
        return Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=device,
        )


class PartialTensor(WrapperTensor):
    """One of whose elements this rank has only some."""

    holding: Holding

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, PartialTensor) for kind in types):
            return NotImplemented
        return _dispatch(op, args, kwargs or {})

    @property
    def place(self) -> Place:
        return self.holding.place

    def pick(self, whole: Tensor) -> Tensor:
        """What it shows of the whole that it holds a piece of."""
        return whole

    def full_tensor(self) -> Tensor:
        """A copy of the whole tensor. One rank may call this alone."""
        return self.pick(self.holding.read())

    def _copy_as(self, values: Tensor) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy_as(self.full_tensor().clone())

    # These reach for the elements without going through the dispatcher.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """In the host's memory, since all of a model may not fit a GPU."""
        values = self.full_tensor().cpu().contiguous()
        return self._copy_as(values).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write would be lost."""
        array = self._copy_as(self.full_tensor()).numpy(force=force)
        array.setflags(write=False)
        return array

    def data_ptr(self) -> NoReturn:
        refuse("data_ptr()", self.place)

    def untyped_storage(self) -> NoReturn:
        refuse("untyped_storage()", self.place)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("DLPack", self.place)


class ShardedTensor(PartialTensor):
    """A sharded parameter, its gradient, or anything computed from them pointwise."""

    def __new__(cls, holding: Holding) -> "ShardedTensor":
        piece = holding.piece
        self = Tensor._make_wrapper_subclass(
            cls, holding.place.shape, dtype=piece.dtype, device=piece.device
        )
        self.holding = holding
        return self

    @property
    def piece(self) -> Tensor:
        return self.holding.piece

    @property
    def counted_piece(self) -> Tensor:
        """Those of all ranks along the axis hold each element once."""
        return self.piece if self.place.counts else self.piece[:0]

    def hold(self, holding: Holding) -> None:
        self.holding = holding

    @property
    def data(self) -> Tensor:
        """Unlike `detach()`, it counts its versions apart."""
        with torch.inference_mode(self.is_inference()):
            return ShardedTensor(self.holding)

    @data.setter
    def data(self, value: Tensor) -> None:
        holding, place = self.holding, self.place
        is_sharded = isinstance(value, ShardedTensor) and value.place == place
        # Module.to() assigns the tensor to itself if it has nothing to convert.
        if is_sharded and getattr(value, "holding", None) is holding:
            return
        is_alike = (value.dtype, value.device) == (self.dtype, self.device)
        if value.shape != self.shape or (holding.keeper and not is_alike):
            raise Error(
                f"`{place.name}` cannot be moved, cast or resized once it is sharded; "
                "do that before dsx.compile"
            )
        if holding.keeper:
            holding.keeper.assign(value)
            return
        if not is_sharded:
            value = torch.empty_like(
                self, dtype=value.dtype, device=value.device
            ).copy_(value.detach())
        assert isinstance(value, ShardedTensor)
        vars(torch._C.TensorBase)["data"].__set__(self, value)
        self.holding = value.holding

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        place = self.place
        return (
            f"ShardedTensor({place.name}, shape={list(place.shape)}, {self.dtype}, "
            f"elements {place.start} to {place.stop} on this rank)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Sharded too, unless this rank copies alone."""
        if not are_together(f"copies `{self.place.name}`", [self.holding]):
            return super().__deepcopy__(memo)
        holding = self.holding
        copy = Holding.derived(self.piece.clone(), self.place, holding.history, None)
        tensor = ShardedTensor(copy).requires_grad_(self.requires_grad)
        vars(tensor)["_is_param"] = isinstance(self, torch.nn.Parameter)
        return tensor


ViewStep = Callable[[Tensor], Tensor]


def _take_step(op: Any, args: Any, kwargs: Any, index: int | None, x: Tensor) -> Any:
    result = op(x, *args, **kwargs)
    return result if index is None else result[index]


def follow_view(
    op: Any,
    blank: Tensor,
    args: Any,
    kwargs: Any,
    wrap: Callable[[ViewStep, Tensor], Tensor],
) -> Any:
    """The results of a view op on what `blank` outlines. `wrap` makes each, from the
    step that would give it and from its outline."""
    results = op(blank, *args, **kwargs)
    step = functools.partial(_take_step, op, args, kwargs)
    if isinstance(results, Tensor):
        return wrap(functools.partial(step, None), results)
    return [wrap(functools.partial(step, n), each) for n, each in enumerate(results)]


class ShardedView(PartialTensor):
    """A view of a sharded tensor. An op on it gathers that tensor, so autograd can
    save a transposed weight without keeping it whole."""

    steps: tuple[ViewStep, ...]

    def __new__(
        cls, holding: Holding, steps: tuple[ViewStep, ...], like: Tensor
    ) -> "ShardedView":
        self = cls._make_like(like, holding.piece.device)
        self.holding, self.steps = holding, steps
        return self

    def pick(self, whole: Tensor) -> Tensor:
        for step in self.steps:
            whole = step(whole)
        return whole

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.full_tensor())


def get_held(tensor: Tensor) -> Tensor:
    """The elements that this rank has."""
    return tensor.piece if isinstance(tensor, ShardedTensor) else tensor


def is_edited(tensor: Tensor) -> bool:
    """Whether a forward on this rank has changed it, and so its piece is behind."""
    return isinstance(tensor, PartialTensor) and tensor.holding.edited is not None


def get_whole(tensor: Tensor) -> Tensor:
    """Its elements, outside autograd."""
    return tensor.full_tensor() if isinstance(tensor, PartialTensor) else tensor


class Gather(torch.autograd.Function):
    """`get_whole`, inside autograd."""

    @staticmethod
    def forward(ctx: Any, tensor: PartialTensor) -> Tensor:
        return tensor.full_tensor()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def allow_foreach(kind: Any) -> None:
    """Lets optimizers and clipping pass tensors of a subclass in whole lists."""
    optimizer._foreach_supported_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)


# Otherwise clipping would issue one collective for each tensor, not for the list.
allow_foreach(ShardedTensor)
