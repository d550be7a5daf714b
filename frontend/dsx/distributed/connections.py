"""Starts torch.distributed and joins groups of ranks by shared memory, Gloo or
NCCL."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import datetime
import json
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from dsx.distributed import launchers, restarts, shutdown
from dsx.distributed.negotiation import Negotiator
from dsx.errors import Error
from dsx.native import devices, runtime, watchdog

Result = TypeVar("Result")

# Seconds for which a call with a time limit of its own may overrun that.
_GRACE = 5.0


def count_ranks() -> int:
    """The size of the job, known before anything is started."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if launchers.is_launched() else 1


def has_spare_cores() -> bool:
    """A thread that moves data helps only if it takes no core from the computation."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", count_ranks()))
    return len(os.sched_getaffinity(0)) >= neighbours * (torch.get_num_threads() + 1)


def _ask_store(call: Callable[[], Result], timeout: float) -> Result:
    """A call that uses the store blocks for ever if its host is stopped."""
    answer = watchdog.start(call)
    if not concurrent.futures.wait([answer], timeout + _GRACE).done:
        raise dist.DistStoreError(
            f"the store did not answer within {timeout:g} s. Rank 0 or torchrun hosts "
            "it, and may be stopped"
        )
    return answer.result()


def start_distributed(timeout: float, on_cuda: bool = False) -> None:
    """Does nothing if the script has done it, or if there is no launcher."""
    if dist.is_initialized() or not launchers.is_launched():
        return
    # For the script's own collectives; dsx uses only the group's store.
    nccl = on_cuda and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    patience = datetime.timedelta(seconds=timeout)
    try:
        meeting = rendezvous("env://", timeout=patience)
        store, rank, count = _ask_store(lambda: next(meeting), timeout)
        store.set_timeout(patience)
        own = _ask_store(lambda: restarts.enter(store, rank, count, timeout), timeout)
        _ask_store(
            lambda: dist.init_process_group(
                backend, timeout=patience, world_size=count, rank=rank, store=own
            ),
            timeout,
        )
    except Error:
        raise
    except (RuntimeError, ValueError) as error:
        raise Error(
            f"cannot start torch.distributed: {error}. Launch every rank with "
            "torchrun, srun or mpirun, or export WORLD_SIZE=1 to run as one"
        ) from error
    shutdown.add_default_group()


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise Error(f"lost the other ranks while connecting: {error}") from error


@dataclasses.dataclass(frozen=True)
class Connection:
    transport: runtime.Transport
    description: str


class Switchboard:
    """Makes the connections of one job, meeting the other ranks in its store.

    Models share connections, so that ranks notice when they run different ones.
    """

    def __init__(self, timeout: float) -> None:
        self.rank = dist.get_rank()
        store = dist.distributed_c10d._get_default_store()
        with _connecting():
            self._store = _ask_store(
                lambda: restarts.enter(store, self.rank, count_ranks(), timeout),
                timeout,
            )
        self._meetings: collections.Counter[Sequence[int]] = collections.Counter()
        self._connections: dict[tuple[object, ...], Connection] = {}
        self._lanes: dict[tuple[torch.device, str], runtime.Lane] = {}
        self._models = 0
        self.negotiator = Negotiator()
        # With the store, when a wait has run out: the timeout of the latest model.
        self._patience = timeout

    def number_model(self) -> int:
        """Models are numbered from 1 in the order they are compiled."""
        self._models += 1
        return self._models

    def connect(
        self,
        members: Sequence[int],
        kind: str,
        timeout: float,
        device: torch.device = devices.CPU,
        lane: str = "",
    ) -> Connection:
        """Called by all of `members`, a range or a tuple. Replaces a connection that
        has broken. One in a named `lane` has a thread or a stream to itself, for
        what may be under way for long, such as a receive."""
        if device == devices.CPU and kind == "nccl":
            kind = "auto"
        self._patience = timeout
        known = self._connections.get((members, kind, device, lane))
        usable = known is not None and not known.transport.broken
        kinds, usables = zip(*self._meet(members, [kind, usable], timeout), strict=True)
        if len(set(kinds)) > 1:
            raise Error(f"the ranks ask for different transports, {kinds}; use one")
        if known is None or not all(usables):
            if device == devices.CPU:
                known = self._open_hosts(members, kind, timeout, lane)
            else:
                known = self._open_gpus(members, kind, timeout, device, lane)
            self._connections[members, kind, device, lane] = known
        return known

    def excused(self, timeout: float) -> contextlib.AbstractContextManager[None]:
        """Peers do not time out on this rank until `timeout` after the block, or
        after the process was stopped in it."""
        interval = min(timeout / 4, 10)

        def renew() -> None:
            # The store dies with its host, which the next collective will report.
            with contextlib.suppress(dist.DistError):
                until = time.time() + interval + timeout
                self._store.set(f"excused/{self.rank}", str(until))

        return watchdog.heartbeat(renew, interval)

    def _read(self, key: str, timeout: float) -> bytes | None:
        store = self._store
        return _ask_store(
            lambda: store.get(key) if store.check([key]) else None, timeout
        )

    def _is_excused(self, rank: int) -> bool:
        with contextlib.suppress(dist.DistError):
            return time.time() < float(
                self._read(f"excused/{rank}", self._patience) or 0
            )
        return False

    def _name_meeting(self, members: Sequence[int]) -> str:
        self._meetings[members] += 1
        return f"{members}/{self._meetings[members]}"

    def _meet(self, members: Sequence[int], value: Any, timeout: float) -> list[Any]:
        """Every member's `value`."""
        meeting = self._name_meeting(members)
        deadline = time.monotonic() + timeout
        values = []
        with _connecting():
            own = f"{meeting}/{self.rank}", json.dumps(value)
            _ask_store(lambda: self._store.set(*own), timeout)
            for rank in members:
                while (text := self._read(f"{meeting}/{rank}", timeout)) is None:
                    is_late = time.monotonic() > deadline
                    if is_late and not self._is_excused(rank):
                        raise restarts.refuse_absent(rank, timeout)
                    time.sleep(0.002)
                values.append(json.loads(text))
        return values

    def _identify_gpu(self, device: torch.device) -> str:
        """The same for two ranks if NCCL would refuse them."""
        may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        owner = self.rank if may_share else os.environ.get("NCCL_HOSTID", "")
        return f"{devices.open_gpu(device).identity} {owner}"

    def _open_gpus(
        self,
        members: Sequence[int],
        kind: str,
        timeout: float,
        device: torch.device,
        lane: str,
    ) -> Connection:
        description = "through the host"
        if kind in ("auto", "nccl"):
            gpus = self._meet(members, self._identify_gpu(device), timeout)
            sharing = [
                r for r, g in zip(members, gpus, strict=True) if gpus.count(g) > 1
            ]
            if not sharing:
                nccl = self._open_nccl(members, timeout, device, lane)
                return Connection(nccl, "nccl")
            problem = (
                f"ranks {sharing} share GPUs, which NCCL does not allow. Put each "
                "rank's model on cuda:$LOCAL_RANK"
            )
            if kind == "nccl":
                raise Error(problem)
            warnings.warn(f"dsx is slow here: {problem}", stacklevel=2)
            description += ", since ranks share a GPU"
        host = self.connect(members, kind, timeout, lane=lane)
        transport = runtime.Transport.staged(host.transport, device)
        return Connection(transport, f"{host.description}, {description}")

    def _open_nccl(
        self,
        members: Sequence[int],
        timeout: float,
        device: torch.device,
        lane: str,
    ) -> runtime.Transport:
        problem, key = None, (device, lane)
        try:
            if key not in self._lanes or self._lanes[key].broken:
                library = devices.LIBRARIES[device.type].nccl
                siblings = (
                    other
                    for (place, _), other in self._lanes.items()
                    if place == device and not other.broken
                )
                self._lanes[key] = runtime.Lane(
                    devices.open_gpu(device), library, next(siblings, None)
                )
        except Error as error:
            problem = f"rank {self.rank}: {error}"
        for found in filter(None, self._meet(members, problem, timeout)):
            raise Error(found)
        store = PrefixStore(self._name_meeting(members), self._store)
        transport = runtime.NcclTransport(
            self._lanes[key], members.index(self.rank), members, store, timeout
        )
        shutdown.add_transport(transport)
        return transport

    def _open_hosts(
        self, members: Sequence[int], kind: str, timeout: float, lane: str
    ) -> Connection:
        if kind == "gloo":
            return Connection(self._open_gloo(members, timeout), "gloo")
        shared = self._open_shared(members, timeout, lane)
        if not isinstance(shared, str):
            return Connection(shared, "shm")
        if kind == "shm":
            raise Error(
                f"transport='shm' is not possible: {shared}; use 'auto' or 'gloo'"
            )
        return Connection(self._open_gloo(members, timeout), f"gloo ({shared})")

    def _open_shared(
        self, members: Sequence[int], timeout: float, lane: str
    ) -> runtime.Transport | str:
        """The transport, or on all members the reason why one of them has none."""
        index = members.index(self.rank)
        segment = transport = problem = None
        try:
            if index == 0:
                segment = runtime.SharedSegment.create(len(members))
        except Error as error:
            problem = str(error)
        address = self._meet(members, segment and segment.address, timeout)[0]
        worker = bool(lane) or has_spare_cores()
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

    def _open_gloo(self, members: Sequence[int], timeout: float) -> runtime.Transport:
        store = PrefixStore(self._name_meeting(members), self._store)
        limit = datetime.timedelta(seconds=timeout)
        try:
            place = members.index(self.rank), len(members)
            group = _ask_store(
                lambda: dist.ProcessGroupGloo(store, *place, limit), timeout
            )
        except RuntimeError as error:
            raise Error(
                f"cannot connect ranks {list(members)} with Gloo: {error}. If the "
                "hosts have several interfaces, set GLOO_SOCKET_IFNAME"
            ) from error
        return runtime.Transport.gloo(group, members, self._is_excused)


_switchboards: weakref.WeakKeyDictionary[Any, Switchboard] = weakref.WeakKeyDictionary()


def get_switchboard(timeout: float) -> Switchboard:
    """The one for the current default process group."""
    if dist.group.WORLD not in _switchboards:
        _switchboards[dist.group.WORLD] = Switchboard(timeout)
    return _switchboards[dist.group.WORLD]
