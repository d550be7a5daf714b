"""Checks captured text with the compiler's own parser and verifiers."""

import subprocess
import sys
from pathlib import Path

import pytest

import dsx

sys.path.insert(0, str(Path(__file__).parents[1]))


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
