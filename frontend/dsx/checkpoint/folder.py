"""A checkpoint's folder: the ranks' files, who may read them, and the manifest that
says which count."""

import contextlib
import functools
import io
import json
import operator
import os
import re
import resource
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from dsx import limits
from dsx.errors import Error
from dsx.state.remote import credentials
from dsx.state.remote.urls import Location, Url, is_taken, locate, read_file

# A checkpoint has the oldest format that can hold it. The second may lack parameters,
# the third has entries from hooks, and the fourth the parts of quantized weights. An
# earlier release would notice none of that.
WHOLE_FORMAT, PARTIAL_FORMAT, HOOKED_FORMAT, QUANTIZED_FORMAT = _FORMATS = 1, 2, 3, 4
MANIFEST = "checkpoint.json"
LATEST = "latest"

TOKEN = "[0-9a-f]{16}"
RANK_FILE = re.compile(rf"({TOKEN})-\d+\.dsxdata")


class RankFile(NamedTuple):
    name: str
    size: int
    # Where its index starts, which runs to the end.
    index_at: int
    index_crc: int


def make_path(path: Any, caller: str) -> Location:
    if isinstance(path, Url):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        given = credentials.hide(repr(path))
        raise Error(
            f"{caller} takes the path of a folder first, or its URL as a string, not "
            f"{given:.60}"
        )
    found = locate(path)
    return Path(os.path.normpath(found)) if isinstance(found, Path) else found


def allow_more_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < min(4 * count, hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * count, hard), hard))


def read_latest(path: Location) -> str:
    """The last tag in DeepSpeed's folder of tags. Empty for any other folder."""
    if (path / MANIFEST).exists() or not (path / LATEST).is_file():
        return ""
    remedy = "write the name of a checkpoint's folder into it"
    tag = read_file(path / LATEST, limits.CONFIGURATION_BYTES, remedy)
    return os.fsdecode(tag.strip())


def follow_latest(path: Location) -> Location:
    return path / read_latest(path)


def refuse_corrupt(path: Location, reason: str) -> NoReturn:
    raise Error(
        f"the checkpoint {path} is corrupt or partial: {reason}. Load an earlier "
        "one, or copy this one again"
    )


def read_manifest(path: Location) -> list[RankFile]:
    if not ((path / MANIFEST).exists() or path.is_dir()):
        found = "is a file, and a checkpoint is a folder" if path.exists() else ""
        raise Error(f"there is no checkpoint at {path}: it {found or 'does not exist'}")
    try:
        remedy = "it is corrupt, so load an earlier checkpoint"
        text = read_file(path / MANIFEST, limits.LISTING_BYTES, remedy)
        manifest = json.loads(text)
        if (version := manifest["format"]) not in _FORMATS:
            raise Error(
                f"the checkpoint {path} has format {version}, and this dsx reads up "
                f"to {_FORMATS[-1]}. A later release wrote it, or it is corrupt; "
                "upgrade dsx"
            )
        files = [RankFile(**entry) for entry in manifest["files"]]
        if not files or not all(RANK_FILE.fullmatch(file.name) for file in files):
            refuse_corrupt(path, f"{MANIFEST} does not list the ranks' files")
    except FileNotFoundError:
        reason = f"it has no {MANIFEST}, so no dsx.save into it has finished"
        refuse_corrupt(path, reason)
    except (ValueError, KeyError, TypeError, RecursionError):
        refuse_corrupt(path, f"{MANIFEST} cannot be parsed")
    return files


def _is_ours(path: Location) -> bool:
    """Whether dsx wrote the manifest, if only a later release, or before a damage."""
    remedy = "move it away, or name another folder"
    text = read_file(path / MANIFEST, limits.LISTING_BYTES, remedy)
    try:
        files = json.loads(text)["files"]
        return bool(files) and all(RANK_FILE.fullmatch(each["name"]) for each in files)
    except ValueError:
        is_cut = text[:12] == b'{\n "format":'[: len(text)]
        return is_cut and any(RANK_FILE.fullmatch(f.name) for f in path.iterdir())
    except (LookupError, TypeError, RecursionError):
        return False


def check_replaceable(path: Location) -> None:
    file = path / MANIFEST
    if is_taken(file) and not (file.is_file() and _is_ours(path)):
        raise Error(
            f"{file} is not the manifest of a checkpoint of dsx, and a save would "
            "overwrite it; move it away, or name another folder"
        )


class Permissions(NamedTuple):
    """A file that takes the place of others is open to no one whom they kept out."""

    mode: int
    group: int

    @classmethod
    def find(cls, paths: Iterable[Location]) -> "Permissions | None":
        """What all those files allow that exist. None if none does, or has a mode."""
        found = []
        for path in paths:
            if isinstance(path, Path):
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
