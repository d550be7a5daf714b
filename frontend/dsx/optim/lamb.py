"""LAMB, and the checks of the optimizers that PyTorch does not have."""

import math
import numbers
from typing import Any

from dsx.errors import Error
from dsx.optim.base import CompiledOptimizer, Group
from dsx.optim.segments import Rule

MOMENTS = ("exp_avg", "exp_avg_sq")
# As the number of a step, this turns the bias correction off.
UNCORRECTED = 1e30


class AdamLike(CompiledOptimizer):
    """Takes Adam's arguments, and `further` numbers that cannot be negative."""

    _counts_steps = True

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        max_grad_norm: float | None,
        **further: float,
    ) -> None:
        defaults: Group = {"lr": lr, "eps": eps, "weight_decay": weight_decay} | further
        for name, value in defaults.items():
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise Error(f"{name}={value!r} must be a number, and not negative")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise Error(f"betas={betas!r} must be two numbers from 0 to under 1")
        for least, most in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
            if further.get(least, 0) > further.get(most, 0):
                raise Error(f"{least}={further[least]} is above {most}={further[most]}")
        super().__init__(
            params, defaults | {"betas": betas}, max_grad_norm=max_grad_norm
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The groups may be another optimizer's, such as AdamW's.
        for group in self.param_groups:
            group.update(self.defaults | group)

    @staticmethod
    def _list_adam_settings(group: Group, step: float, *further: str) -> list[float]:
        values = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        return [*map(float, values), step, *(float(group[key]) for key in further)]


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
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            max_grad_norm,
            bias_correction=bias_correction,
            min_coeff=min_coeff,
            max_coeff=max_coeff,
        )

    def _get_rule(self, group: Group) -> Rule:
        return Rule("lamb", (), MOMENTS, 9, alone=True)

    def _list_settings(self, group: Group, age: int) -> list[float]:
        step = age + 1 if group["bias_correction"] else UNCORRECTED
        return [*self._list_adam_settings(group, step, "min_coeff", "max_coeff"), 0]
