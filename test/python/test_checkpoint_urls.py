"""Checkpoints at URLs, in a stand-in for an object store."""

import copy
import itertools
import multiprocessing
import os
import random
import shutil
import time
import traceback
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import dsx
from dsx.checkpoint import writer
from dsx.checkpoint.draft import RemoteDraft
from dsx.cli import main
from dsx.state.remote import credentials
from eager import assert_tensors_match, assert_weights_match, get_rank
from foreign_runs import Network, list_groups, train, train_eagerly
from launch import launch, launch_script
from object_store import BUCKET, ObjectStore, download, list_objects, upload
from test_checkpoint_foreign import STEPS, start, write_as_deepspeed, write_as_fsdp
from test_checkpoint_sharing import build, load_number, save_in_between, save_number

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RUN = f"{BUCKET}/run"
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def _store(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OBJECT_STORE", str(tmp_path_factory.mktemp("store")))
    monkeypatch.chdir(here := tmp_path_factory.mktemp("here"))
    yield
    assert not list(here.iterdir()), "a URL was taken for a local path"


def pass_a_day(monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + DAY)


def start_engine():
    model = build()
    config = {"train_batch_size": 2, "optimizer": {"type": "SGD", "params": {"lr": 1}}}
    return dsx.initialize(model=model, config=config)[0]


class Outage:
    """Fails the write of this number, before or after it has taken effect. For a job
    that `is_killed`, no later request arrives."""

    def __init__(self, number, lands, is_killed):
        self.left, self.lands, self.is_killed = number, lands, is_killed

    def __call__(self, kind, key, action):
        if self.left < 0 and self.is_killed:
            raise ConnectionError("killed")
        if kind in ("put", "delete"):
            self.left -= 1
            if self.left == -1:
                if self.lands:
                    action()
                raise ConnectionError("interrupted")
        return action()


@pytest.mark.filterwarnings("ignore:a dsx.save has failed")
@pytest.mark.parametrize("is_killed", [True, False])
def test_a_save_that_is_interrupted_at_any_write_loses_nothing(monkeypatch, is_killed):
    model, reader, chance = dsx.compile(build()), build(), random.Random(0)
    moments = list(itertools.product(range(10), [False, True]))
    chance.shuffle(moments)
    saved, outcomes = None, set()
    # The first ones are into a new folder.
    for number, moment in enumerate([(0, True), (1, True), (3, False), *moments]):
        with monkeypatch.context() as patch:
            patch.setattr(ObjectStore, "serve", outage := Outage(*moment, is_killed))
            try:
                if saving := save_number(
                    RUN, model, number, wait=chance.random() < 0.5
                ):
                    saving.result()
                allowed = {number}
            except dsx.Error:
                allowed = {saved, number}
        if saved is not None or "bucket/run/checkpoint.json" in list_objects():
            saved = load_number(RUN, reader)
        assert saved in allowed
        outcomes.add((outage.left < 0, saved == number))
        if chance.random() < 0.3:
            pass_a_day(monkeypatch)
    assert outcomes == {(True, False), (True, True), (False, True)}
    pass_a_day(monkeypatch)
    save_number(RUN, model, 99)
    assert len(list_objects()) == 2


def test_latest_always_names_a_whole_checkpoint(monkeypatch):
    engine = start_engine()
    with pytest.warns(UserWarning, match="objects://bucket/run has no `latest`"):
        assert engine.load_checkpoint(RUN) == (None, None)
    engine.save_checkpoint(RUN, tag := "first", {"tag": tag})
    for number in itertools.count():
        with monkeypatch.context() as patch:
            patch.setattr(ObjectStore, "serve", outage := Outage(number, True, True))
            try:
                engine.save_checkpoint(RUN, number, {"tag": number})
            except dsx.Error:
                assert outage.left < 0
        path, state = engine.load_checkpoint(RUN)
        assert state["tag"] in (tag, number)
        tag = state["tag"]
        assert path == f"{RUN}/{tag}"
        if outage.left >= 0:
            break
    assert dsx.load(RUN, build())["tag"] == number


def test_an_engine_writes_its_whole_weights(tmp_path):
    (engine := start_engine()).save_16bit_model(RUN)
    state = torch.load(download(RUN, tmp_path / "run") / "pytorch_model.bin")
    torch.testing.assert_close(state, engine.module.state_dict())


def test_overlapping_saves(monkeypatch):
    slow, quick = dsx.compile(build()), dsx.compile(build())
    places = [(RemoteDraft, "commit"), (writer.Contribution, "write")]
    for number, place in enumerate(places):
        save_in_between(monkeypatch, *place, lambda: save_number(RUN, quick, -1))
        save_number(RUN, slow, number)
        assert load_number(RUN, build()) == number
        assert len(list_objects()) == 2

    def save_a_day_later():
        pass_a_day(monkeypatch)
        save_number(RUN, quick, 7)

    save_in_between(monkeypatch, RemoteDraft, "commit", save_a_day_later)
    with pytest.raises(dsx.Error, match="another job has removed"):
        save_number(RUN, slow, 8)
    assert load_number(RUN, build()) == 7


def start_on_meta(**options):
    with torch.device("meta"):
        model = Network()
    model = dsx.compile(model, zero=3, **options)
    return model, dsx.optim.AdamW(list_groups(model))


def save_steps(url):
    model, optimizer, _ = train_eagerly(STEPS)
    dsx.save(url, dsx.compile(model), optimizer)


def save_over_what_is_yet_to_be_read():
    run = start_on_meta()
    dsx.load(RUN, *run)
    dsx.save(RUN, *run, wait=False).result()
    train(*run, [STEPS])
    assert_weights_match(run[0], train_eagerly(STEPS + 1)[0])
    dsx.save(RUN, *run)


def test_a_save_spares_the_files_that_its_job_has_yet_to_read():
    save_steps(RUN)
    launch(2, save_over_what_is_yet_to_be_read)
    assert len(list_objects()) == 3


def test_files_that_go_before_the_first_call_raise():
    save_steps(RUN)
    dsx.load(RUN, *(run := start_on_meta()))
    for file in list_objects().values():
        file.unlink()
    with pytest.raises(dsx.Error, match="was removed before it had been read"):
        train(*run, [STEPS])


def count_bytes_read():
    def count(kind, key, action):
        result = action()
        sizes.append(len(result) if kind == "get" else 0)
        return result

    sizes, writer.MOST_BOX_BYTES = [], 1 << 14
    model = dsx.compile(nn.Linear(512, 512, bias=False), zero=3)
    model(torch.ones(2, 512))
    dsx.save(RUN, model)
    ObjectStore.serve = count
    dsx.load(RUN, model)
    return sum(sizes), max(sizes)


def test_a_rank_reads_its_share_in_boxes():
    for total, largest in launch(3, count_bytes_read):
        # A third to check it, and a third to load it.
        assert total < 0.75 * (1 << 20)
        assert largest <= 1 << 14


def test_a_folder_moves_between_a_disk_and_a_store(tmp_path):
    model = dsx.compile(build())
    save_number(tmp_path / "up", model, 1)
    upload(tmp_path / "up", RUN)
    assert load_number(RUN, build()) == 1
    save_number(RUN, model, 2)
    assert load_number(download(RUN, tmp_path / "down"), build()) == 2
    for folder in (Path(__file__).parents[1] / "formats").glob("checkpoint-*"):
        upload(folder, url := f"{BUCKET}/{folder.name}")
        readers = map(dsx.checkpoint.make_storage_reader, (folder, url))
        assert next(readers).read_metadata() == next(readers).read_metadata()


def test_damage_is_found_before_anything_changes():
    save_number(RUN, dsx.compile(build()), 1)
    (file,) = (file for key, file in list_objects().items() if key.endswith("data"))
    whole, before = file.read_bytes(), copy.deepcopy(model := build())
    for data, problem in ((b"x" + whole[1:], "its checksum"), (whole[:-1], "bytes")):
        file.write_bytes(data)
        with pytest.raises(dsx.Error, match=f"{RUN} is corrupt or partial.*{problem}"):
            dsx.load(RUN, model)
    file.unlink()
    with pytest.raises(dsx.Error, match="is missing"):
        dsx.load(RUN, model)
    torch.testing.assert_close(model.state_dict(), before.state_dict())


def test_what_is_not_a_checkpoint_is_left_alone():
    model, store = dsx.compile(build()), fsspec.filesystem("objects")
    store.pipe_file(f"{RUN}/checkpoint.json", b"{}")
    with pytest.raises(dsx.Error, match="would overwrite it"):
        dsx.save(RUN, model)
    with pytest.raises(dsx.Error, match="is a file"):
        dsx.save(f"{RUN}/checkpoint.json", model)
    with pytest.raises(dsx.Error, match="there is no checkpoint at objects://"):
        dsx.load(f"{BUCKET}/other", model)
    assert len(list_objects()) == 1


@pytest.mark.parametrize(
    "url",
    [
        "file://{}/run",
        "simplecache::{}/run",
        "dir://run::file://{}",
        "memory://{}/run",
        f"{RUN}[1]/",
        f"simplecache::{RUN}",
        f"filecache::{RUN}",
        f"dir://run::simplecache::{BUCKET}",
    ],
)
def test_other_urls_never_give_a_stale_checkpoint(tmp_path, url):
    model = dsx.compile(build())
    for number in range(3):
        save_number(url.format(tmp_path), model, number)
        assert load_number(url.format(tmp_path), build()) == number
    is_local = "{}" in url and "memory" not in url
    assert (tmp_path / "run" / "checkpoint.json").exists() == is_local


class Folders(fsspec.AbstractFileSystem):
    """As SFTP: folders must be made, a file grows in place, and a rename is atomic."""

    protocol, root_marker = "folders", "/"
    _disk = fsspec.filesystem("file")
    ls, info, makedirs, mv = _disk.ls, _disk.info, _disk.makedirs, _disk.mv
    rm_file, _open = _disk.rm_file, _disk._open


def test_a_server_with_folders(tmp_path):
    fsspec.register_implementation("folders", Folders)
    model = dsx.compile(build())
    for number in range(2):
        save_number(f"folders://{tmp_path}/new/run", model, number)
        assert load_number(f"folders://{tmp_path}/new/run", build()) == number
    assert len(list(tmp_path.glob("new/run/*"))) == 2


class NoOverwriting(Folders):
    """As WebHDFS."""

    protocol = "keeping"

    def mv(self, source, target):
        if not self.exists(target):
            super().mv(source, target)


def test_a_save_that_the_server_ignores_raises(tmp_path):
    fsspec.register_implementation("keeping", NoOverwriting)
    url, model = f"keeping://{tmp_path}/run", dsx.compile(build())
    save_number(url, model, 1)
    with pytest.raises(dsx.Error, match=r"has not replaced .* save to a new folder"):
        save_number(url, model, 2)
    assert load_number(url, build()) == 1


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("abfss://runs@account.example/a", "abfss://runs@account.example/a"),
        ("abfs://runs@account.example/a?sig=1", "abfs://runs@account.example/a?***"),
        ("abfs://name:secret@runs/a", "abfs://***@runs/a"),
        ("https://token@host.example/a", "https://***@host.example/a"),
    ],
)
def test_an_azure_container_is_no_credential(url, shown):
    assert credentials.hide(url) == shown


