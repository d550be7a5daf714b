"""Lets a rank serve its peers while it waits for them outside dsx: in one of the
script's collectives over all ranks, or to exit."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from dsx.distributed.negotiation import Negotiator, is_in_autograd, situation
from dsx.errors import Error
from dsx.native import runtime

# The methods of a process group behind torch.distributed's functions, under the names
# that any release of PyTorch has for them.
COLLECTIVES = (
    *("barrier", "broadcast", "allreduce", "reduce", "gather", "gather_single"),
    *("scatter", "allgather", "_allgather_base", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)


class _Room(NamedTuple):
    negotiator: Negotiator
    hosts: runtime.Transport
    mesh: runtime.Mesh
    timeout: float
    size: int
    thread: int


_room: _Room | None = None


def _wait(room: _Room, timeout: float) -> None:
    """Until all ranks wait, or one is lost. What the script does next will say so."""
    room.mesh.set_timeout(timeout)
    while not (room.hosts.broken or room.negotiator.is_forked):
        try:
            room.mesh.agree("waits in a collective of torch.distributed, or exits", 0)
        except Error:
            continue  # The peer has raised, and may carry on.
        room.negotiator.note_meeting()
        return


def _find_timeout(group: Any) -> float:
    """The script may have chosen a long one, for what a rank does alone."""
    backends = map(group._get_backend, group._device_types)
    limits = (getattr(each, "options", None) for each in backends)
    return max((each._timeout.total_seconds() for each in limits if each), default=0)


def _wrap(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def wait_first(group: Any, *args: Any, **kwargs: Any) -> Any:
        room, options = _room, kwargs.get("opts", args[-1] if args else None)
        if (
            room is not None
            and not situation.is_apart
            and not getattr(options, "asyncOp", True)
            and group.size() == room.size
            and (threading.get_ident() == room.thread or is_in_autograd())
        ):
            _wait(room, _find_timeout(group) or room.timeout)
        return collective(group, *args, **kwargs)

    return wait_first


def wait_for_peers(timeout: float) -> None:
    """Before a further model connects, since a peer may still read an earlier one."""
    if _room is not None and dist.is_initialized():
        _wait(_room, timeout)


def wait_to_exit() -> None:
    global _room
    room, _room = _room, None
    if room is not None:
        _wait(room, room.timeout)


@functools.cache
def _install() -> None:
    for name in COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _wrap(getattr(dist.ProcessGroup, name)))


def open_room(negotiator: Negotiator, hosts: runtime.Transport, timeout: float) -> None:
    """All ranks call this, with the connection of their latest model."""
    global _room
    mesh = runtime.Mesh(hosts, 0, timeout)
    negotiator.attach(mesh, dist.get_rank())
    count = dist.get_world_size()
    _room = _Room(negotiator, hosts, mesh, timeout, count, threading.get_ident())
    _install()
