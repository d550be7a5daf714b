"""Runs dsx's start-up and headers for thousands of members, and counts their cost.

    python bench/startup.py 64 256 1024 4096

Each member is a thread with its own client of a real store on loopback, and its own
Gloo connections. It enters the job, connects to all ranks, exchanges what
`dsx.compile` does, meets for a mesh axis, and then sends headers.
"""

import argparse
import gc
import multiprocessing
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch._C._distributed_c10d import Store, TCPStore

from dsx.distributed.connections import Switchboard
from dsx.distributed.ranks import Ranks
from dsx.options import Options

MEMBERS_IN_PROCESS, HEADERS, PATIENCE = 64, 10, 900.0
REQUESTS = (
    *("set", "get", "add", "append", "wait", "check"),
    *("compare_set", "multi_set", "multi_get"),
)


class CountingStore(Store):
    """Sees Gloo's requests too."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self.client, self.requests = TCPStore("127.0.0.1", port), 0

    def has_extended_api(self) -> bool:
        return True


def _count_request(name: str) -> Any:
    def request(store: CountingStore, *args: Any) -> Any:
        store.requests += 1
        return getattr(store.client, name)(*args)

    return request


for _name in REQUESTS:
    setattr(CountingStore, _name, _count_request(_name))


def _count_segments() -> int:
    """That TCP has sent on this machine, acknowledgements included."""
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])


def _count_sockets() -> int:
    with os.scandir("/proc/self/fd") as files:
        return sum(os.readlink(file).startswith("socket:") for file in files)


def _start(port: int, rank: int, count: int) -> tuple[CountingStore, Ranks]:
    store = CountingStore(port)
    board = Switchboard(store, rank, count, PATIENCE)
    ranks = Ranks(Options(dp=count, transport="gloo", timeout=PATIENCE), board)
    ranks.exchange(["a parameter"] * 300, "the list of parameters")
    assert ranks.exchange(rank % 8, "the places in hosts")[-1] == (count - 1) % 8
    # As for the communicator of an axis whose members are no range.
    met = board.rendezvous.meet(tuple(range(count)), rank, len, PATIENCE)
    assert met == count
    return store, ranks


def _send_headers(ranks: Ranks) -> None:
    assert ranks.mesh is not None
    for _ in range(HEADERS):
        ranks.mesh.agree("runs a forward", 0)


def _run_process(port: int, own: range, count: int, gate: Any, results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Thousands of threads that wake to ask for the GIL would take all the time.
    sys.setswitchinterval(10)
    gc.disable()
    try:
        with ThreadPoolExecutor(len(own)) as pool:
            before = _count_sockets()
            gate.wait()
            members = list(pool.map(lambda rank: _start(port, rank, count), own))
            gate.wait()
            gate.wait()
            list(pool.map(_send_headers, (ranks for _, ranks in members)))
            gate.wait()
        results.put(([s.requests for s, _ in members], _count_sockets() - before))
        gate.wait()
    except BaseException:
        gate.abort()
        raise


def measure(count: int) -> str:
    listener = socket.create_server(("127.0.0.1", 0), backlog=count)
    port = listener.getsockname()[1]
    server = TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    context = multiprocessing.get_context("forkserver")
    firsts = range(0, count, MEMBERS_IN_PROCESS)
    gate, results = context.Barrier(len(firsts) + 1), context.Queue()
    parts = (range(count)[first : first + MEMBERS_IN_PROCESS] for first in firsts)
    processes = [
        context.Process(target=_run_process, args=(port, own, count, gate, results))
        for own in parts
    ]
    try:
        for process in processes:
            process.start()
        seconds, segments = [], []
        for _ in ("start", "headers"):
            before = _count_segments()
            gate.wait()
            start = time.perf_counter()
            gate.wait()
            seconds.append(time.perf_counter() - start)
            segments.append(_count_segments() - before)
        found = [results.get() for _ in processes]
    finally:
        for process in processes:
            process.kill()
        del server
    requests = [each for own, _ in found for each in own]
    cells = (
        f"{seconds[0]:.1f}",
        f"{sum(requests) / count:.1f}",
        max(requests),
        f"{sum(sockets for _, sockets in found) / count:.1f}",
        f"{segments[0] / count:.0f}",
        f"{segments[1] / count / HEADERS:.1f}",
    )
    return f"| {count} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("members", nargs="+", type=int)
    counts = parser.parse_args().members
    # Or each client of the store asks a name server for loopback's name, and warns.
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    multiprocessing.set_forkserver_preload(["dsx"])
    print(
        "| Members | Start, s | Requests a member | Most | Sockets a member "
        "| TCP segments a member: start | A header |\n" + "|---" * 7 + "|"
    )
    for count in counts:
        print(measure(count), flush=True)


if __name__ == "__main__":
    main()
