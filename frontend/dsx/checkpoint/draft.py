"""A save that is under way, and changes a folder from one complete checkpoint to the
next at one stroke, also while other jobs save there.

A save has a token, which names its files. It first makes its claim: the file that will
be renamed to the manifest. So files whose token has no claim, and is not in the
manifest, will never count, and anyone may remove them. A save holds a lock on its
claim, and one that nobody holds is a dead job's. Where locks do not reach other hosts,
a live claim may be taken for that; its save then fails, and no checkpoint is harmed.

A folder that does not exist yet is filled under a hidden name, so it never appears half
full.

An object store has no locks and cannot rename a folder. There a claim is taken for dead
after a day, and a new folder is a checkpoint from when it has a manifest.
"""

import contextlib
import errno
import fcntl
import io
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from dsx.checkpoint.folder import (
    MANIFEST,
    RANK_FILE,
    TOKEN,
    Permissions,
    RankFile,
    check_replaceable,
    create,
    read_manifest,
)
from dsx.errors import Error
from dsx.state.remote.urls import Location, Url

# Where there are no locks, a claim of this age is a dead job's.
_STALE_SECONDS = 24 * 3600
_CLAIM = re.compile(rf"\.({TOKEN})\.partial")


class Destination(NamedTuple):
    """What each rank must know to write its file."""

    folder: Location
    token: str
    permissions: Permissions | None

    def locate(self, rank: int) -> Location:
        return self.folder / f"{self.token}-{rank}.dsxdata"


def _name_claim(token: str) -> str:
    return f".{token}.partial"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot do this for a folder.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _revoke(claim: Path) -> bool:
    """Removes it unless its save is alive. Returns whether it is gone."""
    try:
        with claim.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                if time.time() - claim.stat().st_mtime < _STALE_SECONDS:
                    return False
            claim.unlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _has_ended(folder: Location, token: str) -> bool:
    """Whether the claim is gone, or was a dead job's and has now been removed."""
    claim = folder / _name_claim(token)
    if isinstance(claim, Path):
        return _revoke(claim)
    if abs(time.time() - int(token[:8], 16)) >= _STALE_SECONDS:
        claim.unlink(missing_ok=True)
    return not claim.exists()


def _sweep(folder: Location, spared: Collection[str] = ()) -> None:
    """Removes the files that will never count. What a user has put there stays."""
    # The files of a manifest that this release cannot read may still be good.
    with contextlib.suppress(OSError, Error):
        tokens = {
            file: found[1]
            for file in folder.iterdir()
            if (found := RANK_FILE.fullmatch(file.name) or _CLAIM.fullmatch(file.name))
        }
        ended = {
            t for t in set(tokens.values()).difference(spared) if _has_ended(folder, t)
        }
        # Only now, since a claim may have become the manifest meanwhile.
        listed = read_manifest(folder) if (folder / MANIFEST).exists() else []
        kept = {file.name for file in listed}
        for file, token in tokens.items():
            if token in ended and file.name not in kept:
                with contextlib.suppress(OSError, Error):
                    file.unlink()


def _sweep_hidden(path: Path) -> None:
    """Removes the folders of dead jobs that were to become `path`."""
    hidden = re.compile(re.escape(f".{path.name}") + _CLAIM.pattern)
    with contextlib.suppress(OSError):
        for folder in list(path.parent.iterdir()):
            if (
                (found := hidden.fullmatch(folder.name))
                and _has_ended(folder, found[1])
                and _revoke(folder / MANIFEST)
            ):
                _sweep(folder)
                with contextlib.suppress(OSError):
                    folder.rmdir()


def _find_permissions(path: Path) -> Permissions | None:
    ours = (file for file in path.iterdir() if RANK_FILE.fullmatch(file.name))
    return Permissions.find([path / MANIFEST, *ours])


def discard(path: Path) -> None:
    """Removes the checkpoint at `path`, if there is one, and nothing else."""
    if path.is_dir():
        check_replaceable(path)
        (path / MANIFEST).unlink(missing_ok=True)
        _sweep(path)
        with contextlib.suppress(OSError):
            path.rmdir()


def _refuse_file(path: Location) -> NoReturn:
    raise Error(f"{path} is a file, and a checkpoint is a folder; name another")


def _check_mark(mark: Location, path: Location) -> None:
    if not mark.exists():
        raise Error(
            f"another job has removed this unfinished save to {path}, or the folder. "
            "Stop that job, or save to another folder"
        )


