"""Threads that keep a rank from waiting for ever on a process that is stopped."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def start(call: Callable[[], Result]) -> Future[Result]:
    """Makes a call that may never return, on a thread that no exit waits for."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="dsx-watchdog", daemon=True).start()
    except RuntimeError:
        # From 3.12 on, Python may start no thread once it is exiting.
        run()
    return future


@contextlib.contextmanager
def heartbeat(beat: Callable[[], None], interval: float) -> Iterator[None]:
    """Calls `beat` now, and again and again for as long as the block runs."""
    over = threading.Event()

    def run() -> None:
        beat()
        while not over.wait(interval):
            beat()

    thread = threading.Thread(target=run, name="dsx-heartbeat", daemon=True)
    with contextlib.suppress(RuntimeError):
        thread.start()
    try:
        yield
    finally:
        over.set()
        if thread.is_alive():
            # The beat itself may be blocked.
            thread.join(1)
