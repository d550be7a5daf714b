"""DeepSpeed's five schedules of the learning rate, step for step."""

import dataclasses
import math
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from dsx.api.deepspeed_config.checks import Checked
from dsx.api.deepspeed_config.keys import Block
from dsx.api.deepspeed_config.recipes import (
    Recipe,
    describe_arguments,
    find_type,
    take_params,
)
from dsx.api.deepspeed_config.values import COUNT, FLAG, NUMBER, RATES, choice, whole
from dsx.errors import Error

Rates = float | list[float]


@dataclasses.dataclass(eq=False)
class Schedule:
    """Sets each group's rate from `last_batch_iteration`, which is -1 during the
    optimizer's first step."""

    optimizer: Optimizer = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    last_batch_iteration: int = -1

    def __post_init__(self) -> None:
        self._own_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.step(self.last_batch_iteration)

    def _spread(self, name: str) -> list[float]:
        """A setting for each group."""
        value, count = getattr(self, name), len(self._own_rates)
        if not isinstance(value, list):
            return [value] * count
        if len(value) != count:
            raise Error(
                f"`{name}` has {len(value)} values for {count} parameter groups; give "
                "one number, or one for each"
            )
        return value

    def _blend(self, start: str, end: str, part: float) -> list[float]:
        ends = zip(self._spread(start), self._spread(end), strict=True)
        return [first + (second - first) * part for first, second in ends]

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        for group, rate in zip(
            self.optimizer.param_groups, self.get_lr(), strict=False
        ):
            group["lr"] = rate

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


@dataclasses.dataclass(eq=False, kw_only=True)
class _Warming(Schedule):
    warmup_num_steps: int = 1000
    warmup_type: str = "log"

    def __post_init__(self) -> None:
        self.warmup_num_steps = max(self.warmup_num_steps, 2)
        super().__post_init__()

    def _measure_warmth(self) -> float:
        """From 0 to 1."""
        step = max(self.last_batch_iteration, 0)
        if self.warmup_type == "linear":
            return min(step / self.warmup_num_steps, 1)
        return min(math.log(step + 1, self.warmup_num_steps), 1)


@dataclasses.dataclass(eq=False, kw_only=True)
class WarmupLR(_Warming):
    """Rises, by default to the optimizer's own rate, and stays."""

    warmup_min_lr: Rates = 0.0
    warmup_max_lr: Rates | None = None

    def get_lr(self) -> list[float]:
        if self.warmup_max_lr is None:
            self.warmup_max_lr = self._own_rates
        return self._blend("warmup_min_lr", "warmup_max_lr", self._measure_warmth())


@dataclasses.dataclass(eq=False, kw_only=True)
class WarmupDecayLR(_Warming):
    """Rises, and falls in a line to where it began."""

    total_num_steps: int
    warmup_min_lr: Rates = 0.0
    warmup_max_lr: Rates = 0.001

    def get_lr(self) -> list[float]:
        part = self._measure_warmth()
        if self.last_batch_iteration >= self.warmup_num_steps:
            left = max(self.total_num_steps - self.last_batch_iteration, 0)
            part = left / max(self.total_num_steps - self.warmup_num_steps, 1)
        return self._blend("warmup_min_lr", "warmup_max_lr", part)


@dataclasses.dataclass(eq=False, kw_only=True)
class WarmupCosineLR(_Warming):
    """Rises to the optimizer's own rate, and falls along a cosine."""

    total_num_steps: int
    warmup_min_ratio: float = 0.0
    cos_min_ratio: float = 0.0001

    def get_lr(self) -> list[float]:
        past = self.last_batch_iteration + 1 - self.warmup_num_steps
        if self.last_batch_iteration < 0:
            least, part = 0.0, 0.0
        elif past <= 0:
            least, part = self.warmup_min_ratio, self._measure_warmth()
        else:
            span = max(self.total_num_steps - self.warmup_num_steps, 1)
            least = self.cos_min_ratio
            part = math.cos(math.pi / 2 * min(past / span, 1)) ** 2
        return [rate * (least + (1 - least) * part) for rate in self._own_rates]


