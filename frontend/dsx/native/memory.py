"""Memory for tensors that are large or made anew at every step, and ways between
the host and a GPU on which neither waits for the other."""

import collections
import contextlib
import ctypes
import gc
from collections.abc import Iterator, Sequence

import torch

from dsx.native import runtime
from dsx.native.devices import CPU, open_gpu
from dsx.native.store import Store, is_offloaded, release_pages


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if device == CPU:
        return runtime.allocate(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device or not tensor.is_cpu:
        return tensor.to(device)
    # A copy even if it is pinned already: its owner may change it at once.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def view_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Those of a contiguous tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def upload(numbers: Sequence[object], device: torch.device) -> torch.Tensor:
    return move(torch.tensor(numbers, dtype=torch.float64, device=CPU), device)


class Readback:
    """Brings scalars to the host, in order, as a GPU gets round to them."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[torch.Tensor, torch.Event | None]]
        self._pending = collections.deque()

    def post(self, scalar: torch.Tensor) -> None:
        copy, event = scalar.to(CPU, non_blocking=True), None
        if not scalar.is_cpu:
            event = torch.accelerator.current_stream(scalar.device).record_event()
        self._pending.append((copy, event))

    def take_arrived(self) -> Iterator[float]:
        while self._pending:
            copy, event = self._pending[0]
            if event is not None and not event.query():
                return
            self._pending.popleft()
            yield float(copy)


def release_freed() -> None:
    """Makes malloc hand back to the system what it would keep for later, and lets go
    of what is resident of tensors on a disk."""
    release_pages()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def find_storage(tensor: torch.Tensor) -> int:
    """What all views of one tensor share."""
    if not torch._C._has_storage(tensor):
        return id(tensor)
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def get_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _count_references(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


_OWN_REFERENCES = _count_references(torch.empty(1, device=CPU)) - 1


def count_users(tensor: torch.Tensor) -> int:
    """The tensors that share its storage, itself included."""
    return _count_references(tensor) - _OWN_REFERENCES


class ActivationPool:
    """Blocks of bytes that are reused once autograd has let go of them."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []
        self._stream: torch.Stream | None = None

    @property
    def nbytes(self) -> int:
        """Those on the device."""
        return sum(b.numel() for b in self._blocks if not is_offloaded(b))

    def take(
        self, size: int, device: torch.device, store: Store | None, may_wait: bool
    ) -> torch.Tensor:
        """If it `may_wait` for a GPU, outgrown blocks go back to the driver."""
        # A GPU may still be reading an idle block, so only its stream may reuse it.
        stream = None if device == CPU else torch.accelerator.current_stream(device)
        if not stream == self._stream:  # noqa: SIM201 (`!=` is wrong in PyTorch 2.11)
            self._blocks, self._stream = [], stream
        kind = (b for b in self._blocks if is_offloaded(b) == (store is not None))
        reusable = (b for b in kind if b.numel() >= size and self._is_idle(b))
        if (block := next(reusable, None)) is not None:
            return block[:size]
        # The idle blocks are of no use, and go before the new one comes.
        held = self.nbytes
        self.release_idle()
        if may_wait and device != CPU:
            open_gpu(device).return_outgrown(held - self.nbytes)
        if store is None:
            self._blocks.append(allocate([size], torch.uint8, device))
        else:
            self._blocks.append(store.allocate(size, torch.uint8))
        return self._blocks[-1][:size]

    def release_idle(self) -> None:
        self._blocks = [block for block in self._blocks if not self._is_idle(block)]

    def _is_idle(self, block: torch.Tensor) -> bool:
        return count_users(block) <= 1
