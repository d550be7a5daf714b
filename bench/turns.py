"""Times systems that stay alive together and take single steps in a shuffled order.

A machine's speed drifts over seconds and minutes, and this spreads the drift evenly.
Each peer's variants first meet in a heat, whose fastest goes on to meet dsx.
"""

import contextlib
import random
import sys
import tempfile
from collections.abc import Collection
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

from variants import (
    RANKS,
    WARM_UP_STEPS,
    Variant,
    agrees,
    describe_failure,
    list_variants,
    submit,
)

HEAT_TURNS = 3
# The share of a core above which a rank that waits for its turn disturbs the others.
MOST_IDLE_LOAD = 0.05


class Contest(NamedTuple):
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    turns: int
    most_in_heat: int = 4
    """The variants that fit in memory together."""


ZERO3 = ("dsx", "dsx-mkl")
ZERO3_PEERS = ("fsdp2", "deepspeed")
CONTESTS = {
    "packed": Contest(ZERO3, ZERO3_PEERS, turns=9),
    "window": Contest(ZERO3, ZERO3_PEERS, turns=9),
    "padded": Contest((*ZERO3, "dsx-forward-backward"), ZERO3_PEERS, turns=13),
    "experts": Contest(ZERO3, ZERO3_PEERS, turns=21),
    "wide": Contest((*ZERO3, "dsx-gloo"), (*ZERO3_PEERS, "ddp"), turns=13),
    "gpt2": Contest(ZERO3, ZERO3_PEERS, turns=13, most_in_heat=2),
    "deep": Contest((*ZERO3, "dsx-gloo"), (*ZERO3_PEERS, "ddp"), turns=41),
    "wide-tp": Contest(
        ("dsx-tp", "dsx-tp-gloo", "dsx-tp-mkl"),
        ("torch-tp", "torch-tp-vocabulary", "torch-tp-vocabulary-sequence"),
        turns=16,
    ),
    "wide-masked": Contest(
        ("dsx", "dsx-hidden", "dsx-logits", "dsx-activations", "dsx-item"),
        ("fsdp2-hidden", "fsdp2-logits"),
        turns=16,
    ),
    "wide-muon": Contest(
        ("dsx-muon", "dsx-muon-gloo"),
        ("fsdp2-muon", "deepspeed-muon", "deepspeed-muon-gram"),
        turns=11,
    ),
    "wide-sp": Contest(
        ("dsx-ulysses", "dsx-ring", "dsx-ulysses-gloo", "dsx-ulysses-mkl"),
        ("deepspeed-ulysses",),
        turns=9,
    ),
    "moe-ep": Contest(
        ("dsx-ep", "dsx-ep-gloo", "dsx-ep-mkl", "dsx-dp"),
        ("ddp", "deepspeed-ep", "transformers-ep"),
        turns=8,
    ),
}


class _Job:
    """The ranks of one variant. They take a step when asked, and end when closed."""

    def __init__(self, workload: str, variant: Variant, log: Path) -> None:
        self.variant, self.log = variant, log
        self.steps: list[list[dict[str, float]]] = []
        with Listener(family="AF_UNIX") as listener:
            submit(workload, variant, log, address=listener.address)
            self._ranks = [listener.accept() for _ in range(RANKS)]

    def step(self) -> bool:
        try:
            for rank in self._ranks:
                rank.send(len(self.steps))
            self.steps.append([rank.recv() for rank in self._ranks])
        except (EOFError, OSError):
            print(f"{self.variant.name}: {describe_failure(self.log)}", file=sys.stderr)
            self.close()
            return False
        return True

    def close(self) -> None:
        """Returns once the ranks have ended, so that they disturb no later step."""
        for rank in self._ranks:
            with contextlib.suppress(OSError):
                rank.send(None)
        for rank in self._ranks:
            with contextlib.suppress(EOFError, OSError), rank:
                while True:
                    rank.recv()

    def summarize(self) -> dict[str, Any]:
        def worst(key: str) -> list[float]:
            return [max(rank[key] for rank in ranks) for ranks in self.steps]

        return {
            "times": worst("seconds")[WARM_UP_STEPS:],
            "first_step": worst("seconds")[0],
            "peak_bytes": worst("peak_bytes")[-1],
            "base_bytes": worst("base_bytes")[0],
            "floor": worst("floor")[0],
            # Asking and answering alone would fill a very short wait.
            "idle_load": sum(worst("idle_cpu")) / max(sum(worst("idle_seconds")), 1),
            "losses": [sum(r["loss"] for r in ranks) / RANKS for ranks in self.steps],
        }


