"""Keeps a call whose Python is run again from printing and logging the same twice."""

from __future__ import annotations

import builtins
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dsx.capture.monkeypatch import patched


class Echo:
    def __init__(self) -> None:
        # The most messages that one run has given.
        self._given = 0

    def finishing(self) -> contextlib.AbstractContextManager[None]:
        """For the last run."""
        return self.listening() if self._given else contextlib.nullcontext()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        thread, count = threading.get_ident(), 0

        def once(give: Callable[..., None]) -> Callable[..., None]:
            def give_once(*args: Any, **kwargs: Any) -> None:
                nonlocal count
                if threading.get_ident() == thread:
                    if (count := count + 1) <= self._given:
                        return
                    self._given = count
                give(*args, **kwargs)

            return give_once

        with (
            patched(builtins, "print", once(print)),
            patched(logging.Logger, "callHandlers", once(logging.Logger.callHandlers)),
        ):
            yield
