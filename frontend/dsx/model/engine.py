"""The parts of a compiled model, and the layout that its first call fixes."""

import contextlib
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsx.capture import Graph, Request
from dsx.capture.joined_graph import JoinedGraph
from dsx.capture.modes import without_own_modes
from dsx.capture.terms import Term
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.compiled_graph import CompiledGraph, Seat
from dsx.execution.context import Callbacks, Context, Scope
from dsx.execution.invocation import Invocation
from dsx.execution.outputs import gather_outputs
from dsx.execution.pipeline import Pipeline, PipelinedInvocation
from dsx.model.budget import Budget
from dsx.model.buffers import BufferSync
from dsx.model.builder import Builder
from dsx.model.eager_parents import EagerParents, saving_as_usual
from dsx.model.entries import Entries
from dsx.model.reproducibility import Reproduction
from dsx.model.startup import Startup
from dsx.native import devices, runtime
from dsx.native.program import Program
from dsx.options import Options
from dsx.state.backward_pass import TrainedModel
from dsx.state.binned_sums import ONLY_IN_STEPS
from dsx.state.parameters import Parameters
from dsx.state.precision import Precision

_engines: weakref.WeakValueDictionary[int, "Engine"] = weakref.WeakValueDictionary()
_first_run = threading.Event()


@dataclasses.dataclass
class LastCall:
    # That of the model, or if its forward runs eagerly the one that fixed the layout.
    captured: Graph | JoinedGraph | None = None
    program: Program | None = None
    symbols: Sequence[int] = ()
    graph: CompiledGraph | None = None
    rows: int = 0
    # These are of the last `dsx.forward_backward`.
    micro_batches: int = 1
    loss_terms: Sequence[Term] = ()
    # What `auto` plans for, if that is the first call.
    largest: Request | None = None


@dataclasses.dataclass
class WavePlan:
    """What steps under `pp` have shown of an eager forward, or of a script's own
    loss. See `waves` and `outer_waves`."""

    # The largest child that spans several stages, and the number of its parameters.
    child: Seat | None = None
    weight: int = 0
    # The steps for which there are to be none.
    rest: int = 0
    # The micro-batches of the last step, and those that have gone in waves.
    count: int = 0
    pipelined: int = 0


@dataclasses.dataclass
class Listeners:
    # Each is shown the arguments and keywords of every call, before it runs.
    calls: list[Callable[[tuple[Any, ...], dict[str, Any]], None]]
    # Each frees memory that is only kept for speed.
    releases: list[Callable[[], None]]


@dataclasses.dataclass(frozen=True)
class _Layout:
    """What exists only once the first call has fixed the layout."""

    context: Context
    pipeline: Pipeline | None
    budget: Budget | None


