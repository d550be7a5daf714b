"""One run of a model's Python, on stand-ins for the tensors that it computes.

It ends in a graph that is to do the arithmetic. Or the Python does what no graph can
hold: then the calls so far are made for real, and the rest of it runs eagerly. It is
stopped and run again only if all that it has done can be taken back.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from dsx.capture import randomness, reads
from dsx.capture.breaks.calling import EagerModules
from dsx.capture.breaks.policy import Break, Breaks
from dsx.capture.building import build_graph
from dsx.capture.calls import NOTHING, Calls, OwnFaultError
from dsx.capture.ending import FAILED, Call, plan_ending
from dsx.capture.evaluation import Unavailable, materialize, settle
from dsx.capture.graph import Ending, Fit
from dsx.capture.inference import Inference, outside_modes
from dsx.capture.interception import (
    Tripwire,
    WatchedGenerator,
    get_apply,
    install_patches,
)
from dsx.capture.locations import locate
from dsx.capture.log import freeze, name_function
from dsx.capture.modes import Modes
from dsx.capture.numbers import NumberHistory
from dsx.capture.observing import IN_PLACE, Observer, list_kept
from dsx.capture.purity import describe_callable
from dsx.capture.recorder import refuse_collective
from dsx.capture.request import Request
from dsx.capture.settings import without_collector
from dsx.capture.signals import (
    READS_DATA,
    EscapedError,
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
from dsx.capture.structure import list_leaves, map_leaves
from dsx.capture.tracked import Owner, Tracked, untrack
from dsx.capture.watching import Watch
from dsx.capture.weighting import StandInTerms
from dsx.errors import Error
from dsx.native import runtime

Context = Callable[..., contextlib.AbstractContextManager[Any]]

_MAKE_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
# Of a tensor that was there before the call, these need no step.
_KNOWN_IF_REAL = {
    *("grad", "grad_fn", "is_leaf", "retains_grad", "output_nr", "_base", "_version"),
    *("stride", "storage_offset", "is_pinned", "is_inference", "is_shared"),
}
_NO_TENSORS = {"device", "_parse_to", "promote_types", "can_cast"}
_active = threading.local()


class Host(NamedTuple):
    """What a session needs of those who run the graphs. All three give contexts."""

    # Around the Python, for as long as it runs on stand-ins.
    deferring: Context = contextlib.nullcontext
    # Around what takes long.
    recording: Context = contextlib.nullcontext
    # Given the `Break`: around the rest of a call that turns eager. It gives whole
    # weights by the ids of the parameters. Without it the session is only a rehearsal.
    eager: Context | None = None


@dataclass
class Memory:
    """What a model's sessions keep from one to the next."""

    shapes: History = field(default_factory=History)
    numbers: NumberHistory = field(default_factory=NumberHistory)
    inference: Inference = field(default_factory=Inference)
    # A number for each name that an argument has had.
    indices: dict[str, int] = field(default_factory=dict)


class EagerResult(NamedTuple):
    """That of a call that has run eagerly."""

    output: Any
    observer: Observer


def find_session() -> Session | None:
    """That whose model's Python this thread is running."""
    return getattr(_active, "session", None)


def _is_dispatch_plain(tensor: Any) -> bool:
    function = getattr(type(tensor).__torch_function__, "__func__", None)
    return function in (None, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]


def _as_plain_data(leaf: Any) -> Any:
    if isinstance(leaf, np.generic):
        return leaf.item()
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.tensor(leaf)
    if isinstance(leaf, WatchedGenerator):
        return leaf.generator
    return list(leaf) if isinstance(leaf, range) else leaf


