"""Connects ranks on different hosts: each to all others, or as a tree."""

import datetime
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from dsx.distributed.rendezvous import Rendezvous, WaitLog
from dsx.distributed.store import ask
from dsx.errors import Error
from dsx.native import runtime


@functools.cache
def _open_device(interface: str) -> Any:
    """All groups share its listening socket, and the thread that serves them."""
    # A link must see a peer go that it has not yet sent to, so none is lazy.
    kind: Any = dist.ProcessGroupGloo
    if interface:
        return kind.create_device(interface=interface, lazy_init=False)
    return kind.create_default_device(lazy_init=False)


def _open_group(store: Store, members: Sequence[int], rank: int, timeout: float) -> Any:
    kind: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    try:
        options = kind._Options()
        options._devices, options._threads = [_open_device(interface)], 1
        options._timeout = datetime.timedelta(seconds=timeout)
        place = members.index(rank), len(members)
        return ask(lambda: kind(store, *place, options), timeout)
    except RuntimeError as error:
        raise Error(
            f"cannot connect ranks {members[0]} to {members[-1]} with Gloo: {error}. "
            "If the hosts have several interfaces, set GLOO_SOCKET_IFNAME"
        ) from error


def open_mesh(
    rendezvous: Rendezvous, members: Sequence[int], timeout: float
) -> runtime.Transport:
    group = _open_group(
        rendezvous.open_room(members), members, rendezvous.rank, timeout
    )
    return runtime.Transport.gloo(group, members, rendezvous.is_excused)


def open_tree(
    rendezvous: Rendezvous, members: Sequence[int], timeout: float
) -> runtime.Transport:
    room, index = rendezvous.open_room(members), members.index(rendezvous.rank)
    edges = {}
    # The parent comes first, so no ranks wait for each other in a circle.
    for other in runtime.list_tree_neighbours(index, len(members)):
        parent, child = sorted((index, other))
        store, pair = PrefixStore(str(child), room), (members[parent], members[child])
        edges[other] = _open_group(store, pair, rendezvous.rank, timeout)
    log = WaitLog(rendezvous, members)
    return runtime.Transport.tree(
        edges, index, members, rendezvous.is_excused, log.announce, log.trace
    )
