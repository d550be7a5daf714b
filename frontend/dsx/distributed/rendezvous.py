"""What ranks tell each other through the store: before they are connected, and when
one is late. One server answers all, so no rank's requests grow with their number."""

import collections
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from dsx.distributed import restarts
from dsx.distributed.hashing import digest
from dsx.distributed.store import append, ask, connecting, refuse_absent, wait_for
from dsx.native import runtime, watchdog


def _read_values(room: Store) -> dict[int, Any]:
    return dict(map(json.loads, room.get("values").splitlines()))


class Rendezvous:
    """`patience` is with the store, once a wait for a peer has run out."""

    def __init__(self, store: Store, rank: int, count: int, timeout: float) -> None:
        self.rank, self.patience = rank, timeout
        with connecting():
            self._store = ask(
                lambda: restarts.enter(store, rank, count, timeout), timeout
            )
        self._rooms = collections.Counter[int]()

    def open_room(self, members: Sequence[int]) -> Store:
        """An empty part of the store, for all of `members` that call."""
        name = digest(members)
        self._rooms[name] += 1
        return PrefixStore(f"{name}/{self._rooms[name]}", self._store)

    def meet(
        self,
        members: Sequence[int],
        value: Any,
        conclude: Callable[[list[Any]], Any],
        timeout: float,
    ) -> Any:
        """What the last to arrive concludes from each member's `value`. Both go as
        JSON, and the conclusion should be short."""
        room = self.open_room(members)

        def sign_in() -> None:
            append(room, "values", json.dumps([self.rank, value]) + "\n")
            if room.add("count", 1) == len(members):
                values = _read_values(room)
                outcome = conclude([values[rank] for rank in members])
                room.set("outcome", json.dumps(outcome))

        def wait(seconds: float) -> bool:
            return ask(lambda: wait_for(room, "outcome", seconds), seconds)

        with connecting():
            ask(sign_in, timeout)
            is_over = wait(timeout)
            while not is_over:
                present = ask(lambda: _read_values(room), timeout)
                absent = next((rank for rank in members if rank not in present), None)
                if absent is not None and not self.is_excused(absent):
                    raise refuse_absent(absent, timeout)
                is_over = wait(
                    timeout if absent is None else runtime.find_store_interval(timeout)
                )
                if absent is None and not is_over:
                    raise refuse_absent(list(present)[-1], timeout)
            return json.loads(ask(lambda: room.get("outcome"), timeout))

    def excused(self, timeout: float) -> contextlib.AbstractContextManager[None]:
        """Peers do not time out on this rank until `timeout` after the block, or
        after the process was stopped in it."""
        interval, key = runtime.find_store_interval(timeout), f"excused/{self.rank}"
        return watchdog.heartbeat(
            lambda: _post(self._store, key, True, interval + timeout), interval
        )

    def is_excused(self, rank: int) -> bool:
        return bool(_look_up(self._store, f"excused/{rank}", self.patience))


def _post(store: Store, key: str, value: Any, seconds: float) -> None:
    """A note that holds for so long."""
    # The store dies with its host, which the next collective will report.
    with contextlib.suppress(dist.DistError):
        store.set(key, json.dumps([value, time.time() + seconds]))


def _look_up(store: Store, key: str, timeout: float) -> Any:
    """None unless there is such a note, and it still holds."""
    with contextlib.suppress(dist.DistError):
        if text := ask(lambda: store.check([key]) and store.get(key), timeout):
            value, until = json.loads(text)
            return value if time.time() < until else None
    return None


class WaitLog:
    """In a tree a rank waits for a neighbour, which may itself be waiting. After a
    while each notes for whom, so that all can find the one that is late."""

    def __init__(self, rendezvous: Rendezvous, members: Sequence[int]) -> None:
        self._rendezvous, self._room = rendezvous, rendezvous.open_room(members)
        self._index = members.index(rendezvous.rank)

    def announce(self, awaited: int, seconds: float) -> None:
        watchdog.start(lambda: _post(self._room, str(self._index), awaited, seconds))

    def trace(self, awaited: int) -> int:
        chain, patience = [self._index, awaited], self._rendezvous.patience
        while True:
            further = _look_up(self._room, str(chain[-1]), patience)
            if further is None or further in chain:
                return chain[-1]
            chain.append(further)
