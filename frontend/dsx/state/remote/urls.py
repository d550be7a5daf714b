"""A URL with the methods of `pathlib.Path` that dsx uses, so that one code serves
both."""

import contextlib
import dataclasses
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import fsspec  # type: ignore[import-untyped]

from dsx import limits
from dsx.errors import Error
from dsx.state.remote.stores import Store, edit_path, is_protocol

_URL = re.compile(r"[A-Za-z][\w+.-]*://")
# What stores call the details that change when a file is replaced.
_VERSION = ("size", "ETag", "etag", "generation", "mtime", "LastModified")


class Upload:
    """A file that is being written."""

    def __init__(self, url: "Url", file: Any) -> None:
        self._url, self._file = url, file
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        with self._url.using("write"):
            self._file.write(data)
        self.size += memoryview(data).nbytes

    def flush(self) -> None:
        """For `torch.save`. A store takes whole blocks only."""


@dataclasses.dataclass(frozen=True)
class Url:
    """It prints without credentials, and is no `os.PathLike`, so that nothing takes it
    for a local path. Unlike fsspec, it never answers "no" for a store that fails."""

    store: Store
    # From the store's URL.
    relative: str = ""

    def __str__(self) -> str:
        return self.store.describe(self.relative)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "Url":
        return Url(self.store, posixpath.join(self.relative, name).strip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.relative or str(self).rstrip("/"))

    @property
    def parent(self) -> "Url":
        if self.relative:
            return Url(self.store, posixpath.dirname(self.relative))
        above = edit_path(self.store.url, lambda x: posixpath.dirname(x.rstrip("/")))
        return Url(Store(above))

    def using(
        self, verb: str, through_cache: bool = False
    ) -> contextlib.AbstractContextManager[tuple[Any, str]]:
        return self.store.using(verb, self.relative, through_cache)

    def _find_details(self) -> dict[str, Any]:
        with self.using("read") as (system, path):
            return system.info(path)

    def _find_type(self) -> str | None:
        try:
            return self._find_details()["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._find_type() is not None

    def is_file(self) -> bool:
        return self._find_type() == "file"

    def is_dir(self) -> bool:
        return self._find_type() == "directory"

    def take_stamp(self) -> tuple[Any, ...]:
        """The size, and whatever else tells one version of the file from the next."""
        return tuple(map(self._find_details().get, _VERSION))

    def list_sizes(self) -> dict[str, int]:
        """By name. A store has no empty folders, so one that is absent is empty."""
        with (
            contextlib.suppress(FileNotFoundError),
            self.using("list") as (system, path),
        ):
            found = {x["name"].rstrip("/"): x["size"] for x in system.ls(path, True)}
            found.pop(path, None)
            return {posixpath.basename(name): size for name, size in found.items()}
        return {}

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in sorted(self.list_sizes()))

    def glob(self, pattern: str) -> Iterator["Url"]:
        return (x for x in self.iterdir() if fnmatch.fnmatchcase(x.name, pattern))

    def read_bytes(self) -> bytes:
        with self.using("read") as (system, path):
            return system.cat_file(path)

    def read_range(self, start: int, count: int, through_cache: bool = False) -> bytes:
        """A cache in the URL's chain suits only a file that never changes."""
        if count <= 0:
            return b""
        with self.using("read", through_cache) as (system, path):
            data = system.cat_file(path, start=start, end=start + count)
        if len(data) > count:
            raise Error(
                f"the server of {self} does not serve ranges of a file; copy the files "
                "to a disk"
            )
        return data

    def _start_upload(self) -> Any:
        try:
            with self.using("write") as (system, path):
                return system.open(path, "wb")
        except FileNotFoundError:
            # Not before: where there are no folders, this would create a bucket.
            with self.using("write") as (system, path):
                system.makedirs(posixpath.dirname(path), exist_ok=True)
                return system.open(path, "wb")

    @contextlib.contextmanager
    def open(self, mode: Literal["wb"]) -> Iterator[Upload]:
        """The store has the file when the block ends."""
        file = self._start_upload()
        try:
            yield Upload(self, file)
            with self.using("write"):
                file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                if isinstance(file, fsspec.spec.AbstractBufferedFile):
                    # To close it, as the collector would, publishes the part.
                    file.closed = True
                    file.discard()
                else:
                    file.close()
            raise

    def write_bytes(self, data: bytes) -> None:
        with self.open("wb") as file:
            file.write(data)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self.using("remove") as (system, path):
                system.rm_file(path)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def replace(self, target: "Url") -> None:
        """`target` changes at one stroke. An object store has no rename, but its copy
        does that too; this file may then outlast a failure."""
        with target.using("write") as (system, there), self.using("move") as (_, here):
            if type(system).mv is not fsspec.AbstractFileSystem.mv:
                system.mv(here, there)
                # WebHDFS leaves a target that exists alone, and does not say so.
                system.invalidate_cache()
                if system.exists(here):
                    raise Error(
                        f"the server has not replaced {target}; save to a new folder "
                        "each time"
                    )
                return
            # That `mv` does the same, but takes the names for patterns.
            system.cp_file(here, there)
        with contextlib.suppress(Error):
            self.unlink(missing_ok=True)


Location = Path | Url


def _is_url(text: str) -> bool:
    first, separator, _ = text.partition("::")
    return bool(_URL.match(text) or (separator and is_protocol(first)))


def _find_protocol(path: str) -> str | None:
    """Of a URL, also if `pathlib` or `os.path` has mangled it."""
    names = (x[:-1].rpartition(":")[2] for x in path.split("/") if x.endswith(":"))
    return next(filter(is_protocol, names), None)


def locate(path: str | os.PathLike[str]) -> Location:
    """Absolute. A URL of this host's file system gives a `Path`."""
    text = os.fsdecode(path)
    if _is_url(text):
        store = Store(text)
        if (local := store.find_local()) is None:
            return Url(store)
        text = local
    if name := _find_protocol(text):
        raise Error(
            f"a path with a folder named `{name}:` is what pathlib and os.path make of "
            f'a URL; pass the URL as a string, as in "{name}://..."'
        )
    return Path(os.path.expanduser(text)).absolute()


def check_local(path: str | os.PathLike[str], what: str) -> None:
    if _is_url(text := os.fsdecode(path)) or _find_protocol(text):
        raise Error(f"{what} cannot be a URL; give a path on this host")


def is_taken(path: Location) -> bool:
    """A link counts, also if it leads nowhere."""
    return path.exists() if isinstance(path, Url) else os.path.lexists(path)


def read_file(path: Location, most: int, remedy: str) -> bytes:
    """Refuses a larger file unread."""
    if isinstance(path, Path):
        return limits.read_file(path, most, remedy)
    if (size := path.take_stamp()[0] or 0) > most:
        raise Error(f"{path} has {size} bytes, and the limit is {most}; {remedy}")
    return path.read_bytes()
