"""A checkpoint's folder, which changes from one complete state to the next at one
stroke.

Each save writes files of new names, and only the manifest says which count. A folder
that does not exist yet is filled under a hidden name, so it never appears half full.
"""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from dsx import limits
from dsx.errors import Error

# A checkpoint has the oldest format that can hold it. The second may lack parameters,
# which a release that knows only the first would not notice.
WHOLE_FORMAT, PARTIAL_FORMAT = 1, 2
MANIFEST = "checkpoint.json"

_RANK_FILE = re.compile(r"[0-9a-f]{16}-\d+\.dsxdata")
_NEW_MANIFEST = f".{MANIFEST}.partial"


class RankFile(NamedTuple):
    name: str
    size: int
    # Where its index starts, which runs to the end.
    index_at: int
    index_crc: int


def make_path(path: Any, caller: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise Error(f"{caller} takes the path of a folder first, not {path!r:.60}")
    return Path(os.path.abspath(os.path.expanduser(path)))


def refuse_corrupt(path: Path, reason: str) -> NoReturn:
    raise Error(
        f"the checkpoint {path} is corrupt or partial: {reason}. Load an earlier "
        "one, or copy this one again"
    )


def read_manifest(path: Path) -> list[RankFile]:
    if not path.is_dir():
        found = "is a file, and a checkpoint is a folder" if path.exists() else ""
        raise Error(f"there is no checkpoint at {path}: it {found or 'does not exist'}")
    try:
        remedy = "it is corrupt, so load an earlier checkpoint"
        text = limits.read_file(path / MANIFEST, limits.LISTING_BYTES, remedy)
        manifest = json.loads(text)
        if (version := manifest["format"]) not in (WHOLE_FORMAT, PARTIAL_FORMAT):
            raise Error(
                f"the checkpoint {path} has format {version}, and this dsx reads up "
                f"to {PARTIAL_FORMAT}. A later release wrote it, or it is corrupt; "
                "upgrade dsx"
            )
        files = [RankFile(**entry) for entry in manifest["files"]]
        if not files or not all(_RANK_FILE.fullmatch(file.name) for file in files):
            refuse_corrupt(path, f"{MANIFEST} does not list the ranks' files")
    except FileNotFoundError:
        reason = f"it has no {MANIFEST}, so no dsx.save into it has finished"
        refuse_corrupt(path, reason)
    except (ValueError, KeyError, TypeError, RecursionError):
        refuse_corrupt(path, f"{MANIFEST} cannot be parsed")
    return files


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot do this for a folder.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_others(folder: Path, kept: Sequence[RankFile]) -> None:
    """Whatever a user has put beside the ranks' files stays."""
    names = {file.name for file in kept}
    for file in folder.iterdir():
        ours = _RANK_FILE.fullmatch(file.name) or file.name == _NEW_MANIFEST
        if ours and file.name not in names:
            with contextlib.suppress(OSError):
                file.unlink()


class Draft(NamedTuple):
    """A save that is under way. One rank begins, commits or abandons it."""

    path: Path
    folder: Path
    token: str

    @classmethod
    def begin(cls, path: Path) -> "Draft":
        if os.path.lexists(path) and not path.is_dir():
            raise Error(f"{path} is a file, and a checkpoint is a folder; name another")
        hidden = path.parent / f".{path.name}.partial"
        draft = cls(path, path if path.is_dir() else hidden, secrets.token_hex(8))
        draft.folder.mkdir(parents=True, exist_ok=True)
        # What a killed save has left may be what fills the disk.
        draft._remove_unlisted()
        return draft

    def locate(self, rank: int) -> Path:
        return self.folder / f"{self.token}-{rank}.dsxdata"

    def commit(self, files: Sequence[RankFile], version: int) -> None:
        for rank, file in enumerate(files):
            if not self.locate(rank).is_file():
                raise Error(
                    f"rank 0 does not see the {file.name} that rank {rank} wrote; "
                    "save to a file system that all hosts share"
                )
        manifest = {"format": version, "files": [file._asdict() for file in files]}
        with (self.folder / _NEW_MANIFEST).open("w") as new:
            json.dump(manifest, new, indent=1)
            new.flush()
            os.fsync(new.fileno())
        _sync(self.folder)
        (self.folder / _NEW_MANIFEST).replace(self.folder / MANIFEST)
        _sync(self.folder)
        if self.folder != self.path:
            self.folder.rename(self.path)
            _sync(self.path.parent)
        _remove_others(self.path, files)

    def abandon(self) -> None:
        """Only once no rank is writing."""
        with contextlib.suppress(OSError):
            self._remove_unlisted()
            if self.folder != self.path:
                self.folder.rmdir()

    def _remove_unlisted(self) -> None:
        manifest = self.folder / MANIFEST
        if self.folder != self.path:
            manifest.unlink(missing_ok=True)
        # The files of a manifest that this release cannot read may still be good.
        with contextlib.suppress(Error):
            kept = read_manifest(self.folder) if manifest.exists() else []
            _remove_others(self.folder, kept)
