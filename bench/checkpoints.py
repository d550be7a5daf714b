"""Times how long saves hold up training, on the ranks of a torchrun.

A save's cost is what some steps take with it, less what they take without. So it
includes the cores that a background save takes from the steps beside it.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch.distributed as dist

import dsx
from workloads import WORKLOADS

STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint, on a real disk")
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    model = dsx.compile(workload.build(), zero=3)
    optimizer = dsx.optim.AdamW(model.parameters(), lr=1e-4)
    index, _ = dsx.data_shard(model)

    def run(wait: bool | None) -> tuple[float, float]:
        """The seconds inside the call, and until the steps and the save have ended."""
        dist.barrier()
        start, saving = time.perf_counter(), None
        if wait is not None:
            saving = dsx.save(args.folder, model, optimizer, wait=wait)
        called = time.perf_counter()
        for step in range(STEPS):
            model(**workload.batch(model, step, index)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if saving is not None:
            saving.result()
        return called - start, time.perf_counter() - start

    run(None)
    first = [run(wait)[0] for wait in (True, False)]
    rounds = [[run(wait) for wait in (None, True, False)] for _ in range(args.rounds)]
    for column, name in enumerate(["blocking", "wait=False"], 1):
        calls = [each[column][0] for each in rounds]
        costs = [each[column][1] - each[0][1] for each in rounds]
        if index == 0:
            print(f"{name}: the first call {first[column - 1]:.2f} s")
            print(f"{name}: in the call {describe(calls)}, in all {describe(costs)}")


def describe(seconds: list[float]) -> str:
    middle = statistics.median(seconds)
    return f"{middle:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


if __name__ == "__main__":
    main()
