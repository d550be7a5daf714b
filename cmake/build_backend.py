"""scikit-build-core, which gets a PyTorch of its own only if the user has none."""

import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    # -E looks past pip's isolation, as cmake/Torch.cmake does.
    command = [sys.executable, "-E", "frontend/dsx_build/releases.py"]
    lacks = not subprocess.check_output(command)
    return build.get_requires_for_build_wheel(config_settings) + ["torch"] * lacks
