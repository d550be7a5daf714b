"""Adam, AdamW, SGD and LAMB: how a parameter group maps to an op and its settings."""

import math
import numbers
from typing import Any

import torch

from dsx.errors import Error
from dsx.optim.base import CompiledOptimizer, Group
from dsx.optim.segments import Rule
from dsx.state import step_hooks

MOMENTS = ("exp_avg", "exp_avg_sq")
# As the number of a step, this turns the bias correction off.
UNCORRECTED = 1e30


class _AdamRule(CompiledOptimizer):
    _counts_steps = True

    def __init__(
        self,
        params: Any,
        *args: Any,
        bias_correction: bool = True,
        state_bits: int = 32,
        **kwargs: Any,
    ) -> None:
        # Not among the defaults, so that a checkpoint leaves it as it is.
        self.state_bits = state_bits
        super().__init__(params, *args, **kwargs)
        # Otherwise the groups stay as PyTorch's are.
        if not bias_correction:
            for group in (self.defaults, *self.param_groups):
                group.setdefault("bias_correction", False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"state_bits": self.state_bits}

    def add_param_group(self, param_group: Group) -> None:
        if self._is_coded(param_group):
            # They keep the codes from PyTorch's optimizers, which would round badly.
            step_hooks.install()
        super().add_param_group(param_group)

    def _is_coded(self, group: Group) -> bool:
        if (bits := group.get("state_bits", self.state_bits)) not in (8, 32):
            raise Error(f"state_bits={bits!r} must be 8 or 32")
        return bool(bits == 8)

    def _get_rule(self, group: Group) -> Rule:
        state = MOMENTS + ("max_exp_avg_sq",) * bool(group["amsgrad"])
        attributes = (("decoupled", bool(group["decoupled_weight_decay"])),)
        coded = self._is_coded(group)
        return Rule(
            "adam",
            attributes,
            state,
            6 + coded,
            group["maximize"],
            alone=coded,
            coded=coded,
        )

    def _list_settings(self, group: Group, age: int) -> list[float]:
        corrects = group.get("bias_correction", True)
        settings = list_adam_settings(group, age + 1 if corrects else UNCORRECTED)
        return settings + [age] * self._is_coded(group)


class Adam(_AdamRule, torch.optim.Adam):
    """`torch.optim.Adam`, compiled, with `max_grad_norm`, `bias_correction` and
    `state_bits`. A `state_bits` of 8, which a group may have too, is lossy."""


class AdamW(_AdamRule, torch.optim.AdamW):
    """`torch.optim.AdamW`, compiled, with the further arguments of `dsx.optim.Adam`."""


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


def check_betas(betas: Any) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise Error(f"betas={betas!r} must be two numbers from 0 to under 1")


def list_adam_settings(group: Group, step: float, *further: str) -> list[float]:
    values = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    return [*map(float, values), step, *(float(group[key]) for key in further)]


class AdamLike(CompiledOptimizer):
    """For the optimizers that PyTorch does not have."""

    _counts_steps = True

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are the `locals()` of a subclass's constructor: Adam's,
        `max_grad_norm`, and further numbers that cannot be negative."""
        defaults = {
            k: v for k, v in arguments.items() if k not in ("self", "__class__")
        }
        params, betas = defaults.pop("params"), defaults.pop("betas")
        limit = defaults.pop("max_grad_norm")
        for name, value in defaults.items():
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise Error(f"{name}={value!r} must be a number, and not negative")
        check_betas(betas)
        for least, most in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
            if defaults.get(least, 0) > defaults.get(most, 0):
                raise Error(
                    f"{least}={defaults[least]} is above {most}={defaults[most]}"
                )
        super().__init__(params, defaults | {"betas": betas}, max_grad_norm=limit)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The groups may be another optimizer's, such as AdamW's.
        for group in self.param_groups:
            group.update(self.defaults | group)


class Lamb(AdamLike):
    """Adam whose step is scaled, for each parameter, by the norm of the weights over
    that of the step. That ratio is held between `min_coeff` and `max_coeff`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        min_coeff: float = 0.01,
        max_coeff: float = 10.0,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(locals())

    def _get_rule(self, group: Group) -> Rule:
        return Rule("lamb", (), MOMENTS, 9, alone=True)

    def _list_settings(self, group: Group, age: int) -> list[float]:
        step = age + 1 if group["bias_correction"] else UNCORRECTED
        return [*list_adam_settings(group, step, "min_coeff", "max_coeff"), 0]
