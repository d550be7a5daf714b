"""Which build of the runtime fits a PyTorch, and where it lies.

CMake runs this file to learn the name of the folder. So it imports nothing of dsx.
"""

import dataclasses
import glob
import hashlib
import importlib.util
import os
import re
import runpy
import sysconfig
from pathlib import Path

OLDEST, NEWEST = (2, 11), (2, 16)
"""The releases that are tested."""

_DEFAULT_CACHE = "~/.cache/dsx"
_PACKAGE = Path(__file__).parent
RUNTIMES = _PACKAGE.parent / "dsx" / "runtimes"
MODULE = f"_runtime{sysconfig.get_config_var('EXT_SUFFIX')}"
# A wheel has a copy of the runtime's part of the checkout.
SOURCES = (
    _PACKAGE / "sources" if (_PACKAGE / "sources").exists() else _PACKAGE.parents[1]
)


@dataclasses.dataclass(frozen=True)
class Torch:
    """An installed PyTorch."""

    folder: Path
    version: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def abi(self) -> str:
        """PyTorch's own wheels of a minor release share one. A pre-release, as in
        NVIDIA's containers, conda's build or one from source has its own."""
        found = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?\+(cpu|cu\d+)", self.version)
        return f"torch-{found[1] if found else self.version}"

    def find_problem(self) -> str | None:
        if self.release >= OLDEST:
            return None
        return (
            f"dsx needs PyTorch {print_release(OLDEST)} or later, and this is "
            f"{self.version}; upgrade it, or use another environment"
        )


def print_release(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def find_torch() -> Torch | None:
    """Without importing it, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    return Torch(folder, runpy.run_path(str(folder / "version.py"))["__version__"])


def _expand(path: str) -> Path:
    # Unlike pathlib's, it takes a user without a home, as in a container.
    return Path(os.path.expanduser(path)).absolute()


def get_cache_folder() -> Path:
    return _expand(os.environ.get("DSX_CACHE_DIR") or _DEFAULT_CACHE)


def list_own_places() -> list[Path]:
    """Where `dsx-build` puts its folders: in the first that it can write to."""
    return [RUNTIMES, get_cache_folder() / "runtimes"]


def name_own_build(torch: Torch) -> str:
    """What `dsx-build` writes outlives an upgrade, so its name changes with one."""
    size = (torch.folder / "lib" / "libtorch_python.so").stat().st_size
    digest = hashlib.sha256(f"{torch.version} {size}".encode())
    for part in ("frontend/binding", "options", "runtime"):
        for file in sorted(filter(Path.is_file, (SOURCES / part).rglob("*"))):
            digest.update(file.read_bytes())
    return f"{torch.abi}-{digest.hexdigest()[:12]}"


def find_runtime(torch: Torch) -> Path | None:
    """One that the user has built comes before one that was installed."""
    # A job may have a cache of its own, which `dsx-build` did not know of.
    places = [*list_own_places(), _expand(_DEFAULT_CACHE) / "runtimes"]
    # Their names take a reading of the sources. `glob` skips what it may not read.
    places = [p for p in places if glob.glob(f"{torch.abi}-*/{MODULE}", root_dir=p)]
    folders = [*(p / name_own_build(torch) for p in places), RUNTIMES / torch.abi]
    return next(filter(Path.exists, (folder / MODULE for folder in folders)), None)


if __name__ == "__main__" and (installed := find_torch()):
    print(f"{installed.folder};{installed.abi}")
