"""The modules of a model that can run as programs of their own: the model itself, and
each submodule with parameters, when an eager parent or the script calls it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import CodeType

from torch import nn

from dsx.capture import Tracer
from dsx.capture.blocks import find_blocks
from dsx.capture.breaks.policy import Break
from dsx.capture.recorder import Abilities
from dsx.execution.compiled_graph import Seat
from dsx.model.graph_cache import GraphCache
from dsx.options import Options

# A submodule that has been compiled this often runs eagerly from then on.
_MOST_COMPILES = 12
# The layers of such a loop run by themselves.
_MOST_LOOP_COMPILES = 6


@dataclasses.dataclass
class EagerRecord:
    """Of the calls in which a module's own forward has run eagerly."""

    cause: Break
    calls: int = 0
    # Of the last call that was counted, without those of the modules that it calls.
    flops: float = 0
    seconds: float = 0


def _is_list(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.ModuleList) and type(module).forward is nn.Module.forward
    )


class Entry:
    """That of a list of layers stands for the loops over it. Its graphs are those of
    the whole model, any of whose parameters a loop may use."""

    def __init__(self, module: nn.Module, seat: Seat, tracer: Tracer) -> None:
        self.module, self.seat = module, seat
        self.is_loop = _is_list(module)
        # The places in the code whose loops a rehearsal has captured.
        self.loops: set[tuple[CodeType, int]] = set()
        self.cache = GraphCache(tracer)
        self.eager: EagerRecord | None = None
        # Why it is not to be compiled: at all, and when a loss's terms are weighted.
        self._refusals: dict[bool, Break] = {}
        # Its forwards under a checkpoint that have run eagerly in their programs'
        # place. Recomputing them must save the same tensors.
        self._stand_ins = 0

    def refuse(self, reason: str, only_weighted: bool = False) -> None:
        self._refusals[only_weighted] = Break(reason)

    def find_refusal(self, is_weighted: bool) -> Break | None:
        most = _MOST_LOOP_COMPILES if self.is_loop else _MOST_COMPILES
        if self.seat.number and self.cache.compiles >= most:
            last = self.cache.recompile_reasons[-1]
            return Break(f"it has been compiled {most} times; lastly, {last}")
        return self._refusals.get(False) or self._refusals.get(is_weighted)

    def note_eager(self, cause: Break) -> EagerRecord:
        if self.eager is None:
            self.eager = EagerRecord(cause)
        elif cause.is_lasting or not self.eager.cause.is_lasting:
            self.eager.cause = cause
        self.eager.calls += 1
        return self.eager

    def note_stand_in(self) -> None:
        self._stand_ins += 1

    def take_stand_in(self) -> bool:
        had, self._stand_ins = self._stand_ins, max(self._stand_ins - 1, 0)
        return had > 0


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _judge_sizes(model: nn.Module) -> Callable[[nn.Module], bool]:
    """Whether a module is too large to be gathered as a unit. A block is not, as with
    FSDP, unless it only wraps the others."""

    def is_too_large(module: nn.Module) -> bool:
        if not find_blocks(module):
            return False
        blocks = find_blocks(model)
        is_in_block = any(
            id(each) in blocks and module in set(each.modules())
            for each in model.modules()
        )
        return count_parameters(module) * (2 if is_in_block else 16) > count_parameters(
            model
        )

    return is_too_large


class Entries:
    def __init__(self, model: nn.Module, options: Options) -> None:
        # A reproducible model has the graphs that it would have in a pipeline.
        is_whole = options.pp == 1 and not (options.auto or options.reproducible)
        self._make_tracer = functools.partial(
            Tracer,
            is_too_large=_judge_sizes(model),
            abilities=Abilities(is_whole, is_whole and options.tp * options.sp == 1),
            is_reproducible=options.reproducible,
        )
        self.root = Entry(model, Seat(), self._make_tracer(model, options.fullgraph))
        self.seats: dict[int, tuple[nn.Module, Seat]] = {}
        self._by_path: dict[str, nn.Module] = {}
        self._children: dict[int, Entry] = {}
        self._listener: Callable[[], None] = lambda: None

    def listen(self, listener: Callable[[], None]) -> None:
        """It hears when `seats` has been made anew, as it is now."""
        self._listener = listener
        self.number_modules()

    def number_modules(self) -> None:
        """Alike on all ranks. Until the layout is fixed, the script may add some."""
        named = list(self.root.module.named_modules())
        self.seats = {}
        for number, (path, module) in enumerate(named[1:], 1):
            if next(module.parameters(), None) is None:
                continue
            last = number
            while last + 1 < len(named) and named[last + 1][0].startswith(f"{path}."):
                last += 1
            self.seats[id(module)] = module, Seat(path, number, last)
        self._by_path = {seat.path: module for module, seat in self.seats.values()}
        self._children = {
            key: entry
            for key, entry in self._children.items()
            if self.seats.get(key) == (entry.module, entry.seat)
        }
        self._listener()

    def get(self, module: nn.Module) -> Entry:
        if id(module) not in self._children:
            tracer = self._make_tracer(
                self.root.module if _is_list(module) else module, False
            )
            self._children[id(module)] = Entry(*self.seats[id(module)], tracer)
        return self._children[id(module)]

    def find_list(self, layer: nn.Module) -> Entry | None:
        """That of the `ModuleList` which has it."""
        if id(layer) not in self.seats:
            return None
        path = self.seats[id(layer)][1].path.rpartition(".")[0]
        owner = self._by_path.get(path)
        return self.get(owner) if owner is not None and _is_list(owner) else None

    def __iter__(self) -> Iterator[Entry]:
        """The root, and those that have been called."""
        yield self.root
        yield from sorted(self._children.values(), key=lambda each: each.seat.number)
