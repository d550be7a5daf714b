"""Starts torch.distributed and joins groups of ranks by shared memory, Gloo or
NCCL."""

import atexit
import collections
import contextlib
import dataclasses
import datetime
import json
import math
import os
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from dsx import attempts, devices
from dsx.errors import Error
from dsx.native import runtime


def count_ranks() -> int:
    """The size of the job, known before anything is started."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


def has_spare_cores() -> bool:
    """A thread that moves data helps only if it takes no core from the computation."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", count_ranks()))
    return len(os.sched_getaffinity(0)) >= neighbours * (torch.get_num_threads() + 1)


def start_distributed(timeout: float, on_cuda: bool = False) -> None:
    """Does nothing if the script has done it, or if there is no launcher."""
    if dist.is_initialized() or "WORLD_SIZE" not in os.environ:
        return
    # For the script's own collectives; dsx uses only the group's store.
    nccl = on_cuda and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    patience = datetime.timedelta(seconds=timeout)
    try:
        store, rank, count = next(rendezvous("env://", timeout=patience))
        store.set_timeout(patience)
        store = attempts.enter(store, rank, count, timeout)
        dist.init_process_group(
            backend, timeout=patience, world_size=count, rank=rank, store=store
        )
    except Error:
        raise
    except (RuntimeError, ValueError) as error:
        raise Error(
            f"cannot start torch.distributed: {error}. Launch every rank with "
            "torchrun, or unset WORLD_SIZE to run as one"
        ) from error
    atexit.register(_stop_distributed)


def _stop_distributed() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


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
            self._store = attempts.enter(store, self.rank, count_ranks(), timeout)
        self._meetings: collections.Counter[Sequence[int]] = collections.Counter()
        self._connections: dict[tuple[object, ...], Connection] = {}
        self._lanes: dict[tuple[torch.device, str], runtime.Lane] = {}
        self._models = 0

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

    def _name_meeting(self, members: Sequence[int]) -> str:
        self._meetings[members] += 1
        return f"{members}/{self._meetings[members]}"

    def _meet(self, members: Sequence[int], value: Any, timeout: float) -> list[Any]:
        """Every member's `value`."""
        meeting = self._name_meeting(members)
        deadline = time.monotonic() + timeout
        values = []
        with _connecting():
            self._store.set(f"{meeting}/{self.rank}", json.dumps(value))
            for rank in members:
                while not self._store.check([f"{meeting}/{rank}"]):
                    if time.monotonic() > deadline and not self._is_excused(rank):
                        raise attempts.refuse_absent(rank, timeout)
                    time.sleep(0.002)
                values.append(json.loads(self._store.get(f"{meeting}/{rank}")))
        return values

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
            gpus = self._meet(members, devices.open_gpu(device).identity, timeout)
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
                self._lanes[key] = runtime.Lane(devices.open_gpu(device), library)
        except Error as error:
            problem = f"rank {self.rank}: {error}"
        for found in filter(None, self._meet(members, problem, timeout)):
            raise Error(found)
        store = PrefixStore(self._name_meeting(members), self._store)
        transport = runtime.NcclTransport(
            self._lanes[key], members.index(self.rank), members, store, timeout
        )
        # A script may end while its GPU still has collectives that peers wait for.
        atexit.register(transport.close)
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


def get_switchboard(timeout: float) -> Switchboard:
    """The one for the current default process group."""
    if dist.group.WORLD not in _switchboards:
        _switchboards[dist.group.WORLD] = Switchboard(timeout)
    return _switchboards[dist.group.WORLD]
