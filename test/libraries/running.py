"""Runs the scripts in scripts/, none of which mentions dsx, with and without it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
_ABORT_AT_EXIT = "terminate called without an active exception"
_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TQDM_DISABLE": "1",
}


def start(command, ranks, *words, **variables):
    """`command` is a module that takes torchrun's flags, and its first arguments."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    flags = [f"--nproc-per-node={ranks}", *meeting, "--local-addr=127.0.0.1"]
    return subprocess.run(
        [sys.executable, "-m", *command, *flags, *map(str, words)],
        env=os.environ | _QUIET | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )


def _read(result, folder):
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-9000:]
    return json.loads((folder / "log.json").read_text())


def run_stock(script, folder, *arguments, ranks=2, **variables):
    """What the script has logged."""
    path = HERE / "scripts" / script
    command = ["torch.distributed.run"]
    result = start(command, ranks, path, folder, *arguments, **variables)
    # Stock PyTorch with Gloo now and then aborts as the interpreter exits.
    if (folder / "log.json").exists() and _ABORT_AT_EXIT in result.stderr:
        result.returncode = 0
    return _read(result, folder)


def run_dsx(flags, script, folder, *arguments, ranks=2, **variables):
    """The same, and what probe.py has found of each compiled model."""
    words = *flags.split(), HERE / "probe.py", HERE / "scripts" / script, folder
    log = _read(start(["dsx", "run"], ranks, *words, *arguments, **variables), folder)
    return log, json.loads((folder / "models.json").read_text())


def assert_same_log(found, expected, tolerance=2e-4):
    assert len(expected) > 2
    assert found == pytest.approx(expected, rel=tolerance, abs=1e-5)


def assert_runs_and_resumes(script, folder, *arguments, flags="--zero 3", ranks=2):
    """The script saves halfway, and goes on from there if it is given `--resume`.
    `ranks` are those of the stock run."""
    expected = run_stock(script, folder / "stock", *arguments, ranks=ranks)
    log, models = run_dsx(flags, script, folder / "dsx", *arguments)
    assert_same_log(log, expected)
    assert models
    assert all(model["held"] < 0.75 for model in models), models
    (folder / "dsx" / "log.json").unlink()
    later, _ = run_dsx(flags, script, folder / "dsx", *arguments, "--resume")
    # TRL starts that count anew.
    later = {key: later[key] for key in later if not key.startswith("num_tokens")}
    assert_same_log(later, {key: expected[key] for key in later})
    assert later.keys() & list(expected)[-2:]
    return models
