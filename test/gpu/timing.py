"""Times a training step of one model on one device, under each system."""

import statistics
import time

import torch

import dsx
from checks import move
from decoder import Decoder, make_batch

SYSTEMS = ("dsx", "eager", "torch.compile")
# The model's settings, the batch's shape, and the precision.
WORKLOADS = {
    "cuda": (
        {"words": 32000, "width": 2048, "heads": 16, "layers": 8},
        (4, 2048),
        "bf16",
    ),
    "cpu": ({"words": 2048, "width": 256, "heads": 4, "layers": 2}, (2, 128), None),
}
WARM_UP_STEPS, ROUNDS, STEPS_IN_A_ROUND = 2, 5, 4
RATE, MAX_NORM = 1e-4, 1.0


def _prepare(system, model, precision):
    """A function that takes a step, and returns the loss."""
    if system == "dsx":
        dsx.compile(model, precision=precision)
        optimizer = dsx.optim.AdamW(model.parameters(), RATE, max_grad_norm=MAX_NORM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    forward = torch.compile(model) if system == "torch.compile" else model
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


def measure(device, system):
    settings, shape, precision = WORKLOADS[device.type]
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
    time_steps(batches[:WARM_UP_STEPS])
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
