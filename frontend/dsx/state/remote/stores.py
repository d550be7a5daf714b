"""The fsspec file system behind a URL, and what its failures mean to the user."""

import contextlib
import errno
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from typing import Any

import fsspec  # type: ignore[import-untyped]
from fsspec.implementations import cached, dirfs, local  # type: ignore[import-untyped]

from dsx.errors import Error
from dsx.state.remote import credentials

_CACHES = ("blockcache", "cached", "filecache", "simplecache")


def is_protocol(name: str) -> bool:
    return name in fsspec.registry or name in fsspec.available_protocols()


def edit_path(url: str, edit: Callable[[str], str]) -> str:
    """In a chain, the first link that has a path names the file."""
    links = url.split("::")
    at = next((n for n, link in enumerate(links) if link.partition("://")[2]), -1)
    protocol, separator, path = links[at].partition("://")
    links[at] = protocol + separator + edit(path)
    return "::".join(links)


def _find_remedy(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install the protocol's package on all hosts"
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return (
            "Give all ranks credentials that may list, read, write and delete there, "
            "in the environment or in fsspec's configuration"
        )
    if isinstance(error, NotImplementedError):
        return "This protocol cannot do that; name another place"
    return (
        "Check the URL, and that all hosts reach the server. Its address and the "
        "credentials come from the environment or from fsspec's configuration"
    )


class Store:
    """What the files below one URL have in common."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._links = url.split("::")
        self._connections: dict[tuple[int, int, bool], tuple[Any, str]] = {}
        self._has_bucket = False

    def _connect(self, through_cache: bool = False) -> tuple[Any, str]:
        """The file system, and the URL's path in it. An event loop does not survive a
        fork, and not every client is thread-safe, so fsspec is asked anew in each."""
        key = os.getpid(), threading.get_ident(), through_cache
        if key not in self._connections:
            links = [
                link
                for link in self._links
                if through_cache or link.removesuffix("://") not in _CACHES
            ]
            system, root = fsspec.url_to_fs("::".join(links))
            while True:
                if isinstance(system, dirfs.DirFileSystem):
                    root = f"{system.path}/{root.lstrip('/')}"
                elif through_cache or not isinstance(system, cached.CachingFileSystem):
                    break
                system = system.fs
            self._connections[key] = system, root.rstrip("/") or root
        return self._connections[key]

    def find_local(self) -> str | None:
        """The path, if the URL is of this host's file system. Raises if it is bad."""
        for link in self._links:
            protocol, separator, _ = link.partition("://")
            if separator and not is_protocol(protocol):
                raise Error(
                    f"fsspec knows no protocol `{protocol}`, as in {self.describe()}; "
                    "correct the URL, or install the package that adds it"
                )
        with self.using("open") as (system, root):
            if "?" in root:
                raise Error(
                    f"{self.describe()} has a query, so dsx cannot name files below "
                    "it; put those settings in fsspec's configuration"
                )
            return root if isinstance(system, local.LocalFileSystem) else None

    def describe(self, name: str = "") -> str:
        """The URL of `name`, without credentials."""
        url = credentials.hide(self.url)
        return edit_path(url, lambda path: posixpath.join(path, name)) if name else url

    @contextlib.contextmanager
    def using(
        self, verb: str, name: str = "", through_cache: bool = False
    ) -> Iterator[tuple[Any, str]]:
        """Gives the file system and the path of `name`. Raises only `Error` and
        `FileNotFoundError`, and without the cause, which may quote credentials."""
        try:
            system, root = self._connect(through_cache)
            # Other ranks and jobs change the store, and fsspec would not notice.
            system.invalidate_cache()
            yield system, posixpath.join(root, name) if name else root
        except Error:
            raise
        except FileNotFoundError:
            self._check_bucket()
            problem = os.strerror(errno.ENOENT)
            missing = FileNotFoundError(errno.ENOENT, problem, self.describe(name))
            raise missing from None
        except Exception as error:
            cause = credentials.scrub(f"{type(error).__name__}: {error}", self.url)
            raise Error(
                f"cannot {verb} {self.describe(name)}: {cause.rstrip('.: ')}. "
                f"{_find_remedy(error)}"
            ) from None

    def _check_bucket(self) -> None:
        """A mistyped bucket must not pass for a run that has yet to be saved."""
        if self._has_bucket:
            return
        try:
            system, root = self._connect()
            if (bucket := root.partition("/")[0]) and "://" not in root:
                system.info(bucket)
        except FileNotFoundError:
            raise Error(
                f"the bucket or archive of {self.describe()} does not exist; create "
                "it, or correct the URL"
            ) from None
        except Exception:  # Credentials for one prefix may not be allowed to ask.
            pass
        self._has_bucket = True
