"""What stands behind a compiled model: its graphs, their programs and its state."""

import collections
import contextlib
import dataclasses
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dsx import devices, entry
from dsx.agreement import Agreement
from dsx.averaging import Averager
from dsx.budget import Budget
from dsx.buffers import BufferSync
from dsx.capture import EagerResult, Fit, Graph, Host, Request, Tracer
from dsx.capture.breaks.policy import Break
from dsx.capture.breaks.whole import WholeGraph
from dsx.capture.terms import Term
from dsx.comm_hook import CommHook
from dsx.compiled_graph import CompiledGraph
from dsx.compiler import Compiler
from dsx.cuda_graphs import replay_as_graphs
from dsx.eager.running import Misfit
from dsx.eager.settling import MisfitError
from dsx.eager.whole import holding_weights
from dsx.errors import Error
from dsx.execution import Invocation
from dsx.memory import FramePool
from dsx.meta.building import settle_buffers
from dsx.native import runtime
from dsx.options import Batch, Options
from dsx.outputs import gather_outputs
from dsx.pipeline.running import Pipeline, PipelinedInvocation
from dsx.precision import Precision
from dsx.prepared import Prepared
from dsx.program import Program
from dsx.ranks import Ranks
from dsx.state import owners
from dsx.state.parameters import (
    Parameters,
    check_no_hooks,
    copy_from_first_rank,
    find_device,
)
from dsx.state.store import Store

MAX_GRAPHS = 64

_engines: weakref.WeakValueDictionary[int, "Engine"] = weakref.WeakValueDictionary()


