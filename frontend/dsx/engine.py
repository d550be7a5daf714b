"""What stands behind a compiled model: its graphs, their programs and its state."""

import collections
import dataclasses
import functools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dsx import devices
from dsx.agreement import Agreement
from dsx.averaging import Averager
from dsx.budget import Budget
from dsx.buffers import BufferSync
from dsx.capture import Call, Graph, Tracer
from dsx.capture.breaks.whole import WholeGraph
from dsx.comm_hook import CommHook
from dsx.compiled_graph import CompiledGraph, count_call_rows
from dsx.compiler import Compiler
from dsx.cuda_graphs import replay_as_graphs
from dsx.eager.running import Misfit
from dsx.eager.whole import PreparedWhole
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
        self.choose_options: Callable[[Graph, Call, bool], None] | None = None
        self.calibration: str | None = None
        self.plan: dict[str, Any] | None = None
        self.adopt(options)
        # In the last call of dsx.forward_backward.
        self.micro_batches = 1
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
        self._size_hints: Sequence[int] = ()
        self._layout = ""
        # Not by name: an adapter's wrapper renames the layer inside it.
        self._shared = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))
        self.precision = Precision(model, options.precision)
        self._tracer = Tracer(model, model.forward, options.fullgraph)
        model.forward = CompiledForward(self, model.forward)
        _engines[id(model)] = self

    def adopt(self, options: Options, plan: dict[str, Any] | None = None) -> None:
        """Until the layout is fixed."""
        self.options, self.plan, self.choose_options = options, plan, None
        self.ranks.divide(options)
        if limit := runtime.parse_bytes(str(options.memory_budget)):
            self.budget = Budget(limit, self.release_working_memory)

    def detach(self) -> None:
        """Leaves a model that has not been called as it was before dsx.compile."""
        del self.model.forward
        if self.model.forward != self._tracer.forward:
            self.model.forward = self._tracer.forward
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

    def prepare(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_only: bool = False,
        **loss: Any,
    ) -> Prepared:
        """Finds or compiles a graph. `loss` is the tracer's `loss_fn` and `target`."""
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
        return self._prepare_plain(args, kwargs, loss_only, loss)

    def capture_example(
        self, batch: dict[str, Any], loss_only: bool
    ) -> tuple[Graph, Call]:
        """A step's graph, which is only planned for."""
        self._settle(batch)
        batch = self.precision.widen_inputs(batch)
        with self.ranks.compiling(), self.precision.without_autocast(self.ranks.device):
            return self._capture_training((), batch, loss_only, {})

    def _prepare_plain(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_only: bool,
        loss: dict[str, Any],
    ) -> Prepared:
        with self.precision.without_autocast(self.ranks.device):
            graph, call = self._match(args, kwargs, loss_only, loss)
        invocation = self._invoke(graph, call)
        again = functools.partial(self._prepare_plain, args, kwargs, loss_only, loss)
        if isinstance(graph.captured, WholeGraph):
            forward = self._tracer.forward
            return PreparedWhole(invocation, call, again, forward, args, kwargs, loss)
        return Prepared(invocation, call, again)

    def learn(self, misfits: Sequence[Misfit]) -> None:
        """Later captures give these modules static sizes, or else break around them."""
        lessons = self._tracer.lessons
        known = set(lessons.static)
        for path, why, may_be_sizes in misfits:
            if may_be_sizes and path not in known:
                lessons.static.add(path)
            else:
                lessons.unfit.setdefault(path, why)
            self._withdrawal = f"`{path}` {why}"
        paths = {misfit.path for misfit in misfits}
        self.withdraw(lambda graph: any(site.path in paths for site in graph.sites))

    def withdraw(self, is_meant: Callable[[Graph], bool]) -> None:
        for graph in self.graphs:
            graph.captured.is_withdrawn = is_meant(graph.captured)
        self.graphs = [each for each in self.graphs if not each.captured.is_withdrawn]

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

    def _match(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_only: bool,
        loss: dict[str, Any],
    ) -> tuple[CompiledGraph, Call]:
        reason, self._withdrawal = self._withdrawal, None
        # One that runs the whole model eagerly would fit calls that others do.
        for graph in sorted(self.graphs, key=lambda g: type(g.captured) is WholeGraph):
            if graph.loss_only != loss_only:
                continue
            call = graph.captured.bind(args, kwargs, **loss)
            if not isinstance(call, str):
                self.graphs.remove(graph)
                self.graphs.insert(0, graph)
                return graph, call
            reason = reason or call

        with self.ranks.compiling():
            planned = captured, call = self._capture(args, kwargs, loss_only, loss)
            if self.choose_options is not None and not torch.is_grad_enabled():
                planned = self._capture_training(args, kwargs, loss_only, loss)
        if self.choose_options is not None:
            self.choose_options(*planned, loss_only)
        with self.ranks.compiling():
            if self.parameters is None:
                self._size_hints = tuple(call.symbols)
                # Sharding a parameter would lose its hooks.
                for name, parameter in self.model.named_parameters():
                    check_no_hooks(name, parameter)
            graph = self._compile_graph(captured, loss_only, call.symbols)
        if self.parameters is None:
            graph = self._fix_layout(graph)
        self._remember(graph, reason)
        return graph, call

    def _capture(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_only: bool,
        loss: dict[str, Any],
    ) -> tuple[Graph, Call]:
        captured = self._tracer.capture(args, kwargs, loss_only=loss_only, **loss)
        call = captured.bind(args, kwargs, **loss)
        if isinstance(call, str):
            raise Error(
                f"the model changed while it was being captured ({call}); keep "
                "state that changes from call to call in a buffer"
            )
        return captured, call

    def _capture_training(self, *call: Any) -> tuple[Graph, Call]:
        with torch.inference_mode(False), torch.enable_grad():
            return self._capture(*call)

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

    def _invoke(self, graph: CompiledGraph, call: Call) -> Invocation:
        if self.budget is not None:
            batch = self._describe_batch(graph.loss_only, call.symbols)
            graph = graph.fit(batch, self.budget.limit)
            self.budget.make_room(graph.count_demand(batch))
        self.last_graph, self.last_rows = graph, count_call_rows(graph.captured, call)
        kind = PipelinedInvocation if self.pipeline else Invocation
        return kind(self, graph, call.symbols)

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
            entry = "dsx.forward_backward" if graph.loss_only else "the model itself"
            self.recompile_reasons.append(reason or f"the first call of {entry}")
            del self.recompile_reasons[:-MAX_GRAPHS]
        if isinstance(graph.captured, WholeGraph):
            warnings.warn(
                f"dsx runs all of {type(self.model).__name__} eagerly, with all its "
                f"weights gathered: {graph.captured.cause.reason}. Move that code into "
                "a small module whose results have fixed shapes; dsx.explain says more",
                stacklevel=2,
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


class CompiledForward:
    """Takes the place of a model's `forward`, with its signature."""

    def __init__(self, engine: Engine, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._engine = engine
        self._original = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._engine.buffers.around_forward():
            if self._engine.gathered:
                args, kwargs = self._engine.precision.widen_inputs((args, kwargs))
                return self._original(*args, **kwargs)
            return self._engine.prepare(args, kwargs).run()

    def __reduce__(self) -> Any:
        """A copy of the model is not compiled, and does not run this one."""
        return self._original.__reduce__()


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
