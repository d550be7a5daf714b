"""The exceptions that end one attempt at a trace, and what the next one avoids."""

from __future__ import annotations

from dataclasses import dataclass, field

NESTED_BACKWARD = (
    "the model differentiates through its parameters by itself; "
    "to compute again in the backward, use `torch.utils.checkpoint`"
)


class UntraceableError(Exception):
    """The model does what no graph can hold. Says why, and what to do instead."""


class HopelessError(UntraceableError):
    """No graph break would help."""


class UnlocatedError(UntraceableError):
    """It showed only after the module that did it had returned."""


class UnfitError(UntraceableError):
    """The eager module at `path` cannot be an op of its own."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"`{path}` {why}")
        self.path = path
        self.why = why


def attribute(error: BaseException, path: str) -> None:
    """Names the module in which `error` arose, unless an inner one has been named."""
    vars(error).setdefault("_dsx_path", path)


def find_path(error: BaseException) -> str:
    return vars(error).get("_dsx_path", "")


class NeedsStaticError(Exception):
    """A size or number cannot be written in the size symbols."""


class UnseenFunction(BaseException):
    """A custom function was called through an alias of `apply` that we cannot hook."""


class Unshareable(BaseException):
    """Blocks of one class must be traced in line.

    It passes through the model's code, whose `except Exception` must not see it.
    """

    def __init__(self, kind: type, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason


@dataclass
class Retreats:
    # The classes of blocks to trace in line, with the reason for each.
    inline: dict[type, str] = field(default_factory=dict)
    # Whether modules hand out stand-ins for their parameters. Then even an unseen
    # function gets them, but code that compares parameters by identity is misled.
    swap_parameters: bool = False
