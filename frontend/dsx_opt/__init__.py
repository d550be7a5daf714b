"""The `dsx-opt` command. It stands outside `dsx`, which takes seconds to import."""

import importlib.util
import os
import sys
from pathlib import Path


def _offer_libdevice(arguments: list[str]) -> list[str]:
    """Triton has a copy, which spares users of PyTorch a CUDA toolkit."""
    triton = importlib.util.find_spec("triton")
    if not (triton and triton.origin) or any("-libdevice" in a for a in arguments):
        return []
    file = Path(triton.origin).parent / "backends/nvidia/lib/libdevice.10.bc"
    return [f"--libdevice={file}"] if file.exists() else []


def main() -> None:
    binary = Path(__file__).parent.parent / "dsx" / "bin" / "dsx-opt"
    try:
        os.execv(binary, ["dsx-opt", *_offer_libdevice(sys.argv[1:]), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot run {binary}: {error.strerror}; reinstall dsx")