def _take_turns(
    workload: str, variants: list[Variant], turns: int, folder: Path
) -> list[Variant]:
    """Adds a run to each variant that does not fail, and lists those."""
    jobs = []
    with contextlib.ExitStack() as stack:
        for number, variant in enumerate(variants):
            job = _Job(workload, variant, folder / f"log{number}.txt")
            stack.callback(job.close)
            if all(job.step() for _ in range(WARM_UP_STEPS)):
                jobs.append(job)
        shuffler = random.Random(0)
        for _ in range(turns):
            failed = [job for job in shuffler.sample(jobs, len(jobs)) if not job.step()]
            jobs = [job for job in jobs if job not in failed]
    for job in jobs:
        job.variant.runs.append(job.summarize())
        outcome = f"{median(job.variant.latest_times):.3f} s"
        print(f"{workload}: {job.variant.name}: {outcome}", file=sys.stderr, flush=True)
    return [job.variant for job in jobs]


def _fastest(variants: list[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda each: median(each.latest_times))[:1]


def _describe_ratio(peer: Variant, ours: Variant) -> str:
    turns = [a / b for a, b in zip(peer.latest_times, ours.latest_times, strict=True)]
    low, _, high = quantiles(turns, method="inclusive") if turns[1:] else turns * 3
    ratio = median(peer.latest_times) / median(ours.latest_times)
    spread = f"quartiles of the turns: {low:.2f} to {high:.2f}"
    return f"{peer.name} / {ours.name}: {ratio:.2f} ({spread})"


def _report(workload: str, final: list[Variant], beaten: list[Variant]) -> bool:
    """Prints the table, and says whether all losses agree with the first row's."""
    print(f"\n## {workload}\n")
    print(
        "| System | Step, s | Range | Timed in | Peak RSS, MB | Of tensors | Losses |"
    )
    print("|---|---|---|---|---|---|---|")
    for each in final + beaten:
        times = each.latest_times
        print(
            f"| {each.name} | {median(times):.3f} "
            f"| {min(times):.3f} to {max(times):.3f} "
            f"| {'the final' if each in final else 'its heat'} | {each.peak_mb:.0f} "
            f"| {each.peak_mb - each.runs[-1]['base_bytes'] / 1e6:.0f} "
            f"| {'agree' if agrees(each, final[0]) else 'VOID'} |"
        )
    floor = median(each.runs[-1]["floor"] for each in final)
    print(f"\n- matmul floor: {floor:.3f} s")
    valid = [each for each in final if agrees(each, final[0])]
    ours = [each for each in valid if each.system.startswith("dsx")]
    for each in ours + [each for each in final + beaten if each.compiled]:
        print(f"- {each.name}'s first step: {each.runs[0]['first_step']:.1f} s")
    for mine in ours[1:] if workload == "wide-masked" else ():
        print(f"- {_describe_ratio(mine, ours[0])}")
    for peer in (each for each in valid if each not in ours):
        for mine in ours:
            print(f"- {_describe_ratio(peer, mine)}")
    for each in final + beaten:
        if (load := each.runs[-1]["idle_load"]) > MOST_IDLE_LOAD:
            print(f"- {each.name} kept {load:.0%} of a core busy between its turns")
    sys.stdout.flush()
    return all(agrees(each, final[0]) for each in final + beaten)


def hold_contest(
    workload: str, contest: Contest, systems: Collection[str], turns: int
) -> list[Variant]:
    """The finalists, if each of the contest's `systems` ran and all losses agree."""
    entrants = [Variant(system) for system in contest.ours if system in systems]
    peers = [system for system in contest.peers if system in systems]
    count, beaten = len(entrants) + len(peers), []
    if not count:
        sys.exit(f"{workload} has only {', '.join(contest.ours + contest.peers)}")
    with tempfile.TemporaryDirectory() as name:
        for peer in peers:
            variants, heat, size = list_variants(peer), [], contest.most_in_heat
            for first in range(0, len(variants), size):
                some = variants[first : first + size]
                heat += _take_turns(workload, some, min(turns, HEAT_TURNS), Path(name))
            entrants += _fastest(heat)
            beaten += [each for each in heat if each not in entrants]
        # All start afresh, so that each turn is the same step of the same training.
        final = _take_turns(workload, entrants, turns, Path(name))
    is_valid = final and _report(workload, final, beaten) and len(final) == count
    return final if is_valid else []
