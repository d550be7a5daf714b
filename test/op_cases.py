"""Small functions that between them use every lowering rule, with example inputs.

`Case.module()` wraps one in a module, and `Case.inputs(rows, length)` makes its
arguments. Floating-point arguments require gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

WIDTH = 6


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Tensor) -> Any:
        return self.function(*args)


@dataclass(frozen=True)
class Case:
    """`arguments` has a letter for each argument.

    | x | normal `[rows, length, WIDTH]`  | p | the same, but positive     |
    | h | the same as x, in bfloat16      | i | integers `[rows, length]`  |
    | w | normal `[WIDTH, WIDTH]`         | v | positive `[WIDTH]`         |
    | q | normal `[rows, 4, length, 8]`   | k | the same with two heads    |
    """

    name: str
    arguments: str
    function: Callable[..., Any]
    aten: bool = False  # Whether `dsx.aten` is expected.
    symbolic: bool = True  # Whether one graph serves all rows and lengths.

    @property
    def tolerance(self) -> float:
        """Of an error's norm, relative to the norm of the right result."""
        return 3e-2 if "h" in self.arguments else 1e-4

    def module(self) -> nn.Module:
        return Function(self.function)

    def inputs(self, rows: int, length: int, seed: int = 0) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        shapes = {
            "w": (WIDTH, WIDTH),
            "v": (WIDTH,),
            "q": (rows, 4, length, 8),
            "k": (rows, 2, length, 8),
        }

        def make(kind: str) -> Tensor:
            if kind == "i":
                return torch.randint(WIDTH, (rows, length), generator=generator)
            x = torch.randn(
                shapes.get(kind, (rows, length, WIDTH)), generator=generator
            )
            x = x.abs() + 0.5 if kind in "pv" else x
            return (x.bfloat16() if kind == "h" else x).requires_grad_()

        return [make(kind) for kind in self.arguments]


def _each(*functions: Callable[[Tensor], Any]) -> Callable[[Tensor], list[Any]]:
    return lambda x: [function(x) for function in functions]


def _write_through_views(x: Tensor, y: Tensor) -> Any:
    z = x * 2
    stale = z.transpose(0, 1)
    z[:, 1:, :2] = y[:, :-1, 2:4]
    z.view(-1, WIDTH)[:, 3].mul_(3)
    z.permute(2, 0, 1)[5].add_(y[..., 0])
    return z, stale + 1


def _write_through_other_views(x: Tensor) -> Any:
    z = x.detach().clone()
    z[..., ::2].neg_()
    z.split(3, -1)[1].add_(1)
    z.view(z.shape[0], -1, 2, 3).diagonal(0, 2, 3).zero_()
    return z * x


def _in_place(x: Tensor, y: Tensor) -> Any:
    z = (x + 1).relu_().clone().sub_(y, alpha=2).masked_fill_(y > 1, 0.5)
    z.unsqueeze_(0).transpose_(1, 2)
    out = torch.empty(0)
    torch.add(x.detach(), 1, out=out)
    return z, out, y.detach().clone().lt_(0), y.detach().clone().cumsum_(1)


def _attend(*args: Any, **kwargs: Any) -> Tensor:
    return F.scaled_dot_product_attention(*args, **kwargs)


def _autocast(x: Tensor, w: Tensor) -> Any:
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        y = F.linear(x, w)
        return y, _attend(x, y, y), F.mse_loss(y, x.detach())


def _mask_by_lookup(i: Tensor) -> Tensor:
    rows, keys = torch.arange(i.shape[0]), torch.arange(i.shape[1])
    return (i > 2)[rows[:, None, None], keys[None, None, :]] & (keys[:, None] >= keys)


def _packed_positions(i: Tensor) -> Any:
    positions = (torch.arange(i.shape[1]) + 3).expand(i.shape[0], -1)
    gaps = torch.diff(positions, prepend=positions[:, :1] - 1)
    return (gaps != 1).cumsum(-1), gaps.cumsum(-1), 2 * positions - 1


def _rows(x: Tensor, i: Tensor) -> tuple[Tensor, Tensor]:
    return x.flatten(0, 1), i.flatten()


_UNARY = (torch.neg, torch.abs, torch.exp, torch.sigmoid, torch.tanh, torch.erf)
_POSITIVE = (torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal)
_ACTIVATIONS = (F.relu, F.relu6, F.silu, F.gelu, F.leaky_relu, F.hardtanh)

