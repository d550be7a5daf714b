"""Decides what becomes of the stand-ins that a model's Python has kept, and gives them
their values once the graph has run."""

import collections
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsx.capture.calls import Calls
from dsx.capture.evaluation import abandon, become, materialize, run_step, settle
from dsx.capture.graph import Fit
from dsx.capture.inference import outside_modes
from dsx.capture.log import Kind, Log, Source, Symbolic, find_strides
from dsx.capture.loss_weights import Weighted
from dsx.capture.modes import restoring_modes
from dsx.capture.request import Request
from dsx.capture.signals import UntraceableError
from dsx.capture.structure import flatten, is_cache
from dsx.capture.trace import Ending, Finished
from dsx.capture.tracked import evaluate
from dsx.capture.unknown_lengths import check_kept
from dsx.capture.watch import Watch
from dsx.errors import Error
from dsx.native.memory import find_storage


class LeftBehindError(Error):
    def __str__(self) -> str:
        return (
            "this tensor was left behind by a call of the model that failed; reset "
            "what holds it"
        )


class NoCacheError(Error):
    def __str__(self) -> str:
        return (
            "this key/value cache was not computed, since the call took gradients and "
            "did not ask for one; pass use_cache=True"
        )


def _name_leaves(calls: Calls, value: Any) -> dict[int, str]:
    leaves: list[tuple[str, Any]] = []
    try:
        flatten(value, "", leaves)
    except UntraceableError:  # It contains itself, and the names only help readers.
        return {}
    numbered = ((calls.follower.find(leaf), name) for name, leaf in leaves)
    names: dict[int, str] = {}
    for number, name in numbered:
        names.setdefault(number, name)
    return names


def _find_cached(calls: Calls, output: Any) -> list[int]:
    """The stand-ins that only a key/value cache in the output refers to."""
    parts = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, tuple | list)
        else ()
    )
    found = _name_leaves(calls, [part for part in parts if is_cache(part)])
    return [n for n in found if n >= 0 and calls.count_references(n) == 1]


def _list_view_steps(log: Log, number: int) -> list[int] | None:
    """Those that lead to a tensor from its root, if they can be made again."""
    positions = []
    while (value := log.values[number]).root != number:
        step = log.steps[value.maker]
        if (
            len(step.reads) != 1
            or step.extra is not None
            or value.meta[:2] != value.first_meta[:2]
        ):
            return None
        positions.append(value.maker)
        number = step.reads[0]
    meta = value.first_meta
    # An output is contiguous, whatever it is in eager PyTorch.
    is_alike = value.source is not Source.COMPUTED or meta.strides == find_strides(
        meta.shape
    )
    return positions if is_alike and value.meta[:2] == meta[:2] else None


def plan_ending(
    calls: Calls, request: Request, device: torch.device, ending: Ending, output: Any
) -> Finished:
    log, values = calls.log, calls.log.values
    uncomputed = [] if ending.wants_cache else _find_cached(calls, output)
    check_kept(log, ending.live)
    names = _name_leaves(calls, output)
    live = [
        n
        for n in dict.fromkeys([*names, *ending.live])
        if n in ending.live and n not in uncomputed
    ]
    sharers = collections.Counter(values[number].root for number in live)
    outputs, views = dict[int, str](), set[int]()
    for number in live:
        root = values[values[number].root]
        is_shared = root.source in (Source.ARGUMENT, Source.HELD) or (
            root.source is Source.COMPUTED and sharers[root.root] > 1
        )
        # Other micro-batches may meet it before the graph has run, and ask for its
        # shape.
        is_shared &= ending.loss is None
        steps = _list_view_steps(log, number) if is_shared else None
        views.update(steps or ())
        if steps is None:
            outputs[number] = names.get(number, "")
        elif root.source is Source.COMPUTED:
            outputs.setdefault(root.root, names.get(root.root, ""))
    listed = [
        *([(ending.loss, "loss")] if ending.loss is not None else []),
        *outputs.items(),
    ]
    order = list(request.tensors)
    sources = collections.defaultdict[Source, list[int]](list)
    for number, value in enumerate(values):
        sources[value.source].append(number)
    roots = {
        values[number].root
        for step in log.steps
        for number in step.writes
        if step.modes.grad
        and values[number].meta.requires_grad
        and step.kind is Kind.OP
    }
    return Finished(
        calls.model,
        device,
        log,
        listed,
        calls.abilities,
        loss_only=ending.loss is not None,
        parameters={n: calls.values[n] for n in sources[Source.PARAMETER]},
        arguments=sorted(
            sources[Source.ARGUMENT], key=lambda n: order.index(values[n].name or "")
        ),
        replaced=sorted(roots.difference(sources[Source.COMPUTED])),
        ending=ending,
        uncomputed=uncomputed,
        views=sorted(views),
    )


