"""Two network namespaces and a virtual cable between them, which can be slowed.

The namespaces have no names and no way to any other network. They go when the
processes in them do, so nothing is left to clean up.
"""

import ctypes
import os
import subprocess
from pathlib import Path

INTERFACE = "cable"
ADDRESSES = ("10.0.0.1", "10.0.0.2")
_SHAPER = "tbf rate 1gbit burst 512kb latency 50ms"
_CLONE_NEWNET = 0x40000000


def _open_namespace() -> int:
    command = ["unshare", "--net", "sh", "-c", "echo; read line"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise OSError("no network namespace; run as root, or under `unshare -r`")
        return os.open(f"/proc/{holder.pid}/ns/net", os.O_RDONLY)


class Cable:
    """With `shaped`, it carries 1 Gbit/s each way."""

    def __init__(self, shaped: bool) -> None:
        self._ends = [_open_namespace() for _ in ADDRESSES]
        other = f"name {INTERFACE} netns {self._find_path(1)}"
        self._run(0, f"ip link add name {INTERFACE} type veth peer {other}")
        for end, address in enumerate(ADDRESSES):
            self._run(end, f"ip address add {address}/24 dev {INTERFACE}")
            self._run(end, "ip link set lo up")
            self._run(end, f"ip link set {INTERFACE} up")
            if shaped:
                self._run(end, f"tc qdisc add dev {INTERFACE} root {_SHAPER}")

    def _find_path(self, end: int) -> str:
        return f"/proc/{os.getpid()}/fd/{self._ends[end]}"

    def _run(self, end: int, command: str) -> None:
        inside = ["nsenter", f"--net={self._find_path(end)}"]
        path = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
        subprocess.run(inside + command.split(), env=os.environ | path, check=True)

    def enter(self, end: int) -> None:
        """Moves a forked rank to its end, before it starts torch.distributed."""
        if ctypes.CDLL(None, use_errno=True).setns(self._ends[end], _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
        os.environ.update(MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME=INTERFACE)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)


def count_sent() -> int:
    """The bytes that the kernel has put on this process's cable, if it has one."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counts = line.partition(":")
        if name.strip() == INTERFACE:
            return int(counts.split()[8])
    return 0
