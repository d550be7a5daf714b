"""The factor that keeps small gradients from vanishing in fp16."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from dsx.errors import Error
from dsx.memory import Readback

FIRST_SCALE = 2.0**10
LARGEST_SCALE = 2.0**24
# Until the first overflow the scale climbs quickly, up to a usual size. Starting
# there would often cost the first few steps.
QUICK_UNTIL = 2.0**16
QUICK_WINDOW = 8
WINDOW = 1000
MOST_SKIPS_IN_A_ROW = 30


class _State(NamedTuple):
    """Scalars on the device, so that the host need not know how a step went."""

    value: torch.Tensor
    # Good steps since the scale last changed.
    clean: torch.Tensor
    skipped: torch.Tensor
    skips_in_a_row: torch.Tensor

    def advance(self, good: torch.Tensor) -> "_State":
        quick = (self.skipped == 0) & (self.value < QUICK_UNTIL)
        clean = (self.clean + 1) * good
        grows = (clean >= WINDOW) | (quick & (clean >= QUICK_WINDOW))
        value = (self.value * (0.5 + 0.5 * good + grows)).clamp(max=LARGEST_SCALE)
        bad = ~good
        run = (self.skips_in_a_row + 1) * bad
        return _State(value.float(), clean * ~grows, self.skipped + bad, run)


class LossScale:
    """Halves after a step that overflowed, and doubles after a window of others."""

    def __init__(self, device: torch.device) -> None:
        value = torch.full((), FIRST_SCALE, dtype=torch.float32, device=device)
        zero = torch.zeros_like(value, dtype=torch.int64)
        # For the last backward, and for the next.
        self._used = self._next = _State(value, zero, zero, zero)
        # What optimizers have found since the last backward. There may be several.
        self._good: torch.Tensor | None = None
        self._runs = Readback()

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
        scalars = {name: torch.full_like(like[name], state[name]) for name in like}
        self._used = self._next = _State(**scalars)
        self._good = None

    def start_backward(self) -> torch.Tensor:
        """The scale, as the program takes it."""
        self._used, self._good = self._next, None
        return self._used.value

    def note_step(self, good: torch.Tensor) -> None:
        """On a GPU, too many skips raise only once the host has heard of them."""
        good = good.to(self._used.value.device)
        self._good = good if self._good is None else self._good & good
        self._next = self._used.advance(self._good)
        self._runs.post(self._next.skips_in_a_row)
        if (run := max(self._runs.take_arrived(), default=0)) >= MOST_SKIPS_IN_A_ROW:
            raise Error(
                f"the gradients were not finite in {run:.0f} steps in a row, down to a "
                f"loss scale of {2 * self.value:g}. If the loss is not finite either, "
                "activations may overflow fp16; try precision='bf16'"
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
