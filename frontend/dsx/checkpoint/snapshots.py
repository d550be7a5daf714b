"""The memory that a background save copies the state to."""

import contextlib
import mmap
import weakref

import torch

from dsx.engine import Engine


class Room:
    """Pages that are kept for the next save, since faulting them in takes longer than
    the copy does. Between saves the system may take them back."""

    def __init__(self, engine: Engine) -> None:
        self._pages: mmap.mmap | None = None
        parameters = engine.parameters
        buckets = parameters.buckets if parameters else []
        on_disk = engine.offload_file and any(b.layout.offloaded for b in buckets)
        # State that needs a disk has no room for a copy in memory.
        self._store = parameters.store if parameters and on_disk else None

    def take(self, size: int) -> torch.Tensor:
        """Bytes that are the caller's until `give_back`."""
        if self._store is not None:
            return self._store.allocate(size, torch.uint8)
        if self._pages is None or len(self._pages) < size:
            self._pages = None
            self._pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
            self._advise(mmap.MADV_HUGEPAGE)
            self._advise(mmap.MADV_DONTFORK)
        return torch.frombuffer(self._pages, dtype=torch.uint8)[:size]

    def give_back(self) -> None:
        self._advise(mmap.MADV_FREE)

    def _advise(self, advice: int) -> None:
        with contextlib.suppress(OSError):
            if self._pages is not None:
                self._pages.madvise(advice)


_rooms: weakref.WeakKeyDictionary[Engine, Room] = weakref.WeakKeyDictionary()


def find_room(engine: Engine) -> Room:
    """Before the first call it is not yet known what will be offloaded."""
    if engine.parameters is None:
        return Room(engine)
    return _rooms.setdefault(engine, Room(engine))
