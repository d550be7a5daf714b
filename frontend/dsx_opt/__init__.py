"""The `dsx-opt` command. It stands outside `dsx`, which takes seconds to import."""

import importlib.util
import os
import sys
from pathlib import Path


def offer_libdevice() -> list[str]:
    """The flag for Triton's copy, which spares users of PyTorch a CUDA toolkit."""
    triton = importlib.util.find_spec("triton")
    if not (triton and triton.origin):
        return []
    file = Path(triton.origin).parent / "backends/nvidia/lib/libdevice.10.bc"
    return [f"--libdevice={file}"] if file.exists() else []


def main() -> None:
    binary = Path(__file__).parent.parent / "dsx" / "bin" / "dsx-opt"
    arguments = sys.argv[1:]
    if not any("-libdevice" in argument for argument in arguments):
        arguments = offer_libdevice() + arguments
    try:
        os.execv(binary, ["dsx-opt", *arguments])
    except OSError as error:
        sys.exit(f"cannot run {binary}: {error.strerror}; reinstall dsx")
