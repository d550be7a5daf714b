"""The engine's `tput_timer`."""

import math
import time

# These compile, and DeepSpeed leaves them out too.
_SKIPPED_STEPS = 2


class ThroughputTimer:
    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.epoch_count, self.global_step_count = batch_size, 0, 0
        self._start = self.total_elapsed_time = 0.0

    def note_step(self) -> None:
        self.global_step_count += 1
        if self.global_step_count <= _SKIPPED_STEPS:
            self._start = time.perf_counter()
        else:
            self.total_elapsed_time = time.perf_counter() - self._start

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def avg_samples_per_sec(self) -> float:
        """Of all ranks, with all that the script does between steps."""
        steps = self.global_step_count - _SKIPPED_STEPS
        if steps <= 0:
            return -math.inf
        return steps * self.batch_size / self.total_elapsed_time