def test_a_checkpoint_loads_from_an_archive(tmp_path):
    save_number(tmp_path / "run", dsx.compile(build()), 1)
    shutil.make_archive(tmp_path / "up" / "all", "zip", tmp_path, "run")
    upload(tmp_path / "up", BUCKET)
    assert load_number(f"zip://run::{BUCKET}/all.zip", build()) == 1


@pytest.mark.parametrize("write", [write_as_deepspeed, write_as_fsdp])
def test_other_libraries_checkpoints(tmp_path, write):
    write(tmp_path, large=torch.ones(1 << 19))
    upload(tmp_path, RUN)
    extra = dsx.load(RUN, *(run := start()))
    train(*run, [STEPS], (0, 1))
    assert_tensors_match(run[0].state_dict(), train_eagerly(STEPS + 1)[0].state_dict())
    upload(tmp_path, RUN)
    with pytest.raises(dsx.Error, match="was overwritten after"):
        extra["large"].sum()


def test_dcp_reads_a_url():
    save_number(RUN, dsx.compile(build()), 5)
    state, reader = {"model": build().state_dict()}, dsx.checkpoint.make_storage_reader
    dcp.load(state, storage_reader=reader(RUN))
    assert all(tensor.eq(5).all() for tensor in state["model"].values())


def train_from_weights(url):
    with torch.device("meta"):
        model = build()
    model = dsx.compile(model, zero=3, weights=url)
    model(torch.ones(2, 64))
    return dict(dsx.iter_weights(model))


