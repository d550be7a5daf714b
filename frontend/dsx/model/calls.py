"""Takes a call of a model, or of one of its modules, from its Python to its result."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsx.capture import Call, EagerResult, Fit, Graph, Host, Request
from dsx.capture.breaks.policy import Break
from dsx.capture.breaks.quarantine import note_made
from dsx.capture.ending import NoCacheError
from dsx.capture.evaluation import abandon
from dsx.capture.joined_graph import JoinedGraph, Part
from dsx.capture.modes import find_listener, without_own_modes
from dsx.capture.monkeypatch import assigned
from dsx.capture.observer import Observer
from dsx.distributed.negotiation import Proposal, Wish, is_in_autograd, situation
from dsx.errors import Error
from dsx.execution.compiled_graph import CompiledGraph
from dsx.execution.eager.status_sync import MisfitError
from dsx.execution.invocation import Invocation, is_evaluating
from dsx.execution.prepared import Prepared
from dsx.model.engine import Engine
from dsx.model.entries import Entry
from dsx.state.lazy import LazyTensor
from dsx.state.quantized import list_stored

_DIVERGENT = Break("ranks have called different modules in it, at the same time")
_HOLDS_TERMS = (
    "a result of it may be a term of the loss, or a count, which "
    "dsx.forward_backward must see in order to weigh it"
)


def is_lazy(module: torch.nn.Module) -> bool:
    return any(
        isinstance(each, LazyTensor) for each in list_stored(module.parameters())
    )


def _is_checkpointed() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class ModuleCall:
    """With `lays_out`, it fixes the layout if that is yet to be done; all ranks then
    make such a call. `before_eager` runs before its Python does on real tensors."""

    def __init__(
        self,
        engine: Engine,
        entry: Entry,
        request: Request,
        lays_out: bool,
        before_eager: Callable[[], None] = lambda: None,
    ) -> None:
        self._engine, self._entry, self._request = engine, entry, request
        self._may_lay_out = lays_out
        self._before_eager = before_eager
        self._is_root = entry is engine.entries.root
        self._is_weighted = engine.parents.is_weighing and not self._is_root
        # Whether it recomputes a forward in which eager PyTorch stood in.
        self._repeats = is_in_autograd() and entry.take_stand_in()

    @property
    def _lays_out(self) -> bool:
        return self._may_lay_out and self._engine.context is None

    def _can_run(self, prepared: Prepared) -> bool:
        graph = prepared.invocation.graph
        # A rehearsal could not take back what the program writes, or calls.
        has_effects = (
            graph.written_inputs or graph.captured.sites or graph.captured.collectives
        )
        if self._repeats or (self._engine.parents.is_rehearsing and has_effects):
            return False
        return prepared.meet()

    def _run_program(self, prepared: Prepared) -> Any:
        pipeliner = self._engine.parents.pipeliner
        # It gives PyTorch's ops memory that they must not keep.
        with without_own_modes(dispatch=True):
            return prepared.run_program() if pipeliner is None else pipeliner(prepared)

    def run(self) -> Any:
        while not isinstance(prepared := self.prepare(), EagerResult):
            with without_own_modes():
                made = prepared.call.list_pending()
                try:
                    if self._can_run(prepared):
                        output = self._run_program(prepared)
                    elif self._find_refusal() and prepared.call.can_be_taken_back:
                        del made
                        prepared.take_back()
                        continue
                    else:
                        self._note_stand_in()
                        output = prepared.run_eagerly()
                except MisfitError as error:
                    del made
                    self._entry.cache.learn(error.misfits)
                    prepared.take_back(error)
                    continue
                self._show_results(made)
            return output
        return prepared.output

    def prepare(self) -> Prepared | EagerResult:
        """Runs the module's Python, and finds or compiles the program for it."""
        with without_own_modes():
            found = self._find_refusal() or self._capture()
        if isinstance(found, Break):
            found = self._run_as_parent(found)
        if self._lays_out and not find_listener():
            self._lay_out_parts()
        return found

    def _find_refusal(self) -> Break | None:
        entry, ranks = self._entry, self._engine.ranks
        if self._repeats:
            return None
        seat, evaluates = entry.seat, is_evaluating(entry.module)
        if ranks.negotiator.is_divergent(
            ranks.model, seat.number, seat.last, evaluates
        ):
            return _DIVERGENT
        return entry.find_refusal(self._is_weighted)

    def _note_stand_in(self) -> None:
        is_first_run = not (is_in_autograd() or self._engine.parents.is_rehearsing)
        if is_first_run and _is_checkpointed():
            self._entry.note_stand_in()

    def _show_results(self, made: Sequence[torch.Tensor]) -> None:
        note_made(made, self._request.tensors.values())
        if not self._is_root and (observer := self._engine.parents.observer):
            observer.note_call(list(self._request.tensors.values()), made)

    def _capture(self) -> Prepared | EagerResult | Break:
        engine, entry, request = self._engine, self._entry, self._request
        was_apart = situation.is_apart

        @contextlib.contextmanager
        def turn_eager(cause: Break, observer: Observer) -> Iterator[None]:
            if self._is_weighted and engine.parents.is_rehearsing:
                # That ends the rehearsal, which could not take back the rest.
                entry.refuse(cause.reason, only_weighted=True)
                raise Error(cause.reason)
            self._before_eager()
            if self._lays_out and is_lazy(engine.model):
                self._lay_out_parts()
            entry.note_eager(cause)
            with (
                assigned(situation, "is_apart", was_apart),
                engine.parents.running(entry, request, observer),
            ):
                yield
            entry.cache.tracer.remember(request, cause)

        note = self._note_part if engine.context is None else None
        host = self._make_host(turn_eager)._replace(note_beginning=note)
        with engine.running():
            found = entry.cache.tracer.call(request, self._list_graphs(), host)
            if isinstance(found, EagerResult | Break):
                return found
            output, call = found
            del found
            if (invocation := self._invoke(call)) is not None:
                return Prepared(invocation, call, output)
        self._stand_in(call)
        return EagerResult(output, None)

    def _make_host(self, turn_eager: Any) -> Host:
        parents, ranks = self._engine.parents, self._engine.ranks
        observer = parents.observer if self._is_weighted else None
        host = Host(eager=turn_eager, observer=observer, decline=self._decline)
        if parents.is_rehearsing:
            return host
        return host._replace(deferring=ranks.sharing_errors, recording=ranks.excused)

    def _decline(self, graph: Graph) -> str | None:
        if self._is_weighted and graph.may_hold_terms:
            self._entry.refuse(_HOLDS_TERMS, only_weighted=True)
            return _HOLDS_TERMS
        # A peer that has no graph makes its collectives before it fixes the layout.
        is_first = self._lays_out and not self._engine.parents.is_rehearsing
        proposal = Proposal(Wish.CALL, "has captured a first call with collectives")
        if is_first and graph.collectives and not self._engine.ranks.propose(proposal):
            return "another rank makes the model's collectives eagerly"
        return None

    def _list_graphs(self) -> list[Graph]:
        graphs = self._entry.cache.list_captured()
        return [g for g in graphs if not (self._is_weighted and g.may_hold_terms)]

    def _invoke(self, call: Call) -> Invocation | None:
        """None if there is no program for it."""
        try:
            if (graph := self._admit(call)) is None:
                return None
            return self._engine.invoke(graph, call.symbols, self._request.rows)
        except BaseException:
            call.abandon()
            raise

    def _stand_in(self, call: Call) -> None:
        self._note_stand_in()
        made, cached = call.list_pending(), call.list_uncomputed()
        with self._engine.scope.running_eagerly():
            call.run_eagerly()
        # So that it shows whether a parent reads what the program would leave out.
        if self._engine.parents.is_rehearsing:
            abandon(cached, NoCacheError)
        self._show_results(made)

    def _note_part(self, fit: Fit) -> None:
        path = "" if self._entry.is_loop else self._entry.seat.path
        self._engine.startup.note_part(Part(path, fit))

    def _count_micro_batches(self) -> int:
        return self._engine.last.micro_batches if self._request.loss_only else 1

    def _admit(self, call: Call) -> CompiledGraph | None:
        """Compiles a graph that is new. None if eager PyTorch has to do."""
        engine, entry, fit = self._engine, self._entry, call.fit
        graph = entry.cache.use(fit.graph)
        if engine.context is None and self._is_root:
            symbols = self._plan(fit.graph, fit.symbols)
            count, rows = self._count_micro_batches(), self._request.rows
            graph = engine.lay_out(fit.graph, symbols, count, rows)
            assert graph is not None
            entry.cache.add(graph, call.reason)
            return graph
        if engine.context is None:
            entry.cache.keep(fit.graph)
            self._note_part(fit)
            if not self._lays_out:
                return None
            self._lay_out_parts()
        if graph is None and (graph := self._compile(fit)) is not None:
            entry.cache.add(graph, call.reason)
        if graph is not None and not self._is_root:
            assert engine.parameters is not None
            engine.parameters.check_storage(graph.program.bucket_numbers)
        return graph

    def _compile(self, fit: Fit) -> CompiledGraph | None:
        engine, entry, parameters = self._engine, self._entry, self._engine.parameters
        assert parameters is not None
        with engine.ranks.compiling():
            if self._is_root:
                parameters.name_as_laid_out(fit.graph)
                count = self._count_micro_batches()
                return engine.builder.build(fit.graph, fit.symbols, count)
            members = parameters.list_members(fit.graph)
            try:
                return engine.builder.build_child(
                    fit.graph, fit.symbols, entry.seat, members, parameters.buckets
                )
            except Error as error:
                reason = f"it cannot be compiled by itself: {error}"
        entry.refuse(reason)
        if not entry.is_loop:
            warnings.warn(
                f"dsx runs {entry.seat.describe()} eagerly, as {reason}", stacklevel=1
            )
        return None

    def _run_as_parent(self, cause: Break) -> EagerResult:
        """Without a rehearsal to its end, the call itself shows what is to be laid out.
        That needs the whole weights, which a lazy model may have no room for."""
        engine, entry, request = self._engine, self._entry, self._request
        self._before_eager()
        if self._lays_out and not find_listener():
            is_seen = engine.parents.rehearse(engine.model, entry, request, cause)
            if is_seen or is_lazy(engine.model):
                self._lay_out_parts()
        return engine.parents.run(entry, request, cause)

    def _lay_out_parts(self) -> None:
        joined = self._engine.startup.take_parts()
        symbols = self._plan(joined, joined.symbols)
        count, rows = self._count_micro_batches(), self._request.rows
        self._engine.lay_out(joined, symbols, count, rows)

    def _plan(
        self, captured: Graph | JoinedGraph, symbols: Sequence[int]
    ) -> Sequence[int]:
        """Has `auto` choose the options. The result has the sizes planned for."""
        engine, request = self._engine, self._request
        if (planner := engine.startup.planner) is None:
            return symbols
        largest = engine.take_largest() or request
        if isinstance(captured, Graph) and isinstance(
            larger := captured.fit(largest.tensors), Fit
        ):
            symbols, request = larger.symbols, largest
        planned = captured, symbols
        if not torch.is_grad_enabled():
            planned = rehearse_training(engine, request)
        planner(*planned, request.rows, request.loss_only)
        engine.startup.plan_with(None)
        return symbols


def rehearse_training(
    engine: Engine, request: Request
) -> tuple[Graph | JoinedGraph, Sequence[int]]:
    """A graph and its sizes for a call of the model with gradients on, which is only
    planned for."""
    root = engine.entries.root
    with engine.ranks.compiling(), torch.inference_mode(False), torch.enable_grad():
        with engine.running():
            found = root.cache.tracer.rehearse(request)
        if isinstance(found, Fit):
            return found.graph, found.symbols
        engine.parents.rehearse(engine.model, root, request, found)
        joined = engine.startup.take_parts()
        return joined, joined.symbols
