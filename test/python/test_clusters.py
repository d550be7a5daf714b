"""Clusters' files: the presets, what users may write, and what they are told."""

import pytest

import dsx
from dsx.planning.planner_client import ask, read_cluster
from planning import EXAMPLE


def plan(tmp_path, text):
    path = tmp_path / "cluster.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return ask(EXAMPLE, f"16x{path}", {"zero": 3}, searches=False, global_batch=64)


@pytest.mark.parametrize(
    ("name", "chip"),
    [("a100", "sm_80"), ("h100", "sm_90"), ("H200", "sm_90"), ("b200", "sm_100")],
)
def test_presets(name, chip):
    cluster = read_cluster(f"64x{name}")
    assert (cluster["target"], cluster["ranks"]) == (f"cuda:{chip}", 64)
    assert read_cluster(name)["ranks"] == cluster["ranks_per_host"] == 8


@pytest.mark.parametrize(
    "text",
    [
        "base: h100\nnetwork:\n  bandwidth: 8 Gbit/s",
        "base: h100\nnetwork: {bandwidth: 8Gbps}",
        "base: h100\nnetwork.bandwidth: '1000 MB/s'  # a comment",
        '{"base": "h100", "network": {"bandwidth": 1e9}}',
        "\ufeffbase: h100\r\nnetwork.bandwidth: 8 Gb/s\r\n",
        "base: h100\nnetwork.bandwidth: 1 GB/s".encode("utf-16"),
    ],
)
def test_spellings_of_one_cluster(tmp_path, text):
    def predict(text):
        return plan(tmp_path, text)["layouts"][0]["step_time"]

    expected = predict("base: h100\nnetwork:\n  bandwidth: 1 GB/s")
    assert predict(text) == expected > predict("base: h100")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lacks `memory`"),
        ("base: h100\nmemroy: 1 GB", "yaml:2: .* did you mean `memory`"),
        ("base: h100\nmemory: 80", "`memory` is `80`, and must be a size"),
        ("base: h100\nmemory: 1,5 GB", "must be a size"),
        ("base: h100\nmemory: 1 GB\nmemory: 2 GB", "already set at .*:2"),
        ("base: h100\nmemory:", "needs one value"),
        ("base: h100\nbf16: 989 GB/s", "a rate such as 989 TFLOP/s"),
        ("base: h100\nnetwork.bandwidth: 400 gb/s", "or in bits 400 Gbit/s"),
        ("base: h100\nnetwork.bandwidth: 0", "must be a rate"),
        ("base: h100\nnetwork.latency: 5", "a time such as 5 us"),
        ("base: h100\nefficiency.matmul: 70", "a share up to 1"),
        ("base: h100\nranks_per_host: 2.5", "a whole number"),
        ("base: h100\nranks_per_host: 6", "16 ranks do not fill hosts of 6"),
        ("base: h100\ntarget: tpu", "is unknown; use cpu"),
        ("base: h1000", "neither a file nor a preset; use a100, b200, h100, h200"),
        ("base: cluster.yaml", "each other's `base`"),
        ("base: h100\n\tmemory: [", "a cluster is YAML"),
        ("- h100", "lines such as"),
        ("memory: 1 GB\nfp32: 1e9\nmemory_bandwidth: 1e9", "lacks `network.bandwidth`"),
    ],
)
def test_bad_cluster(tmp_path, text, message):
    with pytest.raises(dsx.Error, match=message):
        plan(tmp_path, text)
