"""Runs the forward and the backward of one call of a compiled graph."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsx.capture.randomness import seed_all
from dsx.distributed.agreement import Agreed
from dsx.distributed.hashing import digest
from dsx.distributed.negotiation import Proposal, Wish
from dsx.errors import Error
from dsx.execution.compiled_graph import CompiledGraph
from dsx.execution.context import Context
from dsx.execution.eager.callbacks import EagerRun
from dsx.execution.eager.status_sync import settle_backwards, settling_forwards
from dsx.execution.journal import Record
from dsx.execution.outputs import Contents, LazyOutput, SplitContents, get_plain
from dsx.native import memory
from dsx.native.program import Function, Program
from dsx.native.store import release_pages
from dsx.state.binned_sums import ONLY_IN_STEPS
from dsx.state.holdings import has_edits
from dsx.state.ledger import GradientRequest, Ledger, ScratchLedger
from dsx.state.loss_scale import downstream, mark_overflow
from dsx.state.parameters import Parameters
from dsx.state.sharded import get_whole, is_edited

Tensors = dict[tuple[str, int], torch.Tensor | None]
"""Tensors by the role and the number of their binding."""

Inspect = Callable[[int, list[torch.Tensor]], None]
"""Given the index and the operands of a `dsx.inspect`."""

_OF_WEIGHTS = ("WEIGHTS", "WEIGHT_COPY", "NARROWED")


class _Output(NamedTuple):
    compute: Callable[[], torch.Tensor]
    shape: Sequence[int]
    dtype: torch.dtype


def is_evaluating(module: torch.nn.Module) -> bool:
    return not (module.training and torch.is_grad_enabled())


class Invocation:
    """One call of a graph: its sizes, its seed, and the weights that it saw."""

    def __init__(
        self, context: Context, graph: CompiledGraph, symbols: Sequence[int]
    ) -> None:
        self.context = context
        self.symbols = tuple(symbols)
        graph.note_call(self.symbols)
        self.seed = 0
        # One that does not come from the generator, and also seeds eager modules.
        self.given_seed: int | None = None
        # Of its last forward, under `detect_anomaly`.
        self.record: Record | None = None
        # The outputs that some rank has in pieces, and so all must read or none.
        self.split: Collection[int] = ()
        # Tells its outputs from those of other calls, alike on all ranks.
        self.serial = 0
        self._gathers_at_once = False
        # Its place among the forwards that all ranks have made, if it is one.
        self.turn: int | None = None
        # The sizes that its functions have found so far.
        self._measured: Sequence[int] = ()
        self._versions: dict[int, int] = {}
        self.graph = graph
        # Of its last forward, if the graph has breaks.
        self.eager: EagerRun | None = None
        # What it repeats, and who is shown its values.
        self._replay: tuple[Record, Inspect] | None = None

    @property
    def _parameters(self) -> Parameters:
        return self.context.parameters

    @property
    def device(self) -> torch.device:
        return self.context.ranks.device

    def _needs_peers(self) -> bool:
        graph, ranks = self.graph, self.context.ranks
        if ranks.count == 1 or ranks.splits_compute or graph.captured.collectives:
            return ranks.count > 1
        # Not for the forward's sake, but it is too late for some to learn at the
        # backward that they differ. A script may evaluate alone without no_grad.
        if any(graph.captured.differentiable) and (
            graph.captured.sites
            or (
                graph.captured.call.model.training
                and not self.context.scope.is_deferring
            )
        ):
            return True
        buckets, forward = self._parameters.buckets, graph.program.functions["forward"]
        numbers = (n for role in _OF_WEIGHTS for n in forward.numbers(role))
        return any(buckets[number].needs_peers for number in numbers)

    def sign(self, program: Program) -> int:
        captured = self.graph.captured
        own = digest(captured.collectives) if captured.collectives else 0
        return program.get_signature(self.symbols) + bool(captured.sites) + own

    def meet(self) -> bool:
        """Whether the forward's program can run. If the peers are not about to run one
        that goes with it, eager PyTorch has to do."""
        graph = self.graph
        if has_edits() and any(map(is_edited, graph.captured.call.parameters.values())):
            return False
        return not self._needs_peers() or self.propose(self.sign(graph.program))

    def repeat(self, record: Record, inspect: Inspect) -> "Invocation":
        """The recorded call again, with `inspect` shown each value."""
        again = copy.copy(self)
        again.graph, again.record = self.graph.inspected, None
        again._replay, again._measured = (record, inspect), ()
        again.note_weights()
        return again

    def start_record(self, tensors: Tensors) -> None:
        """Given the inputs, before the forward."""
        is_wanted = self.context.journal is not None and self._replay is None
        if is_wanted and any(self.graph.captured.differentiable):
            self.record = Record(self.graph, tensors)

    def record_backward(self, cotangents: Mapping[int, torch.Tensor]) -> None:
        if self.record is not None and self.context.journal is not None:
            self.context.journal.add(self, self.record, cotangents)

    def propose(self, signature: int, activity: str = "runs") -> bool:
        ranks, seat = self.context.ranks, self.graph.seat
        evaluates = is_evaluating(self.graph.captured.call.model)
        activity = f"{'evaluates' if evaluates else activity} {seat.describe()}"
        terms = signature, seat.number, seat.last, evaluates
        if ranks.propose(Proposal(Wish.FORWARD, activity, *terms)) is None:
            return False
        self.turn = ranks.negotiator.count_forwards()
        return True

    def meet_for_backward(self, program: Program) -> bool:
        if self.turn is None and self.context.scope.is_deferring:
            return True
        seat = self.graph.seat
        activity = f"runs the backward of {seat.describe()}"
        terms = self.sign(program), seat.number, self.turn or 0
        proposal = Proposal(Wish.BACKWARD, activity, *terms)
        return self.context.ranks.propose(proposal) is not None

    def _call_back(
        self,
        kind: str,
        index: int,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
    ) -> None:
        with self.context.scope.running():
            if kind == "BUCKET":
                assert self.context.comm_hook is not None
                number = self.graph.program.bucket_numbers[index]
                self.context.comm_hook(number, inputs, outputs)
            elif kind == "INSPECT":
                assert self._replay is not None
                self._replay[1](index, inputs)
            else:
                assert self.eager is not None
                if self.given_seed is not None:
                    seed_all(digest((self.seed, kind, index)) % 2**63, self.device)
                self.eager.call_back(kind, index, inputs, outputs)

    def adapt(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` as a program takes it."""
        plain = get_whole(get_plain(tensor)).resolve_conj().resolve_neg()
        return memory.move(plain, self.device).contiguous()

    def allocate(self, function: Function, role: str, number: int) -> torch.Tensor:
        """A tensor for one of the function's bindings."""
        position = function.positions[role, number]
        shape = function.shapes(self.symbols)[position]
        if role == "ACTIVATIONS":
            store = self._parameters.store if function.offloads_activations else None
            # A disk may be full.
            with self.context.ranks.aborting_on_error():
                key = type(self.graph.captured.call.model), number
                # A receive that is posted may need work that is yet to be queued.
                may_wait = self.context.ranks.pipeline_count == 1
                pool = self.context.activations[key]
                return pool.take(shape[0], self.device, store, may_wait)
        return memory.allocate(shape, function.bindings[position].dtype, self.device)

    def run(
        self, function: Function, tensors: Tensors, ledger: Ledger | None = None
    ) -> None:
        """Adds to `tensors` the results that `function` binds."""
        bound = []
        shapes = function.shapes(self.symbols)
        if ledger is not None:
            tensors.update(ledger.tensors)
        # Gradients that are dropped leave nothing behind.
        lasts = ledger is not None and not isinstance(ledger, ScratchLedger)
        sums = self.context.sums
        for (role, number, dtype, written, measured), shape in zip(
            function.bindings, shapes, strict=True
        ):
            if role == "WEIGHTS":
                tensors[role, number] = self._parameters.buckets[number].weights
            elif role == "WEIGHT_COPY":
                tensors[role, number] = self._parameters.buckets[number].copy
            elif role == "NARROWED":
                tensors[role, number] = self._parameters.buckets[number].narrowed
            elif role == "CARRIED" and sums is not None:
                tensors[role, number] = sums.take(number, shape, lasts)
            elif role == "BIN_WIDTH" and sums is not None:
                tensors[role, number] = sums.width
            elif role == "CARRIED":
                carried = self._parameters.take_carried(number, shape, dtype)
                tensors[role, number] = carried if lasts else carried.clone()
            elif role == "SAMPLES":
                tensors[role, number] = self.allocate(function, role, number).zero_()
            elif (role, number) in tensors or measured:
                pass
            elif written or 0 in shape:
                tensors[role, number] = self.allocate(function, role, number)
            bound.append(tensors.get((role, number)))
        facts = ledger.facts if ledger else {}
        deferring = facts.get(("DEFERRING", 0), False)
        conditions = []
        for kind, number in function.conditions:
            if kind == "STALE":
                conditions.append(self._parameters.buckets[number].stale)
            elif kind == "UNCAST":
                conditions.append(self._parameters.buckets[number].is_uncast)
            elif kind in ("REDUCING", "DEFERRING"):
                conditions.append(deferring == (kind == "DEFERRING"))
            else:
                conditions.append(facts.get((kind, number), False))
        mesh = self.context.ranks.mesh
        if self._parameters.store.is_on_disk:
            release_pages()
        if self._replay is not None:
            self._replay[0].restore_generators(function)
        elif self.record is not None:
            self.record.note_start(function, self.seed, self.device)
        self._measured, saved = function.executable.run(
            function.name,
            self.symbols,
            bound,
            conditions,
            self.seed,
            mesh,
            self._measured,
            self._call_back,
        )
        for position, tensor in saved.items():
            tensors["ACTIVATIONS", function.bindings[position].number] = tensor
        for kind, number in function.conditions:
            if kind == "STALE":
                self._parameters.buckets[number].note_refresh()
            elif kind == "UNCAST":
                self._parameters.buckets[number].is_uncast = False
        if ledger is not None:
            ledger.note(function)
        if self.record is not None:
            self.record.note_end(function, tensors)

    def note_weights(self) -> None:
        """Its backward must find them as they are now."""
        buckets, numbers = self._parameters.buckets, self.graph.program.bucket_numbers
        self._versions = {number: buckets[number].get_version() for number in numbers}

    def find_variant(self, cotangents: tuple[int, ...]) -> Program:
        local = self.context.keeps_gradients_local()
        return self.graph.find_variant(cotangents, local, self.context.ranks)

    def list_outputs(self, tensors: Tensors) -> list[Any]:
        count = len(self.graph.captured.differentiable)
        return [self._wrap_output(number, tensors) for number in range(count)]

    def gather_at_once(self) -> None:
        """For outputs that the ranks could not all read later."""
        self._gathers_at_once = True

    def _get_output_shape(self, function: Function) -> Sequence[int]:
        return function.shapes(self.symbols)[function.positions["OUTPUT", 0]]

    def _find_output(self, number: int, tensors: Tensors) -> _Output | None:
        """This rank's piece of an output, unless it is there and whole."""
        if deferred := self.graph.program.functions.get(f"output{number}_compute"):
            given = {
                ("INPUT", n): tensors["OUTPUT", n] for n in deferred.numbers("INPUT")
            }
            return _Output(
                functools.partial(self._compute_deferred, deferred, given),
                self._get_output_shape(deferred),
                deferred.bindings[deferred.positions["OUTPUT", 0]].dtype,
            )
        output = tensors["OUTPUT", number]
        if output is None or number not in self.split:
            return None
        # The backward may read the piece, and the caller edit the result.
        read = output.detach if number in self.graph.gatherers else output.clone
        return _Output(read, output.shape, output.dtype)

    def _wrap_output(self, number: int, tensors: Tensors) -> Any:
        if (own := self._find_output(number, tensors)) is None:
            return tensors["OUTPUT", number]
        gather = self.graph.gatherers.get(number)
        shape = self._get_output_shape(gather) if gather else own.shape

        def compute() -> torch.Tensor:
            return self._apply(gather, own.compute()) if gather else own.compute()

        if number not in self.split:
            contents = Contents(compute)
        elif self._gathers_at_once:
            return compute()
        else:
            key = digest((self.serial, number))
            contents = SplitContents(compute, self.context.ranks, key)
        return LazyOutput(shape, own.dtype, self.device, contents)

    def _evaluate(self, function: Function, tensors: Tensors) -> torch.Tensor:
        self.run(function, tensors)
        result = tensors["OUTPUT", 0]
        assert result is not None
        return result

    def _compute_deferred(self, function: Function, given: Tensors) -> torch.Tensor:
        if self.graph.deferral is not None:
            self.graph.deferral.note_read()
        return self._evaluate(function, given)

    def _apply(self, function: Function, tensor: torch.Tensor) -> torch.Tensor:
        return self._evaluate(function, {("INPUT", 0): self.adapt(tensor)})

    def adapt_cotangent(self, number: int, cotangent: torch.Tensor) -> torch.Tensor:
        """The cotangent of an output as it lies on this rank."""
        cut = self.graph.program.functions.get(f"output{number}_piece")
        return self.adapt(cotangent) if cut is None else self._apply(cut, cotangent)

    def draw_seed(self) -> int:
        """Follows torch.manual_seed, and differs from one data rank to the next."""
        if self._replay is not None:
            return self._replay[0].seed
        if self.given_seed is not None:
            return self.given_seed
        if not any(f.random for f in self.graph.program.functions.values()):
            return 0
        drawn = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        return (drawn + self.context.ranks.data_index * 0x9E3779B97F4A7C15) % 2**64

    def run_forward(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        tensors: Tensors = {("INPUT", i): self.adapt(x) for i, x in enumerate(inputs)}
        self.graph.note_run(is_compiled=True)
        self.start_record(tensors)
        with start_eager_runs([self], [inputs]):
            if self.context.ranks.batch_sharers > 1:
                agree_on_forwards("a forward", [self], [inputs])
            else:
                self.seed = self.draw_seed()
            self._run_forwards(tensors)
        self.write_back(inputs, tensors)
        return tensors

    def _run_forwards(self, tensors: Tensors) -> None:
        self.run(self.graph.program.functions["forward"], tensors)

    def write_back(self, inputs: Sequence[torch.Tensor], tensors: Tensors) -> None:
        """Brings what the forward wrote to the caller's own tensors."""
        for number in self.graph.written_inputs:
            written = tensors["INPUT", number]
            if written is not None and written is not inputs[number]:
                inputs[number].detach().copy_(written)
            torch.autograd.graph.increment_version(inputs[number])

    def check_weights(self, functions: Sequence[Function]) -> None:
        used = {n for f in functions for role in _OF_WEIGHTS for n in f.numbers(role)}
        for number in used:
            bucket = self._parameters.buckets[number]
            if bucket.get_version() != self._versions[number]:
                raise Error(
                    f"`{bucket.members[0].name}` or a parameter beside it changed "
                    "between a forward and its backward. Call backward() before the "
                    "optimizer's step, or run the forward again"
                )

    def start_backward(self, program: Program, tensors: Tensors) -> None:
        if (scale := self._parameters.loss_scale) is not None:
            tensors["LOSS_SCALE", 0] = scale.start_backward()
        reaches_inputs = any(f.numbers("INPUT_GRAD") for f in program.backwards)
        downstream.note_backward(scale, reaches_inputs)

    def _note_backward(self, programs: Sequence[Program], trains_all: bool) -> None:
        buckets = self._parameters.buckets
        numbers = {number for each in programs for number in each.bucket_numbers}
        self.context.note_backward(trains_all)
        self.context.trained.note_backward(
            member.parameter for n in sorted(numbers) for member in buckets[n].members
        )

    def open_ledger(self, programs: Sequence[Program]) -> Ledger:
        backwards = [function for each in programs for function in each.backwards]
        reductions, deferring = programs[0].reductions, self.context.scope.is_deferring
        self._note_backward(programs, trains_all=True)
        if self.context.sums is not None:
            return self.context.sums.open_ledger(backwards)
        return Ledger(self._parameters, backwards, reductions, deferring)

    def run_reductions(self, program: Program, ledger: Ledger) -> None:
        ranks = self.context.ranks
        for function in program.reductions:
            if function.pipeline_rank in (None, ranks.pipeline_index):
                with ranks.aborting_on_error():
                    self.run(function, {}, ledger)

    def round_sums(self) -> None:
        """Ends a reproducible step, in which this call has had a backward."""
        assert self.context.sums is not None
        program = self.find_variant((0,))
        ledger = self.context.sums.open_last_ledger(program.reductions)
        self.run_reductions(program, ledger)
        ledger.close()

    def _choose_ledger(
        self, program: Program, wanted: bool | GradientRequest
    ) -> Ledger | None:
        if not isinstance(wanted, GradientRequest):
            return self.open_ledger([program]) if wanted else None
        if self.context.sums is not None:
            raise Error(ONLY_IN_STEPS)
        if wanted.accumulates:
            if program.gradients <= wanted.list_names(self.context.ranks):
                return self.open_ledger([program])
            self._note_backward([program], trains_all=False)
        return ScratchLedger(self._parameters, program, wanted)

    def run_backward(
        self,
        program: Program,
        tensors: Tensors,
        cotangents: Mapping[int, torch.Tensor],
        wanted: bool | GradientRequest,
    ) -> None:
        """Parameters' gradients that are not `wanted` are computed and dropped."""
        self.check_weights(program.backwards)
        self.start_backward(program, tensors)
        if not wanted:
            for number in program.bucket_numbers:
                if not self._parameters.buckets[number].layout.accumulated:
                    tensors["DEFERRED", number] = None
        ledger = self._choose_ledger(program, wanted)
        self.bind_cotangents(tensors, cotangents)
        if ledger is not None and not isinstance(ledger, ScratchLedger):
            self.record_backward(cotangents)
        self._run_backwards(program, tensors, ledger)
        mark_overflows(tensors)

    def bind_cotangents(
        self, tensors: Tensors, cotangents: Mapping[int, torch.Tensor]
    ) -> None:
        if self.context.ranks.batch_sharers > 1:
            self.context.agreement.check(
                "a backward",
                (self.graph.digest, self.symbols, list(cotangents)),
                cotangents.values(),
            )
        for number, cotangent in cotangents.items():
            tensors["COTANGENT", number] = self.adapt_cotangent(number, cotangent)

    def _run_backwards(
        self, program: Program, tensors: Tensors, ledger: Ledger | None
    ) -> None:
        self.run(program.functions["backward"], tensors, ledger)
        settle_backwards(self.context.ranks, list_eager_runs([self]), ledger)
        if ledger is not None:
            ledger.close()


def mark_overflows(tensors: Tensors) -> None:
    """In the gradients of the inputs, after a backward under a loss scale."""
    for (role, _), gradient in tensors.items() if ("LOSS_SCALE", 0) in tensors else ():
        if role == "INPUT_GRAD" and gradient is not None:
            mark_overflow(gradient)


def list_eager_runs(invocations: Sequence[Invocation]) -> list[EagerRun]:
    return [each.eager for each in invocations if each.eager is not None]


def start_eager_runs(
    invocations: Sequence[Invocation], inputs: Sequence[Sequence[torch.Tensor]]
) -> contextlib.AbstractContextManager[None]:
    """Their forwards are to run within the result."""
    held: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    for each, tensors in zip(invocations, inputs, strict=True):
        captured = each.graph.captured
        if captured.has_breaks:
            each.eager = EagerRun(captured)
            held += tensors[captured.count_arguments() :]
            written += [tensors[number] for number in each.graph.written_inputs]
    runs = [run for run in list_eager_runs(invocations) if run.graph.sites]
    if not runs:
        return contextlib.nullcontext()
    first = invocations[0]
    return settling_forwards(
        first.context.ranks, runs, held, written, first.turn is None
    )


def agree_on_forwards(
    activity: str,
    invocations: Sequence[Invocation],
    inputs: Sequence[Sequence[torch.Tensor]],
    orders: Collection[int] = (0,),
) -> Agreed:
    """Also gives the invocations their seeds: ranks may draw parts of one mask."""
    outline = [(each.graph.digest, each.symbols) for each in invocations]
    # Padding a short list repeats its last call.
    distinct = len({id(tensors) for tensors in inputs})
    arguments = [
        tensor
        for each, tensors in zip(invocations, inputs, strict=True)
        for tensor in tensors[: each.graph.captured.count_arguments()]
    ]
    seeds = [each.draw_seed() for each in invocations]
    split = {number for each in invocations for number in each.graph.gatherers}
    agreed = invocations[0].context.agreement.check(
        activity, (outline, distinct), arguments, seeds, split, orders
    )
    for each, seed in zip(invocations, agreed.seeds, strict=True):
        each.seed, each.split = seed, agreed.split
        each.serial = next(each.context.serials)
    return agreed
