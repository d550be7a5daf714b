"""`dsx replay`: runs the op at which a NaN began, from a file of `detect_anomaly`."""

import argparse
import importlib
from pathlib import Path
from typing import Any

import torch

from dsx.anomalies.replay_file import ReplayFile
from dsx.anomalies.taint import KINDS, grade
from dsx.errors import Error


def declare(commands: Any) -> None:
    summary = "repeat, in one process, the fault that detect_anomaly=True has found"
    parser = commands.add_parser("replay", help=summary, description=summary)
    parser.add_argument("file", type=Path, help="the one that the error names")
    parser.add_argument(
        "--device", help="default: the kind that it ran on, if this host has one"
    )
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers the op, if it is a custom one",
    )
    parser.set_defaults(run=_run)


def _count_kinds(tensor: torch.Tensor) -> list[int]:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return [tensor.numel()]
    return torch.bincount(grade(tensor).flatten(), minlength=1).tolist()


def _describe(tensor: torch.Tensor) -> str:
    parts = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"]
    wide = tensor.abs() if tensor.is_complex() else tensor.double()
    if (finite := wide[wide.isfinite()]).numel():
        parts.append(f"from {finite.min():.6g} to {finite.max():.6g}")
    counts = zip(KINDS[1:], _count_kinds(tensor)[1:], strict=False)
    return ", ".join([*parts, *(f"{n} {kind}" for kind, n in counts if n)])


def _choose_device(file: ReplayFile, name: str | None) -> torch.device:
    has_own = file.device == "cuda" and torch.cuda.is_available()
    try:
        return torch.empty(0, device=name or ("cuda" if has_own else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise Error(f"cannot use --device {name}: {error}") from None


def _run(arguments: argparse.Namespace) -> None:
    file = ReplayFile.read(arguments.file)
    device = _choose_device(file, arguments.device)
    for name in arguments.modules:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise Error(f"cannot import {name}: {error}; set PYTHONPATH") from None
    print(file.message, end="\n\n")
    for number, operand in enumerate(file.operands):
        print(f"operand {number}: {_describe(operand)}")
    if not file.module:
        raise Error(
            "there is no op that runs without the model's own Python; torch.load gives "
            "the file's `batch` and `operands`"
        )
    results = [each.cpu() for each in file.run(device)]
    for number, result in enumerate(results):
        print(f"result {number}: {_describe(result)}")
    if any(any(_count_kinds(each)[1:]) for each in results):
        print(f"\nThe fault repeats on {device}.")
        return
    kernels = f", unless the kernels for {file.device} are at fault"
    print(
        f"\nThe op comes out clean on {device}, so the hardware of rank {file.rank} is "
        f"suspect{kernels * (device.type != file.device)}."
    )
