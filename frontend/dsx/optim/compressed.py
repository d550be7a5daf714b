"""The optimizers that, after a warm-up, take each rank's own gradient and exchange
something far smaller. This file has their schedules; dsx.frozen_step has the maths."""

from typing import Any

import torch

from dsx.distributed.hashing import digest
from dsx.errors import Error
from dsx.optim.base import Group
from dsx.optim.rules import MOMENTS, UNCORRECTED, AdamLike, list_adam_settings
from dsx.optim.segments import Rule
from dsx.optim.update import Update
from dsx.state import owners

_ERRORS = ("worker_error", "server_error")
_WARM_ADAM = Rule("adam", (("decoupled", True),), MOMENTS, 6)


def _frozen(rule: str, *state: str) -> Rule:
    return Rule("frozen_step", (("rule", rule),), MOMENTS + state, 9, alone=True)


class _Compressing(AdamLike):
    """The first group has the schedule and the count of steps, so that both are in
    `state_dict`."""

    _schedule: tuple[str, ...] = ("freeze_step",)
    """Its keys. The first is the last step at which the second moment may change."""

    def add_param_group(self, param_group: Group) -> None:
        first = self.param_groups[0] if self.param_groups else param_group
        for key in self._schedule:
            agreed = first.get(key, self.defaults[key])
            count = param_group.setdefault(key, agreed)
            if not isinstance(count, int) or count < 1:
                raise Error(
                    f"{key}={count!r} must be a whole number of steps, 1 or more"
                )
            if count != agreed:
                raise Error(
                    f"one group has {key}={agreed} and another {count}, but all "
                    f"follow one schedule; pass it to {type(self).__name__} itself"
                )
        super().add_param_group(param_group)
        owners.claim(self, self.param_groups[-1]["params"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            owners.claim(self, group["params"])

    @property
    def _next_step(self) -> int:
        return int(self.param_groups[0].get("steps", 0)) + 1

    def _is_frozen(self) -> bool:
        return bool(self._next_step > self.param_groups[0][self._schedule[0]])

    def takes_local_gradients(self) -> bool:
        return self._get_rule(self.param_groups[0]).compresses

    def _list_settings(self, group: Group, age: int) -> list[float]:
        padding = [0.0] * (self._get_rule(group).settings - 6)
        return list_adam_settings(group, UNCORRECTED) + padding

    def _start_state(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        """Adds what the next step needs, if that does not start as zeros."""

    def _plan(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if self._is_frozen() and "exp_avg_sq" not in self.state[parameter]:
                    raise Error(
                        f"a parameter of shape {list(parameter.shape)} has no second "
                        f"moment, and {type(self).__name__}'s warm-up is over, so it "
                        "would never train. It was added or unfrozen late, or its "
                        "state was dropped; make a new optimizer, which warms up again"
                    )
                self._start_state(parameter, self.state[parameter])
        super()._plan()

    def _run(self, update: Update) -> bool:
        if update.mesh is not None and self.takes_local_gradients():
            # No backward has compared which parameters the ranks have gradients for.
            having = [parameter.grad is not None for parameter, _ in self._members]
            activity = f"step {self._next_step} of {type(self).__name__}"
            update.mesh.agree(activity, digest(having) % 2**64)
        # Under fp16 this waits for a GPU: the next backward depends on it.
        took = bool(super()._run(update))
        self.param_groups[0]["steps"] = self._next_step - 1 + took
        return took


class OneBitAdam(_Compressing):
    """AdamW without bias correction. After `freeze_step` steps the second moment is
    frozen, and ranks exchange one bit for each element of the first."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        freeze_step: int = 100_000,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(locals())

    def _get_rule(self, group: Group) -> Rule:
        frozen = self._is_frozen()
        return _frozen("adam", *_ERRORS) if frozen else _WARM_ADAM


class QAdam(_Compressing):
    """Adam. After `warmup_steps` steps the second moment is frozen, and ranks exchange
    the first as int8."""

    _schedule = ("warmup_steps",)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        warmup_steps: int = 100,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(locals())

    def _get_rule(self, group: Group) -> Rule:
        frozen = self._is_frozen()
        return _frozen("qadam") if frozen else Rule("adam", (), MOMENTS, 6)

    def _list_settings(self, group: Group, age: int) -> list[float]:
        settings = super()._list_settings(group, age)
        settings[5] = age + 1
        return settings


class OneBitLamb(_Compressing):
    """LAMB without bias correction, which after `freeze_step` steps exchanges as
    OneBitAdam does. The trust ratio is then its running mean of the warm-up, which
    decays by `coeff_beta`, times a factor that follows the second moment. That stays
    between `factor_min` and `factor_max`, and changes by at most the part
    `factor_threshold` in a step."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        freeze_step: int = 100_000,
        min_coeff: float = 0.01,
        max_coeff: float = 10.0,
        coeff_beta: float = 0.9,
        factor_min: float = 0.5,
        factor_max: float = 4.0,
        factor_threshold: float = 0.1,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(locals())

    def _get_rule(self, group: Group) -> Rule:
        if self._is_frozen():
            return _frozen("lamb", *_ERRORS, "live_avg_sq", "trust", "factor")
        return Rule("lamb", (), (*MOMENTS, "trust"), 9, alone=True)

    def _list_settings(self, group: Group, age: int) -> list[float]:
        keys = ["min_coeff", "max_coeff", "coeff_beta"]
        if self._is_frozen():
            keys = ["factor_min", "factor_max", "factor_threshold"]
        return list_adam_settings(group, UNCORRECTED, *keys)

    def _start_state(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        if self._is_frozen() and "factor" not in state:
            state["live_avg_sq"] = state["exp_avg_sq"].clone()
            state["factor"] = torch.ones_like(state["trust"])


class ZeroOneAdam(_Compressing):
    """AdamW without bias correction that needs ever fewer exchanges.

    Up to `var_freeze_step`, some steps are exact and the others exchange one bit for
    each element of the gradient. The gap between exact steps doubles after every
    `var_update_scaler` of them. From then on ranks step alone, and at intervals
    exchange one bit for each element of the accumulated local update. The interval
    doubles every `local_step_scaler` steps, up to `local_step_clipper`.
    """

    _schedule = (
        "var_freeze_step",
        "var_update_scaler",
        "local_step_scaler",
        "local_step_clipper",
    )

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        var_freeze_step: int = 100_000,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32_678,
        local_step_clipper: int = 16,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(locals())

    def _is_exact(self) -> bool:
        count = self.param_groups[0]["var_update_scaler"]
        gap, last = 1, count
        while self._next_step > last:
            gap *= 2
            last = (last // gap + count) * gap
        return self._next_step % gap == 0

    def _synchronizes(self) -> bool:
        plan = self.param_groups[0]
        since = self._next_step - plan["var_freeze_step"] - 1
        doublings = min(since // plan["local_step_scaler"], 62)
        interval: int = min(2**doublings, plan["local_step_clipper"])
        return self._next_step % interval == 0

    def _get_rule(self, group: Group) -> Rule:
        if not self._is_frozen():
            return _WARM_ADAM if self._is_exact() else _frozen("gradient", *_ERRORS)
        if self._synchronizes():
            return _frozen("sync", *_ERRORS, "anchor")
        return _frozen("local")

    def _list_settings(self, group: Group, age: int) -> list[float]:
        settings = super()._list_settings(group, age)
        if self._is_frozen():
            settings[6] = group.get("lr_sum", 0) + settings[0]
        return settings

    def _start_state(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        if self._is_frozen() and "anchor" not in state:
            state["anchor"] = parameter.detach().clone()
            # They were errors of gradients, and will be of accumulated local updates.
            for key in _ERRORS:
                state.pop(key, None)

    def _forget_plan(self) -> None:
        super()._forget_plan()
        # Of the weights after the last step, once they have an anchor.
        self._versions: dict[torch.Tensor, int] = {}

    def _run(self, update: Update) -> bool:
        if any(p._version != version for p, version in self._versions.items()):
            raise Error(
                "weights were changed from outside after var_freeze_step, which "
                "ZeroOneAdam would take for a step of its own; load its state_dict "
                "together with the weights, or make a new optimizer"
            )
        frozen = self._is_frozen()
        alone = frozen and not self._synchronizes()
        took = super()._run(update)
        if frozen:
            self._versions = {
                p: p._version for p, state in self.state.items() if "anchor" in state
            }
        for group in self.param_groups if took else ():
            group["lr_sum"] = (
                group.get("lr_sum", 0) + float(group["lr"]) if alone else 0
            )
        return took
