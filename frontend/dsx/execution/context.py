"""What a model's programs run on, once its first call has fixed the layout."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from dsx.capture.monkeypatch import assigned
from dsx.distributed.agreement import Agreement
from dsx.distributed.negotiation import situation
from dsx.distributed.ranks import Ranks
from dsx.execution.comm_hook import CommHook
from dsx.execution.journal import Journal
from dsx.native.memory import ActivationPool
from dsx.native.program import Program
from dsx.options import Options
from dsx.state import owners
from dsx.state.averaging import Averager
from dsx.state.backward_pass import TrainedModel
from dsx.state.binned_sums import BinnedSums
from dsx.state.holdings import release_borrowed
from dsx.state.parameters import Parameters


@contextlib.contextmanager
def eager_forward() -> Iterator[None]:
    is_outermost = not situation.is_in_forward
    try:
        with assigned(situation, "is_in_forward", True):
            yield
    finally:
        if is_outermost:
            release_borrowed()


class Scope:
    """The blocks that the script is in, for one model."""

    def __init__(self) -> None:
        # Whether backwards keep their gradients unreduced, as under `dsx.no_sync`.
        self.is_deferring = False
        self._gathered_blocks = 0
        # Whether a module's Python is, on stand-ins, or its program. The modules that
        # it calls are then a part of it.
        self.is_running = False
        # That of the script.
        self.thread = threading.current_thread()

    def deferring(self, defers: bool = True) -> contextlib.AbstractContextManager[None]:
        return assigned(self, "is_deferring", defers or self.is_deferring)

    @property
    def is_gathered(self) -> bool:
        """Whether whole copies stand in for the parameters, as in `dsx.gathered`."""
        return self._gathered_blocks > 0

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        self._gathered_blocks += 1
        try:
            yield
        finally:
            self._gathered_blocks -= 1

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before = self.is_running, situation.is_apart
        self.is_running = situation.is_apart = True
        try:
            yield
        finally:
            self.is_running, situation.is_apart = before

    @contextlib.contextmanager
    def running_eagerly(self) -> Iterator[None]:
        """For eager PyTorch in the place of a program."""
        with assigned(self, "is_running", True), eager_forward():
            yield


class Callbacks(NamedTuple):
    """What a context needs of the model's engine."""

    # Gives the program for a module that holds no model.
    compile_update: Callable[[str], Program]
    # Raises if the options do not allow gradients to stay each rank's own.
    check_local_gradients: Callable[[], None]
    # Hears of each backward that adds to `.grad`.
    note_training: Callable[[], None]


class Context:
    """`program` is the first, whose buckets the `parameters` have."""

    def __init__(
        self,
        ranks: Ranks,
        options: Options,
        program: Program,
        parameters: Parameters,
        scope: Scope,
        trained: TrainedModel,
        callbacks: Callbacks,
    ) -> None:
        self.trained = trained
        self.ranks, self.parameters, self.scope = ranks, parameters, scope
        self._callbacks = callbacks
        self.agreement, self.serials = Agreement(ranks), itertools.count()
        # By the module's class and the binding's number, as those differ in size.
        self.activations: dict[tuple[type, int], ActivationPool]
        self.activations = collections.defaultdict(ActivationPool)
        self.sums: BinnedSums | None = None
        if options.reproducible:
            self.sums = BinnedSums(parameters, ranks.device)
        self.journal: Journal | None = None
        if options.detect_anomaly:
            self.journal = Journal(parameters, ranks)
            trained.on_pass = self.journal.start_backward
        self.comm_hook: CommHook | None = None
        self.averager: Averager | None = None
        if options.comm_hook is not None:
            self.comm_hook = CommHook(options.comm_hook, program.buckets, ranks)
            ranks.use_hook(self.comm_hook.average)
        if options.averaging != "gradients" and ranks.data_count > 1:
            in_pairs = options.averaging == "shift_one"
            self.averager = Averager(
                parameters.buckets, ranks, in_pairs, callbacks.compile_update
            )

    def keeps_gradients_local(self) -> bool:
        """Whether an optimizer wants that of the next backward."""
        wanted = owners.ask(self.parameters.buckets)
        # Now, and not when the warm-up is over.
        if wanted is not None:
            self._callbacks.check_local_gradients()
        return bool(wanted) and self.ranks.data_count > 1

    def note_backward(self, trains_all: bool) -> None:
        """Without `trains_all`, the script has asked for only some gradients."""
        local = self.keeps_gradients_local()
        for bucket in self.parameters.buckets:
            bucket.gradients.note_backward(local)
        if self.averager is not None:
            self.averager.note_backward()
        if trains_all:
            self._callbacks.note_training()

    def list_carried(self) -> list[torch.Tensor]:
        """What programs keep from call to call, beside the buckets."""
        errors = [tensor for tensor, _ in self.parameters.carried.values()]
        return errors + (self.sums.list_tensors() if self.sums else [])

    def release_activations(self) -> None:
        for pool in self.activations.values():
            pool.release_idle()
