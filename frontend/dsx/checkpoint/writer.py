"""One rank's file: the boxes that fall to it, then an index of them."""

import contextlib
import dataclasses
import errno
import fcntl
import io
import json
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from dsx import limits
from dsx.checkpoint import values
from dsx.checkpoint.folder import Permissions, RankFile, create
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native import memory
from dsx.native.devices import CPU
from dsx.native.store import release_pages
from dsx.state import boxes
from dsx.state.coded import CodedTensor
from dsx.state.lazy import LazyTensor
from dsx.state.places import Place
from dsx.state.remote.urls import Location, Upload, Url
from dsx.state.sharded import ShardedTensor

# A reader needs this much memory beside what it fills.
MOST_BOX_BYTES = 16 << 20
_ALIGNMENT = 64

_BLOCK_BYTES = 8 << 20


class DirectWriter:
    """Appends to an empty file in aligned blocks, past the page cache. Filling that
    takes more of the processor than all the rest of a save, and takes it from the steps
    that run beside one."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._block = numpy.frombuffer(mmap.mmap(-1, _BLOCK_BYTES), numpy.uint8)
        self.size = 0
        self._flags = fcntl.fcntl(file, fcntl.F_GETFL)
        # Not every file system can.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, self._flags | os.O_DIRECT)

    def write(self, data: bytes | memoryview) -> None:
        rest = numpy.frombuffer(data, numpy.uint8)
        while len(rest):
            room = self._block[self.size % _BLOCK_BYTES :][: len(rest)]
            room[:], rest = rest[: len(room)], rest[len(room) :]
            self.size += len(room)
            if self.size % _BLOCK_BYTES == 0:
                self._flush(_BLOCK_BYTES)

    def finish(self) -> None:
        """Returns when all bytes are on the disk."""
        self._use_cache()
        self._flush(self.size % _BLOCK_BYTES)
        os.fsync(self._file)

    def _use_cache(self) -> None:
        fcntl.fcntl(self._file, fcntl.F_SETFL, self._flags)

    def _flush(self, count: int) -> None:
        rest = self._block[:count].data
        while len(rest):
            try:
                done = self._file.write(rest)
            except OSError as error:
                # The file system wants another alignment, or a write was cut short.
                if error.errno != errno.EINVAL:
                    raise
                self._use_cache()
                done = self._file.write(rest)
            rest = rest[done:]


@contextlib.contextmanager
def _writing(
    path: Location, permissions: Permissions | None
) -> Iterator[DirectWriter | Upload]:
    if isinstance(path, Url):
        with path.open("wb") as upload:
            yield upload
    else:
        with create(path, permissions) as raw:
            yield (file := DirectWriter(raw))
            file.finish()


@dataclasses.dataclass
class _Entry:
    shape: torch.Size
    held: torch.Tensor
    place: Place | None

    def read(self) -> torch.Tensor:
        held = self.held
        return held.read() if isinstance(held, LazyTensor | CodedTensor) else held


def _check_storable(name: str, tensor: torch.Tensor) -> None:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    known = plain or isinstance(tensor, ShardedTensor | LazyTensor | CodedTensor)
    dense = tensor.layout == torch.strided and not tensor.is_quantized
    if not (known and dense) or tensor.is_meta or tensor.is_nested:
        raise Error(
            f"`{name}` is a {type(tensor).__name__} with {tensor.layout} and "
            f"{tensor.dtype} on {tensor.device}, and a checkpoint holds only plain, "
            "dense tensors with values; convert it first"
        )


class Contribution:
    """What one rank writes.

    Attributes:
        surplus: the elements that it holds, less those of the tensors that its trees
            name. Over all ranks this comes to 0.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._trees: dict[str, Any] = {}
        self._entries: dict[str, _Entry] = {}
        self._keys: set[str] = set()
        self.surplus = 0

    def add(self, scope: str, tree: Any, leader: int, prefix: str = "") -> None:
        """Some ranks have a `tree` in common. Their `leader` writes it and its whole
        tensors, and each of them its pieces of the sharded ones."""
        rank = self._ranks.index

        def keep(name: str, tensor: torch.Tensor) -> str:
            _check_storable(name, tensor)
            place = tensor.place if isinstance(tensor, ShardedTensor) else None
            # A rank cannot have a sharded tensor to itself.
            first, start = (0, "") if place and scope == "own" else (leader, prefix)
            key = start + name
            while key in self._keys:
                key += "'"
            self._keys.add(key)
            self.surplus -= tensor.numel() * (rank == first)
            if rank == first or (place and place.is_shared_with(first)):
                self._take(key, tensor, place)
            return key

        encoded = values.encode(tree, "", keep)
        if rank == leader:
            self._trees[scope] = encoded

    def _take(self, key: str, tensor: torch.Tensor, place: Place | None) -> None:
        held = tensor.counted_piece if isinstance(tensor, ShardedTensor) else tensor
        self._entries[key] = _Entry(tensor.shape, held.detach(), place)
        self.surplus += held.numel()

    def take_snapshot(self, allocate: Callable[[int], torch.Tensor]) -> None:
        """Copies the tensors to the host, so that training may change them."""
        entries = self._entries.values()
        sizes = [-(-e.held.nbytes // _ALIGNMENT) * _ALIGNMENT for e in entries]
        block = allocate(sum(sizes))
        for entry, room in zip(entries, block.split(sizes), strict=True):
            held = entry.held
            copy = room[: held.nbytes].view(held.dtype).view(held.shape)
            entry.held = copy.copy_(entry.read())
            release_pages()

    def write(self, path: Location, permissions: Permissions | None) -> RankFile:
        """Returns when the bytes are stored, and lets go of the tensors."""
        entries, self._entries = self._entries, {}
        with _writing(path, permissions) as file:
            tensors = {key: _write_entry(file, each) for key, each in entries.items()}
            index = json.dumps({"trees": self._trees, "tensors": tensors}).encode()
            if len(index) > limits.INDEX_BYTES:
                raise Error(
                    f"what is not a tensor takes {len(index)} bytes in {path.name}, "
                    f"and the limit is {limits.INDEX_BYTES}; pass large arrays and "
                    "bytes in `extra` as tensors"
                )
            index_at = file.size
            file.write(index)
        return RankFile(path.name, index_at + len(index), index_at, zlib.crc32(index))


def _write_entry(file: DirectWriter | Upload, entry: _Entry) -> dict[str, Any]:
    written = []
    for whole in boxes.list_boxes(entry.read(), entry.place):
        for corner, part in boxes.limit(whole, MOST_BOX_BYTES):
            dense = part.to(CPU).resolve_conj().resolve_neg().contiguous()
            data = memory.view_bytes(dense).numpy().data
            written.append([corner, list(part.shape), file.size, zlib.crc32(data)])
            file.write(data)
    release_pages()
    element = str(entry.held.dtype).removeprefix("torch.")
    return {"shape": list(entry.shape), "element": element, "boxes": written}
