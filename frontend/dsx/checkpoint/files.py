"""A file of which a load reads ranges, on a disk or in a store."""

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from dsx.checkpoint.folder import RANK_FILE
from dsx.errors import Error
from dsx.state.remote.urls import Location, Url

_REQUEST_BYTES = 16 << 20
# Headers are parsed a few bytes at a time, which must not cost a request each.
_PAGE_BYTES, _PAGES = 32 << 10, 4


class LocalFile:
    """Stays open, so that a later save or a deletion does not disturb a load."""

    block_bytes = 1 << 20

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.stamp = self.take_stamp()
        self.size: int = self.stamp[0]

    def take_stamp(self) -> tuple[Any, ...]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, start: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, start)

    def read_into(self, start: int, room: memoryview) -> int:
        """How many bytes it has read, which is fewer at the file's end."""
        done = 0
        while done < len(room) and (
            count := os.preadv(self._descriptor, [room[done:]], start + done)
        ):
            done += count
        return done

    def map(self, start: int, count: int) -> torch.Tensor:
        """Bytes, which are unmapped when the tensor goes."""
        lead = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._descriptor, lead + count, access=mmap.ACCESS_COPY, offset=start - lead
        )
        return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)


@contextlib.contextmanager
def _expecting(url: Url) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Error(
            f"{url} was removed before it had been read, perhaps by another job's "
            "save. Load again, and leave the files until the first step has ended"
        ) from None


def _fetch(url: Url, size: int, is_final: bool, start: int, count: int) -> bytes:
    with _expecting(url):
        return url.read_range(start, min(count, size - start), is_final)


class RemoteFile:
    """Nothing holds it in the store, but this job's saves spare it."""

    block_bytes = _REQUEST_BYTES

    def __init__(self, url: Url, is_final: bool) -> None:
        self.url, self.stamp = url, url.take_stamp()
        self.size: int = self.stamp[0]
        self._fetch = functools.partial(_fetch, url, self.size, is_final)
        self._fetch_page: Callable[..., bytes] = functools.lru_cache(_PAGES)(
            self._fetch
        )
        _in_use.add(self)

    def take_stamp(self) -> tuple[Any, ...]:
        with _expecting(self.url):
            return self.url.take_stamp()

    def read(self, start: int, count: int) -> bytes:
        if count > _PAGE_BYTES:
            return self._fetch(start, count)
        lead = start % _PAGE_BYTES
        pages = range(start - lead, start + count, _PAGE_BYTES)
        data = b"".join(self._fetch_page(page, _PAGE_BYTES) for page in pages)
        return data[lead : lead + count]

    def read_into(self, start: int, room: memoryview) -> int:
        done = 0
        while done < len(room) and (
            data := self._fetch(start + done, min(len(room) - done, _REQUEST_BYTES))
        ):
            room[done : done + len(data)] = data
            done += len(data)
        return done

    def map(self, start: int, count: int) -> torch.Tensor:
        pages = mmap.mmap(-1, count)
        if self.read_into(start, memoryview(pages)) < count:
            raise Error(f"{self.url} was cut short while it was read; load again")
        return torch.frombuffer(pages, dtype=torch.uint8)


_in_use = weakref.WeakSet[RemoteFile]()

OpenFile = LocalFile | RemoteFile


def open_file(path: Location, is_final: bool = False) -> OpenFile:
    """`is_final` says that no other file will ever have this name."""
    return LocalFile(path) if isinstance(path, Path) else RemoteFile(path, is_final)


def list_in_use() -> list[str]:
    """The tokens of the remote saves that tensors of this process have yet to read."""
    found = (RANK_FILE.fullmatch(file.url.name) for file in _in_use)
    return list({each[1] for each in found if each})
