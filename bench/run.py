"""Times dsx beside DDP, FSDP2, DeepSpeed, and PyTorch's pipelines and tensor
parallelism, and prints a table for each workload.

The first round runs every variant of each peer. Later rounds repeat dsx and each
peer's fastest variant in turn. On wide-tp, wide-sp, wide-masked and moe-ep, the
systems stay alive together and take single steps in turn. On gpt2-link and
wide-link, each rank has a network namespace, and 1 Gbit/s to the other. Run nothing
else meanwhile.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path
from statistics import median

import chart
from links import ENTRANTS, measure_link
from turns import CONTESTS, hold_contest
from variants import (
    Variant,
    agrees,
    describe_ratio,
    find_fastest,
    find_floor,
    launch,
    list_variants,
)

OURS = ("dsx", "dsx-gloo")
UNSHARDED_WEIGHTS = "dsx-zero2"
MIXED = ("dsx-bf16", "dsx-fp16")
ZERO3_PEERS = ("fsdp2", "deepspeed")
PEERS = ("ddp", *ZERO3_PEERS)
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb", "zbv")
OUR_PIPELINES = (*(f"dsx-{name}" for name in SCHEDULES), "dsx-zbv-gloo-mkl")
PEER_PIPELINES = tuple(f"torch-{name}" for name in SCHEDULES)
STEPS = {"wide": 3, "gpt2": 3, "deep": 8, "wide-pp": 3}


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
    # The first variant that compiles the whole model fills the cache for the rest.
    for peer in [v for v in valid if v.system == "ddp" and v.compiled][:1]:
        theirs = peer.runs[0]["first_step"]
        print(f"- that / {peer.name}'s of {theirs:.1f} s: {first / theirs:.2f}")
    for best in find_fastest(valid, *OURS, UNSHARDED_WEIGHTS):
        print(f"- {best.name} / the floor: {median(best.times) / floor:.2f}")
    for peer in find_fastest(valid, *ZERO3_PEERS) + find_fastest(valid, "ddp"):
        for mine in valid:
            if mine.system in OURS:
                print(f"- {describe_ratio(peer, mine)}")
    for peer in find_fastest(valid, *PEER_PIPELINES):
        for systems in (OUR_PIPELINES[:-1], OUR_PIPELINES[-1:]):
            for mine in find_fastest(valid, *systems):
                print(f"- {describe_ratio(peer, mine)}")
    for mixed in valid:
        if mixed.system in MIXED:
            print(f"- {describe_ratio(mixed, ours)}")
    peaks = [each.peak_mb for each in valid if each.system in ZERO3_PEERS]
    if peaks:
        print(f"- dsx's peak RSS / the leanest ZeRO-3: {ours.peak_mb / min(peaks):.3f}")
    sys.stdout.flush()
    return len(valid) == len(variants)


def measure(
    workload: str, ours: list[str], peers: list[str], rounds: int
) -> list[Variant]:
    variants = [Variant(system) for system in ours]
    variants += [each for system in peers for each in list_variants(system)]
    with tempfile.TemporaryDirectory() as folder:
        for variant in variants:
            launch(workload, variant, STEPS[workload], Path(folder))
        best = [
            each for name in (*ours, *peers) for each in find_fastest(variants, name)
        ]
        for variant in best * (rounds - 1):
            launch(workload, variant, STEPS[workload], Path(folder))
    return variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = [*STEPS, *CONTESTS, *ENTRANTS]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mixed", action="store_true", help="add dsx in bf16 and fp16")
    parser.add_argument("--chart", type=Path, help="an SVG of wide, gpt2 and deep")
    turns = parser.add_argument_group(f"for {', '.join(CONTESTS)}")
    systems = {name: None for c in CONTESTS.values() for name in (*c.ours, *c.peers)}
    turns.add_argument("--systems", nargs="+", choices=systems, help="run only these")
    turns.add_argument("--turns", type=int, help="timed steps of each system")
    args = parser.parse_args()
    if args.turns is not None and args.turns < 1:
        parser.error("--turns must be at least 1")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    ours = [*OURS, UNSHARDED_WEIGHTS, *(MIXED if args.mixed else ())]
    pipelines = list(PEER_PIPELINES) if args.peers else []
    valid, charted = [], {}
    for name in args.workloads:
        if contest := CONTESTS.get(name):
            chosen = args.systems or (systems if args.peers else contest.ours)
            valid.append(hold_contest(name, chosen, args.turns or contest.turns))
        elif name in ENTRANTS:
            valid.append(measure_link(name, args.peers, args.rounds))
        elif name == "wide-pp":
            variants = measure(name, list(OUR_PIPELINES), pipelines, args.rounds)
            valid.append(report(name, variants))
        else:
            charted[name] = measure(name, ours, args.peers, args.rounds)
            valid.append(report(name, charted[name]))
    if args.chart and charted:
        chart.draw(charted, args.chart)
    if not all(valid):
        sys.exit("dsx failed, or some losses disagree")


if __name__ == "__main__":
    main()
