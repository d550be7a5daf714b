"""Accelerate: each Accelerator is dsx's."""

import functools
from typing import Any

import accelerate
import torch

from dsx.accelerate import plugins
from dsx.accelerate.accelerator import Accelerator
from dsx.distributed.connections import start_distributed
from dsx.options import Options
from dsx.versions import require_version


def take_over() -> None:
    require_version("accelerate")
    plugins.take_from_environment()
    initialize = accelerate.PartialState.__init__

    @functools.wraps(initialize)
    def init(state: Any, cpu: bool = False, **keywords: Any) -> None:
        """Without a GPU, Accelerate would leave each rank to train alone."""
        cpu = cpu or not torch.cuda.is_available()
        timeout = keywords.get("timeout")
        seconds = timeout.total_seconds() if timeout else Options().timeout
        start_distributed(seconds, on_cuda=not cpu)
        initialize(state, cpu, **keywords)

    accelerate.PartialState.__init__ = init
    accelerate.Accelerator = accelerate.accelerator.Accelerator = Accelerator
