"""Keeps a restarted job from reading what the last attempt left in torchrun's store.

The count of restarts cannot tell attempts apart, since hosts count differently. So rank
0 opens a round, the others sign in, and only that same process admits them. Whoever has
signed in to a round of the past is sent on to the next.
"""

import time

from torch._C._distributed_c10d import PrefixStore, Store

from dsx.distributed.store import append, refuse_absent, wait_for


def _find_absent(door: Store, count: int) -> int:
    """Of a round that has not been admitted. One that a rank is in twice is past."""
    names = door.get("present").split() if door.check(["present"]) else []
    present = set(map(int, names))
    if len(present) < len(names):
        return 0
    return next((rank for rank in range(1, count) if rank not in present), 0)


def _admit(lobby: Store, count: int, timeout: float) -> int:
    number = lobby.add("rounds", 1)
    door = PrefixStore(str(number), lobby)
    # The last round's rank 0 may have died before it opened that, or admitted it.
    lobby.compare_set(f"{number - 1}/admitted", "", "0")
    lobby.set(f"{number - 1}/open", "1")
    door.set("open", "1")
    if count > 1 and not wait_for(door, "full", timeout):
        raise refuse_absent(_find_absent(door, count) or 1, timeout)
    door.set("admitted", str(count - 1))
    return number


def _sign_in(lobby: Store, rank: int, count: int, timeout: float) -> int:
    deadline = time.monotonic() + timeout
    number = max(lobby.add("rounds", 0), 1)
    while True:
        door = PrefixStore(str(number), lobby)
        if not wait_for(door, "open", deadline - time.monotonic()):
            raise refuse_absent(0, timeout)
        append(door, "present", f"{rank} ")
        if (ticket := door.add("tickets", 1)) == count - 1:
            door.set("full", "1")
        if not wait_for(door, "admitted", deadline - time.monotonic()):
            raise refuse_absent(_find_absent(door, count), timeout)
        if ticket <= int(door.get("admitted")):
            return number
        number += 1


def enter(store: Store, rank: int, count: int, timeout: float) -> Store:
    """An empty part of `store`, which is the same for all `count` ranks that call."""
    lobby = PrefixStore("dsx", store)
    if rank == 0:
        number = _admit(lobby, count, timeout)
    else:
        number = _sign_in(lobby, rank, count, timeout)
    return PrefixStore(f"{number}/job", lobby)
