"""A rank that dies, raises, is late or strays makes the others raise, promptly."""

import os
import signal
import socket
import time
from collections.abc import Iterator

import pytest
import torch

import dsx
from dsx.distributed import connections, store
from dsx.distributed.ranks import Ranks
from dsx.options import Options
from launch import launch, launch_script

each_transport = pytest.mark.parametrize("transport", ["shm", "gloo"])


@pytest.fixture(autouse=True)
def _no_file_stays() -> Iterator[None]:
    before = set(os.listdir("/dev/shm"))
    yield
    assert set(os.listdir("/dev/shm")) <= before


def connect(transport: str, timeout: float) -> Ranks:
    count = connections.count_ranks()
    # The first connection absorbs the ranks' different start-up times.
    Ranks(Options(dp=count, transport=transport, timeout=60)).exchange(0, "start")
    return Ranks(Options(dp=count, transport=transport, timeout=timeout))


def expect_failure(ranks: Ranks, message: str) -> None:
    with pytest.raises(dsx.Error, match=message):
        ranks.average(torch.ones(1 << 20), "bucket7")


def die(transport: str) -> None:
    ranks = connect(transport, timeout=60)
    if ranks.index == 2:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    expect_failure(ranks, "all_reduce of bucket7 .*rank 2 has exited")
    expect_failure(ranks, "rank 2 has exited")


@each_transport
def test_a_rank_dies(transport: str) -> None:
    launch(3, die, transport, may_die=[2])


def be_late(transport: str) -> None:
    ranks = connect(transport, timeout=1)
    if ranks.index == 1:
        time.sleep(2)
        expect_failure(ranks, "all_reduce of bucket7")
    else:
        expect_failure(ranks, "bucket7 .*rank 1 did not arrive within 1 s")
    # The next model gets new connections.
    assert connect(transport, 60).exchange(ranks.index, "again") == [0, 1]


@each_transport
def test_a_rank_is_late(transport: str) -> None:
    launch(2, be_late, transport)


def compile_slowly(transport: str) -> None:
    ranks = connect(transport, timeout=1)
    if ranks.index == 1:
        with ranks.compiling():
            time.sleep(2)
    assert ranks.exchange(ranks.index, "after") == [0, 1]


@each_transport
def test_a_long_compile_is_not_late(transport: str) -> None:
    launch(2, compile_slowly, transport)


def stop_while_compiling(transport: str) -> None:
    ranks = connect(transport, timeout=0.5)
    processes = ranks.exchange(os.getpid(), "the processes")
    if ranks.index == 1:
        with ranks.compiling():
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(dsx.Error, match="rank 1 did not arrive"):
        ranks.exchange(0, "after")
    os.kill(processes[1], signal.SIGKILL)


def test_a_rank_that_is_stopped_in_a_compile_is_late() -> None:
    launch(2, stop_while_compiling, "shm", may_die=[1], timeout=60)


def stop_the_store(port: int) -> None:
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    ranks = connect("shm", timeout=0.5)
    store._GRACE = 0
    processes = ranks.exchange(os.getpid(), "the processes")
    if ranks.index == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.2)
    with pytest.raises(dsx.Error, match="rank 0 did not arrive"), ranks.compiling():
        ranks.exchange(0, "after")
    with pytest.raises(dsx.Error, match="the store did not answer"):
        dsx.compile(torch.nn.Linear(2, 2), timeout=0.5)
    os.kill(processes[0], signal.SIGKILL)


def test_a_rank_that_is_stopped_while_it_hosts_the_store_is_late() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch(2, stop_the_store, port, may_die=[0], timeout=60)


def stray(transport: str) -> None:
    ranks = connect(transport, timeout=60)
    other = Ranks(Options(dp=3, transport=transport))
    odd = ranks.index == 1
    with pytest.raises(dsx.Error) as caught:
        ranks.gather(torch.ones(2), "b") if odd else ranks.average(torch.ones(9), "a")
    assert "rank 0 and 1 more, model 2: all_reduce of a" in str(caught.value)
    assert "rank 1, model 2: all_gather of b" in str(caught.value)
    with pytest.raises(dsx.Error, match="out of step"):
        ranks.average(torch.ones(9 + odd), "a")
    with pytest.raises(dsx.Error, match="rank 1, model 3"):
        (other if odd else ranks).average(torch.ones(9), "a")

    if odd:
        with pytest.raises(KeyError), ranks.compiling():
            raise KeyError("labels")
    else:
        expect_failure(ranks, "rank 1, model 2: raised KeyError: 'labels'")
    # No payload moved, so the ranks can carry on.
    assert ranks.exchange(ranks.index, "after") == [0, 1, 2]