@dataclasses.dataclass(eq=False, kw_only=True)
class LRRangeTest(Schedule):
    """Rises without end."""

    lr_range_test_min_lr: Rates = 0.001
    lr_range_test_step_size: int = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def get_lr(self) -> list[float]:
        way = (self.last_batch_iteration + 1) / self.lr_range_test_step_size
        if self.lr_range_test_staircase:
            way = math.floor(way)
        factor = 1 + self.lr_range_test_step_rate * way
        return [rate * factor for rate in self._spread("lr_range_test_min_lr")]


@dataclasses.dataclass(eq=False, kw_only=True)
class OneCycle(Schedule):
    """Rises, falls back, and decays. The first of `betas` moves the other way."""

    cycle_min_lr: Rates
    cycle_max_lr: Rates
    cycle_first_step_size: int = 2000
    cycle_second_step_size: int | None = None
    cycle_first_stair_count: int = 0
    cycle_second_stair_count: int | None = None
    decay_step_size: int = 0
    decay_lr_rate: float = 0.0
    cycle_momentum: bool = True
    cycle_min_mom: Rates = 0.8
    cycle_max_mom: Rates = 0.9
    decay_mom_rate: float = 0.0

    def _locate(self) -> tuple[float, float]:
        """The height in the cycle, from 0 to 1, and the periods of decay after it."""
        up, down = self.cycle_first_step_size, self.cycle_second_step_size
        down = up if down is None else down
        step = self.last_batch_iteration + 1
        if step > up + down:
            period = self.decay_step_size
            return 0, (step - up - down) / period if period else 0
        step %= up + down
        stairs = self.cycle_first_stair_count
        way, span = step, up
        if step > up:
            way, span = up + down - step, down
            if self.cycle_second_stair_count is not None:
                stairs = self.cycle_second_stair_count
        return way * stairs // span / stairs if stairs else way / span, 0

    def get_lr(self) -> list[float]:
        height, periods = self._locate()
        rates = self._blend("cycle_min_lr", "cycle_max_lr", height)
        return [rate / (1 + self.decay_lr_rate * periods) for rate in rates]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if not self.cycle_momentum or "betas" not in self.optimizer.defaults:
            return
        height, periods = self._locate()
        # DeepSpeed takes its first step at the least momentum, and fixes the second.
        height = 1 if self.last_batch_iteration < 0 else height
        momenta = self._blend("cycle_max_mom", "cycle_min_mom", height)
        for group, momentum in zip(self.optimizer.param_groups, momenta, strict=False):
            group["betas"] = (momentum * (1 + self.decay_mom_rate * periods), 0.99)


_OWN = (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)
# Those of PyTorch's whose arguments a file can hold, and whose step takes none.
_STOCK = """ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR
ExponentialLR LinearLR MultiStepLR OneCycleLR PolynomialLR StepLR"""
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in _OWN} | {
    name: getattr(lr_scheduler, name) for name in _STOCK.split()
}
_KINDS: Block = {
    "last_batch_iteration": whole(-1),
    "warmup_type": choice("log", "linear"),
    **dict.fromkeys(("cycle_first_step_size", "lr_range_test_step_size"), COUNT),
}


def _describe_fields(kind: type[Schedule]) -> Block:
    by_type: dict[Any, Any] = {bool: FLAG, float: NUMBER}
    by_type |= dict.fromkeys((int, int | None), whole(0))
    return {
        field.name: _KINDS.get(field.name) or by_type.get(field.type, RATES)
        for field in dataclasses.fields(kind)[1:]
    }


def choose_scheduler(checked: Checked) -> Recipe | None:
    name = find_type(checked, "scheduler", _TYPES)
    if name is None:
        return None
    kind = _TYPES[name]
    table = _describe_fields(kind) if kind in _OWN else describe_arguments(kind)
    return Recipe("scheduler", kind, take_params(checked, "scheduler", kind, table))
