"""What keeps the steps of a reproducible model the same under any layout, besides
its programs: the micro-batches' numbers and seeds, and the refusal of all else."""

import contextlib
import weakref
from collections.abc import Container, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from dsx.capture import Call, Graph, randomness
from dsx.capture.log import Source, Symbolic
from dsx.capture.numbers import is_on_scalars
from dsx.distributed.hashing import digest
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.prepared import Prepared
from dsx.native.determinism import deterministic, prepare_cublas
from dsx.native.memory import get_version
from dsx.state import step_hooks
from dsx.state.binned_sums import MOST_MICRO_BATCHES
from dsx.state.buckets import find_member
from dsx.state.step_hooks import Turn


def refuse(cause: str, remedy: str) -> Error:
    return Error(
        f"{cause}, so the bits would depend on the layout; {remedy}, or drop "
        "reproducible=True"
    )


def _refuse_state(name: str | None) -> Error:
    state = f"the buffer `{name}`" if name else "a tensor that it keeps"
    return refuse(
        f"the forward updates {state} from a rank's own micro-batches",
        "put its module in eval() mode, use one without such state",
    )


class _Buffer(NamedTuple):
    """As it was when the step began."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor
    version: int

    @property
    def is_counted(self) -> bool:
        """Whether it holds integers that dsx adds up over the ranks."""
        return self.key in getattr(type(self.module), "buffers_of_the_rank", ())

    def has_changed(self) -> bool:
        """One that is not persistent may be a cache, which is replaced as it grows."""
        is_cache = self.key in self.module._non_persistent_buffers_set
        is_replaced = self.module._buffers.get(self.key) is not self.tensor
        return get_version(self.tensor) != self.version or (
            is_replaced and not is_cache
        )


def _list_buffers(model: nn.Module) -> dict[int, _Buffer]:
    return {
        id(each): _Buffer(
            f"{path}.{key}".lstrip("."), module, key, each, get_version(each)
        )
        for path, module in model.named_modules()
        for key, each in module._buffers.items()
        if each is not None
    }


def _find_state(call: Call, earlier: Container[int]) -> set[int]:
    """The ids of what it leaves behind that depends on its arguments, on chance, or on
    what `earlier` calls left. The rest, such as a table of positions, is a cache."""
    finished, values = call.graph.call, call.calls.values
    if not finished.ending.live:
        return set()
    log = finished.log
    own = {
        value.root
        for number, value in enumerate(log.values)
        if value.source is Source.ARGUMENT
        or (value.source is Source.HELD and id(values[number]) in earlier)
    }
    for step in log.steps:
        if step.is_random or any(log.values[n].root in own for n in step.reads):
            own.update(log.values[n].root for n in (*step.made, *step.writes))
    return {id(values[n]) for n in finished.ending.live if log.values[n].root in own}


class Reproduction:
    """One model's. Its random numbers follow from `seed` and `steps` alone, and not
    from the generators, of which each rank uses another amount."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        prepare_cublas()
        first = ranks.exchange(torch.initial_seed(), "the seed")[0]
        shapes = [(name, *p.shape) for name, p in model.named_parameters()]
        self.seed, self.steps = digest((first, shapes)), 0
        # Those of each data rank, in the step that is running.
        self._counts: list[int] = []
        self._checked = weakref.WeakSet[Graph]()
        self._buffers: dict[int, _Buffer] = {}
        # By id: what the last micro-batch has left behind, and the part that is state.
        self._left: dict[int, Tensor] = {}
        self._state: set[int] = set()

    @property
    def micro_batches(self) -> int:
        return sum(self._counts)

    @contextlib.contextmanager
    def stepping(self, count: int) -> Iterator[None]:
        """Around a step in which this rank has `count` micro-batches."""
        ranks = self._ranks
        own = torch.tensor(count, device="cpu")
        counts = ranks.gather(own, "the micro-batch counts")
        self._counts = counts[: ranks.data_count].tolist()
        if self.micro_batches > MOST_MICRO_BATCHES:
            raise Error(
                f"a reproducible step has at most {MOST_MICRO_BATCHES} micro-batches "
                f"over all ranks, not {self.micro_batches}; make them larger"
            )
        self._buffers = _list_buffers(self._model)
        go_back = randomness.bookmark(ranks.device)
        try:
            with deterministic(ranks.device):
                yield
        finally:
            go_back()
        if torch.is_grad_enabled():
            self.steps += 1
            # Only now does it show what eager modules have done.
            with ranks.sharing_errors():
                for buffer in self._buffers.values():
                    if buffer.has_changed() and not buffer.is_counted:
                        raise _refuse_state(buffer.name)

    def seed_micro_batch(self, number: int) -> int:
        """Seeds all generators for the Python of this rank's micro-batch `number`."""
        place = sum(self._counts[: self._ranks.data_index]) + number
        seed = digest((self.seed, self.steps, place)) % 2**63
        randomness.seed_all(seed, self._ranks.device)
        return seed

    def add_up(self, own: Tensor, label: str) -> Tensor:
        """The sum over all micro-batches, given a row for each of this rank's."""
        rows = own.new_zeros(max(self._counts), *own.shape[1:])
        rows[: len(own)] = own
        parts = zip(self._ranks.gather(rows, label), self._counts, strict=False)
        return torch.cat([part[:count] for part, count in parts]).sum(0)

    def check(self, prepared: Prepared) -> None:
        """Raises unless the call's gradients are sure to be reproducible."""
        graph, inputs = prepared.invocation.graph, prepared.call.inputs
        if any(tensor.requires_grad for tensor in inputs):
            raise refuse(
                "the loss has a gradient for a tensor that is no parameter of the "
                "model, which dsx does not add up",
                "make what it trains a part of the model, or detach() it",
            )
        held = range(graph.captured.count_arguments(), len(inputs))
        for number in held:
            buffer = self._buffers.get(id(inputs[number]))
            is_state = id(inputs[number]) in self._state
            if (is_state or number in graph.written_inputs) and not (
                buffer and buffer.is_counted
            ):
                raise _refuse_state(buffer and buffer.name)
        self._state = _find_state(prepared.call, self._left)
        self._left = {id(each): each for each in prepared.call.list_pending()}
        if graph.captured not in self._checked:
            self._check_numbers(graph.captured)
            self._checked.add(graph.captured)

    @staticmethod
    def _check_numbers(graph: Graph) -> None:
        for step in graph.call.log.steps:
            given = (*step.args, *step.kwargs.values())
            if (
                step.is_variable
                and not is_on_scalars(graph.call.log, step)
                and not any(type(x) is Symbolic for x in given)
            ):
                raise refuse(
                    f"{step.location.quote()}a Python number has changed, and a rank "
                    "rounds otherwise once it has seen that",
                    "pass it as a tensor or a size such as x.shape[0]",
                )


@step_hooks.at(Turn.REFUSE)
def _refuse_stock_optimizers(optimizer: Optimizer) -> None:
    if getattr(optimizer, "_steps_on_buckets", False):
        return
    members = filter(None, map(find_member, step_hooks.list_stepped(optimizer)))
    if any(member.bucket.ranks.is_reproducible for member in members):
        raise refuse(
            f"{type(optimizer).__name__} may round the ends of a rank's piece in "
            "another way than the rest",
            "use an optimizer of dsx.optim",
        )
