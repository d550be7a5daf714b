"""Which releases of other libraries dsx can hook."""

import importlib.metadata

from torch._vendor.packaging.version import Version

from dsx.errors import Error

OLDEST = {
    "accelerate": "1.12",
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "safetensors": "0.8",
    "transformers": "5.3",
    "trl": "1.21",
}
"""Hooks rely on private names. So they take a library from the oldest release that is
tested, until its next major one."""


def require_version(distribution: str) -> None:
    oldest = OLDEST[distribution]
    found, least = Version(importlib.metadata.version(distribution)), Version(oldest)
    if found.major != least.major or found.release < least.release:
        raise Error(
            f"dsx cannot take over {distribution} {found}; install "
            f"'{distribution}>={oldest},<{least.major + 1}'"
        )
