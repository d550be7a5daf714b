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


class Gloo:
    """Its groups share one listening socket, and the thread that serves it."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous

    @functools.cached_property
    def _device(self) -> Any:
        # A link must see a peer go that it has not yet sent to, so none is lazy.
        kind: Any = dist.ProcessGroupGloo
        if names := os.environ.get("GLOO_SOCKET_IFNAME"):
            return kind.create_device(interface=names.split(",")[0], lazy_init=False)
        return kind.create_default_device(lazy_init=False)

    def _open_group(self, store: Store, members: Sequence[int], timeout: float) -> Any:
        kind: Any = dist.ProcessGroupGloo
        place = members.index(self._rendezvous.rank), len(members)
        try:
            options = kind._Options()
            options._devices, options._threads = [self._device], 1
            options._timeout = datetime.timedelta(seconds=timeout)
            return ask(lambda: kind(store, *place, options), timeout)
        except RuntimeError as error:
            raise Error(
                f"cannot connect {len(members)} ranks, from {members[0]} to "
                f"{members[-1]}, with Gloo: {error}. If the hosts have several "
                "interfaces, set GLOO_SOCKET_IFNAME"
            ) from error

    def open_mesh(self, members: Sequence[int], timeout: float) -> runtime.Transport:
        group = self._open_group(self._rendezvous.open_room(members), members, timeout)
        return runtime.Transport.gloo(group, members, self._rendezvous.is_excused)

    def open_tree(self, members: Sequence[int], timeout: float) -> runtime.Transport:
        rendezvous = self._rendezvous
        room, index = rendezvous.open_room(members), members.index(rendezvous.rank)
        edges = {}
        # The parent comes first, so no ranks wait for each other in a circle.
        for other in runtime.list_tree_neighbours(index, len(members)):
            parent, child = sorted((index, other))
            edges[other] = self._open_group(
                PrefixStore(str(child), room),
                (members[parent], members[child]),
                timeout,
            )
        log = WaitLog(rendezvous, members)
        return runtime.Transport.tree(
            edges, index, members, rendezvous.is_excused, log.announce, log.trace
        )
