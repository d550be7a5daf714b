"""A system with or without torch.compile and tcmalloc, and how it is started."""

import ctypes.util
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import IO, Any

RANKS = 2
WARM_UP_STEPS = 2
LOSS_TOLERANCE = 1e-3


@dataclass
class Variant:
    system: str
    compiled: bool = False
    allocator: str | None = None
    link: str | None = None
    """The cable between the ranks, "shaped" or "unshaped"; None for one host."""
    runs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def name(self) -> str:
        extras = ["compile"] * self.compiled + ["tcmalloc"] * bool(self.allocator)
        link = f", {self.link}" if self.link else ""
        return " + ".join([self.system, *extras]) + link

    @property
    def times(self) -> list[float]:
        return [seconds for run in self.runs for seconds in run["times"]]

    @property
    def latest_times(self) -> list[float]:
        """A finalist's, without those of its heat."""
        return list(self.runs[-1]["times"])

    @property
    def peak_mb(self) -> float:
        return float(min(run["peak_bytes"] for run in self.runs) / 1e6)


@functools.cache
def _start_worker(allocator: str | None) -> tuple[IO[str], IO[str]]:
    """The pipes to and from a worker. It ends when this process does."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
        "LD_PRELOAD": allocator or "",
    }
    worker = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("worker.py")],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    if not (worker.stdin and worker.stdout and worker.stdout.readline()):
        sys.exit("The worker did not start.")
    return worker.stdin, worker.stdout


def list_variants(system: str, link: str | None = None) -> list[Variant]:
    """All the ways in which a peer is tried."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    if not tcmalloc:
        sys.exit("The peers need tcmalloc to run at their best; use scripts/bench.")
    return [
        Variant(system, compiled, allocator, link)
        for compiled in (False, True)
        for allocator in (None, tcmalloc)
    ]


def submit(workload: str, variant: Variant, log: Path, **details: Any) -> None:
    """Hands a job to the variant's worker, and waits for its answer."""
    log.write_text("")
    job = {
        "workload": workload,
        "system": variant.system,
        "compiled": variant.compiled,
        "link": variant.link,
        "log": str(log),
        "cache": str(log.with_name("cache")),
    }
    jobs, answers = _start_worker(variant.allocator)
    print(json.dumps(job | details), file=jobs, flush=True)
    answers.readline()


def describe_failure(log: Path) -> str:
    return "failed\n" + "\n".join(log.read_text().splitlines()[-8:])


def agrees(variant: Variant, reference: Variant) -> bool:
    """Whether their losses agree, for as many steps as both have run."""
    expected = reference.runs[-1]["losses"]
    return all(
        abs(found - wanted) <= LOSS_TOLERANCE * abs(wanted)
        for run in variant.runs
        for found, wanted in zip(run["losses"], expected, strict=False)
    )


def launch(workload: str, variant: Variant, steps: int, folder: Path) -> None:
    """Adds a run to `variant`, or says why there is none."""
    output, log = folder / "result.json", folder / "log.txt"
    output.unlink(missing_ok=True)
    submit(workload, variant, log, steps=steps, output=str(output))
    if output.exists():
        variant.runs.append(json.loads(output.read_text()))
        outcome = f"{median(variant.runs[-1]['times']):.3f} s"
    else:
        outcome = describe_failure(log)
    print(f"{workload}: {variant.name}: {outcome}", file=sys.stderr, flush=True)


def find_fastest(variants: list[Variant], *systems: str) -> list[Variant]:
    """The fastest variant of these systems, if any ran."""
    found = [each for each in variants if each.system in systems and each.runs]
    # A variant that was not repeated does not win by one lucky round.
    return sorted(found, key=lambda each: (-len(each.runs), median(each.times)))[:1]


def find_floor(variants: list[Variant]) -> float:
    return median(run["floor"] for each in variants for run in each.runs)


def describe_ratio(peer: Variant, ours: Variant) -> str:
    rounds = [
        median(theirs["times"]) / median(mine["times"])
        for theirs, mine in zip(peer.runs, ours.runs, strict=False)
    ]
    ratio = median(peer.times) / median(ours.times)
    spread = f"{min(rounds):.2f} to {max(rounds):.2f}"
    return f"{peer.name} / {ours.name}: {ratio:.2f} (rounds: {spread})"
