"""The parameters that a loss has besides the model's, in `dsx.forward_backward`."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dsx.distributed.ranks import Ranks
from dsx.state.buckets import find_member

_LOSS_PARAMETER = "a parameter of the loss"
_shared = WeakIdKeyDictionary()


def share_parameters(ranks: Ranks, parameters: Sequence[Tensor]) -> None:
    """Those that are new get rank 0's values, as the model's did."""
    for parameter in parameters:
        if (
            parameter not in _shared
            and type(parameter) is torch.nn.Parameter
            and not find_member(parameter)
        ):
            ranks.broadcast(parameter.data, _LOSS_PARAMETER)
            _shared[parameter] = None


@contextlib.contextmanager
def averaging(ranks: Ranks, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Keeps alike on all ranks the parameters that a loss has besides the model's, such
    as a learned temperature's or a CRF's. What the block adds to their gradients is
    averaged."""
    share_parameters(ranks, parameters)
    if ranks.count == 1 or not torch.is_grad_enabled():
        parameters = ()
    earlier = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
        for parameter in parameters:
            own = (
                torch.zeros_like(parameter)
                if parameter.grad is None
                else parameter.grad
            )
            parameter.grad = ranks.average(
                own.to_dense(), f"the gradient of {_LOSS_PARAMETER}"
            )
    finally:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = (
                    gradient
                    if parameter.grad is None
                    else gradient.add_(parameter.grad)
                )