class Engine:
    def __init__(
        self,
        model: torch.nn.Module,
        options: Options,
        ranks: Ranks,
        offload_file: runtime.OffloadFile | None,
    ) -> None:
        self.model = model
        self.options = options
        self.ranks = ranks
        self.compiler = Compiler(options.dump_dir if ranks.index == 0 else None)
        # By the frame's number: those of different stages differ in size.
        self.frames = collections.defaultdict[int, FramePool](FramePool)
        # None until the first call has fixed the layout.
        self.parameters: Parameters | None = None
        # Why that call left only some of the parameters in their buckets.
        self._failure: str | None = None
        # What waits for the layout.
        self.after_layout: list[Callable[[], None]] = []
        # Each is shown the arguments and keywords of every call, before it runs.
        self.observers: list[Callable[[tuple[Any, ...], dict[str, Any]], None]] = []
        self.pipeline: Pipeline | None = None
        self.comm_hook: CommHook | None = None
        self.averager: Averager | None = None
        self.agreement = Agreement(ranks)
        self.buffers = BufferSync(self)
        self.offload_file = offload_file
        # Kept from one background save to the next: new pages cost more than the copy.
        self.snapshot: torch.Tensor | None = None
        self.budget: Budget | None = None
        # Under `auto`: what is to choose the options at the first call, the text of
        # the cluster that was measured for that, and the layout that was chosen.
        self.choose_options: Callable[[Fit, int, bool], None] | None = None
        # What is planned for, if the first call has several micro-batches.
        self.largest_request: Request | None = None
        self.calibration: str | None = None
        self.plan: dict[str, Any] | None = None
        self.adopt(options)
        # In the last call of dsx.forward_backward.
        self.micro_batches = 1
        self.loss_terms: Sequence[Term] = ()
        self.last_graph: CompiledGraph | None = None
        self.last_rows = 0
        # The most recently used comes first.
        self.graphs: list[CompiledGraph] = []
        self.compiles = 0
        self.recompile_reasons: list[str] = []
        # Why graphs were last withdrawn, until the next is compiled.
        self._withdrawal: str | None = None
        self.deferring = False
        self.gathered = 0
        # Whether the model's Python is.
        self.is_running = False
        self._size_hints: Sequence[int] = ()
        self._layout = ""
        # Not by name: an adapter's wrapper renames the layer inside it.
        self._shared = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))
        self.precision = Precision(model, options.precision)
        self.tracer = Tracer(model, options.fullgraph)
        entry.install(self)
        _engines[id(model)] = self

    def adopt(self, options: Options, plan: dict[str, Any] | None = None) -> None:
        """Until the layout is fixed."""
        self.options, self.plan, self.choose_options = options, plan, None
        self.ranks.divide(options)
        if limit := runtime.parse_bytes(str(options.memory_budget)):
            self.budget = Budget(limit, self.release_working_memory)

    def detach(self) -> None:
        """Leaves a model that has not been called as it was before dsx.compile."""
        entry.uninstall(self)
        del _engines[id(self.model)]

    def compile(
        self,
        captured: Graph,
        batch: Batch,
        cotangents: Sequence[int],
        why: str,
        local: bool = False,
    ) -> Program:
        chosen = dataclasses.replace(self.options, local_gradients=local)
        options = chosen.to_json(self._size_hints, cotangents or None, batch)
        program = self.compiler.compile(
            captured.mlir(self._layout), options, self.ranks.device, why
        )
        program.executable.set_rank(self.ranks.index)
        if self.options.cuda_graphs:
            replay_as_graphs(program, self.ranks.device)
        return program

    def compile_update(self, text: str) -> Program:
        options = self.options.for_update().to_json()
        with self.ranks.compiling():
            return self.compiler.compile(text, options, self.ranks.device, "update")

    def release_working_memory(self) -> None:
        self.snapshot = None
        for pool in self.frames.values():
            pool.release_idle()
        devices.release_arena(self.ranks.device)

    def keeps_gradients_local(self) -> bool:
        """Whether an optimizer wants that of the next backward."""
        assert self.parameters is not None
        wanted = owners.ask(self.parameters.buckets)
        # Now, and not when the warm-up is over.
        if wanted is not None:
            try:
                dataclasses.replace(self.options, local_gradients=True).check()
            except Error as error:
                chosen = f". auto=True chose {self.plan['line']}" if self.plan else ""
                raise Error(f"{error}{chosen}") from None
        return bool(wanted) and self.ranks.data_count > 1

    def note_backward(self) -> None:
        assert self.parameters is not None
        local = self.keeps_gradients_local()
        for bucket in self.parameters.buckets:
            bucket.is_local = local
        if self.averager is not None:
            self.averager.is_due = True

    def make_request(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_only: bool = False,
        **loss: Any,
    ) -> Request:
        """`loss` is the request's `loss_fn` and `target`."""
        if self.parameters is not None:
            self.parameters.check()
        elif self._failure is not None:
            raise Error(
                f"build the model anew, as its first call failed: {self._failure}"
            )
        else:
            self._settle((args, kwargs))
            self._share_new_parameters()
        for observe in self.observers:
            observe(args, kwargs)
        given = gather_outputs((args, kwargs, loss))
        args, kwargs, loss = self.precision.widen_inputs(given)
        return Request(forward, args, kwargs, loss_only, **loss)

    def run(self, request: Request) -> Any:
        while not isinstance(prepared := self.prepare(request), EagerResult):
            try:
                return prepared.run()
            except MisfitError as error:
                self.learn(error.misfits)
                prepared.take_back(error)
        return prepared.output

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For the model's Python."""
        was_running, self.is_running = self.is_running, True
        try:
            with self.precision.without_autocast(self.ranks.device):
                yield
        finally:
            self.is_running = was_running

    def prepare(
        self, request: Request, before_eager: Callable[[], None] = lambda: None
    ) -> Prepared | EagerResult:
        """Runs the model's Python, and finds or compiles the program for it."""

        def turn_eager(cause: Break) -> Any:
            before_eager()
            return self.running_eagerly(request, cause)

        host = Host(self.ranks.sharing_errors, self.ranks.excused, turn_eager)
        with self.running():
            found = self.tracer.call(request, [g.captured for g in self.graphs], host)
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
        wholes = (g.captured for g in self.graphs if isinstance(g.captured, WholeGraph))
        whole = next((each for each in wholes if each.is_for(request)), None)
        if whole is None:
            assert cause is not None
            with self.ranks.compiling():
                whole = WholeGraph(self.model, request, cause)
        elif cause is not None and not whole.cause.is_lasting:
            whole.cause = cause
        graph = self._admit(Fit(whole, [], []), request, None)
        return holding_weights(self.invoke(graph, [], request.rows), request)

    def capture_example(
        self, batch: dict[str, Any], loss_only: bool
    ) -> tuple[Fit, int]:
        """A step's graph, which is only planned for, and the rows of the batch."""
        self._settle(batch)
        forward = entry.find_forward(self).original
        request = Request(forward, (), self.precision.widen_inputs(batch), loss_only)
        return self._rehearse_training(request), request.rows

    def _rehearse_training(self, request: Request) -> Fit:
        with (
            self.ranks.compiling(),
            self.running(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            return self.tracer.rehearse(request)

    def learn(self, misfits: Sequence[Misfit]) -> None:
        """Later captures give these modules static sizes, or else break around them."""
        for path, why, may_be_sizes in {
            misfit.path: misfit for misfit in misfits
        }.values():
            self.tracer.learn(path, why, may_be_sizes)
            self._withdrawal = f"`{path}` {why}"
        paths = {misfit.path for misfit in misfits}
        self.withdraw(lambda graph: any(site.path in paths for site in graph.sites))

    def withdraw(self, is_meant: Callable[[Graph], bool]) -> None:
        self.graphs = [each for each in self.graphs if not is_meant(each.captured)]

    def _share_new_parameters(self) -> None:
        """Those added since dsx.compile, as adapters may be, follow rank 0 too."""
        named = self.model.named_parameters()
        if new := [(n, p) for n, p in named if p not in self._shared]:
            copy_from_first_rank(list(new), self.ranks)

    def _settle(self, arguments: Any) -> None:
        """A model that holds no tensors runs where its first arguments are."""
        with self.ranks.sharing_errors():
            settle_buffers(self.model)
            given = (x.device for x in tree_leaves(arguments) if torch.is_tensor(x))
            device = find_device(self.model) or next(given, devices.CPU)
        if device != self.ranks.device or self.options.transport == "nccl":
            self.ranks.use_device(device)
        if device != devices.CPU:
            target = devices.find_target(device)
            self.options = dataclasses.replace(self.options, target=target)
        elif self.options.cuda_graphs:
            raise Error("cuda_graphs needs a model on a GPU; move it, or drop this")

    def _admit(self, fit: Fit, request: Request, reason: str | None) -> CompiledGraph:
        """Compiles a graph that is new, for `reason`."""
        for graph in self.graphs:
            if graph.captured is fit.graph:
                self.graphs.remove(graph)
                self.graphs.insert(0, graph)
                return graph
        planned = self._plan(fit, request) if self.choose_options is not None else fit
        with self.ranks.compiling():
            if self.parameters is None:
                self._size_hints = tuple(planned.symbols)
                # Sharding a parameter would lose its hooks.
                for name, parameter in self.model.named_parameters():
                    check_no_hooks(name, parameter)
            else:
                self.parameters.name_as_laid_out(fit.graph)
            graph = self._compile_graph(fit.graph, request.loss_only, planned.symbols)
        if self.parameters is None:
            graph = self._fix_layout(graph)
        self._remember(graph, self._withdrawal or reason)
        self._withdrawal = None
        return graph

    def _plan(self, fit: Fit, request: Request) -> Fit:
        """Has the options chosen. The result is the graph at the sizes planned for."""
        assert self.choose_options is not None
        largest, self.largest_request = self.largest_request or request, None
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
            planned = self._rehearse_training(request)
        self.choose_options(planned, request.rows, request.loss_only)
        return fit

    def _describe_batch(self, loss_only: bool, symbols: Sequence[int]) -> Batch:
        count = self.micro_batches if loss_only else 1
        # Outside a pipeline, all that counts is whether gradients accumulate.
        return Batch(tuple(symbols), count if self.options.pp > 1 else min(count, 2))

    def _compile_graph(
        self, captured: Graph, loss_only: bool, symbols: Sequence[int]
    ) -> CompiledGraph:
        sizes = self._size_hints if self.options.plans_together else symbols
        batch = self._describe_batch(loss_only, sizes)
        try:
            return CompiledGraph(self, captured, loss_only, batch)
        except Error as error:
            if not isinstance(captured, WholeGraph):
                raise
            raise Error(
                f"the whole model has to run eagerly ({captured.cause.reason}), and "
                f"then: {error}"
            ) from None

    def invoke(
        self, graph: CompiledGraph, symbols: Sequence[int], rows: int
    ) -> Invocation:
        if self.budget is not None:
            batch = self._describe_batch(graph.loss_only, symbols)
            graph = graph.fit(batch, self.budget.limit)
            self.budget.make_room(graph.count_demand(batch))
        self.last_graph, self.last_rows = graph, rows
        kind = PipelinedInvocation if self.pipeline else Invocation
        return kind(self, graph, symbols)

    def _fix_layout(self, graph: CompiledGraph) -> CompiledGraph:
        """Ranks with different first batches may have chosen different layouts."""
        program = graph.program
        own = list(self._size_hints)
        # The least state leaves room for all, and the largest batch needs most.
        merit = [0, 0]
        if self.options.plans_memory:
            merit = [graph.count_demand(graph.batch).state, -math.prod(own)]
        offer = [merit, program.layout, own]
        offers = self.ranks.exchange(offer, "the layout of parameters")
        _, self._layout, hints = min(offers)
        # Sizes decide what ranks send, so all must judge by the same.
        self._size_hints = hints if self.options.judges_sizes else own
        if self._layout != program.layout or self._size_hints != own:
            with self.ranks.compiling():
                graph = self._compile_graph(graph.captured, graph.loss_only, own)
        self.ranks.arrange(graph.program.mesh, graph.program.groups, program.joints)
        if program.pipeline:
            self.pipeline = Pipeline(graph.program, self.ranks, self.agreement)
        self.parameters = self._take_parameters(graph.program)
        if (hook := self.options.comm_hook) is not None:
            self.comm_hook = CommHook(hook, graph.program.buckets, self.ranks)
        if self.options.averaging != "gradients" and self.ranks.data_count > 1:
            in_pairs = self.options.averaging == "shift_one"
            self.averager = Averager(
                self.parameters.buckets, self.ranks, in_pairs, self.compile_update
            )
        # This may read an optimizer's state.
        with self.ranks.compiling():
            while self.after_layout:
                self.after_layout.pop(0)()
        return graph

    def _take_parameters(self, program: Program) -> Parameters:
        scaled = self.options.precision == "fp16"
        store = Store(self.ranks.device, self.offload_file)
        try:
            # Reading or drawing the values may take longer than the timeout.
            with self.ranks.compiling():
                parameters = Parameters(self.model, program, self.ranks, scaled, store)
            # A budget judged at different sizes must not make ranks defer differently.
            keeps = self.ranks.exchange(program.keeps_deferred, "the memory plan")
        except Error as error:
            self._failure = str(error)
            raise
        parameters.keeps_deferred = all(keeps)
        return parameters

    def _remember(self, graph: CompiledGraph, reason: str | None) -> None:
        if self.compiles > 0:
            way = "dsx.forward_backward" if graph.loss_only else "the model itself"
            self.recompile_reasons.append(reason or f"the first call of {way}")
            del self.recompile_reasons[:-MAX_GRAPHS]
        if isinstance(graph.captured, WholeGraph):
            warnings.warn(
                f"dsx runs all of {type(self.model).__name__} eagerly, with all its "
                f"weights gathered: {graph.captured.cause.reason}. Move that code into "
                "a small module whose results have fixed shapes; dsx.explain says more",
                stacklevel=2,
            )
        else:
            self.withdraw(
                lambda g: isinstance(g, WholeGraph) and not g.cause.is_lasting
            )
        self.compiles += 1
        self.graphs.insert(0, graph)
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.pop()
            warnings.warn(
                f"dsx has compiled this model more than {MAX_GRAPHS} times and is "
                f"dropping old graphs. The last reason: {reason}. Pass values that "
                "change as tensors",
                stacklevel=2,
            )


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
