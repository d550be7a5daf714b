"""One run of a model's Python, on stand-ins for the tensors that it computes.

It ends in a graph that is to do the arithmetic. Or the Python does what no graph can
hold: then it is stopped, to be run again, if all that it has done can be taken back.
Otherwise the calls so far are made for real, and the rest of it runs eagerly.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from dsx.capture.breaks.policy import Break, Breaks
from dsx.capture.calls import Calls, Recording
from dsx.capture.eager_modules import EagerModules
from dsx.capture.ending import Call, LeftBehindError, plan_ending
from dsx.capture.evaluation import materialize, settle
from dsx.capture.graph import Fit, Graph, build_graph
from dsx.capture.inference import Inference, outside_modes
from dsx.capture.interception import Interceptor
from dsx.capture.locations import locate
from dsx.capture.log import Kind
from dsx.capture.loss_weights import Weighted, weigh_stand_ins
from dsx.capture.modes import Modes
from dsx.capture.numbers import NumberHistory
from dsx.capture.observer import Observer, list_kept
from dsx.capture.patches import install_patches, patch_modules
from dsx.capture.reads import Reader
from dsx.capture.request import Request
from dsx.capture.signals import (
    DeclinedError,
    NeedsMemoryError,
    Stop,
    UnfitError,
    UntraceableError,
    WholeModelError,
    attribute,
    explain,
    find_path,
    quote,
)
from dsx.capture.sizes import History
from dsx.capture.trace import Ending
from dsx.capture.tracked import Owner
from dsx.capture.unknown_lengths import list_unmeasured
from dsx.capture.watch import ReadState, Watch
from dsx.errors import Error
from dsx.native import runtime
from dsx.native.memory import without_collector

Context = Callable[..., contextlib.AbstractContextManager[Any]]

_active = threading.local()


class Host(NamedTuple):
    """What a session needs of those who run the graphs. A `Context` gives one."""

    # Around the Python, for as long as it runs on stand-ins.
    deferring: Context = contextlib.nullcontext
    # Around what takes long.
    recording: Context = contextlib.nullcontext
    # Given the `Break` and the `Observer`: around the rest of a call that turns eager.
    # Without it the session is only a rehearsal.
    eager: Context | None = None
    # Before that, it is shown a graph of the call so far, if one can be traced.
    note_beginning: Callable[[Fit], None] | None = None
    # That of an eager parent, which is to see the ops of a call that turns eager.
    observer: Observer | None = None
    # Gives a reason, if the call is to run eagerly although it has that graph.
    decline: Callable[[Graph], str | None] = lambda graph: None


@dataclass
class Memory:
    """What a model's sessions keep from one to the next."""

    inference: Inference
    shapes: History = field(default_factory=History)
    numbers: NumberHistory = field(default_factory=NumberHistory)
    # A number for each name that an argument has had.
    indices: dict[str, int] = field(default_factory=dict)


class EagerResult(NamedTuple):
    """That of a call that has run eagerly."""

    output: Any
    # If it was for a loss.
    observer: Observer | None


def is_on_stand_ins() -> bool:
    """Whether this thread is in a model's Python that a program is to compute."""
    return getattr(_active, "interceptor", None) is not None


def break_running_call(why: str, kind: type[Exception] = UntraceableError) -> None:
    """If a model's Python is running on stand-ins in this thread, no longer."""
    if (interceptor := getattr(_active, "interceptor", None)) is not None:
        interceptor.break_here(why, kind)


class Attempt(NamedTuple):
    """`breaks` gains the modules that are found to need eager PyTorch, and with
    `fullgraph` such a module is an error."""

    model: nn.Module
    device: torch.device
    request: Request
    fits: Sequence[Fit]
    memory: Memory
    breaks: Breaks
    fullgraph: bool
    host: Host
    # Why the graphs that are not among `fits` are wrong for the call.
    reason: str | None


