"""Checks, as those of checks.py are, of Muon, quantized tensors and scans."""

import copy

import torch
from torch import nn

import dsx
from checks import compile_on, compute_loss
from decoder import Decoder, make_batch
from dsx.capture.scans import layers
from eager import assert_gradients_match, backward_on_both
from lossy import Probe


def _find_way(device, make_optimizer, options):
    """How far three steps take the weights."""
    shapes = [(40, 24), (24, 40), (3, 16, 8), (24, 40), (1, 700)]
    model = compile_on(device, Probe(*shapes), **options)
    optimizer = make_optimizer(model.parameters())
    seeded = torch.Generator().manual_seed(dsx.data_shard(model)[0])
    for _ in range(3):
        gradients = [torch.randn(shape, generator=seeded) for shape in shapes]
        model([gradient.to(device) for gradient in gradients])[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    with dsx.gathered(model):
        pairs = zip(model.weights, Probe(*shapes).weights, strict=True)
        return [found.cpu() - first for found, first in pairs]


def _compare_ways(device, make_optimizer, options, tolerance):
    """With the CPU's, which have references."""
    ways = (_find_way(place, make_optimizer, options) for place in ("cpu", device))
    for expected, found in zip(*ways, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


def check_muon(device, options):
    _compare_ways(device, lambda p: dsx.optim.Muon(p, 0.1), options, 0.05)


def check_state_bits(device, options):
    _compare_ways(device, lambda p: dsx.optim.AdamW(p, state_bits=8), options, 0.01)


def check_frozen_weights(device, options):
    oracle = Decoder()
    for parameter in oracle.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    model = compile_on(device, oracle, **options)
    # A copy has the floats that the codes stand for.
    rounded = dsx.compile(oracle, frozen_weights=options["frozen_weights"])
    oracle = copy.deepcopy(rounded)
    backward_on_both(model, oracle, lambda m, r: compute_loss(m, make_batch(2, 7, r)))
    assert_gradients_match(model, oracle)


class Recurrent(nn.Module):
    """A convolution, then each kind of scan, over packed sequences."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.project = nn.Linear(8, 64)
            self.taps = nn.Parameter(torch.randn(64, 4))

    def forward(self, x, numbers):
        mixed = layers.convolution(self.project(x).mT, self.taps, seq_idx=numbers).mT
        query, key, value, gates = mixed.unflatten(2, (2, 32)).tanh().chunk(4, 3)
        decay, beta = -gates.exp(), gates[..., 0].sigmoid()
        outputs = [
            layers.delta_rule(query, key / 4, value, g, beta, seq_idx=numbers)[0]
            for g in (decay, decay[..., 1])
        ]
        rates = -self.taps[:2, 0].exp()
        outputs.append(layers.mamba2(value, beta, rates, key, query, 64))
        return sum(output.square().mean() for output in outputs)


def check_scans(device, options):
    oracle = Recurrent()
    model = compile_on(device, oracle, **options)
    for length in (70, 5):
        x = torch.randn(2, length, 8, generator=torch.Generator().manual_seed(0))
        batch = {"x": x, "numbers": torch.arange(length).repeat(2, 1) // 31}
        backward_on_both(model, oracle, lambda m, _, b=batch: compute_loss(m, b))
        assert_gradients_match(model, oracle)


# The ranks, the check and its options.
CHECKS = [
    (2, check_muon, {"zero": 3}),
    (1, check_muon, {}),
    (2, check_state_bits, {"zero": 2}),
    (2, check_frozen_weights, {"frozen_weights": "nf4", "zero": 3}),
    (1, check_frozen_weights, {"frozen_weights": "int8"}),
    (1, check_scans, {}),
    (2, check_scans, {"sp": 2}),
]
