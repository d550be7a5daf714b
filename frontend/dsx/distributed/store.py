"""Requests to the store of torch.distributed, whose host may be stopped or gone."""

import concurrent.futures
import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from dsx.errors import Error
from dsx.native import watchdog

Result = TypeVar("Result")

# Seconds for which a call with a time limit of its own may overrun that.
_GRACE = 5.0


def ask(call: Callable[[], Result], timeout: float) -> Result:
    """A call that uses the store blocks for ever if its host is stopped."""
    answer = watchdog.start(call)
    if not concurrent.futures.wait([answer], timeout + _GRACE).done:
        raise dist.DistStoreError(
            f"the store did not answer within {timeout:g} s. Rank 0 or torchrun hosts "
            "it, and may be stopped"
        )
    return answer.result()


def append(store: Store, key: str, text: str) -> None:
    # PyTorch's stubs lack it.
    store.append(key, text)  # type: ignore[attr-defined]


def wait_for(store: Store, key: str, seconds: float) -> bool:
    """Whether `key` is set within that time. The server answers when it is."""
    try:
        # A limit of zero would be none.
        store.wait([key], datetime.timedelta(seconds=max(seconds, 0.01)))
    except dist.DistNetworkError:
        raise
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise Error(f"lost the other ranks while connecting: {error}") from error


def refuse_absent(rank: int, timeout: float) -> Error:
    return Error(
        f"rank {rank} did not reach dsx.compile within {timeout:g} s. All ranks must "
        "call it; if that one is merely slow, raise `timeout`"
    )
