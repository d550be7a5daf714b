"""The exceptions that end one attempt at a capture, and their words for users."""

from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dsx.capture.locations import Location

READS_DATA = (
    "Python reads a tensor's values, which a graph does not know; "
    "use `torch.where` in place of a branch, or move this out of the forward"
)
NEEDS_LENGTH = (
    "this needs the length of a selection whose mask only the graph computes; "
    "keep the shape and mask with `torch.where`"
)
NESTED_BACKWARD = (
    "the model differentiates through its parameters by itself; "
    "to compute again in the backward, use `torch.utils.checkpoint`"
)


class UntraceableError(Exception):
    """The model does what no graph can hold. Says why, and what to do instead."""


class WholeModelError(UntraceableError):
    """No eager module could hold it either, so all modules around it run eagerly."""


class DeclinedError(WholeModelError):
    """The graph is right, but may not run in this call."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        attribute(self, "")


class NeedsMemoryError(UntraceableError):
    """Code outside PyTorch reads a tensor, which it could not if that is sharded."""


class EscapedError(UntraceableError):
    """C++ has made a tensor of a stand-in, which could not be given its values."""

    def __init__(self) -> None:
        super().__init__("the forward makes a parameter or a subclass of a tensor")


class UnfitError(UntraceableError):
    """The eager module at `path` cannot be an op of its own."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"`{path}` {why}")
        self.path = path
        self.why = why


def attribute(error: BaseException, path: str, line: Location | None = None) -> None:
    """Names the module in which `error` arose, unless an inner one has been named."""
    vars(error).setdefault("_dsx_path", path)
    vars(error).setdefault("_dsx_line", line.quote() if line else "")


def find_path(error: BaseException) -> str:
    return vars(error).get("_dsx_path", "")


def quote(error: BaseException) -> str:
    """The line of the model, as the start of a message."""
    return vars(error).get("_dsx_line", "")


class NeedsStaticError(Exception):
    """A size or number cannot be written in the size symbols."""


class Unshareable(BaseException):
    """Blocks of one class must be traced in line."""

    def __init__(self, kind: type, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason


class Stop(BaseException):
    """Ends a run of the model's Python, whose `except Exception` must not see it."""


_READING = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
AT_ANY_SIZE = (UntraceableError, fake_tensor.DynamicOutputShapeException, *_READING)
"""Static sizes would not help against these."""
KNOWN = (*AT_ANY_SIZE, fake_tensor.UnsupportedOperatorException)
"""These are no fault of the model's."""


def explain(error: Exception) -> str:
    if isinstance(error, UntraceableError):
        return str(error)
    if isinstance(error, _READING):
        return READS_DATA
    if isinstance(error, fake_tensor.DynamicOutputShapeException):
        return (
            f"the shape of the result of {error.func} depends on a tensor's values; "
            "keep the shape and mask with `torch.where`"
        )
    if isinstance(error, fake_tensor.UnsupportedOperatorException):
        return (
            f"{error.func} cannot run without data; "
            "give it a shape rule with `torch.library.register_fake`"
        )
    return (
        f"{type(error).__name__}: {error}; check that this call works without dsx, "
        "and that the forward computes with PyTorch's ops alone"
    )
