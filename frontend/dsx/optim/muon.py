"""Muon: how a parameter group maps to `dsx.muon`, or to AdamW."""

from typing import Any

import torch

from dsx.capture.ir import DenseArray
from dsx.errors import Error
from dsx.optim.base import CompiledOptimizer, Group
from dsx.optim.rules import MOMENTS, check_betas, list_adam_settings
from dsx.optim.segments import Rule

_MOST_STEPS = 99
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


def _uses_muon(group: Group) -> bool:
    return bool(group.get("use_muon", True))


def _check(group: Group) -> None:
    if not _uses_muon(group):
        check_betas(group["betas"])
        return
    for parameter in group["params"]:
        if parameter.dim() < 2:
            raise Error(
                f"Muon updates matrices, and got a parameter of {list(parameter.shape)}"
                "; put biases and norms in a group with use_muon=False"
            )
    steps, coefficients = group["ns_steps"], group["ns_coefficients"]
    if not (isinstance(steps, int) and 0 <= steps <= _MOST_STEPS):
        raise Error(f"ns_steps={steps!r} must be an integer from 0 to {_MOST_STEPS}")
    if len(coefficients) != 3:
        raise Error(f"ns_coefficients={coefficients!r} must be three numbers")


class Muon(CompiledOptimizer, torch.optim.Muon):
    """`torch.optim.Muon`, compiled, with `max_grad_norm`. One rank orthogonalizes each
    matrix, under any layout.

    A group with `use_muon=False` gets AdamW, and may have `betas` and an `eps` of its
    own. A parameter of three dimensions is a stack of matrices, such as experts'. One
    of more is a convolution's, with a row for each output channel.
    """

    _counts_steps = True

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        # PyTorch's constructor would refuse all but matrices.
        super().__init__([{"params": []}], *args, **kwargs)
        self.param_groups.clear()
        for group in torch.optim.Optimizer(params, {}).param_groups:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        if not _uses_muon(param_group):
            param_group.update(_ADAMW_DEFAULTS | param_group)
        super().add_param_group(param_group)
        try:
            _check(param_group)
        except Error:
            self.param_groups.pop()
            raise

    def _get_rule(self, group: Group) -> Rule:
        if not _uses_muon(group):
            return Rule("adam", (("decoupled", True),), MOMENTS, 6)
        coefficients = tuple(map(float, group["ns_coefficients"]))
        attributes = (
            ("nesterov", bool(group["nesterov"])),
            ("steps", int(group["ns_steps"])),
            ("coefficients", DenseArray("f64", coefficients)),
        )
        return Rule(
            "muon",
            attributes,
            ("momentum_buffer",),
            4,
            alone=True,
            adjust_lr_fn=group["adjust_lr_fn"],
        )

    def _list_settings(self, group: Group, age: int) -> list[float]:
        if not _uses_muon(group):
            return list_adam_settings(group, age + 1)
        return [float(group[key]) for key in ("lr", "momentum", "weight_decay", "eps")]
