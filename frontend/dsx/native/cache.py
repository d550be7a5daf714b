"""The folder of compiled programs and kernels, which processes and hosts may share."""

import contextlib
import fcntl
import os
import re
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from dsx.errors import Error
from dsx.native import runtime, watchdog
from dsx_build.releases import get_cache_folder

Loaded = TypeVar("Loaded")

_DEFAULT_SIZE = "1GiB"
# Seconds between the signs of life of a lock's holder, and until it counts as stopped.
_BEAT, _SILENCE = 0.5, 5.0
# The folder may be one in which the user keeps other files.
_OWN_FILES = {
    "programs/*": re.compile(r"[0-9a-f]{32}\.(dsx|lock|[0-9a-f]{16}\.part)"),
    "kernels/*/*": re.compile(r"kernel_\w+"),
}


def _get_limit() -> int:
    text = os.environ.get("DSX_CACHE_SIZE") or _DEFAULT_SIZE
    if not (limit := runtime.parse_bytes(text)):
        raise Error(f'DSX_CACHE_SIZE={text} must be a size such as "4GiB"')
    return limit


def _read(entry: Path, load: Callable[[bytes], Loaded]) -> Loaded | None:
    """None if it is missing or damaged. This needs no lock, and no right to write."""
    try:
        loaded = load(entry.read_bytes())
    except (OSError, Error):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    return loaded


def _await_holder(lock: int) -> None:
    """Returns with the lock, or without it if its holder shows no life."""
    last, since = None, time.monotonic()
    while time.monotonic() - since < _SILENCE:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if (touched := os.fstat(lock).st_mtime_ns) != last:
                last, since = touched, time.monotonic()
            time.sleep(0.01)


@contextlib.contextmanager
def _taking_turns(entry: Path) -> Iterator[None]:
    """Without locks, as on some network file systems, each rank compiles."""
    path = entry.with_suffix(".lock")

    def touch() -> None:
        with contextlib.suppress(OSError):
            os.utime(path)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(path.open("a"))
            stack.callback(_remove, path)
            _await_holder(lock.fileno())
            stack.enter_context(watchdog.heartbeat(touch, _BEAT))
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _write(entry: Path, contents: bytes) -> None:
    # Beside the entry, so that the finished file moves into place at one stroke.
    draft = entry.with_suffix(f".{secrets.token_hex(8)}.part")
    try:
        draft.write_bytes(contents)
        draft.replace(entry)
    except OSError as error:
        _remove(draft)
        warnings.warn(
            f"dsx cannot add to its compile cache in {get_cache_folder()} "
            f"({error.strerror}) and so compiles anew in each run; set DSX_CACHE_DIR "
            "to a folder that you can write to",
            stacklevel=1,
        )


def _trim(limit: int, newest: Path) -> None:
    """Deletes the least recently used files. Other processes may be doing so too."""
    files = []
    for pattern, name in _OWN_FILES.items():
        with contextlib.suppress(OSError):
            for path in get_cache_folder().glob(pattern):
                with contextlib.suppress(OSError):
                    if name.fullmatch(path.name):
                        status = path.stat()
                        used = max(status.st_atime, status.st_mtime)
                        files.append((used, status.st_size, path))
    excess = sum(size for _, size, _ in files) - limit
    for _, size, path in sorted(files) if excess > 0 else ():
        if excess > 0 and path != newest:
            _remove(path)
            excess -= size


def fetch(
    key: str, build: Callable[[], bytes], load: Callable[[bytes], Loaded], fresh: bool
) -> Loaded:
    """Loads the program of `key`, which is built if it is not there or must be `fresh`.
    Of the processes that ask at once, one builds it."""
    entry, limit = get_cache_folder() / "programs" / f"{key}.dsx", _get_limit()
    if not fresh and (loaded := _read(entry, load)) is not None:
        return loaded
    with _taking_turns(entry):
        if not fresh and (loaded := _read(entry, load)) is not None:
            return loaded
        contents = build()
        _write(entry, contents)
    _trim(limit, entry)
    return load(contents)
