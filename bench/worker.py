"""Runs the jobs that run.py sends, one JSON line each, and answers each with a line.

Ranks are forked from this process, which has done the imports, since those would
otherwise take a third of the benchmark's time.
"""

import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import resource
import socket
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pipelines import PIPELINES
from systems import SYSTEMS
from workloads import WORKLOADS

RANKS = 2
WARM_UP_STEPS = 2
TIME_LIMIT = 900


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


def run_rank(job: dict[str, Any], rank: int, port: int) -> None:
    """Rank 0 writes the measurements to the job's `output`."""
    with open(job["log"], "a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(DSX_CACHE_DIR=job["cache"])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload = WORKLOADS[job["workload"]]
    model = workload.build()
    flops = workload.count_matmul_flops(model, RANKS)
    step = (SYSTEMS | PIPELINES)[job["system"]](model, job["compiled"])

    times, losses = [], []
    for number in range(WARM_UP_STEPS + job["steps"]):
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
        Path(job["output"]).write_text(json.dumps(result))
    dist.destroy_process_group()


def run_job(job: dict[str, Any]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(job, r, port)) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    multiprocessing.connection.wait([rank.sentinel for rank in ranks], TIME_LIMIT)
    # Once one rank has ended, the other is either done or waits in vain.
    for rank in ranks:
        rank.join(10)
        rank.kill()
        rank.join()


def main() -> None:
    for name in ("llama", "gpt2"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    print("ready", flush=True)
    for line in sys.stdin:
        run_job(json.loads(line))
        print("done", flush=True)


if __name__ == "__main__":
    main()
