"""Runs a module's own forward in eager PyTorch, while the modules that it calls run
their programs. Its ops gather the sharded parameters that they meet, one at a time."""

import contextlib
import time
import weakref
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import _StopRecomputationError

from dsx.capture import EagerResult, Request, randomness
from dsx.capture.blocks import find_blocks
from dsx.capture.breaks.policy import Break
from dsx.capture.breaks.quarantine import Quarantine
from dsx.capture.breaks.site import Slots
from dsx.capture.ending import NoCacheError
from dsx.capture.flops import FlopCounter
from dsx.capture.monkeypatch import assigned
from dsx.capture.observer import Observer
from dsx.capture.settings import without_saving_hooks
from dsx.capture.signals import Stop
from dsx.capture.tracked import Owner
from dsx.capture.watch import Opaque
from dsx.distributed.hashing import digest
from dsx.distributed.negotiation import Proposal, Wish, situation
from dsx.distributed.ranks import Ranks
from dsx.execution.context import Scope, eager_forward
from dsx.execution.eager.callbacks import summarize_bits
from dsx.execution.invocation import is_evaluating
from dsx.execution.prepared import Prepared
from dsx.model.entries import EagerRecord, Entry
from dsx.state.backward_pass import TrainedModel
from dsx.state.coded import decode
from dsx.state.holdings import take_fresh_edits
from dsx.state.lazy import LazyTensor
from dsx.state.precision import Precision
from dsx.state.sharded import Gather, ShardedTensor


def _drop(saved: Any) -> Any:
    return None


def saving_as_usual() -> contextlib.AbstractContextManager[None]:
    """For a capture in a rehearsal, whose graph is to serve the call itself too."""
    return without_saving_hooks(only=_drop)


