"""What dsx raises."""

import dataclasses
from collections.abc import Sequence


class Error(RuntimeError):
    """Something dsx cannot do. The message gives the cause and a remedy."""


@dataclasses.dataclass(eq=False)
class AnomalyError(Error):
    """Under `detect_anomaly=True`, a step that is not finite. It is the same on all
    ranks, and they can go on after `zero_grad()`. What is not known is None.

    Attributes:
        ranks: where it began, or if the replay was clean the ones to suspect.
        op, is_backward, module, file, line: of the op that made the value, or that
            first used an input or a weight which was not finite.
        micro_batch: counts that rank's calls in the step, from 0.
        row: of that micro-batch.
        path: of the file for `dsx replay`, on the host of the rank that wrote it.
    """

    message: str
    ranks: Sequence[int] = ()
    op: str | None = None
    is_backward: bool | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    micro_batch: int | None = None
    row: int | None = None
    path: str | None = None

    def __post_init__(self) -> None:
        super().__init__(self.message)
