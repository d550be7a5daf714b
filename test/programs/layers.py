"""The layers of random models. Each maps [rows, length, width] to the same shape.

`SETTINGS` lists, for each keyword of a layer, the values that it is drawn from. The
first is the plainest, which shrinking tries.
"""

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import dsx

NO_YES = (False, True)
ACTIVATIONS = {
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "softplus": F.softplus,
    "softmax": lambda x: x.softmax(-1),
}


class Mlp(nn.Module):
    SETTINGS = (
        ("hidden", (8, 1, 3, 7, 13, 32, 33)),
        ("activation", tuple(ACTIVATIONS)),
        ("gate", (None, None, "apart", "fused", "interleaved")),
        ("bias", NO_YES),
        ("form", ("linear", "linear", "flat", "transposed", "adapter", "normed")),
    )

    def __init__(self, width, hidden, activation, gate, bias, form):
        super().__init__()
        self.activation, self.gate, self.form = activation, gate, form
        fused = gate in ("fused", "interleaved")
        self.up = nn.Linear(width, hidden * (1 + fused), bias)
        self.beside = nn.Linear(width, hidden, bias) if gate == "apart" else None
        self.down = nn.Linear(hidden, width, bias)
        if form == "adapter":
            self.up.requires_grad_(False)
            self.a = nn.Parameter(torch.randn(width, 2) / width)
            self.b = nn.Parameter(torch.randn(2, self.up.out_features))

    def forward(self, x, mask, memory):
        shape = x.shape
        if self.form == "flat":
            x = x.reshape(-1, shape[-1])
        if self.form == "normed":
            y = F.linear(x, F.normalize(self.up.weight, dim=1), self.up.bias)
        else:
            y = self.up(x)
        if self.form == "adapter":
            y = y + x @ self.a @ self.b
        gate = None if self.beside is None else self.beside(x)
        if self.gate == "fused":
            y, gate = y.chunk(2, -1)
        elif self.gate == "interleaved":
            y, gate = y[..., ::2], y[..., 1::2]
        y = ACTIVATIONS[self.activation](y)
        y = y if gate is None else y * gate
        if self.form == "transposed":
            return y @ self.up.weight[: y.shape[-1]]
        return self.down(y).view(shape)


