"""What `dsx doctor` finds out about one rank and about the links, and what is amiss."""

import dataclasses
import importlib.metadata
import os
import platform
import resource
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch

from dsx import versions
from dsx.cli.run import is_hook_installed
from dsx.distributed.links import Link
from dsx.errors import Error
from dsx.native import devices, get_torch, runtime
from dsx.native.compiler import run_compiler
from dsx.planning.calibration import find_free_host_memory
from dsx_build import releases

# A link is slow if it has less than this share of the median of its kind.
_SLOW = 0.25
_FILES_A_PEER, _FILES_BESIDES = 8, 256


@dataclasses.dataclass
class Findings:
    facts: dict[str, str] = dataclasses.field(default_factory=dict)
    # Each with its remedy. A fault stops training, and a warning does not.
    faults: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


def _find_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _check_versions(found: Findings) -> None:
    found.facts["Versions"] = (
        f"dsx {_find_version('dsx-compiler')}, PyTorch {torch.__version__}, "
        f"Python {platform.python_version()}, {' '.join(platform.libc_ver())}"
    )
    found.facts["Runtime"] = str(runtime.__file__)
    if get_torch().release > releases.NEWEST:
        found.warnings.append(
            f"dsx is tested up to PyTorch {releases.print_release(releases.NEWEST)}; "
            "compare a short run with one without dsx"
        )
    present = {name: v for name in versions.OLDEST if (v := _find_version(name))}
    found.facts["Libraries"] = ", ".join(map(" ".join, present.items()))
    for name in present:
        try:
            versions.require_version(name)
        except Error as error:
            found.warnings.append(f"under `dsx run`, {error}")
    if not is_hook_installed():
        found.warnings.append(
            "dsx_hook.pth is not in site-packages, so `dsx run` and DSX_OPTIONS take "
            "over nothing; install dsx into this environment with pip"
        )


def _check_device(found: Findings, device: torch.device) -> None:
    if device == devices.CPU:
        kind = torch.backends.cpu.get_cpu_capability()
        found.facts["Device"] = f"CPU, {platform.machine()} with {kind}"
        if Path("/proc/driver/nvidia").exists() and not torch.cuda.device_count():
            found.warnings.append(
                "this host has NVIDIA's driver, but PyTorch sees no GPU; check "
                "CUDA_VISIBLE_DEVICES, and that PyTorch's CUDA build suits the driver"
            )
        return
    gpu, nccl = torch.cuda.get_device_properties(device), torch.cuda.nccl.version()
    found.facts["Device"] = (
        f"{gpu.name}, {runtime.format_bytes(gpu.total_memory)}, CUDA "
        f"{torch.version.cuda}, NCCL {releases.print_release(nccl)}"
    )
    try:
        devices.open_gpu(device)
    except Error as error:
        found.faults.append(str(error))


def _check_limits(found: Findings, ranks: int) -> None:
    cores, threads = len(os.sched_getaffinity(0)), torch.get_num_threads()
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    is_bounded = locked != resource.RLIM_INFINITY
    found.facts["Limits"] = (
        f"cores {cores}, threads a rank {threads}, open files {files}, locked memory "
        f"{runtime.format_bytes(locked) if is_bounded else 'unlimited'}"
    )
    # Coarse, so that the ranks of a host say the same.
    found.facts["Free memory"] = f"{find_free_host_memory() >> 30} GiB"
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if threads > 1 and neighbours * threads > (os.cpu_count() or cores):
        found.warnings.append(
            f"{neighbours} ranks of {threads} threads share {os.cpu_count()} cores; "
            "lower OMP_NUM_THREADS"
        )
    needed = _FILES_BESIDES + _FILES_A_PEER * min(ranks, runtime.MOST_MESHED) + ranks
    if files < needed:
        found.warnings.append(
            f"a process may open {files} files, which is few for {ranks} ranks; run "
            f"`ulimit -n {max(needed, 4096)}` before the launcher"
        )
    if is_bounded and any(Path("/sys/class/infiniband").glob("*")):
        found.warnings.append(
            "InfiniBand needs locked memory; run `ulimit -l unlimited` before the "
            "launcher, or give Docker `--ulimit memlock=-1`"
        )


def _check_compiler(found: Findings) -> None:
    folder = releases.get_cache_folder()
    found.facts["Compile cache"] = str(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        found.warnings.append(
            f"dsx cannot write to {folder} ({error.strerror}), and so compiles anew in "
            "each run; set DSX_CACHE_DIR"
        )
    try:
        run_compiler("--host-id")
    except Error as error:
        found.faults.append(str(error))


def examine_rank(device: torch.device, ranks: int) -> Findings:
    found = Findings({"Host": socket.gethostname()})
    _check_versions(found)
    _check_device(found, device)
    _check_limits(found, ranks)
    _check_compiler(found)
    return found


def examine_links(links: Sequence[Link], hosts: Sequence[str]) -> Findings:
    """`hosts` has the name of each rank's."""
    found = Findings()
    for kind, is_local in (("Links in hosts", True), ("Links between hosts", False)):
        own = [x for x in links if (hosts[x.first] == hosts[x.second]) == is_local]
        if not own:
            continue
        usual, least = (pick(x.bandwidth for x in own) / 1e9 for pick in (median, min))
        found.facts[kind] = (
            f"{len(own)} checked; median {median(x.latency for x in own) * 1e6:.0f} us "
            f"and {usual:.3g} GB/s, least {least:.3g} GB/s"
        )
        for link in own:
            ends = " and ".join(f"rank {rank} on {hosts[rank]}" for rank in link[:2])
            if not link.is_intact:
                found.faults.append(
                    f"data between {ends} arrives damaged; leave those hosts out, and "
                    "have their hardware checked"
                )
            elif link.bandwidth / 1e9 < _SLOW * usual:
                found.warnings.append(
                    f"the link between {ends} carries {link.bandwidth / 1e9:.3g} GB/s, "
                    f"and its like {usual:.3g}; check their load, their cables, and "
                    "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
                )
    return found
