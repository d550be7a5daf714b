"""One rank of one timed run. Rank 0 writes the measurements as JSON."""

import argparse
import json
import resource
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from systems import SYSTEMS
from workloads import WORKLOADS

WARM_UP_STEPS = 2


def measure_flops() -> float:
    """This rank's rate on a 1024-square sgemm, while all ranks run one."""
    left, right, out = torch.randn(3, 1024, 1024)
    dist.barrier()
    times = []
    for _ in range(12):
        start = time.perf_counter()
        torch.mm(left, right, out=out)
        times.append(time.perf_counter() - start)
    return 2 * 1024**3 / statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload = WORKLOADS[args.workload]
    model = workload.build()
    flops = workload.count_matmul_flops(model)
    step = SYSTEMS[args.system](model, args.compile)

    times, losses = [], []
    for number in range(WARM_UP_STEPS + args.steps):
        batch = workload.batch(model, number, dist.get_rank())
        dist.barrier()
        start = time.perf_counter()
        losses.append(step(batch).item())
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    # The slowest rank's time for each step, and the largest rank's memory.
    worst = torch.tensor([peak, flops / measure_flops(), *times], dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        peak, floor, *times = worst.tolist()
        result = {
            "times": times[WARM_UP_STEPS:],
            "first_step": times[0],
            "peak_bytes": peak,
            "floor": floor,
            "losses": losses,
        }
        args.output.write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
