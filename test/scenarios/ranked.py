"""Tests whose body runs on several ranks, and the small models that they share."""

import functools
import importlib

import torch
from torch import nn

import models
from eager import compile_beside_eager
from launch import launch
from splitting import naming

WIDTH = 16


def _run_body(module, name, keywords):
    getattr(importlib.import_module(module), name).__wrapped__(**keywords)


def on_ranks(count):
    def decorate(body):
        @functools.wraps(body)
        def test(**keywords):
            launch(count, _run_body, body.__module__, body.__name__, keywords)

        return test

    return decorate


def check_layouts(build, layouts, check):
    """Calls `check(model, oracle)` with a new pair for each set of options."""
    for options in layouts:
        with naming(options):
            check(*compile_beside_eager(build(), **options))


def build_mlp(seed=0, outputs=WIDTH):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))


class Picky(nn.Module):
    """A mixture of experts, whose head gets what `choose` leaves of its states."""

    def __init__(self, choose):
        super().__init__()
        self.inner, self.choose = models.build("mixtral"), choose

    def forward(self, input_ids):
        hidden = self.inner.model(input_ids, use_cache=False).last_hidden_state
        return self.inner.lm_head(self.choose(hidden)).square().mean()


def draw(*seeds, rows=4):
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    return torch.randn(rows, WIDTH, generator=generator)


def square_loss(step, rows=4):
    """For `backward_on_both`."""
    return lambda model, rank: model(draw(step, rank, rows=rows)).square().mean()


def step_all(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
