"""Starts torch.distributed and joins groups of ranks by shared memory, Gloo or
NCCL."""

import collections
import dataclasses
import datetime
import functools
import os
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from dsx.distributed import gloo, launchers, restarts, shutdown
from dsx.distributed.negotiation import Negotiator
from dsx.distributed.rendezvous import Rendezvous
from dsx.distributed.store import ask
from dsx.errors import Error
from dsx.native import devices, runtime

MOST_MESHED = runtime.MOST_MESHED
"""Beyond so many ranks, only those that exchange tensors over Gloo are all connected
to each other."""


def count_ranks() -> int:
    """The size of the job, known before anything is started."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if launchers.is_launched() else 1


def has_spare_cores() -> bool:
    """A thread that moves data helps only if it takes no core from the computation."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", count_ranks()))
    return len(os.sched_getaffinity(0)) >= neighbours * (torch.get_num_threads() + 1)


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
        store, rank, count = ask(lambda: next(meeting), timeout)
        store.set_timeout(patience)
        if count > MOST_MESHED:
            # Gloo then connects two ranks when one of those collectives needs it.
            os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
        own = ask(lambda: restarts.enter(store, rank, count, timeout), timeout)
        ask(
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


@functools.cache
def _identify_host() -> str:
    """Containers on one kernel may yet share memory."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def _find_first(values: Sequence[Any]) -> Any:
    return next(filter(None, values), None)


def _sum_up_wishes(wishes: Sequence[Any]) -> tuple[list[str], bool, int]:
    kinds, usables, hosts = zip(*wishes, strict=True)
    return sorted(set(kinds)), all(usables), len(set(hosts))


@dataclasses.dataclass(frozen=True)
class Connection:
    transport: runtime.Transport
    description: str


class Switchboard:
    """Makes the connections of one job, meeting the other ranks in its store.

    Models share connections, so that ranks notice when they run different ones.
    """

    def __init__(self, store: Store, rank: int, count: int, timeout: float) -> None:
        self.rank, self.rendezvous = rank, Rendezvous(store, rank, count, timeout)
        self._connections: dict[tuple[object, ...], Connection] = {}
        self._lanes: dict[tuple[torch.device, str], runtime.Lane] = {}
        self._models = 0
        self.negotiator = Negotiator()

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
        is_control: bool = False,
    ) -> Connection:
        """Called by all of `members`, a range or a tuple. Replaces a connection that
        has broken. One in a named `lane` has a thread or a stream to itself, for
        what may be under way for long, such as a receive. One for control carries
        headers and little else, so many hosts can do with a tree."""
        if device == devices.CPU and kind == "nccl":
            kind = "auto"
        self.rendezvous.patience = timeout
        as_tree = is_control and len(members) > MOST_MESHED
        key = members, kind, device, lane, as_tree
        known = self._connections.get(key)
        wish = kind, known is not None and not known.transport.broken, _identify_host()
        kinds, is_usable, hosts = self.rendezvous.meet(
            members, wish, _sum_up_wishes, timeout
        )
        if len(kinds) > 1:
            raise Error(f"the ranks ask for different transports, {kinds}; use one")
        if known is None or not is_usable:
            if device == devices.CPU:
                known = self._open_hosts(members, kind, timeout, lane, hosts, as_tree)
            else:
                known = self._open_gpus(members, kind, timeout, device, lane)
            self._connections[key] = known
        return known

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

            def list_sharers(gpus: Sequence[str]) -> list[int]:
                counts = collections.Counter(gpus)
                return [r for r, g in zip(members, gpus, strict=True) if counts[g] > 1]

            own = self._identify_gpu(device)
            sharing = self.rendezvous.meet(members, own, list_sharers, timeout)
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
        if found := self.rendezvous.meet(members, problem, _find_first, timeout):
            raise Error(found)
        store = self.rendezvous.open_room(members)
        transport = runtime.NcclTransport(
            self._lanes[key], members.index(self.rank), members, store, timeout
        )
        shutdown.add_transport(transport)
        return transport

    def _open_hosts(
        self,
        members: Sequence[int],
        kind: str,
        timeout: float,
        lane: str,
        hosts: int,
        as_tree: bool,
    ) -> Connection:
        why = ""
        if kind != "gloo":
            shared: runtime.Transport | str = "the ranks are on different hosts"
            if hosts == 1:
                shared = self._open_shared(members, timeout, lane)
            if not isinstance(shared, str):
                return Connection(shared, "shm")
            if kind == "shm":
                raise Error(
                    f"transport='shm' is not possible: {shared}; use 'auto' or 'gloo'"
                )
            why = f" ({shared})"
        if as_tree:
            tree = gloo.open_tree(self.rendezvous, members, timeout)
            return Connection(tree, f"gloo, as a tree{why}")
        mesh = gloo.open_mesh(self.rendezvous, members, timeout)
        return Connection(mesh, f"gloo{why}")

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
        meet, is_excused = self.rendezvous.meet, self.rendezvous.is_excused
        address = meet(members, segment and segment.address, _find_first, timeout)
        worker = bool(lane) or has_spare_cores()
        try:
            if address:
                segment = segment or runtime.SharedSegment.open(address, len(members))
                transport = runtime.Transport.shared(
                    segment, index, members, is_excused, worker, spin=not worker
                )
        except Error as error:
            problem = str(error)
        problem = meet(members, problem, _find_first, timeout)
        return transport if transport and not problem else str(problem)


_switchboards: weakref.WeakKeyDictionary[Any, Switchboard] = weakref.WeakKeyDictionary()


def get_switchboard(timeout: float) -> Switchboard:
    """The one for the current default process group."""
    if dist.group.WORLD not in _switchboards:
        store = dist.distributed_c10d._get_default_store()
        board = Switchboard(store, dist.get_rank(), count_ranks(), timeout)
        _switchboards[dist.group.WORLD] = board
    return _switchboards[dist.group.WORLD]