class Attention(nn.Module):
    SETTINGS = (
        ("groups", (2, 1, 3, 5)),
        ("repeats", (1, 1, 2, 3)),
        ("size", (4, 2, 6)),
        ("projection", ("apart", "fused", "by_group", "cross")),
        ("written", (False, False, False, True)),
        ("order", (None, "causal", "causal", "window")),
        ("padding", NO_YES),
        ("position", (None, None, "rotary", "slopes", "norm")),
        ("bias", NO_YES),
    )

    def __init__(self, width, groups, repeats, size, projection, bias, **rest):
        super().__init__()
        self.groups, self.repeats, self.size = groups, repeats, size
        self.projection = projection
        vars(self).update(rest)
        heads = groups * repeats
        self.widths = [heads * size, groups * size, groups * size]
        if projection in ("fused", "by_group"):
            self.qkv = nn.Linear(width, sum(self.widths), bias)
        else:
            self.q, self.k, self.v = (nn.Linear(width, n, bias) for n in self.widths)
        self.out = nn.Linear(heads * size, width, bias)
        if self.position == "slopes":
            self.slopes = nn.Parameter(torch.rand(heads, 1, 1) / 4)
        elif self.position == "norm":
            self.norm = nn.RMSNorm(size, eps=0.1)

    def project(self, x, memory):
        if self.projection == "fused":
            parts = self.qkv(x).split(self.widths, -1)
        elif self.projection == "by_group":
            grouped = self.qkv(x).unflatten(-1, (self.groups, -1))
            sizes = [n // self.groups for n in self.widths]
            parts = [part.flatten(2) for part in grouped.split(sizes, -1)]
        else:
            source = memory if self.projection == "cross" else x
            parts = self.q(x), self.k(source), self.v(source)
        return [p.unflatten(-1, (-1, self.size)).transpose(1, 2) for p in parts]

    def rotate(self, x):
        speeds = 0.3 ** torch.arange(self.size // 2, dtype=x.dtype)
        angles = (torch.arange(x.shape[2])[:, None] * speeds).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(self, x, mask, memory):
        q, k, v = self.project(x, memory)
        if self.position == "rotary":
            q, k = self.rotate(q), self.rotate(k)
        elif self.position == "norm":
            q, k = self.norm(q), self.norm(k)
        keys = torch.arange(k.shape[2])
        distance = torch.arange(q.shape[2])[:, None] - keys
        seen = None if self.order is None else distance >= 0
        # Every query sees the first key, so that none is left without any.
        if self.order == "window":
            seen = seen & ((distance < 3) | (keys == 0))
        padded = self.padding and self.projection != "cross"
        if padded:
            seen = mask[:, None, None] if seen is None else seen & mask[:, None, None]
        added = seen
        if self.position == "slopes":
            added = -self.slopes * distance.abs()
            added = added if seen is None else added.masked_fill(~seen, -torch.inf)
        if self.written:
            k, v = (each.repeat_interleave(self.repeats, 1) for each in (k, v))
            scores = q @ k.mT * self.size**-0.5
            if self.position == "slopes":
                scores = scores + added
            elif seen is not None:
                scores = scores.masked_fill(~seen, -1e9)
            y = scores.softmax(-1) @ v
        else:
            causal = self.order == "causal" and added is seen and not padded
            y = F.scaled_dot_product_attention(
                q, k, v, None if causal else added, is_causal=causal, enable_gqa=True
            )
        return self.out(y.transpose(1, 2).flatten(2))


class Norm(nn.Module):
    SETTINGS = (
        ("over", ("layer", "rms", "group", "batch", "running")),
        ("affine", (True, False)),
    )

    def __init__(self, width, over, affine):
        super().__init__()
        self.over = over
        # A large epsilon, or a few near values would magnify their rounding.
        if over == "layer":
            self.norm = nn.LayerNorm(width, 0.1, affine)
        elif over == "rms":
            self.norm = nn.RMSNorm(width, 0.1, affine)
        elif over == "group":
            self.norm = nn.GroupNorm(2 - width % 2, width, 0.1, affine)
        elif over == "batch":
            self.norm = nn.BatchNorm1d(width, 0.1, affine=affine)
        else:
            self.register_buffer("mean", torch.zeros(width))

    def forward(self, x, mask, memory):
        if self.over == "running":
            centred = x - self.mean
            self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
            return centred
        return self.norm(x) if self.over in ("layer", "rms") else self.norm(x.mT).mT


class Convolution(nn.Module):
    SETTINGS = (
        ("form", ("same", "causal", "depthwise", "plane")),
        ("kernel", (3, 1, 5)),
        ("bias", NO_YES),
    )

    def __init__(self, width, form, kernel, bias):
        super().__init__()
        self.form, self.kernel = form, kernel
        padding = kernel - 1 if form == "causal" else kernel // 2
        if form == "plane":
            self.convolve = nn.Conv2d(1, 3, kernel, padding=padding, bias=bias)
        else:
            groups = width if form == "depthwise" else 1
            self.convolve = nn.Conv1d(width, width, kernel, 1, padding, 1, groups, bias)

    def forward(self, x, mask, memory):
        if self.form == "plane":
            return F.avg_pool2d(self.convolve(x[:, None]), 3, 1, 1).sum(1)
        return self.convolve(x.mT)[..., : x.shape[1]].mT


class Experts(nn.Module):
    """Returns its balancing loss too."""

    SETTINGS = (
        ("experts", (4, 2, 3, 5)),
        ("top_k", (2, 1)),
        ("hidden", (8, 1, 5)),
        ("shared_experts", (0, 0, 1)),
        ("capacity_factor", (None, None, 0.75)),
    )

    def __init__(self, width, **settings):
        super().__init__()
        self.moe = dsx.nn.MoE(width, **settings)

    def forward(self, x, mask, memory):
        return self.moe(x)


class _Surrogate(torch.autograd.Function):
    """Its backward is not its derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


def _write_into_view(x, own):
    y = x * 1.5
    y[..., 1::2] *= own.vector[1::2]
    y[:, 0] += own.scalar
    return y


def _hook(x, own):
    y = x.tanh()
    if y.requires_grad:
        y.register_hook(lambda grad: grad * 0.5)
    return y


# Functions of the input and of a module with a `scalar`, a `vector` and a `matrix`.
OPS = {
    "scale": lambda x, own: x * own.vector,
    "shift": lambda x, own: x + own.vector,
    "gain": lambda x, own: x * own.scalar.exp(),
    "divide": lambda x, own: x / (1 + own.vector**2),
    "reciprocal": lambda x, own: own.vector / (1 + x * x),
    "negate": lambda x, own: 1 - x,
    "product": lambda x, own: x @ own.matrix,
    "twice": lambda x, own: (x @ own.matrix).tanh() @ own.matrix.T,
    "squared_weight": lambda x, own: x @ (own.matrix @ own.matrix),
    "two_products": lambda x, own: x @ own.matrix - x.cos() @ own.matrix.T,
    "weight_mean": lambda x, own: x + own.matrix.mean(0) * own.matrix.norm(),
    "diagonal": lambda x, own: x * own.matrix.diagonal(),
    "einsum": lambda x, own: torch.einsum("btd,ed,e->bte", x, own.matrix, own.vector),
    "gram": lambda x, own: x @ (x.mT @ x).tanh() / x.shape[-1],
    "detach": lambda x, own: x * x.detach().sigmoid(),
    "detached_weight": lambda x, own: x @ own.matrix.detach() + own.matrix[0],
    "sequence_mean": lambda x, own: x - 0.5 * x.mean(1, keepdim=True),
    "row_mean": lambda x, own: x + x.mean(0).sin(),
    "whole_mean": lambda x, own: x * (1 + x.square().mean()).rsqrt(),
    "variance": lambda x, own: x / (1 + x.var(-1, keepdim=True)),
    "largest": lambda x, own: x - x.amax(-1, keepdim=True) / 2,
    "sequence_softmax": lambda x, own: x + x.softmax(1),
    "logsumexp": lambda x, own: x - x.logsumexp(1, keepdim=True) / 4,
    "cumsum": lambda x, own: x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None],
    "flip": lambda x, own: x + x.flip(1) / 2,
    "roll": lambda x, own: x.roll(1, -1) - x.roll(1, 1) / 2,
    "delay": lambda x, own: x + F.pad(x, (0, 0, 1, 0))[:, :-1],
    "join_features": lambda x, own: torch.cat([x[..., 2:].sin(), x[..., :2]], -1),
    "join_tokens": lambda x, own: torch.cat([x[:, 1:], x[:, :1] * own.vector], 1),
    "first_token": lambda x, own: x + x[:, :1].tanh(),
    "stack": lambda x, own: torch.stack([x, x.sin() * own.vector], 2).mean(2),
    "index": lambda x, own: x[..., torch.arange(x.shape[-1]) // 2],
    "permute": lambda x, own: x.transpose(0, 1).contiguous().sin().transpose(0, 1),
    "scramble": lambda x, own: x.mT.reshape(x.shape),
    "length": lambda x, own: x * (1 + 1 / x.shape[1]),
    "where": lambda x, own: torch.where(x > 0, x, x * own.vector),
    "clamp": lambda x, own: x.clamp(-1, 1.5),
    "double": lambda x, own: (x.double().erf() * own.vector).to(x.dtype),
    "write_into_view": _write_into_view,
    "hook": _hook,
    "surrogate": lambda x, own: _Surrogate.apply(x),
}


class Ops(nn.Module):
    """A chain of ops. Those of its parameters that they leave out get no gradient."""

    SETTINGS = (
        ("first", tuple(OPS)),
        ("second", (None, *OPS)),
        ("third", (None, *OPS)),
    )

    def __init__(self, width, **names):
        super().__init__()
        self.names = tuple(filter(None, names.values()))
        self.scalar = nn.Parameter(torch.randn(()) / 4)
        self.vector = nn.Parameter(torch.rand(width) + 0.5)
        self.matrix = nn.Parameter(torch.randn(width, width) * width**-0.5 / 2)

    def forward(self, x, mask, memory):
        for name in self.names:
            x = OPS[name](x, self)
        return x


class Break(nn.Module):
    """Runs eagerly, and takes other branches on other ranks."""

    SETTINGS = (("cause", ("item", "branch", "boolean_index", "numpy")),)

    def __init__(self, width, cause):
        super().__init__()
        self.cause = cause
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, mask, memory):
        if self.cause == "item":
            return self.a(x) / (1 + x.abs().max().item())
        if self.cause == "branch":
            return self.a(x) if x[0, 0, 0] > 0 else self.b(x).tanh()
        if self.cause == "numpy":
            return self.a(x) + torch.from_numpy(np.sin(x.detach().numpy()))
        result = self.b(x)
        result[mask] = self.a(x[mask])
        return result


LAYERS = {
    "mlp": Mlp,
    "attention": Attention,
    "norm": Norm,
    "convolution": Convolution,
    "experts": Experts,
    "ops": Ops,
    "break": Break,
}