def _make_manifest(
    files: Sequence[RankFile], version: int, is_seen: Callable[[RankFile], bool]
) -> bytes:
    for rank, file in enumerate(files):
        if not is_seen(file):
            raise Error(
                f"rank 0 does not see the {file.name} that rank {rank} wrote; save to "
                "a file system that all hosts share"
            )
    manifest = {"format": version, "files": [file._asdict() for file in files]}
    return json.dumps(manifest, indent=1).encode()


class Draft:
    """One rank begins a save by making this, commits or abandons it, and closes it."""

    def __init__(self, path: Path, token: str | None = None) -> None:
        self._path, token = path, token or secrets.token_hex(8)
        self._folder, permissions = path, None
        if path.is_dir():
            check_replaceable(path)
            permissions = _find_permissions(path)
            # What a killed save has left may be what fills the disk.
            _sweep(path)
        elif os.path.lexists(path) and not path.is_dir():
            _refuse_file(path)
        else:
            self._folder = path.parent / f".{path.name}{_name_claim(token)}"
        self.destination = Destination(self._folder, token, permissions)
        _sweep_hidden(path)
        self._claim = self._folder / _name_claim(token)
        self._file = self._make_claim()

    def _make_claim(self) -> io.FileIO:
        """Until it is locked, another job may sweep it away."""
        while True:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                file = create(self._claim, self.destination.permissions)
            except FileNotFoundError:
                continue
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            if self._claim.exists():
                return file
            file.close()

    def commit(self, files: Sequence[RankFile], version: int) -> None:
        folder = self._folder
        _check_mark(self._claim, self._path)
        manifest = _make_manifest(files, version, lambda f: (folder / f.name).is_file())
        with open(self._file.fileno(), "wb", closefd=False) as claim:
            claim.write(manifest)
        os.fsync(self._file)
        _sync(folder)
        check_replaceable(folder)
        self._claim.replace(folder / MANIFEST)
        _sync(folder)
        if folder == self._path or self._rename_folder():
            _check_mark(self._path / MANIFEST, self._path)
            _sweep(self._path)
        else:
            self._move_files(files, version)

    def _rename_folder(self) -> bool:
        """False if someone else has made the folder meanwhile."""
        if self._path.is_dir():
            return False
        try:
            self._folder.rename(self._path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        _sync(self._path.parent)
        return True

    def _move_files(self, files: Sequence[RankFile], version: int) -> None:
        with contextlib.closing(Draft(self._path, self.destination.token)) as draft:
            permissions = draft.destination.permissions
            for file in files:
                if permissions is not None:
                    permissions.apply(self._folder / file.name)
                (self._folder / file.name).rename(draft._folder / file.name)
            draft.commit(files, version)
        self.abandon()

    def abandon(self) -> None:
        """Only once no rank is writing."""
        folder = self._folder
        with contextlib.suppress(OSError):
            self._claim.unlink(missing_ok=True)
            if folder != self._path:
                (folder / MANIFEST).unlink(missing_ok=True)
            _sweep(folder)
            if folder != self._path:
                folder.rmdir()

    def close(self) -> None:
        """From now on, another save may remove what was not committed."""
        self._file.close()


class RemoteDraft:
    """As `Draft`, at a URL. It leaves the files of the tokens in `spared`."""

    def __init__(self, path: Url, spared: Collection[str]) -> None:
        self._path, self._spared = path, spared
        if path.is_file():
            _refuse_file(path)
        check_replaceable(path)
        _sweep(path, spared)
        # It starts with the time, since not every store tells a file's age.
        token = f"{int(time.time()):08x}{secrets.token_hex(4)}"
        self.destination = Destination(path, token, None)
        self._claim = path / _name_claim(token)
        self._claim.write_bytes(b"")
        self._may_count = False

    def commit(self, files: Sequence[RankFile], version: int) -> None:
        sizes = self._path.list_sizes()
        _check_mark(self._claim, self._path)
        manifest = _make_manifest(files, version, lambda f: sizes.get(f.name) == f.size)
        self._claim.write_bytes(manifest)
        check_replaceable(self._path)
        self._may_count = True
        self._claim.replace(self._path / MANIFEST)
        _sweep(self._path, self._spared)

    def abandon(self) -> None:
        """A store may yet carry out a request that seems to have failed. So once it was
        asked for the manifest, the files stay, as a dead job's do."""
        if not self._may_count:
            with contextlib.suppress(Error):
                self._claim.unlink(missing_ok=True)
                _sweep(self._path, self._spared)

    def close(self) -> None:
        """There is no lock to give up."""
