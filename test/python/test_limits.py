"""Files that pass a limit of docs/limits.md get an error that names it."""

import base64
import json
import os
import zlib

import pytest
import torch
from torch import nn

import dsx
from dsx import limits
from dsx.api.deepspeed_config.reader import read
from dsx.native.compiler import run_compiler
from dsx.planning.planner_client import read_cluster
from dsx.state.meta.files import open_tensors


def make_sparse(path, size):
    path.touch()
    os.truncate(path, size)
    return path


def nest(levels):
    value = 0
    for _ in range(levels):
        value = {"a": value}
    return value


def verify(tmp_path, text):
    (tmp_path / "model.mlir").write_text(text)
    return run_compiler("--verify-only", "model.mlir", folder=tmp_path)


def with_remarks(remarks, aliases=""):
    return f"{aliases}module attributes {{dsx.remarks = {remarks}}} {{}}"


def chain(count, value, first='"x"', sigil="#"):
    """Aliases, each of which is `value` with the one before it for each @."""
    lines = [f"{sigil}a0 = {first}"]
    for n in range(count):
        lines.append(f"{sigil}a{n + 1} = " + value.replace("@", f"{sigil}a{n}"))
    return "\n".join(lines) + "\n"


def with_shape(*sizes):
    line = f"%x = dsx.input {{index = 0}} : f32[{', '.join(sizes)}]"
    return f"dsx.func @step {{\n{line}\n}}"


def with_calls(calls, ops):
    block = "".join(f"%{n} = dsx.input {{index = 0}} : f32[]\n" for n in range(ops))
    call = '= dsx.call @block %x {path = "a"} : (f32[]) -> call\n'
    return (
        f"dsx.func private @block {{\n{block}}}\n"
        "dsx.func @step {\n%x = dsx.input {index = 0} : f32[]\n"
        + "".join(f"%{n} {call}" for n in range(calls))
        + "}"
    )


