"""Compares a compiled function with eager PyTorch, on any target."""

import copy
import os
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import dsx
from eager import assert_gradients_match, backward_on_both

# Programs for the target "cuda:simulated" need this to be loaded.
BUILD = Path(__file__).parents[1] / os.environ.get("DSX_BUILD_DIR", "build/dev")
SIMULATOR = BUILD / "test/libdsx_gpu_simulator.so"


def observe(module, inputs, device="cpu"):
    """The module's results, and the gradients of a fixed mix of them."""
    inputs = [
        x.detach().to(device, copy=True).requires_grad_(x.requires_grad) for x in inputs
    ]
    with torch.device(device):
        results = module(*inputs)
    outputs = [t for t in tree_leaves(results) if isinstance(t, torch.Tensor)]
    roots = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    if roots:
        weights = [torch.randn(t.shape, generator=generator).to(t) for t in roots]
        torch.autograd.backward(roots, weights)
    return [t.cpu() for t in outputs + [x.grad for x in inputs if x.grad is not None]]


def assert_same_results(compiled, eager, inputs, tolerance, device="cpu"):
    pairs = zip(observe(compiled, inputs, device), observe(eager, inputs), strict=True)
    for index, (found, expected) in enumerate(pairs):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        found, expected = (t.detach().to(torch.complex128) for t in (found, expected))
        same = (found == expected) | (found.isnan() & expected.isnan())
        error = torch.where(same, 0, found - expected).norm()
        scale = torch.where(expected.isfinite(), expected, 0).norm()
        assert error <= tolerance * (scale + 0.05), f"result {index}"


def sweep_every_way(x):
    """Each kind of loop nest, on dense, transposed and broadcast operands."""
    centred = x - x.mean(-1, keepdim=True)
    return [
        torch.erf(x) * x.sigmoid() + x.tanh(),
        centred * centred.square().sum(-1, keepdim=True).add(1).rsqrt(),
        x.softmax(0),
        x.amax((0, 2)) + x.sum((0, 2)),
        x.square().sum(),
        x.transpose(0, 2).exp() * x[:, :1, :1].transpose(0, 2),
        (x > 0).sum(1),
        torch.cat([x.relu(), -x], -1).tril(),
    ]


class Norms(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.RMSNorm(width), nn.LayerNorm(width)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return (self.second(self.first(x).tanh() + x).sin() * x).sum()


def check_norms(device, widths=(33, 64, 1024, 1030)):
    """Rows for a warp and for a block, fewer than a partial sum takes and many."""
    for width in widths:
        oracle = Norms(width)
        model = dsx.compile(copy.deepcopy(oracle).to(device))
        for shape in [(3, 23, width), (2, 2, width)]:
            x = torch.randn(shape)
            backward_on_both(
                model, oracle, lambda m, _, x=x: m(x.to(m.first.weight.device))
            )
            assert_gradients_match(model, oracle)
