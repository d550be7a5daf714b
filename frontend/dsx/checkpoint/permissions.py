"""A file that takes the place of others is open to no one whom they kept out."""

import contextlib
import functools
import io
import operator
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Permissions(NamedTuple):
    mode: int
    group: int

    @classmethod
    def find(cls, paths: Iterable[Path]) -> "Permissions | None":
        """What all those files allow that exist. None if none does."""
        found = []
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                found.append(path.stat())
        if not found:
            return None
        mode = functools.reduce(operator.and_, (each.st_mode for each in found), 0o666)
        if len({each.st_gid for each in found}) > 1:
            mode &= ~stat.S_IRWXG
        return cls(mode | stat.S_IRUSR | stat.S_IWUSR, found[0].st_gid)

    def apply(self, file: Path) -> None:
        mode = self.mode
        if file.stat().st_gid != self.group:
            try:
                os.chown(file, -1, self.group)
            except OSError:
                mode &= ~stat.S_IRWXG
        # Some file systems have no modes.
        with contextlib.suppress(OSError):
            file.chmod(mode)


def create(path: Path, permissions: Permissions | None) -> io.FileIO:
    """A new file to write. Without `permissions`, the umask decides."""
    if permissions is None:
        return io.FileIO(path, "x")
    file = io.FileIO(path, "x", opener=functools.partial(os.open, mode=0o600))
    permissions.apply(path)
    return file
