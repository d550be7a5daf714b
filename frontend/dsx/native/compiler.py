"""Runs dsx-opt, unless the cache has the program."""

import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import torch

from dsx.errors import Error
from dsx.native import cache, memory
from dsx.native.devices import CPU
from dsx.native.program import Program
from dsx_build.releases import get_cache_folder
from dsx_opt import offer_libdevice

DSX_OPT = Path(__file__).parents[1] / "bin" / "dsx-opt"


def run_compiler(*arguments: str, folder: str | None = None) -> str:
    try:
        result = subprocess.run(
            [DSX_OPT, *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise Error(f"cannot run {DSX_OPT}: {error.strerror}; reinstall dsx") from None
    if result.returncode < 0:
        raise Error(
            f"dsx-opt was ended by signal {-result.returncode}; pass dump_dir= to "
            f"keep its input\n{result.stderr}".strip()
        )
    if result.returncode != 0:
        # A fault of the options has no place in the model.
        raise Error(result.stderr.strip().replace("<unknown>:0: error: ", ""))
    return result.stdout


@functools.cache
def _identify_compiler() -> str:
    """Changes with whatever decides a program besides its text and options."""
    host = run_compiler("--host-id")
    status = DSX_OPT.stat()
    return f"{host} {status.st_size} {status.st_mtime_ns}"


def _build(text: str, options: str, dump_dir: Path | None) -> bytes:
    flags = [f"--options={options}", "--emit=program", "-o", "program.dsx"]
    flags.append(f"--kernel-cache={get_cache_folder() / 'kernels'}")
    flags += offer_libdevice()
    if dump_dir is not None:
        flags.append(f"--dump-dir={dump_dir.absolute()}")
    try:
        with tempfile.TemporaryDirectory(prefix="dsx-") as folder:
            Path(folder, "model.mlir").write_text(text, encoding="utf-8")
            run_compiler("model.mlir", *flags, folder=folder)
            return Path(folder, "program.dsx").read_bytes()
    except OSError as error:
        raise Error(
            f"cannot compile: {error}; set TMPDIR to a folder that you can write to"
        ) from None


def compile_module(
    text: str, options: str, device: torch.device = CPU, dump_dir: Path | None = None
) -> Program:
    """The program for a module's IR and the Options message, as JSON."""
    key = hashlib.sha256("\0".join([_identify_compiler(), options, text]).encode())
    return cache.fetch(
        key.hexdigest()[:32],
        functools.partial(_build, text, options, dump_dir),
        functools.partial(Program, device=device),
        fresh=dump_dir is not None,
    )


class Compiler:
    """Compiles for one model, giving each compile a folder of its own to dump in."""

    def __init__(self, dump_dir: str | Path | None) -> None:
        self._dump_dir = None if dump_dir is None else Path(dump_dir)
        self._count = 0

    def compile(
        self, text: str, options: str, device: torch.device, purpose: str
    ) -> Program:
        folder = self._dump_dir
        if folder is not None and self._count > 0:
            folder /= f"{self._count}-{purpose}"
        self._count += 1
        program = compile_module(text, options, device, folder)
        # Capture and loading leave holes in the heap, which no step needs.
        memory.release_freed()
        return program
