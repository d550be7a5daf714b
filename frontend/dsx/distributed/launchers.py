"""Gives the tasks that `srun` or `mpirun` starts the variables that torchrun would."""

import os
import re
import socket
import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from dsx.errors import Error

Variables = Mapping[str, str]


class _Names(NamedTuple):
    size: str
    rank: str
    local_size: str
    local_rank: str


# Open MPI; MVAPICH; and Hydra, which MPICH and Intel MPI use.
_MPI = [
    _Names(
        *(
            f"{prefix}_COMM_WORLD_{x}"
            for x in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
        )
    )
    for prefix in ("OMPI", "MV2")
] + [_Names("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")]
# Each of these is above 0 only in one of several tasks.
_RANKS = ("SLURM_PROCID", "PMIX_RANK", "PALS_RANKID", *(names.rank for names in _MPI))
# From here on they stand for a batch script, salloc's shell and the like.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
# Equal in the tasks of one job, and different in jobs that may share a host.
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
_REMEDY = (
    "or start the ranks with torchrun. If the tasks are meant to train apart, export "
    "WORLD_SIZE=1"
)


class _Task(NamedTuple):
    size: int
    rank: int
    local_size: int | None = None
    local_rank: int | None = None
    first_host: str | None = None


def _read(variables: Variables, name: str) -> int | None:
    text = variables.get(name, "")
    return int(text) if text.isdecimal() else None


def _find_mpi_task(variables: Variables) -> _Task | None:
    for names in _MPI:
        count, rank, *local = (_read(variables, name) for name in names)
        if count is not None and rank is not None:
            return _Task(count, rank, local[0], local[1])
    return None


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _find_slurm_task(variables: Variables) -> _Task | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but is in no step."""
    rank, step = (_read(variables, f"SLURM_{name}") for name in ("PROCID", "STEP_ID"))
    count = _read(variables, "SLURM_STEP_NUM_TASKS")
    if count is None and step is not None:
        count = _read(variables, "SLURM_NTASKS")
    if rank is None or count is None or (step or 0) >= _SLURM_SPECIAL_STEPS:
        return None
    # The shell of `srun --pty`. Steps that it starts inherit only the variable.
    if rank == 0 and "SLURM_PTY_PORT" in variables and _has_terminal():
        return None
    # As in "4(x2),3".
    runs = re.findall(
        r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", "")
    )
    in_hosts = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    local_size = dict(enumerate(in_hosts)).get(_read(variables, "SLURM_NODEID") or 0)
    if "1" in (variables.get("SLURM_STEP_NUM_NODES"), variables.get("SLURM_NNODES")):
        local_size = local_size or count
    # As in "rack[1-2]-node[07,09-12],login".
    hosts = variables.get("SLURM_STEP_NODELIST", "")
    first = re.sub(r"\[(\w+)[^]]*\]", r"\1", hosts).split(",")[0]
    return _Task(count, rank, local_size, _read(variables, "SLURM_LOCALID"), first)


def _find_proxy(variables: Variables) -> int | None:
    """The process that Hydra has started this host's tasks from. It gives no name to a
    job, but each task has a socket to that process."""
    if (descriptor := _read(variables, "PMI_FD")) is None:
        return None
    try:
        with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as link:
            peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except OSError:
        return None
    return int(struct.unpack("3i", peer)[0]) or None


def _choose_port(variables: Variables, needs_proxy: bool) -> int:
    job = " ".join(variables.get(name, "") for name in _JOB_NAMES)
    if (proxy := _find_proxy(variables) if needs_proxy else 0) is None:
        raise Error(
            "the launcher does not tell this job's tasks from those of another on this "
            f"host. Export a free port as MASTER_PORT, {_REMEDY}"
        )
    # Below the ports that Linux hands out by itself.
    return 20000 + (zlib.crc32(job.encode()) + proxy) % 10000


def translate(variables: Variables) -> dict[str, str]:
    """torchrun's variables, if `variables` lack them and are those of one of several
    tasks."""
    size = variables.get("WORLD_SIZE")
    if size == "1" or (size is not None and "RANK" in variables):
        return {}
    task, step = _find_mpi_task(variables), _find_slurm_task(variables)
    # `srun --mpi=pmi2` sets some of MPI's, and mpirun may start its daemons in a step.
    if task is None or (step is not None and step[:2] == task[:2]):
        task = step
    if task is None:
        for name in _RANKS:
            if _read(variables, name):
                raise Error(
                    f"{name}={variables[name]} says that this is one of several tasks, "
                    "but not of how many. Export RANK, WORLD_SIZE, MASTER_ADDR and "
                    f"MASTER_PORT for each, {_REMEDY}"
                )
    if task is None or task.size == 1:
        return {}
    if size not in (None, str(task.size)):
        raise Error(
            f"WORLD_SIZE is {size} and RANK is not set, but this is one of {task.size} "
            f"tasks. Unset WORLD_SIZE and start a task for each rank, {_REMEDY}"
        )
    has_one_host = task.local_size == task.size
    host = "127.0.0.1" if has_one_host else task.first_host
    if not (host := variables.get("MASTER_ADDR") or host):
        raise Error(
            f"this is task {task.rank} of {task.size}, and their launcher does not "
            "say where the first runs. Export that host's name as MASTER_ADDR, "
            f"{_REMEDY}"
        )
    is_named = task is step or "PMIX_NAMESPACE" in variables
    port = variables.get("MASTER_PORT") or _choose_port(
        variables, needs_proxy=has_one_host and not is_named
    )
    found = {
        "WORLD_SIZE": task.size,
        "RANK": task.rank,
        "LOCAL_WORLD_SIZE": task.local_size,
        "LOCAL_RANK": variables.get("LOCAL_RANK", task.local_rank),
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def is_launched() -> bool:
    """Whether a launcher has started this process. If so, the environment now has
    torchrun's variables, for the script and its libraries too."""
    os.environ.update(translate(os.environ))
    return os.environ.get("WORLD_SIZE", "1") != "1" or (
        {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys()
    )
