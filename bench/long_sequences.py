"""Measures what a memory budget saves and costs on one long sequence, on one rank.

Models with and without it take turns. Activation memory is the peak of resident memory
in a step, over what is resident once dsx has freed its frames and its arena.
"""

import argparse
import re
import statistics
import time
from pathlib import Path

import dsx
from dsx.model.engine import get_engine
from dsx.native import memory
from workloads import LONG


def read_mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="1700MiB")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    models = [dsx.compile(LONG.build(), memory_budget=b) for b in (None, args.budget)]
    batch = LONG.batch(models[0], 0, 0)
    seconds: list[list[float]] = [[], []]
    peaks, losses = [], []
    for model in models:
        dsx.forward_backward(model, [batch])
    for model in models:
        get_engine(model, "explain").release_working_memory()
    for model in models:
        memory.release_freed()
        Path("/proc/self/clear_refs").write_text("5")
        before = read_mebibytes("VmRSS")
        model.zero_grad()
        losses.append(float(dsx.forward_backward(model, [batch])))
        peaks.append(read_mebibytes("VmHWM") - before)
        get_engine(model, "explain").release_working_memory()
    for turn in range(args.rounds + 1):
        for model, own in zip(models, seconds, strict=True):
            model.zero_grad()
            start = time.perf_counter()
            dsx.forward_backward(model, [batch])
            # The first turn faults the pages in again.
            own += [time.perf_counter() - start] * (turn > 0)
    for name, peak, own, loss in zip(
        ("none", args.budget), peaks, seconds, losses, strict=True
    ):
        spread = f"{min(own):.2f} to {max(own):.2f}"
        taken = f"{statistics.median(own):.2f} s ({spread})"
        print(f"budget {name}: {peak:.0f} MiB, {taken}, loss {loss:.5f}")
    ratios = [after / before for before, after in zip(*seconds, strict=True)]
    memory_cut, time_ratio = peaks[0] / peaks[1], statistics.median(ratios)
    print(f"{memory_cut:.2f} times less memory, {time_ratio:.3f} of the time")


if __name__ == "__main__":
    main()