CASES = [
    Case("unary", "x", _each(*_UNARY, torch.sin, torch.cos, torch.floor, torch.sign)),
    Case("positive", "p", _each(*_POSITIVE)),
    Case("arithmetic", "xp", lambda x, p: [x + p, x - 2 * p, x / p, 1 - x, 3 / p]),
    Case(
        "scaled",
        "xp",
        lambda x, p: [x.add(p, alpha=0.5), torch.addcmul(x, x, p, value=2)],
    ),
    Case(
        "powers",
        "px",
        lambda p, x: [p**e for e in (2, 3, 0.5, -0.5, -1, -2, 1.7, x)] + [2**x],
    ),
    Case(
        "extremes",
        "xx",
        lambda x, y: [x.maximum(y), x.minimum(y), x.clamp(-0.5, 1), x.clamp(min=y)],
    ),
    Case(
        "comparisons",
        "xi",
        lambda x, i: [x > 0, x <= 1, i == 2, i != 2, i < 2.5, i[..., None] >= x],
    ),
    Case(
        "logic",
        "ii",
        lambda i, j: [
            *((i > 1) & ~(j > 2) | (i == j), (i > 1) + (j > 2), (i > 1) * (j > 2)),
            *(i.logical_and(j), i.logical_or(j), i.logical_not(), i & j, i**2),
        ],
    ),
    Case(
        "promotion",
        "xi",
        lambda x, i: [x * i[..., None], i / 2, i + 0.5, i.int() * 3, x.double() + x],
    ),
    Case(
        "choices",
        "xx",
        lambda x, y: [
            torch.where(x > y, x, 0.0),
            x.masked_fill(y > 0, -math.inf).exp(),
            (x.log().isnan(), (x / 0).isinf()),
        ],
    ),
    Case("activations", "x", _each(*_ACTIVATIONS, nn.GELU("tanh"))),
    Case("softmax", "x", lambda x: [x.softmax(1), x.log_softmax(-1)]),
    Case(
        "sixteen_bits",
        "hh",
        lambda x, y: [F.gelu(x), x.softmax(-1), x * y + 0.1, F.layer_norm(x, [WIDTH])],
    ),
    Case(
        "sums",
        "xi",
        lambda x, i: [x.sum(), x.sum((0, 2)), x.mean(), x.mean(1, True), i.sum(1)],
    ),
    Case(
        "other_reductions",
        "x",
        lambda x: [x.amax(1), x.amin((0, 2)), x.max(), (x > 1).any(-1), (x > -9).all()],
    ),
    Case("variance", "x", lambda x: [x.var(1), x.std(-1), torch.var_mean(x, (1, 2))]),
    Case("layer_norm", "xvv", lambda x, w, b: F.layer_norm(x, [WIDTH], w, b)),
    Case(
        "norms_of_an_input_without_gradient",
        "xvv",
        lambda x, w, b: [
            F.batch_norm(x.detach().mT, None, None, w, b, training=True),
            F.instance_norm(x.detach().mT, weight=w, bias=b.detach()),
        ],
        aten=True,
    ),
    Case("rms_norm", "xv", lambda x, w: F.rms_norm(x, [WIDTH], w)),
    Case(
        "reshapes",
        "x",
        lambda x: [x.flatten(1), x.mT.reshape(-1), x[None].squeeze(0), x[:, 0].t()],
    ),
    Case(
        "slices",
        "x",
        lambda x: [x[:, 1:], x[:, :-1, 2:100], x[:, -1], x[..., 1], x.narrow(2, 1, 3)],
    ),
    Case(
        "splits",
        "xw",
        lambda x, w: [(x @ w).chunk(4, -1), x.split([2, 4], 2), x.unbind(2)[1]],
    ),
    Case(
        "joins",
        "xx",
        lambda x, y: [torch.cat([x, y[:, :1]], 1), torch.stack([x, y], -1)],
    ),
    Case(
        "repeats", "x", lambda x: [x[:, :1].expand(2, -1, 3, -1), x.repeat(2, 1, 3, 1)]
    ),
    Case("padding", "x", lambda x: F.pad(x, (1, -2, 0, 3), value=0.5)),
    Case(
        "constants",
        "x",
        lambda x: [
            x + torch.tensor([1.0, 2, 3, 4, 5, math.pi]) * torch.tensor(2),
            *(torch.zeros_like(x), x.new_ones(2), torch.full(x.shape[:1], 7)),
            *(x.new_full((2,), True, dtype=torch.bool), torch.tensor([True, False])),
        ],
    ),
    Case(
        "ranges",
        "i",
        lambda i: [
            *(torch.arange(i.shape[1]), torch.arange(i.shape[1], 0, -1)),
            *(torch.arange(2, i.shape[1] + 5), torch.arange(0.5, 3, 0.25)),
        ],
    ),
    Case("triangles", "x", lambda x: [x.tril(), x.triu(1), (x > 0).tril(-1)]),
    Case(
        "sizes_as_numbers",
        "x",
        lambda x: [x / x.shape[1], x * x.shape[1] ** -0.5, x + x.shape[0] // 2],
    ),
    Case("mask_by_lookup", "i", _mask_by_lookup),
    Case("packed_positions", "i", _packed_positions),
    Case("write_through_views", "xx", _write_through_views),
    Case("write_through_other_views", "x", _write_through_other_views, aten=True),
    Case("in_place", "xx", _in_place, aten=True),
    Case(
        "products",
        "xwv",
        lambda x, w, v: [
            *(F.linear(x, w, v), x @ x.mT, torch.einsum("abc,cd->dab", x, w)),
            torch.baddbmm(x[..., :1], x, x.mT, beta=0.5, alpha=2),
        ],
    ),
    Case("embedding", "iw", lambda i, w: F.embedding(i.int(), w, padding_idx=2)),
    Case(
        "causal_attention",
        "qqq",
        lambda *x: _attend(*x, is_causal=True),
        symbolic=False,
    ),
    Case(
        "grouped_attention",
        "qkki",
        lambda q, k, v, i: _attend(q, k, v, (i != 1)[:, None, None], enable_gqa=True),
        symbolic=False,
    ),
    Case(
        "biased_attention",
        "xxx",
        lambda q, k, v: _attend(q, k, v, v.sum(0) @ k.sum(0).T),
    ),
    Case(
        "attention_of_five_dims",
        "xx",
        lambda q, k: _attend(q[None, :, None], k[None, :, None], k, scale=0.3),
    ),
    Case(
        "kernels_that_assume_dense_operands",
        "xw",
        lambda x, w: [
            x * torch._weight_norm(w, w[:, :1].clone(), 0).T.sum(1),
            F.group_norm(x.mT.contiguous(), 1).mT.sum(1),
        ],
        aten=True,
    ),
    Case("autocast", "hw", _autocast, aten=True),
    Case(
        "cross_entropy",
        "xi",
        lambda x, i: [
            F.cross_entropy(*_rows(x, i), ignore_index=1, reduction=reduction)
            for reduction in ("mean", "sum", "none")
        ],
    ),
    Case(
        "weighted_cross_entropy",
        "xiv",
        lambda x, i, v: F.cross_entropy(*_rows(x, i), v.detach(), ignore_index=1),
    ),
    Case(
        "smoothed_cross_entropy",
        "xi",
        lambda x, i: F.cross_entropy(*_rows(x, i), label_smoothing=0.1),
    ),
    Case("cross_entropy_of_maps", "xi", lambda x, i: F.cross_entropy(x.mT, i)),
    Case("likelihood", "xi", lambda x, i: F.nll_loss(*_rows(x, i)), aten=True),
    Case(
        "lookups",
        "xi",
        lambda x, i: [
            x.gather(2, i[..., None]),
            x[..., i[0]],
            x[:, ::2],
            i // 2,
            i % 4,
        ],
        aten=True,
    ),
    Case("sorting", "x", lambda x: [x.topk(2), x.cumsum(1), x.max(1)], aten=True),
    Case(
        "convolution",
        "xwv",
        lambda x, w, v: F.max_pool2d(F.conv1d(x.mT, w[..., None], v), 2, 1),
        aten=True,
    ),
    Case(
        "complex",
        "x",
        lambda x: torch.view_as_real(
            torch.view_as_complex(x.unflatten(-1, (3, 2)))
            * torch.complex(x, x)[..., :3]
            * 1.5
        ),
        aten=True,
    ),
    Case(
        "bool_scalar",
        "x",
        lambda x: x * (x > 9).scatter(-1, x.argmax(-1, keepdim=True), True),
        aten=True,
    ),
]
