"""Runs the jobs that run.py sends, one JSON line each, and answers each with a line.

Ranks are forked from this process, which has done the imports, since those would
otherwise take a third of the benchmark's time. A job with an `address` is answered at
once, and its ranks take a step whenever they are asked to there.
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
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from muon import MUONS
from network import Cable, count_sent
from pipelines import PIPELINES
from splits import SPLITS
from systems import SYSTEMS
from variants import RANKS, WARM_UP_STEPS
from workloads import WORKLOADS

TIME_LIMIT = 1800
FORK = multiprocessing.get_context("fork")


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


def measure_link() -> float:
    """The bytes a second that leave a rank, while both send. In Gloo's all-to-all
    they would take turns."""
    message, arrived = torch.zeros(2, 64 << 20, dtype=torch.uint8)
    peer, rates = 1 - dist.get_rank(), []
    for _ in range(3):
        dist.barrier()
        sent, start = count_sent(), time.perf_counter()
        receipt = dist.irecv(arrived, peer)
        dist.send(message, peer)
        assert receipt is not None
        receipt.wait()
        dist.barrier()
        rates.append((count_sent() - sent) / (time.perf_counter() - start))
    return max(rates)


def measure_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_libraries(job: dict[str, Any]) -> int:
    """The peak before there are any tensors, with the system's own modules loaded."""
    name = job["system"].partition("-")[0]
    modules = {"dsx": "dsx.optim", "deepspeed": name}
    importlib.import_module(modules.get(name, "torch.distributed.fsdp"))
    return measure_peak()


def start_rank(
    job: dict[str, Any], rank: int, port: int
) -> tuple[Callable[[int], tuple[float, float]], float]:
    """A function from a step's number to its loss and time, and a step's FLOPs."""
    with open(job["log"], "a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(
        DSX_CACHE_DIR=job["cache"], TORCHINDUCTOR_CACHE_DIR=job["cache"] + "-inductor"
    )
    if job["link"]:
        job["cable"].enter(rank)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload = WORKLOADS[job["workload"]]
    model = workload.build()
    flops = statistics.mean(
        workload.count_matmul_flops(model, workload.batch(model, number, rank), RANKS)
        for number in range(16)
    )
    step = (SYSTEMS | PIPELINES | SPLITS | MUONS)[job["system"]](model, job["compiled"])
    shard = 0 if workload.shares_batch else rank
    if job["system"].startswith("dsx"):
        shard, _ = importlib.import_module("dsx").data_shard(model)

    def time_step(number: int) -> tuple[float, float]:
        batch = workload.batch(model, number, shard)
        dist.barrier()
        start = time.perf_counter()
        return step(batch).item(), time.perf_counter() - start

    return time_step, flops


def serve_rank(job: dict[str, Any], rank: int, port: int) -> None:
    """Sleeps until it is sent a step's number, and answers with its measurements."""
    asker = multiprocessing.connection.Client(job["address"])
    # The connection then closes only with the process, whose end it reports.
    os.dup(asker.fileno())
    base = measure_libraries(job)
    time_step, flops = start_rank(job, rank, port)
    floor = flops / measure_flops()
    while True:
        cpu, start = time.process_time(), time.perf_counter()
        if (number := asker.recv()) is None:
            break
        answer = {
            "idle_cpu": time.process_time() - cpu,
            "idle_seconds": time.perf_counter() - start,
            "floor": floor,
            "base_bytes": base,
        }
        answer["loss"], answer["seconds"] = time_step(number)
        asker.send(answer | {"peak_bytes": measure_peak()})
    dist.destroy_process_group()


def run_rank(job: dict[str, Any], rank: int, port: int) -> None:
    """Rank 0 writes the measurements to the job's `output`."""
    time_step, flops = start_rank(job, rank, port)
    steps = [time_step(number) for number in range(WARM_UP_STEPS)]
    sent = count_sent()
    steps += [time_step(WARM_UP_STEPS + number) for number in range(job["steps"])]
    sent = count_sent() - sent
    losses, times = zip(*steps, strict=True)
    peak = measure_peak()
    link_rate = measure_link() if job["link"] else None

    # The slowest rank's time for each step, and the largest rank's memory.
    worst = torch.tensor([peak, flops / measure_flops(), *times], dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        peak, floor, *slowest = worst.tolist()
        result = {
            "times": slowest[WARM_UP_STEPS:],
            "first_step": slowest[0],
            "peak_bytes": peak,
            "floor": floor,
            "losses": losses,
            "sent": sent / job["steps"],
            "link_rate": link_rate,
        }
        Path(job["output"]).write_text(json.dumps(result))
    dist.destroy_process_group()


def run_job(job: dict[str, Any]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if job["link"]:
        job["cable"] = Cable(shaped=job["link"] == "shaped")
    target = serve_rank if "address" in job else run_rank
    ranks = [FORK.Process(target=target, args=(job, r, port)) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    multiprocessing.connection.wait([rank.sentinel for rank in ranks], TIME_LIMIT)
    # Once one rank has ended, the other is either done or waits in vain.
    for rank in ranks:
        rank.join(10)
        rank.kill()
        rank.join()
    if job["link"]:
        job["cable"].close()


def main() -> None:
    for name in ("llama", "gpt2", "mistral", "mixtral"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    print("ready", flush=True)
    for line in sys.stdin:
        if "address" in (job := json.loads(line)):
            FORK.Process(target=run_job, args=(job,)).start()
        else:
            run_job(job)
        print("done", flush=True)


if __name__ == "__main__":
    main()