class Engine:
    def __init__(
        self,
        model: torch.nn.Module,
        options: Options,
        ranks: Ranks,
        offload_file: runtime.OffloadFile | None,
    ) -> None:
        self.model, self.ranks = model, ranks
        scope = self.scope = Scope()
        self.builder = Builder(options, ranks)
        self.startup = Startup(model, ranks, self.builder, offload_file)
        self.entries = Entries(model, options)
        self.buffers = BufferSync(model, ranks, self.scope, options.broadcast_buffers)
        self.precision = Precision(model, options)
        self.trained = TrainedModel(
            model, ranks, lambda: scope.is_deferring, self._note_eager_backward
        )
        self.parents = EagerParents(ranks, scope, self.precision, self.trained)
        self.reproduction = Reproduction(model, ranks) if options.reproducible else None
        self.listeners = Listeners([], [])
        self.last, self.waves = LastCall(), WavePlan()
        self._layout: _Layout | None = None
        _engines[id(model)] = self

    @property
    def options(self) -> Options:
        return self.builder.options

    @property
    def context(self) -> Context | None:
        return self._layout.context if self._layout else None

    @property
    def parameters(self) -> Parameters | None:
        return self._layout.context.parameters if self._layout else None

    @property
    def pipeline(self) -> Pipeline | None:
        return self._layout.pipeline if self._layout else None

    @property
    def budget(self) -> Budget | None:
        return self._layout.budget if self._layout else None

    def forget(self) -> None:
        del _engines[id(self.model)]

    def release_working_memory(self) -> None:
        for release in self.listeners.releases:
            release()
        if self.context is not None:
            self.context.release_activations()
        devices.release_arena(self.ranks.device)

    @property
    def can_defer(self) -> bool:
        """Whether the program has room for whole gradients between backwards."""
        return self.parameters is not None and self.parameters.keeps_deferred

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Another library's `no_sync`, which is only a hint."""
        return self.scope.deferring(self.can_defer)

    def begin_step(self, requests: Sequence[Request]) -> None:
        """For the micro-batches of `dsx.forward_backward`."""
        self.last.micro_batches = len(requests)
        if self.startup.planner is not None and requests:
            self.last.largest = max(requests, key=lambda each: each.elements)

    def end_step(self, terms: Sequence[Term]) -> None:
        self.last.loss_terms = terms

    def _note_eager_backward(self) -> None:
        if self.reproduction is not None:
            raise Error(ONLY_IN_STEPS)
        if self.context is not None:
            self.context.note_backward(trains_all=True)

    @contextlib.contextmanager
    def calling(self, with_peers: bool = False) -> Iterator[bool]:
        """Around a call of the model, or all micro-batches of a step. `with_peers` says
        that all ranks must make it. It gives False if the layout is yet to be fixed,
        and cannot be, since this rank is alone."""
        meet = functools.cache(lambda: self.parents.meet(self.model))
        is_first = self._layout is None and not self.scope.is_gathered
        if is_first or (self.ranks.batch_sharers > 1 and not self.scope.is_gathered):
            meet()
        with self.buffers.around_forward(meet, with_peers):
            yield not is_first or with_peers or meet()

    def begin_call(self, arguments: Any) -> None:
        if self.parameters is not None:
            self.parameters.check()
        else:
            self.startup.begin_call(arguments)
            self.entries.number_modules()
            self.trained.watch()

    def make_request(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_only: bool = False,
        **loss: Any,
    ) -> Request:
        """`loss` is the request's `loss_fn`, `target` and `is_weighted`."""
        self.begin_call((args, kwargs))
        for listen in self.listeners.calls:
            listen(args, kwargs)
        given = gather_outputs((args, kwargs, loss))
        args, kwargs, loss = self.precision.widen_inputs(given)
        return Request(forward, args, kwargs, loss_only, **loss)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For a module's Python, on stand-ins."""
        with (
            self.scope.running(),
            self.precision.without_autocast(self.ranks.device),
            without_own_modes(dispatch=True),
            saving_as_usual(),
        ):
            yield

    def invoke(
        self, graph: CompiledGraph, symbols: Sequence[int], rows: int
    ) -> Invocation:
        assert self._layout is not None
        context, pipeline = self._layout.context, self.pipeline
        if graph.seat.number == 0:
            graph = self.builder.choose_logits(graph, symbols)
            if self.budget is not None:
                count = self.last.micro_batches if graph.loss_only else 1
                batch = self.builder.describe_batch(symbols, count)
                graph = self.budget.fit(graph, batch)
            last = self.last
            last.graph, last.captured, last.program = (
                graph,
                graph.captured,
                graph.program,
            )
            last.symbols, last.rows = symbols, rows
        if pipeline is not None:
            return PipelinedInvocation(context, graph, symbols, pipeline)
        return Invocation(context, graph, symbols)

    def lay_out(
        self,
        captured: Graph | JoinedGraph,
        symbols: Sequence[int],
        count: int,
        rows: int,
    ) -> CompiledGraph | None:
        """All ranks call this once. The result is that of a graph that can run."""
        ranks, builder, last = self.ranks, self.builder, self.last
        program, graph = builder.build_first(captured, symbols, count)
        last.captured, last.program = captured, program
        last.symbols, last.rows = symbols, rows
        parameters = self.startup.take_parameters(program)
        callbacks = Callbacks(
            builder.compile_update,
            builder.check_local_gradients,
            self.buffers.note_backward,
        )
        context = Context(
            ranks,
            self.options,
            program,
            parameters,
            self.scope,
            self.trained,
            callbacks,
        )
        limit = runtime.parse_bytes(str(self.options.memory_budget))
        release = self.release_working_memory
        self._layout = _Layout(
            context,
            Pipeline(program, ranks) if program.pipeline else None,
            Budget(limit, builder, ranks, release) if limit else None,
        )
        self.buffers.note_layout(parameters)
        self.trained.watch()
        self.startup.finish()
        _first_run.set()
        return graph

    def take_largest(self) -> Request | None:
        largest, self.last.largest = self.last.largest, None
        return largest


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """Without wrappers of `torch.compile` that only pass a call on, as they do under
    `dsx run`."""
    # Dynamo is slow to import.
    frames = sys.modules.get("torch._dynamo.eval_frame")
    while (
        frames
        and isinstance(model, frames.OptimizedModule)
        and isinstance(model.dynamo_ctx, frames.DisableContext)
    ):
        model = model._orig_mod
    return model


def find_engine(model: torch.nn.Module) -> Engine | None:
    return _engines.get(id(model)) or _engines.get(id(unwrap(model)))


def get_engine(model: torch.nn.Module, caller: str) -> Engine:
    engine = find_engine(model)
    if engine is None:
        wraps = id(getattr(model, "module", None)) in _engines
        remedy = "its `.module`" if wraps else "what dsx.compile returned"
        raise Error(
            f"dsx.{caller} needs a compiled model, and this {type(model).__name__} "
            f"is not one; pass {remedy}"
        )
    return engine


def list_engines() -> list[Engine]:
    """Those of all live models, in the order they were compiled."""
    return list(_engines.values())


def has_any_run() -> bool:
    """Whether the process has called a compiled model, live or not."""
    return _first_run.is_set()
