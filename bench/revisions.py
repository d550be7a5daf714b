"""Times this dsx and another, which take single steps in a shuffled order.

python bench/revisions.py /other/checkout/.venv/bin/python --workloads deep
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import time
from statistics import median, quantiles
from typing import Any

from variants import RANKS, WARM_UP_STEPS
from workloads import WORKLOADS

# By the last word of a workload's name. Any other runs at ZeRO-3.
_OPTIONS: dict[str, dict[str, Any]] = {
    axis: {axis: RANKS} for axis in ("pp", "tp", "sp", "ep")
}
_OPTIONS["link"] = {"zero": 3, "transport": "gloo"}


def serve(name: str) -> None:
    """Takes a step for each line of input, and prints its seconds and its loss."""
    import torch

    import dsx

    torch.set_num_threads(1)
    workload = WORKLOADS[name]
    options = _OPTIONS.get(name.rpartition("-")[2], {"zero": 3})
    model = dsx.compile(workload.build(), **options)
    optimizer = dsx.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)
    for step, _ in enumerate(sys.stdin):
        batch = workload.batch(model, step, dsx.data_shard(model)[0])
        torch.distributed.barrier()
        start = time.perf_counter()
        if "pp" in options:
            rows = [
                {k: v[n : n + 1] for k, v in batch.items()}
                for n in range(workload.rows)
            ]
            loss = dsx.forward_backward(model, rows)
        else:
            loss = model(**batch).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - start, loss.item(), flush=True)


def start(command: list[str], variables: dict[str, str]) -> list[subprocess.Popen[str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    common |= {"WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    return [
        subprocess.Popen(
            command,
            env=os.environ
            | variables
            | {k: str(v) for k, v in (common | {"RANK": n, "LOCAL_RANK": n}).items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for n in range(RANKS)
    ]


def take_step(ranks: list[subprocess.Popen[str]]) -> tuple[float, float]:
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    lines = (rank.stdout.readline().split() for rank in ranks if rank.stdout)
    seconds, losses = zip(*lines, strict=True)
    return max(map(float, seconds)), float(losses[0])


def compare(other: str, name: str, seconds: float) -> None:
    pythons = sys.executable, other
    jobs = [start([python, __file__, "--serve", name], {}) for python in pythons]
    firsts = [[take_step(job)[0] for _ in range(WARM_UP_STEPS)][0] for job in jobs]  # noqa: RUF015
    times: list[list[float]] = [[], []]
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        steps = {n: take_step(jobs[n]) for n in random.sample((0, 1), 2)}
        if abs(steps[0][1] - steps[1][1]) > 1e-3 * steps[1][1]:
            sys.exit(f"the losses differ: {steps}")
        for number, (took, _) in steps.items():
            times[number].append(took)
    for rank in (rank for job in jobs for rank in job):
        assert rank.stdin is not None
        rank.stdin.close()
    for rank in (rank for job in jobs for rank in job):
        rank.wait()
    low, middle, high = quantiles(a / b for a, b in zip(*times, strict=True))
    print(
        f"{name}: {median(times[0]):.4f} s beside {median(times[1]):.4f} s; the ratio "
        f"is {middle:.3f} ({low:.3f} to {high:.3f} in half of {len(times[0])} turns); "
        f"the first step took {firsts[0]:.1f} s beside {firsts[1]:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", nargs="?", help="the Python that has the other dsx")
    parser.add_argument("--workloads", nargs="+", default=["wide", "gpt2", "deep"])
    parser.add_argument("--seconds", type=float, default=90, help="for each workload")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return serve(given.serve)
    if not given.other:
        parser.error("name the other Python")
    for name in given.workloads:
        compare(given.other, name, given.seconds)


if __name__ == "__main__":
    main()
