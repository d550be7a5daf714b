"""What `reproducible=True` and `detect_anomaly=True` cost in time, memory and traffic.

    torchrun --standalone --nproc-per-node 2 bench/safeguards.py

One job holds the same model three times, and they take single steps in a shuffled
order. A ratio is the median of the turns' ratios. Run nothing else meanwhile.
"""

import argparse
import random
import time
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any

import torch
import torch.distributed as dist

import dsx
from systems import LEARNING_RATE, MAX_NORM
from workloads import WORKLOADS

OPTIONS = ("default", "reproducible", "detect_anomaly")
WARM_UP_STEPS = 2


def start(args: argparse.Namespace, option: str) -> tuple[Any, Callable[[int], float]]:
    """The model, and a function from a step's number to its loss."""
    workload = WORKLOADS[args.workload]
    options = {"zero": args.zero} | ({} if option == "default" else {option: True})
    model = dsx.compile(workload.build(), **options)
    optimizer = dsx.optim.AdamW(
        model.parameters(), lr=LEARNING_RATE, max_grad_norm=MAX_NORM
    )
    first = dsx.data_shard(model)[0] * args.micro_batches

    def step(number: int) -> float:
        shards = range(first, first + args.micro_batches)
        batches = [workload.batch(model, number, shard) for shard in shards]
        loss = dsx.forward_backward(model, batches)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss)

    return model, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--zero", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, default=4, help="of a rank")
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs = {option: start(args, option) for option in OPTIONS}
    times: dict[str, list[float]] = {option: [] for option in OPTIONS}
    losses, shuffler = {}, random.Random(0)
    for number in range(WARM_UP_STEPS + args.turns):
        for option in shuffler.sample(OPTIONS, len(OPTIONS)):
            dist.barrier()
            began = time.perf_counter()
            losses[option] = runs[option][1](number)
            dist.barrier()
            times[option] += [time.perf_counter() - began] * (number >= WARM_UP_STEPS)
    if dist.get_rank() > 0:
        return
    print("| Option | Step, s | Ratio | Quartiles | Gradients, MB | Sent, MB | Loss |")
    print("|---|---|---|---|---|---|---|")
    for option, (model, _) in runs.items():
        ratios = [a / b for a, b in zip(times[option], times["default"], strict=True)]
        low, middle, high = quantiles(ratios, method="inclusive")
        held = dsx.explain(model).gradient_bytes
        print(
            f"| {option} | {median(times[option]):.3f} | {middle:.3f} "
            f"| {low:.3f} to {high:.3f} | {held / 1e6:.0f} "
            f"| {dsx.metrics(model)['bytes_sent'] / 1e6:.0f} | {losses[option]:.5f} |"
        )


if __name__ == "__main__":
    main()
