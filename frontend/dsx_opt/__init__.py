"""The `dsx-opt` command. It stands outside `dsx`, which takes seconds to import."""

import os
import sys
from pathlib import Path


def main() -> None:
    binary = Path(__file__).parent.parent / "dsx" / "bin" / "dsx-opt"
    try:
        os.execv(binary, ["dsx-opt", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot run {binary}: {error.strerror}; reinstall dsx")