def test_merge_and_weights(tmp_path, monkeypatch):
    dsx.save(RUN, model := dsx.compile(build()))
    command = ["merge", RUN, "--max-shard-size=20kB", f"-o{BUCKET}/model"]
    with monkeypatch.context() as patch:
        patch.setattr(ObjectStore, "serve", Outage(1, True, False))
        with pytest.raises(SystemExit, match="cannot write objects://bucket/model/"):
            main(command)
    assert len(list_objects()) == 2
    main(command)
    with pytest.raises(SystemExit, match="already has model-00001"):
        main(command)
    found = launch(2, train_from_weights, f"{BUCKET}/model")[1]
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)

    main(["merge", RUN, f"-o{tmp_path}"])
    found = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)
    for data in (file.read_bytes()[:-1], b"not safetensors"):
        file.write_bytes(data)
        upload(tmp_path, f"{BUCKET}/bad")
        with pytest.raises(dsx.Error, match=r"cannot read objects:.* as safetensors"):
            train_from_weights(f"{BUCKET}/bad/model.safetensors")


def meet_bad_urls():
    def deny(kind, key, action):
        if get_rank() == 1:
            raise PermissionError("denied")
        return action()

    fsspec.register_implementation("absent", "absent.FileSystem", errtxt="Get absent")
    engine = start_engine()
    calls = [
        lambda url: dsx.save(url, engine.module),
        lambda url: dsx.load(url, engine.module),
        engine.save_checkpoint,
        engine.load_checkpoint,
    ]
    secret = "KEYID:top/SECRET"
    cases = {
        f"s4://{secret}@bucket/run": "knows no protocol `s4`",
        f"absent://{secret}@bucket/run": "Get absent. Install the protocol's package",
        f"objects://{secret}@bucket/run": r"objects://\*\*\*@bucket/run.*invalid",
        "objects://KEYID:SECRET::SECRET@bucket/run": "invalid bucket",
        f"simplecache::objects://{secret}@bucket": "Check the URL",
        f"{RUN}?signature=SECRET": "has a query",
        "objects://mistyped/run": "bucket.* does not exist; create it",
        Path(f"s3://{secret}@bucket/run"): "pass the URL as a string",
        os.path.abspath(RUN): "pass the URL as a string",
        (f"s3://{secret}@bucket/run",): "its URL as a string",
    }
    for (url, message), call in itertools.product(cases.items(), calls):
        with pytest.raises(dsx.Error, match=message) as raised:
            call(url)
        printed = "".join(traceback.format_exception(raised.value))
        assert "KEYID" not in printed
        assert "SECRET" not in printed

    dsx.save(RUN, engine.module)
    # As if one host lacked the package.
    for call in calls:
        with pytest.raises(dsx.Error, match="Get absent"):
            call("absent://bucket/run" if get_rank() else RUN)

    ObjectStore.serve = deny
    for call in calls[:2]:
        with pytest.raises(dsx.Error, match=r"denied\. Give all ranks credentials"):
            call(RUN)


