"""Times dsx beside DDP, FSDP2, DeepSpeed, and PyTorch's pipelines and tensor
parallelism, and prints a table for each workload.

On most, the systems stay alive together and take single steps in turn. On wide-pp and
the links, the first round runs every variant of each peer, and later rounds repeat dsx
and each peer's fastest. On gpt2-link and wide-link, each rank has a network namespace,
and 1 Gbit/s to the other. Run nothing else meanwhile.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path
from statistics import median

import chart
from links import ENTRANTS, measure_link
from turns import CONTESTS, ZERO3_PEERS, hold_contest
from variants import (
    Variant,
    agrees,
    describe_ratio,
    find_fastest,
    find_floor,
    launch,
    list_variants,
)

MIXED = ("dsx-bf16", "dsx-fp16")
PEERS = ("ddp", *ZERO3_PEERS)
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb", "zbv")
OUR_PIPELINES = (*(f"dsx-{name}" for name in SCHEDULES), "dsx-zbv-gloo-mkl")
PEER_PIPELINES = tuple(f"torch-{name}" for name in SCHEDULES)
PIPELINED, PIPELINED_STEPS = "wide-pp", 3


def report(workload: str, variants: list[Variant]) -> bool:
    """Prints the table, and says whether dsx ran and all losses agree with it."""
    ours = variants[0]
    if not ours.runs:
        return False
    variants = [variant for variant in variants if variant.runs]
    print(f"\n## {workload}\n")
    print("| System | Step, s | Range | Rounds | Peak RSS, MB | Losses |")
    print("|---|---|---|---|---|---|")
    for each in variants:
        print(
            f"| {each.name} | {median(each.times):.3f} "
            f"| {min(each.times):.3f} to {max(each.times):.3f} | {len(each.runs)} "
            f"| {each.peak_mb:.0f} | {'agree' if agrees(each, ours) else 'VOID'} |"
        )
    floor = find_floor(variants)
    print(f"\n- matmul floor: {floor:.3f} s")
    first = ours.runs[0]["first_step"]
    print(f"- dsx's first step, with an empty cache: {first:.1f} s")
    valid = [each for each in variants if agrees(each, ours)]
    for peer in find_fastest(valid, *PEER_PIPELINES):
        for systems in (OUR_PIPELINES[:-1], OUR_PIPELINES[-1:]):
            for mine in find_fastest(valid, *systems):
                print(f"- {describe_ratio(peer, mine)}")
    sys.stdout.flush()
    return len(valid) == len(variants)


def measure(
    workload: str, ours: list[str], peers: list[str], rounds: int
) -> list[Variant]:
    variants = [Variant(system) for system in ours]
    variants += [each for system in peers for each in list_variants(system)]
    with tempfile.TemporaryDirectory() as folder:
        for variant in variants:
            launch(workload, variant, PIPELINED_STEPS, Path(folder))
        best = [
            each for name in (*ours, *peers) for each in find_fastest(variants, name)
        ]
        for variant in best * (rounds - 1):
            launch(workload, variant, PIPELINED_STEPS, Path(folder))
    return variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = [*CONTESTS, PIPELINED, *ENTRANTS]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mixed", action="store_true", help="add dsx in bf16 and fp16")
    parser.add_argument("--chart", type=Path, help="an SVG of the ZeRO-3 workloads")
    turns = parser.add_argument_group(f"for {', '.join(CONTESTS)}")
    systems = {name: None for c in CONTESTS.values() for name in (*c.ours, *c.peers)}
    turns.add_argument("--systems", nargs="+", choices=systems, help="run only these")
    turns.add_argument("--turns", type=int, help="timed steps of each system")
    args = parser.parse_args()
    if args.turns is not None and args.turns < 1:
        parser.error("--turns must be at least 1")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    pipelines = list(PEER_PIPELINES) if args.peers else []
    valid, charted = [], {}
    for name in args.workloads:
        if contest := CONTESTS.get(name):
            if args.mixed and "deepspeed" in contest.peers:
                contest = contest._replace(ours=contest.ours + MIXED)
            peers = [x for x in contest.peers if x in args.peers or x not in PEERS]
            chosen = args.systems or (*contest.ours, *(peers if args.peers else ()))
            final = hold_contest(name, contest, chosen, args.turns or contest.turns)
            valid.append(bool(final))
            if final and "deepspeed" in contest.peers:
                charted[name] = final
        elif name in ENTRANTS:
            valid.append(measure_link(name, args.peers, args.rounds))
        else:
            variants = measure(name, list(OUR_PIPELINES), pipelines, args.rounds)
            valid.append(report(name, variants))
    if args.chart and charted:
        chart.draw(charted, args.chart)
    if not all(valid):
        sys.exit("dsx failed, or some losses disagree")


if __name__ == "__main__":
    main()
