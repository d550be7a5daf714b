"""Lightning: each Trainer and Fabric gets dsx's strategy."""

import sys

import torch

from dsx.lightning.connectors import hook_connectors


def take_over() -> None:
    hook_connectors()
    # Fabric notes the arguments of torch.compile. If it was imported before PyTorch,
    # dsx's torch.compile has since taken the place of the one that does so.
    for package in ("lightning.fabric", "lightning_fabric"):
        if wrappers := sys.modules.get(f"{package}.wrappers"):
            torch.compile = wrappers._capture_compile_kwargs(torch.compile)
