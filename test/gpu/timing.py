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


_WITH_GRAPHS = ("dsx", "dsx, graphs", "eager", "torch.compile", "torch.compile, graphs")
# On a GPU, the first is bound by its products and the second by launches.
WORKLOADS = {
    "cuda": [
        Workload(
            {"words": 32000, "width": 2048, "heads": 16, "layers": 8}, (4, 2048), "bf16"
        ),
        Workload(
            {"words": 2048, "width": 256, "heads": 4, "layers": 12},
            (2, 128),
            "bf16",
            _WITH_GRAPHS,
        ),
    ],
    "cpu": [
        Workload({"words": 2048, "width": 256, "heads": 4, "layers": 2}, (2, 128), None)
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
    settings, shape, precision, _ = WORKLOADS[device.type][number]
    step = _prepare(system, Decoder(**settings).to(device), precision)
    # A part of the vocabulary, so that there is something to learn.
    batches = [
        move(make_batch(*shape, seed, 256), device) for seed in range(STEPS_IN_A_ROUND)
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
