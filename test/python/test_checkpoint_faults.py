"""Ranks that die, run out of data or save alone lose no checkpoint and never hang."""

import os
import random
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import dsx
from dsx.checkpoint import folder
from eager import get_rank
from launch import launch

WIDTH = 64


def start(**options):
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)]
    model = dsx.compile(nn.Sequential(*layers), zero=3, **options)
    return model, dsx.optim.AdamW(model.parameters())


def step(model, optimizer, number):
    rows = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(number))
    model(rows * (1 + get_rank())).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def summarize(model, optimizer):
    with dsx.gathered(model):
        weights = [p.double().sum().item() for p in model.parameters()]
    return weights, [int(state["step"]) for state in optimizer.state.values()]


def die_after_lines(count, file):
    """Kills this process as any of its threads reaches that line of `file`."""

    def trace(frame, event, argument):
        nonlocal count
        count -= event == "line"
        if count == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename.endswith(file) else None

    sys.settrace(trace)
    threading.settrace(trace)


def train_until_killed(path, transport, victim, file, lines, wait):
    """The first step that ran, what it started from, and the last save that ended."""
    model, optimizer = start(transport=transport)
    done = dsx.load(path, model, optimizer) if path.exists() else 0
    found, saved = summarize(model, optimizer), done
    step(model, optimizer, done + 1)
    if get_rank() == victim:
        die_after_lines(lines, file)
    with pytest.raises(dsx.Error, match=f"rank {victim} has exited"):  # noqa: PT012
        for number in range(done + 1, done + 200):
            saving = dsx.save(path, model, optimizer, number, wait=wait)
            saved = number if wait else saved
            step(model, optimizer, number + 1)
            if saving:
                saving.result()
            saved = number
    return done, found, saved


def train_unbroken(steps):
    run = start()
    summaries = [summarize(*run)]
    for number in range(1, steps + 1):
        step(*run, number)
        summaries.append(summarize(*run))
    return summaries


def load_and_save(path):
    run = start()
    done = dsx.load(path, *run)
    dsx.save(path, *run, done)
    return done, summarize(*run)


@pytest.mark.parametrize("kills", [3, pytest.param(24, marks=pytest.mark.full)])
def test_a_killed_rank_loses_no_checkpoint(tmp_path, kills):
    """Only rank 0 runs most of folder.py, which makes a save count."""
    path, chance = tmp_path / "run", random.Random(0)
    files = ["checkpoint/writer.py", "checkpoint/folder.py", "execution/invocation.py"]
    starts, saved = [], 0
    for number in range(kills):
        file = files[number % 3]
        victim = 0 if "folder" in file else chance.randrange(2)
        transport, wait = chance.choice(["shm", "gloo"]), chance.random() < 0.5
        # The first dies in the first save of all.
        lines = chance.randrange(1, 600) if number else 250
        moment = (path, transport, victim, file, lines, wait)
        results = launch(2, train_until_killed, *moment, may_die=[victim], timeout=60)
        assert results[victim] is None
        done, found, now_saved = results[1 - victim]
        assert done in (saved, saved + 1)
        starts.append((done, found))
        saved = now_saved
    starts.append(launch(2, load_and_save, path)[0])
    assert starts[-1][0] in (saved, saved + 1)
    expected = launch(2, train_unbroken, saved + 1)[0]
    assert starts == [(done, expected[done]) for done, _ in starts]
    assert len(list(tmp_path.rglob("*"))) == 4


def stray(path):
    model, optimizer = start(timeout=60)
    first = get_rank() == 0
    step(model, optimizer, 0)
    with pytest.raises(dsx.Error, match=r"rank 0.*dsx\.save \(which all ranks must"):
        dsx.save(path, model) if first else step(model, optimizer, 1)
    with pytest.raises(dsx.Error, match="all must pass the same path"):
        dsx.save(path / str(first), model)
    with pytest.raises(dsx.Error, match="`extra` is a object"):
        dsx.save(path, model, extra=None if first else object())
    with pytest.raises(dsx.Error, match="do not add up to whole tensors"):
        dsx.save(path, model, extra=model[0].weight if first else None)
    assert not path.exists()

    dsx.save(path, model, optimizer, extra=model[0].weight * 2)
    doubled = dsx.load(path, model, optimizer)
    with dsx.gathered(model):
        assert doubled.equal(model[0].weight * 2)
    before = summarize(model, optimizer)
    step(model, optimizer, 1)
    if first:
        with (path / folder.read_manifest(path)[1].name).open("r+b") as file:
            file.write(b"spoilt")
    after = summarize(model, optimizer)
    with pytest.raises(dsx.Error, match="corrupt"):
        dsx.load(path, model, optimizer)
    assert summarize(model, optimizer) == after != before

    if first:
        with pytest.raises(dsx.Error, match=r"rank 1 has exited.*ran out of data"):
            step(model, optimizer, 2)


def test_ranks_that_stray_are_told_so(tmp_path):
    launch(2, stray, tmp_path / "run")


def save_alone_beside_a_barrier(path):
    model, _ = start()
    if get_rank() == 0:
        with pytest.raises(dsx.Error, match=r"(?s)all ranks must call.*rank 1: waits"):
            dsx.save(path, model)
    torch.distributed.barrier()


def test_a_save_on_one_rank_is_refused(tmp_path):
    launch(2, save_alone_beside_a_barrier, tmp_path)
