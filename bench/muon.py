"""A step with Muon under dsx and under each sharded peer that has one. Embeddings, the
head and norms get AdamW. Nothing clips, since DeepSpeed would clip Muon's update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from systems import Step, plain_loop, shard_with_fsdp2, start_deepspeed

MUON = {"lr": 2e-3, "momentum": 0.95, "weight_decay": 0.0}
ADAMW = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}


def _sort(model: nn.Module) -> tuple[list[Any], list[Any]]:
    named = dict(model.named_parameters())
    hidden = [n for n, p in named.items() if p.dim() > 1 and ".layers." in n]
    return [named.pop(name) for name in hidden], list(named.values())


def make_muon(model: nn.Module, **more: Any) -> torch.optim.Optimizer:
    import dsx

    matrices, others = _sort(model)
    groups = [
        MUON | {"params": matrices},
        ADAMW | {"params": others, "use_muon": False},
    ]
    return dsx.optim.Muon(groups, **more)


def _start_dsx(model: nn.Module, compiled: bool, **options: Any) -> Step:
    import dsx

    return plain_loop(dsx.compile(model, zero=3, **options), make_muon(model), False)


def _start_fsdp2(model: nn.Module, compiled: bool) -> Step:
    shard_with_fsdp2(model, compiled)
    matrices, others = _sort(model)
    settings: list[Any] = [MUON, ADAMW]
    muon = torch.optim.Muon(matrices, **settings[0])
    first = plain_loop(
        model, torch.optim.AdamW(others, fused=True, **settings[1]), False
    )

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = first(batch)
        muon.step()
        muon.zero_grad()
        return loss

    return step


def _start_deepspeed(method: str, model: nn.Module, compiled: bool) -> Step:
    rates = {"muon_lr": MUON["lr"], "adam_lr": ADAMW["lr"]}
    params = MUON | ADAMW | rates | {"ns_method": method, "torch_adam": True}
    return start_deepspeed(
        model,
        compiled,
        optimizer={"type": "Muon", "params": params},
        gradient_clipping=0,
        # It refuses Muon beside a reduce-scatter.
        zero_optimization={"stage": 3, "reduce_scatter": False},
    )


MUONS: dict[str, Callable[[nn.Module, bool], Step]] = {
    "dsx-muon": _start_dsx,
    "dsx-muon-gloo": partial(_start_dsx, transport="gloo"),
    "fsdp2-muon": _start_fsdp2,
    "deepspeed-muon": partial(_start_deepspeed, "standard"),
    "deepspeed-muon-gram": partial(_start_deepspeed, "gram"),
}
