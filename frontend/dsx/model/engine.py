"""Takes a call of a compiled model from its Python to a program that is ready."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsx.capture import EagerResult, Fit, Host, Request
from dsx.capture.breaks.policy import Break
from dsx.capture.terms import Term
from dsx.capture.whole_graph import WholeGraph
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.compiled_graph import CompiledGraph
from dsx.execution.context import Callbacks, Context, Scope
from dsx.execution.eager.status_sync import MisfitError
from dsx.execution.invocation import Invocation
from dsx.execution.outputs import gather_outputs
from dsx.execution.pipeline import Pipeline, PipelinedInvocation
from dsx.execution.prepared import Prepared
from dsx.execution.whole_model import holding_weights
from dsx.model.budget import Budget
from dsx.model.buffers import BufferSync
from dsx.model.builder import Builder
from dsx.model.graph_cache import GraphCache
from dsx.model.startup import Startup
from dsx.native import devices, runtime
from dsx.options import Options
from dsx.state.parameters import Parameters, check_no_hooks
from dsx.state.precision import Precision

_engines: weakref.WeakValueDictionary[int, "Engine"] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class LastCall:
    graph: CompiledGraph | None = None
    rows: int = 0
    # These are of the last `dsx.forward_backward`.
    micro_batches: int = 1
    loss_terms: Sequence[Term] = ()
    # What `auto` plans for, if that is the first call.
    largest: Request | None = None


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
        self.scope = Scope()
        self.builder = Builder(options, ranks)
        self.startup = Startup(model, ranks, self.builder, offload_file)
        self.cache = GraphCache(model, options.fullgraph)
        self.buffers = BufferSync(model, ranks, self.scope, options.broadcast_buffers)
        self.precision = Precision(model, options.precision)
        self.listeners = Listeners([], [])
        self.last = LastCall()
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

    def begin_step(self, requests: Sequence[Request]) -> None:
        """For the micro-batches of `dsx.forward_backward`."""
        self.last.micro_batches = len(requests)
        if self.startup.planner is not None and requests:
            self.last.largest = max(requests, key=lambda each: each.elements)

    def end_step(self, terms: Sequence[Term]) -> None:
        self.last.loss_terms = terms

    def make_request(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_only: bool = False,
        **loss: Any,
    ) -> Request:
        """`loss` is the request's `loss_fn`, `target` and `is_weighted`."""
        if self.parameters is not None:
            self.parameters.check()
        else:
            self.startup.begin_call((args, kwargs))
        for listen in self.listeners.calls:
            listen(args, kwargs)
        given = gather_outputs((args, kwargs, loss))
        args, kwargs, loss = self.precision.widen_inputs(given)
        return Request(forward, args, kwargs, loss_only, **loss)

    def run(self, request: Request) -> Any:
        while not isinstance(prepared := self.prepare(request), EagerResult):
            try:
                return prepared.run()
            except MisfitError as error:
                self.cache.learn(error.misfits)
                prepared.take_back(error)
        return prepared.output

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For the model's Python."""
        with self.scope.running(), self.precision.without_autocast(self.ranks.device):
            yield

    def prepare(
        self, request: Request, before_eager: Callable[[], None] = lambda: None
    ) -> Prepared | EagerResult:
        """Runs the model's Python, and finds or compiles the program for it."""

        def turn_eager(cause: Break) -> Any:
            before_eager()
            return self.running_eagerly(request, cause)

        host = Host(self.ranks.sharing_errors, self.ranks.excused, turn_eager)
        with self.running():
            found = self.cache.tracer.call(request, self.cache.list_captured(), host)
            if isinstance(found, EagerResult):
                return found
            output, call = found
            try:
                graph = self._admit(call.fit, request, call.reason)
                return Prepared(
                    self.invoke(graph, call.symbols, request.rows), call, output
                )
            except BaseException:
                call.abandon()
                raise

    def running_eagerly(
        self, request: Request, cause: Break | None
    ) -> contextlib.AbstractContextManager[dict[int, torch.Tensor]]:
        """See `holding_weights`. Without a `cause`, an earlier call has had one."""
        whole = self.cache.find_whole(request)
        if whole is None:
            assert cause is not None
            with self.ranks.compiling():
                whole = WholeGraph(self.model, request, cause)
        elif cause is not None:
            whole.note_cause(cause)
        graph = self._admit(Fit(whole, [], []), request, None)
        return holding_weights(
            self.invoke(graph, [], request.rows),
            request,
            lambda: self.cache.withdraw(lambda each: each is whole),
        )

    def rehearse_training(self, request: Request) -> Fit:
        """A graph for the call with gradients on, which is only planned for."""
        with (
            self.ranks.compiling(),
            self.running(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            return self.cache.tracer.rehearse(request)

    def invoke(
        self, graph: CompiledGraph, symbols: Sequence[int], rows: int
    ) -> Invocation:
        assert self._layout is not None
        context, pipeline = self._layout.context, self.pipeline
        if self.budget is not None:
            count = self.last.micro_batches if graph.loss_only else 1
            graph = self.budget.fit(graph, self.builder.describe_batch(symbols, count))
        self.last.graph, self.last.rows = graph, rows
        if pipeline is not None:
            return PipelinedInvocation(context, graph, symbols, pipeline)
        return Invocation(context, graph, symbols)

    def _admit(self, fit: Fit, request: Request, reason: str | None) -> CompiledGraph:
        """Compiles a graph that is new, for `reason`."""
        if (graph := self.cache.use(fit.graph)) is not None:
            return graph
        loss_only = request.loss_only
        count = self.last.micro_batches if loss_only else 1
        if self.parameters is None:
            symbols = self._plan(fit, request).symbols
            with self.ranks.compiling():
                # Sharding a parameter would lose its hooks.
                for name, parameter in self.model.named_parameters():
                    check_no_hooks(name, parameter)
            graph = self.builder.build_first(fit.graph, loss_only, symbols, count)
            self._lay_out(graph)
        else:
            with self.ranks.compiling():
                self.parameters.name_as_laid_out(fit.graph)
                graph = self.builder.build(fit.graph, loss_only, fit.symbols, count)
        self.cache.add(graph, reason)
        return graph

    def _plan(self, fit: Fit, request: Request) -> Fit:
        """Has `auto` choose the options. The result has the sizes planned for."""
        if (planner := self.startup.planner) is None:
            return fit
        largest, self.last.largest = self.last.largest or request, None
        if isinstance(larger := fit.graph.fit(largest.tensors), Fit):
            fit, request = larger, largest
        planned = fit
        if isinstance(fit.graph, WholeGraph):
            with (
                self.ranks.compiling(),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                planned = Fit(WholeGraph(self.model, request, fit.graph.cause), [], [])
        elif not torch.is_grad_enabled():
            planned = self.rehearse_training(request)
        planner(planned, request.rows, request.loss_only)
        self.startup.plan_with(None)
        return fit

    def _lay_out(self, graph: CompiledGraph) -> None:
        ranks, builder, program = self.ranks, self.builder, graph.program
        parameters = self.startup.take_parameters(program)
        callbacks = Callbacks(
            builder.compile_update,
            builder.check_local_gradients,
            self.buffers.note_backward,
        )
        context = Context(
            ranks, self.options, program, parameters, self.scope, callbacks
        )
        limit = runtime.parse_bytes(str(self.options.memory_budget))
        release = self.release_working_memory
        self._layout = _Layout(
            context,
            Pipeline(program, ranks) if program.pipeline else None,
            Budget(limit, builder, ranks, release) if limit else None,
        )
        self.buffers.note_layout(parameters)
        self.startup.finish()


def find_engine(model: torch.nn.Module) -> Engine | None:
    return _engines.get(id(model))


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
