"""What scripts/gpu-check runs once it has built the runtime.

Usage: report.py cuda|cpu START, where START is the script's own, in Unix time.
"""

import concurrent.futures
import contextlib
import importlib.util
import os
import sys
import time
import warnings

import torch

import checks
import timing
from eager import get_rank
from launch import launch

# Seconds from the start, by which the checks and then the timings must be over.
CHECKS_END, TIMINGS_END = 300, 540


def run_on_device(kind, function, *args):
    device = torch.device("cpu")
    if kind == "cuda":
        device = torch.device("cuda", get_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
        # The oracle's convolutions have all their bits.
        torch.backends.cudnn.allow_tf32 = False
    warnings.filterwarnings("ignore", "dsx is slow here")
    torch.manual_seed(0)
    return function(device, *args)


@contextlib.contextmanager
def forbid_waiting():
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


def list_checks(gpus):
    """The ranks, the check and its arguments. The longest come first."""
    jobs = [(1, checks.check_ops, part, 3) for part in range(3)]
    if has_transformers := importlib.util.find_spec("transformers"):
        names = ("t5", "gpt2", "llama", "bert", "resnet")
        jobs += [(1, checks.check_training, name, {}) for name in names]
    else:
        print("Without transformers, only dsx's own small model is trained.")
    jobs += [(2, checks.check_training, "decoder", {"zero": z}) for z in (0, 2, 3)]
    jobs += [(2, checks.check_training, *split) for split in checks.SPLITS]
    jobs += [
        (1, checks.check_parking),
        (2, checks.check_training, "decoder", checks.OFFLOAD),
    ]
    jobs += [(2, checks.check_compression, *case) for case in checks.LOSSY]
    jobs += [
        (2, checks.check_micro_batches, {"zero": 3}),
        (2, checks.check_micro_batches, {"pp": 2, "schedule": "zbv"}),
        (2, checks.check_precision, {"zero": 3, "precision": "fp16"}),
        (1, checks.check_precision, {"precision": "bf16"}),
        (1, checks.check_loop_nests),
        (1, checks.check_attention),
        (1, checks.check_long_attention),
        (2, checks.check_masked_ring),
        (1, checks.check_dropout),
    ]
    if gpus and torch.cuda.get_device_capability() >= (8, 9):
        jobs.append((1, checks.check_fp8_matmul))
    if gpus:
        # Ranks that share a GPU wait for it at each collective.
        ranks, options = min(gpus, 2), {"zero": 3, "precision": "fp16"}
        jobs += [
            (ranks, checks.check_no_waiting, options, forbid_waiting),
            (ranks, checks.check_side_stream, {"zero": 3}),
            (1, checks.check_host_tensors),
            (1, checks.check_nccl_alone),
            (1, checks.check_dropout_in_graphs),
            (1, checks.check_long_attention_in_graphs),
        ]
        jobs += [
            (ranks, checks.check_graphs, name, options)
            for ranks, name, options in checks.REPLAYS
            if has_transformers or name != "resnet"
        ]
    return jobs


def run_job(kind, deadline, ranks, function, *args):
    """Returns what rank 0 does, or else the failure. Says how it went."""
    start = time.time()
    try:
        assert start < deadline, "there was no time left to start it"
        # A process that may have touched CUDA cannot be forked.
        settings = {"timeout": deadline - start, "fork": kind == "cpu"}
        result = launch(ranks, run_on_device, kind, function, *args, **settings)[0]
    except AssertionError as error:
        result = error
    failed = isinstance(result, AssertionError)
    given = " ".join(str(arg) for arg in args if not callable(arg))
    line = f"{time.time() - start:4.0f} s  {function.__name__} {given}, ranks: {ranks}"
    print(f"FAILED {line}\n{result}" if failed else f"ok     {line}")
    return result


def run_checks(kind, gpus, deadline):
    workers = min(max(len(os.sched_getaffinity(0)) * 2 // 3, 2), 10)
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        results = pool.map(lambda job: run_job(kind, deadline, *job), list_checks(gpus))
        return sum(isinstance(result, AssertionError) for result in results)


def run_timings(kind, deadline, number):
    workload = timing.WORKLOADS[kind][number]
    results = {
        s: run_job(kind, deadline, 1, timing.measure, s, number)
        for s in workload.systems
    }
    rows = {name: row for name, row in results.items() if isinstance(row, dict)}
    print("Model {}, batch {}, precision {}".format(*workload))
    print(f"{'':22}  step, ms (least, most)   first step, s    loss   peak GiB")
    for name, row in rows.items():
        least, most = (1000 * seconds for seconds in row["spread"])
        peak = f"{row['bytes'] / 2**30:.2f}" if row["bytes"] else "-"
        print(
            f"{name:22} {1000 * row['step']:7.1f} ({least:6.1f}, {most:6.1f})"
            f"{row['first']:15.1f} {row['loss']:8.3f} {peak:>10}"
        )
    losses = [row["loss"] for row in rows.values()]
    agree = all(abs(loss / losses[0] - 1) < 0.02 for loss in losses)
    if not agree:
        print("FAILED the losses differ by more than 2%, so the times are void")
    return len(results) - len(rows) + (not agree)


def main():
    kind, start = sys.argv[1], float(sys.argv[2])
    gpus = torch.cuda.device_count() if kind == "cuda" else 0
    where = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "the CPU, no GPU"
    print(f"Built in {time.time() - start:.0f} s")
    print(f"==> Checking on {where}, with PyTorch {torch.__version__}")
    if gpus == 1:
        print("With one GPU, two ranks talk through the host; NCCL runs only alone.")
    failures = run_checks(kind, gpus, start + CHECKS_END)
    print("==> Timing")
    for number in range(len(timing.WORKLOADS[kind])):
        failures += run_timings(kind, start + TIMINGS_END, number)
    print(f"==> {failures} failures on {where}, in {time.time() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
