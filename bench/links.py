"""Times compression and overlap between two ranks that a slow link joins."""

import math
import sys
import tempfile
from pathlib import Path
from statistics import median

from variants import (
    Variant,
    agrees,
    describe_ratio,
    find_fastest,
    launch,
    list_variants,
)

STEPS = 3
# Each workload's systems, with their links. The first is exact.
ENTRANTS: dict[str, list[tuple[str, str | None]]] = {
    "gpt2-link": [
        ("dsx-gloo", "shaped"),
        ("dsx-fp8", "shaped"),
        ("dsx-zero++", "shaped"),
        ("dsx-zero0", "shaped"),
        ("dsx-zero0", "unshaped"),
        ("dsx-1bit", "shaped"),
    ],
    "wide-link": [("dsx-gloo", "shaped"), ("dsx-gloo", "unshaped"), ("dsx", None)],
}
LOSSY = ("dsx-fp8", "dsx-zero++", "dsx-1bit")


def _find_median(variant: Variant, key: str) -> float:
    return float(median(run[key] for run in variant.runs))


def _is_valid(variant: Variant, exact: Variant) -> bool:
    """Lossy systems train differently, and must only not blow up."""
    if variant.system not in LOSSY:
        return agrees(variant, exact)
    return all(math.isfinite(loss) for run in variant.runs for loss in run["losses"])


def _describe_overlap(shaped: Variant, alone: Variant) -> str:
    wire = _find_median(shaped, "sent") / _find_median(shaped, "link_rate")
    compute = median(alone.times)
    saved = wire + compute - median(shaped.times)
    return (
        f"wire {wire:.3f} s, compute {compute:.3f} s ({alone.name}): overlap saves "
        f"{saved:.3f} s, {saved / min(wire, compute):.0%} of the lesser"
    )


def _report(workload: str, ours: list[Variant], peers: list[Variant]) -> bool:
    print(f"\n## {workload}\n")
    print("| System | Step, s | Range | MB sent by a rank | Last loss |")
    print("|---|---|---|---|---|")
    for each in ours + peers:
        loss = f"{each.runs[-1]['losses'][-1]:.3f}"
        print(
            f"| {each.name} | {median(each.times):.3f} "
            f"| {min(each.times):.3f} to {max(each.times):.3f} "
            f"| {_find_median(each, 'sent') / 1e6:.1f} "
            f"| {loss if _is_valid(each, ours[0]) else 'VOID'} |"
        )
    print(f"\n- the link carries {_find_median(ours[0], 'link_rate') / 1e6:.1f} MB/s")
    if workload == "gpt2-link":
        exact, fp8, *_, unshaped, one_bit = ours
        lines = [describe_ratio(exact, fp8), describe_ratio(one_bit, unshaped)]
    else:
        lines = [_describe_overlap(ours[0], alone) for alone in ours[1:]]
    print(*(f"- {line}" for line in lines), sep="\n")
    sys.stdout.flush()
    return all(_is_valid(each, ours[0]) for each in ours + peers)


def measure_link(workload: str, peers: list[str], rounds: int) -> bool:
    """Says whether all systems ran, and the losses of the exact ones agree.

    The peers wait for the wire, which is steady, so each variant runs once.
    """
    ours = [Variant(system, link=link) for system, link in ENTRANTS[workload]]
    others = [each for peer in peers for each in list_variants(peer, link="shaped")]
    with tempfile.TemporaryDirectory() as folder:
        for variant in ours + others + ours * (rounds - 1):
            launch(workload, variant, STEPS, Path(folder))
    if any(len(each.runs) < rounds for each in ours):
        return False
    best = [each for peer in peers for each in find_fastest(others, peer)]
    return _report(workload, ours, best) and len(best) == len(peers)
