"""`dsx calibrate`: measures the machine and the links at hand into a cluster's file."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from dsx.distributed.connections import count_ranks, start_distributed
from dsx.errors import Error
from dsx.native.devices import CPU, find_own_gpu
from dsx.options import Options
from dsx.planning import calibration

_ROUNDS = 15
_MOST_CPU_RANKS = 8
_HEADER = "# Measured by `dsx calibrate`. All figures are for one rank; edit at will.\n"


def declare(commands: Any) -> None:
    summary = "measure this machine, or under torchrun all of the job's, for dsx plan"
    parser = commands.add_parser("calibrate", help=summary, description=summary)
    add = parser.add_argument
    add("-o", "--output", type=Path, help="default: a new file, cluster.yaml")
    add("--ranks", type=int, help="to start here (default: one for each GPU or core)")
    add("--transport", choices=("auto", "shm", "gloo", "nccl"), default="auto")
    add("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    parser.set_defaults(run=_run)


def _launch(arguments: argparse.Namespace, ranks: int) -> None:
    """Runs this command again under torchrun, with the cores shared out."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = ["-m", "dsx", "calibrate", f"--output={arguments.output}"]
    command += [f"--transport={arguments.transport}", f"--device={arguments.device}"]
    threads = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // ranks, 1))}
    if subprocess.run(torchrun + command, env=threads | os.environ).returncode:
        raise Error("a rank failed to calibrate; its error is above")


def _measure(arguments: argparse.Namespace) -> None:
    options, device = Options(transport=arguments.transport), CPU
    if arguments.device == "cuda":
        device = find_own_gpu()
        torch.cuda.set_device(device)
    start_distributed(options.timeout, on_cuda=device != CPU)
    ranks = calibration.connect(count_ranks(), options, device)
    room = calibration.describe_memory(ranks)
    text = _HEADER + room + calibration.describe_speeds(ranks, _ROUNDS)
    if ranks.index > 0:
        return
    print(text, end="")
    try:
        arguments.output.write_text(text)
    except OSError as error:
        raise Error(f"cannot write {arguments.output}: {error.strerror}") from None
    print(f"Wrote {arguments.output}")


def _run(arguments: argparse.Namespace) -> None:
    if arguments.output is None:
        arguments.output = Path("cluster.yaml")
        if arguments.output.exists():
            raise Error("cluster.yaml exists; to replace it, pass -o cluster.yaml")
    gpus = torch.cuda.device_count()
    arguments.device = arguments.device or ("cuda" if gpus else "cpu")
    if arguments.device == "cuda" and not gpus:
        raise Error("PyTorch finds no GPU here; leave --device out")
    if "WORLD_SIZE" in os.environ:
        if arguments.ranks is not None:
            raise Error("torchrun has started the ranks already; leave --ranks out")
        return _measure(arguments)
    if not arguments.output.absolute().parent.is_dir():
        raise Error(f"cannot write {arguments.output}: its folder does not exist")
    cores = min(len(os.sched_getaffinity(0)), _MOST_CPU_RANKS)
    usual = gpus if arguments.device == "cuda" else cores
    ranks = usual if arguments.ranks is None else arguments.ranks
    if ranks < 1:
        raise Error(f"--ranks must be 1 or more, not {ranks}")
    return _measure(arguments) if ranks == 1 else _launch(arguments, ranks)
