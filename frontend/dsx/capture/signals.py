"""The exceptions that end one attempt at a trace."""

from __future__ import annotations


class UntraceableError(Exception):
    """The model does what no graph can hold. Says why, and what to do instead."""


class NeedsStaticError(Exception):
    """A size or number cannot be written in the size symbols."""


class Unshareable(BaseException):
    """Blocks of one class must be traced in line.

    It passes through the model's code, whose `except Exception` must not see it.
    """

    def __init__(self, kind: type, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason
