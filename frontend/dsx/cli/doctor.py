"""`dsx doctor`: says whether dsx can train here, and what to mend if not."""

import argparse
import collections
import copy
import dataclasses
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from dsx.api.compile import compile
from dsx.cli.diagnosis import Findings, examine_links, examine_rank
from dsx.distributed.connections import count_ranks, start_distributed
from dsx.distributed.links import probe_links
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native.devices import CPU, find_own_gpu
from dsx.optim import SGD
from dsx.options import Options
from dsx.options.flags import VARIABLE
from dsx.units import name_ranks


def declare(commands: Any) -> None:
    summary = "check this machine, or under torchrun all of the job's and their links"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    add = parser.add_argument
    add("--transport", choices=("auto", "shm", "gloo", "nccl"), default="auto")
    add("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    add("--timeout", type=float, default=120, help="seconds to wait for a peer")
    parser.set_defaults(run=_run)


def _choose_device(kind: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    if kind == "cuda" and not gpus:
        raise Error("PyTorch finds no GPU here; leave --device out")
    if kind == "cpu" or not gpus:
        return CPU
    device = find_own_gpu()
    torch.cuda.set_device(device)
    return device


def train_one_step(ranks: Ranks, device: torch.device, **options: Any) -> Findings:
    """At ZeRO-3, beside eager PyTorch on all ranks' batches."""
    torch.manual_seed(0)
    oracle = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    batches = torch.randn(ranks.count, 4, 32)
    model = compile(copy.deepcopy(oracle).to(device), zero=3, **options)
    optimizer = SGD(model.parameters(), 1.0)
    model(batches[ranks.index].to(device)).square().mean().backward()
    optimizer.step()
    oracle(batches).square().mean().backward()
    # NVIDIA's containers turn TF32 on, whose matmuls keep 10 bits.
    is_right, tolerance = True, 1e-2 if device.type == "cuda" else 1e-3
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        assert theirs.grad is not None
        error = (ours.detach().cpu() - (theirs - theirs.grad)).norm()
        is_right &= bool(error <= tolerance * theirs.grad.norm())
    if is_right:
        return Findings({"A step at ZeRO-3": "gives eager PyTorch's weights"})
    return Findings(
        faults=[
            "a step gives other weights than in eager PyTorch; run `dsx-build "
            "--force`, and if that does not help, report it with this output"
        ]
    )


def _group(lines: Iterable[Iterable[str]], count: int) -> list[str]:
    """Each once, with the ranks that have it unless all do."""
    holders = collections.defaultdict(list)
    for rank, own in enumerate(lines):
        for line in own:
            holders[line].append(rank)
    return [
        line + f" ({name_ranks(ranks)})" * (len(ranks) < count)
        for line, ranks in holders.items()
    ]


def summarize(everyone: Sequence[Findings]) -> Findings:
    count = len(everyone)
    total = Findings(
        faults=_group((each.faults for each in everyone), count),
        warnings=_group((each.warnings for each in everyone), count),
    )
    for name in {name: None for each in everyone for name in each.facts}:
        values = _group(([each.facts.get(name, "none")] for each in everyone), count)
        more = [f"and {len(values) - 4} more"] * (len(values) > 4)
        total.facts[name] = "; ".join(values[:4] + more)
        if name == "Versions" and len(values) > 1:
            total.warnings.append("the ranks' versions differ; use one environment")
    return total


class _Report:
    """Rank 0 prints each part as it comes, so that a hang shows where it is."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.total = ranks, Findings()

    def add(self, own: Findings) -> list[Findings]:
        offers = self._ranks.exchange(dataclasses.asdict(own), "the findings")
        found = summarize(everyone := [Findings(**each) for each in offers])
        self.total.faults += found.faults
        self.total.warnings += found.warnings
        self._print(f"{name:20} {value}" for name, value in found.facts.items())
        return everyone

    def finish(self) -> None:
        lines = [f"Mend: {fault}" for fault in self.total.faults]
        lines += [f"Warning: {warning}" for warning in self.total.warnings]
        self._print(["", *(lines or ["Nothing to mend."])])

    def _print(self, lines: Iterable[str]) -> None:
        for line in lines if self._ranks.index == 0 else ():
            print(line, flush=True)


def _examine(
    report: _Report, ranks: Ranks, device: torch.device, **options: Any
) -> None:
    everyone = report.add(examine_rank(device, ranks.count))
    if report.total.faults:
        return
    ranks.use_device(device)
    links = probe_links(ranks)
    transport = ranks.transports.get("pp", "none, with one rank")
    report.add(Findings({"Ranks": str(ranks.count), "Transport": transport}))
    report.add(examine_links(links, [each.facts["Host"] for each in everyone]))
    report.add(train_one_step(ranks, device, **options))


def _run(arguments: argparse.Namespace) -> None:
    # Those of a job would be for another model.
    os.environ.pop(VARIABLE, None)
    options = {"transport": arguments.transport, "timeout": arguments.timeout}
    count = count_ranks()
    device = _choose_device(arguments.device)
    start_distributed(arguments.timeout, on_cuda=device != CPU)
    ranks = Ranks(Options(pp=count, **options))
    report = _Report(ranks)
    try:
        _examine(report, ranks, device, **options)
    finally:
        if report.total.faults or report.total.warnings or not sys.exception():
            report.finish()
    if report.total.faults:
        # The launcher ends all ranks with the first, and rank 0 has to print.
        ranks.exchange(None, "the end of the report")
        sys.exit(1)
