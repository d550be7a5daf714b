"""Writes a file past the page cache. Filling that takes more of the processor than all
the rest of a save, and takes it from the steps that run beside one."""

import contextlib
import errno
import fcntl
import io
import mmap
import os

import numpy

_BLOCK_BYTES = 8 << 20


class DirectWriter:
    """Appends to an empty file in aligned blocks."""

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
