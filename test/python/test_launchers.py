"""The tasks of srun and mpirun form one job, and a lone process stays one."""

import os
import socket

import pytest
import torch

import dsx
from dsx.distributed import launchers
from launch import launch

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "5", "SLURM_PROCID": "0"}
STEP = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[07,09],spare",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_RANK": "6",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "2",
}


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        STEP | {"SLURM_STEP_ID": "4294967290", "SLURM_PROCID": "0"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
        STEP | {"WORLD_SIZE": "16", "RANK": "9"},
        STEP | {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"},
    ],
    ids=["sbatch", "salloc", "one task", "torchrun in srun", "mpirun -n 1"],
)
def test_other_processes_are_left_as_they_are(variables):
    assert launchers.translate(variables) == {}


def test_a_shell_from_srun_is_alone_and_the_tasks_that_it_starts_are_not(monkeypatch):
    variables = STEP | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}
    monkeypatch.setattr(launchers, "_has_terminal", lambda: True)
    assert launchers.translate(variables) == {}
    monkeypatch.setattr(launchers, "_has_terminal", lambda: False)
    assert launchers.translate(variables)["WORLD_SIZE"] == "5"


def list_values(variables):
    found = launchers.translate(variables)
    names = ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
    return " ".join(found[name] for name in names)


def test_tasks_on_several_hosts_find_the_first_or_ask_for_it():
    assert list_values(STEP) == "5 3 2 1 rack1-gpu07"
    assert list_values(STEP | {"PMI_SIZE": "5", "PMI_RANK": "3"}) == list_values(STEP)
    steps = (STEP, STEP | {"SLURM_PROCID": "0"}, STEP | {"SLURM_STEP_ID": "1"})
    own, peer, other = (launchers.translate(each)["MASTER_PORT"] for each in steps)
    assert own == peer != other
    with pytest.raises(dsx.Error, match="Export that host's name as MASTER_ADDR"):
        launchers.translate(STEP | OPEN_MPI)
    assert list_values(STEP | OPEN_MPI | {"MASTER_ADDR": "head"}) == "8 6 4 2 head"
    with pytest.raises(dsx.Error, match="PMIX_RANK=2 says that this is one of several"):
        launchers.translate({"PMIX_RANK": "2"})


def test_what_a_batch_script_has_exported_is_completed():
    header = {"WORLD_SIZE": "5", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
    assert list_values(STEP | header) == "5 3 2 1 head"
    assert launchers.translate(STEP | header)["MASTER_PORT"] == "29500"
    assert launchers.translate(BATCH_SCRIPT | header) == {}
    with pytest.raises(dsx.Error, match=r"one of 5 tasks\. Unset WORLD_SIZE"):
        launchers.translate(STEP | header | {"WORLD_SIZE": "10"})


HYDRA = {"PMI_SIZE": "2", "PMI_RANK": "1", "MPI_LOCALNRANKS": "2"}


def list_ports_as_proxy():
    """Hydra's makes a pair of sockets for each task."""
    ports = set()
    for own, given in (socket.socketpair(), socket.socketpair()):
        with own, given:
            variables = HYDRA | {"PMI_FD": str(given.fileno())}
            ports.add(launchers.translate(variables)["MASTER_PORT"])
    return ports


def test_two_jobs_of_hydra_on_one_host_meet_at_different_ports():
    first, second = launch(2, list_ports_as_proxy)
    assert len(first) == len(second) == 1
    assert first != second
    with pytest.raises(dsx.Error, match="Export a free port as MASTER_PORT"):
        launchers.translate(HYDRA)


def train_as_task(variables):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    os.environ.update({name: value or rank for name, value in variables.items()})
    model = dsx.compile(torch.nn.Linear(1, 1), timeout=30)
    model(torch.tensor([float(rank)])).sum().backward()
    torch.distributed.is_initialized() and torch.distributed.barrier()
    return model.weight.grad.item()


def test_the_tasks_of_one_host_average_their_gradients():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    # Rank 0 hosts the store.
    common = {"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"}
    srun = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    srun |= {"SLURM_PROCID": None}
    header = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    for variables in (srun, srun | header, HYDRA | {"PMI_RANK": None}):
        assert launch(2, train_as_task, common | variables) == [0.5, 0.5]
    assert launch(2, train_as_task, srun | {"WORLD_SIZE": "1"}) == [0, 1]
