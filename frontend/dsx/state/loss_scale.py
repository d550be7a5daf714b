"""The factor that keeps small gradients from vanishing in fp16."""

import torch

from dsx.errors import Error

FIRST_SCALE = 2.0**10
LARGEST_SCALE = 2.0**24
# Until the first overflow the scale climbs quickly, up to a usual size. Starting
# there would often cost the first few steps.
QUICK_UNTIL = 2.0**16
QUICK_WINDOW = 8
WINDOW = 1000
MOST_SKIPS_IN_A_ROW = 30


class LossScale:
    """Halves after a step that overflowed, and doubles after a window of others."""

    def __init__(self) -> None:
        self.value = FIRST_SCALE
        self.skipped = 0
        self._tensor = torch.zeros((), dtype=torch.float32, device="cpu")
        self._clean = 0
        self._skips_in_a_row = 0
        # What optimizers have found since the last backward. There may be several.
        self._overflowed: bool | None = None

    def start_backward(self) -> torch.Tensor:
        """The scale, as the program takes it."""
        if self._overflowed is False:
            self._skips_in_a_row = 0
            self._clean += 1
            quick = self.skipped == 0 and self.value < QUICK_UNTIL
            if self._clean >= (QUICK_WINDOW if quick else WINDOW):
                self.value = min(2 * self.value, LARGEST_SCALE)
                self._clean = 0
        self._overflowed = None
        return self._tensor.fill_(self.value)

    def note_step(self, overflowed: bool) -> None:
        if self._overflowed:
            return
        self._overflowed = overflowed
        if not overflowed:
            return
        self.value /= 2
        self.skipped += 1
        self._clean = 0
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise Error(
                f"the gradients were not finite in {self._skips_in_a_row} steps in a "
                f"row, down to a loss scale of {2 * self.value:g}. If the loss is not "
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

    def note_step(self, own: set[LossScale], overflowed: bool) -> None:
        """`own` are the scales of the optimizer's own parameters."""
        self._stepped = True
        for scale in own | self.scales:
            scale.note_step(overflowed)


downstream = Downstream()