class Session(TorchFunctionMode):
    """`breaks` gains the modules that it finds to need eager PyTorch, and with
    `fullgraph` such a module is an error."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        request: Request,
        fits: Sequence[Fit],
        memory: Memory,
        breaks: Breaks,
        fullgraph: bool,
        host: Host,
    ) -> None:
        super().__init__()
        self.model = model
        self.is_busy = False
        self.eager_modules = breaks.list_modules()
        self._device, self._request, self._memory = device, request, memory
        self._breaks, self._fullgraph, self._host = breaks, fullgraph, host
        self._is_rehearsal = host.eager is None
        self._has_fits = bool(fits)
        # Undoing is needed only where a break is found, or an eager module misfits.
        needs_watch = not fits or self.eager_modules
        given = (
            (request.forward, request.loss_fn),
            (request.args, request.kwargs, request.target),
        )
        self._watch = Watch(model, *given) if needs_watch else None
        self._owner = Owner(self._freeze)
        self._modules = EagerModules(
            model, device, breaks, request.loss_only, self._watch
        )
        self.calls = Calls(
            model,
            device.type,
            request.tensors,
            memory.indices,
            fits,
            self._owner,
            memory.inference,
            self._start_recording,
            self._modules.survey,
        )
        self._encode, self._add = self.calls.encoder.encode, self.calls.encoder.add
        self._snapshots = IN_PLACE if request.loss_only else ()
        self._reader = reads.Reader(self.calls, fullgraph)
        self._modes = Modes.current(device.type)
        self._settings = self._read_settings()
        self._is_inference = torch.is_inference_mode_enabled()
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        self._generators: Any = None
        # They close in this order.
        self._patches, self._deferred, self._eager = (
            contextlib.ExitStack() for _ in range(3)
        )
        self._observer: Observer | None = None
        self._stop: BaseException | None = None

    @staticmethod
    def _read_settings() -> Any:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        return torch.get_default_dtype(), hooks

    # A whole run.

    def run(self) -> tuple[Any, Call] | EagerResult | None:
        """The output and its call, which has yet to run. None if it has been undone,
        and is to be tried again with the new breaks."""
        outer, _active.session = find_session(), self
        try:
            with self._eager, self._deferred:
                self._deferred.enter_context(self._host.deferring())
                # What is still referred to must not depend on when the collector runs.
                self._deferred.enter_context(without_collector())
                with contextlib.suppress(Stop):
                    return self._run()
                self._owner.freeze = None
                if self._watch is not None:
                    self._watch.undo()
                settle(self.calls, FAILED)
                if isinstance(self._stop, Error):
                    raise self._stop
                return None
        finally:
            _active.session, self._owner.freeze = outer, None

    def _run(self) -> tuple[Any, Call] | EagerResult:
        output, terms = self._run_python()
        if self._observer is None:
            loss = None
            if self._request.loss_only:
                # So that the loss counts as kept only if the model keeps it.
                loss, output = self.calls.encoder.find(output), None
            try:
                with self._working():
                    return output, self._conclude(output, loss, terms)
            except Error:
                raise
            except Exception as error:
                if terms is not None:
                    loss = terms.terms.loss
                self._break(error, kept=() if loss is None else (loss,))
            output = output if loss is None else self._observer.get_tensor(loss)  # type: ignore[attr-defined]
        return EagerResult(output, self._observer)

    def _run_python(self) -> tuple[Any, StandInTerms | None]:
        try:
            with self._patches, Tripwire(self), self:
                if not self._has_fits:
                    self.calls.stop_following()
                if self._watch is not None:
                    self._patches.enter_context(self._request.echo.listening())
                    self._patches.enter_context(self._watch.installed())
                install_patches(self, self._patches)
                output, terms = self._request.run(), None
                if self._stop is not None:
                    raise Stop
                self.check_generators()
                if self._request.loss_only and self._observer is None:
                    terms = StandInTerms(
                        self.calls, self._request, self._memory.inference, self._working
                    )
                    output = terms.weigh(output)
                return output, terms
        except Exception as error:
            if self._observer is not None:
                raise
            self._owner.freeze = None
            if self._stop is not None:
                raise Stop from None
            if runtime.no_data_message in str(error):
                refusal = UntraceableError(
                    "code outside PyTorch reads a tensor's memory"
                )
                attribute(refusal, find_path(error))
                self._break(refusal, is_resumable=False)
            if self._is_rehearsal and self._watch is not None:
                self._watch.undo()
            settle(self.calls, FAILED)
            raise

    def _conclude(
        self, output: Any, loss: int | None, terms: StandInTerms | None
    ) -> Call:
        calls, request, memory = self.calls, self._request, self._memory
        self._modules.find_assigned()
        ending, end = (
            Ending(loss, calls.find_live(), request.wants_cache),
            calls.position,
        )
        is_known = calls.choose(
            lambda g: g.ending == ending and len(g.identities) == end + 1
        )
        fit = calls.fit
        if fit is None or not is_known:
            calls.stop_following()
            memory.numbers.mark_variables(calls.log, self._has_fits)
            self._modules.check_state(calls)
            fit = calls.find_equal(ending)
        if fit is None:
            finished, leftovers = plan_ending(
                calls, request, self._device, ending, output
            )
            fit = build_graph(
                finished, request.tensors, memory.shapes, self._breaks.static
            )
            graph = fit.graph
            graph.ending, graph.leftovers, graph.terms = (
                ending,
                leftovers,
                terms and terms.terms,
            )
            graph.remarks += self._reader.remarks
            if graph.sites and self._watch is not None:
                graph.read_state = self._watch.list_reads()
        call = Call(
            fit,
            calls,
            request,
            calls.reason,
            restore=self._modules.restore,
            weighting=terms and terms.weighting,
        )
        call.watch = self._watch
        return call

    def _start_recording(self) -> None:
        self._deferred.enter_context(self._host.recording())
        self._generators = randomness.read_python_states()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """For dsx's own code."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            with (
                torch._C.DisableTorchFunction(),
                self._watch.paused() if self._watch else contextlib.nullcontext(),
            ):
                yield
        finally:
            self.is_busy = was_busy or self._observer is not None

    # Breaks.

    def break_here(self, why: str) -> None:
        """Returns if the rest of the call is to run eagerly."""
        if self._observer is None:
            self._break(UntraceableError(why))

    def check_generators(self) -> None:
        if self._generators is None or self._observer is not None:
            return
        if randomness.read_python_states() != self._generators:
            self.break_here(
                "the forward draws from Python's or NumPy's generator, so each rank "
                "and call may need another graph; draw with torch, or outside the forward"
            )

    def _break(
        self, error: Exception, is_resumable: bool = True, kept: Sequence[int] = ()
    ) -> None:
        calls, breaks = self.calls, self._breaks
        with self._working():
            with contextlib.suppress(Exception):
                calls.stop_following()
            attribute(error, calls.scopes.get_path(), locate(""))
            reason = quote(error) + explain(error)
            if self._fullgraph:
                self._halt(
                    Error(f"cannot capture {type(self.model).__name__}: {reason}")
                )
            if isinstance(error, UnfitError):
                found = breaks.widen(error.path, error.why)
            else:
                found = breaks.add(
                    "" if isinstance(error, WholeModelError) else find_path(error),
                    reason,
                )
            is_resumable = (
                is_resumable and not torch._C._are_functorch_transforms_active()
            )
            # Eager modules that were left for later might not do as their probes did.
            goes_on = (
                is_resumable
                and breaks.whole is not None
                and not self._modules.has_calls
            )
            obstacle = (
                self._watch.opaque
                if self._watch
                else "it had begun as an earlier call did"
            )
            if self._is_rehearsal or (obstacle is None and not goes_on):
                self._halt(Stop())
            if not is_resumable:
                self._halt(
                    Error(
                        f"{found.reason}. dsx cannot take back this call ({obstacle}); "
                        "repeat it, and it will run that eagerly"
                    )
                )
            is_lasting = breaks.take_whole() is not None
            if not is_lasting:
                found = found._replace(
                    widening=f"the call could not be taken back: {obstacle}",
                    is_lasting=False,
                )
            self._turn_eager(found, kept)

    def _halt(self, stop: BaseException) -> None:
        self._stop, self.calls.identities = stop, NOTHING
        raise Stop

    def _turn_eager(self, cause: Break, kept: Sequence[int]) -> None:
        calls, observes = self.calls, self._request.loss_only
        assert self._host.eager is not None
        self._patches.close()
        self._deferred.close()
        self._observer = observer = Observer(
            self.model, self._request, self._owner, self._memory.inference
        )
        self._encode, self._snapshots = lambda *call: None, ()
        with (
            outside_modes(calls.device),
            torch._C._ForceDispatchKeyGuard(*self._keys),
            torch.inference_mode(self._is_inference),
        ):
            self._modes.apply(calls.device)
            weights = self._eager.enter_context(self._host.eager(cause))
            self._modules.find_assigned()
            real = materialize(
                calls, weights, [*kept, *(list_kept(calls.log) if observes else ())]
            )
            self._modules.restore()
            observer.take_over(weights, calls.log, real)
        calls.encoder.truncate(0)

    # The calls of the model's Python.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        calls = self.calls
        if self._snapshots and func in self._snapshots:
            self._keep_scalar(args[0])
        position = calls.position
        if (
            self._encode(func, args, kwargs)
            != calls.identities[position if calls.fit else 0]
        ):
            return self._call_slowly(func, types, args, kwargs or {})
        step = calls.log.steps[position]
        if step.factory is None:
            return calls.answer(step)
        calls.position = position + 1
        return self._add(step.factory)

    def _keep_scalar(self, tensor: Tensor) -> None:
        """`loss += aux` would leave nothing of the first term to weigh."""
        if tensor.dim() == 0:
            self.__torch_function__(Tensor.clone, (), (tensor,))

    def _call_slowly(
        self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._observer is not None:
            return self._observer.call(func, args, kwargs)
        self.calls.forget_unused()
        name = name_function(func)
        if (
            name.startswith(("_set_", "_record_function", "sym_"))
            or name in _NO_TENSORS
        ):
            return func(*args, **kwargs)
        if self._stop is not None:
            raise Stop
        # Its tensors are wrappers, and their ops arrive at the tripwire.
        if torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        if name == "_assert":
            with self:
                assert args[0], args[1]
            return None
        if name in reads.READS:
            with self:
                answer = self._reader.fold(func, name, args, kwargs, self._working)
            if answer is not reads.UNFOLDED:
                return answer
            self.break_here(READS_DATA)
            return self._call_slowly(func, types, args, kwargs)
        return self._attempt(
            lambda: self._call_function(func, name, args, kwargs), func, args, kwargs
        )

    def _attempt(
        self,
        call: Callable[[], Any],
        func: Any,
        args: Any,
        kwargs: Any,
        is_resumable: bool = True,
    ) -> Any:
        """The result of `call`, or else that of `func` in eager PyTorch."""
        if self._stop is not None:
            raise Stop
        try:
            with self._working():
                return call()
        except Error:
            raise
        except OwnFaultError as error:
            fault = error.__cause__
        except Exception as error:
            self._break(error, is_resumable and not isinstance(error, EscapedError))
            fault = None
        if fault is not None:
            raise fault
        assert self._observer is not None
        return self._observer.call(func, *map_leaves(_unwatch, (args, kwargs)))

    def _call_function(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        calls, first = self.calls, args[0] if args else None
        if name in _KNOWN_IF_REAL and not calls.is_stand_in(first):
            return func(*args, **kwargs)
        if (
            _device.CURRENT_DEVICE is not None
            and func in _device._device_constructors()
        ):
            kwargs = {
                **kwargs,
                "device": kwargs.get("device") or _device.CURRENT_DEVICE,
            }
        leaves = list_leaves((args, kwargs))
        if func in _MAKE_FROM_DATA and _is_listed_data(first, leaves):
            return self._reader.note_literal(func(*args, **kwargs))
        for tensor in (leaf for leaf in leaves if isinstance(leaf, Tensor)):
            if isinstance(tensor, Unavailable):
                raise Error(vars(tensor)["why"])
            if not _is_dispatch_plain(tensor):
                raise UntraceableError(
                    f"a {type(tensor).__name__} changes what PyTorch's functions do"
                )
        if self._read_settings() != self._settings:
            raise UntraceableError(
                "the forward changes the default dtype, or how tensors are saved"
            )
        sets = name.endswith("=") or name in (
            "retain_grad",
            "backward",
            "requires_grad_",
            "detach_",
            "register_hook",
        )
        if sets and not (
            calls.is_stand_in(first)
            and name in ("requires_grad=", "requires_grad_", "detach_", "register_hook")
        ):
            if (
                name.startswith("requires_grad")
                and first.requires_grad == (*args, *kwargs.values(), True)[1]
            ):  # type: ignore[union-attr]
                return first if name == "requires_grad_" else None
            raise UntraceableError(
                f"the forward sets a field or hook of a tensor, with `{name}`"
            )
        if name == "register_hook":
            if not reads.is_result_dropped():
                raise UntraceableError(
                    "the forward keeps the handle of a tensor's hook"
                )
            calls.call(
                func, args, {}, compared=args[:1], extra=describe_callable(args[1])
            )
            return None
        args, kwargs = map_leaves(_as_plain_data, (args, kwargs))
        result = calls.call(func, args, kwargs)
        self._modules.check_writes(calls)
        return result

    def _freeze(self, size: Tracked) -> None:
        if self._observer is not None:
            self._observer.note_length(size)
        elif not self.is_busy and find_session() is self:
            self._attempt(
                lambda: self.calls.call(freeze, (size,), {}), untrack, (size,), {}
            )

    def apply(self, function: Any, args: Any, kwargs: Any, is_alias: bool) -> Any:
        apply = get_apply(function)

        def call() -> Any:
            extra = describe_callable(apply)
            return self.calls.call(apply, args, kwargs, token=function, extra=extra)

        # Through an alias, autograd has been shown the stand-ins already.
        return self._attempt(call, apply, args, kwargs, not is_alias)

    def call_eager_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def call() -> Any:
            return self._modules.call(
                self.calls, module, self.eager_modules[id(module)], args, kwargs
            )

        return self._attempt(
            call, lambda *a, **k: nn.Module.__call__(module, *a, **k), args, kwargs
        )

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.is_busy or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            return self._reader.note_literal(args[0])

        def call() -> Any:
            refuse_collective(op)
            is_wrapped = op in (
                torch.ops.aten.detach.default,
                torch.ops.aten.alias.default,
            )
            if is_wrapped and not torch._C._dispatch_tls_is_dispatch_key_included(
                torch._C.DispatchKey.FuncTorchDynamicLayerBackMode
            ):
                raise UntraceableError(
                    "the forward makes a parameter or a subclass of a tensor"
                )
            # Autocast has had its turn, and autograd is to have one in the trace.
            with (
                torch._C._ForceDispatchKeyGuard(*self._keys),
                torch._C._DisableAutocast(),
            ):
                return self.calls.call(op, args, kwargs, is_dispatched=True)

        # C++ holds on to the stand-ins, and autograd has been shown them.
        return self._attempt(call, op, args, kwargs, op.namespace != "aten")


def _unwatch(leaf: Any) -> Any:
    return leaf.generator if isinstance(leaf, WatchedGenerator) else leaf


def _is_listed_data(data: Any, leaves: list[Any]) -> bool:
    """Such a tensor is made for real, so that other data need no other graph."""
    is_listed = isinstance(data, np.ndarray) or (
        isinstance(data, list | tuple | range) and len(data) > 0
    )
    return is_listed and not any(isinstance(leaf, Tensor | Tracked) for leaf in leaves)
