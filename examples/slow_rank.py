"""Names the rank whose data comes late.

torchrun --standalone --nproc-per-node 2 slow_rank.py
"""

import time

import torch
from torch import nn

import dsx

model = dsx.compile(nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 1)), zero=3)
optimizer = dsx.optim.AdamW(model.parameters())
index, count = dsx.data_shard(model)


def load_batch() -> torch.Tensor:
    """The last rank has a slow disk."""
    time.sleep(0.12 if index == count - 1 else 0.1)
    return torch.randn(8, 16)


for step in range(1, 21):
    model(load_batch()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if index == 0 and step % 5 == 0:
        figures = dsx.metrics(model)
        line = f"step {step}: waited {figures['wait_time']:.3f} s"
        if "slow_rank" in figures:
            line += f"; rank {figures['slow_rank']} works {figures['slowdown']:.2f}"
            line += " times as long as the others"
        print(line)
