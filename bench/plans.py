"""Sets the planner's predictions beside measurements on two ranks of this machine.

Each group of layouts follows a calibration of its link. Its models stay alive together
and take single steps in turn. Run nothing else meanwhile.
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import dsx
from dsx import cli
from dsx.cli.hub_models import add_adapters
from dsx.native import devices
from dsx.state.coded import list_memory
from muon import make_muon
from network import Cable
from workloads import RECURRENT, SHORT, WORKLOADS, Workload

Options = dict[str, Any]
RANKS = 2
MODELS = {"short": SHORT} | WORKLOADS | RECURRENT
ALL_LAYOUTS: list[Options] = [
    *({"zero": stage} for stage in range(4)),
    *({"pp": 2, "schedule": s} for s in ("gpipe", "1f1b", "interleaved", "zb", "zbv")),
    {"tp": 2},
    {"sp": 2},
    {"sp": 2, "sp_mode": "ring"},
    {"sp": 2, "zero": 1},
    {"sp": 2, "sp_mode": "ring", "zero": 1},
]


_QLORA = {"lora": 16, "frozen_weights": "nf4"}
# `lora` is the rank of adapters on all linear layers.
JOBS: list[Options] = [
    *({"optimizer": "muon"} | each for each in ({"zero": 3}, {"zero": 1}, {"tp": 2})),
    *({"optimizer": "adamw_8bit", "zero": stage} for stage in (1, 3)),
    *({"optimizer": kind, "zero": 3} for kind in ("sgd", "adafactor")),
    {"lora": 16, "zero": 3},
    {"lora": 16, "frozen_weights": "int8", "zero": 3},
    _QLORA,
    _QLORA | {"zero": 3},
    {"reference_model": True, "zero": 3},
]
SCANS: list[Options] = [{"zero": 3}, {"tp": 2}, {"sp": 2}]
_CLIPPING: Options = {"max_grad_norm": 1.0}
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": lambda model: dsx.optim.AdamW(model.parameters(), **_CLIPPING),
    "adamw_8bit": lambda model: dsx.optim.AdamW(
        model.parameters(), state_bits=8, **_CLIPPING
    ),
    "muon": lambda model: make_muon(model, **_CLIPPING),
    "sgd": lambda model: dsx.optim.SGD(model.parameters(), momentum=0.9, **_CLIPPING),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}


class Group(NamedTuple):
    model: str
    slow: bool
    micro_batches: int
    """Of a step, over all ranks. With 0, each data rank has one in the plain loop."""
    layouts: Sequence[Options]
    turns: int


GROUPS = {
    "short": Group("short", False, 4, ALL_LAYOUTS, 7),
    "deep": Group("deep", False, 4, ALL_LAYOUTS, 11),
    "short-link": Group("short", True, 4, ALL_LAYOUTS, 5),
    "wide": Group("wide", False, 0, [{"zero": 3}, {"recompute": "full"}], 5),
    "gpt2": Group("gpt2", False, 0, [{"zero": 1}, {"zero": 3}], 5),
    "moe": Group("moe-ep", False, 0, [{"ep": 2}], 5),
    "jobs": Group("wide", False, 0, JOBS, 3),
    **{name: Group(name, False, 0, SCANS, 1) for name in RECURRENT},
}


class Result(NamedTuple):
    layout: str
    seconds: float
    predicted_seconds: float
    memory: int
    predicted_memory: int


class Entrant:
    def __init__(
        self, model: Any, workload: Workload, group: Group, options: Options
    ) -> None:
        count = group.micro_batches or RANKS
        batches = [workload.batch(model, 0, shard) for shard in range(count)]
        extra: Options = {"transport": "gloo"} if group.slow else {}
        if options.get("auto"):
            extra["example"] = batches
        given, own = options | extra, copy.deepcopy(model)
        if rank := given.pop("lora", None):
            add_adapters(own, rank)
        self.model, self.reference = dsx.compile(own, **given), None
        if options.get("reference_model"):
            frozen = copy.deepcopy(model).requires_grad_(False)
            self.reference = dsx.compile(frozen, zero=options["zero"])
        index, shards = dsx.data_shard(self.model)
        self.batches, self.is_plain = batches[index::shards], not group.micro_batches
        self.optimizer = OPTIMIZERS[options.get("optimizer", "adamw")](self.model)
        self.name = describe(options)
        if options.get("auto"):
            self.name += f", which chose {describe(dsx.explain(self.model).options)}"
        self.times: list[float] = []

    def step(self) -> float:
        dist.barrier()
        start = time.perf_counter()
        if self.reference is not None:
            with torch.no_grad():
                self.reference(**self.batches[0])
        if self.is_plain:
            self.model(**self.batches[0]).loss.backward()
        else:
            dsx.forward_backward(self.model, self.batches)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - start

    def measure_memory(self) -> int:
        """What lasts from step to step, and the most that a step allocates besides."""
        devices.release_arena(devices.CPU)
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as run:
            self.step()
        assert run.profiler is not None
        events = run.profiler.kineto_results.events()
        changes = [(e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"]
        passing = max(itertools.accumulate(size for _, size in sorted(changes)))
        report = dsx.explain(self.model)
        kinds = ("weight", "gradient", "deferred", "activation", "arena")
        state = (t for each in self.optimizer.state.values() for t in each.values())
        return (
            passing
            + sum(getattr(report, f"{kind}_bytes") for kind in kinds)
            + sum(part.nbytes for tensor in state for part in list_memory(tensor))
            + (dsx.explain(self.reference).weight_bytes if self.reference else 0)
        )

    def conclude(self, cluster: Path) -> Result:
        """Times and memory are those of the rank that has more."""
        report = dsx.explain(self.model, cluster=cluster)
        own = [*self.times, self.measure_memory(), report.predicted_memory_bytes]
        most = torch.tensor(own, dtype=torch.float64)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        *times, memory, expected = most.tolist()
        assert report.predicted_step_time is not None
        return Result(
            self.name, median(times), report.predicted_step_time, memory, expected
        )


def describe(options: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items()) or "zero=0"


def run_rank(
    rank: int, group: Group, cable: Cable | None, cluster: Path, results: Any
) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(0 if cable else rank)}
    if cable is not None:
        cable.enter(rank)
    torch.set_num_threads(1)
    workload = MODELS[group.model]
    model = workload.build()
    sys.stdout = sys.stderr
    layouts = [*group.layouts, *[{"auto": True}] * (group.layouts is ALL_LAYOUTS)]
    entrants = [Entrant(model, workload, group, options) for options in layouts]
    for entrant in entrants * 2:
        entrant.step()
    transport = "gloo" if cable else "auto"
    cli.main(["calibrate", "-o", str(cluster), "--transport", transport])
    for entrant in entrants * group.turns:
        entrant.times.append(entrant.step())
    found = [entrant.conclude(cluster) for entrant in entrants]
    if rank == 0:
        results.put(found)


def run_group(group: Group) -> list[Result]:
    cable = Cable(shaped=True) if group.slow else None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    os.environ |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(RANKS),
        "LOCAL_WORLD_SIZE": str(1 if cable else RANKS),
    }
    results = multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (group, cable, Path(folder, "cluster.yaml"), results)
        start_processes(run_rank, arguments, RANKS, start_method="fork")
    if cable is not None:
        cable.close()
    return results.get()


def report(name: str, results: Sequence[Result]) -> list[tuple[float, float]]:
    """Prints a group's table, and returns the errors of time and of memory."""
    print(f"\n## {name}\n")
    print("| Layout | Step, s | Predicted | Error | Memory, MiB | Predicted | Error |")
    print("|---|---|---|---|---|---|---|")
    errors = []
    for layout, seconds, predicted, memory, expected in results:
        errors.append((predicted / seconds - 1, expected / memory - 1))
        print(
            f"| {layout} | {seconds:.3f} | {predicted:.3f} | {errors[-1][0]:+.0%} "
            f"| {memory / 2**20:.1f} | {expected / 2**20:.1f} | {errors[-1][1]:+.1%} |"
        )
    if results[-1].layout.startswith("auto"):
        best = min(results[:-1], key=lambda result: result.seconds)
        ratio = results[-1].seconds / best.seconds
        print(f"\n- auto=True / the best ({best.layout}): {ratio:.2f}")
        errors.pop()
    sys.stdout.flush()
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    errors = []
    for name in parser.parse_args().groups:
        errors += report(name, run_group(GROUPS[name]))
    print(f"\n## All {len(errors)} layouts\n")
    for what, column in zip(("time", "memory"), zip(*errors, strict=True), strict=True):
        sizes = [abs(error) for error in column]
        print(
            f"- error of {what}: median {median(sizes):.1%}, at most {max(sizes):.1%}"
        )


if __name__ == "__main__":
    main()
