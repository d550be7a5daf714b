"""A call of a compiled model whose Python has run, and whose program is ready to."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from dsx.capture import Call
from dsx.errors import Error
from dsx.execution import autograd_node
from dsx.execution.eager.status_sync import MisfitError
from dsx.execution.invocation import Invocation


@dataclasses.dataclass
class Prepared:
    invocation: Invocation
    call: Call
    # What the Python has returned, with stand-ins. None if that was a loss.
    output: Any

    def run(self) -> Any:
        """After a `MisfitError`, the call is to be taken back and made again."""
        try:
            return self.finish(autograd_node.call(self.invocation, self.call.inputs))
        except MisfitError:
            raise
        except BaseException:
            self.call.abandon()
            raise

    def finish(self, outputs: Sequence[torch.Tensor]) -> Any:
        # A program has one device, and the model may have moved some results off it.
        placed = list(map(torch.Tensor.to, outputs, self.call.graph.output_devices))
        self.call.finish(placed)
        return placed[0] if self.call.request.loss_only else self.output

    def take_back(self, misfit: MisfitError) -> None:
        watch = self.call.watch
        if watch is not None and watch.opaque is not None:
            self.call.abandon()
            raise Error(
                f"{misfit}, and dsx cannot take back this call ({watch.opaque}). "
                "Repeat it, and dsx will compile it with a wider graph break"
            ) from None
        self.output = None
        self.call.take_back()
