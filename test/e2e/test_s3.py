"""Checkpoints in a real S3-compatible server, SeaweedFS, on the loopback interface."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import time
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dsx
from dsx.cli import main
from eager import assert_tensors_match, assert_weights_match, get_rank
from foreign_runs import ADAM, Network, list_groups, train, train_eagerly
from launch import launch, launch_script

pytestmark = pytest.mark.full

KEY, SECRET = "dummy-key", "dummy-secret"
# The least that S3 allows.
PART_BYTES = 5 << 20
SERVICES = ("master", "volume", "filer", "s3")


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(each).getsockname()[1] for each in listeners]


def connect(**changes):
    """Configures fsspec in this process, as a user's script may."""
    fsspec.config.conf["s3"] = {
        "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
        "key": KEY,
        "secret": SECRET,
        "default_block_size": PART_BYTES,
        **changes,
    }
    return fsspec.filesystem("s3", use_listings_cache=False)


def make_bucket():
    store, deadline = connect(), time.monotonic() + 120
    while True:
        try:
            store.makedirs("bucket", exist_ok=True)
            return store.pipe_file("bucket/ready", b"yes")
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@pytest.fixture(scope="module", autouse=True)
def _server(tmp_path_factory):
    if (weed := shutil.which("weed")) is None:
        pytest.fail("`weed` is not on PATH; install conda-forge's seaweedfs")
    folder = tmp_path_factory.mktemp("seaweedfs")
    identity = {"name": "test", "actions": ["Admin", "Read", "List", "Write"]}
    identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{name}.port{kind}" for name in SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(flags, find_free_ports(len(flags)), strict=True))
    command = [
        *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
        *("-volume.preStopSeconds=0", "-filer.localSocket=filer.sock"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "2",
    }
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            for name, value in variables.items():
                patch.setenv(name, value)
            launch(1, make_bucket)
            yield
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(5)
            server.kill()
            server.wait()
            # No flag moves these sockets, and the server leaves them.
            for name in SERVICES:
                port = ports[f"{name}.port.grpc"]
                Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink(missing_ok=True)


def start(zero):
    with torch.device("meta"):
        model = Network()
    dsx.compile(model, zero=zero)
    return model, dsx.optim.AdamW(list_groups(model), lr=9)


def make_extra(steps):
    """Large enough for an upload in several parts."""
    return {"steps": steps, "ballast": torch.full([3 * PART_BYTES // 4], float(steps))}


def die_after(request):
    """Kills this process as soon as the server has answered such a request."""
    from aiobotocore.client import AioBaseClient

    stock = AioBaseClient._make_api_call

    async def call(client, operation, parameters):
        answer = await stock(client, operation, parameters)
        if operation == request:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

    AioBaseClient._make_api_call = call


def die_in_the_second_save(url, victim, request, wait):
    connect()
    model = dsx.compile(Network(), zero=3)
    optimizer = dsx.optim.AdamW(list_groups(model), **ADAM)
    train(model, optimizer, range(2))
    dsx.save(url, model, optimizer, make_extra(2))
    train(model, optimizer, [2])
    if get_rank() == victim:
        die_after(request)
    with pytest.raises(dsx.Error, match=f"rank {victim} has exited"):  # noqa: PT012
        if saving := dsx.save(url, model, optimizer, make_extra(3), wait=wait):
            saving.result()
    return "survived"


def resume(url, zero):
    connect()
    model, optimizer = start(zero)
    extra = dsx.load(url, model, optimizer)
    assert extra["ballast"].eq(extra["steps"]).all()
    train(model, optimizer, range(extra["steps"], 5))
    assert_weights_match(model, train_eagerly(5)[0])
    dsx.save(url, model, optimizer, make_extra(5), wait=False).result()
    assert dsx.load(url, model, optimizer)["steps"] == 5
    return extra["steps"]


@pytest.mark.parametrize(
    ("victim", "request_", "wait", "steps", "ranks", "zero"),
    [
        (1, "UploadPart", True, 2, 3, 1),
        (0, "CompleteMultipartUpload", False, 2, 1, 0),
        # That puts the manifest in place.
        (0, "CopyObject", True, 3, 3, 2),
    ],
)
def test_a_killed_save_resumes_under_another_layout(
    victim, request_, wait, steps, ranks, zero
):
    url = f"s3://bucket/{request_}"
    moment = url, victim, request_, wait
    results = launch(2, die_in_the_second_save, *moment, may_die=[victim])
    assert (results[victim], results[1 - victim]) == (None, "survived")
    assert launch(ranks, resume, url, zero) == [steps] * ranks


def use_the_other_entrances(folder):
    store, oracle = connect(), train_eagerly(0)[0]
    config = {"train_batch_size": 6, "zero_optimization": {"stage": 3}}
    engine, *_ = dsx.initialize(model=Network(), config=config)
    for tag in ("a", "a", "b"):
        engine.save_checkpoint("s3://bucket/tags", tag, {"tag": tag})
    found = engine.load_checkpoint("s3://bucket/tags")
    assert found == ("s3://bucket/tags/b", {"tag": "b"})
    assert len(store.find("bucket/tags")) == 5

    store.get("bucket/tags/b", str(folder), recursive=True)
    dcp.save({"model": oracle.state_dict()}, checkpoint_id="s3://bucket/dcp")
    for path in (folder, "s3://bucket/dcp", "simplecache::s3://bucket/tags"):
        dsx.load(path, model := Network(seed=1))
        assert_tensors_match(model.state_dict(), oracle.state_dict())

    main(["merge", "s3://bucket/tags/b", "-os3://bucket/model"])
    with torch.device("meta"):
        model = Network()
    dsx.compile(model, weights="s3://bucket/model")
    train(model, torch.optim.SGD(model.parameters(), lr=0), [0])
    assert_weights_match(model, oracle)


def test_tags_other_formats_and_safetensors(tmp_path):
    launch(1, use_the_other_entrances, tmp_path / "copy")


def meet_failures():
    model = dsx.compile(Network())
    # Bound, so that nobody else has the port, and not listening.
    (deaf := socket.socket()).bind(("127.0.0.1", 0))
    nowhere = {"endpoint_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
    cases = [
        ("s3://mistyped/run", {}, "bucket.* does not exist"),
        ("s3://bucket/run", {"secret": "wrong"}, "Give all ranks credentials"),
        ("s3://bucket/run", nowhere, "all hosts reach the server"),
        (f"s3://{KEY}:{SECRET}@bucket/run", {}, r"s3://\*\*\*@bucket/run"),
    ]
    for url, changes, message in cases:
        connect(**changes)
        for call in (dsx.save, dsx.load):
            with pytest.raises(dsx.Error, match=message) as raised:
                call(url, model)
            assert "dummy" not in "".join(traceback.format_exception(raised.value))
    assert not connect().exists("mistyped")


def test_a_bad_bucket_key_or_server_raises_on_all_ranks():
    launch(2, meet_failures)


def measure_growth():
    """Of the peak of the memory, in MiB, by a save and a load of 512."""
    connect()
    dsx.save("s3://bucket/large", dsx.compile(torch.nn.Linear(4, 4)))
    model = dsx.compile(torch.nn.Linear(1 << 14, 1 << 13))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    dsx.save("s3://bucket/large", model)
    dsx.load("s3://bucket/large", model)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10


def test_no_file_is_held_in_memory():
    assert launch(1, measure_growth)[0] < 200


LAST_SAVE = """
import torch, dsx
model = dsx.compile(torch.nn.Linear(4, 4))
dsx.save("s3://bucket/last", model, extra=torch.ones(1 << 24), wait=False)
# Its workers are forked while the upload runs.
assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
"""


def load_last():
    connect()
    return dsx.load("s3://bucket/last", torch.nn.Linear(4, 4)).sum().item()


def test_a_script_ends_only_after_its_last_save():
    assert [result.returncode for result in launch_script(1, LAST_SAVE)] == [0]
    assert launch(1, load_last) == [1 << 24]
