"""Checks captured text with the compiler's own parser and verifiers."""

import subprocess
from pathlib import Path

import pytest

import dsx


@pytest.fixture
def verify(tmp_path):
    def check(graph):
        path = tmp_path / "model.mlir"
        path.write_text(graph.mlir())
        tool = Path(dsx.__file__).parent / "bin" / "dsx-opt"
        done = subprocess.run(
            [tool, "--verify-only", path], capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr

    return check
