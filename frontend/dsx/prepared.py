"""A call of a compiled model that is matched to its graph and ready to run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsx.capture import Call
from dsx.eager.settling import MisfitError
from dsx.execution import Invocation


@dataclasses.dataclass
class Prepared:
    invocation: Invocation
    call: Call
    # Matches the same call anew, when the graph has turned out not to fit it.
    again: Callable[[], "Prepared"]

    def run(self) -> Any:
        graph = self.invocation.graph.captured
        if graph.is_withdrawn:
            return self.again().run()
        try:
            return self.finish(self.invocation.call(self.call.inputs))
        except MisfitError as error:
            self.invocation.engine.learn(error.misfits)
        return self.again().run()

    def finish(self, outputs: Sequence[torch.Tensor]) -> Any:
        # A program has one device, and the model may have moved some results off it.
        places = self.invocation.graph.captured.output_devices
        return self.call.finish(list(map(torch.Tensor.to, outputs, places)))

    def count_targets(self) -> torch.Tensor:
        """Of the loss. NaN if it has turned out not to be a mean cross-entropy."""
        return self.invocation.count_targets(self.call.inputs)
