"""Trains a GAN on points of a circle: two compiled models, and a backward through both.

torchrun --standalone --nproc-per-node 2 gan.py
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import normalize, softplus

import dsx

parser = argparse.ArgumentParser(description="Train a small GAN with dsx.")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

ROWS, NOISE, WIDTH, RADIUS = 120, 8, 64, 2.0


def build(inputs: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


torch.manual_seed(0)
generator = dsx.compile(build(NOISE, 2), zero=3)
critic = dsx.compile(build(2, 1), zero=3)
generator_optimizer, critic_optimizer = (
    dsx.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.5, 0.99))
    for model in (generator, critic)
)
index, count = dsx.data_shard(generator)

for step in range(1, args.steps + 1):
    # All ranks draw the whole batch, and each takes its share.
    real = RADIUS * normalize(torch.randn(ROWS, 2))[index::count]
    fake = generator(torch.randn(ROWS, NOISE)[index::count])

    # The generator's last backward has left gradients in the critic too.
    critic_optimizer.zero_grad()
    (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean().backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    softplus(-critic(fake)).mean().backward()
    generator_optimizer.step()

    if index == 0 and (step == 1 or step % 100 == 0):
        distance = (fake.detach().norm(dim=1) - RADIUS).abs().mean()
        print(f"step {step}: distance from the circle {distance:.3f}", flush=True)
