"""Times a training step of one model on one device, under each system."""

import statistics
import time
from typing import NamedTuple

import torch

import dsx
from checks import move
from decoder import Decoder, make_batch


class Workload(NamedTuple):
    model: dict[str, int]
    batch: tuple[int, int]
    precision: str | None
    systems: tuple[str, ...] = ("dsx", "eager", "torch.compile")
    kind: str = "whole"


_LARGE = {"words": 32000, "width": 2048, "heads": 16, "layers": 8}
_SPARSE = {"words": 32000, "width": 1024, "heads": 8, "layers": 4, "experts": 32}
_SMALL = {"words": 2048, "width": 256, "heads": 4, "layers": 2}
_COMPILERS = ("dsx", "torch.compile")
_WITH_GRAPHS = ("dsx", "dsx, graphs", "eager", "torch.compile", "torch.compile, graphs")
# On a GPU, the last is bound by launches and the others by their matmuls.
WORKLOADS = {
    "cuda": [
        Workload(_LARGE, (4, 2048), "bf16"),
        Workload(_LARGE, (8, 1024), "bf16", _COMPILERS, "padded"),
        Workload(_LARGE, (1, 8192), "bf16", _COMPILERS, "packed"),
        Workload(_SPARSE, (4, 2048), "bf16", _COMPILERS),
        Workload(
            {"words": 2048, "width": 256, "heads": 4, "layers": 12},
            (2, 128),
            "bf16",
            _WITH_GRAPHS,
        ),
    ],
    "cpu": [
        Workload(_SMALL, (2, 128), None),
        Workload(_SMALL, (2, 128), None, _COMPILERS, "padded"),
        Workload(_SMALL, (1, 256), None, _COMPILERS, "packed"),
        Workload(_SMALL | {"experts": 4}, (2, 128), None, ("dsx", "eager")),
    ],
}
ROUNDS, STEPS_IN_A_ROUND = 5, 4
RATE, MAX_NORM = 1e-4, 1.0


def _prepare(system, model, precision):
    """A function that takes a step, and returns the loss."""
    graphs, system = system.endswith(", graphs"), system.removesuffix(", graphs")
    if system == "dsx":
        dsx.compile(model, precision=precision, cuda_graphs=graphs)
        optimizer = dsx.optim.AdamW(model.parameters(), RATE, max_grad_norm=MAX_NORM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    mode = "reduce-overhead" if graphs else None
    forward = torch.compile(model, mode=mode) if system == "torch.compile" else model
    device = next(model.parameters()).device

    def step(batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=bool(precision)):
            loss = forward(**batch)
        loss.backward()
        if system != "dsx":
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def measure(device, system, number):
    settings, shape, precision, _, kind = WORKLOADS[device.type][number]
    step = _prepare(system, Decoder(**settings).to(device), precision)
    # A part of the vocabulary, so that there is something to learn.
    batches = [
        move(make_batch(*shape, seed, 256, kind), device)
        for seed in range(STEPS_IN_A_ROUND)
    ]

    def time_steps(some):
        start = time.perf_counter()
        loss = [step(batch).detach() for batch in some][-1].item()
        return (time.perf_counter() - start) / len(some), loss

    first, _ = time_steps(batches[:1])
    time_steps(batches)
    times, losses = zip(*(time_steps(batches) for _ in range(ROUNDS)), strict=True)
    return {
        "first": first,
        "step": statistics.median(times),
        "spread": (min(times), max(times)),
        "loss": losses[-1],
        "bytes": torch.cuda.max_memory_allocated(device)
        if device.type == "cuda"
        else 0,
    }
