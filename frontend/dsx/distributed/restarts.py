"""Keeps a restarted job from reading what the last attempt left in torchrun's store.

The count of restarts cannot tell attempts apart, since hosts count differently. So
each rank asks rank 0 for a name, under a key that no earlier process has used.
"""

import secrets
import time

from torch._C._distributed_c10d import PrefixStore, Store

from dsx.errors import Error


def refuse_absent(rank: int, timeout: float) -> Error:
    return Error(
        f"rank {rank} did not reach dsx.compile within {timeout:g} s. All ranks must "
        "call it; if that one is merely slow, raise `timeout`"
    )


def enter(store: Store, rank: int, count: int, timeout: float) -> Store:
    """An empty part of `store`, which is the same for all `count` ranks that call."""
    lobby, name = PrefixStore("dsx", store), secrets.token_hex(8)
    deadline = time.monotonic() + timeout

    def pause(awaited: int) -> None:
        if time.monotonic() > deadline:
            raise refuse_absent(awaited, timeout)
        time.sleep(0.002)

    if rank == 0:
        absent = list(range(1, count))
        while absent := [r for r in absent if not lobby.check([f"heard/{name}/{r}"])]:
            for key in (f"asks/{other}" for other in absent):
                if lobby.check([key]):
                    lobby.set(f"answer/{lobby.get(key).decode()}", name)
            pause(absent[0])
    else:
        lobby.set(f"asks/{rank}", name)
        while not lobby.check([f"answer/{name}"]):
            pause(0)
        name = lobby.get(f"answer/{name}").decode()
        lobby.set(f"heard/{name}/{rank}", "")
    return PrefixStore(name, lobby)
