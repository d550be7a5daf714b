"""Names the branch of a model that only some ranks have taken, by its parameters."""

import re
from collections.abc import Iterable

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.units import list_names

_ACTIVITY = re.compile(r"^  rank .*?, (model \d+: .*?)(?: \(collectives \w+\))?$", re.M)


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


def explain_mismatch(error: Error, ranks: Ranks, gradients: Iterable[str]) -> None:
    """Raises a better error than that of a function's handshake, if there is one."""
    # Only if all ranks are in that same handshake can they compare their graphs.
    activities = _ACTIVITY.findall(str(error))
    in_step = len(activities) > 1 and len(set(activities)) == 1
    # A pipeline's handshakes are within a stage.
    if not in_step or ranks.pipeline_count > 1:
        return
    if branch := name_branch(ranks, gradients):
        raise Error(f"{error}{branch}") from None
