"""What keeps the steps of a reproducible model the same under any layout, besides
its programs: the micro-batches' numbers and seeds, and the refusal of all else."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from dsx.capture import Graph, randomness
from dsx.capture.log import Symbolic
from dsx.distributed.hashing import digest
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.prepared import Prepared
from dsx.native.determinism import deterministic, prepare_cublas
from dsx.state import step_hooks
from dsx.state.binned_sums import MOST_MICRO_BATCHES
from dsx.state.buckets import find_member
from dsx.state.step_hooks import Turn


def refuse(cause: str, remedy: str) -> Error:
    return Error(
        f"{cause}, so the bits would depend on the layout; {remedy}, or drop "
        "reproducible=True"
    )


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
        go_back = randomness.bookmark(ranks.device)
        try:
            with deterministic(ranks.device):
                yield
        finally:
            go_back()
        self.steps += torch.is_grad_enabled()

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
        if graph.captured in self._checked:
            return
        self._check_numbers(graph.captured)
        written = {id(inputs[number]) for number in graph.written_inputs}
        for path, module in self._model.named_modules():
            # dsx adds these integers up over the ranks.
            counted = getattr(type(module), "buffers_of_the_rank", ())
            for name, buffer in module.named_buffers(path, recurse=False):
                if id(buffer) in written and name.rpartition(".")[2] not in counted:
                    raise refuse(
                        f"the forward updates the buffer `{name}` from a rank's own "
                        "micro-batches",
                        "put its module in eval() mode, use one without such state",
                    )
        self._checked.add(graph.captured)

    @staticmethod
    def _check_numbers(graph: Graph) -> None:
        for step in graph.call.log.steps:
            given = (*step.args, *step.kwargs.values())
            if step.is_variable and not any(type(x) is Symbolic for x in given):
                raise refuse(
                    f"{step.location.quote()}a Python number has changed, and a rank "
                    "rounds otherwise once it has seen that",
                    "pass it as a tensor",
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
