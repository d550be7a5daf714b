"""Checks, as those of checks.py are, of mixtures of experts in 16 bits."""

import torch
from torch import nn

import dsx
from batch_checks import assert_close_in_16_bits
from checks import compile_on
from eager import get_rank

# The ranks for check_experts, and its options.
LAYOUTS = [(1, {}), (2, {"ep": 2}), (2, {"ep": 2, "recompute": "full"})]


class Routed(nn.Module):
    """The routers see inputs that are exact in 16 bits, so no choice hangs on rounding.
    A few tokens leave experts idle, and many overflow their capacity."""

    def __init__(self, layers=2):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.layers = nn.ModuleList(
                dsx.nn.MoE(16, 24, 8, capacity_factor=1.0) for _ in range(layers)
            )
        for layer in self.layers:
            layer.router.data = layer.router.data.bfloat16().float()

    def forward(self, x):
        return sum(layer(x)[0].square().mean() for layer in self.layers)


def draw_tokens(count, rank=0):
    generator = torch.Generator().manual_seed(count + rank)
    return torch.randint(-1, 2, (count, 16), generator=generator) / 2


def check_experts(device, options):
    oracle = Routed()
    model = compile_on(device, oracle, precision="bf16", **options)
    own, ranks = dsx.data_shard(model)
    for count in (37, 2):
        for either in (model, oracle):
            either.zero_grad()
        model(draw_tokens(count, own).to(device)).backward()
        for rank in range(ranks):
            (oracle(draw_tokens(count, rank)) / ranks).backward()
        assert_close_in_16_bits(model, oracle, f"{count} tokens")


def count_waits(device, layers, options, count):
    """In a forward and its backward. `count()` gives those of the host so far."""
    model = compile_on(device, Routed(layers), precision="bf16", **options)
    x = draw_tokens(9, get_rank()).to(device)
    for _ in range(2):
        before = count()
        model(x).backward()
    return count() - before