@each_transport
def test_a_rank_strays_or_raises(transport: str) -> None:
    launch(3, stray, transport)


def disagree(transport: str) -> None:
    rank = int(os.environ["RANK"])
    with pytest.raises(dsx.Error, match=r"rank 1 has `weight` of torch.float32\[3, 2"):
        dsx.compile(torch.nn.Linear(2, 2 + rank), transport=transport)
    with pytest.raises(dsx.Error, match="pass the same on all ranks"):
        dsx.compile(torch.nn.Linear(2, 2), zero=rank, transport=transport)
    if rank == 0:
        with pytest.raises(dsx.Error, match=r"rank 1 did not reach dsx\.compile"):
            dsx.compile(torch.nn.Linear(2, 2), transport=transport, timeout=0.2)


@each_transport
def test_ranks_disagree_on_what_to_compile(transport: str) -> None:
    launch(2, disagree, transport)


def connect_without_shared_memory(transport: str) -> None:
    if os.environ["RANK"] == "1":
        # What a rank on another host would find at rank 0's address.
        segments = connections.runtime.SharedSegment
        real_open = segments.open
        segments.open = lambda address, ranks: real_open(address + "0", ranks)  # type: ignore[method-assign]
    if transport == "shm":
        with pytest.raises(dsx.Error, match=r"'shm' is not possible.*different hosts"):
            dsx.compile(torch.nn.Linear(2, 2), transport="shm")
    else:
        report = str(dsx.explain(dsx.compile(torch.nn.Linear(2, 2))))
        assert "gloo (the ranks are on different hosts" in report


@each_transport
def test_auto_falls_back_and_shm_raises(transport: str) -> None:
    launch(2, connect_without_shared_memory, transport)


_RAISING_SCRIPT = """
import atexit, sys, threading, torch, dsx
destroy = torch.distributed.destroy_process_group
torch.distributed.destroy_process_group = lambda: (print("destroyed"), destroy())
models = [dsx.compile(torch.nn.Linear(2, 2), transport=t) for t in ("shm", "gloo")]
def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")
if dsx.data_shard(models[0])[0] == 0:
    atexit.register(setattr, threading.Thread, "start", refuse)
else:
    raise ValueError("bad batch")
for model in models:
    try:
        with dsx.gathered(model, write=True):
            pass
    except dsx.Error as error:
        print(error, file=sys.stderr)
"""


@pytest.mark.full
def test_the_survivor_exits_cleanly() -> None:
    ranks = launch_script(2, _RAISING_SCRIPT)
    assert [rank.returncode for rank in ranks] == [0, 1]
    assert ranks[0].stderr.count("gathered failed on rank 0: rank 1 has exited") == 2
    # That is collective under NCCL, and so not for a rank that has crashed.
    assert ["destroyed" in rank.stdout for rank in ranks] == [True, False]


_HOOKED_SCRIPT = """
import weakref, torch, torch.distributed as dist, dsx
def hook(bucket):
    return dist.all_reduce(bucket.gradients, group=bucket.group, async_op=True)
model = dsx.compile(torch.nn.Linear(2, 2), comm_hook=hook)
model(torch.ones(3, 2)).sum().backward()
group = weakref.ref(dist.group.WORLD)
dist.destroy_process_group()
assert group() is None
try:
    model(torch.ones(3, 2)).sum().backward()
except dsx.Error as error:
    print(error)
"""


@pytest.mark.full
def test_a_hook_lets_its_group_end() -> None:
    """A thread of Gloo that outlives the interpreter now and then aborts the exit."""
    ranks = launch_script(2, _HOOKED_SCRIPT)
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert all("process group was destroyed" in rank.stdout for rank in ranks)
