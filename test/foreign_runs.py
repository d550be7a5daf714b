"""A small run for other libraries to save, and for dsx to continue."""

import os

import torch
from torch import nn

from eager import count_ranks, get_rank

ROWS, BEFORE, AFTER = 6, 3, 3
# A large eps keeps Adam from magnifying the rounding of tiny gradients.
ADAM = {"lr": 0.02, "eps": 1e-3, "betas": (0.8, 0.95), "weight_decay": 0.1}


class Network(nn.Module):
    """Has a tie, a frozen layer, a buffer, and sizes that need padding."""

    def __init__(self, seed=0, width=7):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.up, self.down = nn.Linear(width, 13), nn.Linear(13, width)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(width).bfloat16().float())

    def forward(self, ids):
        x = self.frozen(self.embed(ids))
        x = x + self.shift.to(x.dtype)
        logits = self.head(x + self.down(self.up(x).tanh()))
        return nn.functional.cross_entropy(logits.float(), (3 * ids + 1) % 11)


def list_groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    return [{"params": matrices}, {"params": others, "lr": 0.05, "weight_decay": 0.0}]


def make_batch(step, place=None):
    index, count = place or (get_rank(), count_ranks())
    generator = torch.Generator().manual_seed(step)
    return torch.randint(11, (ROWS, 4), generator=generator)[index::count].flatten()


def train(model, optimizer, steps, place=None):
    losses = []
    for step in steps:
        loss = model(make_batch(step, place))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_eagerly(steps):
    model = Network()
    optimizer = torch.optim.AdamW(list_groups(model), **ADAM)
    return model, optimizer, train(model, optimizer, range(steps), (0, 1))


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
