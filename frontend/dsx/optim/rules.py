"""Adam, AdamW and SGD: how a parameter group maps to an op and its settings."""

from typing import Any

import torch

from dsx.optim.base import CompiledOptimizer, Group
from dsx.optim.lamb import UNCORRECTED
from dsx.optim.segments import Rule


class _AdamRule(CompiledOptimizer):
    _counts_steps = True

    def __init__(
        self, params: Any, *args: Any, bias_correction: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(params, *args, **kwargs)
        # Otherwise the groups stay as PyTorch's are.
        if not bias_correction:
            for group in (self.defaults, *self.param_groups):
                group.setdefault("bias_correction", False)

    def _get_rule(self, group: Group) -> Rule:
        state = ("exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * bool(group["amsgrad"])
        attributes = (("decoupled", bool(group["decoupled_weight_decay"])),)
        return Rule("adam", attributes, state, 6, group["maximize"])

    def _list_settings(self, group: Group, age: int) -> list[float]:
        values = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        corrects = group.get("bias_correction", True)
        return [*map(float, values), age + 1 if corrects else UNCORRECTED]


class Adam(_AdamRule, torch.optim.Adam):
    """`torch.optim.Adam`, compiled, with `max_grad_norm` and `bias_correction`."""


class AdamW(_AdamRule, torch.optim.AdamW):
    """`torch.optim.AdamW`, compiled, with `max_grad_norm` and `bias_correction`."""


class SGD(CompiledOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` with a compiled step, and `max_grad_norm`."""

    _counts_steps = False

    def _get_rule(self, group: Group) -> Rule:
        state = ("momentum_buffer",) if group["momentum"] != 0 else ()
        attributes = (("nesterov", bool(state and group["nesterov"])),)
        return Rule("sgd", attributes, state, 4, group["maximize"])

    def _list_settings(self, group: Group, age: int) -> list[float]:
        dampening = group["dampening"] if age > 0 else 0
        values = group["lr"], group["momentum"], dampening, group["weight_decay"]
        return list(map(float, values))
