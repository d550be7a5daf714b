"""Runs a user's own averaging on each bucket, from inside the backward."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from dsx.capture.monkeypatch import assigned
from dsx.distributed.negotiation import situation
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native.program import BucketLayout


@dataclasses.dataclass(frozen=True)
class GradientBucket:
    """What a `comm_hook` gets. All data ranks get the same buckets in the same order.

    The hook leaves the average over `group` in `gradients`, or returns it. To let the
    backward go on meanwhile, it may return a future of the average, or the work of an
    `async_op` on `gradients`.
    """

    gradients: torch.Tensor
    """This rank's, end to end with some padding. The hook may keep the tensor."""
    index: int
    """The same from step to step."""
    names: tuple[str, ...]
    group: dist.ProcessGroup | None
    """The data ranks. None in a process that runs alone."""


class CommHook:
    def __init__(
        self,
        hook: Callable[[GradientBucket], Any],
        layouts: Sequence[BucketLayout],
        ranks: Ranks,
    ) -> None:
        self._hook = hook
        self._names = [tuple(layout.starts) for layout in layouts]
        group: object = dist.group.WORLD if dist.is_initialized() else None
        if ranks.batch_sharers > 1:
            peers = list(ranks.list_data_peers())
            group = dist.new_group(peers, use_local_synchronization=True)
        assert group is None or isinstance(group, dist.ProcessGroup)
        # Gloo's threads end only with the last reference to their group. One that
        # frees a tensor while Python exits aborts the process.
        self._group = None if group is None else weakref.ref(group)
        self._indices: dict[str, int] = {}
        self._started: dict[int, tuple[torch.Tensor, Any]] = {}

    def __call__(
        self, index: int, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        if outputs:
            outputs[0].copy_(self._finish(*self._started.pop(index)))
            return
        # The program's own memory is reused as soon as this returns.
        (tensor,) = inputs
        group = self._get_group()
        bucket = GradientBucket(tensor.clone(), index, self._names[index], group)
        self._started[index] = bucket.gradients, self._hook(bucket)

    def average(self, gradient: torch.Tensor, name: str) -> torch.Tensor:
        """One that eager PyTorch has computed, as a bucket of its own."""
        index = self._indices.setdefault(name, len(self._names) + len(self._indices))
        bucket = GradientBucket(gradient.flatten(), index, (name,), self._get_group())
        # All ranks are here, and none is to be served meanwhile.
        with assigned(situation, "is_apart", True):
            return self._finish(bucket.gradients, self._hook(bucket)).view_as(gradient)

    def _get_group(self) -> dist.ProcessGroup | None:
        if self._group is None:
            return None
        if (group := self._group()) is None:
            raise Error(
                "comm_hook's process group was destroyed; call "
                "destroy_process_group only after the last backward"
            )
        return group

    @staticmethod
    def _finish(given: torch.Tensor, result: Any) -> torch.Tensor:
        if isinstance(result, dist.Work):
            result.wait()
            return given
        if isinstance(result, torch._C.Future):
            result = result.wait()
        # As the futures of torch.distributed give it.
        if isinstance(result, list) and len(result) == 1:
            (result,) = result
        if result is None:
            return given
        if not isinstance(result, torch.Tensor) or result.shape != given.shape:
            found = getattr(result, "shape", type(result).__name__)
            raise Error(
                f"comm_hook returned {found} for gradients of {given.shape}; return "
                "None, a tensor of that shape, or a future of one"
            )
        return result
