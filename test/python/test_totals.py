"""What the programs of large models do on GPUs, as far as that can be counted."""

import json
import re
import subprocess

import pytest
import torch
import transformers

import dsx
from dsx.cli import main
from dsx.native import runtime
from dsx.native.compiler import DSX_OPT
from dsx.planning.planner_client import ask

ON_H100 = ["--zero3", "--precision=bf16", "--target=cuda:sm_90", "--batch-sizes=1,8192"]


def export(config, folder):
    config.save_pretrained(folder)
    main(["export", str(folder), "-o", str(folder / "model.mlir")])
    return folder / "model.mlir"


def export_llama_8b(layers, folder):
    config = transformers.LlamaConfig(
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    return export(config, folder / str(layers))


def add_up(path, *flags):
    """The launches, the bytes that they move and the collectives of a micro-batch."""
    command = [DSX_OPT, path, *ON_H100, *flags, "--emit=report"]
    report = subprocess.check_output(command, text=True)
    rows = re.findall(r"\n  (?:for|back)ward +(\d+) +(\S+ \w+) +\d+ +(\d+)", report)
    assert len(rows) == 2
    return torch.tensor(
        [[int(a), runtime.parse_bytes(b), int(c)] for a, b, c in rows]
    ).sum(0)


def test_a_layer_of_llama_moves_little_in_few_launches(tmp_path):
    shallow, deep = (export_llama_8b(layers, tmp_path) for layers in (2, 4))
    launches, moved, _ = (add_up(deep, "--dp=8") - add_up(shallow, "--dp=8")) / 2
    assert launches <= 20
    assert moved <= 5e9


def plan_memory(path, **options):
    message = {"zero": 3, "precision": "bf16", "recompute": "full", **options}
    plan = ask(path, "8xh100", message, False, tokens=8192, micro_batch_rows=1)
    return plan["layouts"][0]["memory"]


@pytest.mark.full
def test_fp8_holds_one_chunks_gradient_of_the_output_layer_at_a_time(tmp_path):
    path = export_llama_8b(2, tmp_path)
    assert plan_memory(path, fp8_matmul=True)["temporaries"] < 13 << 30


@pytest.mark.full
def test_a_long_ring_has_few_collectives(tmp_path):
    assert add_up(export_llama_8b(32, tmp_path), "--dp=1024")[2] <= 200


@pytest.mark.full
def test_qwen3_30b_fits_on_eight_h100s(tmp_path, capsys):
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    path = export(config, tmp_path)
    assert "30,532,122,624 parameters" in capsys.readouterr().out
    job = "--cluster=8xh100 --tokens=8192 --micro-batch=1 --zero=3 --ep=8 --dp=8"
    main(["plan", str(path), *job.split(), "--memory-budget=70GiB", "--json"])
    (layout,) = json.loads(capsys.readouterr().out)["layouts"]
    assert layout["fits"]
    assert layout["memory"]["total"] <= 70 << 30
    assert not layout["offloaded"]


class Shared(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = dsx.nn.MoE(16, 16, 4, shared_experts=1)

    def forward(self, x):
        return self.layer(x)[0].square().mean()


def test_tokens_travel_under_the_shared_experts(tmp_path):
    dsx.export(Shared(), {"x": torch.ones(5, 16)}, tmp_path / "model.mlir")
    command = [DSX_OPT, tmp_path / "model.mlir", "--ep=2", "--target=cuda:sm_90"]
    text = subprocess.check_output(command, text=True)
    forward = text[: text.index("dsx.func @backward")]
    trips = list(re.finditer(r"(%\d+) = dsx.all_to_all %\w+, ", forward))
    assert len(trips) == 2
    for trip in trips:
        assert "dsx.matmul" in forward[trip.end() : forward.index(f"wait {trip[1]} ")]