@dataclass(eq=False)
class Call:
    """A call whose Python has run, and the graph that is to do its arithmetic."""

    fit: Fit
    calls: Calls
    request: Request
    # Why no earlier graph would do, if this one is new.
    reason: str | None = None
    watch: Watch | None = None
    # Puts back what eager modules are to overwrite.
    restore: Callable[[], None] | None = None
    weighted: Weighted | None = None
    inputs: list[Tensor] = field(init=False)
    _is_finished: bool = False

    def __post_init__(self) -> None:
        graph, values = self.fit.graph, self.calls.values
        self.graph, self.symbols = graph, self.fit.symbols
        replaced = graph.call.replaced
        self.inputs = [
            values[n].clone() if n in replaced else values[n]
            for n in graph.inputs.tensors
        ]
        for position, slot, dtype in graph.inputs.numbers:
            number = self.calls.get_step(position).get(slot)
            if type(number) is Symbolic:
                number = evaluate(number.expression, self.calls.read_size)
            self.inputs.append(
                torch.full((), number, dtype=dtype, device=graph.call.device)
            )
        self._check_overlap()

    def _check_overlap(self) -> None:
        graph = self.graph
        if not graph.inputs.assigned or self.inputs[0].is_meta:
            return
        memory = list(map(find_storage, self.inputs))
        for index in graph.inputs.assigned:
            if self.inputs[index].numel() and memory.count(memory[index]) > 1:
                name = graph.call.log.values[graph.inputs.tensors[index]].name
                raise Error(
                    f"the forward changes `{name or 'a held tensor'}` in place, and "
                    "another input shares its memory; pass a clone"
                )

    def list_pending(self) -> list[Tensor]:
        live = () if self._is_finished else self.graph.call.ending.live
        return [self.calls.values[number] for number in live]

    def list_uncomputed(self) -> list[Tensor]:
        return [self.calls.values[number] for number in self.graph.call.uncomputed]

    def has_effects(self) -> bool:
        """Whether a tensor that outlives the call still waits for the graph."""
        return bool(
            self.list_pending()
            or self.graph.inputs.assigned
            or self.graph.call.replaced
        )

    def copy_without_effects(self) -> "Call":
        again = copy.copy(self)
        again.inputs, again._is_finished = list(self.inputs), True
        for index in self.graph.inputs.assigned:
            again.inputs[index] = self.inputs[index].clone()
        return again

    def show_shapes(self) -> None:
        """For other calls, which may meet its stand-ins before it has run."""
        finished = self.graph.call
        self.calls.refresh(
            {
                n: self.fit.find_output_shape(i)
                for i, (n, _) in enumerate(finished.outputs)
                if i or not finished.loss_only
            }
        )

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """The stand-ins become the graph's outputs, which are of no use afterwards.
        A loss is left alone."""
        if self._is_finished:
            return
        calls, finished = self.calls, self.graph.call
        kept = list(zip(finished.outputs, outputs, strict=False))
        for (number, _), output in kept[finished.loss_only :]:
            become(calls.values[number], output)
        for number, output in zip(finished.replaced, outputs[len(kept) :], strict=True):
            calls.values[number].copy_(output)
        if finished.views:
            with outside_modes(calls.device):
                for position in finished.views:
                    made = run_step(
                        calls, calls.get_step(position), calls.values.__getitem__
                    )
                    for number, view in made.items():
                        become(calls.values[number], view)
        abandon(self.list_uncomputed(), NoCacheError)
        if self.restore is not None:
            self.restore()
        self._is_finished = True
        calls.follower.release()

    def run_eagerly(self) -> Tensor | None:
        """In the graph's place. The result is the loss, if that is asked for."""
        calls, loss = self.calls, self.graph.call.ending.loss
        with restoring_modes(calls.device):
            real = materialize(calls, [] if loss is None else [loss])
        if self.restore is not None:
            self.restore()
        self._is_finished = True
        calls.follower.release()
        return None if loss is None else real[loss]

    @property
    def can_be_taken_back(self) -> bool:
        return self.watch is not None and self.watch.opaque is None

    def take_back(self) -> None:
        """Undoes what its Python did, as far as that is possible."""
        assert self.watch is not None
        self.watch.undo()
        self.weighted = self.restore = None
        if not self._is_finished:
            settle(self.calls, LeftBehindError)
        self._is_finished = True

    def abandon(self) -> None:
        """After the graph has failed."""
        abandon(self.list_pending(), LeftBehindError)
        self._is_finished = True
