"""The common flags of the `deepspeed` command, in torchrun's terms."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from dsx.errors import Error


def declare(group: Any) -> None:
    add = group.add_argument
    add("--num_gpus", "--num_accelerators", dest="nproc_per_node", metavar="N")
    add("--num_nodes", dest="nnodes", metavar="N")
    add("--include", metavar="HOST:0,1[@...]", help="the hosts, and the GPUs of each")
    add("--hostfile", "-H", type=Path, help="has lines such as `host slots=8`")
    for flag in ("--no_local_rank", "--no_ssh"):
        add(flag, action="store_true", help="has no effect")


def _read_hostfile(path: Path) -> dict[str, list[str]]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read the hostfile {path}: {error}") from None
    hosts = {}
    for number, line in enumerate(lines, 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        found = re.fullmatch(r"(\S+)\s+slots\s*=\s*([1-9]\d{0,3})", text)
        if not found or found[1] in hosts:
            raise Error(
                f"{path}:{number} is {text!r}; name each host once, as in "
                "`host slots=8`"
            )
        hosts[found[1]] = list(map(str, range(int(found[2]))))
    if not hosts:
        raise Error(f"{path} names no host; write lines such as `host slots=8`")
    return hosts


def _read_include(text: str, known: dict[str, list[str]]) -> dict[str, list[str]]:
    hosts = {}
    for part in text.split("@"):
        if not (found := re.fullmatch(r"([^:\s]+)(?::(\d+(?:,\d+)*))?", part)):
            raise Error(f"--include has {part!r}; write it as in `localhost:0,1`")
        hosts[found[1]] = found[2].split(",") if found[2] else known.get(found[1], [])
    return hosts


def translate(arguments: argparse.Namespace) -> None:
    """dsx starts nothing on other hosts, so each runs the command with its own rank."""
    hosts = _read_hostfile(arguments.hostfile) if arguments.hostfile else {}
    if arguments.include:
        hosts = _read_include(arguments.include, hosts)
    if not hosts:
        return
    names = list(hosts)
    if str(arguments.nnodes).isdecimal():
        names = names[: int(arguments.nnodes)]
    arguments.nnodes = str(len(names))
    if len(names) > 1:
        if arguments.master_addr == "127.0.0.1":
            arguments.master_addr = names[0]
        arguments.node_rank = _find_own(names, arguments.node_rank)
    slots = hosts[names[arguments.node_rank]]
    if arguments.include and slots:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slots)
    if arguments.nproc_per_node == "1":
        arguments.nproc_per_node = str(len(slots) or "auto")


def _find_own(names: list[str], given: int) -> int:
    own = os.uname().nodename.partition(".")[0]
    places = [n for n, name in enumerate(names) if name.partition(".")[0] == own]
    place = given or next(iter(places), 0)
    if not 0 <= place < len(names):
        raise Error(f"--node_rank is {place}, but there are {len(names)} hosts")
    print(
        f"dsx: this is host {place} of {', '.join(names)}. Run the same command on "
        "each of them, with --node_rank where a host has another name",
        flush=True,
    )
    return place
