"""What scripts/gpu-check runs once it has built the runtime.

Usage: report.py cuda|cpu START, where START is the script's own, in Unix time.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import os
import sys
import time
import warnings

import torch

import batch_checks
import checks
import dense_checks
import eager_checks
import expert_checks
import library_checks
import method_checks
import safeguard_checks
import timing
from eager import get_rank
from kernel_checks import check_norms
from launch import launch

# Seconds from the start, by which the checks and then the timings must be over.
# Without a GPU no time is rented, and they only end a hang.
DEADLINES = {"cuda": (300, 540), "cpu": (1800, 2400)}


# Ways to have NCCL take two ranks on one GPU: its own, from release 2.30 on, and that
# of making them look like two hosts.
SHARINGS = [
    {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"},
    {"NCCL_HOSTID": "dsx-rank-{rank}", "NCCL_IB_DISABLE": "1"},
]
SHARING_SECONDS = 40


def run_on_device(kind, variables, function, *args):
    os.environ.update({k: v.format(rank=get_rank()) for k, v in variables.items()})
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


def count_cached():
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def find_sharing(run_on_two_ranks):
    """The variables under which NCCL joins two ranks on one GPU, if any do."""
    for sharing in SHARINGS:
        variables, name = sharing | {"NCCL_SOCKET_IFNAME": "lo"}, next(iter(sharing))
        try:
            run_on_two_ranks(variables, checks.check_nccl_joins)
        except AssertionError as error:
            print(f"With {name}, NCCL fails: {str(error).strip().splitlines()[-1]}")
            continue
        print(f"Two ranks share the GPU over real NCCL, by {name}.")
        return variables
    print("Two ranks talk through the host instead; NCCL runs only on one rank.")
    return {}


def list_checks(gpus, has_nccl):
    """The ranks, the check and its arguments. The longest come first."""
    jobs = [(1, checks.check_ops, part, 3) for part in range(3)]
    if has_transformers := importlib.util.find_spec("transformers"):
        names = ("t5", "gpt2", "llama", "bert", "resnet")
        jobs += [(1, checks.check_training, name, {}) for name in names]
    else:
        print("Without transformers, only dsx's own small model is trained.")
    jobs += [(2, checks.check_training, "decoder", {"zero": z}) for z in (0, 2, 3)]
    # Two axes, each on its stream.
    jobs.append((4, checks.check_training, "decoder", {"zero": 3, "tp": 2}))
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
        (1, batch_checks.check_masks),
        (1, batch_checks.check_dropout_in_documents),
        (1, batch_checks.check_token_scores, {}),
        *((ranks, batch_checks.check_batches, o) for ranks, o in batch_checks.LAYOUTS),
        *((n, expert_checks.check_experts, o) for n, o in expert_checks.LAYOUTS),
        (1, check_norms),
        *((2, dense_checks.check_accumulation, o) for o in dense_checks.LAYOUTS),
        *method_checks.CHECKS,
        *safeguard_checks.CHECKS,
        (2, checks.check_masked_ring),
        *((2, check) for check in eager_checks.ON_DOUBLES + library_checks.CHECKS),
        (1, checks.check_dropout),
    ]
    if gpus and torch.cuda.get_device_capability() >= (8, 9):
        jobs.append((1, checks.check_fp8_matmul))
        jobs.append((2, dense_checks.check_fp8_output_layer, 9000))
    if has_nccl or not gpus:
        jobs += [(2, check) for check in eager_checks.WITH_PROCESS_GROUP]
    if has_nccl:
        jobs.append((2, checks.check_abort))
    if gpus:
        # Ranks that talk through the host wait for the GPU at each collective.
        ranks, options = 1 + has_nccl, {"zero": 3, "precision": "fp16"}
        jobs += [
            (ranks, checks.check_no_waiting, options, forbid_waiting),
            (ranks, checks.check_side_stream, {"zero": 3}),
            (1, dense_checks.check_results_in_place),
            (1, dense_checks.check_growing_lengths, count_cached),
            (1, checks.check_host_tensors),
            (1, checks.check_default_device),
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


def run_ranks(kind, seconds, ranks, variables, function, *args):
    # A process that may have touched CUDA cannot be forked.
    settings = {"timeout": seconds, "fork": kind == "cpu"}
    return launch(ranks, run_on_device, kind, variables, function, *args, **settings)


def run_job(kind, variables, deadline, ranks, function, *args):
    """Returns what rank 0 does, or else the failure. Says how it went."""
    start = time.time()
    try:
        assert start < deadline, "there was no time left to start it"
        result = run_ranks(kind, deadline - start, ranks, variables, function, *args)[0]
    except AssertionError as error:
        result = error
    failed = isinstance(result, AssertionError)
    given = " ".join(str(arg) for arg in args if not callable(arg))
    line = f"{time.time() - start:4.0f} s  {function.__name__} {given}, ranks: {ranks}"
    print(f"FAILED {line}\n{result}" if failed else f"ok     {line}")
    return result


def run_checks(kind, gpus, deadline):
    variables = {}
    if gpus == 1:
        variables = find_sharing(functools.partial(run_ranks, kind, SHARING_SECONDS, 2))
    jobs = list_checks(gpus, has_nccl=gpus > 1 or bool(variables))
    workers = min(max(len(os.sched_getaffinity(0)) * 2 // 3, 2), 10)
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        results = pool.map(lambda job: run_job(kind, variables, deadline, *job), jobs)
        return sum(isinstance(result, AssertionError) for result in results)


def run_timings(kind, deadline, number):
    workload = timing.WORKLOADS[kind][number]
    results = {
        s: run_job(kind, {}, deadline, 1, timing.measure, s, number)
        for s in workload.systems
    }
    rows = {name: row for name, row in results.items() if isinstance(row, dict)}
    print("Model {0}, {4} batch {1}, precision {2}".format(*workload))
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
    checks_end, timings_end = (start + seconds for seconds in DEADLINES[kind])
    failures = run_checks(kind, gpus, checks_end)
    print("==> Timing")
    for number in range(len(timing.WORKLOADS[kind])):
        failures += run_timings(kind, timings_end, number)
    print(f"==> {failures} failures on {where}, in {time.time() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
