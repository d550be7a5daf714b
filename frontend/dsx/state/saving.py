"""Keeps `torch.save` from ruining a file when a sharded tensor cannot be read."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


class _LateWriter:
    """Opens the archive at its first record, which follows all pickling."""

    def __init__(self, open: Any, stack: contextlib.ExitStack) -> None:
        self._get = functools.cache(lambda: stack.enter_context(open()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get(), name)


@functools.cache
def open_files_late() -> None:
    serialization: Any = torch.serialization
    open_now = serialization._open_zipfile_writer

    @contextlib.contextmanager
    def open_late(file: Any) -> Iterator[_LateWriter]:
        with contextlib.ExitStack() as stack:
            yield _LateWriter(functools.partial(open_now, file), stack)

    serialization._open_zipfile_writer = open_late
