"""Which optimizer a parameter belongs to, for those that at times take each rank's
own gradient. The backward asks here, since it must then leave the average out."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol, cast

import torch
from torch.optim.optimizer import Optimizer

from dsx.errors import Error
from dsx.state import step_hooks
from dsx.state.buckets import Bucket, find_member
from dsx.state.step_hooks import Turn


class Owner(Protocol):
    def takes_local_gradients(self) -> bool:
        """Whether its next step does."""


# By the parameter's id. An optimizer keeps its parameters alive.
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
# Gradients may outlive the owner that they were left local for.
_has_claims = False


def claim(owner: Owner, parameters: Iterable[torch.Tensor]) -> None:
    """The last to claim a parameter has it."""
    global _has_claims
    _has_claims = True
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


@step_hooks.at(Turn.REFUSE)
def _refuse_strangers(optimizer: Optimizer) -> None:
    for parameter in step_hooks.list_stepped(optimizer) if _has_claims else ():
        member = find_member(parameter)
        if (
            member is not None
            and member.bucket.gradients.are_local
            and parameter.grad is not None
            and cast(object, _owners.get(id(parameter))) is not optimizer
        ):
            raise Error(
                f"the gradient of `{member.name}` was not averaged, since a "
                f"compressing optimizer has it, and {type(optimizer).__name__} "
                "would let the ranks drift apart; delete the other optimizer "
                "before the backward"
            )