def test_all_ranks_hear_of_a_bad_url_and_none_of_its_credentials():
    launch(2, meet_bad_urls)
    assert len(list_objects()) == 3


def test_what_must_be_local_refuses_a_url():
    for url in (RUN, Path(RUN)):
        with pytest.raises(dsx.Error, match="offload_dir cannot be a URL"):
            dsx.compile(build(), zero=1, offload=["optimizer"], offload_dir=url)


def fork_and_leave_a_save(store):
    def dawdle(kind, key, action):
        time.sleep(0.05 * (kind == "put"))
        return action()

    os.environ["OBJECT_STORE"] = store
    save_number(RUN, model := dsx.compile(build()), 1)
    reader = dsx.checkpoint.make_storage_reader(RUN)
    # As a data loader's worker is forked, while the parent's event loop runs.
    if (child := os.fork()) == 0:
        state = {"model": build().state_dict()}
        try:
            dcp.load(state, storage_reader=reader)
        finally:
            os._exit(0 if state["model"]["0.bias"].eq(1).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    ObjectStore.serve = dawdle
    save_number(RUN, model, 2, wait=False)


def test_a_fork_reads_and_a_last_save_ends_before_the_process():
    context = multiprocessing.get_context("forkserver")
    store = os.environ["OBJECT_STORE"]
    (child := context.Process(target=fork_and_leave_a_save, args=(store,))).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert load_number(RUN, build()) == 2


LAST_SAVE = f"""
import time, torch, dsx, object_store
object_store.ObjectStore.serve = lambda kind, key, action: time.sleep(0.05) or action()
dsx.save("{RUN}", dsx.compile(torch.nn.Linear(2, 2)), extra=7, wait=False)
"""


@pytest.mark.full
def test_a_last_save_ends_before_python_closes_its_thread_pools():
    (result,) = launch_script(1, LAST_SAVE, PYTHONPATH=str(Path(__file__).parents[1]))
    assert result.returncode == 0
    assert dsx.load(RUN, nn.Linear(2, 2)) == 7