SUMS = [f"(s{n} + 1)" for n in range(32)]
MODELS = {
    "brackets": (
        with_remarks("[" * 100_000),
        "model.mlir:1:161: error: .* nest 129 deep here, and the limit is 128",
    ),
    "regions": ("module {\n" * 100_000, "model.mlir:129:8: .* the limit is 128"),
    "types": ("!a = " + "tuple<() -> " * 100_000, "the limit is 128"),
    "locations": (chain(999, 'loc("grad"(@))', 'loc("a":1:1)'), ":65:.* limit is 128"),
    "broken lines": (chain(999, "// ]\n() \n-> (@)", "i1", "!"), "the limit is 128"),
    "doubling": (chain(60, "[@, @]"), ":19:.* #a18 passes the limit of 1048576 bytes"),
    "uses": (
        with_remarks(str(["#a17"] * 999).replace("'", ""), chain(17, "[@, @]")),
        "aliases written out, the file passes the limit of 268435456 bytes",
    ),
    "affine": ("#a = affine_map<(d) -> (" + "- " * 10**6, "holds no affine_map"),
    "index": ("#a = array<index: 1>", ":1:12: error: an array cannot hold index"),
    "hidden index": ("!i = index #a = array <!i: 1>", "an array cannot hold !i"),
    "result": ("%1 = dsx.exp %0#2147483647 : f32[]", "can have a result %0#2147483647"),
    "ops": (with_calls(2100, 2000), "4202101 ops with .* the limit is 4194304"),
    "rank": (with_shape(*"1" * 33), ":2:.* limit of 32 dimensions"),
    "elements": (with_shape(str(2**48), "2"), f"limit of {2**48} elements"),
    "factors": (with_shape("-" * 100_000 + "1"), "limit of 200 factors"),
    "terms": (with_shape("*".join(SUMS)), "limit of 256 terms when multiplied out"),
    "product": (with_shape(*SUMS), "limit of 256 terms in the product"),
    "characters": (
        with_shape("max(" * 20 + "s0" + ", 2)*(s1 + 1)*(s2 + 1)" * 20),
        "limit of 16384 characters",
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_model_past_a_limit(tmp_path, case):
    text, message = MODELS[case]
    with pytest.raises(dsx.Error, match=message):
        verify(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        with_remarks("[" * 127 + "]" * 127),
        with_remarks('["\\"' + "[" * 999 + '"]') + "// " + "{" * 999,
        # The module is no part of the alias before it.
        with_remarks(f'[#a0, "{"x" * 2**21}", #a0]', chain(0, "")),
        with_shape(*"1" * 32),
        with_shape(*SUMS[:8]),
        with_calls(100, 100),
    ],
    ids=["brackets", "strings", "alias", "rank", "product", "ops"],
)
def test_model_within_the_limits(tmp_path, text):
    assert "module" in verify(tmp_path, text)


@pytest.mark.parametrize("flags", [["--zero3"], ["--auto", "--cluster=h100"]])
def test_large_model_file(tmp_path, flags):
    path = make_sparse(tmp_path / "weights.bin", 2**28 + 1)
    with pytest.raises(dsx.Error, match=r"268435457 bytes, and the limit is 268435456"):
        run_compiler(str(path), *flags)


def test_cluster(tmp_path):
    path = tmp_path / "cluster.yaml"
    with pytest.raises(dsx.Error, match="65537 bytes, and the limit is 65536"):
        read_cluster(str(make_sparse(path, 2**16 + 1)))
    with pytest.raises(dsx.Error, match="more than the limit of 65536 bytes"):
        read_cluster("/dev/zero")
    for text in ["{" * 65000, "? " * 32000, "a: {b: " + "[" * 65000]:
        path.write_text(text)
        with pytest.raises(
            dsx.Error, match=r"yaml:1: .*(is YAML|plain name|one value)"
        ):
            read_cluster(str(path))


def test_large_configuration(tmp_path):
    with pytest.raises(dsx.Error, match="1048577 bytes, and the limit is 1048576"):
        read(make_sparse(tmp_path / "config.json", 2**20 + 1))
    with pytest.raises(dsx.Error, match="more than the limit of 1048576 bytes"):
        read("/dev/zero")
    text = json.dumps({"a": "x" * 2**20}).encode()
    with pytest.raises(dsx.Error, match=r"as base64 .* the limit is 1048576"):
        read(base64.urlsafe_b64encode(text).decode())


def test_deep_configuration(tmp_path):
    assert read(nest(32)) == nest(32)
    endless, path = {}, tmp_path / "config.json"
    endless["a"] = [endless]
    path.write_text("[" * 100_000)
    for source in (nest(33), endless, path):
        with pytest.raises(dsx.Error, match="nests deeper than the limit of 32 levels"):
            read(source)


def test_index_of_weights(tmp_path):
    path = make_sparse(tmp_path / "model.safetensors.index.json", 2**28 + 1)
    with pytest.raises(dsx.Error, match="268435457 bytes, and the limit is 268435456"):
        open_tensors(tmp_path)
    path.write_text("[" * 100_000)
    with pytest.raises(dsx.Error, match="nests too deeply"):
        open_tensors(tmp_path)


@pytest.fixture
def model(tmp_path):
    model = dsx.compile(nn.Linear(2, 2))
    dsx.save(tmp_path, model)
    return model


def replace_index(folder, change, size=None):
    """Leaves the checksum right."""
    manifest = json.loads((folder / "checkpoint.json").read_text())
    (entry,) = manifest["files"]
    path, start = folder / entry["name"], entry["index_at"]
    data = path.read_bytes()
    index = change(data[start:])
    path.write_bytes(data[:start] + index)
    entry.update(size=size or start + len(index), index_crc=zlib.crc32(index))
    os.truncate(path, entry["size"])
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


def test_large_manifest(tmp_path, model):
    make_sparse(tmp_path / "checkpoint.json", 2**28 + 1)
    with pytest.raises(dsx.Error, match="268435457 bytes, and the limit is 268435456"):
        dsx.load(tmp_path, model)


@pytest.mark.parametrize(
    ("change", "size", "message"),
    [
        (lambda index: index, 2**31, r"has \d+ bytes; the limit is 1073741824"),
        (lambda index: b"[" * 100_000, None, "nests deeper than the limit of 100"),
    ],
)
def test_checkpoint_index(tmp_path, model, change, size, message):
    replace_index(tmp_path, change, size)
    with pytest.raises(dsx.Error, match=message):
        dsx.load(tmp_path, model)


def test_tensor_larger_than_its_file(tmp_path, model):
    dsx.save(tmp_path, model, extra=torch.zeros(77))
    replace_index(tmp_path, lambda index: index.replace(b"[77]", b"[%d]" % 2**50))
    with pytest.raises(dsx.Error, match=f"no room for {2**52} bytes"):
        dsx.load(tmp_path, model)


def test_save_refuses_what_load_would(tmp_path, model, monkeypatch):
    dsx.save(tmp_path, model, extra=nest(99))
    with pytest.raises(dsx.Error, match="limit of 100 levels"):
        dsx.save(tmp_path, model, extra=nest(101))
    monkeypatch.setattr(limits, "INDEX_BYTES", 50_000)
    with pytest.raises(dsx.Error, match="the limit is 50000; pass large arrays"):
        dsx.save(tmp_path, model, extra=bytes(50_000))
    assert dsx.load(tmp_path, model) == nest(99)
