"""Modules that no graph can hold, and a small network to put them in."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Odd(nn.Module):
    """Subclasses map [rows, length, WIDTH] to the same shape."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)


class Branch(Odd):
    def forward(self, x):
        return self.a(x) if x[0, 0, 0] > 0 else self.b(x).tanh()


class Item(Odd):
    def forward(self, x):
        return self.a(x) / (1 + self.b(x).abs().max().item())


class Masked(Odd):
    """Experts of one's own, the second of which gets nothing."""

    def forward(self, x):
        result = torch.zeros_like(x)
        for expert, chosen in ((self.a, x[..., 0] > 0), (self.b, x[..., 0] > 1e3)):
            if chosen.any():
                result[chosen] = expert(x[chosen])
        return result


class _NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(np.cos(ctx.saved_tensors[0].detach().numpy()))


class Foreign(Odd):
    def forward(self, x):
        return self.b(_NumpySine.apply(self.a(x)))


class _ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5 if grad.isfinite().all() else grad.nan_to_num()


class BackwardReads(Odd):
    def forward(self, x):
        return _ClippedGradient.apply(self.a(x))


class Draws(Odd):
    def forward(self, x):
        return self.a(x) * (1 + 0 * random.random())


class Remembers(Odd):
    def __init__(self):
        super().__init__()
        self.lengths, self.norm = [], nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, x):
        self.lengths.append(x.shape[1])
        return self.norm(self.a(x).mT).mT


class InPlace(Odd):
    def forward(self, x):
        x.mul_(1 + float(x.detach()[0, 0, 0] > 0))
        return self.a(x)


class Checkpointed(Odd):
    def forward(self, x):
        x = checkpoint(self.a, x, use_reentrant=False).sin()
        return checkpoint(self.b, x * x.detach().max().item(), use_reentrant=True)


class Strided(Odd):
    def forward(self, x):
        y = self.a(x)
        return y + y.as_strided(y.shape, (0, WIDTH, 1))


class _Again(torch.autograd.Function):
    """A checkpoint of one's own, whose parameters get their gradients on the side."""

    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach()
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.module(x).backward(grad)
        return None, x.grad


class Reentrant(Odd):
    def forward(self, x):
        return self.b(_Again.apply(self.a, x))


class Layer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(WIDTH), inner
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normal = self.norm(x) * 1
        x = x + self.inner(normal) + normal
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    """A layer around each of `inners`."""

    def __init__(self, *inners):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11)
        self.layers = nn.ModuleList(map(Layer, inners))

    def encode(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, tokens, labels=None):
        logits = self.head(self.encode(tokens))
        if labels is None:
            return logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make_batch(seed, rows=2, length=5):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(11, (2, rows, length), generator=generator)
    labels[:, : seed % 3] = -100
    return {"tokens": tokens, "labels": labels}
