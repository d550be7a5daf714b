"""Names the branch of a model that only some ranks have taken, by its parameters."""

from collections.abc import Iterable

from dsx.distributed.ranks import Ranks
from dsx.units import list_names


def name_branch(ranks: Ranks, gradients: Iterable[str]) -> str:
    """Sentences to end an error with, or none if all ranks compute the same
    `gradients`. All ranks call this."""
    lists = ranks.exchange(sorted(gradients), "the parameters that a call reaches")
    reached = set[str]().union(*lists)
    for rank, names in enumerate(lists):
        if skipped := reached.difference(names):
            return (
                f" Rank {rank} skips the branch with {list_names(skipped)}, which "
                "other ranks take. Give it a stand-in input, and multiply that "
                "branch's result by zero"
            )
    return ""
