"""Starts torch.distributed and joins groups of ranks by shared memory or Gloo."""

import atexit
import collections
import contextlib
import dataclasses
import datetime
import json
import math
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from dsx.errors import Error
from dsx.native import runtime


def count_ranks() -> int:
    """The size of the job, known before anything is started."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


def start_distributed(timeout: float) -> None:
    """Does nothing if the script has done it, or if there is no launcher."""
    if dist.is_initialized() or "WORLD_SIZE" not in os.environ:
        return
    try:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise Error(
            f"cannot start torch.distributed: {error}. Launch every rank with "
            "torchrun, or unset WORLD_SIZE to run as one"
        ) from error
    atexit.register(_stop_distributed)


def _stop_distributed() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@dataclasses.dataclass(frozen=True)
class Connection:
    transport: runtime.Transport
    description: str


class Switchboard:
    """Makes the connections of one job, meeting the other ranks in its store.

    Models share connections, so that ranks notice when they run different ones.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        store = dist.distributed_c10d._get_default_store()
        self._store = PrefixStore("dsx", store)
        self._meetings: collections.Counter[range] = collections.Counter()
        self._connections: dict[tuple[range, str], Connection] = {}
        self._models = 0

    def number_model(self) -> int:
        """Models are numbered from 1 in the order they are compiled."""
        self._models += 1
        return self._models

    def connect(self, members: range, kind: str, timeout: float) -> Connection:
        """Called by all of `members`. Replaces a connection that has broken."""
        known = self._connections.get((members, kind))
        usable = known is not None and not known.transport.broken
        kinds, usables = zip(*self._meet(members, [kind, usable], timeout), strict=True)
        if len(set(kinds)) > 1:
            raise Error(f"the ranks ask for different transports, {kinds}; use one")
        if known is None or not all(usables):
            known = self._open(members, kind, timeout)
            self._connections[members, kind] = known
        return known

    @contextlib.contextmanager
    def excused(self, timeout: float) -> Iterator[None]:
        """Peers do not time out on this rank until `timeout` after the block."""
        self._excuse_until(math.inf)
        try:
            yield
        finally:
            self._excuse_until(time.time() + timeout)

    def _excuse_until(self, moment: float) -> None:
        # The store dies with its host, which the next collective will report.
        with contextlib.suppress(dist.DistError):
            self._store.set(f"excused/{self.rank}", str(moment))

    def _is_excused(self, rank: int) -> bool:
        key = f"excused/{rank}"
        with contextlib.suppress(dist.DistError):
            return self._store.check([key]) and time.time() < float(
                self._store.get(key)
            )
        return False

    def _name_meeting(self, members: range) -> str:
        self._meetings[members] += 1
        return f"{members}/{self._meetings[members]}"

    def _meet(self, members: range, value: Any, timeout: float) -> list[Any]:
        """Every member's `value`."""
        meeting = self._name_meeting(members)
        deadline = time.monotonic() + timeout
        values = []
        try:
            self._store.set(f"{meeting}/{self.rank}", json.dumps(value))
            for rank in members:
                while not self._store.check([f"{meeting}/{rank}"]):
                    if time.monotonic() > deadline and not self._is_excused(rank):
                        raise Error(
                            f"rank {rank} did not reach dsx.compile within "
                            f"{timeout:g} s. All ranks must call it; if that one is "
                            "merely slow, raise `timeout`"
                        )
                    time.sleep(0.002)
                values.append(json.loads(self._store.get(f"{meeting}/{rank}")))
        except dist.DistError as error:
            raise Error(f"lost the other ranks while connecting: {error}") from error
        return values

    def _open(self, members: range, kind: str, timeout: float) -> Connection:
        if kind == "gloo":
            return Connection(self._open_gloo(members, timeout), "gloo")
        shared = self._open_shared(members, timeout)
        if not isinstance(shared, str):
            return Connection(shared, "shm")
        if kind == "shm":
            raise Error(
                f"transport='shm' is not possible: {shared}; use 'auto' or 'gloo'"
            )
        return Connection(self._open_gloo(members, timeout), f"gloo ({shared})")

    def _open_shared(self, members: range, timeout: float) -> runtime.Transport | str:
        """The transport, or on all members the reason why one of them has none."""
        index = members.index(self.rank)
        segment = transport = problem = None
        try:
            if index == 0:
                segment = runtime.SharedSegment.create(len(members))
        except Error as error:
            problem = str(error)
        address = self._meet(members, segment and segment.address, timeout)[0]
        # A worker helps only if it need not take a core from the computation.
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", count_ranks()))
        wanted = neighbours * (torch.get_num_threads() + 1)
        worker = len(os.sched_getaffinity(0)) >= wanted
        try:
            if address:
                segment = segment or runtime.SharedSegment.open(address, len(members))
                transport = runtime.Transport.shared(
                    segment, index, members, self._is_excused, worker, spin=not worker
                )
        except Error as error:
            problem = str(error)
        problems = [found for found in self._meet(members, problem, timeout) if found]
        return transport if transport and not problems else str(problems[0])

    def _open_gloo(self, members: range, timeout: float) -> runtime.Transport:
        store = PrefixStore(self._name_meeting(members), self._store)
        limit = datetime.timedelta(seconds=timeout)
        try:
            group = dist.ProcessGroupGloo(
                store, members.index(self.rank), len(members), limit
            )
        except RuntimeError as error:
            raise Error(
                f"cannot connect ranks {list(members)} with Gloo: {error}. If the "
                "hosts have several interfaces, set GLOO_SOCKET_IFNAME"
            ) from error
        return runtime.Transport.gloo(group, members, self._is_excused)


_switchboards: weakref.WeakKeyDictionary[Any, Switchboard] = weakref.WeakKeyDictionary()


def get_switchboard() -> Switchboard:
    """The one for the current default process group."""
    if dist.group.WORLD not in _switchboards:
        _switchboards[dist.group.WORLD] = Switchboard()
    return _switchboards[dist.group.WORLD]
