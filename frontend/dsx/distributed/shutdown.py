"""Ends a process's connections at its exit, without waiting for ever on a peer."""

import atexit
import concurrent.futures
import functools
import sys
from collections.abc import Callable

import torch.distributed as dist

from dsx.distributed import waiting
from dsx.native import runtime, watchdog

# Seconds. After these the process exits with whatever is left.
_PATIENCE = 30.0

_transports: list["runtime.NcclTransport"] = []
_owns_group = False


def add_transport(transport: "runtime.NcclTransport") -> None:
    _transports.append(transport)
    register()


def add_default_group() -> None:
    """For one that dsx has started. The script's own is the script's to end."""
    global _owns_group
    _owns_group = True
    register()


@functools.cache
def register() -> None:
    atexit.register(_leave)


def _run_together(calls: list[Callable[[], None]]) -> None:
    """An abort may wait for the kernels of a communicator that is yet to abort."""
    concurrent.futures.wait(list(map(watchdog.start, calls)), _PATIENCE)


def _leave() -> None:
    has_group = _owns_group and dist.is_initialized()
    # Python sets this when it reports an exception that nothing has caught.
    if (error := getattr(sys, "last_value", None)) is None:
        waiting.wait_to_exit()
        # A script may end while its GPU still has collectives that peers wait for.
        for transport in reversed(_transports):
            transport.close()
        _run_together([dist.destroy_process_group] * has_group)
        return
    # NCCL's destroy is collective, and the peers are in the middle of a step.
    reason = f"a rank has died of {type(error).__name__}: {error}"
    aborts: list[Callable[[], None]] = [
        functools.partial(transport.abort, reason) for transport in _transports
    ]
    _run_together(aborts + [dist.distributed_c10d._abort_process_group] * has_group)