class Session:
    def __init__(self, attempt: Attempt, can_undo: bool = True) -> None:
        self._attempt = attempt
        model, device, request, fits, memory, breaks, fullgraph, *_ = attempt
        self._modes = Modes.current(device.type)
        self._is_inference = torch.is_inference_mode_enabled()
        paths = breaks.list_modules()
        self._keeps_terms = request.loss_only or attempt.host.observer is not None
        # Undoing is needed only where a break is found, or an eager module misfits.
        # A graph of another mode may have breaks that this one has yet to find.
        may_break = paths or not fits or any(fit.graph.has_breaks for fit in fits)
        self._watch = Watch(model, *request.parts) if may_break and can_undo else None
        self._modules = EagerModules(
            model, device, breaks, paths, request.loss_only, self._watch
        )
        self._calls = Calls(
            model,
            device.type,
            request.tensors,
            memory.indices,
            fits,
            Owner(),
            Recording(
                memory.inference,
                self._start_recording,
                self._modules.survey,
                self._keeps_terms,
            ),
        )
        self._reader = Reader(self._calls, request, fullgraph)
        self._interceptor = Interceptor(
            self._calls,
            self._modules,
            self._reader,
            self._watch,
            self._keeps_terms,
            self._break,
        )
        self._is_running = True
        # They close in this order.
        self._patches = contextlib.ExitStack()
        self._deferred = contextlib.ExitStack()
        self._eager = contextlib.ExitStack()

    @contextlib.contextmanager
    def _activated(self) -> Iterator[None]:
        outer = getattr(_active, "interceptor", None)
        _active.interceptor = self._interceptor
        self._calls.owner.listen(self._interceptor.freeze)
        try:
            with self._eager, self._deferred:
                self._deferred.enter_context(self._attempt.host.deferring())
                # What is still referred to must not depend on when the collector runs.
                self._deferred.enter_context(without_collector())
                yield
        finally:
            _active.interceptor = outer
            self._calls.owner.listen(None)
            # Or cycles would keep the batch until the collector runs.
            vars(self).clear()

    def run(self) -> tuple[Any, Call] | EagerResult | None:
        """The output and its call, which has yet to run. None if it has been undone,
        and is to be tried again with the new breaks."""
        with self._activated():
            with contextlib.suppress(Stop):
                return self._run()
            self._give_up(undoes=True)
            if isinstance(self._interceptor.stop, Error):
                raise self._interceptor.stop
            return None

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[list[Call]]:
        """Around Python that is no call of its own, and so cannot be run again. The
        list then has the call, unless that has run eagerly or has nothing to run."""
        made: list[Call] = []
        with self._activated():
            interceptor = self._interceptor
            try:
                with self._intercepting():
                    yield made
                    self._check_python()
                steps = self._calls.log.steps[: self._calls.position]
                if any(step.kind is Kind.OP for step in steps):
                    found = self._finish(None, None)
                    made += [] if isinstance(found, EagerResult) else found[1:]
            except Stop:
                self._give_up(undoes=False)
                raise interceptor.stop or Stop from None

    def _give_up(self, undoes: bool) -> None:
        self._calls.owner.listen(None)
        self._calls.scopes.stack.clear()
        if undoes and self._watch is not None:
            self._watch.undo()
        settle(self._calls, LeftBehindError)

    def _run(self) -> tuple[Any, Call] | EagerResult:
        output, weighted = self._run_python()
        if weighted is None:
            return self._finish(output, None)
        # So that the loss counts as kept only if the model keeps it.
        loss = self._calls.follower.find(output)
        del output
        return self._finish(None, weighted, loss)

    def _finish(
        self, output: Any, weighted: Weighted | None, loss: int | None = None
    ) -> tuple[Any, Call] | EagerResult:
        interceptor = self._interceptor
        self._is_running = False
        self._calls.scopes.stack.clear()
        if interceptor.observer is not None:
            return EagerResult(output, interceptor.observer)
        try:
            with interceptor.working():
                return output, self._conclude(output, loss, weighted)
        except Error:
            raise
        except Exception as error:
            self._break(error, True, [weighted.terms.loss] if weighted else [])
        observer = interceptor.observer
        assert observer is not None
        return EagerResult(
            observer.get_tensor(weighted.terms.loss) if weighted else output, observer
        )

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        interceptor = self._interceptor
        with self._patches, interceptor.installed():
            if not self._attempt.fits:
                self._calls.stop_following()
            elif self._modules.paths:
                self._patches.enter_context(
                    patch_modules(interceptor, self._modules.paths)
                )
            if self._watch is not None:
                self._patches.enter_context(self._attempt.request.echo.listening())
                self._patches.enter_context(self._watch.installed())
            reads_values = self._attempt.request.reads_values
            install_patches(interceptor, self._patches, reads_values)
            yield

    def _check_python(self) -> None:
        if self._interceptor.stop is not None:
            raise Stop
        self._interceptor.check_generators()

    def _run_python(self) -> tuple[Any, Weighted | None]:
        interceptor, request = self._interceptor, self._attempt.request
        try:
            with self._intercepting():
                output = request.run()
                self._check_python()
                if not request.loss_only or interceptor.observer is not None:
                    return output, None
                inference, working = self._attempt.memory.inference, interceptor.working
                return weigh_stand_ins(output, self._calls, request, inference, working)
        except Exception as error:
            if interceptor.observer is not None:
                raise
            if interceptor.stop is not None:
                raise Stop from None
            self._is_running = False
            if runtime.no_data_message in str(error):
                refusal = NeedsMemoryError(
                    "code outside PyTorch reads a tensor's memory"
                )
                attribute(refusal, self._calls.scopes.find_path(error))
                self._break(refusal, False)
            self._give_up(undoes=self._attempt.host.eager is None)
            raise

    def _conclude(
        self, output: Any, loss: int | None, weighted: Weighted | None
    ) -> Call:
        calls, request, memory = (
            self._calls,
            self._attempt.request,
            self._attempt.memory,
        )
        self._modules.find_assigned()
        ending = Ending(loss, calls.follower.list_live(), request.wants_cache)
        count = calls.position + 1
        is_known = calls.choose(
            lambda g: g.call.ending == ending and len(g.identities) == count
        )
        fit = calls.fit if is_known else None
        if fit is None:
            calls.stop_following()
            memory.numbers.mark_variables(calls.log, bool(self._attempt.fits))
            self._modules.check_state(calls)
            fit = calls.find_equal(ending)
        if fit is None:
            watch = self._watch if self._modules.has_calls else None
            finished = dataclasses.replace(
                plan_ending(calls, request, self._attempt.device, ending, output),
                terms=weighted.terms if weighted else None,
                read_state=watch.list_reads() if watch else ReadState(),
            )
            static, remarks = self._attempt.breaks.static, self._reader.remarks
            fit = build_graph(finished, request.tensors, memory.shapes, static)
            fit.graph.remarks.extend(remarks)
        if (why := self._attempt.host.decline(fit.graph)) is not None:
            raise DeclinedError(why)
        return Call(
            fit,
            calls,
            request,
            calls.reason or self._attempt.reason,
            self._watch,
            self._modules.restore,
            weighted,
        )

    def _start_recording(self) -> None:
        self._deferred.enter_context(self._attempt.host.recording())
        interceptor = self._interceptor
        interceptor.watch_generators()
        # Only now if that is possible: it makes Python forget what it knows of modules.
        if self._is_running and not (self._attempt.fits and self._modules.paths):
            self._patches.enter_context(patch_modules(interceptor, self._modules.paths))

    def _break(
        self, error: Exception, is_resumable: bool, kept: Sequence[int] = ()
    ) -> None:
        """`kept` are tensors that are wanted, though nothing refers to them."""
        calls, breaks, halt = self._calls, self._attempt.breaks, self._interceptor.halt
        with self._interceptor.working():
            with contextlib.suppress(Exception):
                calls.stop_following()
            attribute(error, calls.scopes.get_path(), locate(""))
            reason = quote(error) + explain(error)
            if self._attempt.fullgraph:
                halt(
                    Error(
                        f"cannot capture {type(self._attempt.model).__name__}: {reason}"
                    )
                )
            if isinstance(error, UnfitError):
                found = breaks.widen(error.path, error.why)
            else:
                is_whole = isinstance(error, WholeModelError)
                cause = Break(
                    reason,
                    is_lasting=type(error) is not DeclinedError,
                    needs_memory=type(error) is NeedsMemoryError,
                )
                found = breaks.add("" if is_whole else find_path(error), cause)
            is_resumable &= not torch._C._are_functorch_transforms_active()
            obstacle = (
                self._watch.opaque if self._watch else "it began as an earlier one"
            )
            if self._attempt.host.eager is None or obstacle is None:
                halt(Stop())
            if not is_resumable:
                remedy = "repeat it, and it will run that eagerly"
                halt(
                    Error(
                        f"{found.reason}. dsx cannot take back this call "
                        f"({obstacle}); {remedy}"
                    )
                )
            if breaks.take_whole() is None:
                why = f"the call could not be taken back: {obstacle}"
                found = found._replace(widening=why, is_lasting=False)
            self._turn_eager(found, kept)

    def _show_beginning(self) -> None:
        calls, request = self._calls, self._attempt.request
        if (note := self._attempt.host.note_beginning) is None:
            return
        live = list_unmeasured(calls.log, calls.follower.list_live())
        ending = Ending(None, live, wants_cache=True)
        with contextlib.suppress(Exception), outside_modes(calls.device):
            self._modes.apply(calls.device)
            finished = plan_ending(calls, request, self._attempt.device, ending, None)
            note(build_graph(finished, request.tensors, History(), ()))

    def _turn_eager(self, cause: Break, kept: Sequence[int]) -> None:
        calls, request = self._calls, self._attempt.request
        assert self._attempt.host.eager is not None
        self._patches.close()
        self._deferred.close()
        self._show_beginning()
        outer = self._attempt.host.observer
        observer = outer or Observer(
            self._attempt.model, request, calls.owner, self._attempt.memory.inference
        )
        self._interceptor.turn_eager(observer)
        kept = [*kept, *(list_kept(calls.log) if self._keeps_terms else ())]
        with (
            outside_modes(calls.device),
            torch._C._ForceDispatchKeyGuard(*self._interceptor.keys),
            torch.inference_mode(self._is_inference),
        ):
            self._modes.apply(calls.device)
            self._eager.enter_context(self._attempt.host.eager(cause, observer))
            self._modules.find_assigned()
            real = materialize(calls, kept)
            self._modules.restore()
            (observer.absorb if outer else observer.take_over)(calls.log, real)
        calls.follower.release()
