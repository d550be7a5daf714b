"""The Accelerator as the Trainer needs it for a compiled model."""

from typing import Any

from dsx.accelerate.accelerator import BaseAccelerator
from dsx.capture.inertness import plain_state
from dsx.model.engine import Engine
from dsx.options.keywords import DEFAULTS

# What a reference or a reward model has in common with the one that is trained.
_SHARED = (
    *("zero", "shard_size", "pp", "sp", "sp_mode", "tp", "precision"),
    *("cluster", "transport", "timeout", "broadcast_buffers"),
)


@plain_state
class Accelerator(BaseAccelerator):
    def attach(self, engine: Engine) -> None:
        """The Trainer may build its model anew for each trial."""
        values = vars(engine.options)
        self.use_options({n: values[n] for n in _SHARED if values[n] != DEFAULTS[n]})
        self._models = [engine.model]

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The wrapper is for a loss scale and for moving state, which dsx does."""
        return optimizer
