"""Finds the line at which one bad sample turns a step to NaN, and trains on without it.

torchrun --standalone --nproc-per-node 2 first_nan.py
"""

import torch
from torch import nn

import dsx


class Normalize(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / x.abs().sum(-1, keepdim=True)


torch.manual_seed(0)
layers = nn.Linear(16, 32, bias=False), Normalize(), nn.Tanh(), nn.Linear(32, 1)
model = dsx.compile(nn.Sequential(*layers), zero=3, detect_anomaly=True)
optimizer = dsx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
index, count = dsx.data_shard(model)
torch.manual_seed(index)

for step in range(5):
    batches = torch.randn(4, 8, 16)
    if step == 3 and index == count - 1:
        batches[2, 5] = 0
    pairs = [(x, x.mean(-1, keepdim=True)) for x in batches]
    loss = dsx.forward_backward(model, pairs, nn.functional.mse_loss)
    try:
        optimizer.step()
        outcome = f"loss {loss.item():.4f}"
    except dsx.AnomalyError as error:
        outcome = str(error)
    optimizer.zero_grad()
    if index == 0:
        print(f"step {step}: {outcome}")
