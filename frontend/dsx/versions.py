"""Which releases of other libraries dsx can hook."""

import importlib.metadata

from torch._vendor.packaging.version import Version

from dsx.errors import Error


def require_version(distribution: str, tested: str) -> None:
    """Hooks rely on private names. So they take a library from the `tested` release on,
    until its next major one."""
    found, least = Version(importlib.metadata.version(distribution)), Version(tested)
    if found.major != least.major or found.release < least.release:
        raise Error(
            f"dsx cannot take over {distribution} {found}; install "
            f"'{distribution}>={tested},<{least.major + 1}'"
        )
