"""Steps of a save or a load, each of which ends alike on all ranks."""

import atexit
import concurrent.futures.thread
import contextlib
import ctypes
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from dsx.distributed.ranks import Ranks
from dsx.errors import Error


class RefusedError(Error):
    """All ranks are alive, have finished the step, and raise this."""


def run_step(
    ranks: Ranks | None, caller: str, action: Callable[[], Any], slow: bool = False
) -> list[Any]:
    """What `action` returns on each rank, through JSON. A `slow` one may take longer
    than the timeout."""
    result = problem = cause = None
    try:
        with ranks.excused() if ranks and slow else contextlib.nullcontext():
            result = action()
    except Exception as error:
        cause, problem = error, str(error)
        if not isinstance(error, Error):
            where = f" on rank {ranks.index}" if ranks else ""
            problem = f"{caller} failed{where}: {type(error).__name__}: {error}"
    label = f"{caller} (which all ranks must call)"
    own = [result, problem]
    outcomes = [own] if ranks is None else ranks.exchange(own, label)
    for _, problem in outcomes:
        if problem is not None:
            raise RefusedError(problem) from cause
    return [result for result, _ in outcomes]


class _Save(Future[None]):
    """Knows whether anyone has asked how it ended."""

    is_heard = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        found = super().exception(timeout)
        self.is_heard = True
        return found


# There is at most one.
_pending: list[_Save] = []


def start_in_background(finish: Callable[[], None]) -> Future[None]:
    save = _Save()
    save.set_running_or_notify_cancel()

    def run() -> None:
        try:
            finish()
        except BaseException as error:
            # The script may never ask.
            with contextlib.suppress(Warning):
                warnings.warn(f"a dsx.save has failed: {error}", stacklevel=1)
            save.set_exception(error)
        else:
            save.set_result(None)

    _pending.append(save)
    # Not a daemon, so that the process waits for it before it exits.
    threading.Thread(target=run, name="dsx.save", daemon=False).start()
    return save


def await_background() -> None:
    """Raises if the last save has failed, and the script has not heard of it."""
    if not _pending:
        return
    heard, error = _pending[0].is_heard, _pending[0].exception()
    _pending.clear()
    if error is not None and not heard:
        raise Error(f"the earlier dsx.save with wait=False has failed: {error}")


def _has_failed_unheard() -> bool:
    try:
        await_background()
    except Error as error:
        print(f"dsx.Error: {error}", file=sys.stderr, flush=True)
        return True
    return False


def _end_process() -> None:
    """Python ignores what a handler raises at exit. So the C library is to set the
    status, once Python has run its other handlers and flushed its files."""
    if _has_failed_unheard():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


def _end_child() -> None:
    """A child that `multiprocessing` has forked runs no handlers of `atexit`."""
    if multiprocessing.parent_process() is not None and _has_failed_unheard():
        sys.stdout.flush()
        os._exit(1)


atexit.register(_end_process)
# The clients of stores use thread pools, which Python closes before it joins other
# threads. This runs sooner, since it is registered after the pools' own handler.
threading._register_atexit(lambda: concurrent.futures.wait(_pending))  # type: ignore[attr-defined]
threading._register_atexit(_end_child)  # type: ignore[attr-defined]
# The thread stays with the parent.
os.register_at_fork(after_in_child=_pending.clear)
