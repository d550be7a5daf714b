"""A call of a compiled model whose Python has run, and whose program is ready to."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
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
        return self.run_program() if self.meet() else self.run_eagerly()

    def meet(self) -> bool:
        context = self.invocation.context
        with self._abandoning():
            can_run = self.invocation.meet()
            if not can_run and context.sums is not None and context.sums.is_open:
                with context.ranks.sharing_errors():
                    raise Error(
                        "the ranks' micro-batches take paths through the model that "
                        "use different parameters, or edit one. That runs eagerly, "
                        "which reproducible=True cannot; use the same parameters in "
                        "each micro-batch, or drop reproducible=True"
                    )
        return can_run

    def run_program(self) -> Any:
        with self._abandoning():
            return self.finish(autograd_node.call(self.invocation, self.call))

    def run_eagerly(self) -> Any:
        self.invocation.graph.note_run(is_compiled=False)
        with self._abandoning(), self.invocation.context.scope.running_eagerly():
            loss = self.call.run_eagerly()
        return loss if self.call.request.loss_only else self.output

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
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

    def take_back(self, misfit: MisfitError | None = None) -> None:
        watch = self.call.watch
        if watch is not None and watch.opaque is not None:
            self.call.abandon()
            raise Error(
                f"{misfit}, and dsx cannot take back this call ({watch.opaque}). "
                "Repeat it, and dsx will compile it with a wider graph break"
            ) from None
        self.output = None
        self.call.take_back()
