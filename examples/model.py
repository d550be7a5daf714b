"""Writes model.mlir for a network small enough to read: docs/ir.md goes through it."""

import torch
from torch import nn

import dsx


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(64, 256, bias=False)
        self.second = nn.Linear(256, 64, bias=False)
        self.third = nn.Linear(64, 256, bias=False)
        self.head = nn.Linear(256, 16, bias=False)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        for layer in (self.first, self.second, self.third):
            x = torch.tanh(layer(x))
        return nn.functional.cross_entropy(self.head(x), labels)


batch = {"x": torch.randn(8, 64), "labels": torch.randint(16, (8,))}
dsx.export(Classifier(), batch, "model.mlir")
