"""Runs the .mlir files here with the checkout's dsx-opt and LLVM's FileCheck."""

import os
from pathlib import Path

import lit.formats

root = Path(__file__).parents[2]
llvm = Path(os.environ.get("DSX_LLVM_ROOT", "/usr/lib/llvm-22"))
tools = llvm / "bin", llvm / "libexec/llvm"

settings = globals()["config"]
settings.name = "dsx"
settings.suffixes = [".mlir"]
settings.test_format = lit.formats.ShTest()
settings.test_source_root = str(Path(__file__).parent)
settings.test_exec_root = str(root / "build" / "lit")
settings.environment["PATH"] = os.pathsep.join(
    map(str, [root / "frontend/dsx/bin", *tools, os.environ["PATH"]])
)
settings.substitutions.append(("%examples", str(root / "examples")))
