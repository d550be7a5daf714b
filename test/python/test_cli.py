"""`dsx export` writes modules that dsx-opt takes, and says what it cannot do."""

import json
import re
import subprocess
import sys

import pytest

import models
from dsx.cli import main
from dsx.native.compiler import DSX_OPT

LLAMA_3_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("gpt2", "vit") else pytest.mark.full)
        for name in models.MAIN
    ],
)
def test_exports_a_step_with_its_loss(name, tmp_path, capsys):
    model = models.build(name)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    main(["export", str(tmp_path), "-o", str(tmp_path / "out.mlir")])
    count = sum(parameter.numel() for parameter in model.parameters())
    assert f"{count:,} parameters" in capsys.readouterr().out
    command = [DSX_OPT, "--zero3", "--precision=bf16", tmp_path / "out.mlir"]
    partitioned = subprocess.check_output(command, text=True)
    assert 'name = "loss"' in partitioned
    assert "dsx.reduce_scatter" in partitioned


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "cannot read the configuration"),
        ({"model_type": "unheard-of"}, "cannot read the configuration"),
        ({"model_type": "llama", "architectures": ["Mine"]}, "has no Mine"),
        ({"model_type": "vit"}, "cannot build a causal language model"),
        ({"model_type": "whisper", "architectures": ["WhisperModel"]}, "takes others"),
    ],
)
def test_says_what_is_wrong(config, message, tmp_path):
    source = write_config(tmp_path, config) if config else str(tmp_path)
    with pytest.raises(SystemExit, match=f"^dsx: .*{message}"):
        main(["export", source, "-o", str(tmp_path / "out.mlir")])
    assert not (tmp_path / "out.mlir").exists()


@pytest.mark.full
def test_seventy_billion_parameters_take_little_memory(tmp_path):
    # Not ru_maxrss, which starts at that of the process that forked.
    script = "from dsx.cli import main; main(); print(open('/proc/self/status').read())"
    source = write_config(tmp_path, LLAMA_3_70B)
    command = [sys.executable, "-c", script, "export", source]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "70,553,706,496 parameters" in output
    assert int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) * 1024 < 2e9

    lines = set()
    for dp in (2, 256):
        command = [DSX_OPT, "--zero3", "--pp=4", f"--dp={dp}", "model.mlir"]
        command.append("--bucket-mb=32")  # Or more ranks would get fewer buckets.
        partitioned = subprocess.check_output(command, cwd=tmp_path)
        assert f"pp = 4, dp = {dp}".encode() in partitioned
        lines.add(partitioned.count(b"\n"))
    assert len(lines) == 1
