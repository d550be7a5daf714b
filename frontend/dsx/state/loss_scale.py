"""The factor that keeps small gradients from vanishing in fp16."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from dsx.errors import Error
from dsx.native.memory import Readback
from dsx.options.scale_schedule import FIRST_SCALE, QUICK_WINDOW, Schedule


def mark_overflow(gradients: torch.Tensor) -> None:
    """Clipping by value would make a number of an infinity, but leaves a NaN."""
    gradients.nan_to_num_(math.nan, math.nan, math.nan)


class _State(NamedTuple):
    """Scalars on the device, so that the host need not know how a step went."""

    value: torch.Tensor
    # Good steps since the scale last grew or a step overflowed.
    clean: torch.Tensor
    skipped: torch.Tensor
    skips_in_a_row: torch.Tensor
    # The overflows that the hysteresis has counted.
    strikes: torch.Tensor

    def advance(self, good: torch.Tensor, schedule: Schedule) -> "_State":
        quick = (self.skipped == 0) & (self.value < schedule.quick_until)
        clean = (self.clean + 1) * good
        grows = (clean >= schedule.window) | (quick & (clean >= QUICK_WINDOW))
        bad = ~good
        strikes = (self.strikes + bad) * (bad if schedule.consecutive else ~grows)
        shrinks = bad & (strikes >= schedule.hysteresis)
        value = self.value * (1 - 0.5 * shrinks + grows)
        value = value.clamp(schedule.minimum, schedule.maximum).float()
        run = (self.skips_in_a_row + 1) * bad
        return _State(value, clean * ~grows, self.skipped + bad, run, strikes)


class LossScale:
    """Halves after a step that overflowed, and doubles after a window of others."""

    def __init__(self, device: torch.device) -> None:
        value = torch.full((), FIRST_SCALE, dtype=torch.float32, device=device)
        zero = torch.zeros_like(value, dtype=torch.int64)
        self._schedule = Schedule()
        # For the last backward, and for the next.
        self._used = self._next = _State(value, zero, zero, zero, zero)
        # What optimizers have found since the last backward. There may be several.
        self._good: torch.Tensor | None = None
        self._runs = Readback()

    def follow(self, schedule: Schedule) -> None:
        """Starts anew under `schedule`."""
        self._schedule = schedule
        self.set_state({"value": schedule.initial})

    @property
    def value(self) -> float:
        return float(self._next.value)

    @property
    def skipped(self) -> int:
        return int(self._next.skipped)

    def get_state(self) -> dict[str, float]:
        return {name: scalar.item() for name, scalar in self._next._asdict().items()}

    def set_state(self, state: dict[str, float]) -> None:
        like = self._next._asdict()
        scalars = {
            name: torch.full_like(like[name], state.get(name, 0)) for name in like
        }
        # A checkpoint may come from a run under another schedule.
        scalars["value"].clamp_(self._schedule.minimum, self._schedule.maximum)
        self._used = self._next = _State(**scalars)
        self._good = None

    def is_at_last_skip(self) -> bool:
        """Whether it would give up if the last backward has overflowed."""
        return int(self._used.skips_in_a_row) + 1 >= self._schedule.most_skips

    def start_backward(self) -> torch.Tensor:
        """The scale, as the program takes it."""
        self._used, self._good = self._next, None
        return self._used.value

    def note_step(self, good: torch.Tensor) -> None:
        """On a GPU, too many skips raise only once the host has heard of them."""
        good = good.to(self._used.value.device)
        self._good = good if self._good is None else self._good & good
        self._next = self._used.advance(self._good, self._schedule)
        self._runs.post(self._next.skips_in_a_row)
        run = max(self._runs.take_arrived(), default=0)
        if run >= self._schedule.most_skips:
            raise Error(
                f"the gradients were not finite in {run:.0f} steps in a row, down to a "
                f"loss scale of {float(self._used.value):g}. If the loss is not "
                "finite either, activations may overflow fp16; try precision='bf16'"
            )


class Downstream:
    """The scales of the models whose backward has returned gradients for inputs
    since the optimizers last stepped. Their overflow can reach any parameter."""

    def __init__(self) -> None:
        self.scales: set[LossScale] = set()
        self._stepped = False

    def note_backward(self, scale: LossScale | None, reaches_inputs: bool) -> None:
        if self._stepped:
            self.scales.clear()
            self._stepped = False
        if scale and reaches_inputs:
            self.scales.add(scale)

    def find_scales(self, own: Iterable[LossScale | None]) -> set[LossScale]:
        """Those that concern an optimizer whose parameters have the scales `own`."""
        return self.scales.union(filter(None, own))

    def note_step(self, scales: set[LossScale], good: torch.Tensor) -> None:
        self._stepped = True
        for scale in scales:
            scale.note_step(good)


downstream = Downstream()