class EagerParents:
    """Those of one model.

    Attributes:
        stack: those that are running, from the outermost.
        observer: while the terms of a loss are being looked for.
        is_weighing: the same, but also in a rehearsal.
        reads_caches: whether they use a key/value cache that a child fills unasked.
        pipeliner: runs the programs of the modules that they call, if it is set.
    """

    def __init__(
        self, ranks: Ranks, scope: Scope, precision: Precision, trained: TrainedModel
    ) -> None:
        self._ranks, self._scope = ranks, scope
        self._precision, self._trained = precision, trained
        self.stack: list[Entry] = []
        self.observer: Observer | None = None
        self.is_weighing = self.is_rehearsing = self.reads_caches = False
        # That which the ranks who share this one's batch have for the present call.
        self._seed: int | None = None
        self.pipeliner: Callable[[Prepared], Any] | None = None
        self._loops = weakref.WeakSet[Generator[nn.Module, None, None]]()
        self._failure: BaseException | None = None

    def note_loop(
        self, loop: Generator[nn.Module, None, None]
    ) -> Generator[nn.Module, None, None]:
        self._loops.add(loop)
        return loop

    def fail_later(self, error: BaseException) -> None:
        """As the innermost parent ends."""
        if self.stack:
            self._failure = self._failure or error

    @contextlib.contextmanager
    def _ending_loops(self) -> Iterator[None]:
        with assigned(self, "_loops", loops := weakref.WeakSet[Any]()):
            try:
                yield
            finally:
                for loop in list(loops):
                    loop.close()
                failure, self._failure = self._failure, None
                if failure is not None:
                    raise failure

    def meet(self, model: nn.Module) -> bool:
        """Whether all ranks are starting a call of the model."""
        ranks, evaluates, own = self._ranks, is_evaluating(model), 0
        if ranks.batch_sharers > 1:
            own = zlib.crc32(torch.get_rng_state().numpy().tobytes())
        activity = "evaluates the model" if evaluates else "calls the model"
        seeds = ranks.propose(Proposal(Wish.CALL, activity, 0, 0, own, evaluates))
        self._seed = None
        if seeds and ranks.batch_sharers > 1:
            self._seed = seeds[ranks.data_index * ranks.team_count]
        return seeds is not None

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        """Each of the ranks that share a batch computes all that is eager."""
        if self._seed is None or self.stack:
            yield
            return
        device = self._ranks.device
        self._seed = digest((self._seed, self._ranks.data_index)) % 2**63
        # So that the next call has another.
        torch.empty((), dtype=torch.int64, device="cpu").random_()
        go_back = randomness.bookmark(device)
        randomness.seed_all(self._seed, device)
        try:
            yield
        finally:
            go_back()

    @contextlib.contextmanager
    def _noting_edits(self, module: nn.Module) -> Iterator[None]:
        """Of a module with layers, only its own parameters are looked at."""
        whole: list[Tensor] = []
        if self._ranks.count > 1 and not self.is_rehearsing:
            own = module.parameters(recurse=not find_blocks(module))
            whole = [p for p in own if type(p) is nn.Parameter]
        with torch._C.DisableTorchFunction():
            before = summarize_bits(whole)
        yield
        with torch._C.DisableTorchFunction():
            changes = (summarize_bits(whole) != before).tolist()
        edited = [p for p, is_changed in zip(whole, changes, strict=True) if is_changed]
        edited += (each.keeper.parameter for each in take_fresh_edits() if each.keeper)
        if not self.is_rehearsing:
            self._trained.note_edits(edited)
            if not (self.stack or situation.takes_gradients):
                self._trained.publish_sharded_edits()

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        stop = None
        with (
            contextlib.nullcontext()
            if self.is_rehearsing
            else self._ranks.sharing_errors()
        ):
            try:
                yield
            except _StopRecomputationError as signal:
                stop = signal
        if stop is not None:
            raise stop

    @contextlib.contextmanager
    def running(
        self, entry: Entry, request: Request, observer: Observer | None
    ) -> Iterator[None]:
        observer = observer if request.loss_only else self.observer
        with (
            self._noting_edits(entry.module),
            self._sharing_errors(),
            self._drawing_alike(),
            self._precision.without_autocast(self._ranks.device),
            eager_forward(),
            assigned(self._scope, "is_running", False),
            assigned(self, "stack", [*self.stack, entry]),
            assigned(self, "observer", observer),
            assigned(self, "is_weighing", self.is_weighing or request.is_weighted),
        ):
            yield

    @contextlib.contextmanager
    def _holding_weights(self, module: nn.Module) -> Iterator[None]:
        """For code that needs their memory: those outside the module's layers."""
        has_layers = bool(find_blocks(module))
        slots = Slots(module, recurse=not has_layers)
        weights = [
            Gather.apply(p) if isinstance(p, ShardedTensor) else decode(p)
            for p in slots.parameters
        ]
        slots.dress(weights)
        with slots.filled(weights), assigned(self._scope, "is_running", not has_layers):
            yield

    @contextlib.contextmanager
    def _counting(self, entry: Entry, record: EagerRecord) -> Iterator[None]:
        """FLOPs at the calls 1, 2, 4, 8 and so on, since that slows each op."""
        start = time.perf_counter()
        if record.calls.bit_count() > 1:
            yield
        else:
            with FlopCounter(lambda: self.stack[-1] is entry) as counter:
                yield
            record.flops = counter.flops
        record.seconds = time.perf_counter() - start

    def run(self, entry: Entry, request: Request, cause: Break) -> EagerResult:
        owner = Owner()
        observer = (
            entry.cache.tracer.observe(request, owner) if request.loss_only else None
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.running(entry, request, observer))
            if cause.needs_memory:
                stack.enter_context(self._holding_weights(entry.module))
            if not self.is_rehearsing:
                stack.enter_context(self._counting(entry, entry.note_eager(cause)))
                stack.enter_context(request.echo.finishing())
            if observer is not None:
                owner.listen(observer.note_length)
                stack.callback(owner.listen, None)
                stack.enter_context(observer)
            stack.enter_context(self._ending_loops())
            output = request.run()
        # Only now: it may have been a bad call that could not be traced.
        entry.cache.tracer.remember(request, cause)
        return EagerResult(output, observer)

    @contextlib.contextmanager
    def rehearsing(
        self, model: nn.Module, requests: list[Request]
    ) -> Iterator[Quarantine]:
        """All that the block does is taken back, and nothing is saved for a backward.
        It is stopped, with `Opaque`, before what could not be taken back."""
        code, given = ([request.parts[i] for request in requests] for i in (0, 1))
        quarantine = Quarantine(model, self._ranks.device)
        with (
            assigned(self, "is_rehearsing", True),
            assigned(self, "_seed", self._seed),
            torch.autograd.graph.saved_tensors_hooks(_drop, _drop),
            quarantine.entered(code, given),
        ):
            yield quarantine

    def rehearse(
        self, model: nn.Module, entry: Entry, request: Request, cause: Break
    ) -> bool:
        """Runs a call before the layout is fixed, so that the modules that it calls are
        captured. No weight is read from a file. Returns whether it came to its end."""
        while True:
            try:
                with (
                    self._ranks.excused(),
                    assigned(LazyTensor, "are_made_up", True),
                    self.rehearsing(model, [request]),
                ):
                    self.run(entry, request, cause)
                return True
            except Stop:  # A loop has been found to need its layers apart.
                continue
            # The call itself will raise, if the fault is the script's.
            except (Exception, Opaque) as error:
                if self.reads_caches or not isinstance(error, NoCacheError):
                    return False
                self.reads_caches = True
