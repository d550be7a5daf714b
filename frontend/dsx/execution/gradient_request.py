"""A backward that is to give only some parameters their gradients."""

import dataclasses

import torch

from dsx.distributed.ranks import Ranks
from dsx.state.buckets import Member
from dsx.state.sharded import ShardedTensor


@dataclasses.dataclass
class GradientRequest:
    """The parameters among the `inputs` of a `backward()` or an `autograd.grad()`."""

    members: set[Member]
    # Into `.grad`. Otherwise into `gradients`, which are whole.
    accumulates: bool
    gradients: dict[Member, torch.Tensor] = dataclasses.field(default_factory=dict)

    def list_names(self, ranks: Ranks) -> set[str]:
        return {each.name for each in self.members if each.bucket.ranks is ranks}

    def add(self, member: Member, gradient: torch.Tensor) -> None:
        if member not in self.members:
            return
        if not self.accumulates:
            whole = (
                gradient.full_tensor()
                if isinstance(gradient, ShardedTensor)
                else gradient.clone()
            )
            before = self.gradients.get(member)
            self.gradients[member] = whole if before is None else whole.add_(before)
        elif member.parameter.grad is None:
            member.parameter.grad = gradient.clone()
        else:
            member.parameter.grad.add_(gradient)
