"""The `dsx-build` command."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from dsx_build import releases
from dsx_build.releases import MODULE, Torch

# Each compiler reads PyTorch's headers, and takes up to 2 GB for that.
_MOST_JOBS = 8


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="dsx-build",
        description="Builds dsx's runtime for this Python and its PyTorch, unless dsx "
        "has one. That needs CMake, a C++20 compiler and Python's headers.",
    )
    add = parser.add_argument
    add("--force", action="store_true", help="build although dsx has one")
    add("--output", type=Path, metavar="FOLDER", help="only put it there, for a wheel")
    add("--build-dir", type=Path, metavar="FOLDER", help="keep CMake's files there")
    return parser.parse_args()


def _choose_folder(torch: Torch) -> Path:
    for place in releases.list_own_places():
        try:
            place.mkdir(parents=True, exist_ok=True)
        except OSError:
            continue
        if os.access(place, os.W_OK):
            return place / releases.name_own_build(torch)
    sys.exit(f"dsx-build: cannot write to {place}; set DSX_CACHE_DIR to another folder")


def _run(what: str, *command: str | Path) -> None:
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode:
        sys.exit(f"{result.stdout[-8000:]}\ndsx-build: cannot {what}; see above")
    if "CMake Warning" in result.stdout:
        print(result.stdout, file=sys.stderr)


def _find_cmake() -> str:
    # That of this environment, which need not be active.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    cmake = shutil.which("cmake", path=path)
    return cmake or sys.exit("dsx-build: CMake is missing; `pip install cmake`")


def _build(folder: Path, work: Path) -> None:
    cmake, jobs = _find_cmake(), min(len(os.sched_getaffinity(0)), _MOST_JOBS)
    settings = {
        "Python_EXECUTABLE": sys.executable,
        "DSX_BUILD_COMPILER": "OFF",
        "DSX_RUNTIME_DIR": work / "module",
        # PyTorch's headers are most of the work, and a unity build reads them less.
        "CMAKE_UNITY_BUILD": "ON",
        "CMAKE_UNITY_BUILD_BATCH_SIZE": "0",
    }
    flags = ["--fresh", "--log-level=WARNING", "-S", str(releases.SOURCES)]
    flags += [f"-D{name}={value}" for name, value in settings.items()]
    _run("configure the runtime", cmake, *flags, "-B", work)
    _run("compile the runtime", cmake, "--build", work, f"--parallel={jobs}")
    folder.mkdir(parents=True, exist_ok=True)
    # Ranks may be loading an earlier one, or building the same.
    draft = folder / f"{MODULE}.{os.getpid()}.part"
    Path(shutil.copy(work / "module" / MODULE, draft)).replace(folder / MODULE)


def main() -> None:
    arguments, torch = _parse(), releases.find_torch()
    if torch is None:
        sys.exit(f"dsx-build: {sys.executable} has no PyTorch; install it first")
    if problem := torch.find_problem():
        sys.exit(f"dsx-build: {problem}")
    found = releases.find_runtime(torch)
    if found and not (arguments.force or arguments.output):
        print(f"dsx has a runtime for PyTorch {torch.version}: {found}")
        return
    folder = arguments.output / torch.abi if arguments.output else _choose_folder(torch)
    print(f"Building dsx's runtime for PyTorch {torch.version} (minutes)", flush=True)
    if torch.release > releases.NEWEST:
        print("dsx is not tested with that release; run `dsx doctor` afterwards")
    with tempfile.TemporaryDirectory(prefix="dsx-") as work:
        _build(folder, (arguments.build_dir or Path(work)).absolute())
    print(f"Wrote {folder / MODULE}")


if __name__ == "__main__":
    main()
