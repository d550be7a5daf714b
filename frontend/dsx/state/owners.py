"""Which optimizer a parameter belongs to, for those that at times take each rank's
own gradient. The backward asks here, since it must then leave the average out."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from dsx.errors import Error
from dsx.state.buckets import Bucket, find_member


class Owner(Protocol):
    def takes_local_gradients(self) -> bool:
        """Whether its next step does."""


# By the parameter's id. An optimizer keeps its parameters alive.
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def claim(owner: Owner, parameters: Iterable[torch.Tensor]) -> None:
    """The last to claim a parameter has it."""
    _watch()
    for parameter in parameters:
        _owners[id(parameter)] = owner


def wants_local(parameter_id: int) -> bool | None:
    """Whether its optimizer's next step takes the rank's own gradient."""
    owner = _owners.get(parameter_id)
    return None if owner is None else owner.takes_local_gradients()


def ask(buckets: Sequence[Bucket]) -> bool | None:
    """Whether the next backward keeps gradients local; None if none ever will."""
    if not _owners:
        return None
    answers: dict[bool | None, str] = {}
    for member in (member for bucket in buckets for member in bucket.members):
        if member.parameter.requires_grad:
            answers.setdefault(wants_local(id(member.parameter)), member.name)
    if len(answers) > 1:
        one, other, *_ = answers.values()
        raise Error(
            f"`{one}` and `{other}` do not follow one compressing optimizer's "
            "schedule, but a backward averages all gradients or none; give that "
            "optimizer all of the model's trainable parameters"
        )
    return next(iter(answers), None)


def _refuse_strangers(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            member = find_member(parameter)
            if (
                member is not None
                and member.bucket.is_local
                and parameter.grad is not None
                and cast(object, _owners.get(id(parameter))) is not optimizer
            ):
                raise Error(
                    f"the gradient of `{member.name}` was not averaged, since a "
                    f"compressing optimizer has it, and {type(optimizer).__name__} "
                    "would let the ranks drift apart; delete the other optimizer "
                    "before the backward"
                )


@functools.cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_refuse_strangers)
