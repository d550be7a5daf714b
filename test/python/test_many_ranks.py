"""A large job's start and headers: by a tree, with few requests to the store."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsx
from dsx.distributed import connections
from dsx.distributed.ranks import Ranks
from dsx.distributed.rendezvous import Rendezvous
from dsx.options import Options
from eager import assert_gradients_match, backward_on_both, compile_beside_eager
from launch import host_store, launch

# The tree then has three levels.
COUNT = 11


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_threads(count, body):
    """What `body(rank, store)` gives on each, with its own client of a real store."""
    server, _ = host_store(count)

    def run(rank):
        return body(rank, dist.TCPStore("127.0.0.1", server.port))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def on_tree(body, timeout):
    def run(rank, store):
        board = connections.Switchboard(store, rank, COUNT, 60)
        # The first connection absorbs the ranks' different start-up times.
        for seconds in (60, timeout):
            ranks = Ranks(Options(dp=COUNT, transport="gloo", timeout=seconds), board)
        assert ranks.transports["all ranks"] == "gloo, as a tree"
        body(ranks)
        return ranks

    on_threads(COUNT, run)


def test_a_meeting_of_many_members_has_a_short_key():
    def meet(rank, store):
        room = Rendezvous(store, rank, 2, 60).open_room(tuple(range(5000)))
        room.set(str(rank), "here")
        return room.get(str(1 - rank))

    assert on_threads(2, meet) == [b"here"] * 2


def test_values_of_any_length_are_exchanged():
    def exchange(ranks):
        for kinds in (1, 3, COUNT):
            values = ["é" * (rank % kinds * 999) for rank in range(COUNT)]
            assert ranks.exchange(values[ranks.index], "the texts") == values

    on_tree(exchange, 60)


@pytest.mark.parametrize("late", [0, 6])
def test_all_name_a_rank_that_is_late(late):
    def wait(ranks):
        if ranks.index != late:
            with pytest.raises(dsx.Error, match=f"rank {late} did not arrive"):
                ranks.exchange(0, "after")

    on_tree(wait, 2)


def test_a_long_compile_at_a_leaf_is_late_for_none():
    def wait(ranks):
        if ranks.index == 6:
            with ranks.compiling():
                time.sleep(4)
        # Its parent comes just in time.
        time.sleep(1.8 * (ranks.index == 4))
        assert ranks.exchange(ranks.index, "after") == list(range(COUNT))

    on_tree(wait, 2)


def test_all_name_a_rank_that_never_comes():
    def start(rank, store):
        if rank != 6:
            with pytest.raises(dsx.Error, match="rank 6 did not reach"):
                Rendezvous(store, rank, COUNT, 2)

    on_threads(COUNT, start)


def count_sockets():
    with os.scandir("/proc/self/fd") as files:
        return sum(os.readlink(file).startswith("socket:") for file in files)


def train_and_lose(victim):
    count, before = connections.count_ranks(), count_sockets()
    Ranks(Options(dp=count, transport="gloo"))
    # The store, two listeners, and the neighbours in the tree.
    assert count_sockets() - before <= 8
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
    model, oracle = compile_beside_eager(layers, zero=3, transport="gloo")
    optimizers = [
        dsx.optim.SGD(model.parameters(), 0.1),
        torch.optim.SGD(oracle.parameters(), 0.1),
    ]

    def compute_loss(model, rank):
        return model(torch.full((2, 16), rank / count)).square().mean()

    for _ in range(2):
        backward_on_both(model, oracle, compute_loss)
        assert_gradients_match(model, oracle)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    total = torch.ones(())
    dist.all_reduce(total)
    assert total == count
    dist.barrier()
    if dist.get_rank() == victim:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dsx.Error, match=f"rank {victim} has exited"):
        compute_loss(model, 0)


@pytest.mark.parametrize(
    ("count", "victim"), [(9, 3), pytest.param(32, 18, marks=pytest.mark.full)]
)
def test_ranks_train_and_all_name_one_that_is_killed(count, victim):
    launch(count, train_and_lose, victim, may_die=[victim])
