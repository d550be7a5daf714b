"""A checkpoint shares its folder with other jobs and with the user's files."""

import errno
import fcntl
import multiprocessing
import os
import stat
import time

import pytest
from torch import nn

import dsx
import models
from dsx.checkpoint import reader
from dsx.checkpoint.draft import Draft
from dsx.checkpoint.writer import Contribution
from dsx.cli import main
from eager import get_rank
from launch import launch, launch_script


def build():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(2)))


def save_number(path, model, number, **options):
    for parameter in model.parameters():
        parameter.data.fill_(number)
    return dsx.save(path, model, extra=number, **options)


def load_number(path, model):
    number = dsx.load(path, model)
    assert all(parameter.eq(number).all() for parameter in model.parameters())
    return number


def race(folder, rounds):
    """Each process is a job of its own. Two save at once, and one loads meanwhile."""
    job, jobs = get_rank(), int(os.environ.pop("WORLD_SIZE"))
    del os.environ["RANK"], os.environ["LOCAL_WORLD_SIZE"]
    model = dsx.compile(build())

    def has_come(others, stage):
        return all((folder / f"{stage}-{other}").exists() for other in others)

    def meet(stage):
        (folder / f"{stage}-{job}").touch()
        while not has_come(range(jobs), stage):
            time.sleep(0.001)

    for number in range(rounds):
        # Every fourth time, the folder is new.
        path = folder / "runs" / str(number // 4)
        meet(f"start{number}")
        waits = number % 3 > 0
        if job < 2 and (
            saving := save_number(path, model, 2 * number + job, wait=waits)
        ):
            saving.result()
        while job == 2 and not has_come(range(2), f"end{number}"):
            if path.exists():
                assert load_number(path, model) // 2 in (number - 1, number)
        meet(f"end{number}")
        assert load_number(path, model) // 2 == number
        assert len(list(path.iterdir())) == 2
    assert not list(folder.glob("runs/.*"))


@pytest.mark.parametrize("rounds", [8, pytest.param(200, marks=pytest.mark.full)])
def test_overlapping_saves_lose_nothing(tmp_path, rounds):
    launch(3, race, tmp_path, rounds, timeout=20 + rounds)


def save_in_between(monkeypatch, owner, method, action):
    """Another job acts just before the next call of the method."""
    stock = getattr(owner, method)

    def interrupted(*args):
        monkeypatch.setattr(owner, method, stock)
        action()
        return stock(*args)

    monkeypatch.setattr(owner, method, interrupted)


def refuse_locks(*_):
    raise OSError(errno.ENOSYS, "no locks")


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_within_a_save(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse_locks)
    slow, quick, path = dsx.compile(build()), dsx.compile(build()), tmp_path / "run"
    for number, place in enumerate([(Draft, "commit")] * 2 + [(Contribution, "write")]):
        save_in_between(monkeypatch, *place, lambda: save_number(path, quick, -1))
        save_number(path, slow, number)
        assert load_number(path, quick) == number
        assert len(list(tmp_path.rglob("*"))) == 3


def test_a_save_that_was_taken_for_dead_fails_and_harms_nothing(tmp_path, monkeypatch):
    """As where locks do not reach from one host to another."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    slow, quick = dsx.compile(build()), dsx.compile(build())
    save_in_between(
        monkeypatch, Draft, "commit", lambda: save_number(tmp_path, quick, 1)
    )
    with pytest.raises(dsx.Error, match="another job has removed"):
        save_number(tmp_path, slow, 2)
    assert load_number(tmp_path, slow) == 1


def test_a_load_follows_a_save_that_removes_its_files(tmp_path, monkeypatch):

    model = dsx.compile(build())
    save_number(tmp_path, model, 1)
    later = reader, "allow_more_files", lambda: save_number(tmp_path, model, 2)
    save_in_between(monkeypatch, *later)
    assert load_number(tmp_path, build()) == 2


def load_beside_a_save(path):
    model = dsx.compile(build())
    save_number(path / "old", model, 1)
    save_number(path / "new", model, 2)
    # Rank 0 looks before a save, and rank 1 after it.
    folders = iter(["old" if get_rank() == 0 else "new", "new"])
    stock = reader.Reader
    reader.Reader = lambda _: stock(path / next(folders))
    return load_number(path, model)


def test_ranks_agree_on_a_checkpoint_that_changes_under_them(tmp_path):
    assert launch(2, load_beside_a_save, tmp_path) == [2, 2]


@pytest.mark.parametrize(
    "text", ['{"epoch": 7}', '{"format": 1, "files": []}', "x", ""]
)
def test_a_foreign_manifest_is_not_overwritten(tmp_path, text):
    model, file = dsx.compile(build()), tmp_path / "checkpoint.json"
    file.write_text(text)
    with pytest.raises(dsx.Error, match="would overwrite it; move it away"):
        dsx.save(tmp_path, model)
    assert [each.read_text() for each in tmp_path.iterdir()] == [text]
    file.rename(tmp_path / "mine.json")
    save_number(tmp_path, model, 1)
    file.write_bytes(file.read_bytes()[:30])
    save_number(tmp_path, model, 2)
    assert load_number(tmp_path, model) == 2


def list_modes(folder):
    return {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


def test_private_files_stay_private_and_merge_replaces_none(tmp_path):
    run, output = tmp_path / "run", tmp_path / "merged"
    model = dsx.compile(models.build("llama"))
    dsx.save(run, model)
    for mode in (0o640, 0o600):
        for file in run.iterdir():
            file.chmod(mode)
        dsx.save(run, model, wait=False).result()
        assert list_modes(run) == {mode}

    output.mkdir()
    for name in ("config.json", "generation_config.json"):
        (output / name).write_text("mine")
        with pytest.raises(SystemExit, match=f"already has another {name}"):
            main(["merge", str(run), f"-o{output}"])
        assert [file.read_text() for file in output.iterdir()] == ["mine"]
        (output / name).unlink()
    main(["merge", str(run), f"-o{output}"])
    assert list_modes(output) == {0o600}


FAILING_LAST_SAVE = """
import atexit, os, resource, warnings
atexit.register(print, "cleaned up")
import torch, dsx
warnings.simplefilter("ignore")
model = dsx.compile(torch.nn.Linear(256, 256))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
dsx.save(os.environ["FOLDER"], model, wait=False)
"""


@pytest.mark.full
def test_a_last_save_that_fails_fails_the_job(tmp_path):
    for result in launch_script(2, FAILING_LAST_SAVE, FOLDER=str(tmp_path)):
        assert (result.returncode, result.stdout) == (1, "cleaned up\n")
        assert "wait=False has failed" in result.stderr


def fail_to_save(path, asks):
    def write(*_):
        raise OSError(errno.ENOSPC, "full")

    Contribution.write = write
    saving = dsx.save(path, dsx.compile(build()), wait=False)
    if asks:
        saving.exception()


def test_so_does_one_in_a_child_unless_the_script_has_asked(tmp_path):
    for asks, status in ((False, 1), (True, 0)):
        context = multiprocessing.get_context("forkserver")
        child = context.Process(target=fail_to_save, args=(tmp_path, asks))
        child.start()
        child.join()
        assert child.exitcode == status
