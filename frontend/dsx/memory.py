"""Host memory for tensors that are large or made anew at every step."""

import ctypes

import torch

from dsx.native import runtime

allocate = runtime.allocate


def release_freed() -> None:
    """Makes malloc hand back to the system what it would keep for later."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def _count_users(block: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(block.untyped_storage()._cdata)


class FramePool:
    """Blocks of bytes that are reused once autograd has let go of them."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []
        self._idle_users = _count_users(torch.empty(1))

    @property
    def nbytes(self) -> int:
        return sum(map(torch.numel, self._blocks))

    def take(self, size: int) -> torch.Tensor:
        busy = []
        for block in self._blocks:
            if _count_users(block) > self._idle_users:
                busy.append(block)
            elif block.numel() >= size:
                return block[:size]
        # The idle blocks are all too small, and go before the new one comes.
        self._blocks = busy
        self._blocks.append(allocate([size], torch.uint8))
        return self._blocks[-1][:size]
